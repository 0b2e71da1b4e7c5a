"""A notebook's ranks are forks of its kernel."""

from samedevice.detection import libraries
from samedevice.detection.crashes import fails
from samedevice.detection.libraries import LibraryError, facts
from samedevice.detection.rule import Rule
from samedevice.events.crash import Crash
from samedevice.events.terms import Step
from samedevice.report.model import Finding

rule = Rule(
    __name__,
    advice="make the Accelerator and first use CUDA inside the launched function, and restart the kernel",
    before=["cuda-after-fork"],
)

_ACCELERATOR = LibraryError(
    "accelerate",
    "should only be initialized inside your training function",
    "notebook_launcher forks its ranks, and this process has set up Accelerate for itself already",
)
_STRATEGY = LibraryError(
    "lightning",
    "is not compatible with an interactive environment",
    "this strategy starts its ranks by running the script again, and a notebook has no script",
    'use strategy="ddp_notebook", or run the program as a script',
)
_CUDA = LibraryError(
    "lightning",
    "can't create new processes if CUDA is already initialized",
    "Lightning forks its ranks, and this process has used CUDA already",
    "leave the model and the data on the CPU until Lightning moves them; then restart the kernel",
)
_ERRORS = (_ACCELERATOR, _STRATEGY, _CUDA)
libraries.in_logs(rule, _ERRORS)


@rule.on_crash
def _crash(crash: Crash) -> Finding | None:
    if not (error := libraries.raised(crash, _ERRORS)):
        return None
    causes = {
        _ACCELERATOR: (facts(crash).steps.get(Step.ACCELERATOR), "an Accelerator is made here"),
        _STRATEGY: (libraries.setting(crash, "strategy"), "chosen here"),
        _CUDA: (crash.process.cuda_started, "CUDA is first used here"),
    }
    return rule.finding(error.message, fails(crash), causes[error], advice=error.advice)
