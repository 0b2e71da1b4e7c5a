"""Keeps a rehearsal from changing the user's files: each is saved before its first change, and put back at the end.

The program works on the real file system, so that C libraries and shell commands read back what it wrote. No torch.
"""
