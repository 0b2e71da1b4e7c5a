"""Imports the libraries once, and then forks a process for each request from startup/sitecustomize.py."""

import atexit
import builtins
import collections
import contextlib
import fcntl
import functools
import gc
import importlib
import io
import marshal
import os
import runpy
import select
import signal
import site
import socket
import sys
import sysconfig
import threading
from importlib.machinery import SourceFileLoader
from types import ModuleType


class QuickExit:
    """Ends the process after the last atexit handler. Python would take half a second more to free torch's modules."""

    def __init__(self):
        self._status, self._exit = 0, os._exit
        atexit.register(self._finish)  # the first to be registered runs last

    def __enter__(self):
        pass

    def __exit__(self, kind, error, trace):
        code = error.code if isinstance(error, SystemExit) else error
        self._status = code if isinstance(code, int) else int(code is not None)

    def _finish(self):
        files = [value for value in gc.get_objects() if type(value) in (io.TextIOWrapper, io.BufferedWriter)]
        for file in (*files, sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError):
                file.flush()
        self._exit(self._status)


def serve():
    """Returns only in a fork, with the steps that run its program. No frame of this file may lie beneath those."""
    address, *modules = sys.argv[1:]
    gc.disable()
    for name in ("torch", "samedevice.job.attach", "samedevice.job.emulator"):  # importing ours patches nothing
        importlib.import_module(name)
    before_patches = set(sys.modules)
    for name in modules:
        importlib.import_module(name)
    _forget_that_there_is_no_gpu()
    aliases = _aliases(before_patches)
    gc.freeze()
    gc.enable()

    connection = _accept_in_a_fork(address)
    request, received, _, _ = socket.recv_fds(connection, 2**20, 250)
    argv, orig_argv, path, folder, variables, numbers = marshal.loads(request)
    _fork_and_stand_guard(connection, received)

    _move_descriptors(received, numbers)
    os.chdir(folder)
    os.environ.clear()
    os.environb.update(variables)
    sys.argv, sys.orig_argv, sys.path[:] = argv, orig_argv, path
    sys.path_importer_cache.pop("", None)
    sys.modules["torch"].default_generator.seed()
    sys.modules["numpy"].random.seed()
    site.addpackage(sysconfig.get_path("purelib"), "samedevice.pth", set())
    tracer = sys.gettrace()
    sys.settrace(None)
    globals()["__name__"] = "sitecustomize"  # a rerun would otherwise trace this file as a part of the program
    _update(aliases)
    return [functools.partial(sys.settrace, tracer), *_steps()]


def _forget_that_there_is_no_gpu():
    for name, module in list(sys.modules.items()):
        if name.startswith(("accelerate.utils", "lightning", "transformers.utils")):
            for attribute, value in vars(module).items():
                if isinstance(value, functools._lru_cache_wrapper) and attribute.startswith(("is_", "_is_")):
                    value.cache_clear()


def _aliases(before_patches):
    """Each function or class that several modules hold, with its holders in the order of their imports."""
    holders = collections.defaultdict(list)
    for module_name, module in list(sys.modules.items()):
        if issubclass(type(module), ModuleType):
            names = object.__getattribute__(module, "__dict__")  # without waking a lazy module
            for name, value in names.items():
                if callable(value) and not name.startswith("__"):
                    holders[id(value)].append((names, name, module_name not in before_patches))
    return [(group[0][0][group[0][1]], group) for group in holders.values() if len(group) > 1 and group[-1][2]]


def _update(aliases):
    """In a new Python, `from torch import name` would have come after samedevice's patches, and have seen them."""
    for stock, holders in aliases:
        latest = stock
        for names, name, is_imported_later in holders:
            if (value := names.get(name, stock)) is not stock:
                latest = value
            elif is_imported_later and latest is not stock:
                names[name] = latest


def _accept_in_a_fork(address):
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(address)
        listener.listen()
        print("ready", flush=True)
        while listener in select.select([listener, sys.stdin], [], [])[0]:
            connection, _ = listener.accept()
            if os.fork() == 0:
                return connection
            connection.close()
            _collect_forks()
    _collect_forks()
    os._exit(0)


def _collect_forks():
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def _fork_and_stand_guard(connection, received):
    """The parent tells the waiting process how the child ended, and kills the child if that process dies first."""
    child = os.fork()
    if child == 0:
        os.setsid()
        connection.close()
        return

    has_ended = threading.Event()

    def kill_when_abandoned():
        with contextlib.suppress(OSError):
            connection.recv(1)
        # The processes that a finished program leaves behind go on, as Lightning's other ranks do.
        for kill in () if has_ended.is_set() else (os.kill, os.killpg):
            with contextlib.suppress(ProcessLookupError):
                kill(child, signal.SIGKILL)

    try:
        for descriptor in received:
            os.close(descriptor)
        guard = threading.Thread(target=kill_when_abandoned)
        guard.start()
        connection.send(child.to_bytes(4, "big"))
        ended = os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT)  # which keeps its id from being used again
        has_ended.set()
        status = ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status
        connection.send(status.to_bytes(4, "big", signed=True))
        guard.join()
        os.waitpid(child, 0)
    finally:
        os._exit(0)


def _move_descriptors(received, numbers):
    out_of_the_way = [fcntl.fcntl(descriptor, fcntl.F_DUPFD, max(numbers + received) + 1) for descriptor in received]
    for descriptor in received:
        os.close(descriptor)
    for descriptor, number in zip(out_of_the_way, numbers, strict=True):
        os.dup2(descriptor, number)
        os.close(descriptor)


def _steps():
    """What the interpreter does with its command line."""
    first, target = sys.argv[0], sys.orig_argv[-len(sys.argv)]
    if "-u" in sys.orig_argv[: -len(sys.argv)] or os.environ.get("PYTHONUNBUFFERED"):
        sys.stdout.reconfigure(line_buffering=True)
    main = sys.modules["__main__"] = ModuleType("__main__")
    main.__builtins__ = builtins
    if first == "-m":
        sys.path.insert(0, os.getcwd())
        return [functools.partial(runpy._run_module_as_main, target)]
    if first == "-c":
        sys.path.insert(0, "")
        return [functools.partial(exec, target, vars(main))]
    file = os.path.abspath(first)
    sys.path.insert(0, os.path.dirname(os.path.realpath(file)))
    vars(main).update(__file__=file, __cached__=None, __loader__=SourceFileLoader("__main__", file))
    with open(file, "rb") as source:
        code = compile(source.read(), file, "exec", dont_inherit=True)
    return [functools.partial(sys.audit, "cpython.run_file", file), functools.partial(exec, code, vars(main))]
