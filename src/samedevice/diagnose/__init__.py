"""Turns what a job's processes reported into one report. No torch."""

from samedevice.diagnose.assemble import diagnose

__all__ = ["diagnose"]
