"""Gives each path one spelling where case does not count, as is usual on Windows, on macOS and in WSL's /mnt/c."""

from __future__ import annotations

import contextlib
import os

from samedevice import system


class Spellings:
    """A name keeps its first spelling even after it is deleted, so that the journal has one name for one place."""

    def __init__(self) -> None:
        self._folders: dict[str, dict[str, str]] = {}  # those that ignore case, with each name by its folded form

    def of(self, path: str) -> str:
        """Return an absolute path as the file system has stored it."""
        parent, name = os.path.split(path)
        if not name:
            return path
        parent, key = self.of(parent), system.folded(name)
        if key not in self._folders.get(parent, ()):
            self._read(parent, name)
        return os.path.join(parent, self._folders[parent].setdefault(key, name) if parent in self._folders else name)

    def _read(self, folder: str, name: str) -> None:
        spellings = {name, name.swapcase()}
        if len(spellings) > 1 and all(os.path.lexists(os.path.join(folder, spelling)) for spelling in spellings):
            with contextlib.suppress(OSError):
                names = os.listdir(folder)
                if not spellings.issubset(names):  # otherwise they are two files
                    stored = {system.folded(entry): entry for entry in names}
                    self._folders[folder] = stored | self._folders.get(folder, {})
