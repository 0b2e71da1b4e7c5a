"""Puts back what journals recorded, and keeps the rehearsal's own versions in its run folder."""

from __future__ import annotations

import contextlib
import filecmp
import os
import shutil
from dataclasses import dataclass, field
from pathlib import Path

from samedevice import system
from samedevice.files import home
from samedevice.files.journal import ABSENT, FILE, FOLDER, LINK, SCRATCH, Entry, Journal, ancestors

_HEARTBEAT_SLACK_S = 10


@dataclass
class Restored:
    changed: list[str] = field(default_factory=list)  # paths that are again as they were
    folder: str | None = None  # that holds the rehearsal's versions
    problems: list[str] = field(default_factory=list)
    waiting: bool = False  # for another rehearsal that uses the same files


def _is_running(run: Path) -> bool:
    if (run / "journal" / "ended").exists():
        return False
    with open(run / "alive", "ab") as file:
        return not system.lock(file, wait=False)


def _overlap(ours: list[Entry], theirs: list[Entry]) -> bool:
    for one, other in ((ours, theirs), (theirs, ours)):
        changed = {entry.path for entry in one if entry.kind not in (FOLDER, SCRATCH)}
        if any(not changed.isdisjoint((entry.path, *ancestors(entry.path))) for entry in other):
            return True
    return False


def restore_finished(base: Path, own: Path | None = None) -> Restored:
    """Restore every run that has ended, unless it shares files with one that has not. The last to end does it all."""
    result = Restored()
    with home.locked(base):
        if own:
            with contextlib.suppress(OSError):
                (own / "journal" / "ended").touch()  # under the lock, or two that end together would each wait
        journals = {}
        for journal in (Journal(run) for run in home.runs(base) if (run / "journal").is_dir()):
            try:
                journals[journal] = journal.entries()
            except (ValueError, TypeError, KeyError) as error:
                result.problems.append(f"the journal in {journal.run} cannot be read, and is left as it is ({error})")
        held = [journal for journal in journals if journal.run != own and _is_running(journal.run)]
        for journal in held:  # grows as it is walked
            held += [each for each in journals if each not in held and _overlap(journals[each], journals[journal])]
        ended = {journal: entries for journal, entries in journals.items() if journal not in held}
        result.waiting = any(journal.run == own for journal in held)
        _restore(ended, result, own)
        home.prune(base)
    return result


def _restore(journals: dict[Journal, list[Entry]], result: Restored, own: Path | None) -> None:
    everything = sorted(
        ((entry, journal) for journal in journals for entry in journals[journal]), key=lambda each: each[0].recorded
    )
    earliest: dict[str, tuple[Entry, Journal]] = {}
    for entry, journal in everything:
        made_since = any(each in earliest and earliest[each][0].kind != FOLDER for each in ancestors(entry.path))
        if made_since or entry.kind == SCRATCH or entry.path in earliest:
            journal.forget(entry)
        else:
            earliest[entry.path] = entry, journal
    in_use_until = {
        journal: max(_last_seen(each) for each in journals if each is journal or _overlap(journals[each], entries))
        for journal, entries in journals.items()
    }
    for path, (entry, journal) in sorted(earliest.items()):  # folders come before what is in them
        written = journal.run / "files"
        try:
            if journal.run != own and _modified(entry) > in_use_until[journal] + _HEARTBEAT_SLACK_S:
                _leave(entry, journal, result)
            elif _put_back(entry, journal, _mirror(written, journal, path)):
                result.changed.append(path)
                result.folder = str(written) if written.exists() else result.folder
            journal.forget(entry)
        except OSError as error:
            kept = f"; its original is {journal.original(entry)}" if entry.kind == FILE else ""
            result.problems.append(f"{path} could not be put back ({error.strerror}){kept}; run `samedevice restore`")
    for journal in journals:
        if not journal.entries():
            shutil.rmtree(journal.folder, ignore_errors=True)
            if {each.name for each in journal.run.iterdir()} <= {"alive"}:
                shutil.rmtree(journal.run, ignore_errors=True)


