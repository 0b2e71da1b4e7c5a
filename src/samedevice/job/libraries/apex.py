"""Apex needs a physical GPU."""

from samedevice.events.terms import Unsupported
from samedevice.job.library import Library

LIBRARY = Library(unsupported=Unsupported("Apex", "rehearse with torch.autocast and torch.optim"))
