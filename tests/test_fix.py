"""`samedevice fix`: the search, what it refuses, and the patch."""

import json
import shutil
import subprocess

import nbformat
import pytest
from helpers.commands import save
from helpers.pages import parts
from helpers.paths import EXAMPLES
from helpers.ranks import accelerate_launch, torchrun
from test_examples import save_tiny_model

from samedevice.source import edits
from samedevice.source.cures.code import parsed
from samedevice.source.parsing import SourceFile
from samedevice.supervisor.fixing import patch
from samedevice.supervisor.fixing.drafts import Draft

pytestmark = pytest.mark.warm

LAYERS = """
import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 2)
        self.scale = torch.ones(2)

    def forward(self, x):
        return (self.layer(x) * self.scale).pow(2).mean()

    def describe(self):
        return "a net"
"""
TRAINING = """
import torch
from layers import Net

device = "cuda" if torch.cuda.is_available() else "cpu"
model = torch.nn.DataParallel(Net().to(device))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(2):
    loss = model(torch.randn(8, 4).to(device))
    loss.backward()
    optimizer.step()
    print("loss", loss.item())
open("result.txt", "w").write(model.describe())
"""
TWO_STRAYS = """
import torch

x = torch.ones(4).cuda()
scale = torch.ones(4)
shift = torch.zeros(4)
print(x * scale + shift)
"""


def verified(run):
    return [finding["rule"] for finding in run.report["findings"] if finding["verified"]]


def left(run):
    return {finding["rule"]: finding["unfixed"] for finding in run.report["findings"] if finding["unfixed"]}


def sources(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.is_file()}


@pytest.mark.slow
def test_faults_in_two_files_give_one_patch_that_makes_the_job_clean(rehearse, cli, tmp_path):
    save(tmp_path / "layers.py", LAYERS)
    save(tmp_path / "train.py", TRAINING)
    before = sources(tmp_path)
    run = rehearse(TRAINING, command="fix")
    run.assert_clean()
    assert verified(run) == ["plain-attribute", "per-gpu-loss", "hidden-method"]
    assert (run.report["patch"]["files"], run.report["patch"]["applied"]) == (["layers.py", "train.py"], False)
    assert sources(tmp_path) == before
    assert "trying" in run.stderr and "3 faults fixed, then clean" in run.stderr

    subprocess.run(["git", "apply"], input=run.stdout, text=True, cwd=tmp_path, check=True)
    cli("run", "--json", "report.json", "train.py").assert_clean()


def test_two_faults_of_one_statement_are_verified_together_and_applied(rehearse, tmp_path):
    run = rehearse(TWO_STRAYS, "--apply", "--gpus", 1, "train.py", command="fix")
    run.assert_clean()
    assert (verified(run), run.stdout) == (["created-on-cpu"] * 2, "")
    assert (tmp_path / "train.py").read_text().count("device=x.device") == 2


def test_a_fault_without_an_edit_is_reported_with_the_lines_of_the_unchanged_file(rehearse):
    program = """
        import torch
        from torch.utils.data import DataLoader

        model = torch.nn.Embedding(4, 2).cuda()
        for first, second in DataLoader([(1, 2)]):
            model(first)
        model(torch.tensor([9]).cuda())
    """
    run = rehearse(program, "--gpus", 1, "train.py", command="fix")
    assert (run.code, verified(run)) == (1, ["input-not-moved"]), run.stderr
    assert left(run) == {"device-assert": "samedevice has no edit for it"}
    assert "\n+    first, second = " in run.stdout
    assert run.report["findings"][-1]["location"]["line"] == run.report["failures"][0]["line"] == 7


@pytest.mark.slow
def test_an_edit_that_changes_one_gpus_results_is_shown_and_left_out(rehearse):
    program = """
        import torch

        model = torch.nn.Linear(4, 2)
        model.gain = torch.nn.Parameter(torch.ones(2)).cuda()
        optimizer = torch.optim.SGD(model.cuda().parameters(), lr=0.1)
        for _ in range(4):
            optimizer.zero_grad()
            (model(torch.ones(3, 4).cuda()) * model.gain).sum().backward()
            optimizer.step()
    """
    run = rehearse(program, "--gpus", 1, "train.py", command="fix")
    assert (run.code, run.stdout) == (1, ""), run.stderr
    assert "changes the weights on one GPU" in left(run)["untrained-parameter"]
    assert "Parameter(torch.ones(2).cuda())" in run.report["findings"][0]["diff"]


