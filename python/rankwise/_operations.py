"""PyTorch's operations, under the names that its versions call them by."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from rankwise import _endings, _native, _tensors
from rankwise._call_site import refusal
from rankwise._group import Group, Request
from rankwise._native import Op
from rankwise._not_compiled import not_compiled
from rankwise._registration import NAME
from rankwise._tensors import Staging
from rankwise._work import CombinedWork


class _Reduction(NamedTuple):
    name: str
    premul_factor: float | None = None


_SUM = _Reduction("sum")
_REDUCTIONS = {
    dist.ReduceOp.SUM: _SUM,
    dist.ReduceOp.AVG: _Reduction("avg"),
    dist.ReduceOp.PRODUCT: _Reduction("prod"),
    dist.ReduceOp.MIN: _Reduction("min"),
    dist.ReduceOp.MAX: _Reduction("max"),
    dist.ReduceOp.BAND: _Reduction("band"),
    dist.ReduceOp.BOR: _Reduction("bor"),
    dist.ReduceOp.BXOR: _Reduction("bxor"),
}


@not_compiled
class Operations:
    """The methods of a group, for either of PyTorch's base classes.

    `opts` is one of PyTorch's option classes, which callers may leave out. A call that is not
    asynchronous returns no work.
    """

    def __init__(self, group: Group) -> None:
        self._group = group
        self._coalescing: list[dist.Work] | None = None

    def allreduce(self, tensors: Sequence[Tensor], opts: Any = None) -> dist.Work | None:
        tensor = _only(tensors)
        staging = Staging()
        reduction = _reduction(opts, tensor)
        op = Op.all_reduce(staging.buffer(staging.in_place(tensor)), reduction.name)
        label = _tensors.describe(tensor)
        return self._issue(Request(staging, [op], [tensor], label, reduction.premul_factor), opts)

    allreduce_sparse = allreduce

    def allreduce_coalesced(self, tensors: Sequence[Tensor], opts: Any = None) -> dist.Work | None:
        def make_op(staging: Staging, tensor: Tensor, _: Tensor) -> Op:
            buffer = staging.buffer(staging.in_place(tensor))
            return Op.all_reduce(buffer, _reduction(opts, tensor).name)

        return self._coalesce(make_op, tensors, tensors, tensors, opts)

    def reduce(self, tensors: Sequence[Tensor], opts: Any) -> dist.Work | None:
        tensor = _only(tensors)
        staging = Staging()
        reduction = _reduction(opts, tensor)
        buffer = staging.buffer(staging.in_place(tensor))
        op = Op.reduce(buffer, reduction.name, self._rank_in(opts.rootRank))
        label = _tensors.describe(tensor)
        return self._issue(Request(staging, [op], [tensor], label, reduction.premul_factor), opts)

    def broadcast(self, tensors: Sequence[Tensor], opts: Any = None) -> dist.Work | None:
        tensor = _only(tensors)
        root = self._root(opts)
        staging = Staging()
        plain = staging.input(tensor) if root == self._group.rank else staging.output(tensor)
        op = Op.broadcast(staging.buffer(plain), root)
        return self._issue(Request(staging, [op], [tensor], _tensors.describe(tensor)), opts)

    def allgather(
        self, output_lists: Sequence[Sequence[Tensor]], inputs: Sequence[Tensor], opts: Any = None
    ) -> dist.Work | None:
        tensor, outputs = _only(inputs), self._one_for_each_rank(_only(output_lists))
        staging = Staging()
        op = self._all_gather_list(staging, outputs, tensor)
        label = _tensors.describe(tensor) if _have_one_shape(outputs) else None
        return self._issue(Request(staging, [op], outputs, label), opts)

    def allgather_coalesced(
        self, output_lists: Sequence[Sequence[Tensor]], inputs: Sequence[Tensor], opts: Any = None
    ) -> dist.Work | None:
        """`output_lists` has a list for each rank, with a tensor for each input."""
        if any(len(outputs) != len(inputs) for outputs in self._one_for_each_rank(output_lists)):
            raise refusal("each list of outputs must have a tensor for each input")
        staging = Staging()
        by_input = zip(zip(*output_lists, strict=True), inputs, strict=True)
        ops = [self._all_gather_list(staging, outputs, tensor) for outputs, tensor in by_input]
        all_outputs = [output for outputs in output_lists for output in outputs]
        return self._issue(Request(staging, ops, all_outputs, _tensors.describe_all(inputs)), opts)

    def all_gather_single(
        self, output: Tensor, input: Tensor, opts: Any = None
    ) -> dist.Work | None:
        staging = Staging()
        op = self._all_gather(staging, output, input)
        return self._issue(Request(staging, [op], [output], _tensors.describe(input)), opts)

    def all_gather_single_coalesced(
        self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], opts: Any = None
    ) -> dist.Work | None:
        return self._coalesce(self._all_gather, outputs, inputs, inputs, opts)

    def reduce_scatter(
        self, outputs: Sequence[Tensor], input_lists: Sequence[Sequence[Tensor]], opts: Any = None
    ) -> dist.Work | None:
        output, inputs = _only(outputs), self._one_for_each_rank(_only(input_lists))
        staging = Staging()
        reduction = _reduction(opts, output)
        op = Op.reduce_scatter(
            staging.buffer(staging.input_list(inputs)),
            staging.buffer(staging.output(output)),
            reduction.name,
            _uneven_counts(inputs),
        )
        label = _tensors.describe(output) if _have_one_shape(inputs) else None
        return self._issue(Request(staging, [op], [output], label, reduction.premul_factor), opts)

    def reduce_scatter_single(
        self, output: Tensor, input: Tensor, opts: Any = None
    ) -> dist.Work | None:
        staging = Staging()
        reduction = _reduction(opts, output)
        op = self._reduce_scatter(staging, output, input, reduction)
        label = _tensors.describe(output)
        return self._issue(Request(staging, [op], [output], label, reduction.premul_factor), opts)

    def reduce_scatter_single_coalesced(
        self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], opts: Any = None
    ) -> dist.Work | None:
        def make_op(staging: Staging, output: Tensor, input: Tensor) -> Op:
            return self._reduce_scatter(staging, output, input, _reduction(opts, output))

        return self._coalesce(make_op, outputs, inputs, outputs, opts)

    def alltoall(
        self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], opts: Any = None
    ) -> dist.Work | None:
        staging = Staging()
        op = Op.all_to_all_uneven(
            staging.buffer(staging.input_list(self._one_for_each_rank(inputs))),
            _tensors.counts_of(inputs),
            staging.buffer(staging.output_list(self._one_for_each_rank(outputs))),
            _tensors.counts_of(outputs),
        )
        return self._issue(Request(staging, [op], outputs, None), opts)

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_splits: Sequence[int],
        input_splits: Sequence[int],
        opts: Any = None,
    ) -> dist.Work | None:
        staging = Staging()
        plain_output = staging.output(output)
        source = staging.buffer(_apart_from(plain_output, staging.input(input)))
        target = staging.buffer(plain_output)
        if not output_splits and not input_splits:
            op, label = Op.all_to_all(source, target), _tensors.describe(input)
        else:
            input_counts = self._counts_of_splits(input, input_splits)
            output_counts = self._counts_of_splits(output, output_splits)
            op, label = Op.all_to_all_uneven(source, input_counts, target, output_counts), None
        return self._issue(Request(staging, [op], [output], label), opts)

    def gather(
        self, output_lists: Sequence[Sequence[Tensor]], inputs: Sequence[Tensor], opts: Any = None
    ) -> dist.Work | None:
        tensor, root = _only(inputs), self._root(opts)
        staging = Staging()
        source = staging.buffer(staging.input(tensor))
        outputs: Sequence[Tensor] = []
        if root == self._group.rank:
            outputs = self._equal_parts(_only(output_lists), tensor)
        target = staging.output_list(outputs) if outputs else tensor.new_empty(0)
        op = Op.gather(source, staging.buffer(target), root)
        return self._issue(Request(staging, [op], outputs, _tensors.describe(tensor)), opts)

    def gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> dist.Work | None:
        root = self._root(opts)
        staging = Staging()
        target = staging.output(output) if root == self._group.rank else input.new_empty(0)
        source = _apart_from(target, staging.input(input))
        op = Op.gather(staging.buffer(source), staging.buffer(target), root)
        return self._issue(Request(staging, [op], [output], _tensors.describe(input)), opts)

    def scatter(
        self, outputs: Sequence[Tensor], input_lists: Sequence[Sequence[Tensor]], opts: Any = None
    ) -> dist.Work | None:
        tensor, root = _only(outputs), self._root(opts)
        staging = Staging()
        target = staging.buffer(staging.output(tensor))
        source = tensor.new_empty(0)
        if root == self._group.rank:
            source = staging.input_list(self._equal_parts(_only(input_lists), tensor))
        op = Op.scatter(staging.buffer(source), target, root)
        return self._issue(Request(staging, [op], [tensor], _tensors.describe(tensor)), opts)

    def barrier(self, opts: Any = None) -> dist.Work | None:
        return self._note(self._group.barrier(opts is None or opts.asyncOp, timeout_of(opts)))

    def send(self, tensors: Sequence[Tensor], peer: int, tag: int) -> dist.Work | None:
        tensor = _only(tensors)
        label = _label_of_transfer(tensor, tag)
        return self._note(self._group.transfer("send", tensor, self._peer(peer), label))

    def recv(self, tensors: Sequence[Tensor], peer: int, tag: int) -> dist.Work | None:
        tensor = _only(tensors)
        label = _label_of_transfer(tensor, tag)
        return self._note(self._group.transfer("recv", tensor, self._peer(peer), label))

    def recv_anysource(self, tensors: Sequence[Tensor], tag: int) -> dist.Work:
        raise refusal("a receive from any source is not supported; give `src`", "Unsupported")

    def start_coalescing(self, device: torch.device | None = None) -> None:
        """PyTorch gathers the collectives that it can coalesce itself. Others start one by one."""
        self._coalescing = []

    def end_coalescing(self, device: torch.device | None = None) -> dist.Work:
        parts, self._coalescing = self._coalescing or [], None
        return CombinedWork(parts)

    def set_timeout(self, timeout: timedelta) -> None:
        self._group.set_timeout(timeout)

    def abort(self) -> None:
        _endings.abort(self._group)

    def shutdown(self) -> None:
        _endings.destroy(self._group)

    def _set_sequence_number_for_group(self) -> None:
        """The count starts at 0 on all ranks, so there is nothing to agree on."""

    def _get_sequence_number_for_group(self) -> int:
        return self._group.collective_count

    def getBackendName(self) -> str:
        return NAME

    # The names before PyTorch 2.13.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def _issue(self, request: Request, opts: Any) -> dist.Work | None:
        return self._note(self._group.issue(request, opts is None or opts.asyncOp))

    def _note(self, work: dist.Work | None) -> dist.Work | None:
        if self._coalescing is not None and work is not None:
            self._coalescing.append(work)
        return work

    def _coalesce(
        self,
        make_op: Callable[[Staging, Tensor, Tensor], Op],
        outputs: Sequence[Tensor],
        inputs: Sequence[Tensor],
        compared: Sequence[Tensor],
        opts: Any,
    ) -> dist.Work | None:
        """Makes as few launches as the limit allows. The ranks compare the shapes of `compared`."""
        if len(outputs) != len(inputs):
            raise refusal(f"it has {len(inputs)} inputs but {len(outputs)} outputs")
        requests = []
        for start in range(0, len(outputs), _native.MAX_COALESCED_CALLS):
            part = slice(start, start + _native.MAX_COALESCED_CALLS)
            staging = Staging()
            ops = [
                make_op(staging, *pair) for pair in zip(outputs[part], inputs[part], strict=True)
            ]
            label = _tensors.describe_all(compared[part])
            requests.append(Request(staging, ops, outputs[part], label, _premul_factor(opts)))
        works = [work for request in requests if (work := self._issue(request, opts))]
        if len(works) == 1:
            return works[0]
        return CombinedWork(works) if opts is None or opts.asyncOp else None

    def _all_gather(self, staging: Staging, output: Tensor, input: Tensor) -> Op:
        whole, part = staging.output(output), staging.input(input)
        if self._is_own_part(part, whole):
            return Op.all_gather_in_place(staging.buffer(whole))
        return Op.all_gather(staging.buffer(_apart_from(whole, part)), staging.buffer(whole), None)

    def _all_gather_list(self, staging: Staging, outputs: Sequence[Tensor], input: Tensor) -> Op:
        return Op.all_gather(
            staging.buffer(staging.input(input)),
            staging.buffer(staging.output_list(outputs)),
            _uneven_counts(outputs),
        )

    def _reduce_scatter(
        self, staging: Staging, output: Tensor, input: Tensor, reduction: _Reduction
    ) -> Op:
        part, whole = staging.output(output), staging.input(input)
        if self._is_own_part(part, whole):
            return Op.reduce_scatter_in_place(staging.buffer(whole), reduction.name)
        source = staging.buffer(_apart_from(part, whole))
        return Op.reduce_scatter(source, staging.buffer(part), reduction.name, None)

    def _is_own_part(self, part: Tensor, whole: Tensor) -> bool:
        return (
            part.data_ptr() == whole.data_ptr() + self._group.rank * part.nbytes
            and part.nbytes * self._group.size == whole.nbytes
            and part.dtype == whole.dtype
        )

    def _counts_of_splits(self, tensor: Tensor, splits: Sequence[int]) -> list[int]:
        """Splits count rows, and none stand for equal ones."""
        size, rows = self._group.size, len(tensor) if tensor.dim() else 0
        splits = splits or [rows // size] * size
        if len(splits) != size or sum(splits) != rows or min(splits) < 0:
            raise refusal(f"{list(splits)} does not split {rows} rows among {size} ranks")
        row_count = tensor.shape[1:].numel() * _tensors.encoding_of(tensor.dtype).width
        return [split * row_count for split in splits]

    def _one_for_each_rank(self, items: Sequence[Any]) -> Sequence[Any]:
        if len(items) != self._group.size:
            raise refusal(f"a list has {len(items)} entries, for {self._group.size} ranks")
        return items

    def _equal_parts(self, parts: Sequence[Tensor], own: Tensor) -> Sequence[Tensor]:
        """Only the root has the list, so the other ranks could not know of uneven parts."""
        if any(part.numel() != own.numel() for part in self._one_for_each_rank(parts)):
            raise refusal(f"each tensor in the list must have {own.numel()} elements")
        return parts

    def _root(self, opts: Any) -> int:
        return self._rank_in(0 if opts is None else opts.rootRank)

    def _peer(self, rank: int) -> int:
        if rank == self._group.rank:
            raise refusal("a rank cannot send to itself; copy the tensor", "Unsupported")
        return self._rank_in(rank)

    def _rank_in(self, rank: int) -> int:
        if not 0 <= rank < self._group.size:
            raise refusal(f"there is no rank {rank} in a group of {self._group.size}")
        return rank


def _only(items: Any) -> Any:
    """PyTorch's methods take a list with an entry for each of the rank's devices, or the entry."""
    if isinstance(items, Tensor):
        return items
    if len(items) != 1:
        raise refusal(f"it has {len(items)} tensors or lists where one belongs", "Unsupported")
    return items[0]


def _reduction(opts: Any, tensor: Tensor) -> _Reduction:
    reduction = _SUM
    # Comparing is three times as fast as looking up.
    if opts is not None and opts.reduceOp != dist.ReduceOp.SUM:
        factor = _premul_factor(opts)
        if factor is not None:
            reduction = _Reduction("premulsum", factor)
        elif opts.reduceOp.op in _REDUCTIONS:
            reduction = _REDUCTIONS[opts.reduceOp.op]
        else:
            raise refusal(f"{opts.reduceOp.op} is not a reduction", "Unsupported")
    _tensors.check_can_reduce(tensor.dtype, reduction.name)
    return reduction


def _premul_factor(opts: Any) -> float | None:
    op = getattr(opts, "reduceOp", None)
    if op is None or op.op != dist.ReduceOp.RedOpType.PREMUL_SUM:
        return None
    # Pickling is the only way to the factor that all versions have.
    return float(op.__getstate__()[1])


def timeout_of(opts: Any) -> timedelta | None:
    """PyTorch writes a timeout that is not set as a negative one."""
    return opts.timeout if opts is not None and opts.timeout >= timedelta(0) else None


def _label_of_transfer(tensor: Tensor, tag: int) -> str | None:
    label = _tensors.describe(tensor)
    if tag == 0:
        return label
    return f"tag {tag}, {label}" if label else f"tag {tag}"


def _have_one_shape(tensors: Sequence[Tensor]) -> bool:
    return all(tensor.shape == tensors[0].shape for tensor in tensors)


def _uneven_counts(tensors: Sequence[Tensor]) -> list[int] | None:
    counts = _tensors.counts_of(tensors)
    return counts if len(set(counts)) > 1 else None


def _apart_from(output: Tensor, input: Tensor) -> Tensor:
    return input.detach().clone() if _tensors.overlap(output, input) else input
