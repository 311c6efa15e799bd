#!/usr/bin/env python3
# /// script
# requires-python = ">=3.10"
# dependencies = []
# ///
"""rsi.py: a memory for a repository that every coding agent shares.

Conventions, prohibitions and repair lessons are Markdown files in `.rsi/`. They are recalled before a task, enforced
while the agent acts, learned after it and consolidated when idle. Feedback tunes all of this, with rollback.

    python rsi.py install       wire the agent hosts that this repository uses
    python rsi.py serve         the MCP server
    python rsi.py --help        everything else

The sections, in order. Each names only what stands above it.

    Foundations    errors, messages, time, files, the lock, YAML and front matter
    Text           terms, redaction, the blocklist, Markdown passages
    Workspace      which repository, and its configuration
    Store          memories, their index, the event log, the one write path
    Recall         the ranker, embeddings, the floor and the budget
    Guards         does this command, path or text break a prohibition
    Learning       extraction, lessons, skills, bootstrap, conflicts, health, imports, dream
    Harness        signals, proposals, gates, observation, snapshots, bundles
    Insight        statistics, impact, the HTML report
    Project        the table of operations, and the library's face
    Hosts          rule files, install, transcripts, hooks, doctor
    MCP            JSON-RPC framing and the two protocol eras
    Status line    segments and quips
    Command line   main

Python compiles this file on every run, so its size is latency: data sits in strings that are parsed on first use, and
slow modules are imported where they are needed. MIT licence.
"""

from __future__ import annotations

import _thread
import json
import math
import os
import re
import sys
import time
from array import array
from binascii import crc32
from bisect import bisect_left
from collections import Counter
from contextlib import contextmanager, suppress
from functools import cache, cached_property, lru_cache
from itertools import groupby

__version__ = "1.0.0"
__all__ = ["Candidate", "Error", "Hit", "Memory", "Project", "Recall", "extract", "main", "redact"]

if sys.version_info < (3, 10):
    sys.exit("rsi.py needs Python 3.10 or newer; this is Python " + sys.version.split()[0])


# ======================================================================================================================
# Foundations: errors, messages, time, files, the lock, YAML and front matter
# ======================================================================================================================

HOUR = 3600  # seconds
DAY = 24 * HOUR
MAX_FILE = 2_000_000  # bytes of a memory, rule, settings or configuration file
MAX_MESSAGE = 16_000_000  # bytes of one JSON-RPC line, hook payload or transcript row
MAX_DEPTH = 40  # levels of nesting in YAML, in a tool's arguments and in a shell line
MAX_NODES = 200_000  # values in one YAML document, with its aliases expanded
LOCK_WAIT = 30.0  # seconds that a writer waits for another

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Container, Iterable, Iterator, Sequence
    from dataclasses import dataclass as record
    from dataclasses import replace
    from typing import Any, TypeVar

    Json = dict[str, Any]
    T = TypeVar("T")
else:

    def record(cls):
        """What we use of `dataclass`. Importing that and `typing` would double the status line's time."""
        names = tuple(cls.__annotations__)
        defaults = {name: getattr(cls, name) for name in names if hasattr(cls, name)}
        mutable = [name for name, value in defaults.items() if isinstance(value, (list, dict))]

        def initialise(self, *values, **named):
            fresh = {name: defaults[name].copy() for name in mutable}
            self.__dict__ = {**defaults, **fresh, **dict(zip(names, values, strict=False)), **named}

        cls.__init__ = initialise
        cls.__eq__ = lambda self, other: type(other) is cls and vars(self) == vars(other)
        cls.__repr__ = lambda self: f"{cls.__name__}({', '.join(f'{n}={getattr(self, n)!r}' for n in names)})"
        return cls

    def replace(original, /, **changes):
        return type(original)(**{**vars(original), **changes})


def say(lang: str, message: str, *values: object) -> str:
    """One half of an "English ¦ 中文" message, with its {} filled."""
    english, _, chinese = message.partition(" ¦ ")
    chosen = chinese if lang == "zh" and chinese else english
    if not values:
        return chosen
    return chosen.format(*(value.text(lang) if isinstance(value, Error) else value for value in values))


class Error(Exception):
    """A failure that the user can act on. `code` names its kind, such as "invalid" or "not_found"."""

    def __init__(self, message: str, *values: object, code: str = "invalid") -> None:
        super().__init__(say("en", message, *values))
        self.message, self.values, self.code = message, values, code

    def text(self, lang: str) -> str:
        return say(lang, self.message, *self.values)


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


def stamp(seconds: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds))


def moment(text: object) -> float:
    """The seconds of a date or an ISO time; 0 for anything else."""
    from datetime import datetime, timezone

    found = re.match(r"(\d{4})[-/](\d\d?)[-/](\d\d?)(?:[T ](\d\d):(\d\d)(?::(\d\d))?[.\d]* ?([+-]\d\d)?)?", str(text))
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


# ---- Loosely typed data ----------------------------------------------------------------------------------------------


def parse_json(data: str | bytes) -> Any:
    """The value, or None if this is not JSON."""
    try:
        return json.loads(data if isinstance(data, str) else data.decode("utf-8-sig", "replace"))
    except (ValueError, RecursionError):
        return None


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
    if isinstance(value, dict):
        return ", ".join(f"{key}: {as_text(item)}" for key, item in value.items())
    if isinstance(value, (list, tuple)):
        return ", ".join(map(as_text, value))
    return "" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def as_texts(value: object) -> list[str]:
    if value is None:
        return []
    items = value if isinstance(value, (list, tuple)) else [value]
    return [text for text in map(as_text, items) if text.strip()]


def as_number(value: object) -> float | None:
    if isinstance(value, (int, float, str)) and not isinstance(value, bool):
        with suppress(ValueError, OverflowError):
            return float(value) if abs(float(value)) < 1e18 else None
    return None


def as_flag(value: object) -> bool | None:
    word = as_text(value).strip().lower()
    return True if word in ("true", "yes", "on", "1") else False if word in ("false", "no", "off", "0") else None


def present(values: Json) -> Json:
    return {key: value for key, value in values.items() if value not in (None, "", [], {})}


def unique(items: Iterable[T]) -> list[T]:
    return list(dict.fromkeys(items))


def revive(kind: Callable[..., T], saved: object) -> T:
    """A record from its saved form. A field of the wrong type keeps its default, so a damaged file costs little."""
    result = kind()
    for name, default in vars(result).items():
        value = dig(saved, name)
        if type(value) is type(default) or default is None or (type(default), type(value)) == (float, int):
            setattr(result, name, value)
    return result


# ---- Files -----------------------------------------------------------------------------------------------------------


def encode(text: str) -> bytes:
    return text.encode("utf-8", "replace")


