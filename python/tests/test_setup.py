"""Installing, launching, and choosing backends."""

import os
import socket
import sys

import pytest
import rankwise
import torch.distributed as dist
from ranks import BIN, DEVICE, REPOSITORY, on_cpu, ranks, run_program, run_ranks, run_script, tensor

LAUNCHERS = {
    "torchrun": [sys.executable, "-m", "torch.distributed.run", "--no-python"]
    + ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    + ["--local-addr=127.0.0.1"],
    "rankwise run": [BIN / "rankwise", "run", "--ranks", "2", "--"],
}


def check_sum(group=None):
    dist.all_reduce(value := tensor([1]), group=group)
    assert value.item() == dist.get_world_size(group)


def host_backend_of(group):
    return group._get_backend(tensor([0]).device)._group._host.backend_name


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_a_script_needs_no_import_and_can_start_twice(launcher, tmp_path):
    source = f"""
        import torch, torch.distributed as dist
        for last in (False, True):
            dist.init_process_group("rankwise")
            value = torch.ones(1, device="{DEVICE}")
            dist.all_reduce(value)
            print(f"sum={{value.item()}}", flush=True)
            if not last:
                dist.destroy_process_group()
    """
    result = run_script(tmp_path, source, LAUNCHERS[launcher])
    assert result.returncode == 0 and result.stdout.count("sum=2.0") == 4, result.stdout
    assert "rankwise:" not in result.stdout


@on_cpu
def test_the_examples_do_what_the_readme_says(tmp_path):
    def output_of(example):
        script = REPOSITORY / "examples/pytorch" / example
        command = [BIN / "rankwise", "run", "--ranks", "3", "--", sys.executable, script]
        return run_program(command, tmp_path).stdout.replace(f"{REPOSITORY}/", "")

    assert "weight=3.000" in output_of("ddp.py")
    shown = (REPOSITORY / "README.md").read_text().split("rankwise.Error: ")[1].split("```")[0]
    output = output_of("mismatch.py")
    assert all(line in output for line in shown.splitlines()), output


@on_cpu
def test_importing_torch_loads_no_native_code_and_leaves_gloo_alone(tmp_path):
    source = """
        import sys, torch, torch.distributed as dist
        assert "rankwise._native" not in sys.modules
        for backend in ("cpu:gloo", "gloo"):
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
            assert dist.group.WORLD.name() == "gloo", dist.group.WORLD.name()
            dist.barrier()
            dist.destroy_process_group()
    """
    result = run_script(tmp_path, source, launcher=[])
    assert result.returncode == 0, result.stdout


def test_the_wheel_brings_the_program_and_its_plugins(tmp_path):
    output = run_program([BIN / "rankwise", "doctor"], tmp_path).stdout
    assert "librankwise_cuda_ipc.so" in output and "librankwise_ncclx.so" in output, output


@pytest.mark.parametrize("is_applications", [False, True])
def test_a_store_that_rank_zero_hosts_can_be_used_again(is_applications):
    def job():
        rank = int(os.environ["RANK"])
        meeting = {"init_method": f"tcp://localhost:{port}"}
        if is_applications:
            meeting = {"store": dist.TCPStore("localhost", port, 2, is_master=rank == 0)}
        for _ in range(3):
            dist.init_process_group("rankwise", rank=rank, world_size=2, **meeting)
            check_sum()
            dist.destroy_process_group()

    with socket.create_server(("localhost", 0)) as free:
        port = free.getsockname()[1]
    run_ranks(2, job, backend=None)


@on_cpu
@ranks(3, backend="gloo")
def test_one_group_of_a_gloo_job_can_be_ours():
    pair = dist.new_group([0, 2], backend="rankwise")
    if dist.get_rank() != 1:
        check_sum(pair)
    dist.barrier()


@on_cpu
@pytest.mark.parametrize(
    ("variables", "options", "expected"),
    [
        ({}, None, "shm"),
        ({"RANKWISE_BACKEND": "tcp"}, None, "tcp"),
        ({"RANKWISE_BACKEND": "shm", "RANKWISE_CPU_BACKEND": " tcp "}, None, "tcp"),
        ({"RANKWISE_CPU_BACKEND": "tcp"}, rankwise.Options(cpu_backend="shm"), "shm"),
    ],
)
def test_a_variable_or_an_option_selects_the_backend(variables, options, expected, monkeypatch):
    @ranks(2, pg_options=options)
    def job():
        other = dist.new_group(pg_options=rankwise.Options(cpu_backend="tcp"))
        for group, name in {
            dist.group.WORLD: expected,
            dist.new_group(): expected,
            other: "tcp",
        }.items():
            assert host_backend_of(group) == name
            check_sum(group)

    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    job()


@pytest.mark.parametrize(
    ("options", "text"),
    [
        (rankwise.Options(cpu_backend="nosuch"), "cpu_backend: "),
        (rankwise.Options(cuda_backend="shm"), "works on host memory"),
        ("tcp", "give a rankwise.Options"),
    ],
)
@ranks(1, backend=None)
def test_a_wrong_choice_is_explained(options, text):
    with pytest.raises(rankwise.Error, match=text):
        store = dist.HashStore()
        dist.init_process_group("rankwise", store=store, rank=0, world_size=1, pg_options=options)
