"""Runs PyTorch's own `distributed_test`, from the installed PyTorch, on rankwise with 3 CPU ranks.

It fails if a test fails that is not listed here, if a listed one passes, or if too few have run.
With the argument `gloo` it shows what Gloo passes.
"""

import os
import sys
import unittest

BACKEND = sys.argv[1] if len(sys.argv) > 1 else "rankwise"
MIN_PASSED = 82

ANY_SOURCE = "A receive must name its sender."
MONITORED_BARRIER = "It wants the wording of Gloo's errors. Up to 2.13 PyTorch allows only Gloo."
KNOWN_FAILURES = {
    "test_send_recv_any_source": ANY_SOURCE,
    "test_send_recv_any_source_autograd_profiler": ANY_SOURCE,
    "test_send_recv_any_source_torch_profiler": ANY_SOURCE,
    "test_sparse_all_reduce_sum": "Sparse tensors are not supported.",
    "test_monitored_barrier_gloo": MONITORED_BARRIER,
    "test_monitored_barrier_gloo_rank_0_timeout": MONITORED_BARRIER,
    "test_monitored_barrier_gloo_subgroup": MONITORED_BARRIER,
}

# The suite reads these when it is imported, and gates many of its tests on the name "gloo".
os.environ.update(BACKEND="gloo", WORLD_SIZE="3", OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402
from torch.testing._internal import common_utils  # noqa: E402
from torch.testing._internal.distributed import distributed_test as suite  # noqa: E402

if torch.__version__ >= "2.14":
    KNOWN_FAILURES["test_ddp_logging_data_cpu"] = 'PyTorch calls every Python backend "custom".'


def init_process_group(backend, *arguments, real=dist.init_process_group, **options):
    real(BACKEND, *arguments, **options)


class Suite(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
    def setUp(self):
        super().setUp()
        # Under any name but "gloo", these tests would pass and do nothing.
        suite.BACKEND = "gloo" if "no_sync" in self.id() else BACKEND
        self._start_processes(torch.multiprocessing.get_context("fork").Process)


def main():
    dist.init_process_group = init_process_group
    for feature in ("ddp", "subgroup", "plugin"):
        suite.DistTestCases.backend_feature[feature].add(BACKEND)
    if getattr(common_utils, "SEED", None) is None:
        common_utils.SEED = 1234

    result = unittest.TestResult()
    unittest.defaultTestLoader.loadTestsFromTestCase(Suite).run(result)
    failed = {test._testMethodName: text for test, text in result.failures + result.errors}
    skipped = {test._testMethodName for test, _ in result.skipped}
    passed = result.testsRun - len(failed) - len(skipped)
    known = KNOWN_FAILURES if BACKEND == "rankwise" else {}
    ran = set(unittest.defaultTestLoader.getTestCaseNames(Suite)) - skipped
    new = sorted(failed.keys() - known.keys())
    fixed = sorted(ran & known.keys() - failed.keys())
    for name in new:
        print(f"NEW FAILURE {name}\n{failed[name]}")
    for name in fixed:
        print(f"LISTED, BUT PASSED {name}")
    print(
        f"{BACKEND} on PyTorch {torch.__version__}: {passed} passed, {len(failed)} failed, "
        f"{len(skipped)} skipped"
    )
    return int(bool(new or fixed) or passed < MIN_PASSED)


if __name__ == "__main__":
    sys.exit(main())
