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
            raise Error("{}: larger than {:,} bytes; split or shorten it ¦ {}：超过 {:,} 字节，请拆分或精简", path, limit)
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
        raise Error("{}: not valid JSON ({}); mend it first ¦ {}：不是有效的 JSON（{}），请先修正", name, error) from None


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
            return found.end(), yaml_unquote(found[0]) if found[1] else self.plain(yaml_fold(found[0].strip(" \n")), depth)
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
