/* The backend of ../vendor-backend, in C. It only sends and receives, over a Unix socket to each peer,
 * and rankwise builds the collectives from that. It is a teaching example: any local user could
 * connect to it while a group forms.
 *
 *   cc -shared -fPIC -I crates/rankwise-backend/include examples/c-plugin/acme.c -o librankwise_c_acme.so
 *   rankwise check --backend ./librankwise_c_acme.so --ranks 3
 */
#define _GNU_SOURCE
#include <errno.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "rankwise_plugin.h"

enum {
    /* How long a wait blocks in poll() before it checks the deadline. */
    POLL_INTERVAL_MS = 5,
    /* Each message starts with its transfer's fingerprint, so that the receiver can detect a mismatch. */
    HEADER_BYTES = sizeof(uint64_t),
    MAX_KEY_BYTES = 32,
};

/* A communicator. */
typedef struct {
    size_t size;
    /* A socket to each peer, indexed by rank. This rank's own entry is -1. */
    int sockets[];
} Comm;

/* A transfer in progress. On the socket it is a header, and then the buffer's bytes. */
typedef struct {
    /* This starts as our own fingerprint. A receive overwrites it with the sender's. */
    uint64_t header;
    /* Both count the header. */
    size_t bytes_done;
    size_t bytes_total;
} Message;

static const RankwiseHost *host;

/* Passes an error's details to the host, and returns the status for the failed call to return. `peer`
 * is the rank at fault, or NULL. */
static RankwiseStatus fail(RankwiseReport *report, RankwiseStatus kind, const char *message, const size_t *peer) {
    RankwiseError error = {
        .size = sizeof error,
        .kind = kind,
        .message = rankwise_text(message),
        .ranks = peer,
        .rank_count = peer ? 1 : 0,
    };
    return report->fail(report, &error);
}

static RankwiseStatus fail_with_errno(RankwiseReport *report) {
    return fail(report, RANKWISE_ERROR_SYSTEM, strerror(errno), NULL);
}

static RankwiseStatus acme_open(RankwiseBytes library, void **backend, RankwiseReport *report) {
    (void)backend; /* This backend has no state, so its handle stays NULL. */
    if (library.len > 0) return fail(report, RANKWISE_ERROR_INVALID_CONFIG, "c-acme loads no library", NULL);
    return RANKWISE_OK;
}

/* `ops` is left at 0, so the host only ever launches transfers. */
static const RankwiseInfo *acme_info(void *backend) {
    static const RankwiseInfo info = {
        .size = sizeof info,
        .name = RANKWISE_LITERAL("c-acme"),
        .version = RANKWISE_LITERAL("0.1.0"),
        .vendor = RANKWISE_LITERAL("Acme"),
    };
    (void)backend;
    return &info;
}

/* This takes no lock, so it works while a launch is stuck. It fails the calls at both ends. */
static void acme_abort(void *backend, void *handle) {
    Comm *comm = handle;
    (void)backend;
    for (size_t peer = 0; peer < comm->size; peer++) {
        if (comm->sockets[peer] >= 0) shutdown(comm->sockets[peer], SHUT_RDWR);
    }
}

/* Shutting the sockets down loses nothing, since a peer can still read what was already sent. */
static RankwiseStatus acme_destroy(void *backend, void *handle, RankwiseReport *report) {
    (void)report;
    acme_abort(backend, handle);
    return RANKWISE_OK;
}

static void acme_free(void *backend, void *handle) {
    Comm *comm = handle;
    (void)backend;
    for (size_t peer = 0; peer < comm->size; peer++) {
        if (comm->sockets[peer] >= 0) close(comm->sockets[peer]);
    }
    free(comm);
}

/* Writes the store key of `rank`'s address to `buffer`, and returns it. */
static RankwiseBytes address_key(char buffer[MAX_KEY_BYTES], size_t rank) {
    snprintf(buffer, MAX_KEY_BYTES, "address/%zu", rank);
    return rankwise_text(buffer);
}

/* Every loop that waits for a peer must check the deadline, which also fails after an abort. */
static RankwiseStatus wait_readable(int fd, const RankwiseDeadline *deadline, RankwiseReport *report) {
    struct pollfd readable = {.fd = fd, .events = POLLIN};
    while (poll(&readable, 1, POLL_INTERVAL_MS) < 1) {
        RankwiseStatus status = deadline->check(deadline, report);
        if (status != RANKWISE_OK) return status;
    }
    return RANKWISE_OK;
}

