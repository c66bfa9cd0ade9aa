// A stand-in for NVIDIA's driver, with what cuda-ipc and the group need of it. Device memory is shared
// memory, a stream is a thread, and the one module is reduce.cu, compiled for the host. As in the real
// one, freeing waits for all streams, and keeps other threads from queueing work meanwhile.
// It says nothing about a GPU's timing, caches or queues.

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cmath>
#include <condition_variable>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#define KERNEL extern "C" void
#define DEVICE static inline
#define EACH_LANE(lane, lanes) for (int lane = 0; lane < lanes; lane++)
static thread_local unsigned long THREAD, THREADS;

static float from_half(unsigned short bits) {
  int exponent = bits >> 10 & 31, fraction = bits & 1023;
  float size = exponent == 31 ? (fraction ? NAN : INFINITY)
               : exponent     ? std::ldexp(1024.f + fraction, exponent - 25)
                              : std::ldexp(float(fraction), -24);
  return bits >> 15 ? -size : size;
}

static unsigned short to_half(float value) {
  float size = std::fmin(std::fabs(value), 65536.f);
  int exponent = std::ilogb(std::fmax(size, 0x1p-14f));
  return std::signbit(value) << 15 | (((exponent + 14) << 10) + int(std::rint(std::ldexp(size, 10 - exponent))));
}

#include "reduce.cu"

enum { OK = 0, INVALID = 1, NOT_READY = 600, NOT_SUPPORTED = 801 };
using Lock = std::unique_lock<std::mutex>;

// These globals are never destroyed, because the streams' threads outlive main.
// Guards every stream, event and mapping.
static auto& mutex = *new std::mutex;
// Held to enqueue work, and by a device-wide wait, which thereby blocks enqueueing. Lock it first.
static auto& enqueue_mutex = *new std::mutex;
// Notified whenever a stream finishes a piece of work.
static auto& finished = *new std::condition_variable;

struct Stream {
  std::deque<std::function<void()>> queue;
  u64 queued = 0, done = 0;
  bool has_thread = false;
};
// An event is complete once its stream has finished `count` pieces of work.
struct Event { Stream* stream = nullptr; u64 count = 0; };
struct IpcHandle { int process, file; size_t bytes; char rest[48]; };

static auto& streams = *new std::vector<Stream*>{new Stream};
static auto& mappings = *new std::map<void*, IpcHandle>;

// Whether the environment variable `name` is set to this process's rank.
static bool variable_names_this_rank(const char* name) {
  return std::getenv(name) && std::string(std::getenv(name)) == std::getenv("RANK");
}

static bool is_complete(Event event) { return !event.stream || event.stream->done >= event.count; }

static Event record(Stream* stream) {
  Lock lock(mutex);
  // Handles 0, 1 and 2 are the null, legacy and per-thread default streams.
  if (u64(stream) <= 2) stream = streams[0];
  return {stream, stream->queued};
}

static int synchronize(Event event) {
  Lock lock(mutex);
  finished.wait(lock, [&] { return is_complete(event); });
  return OK;
}

static void synchronize_device() {
  Lock enqueue_lock(enqueue_mutex);
  Lock lock(mutex);
  std::vector<Stream*> all = streams;
  lock.unlock();
  for (Stream* stream : all) synchronize(record(stream));
}

static int enqueue(Stream* handle, std::function<void()> work) {
  Lock enqueue_lock(enqueue_mutex);
  Stream* stream = record(handle).stream;
  Lock lock(mutex);
  stream->queue.push_back(std::move(work));
  stream->queued++;
  if (stream->has_thread) return OK;
  stream->has_thread = true;
  std::thread([stream] {
    Lock lock(mutex);
    while (!stream->queue.empty()) {
      auto next = std::move(stream->queue.front());
      stream->queue.pop_front();
      lock.unlock();
      next();
      lock.lock();
      stream->done++;
      finished.notify_all();
    }
    stream->has_thread = false;
  }).detach();
  return OK;
}

static int map(void** address, IpcHandle handle) {
  *address = mmap(nullptr, handle.bytes, PROT_READ | PROT_WRITE, MAP_SHARED, handle.file, 0);
  Lock lock(mutex);
  mappings[*address] = handle;
  return *address == MAP_FAILED ? INVALID : OK;
}

