"""Trainer, which wraps the model in DataParallel, with evaluation and reloading."""

from common import fit_with_trainer, show, tiny_gpt2

show(*fit_with_trainer(tiny_gpt2()))
