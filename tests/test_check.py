"""Tests `samedevice check`: what it finds, where it stays silent, and how it edits files."""

import ast
import gzip
import json
import random
import re
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import jsonschema
import pytest
from helpers.commands import save

from samedevice import catalogue, rules
from samedevice.source import findings, fixing
from samedevice.source.flow.handlers import operations

TESTS = Path(__file__).parent
CASES = sorted(file.parent for file in (TESTS / "cases").rglob("case.toml"))
HEAD = "import torch\nfrom torch import nn\n"
BROKEN = HEAD + 'model = nn.DataParallel(build())\nif ready:\n    print("é", model.generate(x))  # keep me\n'
FIXED = BROKEN.replace("model.generate", 'getattr(model, "module", model).generate')


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text if isinstance(text, bytes) else textwrap.dedent(text).lstrip("\n").encode())
    return sorted(folder / name for name in files if name.endswith((".py", ".ipynb")))


def found(files):
    return [
        (finding.rule, Path(finding.location.file).name, finding.location.line)
        for finding, _ in findings.check(files).findings
    ]


def rules_found(files):
    return {rule for rule, _, _ in found(files)}


def notebook(*cells):
    cells = [{"cell_type": "code", "metadata": {}, "outputs": [], "source": code.splitlines(True)} for code in cells]
    document = {"cells": [{"cell_type": "markdown", "source": ["# é"]}, *cells], "metadata": {}, "nbformat": 4}
    return (json.dumps(document, indent=1, ensure_ascii=False) + "\n").encode()


def test_finds_most_broken_cases_and_reports_no_fixed_one():
    tomllib = pytest.importorskip("tomllib")
    missed = []
    for folder in CASES:
        case = tomllib.loads((folder / "case.toml").read_text())
        assert not found([folder / "fixed.py"]), folder.name
        alarms = findings.check([folder / "broken.py"]).findings
        if not {place.line for finding, _ in alarms for place in (finding.location, *finding.causes)} & {
            *case["cause_lines"],
            case["fail_line"],
        }:
            assert (folder.parent.name, case["outcome"]) != ("founding", "crash"), folder.name
            missed.append(folder.name)
    assert len(missed) <= 20, missed


def test_correct_programs_and_fixed_rule_examples_are_clean(tmp_path):
    from helpers.pages import apply, parts

    assert not found([*(TESTS / "programs").glob("*.py"), TESTS / "jobs/deliberate.py"])
    assert not found(sorted((TESTS.parent / "examples").glob("*_dropin.py")))
    for name in catalogue.names():
        _, broken, diff = parts(name)
        assert not found(write(tmp_path, {"train.py": apply(diff, broken)})), name


SEQ2SEQ_PROJECT = {
    "configs.py": """
        import torch
        def set_dist(args):
            if args.local_rank == -1 or args.no_cuda:
                args.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
                args.n_gpu = torch.cuda.device_count()
            else:
                args.n_gpu = 1
    """,
    "lib/__init__.py": "from .scores import *",
    "lib/scores.py": """
        import torch
        def perplexity(args, batches, model):
            total = 0
            for batch in batches:
                source, target = tuple(tensor.to(args.device) for tensor in batch)
                with torch.no_grad():
                    if args.model_type == "roberta":
                        loss, _, _ = model(source_ids=source, target_ids=target)
                    else:
                        outputs = model(input_ids=source, labels=target)
                        loss = outputs.loss
                total += loss.item()
        def bleu(args, batches, model):
            return [model.generate(batch) for batch in batches]
    """,
    "run.py": """
        import torch as th
        import lib
        from configs import set_dist
        from models import build
        def main():
            args = parse()
            set_dist(args)
            config, model, tokenizer = build(args)
            model.to(args.device)
            if args.n_gpu > 1:
                model = th.nn.DataParallel(model)
            if args.local_rank != -1:
                model = th.nn.parallel.DistributedDataParallel(model)
            for epoch in range(args.epochs):
                loss = model(**next(batches)).loss
                if args.n_gpu > 1:
                    loss = loss.mean()
                loss.backward()
                if args.do_eval:
                    lib.perplexity(args, data, model)
                    lib.bleu(args, data, model)
                (model.module if hasattr(model, "module") else model).save_pretrained(args.output)
        if __name__ == "__main__":
            main()
    """,
}
WRAPPED_IN_TWO_METHODS = {
    "pkg/__init__.py": "",
    "pkg/wrapper.py": """
        from torch.nn import DataParallel
        class Wrapper:
            @classmethod
            def load(cls, path):
                wrapper = cls.__new__(cls)
                wrapper.model = read(path)
                return wrapper
            def train(self, n_gpu):
                if n_gpu > 1:
                    self.model = DataParallel(self.model)
            def eval(self, n_gpu):
                if n_gpu > 1:
                    self.model = DataParallel(self.model)
    """,
    "cli.py": """
        from pkg.wrapper import Wrapper
        def stage(wrapper, n_gpu):
            wrapper.train(n_gpu)
            wrapper.eval(n_gpu)
        stage(Wrapper.load("."), count())
    """,
}