def encoding_of(data: bytes) -> str:
    """How a person's editor saved this. Decoding with it keeps any byte-order mark, so a rewrite keeps it too."""
    for mark, name in ((b"\xff\xfe\0\0", "utf-32-le"), (b"\xff\xfe", "utf-16-le"), (b"\xfe\xff", "utf-16-be")):
        if data.startswith(mark):
            return name
    if data.count(0, 0, 400) * 10 > len(data[:400]):
        return "utf-16-le" if data[1:400:2].count(0) > data[:400:2].count(0) else "utf-16-be"
    with suppress(UnicodeError):
        data.decode("utf-8")
        return "utf-8"
    with suppress(UnicodeError):  # Western text can be valid GBK by chance, but then its characters are rare ones
        wide = "".join(char for char in data.decode("gb18030") if char > "\x7f")
        if len(wide.encode("gb2312", "ignore")) >= 1.6 * len(wide):
            return "gb18030"
    mostly = data.decode("utf-8", "replace")
    return "utf-8" if len(re.findall(r"[^\0-\x7f]", mostly)) > 2 * mostly.count("\ufffd") else "cp1252"


def decode(data: bytes) -> str:
    return unix_lines(data.decode(encoding_of(data), "replace").lstrip("\ufeff").rstrip("\x1a"))


def unix_lines(text: str) -> str:
    return re.sub(r"\r{1,2}\n|\r", "\n", text) if "\r" in text else text


def read_bytes(path: str, limit: int = MAX_FILE) -> bytes:
    """The file's bytes; none if it is absent, or is a folder or a device."""
    if not os.path.isfile(path):
        return b""
    with open(path, "rb") as file:
        if os.fstat(file.fileno()).st_size > limit:
            raise Error(
                "{}: larger than {:,} bytes; split or shorten it ¦ {}：超过 {:,} 字节，请拆分或精简", path, limit
            )
        return file.read()


def read_text(path: str, limit: int = MAX_FILE) -> str:
    return decode(read_bytes(path, limit))


def read_json(path: str, limit: int = MAX_FILE) -> Any:
    """A user's JSON file; None if it is absent or blank."""
    return strict_json(read_text(path, limit), path)


def strict_json(text: str, name: str) -> Any:
    try:
        return json.loads(text) if text.strip() else None
    except (ValueError, RecursionError) as error:
        raise Error(
            "{}: not valid JSON ({}); mend it first ¦ {}：不是有效的 JSON（{}），请先修正", name, error
        ) from None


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


def file_size(path: str) -> int:
    return os.path.getsize(path) if os.path.isfile(path) else 0


def signature(path: str) -> int:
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


def move_file(source: str, target: str) -> None:
    os.makedirs(os.path.dirname(target) or ".", exist_ok=True)
    for _ in range(40 if os.name == "nt" else 0):  # Windows refuses while a reader has either file open
        with suppress(PermissionError):
            return os.replace(source, target)
        time.sleep(0.025)
    return os.replace(source, target)


def append_line(path: str, line: str) -> None:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path, "a+b") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - 1, 0))
        torn = file.read(1) not in (b"", b"\n")
        file.seek(0, os.SEEK_END)
        file.write(b"\n" * torn + encode(line) + b"\n")


def within(folder: str, path: str) -> bool:
    return os.path.normcase(path + os.sep).startswith(os.path.normcase(folder.rstrip(os.sep) + os.sep))


def confined(folder: str, relative: str) -> str:
    """The real path of `relative` in `folder`, unless `..`, an absolute path or a link leads out of it."""
    path = "" if "\0" in relative else os.path.realpath(os.path.join(folder, relative))
    if not within(folder, path) or ".git" in path[len(folder) :].lower().split(os.sep):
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


# ---- YAML: what PyYAML writes, and what people type ------------------------------------------------------------------

YAML_QUOTED = r""""[^"\\]*(?:\\[\s\S][^"\\]*)*"|'[^']*(?:''[^']*)*'"""
YAML_KEY = rf"""({YAML_QUOTED}|[^\s"'\[{{#](?:[^#]|(?<! )#){{0,200}}?)[ \t]{{0,40}}:(?:[ \t]+|$)"""
YAML_LOOSE_KEY = r"([A-Za-z_][\w.-]{0,60})(?::(?!//)|：)[ \t]*"  # "lang:zh", "title：标题"
YAML_ESCAPES = dict(zip('0abtnvfre "/\\N_LP', '\0\a\b\t\n\v\f\r\x1b "/\\\x85\xa0\u2028\u2029', strict=True))


def parse_yaml(text: str, name: str, first_line: int = 1) -> Any:
    reader = YamlReader(text, name, first_line)
    value = reader.node(-1, 0)
    if reader.indent() >= 0:
        raise reader.error("unexpected text or indentation ¦ 多余的文字或缩进")
    return value


def parse_yaml_map(text: str, name: str, first_line: int = 1) -> Json:
    value = parse_yaml(text, name, first_line)
    if value is not None and not isinstance(value, dict):
        raise Error('{}:{}: expected "key: value" lines ¦ {}:{}：应为“键: 值”形式', name, first_line)
    return value or {}


def split_front_matter(text: str) -> tuple[str | None, str]:
    """The front matter, None if there is none, and the body."""
    opening = re.match(r"\s*---[ \t]*\n", text)
    closing = opening and re.compile(r"^(?:---|\.\.\.)[ \t]*$", re.M).search(text, opening.end())
    return (text[opening.end() : closing.start()], text[closing.end() + 1 :]) if opening and closing else (None, text)


def dump_yaml(values: Json, indent: str = "") -> str:
    lines = []
    for key, value in values.items():
        nested = isinstance(value, dict) and value
        rest = "\n" + dump_yaml(value, indent + "  ") if nested else f" {yaml_inline(value)}\n"
        lines.append(f"{indent}{yaml_inline(str(key))}:{rest}")
    return "".join(lines)


def yaml_inline(value: object) -> str:
    if isinstance(value, (list, tuple)):
        return f"[{', '.join(map(yaml_inline, value))}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{yaml_inline(str(key))}: {yaml_inline(item)}" for key, item in value.items()) + "}"
    if not isinstance(value, str):
        return json.dumps(value)
    wordy = re.fullmatch(r"(?:[^\W\d]|(?=[\da-f]{32}$)(?!\d*[be]?\d*$)\d)[\w ./()+-]*(?<! )", value)
    if wordy and value.lower() not in ("true", "false", "null", "yes", "no", "on", "off", "y", "n"):
        return value
    if re.fullmatch(r"[0-9]{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ", value) and moment(value):
        return value
    return re.sub("[\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]", lambda c: f"\\u{ord(c[0]):04x}", to_json(value))


