import contextlib
import functools
import os
import sys
import sysconfig

import pytest

pytest.register_assert_rewrite("helpers")

from helpers import warm as warm_starts  # noqa: E402
from helpers.commands import call, save  # noqa: E402

os.environ["PATH"] = os.pathsep.join(
    [sysconfig.get_path("scripts"), os.path.dirname(sys.executable), os.environ["PATH"]]
)
os.environ["OMP_NUM_THREADS"] = "1"
os.environ.pop("CUDA_VISIBLE_DEVICES", None)


def pytest_addoption(parser):
    parser.addoption("--cold", action="store_true", help="start every Python anew, also in tests that are marked warm")


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("SAMEDEVICE_HOME", str(folder))
    return folder


@pytest.fixture(scope="session")
def warm_servers(pytestconfig):
    """The servers for warm starts, or None where every Python must start anew."""
    if pytestconfig.getoption("--cold") or not warm_starts.SUPPORTED:
        yield None
        return
    with contextlib.closing(warm_starts.Servers()) as servers:
        yield servers


@pytest.fixture
def warm(request, warm_servers):
    """The same, but only for a test that is marked `warm`."""
    return warm_servers if request.node.get_closest_marker("warm") else None


@pytest.fixture
def cli(tmp_path, warm):
    """Calls the installed `samedevice` command in an empty folder."""
    return functools.partial(call, tmp_path, "samedevice", warm=warm)


@pytest.fixture
def python(tmp_path, warm):
    """Calls Python in that folder, after saving each keyword's text as a module of that name."""

    def run(*words, **modules):
        for name, source in modules.items():
            save(tmp_path / f"{name}.py", source)
        return call(tmp_path, sys.executable, *words, warm=warm)

    return run


@pytest.fixture
def rehearse(cli, tmp_path):
    """Saves a program as train.py and rehearses it. Any further words replace "train.py" on the command line."""

    def run(source, *words, command="run", **options):
        save(tmp_path / "train.py", source)
        return cli(command, "--json", "report.json", *(words or ["train.py"]), **options)

    return run
