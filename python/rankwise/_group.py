"""One of PyTorch's groups: a rankwise group on the host, and one on the GPU once that is needed."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Literal

import torch
import torch.distributed as dist
from torch import Tensor

from rankwise import _backends, _call_site, _native
from rankwise._call_site import CallSite
from rankwise._job import Job
from rankwise._tensors import HOST, Staging
from rankwise._work import CudaWork, HostWork

_GPU_CHECK_PERIOD = timedelta(milliseconds=50)


@dataclass(slots=True)
class Request:
    """One launch of one or more collectives."""

    staging: Staging
    ops: list[_native.Op]
    outputs: Sequence[Tensor]
    label: str | None
    premul_factor: float | None = None


@dataclass
class _Gpu:
    ordinal: int
    future_stream: torch.cuda.Stream
    group: _native.Group | None = None
    devices_of_links: dict[int, _native.Device] = field(default_factory=dict)


class Group:
    def __init__(
        self,
        job: Job,
        host: _native.Group,
        cuda_backend: _native.Backend | None,
        timeout: timedelta,
    ) -> None:
        self.rank = host.rank
        self.size = len(host.members)
        self.is_closed = False
        self.collective_count = 0
        self._job = job
        self._host = host
        self._cuda_backend = cuda_backend
        self._timeout = timeout
        self._changed_timeout: timedelta | None = None
        self._gpu: _Gpu | None = None
        self._staged_works: list[HostWork] = []

    def set_timeout(self, timeout: timedelta) -> None:
        self._timeout = self._changed_timeout = timeout

    def subgroup(
        self, ranks: list[int], backends: _backends.Selection, timeout: timedelta | None
    ) -> "Group":
        """Only the members call this. Without a `timeout` it has this group's."""
        call = _native.Call(*_call_site.of_caller(), timeout=timeout)
        host = self._host.subgroup(call, ranks)
        if backends.cpu is not None:
            on_first_backend = host
            host = on_first_backend.on_device(call, _native.Device(backends.cpu, 0))
            on_first_backend.destroy(call, None)
        return Group(self._job, host, backends.cuda or self._cuda_backend, timeout or self._timeout)

    def issue(self, request: Request, is_async: bool) -> dist.Work | None:
        staging = request.staging
        if staging.device is None or staging.device == HOST:
            group, stream = self._host, 0
        else:
            group = self._gpu_group(staging.device)
            stream = torch._C._cuda_getCurrentRawStream(staging.device)
        self.collective_count += 1
        call = self._call(request.label, stream, request.premul_factor)
        if is_async:
            work = self._work(group.start(call, request.ops), staging, request.outputs, stream)
            if staging.has_copies:
                self._copy_back_without_wait(work)
            return work
        if group is self._host and (gpu_group := self._existing_gpu_group()):
            self._wait_on_host(group.start(call, request.ops), gpu_group)
        else:
            group.run(call, request.ops)
        staging.copy_back()
        return None

    def transfer(
        self, direction: Literal["send", "recv"], tensor: Tensor, peer: int, label: str | None
    ) -> dist.Work:
        """It goes over a link, since PyTorch lets two ranks both send before they receive."""
        staging = Staging()
        is_send = direction == "send"
        buffer = staging.buffer(staging.input(tensor) if is_send else staging.output(tensor))
        device, stream = None, 0
        if tensor.is_cuda:
            device = self._device_of_link(tensor.get_device(), peer)
            stream = torch._C._cuda_getCurrentRawStream(tensor.get_device())
        start = self._host.start_send if is_send else self._host.start_recv
        work = start(self._call(label, stream), buffer, peer, device)
        return self._work(work, staging, [tensor], stream)

    def barrier(self, is_async: bool, timeout: timedelta | None) -> dist.Work | None:
        """It runs on the host. As with NCCL, this rank's work on its GPU is complete before it."""
        if self._gpu is not None and self._gpu.group is not None:
            self._gpu.group.synchronize()
            self._gpu.future_stream.synchronize()
        if self._job.gpu_ordinal is not None:
            torch.cuda.current_stream(self._job.gpu_ordinal).synchronize()
        self.collective_count += 1
        timeout = self._changed_timeout if timeout is None else timeout
        call = _native.Call(*_call_site.of_caller(), timeout=timeout)
        if is_async:
            return HostWork(self._host.start_barrier(call), Staging(), [])
        if gpu_group := self._existing_gpu_group():
            self._wait_on_host(self._host.start_barrier(call), gpu_group)
        else:
            self._host.barrier(call)
        self._copy_back_completed()
        return None

    def abort(self, reason: str, site: CallSite) -> None:
        self.is_closed = True
        for group in self._native_groups():
            group.abort(_native.Call(*site), reason)

    def destroy(self, reason: str | None, site: CallSite) -> None:
        """A peer that still needs this rank is told `reason`."""
        self.is_closed = True
        with contextlib.ExitStack() as stack:
            for group in self._native_groups():
                stack.callback(group.destroy, _native.Call(*site), reason)

    def _copy_back_without_wait(self, work: dist.Work) -> None:
        """Some programs rely on a barrier, or on synchronising the GPU, in place of `wait`."""
        if isinstance(work, HostWork):
            self._copy_back_completed()
            self._staged_works.append(work)
        elif not torch.cuda.is_current_stream_capturing():
            work.get_future()

    def _copy_back_completed(self) -> None:
        self._staged_works = [work for work in self._staged_works if not work.is_completed()]

    def _native_groups(self) -> list[_native.Group]:
        gpu_group = self._existing_gpu_group()
        return [self._host, gpu_group] if gpu_group else [self._host]

    def _existing_gpu_group(self) -> _native.Group | None:
        return self._gpu.group if self._gpu else None

    def _wait_on_host(self, work: _native.Work, gpu_group: _native.Group) -> None:
        """Raises a failure of `gpu_group` too, since a peer that has seen one will never come."""
        try:
            while not work.wait_for(_GPU_CHECK_PERIOD):
                gpu_group.check()
            work.wait()
        except BaseException as error:
            # The work would otherwise stay queued, as after Ctrl-C.
            self._host.abort(self._call(None, 0), repr(error))
            # If the peer has left already, the host's error is only the result of the GPU's.
            gpu_group.check()
            raise

    def _call(
        self, label: str | None, stream: int, premul_factor: float | None = None
    ) -> _native.Call:
        file, line = _call_site.of_caller()
        return _native.Call(file, line, label, stream, premul_factor, self._changed_timeout)

    def _work(
        self, work: _native.Work, staging: Staging, outputs: Sequence[Tensor], stream: int
    ) -> dist.Work:
        if self._gpu is None or staging.device != self._gpu.ordinal:
            return HostWork(work, staging, outputs)
        return CudaWork(work, staging, outputs, stream, self._gpu.future_stream)

    def _use_gpu(self, ordinal: int) -> _Gpu:
        if self._gpu is None or self._gpu.ordinal != ordinal:
            self._job.use_gpu(ordinal)
            self._gpu = _Gpu(ordinal, torch.cuda.Stream(ordinal))
        return self._gpu

    def _gpu_group(self, ordinal: int) -> _native.Group:
        gpu = self._use_gpu(ordinal)
        if gpu.group is None:
            backend = self._cuda_backend or self._job.default_gpu_backend(self._all_share_gpu())
            gpu.group = self._host.on_device(self._call(None, 0), _native.Device(backend, ordinal))
        return gpu.group

    def _all_share_gpu(self) -> bool:
        """It is a collective, so that a rank which never gets here is reported as in any other."""
        staging = Staging()
        own = torch.tensor(list(self._job.gpu_uuid), dtype=torch.uint8, device="cpu")
        uuids = own.new_empty(self.size, len(own))
        op = _native.Op.all_gather(staging.buffer(own), staging.buffer(uuids), None)
        self._host.run(self._call("the first collective on CUDA tensors", 0), [op])
        return self.size > 1 and bool((uuids == own).all())

    def _device_of_link(self, ordinal: int, peer: int) -> _native.Device:
        gpu = self._use_gpu(ordinal)
        if peer not in gpu.devices_of_links:
            backend = self._cuda_backend
            if backend is None:
                is_shared = self._job.shares_gpu_with(self._host, peer, self._timeout)
                backend = self._job.default_gpu_backend(is_shared)
            gpu.devices_of_links[peer] = _native.Device(backend, ordinal)
        return gpu.devices_of_links[peer]
