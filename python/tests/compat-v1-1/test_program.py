"""A PyTorch program that was written against the second release, which every later one must accept.

**No file in this folder may be edited.** If a change fails here, the change is what has to give.
So this test uses no helper from outside the folder.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import rankwise
import torch
import torch.distributed as dist


def main():
    dist.init_process_group("rankwise")
    total = torch.ones(2)
    dist.all_reduce(total)
    assert total.tolist() == [2, 2]

    options = rankwise.Options(cpu_backend="tcp", cuda_backend=None)
    over_tcp = dist.new_group(pg_options=options)
    dist.all_reduce(total, group=over_tcp)
    assert total.tolist() == [4, 4]

    over_shm = dist.new_group()
    with pytest.raises(rankwise.Error) as raised:
        dist.all_reduce(torch.ones(2 + dist.get_rank()), group=over_shm)
    assert isinstance(raised.value, RuntimeError)
    assert raised.value.kind == "Mismatch"
    assert 1 in raised.value.ranks

    print(f"rank {dist.get_rank()} is done")
    dist.destroy_process_group()


def test_the_program_runs():
    launcher = [Path(sys.executable).parent / "rankwise", "run", "--ranks", "2", "--"]
    output = subprocess.check_output(
        ["timeout", "-s", "KILL", "240", *launcher, sys.executable, __file__],
        env=os.environ | {"RANKWISE_CPU_BACKEND": "shm"},
        text=True,
    )
    assert output.count("is done") == 2


if __name__ == "__main__":
    main()
