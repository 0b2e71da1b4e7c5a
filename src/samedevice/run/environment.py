"""What the command and the processes that it starts have agreed on."""

FOLDER = "SAMEDEVICE_RUN"  # samedevice.pth does nothing without it
GPUS = "SAMEDEVICE_GPUS"
CARD = "SAMEDEVICE_CARD"
SPAWN = "SAMEDEVICE_SPAWN"

OLDEST_TORCH = (2, 6)
TESTED_TORCH = ((2, 13), (2, 14))