def test_faults_are_followed_across_files_and_all_are_reported_at_once(tmp_path):
    files = write(tmp_path, SEQ2SEQ_PROJECT)
    expected = [("per-gpu-loss", "scores.py", 12), ("hidden-method", "scores.py", 14)]
    assert found(files) == found([tmp_path / "run.py"]) == expected
    assert found(write(tmp_path, WRAPPED_IN_TWO_METHODS)) == [("double-wrap", "wrapper.py", 13)]
    assert not fixing.fix_in_memory(
        [*files, tmp_path / "pkg/wrapper.py", tmp_path / "cli.py"], (), unsafe=False
    ).remaining.findings


@pytest.mark.parametrize("case", [case for case in CASES if case.parent.name == "founding"], ids=lambda case: case.name)
def test_a_founding_case_is_found_when_it_is_split_across_files(case, tmp_path):
    source = (case / "broken.py").read_text()
    body, text = ast.parse(source).body, lambda nodes: "".join(f"{ast.unparse(node)}\n" for node in nodes)
    imports = text(node for node in body if isinstance(node, ast.Import | ast.ImportFrom))
    work = [node for node in body if not isinstance(node, ast.Import | ast.ImportFrom)]
    cut = max(index for index, node in enumerate(work) if isinstance(node, ast.Assign | ast.ClassDef)) // 2 + 1
    files = {
        "project/setup_part.py": imports + text(work[:cut]),
        "project/work.py": f"{imports}from .setup_part import *\ndef run():\n" + textwrap.indent(text(work[cut:]), " "),
        "train.py": "from project import work\nwork.run()\n",
    }
    assert rules_found(write(tmp_path, files)) == rules_found([case / "broken.py"])


WRAPPED = HEAD + "model = nn.DataParallel(build())\n"
LOADER = "loader = torch.utils.data.DataLoader(data, pin_memory=True)\n"
RANK = "import torch.distributed as dist\ndist.init_process_group()\nrank = dist.get_rank()\n"


