// A stand-in for Meta's NCCLX, for tests. It has NCCLX's extra functions and its way of reading a
// config. It is linked against an NCCL, real or the other stand-in, which supplies all the rest.
#include <dlfcn.h>

#include <atomic>
#include <climits>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <set>
#include <sstream>
#include <stdexcept>
#include <string>
#include <thread>
#include <unordered_map>

struct ncclComm;
enum ncclResult_t { ncclSuccess };
struct Id { char bytes[128]; };

// The ncclConfig_t of NCCLX 2.30: the fields of that NCCL release, and then NCCLX's own.
struct Config {
    size_t size;
    unsigned magic, version;
    char stock[80];
    const char *commDesc;
    int *splitGroupRanks;
    int splitGroupSize, fastInitMode;
    void *hints, *ncclxConfig;
};
static_assert(sizeof(Config) == 136);

namespace {
std::mutex lock;
std::set<ncclComm *> freed;
std::map<ncclComm *, std::string> descriptions;
std::atomic<int> dumps;

void require(bool holds, const char *otherwise) {
    if (holds) return;
    std::fprintf(stderr, "NCCLX would crash: %s\n", otherwise);
    std::abort();
}

template <class F> F *next_symbol(F *, const char *name) { return reinterpret_cast<F *>(dlsym(RTLD_NEXT, name)); }

void set_freed(ncclComm *comm, bool is_freed) {
    std::lock_guard guard(lock);
    if (is_freed) freed.insert(comm);
    else freed.erase(comm);
}

// Reads a config as NCCLX does, and returns the communicator's description.
std::string read_config(Config *config) {
    if (!config) return "undefined";
    // NCCLX reads all of its struct, whatever the size says, and follows the pointers.
    require(!config->splitGroupRanks && !config->hints && !config->ncclxConfig, "a stray pointer in the config");
    config->ncclxConfig = &dumps;
    Config kept = {};
    std::memcpy(&kept, config, std::min(config->size, sizeof kept));
    require(kept.ncclxConfig, "a short config drops ncclxConfig");
    config->ncclxConfig = nullptr;
    if (!config->commDesc) return "undefined";
    require(config->fastInitMode == INT_MIN, "the config overrides NCCL_FASTINIT_MODE");
    return config->commDesc;
}

void note_created(ncclComm *comm, const std::string &description) {
    set_freed(comm, false);
    std::lock_guard guard(lock);
    descriptions[comm] = description;
}
}  // namespace

extern "C" {
int stand_in_dumps() { return dumps; }

ncclResult_t ncclCommGetUniqueHash(ncclComm *comm, uint64_t *hash) {
    *hash = uint64_t(comm);
    return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm **comm, int size, Id id, int rank, Config *config) {
    std::string description = read_config(config);
    ncclResult_t status = next_symbol(ncclCommInitRankConfig, __func__)(comm, size, id, rank, config);
    note_created(*comm, description);
    return status;
}

ncclResult_t ncclCommSplit(ncclComm *comm, int color, int key, ncclComm **child, Config *config) {
    std::string description = read_config(config);
    ncclResult_t status = next_symbol(ncclCommSplit, __func__)(comm, color, key, child, config);
    note_created(*child, description);
    return status;
}

ncclResult_t ncclCommAbort(ncclComm *comm) {
    set_freed(comm, true);
    return next_symbol(ncclCommAbort, __func__)(comm);
}
ncclResult_t ncclCommDestroy(ncclComm *comm) {
    set_freed(comm, true);
    return next_symbol(ncclCommDestroy, __func__)(comm);
}
}

ncclResult_t ncclCommDump(ncclComm *comm, std::unordered_map<std::string, std::string> &map) {
    {
        std::lock_guard guard(lock);
        require(!freed.count(comm), "a dump of a freed communicator");
        map["commDesc"] = '"' + descriptions[comm] + '"';
    }
    std::ostringstream hash;
    hash << '"' << std::hex << uint64_t(comm) << '"';
    map["commHash"] = hash.str();
#ifdef DUMP
    DUMP;
#endif
    map["CT_pastColls"] = "[{\"opName\": \"AllReduce\"}]";
    map["dumps"] = std::to_string(++dumps);
    return ncclSuccess;
}