@pytest.mark.slow
def test_numbers_that_vary_anyway_do_not_reject_an_edit(rehearse):
    program = (EXAMPLES / "wrapped_twice.py").read_text() + "import secrets\nprint('draw', secrets.randbits(60))\n"
    run = rehearse(program, command="fix")
    run.assert_clean()
    assert any("changes draw on one GPU" in entry for entry in run.unchecked)


def test_an_edit_whose_error_the_program_swallows_is_rejected(rehearse):
    program = """
        import torch

        model = torch.nn.Linear(4, 2).cuda()
        try:
            for name, x in torch.utils.data.DataLoader([("a", torch.ones(4))] * 2):
                print(name, model(x).sum().item())
        except Exception:
            print("skipped")
    """
    run = rehearse(program, "--apply", "--gpus", 1, "train.py", command="fix")
    run.assert_clean()
    assert "rejected: the edited line raises an error, which the program catches" in run.stderr
    assert run.report["gpus"][0]["samples"] == 2


@pytest.mark.slow
def test_a_sum_is_not_turned_into_a_mean(rehearse, tmp_path):
    save(tmp_path / "layers.py", LAYERS.replace(" * self.scale).pow(2).mean()", ").pow(2).sum()"))
    run = rehearse(TRAINING.replace("model.describe()", "''"), command="fix")
    run.assert_clean()
    assert "+    loss = model(torch.randn(8, 4).to(device)).sum()" in run.stdout


@pytest.mark.slow
def test_an_unexplained_failure_keeps_the_edits_before_it_and_is_inconclusive(rehearse):
    run = rehearse(TWO_STRAYS.replace(" + shift", "") + "raise KeyError(1)\n", "--gpus", 1, "train.py", command="fix")
    assert (run.code, verified(run)) == (3, ["created-on-cpu"]), run.stderr
    assert "device=x.device" in run.stdout and "KeyError" in run.report["doubts"][0]


def test_an_installed_package_is_not_edited(rehearse, tmp_path):
    (tmp_path / "site-packages").mkdir()
    save(tmp_path / "site-packages" / "real.py", TWO_STRAYS)
    (tmp_path / "linked.py").symlink_to(tmp_path / "site-packages" / "real.py")
    run = rehearse("import linked", "--apply", "--gpus", 1, "train.py", command="fix")
    assert (run.code, verified(run), run.report["patch"]["files"]) == (1, [], []), run.stderr


@pytest.mark.slow
def test_ranks_load_the_edits_and_one_gpu_keeps_its_order(rehearse):
    program = """
        import os, torch, torch.distributed as dist
        from torch.utils.data import DataLoader, DistributedSampler

        dist.init_process_group("nccl")
        torch.manual_seed(0)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1).cuda())
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        data = torch.randn(32, 4)
        loader = DataLoader(data, 4, sampler=DistributedSampler(data))
        for epoch in range(3):
            for step, x in enumerate(loader):
                optimizer.zero_grad()
                model(x.cuda()).pow(2).mean().backward()
                optimizer.step()
        dist.destroy_process_group()
    """
    run = rehearse(program, *torchrun(2), "train.py", command="fix")
    run.assert_clean()
    assert verified(run) == ["shared-gpu", "same-order-every-epoch"]
    assert "rejected: it changes the weights on one GPU" in run.stderr and '"num_replicas", 1) > 1' in run.stdout


@pytest.mark.slow
def test_spawned_workers_and_tracebacks_get_the_edited_text_under_quick(rehearse):
    program = """
        import inspect, torch
        from torch.utils.data import DataLoader


        def main():
            for x in DataLoader([1, 2], num_workers=1, collate_fn=lambda rows: torch.tensor(rows)):
                x.cuda()
            assert inspect.getsource(main).startswith("def main():")


        if __name__ == "__main__":
            main()
    """
    run = rehearse(program, "--gpus", 1, "--spawn", "--quick", "train.py", command="fix")
    run.assert_clean()
    assert "+def collate_fn(rows):" in run.stdout