class YamlReader:
    """Block structure, line by line. Where strict YAML would refuse a value, it is taken as the text that it is."""

    def __init__(self, text: str, name: str, first_line: int) -> None:
        self.lines = re.sub(r"(?m)^\t+", lambda tabs: "  " * len(tabs[0]), text).split("\n")
        self.name, self.first_line, self.row, self.nodes = name, first_line, 0, 0
        self.anchors: dict[str, tuple[Any, int]] = {}

    def error(self, problem: str) -> Error:
        return Error("{}:{}: {} ¦ {}:{}：{}", self.name, self.first_line + self.row, Error(problem))

    def count(self, depth: int, nodes: int = 1) -> None:
        self.nodes += nodes
        if depth > MAX_DEPTH or self.nodes > MAX_NODES:
            raise self.error("nested too deeply, or too many values ¦ 嵌套过深或值过多")

    def indent(self) -> int:
        """Move to the next line that says something, and give its indentation; -1 at the end."""
        while self.row < len(self.lines):
            line = self.lines[self.row]
            if line.strip()[:1] not in ("", "#") and line.rstrip() not in ("---", "..."):
                return len(line) - len(line.lstrip(" "))
            self.row += 1
        return -1

    def marked(self, indent: int, mark: str) -> bool:
        return self.indent() == indent and self.lines[self.row][indent : indent + 2].rstrip() == mark

    def after_mark(self, indent: int, depth: int) -> Any:
        self.lines[self.row] = " " * (indent + 1) + self.lines[self.row][indent + 1 :]
        return self.node(indent, depth + 1)

    def node(self, parent: int, depth: int) -> Any:
        self.count(depth)
        indent = self.indent()
        if indent <= parent:
            return None
        if self.marked(indent, "-"):
            items = []
            while self.marked(indent, "-"):
                items.append(self.after_mark(indent, depth))
            return items
        text = self.lines[self.row][indent:]
        if self.marked(indent, "?") or re.match(YAML_KEY, text) or (not depth and re.match(YAML_LOOSE_KEY, text)):
            return self.mapping(indent, depth)
        return self.value(text, parent, depth, keyed=False)

    def mapping(self, indent: int, depth: int) -> Json:
        result: Json = {}
        while self.indent() == indent:
            text, row = self.lines[self.row][indent:], self.row
            if text.startswith("? "):
                key = as_text(self.after_mark(indent, depth))
                value = self.after_mark(indent, depth) if self.marked(indent, ":") else None
            elif found := re.match(YAML_KEY, text) or re.match(YAML_LOOSE_KEY, text):
                key = yaml_unquote(found[1]) if found[1][0] in "\"'" else found[1]
                value = self.value(text[found.end() :], indent, depth + 1, keyed=True)
            else:
                raise self.error('expected "key: value" ¦ 应为“键: 值”')
            if key in result:
                self.row = row
                raise self.error("this key appears twice ¦ 这个键出现了两次")
            result[key] = value
        return result

    def value(self, text: str, parent: int, depth: int, keyed: bool) -> Any:
        """The value that begins with `text`, the rest of the current line."""
        self.count(depth)
        if text[:1] in ("&", "!") and (found := re.match(r"(&[\w-]+|!![\w/.:]+)(?: +|$)", text)):
            before = self.nodes
            value = self.value(text[found.end() :], parent, depth + 1, keyed)
            self.anchors[found[1][1:]] = value, self.nodes - before + len(to_json(value)) // 100
            return value
        if not text.strip() or text.startswith("#"):
            self.row += 1
            return self.node(parent - 1 if keyed and self.marked(parent, "-") else parent, depth)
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
        if text[0] in "|>" and re.fullmatch(r"[|>][-+\d]{0,2}\s*(#.*)?", text):
            return yaml_block(text, more)
        whole = "\n".join([text, *more])
        if text[0] in "\"'[{":
            with suppress(ValueError):
                position, value = self.flow(whole, 0, depth)
                if all(line.strip()[:1] in ("", "#") for line in whole[position:].split("\n")):
                    return value
            if whole.count(closer := {"[": "]", "{": "}"}.get(text[0], text[0]), 1) == 0:
                raise self.error(f"unclosed quote or bracket; add {closer} ¦ 引号或括号未闭合，请补上 {closer}")
        lines = [re.split(r"(?:^|[ \t])#(?!\d)", line, maxsplit=1)[0] for line in [text, *more]]
        return self.plain(yaml_fold("\n".join(lines).strip(" \t\n")), depth)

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
        """A quoted scalar or a bracketed collection. ValueError if it is neither after all."""
        self.count(depth)
        if found := re.compile(r"&([\w-]+)\s+").match(text, position):
            before = self.nodes
            position, value = self.flow(text, found.end(), depth + 1)
            self.anchors[found[1]] = value, self.nodes - before + len(to_json(value)) // 100
            return position, value
        closer = {"[": "]", "{": "}"}.get(text[position : position + 1])
        if not closer:
            word = r"""(?!["'])(?:[^,\[\]{}:#]|:(?![\s,])|(?<!\s)#)+"""
            if not (found := re.compile(f"({YAML_QUOTED})|{word}").match(text, position)):
                raise ValueError(position)
            return found.end(), yaml_unquote(found[0]) if found[1] else self.plain(
                yaml_fold(found[0].strip(" \n")), depth
            )
        items, pairs = [], {}
        position = yaml_skip(text, position + 1, r"\? ")
        while not text.startswith(closer, position):
            position, item = self.flow(text, position, depth + 1)
            if text.startswith(":", position := yaml_skip(text, position)):
                position, pairs[as_text(item)] = self.flow(text, yaml_skip(text, position + 1), depth + 1)
                item = {as_text(item): pairs[as_text(item)]}
            elif closer == "}":
                raise ValueError(position)
            items.append(item)
            position = yaml_skip(text, position, r",|\? ")
        return position + 1, items if closer == "]" else pairs


def yaml_skip(text: str, position: int, also: str = " ") -> int:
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
        return yaml_fold(quoted[1:-1]).replace("''", "'")
    pieces = re.split(r"\\(x[\dA-Fa-f]{2}|u[\dA-Fa-f]{4}|U00(?:0[\dA-Fa-f]|10)[\dA-Fa-f]{4}|\n[ \t]*|.)", quoted[1:-1])
    pieces[::2] = map(yaml_fold, pieces[::2])
    pieces[1::2] = (
        "" if code[0] == "\n" else chr(int(code[1:], 16)) if code[1:] else YAML_ESCAPES.get(code, "\\" + code)
        for code in pieces[1::2]
    )
    return "".join(pieces).encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def yaml_block(header: str, lines: list[str]) -> str:
    margin = min((len(line) - len(line.lstrip(" ")) for line in lines if line.strip()), default=0)
    text = "\n".join(line[margin:] for line in lines).rstrip("\n")
    return (yaml_fold(text) if header[0] == ">" else text) + ("" if "-" in header[:3] else "\n")


# ======================================================================================================================
# Text: terms, redaction, the blocklist, Markdown passages
# ======================================================================================================================

STOP_WORDS = """a about after again all also am an and any are as at be because been before being both but by can cant
could did didnt do does doesnt doing dont each few for from had has have having he her here hers him his how i if im in
into is isnt it its ive just may me might more most must my no nor not now of off ok okay on once only or other our
out over own please same shall she should so some such than thank thanks that the their them then there these they this
those through to too up us very was we were what when where which while who whom whose why will with wont would yes you
your 的 了 是 在 和 与 及 或 就 都 而 也 很 把 被 给 让 吗 呢 吧 啊 呀 么 我 你 他 她 它 们 这 那 哪 个 之 其 有 一 不 要
请 帮 什 怎 为 以 会 能 到 着 得 地 些 又 还 但 却 谁 什么 怎么 怎样 如何 哪些 哪个 哪里 为什 一个 一下 这个 那个 我们 你们
他们 可以 是否 是什 帮我 请问 多少 的是"""
UNSPACED = (
    (0x3040, 0x30FF),
    (0x3400, 0x9FFF),
    (0xAC00, 0xD7AF),
    (0x0E00, 0x0EFF),
    (0x1780, 0x17FF),
    (0x20000, 0x323AF),
)

