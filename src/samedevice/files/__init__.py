"""Keeps a rehearsal from costing the user a file. Nothing here imports torch.

The job works on the real file system. Inside the job, `guard` hears each change and `recorder` writes it into the
journal first. Afterwards, `ledger` works out from the journal what the job made, and `undo` takes back only that.
"""
