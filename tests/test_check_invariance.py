"""`check` finds the same faults after changes that do not alter what a program does."""

import ast
import builtins
import random
from collections import Counter
from pathlib import Path

import pytest
from helpers.pages import RULE_PAGES, parts

from samedevice.source import findings

CASES = sorted((Path(__file__).parent / "cases").rglob("broken.py"))
IMPORTS = ast.Import | ast.ImportFrom
DEFINITIONS = ast.FunctionDef | ast.ClassDef
CURES = [
    "torch.set_default_device('cuda')",
    "torch.cuda.set_device(rank)",
    "sampler.set_epoch(epoch)",
    "weight.requires_grad = False",
    "subprocess.run(command)",
    "accelerator.free_memory()",
    "torch.distributed.barrier()",
    "model.module.scale = model.scale.cuda()",
]


def renamed(text, rng):
    """Renames the variables, functions and classes. A parameter keeps its name, since a call may spell it."""
    nodes = list(ast.walk(tree := ast.parse(text)))
    members = {member for node in nodes if isinstance(node, ast.ClassDef) for member in node.body}
    own = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    own |= {node.name for node in nodes if isinstance(node, DEFINITIONS) and node not in members}
    own -= {node.arg for node in nodes if isinstance(node, ast.keyword)} | set(dir(builtins))
    own -= {target.id for member in members for target in getattr(member, "targets", ())}
    suggestive = ["n_gpu", "loss", "device", "model", "module", "cuda", "rank", "set_epoch", "spawn", "detach"]
    taken = {node.id for node in nodes if isinstance(node, ast.Name)} | {getattr(node, "arg", "") for node in nodes}
    pool = [name for name in suggestive if name not in taken] + [f"v{index}" for index in range(len(own))]
    names = dict(zip(sorted(own), rng.sample(pool, len(own)), strict=True))
    for node in nodes:
        if isinstance(node, ast.Name):
            node.id = names.get(node.id, node.id)
        elif isinstance(node, ast.arg):
            node.arg = names.get(node.arg, node.arg)
        elif isinstance(node, ast.Global | ast.Nonlocal):
            node.names = [names.get(name, name) for name in node.names]
        elif isinstance(node, DEFINITIONS) and node not in members:
            node.name = names.get(node.name, node.name)
    return {"train.py": ast.unparse(tree)}


def reformatted(text, rng):
    lines = ast.unparse(ast.parse(text)).splitlines()
    indent, end = rng.choice(["\t", "  ", "        "]), rng.choice(["\n", "\r\n", "\n\n"])
    depths = ((len(line) - len(line.lstrip())) // 4 for line in lines)
    return {"train.py": end.join(indent * depth + line.lstrip() for depth, line in zip(depths, lines, strict=True))}


def commented(text, rng):
    lines = ast.unparse(ast.parse(text)).splitlines()
    return {"train.py": "".join(f"{line}  # {rng.choice(CURES)}\n" for line in lines)}


def beside_other_files(text, rng):
    work = "".join(f"    {line}\n" for line in rng.sample(CURES, len(CURES)))
    return {"train.py": text, "tools.py": f"import subprocess\nimport torch\ndef work():\n{work}", "notes.py": "# cuda"}


def moved_into_a_function(text, rng):
    """Moves the statements from a random one on. What the definitions use, or spawn must pickle, stays outside."""
    body = ast.parse(text).body
    used = {node.id for top in body if isinstance(top, DEFINITIONS) for node in ast.walk(top) if type(node) is ast.Name}
    first = 0
    for index, statement in enumerate(body):
        stored = {
            node.id
            for node in ast.walk(statement)
            if type(getattr(node, "ctx", None)) is ast.Store and type(node) is ast.Name
        }
        if isinstance(statement, IMPORTS | DEFINITIONS) or stored & used:
            first = index + 1
    if first == len(body):
        return {"train.py": text}
    cut = rng.randrange(first, len(body))
    before = (
        node for statement in body[:cut] if not isinstance(statement, DEFINITIONS) for node in ast.walk(statement)
    )
    passed = ", ".join(sorted({node.id for node in before if type(node) is ast.Name and type(node.ctx) is ast.Store}))
    function, call = ast.parse(f"def rest({passed}): pass\nrest({passed})").body
    function.body = body[cut:]
    return {"train.py": ast.unparse(ast.Module([*body[:cut], function, call], []))}


def rules_in(folder, files):
    folder.mkdir()
    for name, text in files.items():
        (folder / name).write_bytes(text.encode())
    result = findings.check(sorted(folder.iterdir()))
    assert not result.skipped
    own = (finding for finding, _ in result.findings if finding.location.file.endswith("train.py"))
    return Counter((finding.rule, finding.certain) for finding in own)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("change", [renamed, reformatted, commented, beside_other_files, moved_into_a_function])
@pytest.mark.slow
def test_a_harmless_change_leaves_the_findings_equal(tmp_path, change, seed):
    rng, found = random.Random(seed), 0
    programs = [case.read_text("utf-8") for case in CASES] + [parts(name)[1] for name in RULE_PAGES]
    for number, text in enumerate(programs):
        expected, changed = rules_in(tmp_path / f"{number}a", {"train.py": text}), change(text, rng)
        assert rules_in(tmp_path / f"{number}b", changed) == expected, changed["train.py"]
        found += bool(expected)
    assert found > len(programs) // 3
