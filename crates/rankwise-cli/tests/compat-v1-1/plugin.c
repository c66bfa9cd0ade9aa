/* `tally`: a plugin that was written against version 1.1 of the ABI, and uses what that added. It is a layer
 * with an extension, a native handle and memory of its own. Select it as `tally:shm`. */
#include <inttypes.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

#include "rankwise_plugin.h"

enum { MAX_CAPABILITIES = 256, MAX_TEXT_BYTES = 256, ALIGNMENT = 64 };

#define TEXT(bytes) (int)(bytes).len, (bytes).len ? (const char *)(bytes).ptr : ""

static const RankwisePlugin *_Atomic inner;

typedef struct {
    void *inner;
    RankwiseInfo info;
    RankwiseCapability capabilities[MAX_CAPABILITIES];
} Backend;

/* What the native handle points to. */
typedef struct {
    uint64_t coalesced_all_reduces;
    uint64_t allocated_bytes;
    double latest_factor;
} Tally;

typedef struct {
    void *inner;
    const RankwiseRetainedStore *store;
    Tally tally;
} Comm;

static void *inner_backend(void *backend) { return ((Backend *)backend)->inner; }

static void *inner_comm(void *comm) { return ((Comm *)comm)->inner; }

static void tally_close(void *backend) {
    inner->close(inner_backend(backend));
    free(backend);
}

static RankwiseStatus tally_open(RankwiseBytes wrapped, void **handle, RankwiseReport *report) {
    static const RankwiseExtensionInfo extensions[] = {
        {.name = RANKWISE_LITERAL("unused"), .version = 1},
        {.name = RANKWISE_LITERAL("tally"), .version = 2},
    };
    Backend *backend = calloc(1, sizeof *backend);
    if (!backend) return RANKWISE_ERROR_SYSTEM;
    RankwiseStatus status = inner->open(wrapped, &backend->inner, report);
    if (status != RANKWISE_OK) {
        free(backend);
        return status;
    }
    const RankwiseInfo *wrapped_info = inner->info(backend->inner);
    if (wrapped_info->capability_count > MAX_CAPABILITIES) {
        tally_close(backend);
        return RANKWISE_ERROR_UNSUPPORTED;
    }

    /* A later host may list operations, types and reductions that this header does not have. */
    const uint64_t known_ops = (UINT64_C(2) << RANKWISE_OP_COALESCED) - 1;
    for (size_t i = 0; i < wrapped_info->capability_count; i++) {
        const RankwiseCapability *capability = &wrapped_info->capabilities[i];
        backend->capabilities[i] = (RankwiseCapability){
            .ops = capability->ops & known_ops,
            .dtypes = capability->dtypes & ((UINT64_C(2) << RANKWISE_DTYPE_BOOL) - 1),
            .reductions = capability->reductions & ((UINT64_C(2) << RANKWISE_REDUCTION_PREMUL_SUM) - 1),
        };
    }
    backend->info = (RankwiseInfo){
        .size = sizeof backend->info,
        .name = RANKWISE_LITERAL("tally"),
        .version = RANKWISE_LITERAL("1"),
        .ops = wrapped_info->ops & known_ops,
        .capabilities = backend->capabilities,
        .capability_count = wrapped_info->capability_count,
        .extensions = extensions,
        .extension_count = 2,
        .native_handle = RANKWISE_LITERAL("Tally*"),
        .wrapped_hash = wrapped_info->wrapped_hash,
    };
    *handle = backend;
    return RANKWISE_OK;
}

static const RankwiseInfo *tally_info(void *backend) { return &((Backend *)backend)->info; }

static void tally_free(void *backend, void *handle) {
    Comm *comm = handle;
    if (comm->inner) inner->free(inner_backend(backend), comm->inner);
    if (comm->store) comm->store->release(comm->store);
    free(comm);
}

static RankwiseBytes init_key(char key[MAX_TEXT_BYTES], size_t rank) {
    snprintf(key, MAX_TEXT_BYTES, "tally/%zu", rank);
    return rankwise_text(key);
}

/* Publishes what `init` says, for `describe` to read on another rank. */
static RankwiseStatus publish_init(Comm *comm, const RankwiseInit *init, RankwiseReport *report) {
    if (!RANKWISE_HAS(init, heartbeat_timeout_ns)) return RANKWISE_ERROR_UNSUPPORTED;
    RankwiseStatus status = init->store->retain(init->store, &comm->store, report);
    if (status != RANKWISE_OK) return status;
    char key[MAX_TEXT_BYTES];
    char value[MAX_TEXT_BYTES];
    snprintf(value, sizeof value, "rank=%zu address=%.*s link=%d heartbeat=%" PRIu64, init->rank,
             TEXT(init->local_address), (init->flags & RANKWISE_INIT_LINK) != 0, init->heartbeat_timeout_ns);
    return comm->store->set(comm->store, init_key(key, init->rank), rankwise_text(value), report);
}

