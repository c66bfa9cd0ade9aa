// The plugin ABI of rankwise, version 1. Its rules are in docs/abi.md.
// SPDX-License-Identifier: MIT OR Apache-2.0
// Made by cbindgen from src/plugin/abi.rs; `just header` writes it again.

#ifndef RANKWISE_PLUGIN_H
#define RANKWISE_PLUGIN_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define RANKWISE_OK 0

#define RANKWISE_ERROR_INVALID_ARGUMENT 1

#define RANKWISE_ERROR_INVALID_CONFIG 2

#define RANKWISE_ERROR_UNAVAILABLE 3

#define RANKWISE_ERROR_UNSUPPORTED 4

#define RANKWISE_ERROR_TIMEOUT 5

#define RANKWISE_ERROR_ABORTED 6

#define RANKWISE_ERROR_MISMATCH 7

#define RANKWISE_ERROR_PEER_LOST 8

#define RANKWISE_ERROR_DESTROYED 9

#define RANKWISE_ERROR_STORE 10

#define RANKWISE_ERROR_DEVICE 11

#define RANKWISE_ERROR_SYSTEM 12

#define RANKWISE_ERROR_BACKEND 13

#define RANKWISE_ERROR_EXCLUDED 14

#define RANKWISE_ERROR_NOT_A_NUMBER 15

#define RANKWISE_ERROR_PANICKED 16

// Since 1.1. An older host reads it as `RANKWISE_ERROR_BACKEND`.
#define RANKWISE_ERROR_UNREACHABLE 17

#define RANKWISE_OP_TRANSFERS 0

#define RANKWISE_OP_BARRIER 1

#define RANKWISE_OP_ALL_REDUCE 2

#define RANKWISE_OP_REDUCE 3

#define RANKWISE_OP_BROADCAST 4

#define RANKWISE_OP_ALL_GATHER 5

#define RANKWISE_OP_ALL_GATHER_UNEVEN 6

#define RANKWISE_OP_REDUCE_SCATTER 7

#define RANKWISE_OP_REDUCE_SCATTER_UNEVEN 8

#define RANKWISE_OP_ALL_TO_ALL 9

#define RANKWISE_OP_ALL_TO_ALL_UNEVEN 10

#define RANKWISE_OP_GATHER 11

#define RANKWISE_OP_GATHER_UNEVEN 12

#define RANKWISE_OP_SCATTER 13

#define RANKWISE_OP_SCATTER_UNEVEN 14

// Since 1.1. A plugin gets it if its info lists an extension.
#define RANKWISE_OP_EXTENSION 15

// Since 1.1. A plugin gets it if its info names a native handle.
#define RANKWISE_OP_NATIVE 16

// Since 1.1. Collectives in one launch. A plugin gets it if its info's `ops` has it.
#define RANKWISE_OP_COALESCED 17

#define RANKWISE_DTYPE_I8 0

#define RANKWISE_DTYPE_U8 1

#define RANKWISE_DTYPE_I32 2

#define RANKWISE_DTYPE_U32 3

#define RANKWISE_DTYPE_I64 4

#define RANKWISE_DTYPE_U64 5

#define RANKWISE_DTYPE_F16 6

#define RANKWISE_DTYPE_BF16 7

#define RANKWISE_DTYPE_F32 8

#define RANKWISE_DTYPE_F64 9

// Since 1.1. A plugin gets this and the later types only where its info's `capabilities` list them.
#define RANKWISE_DTYPE_I16 10

#define RANKWISE_DTYPE_U16 11

#define RANKWISE_DTYPE_F8E4M3 12

#define RANKWISE_DTYPE_F8E5M2 13

#define RANKWISE_DTYPE_BOOL 14

#define RANKWISE_REDUCTION_SUM 0

#define RANKWISE_REDUCTION_PROD 1

#define RANKWISE_REDUCTION_MIN 2

