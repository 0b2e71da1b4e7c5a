"""The interpreter. It holds the state of a walk, and its caller gives it the handlers and the listeners."""

from __future__ import annotations

import ast
import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from samedevice.source.flow.events import Listeners, SourceCall, WalkEvent
from samedevice.source.flow.facts import Fact, ProcessFact
from samedevice.source.flow.project import Alarm, Gap, Project
from samedevice.source.flow.values import Function, Instance, Scope
from samedevice.source.parsing import At, SourceFile

MISSING = object()
MAX_STEPS = 50_000
MAX_STEPS_OF_A_FILE = 400_000
# Where one branch of an `if` has one of these and the other does the same work without it, the condition is a guard.
_CURES = frozenset({"module", "unwrap_model", "cpu", "cuda", "to", "mean", "sum", "device=", "map_location="})
T = TypeVar("T")


class Alternative(NamedTuple):
    """The code that runs under a condition which the walk cannot evaluate, and the code that would run instead."""

    source: SourceFile
    taken: Sequence[ast.AST]
    other: Sequence[ast.AST]


class Context(NamedTuple):
    """What surrounds the current line."""

    muted: bool = False  # Nothing is reported, as under a guard that the walk cannot evaluate.
    uncertain: bool = False  # The line is under a condition that the walk cannot evaluate.
    some_ranks: At | None = None  # The `if` on the rank that lets only some ranks reach the line.
    loops: tuple[At, ...] = ()
    alternatives: tuple[Alternative, ...] = ()
    replica_of: Instance | None = None  # The DataParallel whose replica runs the line.
    replica_call: SourceCall | None = None  # Its call.
    unmoving: At | None = None  # The DDP without device_ids whose forward runs the line.
    autocast: At | None = None
    no_grad: bool = False
    spawned: bool = False  # torch.multiprocessing.spawn() has started the process.
    in_lone_model: bool = False  # No script has put the model on a GPU, so it may compute on the CPU on purpose.
    may_precede_move: bool = False  # The weights of a model count as being on its GPU only when a layer runs.
    doubtful: bool = False  # Whether the line fails depends on how the job is launched, so a finding is a note.
    on_import: At | None = None  # The top-level statement, if it is outside a main guard.


class OutOfSteps(Exception):
    """The walk has executed MAX_STEPS statements since its start, or those from its file have reached their limit."""


class HandlerTable(NamedTuple):
    """What Python's constructs do. A handler takes the walk first, and calls back into it for nested code."""

    expressions: Mapping[type, Callable[[Walk, Any], Any]]  # By the type of the node. Each returns the value.
    statements: Mapping[type, Callable[[Walk, Any], bool | None]]  # Each returns False if the block ends there.
    assign: Callable[[Walk, Any, Any], None]
    invoke: Callable[[Walk, Any, SourceCall], Any]