@pytest.mark.slow
def test_a_notebook_is_fixed_in_its_cell(cli, tmp_path):
    cells = [nbformat.v4.new_code_cell(code) for code in TWO_STRAYS.replace(" + shift", "").strip().split("\n\n")]
    nbformat.write(nbformat.v4.new_notebook(cells=cells), tmp_path / "job.ipynb")
    cli("fix", "--apply", "--gpus", 1, "--json", "report.json", "job.ipynb").assert_clean()
    assert (
        "scale = torch.ones(4, device=x.device)\n"
        in json.loads((tmp_path / "job.ipynb").read_text())["cells"][1]["source"]
    )


@pytest.mark.parametrize("words", [[], ["--keep-files", "train.py"], ["--json", "/dev/stdout", "train.py"]])
def test_wrong_usage(words, cli):
    run = cli("fix", *words)
    assert (run.code, run.stdout, run.stderr.count("\n")) == (2, "", 1)


@pytest.mark.parametrize("tool", [["git", "apply"], ["patch", "-p1"]], ids=["git", "patch"])
@pytest.mark.parametrize(
    "saved",
    [
        b"x = 1\r\ny = '\xc3\xa9'; z = x\r\n",
        b"\xef\xbb\xbfz = x\n",
        b"# coding: latin-1\ny = '\xe9'; z = x",
        b"x = 1\n\x0c\ry = 2\rz = x\r",
    ],
    ids=["crlf", "bom", "latin-1", "cr"],
)
def test_the_patch_applies_to_the_file_as_it_was_saved(saved, tool, tmp_path, monkeypatch):
    if not shutil.which(tool[0]):
        pytest.skip(f"{tool[0]} is not installed")
    monkeypatch.chdir(tmp_path)
    file = tmp_path.resolve() / "my train.py"
    file.write_bytes(saved)
    module = parsed(SourceFile(file))
    draft = Draft().with_edits([edits.call_method(module.at(module.node.body[-1].value), "cpu()")])
    subprocess.run(tool, input=patch.render(draft), check=True, capture_output=True)
    assert file.read_bytes() == saved.replace(b"z = x", b"z = x.cpu()")


@pytest.mark.exhaustive
@pytest.mark.slow
@pytest.mark.parametrize("name", ["answering", "cloze", "seq2seq", "unlearning"])
def test_one_fix_cures_a_stock_example(name, cli, tmp_path):
    shutil.copytree(EXAMPLES, tmp_path, dirs_exist_ok=True)
    save_tiny_model(name, tmp_path / "tiny")
    launcher = accelerate_launch() if name == "unlearning" else []
    command = ["--json", "report.json", *launcher, f"{name}_stock.py", "--model", "tiny"]
    fixed = cli("fix", "--apply", *command, timeout=1800)
    print(fixed.stderr)
    if name == "unlearning":  # its last batch leaves a rank without a text, and padding would count one twice
        assert verified(fixed) == ["prepare-passthrough", "collective-mismatch", "models-pile-up"]
        assert list(left(fixed)) == ["fails-only-on-gpus"] and "`texts` is empty" in fixed.stderr
        return
    fixed.assert_clean()
    cli("run", *command).assert_clean()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["launcher-argument", "sampler-misuse"])
def test_the_example_of_a_rule_is_cured(name, rehearse):
    (_, *words), broken, _ = parts(name)
    assert verified(rehearse(broken, *words, command="fix")) == [name]


@pytest.mark.slow
def test_the_fault_behind_the_last_edit_is_explained_by_reruns(rehearse):
    source = TWO_STRAYS + "model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.ReLU()).cuda()\n"
    source += (
        "if torch.cuda.device_count() > 1:\n    model = torch.nn.DataParallel(model)\nfirst, last = model.children()\n"
    )
    run = rehearse(source, command="fix")
    assert (run.code, set(verified(run)), list(left(run))) == (1, {"created-on-cpu"}, ["fails-only-on-gpus"]), (
        run.stderr
    )
    assert "model = torch.nn.DataParallel(model)" in run.stderr
