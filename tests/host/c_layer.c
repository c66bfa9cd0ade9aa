/* A stand-in for a vendor's layer in C. Its dump describes the latest launch. */
#include <stdio.h>
#include <stdlib.h>

#include "rankwise_plugin.h"

static const RankwisePlugin *inner;

typedef struct { void *inner; char last[256]; } Comm;

static RankwiseStatus create(void *backend, const RankwiseInit *init, void **out, RankwiseReport *report) {
    Comm *comm = *out = calloc(1, sizeof *comm);
    return inner->create(backend, init, &comm->inner, report);
}

static RankwiseStatus launch(void *backend, void *handle, const RankwiseLaunch *op, RankwiseReport *report) {
    Comm *comm = handle;
    if (RANKWISE_HAS(op, label)) {
        snprintf(comm->last, sizeof comm->last, "%zu bytes, %.*s at %.*s:%zu", rankwise_byte_len(op->input),
                 (int)op->label.len, op->label.ptr, (int)op->file.len, op->file.ptr, op->line);
    }
    return inner->launch(backend, comm->inner, op, report);
}

static RankwiseStatus destroy(void *backend, void *comm, RankwiseReport *report) {
    return inner->destroy(backend, ((Comm *)comm)->inner, report);
}

static void abort_(void *backend, void *comm) { inner->abort(backend, ((Comm *)comm)->inner); }

static void free_(void *backend, void *comm) {
    inner->free(backend, ((Comm *)comm)->inner);
    free(comm);
}

static RankwiseStatus dump(void *backend, void *comm, RankwiseDump *dump, RankwiseReport *report) {
    dump->put(dump, rankwise_text("last"), rankwise_text(((Comm *)comm)->last));
    return RANKWISE_OK;
}

const RankwisePlugin *rankwise_plugin_v1(const RankwiseHost *host) {
    static RankwisePlugin table;
    if (!RANKWISE_HAS(host, backends)) return NULL;
    inner = host->backends(true);
    table = (RankwisePlugin){.size = sizeof table, .open = inner->open, .info = inner->info,
                             .close = inner->close, .create = create, .launch = launch,
                             .destroy = destroy, .abort = abort_, .free = free_, .dump = dump};
    return &table;
}
