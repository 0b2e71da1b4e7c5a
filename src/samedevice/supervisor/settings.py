"""The options of a run, and their defaults from `[tool.samedevice]` in the nearest pyproject.toml."""

from __future__ import annotations

import re
import sys
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from samedevice import catalogue
from samedevice.cards import CARDS, MAX_GPUS
from samedevice.supervisor.command import UsageError


@dataclass(frozen=True)
class Settings:
    gpus: int = 2
    card: str = "a100"
    spawn: bool = False
    timeout: float | None = None
    ignore: tuple[str, ...] = ()
    quick: bool = False
    memory: int | None = None
    shapes_only: bool = False
    host_memory: int | None = None
    keep_files: bool = False
    twice: bool = False
    shared: tuple[str, ...] = ()
    debug: bool = False
    rerun: bool = False
    no_rerun: bool = False
    fork: bool = False
    defaulted: frozenset[str] = frozenset()  # the settings that the user left out, which the job may decide

    @property
    def machine(self) -> str:
        """Describe the GPUs, as in "2 virtual GPUs (a100, shapes only)"."""
        from samedevice.report.summary import count, size

        details = [self.card, size(self.memory) if self.memory else "", "shapes only" if self.shapes_only else ""]
        return f"{count(self.gpus, 'virtual GPU')} ({', '.join(filter(None, details))})"


_NAMES = tuple(field.name for field in fields(Settings) if field.name != "defaulted")
_SIZES = ("memory", "host_memory")
_NEGATABLE = ("shapes_only",)  # for any other flag, False means that it was left out


def _bytes(value: Any) -> int:
    """Parse a size, or return 0 if the value is not one. GB is read as GiB, as in the specifications of GPUs."""
    found = re.fullmatch(r"(\d+(?:\.\d+)?) ?([kmgt])(?:i?b)?", str(value).strip(), re.IGNORECASE)
    return int(float(found[1]) * 1024 ** ("kmgt".index(found[2].lower()) + 1)) if found else 0


def _problem(name: str, value: Any) -> str | None:
    if name == "gpus":
        return None if type(value) is int and 1 <= value <= MAX_GPUS else f"a whole number from 1 to {MAX_GPUS}"
    if name == "card":
        return None if isinstance(value, str) and value.lower() in CARDS else f"one of {', '.join(CARDS)}"
    if name == "timeout":
        return None if type(value) in (int, float) and value > 0 else "a number of seconds above 0"
    if name in _SIZES:
        return None if _bytes(value) else "a size with a unit, such as 16GiB or 500MiB"
    if name == "shared":
        return None if isinstance(value, list) and all(isinstance(item, str) for item in value) else "a list of paths"
    if name in ("spawn", "fork", "quick", "shapes_only", "keep_files", "twice", "debug", "rerun", "no_rerun"):
        return None if isinstance(value, bool) else "true or false"
    return None if isinstance(value, list | tuple) else "a list of rule names"


def _validate(values: dict[str, Any], prefix: str, suffix: str = "") -> None:
    for name, value in values.items():
        if name not in _NAMES:
            raise UsageError(f"'{name}'{suffix} is not a setting: use {', '.join(_NAMES)}.")
        if wanted := _problem(name, value):
            spelled = name.replace("_", "-") if prefix == "--" else name
            raise UsageError(f"{prefix}{spelled}{suffix} must be {wanted}, not {value!r}.")
    for rule in values.get("ignore", ()):
        if rule not in catalogue.names():
            raise UsageError(f"{prefix}ignore{suffix}: {catalogue.unknown(str(rule))}")


def _from_project(start: Path) -> dict[str, Any]:
    file = next((path for folder in (start, *start.parents) if (path := folder / "pyproject.toml").is_file()), None)
    if file is None:
        return {}
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
    try:
        data = file.read_bytes()
        text = data.decode("utf-16" if data.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig", "replace")
        table = tomllib.loads(text).get("tool", {}).get("samedevice", {}) if "samedevice" in text else {}
    except (OSError, tomllib.TOMLDecodeError) as error:
        raise UsageError(f"Cannot read {file}: {error}.") from error
    if not isinstance(table, dict):
        raise UsageError(f"tool.samedevice in {file} must be a table.")
    table = {name.replace("-", "_"): value for name, value in table.items()}
    _validate(table, "", f" in {file}")
    return {**table, "shared": tuple(str(file.parent / Path(item).expanduser()) for item in table.get("shared", ()))}


def load(folder: Path, prefix: str = "--", **flags: Any) -> Settings:
    """A flag that was given overrides the project's value, except that the ignored rules add up.

    An error puts `prefix` before the flag's name.
    """
    given = {
        name: value for name, value in flags.items() if value is not None and (value is not False or name in _NEGATABLE)
    }
    _validate(given, prefix)
    project = _from_project(folder)
    values = {**project, **given, "ignore": (*project.get("ignore", ()), *given.get("ignore", ()))}
    if given.keys() & {"spawn", "fork"}:
        values |= {name: given.get(name, False) for name in ("spawn", "fork")}
    if values.get("spawn") and values.get("fork"):
        raise UsageError("spawn and fork exclude each other: choose one way to start child processes.")
    if "card" in values:
        values["card"] = values["card"].lower()
    values |= {name: _bytes(values[name]) for name in _SIZES if name in values}
    return Settings(**values, defaulted=frozenset(_NAMES - values.keys()))
