"""Without --gpus, the launcher or the program decides how many GPUs there are."""

import pytest
from helpers.commands import save
from helpers.processes import posix_only
from score_cases import free_port

pytestmark = pytest.mark.warm

ONE_EACH = """
import os, torch
torch.ones(1, device=int(os.environ["LOCAL_RANK"]))
"""
TORCHRUN = ["torchrun", "--standalone", "--nproc-per-node", "3", "train.py"]


def used(run):
    return [gpu["used"] for gpu in run.report["gpus"]]


def test_torchrun_gives_the_count(rehearse):
    run = rehearse(ONE_EACH, *TORCHRUN)
    run.assert_clean()
    assert used(run) == [True] * 3


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        (["--gpus", "2"], "--gpus or the setting gives 2 GPUs; pass --gpus 3, or leave it out"),
        pytest.param(
            ["srun", "--gres=gpu:2"], "the SLURM job asks for 2 GPUs there; make them agree", marks=posix_only
        ),
    ],
)
@pytest.mark.slow
def test_a_conflict_is_not_blamed_on_the_program(rehearse, words, advice):
    run = rehearse(ONE_EACH, *words, *TORCHRUN)
    assert (run.code, run.rules) == (3, [])
    assert run.report["doubts"] == [f"the launcher starts 3 processes on each node, but {advice}"]


def test_the_program_gives_the_count(rehearse):
    source = """
        import os, torch
        def work(rank):
            torch.ones(1, device=rank)
        if __name__ == "__main__":
            os.environ["CUDA_VISIBLE_DEVICES"] = "0,1,2"
            assert torch.cuda.device_count() == 3
            del os.environ["CUDA_VISIBLE_DEVICES"]
            torch.multiprocessing.spawn(work, nprocs=4)
    """
    run = rehearse(source)
    run.assert_clean()
    assert used(run) == [True] * 4


@pytest.mark.exhaustive
def test_the_file_of_accelerate_gives_the_count(rehearse, tmp_path):
    save(tmp_path / "three.yaml", f"distributed_type: MULTI_GPU\nnum_processes: 3\nmain_process_port: {free_port()}")
    assert used(rehearse(ONE_EACH, "accelerate", "launch", "--config_file", "three.yaml", "train.py")) == [True] * 3


@pytest.mark.exhaustive
def test_lightning_gives_the_count(rehearse):
    source = """
        import lightning, torch
        assert torch.cuda.is_available()
        fabric = lightning.Fabric(devices=[2])
        torch.ones(1, device=fabric.device)
    """
    assert used(rehearse(source)) == [False, False, True]


@pytest.mark.exhaustive
def test_the_launcher_of_deepspeed_gives_the_count(rehearse):
    pytest.importorskip("deepspeed")
    assert (
        used(rehearse(ONE_EACH, "deepspeed", f"--master_port={free_port()}", "--num_gpus=3", "train.py")) == [True] * 3
    )
