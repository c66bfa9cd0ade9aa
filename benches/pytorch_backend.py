"""Compares rankwise with Gloo through torch.distributed, at 2 ranks, in the same processes.

With `--device cuda` the ranks share GPU 0, and the time to queue a call on NCCL is compared with
PyTorch's own backend too. It exits with 1 if a target is missed.
"""

import argparse
import functools
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import rankwise
import torch
import torch.distributed as dist
from peers.c10d_overhead import enqueue_us
from peers.gloo_bench import median_seconds, slowest
from torch.nn.parallel import DistributedDataParallel

SIZES = [8, 1 << 10, 64 << 10, 1 << 20, 16 << 20, 64 << 20]
ROUNDS = 5
DDP_LAYERS = 8
DDP_WIDTH = 1024
DDP_BATCH = 16


def compare(
    title: str,
    measure: Callable[[dist.ProcessGroup], float],
    peer: dist.ProcessGroup,
    ours: dist.ProcessGroup,
) -> float:
    """Alternates the two groups, and returns the median of the rounds' speed-ups."""
    peers_times, our_times = [], []
    for _ in range(ROUNDS):
        peers_times.append(measure(peer))
        our_times.append(measure(ours))
    ratio = statistics.median(a / b for a, b in zip(peers_times, our_times, strict=True))
    report(
        f"{title:24} {dist.get_backend(peer):>5} {statistics.median(peers_times) * 1e6:10.1f} us"
        f"   rankwise {statistics.median(our_times) * 1e6:10.1f} us   {ratio:6.2f} times as fast"
    )
    return ratio


def report(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)


def meets(title: str, ratio: float, target: float) -> bool:
    report(f"{title}: {ratio:.2f}; at least {target}: {'met' if ratio >= target else 'MISSED'}")
    return ratio >= target


def ddp_step_seconds(group: dist.ProcessGroup, device: str) -> float:
    layers = [torch.nn.Linear(DDP_WIDTH, DDP_WIDTH) for _ in range(DDP_LAYERS)]
    model = DistributedDataParallel(torch.nn.Sequential(*layers).to(device), process_group=group)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    batch = torch.randn(DDP_BATCH, DDP_WIDTH, device=device)
    times = []
    for _ in range(15):
        start = time.perf_counter()
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
        if batch.is_cuda:
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return float(slowest(statistics.median(times)))


def queueing_seconds(group: dist.ProcessGroup, is_async: bool) -> float:
    data = torch.zeros(256, device="cuda")

    def call() -> None:
        if work := dist.all_reduce(data, group=group, async_op=is_async):
            work.wait()

    return float(enqueue_us(call)) / 1e6


def run_rank(device: str) -> bool:
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    gloo, ours = dist.group.WORLD, dist.new_group(backend="rankwise")
    ratios = []
    for size in SIZES:
        measure = functools.partial(median_seconds, size, device=device)
        ratios.append(compare(f"all_reduce, {size} B", measure, gloo, ours))
    compare("a DDP step", functools.partial(ddp_step_seconds, device=device), gloo, ours)
    if device == "cpu":
        return meets("all_reduce, geometric mean", statistics.geometric_mean(ratios), 5)

    nccl = dist.new_group(backend="nccl")
    on_nccl = dist.new_group(backend="rankwise", pg_options=rankwise.Options(cuda_backend="nccl"))
    results = [meets("all_reduce at 64 MiB", ratios[-1], 30)]
    for title, is_async in {"queueing": False, "queueing, async_op": True}.items():
        queue = functools.partial(queueing_seconds, is_async=is_async)
        results.append(meets(title, compare(title, queue, nccl, on_nccl), 1))
    return all(results)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    device = parser.parse_args().device
    if "RANK" not in os.environ:
        launcher = [str(Path(sys.executable).with_name("rankwise")), "run", "--ranks", "2"]
        sharing = ["--share-gpu"] if device == "cuda" else []
        env = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
        return subprocess.call([*launcher, *sharing, "--", sys.executable, *sys.argv], env=env)
    is_missed = not run_rank(device) and dist.get_rank() == 0
    dist.destroy_process_group()
    return int(is_missed)


if __name__ == "__main__":
    sys.exit(main())
