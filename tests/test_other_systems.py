"""What differs on Windows and macOS. It is played on Linux where that is possible, and runs in scripts/wine.py."""

import _ctypes
import os
import subprocess
import sys

import pytest
from helpers.commands import save
from helpers.files import state

UNGUARDED = "import torch\nfor x in torch.utils.data.DataLoader(range(2), num_workers=1):\n    print(x.cuda())\n"
posix = pytest.mark.skipif(sys.platform == "win32", reason="It needs fork, a shell or gloo.")
windows = pytest.mark.skipif(sys.platform != "win32", reason="It needs Windows or Wine.")
USES_A_GPU = "import torch\ntorch.ones(1).cuda()\n"


@pytest.fixture
def startup(tmp_path_factory):
    """Gives the variables under which every Python, the command too, first runs some code."""

    def variables(source):
        save((folder := tmp_path_factory.mktemp("startup")) / "sitecustomize.py", source)
        return {"PYTHONPATH": str(folder)}

    return variables


@pytest.fixture
def without_fork(startup):
    """Takes fork away, also from multiprocessing before samedevice looks for it there."""
    return startup("""
        from samedevice import system
        from samedevice.job import attach

        system.CAN_FORK = False

        def default_to(method, context, stock=attach._default_to):
            context._concrete_contexts.pop("fork", None)
            stock(method, context)

        attach._default_to = default_to
    """)


@pytest.mark.slow
def test_fork_overrides_the_setting_spawn_and_the_finding_names_it(rehearse, tmp_path):
    (tmp_path / "pyproject.toml").write_text("[tool.samedevice]\nspawn = true\n")
    spawned = rehearse(UNGUARDED)
    assert spawned.rules == ["missing-main-guard"] and "--fork" in spawned.stderr
    rehearse(UNGUARDED, "--fork", "train.py").assert_clean()


def test_check_honours_fork_as_a_flag_and_as_a_setting(cli, tmp_path):
    (tmp_path / "a.py").write_text(UNGUARDED)
    plain = cli("check")
    assert plain.code == 1 and "--fork" in plain.stdout and cli("check", "--fork").code == 0
    (tmp_path / "pyproject.toml").write_text("[tool.samedevice]\nfork = true\n")
    assert cli("check").code == 0
    (tmp_path / "a.py").write_text("import torch\ntorch.multiprocessing.spawn(work)\n")
    assert cli("check").code == 1


def test_fork_and_spawn_together_are_refused(cli):
    run = cli("run", "--fork", "--spawn", "true")
    assert run.code == 2 and "exclude each other" in run.stderr


@posix
def test_a_run_does_not_wait_for_a_guardian_that_a_launcher_started(python, tmp_path):
    launcher = tmp_path / "launcher"
    launcher.write_text(f'#!/bin/sh\n"{sys.executable}" "$@"\nexit $?\n')
    launcher.chmod(0o755)
    run = python(
        "main.py",
        main=f"""
        import sys
        from samedevice.cli import main
        real, sys.executable = sys.executable, {str(launcher)!r}
        sys.argv[1:] = ["run", "--timeout", "60", "--json", "report.json", real, "-c", "import time; time.sleep(0.3)"]
        main()
    """,
    )
    assert run.report["outcome"] == "passed", run.stderr


def test_a_mac_has_no_mps_inside_a_block_and_has_it_again_afterwards(python):
    run = python(
        "main.py",
        main="""
        import torch, samedevice
        torch._C._mps_is_available = lambda: True
        has_mps = torch.backends.mps.is_available
        has_mps.cache_clear()
        before = has_mps()
        with samedevice.virtual_gpus(2):
            inside = has_mps()
            torch.ones(1).cuda()
        print(before, inside, has_mps())
    """,
    )
    assert run.stdout.split() == ["True", "False", "True"], run.stderr


@posix
@pytest.mark.slow
def test_nccl_works_without_a_hash_store(rehearse):
    script = """
        import os, torch, torch.distributed as dist
        del torch._C._distributed_c10d.HashStore
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("nccl")
        dist.all_reduce(total := torch.ones(1).cuda())
        assert total.item() == 2
        dist.destroy_process_group()
    """
    rehearse(script, "torchrun", "--nproc-per-node", "2", "train.py").assert_clean()


