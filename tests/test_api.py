"""samedevice.virtual_gpus(). Most of its checks share one process, and are in on_gpus/check_blocks.py."""

from pathlib import Path

import pytest

HANG = """
import os, sys, tempfile, torch, torch.distributed as dist, samedevice

def work(rank, file):
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl", init_method=f"file://{file}", rank=rank, world_size=2)
    if rank == 0:
        dist.all_reduce(torch.ones(1, device="cuda"))
    dist.barrier()

if __name__ == "__main__":
    try:
        with samedevice.virtual_gpus(2) as run:
            torch.multiprocessing.spawn(work, (os.path.abspath("store"),), nprocs=2)
    except torch.multiprocessing.ProcessExitedException:
        print(run.report.outcome, *(finding.rule for finding in run.findings))
"""


@pytest.mark.slow
def test_blocks_in_a_process_that_has_used_torch(python):
    run = python(
        "-m", "pytest", "-q", "-p", "no:cacheprovider", Path(__file__).with_name("on_gpus") / "check_blocks.py"
    )
    assert run.code == 0, run.stdout


@pytest.mark.slow
def test_torch_may_be_imported_inside_the_block(python):
    source = """
        import sys, samedevice
        with samedevice.virtual_gpus(3) as run:
            assert "torch" not in sys.modules
            import torch
            x = torch.ones(1).cuda(2)
            print(x.device)
        print(x.device, run.verdict)
    """
    run = python("job.py", job=source)
    assert run.stdout == "cuda:2\ncpu clean\n", run.stderr


@pytest.mark.slow
def test_ranks_that_hang_are_ended_and_explained(python):
    run = python("job.py", job=HANG)
    assert run.stdout in ("hung missing-collective\n", "hung collective-mismatch\n"), run.stderr


@pytest.mark.slow
def test_a_block_inside_a_rehearsal_has_gpus_of_its_own(rehearse):
    run = rehearse("""
        import torch, samedevice
        with samedevice.virtual_gpus(4):
            print(torch.ones(1, device=3).device)
        print(torch.cuda.device_count(), torch.ones(1, device=1).device)
    """)
    run.assert_clean()
    assert run.stdout == "cuda:3\n2 cuda:1\n"
