"""Errors have a kind, the ranks at fault, and the application's lines."""

import contextlib
import ctypes
import os
import pickle
import signal
import threading
import time
from datetime import timedelta

import pytest
import rankwise
import torch
import torch.distributed as dist
from ranks import BIN, DEVICE, error_of, next_line, on_cpu, on_gpu, ranks, run_script, tensor, zeros
from torch.nn.parallel import DistributedDataParallel

DESTROY = "dist.destroy_process_group()"


def wait_for_file(name):
    while not os.path.exists(name):
        time.sleep(0.01)


def touch(name):
    open(name, "w").close()


@ranks(3)
def test_a_mismatch_names_each_ranks_line():
    def diverge():
        lines.append(next_line())
        first = lambda: dist.all_reduce(zeros(4))  # noqa: E731
        lines.append(next_line())
        second = lambda: dist.broadcast(zeros(2), 0)  # noqa: E731
        (second if dist.get_rank() == 1 else first)()

    lines = []
    error = error_of(diverge)
    assert (error.kind, error.ranks) == ("Mismatch", [1])
    assert all(line in str(error) for line in lines), error
    assert "site-packages" not in str(error)
    copy = pickle.loads(pickle.dumps(error))
    assert (str(copy), copy.ranks) == (str(error), [1])


@ranks(3)
def test_shapes_are_compared():
    error = error_of(lambda: dist.all_reduce(zeros(3, 2) if dist.get_rank() == 2 else zeros(2, 3)))
    assert (error.kind, error.ranks) == ("Mismatch", [2])
    assert "shape [2, 3]" in str(error) and "shape [3, 2]" in str(error)


@on_gpu
@ranks(2)
def test_a_failure_on_the_gpu_ends_a_collective_on_the_host():
    def job():
        dist.all_reduce(zeros(1 + dist.get_rank()))
        if dist.get_rank() == 0:
            dist.all_reduce(torch.zeros(1))

    if dist.get_rank() == 0:
        assert error_of(job).kind == "Mismatch"
        touch("checked")
    else:
        with contextlib.suppress(rankwise.Error):
            job()
        wait_for_file("checked")
    os._exit(0)


@ranks(2)
def test_types_that_move_as_bytes_are_compared():
    dtype = [torch.float8_e4m3fnuz, torch.float8_e5m2fnuz][dist.get_rank()]
    whole, part = zeros(2, dtype=dtype), zeros(1, dtype=dtype)
    assert error_of(lambda: dist.all_gather_into_tensor(whole, part)).kind == "Mismatch"


@on_cpu
@ranks(2)
def test_messages_that_cross_are_never_swapped():
    if dist.get_rank() == 0:
        dist.isend(tensor([1]), 1, tag=1)
        wait_for_file("checked")
        os._exit(0)
    error = error_of(lambda: dist.recv(zeros(1), 0, tag=2))
    assert (error.kind, error.ranks) == ("Mismatch", [0, 1])
    assert "tag 1" in str(error) and "tag 2" in str(error)
    touch("checked")


@ranks(3)
def test_a_subgroups_error_has_global_ranks():
    pair = dist.new_group([1, 2], timeout=timedelta(seconds=5))
    if dist.get_rank() == 2:
        wait_for_file("checked")
    if dist.get_rank() > 0:
        error = error_of(lambda: dist.barrier(pair))
        assert (error.kind, error.ranks) == ("Timeout", [2])
        touch("checked")
    dist.barrier()


@ranks(2)
def test_refused_calls_say_why_and_leave_the_group_usable():
    peer = 1 - dist.get_rank()
    refused = {
        "any source": lambda: dist.recv(zeros(1)),
        "sparse": lambda: dist.all_reduce(zeros(2).to_sparse()),
        "itself": lambda: dist.group.WORLD.send([zeros(1)], 1 - peer, 0),
        "has no sum": lambda: dist.all_reduce(zeros(1, dtype=torch.float8_e4m3fnuz)),
        "for 2 ranks": lambda: dist.all_gather([zeros(1)], zeros(1)),
        "does not split": lambda: dist.all_to_all_single(zeros(2), zeros(2), [3, -1], [1, 1]),
        "elements": lambda: dist.all_gather_into_tensor(zeros(3), zeros(1)),
    }
    for text, call in refused.items():
        error = error_of(call)
        assert error.kind in ("InvalidArgument", "Unsupported") and error.ranks == []
        assert text in str(error) and __file__ in str(error), error
    dist.all_reduce(value := tensor([1]))
    assert value.item() == 2