@pytest.mark.parametrize(
    "guarded",
    [
        "(model.module if isinstance(model, nn.DataParallel) else model).generate()",
        "model = model.module\nmodel.generate()",
        "if hasattr(model, 'generate'):\n    model.generate()",
        "if args.distributed:\n    model.module.generate()\nelse:\n    model.generate()",
        "try:\n    model.generate()\nexcept AttributeError:\n    model.module.generate()",
        "model.config = settings\nprint(model.config, model.training, model.device_ids)",
        "unwrap_somehow(model).generate()",
        "def bare(m):\n    return m.module if hasattr(m, 'module') else m\nbare(model).generate()",
        "while isinstance(model, nn.DataParallel):\n    model = model.module\nmodel.generate()",
        "import samedevice\nmodel = samedevice.DataParallel(samedevice.DataParallel(model))\n"
        "model(x).loss.item()\nmodel.config",
        "loss = model(x).loss\nif args.multi_gpu:\n    loss = loss.mean()\nloss.backward()",
        "model(x).loss.sum().backward()",
        "nn.DataParallel(build(), device_ids=[0])(x).loss.item()",
        "class Mine(nn.DataParallel):\n    pass\nMine(build()).generate()",
        "m = build()\nif mode == 'a':\n    m = nn.DataParallel(m)\nif mode == 'b':\n    m = nn.DataParallel(m)",
        "m = build()\nif fast:\n    m = nn.DataParallel(m)\nif not fast:\n    m.generate()",
        "for _ in range(3):\n    m = nn.DataParallel(build())",
        "torch.ones(3).cuda() * torch.tensor(2.0) + torch.ones(3).sum()",
        "torch.ones(3).cuda()[torch.arange(2)]",
        "m = nn.Linear(3, 3)\nplace(m)\nm(torch.ones(3).cuda())",
        "a, b = nn.Linear(3, 3), nn.Linear(3, 3)\nfor m in (a, b):\n    m.cuda()\nb(torch.ones(3).cuda())",
        "x = torch.ones(3)\nif args.cuda:\n    x = x.cuda()\nnn.Linear(3, 3).cuda()(x)",
        "torch.set_default_device('cuda')\ntorch.ones(3).cuda() + torch.ones(3)",
        "model.generate()  # samedevice: ignore[hidden-method]",
        "def array(x):\n    if args.cuda:\n        return x.cpu().numpy()\n    return x.numpy()\narray(x.cuda())",
        "out = torch.zeros(0)\nfor i in range(3):\n    out = torch.cat([out, x.cuda()]) if i else x.cuda()",
        "torch.zeros(torch.ones(3).sum().shape) + torch.ones(3).cuda()",
        "from accelerate import Accelerator, DistributedType\n"
        "helper = Accelerator()\nm = helper.prepare(nn.Linear(3, 3))\n"
        "if helper.distributed_type == DistributedType.XLA:\n    m.tie_weights()",
        "def pick(kind):\n    if kind == Kinds.BCE.value:\n        loss = nn.BCELoss()\n"
        "    else:\n        loss = nn.MSELoss()\n"
        "    return loss\nwith torch.autocast('cuda'):\n    pick('mse')(x, y)",
        "name = 'Small'\nif name.lower() in ('large', 'huge') or name.startswith('L'):\n    model.generate()",
        "def run(rank, size):\n    if size > 1:\n        torch.distributed.init_process_group('nccl', rank=rank)\n"
        "        nn.parallel.DistributedDataParallel(nn.Linear(3, 3).to(rank), [rank])\nrun(0, count)",
        "import transformers\nclass Own(transformers.PreTrainedModel):\n    def __init__(self):\n"
        "        self.a = nn.Linear(3, 3)\n    def forward(self, x):\n        return self.a(x)\n"
        "Own.from_pretrained(name, device_map='auto')(x.cuda())",
        "cell = nn.GRUCell(3, 3)\ncell.weight_hh.data = rnn.weight_hh_l0.data\ncell(x.cuda())",
        "def step(x, y):\n    nn.Linear(3, 3)(x)\nstep(x.cuda())",
        "class Learner:\n    def fit(self):\n        register(self)\n        self.x = torch.ones(3)\n        notify()\n"
        "        nn.Linear(3, 3).cuda()(self.x)\nLearner().fit()",
        "def run(gpu):\n    if nodes > 1:\n        torch.distributed.init_process_group('nccl', rank=first + gpu)\n"
        "        nn.parallel.DistributedDataParallel(nn.Linear(3, 3).to(gpu), [gpu])\n"
        "if __name__ == '__main__':\n    torch.multiprocessing.spawn(run) if many else run(0)",
        "import torchvision\nm = nn.parallel.DistributedDataParallel(build()) if options['ranks'] else build()\n"
        "for x, y in torch.utils.data.DataLoader(torchvision.datasets.MNIST('.')):\n    m(x)",
        "torch.tensor(x) @ torch.ones(3).cuda()",
        LOADER + "for batch in loader:\n    move(batch)\n    nn.Linear(3, 3).cuda()(batch['x'])",
        LOADER + "for x, y in loader:\n    x.cuda() * y[0]",
        "for x, y in torch.utils.data.DataLoader(unknown):\n    nn.Linear(3, 3).cuda()(x)",
        RANK + "if rank != 0:\n    dist.barrier()\nload()\nif rank == 0:\n    dist.barrier()",
        RANK + "def wait():\n    dist.barrier()\nif rank == 0:\n    wait()\nelse:\n    wait()",
        RANK + "def work():\n    if rank > 0:\n        return dist.barrier()\n    dist.barrier()\nwork()",
        "if args.local_rank != -1:\n    model = nn.parallel.DistributedDataParallel(model)\nmodel.module.generate()",
    ],
)
def test_guarded_code_and_unknown_values_give_no_finding(tmp_path, guarded):
    assert found(write(tmp_path, {"a.py": WRAPPED + guarded})) == []


FILE_FORMATS = {
    "plain": lambda text: text.encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "tabs": lambda text: text.replace("    ", "\t").encode(),
    "latin-1": lambda text: f"# coding: latin-1\n{text}".encode("latin-1"),
    "no last newline": lambda text: text.rstrip().encode(),
    "form feed": lambda text: text.replace("if ready", "\x0cif ready").encode(),
}


@pytest.mark.parametrize("form", FILE_FORMATS.values(), ids=FILE_FORMATS)
@pytest.mark.slow
def test_a_fix_keeps_the_file_format_and_fixing_twice_changes_nothing(cli, tmp_path, form):
    (file,) = write(tmp_path, {"a.py": form(BROKEN)})
    file.chmod(0o750)
    assert [rule for rule, _, _ in found([file])] == ["hidden-method"]
    for _ in range(2):
        assert cli("check", "--fix").code == 0
        assert file.read_bytes() == form(FIXED)
    assert [path.name for path in tmp_path.iterdir()] == ["a.py"] and (
        sys.platform == "win32" or file.stat().st_mode & 0o777 == 0o750
    )


