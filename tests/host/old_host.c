/* A stand-in for a program of the first release, which is compiled with that release's header. Each
 * struct that it passes ends at a page that cannot be read, so a plugin that reads further crashes. */
#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

static void *before_a_guard_page(const void *value, size_t size) {
    size_t page = sysconf(_SC_PAGESIZE);
    char *pages = mmap(NULL, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    mprotect(pages + page, page, PROT_NONE);
    return memcpy(pages + page - size, value, size);
}

#define GUARDED(Type, ...) ((Type *)before_a_guard_page(&(Type){.size = sizeof(Type), __VA_ARGS__}, sizeof(Type)))

static bool is_logged(uint32_t level) { return false; }
static void log_(uint32_t level, RankwiseBytes source, RankwiseBytes message) {}
static RankwiseStatus check(const RankwiseDeadline *deadline, RankwiseReport *report) { return RANKWISE_OK; }
static RankwiseStatus set(const RankwiseStore *store, RankwiseBytes key, RankwiseBytes value, RankwiseReport *report) {
    return RANKWISE_OK;
}
static RankwiseStatus wait_(const RankwiseStore *store, RankwiseBytes key, RankwiseBytes *value, RankwiseReport *report) {
    return RANKWISE_ERROR_STORE;
}

/* Reduces the number 7 in a group of one rank, which it has split off another. Returns the result, or the
 * negated number of the step that failed. */
int all_reduce_seven(const char *path) {
    const RankwisePlugin *(*entry)(const RankwiseHost *) = dlsym(dlopen(path, RTLD_NOW), "rankwise_plugin_v1");
    const RankwisePlugin *plugin = entry(GUARDED(RankwiseHost, .is_logged = is_logged, .log = log_));
    RankwiseDeadline *deadline = GUARDED(RankwiseDeadline, .timeout_ns = UINT64_MAX, .check = check);
    size_t rank = 0;
    RankwiseInit *init = GUARDED(RankwiseInit, .members = &rank, .member_count = 1, .deadline = deadline,
                                 .store = GUARDED(RankwiseStore, .set = set, .wait = wait_));
    RankwiseSplit *split = GUARDED(RankwiseSplit, .child = init, .parent_ranks = &rank, .deadline = deadline);
    int32_t input = 7, output = 0;
    RankwiseLaunch *launch = GUARDED(RankwiseLaunch, .op = RANKWISE_OP_ALL_REDUCE, .deadline = deadline,
                                     .input = {&input, 1, RANKWISE_DTYPE_I32},
                                     .output = {&output, 1, RANKWISE_DTYPE_I32});
    void *backend = NULL, *parent = NULL, *child = NULL;
    if (plugin->open(rankwise_text(""), &backend, NULL)) return -1;
    if (plugin->create(backend, init, &parent, NULL)) return -2;
    if (plugin->split(backend, parent, split, &child, NULL)) return -3;
    if (plugin->launch(backend, child, launch, NULL)) return -4;
    plugin->free(backend, child);
    plugin->free(backend, parent);
    plugin->close(backend);
    return output;
}
