"""What the command and the processes that it starts have agreed on."""

import os

from samedevice.cards import CARDS, Card

FOLDER = "SAMEDEVICE_RUN"  # samedevice.pth does nothing without it
GPUS = "SAMEDEVICE_GPUS"
CARD = "SAMEDEVICE_CARD"
MEMORY = "SAMEDEVICE_MEMORY"
SPAWN = "SAMEDEVICE_SPAWN"
QUICK = "SAMEDEVICE_QUICK"
TRACE = "SAMEDEVICE_TRACE"  # for compare: the seed of a program that sets none
JOURNAL = "SAMEDEVICE_JOURNAL"
SHARED = "SAMEDEVICE_SHARED"

OLDEST_TORCH = (2, 6)
TESTED_TORCH = ((2, 13), (2, 14))


def card() -> Card:
    model = CARDS[os.environ[CARD]]
    return model.with_memory(int(os.environ[MEMORY])) if os.environ.get(MEMORY) else model
