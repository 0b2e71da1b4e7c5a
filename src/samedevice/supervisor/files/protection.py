"""Sets up file protection before a run and restores afterwards. A guardian process restores if we are killed."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from samedevice import environment, system
from samedevice.files import locks
from samedevice.files.journal import Journal, Kind, facts_of, is_within
from samedevice.supervisor import processes
from samedevice.supervisor.files import home
from samedevice.supervisor.files.survey import Survey

if TYPE_CHECKING:
    from samedevice.report.model import Files
    from samedevice.supervisor.files.restore import Restored


# The guardian waits for its stdin to close, which happens when the command dies. Only then does it import anything.
_GUARDIAN = f"import sys; told = sys.stdin.buffer.read(); from {__name__} import guard; guard(sys.argv[1], told)"
_GUARDIAN_NOTES = "untold-*.txt"  # a guardian has no terminal, so it leaves its messages here for the next command


def _restore(state: Path, own: Path | None = None) -> list[Restored]:
    from samedevice.supervisor.files.restore import restore_finished

    return restore_finished(state, own, processes.end_orphans)


def _has_leftovers(state: Path) -> bool:
    return bool(home.unfinished(state) or home.unfinished(state.parent) or any(state.glob(_GUARDIAN_NOTES)))


def restore_earlier() -> Files:
    """Put back the files of every rehearsal that was cut off."""
    from samedevice.supervisor.files import file_notes

    state = home.state()
    if not _has_leftovers(state):
        return file_notes.describe([])
    home.claim(state)
    with locks.of_state(state):
        files = file_notes.describe(_restore(state))
        for note in sorted(state.glob(_GUARDIAN_NOTES)):
            files.problems += os.fsdecode(note.read_bytes()).splitlines()
            note.unlink()
    return files


class Protection:
    """Protects the files of one run: it creates the journal, starts the guardian and surveys the working folder."""

    def __init__(self) -> None:
        state, working_folder = home.state(), os.path.realpath(".")
        if is_within(working_folder, str(state)):
            raise OSError(errno.EINVAL, "the working folder lies inside it", str(state))
        home.claim(state)
        self._earlier = [restore_earlier()] if _has_leftovers(state) else []
        with locks.of_state(state):
            self.run = home.new_run(state)
            self._lock = home.command_lock(self.run)
            try:
                (self.run / "alive").touch()
                Journal(self.run).create(working_folder)
                self._lock.acquire()
            except OSError:
                shutil.rmtree(self.run)
                raise
        variables = {name: value for name, value in os.environ.items() if name != environment.FOLDER}
        self.guardian = subprocess.Popen(
            [sys.executable, "-c", _GUARDIAN, self.run],
            cwd=state,
            env=variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            **system.DETACHED,
        )
        processes.spared.add(self.guardian.pid)
        self._survey = Survey(working_folder, skipped=[str(state)])

    def watch(self, events: Path) -> None:
        """Send the guardian the job's event folder, by which it can recognise the job's processes."""
        with contextlib.suppress(OSError):
            if self.guardian.stdin:
                self.guardian.stdin.write(os.fsencode(events) + b"\0")
                self.guardian.stdin.flush()

    def beat(self) -> None:
        """Update the heartbeat file, which tells a later restore when the run ended if the machine stops."""
        with contextlib.suppress(OSError):
            os.utime(self.run / "alive")

    def finish(self) -> Files:
        """Undo the job's changes, stop the guardian, and return what the report says about files."""
        from samedevice.report import summary
        from samedevice.supervisor.files import file_notes
        from samedevice.supervisor.files.restore import Restored

        self.beat()
        with locks.of_state(self.run.parent):
            self._lock.release()
            results = _restore(self.run.parent, self.run)
        self.guardian.kill()
        self.guardian.communicate()
        # Without a result of its own, the journal was deleted while the job ran.
        lost = Restored(obstacle=f"the journal in {self.run} is gone, so nothing could be put back")
        own = next((result for result in results if result.is_own), lost)
        differences = self._survey.differences(own.known, own.explained)
        # The shell may be writing our own output to a file here.
        streams = {facts.identity for facts in map(facts_of, (1, 2)) if facts.kind is Kind.FILE}
        differences.changed = [path for path in differences.changed if facts_of(path).identity not in streams]
        files = file_notes.describe([own], differences)
        for other in (
            *self._earlier,
            file_notes.describe([result for result in results if not result.is_own and not result.obstacle]),
        ):
            if other.restored:
                files.problems.append(
                    f"put back {summary.some_of(other.restored, 10)}, left by a rehearsal that was cut off"
                )
            files.problems += [problem for problem in other.problems if problem not in files.problems]
            files.kept += other.kept
        return files


def guard(run: str, event_folders: bytes) -> None:
    """End the job and restore its files. The guardian process calls this once the command has died."""
    from samedevice.supervisor.files import file_notes

    folder = Path(run)
    for events in map(os.fsdecode, event_folders.split(b"\0")[:-1]):
        processes.end_all(Path(events), gently=False)
        shutil.rmtree(events, ignore_errors=True)
    processes.end_orphans(folder)
    os.utime(folder / "alive")
    with locks.of_state(folder.parent):
        finished = [
            result for result in _restore(folder.parent, folder) if not (result.obstacle or result.undone.failed)
        ]
        if problems := file_notes.describe(finished).problems:
            lines = (f"after a rehearsal that was killed, {problem}\n" for problem in problems)
            (folder.parent / _GUARDIAN_NOTES.replace("*", folder.name)).write_bytes(os.fsencode("".join(lines)))
