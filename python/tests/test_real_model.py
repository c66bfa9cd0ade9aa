"""A model from the hub trains with Gloo's losses. It downloads 350 MB."""

import json
import os

import pytest
import rankwise
import torch
import torch.distributed as dist
from ranks import DEVICE, REPOSITORY, run_ranks
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

MODEL = os.environ.get("RANKWISE_TEST_MODEL", "distilbert/distilgpt2")
VENDOR_PLUGIN = str(REPOSITORY / "target/debug/librankwise_acme.so")
OPTIONS = {
    "cpu": [None, rankwise.Options(cpu_backend=VENDOR_PLUGIN)],
    "cuda": [None, rankwise.Options(cuda_backend="nccl")],
}[DEVICE]


def train(wrapper, file):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    text = (REPOSITORY / "LICENSE-MIT").read_text()
    tokens = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt").input_ids
    batch = tokens[:, :64].chunk(2, dim=1)[dist.get_rank()].to(DEVICE)
    # Evaluation mode turns dropout off.
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(DEVICE).eval()
    if wrapper == "ddp":
        model = DistributedDataParallel(model)
    else:
        mesh = DeviceMesh.from_group(dist.group.WORLD, DEVICE)
        blocks = next(each for each in model.modules() if isinstance(each, torch.nn.ModuleList))
        for module in [*blocks, model]:
            fully_shard(module, mesh=mesh)
    optimizer = torch.optim.SGD(model.parameters(), lr=2e-5)
    losses = []
    for _ in range(3):
        optimizer.zero_grad()
        loss = model(batch, labels=batch).loss
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    if dist.get_rank() == 0:
        file.write_text(json.dumps(losses))


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp2"])
def test_the_losses_are_gloos(wrapper, tmp_path):
    def losses_on(backend, options):
        run_ranks(2, lambda: train(wrapper, tmp_path / "losses"), backend, pg_options=options)
        return json.loads((tmp_path / "losses").read_text())

    expected = losses_on("gloo", None)
    # The loss falls by far more than the tolerance below, so wrong gradients would show.
    assert expected[-1] < 0.999 * expected[0]
    for options in OPTIONS:
        losses = losses_on("rankwise", options)
        print(wrapper, options, losses, expected)
        assert losses == pytest.approx(expected, rel=1e-5), options
