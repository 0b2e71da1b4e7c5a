"""Classes for real hardware that behave alike on a CPU, one GPU or many. They import nothing of the emulator."""