#define RANKWISE_REDUCTION_MAX 3

#define RANKWISE_REDUCTION_AVG 4

// Since 1.1. A plugin gets this and the later reductions only where its info's `capabilities` list them.
#define RANKWISE_REDUCTION_BIT_AND 5

#define RANKWISE_REDUCTION_BIT_OR 6

#define RANKWISE_REDUCTION_BIT_XOR 7

#define RANKWISE_REDUCTION_PREMUL_SUM 8

// The backend detects mismatched calls itself. If ranks disagree about a launch, it fails on all of
// them, and none gets wrong data. A launch also fails if a rank that it needs has destroyed its
// communicator.
#define RANKWISE_FLAG_COMPARES_CALLS 1

// The communicator is one direction of a link: it has two members, and only carries transfers from
// rank 0 to rank 1.
#define RANKWISE_INIT_LINK 1

#define RANKWISE_LOG_ERROR 1

#define RANKWISE_LOG_WARN 2

#define RANKWISE_LOG_INFO 3

#define RANKWISE_LOG_DEBUG 4

#define RANKWISE_LOG_TRACE 5

// `RANKWISE_OK`, or one of `RANKWISE_ERROR_*`.
typedef uint32_t RankwiseStatus;

// Bytes or UTF-8 text, with no terminator. If `len` is 0, `ptr` may be null.
typedef struct RankwiseBytes {
    const uint8_t *ptr;
    size_t len;
} RankwiseBytes;

// The details of a failure.
typedef struct RankwiseError {
    size_t size;
    RankwiseStatus kind;
    // The cause, and how to fix it. Name ranks only in `ranks`, which the host translates to global
    // ranks.
    struct RankwiseBytes message;
    // The ranks at fault, in the communicator's numbering.
    const size_t *ranks;
    size_t rank_count;
    // The status code of the vendor's library, or null.
    const int64_t *vendor_code;
} RankwiseError;

// Receives the details of a failure. Every call that can fail takes one as its last argument.
typedef struct RankwiseReport {
    size_t size;
    // Copies the error, and returns its kind for the call to return.
    RankwiseStatus (*fail)(struct RankwiseReport *report, const struct RankwiseError *error);
} RankwiseReport;

// Operations that a backend implements for just these types and reductions.
typedef struct RankwiseCapability {
    // Bit `1 << RANKWISE_OP_*` for each operation.
    uint64_t ops;
    // Bit `1 << RANKWISE_DTYPE_*` for each element type.
    uint64_t dtypes;
    // Bit `1 << RANKWISE_REDUCTION_*` for each reduction. Only operations that reduce look at it.
    uint64_t reductions;
} RankwiseCapability;

// A set of calls that a backend offers besides the standard operations.
typedef struct RankwiseExtensionInfo {
    struct RankwiseBytes name;
    // Each version has all the calls of those before it, unchanged.
    uint32_t version;
} RankwiseExtensionInfo;

// An open backend's name and capabilities. `name` and `version` are required; the rest may be empty.
typedef struct RankwiseInfo {
    size_t size;
    struct RankwiseBytes name;
    // The version, maker and path of the library that moves the data.
    struct RankwiseBytes version;
    struct RankwiseBytes vendor;
    struct RankwiseBytes library;
    // The kind of device whose memory it works on; empty for the host.
    struct RankwiseBytes device_kind;
    // Bit `1 << RANKWISE_OP_*` for each collective that it implements for all the types and reductions of
    // version 1.0. All backends implement transfers of those types.
    uint64_t ops;
    // The keys of the hints that it understands.
    const struct RankwiseBytes *hints;
    size_t hint_count;
    // `RANKWISE_FLAG_*` bits.
    uint64_t flags;
    // Since 1.1. What it implements besides `ops`.
    const struct RankwiseCapability *capabilities;
    size_t capability_count;
    // Since 1.1.
    const struct RankwiseExtensionInfo *extensions;
    size_t extension_count;
    // Since 1.1. The C type of the handle that it lends to applications, such as "ncclComm_t".
    struct RankwiseBytes native_handle;
    // Since 1.1. A layer copies this from the backend that it wraps, and any other backend leaves it 0.
    // The ranks of a group are compared on it.
    uint64_t wrapped_hash;
} RankwiseInfo;

