"""Turns the tensors of one call into buffers, and describes them for the comparison of calls."""

import zlib
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rankwise import _native
from rankwise._call_site import refusal

HOST = -1
"""What `Tensor.get_device` gives for the CPU."""

_MAX_LABEL_LENGTH = 100


class Encoding(NamedTuple):
    """One element of a tensor is `width` elements of rankwise's type `dtype`."""

    dtype: str
    width: int = 1


_NATIVE_ENCODINGS = {
    torch.bool: Encoding("bool"),
    torch.int8: Encoding("i8"),
    torch.uint8: Encoding("u8"),
    torch.int16: Encoding("i16"),
    torch.uint16: Encoding("u16"),
    torch.int32: Encoding("i32"),
    torch.uint32: Encoding("u32"),
    torch.int64: Encoding("i64"),
    torch.uint64: Encoding("u64"),
    torch.float8_e4m3fn: Encoding("f8e4m3"),
    torch.float8_e5m2: Encoding("f8e5m2"),
    torch.float16: Encoding("f16"),
    torch.bfloat16: Encoding("bf16"),
    torch.float32: Encoding("f32"),
    torch.float64: Encoding("f64"),
}
_COMPLEX_ENCODINGS = {
    torch.complex32: Encoding("f16", 2),
    torch.complex64: Encoding("f32", 2),
    torch.complex128: Encoding("f64", 2),
}


def encoding_of(dtype: torch.dtype) -> Encoding:
    """A type that rankwise does not know is moved as bytes."""
    return (
        _NATIVE_ENCODINGS.get(dtype)
        or _COMPLEX_ENCODINGS.get(dtype)
        or Encoding("u8", dtype.itemsize)
    )


def check_can_reduce(dtype: torch.dtype, reduction: str) -> None:
    if dtype in _NATIVE_ENCODINGS:
        return
    if dtype not in _COMPLEX_ENCODINGS or reduction not in ("sum", "avg", "premulsum"):
        raise refusal(f"{dtype} has no {reduction}; convert it first", "Unsupported")


def counts_of(tensors: Sequence[Tensor]) -> list[int]:
    return [tensor.numel() * encoding_of(tensor.dtype).width for tensor in tensors]


def describe(tensor: Tensor) -> str | None:
    """What ranks must agree on besides the count and the type, which rankwise compares itself.

    Dimensions of size 1 are left out, since they do not change which elements meet.
    """
    words = []
    if tensor.dtype not in _NATIVE_ENCODINGS:
        words.append(str(tensor.dtype))
    if tensor.dim() > 1:
        shape = [size for size in tensor.shape if size != 1]
        if len(shape) > 1 and 0 not in shape:
            words.append(f"shape {shape}")
    return " ".join(words) or None


def describe_all(tensors: Sequence[Tensor]) -> str | None:
    texts = [describe(tensor) for tensor in tensors]
    if not any(texts):
        return None
    label = ", ".join(text or "flat" for text in texts)
    if len(label) <= _MAX_LABEL_LENGTH:
        return label
    return f"{label[:_MAX_LABEL_LENGTH]}... ({zlib.crc32(label.encode()):08x})"


def overlap(one: Tensor, other: Tensor) -> bool:
    """Both must be plain."""
    start, other_start = one.data_ptr(), other.data_ptr()
    return max(start, other_start) < min(start + one.nbytes, other_start + other.nbytes)


class _CopyBack(NamedTuple):
    target: Tensor
    source: Tensor


class Staging:
    """The memory of one call.

    A plain tensor is one whose elements lie in memory in order. Any other, and any list, is staged
    in a plain one. Call `copy_back` when the operation is complete.
    """

    __slots__ = ("_copies", "device", "used")

    def __init__(self) -> None:
        self.device: int | None = None
        """The ordinal of the tensors' GPU, or `HOST`."""
        self.used: list[Tensor] = []
        """The tensors that the operation and the copies so far read or write."""
        self._copies: list[_CopyBack] = []

    def buffer(self, plain: Tensor) -> _native.Buffer:
        dtype, width = encoding_of(plain.dtype)
        self.used.append(plain)
        # The tensor itself would let go of its memory at an assignment to its `data`.
        storage = plain.untyped_storage()
        return _native.Buffer(storage, plain.data_ptr(), plain.numel() * width, dtype)

    def input(self, tensor: Tensor) -> Tensor:
        return tensor if self._is_plain(tensor) else _empty_like(tensor).copy_(tensor.detach())

    def output(self, tensor: Tensor) -> Tensor:
        if self._is_plain(tensor):
            return tensor
        plain = _empty_like(tensor)
        self._copies.append(_CopyBack(tensor, plain))
        return plain

    def in_place(self, tensor: Tensor) -> Tensor:
        plain = self.output(tensor)
        return plain if plain is tensor else plain.copy_(tensor.detach())

    def input_list(self, tensors: Sequence[Tensor]) -> Tensor:
        flat, parts = self._flat_and_parts(tensors)
        for part, tensor in zip(parts, tensors, strict=True):
            part.copy_(tensor.detach())
        return flat

    def output_list(self, tensors: Sequence[Tensor]) -> Tensor:
        flat, parts = self._flat_and_parts(tensors)
        self._copies += map(_CopyBack, tensors, parts)
        return flat

    @property
    def has_copies(self) -> bool:
        return bool(self._copies)

    def copy_back(self) -> None:
        for target, source in self._copies:
            # As with PyTorch's own backends, autograd does not see the write.
            target.data.copy_(source)
            self.used.append(target)
        self._copies.clear()

    def _flat_and_parts(self, tensors: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
        first = tensors[0]
        for tensor in tensors:
            self._check_layout_and_device(tensor)
            if tensor.dtype != first.dtype:
                raise refusal(f"a list has both {first.dtype} and {tensor.dtype}; use one type")
        sizes = [tensor.numel() for tensor in tensors]
        flat = torch.empty(sum(sizes), dtype=first.dtype, device=first.device)
        parts = zip(flat.split(sizes), tensors, strict=True)
        return flat, [part.view(tensor.shape) for part, tensor in parts]

    def _is_plain(self, tensor: Tensor) -> bool:
        self._check_layout_and_device(tensor)
        # A wrapper, such as the result of a functional collective, has no memory of its own.
        return (
            tensor.is_contiguous()
            and tensor.data_ptr() != tensor.storage_offset() * tensor.itemsize
            and not (tensor.is_conj() or tensor.is_neg())
        )

    def _check_layout_and_device(self, tensor: Tensor) -> None:
        if tensor.layout is not torch.strided:
            raise refusal(
                f"sparse tensors ({tensor.layout}) are not supported; use to_dense(), or a Gloo "
                "group for them",
                "Unsupported",
            )
        if tensor.is_cpu:
            device = HOST
        elif tensor.is_cuda:
            device = tensor.get_device()
        else:
            raise refusal(f"tensors on {tensor.device} are not supported", "Unsupported")
        if self.device is not None and self.device != device:
            raise refusal("its tensors are on different devices; move them to one")
        self.device = device


def _empty_like(tensor: Tensor) -> Tensor:
    """`torch.empty_like` would keep a wrapper's class."""
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
