"""Compares the host's cost of a GPU all-reduce with bare NCCL, cudarc's wrapper and PyTorch.

Two ranks share one GPU, and all contenders use the NCCL that PyTorch ships.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import sysconfig
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple


class Target(NamedTuple):
    """The most that one of our contenders may cost, as a multiple of a peer's cost."""

    ours: str
    peer: str
    max_ratio: float


TARGETS = [
    Target("rankwise_pointers", "bare_nccl", 1.15),
    Target("rankwise_slices", "cudarc_wrapper", 1.05),
    Target("rankwise_slices", "pytorch", 0.4),
    Target("rankwise_then", "pytorch_then", 0.4),
]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", type=Path, help="the folder with rankwise and gpu-overhead")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    nccl = Path(sysconfig.get_path("purelib"), "nvidia/nccl/lib/libnccl.so.2")
    if not nccl.exists():
        parser.error(f"{nccl} is missing; run this with a Python that has PyTorch for CUDA")
    programs = args.programs.resolve()
    launcher = [programs / "rankwise", "run", "--ranks", "2", "--share-gpu", "--"]
    peer = Path(__file__).with_name("peers") / "c10d_overhead.py"
    times: dict[str, list[float]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        # cudarc's wrapper opens the library by this name.
        Path(folder, "libnccl.so").symlink_to(nccl)
        env = os.environ | {
            "LD_LIBRARY_PATH": f"{folder}:{os.environ.get('LD_LIBRARY_PATH', '')}".rstrip(":"),
            "RANKWISE_BACKEND": f"nccl:{nccl}",
        }
        for _ in range(args.rounds):
            for command in ([programs / "gpu-overhead"], [sys.executable, peer]):
                output = subprocess.check_output([*launcher, *command], env=env, text=True)
                for row in (json.loads(line) for line in output.splitlines() if line[:1] == "{"):
                    times[row["name"]].append(row["enqueue_us"])

    for name, rounds in times.items():
        each = " ".join(f"{time:.2f}" for time in rounds)
        print(f"{name:18} {statistics.median(rounds):7.2f} us   (rounds: {each})")
    missed = False
    for ours, theirs, max_ratio in TARGETS:
        ratio = statistics.median(a / b for a, b in zip(times[ours], times[theirs], strict=True))
        missed |= ratio > max_ratio
        outcome = "MISSED" if ratio > max_ratio else "met"
        print(f"{ours} / {theirs} = {ratio:.3f}; at most {max_ratio}: {outcome}")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
