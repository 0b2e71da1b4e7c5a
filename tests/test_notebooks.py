"""The extension in a real kernel, and `samedevice run` on a notebook file."""

import re
import textwrap

import nbclient
import nbformat
import pytest
from score_cases import free_port

MODEL = "import torch\nfrom torch import nn\nmodel = nn.DataParallel(nn.Linear(4, 1).cuda())"
AGAIN = "\n\nmodel = nn.DataParallel(model)"
CALL = "x = torch.ones(8, 4)\nmodel(x)"
LAUNCH = """
import torch
from accelerate import Accelerator, notebook_launcher

def train():
    accelerator = Accelerator()
    total = accelerator.gather(torch.ones(1, device=accelerator.device)).sum()
    accelerator.print(f"gathered {total.item()} {total.device}", flush=True)
    accelerator.end_training()
"""


def notebook(*cells):
    made = [nbformat.v4.new_code_cell(textwrap.dedent(cell)) if isinstance(cell, str) else cell for cell in cells]
    return nbformat.v4.new_notebook(cells=made)


def launch():
    return f"notebook_launcher(train, num_processes=2, use_port='{free_port()}')"


@pytest.fixture
def kernel(tmp_path):
    """Run cells in Jupyter's own kernel, and give the text under each."""

    def text(output):
        shown = output.get("text") or output.get("data", {}).get("text/plain") or ""
        return re.sub(r"\x1b\[[\d;]*m", "", shown or f"{output.get('ename')}: {output.get('evalue')}\n")

    def run(*cells):
        options = {"allow_errors": True, "timeout": 120, "resources": {"metadata": {"path": tmp_path}}}
        done = nbclient.NotebookClient(notebook(*cells), kernel_name="python3", **options).execute()
        return ["".join(map(text, cell.outputs)) for cell in done.cells]

    return run


@pytest.fixture
def run_notebook(cli, tmp_path):
    def run(*cells, options=(), **more):
        (tmp_path / "my work").mkdir()
        nbformat.write(notebook(*cells), tmp_path / "my work" / "job.ipynb")
        return cli("run", "--json", "report.json", *options, "my work/job.ipynb", **more)

    return run


@pytest.mark.slow
def test_the_extension_explains_under_the_failing_cell(kernel):
    before, loaded, _, _, failed, unrelated, timed, bad, four, count, _, after = kernel(
        "import torch; torch.cuda.device_count()",
        "%load_ext samedevice",
        MODEL,
        AGAIN,
        CALL,
        "1 / 0",
        "%%time\ny = torch.ones(1).cuda()\ny.numpy()",
        "%virtual_gpus many",
        "%virtual_gpus 4 t4",
        "torch.cuda.device_count(), torch.cuda.get_device_name(3)",
        "%unload_ext samedevice",
        "torch.cuda.device_count()",
    )
    assert (loaded, four) == ("samedevice: 2 virtual GPUs (a100)\n", "samedevice: 4 virtual GPUs (t4)\n")
    assert failed.index("RuntimeError: ") < failed.index("error[double-wrap]")
    assert re.findall(r"(In\[\d\]:\d) +(model[ (].)", failed) == [
        ("In[5]:2", "model(x"),
        ("In[3]:3", "model ="),
        ("In[4]:1", "model ="),
    ]
    assert unrelated == "ZeroDivisionError: division by zero\n"
    assert "error[gpu-to-numpy]" in timed and "y.numpy()" in timed
    assert "gpus must be a whole number" in bad
    assert (count, after) == ("(4, 'Tesla T4')", before)


@pytest.mark.slow
def test_notebook_launcher_in_a_kernel(kernel):
    _, _, worked, _, failed, _, too_late = kernel(
        "%load_ext samedevice",
        LAUNCH,
        launch(),
        "def train():\n    torch.ones(1, device=Accelerator().device).numpy()",
        launch(),
        "torch.ones(1).cuda()",
        launch(),
    )
    assert "gathered 2.0 cuda:0" in worked and "error[" not in worked
    assert re.search(r"error\[gpu-to-numpy\].*\n +In\[4\]:2", failed)
    assert re.search(r"error\[cuda-after-fork\](.*\n)+ +In\[6\]:1", too_late)
    assert failed.count("error[") == too_late.count("error[") == 1