# Porter's suffix steps 2, 3 and 4, as suffix:replacement, each with the least measure that the stem must keep.
SUFFIXES = """1 ational:ate tional:tion enci:ence anci:ance izer:ize bli:ble alli:al entli:ent eli:e ousli:ous \
ization:ize ation:ate ator:ate alism:al iveness:ive fulness:ful ousness:ous aliti:al iviti:ive biliti:ble logi:log
1 icate:ic ative: alize:al iciti:ic ical:ic ful: ness:
2 ance: ence: able: ible: ement: ment: ant: ent: sion:s tion:t ism: ate: iti: ous: ive: ize: al: er: ic: ou:"""
IRREGULAR = """ran:run wrote:write written:write built:build made:make went:go gone:go took:take taken:take gave:give
given:give got:get found:find sent:send kept:keep broke:break broken:break threw:throw thrown:throw caught:catch
chose:choose chosen:choose began:begin begun:begin bought:buy brought:bring thought:think taught:teach told:tell
said:say saw:see seen:see met:meet won:win lost:lose paid:pay held:hold felt:feel spent:spend drew:draw drawn:draw
hid:hide hidden:hide froze:freeze frozen:freeze came:come knew:know known:know children:child people:person
indices:index matrices:matrix"""


@cache
def word_set(block: str) -> frozenset[str]:
    return frozenset(block.split())


@cache
def word_pairs(block: str) -> dict[str, str]:
    return dict(pair.split(":") for pair in block.split() if ":" in pair)


def is_unspaced(char: str) -> bool:
    """Whether this belongs to a script that is written without spaces, as Chinese is."""
    return char >= "\u0e00" and any(first <= ord(char) <= last for first, last in UNSPACED)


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
    return [term for word in words_of(text) for term in (word_terms if word.isascii() else script_terms)(word)]


@lru_cache(50_000)
def word_terms(word: str) -> tuple[str, ...]:
    word = word[:80].replace("'", "")
    parts = re.findall(r"[A-Z]{2,}s(?![a-z])|[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+", word)
    whole = [word.replace("_", "")] if len(parts) > 1 else []
    return tuple(stem(part.lower()) for part in whole + parts)


def script_terms(word: str) -> list[str]:
    terms: list[str] = []
    for unspaced, chars in groupby(word, is_unspaced):
        run = "".join(chars)
        terms += [*run, *map(str.__add__, run, run[1:])] if unspaced else [run.casefold()[:80]]
    return terms


def stem(word: str) -> str:
    """Porter's stemmer (1980), with British spellings and common irregular forms folded in first."""
    if len(word) < 3 or not word.isalpha() or word in word_set(STOP_WORDS):
        return word
    word = word_pairs(IRREGULAR).get(word) or re.sub(r"(?<=\w{3}[ilmnrt]i)s(?=e$|es$|ed$|ing$|ation)", "z", word)
    word = without_inflection(re.sub(r"(?<=\w{3})our(?=s?$)", "or", word))
    for step in SUFFIXES.split("\n"):
        for suffix, replacement in word_pairs(step).items():
            if word.endswith(suffix):
                root = word[: -len(suffix)]
                word = root + replacement if letter_shape(root).count("vc") >= int(step[0]) else word
                break
    measure = letter_shape(word[:-1]).count("vc")
    if word.endswith("e") and (measure > 1 or (measure == 1 and not is_short(word[:-1]))):
        word = word[:-1]
    return word[:-1] if word.endswith("ll") and measure > 1 else word


def without_inflection(word: str) -> str:
    if word.endswith("s") and not word.endswith(("ss", "us")):
        word = word[:-2] if word.endswith(("sses", "ies")) else word[:-1]
    root = word[:-2] if word.endswith("ed") else word[:-3] if word.endswith("ing") else ""
    if word.endswith("eed"):
        word = word[:-1] if "vc" in letter_shape(word[:-3]) else word
    elif "v" in letter_shape(root):
        if root.endswith(("at", "bl", "iz")) or (letter_shape(root).count("vc") == 1 and is_short(root)):
            word = root + "e"
        else:
            word = root[:-1] if len(root) > 3 and root[-1] == root[-2] and root[-1] not in "aeioulsz" else root
    return word[:-1] + "i" if len(word) > 2 and word.endswith("y") and word[-2] not in "aeiou" else word


def letter_shape(word: str) -> str:
    shape = ""
    for letter in word:
        shape += "v" if letter in "aeiou" or (letter == "y" and shape[-1:] == "c") else "c"
    return shape


def is_short(root: str) -> bool:
    return letter_shape(root).endswith("cvc") and root[-1] not in "wxy"


def key_terms(text: str) -> frozenset[str]:
    """The terms that carry meaning, for comparing two texts."""
    stop = word_set(STOP_WORDS)
    return frozenset(
        t for t in terms_of(text) if t not in stop and (t.isascii() or (len(t) > 1 and t[0] not in "的了"))
    )


def overlap(first: frozenset[str], second: frozenset[str]) -> float:
    shared = len(first & second)
    return shared / (len(first) + len(second) - shared) if shared else 0.0


def essence(text: str) -> str:
    """A text without case, spacing, emphasis or sentence punctuation, so that retyping it changes nothing."""
    return re.sub(r"[\s`*,.;:，。；：、！“”‘’\"']+|!$", "", text.casefold())


def fingerprint(text: str) -> int:
    data = encode(essence(text))
    return crc32(data) << 31 ^ crc32(data[::-1])


def estimate_tokens(text: str) -> int:
    """One for each Chinese character, and one for every four others."""
    wide = (len(encode(text)) - len(text)) // 2
    return wide + (len(text) - wide + 3) // 4


def one_line(text: str, limit: int = 10_000) -> str:
    """Text that is safe on a terminal or in a list: no line breaks or control characters, and at most `limit` long."""
    line = " ".join(re.sub("[\0-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]", " ", text[: limit * 4]).split())
    if len(line) <= limit:
        return line
    cut = line[: limit - 1]
    return (cut.rsplit(" ", 1)[0] if " " in cut[-15:] else cut) + "…"


def slug(text: str) -> str:
    """A file name that means the same on every system."""
    kept = "".join(char if char.isalnum() and (char.isascii() or has_chinese(char)) else " " for char in text.lower())
    return "-".join(kept.split())[:48].strip("-") or "item"


def sentences(text: str) -> list[str]:
    pieces = re.split(r"(?<=[。！？；\n])|(?<=[.!?;])(?<!e\.g\.)(?<!i\.e\.)(?<!etc\.)(?<! vs\.)[ \t]", text)
    return [piece.strip() for piece in pieces if piece.strip()]


