"""A pool that is older than torch, with one model a GPU."""

from concurrent.futures import ThreadPoolExecutor


def main(pool):
    import torch
    from common import DEVICE, SECOND, mlp, show

    def work(model, x, device):
        output = model.to(device)(x.to(device))
        assert output.device == device
        return output.cpu()

    show(*pool.map(work, [mlp(), mlp()], [torch.randn(4, 6), torch.randn(4, 6)], [DEVICE, SECOND]))


with ThreadPoolExecutor(2) as old_pool:
    old_pool.submit(int).result()
    main(old_pool)
