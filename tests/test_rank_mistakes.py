"""Mistakes that only the reruns, or a job's steps, tell from ordinary bugs, and the correct programs beside them."""

import pytest
from helpers.ranks import torchrun

pytestmark = [pytest.mark.warm, pytest.mark.slow]

RANKS = """
import os, torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
dist.init_process_group("nccl")
rank = dist.get_rank()
torch.cuda.set_device(rank)
torch.manual_seed(0)
net, x = nn.Linear(2, 2).cuda(), torch.rand(4, 2).cuda() + rank
"""
ONE = """
import torch
from torch import nn
device = "cuda" if torch.cuda.is_available() else "cpu"
"""
PARTLY_SHARDED = (
    RANKS
    + """
from torch.distributed.fsdp import fully_shard
model = nn.Sequential(fully_shard(net), nn.Linear(2, 2).cuda())
"""
)
AFTER_A_FORWARD = PARTLY_SHARDED + "with torch.no_grad():\n    fully_shard(model)(x)\n"
ONE_STEP = "\nmodel(x).sum().backward()\noptimizer.step()\n"
EPOCHS = (
    RANKS
    + """
data = torch.rand(22, 2)
shares = torch.utils.data.DistributedSampler(data)
model = nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
def train():
    total = 0.0
    for batch in torch.utils.data.DataLoader(data, 4, sampler=shares):
        optimizer.zero_grad()
        loss = model(batch.cuda()).square().mean()
        loss.backward()
        optimizer.step()
        total += loss.item() * len(batch)
    return total / len(data)
for epoch in range(2):
    shares.set_epoch(epoch)
    mean = train()
    if rank == 0:
        print(f"epoch {epoch}: {mean:.5f}")  # shown
"""
)
MISTAKES = {
    "a rank's losses are divided by the whole dataset": (EPOCHS, "one-rank-metric", "len(sampler)"),
    "the size of the dataset is in a variable": (
        EPOCHS.replace("return total / len(data)", "size = len(data)\n    total /= size\n    return total"),
        "one-rank-metric",
        "whole dataset, 22",
    ),
    "a device map names another rank's GPU": (
        RANKS
        + """
from accelerate import dispatch_model
dispatch_model(nn.Sequential(nn.Linear(2, 2)), device_map={"": 1 - rank})  # shown
dist.all_reduce(x)
""",
        "memory-on-other-gpu",
        "local_rank",
    ),
    "every rank makes the folder": (RANKS + 'os.mkdir("run")  # shown', "file-race", "exist_ok=True"),
    "a writer is None on the other ranks": (
        RANKS + "notes = [] if rank == 0 else None  # shown\nnotes.append(1)",
        "set-on-one-rank",
        "`notes`",
    ),
    "a file is missing although the ranks waited": (
        RANKS
        + """
os.makedirs(f"rank{rank}")
if rank == 0:
    torch.save(x, "rank0/best.pt")
dist.barrier()
torch.load(f"rank{rank}/best.pt")  # shown
""",
        "fails-only-on-gpus",
        "FileNotFoundError",
    ),
    "a rank has no share": (
        RANKS + "parts = [x][rank :: dist.get_world_size()]  # shown\ntorch.cat(parts)",
        "fails-only-on-gpus",
        "at least one item",
    ),
    "the loss has only gathered tensors": (
        RANKS
        + """
parts = [torch.empty_like(x) for _ in range(dist.get_world_size())]
dist.all_gather(parts, net(x))  # shown
torch.cat(parts).sum().backward()
""",
        "gather-drops-gradient",
        "keeps the gradient",
    ),
    "the optimizer is older than the shards": (
        RANKS
        + """
optimizer = torch.optim.SGD(net.parameters(), 0.1)  # shown
FSDP(net)(x).sum().backward()
optimizer.step()
""",
        "untrained-parameter",
        "after sharding",
    ),
    "the optimizer is older than some of the shards": (
        PARTLY_SHARDED + "optimizer = torch.optim.SGD(model.parameters(), 0.1)  # shown\nfully_shard(model)" + ONE_STEP,
        "untrained-parameter",
        "2 parameters that FSDP has replaced",
    ),
    "the optimizer is built while parameters are gathered": (
        AFTER_A_FORWARD + "optimizer = torch.optim.SGD(model.parameters(), 0.1)  # shown" + ONE_STEP,
        "untrained-parameter",
        "reshard()",
    ),
    "only the dst rank knows the total": (
        RANKS
        + """
for step in range(2):
    total = torch.ones(1).cuda() * step
    dist.reduce(total, 0)  # shown
    is_best = total.item() > 1
    if is_best:
        dist.broadcast(x, 0)
dist.barrier()
""",
        "collective-mismatch",
        "use all_reduce",
    ),
    "the barrier is in the else branch": (
        RANKS
        + """
for step in range(2):
    dist.broadcast(x, 0)
    if rank == 0:
        print(step)
    else:
        dist.barrier()  # shown
""",
        "collective-mismatch",
        "let every rank reach the barrier",
    ),
    "the gradient of a moved copy is read": (
        ONE + "x = torch.ones(2, requires_grad=True).to(device)  # shown\nx.sum().backward()\nx.grad.sign()",
        "moved-parameter",
        "x.detach().requires_grad_()",
    ),
    "a gradient penalty passes through an LSTM": (
        ONE
        + """
x = torch.rand(3, 1, 2, device=device, requires_grad=True)
score = nn.LSTM(2, 2).to(device)(x)[0].sum()  # shown
torch.autograd.grad(score, x, create_graph=True)[0].norm().backward()
""",
        "no-cuda-kernel",
        "enabled=False",
    ),
    "a half-precision signal has an odd length": (
        ONE + "x = torch.rand(2, 8, 12).cuda().half()\ntorch.fft.rfft(x, dim=1)\ntorch.fft.irfft(x[..., :5] * 1j)\n"
        "torch.fft.fft2(x, s=(8, 16))\ntorch.fft.rfftn(x)  # shown",
        "no-cuda-kernel",
        "powers of two",
    ),
    "an op's backward is not deterministic": (
        ONE
        + """
torch.use_deterministic_algorithms(True)  # shown
x = torch.rand(1, 1, 4, device=device, requires_grad=True)
wide = nn.functional.interpolate(x, scale_factor=2, mode="linear")  # shown
wide.sum().backward()
""",
        "no-cuda-kernel",
        "warn_only",
    ),
    "squeeze drops a replica's only row": (
        ONE
        + """
class Net(nn.Linear):
    def forward(self, x):
        scores = super().forward(x).squeeze()  # shown
        return scores
nn.DataParallel(Net(2, 4).cuda())(torch.ones(3, 2).cuda())
""",
        "ungatherable-output",
        "squeeze(-1)",
    ),
    "a table is split like a batch": (
        ONE
        + """
class Net(nn.Linear):
    def forward(self, x, table):
        return super().forward(x) @ table.T
table = torch.ones(7, 4).cuda()  # shown
nn.DataParallel(Net(2, 4).cuda())(torch.ones(6, 2).cuda(), table)
""",
        "ungatherable-output",
        "make `table` a buffer",
    ),
    "one rank's batch skips a sharded module": (
        RANKS
        + """
class Net(nn.ModuleList):
    def forward(self, x, extra):
        if extra is not None:  # shown
            x = x + self[0](extra)
        return self[1](x)
FSDP(Net([FSDP(net), FSDP(nn.Linear(2, 3).cuda())]))(x, None if rank else x).sum().backward()
""",
        "collective-mismatch",
        "dummy input",
    ),
    "the wrapper's constructor refuses the model": (
        RANKS + "FSDP(net, ignored_states=[net, net.bias])  # shown",
        "fails-only-on-gpus",
        "not without the wrapper",
    ),
    "strict=False loads nothing": (
        ONE + "nn.DataParallel(nn.Linear(2, 2).cuda()).load_state_dict(nn.Linear(2, 2).state_dict(), False)  # shown",
        "module-prefix",
        "2 weights stayed unloaded",
    ),
    "the edges of a graph are split from its nodes": (
        ONE
        + """
class Net(nn.Linear):
    def forward(self, nodes, edges):
        return super().forward(nodes[edges])
nodes = torch.ones(8, 2).cuda()
nn.DataParallel(Net(2, 4).cuda())(nodes, torch.tensor([7, 0, 3, 5]).cuda())  # shown
""",
        "device-assert",
        "the whole `nodes`",
    ),
    "a gradient is taken between two gathered outputs": (
        ONE
        + """
class Net(nn.Linear):
    def forward(self, x):
        return (features := super().forward(x)), features.sum(1)
model = nn.DataParallel(Net(2, 4).cuda())
features, scores = model(torch.ones(4, 2).cuda())  # shown
torch.autograd.grad(scores.sum(), features)
""",
        "replica-failure",
        "inside forward",
    ),
    "a layer is unfrozen after wrapping": (
        RANKS
        + """
net.weight.requires_grad_(False)
model = nn.parallel.DistributedDataParallel(net)  # shown
optimizer = torch.optim.SGD(net.requires_grad_().parameters(), 0.1)
for step in range(3):
    model((x * (step + 1)).roll(step)).sum().backward()
    optimizer.step()
""",
        "replicas-drift",
        "unfreeze `weight` before wrapping",
    ),
    "a rank's batch leaves a parameter out": (
        RANKS
        + """
class Net(nn.ModuleList):
    def forward(self, x, has_boxes):
        if has_boxes:  # shown
            x = self[0](x)
        return self[1](x)
model = nn.parallel.DistributedDataParallel(Net([net, nn.Linear(2, 1).cuda()]))
loss = model(x, not rank).sum()
loss.backward()
dist.all_reduce(loss.detach())
""",
        "collective-mismatch",
        "on rank 1, some parameter got no gradient",
    ),
    "only rank 0 waits before it saves": (
        RANKS
        + """
for step in range(4):
    dist.all_reduce(x)
    if rank == 0 and step % 2:  # shown
        dist.barrier()
""",
        "collective-mismatch",
        "let every rank reach the barrier",
    ),
    "drop_last leaves a rank no batch": (
        RANKS
        + """
loader = torch.utils.data.DataLoader(x, 4, sampler=torch.utils.data.DistributedSampler(x), drop_last=True)
rows = 0
for batch in loader:  # shown
    rows += len(batch)
print(1 / rows)
""",
        "fails-only-on-gpus",
        "share of `loader` a whole batch",
    ),
    "a model is cast again after its first steps": (
        ONE
        + """
model = nn.Sequential(nn.Linear(2, 2)).cuda().half()
model[0].half().float()
optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler()
model.half()  # shown
scaler.scale(model(torch.ones(2).cuda().half()).sum()).backward()
scaler.step(optimizer)
""",
        "fp16-gradients",
        "float32",
    ),
    "an LSTM's state is split by layer": (
        ONE
        + """
lstm = nn.DataParallel(nn.LSTM(3, 5, num_layers=2, batch_first=True).cuda())
state = torch.zeros(2, 8, 5).cuda(), torch.zeros(2, 8, 5).cuda()  # shown
lstm(torch.ones(8, 4, 3).cuda(), state)
""",
        "wrong-split-axis",
        "transpose(0, 1)",
    ),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_gets_its_rule_line_and_advice(rehearse, name):
    source, rule, words = MISTAKES[name]
    run = rehearse(source, *(torchrun(2) if source.startswith(RANKS) else []), "train.py")
    assert run.rules == [rule], run.stderr
    lines = enumerate(source.lstrip("\n").splitlines(), 1)
    assert {number for number, line in lines if line.endswith("# shown")} <= set(run.lines), run.stderr
    finding = run.report["findings"][0]
    assert words in f"{finding['message']} {finding['fix']}", run.stderr


def test_gathering_for_a_log_and_clipping_whole_gradients_are_clean(rehearse):
    source = """
from torch.distributed.fsdp import ShardingStrategy
model = FSDP(net, sharding_strategy=ShardingStrategy.NO_SHARD)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
loss = model(x).sum(dim=0) * 0
dist.all_gather_into_tensor(torch.empty(4).cuda(), loss)
loss.sum().backward()
nn.utils.clip_grad_norm_(model.parameters(), 1.0)
optimizer.step()
"""
    rehearse(RANKS + source, *torchrun(2), "train.py").assert_clean()


@pytest.mark.parametrize(
    "mean", ["total / len(shares)", "(dist.all_reduce(t := torch.tensor(total).cuda()), t.item() / len(data))[1]"]
)
def test_a_training_loss_that_is_divided_rightly_is_clean(rehearse, mean):
    run = rehearse(EPOCHS.replace("total / len(data)", mean), *torchrun(2), "train.py")
    assert (run.code, run.notes) == (0, []), run.stderr


def test_a_loss_that_is_scaled_by_the_number_of_ranks_for_backward_is_clean(rehearse):
    source = EPOCHS.replace("loss.backward()", "(loss * 2).backward()").replace("len(data)", "len(shares)")
    run = rehearse(source, *torchrun(2), "train.py")
    assert (run.code, run.notes) == (0, []), run.stderr


def test_an_optimizer_that_is_built_after_reshard_is_clean(rehearse):
    source = AFTER_A_FORWARD + "model.reshard()\noptimizer = torch.optim.SGD(model.parameters(), 0.1)" + ONE_STEP
    rehearse(source, *torchrun(2), "train.py").assert_clean()


def test_each_rank_makes_only_its_own_group(rehearse):
    source = "group = dist.new_group([rank, 3 - rank][:: 1 if rank < 2 else -1])\ndist.all_reduce(x, group=group)"
    run = rehearse(RANKS + source, "--gpus", 4, *torchrun(4), "train.py")
    assert run.rules == ["ranks-never-meet"] and "new_group for every group" in run.stderr, run.stderr


def test_a_second_try_without_the_prefix_is_clean(rehearse):
    source = """
model, weights = nn.DataParallel(nn.Linear(2, 2).cuda()), nn.Linear(2, 2).state_dict()
if model.load_state_dict(weights, strict=False).missing_keys:
    model.module.load_state_dict(weights)
"""
    rehearse(ONE + source).assert_clean()


def test_a_rank_that_is_slow_to_join_is_waited_for(python, tmp_path):
    (tmp_path / "train.py").write_text('import os, time\ntime.sleep(5 * int(os.environ["RANK"]))' + RANKS)
    impatient = "from samedevice.supervisor import rendezvous; rendezvous.PATIENCE_S = 0.5"
    run = python("-c", f"{impatient}; from samedevice import cli; cli.main()", "run", *torchrun(2), "train.py")
    assert run.code == 0, run.stderr
