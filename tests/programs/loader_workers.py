"""Workers, pinned memory and non-blocking copies."""

from common import DEVICE, GPU, batch, mlp, show
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

if __name__ == "__main__":
    model = mlp().to(DEVICE)
    data = TensorDataset(*batch(16, "cpu"))
    for context in ("spawn", None):
        loader = DataLoader(data, 4, shuffle=True, num_workers=1, pin_memory=GPU, multiprocessing_context=context)
        for x, y in loader:
            assert x.is_pinned() == GPU
            show(F.cross_entropy(model(x.to(DEVICE, non_blocking=True)), y.to(DEVICE, non_blocking=True)))