def test_notebooks_with_magics_are_checked_and_fixed(cli, tmp_path):
    def cells(source):
        first, second = source.split("if ready:\n")
        magics = "%matplotlib inline\n!pip install a \\\n  b\nfiles = !ls\ntorch?\n"
        return notebook(magics + first, "%%bash\necho 'a", f"%%time\nif ready:\n    !ls\n{second.rstrip()}")

    (file,) = write(tmp_path, {"a.ipynb": cells(BROKEN)})
    run = cli("check", "--json", "report.json")
    assert (run.code, run.lines, run.report["findings"][0]["location"]["cell"]) == (1, [4, 8], 4)
    assert "a.ipynb:cell 4:4" in run.stdout
    assert cli("check", "--fix").code == 0 and file.read_bytes() == cells(FIXED)


def test_diff_writes_nothing_and_unsafe_fixes_need_their_flag(cli, tmp_path):
    unguarded = (
        'import torch\ntext = """a\nb"""\n\nfor x in torch.utils.data.DataLoader(data, num_workers=2):\n\tprint(x)\n'
    )
    write(tmp_path, {"a.py": BROKEN, "b.py": unguarded})
    run = cli("check", "--diff")
    assert run.code == 1 and run.stdout.startswith("--- a/a.py\n+++ b/a.py\n") and "b.py" not in run.stdout
    assert (tmp_path / "a.py").read_text("utf-8") == BROKEN
    assert cli("check", "--fix").code == 1 and cli("check", "--fix", "--unsafe-fixes").code == 0
    assert (
        (tmp_path / "b.py")
        .read_text()
        .startswith('import torch\nif __name__ == "__main__":\n\ttext = """a\nb"""\n\n\tfor')
    )


def test_a_finding_of_run_shows_the_same_edit(rehearse):
    run = rehearse("import torch\nx = torch.ones(2).cuda()\nx.numpy()")
    assert run.report["findings"][0]["diff"] == "-x.numpy()\n+x.cpu().numpy()\n" and "+x.cpu().numpy()" in run.stderr


def test_ignored_files_and_virtual_environments_are_skipped(cli, tmp_path):
    names = ["a.py", "build/b.py", "src/old_c.py", "src/old_kept.py", "env/d.py"]
    write(
        tmp_path,
        {
            **dict.fromkeys(names, BROKEN),
            ".gitignore": "build/\nold_*",
            "src/.gitignore": "!*kept.py",
            "env/pyvenv.cfg": "",
        },
    )
    reported = [
        finding["location"]["file"]
        for finding in json.loads(cli("check", "--format", "json", ".", "build/b.py").stdout)["findings"]
    ]
    assert [Path(path).as_posix() for path in reported] == ["a.py", "build/b.py", "src/old_kept.py"]


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("a.py", b"def f(:", "syntax error at line 1"),
        ("a.py", b"x = 1\n" * 400_000, "larger than 2 MiB"),
        ("a.py", b"x = " + b"(" * 500 + b")" * 500, "nested"),
        ("a.py", b"x = 1" + b" + 1" * 200_000, "nested too deeply"),
        ("a.py", b"x = '\xff'", "encoding"),
        ("a.py", "x = 1".encode("utf-16"), "UTF-16"),
        ("a.ipynb", b"{", "not valid JSON"),
        ("a.ipynb", b"[]", "not a notebook"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_file_that_cannot_be_read_is_named_and_the_result_is_not_clean(cli, tmp_path, name, content, reason):
    write(tmp_path, {name: content, "fine.py": "x = 1"})
    run = cli("check")
    assert run.code == 3 and f"{name} was skipped" in run.stdout and reason in run.stdout, run.stdout


def test_sarif_is_valid_and_annotations_are_escaped(cli, tmp_path):
    write(tmp_path, {"a b,c.py": BROKEN, "n.ipynb": notebook(BROKEN), "bad.py": "("})
    document = json.loads(cli("check", "--format", "sarif").stdout)
    jsonschema.validate(document, json.loads(gzip.decompress((TESTS / "schemas/sarif-2.1.0.json.gz").read_bytes())))
    place = document["runs"][0]["results"][0]["locations"][0]["physicalLocation"]
    assert place == {"artifactLocation": {"uri": "a%20b%2Cc.py"}, "region": {"startLine": 5}}
    lines = cli("check", "--format", "github").stdout.splitlines()
    assert len(lines) == 3 and lines[0].startswith("::error title=samedevice%3A hidden-method,file=a b%2Cc.py,line=5::")


def test_check_never_imports_torch(tmp_path):
    write(tmp_path, {"a.py": BROKEN})
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "samedevice", "check"], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 1 and " torch" not in done.stderr


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.slow
def test_randomly_spliced_programs_never_crash_check_and_stay_valid_when_fixed(tmp_path, seed):
    rng = random.Random(seed)
    trees = [ast.parse((case / "broken.py").read_text()) for case in CASES]
    expressions = [
        node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Call | ast.Subscript | ast.IfExp)
    ]

    class Splice(ast.NodeTransformer):
        def visit_Call(self, node):
            if rng.random() < 0.06:
                return rng.choice(expressions)
            node = ast.Call(node.func, node.args[: rng.choice([0, 1, 9, 9, 9, 9, 9, 9])], node.keywords)
            return self.generic_visit(node)

    for case in CASES:
        source = ast.unparse(Splice().visit(ast.parse((case / "broken.py").read_text())))
        fixed_files = fixing.fix_in_memory(write(tmp_path, {"a.py": source}), (), unsafe=True)
        assert not fixed_files.problems and not fixed_files.remaining.skipped, source


