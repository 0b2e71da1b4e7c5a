"""vLLM needs a physical GPU."""

from samedevice.events.terms import Unsupported
from samedevice.job.library import Library

LIBRARY = Library(unsupported=Unsupported("vLLM", "rehearse generation with Transformers"))
