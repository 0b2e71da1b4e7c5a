"""torch.cuda as scripts use it. What needs a fresh process is here; the rest is in on_gpus/."""

import os
import re
from importlib.metadata import version
from pathlib import Path

import pytest

from samedevice.versions import release


@pytest.mark.slow
def test_checks_that_share_one_process(cli):
    checks = Path(__file__).with_name("on_gpus") / "check_cuda.py"
    run = cli("run", "--gpus", "3", "--card", "t4", "--", "python", "-m", "pytest", "-q", "-pno:cacheprovider", checks)
    assert run.code == 0, run.stdout


@pytest.mark.slow
def test_kernels_and_the_whole_public_api(cli):
    checks = [Path(__file__).with_name("on_gpus") / name for name in ("check_kernels.py", "check_cuda_api.py")]
    run = cli("run", "--", "python", "-m", "pytest", "-q", "-pno:cacheprovider", *checks)
    assert re.search(r"^\d{3} passed", run.stdout, re.MULTILINE), run.stdout


@pytest.mark.warm
def test_attention_without_a_kernel_names_the_card(rehearse):
    source = """
        import torch
        torch.backends.cuda.enable_math_sdp(False)
        x = torch.ones(1, 1, 8, 8, dtype=torch.bfloat16).cuda()
        torch.nn.functional.scaled_dot_product_attention(x, x, x)
    """
    run = rehearse(source, "--card", "t4", "train.py")
    assert (run.code, run.rules) == (1, ["no-cuda-kernel"])
    assert "the Tesla T4 is sm75" in run.report["findings"][0]["message"]


@pytest.mark.slow
def test_visible_devices_count_until_the_driver_starts(rehearse):
    source = """
        import os, torch
        counts = [torch.cuda.device_count()]
        os.environ["CUDA_VISIBLE_DEVICES"] = "63,2"
        counts.append(torch.cuda.device_count())
        torch.cuda.is_available()
        os.environ["CUDA_VISIBLE_DEVICES"] = "5"
        torch.ones(1).cuda()
        print(*counts, torch.cuda.device_count())
    """
    run = rehearse(source, "--gpus", "64", "train.py")
    # Older releases ask NVML even after the driver has started, and NVML follows the variable.
    assert run.stdout == "64 2 2\n" or (run.stdout == "64 2 1\n" and release(version("torch")) < (2, 13))
    assert [gpu["index"] for gpu in run.report["gpus"] if gpu["used"]] == [63]


@pytest.mark.slow
def test_inherited_visible_devices_are_named_when_they_hide_every_gpu(rehearse):
    run = rehearse("import torch\nassert not torch.cuda.is_available()", env={"CUDA_VISIBLE_DEVICES": "7"})
    assert run.code == 3 and "CUDA_VISIBLE_DEVICES='7'" in run.stderr


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize(("call", "rules"), [("device_count", []), ("is_available", ["cuda-after-fork"])])
@pytest.mark.slow
def test_only_a_started_driver_spoils_a_fork(rehearse, call, rules):
    run = rehearse(f"""
        import multiprocessing, torch
        torch.cuda.{call}()
        child = multiprocessing.get_context("fork").Process(target=lambda: (torch.manual_seed(0), torch.ones(1).cuda()))
        child.start()
        child.join()
    """)
    assert (run.code, run.rules) == (len(rules), rules)


def test_spawn_changes_only_the_default(rehearse):
    source = """
        import multiprocessing as mp
        print(mp.get_context().get_start_method())
        mp.set_start_method("spawn", force=True)
    """
    assert rehearse(source, "--spawn", "train.py").stdout == "spawn\n"


@pytest.mark.warm
def test_a_device_assert_is_no_index_error_and_ends_cuda(rehearse):
    run = rehearse("""
        import torch
        x = torch.ones(2).cuda()
        try:
            x[5]
        except IndexError:
            print("host")
        try:
            x[torch.tensor([5])]
        except getattr(torch, "AcceleratorError", RuntimeError):
            print("device", torch.ones(1).item())
        x + 1
    """)
    assert (run.stdout, run.rules, run.lines[0]) == ("host\ndevice 1.0\n", ["device-assert"], 11)


@pytest.mark.warm
def test_default_tensor_type(rehearse):
    run = rehearse("""
        import numpy, torch
        torch.set_default_tensor_type(torch.cuda.DoubleTensor)
        made = [torch.ones(1), torch.Tensor(1), torch.tensor([1.0]), torch.nn.Linear(1, 1).bias]
        print({(str(x.device), x.dtype) for x in made}, end=' ')
        print(torch.from_numpy(numpy.ones(1)).device, torch.LongTensor(1).device)
    """)
    assert run.stdout == "{('cuda:0', torch.float64)} cpu cpu\n"