FIXABLE_CASES = """
    cpu-tensor-in-nccl-broadcast ddp-wraps-cpu-model object-gather-without-set-device sampler-set-epoch-missing
    default-tensor-type-shuffle-generator dp-module-prefix-in-checkpoint gpu-scalar-into-numpy
    pack-padded-lengths-on-gpu parameter-moved-after-wrapping plain-attribute-not-buffer tensor-created-in-forward
    to-result-dropped tokenizer-output-on-cpu generate-called-on-data-parallel last-batch-smaller-than-gpu-count
    offloaded-model-reports-cpu per-gpu-loss-read-as-scalar perplexity-index-left-on-cpu
    prepare-ignores-a-tuple-of-tensors workers-without-a-main-guard wrapped-again-by-evaluation-during-training
    wrapped-again-in-second-training-stage
"""


@pytest.mark.warm
@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, id=case.name, marks=[] if case.parent.name == "founding" else [pytest.mark.exhaustive])
        for case in CASES
        if case.name in FIXABLE_CASES.split()
    ],
)
def test_fixes_make_the_case_pass_a_run(cli, tmp_path, case):
    tomllib = pytest.importorskip("tomllib")
    from score_cases import launcher

    facts = tomllib.loads((case / "case.toml").read_text())
    shutil.copy(case / "broken.py", tmp_path / "train.py")
    assert cli("check", "--fix", "--unsafe-fixes").code == 0
    spawn = ["--spawn"] if facts.get("start_method") == "spawn" else []
    run = cli(
        "run",
        "--gpus",
        facts["gpus"],
        *spawn,
        "--json",
        "report.json",
        *launcher(facts, str(facts["gpus"])),
        "train.py",
    )
    run.assert_clean()
    assert "ok" in run.stdout.split()


def test_the_manual_lists_every_rule_that_check_has():
    table = (TESTS.parent / "docs/check.md").read_text("utf-8").split("### What it finds")[1].split("###")[0]
    listed = set(re.findall(r"`([a-z0-9]+(?:-[a-z0-9]+)+)`", table))
    assert listed == {rule.name for rule in rules.in_order() if rule.source_detectors}


FLAGGED = (
    HEAD
    + """
import argparse
parser = argparse.ArgumentParser()
parser.add_argument("--many", action="store_true")
parser.add_argument("--mode", default="train")
args = parser.parse_args()
model = build()
runner = nn.DataParallel(model) if args.many else model
if args.mode == "sample":
    runner.generate()
"""
)


@pytest.mark.parametrize(
    ("command", "code"),
    [
        ("a.py", 1),
        ("-- python a.py --many --mode sample", 1),
        ("-- torchrun --nproc-per-node 2 a.py --mode=sample --many", 1),
        ("-- python a.py --many", 0),
        ("-- python a.py --mode sample", 0),
    ],
)
def test_both_branches_of_a_flag_are_followed_unless_the_command_decides_it(cli, tmp_path, command, code):
    write(tmp_path, {"a.py": FLAGGED})
    assert cli("check", *command.split()).code == code


