"""What all walks of one check share: the files, what has been learned about them, and the alarms."""

from __future__ import annotations

import ast
import contextlib
from collections.abc import Iterable, Mapping, Sequence
from enum import Enum
from pathlib import Path
from typing import Any, NamedTuple

from samedevice.source.edits import Fix
from samedevice.source.flow.events import Line
from samedevice.source.flow.locating import Locator
from samedevice.source.flow.values import Imported, Instance, Scope, Tensor
from samedevice.source.flow.vocabulary import Vocabulary, inside, is_spelled_in
from samedevice.source.parsing import At, SourceFile, Unreadable


class Alarm(NamedTuple):
    """What a detector reports. `findings.py` turns it into a finding."""

    rule: str
    message: str
    advice: str
    lines: list[Line]
    fix: Fix | None
    certain: bool


class Gap(Enum):
    """What a walk has left unchecked. The values are the report's words, before the lines."""

    TOO_LONG = "calls that are too many to follow, from"
    BRANCH = "a branch that wraps or trains a model under other options than `check` assumed, from"
    WRAPPER = "a wrapped model, once it is passed to code that `check` cannot follow, at"
    MODEL = "the forward of a model whose class the source does not show, at"
    DEVICE = "a model that is moved to a device which the source does not show, at"


class LoopVariables(NamedTuple):
    assigned: set[str]
    conditional: set[str]  # The loop uses these under a condition on its own progress.
    totals: set[str]  # It gives these nothing but Python numbers.


class Launch(NamedTuple):
    """What the user has said about how the job is started."""

    arguments: Mapping[Path, Sequence[str]] = {}  # Those of each script whose command line is known, after its name.
    forks: bool = False  # Child processes are forked by default, as on Linux.


class Project:
    def __init__(self, launch: Launch) -> None:
        self.arguments, self.forks = launch
        self.sources: dict[Path, SourceFile] = {}
        self.alarms: list[Alarm] = []
        self.gaps: list[tuple[Gap, At]] = []
        self.walked: set[ast.AST] = set()
        # A branch is known by its first statement. A walk skips one that goes against what it has assumed.
        self.walked_branches: set[ast.AST] = set()
        self.skipped_branches: dict[ast.AST, At] = {}
        self.cpu_classes: set[ast.AST] = set()  # The modules that a script runs on the CPU.
        self.placed_classes: set[ast.AST] = set()  # The modules whose forward was walked on a GPU.
        # The functions, with their constant arguments, that had nothing to do with torch.
        self.inert_calls: set[Any] = set()
        self.built_layers: dict[Any, Instance] = {}  # A module as its constructor left it, by its class and arguments.
        self.layer_results: dict[Any, Tensor] = {}  # What a forward() returned, by its class and devices.
        self.steps_taken: dict[Path, int] = {}  # By the file in which the walks started.
        self.stored_in_loops: dict[ast.AST, LoopVariables] = {}
        self.changed_attributes: dict[ast.AST, frozenset[str]] = {}
        self.modules: dict[Path, Scope | None] = {}
        self.resolved: dict[Imported, Any] = {}
        self.locator = Locator()
        self._asked: list[Path] = []
        self._trees: dict[Path, ast.Module] = {}
        self._vocabularies: dict[Path, Vocabulary] = {}
        self._words: dict[Any, frozenset[str]] = {}
        self._calls: dict[Path, dict[str, dict[ast.AST, bool]]] = {}
        self._imports: dict[Path, set[Path]] = {}
        self._programs: dict[Path, set[Path]] = {}
        self._answers: dict[tuple[Path, tuple[str, ...]], bool] = {}
        self._reached: dict[tuple[str, ...], set[Path]] = {}

    def add(self, source: SourceFile, tree: ast.Module, keep_tree: bool) -> None:
        """Adds a file that is to be checked. A tree that may not be needed is dropped, to save memory."""
        self.sources[source.path], self._vocabularies[source.path] = source, Vocabulary(source, tree)
        self._asked.append(source.path)
        if keep_tree:
            self._trees[source.path] = tree

    def add_imported(self, path: Path) -> SourceFile:
        """Returns the file, and reads it first if it is not among those to check."""
        if path not in self.sources:
            source = SourceFile(path)
            self.tree(source)
            self.sources[path] = source
        return self.sources[path]

    def tree(self, source: SourceFile) -> ast.Module:
        if source.path not in self._trees:
            self._trees[source.path] = source.parse()
        return self._trees[source.path]

    def vocabulary(self, source: SourceFile) -> Vocabulary:
        if source.path not in self._vocabularies:
            self._vocabularies[source.path] = Vocabulary(source, self.tree(source))
        return self._vocabularies[source.path]

    def words(self, source: SourceFile, nodes: Iterable[ast.AST]) -> frozenset[str]:
        """Returns the libraries' names that these nodes use, as `vocabulary.py` spells them."""
        if (key := tuple(nodes)) not in self._words:
            self._words[key] = self.vocabulary(source).of(key)
        return self._words[key]

    def _imported_by(self, path: Path) -> set[Path]:
        if path not in self._imports:
            found = self._imports[path] = set()
            for imported in self.vocabulary(self.sources[path]).imports:
                for base in self.locator.bases(imported):
                    inner = self.locator.files(base / imported.name) if imported.name else ()
                    files = [*self.locator.files(base), *inner]
                    for file in files:
                        with contextlib.suppress(Unreadable):
                            found.add(self.add_imported(file).path)
                    if files:
                        break
        return self._imports[path]

    def _program(self, path: Path) -> set[Path]:
        """Returns the file with all of the user's files that it imports, directly or not."""
        if path not in self._programs:
            found, news = {path}, {path}
            while news := set().union(*map(self._imported_by, news)) - found:
                found |= news
            self._programs[path] = found
        return self._programs[path]

    def _has_any(self, path: Path, words: tuple[str, ...]) -> bool:
        if (path, words) not in self._answers:
            source = self.sources[path]
            may_have = any(is_spelled_in(source.text, word) for word in words)
            self._answers[path, words] = may_have and not self.words(source, [self.tree(source)]).isdisjoint(words)
        return self._answers[path, words]

    def uses(self, source: SourceFile, words: tuple[str, ...], with_importers: bool) -> bool:
        """Returns whether the file or its imports use any of the words, or else a program that imports the file."""
        if any(self._has_any(path, words) for path in self._program(source.path)):
            return True
        if with_importers and words not in self._reached:
            users = {path for path in self._asked if self._has_any(path, words)}
            programs = map(self._program, self._asked) if users else ()
            self._reached[words] = set().union(*(program for program in programs if not users.isdisjoint(program)))
        return with_importers and source.path in self._reached[words]

    def calls(self, source: SourceFile, name: str) -> dict[ast.AST, bool]:
        """Returns the calls of this name in the file and its imports, and whether each is under an `if`."""
        paths = (path for path in self._program(source.path) if name in self.sources[path].text)
        return {node: is_under for path in paths for node, is_under in self._calls_in(path).get(name, {}).items()}

    def _calls_in(self, path: Path) -> dict[str, dict[ast.AST, bool]]:
        if path not in self._calls:
            source, self._calls[path] = self.sources[path], {}
            nodes = inside([self.tree(source)])
            conditional = set(inside(node for node in nodes if type(node) is ast.If))
            for node in nodes:
                if type(node) is ast.Call:
                    name = self.vocabulary(source).word(node.func)
                    self._calls[path].setdefault(name, {})[node] = node in conditional
        return self._calls[path]
