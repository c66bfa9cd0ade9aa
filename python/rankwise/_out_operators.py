"""Repairs two functional collectives for a group that subclasses PyTorch's `ProcessGroup`.

Inductor's passes emit them, and their C++ kernels skip a Python class's methods. These kernels call
the same methods from Python, so they work for every other backend too.
"""

import functools

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import _register_work, _resolve_process_group


@functools.cache
def replace_kernels() -> torch.library.Library:
    """The kernels last as long as the result, which the cache keeps."""
    library = torch.library.Library("_c10d_functional", "IMPL")
    for device in ("CPU", "CUDA"):
        library.impl("all_gather_into_tensor_out", _all_gather, device)
        library.impl("reduce_scatter_tensor_out", _reduce_scatter, device)
    return library


def _all_gather(input: Tensor, size: int, group: object, *, out: Tensor) -> Tensor:
    _register_work(out, _resolve(group)._allgather_base(out, input.contiguous()))
    return out


def _reduce_scatter(input: Tensor, op: str, size: int, group: object, *, out: Tensor) -> Tensor:
    options = dist.ReduceScatterOptions()
    options.reduceOp = getattr(dist.ReduceOp, op.upper())
    _register_work(out, _resolve(group)._reduce_scatter_base(out, input.contiguous(), options))
    return out


def _resolve(group: object) -> dist.ProcessGroup:
    return _resolve_process_group(group) if isinstance(group, str) else group
