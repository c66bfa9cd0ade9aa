"""Each operation gives the right values, for every kind of tensor."""

import gc

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from ranks import DEVICE, on_cpu, on_gpu, ranks, tensor, zeros

MOVABLE = [
    *(torch.bool, torch.int8, torch.uint8, torch.int16, torch.uint16, torch.int32, torch.uint32),
    *(torch.int64, torch.uint64, torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e8m0fnu),
    *(torch.complex64, torch.complex128),
]
SUMMABLE = [torch.int8, torch.uint8, torch.int32, torch.int64, torch.complex64]
SUMMABLE += [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def strided(values):
    """A tensor of these values that has gaps in memory."""
    return tensor(values).repeat_interleave(2)[::2]


def run(is_async, operation, *arguments, **options):
    work = operation(*arguments, async_op=is_async, **options)
    if is_async:
        assert work.wait() and work.wait()
    else:
        assert work is None


@ranks(3)
def test_every_type_is_moved():
    rank = dist.get_rank()
    for dtype in MOVABLE:
        parts = [tensor([1, 2**index], dtype) for index in range(3)]
        expected = torch.cat([part.view(torch.uint8) for part in parts])
        whole = torch.empty(6, dtype=dtype, device=DEVICE)
        dist.all_gather_into_tensor(whole, parts[rank])
        assert torch.equal(whole.view(torch.uint8), expected), dtype
        own = parts[rank].clone()
        dist.all_to_all_single(whole, torch.cat([own.view(torch.uint8)] * 3).view(dtype))
        assert torch.equal(whole.view(torch.uint8), expected), dtype
        dist.broadcast(own, 2)
        assert torch.equal(own.view(torch.uint8), parts[2].view(torch.uint8)), dtype


@ranks(3)
def test_every_reduction():
    rank = dist.get_rank()
    for dtype in SUMMABLE:
        value = tensor([rank + 1], dtype)
        dist.all_reduce(value)
        assert value.item() == 6, dtype
    op = dist.ReduceOp
    expected = {op.PRODUCT: 105, op.MIN: 3, op.MAX: 7, op.AVG: 5}
    if DEVICE == "cpu":
        expected |= {op.BAND: 1, op.BOR: 7, op.BXOR: 1}
    for reduction, result in expected.items():
        value = tensor([3 + 2 * rank], torch.float32 if reduction == op.AVG else torch.int32)
        dist.all_reduce(value, reduction)
        assert value.item() == result, reduction
    flags = tensor([rank == 1, True, False], torch.bool)
    dist.all_reduce(flags)
    assert flags.tolist() == [True, True, False]
    value = tensor([4])
    dist.all_reduce(value, dist._make_nccl_premul_sum(0.5 * rank))
    assert value.item() == 6


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("make", [tensor, strided])
@ranks(3)
def test_every_collective(make, is_async):
    rank = dist.get_rank()

    def check(operation, output, expected, *arguments, **options):
        run(is_async, operation, output, *arguments, **options)
        values = [part.tolist() for part in output] if isinstance(output, list) else output.tolist()
        assert values == expected, operation.__name__

    def lists(*lengths):
        return [make([0] * length) for length in lengths]

    check(dist.all_reduce, make([rank, 1]), [3, 3])
    check(dist.reduce, make([rank, 1]), [3, 3] if rank == 1 else [rank, 1], 1)
    check(dist.broadcast, make([rank, 1]), [2, 1], 2)
    check(dist.all_gather, lists(2, 2, 2), [[0, 9], [1, 9], [2, 9]], make([rank, 9]))
    check(dist.all_gather, lists(0, 1, 2), [[], [1], [2, 2]], make([rank] * rank))
    check(dist.all_gather_into_tensor, make([0] * 6), [0, 9, 1, 9, 2, 9], make([rank, 9]))
    check(dist.reduce_scatter_tensor, make([0, 0]), [3 * rank, 3], make([0, 1, 1, 1, 2, 1]))
    uneven = [make([peer] * peer) for peer in range(3)]
    check(dist.reduce_scatter, make([0] * rank), [3 * rank] * rank, uneven)
    check(dist.all_to_all_single, make([0] * 3), [0, 1, 2], make([rank] * 3))
    sent = [make([rank] * peer) for peer in range(3)]
    check(dist.all_to_all, lists(rank, rank, rank), [[peer] * rank for peer in range(3)], sent)
    parts = [make([peer, 9]) for peer in range(3)]
    check(dist.scatter, make([0, 0]), [rank, 9], parts if rank == 1 else None, 1)
    gathered = lists(2, 2, 2) if rank == 1 else None
    run(is_async, dist.gather, make([rank, 9]), gathered, 1)
    assert rank != 1 or [part.tolist() for part in gathered] == [[0, 9], [1, 9], [2, 9]]
    run(is_async, dist.barrier)


@ranks(2)
def test_a_barrier_completes_a_list_that_nobody_waits_for():
    dist.all_gather(parts := [zeros(1), zeros(1)], tensor([5 + dist.get_rank()]), async_op=True)
    dist.barrier()
    assert torch.cat(parts).tolist() == [5, 6]


@on_gpu
@ranks(2)
def test_started_work_is_ordered_between_two_streams():
    producer, consumer = torch.cuda.Stream(), torch.cuda.Stream()
    dist.all_reduce(zeros(1))
    with torch.cuda.stream(producer):
        value = zeros(1 << 20)
        torch.cuda._sleep(1 << 28)
        work = dist.all_reduce(value.add_(1), async_op=True)
    with torch.cuda.stream(consumer):
        work.wait()
        first_copy = value.clone()
    # A second wait orders its own stream too.
    with torch.cuda.stream(torch.cuda.Stream()):
        work.wait()
        assert value.clone().unique().tolist() == [2]
    with torch.cuda.stream(consumer):
        assert first_copy.unique().tolist() == [2]
    assert work.is_completed()


@ranks(2)
def test_splits_count_rows():
    rank = dist.get_rank()
    input = tensor([[rank, row] for row in range(3)], torch.complex64)
    output = zeros(2 + 2 * rank, 2, dtype=torch.complex64)
    dist.all_to_all_single(output, input, [1 + rank] * 2, [1, 2])
    assert output.real.tolist() == [[[0, 0], [1, 0]], [[0, 1], [0, 2], [1, 1], [1, 2]]][rank]


@ranks(2)
def test_ranks_may_lay_out_one_shape_differently():
    values = tensor([[1, 2, 3], [4, 5, 6]])
    own = values.clone() if dist.get_rank() == 0 else values.t().contiguous().t()
    dist.all_reduce(own)
    assert torch.equal(own, 2 * values)
    scalar = tensor(1) if dist.get_rank() == 0 else tensor([[1]])
    dist.all_reduce(scalar)
    assert scalar.item() == 2


@ranks(2)
def test_negated_views_parameters_wrappers_and_empty_tensors():
    dist.all_gather_into_tensor(output := zeros(2), tensor([1j], torch.complex64).conj().imag)
    assert output.tolist() == [-1, -1]
    parameter = torch.nn.Parameter(tensor([[1, 2], [3, 4]]).t())
    dist.all_reduce(parameter)
    assert parameter.tolist() == [[2, 6], [4, 8]]
    wrapper = funcol.all_reduce(tensor([1]), "sum", dist.group.WORLD)
    dist.all_reduce(wrapper)
    assert wrapper.tolist() == [4]
    row = funcol.all_reduce(tensor([[1], [3]]), "sum", dist.group.WORLD)[1]
    dist.all_reduce(row)
    assert row.tolist() == [12]
    dist.all_reduce(zeros(0, 3))


@ranks(2)
def test_an_input_may_lie_anywhere_in_the_output():
    rank = dist.get_rank()
    for place in (rank, 1 - rank):
        whole = tensor([5 + rank] * 2)
        dist.all_gather_into_tensor(whole, whole[place : place + 1])
        assert whole.tolist() == [5, 6]
        dist.reduce_scatter_tensor(whole[place : place + 1], whole)
        assert whole[place].item() == 10 + 2 * rank
    both = tensor([rank, rank])
    dist.all_to_all_single(both, both)
    assert both.tolist() == [0, 1]


@ranks(3)
def test_a_ring_of_sends_and_receives():
    rank = dist.get_rank()
    received = strided([0] * 100_000)
    transfers = [
        dist.P2POp(dist.isend, tensor([rank] * 100_000), (rank + 1) % 3, tag=7),
        dist.P2POp(dist.irecv, received, (rank - 1) % 3, tag=7),
    ]
    for work in dist.batch_isend_irecv(transfers):
        work.wait()
    assert received.unique().tolist() == [(rank - 1) % 3]


@ranks(3)
def test_two_ranks_need_no_third_to_transfer_or_to_use_their_group():
    rank = dist.get_rank()
    pair = dist.new_group([1, 2])
    if rank > 0:
        value = tensor([rank])
        dist.all_reduce(value, group=pair)
        if rank == 1:
            dist.send(value + 1, 2)
        else:
            dist.recv(value, 1)
        assert value.item() == 2 + rank
    dist.barrier()


@ranks(3)
def test_objects():
    rank = dist.get_rank()
    gathered = [None] * 3
    dist.all_gather_object(gathered, {"rank": "é" * rank})
    assert gathered == [{"rank": ""}, {"rank": "é"}, {"rank": "éé"}]
    objects = [rank, None]
    dist.broadcast_object_list(objects, 2)
    dist.scatter_object_list(own := [None], ["a", "b", "c"], 0)
    assert (objects, own) == ([2, None], ["abc"[rank]])
    if rank == 0:
        dist.send_object_list(["hello"], 1)
    elif rank == 1:
        dist.recv_object_list(own, 0)
        assert own == ["hello"]


@pytest.mark.parametrize("device", [None, torch.device(DEVICE)])
@pytest.mark.parametrize("is_async", [False, True])
@ranks(2)
def test_the_coalescing_manager_takes_more_calls_than_one_launch(is_async, device):
    values = [tensor([index]) for index in range(1100)]
    wholes = [zeros(2), strided([0] * 4)]
    with dist._coalescing_manager(device=device, async_ops=is_async) as reductions:
        for value in values:
            dist.all_reduce(value)
    reductions.wait()
    with dist._coalescing_manager(device=device, async_ops=is_async) as gathers:
        for whole in wholes:
            dist.all_gather_into_tensor(whole, tensor([dist.get_rank()] * (len(whole) // 2)))
    gathers.wait()
    assert torch.cat(values).tolist() == list(range(0, 2200, 2))
    assert [whole.tolist() for whole in wholes] == [[0, 1], [0, 0, 1, 1]]


@ranks(2)
def test_a_future_has_the_outputs_and_its_callbacks_may_start_collectives():
    def reduce(value):
        return dist.all_reduce(value, async_op=True).get_future()

    twice = reduce(tensor([1])).then(lambda first: reduce(first.value()[0]).wait()[0])
    assert twice.wait().item() == 4


@on_cpu
@ranks(2)
def test_dropped_work_keeps_its_tensors():
    if dist.get_rank() == 0:
        dist.isend(torch.full([1 << 22], 7.0), 1)
        gc.collect()
        torch.zeros(1 << 22)
    dist.barrier()
    if dist.get_rank() == 1:
        dist.recv(received := zeros(1 << 22), 0)
        assert received.unique().tolist() == [7]


@pytest.mark.skipif(torch.__version__ < "2.15", reason="PyTorch wants a bound device until then")
@ranks(3)
def test_split_group():
    part = dist.split_group(split_ranks=[[0, 2]])
    if dist.get_rank() != 1:
        dist.all_reduce(value := tensor([dist.get_rank()]), group=part)
        assert value.item() == 2
