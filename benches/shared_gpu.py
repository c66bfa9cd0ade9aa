"""Compares cuda-ipc with Gloo, NCCL and a bare prototype: an all-reduce of two ranks on one GPU.

Each contender waits for every call to complete, and times two calls at once. The ranks
alternate in arriving first, so single calls are alternately long and short, and their median would
be one or the other.
"""

import argparse
import json
import statistics
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from host import PEERS, run

# By size, the least speed-up over the faster of Gloo and NCCL.
TARGETS = {1 << 10: 1.5, 1 << 20: 2.5, 1 << 26: 50}
MAX_RATIO_TO_PROTOTYPE = 1.5
# The least speed-up of 100 coalesced all-reduces of 4 KiB over the same one by one.
MIN_COALESCING_GAIN = 20
# The least speed-up at 64 MiB of registered memory over an ordinary buffer.
MIN_REGISTERED_GAIN = 1.2


def time(command: Sequence[object]) -> dict[int, float]:
    rows = [json.loads(line) for line in run(command).splitlines() if line[:1] == "{"]
    return {row["bytes"]: row["median_us"] for row in rows}


def report_gain(title: str, plain_us: float, tuned_us: float, min_gain: float) -> bool:
    gain = plain_us / tuned_us
    missed = "" if gain >= min_gain else " MISSED"
    print(f"{title}: {plain_us:.0f} us and {tuned_us:.0f} us; speed-up {gain:.2f}{missed}")
    return gain >= min_gain


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", type=Path, help="the folder with both programs and the plugin")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    programs = args.programs.resolve()
    launcher = [programs / "rankwise", "run", "--ranks", 2, "--share-gpu", "--"]
    pytorch = [*launcher, sys.executable, PEERS / "c10d_shared_gpu.py"]
    with tempfile.TemporaryDirectory() as folder:
        source, prototype = PEERS / "shared_gpu_floor.cu", Path(folder, "prototype")
        run(["nvcc", "-O2", "-arch=native", source, "-lcuda", "-o", prototype])
        contenders: dict[str, Sequence[object]] = {
            "cuda-ipc": [*launcher, "env", "RANKWISE_BACKEND=cuda-ipc", programs / "shared-gpu"],
            "prototype": [prototype],
            "Gloo": [*pytorch, "gloo"],
            "NCCL": [*pytorch, "nccl"],
        }
        rounds = [{name: time(how) for name, how in contenders.items()} for _ in range(args.rounds)]
        many = json.loads(run([*contenders["cuda-ipc"], "--many"]))
        large = json.loads(run([*contenders["cuda-ipc"], "--registered"]))

    print(f"| Bytes | {' | '.join(contenders)} | Speed-up | Times the prototype |")
    is_met = True
    for size, min_gain in TARGETS.items():
        us = {name: statistics.median(row[name][size] for row in rounds) for name in contenders}
        gain = min(us["Gloo"], us["NCCL"]) / us["cuda-ipc"]
        cost = us["cuda-ipc"] / us["prototype"]
        holds = gain >= min_gain and cost <= MAX_RATIO_TO_PROTOTYPE
        times = " | ".join(f"{each:.0f} us" for each in us.values())
        print(f"| {size} | {times} | {gain:.1f} | {cost:.2f} |{'' if holds else ' MISSED'}")
        is_met &= holds

    title = "100 of 4 KiB, apart and coalesced"
    is_met &= report_gain(title, many["apart_us"], many["coalesced_us"], MIN_COALESCING_GAIN)
    title = "64 MiB, ordinary and registered"
    is_met &= report_gain(title, large["ordinary_us"], large["registered_us"], MIN_REGISTERED_GAIN)
    return int(not is_met)


if __name__ == "__main__":
    sys.exit(main())
