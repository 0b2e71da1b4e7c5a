"""Everything that differs between Linux, macOS and Windows."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import functools
import mmap
import os
import pickle
import re
import selectors
import shlex
import signal
import stat
import subprocess
import sys
import time
import unicodedata
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, TypeVar

if sys.platform != "win32":
    import fcntl

T = TypeVar("T")

WINDOWS = sys.platform == "win32"
CAN_FORK = not WINDOWS
LOOPBACK = {"linux": "lo", "darwin": "lo0"}.get(sys.platform)  # the loopback interface's name, for gloo
CANNOT_START = (9009,) if WINDOWS else (126, 127)  # a shell's statuses for a command that it cannot find or run
STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK") if hasattr(signal, name)]
# Options for `Popen` that shield the child from Ctrl-C and from signals to our process group.
# On Windows it gets a hidden console. With none at all, the Python that a venv's launcher starts would open a window.
DETACHED: dict[str, Any] = {"creationflags": 0x8000200} if WINDOWS else {"start_new_session": True}
# Defaults for the job. Objective-C would abort the fork of a process that has threads.
JOB_VARIABLES = {"OBJC_DISABLE_INITIALIZE_FORK_SAFETY": "YES"} if sys.platform == "darwin" else {}
PYTHON = "SAMEDEVICE_PYTHON"  # cmd reads a batch file in the console's code page, which cannot hold every path
_CMD_WORDS = """assoc break call cd chdir cls color copy date del dir echo endlocal erase exit for ftype goto if md
    mkdir mklink move path pause popd prompt pushd rd rem ren rename rmdir set setlocal shift start time title type ver
    vol"""
_GPU_DRIVER = "nvcuda.dll" if WINDOWS else "libcuda.so.1"
_SET_SPARSE = 0x900C4  # FSCTL_SET_SPARSE
_NO_RESERVE = 0x4000  # MAP_NORESERVE, which `mmap` names from Python 3.13 on


def lock_bytes(file: IO[bytes], start: int, length: int, wait: bool) -> bool:
    """Lock part of a file until this process closes it or dies. A forked child does not inherit the lock."""
    while True:
        try:
            if sys.platform == "win32":
                import msvcrt

                file.seek(start)
                msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, length)
            else:
                fcntl.lockf(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB), length, start)
            return True
        except OSError as error:
            # The system counts processes and not threads, so it may see a deadlock where there is none.
            # Wine sets no number.
            if error.errno not in (0, errno.EACCES, errno.EAGAIN, errno.EDEADLK):
                raise
            if not wait:
                return False
            time.sleep(0.002)


def is_locked(path: Path, length: int) -> bool:
    """Return whether another process has locked any of the file's first `length` bytes."""
    try:
        with open(path, "r+b") as file:
            return not lock_bytes(file, 0, length, wait=False)
    except OSError:
        return False


def path_of(descriptor: int) -> str:
    """Return the current path of an open file or folder, or "" if the system cannot tell."""
    try:
        if sys.platform == "win32":
            import msvcrt

            name = ctypes.create_unicode_buffer(2**15)
            handle = ctypes.c_void_p(msvcrt.get_osfhandle(descriptor))
            found = ctypes.windll.kernel32.GetFinalPathNameByHandleW(handle, name, len(name), 0)
            return re.sub(r"^UNC", r"\\", name.value.removeprefix("\\\\?\\")) if found else ""
        if sys.platform == "darwin":
            return os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0"))
        return os.readlink(f"/proc/self/fd/{descriptor}")
    except OSError:
        return ""


def changed_at(facts: os.stat_result) -> int:
    """Return when a file was last written, or was moved to its current place."""
    return max(facts.st_ctime_ns, facts.st_mtime_ns) if WINDOWS else facts.st_ctime_ns


def folded(name: str) -> str:
    """Return what all spellings of a file's name share, where case does not count."""
    return (unicodedata.normalize("NFC", name) if sys.platform == "darwin" else name).lower()