/* Starts listening, and publishes the address in the store. */
static RankwiseStatus publish_address(int listener, const RankwiseInit *init, RankwiseReport *report) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    socklen_t address_len = sizeof address;
    /* Given only the address family, the kernel picks an unused name. */
    if (bind(listener, (void *)&address, sizeof(sa_family_t)) < 0) return fail_with_errno(report);
    if (listen(listener, SOMAXCONN) < 0) return fail_with_errno(report);
    if (getsockname(listener, (void *)&address, &address_len) < 0) return fail_with_errno(report);

    char key[MAX_KEY_BYTES];
    RankwiseBytes value = {(const uint8_t *)&address, address_len};
    return init->store->set(init->store, address_key(key, init->rank), value, report);
}

/* Connects to `peer`, and tells it our rank. */
static RankwiseStatus connect_to_peer(Comm *comm, size_t peer, const RankwiseInit *init, RankwiseReport *report) {
    char key[MAX_KEY_BYTES];
    RankwiseBytes address;
    RankwiseStatus status = init->store->wait(init->store, address_key(key, peer), &address, report);
    if (status != RANKWISE_OK) return status;

    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (fd < 0) return fail_with_errno(report);
    comm->sockets[peer] = fd; /* From here on, acme_free closes it. */
    if (connect(fd, (const void *)address.ptr, address.len) < 0) return fail_with_errno(report);
    if (send(fd, &init->rank, sizeof init->rank, MSG_NOSIGNAL) < 0) return fail_with_errno(report);
    return RANKWISE_OK;
}

/* Accepts one connection, and reads which rank it comes from. */
static RankwiseStatus accept_peer(Comm *comm, int listener, const RankwiseDeadline *deadline, RankwiseReport *report) {
    RankwiseStatus status = wait_readable(listener, deadline, report);
    if (status != RANKWISE_OK) return status;
    int fd = accept4(listener, NULL, NULL, SOCK_CLOEXEC);
    if (fd < 0) return fail_with_errno(report);

    status = wait_readable(fd, deadline, report);
    if (status != RANKWISE_OK) {
        close(fd);
        return status;
    }
    size_t peer;
    ssize_t bytes = read(fd, &peer, sizeof peer);
    if (bytes != sizeof peer || peer >= comm->size) {
        close(fd);
        return fail(report, RANKWISE_ERROR_BACKEND, "a stranger connected", NULL);
    }
    comm->sockets[peer] = fd;
    return RANKWISE_OK;
}

/* Each rank publishes an address, connects to the lower ranks, and accepts the higher ones. */
static RankwiseStatus connect_all(Comm *comm, const RankwiseInit *init, RankwiseReport *report) {
    int listener = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (listener < 0) return fail_with_errno(report);
    RankwiseStatus status = publish_address(listener, init, report);
    for (size_t peer = 0; peer < init->rank && status == RANKWISE_OK; peer++) {
        status = connect_to_peer(comm, peer, init, report);
    }
    size_t higher_ranks = comm->size - init->rank - 1;
    for (size_t i = 0; i < higher_ranks && status == RANKWISE_OK; i++) {
        status = accept_peer(comm, listener, init->deadline, report);
    }
    close(listener);
    return status;
}

static RankwiseStatus acme_create(void *backend, const RankwiseInit *init, void **handle, RankwiseReport *report) {
    Comm *comm = malloc(sizeof *comm + init->member_count * sizeof(int));
    if (!comm) return fail_with_errno(report);
    comm->size = init->member_count;
    for (size_t peer = 0; peer < comm->size; peer++) comm->sockets[peer] = -1;

    RankwiseStatus status = connect_all(comm, init, report);
    if (status != RANKWISE_OK) {
        acme_free(backend, comm);
        return status;
    }
    host->log(RANKWISE_LOG_DEBUG, rankwise_text("c-acme"), rankwise_text("acme is connected"));
    *handle = comm;
    return RANKWISE_OK;
}

static bool is_complete(const Message *message) {
    return message->bytes_done == message->bytes_total;
}