def _last_seen(journal: Journal) -> float:
    return (journal.run / "alive").stat().st_mtime


def _modified(entry: Entry) -> float:
    if entry.kind == FOLDER or not os.path.lexists(entry.path):
        return 0.0
    inside = (os.path.join(top, name) for top, _, files in os.walk(entry.path) for name in files)
    return max(os.lstat(path).st_mtime for path in (entry.path, *inside))


def _leave(entry: Entry, journal: Journal, result: Restored) -> None:
    """After a power cut, the real job may have written here since."""
    kept = ""
    if entry.kind == FILE:
        place = _mirror(journal.run.with_name(journal.run.name.replace("run-", "originals-")), journal, entry.path)
        place.parent.mkdir(parents=True, exist_ok=True)
        kept = f"; what it held before that rehearsal is in {shutil.move(journal.original(entry), place)}"
    result.problems.append(
        f"{entry.path} has changed since an unfinished rehearsal wrote it, and is left as it is{kept}"
    )


def _mirror(folder: Path, journal: Journal, path: str) -> Path:
    """Where a path's twin lies: relative to the run's working folder if it is in there."""
    inside = path.removeprefix(os.path.join(os.fsdecode((journal.folder / "working-folder").read_bytes()), ""))
    return folder / inside if inside != path else folder.joinpath("_elsewhere", *Path(path).parts[1:])


def _move_away(path: str, kept: Path) -> None:
    try:
        kept.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(path, kept)
    except OSError:  # with no room to keep it, the originals matter more
        shutil.rmtree(path) if os.path.isdir(path) and not os.path.islink(path) else os.unlink(path)


def _put_back(entry: Entry, journal: Journal, kept: Path) -> bool:
    """Returns whether anything had changed."""
    path, parent = entry.path, os.path.dirname(entry.path)
    if os.path.realpath(parent) != parent:
        if entry.kind == ABSENT:
            return False
        raise OSError(0, "a link now stands in its path")
    now = LINK if os.path.islink(path) else FOLDER if os.path.isdir(path) else FILE if os.path.exists(path) else ABSENT
    if now == entry.kind == FILE and os.stat(path).st_ino == entry.inode:
        return _refill(entry, journal.original(entry), kept)
    if now == entry.kind and (now in (ABSENT, FOLDER) or (now == LINK and os.readlink(path) == entry.target)):
        if now == FOLDER and os.stat(path).st_mode & 0o7777 != entry.mode:
            os.chmod(path, entry.mode)
        return False
    if entry.kind == FILE and not journal.original(entry).exists():
        return False  # an earlier attempt was cut off just after moving it back
    if now != ABSENT:
        _move_away(path, kept)
    if entry.kind != ABSENT:
        os.makedirs(parent, exist_ok=True)
    if entry.kind == LINK:
        os.symlink(entry.target, path)
    elif entry.kind == FOLDER:
        os.mkdir(path)
        os.chmod(path, entry.mode)
    elif entry.kind == FILE:
        shutil.move(journal.original(entry), path)
        _stamp(entry)
    return True


def _refill(entry: Entry, original: Path, kept: Path) -> bool:
    """In place, which keeps the file's owner and its other hard links."""
    if not original.exists():
        return False
    filecmp.clear_cache()
    differs = not filecmp.cmp(entry.path, original, shallow=False)
    if differs:
        with contextlib.suppress(OSError):
            kept.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(entry.path, kept)
        if not os.access(entry.path, os.W_OK):
            os.chmod(entry.path, 0o600)
        try:
            shutil.copyfile(original, entry.path)
        except OSError:
            kept.unlink(missing_ok=True)  # its room may be all that is missing
            shutil.copyfile(original, entry.path)
    _stamp(entry)
    return differs


def _stamp(entry: Entry) -> None:
    facts = os.stat(entry.path)
    with contextlib.suppress(PermissionError):  # it is someone else's
        if (facts.st_mode & 0o7777, facts.st_mtime_ns) != (entry.mode, entry.modified):
            os.chmod(entry.path, entry.mode)
            os.utime(entry.path, ns=(facts.st_atime_ns, entry.modified))
