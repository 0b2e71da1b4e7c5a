"""Breaks each part of samedevice in turn, and kills each process of a job in turn. No such run may be clean."""

import json

import pytest
from helpers.commands import save
from helpers.processes import posix_only
from helpers.ranks import torchrun

pytestmark = [posix_only, pytest.mark.slow]
exhaustive = pytest.mark.exhaustive

JOB = """
import contextlib, io, multiprocessing, os, subprocess, tempfile, torch, torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

def train(model, sampler=None, workers=0):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    for epoch in range(2):
        sampler and sampler.set_epoch(epoch)
        for batch in DataLoader(DATA, batch_size=4, sampler=sampler, num_workers=workers):
            optimizer.zero_grad()
            (loss := model(batch.cuda()).square().mean()).backward()
            optimizer.step()
        schedule.step()
    torch.save(model.state_dict(), file := io.BytesIO())
    model.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    return loss.detach()

def rank(index, folder, results):
    torch.cuda.set_device(index)
    dist.init_process_group("nccl", init_method=f"file://{folder}/group", rank=index, world_size=2)
    loss = train(nn.parallel.DistributedDataParallel(nn.Linear(4, 1).cuda()), DistributedSampler(DATA))
    dist.all_reduce(loss)
    print("loss", loss.item())
    if index == 0:
        open(f"{folder}/done", "w").close()
        results.put(loss.item())
    dist.destroy_process_group()

def job():
    global DATA
    torch.manual_seed(0)
    DATA, context = torch.rand(16, 4), multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder:
        results = context.SimpleQueue()
        ranks = [context.Process(target=rank, args=(index, folder, results)) for index in range(2)]
        [process.start() for process in ranks], [process.join() for process in ranks]
        assert [process.exitcode for process in ranks] == [0, 0]
    subprocess.run(["true"])
    model = nn.Linear(4, 1).to("cuda")
    try:
        model(DATA)
    except RuntimeError:
        model(DATA.cuda())
    return results.get(), train(nn.DataParallel(model), workers=1).item()
"""
# Each run is a fork, so that it starts from a process that has not touched the virtual GPUs.
IN_TURN = """
import contextlib, gc, json, multiprocessing, os, pathlib, sys, samedevice.api, torch._dynamo
from job import job
from samedevice import rules
from samedevice.events import log
from samedevice.job import emulator, hooks

rules.in_order()  # what is imported here, and hidden from the collector, costs the forks no time
gc.freeze()

def attempt(break_part):
    def run():
        break_part()
        with samedevice.virtual_gpus(2, quiet=True) as result:
            values = job()
        return result.verdict, values
    for file in pathlib.Path().glob("*.hit"):
        file.unlink()
    verdict, values = in_a_fork(run)
    return verdict, values, sorted(file.stem for file in pathlib.Path().glob("*.hit"))

def in_a_fork(function):
    context = multiprocessing.get_context("fork")
    answers = context.SimpleQueue()
    process = context.Process(target=lambda: answers.put(function()))
    process.start()
    process.join()
    return answers.get() if process.exitcode == 0 else ("crashed", None)

def hit(name):
    with contextlib.suppress(FileExistsError):
        os.mkfifo(f"{name}.hit")  # this raises no audit event, which would call a listener

def break_listener(chosen):
    stock = hooks.Listener.__init__
    def make(listener, function, subject):
        inner = getattr(function, "__wrapped__", getattr(function, "func", function))
        name = f"{inner.__module__}.{inner.__name__} on {subject}"
        def broken(*args, **kwargs):
            if chosen in (None, name):
                hit(name)
            return 1 / 0 if chosen == name else function(*args, **kwargs)
        stock(listener, function, subject)
        listener.start = lambda args, kwargs: start_with(listener, broken, function, args, kwargs)
    def start_with(listener, broken, function, args, kwargs):
        listener.function = broken
        try:
            return type(listener).start(listener, args, kwargs)
        finally:
            listener.function = function
    hooks.Listener.__init__ = make

def break_sender(chosen):
    stock = log.append
    def append(folder, event):
        name = type(event).__name__
        if chosen in (None, name):
            hit(name)
        return 1 / 0 if chosen == name else stock(folder, event)
    log.append = append

breaker = globals()[sys.argv[1]]
verdict, expected, parts = attempt(lambda: breaker(None))
runs = {part: attempt(lambda: breaker(part)) for part in parts[:: int(sys.argv[2])]}
print(json.dumps([verdict, {part: [run[0], run[1] == expected] for part, run in runs.items() if run[2]}]))
"""
VICTIM = """
import multiprocessing, os, signal, sys, torch, torch.distributed as dist

def may_die(role):
    if role == os.environ["VICTIM"]:
        os.kill(os.getpid(), signal.SIGKILL)

def evaluate():
    may_die("helper")

if __name__ == "__main__" and sys.argv[1:]:
    torch.ones(2).cuda()
    may_die(sys.argv[1])
elif __name__ == "__main__":
    rank = int(os.environ["RANK"])
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl")
    loader = torch.utils.data.DataLoader(range(4), num_workers=1, worker_init_fn=lambda _: may_die("loader"))
    try:
        list(loader)
    except RuntimeError:
        pass
    helper = multiprocessing.Process(target=evaluate)
    helper.start()
    helper.join()
    dist.all_reduce(torch.ones(2).cuda())
    may_die(f"rank {rank}")
    if os.environ["VICTIM"] == "launcher" and rank == 0:
        os.kill(os.getppid(), signal.SIGKILL)
    dist.destroy_process_group()
"""


@pytest.mark.parametrize(
    ("breaker", "stride", "fewest"),
    [("break_sender", 1, 10), ("break_listener", 4, 30), pytest.param("break_listener", 1, 120, marks=exhaustive)],
)
def test_no_broken_part_crashes_the_job_or_leaves_it_clean(python, breaker, stride, fewest):
    run = python("in_turn.py", breaker, stride, job=JOB, in_turn=IN_TURN)
    assert run.code == 0, run.stderr
    unbroken, runs = json.loads(run.stdout.splitlines()[-1])
    assert unbroken == "clean" and len(runs) >= fewest
    assert {part: result for part, result in runs.items() if result[0] == "clean" or not result[1]} == {}


@pytest.mark.parametrize(
    "victim",
    [
        "",
        "launcher",
        "rank 1",
        "loader",
        *(pytest.param(role, marks=exhaustive) for role in ("before", "rank 0", "helper", "after")),
    ],
)
def test_no_killed_process_leaves_the_job_clean(rehearse, tmp_path, victim):
    launcher = " ".join(map(str, torchrun(2)[2:]))
    save(tmp_path / "job.sh", f"python train.py before\n{launcher} train.py\npython train.py after &\nwait; true")
    run = rehearse(VICTIM, "job.sh", env={"VICTIM": victim})
    assert run.code == (3 if victim else 0), run.stderr