// A device's `upload`, `download` or `copy`.
typedef RankwiseStatus (*RankwiseCopy)(void *context,
                                       void *to,
                                       const void *from,
                                       size_t bytes,
                                       void *stream,
                                       struct RankwiseReport *report);

// A device's `create_stream` or `create_event`.
typedef RankwiseStatus (*RankwiseCreateHandle)(void *context,
                                               void **handle,
                                               struct RankwiseReport *report);

// A device's `record`, which is like cuEventRecord, or `wait`, which is like cuStreamWaitEvent.
typedef RankwiseStatus (*RankwiseOrder)(void *context,
                                        void *event,
                                        void *stream,
                                        struct RankwiseReport *report);

// One accelerator. Its functions are those of the `DeviceRuntime` trait, and any thread may call
// them. Only `retain`, `release`, `bind`, `is_per_thread` and `is_capturing` may be null.
typedef struct RankwiseDevice {
    size_t size;
    // The first argument of each function.
    void *context;
    // The family of hardware, such as "cuda".
    struct RankwiseBytes kind;
    size_t ordinal;
    // A name for the physical device that is the same in every process.
    struct RankwiseBytes uuid;
    // `retain` and `release` count references. This struct is valid while a reference is held.
    void (*retain)(void *context);
    void (*release)(void *context);
    RankwiseStatus (*bind)(void *context, struct RankwiseReport *report);
    bool (*is_per_thread)(void *context, void *stream);
    RankwiseStatus (*allocate)(void *context,
                               size_t bytes,
                               void *stream,
                               void **ptr,
                               struct RankwiseReport *report);
    RankwiseStatus (*free)(void *context, void *ptr, void *stream, struct RankwiseReport *report);
    RankwiseCopy upload;
    RankwiseCopy download;
    RankwiseCopy copy;
    RankwiseCreateHandle create_stream;
    void (*destroy_stream)(void *context, void *stream);
    RankwiseCreateHandle create_event;
    void (*destroy_event)(void *context, void *event);
    RankwiseOrder record;
    RankwiseOrder wait;
    RankwiseStatus (*is_done)(void *context,
                              void *event,
                              bool *is_done,
                              struct RankwiseReport *report);
    // Whether work in that stream is captured into a graph instead of being run. May be null.
    bool (*is_capturing)(void *context, void *stream);
} RankwiseDevice;

// One of the user's tuning hints.
typedef struct RankwiseHint {
    struct RankwiseBytes key;
    struct RankwiseBytes value;
} RankwiseHint;

// A communicator's keys, for use after `create` has returned.
typedef struct RankwiseRetainedStore {
    size_t size;
    RankwiseStatus (*set)(const struct RankwiseRetainedStore *store,
                          struct RankwiseBytes key,
                          struct RankwiseBytes value,
                          struct RankwiseReport *report);
    // Waits for the key for up to `timeout_ns`, which may be 0. If it is not set by then, the value's
    // `ptr` is null. A value lasts until `release`.
    RankwiseStatus (*wait)(const struct RankwiseRetainedStore *store,
                           struct RankwiseBytes key,
                           uint64_t timeout_ns,
                           struct RankwiseBytes *value,
                           struct RankwiseReport *report);
    // The last call on this handle.
    void (*release)(const struct RankwiseRetainedStore *store);
} RankwiseRetainedStore;