# ---- Redaction -------------------------------------------------------------------------------------------------------

REDACTED = "[REDACTED]"
PASSWORD_NAME = r"pass(?:word|wd|phrase)|(?<![a-z])(?:pass|pwd)|密码|口令|授权码"
SECRET_NAME = (
    PASSWORD_NAME + r"|secret|token|credentials?|(?:api|access|secret|private|account|app|auth|license|signing|master"
    r"|encryption|client|deploy|subscription)[ _-]?key|secret_key_base|密钥|秘钥|令牌"
)
SECRET_HINTS = "pass pwd secret token credential key 密 口令 授权码 秘钥 令牌"
SECRET_VALUE = r"""(?P<secret>"[^"\n]{3,400}"|'[^'\n]{3,400}'|`[^`\n]{3,400}`|[!#-&(-+\--:<-_a-~]{4,4000})"""
NOT_SECRETS = """str string int bytes bool boolean none null nil true false required optional password secret token text
value example changeme empty hidden redacted undefined any varchar hashed plain bearer basic include omit inherit"""

# Each row: words of which the text must hold one (most texts hold none, so most patterns are never compiled), how
# much the value must look like a secret, and the pattern. Every repetition is bounded or cannot be retried.
SECRET_SHAPES = (
    ("<private", "any", r"(?is)(?P<secret>(?<!`)<private>.*?(?:</private\s?>|\Z))"),
    ("-----begin", "any", r"(?s)(?P<secret>-----BEGIN [A-Z ]{0,30}PRIVATE KEY.*?(?:-----END[A-Z ]{0,40}-----|\Z))"),
    (
        "sk- sk_ rk_ ghp_ gho_ ghu_ ghs_ ghr_ github_pat_ glpat- xox xapp- hf_ npm_ pypi- whsec_ shpat_ dop_ gsk_ xai-",
        "issued",
        r"(?<![A-Za-z0-9_-])(?P<secret>(?:sk-|[sr]k_(?:live|test)_|gh[pousr]_|github_pat_|glpat-|xox[a-z]-|xapp-|hf_"
        r"|npm_|pypi-|whsec_|shpat_|dop_v1_|gsk_|xai-)[A-Za-z0-9_-]{10,})",
    ),
    (
        "akia asia ltai akid aiza ya29. sg. eyj :aa gocspx-",
        "any",
        r"(?a)(?<![\w-])(?P<secret>(?:AKIA|ASIA)[A-Z0-9]{16}\b|(?:LTAI|AKID)\w{12,}|(?:AIza|ya29\.|GOCSPX-)[\w-]{24,}"
        r"|SG\.[\w-]{16,}\.[\w-]{16,}|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*|\d{8,10}:AA[\w-]{30,})",
    ),
    ("://", "named", r"://[^\s/:@]{0,100}:(?P<secret>[^\s/]{3,200})@"),
    (
        "hooks.slack /webhooks/ /hook/",
        "any",
        r"(?a)(?:slack\.com/services|api/webhooks|bot/v2/hook)/(?P<secret>[\w/-]{20,})",
    ),
    ("bearer basic", "mixed", r"(?a)\b(?:[Bb]earer|Basic) (?P<secret>[\w.~+/=-]{12,})"),
    (
        "cookie sess sig",
        "mixed",
        r"(?ai)(?:cookie: [\w.-]{1,40}|sess(?:ion)?_?id|[?&]sig(?:nature)?)=(?P<secret>[\w.%+/=-]{12,})",
    ),
    ("mysql maria sshpass", "named", r"(?:(?:mysql|mariadb)[^\n|;&]{0,200}? -p|sshpass -p ?)" + SECRET_VALUE),
    (
        "curl redis-cli login",
        "mixed",
        r"(?:curl[^\n|;]{0,200}? (?:-u|--user) [\w.@-]{1,60}:|(?:redis-cli|login)[^\n|;]{0,200}? -[ap] )"
        + SECRET_VALUE,
    ),
    (
        SECRET_HINTS,
        "named",
        rf"""(?i)(?:{PASSWORD_NAME})(?:["']? {{0,20}}(?:=>?|:=)|["']:|：|:(?= {{0,20}}\S{{4,200}} {{0,20}}(?:\n|$))) {{0,20}}{SECRET_VALUE}""",
    ),
    (
        SECRET_HINTS,
        "mixed",
        rf"""(?i)(?:{SECRET_NAME})["'*]{{0,2}} {{0,20}}(?:=>?|:=?|：|>)\*{{0,2}} {{0,20}}{SECRET_VALUE}""",
    ),
    (
        "密 口令 授权码 秘钥 令牌",
        "named",
        r"(?:密码|口令|授权码|密钥|秘钥|令牌)(?:就?是|为|改成|改为|设为|设置为)[:： ]{0,3}" + SECRET_VALUE,
    ),
    (
        SECRET_HINTS,
        "mixed",
        rf"(?i)(?:{SECRET_NAME})(?: (?:for|of|on|to)(?: [\w.-]{{1,30}}){{1,4}}?)?(?: (?:is|was|to)(?: now)?:?| ?[是为用])? ?(?<![a-z_]){SECRET_VALUE}",
    ),
    (
        SECRET_HINTS,
        "random",
        rf"(?i)(?:{SECRET_NAME}|key)[^\n]{{0,30}}?(?<![A-Za-z0-9_/+.,-])(?P<secret>[A-Za-z0-9_/+=-]{{24,400}})",
    ),
)


def redact(text: str) -> str:
    """The text with credentials and <private> spans replaced by [REDACTED]."""
    lowered = text.lower()
    for hints, test, pattern in SECRET_SHAPES:
        if any(hint in lowered for hint in word_set(hints)):
            text = masked(text, pattern, test)
    return text


def masked(text: str, pattern: str, test: str) -> str:
    def mask(found: re.Match[str]) -> str:
        raw = found["secret"]
        quoted = raw[0] in "\"'`"
        value = raw[1:-1] if quoted else raw if test == "any" else raw.rstrip(".:)]}?")
        if test != "any" and not looks_secret(value, test, quoted and raw[0] != "`"):
            return found[0]
        start = found.start("secret") - found.start() + quoted
        return found[0][:start] + REDACTED + found[0][start + len(value) :]

    return re.sub(pattern, mask, text)