@pytest.mark.slow
def test_without_fork_a_pool_and_a_loader_work_as_if_they_were_forked(rehearse, without_fork):
    script = """
        import multiprocessing, torch

        offset, scale = 10, None

        def prepare(value):
            global scale
            scale = value

        def task(number):
            return number * scale + offset

        print("top level")
        with multiprocessing.get_context("fork").Pool(1, prepare, (2,)) as pool:
            print(pool.map(task, [1, 2]))
        loader = torch.utils.data.DataLoader(range(2), num_workers=1, collate_fn=lambda row: torch.tensor(row) + offset)
        print([batch.cuda().item() for batch in loader])
    """
    run = rehearse(script, "--fork", "train.py", env=without_fork)
    run.assert_clean()
    assert run.stdout.splitlines() == ["top level", "[12, 14]", "[10, 11]"]
    assert any("this system cannot fork" in entry for entry in run.unchecked)


@pytest.mark.slow
def test_without_fork_cuda_still_fails_in_a_worker(rehearse, without_fork):
    loader = "torch.utils.data.DataLoader(range(2), num_workers=1, collate_fn=lambda rows: torch.tensor(rows).cuda())"
    run = rehearse(f"{USES_A_GPU}list({loader})", "--fork", "train.py", env=without_fork)
    assert run.rules == ["cuda-after-fork"] and run.report["findings"][0]["location"]["file"] == "train.py", run.stderr


@pytest.mark.slow
def test_without_fork_data_parallel_is_compared_with_the_bare_model_and_nothing_is_disturbed(rehearse, without_fork):
    script = """
        import torch

        calls = []

        class Centred(torch.nn.Linear):
            def forward(self, x):
                calls.append(print("call", end=" ", file=open("log.txt", "a")))
                return super().forward(x - x.mean(0))

        torch.nn.DataParallel(Centred(2, 2).cuda())(torch.arange(16.0).view(8, 2)).sum().item()
        print(len(calls), open("log.txt").read().count("call"))
    """
    run = rehearse(script, env=without_fork)
    assert (run.rules, run.stdout.split(), run.unchecked) == (["parallel-result-differs"], ["2", "2"], []), run.stderr
    assert run.report["covered"]["processes"] == 1 and not (run.report["covered"]["saving"] or run.report["doubts"])


def test_without_fork_what_cannot_be_copied_is_no_finding(rehearse, without_fork):
    script = """
        import multiprocessing, threading
        lock = threading.Lock()
        multiprocessing.Process(target=lambda: lock.acquire()).start()
    """
    run = rehearse(script, "--fork", "train.py", env=without_fork)
    assert (run.code, run.report["outcome"], run.rules) == (3, "unsupported", []) and "WSL" in run.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="It plays the driver with one of Linux's libraries.")
@pytest.mark.parametrize("inherited", [{}, {"CUDA_VISIBLE_DEVICES": "1"}])
def test_real_gpus_are_hidden_from_native_code_and_the_program_keeps_its_variable(rehearse, tmp_path, inherited):
    (tmp_path / "libcuda.so.1").symlink_to(_ctypes.__file__)
    script = """
        import ctypes, multiprocessing, os, subprocess

        def show():
            getenv = ctypes.CDLL(None).getenv
            getenv.restype = ctypes.c_char_p
            print(getenv(b"CUDA_VISIBLE_DEVICES").startswith(b"-1,"), os.getenv("CUDA_VISIBLE_DEVICES"), flush=True)

        def everywhere():
            show()
            (child := multiprocessing.get_context("spawn").Process(target=show)).start()
            child.join()
            os.system(echo := "echo True ${CUDA_VISIBLE_DEVICES-None}")
            subprocess.run(echo, shell=True)

        if __name__ == "__main__":
            everywhere()
            os.environ["CUDA_VISIBLE_DEVICES"] = "0,1"
            everywhere()
            del os.environ["CUDA_VISIBLE_DEVICES"]
            everywhere()
    """
    run = rehearse(script, env={"LD_LIBRARY_PATH": str(tmp_path), **inherited})
    values = [inherited.get("CUDA_VISIBLE_DEVICES"), "0,1", None]
    assert run.stdout.splitlines() == [f"True {value}" for value in values for _ in range(4)], run.stderr