// A key-value store that only the members of one new communicator see.
typedef struct RankwiseStore {
    size_t size;
    RankwiseStatus (*set)(const struct RankwiseStore *store,
                          struct RankwiseBytes key,
                          struct RankwiseBytes value,
                          struct RankwiseReport *report);
    // Waits for the key, or the deadline. The value lasts as long as the store.
    RankwiseStatus (*wait)(const struct RankwiseStore *store,
                           struct RankwiseBytes key,
                           struct RankwiseBytes *value,
                           struct RankwiseReport *report);
    // Since 1.1. Gives a handle to the same keys that lasts until it is released.
    RankwiseStatus (*retain)(const struct RankwiseStore *store,
                             const struct RankwiseRetainedStore **retained,
                             struct RankwiseReport *report);
} RankwiseStore;

// Says when to stop waiting for peers.
typedef struct RankwiseDeadline {
    size_t size;
    // The whole time allowed; `UINT64_MAX` if there is no limit.
    uint64_t timeout_ns;
    // Call it every few milliseconds while waiting, and return its failure.
    RankwiseStatus (*check)(const struct RankwiseDeadline *deadline, struct RankwiseReport *report);
} RankwiseDeadline;

// Describes a communicator to be made. All its members have reached the rendezvous.
typedef struct RankwiseInit {
    size_t size;
    struct RankwiseBytes name;
    size_t rank;
    // Each member's global rank, which is its rank in the whole job.
    const size_t *members;
    size_t member_count;
    // Null for host memory. Retain it to keep it past the call.
    const struct RankwiseDevice *device;
    const struct RankwiseHint *hints;
    size_t hint_count;
    const struct RankwiseStore *store;
    const struct RankwiseDeadline *deadline;
    // Since 1.1. This machine's IPv4 or IPv6 address that reaches the job's store, as text; or empty.
    struct RankwiseBytes local_address;
    // Since 1.1. `RANKWISE_INIT_*` bits.
    uint64_t flags;
    // Since 1.1. How long a rank may be silent before the job counts it as lost; 0 if unknown.
    uint64_t heartbeat_timeout_ns;
} RankwiseInit;

// Elements in the communicator's kind of memory.
typedef struct RankwiseBuffer {
    void *ptr;
    size_t count;
    // One of `RANKWISE_DTYPE_*`.
    uint32_t dtype;
} RankwiseBuffer;

// How a buffer is divided among the ranks. The parts lie back to back, in rank order.
typedef struct RankwiseParts {
    // Null if the parts are even; otherwise each rank's number of elements.
    const size_t *counts;
    // The number of elements in an even part, or else the length of `counts`. In an uneven
    // gather or scatter, that length is 0 on every rank but the root.
    size_t count;
} RankwiseParts;

// A send or a receive. Between two ranks, the n-th send matches the n-th receive.
typedef struct RankwiseTransfer {
    bool is_send;
    size_t peer;
    struct RankwiseBuffer buffer;
    // A hash of the transfer's description, which is equal at both ends if they agree.
    uint64_t fingerprint;
} RankwiseTransfer;

// One call of an extension, apart from its buffers.
typedef struct RankwiseExtensionCall {
    size_t size;
    struct RankwiseBytes extension;
    struct RankwiseBytes name;
    // The arguments that are the same on all ranks. They need not be aligned.
    struct RankwiseBytes arguments;
    // The arguments that differ between ranks.
    struct RankwiseBytes local_arguments;
    // Whether the buffers' lengths may differ between ranks.
    bool is_uneven;
} RankwiseExtensionCall;

// The application's code that wants a communicator's native handle.
typedef struct RankwiseNativeCall {
    size_t size;
    // Call it once, on the thread that called `launch`, and return its failure. Until it returns, the
    // handle must stay valid even after an abort.
    RankwiseStatus (*run)(const struct RankwiseNativeCall *call,
                          void *handle,
                          void *stream,
                          struct RankwiseReport *report);
} RankwiseNativeCall;

