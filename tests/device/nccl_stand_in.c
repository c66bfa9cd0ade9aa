/* A stand-in for NCCL, for tests. It moves no data: it logs each call, notes any that breaks NCCL's
 * rules, and fails, blocks or reports "in progress" where a test tells it to. */
#include <limits.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#ifndef VERSION
#define VERSION 22809
#endif
enum { SUCCESS = 0, IN_PROGRESS = 7 };
/* A call blocks until the abort flag is raised, or whatever the flag says. */
enum { BLOCK = -1, HANG = -2 };

typedef struct { char bytes[128]; } Id;
typedef struct {
    size_t size;
    unsigned magic, version;
    int blocking, cluster, min_ctas, max_ctas;
    const char *net;
    int split_share, traffic_class;
    const char *name;
    int since_2_27[4], since_2_28[10], nvls_host_mode;
} Config;
/* A communicator is never really freed, so that a use after its release can be detected. */
typedef struct Comm {
    _Atomic int freed, finalized, polls_left, threads_inside, own_flag;
    /* A child that shares its parent's resources shares this too. */
    _Atomic int *flag;
    int split_share, is_sharing_child;
    struct Comm **child;
} Comm;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static char journal[1 << 16], names[1 << 12], target[64];
static _Atomic int injected, async_error, released;
static __thread int depth;
static __thread Comm *grouped, *aborted_in_group;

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
void stand_in_names(char *to) {
    pthread_mutex_lock(&lock);
    strcpy(to, names);
    pthread_mutex_unlock(&lock);
}
/* Makes calls of that name, or all calls for "*", return `code` or block. */
void stand_in_inject(const char *call, int code) {
    pthread_mutex_lock(&lock);
    strcpy(target, call);
    injected = code;
    pthread_mutex_unlock(&lock);
}
void stand_in_fail_in_background(int code) { async_error = code; }
void stand_in_release(void) { released = 1; }

static Comm *new_comm(void) {
    Comm *comm = calloc(1, sizeof *comm);
    comm->flag = &comm->own_flag;
    return comm;
}

static void read_config(Config *config) {
    if (!config) return;
    if (config->magic != 0xcafebeef) log_call("VIOLATION: a config without the magic\n");
    if (config->version > VERSION) log_call("VIOLATION: a config that is newer than the library\n");
    for (int at = 0; at < 4; at++)
        if (config->since_2_27[at] != (config->version >= 22700 ? INT_MIN : 0)) log_call("VIOLATION: a stray field\n");
    /* NCCLX 2.30 has fields of its own after the first six. */
    for (int at = 0; at < (config->version >= 23200 ? 10 : 6); at++)
        if (config->since_2_28[at] != (config->version >= 23200 ? INT_MIN : 0)) log_call("VIOLATION: a stray field\n");
    if (config->max_ctas != INT_MIN) {
        int min_ctas = config->min_ctas == INT_MIN ? 1 : config->min_ctas;
        const char *nvls = config->version >= 23200 && config->nvls_host_mode == INT_MAX ? " no nvls" : "";
        log_call("config ctas=%d..%d net=%s%s\n", min_ctas, config->max_ctas, config->net ? config->net : "any", nvls);
    }
    pthread_mutex_lock(&lock);
    size_t used = strlen(names);
    if (config->name) snprintf(names + used, sizeof names - used, "%s\n", config->name);
    pthread_mutex_unlock(&lock);
}