@pytest.mark.parametrize(
    "path",
    [
        'os.path.join(out, "{}.pt".format("best"))',
        'f"{out}/best.pt"',
        '"%s/%s.pt" % (out, "best")',
        'Path(out) / "best.pt"',
    ],
)
def test_a_checkpoint_is_followed_through_a_path_that_is_built(tmp_path, path):
    save = "import os\nfrom pathlib import Path\nout = ask()\nmodel = nn.Linear(3, 3)\n"
    save += 'torch.save(model.state_dict(), out + "/best.pt")\n'
    load = "nn.DataParallel(model).load_state_dict(torch.load({}))"
    assert rules_found(write(tmp_path, {"a.py": HEAD + save + load.format(path)})) == {"module-prefix"}
    assert not found(write(tmp_path, {"a.py": HEAD + save + load.format(path.replace("best", "last"))}))


MODEL = (
    HEAD
    + """
class Net(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layer = nn.Linear(width, width)
        {}
    def forward(self, x):
        return {}
"""
)


@pytest.mark.parametrize(
    ("made", "used", "expected"),
    [
        ("self.scale = torch.ones(width)", "self.layer(x) * self.scale", {"plain-attribute"}),
        ("self.rest = [nn.Linear(width, 2)]", "self.rest[0](x)", {"plain-attribute"}),
        ("self.rest = {}; self.rest[key] = nn.Linear(width, 2)", "self.rest[key](x)", {"plain-attribute"}),
        ("pass", "x + torch.arange(x.size(1))", {"created-on-cpu"}),
        ("pass", "x.masked_fill(torch.ones(3, 3).tril() == 0, 0)", {"created-on-cpu"}),
        ("pass", "x + torch.arange(3).type_as(x)", set()),
        ("pass", "self.layer((x * torch.ones(3)).to(device))", set()),
        ("self.rest = [self.layer]", "self.rest[0](x)", set()),
        ("self.register_buffer('keys', torch.ones(3)); self.keys = self.keys * 2", "x + self.keys", set()),
        ("self.last = torch.ones(3)\n    def keep(self, x):\n        self.last = x", "x + self.last", set()),
    ],
)
def test_a_model_that_no_script_uses_is_checked_on_a_gpu(tmp_path, made, used, expected):
    model = MODEL.format(made, used)
    assert rules_found(write(tmp_path, {"a.py": model})) == expected
    assert not found(write(tmp_path, {"a.py": model + "Net(3)(torch.ones(2, 3))"}))


@pytest.mark.parametrize(("rows", "severities"), [("64", []), ("65", [True]), ("count", [False])])
def test_a_short_last_batch_is_an_error_only_if_the_sizes_show_it(tmp_path, rows, severities):
    loader = f"torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.ones({rows}, 4)), 16)"
    files = write(tmp_path, {"a.py": f"{WRAPPED}for (x,) in {loader}:\n    model(x, normalize=True)"})
    assert [finding.certain for finding, _ in findings.check(files).findings] == severities


def test_the_report_says_where_a_wrapped_model_or_a_device_is_lost(cli, tmp_path):
    write(tmp_path, {"a.py": WRAPPED + "import library\nlibrary.train(model)\nnn.Linear(3, 3).to(library.device)"})
    run = cli("check", "--json", "report.json")
    wrapper, device = run.report["unchecked"]
    assert run.code == 0 and re.search("wrapped model.* a.py:5$", wrapper) and re.search("device.* a.py:6$", device)


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
@pytest.mark.parametrize("form", FILE_FORMATS.values(), ids=FILE_FORMATS)
def test_the_patch_applies_to_the_file_as_it_is_saved(tmp_path, form):
    (file,) = write(tmp_path, {"a b.py": form(BROKEN)})
    patch = subprocess.run([sys.executable, "-m", "samedevice", "check", "--diff"], cwd=tmp_path, capture_output=True)
    subprocess.run(["git", "-c", "core.autocrlf=false", "apply"], cwd=tmp_path, input=patch.stdout, check=True)
    assert file.read_bytes() == form(FIXED)


@pytest.mark.parametrize(
    "program",
    [
        "a = [1]\n" + "a = [a, a]\n" * 80 + "if b:\n    a = [a, a]\nprint(a)",
        "a = 'a'\n" + "a = a + a\n" * 80,
        "def f0(m):\n    m.cuda()\n"
        + "".join(f"def f{n + 1}(m):\n" + f"    f{n}(m)\n" * 9 for n in range(14))
        + "f14(model)",
        "class C0(nn.Module):\n    pass\n"
        + "".join(
            f"class C{n + 1}(nn.Module):\n    def __init__(self):\n"
            + "".join(f"        self.a{k} = C{n}()\n" for k in range(9))
            for n in range(14)
        )
        + "C14().cuda()",
        "class C0:\n    pass\n" + "".join(f"class C{n + 1}(C{n}, C{n}):\n    pass\n" for n in range(80)) + "C80().x()",
    ],
    ids=["lists", "strings", "calls", "layers", "bases"],
)
def test_a_program_that_grows_exponentially_does_not_keep_check_from_ending(tmp_path, program):
    files = write(tmp_path, {"a.py": f"{WRAPPED}model.generate()\n{program}"})
    assert rules_found(files) == {"hidden-method"}