static RankwiseStatus tally_create(void *backend, const RankwiseInit *init, void **handle, RankwiseReport *report) {
    Comm *comm = calloc(1, sizeof *comm);
    if (!comm) return RANKWISE_ERROR_SYSTEM;
    RankwiseStatus status = publish_init(comm, init, report);
    if (status == RANKWISE_OK) status = inner->create(inner_backend(backend), init, &comm->inner, report);
    if (status != RANKWISE_OK) {
        tally_free(backend, comm);
        return status;
    }
    *handle = comm;
    return RANKWISE_OK;
}

/* The extension's one call. It writes text to the output: the call, and what the rank in its one local argument
 * has published. */
static RankwiseStatus describe(Comm *comm, const RankwiseLaunch *launch, RankwiseReport *report) {
    const RankwiseExtensionCall *call = launch->extension_call;
    char key[MAX_TEXT_BYTES];
    RankwiseBytes published;
    RankwiseStatus status = comm->store->wait(comm->store, init_key(key, call->local_arguments.ptr[0]),
                                              launch->deadline->timeout_ns, &published, report);
    if (status != RANKWISE_OK) return status;
    if (!published.ptr) return RANKWISE_ERROR_TIMEOUT;
    snprintf(launch->output.ptr, rankwise_byte_len(launch->output), "%.*s.%.*s(%.*s) uneven=%d %.*s at %.*s:%zu %.*s",
             TEXT(call->extension), TEXT(call->name), TEXT(call->arguments), call->is_uneven, TEXT(launch->label),
             TEXT(launch->file), launch->line, TEXT(published));
    return RANKWISE_OK;
}

static RankwiseStatus tally_launch(void *backend, void *handle, const RankwiseLaunch *launch, RankwiseReport *report) {
    Comm *comm = handle;
    if (launch->op == RANKWISE_OP_EXTENSION) return describe(comm, launch, report);
    if (launch->op == RANKWISE_OP_NATIVE) {
        return launch->native_call->run(launch->native_call, &comm->tally, launch->stream, report);
    }
    for (size_t i = 0; i < launch->call_count; i++) {
        if (launch->calls[i]->op == RANKWISE_OP_ALL_REDUCE) comm->tally.coalesced_all_reduces++;
    }
    if (launch->reduction == RANKWISE_REDUCTION_PREMUL_SUM) comm->tally.latest_factor = *launch->premul_factor;
    return inner->launch(inner_backend(backend), comm->inner, launch, report);
}

static RankwiseStatus tally_alloc(void *backend, void *handle, size_t bytes, const RankwiseDeadline *deadline,
                                  RankwiseRegisteredMemory *memory, RankwiseReport *report) {
    Comm *comm = handle;
    (void)backend;
    memory->bytes = (bytes / ALIGNMENT + 1) * ALIGNMENT;
    RankwiseStatus status = deadline->check(deadline, report);
    if (status != RANKWISE_OK) return status;
    memory->ptr = aligned_alloc(ALIGNMENT, memory->bytes);
    if (!memory->ptr) return RANKWISE_ERROR_SYSTEM;
    memory->context = memory->ptr;
    memory->free = free;
    comm->tally.allocated_bytes += bytes;
    return RANKWISE_OK;
}

static bool tally_is_recv_posted(void *backend, void *comm, size_t peer, bool *is_posted) {
    return inner->is_recv_posted(inner_backend(backend), inner_comm(comm), peer, is_posted);
}

static RankwiseStatus tally_destroy(void *backend, void *comm, RankwiseReport *report) {
    return inner->destroy(inner_backend(backend), inner_comm(comm), report);
}

static RankwiseStatus tally_health(void *backend, void *comm, RankwiseReport *report) {
    return inner->health(inner_backend(backend), inner_comm(comm), report);
}

static void tally_abort(void *backend, void *comm) { inner->abort(inner_backend(backend), inner_comm(comm)); }

const RankwisePlugin *rankwise_plugin_v1(const RankwiseHost *host) {
    static const RankwisePlugin plugin = {
        .size = sizeof plugin,
        .open = tally_open,
        .info = tally_info,
        .create = tally_create,
        .launch = tally_launch,
        .destroy = tally_destroy,
        .abort = tally_abort,
        .free = tally_free,
        .close = tally_close,
        .health = tally_health,
        .is_recv_posted = tally_is_recv_posted,
        .alloc = tally_alloc,
    };
    if (!RANKWISE_HAS(host, backends)) return NULL;
    inner = host->backends(true);
    return &plugin;
}
