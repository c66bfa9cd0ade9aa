// Calls NCCLX's ncclCommDump for Rust. That function fills a std::unordered_map, which only C++ can
// make and read.
#include <exception>
#include <string>
#include <unordered_map>

#if !_GLIBCXX_USE_CXX11_ABI
#error "NCCLX's dump takes libstdc++'s C++11 strings; build with a compiler that uses those"
#endif

using Map = std::unordered_map<std::string, std::string>;
using Put = void (*)(void *sink, const char *key, size_t key_len, const char *value, size_t value_len);

// The value of ncclInternalError. NCCL's header is not needed to build this file.
constexpr int kNcclInternalError = 3;

// Calls `dump`, passes each entry to `put`, and returns NCCL's status. No exception may reach Rust, so
// one becomes ncclInternalError.
extern "C" int rankwise_ncclx_dump(int (*dump)(void *, Map &), void *comm, Put put, void *sink) noexcept {
    try {
        Map entries;
        int status = dump(comm, entries);
        for (const auto &[key, value] : entries) put(sink, key.data(), key.size(), value.data(), value.size());
        return status;
    } catch (...) {
        return kNcclInternalError;
    }
}
