"""Describes a library, and finds the descriptions: libraries/NAME.py belongs to the package that is imported as NAME.

A description is loaded when the program imports its package. The supervisor loads all of them to learn their
environment variables, so a description imports neither torch nor its library at the top.
"""

from __future__ import annotations

import functools
import importlib
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import MappingProxyType, ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

from samedevice import environment
from samedevice.job import libraries
from samedevice.job.frames import USER, Frameworks, author_of_file
from samedevice.job.imports import add_finder, after_import, before_import
from samedevice.job.optional_imports import must_succeed
from samedevice.job.state import job

if TYPE_CHECKING:
    from samedevice.events.terms import Unsupported
    from samedevice.job.outside.service import Service
    from samedevice.job.writers import Writer


class Tracker(NamedTuple):
    """How to keep the writes of `samedevice run` away from a library's server."""

    service: Service
    switch_off: Callable[[Any, Path], None]  # it gets the imported package and the run's folder
    # The library's own switches, which also reach a Python that does not have samedevice.
    variables: Mapping[str, str] = MappingProxyType({})
    # Variables that only such a Python sees, given the run's folder. A guarded process gets the user's values back.
    decoys: Callable[[Path], Mapping[str, str]] = lambda folder: {}


class Substitute(NamedTuple):
    """A package that the job gets when the real one is not installed."""

    version: str
    build: Callable[[Any], None]  # it gets the empty module, and sets its attributes
    # Programs take another path if they find such a package, so only an import that must not fail gets it.
    only_if_required: bool = False
    reports_its_use: bool = False  # otherwise its import is listed as unchecked


class Library(NamedTuple):
    """Every field is optional. The functions run just before the package does, so they patch with `after_import`."""

    watch: Callable[[], None] | None = None  # adds the library's observers and replacements
    shorten: Callable[[], None] | None = None  # adds its shortcuts, under --quick
    skip_weights: Callable[[], None] | None = None  # under --shapes-only, it keeps weights off the disk and the network
    # In a rerun on one GPU or none, which it is told, it makes the library start a single process.
    keep_one_process: Callable[[int], None] | None = None
    writers: tuple[Writer, ...] = ()  # its functions that write files from native code, so that those can be restored
    tracker: Tracker | None = None
    substitute: Substitute | None = None
    unsupported: Unsupported | None = None  # what to say when the job fails inside it, or for lack of it
    runs: bool = False  # it works on virtual GPUs, so `unsupported` is said only for lack of it
    spellings: tuple[str, ...] = ()  # other names by which an ImportError may call it, in lower case
    defaults: Mapping[str, str] = MappingProxyType({})  # environment variables, unless the user has set them
    is_framework: bool = False  # its code is never the user's, and it may cache whether there is a GPU
    thin_modules: tuple[str, ...] = ()  # these only carry out the user's call, and keep no metrics of their own
    # Clears what the library remembers of its device, and returns a function that brings it back.
    set_aside: Callable[[], Callable[[], None]] | None = None


@functools.cache
def names() -> frozenset[str]:
    entries = (entry.removesuffix(".py") for folder in libraries.__path__ for entry in os.listdir(folder))
    return frozenset(name for name in entries if name.isidentifier() and not name.startswith("_"))


def get(name: str) -> Library:
    library: Library = importlib.import_module(f"{libraries.__name__}.{name}").LIBRARY
    return library


def every() -> dict[str, Library]:
    return {name: get(name) for name in sorted(names())}


def imported() -> list[Library]:
    """The libraries that this process has imported."""
    return [get(name) for name in sorted(names()) if sys.modules.get(name) is not None]


def default_variables() -> dict[str, str]:
    defaults = (item for library in every().values() for item in library.defaults.items())
    return {name: os.environ.get(name, value) for name, value in defaults}


def _trackers() -> list[Tracker]:
    return [library.tracker for library in every().values() if library.tracker]


def tracker_switches() -> dict[str, str]:
    return {name: value for tracker in _trackers() for name, value in tracker.variables.items()}


def tracker_variables(folder: Path) -> dict[str, str]:
    decoys = {name: value for tracker in _trackers() for name, value in tracker.decoys(folder).items()}
    return {**tracker_switches(), **environment.with_decoys(decoys)}


def install() -> None:
    add_finder(_Substitutes(), len(sys.meta_path))
    for name in sorted(names()):
        before_import(name, functools.partial(_activate, name))


def _activate(name: str) -> None:
    library = get(name)
    job.debug(f"activated libraries/{name}")
    if library.is_framework:
        job.lasting[Frameworks].add(name)
    if library.tracker and os.environ.get(environment.COMMAND):
        after_import(name, functools.partial(_guard, library.tracker, Path(os.environ[environment.FOLDER])))
    if library.watch:
        library.watch()
    if library.shorten and os.environ.get(environment.QUICK):
        library.shorten()
    if library.skip_weights and os.environ.get(environment.SHAPES_ONLY):
        library.skip_weights()


def _guard(tracker: Tracker, folder: Path, package: Any) -> None:
    if author_of_file(package.__file__ or "", package.__name__) is USER and not hasattr(package, "__version__"):
        return  # the user has a module with the library's name
    from samedevice.job.outside import transport

    transport.guard(tracker.service)
    with transport.closed_if_incompatible(tracker.service):
        tracker.switch_off(package, folder)


class _Required(set[str]):
    """The packages that the program cannot do without."""


def require(name: str) -> None:
    """From now on, a package that is not installed is found, as its substitute."""
    job.lasting[_Required].add(name)


def _substitute(name: str) -> Substitute | None:
    substitute = get(name).substitute if name in names() else None
    if substitute and substitute.only_if_required and name not in job.lasting[_Required]:
        if not must_succeed(sys._getframe()):
            return None
        require(name)
    return substitute


def _register_submodules(module: ModuleType, name: str) -> None:
    for attribute, value in list(vars(module).items()):
        if isinstance(value, ModuleType) and value.__name__.partition(".")[0] in ("samedevice", attribute):
            sys.modules[f"{name}.{attribute}"] = value
            job.on_close(functools.partial(sys.modules.pop, f"{name}.{attribute}", None))
            if value.__spec__ is None:
                value.__path__ = []
                _register_submodules(value, f"{name}.{attribute}")


class _Substitutes:
    """The last finder on sys.meta_path, so it is asked only for packages that are not installed."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        loader: Any = self
        return ModuleSpec(name, loader, is_package=True) if _substitute(name) else None

    def create_module(self, spec: ModuleSpec) -> None:
        """Python's own kind of module will do."""

    def exec_module(self, module: ModuleType) -> None:
        if substitute := _substitute(module.__name__):
            vars(module)["__version__"] = substitute.version
            substitute.build(module)
            _register_submodules(module, module.__name__)
            if not substitute.reports_its_use:
                job.unchecked(f"{module.__name__} is not installed, so the job ran with samedevice's substitute for it")
            job.on_close(lambda: sys.modules.pop(module.__name__, None))

    def find_distributions(self, context: Any) -> Iterator[Any]:
        """Frameworks ask for a package's version before they import it."""
        from importlib.metadata import Distribution

        name = (context.name or "").lower().replace("-", "_")
        if substitute := _substitute(name):
            files = {"METADATA": f"Name: {name}\nVersion: {substitute.version}\n"}
            methods = {"read_text": lambda _, file: files.get(file), "locate_file": lambda _, path: Path(path)}
            yield type("SubstituteDistribution", (Distribution,), methods)()