def test_a_failure_to_attach_stops_the_job_before_it_can_change_a_file(rehearse, tmp_path):
    script = """
        import os, subprocess, sys
        subprocess.run([sys.executable, "-c", "open('made', 'w')"], env={**os.environ, "SAMEDEVICE_CARD": "none"})
    """
    run = rehearse(script)
    assert run.code == 3 and "could not attach" in run.stderr and not (tmp_path / "made").exists()


def test_nvidia_smi_is_found_with_and_without_a_shell(rehearse):
    script = """
        import os, subprocess
        words = ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"]
        subprocess.run(words, check=True)
        subprocess.run(" ".join(words), shell=True, check=True)
        subprocess.run(" ".join(words) if os.name == "nt" else words, check=True)
    """
    run = rehearse(script)
    assert run.stdout.split() == ["0", "1"] * 3, run.stderr


@pytest.mark.slow
def test_a_helper_that_the_job_ends_is_accounted_for_behind_its_launcher(rehearse):
    script = """
        import subprocess, sys
        helper = subprocess.Popen([sys.executable, "-c", "print(flush=True); input()"], stdin=-1, stdout=-1)
        helper.stdout.readline()
        helper.terminate()
        helper.wait()
        import torch
        torch.ones(1).cuda()
    """
    rehearse(script).assert_clean()


@pytest.mark.slow
def test_spawned_ranks_run_and_leave_no_file(rehearse, tmp_path):
    script = """
        import torch

        def work(rank):
            torch.save(torch.ones(1).cuda(rank), f"{rank}.pt")

        if __name__ == "__main__":
            torch.multiprocessing.spawn(work, nprocs=2)
    """
    run = rehearse(script)
    run.assert_clean()
    assert sorted(run.report["files"]["restored"]) == ["0.pt", "1.pt"] and not state(tmp_path)


@pytest.mark.slow
def test_a_command_that_the_shell_cannot_find_keeps_the_run_from_being_clean(rehearse):
    run = rehearse(f"{USES_A_GPU}import os\nos.system('no-such-launcher evaluate.py')")
    assert run.code == 3 and "no-such-launcher" in run.report["doubts"][0]


@windows
@pytest.mark.slow
def test_so_does_one_in_a_batch_file(rehearse, tmp_path):
    (tmp_path / "job.bat").write_text("@echo off\necho runs other.py\nno-such-launcher other.py\npython train.py\n")
    run = rehearse(USES_A_GPU, ".\\job.bat")
    assert run.code == 3 and ["no-such-launcher" in doubt for doubt in run.report["doubts"]] == [True], run.stderr


@posix
@pytest.mark.slow
def test_and_one_in_the_old_bash_of_macos(rehearse, tmp_path):
    (tmp_path / "old.bash").write_text("unset EPOCHREALTIME BASHPID\n")
    (tmp_path / "job.sh").write_text("unset -f command_not_found_handle\nno-such-launcher other.py\npython train.py\n")
    run = rehearse(USES_A_GPU, "bash", "job.sh", env={"BASH_ENV": str(tmp_path / "old.bash")})
    assert run.code == 3 and "no-such-launcher" in run.report["doubts"][0]


@posix
@pytest.mark.slow
def test_a_run_is_clean_with_what_macos_tells_of_processes_and_its_linked_temporary_folder(rehearse, startup, tmp_path):
    (private := tmp_path.with_name(f"{tmp_path.name}-private")).mkdir()
    (link := private.with_name(f"{tmp_path.name}-var")).symlink_to(private)
    as_on_macos = startup("""
        import os, psutil

        def hidden(process):
            raise psutil.AccessDenied(process.pid)

        del psutil.Process.memory_maps, os.sched_getaffinity
        psutil.Process.environ = psutil.Process.memory_full_info = hidden
    """)
    script = f"{USES_A_GPU}import tempfile\ntempfile.mkstemp()\ntorch.save(1, 'last.pt')"
    run = rehearse(script, "--spawn", "train.py", env={**as_on_macos, "TMPDIR": str(link)})
    run.assert_clean()
    assert run.report["files"]["restored"] == ["last.pt"] and not state(tmp_path)