def test_every_operation_that_check_knows_is_one_of_torch():
    import torch

    spaces = (torch, torch.Tensor, torch.nn.functional)
    assert not [name for name in operations.ALL if not any(hasattr(space, name) for space in spaces)]


LAYER = "nn.Linear(3, 3).cuda()"
LIGHTNING = """
import lightning, torchmetrics
class Task(lightning.LightningModule):
    def __init__(self):
        self.layer = nn.Linear(3, 3)
    def training_step(self, batch, index):
        return self.layer(batch)
"""
TRAINER = """
import transformers
transformers.TrainingArguments("out")
class Weighted(transformers.Trainer):
    def compute_loss(self, model, inputs):
"""


@pytest.mark.parametrize(
    ("rule", "program", "cure"),
    [
        (
            "model-not-moved",
            "m = nn.Linear(3, 3)\nif resume:\n    m = torch.load(path)\nm(x.cuda())",
            ("m(x", "m.cuda()(x"),
        ),
        (
            "model-not-moved",
            "def build():\n    global m\n    m = nn.Linear(3, 3)\nbuild()\nm(x.cuda())",
            ("3)", "3).cuda()"),
        ),
        (
            "model-not-moved",
            "import torchvision\nm = nn.Sequential(*list(torchvision.models.resnet18().children())[:-1])\nm(x.cuda())",
            ("m(x", "m.cuda()(x"),
        ),
        ("model-not-moved", "w = nn.Parameter(torch.ones(3))\nw * x.cuda()", ("ones(3)", "ones(3).cuda()")),
        ("input-not-moved", f"{LOADER}x, y = iter(loader).__next__()\n{LAYER}(x)", (")(x)", ")(x.cuda())")),
        ("created-on-cpu", f"b = {{}}\nb['x'] = torch.ones(3)\n{LAYER}(b['x'])", ("nn.Linear", "move(b); nn.Linear")),
        ("created-on-cpu", "torch.ones(3)[x.cuda() > 0]", ("x.cuda()", "x.cpu()")),
        (
            "created-on-cpu",
            "import dataclasses\n@dataclasses.dataclass\nclass Out:\n    y: object\nOut(torch.ones(3)).y + x.cuda()",
            (".y +", ".y.cuda() +"),
        ),
        ("input-not-moved", f"{LAYER}(make()(text, return_tensors='pt').input_ids)", ("'pt')", "'pt').to('cuda')")),
        (
            "created-on-cpu",
            f"b = {{'x': torch.ones(3)}}\nif more:\n    b['y'] = y\n{LAYER}(b['x'])",
            ("(3)}", "(3).cuda()}"),
        ),
        ("created-on-cpu", "r = []\nr.insert(0, y)\ntorch.tensor(r) - x.cuda()", ("(r)", "(r).cuda()")),
        (
            "model-not-moved",
            "import torchvision\nnn.Sequential(*torchvision.models.vgg16().features)(x.cuda())",
            ("s)(", "s).cuda()("),
        ),
        (
            "model-not-moved",
            "import munch\nnets = munch.Munch(a=nn.Linear(3, 3))\nnets.a(x.cuda())",
            ("3))", "3).cuda())"),
        ),
        ("gpu-to-numpy", "import numpy\nnumpy.isnan(x.cuda().max())", ("max()", "max().item()")),
        (
            "model-not-moved",
            LIGHTNING + "    def on_validation_start(self):\n        self.score = torchmetrics.R2Score()\n"
            "    def validation_step(self, batch, index):\n        self.score(self.layer(batch), batch)",
            ("R2Score()", "R2Score().to(self.device)"),
        ),
        (
            "created-on-cpu",
            LIGHTNING + "    def sample(self, count):\n        return self.layer(torch.randn(count, 3))",
            ("count, 3", "count, 3, device=self.device"),
        ),
        ("hidden-method", TRAINER + "        return model.config", ("model.config", "self.model.config")),
        (
            "hidden-method",
            "import transformers\nm = nn.DataParallel(build())\nm.config if True else 0",
            ("True", "isinstance(m, transformers.PreTrainedModel)"),
        ),
        (
            "model-not-moved",
            "import graphs\nclass Step(graphs.Layer):\n    def __init__(self):\n        self.layer = nn.Linear(3, 3)\n"
            "    def forward(self, x):\n        return self.layer(x)\nnn.Sequential(Step())(x.cuda())",
            ("Step())", "Step()).cuda()"),
        ),
        (
            "same-order-every-epoch",
            RANK + "from torch.utils import data\nkind = data.RandomSampler if alone else data.DistributedSampler\n"
            "loader = data.DataLoader(rows, sampler=kind(rows))\nfor epoch in range(3):\n    pass\n"
            "    for batch in loader:\n        step(batch).backward()",
            ("pass", "loader.sampler.set_epoch(epoch)"),
        ),
        (
            "missing-main-guard",
            "import argparse\nparser = argparse.ArgumentParser()\nparser.add_argument('--jobs', type=int, default=4)\n"
            "list(torch.utils.data.DataLoader(rows, num_workers=parser.parse_args().jobs))",
            ("default=4", "default=0"),
        ),
    ],
)
def test_a_fault_is_found_in_its_usual_spellings_and_not_after_its_cure(tmp_path, rule, program, cure):
    assert rules_found(write(tmp_path, {"a.py": HEAD + program})) == {rule}
    assert not found(write(tmp_path, {"a.py": HEAD + program.replace(*cure)}))


