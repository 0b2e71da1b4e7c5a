"""The README's commands and the guides' examples, run as they are written."""

import functools
import re
import shlex
import shutil

import nbformat
import pytest
from helpers.commands import call
from helpers.pages import blocks
from helpers.paths import ROOT

EXAMPLE = ROOT / "examples" / "wrapped_twice.py"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


COMMANDS = [
    line.partition("#")[0].strip()
    for block in blocks("README.md", "sh")
    for line in block.splitlines()
    if line.startswith(("samedevice", "pytest"))
]


@pytest.mark.slow
def test_the_readme_shows_what_the_example_prints():
    (block,) = blocks("README.md", "console")
    command, shown = re.fullmatch(r"\$ (.*?)\n.*?\n\n(.*)", block, re.DOTALL).groups()
    run = call(ROOT, *shlex.split(command), env={"COLUMNS": "200"})
    assert run.code == 0
    assert shown in run.stderr.replace("\\", "/")
    assert shlex.split(command) == re.findall(r'"([^"]+)"', (ROOT / "scripts" / "demo.py").read_text().splitlines()[-1])


@pytest.mark.slow
@pytest.mark.warm
@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_of_the_readme_names_the_fault(command, tmp_path, warm):
    start = functools.partial(call, tmp_path, warm=None if re.search("pytest|ipynb", command) else warm)
    shutil.copy(EXAMPLE, tmp_path / "train.py")
    (tmp_path / "test_train.py").write_text("def test_train():\n    import train\n")
    nbformat.write(
        nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(EXAMPLE.read_text())]), tmp_path / "job.ipynb"
    )
    if "{n}" in command:
        (tmp_path / "train.py").write_text("import sys, torch\ntorch.empty(int(sys.argv[2]), 2**32, device=0)")
        run = start(*shlex.split(command))
        assert (run.code, "the largest n that fits is 4" in run.stderr) == (0, True), run.stderr
        return
    if "job.log" in command:
        (tmp_path / "job.log").write_text(start("samedevice", "run", "train.py").stderr.partition("error[")[0])
    run = start(*shlex.split(command))
    if "fix" in command:
        assert (run.code, start("samedevice", "run", "train.py").code) == (0, 0)
    else:
        assert (run.code, "double-wrap" in run.stdout + run.stderr) == (1, True), run.stdout + run.stderr


@pytest.mark.slow
def test_the_examples_of_the_guides(python):
    run = python("example.py", example=blocks("docs/python.md", "python")[0])
    assert (run.code, "error[gpu-to-numpy]" in run.stderr) == (0, True), run.stderr
    run = python("-m", "pytest", "-q", test_example=blocks("docs/pytest.md", "python")[0])
    assert run.stdout.splitlines()[-1].startswith("4 passed"), run.stdout


@pytest.mark.warm
def test_the_architecture_follows_a_real_mismatch_through_real_files(rehearse):
    page = "docs/architecture.md"
    run = rehearse(blocks(page, "python")[0], env={"COLUMNS": "200"})
    assert blocks(page, "console")[0] in run.stderr
    paths = re.findall(r"`([\w*]+/[\w*/.]*)`", (ROOT / page).read_text("utf-8"))
    roots = ROOT, ROOT / "src" / "samedevice"
    assert paths and [path for path in paths if not any(any(root.glob(path.rstrip("/"))) for root in roots)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.+)", file.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
