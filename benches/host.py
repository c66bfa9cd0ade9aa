"""Compares the shm backend with Open MPI and MPICH on two cores.

A trial times the contenders one after another at one size. The latency between the cores is probed
before and after each of them, and the trial counts only if that latency was steady. Otherwise the
figures would reflect the machine and not the libraries.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

SIZES = {"8 B": 8, "1 KiB": 1 << 10, "64 KiB": 1 << 16}
SIZES |= {"1 MiB": 1 << 20, "16 MiB": 1 << 24, "64 MiB": 1 << 26}
PACKAGES = {"openmpi": "openmpi=5", "mpich": "mpich"}
TITLES = {"rankwise": "rankwise", "openmpi": "Open MPI", "mpich": "MPICH"}
MAX_DRIFT = 1.3
ATTEMPTS = 100
PEERS = Path(__file__).resolve().with_name("peers")


@dataclass
class Row:
    """One comparison with MPI."""

    mpi_op: str
    # The least speed-up over the faster MPI at 2 ranks, as a geometric mean over the sizes.
    target: float
    # The least speed-up at any one size.
    floor: float = 0.0


# `rankwise bench` times these.
COLLECTIVES = {
    "all_reduce": Row("all_reduce_inplace", 2.4, floor=1.0),
    "reduce_scatter": Row("reduce_scatter", 1.8),
    "broadcast": Row("broadcast", 1.8),
    "all_gather": Row("all_gather", 1.4),
    "all_to_all": Row("all_to_all", 1.2),
}
# The program `patterns` times these, at 2 ranks only.
PATTERNS = {
    "started": Row("all_reduce_inplace", 1.5),
    "overlap": Row("overlap", 1.0),
    "send_recv": Row("pingpong", 1.3, floor=0.9),
    "link": Row("pingpong", 1.0),
}
ROWS = COLLECTIVES | PATTERNS


@dataclass
class Feature:
    """A pattern that is compared with another of rankwise's own."""

    baseline: str
    sizes: dict[str, int]
    # The least speed-up at any one size.
    floor: float


FEATURES = {
    "registered": Feature("rewritten", dict(list(SIZES.items())[2:]), 1.2),
    "coalesced": Feature("apart", {"8 B": 8, "256 B": 256, "4 KiB": 4 << 10}, 1.0),
}


def run(command: Sequence[object]) -> str:
    return subprocess.check_output(list(map(str, command)), text=True, timeout=900)