def test_a_fix_does_not_take_a_sequential_for_its_first_layer(tmp_path):
    files = write(tmp_path, {"a.py": HEAD + "m = nn.Sequential(nn.Linear(3, 3)).cuda()\nm(torch.ones(3))"})
    assert [(finding.rule, fix) for finding, fix in findings.check(files).findings] == [("created-on-cpu", None)]


@pytest.mark.parametrize(
    ("use", "is_safe"), [("loss = m.step(x)", False), ("m.save(path)", True), ("n = m.width", True)]
)
def test_a_fix_that_could_train_around_ddp_is_not_safe(tmp_path, use, is_safe):
    files = write(tmp_path, {"a.py": f"{HEAD}m = nn.parallel.DistributedDataParallel(build())\n{use}"})
    assert [fix.safe for _, fix in findings.check(files).findings] == [is_safe]


def test_a_collective_of_one_rank_is_found_in_a_class_that_no_script_runs(cli, tmp_path):
    source = """
        import lightning, torch

        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(2, 2)

            def training_step(self, batch, index):
                loss = self.layer(batch).sum()
                if self.global_rank == 0:
                    reduce(loss)
                return loss

        def reduce(loss):
            torch.distributed.all_reduce(loss)
    """
    save(tmp_path / "model.py", source)
    assert "missing-collective" in cli("check").stdout
    save(tmp_path / "model.py", source.replace("self.global_rank", "index"))
    assert cli("check").code == 0


def options_that_build_models(*names):
    lines = ["model, options = nn.Linear(4, 1).cuda(), load()"]
    lines += [f"if options.{name}:\n    model = nn.Linear(4, 1).cuda()" for name in names]
    return HEAD + "\n".join(lines) + "\n"


def test_an_assumed_option_does_not_hide_the_training(tmp_path):
    training = "if not options.evaluate:\n    model(torch.ones(2, 4)).sum().backward()\n"
    files = write(tmp_path, {"train.py": options_that_build_models("evaluate", "resume") + training})
    assert rules_found(files) == {"created-on-cpu"}


def test_training_that_no_walk_reaches_is_unchecked(tmp_path):
    training = "if not options.evaluate:\n    if not options.resume:\n        model(x).sum().backward()\n"
    source = options_that_build_models("evaluate", "resume") + training
    [entry] = findings.check(write(tmp_path, {"train.py": source})).unchecked
    assert "wraps or trains" in entry and entry.endswith(f"train.py:{len(source.splitlines())}")


@pytest.mark.parametrize("rank", ["rank=gpu", "rank=node() * 8 + gpu", "init_method='env://'"])
def test_the_path_of_one_process_shares_no_gpu(tmp_path, rank):
    source = f"""{HEAD}
def work(gpu):
    torch.distributed.init_process_group("nccl", {rank})
    nn.parallel.DistributedDataParallel(nn.Linear(4, 1).to(gpu), device_ids=[gpu])

if __name__ == "__main__":
    torch.multiprocessing.spawn(work) if wanted() else work(0)
"""
    assert found(write(tmp_path, {"train.py": source})) == []
    assert "shared-gpu" in rules_found(write(tmp_path, {"train.py": source.replace("to(gpu)", "to(0)")}))
