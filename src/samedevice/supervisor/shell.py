"""Learns from each bash of the job which commands failed, and which processes it ended."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
import shutil
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from samedevice import environment, system
from samedevice.events.processes import CommandFailed, Ended, ProcessBegan
from samedevice.events.records import Event
from samedevice.events.sites import Site

_LOG = "shell.log"
_FIELDS = 8
_OTHER_SHELL, _SHEBANG_LENGTH = "(?:da|z|k)?sh", 256
_LAUNCH = re.compile(r"(?m)(?<!\\\n)^(?:\w+=\S* )*(?P<launcher>[\w/][\w./-]*) [^#\n]*?(?P<script>[\w-]+\.py)\b")
_KEYWORDS = frozenset({"if", "elif", "for", "while", "until", "case", "exec", "eval", "time", "export", "set", "trap"})
# It must leave $?, $_ and the output of `set -x` as they were, and work under `set -eu`.
_HOOKS = r"""
# A batch script that another script starts gets its job too.
if [[ -z ${SAMEDEVICE_ALLOCATION-}${BASH_EXECUTION_STRING-} && -f $0 ]] && grep -Iqs '^#SBATCH[[:blank:]]' "$0"; then
    exec "$__samedevice_python" -m @SLURM@ script 2 "$BASH" "-B${-//[^eux]/}" "$0" "$@"
