/* A stand-in for NCCL, for tests. It moves no data: it logs each call, notes any that breaks NCCL's
 * rules, and fails, blocks or reports "in progress" where a test tells it to. */
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#ifndef VERSION
#define VERSION 22809
#endif
enum { SUCCESS = 0, IN_PROGRESS = 7, BLOCK = -1 };

typedef struct { char bytes[128]; } Id;
typedef struct {
    size_t size;
    unsigned magic, version;
    int blocking, cluster, min_ctas, max_ctas;
    const char *net;
} Config;
/* A communicator is never really freed, so that a use after its release can be detected. */
typedef struct Comm { _Atomic int freed, finalized, polls_left; struct Comm **child; } Comm;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static char journal[1 << 16], target[64];
static _Atomic int injected, async_error, released;
static __thread int depth;
static __thread Comm *grouped;

static void log_call(const char *format, ...) {
    va_list args;
    va_start(args, format);
    pthread_mutex_lock(&lock);
    size_t used = strlen(journal);
    vsnprintf(journal + used, sizeof journal - used, format, args);
    pthread_mutex_unlock(&lock);
    va_end(args);
}

void stand_in_journal(char *to) {
    pthread_mutex_lock(&lock);
    strcpy(to, journal);
    pthread_mutex_unlock(&lock);
}
/* Makes calls of that name, or all calls for "*", return `code`. BLOCK waits for an abort. */
void stand_in_inject(const char *call, int code) {
    pthread_mutex_lock(&lock);
    strcpy(target, call);
    injected = code;
    pthread_mutex_unlock(&lock);
}
void stand_in_fail_in_background(int code) { async_error = code; }
void stand_in_release(void) { released = 1; }

/* Checks the call against NCCL's rules, and returns the result that the test has injected for it. */
static int result_of(const char *call, Comm *comm) {
    if (comm->freed) log_call("VIOLATION: %s on a freed communicator\n", call);
    if (comm->finalized) log_call("VIOLATION: %s after finalize\n", call);
    if (comm->polls_left) log_call("VIOLATION: %s while in progress\n", call);
    pthread_mutex_lock(&lock);
    int code = !strcmp(target, call) || !strcmp(target, "*") ? injected : SUCCESS;
    pthread_mutex_unlock(&lock);
    if (code == BLOCK) {
        while (!comm->freed && !released) usleep(1000);
        return SUCCESS;
    }
    if (code == IN_PROGRESS && !depth) comm->polls_left = 3;
    return code;
}

int ncclGetVersion(int *version) {
    *version = VERSION;
    return SUCCESS;
}
const char *ncclGetErrorString(int code) { return "an injected error"; }
const char *ncclGetLastError(Comm *comm) { return "the stand-in's warning"; }
/* As in NCCL, this call to its own function goes through the dynamic linker. */
int stand_in_own_version(void) {
    int version;
    ncclGetVersion(&version);
    return version;
}
int ncclGetUniqueId(Id *id) {
    memset(id, 0x9a, sizeof *id);
    return SUCCESS;
}

int ncclCommInitRankConfig(Comm **comm, int size, Id id, int rank, Config *config) {
    if (id.bytes[127] != (char)0x9a) log_call("VIOLATION: a damaged id\n");
    if (config && config->magic != 0xcafebeef) log_call("VIOLATION: a config without the magic\n");
    if (config) log_call("config ctas=%d..%d net=%s\n", config->min_ctas, config->max_ctas, config->net);
    log_call("init of %d\n", size);
    *comm = calloc(1, sizeof **comm);
    return result_of("init", *comm);
}

#ifndef WITHOUT_SPLIT
int ncclCommSplit(Comm *comm, int color, int key, Comm **child, Config *config) {
    log_call("split color=%d key=%d\n", color, key);
    int code = result_of("split", comm);
    /* As in NCCL, a split that is in progress reports success, and writes the handle later. */
    if (color >= 0 && code == IN_PROGRESS) comm->child = child;
    else *child = color < 0 ? NULL : calloc(1, sizeof **child);
    return code == IN_PROGRESS ? SUCCESS : code;
}
#endif

#if VERSION >= 22703
int ncclCommShrink(Comm *comm, int *gone, int count, Comm **child, Config *config, int flags) {
    log_call("shrink without %d of %d flags=%d\n", gone[0], count, flags);
    *child = calloc(1, sizeof **child);
    return result_of("shrink", comm);
}
#endif

int ncclCommGetAsyncError(Comm *comm, int *state) {
    if (comm->freed) log_call("VIOLATION: a poll of a freed communicator\n");
    *state = comm->polls_left && --comm->polls_left ? IN_PROGRESS : async_error;
    if (*state == SUCCESS && comm->child) {
        *comm->child = calloc(1, sizeof *comm);
        comm->child = NULL;
    }
    return SUCCESS;
}

int ncclCommFinalize(Comm *comm) {
    log_call("finalize\n");
    int code = result_of("finalize", comm);
    comm->finalized = 1;
    return code;
}

static int release(const char *call, Comm *comm) {
    log_call(comm->freed++ ? "VIOLATION: %s frees twice\n" : "%s\n", call);
    return SUCCESS;
}
int ncclCommAbort(Comm *comm) { return release("abort", comm); }
int ncclCommDestroy(Comm *comm) {
    if (!comm->finalized || comm->polls_left) log_call("VIOLATION: destroy before finalize is done\n");
    return release("destroy", comm);
}

int ncclGroupStart(void) {
    depth++;
    log_call("group {\n");
    return SUCCESS;
}
int ncclGroupEnd(void) {
    log_call(depth-- ? "}\n" : "VIOLATION: a group ends that never began\n");
    Comm *comm = grouped;
    grouped = NULL;
    return comm ? result_of("group", comm) : SUCCESS;
}

#define TRANSFER(function, call)                                                              \
    int function(void *data, size_t count, int type, int peer, Comm *comm, void *s) {         \
        log_call(call " count=%zu type=%d peer=%d\n", count, type, peer);                     \
        grouped = comm;                                                                       \
        return result_of(call, comm);                                                         \
    }
TRANSFER(ncclSend, "send")
TRANSFER(ncclRecv, "recv")

static int collective(const char *call, size_t count, int type, int extra, Comm *comm) {
    log_call("%s count=%zu type=%d arg=%d\n", call, count, type, extra);
    return result_of(call, comm);
}
#define PLAIN(function, call)                                                                 \
    int function(void *in, void *out, size_t count, int type, Comm *comm, void *s) {          \
        return collective(call, count, type, 0, comm);                                        \
    }
#define WITH_ARGUMENT(function, call)                                                         \
    int function(void *in, void *out, size_t count, int type, int arg, Comm *comm, void *s) { \
        return collective(call, count, type, arg, comm);                                      \
    }
PLAIN(ncclAllGather, "all_gather")
WITH_ARGUMENT(ncclAllReduce, "all_reduce")
WITH_ARGUMENT(ncclReduceScatter, "reduce_scatter")
WITH_ARGUMENT(ncclBroadcast, "broadcast")
int ncclReduce(void *in, void *out, size_t count, int type, int op, int root, Comm *comm, void *s) {
    return collective("reduce", count, type, root, comm);
}
#if VERSION >= 22803
PLAIN(ncclAlltoAll, "all_to_all")
WITH_ARGUMENT(ncclGather, "gather")
WITH_ARGUMENT(ncclScatter, "scatter")
#endif
/* Not in NCCL: an extra, as a vendor would add. */
int stand_in_barrier(Comm *comm) {
    log_call("barrier\n");
    return result_of("barrier", comm);
}
