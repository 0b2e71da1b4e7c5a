"""The profiler and the FLOP counter."""

from common import DEVICE, GPU, mlp, show, train
from torch.profiler import ProfilerActivity, profile
from torch.utils.flop_counter import FlopCounterMode

model = mlp().to(DEVICE)
with profile(activities=[ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * GPU], profile_memory=True) as profiler:
    train(model)
assert "aten::addmm" in profiler.key_averages().table(sort_by="cuda_time_total")
with FlopCounterMode(display=False) as counter:
    train(model)
show(counter.get_total_flops())