/* Sends or receives as much as the socket allows without blocking. */
static RankwiseStatus advance(int fd, const RankwiseTransfer *transfer, Message *message, RankwiseReport *report) {
    char *next;
    size_t len;
    if (message->bytes_done < HEADER_BYTES) {
        next = (char *)&message->header + message->bytes_done;
        len = HEADER_BYTES - message->bytes_done;
    } else {
        next = (char *)transfer->buffer.ptr + (message->bytes_done - HEADER_BYTES);
        len = message->bytes_total - message->bytes_done;
    }
    ssize_t bytes = transfer->is_send ? send(fd, next, len, MSG_DONTWAIT | MSG_NOSIGNAL)
                                      : recv(fd, next, len, MSG_DONTWAIT);
    if (bytes < 0 && errno == EAGAIN) return RANKWISE_OK;
    if (bytes <= 0) return fail(report, RANKWISE_ERROR_PEER_LOST, "the peer closed its socket", &transfer->peer);
    message->bytes_done += bytes;
    if (message->bytes_done >= HEADER_BYTES && message->header != transfer->fingerprint) {
        return fail(report, RANKWISE_ERROR_MISMATCH, "a send and its receive disagree", &transfer->peer);
    }
    return RANKWISE_OK;
}

/* Advances all of a launch's transfers together until they are complete. `messages` has room for one
 * entry for each transfer, and `waits` for one for each peer and direction. */
static RankwiseStatus run_transfers(const Comm *comm, const RankwiseLaunch *launch, Message *messages,
                                    struct pollfd *waits, RankwiseReport *report) {
    size_t wait_count = 2 * comm->size;
    for (size_t i = 0; i < launch->transfer_count; i++) {
        const RankwiseTransfer *transfer = &launch->transfers[i];
        messages[i] = (Message){
            .header = transfer->fingerprint,
            .bytes_total = HEADER_BYTES + rankwise_byte_len(transfer->buffer),
        };
    }

    size_t unfinished = launch->transfer_count;
    while (unfinished > 0) {
        /* poll() ignores an entry whose descriptor is negative. */
        for (size_t i = 0; i < wait_count; i++) waits[i].fd = -1;

        for (size_t i = 0; i < launch->transfer_count; i++) {
            const RankwiseTransfer *transfer = &launch->transfers[i];
            struct pollfd *wait = &waits[2 * transfer->peer + transfer->is_send];
            /* Messages with the same peer and direction share a byte stream, so they go one at a time. */
            bool is_stream_busy = wait->fd >= 0;
            if (is_complete(&messages[i]) || is_stream_busy) continue;

            int fd = comm->sockets[transfer->peer];
            RankwiseStatus status = advance(fd, transfer, &messages[i], report);
            if (status != RANKWISE_OK) return status;
            if (is_complete(&messages[i])) {
                unfinished--;
            } else {
                *wait = (struct pollfd){.fd = fd, .events = transfer->is_send ? POLLOUT : POLLIN};
            }
        }
        if (unfinished == 0) break;

        int ready_count = poll(waits, wait_count, POLL_INTERVAL_MS);
        if (ready_count < 1) {
            RankwiseStatus status = launch->deadline->check(launch->deadline, report);
            if (status != RANKWISE_OK) return status;
        }
    }
    return RANKWISE_OK;
}

static RankwiseStatus acme_launch(void *backend, void *handle, const RankwiseLaunch *launch, RankwiseReport *report) {
    Comm *comm = handle;
    (void)backend;
    Message *messages = calloc(launch->transfer_count, sizeof *messages);
    struct pollfd *waits = calloc(2 * comm->size, sizeof *waits);
    RankwiseStatus status;
    if (messages && waits) {
        status = run_transfers(comm, launch, messages, waits, report);
    } else {
        status = fail_with_errno(report);
    }
    free(messages);
    free(waits);
    return status;
}

/* The one exported symbol. The table has only the required entries; the others are NULL. */
const RankwisePlugin *rankwise_plugin_v1(const RankwiseHost *host_table) {
    static const RankwisePlugin plugin = {
        .size = sizeof plugin,
        .open = acme_open,
        .info = acme_info,
        .create = acme_create,
        .launch = acme_launch,
        .destroy = acme_destroy,
        .abort = acme_abort,
        .free = acme_free,
    };
    host = host_table;
    return &plugin;
}
