"""Launches a command, attaches to its Python processes, and collects what they report."""
