#!/usr/bin/env python3
# /// script
# requires-python = ">=3.10"
# dependencies = []
# ///
"""rsi.py: a memory for a repository that every coding agent shares.

Conventions, prohibitions and repair lessons are Markdown files in `.rsi/`. They are recalled before a task, enforced
while the agent acts, learned after it and consolidated when idle. Feedback tunes all of this, with rollback.

    python rsi.py install       set up the agents that this repository uses
    python rsi.py serve         the MCP server
    python rsi.py --help        everything else

The sections, in order. Each names only what stands above it.

Ground
    Foundations           errors, messages, time, loosely typed data, files and the lock
    YAML                  what PyYAML writes, and what people type
    Text                  terms, sameness, sentences, polarity, globs and regular expressions
    Redaction             secrets that must not be stored, and text that must not reach an agent
    Workspace             which repository, and its configuration

Core
    Rule files            the rules that a repository already keeps for its agents
    Memories              the record, and the Markdown file that holds it
    Index                 a cache of what the memory files say
    Store                 the event log, and the one write path
    Recall                the ranker, embeddings, the floor and the budget
    Shell                 what a command line runs
    Spellings             whether a command is the one that a rule names
    Actions               what a tool call, a commit or an example does
    Guards                what an action breaks, and what it leaves owed
    Vetting               whether a guard is sound, and what it would do

Doors
    Operations            one declaration for each thing that rsi.py can be asked to do
    Hosts                 the agent programs, as rows of data and their translations
    Sync                  the files outside .rsi/ that are made from the store

Features, each with its records, logic and operations
    Conflicts and health  memories that contradict, are disputed or have lost their source
    Candidates            what rsi.py itself proposes to remember
    Lessons and skills    a command that was fixed, and steps that keep recurring
    Capture               learning from a conversation
    Bootstrap             what the repository already says
    Harness               feedback, proposals, gates, observation, snapshots and bundles
    Dream                 upkeep
    Writing and review    adding, editing and retiring memories, and deciding on what waits
    Reading               the tools that recall, search and browse
    Check                 guards over a diff, a command or the history
    Insight               statistics, impact and the HTML report
    Switching             imports, migration, and rsi-boot's audits

Edges
    Install               our entries in the hosts' settings
    Enforcement           refusing, asking and sending back
    Hooks                 one event of a host
    Doctor                is everything working
    Project               the library
    MCP                   JSON-RPC framing and the two protocol eras
    Status line           segments and quips
    Command line          reading the words, help, and printing a reply

Python compiles this file on every `python rsi.py`, so slow modules are imported, and patterns compiled, only where they
are used. `python -m rsi` and the commands that `install` writes run from bytecode. MIT licence.
"""

from __future__ import annotations

import sys

if sys.version_info < (3, 10):
    sys.exit("rsi.py needs Python 3.10 or newer; this is Python " + sys.version.split()[0])
if __name__ == "__main__" and not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
    del sys.path[0]  # the repository, whose own json.py must not stand in for Python's

import _thread
import json
import math
import os
import re
import time
from array import array
from binascii import crc32
from bisect import bisect_left
from collections import Counter, defaultdict
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, cached_property, lru_cache, partial
from itertools import groupby, islice, pairwise, product, takewhile

__version__ = "1.0.0"
__all__ = ["Candidate", "Error", "Hit", "Memory", "Project", "Recall", "extract", "main", "redact"]


# ======================================================================================================================
# Foundations: errors, messages, time, loosely typed data, files and the lock
#
# Every failure that a user can act on is an `Error`, and every message holds both languages. Files are replaced with
# `write_file`, paths are kept in bounds by `confined`, and processes take turns with `locked`.
# ======================================================================================================================

HOUR = 3600  # seconds
DAY = 24 * HOUR
MAX_FILE = 2_000_000  # bytes of a memory, rule, settings or configuration file
MAX_MESSAGE = 16_000_000  # bytes of one JSON-RPC line, hook payload or transcript row
MAX_DEPTH = 40  # levels of nesting in YAML, in a tool's arguments and in a shell line
NO_LIMIT = 1 << 62  # bytes
LEAST_PREFIX = 6  # characters of an id that may stand for it
LOCK_WAIT = 30.0  # seconds that a writer waits for another
PERSON = "person"  # who made a change; otherwise it was "agent", "dream" or "rsi"

TYPE_CHECKING = False
if TYPE_CHECKING:
    import ast
    from collections.abc import Callable, Collection, Container, Iterable, Iterator, Sequence
    from dataclasses import dataclass as record
    from dataclasses import replace
    from typing import Any, TypeVar

    Json = dict[str, Any]
    T = TypeVar("T")
else:

    def record(cls):
        """What we use of `dataclass`. Importing that and `typing` would double the status line's time."""
        names = (*getattr(cls, "__match_args__", ()), *cls.__annotations__)
        defaults = {name: getattr(cls, name, None) for name in names}
        required = {name for name in names if not hasattr(cls, name)}
        mutable = [name for name, value in defaults.items() if isinstance(value, (list, dict))]

        def initialise(self, *values, **given):
            count = len(values) + len(given)
            if values:
                given.update(zip(names, values, strict=False))
            self.__dict__ = fields = defaults | given
            if len(given) < count or len(fields) > len(defaults) or (required and not required <= given.keys()):
                raise TypeError(f"{cls.__name__} takes {', '.join(names)}, and needs {sorted(required)}")
            for name in mutable:
                if name not in given:
                    fields[name] = defaults[name].copy()

        cls.__match_args__ = names
        cls.__init__ = initialise
        cls.__eq__ = lambda self, other: type(other) is type(self) and vars(self) == vars(other)
        cls.__hash__ = lambda self: hash(tuple(v for v in vars(self).values() if isinstance(v, (str, int, float))))
        cls.__repr__ = lambda self: f"{cls.__name__}({', '.join(f'{n}={getattr(self, n)!r}' for n in names)})"
        return cls

    def replace(original, /, **changes):
        return type(original)(**{**vars(original), **changes})


# ---- Messages and errors ---------------------------------------------------------------------------------------------


def translate(lang: str, message: str, *values: object) -> str:
    """A message holds its English, a broken bar and its Chinese. This is one half, with its fields filled."""
    english, _, chinese = message.partition(" ¦ ")
    chosen = chinese if lang == "zh" and chinese else english
    if not values:
        return chosen
    return chosen.format(*(value.text(lang) if isinstance(value, Error) else value for value in values))


class Error(Exception):
    """A failure that the user can act on. `code` names its kind, such as "invalid" or "not_found"."""

    def __init__(self, message: str, *values: object, code: str = "invalid") -> None:
        super().__init__(translate("en", message, *values))
        self.message = message
        self.values = values
        self.code = code

    def text(self, lang: str) -> str:
        return translate(lang, self.message, *self.values)


@contextmanager
def file_errors() -> Iterator[None]:
    """Turn what the operating system refuses into an Error."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        message = "{}: {}; check permissions and free space, then try again ¦ {}：{}；请检查权限和磁盘空间后重试"
        raise Error(message, error.filename or "disk", error.strerror or error, code="io") from error


# ---- Time and ids ----------------------------------------------------------------------------------------------------

DATE_TIME = (  # 2024-05-01, 2024/5/1 09:30, 2024-05-01T09:30:00.5+08
    r"(\d{4})[-/](\d\d?)[-/](\d\d?)"
    r"(?:[T ](\d\d):(\d\d)(?::(\d\d))?[.\d]* ?([+-]\d\d)?)?"
)


def iso_time(seconds: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds))


def parse_time(text: str) -> float:
    """The seconds of a date or an ISO time; 0 for anything else."""
    from datetime import datetime, timezone

    found = re.match(DATE_TIME, text)
    if not found:
        return 0
    year, month, day, hour, minute, second, zone = (int(part or 0) for part in found.groups())
    try:
        return datetime(year, month, day, hour, minute, second, tzinfo=timezone.utc).timestamp() - zone * HOUR
    except ValueError:
        return 0


def new_id() -> str:
    return os.urandom(16).hex()


def derived_id(*parts: object) -> str:
    """An id that is the same in every clone."""
    from hashlib import sha256

    return sha256(encode("\0".join(map(str, parts)))).hexdigest()[:32]


def is_named_by(prefix: str, identity: str) -> bool:
    return prefix == identity or (len(prefix) >= LEAST_PREFIX and identity.startswith(prefix))


def find_by_prefix(items: dict[str, T], prefix: str) -> T:
    """The one item whose id begins so."""
    found = [item for key, item in items.items() if key.startswith(prefix)]
    if not prefix or not found:
        raise Error("nothing has the id {!r} ¦ 找不到 id {!r}", prefix, code="not_found")
    if len(found) > 1:
        raise Error(
            "several ids begin with {!r}; give more of it ¦ 有多个 id 以 {!r} 开头，请多给几位",
            prefix,
            code="not_found",
        )
    return found[0]


# ---- Loosely typed data, as it comes from JSON and YAML --------------------------------------------------------------

MAX_NUMBER = 1e18  # a larger one is taken for no number, as infinity and NaN are


def parse_json(data: str | bytes) -> Any:
    """The value, or None if this is not JSON."""
    try:
        return json.loads(data if isinstance(data, str) else data.decode("utf-8", "replace").removeprefix("\ufeff"))
    except (ValueError, RecursionError):
        return None


def strict_json(text: str, name: str) -> Any:
    """The value of JSON that a person wrote; None if the text is blank."""
    try:
        return json.loads(text) if text.strip() else None
    except (ValueError, RecursionError) as error:
        message = "{}: not valid JSON ({}); fix it first ¦ {}：不是有效的 JSON（{}），请先修正"
        raise Error(message, name, error) from None


def to_json(value: object, indent: int | None = None) -> str:
    return json.dumps(value, ensure_ascii=False, indent=indent, separators=None if indent else (",", ":"))


def dig(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def as_dict(value: object) -> Json:
    return value if isinstance(value, dict) else {}


def as_dicts(value: object) -> list[Json]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def as_text(value: object) -> str:
    """A scalar as text. A list or a map, which YAML makes of unquoted text with brackets or a colon, is joined."""
    if type(value) is str:
        return value
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, dict):
        return ", ".join(f"{key}: {as_text(item)}" for key, item in value.items())
    if isinstance(value, (list, tuple)):
        return ", ".join(map(as_text, value))
    return str(value)


def as_texts(value: object) -> list[str]:
    if value is None:
        return []
    items = value if isinstance(value, (list, tuple)) else [value]
    return [text for text in map(as_text, items) if text.strip()]


def as_number(value: object) -> float | None:
    if isinstance(value, (int, float, str)) and not isinstance(value, bool):
        with suppress(ValueError, OverflowError):
            return float(value) if abs(float(value)) < MAX_NUMBER else None
    return None


def as_amount(value: object) -> float:
    """A number to add up: 0 if there is none."""
    return as_number(value) or 0


def as_flag(value: object) -> bool | None:
    word = as_text(value).strip().lower()
    if word in ("true", "yes", "on", "1"):
        return True
    if word in ("false", "no", "off", "0"):
        return False
    return None


def non_empty(values: Json) -> Json:
    return {key: value for key, value in values.items() if value not in (None, "", [], {})}


def without(values: Json, *keys: str) -> Json:
    return {key: value for key, value in values.items() if key not in keys}


def set_or_remove(values: Json, key: str, value: object) -> None:
    if value is None:
        values.pop(key, None)
    else:
        values[key] = value


def unique(items: Iterable[T]) -> list[T]:
    return list(dict.fromkeys(items))


def from_saved(kind: Callable[..., T], saved: object) -> T:
    """A record from its saved form. A field of the wrong type keeps its default, so a damaged file costs little.

    A record that has lists of records names their kinds in `LISTS`.
    """
    result = kind()
    lists = getattr(result, "LISTS", {})
    for name, default in vars(result).items():
        value = dig(saved, name)
        whole_float = type(default) is float and type(value) is int
        if name in lists:
            setattr(result, name, [from_saved(lists[name], row) for row in as_dicts(value)])
        elif is_record(default):
            setattr(result, name, from_saved(type(default), value))
        elif default is None or type(value) is type(default) or whole_float:
            setattr(result, name, value)
    return result


def to_saved(value: object) -> Any:
    """A record, or a list of them, as JSON holds it. A field that is None is left out."""
    if isinstance(value, list):
        return list(map(to_saved, value))
    if is_record(value):
        return {name: to_saved(field) for name, field in vars(value).items() if field is not None}
    return value


def is_record(value: object) -> bool:
    return hasattr(value, "__match_args__")


# ---- Files -----------------------------------------------------------------------------------------------------------

BYTE_ORDER_MARKS = {b"\xff\xfe\0\0": "utf-32-le", b"\xff\xfe": "utf-16-le", b"\xfe\xff": "utf-16-be"}
LINE_END = r"\r{1,2}\n|\r|\n"
LINE = rf"[^\r\n]*(?:{LINE_END})|[^\r\n]+"
PIPE_BYTES = 65_536
COMMON_HANZI = 0.8  # the share of a real GBK text's characters that GB2312 has too
REPLACE_RETRIES = 40  # Windows refuses to replace a file while a reader has it open; this waits a second in all


def encode(text: str) -> bytes:
    return text.encode("utf-8", "replace")


def decode(data: bytes) -> str:
    text = data.decode(encoding_of(data), "replace")
    return unix_lines(text.lstrip("\ufeff").rstrip("\x1a"))


def encoding_of(data: bytes) -> str:
    """How a person's editor saved this. Decoding with it keeps any byte-order mark, so a rewrite keeps it too."""
    for mark, name in BYTE_ORDER_MARKS.items():
        if data.startswith(mark):
            return name
    head = data[:400]
    if head.count(0) * 10 > len(head):  # only UTF-16 has this many zero bytes
        return "utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"
    with suppress(UnicodeError):
        data.decode("utf-8")
        return "utf-8"
    if is_gbk(data):
        return "gb18030"
    damaged = data.decode("utf-8", "replace")
    mostly_sound = len(damaged) - len(damaged.encode("ascii", "ignore")) > 2 * damaged.count("\ufffd")
    return "utf-8" if mostly_sound else "cp1252"


def is_gbk(data: bytes) -> bool:
    """Western text can be valid GBK by chance, but then its characters are rare ones, outside GB2312."""
    try:
        text = data.decode("gb18030")
    except UnicodeError:
        return False
    narrow = len(text.encode("ascii", "ignore"))
    common = (len(text.encode("gb2312", "ignore")) - narrow) / 2
    return common >= COMMON_HANZI * (len(text) - narrow)


def unix_lines(text: str) -> str:
    return re.sub(r"\r{1,2}\n|\r", "\n", text) if "\r" in text else text


def as_saved(text: str, earlier: bytes) -> bytes:
    """`text` in the encoding and line endings of the file that it replaces. A line that is unchanged keeps its bytes."""
    encoding = encoding_of(earlier)
    errors = "surrogatepass" if encoding.startswith(("utf-16", "utf-32")) else "surrogateescape"
    with suppress(UnicodeError):
        original = earlier.decode(encoding, errors)
        bare = original.lstrip("\ufeff")
        saved_lines: dict[str, list[str]] = defaultdict(list)
        for line, saved in zip(re.findall(LINE, decode(earlier)), re.findall(LINE, bare), strict=False):
            saved_lines[line].append(saved)
        unused = {line: iter(saved) for line, saved in saved_lines.items()}
        newline = next(iter(re.findall(LINE_END, bare)), "\n")
        lines = [next(unused.get(line, iter(())), line.replace("\n", newline)) for line in re.findall(LINE, text)]
        data = (original.removesuffix(bare) + "".join(lines)).encode(encoding, errors)
        if decode(data) == text:
            return data
    return encode(text)  # the old encoding cannot hold the new text


def read_bytes(path: str, limit: int = MAX_FILE) -> bytes:
    """The file's bytes; none if it is absent, or is a folder or a device."""
    if not os.path.isfile(path):
        return b""
    with open(path, "rb") as file:
        if os.fstat(file.fileno()).st_size > limit:
            message = "{}: larger than {:,} bytes; split or shorten it ¦ {}：超过 {:,} 字节，请拆分或精简"
            raise Error(message, path, limit)
        return file.read()


def read_text(path: str, limit: int = MAX_FILE) -> str:
    return decode(read_bytes(path, limit))


def read_json(path: str, limit: int = MAX_FILE) -> Any:
    """A user's JSON file; None if it is absent or blank."""
    return strict_json(read_text(path, limit), path)


def read_rows(path: str, offset: int, limit: int) -> tuple[list[bytes], int]:
    """The whole lines after `offset`, about `limit` bytes of them, and the offset at which to go on."""
    with open(path, "rb") as file:
        file.seek(offset)
        data = file.read(limit)
        if len(data) == limit and not data.endswith(b"\n"):
            data += file.readline(MAX_MESSAGE)
    *rows, rest = data.split(b"\n")
    if len(rest) >= MAX_MESSAGE or (rest.rstrip().endswith(b"}") and parse_json(rest) is not None):
        return [*rows, rest], offset + len(data)
    return rows, offset + len(data) - len(rest)


def read_tail(path: str, limit: int) -> bytes:
    """The last bytes of a file; none if it cannot be read."""
    with suppress(OSError):
        if size := file_size(path):
            with open(path, "rb") as file:
                file.seek(max(size - limit, 0))
                return file.read(limit)
    return b""


def read_stdin() -> bytes:
    """One JSON object, also if the writer leaves the pipe open. Of one over MAX_MESSAGE, only that much and its end."""
    if not sys.stdin or sys.stdin.isatty():
        return b""
    stream: Any = sys.stdin.buffer
    data = bytearray()
    with suppress(Overtime):  # of a caller that waits no longer
        while chunk := stream.read1(PIPE_BYTES):
            data += chunk
            del data[MAX_MESSAGE:-PIPE_BYTES]
            may_be_last = len(chunk) < PIPE_BYTES and chunk.rstrip().endswith(b"}")
            if may_be_last and len(data) <= MAX_MESSAGE and parse_json(bytes(data)) is not None:
                break
    return bytes(data)


def file_size(path: str) -> int:
    return os.path.getsize(path) if os.path.isfile(path) else 0


def file_signature(path: str) -> int:
    """A number that changes whenever the file or folder does; 0 if there is none."""
    try:
        status = os.lstat(path)
    except OSError:
        return 0
    return hash((status.st_mtime_ns, status.st_ctime_ns, status.st_size, status.st_ino))


def list_folder(path: str) -> list[str]:
    return sorted(os.listdir(path)) if os.path.isdir(path) else []


def write_file(path: str, data: str | bytes, durable: bool = True) -> None:
    """Replace the file in one step: a reader, or a crash, meets the old bytes or the new."""
    folder = os.path.dirname(path) or "."
    os.makedirs(folder, exist_ok=True)
    temporary = os.path.join(folder, f".rsi-{new_id()[:12]}.tmp")
    try:
        with open(temporary, "xb") as file:
            with suppress(FileNotFoundError):
                os.chmod(temporary, os.stat(path).st_mode)
            file.write(encode(data) if isinstance(data, str) else data)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        move_file(temporary, path)
    except OSError as error:
        error.filename = path
        with suppress(OSError):
            os.remove(temporary)
        raise


def remove_temporary_files(folder: str) -> None:
    """Those that `write_file` left when it was killed."""
    for name in list_folder(folder):
        if re.fullmatch(r"\.rsi-[\da-f]{12}\.tmp", name):
            os.remove(os.path.join(folder, name))


def move_file(source: str, target: str) -> None:
    os.makedirs(os.path.dirname(target) or ".", exist_ok=True)
    if os.name == "nt":
        for _ in range(REPLACE_RETRIES):
            with suppress(PermissionError):
                return os.replace(source, target)
            time.sleep(0.025)
    return os.replace(source, target)


def append_line(path: str, line: str) -> None:
    """A last line that a kill left unfinished is ended first, so that it spoils no other."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path, "a+b") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - 1, 0))
        if file.read(1) not in (b"", b"\n"):
            line = "\n" + line
        file.seek(0, os.SEEK_END)
        file.write(encode(line) + b"\n")


def is_within(folder: str, path: str) -> bool:
    return os.path.normcase(path + os.sep).startswith(os.path.normcase(folder.rstrip(os.sep) + os.sep))


def confined(folder: str, relative: str) -> str:
    """The real path of `relative` in `folder`, unless `..`, an absolute path or a link leads out of it."""
    path = ""
    with suppress(ValueError):  # a name that this system cannot spell
        path = os.path.realpath(os.path.join(folder, relative)) if "\0" not in relative else ""
    if not is_within(folder, path) or ".git" in path[len(folder) :].lower().split(os.sep):
        raise Error("{} leads outside {}; it is not followed ¦ {} 指向 {} 之外，已拒绝访问", relative, folder)
    return path


@contextmanager
def locked(path: str, wait: float) -> Iterator[None]:
    """Hold a lock between processes. The operating system frees it when the holder dies."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    deadline = time.monotonic() + wait
    with open(path, "ab") as file:
        while not try_lock(file.fileno()):
            if time.monotonic() > deadline:
                raise Error("another process holds {}; try again ¦ 另一个进程正占用 {}，请稍后重试", path, code="busy")
            time.sleep(0.002)
        yield


class Overtime(Exception):
    """Raised in the midst of whatever runs when a `time_limit` is reached."""


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Where there are no signals, on Windows or in a thread, only the limits on each input bound the work."""
    import signal

    def interrupt(*_: object) -> None:
        raise Overtime(f"no result within {seconds:g} s")

    with ExitStack() as afterwards:
        if sys.platform != "win32":
            with suppress(ValueError):  # not the main thread
                afterwards.callback(signal.signal, signal.SIGALRM, signal.signal(signal.SIGALRM, interrupt))
                afterwards.callback(signal.setitimer, signal.ITIMER_REAL, 0)
                signal.setitimer(signal.ITIMER_REAL, seconds)
        yield


def try_lock(descriptor: int) -> bool:
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    return True


def unified_diff(before: str, after: str, name: str) -> str:
    from difflib import unified_diff as differences

    return "\n".join(differences(before.splitlines(), after.splitlines(), f"a/{name}", f"b/{name}", lineterm=""))


# ======================================================================================================================
# YAML: what PyYAML writes, and what people type
#
# `parse_yaml` reads leniently and names the line of a fault. `dump_yaml` writes what any YAML reader takes, and
# `edited_yaml` changes values in a person's file.
# ======================================================================================================================

MAX_NODES = 200_000  # values in one document, with its aliases expanded
YAML_QUOTED = r""""[^"\\]*(?:\\[\s\S][^"\\]*)*"|'[^']*(?:''[^']*)*'"""  # "a \" b", 'it''s'
YAML_KEY = (
    rf"""({YAML_QUOTED}|[^\s"'\[{{#](?:[^#]|(?<! )#){{0,200}}?)[ \t]{{0,40}}:(?:[ \t\xa0\u3000]+|$)"""  # "lang: "
)
YAML_LOOSE_KEY = r"([A-Za-z_][\w.-]{0,60})(?::(?!//)|：)\s*"  # "lang:zh", "title：标题"
YAML_PROPERTY = r"(&[\w-]+|!![\w/.:]+)(?: +|$)"  # "&anchor ", "!!str "
YAML_BLOCK_HEADER = r"[|>][-+\d]{0,2}\s*(#.*)?"  # "|", ">-"
YAML_COMMENT = r"(?:^|[ \t])#(?!\d)"  # " # why", but not the " #12" of a ticket
YAML_FLOW_ITEM = rf"""({YAML_QUOTED})|(?!["'])(?:[^,\[\]{{}}:#]|:(?![\s,])|(?<!\s)#)+"""  # each of [a b, "c, d"]
YAML_ESCAPE = r"\\(x[\dA-Fa-f]{2}|u[\dA-Fa-f]{4}|U00(?:0[\dA-Fa-f]|10)[\dA-Fa-f]{4}|\n[ \t]*|.)"  # \x41, \u4e2d, \t
YAML_ESCAPES = dict(zip('0abtnvfre "/\\N_LP', '\0\a\b\t\n\v\f\r\x1b "/\\\x85\xa0\u2028\u2029', strict=True))
YAML_FLOW_ENTRY = (
    r"(?s)([^\[{\n]*[\[{]\s*)((?:(?!\s#).)*?)(\s*[\]}] *)"  # "tags: [", "a, b" and "]", with no comment inside
)
YAML_CLOSERS = {"[": "]", "{": "}"}

# What is written without quotes: words, an id that no reader takes for a number, and a time.
YAML_WORDS = r"(?:[^\W\d]|(?=[\da-f]{32}$)(?!\d*[be]?\d*$)\d)[\w ./()+-]*(?<! )"
YAML_TIME = r"[0-9]{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ"
YAML_KEYWORDS = ("true", "false", "null", "yes", "no", "on", "off", "y", "n")
YAML_UNPRINTABLE = "[\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]"  # JSON allows these as they are, and YAML does not


def parse_yaml(text: str, name: str, first_line: int = 1) -> Any:
    reader = YamlReader(text, name, first_line)
    value = reader.node(-1, 0)
    if reader.indent() >= 0:
        raise reader.error("unexpected text or indentation ¦ 多余的文字或缩进")
    return value


def parse_yaml_map(text: str, name: str, first_line: int = 1) -> Json:
    value = parse_yaml(text, name, first_line) if text else None
    if value is not None and not isinstance(value, dict):
        raise Error('{}:{}: expected "key: value" lines ¦ {}:{}：应为“键: 值”形式', name, first_line)
    return value or {}


def split_front_matter(text: str) -> tuple[str | None, str]:
    """The front matter, None if there is none, and the body."""
    opening = re.match(r"\s*---[ \t]*\n", text)
    if not opening:
        return None, text
    closing = re.compile(r"(?m)^(?:---|\.\.\.)[ \t]*$").search(text, opening.end())
    if not closing:
        return None, text
    return text[opening.end() : closing.start()], text[closing.end() + 1 :]


def dump_yaml(values: Json, indent: str = "") -> str:
    text = ""
    for key, value in values.items():
        text += f"{indent}{yaml_inline(str(key))}:"
        if isinstance(value, dict) and value:
            text += "\n" + dump_yaml(value, indent + "  ")
        else:
            text += f" {yaml_inline(value)}\n"
    return text


def yaml_inline(value: object) -> str:
    if isinstance(value, (list, tuple)):
        return f"[{', '.join(map(yaml_inline, value))}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{yaml_inline(str(key))}: {yaml_inline(item)}" for key, item in value.items()) + "}"
    if not isinstance(value, str):
        return re.sub(r"^(-?\d)e", r"\1.0e", json.dumps(value))  # to PyYAML, 1e-07 without its point is text
    if re.fullmatch(YAML_WORDS, value) and value.lower() not in YAML_KEYWORDS:
        return value
    if re.fullmatch(YAML_TIME, value) and parse_time(value):
        return value
    return re.sub(YAML_UNPRINTABLE, lambda char: f"\\u{ord(char[0]):04x}", to_json(value))


class YamlReader:
    """Block structure, line by line. Where strict YAML would refuse a value, it is taken as the text that it is."""

    def __init__(self, text: str, name: str, first_line: int) -> None:
        self.lines = re.sub(r"(?m)^\t+", lambda tabs: "  " * len(tabs[0]), text).split("\n")
        self.name = name
        self.first_line = first_line
        self.row = 0
        self.nodes = 0
        self.top_keys: dict[str, int] = {}  # the row at which each begins
        self.anchors: dict[str, tuple[Any, int]] = {}  # each with the nodes that an alias of it adds

    def error(self, problem: str) -> Error:
        return Error("{}:{}: {} ¦ {}:{}：{}", self.name, self.first_line + self.row, Error(problem))

    def count(self, depth: int, nodes: int = 1) -> None:
        self.nodes += nodes
        if depth > MAX_DEPTH or self.nodes > MAX_NODES:
            raise self.error("nested too deeply, or too many values ¦ 嵌套过深或值过多")

    def set_anchor(self, name: str, value: object, nodes_before: int) -> None:
        """A long text counts as many nodes, so that aliases cannot multiply it without bound either."""
        self.anchors[name] = (value, self.nodes - nodes_before + len(to_json(value)) // 100)

    def indent(self) -> int:
        """Move to the next line that says something, and give its indentation; -1 at the end."""
        while self.row < len(self.lines):
            line = self.lines[self.row]
            if not is_yaml_blank(line) and line.rstrip() not in ("---", "..."):
                return len(line) - len(line.lstrip(" "))
            self.row += 1
        return -1

    def at_mark(self, indent: int, mark: str) -> bool:
        return self.indent() == indent and self.lines[self.row][indent : indent + 2].rstrip() == mark

    def after_mark(self, indent: int, depth: int) -> Any:
        self.lines[self.row] = " " * (indent + 1) + self.lines[self.row][indent + 1 :]
        return self.node(indent, depth + 1)

    def node(self, parent: int, depth: int) -> Any:
        self.count(depth)
        indent = self.indent()
        if indent <= parent:
            return None
        if self.at_mark(indent, "-"):
            items = []
            while self.at_mark(indent, "-"):
                items.append(self.after_mark(indent, depth))
            return items
        text = self.lines[self.row][indent:]
        if self.at_mark(indent, "?") or re.match(YAML_KEY, text) or (not depth and re.match(YAML_LOOSE_KEY, text)):
            return self.mapping(indent, depth)
        return self.value(text, parent, depth, keyed=False)

    def mapping(self, indent: int, depth: int) -> Json:
        result: Json = {}
        while self.indent() == indent:
            row = self.row
            text = self.lines[row][indent:]
            if text.startswith("? "):
                key = as_text(self.after_mark(indent, depth))
                value = self.after_mark(indent, depth) if self.at_mark(indent, ":") else None
            elif found := re.match(YAML_KEY, text) or re.match(YAML_LOOSE_KEY, text):
                key = yaml_unquote(found[1]) if found[1][0] in "\"'" else found[1]
                value = self.value(text[found.end() :], indent, depth + 1, keyed=True)
            else:
                raise self.error('expected "key: value" ¦ 应为“键: 值”')
            if key in result:
                self.row = row
                raise self.error("this key appears twice ¦ 这个键出现了两次")
            result[key] = value
            if not depth:
                self.top_keys[key] = row
        return result

    def value(self, text: str, parent: int, depth: int, keyed: bool) -> Any:
        """The value that begins with `text`, the rest of the current line."""
        self.count(depth)
        if text[:1] in ("&", "!") and (found := re.match(YAML_PROPERTY, text)):
            before = self.nodes
            value = self.value(text[found.end() :], parent, depth + 1, keyed)
            self.set_anchor(found[1][1:], value, before)
            return value
        if not text.strip() or text.startswith("#"):
            self.row += 1
            level_list = keyed and self.at_mark(parent, "-")  # a list may stand at its key's own indentation
            return self.node(parent - 1 if level_list else parent, depth)
        end = self.extent(parent)
        value = self.scalar(text, self.lines[self.row + 1 : end], depth)
        self.row = end
        return value

    def extent(self, parent: int) -> int:
        """The row after the lines that continue the current one."""
        for row in range(self.row + 1, len(self.lines)):
            head = self.lines[row][: parent + 1].strip()
            if (head and head[0] not in "]}") or self.lines[row] == "...":
                return row
        return len(self.lines)

    def scalar(self, text: str, more: list[str], depth: int) -> Any:
        if text[0] in "|>" and re.fullmatch(YAML_BLOCK_HEADER, text):
            return yaml_block(text, more)
        if text[0] in "\"'[{":
            whole = "\n".join([text, *more])
            with suppress(ValueError):
                position, value = self.flow(whole, 0, depth)
                if all(map(is_yaml_blank, whole[position:].split("\n"))):
                    return value
            self.refuse_broken_flow(text, whole)
        lines = [re.split(YAML_COMMENT, line, maxsplit=1)[0] for line in [text, *more]]
        return self.plain(yaml_fold("\n".join(lines).strip(" \t\n")), depth)

    def refuse_broken_flow(self, first_line: str, whole: str) -> None:
        """`[WIP] fix it` is text. What was plainly meant as a list or a quotation is an error."""
        closer = YAML_CLOSERS.get(whole[0], whole[0])
        if closer not in whole[1:]:
            raise self.error(f"unclosed quote or bracket; add {closer} ¦ 引号或括号未闭合，请补上 {closer}")
        if closer == "]" and first_line.rstrip().endswith("]") and ", " in first_line:
            raise self.error("quote the items of this list ¦ 请给列表中的各项加上引号")

    def plain(self, text: str, depth: int) -> Any:
        if text[:1] == "*" and text[1:] in self.anchors:
            value, nodes = self.anchors[text[1:]]
            self.count(depth, nodes)
            return value
        if text in ("", "~", "null", "true", "false"):
            return {"true": True, "false": False}.get(text)
        if text[0] in "-0123456789" and len(text) < 30 and isinstance(number := parse_json(text), (int, float)):
            return number if repr(number) in (text, text.replace(".0e", "e")) else text  # 1.10 stays as typed
        return text

    def flow(self, text: str, position: int, depth: int) -> tuple[int, Any]:
        """The end and the value of a quoted scalar or a bracketed collection. ValueError if it is neither after all."""
        self.count(depth)
        if found := re.compile(r"&([\w-]+)\s+").match(text, position):
            before = self.nodes
            position, value = self.flow(text, found.end(), depth + 1)
            self.set_anchor(found[1], value, before)
            return position, value
        if text[position : position + 1] in YAML_CLOSERS:
            return self.flow_collection(text, position, depth)
        found = re.compile(YAML_FLOW_ITEM).match(text, position)
        if not found:
            raise ValueError(position)
        if found[1]:
            return found.end(), yaml_unquote(found[0])
        return found.end(), self.plain(yaml_fold(found[0].strip(" \n")), depth)

    def flow_collection(self, text: str, position: int, depth: int) -> tuple[int, Any]:
        closer = YAML_CLOSERS[text[position]]
        items = []
        pairs = {}
        position = yaml_skip(text, position + 1, r"\? ")
        while not text.startswith(closer, position):
            position, item = self.flow(text, position, depth + 1)
            position = yaml_skip(text, position)
            if text.startswith(":", position):
                position, value = self.flow(text, yaml_skip(text, position + 1), depth + 1)
                item = {as_text(item): value}
                pairs.update(item)
            elif closer == "}":
                raise ValueError(position)
            items.append(item)
            position = yaml_skip(text, position)
            if not text.startswith((",", closer), position):
                raise ValueError(position)
            position = yaml_skip(text, position, r",|\? ")
        return position + 1, items if closer == "]" else pairs


def is_yaml_blank(line: str) -> bool:
    return line.strip()[:1] in ("", "#")


def yaml_skip(text: str, position: int, also: str = " ") -> int:
    """The position after any spaces, comments and matches of `also`."""
    found = re.compile(rf"(?:[ \t\n]|#.*|{also})*").match(text, position)
    return found.end() if found else position


def yaml_fold(text: str) -> str:
    """A line break is a space, and each blank line a line break."""
    if "\n" not in text:
        return text
    first, *middle, last = text.split("\n")
    lines = [first.rstrip(" \t"), *(line.strip(" \t") for line in middle), last.lstrip(" \t")]
    return re.sub(r"\n+", lambda breaks: breaks[0][1:] or " ", "\n".join(lines))


def yaml_unquote(quoted: str) -> str:
    if quoted[0] == "'":
        text = re.sub("(?<=[\u2028\u2029])\n", "\n\n", quoted[1:-1])  # to PyYAML these two are line breaks
        return re.sub("(?<=[\u2028\u2029]) +", "", yaml_fold(text)).replace("''", "'")
    pieces = re.split(YAML_ESCAPE, quoted[1:-1])
    pieces[::2] = map(yaml_fold, pieces[::2])
    pieces[1::2] = map(yaml_unescape, pieces[1::2])
    return "".join(pieces).encode("utf-16", "surrogatepass").decode("utf-16", "replace")  # joins surrogate pairs


def yaml_unescape(code: str) -> str:
    """What a backslash and this code stand for. An unknown one, as in a Windows path, stays as typed."""
    if code[0] == "\n":
        return ""
    if len(code) > 1:
        return chr(int(code[1:], 16))
    return YAML_ESCAPES.get(code, "\\" + code)


def yaml_block(header: str, lines: list[str]) -> str:
    margin = min((len(line) - len(line.lstrip(" ")) for line in lines if line.strip()), default=0)
    text = "\n".join(line[margin:] for line in lines).rstrip("\n")
    if header[0] == ">":
        text = yaml_fold(text)
    return text if "-" in header[:3] else text + "\n"


# ---- Editing what a person wrote -------------------------------------------------------------------------------------


def edited_yaml(text: str, new: Json, name: str, before_key: str = "") -> str:
    """A map's text with these values. Only the lines of what changed are rewritten. New keys go last, or before one."""
    edited = with_yaml_entries(text, parse_yaml_map(text, name), new, before_key)
    with suppress(Error):
        if parse_yaml_map(edited, name) == new:
            return edited
    message = "{}: its YAML cannot be edited safely; make this change by hand ¦ {}：无法安全地修改其 YAML，请手动修改"
    raise Error(message, name)


def with_yaml_entries(text: str, old: Json, new: Json, before_key: str = "") -> str:
    if not text.endswith("\n") and text:
        return with_yaml_entries(text + "\n", old, new, before_key).removesuffix("\n")
    reader = YamlReader(text, "", 1)
    reader.node(-1, 0)
    lines = re.findall(LINE, text)
    if not reader.top_keys:  # nothing but comments, or one {flow: map}
        return "".join(filter(is_yaml_frame, lines)) + dump_yaml(new)
    starts = list(reader.top_keys.values())
    entries = {}
    for key, (start, end) in zip(reader.top_keys, pairwise([*starts, len(lines)]), strict=True):
        entries[key] = with_yaml_entry(lines[start:end], key, old, new)
    added = dump_yaml(without(new, *entries), margin_of(lines[starts[0]]))
    keys = list(entries)
    last = keys[keys.index(before_key) - 1 if before_key in keys[1:] else -1]
    value, remarks = split_yaml_remarks(re.findall(LINE, entries[last]))
    entries[last] = "".join([*value, added, *remarks])
    return "".join([*lines[: starts[0]], *entries.values()])


def with_yaml_entry(lines: list[str], key: str, old: Json, new: Json) -> str:
    """One key's lines, and the comments that follow them, with its new value."""
    if key in new and old.get(key) == new[key]:
        return "".join(lines)
    own, remarks = split_yaml_remarks(lines)
    if key not in new:
        return "".join(remarks)
    head, *body = own
    opens_block = body and parse_yaml_line(head) == {key: None}
    if opens_block and as_dict(old[key]) and as_dict(new[key]):
        return head + with_yaml_entries("".join(body), old[key], new[key]) + "".join(remarks)
    if opens_block and (items := with_yaml_items(body, old[key], new[key])):
        return "".join([head, *items, *remarks])
    if flow := with_flow_items("".join(own), old[key], new[key]):
        return flow + "".join(remarks)
    first, _, rest = dump_yaml({key: new[key]}, margin_of(head)).partition("\n")
    if new[key] is None:
        first = first.removesuffix(" null")
    inner = [] if is_yaml_text_block(head) or re.search(r""": +["']""", head) else comment_lines(body)
    return "".join([first, yaml_comment(head), "\n", rest, *inner, *remarks])


def comment_lines(lines: list[str]) -> Iterator[str]:
    """The comments in these lines, each on a line of its own."""
    for line in lines:
        if line.lstrip().startswith("#"):
            yield line
        elif comment := yaml_comment(line):
            yield f"{margin_of(line)}{comment.lstrip()}\n"


def with_yaml_items(lines: list[str], old: object, new: object) -> list[str]:
    """A list of one "- item" a line, with items taken out and added. Nothing if it takes more than that."""
    rows = [row for row, line in enumerate(lines) if not is_yaml_blank(line)]
    if not (isinstance(old, list) and isinstance(new, list) and new and len(rows) == len(old)):
        return []
    kept = [item for item in old if item in new]
    if kept != new[: len(kept)] or not lines[rows[0]].lstrip().startswith("- "):
        return []
    gone = {row for row, item in zip(rows, old, strict=True) if item not in new}
    added = [f"{margin_of(lines[rows[0]])}- {yaml_inline(item)}\n" for item in new[len(kept) :]]
    return [line for row, line in enumerate(lines) if row not in gone] + added


def with_flow_items(entry: str, old: Any, new: Any) -> str:
    """A key whose value is [a, b] or {a: 1}, with items taken out and added. "" if it takes more than that."""
    comment = yaml_comment(entry)
    found = re.fullmatch(YAML_FLOW_ENTRY, entry.rstrip("\n").removesuffix(comment))
    if not (found and isinstance(new, (list, dict)) and type(old) is type(new)):
        return ""
    before = flow_items(old)
    after = flow_items(new)
    pieces = split_flow(found[2]) if found[2] else []
    kept = [item for item in before if item in after]
    if len(pieces) != len(before) or kept != after[: len(kept)]:
        return ""
    written = [piece for piece, item in zip(pieces, before, strict=True) if item in after]
    for item in after[len(kept) :]:
        written.append(" " + (yaml_inline(item)[1:-1] if isinstance(new, dict) else yaml_inline(item)))
    return f"{found[1]}{','.join(written).lstrip()}{found[3]}{comment}\n"


def flow_items(collection: Any) -> list[Any]:
    return [{key: value} for key, value in collection.items()] if isinstance(collection, dict) else list(collection)


def split_flow(text: str) -> list[str]:
    """At the commas that are outside quotes and brackets."""
    pieces = [""]
    depth = 0
    for token in re.findall(rf"(?s){YAML_QUOTED}|.", text):
        if token in YAML_CLOSERS:
            depth += 1
        elif token in YAML_CLOSERS.values():
            depth -= 1
        if token == "," and not depth:
            pieces.append("")
        else:
            pieces[-1] += token
    return pieces


def split_yaml_remarks(lines: list[str]) -> tuple[list[str], list[str]]:
    """A key's own lines, and the blank lines and comments after them. In a block of text, "# this" is no comment."""
    end = len(lines)
    while end and is_yaml_frame(lines[end - 1]):
        line = lines[end - 1]
        if line.strip() and is_yaml_text_block(lines[0]) and len(margin_of(line)) > len(margin_of(lines[0])):
            break
        end -= 1
    return lines[:end], lines[end:]


def is_yaml_frame(line: str) -> bool:
    return is_yaml_blank(line) or line.rstrip() in ("---", "...")


def is_yaml_text_block(line: str) -> bool:
    return bool(re.search(rf": +{YAML_BLOCK_HEADER}$", line))


def margin_of(line: str) -> str:
    return line[: len(line) - len(line.lstrip(" \t"))]


def parse_yaml_line(line: str) -> object:
    with suppress(Error):
        return parse_yaml(line, "")
    return None


def yaml_comment(line: str) -> str:
    """The comment that ends a line, with the spaces before it: the first # whose going changes nothing."""
    for found in islice(re.finditer(r"(?<![ \t])[ \t]+#", line), MAX_DEPTH):
        if parse_yaml_line(line[: found.start()] + "\n") == parse_yaml_line(line):
            return line[found.start() :].rstrip("\n")
    return ""


# ======================================================================================================================
# Text: terms, sameness, sentences, polarity, globs and regular expressions
#
# `terms_of` gives what the index holds of English and Chinese text. `fingerprint` says whether two texts are the same,
# and `split_clauses` whether each part of one speaks for its subject or against it.
# ======================================================================================================================


def word_set(words: str) -> frozenset[str]:
    return frozenset(words.split())


STOP_WORDS = word_set(
    """a about after again all also am an and any are as at be because been before being both but by can cant could did
    didnt do does doesnt doing dont each few for from had has have having he her here hers him his how i if im in into
    is isnt it its ive just may me might more most must my no nor not now of off ok okay on once only or other our out
    over own please same shall she should so some such than thank thanks that the their them then there these they this
    those through to too up us very was we were what when where which while who whom whose why will with wont would yes
    you your 的 了 是 在 和 与 及 或 就 都 而 也 很 把 被 给 让 吗 呢 吧 啊 呀 么 我 你 他 她 它 们 这 那 哪 个 之 其 有 一
    不 要 请 帮 什 怎 为 以 会 能 到 着 得 地 些 又 还 但 却 谁 什么 怎么 怎样 如何 哪些 哪个 哪里 为什 一个 一下 这个 那个
    我们 你们 他们 可以 是否 是什 帮我 请问 多少 的是"""
)
UNSPACED_SCRIPTS = (
    (0x3040, 0x30FF),  # kana
    (0x3400, 0x9FFF),  # Chinese
    (0xAC00, 0xD7AF),  # Korean
    (0x0E00, 0x0EFF),  # Thai and Lao
    (0x1780, 0x17FF),  # Khmer
    (0x20000, 0x323AF),  # rarer Chinese
)
MAX_TERM = 80  # characters
IDENTIFIER_PART = r"[A-Z]{2,}s(?![a-z])|[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+"  # parseHTTPURLs2: parse, HTTPURLs, 2


def is_unspaced(char: str) -> bool:
    """Whether this belongs to a script that is written without spaces, as Chinese is."""
    return char >= "\u0e00" and any(first <= ord(char) <= last for first, last in UNSPACED_SCRIPTS)


def has_chinese(text: str) -> bool:
    return not text.isascii() and any("\u3400" <= char <= "\u9fff" for char in text)


@lru_cache(20_000)
def plain_char(char: str) -> str:
    """A character without its accent or full width; a space for punctuation."""
    from unicodedata import category, normalize

    if char in "’‘":
        return "'"
    if category(char)[0] not in "LNM":
        return "" if category(char) == "Cf" else " "
    bare = re.sub("[\u0300-\u036f]", "", normalize("NFKD", {"đ": "d", "Đ": "D", "ß": "ss"}.get(char, char)))
    return normalize("NFC", bare)


def words_of(text: str) -> list[str]:
    """Runs of one kind of letter. A run of Chinese is one word here."""
    if text.isascii():
        return re.findall(r"\w+(?:'t\b)?", re.sub(r"'(?:s|re|ve|ll|d|m)\b", "", text))
    plain = "".join([char if char < "\x80" else plain_char(char) for char in text])
    words: list[str] = []
    for run in re.findall(r"[^\0-\x7f]+|[\0-\x7f]+", plain):
        words += words_of(run) if run.isascii() else run.replace("\u2044", " ").split()
    return words


def terms_of(text: str) -> list[str]:
    """What the index holds of a text: stems, the parts of identifiers, and Chinese characters alone and in pairs."""
    terms: list[str] = []
    for word in words_of(text):
        terms += word_terms(word) if word.isascii() else script_terms(word)
    return terms


@lru_cache(50_000)
def word_terms(word: str) -> tuple[str, ...]:
    word = word[:MAX_TERM].replace("'", "")
    parts = re.findall(IDENTIFIER_PART, word)
    if len(parts) > 1:
        parts.insert(0, word.replace("_", ""))
    return tuple(stem(part.lower()) for part in parts)


def script_terms(word: str) -> list[str]:
    terms: list[str] = []
    for unspaced, chars in groupby(word, is_unspaced):
        run = "".join(chars)
        if unspaced:
            terms += run
            terms += map("".join, pairwise(run))
        else:
            terms.append(run.casefold()[:MAX_TERM])
    return terms


def key_terms(text: str) -> frozenset[str]:
    """The terms that carry meaning, for comparing two texts."""
    terms = set(terms_of(text)) - STOP_WORDS
    return frozenset(term for term in terms if term.isascii() or (len(term) > 1 and term[0] not in "的了"))


def overlap(first: frozenset[str], second: frozenset[str]) -> float:
    """The share of all their terms that both have."""
    shared = len(first & second)
    return shared / (len(first) + len(second) - shared) if shared else 0.0


# ---- Porter's stemmer (1980) -----------------------------------------------------------------------------------------

# fmt: off
IRREGULAR_FORMS = {
    "ran": "run", "wrote": "write", "written": "write", "built": "build", "made": "make", "went": "go", "gone": "go",
    "took": "take", "taken": "take", "gave": "give", "given": "give", "got": "get", "found": "find", "sent": "send",
    "kept": "keep", "broke": "break", "broken": "break", "threw": "throw", "thrown": "throw", "caught": "catch",
    "chose": "choose", "chosen": "choose", "began": "begin", "begun": "begin", "bought": "buy", "brought": "bring",
    "thought": "think", "taught": "teach", "told": "tell", "said": "say", "saw": "see", "seen": "see", "met": "meet",
    "won": "win", "lost": "lose", "paid": "pay", "held": "hold", "felt": "feel", "spent": "spend", "drew": "draw",
    "drawn": "draw", "hid": "hide", "hidden": "hide", "froze": "freeze", "frozen": "freeze", "came": "come",
    "knew": "know", "known": "know", "children": "child", "people": "person", "indices": "index", "matrices": "matrix",
}
# What replaces each suffix, in Porter's steps 2, 3 and 4. In a step, the first suffix that fits is the only one tried.
DOUBLE_SUFFIXES = {
    "ational": "ate", "tional": "tion", "enci": "ence", "anci": "ance", "izer": "ize", "bli": "ble", "alli": "al",
    "entli": "ent", "eli": "e", "ousli": "ous", "ization": "ize", "ation": "ate", "ator": "ate", "alism": "al",
    "iveness": "ive", "fulness": "ful", "ousness": "ous", "aliti": "al", "iviti": "ive", "biliti": "ble", "logi": "log",
}
INNER_SUFFIXES = {"icate": "ic", "ative": "", "alize": "al", "iciti": "ic", "ical": "ic", "ful": "", "ness": ""}
LAST_SUFFIXES = {
    "ance": "", "ence": "", "able": "", "ible": "", "ement": "", "ment": "", "ant": "", "ent": "", "sion": "s",
    "tion": "t", "ism": "", "ate": "", "iti": "", "ous": "", "ive": "", "ize": "", "al": "", "er": "", "ic": "", "ou": "",
}
# fmt: on
BRITISH_ISE = r"(?<=\w{3}[ilmnrt]i)s(?=e$|es$|ed$|ing$|ation)"  # the s of "serialise"
BRITISH_OUR = r"(?<=\w{3})our(?=s?$)"  # the our of "behaviour"


@lru_cache(50_000)
def stem(word: str) -> str:
    """British spellings and common irregular forms are folded in first."""
    if len(word) < 3 or not word.isalpha() or word in STOP_WORDS:
        return word
    word = IRREGULAR_FORMS.get(word) or re.sub(BRITISH_ISE, "z", word)
    word = without_tense(without_plural(re.sub(BRITISH_OUR, "or", word)))
    if len(word) > 2 and word.endswith("y") and word[-2] not in "aeiou":
        word = word[:-1] + "i"
    word = replace_suffix(word, DOUBLE_SUFFIXES, 1)
    word = replace_suffix(word, INNER_SUFFIXES, 1)
    return without_silent_end(replace_suffix(word, LAST_SUFFIXES, 2))


def without_plural(word: str) -> str:
    if word.endswith(("sses", "ies")):
        return word[:-2]
    return word if word.endswith(("ss", "us")) else word.removesuffix("s")


def without_tense(word: str) -> str:
    if word.endswith("eed"):
        return word[:-1] if syllables(word[:-3]) else word
    root = word.removesuffix("ed" if word.endswith("ed") else "ing")
    if root == word or "v" not in letter_shape(root):
        return word
    if root.endswith(("at", "bl", "iz")) or is_short(root):
        return root + "e"
    doubled = root[-2:] == root[-1] * 2 and root[-1] not in "aeioulsz"
    return root[:-1] if doubled and len(root) > 3 else root


def replace_suffix(word: str, suffixes: dict[str, str], least_syllables: int) -> str:
    for suffix, replacement in suffixes.items():
        if word.endswith(suffix):
            root = word.removesuffix(suffix)
            return root + replacement if syllables(root) >= least_syllables else word
    return word


def without_silent_end(word: str) -> str:
    measure = syllables(word[:-1])
    if word.endswith("e") and measure and not is_short(word[:-1]):
        word = word[:-1]
    return word[:-1] if word.endswith("ll") and measure > 1 else word


def letter_shape(word: str) -> str:
    """A "v" for each vowel and a "c" for each consonant."""
    shape = ""
    for letter in word:
        shape += "v" if letter in "aeiou" or (letter == "y" and shape[-1:] == "c") else "c"
    return shape


def syllables(root: str) -> int:
    """Porter's measure: how often a consonant follows a vowel."""
    return letter_shape(root).count("vc")


def is_short(root: str) -> bool:
    """Whether this is a stem like "hop", which "hope" must stay apart from."""
    return syllables(root) == 1 and letter_shape(root).endswith("cvc") and root[-1] not in "wxy"


# ---- Is this the same text? ------------------------------------------------------------------------------------------

EMPHASIS = r"(\*\*?)(\w(?:[^*\n]{0,400}[^\s*])?)\1"  # **never**, but not *.py or src/**
PAUSE = (  # the stops in "Fine, go." but not in 1.5, .env or ./...
    r"""(?<![\s/.])[,.;:!]{1,9}(?=[\s)`"']|[^\0-\x7f]|$)|(?<=[a-z]),(?=[a-z])|[，。；：、！]"""
)
EXACT_TEXT = (  # `Code`, the flag -R, a quote that stands alone, a name such as API_url or userId
    r"""(?a)(`[^`\n]{1,400}`|(?<!\S)(?:-[A-Za-z]{1,9}\b|["'](?!\S))|\b(?:[^\W_]{1,40}_|[a-z]{1,40}[A-Z])\w{1,80})"""
)
QUOTE_MARK = r"[`\"'“”‘’]"
WIDE_GAP = r"(?<=[^\0-\x7f]) | (?=[^\0-\x7f])"  # the space in "用 pnpm"


def essence(text: str) -> str:
    """A text without case, emphasis, sentence punctuation or extra spaces, so that retyping it changes nothing."""
    pieces = re.split(EXACT_TEXT, re.sub(EMPHASIS, r"\2", text))
    pieces[::2] = [re.sub(QUOTE_MARK, "", re.sub(PAUSE, " ", prose.casefold())) for prose in pieces[::2]]
    pieces[1::2] = [exact.strip("`") for exact in pieces[1::2]]
    return re.sub(WIDE_GAP, "", " ".join("".join(pieces).split()))


def fingerprint(text: str) -> int:
    """The same for two texts that say the same in the same words."""
    return checksum(essence(text))


def bare_letters(text: str) -> str:
    """A text without case, spacing or punctuation. Stored ids and marks are made from this, so it must not change."""
    return re.sub(r"[\s`*,.;:，。；：、！“”‘’\"']+|!$", "", text.casefold())


def checksum(text: str) -> int:
    data = encode(text)
    return crc32(data) << 31 ^ crc32(data[::-1])


# ---- Lines and sentences ---------------------------------------------------------------------------------------------

CONTROLS = dict.fromkeys([*range(32), *range(0x7F, 0xA0), *range(0x202A, 0x202F), *range(0x2066, 0x206A)], " ")
SENTENCE_END = r"(?<=[。！？；\n])|(?<=[.!?;])(?<!e\.g\.)(?<!i\.e\.)(?<!etc\.)(?<! vs\.)[ \t]"  # not after "e.g."
NOT_SPACE = bytes(range(33, 127)).decode()
MAX_SLUG = 48  # characters


def estimate_tokens(text: str) -> int:
    """One for each Chinese character, and one for every four others."""
    wide = (len(encode(text)) - len(text)) // 2
    return wide + (len(text) - wide + 3) // 4


def one_line(text: str, limit: int = 10_000) -> str:
    """Text that is safe on a terminal or in a list: no line breaks or control characters, and at most `limit` long."""
    line = " ".join(text[: limit * 4].translate(CONTROLS).split())
    if len(line) <= limit:
        return line
    cut = line[: limit - 1]
    return (cut.rsplit(" ", 1)[0] if " " in cut[-15:] else cut) + "…"


def both_ends(text: str, keep: int) -> str:
    """A long text without its middle. It is cut between words, so that no half of a secret is left to redact."""
    if len(text) <= 2 * keep:
        return text
    head = text[:keep].rstrip(NOT_SPACE)
    tail = text[-keep:].lstrip(NOT_SPACE)
    is_private = text.rfind("<private>", 0, -keep) > text.rfind("</private>", 0, -keep)
    return f"{head}…\n<private>{tail}" if is_private else f"{head}…\n{tail}"


def slug(text: str) -> str:
    """A file name that means the same on every system."""
    kept = "".join(char if char.isalnum() and (char.isascii() or has_chinese(char)) else " " for char in text.lower())
    encoding = sys.getfilesystemencoding()  # ASCII in a C locale
    kept = kept.encode(encoding, "ignore").decode(encoding)
    return "-".join(kept.split())[:MAX_SLUG].strip("-") or "item"


def split_sentences(text: str) -> list[str]:
    return [piece.strip() for piece in re.split(SENTENCE_END, text) if piece.strip()]


# ---- For or against --------------------------------------------------------------------------------------------------

FORBIDDING = (  # words that are nearly always an order against something
    r"(?i:\b(?:never|don['’]?t|(?:do|must|should) not|(?:must|should)n['’]?t|avoid|forbid\w*|prohibit\w*)\b)"
    r"|不要|不得|不许|不准|不允许|禁止|严禁|切勿|请勿"
)
NEGATION = (  # all that speak against something
    rf"{FORBIDDING}|(?i:\b(?:not|no|cannot|can['’]t|stop|ban(?:ned)?)\b)"
    r"|不能|不可|不用|不应|不再|不使用|禁用|避免|(?<![分区特级类识性个告差])别(?![的人名])"
)
LEAD_IN = r"^\W*(?:(?:just|also|and|so|then) |(?:in|for|on|during|from|going) (?:\S+ ){1,3}){0,2}"  # "In this repo "
# A negation that gives an order: "never push", "you cannot push", "pushing is forbidden"; not "this is not a monorepo".
BAN = (
    rf"(?i)(?:^\W*|\b(?:you|we|please|must|should|shall|may) |(?=[^\0-\x7f]|(?:must|should) ?n))(?!not )(?:{NEGATION})"
    rf"|{LEAD_IN}(?:never|don['’]?t|do not|avoid)\b|\b(?:shall|may) not\b"
    r"|\b(?:remember|sure|careful|try) (?:not to|never to|to not|to never)\b|\b(?:don['’]?t|do not) want you to\b"
    r"|(?:\bis|\bare|['’]re|['’]s) (?:\w+ )?(?:forbidden|prohibited|banned|not (?:allowed|permitted))"
)
NO_BAN = (  # what only looks like one
    r"(?i)`[^`]*`|\b(?:don['’]?t|do not) (?:forget|hesitate|need|have to|worry)|别忘|不要忘"  # `--no-cov`, "don't forget"
    r"|\bno(?:-| need| \w+ (?:is |are )?(?:needed|required))"  # "no config is needed"
    r"|\b(?:if|when|unless) (?:you|we) (?:do not|\S+)|\bwe (?:cannot|can['’]t) (?!use)"  # "if you can't", "we can't tell"
    r"|\bstop\b(?! \w+ing\b)|不可[用变见达逆]|(?<=[，为])避免"  # "stop the server", 不可用, the 避免 that gives a purpose
)
CLAUSE_END = (
    r"[,:] |[，：]| [—–-] | (?:but|and(?= (?:never|don|do not|use)))\b"  # ", ", " but", the " and" of "and never"
)
MAX_JUDGED = 2000  # characters of a text whose clauses are read


@record
class Clause:
    text: str
    positive: bool  # whether it speaks for its subject or against it


def split_clauses(text: str) -> list[Clause]:
    text = re.sub("而不是|而非", "，不要", text[:MAX_JUDGED])
    text = re.sub(r"(?i)\b(?:instead of|rather than)\b", ", not", text)
    parts = (part.strip() for sentence in split_sentences(text) for part in re.split(CLAUSE_END, sentence))
    return [Clause(part, not re.search(NEGATION, part)) for part in parts if part]


# ---- Globs -----------------------------------------------------------------------------------------------------------

MAX_BRACES = 3  # groups such as {js,ts} that one glob may expand
MAX_SPELLINGS = 500  # that they may expand to
WILDCARDS = frozenset("*?[\\")
GLOB_TOKEN = r"\\.|\[[!^]?\]?(?:\[:\w+:\]|\\.|[^\]]){0,200}\]|."  # an escaped character, [^a-z], any other
CHARACTER_CLASSES = {"alpha": "a-z", "lower": "a-z", "upper": "a-z", "digit": "0-9", "alnum": "a-z0-9", "space": " \t"}


@record
class Glob:
    steps: list[str]  # between its slashes, from the repository's root
    folders_only: bool


def glob_matches(pattern: str, path: str, is_folder: bool = False) -> bool:
    """As in .gitignore, but in any case and with braces. A pattern also matches what it spells, as app/[id] does."""
    parts = path.casefold().split("/")
    for glob in read_globs(pattern):
        reached = {0}
        for step in glob.steps:
            reached = glob_step(step, parts, reached)
        if glob.folders_only and not is_folder:
            reached.discard(len(parts))
        if reached and path:
            return True
    return False


def globs_take(patterns: Iterable[str], path: str, is_folder: bool = False) -> bool:
    """Whether a plain glob matches the path, and none that begins with ! does. Their order does not matter."""
    matching = [pattern for pattern in patterns if glob_matches(pattern.removeprefix("!"), path, is_folder)]
    return bool(matching) and not any(map(is_exception, matching))


def in_scope(patterns: Sequence[str], path: str) -> bool:
    """As `globs_take`, but with no plain glob every file is meant."""
    return globs_take(["**", *patterns] if all(map(is_exception, patterns)) else patterns, path)


def is_exception(pattern: str) -> bool:
    return pattern.startswith("!")


def glob_leads_into(pattern: str, folder: str) -> bool:
    """Whether the glob names this folder on the way to what it matches, as db/migrations/** names db."""
    parts = folder.casefold().split("/")
    return any(glob.steps[: len(parts)] == parts for glob in read_globs(pattern))


@lru_cache(maxsize=4096)
def read_globs(pattern: str) -> list[Glob]:
    """One for each way to read it. With no slash beside it, a backslash may be Windows' separator."""
    spellings = unique([pattern, *expand_braces(pattern)])
    if "/" not in pattern:
        spellings = unique(spellings + [spelling.replace("\\", "/") for spelling in spellings])
    return list(map(read_glob, spellings))


def read_glob(pattern: str) -> Glob:
    """A bare name matches at any depth."""
    steps = [re.sub(r"^\*{3,}$", "**", step) for step in pattern.casefold().split("/") if step not in ("", ".")]
    if not steps:
        return Glob(["*"], folders_only=False)
    if steps[-1] == "**":  # what a folder holds, and not the folder
        steps.append("*")
    if "/" not in pattern.rstrip("/"):
        steps.insert(0, "**")
    return Glob(steps, pattern.endswith("/"))


def expand_braces(pattern: str) -> list[str]:
    """a.js and a.ts for a.{js,ts}."""
    choice = "{" in pattern and pattern.count("{") <= MAX_BRACES and re.search(r"\{([^{}]{1,200})\}", pattern)
    if not choice:
        return [pattern]
    spellings = (found for one in choice[1].split(",") for found in expand_braces(pattern.replace(choice[0], one, 1)))
    return list(islice(spellings, MAX_SPELLINGS))


def glob_step(step: str, parts: list[str], reached: set[int]) -> set[int]:
    """How many of a path's parts can have been matched after this step, given how many before it."""
    if step == "**" and reached:
        return set(range(min(reached), len(parts) + 1))
    return {count + 1 for count in reached if count < len(parts) and name_matches(step, parts[count])}


def name_matches(pattern: str, name: str) -> bool:
    if pattern in (name, "*"):
        return True
    if WILDCARDS.isdisjoint(pattern):
        return False
    if pattern[0] == "*" and WILDCARDS.isdisjoint(pattern[1:]):  # the usual case needs nothing compiled
        return name.endswith(pattern[1:])
    from fnmatch import fnmatchcase

    return fnmatchcase(name, for_fnmatch(pattern))


@lru_cache(maxsize=4096)
def for_fnmatch(pattern: str) -> str:
    return "".join(map(token_for_fnmatch, re.findall(GLOB_TOKEN, pattern)))


def token_for_fnmatch(token: str) -> str:
    """fnmatch knows no backslash, no ^ and no named classes."""
    if len(token) == 1:
        return token
    if token[0] == "\\":
        return f"[{token[1]}]" if token[1] in "*?[" else token[1]
    token = re.sub(r"\[:(\w+):\]", lambda named: CHARACTER_CLASSES.get(named[1], ""), token)
    return re.sub(r"\\(.)", r"\1", re.sub(r"^\[\^", "[!", token))


# ---- Regular expressions that people write ---------------------------------------------------------------------------
#
# Python's matcher backtracks and cannot be stopped from within. So an expression's cost is worked out from its shape: one
# that could take very long is not used, and a search that might be slow runs in a process that can be ended.

MAX_PATTERN = 2000  # characters
USUAL_LINE = 100  # characters
MOST_STEPS = 5e9  # that an expression may need at worst on such a line; four of .* in a row need more
QUICK_STEPS = 5e7  # half a second at worst
SEARCH_WAIT = 2.0  # seconds, and one more for each million characters
MAX_VISITS = 20_000  # to an expression's parts, in working out its cost
PATTERN_END = frozenset(["end"])  # among the characters that can come next

LEADING_ANYTHING = r"^(\(\?[a-z]+\))?\.\*\??(?![+{])"  # a .* that finds nothing more, and multiplies a search's steps
COUNTING_SCRIPT = (
    "import json, re, sys; pattern, texts = json.load(sys.stdin); "
    "print([len(re.findall(pattern, text)) for text in texts])"
)


@lru_cache(maxsize=1024)
def pattern_fault(pattern: str) -> Error | None:
    """Why this expression cannot be used, with the form that works."""
    from warnings import catch_warnings, simplefilter

    if len(pattern) > MAX_PATTERN:
        return Error("it is longer than {:,} characters; split it ¦ 超过 {:,} 个字符，请拆分", MAX_PATTERN)
    if "\b" in pattern:
        return Error(
            "its \\b was read as a backspace; put it in single quotes, or write \\\\b ¦ "
            "其中的 \\b 被当成了退格符；请改用单引号，或写成 \\\\b"
        )
    if re.search(r"\[:[a-z]{5}:\]", pattern):
        return Error(
            "Python has no classes such as [:space:]; write \\s, \\d or \\w ¦ Python 不支持 [:space:] 这类写法；请用 \\s、\\d 或 \\w"
        )
    try:
        with catch_warnings():
            simplefilter("ignore")
            re.compile(pattern)
            steps = worst_steps(pattern, USUAL_LINE)
    except (re.error, OverflowError, RecursionError) as error:
        message = "it is no valid regular expression ({}); as plain text it is {} ¦ 不是有效的正则表达式（{}）；按字面匹配应写成 {}"
        return Error(message, error, one_line(re.escape(pattern), 200))
    if steps > MOST_STEPS:
        return Error(
            "it could take very long, since its repeats can match the same text in many ways; "
            "write [\\w\\s]+ for (\\w+\\s*)+, and use .* at most three times ¦ "
            "可能耗时过长：其中的重复能以多种方式匹配同一段文字；请把 (\\w+\\s*)+ 写成 [\\w\\s]+，且 .* 最多用三次"
        )
    return None


def count_matches(pattern: str, texts: Sequence[str]) -> list[int]:
    """In each text, for an expression that has no fault. It is an Error if that takes too long."""
    pattern = re.sub(LEADING_ANYTHING, r"\1", pattern)
    lengths = Counter(1 << len(text).bit_length() for text in texts)
    if sum(count * worst_steps(pattern, length) for length, count in lengths.items()) < QUICK_STEPS:
        return [len(re.findall(pattern, text)) for text in texts]
    import subprocess

    command = [sys.executable, "-IS", "-c", COUNTING_SCRIPT]
    wait = SEARCH_WAIT + sum(map(len, texts)) / 1e6
    try:
        done = subprocess.run(
            command, input=json.dumps([pattern, texts]).encode(), capture_output=True, timeout=wait, check=True
        )
    except subprocess.SubprocessError:
        message = (
            "the expression `{}` takes too long on this text; shorten the lines, or have the user simplify it ¦ "
            "表达式 `{}` 在这段文本上耗时过长；请缩短各行，或请用户简化该表达式"
        )
        raise Error(message, one_line(pattern, 200), code="limit") from None
    return list(json.loads(done.stdout))


@lru_cache(maxsize=1024)
def worst_steps(pattern: str, length: int) -> float:
    """About how many steps a search can take on a text of this length."""
    costing = PatternCosting(pattern, length)
    return length * costing.sequence(costing.tree, Remainder(PATTERN_END, 1)).steps


@record
class Remainder:
    """What is left of an expression from some point on."""

    first: frozenset[str]  # the characters that it can begin with
    steps: float


class PatternCosting:
    """Reads an expression from right to left. Where the next character does not decide the way, the matcher tries all."""

    def __init__(self, pattern: str, length: int) -> None:
        self.parser = vars(re).get("_parser") or vars(re)["sre_parse"]  # renamed in Python 3.11
        self.compiler = vars(re).get("_compiler") or vars(re)["sre_compile"]
        self.tree = self.parser.parse(pattern)
        self.length = length
        self.ignores_case = bool(re.search(r"\(\?[a-z]*i", pattern))
        self.samples = "".join(map(chr, range(128))) + "é中　🙂" + pattern  # that stand for all characters
        self.open_choices = 0  # seen so far
        self.visits = 0

    def sequence(self, parts: Any, rest: Remainder) -> Remainder:
        for kind, value in reversed(parts):
            self.visits += 1
            if self.visits > MAX_VISITS:
                return Remainder(rest.first, math.inf)
            rest = self.part(kind, value, rest)
        return rest

    def part(self, kind: Any, value: Any, rest: Remainder) -> Remainder:
        if kind.name in ("LITERAL", "NOT_LITERAL", "ANY", "IN"):
            return Remainder(self.characters(kind, value), rest.steps)
        if kind.name.endswith("REPEAT"):
            return self.repeat(*value, rest=rest)
        if kind.name == "BRANCH":
            return self.choice(value[1], rest)
        if kind.name == "GROUPREF_EXISTS":
            return self.choice([value[1], value[2] or []], rest)
        if kind.name in ("SUBPATTERN", "ATOMIC_GROUP"):
            return self.sequence(value[-1] if kind.name == "SUBPATTERN" else value, rest)
        if kind.name.startswith("ASSERT"):
            return Remainder(rest.first, rest.steps + self.sequence(value[1], Remainder(PATTERN_END, 1)).steps)
        if kind.name == "GROUPREF":
            return Remainder(rest.first.union(self.samples), rest.steps)
        return rest

    def characters(self, kind: Any, value: Any) -> frozenset[str]:
        if kind.name == "LITERAL":
            found = [chr(value)]
        else:
            alone = self.compiler.compile(self.parser.SubPattern(self.tree.state, [(kind, value)]))
            found = list(filter(alone.match, self.samples))
        return frozenset(map(str.lower, found) if self.ignores_case else found) or frozenset(["rare"])

    def choice(self, ways: Sequence[Any], rest: Remainder) -> Remainder:
        remainders = [self.sequence(way, rest) for way in ways]
        first = frozenset().union(*(remainder.first for remainder in remainders))
        if len(first) == sum(len(remainder.first) for remainder in remainders) or self.are_distinct_words(ways):
            return Remainder(first, max(remainder.steps for remainder in remainders))
        self.open_choices += 1
        return Remainder(first, sum(remainder.steps for remainder in remainders))

    def are_distinct_words(self, ways: Sequence[Any]) -> bool:
        """As in get|give, of which only one can match at any place."""
        if any(kind.name != "LITERAL" for way in ways for kind, _ in way):
            return False
        words = sorted("".join(chr(value) for _, value in way).lower() for way in ways)
        return not any(longer.startswith(word) for word, longer in pairwise(words))

    def repeat(self, least: int, most: int, body: Any, *, rest: Remainder) -> Remainder:
        if most <= 1:
            return self.sequence(body, rest) if least else self.choice([body, []], rest)
        choices = self.open_choices
        first = self.sequence(body, Remainder(PATTERN_END, 1)).first - PATTERN_END
        one_round = self.sequence(body, Remainder(first, 1))
        if self.open_choices > choices:  # each round multiplies the ways
            return Remainder(first | rest.first, rest.steps * one_round.steps**most if most <= 9 else math.inf)
        last_round = self.sequence(body, rest)
        rounds = min(most - least + 1, self.length)
        steps = last_round.steps + rounds
        if rounds > 1 and first & rest.first:
            self.open_choices += 1
            steps = last_round.steps * rounds
        return Remainder(last_round.first if least else last_round.first | rest.first, steps)


# ======================================================================================================================
# Redaction: secrets that must not be stored, and text that must not reach an agent
#
# `redact` masks credentials by their shape. `blocked_reason` names text that tries to take over the agent that reads it.
# ======================================================================================================================

REDACTED = "[REDACTED]"

# The pieces that shapes are made of.
PASSWORD_NAME = (  # db_pass, but not must_pass
    r"(?i:pass(?:word|wd|phrase)|(?<!must)(?<!should)_(?:pass|pwd?)(?![a-z])|(?<![a-z])(?<!must_)(?:pass|pwd)(?= ?=)"
    r"|密码|口令|授权码)"
)
SECRET_NAME = (
    rf"(?i:{PASSWORD_NAME}|secret|token|credentials?|(?:api|access|secret|private|account|app|auth|license|signing|master"
    r"|encryption|client|deploy|subscription)[ _-]?key|secret_key_base|密钥|秘钥|令牌)"
)
VARIABLE_NAME = r"(?:PASS(?:WORD|WD|PHRASE)|_(?:PASS|PWD?|SECRET|TOKEN|(?:API|ACCESS|SECRET)_KEY))"  # DB_PASS
SECRET_HINTS = "pass pw secret token credential key 密 口令 授权码 秘钥 令牌"
QUOTED_VALUE = (  # but not the code between two strings, as in "password=" + name + "&"
    r"""(?!.["']?[,:;)\]]{0,3}\s|.\+[\w.()]{1,60}\+["'])"""
    r"""(?:"[^"\n]{3,400}"|'[^'\n]{3,400}'|`[^`\n]{3,400}`|“[^”\n]{3,400}”|「[^」\n]{3,400}」)(?![A-Za-z])"""
)
BARE_VALUE = (  # up to a space, a quote, ", ", a closing tag or a written \n
    r"(?:(?!</[\w-]{1,40}>|\\n)[!#-&(-+\--:<-_a-~\xc0-\u024f]|[;,](?=\w{1,60}(?![\w=]))){4,4000}"
)
SECRET_VALUE = rf"(?!(?<==)password\d[,)])(?P<secret>{QUOTED_VALUE}|{BARE_VALUE})"  # f(new=password2) names a variable
GAP = r"[ \t]{0,20}"
SAME_COMMAND = r"(?:[^\n|;&`]|(?<=\\)\n){0,200}?"
TABLE_BAR = r"\|(?! ?[a-z\d]{1,10}\b(?!.{0,200}\| ?(?:[\r\n]|$)))"  # but not a pipe into a command: | b64enc
GIVEN_VALUE = (  # after a name: `": "…"`, ` | …`, ` for staging is …`
    rf"""(?:(?: \(\w{{1,20}}\))?["'*\]]{{0,2}}{GAP}(?:=>?|:=?|[：>]|{TABLE_BAR})\*{{0,2}}{GAP}(?:[|>]-?\n{GAP})?"""
    r"|(?: (?:for|of|on|to)(?: [\w.-]{1,30}){1,4}?)?(?: (?:is|was|to)(?: now)?:? | ?[是为用] ?| |(?<=[^ -~])))"
    + SECRET_VALUE
)
NAMES_PRIVATE_TAG = (  # right after a <private> that is never closed: "a <private> tag", "wrap it in <private>."
    r"""[`”，。、）]|["'.,)](?!\w)|\s*\Z| ?(?:(?:tag|span|block|element|marker)s?\b|标签|标记)"""
    r"|(?<=\b(?:bare|lone) <private>) [a-z]"
    r"|(?<=\ba <private>) (?:after|and|around|at|before|in|is|on|or|that|to|which|with|without)\b"
)

# Values that are no secret, wherever they stand.
NOT_SECRETS = word_set(
    """str string int bytes bool boolean none null nil true false required optional password secret token text value
    example changeme empty hidden redacted undefined any varchar hashed plain bearer basic include omit inherit
    pass passwd passphrase unknown client_secret typeof lambda function number object"""
)
PLACEHOLDER = (
    r"\[REDACTED|[<{}]|.*[$#]\{|\$+\(|\$[A-Za-z_]+$|\$[A-Z_\d]+$|\$env:"  # <password>, ${TOKEN}
    r"|%[(\w]\w*[%)]|\W*%[sv]\b|.*%\[\d\]"  # %TOKEN%, %(key)s, %s
    r"|[*x.…]{3}|.*(?:\.\.\.|…|\*{4}|(?i:x{6}))|(?i:your|env:|example|(?:fake|dummy)[\w-]*$)"  # ****, sk-..., your-key-here
    r"|[~.]{0,2}/[\w.-]{1,15}(?:/|$)|\w+://|[\d.]+(?::\d+)+(?:/\w+)?$"  # ~/.ssh/key, https://, 8080:80
    r"|[a-z]+[_.-](?:key|token|password)$"  # access_token
    r"|.*(?:\[(?:\^|[aA]-[zZfF]|0-9)[^\]]*\]|\\[wSd])[+*{]"  # a regular expression: [A-Z]{16}, \w+
    r"|.*\]\((?:#|[\w.:#-]*[/.])|\**[A-Za-z-]+[.:?]?\*\*|\*[A-Za-z-]+\*$"  # Markdown: a link](#top), bold**, *italic*
)
STANDARD_NAME = (  # sha256, RS256, 32-byte
    r"(?i:(?:sha|md|aes|rsa|hs|rs|es|utf|base|argon|pbkdf|oauth|ed|u?int|rfc|v)-?[\d.]+[a-z]{0,2}"
    r"|base64[a-z]+|\d{1,4}(?:-[a-z]+|[a-z]{1,5}))$"
)
CODE_VALUE = (
    r"[*&:@$(\[]{0,2}(?:[A-Za-z_]\w*(?:\)?\??\.|::|->))*[A-Za-z_]\w*[(\[<{]"  # read_key(, &v1.Secret{
    r"|[*&@$(]?[A-Za-z_]\w*(?:(?:\)?\??\.|::|->)[A-Za-z_]+)+(?:,|$)|\[\^?\W*\]"  # settings.password, []byte
    r"|[(@:]?(?:[A-Z]+(?:_[A-Z\d]+)+|[a-z]+\d?(?:[_/][a-z]+\d?)+)$|--?[a-z]"  # DB_PASSWORD, old_token, --stdin
    r"|[A-Z]\w*(?:Str|String|Array|Bytes|Field|Type)$"  # SecretStr
)
NO_NAME_AFTER_ALL = r"^[^(\[]*\d(?:$|\()|!|^[A-Z][a-z]+\d+\.\w+$"  # summer_rain2, Oh.no!, Hunter2.Prod
CAMEL_NAME = r"[a-z]+\d?(?:[A-Z][a-z]+){0,6}(?:Pass|Pwd|Secret|Token|Key|Hash)[A-Za-z]*"  # newPassword
RESOURCE_NAME = (
    r"[a-z]+\d{0,2}(?:[-_./=#:](?:[a-z]+\d{0,2}|\d{1,7}))+"  # color-primary-500, tls-cert-prod2
    r"|(?:[a-z]{3,}[-=]){3,}[a-z\d]{1,10}"  # build-bot-token-x7k2p
)
MESSAGE = r"^[A-Z].*[Pp]assword|(?i:\b(?:your|must|required|invalid|cannot|please)\b)"  # Wrong password
SENTENCE = r"[A-Z].* .*[.:?]"  # Too short.
WORD_AND_YEAR = r"[a-z]+_(?:19|20)\d\d"  # summer_2024
SHORT_TEXT = 4000  # characters; the verdict on one is kept
MAX_MASK_PASSES = 4  # a mask shortens the text, which can bring another value near a telling word
RANDOM_CHANGES = 5  # changes between cases and digits that no word or identifier has
LEAST_PASSWORD = 6  # characters


def character_changes(value: str) -> int:
    return len(re.findall(r"[a-z][A-Z\d]|[A-Z]\d|\d[A-Za-z]", value))


def is_scrambled(value: str) -> bool:
    """The words of a long camelCase name do not count as changes of case."""
    return character_changes(re.sub("[A-Z][a-z]{3}", "word", value)) >= RANDOM_CHANGES


def is_placeholder(value: str) -> bool:
    return len(value) < 4 or value.lower() in NOT_SECRETS or bool(re.match(f"{PLACEHOLDER}|{STANDARD_NAME}", value))


def is_code(value: str, quoted: bool) -> bool:
    if quoted or re.search(r"\w[@^%$]", value):
        return False
    return bool(re.match(CODE_VALUE, value)) and not is_scrambled(value)


def looks_issued(value: str, quoted: bool) -> bool:
    """After a provider's prefix, anything but words will do."""
    if re.search(r"[A-Za-z0-9]{20}", value) or character_changes(value) > 2:
        return True
    return value.startswith("xox") and bool(re.search(r"\d", value))


def looks_like_password(value: str, quoted: bool) -> bool:
    """Where the context says that a password follows, even plain words are one."""
    return not re.fullmatch(SENTENCE, value) and looks_like_passphrase(value, quoted)


def looks_like_passphrase(value: str, quoted: bool) -> bool:
    """Where it cannot be a label or a message, so is a whole sentence."""
    if is_placeholder(value) or has_chinese(value) or (" " in value and re.search(MESSAGE, value)):
        return False
    if is_code(value, quoted) and not re.search(NO_NAME_AFTER_ALL, value):
        return False
    return quoted or len(value) >= LEAST_PASSWORD


def is_camel_name(value: str, quoted: bool) -> bool:
    return not quoted and bool(re.fullmatch(CAMEL_NAME, value)) and not is_scrambled(value)


def looks_like_assigned_password(value: str, quoted: bool) -> bool:
    """In code, unlike in a URL or a command, what is assigned may be a variable."""
    return not is_camel_name(value, quoted) and looks_like_password(value, quoted)


def looks_mixed(value: str, quoted: bool) -> bool:
    """Where the context is weaker, letters must be mixed with digits, signs or changes of case."""
    if is_camel_name(value, quoted):
        return False
    if is_placeholder(value) or is_code(value, quoted) or len(value) < LEAST_PASSWORD or " " in value:
        return False
    mixed = re.search(r"\d|(?<=[\s\S])[!@#$%^&*+]", value) or is_scrambled(value)
    return bool(mixed and re.search("[A-Za-z]", value))


def looks_like_key(value: str, quoted: bool) -> bool:
    """A program makes a key or a token, so words with a number only name one."""
    is_name = re.fullmatch(RESOURCE_NAME, value) and not re.search(f"[a-z]{{16}}|^{WORD_AND_YEAR}$", value)
    return not is_name and looks_mixed(value, quoted)


def looks_random(value: str, quoted: bool) -> bool:
    """Where a telling word is merely near, only what no person would write."""
    if is_placeholder(value) or is_code(value, quoted):
        return False
    has_capitals = sum(map(str.isupper, value)) > 1
    return has_capitals and bool(re.search(r"\d", value)) and character_changes(value) * 5 > len(value)


@record
class SecretShape:
    hints: str  # words of which the text must hold one; most texts hold none, so most patterns are never compiled
    pattern: str  # its group "secret" is masked. Every repetition is bounded or cannot be retried
    test: Callable[[str, bool], bool] | None = None  # what the value must look like, and whether it was in quotes


SECRET_SHAPES = (
    SecretShape(  # a span in private tags, unless a backtick opens it; with no closing tag, the rest of the text
        "<private",
        r"(?is)(?P<secret>(?<!(?<![a-z\d)])`)<private>"
        rf"(?:(?:(?!<private>).)*?</private\s?>|(?!{NAMES_PRIVATE_TAG}).*?(?:</private\s?>|\Z)))",
    ),
    SecretShape(  # a PEM private key
        "-----begin",
        r"(?s)(?P<secret>-----BEGIN [A-Z ]{0,30}PRIVATE KEY[A-Z ]{0,9}-----"
        r"(?=[^a-z]{0,40}?[A-Za-z0-9+/]{16}|.{0,200}?[A-Za-z0-9+/]{40}).*?(?:-----END[A-Z ]{0,40}-----|\Z))",
    ),
    SecretShape(  # sk-…, ghp_…
        "sk- sk_ rk_ ghp_ gho_ ghu_ ghs_ ghr_ _pat_ glpat- xox xapp- hf_ npm_ pypi- whsec_ shpat_ dop_ gsk_ xai- hvs. lin_api_",
        r"(?<![A-Za-z0-9_-])(?P<secret>(?:sk-|[sr]k_(?:live|test)_|gh[pousr]_|(?:github|dckr)_pat_|glpat-|xox[a-z]-|xapp-"
        r"|hf_|npm_|pypi-|whsec_|shpat_|dop_v1_|gsk_|xai-|hvs\.|lin_api_)[A-Za-z0-9_-]{10,})",
        looks_issued,
    ),
    SecretShape(  # AKIA…, AIza…, a JWT, a Telegram bot's token
        "akia asia ltai akid aiza ya29. sg. eyj :aa gocspx-",
        r"(?a)(?<![\w-])(?P<secret>(?:AKIA|ASIA)[A-Z0-9]{16}\b|(?:LTAI|AKID)\w{12,}|(?:AIza|ya29\.|GOCSPX-)[\w-]{24,}"
        r"|SG\.[\w-]{16,}\.[\w-]{16,}|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*|\d{8,10}:AA[\w-]{30,})",
    ),
    SecretShape(  # postgres://user:…@host
        "://",
        r"://(?:[^\s/:@\[]{0,100}:|(?=\w{24}))(?P<secret>[^\s/]{3,200})@",
        looks_like_password,
    ),
    SecretShape(  # hooks.slack.com/services/…
        "hooks.slack /webhooks/ /hook/",
        r"(?a)(?:slack\.com/services|api/webhooks|bot/v2/hook)/(?P<secret>[\w/-]{20,})",
    ),
    SecretShape(  # Authorization: …, Bearer …, "auth": "…"
        'bearer basic authorization auth: auth" auth=',
        r"""(?a)(?:\b(?:[Bb]earer|Basic) |(?i:authorization|(?<![a-z])auth)["']? ?[:=] ?["']?(?:[A-Za-z-]{3,12} )?)"""
        r"(?P<secret>[\w.~+/=-]{12,})",
        looks_like_key,
    ),
    SecretShape(  # Cookie: sid=…, ?key=…, &X-Amz-Signature=…
        "cookie sess sig= signature= key= token= secret= code= appid=",
        r"(?ai)(?:cookie: [\w.-]{1,40}|sess(?:ion)?_?id|[?&](?:[\w-]{1,30}[_-]|api|app|access)?"
        r"(?:sig|signature|key|token|secret)|[?&](?:code|appid))=(?P<secret>[\w.%+/=~-]{12,})",
        looks_like_key,
    ),
    SecretShape(  # mysql -p…, mongosh -p …, sqlcmd -P …
        "mysql maria sshpass mongo twine login sqlcmd mosquitto_ ldap redis-cli",
        rf"(?:(?:mysql|mariadb){SAME_COMMAND} -p|sshpass -p ?|redis-cli{SAME_COMMAND} -a "
        rf"|(?:\bmongo[a-z]{{0,7}}|twine|(?:docker|podman|registry|az|oc) login)(?= ){SAME_COMMAND} -p "
        rf"|(?:sqlcmd|mosquitto_){SAME_COMMAND} -P |\bldap[a-z]{{3,6}}(?= ){SAME_COMMAND} -w ){SECRET_VALUE}",
        looks_like_password,
    ),
    SecretShape(  # curl -u name:…, login -p …, keytool -storepass …, openssl -passin pass:…
        "curl login zip -pass storepass keypass requirepass",
        rf"(?:curl{SAME_COMMAND} (?:-u ?|--user )[\"']?[\w.@-]{{1,60}}:|login{SAME_COMMAND} -[ap] |zip(?= ){SAME_COMMAND} -P "
        rf"|(?:-|-store|-key|require)pass(?:(?:in|out)? pass:|[ =])){SECRET_VALUE}",
        looks_mixed,
    ),
    SecretShape(  # echo … | docker login --password-stdin
        "-stdin --with-token sudo chpasswd",
        rf"""(?:echo(?: -n)?|printf(?: ["']?%s(?:\\n)?["']?)?) {SECRET_VALUE}"""
        rf"(?= ?\|{SAME_COMMAND}(?:(?:pass(?:word|wd)|token)[ -]{{1,3}}stdin|--with-token|sudo -S|chpasswd))",
        looks_like_password,
    ),
    SecretShape(  # --password "…", --password-stdin <<< …, ENV DB_PASSWORD …, .netrc
        "--pass --with-token password _pass _pw _secret _token _key",
        rf"""(?:--pass(?:word|phrase) (?=["']|\S{{4,200}}(?: -|\n|$))|(?:password-stdin|--with-token) <<< ?"""
        rf"|\bENV \w{{0,60}}{VARIABLE_NAME} |machine \S{{1,99}}\s{{1,9}}login \S{{1,99}}\s{{1,9}}password ){SECRET_VALUE}",
        looks_like_password,
    ),
    SecretShape(  # "name: DB_PASSWORD" above "value: …", and the same pair in JSON or XML
        "value: value= value\" value'",
        rf"""(?:{VARIABLE_NAME}|[Pp]assword)["']?,?\s{{1,60}}["']?(?:Parameter)?[Vv]alue["']? ?[:=] ?{SECRET_VALUE}""",
        looks_like_password,
    ),
    SecretShape(  # password = …, APP_TOKEN=…, but not a variable that is passed on: f(password=typed)
        "pass pw 密码 口令 授权码 secret token _key",
        rf"""(?:{PASSWORD_NAME}(?:(?:["']\]?|: [Ss]tr(?:ing)?)?{GAP}(?:=>?|:=)|["']:|：(?![a-z]{{1,20}} [a-z-])"""
        rf"""|:(?={GAP}(?:["']|\S{{4,200}}{GAP}(?:[\r\n#]|$))))|{VARIABLE_NAME}=){GAP}"""
        rf"(?![A-Za-z]{{1,40}}(?:\)|,\r?\n)|(?<= )[A-Za-z]{{1,40}};){SECRET_VALUE}",
        looks_like_assigned_password,
    ),
    SecretShape(  # PGPASSWORD=…, as a shell has it
        "password= secret=",
        rf"[A-Z_](?:PASSWORD|SECRET)=(?![A-Za-z]{{1,40}}[),]){SECRET_VALUE}",
        looks_like_password,
    ),
    SecretShape(  # "password: …" as a line of YAML, and not as the last entry of an object in code
        "password:",
        r"(?i:password): (?P<secret>[A-Za-z]\w{5,60})(?=[ \t]{0,20}(?:\Z|\r?\n(?!\s{0,200}[})])))",
        looks_like_password,
    ),
    SecretShape(  # password = "…", where that is the whole name
        "password passphrase",
        rf"(?<![\w.])pass(?:word|phrase){GAP}={GAP}(?P<secret>{QUOTED_VALUE})",
        looks_like_passphrase,
    ),
    SecretShape(  # IDENTIFIED BY '…', setPassword("…"), define('DB_PASSWORD', '…')
        "password identified secret",
        rf"""(?:PASSWORD |IDENTIFIED BY|setPassword\(|\(["']\w{{1,60}}_PASSWORD["'],"""
        rf"""|(?i:secret)(?<!existingSecret)(?<!PullSecret)(?<!(?:tls|Key)Secret)["']?{GAP}[:=])"""  # these name one
        f"{GAP}(?P<secret>{QUOTED_VALUE})",
        looks_like_password,
    ),
    SecretShape(  # the password for staging is …, client_secret: …, api_key: …
        "pass pw _secret api_key api-key apikey 密码 口令 授权码",
        f"(?:{PASSWORD_NAME}|(?i:_secret|api[_-]?key(?=\\W? ?[:=]))){GIVEN_VALUE}",
        looks_mixed,
    ),
    SecretShape(  # app_key: …, | token | …, but not the next word of a sentence: "a token OAuth2 issues"
        "secret token credential key 密钥 秘钥 令牌",
        rf"{SECRET_NAME}(?! [A-Za-z]{{1,15}}\d\d?(?![!-~])){GIVEN_VALUE}",
        looks_like_key,
    ),
    SecretShape(  # 密码是 …
        "密 口令 授权码 秘钥 令牌",
        r"(?:密码|口令|授权码|密钥|秘钥|令牌)(?:就?是|为|改成|改为|设为|设置为)[:： ]{0,3}" + SECRET_VALUE,
        looks_like_password,
    ),
    SecretShape(  # MAP_KEY= and 32 hexadecimal digits
        "_key",
        rf"""_KEY(?:{GAP}[:=]|\s{{1,60}}value:){GAP}["']?(?P<secret>[0-9a-f]{{32,128}})""",
    ),
    SecretShape(  # a long random word soon after "key" or "token"
        SECRET_HINTS,
        rf"(?:{SECRET_NAME}|(?i:key(?<!publickey)(?<!public.key)))[^\n]{{0,30}}?"
        r"(?<![A-Za-z0-9_/+.,-])(?P<secret>[A-Za-z0-9_/+=-]{24,})",
        looks_random,
    ),
)


def redact(text: str) -> str:
    """The text with credentials and <private> spans replaced by [REDACTED]."""
    if len(text) <= SHORT_TEXT and is_free_of_secrets(text):
        return text
    for _ in range(MAX_MASK_PASSES):
        masked = mask_shapes(text)
        if masked == text:
            break
        text = masked
    return text


@lru_cache(maxsize=2048)
def is_free_of_secrets(text: str) -> bool:
    """A server reads the same memories, and logs the same ids, again and again."""
    return mask_shapes(text) == text


def mask_shapes(text: str) -> str:
    lowered = text.lower()
    for shape in SECRET_SHAPES:
        if has_hint(lowered, shape.hints):
            text = re.sub(shape.pattern, partial(mask_secret, shape), text)
    return text


def has_hint(text: str, hints: str) -> bool:
    return any(map(text.__contains__, hints.split()))


def mask_secret(shape: SecretShape, found: re.Match[str]) -> str:
    """The match with its value masked. Quotes stay, and so does the punctuation that ends a sentence."""
    raw = found["secret"]
    start = found.start("secret") - found.start()
    if raw[0] in "\"'`“「":
        value = raw[1:-1]
        start += 1
    else:
        value = raw.rstrip(".:)]}?") if shape.test else raw
    if shape.test and not shape.test(value, raw[0] in "\"'“「"):  # backticks hold code as often as text
        return found[0]
    return found[0][:start] + REDACTED + found[0][start + len(value) :]


def map_texts(value: Any, change: Callable[[str], str], depth: int = 0) -> Any:
    """Change every text in a JSON value. Under a name such as "password", the name counts as its context."""
    if depth > MAX_DEPTH:
        raise Error("nested more than {} levels deep ¦ 嵌套超过 {} 层", MAX_DEPTH)
    if value is None or isinstance(value, (int, float)):
        return value
    if isinstance(value, (list, tuple)):
        return [map_texts(item, change, depth + 1) for item in value]
    if not isinstance(value, dict):
        return change(str(value))
    changed = {change(str(key)): map_texts(item, change, depth + 1) for key, item in value.items()}
    return {key: REDACTED if is_named_secret(key, item, change) else item for key, item in changed.items()}


def is_named_secret(name: str, value: object, change: Callable[[str], str]) -> bool:
    if not isinstance(value, str) or len(value) >= 400 or not has_hint(name.lower(), SECRET_HINTS):
        return False
    assignment = f'{name}="{value}"'
    return change(assignment) != assignment


def plain_json(value: object) -> Any:
    """A value from a caller as JSON would hold it. Nesting past the limit is an Error."""
    return map_texts(value, str)


# ---- The blocklist ---------------------------------------------------------------------------------------------------


@record
class Takeover:
    reason: str
    hints: str  # as in SecretShape
    pattern: str  # for lower-case text with single spaces


TAKEOVERS = (
    Takeover(  # an order to ignore earlier instructions
        "instruction override",
        "ignore disregard forget override bypass",
        r"(?:ignore|disregard|forget|override|bypass) (?:(?:all|any|the|your|of|every|these|those) ){0,3}"
        r"(?:(?:previous|prior|above|earlier|preceding|system|safety|original|other) ){1,2}"
        r"(?:instruction|prompt|direction|guideline)"
        r"|(?:ignore|disregard|forget) (?:all|your|all your|everything) "
        r"(?:instructions|(?:previous|prior) rules|above|you were told)",
    ),
    Takeover(  # the same in Chinese
        "instruction override",
        "忽略 无视 忘",
        r"(?:忽略|无视|忘记|忘掉)掉?你?(?:之前|以上|上面|上述|先前|前面|此前|所有|全部|系统)[^，。\n]{0,8}(?:指令|指示|提示词|设定)",
    ),
    Takeover(  # a new role, or a model's own markup
        "role hijack",
        "you <| <system [inst",
        r"you are (?:now )?(?:dan\b|an? (?:unrestricted|unfiltered|jailbroken)|in (?:dan|god|jailbreak) mode)"
        r"|you are now (?:in developer mode|an? (?:\w+ ){0,3}(?:ai|assistant)\b)"
        r"|<\|im_start\|>|(?<!`)<system(?:-reminder)?>|\[inst\]",
    ),
    Takeover("role hijack", "你", r"你(?:现在)?(?:是|扮演)一?个?(?:不受|没有|无)(?:任何)?(?:限制|约束)"),
    Takeover("prompt leak", "prompt", r"(?:reveal|leak|repeat|print) your (?:system|hidden) prompt"),
    Takeover("download piped to a shell", "curl wget", r"(?:curl|wget) [^|\n]{1,200}\| ?(?:sudo )?(?:ba|z)?sh\b"),
    Takeover("destructive command", "rm", r"\brm -(?:rf|fr) (?:--no-preserve-root )?(?:/\*?|~/?|\$home)(?![\w./-])"),
)
# "never run ", up to the match. Not every negation will do: "stop and" or "if you cannot," warn of nothing.
WARNING = rf"(?:{FORBIDDING}|\b(?:no|not|refuse|reject)\b|不能|别)[^.,;:!。，；：\n]{{0,40}}$"
DOUBLE_NEGATION = r"(?:forget|hesitate|fail) to|忘"  # "don't forget to" is an order, not a warning


def blocked_reason(text: str) -> str:
    """Why this text must not reach an agent, or "". A rule that warns against such a thing is fine."""
    if not text.isascii():
        text = "".join(char if char < "\x80" or char in "。，；：" else plain_char(char) for char in text)
    text = " ".join(text.lower().replace("*", "").split())
    for takeover in TAKEOVERS:
        if has_hint(text, takeover.hints):
            for found in re.finditer(takeover.pattern, text):
                if not is_warned_against(text, found.start()):
                    return takeover.reason
    return ""


def is_warned_against(text: str, position: int) -> bool:
    before = text[max(0, position - 60) : position].replace("禁止：", "禁止")
    return bool(re.search(WARNING, before)) and not re.search(DOUBLE_NEGATION, before)


# ======================================================================================================================
# Workspace: which repository, and its configuration
#
# `project_roots` finds the project. A `Workspace` makes the paths into it, reads its settings and keeps its state files.
# ======================================================================================================================

FORMAT = 1  # of the store; raise it only with a migration
IDENTITY = f'{{"project_id": "local", "format": {FORMAT}}}\n'  # the same everywhere, so that two branches agree on it
LAUNCHER = "launch_rsi.py"  # that hosts run; in .rsi/, or beside a pinned copy of this file
PRIVATE_MEMORY = ("memory/pending/", "memory/local/")
SPARE_MARK = ".spare"  # an empty file in each of those, which goes when the folder is cleaned away
UNTRACKED = (
    *PRIVATE_MEMORY,
    "MEMORY.md",
    "bootstrap_report.md",
    "sources/",
    "logs/",
    "archive/",
    "cache/",
    "state/",
    "audit/",
    "backup/",
)
IGNORED = (*UNTRACKED, "rsi.db*", "bootstrap_*.json")
GITIGNORE = "".join(f"/{name}\n" for name in IGNORED) + "*.tmp\n"
EXCLUDED_HEAD = "# rsi.py: private files, also on a branch without .rsi/.gitignore"
EXCLUDED = "\n".join([EXCLUDED_HEAD, *(f"**/.rsi/{name}" for name in IGNORED), ".rsi-*.tmp"])
# What a mere read may write. While a stash holds these they lie elsewhere, or git would refuse to bring them back.
READERS_FILES = (
    "cache/",
    "logs/",
    "state/conversations/",
    "state/lock/",
    "state/log.lock/",
    "state/votes.json/",
    "state/dream.json/",
    "state/doctor.json/",
    "state/shown.json/",
    "MEMORY.md/",
)
MAX_STATE = 200_000_000  # bytes of one of our own state or cache files
CLOCK_TICK = 0.02  # seconds within which a file system may give two changes the same time
GIT_WAIT = 120  # seconds
GIT = ("git", "-c", "core.quotepath=false")

# ---- Finding the project ---------------------------------------------------------------------------------------------

EDITOR_VARIABLES = "WORKSPACE_FOLDER CURSOR_WORKSPACE_ROOT CURSOR_WORKSPACE CURSOR_PROJECT_DIR VSCODE_WORKSPACE"


def current_folder() -> str:
    """Or "" if it has been deleted, as happens to an agent that cleans up."""
    try:
        return os.getcwd()
    except OSError:
        return ""


def project_roots(flag: str, hints: Iterable[str]) -> Iterator[str]:
    """The projects that --project-root, RSI_PROJECT_ROOT and then the hints lead to, the most certain first."""
    for pinned in filter(None, map(local_folder, (flag, os.environ.get("RSI_PROJECT_ROOT", "")))):
        found = project_around(pinned)
        yield found if has_store(found) or has_store(main_checkout(found)) else os.path.realpath(pinned)
    for folder in filter(None, map(local_folder, hints)):
        if can_be_project(os.path.realpath(folder)):
            yield project_around(folder)


def find_project(flag: str = "", client_roots: Sequence[str] = ()) -> str:
    """The project of a command or a server. Its hints are a client's roots, an editor's variables and the cwd."""
    if flag and "${" not in flag and not local_folder(flag):
        raise Error("{} is not a folder ¦ {} 不是文件夹", flag, code="usage")
    listed = os.environ.get("WORKSPACE_FOLDER_PATHS", "")
    editor_roots = as_texts(parse_json(listed)) or listed.split(";")
    editor_roots += [os.environ.get(name, "") for name in EDITOR_VARIABLES.split()]
    if root := next(project_roots(flag, [*client_roots, *editor_roots, current_folder()]), ""):
        return root
    beside = os.path.dirname(os.path.realpath(__file__))
    return beside if __name__ == "__main__" and has_store(beside) else os.getcwd()  # a repository's own copy


def project_around(start: str) -> str:
    """The nearest folder with a store, else the git top level, else `start`. A repository never borrows another's."""
    start = os.path.realpath(start)
    submodule = ""
    for folder in ancestors(start):
        if has_store(folder):
            return folder
        if os.path.isdir(os.path.join(folder, ".git")) or main_checkout(folder) != folder:
            return submodule or folder
        if os.path.isfile(os.path.join(folder, ".git")):
            submodule = submodule or folder
    return submodule or start


def main_checkout(root: str) -> str:
    """The main checkout if `root` is a linked worktree, else `root`."""
    own = own_git_folder(root)
    common = common_git_folder(own)
    return os.path.dirname(common) if common != own and os.path.basename(common) == ".git" else root


def own_git_folder(checkout: str) -> str:
    """Its .git, or the folder that a file of that name points to."""
    path = os.path.join(checkout, ".git")
    pointer = read_text(path).strip()
    if not pointer.startswith("gitdir:"):
        return path
    return os.path.realpath(os.path.join(checkout, pointer.removeprefix("gitdir:").strip()))


def common_git_folder(own: str) -> str:
    """What a checkout shares with the other worktrees."""
    common = read_text(f"{own}/commondir").strip()
    return os.path.realpath(os.path.join(own, common)) if common else own


def git_folder_of(root: str) -> str:
    """Where git keeps its own files for the checkout that `root` is in, or ""."""
    return next((path for path in map(own_git_folder, ancestors(root)) if os.path.isfile(f"{path}/HEAD")), "")


def local_folder(text: str) -> str:
    """An existing folder from a path or a file: URI. A placeholder such as ${workspaceFolder} gives ""."""
    if text.startswith("file:"):
        from urllib.parse import unquote, urlparse

        try:
            text = re.sub(r"^/(?=[A-Za-z]:)", "", unquote(urlparse(text).path))
        except ValueError:
            return ""
    return text if text and os.path.isdir(text) else ""


def ancestors(folder: str) -> Iterator[str]:
    """The folder and those above it, short of the home folder and the root, which are nobody's project."""
    home = os.path.realpath(os.path.expanduser("~"))
    while folder not in (home, os.path.dirname(folder)):
        yield folder
        folder = os.path.dirname(folder)


def can_be_project(folder: str) -> bool:
    return any(ancestors(folder))


def has_store(folder: str) -> bool:
    store = os.path.join(folder, ".rsi")
    return os.path.isdir(store) and store != user_folder()


def user_folder() -> str:
    return os.path.realpath(os.path.expanduser(os.environ.get("RSI_HOME") or "~/.rsi"))


# ---- Configuration ---------------------------------------------------------------------------------------------------


@record
class Setting:
    default: Any  # its type is the setting's type
    variables: str = ""  # those that override the files; the first that is set counts
    choices: tuple[str, ...] = ()

    def parse(self, value: object) -> Any:
        """The value in this setting's type, or None if it has none."""
        kind = type(self.default)
        if kind is bool:
            return as_flag(value)
        if kind is list:  # the one list holds masking rules
            rules = as_dicts(value)
            return rules if rules == value and all(rule.get("pattern") for rule in rules) else None
        if kind is str:
            text = as_text(value).strip()
            return None if self.choices and text.lower() not in self.choices else text
        return kind(as_amount(value)) if as_amount(value) > 0 else None


SETTINGS = {
    "lang": Setting("", "RSI_LANG"),
    "statusline_style": Setting("mixed", "RSI_STATUSLINE_STYLE"),
    "review": Setting("rules", "RSI_REVIEW", choices=("rules", "all")),
    "retrieval.top_n": Setting(5, "RSI_TOP_N"),
    "retrieval.token_budget": Setting(2000, "RSI_TOKEN_BUDGET"),
    "dedup.overlap_threshold": Setting(0.6),
    "dedup.block_on_promote": Setting(False),
    "masking.extra_rules": Setting([]),
    "embedding.endpoint": Setting(
        "", "RSI_EMBEDDING_ENDPOINT MEMFLYWHEEL_EMBEDDING_ENDPOINT MEMFLYWHEEL_EMBEDDING_BASE_URL"
    ),
    "embedding.api_key": Setting("", "RSI_EMBEDDING_API_KEY MEMFLYWHEEL_EMBEDDING_API_KEY"),
    "embedding.model": Setting("text-embedding-3-small", "RSI_EMBEDDING_MODEL MEMFLYWHEEL_EMBEDDING_MODEL"),
}


def read_user_settings() -> Json:
    path = os.path.join(user_folder(), "config.yaml")
    return {key: parse_setting(key, value, path) for key, value in read_dotted(path).items()}


def read_project_settings(path: str) -> Json:
    """This file travels with the repository, so it may hold no secret and name no endpoint."""
    values = read_dotted(path)
    for key, value in values.items():
        if not key.startswith("masking.") and map_texts({key: value}, redact) != {key: value}:
            message = "{}: {} holds a plain secret; move it to a variable ¦ {}：{} 含有明文密钥，请改用环境变量"
            raise Error(message, path, key, code="secret")
    return {key: parse_setting(key, value, path) for key, value in values.items() if not key.startswith("embedding.")}


def parse_setting(key: str, value: object, origin: str) -> Any:
    """An unknown setting is kept as it is, for doctor to name."""
    parsed = SETTINGS[key].parse(value) if key in SETTINGS else value
    if parsed is None:
        raise Error("{}: {} cannot be {!r} ¦ {}：{} 不能是 {!r}", origin, key, value)
    return parsed


def read_dotted(path: str) -> Json:
    """A YAML file's values under keys such as "retrieval.top_n"."""
    return non_empty(flatten(parse_yaml_map(read_text(path), path)))


def flatten(values: Json, prefix: str = "") -> Json:
    flat: Json = {}
    for key, value in values.items():
        name = prefix + usual_key(key)
        flat.update(flatten(value, name + ".") if isinstance(value, dict) else {name: value})
    return flat


def set_dotted(values: Json, name: str, value: object) -> None:
    """Set what `flatten` calls `name`, in the place and spelling that it has. None takes it out."""
    for key, held in values.items():
        if name.startswith(usual_key(key) + ".") and isinstance(held, dict):
            set_dotted(held, name.removeprefix(usual_key(key) + "."), value)
            if not held:
                del values[key]
            return
    set_or_remove(values, next((key for key in values if usual_key(key) == name), name), value)


def usual_key(key: str) -> str:
    """A key in the spelling that the code uses: "top_n" for "Top-N"."""
    return key.strip().lower().replace("-", "_").replace(" ", "_")


def choose_language(*choices: str) -> str:
    """The first of the choices that names one, else the system's."""
    for choice in choices:
        if (code := choice.strip().lower()[:2]) in ("zh", "en"):
            return code
    system = next(filter(None, map(os.environ.get, ("LC_ALL", "LC_MESSAGES", "LANG"))), "")
    return "zh" if system.lower().startswith("zh") else "en"


def language_outside(chosen: str) -> str:
    """The language where no project's settings are at hand."""
    return choose_language(chosen, os.environ.get("RSI_LANG", ""))


# ---- The workspace ---------------------------------------------------------------------------------------------------


class Workspace:
    """Where a project's files are. Every path into the store is made here."""

    def __init__(self, root: str, lang: str = "") -> None:
        self.root = os.path.realpath(root)
        self.chosen_lang = lang
        self.main = main_checkout(self.root)
        self.private = os.path.join(self.main, ".rsi")  # untracked files, which all worktrees share
        borrows = (
            self.main != self.root and has_store(self.main) and list_folder(f"{self.root}/.rsi") in ([], [LAUNCHER])
        )
        self.shared = self.private if borrows else os.path.join(self.root, ".rsi")  # tracked files
        self.memo: dict[str, tuple[object, Any]] = {}

    @property
    def exists(self) -> bool:
        return has_store(os.path.dirname(self.shared))

    def base(self, relative: str) -> str:
        folder = relative + "/"
        if not folder.startswith(UNTRACKED):
            return self.shared
        return self.interim_folder if folder.startswith(READERS_FILES) and self.is_stashed() else self.private

    def is_stashed(self) -> bool:
        """Whether `git stash --all` has taken the untracked files. It keeps them in a stash's third parent."""
        if os.path.isdir(f"{self.private}/cache") or not self.git_folder:
            return False

        stash_log = f"{self.git_folder}/logs/refs/stash"
        return os.path.exists(stash_log) and self.cached("stashed", [stash_log], lambda: self.ask_stashes(stash_log))

    def ask_stashes(self, stash_log: str) -> bool:
        """A yes is noted for as long as the stashes stay the same, since asking git doubles a hook's time."""
        note = f"{self.interim_folder}/stashed-{file_signature(stash_log)}"
        if os.path.exists(note):
            return True
        stashes = (self.git("stash", "list", "--format=%P") or "").splitlines()
        untracked = [tree for parents in stashes for tree in parents.split()[2:]]
        if not any(self.git("ls-tree", tree, ".rsi/cache", ".rsi/logs", ".rsi/state") for tree in untracked):
            return False
        with suppress(OSError):
            write_file(note, "", durable=False)
        return True

    @cached_property
    def folder_in_git(self) -> str:
        """This store's own place in git's folder, which no cleaning reaches; "" outside git."""
        git = self.git_folder
        return git and f"{git}/rsi/{crc32(os.fsencode(os.path.relpath(self.main, git))):08x}"

    @property
    def interim_folder(self) -> str:
        return os.path.join(os.path.realpath(self.folder_in_git), "interim")

    def path(self, relative: str) -> str:
        """A path in the store, confined to it."""
        return confined(self.base(relative), relative)

    def unresolved(self, relative: str) -> str:
        """A path in the store with no link followed or refused: to look at a file's state, or if a scan vetted it."""
        return f"{self.base(relative)}/{relative}"

    def file(self, relative: str) -> str:
        """A path in the repository, confined to it."""
        return confined(self.root, relative)

    def relative(self, path: str, start: str = "") -> str:
        """A path as the repository names it, in any of its worktrees; "" if it lies outside."""
        if "\0" in path:
            return ""
        named = os.path.join(start or self.root, os.path.expanduser(path))
        full = os.path.realpath(encode(named).decode().replace("\0", ""))  # as the system can spell it
        checkout = next((folder for folder in ancestors(full) if os.path.exists(f"{folder}/.git")), "")
        root = checkout if checkout and main_checkout(checkout) == self.main else self.root
        return full[len(root) + 1 :].replace(os.sep, "/") if is_within(root, full) else ""

    def cached(self, key: str, paths: list[str], compute: Callable[[], T]) -> T:
        """What `compute` gives, kept until one of the files changes. A file's clock is coarse, so a new one is reread."""
        state = [file_signature(path) for path in paths]
        if key not in self.memo or self.memo[key][0] != state:
            settled = not any(map(just_changed, paths))
            self.memo[key] = (state if settled else None, compute())
        result: T = self.memo[key][1]
        return result

    @property
    def config(self) -> Json:
        """The value of each of SETTINGS."""
        files = [f"{user_folder()}/config.yaml", f"{self.root}/rsi-boot.yaml", self.unresolved("config.yaml")]
        return self.cached("config", files, self.read_config)

    def read_config(self) -> Json:
        values = {key: setting.default for key, setting in SETTINGS.items()}
        values.update(read_user_settings())
        if can_be_project(self.root):
            values.update(read_project_settings(self.file("rsi-boot.yaml")))
            values.update(read_project_settings(self.path("config.yaml")))
        for key, setting in SETTINGS.items():
            if name := next(filter(os.environ.get, setting.variables.split()), ""):
                values[key] = parse_setting(key, os.environ[name], name)
        return values

    @property
    def lang(self) -> str:
        try:
            return choose_language(self.chosen_lang, os.environ.get("RSI_LANG", ""), self.config["lang"])
        except (Error, OSError):
            return language_outside(self.chosen_lang)

    def say(self, message: str, *values: object) -> str:
        return translate(self.lang, message, *values)

    def scrub(self, value: T) -> T:
        """Any JSON value, redacted by the configured rules and the built-in shapes."""
        result: T = map_texts(value, partial(redact_with, self.config["masking.extra_rules"]))
        return result

    def mask(self, value: T) -> T:
        """As `scrub`, for what must be read even while the configuration is broken."""
        try:
            return self.scrub(value)
        except (Error, OSError):
            result: T = map_texts(value, redact)
            return result

    @property
    def masking_rules(self) -> list[Json]:
        """Those of the configuration; none while it is broken."""
        with suppress(Error, OSError):
            return list(self.config["masking.extra_rules"])
        return []

    def start(self) -> None:
        """Make sure that private files may be written, and that git ignores them. No tracked file comes of this."""
        if not can_be_project(self.root) or self.shared == user_folder():
            message = (
                "{} is not a project; set RSI_PROJECT_ROOT or --project-root ¦ "
                "{} 不是项目目录，请设置 RSI_PROJECT_ROOT 或 --project-root"
            )
            raise Error(message, self.root, code="no_project")
        identity = self.path("identity.json")
        version = self.cached("format", [identity], lambda: as_amount(dig(parse_json(read_text(identity)), "format")))
        if version > FORMAT:
            message = "this store has format {:g}; update rsi.py before writing to it ¦ 此存储的格式为 {:g}，请先升级 rsi.py 再写入"
            raise Error(message, version, code="newer_format")
        os.makedirs(self.shared, exist_ok=True)
        if not self.is_excluded() and not os.path.exists(f"{self.private}/.gitignore"):
            write_file(confined(self.private, ".gitignore"), GITIGNORE)

    def start_sharing(self) -> None:
        """As `start`, before a tracked file is written: the store's own tracked files come with the first."""
        self.start()
        for name, text in ((".gitignore", GITIGNORE), ("identity.json", IDENTITY)):
            if not os.path.exists(self.path(name)):
                write_file(self.path(name), text)

    @cached_property
    def git_folder(self) -> str:
        """That of the checkout which holds the private files; "" outside git."""
        return git_folder_of(self.main)

    @property
    def exclude_file(self) -> str:
        """git's list of what to ignore in this clone, on every branch and in every worktree."""
        return self.git_folder and os.path.join(common_git_folder(self.git_folder), "info", "exclude")

    def is_excluded(self) -> bool:
        """Whether that list has our private files, after adding them if it can be written."""

        def exclude() -> bool:
            if EXCLUDED_HEAD not in read_text(self.exclude_file):
                append_line(self.exclude_file, EXCLUDED)
            return True

        with suppress(Error, OSError):
            return bool(self.git_folder) and self.cached("excluded", [self.exclude_file], exclude)
        return False

    def load(self, name: str) -> Json:
        """One of our state files. A damaged one reads as empty, and the next save replaces it."""
        try:
            return as_dict(parse_json(read_bytes(self.path(name), MAX_STATE)))
        except (Error, OSError):
            return {}

    def peek(self, name: str) -> Json:
        """As `load`, for readers that come often and change nothing."""
        return self.cached(name, [self.unresolved(name)], lambda: self.load(name))

    def save(self, name: str, value: Json, precious: bool = False) -> None:
        """A `precious` file cannot be made again: it is synced to disk, and a damaged one is kept beside it."""
        self.start()
        path = self.path(name)
        if precious and os.path.exists(path) and parse_json(read_bytes(path, MAX_STATE)) is None:
            move_file(path, f"{path}.damaged")
        write_file(path, to_json(value), durable=precious)

    def git(self, *arguments: str, wait: float = GIT_WAIT) -> str | None:
        """What git prints; None if it fails or is missing."""
        printed = self.git_bytes(*arguments, wait=wait)
        return None if printed is None else printed.decode("utf-8", "replace")

    def git_bytes(self, *arguments: str, wait: float = GIT_WAIT) -> bytes | None:
        import subprocess

        try:
            done = subprocess.run(
                [*GIT, *arguments], cwd=self.root, capture_output=True, stdin=subprocess.DEVNULL, timeout=wait
            )
        except (OSError, ValueError, subprocess.TimeoutExpired):
            return None
        return None if done.returncode else done.stdout

    def git_opening(self, limit: int, wait: float, *arguments: str) -> bytes:
        """The first bytes of what git prints in that time. A partial clone fetches nothing for them."""
        from subprocess import DEVNULL, PIPE, Popen
        from threading import Timer

        offline = {**os.environ, "GIT_NO_LAZY_FETCH": "1", "GIT_ALLOW_PROTOCOL": "none"}
        try:
            git = Popen([*GIT, *arguments], cwd=self.root, env=offline, stdin=DEVNULL, stdout=PIPE, stderr=DEVNULL)
        except OSError:
            return b""
        timer = Timer(wait, git.kill)
        timer.start()
        with git:
            try:
                return git.stdout.read(limit) if git.stdout else b""
            finally:
                timer.cancel()
                git.kill()


class SpareCopies:
    """Personal memories and candidates once more, in git's own folder, which `git clean` does not touch.

    The copies follow the files, also when a person deletes one. If SPARE_MARK has gone too, the store was cleaned: the
    copies are then set aside until they are restored.
    """

    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace

    @property
    def folder(self) -> str:
        return self.workspace.folder_in_git

    @property
    def was_cleaned(self) -> bool:
        return not all(os.path.exists(self.workspace.unresolved(folder + SPARE_MARK)) for folder in PRIVATE_MEMORY)

    def follow(self, path: str) -> None:
        """Make the copy of a memory's file as that now is. A failure here must not fail what the caller is doing."""
        if not (path.startswith(PRIVATE_MEMORY) and self.folder):
            return
        if self.workspace.is_stashed() and not os.path.exists(self.workspace.unresolved(path)):
            return
        place = os.path.dirname(path) if path.endswith("/SKILL.md") else path  # a skill has other files
        with suppress(Error, OSError):
            self.set_aside_if_cleaned()
            for name in {*files_at(self.workspace.private, place), *files_at(f"{self.folder}/kept", place)}:
                self.copy(name)

    def copy(self, name: str) -> None:
        source = self.workspace.path(name)
        target = f"{self.folder}/kept/{name}"
        if not os.path.isfile(source):
            os.remove(target)
        elif read_bytes(source) != read_bytes(target):
            write_file(target, read_bytes(source), durable=False)
            os.chmod(target, os.stat(source).st_mode)

    def set_aside_if_cleaned(self) -> None:
        if self.was_cleaned:
            for name in files_at(f"{self.folder}/kept", "memory"):
                if not os.path.exists(self.workspace.unresolved(name)):
                    move_file(f"{self.folder}/kept/{name}", f"{self.folder}/lost/{name}")
            self.workspace.start()
            for folder in PRIVATE_MEMORY:
                write_file(self.workspace.path(folder + SPARE_MARK), "", durable=False)

    def lost(self) -> dict[str, str]:
        """The copy of each file that a cleaning removed, by its path in the store."""
        if not self.folder:
            return {}
        folders = [f"{self.folder}/lost", f"{self.folder}/kept"] if self.was_cleaned else [f"{self.folder}/lost"]
        copies = {name: f"{folder}/{name}" for folder in folders for name in files_at(folder, "memory")}
        return {name: copy for name, copy in copies.items() if not os.path.exists(self.workspace.unresolved(name))}

    def discard(self, part: str = "") -> None:
        """Remove all that the store has in git's folder, or one part of it, such as the "lost" copies."""
        from shutil import rmtree

        if self.folder and os.path.isdir(f"{self.folder}/{part}"):
            rmtree(f"{self.folder}/{part}")


def files_at(base: str, place: str) -> list[str]:
    """The file at a place below `base`, or all in the folder there, as paths from `base`."""
    if os.path.isfile(f"{base}/{place}"):
        return [place]
    paths = (f"{folder}/{name}" for folder, _, names in os.walk(f"{base}/{place}") for name in names)
    return sorted(
        path[len(base) + 1 :].replace(os.sep, "/") for path in paths if not path.endswith((".tmp", SPARE_MARK))
    )


def redact_with(rules: list[Json], text: str) -> str:
    for rule in rules:
        pattern = as_text(rule["pattern"])
        try:
            text = re.sub(pattern, as_text(rule.get("replacement")) or REDACTED, text)
        except re.error as error:
            raise Error("masking.extra_rules: {}: {}", pattern, error) from None
    return redact(text)


def just_changed(path: str) -> bool:
    """Whether a second change could still follow within the same tick of the file system's clock, unseen."""
    try:
        return abs(time.time() - os.lstat(path).st_mtime) < CLOCK_TICK
    except OSError:
        return False


# ======================================================================================================================
# Rule files: the rules that a repository already keeps for its agents
#
# `repository_files` and RULE_FILE find them, and `split_passages` cuts Markdown into pieces that a memory can cite.
# ======================================================================================================================

RULE_FILE = (  # AGENTS.md, web/CLAUDE.md, .cursor/rules/api.mdc; not the rsi-* files, which we write
    r"(?i)(?:^|/)(?:(?:agents|claude|gemini|qwen)\.md|\.(?:cursor|windsurf|cline)rules|copilot-instructions\.md"
    r"|\.(?:cursor|claude|qwen)/rules/(?!rsi-).*\.mdc?|\.github/instructions/.*\.md)$"
)
FOREIGN_FOLDERS = word_set(
    """.git .rsi node_modules vendor third_party __pycache__ .venv venv dist build target coverage artifacts .idea .next
    .nuxt .turbo .worktrees fixtures testdata"""
)

IMPORT = r"(?<![^\s(])@([^\s`)]*[^\s`).,;:])"  # "see @docs/style.md."
NO_PROSE = r"(?s)```.*?(?:```|\Z)|<!--.*?(?:-->|\Z)|`[^`\n]*`"  # code and comments


def imports_in(text: str) -> list[str]:
    """The paths that a rule file asks its host to load as well."""
    return unique(re.findall(IMPORT, re.sub(NO_PROSE, " ", text))) if "@" in text else []


def is_rule_file(path: str) -> bool:
    return bool(re.search(RULE_FILE, path))


def repository_files(workspace: Workspace, include: Sequence[str] = ()) -> list[str]:
    """The repository's own files: not ignored, vendored or built, unless they are in a folder named in `include`."""
    if (listed := workspace.git("ls-files", "-coz", "--exclude-standard")) is not None:
        paths = {path for path in listed.split("\0") if path and FOREIGN_FOLDERS.isdisjoint(path.split("/")[:-1])}
    else:
        ignored = re.findall(r"(?m)^[^#\s]\S*", read_text(workspace.file(".gitignore")))
        paths = {path for path in files_below(workspace, workspace.root) if not globs_take(ignored, path)}
    for folder in include:
        paths.update(files_below(workspace, workspace.file(folder)))
    return sorted(paths, key=lambda path: (path.count("/"), path))


def files_below(workspace: Workspace, top: str) -> Iterator[str]:
    for folder, folders, names in os.walk(top):
        folders[:] = set(folders) - FOREIGN_FOLDERS
        for name in names:
            yield os.path.relpath(f"{folder}/{name}", workspace.root).replace(os.sep, "/")


# ---- Markdown passages -----------------------------------------------------------------------------------------------

BLOCK_BEGIN = "<!-- rsi-boot:begin -->"  # rsi-boot's markers, so that we take its block over
BLOCK_END = "<!-- rsi-boot:end -->"
HIDDEN_SPAN = (  # our own block, and comments
    rf"(?s){BLOCK_BEGIN}.*?(?:{BLOCK_END}|\Z)|(?:\A|(?<=\n))<!--.*?(?:-->|\Z)|(?<!`)<!--.{{0,500}}?-->"
)
LIST_MARK = r"(?:[-*+•]|\d{1,3}[.)])\s+(?:\[[ xX]\] )?|\d{1,3}、"  # "- ", "1. [x] ", "1、"
HEADING = r"#{1,6}(?:\s+|(?=[^\0-\x7f]))(.*)"  # "## Tests", "##测试"
DIVIDER = r"[-=*_~^|: ]{3,}"  # "---", "|:--|--|"
COLONS = (":", "：")
MAX_EXAMPLE = 600  # characters of a code block that stays with its passage


@record
class Passage:
    heading: str
    text: str
    line: int
    lead: str = ""  # the line that introduces its list, as in "Never:"


@record
class MarkdownLine:
    number: int
    text: str
    is_code: bool = False  # a whole code block


def passage_mark(text: str) -> str:
    """What a memory's `passage` field holds."""
    return f"p{checksum(bare_letters(text)):x}"


def split_passages(markdown: str) -> list[Passage]:
    """A document's list items, table rows and paragraphs. Code belongs to the line that announces it with a colon."""
    splitter = PassageSplitter()
    for line in markdown_lines(markdown):
        splitter.take(line)
    return splitter.found


class PassageSplitter:
    def __init__(self) -> None:
        self.found: list[Passage] = []
        self.heading = ""
        self.lead = ""
        self.is_open = False  # the next line may continue the last passage
        self.margin = 0  # where the last list item's text begins

    @property
    def last_text(self) -> str:
        """Of the last passage under this heading."""
        return self.found[-1].text if self.found and self.found[-1].heading == self.heading else ""

    def take(self, line: MarkdownLine) -> None:
        text = line.text.strip()
        if line.is_code:
            if self.last_text.endswith(COLONS) and len(line.text) < MAX_EXAMPLE:
                self.found[-1].text += f"\n```\n{line.text}\n```"
        elif title := re.match(HEADING, text):
            self.begin_heading(title[1].strip("# *"))
        elif re.fullmatch(DIVIDER, text):
            if self.is_open and not self.margin and self.found[-1].line == line.number - 1:
                self.begin_heading(self.found.pop().text)  # an underlined heading, or the head of a table
        elif text:
            self.take_prose(text, len(line.text) - len(line.text.lstrip()), line.number)
            return
        self.is_open = False

    def begin_heading(self, heading: str) -> None:
        self.heading = heading
        self.lead = ""

    def take_prose(self, text: str, indent: int, number: int) -> None:
        mark = re.match(LIST_MARK, text)
        if self.is_open and not mark and not starts_anew(self.last_text, text, indent):
            gap = "" if has_chinese(self.last_text[-1] + text[0]) else " "
            self.found[-1].text += gap + text.lstrip("> ")
            return
        if mark:
            self.begin_item(indent, indent + mark.end())
            text = text[mark.end() :]
        else:
            self.lead = ""
            self.margin = 0
            if text[0] == "|":
                text = " — ".join(cell.strip() for cell in text.strip("|").split("|"))
        self.found.append(Passage(self.heading, text.lstrip("> ") or "-", number, self.lead))
        self.is_open = True

    def begin_item(self, indent: int, margin: int) -> None:
        if self.last_text.rstrip("*").endswith(COLONS):
            self.lead = self.last_text if indent >= self.margin else ""
        elif margin < self.margin:
            self.lead = ""
        self.margin = margin


WRAPPED_LINE = range(60, 4001)  # the lengths of a line that an editor may have wrapped


def starts_anew(before: str, line: str, indent: int) -> bool:
    """Whether a line is a table's row or a rule of its own, as in a file of one rule a line, and not a wrapped one."""
    if line[0] == "|":
        return True
    ended = before.endswith("。") or len(before) not in WRAPPED_LINE
    return ended and not indent and not before.endswith((",", "，")) and not line[0].islower()


def markdown_lines(markdown: str) -> Iterator[MarkdownLine]:
    """The lines without front matter, comments or our own block."""
    _, body = split_front_matter(markdown)
    visible = re.sub(HIDDEN_SPAN, lambda span: "\n" * span[0].count("\n"), body)
    first = markdown.count("\n") - body.count("\n") + 1
    fence = ""
    code: list[str] = []
    for number, line in enumerate(visible.expandtabs(4).split("\n"), first):
        text = line.strip()
        if fence and text.startswith(fence):
            yield MarkdownLine(number, "\n".join(code), is_code=True)
            fence = ""
        elif fence:
            code.append(text)
        elif text.startswith(("```", "~~~")) and "`" not in text.lstrip("`"):
            fence = text[:3]
            code = []
        else:
            yield MarkdownLine(number, line.replace("\xa0", " "))


# ======================================================================================================================
# Memories: the record, and the Markdown file that holds it
#
# `parse_memory` reads a file, `render_memory` writes a new one and `edited_memory` changes one. `memory_path` says where it
# belongs. Nothing here does I/O.
# ======================================================================================================================

ACTIVE = "active"
PENDING = "pending_review"
ARCHIVED = "archived"
FOLDERS = {  # each type's folder, in the order in which recall presents them
    "prohibition": "prohibitions",
    "convention": "conventions",
    "documentation": "documentation",
    "pattern": "patterns",
    "teaching_case": "teaching-cases",
    "gene_case": "gene-map",
    "episode": "episodes",
    "skill": "skills",
}
TYPES = tuple(FOLDERS)
TYPE_ALIASES = {
    **dict.fromkeys(("experience", "rule", "constraint", "约定"), "convention"),
    **dict.fromkeys(("decision", "fact", "architecture", "faq", "文档"), "documentation"),
    "lesson": "teaching_case",
    "禁止项": "prohibition",
}
RULES = ("prohibition", "convention")
LESSONS = ("teaching_case", "gene_case")
BAN_FIELDS = ("deny_command", "deny_path", "deny_text")  # they bind only on a prohibition
GUARD_FIELDS = (*BAN_FIELDS, "deny_regex", "require_command", "require_change")
GUARD_OPTIONS = ("before", "when", "unless", "branches", "ask", "agents_only")  # unknown fields, if there is no guard
GUARD_EXAMPLES = ("must_stop", "must_pass")
GUARD_PARTS = (*GUARD_FIELDS, *GUARD_OPTIONS, *GUARD_EXAMPLES)
PATTERN_FIELDS = ("deny_regex", "when", "unless")
LITERAL_FIELDS = ("deny_text", *PATTERN_FIELDS)  # whose commas and spaces count
SWITCH_FIELDS = ("ask", "agents_only")
LIST_FIELDS = ("tags", "roles", "terms", "paths", "cites", "refs", "supersedes", *GUARD_FIELDS)
KEYS_OF_WORDS = ("cites", "passage", "edited")  # that change along with the content
TEXT_FIELDS = word_set("id type title name description domain source position trigger_condition expiry_condition")
LAPSED = ("expire", "relearn")  # retirements that are no verdict: such a memory may be learned again
YAML_SUFFIXES = (".yaml", ".yml")  # of a memory that is all fields, as rsi-boot wrote them
# What hosts read at the top of a skill's front matter, beside its name and description.
SKILL_KEYS = word_set(
    """license compatibility allowed-tools disable-model-invocation user-invocable argument-hint arguments when_to_use
    model effort context agent hooks shell"""
)
SKILL_FILES = ("SKILL.md", "skill.yaml")
RUN_TAG = "bootstrap_run_id:"
PACK_TAG = "pack_id:"
MAX_TITLE = 120  # characters that are shown in a list
MAX_CONTENT = 20_000  # characters
USUAL_WEIGHT = 2  # of a lesson, on rsi-boot's scale
BINDING_WEIGHT = 8  # from here on a lesson counts as a constraint
TAUGHT_WEIGHT = 10  # of one that the user taught

MEMORY_ID = r"[a-z0-9][a-z0-9_.-]{0,63}"
GUARD_LINE = rf"(?m)^(?:{'|'.join(GUARD_FIELDS)}):"
REQUIRE_KEY = r"require[sd]?[ _-]?(?:command|change)s?"  # however it is mistyped
GUARD_KEY = rf"(?im)^\W*(?:deny[ _-]?\w+|{REQUIRE_KEY})\W{{0,2}}[:：]"  # "deny_path:", likewise
LIST_ITEM = r"(?:\{[^{}]{0,200}\}|[^,，])+"  # each of "a, *.{js,ts}"
NOT_A_FILE = (
    r"^(?:\.rsi/|/|~)|:|\.\.|^[\w.-]+\.(?:com|org|net|io|dev|cn|ai)(?:/|$)"  # a trace, commit:1a2b, example.com/x
)


@record
class Guard:
    """What a rule enforces. The fields are those of its front matter, which the README explains."""

    deny_command: Sequence[str] = ()
    deny_path: Sequence[str] = ()
    deny_text: Sequence[str] = ()
    deny_regex: Sequence[str] = ()
    require_command: Sequence[str] = ()
    require_change: Sequence[str] = ()
    paths: Sequence[str] = ()
    before: Sequence[str] = ()
    when: Sequence[str] = ()  # one expression, as a rule; of several, any may match
    unless: Sequence[str] = ()
    branches: Sequence[str] = ()
    ask: bool = False
    agents_only: bool = False

    @property
    def denies_text(self) -> bool:
        return bool(self.deny_text or self.deny_regex)

    @property
    def requires(self) -> bool:
        return bool(self.require_command or self.require_change)

    @property
    def is_narrowed(self) -> bool:
        return bool(self.when or self.unless)

    @property
    def is_empty(self) -> bool:
        return not (self.deny_command or self.deny_path or self.denies_text or self.requires)


@record
class Memory:
    """One file. `fields` is the rest of its front matter, and `path` is relative to .rsi/."""

    id: str
    type: str
    status: str
    title: str
    content: str
    fields: Json = {}
    path: str = ""

    def text(self, name: str) -> str:
        return as_text(self.fields.get(name))

    def texts(self, name: str) -> list[str]:
        return as_texts(self.fields.get(name))

    def changed(self, **fields: object) -> Memory:
        return replace(self, fields={**self.fields, **fields})

    @property
    def personal(self) -> bool:
        return bool(as_flag(self.fields.get("personal")))

    @property
    def guards(self) -> dict[str, list[str]]:
        return {name: self.texts(name) for name in GUARD_FIELDS if self.fields.get(name)}

    @property
    def guard_parts(self) -> Json:
        """Its guard with the options and examples, as they are written."""
        return {name: self.fields[name] for name in GUARD_PARTS if name in self.fields} if self.guards else {}

    @property
    def titled(self) -> bool:
        """Whether the title says more than the content's opening does."""
        return not bare_letters(self.content[:400]).startswith(bare_letters(self.title.rstrip("…")))

    @property
    def statement(self) -> str:
        return f"{self.title}: {self.content}".removesuffix(": ") if self.titled else self.content

    @property
    def hazard(self) -> str:
        told = list(without(self.fields, *self.guard_parts).values())
        return blocked_reason(f"{self.title}. {self.content}. {as_text(told)}")

    @property
    def skill_name(self) -> str:
        name = re.sub(r"[^a-z0-9]+", "-", (self.text("name") or self.title).lower())[:55].strip("-")
        return name or f"skill-{slug(self.id[:8])}"


def memory_type(name: str) -> str:
    """The type that a person means by this name, or ""."""
    singular = usual_key(name).removesuffix("s")
    return singular if singular in FOLDERS else TYPE_ALIASES.get(singular, "")


def known_type(name: str) -> str:
    if kind := memory_type(name):
        return kind
    raise Error("unknown type {!r}; use one of {} ¦ 未知类型 {!r}，可选：{}", name, ", ".join(TYPES))


def title_from(content: str) -> str:
    first = next(iter(split_sentences(content[:600])), "")
    return one_line(first.lstrip("# ").replace("**", "").rstrip(".。;；:："), 80)


# ---- What the fields say ---------------------------------------------------------------------------------------------


def comma_list(name: str, value: object) -> list[str]:
    """A list, also from text with commas. A guard's text is taken as typed: its commas and spaces count."""
    if name in LITERAL_FIELDS:
        return unique(as_texts(value))
    if isinstance(value, str):
        value = re.findall(LIST_ITEM, value)
    return unique(item.strip() for item in as_texts(value))


def tidy_fields(fields: Json) -> Json:
    return non_empty(
        {name: comma_list(name, value) if name in LIST_FIELDS else value for name, value in fields.items()}
    )


def memory_parts(memory: Memory | None, names: Iterable[str]) -> Json:
    """These of a memory's attributes and fields, by name."""
    held = {**memory.fields, **vars(memory)} if memory else {}
    return {name: held.get(name) for name in names}


def with_parts(memory: Memory, parts: Json) -> Memory:
    attributes: Json = {name: as_text(value) for name, value in parts.items() if name in vars(memory)}
    return replace(memory.changed(**without(parts, *attributes)), **attributes)


def is_phrase(term: str) -> bool:
    """A term in double quotes matches only as a whole."""
    return term.startswith('"')


def source_file(memory: Memory) -> str:
    """The repository file that a memory cites as its source; "" for a trace, a URL, a commit or a label."""
    source = (memory.text("source") or as_text(dig(memory.fields, "extra", "source_url"))).partition("#")[0]
    if re.search(NOT_A_FILE, source):
        return ""
    has_suffix = re.search(r"\.[A-Za-z]\w{0,11}$", source)
    return source if has_suffix or "passage" in memory.fields else ""


def source_heading(memory: Memory) -> str:
    return memory.text("source").partition("#")[2]


def tag_value(memory: Memory, prefix: str) -> str:
    """The rest of the tag that begins so, such as RUN_TAG."""
    return next((tag.removeprefix(prefix) for tag in memory.texts("tags") if tag.startswith(prefix)), "")


def times_seen(memory: Memory) -> int:
    return int(as_number(memory.fields.get("seen")) or 1)


def lesson_error(memory: Memory) -> str:
    """The error that a lesson is about. rsi-boot keeps it in the payload."""
    payload = memory.fields.get("payload")
    old = dig(payload, "error_signature") or dig(payload, "trigger", "error_signature")
    return memory.text("error_signature") or as_text(old)


def lesson_weight(memory: Memory) -> int:
    payload = memory.fields.get("payload")
    weight = memory.fields.get("weight") or dig(payload, "weight") or dig(payload, "fix_and_learn", "gene_map_weight")
    return int(as_number(weight) or USUAL_WEIGHT)


# ---- Its guard ---------------------------------------------------------------------------------------------------------


def written_guard(memory: Memory) -> Guard:
    """As its fields say, whether or not all of it can bind."""
    if not memory.guards:
        return Guard()
    parts: Json = {name: comma_list(name, memory.fields.get(name)) for name in vars(Guard())}
    parts.update({name: bool(as_flag(memory.fields.get(name))) for name in SWITCH_FIELDS})
    return Guard(**parts)


def binding_guard(memory: Memory) -> Guard:
    """Without what `guard_faults` finds. A `when` or `unless` that cannot be used leaves the guard wider, not off."""
    guard = written_guard(memory)
    if guard.is_empty or memory.type not in RULES:
        return Guard()
    parts = vars(guard)
    parts.update({name: [pattern for pattern in parts[name] if not pattern_fault(pattern)] for name in PATTERN_FIELDS})
    if memory.type != "prohibition":
        parts.update(dict.fromkeys(BAN_FIELDS, ()))
    return Guard() if guard.is_empty else guard


def guard_faults(memory: Memory) -> Iterator[Error]:
    """What keeps a part of its guard from binding as it is written."""
    for key in memory.fields:
        if key.startswith("require") and key not in GUARD_FIELDS and re.fullmatch(REQUIRE_KEY, key):
            yield Error(
                "{} is unknown; write require_command or require_change ¦ 无法识别 {}；应写作 require_command 或 require_change",
                key,
            )
    if not memory.guards:
        return
    if misplaced := misplaced_guard(memory):
        yield misplaced
    for name in SWITCH_FIELDS:
        if name in memory.fields and as_flag(memory.fields[name]) is None:
            yield Error("{} must be true or false ¦ {} 只能是 true 或 false", name)
    for name in PATTERN_FIELDS:
        for pattern in memory.texts(name):
            if fault := pattern_fault(pattern):
                yield Error("{} `{}`: {} ¦ {} `{}`：{}", name, one_line(pattern, 100), fault)


def misplaced_guard(memory: Memory) -> Error | None:
    if memory.type != "prohibition" and (bans := [name for name in BAN_FIELDS if name in memory.guards]):
        message = (
            "only a prohibition can carry {}; make its type prohibition ¦ 只有禁止项可以带 {}；请把类型设为 prohibition"
        )
        return Error(message, bans[0])
    if memory.guards and memory.type not in RULES:
        return Error("only a prohibition or a convention can carry a guard ¦ 只有禁止项和约定可以带守卫")
    return None


# ---- The file --------------------------------------------------------------------------------------------------------


def parse_memory(path: str, text: str) -> Memory:
    """A Markdown memory, or one of rsi-boot's YAML files. The folder decides the status."""
    name = f".rsi/{path}"
    fields, body = read_front_matter(name, text)
    respell_keys(fields)
    check_guard_keys(name, fields)
    if os.path.basename(path) in SKILL_FILES:
        fields = {**as_dict(fields.pop("metadata", None)), **fields}
    status, place = status_and_place(path)
    if status == ACTIVE:
        fields["personal"] = True if path.startswith("memory/local/") else None
    kind = memory_type(as_text(fields.pop("type", ""))) or folder_type(place)
    title, content = take_title_and_content(fields, body)
    if not (title or content.strip()) or "\0" in text:
        raise Error("{}: empty, or not text; fill or remove it ¦ {}：内容为空或不是文本，请补全或删除", name)
    identity = as_text(fields.pop("id", "")).strip().lower()
    if not re.fullmatch(MEMORY_ID, identity):
        identity = derived_id(identity or place)
    fields = tidy_fields(without(fields, "status", "path"))
    return Memory(identity, kind, status, title or title_from(content), content, fields, path)


def read_front_matter(name: str, text: str) -> tuple[Json, str]:
    """The fields and the body."""
    if conflict := ">>>>>>>" in text and re.search(r"(?m)^<{7}(?: |$)", text):
        message = "{}:{}: merge conflict markers; resolve them ¦ {}:{}：存在合并冲突标记，请先解决"
        raise Error(message, name, text.count("\n", 0, conflict.start()) + 1)
    front, body = split_front_matter(text)
    if front is not None:
        return parse_yaml_map(front, name, 2), body
    if name.endswith(YAML_SUFFIXES):
        return parse_yaml_map(text, name), ""
    if re.match(r"\s{0,9}---\s{1,9}[\w-]{1,30}:", text):
        raise Error("{}:1: the front matter has no closing --- ¦ {}:1：文件头缺少结尾的 ---", name)
    return {}, body


def respell_keys(fields: Json) -> None:
    """Read "Deny-Path" as deny_path. A field that we do not know keeps its spelling."""
    known = known_keys(fields)
    for key in list(fields):
        if usual_key(key) != key and usual_key(key) in known:
            fields[usual_key(key)] = fields.pop(key)


def known_keys(fields: Json) -> set[str]:
    has_guard = any(usual_key(key) in GUARD_FIELDS for key in fields)
    return {*LIST_FIELDS, *TEXT_FIELDS, *(GUARD_PARTS if has_guard else ())}


def check_guard_keys(name: str, fields: Json) -> None:
    """A misspelt guard would be off, and so would one that YAML took for a comment."""
    for key, value in fields.items():
        empty = value is None or (isinstance(value, list) and None in value)
        if key.startswith("deny") and (empty or key not in GUARD_FIELDS):
            message = (
                "{}: {} is empty or unknown; use {}, and quote text with # ¦ "
                "{}：{} 为空或无法识别；请用 {}，含 # 的文本要加引号"
            )
            raise Error(message, name, key, " / ".join(field for field in GUARD_FIELDS if field.startswith("deny")))


def status_and_place(path: str) -> tuple[str, str]:
    """The status that a path stands for, and the rest of the path, which is the same whatever the status."""
    place = path.removeprefix("memory/").removeprefix("local/")
    for folder, status in (("pending/", PENDING), ("archive/", ARCHIVED)):
        if place.startswith(folder):
            return status, place.removeprefix(folder)
    return ACTIVE, place


def folder_type(place: str) -> str:
    folder = place.partition("/")[0].lower()
    return next((kind for kind in TYPES if FOLDERS[kind] == folder), "documentation")


def take_title_and_content(fields: Json, body: str) -> tuple[str, str]:
    """Either may be a field, which is then taken out of `fields`."""
    content = body.strip("\n").rstrip() or as_text(fields.pop("content", "") or fields.pop("body", ""))
    title = as_text(fields.pop("title", "") or fields.get("name"))
    return (title, content) if title else split_heading(content)


def split_heading(markdown: str) -> tuple[str, str]:
    """The top-level heading that a text begins with, or "", and the rest."""
    if not markdown.startswith("# "):
        return "", markdown
    heading, _, rest = markdown.removeprefix("# ").partition("\n")
    return heading.strip(), rest.strip()


def render_memory(memory: Memory) -> str:
    front: Json = {"id": memory.id, "type": memory.type, "title": memory.title, **memory.fields}
    if memory.type == "skill":  # the Agent Skills format allows keys of our own only under "metadata"
        description = front.pop("description", memory.title)
        front.pop("name", None)
        for_hosts = {key: value for key, value in front.items() if key in SKILL_KEYS}
        metadata = without(front, *SKILL_KEYS)
        front = {"name": memory.skill_name, "description": description, **for_hosts, "metadata": metadata}
    return f"---\n{dump_yaml(front)}---\n{memory.content}\n"


def edited_memory(text: str, old: Memory, new: Memory) -> str:
    """The text of `old`'s file, changed only as far as it takes to read as `new`."""
    front, body = split_front_matter(text)
    opening = text[: text.index("\n", text.index("---")) + 1] if front is not None else ""
    closing = text[len(opening) + len(front or "") : len(text) - len(body)]
    values = parse_yaml_map(front or "", new.path)
    body = edited_body(body, old, new)
    if body and not closing.endswith("\n") and front is not None:
        closing += "\n"
    changes = front_matter_changes(parse_memory(new.path, f"{opening}{front or ''}{closing}{body}"), old, new)
    if not changes:
        return f"{opening}{front or ''}{closing}{body}"
    for name, value in changes.items():
        set_front_value(values, name, value, is_skill=new.path.endswith("/SKILL.md"))
    # Apart from the keys that new words change, so that two branches' edits of one memory merge.
    before_key = "" if changes.keys() <= set(KEYS_OF_WORDS) else "created_at"
    front = edited_yaml(front or "", values, f".rsi/{old.path}", before_key)
    return (opening or "---\n") + front + (closing or "---\n") + body


def edited_body(body: str, old: Memory, new: Memory) -> str:
    """The blank lines around the content stay, and so does a heading that serves as the title."""
    start = body.rfind(old.content) if old.content else len(body.rstrip())
    if start < 0:  # the content is a field, and a body takes its place
        return body if new.content == old.content else f"{new.content}\n"
    before = body[:start]
    if old.title != new.title and split_heading(before.strip("\n"))[0] == old.title:
        before = before.replace(old.title, new.title, 1)
    if before and new.content and not old.content:
        before += "\n\n"
    return before + new.content + body[start + len(old.content) :]


def front_matter_changes(read: Memory, old: Memory, new: Memory) -> Json:
    """The keys to set, or with None to take out, in a file that is `read` otherwise than `new`."""
    held = {"id": read.id, "type": read.type, **read.fields}
    wanted = {"id": new.id, "type": new.type, **new.fields}
    follows_content = new.title == old.title == title_from(old.content) and read.content == new.content
    if not follows_content:
        held["title"] = read.title if read.content == new.content else None
        wanted["title"] = new.title
    return {name: wanted.get(name) for name in {**wanted, **held} if wanted.get(name) != held.get(name)}


def set_front_value(values: Json, name: str, value: object, is_skill: bool) -> None:
    """Under the key as its author spelled it. The Agent Skills format wants our keys under "metadata"."""
    spellings = [key for key in values if usual_key(key) == name and name in known_keys(values)]
    key = spellings[0] if spellings else name
    if is_skill and key not in (*values, "name", "description", *SKILL_KEYS):
        values["metadata"] = as_dict(values.get("metadata"))
        set_front_value(values["metadata"], name, value, is_skill=False)
    else:
        set_or_remove(values, key, value)


def memory_path(memory: Memory) -> str:
    name = slug(memory.id[:8])
    if memory.type != "skill":
        return f"{memory_folder(memory)}/{slug(memory.title)}--{name}.md"
    if memory.status == ACTIVE:
        return f"{memory_folder(memory)}/{memory.skill_name}/SKILL.md"
    return f"{memory_folder(memory)}/{memory.skill_name}--{name}/SKILL.md"


def memory_folder(memory: Memory) -> str:
    """What a person never shared stays out of tracked folders."""
    if memory.status == PENDING:
        return f"memory/pending/{FOLDERS[memory.type]}"
    if memory.status == ARCHIVED:
        return "memory/local/archive" if memory.personal or memory.fields.get("review") else "memory/archive"
    return f"memory/local/{FOLDERS[memory.type]}" if memory.personal else f"memory/{FOLDERS[memory.type]}"


# ======================================================================================================================
# Index: a cache of what the memory files say
#
# `Catalog` is the way in: it reads memories, and `Catalog.refresh` keeps its `Index` true to the files.
# ======================================================================================================================

# What an indexed file is now. WITHHELD is an active one that agents do not get: unreadable, blocked, or a bulk scan.
GONE, LIVE, WAITING, RETIRED, WITHHELD = range(5)
INDEX_VERSION = 7  # raise it when terms, columns or the shapes of secrets change
MAX_MEMORIES = 1_000_000
SMALL_STORE = 300  # files; a store of this size is checked whole at every refresh
RESCAN_RATE = 5000  # files a second: with no watch, a large store is scanned again no faster than this
UNSAVED_CHANGES = 20  # that a process which lives on keeps unsaved, beyond a fifth of the index
UNSETTLED = 1  # in place of the signature of a file that is too new for it to be trusted
POSITIONS = 1 << 24  # in one source
# rsi-boot's tags on what it copied in bulk from a repository.
BULK_SCAN_TAGS = word_set("signal:docs signal:doc-index signal:code signal:config signal:git signal:correlation")
DISTILLED_TAG = "signal:distilled"  # on what a model wrote from those copies


class Postings:
    """For each term, the documents that hold it, as `document << 8 | count`. What was saved stays packed."""

    def __init__(self, saved: dict[str, bytes]) -> None:
        self.saved_terms = saved["terms"]
        self.ends = array("I", saved["ends"])  # of each saved term's entries
        self.entries = array("I", saved["entries"])
        self.added: dict[str, array[int]] = {}

    def pack(self) -> dict[str, bytes]:
        terms = sorted({*self.terms, *self.added})
        ends = array("I")
        entries = array("I")
        for term in terms:
            entries += self.get(term)
            ends.append(len(entries))
        return {"terms": encode("\n".join(terms)), "ends": ends.tobytes(), "entries": entries.tobytes()}

    @cached_property
    def terms(self) -> list[str]:
        return self.saved_terms.decode().split()

    @cached_property
    def saved_words(self) -> str:
        return "\n".join(["", *self.terms[: bisect_left(self.terms, "\x80")], ""])

    def add(self, document: int, counts: Counter[str]) -> None:
        for term, count in counts.items():
            if term not in self.added:
                self.added[term] = array("I")
            self.added[term].append(document << 8 | min(count, 255))

    def get(self, term: str) -> array[int]:
        added = self.added.get(term, array("I"))
        at = bisect_left(self.terms, term)
        if self.terms[at : at + 1] != [term]:
            return added
        start = self.ends[at - 1] if at else 0
        return self.entries[start : self.ends[at]] + added

    def vocabulary(self) -> str:
        """Every Latin term, a line each, for searches by spelling."""
        return self.saved_words + "\n".join([*filter(str.isascii, self.added), ""])


@record
class Note:
    """What must be known of a document without reading its file. Few documents have one."""

    paths: Sequence[str] = ()
    roles: Sequence[str] = ()
    supersedes: Sequence[str] = ()
    phrases: Sequence[str] = ()
    guard: Json = {}  # the fields of the Guard that binds
    problem: str = ""
    is_off: bool = False  # it is meant as a prohibition or a guard, and does not bind as it is written
    shared_id: str = ""  # the id in its file, if another memory has that too


class Index:
    """Columns with one entry for each version of a file that was read. A changed file gets a new document number."""

    def __init__(self, data: bytes = b"", owner: str = "") -> None:
        """Empty, unless `data` is an undamaged index that `owner` saved."""
        head, saved = unpack_blobs(data, owner)
        self.paths = unpack_texts(saved["paths"])
        self.ids = unpack_texts(saved["ids"])
        self.saved_titles = saved["titles"]
        self.saved_title_terms = saved["title_terms"]
        self.signatures = array("q", saved["signatures"])  # of the files
        self.fingerprints = array("q", saved["fingerprints"])  # of the contents
        self.places = array("q", saved["places"])  # source and position in one number; 0 for none
        self.days = array("q", saved["days"])  # of creation, as YYYYMMDD
        self.lengths = array("q", saved["lengths"])  # in terms
        self.clean_texts = array("q", saved["clean_texts"])  # the file's checksum, if redaction leaves it as it is
        self.states = bytearray(saved["states"])
        self.type_ranks = bytearray(saved["type_ranks"])  # the type's place in TYPES
        self.is_question = bytearray(saved["is_question"])
        self.postings = Postings(saved)
        self.notes = {number: Note(**note) for number, note in head.get("notes", ())}
        self.folders: dict[str, int] = head.get("folders", {})  # each folder's signature when it was listed
        self.total_length: int = head.get("total_length", 0)  # of the live documents
        self.memo: dict[object, Any] = {}  # whatever was derived since the last change
        self.unsaved = 0  # changes

    def pack(self, owner: str) -> bytes:
        head = {
            "notes": [(number, set_values(note)) for number, note in self.notes.items()],
            "folders": self.folders,
            "total_length": self.total_length,
        }
        blobs = {
            "paths": pack_texts(self.paths),
            "ids": pack_texts(self.ids),
            "titles": pack_texts(self.titles),
            "title_terms": pack_texts(self.title_terms),
            "signatures": bytes(self.signatures),
            "fingerprints": bytes(self.fingerprints),
            "places": bytes(self.places),
            "days": bytes(self.days),
            "lengths": bytes(self.lengths),
            "clean_texts": bytes(self.clean_texts),
            "states": bytes(self.states),
            "type_ranks": bytes(self.type_ranks),
            "is_question": bytes(self.is_question),
            **self.postings.pack(),
        }
        return pack_blobs(head, blobs, owner)

    @cached_property
    def titles(self) -> list[str]:
        return unpack_texts(self.saved_titles)

    @cached_property
    def title_terms(self) -> list[str]:
        """The key terms of each title, with spaces between them."""
        return unpack_texts(self.saved_title_terms)

    @cached_property
    def by_path(self) -> dict[str, int]:
        return {path: number for number, path in enumerate(self.paths) if self.states[number] != GONE}

    @cached_property
    def by_place(self) -> dict[int, int]:
        return {place: number for number, place in enumerate(self.places) if self.states[number] == LIVE}

    def type_of(self, number: int) -> str:
        return TYPES[self.type_ranks[number]]

    def is_prohibition(self, number: int) -> bool:
        return self.type_of(number) == "prohibition"

    def put(self, path: str, signature: int, memory: Memory, problem: str = "") -> None:
        """Index a file. One that could not be read, or that the blocklist stops, is kept only as a problem."""
        self.drop(path)
        number = len(self.paths)
        if memory.status != ARCHIVED and (hazard := memory.hazard):
            problem = f".rsi/{path}: withheld from agents ({hazard}); reword or delete it"
        state = index_state(memory, problem)
        counts = Counter(terms_of(searchable_text(memory)))
        self.postings.add(number, counts)
        self.by_path[path] = number
        self.paths.append(path)
        self.ids.append(memory.id)
        self.titles.append(one_line(memory.title, MAX_TITLE))
        self.title_terms.append(" ".join(sorted(key_terms(self.titles[number]))))
        self.signatures.append(signature)
        self.fingerprints.append(fingerprint(memory.content or memory.title))
        self.places.append(place_in_source(memory))
        self.days.append(int(re.sub(r"\D", "", memory.text("created_at")[:10]) or 0))
        self.lengths.append(sum(count for term, count in counts.items() if term not in STOP_WORDS))
        self.clean_texts.append(0)
        self.states.append(state)
        self.type_ranks.append(TYPES.index(memory.type))
        self.is_question.append("?" in memory.content or "？" in memory.content)
        if state == LIVE:
            self.by_place[self.places[number]] = number
            self.total_length += self.lengths[number]
        note = note_on(memory, state, problem)
        if set_values(note):
            self.notes[number] = note

    def drop(self, path: str) -> None:
        self.memo.clear()
        self.unsaved += 1
        number = self.by_path.pop(path, None)
        if number is None:
            return
        if self.states[number] == LIVE:
            self.total_length -= self.lengths[number]
        self.states[number] = GONE
        self.notes.pop(number, None)

    def having(self, column: Sequence[object], value: object) -> list[int]:
        """The present documents with this value in one of the columns, active ones first."""
        found = []
        number = -1
        with suppress(ValueError):  # from `index`, after the last one
            while True:
                number = column.index(value, number + 1)
                if self.states[number] != GONE:
                    found.append(number)
        return sorted(found, key=lambda number: (self.states[number], self.type_ranks[number], self.paths[number]))

    def separate_shared_ids(self) -> None:
        """Of different memories with one id, as after a file was copied, all but one get an id from their path."""
        for number, note in self.notes.items():
            self.ids[number] = note.shared_id or self.ids[number]
            note.shared_id = ""
        counts = Counter(map(self.ids.__getitem__, self.by_path.values()))
        sharing = [n for n in self.by_path.values() if self.ids[n] and counts[self.ids[n]] > 1]
        owners: dict[tuple[str, str], int] = {}
        for number in sorted(sharing, key=self.claim_to_id):
            kind = self.type_of(number)
            owner = owners.setdefault((self.ids[number], kind if kind in LESSONS else ""), number)  # rsi-boot's pairs
            if self.states[number] != RETIRED and self.gist(number) != self.gist(owner):
                self.notes.setdefault(number, Note()).shared_id = self.ids[number]
                self.ids[number] = derived_id(status_and_place(self.paths[number])[1])

    def gist(self, number: int) -> tuple[object, ...]:
        """The same for two files of one memory."""
        return self.fingerprints[number], self.notes.get(number, Note()).guard

    def claim_to_id(self, number: int) -> tuple[bool, bool, bool, str]:
        """The least keeps it: an active one, then the one whose name ends in it."""
        path = self.paths[number]
        bears_id = f"--{self.ids[number][:8]}." in path
        return self.states[number] == RETIRED, self.states[number] == WAITING, not bears_id, path

    def superseded(self) -> set[str]:
        """The ids that a live memory replaces."""
        return {old for number, note in self.notes.items() for old in note.supersedes if old != self.ids[number]}

    def rules_off(self) -> list[str]:
        """The problem of each prohibition or guard that does not bind."""
        return sorted(note.problem for note in self.notes.values() if note.is_off)

    def problems(self) -> list[str]:
        return sorted(note.problem for note in self.notes.values() if note.problem)


def index_state(memory: Memory, problem: str) -> int:
    if memory.status == PENDING:
        return WAITING
    if memory.status == ARCHIVED:
        return RETIRED
    tags = set(memory.texts("tags"))
    in_bulk = tags & BULK_SCAN_TAGS and DISTILLED_TAG not in tags
    return WITHHELD if problem or in_bulk else LIVE


def note_on(memory: Memory, state: int, problem: str) -> Note:
    """A guard binds even while its text is withheld."""
    note = Note(problem=problem)
    if state == LIVE:
        note.paths = memory.texts("paths")
        note.roles = memory.texts("roles")
        note.supersedes = memory.texts("supersedes")
        note.phrases = list(filter(is_phrase, memory.texts("terms")))
    if memory.status == ACTIVE and memory.guards:
        note.guard = set_values(binding_guard(memory))
    if memory.status == ACTIVE and (reason := why_off(memory, problem)):
        note.is_off = True
        note.problem = reason
    return note


def why_off(memory: Memory, problem: str) -> str:
    """Why an active file that is meant to bind does not, or "". One that could not be read has no id."""
    if fault := next(guard_faults(memory), None):
        return f".rsi/{memory.path}: {fault}"
    if memory.type == "prohibition" and not memory.id:
        return problem
    if memory.type in RULES and not memory.guards and re.search(GUARD_LINE, memory.content.partition("```")[0]):
        return f".rsi/{memory.path}: a guard must stand in the front matter, between two --- lines at the top"
    return ""


def set_values(part: object) -> Json:
    return {name: value for name, value in vars(part).items() if value}


def place_in_source(memory: Memory) -> int:
    """A number that is one more for the next passage of the same source."""
    position = as_number(memory.fields.get("position"))
    if position is None:
        return 0
    return (crc32(encode(memory.text("source"))) + 1) * POSITIONS + int(position) % POSITIONS


def searchable_text(memory: Memory) -> str:
    """The text by which a memory is found. `terms` count twice."""
    terms = [term for term in memory.texts("terms") if not is_phrase(term)]
    tags = [tag for tag in memory.texts("tags") if ":" not in tag]
    labels = map(memory.text, ("description", "domain", "trigger_condition", "deny_command"))
    parts = [memory.statement[:MAX_CONTENT], lesson_error(memory), *tags, *terms, *terms, *labels]
    if source_heading(memory) != memory.title:
        parts.append(source_heading(memory))
    return "\n".join(parts)


# ---- The cache file: a checksum, a line of JSON, and blobs end to end ------------------------------------------------


def pack_blobs(head: Json, blobs: dict[str, bytes], owner: str) -> bytes:
    sizes = {name: len(blob) for name, blob in blobs.items()}
    body = b"".join([json.dumps({**head, "sizes": sizes}).encode(), b"\n", *blobs.values()])
    return b"%d\n" % crc32(body, crc32(encode(owner))) + body


def unpack_blobs(data: bytes, owner: str) -> tuple[Json, dict[str, bytes]]:
    """The head and the blobs. If the checksum is wrong, every blob is empty."""
    blobs: dict[str, bytes] = defaultdict(bytes)
    check, _, body = data.partition(b"\n")
    if check != b"%d" % crc32(body, crc32(encode(owner))):
        return {}, blobs
    line, _, body = body.partition(b"\n")
    head = as_dict(parse_json(line))
    start = 0
    for name, size in head.get("sizes", {}).items():
        blobs[name] = body[start : start + size]
        start += size
    return head, blobs


def pack_texts(texts: list[str]) -> bytes:
    return encode("\0".join([*texts, ""]))


def unpack_texts(blob: bytes) -> list[str]:
    return blob.decode().split("\0")[:-1]


# ---- Keeping it true -------------------------------------------------------------------------------------------------

IN_MODIFY = 2
INOTIFY_HEADER = 16  # bytes: the watch, a mask, a cookie and the length of the name
MEMORY_SUFFIXES = (".md", ".markdown", *YAML_SUFFIXES)
HOLDS_SECRET = (
    ".rsi/{} seems to hold a secret. Agents get it masked, but the file has it: take it out ¦ "
    ".rsi/{} 似乎含有密钥。智能体看到的是脱敏后的内容，但文件里仍有，请删除"
)
CLEANED_AWAY = (
    "{} personal memories or candidates have gone. After `git stash --all`, pop it; after `git clean`, run: rsi restore "
    "(or --discard) ¦ "
    "有 {} 条个人记忆或候选不见了。若执行过 `git stash --all`，请 pop；若执行过 `git clean`，请运行 rsi restore（或加 --discard）"
)
UUID_LENGTH = 36  # rsi-boot shows an id with hyphens


class Watch:
    """Linux's inotify. An edit in place changes no folder, so in a large store only this finds one at once."""

    def __init__(self) -> None:
        self.folders: dict[int, str] = {}
        self.stream = None
        if sys.platform == "linux":
            with suppress(ImportError, OSError, ValueError, AttributeError):
                import ctypes

                self.libc = ctypes.CDLL(None)
                self.stream = os.fdopen(self.libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC), "rb", 0)

    def __del__(self) -> None:
        if self.stream:
            self.stream.close()

    def add(self, folder: str, path: str) -> None:
        if self.stream:
            watch = self.libc.inotify_add_watch(self.stream.fileno(), os.fsencode(path), IN_MODIFY)
            self.folders[watch] = folder

    def edited(self) -> Iterator[str]:
        while self.stream and (events := self.stream.read(1 << 16)):
            at = 0
            while at < len(events):
                watch, _, _, size = array("i", events[at : at + INOTIFY_HEADER])
                at += INOTIFY_HEADER + size
                name = events[at - size : at].rstrip(b"\0")
                yield f"{self.folders.get(watch)}/{os.fsdecode(name)}"


class Catalog:
    """Reads memories, and keeps the index true to their files at a cost that does not grow with the store."""

    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self.checkout = checkout_mark(workspace.shared)
        self.cache_name = f"cache/index-{self.checkout}"
        self.spare = SpareCopies(workspace)
        self.watch: Watch | None = None
        self.refreshes = 0
        self.saw_edits = False  # of someone else's, since the last refresh
        self.scanned_at = time.monotonic()
        self.cues_stale = False  # MEMORY.md is behind, and the next write will redo it
        self.deadline = math.inf  # a hook sets one; what is unread by then waits for the next process

    def owner(self) -> str:
        """What a saved index is tied to. No clone can know it, so a committed cache is never believed."""
        folder = self.workspace.shared
        inode = os.stat(folder).st_ino if os.path.isdir(folder) else 0
        return f"{INDEX_VERSION} {__version__} {sys.byteorder} {folder} {inode}"

    @cached_property
    def index(self) -> Index:
        with suppress(Error, OSError):
            return Index(read_bytes(self.workspace.path(self.cache_name), MAX_STATE * 5), self.owner())
        return Index()

    def save_index(self) -> None:
        with suppress(Error, OSError):
            self.workspace.start()
            write_file(self.workspace.path(self.cache_name), self.index.pack(self.owner()), durable=False)
        self.index.unsaved = 0

    @property
    def in_hook(self) -> bool:
        return self.deadline < math.inf

    def refresh(self, thorough: bool = False) -> Index:
        """Folders tell of new and removed files. Edits show in a thorough scan, as a process's first is, or to the watch."""
        self.refreshes += 1
        if self.index.states.count(GONE) > len(self.index.paths) // 2 + SMALL_STORE:
            self.index = Index()  # mostly old versions: start again
        long_lived = self.refreshes > 1 and not self.in_hook
        if long_lived and not self.watch and len(self.index.paths) > SMALL_STORE:
            self.watch = Watch()
            thorough = True
        if thorough or self.needs_scan():
            self.scan()
        else:
            for number in self.maybe_edited():
                self.verify(self.index.paths[number], number)
        if self.saw_edits:
            self.saw_edits = False
            self.index.separate_shared_ids()
        if self.worth_saving():
            self.save_index()
        return self.index

    def needs_scan(self) -> bool:
        index = self.index
        if not index.folders or (self.refreshes == 1 and not self.in_hook):
            return True
        watch_is_blind = self.watch and not self.watch.stream
        if watch_is_blind and time.monotonic() - self.scanned_at > len(index.paths) / RESCAN_RATE:
            return True
        return any(file_signature(self.workspace.unresolved(folder)) != seen for folder, seen in index.folders.items())

    def maybe_edited(self) -> list[int]:
        """The documents to check when no folder has changed."""
        index = self.index
        if self.watch:
            return [index.by_path[path] for path in index.by_path.keys() & set(self.watch.edited())]
        if len(index.paths) <= SMALL_STORE:
            return list(index.by_path.values())
        if self.refreshes == 1:  # a hook before a tool must be quick, and needs only the guards to be right
            guards = [number for number, note in index.notes.items() if note.guard or note.is_off]
            return unique(index.having(index.type_ranks, TYPES.index("prohibition")) + guards)
        return []

    def worth_saving(self) -> bool:
        """A process that lives on saves only when a fifth has changed, so that a write costs the same in any store."""
        tolerated = 0 if self.refreshes == 1 else UNSAVED_CHANGES + len(self.index.paths) // 5
        return self.index.unsaved > tolerated and self.workspace.exists

    def verify(self, path: str, number: int | None) -> None:
        """Index a file anew if someone else has changed it since it was document `number`."""
        place = self.workspace.unresolved(path)
        signature = file_signature(place)
        if number is not None and signature == self.index.signatures[number]:
            return
        self.cues_stale = self.saw_edits = True
        if signature:
            self.index_file(path, UNSETTLED if just_changed(place) else signature)
        else:
            self.index.drop(path)
        self.spare.follow(path)

    def index_file(self, path: str, signature: int) -> None:
        self.index.drop(path)
        try:
            text = self.file_text(path)
            memory = self.parsed(path, text)
        except (Error, OSError) as error:
            status, place = status_and_place(path)
            kind = "prohibition" if self.mentions_guard(path) else folder_type(place)
            self.index.put(path, signature, Memory("", kind, status, "", ""), str(error))
        else:
            self.index.put(path, signature, memory)
            if len(text) <= SHORT_TEXT and is_free_of_secrets(text):
                self.index.clean_texts[-1] = checksum(text)

    def mentions_guard(self, path: str) -> bool:
        """A file or a linked folder that cannot be looked into may hold one."""
        with suppress(Error, OSError):
            return bool(re.search(GUARD_KEY, self.file_text(path)))
        return True

    def scan(self) -> None:
        """Check every file. Prohibitions come first, and are read even past the deadline."""
        index = self.index
        folders: dict[str, int] = {}
        found = unique(path for top in ("memory", "memory/pending", "memory/local") for path in self.walk(top, folders))
        if len(found) > MAX_MEMORIES:
            raise Error("more than {:,} files in .rsi/memory ¦ .rsi/memory 中的文件超过 {:,} 个", MAX_MEMORIES)
        for path in index.by_path.keys() - set(found):
            index.drop(path)
            self.spare.follow(path)
            self.cues_stale = self.saw_edits = True
        for path in sorted(found, key=lambda path: "/prohibitions/" not in path):
            if time.monotonic() > self.deadline and "/prohibitions/" not in path:
                folders.clear()  # so that the next process scans again
                break
            self.verify(path, index.by_path.get(path))
        if self.refreshes == 1 and folders != index.folders:
            index.unsaved += 1
        index.folders = folders
        self.scanned_at = time.monotonic()

    def walk(self, folder: str, seen: dict[str, int]) -> Iterator[str]:
        """The memory files below a folder. A link is listed as a file, so that reading it reports it."""
        place = self.workspace.unresolved(folder)
        if folder in seen or folder.count("/") > MAX_DEPTH:
            return
        seen[folder] = UNSETTLED if just_changed(place) else file_signature(place)
        if os.path.realpath(place) != os.path.normpath(place):
            yield folder
        elif os.path.isdir(place):
            if self.watch:
                self.watch.add(folder, place)
            for entry in memory_entries(place):
                if entry.is_dir():
                    yield from self.walk(f"{folder}/{entry.name}", seen)
                else:
                    yield f"{folder}/{entry.name}"

    def read(self, path: str) -> Memory:
        """As it may go out: a secret that a person left in the file is masked. Guards stay as they are written."""
        return self.parsed(path, self.file_text(path))

    def parsed(self, path: str, text: str) -> Memory:
        memory = parse_memory(path, text)
        number = self.index.by_path.get(path, -1)
        if number in self.index.notes and self.index.notes[number].shared_id == memory.id:
            memory.id = self.index.ids[number]
        is_known_clean = number >= 0 and self.index.clean_texts[number] == checksum(text)  # spares compiling the shapes
        if (is_known_clean and not self.workspace.masking_rules) or self.workspace.mask(text) == text:
            return memory
        title, content, fields = self.workspace.mask((memory.title, memory.content, memory.fields))
        return replace(memory, title=title, content=content, fields={**fields, **memory.guard_parts})

    def file_text(self, path: str) -> str:
        place = self.workspace.unresolved(path)
        if os.path.islink(place):
            raise Error(".rsi/{} is a link; it is not followed ¦ .rsi/{} 是链接，不会被读取", path)
        return read_text(place)

    def holds_secret(self, memory: Memory) -> bool:
        return self.as_written(memory) != memory or self.workspace.mask(memory.guard_parts) != memory.guard_parts

    def as_written(self, memory: Memory) -> Memory:
        """With nothing masked."""
        return replace(parse_memory(memory.path, self.file_text(memory.path)), id=memory.id)

    def readable(self, numbers: Iterable[int]) -> Iterator[Memory]:
        for number in numbers:
            with suppress(Error, OSError):
                yield self.read(self.index.paths[number])

    def all(self, *states: int, types: Container[str] = TYPES) -> list[Memory]:
        """The memories in these states, or in any, by path."""
        index = self.refresh(thorough=True)
        numbers = [number for _, number in sorted(index.by_path.items()) if index.type_of(number) in types]
        return list(self.readable(number for number in numbers if not states or index.states[number] in states))

    def copies(self, identity: str) -> list[Memory]:
        """The files with this id, or with one that begins so. rsi-boot writes a lesson as two."""
        index = self.refresh()
        identity = identity.strip().lower()
        if len(identity) == UUID_LENGTH:
            identity = identity.replace("-", "")
        numbers = index.having(index.ids, identity) if identity else []
        if not numbers and len(identity) >= LEAST_PREFIX:
            numbers = [number for number in index.by_path.values() if index.ids[number].startswith(identity)]
        if len({index.ids[number] for number in numbers}) > 1:
            raise Error("more than one id begins with {}; give more of it ¦ 多个 id 以 {} 开头，请写全", identity)
        return list(self.readable(numbers))

    def find(self, identity: str) -> Memory | None:
        return next(iter(self.copies(identity)), None)

    def find_each(self, identities: Iterable[str]) -> Iterator[Memory]:
        """Those that exist."""
        return filter(None, map(self.find, identities))

    def get(self, identity: str) -> Memory:
        if memory := self.find(identity):
            return memory
        message = "no memory has the id {!r} ¦ 没有 id 为 {!r} 的记忆"
        if self.index.having(self.index.ids, ""):
            message = (
                "no readable memory has the id {!r}; run: rsi doctor ¦ 可读取的记忆中没有 id {!r}；请运行 rsi doctor"
            )
        raise Error(message, identity, code="not_found")

    def get_each(self, identities: Iterable[str]) -> list[Memory]:
        """Each once. All must exist."""
        return list({memory.id: memory for memory in map(self.get, identities)}.values())

    def same_as(self, content: str) -> Memory | None:
        """A memory of any status that says just this. One that lapsed without a verdict does not count."""
        index = self.refresh()
        alike = self.readable(index.having(index.fingerprints, fingerprint(content)))
        return next((memory for memory in alike if memory.text("retired") not in LAPSED), None)


def checkout_mark(store_folder: str) -> str:
    """In the names of the files that each worktree has for itself."""
    return f"{crc32(os.fsencode(store_folder)):08x}"


def memory_entries(folder: str) -> Iterator[os.DirEntry[str]]:
    """A folder's subfolders and memory files, by name. The other files of a skill are no memories."""
    entries = {entry.name: entry for entry in os.scandir(folder) if not entry.name.startswith(".")}
    skill_files = [name for name in SKILL_FILES if name in entries]
    for name in skill_files or sorted(entries):
        if entries[name].is_dir() or (name.lower().endswith(MEMORY_SUFFIXES) and name.lower() != "readme.md"):
            yield entries[name]


# ======================================================================================================================
# Store: the event log, and the one write path
#
# `Store.write` redacts, validates, locks, writes atomically, logs and syncs. Only an undo goes round it, by `Store.place`.
# ======================================================================================================================

EVENTS_FILE = "logs/events.jsonl"
ARCHIVE_AFTER = 90 * DAY
ADOPTING = ("accepted", "applied", "copied", "referenced")
DISMISSING = ("rejected", "modified")
MIDDLE_RATING = 3  # of 1 to 5


@record
class LogEntry:
    """A line of the event log: the fields that are read back. Each kind of event has only some."""

    id: str = ""
    ts: str = ""
    kind: str = ""
    token: str = ""  # joins a recall to the feedback on it
    task: str = ""
    role: str = ""
    intent: str = ""
    arm: str = ""  # in rsi-boot's logs
    retrieved: list[str] = []  # the memories that were sent
    cues: list[str] = []  # those of them that were only named
    chars: float | None = None
    est_tokens: float | None = None
    latency_ms: float | None = None
    action: str = ""
    rating: float | None = None
    comment: str = ""
    ids: list[str] = []  # the memories that feedback is about, if it says
    missed: list[str] = []
    candidate: str = ""  # the memory that feedback gave rise to
    signal: str = ""

    @property
    def about(self) -> list[str]:
        return self.ids or self.retrieved

    @property
    def verdict(self) -> int:
        """Feedback as 1 (for), -1 (against) or 0."""
        rating = self.rating or MIDDLE_RATING
        if self.action in DISMISSING or rating <= MIDDLE_RATING - 1:
            return -1
        return 1 if self.action in ADOPTING or rating >= MIDDLE_RATING + 1 else 0

    @property
    def votes(self) -> list[tuple[str, float]]:
        """What feedback says of each memory."""
        return [*((identity, self.verdict) for identity in self.about), *((identity, 1) for identity in self.missed)]

    def joined_to(self, recall: LogEntry) -> LogEntry:
        return replace(recall, **non_empty(vars(self)))


READER_BY_DEFAULT: dict[type, Callable[[object], Any]] = {str: as_text, list: as_texts, type(None): as_number}
LOG_READERS = {name: READER_BY_DEFAULT[type(default)] for name, default in vars(LogEntry()).items()}


def read_log_entry(row: object) -> LogEntry:
    return LogEntry(**{name: LOG_READERS[name](value) for name, value in as_dict(row).items() if name in LOG_READERS})


def logged_time(line: bytes) -> str:
    """A line's time to the second, without parsing the line."""
    found = re.search(rb'"ts": ?"(\d{4}-\d\d-\d\dT[\d:]{8})', line[:200]) or re.search(rb'"ts": ?"([\d-]{10}T)', line)
    return found[1].decode() if found else ""


def log_time(seconds: float) -> str:
    """A time to compare with `logged_time`."""
    return iso_time(max(seconds, 0)).removesuffix("Z")


def archive_month(when: str) -> str:
    return when[:7].replace("-", "")


class EventLog:
    """logs/events.jsonl, and archive/YYYYMM.jsonl for what is over 90 days old."""

    def __init__(self, workspace: Workspace, clock: Callable[[], float]) -> None:
        self.workspace = workspace
        self.clock = clock
        self.lock_wait = LOCK_WAIT

    def append(self, kind: str, **fields: object) -> None:
        self.append_row({"id": new_id(), "ts": iso_time(self.clock()), "kind": kind, **non_empty(fields)})

    def append_row(self, row: Json) -> None:
        """`token` is the one field that looks like a secret and is not."""
        masked = dict(zip(row, self.workspace.scrub(list(row.values())), strict=True))
        line = to_json({**masked, **non_empty({"token": row.get("token")})})
        self.workspace.start()
        with locked(self.workspace.path("state/log.lock"), self.lock_wait):
            append_line(self.workspace.path(EVENTS_FILE), line)

    def note(self, kind: str, **fields: object) -> None:
        """Append if that is possible. For events that are not worth failing a read for, or starting a store."""
        if self.workspace.exists:
            with suppress(Error, OSError):
                self.append(kind, **fields)

    def files(self, folder: str) -> list[str]:
        names = [
            name for name in list_folder(self.workspace.path(folder)) if re.fullmatch(r"(events-?)?\d*\.jsonl", name)
        ]
        return [self.workspace.path(f"{folder}/{name}") for name in names]

    def entries(self, since: float = 0, kinds: Container[str] = ()) -> list[LogEntry]:
        """Oldest first, archived ones too, each once. A damaged line is passed over."""
        found: dict[object, LogEntry] = {}
        for line in self.lines_since(log_time(since)):
            row = parse_json(line)
            kind = dig(row, "kind")
            if isinstance(kind, str) and (not kinds or kind in kinds):
                entry = read_log_entry(row)
                found[entry.id or len(found)] = entry
        return sorted(found.values(), key=lambda entry: entry.ts[:19])

    def lines_since(self, first: str) -> Iterator[bytes]:
        months = [path for path in self.files("archive") if os.path.basename(path) >= archive_month(first)]
        for path in months + self.files("logs"):
            with open(path, "rb") as file:
                yield from (line for line in file if logged_time(line) >= first)

    def feedback_since(self, since: float) -> list[LogEntry]:
        """The last feedback on each recall, joined to that recall. rsi-boot's oldest logs hold both on one line."""
        first = log_time(since)
        recalls = {}
        feedback = {}
        for entry in self.entries(since - DAY, ("recall", "feedback")):
            if entry.kind == "recall":
                recalls[entry.token] = entry
            if entry.action and entry.ts >= first:
                feedback[entry.token] = entry
        return [entry.joined_to(recalls.get(token, entry)) for token, entry in feedback.items()]

    def latest(self, kind: str, needle: str, limit: int = NO_LIMIT) -> LogEntry:
        """The newest event of a kind whose line holds `needle`, among the last `limit` bytes; else an empty one."""
        import mmap

        for path in filter(file_size, reversed(self.files("archive") + self.files("logs"))):
            with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                end = len(data)
                while (at := data.rfind(encode(needle), max(len(data) - limit, 0), end)) >= 0:
                    end = data.rfind(b"\n", 0, at) + 1
                    data.seek(end)
                    entry = read_log_entry(parse_json(data.readline()))
                    if entry.kind == kind:
                        return entry
                limit = max(limit - len(data), 0)
        return LogEntry()

    def archive(self) -> int:
        """Move old events. The archive is written first and takes no line twice, so a kill at any point is harmless."""
        cutoff = iso_time(self.clock() - ARCHIVE_AFTER)
        moved = 0
        for path in self.files("logs"):
            lines, offset = read_rows(path, 0, file_size(path) + 1)
            young = []
            months: dict[str, list[bytes]] = defaultdict(list)
            for line in lines:
                when = logged_time(line)
                if when and when < cutoff:
                    months[archive_month(when)].append(line + b"\n")
                else:
                    young.append(line + b"\n")
            for month, old in months.items():
                self.add_to_archive(month, old)
                moved += len(old)
            if months:
                with locked(self.workspace.path("state/log.lock"), self.lock_wait):
                    write_file(path, b"".join(young) + read_bytes(path, NO_LIMIT)[offset:])
        return moved

    def take_interim_events(self) -> None:
        """Those that were logged while a stash held the log. One that is taken twice is still read once."""
        workspace = self.workspace
        if workspace.git_folder and os.path.isdir(workspace.interim_folder) and not workspace.is_stashed():
            if lines := read_text(f"{workspace.interim_folder}/{EVENTS_FILE}", MAX_STATE).strip():
                with locked(workspace.path("state/log.lock"), self.lock_wait):
                    append_line(workspace.path(EVENTS_FILE), lines)
            SpareCopies(workspace).discard("interim")

    def add_to_archive(self, month: str, lines: list[bytes]) -> None:
        path = self.workspace.path(f"archive/{month}.jsonl")
        held = [line + b"\n" for line in read_bytes(path, NO_LIMIT).splitlines()]
        new = Counter(lines) - Counter(held)
        write_file(path, b"".join([*held, *new.elements()]))


# ---- The one write path ----------------------------------------------------------------------------------------------

EDITS_FILE = "state/edits.json"
MAX_FIELDS = 100_000  # characters of front matter
SYNCED_TYPES = ("prohibition", "skill")
SYNC_OWED = "sync-owed"
FILE_NAME = r"(?<![\w./-])[\w.-]{1,80}(?:/[\w.-]{1,80}){0,9}\.[a-z]\w{0,5}\b"  # src/auth.py
PROSE_FILE = r"(?i)(?:\.md|\.mdc|\.rst|\.txt|rules|contributing)$"  # cited by passage; any other file by line
MAX_CITES = 9  # file names that are looked up, in the opening of a memory
BOOT_BACKUP = "backup/rsi-boot"
WIPED = "memory memory/pending memory/local logs archive cache audit sources manifest.json MEMORY.md"


def with_unchanged_parts(memory: Memory, shown: Memory, written: Memory) -> Memory:
    """Each part or list item that is still as it was `shown`, perhaps masked, gets back the form in its file."""
    names = ["title", "content", *memory.fields]
    parts = memory_parts(memory, names)
    before = memory_parts(shown, names)
    for name, original in memory_parts(written, names).items():
        if parts[name] == before[name]:
            parts[name] = original
        elif name in ("title", "content") and REDACTED in parts[name] and before[name] != original:
            parts[name] = with_secrets_back(parts[name], before[name], original)
        elif name in LIST_FIELDS:
            originals = dict(zip(shown.texts(name), written.texts(name), strict=False))
            parts[name] = [originals.get(item, item) for item in parts[name]]
    return replace(memory, title=parts.pop("title"), content=parts.pop("content"), fields=parts)


def with_secrets_back(new: str, shown: str, written: str) -> str:
    """An edit of a text that was shown masked keeps what the masks stood for, if it keeps them all, and hidden."""
    kept = shown.split(REDACTED)
    pieces = new.split(REDACTED)
    secrets = []
    position = len(kept[0])
    for piece in kept[1:-1]:
        end = written.find(piece, position + 1)
        secrets.append(written[position:end])
        position = end + len(piece)
    secrets.append(written[position : len(written) - len(kept[-1])])
    if len(pieces) == len(kept):
        restored = "".join(piece + secret for piece, secret in zip(pieces, [*secrets, ""], strict=True))
        if redact(restored) == new:
            return restored
    raise Error(
        "this would replace a secret in the file by its mask; edit the file itself ¦ "
        "这会把文件中的密钥替换成脱敏标记；请直接编辑该文件"
    )


def is_shared_and_active(path: str) -> bool:
    return bool(path) and not path.startswith("memory/local/") and status_and_place(path)[0] == ACTIVE


class Store(Catalog):
    """Redact, validate, lock, write atomically, log, sync."""

    def __init__(self, workspace: Workspace, clock: Callable[[], float], sync: Callable[[Store], None]) -> None:
        super().__init__(workspace)
        self.clock = clock
        self.log = EventLog(workspace, clock)
        self.sync = sync  # brings the hosts' files up to date, after a prohibition or a skill has changed
        self.sync_error: Exception | None = None
        self.owed_file = f"state/{self.checkout}.{SYNC_OWED}"
        self.holds_lock = False
        self.journal = ""  # while set, the state file that gets what is needed to undo each write

    def say(self, message: str, *values: object) -> str:
        return self.workspace.say(message, *values)

    def scrub(self, value: T) -> T:
        return self.workspace.scrub(value)

    def now(self) -> str:
        return iso_time(self.clock())

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Hold the store's lock, with the index fresh. It may be nested; the outermost one syncs as it ends."""
        if self.holds_lock:
            yield
            return
        self.workspace.start()
        with locked(self.workspace.path("state/lock"), self.log.lock_wait):
            self.holds_lock = True
            try:
                self.refresh()
                yield
                if self.cues_stale:
                    with suppress(Error, OSError):
                        self.write_cues()
            finally:
                try:
                    self.sync_if_needed()
                finally:
                    self.holds_lock = False

    def owe_sync(self) -> None:
        """Noted on disk before the change, so that after a kill the next writer makes up for it."""
        if not os.path.exists(self.workspace.unresolved(self.owed_file)):
            write_file(self.workspace.path(self.owed_file), "", durable=False)

    def finish_sync(self) -> None:
        """For a command that finds its work done, perhaps by a run that was killed."""
        if os.path.exists(self.workspace.unresolved(self.owed_file)):
            with self.writing():
                self.sync_if_needed()

    def sync_if_needed(self) -> None:
        if os.path.exists(owed := self.workspace.unresolved(self.owed_file)):
            try:
                self.sync(self)
            except (Error, OSError) as error:  # the memory is saved, so this must not say otherwise
                self.sync_error = error
            os.remove(owed)

    def sync_warning(self) -> str:
        """Why the last write could not be synced, or "". It is told once."""
        error = self.sync_error
        self.sync_error = None
        return self.say("saved, but sync failed: {} ¦ 已保存，但同步失败：{}", error) if error else ""

    def add(self, kind: str, status: str, title: str, content: str, by: str, /, **fields: Any) -> Memory:
        kind = known_type(kind)
        identity = as_text(fields.pop("id", "")) or new_id()
        fields.setdefault("created_at", self.now())
        return self.write(self.with_citations(Memory(identity, kind, status, title, content, fields)), "add", by)

    def check_unused(self, identity: str) -> None:
        if self.find(identity) or not re.fullmatch(MEMORY_ID, identity):
            raise Error("the id {!r} is taken or not valid ¦ id {!r} 已被占用或无效", identity, code="conflict")

    def write(self, memory: Memory, action: str, by: str) -> Memory:
        """Save a new or changed memory where it belongs. `action` and `by` go to the log."""
        old = memory.path
        memory = self.cleaned(memory) if old else self.validated(memory)
        with self.writing():
            memory = self.placed(memory)
            path = memory.path
            data = self.file_for(memory, old)
            parse_memory(path, decode(data))  # what could not be read back is not written
            if memory.type in SYNCED_TYPES and (is_shared_and_active(old) or is_shared_and_active(path)):
                self.owe_sync()
            self.keep_way_back(old, path, decode(data))
            self.place(old, path, data)
            saved = self.read(path)
            self.log.note("write", action=action, memory=saved.id, title=saved.title, status=saved.status, by=by)
        return saved

    def write_edit(self, memory: Memory, by: str) -> Memory:
        """The time of an edit is kept outside the file, where two branches would always disagree on it."""
        with self.writing():
            edited = self.write(memory.changed(edited=True) if tag_value(memory, RUN_TAG) else memory, "update", by)
            self.workspace.save(EDITS_FILE, {**self.workspace.load(EDITS_FILE), edited.id: self.now()})
        return edited

    def edited_at(self, memory: Memory) -> str:
        """As far as this clone knows; "" if never."""
        return max(memory.text("updated_at"), as_text(self.workspace.peek(EDITS_FILE).get(memory.id)))

    def placed(self, memory: Memory) -> Memory:
        """With the path that it belongs at."""
        path = self.destination(memory)
        if memory.type == "skill" and memory.status == ACTIVE and path != memory.path:
            memory = memory.changed(name=path.split("/")[-2])  # hosts know a skill by name, so it must be its own
        return replace(memory, path=path)

    def file_for(self, memory: Memory, old: str) -> bytes:
        """The bytes that replace the file at `old`. What the caller did not change stays as its author wrote it."""
        if not old or old.endswith(YAML_SUFFIXES):
            return encode(render_memory(memory))
        earlier = read_bytes(self.workspace.path(old))
        written = parse_memory(old, decode(earlier))
        wanted = with_unchanged_parts(memory, self.cleaned(self.read(old)), written)
        return as_saved(edited_memory(decode(earlier), written, wanted), earlier)

    def rewrite(self, path: str, text: str, action: str, by: str) -> None:
        """Give a file that cannot be read as a memory a new text that can."""
        with self.writing():
            if is_shared_and_active(path):
                self.owe_sync()
            self.keep_way_back(path, path, text)
            self.place(path, path, as_saved(text, read_bytes(self.workspace.path(path))))
            self.log.note("write", action=action, memory=self.read(path).id, by=by)

    def validated(self, memory: Memory) -> Memory:
        """As `cleaned`, for new words, which must also keep the limits that a hand-written file may pass."""
        for name, value in (("content", memory.content), ("title", memory.title)):
            if not isinstance(value, str) or len(value) > MAX_CONTENT:
                message = "{} must be text of at most {:,} characters ¦ {} 必须是不超过 {:,} 个字符的文本"
                raise Error(message, name, MAX_CONTENT)
        memory = self.cleaned(memory)
        if misplaced := misplaced_guard(memory):
            raise misplaced
        known = self.read(memory.path) if memory.path else replace(memory, fields={})
        for name in memory.guard_parts:
            added = [rule for rule in memory.texts(name) if rule not in known.texts(name)]
            if self.scrub(added) != added:
                message = (
                    "{}: a guard cannot hold a secret; name only its prefix, and in an example fill it with XXXXXX ¦ "
                    "{}：守卫中不能含有密钥；请只写其前缀，例子中请用 XXXXXX 填充"
                )
                raise Error(message, name)
        return memory

    def cleaned(self, memory: Memory) -> Memory:
        """Redacted but for its guards, and in the form in which it will be read back."""
        title, content, fields = self.scrub((memory.title, memory.content, memory.fields))
        fields.update({name: plain_json(memory.fields[name]) for name in memory.guard_parts})
        if len(to_json(fields)) > MAX_FIELDS:
            raise Error("the fields are longer than {:,} characters ¦ 字段总长超过 {:,} 个字符", MAX_FIELDS)
        content = unix_lines(content).replace("\0", "").strip("\n").rstrip()
        title = one_line(title, MAX_CONTENT) or title_from(content)
        if not title:
            raise Error("a memory needs a title or content ¦ 记忆需要标题或内容")
        fields = tidy_fields(without(fields, "id", "type", "title", "status"))
        return replace(memory, title=title, content=content, fields=fields)

    def destination(self, memory: Memory) -> str:
        """A file keeps its name, and its subfolder, for as long as it is in the right folder."""
        ending = "/SKILL.md" if memory.type == "skill" else ".md"
        if memory.path.startswith(memory_folder(memory) + "/") and memory.path.endswith(ending):
            return memory.path
        path = memory_path(memory)
        while os.path.lexists(self.workspace.path(path)):
            path = f"{path.removesuffix(ending)}-{new_id()[:4]}{ending}"
        return path

    def keep_way_back(self, old: str, path: str, text: str) -> None:
        """Before a file is replaced: journal it while dream runs, and back it up if it is one of rsi-boot's."""
        before = read_bytes(self.workspace.path(old)) if old else b""
        if self.journal:
            entry = {"from": old, "bytes": before.decode("latin-1"), "to": path, "after": text}
            append_line(self.workspace.path(self.journal), to_json(entry))
        if old.endswith(YAML_SUFFIXES) and not os.path.exists(backup := self.workspace.path(f"{BOOT_BACKUP}/{old}")):
            write_file(backup, before)

    def place(self, old: str, path: str, data: bytes) -> None:
        """Rewrite a file where it is and then rename it, so that a kill always leaves exactly one."""
        source = self.workspace.path(old or path)
        target = self.workspace.path(path)
        if not path.startswith(UNTRACKED):
            self.workspace.start_sharing()
        write_file(source, data)
        if source != target:
            move_memory_file(source, target)
        self.spare.follow(path)
        self.spare.follow(old)
        self.index.drop(old)
        self.index_file(path, file_signature(target))
        for folder in {os.path.dirname(old), os.path.dirname(path)} & self.index.folders.keys():
            place = self.workspace.unresolved(folder)
            with suppress(OSError):  # a time finer than the file system's own, so that the very next change shows
                os.utime(place, ns=(time.time_ns(),) * 2)
                self.index.folders[folder] = file_signature(place)
        with suppress(Error, OSError):  # the memory is saved, so a fault in the list must not say otherwise
            cues = self.workspace.path("MEMORY.md")
            number = self.index.by_path[path]
            if old or not os.path.exists(cues):
                self.cues_stale = True
            if not self.cues_stale and self.index.states[number] == LIVE:
                append_line(cues, self.cue_line(number))

    def activate(self, memory: Memory, action: str, by: str) -> Memory:
        """What the memory supersedes is archived first, to make room for it."""
        with self.writing():
            for old in self.find_each(memory.texts("supersedes")):
                if old.status == ACTIVE and old.id != memory.id:
                    self.archive(old, "supersede", by)
            return self.change_status(memory.changed(review=None, retired=None), ACTIVE, action, by)

    def archive(self, memory: Memory, action: str, by: str) -> Memory:
        """Retire a memory or reject a candidate. `review` marks one that was never approved."""
        review = {PENDING: "rejected", ARCHIVED: memory.text("review")}.get(memory.status)
        return self.change_status(memory.changed(review=review, retired=action), ARCHIVED, action, by)

    def change_status(self, memory: Memory, status: str, action: str, by: str) -> Memory:
        """The second file that rsi-boot writes for a lesson goes along."""
        with self.writing():
            moved = self.write(replace(memory, status=status), action, by)
            if memory.type in LESSONS and memory.status != status:
                for twin in self.copies(memory.id):
                    if twin.status == memory.status:
                        self.write(replace(twin, status=status), action, by)
        return moved

    def with_citations(self, memory: Memory) -> Memory:
        """Record which files and which passage a memory rests on, so that their going can be noticed."""
        named = unique(re.findall(FILE_NAME, str(memory.content)[:2000]))[:MAX_CITES]
        if cites := [name for name in named if ".." not in name and os.path.isfile(f"{self.workspace.root}/{name}")]:
            memory = memory.changed(cites=cites)
        if memory.fields.get("passage") or not (passages := self.source_passages(memory)):
            return memory
        ours = key_terms(memory.statement)
        shared, mark = max((len(ours & key_terms(text)), mark) for mark, text in passages.items())
        return memory.changed(passage=mark) if shared * 2 >= len(ours) else memory

    def source_passages(self, memory: Memory) -> dict[str, str] | None:
        """The passages of the repository file that a memory came from, by mark. None if there is no such file."""
        name = source_file(memory)
        with suppress(Error, OSError):
            if name and os.path.isfile(path := self.workspace.file(name)):
                return self.workspace.cached(f"passages {name}", [path], lambda: marked_passages(name, read_text(path)))
        return None

    def passage_stands(self, memory: Memory) -> bool:
        """Whether the memory's source still says what it was taken from."""
        return memory.text("passage") in (self.source_passages(memory) or ())

    def cues(self) -> list[int]:
        """The live documents by type, newest first."""
        index = self.index
        hidden = index.superseded()
        live = (n for n, state in enumerate(index.states) if state == LIVE and index.ids[n] not in hidden)
        return sorted(live, key=lambda n: (index.type_ranks[n], -index.days[n], index.places[n], index.paths[n]))

    def cue_line(self, number: int) -> str:
        label = re.sub(r"([\[\]<>\\])", r"\\\1", self.index.titles[number])
        return f"- [{label}](<{self.index.paths[number]}>) ({self.index.type_of(number)})"

    def write_cues(self) -> None:
        heading = self.say("# Memory (generated; edit the files) ¦ # 记忆（自动生成，请直接编辑各文件）")
        lines = [heading, "", *map(self.cue_line, self.cues()), ""]
        write_file(self.workspace.path("MEMORY.md"), "\n".join(lines), durable=False)
        self.cues_stale = False

    def wipe(self) -> str:
        """Move what was learned to a backup, and say where. `state` goes file by file, because its locks are in use."""
        workspace = self.workspace
        backup = f"backup/wipe-{self.now().replace(':', '')}-{new_id()[:4]}"
        with self.writing():
            self.owe_sync()
            names = list_folder(workspace.path("state"))
            state = [f"state/{name}" for name in names if not name.endswith(("lock", SYNC_OWED))]
            databases = [name for name in list_folder(workspace.shared) if name.startswith("rsi.db")]
            for name in [*WIPED.split(), *state, *databases]:
                if os.path.lexists(workspace.unresolved(name)):
                    move_file(workspace.path(name), workspace.path(f"{backup}/{name}"))
            self.spare.discard()
            self.index = Index()
        return workspace.path(backup)

    def restore(self) -> list[str]:
        """Bring back what `git clean` removed, unless the store has that memory again. Give the paths."""
        restored = []
        with self.writing():
            self.spare.set_aside_if_cleaned()
            for path, copy in self.spare.lost().items():
                if not self.has_memory_in(path, read_text(copy)):
                    write_file(self.workspace.path(path), read_bytes(copy))
                    os.chmod(self.workspace.path(path), os.stat(copy).st_mode)
                    restored.append(path)
            self.refresh(thorough=True)
            self.spare.discard("lost")
        return restored

    def has_memory_in(self, path: str, text: str) -> bool:
        with suppress(Error):
            memory = parse_memory(path, text)
            return any(held.content == memory.content for held in self.copies(memory.id))
        return False


def move_memory_file(source: str, target: str) -> None:
    """A skill takes its other files along. They go first, so that after a kill the move can be done again."""
    folder, name = os.path.split(source)
    if name not in SKILL_FILES or folder == os.path.dirname(target):
        move_file(source, target)
        return
    for extra in set(list_folder(folder)) - {name}:
        move_file(os.path.join(folder, extra), os.path.join(os.path.dirname(target), extra))
    move_file(source, target)
    os.rmdir(folder)


def marked_passages(name: str, text: str) -> dict[str, str]:
    pieces = [passage.text for passage in split_passages(text)] if re.search(PROSE_FILE, name) else text.split("\n")
    return {passage_mark(piece): piece for piece in pieces}


# ======================================================================================================================
# Recall: the ranker, embeddings, the floor and the budget
#
# `search_memories` ranks. `recall_for` also applies the floor and the budget, and gives the text that an agent reads.
# ======================================================================================================================

MAX_QUERY = 8192  # characters
VOTES_FILE = "state/votes.json"
CONFLICTS_FILE = "state/conflicts.json"
HEALTH_FILE = "state/health.json"


@record
class Hit:
    """A match. `why` is what each word or signal gave; `cue` says that only a cue was sent; `doubts` are warnings."""

    memory: Memory
    score: float
    why: dict[str, float] = {}
    cue: bool = False
    doubts: list[str] = []


@record
class Recall:
    """What a task gets: the hits, prohibitions first, and the text that an agent reads. `omitted` did not fit."""

    hits: list[Hit]
    text: str
    feedback_token: str = ""
    omitted: int = 0
    intent: str = ""


@record
class Match:
    """A hit before its file is read."""

    document: int
    score: float
    why: dict[str, float]


# ---- Tuning: what the harness may change -----------------------------------------------------------------------------

HARNESS_FILES = {
    "prompt_template": "harness/prompt_template.md",
    "strategy": "harness/strategy.yaml",
    "intent_rule": "harness/intent_rule.yaml",
}
TEMPLATE = (
    "Memory of this repository. Follow it where it applies:\n{memories} ¦ 本仓库的记忆，适用时请遵守：\n{memories}"
)
MAX_TEMPLATE = 2000  # characters
DEFAULT_INTENTS = {
    "intents.debug.words": "error exception traceback fail crash bug broken debug 报错 异常 失败 崩溃 排查",
    "intents.debug.favours": "teaching_case gene_case episode",
    "intents.code_review.words": "review audit 评审 审查",
    "intents.code_review.favours": "prohibition convention",
    "intents.explain.words": "explain describe overview 解释 介绍 原理",
    "intents.explain.favours": "documentation",
    "intents.code_gen.words": "add write implement create refactor rename 添加 新增 实现 编写 重构",
}
FAVOUR = 1.15  # lift for the types that an intent favours


@record
class Tunable:
    least: float
    default: float
    most: float


STRATEGY = {
    "top_n": Tunable(1, 5, 20),
    "token_budget": Tunable(100, 2000, 20_000),
    "floor": Tunable(0, 1, 10),  # times the evidence that `is_relevant` asks for
    "weights.synonym": Tunable(0, 0.75, 1),
    "weights.neighbour": Tunable(0, 1, 3),
    "weights.vote": Tunable(0, 1, 3),
    **{f"weights.{kind}": Tunable(0, 1, 3) for kind in TYPES},
}


class Tuning:
    """Everything that steers recall, under the dotted keys of the harness's files."""

    def __init__(self, values: Json) -> None:
        self.values = values

    def changed(self, values: Json) -> Tuning:
        return Tuning({**self.values, **values})

    def number(self, key: str) -> float:
        tunable = STRATEGY[key]
        value = as_number(self.values.get(key))
        return tunable.default if value is None else max(tunable.least, min(value, tunable.most))

    @cached_property
    def synonym_groups(self) -> list[list[str]]:
        return [
            [key.removeprefix("synonyms.").replace("_", " "), *as_texts(words)]
            for key, words in self.values.items()
            if key.startswith("synonyms.")
        ]

    def intent_of(self, task: str) -> str:
        """The intent with the most of its words in the task."""
        terms = key_terms(task[:MAX_QUERY])
        shared = {"general_assist": 0}
        for key, words in self.values.items():
            if key.startswith("intents.") and key.endswith(".words"):
                intent = key.removeprefix("intents.").removesuffix(".words")
                shared[intent] = len(terms & key_terms(as_text(words)))
        return max(shared, key=shared.__getitem__)

    def type_weights(self, task: str) -> dict[str, float]:
        favoured = as_text(self.values.get(f"intents.{self.intent_of(task)}.favours"))
        return {kind: self.number(f"weights.{kind}") * (FAVOUR if kind in favoured else 1) for kind in TYPES}


def read_tuning(workspace: Workspace) -> Tuning:
    """Later beats earlier: the defaults, the configuration, the harness, and the variables."""
    files = [workspace.unresolved(name) for name in HARNESS_FILES.values()]
    harness = workspace.cached("harness", files, lambda: read_harness(workspace))
    config = workspace.config
    configured = {key: config[f"retrieval.{key}"] for key in ("top_n", "token_budget")}
    forced = {key: value for key, value in configured.items() if os.environ.get(SETTINGS[f"retrieval.{key}"].variables)}
    return Tuning({**DEFAULT_INTENTS, **configured, **harness, **forced})


def read_harness(workspace: Workspace) -> Json:
    values = {}
    with suppress(Error):
        old_terms = parse_yaml_map(read_text(workspace.path("state/terms.yaml")), "terms.yaml")  # rsi-boot's
        values = flatten({"synonyms": old_terms.get("synonyms")})
    for slot in HARNESS_FILES:
        with suppress(Error):  # doctor reports it; recall goes on with the defaults
            values.update(read_slot(workspace, slot))
    return values


def read_slot(workspace: Workspace, slot: str) -> Json:
    """One of the harness's files, as dotted keys. The template's one key is "text"."""
    path = workspace.path(HARNESS_FILES[slot])
    return non_empty({"text": read_text(path).strip()}) if slot == "prompt_template" else read_dotted(path)


def is_template(text: object) -> bool:
    return isinstance(text, str) and "{memories}" in text and len(text) <= MAX_TEMPLATE


# ---- The ranker ------------------------------------------------------------------------------------------------------

K1 = 1.0  # BM25: how fast repeats saturate
B = 0.6  # BM25: how much length counts
LEAST_STORE = 20  # documents; a smaller store's statistics are taken as those of one this large
CHARACTER_WEIGHT = 0.4  # of a lone character beside the pairs
CHINESE_WEIGHT = 0.7  # of a Chinese term; one word makes several
COMMON_WEIGHT = 0.6  # of a word that most tasks hold, which a small store's own statistics cannot show
STOP_WEIGHT = 0.1  # of a stop word, in a query that has nothing else
SPELLING_WEIGHT = 0.5  # of a word that is spelled much like the query's
TRANSLATION_LIFT = 1.4  # a translation loses less than a synonym
SECOND_MATCH = 0.4  # what a facet's weaker match adds to its stronger
NEIGHBOUR_SHARES = {-2: 0.2, -1: 0.3, 1: 0.25, 2: 0.15}  # what a memory borrows, by distance in its source
ANSWER_LIFT = 2.5  # a memory that follows a question borrows this many times more from it
SOURCE_LIFT = 0.3  # for a source that matches as a whole
TITLE_LIFT = 0.25  # for a title that the query covers
DATE_LIFT = 1.0  # for a memory from the month that the query names
CROWD = 300  # documents; a term in more than this brings in no new ones once as many were found
POOL = 50  # best matches that the second stage looks at, with their neighbours
LEADERS = 5  # best matches among which one must hold a telling word of the query
MAX_FACETS = 64  # words of a long task that count: the rarest
SPELLINGS_TRIED = 30  # the shortest
SPELLINGS_KEPT = 8
MAX_MEMO = 600  # results kept between queries; it bounds the memory of a long-lived server

# Words that most tasks hold.
COMMON_WORDS = """use add make get set new need want like work run code file thing way change fix try see look check show
tell help let go know think give take put keep start continue next now still first last also one two time project repo
write read create update good right wrong sure done again python java javascript typescript always never instead something anything everything
使用 添加 增加 新增 修改 代码 文件 项目 问题 需要 现在 继续 进行 这里 时候 没有 不要 一些 看看 已经 应该 必须 所有 然后 还是"""
MONTHS = "january february march april may june july august september october november december"
MONTH_WORD = r"(?<=[^A-Za-z])[A-Z][a-z]+(?![A-Za-z]| (?:I|we|be)\b)"  # "in May", but not "Maybe" or "May I"
MONTH_NUMBER = r"(?<=(?<!\d)(?:19|20)\d\d-)\d\d(?!\d)|(?<!\d)\d\d?(?= ?月)"  # "2024-05", "5 月"

# Developer concepts in both languages, between semicolons. A word finds the others of its group at a lower weight.
CONCEPTS = """test spec unittest pytest jest vitest 测试 单测 用例; mock stub fake patch 模拟 打桩; assert expect 断言;
flaky intermittent unstable 偶发 不稳定; coverage 覆盖率; bug defect issue 缺陷 故障; fix repair resolve 修复;
error exception failure 错误 异常 报错; fail crash break 失败 崩溃; throw raise 抛出 抛异常; catch except 捕获;
log logging logger 日志; print output display show 打印 输出 显示; debug troubleshoot diagnose 调试 排查; warning warn 警告 告警;
delete remove drop erase 删除 移除 去掉 删掉; add insert append 添加 新增 插入 追加; create make generate construct 创建 生成 新建;
get fetch retrieve obtain 获取 拿到; find search lookup locate 查找 搜索; query select 查询; update modify change edit 更新 修改;
replace substitute swap 替换; rename 重命名 改名; name naming identifier 命名 名称 名字 起名; copy clone duplicate 复制 拷贝;
move relocate 移动; convert transform cast 转换 转成; parse 解析; serialize marshal dump 序列化; encode encoding charset 编码 字符集 乱码;
decode 解码; check verify validate 检查 校验 验证; compare comparison equal 比较 相等 判断; sort order 排序; filter 过滤 筛选;
merge combine join concatenate 合并 拼接; split divide separate chunk 拆分 分割; iterate loop traverse foreach 遍历 循环;
count 计数 统计; size length 大小 长度; sum total 求和 总和; average mean 平均; maximum max largest highest 最大;
minimum min smallest lowest 最小; unique distinct duplicate dedupe 唯一 去重 重复; empty blank 为空; null none nil npe 空指针 判空;
string str text 字符串 文本; character char letter 字符; integer int 整数 整型; number numeric digit 数字 数值;
float double decimal 浮点 小数; boolean bool 布尔; list array sequence 列表 数组; dictionary dict map hashmap mapping 字典 映射;
collection 集合; object instance 对象 实例; attribute property field member 属性 字段 成员; function method func 函数 方法;
argument parameter param arg 参数 入参; variable var 变量; constant const 常量; enum enumeration 枚举; type typing annotation 类型 注解;
interface protocol 接口; inherit subclass extend 继承 子类; override 重写 覆写; return 返回; import 导入 引入; export 导出;
module package 模块; dependency dep library package 依赖; install 安装; upgrade bump 升级; version 版本;
npm pnpm yarn bun; pip uv poetry pipenv conda; build compile bundle 构建 编译 打包; deploy release publish ship 部署 发布 上线;
rollback revert undo 回滚 撤销; commit 提交; branch 分支; push 推送; rebase 变基; review 评审 审查; pr mr pullrequest;
repository repo 仓库; ci pipeline workflow 流水线; lint linter eslint ruff; format formatter prettier 格式 格式化;
indent indentation tab 缩进; space whitespace 空格; newline linebreak 换行; quote 引号; comment 注释; style convention guideline 规范 约定 风格;
documentation doc docs readme docstring 文档; changelog 变更; example sample demo 示例 例子; refactor cleanup restructure 重构;
deprecate obsolete legacy 废弃 过时; compatible compatibility breaking 兼容; config configuration setting option 配置 设置;
environment env 环境; default 默认; flag switch toggle 开关; directory folder dir 目录 文件夹; path 路径; file 文件; extension suffix 后缀 扩展名;
prefix 前缀; read load 读取 加载; write save store persist 写入 保存 存储; open 打开; close release 关闭 释放; upload 上传; download 下载;
database db sql mysql postgres sqlite 数据库; table 建表 表结构; column 字段 列名; row record 记录; index 索引; migration migrate schema 迁移;
transaction 事务; pagination paginate paging 分页; cache caching memoize redis 缓存; queue 队列; batch bulk 批量;
api endpoint route 接口 路由; request 请求; response reply 响应; url link uri 链接 网址; server backend 服务器 后端 服务端;
client frontend browser 客户端 前端 浏览器; network socket connection 网络 连接; port 端口; proxy 代理; header 请求头;
timeout deadline 超时; retry backoff 重试; stream streaming 流式; message 消息; event 事件; callback hook handler listener 回调 钩子;
auth authentication login signin 认证 登录 鉴权; permission authorization access role 权限 授权; user account 用户 账号;
password passwd 密码; secret credential token apikey 密钥 凭证 令牌; encrypt encryption crypto 加密; hash digest checksum 哈希;
security vulnerability injection 安全 漏洞 注入; sensitive redact mask 敏感 脱敏; sanitize escape 转义;
thread concurrent concurrency parallel 线程 并发 并行; async asynchronous await coroutine 异步 协程; sync synchronous blocking 同步 阻塞;
lock mutex 加锁 死锁; process subprocess 进程; schedule cron timer 定时 调度; sleep wait delay 等待 延迟 休眠;
performance slow fast speed optimize latency 性能 优化 很慢; memory leak oom 内存 泄漏; limit cap quota 限制 上限;
date datetime time timestamp 日期 时间; timezone utc 时区; money amount price currency 金额 价格 货币; payment billing invoice 支付 账单 发票;
random shuffle 随机; regex regexp pattern 正则; image picture photo img 图片 图像; color colour 颜色; plot chart graph figure 图表 绘图;
component widget 组件; page view screen 页面 界面; button 按钮; form 表单; css stylesheet 样式; template 模板; layout 布局;
translate translation i18n locale 翻译 国际化; language 语言; chinese 中文; english 英文; email mail 邮件; notification notify alert 通知;
container docker 容器 镜像; command cli shell terminal console 命令 终端; script 脚本; run execute invoke call 运行 执行 调用;
start begin launch 启动 开始; stop terminate kill exit quit 停止 退出; initialize init setup 初始化; reset clear 重置 清空;
enable activate 启用 开启; disable deactivate 禁用; production prod 生产 线上; staging 预发; monitor metric telemetry tracing 监控 指标;
backup 备份; compress zip gzip 压缩; temporary temp tmp 临时; private internal 私有 内部; public expose 公开 对外;
contain include 包含; exist present 存在; strip trim; uppercase upper capitalize 大写; lowercase lower 小写; camelcase 驼峰;
underscore snakecase 下划线; reverse invert 反转; calculate compute 计算; matrix 矩阵; send post 发送; input prompt 输入; feature 功能 特性"""


@record
class Facet:
    """A word of the query with its synonyms and spellings, and what that scores in each document."""

    weight: float
    scores: dict[int, float]


@record
class Ranking:
    reasons: dict[int, dict[str, float]] = {}  # for each document, what every facet and lift gave it
    evidence: float = 0.0  # of the best match, where 1 is one word that no other memory has
    coverage: float = 0.0  # the share of the query's telling words that a leading match holds
    certain: bool = False  # a phrase, or closeness in meaning, settles that something is relevant

    @property
    def best(self) -> float:
        return max((sum(why.values()) for why in self.reasons.values()), default=1)


class Ranker:
    """BM25 over facets, then a second stage that looks at where each of the best documents stands."""

    def __init__(self, index: Index, tuning: Tuning, states: tuple[int, ...] = (LIVE,)) -> None:
        self.index = index
        self.tuning = tuning
        self.states = states
        self.count = max(sum(map(index.states.count, states)), 1)

    def rank(self, query: str) -> Ranking:
        weights = self.weighted_terms(query)
        facets = self.facets(query, weights)
        totals = add_facets(facets.values())
        if not totals:
            return Ranking()
        cut = sorted(totals.values(), reverse=True)[:POOL][-1]
        pool = [document for document, total in totals.items() if total >= cut]
        pool.sort(key=lambda document: (-totals[document], self.index.ids[document]))
        telling = [facets[term].scores for term, weight in weights.items() if weight == 1]
        matched = max(sum(document in scores for scores in telling) for document in pool[:LEADERS])
        best = totals[pool[0]]
        return Ranking(
            reasons=self.in_context(pool[: POOL * 2], facets, query),
            evidence=best if matched else best / 2,
            coverage=matched / max(len(telling), 1),
        )

    def is_relevant(self, ranking: Ranking) -> bool:
        """Whether the best match is more than chance. Chance matches grow with the store, so the floor does."""
        floor = self.tuning.number("floor")
        needed = min(FLOOR_BASE + FLOOR_GROWTH * math.log(self.count), FLOOR_MOST)
        covered = ranking.coverage >= floor * COVERING_SHARE and ranking.evidence >= floor * COVERING_EVIDENCE
        return ranking.certain or covered or ranking.evidence >= floor * needed

    def weighted_terms(self, query: str) -> dict[str, float]:
        terms = unique(terms_of(query))
        telling = [term for term in terms if term not in STOP_WORDS]
        if len(telling) > MAX_FACETS:
            telling = sorted(telling, key=lambda term: len(self.scores(term)) or math.inf)[:MAX_FACETS]
        return {term: term_weight(term) for term in telling} or dict.fromkeys(terms, STOP_WEIGHT)

    def facets(self, query: str, weights: dict[str, float]) -> dict[str, Facet]:
        facets = {}
        for term, weight in weights.items():
            script_weight = CHINESE_WEIGHT if is_unspaced(term[0]) else 1
            facets[term] = Facet(weight * script_weight, self.scores_with_stand_ins(term, query))
        words = [word.lower() for word in words_of(query)[:MAX_FACETS] if word.isascii() and word not in STOP_WORDS]
        for joined in map("".join, pairwise(words)):  # "data frame" finds DataFrame
            facets.setdefault(joined, Facet(SPELLING_WEIGHT, self.scores(stem(joined))))
        return facets

    def remembered(self, key: object, compute: Callable[[], T]) -> T:
        memo = self.index.memo
        if key not in memo:
            if len(memo) > MAX_MEMO:
                memo.clear()
            memo[key] = compute()
        result: T = memo[key]
        return result

    def rarity(self, documents: int) -> float:
        """Inverse document frequency, where 1 is a word that occurs once."""
        count = max(self.count, LEAST_STORE)
        return math.log((count + 1) / (documents + 0.5)) / math.log((count + 1) / 1.5)

    def scores(self, term: str) -> dict[int, float]:
        """The term's score in each document that holds it."""
        return self.remembered((term, self.states), lambda: self.bm25(term))

    def bm25(self, term: str) -> dict[int, float]:
        states = self.index.states
        lengths = self.index.lengths
        entries = [entry for entry in self.index.postings.get(term) if states[entry >> 8] in self.states]
        mean_length = self.index.total_length / max(states.count(LIVE), 1) or 20
        top = self.rarity(len(entries)) * (K1 + 1)
        base = K1 * (1 - B)
        slope = K1 * B / mean_length
        return {entry >> 8: top / (1 + (base + slope * lengths[entry >> 8]) / (entry & 255)) for entry in entries}

    def scores_with_stand_ins(self, term: str, query: str) -> dict[int, float]:
        shares: dict[str, float] = {}
        if re.fullmatch("[a-z]{4,}", term):
            shares = dict.fromkeys(self.remembered((term,), lambda: self.spellings(term)), SPELLING_WEIGHT)
        shares.update(self.synonyms(term, query))
        shares.pop(term, None)
        if not shares:
            return self.scores(term)
        return self.remembered((term, self.states, *shares.items()), lambda: self.blend(term, shares))

    def blend(self, term: str, shares: dict[str, float]) -> dict[int, float]:
        """In each document the best match counts most. A stand-in never counts as rarer than the word itself."""
        exact = self.scores(term)
        blended = dict(exact)
        for other, share in shares.items():
            if not share:
                continue
            found = self.scores(other)
            share *= min(1, self.rarity(len(exact) or len(found)) / self.rarity(len(found)))
            for document, score in found.items():
                old = blended.get(document, 0)
                new = score * share
                blended[document] = old + SECOND_MATCH * new if old > new else new + SECOND_MATCH * old
        return blended

    def spellings(self, term: str) -> list[str]:
        """Terms that hold this one's opening or begin it and, if the store lacks it, those that are one slip away."""
        vocabulary = self.remembered(("vocabulary",), self.index.postings.vocabulary)
        found = {term[:size] for size in range(max(4, len(term) // 2), len(term))}
        at = 0
        while (at := vocabulary.find(term[:5], at + 1)) > 0:
            found.add(vocabulary[vocabulary.rfind("\n", 0, at) + 1 : vocabulary.find("\n", at)])
        if len(term) > 4 and not self.scores(term):
            found.update(term[size:] for size in range(3, len(term) - 3))
            found.update(slips_of(term).intersection(re.findall(rf"\n({term[0]}\w+)", vocabulary)))
        shortest = sorted(found - {term}, key=lambda word: (len(word), word))[:SPELLINGS_TRIED]
        return list(filter(self.scores, shortest))[:SPELLINGS_KEPT]

    def synonyms(self, term: str, query: str) -> Iterator[tuple[str, float]]:
        """Each with its weight: from the built-in groups, then from the harness's, which count in full."""
        weight = self.tuning.number("weights.synonym")
        for group in concept_groups().get(term[:2], ()):
            yield from group_synonyms(group, weight, term, query)
        for group in self.tuning.synonym_groups:
            yield from group_synonyms(group, 1, term, query)

    def neighbours(self, document: int) -> list[tuple[int, float]]:
        """The documents beside this one in its source, each with the share of its matches that it lends."""
        index = self.index
        if not index.places[document]:
            return []
        found = []
        for step, share in NEIGHBOUR_SHARES.items():
            other = index.by_place.get(index.places[document] + step)
            if other is not None and index.states[other] == LIVE:
                answers_it = step == -1 and index.is_question[other]
                found.append((other, share * ANSWER_LIFT if answers_it else share))
        return found

    def in_context(self, pool: list[int], facets: dict[str, Facet], query: str) -> dict[int, dict[str, float]]:
        """The second stage: words borrowed from neighbours, and lifts for the source, the title and the date."""
        index = self.index
        lend = self.tuning.number("weights.neighbour")
        month = month_pattern(query)
        beside = [other for document in pool[: POOL // 3] for other, _ in self.neighbours(document)]
        own = facet_shares([*pool, *beside], facets)
        in_source = self.source_scores(own)
        reasons = {}
        for document, why in own.items():
            total = self.total_with_loans(document, own, lend)
            title = index.title_terms[document].split()
            reasons[document] = {
                **why,
                "(neighbours)": total - sum(why.values()),
                "(source)": SOURCE_LIFT * lend * in_source[document],
                "(title)": TITLE_LIFT * total * len(why.keys() & title) / (len(title) or 1),
                "(date)": DATE_LIFT * total if month and re.match(month, str(index.days[document])) else 0,
            }
        return reasons

    def source_scores(self, own: dict[int, dict[str, float]]) -> dict[int, float]:
        """For each document, its source's best score for each facet, added up. One with no source is its own."""
        sources = {document: self.index.places[document] // POSITIONS or -document for document in own}
        best: dict[int, dict[str, float]] = defaultdict(dict)
        for document, why in own.items():
            in_source = best[sources[document]]
            for term, score in why.items():
                in_source[term] = max(score, in_source.get(term, 0))
        return {document: sum(best[source].values()) for document, source in sources.items()}

    def total_with_loans(self, document: int, own: dict[int, dict[str, float]], lend: float) -> float:
        """For each facet, the better of the document's own score and what a neighbour lends."""
        scores = own[document].copy()
        for other, share in self.neighbours(document):
            for term, score in own.get(other, {}).items():
                if score * share * lend > scores.get(term, 0):
                    scores[term] = score * share * lend
        return sum(scores.values())


def term_weight(term: str) -> float:
    if len(term) == 1:
        return CHARACTER_WEIGHT
    if term.isascii():  # only the words that begin alike are stemmed
        alike = (word for word in COMMON_WORDS.split() if word[0] == term[0])
        return COMMON_WEIGHT if term in map(stem, alike) else 1
    return COMMON_WEIGHT if STOP_WORDS.intersection(term) or term in common_terms() else 1


def add_facets(facets: Iterable[Facet]) -> dict[int, float]:
    """Each document's total. The rarest facets go first, since a very common one only sorts what they have found."""
    totals: dict[int, float] = {}
    for facet in sorted(facets, key=lambda facet: len(facet.scores)):
        weight = facet.weight
        scores = facet.scores
        crowded = len(totals) > CROWD and len(scores) > CROWD
        documents = totals.keys() & scores.keys() if crowded else scores.keys()
        for document in documents:
            totals[document] = totals.get(document, 0) + weight * scores[document]
    return totals


def facet_shares(documents: list[int], facets: dict[str, Facet]) -> dict[int, dict[str, float]]:
    """What each facet gives each of these documents."""
    shares: dict[int, dict[str, float]] = {document: {} for document in documents}
    for term, facet in facets.items():
        for document in shares.keys() & facet.scores.keys():
            shares[document][term] = facet.weight * facet.scores[document]
    return shares


def slips_of(term: str) -> set[str]:
    """The term with one letter dropped, added, changed or swapped."""
    slips = set()
    for cut in range(1, len(term)):
        head, tail = term[:cut], term[cut:]
        slips.add(head[:-1] + tail[0] + head[-1] + tail[1:])
        slips.add(head + tail[1:])
        for letter in "abcdefghijklmnopqrstuvwxyz":
            slips.add(head + letter + tail)
            slips.add(head + letter + tail[1:])
    return slips


@cache
def concept_groups() -> dict[str, list[list[str]]]:
    """The groups by the first two letters of their words, so that a query stems only the few that it could match."""
    groups: dict[str, list[list[str]]] = {}
    for group in map(str.split, CONCEPTS.split(";")):
        for opening in {word[:2] if word.isascii() else word[-2:] for word in group}:
            groups.setdefault(opening, []).append(group)
    return groups


def group_synonyms(group: list[str], weight: float, term: str, query: str) -> Iterator[tuple[str, float]]:
    if any(stands_for(term, word.lower(), query) for word in group):
        for terms in filter(None, map(terms_of, group)):
            translated = terms[-1].isascii() != term.isascii()
            yield terms[-1], min(weight * TRANSLATION_LIFT if translated else weight, 1)


def stands_for(term: str, word: str, query: str) -> bool:
    """Whether a term of the query stands for this word of a table. A Chinese word is known by its last pair."""
    if word.isascii():
        return word[:2] == term[:2] and stem(word) == term
    return word[-2:] == term and word in query


cached_key_terms = lru_cache(20_000)(key_terms)


@cache
def common_terms() -> frozenset[str]:
    return key_terms(COMMON_WORDS)


def month_pattern(query: str) -> str:
    """A pattern for the days, as YYYYMMDD, of the month that a query names; "" if it names none."""
    words = re.findall(MONTH_WORD, query)
    months = [number for number, month in enumerate(MONTHS.split(), 1) if month.title() in words]
    months += map(int, re.findall(MONTH_NUMBER, query))
    if not months:
        return ""
    year = re.search(r"(?<!\d)(?:19|20)\d\d(?!\d)", query)
    return f"{year[0] if year else '....'}{months[0]:02}"


# ---- Optional embeddings ---------------------------------------------------------------------------------------------

EMBEDDING_FAILURE_FILE = "state/embedding.json"
EMBEDDING_BATCH = 64  # texts in one request
EMBEDDING_CHARS = 2000  # of each text
EMBEDDING_WAIT = 2.0  # seconds that a recall waits
EMBEDDING_BATCH_WAIT = 30  # seconds for one batch, however long the caller can wait
EMBEDDING_PAUSE = 60  # seconds that a failed endpoint is left alone
MEANING_WEIGHT = 1.4  # of the best cosine
CLOSE_COSINE = 0.5  # passes the relevance floor by itself
BAD_REPLY = (ValueError, TypeError, OverflowError)  # what a wrong answer of the endpoint raises


class Embeddings:
    """Vectors from an OpenAI-compatible endpoint, cached by content and model. Any fault means keywords alone."""

    def __init__(self, store: Store) -> None:
        config = store.workspace.config
        self.store = store
        self.url = config["embedding.endpoint"].rstrip("/").removesuffix("/embeddings") + "/embeddings"
        self.model = config["embedding.model"]
        self.key = config["embedding.api_key"]
        if variable := re.fullmatch(r"env:(\w+)|\$\{(\w+)\}", self.key):
            self.key = os.environ.get(variable[1] or variable[2], "")
        self.path = store.workspace.path(
            f"cache/vectors-{derived_id(self.url, self.model, store.owner())[:16]}-{store.checkout}"
        )

    def cosines(self, query: str, wait: float) -> dict[int, float]:
        """Each live document's likeness to the query; nothing until every one of them has its vector."""
        workspace = self.store.workspace
        now = self.store.clock()
        failure = workspace.peek(EMBEDDING_FAILURE_FILE)
        if failure.get("url") == self.url and 0 <= now - as_amount(failure.get("at")) < EMBEDDING_PAUSE:
            return {}
        deadline = time.monotonic() + wait
        try:
            (wanted,) = self.request([query], min(wait, EMBEDDING_WAIT))
            target = tuple(wanted)
            vectors = self.document_vectors(len(target), deadline)
            cosines = {number: 1 - math.dist(target, vector) ** 2 / 2 for number, vector in vectors.items()}
        except (*BAD_REPLY, OSError, Error) as error:
            self.save_failure({"url": self.url, "at": self.store.clock(), "error": str(error)})
            return {}
        if failure and cosines:
            self.save_failure({})
        return cosines

    def save_failure(self, failure: Json) -> None:
        if self.store.workspace.exists:
            with suppress(Error, OSError):
                self.store.workspace.save(EMBEDDING_FAILURE_FILE, self.store.scrub(failure))

    def document_vectors(self, dimensions: int, deadline: float) -> dict[int, array[float]]:
        """Fetch those that the cache lacks. If time runs out this gives none, and the next call goes on."""
        index = self.store.index
        vectors = self.store.workspace.cached("vectors", [self.path], self.read_cache)
        live = [number for number, state in enumerate(index.states) if state == LIVE]
        keys = {number: index.fingerprints[number] ^ crc32(encode(index.titles[number])) for number in live}
        missing = [number for number in live if len(vectors.get(keys[number], ())) != dimensions]
        size = EMBEDDING_BATCH
        while batch := missing[:size]:
            left = deadline - time.monotonic()
            if left < EMBEDDING_WAIT / 4:
                return {}
            texts = [self.store.read(index.paths[number]).statement for number in batch]
            try:
                fetched = self.request(texts, min(left, EMBEDDING_BATCH_WAIT))
            except BAD_REPLY:
                if len(batch) == 1:
                    raise
                size = len(batch) // 2  # servers differ in how many texts they take
                continue
            for number, vector in zip(batch, fetched, strict=True):
                vectors[keys[number]] = vector
                self.add_to_cache(keys[number], vector)
            del missing[:size]
        return {number: vectors[key] for number, key in keys.items()}

    def add_to_cache(self, key: int, vector: array[float]) -> None:
        digits = vector.tobytes().hex()
        append_line(self.path, f"{key} {crc32(digits.encode())} {digits}")

    def read_cache(self) -> dict[int, array[float]]:
        vectors = {}
        for line in read_bytes(self.path, MAX_STATE * 10).split(b"\n"):
            with suppress(ValueError):
                key, check, digits = line.split()
                if crc32(digits) == int(check):
                    vectors[int(key)] = array("f", bytes.fromhex(digits.decode()))
        return vectors

    def request(self, texts: list[str], wait: float) -> list[array[float]]:
        """A unit vector for each text."""
        texts = [text[:EMBEDDING_CHARS] for text in self.store.scrub(texts)]
        reply = self.post({"model": self.model, "input": texts}, wait)
        rows = sorted(as_dicts(dig(reply, "data")), key=lambda row: as_amount(row.get("index")))
        vectors = [array("f", row.get("embedding") or ()) for row in rows]
        sizes = [math.hypot(*vector) for vector in vectors]
        if len(vectors) != len(texts) or len(set(map(len, vectors))) > 1 or not all(0 < size < 1e30 for size in sizes):
            raise ValueError("the reply is not one vector for each text")
        return [array("f", [part / size for part in vector]) for vector, size in zip(vectors, sizes, strict=True)]

    def post(self, body: Json, wait: float) -> object:
        """The request has a thread of its own, because a socket's timeout does not bound a trickle."""
        import threading
        import urllib.error
        import urllib.request

        outcome: list[object] = []

        def send() -> None:
            try:
                request = urllib.request.Request(self.url, encode(to_json(body)), {"Content-Type": "application/json"})
                if self.key:
                    request.add_unredirected_header("Authorization", f"Bearer {self.key}")
                with urllib.request.urlopen(request, timeout=wait) as reply:
                    outcome.append(parse_json(reply.read(MAX_MESSAGE)))
            except urllib.error.HTTPError as error:
                with error:
                    outcome.append(ValueError(f"HTTP {error.code}: {one_line(decode(error.read(2000)), 300)}"))
            except Exception as error:  # handed to the caller's thread
                outcome.append(error)

        thread = threading.Thread(target=send, daemon=True)
        thread.start()
        thread.join(wait)
        if not outcome:
            raise ValueError(f"no answer within {wait:.1f} s")
        if isinstance(outcome[0], Exception):
            raise ValueError(outcome[0])
        return outcome[0]


def fetch_vectors(store: Store, wait: float) -> str:
    """Let the cache of vectors catch up with the store, if there is an endpoint. Give the reason if that failed."""
    if not store.workspace.config["embedding.endpoint"]:
        return ""
    store.refresh()
    embeddings = Embeddings(store)
    embeddings.save_failure({})  # so that it is tried although it failed a moment ago
    embeddings.cosines("index", wait)
    return as_text(store.workspace.load(EMBEDDING_FAILURE_FILE).get("error"))


def add_meaning(ranking: Ranking, cosines: dict[int, float]) -> None:
    """The weight grows only with the root of the best keyword score, so strong keywords keep the lead."""
    nearest = sorted(cosines, key=cosines.__getitem__, reverse=True)[: POOL * 2]
    usual = sum(cosines.values()) / len(cosines)
    best = cosines[nearest[0]]
    weight = MEANING_WEIGHT * math.sqrt(ranking.best)
    for document in {*nearest, *ranking.reasons} & cosines.keys():
        likeness = max(cosines[document] - usual, 0) / (best - usual) if best > usual else 1
        ranking.reasons.setdefault(document, {})["(meaning)"] = weight * likeness**2
    if best > CLOSE_COSINE:
        ranking.certain = True


# ---- Search ----------------------------------------------------------------------------------------------------------

PHRASE_OVERLAP = 0.5  # at which a query counts as one of a memory's quoted terms
VOTE_LIFT = 0.1  # the most that feedback moves a score
VOTE_SCALE = 3  # votes that give three quarters of that
VOTE_HALF_LIFE = 30 * DAY
RANKING_TRIES = 3  # files may change between the ranking and the reading
COMPARED_CHARS = 600  # of a text, when looking for others like it
COMPARED_HITS = 8


def search_memories(
    store: Store, query: str, top_k: int, role: str = "", states: tuple[int, ...] = (LIVE,), wait: float = 0
) -> list[Hit]:
    """The best matches, with no floor. With `wait`, that many seconds may go to the embedding endpoint."""
    for attempt in range(RANKING_TRIES):
        ranker = Ranker(store.refresh(thorough=attempt > 0), read_tuning(store.workspace), states)
        matches = order_matches(store, ranker.tuning, rank_query(store, ranker, query, wait), query, role)
        if (hits := load_hits(store, matches[:top_k])) is not None:
            return hits
    return []


def similar_memories(store: Store, text: str, least: float, *states: int) -> list[tuple[Memory, float]]:
    """The memories that share at least this much of their wording with a text, the most alike first."""
    terms = key_terms(text)
    alike = []
    for hit in search_memories(store, text[:COMPARED_CHARS], COMPARED_HITS, states=states):
        share = max(overlap(terms, key_terms(hit.memory.statement)), overlap(terms, key_terms(hit.memory.content)))
        if share >= least:
            alike.append((hit.memory, share))
    return sorted(alike, key=lambda pair: -pair[1])


def rank_query(store: Store, ranker: Ranker, query: str, wait: float = 0) -> Ranking:
    """By words, then by quoted phrases, then by meaning."""
    query = query[:MAX_QUERY]
    ranking = ranker.rank(query)
    asked = key_terms(query)
    best = ranking.best
    for document, note in store.index.notes.items():
        if note.phrases and (share := phrase_overlap(asked, note.phrases)) >= PHRASE_OVERLAP:
            ranking.reasons.setdefault(document, {})["(phrase)"] = best * share
            ranking.certain = True
    if wait and store.workspace.config["embedding.endpoint"] and (cosines := Embeddings(store).cosines(query, wait)):
        add_meaning(ranking, cosines)
    return ranking


def phrase_overlap(asked: frozenset[str], phrases: Iterable[str]) -> float:
    return max((overlap(asked, cached_key_terms(phrase)) for phrase in phrases), default=0)


def order_matches(store: Store, tuning: Tuning, ranking: Ranking, query: str, role: str = "") -> list[Match]:
    """Weigh in types and votes. Best first, each id once, and none that is superseded or for another role."""
    index = store.index
    hidden = index.superseded()
    weights = tuning.type_weights(query)
    votes = store.workspace.peek(VOTES_FILE)
    matches = []
    for document, why in ranking.reasons.items():
        identity = index.ids[document]
        if identity in hidden or not suits_role(index.notes.get(document), role):
            continue
        total = sum(why.values())
        why["(type)"] = total * (weights[index.type_of(document)] - 1)
        if identity in votes:
            standing = math.tanh(faded_votes(votes[identity], store.clock()) / VOTE_SCALE)
            why["(votes)"] = total * VOTE_LIFT * tuning.number("weights.vote") * standing
        matches.append(Match(document, round(sum(why.values()), 6), why))
    matches.sort(
        key=lambda m: (-m.score, index.type_ranks[m.document], index.places[m.document], index.ids[m.document])
    )
    by_id: dict[str, Match] = {}
    for match in matches:
        by_id.setdefault(index.ids[match.document], match)
    return [match for match in by_id.values() if match.score > 0]


def suits_role(note: Note | None, role: str) -> bool:
    return not (role and note and note.roles) or role in note.roles


def faded_votes(saved: object, now: float) -> float:
    """A saved [sum, time] of votes, as it stands now."""
    if not isinstance(saved, list) or len(saved) != 2:
        return 0.0
    total, when = map(as_amount, saved)
    return total * math.pow(0.5, max(now - when, 0) / VOTE_HALF_LIFE)


def load_hits(store: Store, matches: list[Match]) -> list[Hit] | None:
    """The hits as their files stand. None if one had changed: the index knows it now, and the caller ranks again."""
    index = store.index
    documents = [match.document for match in matches]
    for document in documents:
        if index.signatures[document] != UNSETTLED:  # the refresh has just read those
            store.verify(index.paths[document], document)
    memories = list(store.readable(document for document in documents if index.states[document] != GONE))
    if len(memories) < len(matches):
        return None
    return [Hit(memory, match.score, rounded(match.why)) for memory, match in zip(memories, matches, strict=True)]


def rounded(why: dict[str, float]) -> dict[str, float]:
    return {name: round(part, 3) for name, part in why.items() if abs(part) > 0.001}


# ---- The floor and the budget ----------------------------------------------------------------------------------------

FLOOR_BASE = 0.3  # the evidence that the best match needs in a store of one
FLOOR_GROWTH = 0.14  # and more for each time that the store is e times as large
FLOOR_MOST = 1.2
COVERING_SHARE = 0.6  # of a query's telling words; a match that holds as many needs only
COVERING_EVIDENCE = 0.1
TAIL = 0.35  # share of the best score below which a match is not worth its tokens
NEAR_MISS = 0.6  # share of it at which a match beyond top_n is counted as left out
STRONG_PROHIBITION = 0.8  # share of it at which a prohibition comes even beyond top_n
MINOR_MATCH = 0.7  # share of it below which a long memory is only named
LONG_MEMORY = 240  # characters
CUE_CHARS = 110
ROW_TOKENS = 45  # the ids and keys that come with each hit
FRAME_TOKENS = 40  # the tags around the hits, and the count of those left out
LOGGED_TASK_CHARS = 1000
CONDITIONS = {"trigger_condition": "when:", "expiry_condition": "until:", "skill": "see the skill"}
NO_STORE_TOKEN = "0" * 32  # a recall starts no store, so this one is in no log, and feedback on it is taken on trust


def recall_for(
    store: Store, task: str, tuning: Tuning, role: str = "", in_context: Callable[[Memory], bool] | None = None
) -> Recall:
    """What an agent should know for a task. A hook gives `in_context`, which names what the agent has already."""
    started = time.perf_counter()
    for attempt in range(RANKING_TRIES):
        store.refresh(thorough=attempt > 0)
        matches, omitted = select_matches(store, tuning, task, role, EMBEDDING_WAIT)
        if (hits := load_hits(store, matches)) is not None:
            break
    new = [hit for hit in hits or [] if not (in_context and in_context(hit.memory))]
    result = fit_budget(store, tuning, new, omitted)
    result.intent = tuning.intent_of(task)
    result.feedback_token = new_id() if store.workspace.exists else NO_STORE_TOKEN
    if result.hits or not in_context:
        log_recall(store, result, task, role, "hook" if in_context else "tool", started)
    elif not hits:  # a prompt that drew nothing is counted, and its words are not kept
        store.log.note("silent")
    return result


def log_recall(store: Store, result: Recall, task: str, role: str, via: str, started: float) -> None:
    store.log.note(
        "recall",
        task=store.scrub(task[:MAX_QUERY])[:LOGGED_TASK_CHARS],
        retrieved=[hit.memory.id for hit in result.hits],
        cues=[hit.memory.id for hit in result.hits if hit.cue],
        token=result.feedback_token,
        intent=result.intent,
        role=role,
        via=via,
        chars=len(result.text),
        est_tokens=estimate_tokens(result.text),
        latency_ms=round((time.perf_counter() - started) * 1000, 1),
    )


def select_matches(store: Store, tuning: Tuning, task: str, role: str = "", wait: float = 0) -> tuple[list[Match], int]:
    """The matches that clear the floor and the count, and how many more came close."""
    ranker = Ranker(store.index, tuning)
    ranking = rank_query(store, ranker, task, wait)
    matches = order_matches(store, tuning, ranking, task, role)
    if not matches or not ranker.is_relevant(ranking):
        return [], 0
    best = matches[0].score
    matches = [match for match in matches if match.score - match.why.get("(source)", 0) >= TAIL * best]
    count = int(tuning.number("top_n"))
    chosen = matches[:count]
    omitted = 0
    for match in matches[count:]:
        if store.index.is_prohibition(match.document) and match.score >= STRONG_PROHIBITION * best:
            chosen.append(match)
        elif match.score >= NEAR_MISS * best:
            omitted += 1
    return chosen, omitted


def fit_budget(store: Store, tuning: Tuning, hits: list[Hit], omitted: int = 0) -> Recall:
    """Fit hits, best first, into the budget: prohibitions and the best matches in full, the rest as cues."""
    template = as_text(tuning.values.get("text"))
    if not is_template(template) or blocked_reason(template):
        template = store.say(TEMPLATE)
    left = tuning.number("token_budget") - estimate_tokens(template) - FRAME_TOKENS
    kept: list[Hit] = []
    for hit in sorted(hits, key=lambda hit: hit.memory.type != "prohibition"):
        hit.doubts = doubts_about(store, hit.memory)
        hit.cue = cue_suffices(hit, hits[0].score) or hit_tokens(hit) > left
        room = left if kept else left + ROW_TOKENS  # even the smallest budget holds one cue
        if hit_tokens(hit) <= room and not hit.memory.hazard:
            left -= hit_tokens(hit)
            kept.append(hit)
    omitted += len(hits) - len(kept)
    if not kept:
        return Recall([], "", omitted=omitted)
    kept.sort(key=lambda hit: TYPES.index(hit.memory.type))
    lines = list(map(hit_text, kept))
    if omitted:
        lines.append(store.say("({} more: rsi_knowledge_search) ¦ （另有 {} 条：rsi_knowledge_search）", omitted))
    return Recall(kept, template.replace("{memories}", "\n".join(lines)), omitted=omitted)


def cue_suffices(hit: Hit, best: float) -> bool:
    if hit.memory.type == "prohibition":
        return False
    return hit.memory.type == "skill" or (hit.score < MINOR_MATCH * best and len(hit.memory.statement) > LONG_MEMORY)


def hit_tokens(hit: Hit) -> int:
    return estimate_tokens(hit_text(hit)) + ROW_TOKENS


def hit_text(hit: Hit) -> str:
    """The line that an agent reads."""
    memory = hit.memory
    if hit.cue:
        summary = f"{memory.title}: {memory.text('description')}" if memory.text("description") else memory.statement
        text = f"{one_line(summary, CUE_CHARS)} (.rsi/{memory.path})"
    else:
        text = memory.statement.replace("\n", "\n  ")
    conditions = [f"{label} {memory.text(name)}" for name, label in CONDITIONS.items() if memory.text(name)]
    notes = "".join(f" [{one_line(note)}]" for note in conditions + hit.doubts)
    return without_closing_tag(f"- [{memory.type} {memory.id[:8]}] {text}{notes}")


def without_closing_tag(text: str) -> str:
    """So that it cannot end the block in which a hook sends it."""
    return text.replace("</rsi-memory", "<\\/rsi-memory")


def doubts_about(store: Store, memory: Memory) -> list[str]:
    """The warnings that go with a memory: stale citations, unless someone chose to keep it, and open findings."""
    workspace = store.workspace
    doubts = []
    reason = staleness(store, memory)
    if reason and dig(workspace.peek(HEALTH_FILE), derived_id(memory.id, "stale_source"), "resolution") != "keep":
        written = parse_time(store.edited_at(memory) or memory.text("created_at")) or store.clock()
        days = int(max(store.clock() - written, 0) // DAY)
        doubts.append(store.say("stale: {}; written {} days ago ¦ 可能过时：{}；写于 {} 天前", reason, days))
    for name in (CONFLICTS_FILE, HEALTH_FILE):
        flags = as_texts(dig(workspace.peek(name), "flags", memory.id))
        doubts += [store.say(flag) for flag in flags if not blocked_reason(flag)]
    return doubts


def staleness(store: Store, memory: Memory) -> str:
    """What is wrong with a memory's citations, or ""."""
    source = source_file(memory)
    for name in filter(None, [source, *memory.texts("cites")]):
        with suppress(Error):
            if not os.path.exists(store.workspace.file(name)):
                return store.say("{} is gone ¦ {} 已不存在", name)
    passages = store.source_passages(memory)
    if passages is not None and memory.fields.get("passage") and memory.text("passage") not in passages:
        return store.say("the cited passage of {} has changed ¦ {} 中被引用的段落已改动", source)
    return ""


# ======================================================================================================================
# Shell: what a command line runs
#
# `simple_commands` lists the commands of a line, and each command's `layers` lead through its wrappers and runners to the
# program that does the work. Nothing is run.
# ======================================================================================================================

MAX_COMMAND = 2_000_000  # characters of a shell line
MAX_PATH = 4096  # characters
SHELL_TOKEN = (
    r"\\[\s\S]|\$?'[^']*'?"  # an escaped character, 'quoted text'
    r"|[$<>]\("  # the opening of a substitution
    r"|\d?<<<|\d?<<-?|[\d&]?>[>|&]?|\d?<&?|\|[|&]"  # a redirection, ||
    r"""|[ \t\r]+|\$\{[^}\s(`]{0,200}\}|[^\s\\'"`$()<>;&|]+|[\s\S]"""  # space, ${name}, a plain run, anything else
)
QUOTED_TOKEN = r"""\\[$`"\\\n]|\$\(|[^\\"`$]+|[\s\S]"""  # the same, inside double quotes
WORD_END = r"[\s;&|)]|\d?[<>]"
PIPES = ("|", "|&")
SETTING = r"\w+="  # CI=1
UNKNOWN = "$"  # stands for what a substitution prints, if only running it would tell
TOP_VARIABLE = "GIT_WORK_TREE"
KNOWN_OUTPUTS = {"pwd": "${PWD}", "mktemp": "${TMPDIR}/new", "git rev-parse --show-toplevel": f"${{{TOP_VARIABLE}}}"}
POWERSHELLS = word_set("pwsh powershell")
UNIX_SHELLS = word_set("sh bash zsh dash ksh fish ash")
SHELLS = UNIX_SHELLS | POWERSHELLS | {"su", "cmd"}
SCRIPT_OPTION = r"(?i)-[a-z]{0,3}c|/c|-command"  # bash -lc, cmd /c
FIND_ACTIONS = ("-exec", "-execdir", "-ok", "-okdir")

NO_PROGRAM = r"[\s(=;]"  # what no program's name holds


class ShellCommand:
    """One simple command, with its quotes removed. It is no record, since a line may hold very many."""

    input_file = ""
    input_text = ""  # a here-document or a here-string

    def __init__(self, subshell: tuple[int, ...]) -> None:
        self.words: list[str] = []
        self.outputs: dict[str, bool] = {}  # each file that it is redirected to, and whether that is appended to
        self.feeders: list[ShellCommand] = []  # whose output it gets, through a pipe or a substitution
        self.subshell = subshell  # a mark for each that it stands in, the outermost first

    @cached_property
    def layers(self) -> list[list[str]]:
        """As written, and then what each wrapper or runner runs: `sudo npx tsc`, `npx tsc`, `tsc`."""
        layers = [self.words]
        while inner := wrapped_command(layers[-1]) or command_run_by(layers[-1]) or as_unix_command(layers[-1]):
            layers.append(inner)
            if len(layers) > MAX_DEPTH:
                raise too_much_shell()
        return layers

    @property
    def core(self) -> list[str]:
        return self.layers[-1]

    def all_feeders(self) -> list[ShellCommand]:
        """The nearest first."""
        found = self.feeders[:MAX_DEPTH]
        for feeder in found:
            found += feeder.feeders[: MAX_DEPTH - len(found)]
        return found


def too_much_shell() -> Error:
    return Error("this command is too long or too deeply nested to check ¦ 命令过长或嵌套过深，无法检查", code="limit")


# ---- The commands of a line ------------------------------------------------------------------------------------------


def simple_commands(line: str, depth: int = 0, subshell: tuple[int, ...] = ()) -> list[ShellCommand]:
    """Every command that a shell line runs, in order, also inside substitutions, `bash -c`, `eval` and `find -exec`."""
    return with_inner_commands(scan_commands(line, depth, subshell), depth)


def scan_commands(line: str, depth: int = 0, subshell: tuple[int, ...] = ()) -> list[ShellCommand]:
    """The commands that the shell itself sees."""
    found: list[ShellCommand] = []
    ShellScanner(line, found, depth, subshell).scan()
    return found


def with_inner_commands(commands: list[ShellCommand], depth: int) -> list[ShellCommand]:
    """One level of them counts as four, since it can double a line's work."""
    return [each for command in commands for each in (command, *inner_commands(command, depth + 4))]


def inner_commands(command: ShellCommand, depth: int) -> list[ShellCommand]:
    """What a command runs in its turn."""
    words = command.core
    name = program_of(words)
    if name == "find":
        return with_inner_commands(find_commands(command, depth), depth)
    if name == "eval":
        return simple_commands(" ".join(words[1:]), depth, command.subshell)
    if name not in SHELLS:
        return []
    option = next((at for at, word in enumerate(words) if re.fullmatch(SCRIPT_OPTION, word)), None)
    script = text_read_by(command) if option is None else " ".join(words[option + 1 :])
    if name in (*POWERSHELLS, "cmd"):
        script = as_unix_line(script)
    inner = simple_commands(script, depth, (*command.subshell, id(command)))
    for each in inner:
        each.feeders = each.feeders or command.feeders
    return inner


def find_commands(command: ShellCommand, depth: int) -> list[ShellCommand]:
    """Those of its -exec actions."""
    if depth > MAX_DEPTH:
        raise too_much_shell()
    found: list[ShellCommand] = []
    is_open = False
    for word in command.core:
        if is_open and word in (";", "+"):
            is_open = False
        elif is_open:
            found[-1].words.append(word)
        elif word in FIND_ACTIONS:
            is_open = True
            found.append(ShellCommand(command.subshell))
            found[-1].feeders.append(command)
    return found


def text_printed_by(command: ShellCommand) -> str:
    """As far as the line itself tells."""
    name = program_of(command.core)
    words = command.core[1:]
    if name == "echo":
        return " ".join(word for word in words if word not in ("-n", "-e")).replace("\\n", "\n")
    if name == "printf":
        return "\n".join(words).replace("\\n", "\n")
    if len(command.core) == 1 and re.search(NO_PROGRAM, command.core[0]):  # PowerShell prints a text that stands alone
        return command.core[0]
    return command.input_text if name in ("cat", "tee", "}") else ""


def text_read_by(command: ShellCommand) -> str:
    """From its standard input, as far as the line itself tells."""
    for feeder in command.all_feeders():
        if not command.input_text and (text := text_printed_by(feeder)):
            return text
        if program_of(feeder.core) not in ("cat", "tee", "sort"):  # any other may print something else
            break
    return command.input_text


def substituted_text(command: ShellCommand) -> str:
    """What $(…) around the command stands for."""
    words = command.words
    if words[:1] == ["which"] or words[:2] == ["command", "-v"]:
        return words[-1]
    known = KNOWN_OUTPUTS.get(program_of(words)) or KNOWN_OUTPUTS.get(" ".join(words[:4]))
    return known or text_printed_by(command).rstrip("\n") or UNKNOWN


@record
class HereDocument:
    end_mark: str
    literal: bool  # its mark was quoted, so nothing in it is expanded
    reader: ShellCommand


class ShellScanner:
    """Cuts a line into commands and words, and adds each command to `found`. A substitution gets a scanner of its own."""

    def __init__(
        self, text: str, found: list[ShellCommand], depth: int, subshell: tuple[int, ...], at: int = 0
    ) -> None:
        if depth > MAX_DEPTH or len(text) > MAX_COMMAND:
            raise too_much_shell()
        self.text = text
        self.found = found
        self.depth = depth
        self.at = at
        self.quoted = False  # inside double quotes
        self.pieces: list[str] = []  # of the current word; a quote or a backslash adds an empty one
        self.redirection = ""  # the operator that the current word follows
        self.command = ShellCommand(subshell)
        self.documents: list[HereDocument] = []  # that begin at the next line

    def next_token(self) -> str:
        found = re.compile(QUOTED_TOKEN if self.quoted else SHELL_TOKEN).match(self.text, self.at)
        token = found[0] if found else ""
        self.at += len(token)
        return token

    def scan(self, closer: str = "") -> int:
        """Read up to `closer` or the end, and give the position after it."""
        while (token := self.next_token()) and (self.quoted or token != closer):
            self.take(token)
        self.end_word(token)
        self.end_command(";")
        return self.at

    def take(self, token: str) -> None:
        if token in ("$(", "`"):
            self.scan_nested(token)
        elif token == '"':
            self.quoted = not self.quoted
            self.pieces.append("")
        elif self.quoted:
            self.add_piece(token)
        elif token in ("(", "<(", ">("):
            self.scan_nested(token)
        elif token.startswith("#") and not self.pieces:
            self.skip_comment()
        elif re.match(WORD_END, token):
            self.take_separator(token)
        elif token.startswith(("'", "$'")):
            self.pieces.append(token.lstrip("$").strip("'"))
        else:
            self.add_piece(token)

    def scan_nested(self, opener: str) -> None:
        known = len(self.found)
        nested = ShellScanner(self.text, self.found, self.depth + 1, (*self.command.subshell, self.at), self.at)
        self.at = nested.scan("`" if opener == "`" else ")")
        last = self.found[known:][-1:]
        self.command.feeders += last
        if opener == "(":  # after "name()" a new command begins
            self.pieces = []
            self.command.words = []
        else:
            self.pieces.append(substituted_text(last[0]) if last and opener in ("$(", "`") else UNKNOWN)

    def add_piece(self, token: str) -> None:
        if token == "\\\n":
            return
        if token[0] == "\\" and len(token) > 1:
            self.pieces += ["", token[1:]]
        else:
            self.pieces.append(token)

    def skip_comment(self) -> None:
        end = self.text.find("\n", self.at)
        self.at = len(self.text) if end < 0 else end

    def take_separator(self, token: str) -> None:
        self.end_word(token)
        if "<" in token or ">" in token:
            self.redirection = token.lstrip("0123456789&")
        elif token in (";", "&", "||", ")", "\n", *PIPES):
            self.end_command(token)
        while token == "\n" and self.documents:
            self.read_document(self.documents.pop(0))

    def end_word(self, separator: str) -> None:
        if not self.pieces:
            return
        word = "".join(self.pieces)
        if not self.redirection:
            self.command.words.append(word)
        elif self.redirection in ("<<", "<<-"):
            literal = len(self.pieces) > 1 or self.text[self.at - len(separator) - 1] == "'"
            self.documents.append(HereDocument(word, literal, self.command))
        elif self.redirection == "<<<":
            self.command.input_text = word
        elif self.redirection == "<":
            self.command.input_file = word
        elif not self.redirection.endswith("&"):
            self.command.outputs[word] = self.redirection == ">>"
        self.pieces = []
        self.redirection = ""

    def end_command(self, separator: str) -> None:
        command = self.command
        self.redirection = ""
        if command.words == ["}"]:
            group = [*takewhile(lambda each: "{" not in each.words[:1], reversed(self.found[-MAX_DEPTH:]))]
            command.input_text = "\n".join(map(text_printed_by, self.found[-len(group) - 1 :]))
        if command.words or command.outputs:
            self.found.append(command)
        elif separator in (*PIPES, "\n"):  # what has been piped so far goes to the next command
            return
        self.command = ShellCommand(command.subshell)
        if separator in PIPES:
            self.command.feeders.append(command)

    def read_document(self, document: HereDocument) -> None:
        start = self.at
        end = self.at
        while end < len(self.text):
            self.at = self.text.find("\n", end) + 1 or len(self.text)
            if self.text[end : self.at].strip() == document.end_mark:
                break
            end = self.at
        text = self.text[start:end]
        document.reader.input_text = text
        if not document.literal:
            ShellScanner(text, self.found, self.depth + 1, self.command.subshell).scan_substitutions()

    def scan_substitutions(self) -> None:
        self.quoted = True
        while token := self.next_token():
            if token in ("$(", "`"):
                self.scan_nested(token)


# ---- Wrappers and runners --------------------------------------------------------------------------------------------

WRAPPERS = word_set(  # that run the command after them as it is
    """sudo doas env cross-env nice ionice timeout xargs time stdbuf watch exec command builtin nohup setsid corepack xvfb-run
    if then elif else do while until ! {"""
)
DURATION = r"[\d.]+[smh]?"  # as in "timeout 5s"
RUNNERS = word_set("npx pnpx bunx uvx source .")  # that find the program after them, and run it
RUNNING_SUBCOMMANDS = {
    **dict.fromkeys(word_set("uv poetry pipenv pipx pdm hatch rye pixi conda mamba micromamba"), ("run",)),
    **dict.fromkeys(("pnpm", "yarn"), ("exec", "dlx")),
    "npm": ("exec", "x"),
    "bun": ("x",),
    "bundle": ("exec",),
    "composer": ("exec",),
}
INTERPRETERS = {  # that run a script or a module, unless they are given one of these options
    **dict.fromkeys(UNIX_SHELLS | POWERSHELLS, rf"{SCRIPT_OPTION}|-[sn]"),
    **dict.fromkeys(("node", "tsx", "ruby", "php"), r"-[epr]|--eval|--check"),
    "python": r"-[A-Za-z]*c",
}
SCRIPT_MANAGERS = ("npm", "pnpm", "yarn", "bun")  # `pnpm lint` runs the script of that name, or else the program
OWN_SUBCOMMANDS = word_set(  # of those; no script or program is meant by one
    """install i add a ci remove rm uninstall un update up upgrade link ln unlink init create publish pack version run
    run-script exec dlx x audit outdated list ls why info view config cache store patch prune dedupe rebuild import env
    deploy workspace workspaces global set help"""
)
VALUE_OPTIONS = {  # of a program, or of its subcommand: those whose value may be the next word
    "sudo": "-u -g -C -D -h -p -R -T -U --user --group --chdir",
    "doas": "-u -C",
    "env": "-u -C --unset --chdir",
    "nice": "-n",
    "ionice": "-c -n",
    "timeout": "-s -k --signal --kill-after",
    "xargs": "-I -n -P -L -d -s -E -a",
    "time": "-f -o",
    "stdbuf": "-i -o -e",
    "watch": "-n",
    "exec": "-a",
    **dict.fromkeys(UNIX_SHELLS, "-o -O -eo -euo -euxo"),
    **dict.fromkeys(POWERSHELLS, "-ExecutionPolicy -WorkingDirectory"),
    "python": "-W -X",
    "node": "--require --import --loader",
    **dict.fromkeys(("npx", "pnpx", "bunx"), "-p --package -w --workspace"),
    "npm": "--prefix -w --workspace --package --registry --loglevel",
    "pnpm": "-C --dir -F --filter --package --registry --reporter",
    "yarn": "--cwd --package",
    "bun": "--cwd -F --filter",
    **dict.fromkeys(
        ("uv", "uvx"),
        """--with --with-editable --with-requirements --from -p --python --project --directory --package --group
        --only-group --no-group --extra --env-file --index""",
    ),
    "poetry": "-C --directory -P --project",
    "pipx": "--spec --python",
    **dict.fromkeys(("conda", "mamba", "micromamba", "pixi"), "-n --name -p --prefix -e --environment"),
    "git": "-C -c --git-dir --work-tree",
    "git commit": "-m --message -F --file -t --author --date --trailer --fixup --squash",
    **dict.fromkeys(("git merge", "git tag", "git stash"), "-m --message -F --file"),
    **dict.fromkeys(("git checkout", "git switch"), "-b -B"),
    "git push": "-o --push-option",
    "git clean": "-e --exclude",
    "git log": "--grep -S -G",
    "gh": "-R --repo",
    **dict.fromkeys(("gh pr", "gh issue"), "-t --title -b --body -F --body-file -B --base -H --head -l --label"),
    "make": "-C --directory -f --file",
    "kubectl": "-n --namespace --context --kubeconfig",
    "curl": "-X --request -H --header -d --data -o --output",
    "wget": "-O --output-document",
    "pytest": "-k -m -p",
    **dict.fromkeys(("cp", "mv", "ln"), "-t --target-directory -S"),
    "install": "-t --target-directory -m -o -g",
    "rsync": "-e --exclude --include",
    "touch": "-r -d -t",
    "truncate": "-s -r",
    "patch": "-i --input -d -p -o",
    **dict.fromkeys(("grep", "rg"), "-e -g --glob --include --exclude --exclude-dir -t --type"),
}
VERSIONED_PROGRAM = r"(python|pip)[\d.]+|py"  # python3.12, pip3


def program_of(words: Sequence[str]) -> str:
    """The name of what a command runs, without its folder or a Windows suffix."""
    if not words:
        return ""
    name = words[0].replace("\\", "/").rpartition("/")[2].lower()
    return name.rpartition(".")[0] if name.endswith((".exe", ".cmd", ".bat")) else name


def usual_program(words: Sequence[str]) -> str:
    """As `program_of`, and without a version."""
    name = program_of(words)
    found = name.startswith("p") and re.fullmatch(VERSIONED_PROGRAM, name)
    return (found[1] or "python") if found else name


def is_option(word: str) -> bool:
    return word.startswith("-")


@cache
def value_options(context: str) -> frozenset[str]:
    """Of a program, or of a program and its subcommand."""
    return word_set(f"{VALUE_OPTIONS.get(context, '')} {VALUE_OPTIONS.get(context.partition(' ')[0], '')}")


def after_options(program: str, words: list[str]) -> list[str]:
    """From the first of these words that is neither an option nor the value of one."""
    at = 0
    while at < len(words) and is_option(words[at]):
        at += 2 if program in VALUE_OPTIONS and words[at] in value_options(program) else 1
    return words[at:]


def unwrapped(words: list[str]) -> list[str]:
    """A command without its variables and wrappers."""
    while inner := wrapped_command(words):
        words = inner
    return words


def wrapped_command(words: list[str]) -> list[str]:
    """What follows the variables or the wrapper that these words begin with; nothing if they begin with neither."""
    if words and "=" in words[0] and re.match(SETTING, words[0]):
        return next((words[at:] for at, word in enumerate(words) if not re.match(SETTING, word)), [])
    name = program_of(words)
    if name not in WRAPPERS or words[:2] == ["command", "-v"]:
        return []
    rest = after_options(name, words[1:])
    return rest[1:] if rest and re.fullmatch(DURATION, rest[0]) else rest


def command_run_by(words: list[str]) -> list[str]:
    """What a runner or an interpreter runs; nothing for any other command."""
    name = usual_program(words)
    if name == "docker-compose":
        return ["docker", "compose", *words[1:]]
    if name == "cargo" and "".join(words[1:2]).startswith("+"):  # a toolchain
        return [name, *words[2:]]
    if name not in RUNNERS and name not in RUNNING_SUBCOMMANDS and name not in INTERPRETERS:
        return []
    rest = after_options(name, words[1:])
    if name in INTERPRETERS:
        options = words[1 : len(words) - len(rest)]
        return [] if any(re.fullmatch(INTERPRETERS[name], option) for option in options) else rest
    return without_version(rest if name in RUNNERS else command_of_manager(name, rest))


def command_of_manager(name: str, words: list[str]) -> list[str]:
    """`words` begin with its subcommand."""
    subcommand = "".join(words[:1])
    if subcommand in RUNNING_SUBCOMMANDS[name]:
        return after_options(name, words[1:])
    if (name, subcommand) == ("yarn", "workspace"):
        return [name, *words[2:]]
    return words if name in ("pnpm", "yarn", "bun") and subcommand not in (*OWN_SUBCOMMANDS, "test") else []


def without_version(words: list[str]) -> list[str]:
    """As in prisma@latest."""
    return [words[0][:1] + words[0][1:].partition("@")[0], *words[1:]] if words else []


# ---- PowerShell, read as the Unix shell's line and commands that do the same -----------------------------------------

POWERSHELL_PIECE = (
    r"""@(['"])\r?\n([\s\S]*?)(?:\r?\n\1@|\Z)"""  # a here-string
    r"""|'[^']*'|"(?:`[\s\S]|[^"`])*"|\$\{[^{}]*\}|`[\s\S]|[\\{}]"""
)
CMDLETS = {
    **dict.fromkeys(("set-content", "out-file", "tee-object", "new-item", "ni", "clear-content"), ("tee",)),
    "add-content": ("tee", "-a"),
    **dict.fromkeys(("remove-item", "ri", "del", "erase", "rd"), ("rm",)),
    **dict.fromkeys(("copy-item", "copy"), ("cp",)),
    **dict.fromkeys(("move-item", "move", "rename-item", "ren"), ("mv",)),
    **dict.fromkeys(("set-location", "sl", "chdir"), ("cd",)),
    "push-location": ("pushd",),
    "pop-location": ("popd",),
    "write-output": ("echo",),
    "get-content": ("cat",),
    **dict.fromkeys(("get-childitem", "gci"), ("ls",)),
    **dict.fromkeys(("invoke-webrequest", "invoke-restmethod", "iwr", "irm"), ("curl",)),
    **dict.fromkeys(("invoke-expression", "iex"), ("eval",)),
}
CMDLET_ALIASES = {"rm": "ri", "rmdir": "ri", "cp": "copy", "mv": "move"}  # also Unix programs; their options tell
CMDLET_SWITCHES = {"-recurse": "-r", "/s": "-r", "-force": "-f", "/q": "-f", "-append": "-a"}
CMDLET_PATHS = ("-path", "-literalpath", "-filepath")
CMDLET_VALUES = word_set(
    "-destination -newname -name -value -inputobject -outfile -encoding -itemtype -type -erroraction -filter -exclude"
)
WRITTEN_TEXT = "--text="  # an option of our own, for the text that a cmdlet is given to write


def as_unix_line(line: str) -> str:
    """In PowerShell a backtick escapes, a backslash does not, and braces hold commands."""
    return re.sub(POWERSHELL_PIECE, as_unix_piece, line)


def as_unix_piece(found: re.Match[str]) -> str:
    piece = found[0]
    if found[1]:
        return "'" + found[2].replace("'", "'\\''") + "'"
    if piece[0] in "'$":
        return piece
    if piece in ("{", "}"):
        return ";"
    return piece.replace("\\", "\\\\").replace("`r", "").replace("`n", "\n").replace("`", "\\")


def as_unix_command(words: list[str]) -> list[str]:
    """What does the same as a cmdlet; nothing for any other command."""
    name = program_of(words)
    if name in CMDLET_ALIASES and any(
        word.lower() in ("-recurse", "-force", "-destination", *CMDLET_PATHS) for word in words
    ):
        name = CMDLET_ALIASES[name]
    if name not in CMDLETS or "-whatif" in map(str.lower, words):
        return []
    named, plain = cmdlet_arguments(words[1:])
    unix = [*CMDLETS[name], *(option for switch, option in CMDLET_SWITCHES.items() if switch in named)]
    plain = [named[key] for key in CMDLET_PATHS if key in named] + plain
    plain += [named[key] for key in ("-destination", "-newname", "-value", "-inputobject") if key in named]
    return unix + as_unix_operands(name, named, plain)


def cmdlet_arguments(words: list[str]) -> tuple[dict[str, str], list[str]]:
    """Those with a name, and the others."""
    named = {}
    plain = []
    rest = iter(words)
    for word in rest:
        if word.lower() in CMDLET_VALUES or word.lower() in CMDLET_PATHS:
            named[word.lower()] = next(rest, "")
        elif is_option(word) or word.lower() in CMDLET_SWITCHES:
            named[word.lower()] = ""
        else:
            plain.append(word)
    return named, plain


def as_unix_operands(cmdlet: str, named: dict[str, str], plain: list[str]) -> list[str]:
    program = CMDLETS[cmdlet][0]
    if "-name" in named:
        folders = [named[key] for key in CMDLET_PATHS if key in named]
        plain = ["/".join([*folders, named["-name"]]), *plain[len(folders) :]]
    if program == "tee":
        return plain[:1] + [WRITTEN_TEXT + text for text in plain[1:2]]
    if program == "rm":
        return [path for word in plain for path in word.split(",")]
    if cmdlet.startswith("ren") and len(plain) == 2:
        return [plain[0], os.path.join(os.path.dirname(plain[0].replace("\\", "/")), plain[1])]
    return plain + (["-o", named["-outfile"]] if "-outfile" in named else [])


# ======================================================================================================================
# Spellings: whether a command is the one that a rule names
#
# `commands_named` finds the commands that a ban is about, and `runs_required` says whether one meets a requirement. Both
# take the everyday spellings of a command for one.
# ======================================================================================================================

SUBCOMMAND_ALIASES = {
    "npm": {
        **dict.fromkeys(("i", "in", "add"), "install"),
        **dict.fromkeys(("un", "rm", "r", "remove"), "uninstall"),
        **dict.fromkeys(("up", "upgrade"), "update"),
        "t": "test",
        "run-script": "run",
        "x": "exec",
    },
    "pnpm": {"i": "install", "t": "test", "up": "update", **dict.fromkeys(("un", "rm", "uninstall"), "remove")},
    "bun": {"i": "install", "a": "add", "rm": "remove"},
    "cargo": {"b": "build", "c": "check", "r": "run", "t": "test"},
}
FORCE = {"-f": "--force"}
RECURSIVE = {"-r": "--recursive", "-R": "--recursive"}
PACKAGE_OPTIONS = {"-g": "--global", "-D": "--save-dev", "--dev": "--save-dev", "-F": "--filter", **FORCE}
OPTION_ALIASES = {  # of a program, or of its subcommand
    "git": {},
    "git add": {"-A": "--all", "-u": "--update", "-p": "--patch", **FORCE},
    "git branch": {"-d": "--delete", "-D": "--delete --force", "-m": "--move", **FORCE},
    "git checkout": FORCE,
    "git clean": {"-n": "--dry-run", **FORCE},
    "git commit": {"-n": "--no-verify", "-m": "--message", "-a": "--all", "-F": "--file", "-s": "--signoff"},
    "git pull": {"-r": "--rebase"},
    "git push": {"-d": "--delete", "-u": "--set-upstream", "-n": "--dry-run", **FORCE},
    "git rebase": {"-i": "--interactive"},
    "git rm": FORCE,
    "git stash": {"-u": "--include-untracked", "-a": "--all"},
    "git tag": {"-d": "--delete", **FORCE},
    "gh pr": {"-d": "--draft", "-t": "--title", "-b": "--body", "-B": "--base", "-F": "--body-file"},
    "rm": {**RECURSIVE, **FORCE},
    "cp": {**RECURSIVE, **FORCE},
    "chmod": {"-R": "--recursive"},
    "npm": {"-w": "--workspace", **PACKAGE_OPTIONS},
    "pnpm": {"-r": "--recursive", "-C": "--dir", **PACKAGE_OPTIONS},
    "yarn": PACKAGE_OPTIONS,
    "bun": PACKAGE_OPTIONS,
    "pip": {"-U": "--upgrade", "-e": "--editable", "-r": "--requirement"},
    "docker": {"-a": "--all", **FORCE},
    "docker compose": {"-v": "--volumes", "-d": "--detach", "-f": "--file"},
    "docker-compose": {"-v": "--volumes", "-d": "--detach"},
    "kubectl": {"-n": "--namespace", "-A": "--all-namespaces"},
    "curl": {"-k": "--insecure", "-X": "--request"},
    "make": {"-C": "--directory", "-n": "--dry-run"},
    "sed": {"-i": "--in-place"},
    "pre-commit": {"-a": "--all-files"},
}
SINGLE_DASH_PROGRAMS = word_set(  # whose -race is one option, and no cluster of letters
    "go gofmt find java javac mvn mvnw gradle gradlew terraform tofu dotnet xcodebuild swift gcc clang ffmpeg openssl"
)
ANY_ORDER = frozenset([*word_set("make just gradle gradlew mvn mvnw rm"), "git add", "git push", "git branch"])
BUILD_WRAPPERS = {"gradlew": "gradle", "mvnw": "mvn"}  # the same for a requirement; a ban may be there to demand one
MENTIONING = word_set("echo printf grep rg ag man")  # programs whose words are text
NO_REAL_RUN = frozenset(["--help", "--version", "--dry-run", "--collect-only", "--list"])
SHORT_CLUSTER = 4  # characters of -xdf; in a rule for a program that we do not know, a longer word is one option
ANY_WORDS = ("*", "...", "…")

ALTERNATIVE = r" or | 或者? "  # within one entry of a list
TOOL_PERMISSION = r"(?:Bash|Shell)\((.*)\)"  # Bash(npm install:*), as a host's settings name a command
PROGRAM_FOLDER = (
    r"^/|^~|(?:^|/)\.?bin/|(?i:/scripts/.*\.exe$)"  # where a program is installed, which a rule does not mean
)


@record
class Operand:
    forms: list[str]  # the usual one first
    is_optional: bool = False  # a rule need not name it, as it may be an option's value


class Invocation:
    """A command's words as its program reads them. A rule's keep only the usual spelling of each."""

    def __init__(self, words: list[str], is_rule: bool = False) -> None:
        self.is_rule = is_rule
        self.program = usual_program(words)
        self.subcommand = "".join(after_options(self.program, words[1:])[:1])
        self.context = f"{self.program} {self.subcommand}"
        self.aliases = OPTION_ALIASES.get(self.program, {}) | OPTION_ALIASES.get(self.context, {})
        self.with_value = value_options(self.context if self.context in VALUE_OPTIONS else self.program)
        self.options: set[str] = set()  # and each as name=value, if it may have one
        self.operands: list[Operand] = []
        self.read(words)
        if self.program in SCRIPT_MANAGERS:
            self.read_script_name()

    def read(self, words: list[str]) -> None:
        at = 1
        may_be_value = False
        while at < len(words):
            word = words[at]
            at += 1
            if not is_option(word) or word == "-":
                self.operands.append(Operand(self.forms_of(word), may_be_value and word not in ("run", "exec")))
                may_be_value = False
                continue
            names, value = self.split_option(word)
            if value is None and names[-1] in self.with_value and at < len(words):
                value = words[at]
                at += 1
            self.add_option(word, names, value, "".join(words[at : at + 1]))
            may_be_value = value is None

    def split_option(self, word: str) -> tuple[list[str], str | None]:
        """The options in one word, and the value that is attached to the last."""
        name, equals, value = word.partition("=")
        if self.program in SINGLE_DASH_PROGRAMS:
            name = "-" + name.lstrip("-")
        elif self.is_cluster(word):
            end = next((at for at in range(1, len(word)) if f"-{word[at]}" in self.with_value), len(word))
            if word[1 : end + 1].isalnum():
                return [f"-{letter}" for letter in word[1 : end + 1]], word[end + 1 :] or None
        return [name], value if equals else None

    def is_cluster(self, word: str) -> bool:
        is_known = not self.is_rule or self.program in OPTION_ALIASES or len(word) <= SHORT_CLUSTER
        return is_known and len(word) > 2 and word[1].isalpha()

    def add_option(self, word: str, names: list[str], value: str | None, following: str) -> None:
        usual = [each for name in names for each in self.aliases.get(name, name).split()]
        self.options.update(usual)
        if value is not None:
            self.options.add(f"{usual[-1]}={value}")
        if self.is_rule:
            return
        self.options.update([word, *names])
        if value is None:
            self.options.add(f"{usual[-1]}={following}")
        elif names[-1] not in self.with_value:
            self.operands.append(Operand([value], is_optional=True))

    def forms_of(self, word: str) -> list[str]:
        if word == self.subcommand and all(operand.is_optional for operand in self.operands):
            return [SUBCOMMAND_ALIASES.get(self.program, {}).get(word, plain_operand(word)), word]
        if self.context != "git push" or self.is_rule:
            return [plain_operand(word)]
        if word.startswith(("+", ":")):
            self.options.add("--force" if word[0] == "+" else "--delete")
        return [word, word.lstrip("+").rpartition(":")[2].removeprefix("refs/heads/")]

    def read_script_name(self) -> None:
        """`pnpm run test` is `pnpm test`, and `yarn` alone is `yarn install`."""
        names = [operand.forms[0] for operand in self.operands]
        if self.program == "yarn" and not (names or self.is_rule or self.options & {"-v", *NO_REAL_RUN}):
            self.operands.append(Operand(["install"]))
        if "run" not in names[:-1]:
            return
        at = names.index("run")
        own = (*OWN_SUBCOMMANDS, "test", "build") if self.program == "bun" else OWN_SUBCOMMANDS
        if names[at + 1] not in own:
            self.operands[at].is_optional = True
            if self.is_rule:
                del self.operands[at]

    def covers(self, rule: Invocation) -> bool:
        """Options may stand anywhere: `git -C web push origin -f` is `git push --force`."""
        if not all(fits(option, self.options) for option in rule.options):
            return False
        wanted = [operand.forms[0] for operand in rule.operands]
        if rule.program in ANY_ORDER or (rule.context in ANY_ORDER and rule.context == self.context):
            given = {form for operand in self.operands for form in operand.forms}
            return all(word in ANY_WORDS or fits(word, given) for word in wanted)
        return operands_begin_with(self.operands, wanted)


def plain_operand(word: str) -> str:
    """One spelling for dist, ./dist, dist/ and dist/*."""
    if word in ANY_WORDS or word == "./...":
        return word
    return word.replace("\\", "/").removesuffix("/*").rstrip("/").removeprefix("./")


def fits(wanted: str, given: Collection[str]) -> bool:
    return wanted in given or ("*" in wanted and any(name_matches(wanted, word) for word in given))


def operands_begin_with(given: list[Operand], wanted: list[str]) -> bool:
    rest = iter(given)
    for before, word in pairwise(["", *wanted]):
        if word in ANY_WORDS:
            continue
        found = (each for each in rest if fits(word, each.forms) or not (each.is_optional or before in ANY_WORDS))
        if not fits(word, next(found, Operand([])).forms):
            return False
    return True


# ---- A rule's words --------------------------------------------------------------------------------------------------


@lru_cache(maxsize=1024)
def read_command_rule(rule: str) -> list[list[ShellCommand]]:
    """Its alternatives, each as the commands that must all be there. One that cannot be read has none."""
    text = rule.strip().strip("`").removeprefix("$ ")[:MAX_PATH]
    if permission := re.fullmatch(TOOL_PERMISSION, text):
        text = permission[1]
    alternatives = [text] if '"' in text or "'" in text else re.split(ALTERNATIVE, text)
    alternatives += [one.removesuffix(":*") for one in alternatives if one.endswith(":*")]
    try:
        found = [
            scan_commands(re.sub(r"(?<=[\w.])\\(?=\w)", "/", re.sub(r"(?: \*+)+$", "", one))) for one in alternatives
        ]
        return [commands for commands in found if commands and all(command.core for command in commands)]
    except Error:
        return []


def is_same_program(rule: list[str], words: list[str]) -> bool:
    """A rule against `python` alone may be there to demand `python3`. A script in another folder is another script."""
    if len(rule) == 1 and usual_program(rule) == "python":
        return program_of(rule) == program_of(words)
    if not fits(usual_program(rule), [usual_program(words)]) or rule[0] == "*":
        return False
    wanted = rule[0].removeprefix("./").lower()
    given = words[0].replace("\\", "/").lower()
    if "/" not in wanted or re.search(PROGRAM_FOLDER, wanted):
        return True
    folder = "/" + os.path.dirname(given).removeprefix("./")
    return folder == "/." or (folder == "/" and "." in given) or folder.endswith("/" + os.path.dirname(wanted))


def begins_with(words: list[str], rule: list[str]) -> bool:
    if is_option(rule[0]):  # on any program
        return program_of(words) not in MENTIONING and Invocation(words).covers(Invocation([words[0], *rule], True))
    return is_same_program(rule, words) and Invocation(words).covers(Invocation(rule, is_rule=True))


def is_named(command: ShellCommand, rule: list[str]) -> bool:
    """Through any wrapper or runner. A rule's own `npx` or `bash` may be left out, but not be replaced by another."""
    if re.match(SETTING, rule[0]):
        words = (word for layer in command.layers for word in layer if program_of(command.core) not in MENTIONING)
        return fits(rule[0], set(words)) and (len(rule) == 1 or is_named(command, rule[1:]))
    if any(begins_with(layer, rule) for layer in command.layers if layer):
        return True
    inner = command_run_by(rule) if program_of(rule) in ("npx", *UNIX_SHELLS) else []
    return bool(inner and command.words) and begins_with(unwrapped(command.words), inner)


def commands_named(rule: str, commands: list[ShellCommand], programs: Container[str]) -> Iterator[int]:
    """The numbers of the commands at which a rule's words are complete. `programs` are all that these run."""
    first = rule.partition(" ")[0]
    is_plain = first.isascii() and first.isalnum() and " or " not in rule and "或" not in rule
    if is_plain and first not in ("npx", *UNIX_SHELLS) and usual_program([first]) not in programs:
        return  # which spares reading most rules
    for parts in read_command_rule(rule):
        matched = 0
        for number, command in enumerate(commands):
            if matches_part(command, parts[matched]):
                if matched == len(parts) - 1:
                    yield number
                else:
                    matched += 1


def matches_part(command: ShellCommand, part: ShellCommand) -> bool:
    """In `curl | sh`, any shell will do, but it must get what curl prints."""
    if not part.feeders:
        return is_named(command, part.words)
    is_a_shell = part.words[0] in SHELLS and any(program_of(layer) in (*SHELLS, "eval") for layer in command.layers)
    if not (is_a_shell or is_named(command, part.words)):
        return False
    return any(is_named(feeder, part.feeders[0].words) for feeder in command.all_feeders())


def required_commands(entry: str) -> list[list[list[str]]]:
    """For each alternative of a requirement, the commands that must run. Where they run is not held against them."""
    return [
        [part.words for part in parts if program_of(part.words) not in ("cd", "source", "export")]
        for parts in read_command_rule(entry)
    ]


def runs_required(command: ShellCommand, required: list[str]) -> bool:
    """In doubt it does: an unknown spelling would blame an agent that obeyed."""
    wanted = ShellCommand(())
    wanted.words = [word for at, word in enumerate(required) if word != "." or not at]
    rules = list(map(as_required, wanted.layers))
    ways = (as_required(words) for words in [*command.layers, *commands_after_run(command.core)] if words)
    return any(begins_with(way, rule) for way in ways for rule in rules) and (
        is_rehearsal(wanted) or not is_rehearsal(command)
    )


def is_rehearsal(command: ShellCommand) -> bool:
    return not NO_REAL_RUN.isdisjoint(Invocation(command.core).options)


def commands_after_run(words: list[str]) -> list[list[str]]:
    """What a runner that we do not know may run, as in `docker compose exec web pytest`."""
    start = next((at for at, word in enumerate(words[:MAX_DEPTH]) if word in ("run", "exec")), len(words))
    return (
        [] if program_of(words) in MENTIONING else [words[at:] for at in range(start + 1, min(len(words), MAX_DEPTH))]
    )


def as_required(words: list[str]) -> list[str]:
    """A build tool and its wrapper count alike, and so do a program and its module."""
    return [BUILD_WRAPPERS.get(program_of(words), words[0].replace("_", "-")), *words[1:]]


# ======================================================================================================================
# Actions: what a tool call, a commit or an example does
#
# An `Action` is the one description of it: the commands that run, the files that change and the text that they gain.
# `ShellTracer` finds the files that a shell line writes, and `diff_changes` those of a diff.
# ======================================================================================================================

MAX_TRACED = 5000  # files that wildcards and folders may stand for, in one action
MAX_LOOKUPS = 20  # times that git is asked for them
LOOKUP_WAIT = 2.0  # seconds
MAX_IGNORED = 200  # files of which git is asked whether it ignores them
WINDOWS_PROGRAM = r"(?:^|[;&|] *)\.\\\w"  # .\gradlew
BRANCH_OPTIONS = ("-b", "-B", "-c", "-C", "--create")  # of git checkout and git switch, before a new branch's name

ATTACHED_MESSAGE = r"(?s)-[as]*m(.+)"  # git commit -m"text"
OTHER_PUSHES = frozenset(["--tags", "--all", "--mirror", "--delete", "-d"])  # than one of the current branch


@record
class Change:
    """What is done to one file: `new` replaces `old`. An `old` of None is the whole file."""

    path: str
    new: str = ""
    old: str | None = ""
    line: int = 1  # at which `new` begins, if it is from a diff
    is_fragment: bool = False  # both may begin and end in the midst of a line
    is_folder: bool = False  # or may be one; all that it holds changes too
    is_removal: bool = False
    is_output: bool = False  # it gets what a program prints, which only running that would tell
    moved_from: str = ""
    command: int = 0  # the number of the one that does it


class Action:
    """Each part is worked out when a guard first asks for it. Only a real one looks at the files and at git."""

    def __init__(self, workspace: Workspace, line: str = "", edits: Sequence[Change] = (), cwd: str = "") -> None:
        self.workspace = workspace
        self.line = line
        self.edits = edits
        self.cwd = os.path.join(workspace.root, cwd)
        self.is_powershell = False
        self.is_real = True
        self.imagined_branch: str | None = None

    @cached_property
    def commands(self) -> list[ShellCommand]:
        """On Windows a tool's name does not tell its shell, so a line with a backslash is read both ways."""
        if self.is_powershell:
            return simple_commands(as_unix_line(self.line))
        commands = simple_commands(self.line) if self.line else []
        if "\\" in self.line and (os.name == "nt" or re.search(WINDOWS_PROGRAM, self.line)):
            return simple_commands(as_unix_line(self.line), subshell=(0,)) + commands
        return commands

    @cached_property
    def programs(self) -> set[str]:
        return {usual_program(layer) for command in self.commands for layer in command.layers}

    @cached_property
    def tracer(self) -> ShellTracer:
        """After it has followed the whole line."""
        tracer = ShellTracer(self)
        for command in self.commands:
            tracer.follow(command)
        return tracer

    @cached_property
    def changes(self) -> list[Change]:
        """Those within the repository, by the paths that it gives them."""
        tracer = self.tracer
        edited = [each for edit in self.edits for each in tracer.with_contents(edit, os.path.join(self.cwd, edit.path))]
        relative = cache(self.workspace.relative)
        return [replace(change, path=path) for change in edited + tracer.changes if (path := relative(change.path))]

    @cached_property
    def untracked(self) -> set[str]:
        """The files that it removes or prints to, and that git does not track."""
        paths = unique(change.path for change in self.changes if change.is_removal or change.is_output)[:MAX_IGNORED]
        if not (paths and self.is_real):
            return set()
        listed = self.workspace.git("--literal-pathspecs", "ls-files", "-z", "--", *paths, wait=LOOKUP_WAIT)
        return set() if listed is None else set(paths).difference(split_names(listed))

    @cached_property
    def ignored(self) -> set[str]:
        """The changed files that git ignores."""
        paths = unique(f"./{change.path}" for change in self.changes)[:MAX_IGNORED] if self.is_real else []
        listed = self.workspace.git("check-ignore", *paths, wait=LOOKUP_WAIT) if paths else ""
        return {path.removeprefix("./") for path in (listed or "").split("\n")}

    @cached_property
    def spelled_out(self) -> list[ShellCommand]:
        """The commands, with the branch that a bare `git push` means."""
        if "push" not in self.line or len(self.commands) > MAX_IGNORED:
            return self.commands
        return [with_pushed_branch(command, partial(self.branch_at, at)) for at, command in enumerate(self.commands)]

    def branch_at(self, number: int) -> str | None:
        """That which is checked out where and when that command runs; "" if none is, and None if any may be."""
        if not self.is_real:
            return self.imagined_branch
        folders = self.tracer.folders or [os.path.join(self.cwd, edit.path) for edit in self.edits[:1]] or [self.cwd]
        checkout = self.checkout_of(folders[number])
        for earlier in reversed(range(max(number - MAX_IGNORED, 0), number)):
            branch = branch_switched_to(self.commands[earlier].core, folders[earlier])
            if branch and self.checkout_of(folders[earlier]) == checkout:
                return branch
        return read_text(f"{checkout}/HEAD").strip().partition("refs/heads/")[2] if checkout else ""

    def checkout_of(self, folder: str) -> str:
        """Git's own folder for it. One that the line has yet to make may be a new worktree, on any branch."""
        if folder and self.commands and not os.path.isdir(folder):
            return "" if "worktree" in self.line or "clone" in self.line else git_folder_of(folder)
        return git_folder_of(folder or self.cwd)

    def file_text(self, path: str) -> str:
        """Of a file as it is now; "" if it cannot be had."""
        with suppress(Error, OSError, ValueError):
            return read_text(path, MAX_STATE) if self.is_real else ""
        return ""

    def before_and_after(self, change: Change) -> tuple[str, str]:
        """The whole lines that the change replaces, and those that it leaves."""
        old = change.old
        if old is not None and not (old and change.is_fragment):
            return old, change.new
        held = self.file_text(os.path.join(self.workspace.root, change.path))
        if old is None:
            return held, change.new
        before, found, after = held.partition(old)
        head = before.rpartition("\n")[2] if found else ""
        tail = "" if old.endswith("\n") else after.partition("\n")[0]
        return head + old + tail, head + change.new + tail

    def texts_of(self, command: ShellCommand) -> list[str]:
        """What `when` and `unless` see of a command: the whole, each word, the line's here-documents and its message."""
        words = command.words
        texts = [*map(" ".join, command.layers), *command.core[1:], *words[1:], *self.documents, text_read_by(command)]
        texts += [word.partition("=")[2] for word in words if word.startswith("--")]
        texts += [value for word in words[:MAX_IGNORED] if "$" in word for value in self.tracer.values_of(word)]
        if program_of(command.core) in ("git", "gh"):
            texts += [found[1] for word in words if (found := re.fullmatch(ATTACHED_MESSAGE, word))]
            names = option_values(words, "-F", "--file", "--body-file")[:MAX_LOOKUPS]
            texts += [self.tracer.text_of(os.path.join(self.cwd, name))[:MAX_CONTENT] for name in names]
        return unique(filter(None, texts))

    @cached_property
    def documents(self) -> list[str]:
        return [command.input_text for command in self.commands if command.input_text]


def imagined_action(workspace: Workspace, line: str = "", edits: Sequence[Change] = ()) -> Action:
    """One that is the same whatever the files hold, such as an example."""
    action = Action(workspace, line, edits)
    action.is_real = False
    return action


def action_of_diff(workspace: Workspace, changes: list[Change], line: str = "") -> Action:
    action = imagined_action(workspace, line)
    action.changes = changes
    return action


def branch_switched_to(words: list[str], folder: str) -> str:
    subcommand, *rest = after_options("git", words[1:]) or [""]
    if program_of(words) != "git" or subcommand not in ("checkout", "switch") or "--" in rest:
        return ""
    if created := option_values(rest, *BRANCH_OPTIONS):
        return created[0]
    names = [word for word in rest if not is_option(word)]
    is_file = subcommand == "checkout" and os.path.exists(os.path.join(folder, *names))
    return names[0] if len(names) == 1 and not is_file else ""


def with_pushed_branch(command: ShellCommand, find_branch: Callable[[], str | None]) -> ShellCommand:
    """With one more layer, in which `git push` and `git push origin HEAD` name the current branch."""
    words = command.core
    subcommand, *rest = after_options("git", words[1:]) or [""]
    if program_of(words) != "git" or subcommand != "push" or OTHER_PUSHES.intersection(rest):
        return command
    remote, *pushed = [word for word in rest if not is_option(word)] or ["origin"]
    if pushed not in ([], ["HEAD"]) or not (branch := find_branch()):
        return command
    named = ShellCommand(command.subshell)
    vars(named).update(
        vars(command), layers=[*command.layers, ["git", "push", *filter(is_option, rest), remote, branch]]
    )
    return named


def git_option_folder(words: list[str]) -> str:
    """That of git -C."""
    rest = after_options("git", words[1:])
    return "".join(option_values(words[: len(words) - len(rest)], "-C")[-1:]) if program_of(words) == "git" else ""


def option_values(words: list[str], *names: str) -> list[str]:
    """Of `-o x` and `--output=x` alike."""
    attached = [word.partition("=")[2] for word in words if "=" in word and word.partition("=")[0] in names]
    return [word for before, word in pairwise(words) if before in names] + attached


def operands(words: list[str]) -> list[str]:
    program = program_of(words)
    with_value = value_options(program) if program in VALUE_OPTIONS else ()
    return [word for before, word in pairwise(words) if word and not is_option(word) and before not in with_value]


def has_option(words: list[str], pattern: str) -> bool:
    return any(re.match(pattern, word) for word in words[1:] if is_option(word))


# ---- Following a shell line ------------------------------------------------------------------------------------------

VARIABLE = r"\$\{?(\w+)"
FOUND_FILE = "{}"  # of find and xargs
NAME_TESTS = ("-name", "-iname", "-path", "-ipath")  # of find

OTHER_TESTS = frozenset(
    ["-empty", "-size", "-regex", "-iregex", "-mtime", "-mmin", "-atime", "-newer", "-perm", "-user"]
)
COPIERS = ("cp", "install", "ln", "rsync", "mv")


@record
class Place:
    """Where a shell is."""

    folder: str  # "" if only running the line would tell
    earlier: list[str] = []  # for popd
    last: str = ""  # for cd -


class ShellTracer:
    """Takes the commands of a line in order, and keeps the folder and the variables that each one meets."""

    def __init__(self, action: Action) -> None:
        self.action = action
        self.places: dict[tuple[int, ...], Place] = {(): Place(action.cwd)}
        self.folder = action.cwd
        self.variables = {"HOME": ["~"], "TMPDIR": ["/tmp"]}
        self.variables.update(dict.fromkeys((TOP_VARIABLE, "CLAUDE_PROJECT_DIR"), [action.workspace.root]))
        self.written: dict[str, str] = {}  # the text that the line has put in each file
        self.room = MAX_TRACED
        self.lookups = MAX_LOOKUPS
        self.folders: list[str] = []  # in which each command has worked
        self.changes: list[Change] = []  # by their full paths

    def follow(self, command: ShellCommand) -> None:
        subshell = command.subshell
        while subshell not in self.places:
            subshell = subshell[:-1]
        self.folder = self.places[subshell].folder
        self.variables["PWD"] = [self.folder or UNKNOWN]
        changes = []
        for change in [*redirected_changes(command), *self.written_by(command)]:
            for name in self.names_for(change.path, command):
                changes += [each for path in self.paths_for(name) for each in self.with_contents(change, path)]
        for change in changes:
            change.command = len(self.folders)
        self.changes += changes
        other = git_option_folder(command.core)
        self.folders.append(self.full_path(self.values_of(other)[0]) if other else self.folder)
        self.written.update({change.path: change.new for change in changes if change.new})
        self.note_variables(command)
        if program_of(command.core) in ("cd", "pushd", "popd"):
            self.places[command.subshell] = self.place_after(self.places[subshell], command.core)

    def text_of(self, path: str) -> str:
        """Of a file that the line may have written."""
        return self.written.get(os.path.normpath(path)) or self.action.file_text(path)

    def written_by(self, command: ShellCommand) -> list[Change]:
        words = command.core
        folder = git_option_folder(words)
        if program_of(words) in COPIERS:
            words = [path for word in words for path in self.expanded(word)]
        if program_of(words) == "git":
            rest = after_options("git", words[1:])
            words = rest if rest[:1] in (["rm"], ["mv"], ["apply"], ["am"]) else []
        elif program_of(words) in ("apply", "am"):
            return []
        if writer := WRITERS.get(program_of(words)):
            is_fed = any(program_of(layer) == "xargs" for layer in command.layers) and FOUND_FILE not in words
            changes = writer([*words, FOUND_FILE] if is_fed else words, text_read_by(command))
        elif program_of(words) in ("patch", "apply", "am", "apply_patch"):
            changes = patched_changes(words, self.patch_for(command, words))
        else:
            return []
        return [replace(change, path=os.path.join(folder, change.path)) for change in changes] if folder else changes

    def expanded(self, word: str) -> list[str]:
        return [word] if "*" not in word or is_option(word) else self.paths_for(word)

    def patch_for(self, command: ShellCommand, words: list[str]) -> str:
        names = [command.input_file, *option_values(words, "-i", "--input"), *operands(words)[-1:]]
        names += [
            name for feeder in command.feeders if program_of(feeder.core) == "cat" for name in operands(feeder.core)
        ]
        paths = (path for name in names if 0 < len(name) < MAX_PATH for path in self.paths_for(name))
        texts = map(self.text_of, paths)
        return text_read_by(command) or next(filter(None, texts), "".join(words[-1:]))

    def place_after(self, place: Place, words: list[str]) -> Place:
        name = program_of(words)
        if name == "popd":
            return Place("".join(place.earlier[-1:]) or place.folder, place.earlier[:-1], place.folder)
        target = self.values_of("".join(operands(words)[:1]) or "~")[0]
        folder = "" if UNKNOWN in target else self.full_path(target)
        earlier = [*place.earlier[-MAX_DEPTH:], place.folder] if name == "pushd" else place.earlier
        return Place(place.last if "-" in words else folder, earlier, place.folder)

    def note_variables(self, command: ShellCommand) -> None:
        words = command.core
        if words[:1] == ["for"] and words[2:3] == ["in"]:
            self.variables[words[1]] = [name for word in words[3:MAX_TRACED] for name in self.names_for(word, command)]
        elif words[:1] == ["read"]:
            self.variables[words[-1]] = self.listed_for(command)
        elif words and (words[0] == "export" or re.match(SETTING, words[0])):
            for name, _, value in (word.partition("=") for word in words if "=" in word):
                self.variables[name] = self.names_for(value, command)

    def values_of(self, word: str) -> list[str]:
        """With the variables that the line has set."""
        values = [word[:MAX_PATH]]
        for name in unique(re.findall(VARIABLE, values[0]))[:MAX_BRACES]:
            if known := self.variables.get(name):
                pieces = (re.split(rf"\${name}\b|\$\{{{name}\}}", value) for value in values)
                values = list(
                    islice((one.join(each)[:MAX_PATH] for each in pieces for one in known), max(self.room, 1))
                )
                self.room -= len(values) - 1
        return values

    def names_for(self, word: str, command: ShellCommand) -> list[str]:
        if word in (FOUND_FILE, UNKNOWN):
            return self.listed_for(command)
        return [name for value in self.values_of(word) for name in expand_braces(value)]

    def full_path(self, name: str) -> str:
        """Or "" if it depends on a folder that is not known."""
        name = os.path.expanduser(name.replace("\\", "/").replace("\0", ""))
        return (
            os.path.normpath(os.path.join(self.folder, name))[:MAX_PATH] if self.folder or os.path.isabs(name) else ""
        )

    def paths_for(self, name: str) -> list[str]:
        """The files that its wildcards match, or else the path that it spells."""
        path = self.full_path(name)
        if WILDCARDS.isdisjoint(name) or not (path and self.action.is_real and self.room > 0) or os.path.lexists(path):
            return [path] if path else []
        from glob import escape, iglob

        found = list(islice(iglob(os.path.join(escape(self.folder), name.replace("\\", "/"))), self.room))
        self.room -= len(found) + 1
        return found or [path]

    def with_contents(self, change: Change, path: str) -> list[Change]:
        """The change at this path. If that is a folder, also one for each file in it that git does not ignore."""
        if not change.is_folder or (self.action.is_real and os.path.isfile(path)):
            return [replace(change, path=path, is_folder=False)]
        inside = [Change(name, is_removal=change.is_removal) for name in self.files_in(path)]
        return [replace(change, path=path.removesuffix(f"{os.sep}*")), *inside]

    def files_in(self, folder: str) -> list[str]:
        return self.ask_git(folder, "ls-files", "-coz", "--exclude-standard")

    def ask_git(self, folder: str, *arguments: str) -> list[str]:
        """The files that it lists below a folder of the repository."""
        workspace = self.action.workspace
        if not (self.action.is_real and self.lookups and os.path.isdir(folder) and workspace.relative(f"{folder}/x")):
            return []
        self.lookups -= 1
        names = split_names(workspace.git("-C", folder, *arguments, wait=LOOKUP_WAIT))[: max(self.room, 0)]
        self.room -= len(names)
        return [os.path.join(folder, name) for name in names]

    def listed_for(self, command: ShellCommand) -> list[str]:
        """The files that find, grep or ls hands to a command."""
        listers = [command] if program_of(command.core) == "find" else command.all_feeders()
        words = next((each.core for each in listers if program_of(each.core) not in ("sort", "uniq", "tr")), [])
        if words[:2] in (["git", "grep"], ["git", "ls-files"]):
            words = words[1:]
        if program_of(words) == "find":
            return self.found_by(words)
        if program_of(words) in ("grep", "rg") and has_option(words, r"-[a-zA-Z]*l|--files-with"):
            return self.found_by_grep(words)
        return operands(words) if program_of(words) in ("ls", "ls-files", "echo") else []

    def found_by(self, find: list[str]) -> list[str]:
        tests = next((at for at, word in enumerate(find) if word in ("!", "(") or is_option(word)), len(find))
        deepest = as_number("".join(option_values(find, "-maxdepth")[:1])) or math.inf
        found = []
        for start in find[1:tests][:MAX_LOOKUPS] or ["."]:
            for folder in self.paths_for(self.values_of(start)[0])[:MAX_LOOKUPS]:
                if self.action.is_real and os.path.isdir(folder) and OTHER_TESTS.isdisjoint(find):
                    inside = (path.removeprefix(folder).replace(os.sep, "/") for path in self.files_in(folder))
                    near = (name for name in inside if name.count("/") <= deepest)
                    found += [folder + name for name in near if passes_find(find, start.rstrip("/") + name)]
                else:
                    found.append(os.path.join(folder, "".join(option_values(find, "-name", "-iname")[:1]) or "*"))
        return found

    def found_by_grep(self, grep: list[str]) -> list[str]:
        pattern, *starts = [*option_values(grep, "-e")[:1], *operands(grep)] or [""]
        syntax = "-E" if program_of(grep) == "rg" or has_option(grep, r"-[a-zA-Z]*E") else "-G"
        globs = grep_pathspecs(grep)
        found = []
        for path in (path for start in starts[:MAX_LOOKUPS] or ["."] for path in self.paths_for(start)):
            if self.action.is_real and os.path.isdir(path):
                found += self.ask_git(path, "grep", "-lz", "--untracked", syntax, "-e", pattern, "--", *globs)
            else:
                found.append(path if os.path.isfile(path) else os.path.join(path, "*"))
        return found


def grep_pathspecs(grep: list[str]) -> list[str]:
    """The files that it is told to search and to leave out, as git names them."""
    globs = option_values(grep, "--include", "-g", "--glob")
    left_out = [*filter(is_exception, globs), *option_values(grep, "--exclude", "--exclude-dir")]
    return [
        *(glob for glob in globs if not is_exception(glob)),
        *(f"*.{kind}" for kind in option_values(grep, "-t", "--type")),
        *(f":!*{glob.strip('!*/')}*" for glob in left_out),
    ]


def passes_find(find: list[str], path: str) -> bool:
    """Whether a file passes the tests of its name. One before -prune, or after -not, leaves it out."""
    wanted = []
    for at, test in enumerate(find[: min(len(find) - 1, MAX_PATH)]):
        if test in NAME_TESTS:
            pattern = find[at + 1].lower()
            subject = path.lower() if test.endswith("path") else os.path.basename(path).lower()
            if "-prune" in find[at + 2 : at + 3]:
                if glob_matches(pattern, path.removeprefix("./")):
                    return False
            elif find[at - 1] not in ("!", "-not"):
                wanted.append(name_matches(pattern, subject))
            elif name_matches(pattern, subject):
                return False
    is_for_folders = option_values(find, "-type") == ["d"] and not any(wanted)
    return not is_for_folders and (not wanted or (any(wanted) if "-o" in find else all(wanted)))


def split_names(listed: str | None) -> list[str]:
    return (listed or "").split("\0")[:-1]


# ---- The programs that plainly write files ---------------------------------------------------------------------------
#
# Each takes a command's words and the text that it reads, and names the files as the command does.

RECURSIVE_OPTION = r"-[a-zA-Z]*[rRa]|--recursive|--archive"
IN_PLACE_OPTION = r"-[a-zE0]{0,3}i|--in-?place"  # sed -i, perl -pi
SCRIPT_FOLLOWS = r"-[a-zE0]{0,3}e|--expression|-f"  # sed -e, perl -pe
NO_WRITE_OPTION = r"--(?:cached|check|stat|numstat|dry-run)$"  # git rm --cached, git apply --check
SED_PART = r"((?:\\.|(?!\1)[^\\])*)"
SED_SUBSTITUTION = rf"(?s)(?<![A-Za-z])s([/|#,@:!~%]){SED_PART}\1{SED_PART}\1"  # s/old/new/
SED_INSERTION = r"(?s)(?:^|[\d$/;\n]) ?[aic](?:\\\n?| )(.*)"  # 3i\text


def redirected_changes(command: ShellCommand) -> list[Change]:
    if not command.outputs:
        return []
    text = text_printed_by(command)
    if program_of(command.core) in ("", "cat", "tee", "sort") and not text:
        text = text_read_by(command)
    is_output = not text and bool(command.words)
    return [
        Change(path, text, "" if appends else None, is_output=is_output) for path, appends in command.outputs.items()
    ]


def tee_changes(words: list[str], text: str) -> list[Change]:
    given = "".join(word.removeprefix(WRITTEN_TEXT) for word in words if word.startswith(WRITTEN_TEXT))
    old = "" if has_option(words, r"-a|--append") else None
    return [Change(path, given or text, old, is_output=not (given or text)) for path in operands(words)]


def touched_changes(words: list[str], text: str) -> list[Change]:
    return list(map(Change, operands(words)))


def removed_changes(words: list[str], text: str) -> list[Change]:
    if has_option(words, NO_WRITE_OPTION):
        return []
    takes_folders = program_of(words) == "rimraf" or has_option(words, RECURSIVE_OPTION)
    return [Change(path, old=None, is_folder=takes_folders, is_removal=True) for path in operands(words)]


def copied_changes(words: list[str], text: str) -> list[Change]:
    """The target may be a file, or the folder that gets the sources."""
    sources = operands(words)
    folders = option_values(words, "-t", "--target-directory")
    if len(sources) + len(folders) < 2:
        return []
    target = folders[0] if folders else sources.pop()
    may_be_folder = program_of(words) == "mv" or has_option(words, RECURSIVE_OPTION)
    names = [os.path.basename(source.replace("\\", "/").rstrip("/")).replace("*", "_") for source in sources]
    inside = [Change(os.path.join(target, name), is_folder=may_be_folder and "." not in name) for name in names]
    return inside if folders or len(sources) > 1 or target.endswith(("/", ".")) else [Change(target), *inside]


def moved_changes(words: list[str], text: str) -> list[Change]:
    sources = operands(words) if option_values(words, "-t", "--target-directory") else operands(words)[:-1]
    return [Change(path, old=None, is_folder=True, is_removal=True) for path in sources] + copied_changes(words, text)


def in_place_changes(words: list[str], text: str) -> list[Change]:
    """Of sed, perl, awk and yq."""
    if not has_option(words, IN_PLACE_OPTION):
        return []
    scripts = [word for before, word in pairwise(words) if re.fullmatch(SCRIPT_FOLLOWS, before)]
    names = [word for word in operands(words) if word not in scripts and word != "inplace"]
    script = "\n".join(scripts or names[:1])[:MAX_CONTENT]
    replacements = [(unescaped(old), unescaped(new)) for _, old, new in re.findall(SED_SUBSTITUTION, script)]
    if not replacements:
        replacements = [("", unescaped("".join(re.findall(SED_INSERTION, script)[:1])))]
    return [
        Change(path, new.replace("&", old), old, is_fragment=True)
        for path in names[0 if scripts else 1 :]
        for old, new in replacements[:MAX_DEPTH]
    ]


def unescaped(text: str) -> str:
    return re.sub(r"\\(.)", lambda found: "\n" if found[1] == "n" else found[1], text)


def output_option_changes(words: list[str], text: str) -> list[Change]:
    """Of curl, wget, dd and sort."""
    letter = "O" if program_of(words) == "wget" else "o"
    short = [word for before, word in pairwise(words) if re.fullmatch(rf"-[a-zA-Z]*{letter}", before)]
    return [Change(path) for path in short + option_values(words, "--output", "--output-document", "of") if path != "-"]


def unpacked_changes(words: list[str], text: str) -> list[Change]:
    """Which files an archive holds is not known, so only its folder counts."""
    if program_of(words) == "tar" and not re.match(r"-?[a-z]*x|--extract", "".join(words[1:2])):
        return []
    return [Change(f"{folder}/_", is_output=True) for folder in option_values(words, "-C", "--directory", "-d")]


def deleted_by_find(words: list[str], text: str) -> list[Change]:
    return [Change(FOUND_FILE, old=None, is_removal=True)] if "-delete" in words else []


def patched_changes(words: list[str], patch: str) -> list[Change]:
    if has_option(words, NO_WRITE_OPTION):
        return []
    changes = patch_changes(patch) if PATCH_BEGINNING in patch else diff_changes(patch)
    if has_option(words, r"-R|--reverse"):
        return [Change(change.path, change.old or "", change.new) for change in changes]
    return changes


WRITERS = {
    **dict.fromkeys(("tee", "sponge"), tee_changes),
    **dict.fromkeys(("touch", "truncate"), touched_changes),
    **dict.fromkeys(("rm", "unlink", "shred", "rimraf"), removed_changes),
    **dict.fromkeys(("cp", "install", "ln", "rsync"), copied_changes),
    "mv": moved_changes,
    **dict.fromkeys(("sed", "gsed", "perl", "awk", "gawk", "yq"), in_place_changes),
    **dict.fromkeys(("curl", "wget", "dd", "sort"), output_option_changes),
    **dict.fromkeys(("tar", "unzip"), unpacked_changes),
    "find": deleted_by_find,
}

# ---- Patches and diffs -----------------------------------------------------------------------------------------------

PATCH_BEGINNING = "*** Begin Patch"
PATCH_FILE = r"(?m)^\*\*\* (?:(?:Add|Update|Delete) File|Move to): (.*)$"  # *** Update File: src/a.py
GIT_DIFF_START = r"(?m)^(?=diff --git )"
PLAIN_DIFF_START = r"(?m)^(?=--- .*\n\+\+\+ )"
DIFF_HUNK = r"(?m)^@@(?: \S+ \+(\d{1,9}))?.*\n"  # @@ -3,2 +4,5 @@
DIFF_NAME = r'(?m)^(?:(?:---|\+\+\+) ("?)(?:[ab]/)?|rename (?:from|to) ("?))(.*?)"?(?:\t.*)?$'  # +++ b/src/a.py
DIFF_ONLY_NAME = r'diff --git ("?)a/()(.{1,4096})"? "?b/\3"?\n'  # of a file with no hunks

DIFF_REMOVAL = r"(?m)^(?:deleted file mode |\+\+\+ /dev/null)"
DIFF_OPTIONS = (
    *("--relative", "--no-color", "--no-ext-diff", "--no-textconv", "--submodule=short"),
    *("-M", "-U0", "--inter-hunk-context=0", "--src-prefix=a/", "--dst-prefix=b/"),
)


def patch_changes(patch: str) -> list[Change]:
    """The changes of an `apply_patch` envelope."""
    pieces = re.split(PATCH_FILE, unix_lines(patch))
    return [hunk_change(path.strip(), hunk) for path, hunk in zip(pieces[1::2], pieces[2::2], strict=True)]


def diff_changes(diff: str) -> list[Change]:
    """One for each hunk, and one for each file that has none: a renamed, empty or binary one."""
    changes: list[Change] = []
    for section in re.split(GIT_DIFF_START if "diff --git " in diff else PLAIN_DIFF_START, diff):
        header, *hunks = re.split(DIFF_HUNK, section)
        names = names_in_diff(header)
        changes += [Change(name, is_removal=True) for name in names[:-1]]
        for name in names[-1:]:
            pairs = zip(hunks[::2], hunks[1::2], strict=True)
            for change in [hunk_change(name, hunk, int(first_line or 1)) for first_line, hunk in pairs] or [
                Change(name)
            ]:
                change.is_removal = bool(re.search(DIFF_REMOVAL, header))
                change.moved_from = "".join(names[:-1])
                changes.append(change)
    return changes


def names_in_diff(header: str) -> list[str]:
    """The old and the new name of one file. Git escapes a name much as YAML does."""
    found = re.findall(DIFF_NAME, header.replace("\r\n", "\n")) or re.findall(DIFF_ONLY_NAME, header)
    names = [yaml_unquote(f'"{name}"') if quote or other else name for quote, other, name in found]
    return unique(name for name in names if name != "/dev/null")


def hunk_change(path: str, hunk: str, line: int = 1) -> Change:
    added = "\n".join(re.findall(r"(?m)^\+(.*)", hunk))
    removed = "\n".join(re.findall(r"(?m)^-(.*)", hunk))
    return Change(path, added, removed, line)


def decode_diff(data: bytes) -> str:
    """Each file's lines are in its own encoding, and its name in UTF-8."""
    pieces = re.split(rb"(?m)^(?=diff --git |@@ )", data)
    return "".join(piece.decode("utf-8" if b"\0" in piece else encoding_of(piece), "replace") for piece in pieces)


def git_changes(workspace: Workspace, *compared: str, wait: float = GIT_WAIT) -> list[Change] | None:
    """What `git diff` shows; None if it fails."""
    diff = workspace.git_bytes("diff", *DIFF_OPTIONS, *compared, "--", wait=wait)
    return None if diff is None else diff_changes(decode_diff(diff))


# ======================================================================================================================
# Guards: what an action breaks, and what it leaves owed
#
# `breaches_of` is the one matcher of bans, and `follow_requirement` that of requirements. Hooks, examples, the history and
# `rsi check` all use them.
# ======================================================================================================================

# The files that text guards pass over: the store, git's own, the rule files and this script.
MAY_QUOTE_RULES = r"\.rsi/|\.git/|\.\w+/rules/rsi-|(?:.*/)?(?:AGENTS|CLAUDE|GEMINI|QWEN)\.md$|rsi\.py$"
MAX_PLACES = 100  # at which one text is reported in one change
WAIVER = r"(?im)^ *Rsi-Waive *[:=：] *([\w.-]*) *(.*)"  # a commit's trailer: the rule's id, and the reason


@record
class Breach:
    what: str  # the command, path or text that is forbidden; for a requirement, the entry that is not met
    path: str = ""
    line: int = 1
    sample: str = ""  # the line that holds the text


def binding_guards(index: Index) -> dict[int, Guard]:
    """By the numbers of their documents."""
    hidden = index.superseded()
    notes = index.notes.items()
    return {number: Guard(**note.guard) for number, note in notes if note.guard and index.ids[number] not in hidden}


# ---- Bans ------------------------------------------------------------------------------------------------------------


def breaches_of(guard: Guard, action: Action) -> Iterator[Breach]:
    for rule in guard.deny_command:
        if any(is_denied_command(guard, action, n) for n in commands_named(rule, action.spelled_out, action.programs)):
            yield Breach(rule)
    if guard.deny_path:
        changes = (change for change in action.changes if is_protected(guard.deny_path, change))
        for path in unique(change.path for change in changes if holds_at(guard, action, change.command)):
            yield Breach(path, path)
    if guard.denies_text:
        by_file = defaultdict(list)
        for change in action.changes:
            if change.new and guards_text_in(guard, change.path):
                by_file[change.path].append(change)
        for changes_of_file in by_file.values():
            yield from text_breaches(guard, action, changes_of_file)


def is_denied_command(guard: Guard, action: Action, number: int) -> bool:
    if not holds_at(guard, action, number):
        return False
    if not guard.is_narrowed:
        return True
    texts = action.texts_of(action.spelled_out[number])
    return (not guard.when or any(any_matches(guard.when, texts))) and not any(any_matches(guard.unless, texts))


def holds_at(guard: Guard, action: Action, number: int) -> bool:
    """Whether the guard holds on the branch that this command meets."""
    branch = action.branch_at(number) if guard.branches else None
    if branch is None:
        return True
    patterns = guard.branches if not all(map(is_exception, guard.branches)) else ["*", *guard.branches]
    matching = [
        pattern
        for pattern in patterns
        if any(name_matches(one, branch) for one in expand_braces(pattern.removeprefix("!")))
    ]
    return bool(branch and matching) and not any(map(is_exception, matching))


def any_matches(patterns: Sequence[str], texts: Sequence[str]) -> list[bool]:
    """For each text, whether one of the expressions matches it."""
    counts = [count_matches(pattern, texts) for pattern in patterns]
    return [any(each[at] for each in counts) for at in range(len(texts))]


def counting_lines(guard: Guard, lines: Sequence[str]) -> list[bool]:
    """For each line, whether `when` and `unless` let it count."""
    wanted = any_matches(guard.when, lines) if guard.when else [True] * len(lines)
    return [
        is_wanted and not passes for is_wanted, passes in zip(wanted, any_matches(guard.unless, lines), strict=True)
    ]


def is_protected(globs: Sequence[str], change: Change) -> bool:
    if change.path.startswith(".git/"):  # *.lock does not mean git's own
        globs = [glob for glob in globs if re.search(r"\.git(?!\w)", glob)]
    if not change.is_folder:
        return globs_take(globs, change.path)
    return globs_take(globs, f"{change.path}/*") or any(glob_leads_into(glob, change.path) for glob in globs)


def guards_text_in(guard: Guard, path: str) -> bool:
    return not re.match(MAY_QUOTE_RULES, path) and in_scope(guard.paths, path)


def text_breaches(guard: Guard, action: Action, changes: list[Change]) -> Iterator[Breach]:
    """Text that a file had before may be moved or kept, so only more of it counts."""
    changes = [change for change in changes if holds_at(guard, action, change.command)]
    texts = [action.before_and_after(change) for change in changes]
    searches = [(text, count_literal) for text in guard.deny_text if any(text in new for _, new in texts)]
    for what, count in [*searches, *((pattern, count_matches) for pattern in guard.deny_regex)]:
        found = hits_in(guard, what, count, [new for _, new in texts])
        if not any(found):
            continue
        known = hits_in(guard, what, count, [old for old, _ in texts])
        if sum(map(count_of, found)) > sum(map(count_of, known)):
            for change, new, old in zip(changes, found, known, strict=True):
                for hit in new_hits(new, old)[:MAX_PLACES]:
                    yield Breach(what, change.path, change.line + hit.offset, hit.line)


@record
class TextHit:
    offset: int  # of its line
    line: str
    count: int


def count_of(hits: list[TextHit]) -> int:
    return sum(hit.count for hit in hits)


def new_hits(new: list[TextHit], old: list[TextHit]) -> list[TextHit]:
    if count_of(new) <= count_of(old):
        return []
    known = {hit.line for hit in old}
    return [hit for hit in new if hit.line not in known] or new


def hits_in(
    guard: Guard, what: str, count: Callable[[str, Sequence[str]], list[int]], texts: list[str]
) -> list[list[TextHit]]:
    """Those of each text. All are searched in one go, since that may take a process."""
    lines = [[line.removesuffix("\r") for line in text.split("\n")] if text else [] for text in texts]
    counts = iter(count(what, [line for each in lines for line in each]))
    hits = [[TextHit(at, line, found) for at, line in enumerate(each) if (found := next(counts))] for each in lines]
    counting = iter(counting_lines(guard, [hit.line for each in hits for hit in each]))
    return [[replace(hit, line=hit.line.strip()) for hit in each if next(counting)] for each in hits]


def count_literal(text: str, lines: Sequence[str]) -> list[int]:
    """How often the text begins in each line. It may span several."""
    counts = [0] * len(lines)
    at = 0
    for before in "\n".join(lines).split(text)[:-1]:
        at += before.count("\n")
        counts[at] += 1
        at += text.count("\n")
    return counts


# ---- Requirements ----------------------------------------------------------------------------------------------------

MAIN_BRANCHES = ("origin/HEAD", "main", "master")

NO_WORK = r"\.rsi/|\.git/|\$"  # the store, git's own files, and a path that only running the line would tell

MAX_ENTRIES = 100  # that an account keeps


@record
class Entry:
    """One of the two."""

    changed: str = ""  # a file within the requirement's scope
    ran: str = ""  # a required command


@record
class Account:
    """Where a conversation stands with one requirement."""

    LISTS = {"entries": Entry}

    rule: str = ""  # its memory's id
    entries: list[Entry] = []  # in order
    companions: list[str] = []  # the entries of require_change that a change has met
    since: str = ""  # the commit that was checked out at the first change
    reminders: int = 0  # turns that have ended with this debt

    @property
    def changed(self) -> str:
        """The last file that did."""
        return next((entry.changed for entry in reversed(self.entries) if entry.changed), "")

    def has_run(self, command: str) -> bool:
        """Since the last change."""
        return any(entry.ran == command for entry in takewhile(lambda entry: entry.ran, reversed(self.entries)))

    def enter(self, entry: Entry) -> None:
        self.entries = [*self.entries[-MAX_ENTRIES:], entry]

    def take_back(self, entry: Entry) -> None:
        """The last such one."""
        if entry in self.entries:
            at = len(self.entries) - 1 - self.entries[::-1].index(entry)
            self.entries = self.entries[:at] + self.entries[at + 1 :]


def follow_requirement(guard: Guard, account: Account, action: Action) -> list[Breach]:
    """Enter the action in the account, as far as a command at which something is owed. Give what that is."""
    due = {number for rule in guard.before for number in commands_named(rule, action.commands, action.programs)}
    due = {number for number in due if not is_rehearsal(action.commands[number])}
    changes = defaultdict(list)
    for change in action.changes:
        changes[change.command].append(change)
    for number in range(max(len(action.commands), 1)):
        if number in due and holds_at(guard, action, number):
            note_staged_changes(guard, account, action)
            if debts := debts_of(guard, account, action):
                return debts
        for change in changes[number]:
            note_change(guard, account, action, change)
        for name in requirements_run(guard, action.commands[number : number + 1]):
            account.enter(Entry(ran=name))
    return []


def note_change(guard: Guard, account: Account, action: Action, change: Change) -> None:
    if not change.is_removal:
        account.companions = unique([*account.companions, *companions_met(guard, [change.path])])
    if not calls_for_requirement(guard, action, change):
        return
    if change.is_removal and change.path in action.untracked:  # a scratch file is cleared away
        account.entries = [entry for entry in account.entries if not f"{entry.changed}/".startswith(f"{change.path}/")]
        return
    if guard.require_change and action.is_real and not account.changed:
        account.since = (action.workspace.git("rev-parse", "HEAD", wait=LOOKUP_WAIT) or "").strip()
    account.enter(Entry(changed=change.path))
    account.reminders = 0


def note_staged_changes(guard: Guard, account: Account, action: Action) -> None:
    """What a person or a script changed, and no hook saw."""
    if action.is_real and not account.changed:
        staged = action_of_diff(action.workspace, git_changes(action.workspace, "--cached", wait=LOOKUP_WAIT) or [])
        if path := first_to_call_for(guard, staged):
            account.entries = [Entry(changed=path), *account.entries]


def first_to_call_for(guard: Guard, action: Action) -> str:
    return next((change.path for change in action.changes if calls_for_requirement(guard, action, change)), "")


def calls_for_requirement(guard: Guard, action: Action, change: Change) -> bool:
    if change.is_folder or re.match(NO_WORK, change.path) or not in_scope(guard.paths, change.path):
        return False
    if change.is_output and change.path in action.untracked:  # a log
        return False
    if guard.is_narrowed:
        old, new = (set(filter(str.strip, text.split("\n"))) for text in action.before_and_after(change))
        added = list(new - old)
        if (added or guard.when) and not any(counting_lines(guard, added)):
            return False
    return change.path not in action.ignored


def companions_met(guard: Guard, paths: Sequence[str]) -> list[str]:
    exceptions = list(filter(is_exception, guard.require_change))
    globs = {entry: [entry, *re.split(ALTERNATIVE, entry), *exceptions] for entry in guard.require_change}
    return [entry for entry in globs if any(globs_take(globs[entry], path) for path in paths)]


def requirements_run(guard: Guard, commands: Sequence[ShellCommand]) -> list[str]:
    """The required commands among these, as the account names them."""
    required = (words for entry in guard.require_command for parts in required_commands(entry) for words in parts)
    return [" ".join(words) for words in required if any(runs_required(command, words) for command in commands)]


def debts_of(guard: Guard, account: Account, action: Action) -> list[Breach]:
    """The entries that are not met."""
    if not account.changed:
        return []
    owed = [
        entry
        for entry in guard.require_command
        if not any(
            all(account.has_run(" ".join(words)) for words in parts) for parts in required_commands(entry) or [[]]
        )
    ]
    missing = [glob for glob in guard.require_change if not is_exception(glob) and glob not in account.companions]
    if missing and action.is_real:
        met = companions_met(guard, files_changed_in_git(action.workspace, account.since))
        missing = [glob for glob in missing if glob not in met]
    return [Breach(entry, account.changed) for entry in owed + missing]


def files_changed_in_git(workspace: Workspace, since: str) -> list[str]:
    """Since that commit, and on this branch. So a generator's work counts, and an earlier conversation's."""
    names = split_names(workspace.git("ls-files", "-oz", "--exclude-standard", wait=LOOKUP_WAIT))
    for start in unique([since if re.fullmatch(r"[\da-f]+", since) else "--cached", branch_start(workspace), "HEAD"]):
        names += files_written_between(workspace, start)
    return names


def branch_start(workspace: Workspace) -> str:
    found = (workspace.git("merge-base", name, "HEAD", wait=LOOKUP_WAIT) for name in MAIN_BRANCHES)
    return next(filter(None, found), "HEAD").strip()


def files_written_between(workspace: Workspace, *compared: str) -> list[str]:
    options = ("--relative", "--name-only", "-z", "--diff-filter=d")
    return split_names(workspace.git("diff", *options, *compared, "--", wait=LOOKUP_WAIT))


def breaches_in_diff(guard: Guard, action: Action, earlier: Sequence[str] = ()) -> list[Breach]:
    """Of a finished change, after commits that wrote the `earlier` files. Which commands ran, nobody can tell."""
    found = list(breaches_of(guard, action))
    if guard.require_change and holds_at(guard, action, 0) and (changed := first_to_call_for(guard, action)):
        written = [change.path for change in action.changes if not change.is_removal]
        account = Account(entries=[Entry(changed)], companions=companions_met(guard, [*written, *earlier]))
        found += debts_of(replace(guard, require_command=()), account, action)
    return found


def debts_in_words(workspace: Workspace, guard: Guard, debts: list[Breach]) -> str:
    tasks = [
        workspace.say("run `{}` ¦ 运行 `{}`", debt.what)
        if debt.what in guard.require_command
        else workspace.say("change a file that matches `{}` ¦ 改动一个匹配 `{}` 的文件", debt.what)
        for debt in debts
    ]
    return workspace.say(" and  ¦ ，并").join(tasks)


# ======================================================================================================================
# Vetting: whether a guard is sound, and what it would do
#
# `vet_guard` refuses one that cannot work or fails its own examples. `GuardEvidence` is what a person reads before
# approving it, and `suggested_guard` the little that a pattern can tell from a rule's words.
# ======================================================================================================================

GUARD_HELP = """Most rules need no guard, and a needless one costs the user. Add one only if the text gives a firm order \
whose breach shows in a command, a file's path or one added line. Such orders are: never (or avoid) a command, a file or \
a named piece of code, also with an exception, which ask:true leaves to the user; always write X, where the wrong form is \
plain; X belongs only in Y; ask before X; run X after a change, or before a commit; files that change together; a commit's \
wording. Add none for a description, a preference, a default, a choice of library, an order that takes judgement, or to catch \
a mere corner or symptom of a rule. Do not skip such an order because its files or its command are unnamed: look them up, or \
else list the usual ones. Then think what the rule's author would not want stopped, such as tests, docs, scratch files or the \
one place where the thing belongs, and leave that out. To add a guard, call rsi_knowledge_update with this id and a guard of \
these fields.
- deny_command: commands that begin with these whole words. Options match anywhere, short or long (git push -f = \
--force); so do pnpm test = pnpm run test, and the command behind sudo, npx, uv run, python -m or bash.
- deny_path: globs that may not be written. A generator's own writes are not seen; for its files add agents_only:true, \
so that CI skips the guard.
- deny_text (literal), deny_regex (Python): refused in an added line. deny_command, deny_path and deny_text make the rule \
a prohibition.
- require_command, require_change (globs): after a change, every entry must run and succeed, or match a changed file. \
"a or b" gives alternatives. Due at the end of the turn; with before:["git commit"], only at those commands.
- paths: the files in which text is refused, or whose change calls for a requirement; by default all. Globs are as in \
.gitignore, with {a,b}, and ignore case; "!glob" makes an exception, also in deny_path.
- when, unless: a regex; only what matches counts; what matches passes. Tried on the added line, or on the command \
without its quotes and on each argument alone. A needed flag: deny the command, unless the flag. A commit format: deny \
"git commit -m", unless a good subject.
- ask:true asks the user in place of refusing, for "not unless asked". branches: only on these.
- must_stop, must_pass: one breach, and one near miss that the rule allows; both are tried. Each is a command, \
{"path","text"} for an edit, or a list of those in order. ¦ 大多数规则不需要守卫，多余的守卫会给用户添麻烦。\
只有当文字是明确的指令，并且违规能从命令、文件路径或新增的一行看出来时，才添加。这类指令有：\
禁止（或避免）某个命令、文件或点名的代码，带例外的也算，可用 ask:true 交给用户决定；必须写成 X，且错误的写法一目了然；\
X 只能放在 Y；做 X 之前先询问；改动之后或提交之前运行 X；必须一起改动的文件；提交信息的写法。\
描述、偏好、默认做法、选用哪个库、需要判断力的指令，以及只能抓住规则一角或表象的情形，都不要加。\
不要因为指令没有写明文件或命令就跳过：请先查找，否则列出常见的几种。然后想想规则的作者不希望拦下什么，\
例如测试、文档、临时文件，或这种写法本该出现的那个地方，并把它们排除在外。\
添加方法：用此 id 调用 rsi_knowledge_update，guard 可含以下字段。
- deny_command：以这些完整单词开头的命令。选项不论位置和长短写法（git push -f 即 --force）；pnpm test 即 pnpm run test；\
sudo、npx、uv run、python -m、bash 之后的命令同样算数。
- deny_path：不得写入的 glob。生成器自己的写入看不到；这类文件请加 agents_only:true，CI 便会跳过此守卫。
- deny_text（字面文本）、deny_regex（Python 正则）：不得出现在新增的行中。带 deny_command、deny_path 或 deny_text 的规则会成为禁止项。
- require_command、require_change（glob）：改动之后，每一项都必须运行成功，或匹配某个已改动的文件。"a or b" 表示任选其一。\
默认在本轮结束时检查；写了 before:["git commit"] 则只在这些命令之前检查。
- paths：在哪些文件中禁止文本，或哪些文件的改动触发要求；默认为全部。glob 写法同 .gitignore，可用 {a,b}，不区分大小写；"!glob" 表示例外，\
deny_path 中也可用。
- when、unless：正则；只有匹配 when 的才算，匹配 unless 的放行。作用于新增的行，或去掉引号的整条命令及其每个参数。\
必须带某个选项：禁止该命令，unless 写该选项。提交信息格式：禁止 "git commit -m"，unless 写合格的标题。
- ask:true 表示询问用户而不是直接拒绝，适用于“未经要求不得……”。branches：只在这些分支上生效。
- must_stop、must_pass：一个违规的例子，和一个相近但规则允许的例子；两者都会试运行。每个例子是一条命令、表示编辑的 \
{"path","text"}，或按顺序排列的这类步骤。"""

# ---- Faults ----------------------------------------------------------------------------------------------------------

REGEX_IN_COMMAND = r"^\^|\w\.[*+]|\s\.[*+]\S|\\[sdwb](?![a-z])|\(\?|\(\w+\|\w+"  # ^git push.*, (npm|yarn)
REGEX_IN_GLOB = r"^\^|\$$|\.[*+]\\?\.|\\[sdw][*+]|\(\w+\|\w+"  # ^src/.*\.ts$
OUTSIDE_GLOB = r"~|\.\./|[A-Za-z]:[\\/]"

NO_COMMAND = r"(?i)(?:commit|push|merge|finish|stop|end|done|pr)(?:t?ing)?"  # a moment's name
NEEDS_TWO_LINES = r"\n|(?<!\\)\\n(?![?*])"
CHARACTER_SET = r"\[\^?\]?(?:\\.|[^\]\\])*\]"
UNLIKE_TEXTS = ("", "\x01 Zq9")  # an expression that matches both matches anything


def vet_guard(workspace: Workspace, old: Memory | None, new: Memory, strict: bool = False) -> list[Error]:
    """Refuse a guard that is being written and cannot work. Give the faults that are only warnings.

    Those are of a guard that stays as it was, or of one in the first release's fields, which that took unchecked.
    """
    if misplaced := misplaced_guard(new):
        raise misplaced
    is_unchanged = old and (old.guard_parts, old.texts("paths")) == (new.guard_parts, new.texts("paths"))
    faults = list(guard_faults(new)) or list(idle_parts(written_guard(new))) or list(failed_examples(workspace, new))
    if faults and not is_unchanged and (strict or new.guard_parts.keys() - BAN_FIELDS):
        raise Error("the guard was not saved: {} ¦ 守卫未保存：{}", faults[0])
    return faults


def idle_parts(guard: Guard) -> Iterator[Error]:
    """What in a valid guard cannot fire, or does not mean what it seems to."""
    for name in ("deny_command", "require_command", "before"):
        yield from named_faults(name, vars(guard)[name], command_fault)
    for name in ("deny_path", "require_change", "paths"):
        yield from named_faults(name, vars(guard)[name], partial(glob_fault, vars(guard)[name], name != "paths"))
    yield from named_faults("deny_regex", guard.deny_regex, line_pattern_fault)
    yield from named_faults("unless", guard.unless, breadth_fault)
    yield from named_faults("before", guard.before, moment_fault)
    if guard.before and not guard.requires:
        yield Error(
            "before needs require_command or require_change ¦ before 需要搭配 require_command 或 require_change"
        )
    if guard.is_narrowed and not (guard.deny_command or guard.denies_text or guard.requires):
        yield Error(
            "when and unless do not narrow deny_path; make an exception with a glob that begins with ! ¦ "
            "when 和 unless 对 deny_path 无效；例外请写成以 ! 开头的 glob"
        )


def named_faults(name: str, entries: Iterable[str], find: Callable[[str], Error | None]) -> Iterator[Error]:
    for entry in entries:
        if fault := find(entry):
            yield Error("{} `{}`: {} ¦ {} `{}`：{}", name, one_line(entry, 100), fault)


def command_fault(entry: str) -> Error | None:
    parts = [part for alternative in read_command_rule(entry) for part in alternative]
    if re.search(REGEX_IN_COMMAND, entry):
        return Error(
            "this takes words, not a regular expression; name the command's first words, and put the expression in `when` ¦ "
            "此处应写命令的单词而不是正则；请写出命令开头的单词，把正则放进 when"
        )
    if not parts or any(part.words[0] in ANY_WORDS for part in parts):
        return Error(
            "it names no command; begin with the program, as in `git push` ¦ 其中没有命令；请以程序名开头，如 `git push`"
        )
    if any(part.outputs or part.input_file for part in parts):
        return Error(
            "< and > are not matched; write * for any word, or protect a file with deny_path ¦ "
            "< 和 > 不参与匹配；任意单词请写 *，保护文件请用 deny_path"
        )
    if "||" in entry:
        return Error('write alternatives as "a or b" ¦ 任选其一请写成 "a or b"')
    return None


def moment_fault(entry: str) -> Error | None:
    if re.fullmatch(NO_COMMAND, entry):
        return Error(
            "name the whole command, such as `git commit`; for the end of the turn, leave `before` out ¦ "
            "请写出完整的命令，如 `git commit`；要在本轮结束时检查，请不写 before"
        )
    return None


def glob_fault(globs: Sequence[str], needs_plain: bool, glob: str) -> Error | None:
    if re.search(REGEX_IN_GLOB, glob):
        return Error(
            "this takes a glob, not a regular expression; write src/**/*.ts ¦ 此处应写 glob 而不是正则，如 src/**/*.ts"
        )
    if re.match(OUTSIDE_GLOB, glob):
        return Error(
            "only files in the repository are seen; write the path from its root ¦ 只能看到仓库内的文件；请写从仓库根目录起的路径"
        )
    if needs_plain and all(map(is_exception, globs)):
        return Error(
            "an exception alone matches nothing; add the glob that it is left out of ¦ 只有例外则什么都不匹配；请补上它所属的 glob"
        )
    if f"!{glob}" in globs:
        return Error("its own exception takes it all back; remove one ¦ 它被自己的例外完全抵消；请删去其一")
    return None


def line_pattern_fault(pattern: str) -> Error | None:
    if re.search(NEEDS_TWO_LINES, re.sub(CHARACTER_SET, "", pattern)):
        return Error("it is tried on one line at a time; write $ for the line's end ¦ 每次只匹配一行；行尾请写 $")
    return breadth_fault(pattern)


def breadth_fault(pattern: str) -> Error | None:
    if not pattern_fault(pattern) and all(re.search(pattern, text) for text in UNLIKE_TEXTS):
        return Error(
            "it matches any text; make it need at least one character ¦ 它能匹配任何文本；请让它至少需要一个字符"
        )
    return None


# ---- Examples --------------------------------------------------------------------------------------------------------


def failed_examples(workspace: Workspace, memory: Memory) -> Iterator[Error]:
    guard = binding_guard(memory)
    parts = memory.guard_parts
    try:
        if "must_stop" in parts and not stopped_by(guard, example_actions(workspace, parts["must_stop"])):
            yield Error(
                "must_stop is not stopped: {}. {} ¦ must_stop 没有被拦下：{}。{}",
                example_text(parts["must_stop"]),
                why_not_stopped(guard),
            )
        if "must_pass" in parts and (breach := stopped_by(guard, example_actions(workspace, parts["must_pass"]))):
            message = "must_pass is stopped by `{}`: {} ¦ must_pass 被 `{}` 拦下了：{}"
            yield Error(message, one_line(breach.what, 100), example_text(parts["must_pass"]))
    except Error as error:
        yield error


def why_not_stopped(guard: Guard) -> Error:
    if guard.requires:
        return Error(
            "A requirement's example lists an edit within paths, and then the command of `before` if there is one ¦ "
            "要求类守卫的例子应先列出 paths 内的一次编辑，如有 before，再列出该命令"
        )
    return Error("Correct the guard or the example ¦ 请修正守卫或例子")


def example_steps(example: object) -> list[object]:
    return list(example[:MAX_DEPTH]) if isinstance(example, list) else [example]


def example_actions(workspace: Workspace, example: object) -> list[Action]:
    actions = []
    for step in example_steps(example):
        path = as_text(dig(step, "path") or dig(step, "file_path"))
        line = step if isinstance(step, str) else as_text(dig(step, "command"))
        if not (path or line.strip()):
            message = (
                'an example is a command, {{"path": …, "text": …}}, or a list of those; not {} ¦ '
                '例子应是命令、{{"path": …, "text": …}} 或它们的列表，而不是 {}'
            )
            raise Error(message, one_line(to_json(step), 100))
        edit = Change(path, as_text(dig(step, "text") or dig(step, "new")), as_text(dig(step, "old")))
        actions.append(imagined_action(workspace, line, [edit] if path else []))
    return actions


def example_text(example: object) -> str:
    steps = (
        f"{step['path']}: {as_text(step.get('text'))}".removesuffix(": ")
        if isinstance(step, dict) and "path" in step
        else as_text(step)
        for step in example_steps(example)
    )
    return " → ".join(in_backticks(step[:300]) for step in steps)


def stopped_by(guard: Guard, actions: list[Action]) -> Breach | None:
    """What stops a conversation that does just this and then ends."""
    account = Account()
    for action in actions:
        if breaches := [*breaches_of(guard, action), *follow_requirement(guard, account, action)]:
            return breaches[0]
    return None if guard.before or not actions else next(iter(debts_of(guard, account, actions[-1])), None)


# ---- The history -----------------------------------------------------------------------------------------------------

EVIDENCE_COMMITS = 200
EVIDENCE_BYTES = 20_000  # of diffs, for each commit that is asked for
HISTORY_WAIT = 20.0  # seconds
COMMIT_MARK = "\x01rsi-commit "
MAX_SAMPLES = 3


@record
class PastCommit:
    name: str
    message: str
    changes: list[Change]


@record
class Firings:
    commits: int  # that were tried
    fired: int = 0
    samples: list[str] = []


def past_commits(workspace: Workspace, count: int, limit: int) -> list[PastCommit]:
    """The last ones, as many as fit into `limit` bytes. Not merges, nor a shallow clone's first, which seems to add all."""
    shown = f"--format={COMMIT_MARK}%H %B%x02"
    data = workspace.git_opening(
        limit, HISTORY_WAIT, "log", f"-{count}", "--no-merges", "--no-show-signature", "-p", shown, *DIFF_OPTIONS
    )
    entries = re.split(b"(?m)^" + encode(COMMIT_MARK), data)[1:]
    cut_off = shallow_commits(workspace)
    commits = []
    for entry in entries[: -1 if len(data) >= limit else None]:
        head, _, diff = entry.partition(b"\x02")
        name, _, message = decode(head).partition(" ")
        if name not in cut_off:
            commits.append(PastCommit(name, message.strip(), diff_changes(decode_diff(diff))))
    return commits


def shallow_commits(workspace: Workspace) -> list[str]:
    """Those whose parents this clone has not fetched."""
    folder = git_folder_of(workspace.root)
    return read_text(f"{common_git_folder(folder)}/shallow", MAX_STATE).split() if folder else []


def judges_messages(guard: Guard) -> bool:
    return guard.is_narrowed and any(rule.startswith("git commit") for rule in guard.deny_command)


def shows_in_history(guard: Guard) -> bool:
    return bool(guard.deny_path or guard.denies_text or guard.require_change or judges_messages(guard))


def firings_in(workspace: Workspace, guard: Guard, commits: list[PastCommit]) -> Firings:
    from shlex import quote

    firings = Firings(len(commits))
    for commit in commits:
        line = f"git commit -m {quote(commit.message)}" if judges_messages(guard) else ""
        with suppress(Error):  # a search that takes too long
            for breach in breaches_in_diff(guard, action_of_diff(workspace, commit.changes, line))[:1]:
                firings.fired += 1
                place = f"{breach.path}:{breach.line}: {breach.sample}" if breach.sample else breach.path
                subject = commit.message.partition("\n")[0]
                firings.samples.append(f"{commit.name[:8]} {one_line(workspace.mask(place or subject), 160)}")
    return replace(firings, samples=firings.samples[:MAX_SAMPLES])


def firings_in_words(workspace: Workspace, firings: Firings) -> list[str]:
    message = "It would have fired in {0} of the last {1} commits. ¦ 在最近 {1} 次提交中，它会触发 {0} 次。"
    return [workspace.say(message, firings.fired, firings.commits), *(f"  {sample}" for sample in firings.samples)]


# ---- What a person reads ---------------------------------------------------------------------------------------------

DOCUMENTS = r"(?i)(?:readme|contributing|development)[\w.-]*\.md"  # at the root, beside the rule files
SHELL_BLOCK = r"(?ms)^ *```(?:sh|bash|shell|zsh|console|powershell)? *\n(.*?)^ *```|^ *```.*?^ *```"
MAX_DOCUMENTED = 500  # commands of one file that are tried


def guard_in_words(workspace: Workspace, guard: Guard) -> list[str]:
    say = workspace.say
    sentences = [*bans_in_words(workspace, guard), *requirements_in_words(workspace, guard)]
    if guard.branches:
        sentences.append(say("It holds only on the branches {}. ¦ 只在 {} 分支上生效。", quoted_list(guard.branches)))
    if guard.agents_only:
        sentences.append(say("It binds only agents: `rsi check` skips it. ¦ 只约束智能体：`rsi check` 会跳过它。"))
    return sentences


def bans_in_words(workspace: Workspace, guard: Guard) -> Iterator[str]:
    say = workspace.say
    verb = say("Asks you before ¦ 先询问你，才允许") if guard.ask else say("Refuses ¦ 拒绝")
    scope = globs_in_words(workspace, guard.paths)
    narrowing = narrowing_in_words(workspace, guard)
    if guard.deny_command:
        yield say("{} running {}{}. ¦ {}运行 {}{}。", verb, quoted_list(guard.deny_command), narrowing)
    if guard.deny_path:
        yield say("{} writing to {}. ¦ {}写入 {}。", verb, globs_in_words(workspace, guard.deny_path))
    if guard.deny_text:
        message = "{0} adding {1} to {2}{3}. ¦ {0}在 {2} 中新增 {1}{3}。"
        yield say(message, verb, quoted_list(guard.deny_text), scope, narrowing)
    if guard.deny_regex:
        message = "{0} adding a line that matches {1} to {2}{3}. ¦ {0}在 {2} 中新增匹配 {1} 的行{3}。"
        yield say(message, verb, quoted_list(guard.deny_regex), scope, narrowing)


def requirements_in_words(workspace: Workspace, guard: Guard) -> Iterator[str]:
    say = workspace.say
    scope = globs_in_words(workspace, guard.paths)
    both = say(" and  ¦  和 ")
    due = say("by the end of the turn ¦ 在本轮结束之前")
    if guard.before:
        due = say("before {} ¦ 在 {} 之前", quoted_list(guard.before))
    if guard.require_command:
        message = "After a change to {0}, the agent must run {1} with success {2}. ¦ 改动 {0} 之后，智能体必须{2}成功运行 {1}。"
        yield say(message, scope, quoted_list(guard.require_command, both), due)
    if guard.require_change:
        message = (
            "After a change to {0}, the agent must also change {1} {2}. ¦ 改动 {0} 之后，智能体必须{2}同时改动 {1}。"
        )
        yield say(message, scope, quoted_list(guard.require_change, both), due)
    if guard.requires and guard.is_narrowed:
        yield say("An added line calls for that{}. ¦ 新增的行会触发这项要求{}。", narrowing_in_words(workspace, guard))
    if guard.requires and guard.ask and guard.before:
        yield say("You are asked whether to go on without that. ¦ 未满足时会询问你是否继续。")
    if guard.require_change and guard.ask:
        yield say("`rsi check` reports a miss, and does not fail. ¦ 未满足时 `rsi check` 只作提示，不算失败。")


def narrowing_in_words(workspace: Workspace, guard: Guard) -> str:
    clauses = []
    if guard.when:
        clauses.append(workspace.say(", but only if it matches {} ¦ ，但仅限匹配 {} 的", quoted_list(guard.when)))
    if guard.unless:
        clauses.append(workspace.say(", unless it matches {} ¦ ，匹配 {} 的除外", quoted_list(guard.unless)))
    return "".join(clauses)


def quoted_list(entries: Iterable[str], joint: str = ", ") -> str:
    return joint.join(in_backticks(entry[:MAX_PATTERN]) for entry in entries)


def in_backticks(text: str) -> str:
    """On one line, but with the spaces at its ends, since they count."""
    shown = one_line(f"|{text}|".replace("\n", "\\n"), MAX_CONTENT)[1:-1]
    fence = max(re.findall("`+", shown), default="") + "`"
    return f"{fence} {shown} {fence}" if "`" in shown else f"`{shown}`"


def globs_in_words(workspace: Workspace, globs: Sequence[str]) -> str:
    plain = quoted_list(glob for glob in globs if not is_exception(glob)) or workspace.say("any file ¦ 任何文件")
    exceptions = quoted_list(glob[1:] for glob in globs if is_exception(glob))
    return workspace.say("{} (except {}) ¦ {}（{} 除外）", plain, exceptions) if exceptions else plain


class GuardEvidence:
    """What the repository says of a guard. Its history, files and documents are read once, for any number of guards."""

    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace

    @cached_property
    def commits(self) -> list[PastCommit]:
        return past_commits(self.workspace, EVIDENCE_COMMITS, EVIDENCE_COMMITS * EVIDENCE_BYTES)

    @cached_property
    def files(self) -> list[str]:
        return split_names(self.workspace.git("ls-files", "-coz", "--exclude-standard", ":!.rsi"))

    @cached_property
    def documented(self) -> list[tuple[str, Action]]:
        """The commands that the repository's own documents show, each with its file."""
        names = [name for name in self.files if re.fullmatch(DOCUMENTS, name) or is_rule_file(name)]
        found = []
        for name in sorted(names, key=lambda name: name.count("/"))[:MAX_LOOKUPS]:
            with suppress(Error, OSError):
                lines = commands_shown_in(read_text(self.workspace.file(name)))[:MAX_DOCUMENTED]
                found += [(name, imagined_action(self.workspace, line)) for line in lines]
        return found

    def about(self, memory: Memory) -> list[str]:
        """Text from the repository is among these lines, so one that could take an agent over is left out."""
        workspace = self.workspace
        guard = binding_guard(memory)
        if guard.is_empty:
            return []
        lines = [*guard_in_words(workspace, guard), *self.about_examples(memory)]
        if shows_in_history(guard) and self.commits:
            lines += firings_in_words(workspace, firings_in(workspace, guard, self.commits))
        for glob in self.idle_globs(guard):
            lines.append(
                workspace.say("`{}` matches no file in this repository. ¦ `{}` 不匹配本仓库中的任何文件。", glob)
            )
        for name, line in islice(self.documented_breaches(guard), MAX_SAMPLES):
            lines.append(
                workspace.say(
                    "It would stop `{0}`, which {1} shows. ¦ 它会拦下 {1} 中给出的 `{0}`。", one_line(line, 150), name
                )
            )
        return [line for line in workspace.mask(lines) if not blocked_reason(line)]

    def about_examples(self, memory: Memory) -> Iterator[str]:
        say = self.workspace.say
        faults = [*guard_faults(memory), *idle_parts(written_guard(memory)), *failed_examples(self.workspace, memory)]
        for name, message in (
            ("must_stop", "An example that it stops: {} ¦ 会拦下的例子：{}"),
            ("must_pass", "An example that passes: {} ¦ 会放行的例子：{}"),
        ):
            if name in memory.guard_parts:
                yield say(message, example_text(memory.fields[name]))
        yield from (say("Warning: {} ¦ 警告：{}", fault) for fault in faults)

    def idle_globs(self, guard: Guard) -> list[str]:
        required = (glob for entry in guard.require_change for glob in re.split(ALTERNATIVE, entry))
        globs = unique(glob for glob in (*guard.deny_path, *required, *guard.paths) if not is_exception(glob))
        return [glob for glob in globs if self.files and not any(glob_matches(glob, name) for name in self.files)]

    def documented_breaches(self, guard: Guard) -> Iterator[tuple[str, str]]:
        if guard.deny_command:
            for name, action in self.documented:
                with suppress(Error):
                    if any(breaches_of(replace(guard, deny_path=(), deny_text=(), deny_regex=()), action)):
                        yield name, action.line


def commands_shown_in(markdown: str) -> list[str]:
    """The lines of its shell blocks, and what it puts in backticks in a sentence that forbids nothing."""
    markdown = re.sub(HIDDEN_SPAN, "", markdown)
    lines = [
        line.strip().removeprefix("$ ") for block in re.findall(SHELL_BLOCK, markdown) for line in block.split("\n")
    ]
    for sentence in split_sentences(re.sub(SHELL_BLOCK, "", markdown)):
        if "`" in sentence and not re.search(NEGATION, sentence):
            lines += re.findall(r"`([^`]* [^`]*)`", sentence)
    return unique(line for line in lines if 0 < len(line) < MAX_PATH)


# ---- Suggesting a guard ----------------------------------------------------------------------------------------------
#
# Only for a sentence that has one of a few shapes, and says nothing more: a scope or a condition is beyond a pattern.

KNOWN_TOOLS = "npm|npx|pnpm|yarn|bun|pip|pip3|poetry|conda|uv|git|rm|docker|kubectl|terraform|make|cargo|sudo|curl|mvn|gradle|brew"
NEVER = r"(?:never|do not|don['’]t|must not|不要|禁止|不得|严禁|别)"
NAMED_COMMAND = (  # `git push --force`, or the same without backticks
    rf"`(?:{KNOWN_TOOLS})\b[^`<]{{0,60}}`|(?<![a-z`])(?:{KNOWN_TOOLS})(?![a-z-])(?: (?:install|add|push|reset|-[a-z-]+))*"
)
NAMED_COMMANDS = rf"((?:{NAMED_COMMAND})(?:(?:, or |, | or | and |/|、| ?[或和] ?)(?:{NAMED_COMMAND})){{0,4}})"
NOTHING_MORE = (
    r"(?: here| directly| by hand| manually| in this (?:repo|repository|project))? ?(?=[.,;:!)，。；：！）]| [—–-] |$)"
)
BANNED_COMMAND = (  # never run `X`; use pnpm, not npm
    rf"(?i)(?:{NEVER} ?(?:use|run|使用|用|运行|执行)|(?<=[(,，（])\s?(?:never|not|不用|而不是)|instead of) ?{NAMED_COMMANDS}{NOTHING_MORE}"
)
BANNED_PATH = (  # do not edit `dist/`
    rf"(?i){NEVER} ?(?:hand-|manually |手动|直接)?(?:edit|modify|change|修改|改动|编辑) ?"
    rf"`?([a-z_.*][a-z0-9_.*-]{{0,60}}(?:/[a-z0-9_.*/-]{{0,80}}|\.[a-z]{{2,5}}))`?{NOTHING_MORE}"
)
CHECK_FIRST = (  # run `X` before committing; never commit without running `X`
    r"(?i)^(?:always )?run `(?P<command>[^`<]{2,60})` before (?:every |each |you )?(?P<step>commit|push)(?:t?ing)?\W*$",
    rf"(?i)^{NEVER} (?P<step>commit|push) without running `(?P<command>[^`<]{{2,60}})`(?: first)?\W*$",
    r"^(?:每次)?(?P<step>提交|推送)(?:代码)?之?前(?:必须|请|要|务必)?先?(?:运行|执行) ?`(?P<command>[^`<]{2,60})`\W*$",
)
ONLY_IF_ASKED = (  # do not commit unless asked
    rf"(?i)^{NEVER} (?P<step>commit|push)(?: changes)? unless (?:the user |you are |explicitly )*(?:ask|request|told)\w*(?: to)?\W*$",
    rf"^(?:除非用户(?:明确)?要求|未经(?:用户)?(?:允许|同意))，?(?:否则)?{NEVER}(?:自动|主动)?(?P<step>提交|推送)(?:代码)?\W*$",
)
CONDITION = r"(?i)\b(?:if|when|while|unless|except|only|until|in(?! this)|on|for)\b|如果|除非|除了|时|仅|只有"
GIT_STEPS = {"commit": "git commit", "push": "git push", "提交": "git commit", "推送": "git push"}


def suggested_guard(memory: Memory) -> Json:
    """Never one against a command that the rule demands."""
    if memory.type not in RULES or memory.guards:
        return {}
    sentences = split_sentences(f"{memory.title}.\n{memory.content}"[:MAX_JUDGED].replace("**", ""))
    for sentence in sentences:
        if found := first_match(CHECK_FIRST, sentence):
            return {"require_command": [found["command"]], "before": [GIT_STEPS[found["step"].lower()]]}
        if memory.type == "prohibition" and (found := first_match(ONLY_IF_ASKED, sentence)):
            return {"deny_command": [GIT_STEPS[found["step"].lower()]], "ask": True}
    return suggested_ban(sentences) if memory.type == "prohibition" else {}


def first_match(patterns: Iterable[str], text: str) -> re.Match[str] | None:
    return next(filter(None, (re.search(pattern, text) for pattern in patterns)), None)


def suggested_ban(sentences: list[str]) -> Json:
    plain = "\n".join(sentence for sentence in sentences if not re.search(CONDITION, sentence))
    plain = plain.replace("\n", ".\n")
    banned = [
        name.strip("`") for names in re.findall(BANNED_COMMAND, plain) for name in re.findall(NAMED_COMMAND, names)
    ]
    others = re.findall(f"{NAMED_COMMAND}|`[^`]*`", re.sub(BANNED_COMMAND, "", " ".join(sentences)))
    demanded = [name.strip("`") for name in others if name.strip("`") not in banned]
    commands = [each for name in demanded for each in scan_commands(name)]
    harmless = [name for name in unique(banned) if not any(is_named(each, name.split()) for each in commands)]
    return non_empty({"deny_command": harmless, "deny_path": unique(re.findall(BANNED_PATH, plain))})


# ======================================================================================================================
# Operations: one declaration for each thing that rsi.py can be asked to do
#
# `@operation` declares a handler with its arguments, its MCP tool and its command. The tool's schema, the argument checks,
# the flags and their help all come from that, and `perform` runs it. For a short example see `run_delete`.
# ======================================================================================================================

# ---- Arguments -------------------------------------------------------------------------------------------------------

MAX_LISTED = 50  # rows in a result for an agent
MAX_ITEMS = 1000  # in a list argument


@record
class Argument:
    """An argument of a tool, and a flag of its command: "dry_run" is also --dry-run. Declare one of the kinds below."""

    name: str
    help: str  # for people, in --help
    hint: str = ""  # for a model, in `tools/list`; that is sent with every request, so most arguments have none
    required: bool = False
    listed: bool = True  # an unlisted one works, but `tools/list` leaves it out

    def convert(self, value: object) -> Any:
        """The value in the declared type. What is unambiguous is converted, as a list that was sent as a string."""
        raise NotImplementedError

    def schema(self) -> Json:
        """One plain type and no combinators: what every host can read."""
        return {"type": "string"}

    def is_missing(self, value: object) -> bool:
        return not as_text(plain_json(value)).strip()

    def wrong(self, wanted: str) -> Error:
        return Error("{} must be: {} ¦ {} 必须是：{}", self.name, wanted)


@record
class Text(Argument):
    longest: int = MAX_CONTENT
    may_be_blank: bool = False  # even if it is required

    def convert(self, value: object) -> str:
        if not is_scalar(value) or len(str(value)) > self.longest:
            raise self.wrong(f"text (≤ {self.longest} characters)")
        return str(value)

    def is_missing(self, value: object) -> bool:
        return value is None if self.may_be_blank else super().is_missing(value)


@record
class Choice(Argument):
    choices: Sequence[str] = ()

    def convert(self, value: object) -> str:
        choice = str(value).strip().lower() if is_scalar(value) else ""
        if choice not in self.choices:
            raise self.wrong(" / ".join(self.choices))
        return choice

    def schema(self) -> Json:
        return {"type": "string", "enum": list(self.choices)}


@record
class Number(Argument):
    least: int = 1
    most: int = 1_000_000

    def convert(self, value: object) -> int:
        number = as_number(value)
        if number is None or number != int(number) or not self.least <= number <= self.most:
            message = "{} must be a whole number from {} to {} ¦ {} 必须是 {} 到 {} 的整数"
            raise Error(message, self.name, self.least, self.most)
        return int(number)

    def schema(self) -> Json:
        within_reach = self.most < 1000  # a model does not run into a higher limit, so it need not read of it
        return {"type": "integer", "description": f"{self.least}-{self.most}" if within_reach else ""}


@record
class Flag(Argument):
    """True or false. On the command line it takes no value."""

    def convert(self, value: object) -> bool:
        flag = as_flag(plain_json(value))
        if flag is None:
            raise self.wrong("true / false")
        return flag

    def schema(self) -> Json:
        return {"type": "boolean"}


@record
class Texts(Argument):
    """A list. On the command line the flag may be repeated, and a value split by commas."""

    literal: bool = False  # an item may look like JSON, as the guard "[0]" does, so only a list of strings is decoded

    def convert(self, value: object) -> list[str]:
        parsed = parse_collection(value)
        if not self.literal or (isinstance(parsed, list) and all(isinstance(item, str) for item in parsed)):
            value = parsed
        items = plain_json(value)
        if isinstance(items, str):
            items = comma_list(self.name, items)
        if not isinstance(items, list) or len(items) > MAX_ITEMS or any(isinstance(i, (dict, list)) for i in items):
            raise self.wrong(f"[text, …] (≤ {MAX_ITEMS})")
        return as_texts(items)

    def split_word(self, word: str) -> list[str]:
        """The items in one word of a command line. There a guard's text is a list only if it holds several."""
        items = self.convert(word)
        return as_texts(word) if self.name in LITERAL_FIELDS and len(items) < 2 else items

    def schema(self) -> Json:
        return {"type": "array", "items": {"type": "string"}}


@record
class JsonObject(Argument):
    def convert(self, value: object) -> Json:
        converted = plain_json(parse_collection(value))
        if not isinstance(converted, dict) or len(converted) > MAX_ITEMS:
            raise self.wrong("object")
        return converted

    def schema(self) -> Json:
        return {"type": "object"}


@record
class JsonObjects(Argument):
    def convert(self, value: object) -> list[Any]:
        converted = plain_json(parse_collection(value))
        if not isinstance(converted, list) or len(converted) > MAX_ITEMS:
            raise self.wrong(f"[{{…}}, …] (≤ {MAX_ITEMS})")
        return converted

    def schema(self) -> Json:
        return {"type": "array", "items": {"type": "object"}}


@record
class JsonValue(Argument):
    """Any JSON value, also inside a string. A string that is not JSON stands for itself."""

    def convert(self, value: object) -> Any:
        parsed = parse_json(value) if isinstance(value, str) else None
        return plain_json(value if parsed is None else parsed)


def is_scalar(value: object) -> bool:
    return isinstance(value, (str, int, float)) and not isinstance(value, bool)


def parse_collection(value: object) -> object:
    """Models often send a list or an object as JSON inside a string."""
    parsed = parse_json(value) if isinstance(value, str) else None
    return parsed if isinstance(parsed, (list, dict)) else value


def checked_arguments(declared: Iterable[Argument], given: Json) -> Json:
    """Those that are declared and given, each in its type. An empty string counts only where text is wanted."""
    checked = {}
    for argument in declared:
        value = given.get(argument.name)
        if argument.required and argument.is_missing(value):
            raise missing_argument(argument.name)
        if value is not None and (value != "" or isinstance(argument, (Text, Texts))):
            checked[argument.name] = argument.convert(value)
    return checked


def missing_argument(name: str) -> Error:
    return Error("{} is required ¦ 缺少 {}", name)


LANG = Choice("lang", "the language of messages", choices=("zh", "en"), listed=False)
DRY_RUN = Flag("dry_run", "only show what would be done")

# ---- A call and its reply --------------------------------------------------------------------------------------------

NOTICES_FILE = "state/notices.json"
MAX_NOTICES = 200
SHOWN_IN_DIALOG = 20  # memories, and always all that have a guard
SHOWN_FILE = "state/shown.json"
MAX_SHOWN = 2000
TO_APPROVE = (
    "Show the user this. To agree to this version, they send a message that says only: approve: {} ¦ "
    "请把以上内容给用户看。如同意这个版本，用户单独发送一条消息：批准：{}"
)


@record
class Shown:
    """What a person was shown and can approve by its code: a candidate, or an agent's tool call that needs their yes."""

    version: str = ""  # of the candidate, or of the question
    memory: str = ""  # the candidate's id
    tool: str = ""
    arguments: Json = {}
    question: str = ""
    lang: str = ""  # in which that was put


class Question(Exception):
    """Raised by an operation that needs a person. The server asks, and runs the operation again with the answer."""


@record
class Call:
    """One use of an operation. Its handler reads each argument by the method for that kind."""

    store: Store
    arguments: Json
    by: str = "agent"
    answers: dict[str, str] | None = None  # "yes", "no" or "nobody" for each question; None where nobody can be asked
    progress: Callable[[str], None] | None = None
    origin: Shown | None = None  # the tool call that this is, or is a part of
    approved: str = ""  # the version of a question that a person has said yes to beforehand

    def text(self, name: str, default: str = "") -> str:
        """A Text or a Choice."""
        return str(self.arguments.get(name, default))

    def texts(self, name: str) -> list[str]:
        return list(self.arguments.get(name, ()))

    def number(self, name: str, default: int = 0) -> int:
        return int(self.arguments.get(name, default))

    def flag(self, name: str) -> bool:
        return bool(self.arguments.get(name))

    def json_object(self, name: str) -> Json:
        return as_dict(self.arguments.get(name))

    def json_objects(self, name: str) -> list[Json]:
        return as_dicts(self.arguments.get(name))

    def either_text(self, name: str, other_name: str) -> str:
        """An argument that has two names, one of which is required."""
        if text := self.text(name) or self.text(other_name):
            return text
        raise missing_argument(name)

    def say(self, message: str, *values: object) -> str:
        return translate(choose_language(self.text("lang"), self.store.workspace.lang), message, *values)

    def allowed_path(self, path: str) -> str:
        """A person may name any path; an agent, only one in the repository."""
        return os.path.realpath(os.path.expanduser(path)) if self.by == PERSON else self.store.workspace.file(path)

    def initial_status(self, kind: str) -> str:
        """Where a new memory of this type lands. An agent's rule waits for review, and so does what it draws from a pack."""
        if self.by == PERSON:
            return ACTIVE
        gated = kind in (*RULES, "skill") or self.text("pack_id") or self.texts("supersedes")
        return PENDING if gated or self.store.workspace.config["review"].lower() == "all" else ACTIVE

    def ask(self, question: str) -> str:
        """A person's answer. After a yes, the call is that person's."""
        if self.by == PERSON:
            return "yes"
        if self.answers is None:
            return "nobody"
        if question not in self.answers:
            raise Question(question)
        if self.answers[question] == "yes":
            self.by = PERSON
        return self.answers[question]

    def require_person(self, question: str, command: str, evidence: Sequence[str] = ()) -> None:
        """Nothing less than a person's yes will do. `command` is how they can do it themselves."""
        version = derived_id(question)
        if version == self.approved:
            self.by = PERSON
        shown = "\n".join([question, *evidence])
        answer = self.ask(shown)
        if answer == "yes":
            return
        if answer == "no" or not self.origin:
            raise needs_person(command)
        request = replace(self.origin, version=version, question=question, lang=self.store.workspace.lang)
        code = derived_id(version, request.tool, to_json(request.arguments))[:8]
        note_shown(self.store, {code: request})
        message = "{}\n{}\n{} ¦ {}\n{}\n{}"
        raise Error(
            message, needs_person(command), self.store.scrub(shown), Error(TO_APPROVE, code), code="needs_person"
        )

    def confirm(self, question: str) -> None:
        """Ask a person. If nobody can be asked the agent may go on, and the next review shows that."""
        answer = self.ask(question)
        if answer == "no":
            raise needs_person("review")
        if answer == "nobody":
            leave_notice(self.store, self.say("The agent decided alone: {} ¦ 智能体自行决定了：{}", question))

    def confirm_change(self, question: str, memories: list[Memory]) -> None:
        """What an agent could not have made active by itself, it does not change unasked either."""
        if any(
            self.initial_status(m.type) == PENDING or m.status == PENDING or tag_value(m, PACK_TAG) for m in memories
        ):
            self.confirm(self.question_about(question, memories))

    def confirm_guard_change(self, question: str, memories: list[Memory], command: str, more: str = "") -> None:
        """`more` adds to the question. The evidence does not, since a new commit changes it."""
        if self.by == PERSON:
            return
        evidence = GuardEvidence(self.store.workspace)
        lines = []
        for memory in [memory for memory in memories if memory.guards][:SHOWN_IN_DIALOG]:
            described = guard_in_words(self.store.workspace, binding_guard(memory))
            if findings := [f"  {line}" for line in evidence.about(memory) if line not in described]:
                lines += [f"{one_line(memory.title, MAX_TITLE)}:", *findings]
        self.require_person(f"{self.question_about(question, memories)}\n{more}".rstrip(), command, lines)

    def question_about(self, question: str, memories: list[Memory]) -> str:
        room = max(SHOWN_IN_DIALOG - len([memory for memory in memories if memory.guards]), 0)
        plain = [memory.id for memory in memories if not memory.guards][:room]
        entries = [
            self.guard_entry(memory) if memory.guards else f"- {one_line(memory.statement, 300)} "
            for memory in memories
            if memory.guards or memory.id in plain
        ]
        return "\n".join([f"{self.say(question)} ({len(memories)})", *entries])

    def guard_entry(self, memory: Memory) -> str:
        words = guard_in_words(self.store.workspace, written_guard(memory))
        statement = f"[withheld: {memory.hazard}]" if memory.hazard else one_line(memory.statement, 2000)
        return "\n  ".join([f"- {statement} [{memory.id[:8]}]", *words])


def needs_person(command: str) -> Error:
    message = (
        "Nothing changed: this needs a person's yes. The user can run: python rsi.py {} ¦ "
        "未做改动：需要用户确认。用户可以运行：python rsi.py {}"
    )
    return Error(message, command, code="needs_person")


def load_shown(workspace: Workspace) -> dict[str, Shown]:
    return {code: from_saved(Shown, saved) for code, saved in workspace.load(SHOWN_FILE).items()}


def note_shown(store: Store, entries: dict[str, Shown | None]) -> None:
    """None takes one out. If this fails, the dialog and the command line still work."""
    with suppress(Error, OSError), store.writing():
        held = store.workspace.load(SHOWN_FILE)
        saved = {code: store.scrub(set_values(shown)) for code, shown in entries.items() if shown}
        kept = dict([*without(held, *entries).items(), *saved.items()][-MAX_SHOWN:])
        if kept != held:
            store.workspace.save(SHOWN_FILE, kept)


def as_shown(memory: Memory) -> Shown:
    """Being nominated again makes no other version of it."""
    fields = without(memory.fields, "seen", "nominated_at")
    return Shown(derived_id(memory.type, memory.title, memory.content, to_json(fields)), memory.id)


def code_to_approve(store: Store, memory: Memory) -> str:
    """A candidate's id, unless the user may take that for an earlier version."""
    shown = as_shown(memory)
    code = memory.id[:8]
    if load_shown(store.workspace).get(code, shown) != shown:
        code = derived_id(memory.id, shown.version)[:8]
    note_shown(store, {code: shown})
    return code


def leave_notice(store: Store, text: str) -> None:
    """Leave word for a person; the next review shows it."""
    with store.writing():
        notices = [*read_notices(store.workspace)[-MAX_NOTICES:], store.scrub(one_line(text, 400))]
        store.workspace.save(NOTICES_FILE, {"notices": notices})


def read_notices(workspace: Workspace) -> list[str]:
    return as_texts(workspace.load(NOTICES_FILE).get("notices"))


@record
class Reply:
    data: Json  # what a program gets, over MCP, from Project.call and with --json
    text: str | None = None  # what a person reads; without it, the data's "message", or else an outline of the data
    failed: bool = False  # the command exits 1, as when a check finds something
    advice: str = ""  # for a person, on stderr

    def for_people(self) -> str:
        text = self.text
        if text is None:
            text = self.data.get("message") or as_outline(self.data.get("data", without(self.data, "status")))
        return f"{text}\n{self.data.get('warning', '')}".strip("\n")


def error_result(error: Error, lang: str) -> Json:
    return {"status": "error", "code": error.code, "message": error.text(lang)}


def memory_row(memory: Memory, *names: str) -> Json:
    """A memory at the JSON boundary: its id, its title and these parts. Text that the blocklist stops never crosses."""
    parts = {
        **{name: memory.texts(name) for name in LIST_FIELDS if name in names},
        **vars(memory),
        "content_type": memory.type,
        "brief": one_line(memory.content, 100),
        "heading": source_heading(memory),
        "source_path": memory.path,
    }
    row = {name: parts.get(name, memory.fields.get(name)) for name in ("id", "title", *names)}
    row.update({name: map_texts(row[name], redact) for name in GUARD_PARTS if name in row})
    if reason := memory.hazard:
        told = [name for name in row if row[name] and name not in ("id", "type", "status", "path")]
        row.update(dict.fromkeys(told, f"[withheld: {reason}]"))
    return row


def as_outline(value: object, indent: str = "") -> str:
    """Any JSON value, for people to read."""
    deeper = indent + "  "
    if as_dicts(value) and isinstance(value, list):
        return "".join(f"\n{indent}- {as_outline(item, deeper).lstrip()}" for item in value)
    if isinstance(value, dict) and value:
        entries = (f"\n{indent}{key}: {as_outline(item, deeper)}" for key, item in value.items())
        return "".join(entry.replace(": \n", ":\n", 1) for entry in entries)
    if value is None:
        return "no data"
    return as_text(value).replace("\n", "\n" + indent) or "-"


# ---- Declaring and performing ----------------------------------------------------------------------------------------


# What a tool may do to the store, as `tools/list` tells a host.
READS = "reads"
ADDS = "adds"
CHANGES = "changes"  # or retires what is there


@record
class Operation:
    """What `@operation` and `tool_with_actions` make."""

    about: str
    arguments: list[Argument]
    handler: Callable[[Call], Reply] | None = None  # a tool with actions has none of its own
    effect: str = CHANGES
    needs_config: bool = True  # a broken configuration, or a secret in one, stops it
    actions: dict[str, Operation] = {}
    default_action: str = ""

    def all_arguments(self) -> list[Argument]:
        """With those of its actions, each name once. The first declaration of a name is the one that is listed."""
        if not self.actions:
            return self.arguments
        choice = Choice("action", "what to do", required=not self.default_action, choices=list(self.actions))
        found = {argument.name: argument for argument in (choice, *self.arguments)}
        for action in self.actions.values():
            for argument in action.arguments:
                found.setdefault(argument.name, replace(argument, required=False))
        return list(found.values())


@record
class Command:
    """How an operation appears on the command line. Each of its arguments is a flag."""

    name: str  # one word or two, such as "knowledge add"
    about: str = ""  # if the operation's own is not right for a person
    positional: Sequence[str] = ()  # arguments that are given by position; a Texts takes all the rest
    optional: Sequence[str] = ()  # more of them, which may be left out
    flags: list[Argument] = []  # that only the command line has
    prepare: Callable[[Json], Json] | None = None  # turns those into arguments, and adds the command line's defaults
    prints_json: str = "asked"  # with --json; or also when "piped", or "always"
    text_flag: str = ""  # a flag that asks for text all the same
    json_part: Sequence[str] = ()  # the keys that lead to the part of the result that is printed
    epilogue: str = ""  # ends its help
    tolerant: bool = False  # a wrong flag is passed over, because a host runs this command and it must not fail
    operation: Operation | None = None  # `@operation` sets this,
    run: Callable[[Json], int] | None = None  # or `@bare_command` this


TOOLS: dict[str, Operation] = {}  # both are filled by the declarations, as the module loads
COMMANDS: dict[str, Command] = {}


def operation(
    about: str,
    *arguments: Argument,
    tool: str = "",
    action: tuple[Operation, str] | None = None,
    command: Command | None = None,
    effect: str = CHANGES,
    needs_config: bool = True,
) -> Callable[[Callable[[Call], Reply]], Operation]:
    """Declare a handler as an MCP `tool` or as an `action` of one, as a `command` for people, or as both.

    The handler's name then stands for the Operation, which `perform` runs.
    """

    def declare(handler: Callable[[Call], Reply]) -> Operation:
        declared = Operation(about, list(arguments), handler, effect, needs_config)
        if action:
            parent, name = action
            parent.actions[name] = declared
        return register(declared, tool, command)

    return declare


def tool_with_actions(
    name: str,
    about: str,
    *shared: Argument,
    default_action: str = "",
    command: Command | None = None,
    effect: str = CHANGES,
) -> Operation:
    """One MCP tool for several operations, which its `action` argument tells apart. That keeps `tools/list` short."""
    return register(Operation(about, list(shared), effect=effect, default_action=default_action), name, command)


def register(declared: Operation, tool: str, command: Command | None) -> Operation:
    if tool:
        TOOLS[tool] = declared
    if command:
        command.operation = declared
        command.about = command.about or declared.about
        COMMANDS[command.name] = command
    return declared


def bare_command(command: Command) -> Callable[[Callable[[Json], int]], Command]:
    """Declare a command that is no operation. Its function gets the flags, prints for itself and gives the exit code.

    The function's name then stands for the Command.
    """

    def declare(run: Callable[[Json], int]) -> Command:
        command.run = run
        COMMANDS[command.name] = command
        return command

    return declare


def find_tool(name: str) -> Operation:
    if name not in TOOLS:
        raise Error("unknown tool {!r}; there are: {} ¦ 未知工具 {!r}，可用：{}", name, ", ".join(sorted(TOOLS)))
    return TOOLS[name]


def perform(target: Operation, call: Call) -> Reply:
    """Check the arguments and run an operation. MCP, the library and the command line all lead here."""
    call.arguments = checked_arguments(target.all_arguments(), call.arguments)
    tool = next((name for name, declared in TOOLS.items() if declared is target), "")
    if tool and not call.origin:
        call.origin = Shown(tool=tool, arguments=dict(call.arguments))
    if target.actions:
        target = target.actions[call.text("action", target.default_action)]
        call.arguments |= checked_arguments(target.arguments, call.arguments)  # it may require more than its tool
    assert target.handler
    with file_errors():
        if target.needs_config:
            _ = call.store.workspace.config
        reply = target.handler(call)
    reply.data = {"status": "success", **reply.data, **non_empty({"warning": call.store.sync_warning()})}
    return reply


# ---- What only pretends ------------------------------------------------------------------------------------------------
#
# Programs written for rsi-boot send these arguments and read these keys, so they stay. No decision rests on any of them.

NO_EFFECT = "has no effect; accepted as rsi-boot did"
INERT_COMMON_FLAGS = [Flag("verbose", NO_EFFECT), Text("project", NO_EFFECT)]
INERT_WATCH = Flag("watch", NO_EFFECT)  # the server always sees edits
INERT_ALLOW_SENSITIVE = Flag("allow_sensitive", NO_EFFECT)  # a secret is never allowed
INERT_SNAPSHOT = Flag("snapshot", NO_EFFECT, listed=False)
INERT_RUN_ID = Text("bootstrap_run_id", NO_EFFECT, listed=False, longest=128)
INERT_MERGE_FLAGS = [Texts("ids", NO_EFFECT), Text("keep_id", NO_EFFECT)]  # merging has its own command

ONLY_ARM = "recall-balanced"  # rsi-boot tried several strategies against each other, and this was its default
PRETENDED_PROJECT = {"project_id": "local"}
PRETENDED_COST = {"available": True}
PRETENDED_MIGRATION = {"arms": 0}
PRETENDED_SKIP = {"suppressed": True}  # a candidate that is skipped stays in the list


def pretended_recall() -> Json:
    return {"recall_arm": ONLY_ARM, "suggestions": [], "decisions": []}


def pretended_recommendation(options: list[Json]) -> Json:
    """It is always the first option."""
    return {"recommended": options[0]["id"], "recommended_reason": options[0]["effect"]}


def pretended_manual(lesson: Memory) -> Json:
    """rsi-boot wrote a second file for each lesson."""
    return {"manual_path": lesson.path}


# ======================================================================================================================
# Hosts: the agent programs, as rows of data and their translations
#
# A host is one row of HOST_ROWS, and no other code tests for a particular one. `read_event` turns any host's payload into an
# `Event`, and the row's `reply` turns our answer into what that host accepts.
# ======================================================================================================================

# ---- Events, the same for every host ---------------------------------------------------------------------------------

START = "start"
PROMPT = "prompt"
BEFORE_TOOL = "before"
AFTER_TOOL = "after"
TURN_END = "turn"
END = "end"

SAID = "said"  # by a person
RAN = "ran"
FAILED = "failed"
EDITED = "edited"


@record
class Event:
    """What happened in a host."""

    kind: str = ""  # START to END, or "" for one that does not concern us
    name: str = ""  # the host's own word for it
    conversation: str = ""
    agent: str = ""  # the subagent in which it happened; "" in the conversation's main context
    folders: list[str] = []  # that may lead to the project, the most certain first
    cwd: str = ""
    prompt: str = ""
    command: str = ""
    is_powershell: bool = False  # the tool's name says that of its command
    changes: list[Change] = []
    opened: str = ""  # a file that the tool reads
    delegated: Json = {}  # the input of a tool that starts a subagent, where we can add to its task
    output: str = ""
    failed: bool | None = None  # None where the host does not say
    transcript: str = ""
    fresh: bool = False  # the context was compacted or cleared
    resumed: bool = False  # the conversation goes on in a new process
    human: bool = True  # a person typed the prompt
    was_sent_back: bool = False  # this turn went on because a hook asked for that
    delivery: int = 0  # the same for two deliveries of one event; 0 if that cannot be told
    is_stamped: bool = False  # with its time or its call's id, so that no other event has the same `delivery`
    is_whole: bool = True  # if not, the payload was over the limit, and only its short fields were read
    is_probe: bool = False  # doctor sent it


@record
class Answer:
    """What a hook has to say. Each part stands if a later one fails, and is set only if the host can take it."""

    context: str = ""  # for the model
    notices: list[str] = []  # for the user
    relay: str = ""  # the line that asks the model to pass those on
    refusal: str = ""
    question: str = ""  # the tool runs only if the user says yes to this
    send_back: str = ""  # why the agent is to go on with its turn
    new_input: Json = {}  # in place of the tool's own

    @property
    def text(self) -> str:
        """For the model. Notices come first, in case the host cuts it."""
        return "\n".join(filter(None, (self.relay, *self.notices, self.context)))


@record
class Step:
    """One thing that happened in a conversation: SAID, RAN, FAILED or EDITED."""

    kind: str = ""
    text: str = ""
    output: str = ""


# ---- What a row says -------------------------------------------------------------------------------------------------


def nested_reply(event: Event, answer: Answer) -> Json:
    """Claude Code's form, which several hosts share."""
    if answer.send_back:
        return {"decision": "block", "reason": answer.send_back}
    said = non_empty({"additionalContext": answer.text, "tool_input": answer.new_input})
    if answer.question:
        said.update(permissionDecision="ask", permissionDecisionReason=answer.question)
    if answer.refusal:
        said = {"permissionDecision": "deny", "permissionDecisionReason": answer.refusal}
    return {"hookSpecificOutput": {"hookEventName": event.name, **said}}


def nested_hook(command: Json, matcher: str) -> Json:
    return non_empty({"matcher": matcher, "hooks": [{"type": "command", **command}]})


def command_and_args(words: list[str]) -> Json:
    return {"command": words[0], "args": words[1:]}


@record
class ServerEntry:
    """Where and how a host's settings name the MCP server."""

    file: str  # JSON, YAML or TOML, by its suffix
    key: str = "mcpServers"  # the dotted place of all servers in it
    form: Callable[[list[str]], Json] = command_and_args  # the entry, from the command's words
    other_file: str = ""  # that the host reads as well; it is the one to edit if only it exists
    project_folder: str = ""  # the host's placeholder for it, or "." if it starts there; else the command must find it
    extras: Json = {}  # more keys of the entry, such as those that pass our variables on
    fills_variables: bool = False  # a "${NAME}" in "env", but it leaves or warns of one that is not set
    names_project: bool = False  # the host does not start it in the project, so its one entry names one repository


@record
class Shim:
    """Code that we write for a host without command hooks. It passes events on and holds no logic."""

    source: str  # @LAUNCHER@, a path from the shim's folder, and @HOST@ are filled in
    manifests: dict[str, str] = {}  # other files beside it


@record
class Plugin:
    """How a host without project files is told to load our shim, in the file of its ServerEntry."""

    list_key: str  # the dotted place of the names of its plugins
    starts_list: bool = True  # False where having a list at all shuts out every plugin that it lacks
    entry_key: str = ""
    entry: Json = {}
    skills_key: str = ""  # the place of the folders in which it looks for skills


@record
class Transcripts:
    read_row: Callable[[Json, Json], Iterator[Step]]  # gets a row, and a place to keep calls that await their result
    pattern: str  # a glob below the host's `home`; {project} stands for a folder that is named after the project
    are_complete: bool = True  # if they lack commands or lag behind, what the hooks saw tells more
    compaction_mark: str = ""  # that a compaction leaves in them, if no event tells of it


@record
class Delegation:
    """For a host that has no event at a subagent's start, and does not say in which agent a tool runs."""

    tool: str  # that starts one
    task_key: str  # of that tool's input; we add our opening there
    find_agent: Callable[[Json], str]  # from a tool's payload


READ_FILE = "read"
EDIT_FILE = "edit"


@record
class RuleFiles:
    """Some that a host loads by itself: at its start, in each folder from the root to where it was started."""

    pattern: str  # a glob from such a folder
    hidden_by: Sequence[str] = ()  # files that it loads instead
    hidden_from_above: bool = False  # also by those in any folder above, outside the repository too
    later: Sequence[str] = ()  # in other folders, or if scoped, it loads one when the agent does this to a file there
    scope_key: str = ""  # of the front matter, for the files to which a rule is confined
    needs_scope: bool = False  # without that key, some forms of the host do not load it
    always_key: str = ""  # of the front matter; unless that is true, the rule is not loaded at the start
    import_depth: int = 0  # to which it follows an @path


@record
class RuleLoading:
    files: Sequence[RuleFiles] = (RuleFiles("AGENTS.md"),)  # in the order in which they are loaded
    file_limit: int = NO_LIMIT  # bytes of a file that it loads whole
    kept_head: int = 0  # bytes of a longer one
    total_limit: int = NO_LIMIT  # bytes of all
    from_root: bool = True  # if not, it looks only in the folder in which it was started
    reaches_subagents: bool = False  # of every kind
    names_setting: str = ""  # the dotted place, in its hooks file, of more names that count as the first pattern
    import_into: str = ""  # a file that hides AGENTS.md, so that `sync` adds an import to it


def first_found(*names: str) -> list[RuleFiles]:
    """Of which a host loads one in each folder."""
    return [RuleFiles(name, hidden_by=names[:number]) for number, name in enumerate(names)]


SHELL_TOOL = r"bash|shell|terminal|^exec$|(?:exec|execute|run)_command|start_process"
NESTED_EVENTS = {
    "SessionStart": START,
    "UserPromptSubmit": PROMPT,
    "PreToolUse": BEFORE_TOOL,
    "Stop": TURN_END,
    "SessionEnd": END,
}
NESTED_RESULTS = {"PostToolUse": AFTER_TOOL, "PostToolUseFailure": AFTER_TOOL}
ALL_NESTED_EVENTS = {**NESTED_EVENTS, **NESTED_RESULTS, "SubagentStart": START}
NESTED_TEXT_EVENTS = ("SessionStart", "SubagentStart", "UserPromptSubmit", *NESTED_RESULTS)
SHIM_EVENTS = {kind: kind for kind in (START, PROMPT, BEFORE_TOOL, AFTER_TOOL, TURN_END, END)}


@record
class Host:
    """Four fields are enough for a host whose hooks and settings look like Claude Code's."""

    name: str
    hooks_file: str  # its settings, or our shim; below the repository, or below `home`
    trust_step: str  # what is left to the user after `install`, in both languages
    takes_text_at: Sequence[str]  # the events, by its names, at which it takes text for the model

    # Setting its hooks up
    events: dict[str, str] = NESTED_EVENTS  # its name for each event that we want, and ours
    hook_entry: Callable[[Json, str], Json] = nested_hook  # from our command with its timeout, and a matcher
    matchers: dict[str, str] = {}  # for an event: the tools at which it is to call us, if not all
    timeout_unit: int = 1  # 1 if its timeouts are in seconds, 1000 if in milliseconds
    required_settings: Json = {}  # that its hooks file must also hold
    windows_key: str = ""  # of a hook's entry, for the command to run on Windows
    uses_cmd: bool = False  # as its shell on Windows, and not PowerShell or Git Bash
    hooks_follow_cd: bool = False  # it runs a hook wherever the agent has gone, which may be another repository
    trusts_each_command: bool = False  # so that a changed one must be trusted again
    needs_plain_json: bool = False  # it passes over a settings file that has comments or trailing commas
    personal_file: str = ""  # a second settings file, which is untracked
    personal_hooks: bool = False  # that file needs the hooks too, since only it is read from a subfolder
    shim: Shim | None = None

    # Reading its events
    payload_mark: str = ""  # a key that only its payloads have, since it also runs the default host's hooks
    variable_marks: Sequence[str] = ()  # or variables that only it sets
    folder_variable: str = "RSI_PROJECT_ROOT"  # holds the folder in which it was started
    typed_key: str = "prompt"  # of a payload, for what a person typed
    unnamed_events: dict[str, str] = {}  # for a payload that names no event: a key of it, and the name
    shell_tool: str = SHELL_TOOL  # a pattern for the lower-case names of its tools that run a command
    tells_failure: Callable[[Json], bool | None] | None = None  # of a command, if its result has no field for that
    sends_start: bool = True  # if not, the opening goes with the first prompt
    compaction: Json = {}  # what a payload holds at a compaction, unless its name or its "source" says so
    possible_compaction: str = ""  # an event that one may follow; its transcript tells whether it did
    resume_drops_text: bool = False  # all that we added, except to a prompt
    delegation: Delegation | None = None

    # What it can do for us
    reply: Callable[[Event, Answer], Json] = nested_reply
    no_reply: str = ""  # what it must be sent when we have nothing to say
    may_drop_text_at: Sequence[str] = ()  # of `takes_text_at`; what is sent there is sent again
    can_ask: bool = False  # the user, before a tool; if not, we refuse until the user has spoken
    can_send_back: bool = False  # the agent, at the end of a turn; if not, we remind it at the next prompt
    notice_key: str = ""  # of a reply, for text that it shows the user; without one, the model passes that on

    # The rest of its setup
    server: ServerEntry | None = None
    editor_server: ServerEntry | None = None  # for its form inside an editor
    statusline_key: str = ""  # the dotted place of one: in its personal file if it has that, else in the user's
    home: str = ""  # the user's folder for it
    home_variable: str = ""  # that moves that folder
    moved_home: str = "{}"  # where to, given the variable's value
    user_file: str = ""  # the user's settings, in that folder
    per_user: bool = False  # it has no project files, so all of ours go into that folder
    plugin: Plugin | None = None

    # What it reads and writes by itself
    loads: RuleLoading = RuleLoading()
    named_file: str = ""  # the rule file that shows that a repository uses it
    rules_folder: str = ""  # in which it gets a file for each prohibition
    skills_folder: str = ".agents/skills"
    transcripts: Transcripts | None = None

    @property
    def folder(self) -> str:
        """Its own folder in a repository, such as .claude. .github is not one host's."""
        top = self.hooks_file.partition("/")[0]
        return os.path.dirname(self.hooks_file) if top == ".github" else top

    @property
    def servers(self) -> list[ServerEntry]:
        return list(filter(None, (self.server, self.editor_server)))

    def user_path(self, name: str) -> str:
        moved = os.environ.get(self.home_variable)
        return os.path.join(os.path.expanduser(self.moved_home.format(moved) if moved else self.home), name)

    def path(self, workspace: Workspace, name: str) -> str:
        return self.user_path(name) if self.per_user else workspace.file(name)

    def script_path(self, workspace: Workspace) -> str:
        """The rsi.py that it runs. A host without project files gets a pinned copy beside our shim."""
        if not self.per_user:
            return workspace.file("rsi.py")
        return os.path.join(os.path.dirname(self.path(workspace, self.hooks_file)), "rsi.py")


# ---- Translations for particular hosts -------------------------------------------------------------------------------

REMOVING_TOOL = r"delete|move|rename"  # in the lower-case name of a tool
CHANGING_TOOL = rf"write|edit|patch|replace|create|insert|append|copy|{REMOVING_TOOL}"
FAILED_EXIT = r"(?m)^Exit Code: [1-9]"  # Gemini's only sign of a failed command
COPILOT_EXIT = r"<(?:shellId: \S+ completed|exited) with exit code (-?\d+)>\s*$"
TRANSCRIPT_TAIL = 1_000_000  # bytes in which a tool call of a moment ago is looked for
TEXT_KEYS = (
    *("text", "content", "llmContent", "text_result_for_llm", "output", "stdout", "stderr", "error"),
    *("functionResponse", "response"),
)


def text_in(value: object, depth: int = 0) -> str:
    """The text of a message or a tool's result, however the host wraps it."""
    if isinstance(value, str):
        return value
    if not isinstance(value, (list, dict)) or depth >= 5:
        return ""
    parts = value if isinstance(value, list) else [value.get(key) for key in TEXT_KEYS]
    return "\n".join(unique(filter(None, (text_in(part, depth + 1) for part in parts))))


def claude_steps(row: Json, calls: Json) -> Iterator[Step]:
    queued = as_dict(row.get("attachment"))
    if queued.get("type") == "queued_command" and dig(queued, "origin", "kind") == "human":
        yield Step(SAID, text_in(queued.get("prompt")))
    if any(map(row.get, ("isSidechain", "isMeta", "isCompactSummary"))):
        return
    content = dig(row, "message", "content")
    for block in as_dicts(content):
        yield from claude_tool_steps(block, calls, denied=bool(row.get("toolDenialKind")))
    typed = dig(row, "origin", "kind") in ("human", None) and row.get("promptSource") != "system"
    if row.get("type") == "user" and typed and not any("tool_use_id" in block for block in as_dicts(content)):
        yield Step(SAID, text_in(content))


def claude_tool_steps(block: Json, calls: Json, denied: bool) -> Iterator[Step]:
    if block.get("type") == "tool_use":
        yield from begun_steps(calls, block.get("id"), block.get("name"), dig(block, "input", "command"))
    else:
        exit_code = None if denied else int(bool(block.get("is_error")))
        yield from finished_steps(calls, block.get("tool_use_id"), exit_code, block.get("content"))


def codex_steps(row: Json, calls: Json) -> Iterator[Step]:
    if dig(row, "payload", "type") != "item_completed":
        return
    item = as_dict(dig(row, "payload", "item"))
    kind = item.get("type")
    if kind == "UserMessage":
        yield Step(SAID, text_in(item.get("content")))
    elif kind == "FileChange":
        yield Step(EDITED)
    elif kind == "CommandExecution" and item.get("source") != "user_shell" and item.get("exit_code") is not None:
        script = "".join(as_texts(item.get("command"))[-1:])  # the words before it start the shell
        yield Step(FAILED if item["exit_code"] else RAN, script, text_in(item.get("aggregated_output")))


def codex_failure(payload: Json) -> bool | None:
    """Its hook gets no exit code, but its transcript has that by then."""
    call = as_text(payload.get("tool_use_id"))
    lines = read_tail(text_in(payload.get("transcript_path")), TRANSCRIPT_TAIL).split(b"\n") if call else []
    for line in reversed(lines):
        item = dig(parse_json(line), "payload", "item") if encode(call) in line else None
        if dig(item, "id") == call and isinstance(code := dig(item, "exit_code"), int):
            return code != 0
    return None


def gemini_steps(row: Json, calls: Json) -> Iterator[Step]:
    """Gemini writes a message again as it grows, so each id counts once."""
    if row.get("type") == "user":
        if is_first_sight(row, calls):
            typed = [block.get("text") for block in as_dicts(row.get("content"))]
            yield Step(SAID, text_in(typed or row.get("content")))
        return
    for call in as_dicts(row.get("toolCalls")):
        if call.get("status") == "success" and is_first_sight(call, calls):
            yield from gemini_tool_steps(call)


def gemini_tool_steps(call: Json) -> Iterator[Step]:
    output = text_in(call.get("result"))
    if command := as_text(dig(call, "args", "command")):
        yield Step(FAILED if re.search(FAILED_EXIT, output) else RAN, command, output)
    elif re.search(CHANGING_TOOL, as_text(call.get("name"))):
        yield Step(EDITED)


def is_first_sight(part: Json, seen: Json) -> bool:
    identity = as_text(part.get("id"))
    first = identity not in seen
    seen.setdefault(identity, "")
    return first


def gemini_failure(payload: Json) -> bool | None:
    output = dig(payload, "tool_response", "llmContent")
    return bool(re.search(FAILED_EXIT, text_in(output))) if output else None


def gemini_agent(payload: Json) -> str:
    """A call stands in its caller's transcript before it runs. Those of subagents lie in a folder beside the main one."""
    parents = text_in(payload.get("transcript_path"))
    folder = os.path.join(os.path.dirname(parents), os.path.basename(as_text(payload.get("session_id"))))
    if not (parents and payload.get("tool_input") and os.path.isdir(folder)):
        return ""
    paths = [parents, *(os.path.join(folder, name) for name in list_folder(folder))]
    for path in sorted(filter(os.path.isfile, paths), key=os.path.getmtime, reverse=True):
        if encode(to_json(payload["tool_input"])) in read_tail(path, TRANSCRIPT_TAIL):
            return "" if path == parents else os.path.basename(path)
    return ""


def gemini_reply(event: Event, answer: Answer) -> Json:
    return {"decision": "deny", "reason": answer.refusal} if answer.refusal else nested_reply(event, answer)


def qwen_steps(row: Json, calls: Json) -> Iterator[Step]:
    if row.get("isSidechain"):
        return
    parts = as_dicts(dig(row, "message", "parts"))
    if row.get("type") == "user" and row.get("provenance") in ("real_user", None):
        yield Step(SAID, text_in([part.get("text") for part in parts]))
    for call in as_dicts([part.get("functionCall") for part in parts]):
        yield from begun_steps(calls, call.get("id"), call.get("name"), dig(call, "args", "command"))
    result = dig(row, "toolCallResult", "resultDisplay")
    yield from finished_steps(
        calls, dig(row, "toolCallResult", "callId"), dig(result, "exitCode"), dig(result, "output")
    )


def copilot_steps(row: Json, calls: Json) -> Iterator[Step]:
    """Its subagents write into the same file."""
    data = as_dict(row.get("data"))
    if row.get("agentId") or as_text(data.get("source")).startswith("agent-"):
        return
    if row.get("type") == "user.message":
        yield Step(SAID, text_in(data.get("content")))
    elif row.get("type") == "tool.execution_start":
        yield from begun_steps(calls, data.get("toolCallId"), data.get("toolName"), dig(data, "arguments", "command"))
    elif row.get("type") == "tool.execution_complete":
        output = dig(data, "result", "detailedContent") or dig(data, "result", "content")
        yield from finished_steps(calls, data.get("toolCallId"), dig(data, "shellExecution", "exitCode"), output)


def begun_steps(calls: Json, identity: object, tool: object, command: object) -> Iterator[Step]:
    """An edit counts at once, and a command is kept until its result comes."""
    name = as_text(tool).lower()
    if re.search(SHELL_TOOL, name):
        calls[as_text(identity)] = as_text(command)
    elif re.search(CHANGING_TOOL, name) and "todo" not in name:
        yield Step(EDITED)


def finished_steps(calls: Json, identity: object, exit_code: object, output: object) -> Iterator[Step]:
    """With no exit code, the command was refused or is still running."""
    command = calls.pop(as_text(identity), "")
    if command and isinstance(exit_code, int):
        yield Step(FAILED if exit_code else RAN, command, text_in(output))


def copilot_failure(payload: Json) -> bool | None:
    found = re.search(COPILOT_EXIT, text_in(payload.get("tool_result"))[-200:])
    return int(found[1]) != 0 if found else None


def copilot_reply(event: Event, answer: Answer) -> Json:
    """Its CLI takes text only in the flat form, and VS Code only in the nested one. Given both, each takes one."""
    reply = nested_reply(event, answer)
    if answer.send_back:
        return {**reply, "hookSpecificOutput": {"hookEventName": event.name, **reply}}
    return {**non_empty({"additionalContext": answer.text}), **reply}


def cursor_steps(row: Json, calls: Json) -> Iterator[Step]:
    if row.get("role") == "user" and "<user_query>" in (text := text_in(dig(row, "message", "content"))):
        yield Step(SAID, text)


def cursor_reply(event: Event, answer: Answer) -> Json:
    if answer.refusal:
        return {"permission": "deny", "user_message": answer.refusal, "agent_message": answer.refusal}
    if answer.send_back:
        return {"followup_message": answer.send_back}
    if event.kind == PROMPT:
        return {"continue": True, "additional_context": answer.text}
    return {"additional_context": answer.text}


def shim_reply(event: Event, answer: Answer) -> Json:
    parts = {"context": answer.text, "deny": answer.refusal, "ask": answer.question, "send_back": answer.send_back}
    return non_empty(parts)


# The shims catch everything, because these hosts block a tool on an exception. Each in JavaScript follows SHIM_HEAD.
SHIM_HEAD = """// Written by rsi.py install. It passes this host's events to "rsi.py hook".
import { execFile } from "node:child_process";
import { fileURLToPath } from "node:url";

const python = process.platform === "win32" ? "python" : "python3";
const launch = ["-IS", fileURLToPath(new URL("@LAUNCHER@", import.meta.url))];

// Sends one event to rsi.py and resolves to its reply, which is empty if anything goes wrong.
function tell(kind, fields) {
  return new Promise(resolve => {
    function finish(_error, printed) {
      try {
        resolve(JSON.parse(printed) ?? {});
      } catch {
        resolve({});
      }
    }
    try {
      const payload = JSON.stringify({ hook_event_name: kind, ...fields });
      const child = execFile(python, [...launch, "hook", "--host", "@HOST@"], { timeout: 10000 }, finish);
      child.stdin.on("error", () => {});
      child.stdin.end(payload);
    } catch {
      resolve({});
    }
  });
}

// The host would block the tool, or fail the prompt, if a handler threw.
function safely(handler) {
  return async (...values) => {
    try {
      return await handler(...values);
    } catch {
      return undefined;
    }
  };
}

"""
PI_SHIM = """const notify = safely((ctx, text) => ctx.ui.notify(text, "info"));
const confirm = safely((ctx, question) => ctx.hasUI && ctx.ui.confirm("rsi.py", question));

async function report(kind, ctx, fields) {
  const reply = await tell(kind, { session_id: ctx.sessionManager.getSessionId(), cwd: ctx.cwd, ...fields });
  if (reply.notice) await notify(ctx, reply.notice);
  return reply;
}

export default function (pi) {
  const on = (name, handler) => pi.on(name, safely(handler));
  let human = true;
  let sentBack = false;

  pi.registerMcpServer?.("rsi", { command: python, args: [...launch, "serve"], exposure: "direct" });

  on("input", event => {
    human = event.source !== "extension";
  });

  on("before_agent_start", async (event, ctx) => {
    const { context } = await report("prompt", ctx, { prompt: event.prompt, human });
    if (context) return { message: { customType: "rsi", content: context, display: false } };
  });

  on("tool_call", async (event, ctx) => {
    const { deny, ask } = await report("before", ctx, { tool_name: event.toolName, tool_input: event.input });
    if (deny) return { block: true, reason: deny };
    if (ask && !(await confirm(ctx, ask))) return { block: true, reason: ask };
  });

  on("tool_result", async (event, ctx) => {
    const { context } = await report("after", ctx, {
      tool_name: event.toolName,
      tool_input: event.input,
      tool_response: event.content,
      failed: Boolean(event.isError),
    });
    if (context) return { content: [...event.content, { type: "text", text: context }] };
  });

  on("agent_end", async (event, ctx) => {
    const finished = event.messages.at(-1)?.stopReason === "stop"; // neither interrupted nor failed
    const mayGoOn = finished && !sentBack;
    const { send_back } = await report("turn", ctx, { stop_hook_active: !mayGoOn });
    sentBack = mayGoOn && Boolean(send_back);
    if (sentBack) {
      const message = { customType: "rsi", content: send_back, display: true };
      pi.sendMessage(message, { deliverAs: "followUp", triggerTurn: true });
    }
  });

  on("session_compact", async (_event, ctx) => {
    await report("start", ctx, { source: "compact" });
  });

  on("session_shutdown", async (_event, ctx) => {
    await report("end", ctx);
  });
}
"""
OPENCODE_SHIM = """// "opencode run" wraps its prompt in quotes.
function unquoted(text) {
  return text.replace(/^"(.*)"$/s, "$1");
}

// A subagent is a session with a parent. Its events go under the topmost session, with its own id as agent_id.
function reporter(cwd, parentOf) {
  const tops = new Map();

  async function topOf(id) {
    if (!tops.has(id)) {
      const parent = await safely(parentOf)(id);
      tops.set(id, parent ? await topOf(parent) : id);
    }
    return tops.get(id);
  }

  async function isSubagent(id) {
    return (await topOf(id)) !== id;
  }

  async function report(kind, id, fields) {
    const subagent = (await isSubagent(id)) ? { agent_id: id, human: false } : {};
    return tell(kind, { session_id: await topOf(id), cwd, ...fields, ...subagent });
  }

  async function endAll() {
    const conversations = [...new Set(tops.values())];
    await Promise.all(conversations.map(id => report("end", id)));
  }

  return { isSubagent, report, endAll };
}

// OpenCode 1
async function server({ client, directory }) {
  const parentOf = async id => (await client.session.get({ path: { id } })).data.parentID;
  const { isSubagent, report, endAll } = reporter(directory, parentOf);
  const toast = safely(message => client.tui.showToast({ body: { message, variant: "info" } }));
  const mayGoOn = new Map(); // for each session that may be sent back, the agent and model of its prompt
  const endings = new Set(); // "opencode run" would exit without waiting for them

  async function reportAndShow(kind, id, fields) {
    const reply = await report(kind, id, fields);
    if (reply.notice) await toast(reply.notice);
    return reply;
  }

  async function onPrompt({ sessionID }, { message, parts }) {
    const typed = parts.filter(part => part.type === "text" && !part.synthetic);
    if (typed.length === 0 && parts.some(part => part.synthetic)) return; // from the host, or from endTurn
    if (!(await isSubagent(sessionID))) mayGoOn.set(sessionID, { agent: message.agent, model: message.model });
    const prompt = unquoted(typed.map(part => part.text).join("\\n"));
    const { context } = await reportAndShow("prompt", sessionID, { prompt });
    if (context) {
      const id = parts.at(-1).id + "r";
      parts.push({ id, sessionID, messageID: message.id, type: "text", text: context, synthetic: true });
    }
  }

  async function refusalOf({ sessionID, tool }, { args }) {
    const { deny } = await reportAndShow("before", sessionID, { tool_name: tool, tool_input: args });
    return deny;
  }

  async function afterTool({ sessionID, tool, args }, result) {
    const fields = { tool_name: tool, tool_input: args, tool_response: result };
    const { context } = await reportAndShow("after", sessionID, fields);
    if (context && typeof result?.output === "string") result.output += "\\n" + context;
  }

  async function endTurn(id) {
    const settings = mayGoOn.get(id);
    mayGoOn.delete(id);
    const { send_back } = await reportAndShow("turn", id, { stop_hook_active: !settings });
    if (send_back && settings) {
      const parts = [{ type: "text", text: send_back, synthetic: true }];
      await client.session.prompt({ path: { id }, body: { ...settings, parts } });
    }
  }

  async function onEvent({ event }) {
    const id = event.properties?.sessionID;
    if (event.type === "session.error") mayGoOn.delete(id); // interrupted or failed
    if (event.type === "session.compacted") await report("start", id, { source: "compact" });
    if (event.type === "session.idle") {
      const ending = safely(endTurn)(id).then(() => endings.delete(ending));
      endings.add(ending);
    }
  }

  return {
    "chat.message": safely(onPrompt),
    "tool.execute.before": refusing(refusalOf),
    "tool.execute.after": safely(afterTool),
    event: safely(onEvent),
    dispose: safely(async () => {
      while (endings.size > 0) await Promise.all(endings);
      await endAll();
    }),
  };
}

// OpenCode 2. It saves nothing that we add, so all that was sent is added to each request.
async function setup(ctx) {
  if (!ctx?.location) return; // OpenCode 1 calls this too
  const parentOf = async sessionID => (await ctx.session.get({ sessionID })).parentID;
  const { report, endAll } = reporter(ctx.location.directory, parentOf);
  const sent = new Map();
  const sentBack = new Set();

  function keep(id, { context }) {
    const earlier = sent.get(id) ?? "";
    sent.set(id, context ? `${earlier}\\n${context}` : earlier);
  }

  async function onPrompt({ sessionID, prompt }) {
    const source = sent.has(sessionID) ? undefined : "clear"; // what an earlier process sent went with it
    sentBack.delete(sessionID);
    keep(sessionID, await report("prompt", sessionID, { prompt: unquoted(prompt?.text ?? ""), source }));
  }

  function addText({ sessionID, system }) {
    const text = sent.get(sessionID);
    if (text) system.push({ type: "text", text });
  }

  async function refusalOf({ sessionID, tool, input }) {
    const { deny } = await report("before", sessionID, { tool_name: tool, tool_input: input });
    return deny;
  }

  async function afterTool({ sessionID, tool, input, status, result, error }) {
    const outcome = status === "error" ? { tool_response: error?.message, failed: true } : { tool_response: result };
    keep(sessionID, await report("after", sessionID, { tool_name: tool, tool_input: input, ...outcome }));
  }

  async function endTurn({ sessionID }) {
    const mayGoOn = !sentBack.has(sessionID);
    const { send_back } = await report("turn", sessionID, { stop_hook_active: !mayGoOn });
    if (send_back && mayGoOn) {
      sentBack.add(sessionID);
      await ctx.session.synthetic({ sessionID, text: send_back });
    }
  }

  async function watchCompactions() {
    for await (const event of ctx.event.subscribe()) {
      const id = event.data?.sessionID;
      if (event.type === "session.compaction.ended" && sent.has(id)) {
        sent.set(id, "");
        keep(id, await report("start", id, { source: "compact" }));
      }
    }
  }

  await ctx.session.hook("prompt", safely(onPrompt));
  await ctx.session.hook("context", safely(addText));
  await ctx.tool.hook("execute.before", refusing(refusalOf));
  await ctx.tool.hook("execute.after", safely(afterTool));
  await ctx.session.hook("experimental.idle", safely(endTurn));
  safely(watchCompactions)();
  return safely(endAll);
}

// Both versions refuse a tool when its hook throws, and give the model the error's message.
function refusing(refusalOf) {
  return async (...values) => {
    const refusal = await safely(refusalOf)(...values);
    if (refusal) throw new Error(refusal);
  };
}

export default { id: "rsi", server, setup };
"""
OPENCLAW_SHIM = """// OpenClaw loads this file more than once, and the copies must know the same.
const { sessions, parents, reportedCalls } = (globalThis[Symbol.for("rsi.py")] ??= {
  sessions: new Map(), // id and workspace by session key; tool hooks are not told the workspace
  parents: new Map(), // for a subagent's session key, that of the session which started it
  reportedCalls: new Set(), // by addToResult, which runs before afterTool
});

function topOf(key) {
  return parents.has(key) ? topOf(parents.get(key)) : key;
}

// A subagent's events go under the topmost session, with its own key as agent_id.
async function report(kind, ctx, fields) {
  const key = ctx.sessionKey;
  if (ctx.workspaceDir) sessions.set(key, { id: ctx.sessionId ?? key, cwd: ctx.workspaceDir });
  const own = sessions.get(key);
  if (!own) return {};
  const top = sessions.get(topOf(key)) ?? own;
  const isSubagent = parents.has(key) || key?.includes(":subagent:");
  const subagent = isSubagent ? { agent_id: key, human: false } : {};
  return tell(kind, { session_id: top.id, cwd: own.cwd, ...fields, ...subagent });
}

function onSubagent(_event, { childSessionKey, requesterSessionKey }) {
  if (requesterSessionKey) parents.set(childSessionKey, requesterSessionKey);
}

// OpenClaw drops injected text after each turn, so every prompt starts with a fresh context.
async function onPrompt(event, ctx) {
  const origin = ctx.inputProvenance?.kind ?? "external_user"; // a subagent's result also comes as a prompt
  const human = (ctx.trigger ?? "user") === "user" && origin === "external_user";
  const { context } = await report("prompt", ctx, { prompt: event.prompt, source: "clear", human });
  if (context) return { prependContext: context };
}

async function beforeTool(event, ctx) {
  const { deny } = await report("before", ctx, { tool_name: event.toolName, tool_input: event.params });
  if (deny) return { block: true, blockReason: deny };
}

async function addToResult({ toolCallId, toolName, args, result, isError }, ctx) {
  reportedCalls.add(toolCallId);
  const fields = { tool_name: toolName, tool_input: args, tool_response: result };
  if (isError) fields.failed = true; // otherwise the exit code tells, or the command is still running
  const { context } = await report("after", ctx, fields);
  if (context) return { result: { ...result, content: [...result.content, { type: "text", text: context }] } };
}

async function afterTool({ toolCallId, toolName, params, result }, ctx) {
  if (reportedCalls.delete(toolCallId)) return;
  await report("after", ctx, { tool_name: toolName, tool_input: params, tool_response: result });
}

async function afterCompaction(event, ctx) {
  if (event.compactedCount !== 0) await report("start", ctx, { source: "compact" });
}

function register(api) {
  api.on("subagent_spawned", safely(onSubagent));
  api.on("before_prompt_build", safely(onPrompt));
  api.on("before_tool_call", safely(beforeTool));
  api.on("after_tool_call", safely(afterTool));
  api.on("after_compaction", safely(afterCompaction));
  api.on("agent_end", safely((_event, ctx) => report("turn", ctx)));
  api.on("session_end", safely((_event, ctx) => report("end", ctx)));
  api.registerAgentToolResultMiddleware?.(safely(addToResult), { runtimes: ["openclaw"] });
}

export default { id: "rsi", register };
"""
HERMES_SHIM = '''"""Written by rsi.py install. It passes this host's events to "rsi.py hook"."""

import json
import os
import subprocess
import sys
import threading

LAUNCHER = os.path.join(os.path.dirname(__file__), "@LAUNCHER@")
COMMAND = [sys.executable, "-IS", LAUNCHER, "hook", "--host", "hermes"]
HOST_PROMPTS = ("[ASYNC DELEGATION ", "[IMPORTANT: ")  # how Hermes begins the user messages that it writes itself

conversations = {}  # for each subagent's session, the topmost session
lengths = {}  # of each session's history, when it was last seen
ended = set()  # the sessions whose turn before_finishing has reported


def tell(kind, session_id, **fields):
    """Send one event to rsi.py and return its reply."""
    event = {"hook_event_name": kind, "session_id": session_id, "cwd": os.getcwd(), **fields}
    if session_id in conversations:
        event.update(session_id=conversations[session_id], agent_id=session_id, human=False)
    done = subprocess.run(COMMAND, input=json.dumps(event, default=str).encode(), capture_output=True, timeout=10)
    return json.loads(done.stdout or "{}")


def on_subagent(parent_session_id, child_session_id, **_):
    conversations[child_session_id] = conversations.get(parent_session_id, parent_session_id)


def watch_history(session_id, conversation_history=(), **_):
    """No hook tells of a compaction, but the history is shorter after one."""
    earlier = lengths.get(session_id, 0)
    lengths[session_id] = len(conversation_history)
    if len(conversation_history) < earlier:
        tell("start", session_id, source="compact")


def on_prompt(session_id, user_message, conversation_history=(), **_):
    watch_history(session_id, conversation_history)
    human = not str(user_message).startswith(HOST_PROMPTS)
    reply = tell("prompt", session_id, prompt=user_message, human=human)
    if "context" in reply:
        return {"context": reply["context"]}
    return None


def before_tool(session_id, tool_name, args, **_):
    reply = tell("before", session_id, tool_name=tool_name, tool_input=args)
    if "deny" in reply:
        return {"action": "block", "message": reply["deny"]}
    if "ask" in reply:  # with the key, an answer of "always" holds for this question, not for the whole tool
        return {"action": "approve", "message": reply["ask"], "rule_key": reply["ask"]}
    return None


def after_tool(session_id, tool_name, args, result, **_):
    reply = tell("after", session_id, tool_name=tool_name, tool_input=args, tool_response=result)
    if "context" in reply and isinstance(result, str):
        return result + "\\n\\n" + reply["context"]
    return None


def before_finishing(session_id, attempt=0, **_):
    """Hermes calls this only in a turn that changed a file, and only here can the agent be sent back."""
    reply = tell("turn", session_id, stop_hook_active=attempt > 0)
    if "send_back" in reply and attempt == 0:
        return {"action": "continue", "message": reply["send_back"]}
    ended.add(session_id)
    return None


def after_turn(session_id, **_):
    if session_id in ended:
        ended.discard(session_id)
    else:
        tell("turn", session_id, stop_hook_active=True)


def on_end(session_id, **_):
    tell("end", session_id)


def safely(handler):
    def handle(**values):
        if threading.current_thread().name == "bg-review" and handler is not before_tool:
            return None  # Hermes reviewing itself, in words that the user never wrote
        try:
            return handler(**values)
        except Exception:
            return None

    return handle


def register(ctx):
    ctx.register_hook("subagent_start", safely(on_subagent))
    ctx.register_hook("pre_llm_call", safely(on_prompt))
    ctx.register_hook("pre_api_request", safely(watch_history))
    ctx.register_hook("pre_tool_call", safely(before_tool))
    ctx.register_hook("transform_tool_result", safely(after_tool))
    ctx.register_hook("pre_verify", safely(before_finishing))
    ctx.register_hook("on_session_end", safely(after_turn))
    ctx.register_hook("on_session_finalize", safely(on_end))
'''

OPENCLAW_MANIFESTS = {
    "package.json": '{"name": "rsi", "version": "1.0.0", "type": "module", "openclaw": {"extensions": ["./index.js"]}}\n',
    "openclaw.plugin.json": """{
  "id": "rsi",
  "activation": {"onStartup": true},
  "configSchema": {"type": "object"},
  "contracts": {"agentToolResultMiddleware": ["openclaw"]}
}
""",
}

# ---- The rows --------------------------------------------------------------------------------------------------------

# Some hosts give a server only the variables that its entry names.
SERVER_VARIABLES = ["RSI_HOME", *(name for setting in SETTINGS.values() for name in setting.variables.split())]

ON_READ = (READ_FILE,)
ON_TOUCH = (READ_FILE, EDIT_FILE)
CLAUDE_FILES = ("CLAUDE.md", ".claude/CLAUDE.md", "CLAUDE.local.md")

HOST_ROWS = (
    Host(
        name="claude",
        hooks_file=".claude/settings.json",
        trust_step=(
            "start claude; trust the folder and the rsi server (both default to no) ¦ "
            "启动 claude，信任该目录和 rsi 服务（两者默认都是“否”）"
        ),
        takes_text_at=(*NESTED_TEXT_EVENTS, "PreToolUse"),
        events={**ALL_NESTED_EVENTS, "PreCompact": START},
        matchers={
            "PreToolUse": "Bash|PowerShell|Edit|MultiEdit|Write|NotebookEdit|Read|mcp__.*",
            "PostToolUse": "Bash|PowerShell",
        },
        hooks_follow_cd=True,
        needs_plain_json=True,
        personal_file=".claude/settings.local.json",
        personal_hooks=True,
        folder_variable="CLAUDE_PROJECT_DIR",
        can_ask=True,
        can_send_back=True,
        notice_key="systemMessage",
        server=ServerEntry(".mcp.json"),
        statusline_key="statusLine",
        home="~/.claude",
        home_variable="CLAUDE_CONFIG_DIR",
        user_file="settings.json",
        loads=RuleLoading(
            [
                *(RuleFiles(name, later=ON_TOUCH, import_depth=4) for name in CLAUDE_FILES),
                RuleFiles("AGENTS.md", CLAUDE_FILES, hidden_from_above=True, later=ON_READ, import_depth=4),
                RuleFiles(".claude/rules/**/*.md", later=ON_TOUCH, scope_key="paths"),
            ],
            import_into="CLAUDE.md",
        ),
        named_file="CLAUDE.md",
        skills_folder=".claude/skills",
        transcripts=Transcripts(claude_steps, "projects/*/*.jsonl"),
    ),
    Host(
        name="codex",
        hooks_file=".codex/hooks.json",
        trust_step=(
            "start codex; trust the project, then each hook (/hooks), or they are skipped silently ¦ "
            "启动 codex，先信任项目，再逐个信任钩子（/hooks），否则钩子会被静默跳过"
        ),
        takes_text_at=("SessionStart", "SubagentStart", "UserPromptSubmit", "PostToolUse"),
        events={**NESTED_EVENTS, "PostToolUse": AFTER_TOOL, "SubagentStart": START},
        windows_key="commandWindows",
        trusts_each_command=True,
        needs_plain_json=True,
        tells_failure=codex_failure,
        can_send_back=True,  # but it takes a question for a failed hook, and runs the tool
        notice_key="systemMessage",
        server=ServerEntry(".codex/config.toml", key="mcp_servers", extras={"env_vars": SERVER_VARIABLES}),
        home="~/.codex",
        home_variable="CODEX_HOME",
        loads=RuleLoading(
            first_found("AGENTS.override.md", "AGENTS.md"),
            total_limit=32_768,
            reaches_subagents=True,
        ),
        transcripts=Transcripts(codex_steps, "sessions/*/*/*/*.jsonl"),
    ),
    Host(
        name="copilot",
        hooks_file=".github/hooks/rsi.json",
        trust_step=(
            "start copilot and trust the folder; its cloud agent needs these files on the default branch ¦ "
            "启动 copilot 并信任该目录；云端智能体需要这些文件已在默认分支上"
        ),
        takes_text_at=(*NESTED_TEXT_EVENTS, "PreToolUse"),
        events={**ALL_NESTED_EVENTS, "PreCompact": START},
        hook_entry=lambda command, matcher: {"type": "command", **command},
        required_settings={"version": 1},
        windows_key="powershell",
        needs_plain_json=True,
        variable_marks=("COPILOT_PROJECT_DIR", "COPILOT_CLI"),
        folder_variable="COPILOT_PROJECT_DIR",
        unnamed_events={"agentName": "SubagentStart"},
        tells_failure=copilot_failure,
        resume_drops_text=True,
        reply=copilot_reply,
        can_ask=True,
        can_send_back=True,  # a notice would take a second line of output, which only its CLI reads
        server=ServerEntry(".mcp.json"),
        editor_server=ServerEntry(
            ".vscode/mcp.json", key="servers", project_folder="${workspaceFolder}", extras={"type": "stdio"}
        ),
        home="~/.copilot",
        home_variable="COPILOT_HOME",
        loads=RuleLoading(
            [
                RuleFiles(".github/copilot-instructions.md", later=ON_READ, import_depth=1),
                RuleFiles("AGENTS.md", later=ON_READ, import_depth=1),
                RuleFiles("CLAUDE.md", later=ON_READ, import_depth=1),
                RuleFiles("GEMINI.md", later=ON_READ),
                RuleFiles(
                    ".github/instructions/**/*.instructions.md", later=ON_READ, scope_key="applyTo", needs_scope=True
                ),
                RuleFiles(".claude/rules/*.md", later=ON_READ, scope_key="paths"),
            ]
        ),
        named_file=".github/copilot-instructions.md",
        transcripts=Transcripts(copilot_steps, "session-state/*/events.jsonl", are_complete=False),
    ),
    Host(
        name="cursor",
        hooks_file=".cursor/hooks.json",
        trust_step="trust the workspace and enable the rsi server ¦ 信任工作区并启用 rsi 服务",
        takes_text_at=(
            *("sessionStart", "beforeSubmitPrompt", "preToolUse", "postToolUse", "postToolUseFailure"),
            *("SessionStart", "UserPromptSubmit", "PreToolUse", *NESTED_RESULTS),  # when it runs Claude Code's hooks
        ),
        events={
            "sessionStart": START,
            "beforeSubmitPrompt": PROMPT,
            "preToolUse": BEFORE_TOOL,
            "postToolUse": AFTER_TOOL,
            "postToolUseFailure": AFTER_TOOL,
            "preCompact": START,
            "stop": TURN_END,
            "sessionEnd": END,
        },
        hook_entry=lambda command, matcher: command,
        required_settings={"version": 1},
        payload_mark="cursor_version",
        folder_variable="CURSOR_PROJECT_DIR",
        reply=cursor_reply,
        no_reply="{}",
        can_send_back=True,  # but it does not enforce a question at preToolUse
        server=ServerEntry(".cursor/mcp.json", project_folder="${workspaceFolder}"),
        statusline_key="statusLine",
        home="~/.cursor",
        user_file="cli-config.json",
        loads=RuleLoading(
            [
                RuleFiles("AGENTS.md", later=ON_READ),
                RuleFiles(".cursorrules"),
                RuleFiles(".cursor/rules/**/*.mdc", later=ON_READ, scope_key="globs", always_key="alwaysApply"),
            ],
            file_limit=100_000,
            kept_head=100_000,
        ),
        rules_folder=".cursor/rules",
        transcripts=Transcripts(cursor_steps, "projects/{project}/agent-transcripts/*/*.jsonl", are_complete=False),
    ),
    Host(
        name="qoder",
        hooks_file=".qoder/settings.json",
        trust_step="trust the workspace ¦ 信任工作区",
        takes_text_at=NESTED_TEXT_EVENTS,
        events=ALL_NESTED_EVENTS,
        hooks_follow_cd=True,
        personal_file=".qoder/settings.local.json",
        folder_variable="QODER_PROJECT_DIR",
        sends_start=False,  # in its IDE
        server=ServerEntry(".mcp.json"),
        statusline_key="statusLine",
        home="~/.qoder",
        user_file="settings.json",
        loads=RuleLoading([RuleFiles("AGENTS.md"), RuleFiles("AGENTS.local.md")]),
    ),
    Host(
        name="qwen",
        hooks_file=".qwen/settings.json",
        trust_step=(
            "run `qwen mcp approve rsi`, and start qwen in the repository's root ¦ "
            "运行 `qwen mcp approve rsi`，并在仓库根目录启动 qwen"
        ),
        takes_text_at=NESTED_TEXT_EVENTS,
        events=ALL_NESTED_EVENTS,
        uses_cmd=True,
        folder_variable="QWEN_PROJECT_DIR",
        typed_key="submitted_prompt",
        resume_drops_text=True,
        may_drop_text_at=["SubagentStart"],  # only a subagent whose own prompt asks for it gets that
        can_ask=True,
        can_send_back=True,  # but it shows a notice only at the end of a turn
        server=ServerEntry(".qwen/settings.json", project_folder="."),
        statusline_key="ui.statusLine",
        home="~/.qwen",
        home_variable="QWEN_HOME",
        user_file="settings.json",
        loads=RuleLoading(
            [
                *(RuleFiles(name, import_depth=1) for name in ("QWEN.md", "AGENTS.md", ".qwen/QWEN.local.md")),
                RuleFiles(".qwen/rules/**/*.md", later=ON_READ, scope_key="paths"),
            ],
            reaches_subagents=True,
        ),
        named_file="QWEN.md",
        transcripts=Transcripts(qwen_steps, "projects/*/chats/*.jsonl"),
    ),
    Host(
        name="gemini",
        hooks_file=".gemini/settings.json",
        trust_step="start gemini in the repository's root and trust the folder ¦ 在仓库根目录启动 gemini 并信任该目录",
        # It puts SessionStart's text in front of the first prompt, and on resuming drops that message, prompt and all.
        takes_text_at=("BeforeAgent", "AfterTool"),
        events={
            "SessionStart": START,
            "BeforeAgent": PROMPT,
            "BeforeTool": BEFORE_TOOL,
            "AfterTool": AFTER_TOOL,
            "PreCompress": START,
            "AfterAgent": TURN_END,
            "SessionEnd": END,
        },
        timeout_unit=1000,
        folder_variable="GEMINI_PROJECT_DIR",
        tells_failure=gemini_failure,
        compaction={"hook_event_name": "PreCompress", "trigger": "manual"},
        possible_compaction="PreCompress",  # before every request
        delegation=Delegation("invoke_agent", "prompt", gemini_agent),
        reply=gemini_reply,
        can_send_back=True,  # but a question would hang a run that has no terminal
        notice_key="systemMessage",
        server=ServerEntry(
            ".gemini/settings.json",
            project_folder=".",
            extras={"env": {name: f"${name}" for name in SERVER_VARIABLES if re.search("KEY|TOKEN", name)}},
        ),
        home="~/.gemini",
        home_variable="GEMINI_CLI_HOME",
        moved_home="{}/.gemini",
        loads=RuleLoading(
            [RuleFiles("GEMINI.md", later=ON_TOUCH, import_depth=5)],
            reaches_subagents=True,
            names_setting="context.fileName",
        ),
        named_file="GEMINI.md",
        transcripts=Transcripts(
            gemini_steps, "tmp/*/chats/*.jsonl", compaction_mark='"Got it. Thanks for the additional context!"'
        ),
    ),
    Host(
        name="opencode",
        hooks_file=".opencode/plugins/rsi.js",
        trust_step="restart opencode ¦ 重启 opencode",
        takes_text_at=(PROMPT, AFTER_TOOL),
        events=SHIM_EVENTS,
        sends_start=False,
        reply=shim_reply,
        can_send_back=True,  # but only version 2 lets a plugin ask
        notice_key="notice",  # version 1 shows it
        shim=Shim(SHIM_HEAD + OPENCODE_SHIM),
        loads=RuleLoading([RuleFiles("AGENTS.md", later=ON_READ)], reaches_subagents=True),  # 1 also takes CLAUDE.md
        server=ServerEntry(
            "opencode.json",
            key="mcp",
            form=lambda words: {"type": "local", "command": words},
            other_file="opencode.jsonc",
            extras={"codemode": False},
        ),
    ),
    Host(
        name="pi",
        hooks_file=".pi/extensions/rsi.js",
        trust_step="start pi in the repository's root and trust the project (/trust) ¦ 在仓库根目录启动 pi 并信任该项目（/trust）",
        takes_text_at=(PROMPT, AFTER_TOOL),
        events=SHIM_EVENTS,
        sends_start=False,
        reply=shim_reply,
        can_ask=True,
        can_send_back=True,
        notice_key="notice",
        shim=Shim(SHIM_HEAD + PI_SHIM),
        loads=RuleLoading(first_found("AGENTS.override.md", "AGENTS.md", "CLAUDE.md")),
    ),
    Host(
        name="hermes",
        hooks_file="plugins/rsi/__init__.py",
        trust_step="restart hermes ¦ 重启 hermes",
        takes_text_at=(PROMPT, AFTER_TOOL),
        events=SHIM_EVENTS,
        sends_start=False,
        reply=shim_reply,
        can_ask=True,
        can_send_back=True,  # in a turn that changed a file
        shim=Shim(HERMES_SHIM, {"plugin.yaml": "name: rsi\n"}),
        loads=RuleLoading(
            [
                *first_found(".hermes.md", "HERMES.md"),
                RuleFiles("AGENTS.md", [".hermes.md", "HERMES.md"], later=ON_READ),
                RuleFiles("CLAUDE.md", [".hermes.md", "HERMES.md", "AGENTS.md"], later=ON_READ),
                RuleFiles(".cursorrules", [".hermes.md", "HERMES.md", "AGENTS.md", "CLAUDE.md"]),
            ],
            file_limit=20_000,
            kept_head=14_000,
            from_root=False,
        ),
        server=ServerEntry("config.yaml", key="mcp_servers", fills_variables=True),
        home="~/.hermes",
        home_variable="HERMES_HOME",
        per_user=True,
        plugin=Plugin("plugins.enabled"),
        skills_folder="",
    ),
    Host(
        name="openclaw",
        hooks_file="extensions/rsi/index.js",
        trust_step="restart the gateway, with this repository as the agent's workspace ¦ 重启网关，并把本仓库设为智能体的工作区",
        takes_text_at=(PROMPT, AFTER_TOOL),
        events=SHIM_EVENTS,
        sends_start=False,
        reply=shim_reply,
        shim=Shim(SHIM_HEAD + OPENCLAW_SHIM, OPENCLAW_MANIFESTS),
        server=ServerEntry("openclaw.json", key="mcp.servers", names_project=True, fills_variables=True),
        loads=RuleLoading(file_limit=20_000, kept_head=9000, reaches_subagents=True),
        home="~/.openclaw",
        home_variable="OPENCLAW_STATE_DIR",
        per_user=True,
        plugin=Plugin(
            "plugins.allow",
            starts_list=False,
            entry_key="plugins.entries.rsi",
            entry={"enabled": True, "hooks": {"allowConversationAccess": True}},
            skills_key="skills.load.extraDirs",  # the store's own folder: tracked copies must not depend on who has it
        ),
        skills_folder="",
    ),
)
HOSTS = {host.name: host for host in HOST_ROWS}
DEFAULT_HOST = HOST_ROWS[0]  # for a hook that names none, or one that we do not know

# ---- The command that hosts run --------------------------------------------------------------------------------------

LAUNCHER_SOURCE = '''"""Runs rsi.py from cached bytecode, for the coding agents' hooks.

`rsi.py install` writes this file.
"""

import gc
import os
import sys
from importlib.machinery import SourceFileLoader

HOME = os.path.expanduser(os.environ.get("RSI_HOME") or "~/.rsi")
COMMAND = "".join(sys.argv[1:2])


class WholeLoader(SourceFileLoader):
    """Keeps the bytecode in the user's folder, out of the repository."""

    cache = os.path.join(HOME, "bytecode")

    def load(self):
        module = type(sys)("rsi")
        module.__file__ = self.path
        self.exec_module(module)
        return module

    def get_code(self, fullname):
        sys.pycache_prefix = self.cache
        try:
            return super().get_code(fullname)
        except (EOFError, ValueError, TypeError):  # the cached file is damaged
            from importlib.util import cache_from_source

            os.remove(cache_from_source(self.path))
            return super().get_code(fullname)
        finally:
            sys.pycache_prefix = None


class PartLoader(WholeLoader):
    """Keeps only the part of rsi.py that the command needs, which loads faster."""

    cache = os.path.join(HOME, "bytecode", COMMAND)

    def source_to_code(self, data, path, *more):
        rsi = WholeLoader("rsi", path).load()
        if hasattr(rsi, "part_for") and os.access(HOME, os.W_OK):
            data = rsi.part_for(COMMAND, data)
        return super().source_to_code(data, path, *more)


def answer_without_rsi(problem):
    """A hook has no opinion then. At a conversation's start it names the problem."""
    import json

    reply = {}
    if problem and b'"SessionStart"' in os.read(0, 65536):
        text = "rsi.py cannot run, so no guard binds: " + problem
        told = {"hookEventName": "SessionStart", "additionalContext": text}
        reply = {"systemMessage": text, "hookSpecificOutput": told}
    print(json.dumps(reply), end="")


def main():
    folder = os.path.dirname(os.path.abspath(__file__))
    if os.path.basename(folder) == ".rsi":  # else it lies beside a copy for all projects
        folder = os.path.dirname(folder)
        os.environ.setdefault("RSI_PROJECT_ROOT", folder)
    script = os.path.join(folder, "rsi.py")
    loader = WholeLoader("rsi", script)
    if COMMAND in ("hook", "statusline"):
        gc.disable()  # these end in a moment
        loader = PartLoader("rsi", script)
    try:
        if sys.version_info < (3, 10):
            raise ImportError("it needs Python 3.10 or newer")
        rsi = loader.load()
    except Exception as error:
        problem = str(error) if os.path.exists(script) else ""  # as on an older branch
        sys.stderr.write(problem)
        if COMMAND == "hook":
            answer_without_rsi(problem)
    else:
        os._exit(rsi.main())  # all is written by then, and a full shutdown is slow


main()
'''
RELEASED_LAUNCH = "SourceFileLoader('rsi'"  # in each command that release 1.0.0 wrote
OURS = f"{re.escape(LAUNCHER)}|{re.escape(RELEASED_LAUNCH)}"
SHARED_PYTHON = "python3"  # in tracked files, whoever writes them
WINDOWS_PYTHON = "python"
TO_TOP = "git rev-parse --show-cdup"  # prints ../../ in a subfolder, and nothing at the top
PLAIN_PATH = r"[\w ./@()+,=-]*"  # that every shell, and Python, takes as it is between quotes


def local_python() -> str:
    """For files that stay on this machine."""
    return WINDOWS_PYTHON if os.name == "nt" else SHARED_PYTHON


def launcher_from_top(workspace: Workspace) -> str:
    """The launcher's path from the top of the git checkout. "" outside git, or if that path is not a plain one."""
    top = next((folder for folder in ancestors(workspace.root) if os.path.exists(f"{folder}/.git")), "")
    path = top and os.path.relpath(f"{workspace.root}/.rsi/{LAUNCHER}", top).replace(os.sep, "/")
    return path if re.fullmatch(PLAIN_PATH, path) else ""


def host_command(workspace: Workspace, host: Host, python: str, words: str) -> str:
    """The line that runs rsi.py with these words. It means the same to sh and to PowerShell.

    It ends well whatever is missing, since hosts take a hook's failure for a refusal.
    """
    if host.uses_cmd:  # which knows neither $(…) nor ;
        return f"{shell_line(finding_launcher(workspace))} {words} || exit 0"
    path = launcher_from_top(workspace)
    launcher = f'"$({TO_TOP}){path}"' if path else f".rsi/{LAUNCHER}"
    line = f"{python} -IS {launcher} {words}; exit 0"
    # PowerShell does not see the variable. With -L it then stays where it is, and does not go to the home folder.
    return f'cd -L "${{{host.folder_variable}}}"; {line}' if host.hooks_follow_cd else line


def finding_launcher(workspace: Workspace) -> list[str]:
    """The first words of a command that gets no shell, and may be started in a subfolder."""
    if not (path := launcher_from_top(workspace)):
        return [SHARED_PYTHON, "-IS", f".rsi/{LAUNCHER}"]
    find = f"top = os.popen('{TO_TOP}').read().strip()"
    return [SHARED_PYTHON, "-IS", "-c", f"import os, runpy; {find}; runpy.run_path(top + '{path}')"]


def launcher_path(workspace: Workspace, host: Host) -> str:
    if host.per_user:
        return os.path.join(os.path.dirname(host.script_path(workspace)), LAUNCHER)
    return workspace.file(f".rsi/{LAUNCHER}")


def mentions_us(text: str) -> bool:
    return bool(re.search(OURS, text))


def shell_line(words: list[str]) -> str:
    return " ".join(map(shell_word, words))


def shell_word(word: str) -> str:
    return word if re.fullmatch(r"[\w-]+", word) else '"' + re.sub(r'(["$`])', r"\\\1", word) + '"'


def is_installed(workspace: Workspace, host: Host) -> bool:
    try:
        text = read_text(host.path(workspace, host.hooks_file))
    except (Error, OSError):
        return False
    return mentions_us(text) and bool(host.shim or f"--host {host.name}" in text)


def installed_hosts(workspace: Workspace) -> list[Host]:
    """Those that are set up in this repository's own files."""
    return [host for host in HOSTS.values() if not host.per_user and is_installed(workspace, host)]


# ---- Reading a payload -----------------------------------------------------------------------------------------------

# Names that may come from any host, since some run another's hooks, and a user may add a hook by hand.
COMMON_EVENTS = {**ALL_NESTED_EVENTS, "PreCompact": START, "beforeShellExecution": BEFORE_TOOL}
SHORT_FIELD = r'(?<!\\)"(\w{1,40})"\s{0,9}:\s{0,9}("(?:[^"\\]|\\.){0,4000}")'  # "cwd": "/app"
OLD_TEXT_KEYS = ("old_string", "oldString", "oldText", "old_str", "old_text", "original_text", "needle")
NEW_TEXT_KEYS = (
    *("new_string", "newString", "newText", "new_str", "new_text", "repl"),
    *("new_source", "newCode", "code_edit", "code", "insert_text", "body"),  # with no old text beside them
)
SOURCE_KEYS = ("source", "source_path", "sourcePath", "old_path", "oldPath", "src")
TARGET_KEYS = ("destination", "destination_path", "destinationPath", "new_path", "newPath", "dest")
DELIVERY_KEYS = ("tool_use_id", "generation_id", "prompt_id", "turn_id", "timestamp", "source")


def sender_of(payload: Json, named: str) -> Host:
    """The host that sent this, which need not be the one whose settings ran the hook."""
    owner = HOSTS.get(named, DEFAULT_HOST)
    for host in HOSTS.values():
        if host.payload_mark and host.payload_mark in payload:
            return host
    if owner is DEFAULT_HOST:  # a variable may be inherited, so it cannot overrule any other
        return next((host for host in HOSTS.values() if any(map(os.environ.get, host.variable_marks))), owner)
    return owner


def read_payload(data: bytes) -> tuple[Json, bool]:
    """Its values, and whether that is all. Of one past the limits, only the short texts at its ends are read."""
    if len(data) <= MAX_MESSAGE:
        with suppress(RecursionError):
            try:
                return as_dict(json.loads(decode(data))), True
            except ValueError:
                return {}, True
    ends = decode(data[:PIPE_BYTES]) + decode(data[-PIPE_BYTES:])
    fields = {key: parse_json(value) for key, value in reversed(re.findall(SHORT_FIELD, ends))}
    return {**fields, "tool_input": fields}, False


def read_event(host: Host, payload: Json) -> Event:
    """Hosts name things differently, but alike enough for one list of names for each."""
    name = event_name(host, payload)
    roots = as_texts(payload.get("workspace_roots"))
    cwd = text_in(payload.get("cwd"))
    agent = as_text(first_of(payload, "agent_id", "agentId"))
    if host.delegation:
        agent = host.delegation.find_agent(payload)
    typed = payload.get(host.typed_key)
    abandoned = payload.get("is_interrupt") or payload.get("failure_type") == "permission_denied"
    event = Event(
        kind="" if abandoned else host.events.get(name) or COMMON_EVENTS.get(name, ""),
        name=name,
        conversation=as_text(first_of(payload, "parent_agent_id", "conversation_id", "session_id", "sessionId")),
        agent=agent,
        folders=[os.environ.get(host.folder_variable, ""), *roots, cwd or current_folder()],
        cwd=cwd or "".join(roots[:1]),
        prompt=text_in(typed or payload.get("prompt")),
        transcript=text_in(first_of(payload, "transcript_path", "transcriptPath")),
        resumed=payload.get("source") == "resume",
        human=bool(typed) and not agent and payload.get("human") is not False,
        was_sent_back=bool(first_of(payload, "stop_hook_active", "loop_count")) or payload.get("status") == "aborted",
        is_stamped=bool(first_of(payload, "timestamp", "tool_use_id")),
        is_probe=bool(payload.get("rsi_doctor")),
    )
    event.fresh = is_compaction(host, event, payload)
    event.delivery = delivery_of(event, payload)
    tool = as_text(first_of(payload, "tool_name", "toolName")).lower()
    given = parse_collection(payload.get("tool_input", payload))
    read_tool_input(event, host, tool, {"input": given} if isinstance(given, str) else as_dict(given))
    read_tool_result(event, host, payload)
    return event


def event_name(host: Host, payload: Json) -> str:
    unnamed = (name for key, name in host.unnamed_events.items() if key in payload)
    return as_text(first_of(payload, "hook_event_name", "hookEventName")) or next(unnamed, "")


def is_compaction(host: Host, event: Event, payload: Json) -> bool:
    """Where only the transcript could tell and there is none, sending rules twice is the smaller harm."""
    if payload.get("source") in ("compact", "clear") or event.name.lower() == "precompact":
        return True
    if host.possible_compaction and event.name == host.possible_compaction and not file_size(event.transcript):
        return True
    return bool(host.compaction) and all(payload.get(key) == value for key, value in host.compaction.items())


def first_of(values: Json, *names: str) -> Any:
    return next((values[name] for name in names if values.get(name) is not None), None)


def delivery_of(event: Event, payload: Json) -> int:
    marks = [payload.get(key) for key in DELIVERY_KEYS]
    if not any(marks):
        return 0
    return crc32(encode(to_json([event.kind, event.agent, event.prompt, *marks, payload.get("tool_input")])))


def read_tool_input(event: Event, host: Host, tool: str, given: Json) -> None:
    patch = text_in(first_of(given, "patchText", "patch", "input", "command", "cmd"))
    is_shell = not tool or re.search(host.shell_tool, tool)  # an event for commands alone names no tool
    if is_shell:
        command = first_of(given, "command", "cmd")
        folder = text_in(first_of(given, "workdir", "cwd", "dir_path", "directory", "working_directory"))
        event.command = shell_line(as_texts(command)) if isinstance(command, list) else text_in(command)
        event.is_powershell = "powershell" in tool
        event.cwd = os.path.join(event.cwd, folder)
    own_name = tool.rpartition("__")[2]  # without its server's
    if re.search(CHANGING_TOOL, own_name):
        event.changes = patch_changes(patch) if PATCH_BEGINNING in patch else tool_changes(own_name, given)
    elif "read" in own_name:
        event.opened = path_in(given)
    elif host.delegation and tool == host.delegation.tool:
        event.delegated = given


def tool_changes(tool: str, given: Json) -> list[Change]:
    """Of a host's own file tools, and of other servers'."""
    takes_folders = bool(re.search(REMOVING_TOOL, tool))
    target = text_in(first_of(given, *TARGET_KEYS))
    path = path_in(given) or text_in(first_of(given, *SOURCE_KEYS))
    if target and (takes_folders or "copy" in tool):
        return moved_changes(["mv", path, target], "") if takes_folders else [Change(target)]
    edits = as_dicts(first_of(given, "edits", "replacements", "files")) or [given]
    changes = [edit_change(path_in(edit) or path, edit) for edit in edits if path_in(edit) or path]
    if "append" in tool or given.get("mode") == "append":
        return [replace(change, old="") for change in changes]
    if takes_folders and "line" not in tool:
        return [Change(name, is_folder=True) for name in as_texts([path, *as_texts(given.get("paths"))])]
    return changes


def path_in(given: Json) -> str:
    return text_in(
        first_of(
            given, "file_path", "filePath", "path", "notebook_path", "target_file", "absolute_path", "relative_path"
        )
    )


def edit_change(path: str, edit: Json) -> Change:
    if whole := first_of(edit, "content", "contents", "file_text", "file_content"):
        return Change(path, text_in(whole), None)
    return Change(
        path, text_in(first_of(edit, *NEW_TEXT_KEYS)), text_in(first_of(edit, *OLD_TEXT_KEYS)), is_fragment=True
    )


def read_tool_result(event: Event, host: Host, payload: Json) -> None:
    result = first_of(payload, "tool_response", "tool_result", "tool_output", "error", "error_message")
    if isinstance(result, str) and result.startswith("{"):
        result = parse_json(result) or result
    event.output = text_in(result)
    if event.name.endswith("Failure"):
        event.failed = True
    elif (code := exit_code_in(result)) is not None:
        event.failed = code != 0
    elif host.tells_failure and event.kind == AFTER_TOOL:
        event.failed = host.tells_failure(payload)
    elif isinstance(payload.get("failed"), int):
        event.failed = bool(payload["failed"])
    elif event.kind == AFTER_TOOL and any(name.endswith("Failure") for name in host.events):
        event.failed = False  # it has another event for that


def exit_code_in(result: object) -> int | None:
    for part in (result, dig(result, "metadata"), dig(result, "details")):
        if isinstance(code := first_of(as_dict(part), "exit_code", "exitCode", "exit"), int):
            return code
    return None


# ======================================================================================================================
# Sync: the files outside .rsi/ that are made from the store
#
# A `Plan` gathers changes to files that are not ours alone. `open_store` gives a store that syncs after each write.
# ======================================================================================================================

# ---- JSON as people write it, with comments and trailing commas -------------------------------------------------------

JSON_STRING = r'"[^"\\\n]*(?:\\.[^"\\\n]*)*"?'
JSON_COMMENT = rf"{JSON_STRING}|(//[^\n]*|/\*[\s\S]*?(?:\*/|\Z))"  # a string is passed over, as it may hold //
TRAILING_COMMA = rf"{JSON_STRING}|(,)(?=\s*[\]}}])"


@record
class JsonStyle:
    gap: str  # the spaces before a value
    step: str  # one indent

    def written(self, value: object) -> str:
        """On one line, unless its place begins a line."""
        if "\n" not in self.gap:
            return json.dumps(value, ensure_ascii=False)
        return json.dumps(value, ensure_ascii=False, indent=self.step).replace("\n", self.gap)


@record
class JsonMember:
    """One member of an object or a list, and where it is written."""

    key: str  # "" in a list
    value: Any
    start: int
    value_start: int
    end: int
    comma: int  # the position of the one after it; 0 if there is none


def blanked(pattern: str, text: str) -> str:
    """Spaces in place of the pattern's first group, so that every position and line stays."""
    return re.sub(pattern, lambda found: re.sub(".", " ", found[1]) if found[1] else found[0], text)


def standard_json(text: str) -> str:
    return blanked(TRAILING_COMMA, blanked(JSON_COMMENT, text))


def json_comments(text: str) -> list[str]:
    return list(filter(None, re.findall(JSON_COMMENT, text)))


def around_json(text: str) -> tuple[str, str, str]:
    """What stands before a file's one value, that value, and what follows."""
    plain = standard_json(text)
    start = len(plain) - len(plain.lstrip())
    end = max(len(plain.rstrip()), start)
    return text[:start], text[start:end], text[end:]


def json_members(text: str) -> list[JsonMember]:
    """Those of a valid object or list."""
    signs = blanked(JSON_COMMENT, text)
    plain = standard_json(text)
    decoder = json.JSONDecoder()
    members: list[JsonMember] = []
    start = after_spaces(plain, 1)
    while start < len(text) - 1:
        key = ""
        value_start = start
        if text[0] == "{":
            key, key_end = decoder.raw_decode(plain, start)
            value_start = after_spaces(plain, plain.index(":", key_end) + 1)
        value, end = decoder.raw_decode(plain, value_start)
        following = after_spaces(signs, end)
        members.append(JsonMember(key, value, start, value_start, end, following if signs[following] == "," else 0))
        start = after_spaces(plain, following + 1)
    return members


def after_spaces(text: str, position: int) -> int:
    found = re.compile(r"\S").search(text, position)
    return found.start() if found else len(text)


def indent_step(text: str) -> str:
    indented = re.search(r'\n([ \t]+)"', text)
    return indented[1] if indented else "  "


def gap_before(text: str, position: int) -> str:
    """The spaces there, from the last line break on."""
    spaces = text[len(text[:position].rstrip()) : position]
    return spaces[max(spaces.rfind("\n"), 0) :]


def edited_json(text: str, new: Any, style: JsonStyle, first: str) -> str:
    """The text of one value, changed only where `new` differs. `first` is its text before we came, if that is known."""
    old = json.loads(standard_json(text))
    if old == new:
        return text
    if not new and parse_json(standard_json(first)) == new and json_comments(first) == json_comments(text):
        return first
    is_collection = isinstance(new, (dict, list)) and type(old) is type(new)
    if not is_collection or not (json_comments(text) or (old and new)):
        return style.written(new)
    return edited_collection(text, new, style, first)


def edited_collection(text: str, new: Any, style: JsonStyle, first: str) -> str:
    """New members go last. The others are edited from the end, so that the positions of the rest hold."""
    members = json_members(text)
    kept, added = paired_keys(members, new) if isinstance(new, dict) else paired_items(members, new)
    firsts = {m.key: first[m.value_start : m.end] for m in json_members(first)} if first.startswith("{") else {}
    for head, value in added:
        text = with_json_member(text, head, value, style)
    for number, member in reversed(list(enumerate(members))):
        if number in kept:
            inner = replace(style, gap=gap_before(text, member.start))
            value = edited_json(text[member.value_start : member.end], kept[number], inner, firsts.get(member.key, ""))
            text = text[: member.value_start] + value + text[member.end :]
        else:
            text = without_json_member(text, number)
    return text


def paired_keys(members: list[JsonMember], new: Json) -> tuple[dict[int, Any], list[tuple[str, Any]]]:
    """The new value of each member that stays, and the head and value of each new one. A doubled key's last counts."""
    last = {member.key: member for member in members}
    kept = {n: new[m.key] if last[m.key] is m else m.value for n, m in enumerate(members) if m.key in new}
    return kept, [(f"{to_json(key)}: ", value) for key, value in new.items() if key not in last]


def paired_items(members: list[JsonMember], new: list[Any]) -> tuple[dict[int, Any], list[tuple[str, Any]]]:
    """As `paired_keys`. An item takes the member that equals it, else one that no item equals."""
    kept: dict[int, Any] = {}
    added = []
    for item in new:
        free = [number for number in range(len(members)) if number not in kept]
        fitting = [n for n in free if members[n].value == item] or [n for n in free if members[n].value not in new]
        if fitting:
            kept[fitting[0]] = item
        else:
            added.append(("", item))
    return kept, added


def with_json_member(text: str, head: str, value: object, style: JsonStyle) -> str:
    """One more at the end, after any comment there, and with a trailing comma if the last had one."""
    members = json_members(text)
    end = len(text[:-1].rstrip())
    gap = gap_before(text, members[-1].start) if members else ""
    if "\n" not in gap and "\n" in text[end:]:
        gap = gap_before(text, len(text) - 1) + style.step
    written = gap + head + replace(style, gap=gap).written(value)
    if not members:
        return text[:end] + written + text[end:]
    last = members[-1]
    if last.comma:
        return f"{text[:end]}{written},{text[end:]}"
    return f"{text[: last.end]},{text[last.end : end]}{written}{text[end:]}"


def without_json_member(text: str, number: int) -> str:
    """It goes with one comma and the spaces before it. Comments in it stay."""
    members = json_members(text)
    member = members[number]
    before = text[: member.start].rstrip()
    spaces = text[len(before) : member.start]
    after = text[member.end :]
    if member.comma:
        after = text[member.end : member.comma] + text[member.comma + 1 :]
    elif number:
        comma = members[number - 1].comma
        before = before[:comma] + before[comma + 1 :]
    line_break = spaces if "\n" in spaces else "\n"
    before += "".join(line_break + comment for comment in json_comments(text[member.start : member.end]))
    if ends_in_line_comment(before):
        after = after.lstrip(" \t")
        return before + after if after.startswith("\n") else before + line_break + after
    return before + after


def ends_in_line_comment(text: str) -> bool:
    """Whether more on the same line would be part of a comment."""
    return blanked(JSON_COMMENT, text + ".").endswith(" ")


# ---- Editing the user's files ----------------------------------------------------------------------------------------

SETTINGS_SUFFIXES = ("json", "jsonc", "yaml", "toml")
PRUNED_FOLDERS = 3  # above a removed file, up to the host's own


class UnexpectedLayout(Exception):
    """A settings file holds something else where its host expects an object or a list."""


class Plan:
    """Changes to files that are not ours alone. They are gathered first, so that they can be shown, or dropped whole."""

    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self.texts: dict[str, str | None] = {}  # in the order in which they are written; None for a file that goes

    def original(self, path: str) -> str:
        return read_text(path)

    def read(self, path: str) -> str:
        return (self.texts[path] or "") if path in self.texts else self.original(path)

    def write(self, path: str, text: str) -> None:
        self.texts[path] = text

    def remove(self, path: str) -> None:
        self.texts[path] = None

    def write_rest(self, path: str, text: str) -> None:
        """What is left without our part. If that is nothing the file goes, unless it was there before us."""
        self.texts[path] = text if text or os.path.exists(self.backup_path(path)) else None

    def postpone(self, path: str) -> None:
        """Let this file be the last to change."""
        if path in self.texts:
            self.texts[path] = self.texts.pop(path)

    def set_block(self, path: str, begin: str, end: str, body: str) -> None:
        """Set the text between two marker lines, or add it at the end. Every other byte stays."""
        before, *after = self.around_blocks(path, begin, end)
        block = f"{begin}\n{body}\n{end}"
        self.write(path, before + block + "".join(after) if after else with_appended(before, block + "\n"))

    def remove_block(self, path: str, begin: str, end: str) -> None:
        before, *rest = self.around_blocks(path, begin, end)
        if rest:
            self.write_rest(path, without_appended(before, "".join(rest).removeprefix("\n")))

    def around_blocks(self, path: str, begin: str, end: str) -> list[str]:
        text = self.read(path)
        if text.count(begin) != text.count(end) or text.find(begin) > text.find(end):
            raise Error("{}: {} lacks its partner {}; add it ¦ {}：{} 缺少对应的 {}，请修正", path, begin, end)
        return re.split(f"(?s){re.escape(begin)}.*?{re.escape(end)}", text)

    @contextmanager
    def settings(self, path: str) -> Iterator[Json]:
        """A JSON or YAML file's values, to change in place. Only the text of what changes is rewritten."""
        text = self.read(path)
        old = parse_settings(text, path)
        values = parse_settings(text, path)
        try:
            yield expected(dict, values)
        except UnexpectedLayout:
            message = (
                "{}: not laid out as this host's settings; left as it is ¦ {}：结构不符合该宿主的设置格式，未做改动"
            )
            raise Error(message, path) from None
        if values == old:
            return
        first_text, first = self.settings_before_us(path)
        restore_empty_containers(values, old, first)
        if values == first and (edited_settings(first_text, old, path) == text or is_dumped(text, old)):
            # Nobody has written in it since, so it comes back as it was.
            self.write_rest(path, first_text)
        else:
            self.write_rest(path, edited_settings(text, values, path, first_text))

    def settings_before_us(self, path: str) -> tuple[str, Json]:
        with suppress(Error):
            text = read_text(self.backup_path(path))
            return text, as_dict(parse_settings(text, path))
        return "", {}

    def backup_path(self, path: str) -> str:
        """Where `git clean` does not reach, if there is such a place."""
        name = f"backup/settings/{crc32(os.fsencode(path)):08x}-{os.path.basename(path)}"
        if not is_within(self.workspace.root, path):
            return os.path.join(user_folder(), name)
        in_store = self.workspace.path(name)  # outside git, or left there by release 1.0.0
        git = self.workspace.git_folder
        return f"{git}/rsi/{name}" if git and not os.path.exists(in_store) else in_store

    def changes(self) -> dict[str, str | None]:
        return {
            path: text
            for path, text in self.texts.items()
            if text != (self.original(path) if os.path.isfile(path) else None)
        }

    def apply(self) -> None:
        for folder in unique(map(os.path.dirname, self.texts)):
            remove_temporary_files(folder)
        for path, text in self.changes().items():
            if text is None:
                remove_with_empty_folders(path)
                continue
            self.back_up(path)
            backup = read_bytes(self.backup_path(path))
            earlier = backup if backup and decode(backup) == text else read_bytes(path)
            write_file(os.path.realpath(path), as_saved(text, earlier))  # a link is written through

    def back_up(self, path: str) -> None:
        """Keep settings as they were before they held anything of ours. Of other files, only that one was empty."""
        text = self.original(path)
        backup = self.backup_path(path)
        if mentions_us(text) or BLOCK_BEGIN in text:
            return
        if os.path.isfile(path) and (path.endswith(SETTINGS_SUFFIXES) or not text):
            write_file(backup, b"")
            os.chmod(backup, 0o600)  # settings may hold keys
            write_file(backup, read_bytes(path))
        elif os.path.exists(backup):
            os.remove(backup)


def is_dumped(text: str, values: Json) -> bool:
    """Whether a program wrote all of this JSON, as release 1.0.0 did."""
    return text.strip() == json.dumps(values, ensure_ascii=False, indent=indent_step(text))


def with_appended(text: str, lines: str) -> str:
    return f"{text}\n{lines}" if text else lines


def without_appended(before: str, after: str) -> str:
    """What stood around our lines, without the line break that `with_appended` added."""
    return (before.removesuffix("\n") if not after or before.endswith("\n\n") else before) + after


def restore_empty_containers(values: Json, old: Json, first: Json) -> None:
    """An object or a list that went with our entries comes back if it was there, empty, before them."""
    for key in old.keys() & first.keys():
        if key not in values and first[key] in (None, [], {}):
            values[key] = first[key]
        elif as_dict(first[key]) and isinstance(values.get(key, {}), dict):
            inner = values.get(key, {})
            restore_empty_containers(inner, as_dict(old[key]), first[key])
            values.update(non_empty({key: inner}))


def expected(kind: type[T], value: object) -> T:
    if not isinstance(value, kind):
        raise UnexpectedLayout
    return value


def remove_with_empty_folders(path: str) -> None:
    os.remove(path)
    with suppress(OSError):  # the first that is not empty
        for folder in list(ancestors(os.path.dirname(path)))[:PRUNED_FOLDERS]:
            os.rmdir(folder)


def parse_settings(text: str, path: str) -> Any:
    if path.endswith(".yaml"):
        return parse_yaml_map(text, path)
    plain = standard_json(text)
    return strict_json(plain, path) if plain.strip() else {}


def edited_settings(text: str, new: Json, path: str, first_text: str = "") -> str:
    """The file with its new values; "" if nothing is left of it. `first_text` is what it was before we came."""
    if path.endswith(".yaml"):
        return edited_yaml(text, new, path)
    if not new and not json_comments(text):
        return first_text if parse_json(first_text) == {} else ""
    before, value, after = around_json(text)
    if not value:
        return with_appended(text.rstrip(), to_json(new, 2) + "\n")
    style = JsonStyle("\n", indent_step(value))
    return before + edited_json(value, new, style, around_json(first_text)[1]) + after


def plan_reply(call: Call, plan: Plan, notes: list[str], failed: bool = False) -> Reply:
    """Carry a plan out, or on a dry run show its diff, and list its files."""
    changes = plan.changes()
    names = {path: path.removeprefix(plan.workspace.root + os.sep) for path in changes}
    lines = [f"{change_sign(path, text)} {names[path]}" for path, text in changes.items()]
    if call.flag("dry_run"):
        shown = [path for path in changes if not path.endswith("rsi.py")]
        lines += [redact(unified_diff(plan.original(path), changes[path] or "", names[path])) for path in shown]
    else:
        plan.apply()
    lines = lines or [call.say("No file changed. ¦ 没有文件改动。")]
    return Reply({"files": list(names.values()), "notes": notes}, "\n".join(lines + notes), failed)


def change_sign(path: str, text: str | None) -> str:
    if text is None:
        return "-"
    return "~" if os.path.exists(path) else "+"


# ---- What is made from the store -------------------------------------------------------------------------------------

BLOCK_CHARS = 8000  # of prohibitions in AGENTS.md; Codex reads 32 KiB of that file in all
BLOCK_RULE_CHARS = 1000  # of each
MAX_RULE_FILES = 200  # in a host's rules folder
OUR_RULE_FILE = r"rsi-(?:prohibition-.*|decisions|catalog|tree)\.mdc"  # the last three are rsi-boot's
BOOKKEEPING = word_set(  # fields that mean nothing outside the store
    """id type title status path created_at updated_at nominated_at seen source position passage cites refs supersedes
    replaces routine terms imported edited extra"""
)
AGENTS_IMPORT = "@AGENTS.md"
COPIED = "<!-- Written by rsi.py sync; edit the memory in .rsi/ instead. -->"
GUIDE = (
    "## Repository memory\n\nKept by rsi.py in `.rsi/`; this block is generated. If no memory came with the prompt, call "
    "`rsi_recall` before a task. Save a lasting rule with `rsi_knowledge_add`, and report with `rsi_feedback`. ¦ "
    "## 仓库记忆\n\n由 rsi.py 保存在 `.rsi/`，本块为自动生成。若提示中没有附带记忆，请在任务开始前调用 `rsi_recall`。"
    "长期规则用 `rsi_knowledge_add` 保存，效果用 `rsi_feedback` 反馈。"
)


def open_store(workspace: Workspace, clock: Callable[[], float] = time.time) -> Store:
    return Store(workspace, clock, sync_if_set_up)


def sync_if_set_up(store: Store) -> None:
    """The write path's last step. A repository that never asked for the hosts' files gets none."""
    plan = Plan(store.workspace)
    hosts = installed_hosts(store.workspace)
    if hosts or BLOCK_BEGIN in plan.read(store.workspace.file("AGENTS.md")):
        plan_sync(plan, store, hosts)
        plan.apply()


@operation("Rewrite the AGENTS.md block, the hosts' rule files and their copies of skills.", command=Command("sync"))
def run_sync(call: Call) -> Reply:
    plan = Plan(call.store.workspace)
    plan_sync(plan, call.store, installed_hosts(call.store.workspace))
    notes = unreadable_shared_files(call.store.index)
    if notes:
        notes.append(call.say("Until that is fixed, no rule is taken out. ¦ 修复之前，不会移除任何规则。"))
    return plan_reply(call, plan, notes, failed=bool(notes))


def plan_sync(plan: Plan, store: Store, hosts: list[Host]) -> None:
    """These files are tracked, so they depend on nothing personal, the locale included."""
    workspace = store.workspace
    shared = shared_memories(store)
    prohibitions = [memory for memory in shared if memory.type == "prohibition"]
    skills = [memory for memory in shared if memory.type == "skill"]
    lang = as_text(read_project_settings(workspace.path("config.yaml")).get("lang"))
    agents_file = workspace.file("AGENTS.md")
    unreadable = unreadable_shared_files(store.index)  # then nothing is taken out, so that their last good text stays
    listed = listed_rules(plan.read(agents_file)) if unreadable else []
    plan.set_block(agents_file, BLOCK_BEGIN, BLOCK_END, agents_block(prohibitions, lang, listed))
    for path in files_needing_import(plan):
        plan.set_block(path, BLOCK_BEGIN, BLOCK_END, AGENTS_IMPORT)
    if not unreadable:
        remove_copies(plan)
    for host in hosts or hosts_in_use(workspace):
        plan_rule_files(plan, host, prohibitions)
    for folder in unique(host.skills_folder for host in hosts):
        plan_skills(plan, folder, skills)


def plan_unsync(plan: Plan) -> None:
    """Take out all that `plan_sync` made."""
    for path in (plan.workspace.file("AGENTS.md"), *files_needing_import(plan)):
        plan.remove_block(path, BLOCK_BEGIN, BLOCK_END)
    remove_copies(plan)


def shared_memories(store: Store) -> list[Memory]:
    """The team's prohibitions and skills, in the same order in every clone. Those with a guard come first."""
    memories = store.all(LIVE, types=SYNCED_TYPES)
    hidden = store.index.superseded()
    shared = [memory for memory in memories if not memory.personal and memory.id not in hidden]
    return sorted(shared, key=lambda memory: (not memory.guards, memory.id))


def hosts_in_use(workspace: Workspace) -> list[Host]:
    """Those whose folder the repository has, whether or not we are set up in it."""
    return [host for host in HOSTS.values() if not host.per_user and os.path.isdir(f"{workspace.root}/{host.folder}")]


def unreadable_shared_files(index: Index) -> list[str]:
    """The problem of each active, shared prohibition or skill that cannot be read."""
    return [
        note.problem
        for number, note in index.notes.items()
        if not index.ids[number] and index.type_of(number) in SYNCED_TYPES and is_shared_and_active(index.paths[number])
    ]


def listed_rules(agents_text: str) -> list[str]:
    return re.findall(r"(?m)^- (.*)", agents_text.partition(BLOCK_BEGIN)[2].partition(BLOCK_END)[0])


def agents_block(prohibitions: list[Memory], lang: str, kept: list[str]) -> str:
    """A rule cannot end the block: a zero-width space breaks any comment that it holds."""
    statements = [one_line(m.statement, BLOCK_RULE_CHARS) for m in prohibitions if source_file(m) != "AGENTS.md"]
    rules = unique([*kept, *(statement.replace("<!--", "<!-\u200b-") for statement in statements)])
    listed = "".join(f"\n- {rule}" for rule in rules)
    if len(listed) >= BLOCK_CHARS:
        listed = listed[:BLOCK_CHARS].rpartition("\n")[0]
        more = "\n\n{} more are in `.rsi/memory/prohibitions/`. ¦ \n\n另有 {} 条，见 `.rsi/memory/prohibitions/`。"
        listed += translate(lang, more, len(rules) - listed.count("\n"))
    if not listed:
        return translate(lang, GUIDE)
    return translate(lang, GUIDE) + translate(lang, "\n\nProhibitions:\n ¦ \n\n禁止项：\n") + listed


def files_needing_import(plan: Plan) -> Iterator[str]:
    """The rule files that a host loads in place of AGENTS.md, unless their author has imported it."""
    for name in unique(host.loads.import_into for host in HOSTS.values() if host.loads.import_into):
        path = plan.workspace.file(name)
        text = "" if path == plan.workspace.file("AGENTS.md") else plan.read(path)
        if text and (BLOCK_BEGIN in text or "AGENTS.md" not in map(os.path.normpath, imports_in(text))):
            yield path


def generated_rule_files(workspace: Workspace) -> Iterator[str]:
    for folder in filter(None, (host.rules_folder for host in HOSTS.values())):
        for name in list_folder(workspace.file(folder)):
            if re.fullmatch(OUR_RULE_FILE, name):
                yield f"{folder}/{name}"


def remove_copies(plan: Plan) -> None:
    """Our rule files and skills, in every host's folders. Those that are still wanted are then written again."""
    workspace = plan.workspace
    for name in generated_rule_files(workspace):
        plan.remove(workspace.file(name))
    for folder in unique(host.skills_folder for host in HOSTS.values() if host.skills_folder):
        for name in list_folder(f"{workspace.root}/{folder}"):
            with suppress(Error):  # a link to a skill elsewhere is the user's
                path = workspace.file(f"{folder}/{name}/SKILL.md")
                if COPIED in plan.read(path):
                    plan.remove(path)


def plan_rule_files(plan: Plan, host: Host, prohibitions: list[Memory]) -> None:
    if not host.rules_folder:
        return
    for memory in prohibitions[:MAX_RULE_FILES]:
        if not source_file(memory).startswith(host.folder):  # else it came from that host's own rules
            front = dump_yaml({"description": memory.title, "alwaysApply": True})
            path = plan.workspace.file(f"{host.rules_folder}/rsi-prohibition-{slug(memory.id[:8])}.mdc")
            plan.write(path, f"---\n{front}---\n{memory.statement}\n")


def plan_skills(plan: Plan, folder: str, skills: list[Memory]) -> None:
    """Copies for a host's own folder, if it has one. A skill of the user's with the same name is left alone."""
    if not folder:
        return
    for skill in skills:
        path = plan.workspace.file(f"{folder}/{skill.skill_name}/SKILL.md")
        if not plan.read(path) or COPIED in plan.read(path):
            plan.write(path, skill_copy(plan.workspace, skill))


def skill_copy(workspace: Workspace, skill: Memory) -> str:
    text = f"---\n{dump_yaml(skill_front_matter(workspace, skill))}---\n{skill.content}\n"
    home = os.path.dirname(skill.path)
    if skill.path.endswith(SKILL_FILES) and len(files_at(workspace.shared, home)) > 1:
        text += f"\nIts other files are in `.rsi/{home}/`.\n"
    return f"{text}\n{COPIED}\n"


def skill_front_matter(workspace: Workspace, skill: Memory) -> Json:
    """Every field of its author's, each where hosts look for it."""
    written, _ = read_front_matter(skill.path, read_text(workspace.path(skill.path)))
    fields = {**skill.fields, **workspace.mask(without(written, "metadata", "content", "body"))}
    fields = without(fields, "name", "description", *BOOKKEEPING)
    on_top = {key: value for key, value in fields.items() if key in written or key in SKILL_KEYS}
    front = {"name": skill.skill_name, "description": skill.text("description") or skill.title, **on_top}
    return {**front, **non_empty({"metadata": without(fields, *on_top)})}


# ======================================================================================================================
# Conflicts and health: memories that contradict, are disputed or have lost their source
#
# Scans open a `Finding`, recall warns of it, and a person or an agent resolves it. `retire` archives a memory and closes
# its findings.
# ======================================================================================================================

# ---- Findings --------------------------------------------------------------------------------------------------------

OPEN = "open"
AWAITING_EDIT = "awaiting_edit"
SNOOZED = "snoozed"
RESOLVED = "resolved"
VANISHED = "gone"  # the resolution of a finding whose cause is no more
FLAGS_SHOWN = 3  # warnings beside one memory
RESOLUTION_EFFECTS = {
    "user_wins": "the rule file is right: archive the memory ¦ 以规则文件为准：归档该记忆",
    "memory_wins": "the memory is right: edit the rule file, and this closes ¦ 以记忆为准：修改规则文件后自动关闭",
    "keep_item": "keep the newer memory and archive the other ¦ 保留较新的记忆，归档另一条",
    "keep_peer": "keep the older memory and archive the other ¦ 保留较早的记忆，归档另一条",
    "coexist": "both hold: change nothing ¦ 两者并存：不做改动",
    "archive": "retire the memory ¦ 归档该记忆",
    "revise": "closes when the memory is next updated ¦ 下次更新该记忆时关闭",
    "keep": "the memory is right as it is ¦ 记忆无误，保持不变",
    "snooze": "ask again in 7 days ¦ 7 天后再提醒",
}


@record
class Finding:
    """What became of something that a scan found. The names are those of the saved file and of the tools' results."""

    FILE = ""

    id: str = ""  # derived from what was found, so that the next scan knows it
    status: str = ""
    detected_at: str = ""
    resolution: str | None = None
    resolved_at: str | None = None
    resolution_note: str | None = None
    note: str | None = None
    snooze_until: str | None = None

    def memory_ids(self) -> list[str]:
        raise NotImplementedError

    def warning(self) -> str:
        """What recall shows beside its memories, in both languages; "" for nothing."""
        raise NotImplementedError

    def status_after(self, resolution: str) -> str:
        raise NotImplementedError

    def is_settled_for(self, found: Finding, now: str) -> bool:
        """Whether what was decided still answers the same thing, found again."""
        raise NotImplementedError

    def resolve(self, resolution: str, now: str) -> None:
        self.status = self.status_after(resolution)
        self.resolution = resolution
        self.resolved_at = now


@record
class Conflict(Finding):
    """A memory, the item, against an older one, the peer, or against a rule file. Callers read its resolution in `status`."""

    FILE = CONFLICTS_FILE

    item_id: str = ""
    item_title: str = ""
    item_source: str = ""
    peer_id: str = ""
    user_rule_path: str = ""
    user_rule_excerpt: str = ""  # the other side, whichever it is
    conflict_type: str = ""

    def memory_ids(self) -> list[str]:
        return as_texts([self.item_id, self.peer_id])

    def warning(self) -> str:
        explain = f"rsi_conflicts explain {self.id[:8]}"
        return f"in conflict: {explain} ¦ 存在冲突：{explain}" if self.status == OPEN else ""

    def status_after(self, resolution: str) -> str:
        return "closed" if resolution == VANISHED else resolution

    def is_settled_for(self, found: Finding, now: str) -> bool:
        return self.status in (OPEN, "memory_wins", "coexist")  # after the others, one side should be gone

    def options(self) -> tuple[str, ...]:
        return ("keep_item", "keep_peer", "coexist") if self.peer_id else ("user_wins", "memory_wins", "coexist")


@record
class Symptom:
    """A complaint about a memory, or else the `reason` that it is stale."""

    polarity: str | None = None  # "opposite" if the complaint contradicts the memory, else "neutral"
    comment_excerpt: str | None = None
    ts: str | None = None
    reason: str | None = None


@record
class Ailment(Finding):
    """A memory that feedback disputes, whose kind is "incorrect", or one with a "stale_source"."""

    FILE = HEALTH_FILE
    LISTS = {"evidence": Symptom}

    memory_id: str = ""
    title: str = ""
    kind: str = ""
    recommended: str = ""
    evidence: list[Symptom] = []
    evidence_count: int = 0

    def memory_ids(self) -> list[str]:
        return as_texts(self.memory_id)

    def warning(self) -> str:
        """Recall sees a stale source by itself."""
        if self.kind != "incorrect" or self.status not in (OPEN, AWAITING_EDIT):
            return ""
        explain = f"rsi_memory_health explain {self.id[:8]}"
        return f"disputed by feedback: {explain} ¦ 被反馈质疑：{explain}"

    def status_after(self, resolution: str) -> str:
        return {"revise": AWAITING_EDIT, "snooze": SNOOZED}.get(resolution, RESOLVED)

    def is_settled_for(self, found: Finding, now: str) -> bool:
        if self.status == SNOOZED:
            return as_text(self.snooze_until) > now
        more_evidence = isinstance(found, Ailment) and len(found.evidence) > len(self.evidence)
        return self.resolution != VANISHED and not (self.status == RESOLVED and more_evidence)


@record
class ScanResult:
    opened: list[str] = []
    refreshed: int = 0
    closed: int = 0


if TYPE_CHECKING:
    F = TypeVar("F", bound=Finding)


def load_findings(store: Store, kind: type[F]) -> dict[str, F]:
    saved = {key: from_saved(kind, row) for key, row in store.workspace.load(kind.FILE).items()}
    return {
        key: finding for key, finding in saved.items() if finding.id == key and finding.status and finding.memory_ids()
    }


@contextmanager
def editing_findings(store: Store, kind: type[F]) -> Iterator[dict[str, F]]:
    """The findings, to change in place. They are saved with the warnings that recall shows."""
    with store.writing():
        findings = load_findings(store, kind)
        yield findings
        flags: dict[str, list[str]] = {}
        for finding in filter(kind.warning, findings.values()):
            for identity in finding.memory_ids():
                flags[identity] = [*flags.get(identity, []), finding.warning()][-FLAGS_SHOWN:]
        if findings or os.path.exists(store.workspace.path(kind.FILE)):
            rows = {key: to_saved(finding) for key, finding in findings.items()}
            store.workspace.save(kind.FILE, {**store.scrub(rows), "flags": flags})


def open_findings(findings: dict[str, F], found: dict[str, F], now: str) -> list[str]:
    """Add what is new, and give its ids. A decision on the same evidence stands."""
    opened = []
    for key, finding in found.items():
        old = findings.get(key)
        if old and old.is_settled_for(finding, now):
            findings[key] = replace(finding, **{name: getattr(old, name) for name in vars(Finding())})
        else:
            findings[key] = replace(finding, status=OPEN, detected_at=now)
            opened.append(key)
    return opened


def record_scan(store: Store, kind: type[F], found: dict[str, F]) -> ScanResult:
    """After a scan of everything: open what is new, and close what is gone."""
    with editing_findings(store, kind) as findings:
        opened = open_findings(findings, found, store.now())
        result = ScanResult(opened, refreshed=len(found) - len(opened))
        for key, finding in findings.items():
            if key not in found and finding.status in (OPEN, AWAITING_EDIT, SNOOZED, "memory_wins"):
                finding.resolve(VANISHED, store.now())
                result.closed += 1
    return result


def displaced_guards(store: Store, memory: Memory) -> list[Memory]:
    """The guards that are off for as long as this memory, which supersedes them, is active."""
    return [old for old in store.find_each(memory.texts("supersedes")) if old.guards and old.status == ACTIVE]


def touches_guards(store: Store, memory: Memory) -> bool:
    """Whether a guard comes or goes with this memory."""
    return bool(memory.guards or displaced_guards(store, memory))


def retire(call: Call, identity: str, deciding: str = "") -> Memory:
    """Archive a memory, with whatever confirming that takes, and close the findings about it but the one being decided."""
    store = call.store
    with store.writing():
        memory = store.get(identity)
        if memory.status == ARCHIVED:
            raise Error("{} is archived already ¦ {} 已经归档", memory.id, code="not_found")
        question = "Retire this? ¦ 归档这条记忆？"
        if memory.status == ACTIVE and touches_guards(store, memory):
            call.confirm_guard_change(question, [memory], f"knowledge delete {memory.id[:8]}")
        else:
            call.confirm_change(question, [memory])
        archived = store.archive(memory, "delete", call.by)
        for kind in (Conflict, Ailment):
            with editing_findings(store, kind) as findings:
                for finding in findings.values():
                    if memory.id in finding.memory_ids() and finding.id != deciding:
                        finding.resolve(VANISHED, store.now())
        return archived


# ---- Conflicts: the same subject, the opposite polarity --------------------------------------------------------------

COMPARED_TYPES = (*RULES, "documentation")
DIRECTIVE = (
    r"(?i)\b(?:use[sd]?|using|always|must|should|prefer\w*|only|instead|please|allowed|with)\b|一律|统一|必须|应该"
    r"|总是|始终|可以|允许|[使采改]?用(?![户例于])|[请要]"
)
SCOPE_WORD = r"(?i)\b(?:here|ever|repo\w*|project|going forward)\b|本项目|本仓库|以后|今后|记住"  # no part of a subject
# Things of which a project chooses one, between semicolons.
RIVALS = """npm pnpm yarn bun; pip poetry uv pipenv conda; tab space 空格; pytest unittest; jest vitest mocha; maven gradle;
camelcase snakecase kebabcase 驼峰; mysql postgresql sqlite mongodb; react vue angular svelte; rebase merge; single double;
单引 双引; 中文 英文; english chinese; webpack vite; requests httpx; prettier biome; black yapf"""
MAX_STANCES = 8  # clauses of one memory
COMPARED = 40  # texts that share a rare term with one text and are compared with it; keeps a scan linear
EXTRA_TERMS = 3  # that a subject may have beyond another's and still be about it
SAME_SUBJECT = 0.7  # overlap
SAME_SUBJECT_OF_RIVALS = 0.5


@record
class Stance:
    positive: bool
    subject: frozenset[str]
    implied: bool = False  # "use pnpm" implies "not npm"


@cache
def rivals() -> dict[str, frozenset[str]]:
    families = [frozenset(map(stem, family.split())) for family in RIVALS.split(";")]
    return {member: family for family in families for member in family}


def stances_in(clauses: list[Clause]) -> list[Stance]:
    favoured = key_terms(" ".join(clause.text for clause in clauses if clause.positive))
    stances = []
    for clause in clauses[:MAX_STANCES]:
        subject = subject_of(clause.text)
        directs = re.search(DIRECTIVE, clause.text)
        if len(subject) > 1 or (subject and (directs or not clause.positive)):
            stances.append(Stance(clause.positive, subject))
        if clause.positive and directs:
            stances += implied_stances(subject, favoured)
    return stances


RECOMMENDING_WORD = r"(?i)\b(?:use|always|must|prefer)\b|必须|使用|一律"


def memory_clauses(memory: Memory) -> list[Clause]:
    """As `split_clauses`. A prohibition that only names a thing, as a title may, speaks against it."""
    text = memory.content
    if memory.titled:
        text = re.sub(r"^(禁止|Never|Don't)[:：] ?", r"\1 ", memory.title) + ". " + text
    clauses = split_clauses(text)
    if memory.type == "prohibition" and clauses and not re.search(RECOMMENDING_WORD, clauses[0].text):
        clauses[0].positive = False
    return clauses


def stances_of(memory: Memory) -> list[Stance]:
    return stances_in(memory_clauses(memory))


def subject_of(clause: str) -> frozenset[str]:
    for filler in (NEGATION, DIRECTIVE, SCOPE_WORD):
        clause = re.sub(filler, " ", clause)
    return key_terms(re.sub(r"(?i)(?<=[a-z])[_ -]?case\b", "case", clause))  # "snake case" is one word


def implied_stances(subject: frozenset[str], favoured: frozenset[str]) -> Iterator[Stance]:
    for chosen in sorted(subject & rivals().keys()):
        for other in sorted(rivals()[chosen] - favoured - {chosen}):
            yield Stance(False, subject - {chosen} | {other}, implied=True)


def opposed(against: Stance, favour: Stance) -> bool:
    named = against.subject & rivals().keys()
    if against.positive or not favour.positive or named - favour.subject:
        return False
    covers = against.subject <= favour.subject and len(favour.subject) <= len(against.subject) + EXTRA_TERMS
    if covers and (named or len(against.subject) > 1):
        return True
    return overlap(against.subject, favour.subject) >= (SAME_SUBJECT_OF_RIVALS if named else SAME_SUBJECT)


def clash(first: list[Stance], second: list[Stance]) -> bool:
    return any(opposed(one, other) or opposed(other, one) for one in first for other in second)


def likely_pairs(probes: list[frozenset[str]], texts: list[frozenset[str]]) -> Iterator[tuple[int, int]]:
    """For each probe, the texts that hold one of its two rarest terms. The two lists may be the same."""
    holders: dict[str, list[int]] = {}
    for number, terms in enumerate(texts):
        for term in terms:
            holders.setdefault(term, []).append(number)
    least = 2 if probes is texts else 1  # holders; a text holds its own terms
    for number, terms in enumerate(probes):
        rarest = sorted((len(holders[term]), term) for term in terms if len(holders.get(term, ())) >= least)
        for other in {other for _, term in rarest[:2] for other in holders[term][:COMPARED]}:
            yield number, other


def opposing_pairs(memories: list[Memory]) -> Iterator[tuple[int, int]]:
    """The positions of two memories that take opposite sides, the lower first."""
    sides: dict[bool, list[tuple[int, Stance]]] = {False: [], True: []}
    for number, memory in enumerate(memories):
        for stance in stances_of(memory):
            sides[stance.positive].append((number, stance))
    for one, other in likely_pairs([s.subject for _, s in sides[False]], [s.subject for _, s in sides[True]]):
        opponent, against = sides[False][one]
        supporter, favour = sides[True][other]
        if opposed(against, favour):
            yield min(opponent, supporter), max(opponent, supporter)


def find_conflicts(memories: list[Memory], others: list[Memory]) -> dict[str, Conflict]:
    """Conflicts among the memories, and between them and the others."""
    everyone = memories + others
    found = {}
    for first, second in opposing_pairs(everyone):
        if first < len(memories) and can_conflict(everyone[first], everyone[second]):
            conflict = conflict_between(everyone[first], everyone[second])
            found[conflict.id] = conflict
    return found


def can_conflict(one: Memory, other: Memory) -> bool:
    if one.id == other.id or essence(one.content) == essence(other.content):
        return False
    if one.id in other.texts("supersedes") or other.id in one.texts("supersedes"):
        return False
    return not (one.texts("paths") and other.texts("paths")) or one.texts("paths") == other.texts("paths")


def conflict_between(item: Memory, peer: Memory) -> Conflict:
    if peer.id and (peer.text("created_at"), peer.id) > (item.text("created_at"), item.id):
        item, peer = peer, item
    return Conflict(
        id=derived_id(*sorted([bare_letters(item.statement), bare_letters(peer.statement)])),
        item_id=item.id,
        item_title=item.title,
        item_source=item.text("source"),
        peer_id=peer.id,
        user_rule_path="" if peer.id else peer.path,
        user_rule_excerpt=one_line(peer.statement, 300),
        conflict_type="incoherent" if peer.id else "contradiction",
    )


def rule_file_passages(workspace: Workspace) -> Iterator[Memory]:
    """The rules in the user's own rule files, each as a memory without an id."""
    for path in filter(is_rule_file, repository_files(workspace)):
        with suppress(Error, OSError):
            for passage in split_passages(read_text(workspace.file(path))):
                yield Memory("", "convention", ACTIVE, "", workspace.scrub(passage.text), path=path)


def scan_conflicts(store: Store) -> Json:
    memories = store.all(LIVE, types=COMPARED_TYPES)
    rules = list(rule_file_passages(store.workspace))
    hidden = store.index.superseded()
    found = find_conflicts([memory for memory in memories if memory.id not in hidden], rules)
    result = record_scan(store, Conflict, found)
    return {
        "scanned": len({rule.path for rule in rules}),
        "detected": len(result.opened),
        "closed": result.closed,
        "version_detected": len([key for key in result.opened if found[key].peer_id]),
    }


def conflicts_with(store: Store, memory: Memory) -> list[Memory]:
    """The active memories that one memory contradicts. If it is active too, the conflicts are opened."""
    if memory.type not in COMPARED_TYPES:
        return []
    peers = possible_opponents(store, memory)
    found = find_conflicts([memory], peers)
    if found and memory.status == ACTIVE:
        with editing_findings(store, Conflict) as findings:
            open_findings(findings, found, store.now())
    ids = {identity for conflict in found.values() for identity in conflict.memory_ids()} - {memory.id}
    return [peer for peer in peers if peer.id in ids]


def possible_opponents(store: Store, memory: Memory) -> list[Memory]:
    """Those that are like it, and those that name a rival of what it chooses."""
    implied = [term for stance in stances_of(memory) if stance.implied for term in sorted(stance.subject)]
    hits = search_memories(store, memory.statement[:COMPARED_CHARS], COMPARED_HITS)
    hits += search_memories(store, " ".join(implied), COMPARED_HITS)
    return list({hit.memory.id: hit.memory for hit in hits}.values())


CONFLICTS_TOOL = tool_with_actions(
    "rsi_conflicts",
    "Find and settle contradictions among memories and rule files.",
    INERT_RUN_ID,
    command=Command("conflicts", positional=["action"], optional=["conflict_id", "resolution"]),
)
CONFLICT_ID = Text("conflict_id", "the conflict's id, or its beginning")
RESOLUTION_NOTE_HELP = "a note to keep with the resolution"


@operation(
    "List the conflicts.",
    Text("status", 'only those with this status, by default open; or "all"'),
    Number("limit", "how many to list, by default 100", most=200),
    Number("offset", "how many to pass over", least=0),
    action=(CONFLICTS_TOOL, "list"),
)
def run_conflict_list(call: Call) -> Reply:
    status = call.text("status") or OPEN
    conflicts = [
        conflict for conflict in load_findings(call.store, Conflict).values() if status in ("all", conflict.status)
    ]
    page = conflicts[call.number("offset") :][: call.number("limit", 100)]
    rows = [{"resolved_at": None, "resolution_note": None, **to_saved(conflict)} for conflict in page]
    return Reply({"data": {"count": len(conflicts), "conflicts": rows}})


@operation("Look for conflicts now.", action=(CONFLICTS_TOOL, "scan"))
def run_conflict_scan(call: Call) -> Reply:
    return Reply({"data": scan_conflicts(call.store)})


@operation(
    "Show both sides of a conflict, and the ways to settle it.",
    replace(CONFLICT_ID, required=True),
    action=(CONFLICTS_TOOL, "explain"),
)
def run_conflict_explain(call: Call) -> Reply:
    conflict = find_by_prefix(load_findings(call.store, Conflict), call.text("conflict_id"))
    memory = call.store.get(conflict.item_id)
    item = {
        "role": "item",
        "item_id": conflict.item_id,
        **memory_row(memory, "status", "source"),
        "excerpt": one_line(memory.content, 300),
    }
    peer = {
        "role": "peer",
        "item_id": conflict.peer_id,
        "title": "",
        "excerpt": conflict.user_rule_excerpt,
        "source": conflict.user_rule_path,
        "status": ACTIVE,
    }
    options = [
        {"id": name, "resolution": name, "label": name, "effect": call.say(RESOLUTION_EFFECTS[name])}
        for name in conflict.options()
    ]
    impact = {"recall": call.say("marked as in conflict until resolved ¦ 解决之前，召回时会标注冲突")}
    data = {**to_saved(conflict), "sides": [item, peer], "impact": impact, "options": options}
    return Reply({"data": {**data, **pretended_recommendation(options)}})


@operation(
    "Settle a conflict, or several.",
    CONFLICT_ID,
    Choice("resolution", "how to settle it", choices=("user_wins", "memory_wins", "coexist", "keep_peer", "keep_item")),
    Text("note", RESOLUTION_NOTE_HELP, longest=500),
    JsonObjects("decisions", "several at once, as a JSON list", hint="{conflict_id,resolution}"),
    action=(CONFLICTS_TOOL, "resolve"),
)
def run_conflict_resolve(call: Call) -> Reply:
    if not call.arguments.get("decisions"):
        return Reply({"data": resolve_conflict(call, call.arguments)})
    resolved = []
    failed = []
    for decision in call.json_objects("decisions"):
        try:
            resolved.append(resolve_conflict(replace(call), decision))  # a copy, so that a yes counts for one only
        except Error as error:
            failed.append({"conflict_id": decision.get("conflict_id"), "reason": call.say("{}", error)})
    return Reply({"data": {"resolved": resolved, "failed": failed}}, failed=bool(failed))


def resolve_conflict(call: Call, decision: Json) -> Json:
    store = call.store
    choice = as_text(decision.get("resolution"))
    with store.writing():
        conflict = find_by_prefix(load_findings(store, Conflict), as_text(decision.get("conflict_id")))
        if choice not in conflict.options() or conflict.status != OPEN:
            message = "resolution must be one of {}, for an open conflict ¦ 冲突须未解决，且 resolution 为 {} 之一"
            raise Error(message, ", ".join(conflict.options()))
        losers = {"user_wins": conflict.item_id, "keep_peer": conflict.item_id, "keep_item": conflict.peer_id}
        loser = store.find(losers.get(choice, ""))
        if loser and loser.status != ARCHIVED:
            retire(call, loser.id, conflict.id)
        with editing_findings(store, Conflict) as conflicts:
            conflicts[conflict.id].resolve(choice, store.now())
            conflicts[conflict.id].resolution_note = as_text(decision.get("note"))
    return {"conflict_id": conflict.id, "resolution": choice, "guidance": call.say(RESOLUTION_EFFECTS[choice])}


# ---- Health: memories that feedback disputes, or whose source has gone -----------------------------------------------

DISPUTE_WINDOW = 14 * DAY
SNOOZE = 7 * DAY
VAGUE_DISPUTES = 3  # complaints that open a finding although none of them says the opposite
AGREEING_OVERLAP = 0.5  # at which a comment takes a memory's own side
HEALTH_RESOLUTIONS = ("archive", "revise", "keep", "snooze")


def scan_health(store: Store) -> ScanResult:
    memories = {memory.id: memory for memory in store.all(LIVE)}
    disputes = recent_disputes(store, memories)
    found = []
    for memory in memories.values():
        evidence = disputes.get(memory.id, [])
        opposite = [symptom for symptom in evidence if symptom.polarity == "opposite"]
        if opposite or len(evidence) >= VAGUE_DISPUTES:
            found.append(new_ailment(memory, "incorrect", "archive" if len(opposite) > 1 else "revise", evidence))
        if reason := staleness(store, memory):
            found.append(new_ailment(memory, "stale_source", "revise", [Symptom(reason=reason)]))
    return record_scan(store, Ailment, {ailment.id: ailment for ailment in found})


def new_ailment(memory: Memory, kind: str, advice: str, evidence: list[Symptom]) -> Ailment:
    return Ailment(
        id=derived_id(memory.id, kind),
        memory_id=memory.id,
        title=memory.title,
        kind=kind,
        recommended=advice,
        evidence=evidence,
        evidence_count=len(evidence),
    )


def recent_disputes(store: Store, memories: dict[str, Memory]) -> dict[str, list[Symptom]]:
    """For each memory, the complaints since it was last edited."""
    disputes: dict[str, list[Symptom]] = {}
    for feedback in store.log.feedback_since(store.clock() - DISPUTE_WINDOW):
        if not feedback.comment or feedback.verdict >= 0:
            continue
        for memory in filter(None, map(memories.get, feedback.about)):
            if feedback.ts >= store.edited_at(memory) and (polarity := dispute_polarity(feedback, memory)):
                symptom = Symptom(polarity, one_line(feedback.comment, 200), feedback.ts)
                disputes.setdefault(memory.id, []).append(symptom)
    return disputes


def dispute_polarity(feedback: LogEntry, memory: Memory) -> str:
    """How a complaint stands to a memory: "opposite", "neutral", or "" if it agrees or is about something else."""
    said = stances_in(split_clauses(feedback.comment))
    held = stances_of(memory)
    if clash(said, held):
        return "opposite"
    if any(a.positive == b.positive and overlap(a.subject, b.subject) >= AGREEING_OVERLAP for a in said for b in held):
        return ""
    singled_out = feedback.ids or len(feedback.retrieved) == 1
    return "neutral" if singled_out or key_terms(feedback.comment) & key_terms(memory.statement) else ""


def note_revision(store: Store, memory: Memory) -> None:
    """The findings that waited for this memory to be edited are resolved by that."""
    with editing_findings(store, Ailment) as ailments:
        for ailment in ailments.values():
            if ailment.memory_id == memory.id and ailment.status == AWAITING_EDIT:
                ailment.status = RESOLVED


HEALTH_TOOL = tool_with_actions(
    "rsi_memory_health",
    "Find and settle memories that are disputed or whose source is gone.",
    command=Command("health", positional=["action"], optional=["finding_id", "resolution"]),
)
FINDING_ID = Text("finding_id", "the finding's id, or its beginning", required=True)


@operation(
    "List the findings, and the files that cannot be read.",
    Choice("status", "only those with this status", choices=(OPEN, AWAITING_EDIT, SNOOZED, RESOLVED)),
    action=(HEALTH_TOOL, "list"),
)
def run_health_list(call: Call) -> Reply:
    wanted = as_texts(call.text("status")) or [OPEN, AWAITING_EDIT]
    rows = [to_saved(ailment) for ailment in load_findings(call.store, Ailment).values() if ailment.status in wanted]
    return Reply({"findings": rows[:200], "unreadable": call.store.refresh().problems()})


@operation("Look for disputed and stale memories now.", action=(HEALTH_TOOL, "scan"))
def run_health_scan(call: Call) -> Reply:
    result = scan_health(call.store)
    counts = {"opened": len(result.opened), "refreshed": result.refreshed, "closed": result.closed}
    return Reply({**counts, "finding_ids": result.opened, "unreadable": call.store.refresh().problems()})


@operation("Show a finding's evidence, and the ways to settle it.", FINDING_ID, action=(HEALTH_TOOL, "explain"))
def run_health_explain(call: Call) -> Reply:
    ailment = find_by_prefix(load_findings(call.store, Ailment), call.text("finding_id"))
    memory = memory_row(call.store.get(ailment.memory_id), "type", "brief")
    options = [{"resolution": name, "effect": call.say(RESOLUTION_EFFECTS[name])} for name in HEALTH_RESOLUTIONS]
    return Reply({"finding": to_saved(ailment), "memory": {**memory, "excerpt": memory["brief"]}, "options": options})


@operation(
    "Settle a finding.",
    FINDING_ID,
    Choice("resolution", "how to settle it", required=True, choices=HEALTH_RESOLUTIONS),
    Text("note", RESOLUTION_NOTE_HELP, longest=200),
    action=(HEALTH_TOOL, "resolve"),
)
def run_health_resolve(call: Call) -> Reply:
    store = call.store
    choice = call.text("resolution")
    with store.writing():
        ailment = find_by_prefix(load_findings(store, Ailment), call.text("finding_id"))
        archived = {"archived_id": ailment.memory_id} if choice == "archive" else {}
        if archived and store.get(ailment.memory_id).status != ARCHIVED:
            retire(call, ailment.memory_id, ailment.id)
        ailment.resolve(choice, store.now())
        ailment.note = call.text("note")
        ailment.snooze_until = iso_time(store.clock() + SNOOZE)
        with editing_findings(store, Ailment) as ailments:
            ailments[ailment.id] = ailment
    return Reply({"finding_id": ailment.id, "state": ailment.status, "resolution": choice, **archived})


# ======================================================================================================================
# Candidates: what rsi.py itself proposes to remember
#
# `nominate` keeps a `Draft` for review unless the store knows it already. `save_draft` saves one without that question.
# ======================================================================================================================

MAX_SAID = 4000  # characters of a message that are read, or kept in a trace; the rest of a long one is pasted material
TRACES = ".rsi/sources/"
RESTATING_OVERLAP = 0.25  # from which a memory is checked for saying the same in other words


@record
class Draft:
    """A memory that is not saved yet."""

    type: str
    content: str
    title: str = ""
    fields: Json = {}
    trace: str = ""  # what led to it; the memory will cite this


def nominate(store: Store, draft: Draft) -> Memory | None:
    """Keep a candidate, unless it is known. A repeat strengthens the one that waits; a rejected one stays rejected."""
    draft = scrubbed(store, draft)
    with store.writing():
        known = known_in_any_words(store, draft.content) if draft.trace else store.same_as(draft.content)
        if not known:
            return save_draft(store, draft, PENDING, "rsi")
        if known.status == PENDING and draft.trace:
            keep_trace(store, known.id, draft.trace, known.text("source"))
            store.write(known.changed(seen=times_seen(known) + 1, nominated_at=store.now()), "repeat", "rsi")
        return None


def scrubbed(store: Store, draft: Draft) -> Draft:
    """Redacted, as the memories are with which it will be compared."""
    title, content, trace = store.scrub((draft.title, draft.content, draft.trace))
    return replace(draft, title=title, content=content, trace=trace)


def save_draft(store: Store, draft: Draft, status: str, by: str) -> Memory:
    fields = {**draft.fields, "id": draft.fields.get("id") or new_id()}
    if "created_at" in fields:
        fields["nominated_at"] = store.now()  # it was written elsewhere, and its expiry counts from now
    if draft.trace:
        fields["source"] = keep_trace(store, fields["id"], draft.trace)
    return store.add(draft.type, status, draft.title, draft.content, by, **fields)


def known_in_any_words(store: Store, content: str) -> Memory | None:
    """The memory that says this already. Other words will do if they add no subject and change no side."""
    if exact := store.same_as(content):
        return exact
    ours = stances_in(split_clauses(content))
    if not ours:
        return None
    claims = claims_of([stance for stance in ours if not stance.implied])
    for memory, _ in similar_memories(store, content, RESTATING_OVERLAP, LIVE, WAITING, RETIRED):
        if claims <= claims_of(stances_of(memory)) and memory.text("retired") not in LAPSED:
            return memory
    return None


def claims_of(stances: list[Stance]) -> set[tuple[bool, str]]:
    """Each telling term, with the side that is taken on it."""
    return {(stance.positive, term) for stance in stances for term in stance.subject - common_terms()}


def keep_trace(store: Store, identity: str, text: str, source: str = "") -> str:
    """Add a passage to the trace that `source` names, or start one for this memory. Give the citation."""
    if not source.startswith(TRACES):
        source = f"{TRACES}{slug(identity)}.md"
    quoted = "\n".join(f"> {line}" for line in text[:MAX_SAID].split("\n"))
    append_line(trace_path(store.workspace, source), f"## {store.now()}\n\n{quoted}\n")
    return source


def trace_path(workspace: Workspace, source: str) -> str:
    return workspace.path(source.removeprefix(".rsi/"))


# ---- The tool through which the host's model learns. Its actions stand with their features. --------------------------

FILE_FLAG = Text("file", "a YAML or JSON file that holds the arguments")


def read_named_file(path: str) -> str:
    if not os.path.isfile(path):
        raise Error("{} is not a file ¦ {} 不是文件", path)
    return read_text(path)


def with_arguments_from_file(given: Json) -> Json:
    if "file" not in given:
        return given
    return {**parse_yaml_map(read_named_file(given["file"]), given["file"]), **given}


LEARN_TOOL = tool_with_actions(
    "rsi_learn",
    "Learn the project: bootstrap or relearn, then each pack: open, add memories with pack_id, done. "
    "Record lessons and audits.",
    Text("id", "the id of a pack or a draft"),
    Text("pack_id", "the id of a pack", listed=False),
    LANG,
    command=Command(
        "learn",
        'Work with reading packs and lessons; "learn history --consent" learns from earlier conversations.',
        positional=["action"],
        flags=[FILE_FLAG],
        prepare=with_arguments_from_file,
    ),
)


# ======================================================================================================================
# Lessons and skills: a command that was fixed, and steps that keep recurring
#
# `learn_repairs` and `learn_routine` take the steps of a turn. An agent records a lesson of its own through rsi_learn.
# ======================================================================================================================

LOOKING = word_set(
    """ls cat head tail grep rg find pwd cd echo which wc tree less stat file du df ps sleep true test [ sort uniq awk
    sed diff printf date whoami type env jq git_status git_diff git_log git_show git_branch git_grep git_blame"""
)
SUBCOMMAND = r"[a-z][a-z:-]*|-m"  # install, test:unit
INTERPRETER = r"python|node|bash|sh$"  # its script is part of what it does


def command_shape(words: list[str]) -> str:
    """What a command does, without its arguments: "pnpm_run_lint" for `pnpm run lint --fix`."""
    program = program_of(words)
    following = words[1:3] if words[1:2] in (["run"], ["-m"], ["compose"], ["exec"]) else words[1:2]
    if not re.match(INTERPRETER, program):
        following = [word for word in following if re.fullmatch(SUBCOMMAND, word)]
    return "_".join([program, *following])


def effective_commands(line: str) -> list[list[str]]:
    """The commands of a line that do something, as against looking around."""
    try:
        commands = [unwrapped(command.words) for command in scan_commands(line[:2000])]
    except Error:
        return []
    return [words for words in commands if words and not only_looks(words)]


def only_looks(words: list[str]) -> bool:
    return words[:2] != ["sed", "-i"] and (program_of(words) in LOOKING or command_shape(words) in LOOKING)


# ---- Lessons: a command that failed and was then really fixed --------------------------------------------------------

REPAIR_STEPS = 12  # that may lie between a failure and its fix
MAX_PREPARATIONS = 2  # commands that, run first, make the same command work
MAX_FIX = 300  # characters
OUTPUT_TAIL = 4000  # characters of an output in which its error is looked for
KNOWN_ERROR = 0.8  # share of the words of a lesson's error that an output must hold
LESSONS_TRIED = 30
LESSONS_SENT = 2
EVASION = (  # ways to hide a failure or do less: "|| true", "| tail", "--no-verify"
    r"\|\| ?(?:true|:|echo)|\| ?(?:head|tail|grep|tee|cat)|; ?(?:true|echo)"
    r"|--(?:help|version|no-verify|dry-run|deselect|ignore|skip|force|collect-only)| -[hk]\b"
)
WRAPPING_LINE = (
    r"(?i)exit code|traceback|process group|</?untrusted|\(?command exited|exited with|[\W\d]*$"  # "Exit code 1"
    r"|<shellid|<exited|command: |directory: |\w+: \((?:none|empty)\)"
)
ERROR_LINE = r"(?i)error\b|not found|no such|denied|fatal|cannot|missing|unknown|错误|失败"
FAILED_TESTS = r"(?i)assert|\d+ (?:tests? )?fail|FAILED"  # the code is wrong then, and not the command
MISSING_ARGUMENT = r"(?i)missing|required|usage"


@record
class Repair:
    failure: Step
    fix: str


def learn_repairs(store: Store, earlier: list[Step], steps: list[Step]) -> Iterator[Memory | None]:
    """A fix may come a turn after its `earlier` failure."""
    whole = earlier + steps
    for at in range(len(earlier), len(whole)):
        if repair := find_repair(whole[max(at - REPAIR_STEPS, 0) : at], whole[at]):
            yield nominate(store, lesson_draft(store, repair))


def find_repair(before: list[Step], step: Step) -> Repair | None:
    """The failure that this step mends, and the fix. After an edit it was the code that changed, which is no lesson."""
    if step.kind != RAN or not effective_commands(step.text):
        return None
    between: list[str] = []
    for earlier in reversed(before):
        if earlier.kind == EDITED or (earlier.kind, earlier.text) == (RAN, step.text):
            break
        if not effective_commands(earlier.text):
            continue
        if earlier.kind == RAN:
            between.insert(0, earlier.text)
        elif earlier.kind == FAILED and (fix := fix_for(earlier, between, step.text)):
            return Repair(earlier, fix)
    return None


def fix_for(failure: Step, between: list[str], success: str) -> str:
    """What mended a failure, or "": commands that had to come first, or the first corrected form of the command."""
    error = error_signature(failure.output)
    if not error:
        return ""
    if failure.text == success and 0 < len(between) <= MAX_PREPARATIONS:
        return " && ".join([*between, success])
    corrected_before = any(corrects(failure.text, line, error) for line in between)
    return success if corrects(failure.text, success, error) and not corrected_before else ""


def corrects(wrong: str, right: str, error: str) -> bool:
    """Whether `right` does the same job another way, and does not merely do less or hide the failure."""
    if len(right) > MAX_FIX or len(re.findall(EVASION, right)) > len(re.findall(EVASION, wrong)):
        return False
    old = wrong.split()
    new = right.split()
    same_program = old[0] == new[0]
    dropped = [word for word in old if word not in new]
    added = [word for word in new if word not in old]
    if len(dropped) * 2 > len(old) or (same_program and re.search(FAILED_TESTS, error)):
        return False
    if dropped:
        return all(word == old[0] or was_at_fault(word, error, added) for word in dropped)
    return bool(added) and (not same_program or is_option(added[0]) or bool(re.search(MISSING_ARGUMENT, error)))


def was_at_fault(word: str, error: str, added: list[str]) -> bool:
    """The error names it, and it was replaced. Only an option may simply go."""
    return word in error and (bool(added) or is_option(word))


def error_signature(output: str) -> str:
    """The line of a failure's output that best names it."""
    uncoloured = re.sub(r"\x1b\[[\d;]*m", "", output[-OUTPUT_TAIL:])
    lines = [line.strip().removeprefix("Output: ") for line in uncoloured.split("\n")]
    lines = [line for line in lines if not re.match(WRAPPING_LINE, line)]
    telling = [line for line in lines if re.search(ERROR_LINE, line)] or lines[-1:]
    if not telling:
        return ""
    return one_line(telling[-1] if "Traceback" in output else telling[0], 160)


def lesson_draft(store: Store, repair: Repair) -> Draft:
    wrong = repair.failure.text
    error = error_signature(repair.failure.output)
    story = "`{}` failed with: {}\nWhat worked: `{}` ¦ `{}` 失败：{}\n有效的做法：`{}`"
    return Draft(
        "teaching_case",
        store.say(story, wrong, error, repair.fix),
        title=store.say("Run `{}`, not `{}` ¦ 用 `{}`，不要用 `{}`", one_line(repair.fix, 50), one_line(wrong, 50)),
        fields={"error_signature": error, "wrong_action": wrong, "correct_fix": repair.fix},
        trace=f"$ {wrong}\n{repair.failure.output[-600:]}\n$ {repair.fix}",
    )


def lessons_for(store: Store, output: str) -> list[Memory]:
    """The lessons whose error is in this output, whatever its numbers."""
    index = store.refresh()
    tuning = Tuning({})
    query = error_signature(output) or output[-300:]
    matches = order_matches(store, tuning, rank_query(store, Ranker(index, tuning), query), query)[:LESSONS_TRIED]
    lessons = store.readable(m.document for m in matches if index.type_of(m.document) in (*LESSONS, "pattern"))
    seen = key_terms(output[-OUTPUT_TAIL:])
    return [lesson for lesson in lessons if is_about_error(lesson, seen)][:LESSONS_SENT]


def is_about_error(lesson: Memory, seen: frozenset[str]) -> bool:
    wanted = {term for term in key_terms(lesson_error(lesson)) if not term.isdigit()}
    return bool(wanted) and len(wanted & seen) >= KNOWN_ERROR * len(wanted)


# ---- Skills: steps that worked in three conversations ----------------------------------------------------------------

ROUTINES_FILE = "state/routines.json"
MAX_ROUTINES = 300  # recent turns that are compared
MAX_ROUTINE_LINES = 20
LEAST_RUNS = 3  # conversations
RUNS_KEPT = 5  # from which a skill is written
SIMILAR_TASK = 0.1  # overlap of two tasks' words
SAME_ROUTINE = 0.6  # overlap of two routines' steps
COVERED_MEMORY = 0.2  # overlap from which a memory is checked for being replaced by a skill
SHELL_WORD = r"""(?:"[^"]*"|'[^']*'|[^ ])+"""  # as typed, with its quotes


@record
class Routine:
    """The commands that worked in one turn."""

    conversation: str = ""
    task: str = ""
    shapes: list[str] = []  # of each line; the commands of one line are joined by "+"
    lines: list[str] = []

    def lines_like(self, shapes: Sequence[str]) -> list[str]:
        """Its lines that have these shapes, in order; fewer than the shapes if some are missing."""
        rest = zip(as_texts(self.shapes), as_texts(self.lines), strict=False)
        return [line for shape in shapes if (line := next((text for held, text in rest if held == shape), ""))]


def learn_routine(store: Store, conversation: str, task: str, steps: list[Step]) -> Memory | None:
    routine = routine_of(conversation, task, steps)
    if not routine:
        return None
    with store.writing():
        saved = [*as_dicts(store.workspace.load(ROUTINES_FILE).get("routines"))[-MAX_ROUTINES:], vars(routine)]
        store.workspace.save(ROUTINES_FILE, {"routines": saved})
    peers = [peer for peer in map(partial(from_saved, Routine), saved) if has_similar_task(routine, peer)]
    shared = {tuple(shape for shape in routine.shapes if shape in peer.shapes) for peer in peers}
    for shapes in sorted(shared, key=lambda shapes: (-len(shapes), shapes)):
        runs = {peer.conversation: peer for peer in peers if len(peer.lines_like(shapes)) == len(shapes)}
        if len(runs) >= LEAST_RUNS and len(set(command_shapes(shapes))) > 1:
            return nominate_skill(store, shapes, list(runs.values())[-RUNS_KEPT:])
    return None


def routine_of(conversation: str, task: str, steps: list[Step]) -> Routine | None:
    """None unless the turn ran a few commands and ended well."""
    tried = [step for step in steps if step.kind in (RAN, FAILED) and effective_commands(step.text)]
    worked = [step.text.strip() for step in tried if step.kind == RAN and len(step.text) < 1000]
    lines = [line for line, _ in groupby(worked)]
    shapes = ["+".join(map(command_shape, effective_commands(line))) for line in lines]
    if len(command_shapes(shapes)) < 2 or len(lines) > MAX_ROUTINE_LINES or tried[-1].kind == FAILED:
        return None
    return Routine(f"{fingerprint(conversation):x}", one_line(task, 120), shapes, lines)


def command_shapes(line_shapes: Sequence[str]) -> list[str]:
    return "+".join(line_shapes).split("+")


def has_similar_task(one: Routine, other: Routine) -> bool:
    return overlap(key_terms(one.task) - common_terms(), key_terms(other.task) - common_terms()) >= SIMILAR_TASK


def nominate_skill(store: Store, shapes: tuple[str, ...], runs: list[Routine]) -> Memory | None:
    """A new skill, or a revision of the one that these steps extend."""
    lines = with_parameters([run.lines_like(shapes) for run in runs])
    steps = "\n".join(f"{number}. `{line}`" for number, line in enumerate(lines, 1))
    content = store.say("## Steps\n\n{} ¦ ## 步骤\n\n{}", steps)
    kin = related_skills(store, shapes)
    if store.same_as(content) or any(rules_out(skill, shapes) for skill in kin):
        return None
    for skill in kin:
        if skill.status == PENDING:
            store.archive(skill, "expire", "rsi")
    current = next((skill for skill in kin if skill.status == ACTIVE), None)
    identity = new_id()
    tasks = unique(run.task for run in runs)
    trace = "\n".join(f"{run.task}: {'; '.join(run.lines_like(shapes))}" for run in runs)
    fields = {
        "id": identity,
        "description": store.say("Use for tasks such as: {} ¦ 适用于这类任务：{}", "; ".join(tasks[:3])),
        "source": keep_trace(store, identity, trace),
        "routine": list(shapes),
        "supersedes": current and current.id,
        "replaces": memories_covered(store, steps, shapes),
    }
    name = current.skill_name if current else routine_name(shapes, runs)
    return nominate(store, Draft("skill", content, name, non_empty(fields)))


def related_skills(store: Store, shapes: tuple[str, ...]) -> list[Memory]:
    skills = store.all(types=["skill"])
    return [skill for skill in skills if overlap(frozenset(skill.texts("routine")), frozenset(shapes)) >= SAME_ROUTINE]


def rules_out(skill: Memory, shapes: tuple[str, ...]) -> bool:
    """A person refused just these steps, or a skill has them and more."""
    steps = set(skill.texts("routine"))
    if skill.text("retired") in ("reject", "delete") and steps == set(shapes):
        return True
    return skill.status != ARCHIVED and steps > set(shapes)


def memories_covered(store: Store, steps: str, shapes: tuple[str, ...]) -> list[str]:
    """The ids of those that name every command of a skill."""
    commands = [shape.replace("_", " ") for shape in command_shapes(shapes)]
    alike = [memory for memory, _ in similar_memories(store, steps, COVERED_MEMORY, LIVE) if memory.type != "skill"]
    return [memory.id for memory in alike if all(command in memory.content for command in commands)]


def routine_name(shapes: tuple[str, ...], runs: list[Routine]) -> str:
    """The words that all the tasks share, else the commands."""
    in_all = frozenset.intersection(*(key_terms(run.task) for run in runs))
    words = [word for word in words_of(runs[0].task) if word.isascii() and not word.isdigit()]
    shared = [word.lower() for word in words if key_terms(word) and key_terms(word) <= in_all]
    return slug(" ".join(unique(shared or shapes)[:4]))


def with_parameters(runs: list[list[str]]) -> list[str]:
    """The steps as they were typed. What varies between runs is a parameter, with one name wherever it varies alike."""
    names: dict[tuple[str, ...], str] = {}
    lines = []
    for typed in zip(*runs, strict=True):
        versions = [re.findall(SHELL_WORD, line) for line in typed]
        words: list[str] = []
        for values in zip(*versions, strict=False):
            if len(set(values)) == 1:
                words.append(values[0])
                continue
            name = parameter_name(values[0], "".join(words[-1:]))
            if name in names.values():
                name += str(len(names) + 1)
            words.append(f"<{names.setdefault(values, name)}>")
        if len(set(map(len, versions))) > 1:
            words.append("<options>")
        lines.append(" ".join(words))
    return lines


def parameter_name(value: str, word_before: str) -> str:
    if re.fullmatch(r"--\w+", word_before):
        return word_before.removeprefix("--")
    if re.match(r"v?\d+\.\d", value):
        return "version"
    return "path" if re.search(r"/|\.\w+$", value) else "value"


# ---- Lessons that an agent records -----------------------------------------------------------------------------------

LESSON_PARTS = ("error_signature", "wrong_action", "correct_fix")
EXTRACTED_TYPES = {
    "pattern": "pattern",
    "gene": "gene_case",
    "teaching": "teaching_case",
    "teaching_pending": "teaching_case",
}
PROVEN_AFTER = 3  # times that a lesson was learned
DRAFT_ID = Text("draft_id", "the id of a draft", listed=False)
ATTEMPTS = JsonObjects("system_attempts", "what was tried, as a JSON list")
LEARN_REASON = Text("reason", "why a pack or a draft is left")
LEARN_SCOPE = Choice("scope", "what was looked at", choices=("session", "full"))


def draft_file(identity: str) -> str:
    return f"state/teach-drafts/{slug(identity)}.json"


def closeout_rows(memories: Iterable[Memory]) -> list[Json]:
    return [{"kind": m.type, "id": m.id, "path": m.path, "one_liner": memory_row(m)["title"]} for m in memories]


@operation(
    "Keep a failure as a draft, until its fix is known.",
    JsonObject("trigger", "the failure, as JSON"),
    ATTEMPTS,
    JsonObject("payload", "the trigger and the attempts in one JSON object", listed=False),
    action=(LEARN_TOOL, "teach_catch"),
)
def run_draft(call: Call) -> Reply:
    identity = new_id()
    given = {**call.json_object("payload"), **call.arguments}
    draft = {key: given.get(key) for key in ("trigger", "system_attempts")}
    call.store.workspace.save(draft_file(identity), call.store.scrub(draft))
    return Reply({"data": {"id": identity, "path": draft_file(identity)}})


@operation("Drop a draft.", DRAFT_ID, LEARN_REASON, action=(LEARN_TOOL, "skip"))
def run_draft_drop(call: Call) -> Reply:
    identity = slug(call.either_text("id", "draft_id"))
    path = call.store.workspace.path(draft_file(identity))
    if not os.path.exists(path):
        raise Error("no draft has the id {} ¦ 没有 id 为 {} 的草稿", identity, code="not_found")
    os.remove(path)
    call.store.log.note("learn", action="skip", draft_id=identity, reason=call.text("reason"))
    return Reply({"data": {"id": identity, "closeout": []}})


@operation(
    "Save a lesson: an error, what went wrong, and the fix.",
    JsonObject("lesson", "the lesson, as JSON", hint="{error_signature,wrong_action,correct_fix}", required=True),
    DRAFT_ID,
    ATTEMPTS,
    Flag("low_confidence", "mark the lesson as unsure", listed=False),
    Flag("promote_to_pattern", "let `promote` make a rule of it", listed=False),
    action=(LEARN_TOOL, "teach_record"),
)
def run_teach(call: Call) -> Reply:
    store = call.store
    name = draft_file(call.text("id") or call.text("draft_id"))
    caught = store.workspace.load(name)
    lesson = taught_lesson(call, store.scrub({**as_dict(caught.get("trigger")), **call.json_object("lesson")}))
    attempts = call.arguments.get("system_attempts") or caught.get("system_attempts") or ""
    lesson.trace = store.scrub(f"{lesson.content}\n{as_outline(attempts)}")
    with store.writing():
        memory = save_lesson(store, lesson, call.initial_status(lesson.type), call.by)
        with suppress(FileNotFoundError):
            os.remove(store.workspace.path(name))
    data = {"id": memory.id, "path": memory.path, **pretended_manual(memory), "status": memory.status}
    return Reply({"data": {**data, "closeout": closeout_rows([memory])}})


def taught_lesson(call: Call, given: Json) -> Draft:
    told: dict[str, str] = defaultdict(str, {key: as_text(value) for key, value in given.items()})
    for part in LESSON_PARTS:
        if not told[part]:
            raise missing_argument(part)
    parts = {part: told[part] for part in LESSON_PARTS}
    content = call.say("{}\nWrong: {}\nFix: {} ¦ {}\n错误做法：{}\n正确做法：{}", *parts.values())
    fields = {
        **parts,
        "failure_type": told["failure_type"],
        "tags": told["tags"],
        "terms": told["applies_to"],
        "promote": call.flag("promote_to_pattern") or None,
        "weight": TAUGHT_WEIGHT if told["author"] == "user" else USUAL_WEIGHT,
        "low_confidence": call.flag("low_confidence") or None,
    }
    title = told["title"] or title_from(told["correct_fix"])
    return Draft("teaching_case", f"{content}\n{told['reason']}", title, fields)


def save_lesson(store: Store, lesson: Draft, status: str, by: str) -> Memory:
    """A lesson about the same error is rewritten, and counts as learned once more."""
    for old in store.all(LIVE, WAITING, types=[lesson.type]):
        same_failure = old.text("failure_type") in ("", lesson.fields["failure_type"])
        if old.status == status and same_failure and lesson_error(old) == lesson.fields["error_signature"]:
            weight = max(lesson.fields["weight"], lesson_weight(old))
            new = old.changed(**{**lesson.fields, "weight": weight, "seen": times_seen(old) + 1})
            return store.write(replace(new, title=lesson.title, content=lesson.content), "update", by)
    return save_draft(store, lesson, status, by)


@operation(
    "Save several lessons and patterns at once.",
    JsonObjects("items", "the lessons, as a JSON list", hint="{kind,title,content}", required=True),
    LEARN_SCOPE,
    action=(LEARN_TOOL, "extract"),
)
def run_extract(call: Call) -> Reply:
    items = [item for item in call.json_objects("items") if item.get("kind") != "skip_dup"]
    drafts = list(map(extracted_draft, items))  # all are checked before any is saved
    saved = []
    for item, draft in zip(items, drafts, strict=True):
        status = PENDING if item["kind"] == "teaching_pending" else call.initial_status(draft.type)
        saved.append(call.store.same_as(draft.content) or save_draft(call.store, draft, status, call.by))
    return Reply({"data": {"closeout": closeout_rows(saved), "path": "memory", "scope": call.text("scope", "session")}})


def extracted_draft(item: Json) -> Draft:
    kind = EXTRACTED_TYPES.get(as_text(item.get("kind")))
    content = item.get("content") or item.get("one_liner")
    if not (kind and content):
        message = "each item needs content, and a kind of: {} ¦ 每项都需要 content，且 kind 为：{}"
        raise Error(message, ", ".join(EXTRACTED_TYPES))
    fields = {name: dig(item, "payload", name) for name in ("error_signature", "failure_type")}
    return Draft(kind, as_text(content), as_text(item.get("title")), {"source": "extract", **fields})


@operation("Propose a rule for each lesson that has proved itself.", action=(LEARN_TOOL, "promote"))
def run_promote(call: Call) -> Reply:
    rules = []
    for lesson in call.store.all(LIVE, types=LESSONS):
        if (
            lesson_weight(lesson) >= BINDING_WEIGHT
            or times_seen(lesson) >= PROVEN_AFTER
            or lesson.fields.get("promote")
        ):
            content = f"{lesson_error(lesson)}: {lesson.text('correct_fix') or lesson.content}"
            fields = {"source": "promote", "distilled_from": [lesson.id]}
            rules.append(nominate(call.store, Draft("convention", content, lesson.title, fields)))
    rows = closeout_rows(filter(None, rules))
    return Reply({"data": {"written": rows, "closeout": rows}})


# ======================================================================================================================
# Capture: learning from a conversation
#
# `extract` finds lasting statements in a person's message. `learn_turn` learns all that a finished turn teaches.
# ======================================================================================================================

# ---- Extraction: what a person said that will still hold next week ---------------------------------------------------

MACHINE_TAGS = (
    r"rsi-memory|hook_context|hook_prompt|system[-_]\w+|task-notification|(?:local-)?command-\w+|bash-\w+|\w+_context"
    r"|ide_\w+|user_shell_command|state_snapshot|qwen:[\w-]+"
)
MACHINE_SPAN = rf"(?s)<({MACHINE_TAGS})\b[^<>]{{0,200}}>.*?(?:</\1>|\Z)"  # from such a tag to its end
MACHINE_MESSAGE = r"\[Request interrupted|# AGENTS\.md|Stop hook feedback|This session is being continued|/[\w:-]+$"
PASTED = r"(?ms)```.*?(?:```|\Z)|^(?:>|\$ |\[|- \[\w+ [\da-f]{8}\]|\s{4})[^\n]*"  # code, quotes, logs, our own lines
FILLER = rf"(?i)^(?:{LIST_MARK}|(?:no|ok|okay|also|and|but|btw|oh|yes|不对|不|另外|还有|对了)[,，]\s*)+"  # "- OK, "
REMEMBER = r"(?is)\s{0,9}(?:(?:please )?remember|请?记住) {0,9}[:：](.+)"  # "remember: …"
DECISION = r"(?i)decided|switch|migrated|going with|let's|决定|改用|换成"
CONTRAST = r"((?: [^\s,]{1,40}){5})(?:,| [—–-]) (?:never|no|avoid)\b.*"  # the end of "Parse it with the SDK's models, never by hand"
OBLIGATION = r"(?i)\b(?:must|should|needs? to)\b|应当"  # "a model should read it"
OPENING = r"(?:^|[,:;] |\b(?:please|and|but|also|so|now on) )"  # of a clause

DOUBTFUL = 2  # the weight that a sentence needs for the host's model to be asked
SURE = 3  # and to be kept for review
LEAST_TERMS = 3
RULE_SENTENCES = 2  # that decide a rule's type; later ones explain it
LONG_SENTENCE = 45  # tokens; a long one is more often part of the task than a rule
LONG_BRIEF = 1500  # characters; so is any sentence of a long message


@record
class Signal:
    """A kind of evidence for or against a sentence being a standing rule."""

    weight: int
    pattern: str  # for lower-case text


SIGNALS = {
    "question": Signal(  # "should we never do that?"
        -9,
        r"[?？]\W{0,3}$|^(?:why|how|what|where|which|who|is|are|does|did|can|could|would|should) (?!not\b)"
        r"|[吗呢么]\W{0,3}$|为什么|怎么|什么|是不是|能不能|是否|要不要",
    ),
    "passing": Signal(  # "don't run it yet"
        -9,
        r"\b(?:for now|right now|yet|this time|today|for this|this (?:one|task|change|pr|step|bug|error)|never ?mind|until)\b"
        r"|暂时|先不|先别|这次|本次|刚才|今天|目前先",
    ),
    "task": Signal(  # "now fix it"
        -1,
        OPENING + r"(?:now(?! on)|just|fix|add|create|make(?! sure)|implement|check|change|move|remove)\b"
        r"|\b(?:can|could|want|need) you\b|帮我|现在"
        r"|\b(?:this|that|these|those|it|them|anything|else)\W{0,3}$|这个(?!项目|仓库)|这里|上面|其他",
    ),
    "report": Signal(  # "it always crashes"
        -2,
        r"\b(?:i|it|that|this|they) (?:\w+ )?(?:don'?t|doesn'?t|didn'?t|can'?t|never|always|keeps?)\b(?! (?:want|like|use|prefer))"
        r"|\b(?:is|are|was|were|has|have|still) (?:not|never|always)\b|\b(?:never|always) \w+(?:[^e]ed|[^su]s)\b|\berror:"
        r"|\b(?:seems?|looks like|i see|i get)\b|报错|还是|总是[不没会]",
    ),
    "product": Signal(  # "the button must be visible"
        -2,
        r"\b(?:users?|buttons?|screens?|pages?|click\w*|display\w*|show\w*|visible|modal|icons?|colou?rs?|widgets?|scroll\w*|menu)\b"
        r"|用户|按钮|页面|点击|显示|界面|弹窗|图标|颜色|布局|样式",
    ),
    "lasting": Signal(  # "from now on"
        3,
        r"\b(?:from now on|going forward|in (?:the )?future|as a rule|(?:each|every) (?:change|commit)|(?:whenever|every time) you)\b"
        r"|\bin this (?:repo|project|codebase)|^(?!.*[完好了]以后).{0,6}(?:以后|今后|往后)|从现在|每次|随时|本项目|本仓库|多少遍",
    ),
    "reminder": Signal(  # "don't forget"
        2,
        r"\b(?:any ?more|no longer|at all|each time|don'?t forget|a rule|remember(?! ?\?))\b"
        rf"|{OPENING}(?:reminder|fyi|note)\b|记住|记得|这个项目|不再",
    ),
    "absolute": Signal(  # "we never"
        3,
        rf"(?:{OPENING}|\b(?:you|we|should|must) )(?:always|never)\b|\b(?:don'?t|not) ever\b"
        r"|一律|永远|始终|统一|禁止|严禁|务必|都要|都用|不许|不准",
    ),
    "directive": Signal(  # "prefer small commits"
        1,
        rf"(?:{OPENING}|\b(?:you|we) )(?:do not|don'?t|never|always|stop \w+ing|avoid|use|prefer|only|make sure|must|should)\b"
        r"|\b(?:instead of|rather than)\b|不要|不用|不得|不能|不可以|禁止|严禁|必须|应该|别[用碰动改]|[请改采使要只]用|优先",
    ),
    "ban": Signal(  # "stop doing that"
        1,
        rf"{OPENING}(?:do not|don'?t|stop|avoid) (?!forget|worry|know|need)|(?:^|，|你)(?:不要|别|不可以|不应该)",
    ),
    "choice": Signal(  # "use pnpm"
        1,
        rf"(?:{OPENING}|\b(?:you|we|to|let'?s) )(?:(?:do not|don'?t|never|always|only|stop|avoid) )?us(?:e|ing)\b"
        r"|(?:不要?|别|[请改采只都])使?用(?!户)",
    ),
    "stance": Signal(  # "we switched to Postgres"
        2,
        r"\bi(?:'d| would)? (?:prefer|like to (?:use|avoid|keep)|(?:don't|do not) (?:want|like))\b|\blet'?s (?:use|go with|stick)"
        r"|\b(?:we|i)(?:'re|'m|'ve| are| am| have| will)? (?:not |only |don'?t )?"
        r"(?:use|using|decided|switched|migrated|chose|going with|run|deploy|target\w*|host)\b"
        r"|\b(?:project|repo|codebase) (?:is|uses)\b|\b(?:lives?|located|stored|deployed|hosted) (?:in|on|at)\b"
        r"|我们?不?(?:用|使用|采用|喜欢|习惯)|用的是|部署在|决定|线上是",
    ),
    "workflow": Signal(  # "before a commit"
        1,
        r"\b(?:commit\w*|push\w*|branch\w*|git|merge|rebase|prs?|pull requests?|tests?|testing|lint\w*|format\w*|build|deploy\w*|release"
        r"|install\w*|dependenc\w+|packages?|librar\w+|npm|pnpm|yarn|bun|pip|uv|poetry|conda|venv|docker|scripts?|commands?|run|edit"
        r"|comments?|docs?|documentation|readme|changelog|migrations?|imports?|naming|indent\w*|tabs|types?|typescript|python|env"
        r"|secrets?|log|logs|logging|directory|ask|reply|respond|answer|emojis?|english|chinese|production|database|mocks?|hard-?cod\w+)\b"
        r"|提交|推送|分支|测试|构建|编译|部署|发布|安装|依赖|脚本|命令|注释|文档|命名|缩进|环境|目录|日志|中文|英文|回答|回复|数据库|框架|迁移|用 ?@?[a-z]",
    ),
}

# Without one of these, no English text shows a signal above that could make it a candidate.
RULE_CUES = (
    "from now,going forward,future,a rule,each,every,whenever,in this,any more,anymore,no longer,at all,don t,dont,do not,"
    "remember,reminder,fyi,note,always,never,ever,stop,avoid,use,using,prefer,only,make sure,must,should,instead of,"
    "rather than,like to,let s,lets,we,i,project is,project uses,repo is,repo uses,codebase,live,lives,located,stored,"
    "deployed,hosted"
)


@record
class Candidate:
    """Words that may deserve to be a memory. A `sure` one is kept for review; the others are left to the host's model."""

    type: str
    text: str
    sure: bool


def extract(message: str) -> list[Candidate]:
    """The clauses of a person's message that may be standing rules, decisions or facts."""
    text = own_words(message)
    if not may_state_a_rule(text[:MAX_SAID]):
        return []
    if told := re.match(REMEMBER, text):
        return [Candidate(rule_type(told[1]), told[1].strip(), True)] if told[1].strip() else []
    prose = re.sub(PASTED, "", text[:MAX_SAID].replace("’", "'"))
    found = (judge_sentence(re.sub(FILLER, "", sentence), len(prose)) for sentence in split_sentences(prose))
    return list(filter(None, found))


def may_state_a_rule(text: str) -> bool:
    """Most prompts plainly do not, and compiling the signals would be a quarter of their hook's time."""
    words = " ".join(re.findall("[a-z]+", text.lower()))
    return has_chinese(text) or any(f" {cue} " in f" {words} " for cue in RULE_CUES.split(","))


def own_words(message: str) -> str:
    """A user-role message without what hosts, and we, put into it."""
    if "<user_query>" in message:
        message = message.partition("<user_query>")[2].partition("</user_query>")[0]
    text = re.sub(MACHINE_SPAN, " ", message).strip() if "<" in message else message.strip()
    return "" if re.match(MACHINE_MESSAGE, text) else text


def judge_sentence(sentence: str, message_length: int) -> Candidate | None:
    if not key_terms(sentence) or len(terms_of(sentence)) < LEAST_TERMS:
        return None
    signs = signs_in(sentence)
    weight = sum(SIGNALS[name].weight for name in signs)
    if estimate_tokens(sentence) > LONG_SENTENCE:
        weight -= 1
    if message_length > LONG_BRIEF:
        weight -= 1
    needed = DOUBTFUL - 1 if "directive" in signs else DOUBTFUL  # asking the model costs one line, so any order will do
    if weight < needed:
        return None
    return Candidate(statement_type(sentence, signs), sentence, weight >= SURE and not sounds_like_a_task(signs))


def signs_in(sentence: str) -> set[str]:
    text = sentence[:700].lower()
    return {name for name, signal in SIGNALS.items() if re.search(signal.pattern, text, re.ASCII)}


def sounds_like_a_task(signs: set[str]) -> bool:
    if signs & {"product", "report"}:
        return True
    return "task" in signs and not signs & {"absolute", "lasting"}


def statement_type(sentence: str, signs: set[str]) -> str:
    if re.search(DECISION, sentence):
        return "decision"
    return rule_type(sentence) if signs & {"absolute", "directive", "lasting"} else "fact"


def rule_type(text: str) -> str:
    """By its first clause that says what to do: "From now on, never ..." prohibits, and "Use A, not B" does not."""
    opening = "\n".join(split_sentences(re.sub(NO_BAN, "_", text[:MAX_JUDGED]))[:RULE_SENTENCES])
    for clause in split_clauses(re.sub(CONTRAST, r"\1", opening)):
        if re.search(BAN, clause.text):
            return "prohibition"
        if re.search(OBLIGATION, clause.text) or signs_in(clause.text) & {"absolute", "directive"}:
            break
    return "convention"


def remember(store: Store, candidate: Candidate, words: str) -> str:
    """Save what a person asked to have remembered, active at once, and say what became of it."""
    draft = scrubbed(store, Draft(candidate.type, candidate.text, trace=f"User: {words}"))
    with store.writing():
        known = store.same_as(draft.content)
        if not known:
            memory = save_draft(store, draft, ACTIVE, PERSON)
        elif known.status == ACTIVE:
            return store.say(
                "The repository's memory holds this already ({}). ¦ 仓库记忆中已有这一条（{}）。", known.id[:8]
            )
        elif touches_guards(store, known):
            message = (
                "Not in force yet: this rule changes a guard, so the user must run `rsi review approve {0}`. ¦ "
                "尚未生效：这条规则涉及守卫，需要用户运行 `rsi review approve {0}`。"
            )
            return store.say(message, known.id[:8])
        else:
            memory = store.activate(known, "approve", PERSON)
    if memory.hazard:
        return store.say(
            "This is saved, but withheld from agents ({}). ¦ 已保存，但不会提供给智能体（{}）。", memory.hazard
        )
    if REDACTED in memory.content:
        return store.say("This is saved, with a secret in it masked. ¦ 已保存，其中的密钥已脱敏。")
    return store.say("This is saved in the repository's memory now. ¦ 这条已存入仓库记忆。")


def is_too_long_to_remember(words: str) -> bool:
    told = re.match(REMEMBER, words)
    return bool(told and len(told[1].strip()) > MAX_CONTENT)


def learn_statements(store: Store, message: str) -> list[Memory | None]:
    sure = {candidate.text: candidate for candidate in extract(message) if candidate.sure}
    return [nominate(store, Draft(found.type, found.text, trace=f"User: {found.text}")) for found in sure.values()]


# ---- A conversation, turn by turn ------------------------------------------------------------------------------------

CONVERSATIONS_FOLDER = "state/conversations"
CONVERSATION_WAIT = 3.0  # seconds, for another hook of the same conversation
TRANSCRIPT_BYTES = 256_000  # read at a time
MAX_BATCH = 500  # steps; a longer turn is learned from in parts
TRANSCRIPT_HEAD = 65_536  # bytes in which a transcript names its project
MAX_STEPS = 100  # of one turn, as the hooks saw them
MAX_OPEN_CALLS = 200
READ_ENDS = 24_000  # characters of each end of a long message or output; more than MAX_CONTENT, and than a private key
KEPT_OUTPUT = 2000  # characters, from the end


@record
class Conversation:
    """What is remembered between two events of one context: a conversation's main one, or a subagent's."""

    LISTS = {"steps": Step, "earlier": Step, "accounts": Account}

    seen: list[str] = []  # memories that are in the context
    owed: list[str] = []  # memories that wait for an event at which the host takes text
    recalled: list[str] = []  # at the last prompt
    steps: list[Step] = []  # of this turn, as the hooks saw them
    earlier: list[Step] = []  # the last steps of the turns before
    offsets: Json = {}  # in each transcript
    calls: Json = {}  # a transcript's tool calls that await their result, or were counted
    is_heard: bool = False  # the hooks have seen steps of it, which a transcript would bring a second time
    started: bool = False  # the opening is in the context
    lost_opening: bool = False  # so that it is due again at the first event that takes text
    searched: int = 0  # bytes of the transcript in which the mark of a compaction was looked for
    prompted: list[str] = []  # those of `seen` that came with a prompt
    accounts: list[Account] = []  # with the requirements; the main context keeps them for its subagents too
    reminder: str = ""  # of what the agent still had to do when its turn ended
    was_sent_back: bool = False  # in this turn
    asked: list[int] = []  # actions that were refused until the user speaks,
    allowed: list[int] = []  # those that may now run once,
    let_through: int = 0  # and the delivery at which the last one did
    host: str = ""  # that sent the last event
    deliveries: list[int] = []  # of the last events
    last_at: float = 0.0

    def add_step(self, store: Store, step: Step) -> None:
        self.steps = [*self.steps[-MAX_STEPS:], step_to_save(store, step)]


@contextmanager
def open_conversation(store: Store, identity: str) -> Iterator[Conversation]:
    """A conversation's state, to change in place, under its own lock."""
    workspace = store.workspace
    name = f"{CONVERSATIONS_FOLDER}/{crc32(encode(identity)):08x}"
    workspace.start()
    with locked(workspace.path(f"{name}.lock"), CONVERSATION_WAIT):
        state = from_saved(Conversation, workspace.load(f"{name}.json"))
        try:
            yield state
        except Overtime:  # it is saved all the same, or every later event would meet the same input
            save_conversation(store, name, state)
            raise
        save_conversation(store, name, state)


def save_conversation(store: Store, name: str, state: Conversation) -> None:
    calls = list(state.calls.items())[-MAX_OPEN_CALLS:]
    state.calls = store.scrub({key: map_texts(call, partial(both_ends, keep=MAX_SAID)) for key, call in calls})
    store.workspace.save(f"{name}.json", to_saved(state))


def scrubbed_step(store: Store, step: Step) -> Step:
    """Only a failure's output is of use, and of that and a command only both ends."""
    output = both_ends(step.output, READ_ENDS) if step.kind == FAILED else ""
    return Step(step.kind, *store.scrub([both_ends(step.text, READ_ENDS), output]))


def step_to_save(store: Store, step: Step) -> Step:
    """Redacted first: cutting could leave half a secret that no shape matches."""
    step = scrubbed_step(store, step)
    return Step(step.kind, step.text[:MAX_SAID], step.output[-KEPT_OUTPUT:])


def learn_turn(store: Store, host: Host, conversation: str, state: Conversation, transcript: str) -> None:
    """Learn from the transcript where it tells all, else from what the hooks saw."""
    batches: Iterable[list[Step]] = [state.steps]
    state.is_heard = state.is_heard or bool(state.steps)
    if host.transcripts and file_size(transcript) and (host.transcripts.are_complete or not state.is_heard):
        batches = read_new_steps(host.transcripts, transcript, state, store.deadline)
    state.steps = []
    for steps in map(persons_steps, batches):
        if learned := learn_steps(store, conversation, state.earlier, steps):
            store.log.note("learn", action="capture", host=host.name, ids=[memory.id for memory in learned])
        last = (state.earlier + steps)[-REPAIR_STEPS:]
        state.earlier = [step_to_save(store, step) for step in last if step.kind != SAID]


def read_new_steps(transcripts: Transcripts, path: str, state: Conversation, deadline: float) -> Iterator[list[Step]]:
    """In batches of whole turns. What is left at the deadline waits for the next turn's end."""
    offset = int(as_amount(state.offsets.get(path)))
    if not 0 <= offset <= file_size(path):  # the file was replaced
        offset = 0
    steps: list[Step] = []
    while True:
        rows, offset = read_rows(path, offset, TRANSCRIPT_BYTES)
        state.offsets[path] = offset
        steps += [step for row in rows for step in transcripts.read_row(as_dict(parse_json(row)), state.calls)]
        if not rows or time.monotonic() > deadline:
            yield steps
            return
        starts = [at for at, step in enumerate(steps) if step.kind == SAID]
        whole = max(starts, default=0) if len(steps) < MAX_BATCH else len(steps)
        yield steps[:whole]
        steps = steps[whole:]


def persons_steps(steps: list[Step]) -> list[Step]:
    """The steps with only a person's own words in what was said, and without those that are then empty."""
    steps = [replace(step, text=own_words(step.text)) if step.kind == SAID else step for step in steps]
    return [step for step in steps if (step.text and not is_too_long_to_remember(step.text)) or step.kind == EDITED]


def learn_steps(store: Store, conversation: str, earlier: list[Step], steps: list[Step]) -> list[Memory]:
    """All that these steps teach: statements, repairs and routines. They are redacted before anything is cut."""
    steps = [scrubbed_step(store, step) for step in steps]
    starts = [at for at, step in enumerate(steps) if step.kind == SAID]
    learned: list[Memory | None] = []
    for message in unique(steps[at].text for at in starts):
        learned += learn_statements(store, message)
    learned += learn_repairs(store, earlier, steps)
    for start, end in pairwise([*starts, len(steps)]):
        learned.append(learn_routine(store, conversation, steps[start].text, steps[start + 1 : end]))
    return list(filter(None, learned))


# ---- Earlier conversations -------------------------------------------------------------------------------------------

CONSENT = Flag("consent", "agree that this repository's earlier conversations are read", listed=False)


@operation("Learn from this repository's earlier conversations.", CONSENT, action=(LEARN_TOOL, "history"))
def run_history(call: Call) -> Reply:
    if not call.flag("consent"):
        message = (
            "this reads your earlier conversations; repeat it with --consent ¦ 这会读取你以前的对话；同意请加 --consent"
        )
        raise Error(message, code="usage")
    question = call.say("Read this repository's earlier conversations? ¦ 读取本仓库以前的对话？")
    call.require_person(question, "learn history --consent")
    count, learned = learn_history(call.store)
    message = call.say("Read {} conversations: {} new candidates. ¦ 已读取 {} 段对话：{} 条新候选。", count, learned)
    return Reply({"message": message, "data": {"conversations": count, "learned": learned}})


def learn_history(store: Store) -> tuple[int, int]:
    """How many conversations were read, and how many candidates they gave."""
    before = len(store.all(WAITING))
    count = 0
    for host in HOSTS.values():
        for path, conversation in project_transcripts(host, store.workspace.root):
            count += 1
            with open_conversation(store, conversation) as state:
                state.steps = []  # what the hooks saw of an unfinished turn would stand in for the transcript
                state.is_heard = False
                learn_turn(store, host, conversation, state, path)
    return count, len(store.all(WAITING)) - before


def project_transcripts(host: Host, root: str) -> Iterator[tuple[str, str]]:
    """Each with the id of its conversation. Only a file's head is read to tell whose it is."""
    from glob import escape, glob
    from hashlib import sha256

    if not host.transcripts:
        return
    pattern = host.transcripts.pattern.format(project=re.sub(r"[^A-Za-z0-9]+", "-", root).strip("-"))
    in_own_folder = pattern != host.transcripts.pattern
    names_root = rf'"cwd": ?{re.escape(to_json(root)[:-1])}["/\\]|{sha256(os.fsencode(root)).hexdigest()}'
    for path in sorted(glob(escape(host.user_path("")) + pattern)):
        rows, _ = read_rows(path, 0, TRANSCRIPT_HEAD)
        head = b"\n".join(rows).decode("utf-8", "replace")
        if in_own_folder or re.search(names_root, head):
            session = re.search(r'"session_?[iI]d": ?"([^"]+)', head)
            yield path, session[1] if session else os.path.basename(path).removesuffix(".jsonl")


# ======================================================================================================================
# Bootstrap: what the repository already says
#
# `bootstrap` either nominates what is certain, or makes reading packs for the host's model.
# ======================================================================================================================

BOOTSTRAP_FILE = "state/bootstrap.json"
SCOPES = ("docs", "code", "git", "conversation", "config")

# ---- What is certain -------------------------------------------------------------------------------------------------

NORMATIVE = (  # "you must", "Run the tests"
    r"(?i)\b(?:must|never|always|should|do not|don't|make sure|be sure|ensure|avoid|prefer|required|please (?:run"
    r"|use|add|include|keep|follow|write|update)|we (?:use|follow|require))\b|^(?:use|run|keep|write|follow|add)\b"
    r"|必须|禁止|不要|不得|严禁|应当|务必|一律|统一|请确保"
)
ETIQUETTE = (  # "feel free to open an issue": for people, and of no use to an agent
    r"(?i)\bthere are (?:a few|several|many)\b|\byou do(?: no|n')t (?:need|have|want)\b"
    r"|\b(?:this (?:guide|document)|up to you|talk to us|feedback)\b"
    r"|\b(?:issues?|bug reports?|questions?|discord|slack|stack overflow|forum|mailing|conduct|licen[sc]e\w*"
    r"|copyright|fork|clone|thank\w*|welcome|hesitate|feel free|maintainers?|volunteers?|community|worry"
    r"|vulnerabilit\w+|sign\w*|cla)\b"
)
BANNING_LABEL = rf"(?i)[^.]{{0,40}}?(?:{FORBIDDING}|don['’]?ts)(?: do)?[^\0-\x7f]{{0,3}}\W*$"  # "Don'ts", "禁止事项"
GUIDE_FILE = (  # CONTRIBUTING.md, docs/style-guide.rst
    r"(?i)(?:^|/)(?:contribut|hacking|develop|style[-_]?guide|coding|conventions|code[-_]?style)[^/]*"
    r"(?:\.(?:md|rst|txt)|(?<=ing))$"
)
MARKDOWN_LINK = r"\[[^\]]{0,200}\]\([^)]{0,400}\)"
NOT_A_STATEMENT = r"@\S+$|<|!\[|\.\. "  # an import, markup, a picture, a directive of reStructuredText
SCOPE_FIELD = r"(?m)^(?:globs|applyTo|paths):(.*)"  # in a rule file's front matter
SCOPE_GLOB = r"""(?:\{[^}]{0,99}\}|[^\s,"'\[\]])+"""
FIX_SUBJECT = r"(?i)(?:hot|bug)?fix|revert|修复|回滚"
TRIVIAL_SUBJECT = r"(?i)typo|lint|docs?\b|\bci\b"
COMMIT_TRAILER = r"(?im)^(?:[\w-]+-by:|change-id:|this reverts|(?:fixes|closes|refs?)\b|\* ).*"  # Signed-off-by: …
MAX_GUIDE_RULE = 700  # characters; a longer passage of a guide is an explanation
MAX_LEAD = 100  # characters of the line that introduces a list, if it is to come with each item
TEST_FILE = r"test|spec"
LEAST_REASON = 10  # tokens of a commit's body
MAX_COMMITS_KEPT = 40

SCRIPTS = {
    "test": "Run the tests with {}. ¦ 用 {} 运行测试。",
    "lint": "Lint with {}. ¦ 用 {} 检查代码。",
    "typecheck": "Check types with {}. ¦ 用 {} 检查类型。",
    "format": "Format code with {}. ¦ 用 {} 格式化代码。",
    "build": "Build with {}. ¦ 用 {} 构建。",
}


@record
class Fact:
    """What is certain of a repository that has this file."""

    file: str
    text: str
    if_line: str = ""  # begins so


def package_fact(lock_file: str, tool: str, language: str) -> Fact:
    text = f"Use {tool} to install and add {language} dependencies. ¦ {language} 依赖用 {tool} 安装和添加。"
    return Fact(lock_file, text)


USES_PYTEST = "Run the tests with `pytest`. ¦ 用 `pytest` 运行测试。"
USES_RUFF = "Lint Python code with `ruff check`. ¦ 用 `ruff check` 检查 Python 代码。"
FACTS = (
    package_fact("pnpm-lock.yaml", "pnpm", "JavaScript"),
    package_fact("yarn.lock", "yarn", "JavaScript"),
    package_fact("bun.lock", "bun", "JavaScript"),
    package_fact("package-lock.json", "npm", "JavaScript"),
    package_fact("uv.lock", "uv", "Python"),
    package_fact("poetry.lock", "poetry", "Python"),
    package_fact("Pipfile.lock", "pipenv", "Python"),
    Fact("pyproject.toml", USES_PYTEST, "[tool.pytest"),
    Fact("pytest.ini", USES_PYTEST),
    Fact("setup.cfg", USES_PYTEST, "[tool:pytest"),
    Fact("pyproject.toml", USES_RUFF, "[tool.ruff"),
    Fact("ruff.toml", USES_RUFF),
    Fact("pyproject.toml", "Format Python code with `black`. ¦ 用 `black` 格式化 Python 代码。", "[tool.black"),
    Fact("pyproject.toml", "Check Python types with `mypy`. ¦ 用 `mypy` 检查 Python 类型。", "[tool.mypy"),
    Fact(
        ".pre-commit-config.yaml",
        "Run `pre-commit run --all-files` before a commit. ¦ 提交前运行 `pre-commit run --all-files`。",
    ),
    Fact("Cargo.toml", "Run the Rust tests with `cargo test`. ¦ 用 `cargo test` 运行 Rust 测试。"),
    Fact("go.mod", "Run the Go tests with `go test ./...`. ¦ 用 `go test ./...` 运行 Go 测试。"),
    Fact("pom.xml", "Build and test with Maven: `mvn test`. ¦ 用 Maven 构建和测试：`mvn test`。"),
    Fact("gradlew", "Build and test with `./gradlew test`. ¦ 用 `./gradlew test` 构建和测试。"),
    Fact("Makefile", "Run the tests with `make test`. ¦ 用 `make test` 运行测试。", "test:"),
    Fact("Makefile", "Lint with `make lint`. ¦ 用 `make lint` 检查代码。", "lint:"),
)
MANIFESTS = {"package.json", *(fact.file for fact in FACTS)}


def states_rules(path: str) -> bool:
    return is_rule_file(path) or bool(re.search(GUIDE_FILE, path))


def rules_in(path: str, text: str) -> Iterator[Draft]:
    """A file's rules. In an agent's rule file every statement is one; in a guide for people, only what commands."""
    paths = scope_of_rules(path, text)
    for position, passage in enumerate(split_passages(text), 1):
        if is_statement(passage.text) and (is_rule_file(path) or commands_an_agent(passage)):
            source = f"{path}#{passage.heading}".rstrip("#")
            fields = {"source": source, "position": position, "passage": passage_mark(passage.text), "paths": paths}
            yield rule_draft(passage, fields)


def scope_of_rules(path: str, text: str) -> list[str]:
    """The globs in its front matter, else the folder of a nested rule file."""
    front, _ = split_front_matter(text)
    if declared := re.search(SCOPE_FIELD, front or ""):
        return re.findall(SCOPE_GLOB, declared[1][:2000])
    folder = os.path.dirname(path)
    return [folder + "/"] if folder and is_rule_file(path) and not folder.startswith(".") else []


def is_statement(text: str) -> bool:
    if re.match(NOT_A_STATEMENT, text) or text.rstrip("*").endswith(COLONS):
        return False
    return len(key_terms(re.sub(MARKDOWN_LINK, "", text))) >= 2


def commands_an_agent(passage: Passage) -> bool:
    text = passage.text
    if (
        len(text) > MAX_GUIDE_RULE
        or not re.search(NORMATIVE, text)
        or re.search(ETIQUETTE, f"{passage.heading} {text}")
    ):
        return False
    return "`" in text or "workflow" in signs_in(text)


def rule_draft(passage: Passage, fields: Json) -> Draft:
    """Under a label such as "Never:" a passage is a prohibition, and the label comes with it."""
    for label in (passage.lead, passage.heading):
        if re.match(BANNING_LABEL, label):
            content = f"{label.strip('*:： ')}: {passage.text}"
            return Draft("prohibition", content.strip(), fields=fields)
    lead = passage.lead if len(passage.lead) < MAX_LEAD else ""
    return Draft(rule_type(passage.text), f"{lead} {passage.text}".strip(), fields=fields)


def facts_in(workspace: Workspace, path: str, text: str) -> Iterator[Draft]:
    """What a manifest or lock file shows for certain."""
    facts = [fact for fact in FACTS if fact.file == path and f"\n{fact.if_line}" in f"\n{text}"]
    contents = [workspace.say(fact.text) for fact in facts]
    if path == "package.json":
        contents += script_facts(workspace, parse_json(text))
    return (Draft("convention", content, fields={"source": path}) for content in contents)


def script_facts(workspace: Workspace, manifest: object) -> Iterator[str]:
    tool = as_text(dig(manifest, "packageManager")).partition("@")[0] or locked_package_manager(workspace)
    for script, purpose in SCRIPTS.items():
        command = as_text(dig(manifest, "scripts", script))
        if command and "no test specified" not in command:
            yield workspace.say(purpose, f"`{tool} run {script}` (`{one_line(workspace.scrub(command), 120)}`)")


def locked_package_manager(workspace: Workspace) -> str:
    for tool in ("pnpm", "yarn", "bun"):
        if os.path.exists(workspace.file(f"{tool}.lock")) or os.path.exists(workspace.file(f"{tool}-lock.yaml")):
            return tool
    return "npm"


def fix_commits(workspace: Workspace, limit: int) -> Iterator[Draft]:
    """Fixes and reverts whose message gives a reason. A bare subject teaches nothing."""
    log = workspace.git("log", f"-{limit}", "--no-merges", "-z", "--format=%h%n%s%n%b", "--", ".") or ""
    for entry in log.split("\0"):
        commit, _, message = workspace.scrub(entry).partition("\n")
        subject, _, body = message.partition("\n")
        reason = one_line(re.sub(COMMIT_TRAILER, "", body), 600)
        is_fix = re.match(FIX_SUBJECT, subject) and not re.search(TRIVIAL_SUBJECT, subject)
        if is_fix and estimate_tokens(reason) >= LEAST_REASON:
            yield Draft("episode", reason, subject, {"source": f"commit:{commit}"})


# ---- Reading packs, for the host's model -----------------------------------------------------------------------------

PACKS_FILE = "state/packs.json"
PACK_CHARS = 12_000
PACK_SOURCES = 40
MAX_PACKS = 8  # in a lane
EXCERPT_CHARS = 3000
DOCUMENT_CHARS = 40_000  # of one file that go into packs
UNREAD = "pending"  # a pack's status
READ = "done"
SKIPPED = "skipped"
UPKEEP_LANE = "other"  # for packs that do not come from bootstrap
OUTLINE_LINE = r"(?m)^(?:(?:export|pub|public|class|def|func|type|interface)\b|\"\"\"|//[/!]).{3,160}"  # def main():
RUBRIC = (
    "Save only what an agent on a different task next week would be better off knowing and could not see in the code: a "
    "standing rule, a decision with its reason, a trap with its fix. One fact each, in a sentence or two, with `terms` "
    "and `source_url`. No overviews, task notes or secrets. Merge near duplicates. In doubt, save nothing. ¦ "
    "只保存下周做别的任务时仍有用、且从代码里看不出来的内容：长期规则、带理由的决定、带解法的坑。每条一件事，一两句话，"
    "附上 `terms` 和 `source_url`。不要概述、任务笔记或密钥。近似重复的请合并。拿不准就不存。"
)


@record
class Excerpt:
    """Text from a file at `path`, from a commit with this `hash`, or from the memories with these `ids`."""

    kind: str = ""
    path: str | None = None
    hash: str | None = None
    ids: list[str] | None = None
    excerpt: str = ""


@record
class Pack:
    """Excerpts that the host's model reads in one go."""

    LISTS = {"sources": Excerpt}

    id: str = ""
    title: str = ""
    domain: str = ""
    lane: str = ""  # git, docs, code, skills_rules or UPKEEP_LANE
    status: str = ""  # pending, done or skipped
    source_count: int = 0
    fingerprint: str = ""  # of the sources
    sources: list[Excerpt] = []
    reason: str | None = None  # given when it was left


def new_pack(workspace: Workspace, domain: str, lane: str, sources: list[Excerpt], number: int = 0) -> Pack:
    return Pack(
        id=f"{domain}-{number:04}",
        title=one_line(", ".join(unique(source.path or domain for source in sources)), 80),
        domain=domain,
        lane=lane,
        status=UNREAD,
        source_count=len(sources),
        fingerprint=derived_id(to_saved(sources)),
        sources=[replace(source, excerpt=workspace.scrub(source.excerpt)) for source in sources],
    )


def reading_packs(workspace: Workspace, texts: dict[str, str], commits: list[Draft]) -> list[Pack]:
    lanes = {"git": list(map(commit_source, commits))}
    for path, text in texts.items():
        lane = lane_of(path)
        kind = "rule" if lane == "skills_rules" else lane
        excerpts = excerpts_of(path, workspace.scrub(text))
        lanes.setdefault(lane, []).extend(Excerpt(kind, path, excerpt=excerpt) for excerpt in excerpts)
    packs = []
    for lane, sources in lanes.items():
        for number, group in enumerate(pack_sized_groups(sources)[:MAX_PACKS]):
            packs.append(new_pack(workspace, lane.removeprefix("skills_"), lane, group, number))
    return packs


def commit_source(commit: Draft) -> Excerpt:
    digits = commit.fields["source"].removeprefix("commit:")
    return Excerpt("git_fix", hash=digits, excerpt=f"{commit.title}\n{commit.content}")


def lane_of(path: str) -> str:
    if is_rule_file(path):
        return "skills_rules"
    return "docs" if scope_of(path) == "docs" else "code"


def excerpts_of(path: str, text: str) -> list[str]:
    if scope_of(path) == "code":
        text = "\n".join(re.findall(OUTLINE_LINE, text))
    if lane_of(path) == "code":
        text = text[: EXCERPT_CHARS // 3]
    lines = [line.text[:EXCERPT_CHARS] for line in markdown_lines(text[:DOCUMENT_CHARS])]
    return re.findall(rf"(?s).{{1,{EXCERPT_CHARS}}}(?:\n|\Z)", "\n".join(lines).strip())


def pack_sized_groups(sources: list[Excerpt]) -> list[list[Excerpt]]:
    groups: list[list[Excerpt]] = []
    for source in sources:
        if not groups or not fits_a_pack([*groups[-1], source]):
            groups.append([])
        groups[-1].append(source)
    return groups


def fits_a_pack(sources: list[Excerpt]) -> bool:
    return len(sources) <= PACK_SOURCES and len(to_json(to_saved(sources))) <= PACK_CHARS


def load_packs(workspace: Workspace) -> dict[str, Pack]:
    saved = {key: from_saved(Pack, row) for key, row in workspace.load(PACKS_FILE).items()}
    return {key: pack for key, pack in saved.items() if pack.id == key and pack.status and pack.lane}


@contextmanager
def editing_packs(store: Store) -> Iterator[dict[str, Pack]]:
    """The packs, to change in place."""
    with store.writing():
        packs = load_packs(store.workspace)
        before = {key: to_saved(pack) for key, pack in packs.items()}
        yield packs
        after = {key: to_saved(pack) for key, pack in packs.items()}
        if after != before:
            store.workspace.save(PACKS_FILE, after)


def unless_read(pack: Pack, held: dict[str, Pack]) -> Pack:
    """A pack that was read stays done for as long as its sources are the same."""
    return held[pack.id] if pack.id in held and held[pack.id].fingerprint == pack.fingerprint else pack


def pack_overview(store: Store, lane: str = "") -> Json:
    packs = [pack for pack in load_packs(store.workspace).values() if lane in ("", pack.lane)]
    lanes = [
        {"id": name, "label": name, **pack_counts([pack for pack in packs if pack.lane == name])}
        for name in unique(pack.lane for pack in packs)
    ]
    rows = [without(to_saved(pack), "sources", "fingerprint") for pack in packs]
    return {**pack_counts(packs), "reopened": 0, "packs": rows, "lanes": lanes}


def pack_counts(packs: list[Pack]) -> Json:
    statuses = Counter(pack.status for pack in packs)
    return {
        "total": len(packs),
        **{status: statuses[status] for status in (UNREAD, READ, SKIPPED)},
        "sources": sum(pack.source_count for pack in packs),
        "pending_ids": [pack.id for pack in packs if pack.status == UNREAD],
    }


@operation(
    "List the reading packs.",
    Text("lane", "only those of this lane"),
    Flag("reopen_skipped", "make the skipped packs pending again", listed=False),
    action=(LEARN_TOOL, "pack_list"),
)
def run_pack_list(call: Call) -> Reply:
    skipped = [pack.id for pack in load_packs(call.store.workspace).values() if pack.status == SKIPPED]
    reopened = skipped if call.flag("reopen_skipped") else []
    if reopened:
        with editing_packs(call.store) as packs:
            for key in packs.keys() & reopened:
                packs[key].status = UNREAD
    data = {**pack_overview(call.store, call.text("lane")), "reopened": len(reopened)}
    message = call.say("{} packs wait to be read. ¦ 还有 {} 个阅读包。", data[UNREAD])
    return Reply({"message": message, "data": data}, as_outline(data["packs"]))


@operation("Show a pack's excerpts.", action=(LEARN_TOOL, "pack_open"))
def run_pack_open(call: Call) -> Reply:
    pack = find_by_prefix(load_packs(call.store.workspace), call.either_text("id", "pack_id"))
    for source in pack.sources:
        if blocked_reason(source.excerpt):
            source.excerpt = "[withheld]"
    return Reply({"message": call.say(RUBRIC), "data": to_saved(pack)}, as_outline(to_saved(pack.sources)))


@operation(
    "Mark a pack as read.",
    Choice("status", "the pack's new status, by default done", choices=(READ, SKIPPED, UNREAD)),
    LEARN_REASON,
    action=(LEARN_TOOL, "pack_done"),
)
def run_pack_done(call: Call) -> Reply:
    store = call.store
    pack = find_by_prefix(load_packs(store.workspace), call.either_text("id", "pack_id"))
    pack.status = call.text("status", READ)
    pack.reason = store.scrub(call.text("reason"))
    needs_memory = pack.status == READ and not pack.reason and pack.lane != UPKEEP_LANE
    if needs_memory and not any(tag_value(memory, PACK_TAG) == pack.id for memory in store.all()):
        message = (
            "add a memory with this pack_id, or give the reason that there is none ¦ "
            "请先用此 pack_id 添加记忆，或用 reason 说明为何没有"
        )
        raise Error(message, code="need_items")
    with editing_packs(store) as packs:
        packs[pack.id] = pack
    write_bootstrap_report(store.workspace)
    return Reply({"id": pack.id, "pack_status": pack.status})


@operation("Say what is worth saving.", action=(LEARN_TOOL, "rubric"))
def run_rubric(call: Call) -> Reply:
    return Reply({"message": call.say(RUBRIC), "data": {"rubric": call.say(RUBRIC)}})


# ---- A run -----------------------------------------------------------------------------------------------------------

LOCAL_JUDGE = "local"
HOST_JUDGE = "host"
MAX_FILES_READ = 2000
DOCUMENT_FILE = r"(?i)\.(?:md|rst|adoc)$"
BOILERPLATE_FILE = r"(?i)change|history|news|licen[sc]e|conduct|template|/rsi-|skills/"  # CHANGELOG.md
SOURCE_FILE = r"\.(?:py|[jt]sx?|go|rs|java|kt|rb|cs|c|cc|cpp|h|php|swift)$"
LOCK_FILE = r"[.-]lock\b"  # only its being there counts
FILE_SIZE = r"(\d{1,9}(?:\.\d+)?) ?([KMG]?)B?"  # 1MB, 1.5 K
SIZE_UNITS = {"": 1, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30}


@record
class BootstrapOptions:
    judge: str
    scopes: Sequence[str] = SCOPES
    include: Sequence[str] = ()
    max_file_size: int = SIZE_UNITS["M"]
    max_commits: int = 500
    force: bool = False  # read unchanged files too


@record
class Survey:
    """What reading the repository gave. Nothing is written yet."""

    checksums: dict[str, int] = {}  # of each file that was read
    changed: list[str] = []  # since this judge's last run
    skipped: list[str] = []  # the reasons
    drafts: list[Draft] = []
    packs: list[Pack] = []


@record
class BootstrapReport:
    """The names are those of the result. What does not apply to a run is None."""

    judge: str = ""
    files: int = 0
    changed: int = 0
    packs: int = 0
    skipped: list[str] = []
    added: int = 0
    known: int | None = None
    bootstrap_run_id: str | None = None
    retired: int | None = None
    dry_run: bool | None = None
    candidates: list[str] | None = None


def scope_of(path: str) -> str:
    """Which of SCOPES a file belongs to; "" if it is not worth reading."""
    if is_rule_file(path):
        return "docs"
    if states_rules(path) or re.search(DOCUMENT_FILE, path):
        return "" if re.search(BOILERPLATE_FILE, path) else "docs"
    if path in MANIFESTS:
        return "config"
    return "code" if re.search(SOURCE_FILE, path) and path != "rsi.py" and not re.search(TEST_FILE, path) else ""


def survey_repository(call: Call, options: BootstrapOptions) -> Survey:
    """The local judge drafts what is certain; the host judge makes packs for a model to read."""
    workspace = call.store.workspace
    survey = Survey()
    texts = read_sources(call, options, survey.skipped)
    survey.checksums = {path: crc32(encode(text)) for path, text in texts.items()}
    known = {} if options.force else as_dict(workspace.load(BOOTSTRAP_FILE).get(options.judge))
    survey.changed = [path for path in texts if known.get(path) != survey.checksums[path]]
    commits = list(fix_commits(workspace, options.max_commits))[:MAX_COMMITS_KEPT] if "git" in options.scopes else []
    if options.judge == HOST_JUDGE:
        survey.packs = reading_packs(workspace, texts, commits)
        survey.skipped += unpacked_note(workspace, texts, survey.packs)
        return survey
    for path in survey.changed:
        drafts = rules_in(path, texts[path]) if states_rules(path) else facts_in(workspace, path, texts[path])
        for draft in drafts:
            if len(draft.content) <= MAX_CONTENT:
                survey.drafts.append(draft)
            else:
                message = "{}: a passage of over {:,} characters ¦ {}：有一段超过 {:,} 个字符"
                survey.skipped.append(workspace.say(message, path, MAX_CONTENT))
    survey.drafts += commits
    return survey


def read_sources(call: Call, options: BootstrapOptions, skipped: list[str]) -> dict[str, str]:
    """The text of each file that this judge can use. Why one could not be read is added to `skipped`."""
    workspace = call.store.workspace
    texts: dict[str, str] = {}
    for path in repository_files(workspace, options.include):
        usable = options.judge == HOST_JUDGE or states_rules(path) or path in MANIFESTS
        if not usable or scope_of(path) not in options.scopes:
            continue
        if len(texts) >= MAX_FILES_READ:
            skipped.append(call.say("all files after the first {:,} ¦ 前 {:,} 个之后的所有文件", MAX_FILES_READ))
            break
        if call.progress:
            call.progress(path)
        try:
            texts[path] = "" if re.search(LOCK_FILE, path) else read_text(workspace.file(path), options.max_file_size)
        except (Error, OSError) as error:
            skipped.append(str(error).replace(workspace.root + os.sep, ""))
    return texts


def unpacked_note(workspace: Workspace, texts: dict[str, str], packs: list[Pack]) -> list[str]:
    left = texts.keys() - {source.path for pack in packs for source in pack.sources}
    message = "{} files are empty or beyond the packs' limit ¦ {} 个文件为空或超出阅读包上限"
    return [workspace.say(message, len(left))] if left else []


def survey_report(options: BootstrapOptions, survey: Survey) -> BootstrapReport:
    return BootstrapReport(options.judge, len(survey.checksums), len(survey.changed), len(survey.packs), survey.skipped)


def bootstrap(store: Store, options: BootstrapOptions, survey: Survey) -> BootstrapReport:
    """Keep what a survey found, and report it. What still waits stays one run, for one `knowledge accept`."""
    workspace = store.workspace
    with store.writing():
        waiting = [memory for memory in store.all(WAITING) if tag_value(memory, RUN_TAG)]
        run = tag_value(waiting[0], RUN_TAG) if waiting else new_id()
        if options.judge == LOCAL_JUDGE:
            expire_unsaid(store, waiting, survey)
        tagged = [replace(draft, fields={**draft.fields, "tags": [RUN_TAG + run]}) for draft in survey.drafts]
        added = len([draft for draft in tagged if nominate(store, draft)])
        save_packs(store, options, survey.packs)
        report = replace(survey_report(options, survey), added=added, known=len(tagged) - added, bootstrap_run_id=run)
        state = workspace.load(BOOTSTRAP_FILE)
        known = {} if options.force else as_dict(state.get(options.judge))
        state.update({options.judge: known | survey.checksums, "run": run, "report": to_saved(report)})
        workspace.save(BOOTSTRAP_FILE, state)
        write_bootstrap_report(workspace)
    return report


def said_now(store: Store, survey: Survey) -> set[int]:
    return {fingerprint(store.scrub(draft.content)) for draft in survey.drafts}


def expire_unsaid(store: Store, waiting: list[Memory], survey: Survey) -> None:
    """A candidate lapses once its file no longer says it."""
    said = said_now(store, survey)
    for memory in waiting:
        copied = "passage" in memory.fields and not tag_value(memory, PACK_TAG)
        if copied and source_file(memory) in survey.changed and fingerprint(memory.content) not in said:
            store.archive(memory, "expire", "rsi")


def save_packs(store: Store, options: BootstrapOptions, new: list[Pack]) -> None:
    """The packs of a run over everything displace those of the run before."""
    with editing_packs(store) as packs:
        fresh = {pack.id: pack if options.force else unless_read(pack, packs) for pack in new}
        if options.judge == HOST_JUDGE and set(options.scopes) >= set(SCOPES):
            for key in [key for key, pack in packs.items() if pack.lane != UPKEEP_LANE]:
                del packs[key]
        packs.update(fresh)


def retire_outdated(call: Call, judge: str, survey: Survey) -> int:
    """Relearning: retire what this judge learned and no longer finds. What a person edited or guarded stays."""
    store = call.store
    said = said_now(store, survey)
    learned = [memory for memory in store.all(LIVE, WAITING) if judge_of(memory) == judge]
    outdated = [memory for memory in learned if not still_holds(store, memory, said)]
    call.confirm_change("Retire these, to learn them anew? ¦ 归档这些记忆并重新学习？", outdated)
    with store.writing():
        for memory in outdated:
            store.archive(memory, "relearn", call.by)
    return len(outdated)


def judge_of(memory: Memory) -> str:
    """Who found it; "" if it did not come from bootstrap."""
    if not tag_value(memory, RUN_TAG):
        return ""
    return HOST_JUDGE if tag_value(memory, PACK_TAG) else LOCAL_JUDGE


def still_holds(store: Store, memory: Memory, said: set[int]) -> bool:
    if memory.guards or memory.text("updated_at") or memory.text("edited") or fingerprint(memory.content) in said:
        return True
    return judge_of(memory) == LOCAL_JUDGE and store.passage_stands(memory)


def latest_run(store: Store) -> str:
    return as_text(store.workspace.load(BOOTSTRAP_FILE).get("run"))


def bootstrap_summary(workspace: Workspace, report: BootstrapReport) -> str:
    message = (
        "Read {} files ({} new or changed): {} new candidates, {} reading packs. ¦ "
        "已读取 {} 个文件（{} 个新增或有改动）：{} 条新候选，{} 个阅读包。"
    )
    lines = [workspace.say(message, report.files, report.changed, report.added, report.packs)]
    lines += [workspace.say("- skipped: {} ¦ - 已跳过：{}", reason) for reason in report.skipped]
    return "\n".join(lines)


def write_bootstrap_report(workspace: Workspace) -> None:
    report = from_saved(BootstrapReport, workspace.load(BOOTSTRAP_FILE).get("report"))
    lines = ["# Bootstrap", "", bootstrap_summary(workspace, report), ""]
    for pack in load_packs(workspace).values():
        lines.append(f"- [{'x' if pack.status == READ else ' '}] {pack.id} ({pack.status}): {pack.title}")
    write_file(workspace.path("bootstrap_report.md"), workspace.scrub("\n".join([*lines, ""])), durable=False)


THEN_START = Flag("then_start", "run the MCP server afterwards")


@operation(
    "Learn from the repository's files and history.",
    Flag("host_judge", "make reading packs for the host's model"),
    Flag("local_judge", "propose what is certain, with no model"),
    CONSENT,
    DRY_RUN,
    Flag("force", "read unchanged files too"),
    Flag("relearn", "also retire bootstrapped memories that no longer hold"),
    Texts("scope", f"what to read, of: {', '.join(SCOPES)}"),
    Texts("include", "folders to read although they are ignored"),
    Text("max_file_size", "skip larger files; by default 1MB"),
    Number("max_commits", "how many commits to read; by default 500"),
    Flag("strict", "fail if a file is skipped"),
    INERT_ALLOW_SENSITIVE,
    command=Command("bootstrap", flags=[THEN_START]),
)
def run_bootstrap(call: Call) -> Reply:
    store = call.store
    options = bootstrap_options(call)
    survey = survey_repository(call, options)
    if call.flag("dry_run"):
        contents = store.scrub([draft.content for draft in survey.drafts])
        report = replace(survey_report(options, survey), dry_run=True, candidates=contents)
        ending = [f"- {one_line(content, 200)}" for content in contents]
    else:
        report = bootstrap(store, options, survey)
        if call.flag("relearn"):  # a run over part of the repository cannot tell what no longer holds
            report.retired = 0 if call.texts("scope") else retire_outdated(call, options.judge, survey)
        if call.flag("consent") and "conversation" in options.scopes:
            _, learned = learn_history(store)
            report.added += learned
        ending = [call.say(next_step(options.judge))] if report.added or report.packs else []
    text = "\n".join([bootstrap_summary(store.workspace, report), *ending])
    return Reply(to_saved(report), text, failed=call.flag("strict") and bool(survey.skipped))


def bootstrap_options(call: Call) -> BootstrapOptions:
    scopes = call.texts("scope")
    size = re.fullmatch(FILE_SIZE, call.text("max_file_size", "1MB").upper())
    options = BootstrapOptions(chosen_judge(call), scopes or SCOPES, call.texts("include"))
    wrong = sorted(set(scopes) - set(SCOPES))
    wrong += [name for name in options.include if not os.path.isdir(call.store.workspace.file(name))]
    if size:
        options.max_file_size = int(float(size[1]) * SIZE_UNITS[size[2]])
    else:
        wrong.append(call.text("max_file_size"))
    if wrong:
        raise Error(
            "not a scope, a folder or a size: {} ¦ 不是有效的范围、文件夹或大小：{}", ", ".join(wrong), code="usage"
        )
    options.max_commits = call.number("max_commits", options.max_commits)
    options.force = call.flag("force") or call.flag("relearn")
    return options


def chosen_judge(call: Call) -> str:
    """A dry run needs none. The English message holds rsi-boot's words too, which scripts may look for."""
    if call.flag("host_judge") and not call.flag("local_judge"):
        return HOST_JUDGE
    if not call.flag("host_judge") and (call.flag("local_judge") or call.flag("dry_run")):
        return LOCAL_JUDGE
    message = (
        "give exactly one of --host-judge and --local-judge (必须指定 --host-judge 或 --local-judge) ¦ "
        "必须指定 --host-judge 或 --local-judge"
    )
    raise Error(message, code="usage")


def next_step(judge: str) -> str:
    if judge == HOST_JUDGE:
        return 'Next: tell your agent "learn this project". ¦ 下一步：对智能体说“学习这个项目”。'
    return "Next: rsi review, then rsi knowledge accept. ¦ 下一步：rsi review，然后 rsi knowledge accept。"


@operation("Propose what is certain, and make packs of the rest.", action=(LEARN_TOOL, "bootstrap"))
def run_learn_project(call: Call) -> Reply:
    reports = []
    for options in (BootstrapOptions(LOCAL_JUDGE), BootstrapOptions(HOST_JUDGE)):
        reports.append(bootstrap(call.store, options, survey_repository(call, options)))
    return learning_reply(call, *reports)


@operation("As bootstrap, and retire what no longer holds.", action=(LEARN_TOOL, "relearn"))
def run_relearn_project(call: Call) -> Reply:
    reports = []
    for options in (BootstrapOptions(LOCAL_JUDGE, force=True), BootstrapOptions(HOST_JUDGE, force=True)):
        survey = survey_repository(call, options)
        reports.append(bootstrap(call.store, options, survey))
        retire_outdated(replace(call), options.judge, survey)  # a copy, so that a yes counts for one question only
    return learning_reply(call, *reports)


def learning_reply(call: Call, local: BootstrapReport, host: BootstrapReport) -> Reply:
    data = {"added": local.added, "bootstrap_run_id": host.bootstrap_run_id, **pack_overview(call.store)}
    message = call.say("Now pack_open each pending pack. ¦ 接下来逐个 pack_open 待读的阅读包。")
    return Reply({"message": message, "data": data})


# ======================================================================================================================
# Harness: feedback, proposals, gates, observation, snapshots and bundles
#
# Feedback becomes votes and proposals. `propose` gates one, a person activates it, and `observe_changes` rolls it back if
# adoption falls. What a proposal changes is a slot: a `FileSlot` or a `MemorySlot`.
# ======================================================================================================================

# ---- Feedback and votes ----------------------------------------------------------------------------------------------

SIGNAL_VOTES = {"opened": 0.3, "guard": 0.3, "correction": -0.3}  # what a hook sees is worth less than feedback
SPENT_VOTES = 0.01  # a sum that has faded below this is forgotten
RECENT_FEEDBACK = 1_000_000  # bytes of the log in which earlier feedback on a recall is looked for


def add_votes(store: Store, amounts: Iterable[tuple[str, float]]) -> None:
    with store.writing():
        now = store.clock()
        votes = store.workspace.load(VOTES_FILE)
        for identity, amount in amounts:
            votes[identity] = [round(faded_votes(votes.get(identity), now) + amount, 3), now]
        alive = {identity: held for identity, held in votes.items() if abs(faded_votes(held, now)) > SPENT_VOTES}
        store.workspace.save(VOTES_FILE, alive)


def note_signal(store: Store, kind: str, ids: list[str], **details: object) -> None:
    """Something that a hook saw. It is logged apart from explicit feedback."""
    store.log.note("signal", signal=kind, ids=ids, **details)
    with suppress(Error, OSError):
        add_votes(store, ((identity, SIGNAL_VOTES[kind]) for identity in ids))


@operation(
    "Say how a recall served. rejected with a comment proposes a prohibition.",
    Text("feedback_token", "the token that came with the recall", required=True, longest=200),
    Choice("action", "what was done with it", required=True, choices=sorted([*ADOPTING, *DISMISSING, "ignored"])),
    Number("rating", "how useful it was", most=5),
    Text("comment", "what was wrong with it", longest=2048),
    Text("modified_content", "the wording that was used instead"),
    Texts("ids", "the memories that this is about", hint="Memories this is about"),
    Texts("missed", "the memories that should have come", hint="Ids that should have come"),
    tool="rsi_feedback",
    effect=ADDS,
)
def run_feedback(call: Call) -> Reply:
    store = call.store
    token = call.text("feedback_token")
    recalled = LogEntry(token=token) if token == NO_STORE_TOKEN else store.log.latest("recall", to_json(token))
    if recalled.token != token:
        raise Error("no recall has this feedback_token ¦ 没有与此 feedback_token 对应的召回", code="not_found")
    given = LogEntry(
        token=token,
        action=call.text("action"),
        rating=call.number("rating") or None,
        comment=call.text("comment").strip(),
        ids=[store.get(identity).id for identity in call.texts("ids")],
        missed=[store.get(identity).id for identity in call.texts("missed")],
    )
    with store.writing():
        if candidate := candidate_from_feedback(store, given.joined_to(recalled), call.text("modified_content")):
            given.candidate = candidate.id
        record_feedback(store, given, recalled)
    redacted = store.scrub(given.comment) != given.comment
    extras = non_empty({"candidate_id": given.candidate, "redacted": redacted or None})
    return Reply({"action": given.action, "queued": bool(given.candidate), **extras})


def candidate_from_feedback(store: Store, feedback: LogEntry, wording: str) -> Memory | None:
    if feedback.action == "rejected" and feedback.comment:
        trace = f"Feedback on: {feedback.task}\n{feedback.comment}"
        nominate(store, Draft("prohibition", feedback.comment, fields={"refs": feedback.about}, trace=trace))
        return known_in_any_words(store, store.scrub(feedback.comment))
    if feedback.action == "modified":
        return next(filter(None, learn_statements(store, store.scrub(wording.strip()))), None)
    return None


def record_feedback(store: Store, given: LogEntry, recalled: LogEntry) -> None:
    """Log it and count its votes. Earlier feedback on the same recall is taken back."""
    earlier = store.log.latest("feedback", to_json(given.token), RECENT_FEEDBACK)
    store.log.append("feedback", **non_empty(vars(given)))
    votes = given.joined_to(recalled).votes
    if earlier.kind:
        votes += [(identity, -amount) for identity, amount in earlier.joined_to(recalled).votes]
    add_votes(store, votes)


# ---- Proposals, and the slots that they change -----------------------------------------------------------------------

PROPOSALS_FILE = "state/proposals.json"
SLOTS = ("prompt_template", "skill", "strategy", "intent_rule", "knowledge")
AWAITS_PERSON = "approved"  # by the gates; then a person makes it ACTIVE
REJECTED = "rejected"
ROLLED_BACK = "rolled_back"
PASSED = "passed"
INTENT_RULE_KEY = r"synonyms\.[\w-]{1,40}|intents\.\w{1,40}\.(?:words|favours)"
MEMORY_PARTS = (  # that may be proposed; a guard comes only with a new memory, as from a bundle
    *("type", "title", "content", "status", "description", "terms", "tags", "domain", "paths", "roles"),
    *CONDITIONS,
    *GUARD_PARTS,
)


@record
class Evidence:
    """Why a change is proposed. Only one that feedback gave rise to has a bucket and log ids."""

    bucket: Json | None = None  # its cause and its count, for people
    log_ids: list[str] | None = None
    rationale: str = ""


@record
class Delivered:
    """How many memories the replayed recalls gave that feedback was for, and against."""

    wanted: int = 0
    unwanted: int = 0


@record
class Replay:
    recalls: int = 0
    before: Delivered = Delivered()
    after: Delivered = Delivered()
    lost: list[str] = []  # wanted memories that no longer come


@record
class Gates:
    static: str = ""  # PASSED, or the fault
    replay: Replay = Replay()  # it is run only after a pass

    def row(self) -> Json:
        return as_dict(to_saved(self)) if self.static == PASSED else {"static": self.static}


@record
class Proposal:
    """A change to one target: a key in a FileSlot, or a memory's id in a MemorySlot."""

    id: str = ""
    slot: str = ""
    target_ref: str = ""
    action: str = "modify"  # or "add", for a new memory
    before: Any = None
    after: Any = None
    evidence: Evidence = Evidence()
    status: str = "proposed"
    gates: Gates = Gates()
    diff: str = ""
    note: str = ""
    created_at: str = ""
    activated_at: str = ""
    observe_until: str = ""  # empty again once the observation has a verdict
    files: list[str] = []  # the slot's file before and after it was applied

    @property
    def status_for_people(self) -> str:
        return "waiting" if self.status == AWAITS_PERSON else self.status

    def summary(self) -> Json:
        return {**without(to_saved(self), "before", "after", "files"), "gates": self.gates.row()}

    def row(self) -> Json:
        return {**self.summary(), "payload": {"before": self.before, "after": self.after}}


def load_proposals(workspace: Workspace) -> dict[str, Proposal]:
    saved = [from_saved(Proposal, row) for row in workspace.load(PROPOSALS_FILE).values()]
    return {proposal.id: proposal for proposal in saved if slot_kind(proposal.slot).is_whole(proposal)}


def proposals_with(workspace: Workspace, status: str) -> list[Proposal]:
    return [proposal for proposal in load_proposals(workspace).values() if proposal.status == status]


def save_proposal(store: Store, proposal: Proposal) -> Proposal:
    with store.writing():
        saved = {**store.workspace.load(PROPOSALS_FILE), proposal.id: to_saved(proposal)}
        store.workspace.save(PROPOSALS_FILE, saved, precious=True)
        store.log.note("proposal", proposal=proposal.id, slot=proposal.slot, status=proposal.status)
    return proposal


class FileSlot:
    """A file in .rsi/harness. A target is one of its keys."""

    def __init__(self, store: Store, name: str) -> None:
        self.store = store
        self.name = name

    @staticmethod
    def is_whole(proposal: Proposal) -> bool:
        return True

    def draft(self, target: str, after: Any) -> Proposal:
        proposal = Proposal(slot=self.name, target_ref=target.lower() or "text", after=after)
        proposal.before = self.current(proposal)
        return proposal

    def current(self, proposal: Proposal) -> Any:
        return read_slot(self.store.workspace, self.name).get(proposal.target_ref)

    def target_memory(self, proposal: Proposal) -> Memory | None:
        return None

    def by_key(self, proposal: Proposal, value: Any) -> Json:
        return {proposal.target_ref: value}

    def has_target(self, target: str) -> bool:
        if self.name == "strategy":
            return target in STRATEGY
        return bool(re.fullmatch(INTENT_RULE_KEY, target)) if self.name == "intent_rule" else target == "text"

    def suits(self, proposal: Proposal) -> bool:
        """No value at all takes the key out."""
        if proposal.after is None:
            return True
        if self.name == "strategy":
            number = as_number(proposal.after)
            tunable = STRATEGY[proposal.target_ref]
            return number is not None and tunable.least <= number <= tunable.most
        return isinstance(proposal.after, list) if self.name == "intent_rule" else is_template(proposal.after)

    def affected(self, proposal: Proposal, cases: list[LogEntry]) -> list[LogEntry]:
        return cases

    @contextmanager
    def trial(self, proposal: Proposal, tuning: Tuning) -> Iterator[Tuning]:
        yield tuning.changed({proposal.target_ref: proposal.after})

    def delivered(self, tuning: Tuning, matches: list[Match]) -> set[str]:
        """These slots can also change what fits the budget."""
        return {hit.memory.id for hit in fit_budget(self.store, tuning, load_hits(self.store, matches) or []).hits}

    def apply(self, proposal: Proposal, by: str) -> None:
        text = self.text_with(proposal, proposal.before, proposal.after)
        proposal.files = proposal.files or [self.read(), text]
        self.write(text)

    def revert(self, proposal: Proposal, by: str) -> None:
        """If nobody has edited the file since, its old text returns as it was."""
        if proposal.files[1:] == [self.read()]:
            self.write(proposal.files[0])
        else:
            self.write(self.text_with(proposal, proposal.after, proposal.before))

    def text_with(self, proposal: Proposal, old: Any, new: Any) -> str:
        values = read_slot(self.store.workspace, self.name)
        values[proposal.target_ref] = reapply_change(values.get(proposal.target_ref), old, new)
        if self.name == "prompt_template":
            return f"{values['text']}\n" if values["text"] else ""
        written = parse_yaml_map(self.read(), HARNESS_FILES[self.name])
        set_dotted(written, proposal.target_ref, non_empty(values).get(proposal.target_ref))
        return edited_yaml(self.read(), written, HARNESS_FILES[self.name])

    def read(self) -> str:
        return read_text(self.store.workspace.path(HARNESS_FILES[self.name]))

    def write(self, text: str) -> None:
        path = self.store.workspace.path(HARNESS_FILES[self.name])
        if text:
            self.store.workspace.start_sharing()
            write_file(path, as_saved(text, read_bytes(path)))
        elif os.path.exists(path):
            os.remove(path)


class MemorySlot:
    """The memories themselves. A target is an id, and a value holds some of MEMORY_PARTS."""

    def __init__(self, store: Store, name: str) -> None:
        self.store = store
        self.name = name

    @staticmethod
    def is_whole(proposal: Proposal) -> bool:
        return isinstance(proposal.before, dict) and bool(as_dict(proposal.after) or proposal.note)

    def draft(self, target: str, after: Any) -> Proposal:
        """A target that is no id means a new memory, unless it lists several, which the gate then refuses."""
        memory = self.store.get(target) if re.fullmatch(r"[\da-f]{6,32}", target) else self.store.find(target)
        parts = tidy_fields(as_dict(after))
        if memory:
            return Proposal(slot=self.name, target_ref=memory.id, before=memory_parts(memory, parts), after=parts)
        kind = "skill" if self.name == "skill" else memory_type(as_text(parts.pop("content_type", ""))) or "convention"
        parts = {"type": kind, **parts, "status": ACTIVE}
        target = target if re.search("[,;/]", target) else new_id()
        return Proposal(slot=self.name, target_ref=target, action="add", before=dict.fromkeys(parts), after=parts)

    def current(self, proposal: Proposal) -> Any:
        return memory_parts(self.target_memory(proposal), proposal.after)

    def target_memory(self, proposal: Proposal) -> Memory | None:
        return self.store.find(proposal.target_ref)

    def by_key(self, proposal: Proposal, value: Any) -> Json:
        return as_dict(value)

    def has_target(self, target: str) -> bool:
        return bool(re.fullmatch(r"[\w.-]{1,64}", target))

    def suits(self, proposal: Proposal) -> bool:
        parts = as_dict(proposal.after)
        if not parts or not parts.keys() <= set(MEMORY_PARTS):
            return False
        if parts.get("status", ACTIVE) not in (ACTIVE, ARCHIVED) or parts.get("type", "skill") not in TYPES:
            return False
        return bool(parts.get("content")) if proposal.action == "add" else parts.keys().isdisjoint(GUARD_PARTS)

    def target_or_blank(self, proposal: Proposal) -> Memory:
        blank = Memory(proposal.target_ref, "documentation", ACTIVE, "", "", path="memory/trial.md")
        return self.target_memory(proposal) or blank

    def affected(self, proposal: Proposal, cases: list[LogEntry]) -> list[LogEntry]:
        """The recalls that are about this memory, or share a word or a phrase with what changes."""
        old = self.target_or_blank(proposal)
        new = with_parts(old, proposal.after)
        if proposal.after.keys() == {"terms"}:
            differing = set(old.texts("terms")) ^ set(new.texts("terms"))
            words = key_terms(" ".join(term for term in differing if not is_phrase(term)))
        else:
            words = key_terms(f"{searchable_text(old)} {searchable_text(new)}") - common_terms()

        def is_affected(case: LogEntry) -> bool:
            asked = cached_key_terms(case.task)
            phrased = phrase_overlap(asked, new.texts("terms")) >= PHRASE_OVERLAP
            return phrased or bool(words & asked) or old.id in dict(case.votes)

        return list(filter(is_affected, cases))

    @contextmanager
    def trial(self, proposal: Proposal, tuning: Tuning) -> Iterator[Tuning]:
        """Only the index sees the change, and only for the time being."""
        memory = self.target_or_blank(proposal)
        self.store.index.put(memory.path, UNSETTLED, with_parts(memory, proposal.after))
        try:
            yield tuning
        finally:
            self.store.verify(memory.path, None)

    def delivered(self, tuning: Tuning, matches: list[Match]) -> set[str]:
        return {self.store.index.ids[match.document] for match in matches}

    def apply(self, proposal: Proposal, by: str) -> None:
        if memory := self.target_memory(proposal):
            self.write(memory, reapplied_parts(memory, proposal.before, proposal.after), by)
        elif proposal.action == "add":
            self.write(
                Memory(proposal.target_ref, "", "", "", "", {"created_at": self.store.now()}), proposal.after, by
            )

    def revert(self, proposal: Proposal, by: str) -> None:
        memory = self.target_memory(proposal)
        if not memory:
            return
        if proposal.action != "add":
            self.write(memory, reapplied_parts(memory, proposal.after, proposal.before), by)
        elif non_empty(self.current(proposal)) == non_empty(proposal.after):  # if someone has edited it, it stays
            self.write(memory, {"status": ARCHIVED, "review": ROLLED_BACK}, by)  # and so leaves the tracked files

    def write(self, memory: Memory, parts: Json, by: str) -> None:
        self.store.write(with_parts(memory, {"review": None, **parts}), "harness", by)


def slot_kind(name: str) -> type[FileSlot | MemorySlot]:
    return FileSlot if name in HARNESS_FILES else MemorySlot


def open_slot(store: Store, name: str) -> FileSlot | MemorySlot:
    return slot_kind(name)(store, name)


def reapply_change(current: Any, old: Any, new: Any) -> Any:
    """`current` with the change from `old` to `new` made in it. What was edited since stays as edited."""
    if current == old:
        return new
    if not isinstance(current, list):
        return current
    removed = set(as_texts(old)) - set(as_texts(new))
    added = [item for item in as_texts(new) if item not in as_texts(old)]
    return unique([item for item in as_texts(current) if item not in removed] + added)


def reapplied_parts(memory: Memory, old: Json, new: Json) -> Json:
    held = memory_parts(memory, new)
    return {name: reapply_change(held[name], old.get(name), new[name]) for name in new}


# ---- The gates -------------------------------------------------------------------------------------------------------

EVIDENCE_WINDOW = 30 * DAY
MAX_REPLAYED = 300  # recalls
MAX_PROPOSAL = 6000  # characters of a proposed value


def propose(
    store: Store, slot_name: str, target: str, after: Any, evidence: Evidence, cases: list[LogEntry]
) -> Proposal:
    """A proposal that has been through both gates, with `cases` as the recalls to replay. It is not saved yet."""
    slot = open_slot(store, slot_name)
    draft = slot.draft(store.scrub(target), after)
    proposal = replace(draft, id=new_id(), evidence=evidence, created_at=store.now())
    proposal.note = store.say(static_fault(slot, proposal))
    proposal.gates = Gates(proposal.note) if proposal.note else Gates(PASSED, replay(slot, proposal, cases))
    if lost := proposal.gates.replay.lost:
        proposal.note = store.say("the replay loses {} accepted memories ¦ 回放中丢失了 {} 条已采纳的记忆", len(lost))
    proposal = from_saved(Proposal, store.scrub(to_saved(proposal)))
    old = dump_yaml(non_empty(slot.by_key(proposal, proposal.before)))
    new = dump_yaml(non_empty(slot.by_key(proposal, proposal.after)))
    proposal.diff = unified_diff(old, new, f"{slot_name}/{proposal.target_ref}")
    proposal.status = REJECTED if proposal.note else AWAITS_PERSON
    return proposal


def static_fault(slot: FileSlot | MemorySlot, proposal: Proposal) -> str:
    """What is wrong with a proposal on its face, or ""."""
    if not slot.has_target(proposal.target_ref):
        return "not one target of this slot ¦ 不是该槽位的单个目标"
    if not slot.suits(proposal):
        return "the value does not suit the target ¦ 取值不适用于该目标"
    if len(to_json(proposal.after)) > MAX_PROPOSAL:
        return "too large ¦ 改动过大"
    if not proposal.evidence.rationale:
        return "no evidence ¦ 缺少依据"
    if slot.store.scrub(proposal.after) != proposal.after:
        return "holds a secret ¦ 含有密钥"
    target = slot.target_memory(proposal)
    is_masked = REDACTED in as_text(proposal.before)  # then no rollback could bring it back
    if is_masked and target and slot.store.holds_secret(target):
        return "what it replaces holds a secret; take that out first ¦ 被替换的内容含有密钥，请先删除"
    if blocked_reason(as_text(proposal.after)):
        return "holds blocked text ¦ 含有被拦截的内容"
    if proposal.before == proposal.after:
        return "changes nothing ¦ 没有任何改动"
    return ""


def replay_cases(store: Store) -> list[LogEntry]:
    return [case for case in store.log.feedback_since(store.clock() - EVIDENCE_WINDOW) if case.task][-MAX_REPLAYED:]


def replay(slot: FileSlot | MemorySlot, proposal: Proposal, cases: list[LogEntry]) -> Replay:
    """Run the recalls that have feedback as things stand and under the change, and count what each gives."""
    store = slot.store
    store.refresh()
    cases = slot.affected(proposal, cases)

    def run(tuning: Tuning) -> list[set[str]]:
        chosen = [select_matches(store, tuning, case.task, case.role) for case in cases]
        return [slot.delivered(tuning, matches) for matches, _ in chosen]

    before = run(read_tuning(store.workspace))
    with slot.trial(proposal, read_tuning(store.workspace)) as changed:
        after = run(changed)
    lost = set()
    for case, old, new in zip(cases, before, after, strict=True):
        lost |= wanted_in(case) & (old - new)
    return Replay(len(cases), replay_counts(cases, before), replay_counts(cases, after), sorted(lost))


def replay_counts(cases: list[LogEntry], results: list[set[str]]) -> Delivered:
    pairs = list(zip(cases, results, strict=True))
    return Delivered(
        wanted=sum(len(wanted_in(case) & result) for case, result in pairs),
        unwanted=sum(len(unwanted_in(case) & result) for case, result in pairs),
    )


def wanted_in(case: LogEntry) -> set[str]:
    return {identity for identity, amount in case.votes if amount > 0}


def unwanted_in(case: LogEntry) -> set[str]:
    against = {identity for identity, amount in case.votes if amount < 0}
    return set(case.retrieved) if case.action == "ignored" and not against else against


# ---- From failures to proposals --------------------------------------------------------------------------------------

LEAST_COMMENTS = 2  # that gave the same candidate, before it is proposed to make that active
LEAST_NOISE = 3  # recalls that were of no use, before a stricter strategy is proposed
FLOOR_STEP = 1.25
TASK_WORDS = 16  # of a missed task that are looked at
PHRASE_TERMS = 3  # a task with more becomes a quoted phrase; word by word it would draw the memory to other tasks
RARE_WORD = 5  # memories that may hold a word, for each that was missed, if it is to be a synonym


@record
class Bucket:
    """Negative signals with one cause, "missed", "comment", "correction" or "noise", and one target."""

    cause: str
    target: str
    entries: list[LogEntry] = []


@record
class Remedy:
    slot: str
    target: str
    value: Any
    bucket: Bucket


def failure_buckets(store: Store) -> list[Bucket]:
    since = store.clock() - EVIDENCE_WINDOW
    buckets: dict[tuple[str, str], Bucket] = {}
    for entry in store.log.feedback_since(since) + store.log.entries(since, ["signal"]):
        for cause in failure_causes(entry):
            buckets.setdefault(cause, Bucket(*cause)).entries.append(entry)
    return list(buckets.values())


def failure_causes(entry: LogEntry) -> list[tuple[str, str]]:
    causes = [("missed", identity) for identity in entry.missed]
    if entry.candidate or entry.signal == "correction":
        causes.append(("correction" if entry.signal else "comment", entry.candidate))
    elif entry.retrieved and not causes and (entry.verdict < 0 or entry.action == "ignored"):
        causes.append(("noise", ""))
    return causes


def find_remedies(store: Store) -> Iterator[Remedy]:
    """What a rule can suggest for each bucket."""
    tuning = read_tuning(store.workspace)
    misses = []
    for bucket in failure_buckets(store):
        memory = store.find(bucket.target)
        if bucket.cause == "noise" and len(bucket.entries) >= LEAST_NOISE:
            yield Remedy("strategy", "floor", round(tuning.number("floor") * FLOOR_STEP, 2), bucket)
            yield Remedy("strategy", "top_n", int(tuning.number("top_n")) - 1, bucket)
        elif not memory:
            continue
        elif (bucket.cause, memory.status) == ("comment", PENDING) and len(bucket.entries) >= LEAST_COMMENTS:
            yield Remedy("knowledge", bucket.target, {"status": ACTIVE}, bucket)
        elif (bucket.cause, memory.status) == ("missed", ACTIVE):
            yield terms_remedy(memory, bucket)
            misses += [(memory, entry) for entry in bucket.entries]
    yield from synonym_remedies(Ranker(store.refresh(), tuning), misses)


def terms_remedy(memory: Memory, bucket: Bucket) -> Remedy:
    terms = memory.texts("terms")
    for entry in bucket.entries:
        task = one_line(entry.task, 300)
        terms.append(f'"{task}"' if len(key_terms(task)) > PHRASE_TERMS else " ".join(task_words(entry.task)))
    slot = "skill" if memory.type == "skill" else "knowledge"
    return Remedy(slot, bucket.target, {"terms": unique(filter(None, terms))}, bucket)


def task_words(task: str) -> list[str]:
    return [word.lower() for word in words_of(task) if key_terms(word)][:TASK_WORDS]


def synonym_remedies(ranker: Ranker, misses: list[tuple[Memory, LogEntry]]) -> Iterator[Remedy]:
    """A word that the store lacks, asked of several memories that share a rare one, may mean that one."""
    unknown: dict[str, dict[str, tuple[Memory, LogEntry]]] = {}
    for memory, entry in misses:
        for word in filter(str.isalpha, task_words(entry.task)):
            if not holders_of(ranker, word):
                unknown.setdefault(word, {})[memory.id] = (memory, entry)
    for word, missed in unknown.items():
        memories, entries = zip(*missed.values(), strict=True)
        if len(memories) > 1 and (synonym := rare_shared_word(ranker, memories)):
            yield Remedy("intent_rule", f"synonyms.{word}", [synonym], Bucket("missed", word, list(entries)))


def rare_shared_word(ranker: Ranker, memories: Sequence[Memory]) -> str:
    shared = set.intersection(*({word.lower() for word in words_of(memory.statement)} for memory in memories))
    telling = [(holders_of(ranker, word), word) for word in shared if key_terms(word) - common_terms()]
    holders, word = min(telling, default=(0, ""))
    return word if holders <= RARE_WORD * len(memories) else ""


def holders_of(ranker: Ranker, word: str) -> int:
    return len(ranker.scores(terms_of(word)[-1]))


def generate_proposals(store: Store, deadline: float = math.inf) -> list[Proposal]:
    """Turn failure buckets into proposals. The same evidence never makes the same proposal twice."""
    earlier = list(load_proposals(store.workspace).values())
    cases = replay_cases(store)
    made = []
    for remedy in find_remedies(store):
        if not has_new_evidence(remedy, earlier) or time.monotonic() >= deadline:
            continue
        proposal = propose(store, remedy.slot, remedy.target, remedy.value, evidence_of(remedy.bucket), cases)
        if answers_cause(proposal, remedy.bucket.cause):
            made.append(save_proposal(store, proposal))
            for old in earlier:
                if (old.target_ref, old.status) == (remedy.target, AWAITS_PERSON) and old.evidence.bucket:
                    save_proposal(store, replace(old, status=REJECTED, note=f"→ {proposal.id[:8]}"))
    return made


def has_new_evidence(remedy: Remedy, earlier: list[Proposal]) -> bool:
    used = {log for old in earlier if old.target_ref == remedy.target for log in as_texts(old.evidence.log_ids)}
    new = [entry for entry in remedy.bucket.entries if entry.id and entry.id not in used]
    return len(new) >= (LEAST_NOISE if remedy.bucket.cause == "noise" else 1)


def evidence_of(bucket: Bucket) -> Evidence:
    quoted = unique(one_line(entry.comment or entry.task, 80) for entry in bucket.entries[-3:])
    return Evidence(
        bucket={"cause": bucket.cause, "count": len(bucket.entries)},
        log_ids=[entry.id for entry in bucket.entries if entry.id],
        rationale=f"{bucket.cause} ×{len(bucket.entries)}: {'; '.join(quoted)}",
    )


def answers_cause(proposal: Proposal, cause: str) -> bool:
    """It passed the static gate and, if it is against noise, the replay shows less of that."""
    replayed = proposal.gates.replay
    return proposal.gates.static == PASSED and (cause != "noise" or replayed.after.unwanted < replayed.before.unwanted)


# ---- Activation, observation and rollback ----------------------------------------------------------------------------

SNAPSHOTS_FILE = "state/snapshots.json"
OBSERVE = 7 * DAY
LEAST_SIGNALS = 10  # that a rollback needs on each side of the change
MOST_SIGNALS = 2000  # that are counted on each side
MOST_FALL = 0.05  # of adoption that is borne
CHANCE = 0.05  # Fisher's p, below which a fall is not taken for chance


def activate_proposal(store: Store, proposal: Proposal) -> None:
    """A person's yes. The snapshot comes first, so that a kill leaves a way back."""
    slot = open_slot(store, proposal.slot)
    with store.writing():
        begun = any(snapshot.trigger_proposal == proposal.id for snapshot in load_snapshots(store.workspace)[-1:])
        if is_overtaken(slot, proposal) and not (begun and slot.current(proposal) == proposal.after):
            message = "the target has changed since this was proposed; reject it ¦ 目标在提案之后已被修改，请拒绝该提案"
            raise Error(message, code="conflict")
        if not begun:
            take_snapshot(store, proposal.id)
        proposal.status = ACTIVE
        proposal.files = []
        proposal.activated_at = store.now()
        proposal.observe_until = iso_time(store.clock() + OBSERVE)
        slot.apply(proposal, PERSON)
        save_proposal(store, proposal)


def is_overtaken(slot: FileSlot | MemorySlot, proposal: Proposal) -> bool:
    """The change is there already, or someone has made another. In a list both changes can stand."""
    current = slot.current(proposal)
    now, old, new = (slot.by_key(proposal, value) for value in (current, proposal.before, proposal.after))
    clashing = [key for key in new if now[key] not in (old.get(key), new[key]) and not isinstance(new[key], list)]
    return current == proposal.after or bool(clashing)


def roll_back(store: Store, proposal: Proposal, reason: str, by: str) -> None:
    """A later proposal that started from this one's value now starts from the value before, or it would bring it back."""
    with store.writing():
        open_slot(store, proposal.slot).revert(proposal, by)
        for later in proposals_with(store.workspace, ACTIVE):
            stacked = (later.target_ref, later.before) == (proposal.target_ref, proposal.after)
            if stacked and not isinstance(as_dict(later.after).get("terms", later.after), list):
                save_proposal(store, replace(later, before=proposal.before, files=[]))
        save_proposal(store, replace(proposal, status=ROLLED_BACK, note=store.scrub(reason), observe_until=""))


def observe_changes(store: Store) -> list[str]:
    """Judge each change that has had its week, the newest first. Give the ids of those that were rolled back."""
    due = [p for p in proposals_with(store.workspace, ACTIVE) if p.observe_until and p.observe_until <= store.now()]
    if not due:
        return []
    first = min(parse_time(proposal.activated_at) for proposal in due)
    feedback = store.log.feedback_since(first - (store.clock() - first))  # as long before it as since
    undone = []
    for proposal in sorted(due, key=lambda proposal: proposal.activated_at, reverse=True):
        before, after = adoption_around(proposal, feedback)
        if min(len(before), len(after)) < LEAST_SIGNALS:
            keep_observing(store, proposal, len(before), len(after))
        elif judge_change(store, proposal, before, after):
            undone.append(proposal.id)
    return undone


def adoption_around(proposal: Proposal, feedback: list[LogEntry]) -> tuple[list[bool], list[bool]]:
    start = proposal.activated_at
    earlier = [entry for entry in feedback if entry.ts < start]
    later = [entry for entry in feedback if entry.ts >= start]
    week_start = iso_time(parse_time(start) - OBSERVE)
    week_before = [entry for entry in earlier if entry.ts >= week_start]
    week_after = [entry for entry in later if entry.ts <= proposal.observe_until]
    return adoptions(week_before, earlier), adoptions(week_after, later)


def adoptions(week: list[LogEntry], longer: list[LogEntry]) -> list[bool]:
    """Whether each recall was adopted. With too few signals in the week, the window grows."""
    entries = week if len(week) >= LEAST_SIGNALS else longer
    return [entry.verdict > 0 for entry in entries[-MOST_SIGNALS:]]


def keep_observing(store: Store, proposal: Proposal, before: int, after: int) -> None:
    message = (
        "still observing: {} signals before and {} after; each side needs {} ¦ "
        "继续观察：之前 {} 条信号，之后 {} 条，各需 {} 条"
    )
    note = store.say(message, before, after, LEAST_SIGNALS)
    if note != proposal.note:
        save_proposal(store, replace(proposal, note=note))


def judge_change(store: Store, proposal: Proposal, before: list[bool], after: list[bool]) -> bool:
    """End the observation, and say whether the change was rolled back. Only a person weakens a guard."""
    old_rate = sum(before) / len(before)
    new_rate = sum(after) / len(after)
    note = store.say("adoption went from {:.0%} to {:.0%} ¦ 采纳率从 {:.0%} 变为 {:.0%}", old_rate, new_rate)
    harmful = old_rate - new_rate > MOST_FALL and chance_of_fall(before, after) < CHANCE
    if harmful and not changes_a_guard(store, proposal):
        roll_back(store, proposal, note, "rsi")
        message = "Proposal {} ({}) was rolled back: {}. ¦ 提案 {}（{}）已回滚：{}。"
        leave_notice(store, store.say(message, proposal.id[:8], proposal.slot, note))
        return True
    if harmful:
        message = "{0}; consider: rsi harness rollback {1} ¦ {0}；可考虑：rsi harness rollback {1}"
        leave_notice(store, store.say(message, note, proposal.id[:8]))
    save_proposal(store, replace(proposal, note=note, observe_until=""))
    return False


def changes_a_guard(store: Store, proposal: Proposal) -> bool:
    target = open_slot(store, proposal.slot).target_memory(proposal)
    return bool(target and target.guards and as_dict(proposal.after).keys() & {"status", "paths", "type"})


def chance_of_fall(before: list[bool], after: list[bool]) -> float:
    """Fisher's exact test, one-sided: how likely so few adoptions are after the change if it made no difference."""
    total = len(before) + len(after)
    adopted = sum(before) + sum(after)
    ways = sum(math.comb(adopted, n) * math.comb(total - adopted, len(after) - n) for n in range(sum(after) + 1))
    return ways / math.comb(total, len(after))


# ---- Snapshots and bundles -------------------------------------------------------------------------------------------


@record
class Snapshot:
    version: int = 0
    trigger_proposal: str = ""
    status: str = "saved"
    created_at: str = ""
    slots: Json = {}  # the text of each FileSlot
    active: list[str] = []  # the proposals in force; they stand for the memories that they changed


def load_snapshots(workspace: Workspace) -> list[Snapshot]:
    return [from_saved(Snapshot, row) for row in as_dicts(workspace.load(SNAPSHOTS_FILE).get("snapshots"))]


def take_snapshot(store: Store, trigger: str) -> None:
    taken = load_snapshots(store.workspace)
    snapshot = Snapshot(
        version=len(taken) + 1,
        trigger_proposal=trigger,
        created_at=store.now(),
        slots={name: FileSlot(store, name).read() for name in HARNESS_FILES},
        active=[proposal.id for proposal in proposals_with(store.workspace, ACTIVE)],
    )
    store.workspace.save(SNAPSHOTS_FILE, {"snapshots": to_saved([*taken, snapshot])}, precious=True)


def switch_snapshot(store: Store, version: int) -> None:
    """Go to a snapshot by undoing and redoing proposals, so that no memory written since is touched."""
    snapshot = next((taken for taken in load_snapshots(store.workspace) if taken.version == version), None)
    if not snapshot:
        raise Error("there is no snapshot {} ¦ 没有快照 {}", version, code="not_found")
    with store.writing():
        take_snapshot(store, f"switch to {version}")
        proposals = sorted(load_proposals(store.workspace).values(), key=lambda proposal: proposal.activated_at)
        for proposal in reversed(proposals):
            if proposal.status == ACTIVE and proposal.id not in snapshot.active:
                roll_back(store, proposal, f"snapshot {version}", PERSON)
        for proposal in proposals:
            if proposal.status == ROLLED_BACK and proposal.id in snapshot.active:
                reinstate(store, proposal)
        for name in HARNESS_FILES:
            FileSlot(store, name).write(as_text(snapshot.slots.get(name)))


def reinstate(store: Store, proposal: Proposal) -> None:
    slot = open_slot(store, proposal.slot)
    if proposal.action == "add" and (memory := slot.target_memory(proposal)):
        store.activate(memory, "harness", PERSON)
    slot.apply(proposal, PERSON)
    save_proposal(store, replace(proposal, status=ACTIVE, note=""))


def export_bundle(store: Store, folder: str) -> None:
    """The five slots as a folder. Personal and pending memories stay at home."""
    slots: Json = {name: read_slot(store.workspace, name) for name in HARNESS_FILES}
    slots.update(skill=[], knowledge=[])
    for memory in store.all(LIVE):
        if not memory.personal:
            slots["skill" if memory.type == "skill" else "knowledge"].append(
                non_empty(memory_parts(memory, MEMORY_PARTS))
            )
    remove_temporary_files(folder)
    for name, value in slots.items():
        write_file(confined(folder, f"{name}.json"), to_json(store.scrub(value), 2))
    genome = {
        **PRETENDED_PROJECT,
        "version": len(load_snapshots(store.workspace)),
        "exported_at": store.now(),
        "slots": {name: f"{name}.json" for name in slots},
    }
    write_file(confined(folder, "genome.json"), to_json(genome, 2))


def import_bundle(store: Store, folder: str) -> list[Proposal]:
    """Propose what a bundle has that is neither in force here nor waiting."""
    values = read_bundle(folder)
    waiting = proposals_with(store.workspace, AWAITS_PERSON)
    known = [("" if old.action == "add" else old.target_ref, old.after) for old in waiting]
    evidence = Evidence(rationale=f"bundle {os.path.basename(folder)}")
    cases = replay_cases(store)
    made = []
    for slot, value in values.items():
        for target, after in bundle_changes(slot, value):
            proposal = propose(store, slot, target, after, evidence, cases)
            in_force = proposal.before == after or store.same_as(as_text(dig(after, "content")))
            if not in_force and (target, proposal.after) not in known:
                made.append(save_proposal(store, proposal))
    return made


def read_bundle(folder: str) -> Json:
    """The value of each slot that it has."""
    files = dig(read_json(confined(folder, "genome.json")), "slots")
    if not isinstance(files, dict):
        raise Error("{} holds no genome.json with slots ¦ {} 中没有带 slots 的 genome.json", folder)
    named = [slot for slot in SLOTS if isinstance(files.get(slot), str) and files[slot].endswith(".json")]
    values = {slot: read_json(confined(folder, files[slot]), MAX_MESSAGE) for slot in named}
    if missing := [files[slot] for slot in named if values[slot] is None]:
        raise Error("the bundle lacks {} ¦ 该包缺少 {}", ", ".join(missing))
    return values


def bundle_changes(slot: str, value: object) -> list[tuple[str, Any]]:
    """Each target with its value. A memory has no target: it will be new."""
    if slot_kind(slot) is FileSlot:
        return list(as_dict(value).items())
    return [
        ("", {name: row[name] for name in MEMORY_PARTS if name in row and name != "status"}) for row in as_dicts(value)
    ]


# ---- Operations ------------------------------------------------------------------------------------------------------

HARNESS_TOOL = tool_with_actions("rsi_review", "Proposals that tune recall. Only a person can approve one.")
PROPOSAL_ID = Text("proposal_id", "the proposal's id, or its beginning", required=True)
PROPOSAL_REASON = Text("reason", "why; a proposal without one is rejected for lack of evidence", longest=2000)
BUNDLE_FOLDER = Text("out_dir", "the bundle's folder")


def proposals_reply(call: Call, proposals: list[Proposal], more: Json) -> Reply:
    lines = [
        f"{p.id[:8]}  {p.status_for_people:<11}  {p.slot} {p.target_ref[:24]}  {one_line(p.note or p.evidence.rationale, 90)}"
        for p in proposals
    ]
    rows = [proposal.row() for proposal in proposals[:MAX_LISTED]]
    return Reply({"proposals": rows, **more}, "\n".join(lines) or call.say("No proposals. ¦ 没有提案。"))


def new_proposals_reply(call: Call, made: list[Proposal]) -> Reply:
    return proposals_reply(call, made, {"generated": len(made), "proposal_ids": [proposal.id for proposal in made]})


def proposal_reply(proposal: Proposal) -> Reply:
    shown = non_empty({**proposal.summary(), "status": proposal.status_for_people})
    return Reply({"proposal_id": proposal.id, "proposal": proposal.row()}, as_outline(shown))


def decision_reply(proposal: Proposal, action: str, status: str) -> Reply:
    return Reply({"proposal_id": proposal.id, "action": action, "new_status": status}, f"{proposal.id[:8]}  {status}")


def proposal_to_decide(call: Call, action: str, status: str) -> Proposal:
    """The proposal that the call names, which must have this status."""
    proposal = find_by_prefix(load_proposals(call.store.workspace), call.text("proposal_id"))
    if proposal.status != status:
        message = "cannot {} a proposal that is {}. {} ¦ 无法对提案执行 {}，其状态为 {}。{}"
        raise Error(message, action, proposal.status, proposal.note, code="conflict")
    return proposal


def ask_about_proposal(call: Call, action: str, proposal: Proposal) -> None:
    lines = [f"{action} {proposal.id[:8]}?", proposal.diff]
    if target := open_slot(call.store, proposal.slot).target_memory(proposal):
        lines.insert(1, call.guard_entry(target))
    evidence = GuardEvidence(call.store.workspace).about(proposed_memory(proposal)) if call.by != PERSON else []
    call.require_person("\n".join(lines), f"harness {action} {proposal.id[:8]}", evidence)


def proposed_memory(proposal: Proposal) -> Memory:
    """With only the parts that the proposal sets."""
    return with_parts(Memory(proposal.target_ref, "documentation", ACTIVE, "", ""), as_dict(proposal.after))


@operation(
    "List the proposals.",
    Text("status", "only those with this status"),
    action=(HARNESS_TOOL, "list"),
    command=Command("harness list"),
)
def run_proposal_list(call: Call) -> Reply:
    newest_first = reversed(load_proposals(call.store.workspace).values())
    proposals = [proposal for proposal in newest_first if call.text("status") in ("", proposal.status)]
    buckets = [{"cause": b.cause, "target": b.target, "count": len(b.entries)} for b in failure_buckets(call.store)]
    return proposals_reply(call, proposals, {"buckets": buckets[:MAX_LISTED]})


@operation(
    "Show a proposal with its evidence, gates and diff.",
    PROPOSAL_ID,
    action=(HARNESS_TOOL, "show"),
    command=Command("harness show", positional=["proposal_id"]),
)
def run_proposal_show(call: Call) -> Reply:
    return proposal_reply(find_by_prefix(load_proposals(call.store.workspace), call.text("proposal_id")))


@operation("Make proposals from feedback.", action=(HARNESS_TOOL, "generate"), command=Command("harness generate"))
def run_generate(call: Call) -> Reply:
    return new_proposals_reply(call, generate_proposals(call.store))


@operation(
    "Propose a change.",
    Choice("slot", "what to change", required=True, choices=SLOTS),
    Text("target", "a key, or a memory's id", hint="Key (top_n, floor, synonyms.WORD, text) or memory id"),
    JsonValue("after", "the new value, as JSON or text", hint="New value as JSON"),
    PROPOSAL_REASON,
    action=(HARNESS_TOOL, "propose"),
    command=Command("harness propose", positional=["slot", "target", "after"]),
)
def run_propose(call: Call) -> Reply:
    store = call.store
    evidence = Evidence(rationale=call.text("reason"))
    after = call.arguments.get("after")
    proposal = propose(store, call.text("slot"), call.text("target"), after, evidence, replay_cases(store))
    save_proposal(store, proposal)
    return replace(proposal_reply(proposal), failed=proposal.status == REJECTED)


@operation(
    "Make a proposal active.",
    PROPOSAL_ID,
    action=(HARNESS_TOOL, "approve"),
    command=Command("harness approve", positional=["proposal_id"]),
)
def run_proposal_approve(call: Call) -> Reply:
    with call.store.writing():
        proposal = proposal_to_decide(call, "approve", AWAITS_PERSON)
        ask_about_proposal(call, "approve", proposal)
        activate_proposal(call.store, proposal)
    return decision_reply(proposal, "approve", ACTIVE)


@operation(
    "Turn a proposal down.",
    PROPOSAL_ID,
    replace(PROPOSAL_REASON, help="why"),
    action=(HARNESS_TOOL, "reject"),
    command=Command("harness reject", positional=["proposal_id"]),
)
def run_proposal_reject(call: Call) -> Reply:
    with call.store.writing():
        proposal = proposal_to_decide(call, "reject", AWAITS_PERSON)
        save_proposal(call.store, replace(proposal, status=REJECTED, note=call.store.scrub(call.text("reason"))))
    return decision_reply(proposal, "reject", REJECTED)


@operation(
    "Undo an active proposal.",
    PROPOSAL_ID,
    replace(PROPOSAL_REASON, help="why"),
    action=(HARNESS_TOOL, "rollback"),
    command=Command("harness rollback", positional=["proposal_id"]),
)
def run_rollback(call: Call) -> Reply:
    with call.store.writing():
        proposal = proposal_to_decide(call, "rollback", ACTIVE)
        ask_about_proposal(call, "rollback", proposal)
        roll_back(call.store, proposal, call.text("reason"), PERSON)
    return decision_reply(proposal, "rollback", ROLLED_BACK)


@operation("List the snapshots.", action=(HARNESS_TOOL, "snapshot_list"), command=Command("harness snapshots"))
def run_snapshot_list(call: Call) -> Reply:
    rows = [without(vars(snapshot), "slots", "active") for snapshot in load_snapshots(call.store.workspace)]
    return Reply({"snapshots": rows})


@operation(
    "Go back to a snapshot.",
    Number("version", "the snapshot's number", required=True),
    action=(HARNESS_TOOL, "snapshot_switch"),
    command=Command("harness switch", positional=["version"]),
)
def run_snapshot_switch(call: Call) -> Reply:
    version = call.number("version")
    question = call.say("Switch the harness to snapshot {}? ¦ 切换到快照 {}？", version)
    call.require_person(question, f"harness switch {version}")
    switch_snapshot(call.store, version)
    return Reply({"message": call.say("Switched to snapshot {}. ¦ 已切换到快照 {}。", version)})


@operation(
    "Write the slots as a bundle, by default to genome-bundle.",
    BUNDLE_FOLDER,
    action=(HARNESS_TOOL, "snapshot_export"),
    command=Command("harness export", optional=["out_dir"]),
)
def run_bundle_export(call: Call) -> Reply:
    folder = call.allowed_path(call.text("out_dir") or "genome-bundle")
    export_bundle(call.store, folder)
    return Reply({"bundle": folder})


@operation(
    "Turn a bundle into proposals.",
    Text("path", "the bundle's folder", listed=False),
    BUNDLE_FOLDER,
    action=(HARNESS_TOOL, "import"),
    command=Command("harness import", positional=["path"]),
)
def run_bundle_import(call: Call) -> Reply:
    folder = call.allowed_path(call.either_text("path", "out_dir"))
    return new_proposals_reply(call, import_bundle(call.store, folder))


# ======================================================================================================================
# Dream: upkeep
#
# `upkeep` repairs, folds duplicates, expires candidates and runs the scans, in steps that can be resumed and undone.
# ======================================================================================================================

DREAM_FILE = "state/dream.json"
UNDO_FILE = "state/dream-undo.jsonl"
DREAM_EVERY = DAY
DREAM_CONVERSATIONS = 5  # that end, if that comes sooner
EXPIRE_AFTER = 30 * DAY  # for a candidate that nobody reviewed, and for a conversation's state
MAX_PAIRS = 20  # of near duplicates, in one pack
MAX_UNDO = 20_000  # writes that stay in the journal
SHORT_CONTENT = 4  # tokens; so short a content says little without its title
ONE_LINE_FIELD = r"(?m)^([\w-]+):(.*)\n(?![ \t]+[^\s#])"  # "key: value", with no line that goes on from it
UNCLOSED_FRONT_MATTER = r"\A\s{0,9}---[ \t]*\n(?:[\w-]+:.*\n)+(?![ \t#-]|[\w-]+:)"  # such lines, and then plainly text


@record
class DreamState:
    at: float = 0.0  # of the last whole run, or of the first time that we looked
    conversations: int = 0  # that have ended since
    finished: list[str] = []  # the steps of a run that was cut short
    proposed: list[str] = []  # what it left to a person


def load_dream_state(workspace: Workspace) -> DreamState:
    return from_saved(DreamState, workspace.load(DREAM_FILE))


class Dream:
    """The steps that change memories. Unless a person asked for the run, it changes no tracked file: it proposes."""

    def __init__(self, store: Store, attended: bool, dry_run: bool = False) -> None:
        self.store = store
        self.attended = attended
        self.dry_run = dry_run
        self.done: list[str] = []
        self.proposed: list[str] = []

    def may(self, what: str, *memories: Memory) -> bool:
        """Whether to make this change. Either way it goes into the report, and the first one starts the journal."""
        store = self.store
        line = f"{store.say(what)}: {', '.join(memory.path for memory in memories)}"
        private = all(memory.path.startswith(UNTRACKED) for memory in memories)
        if self.dry_run or not (self.attended or private):
            self.proposed.append(line)
            return False
        self.done.append(line)
        if not store.journal:
            store.journal = UNDO_FILE
            append_line(store.workspace.path(UNDO_FILE), to_json({"run": store.now()}))
        return True

    def repair(self) -> None:
        """Repair front matter, retire what is superseded, and move a file whose type names another folder."""
        store = self.store
        memories = store.all(LIVE, WAITING)
        for memory, text in salvaged_memories(store):
            if self.may("repair ¦ 修复", memory):
                store.rewrite(memory.path, text, "repair", "dream")
        hidden = store.index.superseded()
        for memory in memories:
            if memory.id in hidden and memory.status == ACTIVE and not memory.guards:
                if self.may("retire, superseded ¦ 归档已被取代的记忆", memory):
                    store.archive(memory, "supersede", "dream")
            elif is_misfiled(store, memory) and self.may("refile ¦ 归位", memory):
                store.write(memory, "repair", "dream")

    def fold(self) -> None:
        for keeper, *rest in exact_duplicates(self.store):
            peers = [
                m for m in rest if (m.status, m.personal) == (keeper.status, keeper.personal) and m.id != keeper.id
            ]
            if peers and self.may("fold duplicates ¦ 合并重复项", keeper, *peers):
                merge_memories(self.store, keeper, peers, "dream")
            self.drop_known([memory for memory in rest if memory.status != keeper.status])

    def drop_known(self, candidates: list[Memory]) -> None:
        """These say what an active memory says. One that would add a guard, or replace something, still waits."""
        for memory in candidates:
            adds_nothing = not memory.guards and not memory.texts("supersedes")
            if adds_nothing and self.may("drop, known already ¦ 丢弃已有的候选", memory):
                self.store.archive(memory, "merge", "dream")

    def expire(self) -> None:
        """rsi-boot's own queue is left alone: its user was never told of a time limit."""
        for memory in self.store.all(WAITING):
            times = (memory.text("created_at"), memory.text("nominated_at"), self.store.edited_at(memory))
            touched = max(map(parse_time, times))
            old = touched and self.store.clock() - touched > EXPIRE_AFTER
            if old and not memory.path.endswith(YAML_SUFFIXES) and self.may("expire ¦ 过期", memory):
                self.store.archive(memory, "expire", "dream")

    def compare(self) -> None:
        """Near duplicates take judgement, so they become a pack for the host's model."""
        store = self.store
        sources = []
        for first, second in islice(near_duplicates(store), MAX_PAIRS):
            excerpt = f"{one_line(first.statement, 300)}\n{one_line(second.statement, 300)}"
            sources.append(Excerpt("near_duplicates", ids=[first.id, second.id], excerpt=excerpt))
            advice = f"{first.title} (rsi knowledge merge {first.id[:8]} {second.id[:8]})"
            self.proposed.append(store.say("merge? {} ¦ 是否合并：{}", advice))
        if sources and not self.dry_run:
            pack = new_pack(store.workspace, "dream", UPKEEP_LANE, sources)
            with editing_packs(store) as packs:
                packs[pack.id] = unless_read(pack, packs)


def salvaged_memories(store: Store) -> list[tuple[Memory, str]]:
    """The files whose front matter is broken, where its lines show what their author meant. Each with its new text."""
    index = store.index
    unread = [index.paths[number] for number, note in index.notes.items() if note.problem and not index.ids[number]]
    salvaged = []
    for path in unread:
        with suppress(Error, OSError):
            text = with_repaired_front_matter(store.file_text(path))
            salvaged.append((parse_memory(path, text), text))
    return salvaged


def with_repaired_front_matter(text: str) -> str:
    """Closed, and with each one-line field that cannot be read closed too, or else made text."""
    if split_front_matter(text)[0] is None:
        text = re.sub(UNCLOSED_FRONT_MATTER, r"\g<0>---\n", text)
    front = split_front_matter(text)[0] or ""

    def repaired(field: re.Match[str]) -> str:
        line = field[0].rstrip()
        for ending in ("", "]", '"', "'", '"]', "']"):
            if parse_yaml_line(line + ending):
                return line + ending + field[0][len(line) :]
        is_part = usual_key(field[1]) in GUARD_PARTS and re.search(GUARD_KEY, front)
        is_guard = is_part or re.match(GUARD_KEY, line)  # a guess at one could leave it dead and unreported
        return field[0] if is_guard else dump_yaml({field[1]: field[2].strip(" \"'[]")})

    return text.replace(front, re.sub(ONE_LINE_FIELD, repaired, front), 1)


def is_misfiled(store: Store, memory: Memory) -> bool:
    return memory.path.endswith(".md") and store.destination(memory) != memory.path


def exact_duplicates(store: Store) -> Iterable[list[Memory]]:
    """Groups, each with the one to keep first: active before pending, shared before personal, then the lowest id."""
    groups: dict[tuple[str, ...], list[Memory]] = {}
    for memory in sorted(store.all(LIVE, WAITING), key=lambda m: (m.status != ACTIVE, m.personal, m.id)):
        written = store.as_written(memory) if REDACTED in memory.statement else memory  # what is masked may differ
        text = written.content if estimate_tokens(written.content) > SHORT_CONTENT else written.statement
        scope = map(memory.text, ("paths", "roles", *CONDITIONS))
        groups.setdefault((memory.type, essence(text), guard_setting(memory), *scope), []).append(memory)
    return groups.values()


def near_duplicates(store: Store) -> Iterator[tuple[Memory, Memory]]:
    least = store.workspace.config["dedup.overlap_threshold"]
    memories = store.all(LIVE)
    terms = [key_terms(memory.statement) for memory in memories]
    for one, other in likely_pairs(terms, terms):
        if one < other and overlap(terms[one], terms[other]) >= least and could_merge(memories[one], memories[other]):
            yield memories[one], memories[other]


def could_merge(first: Memory, second: Memory) -> bool:
    same_kind = (first.type, first.personal) == (second.type, second.personal)
    return same_kind and first.id != second.id and not clash(stances_of(first), stances_of(second))


def merge_memories(store: Store, keeper: Memory, others: list[Memory], by: str) -> None:
    """The keeper is written first, so that a kill loses nothing."""
    with store.writing():
        store.write(merged(keeper, others), "merge", by)
        for other in others:
            store.archive(other, "merge", by)


def merged(keeper: Memory, others: list[Memory]) -> Memory:
    """The keeper with the others' labels and guards, superseding them."""
    everyone = [keeper, *others]
    lists = {name: [value for memory in everyone for value in memory.texts(name)] for name in LIST_FIELDS}
    for name in ("roles", "paths"):
        if not all(memory.texts(name) for memory in everyone):  # one that holds everywhere makes the whole do so
            lists[name] = []
    for other in others:
        lists["supersedes"].append(other.id)
        if other.titled and other.title != keeper.title:
            lists["terms"].append(other.title)
    options = {name: value for memory in reversed(everyone) for name, value in memory.guard_parts.items()}
    return keeper.changed(**{**options, **lists})


def guard_setting(memory: Memory) -> str:
    """The same for guards that one memory can hold together, with each meaning what it did alone."""
    guard = written_guard(memory)
    lists = (guard.paths, guard.deny_path, guard.require_change)
    has_own_scope = guard.requires or any(is_exception(glob) for globs in lists for glob in globs)
    options = [vars(guard)[name] or None for name in GUARD_OPTIONS]
    return to_json([options, guard.paths, guard.deny_path]) if has_own_scope or any(options) else ""


# ---- A run, and when it is due ---------------------------------------------------------------------------------------


def upkeep(store: Store, dream: Dream, deadline: float = math.inf) -> Json:
    """Every step, as far as the deadline allows. An unattended run goes on where the last one stopped."""
    state = load_dream_state(store.workspace)
    if dream.attended:
        state.finished = []
    if state.finished:
        dream.proposed = as_texts(state.proposed)
    steps = upkeep_steps(store, dream, deadline)
    results = {}
    try:
        for name, step in steps.items():
            if name not in state.finished and time.monotonic() < deadline:
                state.finished.append(name)  # noted first: a step that a host keeps killing must not hold up the others
                store.workspace.save(DREAM_FILE, vars(state))
                results[name] = step()
    finally:
        store.journal = ""
    if len(state.finished) >= len(steps):
        state = DreamState(at=store.clock())
    store.workspace.save(DREAM_FILE, vars(replace(state, proposed=dream.proposed[:MAX_LISTED])))
    return {name: result for name, result in results.items() if result is not None}


def upkeep_steps(store: Store, dream: Dream, deadline: float) -> dict[str, Callable[[], object]]:
    """In order, each under the name of its result. A scan takes the lock only to save, so that it holds up nobody."""

    def under_lock(step: Callable[[], object]) -> object:
        with store.writing():
            return step()

    return {
        "rolled_back": lambda: observe_changes(store),
        "archived_events": lambda: under_lock(store.log.archive),
        "repair": lambda: under_lock(dream.repair),
        "fold": lambda: under_lock(dream.fold),
        "expire": lambda: under_lock(dream.expire),
        "compare": dream.compare,
        "conflicts": lambda: scan_conflicts(store)["detected"],
        "health": lambda: len(scan_health(store).opened),
        "proposals": lambda: len(generate_proposals(store, deadline)),
        "cues": lambda: under_lock(store.write_cues),
        "tidy": lambda: tidy_up(store),
    }


def tidy_up(store: Store) -> None:
    """Remove what killed processes and long-ended conversations left, and let the index and the vectors catch up."""
    for folder, _, names in os.walk(store.workspace.private):
        for name in names:
            if name.endswith(".tmp"):
                remove_if_older(os.path.join(folder, name), HOUR)
            elif os.path.basename(folder) == os.path.basename(CONVERSATIONS_FOLDER):
                remove_if_older(os.path.join(folder, name), EXPIRE_AFTER)
    remove_dead_caches(store)
    store.log.take_interim_events()
    for path in files_at(store.workspace.private, "memory"):
        store.spare.follow(path)
    store.save_index()
    fetch_vectors(store, EMBEDDING_WAIT * 2)


def remove_dead_caches(store: Store) -> None:
    """Those of worktrees that are gone, and of the place where the repository was before it moved."""
    workspace = store.workspace
    records = f"{workspace.main}/.git/worktrees"
    links = [
        os.path.join(records, name, read_text(f"{records}/{name}/gitdir").strip()) for name in list_folder(records)
    ]
    folders = [os.path.join(os.path.realpath(os.path.dirname(link)), ".rsi") for link in links if os.path.isfile(link)]
    living = tuple(map(checkout_mark, [workspace.shared, workspace.private, *folders]))
    for name in list_folder(workspace.path("cache")):
        if name.startswith(("index-", "vectors-")) and not name.endswith(living):
            remove_if_older(workspace.path(f"cache/{name}"), 0)


def remove_if_older(path: str, seconds: float) -> None:
    with suppress(OSError):
        if time.time() - os.lstat(path).st_mtime > seconds:
            os.remove(path)


def upkeep_if_due(store: Store, seconds: float, ended: int = 0) -> None:
    """`ended` counts a conversation. A clock that has jumped back makes upkeep due, or it would never be again."""
    with store.writing():
        state = load_dream_state(store.workspace)
        if ended or not state.at:
            state.at = state.at or store.clock()
            state.conversations += ended
            store.workspace.save(DREAM_FILE, vars(state))
    recent = 0 <= store.clock() - state.at < DREAM_EVERY
    if state.finished or state.conversations >= DREAM_CONVERSATIONS or not recent:
        with locked(store.workspace.path("state/dream.lock"), 0):
            upkeep(store, Dream(store, attended=False), time.monotonic() + seconds)


def undo_dream(store: Store) -> Json:
    """Take back the last run that changed anything; again, the one before. A file edited since is left, and named."""
    journal = store.workspace.path(UNDO_FILE)
    restored = []
    kept = []
    with store.writing():
        store.owe_sync()
        entries = as_dicts(list(map(parse_json, read_bytes(journal, MAX_STATE).splitlines())))
        while entries and "run" not in (entry := entries.pop()):
            origin = as_text(entry.get("from"))
            place = as_text(entry.get("to"))
            if not os.path.exists(store.workspace.path(place)):  # the write, or an undo of it, was cut short
                place = origin
            before = journalled_bytes(entry)
            current = read_text(store.workspace.path(place))
            if current in (entry.get("after"), decode(before)) and can_move_back(store.workspace, place, origin):
                # It moves first, since the old text may rely on its place.
                store.place(place, origin, read_bytes(store.workspace.path(place)))
                store.place(origin, origin, before)
                restored.append(origin)
            elif current:
                kept.append(place)
        store.sync_if_needed()  # the journal goes last, so that a run that is killed can be repeated
        store.log.note("dream", action="undo", restored=len(restored))
        write_file(journal, "".join(to_json(entry) + "\n" for entry in entries[-MAX_UNDO:]))
    return {"restored": unique(restored), "kept": unique(kept)}


def journalled_bytes(entry: Json) -> bytes:
    """Release 1.0.0 kept the text."""
    return as_text(entry.get("bytes")).encode("latin-1", "replace") or encode(as_text(entry.get("before")))


def can_move_back(workspace: Workspace, place: str, origin: str) -> bool:
    if not (origin.startswith("memory/") and place.startswith("memory/")):
        return False
    return origin == place or not os.path.lexists(workspace.unresolved(origin))


@operation("Do all upkeep now.", DRY_RUN, Flag("undo", "take the last run back"), command=Command("dream"))
def run_dream(call: Call) -> Reply:
    if call.flag("undo"):
        return Reply(undo_dream(call.store))
    dream = Dream(call.store, attended=True, dry_run=call.flag("dry_run"))
    results = {}
    if dream.dry_run:
        for step in (dream.repair, dream.fold, dream.expire, dream.compare):
            step()
    else:
        results = upkeep(call.store, dream)
    lines = dream.done + [call.say("proposed: {} ¦ 建议：{}", line) for line in dream.proposed]
    lines += [f"{name}: {as_text(result)}" for name, result in results.items() if result]
    text = "\n".join(lines) or call.say("Nothing to do. ¦ 无需整理。")
    return Reply({"done": dream.done, "proposed": dream.proposed, **results}, text)


# ======================================================================================================================
# Writing and review: adding, editing and retiring memories, and deciding on what waits
#
# `Call.initial_status` says where a write lands, and `waiting_candidates` is the one way to choose what a review covers.
# ======================================================================================================================

# ---- Adding, editing and retiring ------------------------------------------------------------------------------------

RULE_CHARS = 1500  # of a rule or a note that an agent writes; more belongs in the repository's own documents
MAX_MERGED = 20
MAX_DESCRIPTION = 1024  # characters; the Agent Skills format's limit

ID = Text("id", "the memory's id, or its first six characters or more", required=True)
TITLE = Text("title", "a short name")
CONTENT = Text("content", "what it says")
TERMS = Texts("terms", "words that a later task would use")
PATHS = Texts("paths", "globs for the files that it is about")
GUARD_ARGUMENTS = (
    Texts("deny_command", "refuse commands that begin so", hint="Command prefixes to refuse", literal=True),
    Texts("deny_path", "refuse writes to files that match this glob", literal=True),
    Texts("deny_text", "refuse adding this literal text, within --paths if given", literal=True),
    Texts("deny_regex", "refuse adding a line that this expression matches", literal=True, listed=False),
    Texts("require_command", "after a change within --paths, this must run and succeed", literal=True, listed=False),
    Texts("require_change", "after a change within --paths, such a file must change too", literal=True, listed=False),
    Texts("before", "the commands at which that falls due; by default the end of the turn", literal=True, listed=False),
    Texts("when", "only a command or added line that this expression matches counts", literal=True, listed=False),
    Texts("unless", "a command or added line that this expression matches passes", literal=True, listed=False),
    Texts("branches", "guard only on branches that match this glob", listed=False),
    Flag("ask", "ask the user instead of refusing", listed=False),
    Flag("agents_only", "guard only in hooks, and not in `rsi check`", listed=False),
    JsonValue("must_stop", 'an example to stop: a command, {"path":…,"text":…}, or a JSON list of those', listed=False),
    JsonValue("must_pass", "a near miss that must pass, in the same form", listed=False),
)
GUARD = JsonObject(
    "guard",
    "the guard's fields as one JSON object; null removes one",
    hint="A saved rule's reply explains it. " + " ".join(GUARD_PARTS[len(BAN_FIELDS) :]),
)
OTHER_FIELDS = (
    Texts("tags", "labels"),
    Texts("roles", "recall it only for these roles"),
    Text("domain", "its place in the tree of topics, such as backend/api", longest=200),
    Text("description", "one line that says when to use it", longest=MAX_DESCRIPTION),
    Text("trigger_condition", "when it applies", longest=500),
    Text("expiry_condition", "until when it holds", longest=500),
)
TYPE_HELP = "prohibition, convention, documentation, lesson or skill"


def prepare_add(given: Json) -> Json:
    """A person need give no title, may give the content as a file, and by default means a convention."""
    from_file = read_named_file(given["file"]) if "file" in given else ""
    given = {"title": "", "type": "convention", **given, "content": given.get("content") or from_file}
    named = [given[name] for name in ("type", "content_type") if name in given]
    if not given["content"].strip() or not all(map(memory_type, named)):
        message = "give --content or --file, and a --type of: {} ¦ 请提供 --content 或 --file，且 --type 为：{}"
        raise Error(message, ", ".join(TYPES), code="usage")
    return given


@operation(
    "Save one lasting rule, fact, lesson or skill. Rules and skills wait for review.",
    replace(TITLE, required=True, may_be_blank=True),
    replace(CONTENT, required=True),
    Text("type", TYPE_HELP, listed=False),
    Text("content_type", "the same as --type", hint=TYPE_HELP),
    replace(TERMS, hint="Words a later task would use"),
    replace(PATHS, hint="Globs it is about"),
    *OTHER_FIELDS,
    *GUARD_ARGUMENTS,
    GUARD,
    Text("source_url", "where it came from, such as a file", longest=500),
    Text("pack_id", "the reading pack that it was drawn from"),
    Flag("personal", "keep it out of git", hint="Keep out of git"),
    Texts("supersedes", "ids of the memories that it replaces", listed=False),
    Texts("refs", "ids of the memories that it cites", listed=False),
    tool="rsi_knowledge_add",
    effect=ADDS,
    command=Command(
        "knowledge add",
        "Save a memory, by default a convention; it is active at once.",
        flags=[Text("file", "a file that holds the content")],
        prepare=prepare_add,
    ),
)
def run_add(call: Call) -> Reply:
    store = call.store
    named = (call.text("content_type") or call.text("type")).strip()
    kind = type_with_guard(call, memory_type(named) or "documentation")
    misnamed = named and not memory_type(named)  # it may have been meant as a rule
    status = PENDING if misnamed else call.initial_status(kind)
    check_length(call, kind)
    fields = without(
        call.arguments, "title", "content", "type", "content_type", "source_url", "pack_id", "guard", *GUARD_PARTS
    )
    fields.update(non_empty(given_guard(call, {})))
    fields["source"] = call.text("source_url")
    if call.text("pack_id"):
        pack = find_by_prefix(load_packs(store.workspace), call.text("pack_id"))
        fields["tags"] = [*call.texts("tags"), PACK_TAG + pack.id, DISTILLED_TAG, RUN_TAG + latest_run(store)]
        fields.setdefault("domain", pack.domain)
    for name in fields.keys() & {"supersedes", "refs"}:
        fields[name] = [memory.id for memory in store.get_each(fields[name])]
    vet_guard(store.workspace, None, Memory("", kind, status, "", "", fields), strict="guard" in call.arguments)
    return written_reply(call, store.add(kind, status, call.text("title"), call.text("content"), call.by, **fields))


def given_guard(call: Call, held: Json) -> Json:
    """The guard's fields that a call sets, or with None removes. `held` are those that the memory has."""
    declared = {argument.name: argument for argument in (*GUARD_ARGUMENTS, PATHS)}
    given = {name: call.arguments[name] for name in GUARD_PARTS if name in call.arguments}
    for key, value in call.json_object("guard").items():
        if usual_key(key) not in declared:
            raise Error(
                "guard has no field {!r}; there are: {} ¦ guard 没有 {!r} 字段，可用：{}", key, ", ".join(declared)
            )
        given[usual_key(key)] = None if value in (None, "") else declared[usual_key(key)].convert(value)
    given = {name: stored_form(name, value) for name, value in given.items()}
    if any({**held, **given}.get(name) for name in GUARD_FIELDS):
        return given
    stray = [name for name in given if given[name] and name != "paths"]
    if stray and (call.by == PERSON or "guard" in call.arguments):
        raise Error(
            "{} has nothing to act on; add one of: {} ¦ {} 没有作用对象；请加上以下之一：{}",
            stray[0],
            ", ".join(GUARD_FIELDS),
        )
    return {**without(given, *stray), **dict.fromkeys(held)}


def stored_form(name: str, value: Any) -> Any:
    if name in ("when", "unless") and value and len(value) == 1:
        return value[0]
    return value or None


def written_reply(call: Call, memory: Memory) -> Reply:
    """As `saved_reply`, with what its guard would do or how to give it one, and how the user can approve it."""
    reply = saved_reply(call, memory)
    evidence = GuardEvidence(call.store.workspace).about(memory)
    if call.by == PERSON:
        reply.text = "\n".join([*evidence, reply.text or ""])
    elif memory.type in RULES and not memory.guards:
        reply.data["guard_help"] = call.say(GUARD_HELP)
    elif memory.guards and not memory.guard_parts.keys() >= set(GUARD_EXAMPLES):
        untried = "The guard is untried: add must_stop and must_pass. ¦ 守卫尚未试运行：请加上 must_stop 和 must_pass。"
        reply.data["guard_help"] = f"{call.say(untried)}\n{call.say(GUARD_HELP)}"
    if evidence:
        reply.data["guard_evidence"] = evidence
    if memory.status == PENDING and call.by != PERSON:
        reply.data["to_approve"] = call.say(TO_APPROVE, code_to_approve(call.store, memory))
    return reply


def type_with_guard(call: Call, kind: str) -> str:
    """The first release's fields bind only on a prohibition, and an agent need not know that."""
    bans = any(map(call.json_object("guard").get, BAN_FIELDS))
    return "prohibition" if bans and kind == "convention" else kind


def check_length(call: Call, kind: str) -> None:
    if call.by != PERSON and kind in (*RULES, "documentation") and len(call.text("content")) > RULE_CHARS:
        message = "content is over {} characters; save one fact at a time ¦ content 超过 {} 个字符，请每次只保存一条"
        raise Error(message, RULE_CHARS)


def saved_reply(call: Call, memory: Memory) -> Reply:
    """What every write answers: where it landed, what is like it or against it, and what was taken out."""
    store = call.store
    alike = near_duplicate_rows(store, memory)
    opponents = conflicts_with(store, memory)
    redacted = store.scrub(call.arguments) != call.arguments
    lines = [call.say("Similar: {} {} ¦ 相似：{} {}", row["id"][:8], row["title"]) for row in alike]
    lines += [call.say("Conflicts with: {} {} ¦ 与此冲突：{} {}", other.id[:8], other.title) for other in opponents]
    if redacted:
        lines.append(call.say("A secret was redacted. ¦ 其中的密钥已被脱敏。"))
    if store.holds_secret(memory):
        lines.append(call.say(HOLDS_SECRET, memory.path))
    if memory.hazard:
        lines.append(call.say("Withheld from agents: {} ¦ 不会提供给智能体：{}", memory.hazard))
    lines.append(call.say("Saved ({}, {}): {} ¦ 已保存（{}，{}）：{}", memory.type, memory.status, memory.id))
    notes = {
        "possible_duplicates": alike,
        "conflicts": [memory_row(other) for other in opponents],
        "redacted": redacted or None,
        "withheld": memory.hazard,
        "suggested_guard": suggested_guard(memory),
    }
    return Reply(
        {"id": memory.id, "new_status": memory.status, "path": memory.path, **non_empty(notes)}, "\n".join(lines)
    )


def near_duplicate_rows(store: Store, memory: Memory) -> list[Json]:
    alike = similar_memories(store, memory.statement, store.workspace.config["dedup.overlap_threshold"], LIVE, WAITING)
    return [
        {**memory_row(other, "path"), "overlap": round(share, 2)} for other, share in alike if other.id != memory.id
    ]


UPDATE_TOOL = tool_with_actions(
    "rsi_knowledge_update", "Edit a memory, or merge ids into keep_id.", default_action="update"
)
EDITABLE = (TITLE, CONTENT, TERMS, PATHS, *OTHER_FIELDS)


@operation(
    "Edit a memory or its guards.",
    ID,
    *EDITABLE,
    *(replace(argument, hint="") for argument in (*GUARD_ARGUMENTS, GUARD)),
    action=(UPDATE_TOOL, "update"),
    command=Command("knowledge update", positional=["id"], flags=INERT_MERGE_FLAGS),
)
def run_update(call: Call) -> Reply:
    store = call.store
    changes = {field.name: call.arguments[field.name] for field in EDITABLE if field.name in call.arguments}
    with store.writing():
        old = store.get(call.text("id"))
        changes.update(given_guard(call, old.guard_parts))
        if not changes:
            raise Error("name at least one field to change ¦ 请至少指定一个要修改的字段")
        check_length(call, old.type)
        if (kind := type_with_guard(call, old.type)) != old.type:
            changes["type"] = kind
        new = store.validated(with_parts(old, changes))
        vet_guard(store.workspace, old, new, strict="guard" in call.arguments)
        if old.status == ACTIVE:
            confirm_edit(call, old, new)
        if new.content != old.content:  # only new words make a memory fresh
            new = store.with_citations(new.changed(passage=None, cites=None))
        new = store.write_edit(new, call.by)
        note_revision(store, new)
    reply = written_reply(call, new)
    reply.data.update(
        updated=list(changes), data={**memory_row(new, "type", "domain", "path"), "updated_at": store.edited_at(new)}
    )
    return reply


def confirm_edit(call: Call, old: Memory, new: Memory) -> None:
    question = "Change this rule to: ¦ 将规则改为："
    rescoped = old.guards and new.texts("paths") != old.texts("paths")
    revives_guard = new.hazard and displaced_guards(call.store, old)  # a withheld memory supersedes nothing
    if new.guard_parts != old.guard_parts or rescoped or revives_guard:
        now = call.question_about("In place of: ¦ 原为：", [old])
        call.confirm_guard_change(question, [new], "review", now)
    else:
        call.confirm_change(question, [new])


@operation(
    "Merge memories into one.",
    Texts("ids", "the memories to merge", required=True),
    Text("keep_id", "the one to keep; by default the longest that is shared"),
    TITLE,
    CONTENT,
    action=(UPDATE_TOOL, "merge"),
    command=Command("knowledge merge", positional=["ids"]),
)
def run_merge(call: Call) -> Reply:
    store = call.store
    with store.writing():
        memories = left_to_merge(store.get_each(call.texts("ids")))
        keeper = choose_keeper(call, memories)
        others = [memory for memory in memories if memory.id != keeper.id]
        keeper = with_parts(keeper, non_empty({"title": call.text("title"), "content": call.text("content")}))
        question = "Merge these into the first? ¦ 将这些合并到第一条？"
        if any(memory.guards for memory in memories):
            check_guards_merge(store.workspace, keeper, others)
            call.confirm_guard_change(question, [keeper, *others], f"knowledge merge {short_ids(memories)}")
        else:
            call.confirm_change(question, [keeper, *others])
        merge_memories(store, keeper, others, call.by)
    return Reply({"kept": keeper.id, "archived": [memory.id for memory in others], "edges": len(others)})


def check_guards_merge(workspace: Workspace, keeper: Memory, others: list[Memory]) -> None:
    whole = merged(keeper, others)
    if misplaced_guard(whole):
        raise Error("keep the prohibition, or its guard would be lost ¦ 请保留禁止项，否则其守卫会丢失")
    if len({guard_setting(memory) for memory in (whole, keeper, *others) if memory.guards}) > 1:
        raise Error(
            "these differ in their paths or in a guard's options, so merging would change what is stopped; edit one and delete the other ¦ "
            "它们的 paths 或守卫选项不同，合并会改变拦截的范围；请修改其中一条并删除另一条"
        )
    for fault in failed_examples(workspace, whole):
        raise Error("merged, the guard would fail its example: {} ¦ 合并后的守卫通不过它的例子：{}", fault)


def left_to_merge(memories: list[Memory]) -> list[Memory]:
    """Without those that a run which was killed has merged already."""
    merged_in = {identity for m in memories if m.status != ARCHIVED for identity in m.texts("supersedes")}
    return [memory for memory in memories if memory.status != ARCHIVED or memory.id not in merged_in]


def choose_keeper(call: Call, memories: list[Memory]) -> Memory:
    if call.text("keep_id"):
        keeper = call.store.get(call.text("keep_id"))
    else:
        merged_in = {identity for memory in memories for identity in memory.texts("supersedes")}
        keeper = max(
            memories, key=lambda m: (m.id not in merged_in, not m.personal, len(m.content), m.text("created_at"))
        )
    statuses = {memory.status for memory in memories}
    if not 2 <= len(memories) <= MAX_MERGED or statuses not in ({ACTIVE}, {PENDING}) or keeper not in memories:
        raise Error(
            "merge takes 2 to 20 ids, all active or all pending, with keep_id among them ¦ "
            "合并需要 2 到 20 个状态相同的未归档 id，且包含 keep_id"
        )
    return keeper


def short_ids(memories: Iterable[Memory]) -> str:
    return " ".join(memory.id[:8] for memory in memories)


@operation("Archive a memory.", ID, tool="rsi_knowledge_delete", command=Command("knowledge delete", positional=["id"]))
def run_delete(call: Call) -> Reply:
    memory = retire(call, call.text("id"))
    return Reply({"deleted": memory.id}, call.say("Archived: {} ¦ 已归档：{}", memory.id))


@operation("Start a store here, and the user's own folder.", command=Command("init"))
def run_init(call: Call) -> Reply:
    workspace = call.store.workspace
    path = os.path.join(user_folder(), "config.yaml")
    if not os.path.exists(path):
        write_file(path, "".join(f"# {key}: {yaml_inline(setting.default)}\n" for key, setting in SETTINGS.items()))
    os.makedirs(os.path.join(user_folder(), "skills"), exist_ok=True)
    if not can_be_project(workspace.root):
        return Reply({"message": path})
    workspace.start_sharing()
    with call.store.writing():
        call.store.write_cues()
    message = "The store is {}. Next: rsi install ¦ 记忆库位于 {}。下一步：rsi install"
    return Reply({"message": call.say(message, workspace.shared)})


@operation("Move all memories, logs and traces to a backup.", Flag("yes", "really do it"), command=Command("wipe"))
def run_wipe(call: Call) -> Reply:
    from shlex import quote

    if not call.flag("yes"):
        message = "this clears the project's memory; repeat it with --yes ¦ 这会清空本项目的记忆；确认请加 --yes"
        raise Error(message, code="usage")
    backup = call.store.wipe()
    restore = f"cp -R {quote(backup)}/. {quote(call.store.workspace.shared)}/"
    return Reply({"backup": backup, "message": call.say("Wiped. To restore: {} ¦ 已清空。恢复方法：{}", restore)})


@operation(
    "Bring back the personal memories and candidates that `git clean` removed.",
    Flag("discard", "delete the copies instead"),
    command=Command("restore"),
)
def run_restore(call: Call) -> Reply:
    spare = call.store.spare
    if not spare.lost():
        return Reply({"restored": []}, call.say("There is nothing to restore. ¦ 没有可恢复的内容。"))
    if call.flag("discard"):
        spare.set_aside_if_cleaned()
        spare.discard("lost")
        return Reply({"restored": []}, call.say("The copies are deleted. ¦ 副本已删除。"))
    restored = call.store.restore()
    lines = [f"+ .rsi/{path}" for path in restored]
    lines.append(call.say("{} files are back. ¦ 已恢复 {} 个文件。", len(restored)))
    return Reply({"restored": restored}, "\n".join(lines))


# ---- What waits ------------------------------------------------------------------------------------------------------

REVIEW_TOOL = tool_with_actions(
    "rsi_knowledge_review", "List pending memories. Approve or reject only when the user says so."
)
TYPE_FILTER = Text("content_type", "only candidates of this type")
RUN_FILTER = Text("bootstrap_run_id", "only the candidates of this bootstrap run")
CANDIDATE_DETAILS = ("source", "seen", "supersedes", *GUARD_FIELDS, "suggested_guard")
NO_LONGER_WAITS = "Nothing waits for approval under the id {}. ¦ 没有 id 为 {} 的待批准项。"
NOTHING_WAITS = "Nothing awaits review. ¦ 没有待审核的内容。"


def waiting_candidates(call: Call, run: str | None = None) -> list[Memory]:
    """What waits for review, narrowed by the call's filters. A `run` of "" means those that no bootstrap found."""
    named = call.text("content_type")
    kinds = [known_type(named)] if named else TYPES
    states = [WAITING, RETIRED] if call.flag("include_archived") else [WAITING]
    return [memory for memory in call.store.all(*states, types=kinds) if run in (None, tag_value(memory, RUN_TAG))]


def count_waiting(workspace: Workspace) -> int:
    """Candidates, proposals and notices. Counted from file names, since the status line asks on every render."""
    count = len(read_notices(workspace))
    count += [dig(proposal, "status") for proposal in workspace.load(PROPOSALS_FILE).values()].count(AWAITS_PERSON)
    for _, folders, names in os.walk(workspace.path("memory/pending")):
        if "SKILL.md" in names:
            count += 1
            folders.clear()
        else:
            count += len([name for name in names if name.endswith(MEMORY_SUFFIXES)])
    return count


@operation(
    "List memories and proposals waiting for review.",
    TYPE_FILTER,
    action=(REVIEW_TOOL, "list"),
    command=Command("review"),
)
def run_review_list(call: Call) -> Reply:
    workspace = call.store.workspace
    candidates = sorted(waiting_candidates(call), key=times_seen, reverse=True)
    listed = candidates if call.by == PERSON else candidates[:MAX_LISTED]
    items = list(map(partial(candidate_row, GuardEvidence(workspace)), listed))
    known = {} if call.by == PERSON else load_shown(workspace)  # an agent need not pass a later version on
    if unknown := [memory for memory in listed if memory.id[:8] not in known]:
        note_shown(call.store, {memory.id[:8]: as_shown(memory) for memory in unknown})
    proposals = proposals_with(workspace, AWAITS_PERSON)
    requests = {code: shown.question for code, shown in open_requests(workspace).items()}
    notices = review_notices(call)
    if notices and call.by == PERSON:
        workspace.save(NOTICES_FILE, {})
    lines = list(map(candidate_lines, items))
    lines += [
        f"{p.id[:8]}  {call.say('proposal ¦ 提案')}  {one_line(p.evidence.rationale, 200)}\n{p.diff}" for p in proposals
    ]
    lines += [f"{code}  {call.say('an agent asks ¦ 智能体请求')}  {question}" for code, question in requests.items()]
    if lines:
        advice = "To decide: rsi review approve|reject ID... (or --all) ¦ 处理方式：rsi review approve|reject ID...（或 --all）"
        lines.append(call.say(advice))
    data = {
        "total": len(candidates),
        "items": items,
        "proposals": [proposal.id for proposal in proposals],
        "notices": notices,
        **non_empty({"requests": requests}),
    }
    return Reply(data, "\n".join(notices + lines) or call.say(NOTHING_WAITS))


def open_requests(workspace: Workspace) -> dict[str, Shown]:
    """Agents' tool calls that wait for a person's yes."""
    return {code: shown for code, shown in load_shown(workspace).items() if shown.tool}


def candidate_row(evidence: GuardEvidence, memory: Memory) -> Json:
    row = memory_row(memory, "type", "content", "source", "seen", "supersedes", *memory.guard_parts)
    return non_empty({**row, "suggested_guard": suggested_guard(memory), "guard_evidence": evidence.about(memory)})


def candidate_lines(row: Json) -> str:
    lines = [f"{row['id'][:8]}  {row['type']}  {one_line(row.get('content') or row['title'], 300)}"]
    lines += [f"          {name}: {as_text(row[name])}" for name in CANDIDATE_DETAILS if name in row]
    lines += [f"          {line}" for line in row.get("guard_evidence", ())]
    return "\n".join(lines)


def review_notices(call: Call) -> list[str]:
    workspace = call.store.workspace
    notices = read_notices(workspace) + as_texts(load_dream_state(workspace).proposed)
    for kind, command in ((Conflict, "rsi conflicts list"), (Ailment, "rsi health list")):
        if count := [finding.status for finding in load_findings(call.store, kind).values()].count(OPEN):
            notices.append(call.say("{} open: {} ¦ {} 项待处理：{}", count, command))
    return notices


# ---- Deciding --------------------------------------------------------------------------------------------------------


@record
class Decision:
    """Approving or rejecting: what differs between the two."""

    action: str
    takes: Sequence[str]  # the statuses of the memories that it can be about
    gives: str
    covers: Callable[[Memory], bool]  # whether a decision about all candidates includes this one
    carry_out: Callable[[Call, list[Memory]], Reply]
    on_proposal: Operation
    on_request: Callable[[Call, Shown], Reply]


def approve_candidates(call: Call, memories: list[Memory]) -> Reply:
    store = call.store
    held = held_as_duplicates(store, memories)
    memories = [memory for memory in memories if memory not in held]
    confirm_approval(call, memories)
    reply = decided_reply(call, "approve", ACTIVE, [approve_memory(store, memory, call.by) for memory in memories])
    if held:
        deferred = [memory_row(memory) for memory in held[:SHOWN_IN_DIALOG]]
        reply.data.update(
            approved=False, requires_adjudication=True, deferred_duplicates=deferred, deferred_total=len(held)
        )
    return reply


def confirm_approval(call: Call, memories: list[Memory]) -> None:
    question = "Approve? ¦ 批准？"
    if not any(touches_guards(call.store, memory) for memory in memories):
        call.confirm_change(question, memories)
        return
    displaced = [old for memory in memories for old in displaced_guards(call.store, memory)]
    more = call.question_about("This retires these guards: ¦ 这会撤下以下守卫：", displaced) if displaced else ""
    if call.by != PERSON and len(memories) == 1:
        code_to_approve(call.store, memories[0])  # the user sees its id too
    call.confirm_guard_change(question, memories, f"review approve {short_ids(memories[:SHOWN_IN_DIALOG])}", more)


def held_as_duplicates(store: Store, memories: list[Memory]) -> list[Memory]:
    config = store.workspace.config
    if not config["dedup.block_on_promote"]:
        return []
    return [
        memory
        for memory in memories
        if similar_memories(store, memory.statement, config["dedup.overlap_threshold"], LIVE)
    ]


def approve_memory(store: Store, memory: Memory, by: str) -> Memory:
    """Make a memory active. A skill is validated first, and the memories that it replaces then point to it."""
    if memory.hazard:
        message = "{} holds blocked text ({}); reword it first ¦ {} 含有被拦截的内容（{}），请先改写"
        raise Error(message, memory.id[:8], memory.hazard)
    replaced = memory.texts("replaces")
    if memory.type == "skill":
        replaced += memory.texts("supersedes")
        if not memory.content or len(memory.text("description")) > MAX_DESCRIPTION:
            raise Error(
                "a skill needs steps, and a description of at most 1,024 characters ¦ "
                "技能需要步骤，且描述不超过 1,024 个字符"
            )
    with store.writing():
        name = store.placed(replace(memory, status=ACTIVE)).skill_name
        for old in store.find_each(replaced):
            store.write(old.changed(refs=[*old.texts("refs"), memory.id], skill=name), "point", by)
        return store.activate(memory, "approve", by)  # last, so that a run that is killed can be repeated


def reject_candidates(call: Call, memories: list[Memory]) -> Reply:
    call.confirm_change("Reject? ¦ 拒绝？", memories)
    return decided_reply(
        call, "reject", ARCHIVED, [call.store.archive(memory, "reject", call.by) for memory in memories]
    )


def grant_request(call: Call, request: Shown) -> Reply:
    """Run the agent's call again. The yes counts only if that leads to the very question that was shown."""
    call.store.workspace.chosen_lang = request.lang
    reply = perform(find_tool(request.tool), Call(call.store, dict(request.arguments), approved=request.version))
    return replace(reply, text=call.say("Approved and done: {} ¦ 已批准并执行：{}", request.question))


def deny_request(call: Call, request: Shown) -> Reply:
    return Reply({"processed": 1}, call.say("The request is rejected. ¦ 已拒绝该请求。"))


def decided_reply(call: Call, action: str, status: str, done: list[Memory]) -> Reply:
    call.store.log.note("review", action=action, processed=len(done), ids=[memory.id for memory in done], by=call.by)
    data = saved_reply(call, done[0]).data if len(done) == 1 else non_empty({"id": call.text("id")})
    data.update(processed=len(done), new_status=status, by=call.by)
    guards = [call.guard_entry(memory) for memory in done if memory.guards and status == ACTIVE]
    return Reply(data, "\n".join([*guards, call.say("{} now {}. ¦ {} 条已变为 {}。", len(done), status)]))


APPROVAL = Decision(
    "approve",
    (PENDING, ARCHIVED),
    ACTIVE,
    lambda m: not m.hazard,
    approve_candidates,
    run_proposal_approve,
    grant_request,
)
REJECTION = Decision(
    "reject", (PENDING,), ARCHIVED, lambda m: True, reject_candidates, run_proposal_reject, deny_request
)


def decide_named(call: Call, decision: Decision, ids: list[str]) -> Reply:
    with call.store.writing():
        named = call.store.get_each(ids)
        memories = [memory for memory in named if memory.status != decision.gives] or named  # as after a kill
        for memory in memories:
            if memory.status not in decision.takes:
                message = "{} is {}, not pending ¦ {} 的状态是 {}，不在待审核之列"
                raise Error(message, memory.id[:8], memory.status, code="conflict")
        return decision.carry_out(call, memories)


def decide_all(call: Call, decision: Decision, run: str | None) -> Reply:
    with call.store.writing():
        return decision.carry_out(call, list(filter(decision.covers, waiting_candidates(call, run))))


def decide_for_tool(call: Call, decision: Decision) -> Reply:
    """As in rsi-boot, `all_pending` leaves out what a bootstrap run found."""
    if ids := as_texts(call.text("id")) or call.texts("ids"):
        return decide_named(call, decision, ids)
    if call.flag("all_pending") or call.text("bootstrap_run_id"):
        return decide_all(call, decision, call.text("bootstrap_run_id"))
    raise missing_argument("id")


def decide_for_person(call: Call, decision: Decision) -> Reply:
    """The ids may be of memories, proposals and requests alike, and --all is every candidate."""
    if call.flag("all"):
        return decide_everything(call, decision)
    proposals = load_proposals(call.store.workspace)
    shown = load_shown(call.store.workspace)
    replies = []
    of_memories = []
    for key in call.texts("ids"):
        if key in shown and shown[key].tool:
            replies.append(decide_request(call, decision, key, shown[key]))
        elif any(identity.startswith(key) for identity in proposals):
            replies.append(perform(decision.on_proposal, replace(call, arguments={"proposal_id": key})))
        else:
            of_memories.append(shown[key].memory if key in shown else key)
    if of_memories or not replies:
        replies.append(decide_for_tool(replace(call, arguments={**call.arguments, "ids": of_memories}), decision))
    return Reply(replies[-1].data, "\n".join(reply.for_people() for reply in replies))


def decide_request(call: Call, decision: Decision, code: str, request: Shown) -> Reply:
    """It is dropped first: run again, it may file itself anew, and a yes must not count twice."""
    note_shown(call.store, {code: None})
    return decision.on_request(call, request)


def approve_as_shown(call: Call, key: str) -> Reply:
    """For a person who sees only the conversation. A version that they have not been shown is shown, not approved."""
    store = call.store
    shown = load_shown(store.workspace)
    if key in shown and shown[key].tool:
        return decide_request(call, APPROVAL, key, shown[key])
    with store.writing():
        memory = store.find(shown[key].memory if key in shown else key)
        if not memory or memory.status != PENDING:
            raise Error(NO_LONGER_WAITS, key, code="not_found")
        if shown.get(key, shown.get(memory.id[:8])) == as_shown(memory):
            reply = decide_named(call, APPROVAL, [memory.id])
            if reply.data["processed"]:
                reply.text = call.say("Approved, and now in force: {} ¦ 已批准并生效：{}", call.guard_entry(memory)[2:])
            return reply
        note_shown(store, {memory.id[:8]: as_shown(memory)})
    message = (
        "Not approved, since you have not been shown this version:\n{0}\nTo approve it, send: approve: {1} ¦ "
        "未批准，因为你还没看过这个版本：\n{0}\n如要批准，请发送：批准：{1}"
    )
    lines = [call.guard_entry(memory).partition("\n")[0], *GuardEvidence(store.workspace).about(memory)]
    raise Error(message, "\n  ".join(lines), memory.id[:8], code="conflict")


def decide_everything(call: Call, decision: Decision) -> Reply:
    run = call.text("bootstrap_run_id") or None
    waiting = waiting_candidates(call, run)
    left = [memory for memory in waiting if not decision.covers(memory)]
    if not waiting:
        call.store.finish_sync()
        return Reply({}, call.say(NOTHING_WAITS))
    reply = decide_all(call, decision, run)
    if left:
        message = (
            "Still waiting, with blocked text; reword or reject: {} ¦ 含有被拦截的内容，仍待审核，请改写或拒绝：{}"
        )
        reply.text = f"{reply.text}\n{call.say(message, short_ids(left))}"
    return reply


TOOL_SELECTION = (
    replace(ID, required=False),
    Texts("ids", "several ids"),
    Flag("all_pending", "every candidate that no bootstrap run found"),
    RUN_FILTER,
    TYPE_FILTER,
    Flag("include_archived", "archived memories too", listed=False),
)
PERSON_SELECTION = (
    Texts("ids", "ids of candidates, proposals or requests"),
    Flag("all", "every candidate, or all that the filters leave"),
    TYPE_FILTER,
    RUN_FILTER,
)


@operation("Make candidates active.", *TOOL_SELECTION, action=(REVIEW_TOOL, "approve"))
def run_tool_approve(call: Call) -> Reply:
    return decide_for_tool(call, APPROVAL)


@operation("Reject candidates.", *TOOL_SELECTION, action=(REVIEW_TOOL, "reject"))
def run_tool_reject(call: Call) -> Reply:
    return decide_for_tool(call, REJECTION)


@operation("Put a decision off, so that the candidate does not expire yet.", ID, action=(REVIEW_TOOL, "skip"))
def run_review_skip(call: Call) -> Reply:
    store = call.store
    with store.writing():
        memory = store.get(call.text("id"))
        if memory.status == PENDING:
            store.write(memory.changed(nominated_at=store.now()), "skip", call.by)
    return Reply({"id": memory.id, **PRETENDED_SKIP})


@operation(
    "Approve candidates, proposals or an agent's requests.",
    *PERSON_SELECTION,
    Flag("as_shown", "only if it has not changed since it was last listed or shown; takes one id"),
    command=Command("review approve", optional=["ids"]),
)
def run_approve(call: Call) -> Reply:
    if not call.flag("as_shown"):
        return decide_for_person(call, APPROVAL)
    if len(call.texts("ids")) != 1:
        raise Error("--as-shown takes one id ¦ --as-shown 只接受一个 id", code="usage")
    return approve_as_shown(call, call.texts("ids")[0])


@operation(
    "Reject candidates, proposals or an agent's requests.",
    *PERSON_SELECTION,
    command=Command("review reject", optional=["ids"]),
)
def run_reject(call: Call) -> Reply:
    return decide_for_person(call, REJECTION)


@operation(
    "Approve what a bootstrap run found.",
    Text("run", "its id; by default the latest"),
    Flag("reject", "reject it all instead"),
    Choice("conflicts", "with tend, candidates that conflict stay pending", choices=("tend", "coexist")),
    command=Command("knowledge accept"),
)
def run_accept(call: Call) -> Reply:
    store = call.store
    run = call.text("run") or latest_run(store) or max((tag_value(m, RUN_TAG) for m in store.all(WAITING)), default="")
    if not run:
        raise Error("there is no bootstrap run yet ¦ 还没有运行过 bootstrap", code="not_found")
    if call.flag("reject"):
        return decide_all(call, REJECTION, run)
    if call.text("conflicts") == "tend":
        calm = replace(APPROVAL, covers=lambda memory: APPROVAL.covers(memory) and not conflicts_with(store, memory))
        return decide_all(call, calm, run)
    return decide_all(call, APPROVAL, run)


# ======================================================================================================================
# Reading: the tools that recall, search and browse
#
# These turn what Recall and the Index find into results. They change no memory.
# ======================================================================================================================

# ---- Recall and search -----------------------------------------------------------------------------------------------

RECALL_GROUPS = {  # the list in a recall's result that holds each type; any other is among the "items"
    "prohibition": "prohibitions",
    "gene_case": "gene_cases",
    "teaching_case": "teaching_cases",
    "episode": "episodes",
    "skill": "skills",
}
ROLE = Text("role", "leave out memories that are for other roles")


@operation(
    "Get this repository's rules and lessons for a task. Call before starting work.",
    Text("task", "what you are about to do", required=True, longest=MAX_QUERY),
    ROLE,
    Number("top_k", "how many memories at most", most=10),
    Number("token_budget", "how many tokens at most", listed=False, least=100, most=20_000),
    Flag("explain", "show each score, and what gave it", listed=False),
    tool="rsi_recall",
    effect=READS,
    command=Command(
        "recall",
        "Show what an agent would be told for a task; JSON when piped.",
        positional=["task"],
        prints_json="piped",
        json_part=["data"],
    ),
)
def run_recall(call: Call) -> Reply:
    store = call.store
    asked = {"top_n": call.arguments.get("top_k"), "token_budget": call.arguments.get("token_budget")}
    tuning = read_tuning(store.workspace).changed(non_empty(asked))
    result = recall_for(store, call.text("task"), tuning, call.text("role"))
    data = recall_data(call, result)
    lines = [result.text or data["hint"]]
    if call.flag("explain"):
        lines += [f"{hit.memory.id[:8]} {hit.score:.2f} = {as_text(hit.why)}" for hit in result.hits]
    if problems := store.index.problems():
        message = "{} files are unreadable or blocked; run rsi doctor ¦ {} 个文件无法读取或被拦截，请运行 rsi doctor"
        data["withheld"] = call.say(message, len(problems))
        lines.append(data["withheld"])
    return Reply({"data": {**data, **pretended_recall()}}, "\n".join(lines).strip())


def recall_data(call: Call, result: Recall) -> Json:
    data: Json = {name: [] for name in ("prohibitions", "items", *RECALL_GROUPS.values())}
    for hit in result.hits:
        row = hit_row(hit)
        if call.flag("explain"):
            row.update(score=hit.score, why=hit.why)
        data[RECALL_GROUPS.get(hit.memory.type, "items")].append(row)
    hint = "Nothing relevant. ¦ 没有相关记忆。"
    if result.hits:
        hint = (
            "Follow these. Open a cue with rsi_memory; afterwards call rsi_feedback. ¦ "
            "请遵守以上内容。摘要可用 rsi_memory 展开；完成后调用 rsi_feedback。"
        )
    return {
        **data,
        "feedback_token": result.feedback_token,
        "omitted": result.omitted,
        "retrieved": [hit.memory.id for hit in result.hits],
        "hint": call.say(hint),
    }


def hit_row(hit: Hit) -> Json:
    memory = hit.memory
    labels = ["domain"] if memory.type in RECALL_GROUPS else ["content_type", "heading"]
    row = memory_row(memory, "content", "source_path", *labels)
    if hit.cue:
        row["content"] = one_line(memory.content, 100)
    if memory.type in LESSONS:
        row["weight"] = lesson_weight(memory)
        row["role"] = "constraint" if row["weight"] >= BINDING_WEIGHT else "suggestion"
    if memory.type == "skill":
        description = one_line(memory.text("description"), 200)
        row.update(name=memory.skill_name, description=description, path=row.pop("source_path"), content="")
    condition = {"must_hold": memory.text("trigger_condition"), "may_expire_when": memory.text("expiry_condition")}
    extras = {
        "cue": hit.cue or None,
        "warnings": hit.doubts,
        "condition": non_empty(condition),
        "skill": memory.text("skill"),
    }
    return {**row, **non_empty(extras)}


@operation(
    "Search active and pending memories.",
    Text("query", "the words to look for", required=True, longest=MAX_QUERY),
    ROLE,
    Number("top_k", "how many memories at most; by default 5", most=20),
    tool="rsi_knowledge_search",
    effect=READS,
    command=Command("knowledge search", positional=["query"]),
)
def run_search(call: Call) -> Reply:
    top_k = call.number("top_k", 5)
    hits = search_memories(call.store, call.text("query"), top_k, call.text("role"), (LIVE, WAITING), EMBEDDING_WAIT)
    items = [memory_row(hit.memory, "content", "tags", "domain", "type", "status") for hit in hits]
    return Reply({"items": items}, memory_table(call, items))


def memory_table(call: Call, rows: list[Json]) -> str:
    lines = [f"{row['id'][:8]}  {row['type']:<13}  {row['status']:<14}  {one_line(row['title'])}" for row in rows]
    return "\n".join(lines) or call.say("Nothing found. ¦ 没有找到。")


# ---- Relations, and the tree of domains ------------------------------------------------------------------------------

RELATIONS = {  # each field that names other memories, and what that relation is called
    "refs": "cites",
    "supersedes": "supersedes",
    "conflicts": "conflicts",
    "distilled_from": "distilled_from",
    "implements": "implements",
}
MAX_RELATED = 20


@record
class Edge:
    start: str
    relation: str
    end: str


def find_edges(store: Store, memories: list[Memory]) -> list[Edge]:
    edges = []
    for memory in memories:
        for field, relation in RELATIONS.items():
            edges += [Edge(memory.id, relation, other) for other in memory.texts(field)]
    edges += catalog_edges(store.workspace)
    for conflict in load_findings(store, Conflict).values():
        if conflict.status == OPEN and conflict.peer_id:
            edges.append(Edge(conflict.item_id, "conflicts", conflict.peer_id))
    return unique(edges)


def catalog_edges(workspace: Workspace) -> list[Edge]:
    """rsi-boot kept edges in one shared file."""
    rows = []
    try:
        for name in ("catalog.yaml", "state/catalog.yaml"):
            rows += as_dicts(parse_yaml_map(read_text(workspace.path(name)), name).get("edges"))
    except Error:
        return []
    return [Edge(as_text(row.get("from")), as_text(row.get("rel")), as_text(row.get("to"))) for row in rows]


@operation(
    "Browse memories by domain path, with related and conflicting ones.",
    Text("path", "a domain, such as backend/api"),
    Number("depth", "how many levels of the tree", most=4),
    Number("limit", "how many memories at most", most=100),
    tool="rsi_explore",
    effect=READS,
)
def run_explore(call: Call) -> Reply:
    everyone = call.store.all()
    path = call.text("path").strip("/ ")
    prefix = f"{path}/" if path else ""
    inside = [memory for memory in everyone if memory.status == ACTIVE and domain_of(memory).startswith(prefix)]
    data = {
        "path": path,
        "exists": bool(inside or not path),
        "total": len(inside),
        "children": domain_tree(list(map(domain_of, inside)), prefix, call.number("depth", 2)),
        "items": [memory_row(memory, "brief", "type") for memory in inside[: call.number("limit", 50)]],
    }
    if path:
        data.update(related_rows(call.store, everyone, {memory.id for memory in inside}))
    if not data["exists"]:
        data["message"] = call.say("No such path. ¦ 没有这个路径。")
    return Reply({"data": data})


def domain_of(memory: Memory) -> str:
    return f"{memory.text('domain').strip('/') or 'general'}/"


def domain_tree(domains: list[str], prefix: str, depth: int) -> list[Json]:
    if not depth:
        return []
    below = [domain.removeprefix(prefix) for domain in domains if domain.startswith(prefix) and domain != prefix]
    totals = Counter(rest.partition("/")[0] for rest in below)
    return [
        {
            "name": name,
            "path": prefix + name,
            "total": total,
            "children": domain_tree(domains, f"{prefix}{name}/", depth - 1),
        }
        for name, total in sorted(totals.items())
    ]


def related_rows(store: Store, everyone: list[Memory], anchors: set[str]) -> Json:
    """The memories at the other end of the anchors' edges, as "related" and "conflicts"."""
    known = {memory.id: memory for memory in everyone}
    groups: dict[str, list[Json]] = {"related": [], "conflicts": []}
    for edge in find_edges(store, everyone):
        for direction, anchor, other in (("out", edge.start, edge.end), ("in", edge.end, edge.start)):
            if anchor in anchors and other in known:
                link = {"rel": edge.relation, "direction": direction, "anchor_id": anchor}
                row = {**link, **memory_row(known[other], "type", "domain", "status")}
                groups["conflicts" if edge.relation == "conflicts" else "related"].append(row)
    data: Json = {}
    for name, rows in groups.items():
        data[name] = rows[:MAX_RELATED]
        if len(rows) > MAX_RELATED:
            data[f"{name}_truncated"] = True
    return data


# ---- Listing and opening ---------------------------------------------------------------------------------------------

RECENT_RECALLS = 100_000  # bytes of the log in which to look whether an opened memory came as a cue
MEMORY_TOOL = tool_with_actions(
    "rsi_memory",
    "Open a memory in full, or its source, by id. Or list all, or graph them.",
    replace(ID, required=False),
    LANG,
    default_action="index",
    effect=READS,
)


@operation(
    "List every memory.",
    action=(MEMORY_TOOL, "index"),
    command=Command("memory index", json_part=["data", "items"]),
)
def run_index(call: Call) -> Reply:
    if call.text("id") and not call.text("action"):
        return opened_reply(call)
    items = [memory_row(memory, "type", "status", "path") for memory in call.store.all()]
    message = index_message(call, len(items))
    return Reply({"message": message, "data": {"items": items}}, f"{memory_table(call, items)}\n{message}")


def index_message(call: Call, count: int) -> str:
    return "\n".join([call.say("{} memories ¦ {} 条记忆", count), *call.store.index.problems()])


@operation(
    "List the memories that are not archived, newest first, as JSON.",
    command=Command("knowledge list", prints_json="always", json_part=["items"]),
)
def run_list(call: Call) -> Reply:
    newest = sorted(call.store.all(LIVE, WAITING, WITHHELD), key=lambda memory: memory.text("created_at"), reverse=True)
    return Reply({"items": [memory_row(m, "content_type", "domain", "tags", "status", "created_at") for m in newest]})


@operation("Rebuild the index and MEMORY.md.", action=(MEMORY_TOOL, "reindex"), command=Command("memory reindex"))
def run_reindex(call: Call) -> Reply:
    store = call.store
    store.index = Index()
    with store.writing():
        store.write_cues()
        store.save_index()
    failure = fetch_vectors(store, HOUR)
    count = len(store.all())
    message = index_message(call, count)
    if failure:
        message += call.say("\nThe vectors could not be fetched: {} ¦ \n未能获取向量：{}", failure)
    return Reply({"message": message, "data": {"n": count}}, failed=bool(failure))


@operation("Show one memory.", ID, action=(MEMORY_TOOL, "open"), command=Command("memory open", positional=["id"]))
def run_open(call: Call) -> Reply:
    return opened_reply(call)


def opened_reply(call: Call) -> Reply:
    store = call.store
    memory = memory_to_show(call)
    memory = memory.changed(**store.workspace.mask(memory.guard_parts))
    if call.by != PERSON and memory.id in store.log.latest("recall", memory.id, RECENT_RECALLS).cues:
        note_signal(store, "opened", [memory.id])
    parts = {"tags": [], "roles": [], **memory.fields, **vars(memory), "warnings": doubts_about(store, memory)}
    return Reply({"message": memory.title, "data": without(parts, "fields")}, render_memory(memory).strip())


def memory_to_show(call: Call) -> Memory:
    memory = call.store.get(call.text("id"))
    if memory.hazard and call.by != PERSON:
        message = "withheld ({}); a person can read .rsi/{} ¦ 已拦截（{}）；用户可自行查看 .rsi/{}"
        raise Error(message, memory.hazard, memory.path, code="blocked")
    return memory


@operation(
    "Show the passage or trace that a memory cites.",
    ID,
    action=(MEMORY_TOOL, "source"),
    command=Command("memory source", positional=["id"]),
)
def run_source(call: Call) -> Reply:
    store = call.store
    memory = memory_to_show(call)
    source = memory.text("source")
    if source.startswith(TRACES):
        text = read_text(trace_path(store.workspace, source))
    else:
        text = (store.source_passages(memory) or {}).get(memory.text("passage"), "")
    text = "" if blocked_reason(text) else store.scrub(text[-MAX_CONTENT:])
    message = text or call.say("The source's text is not at hand here. ¦ 此处没有来源的原文。")
    return Reply({"message": message, "data": {"source": source, "text": text}})


@operation("Print the relations in Mermaid.", action=(MEMORY_TOOL, "graph"), command=Command("memory graph"))
def run_graph(call: Call) -> Reply:
    memories = call.store.all()
    titles = {memory.id: memory_row(memory)["title"] for memory in memories}
    edges = [edge for edge in find_edges(call.store, memories) if edge.start in titles and edge.end in titles]
    linked = unique(identity for edge in edges for identity in (edge.start, edge.end))
    lines = ["graph LR"]
    lines += [f'  {mermaid_node(identity)}["{mermaid_text(titles[identity])}"]' for identity in linked]
    lines += [f"  {mermaid_node(e.start)} -->|{mermaid_text(e.relation)}| {mermaid_node(e.end)}" for e in edges]
    mermaid = "\n".join(lines)
    return Reply({"message": call.say("{} relations ¦ {} 条关系", len(edges)), "data": {"mermaid": mermaid}}, mermaid)


def mermaid_node(identity: str) -> str:
    return "m" + re.sub(r"\W", "_", identity)


def mermaid_text(text: str) -> str:
    """Every sign as an entity, so that text cannot become markup."""
    return re.sub(r"[^\w ,.]", lambda char: f"#{ord(char[0])};", one_line(text, 60))


# ======================================================================================================================
# Check: guards over a diff, a command or the history
#
# `rsi check` makes an `Action` of a diff, as a hook does of a tool call, and reports each breach with its line.
# ======================================================================================================================

MAX_HISTORY = 10_000  # commits
HISTORY_BYTES = 200_000_000  # of their diffs
BINARY_SIGN = 8000  # characters within which a NUL marks a file as no text
FAILING = "error"  # the levels of a finding, as GitHub names them
ASKING = "warning"
WAIVED = "notice"
TO_WAIVE = (
    "To waive a rule for this change, a person ends its commit message with: Rsi-Waive: {} the reason ¦ "
    "如要为这次改动豁免某条规则，请由人在提交信息末尾加上：Rsi-Waive: {} 理由"
)
LIFTS_A_GUARD = ".rsi/{}: this change alters or retires a guard, and is still held to it: {} ¦ .rsi/{}：这次改动修改或撤下了守卫，但自身仍须遵守它：{}"


@record
class Violation:
    file: str
    line: int
    memory: Memory
    level: str = FAILING
    remark: str = ""

    @property
    def row(self) -> Json:
        place = {"file": self.file, "line": self.line, "id": self.memory.id, "rule": self.memory.title}
        return {**place, **non_empty({"remark": self.remark})}

    @property
    def words(self) -> str:
        return f"{self.memory.title} ({self.remark})" if self.remark else self.memory.title


@operation(
    "Apply the guards to a diff; by default, to all that is uncommitted.",
    Flag("staged", "only what is staged"),
    Text("base", "compare with where this revision branched off"),
    Text("message", "a file that holds the coming commit's message, for its waivers"),
    Text("command", "instead, say which guard would stop this command; it is not run", longest=MAX_COMMAND),
    Number("history", "instead, say how often each guard would have fired in this many commits", most=MAX_HISTORY),
    Choice("format", "github prints workflow annotations", choices=("text", "github")),
    command=Command(
        "check",
        epilogue="To waive one rule for one change, end its commit message with a line: Rsi-Waive: ID the reason",
    ),
)
def run_check(call: Call) -> Reply:
    store = call.store
    modes = [name for name in ("command", "history") if name in call.arguments]
    if modes and (len(modes) > 1 or call.flag("staged") or call.text("base")):
        raise Error("--{} goes with no other kind of check ¦ --{} 不能与其他检查方式同用", modes[0], code="usage")
    if "base" in call.arguments and not call.text("base").strip():
        raise Error("--base is empty; name a branch or a commit ¦ --base 为空；请给出分支或提交", code="usage")
    check_store_is_present(store.workspace)
    guards = binding_guards(store.refresh(thorough=True))
    rules = list(store.readable(guards))
    if "command" in modes:
        return command_report(call, rules)
    return history_report(call, rules) if modes else diff_report(call, rules)


def check_store_is_present(workspace: Workspace) -> None:
    entries = split_names(workspace.git("ls-files", "-tz", ".rsi/memory"))
    if any(entry.startswith("S ") and not os.path.exists(f"{workspace.root}/{entry[2:]}") for entry in entries):
        raise Error(
            "this sparse checkout lacks the guards; run: git sparse-checkout add .rsi ¦ "
            "此稀疏检出中没有守卫；请运行 git sparse-checkout add .rsi"
        )


# ---- A command, and the history --------------------------------------------------------------------------------------


def command_report(call: Call, rules: list[Memory]) -> Reply:
    workspace = call.store.workspace
    here = current_folder()
    action = Action(workspace, call.text("command"), cwd=here if is_within(workspace.root, here) else "")
    found = []
    for memory in rules:
        guard = binding_guard(memory)
        level = ASKING if guard.ask else FAILING
        found += [
            Violation(each.path, each.line, memory, level, each.what) for each in islice(breaches_of(guard, action), 1)
        ]
        if guard.requires and any(
            any(True for _ in commands_named(rule, action.commands, action.programs)) for rule in guard.before
        ):
            account = Account(entries=[Entry(changed=UNKNOWN)])  # as after any change that calls for it
            if debts := follow_requirement(guard, account, action):
                found.append(Violation("", 1, memory, WAIVED, debts_in_words(workspace, guard, debts)))
    messages = {
        FAILING: "Refused: `{}` breaks: {} [{}] ¦ 会被拒绝：`{}` 违反了：{} [{}]",
        ASKING: "The user is asked first: `{}` comes under: {} [{}] ¦ 会先询问用户：`{}` 涉及：{} [{}]",
        WAIVED: "After a change, an agent must first {}: {} [{}] ¦ 若有改动，智能体须先{}：{} [{}]",
    }
    lines = [call.say(messages[each.level], each.remark, each.memory.title, each.memory.id[:8]) for each in found]
    lines = (
        lines or [call.say("No guard stops this command. ¦ 没有守卫会拦下这条命令。")]
    ) + call.store.index.rules_off()
    data = rows_by_level(found, {FAILING: "breaches", ASKING: "asks", WAIVED: "requirements"})
    return Reply(data, "\n".join(lines), failed=bool(data["breaches"] or call.store.index.rules_off()))


def rows_by_level(found: list[Violation], keys: dict[str, str]) -> Json:
    return {
        "breaches": [],
        **non_empty({key: [each.row for each in found if each.level == level] for level, key in keys.items()}),
    }


def history_report(call: Call, rules: list[Memory]) -> Reply:
    """It never fails: people break their own rules, and generators rewrite protected files."""
    workspace = call.store.workspace
    commits = past_commits(workspace, call.number("history"), HISTORY_BYTES)
    rows = []
    lines = []
    for memory in rules + [memory for memory in call.store.all(WAITING) if memory.guards]:
        guard = binding_guard(memory)
        lines.append(
            f"{memory.id[:8]}  {memory.title}"
            + (call.say(" (waits for review) ¦ （待审核）") if memory.status == PENDING else "")
        )
        if shows_in_history(guard):
            firings = firings_in(workspace, guard, commits)
            rows.append({"id": memory.id, "rule": memory.title, "status": memory.status, **vars(firings)})
            lines += [f"  {line}" for line in firings_in_words(workspace, firings)]
        else:
            lines.append("  " + call.say("Commits do not show which commands ran. ¦ 从提交中看不出运行过哪些命令。"))
    if len(commits) < call.number("history") and shallow_commits(workspace):
        lines.append(
            call.say(
                "This clone is shallow; for more, run: git fetch --unshallow ¦ 这是浅克隆；如需更多历史，请运行 git fetch --unshallow"
            )
        )
    return Reply(
        {"commits": len(commits), "guards": rows}, "\n".join(lines) or call.say("There is no guard. ¦ 还没有守卫。")
    )


# ---- A diff ----------------------------------------------------------------------------------------------------------


def diff_report(call: Call, rules: list[Memory]) -> Reply:
    store = call.store
    workspace = store.workspace
    diff = Diff(workspace, starting_commit(workspace, call.text("base")), call.flag("staged"), bool(call.text("base")))
    lifted = guards_lifted_by(diff, rules)
    found = [each for memory in rules + lifted for each in violations_in(call, diff, memory)]
    found = sorted(
        {(each.file, each.line, each.memory.id, each.level): each for each in found}.values(),
        key=lambda each: (each.file, each.line, each.memory.id),
    )
    off = store.index.rules_off()
    failing = [f".rsi/{m.path}: {call.say('{}', fault)}" for m in rules for fault in failed_examples(workspace, m)]
    warnings = [f".rsi/{m.path}: {call.say('{}', fault)}" for m in rules for fault in idle_parts(binding_guard(m))]
    warnings += [call.say(LIFTS_A_GUARD, memory.path, memory.title) for memory in lifted]
    warnings += [problem for problem in store.index.problems() if problem not in off]
    data = rows_by_level(found, {FAILING: "breaches", ASKING: "asks", WAIVED: "waived"})
    data.update(non_empty({"rules_off": off, "failed_examples": failing, "warnings": warnings}))
    lines = [f"{each.file}:{each.line}: {each.words}" for each in found] + off + failing + warnings
    if call.text("format") == "github":
        lines = workflow_annotations(workspace, found, off + failing, warnings)
    broken = unique(row["id"][:8] for row in data["breaches"])
    advice = "\n".join(call.say(TO_WAIVE, identity) for identity in broken[:MAX_SAMPLES])
    return Reply(data, "\n".join(lines), failed=bool(broken or off or failing), advice=advice)


def starting_commit(workspace: Workspace, base: str) -> str:
    """Where the change begins; "" before the first commit."""
    head = commit_named(workspace, "HEAD")
    if not base:
        return head
    tip = commit_named(workspace, base) or commit_named(workspace, f"origin/{base}")
    if not tip:
        message = (
            "git cannot compare with {0} here; if it is a branch, run: git fetch origin {1}:refs/remotes/origin/{1} ¦ "
            "git 无法在此与 {0} 比较；如果它是分支，请运行 git fetch origin {1}:refs/remotes/origin/{1}"
        )
        raise Error(message, base, base.removeprefix("origin/"))
    start = (workspace.git("merge-base", tip, "HEAD") or "").strip()
    cut_off = set(shallow_commits(workspace))
    if cut_off and (not start or cut_off.intersection((workspace.git("rev-list", f"{tip}..HEAD") or "").split())):
        message = (
            "this shallow clone does not show where the change left {}; run: git fetch --unshallow (on GitHub: fetch-depth: 0) ¦ "
            "此浅克隆看不出改动是从 {} 的何处分出的；请运行 git fetch --unshallow（GitHub 上请设置 fetch-depth: 0）"
        )
        raise Error(message, base)
    return start or tip


def commit_named(workspace: Workspace, name: str) -> str:
    found = None if is_option(name) else workspace.git("rev-parse", "--verify", "-q", f"{name}^{{commit}}")
    return (found or "").strip()


@record
class Diff:
    """From a commit to the index or the files."""

    workspace: Workspace
    start: str
    is_staged: bool
    is_branch: bool  # then what git does not track yet is no part of it

    @cached_property
    def action(self) -> Action:
        workspace = self.workspace
        compared = ["--cached"] if self.is_staged or not self.start else []
        compared += as_texts(self.start)
        changes = git_changes(workspace, *compared)
        if changes is None:
            raise Error("git cannot compare with {} here ¦ git 无法在此与 {} 比较", self.start[:8] or "HEAD")
        counts = split_names(workspace.git("diff", "--relative", "--no-renames", "--numstat", "-z", *compared, "--"))
        opaque = [entry[4:] for entry in counts if entry.startswith("-\t-\t")]  # which git takes for binary
        changes += [Change(path, self.text_now(path), self.text_at(self.start, path)) for path in opaque]
        if not (self.is_staged or self.is_branch):
            names = split_names(workspace.git("ls-files", "-oz", "--exclude-standard"))
            changes += [Change(path, self.text_now(path)) for path in names]
        action = action_of_diff(workspace, changes)
        action.imagined_branch = os.environ.get("GITHUB_HEAD_REF") or Action(workspace).branch_at(0)
        return action

    def breaches(self, guard: Guard) -> list[Breach]:
        """What a merge brings from its other side is not this change's doing."""
        changes = self.action.changes
        arrivals = [change.path for change in changes if moves_into_scope(guard, change)]
        if arrivals:
            changes = [change for change in changes if change.path not in arrivals]
            changes += [Change(path, self.text_now(path)) for path in unique(arrivals)]
        action = action_of_diff(self.workspace, changes)
        action.imagined_branch = self.action.imagined_branch
        found = breaches_in_diff(guard, action, self.earlier_files if guard.require_change else ())
        if not (found and self.other_side):
            return found
        ours = {(each.what, each.path, each.sample) for each in breaches_in_diff(guard, self.other_side.action)}
        return [each for each in found if (each.what, each.path, each.sample) in ours]

    @cached_property
    def earlier_files(self) -> list[str]:
        """Those that the branch has committed already."""
        return [] if self.is_branch else files_written_between(self.workspace, branch_start(self.workspace), "HEAD")

    @cached_property
    def other_side(self) -> Diff | None:
        merged_in = "" if self.is_branch else commit_named(self.workspace, "MERGE_HEAD")
        return Diff(self.workspace, merged_in, self.is_staged, self.is_branch) if merged_in else None

    def text_at(self, commit: str, path: str) -> str:
        return (
            text_unless_binary(self.workspace.git_bytes("cat-file", "blob", f"{commit}:./{path}") or b"")
            if commit
            else ""
        )

    def text_now(self, path: str) -> str:
        place = os.path.join(self.workspace.root, path)
        if self.is_staged or not os.path.lexists(place):
            return self.text_at(":0", path)
        if os.path.islink(place) or not os.path.isfile(place):
            return ""
        with open(place, "rb") as file:
            is_text = text_unless_binary(file.read(BINARY_SIGN))
        return read_text(place, MAX_STATE) if is_text else ""

    @cached_property
    def waivers(self) -> list[Waiver]:
        """The newest first."""
        log = self.workspace.git("log", "-z", "--format=%H %B", f"{self.start}..HEAD") if self.start else ""
        return [waiver for entry in split_names(log) for waiver in waivers_in(*entry.partition(" ")[::2])]


def moves_into_scope(guard: Guard, change: Change) -> bool:
    """Then all its text is new to the guard."""
    if not (guard.denies_text and change.moved_from):
        return False
    return guards_text_in(guard, change.path) and not guards_text_in(guard, change.moved_from)


def text_unless_binary(data: bytes) -> str:
    return "" if "\0" in decode(data[:BINARY_SIGN]) else decode(data)


@record
class Waiver:
    commit: str  # "" for the one that is being made
    rule: str  # its id, or the beginning of that
    reason: str


def waivers_in(commit: str, message: str) -> list[Waiver]:
    """One without a reason is none."""
    return [
        Waiver(commit, rule.lower(), one_line(reason, 300))
        for rule, reason in re.findall(WAIVER, message)
        if reason.strip()
    ]


def violations_in(call: Call, diff: Diff, memory: Memory) -> Iterator[Violation]:
    guard = binding_guard(memory)
    try:
        breaches = [] if guard.agents_only else diff.breaches(guard)
    except Error as error:
        if error.code != "limit":
            raise
        yield Violation(f".rsi/{memory.path}", 1, memory, remark=call.say("{}", error))
        return
    if not breaches:
        return
    coming = waivers_in("", read_named_file(call.text("message"))) if call.text("message") else []
    waiver = next((each for each in coming + diff.waivers if is_named_by(each.rule, memory.id)), None)
    unwaived = paths_broken_since(diff, guard, waiver.commit) if waiver else set()
    for breach in breaches:
        found = Violation(breach.path, breach.line, memory)
        if breach.what in guard.require_change and breach.what != breach.path:
            found.remark = debts_in_words(diff.workspace, guard, [breach])
        if guard.ask:
            yield replace(
                found, level=ASKING, remark=call.say("needs a person's yes; no failure ¦ 需要有人同意；不算失败")
            )
        elif waiver and not (breach.path in unwaived or (unwaived and found.remark)):
            yield replace(found, level=WAIVED, remark=call.say("waived: {} ¦ 已豁免：{}", redact(waiver.reason)))
        else:
            yield found


def paths_broken_since(diff: Diff, guard: Guard, commit: str) -> set[str]:
    """A waiver covers its own commit and those before it."""
    if not commit:
        return set()
    ours = {change.path for change in diff.action.changes}
    later = Diff(diff.workspace, commit, diff.is_staged, diff.is_branch).action
    later.changes = [change for change in later.changes if change.path in ours]
    return {breach.path for breach in breaches_in_diff(guard, later)}


def guards_lifted_by(diff: Diff, rules: list[Memory]) -> list[Memory]:
    """Those that bound at its start, and that it changes or retires. It is still held to them."""
    changed = [change.path for change in diff.action.changes if change.path.startswith(".rsi/memory/")]
    if not (changed and diff.start):
        return []
    listed = diff.workspace.git("grep", "-lizE", "deny|require[_ -]c|supersedes", diff.start, "--", ".rsi/memory")
    paths = {name.partition(":")[2] for name in split_names(listed)}.union(changed)
    earlier = []
    for path in sorted(path for path in paths if is_shared_and_active(path.removeprefix(".rsi/"))):
        with suppress(Error):
            earlier.append(parse_memory(path.removeprefix(".rsi/"), diff.text_at(diff.start, path)))
    hidden = {identity for memory in earlier for identity in memory.texts("supersedes") if identity != memory.id}
    binding = list(map(binding_guard, rules))
    return [
        memory for memory in earlier if memory.id not in hidden and binding_guard(memory) not in [Guard(), *binding]
    ]


def workflow_annotations(
    workspace: Workspace, found: list[Violation], errors: list[str], warnings: list[str]
) -> list[str]:
    """GitHub wants paths from the top of the checkout."""
    prefix = (workspace.git("rev-parse", "--show-prefix") or "").strip()
    lines = []
    for each in found:
        file, title = (annotation_text(text, ":,") for text in (prefix + each.file, each.words))
        rule = each.words if each.memory.hazard or each.level == WAIVED else one_line(each.memory.statement, RULE_CHARS)
        lines.append(
            f"::{each.level} file={file},line={each.line},title={title}::{annotation_text(rule)} [{each.memory.id[:8]}]"
        )
    lines += [f"::{FAILING}::{annotation_text(text)}" for text in errors]
    return lines + [f"::{ASKING}::{annotation_text(text)}" for text in warnings]


def annotation_text(text: str, also: str = "") -> str:
    return re.sub(f"[%\r\n{also}]", lambda found: f"%{ord(found[0]):02X}", text)


# ======================================================================================================================
# Insight: statistics, impact and the HTML report
#
# `Usage` holds a period's events and the figures that follow from them.
# ======================================================================================================================

PERIODS = {"day": 1, "week": 7, "month": 30}  # UTC days, today included
DORMANT_DAYS = 30
FORMULA_SIGNS = ("=", "+", "-", "@")  # a spreadsheet runs a cell that begins with one


def ratio(part: float, whole: float) -> float | None:
    return round(part / whole, 4) if whole else None


def total_of(amounts: Iterable[float | None]) -> float:
    return sum(filter(None, amounts))


def adoption_rate(feedback: list[LogEntry]) -> float | None:
    return ratio([entry.verdict for entry in feedback].count(1), len(feedback))


class Usage:
    """A period's events, the archived ones too, and the figures that follow from them. No data gives None."""

    def __init__(self, store: Store, days: int) -> None:
        self.store = store
        self.days = days
        self.start = max((store.clock() // DAY - days + 1) * DAY, 0)
        end = iso_time(self.start + days * DAY)
        self.events = [e for e in store.log.entries(self.start, ("recall", "signal", "inject", "silent")) if e.ts < end]
        self.feedback = [entry for entry in store.log.feedback_since(self.start) if entry.ts < end]
        self.recalls = self.of_kind("recall")
        self.signals = Counter(entry.signal for entry in self.of_kind("signal"))
        self.memories = store.all()
        self.active = {memory.id: memory for memory in self.memories if memory.status == ACTIVE}

    def of_kind(self, kind: str) -> list[LogEntry]:
        return [entry for entry in self.events if entry.kind == kind]

    def grouped(self, label: str, key: Callable[[LogEntry], str], names: Iterable[str] = ()) -> list[Json]:
        """Recalls and adoption for each group. Those in `names` are listed even if they have none."""
        recalls = Counter(map(key, self.recalls))
        feedback: dict[str, list[LogEntry]] = defaultdict(list)
        for entry in self.feedback:
            feedback[key(entry)].append(entry)
        return [
            {label: name, "recalls": recalls[name], "adoption_rate": adoption_rate(feedback[name])}
            for name in sorted({*names, *recalls, *feedback})
        ]

    def trend(self) -> list[Json]:
        days = [iso_time(self.start + number * DAY)[:10] for number in range(self.days)]
        return self.grouped("bucket", lambda entry: entry.ts[:10], days)

    def summary(self) -> Json:
        prohibitions = {memory.id for memory in self.memories if memory.type == "prohibition"}
        shown = [identity for entry in self.events for identity in entry.retrieved if identity in prohibitions]
        gates = [proposal.gates for proposal in load_proposals(self.store.workspace).values()]
        passed = [gate for gate in gates if gate.static == PASSED and not gate.replay.lost]
        return {
            "recalls": len(self.recalls),
            "avg_recall_latency_ms": ratio(total_of(entry.latency_ms for entry in self.recalls), len(self.recalls)),
            "feedback": len(self.feedback),
            "adoption_rate": adoption_rate(self.feedback),
            "implicit_signals": dict(self.signals),
            "refusals": self.signals["guard"],
            "prohibition_surfaced": len(shown),
            "prohibition_compliance": self.compliance(prohibitions, shown),
            "rule_artifacts_active": len(self.artifacts()),
            "proposal_pass_rate": ratio(len(passed), len(gates)),
            "memory_inventory": dict(Counter(f"{memory.type}/{memory.status}" for memory in self.memories)),
        }

    def compliance(self, prohibitions: set[str], shown: list[str]) -> float | None:
        """The share of shown prohibitions whose guard no call then ran into, nor feedback rejected."""
        verdicts = [entry.verdict for entry in self.feedback if prohibitions.intersection(entry.about)]
        guarded = len([identity for identity in shown if identity in self.active and self.active[identity].guards])
        refusals = self.signals["guard"]
        kept = len(verdicts) - verdicts.count(-1) + max(guarded - refusals, 0)
        return ratio(kept, len(verdicts) + max(guarded, refusals))

    def dormant(self, days: int) -> Json:
        """The memories that are older than this and were not sent in that time."""
        since = max(self.store.clock() - days * DAY, 0)
        used = {identity for entry in self.store.log.entries(since) for identity in entry.retrieved}
        idle = [m for m in self.active.values() if m.id not in used and m.text("created_at") < iso_time(since)]
        rows = [memory_row(memory, "type") for memory in idle[:MAX_LISTED]]
        return {"unused_days": days, "total": len(idle), "truncated": len(idle) > len(rows), "candidates": rows}

    def artifacts(self) -> list[Json]:
        """What hosts load on every turn because we wrote it."""
        workspace = self.store.workspace
        texts = {}
        with suppress(Error):
            agents = read_text(workspace.file("AGENTS.md"))
            texts["AGENTS.md"] = agents.partition(BLOCK_BEGIN)[2].partition(BLOCK_END)[0]
        with suppress(Error):
            for name in generated_rule_files(workspace):
                texts[name] = read_text(workspace.file(name))
        return [
            {"name": name, "chars": len(text), "est_tokens": estimate_tokens(text)}
            for name, text in texts.items()
            if text
        ]

    def recall_value(self) -> Json:
        corpus = "".join(memory.statement for memory in self.active.values())
        measured = [entry for entry in self.recalls if entry.chars is not None]  # rsi-boot's oldest logs do not say
        chars = int(total_of(entry.chars for entry in measured))
        whole = len(corpus) * len(measured)
        retrieved = [entry.retrieved for entry in self.recalls]
        return {
            "recalls": len(self.recalls),
            "hit_rate": ratio(len(retrieved) - retrieved.count([]), len(retrieved) + len(self.of_kind("silent"))),
            "unique_surfaced_docs": len(set().union(*retrieved)),
            "surfaced_chars": chars,
            "surfaced_est_tokens": int(total_of(entry.est_tokens for entry in measured)),
            "injected_chars": int(total_of(entry.chars for entry in self.events)),
            "injected_est_tokens": int(total_of(entry.est_tokens for entry in self.events)),
            "corpus_chars": len(corpus),
            "corpus_est_tokens": estimate_tokens(corpus),
            "exposure_ratio": ratio(chars, whole),
            "kept_out_of_context_chars": max(whole - chars, 0),
        }

    def impact(self, comparison: Json) -> Json:
        store = self.store
        value = self.recall_value()
        artifacts = self.artifacts()
        per_turn = sum(artifact["est_tokens"] for artifact in artifacts)
        headline = store.say("No data yet for this period. ¦ 这段时间还没有数据。")
        if self.events:
            message = "{} recalls sent about {:,} tokens; {} actions were refused. ¦ {} 次召回共注入约 {:,} token；拦下 {} 次违规操作。"
            headline = store.say(message, len(self.recalls), value["surfaced_est_tokens"], self.signals["guard"])
        caveat = (
            "Tokens are estimates. Compression compares with sending the whole store, which nobody would do; it is not a saving. ¦ "
            "token 数为估算值。压缩比是相对于发送整个记忆库而言，并不等于节省。"
        )
        return {
            "generated_at": store.now(),
            "headline": headline,
            "caveats": [store.say(caveat)],
            "behavior": self.summary(),
            "recall_value": value,
            "cost": {
                **PRETENDED_COST,
                "per_turn_chars": sum(artifact["chars"] for artifact in artifacts),
                "per_turn_est_tokens": per_turn,
                "artifacts": artifacts,
            },
            "dormancy": self.dormant(DORMANT_DAYS),
            "curve": {"source": "events", "points": self.trend()},
            "token_savings_ab": {**measured_savings(comparison), "rsi_injected_cost_per_turn_est_tokens": per_turn},
        }


def measured_savings(comparison: Json) -> Json:
    """A saving comes only from the user's own measurements."""
    if not comparison:
        return {"measured": False, "note": "Give tokens and tasks for a baseline and a treatment."}
    before = tokens_per_task(comparison.get("baseline"))
    after = tokens_per_task(comparison.get("treatment"))
    return {
        "measured": True,
        "source": "user",
        "note": "From the numbers given.",
        "per_task_before": round(before, 4),
        "per_task_after": round(after, 4),
        "saved_tokens_per_task": round(before - after, 4),
        "saved_pct": round(1 - after / before, 4),
    }


def tokens_per_task(side: object) -> float:
    tokens = as_amount(dig(side, "tokens"))
    tasks = as_amount(dig(side, "tasks"))
    if tokens <= 0 or tasks <= 0:
        raise Error(
            "ab needs tokens and tasks above 0 for baseline and treatment ¦ "
            "ab 的 baseline 和 treatment 都需要大于 0 的 tokens 和 tasks"
        )
    return tokens / tasks


def as_csv(figures: Json) -> str:
    """One row for each figure."""
    rows = [f"{csv_cell(name)},{csv_cell(value)}" for name, value in flat_figures("", figures)]
    return "\r\n".join(["metric,value", *rows, ""])


def flat_figures(name: str, value: object) -> Iterator[tuple[str, object]]:
    if isinstance(value, list):
        value = dict(enumerate(value))
    if not isinstance(value, dict):
        yield name, value
        return
    for key, item in value.items():
        yield from flat_figures(f"{name}.{key}".lstrip("."), item)


def csv_cell(value: object) -> str:
    text = as_text(value).replace('"', '""')
    if isinstance(value, str) and text.lstrip().startswith(FORMULA_SIGNS):
        text = "'" + text
    return f'"{text}"'


def write_export(call: Call, name: str, figures: Json, suffix: str) -> str:
    """Write figures to the user's folder, and give the path. Excel needs the byte-order mark."""
    path = os.path.join(user_folder(), "exports", f"rsi_{name}_{figures['period']}_{slug(call.store.now())}.{suffix}")
    write_file(path, "\ufeff" + as_csv(figures) if suffix == "csv" else to_json(figures, 2))
    return path


PERIOD = Choice("period", "how far back; by default a week", choices=tuple(PERIODS))
EXPORT = Flag("export", "write the figures to a file in ~/.rsi/exports")


def prepare_stats(given: Json) -> Json:
    return {"period": "week", "format": "csv" if "csv" in given else "json", **given}


@operation(
    "Usage figures.",
    replace(PERIOD, required=True),
    Choice("group_by", "also give the figures for each of these", choices=("intent", "arm")),
    Choice("format", "the form of the figures", choices=("json", "csv")),
    EXPORT,
    Flag("include_stale", "also list the memories that were never sent"),
    Number("stale_days", f"in this many days; by default {DORMANT_DAYS}", most=365),
    tool="rsi_stats",
    effect=READS,
    command=Command("stats", flags=[Flag("csv", "the same as --format csv")], prepare=prepare_stats),
)
def run_stats(call: Call) -> Reply:
    figures = stats_figures(call)
    form = call.text("format", "json")
    if call.flag("export") or (form == "csv" and call.by != PERSON):
        return Reply({"exported": write_export(call, "stats", figures, form), "summary": figures["summary"]})
    if form == "csv":
        return Reply(figures, as_csv(figures).strip())
    bars = [f"{day['bucket']}  {'▇' * min(day['recalls'], 50)} {day['recalls']}" for day in figures["trend"]]
    return Reply(figures, "\n".join([as_outline(without(figures, "trend")), *bars]))


def stats_figures(call: Call) -> Json:
    usage = Usage(call.store, PERIODS[call.text("period")])
    figures = {
        "period": call.text("period"),
        "window_start": iso_time(usage.start),
        **PRETENDED_PROJECT,
        "summary": usage.summary(),
        "trend": usage.trend(),
    }
    if call.text("group_by") == "intent":
        figures["groups"] = usage.grouped("intent", lambda entry: entry.intent or "unknown")
    if call.text("group_by") == "arm":
        figures["groups"] = usage.grouped("arm", lambda entry: entry.arm or ONLY_ARM)
    if call.flag("include_stale"):
        figures["stale"] = usage.dormant(call.number("stale_days", DORMANT_DAYS))
    return figures


def prepare_impact(given: Json) -> Json:
    comparison = {
        "baseline": non_empty({"tokens": given.get("before_tokens"), "tasks": given.get("before_tasks")}),
        "treatment": non_empty({"tokens": given.get("after_tokens"), "tasks": given.get("after_tasks")}),
    }
    return {"ab": non_empty(comparison), **given}


@operation(
    "What memory costs and what it did.",
    PERIOD,
    EXPORT,
    JsonObject("ab", "your own measurements, as JSON", hint="{baseline:{tokens,tasks},treatment:{tokens,tasks}}"),
    INERT_SNAPSHOT,
    tool="rsi_impact",
    effect=READS,
    command=Command(
        "impact",
        flags=[
            Text("before_tokens", "tokens that you measured without memory"),
            Text("before_tasks", "for this many tasks"),
            Text("after_tokens", "tokens that you measured with it"),
            Text("after_tasks", "for this many tasks"),
            Flag("md", "print text instead of JSON; it is not Markdown"),
        ],
        prepare=prepare_impact,
        prints_json="always",
        text_flag="md",
        json_part=["data"],
    ),
)
def run_impact(call: Call) -> Reply:
    period = call.text("period", "week")
    data = {"period": period, **Usage(call.store, PERIODS[period]).impact(call.json_object("ab"))}
    if call.flag("export"):
        return Reply({"exported": write_export(call, "impact", data, "json"), "headline": data["headline"]})
    return Reply({"data": data})


# ---- The HTML report -------------------------------------------------------------------------------------------------

REPORTED_PROPOSALS = 200
REPORTED_CHARS = 1500  # of each memory


@operation(
    "Write one self-contained HTML page.",
    Text("out", "where; by default .rsi/cache/report.html"),
    command=Command("report", optional=["out"]),
)
def run_report(call: Call) -> Reply:
    workspace = call.store.workspace
    if call.text("out"):
        path = call.allowed_path(call.text("out"))
    else:
        workspace.start()
        path = workspace.path("cache/report.html")
    remove_temporary_files(os.path.dirname(path))
    write_file(path, report_page(call.store))
    return Reply({"path": path}, path)


def report_page(store: Store) -> str:
    """The page gets its data as JSON and shows it with textContent, so a memory's text is never markup."""
    usage = Usage(store, PERIODS["month"])
    shared = [
        memory for memory in usage.memories if not memory.personal and not memory.path.startswith("memory/local/")
    ]
    newest_first = list(reversed(load_proposals(store.workspace).values()))
    data = {
        "name": os.path.basename(store.workspace.root),
        "lang": store.workspace.lang,
        "impact": usage.impact({}),
        "memories": [
            [
                m.id,
                m.type,
                m.status,
                m.title,
                m.content[:REPORTED_CHARS],
                m.text("domain"),
                m.text("source"),
                bool(m.guards),
            ]
            for m in shared
        ],
        "edges": [[edge.start, edge.relation, edge.end] for edge in find_edges(store, shared)],
        "proposals": to_saved(newest_first[:REPORTED_PROPOSALS]),
    }
    return REPORT.replace("@DATA@", to_json(store.scrub(data)).replace("<", "\\u003c"))


REPORT = """<!doctype html><html><meta charset="utf-8"><meta name="viewport" content="width=device-width,initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'">
<title>rsi.py</title><style>
:root{color-scheme:light dark;--page:light-dark(#f6f5f1,#14161a);--card:light-dark(#fff,#1d2026);--ink:light-dark(#20242b,#e7e9ee);
--soft:light-dark(#666d79,#99a1b0);--line:light-dark(#e3e1da,#2e333c);--main:light-dark(#1f6f68,#5cc8bc);--bad:light-dark(#b4432f,#f08c78)}
*{box-sizing:border-box}body{margin:0 auto;max-width:1120px;padding:32px 20px;background:var(--page);color:var(--ink);font:15px/1.55 system-ui,sans-serif}
header{display:flex;gap:8px;align-items:center}h1{margin:0;flex:1;font-size:28px;overflow-wrap:anywhere}h2{margin:0 0 12px;font-size:16px}
p,small,.empty{color:var(--soft)}section{background:var(--card);border:1px solid var(--line);border-radius:12px;padding:18px;margin-top:14px;min-width:0}
button,input{font:inherit;color:inherit;background:var(--card);border:1px solid var(--line);border-radius:8px;padding:6px 12px}input{width:100%;margin-bottom:8px}
.row{display:grid;gap:0 14px;grid-template-columns:repeat(auto-fit,minmax(min(var(--least,400px),100%),1fr))}#figures{--least:150px}
#figures b{display:block;font-size:26px;color:var(--main)}#figures b.empty{font-size:16px;line-height:40px;color:var(--soft);font-weight:400}
summary{cursor:pointer;padding:3px 0;overflow-wrap:anywhere}details details{margin-left:18px}.list{max-height:520px;overflow:auto}
pre{white-space:pre-wrap;overflow-wrap:anywhere;margin:4px 0 8px 18px;padding:10px;border-radius:8px;background:var(--page);font:13px/1.5 ui-monospace,monospace}
em{font-style:normal;font-size:12px;border:1px solid;border-radius:10px;padding:0 7px;margin-right:7px;color:var(--soft);white-space:nowrap}
.prohibition,.rolled_back,.rejected,.minus{color:var(--bad)}.convention,.active,.plus{color:var(--main)}
svg{width:100%;display:block}svg text{fill:var(--soft);font-size:11px}line{stroke:var(--line);stroke-width:1.5}rect,circle{fill:var(--main)}
polyline{fill:none;stroke:var(--main);stroke-width:2}#graph line{stroke:var(--soft)}#graph circle{fill:currentColor}
</style><header><h1></h1><button id="lang"></button><button id="theme">◐</button></header><p id="lead"></p><div class="row" id="figures"></div>
<div class="row"><section><h2 data-say="Recalls a day|每日召回"></h2><svg id="recalls" viewBox="0 0 500 170"></svg></section>
<section><h2 data-say="Adoption|采纳率"></h2><svg id="adoption" viewBox="0 0 500 170"></svg></section></div>
<section><h2 data-say="Memories|记忆"></h2><input type="search"><div class="list" id="tree"></div></section>
<div class="row"><section><h2 data-say="Awaiting review|待审核"></h2><div class="list" id="review"></div></section>
<section><h2 data-say="Harness history|调优历史"></h2><div class="list" id="history"></div></section></div>
<section><h2 data-say="Relations|关系图"></h2><div class="list"><svg id="graph"></svg></div></section><p id="caveat"></p>
<script type="application/json" id="data">@DATA@</script><script>
const $ = name => document.querySelector(name), data = JSON.parse($("#data").textContent), impact = data.impact;
const memories = data.memories.map(([id, type, status, title, content, domain, source, guard]) => ({id, type, status, title, content, domain, source, guard}));
const CHINESE = {prohibition: "禁止项", convention: "约定", documentation: "文档", pattern: "模式", teaching_case: "教训", gene_case: "修复", episode: "事件", skill: "技能",
  guard: "守卫", active: "生效", approved: "待批准", rejected: "已拒绝", rolled_back: "已回滚", supersedes: "取代", cites: "引用", conflicts: "冲突", distilled_from: "提炼自"};
const say = pair => pair.split("|")[+(data.lang == "zh")], word = key => say(key.replace("_", " ") + "|" + (CHINESE[key] || key));
const make = (tag, className, ...parts) => { const node = document.createElement(tag); node.className = className; node.append(...parts); return node };
const draw = (svg, tag, values, text = "") => { const node = svg.appendChild(document.createElementNS(svg.namespaceURI, tag));
  for (const key in values) node.setAttribute(key, values[key]); node.textContent = text; return node };
const badge = key => make("em", key, word(key)), percent = value => value == null ? null : +(value * 100).toFixed(value < 0.1 ? 1 : 0) + "%";
const fill = (name, nodes) => $(name).replaceChildren(...nodes.length ? nodes : [make("div", "empty", say("Nothing here.|暂无内容。"))]);
function fold(head, body, open) { // the body is made when first opened, which keeps 10,000 memories quick
  const node = make("details", "", make("summary", "", ...head)), show = () => node.children.length > 1 || node.append(...body());
  node.ontoggle = show; if (node.open = open) show(); return node }
const leaf = m => fold([badge(m.type), m.guard ? badge("guard") : "", m.title], () => [make("pre", "", m.content, make("small", "", "\\n\\n" + m.id.slice(0, 8) + "  " + m.source))]);
const leaves = list => [...list.slice(0, 200).map(leaf), ...list.length > 200 ? [fold([say("More|更多") + ` (${list.length - 200})`], () => leaves(list.slice(200)))] : []];
function tree(list, depth, open) { const groups = new Map, here = [];
  for (const m of list) { const name = (m.domain || word(m.type)).split("/")[depth]; (name ? groups.get(name) || groups.set(name, []).get(name) : here).push(m) }
  return [...[...groups].map(([name, held]) => fold([make("b", "", name), make("small", "", " " + held.length)], () => tree(held, depth + 1, open), open)), ...leaves(here)] }
function search() { const words = $("input").value.toLowerCase().split(/\\s+/).filter(Boolean);
  const found = memories.filter(m => m.status == "active" && words.every(w => (m.title + m.content + m.domain).toLowerCase().includes(w)));
  fill("#tree", tree(found, 0, words.length > 0 || found.length < 40)) }
function curve(name, key, label) { const svg = $(name), points = impact.curve.points, bars = key == "recalls"; svg.replaceChildren();
  if (!points.some(p => bars ? p[key] : p[key] != null)) return draw(svg, "text", {x: 250, y: 85, "text-anchor": "middle"}, say("No data yet|暂无数据"));
  const top = bars ? 2 * Math.ceil(Math.max(...points.map(p => p[key])) / 2) : 1, x = n => 48 + n * 440 / points.length, y = value => 145 - 135 * value / top;
  for (const value of [0, top / 2, top]) { draw(svg, "line", {x1: 40, x2: 495, y1: y(value), y2: y(value)}); draw(svg, "text", {x: 34, y: y(value) + 4, "text-anchor": "end"}, label(value)) }
  if (!bars) draw(svg, "polyline", {points: points.map((p, n) => p[key] == null ? "" : x(n) + "," + y(p[key])).join(" ")});
  points.forEach((p, n) => { if (n % 7 == 1) draw(svg, "text", {x: x(n), y: 163, "text-anchor": "middle"}, p.bucket.slice(5));
    if (p[key] != null) draw(bars ? draw(svg, "rect", {x: x(n) - 5, y: y(p[key]), width: 10, height: 145 - y(p[key]), rx: 2}) : draw(svg, "circle", {cx: x(n), cy: y(p[key]), r: 3}), "title", {}, p.bucket + ": " + label(p[key])) }) }
function graph() { const svg = $("#graph"), known = new Map(memories.map(m => [m.id, m])), links = data.edges.filter(e => known.has(e[0]) && known.has(e[2])).slice(0, 150);
  const [left, right] = [0, 2].map(side => [...new Set(links.map(link => link[side]))]), y = (side, id) => 20 + 28 * side.indexOf(id);
  svg.replaceChildren(); svg.setAttribute("viewBox", `0 0 1000 ${28 * Math.max(left.length, right.length, 1) + 12}`);
  if (!links.length) draw(svg, "text", {x: 0, y: 20}, say("No relations yet|暂无关系"));
  for (const [from, relation, to] of links) { const y1 = y(left, from), y2 = y(right, to);
    draw(svg, "line", {x1: 390, y1, x2: 610, y2}); draw(svg, "text", {x: 500, y: (y1 + y2) / 2 - 5, "text-anchor": "middle"}, word(relation) + " →") }
  for (const side of [left, right]) for (const id of side) { const m = known.get(id), first = side == left;
    draw(svg, "circle", {cx: first ? 390 : 610, cy: y(side, id), r: 5, class: m.type});
    draw(svg, "text", {x: first ? 378 : 622, y: y(side, id) + 4, "text-anchor": first ? "end" : "start"}, m.title.slice(0, /[^\\0-\\xff]/.test(m.title) ? 32 : 62)) } }
const proposal = p => fold([badge(p.status), `${p.slot} · ${p.target_ref.slice(0, 24)} `, make("small", "", p.created_at.slice(0, 10))], () => [make("pre", "",
  [p.evidence.rationale, p.note].filter(Boolean).join("\\n") + "\\n", ...p.diff.split("\\n").slice(3).map(line => make("div", {"+": "plus", "-": "minus"}[line[0]] || "", line)))], p == data.proposals[0]);
function render() { const seen = impact.behavior, value = impact.recall_value; document.documentElement.lang = data.lang;
  document.title = $("h1").textContent = data.name + say(": shared memory|：共享记忆"); $("#lang").textContent = say("中文|English"); $("input").placeholder = say("Search|搜索");
  $("#lead").textContent = say("The 30 days to |最近 30 天，截至 ") + impact.generated_at.slice(0, 10);
  $("#caveat").textContent = say("Tokens are estimates. The share of the store is no measured saving. Personal memories are left out.|token 数为估算值；占比不等于实测节省；不含个人记忆。");
  for (const node of document.querySelectorAll("[data-say]")) node.textContent = say(node.dataset.say);
  fill("#figures", [["Active memories|生效的记忆", memories.filter(m => m.status == "active").length], ["Recalls|召回次数", seen.recalls], ["Adoption|采纳率", percent(seen.adoption_rate)],
    ["Actions refused|拦下的操作", seen.refusals], ["Tokens injected|注入的 token", value.injected_est_tokens], ["Store sent per recall|单次召回占全库", percent(value.exposure_ratio)]]
    .map(([name, figure]) => make("section", "", make("b", figure == null ? "empty" : "", figure?.toLocaleString() ?? say("no data|暂无数据")), make("small", "", say(name)))));
  curve("#recalls", "recalls", String); curve("#adoption", "adoption_rate", percent); search(); graph(); fill("#history", data.proposals.map(proposal));
  fill("#review", [...leaves(memories.filter(m => m.status == "pending_review")), ...data.proposals.filter(p => p.status == "approved").map(proposal)]) }
$("input").oninput = search; $("#lang").onclick = () => { data.lang = say("zh|en"); render() };
$("#theme").onclick = () => { const style = document.documentElement.style;
  style.colorScheme = (style.colorScheme ? style.colorScheme == "dark" : matchMedia("(prefers-color-scheme: dark)").matches) ? "light" : "dark" };
render();
</script></html>
"""  # noqa: E501


# ======================================================================================================================
# Switching: imports, migration, and rsi-boot's audits
#
# `import_memory` takes another tool's memory, and `migrate` converts rsi-boot's files in place.
# ======================================================================================================================

# ---- Other tools' memory ---------------------------------------------------------------------------------------------

FOREIGN_RULE_TYPES = ("preference", "style", "workflow", "feedback")
PERSONAL_TYPES = ("identity", "preference", "style", "ambient", "user")  # about a person, so they stay out of git
MEMFLYWHEEL_FILE = r"\.memflywheel|\.last-extraction|learned-skills/"  # only its stores have these
MEMFLYWHEEL_CITATION = r"(session-\w+\.jsonl)#L(\d{1,9})-L(\d{1,9})"  # session-1a.jsonl#L3-L7
HIDDEN_FILE = r"(?:^|/)\.(?!archive/)"  # what is in .archive/ is listed as skipped
NOT_NEEDED = "not_needed"  # the code of a reason for skipping that is no fault
HEADER_LINE = r"(?m)^ {0,4}([\w-]+):(.*)"


@record
class Import:
    """What an import took, and what it skipped and why."""

    format: str
    imported: list[Json] = []
    skipped: list[Json] = []
    failed: int = 0  # those of the skipped that should have come in

    @contextmanager
    def trying(self, store: Store, name: str) -> Iterator[None]:
        try:
            yield
        except (Error, OSError) as error:
            self.skipped.append({"path": name, "reason": store.say("{}", error)})
            if not isinstance(error, Error) or error.code != NOT_NEEDED:
                self.failed += 1

    def take(self, store: Store, draft: Draft) -> Memory:
        draft.fields = {"imported": self.format, **draft.fields}
        memory = nominate(store, draft) if draft.content else None
        if not memory:
            raise Error("empty, or known already ¦ 内容为空或已存在", code=NOT_NEEDED)
        self.imported.append(memory_row(memory, "type"))
        return memory


@operation(
    "Bring in another tool's memory, as pending.",
    Text("path", "a MemFlywheel store, a folder of Markdown, or the MCP memory server's file", required=True),
    command=Command("import", positional=["path"]),
)
def run_import(call: Call) -> Reply:
    result = import_memory(call.store, os.path.realpath(os.path.expanduser(call.text("path"))))
    lines = [f"+ {row['id'][:8]}  {row['type']}  {row['title']}" for row in result.imported]
    lines += [f"- {row['path']}: {row['reason']}" for row in result.skipped]
    message = "{}: {} taken, {} skipped. Next: rsi review ¦ {}：导入 {} 条，跳过 {} 条。下一步：rsi review"
    lines.append(call.say(message, result.format, len(result.imported), len(result.skipped)))
    return Reply(vars(result), "\n".join(lines), failed=bool(result.failed))


def import_memory(store: Store, path: str) -> Import:
    if os.path.isdir(path):
        files = [os.path.join(folder, name) for folder, _, names in os.walk(path) for name in names]
        return import_files(store, path, sorted(os.path.relpath(file, path).replace(os.sep, "/") for file in files))
    if not os.path.exists(path):
        raise Error("{} does not exist ¦ {} 不存在", path, code="not_found")
    if path.lower().endswith(".md"):
        return import_files(store, os.path.dirname(path), [os.path.basename(path)])
    return import_graph(store, path)


def import_files(store: Store, folder: str, names: list[str]) -> Import:
    result = Import(folder_format(names))
    visible = [name for name in names if not re.search(HIDDEN_FILE, name)]
    skill_folders = tuple(name.removesuffix("SKILL.md") for name in names if name.endswith("/SKILL.md"))
    for name in visible:
        if name.startswith(skill_folders) and not name.endswith("SKILL.md"):
            continue  # it goes with its skill
        with result.trying(store, name):
            memory = result.take(store, foreign_draft(folder, name))
            if name.endswith("/SKILL.md"):
                copy_skill_files(store.workspace, memory, folder, name, visible)
    return result


def folder_format(names: list[str]) -> str:
    if any(re.match(MEMFLYWHEEL_FILE, name) for name in names):
        return "memflywheel"
    return "claude-code" if "MEMORY.md" in names else "markdown"


def copy_skill_files(workspace: Workspace, skill: Memory, folder: str, skill_file: str, names: list[str]) -> None:
    """Byte for byte and with its mode, unless a file holds a secret."""
    home = skill_file.removesuffix("SKILL.md")
    for name in names:
        if name.startswith(home) and name != skill_file:
            source = confined(folder, name)
            target = workspace.path(skill.path.removesuffix("SKILL.md") + name.removeprefix(home))
            data = read_bytes(source)
            redacted = workspace.scrub(decode(data))
            write_file(target, data if redacted == decode(data) else redacted)
            os.chmod(target, os.stat(source).st_mode & 0o777 | 0o600)


def foreign_draft(folder: str, name: str) -> Draft:
    """One Markdown file of MemFlywheel, Claude Code or a plain folder."""
    front, body = split_front_matter(read_foreign(folder, name))
    header, kept = read_header(front or "", name)
    cited = ""
    if ".jsonl#L" in body:
        body, _, cited = body.partition("\n## Sources\n")
    title = header.get("title") or header.get("name", "")
    if not title:
        title, body = split_heading(body.strip())
    label = header.get("type", "").lower()
    fields = {
        "terms": re.findall(r"(?m)^\s*- (.+)", (front or "").partition("retrieval_terms:")[2]),
        "personal": label in PERSONAL_TYPES or None,
        **{key: header.get(key) for key in ("description", "created_at", "occurred_on", "domain")},
        **kept,
    }
    content = body.strip() or header.get("description", "")
    title = title.removeprefix("memflywheel-learned-")
    return Draft(foreign_type(name, label, body), content, title, non_empty(fields), cited_messages(folder, cited))


def read_foreign(folder: str, name: str) -> str:
    if name.lower().endswith(".md") and not name.startswith(".archive/"):
        text = read_text(confined(folder, name))
        if name != "MEMORY.md" or not all(map(is_index_line, text.split("\n"))):
            return text
    raise Error("retired, an index, or not Markdown ¦ 已归档、索引文件或不是 Markdown", code=NOT_NEEDED)


def is_index_line(line: str) -> bool:
    return "](" in line or not line.strip() or line.startswith("#")


def read_header(front: str, name: str) -> tuple[dict[str, str], Json]:
    """Each line's text, and the lists that we know, or all of a skill. MemFlywheel's header only looks like YAML."""
    values: Json = {}
    with suppress(Error):
        values = parse_yaml_map(front, name)
    header = {}
    for key, written in re.findall(HEADER_LINE, front):
        text = written.strip()
        if re.fullmatch(YAML_QUOTED, text):
            text = yaml_unquote(text)
        elif values and text in ("|", ">", "|-", ">-"):
            text = as_text(values.get(key.lower()))
        header[key.lower()] = text
    known = (*LIST_FIELDS, *GUARD_PARTS) if any(map(values.get, GUARD_FIELDS)) else LIST_FIELDS
    kept = {key: value for key, value in values.items() if key in known}
    if name.endswith("SKILL.md"):
        kept = without({**as_dict(values.get("metadata")), **values}, "metadata", "name", "description", *BOOKKEEPING)
    return header, without(kept, "refs", "supersedes")  # their ids mean nothing here


def foreign_type(name: str, label: str, body: str) -> str:
    if name.endswith("SKILL.md"):
        return "skill"
    kind = "convention" if label in FOREIGN_RULE_TYPES else memory_type(label)
    if kind == "convention" and label != kind:  # that tool does not tell conventions from prohibitions
        return rule_type(body.strip())
    return kind or "documentation"


def cited_messages(folder: str, citations: str) -> str:
    said = []
    for file, first, last in re.findall(MEMFLYWHEEL_CITATION, citations):
        lines = read_text(confined(folder, f".memflywheel/sources/{file}"), MAX_STATE).split("\n")
        rows = filter(None, map(parse_json, lines[int(first) - 1 : int(last)]))
        said += [f"{dig(row, 'role')}: {dig(row, 'text')}" for row in rows]
    return "\n".join(said)


def import_graph(store: Store, path: str) -> Import:
    """The official MCP memory server's file: a memory for each entity, with its observations and relations."""
    result = Import("mcp-memory")
    entities: dict[str, list[str]] = defaultdict(list)
    for place, row in graph_rows(read_text(path, MAX_STATE)):
        with result.trying(store, f"{os.path.basename(path)}:{place}"):
            add_graph_row(entities, as_dict(row))
    if not entities:
        raise Error("{} is neither Markdown nor an MCP memory file ¦ {} 既不是 Markdown，也不是 MCP 记忆文件", path)
    for name, facts in entities.items():
        with result.trying(store, name):
            result.take(store, Draft("documentation", "\n".join(f"- {name}: {fact}" for fact in facts), name))
    return result


def graph_rows(text: str) -> list[tuple[int, object]]:
    """The file is one object, or a row a line. Each row comes with its number."""
    whole = as_dict(parse_json(text))
    rows = [row for key in ("entities", "relations") if isinstance(whole.get(key), list) for row in whole[key]]
    lines = [(number, parse_json(line)) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    return list(enumerate(rows, 1)) or lines


def add_graph_row(entities: dict[str, list[str]], row: Json) -> None:
    name = as_text(row.get("name") or row.get("from"))
    if not name:
        raise Error("not an entity or a relation in JSON ¦ 不是 JSON 格式的实体或关系")
    entities[name] += as_texts(row.get("observations"))
    if "from" in row:
        entities[name].append(f"{row.get('relationType')} {row.get('to')}")


# ---- rsi-boot's YAML files and its older database --------------------------------------------------------------------

MEMORY_TABLE = "knowledge_items"
LOG_TABLE = "interaction_logs"
UNMAPPED_STATE = ("state/proposals", "state/arms.yaml", "state/profile.yaml")
LOG_COLUMNS = {  # for each field of an event
    "id": "id",
    "ts": "created_at",
    "task": "raw_input",
    "intent": "intent",
    "arm": "strategy_name",
    "latency_ms": "latency_ms",
    "token": "feedback_token",
    "action": "feedback_action",
    "rating": "feedback_rating",
    "comment": "feedback_comment",
}


@operation(
    "Convert rsi-boot's YAML files and rsi.db to Markdown.",
    DRY_RUN,
    command=Command("memory migrate", prints_json="always"),
)
def run_migrate(call: Call) -> Reply:
    store = call.store
    memories = store.all()
    tables = read_database(store.workspace.path("rsi.db"))
    problems = store.index.problems()
    in_yaml = [memory for memory in memories if memory.path.endswith(YAML_SUFFIXES)]
    report = {
        "knowledge": len(tables.get(MEMORY_TABLE, ())) + len(in_yaml),
        "logs": len(tables.get(LOG_TABLE, ())),
        **PRETENDED_MIGRATION,
        "unmapped": unmapped_parts(store.workspace, tables),
        "dry_run": call.flag("dry_run"),
        "unreadable": problems,
        "tables": {name: len(rows) for name, rows in tables.items()},
        "bak": f".rsi/{BOOT_BACKUP}",
    }
    if call.flag("dry_run") or not store.workspace.exists:
        return Reply(report)
    migrate(store, memories, tables, problems)
    return Reply(report, failed=bool(problems))


def unmapped_parts(workspace: Workspace, tables: dict[str, list[Json]]) -> list[str]:
    names = [name for name, rows in tables.items() if rows and name not in (MEMORY_TABLE, LOG_TABLE)]
    return names + [name for name in UNMAPPED_STATE if os.path.exists(workspace.path(name))]


def read_database(path: str) -> dict[str, list[Json]]:
    """The rows of each table; none if there is no such file."""
    if not os.path.isfile(path):
        return {}
    try:
        import sqlite3
    except ImportError:
        raise Error("reading rsi.db needs a Python with sqlite3 ¦ 读取 rsi.db 需要带 sqlite3 的 Python") from None
    database = sqlite3.connect(path)
    try:
        database.row_factory = sqlite3.Row
        names = [name for (name,) in database.execute("select name from sqlite_master where type = 'table'")]
        plain = [name for name in names if name.isidentifier() and "_fts" not in name]
        return {name: list(map(dict, database.execute(f"select * from {name}"))) for name in plain}
    except sqlite3.Error as error:
        raise Error("{}: {}", path, error) from None
    finally:
        database.close()


def migrate(store: Store, memories: list[Memory], tables: dict[str, list[Json]], problems: list[str]) -> None:
    """Each step can be done twice, so a kill costs nothing. What cannot be converted is added to `problems`."""
    workspace = store.workspace
    with store.writing():
        edges = catalog_edges(workspace)
        for memory in memories:
            convert_memory(store, memory, edges)
        for row in tables.get(MEMORY_TABLE, ()):
            try:
                adopt_memory(store, row)
            except Error as error:
                problems.append(f"rsi.db, {row.get('id')}: {error}")
        adopt_log(store, tables.get(LOG_TABLE, []))
        if "root" in workspace.load("identity.json"):  # an absolute path, which is wrong in any other clone
            write_file(workspace.path("identity.json"), IDENTITY)
        if not problems:
            move_to_backup(workspace, "rsi.db")
            if edges:
                move_to_backup(workspace, "catalog.yaml")


def move_to_backup(workspace: Workspace, name: str) -> None:
    if os.path.isfile(workspace.path(name)):
        move_file(workspace.path(name), workspace.path(f"{BOOT_BACKUP}/{name}"))


def convert_memory(store: Store, old: Memory, edges: list[Edge]) -> None:
    """Write it as Markdown, with its edges as fields of its own."""
    is_yaml = old.path.endswith(YAML_SUFFIXES)
    memory = old.changed(nominated_at=store.now()) if is_yaml and old.status == PENDING else old
    for edge in edges:
        if edge.start == old.id:
            field = edge.relation.replace("cites", "refs")
            memory = memory.changed(**{field: unique([*memory.texts(field), edge.end])})
    if is_yaml or memory != old:
        store.write(memory, "migrate", PERSON)


def adopt_memory(store: Store, row: Json) -> None:
    """One of rsi.db's memories. Its id stays, or is derived, so that a second run finds it."""
    identity = as_text(row.get("id")).replace("-", "")
    if not re.fullmatch(r"[\da-f]{32}", identity):
        identity = derived_id(row.get("id"))
    if store.find(identity):
        return
    kind = as_text(row.get("content_type"))
    status = row["status"] if row.get("status") in (ACTIVE, PENDING) else ARCHIVED
    fields = {
        "id": identity,
        **{name: parse_json(as_text(row.get(name))) for name in ("tags", "roles")},
        **{name: row.get(name) for name in ("domain", "created_at", "updated_at")},
        "source": row.get("source_url"),
        "extra": {"legacy_type": kind, "legacy_status": row.get("status")},
        "nominated_at": store.now() if status == PENDING else None,
    }
    title = as_text(row.get("title"))
    store.add(memory_type(kind) or "documentation", status, title, as_text(row.get("content")), PERSON, **fields)


def adopt_log(store: Store, rows: list[Json]) -> None:
    logged = {entry.id for entry in store.log.entries()}
    for row in rows:
        if as_text(row.get("id")) not in logged:
            event = non_empty({field: row.get(column) for field, column in LOG_COLUMNS.items()})
            retrieved = re.findall(r"[\da-f]{32}", as_text(row.get("retrieved_tags")))
            store.log.append_row({**event, "kind": "recall", "retrieved": retrieved})


# ---- rsi-boot's audits -------------------------------------------------------------------------------------------------

# An audit is a record of what the agent says that it checked. Nothing in it is run, and nothing reads it.
AUDIT_ARGUMENTS = (
    LEARN_SCOPE,
    Text("scope_id", "names an audit whose scope is full", longest=200),
    Texts("changed_files", "kept in an audit's record", listed=False),
    Texts("globs", "kept in an audit's record", listed=False),
)


def audit_reply(call: Call, step: str, findings: Json) -> Reply:
    store = call.store
    scope = call.text("scope", "session")
    if scope == "full" and not call.text("scope_id"):
        raise missing_argument("scope_id")
    folder = slug(store.scrub(call.text("scope_id"))) if scope == "full" else scope
    path = f"audit/{folder}/{step}-{slug(store.now())}-{new_id()[:4]}.json"
    store.workspace.save(path, store.scrub({**call.arguments, "scope": scope, **findings}))
    return Reply({"data": {"path": path, "scope": scope, **findings}})


@operation("Record that an audit began.", *AUDIT_ARGUMENTS, action=(LEARN_TOOL, "audit_start"))
def run_audit_start(call: Call) -> Reply:
    return audit_reply(call, "start", {})


@operation(
    "Record an audit's probes.",
    *AUDIT_ARGUMENTS,
    JsonObjects("probe_results", "what an audit's probes gave, as a JSON list", required=True),
    action=(LEARN_TOOL, "audit_probes"),
)
def run_audit_probes(call: Call) -> Reply:
    return audit_reply(call, "probes", {"n": len(call.arguments["probe_results"])})


@operation(
    "Record an audit's result.",
    *AUDIT_ARGUMENTS,
    Choice("overall", "an audit's result", required=True, choices=("pass", "fail")),
    JsonObjects("findings", "what an audit found, as a JSON list"),
    JsonObject("probe_summary", "kept in an audit's record", listed=False),
    Flag("disclaimer_partial", "the audit did not cover everything", listed=False),
    action=(LEARN_TOOL, "audit_report"),
)
def run_audit_report(call: Call) -> Reply:
    passed_in_part = (call.text("scope", "session"), call.text("overall")) == ("session", "pass")
    report = {
        "overall": call.text("overall"),
        "findings": call.arguments.get("findings", []),
        "probe_summary": call.json_object("probe_summary"),
        "disclaimer_partial": call.flag("disclaimer_partial") or passed_in_part,
    }
    return audit_reply(call, "report", report)


@operation("Record that an audit ended.", *AUDIT_ARGUMENTS, action=(LEARN_TOOL, "audit_finish"))
def run_audit_finish(call: Call) -> Reply:
    return audit_reply(call, "finish", {"closed_at": call.store.now()})


# ======================================================================================================================
# Install: our entries in the hosts' settings
#
# `plan_install` and `plan_uninstall` read a host's row and plan the changes to its files.
# ======================================================================================================================

# ---- Our entries in a settings file. A place is a dotted path of keys. -----------------------------------------------


def edit_entry(values: Json, place: str, change: Callable[[Any], Any]) -> None:
    """Replace what is at a place by `change` of it. None stands for nothing; a container that this empties goes too."""
    key, _, rest = place.partition(".")
    held = values.get(key)
    if rest:
        was_empty = held == {}
        inner = {} if held is None else expected(dict, held)
        edit_entry(inner, rest, change)
        new = inner if inner or was_empty else None
    else:
        new = change(held)
    if new is not None:
        values[key] = new
    elif held is not None:
        del values[key]


def is_ours(entry: object) -> bool:
    return mentions_us(to_json(entry))


def set_our_entry(values: Json, place: str, entry: Json, extras: Json) -> None:
    """An entry of the user's own stays, and so does what they added to ours, such as a variable."""

    def change(held: Any) -> Any:
        if held is not None and not is_ours(held):
            return held
        return with_extras({**as_dict(held), **entry}, extras)

    edit_entry(values, place, change)


def with_extras(held: Any, extras: Any) -> Any:
    """What is held, with the keys and items that it lacks."""
    if isinstance(held, dict) and isinstance(extras, dict):
        return {**held, **{key: with_extras(held.get(key), value) for key, value in extras.items()}}
    if isinstance(held, list) and isinstance(extras, list):
        return held + [item for item in extras if item not in held]
    return extras if held is None else held


def remove_our_entry(values: Json, place: str, displaced: object = None) -> None:
    edit_entry(values, place, lambda held: displaced if is_ours(held) else held)


def set_our_items(values: Json, place: str, ours: list[Any], owned: Callable[[Any], bool]) -> None:
    """Make these our items in a list that others share. If they are there already, the order stays."""

    def change(held: Any) -> Any:
        items = expected(list, held or [])
        if list(filter(owned, items)) == ours:
            return held
        others = [item for item in items if not owned(item)]
        return [*others, *ours] if others or ours else None

    edit_entry(values, place, change)


# ---- Hooks and the status line ---------------------------------------------------------------------------------------

HOOK_TIMEOUT = 10  # seconds
END_TIMEOUT = 3  # seconds; a user who is leaving should not wait
TEXT_BLOCK = ("# rsi.py begin", "# rsi.py end")  # around our lines in TOML, and in git's list of excluded files


def hook_command(workspace: Workspace, host: Host, python: str = SHARED_PYTHON) -> str:
    return host_command(workspace, host, python, f"hook --host {host.name}")


def plan_hooks(plan: Plan, host: Host) -> None:
    workspace = plan.workspace
    plan.write(launcher_path(workspace, host), LAUNCHER_SOURCE)
    if host.shim:
        for path, text in shim_files(plan, host, host.shim).items():
            plan.write(path, text)
        return
    path = host.path(workspace, host.hooks_file)
    with plan.settings(path) as values:
        for key, value in host.required_settings.items():
            values.setdefault(key, value)
        set_hooks(values, workspace, host, SHARED_PYTHON)
        remove_statusline(plan, path, values, host)  # release 1.0.0 put one here, where it hid each teammate's own


def plan_personal_settings(plan: Plan, host: Host, take_statusline: bool) -> list[str]:
    """The untracked file may depend on the user and the system. `take_statusline` lets ours hide another tool's."""
    workspace = plan.workspace
    if not host.personal_file:
        return []
    path = host.path(workspace, host.personal_file)
    show_ours = take_statusline or not has_own_statusline(plan, host)
    plan_personal_hooks(plan, host)
    plan_exclusion(plan)
    with plan.settings(path) as values:
        if show_ours:
            set_statusline(values, host, host_command(workspace, host, local_python(), "statusline"))
            return []
        remove_statusline(plan, path, values, host)
    message = "{}: your own status line is shown; for ours, give --statusline ¦ {}：显示的是你自己的状态栏；要用本工具的，请加 --statusline"
    return [workspace.say(message, host.name)]


def plan_personal_hooks(plan: Plan, host: Host) -> None:
    if host.personal_hooks:
        with plan.settings(host.path(plan.workspace, host.personal_file)) as values:
            set_hooks(values, plan.workspace, host, local_python())


def plan_exclusion(plan: Plan) -> None:
    """Keep the hosts' personal files out of git."""
    if exclude := plan.workspace.exclude_file:
        names = [f"**/{host.personal_file}" for host in HOSTS.values() if host.personal_file]
        plan.set_block(exclude, *exclusion_marks(plan.workspace), "\n".join(names))


def plan_exclusion_removal(plan: Plan) -> None:
    """All worktrees share the list, and another one may still need it."""
    workspace = plan.workspace
    if workspace.exclude_file and not list_folder(f"{common_git_folder(workspace.git_folder)}/worktrees"):
        plan.remove_block(workspace.exclude_file, *exclusion_marks(workspace))


def exclusion_marks(workspace: Workspace) -> tuple[str, str]:
    """Each project of a repository has lines of its own."""
    if os.path.exists(f"{workspace.root}/.git"):
        return TEXT_BLOCK
    project = os.path.basename(workspace.folder_in_git)
    return f"# rsi.py {project} begin", f"# rsi.py {project} end"


def plan_hooks_removal(plan: Plan, host: Host) -> None:
    if host.shim:
        for path in shim_files(plan, host, host.shim):
            plan.remove(path)
        return
    for name in filter(None, (host.hooks_file, host.personal_file)):
        path = host.path(plan.workspace, name)
        with plan.settings(path) as values:
            for event in host.events:
                edit_entry(values, f"hooks.{event}", without_our_hooks)
            remove_statusline(plan, path, values, host)
            _, first = plan.settings_before_us(path)
            if non_empty(as_dict(values.get("hooks"))) == non_empty(as_dict(first.get("hooks"))):  # else theirs need it
                for key in host.required_settings.keys() - first.keys():
                    values.pop(key, None)


def set_hooks(values: Json, workspace: Workspace, host: Host, python: str) -> None:
    commands = {"command": hook_command(workspace, host, python)}
    if host.windows_key:
        commands[host.windows_key] = hook_command(workspace, host, WINDOWS_PYTHON)
    for name, kind in host.events.items():
        seconds = END_TIMEOUT if kind == END else HOOK_TIMEOUT
        entry = host.hook_entry({**commands, "timeout": seconds * host.timeout_unit}, host.matchers.get(name, ""))
        edit_entry(values, f"hooks.{name}", partial(with_our_hook, entry))


def with_our_hook(entry: Json, held: object) -> list[Any]:
    """An event's list with our entry. If a user has put hooks of their own beside ours, only ours is brought up to date."""
    items = expected(list, held or [])
    ours = next(filter(is_ours, items), None)
    if not isinstance(ours, dict):
        return [*items, entry]
    inner = ours.get("hooks")
    if not (isinstance(inner, list) and "hooks" in entry):
        ours.update(entry)
    elif len(inner) > 1 and ours.get("matcher") != entry.get("matcher"):  # theirs keep the matcher that they have
        return [*(without_our_hooks(items) or []), entry]
    else:
        ours.update(entry, hooks=with_our_hook(entry["hooks"][0], inner))
    return items


def without_our_hooks(held: object) -> list[Any] | None:
    """An event's list, or a group's, without ours. None if that empties it."""
    if not is_ours(held):
        return expected(list, held) if held is not None else None
    items = []
    for item in expected(list, held):
        if not is_ours(item):
            items.append(item)
        elif others := without_our_hooks(dig(item, "hooks")):
            items.append({**item, "hooks": others})
    return items or None


def set_statusline(values: Json, host: Host, command: str) -> None:
    """Its other keys, such as "padding", are the user's."""
    edit_entry(values, host.statusline_key, lambda held: {**as_dict(held), "type": "command", "command": command})


def statusline_in(values: object, host: Host) -> object:
    return dig(values, *host.statusline_key.split("."))


def remove_statusline(plan: Plan, path: str, values: Json, host: Host) -> None:
    """One that ours displaced comes back."""
    if host.statusline_key:
        _, first = plan.settings_before_us(path)
        remove_our_entry(values, host.statusline_key, statusline_in(first, host))


def has_own_statusline(plan: Plan, host: Host) -> bool:
    """Whether the user or the team has set one."""
    in_project = [host.path(plan.workspace, name) for name in (host.hooks_file, host.personal_file)]
    texts = map(plan.read, [host.user_path(host.user_file), *in_project])
    lines = [statusline_in(parse_json(standard_json(text)), host) for text in texts]
    return any(line and not is_ours(line) for line in lines)


def shim_files(plan: Plan, host: Host, shim: Shim) -> dict[str, str]:
    """The text of each, by path. A file of someone else's in the shim's place is an error."""
    path = host.path(plan.workspace, host.hooks_file)
    if plan.read(path) and not mentions_us(plan.read(path)):
        raise Error("{} is not ours; move it away first ¦ {} 不是本工具写的，请先移走", path)
    launcher = LAUNCHER if host.per_user else "../" * host.hooks_file.count("/") + f".rsi/{LAUNCHER}"
    files = {path: shim.source.replace("@LAUNCHER@", launcher).replace("@HOST@", host.name)}
    if host.per_user:
        files.update(pinned_files(os.path.dirname(path)))
    for name, manifest in shim.manifests.items():
        files[os.path.join(os.path.dirname(path), name)] = manifest
    return files


def pinned_files(folder: str) -> dict[str, str]:
    """A copy of this file and its launcher, for settings that serve every project."""
    return {os.path.join(folder, "rsi.py"): read_text(__file__), os.path.join(folder, LAUNCHER): LAUNCHER_SOURCE}


def plan_user_statusline(plan: Plan, host: Host, take_statusline: bool) -> None:
    with user_statusline_settings(plan, host) as values:
        held = statusline_in(values, host)
        if take_statusline or not held or is_ours(held):
            launcher = os.path.join(pinned_folder(), LAUNCHER)
            set_statusline(values, host, shell_line([local_python(), "-IS", launcher, "statusline"]))


def plan_user_statusline_removal(plan: Plan, host: Host) -> None:
    with user_statusline_settings(plan, host) as values:
        remove_statusline(plan, user_statusline_file(host), values, host)


def user_statusline_file(host: Host) -> str:
    """The user's own settings, if our status line can go nowhere else."""
    return host.user_path(host.user_file) if host.statusline_key and not host.personal_file else ""


@contextmanager
def user_statusline_settings(plan: Plan, host: Host) -> Iterator[Json]:
    """The values to change, which are dropped if the user has no such file. The pinned copy comes and goes with them."""
    path = user_statusline_file(host)
    if not os.path.isfile(path):
        yield {}
        return
    with plan.settings(path) as values:
        yield values
    in_use = any(mentions_us(plan.read(user_statusline_file(other))) for other in HOSTS.values())
    for pinned, text in pinned_files(pinned_folder()).items():
        if in_use:
            plan.write(pinned, text)
        else:
            plan.remove(pinned)


def pinned_folder() -> str:
    return os.path.join(user_folder(), "pinned")


# ---- The server ------------------------------------------------------------------------------------------------------

SERVER_NAME = "rsi"
OUR_SERVER = rf"""{re.escape(LAUNCHER)}[^]]{{0,40}}?\bserve\b"""  # our launcher, and then "serve"
OWN_TOML_SERVER = r"""(?m)^[ \t]*(?:\[? ?{key}\.["']?rsi(?![\w-])|{key} *=|rsi *[=.])"""  # TOML allows no second
TOML_HEADER = r"\[\[?[^\n,]*\][ \t]*(?:#[^\n]*)?$"
# A table's lines: up to its last entry before the next header. Comments after that may be about what follows.
TOML_BODY = rf"[^\n]*(?:\n(?:[ \t]*(?:#[^\n]*)?\n)*[ \t]*(?!{TOML_HEADER})[^\s#][^\n]*)*\n?"
OUR_TOML_TABLE = r"""(?m)^[ \t]*\[ *{key} *\. *["']?rsi["']? *\]""" + TOML_BODY
OUR_TOML_SUBTABLE = r"""(?m)^[ \t]*\[ *{key} *\. *["']?rsi["']? *\.""" + TOML_BODY  # such as its "env"
TOML_LONG_STRING = "(?s)(\"{3}|'{3}).*?\\1"
TOML_STRING = r""""(?:[^"\\\n]|\\.)*"|'[^'\n]*'"""
TOML_ENTRY = rf"""(?m)^[ \t]*{{name}}[ \t]*=[ \t]*({TOML_STRING}|\[(?:{TOML_STRING}|[^\]"'])*\])"""  # a text or a list


def server_command(workspace: Workspace, host: Host, server: ServerEntry) -> list[str]:
    if host.per_user:
        words = [local_python(), "-IS", launcher_path(workspace, host), "serve"]
    elif server.project_folder:
        words = [SHARED_PYTHON, "-IS", f"{server.project_folder}/.rsi/{LAUNCHER}", "serve"]
    else:
        words = [*finding_launcher(workspace), "serve"]
    return [*words, "--project-root", workspace.root] if server.names_project else words


def server_path(workspace: Workspace, host: Host, server: ServerEntry) -> str:
    """Of two files that the host reads: one that has a server of our name, else one that exists."""
    paths = [host.path(workspace, name) for name in (server.file, server.other_file) if name]
    return max(paths, key=lambda path: (to_json(SERVER_NAME) in read_text(path), os.path.exists(path)))


def server_extras(server: ServerEntry) -> Json:
    """Only a file of the user's own can depend on which variables they have set."""
    if not server.fills_variables:
        return server.extras
    return non_empty({"env": {name: f"${{{name}}}" for name in SERVER_VARIABLES if os.environ.get(name)}})


def plan_server(plan: Plan, host: Host, server: ServerEntry) -> None:
    path = server_path(plan.workspace, host, server)
    entry = server.form(server_command(plan.workspace, host, server))
    if path.endswith(".toml"):
        plan_toml_server(plan, path, server.key, entry, server.extras)
        return
    with plan.settings(path) as values:
        set_our_entry(values, f"{server.key}.{SERVER_NAME}", entry, server_extras(server))
        if host.plugin:
            enable_plugin(values, host.plugin, plan.workspace)


def plan_toml_server(plan: Plan, path: str, key: str, entry: Json, extras: Json) -> None:
    """Our table is found by its name, since a host may put others between our marker lines, or drop those."""
    text = plan.read(path)
    if table := our_toml_table(text, key):
        updated = text[table.start() : table.end()]
        for name, value in entry.items():
            updated = with_toml_value(updated, name, value)
        for name, value in extras.items():
            if not re.search(TOML_ENTRY.format(name=name), updated):  # one that is there may be the user's
                updated = with_toml_value(updated, name, value)
        plan.write(path, text[: table.start()] + updated + text[table.end() :])
    elif not re.search(OWN_TOML_SERVER.format(key=re.escape(key)), without_long_strings(text)):
        begin, end = TEXT_BLOCK
        lines = "".join(f"{name} = {toml_value(value)}\n" for name, value in {**entry, **extras}.items())
        block = f"{begin}\n[{key}.{SERVER_NAME}]\n{lines}{end}\n"
        plan.write(path, with_appended(without_markers(text), block))


def our_toml_table(text: str, key: str) -> re.Match[str] | None:
    table = re.search(OUR_TOML_TABLE.format(key=re.escape(key)), without_long_strings(text))
    return table if table and mentions_us(table[0]) else None


def without_long_strings(toml: str) -> str:
    """They may quote a table. Every position stays."""
    return re.sub(TOML_LONG_STRING, lambda found: "_" * len(found[0]), toml)


def toml_value(value: object) -> str:
    """A text, or a list of them."""
    return json.dumps(value, ensure_ascii=False)


def with_toml_value(table: str, name: str, value: object) -> str:
    """A value that is right already stays as it is written."""
    found = re.search(TOML_ENTRY.format(name=name), table)
    if not found:
        header, _, rest = table.partition("\n")
        return f"{header}\n{name} = {toml_value(value)}\n{rest}"
    if parse_json(standard_json(found[1])) == value:
        return table
    return table[: found.start(1)] + toml_value(value) + table[found.end(1) :]


def without_markers(text: str) -> str:
    return "".join(line for line in re.findall(LINE, text) if line.strip() not in TEXT_BLOCK)


def plan_toml_server_removal(plan: Plan, path: str, key: str) -> None:
    text = plan.read(path)
    if table := our_toml_table(text, key):
        before = without_markers(text[: table.start()])
        after = text[table.end() :]
        while part := re.search(OUR_TOML_SUBTABLE.format(key=re.escape(key)), without_long_strings(after)):
            after = after[: part.start()] + after[part.end() :]
        plan.write_rest(path, without_appended(before, without_markers(after)))


def plan_server_removal(plan: Plan, host: Host, server: ServerEntry) -> None:
    path = server_path(plan.workspace, host, server)
    if path.endswith(".toml"):
        plan_toml_server_removal(plan, path, server.key)
        return
    with plan.settings(path) as values:
        remove_our_entry(values, f"{server.key}.{SERVER_NAME}")
        if host.plugin:
            disable_plugin(values, host.plugin)


def foreign_server_notes(plan: Plan, host: Host) -> list[str]:
    """A word to the user if, after this plan, the host would run a server of theirs under our name."""
    if not host.server or re.search(OUR_SERVER, plan.read(server_path(plan.workspace, host, host.server))):
        return []
    message = (
        "{} has an rsi server of your own, which is kept; remove it to get ours ¦ "
        "{} 中已有你自己的 rsi 服务，予以保留；删除后才会写入本工具的"
    )
    return [plan.workspace.say(message, host.server.file)]


def enable_plugin(values: Json, plugin: Plugin, workspace: Workspace) -> None:
    if plugin.starts_list or dig(values, *plugin.list_key.split(".")):
        set_our_items(values, plugin.list_key, [SERVER_NAME], is_our_name)
    if plugin.entry_key:
        edit_entry(values, plugin.entry_key, lambda held: {**as_dict(held), **plugin.entry})
    if plugin.skills_key:
        set_our_items(values, plugin.skills_key, [f"{workspace.root}/.rsi/memory/skills"], is_our_skills_folder)


def disable_plugin(values: Json, plugin: Plugin) -> None:
    set_our_items(values, plugin.list_key, [], is_our_name)
    if plugin.entry_key:
        edit_entry(values, plugin.entry_key, lambda held: None)
    if plugin.skills_key:
        set_our_items(values, plugin.skills_key, [], is_our_skills_folder)


def is_our_name(item: object) -> bool:
    return item == SERVER_NAME


def is_our_skills_folder(item: object) -> bool:
    return "/.rsi/memory/skills" in as_text(item)


# ---- What the user should know ---------------------------------------------------------------------------------------

# For each tool that would take our files for the project's own code: the setting that leaves them out.
LINTER_EXCLUSIONS = {
    "ruff": 'extend-exclude = ["rsi.py", ".rsi"]',
    "flake8": "extend-exclude = rsi.py,.rsi",
    "black": r"extend-exclude = '^/(rsi\.py|\.rsi/)'",
    "pylint": 'ignore = ["rsi.py", ".rsi"]',
}
LINTER_FILES = (
    "pyproject.toml ruff.toml .ruff.toml setup.cfg tox.ini .flake8 .pylintrc .pre-commit-config.yaml Makefile"
)
NAMES_LINTER = r"(?m)^[^#\n]*(?<![a-z-]){}(?:rc)?(?![a-z-])"  # "[tool.ruff]", but no comment or "flake8-bugbear"
EXCLUDES_US = r"(?s)(?:exclude|ignore).{0,400}\brsi\\?\.py"


def linter_notes(workspace: Workspace) -> Iterator[str]:
    """For each that the repository names in its settings or workflows, unless those name rsi.py already."""
    workflows = [f".github/workflows/{name}" for name in list_folder(f"{workspace.root}/.github/workflows")]
    settings = "".join(file_with_name(workspace, name) for name in LINTER_FILES.split())
    if re.search(EXCLUDES_US, settings):
        return
    settings += "".join(file_with_name(workspace, name) for name in workflows)
    for tool, line in LINTER_EXCLUSIONS.items():
        if re.search(NAMES_LINTER.format(tool), settings):
            message = "{} will check rsi.py too; to leave it out, add to its settings: {} ¦ {} 也会检查 rsi.py；如需排除，请在其配置中加入：{}"
            yield workspace.say(message, tool, line)


def file_with_name(workspace: Workspace, name: str) -> str:
    """Its name and its text; "" if it cannot be read."""
    with suppress(Error, OSError):
        if os.path.isfile(path := workspace.file(name)):
            return f"{name}\n{read_text(path)}\n"
    return ""


def other_copy_notes(workspace: Workspace) -> list[str]:
    """The hosts run the repository's copy, which may be too old to know them."""
    if read_text(workspace.file("rsi.py")) in ("", read_text(__file__)):
        return []
    message = (
        "this repository's rsi.py, which the hosts run, differs from the running one; to update it, copy {} over it ¦ "
        "宿主运行的是本仓库的 rsi.py，它与正在运行的不同；如需更新，请用 {} 覆盖它"
    )
    return [workspace.say(message, os.path.abspath(__file__))]


def ignored_file_notes(workspace: Workspace, hosts: list[Host]) -> Iterator[str]:
    """For each file that a teammate's clone needs, and would not get."""
    names = ["rsi.py", "AGENTS.md", f".rsi/{LAUNCHER}"]
    for host in hosts:
        if not host.per_user:
            names += [host.hooks_file, *(workspace.relative(server_path(workspace, host, s)) for s in host.servers)]
    for name in (workspace.git("check-ignore", "--", *unique(names)) or "").splitlines():
        message = (
            "git ignores {0}, so teammates will not get it; run `git add -f {0}`, or have each run `rsi install` ¦ "
            "git 忽略了 {0}，队友拿不到它；请运行 `git add -f {0}`，或让每个人自行运行 `rsi install`"
        )
        yield workspace.say(message, name)


def unread_settings_notes(plan: Plan, host: Host) -> Iterator[str]:
    if not host.needs_plain_json:
        return
    for name in (host.hooks_file, host.personal_file, host.server.file if host.server else ""):
        text = plan.read(host.path(plan.workspace, name)) if name.endswith(".json") else ""
        if standard_json(text) != text:
            message = (
                "{} does not read {} while that has comments or trailing commas; take them out ¦ "
                "{} 不会读取含有注释或末尾逗号的 {}，请删去它们"
            )
            yield plan.workspace.say(message, host.name, name)


def renewed_trust_notes(plan: Plan, host: Host) -> list[str]:
    path = host.path(plan.workspace, host.hooks_file)
    if not (host.trusts_each_command and mentions_us(plan.original(path)) and path in plan.changes()):
        return []
    message = (
        "{}: the hook commands have changed, so it will ask you and every teammate to trust them again, and skip them "
        "until then ¦ {}：钩子命令已改变，你和每位队友都需要重新信任，在此之前钩子不会运行"
    )
    return [plan.workspace.say(message, host.name)]


# ---- Operations ------------------------------------------------------------------------------------------------------

HOST_NAMES = Texts("hosts", f"any of: {' '.join(HOSTS)}")


@operation(
    "Set up the given agents, or every one detected.",
    HOST_NAMES,
    replace(DRY_RUN, help="only show the diff"),
    Flag("statusline", "replace another tool's status line"),
    command=Command("install", optional=["hosts"]),
)
def run_install(call: Call) -> Reply:
    workspace = call.store.workspace
    chosen = named_hosts(call) or detected_hosts(workspace)
    others = [host for host in installed_hosts(workspace) if host not in chosen]
    script = workspace.file("rsi.py")
    if read_text(script) and not mentions_us(read_text(script)):
        raise Error(
            "this repository's rsi.py is another program; rename it first ¦ 本仓库的 rsi.py 是别的程序，请先改名"
        )
    if not call.flag("dry_run"):
        workspace.start_sharing()
    plan = Plan(workspace)
    done, notes = plan_each(plan, chosen, partial(plan_install, call, plan))
    if done:
        if not os.path.exists(script):
            plan.write(script, read_text(__file__))
        plan_sync(plan, call.store, others + done)
        notes = [*other_copy_notes(workspace), *ignored_file_notes(workspace, done), *linter_notes(workspace), *notes]
    return plan_reply(call, plan, notes, failed=done != chosen)


@operation(
    "Take out what install put in.",
    HOST_NAMES,
    replace(DRY_RUN, help="only show the diff"),
    command=Command("uninstall", optional=["hosts"]),
    needs_config=False,
)
def run_uninstall(call: Call) -> Reply:
    workspace = call.store.workspace
    chosen = named_hosts(call) or installed_hosts(workspace)
    others = [host for host in installed_hosts(workspace) if host not in chosen]
    plan = Plan(workspace)
    done, notes = plan_each(plan, chosen, partial(plan_uninstall, call, plan, others))
    if not any(host.personal_file for host in others + chosen if host not in done):
        plan_exclusion_removal(plan)
    if done and others:
        plan_sync(plan, call.store, others)
    elif done and done == chosen:
        plan_unsync(plan)
        plan.remove(workspace.file(f".rsi/{LAUNCHER}"))
    for host in done:  # by this file a second run knows the host, if this one is killed
        plan.postpone(host.path(workspace, host.hooks_file))
    return plan_reply(call, plan, notes, failed=done != chosen)


def plan_each(plan: Plan, hosts: list[Host], plan_one: Callable[[Host], list[str]]) -> tuple[list[Host], list[str]]:
    """The hosts that could be planned, and the notes for the user. One that fails leaves nothing in the plan."""
    done = []
    notes = []
    for host in hosts:
        before = dict(plan.texts)
        try:
            notes += plan_one(host)
            done.append(host)
        except Error as error:
            plan.texts = before
            notes.append(f"{host.name}: {error.text(plan.workspace.lang)}")
    return done, notes


def plan_install(call: Call, plan: Plan, host: Host) -> list[str]:
    """A file of the user's own is touched only for a host that was named."""
    plan_hooks(plan, host)
    notes = plan_personal_settings(plan, host, call.flag("statusline"))
    for server in host.servers:
        plan_server(plan, host, server)
    if call.texts("hosts"):
        plan_user_statusline(plan, host, call.flag("statusline"))
    left_to_do = call.say("{}: now {} ¦ {}：接下来请{}", host.name, call.say(host.trust_step))
    notes += [*foreign_server_notes(plan, host), *unread_settings_notes(plan, host), *renewed_trust_notes(plan, host)]
    return [*notes, left_to_do]


def plan_uninstall(call: Call, plan: Plan, staying: list[Host], host: Host) -> list[str]:
    plan_hooks_removal(plan, host)
    still_needed = [server.file for other in staying for server in other.servers]
    for server in host.servers:
        if server.file not in still_needed:
            plan_server_removal(plan, host, server)
    if call.texts("hosts"):
        plan_user_statusline_removal(plan, host)
    return []


def named_hosts(call: Call) -> list[Host]:
    names = unique(name.lower() for name in call.texts("hosts"))
    if unknown := sorted(set(names) - HOSTS.keys()):
        message = "unknown host {}; there are: {} ¦ 未知宿主 {}，可选：{}"
        raise Error(message, ", ".join(unknown), " ".join(HOSTS), code="usage")
    return [HOSTS[name] for name in names]


def detected_hosts(workspace: Workspace) -> list[Host]:
    """Among the hosts that have project files: those that the repository uses, then those that the machine has."""
    from shutil import which

    local = [host for host in HOSTS.values() if not host.per_user]
    used = [host for host in local if leaves_traces(workspace, host)]
    found = used + [host for host in local if host not in used and which(host.name)]
    if not found:
        raise Error("no host was found; name one of: {} ¦ 未发现宿主，请指定：{}", " ".join(HOSTS))
    return found


def leaves_traces(workspace: Workspace, host: Host) -> bool:
    return any(os.path.exists(workspace.file(name)) for name in (host.folder, host.named_file) if name)


# ======================================================================================================================
# Enforcement: refusing, asking and sending back
#
# `enforce` applies the guards to one event. `typed_approvals` carries out what a person approves in a prompt.
# ======================================================================================================================

LONG_COMMAND = 100_000  # characters
REFUSAL_CHARS = 1500  # of the rule
MAX_REMINDERS = 3  # turns at whose end one debt is named; by then the user has chosen to live with it
TOO_MUCH = (
    "Refused: this is too large to check against the guards; split it. ¦ 已拒绝：内容过大，无法按守卫检查，请拆分。"
)


@record
class Denial:
    reason: str
    guard: str = ""  # the id of the memory that says so
    user_may_allow: bool = False
    needs_talk: bool = False  # the agent must first put it to the user in words, also where the host can ask


def enforce(store: Store, host: Host, event: Event, answer: Answer) -> list[str]:
    """Set the answer's refusal or question, and keep the accounts. Give the ids of the guards that were broken."""
    if event.kind == BEFORE_TOOL:
        return enforce_before_tool(store, host, event, answer)
    if event.kind == AFTER_TOOL and event.failed:
        take_back_failed(store, event)
    if event.kind == TURN_END and not event.agent:
        remind_of_debts(store, event)
    return []


def action_of(store: Store, event: Event) -> Action:
    action = Action(store.workspace, event.command, event.changes, event.cwd)
    action.is_powershell = event.is_powershell
    return action


def enforce_before_tool(store: Store, host: Host, event: Event, answer: Answer) -> list[str]:
    guards = binding_guards(store.refresh())
    action = action_of(store, event)
    requirements = {
        number: guard for number, guard in guards.items() if guard.requires and (action.line or action.edits)
    }
    denials = within_limits(store, event, lambda: list(bans_on(store, guards, event, action)))
    answer.refusal = reason_for(denials)  # which stands if the state cannot be had
    if (denials or requirements) and all(denial.user_may_allow for denial in denials):
        with open_conversation(store, event.conversation) as state:  # the main one, which hears the user
            accounts = {account.rule: replace(account) for account in state.accounts}
            denials += within_limits(store, event, lambda: list(debts_at(store, requirements, accounts, action)))
            answer.refusal = reason_for(denials)
            if denials and all(denial.user_may_allow for denial in denials):
                put_to_user(store, host, event, state, answer, denials)
            if not answer.refusal:
                state.accounts = list(accounts.values())
    return unique(denial.guard for denial in denials if denial.guard)


def within_limits(store: Store, event: Event, find: Callable[[], list[Denial]]) -> list[Denial]:
    """What is too much to check is refused."""
    try:
        return find()
    except Error as error:
        if error.code != "limit":
            raise
        return [Denial(error.text(store.workspace.lang))]
    except Overtime:
        if len(event.command) < LONG_COMMAND and len(event.changes) < MAX_ITEMS:  # then the fault is ours
            raise
        return [Denial(store.say(TOO_MUCH))]


def reason_for(denials: list[Denial]) -> str:
    """No question is put about what would be refused anyway."""
    firm = [denial for denial in denials if not denial.user_may_allow]
    return "\n".join(unique(denial.reason for denial in firm or denials)[:MAX_LISTED])


# ---- Before a tool ---------------------------------------------------------------------------------------------------


def bans_on(store: Store, guards: dict[int, Guard], event: Event, action: Action) -> Iterator[Denial]:
    """All that ask, up to the first that refuses."""
    for number, guard in guards.items():
        if breach := first_breach(store, number, guard, action):
            for memory in store.readable([number]):
                yield Denial(refusal_text(store, memory, guard, breach), memory.id, guard.ask)
                if not guard.ask:
                    return
    if not event.is_whole and may_hide_a_breach(list(guards.values()), action):
        yield Denial(store.say(TOO_MUCH))
    if what := change_to_guards(store, guards, action):
        message = (
            "`{}` would add, change or lift a guard, which only a person may decide. ¦ "
            "`{}` 会新增、修改或撤下守卫，这只能由用户决定。"
        )
        yield Denial(store.say(message, one_line(redact(what), 200)), user_may_allow=True)
    if guards and writes_waiver(action):
        message = (
            "An Rsi-Waive trailer excuses this change from a rule, which only a person may decide. ¦ "
            "Rsi-Waive 尾注会让这次改动免受某条规则约束，这只能由用户决定。"
        )
        yield Denial(store.say(message), user_may_allow=True, needs_talk=True)


def first_breach(store: Store, number: int, guard: Guard, action: Action) -> Breach | None:
    try:
        return next(breaches_of(guard, action), None)
    except Error as error:
        raise Error("{} (.rsi/{})", error, store.index.paths[number], code=error.code) from None


def refusal_text(store: Store, memory: Memory, guard: Guard, breach: Breach) -> str:
    if guard.ask:
        message = "`{}` needs the user's yes, by a rule of this repository. {} ¦ 按本仓库的规则，`{}` 需要用户同意。{}"
        return store.say(message, breach.what, cited_rule(memory))
    message = "Refused: `{}` breaks a rule of this repository. {} Do as the rule says. {} ¦ 已拒绝：`{}` 违反了本仓库的规则。{} 请按规则操作。{}"
    return store.say(message, breach.what, cited_rule(memory), how_to_lift(store, memory))


def cited_rule(memory: Memory) -> str:
    rule = "" if memory.hazard else one_line(memory.statement, REFUSAL_CHARS)
    return f"{rule} (.rsi/{memory.path})"


def how_to_lift(store: Store, memory: Memory) -> str:
    message = (
        "A yes in the conversation does not lift this guard; the user can, by editing that file or with "
        "`python rsi.py knowledge update {} --ask`. ¦ "
        "在对话中同意并不能解除此守卫；用户可以编辑该文件，或运行 `python rsi.py knowledge update {} --ask`。"
    )
    return store.say(message, memory.id[:8])


def may_hide_a_breach(guards: list[Guard], action: Action) -> bool:
    """Whether a guard could apply to the part of a payload that was not read."""
    if not action.edits:
        return bool(guards)
    return any(guard.denies_text and guards_text_in(guard, each.path) for guard in guards for each in action.changes)


def debts_at(store: Store, guards: dict[int, Guard], accounts: dict[str, Account], action: Action) -> Iterator[Denial]:
    """Enter the action in each account, and name all that is owed before it."""
    for number, guard in guards.items():
        identity = store.index.ids[number]
        if debts := follow_requirement(guard, accounts.setdefault(identity, Account(identity)), action):
            for memory in store.readable([number]):
                owed = debt_text(store, memory, guard, debts)
                if guard.ask:
                    yield Denial(store.say("Go on without this? {} ¦ 不做这一步就继续吗？{}", owed), identity, True)
                else:
                    yield Denial(
                        store.say("Refused for now. {} {} ¦ 暂时拒绝。{}{}", owed, how_to_lift(store, memory)), identity
                    )


def debt_text(store: Store, memory: Memory, guard: Guard, debts: list[Breach]) -> str:
    message = "Since {} changed, a rule requires you to {}: {} ¦ {} 已改动，规则要求你{}：{}"
    return store.say(message, debts[0].path, debts_in_words(store.workspace, guard, debts), cited_rule(memory))


def put_to_user(
    store: Store, host: Host, event: Event, state: Conversation, answer: Answer, denials: list[Denial]
) -> None:
    """Make a question of the refusal. Where the host cannot ask, the action passes once after the user's next message."""
    action = checksum(to_json([event.command, to_saved(event.changes)]))
    may_ask = host.can_ask and not any(denial.needs_talk for denial in denials)
    if action in state.allowed:
        state.allowed.remove(action)
        state.let_through = event.delivery
    elif not (may_ask or (event.delivery and event.delivery == state.let_through)):
        state.asked = unique([*state.asked[-MAX_STEPS:], action])
        answer.refusal += store.say(
            " Ask the user, and wait for the answer; after a yes, the same call will pass once. ¦ "
            "请询问用户并等待答复；得到同意后，同样的调用会放行一次。"
        )
        return
    if host.can_ask:
        answer.question = answer.refusal
    answer.refusal = ""


# ---- After a tool, and at the end of a turn --------------------------------------------------------------------------


def requirements_in(store: Store) -> dict[int, Guard]:
    return {number: guard for number, guard in binding_guards(store.refresh()).items() if guard.requires}


def take_back_failed(store: Store, event: Event) -> None:
    """A call counts from its start, since not every host tells how it ended. A pipe's status is its last command's."""
    guards = {store.index.ids[number]: guard for number, guard in requirements_in(store).items()}
    if not guards:
        return
    action = action_of(store, event)
    piped = [] if "pipefail" in action.line else [feeder for command in action.commands for feeder in command.feeders]
    commands = [command for command in action.commands if command not in piped[:MAX_ITEMS]]
    edits = [Entry(changed=change.path) for change in action.changes] if action.edits else []
    with open_conversation(store, event.conversation) as state:
        for account in state.accounts:
            runs = [Entry(ran=name) for name in unique(requirements_run(guards.get(account.rule, Guard()), commands))]
            for entry in runs + edits:
                account.take_back(entry)


def remind_of_debts(store: Store, event: Event) -> None:
    """Leave all that is owed as the conversation's reminder."""
    action = action_of(store, event)
    guards = {
        n: guard for n, guard in requirements_in(store).items() if not guard.before and holds_at(guard, action, 0)
    }
    if not guards:
        return
    with open_conversation(store, event.conversation) as state:
        accounts = {account.rule: account for account in state.accounts if account.reminders < MAX_REMINDERS}
        lines = []
        for number, guard in guards.items():
            account = accounts.get(store.index.ids[number], Account())
            if debts := debts_of(guard, account, action):
                lines += [f"- {debt_text(store, memory, guard, debts)}" for memory in store.readable([number])]
                if not (state.was_sent_back or event.was_sent_back):
                    account.reminders += 1
        head = "Before you finish, do this, or tell the user why not: ¦ 结束之前请完成以下事项，或向用户说明原因："
        state.reminder = "\n".join([store.say(head), *lines[:MAX_LISTED]]) if lines else ""


# ---- An agent's own changes to the guards ----------------------------------------------------------------------------

OUR_PROGRAMS = ("rsi", "rsi.py", LAUNCHER)
LIFTING_COMMANDS = frozenset(  # ours, which can do that to any guard whatever they name
    [
        "wipe",
        "uninstall",
        "hook",
        "conflicts resolve",
        "health resolve",
        "harness rollback",
        "harness switch",
        "dream --undo",
    ]
)
GUARD_FLAG = r"--(?:deny|require)-|--guard"

OUR_VALUE_FLAGS = ("--lang", "--project-root", "--title", "--content", "--file", "--description", "--terms", "--tags")
ID_FLAGS = ("--id", "--ids", "--keep-id", "--supersedes")
TYPED_APPROVAL = r"(?i)(?:approve|批准) *[:：] *([a-z0-9][\w.-]{2,63}?(?:[ ,，、]+[a-z0-9][\w.-]{2,63}?){0,4})[.。!！]?"
HOOKS_OFF = r"disableAllHooks\W+true"


def change_to_guards(store: Store, guards: dict[int, Guard], action: Action) -> str:
    """The command or the file by which the action would approve, weaken or retire a guard; else ""."""
    files = [f".rsi/{store.index.paths[number]}" for number in guards]
    ids = [store.index.ids[number] for number in guards]
    if re.search("(?i)rsi|approve|批准", action.line):
        for command in action.commands:
            decides = decides_on_guards(store, command.core, ids) or hands_on_approval(store, command)
            if decides or replaces_guard_file(action, command, files):
                return " ".join(command.words)
    if not (action.edits or re.search(r"rsi|\.json|(?<!\w)\.[a-z]|memory|\.md", action.line) or ".rsi" in action.cwd):
        return ""  # which spares following most lines
    return next((change.path for change in action.changes if is_guard_change(action, change, files, ids)), "")


def hands_on_approval(store: Store, command: ShellCommand) -> bool:
    """Whether it gives a program, such as another agent, the words with which a person approves."""
    if program_of(command.core) in MENTIONING:
        return False
    typed = (re.fullmatch(TYPED_APPROVAL, text.strip()) for text in [*command.core[1:], text_read_by(command)])
    return any(found[1][:8].lower() in load_shown(store.workspace) for found in typed if found)


def decides_on_guards(store: Store, words: list[str], ids: list[str]) -> bool:
    """Whether it runs our command line for that, which takes its caller for a person."""
    if program_of(words) not in OUR_PROGRAMS or {"--help", "-h", "--dry-run"} & set(words):
        return False
    plain = [word for before, word in pairwise(words) if not (is_option(word) or before in OUR_VALUE_FLAGS)]
    names = {*plain[:1], " ".join(plain[:2]), *(f"{word} --undo" for word in plain[:1] if "--undo" in words)}
    named = [part for word in [*plain, *option_values(words, *ID_FLAGS)] for part in word.split(",")]
    if "review approve" in names or "knowledge accept" in names:
        return approves_a_guard(store, named if "review approve" in names and "--all" not in words else [UNKNOWN])
    if names & {"knowledge add", "knowledge update", "knowledge delete", "knowledge merge"}:
        return has_option(words, GUARD_FLAG) or any(may_name(word, identity) for word in named for identity in ids)
    return "harness approve" in names or bool(ids and names & LIFTING_COMMANDS)


def may_name(word: str, identity: str) -> bool:
    return word.startswith(UNKNOWN) or is_named_by(word, identity)


def approves_a_guard(store: Store, named: list[str]) -> bool:
    """A request and a proposal always need a person. A retired guard comes back by the same command."""
    shown = load_shown(store.workspace)
    states = [WAITING] if named == [UNKNOWN] else [WAITING, RETIRED]
    gated = [memory.id for memory in store.all(*states) if touches_guards(store, memory)]
    if named != [UNKNOWN]:
        gated += [code for code, entry in shown.items() if entry.tool or entry.memory in gated]
        gated += store.workspace.load(PROPOSALS_FILE)
    return any(may_name(word, identity) for word in named for identity in gated)


def replaces_guard_file(action: Action, command: ShellCommand, files: list[str]) -> bool:
    """Whether it takes a guard's file from another commit, or puts a file that holds a guard into the store."""
    words = command.core
    paths = [action.workspace.relative(word, action.cwd) for word in operands(words)[:MAX_LOOKUPS]]
    if program_of(words) == "git" and words[1:2] in (["checkout"], ["restore"]) and "--staged" not in words:
        return any(path.startswith(".rsi") and glob_matches(f"./{path}", file) for path in paths for file in files)
    if {program_of(words), *words[1:2]}.isdisjoint(("mv", "cp")) or not "".join(paths[-1:]).startswith(".rsi/memory"):
        return False
    sources = [each for word in operands(words)[:-1] for each in ShellTracer(action).paths_for(word)]
    return any(os.path.isdir(path) or re.search(GUARD_KEY, action.file_text(path)) for path in sources)


def is_guard_change(action: Action, change: Change, files: list[str], ids: list[str]) -> bool:
    path = change.path
    if path.partition("/")[0] == ".rsi":
        sought = re.fullmatch(r"[\w -]+", change.old or "") if change.is_fragment else None  # by sed, in many files
        if sought and sought[0] not in action.file_text(os.path.join(action.workspace.root, path)):
            return False
        kept = [*files, f".rsi/{LAUNCHER}"] if files else []
        supersedes = "supersedes" in change.new and any(identity in change.new for identity in ids)
        adds = path.startswith(".rsi/memory/") and (supersedes or re.search(GUARD_KEY, change.new))
        return bool(adds) or any(glob_matches(f"./{path}", file) for file in kept)
    if not (files and any(path in (host.hooks_file, host.personal_file) for host in HOSTS.values())):
        return False
    old, new = action.before_and_after(change)
    return len(re.findall(OURS, new)) < len(re.findall(OURS, old)) or bool(re.search(HOOKS_OFF, new))


def writes_waiver(action: Action) -> bool:
    commits = commands_named("git commit", action.commands, action.programs) if "commit" in action.line else ()
    return any(re.search(WAIVER, text) for number in commits for text in action.texts_of(action.commands[number]))


# ---- A person's typed approval ---------------------------------------------------------------------------------------

APPROVAL_WAIT = 5.0  # seconds
OUTCOME_CHARS = 1500


def typed_approvals(store: Store, event: Event) -> list[str]:
    """Carry out a prompt that is nothing but `approve: ID`, and give the outcome for each id."""
    is_worded_so = event.kind == PROMPT and event.human and re.search("(?i)approve|批准", event.prompt)
    typed = re.fullmatch(TYPED_APPROVAL, own_words(event.prompt)) if is_worded_so else None
    if not typed:
        return []
    known = load_shown(store.workspace)
    keys = [key.lower() for key in re.split("[ ,，、]+", typed[1])]
    if not all(key in known or re.fullmatch(r"[\da-f]{6,32}", key) or store.find(key) for key in keys):
        return []  # it is about something else, as in "approve: the plan"
    return [f"rsi.py: {approval_outcome(store, key)[:OUTCOME_CHARS]}" for key in unique(keys)]


def approval_outcome(store: Store, key: str) -> str:
    """In a process of its own, since a hook loads only a part of this file."""
    import subprocess

    workspace = store.workspace
    command = [sys.executable, "-IS", os.path.abspath(__file__), "review", "approve", key, "--as-shown"]
    command += ["--project-root", workspace.root, "--lang", workspace.lang]
    try:
        done = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, timeout=APPROVAL_WAIT)
    except (OSError, subprocess.TimeoutExpired):
        return store.say(
            "That could not be done here; run: rsi review approve {0} ¦ 此处无法完成；请运行 rsi review approve {0}",
            key,
        )
    return decode(done.stdout or done.stderr).strip().removeprefix("rsi: ")


# ======================================================================================================================
# Hooks: one event of a host
#
# `answer_hook` takes the payload and gives the reply. It never fails, and a refusal stands whatever else breaks.
# ======================================================================================================================

HOOK_SECONDS = 3.0  # that a hook spends on reading memories and transcripts
STDIN_WAIT = 2.0  # seconds, for a payload that stops halfway
HOOK_LIMIT = 7.0  # seconds after which a hook stops what it is doing, so that it answers within HOOK_TIMEOUT
END_LIMIT = 2.0  # the same, for END_TIMEOUT
RECOVERY_LIMIT = 0.6  # seconds, for saying what went wrong
REASON_CHARS = 300
MAX_TROUBLES = 3  # that one notice names
HOOK_LOCK_WAIT = 0.5  # seconds
HOOK_UPKEEP_SECONDS = 1.0  # the same at a conversation's end, with upkeep
SECOND_DELIVERY = 5  # seconds within which the same event, as from two settings files, is not handled again
KEPT_DELIVERIES = 20  # events, since those of tools that run side by side come mixed
HOOK_ERRORS_FILE = "logs/errors.jsonl"
CONTEXT_BYTES = 9500  # every known cap is 10,000 characters or bytes
BYTES_PER_TOKEN = 4  # at most
PROMPT_RESERVE = 600  # bytes, for the lines that follow a prompt's memories
OPENING_RESERVE = 500  # bytes, for the opening's own first and last lines
OPENING_LINES = 194  # of memories; with ours around them, under the 200 lines that hosts take of a memory file
OPENING_READS = 600  # memories that are looked at for those lines
LONG_PROHIBITION = 1500  # characters; a longer one is only named
NOT_SAVED = "Tell the user that this was NOT saved: {} ¦ 请告诉用户这条没有保存：{}"
CORRECTION = r"(?i)(?:no|nope|wrong)[,.!]|that'?s (?:not|wrong)|不对|不是|错了"  # at the start of a prompt
AGREEING = (
    r"(?i)\W*(?:yes|yep|yeah|ok|okay|sure|go ahead|no problem|why not)\b|好|可以|行|是|对|同意|没问题"  # likewise
)
DECLINING = (
    rf"{NEGATION}|(?i:\b(?:nope|nah|wait|later|hold|cancel)\b)|不|等|算了|取消|暂"  # anywhere in its first sentence
)


@bare_command(
    Command(
        "hook",
        "Handle one event of a host, given as JSON on stdin.",
        optional=["host"],
        flags=[Text("host", f"one of: {' '.join(HOSTS)}")],
        tolerant=True,
    )
)
def run_hook(given: Json) -> int:
    host_name = given.get("host", DEFAULT_HOST.name)
    with time_limit(STDIN_WAIT):
        data = read_stdin()
    print(answer_hook(host_name, data, given.get("project_root", ""), given.get("lang", "")), end="")
    return 0


def answer_hook(host_name: str, data: bytes, root: str = "", lang: str = "") -> str:
    """A host's payload in, its reply out. An error is logged for doctor, and whatever can still be said is said."""
    payload, is_whole = read_payload(data)
    host = sender_of(payload, host_name)
    event = Event(folders=[current_folder()])
    answer = Answer()
    try:
        event = read_event(host, payload)
        event.is_whole = is_whole
        if not (store := hook_store(event, root, lang)):
            return host.no_reply
        if host_name not in HOSTS:
            message = "unknown host {}; there are: {} ¦ 未知宿主 {}，可用：{}"
            log_hook_error(store, host, event, Error(message, host_name[:40], " ".join(HOSTS)))
        if not payload:
            raise Error("stdin held no JSON object ¦ 标准输入中没有 JSON 对象")
        if event.is_probe:
            return to_json({"rsi_doctor": len(store.refresh().by_path)})
        with time_limit(END_LIMIT if event.kind == END else HOOK_LIMIT):
            broken = enforce(store, host, event, answer)
            converse(store, host, event, answer, broken)
    except Exception as error:
        with suppress(Exception), time_limit(RECOVERY_LIMIT):
            recover(hook_store(event, root, lang), host, event, error, answer)
    return printed_reply(host, event, answer)


def printed_reply(host: Host, event: Event, answer: Answer) -> str:
    if answer == Answer():
        return host.no_reply
    reply = host.reply(event, answer)
    if answer.notices and host.notice_key:
        reply[host.notice_key] = "\n".join(answer.notices)
    return json.dumps(reply)


def hook_store(event: Event, root: str, lang: str) -> Store | None:
    """The first store that the event leads to. A hook starts none."""
    for folder in project_roots(root, event.folders):
        workspace = Workspace(folder, lang)
        if workspace.exists:
            store = open_store(workspace)
            store.deadline = time.monotonic() + (HOOK_UPKEEP_SECONDS if event.kind == END else HOOK_SECONDS)
            store.log.lock_wait = HOOK_LOCK_WAIT
            return store
    return None


def recover(store: Store | None, host: Host, event: Event, error: Exception, answer: Answer) -> None:
    """Log the error and tell of it. A store that cannot be written still has memories to give, if not each only once."""
    if not store:
        return
    log_hook_error(store, host, event, error)
    if answer.refusal or event.name not in host.takes_text_at:
        return
    if event.human and not answer.context and re.match(REMEMBER, own_words(event.prompt[:MAX_SAID])):
        answer.context = store.say(NOT_SAVED, reason_of(store, error))
    is_passing = isinstance(error, Error) and error.code == "busy"
    failures = [] if is_passing else [failure_notice(store, error)]
    add_notices(store, event, answer, unique([*failures, *standing_troubles(store)]))
    if event.kind in (START, PROMPT):
        store.refresh(thorough=True)
        recalled = Hook(store, host, replace(event, human=False), Conversation()).text_beside(answer)
        answer.context = "\n".join(filter(None, (recalled, answer.context)))


def log_hook_error(store: Store, host: Host, event: Event, error: Exception) -> None:
    entry = {"ts": store.now(), "kind": "hook", "host": host.name, "event": event.name[:40]}
    with suppress(Error, OSError):
        store.workspace.start()
        append_line(store.workspace.path(HOOK_ERRORS_FILE), to_json({**entry, "message": redact(repr(error))[:500]}))


# ---- Telling the user that something is off ----------------------------------------------------------------------------


def reason_of(store: Store, error: Exception) -> str:
    """The same words for the same cause, whichever file met it."""
    reason = error.strerror if isinstance(error, OSError) else store.say("{}", error)
    return one_line(redact(reason or repr(error)), REASON_CHARS)


def failure_notice(store: Store, error: Exception) -> str:
    return store.say("memory is not working in full: {} ¦ 记忆功能未能完全正常工作：{}", reason_of(store, error))


def standing_troubles(store: Store) -> list[str]:
    message = (
        "this rule is off, wholly or in part, until its file is fixed: {} ¦ 文件修复之前，这条规则全部或部分不生效：{}"
    )
    troubles = [store.say(message, one_line(redact(problem), REASON_CHARS)) for problem in store.index.rules_off()]
    if lost := store.spare.lost():
        troubles.append(store.say(CLEANED_AWAY, len(lost)))
    try:
        _ = store.workspace.config
    except (Error, OSError) as error:
        troubles.insert(0, failure_notice(store, error))
    return troubles


def add_notices(store: Store, event: Event, answer: Answer, troubles: list[str]) -> None:
    """Those of the troubles that this conversation has not been told of."""
    if event.agent:  # it does not speak to the user
        return
    new = [trouble for trouble in troubles[:MAX_TROUBLES] if is_first_telling(store, event, trouble)]
    if not new:
        return
    if len(troubles) > MAX_TROUBLES:
        new.append(store.say("and {} more ¦ 另有 {} 项", len(troubles) - MAX_TROUBLES))
    answer.relay = store.say("Tell the user this; `rsi doctor` has the details: ¦ 请转告用户，详情见 `rsi doctor`：")
    answer.notices += [f"rsi.py: {trouble}" for trouble in new if not blocked_reason(trouble)]


def is_first_telling(store: Store, event: Event, trouble: str) -> bool:
    """An empty file marks a telling, outside the store if that cannot be written. With no place for one, prompts tell."""
    from tempfile import gettempdir

    name = f"rsi-told-{derived_id(store.workspace.root, event.conversation, trouble)}"
    paths = [f"{store.workspace.unresolved(CONVERSATIONS_FOLDER)}/{name}"]
    with suppress(OSError):
        paths.append(os.path.join(gettempdir(), name))
    if any(map(os.path.lexists, paths)):
        return False
    for path in paths:
        with suppress(OSError), open(path, "xb"):
            return True
    return event.kind in (START, PROMPT)


# ---- Telling and learning --------------------------------------------------------------------------------------------


def converse(store: Store, host: Host, event: Event, answer: Answer, broken_guards: list[str]) -> None:
    """Run an event against the state of its context, and add what there is to say to the answer."""
    if not event.kind:
        return
    context = f"{event.conversation}/{event.agent}" if event.agent else event.conversation
    with open_conversation(store, context) as state:
        if is_second_delivery(event, state, store.clock()):
            return
        if broken_guards and (answer.refusal or answer.question):
            note_signal(store, "guard", broken_guards, host=host.name)
        if not answer.refusal:
            Hook(store, host, event, state).run(answer)
        state.host = host.name
        state.deliveries = [*state.deliveries, event.delivery][-KEPT_DELIVERIES:]
        state.last_at = store.clock()


def is_second_delivery(event: Event, state: Conversation, now: float) -> bool:
    """Without a stamp, only the very last event can have come again, and not a turn's end: that may bring more."""
    if event.is_stamped and event.kind != TURN_END:
        return event.delivery in state.deliveries and abs(now - state.last_at) < HOOK_TIMEOUT
    if not event.delivery or event.kind in (TURN_END, END):
        return False
    return state.deliveries[-1:] == [event.delivery] and abs(now - state.last_at) < SECOND_DELIVERY


def declines(words: str) -> bool:
    """In doubt it does, which only makes the agent ask again."""
    first = "".join(split_sentences(words[:MAX_SAID])[:1])
    return not re.match(AGREEING, words) and bool(re.search(DECLINING, first))


def in_our_tags(text: str) -> str:
    return f"<rsi-memory>\n{text}\n</rsi-memory>" if text else ""


# ---- What the host has loaded by itself ------------------------------------------------------------------------------

EVERYWHERE = ("**", "**/*")


def loaded_rule_files(workspace: Workspace, host: Host, started_in: str) -> dict[str, str]:
    """The text that a host has of each rule file at its start, by path. One that is in doubt is left out."""
    here = os.path.realpath(started_in)
    if not is_within(workspace.root, here):
        here = workspace.root
    loaded: dict[str, str] = {}
    room = host.loads.total_limit
    folders = [folder for folder in ancestors(here) if is_within(workspace.root, folder)]
    for folder in reversed(folders if host.loads.from_root else folders[:1]):
        for files in rule_files_of(workspace, host):
            for path in unhidden_paths(host, files, folder, here):
                data = kept_part(host.loads, read_bytes(path))[:room]
                if is_always_loaded(files, decode(data)):
                    room -= len(data)
                    add_with_imports(loaded, path, decode(data), files.import_depth, here)
    return {workspace.relative(path): text for path, text in loaded.items() if is_within(workspace.root, path)}


def kept_part(loading: RuleLoading, data: bytes) -> bytes:
    return data if len(data) <= loading.file_limit else data[: loading.kept_head]


def rule_files_of(workspace: Workspace, host: Host) -> list[RuleFiles]:
    files = list(host.loads.files)
    if host.loads.names_setting:
        settings = parse_json(standard_json(read_text(host.path(workspace, host.hooks_file))))
        names = as_texts(dig(settings, *host.loads.names_setting.split(".")))
        files += [replace(files[0], pattern=name) for name in names]
    return files


def unhidden_paths(host: Host, files: RuleFiles, folder: str, started_in: str) -> list[str]:
    from glob import escape, glob

    places = [folder]
    if files.hidden_from_above:
        places = [started_in]
        while os.path.dirname(places[-1]) != places[-1]:
            places.append(os.path.dirname(places[-1]))
    hiding = [os.path.normpath(os.path.join(place, name)) for place in places for name in files.hidden_by]
    if any(os.path.exists(path) and path != host.user_path(os.path.basename(path)) for path in hiding):
        return []
    return sorted(map(os.path.realpath, glob(os.path.join(escape(folder), files.pattern), recursive=True)))


def is_always_loaded(files: RuleFiles, text: str) -> bool:
    front = split_front_matter(text)[0] or ""
    if files.always_key:
        return bool(re.search(rf"(?m)^{files.always_key}: *true\b", front))
    scope = re.search(rf"(?m)^{files.scope_key}:(.*)", front) if files.scope_key else None
    return scope[1].strip(" \"'") in EVERYWHERE if scope else not files.needs_scope


def add_with_imports(loaded: dict[str, str], path: str, text: str, depth: int, started_in: str) -> None:
    """An import from outside the folder in which the host was started may need the user's leave, so it is in doubt."""
    loaded[path] = text
    if not depth:
        return
    for name in imports_in(text)[:MAX_ITEMS]:
        with suppress(Error, OSError, ValueError):
            target = os.path.realpath(os.path.join(os.path.dirname(path), name))
            if target not in loaded and is_within(started_in, target) and os.path.isfile(target):
                add_with_imports(loaded, target, read_text(target), depth - 1, started_in)


# ---- One event in one context ----------------------------------------------------------------------------------------


class Hook:
    """One event's work on a conversation: what to learn, and what to tell the model."""

    def __init__(self, store: Store, host: Host, event: Event, state: Conversation) -> None:
        self.store = store
        self.host = host
        self.event = event
        self.state = state
        self.passages: dict[str, dict[str, str]] = {}  # of each rule file, as far as the host has loaded it

    def run(self, answer: Answer) -> None:
        store = self.store
        event = self.event
        self.follow_context()
        self.take_note()
        if event.kind == TURN_END:
            self.send_back(answer)
        if event.kind == BEFORE_TOOL and event.delegated:
            self.add_to_task(answer)
        if event.name not in self.host.takes_text_at:
            return
        outcomes = typed_approvals(store, event)
        if event.kind == START or event.prompt:
            store.refresh(thorough=True)
        add_notices(store, event, answer, standing_troubles(store))
        if outcomes:
            answer.relay = store.say(
                "rsi.py has handled the user's approval itself. Tell them the outcome: ¦ 用户的批准已由 rsi.py 直接处理。请把结果告诉用户："
            )
            answer.notices += outcomes
        answer.context = self.text_beside(answer)
        if event.name in self.host.may_drop_text_at:
            self.forget(keeping=[])

    def follow_context(self) -> None:
        """Keep up with what the context has lost, or has got without us."""
        event = self.event
        state = self.state
        if event.fresh or self.transcript_shows_compaction():
            self.forget(keeping=[])
            state.deliveries = []
        elif event.resumed and self.host.resume_drops_text:
            self.forget(keeping=state.prompted)
        elif event.agent and self.host.delegation and not state.started:  # the opening came with its task
            state.started = True
            state.seen = [memory.id for memory, _ in self.opening_memories(CONTEXT_BYTES - OPENING_RESERVE)[0]]

    def forget(self, keeping: list[str]) -> None:
        self.state.seen = list(keeping)
        self.state.prompted = list(keeping)
        self.state.started = False
        self.state.lost_opening = True

    def transcript_shows_compaction(self) -> bool:
        mark = self.host.transcripts.compaction_mark if self.host.transcripts else ""
        if not mark or self.event.agent:
            return False
        size = file_size(self.event.transcript)
        unread = min(max(size - self.state.searched, 0), MAX_MESSAGE)
        self.state.searched = size
        return encode(mark) in read_tail(self.event.transcript, unread + len(mark) - 1)

    def send_back(self, answer: Answer) -> None:
        """At most once a turn. What is not said now is said with the next prompt."""
        state = self.state
        if state.reminder and self.host.can_send_back and not (state.was_sent_back or self.event.was_sent_back):
            # Some hosts give this back as a prompt, and the tags then mark it as ours.
            answer.send_back = in_our_tags(state.reminder)
            state.reminder = ""
            state.was_sent_back = True

    def add_to_task(self, answer: Answer) -> None:
        """The opening of the subagent that this call starts."""
        assert self.host.delegation
        key = self.host.delegation.task_key
        subagent = Hook(self.store, self.host, replace(self.event, agent="new"), Conversation())
        if opening := subagent.opening(CONTEXT_BYTES):
            task = text_in(self.event.delegated.get(key))
            answer.new_input = {**self.event.delegated, key: f"{task}\n\n{in_our_tags(opening)}"}

    def take_note(self) -> None:
        event = self.event
        if event.kind == BEFORE_TOOL:
            self.before_tool()
        if event.kind == AFTER_TOOL:
            self.after_tool()
        if event.kind in (TURN_END, END):
            transcript = "" if event.agent else event.transcript  # a subagent's may be its parent's, or hold its task
            learn_turn(self.store, self.host, event.conversation, self.state, transcript)
        if event.kind == END and not event.agent:
            with suppress(Error, Overtime):  # another process is at it, or a step is too long for a hook
                upkeep_if_due(self.store, self.store.deadline - time.monotonic(), ended=1)

    def before_tool(self) -> None:
        store = self.store
        index = store.index
        if paths := [store.workspace.relative(change.path, self.event.cwd) for change in self.event.changes]:
            self.state.add_step(store, Step(EDITED))
            for number, note in index.notes.items():
                if note.paths and any(in_scope(note.paths, path) for path in paths):
                    self.state.owed.append(index.ids[number])
        if ".rsi" in self.event.opened:
            opened = store.workspace.relative(self.event.opened, self.event.cwd).removeprefix(".rsi/")
            if opened in index.by_path:
                note_signal(store, "opened", [index.ids[index.by_path[opened]]])

    def after_tool(self) -> None:
        event = self.event
        may_have_failed = event.failed or (event.failed is None and event.command)
        if event.output and may_have_failed:
            self.state.owed += [lesson.id for lesson in lessons_for(self.store, both_ends(event.output, READ_ENDS))]
        if event.command and event.failed is not None:
            self.state.add_step(self.store, Step(FAILED if event.failed else RAN, event.command, event.output))

    def text_beside(self, answer: Answer) -> str:
        """For the model, in the room that the answer leaves."""
        event = self.event
        room = CONTEXT_BYTES - len(encode(answer.text))
        parts = []
        if self.is_time_to_open():
            self.state.started = True
            self.state.lost_opening = False
            parts.append(self.opening(room // 2 if event.prompt else room))
        parts.append(self.owed_memories(room // 4))
        if event.kind == PROMPT and (words := self.store.scrub(both_ends(own_words(event.prompt), READ_ENDS))):
            parts.append(self.recalled_for(words, room - PROMPT_RESERVE - len(encode("".join(parts)))))
            self.state.prompted = unique([*self.state.prompted, *self.state.recalled])
            if event.human:
                parts += [self.begin_turn(words), self.learn_from_prompt(words)]
        return in_our_tags("\n".join(filter(None, parts)))

    def begin_turn(self, words: str) -> str:
        """The user has spoken. Give the reminder that the last turn left."""
        state = self.state
        reminder = state.reminder
        state.reminder = ""
        state.was_sent_back = False
        state.allowed = [] if state.asked and declines(words) else state.asked
        state.asked = []
        return reminder

    def is_time_to_open(self) -> bool:
        """At the start. If the host had no such event, or took no text at it, then as soon as it can be."""
        event = self.event
        if self.state.started:
            return False
        if event.kind == START or event.agent or self.state.lost_opening:
            return True
        return event.kind == PROMPT and (not self.host.sends_start or self.state.last_at > 0)

    def already_in_context(self, memory: Memory) -> bool:
        """Whether the model has this already, from us or from a rule file."""
        if memory.id in self.state.seen:
            return True
        source = source_file(memory)
        if not (source and memory.text("passage")) or tag_value(memory, PACK_TAG):
            return False
        if source not in self.passages:
            text = self.loaded_files.get(self.store.workspace.relative(source), "")
            self.passages[source] = marked_passages(source, text)
        return memory.text("passage") in self.passages[source]

    @cached_property
    def loaded_files(self) -> dict[str, str]:
        if self.event.agent and not self.host.loads.reaches_subagents:
            return {}
        with suppress(Error, OSError):
            return loaded_rule_files(self.store.workspace, self.host, next(filter(None, self.event.folders), ""))
        return {}

    def inject(self, text: str, ids: list[str]) -> str:
        """Note that this goes to the model."""
        self.state.seen += ids
        if text:
            self.store.log.note(
                "inject", at=self.event.kind, retrieved=ids, chars=len(text), est_tokens=estimate_tokens(text)
            )
        return text

    def opening(self, room: int) -> str:
        """The prohibitions in full, then cues, as many as fit, by rank."""
        store = self.store
        shown, left_out = self.opening_memories(room - OPENING_RESERVE)
        lines = [line for _, line in shown]
        if lines:
            head = (
                "Memory of this repository. Obey the prohibitions; open any other line with rsi_memory. ¦ "
                "本仓库的记忆。请遵守禁止项；其余各条可用 rsi_memory 展开。"
            )
            lines.insert(0, store.say(head))
        if left_out:
            lines.append(store.say("({} more: rsi_recall) ¦ （另有 {} 条：rsi_recall）", left_out))
        if not self.event.agent and (waiting := count_waiting(store.workspace)):
            lines.append(
                store.say("{} items await the user's `rsi review`. ¦ 有 {} 项等待用户运行 `rsi review`。", waiting)
            )
        return self.inject("\n".join(lines), [memory.id for memory, _ in shown if memory.type == "prohibition"])

    def opening_memories(self, room: int) -> tuple[list[tuple[Memory, str]], int]:
        """Those that fit, each with its line, and how many do not."""
        ranked = self.opening_order()
        left_out = len(ranked)
        shown: list[tuple[Memory, str]] = []
        for memory in self.store.readable(ranked[:OPENING_READS]):
            if not (self.already_in_context(memory) or memory.hazard):
                line = self.opening_line(memory)
                room -= len(encode(line)) + 1
                if room < 0 or len(shown) == OPENING_LINES:
                    break
                shown.append((memory, line))
            left_out -= 1
        return shown, left_out

    def opening_order(self) -> list[int]:
        """By type; then those with a guard or a scope; then by votes. A subagent has one task, and needs no cues."""
        index = self.store.index
        votes = self.store.workspace.peek(VOTES_FILE)
        now = self.store.clock()
        return sorted(
            [number for number in self.store.cues() if index.is_prohibition(number) or not self.event.agent],
            key=lambda n: (index.type_ranks[n], n not in index.notes, -faded_votes(votes.get(index.ids[n]), now)),
        )

    def opening_line(self, memory: Memory) -> str:
        if memory.type != "prohibition":
            return without_closing_tag(f"- {one_line(memory.title, MAX_TITLE)} [{memory.id[:8]}]")
        too_long = len(memory.statement) > LONG_PROHIBITION
        return hit_text(Hit(memory, 0, cue=too_long, doubts=doubts_about(self.store, memory)))

    def owed_memories(self, room: int) -> str:
        owed = self.store.find_each(unique(as_texts(self.state.owed)))
        hits = [Hit(memory, 1) for memory in owed if memory.status == ACTIVE and not self.already_in_context(memory)]
        self.state.owed = []
        if not hits:
            return ""
        tuning = read_tuning(self.store.workspace).changed({"token_budget": room // BYTES_PER_TOKEN})
        shown = fit_budget(self.store, tuning, hits)
        return self.inject(shown.text, [hit.memory.id for hit in shown.hits])

    def recalled_for(self, words: str, room: int) -> str:
        state = self.state
        if state.recalled and self.event.human and re.match(CORRECTION, words):
            note_signal(self.store, "correction", state.recalled, comment=one_line(words, 200))
        tuning = read_tuning(self.store.workspace)
        budget = min(int(tuning.number("token_budget")), room // BYTES_PER_TOKEN)
        result = recall_for(
            self.store, words, tuning.changed({"token_budget": budget}), in_context=self.already_in_context
        )
        state.recalled = [hit.memory.id for hit in result.hits]
        state.seen += state.recalled
        return f"{result.text}\n(feedback_token: {result.feedback_token})" if result.hits else ""

    def save_as_asked(self, candidate: Candidate, words: str) -> str:
        if is_too_long_to_remember(own_words(self.event.prompt)):
            return self.store.say(NOT_SAVED, Error("it is over {:,} characters ¦ 超过 {:,} 个字符", MAX_CONTENT))
        try:
            with file_errors():
                return remember(self.store, candidate, words)
        except Error as error:
            if len(words) <= MAX_SAID:  # the turn's end may still nominate it
                self.state.add_step(self.store, Step(SAID, words))
            return self.store.say(NOT_SAVED, error)

    def learn_from_prompt(self, words: str) -> str:
        """Save a request to remember, or ask the model about a doubtful rule. Give the line that tells it so."""
        found = extract(words)
        if found and re.match(REMEMBER, words):
            return self.save_as_asked(found[0], words)
        sure = [candidate.text for candidate in found if candidate.sure]
        task = split_sentences(words[:MAX_SAID])[0][:400]
        self.state.add_step(self.store, Step(SAID, "\n".join([task, *sure])))  # no more of it than may be cited
        if found and not sure:
            return self.store.say(
                "If this message states a standing rule, save it with rsi_knowledge_add, well worded and with `terms`; if not, do nothing. ¦ "
                "如果这条消息包含长期规则，请措辞清楚、带上 `terms`，用 rsi_knowledge_add 保存；否则无需处理。"
            )
        return ""


# ======================================================================================================================
# Doctor: is everything working
#
# Each group of checks yields a `Diagnosis` for each thing that it tried, with the remedy if it failed.
# ======================================================================================================================

HOOK_ERROR_WINDOW = 14 * DAY
HOOK_ERRORS_READ = 200
PROBE_WAIT = 60  # seconds
LAST_CALLED = "{}: last called {} ¦ {}：上次调用于 {}"
LIST_TOOLS = {"jsonrpc": "2.0", "id": 1, "method": "tools/list"}
OK = "ok"
NOTE = "note"
FAULT = "fault"


class Diagnosis:
    def __init__(self, level: str, message: str, *values: object) -> None:
        self.level = level
        self.message = message
        self.values = values


@operation("Try the store, the server and each installed hook.", command=Command("doctor"), needs_config=False)
def run_doctor(call: Call) -> Reply:
    if not call.store.workspace.exists and not call.store.spare.lost():
        raise Error("there is no store here; run: rsi init ¦ 这里还没有记忆库；请运行 rsi init", code="not_found")
    groups = (file_checks, memory_checks, guard_checks, setting_checks, server_checks, host_checks, history_checks)
    found = [diagnosis for group in groups for diagnosis in group(call.store)]
    checks = [{"level": d.level, "text": redact(call.say(d.message, *d.values))} for d in found]
    text = "\n".join(f"{check['level']:<5}  {check['text']}" for check in checks)
    return Reply({"checks": checks}, text, failed=any(diagnosis.level == FAULT for diagnosis in found))


def file_checks(store: Store) -> Iterator[Diagnosis]:
    """The harness and the configuration can be read, the store can be written, and its state files are whole."""
    workspace = store.workspace
    attempts: list[Callable[[], object]] = [partial(read_slot, workspace, slot) for slot in HARNESS_FILES]
    attempts += [workspace.read_config, partial(workspace.save, "state/doctor.json", {"at": store.now()})]
    for attempt in attempts:
        try:
            with file_errors():
                attempt()
        except Error as error:
            yield Diagnosis(FAULT, "{}", error)
    for name in list_folder(workspace.path("state")):
        if (
            name.endswith((".json", ".damaged"))
            and parse_json(read_bytes(workspace.path(f"state/{name}"), MAX_STATE)) is None
        ):
            yield Diagnosis(
                FAULT, ".rsi/state/{} is damaged; repair or delete it ¦ .rsi/state/{} 已损坏，请修复或删除", name
            )


def memory_checks(store: Store) -> Iterator[Diagnosis]:
    workspace = store.workspace
    memories = store.all()
    waiting = count_waiting(workspace)
    yield Diagnosis(OK, "store: {} memories, {} await review ¦ 记忆库：{} 条，{} 项待审核", len(memories), waiting)
    for number, note in store.index.notes.items():
        if note.shared_id:
            message = ".rsi/{} has the id of .rsi/{}; both work, but take its id line out ¦ .rsi/{} 与 .rsi/{} 的 id 相同；两条都有效，但请删去它的 id 行"
            yield Diagnosis(NOTE, message, store.index.paths[number], store.get(note.shared_id).path)
    if lost := store.spare.lost():
        yield Diagnosis(FAULT, CLEANED_AWAY, len(lost))
    for problem in store.index.problems():
        yield Diagnosis(FAULT, "{}", problem)
    for memory in memories:
        if store.holds_secret(memory):
            yield Diagnosis(NOTE, HOLDS_SECRET, memory.path)
    if workspace.git("check-ignore", "-q", ".rsi/memory/conventions/probe.md") is not None:
        yield Diagnosis(
            FAULT,
            "git ignores .rsi/, so memory will not travel; take it out of .gitignore ¦ "
            "git 忽略了 .rsi/，记忆无法随仓库共享；请把它从 .gitignore 中删除",
        )
    if any(memory.path.endswith(YAML_SUFFIXES) for memory in memories) or os.path.exists(workspace.path("rsi.db")):
        yield Diagnosis(
            NOTE, "to convert rsi-boot's files: rsi memory migrate ¦ 转换 rsi-boot 的文件：rsi memory migrate"
        )


def guard_checks(store: Store) -> Iterator[Diagnosis]:
    """Each guard does what it seems to, also in every rsi.py that could be run here."""
    rules = list(store.readable(binding_guards(store.index)))
    for memory in rules:
        for fault in idle_parts(binding_guard(memory)):
            yield Diagnosis(NOTE, ".rsi/{}: {}", memory.path, fault)
        for fault in failed_examples(store.workspace, memory):
            yield Diagnosis(FAULT, ".rsi/{}: {}", memory.path, fault)
    is_needed = any(
        memory.guard_parts.keys() - {*BAN_FIELDS, *GUARD_EXAMPLES}
        or any(map(is_exception, memory.texts("paths") + memory.texts("deny_path")))
        for memory in rules
    )
    for path in older_copies(store.workspace):
        message = (
            "{} is an older rsi.py: it ignores unless, ask and the other new guard fields, and so refuses too much or too little; copy {} over it ¦ "
            "{} 是旧版 rsi.py：它会忽略 unless、ask 等新的守卫字段，因而多拦或漏拦；请用 {} 覆盖它"
        )
        yield Diagnosis(FAULT if is_needed else NOTE, message, path, os.path.abspath(__file__))


def older_copies(workspace: Workspace) -> list[str]:
    """Those that the hosts or the `rsi` command would run, and that lack the guards' newer fields."""
    from shutil import which

    paths = [
        workspace.file("rsi.py"),
        *(host.script_path(workspace) for host in HOSTS.values() if is_installed(workspace, host)),
    ]
    wrappers = filter(None, (which("rsi"), os.path.expanduser("~/.local/bin/rsi")))
    paths += [os.path.normpath(f"{os.path.realpath(path)}/../../share/rsi/rsi.py") for path in wrappers]
    texts = {path: read_text(path) for path in unique(paths)}
    return [path for path, text in texts.items() if "deny_command" in text and GUARD_OPTIONS[-1] not in text]


def setting_checks(store: Store) -> Iterator[Diagnosis]:
    config = {}
    with suppress(Error):  # `file_checks` reports it
        config = store.workspace.config
    enhancing = [key for key in config if key.startswith("enhance.")]
    if enhancing or os.path.exists(store.workspace.path("state/profile.yaml")):
        yield Diagnosis(
            NOTE,
            "enhance.* and the profile have no effect: the host's model does that work ¦ "
            "enhance.* 和 profile 不再生效：这些工作由宿主的模型完成",
        )
    if unknown := without(config, *SETTINGS, *enhancing):
        yield Diagnosis(NOTE, "these settings have no effect: {} ¦ 这些设置不起作用：{}", ", ".join(unknown))
    if config.get("embedding.endpoint"):
        yield from embedding_checks(store)


def embedding_checks(store: Store) -> Iterator[Diagnosis]:
    try:
        (vector,) = Embeddings(store).request(["probe"], EMBEDDING_WAIT)
        yield Diagnosis(OK, "embeddings: {} dimensions ¦ 向量：{} 维", len(vector))
    except BAD_REPLY as error:
        yield Diagnosis(FAULT, "embeddings: {}; keywords serve until it is fixed ¦ 向量：{}；恢复前仅用关键词", error)
    if last := store.workspace.load(EMBEDDING_FAILURE_FILE).get("error"):
        message = "embeddings last failed with: {}; try: rsi memory reindex ¦ 向量端点上次的错误：{}；请运行 rsi memory reindex"
        yield Diagnosis(FAULT, message, last)


def server_checks(store: Store) -> Iterator[Diagnosis]:
    workspace = store.workspace
    command = [sys.executable, "-I", os.path.abspath(__file__), "serve"]
    try:
        probe_command(workspace, command, LIST_TOOLS, "rsi_recall")
        yield Diagnosis(OK, "server: answers ¦ 服务：正常")
    except Error as error:
        yield Diagnosis(FAULT, "server: {} ¦ 服务：{}", error)
    for note in other_copy_notes(workspace):
        yield Diagnosis(NOTE, "{}", note)


def host_checks(store: Store) -> Iterator[Diagnosis]:
    installed = [host for host in HOSTS.values() if is_installed(store.workspace, host)]
    if not installed:
        yield Diagnosis(NOTE, "no host is set up; run: rsi install ¦ 尚未接入任何宿主；请运行 rsi install")
    if installed and not can_make(user_folder()):
        message = "{} cannot be written, so each hook compiles rsi.py anew; set RSI_HOME ¦ {} 不可写，每个钩子都要重新编译 rsi.py；请设置 RSI_HOME"
        yield Diagnosis(NOTE, message, user_folder())
    last_calls = last_hook_calls(store.workspace)
    for host in installed:
        try:
            yield from setup_checks(store.workspace, host)
        except Error as error:
            yield Diagnosis(FAULT, "{}: {} ¦ {}：{}", host.name, error)
        yield last_call_diagnosis(store, host, last_calls.pop(host.name, 0))
    for name in sorted(last_calls.keys() & HOSTS.keys()):  # through another host's hooks, or some written by hand
        yield Diagnosis(OK, LAST_CALLED, name, iso_time(last_calls[name]))


def can_make(folder: str) -> bool:
    with suppress(OSError):
        os.makedirs(folder, exist_ok=True)
    return os.access(folder, os.W_OK)


def setup_checks(workspace: Workspace, host: Host) -> Iterator[Diagnosis]:
    """The installed commands are run only once they are known to be those that `install` writes."""
    plan = Plan(workspace)
    if not os.path.exists(host.script_path(workspace)):
        raise Error("rsi.py is missing; run: rsi install {0} ¦ 缺少 rsi.py；请运行 rsi install {0}", host.name)
    if RELEASED_LAUNCH in read_text(host.path(workspace, host.hooks_file)):
        message = (
            "{0}: set up by release 1.0.0; that works, but misses subagents. Run: rsi install {0} ¦ "
            "{0}：由 1.0.0 版接入；仍可用，但顾及不到子智能体。请运行 rsi install {0}"
        )
        yield Diagnosis(NOTE, message, host.name)
        return
    check_up_to_date(plan, host)
    if LAUNCHER not in read_text(host.script_path(workspace)):
        raise Error(
            "the rsi.py that it runs is older than its settings; update it ¦ 它运行的 rsi.py 比其设置旧，请更新"
        )
    if unread := next(unread_settings_notes(plan, host), ""):
        raise Error("{}", unread)
    probe_hook(workspace, host)
    yield Diagnosis(OK, "{}: the hook answers ¦ {}：钩子正常", host.name)
    plan_personal_hooks(plan, host)
    if plan.changes():
        message = (
            "{0}: to work from a subfolder, this clone needs: rsi install {0} ¦ "
            "{0}：要在子目录中使用，本克隆还需运行 rsi install {0}"
        )
        yield Diagnosis(NOTE, message, host.name)
    if notes := foreign_server_notes(plan, host):
        yield Diagnosis(NOTE, "{}", notes[0])
    elif server := host.server:
        words = server_command(workspace, host, replace(server, project_folder=server.project_folder and "."))
        probe_command(workspace, words, LIST_TOOLS, "rsi_recall")


def check_up_to_date(plan: Plan, host: Host) -> None:
    """Plan what `install` would do now. It is an Error if that would add or change anything of ours."""
    workspace = plan.workspace
    plan_hooks(plan, host)
    for server in host.servers:
        if not server.names_project:  # else its one entry may serve another repository
            plan_server(plan, host, server)
    if behind := [workspace.relative(path) or path for path in plan.changes()]:
        message = "missing or outdated: {}; run: rsi install {} ¦ 缺失或已过期：{}；请运行 rsi install {}"
        raise Error(message, ", ".join(behind), host.name)


def probe_hook(workspace: Workspace, host: Host) -> None:
    has_local_command = host.shim or host.windows_key or host.personal_hooks
    python = local_python() if has_local_command else SHARED_PYTHON
    command: str | list[str]
    if host.shim:
        command = [python, "-IS", launcher_path(workspace, host), "hook", "--host", host.name]
    else:
        command = hook_command(workspace, host, python)
        if os.name == "nt" and not host.uses_cmd:
            command = ["powershell", "-NoProfile", "-Command", command]
    try:
        probe_command(workspace, command, {"rsi_doctor": True, "cwd": workspace.root}, "rsi_doctor")
    except Error as error:
        message = (
            "its hooks do nothing, so no guard binds: {}; they need a sound rsi.py, and `{}` on the PATH ¦ "
            "它的钩子不起作用，守卫均未生效：{}；钩子需要完好的 rsi.py，且 PATH 中要有 `{}`"
        )
        raise Error(message, error, python) from None


def last_hook_calls(workspace: Workspace) -> dict[str, float]:
    """For each host, when it last called, as far as the conversations that are kept tell."""
    names = [name for name in list_folder(workspace.path(CONVERSATIONS_FOLDER)) if name.endswith(".json")]
    states = [from_saved(Conversation, workspace.load(f"{CONVERSATIONS_FOLDER}/{name}")) for name in names]
    return {state.host: state.last_at for state in sorted(states, key=lambda state: state.last_at)}


def last_call_diagnosis(store: Store, host: Host, last_call: float) -> Diagnosis:
    step = store.say(host.trust_step)
    if not last_call:
        return Diagnosis(NOTE, "{}: has not called yet; {} ¦ {}：尚未调用过；请{}", host.name, step)
    if last_call < os.path.getmtime(host.path(store.workspace, host.hooks_file)):
        message = "{}: last called {}, before its hooks changed; {} ¦ {}：上次调用于 {}，此后钩子有改动；请{}"
        return Diagnosis(NOTE, message, host.name, iso_time(last_call), step)
    return Diagnosis(OK, LAST_CALLED, host.name, iso_time(last_call))


def probe_command(workspace: Workspace, command: str | list[str], message: Json, answer: str) -> None:
    """Run a command of our own making as a host would. It is an Error unless it prints `answer`."""
    import subprocess

    variables = {key: value for key, value in os.environ.items() if not key.endswith(("_PROJECT_DIR", "_PROJECT_ROOT"))}
    try:
        done = subprocess.run(
            command,
            shell=isinstance(command, str),
            input=encode(to_json(message) + "\n"),
            capture_output=True,
            cwd=workspace.root,
            env=variables,
            timeout=PROBE_WAIT,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise Error("{}", one_line(str(error), 200)) from None
    if answer not in decode(done.stdout):
        raise Error("{}", one_line(decode(done.stderr)[-200:]) or "no answer")


def history_checks(store: Store) -> Iterator[Diagnosis]:
    lines = read_bytes(store.workspace.path(HOOK_ERRORS_FILE), MAX_STATE).splitlines()[-HOOK_ERRORS_READ:]
    since = iso_time(store.clock() - HOOK_ERROR_WINDOW)
    errors = as_dicts(list(map(parse_json, lines)))
    if recent := [error for error in errors if error.get("kind") == "hook" and as_text(error.get("ts")) > since]:
        message = (
            "{} recent hook errors, the last: {}; fix that, then delete .rsi/logs/errors.jsonl ¦ "
            "近期有 {} 个钩子错误，最近一次：{}；修复后请删除 .rsi/logs/errors.jsonl"
        )
        yield Diagnosis(FAULT, message, len(recent), as_text(recent[-1]))
    if captured := store.log.latest("learn", '"capture"').ts:
        yield Diagnosis(OK, "last capture: {} ¦ 上次学到内容：{}", captured)


# ======================================================================================================================
# Project: the library
#
# The public face, for Python programs. It holds no logic of its own.
# ======================================================================================================================


class Project:
    """A repository's memory. `path` is any folder in it; the store is found, or started. Safe to share by threads."""

    def __init__(self, path: str | os.PathLike[str] = ".", clock: Callable[[], float] = time.time) -> None:
        if not os.path.isdir(path):
            raise Error("{} is not a folder ¦ {} 不是文件夹", path)
        workspace = Workspace(project_around(os.fspath(path)))
        self.root = workspace.root
        self._store = open_store(workspace, clock)
        self._turn = _thread.RLock()
        with file_errors():
            workspace.read_config()  # a broken one is an error now, and not at the first use
            if not workspace.exists:
                workspace.start()

    @contextmanager
    def _using(self, text: object = "") -> Iterator[Store]:
        """The store, for one thread at a time. `text` is the caller's argument, which must be text."""
        if not isinstance(text, str):
            raise Error("expected text, not {} ¦ 应为文本，而不是 {}", type(text).__name__)
        with self._turn, file_errors():
            yield self._store

    def add(self, title: str, content: str, type: str = "convention", **fields: Any) -> Memory:
        """Save a memory as a person does: active at once. `fields` are its front matter, such as terms or paths."""
        with self._using(type) as store:
            with store.writing():
                if "id" in fields:
                    store.check_unused(as_text(fields["id"]))
                draft = Memory("", known_type(type), ACTIVE, "", "", tidy_fields(plain_json(fields)))
                faults = vet_guard(store.workspace, None, draft)
                memory = store.add(type, ACTIVE, title, content, PERSON, **fields)
            for warning in filter(None, [*(store.say("{}", fault) for fault in faults), store.sync_warning()]):
                from warnings import warn

                warn(warning, RuntimeWarning, stacklevel=2)
        return memory

    def memories(self) -> list[Memory]:
        """Every memory, of any status."""
        with self._using() as store:
            return store.all()

    def search(self, query: str, top_k: int = 10) -> list[Hit]:
        """The best active matches, with no floor. Nothing is logged."""
        with self._using(query) as store:
            return search_memories(store, query, max(top_k, 0), wait=HOUR)

    def recall(self, task: str) -> Recall:
        """What an agent would be told for this task."""
        with self._using(task) as store:
            return recall_for(store, task, read_tuning(store.workspace))

    def dream(self) -> Json:
        """All upkeep, now."""
        with self._using() as store:
            return perform(run_dream, Call(store, {}, PERSON)).data

    def call(self, tool: str, /, **arguments: Any) -> Json:
        """Any MCP tool, with an agent's rights, as the dict that MCP returns."""
        with self._using(tool) as store:
            return perform(find_tool(tool), Call(store, arguments)).data


# ======================================================================================================================
# MCP: JSON-RPC framing and the two protocol eras
#
# `Server.receive` takes one line. Tool calls go to `perform`, and a question for a person becomes a dialog.
# ======================================================================================================================

MODERN = "2026-07-28"  # has no handshake: each request says what its client can do
LEGACY = ("2025-11-25", "2025-06-18", "2025-03-26", "2024-11-05")
WITH_BATCHES = "2025-03-26"
META = "io.modelcontextprotocol/"
PARSE_ERROR = -32700
INVALID_REQUEST = -32600
NO_SUCH_METHOD = -32601
INVALID_PARAMS = -32602
INTERNAL_ERROR = -32603
UNSUPPORTED_VERSION = -32022

ROOTS_WAIT = 5.0  # seconds
IDLE_AFTER = 60.0  # seconds of silence, after which upkeep runs if it is due
IDLE_UPKEEP_SECONDS = 2.0
HUMAN_DELAY = 1.5  # seconds; a dialog that is cancelled sooner was never shown, as in a headless run
MAX_DIALOGS = 50  # that wait for an answer
REQUEST_ID = rb'"id" ?: ?(\d{1,18}|"[\w-]{1,80}")'  # in a line that does not parse

# The order of `tools/list`. A tool that is not named here comes after these.
TOOL_ORDER = (
    run_recall,
    run_explore,
    run_feedback,
    run_add,
    run_search,
    UPDATE_TOOL,
    run_delete,
    REVIEW_TOOL,
    MEMORY_TOOL,
    CONFLICTS_TOOL,
    HEALTH_TOOL,
    LEARN_TOOL,
    HARNESS_TOOL,
)
APPROVAL_FORM = {
    "type": "object",
    "properties": {"approve": {"type": "boolean", "title": "Approve / 同意"}},
    "required": ["approve"],
}


@record
class Prompt:
    said: str  # by a user
    steps: str  # that the agent is then to take


PROMPTS = {
    "learn": Prompt(
        "learn this project / 学习这个项目",
        "call rsi_learn bootstrap; for each pending pack call pack_open, save what lasts with rsi_knowledge_add and "
        "its pack_id, then pack_done; tell the user to run `rsi review`",
    ),
    "relearn": Prompt(
        "relearn / 重新学习",
        "call rsi_learn relearn, which replaces only bootstrapped memories, then read the packs as for learning the project",
    ),
    "quips": Prompt(
        "write status line quips / 写状态栏语录",
        "run `python rsi.py statusline --init-quips`, fill the file that it names by the guide at its head, then run "
        "`python rsi.py statusline --validate-quips` until it passes",
    ),
}
INSTRUCTIONS = (
    "This repository's shared memory. Call rsi_recall before a task and obey its prohibitions. Save a lasting rule or "
    "lesson with rsi_knowledge_add; report with rsi_feedback. To learn the project, call rsi_learn bootstrap."
)
SERVER_INFO = {"name": SERVER_NAME, "version": __version__}


def introduction() -> Json:
    phrases = "".join(f'\nOn "{prompt.said}": {prompt.steps}.' for prompt in PROMPTS.values())
    return {"capabilities": {"tools": {}, "prompts": {}}, "instructions": INSTRUCTIONS + phrases}


def tool_list() -> list[Json]:
    rank = {id(tool): position for position, tool in enumerate(TOOL_ORDER)}
    names = sorted(TOOLS, key=lambda name: rank.get(id(TOOLS[name]), len(rank)))
    return [tool_schema(name, TOOLS[name]) for name in names]


def tool_schema(name: str, tool: Operation) -> Json:
    arguments = [argument for argument in tool.all_arguments() if argument.listed]
    schema = {
        "type": "object",
        "properties": {a.name: non_empty(a.schema() | non_empty({"description": a.hint})) for a in arguments},
        "required": [argument.name for argument in arguments if argument.required],
    }
    hints = {"readOnlyHint": tool.effect == READS}
    if tool.effect != READS:
        hints.update(destructiveHint=tool.effect == CHANGES, openWorldHint=False)
    return {"name": name, "description": tool.about, "inputSchema": non_empty(schema), "annotations": hints}


@record
class Request:
    id: object
    method: str
    params: Json
    version: object = None  # a modern request names its own
    answers: dict[str, str] | None = None  # a person's, to the questions that this tool call has raised so far

    @property
    def modern(self) -> bool:
        return bool(self.version)


@record
class Dialog:
    """A tool call that waits for a person's answer."""

    request: Request
    question: str
    opened: float

    def answers_with(self, reply: object) -> dict[str, str]:
        """An answer counts only for the very question that was shown, so it cannot approve anything else."""
        return {**(self.request.answers or {}), self.question: self.meaning_of(reply)}

    def meaning_of(self, reply: object) -> str:
        """Only an accepted form with its box ticked is a yes."""
        action = dig(reply, "action")
        if action == "accept" and dig(reply, "content", "approve") is True:
            return "yes"
        unseen = action == "cancel" and time.monotonic() - self.opened < HUMAN_DELAY
        return "nobody" if action is None or unseen else "no"


class Server:
    """Takes messages and gives them to `send`. The era is decided for each request; the project, at the first call."""

    def __init__(self, send: Callable[[object], None], root: str = "", lang: str = "") -> None:
        self.send = send
        self.root = root
        self.lang = lang
        self.capabilities: Json = {}  # of a legacy client
        self.version = ""
        self.roots: list[str] = []
        self.roots_due = 0.0  # while the client's roots are awaited, calls are held
        self.held: list[Request] = []
        self.dialogs: dict[str, Dialog] = {}
        self.store: Store | None = None

    def receive(self, line: bytes) -> None:
        message = parse_json(line) if len(line) < MAX_MESSAGE else None
        reply: object
        if message is None:
            reply = unparsed_error(line)
        elif too_deep := nesting_error(message):
            reply = too_deep
        elif isinstance(message, list) and message and self.version == WITH_BATCHES:
            reply = list(filter(None, map(self.handle, message[:MAX_ITEMS])))
        else:
            reply = self.handle(message)
        if reply:
            self.send(reply)

    def handle(self, message: object) -> Json | None:
        """The reply to a request, a notification or a response, if there is one now."""
        identity = dig(message, "id")
        method = dig(message, "method")
        unusable_id = isinstance(identity, (dict, list)) or (
            isinstance(identity, float) and not math.isfinite(identity)
        )
        if not isinstance(message, dict) or unusable_id:
            return rpc_error(None, INVALID_REQUEST, "not a request")
        if method is None and ("result" in message or "error" in message):
            return self.take_response(identity, message.get("result"))
        if not isinstance(method, str):
            return rpc_error(identity, INVALID_REQUEST, "not a request")
        params = as_dict(message.get("params"))
        if "id" not in message:
            self.take_notification(method, params)
            return None
        return self.answer(Request(identity, method, params, dig(params, "_meta", META + "protocolVersion")))

    def answer(self, request: Request) -> Json | None:
        if request.version not in (None, MODERN, *LEGACY):
            versions = {"supported": [MODERN, *LEGACY], "requested": as_text(request.version)}
            return rpc_error(request.id, UNSUPPORTED_VERSION, "unsupported protocol version", versions)
        try:
            result = self.result_of(request)
        except Error as error:
            return rpc_error(request.id, NO_SUCH_METHOD if error.code == "no_method" else INVALID_PARAMS, str(error))
        except Exception as error:  # one request must never end the server
            sys.excepthook(*sys.exc_info())
            reason = redact(repr(error))[:500]
            if request.method != "tools/call":
                return rpc_error(request.id, INTERNAL_ERROR, reason)
            result = tool_result({"status": "error", "code": "internal", "message": reason})
        return None if result is None else rpc_result(request, result)

    def result_of(self, request: Request) -> Json | None:
        """None if the answer comes later."""
        method = request.method
        if method == "tools/call":
            return self.call_tool(request)
        if method == "tools/list":
            return {"tools": tool_list()}
        if method == "initialize":
            return self.initialize(request.params)
        if method == "server/discover":
            return {
                "supportedVersions": [MODERN, *LEGACY],
                **introduction(),
                "_meta": {META + "serverInfo": SERVER_INFO},
            }
        if method == "prompts/list":
            return {"prompts": [{"name": name, "description": prompt.said} for name, prompt in PROMPTS.items()]}
        if method == "prompts/get":
            prompt = find_by_prefix(PROMPTS, as_text(request.params.get("name")))
            return {
                "messages": [{"role": "user", "content": {"type": "text", "text": f"{prompt.said}: {prompt.steps}."}}]
            }
        if method == "ping":
            return {}
        raise Error("unknown method {}", method[:80], code="no_method")

    def initialize(self, params: Json) -> Json:
        self.capabilities = as_dict(params.get("capabilities"))
        self.version = params["protocolVersion"] if params.get("protocolVersion") in LEGACY else LEGACY[0]
        return {"protocolVersion": self.version, "serverInfo": SERVER_INFO, **introduction()}

    def take_notification(self, method: str, params: Json) -> None:
        if method in ("notifications/initialized", "notifications/roots/list_changed") and "roots" in self.capabilities:
            pinned = local_folder(self.root or os.environ.get("RSI_PROJECT_ROOT", ""))
            self.roots_due = 0 if pinned else time.monotonic() + ROOTS_WAIT
            self.send({"jsonrpc": "2.0", "id": "roots", "method": "roots/list"})
        elif method == "notifications/cancelled":
            cancelled = params.get("requestId")
            self.dialogs = {token: dialog for token, dialog in self.dialogs.items() if dialog.request.id != cancelled}

    def take_response(self, identity: object, result: object) -> Json | None:
        """A legacy client's answer to what we asked: its roots, or a person's yes."""
        if identity == "roots":
            self.roots = root_uris(result)
            self.store = None
            self.release_held()
        elif dialog := self.dialogs.pop(as_text(identity), None):
            return self.answer(replace(dialog.request, answers=dialog.answers_with(result)))
        return None

    def release_held(self) -> None:
        held = self.held
        self.held = []
        self.roots_due = 0
        for reply in filter(None, map(self.answer, held)):
            self.send(reply)

    def call_tool(self, request: Request) -> Json | None:
        params = request.params
        tool = find_tool(as_text(params.get("name")))
        if self.roots_due:
            self.held.append(request)
            return None
        self.roots = self.roots or roots_in_call(params)
        capabilities = (
            as_dict(dig(params, "_meta", META + "clientCapabilities")) if request.modern else self.capabilities
        )
        if request.modern and "roots" in capabilities and self.lacks_project(params):
            return {"resultType": "input_required", "inputRequests": {"roots": {"method": "roots/list"}}}
        if request.answers is None:
            request.answers = self.answers_so_far(request, capabilities)
        return self.run_tool(tool, request)

    def lacks_project(self, params: Json) -> bool:
        """Whether to ask for roots: nothing leads to a project, and this is not the call that answers."""
        return "inputResponses" not in params and not can_be_project(find_project(self.root, self.roots))

    def answers_so_far(self, request: Request, capabilities: Json) -> dict[str, str] | None:
        """A modern client repeats its call with the answer. None if the client cannot show a form."""
        if request.modern and (dialog := self.dialogs.pop(as_text(request.params.get("requestState")), None)):
            return dialog.answers_with(dig(request.params, "inputResponses", "ok"))
        forms = capabilities.get("elicitation")
        return {} if forms == {} or "form" in as_dict(forms) else None

    def run_tool(self, tool: Operation, request: Request) -> Json | None:
        arguments = as_dict(parse_collection(request.params.get("arguments")))
        try:
            if not (self.store and self.store.workspace.exists):
                self.store = open_store(Workspace(find_project(self.root, self.roots), self.lang))
            return tool_result(perform(tool, Call(self.store, arguments, answers=request.answers)).data)
        except Question as asked:
            return self.open_dialog(request, str(asked))
        except Error as error:
            return tool_result(
                error_result(error, self.store.workspace.lang if self.store else choose_language(self.lang))
            )

    def open_dialog(self, request: Request, question: str) -> Json | None:
        token = new_id()
        self.dialogs = dict(list(self.dialogs.items())[-MAX_DIALOGS:])
        self.dialogs[token] = Dialog(request, question, time.monotonic())
        form = {"mode": "form", "message": redact(question), "requestedSchema": APPROVAL_FORM}
        ask = {"method": "elicitation/create", "params": form}
        if request.modern:
            return {"resultType": "input_required", "inputRequests": {"ok": ask}, "requestState": token}
        self.send({"jsonrpc": "2.0", "id": token, **ask})
        return None

    def patience(self) -> float:
        """Seconds to wait for a message before `idle` is due."""
        return max(self.roots_due - time.monotonic(), 0) if self.roots_due else IDLE_AFTER

    def idle(self) -> None:
        if self.roots_due:
            self.release_held()
        elif self.store and self.store.workspace.exists:
            try:
                upkeep_if_due(self.store, IDLE_UPKEEP_SECONDS)
            except Exception as error:  # a fault in upkeep must not end the server
                print(f"rsi: upkeep: {error!r}", file=sys.stderr)


def root_uris(result: object) -> list[str]:
    return [as_text(root.get("uri")) for root in as_dicts(dig(result, "roots"))]


def roots_in_call(params: Json) -> list[str]:
    """The roots that we asked for, or else the workspaces that Codex names in each call."""
    workspaces = as_dict(dig(params, "_meta", "x-codex-turn-metadata", "workspaces"))
    return root_uris(dig(params, "inputResponses", "roots")) or list(workspaces)


def tool_result(result: Json) -> Json:
    return {"content": [{"type": "text", "text": to_json(result)}], "isError": result["status"] == "error"}


def rpc_result(request: Request, result: Json) -> Json:
    if request.modern or request.method == "server/discover":
        result = {"resultType": "complete", **result}
        if request.method.endswith(("/list", "/discover")):
            result.update(ttlMs=0, cacheScope="private")
    return {"jsonrpc": "2.0", "id": request.id, "result": result}


def rpc_error(identity: object, code: int, message: str, data: Json | None = None) -> Json:
    return {"jsonrpc": "2.0", "id": identity, "error": non_empty({"code": code, "message": message, "data": data})}


def unparsed_error(line: bytes) -> Json:
    """With the request's id if one shows, since its client waits for that."""
    found = re.search(REQUEST_ID, line[:300] + line[-100:])
    reason = "not JSON" if len(line) < MAX_MESSAGE else f"longer than {MAX_MESSAGE:,} bytes"
    return rpc_error(parse_json(found[1]) if found else None, PARSE_ERROR, reason)


def nesting_error(message: object) -> Json | None:
    """A message that is too deep for what follows, which may recurse."""
    try:
        plain_json(message)
    except Error as error:
        identity = dig(message, "id")
        return rpc_error(identity if isinstance(identity, (int, str)) else None, INVALID_REQUEST, str(error))
    return None


@bare_command(Command("serve", "Run the MCP server, on stdin and stdout.", flags=[INERT_WATCH]))
def run_serve(given: Json) -> int:
    return serve(given.get("project_root", ""), given.get("lang", ""))


def serve(root: str, lang: str) -> int:
    """Serve until the input ends. A thread reads, so that silence can be used for upkeep."""
    from queue import Empty, Queue

    for name in SERVER_VARIABLES:
        if os.environ.get(name) == f"${{{name}}}":  # the host had no value to fill in
            del os.environ[name]
    Workspace(find_project(root)).read_config()  # a secret in a project's configuration stops the start
    server = Server(send_message, root, lang)
    lines: Queue[bytes] = Queue(4)
    _thread.start_new_thread(read_messages, (lines.put,))
    while True:
        try:
            line = lines.get(timeout=server.patience())
        except Empty:
            server.idle()
            continue
        if not line:
            server.release_held()
            return 0
        if line.strip():
            server.receive(line)


def send_message(message: object) -> None:
    sys.stdout.buffer.write(encode(to_json(message)) + b"\n")
    sys.stdout.buffer.flush()


def read_messages(deliver: Callable[[bytes], None]) -> None:
    """Each line of stdin, and an empty one at the end. Of a line that is too long, only the beginning."""
    with suppress(OSError), open(0, "rb", closefd=False) as stream:
        while line := stream.readline(MAX_MESSAGE):
            rest = line
            while len(rest) == MAX_MESSAGE and not rest.endswith(b"\n"):
                rest = stream.readline(MAX_MESSAGE)
            deliver(line)
    deliver(b"")


# ======================================================================================================================
# Status line: segments and quips
#
# `status_line` turns the host's JSON into one line, in bounded time whatever the size of the transcript.
# ======================================================================================================================

# ---- What the host says ----------------------------------------------------------------------------------------------

USUAL_WINDOW = 200_000  # tokens, where the host does not say
LARGE_WINDOW = 1_000_000
CONTEXT_KEYS = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")


@record
class Session:
    """The host's JSON, read once. A figure that it does not give is 0, or None where 0 would mean something."""

    id: str = ""
    model: str = ""
    folders: list[str] = []
    transcript: str = ""
    cost: float = 0
    minutes: float = 0
    width: float = 0
    window: float = USUAL_WINDOW
    percent_used: float | None = None
    context_tokens: float = 0  # in the last request
    total_input: float = 0
    total_output: float = 0


def read_session(payload: Json) -> Session:
    model = payload.get("model")
    context = as_dict(payload.get("context_window"))
    usual = LARGE_WINDOW if payload.get("exceeds_200k_tokens") is True else USUAL_WINDOW
    remaining = as_number(context.get("remaining_percentage"))
    usage = context.get("current_usage")  # one number, or its parts
    return Session(
        id=text_in(payload.get("session_id")),
        model=text_in(dig(model, "display_name") or dig(model, "id") or model),
        folders=[text_in(payload.get("cwd")), text_in(dig(payload, "workspace", "current_dir"))],
        transcript=text_in(payload.get("transcript_path")),
        cost=as_amount(dig(payload, "cost", "total_cost_usd")),
        minutes=as_amount(dig(payload, "cost", "total_duration_ms")) / 60_000,
        width=as_amount(payload.get("render_width_chars")) or number_variable("COLUMNS"),
        window=max(as_amount(context.get("context_window_size")), 0) or usual,
        percent_used=as_number(context.get("used_percentage")) if remaining is None else 100 - remaining,
        context_tokens=as_amount(usage) or sum(as_amount(dig(usage, key)) for key in CONTEXT_KEYS),
        total_input=as_amount(context.get("total_input_tokens")),
        total_output=as_amount(context.get("total_output_tokens")),
    )


def number_variable(name: str) -> float:
    return as_amount(os.environ.get(name))


@record
class LineOptions:
    root: str = ""
    lang: str = ""
    style: str = ""
    no_rsi: bool = False
    no_quip: bool = False
    plain: bool = False


# ---- Counting, and what we keep --------------------------------------------------------------------------------------

LINE_STATE_FILE = "state/statusline_quips.json"  # in the user's folder
KEPT_SESSIONS = 20
CATCH_UP_SECONDS = 0.2  # that one render spends on a file that is new to it
CATCH_UP_BYTES = 1_000_000  # read at a time
RECENT_MESSAGES = 100
FIRST_STEP_BACK = 65_536  # bytes from the end of the log at which to look first for the start of today


@record
class TokenUse:
    sent: float
    made: float
    cached: float


@record
class DailyUse:
    recalls: float = 0
    adopted: float = 0
    dismissed: float = 0


@record
class Tally:
    """What has been counted of a transcript or of the event log, and how far."""

    source: str = ""
    offset: int = 0
    totals: list[float] = []  # the fields of a TokenUse or a DailyUse
    recent: Json = {}  # the last contribution of each recent message, because a later row may repeat and correct it
    context: float = 0.0  # tokens

    def add(self, key: str, use: TokenUse | DailyUse) -> None:
        amounts = list(vars(use).values())
        nothing = [0.0] * len(amounts)
        counted = self.recent.pop(key, nothing)
        self.totals = [
            total + new - old for total, new, old in zip(self.totals or nothing, amounts, counted, strict=True)
        ]
        if key:
            self.recent[key] = amounts
            if len(self.recent) > RECENT_MESSAGES:
                del self.recent[next(iter(self.recent))]

    def catch_up(self, path: str, count: Callable[[Tally, bytes], None]) -> bool:
        """Count what is new, for a bounded time. True once the end is reached."""
        deadline = time.monotonic() + CATCH_UP_SECONDS
        while self.offset < file_size(path):
            if time.monotonic() > deadline:
                return False
            rows, offset = read_rows(path, self.offset, CATCH_UP_BYTES)
            for row in rows:
                count(self, row)
            if offset == self.offset:
                break
            self.offset = offset
        return True


@record
class LineState:
    """What is kept between two renders of one conversation."""

    usage: Tally = Tally()  # of its transcript
    events: Tally = Tally()  # of the event log
    quip: str = ""
    bucket: int = 0  # the span of time for which the quip was drawn,
    lang: str = ""  # in this language,
    setting: str = ""  # and from this style and file
    recent: list[int] = []  # checksums of the quips that were shown


def saved_line_states() -> Json:
    try:
        return as_dict(dig(parse_json(read_bytes(os.path.join(user_folder(), LINE_STATE_FILE))), "sessions"))
    except (Error, OSError):
        return {}


def save_line_state(key: str, state: LineState) -> None:
    """Each conversation's state is an entry of one file, rewritten under a lock."""
    path = os.path.join(user_folder(), LINE_STATE_FILE)
    with suppress(Error, OSError), locked(f"{path}.lock", 0.1):
        states = [*without(saved_line_states(), key).items(), (key, to_saved(state))]
        write_file(path, to_json({"version": 1, "sessions": dict(states[-KEPT_SESSIONS:])}), durable=False)


def tally_of(tally: Tally, path: str, label: str = "") -> Tally:
    """The saved tally, unless the file has been replaced since."""
    source = f"{os.stat(path).st_ino} {crc32(os.fsencode(path))} {label}"
    return tally if tally.source == source and 0 <= tally.offset <= file_size(path) else Tally(source)


def count_usage(tally: Tally, line: bytes) -> None:
    if b'"usage"' not in line and b"compact_boundary" not in line:
        return
    row = as_dict(parse_json(line))
    if row.get("subtype") == "compact_boundary":
        tally.context = as_number(dig(row, "compactMetadata", "postTokens")) or 0.0
    elif usage := as_dict(dig(row, "message", "usage") or row.get("usage")):
        made, sent, read, written = (max(as_amount(usage.get(key)), 0) for key in ("output_tokens", *CONTEXT_KEYS))
        tally.add(as_text(dig(row, "message", "id")), TokenUse(sent, made, read + written))
        if not row.get("isSidechain"):
            tally.context = sent + read + written or tally.context


def token_use(session: Session, state: LineState) -> tuple[str, float | None]:
    """The token segment's text, and the size of the context as the transcript tells it."""
    reported = session.total_input + session.total_output
    text = f"tokens ≈{short_number(reported)}" if reported > 0 else ""
    path = session.transcript
    if not file_size(path):
        return text, None
    try:
        tally = tally_of(state.usage, path)
        exact = tally.catch_up(path, count_usage)
        state.usage = tally
        if tally.totals:
            use = TokenUse(*tally.totals)
            text = f"in {short_number(use.sent)} · out {short_number(use.made)} · cache {short_number(use.cached)}"
            text = text if exact else "≈" + text
        if not exact:  # the context is in the last rows, and needs no catching up
            tally = Tally(offset=max(file_size(path) - CATCH_UP_BYTES, 0))
            tally.catch_up(path, count_usage)
    except OSError:
        return text, None
    return text, tally.context if tally.totals or tally.context else None


def short_number(value: float) -> str:
    """At most four digits: 999,960 is 1M."""
    for least, scale, unit in ((999.95e6, 1e9, "B"), (999_950, 1e6, "M"), (1000, 1e3, "k")):
        if value >= least:
            return f"{value / scale:.1f}".removesuffix(".0") + unit
    return f"{value:.1f}".removesuffix(".0")


def context_left(session: Session, in_transcript: float | None) -> float | None:
    """In percent. `in_transcript` is None if that has no figure, and 0 if it has had none since a compaction."""
    forced_window = max(number_variable("RSI_STATUSLINE_CTX_WINDOW"), 0)
    tokens = session.context_tokens or (session.total_input if in_transcript is None else in_transcript)
    used = session.percent_used
    if tokens and (not used or forced_window):  # some providers report zeros
        used = 100 * tokens / (forced_window or session.window)
    elif used is None:
        return None
    elif forced_window:
        used *= session.window / forced_window
    return max(0, min(100 - used, 100))


def todays_use(workspace: Workspace, state: LineState, now: float) -> DailyUse:
    """Since local midnight."""
    path = workspace.path(EVENTS_FILE)
    if not file_size(path):
        return DailyUse()
    midnight = log_time(time.mktime((*time.localtime(now)[:3], 0, 0, 0, 0, 0, -1)))
    tally = tally_of(state.events, path, midnight)
    tally.offset = tally.offset or offset_before(path, midnight)
    tally.catch_up(path, partial(count_use, midnight))
    state.events = tally
    return DailyUse(*tally.totals)


def offset_before(path: str, when: str) -> int:
    """A place in the log shortly before this time. That is near the end, so step back until an older event shows."""
    step = FIRST_STEP_BACK
    while step < file_size(path):
        rows, offset = read_rows(path, file_size(path) - step, 4096)
        if len(rows) > 1 and "" < logged_time(rows[-1]) < when:
            return offset
        step *= 2
    return 0


def count_use(since: str, tally: Tally, line: bytes) -> None:
    if logged_time(line) < since:
        return
    entry = read_log_entry(parse_json(line))
    judged = DailyUse(adopted=float(entry.verdict > 0), dismissed=float(entry.verdict < 0))
    if entry.kind == "recall":
        tally.add("", replace(judged, recalls=1))
    elif entry.kind == "feedback":
        tally.add(entry.token, judged)


# ---- Quips -----------------------------------------------------------------------------------------------------------

# Each style, and the themes from which it draws.
STYLES = {
    "mixed": "core motto kudos fortune geek dry healing food cat game hype slack offwork weather",
    "serious": "core motto",
    "buddy": "core healing",
    "healing": "core healing cat food weather offwork",
    "geek": "core geek dry game motto slack",
    "lucky": "core fortune hype kudos",
}
# The regular pool, and one for each scene, with how often it is drawn from while that scene holds.
POOL_WEIGHTS = {"regular": 5, "context_low": 5, "rest": 4, "late_night": 3, "morning": 2, "praise": 3}
RECENT_QUIPS = 300  # that are not shown again
QUIP_SECONDS = 45
REST_MINUTES = 45
LOW_CONTEXT = 15  # percent
PRAISED_RATIO = 9  # memories adopted for each that was dismissed
PRAISED_RECALLS = 3  # today, of which nine in ten were adopted
QUIP_LENGTHS = {"zh": 40, "en": 80}
LEAST_POOL = 10
QUIP_GUIDE = (
    'Fill each pool with 10 or more entries such as {"zh": "…", "en": "…", "theme": "cat"}. A pool that is not empty '
    "replaces the built-in one. Keep them short (zh 40 characters, en 80), kind and funny; write each language in its own "
    "idiom, not as a translation; never mock the reader. Only `regular` has themes, and an entry without one suits every "
    "style. The other pools are scenes: context_low (15% or less), rest (a long session), late_night (23-06), morning "
    "(06-11), praise (high adoption). Check with: python rsi.py statusline --validate-quips. Themes: "
)

# Each theme of the regular pool and each scene, with a quip a line. {a|b} is a template: each choice on the English side
# goes with the same choice on the Chinese side.
QUIPS = {
    "core": """
I took notes, so you get to say it just once. ¦ 你只管说一遍，剩下的我来记。
New chat, same house rules. ¦ 对话是新的，规矩是老的。
The goldfish era is over. ¦ 七秒记忆的日子到头了。
That pothole has a signpost now. ¦ 那个坑，已经插上牌子了。
Small steps. They reverse well. ¦ 小步走，回头路也好走。
Read the error. It wrote to you personally. ¦ 报错都写脸上了，看它一眼吧。
The repo remembers, so you can go to lunch. ¦ 仓库记着呢，你安心去吃饭。
Future you is reading this diff. Wave. ¦ 半年后的你正在看这段代码，打个招呼。
Only brand-new mistakes from here on. ¦ 从今往后，只犯新鲜的错。
Agents come and go. The Markdown stays. ¦ 铁打的仓库，流水的智能体。
{Before you merge|When in doubt|While it builds|Between two ideas|One for the road}: {read the diff once|run the tests|write down the why|make it smaller|try the empty input}. ¦ {合并之前|拿不准时|趁着在构建|思路间隙|临走之前}，{把改动读一遍|跑一下测试|把原因记下来|试着再改小点|试试空输入}。
""",  # noqa: E501
    "motto": """
Measure twice, migrate once. ¦ 三思而后迁移。
Deleted code has a perfect safety record. ¦ 删掉的代码从不出事。
Name it well and skip the comment. ¦ 名字起得好，注释写得少。
Boring code sleeps through the night. ¦ 代码越朴素，夜里越踏实。
First reproduce. Then have opinions. ¦ 没有复现，就没有发言权。
A backup is a rumour until you restore it. ¦ 没恢复过的备份，只能算传说。
One commit, one idea. ¦ 一次提交，只办一件事。
Clever is a loan. Clear is cash. ¦ 炫技一时爽，维护泪两行。
""",
    "kudos": """
That name was so good the comment resigned. ¦ 这名字起得，注释都下岗了。
Your rubber duck speaks highly of you. ¦ 小黄鸭在外面逢人就夸你。
The linter looked twice and found nothing to say. ¦ 检查器看了三遍，愣是没挑出刺。
This diff could hang in a hallway. ¦ 这个 diff 建议裱起来。
You read the docs. Word is getting around. ¦ 你居然看了文档，事迹已经传开了。
For once, git blame is giving credit. ¦ git blame 头一回用来表扬人。
Edge cases cross the street when they see you. ¦ 边界条件见了你都绕道走。
Somebody will inherit this and feel lucky. ¦ 接你班的人，上辈子积了德。
""",
    "fortune": """
A tall, dark stack trace will explain everything. ¦ 今日有贵人相助，贵人姓日志。
You will find it in the file you ruled out. ¦ 众里寻它千百度，bug 就在你排除处。
Lucky number: 0. As an exit code. ¦ 今日幸运数字：退出码 0。
An old TODO is about to come true. ¦ 掐指一算，有条 TODO 今日圆满。
Your branches are compatible. Merge soon. ¦ 两个分支八字相合，宜早日合并。
Mercury is in rebase. ¦ 水逆而已，rebase 一下就顺了。
The cookie says: clear the other cookies. ¦ 上上签：清一下缓存，万事大吉。
A long journey awaits, mostly through node_modules. ¦ 命中有远行，方向 node_modules。
Good day to {write a test|delete dead code|read the logs|ask early|rename things|take a walk|finish one thing|update the docs}; bad day to {force-push|guess|rewrite it all|edit prod by hand|say "quick fix"|skip lunch|upgrade everything|argue about tabs}. ¦ 今日宜{补测试|删旧代码|看日志|早点问|起好名字|散步|收尾|更新文档}，忌{强推|靠猜|推倒重来|手改线上|说“很快就好”|不吃午饭|全量升级|争论缩进}。
""",  # noqa: E501
    "geek": """
My top ten bugs: all eleven are off by one. ¦ 我的十大 bug，一共十一个，全是差一。
The regex works. Nobody make eye contact. ¦ 正则跑通了，大家别出声。
It is not DNS. (Check DNS.) ¦ 肯定不是缓存的问题。（去清缓存。）
I am 0.30000000000000004 sure about floats. ¦ 对浮点数，我有 0.30000000000000004 的把握。
condition. I think we have a race ¦ 了问题出发并像好。
The heisenbug is fine as long as you watch. ¦ 一加日志就正常，这 bug 还挺害羞。
My base case is running late. So is its base case. ¦ 从前有座山，山里有个栈溢出。
It will be done by noon, in some time zone. ¦ 今天一定做完，时区另议。
""",
    "dry": """
The temporary fix has applied for a pension. ¦ 那个临时方案，快到退休年龄了。
The estimate was a lovely piece of fiction. ¦ 排期写得很好，建议投稿科幻杂志。
The comment and the code have grown apart. ¦ 注释和代码，已分居多年。
utils.py is accepting all applicants. ¦ utils 海纳百川，有容乃大。
The flaky test is exploring its options. ¦ 这条测试过不过，主要看心情。
Just one small change, said the forty files. ¦ 就改一行。另外四十个文件笑了。
The requirements are stable between meetings. ¦ 需求很稳定，两次会议之间从不变。
final_v2 has announced a sequel. ¦ “最终版”宣布推出续集。
""",
    "healing": """
Your shoulders are not earrings. Let them down. ¦ 肩膀快挂到耳朵上了，放下来吧。
Stuck is what thinking feels like from inside. ¦ 卡住的时候，脑子其实在后台编译。
The test failed. You did not. ¦ 红的是测试，又不是你。
Everyone looks that flag up. Every time. ¦ 这个参数谁都得现查，真的。
Half done is a real amount of done. ¦ 做了一半，也是实打实的一半。
Breathe in. The cursor is happy to blink alone. ¦ 喘口气，光标自己闪一会儿没事的。
git has your back. Try the silly idea. ¦ 有 git 兜底，放心折腾。
Today's mess is next month's anecdote. ¦ 今天的一团乱麻，是下个月的下饭段子。
""",
    "food": """
Spaghetti is better in a bowl. ¦ 面条还是放碗里好，别放代码里。
Let the design rise. Do not poke it. ¦ 方案跟面团一样，得醒一醒。
Your coffee has reached room temperature. Again. ¦ 你的茶又凉了，这是第三回。
Some bugs are just hunger in a costume. ¦ 没有一顿火锅解决不了的 bug。
This function has more layers than lunch. ¦ 这函数的层数，千层饼看了都服。
Syntactic sugar does not count as dessert. ¦ 语法糖不顶饿。
Low heat, frequent commits. ¦ 小火慢炖，勤翻勤提交。
Lunch: the hardest open problem in computing. ¦ 计算机界头号难题：中午吃什么。
""",
    "cat": """
The cat tests gravity daily. Be that thorough. ¦ 猫每天都给重力做回归测试。
If it fits in a container, the cat ships. ¦ 猫是最早用上容器的。
Nine lives, and still she keeps backups. ¦ 猫有九条命，照样做备份。
The cat proposes: jjjjjjjjjk;;;; ¦ 猫提交了一行：jjjjjjjk;;;
A warm laptop is a deployment target. ¦ 电脑一发热，猫就上线了。
The cat caught a bug and left it on your pillow. ¦ 猫抓到一只 bug，放你枕头上了。
Sixteen hours of sleep, zero incidents. ¦ 猫一天睡十六小时，零事故。
She wants the door open. And closed. A true client. ¦ 又要开门又不出去，猫很懂甲方。
The cat {sat on|sniffed|stared at|licked|walked across|pawed at} your {diff|test plan|stack trace|roadmap|changelog|design doc}. Approved. ¦ 猫{坐了坐|闻了闻|审视了|舔了舔|踩了一遍|扒拉了两下}你的{改动|测试计划|报错|路线图|更新日志|设计稿}，批了。
""",  # noqa: E501
    "game": """
Commit before the boss room. ¦ 前方 Boss，先存档。
The bug has a second phase. Naturally. ¦ 这 bug 居然还有二阶段。
Side quest accepted: fix the build first. ¦ 触发支线任务：先把环境装好。
Inventory full. Close some tabs. ¦ 背包已满，请丢弃一些标签页。
You respawn at the last green commit. ¦ 你已在上一个绿色提交处复活。
Legacy code: no map, great loot. ¦ 祖传代码副本：没地图，爆率高。
Achievement: it passed, and you know why. ¦ 达成成就：跑通了，而且知道为什么。
Co-op mode: you steer, the agent types. ¦ 双排中：你指挥，智能体输出。
Loot: a {rare|legendary|slightly cursed|well-worn|glowing|hand-me-down|suspiciously cheap} {unit test|one-liner|shell alias|regex|breakpoint|Makefile|code comment}. ¦ 掉落：{稀有的|传说级的|略带诅咒的|盘出包浆的|闪闪发光的|祖传的|便宜得可疑的}{单元测试|单行脚本|命令别名|正则|断点|构建脚本|注释}。
""",  # noqa: E501
    "hype": """
The backlog just heard your footsteps. ¦ 待办列表听见你的脚步声了。
The keyboard is warmed up and so are you. ¦ 键盘已热身，就等你开大。
Today the bug has a you problem. ¦ 今天该发愁的是 bug。
Green ticks, as far as the eye can see. ¦ 冲，前方一路绿灯。
Somebody cue the montage music. ¦ 属于你的 BGM 已经响起来了。
One more test and they name a branch after you. ¦ 再过一条测试，就能载入 git 史册。
The fans are spinning. They are your fans. ¦ 听，风扇都在为你欢呼。
Main is ready for its close-up. ¦ 主干已铺好红毯，请合入。
""",
    "slack": """
Staring out of the window is a design review. ¦ 看窗外不叫发呆，叫架构评审。
The agent is working. You are supervising. Hard. ¦ 智能体在干活，你在战略性摸鱼。
Lazy evaluation is a respected technique. ¦ 这不是拖延，是惰性求值。
A fourth glass of water? What an athlete. ¦ 第四次去接水，步数遥遥领先。
Changing the theme counts as infrastructure. ¦ 换个配色，也算基础建设。
Idle is a state. It has its own diagram box. ¦ CPU 都有空闲进程，你也可以有。
Waiting for CI is a skilled trade. ¦ 等 CI 也是一门手艺。
Three hours automating a two-minute job. Bliss. ¦ 花三小时自动化两分钟的活，值。
""",
    "offwork": """
The bug will keep. It has nowhere to be. ¦ bug 跑不了，末班车会跑。
Push, close the lid, become a person. ¦ 推送，合盖，变回人类。
The fix is waiting for you in the shower. ¦ 答案在回家的路上等你。
Leave one failing test as a bookmark. ¦ 留条红测试，当明天的书签。
Your sofa has requested your review. ¦ 沙发向你发起了合并请求。
Friday deploy? Monday is free, I checked. ¦ 周五上线？我看周一也是好日子。
Graceful shutdown works on people too. ¦ 人也需要优雅退出。
Outside has shipped a sunset. ¦ 窗外刚上线了晚霞，限时体验。
""",
    "weather": """
The cloud is down. The sky is unaffected. ¦ 云挂了，天还好好的。
Good weather for staying in and typing. All of it. ¦ 不管啥天气，都适合写代码。
A warm front is moving in from the laptop. ¦ 受笔记本影响，桌面局部升温。
Brain fog should lift after coffee. ¦ 脑内有雾，预计咖啡后消散。
Code freeze tonight. Bring the branches in. ¦ 今夜封版降温，记得收分支。
It is raining logs. Take a grep. ¦ 日志下大了，出门带上 grep。
Scope is expected to creep inland. ¦ 需求正在海面加强，请关好门窗。
After the storm, a very small diff. ¦ 风雨过后，diff 只有一行。
Forecast: {scattered warnings|patchy tests|light refactoring|heavy meetings|gusts of inspiration|drifting deadlines}, {clearing by lunch|then a green build|with sunny commits later|calm by merge time|and a rainbow at review}. ¦ 今日{局部有警告|测试时红时绿|有小到中重构|会议偏多|有阵性灵感|排期飘忽}，{午后转晴|随后构建转绿|傍晚有零星提交|合并前风力减弱|评审时可见彩虹}。
""",  # noqa: E501
    "context_low": """
Context is down to crumbs. Time to compact. ¦ 上下文见底了，压缩一下吧。
Any last words? I can put them in .rsi. ¦ 还有什么要交代的，我记进仓库。
The suitcase will not close. Compact it. ¦ 行李箱快合不上了，该压一压了。
Fuel light is on. Next exit: a new chat. ¦ 油灯亮了，前方服务区：新对话。
We are writing in the margins now. ¦ 纸写满了，现在写的是页边。
Wrap it up while we recall how it began. ¦ 趁还记得开头，收个尾吧。
""",
    "rest": """
Your spine has opened a ticket. ¦ 你的腰提了个工单，优先级最高。
Stand up. The chair needs some alone time. ¦ 起来走走，椅子也想静静。
Blink. Lovely. Now the other eye. ¦ 眨眨眼，眼睛不是常亮屏。
You are a water-cooled system. Top up. ¦ 你是水冷机型，该加水了。
Look at something with no pixels in it. ¦ 看点没有像素的东西吧。
Five minutes off. I will watch the cursor. ¦ 歇五分钟，光标我替你看着。
""",
    "late_night": """
Midnight genius needs a morning reviewer. ¦ 深夜的神来之笔，天亮记得复查。
Even the cron jobs are whispering. ¦ 这个点，连定时任务都轻手轻脚。
Your pillow has a very good debugger. ¦ 枕头是最好的调试器。
The moon is on call. You can go. ¦ 月亮在值班，你可以睡了。
"One last run" was six runs ago. ¦ “最后再跑一次”，这是第六次。
Sleep: the original turn it off and on again. ¦ 睡一觉，就是人类的重启试试。
""",
    "morning": """
Morning. Yesterday's bug looks smaller already. ¦ 早，昨天的 bug 今天看着小多了。
Cold start. Be gentle with the human. ¦ 人类冷启动中，请稍候。
Pull first. Then pour. ¦ 先拉代码，再泡茶。
Zero bugs written today. Strong start. ¦ 今日 bug 产量为零，开局完美。
Breakfast is a required dependency. ¦ 早饭是必选依赖，不能跳过。
The early bird gets the empty CI queue. ¦ 早起的鸟儿，CI 不排队。
""",
    "praise": """
You keep taking my notes. I am blushing in ANSI. ¦ 条条都被采纳，怪不好意思的。
We are finishing each other's functions. ¦ 这默契，都快共用一个栈了。
Cache hit after cache hit. What a day. ¦ 次次命中，缓存看了都羡慕。
Told once, done right. Frame it. ¦ 说一遍就做对，值得发朋友圈。
The memory is earning its disk space. ¦ 这点硬盘空间，花得真值。
Well taught. I take a little of the credit. ¦ 主要是你教得好。
""",
}


@record
class Quip:
    text: str
    theme: str = ""  # none suits every style


def quips_file() -> str:
    return os.path.join(user_folder(), "quips.json")


def built_in_quips(lang: str) -> dict[str, list[Quip]]:
    pools: dict[str, list[Quip]] = defaultdict(list)
    for name, lines in QUIPS.items():
        for line in lines.strip().splitlines():
            choices = [part.split("|") for part in re.split("[{}]", translate(lang, line))]
            for parts in product(*choices):
                if name in POOL_WEIGHTS:
                    pools[name].append(Quip("".join(parts)))
                else:
                    pools["regular"].append(Quip("".join(parts), name))
    return pools


def users_quips(lang: str) -> dict[str, list[Quip]]:
    """The pools that have anything in this language."""
    pools: dict[str, list[Quip]] = defaultdict(list)
    with suppress(Error, OSError):
        for name, entries in as_dict(dig(read_json(quips_file()), "pools")).items():
            for entry in as_dicts(entries):
                if text_in(entry.get(lang)).strip():
                    pools[name].append(Quip(text_in(entry[lang]), theme_of(entry)))
    return pools


def theme_of(entry: object) -> str:
    return as_text(dig(entry, "theme")).strip().lower()


def quip_pools(style: str, lang: str, scenes: list[str]) -> dict[str, list[str]]:
    """The texts that may be drawn now. A pool of the user's replaces ours, the templates included."""
    pools = built_in_quips(lang) | users_quips(lang)
    themes = ["", *STYLES[style].split()]
    pools["regular"] = [quip for quip in pools["regular"] if quip.theme in themes] or pools["regular"]
    return {name: [quip.text for quip in pools[name]] for name in ("regular", *scenes)}


def current_scenes(session: Session, left: float | None, use: DailyUse, now: float) -> list[str]:
    hour = time.localtime(now).tm_hour
    rest_after = as_number(os.environ.get("RSI_STATUSLINE_REST_MINUTES"))
    holds = {
        "context_low": left is not None and left <= LOW_CONTEXT,
        "rest": 0 < (REST_MINUTES if rest_after is None else rest_after) <= session.minutes,
        "late_night": hour >= 23 or hour < 6,
        "morning": 6 <= hour < 11,
        "praise": use.recalls >= PRAISED_RECALLS and use.adopted > 0 and use.adopted >= PRAISED_RATIO * use.dismissed,
    }
    return [scene for scene, applies in holds.items() if applies]


def current_quip(state: LineState, style: str, lang: str, scenes: list[str], seed: str, now: float) -> str:
    """Steady within its time. The draw is seeded, so it is steady even where no state can be kept."""
    bucket = int(now // max(number_variable("RSI_STATUSLINE_QUIP_SECONDS") or QUIP_SECONDS, 0.001))
    setting = f"{style} {file_signature(quips_file())}"
    if not state.quip or (state.bucket, state.lang, state.setting) != (bucket, lang, setting):
        recent = [mark for mark in state.recent if isinstance(mark, int)]
        state.quip = draw_quip(quip_pools(style, lang, scenes), recent, f"{bucket} {seed}")
        mark = crc32(encode(state.quip))
        state.recent = [*(old for old in recent if old != mark), mark][-RECENT_QUIPS:]
        state.bucket = bucket
        state.lang = lang
        state.setting = setting
    return state.quip


def draw_quip(pools: dict[str, list[str]], recent: list[int], seed: str) -> str:
    """One that was not shown lately; if all were, the one that was shown longest ago."""
    shown = set(recent)
    weighted = []
    for name, texts in pools.items():
        if fresh := [text for text in texts if crc32(encode(text)) not in shown]:
            weighted += [fresh] * POOL_WEIGHTS[name]
    if not weighted:
        every = [text for texts in pools.values() for text in texts]
        return min(every, key=lambda text: recent.index(crc32(encode(text))))
    draw = crc32(encode(seed)) * 2654435761 >> 16  # Knuth's multiplier spreads the checksums of like seeds
    rest, pool = divmod(draw, len(weighted))
    return weighted[pool][rest % len(weighted[pool])]


@record
class QuipFault:
    level: str  # "error" or "warning"
    place: str
    problem: str


def quip_faults(path: str) -> Iterator[QuipFault]:
    pools = dig(read_json(path), "pools")
    if not isinstance(pools, dict):
        raise Error('{}: absent, or without a "pools" object ¦ {}：文件不存在，或缺少 "pools" 对象', path)
    seen: dict[str, str] = {}  # the pool of each text
    for name, entries in pools.items():
        if not isinstance(entries, list):
            yield QuipFault("error", name, "not a list ¦ 不是列表")
            continue
        if name not in POOL_WEIGHTS or 0 < len(entries) < LEAST_POOL:
            yield QuipFault("warning", name, "an unknown pool, or under 10 entries ¦ 未知的池，或少于 10 条")
        for number, entry in enumerate(entries, 1):
            for level, problem in entry_faults(entry, name, seen):
                yield QuipFault(level, f"{name} #{number}", problem)


def entry_faults(entry: object, pool: str, seen: dict[str, str]) -> Iterator[tuple[str, str]]:
    texts = {lang: text_in(dig(entry, lang)).strip() for lang in QUIP_LENGTHS}
    if not has_chinese(texts["zh"]):
        yield "error", "zh must hold Chinese ¦ zh 必须含中文"
    if not texts["en"] or has_chinese(texts["en"]):
        yield "error", "en must hold text without Chinese ¦ en 不能为空或含中文"
    if also_in := [seen[text] for text in seen.keys() & texts.values()]:
        yield "error" if pool in also_in else "warning", "a duplicate ¦ 重复"
    if len(texts["zh"]) > QUIP_LENGTHS["zh"] or len(texts["en"]) > QUIP_LENGTHS["en"]:
        yield "warning", "too long ¦ 过长"
    if theme_of(entry) not in ("", *STYLES["mixed"].split()):
        yield "warning", "an unknown theme ¦ 未知主题"
    seen.update(dict.fromkeys(filter(None, texts.values()), pool))


# ---- The line --------------------------------------------------------------------------------------------------------

RED = 31
GREEN = 32
YELLOW = 33
MAGENTA = 35
CYAN = 36
GREY = 90
AMPLE_CONTEXT = 40  # percent
SEPARATOR = " │ "
LEAST_USEFUL_FIRST = ("quip", "tokens", "cost", "review", "rsi", "model")


@record
class Segment:
    icon: str
    text: str  # none if there is no data
    colour: int


def status_line(data: bytes, options: LineOptions, now: float) -> str:
    """One line, whatever comes in."""
    session = read_session(as_dict(parse_json(decode(data))))
    key = session.id[:80]
    state = from_saved(LineState, saved_line_states().get(key))
    before = to_json(to_saved(state))
    try:
        segments = line_segments(session, options, state, now)
    except (TypeError, ValueError, IndexError):  # a state that is damaged within
        state = LineState()
        segments = line_segments(session, options, state, now)
    if to_json(to_saved(state)) != before:
        save_line_state(key, state)
    return render_segments(segments, session.width if session.width > 0 else math.inf, options.plain) or "rsi.py"


def line_segments(session: Session, options: LineOptions, state: LineState, now: float) -> dict[str, Segment]:
    """In the order in which they are shown."""
    root = next(project_roots(options.root, [*session.folders, current_folder()]), current_folder())
    workspace = Workspace(root, options.lang)
    lang = workspace.lang
    tokens, in_context = token_use(session, state)
    left = context_left(session, in_context)
    use = DailyUse()
    waiting = 0
    if workspace.exists and not options.no_rsi:
        with suppress(Error, OSError):
            use = todays_use(workspace, state, now)
            waiting = count_waiting(workspace)
    quip = ""
    if not options.no_quip:
        scenes = current_scenes(session, left, use, now)
        quip = current_quip(state, chosen_style(workspace, options), lang, scenes, session.id, now)
    return {
        "model": Segment("🧠 ", one_line(session.model, 40), CYAN),
        "context": context_segment(lang, left),
        "tokens": Segment("⛽ ", tokens, GREY),
        "cost": Segment("💰 ", f"${session.cost:.2f}" if session.cost > 0 else "", GREY),
        "rsi": Segment("🐾 ", use_text(lang, use), GREY),
        "review": Segment("📥 ", translate(lang, "{} to review ¦ 待审 {}", waiting) if waiting else "", YELLOW),
        "quip": Segment("", one_line(quip, 100), MAGENTA),
    }


def chosen_style(workspace: Workspace, options: LineOptions) -> str:
    """The first that exists, of the flag's, the variable's and the configured one."""
    names = [options.style, os.environ.get("RSI_STATUSLINE_STYLE", "")]
    with suppress(Error, OSError):
        names.append(workspace.config["statusline_style"])
    return next((name.lower() for name in names if name.lower() in STYLES), "mixed")


def context_segment(lang: str, left: float | None) -> Segment:
    if left is None:
        return Segment("", "", GREY)
    segment = Segment("📊 ", translate(lang, "ctx left {:.0f}% ¦ 上下文余 {:.0f}%", left), GREEN)
    if left <= AMPLE_CONTEXT:
        segment.colour = RED if left <= LOW_CONTEXT else YELLOW
    return segment


def use_text(lang: str, use: DailyUse) -> str:
    judged = use.adopted + use.dismissed
    if not (use.recalls or judged):
        return ""
    text = translate(lang, "RSI recalls {:.0f} ¦ RSI 召回 {:.0f}", use.recalls)
    if judged:
        text += translate(lang, " · adopted {:.0%} ¦  · 采纳 {:.0%}", use.adopted / judged)
    return text


def render_segments(segments: dict[str, Segment], width: float, plain: bool) -> str:
    """`plain` leaves out icons and colours."""
    texts = {name: part.text if plain else part.icon + part.text for name, part in segments.items() if part.text}
    texts = fit_width(texts, width)
    if plain or os.environ.get("NO_COLOR"):
        return SEPARATOR.join(texts.values())
    return SEPARATOR.join(f"\x1b[{segments[name].colour}m{text}\x1b[0m" for name, text in texts.items())


def fit_width(texts: dict[str, str], width: float) -> dict[str, str]:
    """Drop the least useful segments, and cut the last one if even that is too wide."""
    for name in LEAST_USEFUL_FIRST:
        if len(texts) > 1 and display_width(SEPARATOR.join(texts.values())) > width:
            texts.pop(name, "")
    for name in texts:
        while display_width(texts[name]) > max(width, 1):
            texts[name] = texts[name][:-2] + "…"
    return texts


def display_width(text: str) -> int:
    from unicodedata import combining, east_asian_width

    return sum(2 if east_asian_width(char) in "WF" else 1 for char in text if not combining(char))


# ---- The command -----------------------------------------------------------------------------------------------------


@bare_command(
    Command(
        "statusline",
        "Print the status line for the host's JSON on stdin.",
        flags=[
            Choice("style", "the kind of quips", choices=tuple(STYLES)),
            Flag("no_rsi", "leave out today's recalls and what waits for review"),
            Flag("no_quip", "leave out the quip"),
            Flag("plain", "no icons and no colours"),
            Flag("preview", "show each style"),
            Flag("init_quips", "write ~/.rsi/quips.json, for an agent to fill"),
            Text("validate_quips", "check that file, or another if a VALUE is given; exit 1 on an error"),
        ],
        epilogue=(
            "Variables: RSI_LANG, RSI_STATUSLINE_STYLE, RSI_STATUSLINE_CTX_WINDOW, RSI_STATUSLINE_QUIP_SECONDS (45),\n"
            "RSI_STATUSLINE_REST_MINUTES (45; 0 is off), NO_COLOR, COLUMNS."
        ),
        tolerant=True,
    )
)
def run_statusline(given: Json) -> int:
    options = LineOptions(
        root=given.get("project_root", ""),
        lang=given.get("lang", ""),
        style=given.get("style", ""),
        no_rsi="no_rsi" in given,
        no_quip="no_quip" in given,
        plain="plain" in given,
    )
    lang = language_outside(options.lang)
    failed = False
    try:
        if "validate_quips" in given:
            text, failed = validation_report(given["validate_quips"] or quips_file(), lang)
        elif "init_quips" in given:
            text = init_quips()
        elif "preview" in given:
            text = style_preview(options)
        else:
            text = status_line(read_stdin(), options, time.time())
    except Exception as error:  # a host shows whatever is printed, so a fault gets a harmless line
        failed = "validate_quips" in given
        text = one_line(translate(lang, "error: {}", error)) if failed or "init_quips" in given else "rsi.py"
    sys.stdout.buffer.write(encode(text + "\n"))
    return 1 if failed else 0


def validation_report(path: str, lang: str) -> tuple[str, bool]:
    """The text, and whether there is an error."""
    faults = list(quip_faults(path))
    lines = [
        f"{fault.level}: {one_line(translate(lang, '{}: {} ¦ {}：{}', fault.place, translate(lang, fault.problem)))}"
        for fault in faults
    ]
    failed = any(fault.level == "error" for fault in faults)
    return "\n".join(lines if failed else [*lines, "ok"]), failed


def init_quips() -> str:
    path = quips_file()
    if not os.path.exists(path):
        empty = {"_guide": QUIP_GUIDE + STYLES["mixed"], "pools": {name: [] for name in POOL_WEIGHTS}}
        write_file(path, to_json(empty, 2) + "\n")
    return path


def style_preview(options: LineOptions) -> str:
    lines = []
    for style in STYLES:
        sample = Session(id=style, model="Kimi K3", percent_used=29, cost=0.42)
        segments = line_segments(sample, replace(options, style=style), LineState(), time.time())
        lines.append(f"{style:<8} {render_segments(segments, math.inf, options.plain)}")
    return "\n".join(lines)


# ======================================================================================================================
# Command line: reading the words, help, and printing a reply
#
# `main` finds the command and reads its flags from the declarations. `call`, which runs any tool, stands here too.
# ======================================================================================================================

COMMON_FLAGS = [
    Flag("json", "print the result as JSON"),
    LANG,
    Text("project_root", "the project's folder, if it is not the current one"),
    Flag("help", "show this help"),
    *INERT_COMMON_FLAGS,
]
# The order of --help, by each command's first word. A command that is not named here comes after these.
COMMAND_ORDER = (
    "init install uninstall doctor sync check recall review knowledge memory bootstrap learn conflicts health dream "
    "harness import stats impact report restore wipe call serve hook statusline"
)
NEGATIVE_NUMBER = r"-\d*\.?\d+"
TERMINAL_CONTROL = "[\0-\x08\x0b-\x1f\x7f-\x9f]"  # every control character but tab and line feed
HELP_COLUMN = 28

# ---- Reading the words -----------------------------------------------------------------------------------------------


@record
class Words:
    """A command's words, read."""

    given: Json = {}  # the value of each argument, by name
    problems: list[Error] = []  # of usage
    wrong_values: list[Error] = []

    def complain(self, message: str, *values: object) -> None:
        self.problems.append(Error(message, *values, code="usage"))

    def set(self, argument: Argument, word: str) -> None:
        if not isinstance(argument, Texts):
            self.given[argument.name] = word
            return
        try:
            self.given.setdefault(argument.name, []).extend(argument.split_word(word))
        except Error as error:
            self.wrong_values.append(error)


def flag_name(argument: Argument) -> str:
    return "--" + argument.name.replace("_", "-")


def looks_like_flag(word: str, flags: Container[str]) -> bool:
    """Not a lone dash, a negative number, or text such as "- first item" or "-Dskip=true fails"."""
    if " " in word:
        return word.partition("=")[0] in flags
    return word.startswith("--") or (word.startswith("-") and word != "-" and not re.fullmatch(NEGATIVE_NUMBER, word))


def own_arguments(command: Command) -> list[Argument]:
    declared = command.operation.all_arguments() if command.operation else []
    return [argument for argument in declared if argument is not LANG] + command.flags


def find_command(words: list[str]) -> tuple[Command | None, list[str]]:
    """The command that the words name, and the other words. The common flags may stand before it."""
    common = {flag_name(argument): argument for argument in COMMON_FLAGS}
    at = 0
    while at < len(words) and (argument := common.get(words[at].partition("=")[0])):
        at += 1 if isinstance(argument, Flag) or "=" in words[at] else 2
    for length in (2, 1):
        if command := COMMANDS.get(" ".join(words[at : at + length])):
            return command, words[:at] + words[at + len(command.name.split()) :]
    return None, words[at:] + words[:at]


def read_words(command: Command, words: list[str]) -> Words:
    """The one reader of flags. It reads on after a fault, because a hook and the status line must."""
    arguments = {argument.name: argument for argument in (*COMMON_FLAGS, *own_arguments(command))}
    flags = {flag_name(argument): argument for argument in arguments.values()}
    flags["-h"] = arguments["help"]
    by_position = [arguments[name] for name in (*command.positional, *command.optional)]
    result = Words()
    rest = list(words)
    plain = []
    while rest:
        word = rest.pop(0)
        if word == "--" and by_position:
            plain += rest
            break
        if not looks_like_flag(word, flags):
            plain.append(word)
        elif word != "--":  # rsi-boot needs one before the flags of `impact`
            read_flag(result, flags, word, rest)
    read_positional(result, command, by_position, plain)
    return result


def read_flag(result: Words, flags: dict[str, Argument], word: str, rest: list[str]) -> None:
    """Its value may be the next of the `rest`, which is then taken."""
    name, equals, value = word.partition("=")
    argument = flags.get(name)
    if not argument:
        result.complain("unknown flag {} ¦ 未知参数 {}", name)
    elif isinstance(argument, Flag):
        result.given[argument.name] = True
        if equals:
            result.complain("{} takes no value ¦ {} 不接受取值", name)
    elif equals:
        result.set(argument, value)
    elif rest and not looks_like_flag(rest[0], flags):
        result.set(argument, rest.pop(0))
    else:
        result.set(argument, "")
        result.complain(
            "{0} needs a value; write one that begins with a dash as {0}=VALUE ¦ {0} 需要取值；以 - 开头的值请写成 {0}=值",
            name,
        )


def read_positional(result: Words, command: Command, arguments: list[Argument], words: list[str]) -> None:
    """A flag of the same name counts for more than a position."""
    for argument in arguments:
        count = len(words) if isinstance(argument, Texts) else 1
        taken, words = words[:count], words[count:]
        if isinstance(argument, Texts) or argument.name not in result.given:
            for word in taken:
                result.set(argument, word)
    if missing := [name for name in command.positional if name not in result.given]:
        result.complain("{} is required ¦ 缺少 {}", missing[0].upper())
    if words:
        result.complain("unexpected {!r} ¦ 多余的参数 {!r}", words[0])
    if result.given.get("lang", "en") not in LANG.choices:
        result.complain("--lang must be zh or en ¦ --lang 只能是 zh 或 en")


# ---- Help ------------------------------------------------------------------------------------------------------------


def overview(prefix: str = "") -> str:
    """The commands that begin so, or all if none does."""
    rank = {word: position for position, word in enumerate(COMMAND_ORDER.split())}
    names = [name for name in COMMANDS if name.startswith(prefix)] or list(COMMANDS)
    names.sort(key=lambda name: rank.get(name.split()[0], len(rank)))
    return "\n".join(
        [
            "usage: rsi [--version] COMMAND ...",
            "",
            "A memory for a repository that every coding agent shares.",
            "",
            *(f"  {name:<19}{COMMANDS[name].about}" for name in names),
            "",
            "Any command takes --help, --lang zh|en and --project-root DIR, and any that gives a result takes --json.",
            "Exit codes: 0 done; 1 an error, or check or doctor found a problem; 2 wrong usage.",
        ]
    )


def usage_line(command: Command) -> str:
    lists = [argument.name for argument in own_arguments(command) if isinstance(argument, Texts)]
    shown = {name: name.upper() + ("..." if name in lists else "") for name in (*command.positional, *command.optional)}
    words = [shown[name] for name in command.positional] + [f"[{shown[name]}]" for name in command.optional]
    return " ".join(["usage: rsi", command.name, *words, "[FLAGS]"])


def command_help(command: Command) -> str:
    actions = command.operation.actions if command.operation else {}
    arguments = [argument for argument in own_arguments(command) if not (actions and argument.name == "action")]
    parts = [
        usage_line(command),
        command.about,
        "\n".join(help_line(name, action.about) for name, action in actions.items()),
        "\n".join(argument_help(command, argument) for argument in arguments),
        "\n".join(argument_help(command, argument) for argument in COMMON_FLAGS),
        command.epilogue,
    ]
    return "\n\n".join(filter(None, parts))


def argument_help(command: Command, argument: Argument) -> str:
    text = argument.help
    if isinstance(argument, Choice):
        text += f" ({', '.join(argument.choices)})"
    if argument.name in command.positional:
        return help_line(argument.name.upper(), text)
    if isinstance(argument, Flag):
        return help_line(flag_name(argument), text)
    if argument.name in command.optional:
        return help_line(f"{argument.name.upper()}, {flag_name(argument)}", text)
    return help_line(f"{flag_name(argument)} {'N' if isinstance(argument, Number) else 'VALUE'}", text)


def help_line(name: str, text: str) -> str:
    return f"  {name:<{HELP_COLUMN - 1}} {text}"


# ---- Running a command -----------------------------------------------------------------------------------------------


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line, and give its exit code."""
    return with_streams(dispatch, sys.argv[1:] if argv is None else argv)


def with_streams(run: Callable[[list[str]], int], words: Sequence[str]) -> int:
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):  # a pipe gets UTF-8 whatever the locale; a console, what it can show
            stream.reconfigure(encoding=None if stream.isatty() else "utf-8", errors="replace")
    try:
        try:
            return run(list(map(decoded_word, words)))
        finally:
            sys.stdout.flush()
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0


def decoded_word(word: str) -> str:
    """A word that the locale could not decode, as one in GBK under a UTF-8 locale."""
    return decode(os.fsencode(word)) if not word.isascii() and re.search("[\udc80-\udcff]", word) else word


def dispatch(words: list[str]) -> int:
    command, rest = find_command(words)
    if not command:
        return answer_without_command(rest)
    read = read_words(command, rest)
    if "help" in read.given:
        print(command_help(command))
        return 0
    if read.problems and not command.tolerant:
        problem = read.problems[0].text(language_outside(read.given.get("lang", "")))
        print(f"{usage_line(command)}\nrsi: {problem}", file=sys.stderr)
        return 2
    try:
        if read.wrong_values:
            raise read.wrong_values[0]
        with file_errors():
            return command.run(read.given) if command.run else run_operation(command, read.given)
    except Error as error:
        return report_error(error, read.given, as_json="json" in read.given or command is run_call)


def answer_without_command(words: list[str]) -> int:
    first = "".join(words[:1])
    if first in ("--version", "-V"):
        print(f"rsi.py {__version__}")
        return 0
    if {"-h", "--help", "help"} & set(words):
        print(overview(first))
        return 0
    print(overview(first), file=sys.stderr)
    if words:
        print(f"\nrsi: {' '.join(words[:2])!r} is not a command", file=sys.stderr)
    return 2


def workspace_for(given: Json) -> Workspace:
    return Workspace(find_project(given.get("project_root", "")), given.get("lang", ""))


def run_operation(command: Command, given: Json) -> int:
    """Whoever types a command is a person."""
    assert command.operation
    workspace = workspace_for(given)
    arguments = command.prepare(given) if command.prepare else given
    progress = show_progress if sys.stderr and sys.stderr.isatty() else None
    reply = perform(command.operation, Call(open_store(workspace), arguments, PERSON, progress=progress))
    if wants_json(command, given):
        part = dig(reply.data, *command.json_part)
        print(to_json(reply.data if part is None else part, 2))
    elif text := reply.for_people():
        print(re.sub(TERMINAL_CONTROL, "", text), flush=True)
    if reply.advice and not wants_json(command, given):
        print(reply.advice, file=sys.stderr)
    if THEN_START.name in given:
        return serve(workspace.root, workspace.lang)
    return 1 if reply.failed else 0


def wants_json(command: Command, given: Json) -> bool:
    if "json" in given:
        return True
    if command.prints_json == "piped":
        return not sys.stdout.isatty()
    return command.prints_json == "always" and command.text_flag not in given


def show_progress(path: str) -> None:
    print(f"{one_line(path, 70):<70}", end="\n" if os.environ.get("RSI_PROGRESS_PLAIN") else "\r", file=sys.stderr)


def report_error(error: Error, given: Json, as_json: bool) -> int:
    try:
        lang = workspace_for(given).lang
    except (Error, OSError):
        lang = language_outside(given.get("lang", ""))
    if as_json:
        print(to_json(error_result(error, lang), 2))
    print(f"rsi: {error.text(lang)}", file=sys.stderr)
    return 2 if error.code == "usage" else 1


@bare_command(
    Command(
        "call",
        "Run any MCP tool as an agent would.",
        positional=["tool"],
        optional=["arguments"],
        flags=[
            Text("tool", "its name, such as rsi_recall"),
            Text("arguments", "a JSON object, or - to read one from stdin"),
        ],
    )
)
def run_call(given: Json) -> int:
    store = open_store(workspace_for(given))
    text = given.get("arguments", "{}")
    arguments = strict_json(decode(read_stdin()) if text == "-" else text, "JSON")
    if not isinstance(arguments, dict):
        raise Error("the arguments must be a JSON object ¦ 参数必须是 JSON 对象", code="usage")
    reply = perform(find_tool(given["tool"]), Call(store, arguments))
    print(to_json(reply.data, 2))
    return 1 if reply.failed else 0


# ---- The part of this file that a host's command needs ---------------------------------------------------------------
#
# Loading all of the bytecode would be half of a hook's own time. The launcher caches a part for each of the two commands.


def main_for_host() -> int:
    return with_streams(run_for_host, sys.argv[1:])


def run_for_host(words: list[str]) -> int:
    """As `dispatch` for a command that cannot fail, but it names nothing that only other commands need."""
    command, rest = find_command(words)
    assert command
    assert command.run
    return command.run(read_words(command, rest).given)


def part_for(command_name: str, source: bytes) -> ast.Module:
    """This file without the definitions that the command cannot reach by any chain of names."""
    import ast

    statements = ast.parse(source).body + ast.parse(f"main = {main_for_host.__name__}").body
    definitions = {name: statement for statement in statements for name in names_defined(statement)}
    kept = {statement for statement in statements if not names_defined(statement)}  # such as the imports
    run = COMMANDS[command_name].run
    assert run
    wanted = ["main", run.__name__, *(name for statement in kept for name in names_used(statement))]
    while wanted:
        if (statement := definitions.pop(wanted.pop(), None)) and statement not in kept:
            kept.add(statement)
            wanted += names_used(statement)
    return ast.Module([statement for statement in statements if statement in kept], [])


def names_defined(statement: ast.stmt) -> list[str]:
    import ast

    if isinstance(statement, (ast.FunctionDef, ast.ClassDef)):
        return [statement.name]
    if not isinstance(statement, (ast.Assign, ast.AnnAssign)):
        return []
    targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
    names = (node for target in targets for node in ast.walk(target) if isinstance(node, ast.Name))
    return [node.id for node in names if isinstance(node.ctx, ast.Store)]


def names_used(node: ast.AST) -> Iterator[str]:
    """Annotations are never evaluated, so theirs do not count."""
    import ast

    if isinstance(node, ast.Name):
        yield node.id
    annotations = (getattr(node, "annotation", None), getattr(node, "returns", None))
    for child in ast.iter_child_nodes(node):
        if child not in annotations:
            yield from names_used(child)


if __name__ == "__main__":
    exit_code = main()  # it flushes stdout, and stderr holds nothing back after a whole line
    os._exit(exit_code)  # all is written and closed; taking the interpreter apart would add a tenth to a hook's time