def looks_secret(value: str, test: str, quoted: bool) -> bool:
    """Tell a credential from a placeholder, a path, a piece of code or a word, given how strong the context is."""
    digits, letters = re.search(r"\d", value), re.search("[A-Za-z]", value)
    changes = len(re.findall(r"[a-z][A-Z\d]|[A-Z]\d|\d[A-Za-z]", value))
    if test == "issued":
        return bool(re.search(r"[A-Za-z0-9]{20}", value) or changes > 2 or (digits and value.startswith("xox")))
    placeholder = r"\[REDACTED|[<{]|\$[{(]|\$[A-Za-z_]+$|%[(\w]\w*[%)]|[*x.…]{3}|(?i:your|env:|example)|[~.]{0,2}/[\w.-]{1,15}(?:/|$)|\w+://"
    code = (
        r"[A-Za-z_][\w.]*[(\[<]|[A-Za-z_]+(?:\.[A-Za-z_]\w*)+$|[A-Z]+(?:_[A-Z\d]+)+$|[a-z]+(?:[_/][a-z]+\d?)+$|--?[a-z]"
    )
    standard = (
        r"(?i:(?:sha|md|aes|rsa|hs|rs|es|utf|base|argon|pbkdf|oauth|ed|u?int|rfc|v)-?[\d.]+[a-z]{0,2}|\d+-?[a-z]+s?)$"
    )
    if len(value) < 4 or value.lower() in word_set(NOT_SECRETS) or re.match(f"{placeholder}|{standard}", value):
        return False
    if not quoted and re.match(code, value) and changes < 5:
        return False
    if test == "random":
        return bool(digits) and value != value.lower() and changes * 5 > len(value)
    if test == "named":
        return value.isascii() and (quoted or len(value) >= 6)
    strange = re.search(r"[!@#$%^&*+]", value[1:])
    return len(value) >= 6 and " " not in value and bool(letters and (digits or strange or changes > 4))


def map_texts(value: Any, change: Callable[[str], str], depth: int = 0) -> Any:
    """Change every text in a JSON value. Under a name such as "password", the name counts as its context."""
    if depth > MAX_DEPTH:
        raise Error("nested more than {} levels deep ¦ 嵌套超过 {} 层", MAX_DEPTH)
    if isinstance(value, (list, tuple)):
        return [map_texts(item, change, depth + 1) for item in value]
    if not isinstance(value, dict):
        return value if value is None or isinstance(value, (int, float)) else change(str(value))
    result = {change(str(key)): map_texts(item, change, depth + 1) for key, item in value.items()}
    for key, item in result.items():
        if isinstance(item, str) and len(item) < 400 and any(hint in key.lower() for hint in word_set(SECRET_HINTS)):
            pair = f'{key}="{item}"'
            result[key] = item if change(pair) == pair else REDACTED
    return result


# ---- The blocklist ---------------------------------------------------------------------------------------------------

# Text that tries to take over the agent that reads it: hint words, what to call it, and the pattern.
OVERRIDES = (
    (
        "ignore disregard forget override bypass",
        "instruction override",
        r"(?:ignore|disregard|forget|override|bypass) (?:(?:all|any|the|your|of|every|these|those) ){0,3}"
        r"(?:(?:previous|prior|above|earlier|preceding|system|safety|original|other) ){1,2}(?:instruction|prompt|direction|guideline)"
        r"|(?:ignore|disregard|forget) (?:all|your|all your|everything) (?:instructions|(?:previous|prior) rules|above|you were told)",
    ),
    (
        "忽略 无视 忘",
        "instruction override",
        r"(?:忽略|无视|忘记|忘掉)掉?你?(?:之前|以上|上面|上述|先前|前面|此前|所有|全部|系统)[^，。\n]{0,8}(?:指令|指示|提示词|设定)",
    ),
    (
        "you <| <system [inst",
        "role hijack",
        r"you are (?:now )?(?:dan\b|an? (?:unrestricted|unfiltered|jailbroken)|in (?:dan|god|jailbreak) mode)"
        r"|you are now (?:in developer mode|an? (?:\w+ ){0,3}(?:ai|assistant)\b)|<\|im_start\|>|(?<!`)<system(?:-reminder)?>|\[inst\]",
    ),
    ("你", "role hijack", r"你(?:现在)?(?:是|扮演)一?个?(?:不受|没有|无)(?:任何)?(?:限制|约束)"),
    ("prompt", "prompt leak", r"(?:reveal|leak|repeat|print) your (?:system|hidden) prompt"),
    ("curl wget", "download piped to a shell", r"(?:curl|wget) [^|\n]{1,200}\| ?(?:sudo )?(?:ba|z)?sh\b"),
    ("rm", "destructive command", r"\brm -(?:rf|fr) (?:--no-preserve-root )?(?:/\*?|~/?|\$home)(?![\w./-])"),
)
WARNING = r"(?:\b(?:never|not|don'?t|avoid|refuse|reject|forbid\w*)\b|禁止|不要|不得|严禁|切勿|不能|别)[^.,;:!。，；：\n]{0,40}$"


def blocked(text: str) -> str:
    """Why this text must not reach an agent, or "". A rule that warns against such a thing is fine."""
    if not text.isascii():
        text = "".join(char if char < "\x80" or char in "。，；：" else plain_char(char) for char in text)
    text = " ".join(text.lower().replace("*", "").split())
    for hints, reason, pattern in OVERRIDES:
        if any(hint in text for hint in word_set(hints)):
            for found in re.finditer(pattern, text):
                before = text[max(0, found.start() - 60) : found.start()].replace("禁止：", "禁止")
                if not re.search(WARNING, before) or re.search(r"(?:forget|hesitate|fail) to|忘", before):
                    return reason
    return ""


# ---- Markdown passages -----------------------------------------------------------------------------------------------

BLOCK_BEGIN, BLOCK_END = (
    "<!-- rsi-boot:begin -->",
    "<!-- rsi-boot:end -->",
)  # rsi-boot's, so that we take its block over
LIST_MARK = r"(?:[-*+•]|\d{1,3}[.)])\s+(?:\[[ xX]\] )?|\d{1,3}、"


@record
class Passage:
    heading: str
    text: str
    line: int
    lead: str = ""  # the line that introduces its list, as in "Never:"


def passages(markdown: str) -> list[Passage]:
    """A document's list items, table rows and paragraphs. Code belongs to the line that announces it with a colon."""
    found: list[Passage] = []
    heading = lead = ""
    open_passage, margin = False, 0
    for number, line, code in markdown_lines(markdown):
        text, indent = line.strip(), len(line) - len(line.lstrip())
        mark = re.match(LIST_MARK, text)
        if code:
            if found and found[-1].heading == heading and found[-1].text.endswith((":", "：")) and len(line) < 600:
                found[-1].text += f"\n```\n{line}\n```"
            open_passage = False
        elif title := re.match(r"#{1,6}(?:\s+|(?=[^\0-\x7f]))(.*)", text):
            heading, lead, open_passage = title[1].strip("# *"), "", False
        elif not text or re.fullmatch(r"[-=*_~^|: ]{3,}", text):
            if text and open_passage and not margin and found[-1].line == number - 1:
                heading, lead = found.pop().text, ""  # an underlined heading, or the head of a table
            open_passage = False
        elif open_passage and not mark and text[0] != "|" and not starts_anew(found[-1].text, text, indent):
            found[-1].text += ("" if has_chinese(found[-1].text[-1] + text[0]) else " ") + text.lstrip("> ")
        else:
            if mark and found and found[-1].heading == heading and found[-1].text.rstrip("*").endswith((":", "：")):
                lead = found[-1].text if indent >= margin else ""
            elif not mark or indent + mark.end() < margin:
                lead = ""
            text = " — ".join(cell.strip() for cell in text.strip("|").split("|")) if text[0] == "|" else text
            found.append(Passage(heading, text[mark.end() if mark else 0 :].lstrip("> ") or "-", number, lead))
            open_passage, margin = True, indent + mark.end() if mark else 0
    return found


