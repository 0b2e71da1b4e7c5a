"""Things that look like silent faults and are meant, on two ranks. It ends by printing a checksum of its state."""

import copy
import os
import random

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

rank, on_gpu = int(os.environ["LOCAL_RANK"]), torch.cuda.is_available()
device = torch.device("cuda", rank) if on_gpu else "cpu"
if on_gpu:
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if on_gpu else "gloo")
torch.manual_seed(0)
random.seed(0)
data = TensorDataset(torch.randn(31, 4), torch.randint(3, (31,)))
models = []


def fresh(wrap=DDP):
    models.append(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 3)).to(device))
    return wrap(models[-1]), torch.optim.SGD(models[-1].parameters(), lr=0.1)


def share(**options):
    return DataLoader(data, 2, sampler=DistributedSampler(data, **options))


def loss_of(model, batch, **options):
    return F.cross_entropy(model(batch[0].to(device)), batch[1].to(device), **options)


def train(model, optimizer, batches, after_backward=lambda: None):
    total = 0.0
    for batch in batches:
        optimizer.zero_grad()
        loss = loss_of(model, batch)
        loss.backward()
        after_backward()
        optimizer.step()
        total += loss.item()
    return total / len(batches)


def a_running_training_loss():
    loss = train(*fresh(), share())
    if rank == 0:
        print(f"loss {loss:.4f}\n", end="")


@torch.no_grad()
def logs_and_files_for_each_rank():
    model = fresh(lambda module: module)[0]
    loss = sum(loss_of(model, batch).item() for batch in share()) / 8
    print(f"val loss {loss:.4f}\n", end="", flush=True)
    if rank == 0:
        print(f"rank {rank}: val loss {loss:.4f}\n", end="")
    torch.save(loss, f"loss{rank}.pt")


def local_sgd():
    model, optimizer = fresh()
    for number, batch in enumerate(share()):
        with model.no_sync():
            train(model, optimizer, [batch])
        if number % 3 == 2:
            for weight in model.parameters():
                dist.all_reduce(weight.data)
                weight.data /= 2


def gradients_averaged_by_hand():
    model, optimizer = fresh(lambda module: module)
    train(model, optimizer, share(), lambda: [dist.all_reduce(weight.grad) for weight in model.parameters()])


def gan_phases():
    (maker, maker_optimizer), (critic, critic_optimizer) = fresh(), fresh()
    for x, _ in share():
        fake = F.pad(maker(x.to(device)), (0, 1))
        critic_optimizer.zero_grad()
        critic(fake.detach()).mean().backward()
        critic_optimizer.step()
        maker_optimizer.zero_grad()
        critic.module(fake).mean().neg().backward()
        maker_optimizer.step()


def frozen_layers():
    model, _ = fresh()
    train(model, torch.optim.SGD(model.module[1].parameters(), lr=0.1), share())


def a_teacher_updated_by_hand():
    model, optimizer = fresh()
    teacher = copy.deepcopy(model.module)
    for x, _ in share():
        F.mse_loss(model(x.to(device)), teacher(x.to(device)) + 1).backward()
        optimizer.step()
        for own, students in zip(teacher.parameters(), model.parameters(), strict=True):
            own.data.lerp_(students.data, 0.1)


def a_fixed_order():
    model, optimizer = fresh()
    loader = share(shuffle=False)
    for _ in range(2):
        train(model, optimizer, loader)


def one_experiment_a_rank():
    model, optimizer = fresh(lambda module: module)
    optimizer.param_groups[0]["lr"] *= 1 + rank
    train(model, optimizer, DataLoader(data, 4))


@torch.no_grad()
def every_rank_evaluates_everything():
    model = fresh()[0]
    loss = sum(loss_of(model, batch).item() for batch in DataLoader(data, 4)) / 8
    if rank == 0:
        print(f"val loss {loss:.4f}\n", end="")


@torch.no_grad()
def padding_masked_out():
    model, sums = fresh()[0], torch.zeros((), device=device)
    for number, batch in enumerate(share(shuffle=False)):
        real = (torch.arange(2, device=device) + 2 * number) * 2 + rank < len(data)
        sums += (loss_of(model, batch, reduction="none") * real).sum()
    dist.all_reduce(sums)
    if rank == 0:
        print(f"val loss {sums.item() / len(data):.4f}\n", end="")


@torch.no_grad()
def retrieval_against_every_ranks_keys():
    model = fresh()[0]
    for x, y in DataLoader(data, 3, sampler=DistributedSampler(data, drop_last=True)):
        own = model(x.to(device))
        keys = [torch.empty_like(own) for _ in range(2)]
        dist.all_gather(keys, own)
        F.cross_entropy(own @ torch.cat(keys).T, y.to(device)).item()


def one_made_up_batch_for_timing():
    train(*fresh(), [data[:8]] * 6)


def an_ensemble_in_a_list():
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=not on_gpu)
    return [accelerator.prepare(nn.Linear(1, 1)) for _ in range(5)]


for name, function in list(globals().items()):
    if getattr(function, "__module__", "") == "__main__" and name not in ("fresh", "share", "loss_of", "train"):
        function()
if rank == 0:
    weights = sum(weight.sum().item() for model in models for weight in model.parameters())
    print(f"{weights:.3f} {torch.rand(()):.6f} {random.random():.6f}\n", end="")
dist.barrier()
dist.destroy_process_group()
