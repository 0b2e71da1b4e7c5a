"""The command's side of leaving files alone. A guardian process finishes the work if the command is killed."""

from __future__ import annotations

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import TYPE_CHECKING

from samedevice import system
from samedevice.files import home
from samedevice.run import environment, processes

if TYPE_CHECKING:
    from samedevice.report.model import Files


# It imports nothing until the command has gone, which closes its stdin.
_GUARDIAN = f"import sys; told = sys.stdin.buffer.read(); from {__name__} import guard; guard(sys.argv[1], told)"


def restore(own: Path | None = None) -> Files:
    """Put back the files of a run that has just ended, and of any that was cut off."""
    from samedevice.files.restore import restore_finished
    from samedevice.report.model import Files
    from samedevice.report.source import short_path

    done = restore_finished(home.folder(), own)
    waiting = ["another rehearsal is using the same files, and the last to end puts them back"] * done.waiting
    return Files([short_path(path) for path in done.changed], done.folder, done.problems + waiting)


class Protection:
    """A run folder with a journal. Its `alive` file is locked for as long as the command lives."""

    def __init__(self) -> None:
        base = home.folder()
        base.mkdir(parents=True, exist_ok=True, mode=0o700)
        self._earlier = restore() if any(base.glob("run-*/journal")) else None
        with home.locked(base):
            self.run = Path(tempfile.mkdtemp(prefix=time.strftime("run-%Y%m%d-%H%M%S-"), dir=base))
            self._alive = open(self.run / "alive", "ab")  # noqa: SIM115
            system.lock(self._alive)
            (self.run / "journal").mkdir()
            (self.run / "journal" / "working-folder").write_bytes(os.fsencode(os.path.realpath(".")))
        variables = {name: value for name, value in os.environ.items() if name != environment.FOLDER}
        # It holds the lock too, so that no other rehearsal restores while this one's processes may still write.
        self.guardian = subprocess.Popen(
            [sys.executable, "-c", _GUARDIAN, self.run],
            cwd=base,
            env={**variables, home.VARIABLE: str(base)},
            stdin=subprocess.PIPE,
            stdout=self._alive,
            stderr=subprocess.DEVNULL,
            **system.DETACHED,
        )
        processes.spared.add(self.guardian.pid)

    def watch(self, events: Path) -> None:
        """Tell the guardian by which folder it can know the job's processes."""
        with contextlib.suppress(OSError):
            if self.guardian.stdin:
                self.guardian.stdin.write(os.fsencode(events) + b"\0")
                self.guardian.stdin.flush()

    def beat(self) -> None:
        """Dates the run's end, should the machine stop."""
        with contextlib.suppress(OSError):
            os.utime(self.run / "alive")

    def finish(self) -> Files:
        self.beat()
        files = restore(self.run)
        self.guardian.kill()
        self.guardian.communicate()
        self._alive.close()
        if self._earlier:
            names = ", ".join(self._earlier.restored)
            files.problems += [f"put back {names}, left by a rehearsal that was cut off"] * bool(names)
            files.problems += [each for each in self._earlier.problems if each not in files.problems]
        return files


def guard(run: str, event_folders: bytes) -> None:
    for events in map(os.fsdecode, event_folders.split(b"\0")[:-1]):
        processes.end_all(Path(events), gently=False)
        shutil.rmtree(events, ignore_errors=True)
    os.utime(Path(run, "alive"))
    restore(Path(run))