@pytest.mark.parametrize(
    "change",
    [
        "os.remove('OUT/best.PT')",
        "os.remove('out/BEST.pt'); open('Out/best.pt', 'w').write('new')",
        "open('OUT/BEST.PT', 'w').write('new'); os.rename('out/best.pt', 'out/Old.pt'); os.remove('out/OLD.pt')",
        "open('new', 'w').write('new'); os.replace('NEW', 'out/best.pt')",
    ],
)
def test_where_case_does_not_count_a_file_comes_back_under_its_own_name(rehearse, tmp_path, change):
    (tmp_path / "Out").mkdir()
    (tmp_path / "Out/Best.pt").write_text("real")
    if not (tmp_path / "out").exists():
        pytest.skip("It needs a file system that ignores case.")
    before = state(tmp_path)
    run = rehearse(f"import os\n{change}")
    assert run.report["outcome"] == "passed" and not run.report["files"]["problems"], run.stderr
    assert state(tmp_path) == before


def test_two_files_that_differ_only_in_case_stay_apart(rehearse, tmp_path):
    for name in ("best.pt", "BEST.PT"):
        (tmp_path / name).write_text(name)
    before = state(tmp_path)
    rehearse("import os\nopen('BEST.PT', 'w').close()\nos.remove('best.pt')")
    assert state(tmp_path) == before


def test_a_report_prints_in_a_code_page_that_lacks_the_programs_characters(tmp_path):
    save(tmp_path / "модель.py", "import torch\n权重 = torch.ones(2).cuda()\nprint(权重.numpy())  # ✓")
    for words in (
        ["check"],
        ["check", "--format", "json"],
        ["check", "--format", "github"],
        ["explain", "double-wrap"],
    ):
        variables = {**os.environ, "PYTHONIOENCODING": "cp1252"}
        done = subprocess.run(["samedevice", *words], cwd=tmp_path, env=variables, capture_output=True)
        assert (done.returncode, done.stderr) == (words[0] == "check", b""), words


@pytest.mark.slow
def test_a_torch_whose_gloo_does_not_start_is_unsupported_and_no_finding(rehearse):
    script = """
        import torch, torch.distributed as dist

        def refuse(**where):
            raise RuntimeError("makeDeviceForHostname(): unsupported gloo device")

        dist.ProcessGroupGloo.create_device = refuse
        dist.init_process_group("nccl", init_method="file:store", rank=0, world_size=1)
    """
    run = rehearse(script)
    assert (run.code, run.report["outcome"], run.rules) == (3, "unsupported", []), run.stderr


@pytest.mark.slow
def test_a_large_model_takes_no_memory_and_leaves_no_file(rehearse, tmp_path):
    script = """
        import psutil, torch
        model = torch.nn.Linear(2**15, 2**15).cuda()
        model(torch.ones(8, 2**15).cuda()).sum().backward()
        torch.save(model.state_dict(), "last.pt")
        print(psutil.Process().memory_info().rss < 2**30, torch.cuda.max_memory_allocated() // 2**30)
    """
    run = rehearse(script, "--shapes-only", "--gpus", 1, "train.py")
    run.assert_clean()
    assert run.stdout.split() == ["True", "8"] and not state(tmp_path)


@pytest.mark.slow
def test_the_drop_in_loader_needs_no_guard_where_workers_are_spawned(rehearse):
    script = """
        import samedevice, torch
        offset = 10
        loader = samedevice.DataLoader(range(2), num_workers=1, collate_fn=lambda rows: torch.tensor(rows) + offset)
        print([batch.cuda().item() for batch in loader])
    """
    run = rehearse(script, "--spawn", "train.py")
    run.assert_clean()
    assert run.stdout == "[10, 11]\n"


@windows
def test_a_file_that_a_folder_replaces_is_put_back(rehearse, tmp_path):
    (tmp_path / "best").write_text("real")
    before = state(tmp_path)
    run = rehearse("import os\nos.mkdir('new')\nos.replace('new', 'best')")
    assert run.report["outcome"] == "passed" and state(tmp_path) == before


@windows
@pytest.mark.slow
def test_torchrun_starts_its_ranks_without_libuv(rehearse):
    script = "import os, torch\ntorch.ones(1).cuda(int(os.environ['LOCAL_RANK']))"
    launcher = ["python", "-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-addr", "127.0.0.1"]
    run = rehearse(script, *launcher, "train.py")
    assert run.report["outcome"] == "passed" and [gpu["used"] for gpu in run.report["gpus"]] == [True] * 2, run.stderr
