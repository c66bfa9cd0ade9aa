"""Compares the tcp backend with Open MPI and Gloo, at two ranks over loopback TCP.

Each round times the contenders one after another, and a figure is the best median of all rounds.
Other load can only slow a contender down, so its best round is the nearest to its own speed.
"""

import argparse
import json
import os
import statistics
import sys
from dataclasses import dataclass
from pathlib import Path

from host import PEERS, ROWS, SIZES, bench_arguments, install_mpi, run

# The least speed-up over each peer, as a geometric mean over the sizes.
TARGETS = {
    "all_reduce": {"Open MPI": 1.2, "Gloo": 3.0},
    "reduce_scatter": {"Open MPI": 1.0},
    "broadcast": {"Open MPI": 1.0},
    "all_gather": {"Open MPI": 1.0},
    "all_to_all": {"Open MPI": 1.0},
}
OPEN_MPI_FLAGS = (
    "-n 2 --allow-run-as-root --bind-to core"
    " --mca pml ob1 --mca btl self,tcp --mca btl_tcp_if_include lo"
)


@dataclass
class Bench:
    rankwise: Path
    tools: Path

    def time(self, contender: str, op: str) -> list[float]:
        """Returns the median microseconds at each size. A wrong result fails the program."""
        sizes = SIZES.values()
        launcher = [self.rankwise, "run", "--ranks", 2, "--"]
        if contender == "rankwise":
            # Each rank gets a core, as under Open MPI. Gloo's threads would have to share it.
            first, second = sorted(os.sched_getaffinity(0))
            pin = f'exec taskset -c $((RANK == 0 ? {first} : {second})) "$@"'
            rank = [*launcher, "sh", "-c", pin, "sh", self.rankwise]
            output = "".join(run([*rank, *bench_arguments("tcp", op, size)]) for size in sizes)
        elif contender == "Gloo":
            python = ["env", "GLOO_SOCKET_IFNAME=lo", self.tools / "torch/bin/python"]
            output = run([*launcher, *python, PEERS / "gloo_bench.py", *sizes])
        else:
            prefix = self.tools / "openmpi"
            program = [prefix / "mpi_bench", ROWS[op].mpi_op]
            output = run([prefix / "bin/mpiexec", *OPEN_MPI_FLAGS.split(), *program, *sizes])
        # The launcher puts the rank before each line.
        return [json.loads(line[line.index("{") :])["median_us"] for line in output.splitlines()]

    def compare(self, op: str, rounds: int) -> bool:
        names = ["rankwise", *TARGETS[op]]
        best = {name: [float("inf")] * len(SIZES) for name in names}
        for turn in range(rounds):
            first = turn % len(names)
            for name in names[first:] + names[:first]:
                times = zip(best[name], self.time(name, op), strict=True)
                best[name] = [min(pair) for pair in times]

        print(f"\n| {op}, us | {' | '.join(SIZES)} | Mean |\n|---|{'--:|' * (len(SIZES) + 1)}")
        for name, row in best.items():
            print(f"| {name} | {' | '.join(f'{us:.{1 if us < 100 else 0}f}' for us in row)} | |")
        are_met = []
        for peer, target in TARGETS[op].items():
            gains = [
                theirs / ours for theirs, ours in zip(best[peer], best["rankwise"], strict=True)
            ]
            mean = statistics.geometric_mean(gains)
            are_met.append(mean >= target)
            cells = " | ".join(f"{gain:.2f}" for gain in gains)
            verdict = f"target {target}: {'met' if are_met[-1] else 'MISSED'}"
            print(f"| speed-up over {peer} | {cells} | {mean:.2f}, {verdict} |", flush=True)
        return all(are_met)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rankwise", type=Path, help="a release build of the program")
    parser.add_argument("tools", type=Path, help="the folder that has PyTorch, and gets Open MPI")
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--ops", nargs="+", choices=TARGETS, default=list(TARGETS))
    args = parser.parse_args()

    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    bench = Bench(args.rankwise.resolve(), args.tools.resolve())
    install_mpi(bench.tools, "openmpi")
    met = [bench.compare(op, args.rounds) for op in args.ops]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
