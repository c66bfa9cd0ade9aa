"""What a default group shares with the groups that are made from it."""

import time
from datetime import timedelta

import torch

from rankwise import _backends, _native
from rankwise._call_site import refusal
from rankwise._error import Error

_POLL_PERIOD = timedelta(milliseconds=100)


class Job:
    """A rank begins on the host alone. Its GPU is that of the first CUDA tensor that it passes."""

    def __init__(self, store: _native.Store, first_group: _native.Group) -> None:
        self._store = store
        self._name = first_group.name
        self._rank = first_group.rank
        self.gpu_ordinal: int | None = None
        self.gpu_uuid = b""
        self._default_gpu_backends: dict[str, _native.Backend] = {}

    def use_gpu(self, ordinal: int) -> None:
        if self.gpu_ordinal is None:
            self.gpu_uuid = str(torch.cuda.get_device_properties(ordinal).uuid).encode()
            self._store.set(self._gpu_key(self._rank), self.gpu_uuid)
            self.gpu_ordinal = ordinal
        elif self.gpu_ordinal != ordinal:
            raise refusal(
                f"a tensor is on cuda:{ordinal}, but this rank uses cuda:{self.gpu_ordinal}; "
                "start a rank for each GPU",
                "Unsupported",
            )

    def default_gpu_backend(self, is_shared: bool) -> _native.Backend:
        """NCCL refuses ranks that share a GPU."""
        name = "cuda-ipc" if is_shared else "nccl"
        if name not in self._default_gpu_backends:
            backend = _backends.open_backend(name, "the backend for CUDA tensors")
            self._default_gpu_backends[name] = backend
        return self._default_gpu_backends[name]

    def _gpu_key(self, rank: int) -> str:
        return f"python/{self._name}/gpu/{rank}"

    def shares_gpu_with(self, group: _native.Group, peer: int, timeout: timedelta) -> bool:
        """Waits only until `peer` has passed any CUDA tensor, so a ring cannot deadlock."""
        rank = group.members[peer]
        deadline = time.monotonic() + timeout.total_seconds()
        while (uuid := self._store.wait(self._gpu_key(rank), _POLL_PERIOD)) is None:
            group.check()
            if time.monotonic() > deadline:
                raise Error(
                    f"this rank has passed a CUDA tensor, but rank {rank} has passed none within "
                    f"{timeout}; are its tensors on the CPU?",
                    "Timeout",
                    [rank],
                )
        return uuid == self.gpu_uuid