def install_mpi(tools: Path, name: str) -> None:
    prefix = tools / name
    if not (prefix / "include/mpi.h").exists():
        run(["micromamba", "create", "-yq", "-p", prefix, "-c", "conda-forge", PACKAGES[name]])
    paths = [f"-I{prefix}/include", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib"]
    run(["cc", "-O2", PEERS / "mpi_bench.c", *paths, "-lmpi", "-o", prefix / "mpi_bench"])


def bench_arguments(backend: str, op: str, size: int) -> list[str]:
    """The arguments with which `rankwise` times what mpi_bench.c does."""
    placement = "in-place" if op in ("all_reduce", "broadcast") else "out-of-place"
    flags = f"-b {size} -e {size} --placement {placement} --backend {backend}"
    return ["bench", op, "--json", *flags.split()]


@dataclass
class Bench:
    rankwise: Path
    tools: Path
    plot: Path | None

    def install(self) -> None:
        self.tools.mkdir(parents=True, exist_ok=True)
        run(["cc", "-O2", "-pthread", PEERS / "core_latency.c", "-o", self.tools / "core_latency"])
        for name in PACKAGES:
            install_mpi(self.tools, name)

    def time_pattern(self, pattern: str, size: int) -> float:
        launcher = [self.rankwise, "run", "--ranks", 2, "--backend", "shm"]
        line = run([*launcher, self.rankwise.with_name("patterns"), pattern, size])
        return float(json.loads(line)["median_us"])

    def time(self, contender: str, op: str, size: int, ranks: int) -> float:
        if contender not in TITLES:
            return self.time_pattern(contender, size)
        if contender == "rankwise" and op in PATTERNS:
            return self.time_pattern(op, size)
        if contender == "rankwise":
            command = [self.rankwise, *bench_arguments("shm", op, size), "--ranks", ranks]
            return float(json.loads(run(command))["median_us"])
        if contender == "mpich":
            flags = "-launcher fork -hosts 127.0.0.1 -iface lo -bind-to core"
        else:
            flags = "--allow-run-as-root --mca pml ob1 --mca btl self,sm --bind-to "
            flags += "core" if ranks == 2 else "none --oversubscribe --mca mpi_yield_when_idle 1"
        prefix = self.tools / contender
        program = [prefix / "mpi_bench", ROWS[op].mpi_op, size]
        row = json.loads(run([prefix / "bin/mpiexec", "-n", ranks, *flags.split(), *program]))
        return float(row["median_us"])

    def trial(self, contenders: list[str], op: str, size: int, ranks: int) -> dict[str, float]:
        """Times each contender once, all at one latency between the cores."""
        for _ in range(ATTEMPTS):
            times = {}
            probes = [float(run([self.tools / "core_latency"]))]
            for contender in contenders:
                times[contender] = self.time(contender, op, size, ranks)
                probes.append(float(run([self.tools / "core_latency"])))
            if max(probes) <= MAX_DRIFT * min(probes):
                return times | {"latency": statistics.mean(probes)}
        sys.exit(f"the latency between the cores never held still ({probes}); is the machine idle?")

    def draw(self, medians: dict[str, list[float]]) -> str:
        # At two ranks, an all-reduce's bus bandwidth is its size over its time.
        points = [
            {"line": TITLES[name], "bytes": size, "median_us": us, "busbw_gbps": size / us / 1e3}
            for name, row in medians.items()
            for size, us in zip(SIZES.values(), row, strict=True)
        ]
        command = [
            str(self.rankwise.with_name("plot")),
            "all_reduce of f32, 2 ranks on one machine",
        ]
        return subprocess.check_output(command, input=json.dumps(points), text=True)

    def compare(self, op: str, ranks: int, rounds: int) -> bool:
        if op in FEATURES:
            feature = FEATURES[op]
            ours, peers, sizes = op, [feature.baseline], feature.sizes
            target = floor = feature.floor
        else:
            # MPICH only spins, which makes it unusable with more ranks than cores.
            peers = ["openmpi", "mpich"] if ranks == 2 else ["openmpi"]
            ours, sizes = "rankwise", SIZES
            target, floor = ROWS[op].target if ranks == 2 else 1.0, ROWS[op].floor
        names = [ours, *peers]
        orders = [names[n % len(names) :] + names[: n % len(names)] for n in range(rounds)]
        trials = [
            [self.trial(order, op, size, ranks) for size in sizes.values()] for order in orders
        ]
        by_size = list(zip(*trials, strict=True))

        print(f"\n| {op}, {ranks} ranks, us | {' | '.join(sizes)} |\n|---|{'--:|' * len(sizes)}")
        medians = {
            name: [statistics.median(trial[name] for trial in size) for size in by_size]
            for name in names
        }
        for name, row in medians.items():
            print(f"| {name} | {' | '.join(f'{us:.{2 if us < 100 else 0}f}' for us in row)} |")
        if self.plot and (op, ranks) == ("all_reduce", 2):
            self.plot.write_text(self.draw(medians))
        gains = [
            min(statistics.median(trial[peer] / trial[ours] for trial in size) for peer in peers)
            for size in by_size
        ]
        print(f"| speed-up | {' | '.join(f'{gain:.2f}' for gain in gains)} |")

        mean = statistics.geometric_mean(gains)
        is_met = mean >= target and min(gains) >= floor
        at_each_size = f" and {floor} at each size" if floor else ""
        latencies = [trial["latency"] for size in by_size for trial in size]
        print(
            f"\nGeometric mean {mean:.2f}, target {target}{at_each_size}:"
            f" {'met' if is_met else 'MISSED'}."
            f" Core to core: {min(latencies):.0f} to {max(latencies):.0f} ns.",
            flush=True,
        )
        return is_met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rankwise", type=Path, help="a release build of the program")
    parser.add_argument("tools", type=Path, help="a folder to install the two MPIs in")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--ops", nargs="+", choices=[*ROWS, *FEATURES], default=[*ROWS, *FEATURES])
    parser.add_argument("--ranks", nargs="+", type=int, choices=[2, 4], default=[2, 4])
    parser.add_argument("--plot", type=Path, help="draw all_reduce at 2 ranks into this SVG file")
    args = parser.parse_args()

    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    bench = Bench(args.rankwise.resolve(), args.tools.resolve(), args.plot)
    bench.install()
    met = [
        bench.compare(op, ranks, args.rounds)
        for ranks in args.ranks
        for op in args.ops
        if ranks == 2 or op in COLLECTIVES
    ]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
