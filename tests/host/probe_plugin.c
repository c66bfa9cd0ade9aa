/* A stand-in for a plugin, for one rank, whose table the test changes with -D flags. */
#include "rankwise_plugin.h"

#ifndef NAME
#define NAME "probe"
#endif
#ifndef ENTRY
#define ENTRY rankwise_plugin_v1
#endif
#ifndef SIZE
#define SIZE sizeof(RankwisePlugin)
#endif
#ifndef TWEAK
#define TWEAK
#endif

static struct { RankwiseInfo v1; const char *newer[4]; } info = {
    {.size = sizeof info, .name = RANKWISE_LITERAL(NAME), .version = RANKWISE_LITERAL("1"),
     .ops = 1 << RANKWISE_OP_BARRIER | 1ull << 63},
    {"a field of a later release"}};
static RankwiseDevice half_a_device = {.size = sizeof half_a_device, .kind = RANKWISE_LITERAL("probe")};
static RankwiseStatus launch_status;
static void *handle = &handle;

static RankwiseStatus open_(RankwiseBytes library, void **backend, RankwiseReport *report) { return RANKWISE_OK; }
static const RankwiseInfo *info_(void *backend) { return &info.v1; }
static RankwiseStatus create(void *backend, const RankwiseInit *init, void **comm, RankwiseReport *report) {
    return *comm = handle, RANKWISE_OK;
}
static RankwiseStatus launch(void *backend, void *comm, const RankwiseLaunch *launch, RankwiseReport *report) {
    return launch_status;
}
static RankwiseStatus destroy(void *backend, void *comm, RankwiseReport *report) { return RANKWISE_OK; }
static void nothing(void *backend, void *comm) {}
static RankwiseStatus dump(void *backend, void *comm, RankwiseDump *dump, RankwiseReport *report) {
    return dump->put(dump, rankwise_text("key"), rankwise_text("not UTF-8: \xff")), RANKWISE_OK;
}
static RankwiseStatus device(void *backend, size_t ordinal, const RankwiseDevice **device, RankwiseReport *report) {
    return *device = &half_a_device, RANKWISE_OK;
}

const RankwisePlugin *ENTRY(const RankwiseHost *host) {
    static struct { RankwisePlugin v1; const char *newer[4]; } table = {
        {.size = SIZE, .open = open_, .info = info_, .create = create, .launch = launch,
         .destroy = destroy, .abort = nothing, .free = nothing, .dump = dump, .device = device},
        {"an entry of a later release"}};
    TWEAK;
    return &table.v1;
}