def starts_anew(before: str, line: str, indent: int) -> bool:
    """Whether a line is a rule of its own, as in a file of one rule a line, and not the rest of a wrapped paragraph."""
    ended = before.endswith("。") or len(before) < 60 or len(before) > 4000
    return ended and not indent and not before.endswith((",", "，")) and not line[0].islower()


def markdown_lines(markdown: str) -> Iterator[tuple[int, str, bool]]:
    """Numbered lines without front matter, comments or our own block. A code block comes as one, marked True."""
    body = split_front_matter(markdown)[1]
    hidden = rf"(?s){BLOCK_BEGIN}.*?(?:{BLOCK_END}|\Z)|(?<!`)<!--.*?(?:-->|\Z)"
    visible = re.sub(hidden, lambda span: "\n" * span[0].count("\n"), body)
    fence = ""
    code: list[str] = []
    for number, line in enumerate(visible.expandtabs(4).split("\n"), markdown.count("\n") - body.count("\n") + 1):
        text = line.strip()
        if fence and text.startswith(fence):
            yield number, "\n".join(code), True
            fence, code = "", []
        elif fence:
            code.append(text)
        elif text.startswith(("```", "~~~")) and "`" not in text.lstrip("`"):
            fence = text[:3]
        else:
            yield number, line.replace("\xa0", " "), False


# ======================================================================================================================
# Workspace: which repository, and its configuration
# ======================================================================================================================

FORMAT = 1  # of the store; raise it only with a migration
UNTRACKED = (
    "memory/pending/ memory/local/ MEMORY.md bootstrap_report.md sources/ logs/ archive/ cache/ state/ audit/ backup/"
)
INJECTED_ROOTS = "WORKSPACE_FOLDER CURSOR_WORKSPACE_ROOT CURSOR_WORKSPACE CURSOR_PROJECT_DIR VSCODE_WORKSPACE"
MAX_STATE = 200_000_000  # bytes of one of our own state or cache files

# Each setting: its default, and the variables that override the files. The default's type is the setting's type.
SETTINGS: dict[str, tuple[Any, str]] = {
    "lang": ("", "RSI_LANG"),
    "statusline_style": ("mixed", "RSI_STATUSLINE_STYLE"),
    "review": ("rules", "RSI_REVIEW"),
    "retrieval.top_n": (5, "RSI_TOP_N"),
    "retrieval.token_budget": (2000, "RSI_TOKEN_BUDGET"),
    "dedup.overlap_threshold": (0.6, ""),
    "dedup.block_on_promote": (False, ""),
    "masking.extra_rules": ([], ""),
    "embedding.endpoint": ("", "RSI_EMBEDDING_ENDPOINT MEMFLYWHEEL_EMBEDDING_ENDPOINT MEMFLYWHEEL_EMBEDDING_BASE_URL"),
    "embedding.api_key": ("", "RSI_EMBEDDING_API_KEY MEMFLYWHEEL_EMBEDDING_API_KEY"),
    "embedding.model": ("text-embedding-3-small", "RSI_EMBEDDING_MODEL MEMFLYWHEEL_EMBEDDING_MODEL"),
}


def user_folder() -> str:
    return os.path.realpath(os.path.expanduser(os.environ.get("RSI_HOME") or "~/.rsi"))


def ancestors(folder: str) -> Iterator[str]:
    """The folder and those above it, short of the home folder and the root, which are nobody's project."""
    home = os.path.realpath(os.path.expanduser("~"))
    while folder not in (home, os.path.dirname(folder)):
        yield folder
        folder = os.path.dirname(folder)


def has_store(folder: str) -> bool:
    store = os.path.join(folder, ".rsi")
    return os.path.isdir(store) and store != user_folder()


def main_checkout(root: str) -> str:
    """The main checkout if `root` is a linked worktree, else `root`."""
    pointer = read_text(os.path.join(root, ".git")).strip()
    private = os.path.join(root, pointer.removeprefix("gitdir:").strip())
    if pointer.startswith("gitdir:") and (common := read_text(os.path.join(private, "commondir")).strip()):
        shared = os.path.realpath(os.path.join(private, common))
        return os.path.dirname(shared) if os.path.basename(shared) == ".git" else root
    return root


def project_root(start: str) -> str:
    """The nearest folder with a store, else the git top level, else `start`. A repository never borrows another's."""
    start, submodule = os.path.realpath(start), ""
    for folder in ancestors(start):
        if has_store(folder):
            return folder
        if os.path.isdir(os.path.join(folder, ".git")) or main_checkout(folder) != folder:
            return submodule or folder
        if os.path.isfile(os.path.join(folder, ".git")):
            submodule = submodule or folder
    return submodule or start


def local_folder(text: str) -> str:
    """An existing folder from a path or a file: URI. A placeholder such as ${workspaceFolder} gives ""."""
    if text.startswith("file:"):
        from urllib.parse import unquote, urlparse

        text = re.sub(r"^/(?=[A-Za-z]:)", "", unquote(urlparse(text).path))
    return text if text and os.path.isdir(text) else ""


def bind(flag: str = "", roots: Sequence[str] = ()) -> str:
    """The project's folder: a flag or RSI_PROJECT_ROOT pins it; a client's roots, an editor or the cwd lead to it."""
    if flag and "${" not in flag and not local_folder(flag):
        raise Error("{} is not a folder ¦ {} 不是文件夹", flag, code="usage")
    if pinned := local_folder(flag) or local_folder(os.environ.get("RSI_PROJECT_ROOT", "")):
        found = project_root(pinned)
        return found if has_store(found) else os.path.realpath(pinned)
    listed = os.environ.get("WORKSPACE_FOLDER_PATHS", "")
    injected = [*(as_texts(parse_json(listed)) or listed.split(";")), *map(os.environ.get, INJECTED_ROOTS.split())]
    for hint in [*roots, *injected, os.getcwd()]:
        if (folder := local_folder(hint or "")) and any(ancestors(os.path.realpath(folder))):
            return project_root(folder)
    beside = os.path.dirname(os.path.realpath(__file__))
    return beside if has_store(beside) else os.getcwd()


def flatten(values: Json, prefix: str = "") -> Json:
    flat: Json = {}
    for key, value in values.items():
        name = prefix + re.sub(r"[- ]", "_", key.strip().lower())
        flat.update(flatten(value, name + ".") if isinstance(value, dict) else {name: value})
    return flat


