"""nn.Transformer with masks, in training and under inference_mode."""

import torch
from common import SECOND, show
from torch import nn

model = nn.Transformer(8, 2, 1, 1, 16, dropout=0.0, batch_first=True).to(SECOND)
source, target = torch.randn(2, 5, 8).to(SECOND), torch.randn(2, 4, 8).to(SECOND)
padding = torch.arange(5, device=SECOND) >= torch.tensor([[5], [3]], device=SECOND)
masks = {
    "tgt_mask": model.generate_square_subsequent_mask(4, device=SECOND),
    "src_key_padding_mask": padding,
    "memory_key_padding_mask": padding,
}
model(source, target, **masks).square().mean().backward()
with torch.inference_mode():
    output = model.eval()(source, target, **masks)
    show(output[torch.arange(2), torch.tensor([0, 3])] * torch.tensor(2.0))
