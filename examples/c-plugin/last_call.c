/* `last-call`: a layer that adds the latest launch to the dump. Select it as `last-call:shm`. */
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

#include "rankwise_plugin.h"

static const RankwisePlugin *_Atomic inner;

typedef struct { void *inner; RankwiseInfo info; } Backend;
typedef struct { void *inner; pthread_mutex_t lock; char last[256]; } Comm;

#define INNER(Type, handle) (((Type *)(handle))->inner)

static RankwiseStatus open_(RankwiseBytes wrapped, void **out, RankwiseReport *report) {
    Backend *backend = calloc(1, sizeof *backend);
    if (!backend) return RANKWISE_ERROR_SYSTEM;
    /* An empty string would select RANKWISE_BACKEND, which probably names this very layer. */
    RankwiseStatus status = inner->open(wrapped.len ? wrapped : rankwise_text("shm"), &backend->inner, report);
    if (status) return free(backend), status;
    const RankwiseInfo *info = inner->info(backend->inner);
    size_t size = info->size < sizeof *info ? info->size : sizeof *info;
    memcpy(&backend->info, info, size);
    backend->info.size = size;
    backend->info.name = rankwise_text("last-call");
    *out = backend;
    return RANKWISE_OK;
}

static const RankwiseInfo *info(void *backend) { return &((Backend *)backend)->info; }

static void close_(void *backend) {
    inner->close(INNER(Backend, backend));
    free(backend);
}

static RankwiseStatus device(void *backend, size_t ordinal, const RankwiseDevice **out, RankwiseReport *report) {
    return inner->device(INNER(Backend, backend), ordinal, out, report);
}

static RankwiseStatus create(void *backend, const RankwiseInit *init, void **out, RankwiseReport *report) {
    Comm *comm = calloc(1, sizeof *comm);
    if (!comm) return RANKWISE_ERROR_SYSTEM;
    RankwiseStatus status = inner->create(INNER(Backend, backend), init, &comm->inner, report);
    if (status) return free(comm), status;
    pthread_mutex_init(&comm->lock, NULL);
    *out = comm;
    return RANKWISE_OK;
}

static RankwiseStatus launch(void *backend, void *handle, const RankwiseLaunch *op, RankwiseReport *report) {
    Comm *comm = handle;
    /* The lock is not held during the launch, since a dump must work while that is stuck. */
    pthread_mutex_lock(&comm->lock);
    snprintf(comm->last, sizeof comm->last, "%zu bytes at %.*s:%zu", rankwise_byte_len(op->input),
             (int)op->file.len, op->file.ptr, op->line);
    pthread_mutex_unlock(&comm->lock);
    return inner->launch(INNER(Backend, backend), comm->inner, op, report);
}

static RankwiseStatus dump(void *backend, void *handle, RankwiseDump *dump, RankwiseReport *report) {
    Comm *comm = handle;
    /* The wrapped backend may have no dump, which is no reason to withhold this one. */
    inner->dump(INNER(Backend, backend), comm->inner, dump, report);
    pthread_mutex_lock(&comm->lock);
    dump->put(dump, rankwise_text("last_call"), rankwise_text(comm->last));
    pthread_mutex_unlock(&comm->lock);
    return RANKWISE_OK;
}

static RankwiseStatus destroy(void *backend, void *comm, RankwiseReport *report) {
    return inner->destroy(INNER(Backend, backend), INNER(Comm, comm), report);
}

static RankwiseStatus health(void *backend, void *comm, RankwiseReport *report) {
    return inner->health(INNER(Backend, backend), INNER(Comm, comm), report);
}

static void abort_(void *backend, void *comm) { inner->abort(INNER(Backend, backend), INNER(Comm, comm)); }

static void free_(void *backend, void *comm) {
    inner->free(INNER(Backend, backend), INNER(Comm, comm));
    pthread_mutex_destroy(&((Comm *)comm)->lock);
    free(comm);
}

/* With no `split` and no `shrink`, the host makes every communicator with `create`. With no `alloc`, it
 * allocates ordinary memory. */
static const RankwisePlugin table = {
    .size = sizeof table, .open = open_, .info = info, .close = close_, .device = device, .create = create,
    .launch = launch, .dump = dump, .destroy = destroy, .health = health, .abort = abort_, .free = free_};

const RankwisePlugin *rankwise_plugin_v1(const RankwiseHost *host) {
    if (!RANKWISE_HAS(host, backends)) return NULL;
    /* Several threads may be here at once, and only the first host counts. */
    const RankwisePlugin *none = NULL;
    atomic_compare_exchange_strong(&inner, &none, host->backends(true));
    return &table;
}
