"""Writes the journal from inside the job. Each method returns only once what is needed to undo the change is safe."""

from __future__ import annotations

import contextlib
import os
import shutil
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from samedevice import system
from samedevice.files import locks
from samedevice.files.journal import ABSENT, Action, Facts, Journal, Kind, Record, Seen, facts_of
from samedevice.files.ledger import File, Ledger, Source

CANNOT_SAVE = "samedevice could not save the original of"

Place = str | int | Path  # a path, or else a file whose name does not matter: its descriptor, or where to find it


class Hold:
    """The time during which changes to some files are the job's. One that never ends lasts as long as the job."""

    def __init__(self, recorder: Recorder, place: Place) -> None:
        self.recorder, self.place = recorder, place
        self.identity: tuple[int, int] | None = None  # of the file, if it is the file that is held and not its path
        self.name, self._owner = _unique_name(), os.getpid()

    def end(self) -> None:
        if self._owner == os.getpid():  # a forked child must not end its parent's
            self._owner = 0
            self.recorder.end(self)


def _unique_name() -> str:
    return os.urandom(8).hex()


def _look(place: Place) -> Seen:
    return Seen(place if isinstance(place, str) else "", facts_of(place))


def look_at_database(path: str) -> list[Seen]:
    """SQLite makes its side files, empty, even in order to read."""
    sides = (Seen(path + suffix, facts_of(path + suffix)) for suffix in ("-journal", "-wal"))
    return [_look(path), *(side if side.facts.size else Seen(side.path, ABSENT) for side in sides)]


