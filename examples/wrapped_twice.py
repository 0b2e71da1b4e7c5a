"""Works on a CPU and on one GPU. On two it trains for a while, then fails in its first evaluation."""

import torch
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"
x, y = torch.randn(32, 8).to(device), torch.randint(2, (32,)).to(device)


def evaluate(model):
    model = nn.DataParallel(model)
    with torch.no_grad():
        guess = model(x).argmax(1)
    return (guess == y).float().mean().item()


model = nn.Linear(8, 2).to(device)
model = nn.DataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(5):
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(x), y).backward()
    optimizer.step()
print("accuracy", evaluate(model))
