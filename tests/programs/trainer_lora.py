"""LoRA under Trainer, then merged."""

import torch
from common import DEVICE, fit_with_trainer, show, tiny_gpt2
from peft import LoraConfig, get_peft_model

model = get_peft_model(tiny_gpt2(), LoraConfig(r=2, task_type="CAUSAL_LM", fan_in_fan_out=True))
show(*fit_with_trainer(model))
show(model.merge_and_unload()(torch.tensor([[3, 4]], device=DEVICE)).logits)
