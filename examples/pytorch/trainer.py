"""Trains a small model, and hands its weights to the job's other ranks, which run server.rs."""

import os

import torch
import torch.distributed as dist


def report(what: str, values: torch.Tensor) -> None:
    """Prints the sum of each value's bits times its position."""
    bits = values.view(torch.int32).tolist()
    checksum = sum(at * word for at, word in enumerate(bits, 1)) % 2**32
    print(f"rank {dist.get_rank()} (PyTorch {torch.__version__}): {what}={checksum:08x}")


def main() -> None:
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    # With `device_id`, a later `new_group` would wait for the Rust ranks, which cannot take part.
    dist.init_process_group("nccl")

    layers = [torch.nn.Linear(256, 1024), torch.nn.GELU(), torch.nn.Linear(1024, 256)]
    model = torch.nn.Sequential(*layers).to(device)
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(20):
        batch = torch.randn(64, 256, device=device)
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(batch), batch).backward()
        optimizer.step()

    weights = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    dist.broadcast(torch.tensor([weights.numel()], device=device), src=0)
    dist.broadcast(weights, src=0)
    report("weights", weights)

    dist.all_reduce(weights)
    report("sum", weights)
    dist.barrier(device_ids=[device.index])
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
