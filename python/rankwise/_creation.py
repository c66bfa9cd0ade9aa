"""Makes a group when PyTorch asks for one."""

import os
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from rankwise import _backends, _bases, _native, _store
from rankwise._error import Error
from rankwise._group import Group
from rankwise._job import Job
from rankwise._options import Options

# The default group, if it is ours. PyTorch does not tell a new group what its parent is.
_world: Group | None = None


def create(request: Any, options: object) -> _bases.AsBackend | _bases.AsProcessGroup:
    """`request` is PyTorch's `_DistributedBackendOptions`. Only the group's members call this."""
    global _world
    if options is None:
        options = Options()
    if not isinstance(options, Options):
        raise Error(
            f"pg_options is a {type(options).__name__}; give a rankwise.Options, or none",
            "InvalidConfig",
        )
    ranks = list(request.global_ranks_in_group)
    if not ranks:
        group = _world = _start_job(request, options)
    elif _world is not None and not _world.is_closed:
        group = _world.subgroup(ranks, _backends.of_options(options), _timeout(request))
    else:
        group = _start_job(request, options)
    return _bases.wrap(group)


def _start_job(request: Any, options: Options) -> Group:
    backends = _backends.of_options_and_environment(options)
    rank, size = request.group_rank, request.group_size
    store = _store.open_store(request.store, rank, size, request.timeout)
    cpu_backend = backends.cpu or _native.Backend.host_default()
    host = _native.Group(store, rank, size, cpu_backend, _timeout(request))
    return Group(Job(store, host), host, backends.cuda, request.timeout)


def _timeout(request: Any) -> timedelta | None:
    """`RANKWISE_TIMEOUT` replaces only PyTorch's default."""
    timeout: timedelta = request.timeout
    if timeout == dist.default_pg_timeout and os.environ.get("RANKWISE_TIMEOUT", "").strip():
        return None
    return timeout