@pytest.mark.slow
def test_run_names_cells_and_their_lines(run_notebook):
    run = run_notebook(nbformat.v4.new_markdown_cell("# Title"), "%env A=1\n" + MODEL, AGAIN, "%%time\n" + CALL)
    (finding,), (failure,) = run.report["findings"], run.report["failures"]
    places = [(place["cell"], place["line"]) for place in (failure, finding["location"], *finding["causes"])]
    assert (run.code, run.rules, places) == (1, ["double-wrap"], [(4, 3), (4, 3), (2, 4), (3, 3)])
    assert finding["location"]["file"].endswith("job.ipynb") and not re.search("IPython|runpy", run.stderr)
    assert 'cell 4", line 3, in <module>\n    model(x)\n' in run.stderr


@pytest.mark.slow
def test_run_behaves_as_a_kernel_and_protects_files(run_notebook, tmp_path):
    tagged = [
        nbformat.v4.new_code_cell("1 / 0", metadata={"tags": [tag]}) for tag in ("skip-execution", "raises-exception")
    ]
    run = run_notebook(
        "%load_ext samedevice\n!pip install no-such-package\nimport asyncio, os",
        *tagged,
        MODEL,
        "await asyncio.sleep(0)\ntorch.save(model(torch.ones(8, 4)), 'out.pt')",
        "print(os.path.basename(os.getcwd()), __name__)\n!echo shell",
    )
    run.assert_clean()
    assert run.stdout.split() == ["my", "work", "__main__", "shell"]
    assert run.report["unchecked"] == ["the notebook's install commands, which a rehearsal skips"]
    assert [file.name for file in (tmp_path / "my work").iterdir()] == ["job.ipynb"]


@pytest.mark.slow
def test_run_with_notebook_launcher(run_notebook):
    run = run_notebook(LAUNCH, launch())
    run.assert_clean()
    assert ("gathered 2.0 cuda:0" in run.stdout, run.report["covered"]["processes"]) == (True, 2)


@pytest.mark.slow
@pytest.mark.parametrize("ipython", [True, False])
def test_quick_shortens_the_loops_of_cells(run_notebook, tmp_path, ipython):
    (tmp_path / "sitecustomize.py").write_text("" if ipython else "import sys; sys.modules['IPython'] = None")
    loop = "for step in range(10**7):\n    model(torch.ones(8, 4)).sum().backward()\n    optimizer.step()"
    cells = "%env A=1\n" + MODEL, "optimizer = torch.optim.SGD(model.parameters(), lr=0.1)\n" + loop
    run = run_notebook(*cells, options=["--quick", "--timeout", 60], env={"PYTHONPATH": str(tmp_path)})
    run.assert_clean()
    assert [(place["cell"], place["line"]) for place in run.report["shortcuts"]] == [(2, 2)]
    assert run.report["unchecked"] == (
        [] if ipython else ["the notebook's magics and shell commands, which need IPython"]
    )


def test_a_failure_inside_a_magic_fails_the_run(run_notebook):
    run = run_notebook("%time 1 / 0", "print('went on')")
    assert (run.report["outcome"], "went on" in run.stdout) == ("crashed", False)


def test_run_takes_any_case_of_the_suffix_and_any_locale(cli, tmp_path):
    nbformat.write(notebook("print('é')\n1 / 0"), tmp_path / "JOB.IPYNB")
    run = cli("run", "--json", "report.json", "JOB.IPYNB", env={"PYTHONIOENCODING": "ascii"})
    assert (run.stdout, [(failure["cell"], failure["line"]) for failure in run.report["failures"]]) == (
        "\\xe9\n",
        [(1, 2)],
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("not json", "Cannot read the notebook 'job.ipynb'"),
        ('{"cells": [], "metadata": {"kernelspec": {"language": "R"}}}', "is written in R"),
    ],
)
def test_a_file_that_cannot_run_is_wrong_usage(cli, tmp_path, content, message):
    (tmp_path / "job.ipynb").write_text(content)
    run = cli("run", "job.ipynb")
    assert (run.code, message in run.stderr) == (2, True), run.stderr
