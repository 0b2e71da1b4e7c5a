"""Explains the log of a job that failed on real GPUs. No torch."""
