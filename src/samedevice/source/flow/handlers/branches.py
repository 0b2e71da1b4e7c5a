"""Handles conditions. If one cannot be decided, both branches are walked.

Usually only what they agree on is kept. But if one of them wraps a model, chooses a GPU or builds another model, the
walk goes on as if that branch had been taken, and remembers what that says about the condition.
"""

from __future__ import annotations

import ast
import contextlib
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from samedevice.source.flow import modules
from samedevice.source.flow.facts import Fact, InstanceKind, ProcessFact, WrapperStyle
from samedevice.source.flow.interpreter import MISSING, Alternative, Walk
from samedevice.source.flow.values import (
    Class,
    Const,
    Device,
    Imported,
    Instance,
    Items,
    Moved,
    RankTest,
    Ref,
    Repeated,
    Tensor,
    common,
    constant,
    is_a,
    parts,
    serials,
)
from samedevice.source.flow.vocabulary import inside

COMPARISONS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
}
_NEGATIONS: dict[type, type] = {
    ast.NotEq: ast.Eq,
    ast.IsNot: ast.Is,
    ast.LtE: ast.Gt,
    ast.Lt: ast.GtE,
    ast.NotIn: ast.In,
}
# These facts keep rules silent, so they count as true if either branch sets them.
_STICKY = frozenset(
    {
        ProcessFact.RANKS_MAY_HAVE_DIVERGED,
        ProcessFact.RANK_WAS_USED,
        ProcessFact.DEFAULT_GPU_AT,
        ProcessFact.MAY_HAVE_GROUP,
    }
)
# These are needed only by code that uses a process group, which runs only if the branch that starts one was taken.
_IMPLIED = frozenset({ProcessFact.GROUP_ON_SOME_PATH, ProcessFact.NCCL_GROUP_AT})
_MUST_BE_WALKED = frozenset({"DataParallel", "DistributedDataParallel", "backward"})


class _Branch(NamedTuple):
    continues: bool  # The code after it can be reached.
    value: Any
    written: dict[tuple[int, Any], tuple[dict[Any, Any], Any]]


def truth(value: Any) -> bool | None:
    """Returns whether the value is true, or None if that is unknown."""
    if type(value) is Const:
        return bool(value.value)
    if type(value) is Ref:
        return False if value.path == "typing.TYPE_CHECKING" else None
    return True if type(value) is Instance and value.kind != InstanceKind.OBJECT else None


def _positive(test: Any) -> tuple[Any, bool]:
    """Returns a condition without its negation, and whether it had none. `a != b` becomes `a == b`."""
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        inner, sign = _positive(test.operand)
        return inner, not sign
    if isinstance(test, ast.Compare) and len(test.ops) == 1 and (opposite := _NEGATIONS.get(type(test.ops[0]))):
        return ast.Compare(test.left, [opposite()], test.comparators), False
    return test, True


def _against_constant(test: Any) -> tuple[str, type, Any] | None:
    """Splits a test such as `mode == "a"`, so that assuming it can rule out `mode == "b"`."""
    if isinstance(test, ast.Compare) and len(test.ops) == 1 and isinstance(test.comparators[0], ast.Constant):
        return f"{ast.unparse(test.left)} ==", type(test.ops[0]), test.comparators[0].value
    return None


def _assumption(walk: Walk, test: Any) -> tuple[bool, Any] | None:
    """Returns what the walk has assumed about this condition, and the `if` at which it did."""
    if not walk.assumed:
        return None
    test, sign = _positive(test)
    if known := walk.assumed.get(ast.unparse(test)):
        return known[0] == sign, known[1]
    if (split := _against_constant(test)) and (known := walk.assumed.get(split[0])):
        with contextlib.suppress(TypeError, KeyError):
            return bool(COMPARISONS[split[1]](known[0], split[2])) == sign, known[1]
    return None


def assumed(walk: Walk, test: Any) -> bool | None:
    """Returns what the walk has already assumed about this condition, or None."""
    known = _assumption(walk, test)
    return known[0] if known else None