class Recorder:
    def __init__(self, run: Path) -> None:
        self.run, self.lock = run, locks.of_state(run.parent)
        self._databases: set[str] = set()
        self._kept_open: list[object] = []
        self._start_afresh()
        system.after_fork(self._start_afresh)

    def _start_afresh(self) -> None:
        """After a fork too, since another thread may have been half way through a record."""
        self._journal, self._ledger = Journal(self.run), Ledger()
        self._source = Source(self._journal.folder)
        self._is_present = False

    def ledger(self) -> Ledger:
        with self.lock, contextlib.suppress(OSError):
            self._catch_up()
        return self._ledger

    def _catch_up(self) -> None:
        for record in self._journal.read():
            self._ledger.apply(record, self._source)
        if not self._is_present:
            self._kept_open.append(locks.announce_presence(self.run))
            self._is_present = True

    @contextlib.contextmanager
    def _writing(self, subject: Place) -> Iterator[None]:
        """The error is raised in the program, which then leaves the file as it is."""
        try:
            with self.lock:
                self._catch_up()
                yield
        except OSError as error:
            path = system.path_of(subject) or "an open file" if isinstance(subject, int) else str(subject)
            reason = error.strerror if self._journal.folder.is_dir() else "the rehearsal is over"
            raise OSError(error.errno, self.refusal(path, reason)) from None

    def refusal(self, path: str, reason: str | None) -> str:
        return f"{CANNOT_SAVE} {path} in {self.run}: {reason}"

    def _add(self, *entries: tuple[Action, list[Seen], str], sync: bool = False) -> None:
        records = [Record(time.time_ns(), *entry) for entry in entries]
        self._journal.append(records, sync)
        for record in records:
            self._ledger.apply(record, self._source)

    def note(self, action: Action, path: str, detail: str = "", facts: Facts = ABSENT) -> None:
        with contextlib.suppress(OSError), self._writing(path):
            self._add((action, [Seen(path, facts)], detail))

    def begin(self, place: str | int, keeps_content: bool = False) -> Hold:
        """Before a change to a path or an open file. One that only appends, or sets times or modes, keeps content."""
        hold = Hold(self, place)
        with self._writing(place):
            seen = _look(place)
            file = self._ledger.find(seen)
            is_known = file and (file.holds or file.left.version == seen.facts.version)
            needs_copy = file and file.original and not (file.copy or keeps_content)
            if isinstance(place, int) and (needs_copy or not is_known):
                path = system.path_of(place)  # a copy, or another program's version, needs the file's name
                seen = Seen(path, seen.facts) if path and facts_of(path).identity == seen.facts.identity else seen
            hold.identity = seen.facts.identity if isinstance(place, int) else None
            self._add((Action.LOOK, [seen], ""))
            saved = [] if keeps_content else self._copy(seen)
            self._add(*saved, (Action.BEGIN, [seen], hold.name), sync=bool(saved))
        return hold

    def begin_database(self, path: str) -> Hold:
        self._databases.add(path)
        with self._writing(path):
            parts = look_at_database(path)
            hold = Hold(self, path)
            self._add((Action.DATABASE, parts, ""))
            saved = [entry for part in parts for entry in self._copy(part)]
            self._add(*saved, (Action.BEGIN, parts, hold.name), sync=bool(saved))
        return hold

    def end(self, hold: Hold) -> None:
        """If this fails, the hold only lasts longer."""
        with contextlib.suppress(OSError), self._writing(""):
            seen = self._look_again(hold)
            if hold.identity in (None, seen[0].facts.identity):
                self._add((Action.END, seen, hold.name))

    def hold_through_exit(self, hold: Hold) -> None:
        """What Python flushes and closes as it shuts down can no longer be recorded."""
        with contextlib.suppress(OSError), self._writing(hold.place):
            self._add((Action.EXIT, self._look_again(hold), _unique_name()))
            hold.end()

    def _look_again(self, hold: Hold) -> list[Seen]:
        return look_at_database(str(hold.place)) if hold.place in self._databases else [_look(hold.place)]

    def keep_holding(self, hold: Hold) -> Hold:
        """Ends a hold on a path, and holds the file that is now there. One that takes its place is not the job's."""
        lasting = Hold(self, Path(str(hold.place)))
        with contextlib.suppress(OSError), self._writing(hold.place):
            seen = _look(hold.place)
            if seen.facts.kind is Kind.ABSENT:  # it is made at the first write
                return hold
            lasting.identity = seen.facts.identity
            self._add(
                (Action.LOOK, [seen], ""),
                (Action.BEGIN, [Seen("", seen.facts)], lasting.name),
                (Action.END, [], hold.name),
            )
        return lasting

    def rearrange(self, results: dict[str, Facts], sources: Sequence[str] = ()) -> None:
        """Before paths are made, removed or renamed. Gets what each is to hold, and others that this comes from."""
        with self._writing(next(iter(results), "")):
            seen = [_look(path) for path in (*results, *sources)]
            self._add((Action.LOOK, seen, ""))
            saved = [entry for each in seen for entry in self._preserve(each)]
            expected = [Seen(*result) for result in results.items()]
            self._add(*saved, (Action.EXPECT, expected, ""), sync=bool(saved))

    def is_original(self, facts: Facts) -> bool:
        """Whether it is one of the user's files, which the job has moved or linked."""
        file = self.ledger().find(Seen("", facts))
        return bool(file and file.anchor)

    def _original(self, seen: Seen) -> File | None:
        file = self._ledger.find(seen)
        return file if file and file.original else None

    def _preserve(self, seen: Seen) -> list[tuple[Action, list[Seen], str]]:
        """With a hard link, deleting a large folder takes no room. Across file systems it takes a copy."""
        file = self._original(seen)
        if file is None or file.anchor:
            return []
        try:
            os.link(seen.path, self._journal.folder / (name := f"{_unique_name()}.original"))
        except OSError:
            return self._copy(seen)
        return [(Action.ANCHOR, [seen], name)]

    def _copy(self, seen: Seen) -> list[tuple[Action, list[Seen], str]]:
        file = self._original(seen)
        if file is None or file.copy or not (content := seen.path or file.anchor):
            return []
        copy = self._journal.folder / f"{_unique_name()}.original"
        try:
            with contextlib.ExitStack() as stack:
                original = stack.enter_context(open(content, "rb"))
                if seen.path in self._databases:
                    # Closing any descriptor of a file drops the locks that SQLite holds on it in this process.
                    self._kept_open.append(stack.pop_all())
                with open(copy, "wb") as saved:
                    shutil.copyfileobj(original, saved, 2**20)
                    saved.flush()
                    os.fsync(saved.fileno())
        except BaseException:
            copy.unlink(missing_ok=True)
            raise
        return [(Action.COPY, [seen], copy.name)]

    def adopt(self, path: str) -> None:
        """A file that comes out of one of the job's temporary folders is the job's, unless it is older than the job."""
        with self._writing(path):
            seen = Seen("", facts_of(path))
            is_new = seen.facts.kind is Kind.FILE and seen.facts.modified >= self._ledger.started - 10**9
            known = self._ledger.find(seen)
            if is_new and not (known and known.original and (known.anchor or known.left.version == seen.facts.version)):
                self._add((Action.MADE, [seen], ""))
            else:
                self._add((Action.LOOK, [seen], ""))
