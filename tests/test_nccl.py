"""Where NCCL differs from gloo: its arguments, the order of its messages, and its debug mode."""

import re

import pytest
from helpers.paths import JOBS, SCRIPTS, TESTS
from helpers.ranks import START, torchrun

pytestmark = pytest.mark.warm


def test_a_library_may_wrap_the_factories_of_torch(cli):
    cli("run", "--json", "report.json", *torchrun(2), JOBS / "wrapped_factories.py").assert_clean()


def test_random_ops_on_dtensors(cli):
    cli("run", "--json", "report.json", *torchrun(2), JOBS / "random_dtensors.py").assert_clean()


def test_a_loss_over_sharded_classes(cli):
    cli("run", "--json", "report.json", *torchrun(2), JOBS / "parallel_loss.py").assert_clean()


@pytest.mark.slow
def test_messages_that_work_on_nccl_are_clean(cli):
    run = cli("run", "--json", "report.json", *torchrun(3), JOBS / "messages.py")
    run.assert_clean()
    assert (run.stdout, run.notes, run.unchecked) == ("ok\n", [], [])


def test_what_works_only_by_luck_is_named(rehearse):
    body = """
theirs = torch.empty_like(x)
dist.send(x * rank, 1 - rank)
dist.recv(theirs, 1 - rank)
assert theirs.tolist() == [1 - rank] * 2
dist.reduce_scatter_tensor(torch.ones(1), x)
dist.reduce_scatter_tensor(x, torch.ones(2, 2, device="cuda").T)
"""
    run = rehearse(START + body, *torchrun(2), "train.py")
    run.assert_clean()
    assert run.notes == ["unbatched-exchange"]
    assert "a tensor on cpu in a collective on cuda:0" in run.stderr and "a tensor that is not contiguous" in run.stderr


def test_the_debug_mode_passes_right_calls_and_compares_shapes(rehearse):
    body = """
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1).cuda())
for _ in range(3):
    model(x).backward()
dist.all_reduce(x)
dist.all_reduce(torch.ones(1), group=dist.new_group(backend="gloo"))
dist.barrier()
print(x.tolist(), flush=True)
dist.all_reduce(x[None] if rank else x)
"""
    source = f"import torch\ntorch.distributed.set_debug_level_from_env()  # a warm start has read it\n{START}{body}"
    run = rehearse(source, "--no-rerun", *torchrun(2), "train.py", env={"TORCH_DISTRIBUTED_DEBUG": "DETAIL"})
    assert (run.stdout.count("[2.0, 2.0]"), run.rules) == (2, ["collective-mismatch"]), run.stderr
    assert "[2] float32 against [1, 2] float32" in run.stderr


LARGE = "mine, theirs = torch.ones(2, 2**21, device='cuda')\n"
HANGS = {
    "both receive first": (
        2,
        "works = [dist.irecv(x.clone(), 1 - rank),\n    dist.isend(x, 1 - rank)]\nworks[1].wait()",
        "unbatched-exchange",
        "this send cannot start until the receive has ended",
    ),
    "blocking sends": (
        2,
        LARGE + "dist.send(mine, 1 - rank)\ndist.recv(theirs, 1 - rank)",
        "unbatched-exchange",
        "ranks 0, 1 both send first",
    ),
    "a batch for each": (
        2,
        LARGE + "for step in (dist.isend, mine), (dist.irecv, theirs):\n"
        "    works = dist.batch_isend_irecv([dist.P2POp(*step, 1 - rank)])\nworks[0].wait()",
        "unbatched-exchange",
        "this receive cannot start until the send has ended",
    ),
    "first messages of a ring": (
        3,
        "dist.isend(x, (rank + 1) % 3)\ndist.irecv(x.clone(), (rank - 1) % 3)",
        "collective-cycle",
        "ranks 0, 1, 2: waiting in send",
    ),
    "small send that is never received": (2, "if rank:\n    dist.send(x, 0)", "missing-collective", "waiting in send"),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.exhaustive] if index else []) for index, name in enumerate(HANGS)]
)
def test_messages_that_hang_on_nccl_are_explained(rehearse, name):
    ranks, body, rule, words = HANGS[name]
    run = rehearse(START + body, "--no-rerun", *torchrun(ranks), "train.py")
    assert (run.report["outcome"], run.rules) == ("hung", [rule]), run.stderr
    assert words in run.stderr


@pytest.mark.slow
@pytest.mark.parametrize("step", [13, pytest.param(1, marks=pytest.mark.exhaustive)])
def test_the_arguments_of_collectives_agree_with_the_oracle(cli, step):
    tool, table = SCRIPTS / "oracle" / "collectives.py", TESTS / "oracle" / "collectives.tsv.gz"
    run = cli("run", "--no-rerun", *torchrun(2), tool, "compare", table, "--step", step)
    counts = {name: int(count) for name, count in re.findall(r"(\w+)=(\d+)", run.stdout)}
    assert counts.get("total", 0) > 8000 / step, run.stderr
    assert (counts["agree"], counts["false_alarms"]) == (counts["total"], 0), run.stderr
    assert counts["same_type"] > 0.99 * counts["total"]