// One validated operation. Fields that it has no use for are empty.
typedef struct RankwiseLaunch {
    size_t size;
    // One of `RANKWISE_OP_*`.
    uint32_t op;
    // One of `RANKWISE_REDUCTION_*`.
    uint32_t reduction;
    size_t root;
    // A broadcast has its one buffer in both `input` and `output`.
    struct RankwiseBuffer input;
    struct RankwiseBuffer output;
    struct RankwiseParts input_parts;
    struct RankwiseParts output_parts;
    // The sends and receives of `RANKWISE_OP_TRANSFERS`, which must progress together.
    const struct RankwiseTransfer *transfers;
    size_t transfer_count;
    uint64_t sequence;
    // A hash of the call's description, which is equal on all ranks that agree about a collective.
    uint64_t fingerprint;
    const struct RankwiseDeadline *deadline;
    void *stream;
    // Since 1.1. What this rank multiplies its input by in `RANKWISE_REDUCTION_PREMUL_SUM`, or null.
    const double *premul_factor;
    // Since 1.1. The call of `RANKWISE_OP_EXTENSION`.
    const struct RankwiseExtensionCall *extension_call;
    // Since 1.1. The call of `RANKWISE_OP_NATIVE`.
    const struct RankwiseNativeCall *native_call;
    // Since 1.1. The source line of the application's call.
    struct RankwiseBytes file;
    size_t line;
    // Since 1.1. The call's label. Its `ptr` is null if there is none.
    struct RankwiseBytes label;
    // Since 1.1. The collectives of `RANKWISE_OP_COALESCED`. Each has the stream and the deadline of this launch.
    const struct RankwiseLaunch *const *calls;
    size_t call_count;
} RankwiseLaunch;

// A plugin's `destroy` or `health`.
typedef RankwiseStatus (*RankwiseCommCall)(void *backend, void *comm, struct RankwiseReport *report);

// Collects a backend's dump.
typedef struct RankwiseDump {
    size_t size;
    // Copies one entry.
    void (*put)(struct RankwiseDump *dump, struct RankwiseBytes key, struct RankwiseBytes value);
} RankwiseDump;

// One rank's arguments to `split` or `shrink`.
typedef struct RankwiseSplit {
    size_t size;
    // The communicator that this rank joins; null if none.
    const struct RankwiseInit *child;
    // The rank in the parent of each of the child's members.
    const size_t *parent_ranks;
    const struct RankwiseDeadline *deadline;
} RankwiseSplit;

// A plugin's `split` or `shrink`. It gives a communicator that is made from some members of `parent`,
// or null if this rank joins none.
typedef RankwiseStatus (*RankwiseDerive)(void *backend,
                                         void *parent,
                                         const struct RankwiseSplit *split,
                                         void **comm,
                                         struct RankwiseReport *report);

// Memory from a plugin's `alloc`.
typedef struct RankwiseRegisteredMemory {
    // The host sets it, and the plugin leaves it as it is.
    size_t size;
    // Aligned to 64 bytes; or null, to have the host allocate ordinary memory.
    void *ptr;
    size_t bytes;
    // The argument of `free`.
    void *context;
    // The host calls it once, before `close`. The communicator may have been freed by then.
    void (*free)(void *context);
} RankwiseRegisteredMemory;

