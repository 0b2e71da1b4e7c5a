"""A checkpoint with optimizer and random states, in both file formats."""

import torch
from common import DEVICE, SECOND, mlp, train

model = mlp().to(SECOND)
optimizer = torch.optim.Adam(model.parameters())
train(model, optimizer, device=SECOND)
for zipped in (True, False):
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "random": torch.get_rng_state()}
    torch.save({**state, "cuda": torch.cuda.get_rng_state_all()}, "last.pt", _use_new_zipfile_serialization=zipped)
    saved = torch.load("last.pt", mmap=zipped)
    assert saved["model"]["0.weight"].device == SECOND
    fresh = mlp().to(DEVICE)
    resumed = torch.optim.Adam(fresh.parameters())
    fresh.load_state_dict(saved["model"])
    resumed.load_state_dict(saved["optimizer"])
    torch.set_rng_state(saved["random"])
    torch.cuda.set_rng_state_all(saved["cuda"])
    train(fresh, resumed)
