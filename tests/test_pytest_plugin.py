"""The plugin, in pytest runs of its own."""

import re

import pytest

SUITE = """
import subprocess, sys, unittest
import pytest, torch
from torch import nn

two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")

@pytest.fixture(scope="module")
def model():
    return nn.Linear(4, 1).cuda()

@two_gpus
def test_parallel(model):
    assert nn.DataParallel(model)(torch.ones(4, 4)).device == torch.device("cuda:0")

@two_gpus
def test_wrapped_twice(model):
    nn.DataParallel(nn.DataParallel(model))(torch.ones(8, 4))

@two_gpus
def test_after_a_failure(model):
    with pytest.raises(RuntimeError, match="same device"):
        model(torch.ones(1, 4, device=1))

@two_gpus
def test_child():
    subprocess.run([sys.executable, "-c", "import torch; torch.ones(1, device=1)"], check=True)

@two_gpus
def test_graph():
    torch.cuda.CUDAGraph()

@unittest.skipUnless(torch.cuda.is_available(), "needs a GPU")
class Old(unittest.TestCase):
    def test_unrelated(self):
        self.assertEqual(torch.ones(1, device=0).item(), 2)
"""

MARKED = """
import os, pytest, torch

REAL = torch.cuda.device_count()

@pytest.mark.virtual_gpus(2, 3)
def test_counts(virtual_gpus):
    assert torch.cuda.device_count() == virtual_gpus.gpus
    assert torch.ones(1, device=virtual_gpus.gpus - 1).is_cuda

def test_unmarked():
    assert torch.cuda.device_count() == REAL

@pytest.mark.virtual_gpus(4, card="t4")
def test_marker_alone():
    assert (torch.cuda.device_count(), torch.cuda.get_device_name()) == (4, "Tesla T4")

def test_fixture_alone(virtual_gpus):
    torch.ones(1, device=1)
    assert (virtual_gpus.gpus, virtual_gpus.verdict) == (2, "clean")

def test_an_earlier_test_does_not_make_it_clean(virtual_gpus):
    assert virtual_gpus.verdict == "inconclusive"

@pytest.mark.parametrize("virtual_gpus", [5, 6], indirect=True)
def test_indirect(virtual_gpus, request):
    assert torch.cuda.device_count() == request.node.callspec.params["virtual_gpus"]

@pytest.mark.virtual_gpus(7)
def test_silent():
    torch.cuda.is_available()
    os.environ["CUDA_VISIBLE_DEVICES"] = "1"
    torch.ones(1).cuda()

@pytest.mark.virtual_gpus(2)
def test_fails():
    torch.ones(1, device=1).numpy()

@pytest.mark.virtual_gpus(0)
def test_bad_count():
    pass

def test_unmarked_at_the_end():
    assert (torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")) == (REAL, None)
"""


def totals(run):
    return {
        kind: int(count) for count, kind in re.findall(r"(\d+) (\w+)", run.stdout.splitlines()[-1].split(" in ")[0])
    }


@pytest.mark.parametrize("options", [[], pytest.param(["-n", "2"], marks=pytest.mark.slow)], ids=["alone", "xdist"])
@pytest.mark.slow
def test_the_option_runs_what_would_be_skipped_and_explains_failures(python, options):
    run = python("-m", "pytest", "--virtual-gpus", "2", "-W", "error::pytest.PytestWarning", *options, test_suite=SUITE)
    assert (run.code, totals(run)) == (1, {"failed": 2, "passed": 3, "skipped": 1}), run.stdout + run.stderr
    assert "samedevice: 2 virtual GPUs (a100)" in run.stdout
    assert run.stdout.count("error[") == run.stdout.count("error[double-wrap]") == 1
    assert re.search(r"test_suite.py:17 +nn.DataParallel\(nn.DataParallel", run.stdout)
    assert re.search(r"test_graph\nunsupported: .*graph", run.stdout)
    assert "virtual/" not in run.stdout  # none of our frames


@pytest.mark.slow
def test_the_marker_and_the_fixture_serve_single_tests(python):
    run = python("-m", "pytest", "-v", "--strict-markers", test_suite=MARKED)
    assert totals(run) == {"failed": 1, "passed": 10, "error": 1}, run.stdout + run.stderr
    for text in (
        "test_counts[3gpu] PASSED",
        "error[gpu-to-numpy]",
        "test_suite.py::test_silent\nwarning[visible-devices-too-late]",
        "The marker virtual_gpus: gpus must be a whole number from 1 to 64, not 0.",
    ):
        assert text in run.stdout


def test_unused_it_imports_no_torch_and_changes_nothing(python):
    suite = """
        import os, sys

        def test_untouched():
            assert sorted(name for name in sys.modules if name.startswith(("torch", "samedevice"))) == [
                "samedevice",
                "samedevice.pytest_plugin",
            ]
            assert not os.environ.get("SAMEDEVICE_RUN")
    """
    run = python("-m", "pytest", "-q", test_suite=suite)
    assert (run.code, "samedevice" in run.stdout + run.stderr) == (0, False), run.stdout


def test_a_bad_count_is_wrong_usage(python):
    run = python("-m", "pytest", "--virtual-gpus", "0")
    assert (run.code, "--virtual-gpus must be a whole number from 1 to 64" in run.stderr) == (4, True), run.stderr
