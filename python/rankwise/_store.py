"""Gets a store of rankwise's own, given PyTorch's.

PyTorch's store object is reached only through the GIL. A rank that held the GIL for long would then
send no heartbeats, and count as dead.
"""

import ipaddress
import json
import os
import socket
from datetime import timedelta

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from rankwise import _native
from rankwise._registration import NAME

_kept_store: dist.TCPStore | None = None


def open_store(theirs: dist.Store, rank: int, size: int, timeout: timedelta) -> _native.Store:
    innermost = _without_prefixes(theirs)
    if _is_launchers_store(innermost, rank, size):
        # It outlives rank 0, so the others can still be told what has happened to that rank.
        return _native.Store.of_launcher(timeout)

    # PyTorch uses the same keys again after `destroy_process_group`.
    key = f"rankwise/address/{(theirs.add('rankwise/arrivals', 1) - 1) // size}"
    if rank == 0:
        host = _own_host(innermost)
        store = _native.Store.host(host, timeout)
        theirs.set(key, json.dumps({"host": host, "port": store.hosted_port}))
        return store
    theirs.wait([key], timeout)
    address = json.loads(theirs.get(key))
    return _native.Store.connect(address["host"], address["port"], timeout)


def keep_pytorchs_server() -> None:
    """Call this while a group ends, so that `init_process_group` can use the same port again.

    Rank 0 is the last to finish destroying, since it hosts our store. Its peers would meanwhile
    connect to PyTorch's old server, just before that closed. PyTorch reuses a server that is up.
    """
    global _kept_store
    if not dist.is_initialized() or dist.get_backend() != NAME or dist.get_world_size() == 1:
        return
    store = _without_prefixes(c10d._get_default_store())
    # With no method, the application has made the store, and decides how long it lasts.
    if isinstance(store, dist.TCPStore) and c10d._default_pg_init_method is not None:
        _kept_store = store


def _without_prefixes(store: dist.Store) -> dist.Store:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store


def _is_launchers_store(store: dist.Store, rank: int, size: int) -> bool:
    """Whether torchrun or `rankwise run` hosts `store`, and has given this process that rank."""
    if not isinstance(store, dist.TCPStore):
        return False
    expected = {
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "MASTER_ADDR": store.host,
        "MASTER_PORT": str(store.port),
        "RANK": str(rank),
        "WORLD_SIZE": str(size),
    }
    return all(os.environ.get(name) == value for name, value in expected.items())


def _own_host(store: dist.Store) -> str:
    """The name or address under which the other ranks reach this machine."""
    if isinstance(store, dist.HashStore):
        return "localhost"
    if not isinstance(store, dist.TCPStore):
        return socket.gethostname()
    family, kind, _, _, address = socket.getaddrinfo(
        store.host, store.port, type=socket.SOCK_DGRAM
    )[0]
    # Connecting a datagram socket sends nothing, and only picks a route.
    with socket.socket(family, kind) as route:
        route.connect(address)
        own: str = route.getsockname()[0]
    # A machine's own name often leads to loopback there, and still to that machine from elsewhere.
    return store.host if ipaddress.ip_address(own).is_loopback else own