fi
__samedevice_note() {
    local file=$3
    [[ -z $file || $file == /* ]] || file=$PWD/$file
    printf '%s\0' "$1" "$2" "$file" "$4" "$5" "${BASHPID:-$$}" "${__samedevice_since:-0}" "${EPOCHREALTIME:-0}" \
        >> "$__samedevice_log" || :
}
__samedevice_step() {
    if [[ $1 != "${__samedevice_seen-}" && $1 == *[1-9]* ]]; then
        __samedevice_note failed "$1" "${__samedevice_file-}" "${__samedevice_line:-0}" "${__samedevice_command-}"
    fi
    __samedevice_seen=$1
    if [[ $2:$3 != "${__samedevice_file-}:${__samedevice_line-}" || $1 == *[1-9]* || -z $2 ]]; then
        __samedevice_since=${EPOCHREALTIME:-0} __samedevice_command=$4
    fi
    __samedevice_file=$2 __samedevice_line=$3
    case $4 in *module* | *ml* | @SLURM_TEXTS@) __samedevice_redirect "$4" ;; esac
}
# Whatever the script has done to the PATH, the command that is about to run is our stand-in.
__samedevice_redirect() {
    local rest=$1 word
    while word=${rest%% *}; [[ $rest == *' '* && ($word == *=* || $word == exec || $word == command) ]]; do
        rest=${rest#* }
    done
    word=${word//[\"\']/}
    case ${word##*/} in
        @SLURM_NAMES@)
            if [[ $word != */* ]]; then
                hash -p "$__samedevice_slurm/$word" "$word"
            elif [[ $word == /* && $word != *[!A-Za-z0-9_./+-]* ]]; then
                eval "$word() { \"\$__samedevice_slurm/${word##*/}\" \"\$@\"; }"
            fi ;;
        module | ml)
            if [[ $word != */* && -n ${SAMEDEVICE_ALLOCATION-} ]] || ! type "$word" > /dev/null; then
                unset -f "$word"
                hash -p "$__samedevice_node/$word" "$word"
            fi ;;
    esac || :
}
command_not_found_handle() {
    { set +x; trap - DEBUG; } 2> /dev/null
    case $1 in @SLURM_NAMES@) exec "$__samedevice_slurm/$1" "${@:2}" ;; esac
    local kind=missing
    [[ /dev/fd/2 -ef /dev/null ]] && kind=probed
    __samedevice_note $kind 127 "${BASH_SOURCE[1]-}" "${BASH_LINENO[0]}" "$*" 2> /dev/null
    printf '%s: line %s: %s: command not found\n' "${BASH_SOURCE[1]:-$0}" "${BASH_LINENO[0]}" "$1" >&2
    return 127
}
kill() {
    {
        local word
        for word; do
            [[ $word == -0 || $word == -l ]] && break
            [[ $word == %* ]] && word=$(jobs -p "$word" || :)
            __samedevice_note ended 0 "" 0 "$word"
        done
        builtin kill "$@" 2>&9
    } 9>&2 2> /dev/null
}
__samedevice_hook='__samedevice_step "${PIPESTATUS[*]-}" "${BASH_SOURCE-}" "$LINENO" "$BASH_COMMAND" "$_"'
__samedevice_hook="{ $__samedevice_hook; } 2> /dev/null"
# With a trap on EXIT, `bash -c COMMAND` would no longer replace itself with the command.
if [[ ${BASH_EXECUTION_STRING-|} == *'|'* ]]; then trap "$__samedevice_hook" EXIT; fi
set -T
trap "$__samedevice_hook" DEBUG
"""


def variables(folder: Path) -> dict[str, str]:
    """Every bash that runs a script first reads the file that BASH_ENV names."""
    users = os.environ.get("BASH_ENV")
    first = f". {shlex.quote(os.path.expandvars(users))}\n" if users else ""
    script = folder / "hooks.bash"
    paths = {
        "log": folder / _LOG,
        "python": Path(sys.executable),
        **{kind: environment.tools(folder, kind) for kind in ("slurm", "node")},
    }
    assigned = " ".join(f"__samedevice_{name}={shlex.quote(path.as_posix())}" for name, path in paths.items())
    hooks = _HOOKS.replace("@SLURM@", environment.SLURM).replace("@SLURM_NAMES@", "|".join(environment.SLURM_COMMANDS))
    hooks = hooks.replace("@SLURM_TEXTS@", "|".join(f"*{name}*" for name in environment.SLURM_COMMANDS))
    script.write_bytes(os.fsencode(f"{first}{assigned}{hooks}"))
    return {"BASH_ENV": script.as_posix()}


def _is_installed(file: str) -> bool:
    """Tools such as conda and pyenv are shell scripts too, and probe for commands that may be missing."""
    path = Path(file)
    in_a_tool = not {"bin", "libexec", "shims", "etc", "site-packages"}.isdisjoint(path.parts)
    return in_a_tool and not path.is_relative_to(os.path.realpath("."))


def _script_without_hooks(command: Sequence[str]) -> Path | None:
    if command[0].lower().endswith((".bat", ".cmd")):
        return Path(command[0])
    if re.fullmatch(_OTHER_SHELL, os.path.basename(command[0])):
        return next((Path(word) for word in command[1:] if os.path.isfile(word) and "-c" not in command), None)
    with contextlib.suppress(OSError), open(command[0], encoding="utf-8", errors="replace") as file:
        if re.match(rf"#!.*\b{_OTHER_SHELL}\b", file.readline(_SHEBANG_LENGTH)):
            return Path(command[0])
    return None


def read_script(command: Sequence[str], started: list[ProcessBegan]) -> Iterator[CommandFailed]:
    """Other shells have no hooks, so look for lines whose launcher is missing and whose Python script never ran."""
    if (script := _script_without_hooks(command)) is None:
        return
    text = script.read_text("utf-8", "replace")
    ran = {os.path.basename(word) for process in started for word in process.command}
    for launch in _LAUNCH.finditer(text):
        name = re.escape(launch["launcher"])
        is_provided: object = re.search(rf"(command -v|which|type|hash)\s+{name}\b|\b{name}\s*\(\)", text)
        is_provided = is_provided or system.is_cmd_word(launch["launcher"])
        is_missing = not (is_provided or shutil.which(launch["launcher"]) or launch["launcher"] in _KEYWORDS)
        if is_missing and launch["script"] not in ran:
            site = Site(os.path.abspath(script), text.count("\n", 0, launch.start()) + 1)
            yield CommandFailed(launch[0].strip(), system.CANNOT_START[-1], site)


def events(folder: Path) -> Iterator[Event]:
    fields = os.fsdecode((folder / _LOG).read_bytes()).split("\0") if (folder / _LOG).exists() else []
    previous = ""
    for kind, statuses, file, line, text, shell, since, now in zip(*[iter(fields)] * _FIELDS, strict=False):
        if kind == "ended" and text.lstrip("-").isdecimal():
            yield Ended(int(text), pid=int(shell))
        elif kind != "ended" and not _is_installed(file):
            site = Site(os.path.normpath(file), int(line)) if file else None
            began, ended = (float(time.replace(",", ".")) for time in (since, now))
            first, *others = map(int, statuses.split())
            status = next((status for status in others if status in system.CANNOT_START), first)
            is_repeat = kind == "failed" and status in system.CANNOT_START and previous in ("missing", "probed")
            if status and not is_repeat:
                silenced = kind == "probed"
                yield CommandFailed(text, status, site, since=began, silenced=silenced, pid=int(shell), time=ended)
        previous = kind
