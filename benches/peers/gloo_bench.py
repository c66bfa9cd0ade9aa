"""Times Gloo's all_reduce in place, as mpi_bench.c times MPI's, and prints JSON for each size.

Run it once for each rank, with torchrun's variables set. The arguments are the sizes in bytes.
"""

import json
import statistics
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist

SAMPLING_SECONDS = 0.15
MIN_SAMPLE_SECONDS = 500e-6
MIN_SAMPLES = 7


def slowest(seconds: float) -> float:
    value = torch.tensor([seconds], dtype=torch.float64)
    dist.all_reduce(value, dist.ReduceOp.MAX)
    return float(value.item())


def check(data: torch.Tensor, group: dist.ProcessGroup | None) -> None:
    ranks = dist.get_world_size()
    base = torch.arange(1, 1022, dtype=torch.float32).repeat(len(data) // 1021 + 1)[: len(data)]
    data.copy_(base + 1024 * dist.get_rank())
    dist.all_reduce(data, group=group)
    if not torch.equal(data.cpu(), base * ranks + 512 * ranks * (ranks - 1)):
        sys.exit(f"the sum of {dist.get_backend(group)} is wrong")


def sample(data: torch.Tensor, group: dist.ProcessGroup | None, batch: int) -> float:
    dist.barrier(group)
    start = time.perf_counter()
    for _ in range(batch):
        dist.all_reduce(data, group=group)
    if data.is_cuda:
        torch.cuda.synchronize()
    return slowest((time.perf_counter() - start) / batch)


def median_seconds(size: int, group: dist.ProcessGroup | None = None, device: str = "cpu") -> float:
    data = torch.empty(size // 4, device=device)
    check(data, group)
    # Repeated sums of zero stay finite.
    data.zero_()
    batch = 1
    while min(sample(data, group, batch), sample(data, group, batch)) * batch < MIN_SAMPLE_SECONDS:
        batch *= 2
    samples: list[float] = []
    start = time.perf_counter()
    while len(samples) < MIN_SAMPLES or slowest(time.perf_counter() - start) < SAMPLING_SECONDS:
        samples.append(sample(data, group, batch))
    check(data, group)
    return statistics.median(samples)


def main() -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", timeout=timedelta(seconds=60))
    for size in map(int, sys.argv[1:]):
        row = {"bytes": size, "median_us": median_seconds(size) * 1e6}
        if dist.get_rank() == 0:
            print(json.dumps(row), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
