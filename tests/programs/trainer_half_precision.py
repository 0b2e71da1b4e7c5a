"""Trainer with fp16, and with bf16 and gradient checkpointing."""

from accelerate.state import AcceleratorState
from common import GPU, fit_with_trainer, show, tiny_gpt2

for options in ({"fp16": GPU}, {"bf16": GPU, "gradient_checkpointing": True}):
    AcceleratorState._reset_state(reset_partial_state=True)
    training, evaluation = fit_with_trainer(tiny_gpt2(), **options)
    show(evaluation < training)