def write_launcher(folder: Path, name: str, arguments: list[str]) -> None:
    """Make `name` a program in the folder, which runs this Python with these arguments and then its own."""
    command = shlex.join([Path(sys.executable).as_posix(), *arguments])
    (folder / name).write_bytes(os.fsencode(f'#!/bin/sh\nexec {command} "$@"\n'))
    (folder / name).chmod(0o755)
    if WINDOWS:
        (folder / f"{name}.bat").write_text(f'@"%{PYTHON}%" {subprocess.list2cmdline(arguments)} %*\n', "ascii")


def is_cmd_word(word: str) -> bool:
    """Whether Windows' shell runs this command itself."""
    return WINDOWS and re.split(r"[.:/\\]", word.lower().lstrip("@"))[0] in _CMD_WORDS.split()


def launchers() -> tuple[int, ...]:
    """Return the processes that stand for this one: its parent has their ids, and ends it by ending them.

    On Windows, a venv's python.exe and a package's command, such as torchrun.exe, start Python as their child.
    """
    if not WINDOWS or "--multiprocessing-fork" in sys.orig_argv:  # multiprocessing goes round the launcher
        return ()
    count = (sys.prefix != sys.base_prefix) + sys.argv[0].lower().endswith(".exe")
    if count < 2:
        return (os.getppid(),) * count
    import psutil

    with contextlib.suppress(psutil.Error):
        return os.getppid(), psutil.Process(os.getppid()).ppid()
    return (os.getppid(),)


def has_gpu_driver() -> bool:
    """Loading the driver does not start it."""
    try:
        ctypes.CDLL(_GPU_DRIVER)
    except OSError:
        return False
    return True


def map_untouched(size: int) -> tuple[mmap.mmap, int]:
    """Map zeroed memory that costs nothing until it is written, and return it with its address."""
    if sys.platform == "win32":
        import msvcrt
        import tempfile

        with tempfile.TemporaryFile() as file:  # pages without a file would count against the commit limit
            handle, returned = ctypes.c_void_p(msvcrt.get_osfhandle(file.fileno())), ctypes.c_ulong()
            ctypes.windll.kernel32.DeviceIoControl(handle, _SET_SPARSE, None, 0, None, 0, ctypes.byref(returned), None)
            mapping = mmap.mmap(file.fileno(), size)
    else:
        mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | (_NO_RESERVE if sys.platform == "linux" else 0))
    return mapping, ctypes.addressof(ctypes.c_char.from_buffer(mapping))


def _kibibytes(file: str, names: str) -> dict[bytes, int]:
    """Read sizes from one of Linux's tables, and return them in bytes."""
    found = re.findall(rf"^({names}):\s+(\d+) kB".encode(), Path(file).read_bytes(), re.MULTILINE)
    return {name: int(size) * 1024 for name, size in found}


def memory_of(pid: int) -> int:
    """Return the bytes that a process holds, or 0 if it has gone. Linux can leave out the files that it has mapped."""
    import psutil

    with contextlib.suppress(OSError, psutil.Error):
        if sys.platform == "linux" and b"RssAnon" in (
            sizes := _kibibytes(f"/proc/{pid}/status", "RssAnon|RssShmem|VmSwap")
        ):
            return sum(sizes.values())
        return int(psutil.Process(pid).memory_info().rss)
    return 0


def share_of_memory(pid: int) -> int:
    """Like `memory_of`, but slower, and a page that several processes share counts at most once in their sum."""
    import psutil

    with contextlib.suppress(OSError):
        if sys.platform == "linux" and b"Pss_Anon" in (
            sizes := _kibibytes(f"/proc/{pid}/smaps_rollup", "Pss_Anon|Pss_Shmem|SwapPss")
        ):
            return sum(sizes.values())
    with contextlib.suppress(OSError, psutil.Error):
        return min(int(psutil.Process(pid).memory_full_info().uss), memory_of(pid))
    return memory_of(pid)


