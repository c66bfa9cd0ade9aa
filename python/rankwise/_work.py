"""PyTorch's `Work` and `Future` for a started operation. They need no thread."""

import sys
import threading
import time
from collections.abc import Sequence
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from rankwise import _native
from rankwise._error import Error
from rankwise._not_compiled import not_compiled
from rankwise._tensors import Staging

_NO_TIME = timedelta(0)
_SIGNAL_PERIOD = timedelta(milliseconds=50)


@not_compiled
class _Work(dist.Work):
    """What is the same on every device. A subclass has `_finish` and `get_future`."""

    def __init__(self, work: _native.Work, staging: Staging, outputs: Sequence[Tensor]) -> None:
        super().__init__()
        self._work = work
        self._staging = staging
        self._outputs = list(outputs)
        self._is_completed = False
        self._future: Future[list[Tensor]] | None = None

    def _finish(self) -> None:
        """Makes the outputs ready for the caller's next use of them."""
        raise NotImplementedError

    def _has_ended(self) -> bool:
        return self._work.wait_for(_NO_TIME)

    def wait(self, timeout: timedelta = _NO_TIME) -> bool:
        if timeout > _NO_TIME:
            deadline = time.monotonic() + timeout.total_seconds()
            while not self._has_ended():
                if time.monotonic() >= deadline:
                    raise Error(f"the work is still running after {timeout}", "Timeout")
                # The copies back can outlast the native work, which then returns at once.
                if self._work.wait_for(min(timeout, _SIGNAL_PERIOD)):
                    time.sleep(0)
        self._finish()
        return True

    def synchronize(self) -> None:
        self._finish()

    def is_completed(self) -> bool:
        try:
            if not self._is_completed and self._has_ended():
                self._finish()
                self._is_completed = True
        except Error:
            # PyTorch counts failed work as completed, and `wait` raises its error.
            self._is_completed = True
        return self._is_completed

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> Error | None:
        try:
            self._has_ended()
        except Error as error:
            return error
        return None

    def result(self) -> list[Tensor]:
        self._finish()
        return self._outputs


@not_compiled
class HostWork(_Work):
    def _finish(self) -> None:
        self._work.wait()
        self._staging.copy_back()
        if self._future is not None and not self._future.done():
            self._future.set_result(self._outputs)

    def get_future(self) -> Future[list[Tensor]]:
        """Waits for the operation first, unless the caller is DDP's own reduction of a bucket.

        The future's callbacks then run on this thread, as they do on a GPU. On any other thread,
        the collectives that they start would come in a different order on each rank.
        """
        if self._future is None:
            self._future = Future()
        if _is_called_by_autograd_engine():
            # DDP waits for its futures in a callback too, which it queues after its last bucket.
            _buckets.works.append(self)
            torch.autograd.Variable._execution_engine.queue_callback(_finish_buckets)
        else:
            self._finish()
        return self._future


class _BucketsInFlight(threading.local):
    def __init__(self) -> None:
        self.works: list[HostWork] = []


_buckets = _BucketsInFlight()


def _finish_buckets() -> None:
    """It finishes all, since DDP may wait in an inner backward pass for an outer one's."""
    works, _buckets.works = _buckets.works, []
    for work in works:
        work.wait()


def _is_called_by_autograd_engine() -> bool:
    """Whether C++ code within a backward pass has called the caller, with no Python in between."""
    caller = sys._getframe(1).f_back
    return (
        caller is not None
        and caller.f_code is torch.autograd.graph._engine_run_backward.__code__
        and torch._C._current_autograd_node() is not None
    )


@not_compiled
class CudaWork(_Work):
    """As with PyTorch's NCCL backend, a wait orders the current stream and lets the host go on."""

    def __init__(
        self,
        work: _native.Work,
        staging: Staging,
        outputs: Sequence[Tensor],
        issuing_stream: int,
        future_stream: torch.cuda.Stream,
    ) -> None:
        super().__init__(work, staging, outputs)
        self._issuing_stream = issuing_stream
        self._future_stream = future_stream
        # The end of whatever the native work's own event does not cover.
        self._outputs_ready: torch.cuda.Event | None = None
        if torch.cuda.is_current_stream_capturing():
            # Captured work stays in the issuing stream, and has no event of its own.
            self._finish()
            self._outputs_ready = torch.cuda.current_stream(staging.device).record_event()

    def _finish(self) -> None:
        # PyTorch's stream objects are slow to make, so the usual case does without one.
        ordinal = self._staging.device
        stream = torch._C._cuda_getCurrentRawStream(ordinal)
        self._work.stream_wait(stream)
        if self._outputs_ready is not None:
            torch.cuda.current_stream(ordinal).wait_event(self._outputs_ready)
        elif self._staging.has_copies:
            self._staging.copy_back()
            self._outputs_ready = torch.cuda.current_stream(ordinal).record_event()
        if stream != self._issuing_stream:
            # The issuing stream has not waited, and could otherwise reuse this memory too soon.
            for tensor in self._staging.used:
                tensor.record_stream(torch.cuda.current_stream(ordinal))
        self._staging.used.clear()

    def _has_ended(self) -> bool:
        return super()._has_ended() and (self._outputs_ready is None or self._outputs_ready.query())

    def get_future(self) -> Future[list[Tensor]]:
        """The future is complete at once, with an event that the streams of its users wait for."""
        if self._future is None:
            future: Future[list[Tensor]] = Future(devices=[self._future_stream.device])
            with torch.cuda.stream(self._future_stream):
                self._finish()
                future.set_result(self._outputs)
            self._future = future
        return self._future


@not_compiled
class CombinedWork(dist.Work):
    def __init__(self, parts: Sequence[dist.Work]) -> None:
        super().__init__()
        self._parts = parts

    def wait(self, timeout: timedelta = _NO_TIME) -> bool:
        return all(part.wait(timeout) for part in self._parts)

    def is_completed(self) -> bool:
        return all(part.is_completed() for part in self._parts)

    def result(self) -> list[Tensor]:
        return [tensor for part in self._parts for tensor in part.result()]

    def get_future(self) -> Future[list[Tensor]]:
        outputs = self.result()
        gpus = {tensor.device for tensor in outputs if tensor.is_cuda}
        future: Future[list[Tensor]] = Future(devices=list(gpus))
        future.set_result(outputs)
        return future