// What a plugin offers: the methods of the `CommBackend` trait. It lasts as long as the process.
typedef struct RankwisePlugin {
    size_t size;
    // `library` is the part after the colon in "name:/path", or empty. `*backend` starts as null.
    RankwiseStatus (*open)(struct RankwiseBytes library,
                           void **backend,
                           struct RankwiseReport *report);
    // The result lasts until `close`.
    const struct RankwiseInfo *(*info)(void *backend);
    RankwiseStatus (*create)(void *backend,
                             const struct RankwiseInit *init,
                             void **comm,
                             struct RankwiseReport *report);
    RankwiseStatus (*launch)(void *backend,
                             void *comm,
                             const struct RankwiseLaunch *launch,
                             struct RankwiseReport *report);
    // Shuts a communicator down normally, without freeing it.
    RankwiseCommCall destroy;
    // Makes stuck calls fail. It returns at once, and may be called at any time until `free`.
    void (*abort)(void *backend, void *comm);
    // The last call on a communicator, whether or not it was destroyed or aborted.
    void (*free)(void *backend, void *comm);
    // The last call on a backend. This entry and all later ones may be null, or beyond `size`.
    void (*close)(void *backend);
    RankwiseCommCall health;
    RankwiseStatus (*dump)(void *backend,
                           void *comm,
                           struct RankwiseDump *dump,
                           struct RankwiseReport *report);
    RankwiseDerive split;
    RankwiseDerive shrink;
    // Gives a device and one reference to it, or null if the backend works on host memory.
    RankwiseStatus (*device)(void *backend,
                             size_t ordinal,
                             const struct RankwiseDevice **device,
                             struct RankwiseReport *report);
    // Since 1.1. Sets whether `peer` is already inside the receive that matches this rank's next send to it.
    // Returns false if the backend can never tell.
    bool (*is_recv_posted)(void *backend, void *comm, size_t peer, bool *is_posted);
    // Since 1.1. Allocates at least `bytes` of registered memory. `*memory` starts as zeros, but for its `size`.
    RankwiseStatus (*alloc)(void *backend,
                            void *comm,
                            size_t bytes,
                            const struct RankwiseDeadline *deadline,
                            struct RankwiseRegisteredMemory *memory,
                            struct RankwiseReport *report);
} RankwisePlugin;

// The functions that the host program offers. This table lasts as long as the process, and any
// thread may use it.
typedef struct RankwiseHost {
    size_t size;
    // Whether messages of a `RANKWISE_LOG_*` level are enabled.
    bool (*is_logged)(uint32_t level);
    void (*log)(uint32_t level, struct RankwiseBytes source, struct RankwiseBytes message);
    // Since 1.1. Gives a table through which a plugin can wrap any backend of the host. Its `open` takes a
    // backend string, such as "shm". With `is_composed`, its backends also take all that the host can
    // compose for them.
    const struct RankwisePlugin *(*backends)(bool is_composed);
} RankwiseHost;

#endif  /* RANKWISE_PLUGIN_H */

#ifndef RANKWISE_PLUGIN_ENTRY_H
#define RANKWISE_PLUGIN_ENTRY_H

// The one function that a plugin exports. It may be called more than once.
#ifdef __cplusplus
extern "C"
#endif
__attribute__((visibility("default")))
const RankwisePlugin *rankwise_plugin_v1(const RankwiseHost *host);

// Initialises a RankwiseBytes with a string literal.
#define RANKWISE_LITERAL(text) {(const uint8_t *)(text), sizeof(text) - 1}

static inline RankwiseBytes rankwise_text(const char *text) {
    RankwiseBytes bytes = {(const uint8_t *)text, strlen(text)};
    return bytes;
}

// The size of an element in bytes, or 0 for a type that is newer than this header. Only the buffers of
// an extension's call can have such a type.
static inline size_t rankwise_dtype_size(uint32_t dtype) {
    static const uint8_t sizes[] = {1, 1, 4, 4, 8, 8, 2, 2, 4, 8, 2, 2, 1, 1, 1};
    return dtype < sizeof sizes ? sizes[dtype] : 0;
}

// The size of a buffer in bytes.
static inline size_t rankwise_byte_len(RankwiseBuffer buffer) {
    return buffer.count * rankwise_dtype_size(buffer.dtype);
}

// Whether a struct of the host has a field that is newer than version 1.0.
#define RANKWISE_HAS(pointer, field) \
    ((pointer)->size >= (size_t)((const char *)&(pointer)->field - (const char *)(pointer)) + sizeof (pointer)->field)

#endif  /* RANKWISE_PLUGIN_ENTRY_H */