def swap_in_use() -> int:
    import psutil

    with contextlib.suppress(OSError, RuntimeError):
        if sys.platform == "linux":  # psutil warns in a sandbox that lacks /proc/vmstat
            sizes = _kibibytes("/proc/meminfo", "SwapTotal|SwapFree")
            return sizes.get(b"SwapTotal", 0) - sizes.get(b"SwapFree", 0)
        return int(psutil.swap_memory().used)
    return 0


def process_group() -> int:
    if sys.platform == "win32":
        return os.getpid()
    return os.getpgrp()


def status_of_shell(result: int) -> int:
    """Turn the result of os.system into a status like `Popen.returncode`."""
    return result if WINDOWS else os.waitstatus_to_exitcode(result)


def status_of_command(command: str, status: int) -> int:
    """Given a command line, cmd exits with 1 if it finds no such program, as many programs do when they fail."""
    if not (WINDOWS and status == 1 and (words := re.findall(r'"([^"]+)"|([^\s"&|<>(]+)', command))):
        return status
    import shutil

    program = "".join(words[0])
    is_known = is_cmd_word(program) or "%" in program or shutil.which(program) or os.path.exists(program)
    return status if is_known else CANNOT_START[-1]


def describe_exit(code: int) -> str:
    if WINDOWS and 2**31 <= code % 2**32 < 2**32 - 2**16:  # the code of an exception in native code
        return f"crashed with status 0x{code % 2**32:08X}"
    if code < 0 and not WINDOWS:
        return f"was killed by {signal.Signals(-code).name}"
    return f"exited with status {code}"


@functools.cache
def after_fork(step: Callable[[], None]) -> None:
    """Run `step` in every forked child from now on. Registering the same step twice has no effect."""
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=step)


def _detach_from_parent(keep: int) -> None:
    """Stop a fork from affecting its parent through open files, their positions, or shared memory."""
    if sys.platform == "win32":
        return
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    nowhere = os.open(os.devnull, os.O_RDWR)
    for descriptor in sorted({int(name) for name in os.listdir("/dev/fd")} - {keep, nowhere}):
        own = nowhere
        with contextlib.suppress(OSError):
            only_reads = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
            if (only_reads and stat.S_ISREG(os.fstat(descriptor).st_mode)) or os.path.isdir(descriptor):
                own = os.open(path_of(descriptor), os.O_RDONLY)
                os.lseek(own, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
        os.dup2(own, descriptor)
        if own != nowhere:
            os.close(own)
    if sys.platform == "linux":
        _protect_shared_memory()


def _protect_shared_memory() -> None:
    """Make shared memory read-only, so that a write kills the fork instead of reaching the parent."""
    protect = ctypes.CDLL(None).mprotect
    for start, end in re.findall(rb"^(\w+)-(\w+) rw.s ", Path("/proc/self/maps").read_bytes(), re.MULTILINE):
        protect(ctypes.c_void_p(int(start, 16)), ctypes.c_size_t(int(end, 16) - int(start, 16)), mmap.PROT_READ)


def in_a_fork(function: Callable[[], T], timeout: float) -> T | None:
    """Call the function in a fork that shares no open file. Return None if it fails or the system cannot fork."""
    if sys.platform == "win32":
        return None
    reading, writing = os.pipe()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Python warns about threads; the timeout ends a fork that deadlocks
        child = os.fork()
    if not child:
        try:
            _detach_from_parent(keep=writing)
            os.write(writing, pickle.dumps(function()))
        finally:
            os.kill(os.getpid(), signal.SIGKILL)  # nothing of the parent's may be flushed or finalised
    os.close(writing)
    with open(reading, "rb") as pipe, selectors.DefaultSelector() as selector:
        selector.register(pipe, selectors.EVENT_READ)
        try:
            data = pipe.read() if selector.select(timeout) else b""
        finally:
            with contextlib.suppress(ProcessLookupError, ChildProcessError):
                os.kill(child, signal.SIGKILL)
                os.waitpid(child, 0)
    result: T | None = pickle.loads(data) if data else None
    return result