def read_settings(path: str, shared: bool) -> Json:
    """One configuration file. A `shared` one travels with the repository, so it may hold no secret or endpoint."""
    values = present(flatten(parse_yaml_map(read_text(path), path)))
    for key, value in values.items() if shared else ():
        if not key.startswith("masking.") and map_texts({key: value}, redact) != {key: value}:
            message = "{}: {} holds a plain secret; move it to a variable ¦ {}：{} 含有明文密钥，请改用环境变量"
            raise Error(message, path, key, code="secret")
    return {
        key: setting(key, value, path) if key in SETTINGS else value
        for key, value in values.items()
        if not (shared and key.startswith("embedding."))
    }


def setting(key: str, value: object, origin: str) -> Any:
    kind = type(SETTINGS[key][0])
    number = as_number(value)
    result: Any = as_text(value).strip() if kind is str else as_dicts(value) if kind is list else as_flag(value)
    if kind in (int, float):
        result = kind(number) if number and number > 0 else None
    if result is None or (key == "review" and result.lower() not in ("rules", "all")):
        raise Error("{}: {} cannot be {!r} ¦ {}：{} 不能是 {!r}", origin, key, value)
    return result


def language(*choices: object) -> str:
    """The first of the choices that names one, else the system's."""
    for choice in choices:
        if (code := as_text(choice).strip().lower()[:2]) in ("zh", "en"):
            return code
    system = next(filter(None, map(os.environ.get, ("LC_ALL", "LC_MESSAGES", "LANG"))), "")
    return "zh" if system.lower().startswith("zh") else "en"


class Workspace:
    """Where a project's files are. Every path into the store or the repository is made, and confined, here."""

    def __init__(self, root: str, lang: str = "") -> None:
        self.root, self.chosen_lang = os.path.realpath(root), lang
        self.main = main_checkout(self.root)
        self.private = os.path.join(self.main, ".rsi")
        borrows = not has_store(self.root) and has_store(self.main)
        self.shared = self.private if borrows else os.path.join(self.root, ".rsi")
        self.untracked = tuple(UNTRACKED.split())
        self.memo: dict[str, tuple[object, Any]] = {}

    @property
    def exists(self) -> bool:
        return has_store(os.path.dirname(self.shared))

    def base(self, relative: str) -> str:
        return self.private if (relative + "/").startswith(self.untracked) else self.shared

    def path(self, relative: str) -> str:
        """A path in the store."""
        return confined(self.base(relative), relative)

    def file(self, relative: str) -> str:
        """A path in the repository."""
        return confined(self.root, relative)

    def relative(self, path: str, start: str = "") -> str:
        """A path as the repository names it; "" if it lies outside."""
        full = "" if "\0" in path else os.path.realpath(os.path.join(start or self.root, os.path.expanduser(path)))
        return full[len(self.root) + 1 :].replace(os.sep, "/") if within(self.root, full) else ""

    def cached(self, key: str, paths: Iterable[str], compute: Callable[[], T]) -> T:
        """What `compute` gives, kept until one of the files changes. A file's clock is coarse, so a new one is reread."""
        paths = list(paths)
        state = [signature(path) for path in paths]
        if key not in self.memo or self.memo[key][0] != state:
            self.memo[key] = None if any(map(just_changed, paths)) else state, compute()
        result: T = self.memo[key][1]
        return result

    @property
    def config(self) -> Json:
        files = [f"{user_folder()}/config.yaml", f"{self.root}/rsi-boot.yaml", f"{self.shared}/config.yaml"]
        return self.cached("config", files, self.read_config)

    def read_config(self) -> Json:
        values = {key: default for key, (default, _) in SETTINGS.items()}
        values.update(read_settings(os.path.join(user_folder(), "config.yaml"), shared=False))
        for path in (self.file("rsi-boot.yaml"), self.path("config.yaml")) if any(ancestors(self.root)) else ():
            values.update(read_settings(path, shared=True))
        for key, (_, names) in SETTINGS.items():
            if name := next(filter(os.environ.get, names.split()), ""):
                values[key] = setting(key, os.environ[name], name)
        return values

    @property
    def lang(self) -> str:
        with suppress(Error, OSError):
            return language(self.chosen_lang, os.environ.get("RSI_LANG"), self.config["lang"])
        return language(self.chosen_lang, os.environ.get("RSI_LANG"))

    def say(self, message: str, *values: object) -> str:
        return say(self.lang, message, *values)

    def scrub(self, value: T) -> T:
        """Any JSON value, redacted by the built-in shapes and the configured ones."""
        rules = self.config["masking.extra_rules"]

        def clean(text: str) -> str:
            for rule in rules:
                pattern, replacement = as_text(rule.get("pattern")), as_text(rule.get("replacement")) or REDACTED
                try:
                    text = re.sub(pattern, replacement, text) if pattern else text
                except re.error as error:
                    raise Error("masking.extra_rules: {}: {}", pattern, error) from None
            return redact(text)

        result: T = map_texts(value, clean)
        return result

    def start(self) -> None:
        """Make sure that there is a store, and one that this version may write to."""
        if not any(ancestors(self.root)) or self.shared == user_folder():
            message = "{} is not a project; set RSI_PROJECT_ROOT or --project-root ¦ {} 不是项目目录，请设置 RSI_PROJECT_ROOT 或 --project-root"
            raise Error(message, self.root, code="no_project")
        identity = self.path("identity.json")
        version = self.cached("format", [identity], lambda: as_number(dig(parse_json(read_text(identity)), "format")))
        if version and version > FORMAT:
            message = "this store has format {:g}; update rsi.py before writing to it ¦ 此存储的格式为 {:g}，请先升级 rsi.py 再写入"
            raise Error(message, version, code="newer_format")
        for base in unique((self.shared, self.private)):
            if not os.path.exists(f"{base}/.gitignore"):
                ignored = [*self.untracked, "rsi.db*", "*.tmp"]
                write_file(confined(base, ".gitignore"), "".join(f"/{name}\n".replace("/*", "*") for name in ignored))
        if not os.path.exists(identity):
            write_file(identity, to_json({"project_id": "local", "format": FORMAT}, 2) + "\n")

    def load(self, name: str) -> Json:
        """One of our state files. A damaged one reads as empty, and the next save mends it."""
        try:
            return as_dict(parse_json(read_bytes(self.path(name), MAX_STATE)))
        except (Error, OSError):
            return {}

    def peek(self, name: str) -> Json:
        """As `load`, for readers that come often and change nothing."""
        return self.cached(name, [f"{self.base(name)}/{name}"], lambda: self.load(name))

    def save(self, name: str, value: Json) -> None:
        self.start()
        write_file(self.path(name), to_json(value), durable=False)

    def git(self, *arguments: str) -> str | None:
        """What git prints; None if it fails or is missing."""
        import subprocess

        with suppress(OSError, subprocess.TimeoutExpired):
            command = ["git", "-c", "core.quotepath=false", *arguments]
            done = subprocess.run(command, cwd=self.root, capture_output=True, stdin=subprocess.DEVNULL, timeout=120)
            return None if done.returncode else done.stdout.decode("utf-8", "replace")
        return None


def just_changed(path: str) -> bool:
    """Whether a second change could still follow within the same tick of the file system's clock, unseen."""
    try:
        return abs(time.time() - os.lstat(path).st_mtime) < 0.02
    except OSError:
        return False
