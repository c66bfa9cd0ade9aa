"""The class that PyTorch is given. Which one it takes depends on its version."""

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Backend

from rankwise import _backends, _endings, _out_operators
from rankwise._group import Group
from rankwise._not_compiled import not_compiled
from rankwise._operations import Operations, timeout_of
from rankwise._registration import NAME


def wrap(group: Group) -> "AsBackend | AsProcessGroup":
    _endings.watch(group)
    return AsBackend(group) if _can_subclass_backend() else AsProcessGroup(group)


@not_compiled
class AsBackend(Operations, Backend):
    """From PyTorch 2.14, whose own process group dispatches to this."""

    def __init__(self, group: Group) -> None:
        Backend.__init__(self, group.rank, group.size)
        Operations.__init__(self, group)
        self._options = Backend.Options(NAME)

    @property
    def options(self) -> Any:
        return self._options

    @property
    def supports_splitting(self) -> bool:
        return True

    def split(self, store: dist.Store, ranks: list[int], opts: Any) -> Any:
        if self._group.rank not in ranks:
            return None
        return wrap(self._group.subgroup(ranks, _backends.Selection(), opts._timeout))

    def perform_nocolor_split(self, device: torch.device) -> None:
        """Only a subgroup's members take part in making it."""

    def eager_connect_single_device(self, device: torch.device) -> None:
        """A GPU is connected at its first use."""

    def monitored_barrier(self, opts: Any, wait_all_ranks: bool = False) -> None:
        """Every barrier that times out names all the ranks that are missing."""
        self._group.barrier(False, timeout_of(opts))


@not_compiled
class AsProcessGroup(Operations, dist.ProcessGroup):
    """Up to PyTorch 2.13, where it takes the place of the whole process group."""

    def __init__(self, group: Group) -> None:
        dist.ProcessGroup.__init__(self, group.rank, group.size)
        Operations.__init__(self, group)
        self._name = ""
        self._description = ""
        _out_operators.replace_kernels()

    _start_coalescing = Operations.start_coalescing
    _end_coalescing = Operations.end_coalescing

    supports_splitting = False
    supports_coalescing = False

    # The base class keeps these in its backends, of which it has none.
    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def _get_backend(self, device: torch.device) -> "AsProcessGroup":
        return self

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device("cpu"), torch.device("cuda")]


@functools.cache
def _can_subclass_backend() -> bool:
    class Probe(Backend):
        pass

    try:
        Probe(0, 1)
    except TypeError:
        return False
    return True