/* Checks the call against NCCL's rules, and returns the result that the test has injected for it. */
static int result_of(const char *call, Comm *comm) {
    if (comm->freed) log_call("VIOLATION: %s on a freed communicator\n", call);
    if (comm->finalized) log_call("VIOLATION: %s after finalize\n", call);
    if (comm->polls_left) log_call("VIOLATION: %s while in progress\n", call);
    pthread_mutex_lock(&lock);
    int code = !strcmp(target, call) || !strcmp(target, "*") ? injected : SUCCESS;
    pthread_mutex_unlock(&lock);
    if (!strcmp(call, "finalize")) comm->finalized = 1;
    if (code < 0) {
        comm->threads_inside++;
        while ((code == HANG || !*comm->flag) && !released) usleep(1000);
        /* As in NCCL, the call needs a while to get out. */
        usleep(5000);
        comm->threads_inside--;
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
    read_config(config);
    log_call("init of %d\n", size);
    *comm = new_comm();
    (*comm)->split_share = config && config->split_share == 1;
    return result_of("init", *comm);
}

#ifndef WITHOUT_SPLIT
int ncclCommSplit(Comm *comm, int color, int key, Comm **child, Config *config) {
    read_config(config);
    log_call("split color=%d key=%d\n", color, key);
    int code = result_of("split", comm);
    /* As in NCCL, a split that is in progress reports success, and writes the handle later. */
    if (color >= 0 && code == IN_PROGRESS) comm->child = child;
    else *child = color < 0 ? NULL : new_comm();
    if (comm->split_share && *child) {
        (*child)->flag = comm->flag;
        (*child)->is_sharing_child = 1;
    }
    return code == IN_PROGRESS ? SUCCESS : code;
}
#endif

#if VERSION >= 22703
int ncclCommShrink(Comm *comm, int *gone, int count, Comm **child, Config *config, int flags) {
    read_config(config);
    log_call("shrink without %d of %d flags=%d\n", gone[0], count, flags);
    *child = new_comm();
    return result_of("shrink", comm);
}
#endif

int ncclCommGetAsyncError(Comm *comm, int *state) {
    if (comm->freed) log_call("VIOLATION: a poll of a freed communicator\n");
    *state = comm->polls_left && --comm->polls_left ? IN_PROGRESS : async_error;
    if (*state == SUCCESS && comm->child) {
        *comm->child = new_comm();
        comm->child = NULL;
    }
    return SUCCESS;
}

int ncclCommFinalize(Comm *comm) {
    log_call("finalize\n");
    return result_of("finalize", comm);
}

static void release(Comm *comm) {
    if (comm->freed++) log_call("VIOLATION: a communicator is freed twice\n");
    if (comm->threads_inside) log_call("VIOLATION: a communicator is freed with a thread inside\n");
}
int ncclCommAbort(Comm *comm) {
    *comm->flag = 1;
    if (depth && VERSION >= 22200) aborted_in_group = comm;
    else release(comm);
    log_call(comm->is_sharing_child ? "abort child\n" : "abort\n");
    return SUCCESS;
}
int ncclCommDestroy(Comm *comm) {
    int is_finalized = comm->finalized && !comm->polls_left;
    if (!is_finalized && !comm->is_sharing_child) log_call("VIOLATION: destroy before finalize is done\n");
    release(comm);
    log_call(comm->is_sharing_child ? "destroy child\n" : "destroy\n");
    return SUCCESS;
}

int ncclGroupStart(void) {
    depth++;
    log_call("group {\n");
    return SUCCESS;
}
int ncclGroupEnd(void) {
    if (aborted_in_group) release(aborted_in_group);
    aborted_in_group = NULL;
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
    if (depth) grouped = comm;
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
int ncclRedOpCreatePreMulSum(int *op, float *scalar, int type, int residence, Comm *comm) {
    *op = 5;
    log_call("operator factor=%g type=%d residence=%d\n", *scalar, type, residence);
    return result_of("operator", comm);
}
int ncclRedOpDestroy(int op, Comm *comm) {
    if (comm->freed) log_call("VIOLATION: an operator outlives its communicator\n");
    log_call("destroy operator %d\n", op);
    return SUCCESS;
}
#if VERSION >= 21903
/* An allocation's first page describes it, and the handle of its registration points there. */
typedef struct { size_t bytes; Comm *registered_with; } Allocation;
enum { PAGE = 4096 };
static Allocation *allocation_of(void *memory) { return (Allocation *)((char *)memory - PAGE); }

int ncclMemAlloc(void **memory, size_t bytes) {
    log_call("alloc %zu\n", bytes);
    *memory = (char *)aligned_alloc(PAGE, (bytes / PAGE + 2) * PAGE) + PAGE;
    *allocation_of(*memory) = (Allocation){bytes, NULL};
    memset(*memory, 0x9a, bytes);
    return SUCCESS;
}
int ncclMemFree(void *memory) {
    Allocation *allocation = allocation_of(memory);
    Comm *comm = allocation->registered_with;
    if (comm && !comm->freed) log_call("VIOLATION: registered memory is freed\n");
    log_call("free %zu\n", allocation->bytes);
    free(allocation);
    return SUCCESS;
}
static int register_memory(const char *call, Comm *comm, void *memory, void **handle) {
    *handle = allocation_of(memory);
    allocation_of(memory)->registered_with = comm;
    return result_of(call, comm);
}
int ncclCommRegister(Comm *comm, void *memory, size_t bytes, void **handle) {
    log_call("register %zu\n", bytes);
    return register_memory("register", comm, memory, handle);
}
int ncclCommDeregister(Comm *comm, Allocation *allocation) {
    log_call("deregister %zu\n", allocation->bytes);
    allocation->registered_with = NULL;
    return result_of("deregister", comm);
}
#endif
#if VERSION >= 22703
int ncclCommWindowRegister(Comm *comm, void *memory, size_t bytes, void **window, int flags) {
    log_call("window %zu flags=%d\n", bytes, flags);
#ifdef DECLINES_WINDOWS
    return SUCCESS;
#endif
    return register_memory("window", comm, memory, window);
}
int ncclCommWindowDeregister(Comm *comm, Allocation *window) { return ncclCommDeregister(comm, window); }
#endif
/* Not in NCCL: an extra, as a vendor would add. */
int stand_in_barrier(Comm *comm) {
    log_call("barrier\n");
    return result_of("barrier", comm);
}