def _assume(walk: Walk, test: Any, holds: bool, choice: Any) -> None:
    test, sign = _positive(test)
    holds = holds == sign
    walk.write(walk.assumed, ast.unparse(test), (holds, choice))
    if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And) == holds:
        for operand in test.values:
            _assume(walk, operand, holds, choice)
    elif holds and (split := _against_constant(test)):
        subject, kind, bound = split
        if bound is not None and (kind is ast.Eq or (kind in (ast.Gt, ast.GtE) and bound == 1 + (kind is ast.GtE))):
            walk.write(walk.assumed, subject, (bound + 1 if kind is ast.Gt else bound, choice))


def _is_gpu(value: Any) -> bool | None:
    """Returns whether a device, its name or a tensor's device is a GPU, and None for any other value."""
    if type(value) is Ref and value.path.startswith("torch.") and value.path.endswith("Tensor"):
        return ".cuda." in value.path
    value = value.device if type(value) in (Tensor, Moved) else value
    if type(value) is Device:
        return value.gpu
    name = constant(value)
    return {"cuda": True, "cpu": False}.get(name.partition(":")[0]) if isinstance(name, str) else None


def _is_new(value: Any, since: int) -> bool:
    """Returns whether a branch has built a model or a source of data."""
    return type(value) is Instance and value.kind is not InstanceKind.CONTEXT and bool(value[Fact.SERIAL] > since)


def _divides_data(value: Any) -> bool:
    if type(value) is Ref:
        return value.path.endswith(".DistributedSampler")
    return is_a(value.attributes.get("sampler") if is_a(value, InstanceKind.LOADER) else value, InstanceKind.SAMPLER)


def _weight(mine: Any, theirs: Any, before: Any, since: int) -> int:
    """Returns how much a value speaks for following the branch that gave it."""
    if mine is theirs:
        return 0
    if type(mine) is type(theirs) is Repeated:
        mine, theirs = mine.value, theirs.value
    if _divides_data(mine) and not _divides_data(theirs):
        return 3
    if _is_new(mine, since) and is_a(mine, InstanceKind.WRAPPER):
        is_wrapped = (
            theirs is before
            and is_a(theirs, InstanceKind.WRAPPER)
            and theirs[Fact.WRAPPER_STYLE] is not WrapperStyle.COMPILED
        )
        wraps_a_wrapper = is_wrapped and modules.unwrap(mine) is modules.unwrap(theirs)
        return -3 if wraps_a_wrapper else 3  # Conditions that each add a wrapper usually exclude one another.
    if _is_gpu(mine) and (_is_gpu(theirs) is False or (type(mine) is Moved and theirs is None)) and not _is_gpu(before):
        return 2
    if {type(mine), type(theirs)} in ({Class}, {Imported}, {Class, Ref}):
        return 1
    return int(_is_new(mine, since) and (_is_new(theirs, since) or (modules.is_module(mine) and theirs is not MISSING)))


def _is_settled(walk: Walk, test: Any) -> bool:
    """A test of a string that the program has fixed has one outcome, so the walk must not pick another."""
    variables = (node for node in inside([test]) if type(node) is ast.Name)
    return any(isinstance(constant(walk.scope.names.get(node.id)), str) for node in variables)


def _choose(walk: Walk, node: Any, triples: list[tuple[Any, Any, Any]], since: int) -> bool | None:
    """Returns the outcome of the condition to go on with, or None if the branches are to be merged."""
    first = [_weight(one, other, before, since) for one, other, before in triples]
    second = [_weight(other, one, before, since) for one, other, before in triples]
    for_first, for_second = (
        max(own + [-weight for weight in other]) for own, other in ((first, second), (second, first))
    )
    if (for_first == for_second and for_first in (0, 2)) or _is_settled(walk, node.test):
        return None
    builds_models = any(modules.is_module(one) and modules.is_module(other) for one, other, _ in triples)
    in_a_model = any(modules.is_module(frame.receiver) for frame in walk.frames)
    if for_first == for_second and (for_first > 1 or (builds_models and not in_a_model)):
        walk.choices.append(node)
    is_free = max(for_first, for_second) != 2 and min(first + second) >= 0
    return (for_first >= for_second) != (node is walk.other_choice and is_free)


def _follow(walk: Walk, branch: _Branch) -> None:
    for (_, key), (table, value) in branch.written.items():
        walk.write(table, key, value)


