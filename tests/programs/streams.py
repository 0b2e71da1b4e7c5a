"""A prefetching stream, and events that time it."""

import time

import torch
from common import GPU, SECOND, batch, mlp, show

model = mlp().to(SECOND)
x, _ = batch(device="cpu")
if GPU:
    side = torch.cuda.Stream(SECOND)
    start, end = torch.cuda.Event(enable_timing=True), torch.Event(enable_timing=True)
    start.record()
    with torch.cuda.stream(side), torch.cuda.nvtx.range("copy"):
        assert torch.cuda.current_stream() == side != torch.cuda.default_stream()
        x = x.pin_memory().cuda(non_blocking=True)
    torch.cuda.current_stream(SECOND).wait_stream(side)
    x.record_stream(torch.accelerator.current_stream(1))
    time.sleep(0.02)
    end.record()
    torch.accelerator.synchronize()
    assert start.elapsed_time(end) >= 15 and torch.cuda.current_device() == 0 and isinstance(side, torch.Stream)
show(model(x))
