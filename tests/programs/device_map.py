"""device_map="auto" over two GPUs, and a map that offloads to the CPU."""

import torch
from common import DEVICE, GPU, SECOND, show, tiny_gpt2
from transformers import AutoModelForCausalLM

tiny_gpt2().save_pretrained("tiny")
prompts = torch.randint(2, 40, (2, 4)).to(DEVICE)
layers = {"transformer.wte": 0, "lm_head": 0, "transformer.wpe": 0, "transformer.drop": 0, "transformer.ln_f": 1}
layers |= {"transformer.h.0": "cpu", "transformer.h.1": 1}
for options in ({"device_map": "auto", "max_memory": {0: 24_000, 1: 10**6}}, {"device_map": layers}):
    model = AutoModelForCausalLM.from_pretrained("tiny", **options if GPU else {})
    assert {DEVICE, SECOND} <= {weight.device for weight in model.parameters()}
    show(model(prompts, labels=prompts).loss, model.generate(prompts, max_new_tokens=3))