@on_cpu
@ranks(2)
def test_a_failure_in_ddps_backward_pass_is_ours_and_names_that_line():
    model = DistributedDataParallel(torch.nn.Linear(2, 2))
    loss = model(zeros(2)).sum()
    with pytest.raises(rankwise.Error) as raised:
        line = next_line()
        loss.backward() if dist.get_rank() == 0 else dist.barrier()
    assert raised.value.kind == "Mismatch" and str(raised.value).count(line) == 2


@on_cpu
@ranks(2)
def test_a_wait_that_runs_out_leaves_the_work_running():
    if dist.get_rank() == 1:
        wait_for_file("waited")
    work = dist.all_reduce(value := tensor([1]), async_op=True)
    if dist.get_rank() == 0:
        assert error_of(lambda: work.wait(timedelta(milliseconds=100))).kind == "Timeout"
        assert not work.is_completed()
        touch("waited")
    work.wait()
    assert work.is_completed() and value.item() == 2


def behind_started_work():
    dist.barrier(async_op=True)
    dist.barrier()


BLOCKING_CALLS = {
    "blocking": lambda: dist.all_reduce(torch.zeros(1)),
    "started": lambda: dist.all_reduce(torch.zeros(1), async_op=True).wait(),
    "behind started work": behind_started_work,
    "recv": lambda: dist.recv(torch.zeros(1), 1),
    "new_group": lambda: dist.new_group([0, 1]),
}


def press_ctrl_c_soon():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()


@pytest.mark.parametrize("name", BLOCKING_CALLS)
@ranks(2)
def test_ctrl_c_ends_a_blocked_call(name):
    if dist.get_rank() == 0:
        with pytest.raises(KeyboardInterrupt):
            press_ctrl_c_soon()
            BLOCKING_CALLS[name]()
        touch("interrupted")
    wait_for_file("interrupted")
    if dist.get_rank() == 1 and name == "blocking":
        error = error_of(dist.barrier)
        assert (error.kind, error.ranks) == ("Aborted", [0])
    touch(f"done {dist.get_rank()}")
    wait_for_file("done 1")
    os._exit(0)


@ranks(2)
def test_the_applications_own_handler_runs_after_the_call():
    seen = []
    if dist.get_rank() == 0:
        press_ctrl_c_soon()
        signal.signal(signal.SIGINT, lambda *_: seen.append("signal"))
    else:
        time.sleep(1.5)
    dist.barrier()
    while dist.get_rank() == 0 and not seen:
        time.sleep(0.01)


def test_a_rank_that_holds_the_gil_is_not_taken_for_dead(monkeypatch):
    @ranks(2)
    def job():
        if dist.get_rank() == 0:
            ctypes.PyDLL(None).sleep(7)
        dist.barrier()

    monkeypatch.setenv("RANKWISE_HEARTBEAT_TIMEOUT", "4")
    job()


@on_cpu
@ranks(2)
def test_a_forked_child_cannot_use_the_group():
    if (child := os.fork()) == 0:
        os._exit("forked" not in str(error_of(lambda: dist.all_reduce(zeros(1)))))
    assert os.waitpid(child, 0)[1] == 0
    dist.barrier()


@ranks(2)
def test_a_job_can_start_again_after_a_failure():
    rank = dist.get_rank()
    assert error_of(lambda: dist.all_reduce(zeros(1 + rank))).kind == "Mismatch"
    dist.destroy_process_group()
    store = f"file://{os.getcwd()}/second"
    dist.init_process_group("rankwise", init_method=store, rank=rank, world_size=2)
    dist.all_reduce(value := tensor([1]))
    assert value.item() == 2


@pytest.mark.parametrize("cleanup", ["pass", DESTROY, f"dist.irecv(torch.zeros(1), 0); {DESTROY}"])
def test_a_rank_that_dies_of_an_exception_tells_its_peers_which(cleanup, tmp_path):
    # The launcher stops the other ranks when one fails, so the shell hides this one's status.
    launcher = [BIN / "rankwise", "run", "--ranks", "2", "--", "sh", "-c", '"$@"; true', "sh"]
    source = f"""
        import torch, torch.distributed as dist
        dist.init_process_group("rankwise")
        dist.all_reduce(torch.zeros(1, device="{DEVICE}"))
        if dist.get_rank() == 1:
            try:
                raise ValueError("no such file: é")
            finally:
                {cleanup}
        try:
            dist.barrier()
        except RuntimeError as error:
            print("peer", error.ranks, repr(str(error)))
    """
    output = run_script(tmp_path, source, launcher).stdout
    [report] = [line for line in output.splitlines() if "peer [1]" in line]
    assert "ValueError: no such file: é" in report and "job.py:6" in report, output