class Walk:
    """The state of one walk through a program.

    Handlers change it through `write`, which keeps a trail, so that one branch of an `if` can be undone before the
    other is walked.
    """

    def __init__(self, project: Project, scope: Scope, handlers: HandlerTable, listeners: Listeners) -> None:
        self.project, self.scope, self.context = project, scope, Context()
        self._handlers, self._listeners = handlers, listeners
        self.start = scope.source
        self.is_script = False  # Otherwise, any file that imports this one may be the program.
        self._uses: dict[tuple[str, ...], bool] = {}
        self.choices: list[ast.AST] = []  # The `if`s at which the branch that was not followed is worth a walk too.
        self.other_choice: ast.AST | None = None  # The one at which this walk follows that branch.
        self.lost: set[Gap] = set()  # What it has lost sight of, on any path.
        self._notes: dict[type, Any] = {}
        self._pending: list[tuple[Alarm, Callable[[], bool]]] = []
        self.library_calls = 0  # Counts the calls of torch and the other libraries that the handlers know.
        self.trail: list[tuple[dict[Any, Any], Any, Any]] = []  # The table, key and old value of each write.
        self.facts: dict[ProcessFact | tuple[ProcessFact, Any], Any] = {}
        self.assumed: dict[str, Any] = {}  # By a condition's text, the outcome that the walk chose and the `if`.
        self.frames: list[Function] = []
        self.returns: list[Any] = []  # What the current function may return.
        self.yields: list[Any] = []
        self.statement: At | None = None
        self.position: tuple[list[Any], int] = [], 0  # The block that the statement is in, and its index there.
        self.steps = 0
        self.collection_changes = 0  # Counts what may have changed a list or a dict in place.
        self.lasting_changes = 0  # Counts the wraps and eval() calls that affect a loop's next iteration.

    def evaluate(self, node: Any) -> Any:
        """Returns what is known about the value of an expression, or None."""
        handler = self._handlers.expressions.get(type(node))
        return handler(self, node) if handler else None

    def count_step(self) -> None:
        self.steps += 1
        if (
            self.steps > MAX_STEPS
            or self.steps + self.project.steps_taken.get(self.start.path, 0) > MAX_STEPS_OF_A_FILE
        ):
            raise OutOfSteps

    def uses(self, *words: str) -> bool:
        """Returns whether the program uses any of these names of a library, as `vocabulary.py` spells them.

        A rule stays silent if code that the walk did not reach may hold the fix.
        """
        if words not in self._uses:
            self._uses[words] = self.project.uses(self.start, words, with_importers=not self.is_script)
        return self._uses[words]

    def execute(self, statements: list[Any]) -> bool:
        """Walks through statements, and returns whether the code after them can be reached."""
        context = self.context  # A statement may change it for the rest of the block.
        try:
            for index, node in enumerate(statements):
                self.count_step()
                if handler := self._handlers.statements.get(type(node)):
                    self.statement, self.position = self.at(node), (statements, index)
                    if handler(self, node) is False:
                        return False
            return True
        finally:
            self.context = context

    def execute_file(self, as_script: bool) -> None:
        """Walks through the top level of the scope's file. A file that is only imported gives no findings."""
        scope, self.is_script = self.scope, as_script
        for statement in self.project.tree(scope.source).body:
            on_import = self.at(statement) if as_script and not scope.source.is_notebook else None
            with self.bounded(self.at(statement)), self.within(on_import=on_import, muted=not as_script):
                self.execute([statement])
            self.scope, self.frames = scope, []

    def assign(self, target: Any, value: Any) -> None:
        self._handlers.assign(self, target, value)

    def invoke(self, function: Any, call: SourceCall) -> Any:
        return self._handlers.invoke(self, function, call)

    def tell(self, event: WalkEvent, *arguments: Any) -> None:
        """Passes an event to its listeners, until one of them claims it by returning True."""
        for listener in self._listeners.of_event[event]:
            if listener(self, *arguments):
                return

    def tell_call(self, call: SourceCall) -> None:
        for listener in self._listeners.of_call.get(call.name, ()):
            if listener(self, call):
                return

    def new_walk(self, scope: Scope) -> Walk:
        """Returns a separate walk through the same project, with the same handlers and listeners."""
        return Walk(self.project, scope, self._handlers, self._listeners)

    def at(self, node: ast.AST) -> At:
        return At(self.scope.source, node)

    def write(self, table: dict[Any, Any], key: Any, value: Any) -> None:
        """Sets a variable, an attribute or a fact in a way that `undo` can reverse."""
        self.trail.append((table, key, table.get(key, MISSING)))
        table[key] = value

    def rebind(self, node: Any, value: Any) -> None:
        """Changes what a variable or an attribute holds, where the program has no assignment to it."""
        if isinstance(node, ast.Name):
            scope: Scope | None = self.scope
            while scope is not None and node.id not in scope.names:
                scope = scope.parent
            self.write((scope or self.scope).names, node.id, value)
        elif isinstance(node, ast.Attribute) and type(owner := self.evaluate(node.value)) is Instance:
            self.write(owner.attributes, node.attr, value)

    def note(self, instance: Instance, facts: dict[Fact, Any]) -> None:
        """Records facts about an instance."""
        for fact, value in facts.items():
            self.write(instance.attributes, fact, value)

    def undo(self, mark: int) -> dict[tuple[int, Any], tuple[dict[Any, Any], Any]]:
        """Undoes the writes since the trail had the length `mark`. Returns the last value of each, with its table."""
        written: dict[tuple[int, Any], tuple[dict[Any, Any], Any]] = {}
        while len(self.trail) > mark:
            table, key, before = self.trail.pop()
            written.setdefault((id(table), key), (table, table.get(key)))
            if before is MISSING:
                table.pop(key, None)
            else:
                table[key] = before
        return written

    @contextlib.contextmanager
    def within(self, **changes: Any) -> Iterator[None]:
        """Changes fields of the context for the length of a `with` block."""
        before, self.context = self.context, self.context._replace(**changes)
        try:
            yield
        finally:
            self.context = before

    @contextlib.contextmanager
    def bounded(self, start: At) -> Iterator[None]:
        """Gives up on code that is too long or too deep to follow, and records that for the report."""
        self.steps, taken = 0, self.project.steps_taken
        try:
            yield
        except (OutOfSteps, RecursionError):
            self.project.gaps.append((Gap.TOO_LONG, start))
        finally:
            taken[self.start.path] = taken.get(self.start.path, 0) + self.steps

    def notes(self, kind: type[T]) -> T:
        """Return this walk's one instance of a class, in which a rule keeps what it has seen. It is never undone."""
        if kind not in self._notes:
            self._notes[kind] = kind()
        notes: T = self._notes[kind]
        return notes

    def lose_sight(self, gap: Gap, at: At | None) -> None:
        self.lost.add(gap)
        if at and self.is_script and not self.context.muted:
            self.project.gaps.append((gap, at))

    def _is_guarded(self, alternative: Alternative) -> bool:
        own, other = (self.project.words(alternative.source, nodes) for nodes in (alternative.taken, alternative.other))
        return bool((other - own) & _CURES) and 2 * len(own & other) >= len(own)

    def report(self, alarm: Alarm, provided: Callable[[], bool] | None = None) -> None:
        """Records an alarm, unless the context is muted. `provided` is asked once the walk has finished."""
        if self.context.muted or any(map(self._is_guarded, self.context.alternatives)):
            return
        alarm = alarm._replace(certain=False) if self.context.doubtful else alarm
        if provided:
            self._pending.append((alarm, provided))
        else:
            self.project.alarms.append(alarm)

    def finish(self) -> None:
        self.project.alarms += [alarm for alarm, provided in self._pending if provided()]
        self._pending.clear()
