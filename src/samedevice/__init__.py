"""Rehearse PyTorch jobs on virtual GPUs."""

__version__ = "0.1.0"
