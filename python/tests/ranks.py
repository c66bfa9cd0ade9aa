"""Runs a test as several ranks. `RANKWISE_TEST_DEVICE=cuda` puts its tensors on GPU 0."""

import functools
import inspect
import multiprocessing
import multiprocessing.connection
import os
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import pytest
import rankwise
import torch
import torch.distributed as dist

DEADLINE_SECONDS = 300
DEVICE = os.environ.get("RANKWISE_TEST_DEVICE", "cpu")
BIN = Path(sys.executable).parent
REPOSITORY = Path(__file__).parents[2]

on_cpu = pytest.mark.skipif(DEVICE != "cpu", reason="it is about CPU tensors")
on_gpu = pytest.mark.skipif(DEVICE != "cuda", reason="it needs a GPU")


def run_ranks(size, function, backend="rankwise", **init_arguments):
    """Forks the ranks, which saves importing PyTorch in each. `backend=None` makes no group."""
    with tempfile.TemporaryDirectory() as folder:

        def as_rank(rank):
            torch.set_num_threads(1)
            os.chdir(folder)
            # NCCL takes ranks that share a GPU only if they seem to be on different machines.
            os.environ.update(NCCL_HOSTID=f"rank-{rank}", NCCL_SOCKET_IFNAME="lo", RANK=str(rank))
            if backend is not None:
                store = f"file://{folder}/store"
                dist.init_process_group(
                    backend, init_method=store, rank=rank, world_size=size, **init_arguments
                )
            function()
            if dist.is_initialized():
                dist.destroy_process_group()

        fork = multiprocessing.get_context("fork")
        processes = [fork.Process(target=as_rank, args=(rank,)) for rank in range(size)]
        deadline = time.monotonic() + DEADLINE_SECONDS
        try:
            for process in processes:
                process.start()
            running = list(processes)
            while running and not any(process.exitcode for process in processes):
                sentinels = [process.sentinel for process in running]
                assert multiprocessing.connection.wait(sentinels, deadline - time.monotonic())
                running = [process for process in running if process.is_alive()]
            assert [process.exitcode for process in processes] == [0] * size
        finally:
            for process in processes:
                process.kill()
                process.join()


def ranks(size, **arguments):
    def decorate(test):
        @functools.wraps(test)
        def run(**fixtures):
            run_ranks(size, lambda: test(**fixtures), **arguments)

        return run

    return decorate


def tensor(values, dtype=torch.float32):
    return torch.tensor(values, device=DEVICE).to(dtype)


def zeros(*shape, dtype=torch.float32):
    return torch.zeros(*shape, dtype=dtype, device=DEVICE)


def next_line():
    """The line after the caller's, as errors show it."""
    caller = inspect.currentframe().f_back
    return f"{caller.f_code.co_filename}:{caller.f_lineno + 1}"


def error_of(call):
    """On a GPU a failure may show only at a later call."""
    with pytest.raises(rankwise.Error) as raised:
        call()
        for _ in range(1000 if DEVICE == "cuda" else 0):
            dist.barrier()
            time.sleep(0.01)
    return raised.value


def run_program(command, folder, env=None):
    """Returns the exit status and all output, and leaves no process behind."""
    with subprocess.Popen(
        command,
        cwd=folder,
        env=os.environ | {"OMP_NUM_THREADS": "1"} | (env or {}),
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    ) as process:
        try:
            output, _ = process.communicate(timeout=DEADLINE_SECONDS)
        except subprocess.TimeoutExpired:
            # Both launchers pass this on to their ranks.
            os.killpg(process.pid, signal.SIGTERM)
            raise
    return subprocess.CompletedProcess(command, process.returncode, output)


def run_script(folder, source, launcher=(BIN / "rankwise", "run", "--ranks", "2", "--"), env=None):
    (folder / "job.py").write_text(textwrap.dedent(source).lstrip("\n"))
    return run_program([*launcher, sys.executable, "job.py"], folder, env)