static int unmap(void* address) {
  synchronize_device();
  Lock lock(mutex);
  IpcHandle handle = mappings.at(address);
  mappings.erase(address);
  // A rank that still reads what its owner has freed gets SIGBUS.
  if (handle.process == getpid() && ftruncate(handle.file, 0)) return INVALID;
  return munmap(address, handle.bytes) || close(handle.file);
}

extern "C" {
int cuInit(unsigned) { return OK; }
int cuDriverGetVersion(int* version) {
  *version = 13000;
  return OK;
}
int cuDeviceGetCount(int* count) {
  *count = std::getenv("STAND_IN_GPUS") ? std::atoi(std::getenv("STAND_IN_GPUS")) : 1;
  return OK;
}
int cuDeviceGet(int* device, int ordinal) {
  *device = ordinal;
  return OK;
}
int cuDeviceGetAttribute(int* value, int, int) {
  *value = 9;
  return OK;
}
int cuDeviceGetUuid_v2(char* uuid, int) {
  std::memset(uuid, variable_names_this_rank("STAND_IN_OTHER_GPU"), 16);
  return OK;
}
int cuDevicePrimaryCtxRetain(void** context, int) {
  *context = &mutex;
  return OK;
}
int cuDevicePrimaryCtxRelease_v2(int) { return OK; }
int cuCtxGetCurrent(void** context) {
  *context = &mutex;
  return OK;
}
int cuCtxSetCurrent(void*) { return OK; }
int cuThreadExchangeStreamCaptureMode(int*) { return OK; }

int cuStreamCreate(Stream** stream, unsigned) {
  Lock lock(mutex);
  *stream = new Stream;
  streams.push_back(*stream);
  return OK;
}
int cuStreamDestroy_v2(Stream*) { return OK; }
int cuStreamIsCapturing(Stream*, int* status) {
  *status = 0;
  return OK;
}
int cuStreamSynchronize(Stream* stream) { return synchronize(record(stream)); }

int cuEventCreate(Event** event, unsigned) {
  *event = new Event;
  return OK;
}
int cuEventDestroy_v2(Event* event) {
  delete event;
  return OK;
}
int cuEventQuery(Event* event) {
  Lock lock(mutex);
  return is_complete(*event) ? OK : NOT_READY;
}
int cuEventRecord(Event* event, Stream* stream) {
  Event end = record(stream);
  Lock lock(mutex);
  *event = end;
  return OK;
}
int cuStreamWaitEvent(Stream* stream, Event* event, unsigned) {
  Lock lock(mutex);
  Event recorded = *event;
  lock.unlock();
  return enqueue(stream, [=] { synchronize(recorded); });
}

int cuStreamWriteValue32_v2(Stream* stream, u32* word, u32 value, unsigned) {
  return enqueue(stream, [=] { __atomic_store_n(word, value, __ATOMIC_SEQ_CST); });
}
int cuStreamWaitValue64_v2(Stream* stream, u64* word, u64 bits, unsigned how) {
  constexpr unsigned AND = 2;
  if (how != AND || u64(word) % 8) return INVALID;
  return enqueue(stream, [=] {
    for (int tries = 0; !(__atomic_load_n(word, __ATOMIC_SEQ_CST) & bits); tries++) usleep(tries < 50 ? 20 : 500);
  });
}

int cuMemAllocAsync(void** address, size_t bytes, Stream*) {
  *address = std::malloc(bytes);
  return OK;
}
int cuMemFreeAsync(void* address, Stream* stream) { return enqueue(stream, [=] { std::free(address); }); }
// Each GPU reaches the next and the previous one. A pool is the set of other GPUs that may access it.
static unsigned pools[8];
int cuDeviceCanAccessPeer(int* can, int device, int peer) {
  *can = std::abs(device - peer) == 1;
  return OK;
}
int cuDeviceGetMemPool(unsigned** pool, int device) {
  *pool = &pools[device];
  return OK;
}
struct Access { int location_type, device, flags; };
int cuMemPoolSetAccess(unsigned* pool, const Access* access, size_t count) {
  constexpr int DEVICE_LOCATION = 1, READ_WRITE = 3;
  if (count != 1 || access->location_type != DEVICE_LOCATION || access->flags != READ_WRITE) return INVALID;
  *pool |= 1 << access->device;
  return OK;
}
unsigned stand_in_pool_access(int device) { return pools[device]; }
int cuPointerGetAttributes(unsigned, int*, unsigned** kind, void*) {
  **kind = 0;
  return OK;
}
int cuMemHostRegister_v2(void*, size_t, unsigned) { return OK; }
int cuMemHostGetDevicePointer_v2(void** address, void* host, unsigned) {
  *address = host;
  return OK;
}
int cuMemHostUnregister(void*) {
  synchronize_device();
  return OK;
}

int cuMemAlloc_v2(void** address, size_t bytes) {
  int file = memfd_create("stand-in-gpu", MFD_CLOEXEC);
  return ftruncate(file, bytes) ? INVALID : map(address, {getpid(), file, bytes, {}});
}
int cuMemFree_v2(void* address) { return unmap(address); }
int cuIpcCloseMemHandle(void* address) { return unmap(address); }
int cuIpcGetMemHandle(IpcHandle* handle, void* address) {
  Lock lock(mutex);
  *handle = mappings.at(address);
  return variable_names_this_rank("STAND_IN_NO_IPC") ? NOT_SUPPORTED : OK;
}
int cuIpcOpenMemHandle_v2(void** address, IpcHandle handle, unsigned) {
  if (handle.process == getpid()) return INVALID;
  auto path = "/proc/" + std::to_string(handle.process) + "/fd/" + std::to_string(handle.file);
  handle.file = open(path.c_str(), O_RDWR | O_CLOEXEC);
  return map(address, handle);
}

int cuMemcpyDtoDAsync_v2(void* to, const void* from, size_t bytes, Stream* stream) {
  return enqueue(stream, [=] { std::memcpy(to, from, bytes); });
}
int cuMemcpyDtoHAsync_v2(void* to, const void* from, size_t bytes, Stream* stream) {
  return cuMemcpyDtoDAsync_v2(to, from, bytes, stream);
}
int cuMemcpyHtoDAsync_v2(void* to, const char* from, size_t bytes, Stream* stream) {
  auto copy = std::make_shared<std::string>(from, bytes);
  return enqueue(stream, [=] { std::memcpy(to, copy->data(), bytes); });
}

using Kernel = void (*)(void*, u64, Sources, int, Op, u64);

int cuModuleLoadData(void** module, const char* code) {
  synchronize_device();
  *module = strdup(code);
  return OK;
}
int cuModuleGetFunction(Kernel* kernel, const char* code, const char* name) {
#define ENTRY(type) {"reduce_" #type, Kernel(reduce_##type)}
  const std::map<std::string, Kernel> all = {ENTRY(i8), ENTRY(u8), ENTRY(i32), ENTRY(u32), ENTRY(i64),
                                             ENTRY(u64), ENTRY(f16), ENTRY(bf16), ENTRY(f32), ENTRY(f64),
                                             ENTRY(i16), ENTRY(u16), ENTRY(f8e4m3), ENTRY(f8e5m2),
                                             {"copy_all", (Kernel)(void*)copy_all},
                                             {"copy_unless", (Kernel)(void*)copy_unless}};
  if (!std::strstr(code, (std::string(".entry ") + name + "(").c_str())) return INVALID;
  *kernel = all.at(name);
  return OK;
}
int cuLaunchKernel(Kernel kernel, u32 blocks, u32, u32, u32 threads, u32, u32, u32, Stream* stream, void** at, void**) {
  if (blocks == 0 || threads != 256) return INVALID;
  std::function<void()> run;
  if ((void*)kernel == (void*)copy_all) run = std::bind(copy_all, *(Copies*)at[0]);
  else if ((void*)kernel == (void*)copy_unless) run = std::bind(copy_unless, *(Copy*)at[0], *(u64**)at[1]);
  else run = std::bind(kernel, *(void**)at[0], *(u64*)at[1], *(Sources*)at[2], *(int*)at[3], *(Op*)at[4], *(u64*)at[5]);
  return enqueue(stream, [=] {
    for (THREADS = blocks * threads, THREAD = 0; THREAD < THREADS; THREAD++) run();
  });
}
}