def _sides(walk: Walk, node: Any) -> list[Sequence[Any]]:
    """Returns the code of each branch. After an early return, the rest of the block is the second one."""
    if isinstance(node, ast.IfExp):
        return [[node.body], [node.orelse]]
    block, index = walk.position
    leaves = isinstance(node.body[-1], ast.Return | ast.Continue) and block[index : index + 1] == [node]
    return [node.body, node.orelse or (block[index + 1 :] if leaves else [])]


def skip(walk: Walk, node: ast.If, holds: bool) -> None:
    """Asks for another walk if an assumption keeps this one out of a branch that wraps or trains a model."""
    branch, known = node.orelse if holds else node.body, _assumption(walk, node.test)
    if known and branch and walk.project.words(walk.scope.source, branch) & _MUST_BE_WALKED:
        walk.choices.insert(0, known[1])
        if walk.is_script and not walk.context.muted:
            walk.project.skipped_branches[branch[0]] = walk.at(branch[0])


def walk_both(walk: Walk, node: Any, condition: Any, run: Callable[[Any], tuple[bool, Any]]) -> tuple[bool, Any]:
    """Walks both branches of an `if` statement or expression.

    `run` walks one branch. Both it and this function return whether the code after it can be reached, and its value.
    """
    on_rank, at, context = type(condition) is RankTest, walk.at(node), walk.context
    sides, groups = _sides(walk, node), {True: at, False: at.at(node.test)}
    mark, since, branches = len(walk.trail), next(serials), []
    for holds, body in ((True, node.body), (False, node.orelse)):
        taken, instead = sides[:: 1 if holds else -1]
        guard = (Alternative(at.source, taken, instead),) if instead and not on_rank else ()
        with walk.within(
            alternatives=context.alternatives + guard,
            uncertain=True,
            some_ranks=groups[holds] if on_rank else context.some_ranks,
        ):
            continues, value = run(body)
        branches.append(_Branch(continues, value, walk.undo(mark)))
    first, second = branches
    if first.continues != second.continues:
        _follow(walk, first if first.continues else second)
        walk.write(walk.facts, ProcessFact.RANKS_MAY_HAVE_DIVERGED, True)
        if on_rank and not isinstance(node.body[-1], ast.Raise | ast.Break):
            walk.context = context._replace(some_ranks=groups[first.continues], uncertain=True)
        elif not (on_rank or node.orelse):
            walk.context = context._replace(alternatives=(*context.alternatives, Alternative(at.source, *sides[::-1])))
        return True, None

    differences, of_new_instances = [], []
    for slot, (table, value) in {**first.written, **second.written}.items():
        if table.get(Fact.SERIAL, 0) > since:
            of_new_instances.append((table, slot[1], value))
        else:
            before = table.get(slot[1], MISSING)
            one, other = (branch.written[slot][1] if slot in branch.written else before for branch in branches)
            differences.append((table, slot[1], (one, other, before)))
    triples = [
        (first.value, second.value, None),
        *(triple for _, key, triple in differences if type(key) is str or key is Fact.DEVICE),
    ]
    chosen = None if on_rank or not first.continues else _choose(walk, node, triples, since)
    if chosen is not None:
        _follow(walk, first if chosen else second)
        _assume(walk, node.test, chosen, node)
        for table, key, (one, other, _) in differences:
            if key in _STICKY:
                walk.write(table, key, other if one is MISSING else one or (other is not MISSING and other))
        return True, (first if chosen else second).value

    for table, key, value in of_new_instances:
        walk.write(table, key, value)
    lost: list[Any] = []
    for table, key, (one, other, _) in differences:
        if one is MISSING or other is MISSING:  # A name that only one branch sets is used only after that branch.
            kept = key in _STICKY or key in _IMPLIED or not isinstance(key, Fact | ProcessFact)
            walk.write(table, key, (other if one is MISSING else one) if kept else None)
        else:
            walk.write(table, key, joined := (one or other) if key in _STICKY else common(one, other))
            lost += [(table, key, one, other)] if joined is None else ()
            if type(joined) in (Items, Repeated):
                followed = [id(leaf) for leaf in parts(joined)]
                modules.escape(
                    walk,
                    *(
                        leaf
                        for leaf in parts(one) + parts(other)
                        if modules.is_module(leaf) and id(leaf) not in followed
                    ),
                )
    for table, key, one, other in lost:
        if model := modules.or_unknown(walk, one, other):
            walk.write(table, key, model)
    return first.continues, modules.or_unknown(walk, first.value, second.value)
