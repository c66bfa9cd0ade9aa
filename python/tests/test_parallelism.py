"""PyTorch's libraries for parallel training give the results of a single process."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
import torch.distributed.checkpoint as dcp
from ranks import DEVICE, ranks, tensor, zeros
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 16)).to(DEVICE)


def make_batch():
    return torch.randn(8, 16, generator=torch.Generator().manual_seed(1)).to(DEVICE)


def train(model, batch, steps=3):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
    return [p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters()]


def assert_trains_as_one_process(model, part, parts, **tolerance):
    trained = train(model, make_batch().chunk(parts)[part])
    assert_close(trained, train(make_model(), make_batch()), **tolerance)


def make_mesh(*arguments, **options):
    if DEVICE == "cuda":
        torch.cuda.set_device(0)
        torch.cuda.init()
    return init_device_mesh(DEVICE, *arguments, **options)


@pytest.mark.parametrize(
    "options",
    [{}, {"static_graph": True}, {"find_unused_parameters": True, "gradient_as_bucket_view": True}],
)
@ranks(2)
def test_ddp(options):
    model = DistributedDataParallel(make_model(), bucket_cap_mb=0.001, **options)
    assert_trains_as_one_process(model, dist.get_rank(), 2)


@pytest.mark.parametrize("name", ["allreduce", "fp16_compress", "bf16_compress", "powerSGD"])
@ranks(2)
def test_ddps_hooks_on_several_buckets(name):
    model = DistributedDataParallel(make_model(), bucket_cap_mb=0.001)
    if name == "powerSGD":
        state = powerSGD_hook.PowerSGDState(
            None, matrix_approximation_rank=4, start_powerSGD_iter=2
        )
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    else:
        hook = getattr(default_hooks, f"{name}_hook")
        # A PyTorch without NCCL refuses the bf16 hook by its name, whatever the backend.
        model.register_comm_hook(None, lambda state, bucket: hook(state, bucket))
    assert_trains_as_one_process(model, dist.get_rank(), 2, atol=2e-3, rtol=0)


class Checkpointed(nn.Sequential):
    def forward(self, batch):
        hidden = checkpoint(self[0], batch.requires_grad_(), use_reentrant=True)
        return self[2](self[1](hidden))


@ranks(2)
def test_ddp_whose_last_bucket_is_ready_in_an_inner_backward_pass():
    model = DistributedDataParallel(Checkpointed(*make_model()), bucket_cap_mb=0.001)
    assert_trains_as_one_process(model, dist.get_rank(), 2)


@ranks(2)
def test_ddp_with_uneven_inputs():
    model = DistributedDataParallel(make_model())
    with model.join():
        train(model, make_batch(), steps=2 + dist.get_rank())
    assert_close(sum(p.sum() for p in model.parameters()).item(), mean_over_ranks(model))


def mean_over_ranks(model):
    total = sum(p.detach().sum() for p in model.parameters())
    dist.all_reduce(total, dist.ReduceOp.AVG)
    return total.item()


@ranks(4)
def test_fsdp2_with_tensor_parallelism_on_a_mesh():
    mesh = make_mesh((2, 2), mesh_dim_names=("dp", "tp"))
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    model = fully_shard(parallelize_module(make_model(), mesh["tp"], plan), mesh=mesh["dp"])
    assert_trains_as_one_process(model, mesh["dp"].get_local_rank(), 2)


@ranks(2)
def test_dtensor_moves_between_all_placements():
    mesh, whole = make_mesh((2,)), make_batch()[:5, :3]
    placements = [Shard(0), Shard(1), Replicate()]
    for before in placements:
        for after in placements:
            moved = distribute_tensor(whole, mesh, [before]).redistribute(placements=[after])
            assert_close(moved.full_tensor(), whole)


@pytest.mark.parametrize("compiler", [None, "inductor"])
@ranks(2)
def test_functional_collectives(compiler):
    def function(values):
        gathered = funcol.all_gather_tensor(values + 1, 0, dist.group.WORLD)
        exchanged = funcol.all_to_all_single(gathered, None, None, dist.group.WORLD)
        scattered = funcol.reduce_scatter_tensor(exchanged, "sum", 0, dist.group.WORLD)
        return funcol.all_reduce(scattered, "max", dist.group.WORLD) * 2

    if compiler is not None:
        function = torch.compile(function, backend=compiler, fullgraph=True)
    assert function(tensor([dist.get_rank()])).tolist() == [6]


@ranks(2)
def test_the_operators_that_inductors_passes_emit():
    operators, name = torch.ops._c10d_functional, dist.group.WORLD.group_name
    whole, part = zeros(2), zeros(1)
    operators.wait_tensor(operators.all_gather_into_tensor_out(tensor([3]), 2, name, out=whole))
    operators.wait_tensor(operators.reduce_scatter_tensor_out(whole, "sum", 2, name, out=part))
    assert (whole.tolist(), part.tolist()) == ([3, 3], [6])


@ranks(2)
def test_a_compiled_ddp_model():
    model = torch.compile(DistributedDataParallel(make_model()), backend="aot_eager")
    assert_trains_as_one_process(model, dist.get_rank(), 2)


@ranks(2)
def test_a_pipeline():
    rank, model, batch = dist.get_rank(), make_model(), make_batch()
    part = copy.deepcopy(model[:2] if rank == 0 else model[2:])
    stage = PipelineStage(part, rank, 2, torch.device(DEVICE))
    schedule = Schedule1F1B(stage, n_microbatches=4, loss_fn=nn.functional.mse_loss)
    schedule.step(batch) if rank == 0 else schedule.step(target=batch)
    nn.functional.mse_loss(model(batch), batch).backward()
    assert_close(next(part.parameters()).grad, model[2 * rank].weight.grad)


@pytest.mark.parametrize("is_async", [False, True])
@ranks(2)
def test_a_distributed_checkpoint(is_async):
    mesh = make_mesh((2,))
    state = {"weight": distribute_tensor(make_batch(), mesh, [Shard(0)])}
    if is_async:
        dcp.async_save(state, checkpoint_id="saved").result()
    else:
        dcp.save(state, checkpoint_id="saved")
    loaded = {"weight": distribute_tensor(zeros(8, 16), mesh, [Shard(1)])}
    dcp.load(loaded, checkpoint_id="saved")
    assert_close(loaded["weight"].full_tensor(), make_batch())
