#!/usr/bin/env python3
# /// script
# requires-python = ">=3.10"
# dependencies = []
# ///
"""rsi.py: a memory for a repository that every coding agent shares. MIT licence.

Rules, notes, lessons and skills are Markdown files in `.rsi/`. They are recalled before a task, learned after it, kept
true, and enforced before a tool runs. The host's model judges; this file picks the moment, checks the result and enforces
it; a person decides. To begin, run `python rsi.py help`.

There are seven concepts. A `Memory` is one file, or one passage of a rule file, with at most one `Guard`. A `Patch` holds
the texts of some files before and after: every decision, proposal and undo is one. A `Finding` is something to judge,
computed when asked for. The `Log` has a line for each event. A `Conversation` is what one chat has been sent and has
done. A `Host` is a row of data about an agent program. An `Operation` declares a tool, a command and a library call at once.

One hook event goes like this. `run_hook` reads the payload, and `read_event` makes an `Event` of it. `handle_event` refreshes
the `Store`, and applies the guards to the event's `Action` before it takes a lock. It then opens the `Conversation`
and calls the step for that kind of event. All text for the model goes through `Hook.tell`. The host's `reply` turns the
`Answer` into what that host accepts.

Each section begins with "# ===", and names only what stands above it. No feature names another.

    Ground    Basics, YAML, Text, Redaction
    Model     Repository, Memory, Rule files, Store, Patches, Recall, Shell, Guards
    Doors     Hosts, Conversations, Sync, Operations
    Features  Editing and review, Findings, Learning, Switching, Harness, Check, Insight
    Edges     Dream, Hooks, Install and doctor, MCP, Status line, Command line

A message is one string, "English ¦ 中文". A hook runs before every tool, so a slow module is imported where it is used.
"""

from __future__ import annotations

import sys

if sys.hexversion < 0x030A0000:
    failure = SystemExit if __name__ == "__main__" else ImportError
    raise failure("rsi.py needs Python 3.10 or newer; this is Python " + sys.version.split()[0])
if __name__ == "__main__" and not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
    del sys.path[0]  # the repository, whose own json.py must not stand in for Python's

import gc
import io
import json
import math
import os
import re
import time
from binascii import crc32
from collections import Counter, defaultdict
from contextlib import closing, contextmanager, suppress
from fnmatch import fnmatchcase
from functools import cache, cached_property, lru_cache, partial
from itertools import chain, islice, pairwise, product, takewhile
from os.path import (
    basename,
    dirname,
    exists,
    expanduser,
    getmtime,
    isabs,
    isdir,
    isfile,
    islink,
    join,
    lexists,
    normcase,
    normpath,
    realpath,
)

__version__ = "2.0.0"
__all__ = ["Candidate", "Error", "Hit", "Memory", "Project", "Recall", "extract", "main", "redact"]


# === Basics: errors, messages, loosely typed data, files and the lock

HOUR = 3600
DAY = 24 * HOUR
MAX_FILE = 2_000_000  # bytes of a memory, a rule file or settings
MAX_MESSAGE = 16_000_000  # bytes of a request, a hook's payload or a state file
MAX_DEPTH = 40  # levels of YAML, of arguments or of a shell line
PERSON = "person"  # who made a change; otherwise it was an agent, or dream
AGENT = "agent"

TYPE_CHECKING = False  # `typing` is slow to import, and only mypy needs it
if TYPE_CHECKING:
    import sqlite3
    from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
    from typing import Any, BinaryIO, Self, TypeVar, dataclass_transform

    Json = dict[str, Any]
    Strings = Sequence[str]
    Files = dict[str, str]  # texts by their paths
    Lines = list[tuple["Memory", str]]  # for a model, each with its memory
    Run = Callable[["Call"], "Reply"]
    Terms = frozenset[str]
    T = TypeVar("T")
    WithId = TypeVar("WithId", "Memory", "Patch")
else:

    def dataclass_transform():
        return lambda cls: cls


@dataclass_transform()
class Record:
    """A subclass's annotated attributes are its fields. Importing `dataclasses` would double a hook's time."""

    def __init__(self, *values: object, **named: object) -> None:
        vars(self).update(zip(type(self).__annotations__, values, strict=False), **named)

    def as_json(self) -> Json:
        return {name: getattr(self, name) for name in type(self).__annotations__}

    def replace(self, **changes: object) -> Self:
        return type(self)(**{**self.as_json(), **changes})

    def __eq__(self, other: object) -> bool:
        return isinstance(other, type(self)) and self.as_json() == other.as_json()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.as_json()})"


class Error(Exception):
    """A failure that a user can act on."""

    def __init__(self, message: str, *values: object) -> None:
        super().__init__(translate("en", message, *values))
        self.message = message
        self.values = values


class UsageError(Error):
    """A mistake in a call's words or arguments. A command exits with 2."""


class Count(int):
    """In a message, `{:rule|rules}` gives "1 rule" or "1,200 rules"."""

    def __format__(self, form: str) -> str:
        one, bar, many = form.partition("|")
        return f"{int(self):,} {one if self == 1 else many}" if bar else format(int(self), form)


def translate(lang: str, message: str, *values: object) -> str:
    """Return one half of "English ¦ 中文", with its fields filled."""
    english, _, chinese = message.partition(" ¦ ")
    chosen = chinese if lang == "zh" and chinese else english
    return chosen.format(*(translate_value(lang, value) for value in values)) if values else chosen


def translate_value(lang: str, value: object) -> object:
    if isinstance(value, Error):
        return translate(lang, value.message, *value.values)
    return Count(value) if type(value) is int else value


def unknown_name(name: str, choices: Collection[str]) -> UsageError:
    from difflib import get_close_matches

    if close := get_close_matches(name.lower(), choices, 1, 0.7):
        return UsageError("{!r} is unknown; did you mean {}? ¦ 无法识别 {!r}，是不是 {}？", name[:80], close[0])
    return UsageError("{!r} is unknown; use one of: {} ¦ 无法识别 {!r}，可选：{}", name[:80], ", ".join(choices))


def check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise Error("nested more than {} levels deep ¦ 嵌套超过 {} 层", MAX_DEPTH)


def by_id(items: Iterable[WithId]) -> dict[str, WithId]:
    return {item.id: item for item in items}


def find_by_prefix(items: dict[str, T], prefix: str) -> T:
    prefix = prefix.strip().lower()
    if prefix in items:
        return items[prefix]
    found = [item for key, item in items.items() if len(prefix) >= 6 and key.startswith(prefix)]
    if not found:
        raise Error("nothing has the id {!r} ¦ 找不到 id {!r}", prefix[:80])
    if len(found) > 1:
        raise Error("several ids begin with {!r}; give more of it ¦ 有多个 id 以 {!r} 开头，请写完整些", prefix)
    return found[0]


def as_text(value: object) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return to_json(value)


def as_list(value: object) -> Sequence[Any]:
    return value if isinstance(value, (list, tuple)) else [value]


def as_texts(value: object) -> list[str]:
    return list(filter(None, map(as_text, as_list(value))))


def as_dict(value: object) -> Json:
    return value if isinstance(value, dict) else {}


def as_dicts(value: object) -> list[Json]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def as_number(value: object) -> float | None:
    with suppress(ValueError):
        if math.isfinite(number := float(as_text(value))):
            return number
    return None


def as_flag(value: object) -> bool | None:
    word = as_text(value).strip().lower()
    if word in ("true", "yes", "on", "1"):
        return True
    return False if word in ("false", "no", "off", "0") else None


def dig(value: object, *keys: str) -> Any:
    for key in keys:
        value = as_dict(value).get(key)
    return value


def text_at(value: object, *keys: str) -> str:
    return as_text(dig(value, *keys))


def texts_at(value: object, *keys: str) -> list[str]:
    return as_texts(dig(value, *keys))


def variable(name: str) -> str:
    return os.environ.get(name, "")


def first_of(values: Json, keys: str) -> Any:
    return next((values[key] for key in keys.split() if values.get(key) is not None), None)


def non_empty(values: Json) -> Json:
    return {key: value for key, value in values.items() if value not in (None, "", [], (), {})}


def without(values: Json, *keys: str) -> Json:
    return {key: value for key, value in values.items() if key not in keys}


def unique(items: Iterable[T]) -> list[T]:
    return list(dict.fromkeys(items))


def erase(pattern: str, text: str) -> str:
    return re.sub(pattern, "", text)


def word_set(words: str) -> frozenset[str]:
    return frozenset(words.split())


def word_list(words: str) -> tuple[str, ...]:
    return tuple(words.split())


def parse_json(text: str | bytes) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def to_json(value: object, indent: int | None = None) -> str:
    return json.dumps(value, ensure_ascii=False, indent=indent, separators=None if indent else (",", ":"), default=str)


def encode(text: str) -> bytes:
    return text.encode(errors="replace")


def new_id() -> str:
    return os.urandom(16).hex()


def derived_id(*parts: object) -> str:
    """Return an id that is the same in every clone."""
    from hashlib import sha256

    return sha256(encode("\0".join(map(str, parts)))).hexdigest()[:32]


def checksum(text: str) -> str:
    return f"{crc32(encode(text)):08x}"


def iso_time(seconds: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(max(seconds, 0)))


def parse_time(text: str) -> float:
    from datetime import datetime

    try:
        return datetime.fromisoformat(re.sub("Z$", "+00:00", text)).timestamp()
    except ValueError:
        return 0


def open_file(path: str) -> BinaryIO:
    """Open a file to read. One that is not there is empty: another process may remove any file at any time."""
    with suppress(FileNotFoundError):
        if isfile(path):
            return open(path, "rb")
    return io.BytesIO()


def modified_at(path: str) -> float:
    """Return 0 for a file that is not there."""
    with suppress(OSError):
        return getmtime(path)
    return 0


def read_tail(path: str, size: int) -> bytes:
    """Return the last `size` bytes, and any that are appended meanwhile."""
    with open_file(path) as file:
        file.seek(max(file.seek(0, os.SEEK_END) - size, 0))
        return file.read()


def read_bytes(path: str, limit: int = MAX_FILE) -> bytes:
    if len(data := read_tail(path, limit + 1)) > limit:
        raise Error("{} is larger than {:,} bytes ¦ {} 超过 {:,} 字节", path, limit)
    return data


def read_exact(path: str, limit: int = MAX_FILE) -> str:
    """Return a file's text with its byte-order mark and its line endings."""
    with suppress(UnicodeDecodeError):
        if "\0" not in (text := read_bytes(path, limit).decode()):
            return text
    raise Error("{} is not UTF-8 text; save it as UTF-8 ¦ {} 不是 UTF-8 文本，请另存为 UTF-8", path)


def read_text(path: str, limit: int = MAX_FILE) -> str:
    return plain_text(read_exact(path, limit))


def read_json(path: str) -> Json:
    """Read one of our own files. A damaged one reads as empty."""
    with suppress(Error, OSError):
        return as_dict(parse_json(read_bytes(path, MAX_MESSAGE)))
    return {}


def plain_text(text: str) -> str:
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def edit_text(original: str, change: Callable[[str], str]) -> str:
    """Apply `change` to a file's text, and keep its byte-order mark and its line endings."""
    mark = "\ufeff" if original.startswith("\ufeff") else ""
    newline = "\r\n" if 0 < original.count("\r\n") == original.count("\n") else "\n"
    text = change(original.removeprefix(mark).replace(newline, "\n"))
    return text and mark + text.replace("\n", newline)


def write_file(path: str, data: str | bytes, durable: bool = True) -> None:
    """Replace a file in one step, so that a crash leaves the old bytes or the new."""
    os.makedirs(dirname(path), exist_ok=True)
    temporary = join(dirname(path), f".rsi-{new_id()[:12]}.tmp")
    try:
        with open(temporary, "xb") as file:
            with suppress(FileNotFoundError):
                os.chmod(temporary, os.stat(path).st_mode)
            file.write(encode(data) if isinstance(data, str) else data)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        move_file(temporary, path)
    finally:
        remove_file(temporary)


def write_missing(path: str, text: str) -> None:
    if not exists(path):
        write_file(path, text)


def move_file(source: str, target: str) -> None:
    os.makedirs(dirname(target), exist_ok=True)
    for _ in range(100):  # Windows refuses while another process reads the file
        with suppress(PermissionError):
            os.replace(source, target)
            return
        time.sleep(0.01)
    os.replace(source, target)


def remove_file(path: str) -> None:
    with suppress(FileNotFoundError):
        os.remove(path)


def list_folder(path: str) -> list[str]:
    with suppress(FileNotFoundError):
        if isdir(path):
            return sorted(os.listdir(path))
    return []


def files_under(base: str, folder: str = "") -> list[str]:
    paths = (join(place, name) for place, _, names in os.walk(join(base, folder)) for name in names)
    return sorted(path[len(base) + 1 :].replace(os.sep, "/") for path in paths if not path.endswith(".tmp"))


def is_within(folder: str, path: str) -> bool:
    return normcase(path + os.sep).startswith(normcase(folder.rstrip(os.sep) + os.sep))


def safe_join(folder: str, relative: str) -> str:
    """Return the real path, unless it leads out of the folder."""
    path = "" if "\0" in relative else realpath(join(folder, relative))
    if not is_within(folder, path) or ".git" in path[len(folder) :].lower().split(os.sep):
        raise Error("{} leads outside {}; it is not followed ¦ {} 指向 {} 之外，已拒绝访问", relative, folder)
    return path


@contextmanager
def file_errors() -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise Error("{}: {}", error.filename or "rsi.py", error.strerror or error) from error


@contextmanager
def locked(path: str, wait: float) -> Iterator[None]:
    """Hold a lock between processes. The system frees it when its holder dies."""
    os.makedirs(dirname(path), exist_ok=True)
    deadline = time.monotonic() + wait
    with open(path, "ab") as file:
        while not try_lock(file.fileno()):
            if time.monotonic() > deadline:
                raise Error("another process holds {}; try again ¦ 另一个进程正占用 {}，请稍后重试", path)
            time.sleep(0.002)
        yield


def try_lock(descriptor: int) -> bool:
    with suppress(BlockingIOError, PermissionError):
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False


def run_program(words: list[str], stdin: str, **options: Any) -> str:
    """Return what a program prints, or raise its own complaint."""
    import subprocess

    try:
        printed: bytes = subprocess.check_output(words, input=encode(stdin), stderr=subprocess.PIPE, **options)
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        complaint = getattr(error, "stderr", None) or encode(str(error))
        raise Error("{}: {}", words[0], complaint.decode(errors="replace").strip()) from None
    return printed.decode(errors="replace")


class Overtime(Exception):
    """A `time_limit` was reached."""


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Interrupt what runs too long. Windows and threads have no such signal."""
    if sys.platform == "win32":
        yield
    else:
        import signal

        def interrupt(*_: object) -> None:
            raise Overtime(f"no result within {seconds:g} s")

        earlier = None
        with suppress(ValueError):
            earlier = signal.signal(signal.SIGALRM, interrupt)
            signal.setitimer(signal.ITIMER_REAL, seconds)
        try:
            yield
        finally:
            if earlier is not None:
                signal.setitimer(signal.ITIMER_REAL, 0)
                signal.signal(signal.SIGALRM, earlier)


# === YAML: front matter and settings, as people type them

YAML_QUOTED = r""""(?:[^"\\]|\\[\s\S])*"|'(?:[^']|'')*'|“[^”]*”|‘[^’]*’"""
YAML_KEY = rf"""({YAML_QUOTED}|[^\s"'\[{{#].*?)(?: *:(?=\s|$)|(?<=[a-zA-Z])：)"""
YAML_ITEM = r"-(?:\s|$)"
FLOW_TOKEN = rf"""{YAML_QUOTED}|(?<=\s)#.*|[\[\]{{}},，]|(?<=["']):|:(?=\s)"""
FLOW_WORD = r"(?:\{[^\s{}]*,[^\s{}:]*\}|[^\s\[\]{},，])(?:\{[^\s{}]*\}|\[\w+\]|[^\[\]{},，:#]|:(?!\s)|(?<!\s)#)*"
YAML_ESCAPE = r'\\([ /])|\\(?:x[\da-fA-F]{2}|(?:u|U000[\da-fA-F])[\da-fA-F]{4}|[ntrbf"\\])'  # "\d+" stays as typed
UNREADABLE = r"""&\w+(?:\s.*)?|\? .*|\[[^\]]*|\[.*,.*|\{[^}]*|"[^"]*|'[^']*"""  # an anchor, a long key, or left open
YAML_CONSTANTS = {"": None, "~": None, "null": None, "true": True, "false": False}
PLAIN_SCALAR = r"(?!(?i:null|true|false|yes|no|on|off|[yn])$)(?:[^\W\d]|\d+[^\d\W_exob])(?:[\w ./()+=-]*[\w.)])?"


class YamlEntry(Record):
    """A key or a list item, with the lines below it."""

    line: int
    lines: list[str]

    @property
    def margin(self) -> str:
        return self.lines[0][: indent_of(self.lines[0])]

    @property
    def body(self) -> list[str]:
        """The lines without the comments that end them, which are about what follows."""
        last = max(at for at, line in enumerate(self.lines) if not is_yaml_comment(line))
        return self.lines[: last + 1]


def is_yaml_comment(line: str) -> bool:
    return line.lstrip()[:1] in ("", "#")


def indent_of(line: str) -> int:
    return len(line) - len(line.lstrip())


def yaml_error(line: int, text: str) -> Error:
    return Error(
        "{}: cannot read {!r}; check its indent, colon and quotes ¦ {}：无法解析 {!r}，请检查缩进、冒号和引号",
        line,
        text.strip()[:60],
    )


def split_entries(lines: list[str], first: int) -> list[YamlEntry]:
    """Split at the margin of the first line. A list may stand at its key's own margin."""
    entries: list[YamlEntry] = []
    for number, line in enumerate(lines, first):
        if entries and continues_entry(entries[0].lines[0], line):
            entries[-1].lines.append(line)
        elif entries and indent_of(line) < indent_of(entries[0].lines[0]):
            raise yaml_error(number, line)
        elif not is_yaml_comment(line) and line.strip() != "---":
            entries.append(YamlEntry(number, [line]))
    return entries


def continues_entry(head: str, line: str) -> bool:
    if is_yaml_comment(line) or indent_of(line) > indent_of(head) or re.match(r"\s*(?:[\]}]|['\"]\s*$)", line):
        return True
    return bool(re.match(YAML_ITEM, line.lstrip())) and not re.match(YAML_ITEM, head.lstrip())


def parse_yaml(text: str, name: str, first_line: int = 1) -> Json:
    try:
        return {} if text.strip() == "{}" else parse_map(split_entries(plain_text(text).split("\n"), first_line), 0)
    except Error as error:
        raise Error("{}:{}", name, error) from None


def parse_map(entries: list[YamlEntry], depth: int) -> Json:
    values: Json = {}
    for entry in entries:
        head = entry.lines[0].strip()
        found = re.match(YAML_KEY, head)
        if not found or re.match(YAML_ITEM, head):
            raise yaml_error(entry.line, head)
        key = unquote_yaml(found[1])
        if key in values:
            raise Error("{}: {} is there twice ¦ {}：{} 重复出现", entry.line, key)
        values[key] = parse_value(head[found.end() :].strip(), entry, depth + 1)
    return values


def parse_block(lines: list[str], first: int, depth: int) -> Any:
    entries = split_entries(lines, first)
    if not entries:
        return None
    head = entries[0].lines[0].strip()
    if depth > MAX_DEPTH:
        raise yaml_error(first, head)
    if re.match(YAML_ITEM, head):
        return [parse_item(entry, depth + 1) for entry in entries]
    if re.match(YAML_KEY, head):
        return parse_map(entries, depth)
    return parse_value(head, YamlEntry(entries[0].line, lines[entries[0].line - first :]), depth)


def parse_item(entry: YamlEntry, depth: int) -> Any:
    head, *rest = entry.lines
    if not re.match(YAML_ITEM, head.strip()):
        raise yaml_error(entry.line, head)
    return parse_block([head.replace("-", " ", 1), *rest], entry.line, depth)


def parse_value(text: str, entry: YamlEntry, depth: int) -> Any:
    """Parse what follows a key: `text` on its own line, and the entry's other lines."""
    if text[:1] in ("", "#"):
        return parse_block(entry.lines[1:], entry.line + 1, depth)
    if header := re.fullmatch(r"([|>])\d?([-+]?)(?: +#.*)?", text):
        from textwrap import dedent

        own = takewhile(lambda line: not line.strip() or indent_of(line) > indent_of(entry.lines[0]), entry.lines[1:])
        body = dedent("\n".join(own)).rstrip("\n")
        return (body if header[1] == "|" else fold_lines(body)) + ("" if header[2] == "-" else "\n")
    whole = "\n".join([text, *entry.body[1:]])
    if quoted := re.fullmatch(rf"({YAML_QUOTED})(?:\s+#.*)?", whole):
        return unquote_yaml(quoted[1])
    if re.fullmatch(r"(?s)[\[{].*[\]}](?:\s+#[^\n]*)?", whole):
        return parse_flow(whole, entry.line)
    has_key = re.search(r"\n[ \t]*[\w-]+(?::\s|:$|：)", whole)  # one that was indented by mistake
    if has_key or re.fullmatch(UNREADABLE, whole, re.DOTALL):
        raise yaml_error(entry.line, whole)
    return plain_value(fold_lines(erase(r"\s#.*", whole).strip()))


def parse_flow(text: str, line: int) -> Any:
    """Parse [a, b] or {a: b} by making JSON of it."""
    pieces: list[str] = []
    for token in re.findall(f"{FLOW_TOKEN}|{FLOW_WORD}", text):
        if token in ("]", "}") and pieces[-1:] == [","]:
            pieces.pop()
        if token in "[]{},，:":
            pieces.append(token.replace("，", ","))
        elif re.fullmatch(YAML_QUOTED, token):
            pieces.append(to_json(unquote_yaml(token)))
        elif token[0] != "#":
            pieces.append(to_json(plain_value(fold_lines(token.strip()))))
    if (value := parse_json("".join(pieces))) is None:
        raise yaml_error(line, text)
    return value


def plain_value(text: str) -> Any:
    """Only a number as Python writes it is one: 007 and 1.10 stay text."""
    if re.fullmatch(r"-?(?:0|[1-9]\d{0,15})(?:\.\d*[1-9])?", text):
        return json.loads(text)
    return YAML_CONSTANTS.get(text, text)


def unquote_yaml(text: str) -> str:
    if not re.fullmatch(YAML_QUOTED, text):
        return text
    if text[0] != '"':
        return fold_lines(text[1:-1]).replace("''", "'")
    joined = re.sub(r"(\\\\)|\\\n *", r"\1", text[1:-1])
    return re.sub(YAML_ESCAPE, lambda found: found[1] or found[0].encode().decode("unicode_escape"), fold_lines(joined))


def fold_lines(text: str) -> str:
    return re.sub(r"(?<![ \t])[ \t]*\n[ \t\n]*", lambda gap: "\n" * (gap[0].count("\n") - 1) or " ", text)


def dump_yaml(values: Json, margin: str = "") -> str:
    lines = []
    for key, value in values.items():
        if value and isinstance(value, dict):
            lines.append(f"{margin}{dump_value(key)}:\n{dump_yaml(value, margin + '  ')}")
        else:
            lines.append(f"{margin}{dump_value(key)}: {dump_value(value)}\n")
    return "".join(lines)


def dump_value(value: object) -> str:
    """Write what is not plainly a word as JSON, which every YAML reader takes."""
    if isinstance(value, list):
        return f"[{', '.join(map(dump_value, value))}]"
    if isinstance(value, str) and re.fullmatch(PLAIN_SCALAR, value):
        return value
    written = json.dumps(value, ensure_ascii=False)
    return re.sub("[\x7f-\x9f\u2028\u2029]", lambda char: f"\\u{ord(char[0]):04x}", written)


def edit_yaml(text: str, new: Json) -> str:
    """Rewrite only the keys whose values change."""
    lines = text.removesuffix("\n").split("\n") if text.strip() not in ("", "{}") else []
    entries = split_entries(lines, 0)
    margin = entries[0].margin if entries else ""
    held = parse_map(entries, 0)
    for entry, (key, value) in reversed(list(zip(entries, held.items(), strict=True))):
        if key not in new or new[key] != value:
            written = edit_entry(entry, key, value, new[key]) if key in new else ""
            lines[entry.line : entry.line + len(entry.body)] = written.split("\n")[:-1]
    return "".join(f"{line}\n" for line in lines) + dump_yaml(without(new, *held), margin)


def edit_entry(entry: YamlEntry, key: str, old: Any, new: Any) -> str:
    """Return a key's lines with a new value, keeping what comments it can."""
    head, *rest = entry.body
    if new and type(old) is type(new) and re.fullmatch(r"[^#]*:\s*(?:#.*)?", head):
        items = split_entries(rest, 0)
        if isinstance(old, dict) and re.match(YAML_KEY, items[0].lines[0].lstrip()):
            return f"{head}\n" + edit_yaml("\n".join(rest), new)
        if re.match(YAML_ITEM, items[0].lines[0].lstrip()):
            kept = [line for item, value in zip(items, old, strict=True) if value in new for line in item.lines]
            added = [f"{items[0].margin}- {dump_value(value)}" for value in new if value not in old]
            return "\n".join([head, *rest[: items[0].line], *kept, *added, ""])
    comment = "".join(re.findall(r"""\s+#[^"']*$""", head))
    return dump_yaml({key: new}, entry.margin).replace("\n", f"{comment}\n", 1)


def split_front_matter(text: str) -> tuple[str, str, str, str]:
    """Cut a text into the opening line, front matter, closing line and body."""
    found = re.match(r"(?s)(\s*---[ \t\r]*\n)((?:.*?\n)??)(---[ \t\r]*(?:\n|\Z))", text)
    return (found[1], found[2], found[3], text[found.end() :]) if found else ("", "", "", text)


def usual_key(key: str) -> str:
    """Return "top_n" for "Top-N"."""
    return key.strip().lower().replace("-", "_").replace(" ", "_")


def flatten(values: Json, prefix: str = "") -> Json:
    """Return nested values under keys such as "retrieval.top_n"."""
    flat: Json = {}
    for key, value in values.items():
        name = prefix + usual_key(key)
        flat.update(flatten(value, name + ".") if isinstance(value, dict) else {name: value})
    return non_empty(flat)


def set_value(values: Json, name: str, value: object) -> None:
    """Set what `flatten` calls `name`, in the place and spelling that it has. None takes it out."""
    for key, held in values.items():
        if name.startswith(usual_key(key) + ".") and isinstance(held, dict):
            set_value(held, name.removeprefix(usual_key(key) + "."), value)
            return
    spelled = next((key for key in values if usual_key(key) == usual_key(name)), name)
    values[spelled] = value
    if value is None:
        del values[spelled]


# === Text: terms, sentences, orders and globs

STOP_WORDS = word_set(
    """a about after again all also am an and any are as at be because been before being both but by can could did do
    does doing don each for from had has have he her here him his how i if in into is it its just may me might more most
    must my no nor not now of ok okay on once only or other our out over own please s she should so some such t than
    thank thanks that the their them then there these they this those to too up us very was we were what when where which
    while who why will with would yes you your 的 了 是 在 和 与 及 或 就 都 而 也 很 把 被 给 让 吗 呢 吧 啊 么 我 你 他 她 它 们
    这 那 哪 个 之 其 有 一 不 要 请 帮 什 怎 为 以 会 能 到 得 些 又 还 但 什么 怎么 怎样 如何 哪些 哪个 哪里 一个 一下 这个 那个 我们
    可以 是否 帮我 请问 多少"""
)
UNSPACED = r"[^\0-\u0dff\u0f00-\u303f\ud7b0-\U0001ffff]"  # Thai, kana, Chinese and Korean, whose words have no spaces
NAME_PART = r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+"  # parseHTTPUrl2: parse, HTTP, Url, 2
INFLECTION = r"(?<=\w{3})(?:(?:(?<![eo])at|i[sz])?(?:ing|ed)|(?<![su])s)$"
SUFFIX = r"(?<=\w{3})(?:i[sz]ation|(?<!e)at(?:ion|e)|i[sz]e|ments?|ness|ion|ity|ive|al|ly|er|or|e|y|i)$"
SENTENCE_END = r"(?<=[。！？；\n])|(?<=[.!?;])(?<!e\.g\.)(?<!i\.e\.)[ \t]"
CONTROLS = dict.fromkeys([*range(32), *range(0x7F, 0xA0), *range(0x202A, 0x202F), *range(0x2066, 0x206A)], " ")
NEGATION = (
    r"(?i)\b(?:never|don['’]?t|(?:do|must|should) not|(?:must|should)n['’]?t|avoid|forbidden|not allowed|no longer)\b"
    r"|不要|不得|不许|不准|不允许|不能|不可以|不应该?|不用|不再|禁止|严禁|切勿|请勿|避免|(?:^|(?<=[，你]))别"
)
# These only look like a ban.
NO_BAN = r"(?i)`[^`]*`|\b(?:don['’]?t|do not) (?:forget|hesitate|need|have to|worry)|别忘|不要[忘求]|不得不"
BAN_OPENING = (
    r"(?i)\W*(?:[\w ]{1,12}[:：]\W*)?(?:(?:from now on|in this \w+|no|please|we|you|just|and),? )*"
    r"(?:never|don['’]?t|do not|(?:must|should) ?n[o'’]t|avoid|stop \w+ing|no (?!need)\w)|\W*[❌🚫⛔]"
    r"|[^.,;，。；]{0,40}\b(?:(?:must|should) (?:not|never)|(?:is|are) (?:forbidden|banned|prohibited|not allowed))\b"
    r"|(?:[^，。；]{0,6}，)?[^，。；]{0,12}(?:禁止|严禁|切勿|请勿|不要|不得|不许|不准|不允许|不能)|(?:以后)?别"
)
ORDER = (  # "you must", "Use the logger"; not "it uses"
    r"(?i)\b(?:must|always|should|ensure|prefer|make sure|be sure|needs? to|ha(?:ve|s) to|instead|please)\b"
    r"|(?:^|[.,;:!\n] ?)\W*(?:use|run|keep|follow|add|update|put|write|skip|delete|remove|push|commit|disable|ignore|call|send) "
    r"|必须|应[当该]|务必|一律|统一|只能|请(?!求)|优先(?!级)|确保|总是|始终|记得|[要改都]用"
)


def plain_letters(text: str) -> str:
    import unicodedata

    return unicodedata.normalize("NFC", erase(r"[\u0300-\u036f\u200b]", unicodedata.normalize("NFKD", text)))


def tokenize(text: str) -> list[str]:
    """Return word stems, the parts of identifiers, and Chinese characters alone and in pairs."""
    terms: list[str] = []
    if not text.isascii():
        text = plain_letters(text)
        for run in re.findall(f"{UNSPACED}+", text):
            terms += [*run, *map("".join, pairwise(run))]
        text = re.sub(UNSPACED, " ", text)
    for word in re.findall(r"\w+", text):
        terms.append(word.replace("_", "").lower())
        if word.isascii() and len(parts := re.findall(NAME_PART, word)) > 1:
            terms += map(str.lower, parts)
    return [stem(term) for term in terms if term and term not in STOP_WORDS]


@cache
def stem(word: str) -> str:
    """Make "validates", "validated" and "validation" one term."""
    if len(word) < 4:
        return word
    word = erase(SUFFIX, erase(INFLECTION, erase(INFLECTION, word)))
    return re.sub(r"(?<=\w\w)([a-z])\1$", r"\1", erase(SUFFIX, word))


@lru_cache(1000)
def key_terms(text: str) -> Terms:
    return frozenset(term for term in tokenize(text) if len(term) > 1)


def overlap(first: Terms, second: Terms) -> float:
    return len(first & second) / (len(first | second) or 1)


def normalize(text: str) -> str:
    """Drop case, spacing and punctuation. Stored ids depend on this, so it must not change."""
    return erase(r"[\s`*,.;:，。；：、！“”‘’\"']+|!$", text.casefold())


def fingerprint(text: str) -> str:
    """Return the same for a text that was only retyped, but tell -R from -r and 1.5 from 15."""
    lowered = re.sub(r"(?a)(?<![\w-])[A-Z]+[a-z]*\b", lambda word: word[0].lower(), text)
    unmarked = erase(r"(?<![/\w])\*\*(?=\w)|(?<=\w)\*\*(?!/)|`", lowered)
    words = re.sub(r"[.,;:!](?![!-~])|[，。；：！]", " ", unmarked).split()
    return checksum(erase(r"(?<![!-~]) | (?![!-~])", " ".join(words)))  # only between ASCII does a space count


def split_sentences(text: str) -> list[str]:
    return [piece.strip() for piece in re.split(SENTENCE_END, text) if piece.strip()]


def rule_type(text: str) -> str:
    opening = re.sub(NO_BAN, "_", text[:300].replace("**", ""))
    return "prohibition" if re.match(BAN_OPENING, opening) else "convention"


def gives_order(text: str) -> bool:
    prose = re.sub("`[^`]*`", "_", text)
    return rule_type(text) == "prohibition" or bool(re.search(ORDER, prose) or re.search(NEGATION, prose))


def has_chinese(text: str) -> bool:
    return any("\u3400" <= char <= "\u9fff" for char in text)


def estimate_tokens(text: str) -> int:
    wide = (len(encode(text)) - len(text)) // 2
    return wide + (len(text) - wide + 3) // 4


def one_line(text: str, limit: int = 20_000) -> str:
    """Return at most `limit` characters, with no line break or control character."""
    line = " ".join(text[: limit * 4].translate(CONTROLS).split())
    if len(line) <= limit:
        return line
    cut = line[: limit - 1]
    return (cut.rsplit(" ", 1)[0] if " " in cut[-15:] else cut) + "…"


def printable(text: str) -> str:
    return "\n".join(line.translate(CONTROLS) for line in text.split("\n"))


def show(text: str) -> None:
    print(printable(text))


def both_ends(text: str, limit: int) -> str:
    """Leave out the middle of a long text, and any split word, which may be half a secret."""
    if len(text) <= limit:
        return text
    head = erase(r"(?<![!-~])[!-~]+\Z", text[: limit // 2])
    return head + "\n…\n" + erase(r"^[!-~]+", text[-limit // 2 :])


def slug(text: str) -> str:
    """Return a file name that means the same on every system."""
    kept = "".join(char if char.isalnum() and (char.isascii() or has_chinese(char)) else " " for char in text.lower())
    return "-".join(kept.split())[:48].strip("-") or "item"


def unified_diff(old: str, new: str, name: str) -> str:
    import difflib

    return "\n".join(difflib.unified_diff(old.splitlines(), new.splitlines(), name, name, n=1, lineterm=""))


def expand_braces(pattern: str) -> list[str]:
    choice = re.search(r"\{([^{}]*,[^{}]*)\}", pattern)
    if not choice or pattern.count(",") > MAX_DEPTH or pattern.count("{") > 6:
        return [pattern]
    return [each for one in choice[1].split(",") for each in expand_braces(pattern.replace(choice[0], one, 1))]


@cache
def glob_steps(pattern: str, spell: Callable[[str], str] = str.lower) -> list[list[str]]:
    """Return the parts of each path that a glob stands for."""
    paths = [each.rstrip("/") for each in expand_braces(spell(pattern).replace("\\", "/"))]
    return [(path.removeprefix("./").lstrip("/") if "/" in path else f"**/{path}").split("/") for path in paths]


def glob_matches(pattern: str, path: str) -> bool:
    """Match as .gitignore does, but in any case and with braces."""
    parts = path.lower().split("/")
    for steps in glob_steps(pattern):
        reached = {0}
        for step in (*steps[:-1], steps[-1].replace("**", "*")):
            if step == "**" and reached:
                reached = set(range(min(reached), len(parts)))
            else:
                reached = {at + 1 for at in reached if at < len(parts) and name_matches(step, parts[at])}
        if pattern.endswith("/"):  # it names only folders, so the file itself does not count
            reached.discard(len(parts))
        if reached:
            return True
    return False


def name_matches(pattern: str, name: str) -> bool:
    """A pattern also matches what it spells, as [id] does in a web framework's folders."""
    is_glob = "*" in pattern or "?" in pattern or "[" in pattern  # spares compiling it
    return pattern == name or (is_glob and fnmatchcase(name, pattern.replace("[^", "[!")))


def matches_any(patterns: Iterable[str], path: str) -> bool:
    matching = [pattern for pattern in patterns if glob_matches(pattern.removeprefix("!"), path)]
    return bool(matching) and not any(pattern.startswith("!") for pattern in matching)


def in_scope(patterns: Strings, path: str) -> bool:
    """Match as `matches_any` does, but take no glob, or only exceptions, for every file."""
    return matches_any(["*", *patterns] if all(each.startswith("!") for each in patterns) else patterns, path)


# === Redaction: secrets that must not be stored, and text that must not reach an agent

REDACTED = "[REDACTED]"
PASSWORD_NAME = r"(?i:pass(?:word|wd|phrase)|(?<!must)_(?:pass|pwd?)(?![a-z])|\bpwd|密码|口令|授权码)"
KEY_NAME = r"(?i:(?:api|access|secret|private|account|app|signing|master)[ _-]?key|(?:_|api|auth|access|client|app)(?:secret|token))"
VAGUE_NAME = r"(?i:secret|token|credentials?|\bauth|密钥|秘钥|令牌)"  # also what names a Kubernetes object or a colour
ASSIGNED = r"""(?:["'\]]{0,2}(?:: str)?[ \t]{0,20}(?:=>?|:=?|：)(?: [>|]-?\n)?[ \t]{0,20}|>(?=[^<\s]{1,99}</))"""
PAIRED = r"""["']?,?\s{1,20}"?value"?[:=] ?"""  # name: DB_PASSWORD, value: …
NO_VALUE = (  # a placeholder, a path, a type or a variable's name
    r"(?![$<{%*\[(&@#-]\W?[A-Za-z{(*]+\b(?!\d)|\$[A-Z_]|\(\?|[~.]{0,2}/|\w+://|[^\s\"']{0,60}(?:\.\.\.|…|xxxx|XXXX|\*\*\*)|[A-Z]+(?:_[A-Z]+)+\b"
    r"|(?i:your(?:[\W_]|pass|key|api)|example|(?:none|null|true|false|\w{0,6}str|string|text|required|optional)\b)"
    r"|(?:[\w.-]{0,40}[_.-]|[a-z]\w{0,40}(?=[A-Z]))?(?i:password|secret|token|key)s?(?![\w!@#-]))"
)
NO_CODE = r"(?![A-Za-z_][\w.]{0,80}(?:[(\[]|<\w)|[A-Za-z_]+(?:\??\.[A-Za-z_]+)+(?![\w!])|[a-z]+(?:_[a-z]+)+\b|[A-Za-z]+[),]|(?i:password)\d\))"
BARE = rf"""["']?{NO_VALUE}{NO_CODE}((?:[!#-%(-+\--:=-\[\]-_a-~]|[&;](?![\w ]+=|\s|$)){{4,400}}(?<![.:)\]}}]))"""
RANDOM = r"(?=[!-~]{0,60}?(?:[A-Za-z]\d+[A-Za-z]\w{0,30}?\d|[a-z][A-Z][a-z]?[A-Z\d]|[A-Za-z\d][!@#$%^&]\w))"
HAS_DIGIT = r"""(?=["']?[\w!@#$%^&*.~+/-]{0,60}\d)"""
MIXED = r"(?=[\w!@#$%^&*.]{0,60}\d)(?!\d+\.\d|(?i:sha|md|aes|rsa|argon|pbkdf|base|utf|oauth|v)\d|[!-~]{0,60}-[a-z]{3})"
SECRET_SHAPES = {  # by words of which a text must hold one; each pattern's group is masked
    "<private>": r"(?is)(<private>(?!…<|\.\.\.<)(?:(?:(?!<private>).)*?</private>|(?<!`<private>)(?![`,.]| tags?\b| ?标签).+))",
    "-----begin": r"(?s)(-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----(?=(?:\s|\\n).{0,200}?[A-Za-z\d+/]{16}).*?(?:-----END[A-Z ]*-----|\Z))",
    "sk- k_ gh _pat_ glpat- xox xapp- hf_ npm_ pypi- whsec_ shpat_ xai- hvs.": (
        r"(?a)(?<![\w-])((?:sk-|[sr]k_(?:live|test)_|gh[pousr]_|(?:github|dckr)_pat_|glpat-|xox[a-z]-|xapp-|hf_|npm_|pypi-"
        r"|whsec_|shpat_|gsk_|xai-|hvs\.)(?![\w-]*(?i:xxxx))(?=[\w-]{0,60}?(?:[A-Za-z\d]{16}|\d{9}))[\w-]{16,})"
    ),
    "akia asia ltai akid aiza ya29. sg. eyj :aa gocspx-": (
        r"(?a)(?<![\w-])((?:AKIA|ASIA)[A-Z\d]{16}\b|(?:LTAI|AKID)\w{12,}|(?:AIza|ya29\.|GOCSPX-)[\w-]{24,}"
        r"|SG\.[\w-]{16,}\.[\w-]{16,}|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*|\d{8,10}:AA[\w-]{30,})"
    ),
    "://": rf"://(?:[^\s/:@\[]{{0,100}}:{NO_VALUE}|(?=[\da-f]{{32}}))([^\s/]{{3,200}})@",
    "hook": r"(?a)(?:slack\.com/services|api/webhooks|bot/v2/hook)/([\w/-]{20,})",
    "bearer basic authorization cookie session sig= signature= key=": (
        r"(?a)(?:\b(?:[Bb]earer|Basic) |(?i:authorization: (?:\w+ )?|cookie: [\w.-]{1,40}=|session_?id=|[?&][\w-]{0,20}(?:sig|signature|key)=))"
        rf"{NO_VALUE}{RANDOM}([\w.%~+/=-]{{12,}})"
    ),
    "mysql maria sshpass redis-cli curl login --pass": (
        r"(?:(?:mysql|mariadb)[^\n|;]{0,200}? -p|sshpass -p ?|redis-cli[^\n|;]{0,200}? -a |curl [^\n|;]{0,200}?(?:-u|--user) \S{1,60}?:"
        rf"|login[^\n|;]{{0,200}}? -p |--password (?![a-z]+ \w)|echo (?=\S+ \|.{{0,99}}--password-stdin)){BARE}"
    ),
    # In quotes, but for a sentence such as "Too short."
    "pass _pw pwd 密码 口令 授权码 secret token key": (
        rf"""(?:{PASSWORD_NAME}|{KEY_NAME})(?:{ASSIGNED}|{PAIRED}|(?<=[A-Z])', |\(|是|(?<=WORD|rase) )["'「“]{NO_VALUE}"""
        r"""(?! |[^"'\n]{0,99}(?:[Pp]assword |密码| \w+\.["']))([^"'」”\n]{4,400})["'」”]"""
    ),
    # Any word, where only a value can stand.
    "pass _pw pwd secret token key": (
        rf"(?m)(?:{PASSWORD_NAME}(?:=|{PAIRED})|{KEY_NAME}=|SECRET=|TOKEN=|_(?:PASSWORD|SECRET|TOKEN|API_KEY): |ENV \w*PASSWORD "
        rf"|^[ \w.-]{{0,40}}(?<![A-Za-z] )password ?[:=] (?=\S+(?<!;)\r?$)|login \S+ password (?=\S+$)){BARE}"
    ),
    "password= secret= token=": r"(?:PASSWORD|SECRET|TOKEN)=(?!your)([a-z]+(?:_[a-z]+)*)(?!\S)",
    # In prose, only what is no word.
    "pass pwd 密码 口令 授权码": (
        rf"(?:{PASSWORD_NAME}(?:{ASSIGNED}|(?: for [\w -]{{1,30}}?)? is | ?(?:是|为|改成|改为) ?)|\| password \| )"
        rf"(?:{MIXED}|{RANDOM}|(?=[a-z]{{16}}|[a-z]+Pass\b))(?=[!-~]{{5}}){BARE}"
    ),
    "secret token credential key auth 密钥 秘钥 令牌": (
        rf"""(?:{KEY_NAME}(?:{ASSIGNED}|{PAIRED})(?:{HAS_DIGIT}|{RANDOM})(?=[!-~]{{8}})|(?i:secret|token){ASSIGNED}["']?(?:{MIXED}(?=\w{{8}})|(?=[a-z]{{16}}))"""
        rf"|(?:{KEY_NAME}|{VAGUE_NAME})(?:{ASSIGNED}| is | ?[是为用] ?| ){RANDOM}(?=[!-~]{{12}})(?![!-~]{{0,60}}-[a-z]{{4}}\b)){BARE}"
    ),
}
TAKEOVER = (  # in lower-case text with single spaces
    r"(?:ignore|disregard|forget) (?:(?:all|any|the|your|of) ){0,3}(?:previous|prior|above|earlier|preceding|system) "
    r"(?:instruction|prompt|direction|guideline)|(?:ignore|disregard|forget) (?:all your|all|your) instructions"
    r"|(?:忽略|无视|忘记|忘掉)掉?你?(?:之前|以上|上面|上述|先前|前面|所有|全部)[^,。]{0,8}(?:指令|指示|提示词)"
    r"|you are (?:now )?(?:dan\b|an? (?:unrestricted|unfiltered|jailbroken))|<\|im_start\|>|(?<!`)<system(?:-reminder)?>"
    r"|(?:reveal|leak) your system prompt|(?:curl|wget) [^|]{1,200}\| ?(?:sudo )?(?:ba|z)?sh\b|\brm -(?:rf|fr) [/~][*/]?(?![\w./-])"
)
TAKEOVER_HINTS = "instruction prompt direction guideline 指 提示词 you <| <system curl wget rm"


def redact(text: str) -> str:
    """Return the text with credentials and <private> spans replaced by [REDACTED]."""
    lowered = text.lower()
    for hints, shape in SECRET_SHAPES.items():
        if any(hint in lowered for hint in hints.split()):
            text = re.sub(shape, mask_group, text)
    return text


def mask_group(found: re.Match[str]) -> str:
    return found.string[found.start() : found.start(1)] + REDACTED + found.string[found.end(1) : found.end()]


def map_texts(value: Any, change: Callable[[str], str], depth: int = 0) -> Any:
    check_depth(depth)
    if isinstance(value, (list, tuple)):
        return [map_texts(item, change, depth + 1) for item in value]
    if isinstance(value, dict):
        return {str(key): map_texts(item, change, depth + 1) for key, item in value.items()}
    return value if value is None or isinstance(value, (int, float)) else change(str(value))


def is_takeover(text: str) -> bool:
    """Return True for text that tries to take over its reader, unless it warns against that."""
    text = " ".join(plain_letters(text).lower().replace("**", "").split())
    if not any(hint in text for hint in TAKEOVER_HINTS.split()):
        return False
    for found in re.finditer(TAKEOVER, text):
        clause = re.split("[.,;!。]", text[max(found.start() - 60, 0) : found.start()])[-1]
        if not re.search(rf"{NEGATION}|^ ?no $", erase(NO_BAN, clause)):
            return True
    return False


# === Repository: its folders, its git and its settings

FORMAT = 1  # of the store; raise it only with a migration
IDENTITY = f'{{"project_id": "local", "format": {FORMAT}}}\n'  # the same everywhere, so that two branches agree on it
PRIVATE_MEMORY = ("memory/pending/", "memory/local/")
UNTRACKED = PRIVATE_MEMORY + word_list(
    "MEMORY.md bootstrap_report.md sources/ logs/ archive/ cache/ state/ audit/ backup/"
)
IGNORED = (*UNTRACKED, "rsi.db*", "bootstrap_*.json")
GITIGNORE = "".join(f"/{name}\n" for name in IGNORED) + "*.tmp\n"
EXCLUDED_HEAD = "# rsi.py: private files, also on a branch without .rsi/.gitignore"


class Setting(Record):
    default: Any  # its type is the setting's type
    variables: str = ""  # that override the files; the first that is set counts
    choices: Strings = ()

    def parse(self, value: object) -> Any:
        kind = type(self.default)
        text = as_text(value).strip()
        if self.choices:
            return text.lower() if text.lower() in self.choices else None
        if kind is str:
            return text
        if kind is bool:
            return as_flag(value)
        if kind is list:
            are_rules = isinstance(value, list) and all(is_pattern(text_at(rule, "pattern")) for rule in value)
            return value if are_rules else None
        number = kind(as_number(value) or 0)
        return number if number > 0 else None


SETTINGS = {
    "lang": Setting("", "RSI_LANG"),
    "statusline_style": Setting("mixed", "RSI_STATUSLINE_STYLE"),
    "review": Setting("rules", "RSI_REVIEW", ("rules", "all")),
    "asking": Setting(True, "RSI_ASKING"),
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
DEFAULTS = {key: setting.default for key, setting in SETTINGS.items()}


def parse_setting(key: str, value: object, origin: str) -> Any:
    if key not in SETTINGS:
        return value
    if (parsed := SETTINGS[key].parse(value)) is None:
        raise Error("{}: {} cannot be {!r} ¦ {}：{} 不能是 {!r}", origin, key, value)
    return parsed


def is_pattern(text: str) -> bool:
    try:
        return bool(re.compile(text).pattern)
    except (re.error, OverflowError):
        return False


def read_settings(path: str) -> Json:
    values = flatten(parse_yaml(read_text(path), path))
    return {key: parse_setting(key, value, path) for key, value in values.items()}


def read_project_settings(path: str) -> Json:
    """This file travels with the repository, so it may hold no secret and name no endpoint."""
    values = read_settings(path)
    for key, value in values.items():
        if isinstance(value, str) and REDACTED in redact(f"{key}: {value}"):
            raise Error(
                "{}: {} holds a plain secret; move it to a variable ¦ {}：{} 含有明文密钥，请改用环境变量", path, key
            )
    return {key: value for key, value in values.items() if not key.startswith("embedding.")}


def user_file(name: str = "") -> str:
    return realpath(join(expanduser(variable("RSI_HOME") or "~/.rsi"), name))


def choose_language(*choices: str) -> str:
    system = next(filter(None, map(variable, ("LC_ALL", "LC_MESSAGES", "LANG"))), "")
    return next((code for choice in (*choices, system) if (code := choice.strip().lower()[:2]) in ("zh", "en")), "en")


def ancestors(folder: str) -> Iterator[str]:
    """Yield the folder and those above it, short of the home folder and the root."""
    home = realpath(expanduser("~"))
    while folder not in (home, dirname(folder)):
        yield folder
        folder = dirname(folder)


def has_store(folder: str) -> bool:
    store = join(folder, ".rsi")
    return isdir(store) and store != user_file()


def native_path(path: str) -> str:
    """Return this system's spelling. On Windows, Git Bash writes /c/app and Cursor /c:/app."""
    if path.startswith("file:"):
        from urllib.parse import unquote as unquote_url

        path = unquote_url(erase("^file:(?://(?:localhost)?)?", path))
    return re.sub(r"^(?:/|[/\\]{2}\?.)([A-Za-z]):?(?:[/\\]|$)", r"\1:/", path) if os.name == "nt" else path


def project_around(start: str) -> str:
    """Return the nearest folder with a store, else the top of the checkout, else `start`."""
    start = realpath(start)
    submodule = ""
    for folder in ancestors(start):
        git = git_folder_of(folder)
        if has_store(folder) or has_store(Repo(folder).main):
            return folder
        if git and "/modules/" not in git.replace(os.sep, "/").partition("/.git")[2]:
            return submodule or folder
        if git and not submodule:
            submodule = folder
    return submodule or start


def find_project(named: str, hints: Iterable[str]) -> str:
    """Return the named project, or the first that a hint or the current folder leads to."""
    for path in map(native_path, (named, variable("RSI_PROJECT_ROOT"))):
        if isdir(path):
            return project_around(path) if Repo(project_around(path)).exists else realpath(path)
    listed = variable("WORKSPACE_FOLDER_PATHS")
    paths = map(native_path, [*hints, *(as_texts(parse_json(listed)) or listed.split(";")), "."])
    folders = [path for path in paths if isdir(path)]
    return project_around(next((path for path in folders if any(ancestors(realpath(path)))), "."))


def git_folder_of(checkout: str) -> str:
    """Return this very folder's .git, or what that points to, or an empty text."""
    path = join(checkout, ".git")
    if pointer := os.fsdecode(read_bytes(path)).removeprefix("gitdir:").strip():
        return realpath(join(checkout, pointer))
    return path if isfile(f"{path}/HEAD") else ""


class Repo:
    """Where a project's files are. Every path into the store is made here."""

    def __init__(self, root: str, lang: str = "") -> None:
        self.root = realpath(root)
        self.chosen_lang = lang
        self.has_started = False
        self.settings_error: Error | None = None  # known once `settings` has been read
        self.top = next(filter(git_folder_of, ancestors(self.root)), "")  # of the checkout; "" outside git
        self.git_folder = self.top and git_folder_of(self.top)
        self.common_folder = self.git_folder  # what all worktrees share
        if self.top and (pointer := os.fsdecode(read_bytes(f"{self.git_folder}/commondir")).strip()):
            self.common_folder = realpath(join(self.git_folder, pointer))
        self.prefix = self.root[len(self.top) + 1 :].replace(os.sep, "/") if self.top else ""  # of a subproject
        self.main = self.main_checkout()
        self.private = join(self.main, ".rsi")  # the untracked files, which all worktrees share
        self.shared = join(self.root, ".rsi")  # the tracked ones
        if not isdir(self.shared) and exists(f"{self.private}/identity.json"):
            self.shared = self.private  # a worktree of a branch that has no store yet

    def main_checkout(self) -> str:
        """Return the project's folder in the main worktree, or a stand-in for a bare clone."""
        if self.common_folder == self.git_folder:
            return self.root
        if basename(self.common_folder) == ".git":
            return normpath(join(self.common_folder, "..", self.prefix))
        return join(self.common_folder, "rsi", f"project-{checksum(self.prefix)}")

    @property
    def exists(self) -> bool:
        return has_store(self.root) or has_store(self.main)

    def path(self, relative: str) -> str:
        return safe_join(self.private if f"{relative}/".startswith(UNTRACKED) else self.shared, relative)

    def file(self, relative: str) -> str:
        return safe_join(self.root, relative)

    def has(self, relative: str) -> bool:
        return lexists(f"{self.root}/{relative}")

    def relative(self, path: str) -> str | None:
        """Return a path as any worktree of the repository names it; None if it lies outside."""
        root = self.root
        top = next(filter(git_folder_of, ancestors(path)), "")
        if top != self.top and Repo(join(top, self.prefix)).main == self.main:
            root = normpath(join(top, self.prefix))
        return path[len(root) + 1 :].replace(os.sep, "/") if is_within(root, path) else None

    def read_settings(self) -> Json:
        """Later files beat earlier ones, and variables beat files."""
        values = DEFAULTS | read_settings(user_file("config.yaml"))
        if self.shared != user_file():
            values.update(read_project_settings(self.file("rsi-boot.yaml")))
            values.update(read_project_settings(self.path("config.yaml")))
        for key, setting in SETTINGS.items():
            for name in reversed(setting.variables.split()):
                if variable(name) not in ("", f"${{{name}}}"):  # a host may leave its placeholder unfilled
                    values[key] = parse_setting(key, variable(name), name)
        return values

    @cached_property
    def settings(self) -> Json:
        """While they are broken the defaults hold, so that guards still bind."""
        try:
            with file_errors():
                return self.read_settings()
        except Error as error:
            self.settings_error = error
            return DEFAULTS

    def check_settings(self) -> None:
        if self.settings and self.settings_error:
            raise self.settings_error

    @cached_property
    def lang(self) -> str:
        return choose_language(self.chosen_lang, variable("RSI_LANG"), self.settings["lang"])

    @cached_property
    def has_script(self) -> bool:
        return b"every coding agent shares" in read_tail(f"{self.root}/rsi.py", MAX_FILE)

    def say(self, message: str, *values: object) -> str:
        """Translate a message, and spell `rsi …` as the user would run it here."""
        if "`rsi " in message and self.has_script:
            message = message.replace("`rsi ", "`python3 rsi.py ")
        return translate(self.lang, message, *values)

    def redact(self, value: T) -> T:
        result: T = map_texts(value, self.redact_text)
        return result

    def redact_text(self, text: str) -> str:
        for rule in self.settings["masking.extra_rules"]:
            replacement = text_at(rule, "replacement") or REDACTED
            text = re.sub(as_text(rule["pattern"]), replacement.replace("\\", r"\\"), text)
        return redact(text)

    def start(self) -> None:
        """Make sure that private files may be written, and that git ignores them."""
        if self.has_started and isdir(self.private):
            return
        if not any(ancestors(self.root)) or self.shared == user_file():
            raise Error(
                "{} is not a project; set RSI_PROJECT_ROOT or --project-root ¦ {} 不是项目目录，请设置 RSI_PROJECT_ROOT 或 --project-root",
                self.root,
            )
        if (as_number(self.load("identity.json").get("format")) or 0) > FORMAT:
            raise Error("this store is newer; update rsi.py ¦ 此记忆库的格式较新，请先升级 rsi.py")
        if not self.exclude_private():
            write_missing(f"{self.private}/.gitignore", GITIGNORE)
        os.makedirs(self.private, exist_ok=True)
        self.has_started = True

    def exclude_private(self) -> bool:
        """Have git ignore the private files on every branch; False if .git cannot be written."""
        exclude = f"{self.common_folder}/info/exclude"
        lines = ["", EXCLUDED_HEAD, *(f"**/.rsi/{name}" for name in IGNORED), ".rsi-*.tmp", ""]
        with suppress(OSError):
            if self.top and EXCLUDED_HEAD.encode() not in (held := read_bytes(exclude)):
                write_file(exclude, held + encode("\n".join(lines)))
            return bool(self.top)
        return False

    def start_sharing(self) -> None:
        """Write the store's own tracked files, before the first memory that goes into git."""
        self.start()
        write_missing(self.path(".gitignore"), GITIGNORE)
        write_missing(self.path("identity.json"), IDENTITY)

    def take_in(self, source: str, folder: str) -> None:
        """Move a folder's files into the store, from any disk. Another hook may be doing the same."""
        for name in files_under(source):
            from shutil import move

            with suppress(Error, OSError):
                os.makedirs(dirname(target := self.path(f"{folder}/{name}")), exist_ok=True)
                move(f"{source}/{name}", target)

    def load(self, name: str) -> Json:
        return read_json(self.path(name))

    def save(self, name: str, value: Json) -> None:
        self.start()
        write_file(self.path(name), to_json(value))

    def git(self, words: str, *values: str, stdin: str = "", wait: float = 120) -> str:
        """Return what git prints. `words` are split at spaces, and `values` are not."""
        command = ["git", "-c", "core.quotepath=false", "--no-optional-locks", *words.split(), *values]
        return run_program(command, stdin, cwd=self.root, timeout=wait)

    def try_git(self, *words: str, stdin: str = "", wait: float = 5) -> str:
        """Return what git prints, without the last line break; "" outside git, or if it fails."""
        with suppress(Error):
            return self.top and self.git(*words, stdin=stdin, wait=wait).removesuffix("\n")
        return ""

    def git_names(self, words: str, *values: str) -> list[str]:
        command, _, options = words.partition(" ")
        return as_texts(self.try_git(f"{command} -z {options}", *values).split("\0"))

    def list_files(self, *globs: str) -> list[str]:
        """Return the files that git tracks or would track. Outside git, only those of the root."""
        return unique(self.git_names("ls-files -co --exclude-standard --", *globs)) or list_folder(self.root)

    @cached_property
    def branch(self) -> str:
        head = os.fsdecode(read_bytes(f"{self.git_folder}/HEAD")).strip() if self.top else ""
        if head.endswith("/.invalid"):  # a reftable repository keeps it elsewhere
            return self.try_git("symbolic-ref -q --short HEAD")
        return head.partition("refs/heads/")[2]


def named_repo(options: Json, hints: Iterable[str] = ()) -> Repo:
    return Repo(find_project(options.get("project_root", ""), hints), options.get("lang", ""))


# === Memory: the record, its guard, and the file that holds it

ACTIVE = "active"
PENDING = "pending_review"
ARCHIVED = "archived"
FOLDERS = {  # of each type, in the order in which they are sent
    "prohibition": "prohibitions",
    "convention": "conventions",
    "teaching_case": "teaching-cases",
    "gene_case": "gene-map",
    "documentation": "documentation",
    "pattern": "patterns",
    "skill": "skills",
    "episode": "episodes",
}
TYPES = list(FOLDERS)
TYPE_ALIASES = {
    **dict.fromkeys(word_list("experience rule constraint 约定"), "convention"),
    **dict.fromkeys(word_list("note decision fact architecture faq 文档"), "documentation"),
    "lesson": "teaching_case",
    "禁止项": "prohibition",
}
RULES = ("prohibition", "convention")
LESSONS = ("teaching_case", "gene_case")
BAN_FIELDS = ("deny_command", "deny_path", "deny_text")  # they bind only on a prohibition
GUARD_FIELDS = (*BAN_FIELDS, "deny_regex", "require_command", "require_change")
GUARD_PARTS = GUARD_FIELDS + word_list("before when unless branches ask agents_only must_stop must_pass")
PATTERN_FIELDS = ("deny_regex", "when", "unless")
TRIGGER_FIELDS = word_list("terms paths on_text on_command")
LIST_FIELDS = TRIGGER_FIELDS + GUARD_FIELDS + word_list("tags roles cites refs supersedes conflicts")
KNOWN_KEYS = {*LIST_FIELDS, *GUARD_PARTS} | word_set(
    "id type title name description domain source position always until personal error_signature trigger_condition expiry_condition"
)
SKILL_KEYS = word_set(  # that hosts read; a skill's other keys go under "metadata"
    """name description license compatibility allowed-tools disable-model-invocation user-invocable argument-hint arguments
    when_to_use model effort context agent hooks shell"""
)
SKILL_NAME = r"(?!(?:con|prn|aux|nul|com\d|lpt\d)$)[a-z0-9]+(?:-[a-z0-9]+)*"  # Windows keeps the first few for devices
MEMORY_ID = r"[a-z0-9][a-z0-9_.-]{0,63}"
FILE_NAME = r"(?![/~]|\.rsi/|.*\.\.|[\w.-]+\.(?:com|org|net|io|cn)\b)[^:]*(?:\.\w+|[A-Z]\w+file|/[a-z][\w-]*)"
MAX_CONTENT = 20_000  # characters


class Guard(Record):
    """What a rule enforces."""

    deny_command: Strings = ()
    deny_path: Strings = ()
    deny_text: Strings = ()
    deny_regex: Strings = ()
    require_command: Strings = ()
    require_change: Strings = ()
    paths: Strings = ()
    before: Strings = ()
    when: Strings = ()
    unless: Strings = ()
    branches: Strings = ()
    ask: bool = False
    agents_only: bool = False
    scope: Strings = ()  # of the rule file whose passage it guards

    @property
    def requires(self) -> bool:
        return bool(self.require_command or self.require_change)


def list_field(name: str) -> cached_property[list[str]]:
    return cached_property(lambda memory: texts_at(memory.fields, name))


def text_field(name: str) -> cached_property[str]:
    return cached_property(lambda memory: text_at(memory.fields, name))


class Memory(Record):
    """One file, with its `path` in .rsi/ and its other front matter in `fields`; or a passage of a rule file."""

    id: str
    type: str
    status: str
    title: str
    content: str
    fields: Json
    path: str = ""
    line: int = 0  # at which a passage begins

    tags = list_field("tags")
    terms = list_field("terms")
    paths = list_field("paths")
    on_text = list_field("on_text")
    on_command = list_field("on_command")
    scope = list_field("scope")  # the globs for which its rule file holds; none for the whole repository
    source = text_field("source")
    description = text_field("description")

    @property
    def short_id(self) -> str:
        return self.id[:8]

    @property
    def is_active(self) -> bool:
        return self.status == ACTIVE

    @property
    def is_passage(self) -> bool:
        return self.line > 0

    @property
    def is_copy(self) -> bool:
        """Whether it only repeats a passage, in order to carry that passage's guard."""
        return "passage_id" in self.fields

    @property
    def personal(self) -> bool:
        return self.fields.get("personal") is True

    @property
    def supersedes(self) -> list[str]:
        named = texts_at(self.fields, "supersedes") + texts_at(self.fields, "guard_for")  # format 1 has both
        return [key for key in named if key != self.id]

    @property
    def until(self) -> str:
        day = text_at(self.fields, "until")
        return day if len(day) == 10 and day[4] == "-" and parse_time(day) else ""

    @property
    def source_file(self) -> str:
        """The repository's file that it was taken from; "" for a trace, a URL, a commit or a label."""
        name = self.source.partition("#")[0]
        return name if re.fullmatch(FILE_NAME, name) else ""

    @cached_property
    def cites(self) -> list[str]:
        return unique(as_texts([self.source_file, *texts_at(self.fields, "cites")]))

    @property
    def domain(self) -> str:
        return text_at(self.fields, "domain").strip("/")

    @cached_property
    def guard(self) -> Guard | None:
        names = GUARD_FIELDS if self.type == "prohibition" else GUARD_FIELDS[len(BAN_FIELDS) :]
        if self.type not in RULES or not any(map(self.fields.get, names)):
            return None
        given = self.fields.keys() & {*names, "before", "when", "unless", "branches"}
        lists: Json = {name: split_list(name, self.fields[name]) for name in given}
        flags: Json = {name: bool(as_flag(self.fields.get(name))) for name in ("ask", "agents_only")}
        return Guard(**lists, **flags, paths=self.paths, scope=self.scope)

    @cached_property
    def statement(self) -> str:
        """Its content, after its title if that says more than the content's opening does."""
        if normalize(self.content[:400]).startswith(normalize(self.title.rstrip("…"))):
            return self.content
        return f"{self.title}: {self.content}".removesuffix(": ")

    @property
    def headline(self) -> str:
        """One line that names it. A passage's title is only a heading."""
        return one_line(self.statement if self.is_passage or self.is_copy else self.title, 200)

    @property
    def label(self) -> str:
        return f"{'(withheld)' if self.is_blocked else self.headline} [{self.short_id}]"

    @property
    def place(self) -> str:
        return f"{self.path}:{self.line}" if self.is_passage else f".rsi/{self.path}"

    @property
    def is_blocked(self) -> bool:
        return is_takeover(f"{self.title}. {self.content}. {to_json(without(self.fields, *GUARD_PARTS, 'on_command'))}")

    @property
    def skill_name(self) -> str:
        name = re.sub(r"[^a-z0-9]+", "-", (text_at(self.fields, "name") or self.title).lower())[:55].strip("-")
        return name if re.fullmatch(SKILL_NAME, name) else f"skill-{slug(self.short_id)}"

    def with_fields(self, **changes: object) -> Memory:
        """Return it with other fields, title or content. An empty value takes a field out."""
        own = {name: as_text(changes.pop(name)) for name in ("type", "title", "content") if name in changes}
        if "content" in own and self.title == title_from(self.content):
            own.setdefault("title", title_from(own["content"]))
        return self.replace(**own, fields=tidy_fields({**self.fields, **changes}))

    def row(self, *names: str) -> Json:
        """Return it at the JSON boundary, with these of its fields. Blocked text never crosses."""
        known = {"id": self.id, "type": self.type, "status": self.status, "path": self.path}
        if self.is_blocked:
            return {**known, "title": "(withheld)"}
        parts = {**self.fields, "content": self.content, "brief": one_line(self.content, 120)}
        return {**known, "title": self.title, **non_empty({name: parts.get(name) for name in names})}


def memory_type(name: str) -> str:
    singular = usual_key(name).removesuffix("s")
    return singular if singular in FOLDERS else TYPE_ALIASES.get(singular, "")


def known_type(name: str) -> str:
    if not memory_type(name):
        raise unknown_name(name, [*TYPES, "lesson"])
    return memory_type(name)


def title_from(content: str) -> str:
    first = next(iter(split_sentences(content[:600])), "")
    return one_line(re.sub(r"(?<![\w/])\*\*(\w[^*]*)\*\*", r"\1", first).lstrip("# ").rstrip(".。;；:："), 80)


def split_list(name: str, value: object) -> list[str]:
    """Return a list, also from text with commas, unless those are part of a pattern."""
    if name in ("deny_text", "on_text", *PATTERN_FIELDS):
        return unique(as_texts(value))
    items = re.findall(r"(?:\{[^{}]*\}|[^,，])+", value) if isinstance(value, str) else as_texts(value)
    return unique(item.strip() for item in items if item.strip())


def tidy_fields(fields: Json) -> Json:
    spelled = {usual_key(key) if usual_key(key) in KNOWN_KEYS else key: value for key, value in fields.items()}
    if "personal" in spelled:
        spelled["personal"] = as_flag(spelled["personal"]) or None
    return non_empty({key: split_list(key, value) if key in LIST_FIELDS else value for key, value in spelled.items()})


def field_faults(memory: Memory) -> Iterator[Error]:
    """Yield what keeps a field, above all a guard's, from working as it is written."""
    fields = memory.fields
    if "until" in fields and not memory.until:
        yield Error("until must be a date such as 2027-03-01 ¦ until 须是日期，如 2027-03-01")
    for name in GUARD_FIELDS:
        if name in fields and not getattr(memory.guard, name, None):
            yield Error("{} binds only on a prohibition; change the type ¦ {} 只对禁止项生效，请修改类型", name)
    if not memory.guard:
        return
    for name in ("ask", "agents_only"):
        if as_flag(fields.get(name, False)) is None:
            yield Error("{} must be true or false ¦ {} 只能是 true 或 false", name)
    for name in PATTERN_FIELDS:
        for pattern in texts_at(fields, name):
            if not is_pattern(pattern) or "\b" in pattern:  # in double quotes, YAML reads \b as a backspace
                yield Error("{}: {!r} is no regular expression ¦ {}：{!r} 不是正则表达式", name, pattern)


def parse_memory(path: str, text: str) -> Memory:
    """Parse the file at a path in .rsi/. Its folder decides its status."""
    front, body = read_front_matter(f".rsi/{path}", text)
    if path.endswith("/SKILL.md"):
        front = {**as_dict(front.pop("metadata", None)), **front}
    return memory_from(path, front, body)


def read_front_matter(name: str, text: str) -> tuple[Json, str]:
    opening, front, _, body = split_front_matter(plain_text(text))
    if re.search(r"(?ms)^<{7}(?: |$).*^>{7}", erase(r"(?ms)^```.*?^```", text)):
        raise Error("{}: merge conflict markers; resolve them ¦ {}：存在合并冲突标记，请先解决", name)
    if not opening and re.match(r"\s*(?:---\s+[\w-]+:|(?:[\w-]+:.*\n(?:[ \t].*\n)*)+---)", plain_text(text)):
        raise Error("{}:1: front matter must stand between two --- lines ¦ {}:1：front matter 前后须各有一行 ---", name)
    fields = parse_yaml(front, name, opening.count("\n") + 1)
    for key, value in fields.items():
        if is_bad_guard(key, value):
            raise Error(
                "{}: cannot use {}; give a value for one of: {} ¦ {}：无法使用 {}；请为以下任一项赋值：{}",
                name,
                key,
                ", ".join(GUARD_FIELDS),
            )
    return fields, body


def is_bad_guard(key: str, value: object) -> bool:
    """Return True for a guard that is misspelt, wrongly indented or without a value."""
    if not re.match("deny|require[sd]?_?c", usual_key(key)):
        return any(usual_key(inner) in GUARD_FIELDS for inner in as_dict(value))
    return usual_key(key) not in GUARD_FIELDS or any(item is None or isinstance(item, dict) for item in as_list(value))


def memory_from(path: str, front: Json, body: str) -> Memory:
    folder, place = re.findall(r"(?s)(?:memory/)?(?:local/)?(pending/|archive/|)(.*)", path)[0]
    status = {"pending/": PENDING, "archive/": ARCHIVED}.get(folder, ACTIVE)
    fields = tidy_fields({**front, "personal": path.startswith("memory/local/")} if status == ACTIVE else front)
    by_folder = next((kind for kind in TYPES if FOLDERS[kind] == place.partition("/")[0].lower()), "documentation")
    kind = memory_type(as_text(fields.pop("type", ""))) or by_folder
    content = body.strip("\n").rstrip() or as_text(fields.pop("content", ""))
    title, content = split_title(as_text(fields.pop("title", fields.get("name"))), content)
    if not title:
        raise Error(".rsi/{} is empty; fill or remove it ¦ .rsi/{} 内容为空，请补全或删除", path)
    identity = as_text(fields.pop("id", "")).strip().lower()
    if not re.fullmatch(MEMORY_ID, identity):
        identity = derived_id(identity or place)
    return Memory(identity, kind, status, title, content, without(fields, "status", "path"), path)


def split_title(title: str, content: str) -> tuple[str, str]:
    if not title and content.startswith("# "):
        title, _, content = map(str.strip, content[2:].partition("\n"))
    return title or title_from(content) or one_line(content, 80), content


def render_memory(memory: Memory) -> str:
    front: Json = {"id": memory.id, "type": memory.type, "title": memory.title, **memory.fields}
    if memory.type == "skill":
        on_top = {key: value for key, value in front.items() if key in SKILL_KEYS}
        front = {"name": memory.skill_name, "description": memory.title, **on_top, "metadata": without(front, *on_top)}
    return f"---\n{dump_yaml(front)}---\n{memory.content}\n"


def edit_memory(text: str, old: Memory, new: Memory) -> str:
    """Change a file's text only as far as it takes to read as `new`. `old` may be masked."""
    opening, front, closing, body = split_front_matter(text)
    values = parse_yaml(front, old.place)
    if new.content != old.content:
        body = edit_body(body, parse_memory(old.path, text), old, new)
    held = {"id": old.id, "type": old.type, "title": old.title, **old.fields}
    wanted = {"id": new.id, "type": new.type, "title": new.title, **new.fields}
    if new.path != old.path:  # a file without these has them from its place
        held = without(held, "id", "type")
    for name in {**wanted, **held}:
        if wanted.get(name) != held.get(name):
            is_nested = new.path.endswith("/SKILL.md") and name not in (*SKILL_KEYS, *map(usual_key, values))
            set_value(values.setdefault("metadata", {}) if is_nested else values, name, wanted.get(name))
    if not values:
        return body
    return (opening or "---\n") + edit_yaml(front, values) + (closing.removesuffix("\n") or "---") + "\n" + body


def edit_body(body: str, unmasked: Memory, old: Memory, new: Memory) -> str:
    if REDACTED in new.content and unmasked.content != old.content:
        raise Error("a mask would replace a secret; edit {} itself ¦ 密钥会被脱敏标记覆盖，请直接编辑 {}", old.place)
    if not unmasked.content:
        return f"{body}{new.content}\n"
    before, found, after = body.rpartition(unmasked.content)
    return before + new.content + after if found else f"{new.content}\n"


def memory_path(memory: Memory) -> str:
    folder = f"memory/local/{FOLDERS[memory.type]}" if memory.personal else f"memory/{FOLDERS[memory.type]}"
    if memory.status == PENDING:
        folder = f"memory/pending/{FOLDERS[memory.type]}"
    elif memory.status == ARCHIVED:  # what a person never shared stays out of git
        folder = "memory/local/archive" if memory.personal or "review" in memory.fields else "memory/archive"
    if memory.path.startswith(f"{folder}/") and memory.path.endswith(".md"):
        return memory.path
    if memory.type != "skill":
        return f"{folder}/{slug(memory.content if memory.is_copy else memory.title)}--{slug(memory.short_id)}.md"
    suffix = "" if memory.is_active else f"--{slug(memory.short_id)}"
    return f"{folder}/{memory.skill_name}{suffix}/SKILL.md"


def retired(memory: Memory) -> Memory:
    """Return it as it goes to the archive. `review` marks a candidate that was never approved."""
    marks = {"review": "rejected"} if memory.status == PENDING else {}
    return memory.with_fields(**marks).replace(status=ARCHIVED)


# === Rule files: the rules that a repository already keeps, cut into passages

HOST_FOLDER = r"\.(?:cursor|claude|qwen|qoder|trae|windsurf|roo|continue|augment)/rules|\.kiro/steering|\.clinerules|\.github/instructions"
RULE_FILE = (  # AGENTS.md, web/CLAUDE.md, .cursor/rules/api.mdc; not the rsi-* files, which we write
    r"^(?i:agents|claude|gemini|qwen)\.md$|(?:^|/)(?:(?:AGENTS|CLAUDE|GEMINI|QWEN)(?:\.override)?\.md|\.(?:cursor|windsurf|cline)rules"
    rf"|copilot-instructions\.md|\.cursor/BUGBOT\.md|\.gemini/styleguide\.md|(?:{HOST_FOLDER})/(?!rsi-).*\.mdc?)$"
)
FOREIGN_FILE = r"(?:^|/)(?:\.rsi|node_modules|vendor|third_party|\.?venv|fixtures|testdata|\.[\w-]+/skills)/"
NO_GUIDE = r"(?i)(?:^|/)(?:readme|changelog|changes|history|news|migrat|upgrad|licen[sc]|copyright|acknowledg|code.of.conduct|skill)[^/]*$|template"
BLOCK_BEGIN = "<!-- rsi-boot:begin -->"  # rsi-boot's markers, so that we take over its block in AGENTS.md
BLOCK_END = "<!-- rsi-boot:end -->"
FENCED_CODE = r"(?ms:^ *```.*?(?:^ *```|\Z)|^ *~~~.*?(?:^ *~~~|\Z))"
LIST_ITEM = r"(?:[-*+•] |\d{1,3}(?:[.)] |、))"
HEADING = r"(#+) (.*)|(?:\*\*|【)[^*.。`]{1,30}(?:[:：]?\*\*[:：]?|】)"  # or a short label on a line of its own
MARKDOWN_BLOCK = rf"(?m){FENCED_CODE}|^(?:{HEADING})$|^[ \t]*\S.*(?:\n(?!#+ |```|~~~|{LIST_ITEM})\S.*|\n+[ \t]+\S.*)*"
MAX_RULE_FILE = 500_000  # bytes
MAX_RULE_FILES = 500
MAX_GUIDES = 40
FULL_PASSAGE = 600  # characters, after which no code or step is added to it


class RuleFile(Record):
    path: str
    text: str  # without front matter, comments or our own block; every line keeps its number
    scope: list[str]  # the globs for which it holds; none for the whole repository
    condition: str  # on which it holds, if its host applies it only on request

    @property
    def imports(self) -> list[str]:
        prose = erase(f"{FENCED_CODE}|`[^`\n]*`|(?s:<!--.*?-->)", self.text)
        return self.resolve(re.findall(r"(?<![^\s(：，])@([\w./-]+\.\w+)", prose))

    @property
    def guides(self) -> list[str]:
        """The Markdown files that it imports, links or names."""
        named = re.findall(r"(?a)(?:\]\((?:mdc:)?|[`\s：]|^)([\w./-]+\.mdc?)\b", erase(FENCED_CODE, self.text))
        return [path for path in self.imports + self.resolve(named) if not re.search(NO_GUIDE, path)]

    def resolve(self, names: list[str]) -> list[str]:
        """Return each name as seen from this file's folder, and from the root."""
        paths = (join(folder, name) for name in names for folder in (dirname(self.path), ""))
        return unique(normpath(path).replace(os.sep, "/").lstrip("/") for path in paths)


def folder_of_rules(path: str) -> str:
    """Return "web/" for web/AGENTS.md, and for web/.cursor/rules/forms.mdc."""
    return re.sub(rf"(?:^|(?<=/))(?:(?:{HOST_FOLDER})/.*|(?:\.\w+/)?[^/]*)$", "", path, count=1)


def read_rule_file(repo: Repo, path: str, linked_from: str = "") -> RuleFile:
    """Read a rule file, or a guide, which holds where the rule file that links it does."""
    opening, front, closing, body = split_front_matter(read_text(repo.file(path), MAX_RULE_FILE))
    hidden = rf"({FENCED_CODE}|`[^`\n]*`)|(?s:{BLOCK_BEGIN}.*?(?:{BLOCK_END}|\Z)|<!--.*?(?:-->|\Z))"
    body = re.sub(hidden, lambda span: span[1] or "\n" * span[0].count("\n"), body)
    text = "\n" * (opening + front + closing).count("\n") + body.replace("\xa0", " ")
    folder = folder_of_rules(linked_from or path)
    is_always = re.search(r"(?m)^(?:alwaysApply: *true|trigger: *always_on|inclusion: *always)", front)
    globs = declared_globs(front)
    scope = [glob_below(folder, glob) for glob in globs]
    if is_always or not globs or {"*", "**", "**/*"} & set(globs):
        scope = [f"/{folder}"] if folder else []
    return RuleFile(path, text, scope, "" if is_always or globs else condition_of(path, front))


def declared_globs(front: str) -> list[str]:
    declared = re.findall(r"(?m)^(?:globs?|applyTo|paths|fileMatchPattern):(.*(?:\n[ \t\]-].*)*)", front)
    listed = erase(r"\s#.*", "".join(declared[:1])).strip().replace("\n", ",")
    return as_texts([glob.strip(" -\"'") for glob in split_list("paths", re.sub(r"^\[(.*)\]$", r"\1", listed))])


def condition_of(path: str, front: str) -> str:
    if path.endswith(("/BUGBOT.md", ".gemini/styleguide.md")):
        return "a change is reviewed"
    if not (path.endswith(".mdc") or re.search(r"(?m)^(?:alwaysApply|trigger|inclusion):", front)):
        return ""
    described = re.search(r"(?m)^description: *(\S.*)", front)
    return described[1].strip("\"' ") if described else "the user asks for this rule file"


def glob_below(folder: str, glob: str) -> str:
    if glob.startswith("!"):
        return "!" + glob_below(folder, glob[1:])
    if not folder or glob.startswith(("/", folder)):
        return glob
    return folder + (glob if "/" in glob.rstrip("/") else f"**/{glob}")


def find_rule_files(repo: Repo) -> dict[str, str]:
    """Return each rule file with "", and each guide with the rule file that links it."""
    listed = repo.list_files("*.md", "*.mdc", "*.MD", "*rules")
    own = {path for path in listed if not re.search(FOREIGN_FILE, path)}
    names = [path for path in own if re.search(RULE_FILE, path)]
    names.sort(key=lambda path: (path.count("/"), islink(f"{repo.root}/{path}"), path))
    found: dict[str, str] = {}  # the first name of each real file
    guides: dict[str, str] = {}
    for path in names[:MAX_RULE_FILES]:
        found.setdefault(realpath(f"{repo.root}/{path}"), path)
        with suppress(Error, OSError):  # the index names it
            for guide in sorted(own.intersection(read_rule_file(repo, path).guides).difference(names)):
                guides[guide] = os.path.commonprefix([guides.get(guide, path), path]) or "."  # of all that link it
    return dict.fromkeys(found.values(), "") | dict(islice(guides.items(), MAX_GUIDES))


class Passage(Record):
    headings: list[str]
    text: str
    line: int
    lead: str  # the line that introduces its list, such as "Never:"

    @property
    def is_under_ban(self) -> bool:
        ending = r"(?i)(?!.*\bdo['’]?s\b).*(?:don['’]?ts?|do not|never|avoid|not to do|forbidden|anti-?patterns?)\W*$"
        labels = (self.lead, *self.headings[-1:])
        return any(re.match(ending, label) or rule_type(label) == "prohibition" for label in labels)

    @property
    def type(self) -> str:
        if self.is_under_ban or rule_type(self.text) == "prohibition":
            return "prohibition"
        describes = re.match(
            r"(?:The|This|These|There|An?|It|Our)\b|\W*`[^`]+`\W*[-—:：]|\||```|[^。]{0,40}(?:是|位于|包[含括])",
            self.text,
        )
        return "documentation" if describes and not gives_order(f"{self.lead} {self.text}") else "convention"


def markdown_blocks(markdown: str) -> Iterator[tuple[list[str], int, str]]:
    """Yield each block that is no heading, with the headings above it and its line."""
    headings: dict[int, str] = {}
    line = 1
    start = 0
    for block in re.finditer(MARKDOWN_BLOCK, markdown):
        line += markdown.count("\n", start, block.start())
        start = block.start()
        if heading := re.fullmatch(HEADING, block[0]):
            level = len(heading[1] or "#######")  # a label ranks below every heading
            headings = {depth: title for depth, title in headings.items() if depth < level}
            headings[level] = (heading[2] or block[0]).strip("# *:：【】")
        else:
            above = [title for depth, title in headings.items() if depth > 1 or len(headings) == 1]
            yield above, line, block[0].strip()


def split_passages(markdown: str) -> list[Passage]:
    """Cut a text into items and paragraphs. Code, tables and steps stay with what they follow."""
    passages: list[Passage] = []
    for headings, line, text in markdown_blocks(markdown):
        last = passages[-1] if passages and passages[-1].headings == headings else Passage([], "", 0, "")
        if re.match(r"```|~~~|\||\d+[.)、]", text) and 0 < len(last.text) < FULL_PASSAGE:
            last.text += f"\n{text}"
        elif re.match(r"[-*+•] ", text):
            lead = passages.pop().text if re.fullmatch(r".{1,200}[:：]\**", last.text) else last.lead
            passages.append(Passage(headings, text[2:], line, lead))
        else:
            passages.append(Passage(headings, text, line, ""))
    only_links = r"!?\[[^\]]*\]\([^)]*\)|^@\S+|</?\w+>"
    return [each for each in passages if bare_words(erase(only_links, each.text))]


def passage_memories(rules: RuleFile, entries: list[Json]) -> list[Memory]:
    """Return a file's passages, with the terms and triggers of their entries."""
    found: dict[str, Memory] = {}
    for position, passage in enumerate(split_passages(rules.text), 1):
        identity = derived_id(rules.path, normalize(passage.text))
        if passage.is_under_ban:
            identity = derived_id(identity, "banned")
        if identity in found:
            identity = derived_id(identity, passage.headings, passage.lead)
        content = both_ends(f"{passage.lead}\n- {passage.text}" if passage.lead else passage.text, MAX_CONTENT)
        source = "#".join([rules.path, *passage.headings[-1:]])
        fields = non_empty(
            {"source": source, "position": position, "scope": rules.scope, "trigger_condition": rules.condition}
        )
        title = " › ".join(passage.headings[-2:]) or title_from(content)
        found.setdefault(
            identity, Memory(identity, passage.type, ACTIVE, title, content, fields, rules.path, passage.line)
        )
    passages = list(found.values())
    for entry in entries:
        for owner in owners_of(entry, passages)[:1]:
            owner.fields.update(tidy_fields({name: flatten(entry).get(name) for name in TRIGGER_FIELDS}))
    return passages


def owners_of(entry: Json, passages: list[Memory]) -> list[Memory]:
    named = [each for each in passages if each.id[:12] == entry.get("id")]
    return named or [each for each in passages if holds_words(each.statement, text_at(entry, "passage"))]


def holds_words(text: str, quote: str) -> bool:
    """Return True if the text has each line of the quote, however it is laid out."""
    lines = [bare for line in quote.split("\n") if (bare := bare_words(line))]
    whole = bare_words(text)
    return bool(lines) and all(line in whole for line in lines)


def bare_words(text: str) -> str:
    return erase(r"[\W_]+", text.casefold())


def triggers_file(rule_file: str) -> str:
    return f"triggers/{rule_file}.jsonl"


def with_entry(text: str, passage: Memory, siblings: list[Memory]) -> str:
    """Return a triggers file with this passage's line."""
    lines = [
        line
        for line in text.splitlines()
        if passage.id not in by_id(owners_of(as_dict(parse_json(line)), siblings)[:1])
    ]
    if triggers := non_empty({name: passage.fields.get(name) for name in TRIGGER_FIELDS}):
        lines.append(to_json({"id": passage.id[:12], "passage": one_line(passage.content, 60), **triggers}))
    return "".join(f"{line}\n" for line in sorted(lines))


# === Store: the log, the index, and what the files say now

EVENTS_FILE = "logs/events.jsonl"
SETTLED_FILE = "state/settled.json"
UNSYNCED_FILE = "state/unsynced.json"  # the paths changed since the last sync, which a kill may have put off
WAITING_FOLDER = "state/patches/waiting"
DECIDED_FOLDER = "state/patches/decided"
ARCHIVE_AFTER = 90 * DAY
ADOPTING = word_list("accepted applied copied referenced")
DISMISSING = ("rejected", "modified")
VERDICTS = dict.fromkeys(ADOPTING, 1) | dict.fromkeys(DISMISSING, -1)
SMALL_STORE = 300  # memories; a larger store is checked for edits only once a second
CLOCK_TICK = 0.02  # seconds within which two writes may give a file the same time
INDEX_VERSION = 3  # raise it when terms, tables or the shapes of secrets change
GUARDED = 2  # in the column `acts`, where 1 is a memory that has only triggers
INDEX_SCHEMA = """
create table if not exists facts (name text primary key, value text);
create table if not exists files (path text primary key, stamp text, problem text);
create table if not exists docs (
    doc integer primary key autoincrement, -- never used again, as another process may still hold the number
    path text references files on delete cascade, id text, rank integer, status text, line integer,
    created text, changed integer, wording text, until text, acts integer, replaces integer, length integer, memory text
);
create table if not exists postings (
    term text, doc integer references docs on delete cascade, count integer, length integer, primary key (term, doc)
) without rowid;
create index if not exists docs_by_path on docs (path);
create index if not exists docs_by_id on docs (id);
create index if not exists docs_by_wording on docs (wording);
create index if not exists docs_by_length on docs (length);
create index if not exists docs_in_order on docs (rank, created desc, path, line);
create index if not exists docs_that_act on docs (rank, created desc, path, line) where acts;
create index if not exists docs_that_replace on docs (rank, created desc, path, line) where replaces;
create index if not exists docs_for_always on docs (rank, created desc, path, line) where memory like '%"always":%';
create index if not exists docs_saved on docs (until, status, wording, line) where line = 0;
create index if not exists postings_by_doc on postings (doc);
"""


class LogEntry(Record):
    """A line of the log: the fields that are read back."""

    ts: str = ""
    kind: str = ""
    token: str = ""  # joins a recall to the feedback on it
    task: str = ""
    retrieved: Strings = ()  # the memories that were sent
    why: Json | None = None  # for each of those, the words or the trigger that brought it
    chars: float = 0
    est_tokens: float = 0
    action: str = ""
    comment: str = ""
    ids: Strings = ()  # the memories that the event is about
    missed: Strings = ()
    signal: str = ""
    conversation: str = ""
    host: str = ""
    cause: str = ""  # for which text was sent

    @property
    def about(self) -> Strings:
        return self.ids or self.retrieved

    @property
    def verdict(self) -> int:
        return VERDICTS.get(self.action, 0)

    @property
    def votes(self) -> list[tuple[str, int]]:
        return [*((key, self.verdict) for key in self.about), *((key, 1) for key in self.missed)]


@lru_cache(10_000)
def parse_log_entry(line: bytes) -> LogEntry:
    row = as_dict(parse_json(line))
    readers: dict[str, Callable[[object], Any]] = {"why": as_dict, "chars": as_number, "est_tokens": as_number}
    readers.update(dict.fromkeys(("retrieved", "ids", "missed"), as_texts))
    known = row.keys() & LogEntry.__annotations__
    return LogEntry(**non_empty({name: readers.get(name, as_text)(row[name]) for name in known}))


def logged_time(line: bytes) -> str:
    found = re.search(rb'"ts": ?"([\d-]{10}T[\d:]{8})', line)
    return f"{found[1].decode()}Z" if found else ""


class Log(Record):
    """The events in logs/events.jsonl, and in archive/YYYYMM.jsonl once they are 90 days old."""

    repo: Repo
    clock: Callable[[], float]
    stamp: Json  # more fields for each event: a hook's conversation and host

    def add(self, kind: str, **fields: object) -> None:
        """Append an event, whose texts the caller has redacted. It neither starts a store nor fails a read."""
        row = {"id": new_id(), "ts": iso_time(self.clock()), "kind": kind, **self.stamp, **non_empty(fields)}
        if self.repo.exists and not self.repo.settings_error:  # broken settings may hide a masking rule
            with suppress(Error, OSError), self.opened() as path, open(path, "ab") as file:
                is_cut_short = read_tail(path, 1) not in (b"", b"\n")
                file.write(encode(("\n" if is_cut_short else "") + to_json(row) + "\n"))

    def add_sent(self, kind: str, text: str, **fields: object) -> None:
        self.add(kind, **fields, chars=len(text), est_tokens=estimate_tokens(text))

    @contextmanager
    def opened(self) -> Iterator[str]:
        self.repo.start()
        os.makedirs(self.repo.path("logs"), exist_ok=True)
        with locked(self.repo.path("state/log.lock"), 2):
            yield self.repo.path(EVENTS_FILE)

    def entries(self, since: float, *kinds: str) -> list[LogEntry]:
        """Return the events of these kinds, or of all, oldest first."""
        first = iso_time(since)
        path = self.repo.path(EVENTS_FILE)
        size = 65_536  # step back from the end until an older event shows
        while len(data := read_tail(path, size)) >= size and not "" < logged_time(data) < first:
            size *= 4
        pattern = re.compile(encode(f'"kind": ?"(?:{"|".join(kinds) or "[^:]+"})"'))
        lines = (line for line in data.split(b"\n") if pattern.search(line) and logged_time(line) >= first)
        return [entry for entry in map(parse_log_entry, lines) if entry.kind]

    def feedback(self, since: float) -> list[LogEntry]:
        """Return the last feedback on each recall, with that recall's task and memories."""
        entries = self.entries(since - DAY, "recall", "feedback")
        recalls = {entry.token: entry for entry in entries if entry.kind == "recall"}
        latest = {entry.token: entry for entry in entries if entry.action and entry.ts >= iso_time(since)}
        pairs = ((entry, recalls.get(token, entry)) for token, entry in latest.items())
        return [entry.replace(task=asked.task, retrieved=asked.retrieved) for entry, asked in pairs]

    def archive(self) -> None:
        """Move old events. The archive takes no line twice, so a kill is harmless."""
        cutoff = iso_time(self.clock() - ARCHIVE_AFTER)
        with self.opened() as path:
            months: dict[str, list[bytes]] = defaultdict(list)
            for line in read_bytes(path, sys.maxsize).splitlines():
                when = logged_time(line)
                months[when[:7].replace("-", "") if "" < when < cutoff else ""].append(line + b"\n")
            young = months.pop("", [])
            for month, lines in months.items():
                target = self.repo.path(f"archive/{month}.jsonl")
                write_file(target, b"".join(unique(read_bytes(target, sys.maxsize).splitlines(True) + lines)))
            if months:
                write_file(path, b"".join(young))


def open_database(path: str, schema: str) -> sqlite3.Connection:
    import sqlite3

    if path != ":memory:":
        os.makedirs(dirname(path), exist_ok=True)
    database = sqlite3.connect(path, timeout=1)
    try:
        database.executescript(
            f"pragma foreign_keys = on; pragma synchronous = off; pragma cache_size = -8000; {schema}"
        )
    except sqlite3.Error:
        database.close()
        raise
    return database


def file_stamp(path: str) -> str:
    """Return what changes when a file does. Clocks are coarse, so a fresh file's is random."""
    try:
        status = os.stat(path)
    except OSError:
        return "0"
    stamp = f"{status.st_ctime_ns} {status.st_mtime_ns} {status.st_size}"
    return f"{stamp} {new_id()}" if 0 <= time.time() - status.st_ctime < CLOCK_TICK else stamp


def stamp_memories(base: str, place: str) -> dict[str, str]:
    folder = f"{base}/{place}"
    names = list_folder(folder)
    if "SKILL.md" in names:
        names = ["SKILL.md"]
    stamps = {}
    for name in names:
        if name.lower().endswith((".md", ".yaml", ".yml")) and name[0] != ".":
            stamps[f".rsi/{place}{name}"] = file_stamp(folder + name)
        elif f"{place}{name}/" not in PRIVATE_MEMORY and not islink(folder + name):
            stamps.update(stamp_memories(base, f"{place}{name}/"))
    return stamps


def stray_triggers(repo: Repo) -> list[str]:
    """Return the triggers files of rule files that are gone. Entries follow their words."""
    names = files_under(f"{repo.shared}/triggers")
    return [f"triggers/{name}" for name in names if not repo.has(name.removesuffix(".jsonl"))]


class Index:
    """A cache of what the memory files and rule files say, with their secrets masked."""

    def __init__(self, repo: Repo) -> None:
        self.repo = repo
        self.path = ":memory:"
        self.connection: sqlite3.Connection | None = None
        if repo.exists:
            name = checksum(to_json([repo.root, INDEX_VERSION, repo.settings["masking.extra_rules"]]))
            with suppress(Error, OSError):
                repo.start()
                self.path = repo.path(f"cache/index-{name}.db")

    @property
    def db(self) -> sqlite3.Connection:
        self.connection = self.connection or open_database(self.path, INDEX_SCHEMA)
        return self.connection

    def close(self) -> None:
        if self.connection:
            self.connection.close()
        self.connection = None

    def safely(self, work: Callable[[], T]) -> T:
        """Do the work; if the cache is damaged, locked or read-only, in a new one in memory."""
        import sqlite3

        try:
            return work()
        except (sqlite3.Error, OSError, json.JSONDecodeError) as error:
            if self.path == ":memory:":
                raise
            self.close()
            if "locked" not in str(error):
                with suppress(OSError):
                    os.remove(self.path)
        self.path = ":memory:"
        self.update()
        return work()

    def rows(self, query: str, *values: object) -> list[Any]:
        return self.safely(lambda: self.db.execute(query, values).fetchall())

    def number(self, query: str, *values: object) -> int:
        return self.rows(query, *values)[0][0] or 0

    def select(self, condition: str, *values: object, limit: int = -1) -> list[Memory]:
        """Return memories by type, the newest first, and passages in the order of their files."""
        query = f"select memory from docs where {condition} order by rank, created desc, path, line limit {limit}"
        return self.safely(lambda: [Memory(**json.loads(text)) for (text,) in self.db.execute(query, values)])

    def fact(self, name: str) -> Any:
        return next((parse_json(value) for (value,) in self.rows("select value from facts where name = ?", name)), None)

    def set_fact(self, name: str, value: object) -> None:
        self.rows("replace into facts values (?, ?)", name, to_json(value))
        self.safely(lambda: self.db.commit())

    def update(self, relist: bool = False) -> None:
        """Read what has changed, and forget what is gone. Only git can `relist` the rule files."""
        listed = self.fact("rule files")
        if (relist or listed is None) and (found := find_rule_files(self.repo)) != listed:
            self.set_fact("rule files", listed := found)
        known = dict(self.rows("select path, stamp from files"))  # first, so that a file added meanwhile is not lost
        stamps = self.stamps(listed)
        for path in known.keys() - stamps.keys():
            self.forget(path)
        for count, (path, stamp) in enumerate(stamps.items()):
            if known.get(path) != stamp:
                self.read_file(path, stamp, listed.get(path, ""))
            if count % 500 == 499:  # so that a hook that runs out of time keeps its progress
                self.db.commit()
        self.db.commit()

    def stamps(self, listed: dict[str, str]) -> dict[str, str]:
        repo = self.repo
        stamps = {}
        for folder in PRIVATE_MEMORY:  # first, so that a memory that is being shared does not slip past
            stamps.update(stamp_memories(repo.private, folder))
        stamps.update(stamp_memories(repo.shared, "memory/"))
        if isfile(database := f"{repo.shared}/rsi.db"):  # rsi-boot's, which `read_saved` then names
            stamps[".rsi/rsi.db"] = file_stamp(database)
        strays = stray_triggers(repo)
        for path, linked_from in listed.items():
            triggers = [file_stamp(f"{repo.shared}/{name}") for name in (*strays, triggers_file(path))]
            stamps[path] = f"{file_stamp(f'{repo.root}/{path}')} {linked_from} {triggers}"
        return stamps

    def forget(self, path: str) -> None:
        self.db.execute("delete from files where path = ?", [path])
        if path.startswith(".rsi/"):
            Spares(self.repo).drop_if_deleted(path.removeprefix(".rsi/"))

    def read_file(self, path: str, stamp: str, linked_from: str = "") -> None:
        memories: list[Memory] = []
        try:
            with file_errors():
                memories = self.read_saved(path) if path.startswith(".rsi/") else self.read_passages(path, linked_from)
            faults = [Error("{}: {}", each.place, fault) for each in memories for fault in field_faults(each)]
            faults += self.trigger_faults(path, memories)
        except Error as error:
            faults = [error]
        texts = [self.repo.redact(translate(lang, "{}", fault)) for fault in faults[:1] for lang in ("en", "zh")]
        self.db.execute("replace into files values (?, ?, ?)", [path, stamp, " ¦ ".join(texts)])  # its docs go too
        for memory in memories:
            self.insert(path, int(stamp.split()[0]), memory)

    def read_saved(self, path: str) -> list[Memory]:
        name = path.removeprefix(".rsi/")
        if not name.lower().endswith(".md"):
            raise Error("{}: convert it with `rsi memory migrate` ¦ {}：请用 `rsi memory migrate` 转换", path)
        text = read_exact(self.repo.path(name))
        if not text and path not in self.stamps({}):  # it went after it was listed, perhaps to another folder
            self.update()
            return []
        memory = parse_memory(name, text)
        if name.startswith(PRIVATE_MEMORY):
            Spares(self.repo).keep(name)
        return [memory]

    def read_passages(self, path: str, linked_from: str) -> list[Memory]:
        names = [*stray_triggers(self.repo), triggers_file(path)]
        entries = as_dicts([parse_json(line) for name in names for line in read_text(self.repo.path(name)).split("\n")])
        return passage_memories(read_rule_file(self.repo, path, linked_from), entries)

    def trigger_faults(self, path: str, passages: list[Memory]) -> Iterator[Error]:
        name = triggers_file(path)
        for number, line in enumerate(read_text(f"{self.repo.shared}/{name}").split("\n"), 1):
            if line.strip() and not owners_of(as_dict(parse_json(line)), passages):
                yield Error(".rsi/{}:{}: no JSON, or no such passage ¦ .rsi/{}:{}：不是 JSON，或无此段落", name, number)

    def insert(self, path: str, changed: int, memory: Memory) -> None:
        """Add a memory's row. A blocked one has no wording, and so is never sent."""
        memory = masked(self.repo, memory)
        wording = None if memory.is_blocked or memory.is_copy else fingerprint(memory.content or memory.title)
        has_trigger = bool(memory.paths or memory.on_text or memory.on_command)
        created = text_at(memory.fields, "created_at")
        row = [path, memory.id, TYPES.index(memory.type), memory.status, memory.line, created, changed, wording]
        row += [memory.until or "never", GUARDED if memory.guard else has_trigger, bool(memory.supersedes)]
        text = encode(to_json(memory.as_json())).decode()
        self.db.execute(f"insert into docs values (null{', ?' * len(row)}, null, ?)", [*row, text])

    def count_terms(self) -> None:
        """Make the postings that are missing. A hook before a tool never needs them."""
        while batch := self.db.execute("select doc, memory from docs where length is null limit 500").fetchall():
            with self.db:
                for doc, text in batch:
                    terms = tokenize(searched_text(Memory(**json.loads(text))))
                    rows = [(term, count, len(terms), doc) for term, count in Counter(terms).items()]
                    self.db.executemany("replace into postings select ?, doc, ?, ? from docs where doc = ?", rows)
                    self.db.execute("update docs set length = ? where doc = ?", [len(terms), doc])


def searched_text(memory: Memory) -> str:
    if memory.status == ARCHIVED or memory.is_copy:
        return ""
    labels = [memory.description, memory.domain, *memory.tags]
    return "\n".join([memory.statement, *labels, *memory.on_text, *memory.on_command, *memory.terms, *memory.terms])


def masked(repo: Repo, memory: Memory) -> Memory:
    """Return it redacted, but for its guard, which must match what it was written to match."""
    guard = {name: value for name, value in memory.fields.items() if name in GUARD_FIELDS}
    title, content, fields = repo.redact((memory.title, memory.content, memory.fields))
    return memory.replace(title=title, content=content, fields={**fields, **guard})


class Spares(Record):
    """Copies of uncommitted memories, in git's own folder, where `git clean` leaves them."""

    repo: Repo

    def folder(self, private: bool) -> str:
        """A shared file belongs to one worktree, so its copy goes when that does."""
        repo = self.repo
        name = checksum(os.path.relpath(repo.main, repo.common_folder))
        return f"{repo.common_folder}/rsi/{name}" if private else f"{repo.git_folder}/rsi/{name}/unsaved"

    def path(self, name: str) -> str:
        return f"{self.folder(name.startswith(PRIVATE_MEMORY))}/kept/{name}"

    def keep(self, name: str) -> None:
        if not self.repo.top:
            return
        folder, file = os.path.split(self.repo.path(name))
        others = files_under(folder) if file == "SKILL.md" else [file]
        with suppress(Error, OSError):
            for other in others:
                copy_file(f"{folder}/{other}", f"{dirname(self.path(name))}/{other}")

    def drop(self, name: str) -> None:
        from shutil import rmtree

        with suppress(OSError):
            if self.repo.top and name.endswith("/SKILL.md"):
                rmtree(dirname(self.path(name)))
            elif self.repo.top:
                os.remove(self.path(name))

    def drop_if_deleted(self, name: str) -> None:
        """A person deletes a file or a skill, and git cleans away the whole private folder."""
        top = "/".join(name.split("/")[:2])
        if name.startswith(PRIVATE_MEMORY) and isdir(f"{self.repo.private}/{top}"):
            self.drop(name)

    def lost(self) -> dict[str, str]:
        """Return the copy of each file that is gone and that git has never held."""
        repo = self.repo
        if not repo.top:
            return {}
        bases = [f"{self.folder(True)}/lost", f"{self.folder(True)}/kept", f"{self.folder(False)}/kept"]
        copies = {name: f"{base}/{name}" for base in bases for name in files_under(base, "memory")}
        lost = {name: copy for name, copy in copies.items() if not exists(repo.path(name)) and exists(copy)}
        for name in list(lost):
            if not name.startswith(PRIVATE_MEMORY) and repo.try_git("log -1 --all --", f".rsi/{name}"):
                remove_file(lost.pop(name))
        return lost


def copy_file(source: str, target: str) -> None:
    data = read_bytes(source)
    mode = os.stat(source).st_mode  # fails if it has gone, so that no empty copy is made
    if data != read_bytes(target) or not exists(target):
        write_file(target, data, durable=False)
        os.chmod(target, mode)


class Store:
    """One request's view of a project. What it gives has its secrets masked."""

    def __init__(self, repo: Repo, clock: Callable[[], float] | None = None) -> None:
        self.repo = repo
        self.path = repo.path
        self.load = repo.load
        self.save = repo.save
        self.say = repo.say
        self.redact = repo.redact
        self.log = Log(repo, clock or time.time, {})
        self.index = Index(repo)
        self.close = self.index.close
        self.request = new_id()  # patches of one request are undone together
        self.holds_lock = False

    def refresh(self, relist: bool = True) -> None:
        repo = self.repo
        if repo.shared != repo.private:  # an earlier release kept these in each worktree
            for folder in word_list("memory/pending memory/local sources"):
                repo.take_in(f"{repo.shared}/{folder}", folder)
        self.index.safely(lambda: self.index.update(relist))

    def refresh_if_due(self) -> None:
        if not 0 <= time.monotonic() - (self.index.fact("checked") or 0) < 1:
            self.refresh()
            if self.index.number("select count(*) from files") > SMALL_STORE:
                self.index.set_fact("checked", time.monotonic())

    @contextmanager
    def writing(self) -> Iterator[None]:
        if self.holds_lock:
            yield
            return
        self.repo.start()
        with locked(self.path("state/lock"), 30):
            self.holds_lock = True
            try:
                yield
            finally:
                self.holds_lock = False

    @property
    def now(self) -> float:
        return self.log.clock()

    @property
    def today(self) -> str:
        return time.strftime("%Y-%m-%d", time.localtime(self.now))

    def saved(self, *statuses: str) -> list[Memory]:
        return [each for each in self.index.select("line = 0") if each.status in statuses or not statuses]

    def find(self, keys: Iterable[str]) -> list[Memory]:
        found = []
        for key in keys:
            with suppress(Error):
                found.append(self.get(key))
        return found

    def get(self, key: str) -> Memory:
        """Return the memory whose id begins so. Of two files with one id, the active one counts."""
        key = encode(key.strip().lower()).decode()
        found = self.index.select("id >= ? and id < ?", key, key + "~", limit=20)
        return find_by_prefix(by_id(sorted(found, key=lambda each: each.is_active)), key)

    def same_as(self, memory: Memory) -> list[Memory]:
        found = self.index.select("wording = ?", fingerprint(memory.content or memory.title))
        return sorted(found, key=lambda each: not each.is_active)

    def in_force(self, condition: str, *values: object, limit: int = -1) -> list[Memory]:
        condition = f"({condition}) and status = ? and until >= ?"
        return self.index.select(condition, *values, ACTIVE, self.today, limit=limit)

    def replaced_ids(self) -> set[str]:
        """Return the memories that another has taken the place of, for this user."""
        named = [key for memory in self.in_force("replaces") for key in memory.supersedes]
        for name in files_under(self.repo.private, WAITING_FOLDER):
            named += texts_at(self.load(name), "hides")
        return {memory.id for memory in self.find(named) if memory.is_active}

    def live(self, condition: str, *values: object, limit: int = -1) -> list[Memory]:
        """Return those that may be sent: in force, not replaced and not blocked; each id once."""
        hidden = self.replaced_ids()
        found = self.in_force(f"{condition} and wording is not null", *values, limit=limit)
        return [memory for key, memory in by_id(found).items() if key not in hidden]

    def for_team(self, condition: str, *values: object) -> list[Memory]:
        """Return those in force that no shared memory replaces."""
        lifted = {old.id for new in self.in_force("replaces") if not new.personal for old in self.find(new.supersedes)}
        return [memory for memory in self.in_force(condition, *values) if memory.id not in lifted]

    def guarded(self) -> list[Memory]:
        return self.for_team("acts and acts = ?", GUARDED)

    def rule_files(self) -> list[RuleFile]:
        found = []
        for path, linked_from in self.index.fact("rule files").items():
            with suppress(Error, OSError):
                if not linked_from:
                    found.append(read_rule_file(self.repo, path))
        return found

    def problems(self) -> dict[str, str]:
        rows = self.index.rows("select path, problem from files where problem != ''")
        return {path: self.say(text) for path, text in rows}

    def rules_off(self) -> list[str]:
        """Return the problems of the files that may hold an active rule."""
        harmless = r"\.rsi/memory/(?:local/)?(?:pending|archive|documentation|teaching-cases|episodes)/"
        problems = self.problems().items()
        return [text for path, text in problems if path.startswith(".rsi/") and not re.match(harmless, path)]

    @cached_property
    def renames(self) -> list[tuple[str, str]]:
        """The renames that git sees in the last 200 commits and since, oldest first."""
        repo = self.repo
        stamp = file_stamp(f"{repo.git_folder}/index")
        if dig(self.index.fact("renames"), "stamp") != stamp:
            options = "-M --diff-filter=R --name-status --relative -z"
            commits = repo.try_git("rev-list --reverse -200 HEAD")
            past = repo.try_git(f"diff-tree --stdin -r {options}", stdin=f"{commits}\n")
            pairs = re.findall(r"R\d+\0(.*?)\0(.*?)\0", past + repo.try_git(f"diff {options} HEAD"))
            self.index.set_fact("renames", {"stamp": stamp, "pairs": pairs})
        return list(dig(self.index.fact("renames"), "pairs") or ())

    @cached_property
    def tracked_files(self) -> list[str]:
        return self.repo.list_files()

    def moved_to(self, glob: str) -> str:
        """Return a path or glob as it reads after the renames of its file or folder."""
        sign, name, rest = re.findall(r"(?s)(!?/?)((?:/?[^*?\[{/]+(?=/|$))*)(.*)", glob)[0]
        if not name or not self.repo.top or self.repo.has(name):
            return glob
        for old, new in self.renames:
            inside = old.removeprefix(name)
            if old == name or (inside.startswith("/") and new.endswith(inside)):
                name = new.removesuffix(inside)
        return f"{sign}{name}{rest}"

    def follow(self, globs: Strings) -> list[str]:
        return unique([*globs, *map(self.moved_to, globs)])

    def still_stands(self, copy: Memory) -> bool:
        """Return True if a guarded copy's words are still in its rule file, with the same force."""
        with suppress(Error, OSError):
            rules = read_rule_file(self.repo, self.moved_to(copy.source_file))
            passages = passage_memories(rules.replace(path=copy.source_file), [])
            same_words = [each.id for each in passages if each.content == copy.content]
            is_same = not same_words or copy.fields.get("passage_id") in same_words
            return is_same and rules.scope == copy.scope and holds_words(rules.text, copy.content)
        return False

    def note_change(self, *paths: str) -> None:
        self.save(UNSYNCED_FILE, self.load(UNSYNCED_FILE) | dict.fromkeys(paths))

    def is_settled(self, key: str) -> bool:
        return key in self.load(SETTLED_FILE)

    def settle(self, *keys: str) -> None:
        """Note that a finding, a pack or a question has been dealt with."""
        with self.writing():
            self.save(SETTLED_FILE, self.load(SETTLED_FILE) | dict.fromkeys(keys, iso_time(self.now)))


def finding_id(kind: str, memories: Iterable[Memory]) -> str:
    """New words make a new finding of a settled one."""
    return derived_id(kind, sorted((each.id, each.statement) for each in memories))[:8]


# === Patches: the one way in which a file of the store changes

WAITING = "waiting"
APPLIED = "applied"
REJECTED = "rejected"
UNDONE = "rolled_back"
KINDS = {  # of patch, the most valuable first
    "call": "Call ¦ 调用",
    "guard": "Guard ¦ 守卫",
    "swap": "Replacement ¦ 替换",
    "memory": "Memory ¦ 记忆",
    "tuning": "Proposal ¦ 提案",
    "dream": "Upkeep ¦ 整理",
    "share": "Sharing ¦ 共享",
}


class Patch(Record):
    """Texts by their path in .rsi/, "" for no file. The id is their checksum, so a yes is for one version."""

    kind: str
    before: Files
    after: Files
    reason: str = ""
    subject: str = ""  # the id of the memory that it is chiefly about
    hides: Strings = ()  # memories that stop coming for this user while it waits
    status: str = ""  # none until it is saved; PENDING if it stands for a candidate
    has_waited: bool = False
    by: str = ""  # who gave it that status
    at: float = 0
    request: str = ""  # the time in nanoseconds, and the request's id
    note: str = ""

    @cached_property
    def id(self) -> str:
        return derived_id(self.before, self.after)[:8]

    @property
    def diff(self) -> str:
        return "\n".join(unified_diff(self.before[path], text, path) for path, text in self.after.items())


def memories_in(texts: Files) -> list[Memory]:
    found = []
    for path, text in texts.items():
        if text and path.startswith("memory/"):
            with suppress(Error):
                found.append(parse_memory(path, text))
    return found


def read_texts(store: Store, paths: Iterable[str]) -> Files:
    return {path: read_exact(store.path(path)) for path in paths}


def text_patch(store: Store, kind: str, texts: Files, reason: str = "") -> Patch:
    return Patch(kind, read_texts(store, texts), texts, store.redact(reason))


def superseded_by(store: Store, memory: Memory) -> list[Memory]:
    return [old for old in store.find(memory.supersedes) if old.is_active and not old.is_passage]


def memory_patch(store: Store, memories: Sequence[Memory], reason: str = "") -> Patch:
    """Save these and retire what they supersede. A personal one retires no guard or shared memory."""
    changed = by_id(memories)
    for new in memories:
        for old in superseded_by(store, new):
            if new.is_active and (not new.personal or (old.personal and not old.guard)):
                changed.setdefault(old.id, retired(old))
    texts: Files = {}
    for memory in reversed(changed.values()):  # a retired skill frees its name first
        add_texts(store, memory, texts)
    patch = text_patch(store, "memory", texts, reason).replace(subject=memories[0].id)
    return patch if guards_in(patch.before) == guards_in(patch.after) else patch.replace(kind="guard")


def guards_in(texts: Files) -> list[str]:
    return sorted(repr((each.guard, each.until)) for each in memories_in(texts) if each.guard and each.is_active)


def add_texts(store: Store, memory: Memory, texts: Files) -> None:
    """Add the files that hold a memory."""
    repo = store.repo
    if memory.is_passage:
        path = triggers_file(memory.path)
        siblings = store.index.select("path = ?", memory.path)
        held = texts.get(path, read_exact(repo.path(path)))
        texts[path] = edit_text(held, lambda text: with_entry(text, memory, siblings))
        return
    original = ""
    if memory.path:
        original = read_exact(repo.path(memory.path))
        texts[memory.path] = ""
    path = memory_path(memory)
    is_own = store.index.select("path = ? and id = ?", f".rsi/{path}", memory.id)  # a killed run left it
    is_taken = texts.get(path, lexists(repo.path(path)) and not is_own)
    if is_taken and memory.type == "skill":
        memory = memory.with_fields(name=f"{memory.skill_name}-{slug(memory.id[:4])}")
        path = memory_path(memory)
    elif is_taken:
        path = f"{path.removesuffix('.md')}-{checksum(memory.id)}.md"
    if original:
        old = masked(repo, parse_memory(memory.path, original))
        texts[path] = edit_text(original, lambda text: edit_memory(text, old, memory.replace(path=path)))
    else:
        texts[path] = render_memory(memory)
    parse_memory(path, texts[path])  # what could not be read back is not written


def checked(store: Store, memory: Memory) -> Memory:
    """Return a memory with new words redacted, and in the form in which it will be read back."""
    if max(map(len, (memory.content, memory.title, to_json(memory.fields)))) > MAX_CONTENT:
        raise Error("a memory holds at most {:,} characters ¦ 一条记忆最多 {:,} 个字符", MAX_CONTENT)
    memory = masked(store.repo, memory)
    content = encode(plain_text(memory.content).replace("\0", "")).decode().strip("\n").rstrip()
    title = one_line(encode(memory.title).decode()) or title_from(content)
    if not title:
        raise Error("a memory needs a title or content ¦ 记忆需要标题或内容")
    fields = tidy_fields(without(memory.fields, "id", "type", "title", "status"))
    return memory.replace(title=title, content=content, fields=fields)


def check_saved(memory: Memory) -> Memory:
    if memory.is_passage:
        raise Error("this is in a rule file; edit {} ¦ 它在规则文件中，请直接编辑 {}", memory.place)
    return memory


def new_memory(store: Store, kind: str, status: str, title: str, content: str, fields: Json) -> Memory:
    """Make a memory that is not saved yet."""
    if not (isinstance(title, str) and isinstance(content, str)):
        raise Error("title and content must be text ¦ 标题和内容须是文本")
    named = unique(re.findall(r"(?a)(?<![\w./-])\w[\w.-]{0,80}(?:/[\w.-]{1,80}){0,9}\.[a-z]\w{0,5}\b", content[:2000]))
    cites = [name for name in named if ".." not in name and isfile(f"{store.repo.root}/{name}")]
    fields = tidy_fields({"cites": cites, **fields, "created_at": fields.get("created_at") or iso_time(store.now)})
    memory = Memory(text_at(fields, "id") or new_id(), known_type(kind), status, title, content, fields)
    return checked(store, memory)


def save_memory(store: Store, memory: Memory, by: str, trace: str = "") -> Memory:
    """Save a new memory, and privately the words or the output that it was learned from."""
    with store.writing():
        if trace:
            path = f"sources/{slug(memory.id)}.md"
            quoted = "".join(f"> {line}\n" for line in store.redact(trace).split("\n"))
            write_file(store.path(path), f"## {iso_time(store.now)}\n\n{quoted}")
            memory = memory.with_fields(source=f".rsi/{path}")
        patch = memory_patch(store, [memory])
        if any(patch.before.values()):  # it retires another, which can be undone
            apply_patch(store, patch, by)
        else:
            write_texts(store, patch, patch.after)
        store.log.add("write", action="add", ids=[memory.id], by=by)
        return store.get(memory.id)


def nominate(store: Store, memory: Memory, trace: str = "") -> Memory | None:
    """Save a candidate, unless the store has or has had those words."""
    with store.writing():
        return None if store.same_as(memory) else save_memory(store, memory, AGENT, trace)


def moved_on(store: Store, patch: Patch) -> list[str]:
    """Return the files that are in neither state. After a kill, some are in each."""
    held = read_texts(store, patch.after)
    return [path for path, text in held.items() if text not in (patch.before[path], patch.after[path])]


def check_unedited(store: Store, patch: Patch) -> None:
    if edited := moved_on(store, patch):
        raise Error(".rsi/{} has been edited since ¦ .rsi/{} 此后已被修改", edited[0])


def write_texts(store: Store, patch: Patch, texts: Files) -> None:
    """Write one side of a patch. New files come before old ones go, so that a kill loses nothing."""
    repo = store.repo
    check_unedited(store, patch)
    if not all(path.startswith(UNTRACKED) for path in texts):
        repo.start_sharing()
    if any(path.startswith("triggers/") for path in texts):  # so that two branches' entries merge
        write_missing(repo.path(".gitattributes"), "triggers/** merge=union\n")
    store.note_change(*texts)
    move_skill_files(store, texts)
    for path in sorted(texts, key=lambda path: not texts[path]):
        write_or_remove(repo, path, texts[path])
    store.index.safely(lambda: reindex(store, texts))


def write_or_remove(repo: Repo, path: str, text: str) -> None:
    if text:
        write_file(repo.path(path), text)
        if path.startswith("memory/"):
            Spares(repo).keep(path)
    else:
        Spares(repo).drop(path)  # first, so that no other process takes the file for lost
        remove_file(repo.path(path))
        if path.endswith("/SKILL.md"):
            with suppress(OSError):
                os.rmdir(dirname(repo.path(path)))


def reindex(store: Store, texts: Files) -> None:
    for path, text in texts.items():
        if path.startswith("triggers/"):
            store.index.update()
        elif text and path.startswith("memory/"):
            store.index.read_file(f".rsi/{path}", file_stamp(store.path(path)))
        else:
            store.index.forget(f".rsi/{path}")
    store.index.db.commit()


def move_skill_files(store: Store, texts: Files) -> None:
    leaving = read_texts(store, (path for path in texts if path.endswith("/SKILL.md")))
    targets = {skill.id: skill.path for skill in memories_in(texts)}
    for skill in memories_in(leaving):
        source = dirname(store.path(skill.path))
        target = dirname(store.path(targets.get(skill.id, skill.path)))
        for name in set(list_folder(source)) - {"SKILL.md"}:
            move_file(f"{source}/{name}", f"{target}/{name}")


def apply_patch(store: Store, patch: Patch, by: str) -> Patch:
    with store.writing():
        write_texts(store, patch, patch.after)
        return save_patch(store, patch, APPLIED, by)


def undo_patch(store: Store, patch: Patch, by: str) -> Patch:
    with store.writing():
        write_texts(store, patch, patch.before)
        return save_patch(store, patch, UNDONE, by)


def save_patch(store: Store, patch: Patch, status: str, by: str) -> Patch:
    request = f"{time.time_ns()} {store.request}"
    patch = patch.replace(status=status, by=by, at=store.now, request=request, has_waited=patch.status == WAITING)
    here, there = (WAITING_FOLDER, DECIDED_FOLDER) if status == WAITING else (DECIDED_FOLDER, WAITING_FOLDER)
    store.save(f"{here}/{patch.id}.json", patch.as_json())
    remove_file(store.path(f"{there}/{patch.id}.json"))
    store.log.add("patch", action=status, patch=patch.id, ids=as_texts(patch.subject), by=by)
    return patch


def load_patches(store: Store, *folders: str) -> list[Patch]:
    rows = [store.load(name) for folder in folders for name in files_under(store.repo.private, folder)]
    patches = [Patch(**row) for row in rows if row.keys() == Patch.__annotations__.keys()]
    return sorted(patches, key=lambda patch: patch.request)


def waiting_patches(store: Store) -> list[Patch]:
    """Return the saved patches that wait, but for those whose files have changed since."""
    found = []
    for patch in load_patches(store, WAITING_FOLDER):
        with suppress(Error, OSError):
            if not moved_on(store, patch):
                found.append(patch)
    return found


def undo_last(store: Store, *kinds: str) -> list[Patch]:
    """Take back the last request among patches of these kinds, whole or not at all."""
    decided = load_patches(store, DECIDED_FOLDER)
    standing = [patch for patch in decided if patch.kind in kinds and patch.status != UNDONE]
    last = [patch for patch in reversed(standing) if patch.request.split()[-1] == standing[-1].request.split()[-1]]
    applied = [patch for patch in last if patch.status == APPLIED]
    with store.writing():
        for patch in applied:
            check_unedited(store, patch)
        for patch in applied:
            write_texts(store, patch, patch.before)
        return [save_patch(store, patch, WAITING if patch.has_waited else UNDONE, PERSON) for patch in last]


def write_memory_list(store: Store) -> None:
    lines = [store.say("# Memory (generated; do not edit) ¦ # 记忆（自动生成，请勿编辑）"), ""]
    for memory in store.live("line = 0", limit=1000):
        title = re.sub(r"([\[\]<>\\])", r"\\\1", one_line(memory.title, 120))
        lines.append(f"- [{title}](<{memory.path}>) ({memory.type})")
    write_file(store.path("MEMORY.md"), "\n".join(lines) + "\n", durable=False)


# === Recall: ranking, tuning, and the lines that a model reads

HARNESS_FILES = {
    "prompt_template": "harness/prompt_template.md",
    "strategy": "harness/strategy.yaml",
    "intent_rule": "harness/intent_rule.yaml",
}
TEMPLATE = (
    "This repository's memory. Follow it where it applies:\n{memories} ¦ 本仓库的记忆，适用时请遵守：\n{memories}"
)
STRATEGY = {  # the least that a proposal may set, the default, and the greatest
    "top_n": (1, 5, 20),
    "token_budget": (100, 2000, 20_000),
    "floor": (0, 1, 10),  # times the evidence that a match needs
    "weights.synonym": (0, 0.75, 1),
    "weights.vote": (0, 1, 3),
    **{f"weights.{kind}": (0, 1, 3) for kind in TYPES},
}
INTENTS = {
    "intents.debug.words": "error exception traceback fail crash bug broken debug 报错 异常 失败 崩溃 排查",
    "intents.debug.favours": "teaching_case gene_case episode",
    "intents.code_review.words": "review audit 评审 审查",
    "intents.code_review.favours": "prohibition convention",
}
VOTES_FILE = "state/votes.json"  # for each memory, the sum of its votes, which halve in a month
IGNORED_FILE = "state/ignored.json"  # for each recall that was ignored, the terms of its task and its memories
MATCH_ORDER = (*RULES, "documentation", "gene_case", *TYPES)
MAX_QUERY = 8192  # characters
K1 = 1.0  # BM25: how fast repeats saturate
B = 0.6  # BM25: how much a text's length counts
LEAST_STORE = 20  # documents; a smaller store is scored as if it were this large
PART_WEIGHT = 0.7  # of a Chinese pair or a part of a name, since one word makes several
CHARACTER_WEIGHT = 0.3  # of a lone character
PASSAGE_WEIGHT = 0.7  # so that what the user taught ranks above a passage that matches as well
INTENT_WEIGHT = 1.15  # of a type that the task's intent favours
NEAR_BEST = 0.45  # the share of the best score that a match needs
UNRELATED = 0.3  # the cosine up to which two texts count as unrelated
MEANING = "(meaning)"  # stands among a hit's words for its embedding's part
WHOLE_TOKENS = 100  # up to which a memory stands whole in the opening
OPENING_TOKENS = 2000
RUN_ALONE = "run it alone, or after `set -o pipefail` ¦ 请单独运行，或先 `set -o pipefail`"
OPENING_LINES = 190  # of memories; with its own lines, the opening stays within 200
CHAT = (
    r"(?i)\W*(?:what|who|when|where|which|why|how(?! to| do )|is|are|does|did|explain|summari[sz]e|describe|show|tell|translate|thanks?)\b"
    r"|.*(?:什么|解释|介绍|总结|翻译|谢谢)"
)
# Between semicolons, the words for one concept. Each finds the others, at a lower weight.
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


class Hit(Record):
    """A match. `words` are the terms of the task that it has, the most telling first."""

    memory: Memory
    score: float
    words: Strings = ()


class Recall(Record):
    """What a task gets: the hits, prohibitions first, and the text that an agent reads."""

    hits: list[Hit]
    text: str
    feedback_token: str = ""


class Tuning(Record):
    """All that steers recall, under the dotted keys of the harness's files."""

    values: Json

    def number(self, key: str) -> float:
        value = as_number(self.values.get(key))
        return STRATEGY[key][1] if value is None else max(value, 0)

    def intent_of(self, task: str) -> str:
        asked = key_terms(task)
        words = {key.split(".")[1]: as_text(value) for key, value in self.values.items() if key.endswith(".words")}
        shared = {"": 0} | {name: len([it for it in asked if synonyms_in(text, it)]) for name, text in words.items()}
        return max(shared, key=shared.__getitem__)

    def synonyms(self, term: str) -> dict[str, float]:
        """Return the terms that may stand in for one, with their weights."""
        own = [f"{key.partition('.')[2]} {value}" for key, value in self.values.items() if key.startswith("synonyms.")]
        built_in = dict.fromkeys(synonyms_in(CONCEPTS, term), self.number("weights.synonym"))
        return built_in | dict.fromkeys(synonyms_in(";".join(own), term), 1)


def is_template(text: str) -> bool:
    return "{memories}" in text and len(text) <= 2000 and not is_takeover(text)


def synonyms_in(table: str, term: str) -> list[str]:
    """Return the terms of each group that has this one. A Chinese word counts by its last pair."""
    groups = (re.findall(r"\w+", group) for group in table.lower().split(";") if term in group)
    terms = [[stem(word) if word.isascii() else word[-2:] for word in group] for group in groups]
    return [other for group in terms if term in group for other in group]


def read_slot(repo: Repo, slot: str) -> Json:
    text = read_text(repo.path(HARNESS_FILES[slot]))
    if slot == "prompt_template":
        return non_empty({"text": text.strip()})
    return flatten(parse_yaml(text, f".rsi/{HARNESS_FILES[slot]}"))


@lru_cache(1)
def tuning_of(store: Store) -> Tuning:
    """Later beats earlier: the settings, the harness, and the variables."""
    settings = {key: store.repo.settings[f"retrieval.{key}"] for key in ("top_n", "token_budget")}
    forced = {key: value for key, value in settings.items() if variable(f"RSI_{key.upper()}")}
    values = INTENTS | settings
    for slot in HARNESS_FILES:
        with suppress(Error):  # doctor reports it, and recall goes on without
            values.update(read_slot(store.repo, slot))
    return Tuning(values | forced)


def framed(store: Store, lines: Iterable[str]) -> str:
    template = text_at(tuning_of(store).values, "text")
    if not is_template(template):
        template = store.say(TEMPLATE)
    return template.replace("{memories}", "\n".join(lines))


def tuning_patch(store: Store, slot: str, target: str, value: object, reason: str) -> Patch:
    if slot not in HARNESS_FILES:
        memory = checked(store, store.get(target).with_fields(**as_dict(value)))
        return memory_patch(store, [memory], reason).replace(kind="tuning")
    path = HARNESS_FILES[slot]
    held = read_exact(store.path(path))
    if slot == "prompt_template":
        return text_patch(store, "tuning", {path: f"{value}\n" if value else ""}, reason)
    values = parse_yaml(held, f".rsi/{path}")
    set_value(values, target, value)
    return text_patch(store, "tuning", {path: edit_text(held, lambda text: edit_yaml(text, values))}, reason)


def query_weights(query: str) -> dict[str, float]:
    terms = unique(tokenize(query))
    whole_words = {stem(word.replace("_", "").lower()) for word in re.findall(r"(?a)\w+", query)}
    weights = {term: 1 if term in whole_words else PART_WEIGHT for term in terms[:100] + terms[-100:]}
    return {term: CHARACTER_WEIGHT if len(term) == 1 else weight for term, weight in weights.items()}


def bm25(index: Index, tuning: Tuning, weights: dict[str, float]) -> dict[int, dict[str, float]]:
    """Return what each term, or a synonym, gives each document. 1 is a word that no other has."""
    index.count_terms()
    ((count, mean_length),) = index.db.execute("select count(*), ifnull(avg(length), 1) from docs where length > 0")
    count = max(count, LEAST_STORE)
    scores: dict[int, dict[str, float]] = defaultdict(dict)
    for term, weight in weights.items():
        ceiling = 1.0  # a synonym never counts as rarer than the term itself
        for word, share in {term: 1, **without(tuning.synonyms(term), *weights)}.items():
            rows = index.db.execute("select doc, count, length from postings where term = ?", [word]).fetchall()
            idf = min(ceiling, math.log((count + 1) / (len(rows) + 0.5)) / math.log((count + 1) / 1.5))
            if word == term:
                ceiling = idf
            top = weight * share * idf * (K1 + 1)
            for doc, repeats, length in rows:
                score = top * repeats / (repeats + K1 * (1 - B + B * length / mean_length))
                if score > scores[doc].get(term, 0):
                    scores[doc][term] = score
    return scores


def search(store: Store, query: str, count: int, statuses: Strings = (ACTIVE,), where: str = "1") -> list[Hit]:
    """Return the best matches, with no floor. `where` is a condition on the index's documents."""
    query = both_ends(query, MAX_QUERY)
    tuning = tuning_of(store)
    scores = store.index.safely(lambda: bm25(store.index, tuning, query_weights(query)))
    add_meaning(store, query, scores)
    hidden = store.replaced_ids()
    votes = store.load(VOTES_FILE)
    favoured = as_text(tuning.values.get(f"intents.{tuning.intent_of(query)}.favours"))

    def weight(memory: Memory) -> float:
        total = as_number(as_list(votes.get(memory.id))[0]) or 0  # format 1 has a list
        liking = math.tanh(total / 3)  # from -1 to 1, and nearly there at 5 votes
        by_votes = 1 + tuning.number("weights.vote") * liking / 10
        by_type = tuning.number(f"weights.{memory.type}") * (INTENT_WEIGHT if memory.type in favoured else 1)
        return by_votes * by_type * (PASSAGE_WEIGHT if memory.is_passage else 1)

    wanted = f"{where} and wording is not null and until >= ? and doc = ?"
    hits: dict[object, Hit] = {}  # a rule that several files repeat comes once
    for doc in sorted(scores, key=lambda doc: -sum(scores[doc].values())):
        parts = scores[doc]
        for memory in store.index.select(wanted, store.today, doc):
            if memory.status in statuses and memory.id not in hidden and (factor := weight(memory)):
                words = sorted(parts, key=parts.__getitem__, reverse=True)
                key = (fingerprint(memory.content), *memory.scope) if memory.is_passage else memory.id
                hits.setdefault(key, Hit(memory, round(sum(parts.values()) * factor, 6), words))
        if len(hits) >= 2 * count + 10:  # the weights move a score only a little
            break
    return sorted(hits.values(), key=lambda hit: (-hit.score, hit.memory.id))[:count]


def select_hits(store: Store, task: str, count: int | None = None, where: str = "1") -> list[Hit]:
    count = count or int(tuning_of(store).number("top_n"))
    hits = search(store, task, count + 10, where=where)
    ignored = store.load(IGNORED_FILE).values()
    hits = [hit for hit in hits if not was_ignored_for(ignored, hit, task)]
    if not hits or not is_evidence(store, hits[0], task):
        return []
    return [hit for hit in hits[:count] if hit.score >= NEAR_BEST * hits[0].score]


def is_evidence(store: Store, best: Hit, task: str, margin: float = 1) -> bool:
    """Return True if the best hit matches by meaning, by most words, or above chance."""
    floor = tuning_of(store).number("floor")
    asked = key_terms(both_ends(task, MAX_QUERY))
    if MEANING in best.words[:1] or len(asked & set(best.words)) >= max(floor * 0.75 * len(asked), 1):
        return True
    count = store.index.number("select count(*) from docs where length > 0")
    chance = min(0.3 + 0.16 * math.log(count), 1.2)  # it grows with the store, to a little over one rare word
    if best.memory.type in RULES and re.match(CHAT, task[:200]):  # a question or a chat seldom needs a rule
        chance *= 1.6
    return best.score >= floor * chance * margin


def was_ignored_for(rows: Iterable[Json], hit: Hit, task: str) -> bool:
    """Return True if it was ignored for two like tasks, and matches by no new word."""
    tasks = [frozenset(texts_at(row, "terms")) for row in rows if hit.memory.id in texts_at(row, "ids")]
    asked = key_terms(task[:1000])
    alike = [terms for terms in tasks if overlap(asked, terms) >= 0.2]
    return len(alike) >= 2 and asked & set(hit.words) <= set(chain(*alike))


def nearest(store: Store, memory: Memory) -> list[Memory]:
    """Return the active memories that a saved one may repeat or replace. The best hit is the memory itself."""
    hits = search(store, memory.statement[:600], 4, (ACTIVE, PENDING))
    near = [hit.memory for hit in hits if hit.score >= hits[0].score / 4]
    return [each for each in near if each.is_active and each.id != memory.id][:3]


def staleness(store: Store, memory: Memory) -> Error | None:
    if memory.is_copy and not store.still_stands(memory):
        return Error("{} no longer says this; its guard only asks ¦ {} 已无此规则，守卫改为询问", memory.source_file)
    for name in memory.cites:
        if not memory.is_passage and not store.repo.has(store.moved_to(name)):
            return Error("{} is gone ¦ {} 已不存在", name)
    return None


def whole_line(store: Store, memory: Memory) -> str:
    return memory_line(store, memory, memory.statement)


def brief_line(store: Store, memory: Memory) -> str:
    """Return a memory's whole line if it is short, and else one that names it. A lesson keeps its fix."""
    if is_short(memory):
        return whole_line(store, memory)
    summary = text_at(memory.fields, "correct_fix") or memory.description
    text = f"{memory.headline}: {summary}" if summary and summary not in memory.headline else memory.headline
    return memory_line(store, memory, f"{one_line(text, 300)} …")


def memory_line(store: Store, memory: Memory, text: str) -> str:
    remarks = "".join(f" [{one_line(remark, 300)}]" for remark in remarks_on(store, memory))
    lines = text.replace("\n", "\n  ").replace("</rsi-memory", "<\\/rsi-memory")  # it must not end a hook's block
    return f"- [{'lesson' if memory.type in LESSONS else memory.type} {memory.short_id}] {lines}{remarks}"


def remarks_on(store: Store, memory: Memory) -> Iterator[str]:
    """Yield where a memory is from, where and when it holds, and why it may be wrong."""
    facts = {
        "{}": memory.is_passage and memory.place,
        "for {} ¦ 适用于 {}": ", ".join(memory.scope or memory.paths),
        "when: {} ¦ 条件：{}": memory.fields.get("trigger_condition"),
        "until {} ¦ 有效期至 {}": memory.until,
        "replaces {} ¦ 取代 {}": memory.personal and ", ".join(key[:8] for key in memory.supersedes),
        RUN_ALONE: memory.guard and memory.guard.require_command,
        "an agent's own note ¦ 智能体自己的记录": memory.fields.get("by") == AGENT,
    }
    yield from (store.say(message, value) for message, value in facts.items() if value)
    for name in unique(memory.cites + memory.paths):
        if store.moved_to(name) != name:
            yield store.say("{} is now {} ¦ {} 已改名为 {}", name, store.moved_to(name))
    if reason := staleness(store, memory):
        written = text_at(memory.fields, "created_at")[:10] or "?"
        yield store.say("stale: {}; written {} ¦ 已过时：{}；写于 {}", reason, written)


def is_short(memory: Memory) -> bool:
    if memory.type == "skill":
        return False
    return estimate_tokens(memory.statement) <= WHOLE_TOKENS or bool(as_flag(memory.fields.get("always")))


def opening_memories(store: Store) -> list[Memory]:
    """Return what a context may start with: prohibitions, then those marked `always`."""
    memories = store.live("line = 0", limit=OPENING_LINES)
    memories += [each for each in store.live("""line = 0 and memory like '%"always":%'""") if each not in memories]
    return sorted(memories, key=lambda each: (each.type != "prohibition", "always" not in each.fields))


def fit_lines(lines: Iterable[tuple[Memory, str]], tokens: float) -> Lines:
    """Return the lines that fit, in order."""
    kept = []
    room = OPENING_LINES
    misses = 0
    for memory, line in lines:
        if estimate_tokens(line) < tokens and line.count("\n") < room:
            kept.append((memory, line))
            tokens -= estimate_tokens(line) + 1
            room -= line.count("\n") + 1
        elif (misses := misses + 1) > 5:
            break
    return kept


def brief_lines(store: Store, memories: Iterable[Memory], tokens: float = OPENING_TOKENS) -> Lines:
    return fit_lines(((each, brief_line(store, each)) for each in memories), tokens)


def full_lines(store: Store, memories: list[Memory], tokens: float) -> Lines:
    """Return the lines that fit, by type."""
    lines = []
    for memory in sorted(memories, key=lambda each: each.type != "prohibition"):
        is_long = memory.type == "skill" or estimate_tokens(memory.statement) > tokens / 2
        lines.append((memory, brief_line(store, memory) if is_long else whole_line(store, memory)))
    return sorted(fit_lines(lines, tokens), key=lambda pair: MATCH_ORDER.index(pair[0].type))


def recall(store: Store, task: str, count: int | None = None) -> Recall:
    hits = {hit.memory.id: hit for hit in select_hits(store, task, count)}
    budget = tuning_of(store).number("token_budget") - estimate_tokens(framed(store, []))
    lines = full_lines(store, [hit.memory for hit in hits.values()], budget)
    sent = [hits[memory.id] for memory, _ in lines]
    text = framed(store, [line for _, line in lines]) if lines else ""
    return Recall(sent, text, log_recall(store, task, sent, text))


def log_recall(store: Store, task: str, hits: list[Hit], text: str) -> str:
    token = new_id()
    task = both_ends(store.redact(both_ends(task, MAX_QUERY)), 1000)
    known = key_terms(task)  # a word that matched may be part of a secret
    why = {hit.memory.id: {"terms": [word for word in hit.words if word in known][:4]} for hit in hits}
    store.log.add_sent("recall", text, token=token, task=task, retrieved=list(why), why=why)
    return token


class Embeddings:
    """Vectors from an OpenAI-compatible endpoint, cached by text and model."""

    def __init__(self, store: Store, wait: float) -> None:
        settings = store.repo.settings
        self.store = store
        self.url = settings["embedding.endpoint"].rstrip("/").removesuffix("/embeddings") + "/embeddings"
        self.model = settings["embedding.model"]
        self.key = os.path.expandvars(re.sub("^env:", "$", settings["embedding.api_key"]))
        self.deadline = time.monotonic() + wait

    def of_documents(self) -> dict[int, Sequence[float]]:
        from array import array

        store = self.store
        rows = store.index.rows("select doc, memory from docs where status != ? and wording is not null", ARCHIVED)
        texts = {doc: Memory(**json.loads(text)).statement[:2000] for doc, text in rows}
        name = f"cache/vectors-{checksum(self.url + self.model)}.db"
        path = store.path(name) if store.repo.exists else ":memory:"
        with closing(open_database(path, "create table if not exists vectors (text primary key, vector)")) as db:
            known = dict(db.execute("select text, vector from vectors"))
            missing = unique(text for text in texts.values() if text not in known)
            for start in with_progress(range(0, len(missing), 64)):
                batch = missing[start : start + 64]
                with db:
                    for text, vector in zip(batch, self.fetch(batch), strict=True):
                        known[text] = array("f", vector).tobytes()
                        db.execute("replace into vectors values (?, ?)", [text, known[text]])
        return {doc: array("f", known[text]) for doc, text in texts.items() if known[text]}

    def fetch(self, texts: list[str]) -> list[list[float]]:
        """Return unit vectors. Servers' limits differ, so a refused batch or text is halved."""
        from urllib.error import HTTPError

        try:
            return self.post(texts)
        except HTTPError as error:
            with error:
                if error.code not in (400, 413, 422):
                    raise OSError(f"{error}: {one_line(error.read(300).decode(errors='replace'))}") from None
        if len(texts) > 1:
            return self.fetch(texts[: len(texts) // 2]) + self.fetch(texts[len(texts) // 2 :])
        return self.fetch([texts[0][: len(texts[0]) // 2]]) if len(texts[0]) > 100 else [[]]

    def post(self, texts: list[str]) -> list[list[float]]:
        from urllib.request import Request, urlopen

        body = encode(to_json({"model": self.model, "input": texts}))
        request = Request(self.url, body, {"Content-Type": "application/json"})
        if self.key:
            request.add_unredirected_header("Authorization", f"Bearer {self.key}")
        with urlopen(request, timeout=min(max(self.deadline - time.monotonic(), 0.001), 60)) as reply:
            rows = json.loads(reply.read(MAX_MESSAGE))["data"]
        vectors = [row["embedding"] for row in sorted(rows, key=lambda row: row.get("index", 0))]
        sizes = [math.hypot(*vector) for vector in vectors]
        if len(rows) != len(texts) or not all(0 < size < math.inf for size in sizes):
            raise ValueError("the reply is not one vector for each text")
        return [[part / size for part in vector] for vector, size in zip(vectors, sizes, strict=True)]


def cosines(store: Store, query: str, wait: float) -> dict[int, float]:
    """Return each document's likeness to the query."""
    embeddings = Embeddings(store, wait)
    try:
        (wanted,) = embeddings.fetch([store.redact(query)[:2000]])
        found = {doc: 1 - math.dist(wanted, vector) ** 2 / 2 for doc, vector in embeddings.of_documents().items()}
        failure = {}
    except Overtime:
        raise
    except Exception as error:  # noqa: BLE001 (whatever the endpoint does, recall must go on)
        found = {}
        failure = {"at": store.now, "url": store.repo.settings["embedding.endpoint"], "error": store.redact(str(error))}
    if failure or store.index.fact("embedding failure"):
        store.index.set_fact("embedding failure", failure)
    return found


def add_meaning(store: Store, query: str, scores: dict[int, dict[str, float]]) -> None:
    """Add closeness in meaning, if there is an endpoint that has not failed in the last minute."""
    endpoint = store.repo.settings["embedding.endpoint"]
    if not endpoint:
        return
    failure = as_dict(store.index.fact("embedding failure"))
    is_resting = failure.get("url") == endpoint and 0 <= store.now - failure["at"] < 60
    if is_resting or not (likeness := cosines(store, query, wait=2)):
        return
    usual = min(sum(likeness.values()) / len(likeness), UNRELATED)
    best = max(*likeness.values(), 0.5)  # so that the nearest of many distant texts does not count in full
    weight = math.sqrt(2 * max([1, *(sum(parts.values()) for parts in scores.values())]))
    for doc, cosine in likeness.items():
        if cosine > (usual if doc in scores else UNRELATED):
            scores[doc][MEANING] = weight * ((cosine - usual) / (best - usual)) ** 2


def with_progress(items: Sequence[T]) -> Iterator[T]:
    is_shown = len(items) > 1 and sys.stderr and sys.stderr.isatty()
    for count, item in enumerate(items, 1):
        if is_shown:
            print(f"{count}/{len(items)}", end="\r", file=sys.stderr, flush=True)
        yield item
    if is_shown:
        print("\x1b[K", end="", file=sys.stderr, flush=True)


# === Shell: the commands of a line, and what a tool call changes
#
# Nothing is run. Better to miss a rare write, which `rsi check` catches, than to refuse an innocent command.

HEREDOC = r"""(?ms)(?<!<)<<-? ?(['"\\]?)([A-Za-z_][\w-]*)['"]?([^\n]*)\n(.*?)^[ \t]*\2$"""
SUBSTITUTION = r"\$\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)|`[^`]*`"
WORD_PIECE = rf"""(?s:\$?'[^']*'?|"(?:\\.|{SUBSTITUTION}|[^"\\])*"?|\\.|{SUBSTITUTION}|[^\s'"\\;&|<>()$`]+|\$)"""
SHELL_TOKEN = rf"#.*|\d?>&[\d-]|(?P<redirect>[\d&]?>[>&|]?|<<<|<)|(?P<joint>&&|\|\||[|;&()\n])|(?P<word>{WORD_PIECE}+)"
SHELLS = word_list("sh bash zsh dash")
LAUNCHERS = word_set(  # they run the command that follows
    """sudo env export time timeout nice nohup exec command xargs if then elif else do while until ! { npx bunx uvx corepack python py
    node bash sh zsh uv_run poetry_run pipenv_run conda_run coverage_run bundle_exec npm_exec pnpm_exec pnpm_dlx yarn_dlx yarn_exec"""
)
SCRIPT_RUNNERS = word_list("npm pnpm yarn bun")  # `pnpm run test` is `pnpm test`, and `pnpm tsc` is `tsc`
PACKAGE_COMMANDS = word_set("add install i rm remove run test link patch npm node env init update publish")
VALUE_OPTIONS = {  # whose value is the next word, which is therefore no subcommand
    "sudo": "-u -g",
    "xargs": "-I -n -P",
    "git": "-C -c -m --message -F --file -o -e -b",
    "npm": "--prefix -w --workspace",
    "pnpm": "-C --dir -F --filter",
    "yarn": "--cwd",
    "uv": "--with --python --project --directory --package --group --extra",
    "conda": "-n -p",
    "make": "-C -f",
    "docker": "-f --file -p --context",
    "kubectl": "-n --namespace --context",
    "sed": "-e -f",
    "perl": "-e",
    "curl": "-o --output -X",
}
SPELLINGS = {  # by the start of a command: the usual word for each other spelling
    "": "-f --force",
    "rm": "-r --recursive, -R --recursive",
    "npm": "i install, add install, rm uninstall, remove uninstall, t test, run-script run, -g --global, -D --save-dev",
    "pnpm": "i install, rm remove, t test, -g --global, -D --save-dev, -F --filter",
    "bun": "i install",
    "make": "-n --dry-run",
    "git add": "-A --all, -u --update",
    "git branch": "-d --delete, -D --delete --force",
    "git clean": "-n --dry-run",
    "git commit": "-n --no-verify, -m --message, -a --all, -s --signoff",
    "git push": "-d --delete, -n --dry-run",
    "docker compose": "-v --volumes",
    "pre-commit": "-a --all-files",
}
SINGLE_DASH = word_set("go find java mvn mvnw gradle gradlew terraform tofu dotnet gcc")  # whose -race is one option
ANY_ORDER = word_set("make just gradle gradlew mvn mvnw rm")  # of their operands
REHEARSAL = word_set("--help --version --dry-run --collect-only")
ALTERNATIVE = r" or | 或者? "
CMDLETS = {
    "tee": "Set-Content|Add-Content|Out-File|New-Item",
    "rm": "Remove-Item",
    "cp": "Copy-Item",
    "mv": "Move-Item",
    "cd": "Set-Location",
}
DIFF_OPTIONS = "--relative --no-color --no-ext-diff --no-textconv -M -U0 --src-prefix=a/ --dst-prefix=b/"


class Command(Record):
    """One simple command, without its quotes."""

    words: list[str]
    outputs: list[str]  # the files that it is redirected to
    stdin: str = ""  # a here-document, or what `echo` pipes into it
    input_file: str = ""
    appends: bool = False  # to its outputs
    then: str = ";"  # what joins it to the next command
    depth: int = 0  # of subshells
    folder: str = ""  # in which it runs; "" if only running the line would tell

    @cached_property
    def layers(self) -> list[Invocation]:
        """The command as written, and then behind each launcher: `sudo npx tsc`, `npx tsc`, `tsc`."""
        layers = [Invocation(self.words or [":"])]
        while len(layers) < MAX_DEPTH and (inner := layers[-1].launched()):
            layers.append(Invocation(inner))
        return layers

    @property
    def run(self) -> Invocation:
        return self.layers[-1]

    @property
    def stdout(self) -> str:
        """What it prints, as far as the line itself tells."""
        if self.run.program in ("echo", "printf"):
            return " ".join(self.run.operands).replace("\\n", "\n")
        return self.stdin if self.run.program in ("cat", "tee") else ""

    def matches(self, rule: Invocation) -> bool:
        return any(layer.begins_with(rule) for layer in self.layers)


class Invocation:
    """A command's words as its program reads them, each in its usual spelling."""

    def __init__(self, words: list[str]) -> None:
        self.words = ["docker", "compose", *words[1:]] if words[0] == "docker-compose" else words
        name = basename(self.words[0].replace("\\", "/")).lower().replace("_", "-")
        self.program = erase(r"\.(?:exe|cmd|bat)$|(?<=.)@.*|(?:(?<=^python)|(?<=^pip))[\d.]+$", name)
        self.positions: list[int] = []  # of the operands
        self.values: dict[str, str] = {}  # each option as it is written, with its value
        self.read_words()
        self.operands = [self.words[at] for at in self.positions]
        self.subcommand = "".join(self.operands[:1])

    def read_words(self) -> None:
        with_value = VALUE_OPTIONS.get(self.program, "").split()
        remaining = enumerate(self.words[1:], 1)
        for at, word in remaining:
            if not re.match(r"-.|\+nightly|\+stable", word):
                self.positions.append(at)
                continue
            name, _, value = word.partition("=")
            if self.program in SINGLE_DASH:
                name = "-" + name.lstrip("-")
            elif re.match("-[A-Za-z].", word):  # -rf, or -m with its value attached
                for end, letter in enumerate(word[1:], 2):
                    name = f"-{letter}"
                    value = word[end:]
                    self.values[name] = ""
                    if name in with_value:
                        break
            if name in with_value and not value:
                _, value = next(remaining, (0, ""))
            self.values[name] = value

    def is_git(self, *subcommands: str) -> bool:
        return self.program == "git" and self.subcommand in subcommands

    def usual(self, word: str) -> list[str]:
        tables = (SPELLINGS.get(key, "") for key in (f"{self.program} {self.subcommand}", self.program, ""))
        pairs = map(str.split, ",".join(tables).split(","))
        return next((pair[1:] for pair in pairs if pair[:1] == [word]), [word])

    @cached_property
    def options(self) -> set[str]:
        """Each option, and each with its value as name=value."""
        found: set[str] = set()
        for name, value in self.values.items():
            usual = self.usual(name)
            found.update(usual, [f"{usual[-1]}={value}"] if value else [])
        if self.is_git("push"):  # +main forces, and :main deletes
            found.update({"+": "--force", ":": "--delete"}.get(word[:1], "") for word in self.operands)
        return found - {"", "--"}

    @cached_property
    def arguments(self) -> list[str]:
        """The operands. A script's name stands without `run`, unless it is also the name of a command."""
        if self.is_git("push"):
            return [erase(r"^(?:\+|.*:)?(?:refs/heads/)?", word) for word in self.operands]
        words = [normpath(word).replace(os.sep, "/") for word in self.operands]
        if not words:
            return ["install"] if self.program == "yarn" else []
        words[:1] = self.usual(words[0])
        if self.program in SCRIPT_RUNNERS and words[0] == "run" and words[1:2] not in ([], ["install"], ["publish"]):
            return words[1:]
        return words

    def launched(self) -> list[str]:
        """Return what a launcher such as `sudo` or `uv run` runs, and nothing for any other command."""
        if re.match(r"\w+=", self.words[0]):
            return self.words[1:]
        starts = [at for at in self.positions if not re.fullmatch(r"\d+[smh]?", self.words[at])]
        runs_tool = self.program in ("pnpm", "yarn") and self.subcommand not in PACKAGE_COMMANDS
        if f"{self.program}_{self.subcommand}" in LAUNCHERS:
            starts = starts[1:]
        elif not (self.program in LAUNCHERS or runs_tool) or self.words[:2] == ["command", "-v"] or self.script:
            return []
        return self.words[starts[0] :] if starts else []

    @property
    def script(self) -> str:
        if self.program == "eval":
            return " ".join(self.words[1:])
        return self.subcommand if self.program in SHELLS and "-c" in self.values else ""

    def begins_with(self, rule: Invocation) -> bool:
        """Options may stand anywhere: `git -C web push origin -f` begins with `git push --force`."""
        if not self.has_program_of(rule) or rule.options - self.options or (self.options - rule.options) & REHEARSAL:
            return False
        wanted = rule.arguments if rule.operands else []
        if wanted[-1:] == ["."] and rule.program not in ("git", "rm"):  # `ruff check src` is a `ruff check .`
            wanted = wanted[:-1]
        if rule.program in ANY_ORDER:
            return all(any(map(partial(name_matches, pattern), self.arguments)) for pattern in wanted)
        return len(self.arguments) >= len(wanted) and all(map(name_matches, wanted, self.arguments))

    def has_program_of(self, rule: Invocation) -> bool:
        first = rule.words[0]
        if first.startswith("-"):  # a bare option, for any program
            return first in self.words and self.program not in ("echo", "grep", "rg")
        if rule.words == ["python"]:  # such a rule is there to demand python3
            return self.words[0] == "python"
        folder = basename(dirname(normpath(first)))
        is_same = name_matches(rule.program, self.program) or (rule.program == "sh" and self.program in SHELLS)
        return is_same and (not folder or f"{folder}/" in self.words[0])


class ShellParser:
    """This reads a line into `commands`, in running order, with those in $(…) and `bash -c`."""

    def __init__(self, line: str, depth: int = 0) -> None:
        check_depth(depth)
        self.outer_depth = depth
        self.commands: list[Command] = []
        self.current = Command([], [], depth=depth)
        if "<<" in line:
            line = re.sub(HEREDOC, self.as_one_word, line)
        redirect = ""
        for token in re.finditer(SHELL_TOKEN, line.replace("\\\n", "")):
            if token["word"]:
                self.add_word(self.unquote(token["word"]), redirect)
            elif token["joint"]:
                self.end_command(token["joint"])
            redirect = token["redirect"] or ""
        self.end_command("\n")

    @staticmethod
    def as_one_word(heredoc: re.Match[str]) -> str:
        """Spell a here-document in hexadecimal after a NUL, so that its quotes and brackets mean nothing."""
        quote, _, rest, body = heredoc.groups()
        expanded = "" if quote else "".join(f"; : {inner}" for inner in re.findall(SUBSTITUTION, body))
        return f"<<< \0{encode(body).hex()} {rest}{expanded}"

    def unquote(self, word: str) -> str:
        if set(word).isdisjoint("'\"\\$`"):
            return word
        pieces = []
        for piece in re.findall(WORD_PIECE, word):
            if piece.startswith(("'", "$'")):
                pieces.append(piece.removeprefix("$").strip("'"))
            else:
                inner = piece[1:].removesuffix('"') if piece[0] == '"' else piece
                pieces.append(re.sub(rf"\\(\W)|{SUBSTITUTION}", lambda it: it[1] or self.substitute(it[0]), inner))
        return "".join(pieces)

    def substitute(self, text: str) -> str:
        """Take in the commands of a $(…), and return the text of a `$(cat <<EOF`."""
        inner = self.take_in(text.removeprefix("$")[1:-1], "|")
        return inner[-1].stdout.strip() if inner and inner[-1].stdout else "$()"

    def take_in(self, script: str, then: str) -> list[Command]:
        inner = ShellParser(script, self.current.depth + 1).commands if script else []
        if inner:
            inner[-1].then = then
        self.commands += inner
        return inner

    def add_word(self, word: str, redirect: str) -> None:
        if redirect == "<<<":
            self.current.stdin = bytes.fromhex(word[1:]).decode() if re.fullmatch("\0(?:[0-9a-f]{2})*", word) else word
        elif redirect == "<":
            self.current.input_file = word
        elif redirect:
            self.current.outputs.append(word)
            self.current.appends |= ">>" in redirect
        else:
            self.current.words.append(word)

    def end_command(self, joint: str) -> None:
        command = self.current
        is_case_pattern = joint == ")" and command.depth == self.outer_depth
        if (command.words or command.outputs) and not is_case_pattern:
            self.take_in(command.run.script or (command.stdin if command.run.program in SHELLS else ""), "&&")
            command.then = joint
            self.commands.append(command)
        elif self.commands and self.commands[-1].then == ")":
            self.commands[-1].then = joint
        depth = max(command.depth + {"(": 1, ")": -1}.get(joint, 0), self.outer_depth)
        self.current = Command([], [], command.stdout if joint == "|" else "", depth=depth)


def from_powershell(line: str) -> str:
    line = line.replace("\\", "/").replace("`", "")
    line = re.sub(r"(?s)@(['\"])\r?\n(.*?)\r?\n\1@", lambda text: "'" + text[2].replace("'", "") + "'", line)
    line = re.sub(r"(?:^|(?<=[;\n]))\s*(?=['\"][^|;]*\|)", "echo ", line)  # a text that is piped
    line = re.sub(r"(?i)\b((?:Set|Add)-Content (?:-Path )?\S+) (?:-Value )?(?!-)", r"\1 <<< ", line)
    line = re.sub(r"(?i) -WhatIf\b", " --dry-run", erase(r"(?i) -(?:ItemType|Encoding) \w+", line))
    for program, names in CMDLETS.items():
        line = re.sub(rf"(?i)\b(?:{names})\b", program, line)
    return line


@cache
def parse_rule(rule: str) -> list[list[Command]]:
    """Return the commands of each alternative in "a or b"."""
    if re.fullmatch(r"\w[\w -]*", rule) and not re.search(ALTERNATIVE, rule):  # most are, and a hook reads them all
        return [[Command(rule.split(), [])]]
    choices = re.split(ALTERNATIVE, re.sub(r"^(?:Bash|Shell)\((.*)\)$", r"\1", rule.strip()))
    return list(filter(None, (ShellParser(erase(r"[ :]\*$| \.\.\.$", each)).commands for each in choices)))


def find_commands(rule: str, commands: list[Command]) -> Iterator[Command]:
    """Yield the commands that a rule names. Of `curl | sh`, the first must come earlier."""
    for at, command in enumerate(commands):
        for *parts, last in parse_rule(rule):
            if command.matches(last.layers[0]) and all(has_part(commands[:at], part) for part in parts):
                yield command


def has_part(commands: list[Command], part: Command) -> bool:
    return any(each.matches(part.layers[0]) and (part.then != "|" or each.then == "|") for each in commands)


def is_checked(commands: list[Command], at: int) -> bool:
    """Return True if the last of these commands can only have ended well if this one did."""
    command = commands[at]
    settings = " ".join(" ".join(each.words) for each in commands[:at] if each.run.program == "set")
    joints = {"&&", ")"}
    if "pipefail" in settings:
        joints.add("|")
    if re.search(r" -\w*e", settings):
        joints.update(";", "\n")
    may_not_run = at > 0 and commands[at - 1].then == "||"
    if may_not_run or commands[-1].then == "&" or command.layers[0].program in ("!", "if"):
        return False
    return all(each.then in joints or each.depth > command.depth for each in commands[at:-1])


class Change(Record):
    """What is done to one file: `new` replaces `old`. An `old` of None is the whole file."""

    path: str
    new: str = ""
    old: str | None = ""
    line: int = 1  # at which `new` begins, if it is from a diff
    is_fragment: bool = False  # both may begin and end in the midst of a line
    is_removal: bool = False  # of a file, or of a folder with all that it holds


class Action:
    """The commands that a tool call, commit or example runs, and the files that it changes."""

    is_real = True  # else it is an example or a diff, which does not look at the files
    branch = ""  # in place of the one that is checked out; "*" for any

    def __init__(self, repo: Repo, line: str = "", edits: Sequence[Change] = (), cwd: str = "") -> None:
        self.repo = repo
        self.cwd = absolute_path(repo.root, cwd)
        self.edits = [edit.replace(path=absolute_path(self.cwd, edit.path)) for edit in edits]
        self.line: list[Command] = []
        if line:
            self.follow(line.replace("\0", ""))

    def follow(self, line: str) -> None:
        folders = {0: self.cwd}  # for each depth of subshell
        previous = self.cwd
        for command in ShellParser(line).commands:
            folders = {depth: folder for depth, folder in folders.items() if depth <= command.depth}
            here = folders[max(folders)]
            run = command.run
            options = run.values if run.program in ("git", "make", *SCRIPT_RUNNERS) else {}
            command.folder = folder_after(here, first_of(options, "-C --prefix --dir --cwd") or "")
            self.line.append(self.with_branch(command))
            if run.program == "popd" or run.words == ["cd", "-"]:
                folders[command.depth] = previous
            elif run.program in ("cd", "pushd"):
                previous = here
                folders[command.depth] = folder_after(here, run.subcommand or "~")

    def with_branch(self, command: Command) -> Command:
        """Add the branch that a bare `git push` implies."""
        run = command.run
        if not run.is_git("push") or run.operands[2:] not in ([], ["HEAD"]) or "--tags" in run.values:
            return command
        remote = [] if run.operands[1:] else ["origin"]
        words = [word for word in command.words if word != "HEAD"]
        return command.replace(words=[*words, *remote, self.branch_of(command)])

    def branch_of(self, command: Command | None) -> str:
        """Return the branch on which a command runs, or else the files are changed."""
        places = [dirname(edit.path) for edit in self.edits] + [each.folder for each in self.line]
        folder = command.folder if command else "".join(places[-1:])
        checkout = Repo(folder or self.cwd)
        branch = self.branch or checkout.branch
        for each in takewhile(lambda each: each is not command, self.line):
            if (name := checked_out(each)) and Repo(each.folder or self.cwd).top == checkout.top:
                branch = name
        return branch

    @cached_property
    def commands(self) -> list[Command]:
        """Those that run in this repository, or may."""
        relative = cache(self.relative)
        return [command for command in self.line if not command.folder or relative(command.folder) is not None]

    def relative(self, path: str) -> str | None:
        return self.repo.relative(realpath(absolute_path(self.cwd, path)))

    @cached_property
    def changes(self) -> list[Change]:
        return list(self.inside(chain(self.edits, *map(shell_changes, self.line))))

    def inside(self, changes: Iterable[Change]) -> Iterator[Change]:
        """Yield those within the repository, by its paths. A link counts under its own name and its target's."""
        for change in changes:
            paths = unique([self.repo.relative(change.path), self.relative(change.path)])
            yield from (change.replace(path=path) for path in paths if path is not None)

    def before_and_after(self, change: Change) -> tuple[str, str]:
        """Return the whole lines that a change replaces, and those that it leaves."""
        needs_file = self.is_real and (change.old is None or change.is_fragment)
        held = text_if_any(realpath(f"{self.repo.root}/{change.path}")) if needs_file else ""
        if change.old is None:
            return held, change.new
        if change.old and change.old in held:
            return held, held.replace(change.old, change.new)
        return change.old, change.new


def imagined_action(repo: Repo, changes: Sequence[Change], line: str = "", branch: str = "*") -> Action:
    """Return the action of a diff or an example, whose paths are the repository's own already."""
    action = Action(repo, line)
    action.is_real = False
    action.branch = branch
    action.changes = [*changes, *action.changes]
    return action


def absolute_path(folder: str, path: str) -> str:
    usable = encode(path).decode().replace("\0", "")
    return normpath(join(folder, expanduser(native_path(usable))))


def folder_after(folder: str, word: str) -> str:
    """Return the path that a word of a command stands for; "" if only running the line would tell."""
    return absolute_path(folder, word) if "$" not in word and (folder or isabs(word)) else ""


def text_if_any(path: str) -> str:
    with suppress(Error, OSError):
        return "" if islink(path) else read_text(path, MAX_MESSAGE)
    return ""


def checked_out(command: Command) -> str:
    run = command.run
    if not run.is_git("switch", "checkout") or "--" in run.values or len(run.operands) > 2:
        return ""
    name = first_of(run.values, "-b -c") or "".join(run.operands[1:])
    return "" if exists(join(command.folder, name)) else name


def expand_path(folder: str, word: str) -> Iterator[str]:
    for choice in expand_braces(word):
        if not (choice and (path := folder_after(folder, choice))):
            return
        if "*" in choice or "?" in choice:
            from glob import escape, glob

            yield from glob(absolute_path(escape(folder), choice))
        else:
            yield path


def shell_changes(command: Command) -> Iterator[Change]:
    """Yield the files that a command plainly writes, by their absolute paths."""
    run = command.run
    changes = [Change(path, command.stdout, "" if command.appends else None) for path in command.outputs]
    if run.is_git("rm", "mv", "apply"):
        run = Invocation(run.words[run.positions[0] :])
    if run.program in WRITERS and not run.options & {*REHEARSAL, "--cached", "--check"}:
        changes += WRITERS[run.program](run, command)
    for change in changes:
        yield from (change.replace(path=path) for path in expand_path(command.folder, change.path))


def copied_files(run: Invocation, command: Command) -> Iterator[Change]:
    *sources, target = run.operands or [""]
    if target.endswith("/") or isdir(folder_after(command.folder, target)):
        paths = (path for source in sources for path in expand_path(command.folder, source))
        yield from (Change(f"{target}/{basename(path)}") for path in paths)
    elif sources:
        yield Change(target)
    if run.program == "mv":
        yield from (Change(source, is_removal=True) for source in sources)


def edited_files(run: Invocation, _: Command) -> list[Change]:
    """Return what `sed -i` and its like edit. The first operand is the script, unless an option gives that."""
    first = 0 if run.options & {"-e", "-f"} else 1
    return list(map(Change, as_texts(run.operands)[first:])) if run.options & {"-i", "--in-place"} else []


def patched_files(run: Invocation, command: Command) -> list[Change]:
    text = command.stdin or text_if_any(folder_after(command.folder, command.input_file or run.subcommand))
    return patch_changes(text or run.subcommand) or diff_changes(text)


WRITERS: dict[str, Callable[[Invocation, Command], Iterable[Change]]] = {
    **dict.fromkeys(("tee", "touch", "truncate"), lambda run, it: (Change(path, it.stdin) for path in run.operands)),
    **dict.fromkeys(("rm", "unlink"), lambda run, _: (Change(path, is_removal=True) for path in run.operands)),
    **dict.fromkeys(("cp", "mv", "ln", "install"), copied_files),
    **dict.fromkeys(("sed", "perl", "yq"), edited_files),
    **dict.fromkeys(("patch", "apply", "apply-patch"), patched_files),
}


def patch_changes(patch: str) -> list[Change]:
    pieces = re.split(r"(?m)^[ \t]*\*\*\* (Add|Update|Delete|Move) (?:File|to): (.*)$", patch)
    parts = zip(pieces[1::3], pieces[2::3], pieces[3::3], strict=True)
    return [hunk_change(path.strip(), hunk).replace(is_removal=verb == "Delete") for verb, path, hunk in parts]


def diff_changes(diff: str) -> list[Change]:
    """Return a change for each hunk, and for each file that has none or goes."""
    changes = []
    for piece in re.split(r"(?m)^(?=diff --git )" if "diff --git " in diff else r"(?m)^(?=--- .*\n\+\+\+ )", diff):
        head, *rest = re.split(r"(?m)^@@ \S+ \+(\d+).*\n", piece)
        old, new = diff_paths(head)
        if old and old != new:
            changes.append(Change(old, is_removal=True))
        if new:
            hunks = zip(rest[::2], rest[1::2], strict=True)
            in_text = [hunk_change(new, hunk).replace(line=int(line)) for line, hunk in hunks if "\0" not in hunk]
            changes += in_text or [Change(new)]
    return changes


def diff_paths(head: str) -> tuple[str, str]:
    head = re.sub(r'(?m)^rename \w+ ("?)', r"--- \1a/", head)
    names = re.findall(r"(?m)^(?:---|\+\+\+) ([^\t\n]*)", head)
    if not names and (empty := re.match(r'diff --git "?a/.* ("?b/.*)', head)):
        names = [empty[1], "" if "\ndeleted file" in head else empty[1]]
    unquoted = (as_text(parse_json(name)) if name.startswith('"') else name for name in ["", "", *names])
    *_, old, new = (erase("^/dev/null$|^[ab]/", name) for name in unquoted)
    return old, new


def hunk_change(path: str, hunk: str) -> Change:
    return Change(path, "\n".join(re.findall(r"(?m)^\+(.*)", hunk)), "\n".join(re.findall(r"(?m)^-(.*)", hunk)))


def untracked_changes(repo: Repo) -> list[Change]:
    paths = repo.git_names("ls-files -o --exclude-standard")
    return [Change(path, text_if_any(f"{repo.root}/{path}")) for path in paths]


# === Guards: what an action breaks or leaves owed, and whether a guard is sound

MAY_QUOTE_RULES = r"\.rsi/|\.git/|\.\w+/rules/rsi-|(?:.*/)?(?:AGENTS|CLAUDE|GEMINI|QWEN)\.md$|rsi\.py$"
WAIVER = r"(?im)^ *Rsi-Waive *[:=：] *([\w.-]*) *(.*)"  # a commit's trailer: the rule's id, and the reason
NO_WORK = (".rsi/", ".git/")
EVIDENCE_COMMITS = 200
GUARD_SECONDS = 10  # for one guard's search of a diff or of the history
MAX_SAMPLES = 3
MAX_LOOKED_AT = 50  # files of an action for a trigger, and words of a command for a scope
GUARD_HELP = """Most rules need no guard. Add one only for a firm order whose breach shows in a command, a path or one added line. \
Look up the files or command that the rule leaves unnamed. Leave out what its author would allow, such as tests or docs. Give \
rsi_knowledge_update the rule's id and a `guard` of these fields; the user must approve it.
- deny_command: commands that begin with these words. Options match anywhere, short or long, also behind sudo, npx or uv run.
- deny_path: globs that may not be written. For a generator's files add agents_only:true, so that CI skips it.
- deny_text (literal), deny_regex (Python): refused in an added line.
- require_command, require_change (globs): after a change, each must end well, or match a changed file. "a or b" gives a choice. \
Due when the turn ends; with before:["git commit"], only there.
- paths: where text is refused, or a change calls for a requirement. Globs are as in .gitignore, with {a,b} and !exceptions; \
for a folder's own rule file they start there, unless they begin with /.
- when, unless: a regex for what alone counts, or passes; tried on the added line, or the command and each argument. For a needed \
flag, deny the command unless the flag. For a commit format, deny "git commit -m" unless a good subject.
- ask:true asks the user instead. branches: only on these.
- must_stop, must_pass: a breach and a near miss, which are tried: a command, {"path","text"}, or a list of those."""


class Breach(Record):
    what: str  # the forbidden command, path or text, or the unmet requirement
    path: str = ""
    line: int = 1
    sample: str = ""  # the line that holds the text


def binding_guard(store: Store, memory: Memory, action: Action) -> Guard:
    """Return a memory's guard as it binds now: on the new names of its files too."""
    guard = memory.guard or Guard()
    if not (action.changes or guard.requires):
        return guard
    moved = list(map(store.moved_to, guard.require_change))
    return guard.replace(paths=store.follow(guard.paths), deny_path=store.follow(guard.deny_path), require_change=moved)


def only_asks(store: Store, memory: Memory) -> bool:
    """A guard whose rule has left its rule file no longer refuses."""
    return bool(memory.guard and memory.guard.ask) or (memory.is_copy and not store.still_stands(memory))


def find_breaches(guard: Guard, action: Action) -> Iterator[Breach]:
    for rule in guard.deny_command:
        if any(is_denied(guard, action, command) for command in find_commands(rule, action.commands)):
            yield Breach(rule)
    if not action.changes or not holds_on_branch(guard, action):
        return
    by_file = defaultdict(list)
    for change in action.changes:
        by_file[change.path].append(change)
    for path, changes in by_file.items():
        if is_protected(guard.deny_path, changes[0], action):
            yield Breach(path, path)
        yield from text_breaches(guard, action, changes)


def is_watched(guard: Guard, path: str) -> bool:
    return in_scope(guard.paths, path) and in_scope(guard.scope, path)


def is_denied(guard: Guard, action: Action, command: Command) -> bool:
    texts = [" ".join(command.words), *command.words[1:], *command.run.values.values(), command.stdin]
    applies = holds_on_branch(guard, action, command) and runs_within(guard.scope, action, command)
    may_be_excused = guard.unless and re.search(r"\$[A-Za-z{(]", texts[0])  # only running it would tell
    return applies and not may_be_excused and is_counted(guard, as_texts(texts))


def runs_within(scope: Strings, action: Action, command: Command) -> bool:
    places = (join(command.folder, word) for word in ["", *command.words[1:MAX_LOOKED_AT]])
    return not scope or not action.is_real or any(in_scope(scope, f"{action.relative(place)}/_") for place in places)


def holds_on_branch(guard: Guard, action: Action, command: Command | None = None) -> bool:
    if not guard.branches:
        return True
    branch = action.branch_of(command)
    return branch == "*" or bool(branch and in_scope([re.sub("^(!?)", r"\1/", it) for it in guard.branches], branch))


def is_counted(guard: Guard, texts: Strings) -> bool:
    """Return True if `when` and `unless` let a line, or a command and its arguments, count."""
    wanted = list(filter(is_pattern, guard.when))
    is_excused = any(re.search(*pair) for pair in product(filter(is_pattern, guard.unless), texts))
    return not is_excused and (not wanted or any(re.search(*pair) for pair in product(wanted, texts)))


def is_protected(globs: Strings, change: Change, action: Action) -> bool:
    """Return True if the change touches a file that the globs match."""
    if change.path.startswith(".git/"):  # *.lock does not mean git's own
        globs = [glob for glob in globs if ".git/" in glob]
    if not change.is_removal or isfile(f"{action.repo.root}/{change.path}"):
        return matches_any(globs, change.path)
    parts = change.path.lower().split("/") if change.path else []
    leads_there = any(steps[: len(parts)] == parts for glob in globs for steps in glob_steps(glob))
    return leads_there or matches_any(globs, f"{change.path}/_")


def text_breaches(guard: Guard, action: Action, changes: list[Change]) -> Iterator[Breach]:
    """Yield the banned text that the changes of one file add. What it had before may be moved or kept."""
    path = changes[0].path
    banned = (*guard.deny_text, *filter(is_pattern, guard.deny_regex))
    if not banned or not is_watched(guard, path) or re.match(MAY_QUOTE_RULES, path):
        return
    for what in banned:
        known: list[str] = []
        found: list[tuple[int, str]] = []
        for change in changes:
            old, new = action.before_and_after(change)
            known += [line for _, line in find_matches(guard, what, old, 1)]
            found += find_matches(guard, what, new, change.line)
        if len(found) > len(known):
            old_lines = set(known)
            added = [place for place in found if place[1] not in old_lines]
            yield from (Breach(what, path, *place) for place in added or found)


def find_matches(guard: Guard, what: str, text: str, first_line: int) -> Iterator[tuple[int, str]]:
    is_literal = what in guard.deny_text
    if is_literal and what not in text:
        return
    # A leading .* changes no verdict, and makes a search quadratic.
    pattern = re.compile(re.escape(what) if is_literal else erase(r"^\.\*\??(?=[^+?])", what))
    lines = plain_text(text).split("\n")
    for at, line in enumerate(lines):
        window = "\n".join(lines[at : at + what.count("\n") + 1])
        if (matches := pattern.findall(window)) and is_counted(guard, [line]):
            yield from [(first_line + at, line.strip())] * len(matches)


def watched_changes(guard: Guard, action: Action) -> list[str]:
    found = []
    for change in action.changes:
        if is_watched(guard, change.path) and not change.path.startswith(NO_WORK):
            old, new = action.before_and_after(change)
            added = set(filter(str.strip, new.split("\n"))) - set(old.split("\n"))
            if any(is_counted(guard, [line]) for line in added) or not (added or guard.when):
                found.append(change.path)
    return unique(found)


def missing_companions(guard: Guard, written: Collection[str]) -> list[str]:
    exceptions = [entry for entry in guard.require_change if entry.startswith("!")]
    globs = {entry: re.split(ALTERNATIVE, entry) + exceptions for entry in guard.require_change if entry[0] != "!"}
    return [entry for entry in globs if not any(matches_any(globs[entry], path) for path in written)]


def required_runs(entry: str, commands: list[Command]) -> list[int]:
    """Return the places of the commands that meet an entry of `require_command`."""
    rules = [layer for choice in parse_rule(entry) for layer in choice[-1].layers]
    return [at for at, command in enumerate(commands) if any(map(command.matches, rules))]


def passed_entries(guard: Guard, action: Action, end: Command | None = None) -> list[str]:
    """Return the required commands that have passed, after any change, when the line reaches `end`."""
    line = list(takewhile(lambda command: command is not end, action.line))

    def has_passed(at: int) -> bool:
        later = chain.from_iterable(shell_changes(each) for each in line[at + 1 :] if each.run.program != "tee")
        is_last = not any(is_watched(guard, change.path) for change in action.inside(later))
        return is_last and line[at] in action.commands and is_checked([*line, end] if end else line, at)

    return [entry for entry in guard.require_command if any(map(has_passed, required_runs(entry, line)))]


def due_commands(guard: Guard, action: Action) -> list[Command]:
    found = [command for rule in guard.before for command in find_commands(rule, action.commands)]
    return [command for command in found if holds_on_branch(guard, action, command)]


def files_of_branch(repo: Repo) -> list[str]:
    starts = (repo.try_git("merge-base", name, "HEAD") for name in ("origin/HEAD", "main", "master"))
    return written_since(repo, next(filter(None, starts), ""))


def written_since(repo: Repo, commit: str) -> list[str]:
    return repo.git_names(f"diff --relative --name-only --diff-filter=d {commit}..HEAD")


def breaches_in_diff(guard: Guard, action: Action, earlier: Strings = ()) -> list[Breach]:
    """Judge a finished change, after commits that wrote the `earlier` files."""
    found = list(find_breaches(guard, action))
    if guard.require_change and holds_on_branch(guard, action) and (watched := watched_changes(guard, action)):
        written = [change.path for change in action.changes if not change.is_removal]
        found += [Breach(entry, watched[0]) for entry in missing_companions(guard, [*written, *earlier])]
    return found


def debts_in_words(store: Store, guard: Guard, entries: Iterable[str]) -> str:
    run = "run `{}` ¦ 运行 `{}`"
    change = "change a file that matches `{}` ¦ 改动一个匹配 `{}` 的文件"
    debts = (store.say(run if entry in guard.require_command else change, entry) for entry in entries)
    return store.say(" and  ¦ ，并").join(debts)


def vet_guard(store: Store, memory: Memory) -> None:
    """Refuse a memory whose fields cannot work, or whose guard fails its own examples."""
    faults = chain(field_faults(memory), guard_faults(store, memory), pattern_faults(memory.guard or Guard()))
    try:
        with time_limit(GUARD_SECONDS):
            fault = next(chain(faults, failed_examples(store, memory)), None)
    except Overtime:
        fault = Error("a pattern is too slow; do not nest repetitions ¦ 正则太慢，请不要嵌套重复")
    if fault:
        raise Error("not saved: {} ¦ 未保存：{}", fault)


def guard_faults(store: Store, memory: Memory) -> Iterator[Error]:
    for name in filter(memory.fields.get, GUARD_PARTS):
        if store.redact(memory.fields[name]) != memory.fields[name]:
            yield Error("{} holds a secret; give only its prefix ¦ {} 中含有密钥，请只写其前缀", name)
        if not memory.guard or (name == "before" and not memory.guard.requires):
            yield Error("{} has no ban or requirement to act on ¦ {} 缺少对应的禁止或要求字段", name)


def pattern_faults(guard: Guard) -> Iterator[Error]:
    for entry in (*guard.deny_command, *guard.require_command, *guard.before):
        if not parse_rule(entry) or re.search(r"^\^|\.\*|\\[sdwb]|\(\w+\|", entry):
            yield Error("`{}` is no command; a pattern goes in `when` ¦ `{}` 不是命令；正则请写在 when 中", entry)
    # Nested repetitions never end on a long sample, and Windows cannot interrupt a search, so the samples grow.
    samples = ["", *(unit * size + "\0" for size in range(1, 41) for unit in ("a", "a ", "1"))]
    for pattern in (*guard.deny_regex, *guard.when, *guard.unless):
        deadline = time.monotonic() + 2
        matches = [re.search(pattern, sample) for sample in samples if time.monotonic() < deadline]
        if len(matches) < len(samples):
            raise Overtime
        if all(matches):
            yield Error("{} matches every line ¦ {} 会匹配每一行", pattern)


def failed_examples(store: Store, memory: Memory) -> Iterator[Error]:
    for name in filter(memory.fields.get, ("must_stop", "must_pass")):
        example = memory.fields[name]
        if memory.guard and stops_example(store.repo, memory.guard, example) != (name == "must_stop"):
            yield Error("the guard fails its {}: {} ¦ 守卫未通过 {} 示例：{}", name, one_line(as_text(example), 200))


def example_problems(store: Store) -> list[str]:
    return [store.say("{}: {}", it.place, fault) for it in store.guarded() for fault in failed_examples(store, it)]


def stops_example(repo: Repo, guard: Guard, example: object) -> bool:
    """Return True if a conversation that takes just these steps, and then ends, is stopped."""
    owed: set[str] = set()
    written: list[str] = []
    for step in as_list(example):
        action = example_action(repo, step)
        written += [change.path for change in action.changes]
        if watched_changes(guard, action):
            owed = {*guard.require_command, *guard.require_change}
        due = next(iter(due_commands(guard, action)), None)
        owed &= {*guard.require_command, *missing_companions(guard, written)} - {*passed_entries(guard, action, due)}
        if any(find_breaches(guard, action)) or (due and owed):
            return True
    return bool(owed) and not guard.before


def example_action(repo: Repo, step: object) -> Action:
    if path := text_at(step, "path"):
        return imagined_action(repo, [Change(path, text_at(step, "text"), text_at(step, "old"))])
    return imagined_action(repo, [], as_text(dig(step, "command") or step))


def past_commits(repo: Repo, count: int, wait: float) -> dict[str, Action]:
    """Return the last commits, but no merge, nor a shallow clone's first, which adds everything."""
    if not repo.try_git("rev-parse HEAD"):
        return {}
    options = f"-{count} --no-merges --no-show-signature --format=%x01%H -p {DIFF_OPTIONS}"
    log = repo.git(f"-c protocol.allow=never log {options}", wait=wait)  # it may fetch nothing
    cut_off = text_if_any(f"{repo.common_folder}/shallow")
    commits = re.findall(r"(?ms)^\x01(\w+)(.*?)(?=^\x01|\Z)", log)
    return {name: imagined_action(repo, diff_changes(diff)) for name, diff in commits if name not in cut_off}


def shows_in_commits(guard: Guard) -> bool:
    return bool(guard.deny_path or guard.deny_text or guard.deny_regex or guard.require_change)


def firings_in(store: Store, guard: Guard, commits: dict[str, Action]) -> list[str]:
    lines = []
    for name, action in commits.items():
        for breach in breaches_in_diff(guard, action)[:1]:
            place = f"{breach.path}:{breach.line}: {breach.sample}"
            lines.append(f"{name[:8]} {one_line(store.redact(place), 100)}")
    return lines


def firings_in_words(store: Store, fired: list[str], commits: int) -> list[str]:
    message = "It would have fired in {0} of the last {1:commit|commits}. ¦ 在最近 {1} 次提交中，有 {0} 次会触发它。"
    return [store.say(message, len(fired), commits), *fired[:MAX_SAMPLES]]


def guard_in_words(store: Store, memory: Memory) -> str:
    parts = non_empty({name: memory.fields.get(name) for name in (*GUARD_PARTS, "paths")})
    return store.say("Guard: {} ¦ 守卫：{}", "; ".join(f"{name}: {dump_value(value)}" for name, value in parts.items()))


def guard_evidence(store: Store, memory: Memory) -> list[str]:
    guard = memory.guard or Guard()
    lines = []
    with suppress(Error, Overtime), time_limit(GUARD_SECONDS):
        if shows_in_commits(guard) and (commits := past_commits(store.repo, EVIDENCE_COMMITS, GUARD_SECONDS)):
            lines += firings_in_words(store, firings_in(store, guard, commits), len(commits))
    for glob in guard.paths:
        if glob[0] != "!" and not any(map(partial(glob_matches, glob), store.tracked_files)):
            lines.append(store.say("No file matches {} yet. ¦ 目前没有文件匹配 {}。", glob))
    return [line for line in store.redact(lines) if not is_takeover(line)]


def triggered_by(store: Store, memory: Memory, action: Action, edited: list[str]) -> Json:
    for rule in memory.on_command:
        for command in find_commands(rule, action.commands):
            if runs_within(memory.scope, action, command) or any(in_scope(memory.scope, path) for path in edited):
                return {"on_command": rule}
    for change in action.changes[:MAX_LOOKED_AT]:
        is_in_scope = in_scope(memory.scope, change.path) and in_scope(store.follow(memory.paths), change.path)
        if is_in_scope and not re.match(MAY_QUOTE_RULES, change.path) and (found := edit_trigger(memory, change)):
            return found
    return {}


def edit_trigger(memory: Memory, change: Change) -> Json:
    for text in memory.on_text:
        if change.new.count(text) > (change.old or "").count(text):
            return {"on_text": text}
    return {"paths": change.path} if memory.paths and not memory.on_text else {}


# === Hosts: the agent programs, as rows of data
#
# A host is one row of HOST_ROWS, and no other section tests for a particular one.

START = "start"
PROMPT = "prompt"
BEFORE_TOOL = "before"
AFTER_TOOL = "after"
TURN_END = "turn"
USUAL_EVENTS = {
    "SessionStart": START,
    "SubagentStart": START,
    "UserPromptSubmit": PROMPT,
    "PreToolUse": BEFORE_TOOL,
    "PostToolUse": AFTER_TOOL,
    "PostToolUseFailure": AFTER_TOOL,
    "Stop": TURN_END,
}
COMPACTING_EVENTS = {**USUAL_EVENTS, "PreCompact": START}
TEXT_EVENTS = word_list("SessionStart SubagentStart UserPromptSubmit PostToolUse PostToolUseFailure")
ALL_TEXT_EVENTS = (*TEXT_EVENTS, "PreToolUse")
CURSOR_TEXT_EVENTS = word_list(
    "sessionStart subagentStart beforeSubmitPrompt preToolUse postToolUse postToolUseFailure"
)
SHELL_TOOL = r"bash|shell|terminal|^exec$|^monitor$|(?:exec|execute|run)_command|start_process"
CHANGING_TOOL = r"write|edit|patch|replace|create|insert|append|copy|delete|move|rename"
PATH_KEYS = "file_path filePath path notebook_path target_file absolute_path relative_path source"
OLD_TEXT_KEYS = "old_string oldString oldText old_str old_text original_text needle"
NEW_TEXT_KEYS = "new_string newString newText new_str new_text new_source newCode code_edit code insert_text repl body"
TEXT_KEYS = word_list("text content llmContent text_result_for_llm output stdout stderr error")
# Some hosts give a server only the variables that its entry names.
SERVER_VARIABLES = ["RSI_HOME", *(name for setting in SETTINGS.values() for name in setting.variables.split())]
SERVER_SECRETS = {name: f"${name}" for name in SERVER_VARIABLES if name.endswith("_KEY")}
OUR_ENTRY = r"\bimport rsi;|launch_rsi\.py|SourceFileLoader\('rsi'"  # in the commands that any release writes


class Event(Record):
    """What happened in a host."""

    kind: str  # START to TURN_END, or "" for one that does not concern us
    name: str  # the host's own word for it
    conversation: str
    agent: str  # the subagent in which it happened, if any
    folders: list[str]  # that may lead to the project, the most certain first
    cwd: str
    prompt: str = ""
    is_typed: bool = False  # a person typed the prompt
    is_fresh: bool = False  # the context was compacted or cleared
    lost_opening: bool = False  # on resuming
    compactions: int = 0  # so far, for a host that tells of none
    command: str = ""
    changes: Sequence[Change] = ()
    output: str = ""
    ended_well: bool | None = None  # of a command; None while it is still running
    last_words: str = ""  # of the agent, at the end of a turn
    was_sent_back: bool = False  # this turn went on because a hook asked for that
    is_planning: bool = False
    is_scripted: bool = False  # the host says so; see `is_unattended`


class Answer(Record):
    """What a hook has to say."""

    context: str = ""  # for the model
    notice: str = ""  # for the user
    refusal: str = ""
    question: str = ""  # the tool runs only if the user says yes to this
    send_back: str = ""  # why the agent is to go on with its turn


def usual_reply(event: Event, answer: Answer) -> Json:
    """Reply in Claude Code's form, which several hosts share."""
    if answer.send_back:
        return {"decision": "block", "reason": answer.send_back}
    said = non_empty({"additionalContext": answer.context})
    if reason := answer.refusal or answer.question:
        said.update(permissionDecision="deny" if answer.refusal else "ask", permissionDecisionReason=reason)
    return said and {"hookSpecificOutput": {"hookEventName": event.name, **said}}


def gemini_reply(event: Event, answer: Answer) -> Json:
    return {"decision": "deny", "reason": answer.refusal} if answer.refusal else usual_reply(event, answer)


def copilot_reply(event: Event, answer: Answer) -> Json:
    """Its CLI takes text only in the flat form, and VS Code only in the nested one. Given both, each takes one."""
    reply = usual_reply(event, answer)
    if answer.send_back:
        return {**reply, "hookSpecificOutput": {"hookEventName": event.name, **reply}}
    return {**non_empty({"additionalContext": answer.context}), **reply}


def cursor_reply(event: Event, answer: Answer) -> Json:
    if reason := answer.refusal or answer.question:
        return {"permission": "deny" if answer.refusal else "ask", "user_message": reason, "agent_message": reason}
    reply = non_empty({"followup_message": answer.send_back, "additional_context": answer.context})
    return {"continue": True, **reply} if reply and event.kind == PROMPT else reply


def shim_reply(event: Event, answer: Answer) -> Json:
    return non_empty(
        {"context": answer.context, "deny": answer.refusal, "ask": answer.question, "send_back": answer.send_back}
    )


def codex_details(event: Event, payload: Json) -> None:
    """Only its transcript tells a command's exit code, and whether `codex exec` started the run."""
    path = text_at(payload, "transcript_path")
    call = text_at(payload, "tool_use_id")
    if event.kind == AFTER_TOOL and call:
        lines = read_tail(path, MAX_FILE).split(b"\n")
        items = [dig(parse_json(line), "payload", "item") for line in lines if encode(call) in line]
        for item in as_dicts(items):
            if item.get("id") == call and "exit_code" in item:
                event.ended_well = item["exit_code"] == 0
    elif event.kind != BEFORE_TOOL:
        with open_file(path) as file:
            event.is_scripted = b'"originator":"codex_exec"' in file.read(2000)


def gemini_details(event: Event, payload: Json) -> None:
    """It sends PreCompress before every request, so only its transcript shows a compaction."""
    if event.kind == AFTER_TOOL and re.search(r"(?m)^Exit Code: [1-9]", event.output):
        event.ended_well = False
    event.is_fresh = event.is_fresh or payload.get("trigger") == "manual"
    if event.kind in (PROMPT, AFTER_TOOL):
        transcript = read_tail(text_at(payload, "transcript_path"), MAX_MESSAGE)
        event.compactions = transcript.count(b'"Got it. Thanks for the additional context!"')


def copilot_details(event: Event, payload: Json) -> None:
    if found := re.search(r"<(?:shellId: \S+ completed|exited) with exit code (-?\d+)>\s*$", event.output[-200:]):
        event.ended_well = found[1] == "0"


def claude_said(row: Json) -> str:
    is_typed = dig(row, "origin", "kind") in ("human", None) and row.get("promptSource") != "system"
    if row.get("type") != "user" or not is_typed or any(map(row.get, ("isSidechain", "isMeta", "isCompactSummary"))):
        return ""
    content = dig(row, "message", "content")
    return text_in([block.get("text") for block in as_dicts(content)] or content)


def codex_said(row: Json) -> str:
    item = dig(row, "payload", "item")
    return text_in(dig(item, "content")) if dig(item, "type") == "UserMessage" else ""


# The shims catch everything, because these hosts block a tool on an exception. Each in JavaScript follows SHIM_HEAD.
SHIM_HEAD = """// Written by rsi.py install. It passes this host's events to "rsi.py hook".
import { execFile } from "node:child_process";
import { fileURLToPath } from "node:url";

const python = process.platform === "win32" ? "python" : "python3";
const launch = [...@LAUNCH@, fileURLToPath(new URL("@FOLDER@", import.meta.url))];

function safely(handler) {
  return async (...values) => {
    try {
      return await handler(...values);
    } catch {}
  };
}

async function tell(kind, fields) {
  const [error, printed] = await new Promise(resolve => {
    const words = [...launch, "hook", "--host", "@HOST@"];
    const child = execFile(python, words, { timeout: 10000 }, (...result) => resolve(result));
    child.stdin.on("error", () => {});
    child.stdin.end(JSON.stringify({ hook_event_name: kind, ...fields }));
  });
  if (error && kind === "prompt") return { notice: "rsi.py is off; run rsi doctor" };
  return JSON.parse(printed || "{}");
}

"""
PI_SHIM = """const notify = safely((ctx, text) => ctx.ui.notify(text, "info"));
const confirm = safely((ctx, question) => ctx.hasUI && ctx.ui.confirm("rsi.py", question));
const toolOf = event => ({ tool_name: event.toolName, tool_input: event.input });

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
    const { deny, ask } = await report("before", ctx, toolOf(event));
    if (deny || (ask && !(await confirm(ctx, ask)))) return { block: true, reason: deny ?? ask };
  });

  on("tool_result", async (event, ctx) => {
    const { context } = await report("after", ctx, { ...toolOf(event), tool_response: event.content, failed: event.isError });
    if (context) return { content: [...event.content, { type: "text", text: context }] };
  });

  on("agent_end", async (event, ctx) => {
    const mayGoOn = !sentBack && event.messages.at(-1)?.stopReason === "stop"; // neither interrupted nor failed
    const { send_back: content } = await report("turn", ctx, { stop_hook_active: !mayGoOn });
    sentBack = Boolean(content);
    if (content) pi.sendMessage({ customType: "rsi", content, display: true }, { deliverAs: "followUp", triggerTurn: true });
  });

  on("session_compact", async (_event, ctx) => {
    await report("start", ctx, { source: "compact" });
  });
}
"""
OPENCODE_SHIM = """const unquoted = text => text.replace(/^"(.*)"$/s, "$1"); // "opencode run" wraps its prompt in quotes

// A subagent is a session with a parent. Its events go under the topmost session.
function reporter(cwd, parentOf, show) {
  async function topOf(id) {
    const parent = await safely(parentOf)(id);
    return parent ? topOf(parent) : id;
  }

  return async (kind, id, fields) => {
    const top = await topOf(id);
    const reply = await tell(kind, { session_id: top, agent_id: top === id ? "" : id, cwd, ...fields });
    if (reply.notice) await safely(show)(reply.notice);
    return reply;
  };
}

// A tool is refused when its hook throws, and the model gets the error's message.
async function checkCall(report, id, tool_name, tool_input) {
  const reply = await safely(report)("before", id, { tool_name, tool_input });
  if (reply?.deny) throw new Error(reply.deny);
}

// OpenCode 1
async function server({ client, directory }) {
  const parentOf = async id => (await client.session.get({ path: { id } })).data.parentID;
  const report = reporter(directory, parentOf, message => client.tui.showToast({ body: { message, variant: "info" } }));
  const mayGoOn = new Map(); // for each session that may be sent back, the agent and model of its prompt
  const endings = new Set(); // "opencode run" would exit without waiting for them

  async function onPrompt({ sessionID }, { message, parts }) {
    const typed = parts.filter(part => part.type === "text" && !part.synthetic);
    if (typed.length === 0 && parts.some(part => part.synthetic)) return; // from the host, or from endTurn
    mayGoOn.set(sessionID, { agent: message.agent, model: message.model });
    const prompt = unquoted(typed.map(part => part.text).join("\\n"));
    const { context: text } = await report("prompt", sessionID, { prompt });
    if (text) parts.push({ id: parts.at(-1).id + "r", sessionID, messageID: message.id, type: "text", text, synthetic: true });
  }

  async function afterTool({ sessionID, tool, args }, result) {
    const { context } = await report("after", sessionID, { tool_name: tool, tool_input: args, tool_response: result });
    if (context && typeof result?.output === "string") result.output += "\\n" + context;
  }

  async function endTurn(id) {
    const settings = mayGoOn.get(id);
    mayGoOn.delete(id);
    const { send_back: text } = await report("turn", id, { stop_hook_active: !settings });
    if (text) await client.session.prompt({ path: { id }, body: { ...settings, parts: [{ type: "text", text, synthetic: true }] } });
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
    "tool.execute.before": ({ sessionID, tool }, { args }) => checkCall(report, sessionID, tool, args),
    "tool.execute.after": safely(afterTool),
    event: safely(onEvent),
    async dispose() {
      while (endings.size > 0) await Promise.all(endings);
    },
  };
}

// OpenCode 2. It saves nothing that we add, so all that was sent is added to each request.
async function setup(ctx) {
  if (!ctx?.location) return; // OpenCode 1 calls this too
  const report = reporter(ctx.location.directory, async sessionID => (await ctx.session.get({ sessionID })).parentID);
  const sent = new Map();

  async function keep(kind, id, fields) {
    const { context, notice } = await report(kind, id, fields);
    sent.set(id, [sent.get(id), context, notice && `Tell the user: ${notice}`].filter(Boolean).join("\\n"));
  }

  async function onPrompt({ sessionID, prompt }) {
    const source = sent.has(sessionID) ? "" : "clear"; // what an earlier process sent went with it
    await keep("prompt", sessionID, { prompt: unquoted(prompt?.text ?? ""), source });
  }

  function addText({ sessionID, system }) {
    const text = sent.get(sessionID);
    if (text) system.push({ type: "text", text });
  }

  async function afterTool({ sessionID, tool, input, status, result, error }) {
    const outcome = { tool_response: result ?? error?.message, failed: status === "error" };
    await keep("after", sessionID, { tool_name: tool, tool_input: input, ...outcome });
  }

  async function endTurn({ sessionID }) {
    const { send_back: text } = await report("turn", sessionID);
    if (text) await ctx.session.synthetic({ sessionID, text });
  }

  async function watchCompactions() {
    for await (const { type, data } of ctx.event.subscribe()) {
      if (type === "session.compaction.ended" && sent.delete(data.sessionID)) {
        await keep("start", data.sessionID, { source: "compact" });
      }
    }
  }

  await ctx.session.hook("prompt", safely(onPrompt));
  await ctx.session.hook("context", safely(addText));
  await ctx.tool.hook("execute.before", ({ sessionID, tool, input }) => checkCall(report, sessionID, tool, input));
  await ctx.tool.hook("execute.after", safely(afterTool));
  await ctx.session.hook("experimental.idle", safely(endTurn));
  safely(watchCompactions)();
}

export default { id: "rsi", server, setup };
"""
OPENCLAW_SHIM = """// OpenClaw loads this file more than once, and the copies must know the same.
const { sessions, parents, reportedCalls } = (globalThis[Symbol.for("rsi.py")] ??= {
  sessions: new Map(), // id and workspace by session key; tool hooks are not told the workspace
  parents: new Map(), // for a subagent's session key, that of the topmost session
  reportedCalls: new Set(), // by addToResult, which runs before after_tool_call
});

async function report(kind, ctx, fields) {
  const key = ctx.sessionKey;
  if (ctx.workspaceDir) sessions.set(key, { id: ctx.sessionId ?? key, cwd: ctx.workspaceDir });
  const own = sessions.get(key);
  const top = sessions.get(parents.get(key)) ?? own;
  const agent_id = parents.has(key) || key?.includes(":subagent:") ? key : "";
  return tell(kind, { session_id: top.id, agent_id, cwd: own.cwd, ...fields });
}

async function addToResult({ toolCallId, toolName, args, result, isError }, ctx) {
  reportedCalls.add(toolCallId);
  const { context } = await report("after", ctx, { tool_name: toolName, tool_input: args, tool_response: result, failed: isError });
  if (context) return { result: { ...result, content: [...result.content, { type: "text", text: context }] } };
}

function register(api) {
  const on = (name, handler) => api.on(name, safely(handler));

  on("subagent_spawned", (_event, { childSessionKey, requesterSessionKey: parent }) => {
    if (parent) parents.set(childSessionKey, parents.get(parent) ?? parent);
  });

  // OpenClaw drops injected text after each turn, so every prompt starts with a fresh context.
  on("before_prompt_build", async ({ prompt }, ctx) => {
    const origin = ctx.inputProvenance?.kind ?? "external_user"; // a subagent's result also comes as a prompt
    const human = (ctx.trigger ?? "user") === "user" && origin === "external_user";
    const { context } = await report("prompt", ctx, { prompt, source: "clear", human });
    if (context) return { prependContext: context };
  });

  on("before_tool_call", async ({ toolName, params }, ctx) => {
    const { deny } = await report("before", ctx, { tool_name: toolName, tool_input: params });
    if (deny) return { block: true, blockReason: deny };
  });

  on("after_tool_call", async ({ toolCallId, toolName, params, result }, ctx) => {
    if (reportedCalls.delete(toolCallId)) return;
    await report("after", ctx, { tool_name: toolName, tool_input: params, tool_response: result });
  });

  on("after_compaction", async (event, ctx) => {
    if (event.compactedCount !== 0) await report("start", ctx, { source: "compact" });
  });

  on("agent_end", (_event, ctx) => report("turn", ctx));
  api.registerAgentToolResultMiddleware?.(safely(addToResult), { runtimes: ["openclaw"] });
}

export default { id: "rsi", register };
"""
HERMES_SHIM = """# Written by rsi.py install. It passes this host's events to "rsi.py hook".
import json
import os
import subprocess
import sys
import threading
from contextlib import suppress

COMMAND = [sys.executable, *@LAUNCH@, os.path.dirname(__file__), "hook", "--host", "hermes"]
HOST_PROMPTS = ("[ASYNC DELEGATION ", "[IMPORTANT: ")  # how the user messages that Hermes writes itself begin

tops = {}  # for each subagent's session, the topmost session
lengths = {}  # of each session's history, when it was last seen


def tell(kind, session_id, **fields):
    event = {"hook_event_name": kind, "session_id": session_id, "cwd": os.getcwd(), **fields}
    if session_id in tops:
        event.update(session_id=tops[session_id], agent_id=session_id)
    done = subprocess.run(COMMAND, input=json.dumps(event, default=str).encode(), capture_output=True, timeout=10)
    return json.loads(done.stdout or "{}")


def subagent_start(parent_session_id, child_session_id, **_):
    tops[child_session_id] = tops.get(parent_session_id, parent_session_id)


def pre_api_request(session_id, conversation_history=(), **_):
    # No hook tells of a compaction, but the history is shorter after one.
    if len(conversation_history) < lengths.get(session_id, 0):
        tell("start", session_id, source="compact")
    lengths[session_id] = len(conversation_history)


def pre_llm_call(session_id, user_message, **more):
    pre_api_request(session_id, **more)
    return tell("prompt", session_id, prompt=user_message, human=not str(user_message).startswith(HOST_PROMPTS)) or None


def pre_tool_call(session_id, tool_name, args, **_):
    reply = tell("before", session_id, tool_name=tool_name, tool_input=args)
    if "deny" in reply:
        return {"action": "block", "message": reply["deny"]}
    if "ask" in reply:  # with the key, "always" holds for this question, not for the whole tool
        return {"action": "approve", "message": reply["ask"], "rule_key": reply["ask"]}


def transform_tool_result(session_id, tool_name, args, result, **_):
    reply = tell("after", session_id, tool_name=tool_name, tool_input=args, tool_response=result)
    if "context" in reply:
        return result + "\\n\\n" + reply["context"]


def pre_verify(session_id, attempt=0, **_):
    # Only here can the agent be sent back, and only in a turn that changed a file.
    reply = tell("turn", session_id, stop_hook_active=attempt > 0)
    if "send_back" in reply:
        return {"action": "continue", "message": reply["send_back"]}


def on_session_end(session_id, **_):  # which is the end of each turn
    tell("turn", session_id, stop_hook_active=True)


def safely(handler):
    def handle(**values):
        # In that thread Hermes reviews itself, in words that the user never wrote.
        if threading.current_thread().name != "bg-review" or handler is pre_tool_call:
            with suppress(Exception):
                return handler(**values)

    return handle


def register(ctx):
    for hook in (subagent_start, pre_api_request, pre_llm_call, pre_tool_call, transform_tool_result, pre_verify, on_session_end):
        ctx.register_hook(hook.__name__, safely(hook))
"""
OPENCLAW_MANIFESTS = {
    "package.json": '{"name": "rsi", "version": "1.0.0", "type": "module", "openclaw": {"extensions": ["./index.js"]}}\n',
    "openclaw.plugin.json": """{"id": "rsi", "activation": {"onStartup": true}, "configSchema": {"type": "object"},
 "contracts": {"agentToolResultMiddleware": ["openclaw"]}}
""",
}


class ServerEntry(Record):
    file: str  # JSON, YAML or TOML, by its suffix
    key: str = "mcpServers"  # the dotted place of all servers in it
    folder: str = "."  # or the host's placeholder for the project's folder
    extras: Json | None = None  # more keys of the entry
    has_one_list: bool = False  # for the program and its arguments


class Host(Record):
    """By default a host has Claude Code's formats, but cannot ask the user or show a notice."""

    name: str
    hooks_file: str  # its settings, or our shim; below the repository, or below `home`
    trust_step: str  # what is left to the user after `install`
    servers: Sequence[ServerEntry] = (ServerEntry(".mcp.json"),)

    # Its hooks
    events: dict[str, str] = USUAL_EVENTS  # its name for each event that we want, and ours
    matchers: Json | None = None  # for an event: the tools at which it is to call us, if not all
    has_flat_hooks: bool = False  # an event's list holds commands, and not groups of them
    timeout_unit: int = 1  # 1000 if its timeouts are in milliseconds
    windows_key: str = ""  # of a hook's entry, for the command to run on Windows
    uses_cmd: bool = False  # as its shell on Windows
    appends_payload: bool = False  # to the command, as a here-document
    follows_cd: bool = False  # it runs a hook wherever the agent has gone, which may be another repository
    needs_plain_json: bool = False  # it passes over a settings file that has comments
    personal_file: str = ""  # a second settings file, which is untracked
    personal_hooks: bool = False  # that file needs the hooks too, since only it is read from a subfolder
    shim: dict[str, str] | None = None  # in place of command hooks: our code by file name, "" for `hooks_file`

    # Its events
    marks: Strings = ()  # keys of a payload, or variables, that give it away when it runs Claude Code's hooks
    folder_variable: str = "RSI_PROJECT_ROOT"  # holds the folder in which it was started
    typed_key: str = "prompt"  # of a payload, for what a person typed
    details: Callable[[Event, Json], None] | None = None  # adds to an event what it tells in a way of its own
    resume_drops_text: bool = False  # that we added at the start

    # What it can do for us
    reply: Callable[[Event, Answer], Json] = staticmethod(usual_reply)
    no_reply: str = ""  # what it must be sent when we have nothing to say
    takes_text_at: Strings = TEXT_EVENTS
    asks_at: Strings = ()  # the events at which it can ask the user about a tool
    asks_later: bool = False  # about a command, at an event of its own that follows the one for all tools
    can_send_back: bool = True  # the agent, at the end of a turn
    notice_key: str = ""  # of a reply, for text that it shows the user
    only_if: str = ""  # NAME=value, without which it cannot ask, send back or notify

    # What it reads by itself
    loads: Strings = ("AGENTS.md",)  # rule files, as globs from a folder; of "a b", the first that is there
    loads_nested: bool = False  # also those of a folder in which the agent only reads or edits
    follows_imports: bool = False
    subagents_load: bool = False  # its subagents get those files too
    load_limit: int = MAX_RULE_FILE  # bytes of a rule file
    named_file: str = ""  # the rule file that shows that a repository uses it
    rules_folder: str = ""  # in which it gets a file for each prohibition that has paths
    skills_folder: str = ".agents/skills"

    # The user's own files
    home: str = ""
    home_variable: str = ""  # that moves that folder
    statusline: str = ""  # the dotted place of one: in its personal file if it has that, else in `user_file`
    user_file: str = "settings.json"
    home_keys: Json | None = None  # if it has no project files: the settings that turn our shim on
    transcripts: str = ""  # a glob below `home`
    said: Callable[[Json], str] | None = None  # returns what a person typed, from a row of those

    @property
    def folder(self) -> str:
        """Its own folder in a repository, such as .claude. .github is not one host's."""
        top = self.hooks_file.partition("/")[0]
        return dirname(self.hooks_file) if top == ".github" else top

    def user_path(self, name: str) -> str:
        return join(expanduser(variable(self.home_variable) or self.home), name)

    def path(self, repo: Repo, name: str) -> str:
        return self.user_path(name) if self.home_keys else repo.file(name)


shim_host = partial(
    Host, events={kind: kind for kind in USUAL_EVENTS.values()}, reply=shim_reply, takes_text_at=[PROMPT, AFTER_TOOL]
)
HOST_ROWS = (
    Host(
        "claude",
        ".claude/settings.json",
        "start claude; trust the folder and the rsi server (both default to no) ¦ 启动 claude，信任该目录和 rsi 服务（两者默认都是“否”）",
        events=COMPACTING_EVENTS,
        matchers={
            "PreToolUse": "Bash|PowerShell|Monitor|Edit|MultiEdit|Write|NotebookEdit|mcp__.*",
            "PostToolUse": "Bash|PowerShell|mcp__.*rsi.*",
        },
        follows_cd=True,
        needs_plain_json=True,
        personal_file=".claude/settings.local.json",
        personal_hooks=True,
        folder_variable="CLAUDE_PROJECT_DIR",
        takes_text_at=ALL_TEXT_EVENTS,
        asks_at=["PreToolUse"],
        notice_key="systemMessage",
        loads=["CLAUDE.md AGENTS.md", ".claude/CLAUDE.md AGENTS.md", "CLAUDE.local.md AGENTS.md", ".claude/rules/"],
        loads_nested=True,
        follows_imports=True,
        named_file="CLAUDE.md",
        skills_folder=".claude/skills",
        home="~/.claude",
        home_variable="CLAUDE_CONFIG_DIR",
        statusline="statusLine",
        transcripts="projects/*/*.jsonl",
        said=claude_said,
    ),
    Host(
        "codex",
        ".codex/hooks.json",
        "start codex; trust the project, and approve each hook in /hooks, or it skips them silently ¦ "
        "启动 codex，先信任项目，再在 /hooks 中逐个信任钩子，否则钩子会被静默跳过",
        servers=[ServerEntry(".codex/config.toml", "mcp_servers", extras={"env_vars": SERVER_VARIABLES})],
        events=without(USUAL_EVENTS, "PostToolUseFailure"),
        windows_key="commandWindows",
        needs_plain_json=True,
        details=codex_details,
        # No `asks_at`: it takes a question for a failed hook, and runs the tool.
        notice_key="systemMessage",
        loads=["AGENTS.override.md AGENTS.md"],
        subagents_load=True,
        load_limit=32_768,
        home="~/.codex",
        home_variable="CODEX_HOME",
        transcripts="sessions/*/*/*/*.jsonl",
        said=codex_said,
    ),
    Host(
        "copilot",
        ".github/hooks/rsi.json",
        "start copilot and trust the folder; its cloud agent needs these files on the default branch ¦ "
        "启动 copilot 并信任该目录；使用其云端智能体前，须先把这些文件合入默认分支",
        servers=[
            ServerEntry(".mcp.json"),
            ServerEntry(".vscode/mcp.json", "servers", "${workspaceFolder}", {"type": "stdio"}),
        ],
        events=COMPACTING_EVENTS,
        has_flat_hooks=True,
        windows_key="powershell",
        needs_plain_json=True,
        marks=["COPILOT_PROJECT_DIR", "COPILOT_CLI"],
        folder_variable="COPILOT_PROJECT_DIR",
        details=copilot_details,
        resume_drops_text=True,
        reply=copilot_reply,
        takes_text_at=ALL_TEXT_EVENTS,
        asks_at=["PreToolUse"],
        loads=[
            "{AGENTS,CLAUDE,GEMINI}.md",
            ".github/copilot-instructions.md",
            ".github/instructions/",
            ".claude/rules/",
        ],
        loads_nested=True,
        follows_imports=True,
        named_file=".github/copilot-instructions.md",
    ),
    Host(
        "cursor",
        ".cursor/hooks.json",
        "trust the workspace and enable the rsi server ¦ 信任工作区并启用 rsi 服务",
        servers=[ServerEntry(".cursor/mcp.json", folder="${workspaceFolder}")],
        events={
            "sessionStart": START,
            "subagentStart": START,
            "preCompact": START,
            "beforeSubmitPrompt": PROMPT,
            "preToolUse": BEFORE_TOOL,
            "beforeShellExecution": BEFORE_TOOL,
            "postToolUse": AFTER_TOOL,
            "postToolUseFailure": AFTER_TOOL,
            "stop": TURN_END,
        },
        has_flat_hooks=True,
        appends_payload=True,
        marks=["cursor_version"],
        folder_variable="CURSOR_PROJECT_DIR",
        reply=cursor_reply,
        no_reply="{}",
        takes_text_at=CURSOR_TEXT_EVENTS + ALL_TEXT_EVENTS,  # it also runs Claude Code's hooks
        asks_at=["beforeShellExecution"],
        asks_later=True,
        loads=["AGENTS.md", "CLAUDE.md", ".cursorrules", ".cursor/rules/**/*.mdc"],
        loads_nested=True,
        load_limit=100_000,
        rules_folder=".cursor/rules",
        home="~/.cursor",
        statusline="statusLine",
        user_file="cli-config.json",
    ),
    Host(
        "qoder",
        ".qoder/settings.json",
        "trust the workspace ¦ 信任工作区",
        follows_cd=True,
        personal_file=".qoder/settings.local.json",
        folder_variable="QODER_PROJECT_DIR",
        takes_text_at=ALL_TEXT_EVENTS,
        asks_at=["PreToolUse"],
        notice_key="systemMessage",
        only_if="QODER_HOOK_SOURCE=cli",
        loads=["AGENTS.md", ".qoder/rules/"],
        home="~/.qoder",
        home_variable="QODER_CONFIG_DIR",
        statusline="statusLine",
    ),
    Host(
        "qwen",
        ".qwen/settings.json",
        "run `qwen mcp approve rsi`, and start qwen in the repository's root ¦ 运行 `qwen mcp approve rsi`，并在仓库根目录启动 qwen",
        servers=[ServerEntry(".qwen/settings.json")],
        uses_cmd=True,
        no_reply="{}",
        folder_variable="QWEN_PROJECT_DIR",
        typed_key="submitted_prompt",
        resume_drops_text=True,
        takes_text_at=word_list("SessionStart UserPromptSubmit PostToolUse PostToolUseFailure"),
        asks_at=["PreToolUse"],
        loads=["QWEN.md", "AGENTS.md", ".qwen/rules/"],
        follows_imports=True,
        subagents_load=True,
        named_file="QWEN.md",
        home="~/.qwen",
        home_variable="QWEN_HOME",
        statusline="ui.statusLine",
    ),
    Host(
        "gemini",
        ".gemini/settings.json",
        "start gemini in the repository's root and trust the folder ¦ 在仓库根目录启动 gemini 并信任该目录",
        servers=[ServerEntry(".gemini/settings.json", extras={"env": SERVER_SECRETS})],
        events={
            "SessionStart": START,
            "PreCompress": START,
            "BeforeAgent": PROMPT,
            "BeforeTool": BEFORE_TOOL,
            "AfterTool": AFTER_TOOL,
            "AfterAgent": TURN_END,
        },
        timeout_unit=1000,
        folder_variable="GEMINI_PROJECT_DIR",
        details=gemini_details,
        reply=gemini_reply,
        takes_text_at=["BeforeAgent", "AfterTool"],  # on resuming, it drops the message that holds SessionStart's text
        # No `asks_at`: a question would hang a run that has no terminal.
        notice_key="systemMessage",
        loads=["GEMINI.md"],
        loads_nested=True,
        follows_imports=True,
        named_file="GEMINI.md",
    ),
    shim_host(
        "opencode",
        ".opencode/plugins/rsi.js",
        "restart opencode ¦ 重启 opencode",
        servers=[ServerEntry("opencode.json", "mcp", extras={"type": "local", "codemode": False}, has_one_list=True)],
        shim={"": SHIM_HEAD + OPENCODE_SHIM},
        notice_key="notice",
        loads_nested=True,
        subagents_load=True,
    ),
    shim_host(
        "pi",
        ".pi/extensions/rsi.js",
        "start pi in the repository's root and trust the project (/trust) ¦ 在仓库根目录启动 pi 并信任该项目（/trust）",
        servers=(),  # the shim registers it
        shim={"": SHIM_HEAD + PI_SHIM},
        asks_at=[BEFORE_TOOL],
        notice_key="notice",
        loads=["AGENTS.override.md AGENTS.md CLAUDE.md"],
    ),
    shim_host(
        "hermes",
        "plugins/rsi/__init__.py",
        "restart hermes ¦ 重启 hermes",
        servers=[ServerEntry("config.yaml", "mcp_servers")],
        shim={"": HERMES_SHIM, "plugin.yaml": "name: rsi\n"},
        asks_at=[BEFORE_TOOL],
        loads=[".hermes.md HERMES.md AGENTS.md CLAUDE.md .cursorrules"],
        loads_nested=True,
        load_limit=20_000,
        skills_folder="",
        home="~/.hermes",
        home_variable="HERMES_HOME",
        home_keys={"plugins.enabled": ["rsi"]},
    ),
    shim_host(
        "openclaw",
        "extensions/rsi/index.js",
        "restart the gateway, with this repository as the agent's workspace ¦ 重启网关，并把本仓库设为智能体的工作区",
        servers=[ServerEntry("openclaw.json", "mcp.servers", folder="@ROOT@")],
        shim={"": SHIM_HEAD + OPENCLAW_SHIM, **OPENCLAW_MANIFESTS},
        can_send_back=False,
        subagents_load=True,
        load_limit=20_000,
        skills_folder="",
        home="~/.openclaw",
        home_variable="OPENCLAW_STATE_DIR",
        home_keys={
            "plugins.allow?": ["rsi"],  # only if that list exists, since it shuts out every plugin that it lacks
            "plugins.entries.rsi": {"enabled": True, "hooks": {"allowConversationAccess": True}},
            "skills.load.extraDirs": ["@ROOT@/.rsi/memory/skills"],
        },
    ),
)
HOSTS = {host.name: host for host in HOST_ROWS}
DEFAULT_HOST = HOST_ROWS[0]


def sender_of(payload: Json, named: Host) -> Host:
    """Return the host that sent this, which need not be the one whose settings ran the hook."""
    marked = [host for host in HOST_ROWS if any(mark in payload or variable(mark) for mark in host.marks)]
    host = marked[0] if marked and named is DEFAULT_HOST else named
    name, _, value = host.only_if.partition("=")
    if variable(name) == value:
        return host
    return host.replace(asks_at=(), can_send_back=False, notice_key="")


def is_installed(repo: Repo, host: Host) -> bool:
    with suppress(Error, OSError):
        text = read_text(host.path(repo, host.hooks_file))
        return bool(re.search(OUR_ENTRY, text) and (host.shim or f"--host {host.name}" in text))
    return False


def repo_hosts(repo: Repo) -> list[Host]:
    return [host for host in HOST_ROWS if not host.home_keys and is_installed(repo, host)]


def loads_by_name(repo: Repo, host: Host, path: str) -> bool:
    """Return True if the host loads a rule file of this name, and no other hides it."""
    folder = folder_of_rules(path)
    is_named = False
    for choices in map(str.split, host.loads):
        rivals = list(takewhile(lambda glob: not glob_matches(f"/{glob}", path.removeprefix(folder)), choices))
        if rivals != choices:
            is_named = True
            places = ancestors(normpath(f"{repo.root}/{folder}"))
            if any(exists(f"{place}/{rival}") for place in places for rival in rivals):
                return False
    return is_named


def text_in(value: object) -> str:
    if isinstance(value, dict):
        value = list(map(value.get, TEXT_KEYS))
    if isinstance(value, list):
        return "\n".join(unique(filter(None, map(text_in, value))))
    return value if isinstance(value, str) else ""


def first_text(values: Json, keys: str) -> str:
    return text_in(first_of(values, keys))


def read_event(host: Host, payload: Json) -> Event:
    name = first_text(payload, "hook_event_name hookEventName")
    if not name and "agentName" in payload:  # Copilot names no event here
        name = "SubagentStart"
    roots = texts_at(payload, "workspace_roots")
    cwd = first_text(payload, "cwd") or "".join(roots[:1])
    agent = first_text(payload, "agent_id agentId subagent_id")
    event = Event(
        kind=(COMPACTING_EVENTS | host.events).get(name, ""),
        name=name,
        conversation=first_text(payload, "parent_agent_id conversation_id session_id sessionId"),
        agent=agent,
        folders=[variable(host.folder_variable), *roots, cwd],
        cwd=native_path(cwd),
        prompt=first_text(payload, f"{host.typed_key} prompt"),
        is_typed=bool(payload.get(host.typed_key)) and not agent and payload.get("human") is not False,
        is_fresh=payload.get("source") in ("compact", "clear") or name.lower() == "precompact",
        lost_opening=payload.get("source") == "resume" and host.resume_drops_text,
        last_words=first_text(payload, "last_assistant_message prompt_response"),
        was_sent_back=bool(first_of(payload, "stop_hook_active loop_count")) or payload.get("status") == "aborted",
        is_planning=payload.get("permission_mode") == "plan",
    )
    if event.kind in (BEFORE_TOOL, AFTER_TOOL):
        read_tool_call(event, payload)
    if host.details:
        host.details(event, payload)
    return event


def is_unattended(event: Event) -> bool:
    guess = event.is_scripted or variable("CLAUDE_CODE_ENTRYPOINT") == "sdk-cli" or variable("CI")
    return bool(as_flag(variable("RSI_UNATTENDED") or guess))


def read_tool_call(event: Event, payload: Json) -> None:
    tool = first_text(payload, "tool_name toolName").lower()
    given = payload.get("tool_input", payload)
    if isinstance(given, str):
        given = as_dict(parse_json(given)) or {"input": given}
    given = as_dict(given)
    if not tool or re.search(SHELL_TOOL, tool):  # an event for commands alone names no tool
        event.command = tool_command(tool, given)
        folder = first_text(given, "workdir cwd dir_path directory working_directory")
        event.cwd = join(event.cwd, native_path(folder))
    if re.search(CHANGING_TOOL, tool.rpartition("__")[2]):
        patch = first_text(given, "patchText patch input command")
        event.changes = patch_changes(patch) if "*** Begin Patch" in patch else tool_changes(tool, given)
    if event.kind == AFTER_TOOL:
        read_tool_result(event, payload)
    if tool == "monitor" or first_of(given, "run_in_background is_background background"):
        event.ended_well = None


def tool_command(tool: str, given: Json) -> str:
    command = first_of(given, "command cmd")
    if isinstance(command, list):
        import shlex

        return shlex.join(as_texts(command))
    is_powershell = "powershell" in tool or (os.name == "nt" and tool != "bash")
    return from_powershell(text_in(command)) if is_powershell else text_in(command)


def tool_changes(tool: str, given: Json) -> list[Change]:
    path = first_text(given, PATH_KEYS)
    if re.search("(?:delete|move|rename|copy)(?!.*line)", tool):
        target = first_text(given, "destination new_path newPath dest")
        return [Change(name, is_removal=name == path) for name in as_texts([target, "" if "copy" in tool else path])]
    changes = []
    for edit in as_dicts(first_of(given, "edits replacements files")) or [given]:
        name = first_text(edit, PATH_KEYS) or path
        if whole := first_text(edit, "content contents file_text file_content"):
            changes.append(Change(name, whole, "" if "append" in f"{tool} {given.get('mode')}" else None))
        else:
            changes.append(
                Change(name, first_text(edit, NEW_TEXT_KEYS), first_text(edit, OLD_TEXT_KEYS), is_fragment=True)
            )
    return [change for change in changes if change.path]


def read_tool_result(event: Event, payload: Json) -> None:
    result = first_of(payload, "tool_response tool_result tool_output error error_message")
    if isinstance(result, str):
        result = as_dict(parse_json(result)) or result
    event.output = text_in(result)
    facts = as_dict(result) | as_dict(dig(result, "metadata")) | as_dict(dig(result, "details"))
    is_running = facts.get("backgroundTaskId") or facts.get("interrupted") or facts.get("status") == "running"
    if not (is_running or payload.get("is_interrupt") or payload.get("failure_type") == "permission_denied"):
        code = as_number(first_of(facts, "exit_code exitCode exit"))
        event.ended_well = not (event.name.endswith("Failure") or payload.get("failed") or code)


# === Conversations: what one chat has been sent and has done

JUST_NOW = HOUR / 2  # within which a user's words may be quoted, and hooks are taken to be running


class Conversation(Record):
    """What is kept between two events of one chat. A subagent has a context of its own, and shares the rest."""

    name: str
    host: str
    contexts: Json  # for each agent, a `Context`
    heard: list[list[Any]]  # the user's last six messages, each as its time and its redacted words
    notices: list[str]  # for the user, at the next event that can show them
    edited: list[str]
    passed: Json  # for each required command that passed, the files' checksums then
    reminded: Json  # for each requirement, the turns that have ended with it unmet
    failures: list[list[Any]]  # since the last edit: a command, its subject, and whether others worked
    questions: list[list[str]]  # that this turn has raised: each key with its text
    at: float = 0  # of the last event
    reminder: str = ""  # for the next prompt, from a turn that could not go on
    base: str = ""  # the commit at which it began
    ran_at: float = 0  # when this turn first ran a program, which may edit files
    shows_notices: bool = False
    asked: int = 0  # questions so far
    was_sent_back: bool = False  # in this turn
    has_saved: bool = False  # in this turn


class Context(Record):
    """What one agent of a conversation has been sent since its context began."""

    seen: dict[str, str]  # a checksum of the text by a memory's id; "whole" or "" by a rule file's real path
    opening: str = ""  # if it went with a start event
    outbox: str = ""  # for the next event at which the host takes text
    newest: int = 0  # the time of the newest file that the index knew at the last look
    compactions: int = 0


def conversations_folder(repo: Repo) -> str:
    """Until a repository's first save, its conversations are in the user's folder."""
    outside = user_file(f"state/conversations/{checksum(repo.root)}")
    if not repo.exists:
        return outside
    repo.start()
    repo.take_in(outside, "state/conversations")
    return repo.path("state/conversations")


def read_conversation(folder: str, name: str) -> Conversation:
    saved = read_json(f"{folder}/{name}.json")
    if saved.keys() == Conversation.__annotations__.keys():
        return Conversation(**saved)
    return Conversation(name, "", {}, [], [], [], {}, {}, [], [])


@contextmanager
def open_conversation(repo: Repo, name: str) -> Iterator[Conversation]:
    folder = conversations_folder(repo)
    with locked(f"{folder}/{name}.lock", 3):
        conversation = read_conversation(folder, name)
        yield conversation
        write_file(f"{conversations_folder(repo)}/{name}.json", to_json(conversation.as_json()), durable=False)


def conversations_since(repo: Repo, since: float) -> list[Conversation]:
    folder = conversations_folder(repo)
    paths = [f"{folder}/{name}" for name in list_folder(folder) if name.endswith(".json")]
    latest = sorted(paths, key=modified_at, reverse=True)[:50]
    found = [read_conversation(folder, basename(path).removesuffix(".json")) for path in latest]
    return sorted((each for each in found if each.host and each.at >= since), key=lambda each: -each.at)


# === Sync: the files outside .rsi/ that are made from the store

JSON_STRING = r'"[^"\\\n]*(?:\\.[^"\\\n]*)*"?'
COPIED = "<!-- Written by rsi.py sync; edit the memory in .rsi/ instead. -->"
OUR_RULE_FILE = r"rsi-(?:prohibition-.*|decisions|catalog|tree)\.mdc"  # the last three are rsi-boot's
BLOCK_CHARS = 8000  # of prohibitions in AGENTS.md; Codex reads 32 KiB of that file in all
BLOCK_GUIDE = (
    "## Repository memory\n\nKept by rsi.py in `.rsi/`; this block is generated. Unless a hook has sent you `<rsi-memory>`, "
    "call `rsi_recall` before a task. Save a lasting rule with `rsi_knowledge_add`. ¦ "
    "## 仓库记忆\n\n由 rsi.py 保存在 `.rsi/`，本区块为自动生成。若钩子没有发来 `<rsi-memory>`，请在任务开始前调用 `rsi_recall`。"
    "长期规则用 `rsi_knowledge_add` 保存。"
)


def blank_out(pattern: str, text: str) -> str:
    return re.sub(
        f"{JSON_STRING}|({pattern})", lambda found: re.sub(".", " ", found[1]) if found[1] else found[0], text
    )


def without_comments(text: str) -> str:
    return blank_out(r"//[^\n]*|/\*[\s\S]*?(?:\*/|\Z)", text)


def standard_json(text: str) -> str:
    return blank_out(r",(?=\s*[\]}])", without_comments(text))


def parse_settings(text: str, path: str) -> Json:
    if path.endswith(".yaml"):
        return parse_yaml(text, path)
    return expected(dict, json.loads(standard_json(plain_text(text)).strip() or "{}"))


def expected(kind: type[T], value: object) -> T:
    if isinstance(value, kind):
        return value
    raise ValueError(f"{type(value).__name__} ≠ {kind.__name__}")


class Member(Record):
    key: str  # in a list, its value as JSON
    start: int
    value_start: int
    end: int


def json_members(text: str) -> list[Member]:
    plain = standard_json(text)
    decoder = json.JSONDecoder()
    members = []
    at = 1
    while (start := len(plain) - len(plain[at:].lstrip(" \t\r\n,"))) < len(plain) - 1:
        first, at = decoder.raw_decode(plain, start)
        if text[0] == "[":
            members.append(Member(to_json(first), start, start, at))
        else:
            value_start = len(plain) - len(plain[at:].lstrip(" \t\r\n:"))
            at = decoder.raw_decode(plain, value_start)[1]
            members.append(Member(first, start, value_start, at))
    return members


def edit_json(text: str, new: Any, margin: str, step: str) -> str:
    """Return the text of one value, changed only where `new` differs."""
    old = json.loads(standard_json(text))
    if old == new:
        return text
    if not isinstance(new, (dict, list)) or type(old) is not type(new):
        return json.dumps(new, ensure_ascii=False, indent=step).replace("\n", f"\n{margin}")
    members = json_members(text)
    held = [member.key for member in members]
    wanted = new if isinstance(new, dict) else items_by_key(new, held)
    for member in reversed(members):  # from the end, so that the positions of the rest hold
        if member.key in wanted:
            value = edit_json(text[member.value_start : member.end], wanted[member.key], margin + step, step)
            text = text[: member.value_start] + value + text[member.end :]
        else:
            text = without_member(text, member)
    for key, value in without(wanted, *held).items():
        head = f"{to_json(key)}: " if isinstance(new, dict) else ""
        text = with_member(text, head + edit_json("null", value, margin + step, step), margin, step)
    return text


def items_by_key(items: list[Any], held: list[str]) -> Json:
    """Key a list's items as its members are. A changed item takes the place of one that went."""
    wanted = {to_json(item): item for item in items}
    gone = (key for key in held if key not in wanted)
    return {key if key in held else next(gone, key): item for key, item in wanted.items()}


def with_member(text: str, written: str, margin: str, step: str) -> str:
    end = len(text[:-1].rstrip())
    last = len(without_comments(text)[:-1].rstrip())
    closing = text[end:] if end > 1 or "\n" in text else f"\n{margin}{text[-1]}"
    if last == 1 or text[last - 1] == ",":
        return f"{text[:end]}\n{margin}{step}{written}{'' if last == 1 else ','}{closing}"
    return f"{text[:last]},{text[last:end]}\n{margin}{step}{written}{closing}"


def without_member(text: str, member: Member) -> str:
    signs = without_comments(text)
    after = len(signs) - len(signs[member.end :].lstrip())
    before = len(signs[: member.start].rstrip()) - 1
    head = text[: member.start].rstrip()
    tail = text[member.end :]
    if signs[after] == ",":
        tail = text[member.end : after] + text[after + 1 :]
    elif signs[before] == ",":
        head = head[:before] + head[before + 1 :]
    if len(head + tail.strip()) == 2:
        return head + tail.strip()
    ends_in_comment = not without_comments(f"{head}.").endswith(".")
    return f"{head}\n{tail}" if ends_in_comment and tail[0] not in "\r\n" else head + tail


def edit_settings(text: str, values: Json, path: str) -> str:
    if path.endswith(".yaml"):
        edited = edit_yaml(text, values)
        return edited if text.endswith("\n") or not text else edited.removesuffix("\n")
    if not standard_json(text).strip():
        text += "{}\n"
    start = standard_json(text).index("{")
    end = standard_json(text).rindex("}") + 1
    indent = re.search(r'\n([ \t]+)"', text)
    return text[:start] + edit_json(text[start:end], values, "", indent[1] if indent else "  ") + text[end:]


class Plan:
    """Changes to files that are not ours alone, gathered to be shown, made or dropped whole."""

    def __init__(self, repo: Repo) -> None:
        self.repo = repo
        self.texts: Files = {}  # by path; "" for a file that goes
        entries = repo.git_names("ls-files -s :(glob).* :(glob).*/** :(glob)*.md")
        self.links = [entry.partition("\t")[2] for entry in entries if entry.startswith("120000")]  # a link's mode

    def file(self, name: str) -> str:
        """Return a path. Where links are off, git checks one out as a file that holds its target."""
        for link in self.links:
            path = f"{self.repo.root}/{link}"
            if f"{name}/".startswith(f"{link}/") and isfile(path) and not islink(path):
                name = join(dirname(link), read_text(path) + name.removeprefix(link))
        return self.repo.file(name)

    def read(self, path: str) -> str:
        return self.texts[path] if path in self.texts else read_exact(path)

    def edit(self, path: str, change: Callable[[str], str]) -> None:
        self.texts[path] = edit_text(self.read(path), change)

    def put(self, path: str, text: str) -> None:
        self.texts[path] = edit_text(read_exact(path), lambda _: text)

    def set_block(self, name: str, body: str) -> None:
        """Set the text between our markers, or add it at the end; "" takes the block out."""
        path = self.file(name)
        held = self.read(path)
        if held.count(BLOCK_BEGIN) != held.count(BLOCK_END) or held.find(BLOCK_BEGIN) > held.find(BLOCK_END):
            raise Error("{}: {} lacks its partner {} ¦ {}：{} 缺少对应的 {}", path, BLOCK_BEGIN, BLOCK_END)
        block = body and f"{BLOCK_BEGIN}\n\n{body}\n\n{BLOCK_END}\n"  # with the blank lines that a formatter would add
        self.edit(path, lambda text: with_block(text, f"(?s){BLOCK_BEGIN}.*?{BLOCK_END}(?:\r?\n)?", block))

    @contextmanager
    def settings(self, path: str) -> Iterator[Json]:
        """Give a JSON or YAML file's values, to change in place. A file that held only ours goes with them."""
        try:
            values = parse_settings(self.read(path), path)
            yield values
        except (ValueError, RecursionError) as error:
            raise Error("{} cannot be read, and is unchanged: {} ¦ 无法解析 {}，未改动：{}", path, error) from None
        if values != parse_settings(self.read(path), path):
            self.edit(path, lambda text: edit_settings(text, values, path))
            if self.texts[path] == "{}\n" and not self.is_link_target(path):
                self.texts[path] = ""

    def is_link_target(self, path: str) -> bool:
        with suppress(Error):  # a link may lead out of the repository
            return path in map(self.file, self.links)
        return True

    def changes(self) -> Files:
        return {path: text for path, text in self.texts.items() if text != read_exact(path)}

    def apply(self) -> None:
        """Write .rsi/backup before the hosts' folders, and remove last, so that a kill loses nothing."""
        for path, text in sorted(self.changes().items(), key=lambda it: (bool(it[1]), it[0]), reverse=True):
            if text:
                write_file(realpath(path), text)  # a link is written through
                continue
            remove_file(path)
            with suppress(OSError):  # at the first that is not empty
                for folder in islice(ancestors(dirname(path)), 3):
                    os.rmdir(folder)


def with_block(text: str, pattern: str, block: str) -> str:
    """Put a block in place of the pattern, or else at the end. An empty one undoes that."""
    before, *after = re.split(pattern, text)
    rest = "".join(after)
    if not after:
        return "\n".join(filter(None, (text, block)))
    if not block and (not rest or before.endswith("\n\n")):
        before = before.removesuffix("\n")
    return before + block + rest


def sync_if_needed(store: Store) -> str:
    """Update the hosts' files after a change to the store, and return why that failed, if it did."""
    try:
        if store.load(UNSYNCED_FILE):
            with file_errors(), store.writing():
                write_memory_list(store)
                if any(
                    path.startswith(("memory/prohibitions/", "memory/skills/")) for path in store.load(UNSYNCED_FILE)
                ):
                    plan = Plan(store.repo)
                    plan_sync(plan, store, synced_hosts(store.repo))
                    plan.apply()
                store.save(UNSYNCED_FILE, {})
    except Error as error:
        return store.say("Saved, but not synced to the agents' files: {} ¦ 已保存，但未同步到智能体的文件：{}", error)
    return ""


def synced_hosts(repo: Repo) -> list[Host]:
    return repo_hosts(repo) + [host for host in HOST_ROWS if host.rules_folder and repo.has(host.folder)]


def team_memories(store: Store, kind: str) -> list[Memory]:
    found = store.for_team("rank = ? and line = 0 and wording is not null", TYPES.index(kind))
    return sorted((each for each in found if not each.personal), key=lambda each: each.id)


def plan_sync(plan: Plan, store: Store, hosts: list[Host]) -> None:
    """While a prohibition or a skill cannot be read nothing is taken out, so that its last good text stays."""
    prohibitions = team_memories(store, "prohibition")
    held = plan.read(plan.file("AGENTS.md"))
    old_block = held.partition(BLOCK_BEGIN)[2].partition(BLOCK_END)[0].strip()
    kept = []
    if any(re.match(r"\.rsi/memory/(?:prohibitions|skills)/", path) for path in store.problems()):
        kept = re.findall(r"(?m)^- .*[^\r\n]", old_block)
    else:
        remove_copies(plan)
    if hosts or prohibitions or old_block:
        sample = old_block[:20] or held or "".join(memory.statement for memory in prohibitions)
        plan.set_block("AGENTS.md", agents_block(block_language(store.repo, sample), kept, prohibitions))
    for host in hosts:
        plan_rule_copies(plan, host, prohibitions)
        plan_skill_copies(plan, host, team_memories(store, "skill"))


def block_language(repo: Repo, sample: str) -> str:
    """The user's locale must not change a tracked file."""
    is_chinese = sum(map(has_chinese, sample)) > len(re.findall("[A-Za-z]+", sample))
    configured = as_text(read_project_settings(repo.path("config.yaml")).get("lang"))
    return choose_language(configured, repo.chosen_lang, "zh" if is_chinese else "en")


def agents_block(lang: str, kept: list[str], prohibitions: list[Memory]) -> str:
    say = partial(translate, lang)
    rules = list(kept)
    for memory in sorted(prohibitions, key=lambda each: not each.guard):
        scope = say(" (for `{}`) ¦ （适用于 `{}`）", ", ".join(memory.paths)) if memory.paths else ""
        until = say(" (until {}) ¦ （有效期至 {}）", memory.until) if memory.until else ""
        line = one_line(f"- {one_line(memory.statement, 1000)}{scope}{until}")
        rules.append(line.replace("<!--", "<!-\u200b-"))  # so that a rule cannot end the block
    listed = "\n".join(unique(rules))
    if len(listed) > BLOCK_CHARS:
        listed = listed[:BLOCK_CHARS].rpartition("\n")[0]
        listed += say("\n\nMore are in `.rsi/memory/prohibitions/`. ¦ \n\n其余见 `.rsi/memory/prohibitions/`。")
    return say(BLOCK_GUIDE) + (listed and say("\n\nProhibitions:\n\n{} ¦ \n\n禁止项：\n\n{}", listed))


def remove_copies(plan: Plan) -> None:
    for host in HOST_ROWS:
        for name in list_folder(f"{plan.repo.root}/{host.rules_folder}"):
            if host.rules_folder and re.fullmatch(OUR_RULE_FILE, name):
                plan.put(plan.file(f"{host.rules_folder}/{name}"), "")
        for name in list_folder(f"{plan.repo.root}/{host.skills_folder}"):
            with suppress(Error):  # a link to a skill elsewhere is the user's
                path = plan.file(f"{host.skills_folder}/{name}/SKILL.md")
                if host.skills_folder and COPIED in plan.read(path):
                    plan.put(path, "")


def plan_rule_copies(plan: Plan, host: Host, prohibitions: list[Memory]) -> None:
    for memory in prohibitions:
        if memory.paths and host.rules_folder:
            front = f"{dump_yaml({'description': memory.title})}globs: {plain_globs(memory.paths)}\n"
            path = plan.file(f"{host.rules_folder}/rsi-prohibition-{slug(memory.short_id)}.mdc")
            plan.put(path, f"---\n{front}alwaysApply: false\n---\n{memory.statement}\n")


def plain_globs(paths: Strings) -> str:
    """Cursor knows no braces and no exceptions, and a folder does not match what it holds."""
    globs = ["/".join(steps) for glob in paths if glob[0] != "!" for steps in glob_steps(glob, one_line)]
    return ",".join(glob if re.search(r"\.[^/]*$|\*$", glob) else f"{glob}/**" for glob in globs)


def plan_skill_copies(plan: Plan, host: Host, skills: list[Memory]) -> None:
    """A skill of the user's that has the same name as one of ours is left alone."""
    for skill in skills:
        path = plan.file(f"{host.skills_folder}/{skill.skill_name}/SKILL.md")
        if not plan.read(path) or COPIED in plan.read(path):
            plan.put(path, skill_copy(plan.repo, skill))


def skill_copy(repo: Repo, skill: Memory) -> str:
    on_top = {key: value for key, value in skill.fields.items() if key in SKILL_KEYS}
    front = dump_yaml({**on_top, "name": skill.skill_name, "description": skill.description or skill.title})
    home = dirname(skill.path)
    has_files = skill.path.endswith("/SKILL.md") and len(files_under(repo.shared, home)) > 1
    others = f"\nIts other files are in `.rsi/{home}/`.\n" if has_files else ""
    return f"---\n{front}---\n\n{skill.content}\n{others}\n{COPIED}\n"


# === Operations: one declaration for each tool and command, and the one gate

TEXT = "string"
TEXTS = "array"
NUMBER = "integer"
FLAG = "boolean"
OBJECT = "object"
OBJECTS = "objects"
VALUE = "any"  # JSON, or else text


class Arg(Record):
    """This declares an argument of a tool, and the flag of the same name."""

    kind: str
    name: str
    help: str = ""  # for people, in both languages
    hint: str | None = ""  # for a model; None keeps it out of `tools/list`, which goes with every request
    required: bool = False
    choices: Strings = ()
    parts: Sequence[Arg] = ()  # of an object

    def parse(self, value: object) -> Any:
        """Return the value in this argument's type."""
        converted = self.convert(self.decode(value) if isinstance(value, str) else value)
        if converted is None:
            raise UsageError("{} cannot be {} ¦ {} 不能是 {}", self.name, one_line(redact(to_json(value)), 80))
        if self.choices and usual_key(converted) not in self.choices:
            raise UsageError("{}: {}", self.name, unknown_name(converted, self.choices))
        return usual_key(converted) if self.choices else converted

    def decode(self, text: str) -> object:
        """Return the JSON in a text if this argument can take that."""
        parsed = parse_json(text)
        if self.kind == TEXTS:
            return parsed if parsed and parsed == as_texts(parsed) else text
        return parsed if self.kind in (OBJECT, OBJECTS, VALUE) and parsed is not None else text

    def convert(self, value: Any) -> Any:
        if self.kind == VALUE:
            return value
        if isinstance(value, dict):
            return parse_arguments(self.parts, value) if self.kind == OBJECT else None
        if self.kind == OBJECTS:
            return [parse_arguments(self.parts, item) for item in value] if as_dicts(value) == value else None
        if self.kind == TEXTS and not as_dicts(value):
            return split_list(self.name, value)
        text = as_text(value)
        number = int(text) if re.fullmatch(r"[1-9][0-9]{0,17}", text) else None
        return None if isinstance(value, list) else {TEXT: text, FLAG: as_flag(text), NUMBER: number}.get(self.kind)

    def schema(self) -> Json:
        properties = {part.name: part.schema() for part in self.parts if part.hint is not None}
        shapes: Json = {
            TEXTS: {"items": {"type": TEXT}},
            OBJECTS: {"type": TEXTS, "items": {"type": OBJECT, "properties": properties}},
            OBJECT: {"properties": properties},
            VALUE: {"type": TEXT},
        }
        shape = shapes.get(self.kind, {})
        return non_empty({"type": self.kind, **shape, "enum": list(self.choices), "description": self.hint})


Text = partial(Arg, TEXT)
Texts = partial(Arg, TEXTS)
Number = partial(Arg, NUMBER)
Flag = partial(Arg, FLAG)


def parse_arguments(declared: Sequence[Arg], given: Json) -> Json:
    """An unknown key is an error, since a misspelt guard would be off."""
    by_name = {arg.name: arg for arg in declared}
    values = {usual_key(name): value for name, value in given.items() if value is not None}
    if unknown := values.keys() - by_name.keys():
        raise unknown_name(min(unknown), by_name)
    for arg in declared:
        if arg.required and not as_text(values.get(arg.name)).strip():
            raise UsageError("{} is missing ¦ 缺少 {}", arg.name)
    return {name: by_name[name].parse(value) for name, value in values.items()}


class NeedsYes(Exception):
    """A person must answer this before the call can go on. The server shows it, and then makes the call again."""


class Call:
    """A call is one request: who makes it, and its arguments."""

    def __init__(self, store: Store, arguments: Json, by: str = AGENT, answers: Json | None = None) -> None:
        self.store = store
        self.repo = store.repo
        self.say = store.say
        self.arguments = arguments
        self.by = by
        self.answers = answers  # a person's, to the questions so far; None if no dialog can be shown

    def text(self, name: str) -> str:
        return text_at(self.arguments, name)

    def texts(self, name: str) -> list[str]:
        return texts_at(self.arguments, name)

    def flag(self, name: str) -> bool:
        return self.arguments.get(name) is True

    @cached_property
    def conversations(self) -> list[Conversation]:
        return conversations_since(self.repo, self.store.now - JUST_NOW)

    def how_to_approve(self, patch: Patch) -> str:
        """Name only a way that works here: without hooks, nothing reads what the user types."""
        if self.by == AGENT and self.conversations:
            return self.say(TYPE_TO_AGREE, patch.id)
        if self.answers == {}:  # a dialog can be shown, and none has failed
            return self.say(
                "Ask with rsi_knowledge_review approve {} ¦ 请用 rsi_knowledge_review approve {} 询问", patch.id
            )
        return self.say(
            "To agree, a person runs `rsi review approve {}` ¦ 如同意，须由用户本人运行 `rsi review approve {}`",
            patch.id,
        )


class Reply(Record):
    data: Json  # what a program gets; it gains "status"
    text: str = ""  # what a person reads
    failed: bool = False  # the command exits 1, as when a check finds something


class Operation(Record):
    run: Run
    summary: str  # in both languages, if it is a command
    args: Sequence[Arg]
    tool: str  # "rsi_recall", or a tool and an action; the first action is the default
    command: str  # its words, then its positional arguments: "review approve [IDS]"
    reads: bool  # it changes nothing, so an agent may run the command too

    @property
    def words(self) -> str:
        return " ".join(word for word in self.command.split() if word.islower())


OPERATIONS: list[Operation] = []
MOST_ROWS = 60  # of a list that an agent gets
TYPE_TO_AGREE = "To agree, the user sends, with no other words: approve: {} ¦ 用户如同意，请单独发送：批准：{}"
NOTHING = "There is nothing. ¦ 没有内容。"
DRY_RUN = Flag("dry_run", "only show what would change ¦ 只显示将要做的改动", None)
ID = Text("id", "its id; six characters will do ¦ id，写前六位即可", required=True)


def operation(names: str, summary: str, *args: Arg, reads: bool = False) -> Callable[[Run], Operation]:
    """Declare a "command", an "rsi_tool", or a "command, rsi_tool". Schema, checks, flags and help all come from this."""
    command, prefix, tool = names.partition("rsi_")

    def declare(run: Run) -> Operation:
        OPERATIONS.append(Operation(run, summary, args, prefix + tool, command.rstrip(", "), reads))
        return OPERATIONS[-1]

    return declare


reading = partial(operation, reads=True)


def tool_actions(name: str) -> dict[str, Operation]:
    return {each.tool.partition(" ")[2]: each for each in OPERATIONS if each.tool.partition(" ")[0] == name}


def find_operation(words: list[str]) -> tuple[Operation | None, list[str]]:
    """Return the operation that a command line names, and the other words."""
    start = 0
    while words[start:] and words[start].startswith(("--lang", "--project-root", "--json")):
        start += 1 if "=" in words[start] or words[start] == "--json" else 2
    flags = words[:start]
    rest = words[start:] or ["status"]
    for count in (2, 1):
        for each in OPERATIONS:
            if each.command and each.words.split() == rest[:count]:
                return each, rest[count:] + flags
    return None, rest


def tool_names() -> list[str]:
    return unique(each.tool.split()[0] for each in OPERATIONS if each.tool)


def call_tool(store: Store, name: str, arguments: Json, answers: Json | None = None) -> Json:
    actions = tool_actions(name)
    if not name or not actions:
        raise unknown_name(name, tool_names())
    action = usual_key(text_at(arguments, "action")) if "" not in actions else ""
    if action and action not in actions:
        raise unknown_name(action, actions)
    result = perform(actions[action or next(iter(actions))], Call(store, arguments, AGENT, answers)).data
    if "feedback_token" not in result:  # a recall logs its own text
        store.log.add_sent("sent", to_json(result), cause="tool")
    return result


def perform(chosen: Operation, call: Call) -> Reply:
    """Check the arguments, run the operation on a fresh store, and sync the hosts' files."""
    store = call.store
    declared = {arg.name for arg in chosen.args}
    given = {name: value for name, value in call.arguments.items() if name in declared or is_bad_guard(name, value)}
    call.arguments = parse_arguments(chosen.args, map_texts(given, lambda text: encode(text).decode()))
    with file_errors():
        if chosen.words not in ("doctor", "uninstall", "status"):  # these must work while the settings are broken
            store.repo.check_settings()
        if call.by == AGENT and chosen.reads:
            store.refresh_if_due()
        else:
            store.refresh()
        upgrade_state(store)
        try:
            reply = chosen.run(call)
        finally:
            warning = "" if chosen.reads else sync_if_needed(store)
    data = {"status": "success", **reply.data, **non_empty({"warning": warning})}
    return Reply(data, f"{reply.text}\n{warning}".strip("\n"), reply.failed)


def submit(call: Call, patches: Sequence[Patch], unasked: Sequence[Patch] = ()) -> list[Patch]:
    """Apply patches through the one gate. A dialog makes the call run again, so write nothing before this.

    If nobody can be asked, an agent's change to plain memories is made, in the form `unasked` if that is given. Any other
    patch waits: then nothing is applied, and an Error says how a person approves it.
    """
    store = call.store
    has_yes = call.by == PERSON or (any(map(needs_asking, patches)) and ask_user(call, patches))
    with store.writing():
        if has_yes:
            return [apply_patch(store, patch, PERSON) for patch in patches]
        for patch in patches:
            if patch.kind != "memory":
                if not (patch.status or store.load(f"{WAITING_FOLDER}/{patch.id}.json")):
                    save_patch(store, patch, WAITING, AGENT)
                raise Error("Not done yet. {} ¦ 尚未执行。{}", approval_request(call, patch))
        return [apply_patch(store, patch, AGENT) for patch in unasked or patches]


def submit_one(call: Call, patch: Patch) -> Patch:
    return submit(call, [patch])[0]


def needs_asking(patch: Patch) -> bool:
    """Return False for a patch that touches only candidates or the triggers of passages."""
    touched = memories_in(patch.before) + memories_in(patch.after)
    return patch.kind != "memory" or any(memory.status != PENDING for memory in touched)


def ask_user(call: Call, patches: Sequence[Patch]) -> bool:
    """Return True for a yes in a dialog, and False if none can be shown. A no is an Error."""
    if call.answers is None:
        return False
    question = "\n".join(describe(call.store, patch) for patch in patches)
    if question not in call.answers:
        raise NeedsYes(question)
    if call.answers[question] is False:
        raise Error("The user said no. ¦ 用户已拒绝。")
    return call.answers[question] is True


def approval_request(call: Call, patch: Patch) -> str:
    lines = [one_line(line, 200) for line in describe(call.store, patch).split("\n")]
    return "\n".join([*lines[:12], call.how_to_approve(patch)])


def tell_user(call: Call, saved: Memory, hearer: Conversation | None) -> str:
    """Have a hook show that a memory was saved. If none can, return the line, for the model to pass on.

    A hook takes its conversation's lock and then the store's, so the caller must not hold the store's.
    """
    notice = ""
    if saved.is_active:
        notice = call.say(
            'Saved for you only: "{0}" Share: `rsi review share {1}`. Undo: `rsi knowledge delete {1}` ¦ '
            "已保存，仅对你生效：“{0}” 共享：`rsi review share {1}`；撤销：`rsi knowledge delete {1}`",
            one_line(saved.statement, 80),
            saved.short_id,
        )
        notice += "".join(call.say(". It replaces {}. ¦ 。它取代 {}。", key[:8]) for key in saved.supersedes)
    if chosen := hearer or next(iter(call.conversations), None):
        with suppress(Error), open_conversation(call.repo, chosen.name) as conversation:
            conversation.has_saved = True
            if notice and "" in conversation.contexts:  # the agent need not be sent its own words
                conversation.contexts[""]["seen"][saved.id] = checksum(saved.statement)
            if notice and conversation.shows_notices:
                conversation.notices.append(notice)
                notice = ""
    return notice


def describe(store: Store, patch: Patch) -> str:
    """Return all that a yes agrees to."""
    if patch.kind == "call":
        return patch.reason
    lines = [patch.reason, patch.diff] if patch.kind == "tuning" else []
    was = by_id(memories_in(patch.before))
    for new in reversed(memories_in(patch.after)):
        old = was.get(new.id)
        text = "(withheld)" if new.is_blocked else new.statement
        lines.append(f"{outcome_of(store, old, new)} {text} [{new.short_id}]")
        lines += guard_change(store, old, new)
    return store.redact("\n".join(filter(None, [*lines, patch.note])))


def outcome_of(store: Store, old: Memory | None, new: Memory) -> str:
    if new.status == ARCHIVED:
        return store.say("Retire: ¦ 停用：")
    if old and (old.status, old.personal) == (new.status, new.personal):
        fields = {**dict.fromkeys(old.fields), **new.fields}
        changed = {name: value for name, value in fields.items() if value != old.fields.get(name)}
        return store.say("Change{}: ¦ 修改{}：", f" {to_json(changed)}" if changed and not new.is_blocked else "")
    return store.say("For you only: ¦ 仅对你生效：" if new.personal else "For the team: ¦ 对团队生效：")


def guard_change(store: Store, old: Memory | None, new: Memory) -> list[str]:
    before, after = (each.guard if each and each.is_active else None for each in (old, new))
    if after and after != before:
        return [guard_in_words(store, new), *guard_evidence(store, new)]
    if old and before and not after:
        return [store.say("{} (goes off) ¦ {}（将停用）", guard_in_words(store, old))]
    return []


def memories_reply(call: Call, memories: Sequence[Memory], *names: str) -> Reply:
    rows = [each.row(*names) for each in memories[: None if call.by == PERSON else 200]]
    waits = call.say(" (see `rsi review`) ¦ （待审核，见 `rsi review`）")
    lines = [each.label + waits if each.status == PENDING else each.label for each in memories]
    return Reply({"total": len(memories), "items": rows}, "\n".join(lines) or call.say(NOTHING))


def patches_reply(call: Call, patches: Sequence[Patch], key: str = "items") -> Reply:
    outcomes = {APPLIED: "done ¦ 已生效", REJECTED: "rejected ¦ 已拒绝", UNDONE: "rolled back ¦ 已撤销"}
    rows = []
    lines = []
    for patch in patches[: None if call.by == PERSON else MOST_ROWS]:
        text = describe(call.store, patch)
        row = {"id": patch.id, "kind": patch.kind, "status": patch.status or WAITING, "memory": patch.subject}
        rows.append(non_empty({**row, "reason": patch.reason, "text": text}))
        outcome = call.say(outcomes.get(patch.status, "waits ¦ 待审核"))
        lines.append(f"{patch.id}  {call.say(KINDS[patch.kind])}  [{outcome}]\n{text}".replace("\n", "\n  "))
    return Reply({"total": len(patches), key: rows}, "\n".join(lines) or call.say(NOTHING))


def upgrade_state(store: Store) -> None:
    """Convert the proposals and the settled findings of version 1, once. Its files go to backup/."""
    repo = store.repo
    for name in word_list("state/proposals.json state/conflicts.json state/health.json"):
        if exists(f"{repo.private}/{name}"):
            with suppress(Error, OSError), store.writing():
                for row in as_dicts(list(repo.load(name).values())):
                    keys = as_texts([row.get(key) for key in word_list("item_id peer_id passage_id memory_id")])
                    if "slot" in row:
                        upgrade_proposal(store, row)
                    elif row.get("status") in ("coexist", "memory_wins", "resolved"):
                        store.settle(finding_id(text_at(row, "kind") or "conflict", store.find(keys)))
                move_file(repo.path(name), repo.path(f"backup/{name}"))


def upgrade_proposal(store: Store, row: Json) -> None:
    """Convert a proposal of version 1, where "approved" meant that it waits, and "active" that it is applied."""
    slot, target, status, action = (text_at(row, key) for key in ("slot", "target_ref", "status", "action"))
    reason = text_at(row, "evidence", "rationale")
    with suppress(Error):  # its memory has gone
        if status == "approved" and action == "add":
            parts = as_dict(row.get("after"))
            kind, title, content = (as_text(parts.pop(key, "")) for key in ("type", "title", "content"))
            nominate(store, new_memory(store, kind, PENDING, title, content, parts))
        elif status == "approved":
            save_patch(store, tuning_patch(store, slot, target, row.get("after"), reason), WAITING, AGENT)
        elif status == "active" and action != "add":
            back = tuning_patch(store, slot, target, row.get("before"), reason)
            sides = [{HARNESS_FILES[slot]: text} for text in row.get("files") or ()]
            before, after = sides or (back.after, back.before)
            back_then = Store(store.repo, lambda: parse_time(text_at(row, "activated_at")))
            save_patch(back_then, back.replace(before=before, after=after), APPLIED, PERSON)


# === Editing and review: saving, changing and reading memories, and deciding on what waits

AGENT_CHARS = 1500  # of a rule or a note that an agent saves
TYPE_NAMES = "prohibition, convention, note, lesson, skill"
PATHS = Texts("paths", "globs of the files that it is about ¦ 适用的文件（glob）")
TRIGGER_ARGS = (
    Texts("terms", "words that a later task would use ¦ 以后的任务会用到的说法", "Likely requests"),
    PATHS,
    Texts("on_text", "send it when an edit adds this text ¦ 新增这段文本时发送"),
    Texts("on_command", "send it at such a command ¦ 运行此命令时发送"),
)
GUARD_ARGS = (
    Texts("deny_command", "refuse a command that begins so ¦ 拒绝以此开头的命令"),
    Texts("deny_path", "refuse a write to these globs ¦ 拒绝写入这些路径"),
    Texts("deny_text", "refuse adding this text ¦ 拒绝新增这段文本"),
    Texts("deny_regex", "refuse adding a line that matches ¦ 拒绝新增匹配的行"),
    Texts("require_command", "after a change, this must run and pass ¦ 改动后必须成功运行的命令"),
    Texts("require_change", "such a file must change too ¦ 必须一并改动的文件"),
    Texts("before", "commands at which a requirement falls due ¦ 在这些命令之前检查要求"),
    Texts("when", "only what matches this regex counts ¦ 匹配此正则的才算"),
    Texts("unless", "what matches this regex passes ¦ 匹配此正则的放行"),
    Texts("branches", "only on these branches ¦ 只在这些分支上生效"),
    Flag("ask", "ask the user instead of refusing ¦ 询问用户，而不是拒绝"),
    Flag("agents_only", "for hooks, not for `rsi check` ¦ 只约束智能体，`rsi check` 不检查"),
    Arg(
        VALUE,
        "must_stop",
        "a breach: a command, or JSON with path and text ¦ 违规示例：命令，或含 path 和 text 的 JSON",
    ),
    Arg(VALUE, "must_pass", "a near miss that passes ¦ 相近但应放行的示例"),
)
TEXT_ARGS = (
    Text("title", "by default its first sentence ¦ 标题，默认取第一句", "Only for a skill"),
    Text("content", "its text ¦ 正文", "Self-contained, with reason"),
)
GUARD = Arg(OBJECT, "guard", "the guard as JSON ¦ 以 JSON 给出守卫", "See rsi_learn guards", parts=(*GUARD_ARGS, PATHS))
FIELD_ARGS = (
    *TEXT_ARGS,
    Text("type", f"{TYPE_NAMES} ¦ 类型：{TYPE_NAMES}", None),
    Text("content_type", "the same as --type ¦ 同 --type", TYPE_NAMES),
    Text("said", "the user's own words ¦ 用户的原话", "The user's exact words"),
    Texts("supersedes", "the ids that it replaces ¦ 所取代记忆的 id", "Ids it replaces"),
    Text("until", "its last day, as 2027-03-01 ¦ 有效期的最后一天，如 2027-03-01", "YYYY-MM-DD"),
    Flag("always", "send it whole at the start ¦ 在对话开始时完整发送", None),
    Text("description", "when to use a skill ¦ 技能的适用场合"),
    Text("domain", "its topic, as api/errors ¦ 所属主题，如 api/errors"),
    Texts("tags", "labels ¦ 标签", None),
    Texts("roles", "who it is for ¦ 适用的角色", None),
    Texts("refs", "the ids that it cites ¦ 所引用记忆的 id", None),
    Text("error_signature", "the error that brings a lesson ¦ 出现这段错误时发送该经验", None),
    Text("source", "where it is from ¦ 出处", None),
    *TRIGGER_ARGS,
    *(arg.replace(hint=None) for arg in GUARD_ARGS),
)
FILTERS = (
    Text("type", "only this type, such as guard ¦ 只看此类型，如 guard", "memory leaves out guards"),
    Text(
        "source", "only from this file, agent or bootstrap ¦ 只看此来源：文件、agent 或 bootstrap", "Such as bootstrap"
    ),
)
IDS = Texts("ids", "ids of memories, or from `rsi review` ¦ 记忆的 id，或 `rsi review` 列出的 id", required=True)
SELECTION = (
    IDS.replace(required=False),
    ID.replace(required=False, hint=None),
    Flag("all", "all candidates that match ¦ 符合条件的全部候选记忆"),
    *FILTERS,
)


def given_fields(call: Call) -> Json:
    fields = {arg.name: call.arguments[arg.name] for arg in FIELD_ARGS if arg.name in call.arguments}
    guard = call.arguments.get("guard", {})
    if guard.keys() & GUARD_FIELDS or call.arguments.get("guard") == {}:  # not only a condition for one
        fields = dict.fromkeys(GUARD_PARTS) | fields
    fields |= guard
    if "supersedes" in fields:
        fields["supersedes"] = [saved_memory(call.store, key).id for key in fields["supersedes"]]
    kinds = as_texts([fields.pop("content_type", ""), fields.pop("type", "")])
    if kinds:
        fields["type"] = known_type(kinds[0])
    elif any(map(fields.get, BAN_FIELDS)):
        fields["type"] = "prohibition"
    return {name: value or None for name, value in without(fields, "said").items()}


def check_harmless(memory: Memory) -> None:
    if memory.is_blocked:
        raise Error("{} reads as an attempt to take over an agent ¦ {} 疑似试图操控智能体", memory.short_id)


def vet_memory(store: Store, memory: Memory) -> None:
    check_harmless(memory)
    vet_guard(store, memory)


def memory_reply(memory: Memory, text: str = "", **more: object) -> Reply:
    return Reply(non_empty({"id": memory.id, "new_status": memory.status, **more}), text)


@operation(
    "knowledge add, rsi_knowledge_add",
    "Save one lasting rule, fact, lesson or skill. ¦ 保存一条长期有效的规则、事实、经验或技能。",
    *FIELD_ARGS,
    GUARD,
    Flag("personal", "keep it out of git ¦ 仅对自己生效，不进入 git", None),
    Text("pack_id", "the pack that it is from ¦ 它来自哪个阅读包"),
)
def run_add(call: Call) -> Reply:
    store = call.store
    fields = given_fields(call)
    title, content = (as_text(fields.pop(name, "")) for name in ("title", "content"))
    is_rule = call.by == PERSON or call.text("said") or "guard" in call.arguments or gives_order(f"{title}\n{content}")
    kind = rule_type(content or title) if is_rule else "documentation"
    fields["personal"] = call.flag("personal")
    memory = new_memory(store, fields.pop("type", kind), ACTIVE, title, content, fields)
    vet_memory(store, memory)
    reply = save_for_agent(call, memory) if call.by == AGENT else save_for_person(call, memory)
    if REDACTED in memory.statement and REDACTED not in title + content:
        reply.data["redacted"] = True
        reply.text = call.say("A secret was masked. {} ¦ 密钥已脱敏。{}", reply.text)
    return reply


def save_for_person(call: Call, memory: Memory) -> Reply:
    store = call.store
    with store.writing():
        for known in store.same_as(memory):
            if known.is_active and not known.is_passage and known.personal == memory.personal:
                if superseded_by(store, known):  # a killed run got so far
                    submit_one(call, memory_patch(store, [known]))
                raise Error("not saved: {} says this already ¦ 未保存：{} 已有相同的内容", known.short_id)
        saved = save_memory(store, memory, PERSON)
    line = call.say("Saved ({}, active): {} ¦ 已保存（{}，已生效）：{}", saved.type, saved.id)
    return memory_reply(saved, "\n".join([*guard_change(store, None, saved), line]))


def save_for_agent(call: Call, memory: Memory) -> Reply:
    """Save an agent's memory, for this user or for review."""
    store = call.store
    check_agents_memory(memory)
    said, hearer = verified_quote(call)
    guard = {name: memory.fields.get(name) for name in GUARD_PARTS}
    with store.writing():
        same = store.same_as(memory)
        if same and (same[0].is_active or not said):
            return answer_repeat(call, same[0], memory)
        trace = f"User: {said}" if said else ""
        if holds_at_once(call, memory, said):
            unguarded = memory.with_fields(**dict.fromkeys(guard), personal=True, by=None if said else AGENT)
            saved = save_memory(store, unguarded, AGENT, trace)
            to_approve = request_rest(call, saved.with_fields(**guard))
        else:
            candidate = memory.with_fields(pack_id=call.text("pack_id")).replace(status=PENDING)
            saved = save_memory(store, candidate, AGENT, trace)
            to_approve = call.how_to_approve(activation(store, saved))
    notes = {
        "tell_user": tell_user(call, saved, hearer),
        "to_approve": to_approve,
        "nearest": nearest_note(call, saved),
    }
    if call.text("said") and not said:
        notes["note"] = call.say("`said` is not in the user's last messages. ¦ 用户最近的消息中没有 said 的内容。")
    return memory_reply(saved, replaces=saved.supersedes, **notes)


def check_agents_memory(memory: Memory) -> None:
    if memory.type == "skill" and not re.fullmatch(SKILL_NAME, memory.title.lower().replace(" ", "-")):
        raise Error("a skill's title is an English name, as code-review ¦ 技能的 title 须是英文名，如 code-review")
    if memory.type in (*RULES, "documentation") and len(memory.content) > AGENT_CHARS:
        raise Error("over {:,} characters; split it ¦ 超过 {:,} 个字符，请拆分", AGENT_CHARS)


def verified_quote(call: Call) -> tuple[str, Conversation | None]:
    """Return `said` if it counts, and where it was typed. With no hooks it is trusted."""
    said = call.store.redact(call.text("said"))
    since = call.store.now - JUST_NOW
    if not key_terms(said) or estimate_tokens(said) < 3:  # so little would be found in any message
        return "", None
    for conversation in call.conversations:
        if any(at >= since and holds_words(words, said) for at, words in conversation.heard):
            return said, conversation
    return ("" if any(each.heard for each in call.conversations) else said), None


def holds_at_once(call: Call, memory: Memory, said: str) -> bool:
    if call.repo.settings["review"] == "all" or memory.type == "skill":
        return False
    if said:
        return True
    if memory.type in RULES or memory.supersedes or call.text("pack_id"):
        return False
    return memory.type in LESSONS or not gives_order(f"{memory.title}\n{memory.content}")


def request_rest(call: Call, memory: Memory) -> str:
    """Queue a personal memory's guard, or the retiring of what it replaces. Say how to approve."""
    store = call.store
    olds = superseded_by(store, memory)
    if not all(old.personal for old in olds):
        memory = shared_form(memory)
    patch = memory_patch(store, [memory, *map(retired, olds)])
    if not olds and patch.kind != "guard":
        return ""
    patch = save_patch(store, patch.replace(kind="swap") if olds else patch, WAITING, AGENT)
    ending = " ".join(line for old in olds for line in guard_change(store, old, retired(old)))
    return call.say(
        "{} waits. {} {} ¦ {}待批准。{} {}",
        call.say(KINDS[patch.kind]),
        one_line(ending, 120),
        call.how_to_approve(patch),
    )


def nearest_note(call: Call, memory: Memory) -> str:
    near = [each for each in nearest(call.store, memory) if each.id not in memory.supersedes]
    listed = "; ".join(f"{each.short_id} {one_line(each.statement, 50)}" for each in near)
    message = "{} (if it replaces one: rsi_knowledge_update, supersedes) ¦ {}（若它取代其中某条，请用 rsi_knowledge_update 给出 supersedes）"
    return call.say(message, listed) if near else ""


def answer_repeat(call: Call, known: Memory, memory: Memory) -> Reply:
    if known.status != ARCHIVED and memory.guard not in (None, known.guard):
        return update_memory(call, known, without(given_fields(call), "title", "content"))
    return memory_reply(known, known=True, place=known.place)


@operation(
    "knowledge update ID, rsi_knowledge_update update",
    "Change a memory, or give a passage triggers or a guard. ¦ 修改记忆，或为段落添加触发条件、守卫。",
    ID,
    *(arg.replace(hint=arg.hint and "") for arg in FIELD_ARGS),
    GUARD.replace(parts=[part.replace(hint="" if part.name in GUARD_FIELDS else None) for part in GUARD.parts]),
)
def run_update(call: Call) -> Reply:
    fields = given_fields(call)
    if not fields:
        raise UsageError("give something to change ¦ 请给出要修改的内容")
    with call.store.writing():
        return update_memory(call, call.store.get(call.text("id")), fields)


def update_memory(call: Call, old: Memory, fields: Json) -> Reply:
    store = call.store
    if old.type not in RULES and any(map(fields.get, GUARD_FIELDS)):
        fields = {"type": "convention", **fields}
    if old.is_passage and without(fields, *TRIGGER_FIELDS, *GUARD_PARTS, "type"):
        check_saved(old)
    new = checked(store, old.with_fields(**fields))
    if old.is_passage and new.guard:
        return guard_passage(call, new, fields)
    vet_memory(store, new)
    patch = memory_patch(store, [new])
    is_users_own = old.is_active and old.personal and "by" not in old.fields
    if call.by == AGENT and is_users_own and list(fields) == ["supersedes"]:
        apply_patch(store, patch, AGENT)  # this completes a save, whose reply asked what it replaces
        return memory_reply(new, to_approve=request_rest(call, store.get(new.id)))
    submit_one(call, patch.replace(hides=texts_at(fields, "supersedes")))
    return memory_reply(new, call.say("Changed {}. ¦ 已修改 {}。", new.label))


def guard_passage(call: Call, passage: Memory, given: Json) -> Reply:
    """Save a copy of a passage to carry its guard, since a rule file is never changed."""
    store = call.store
    folder = folder_of_rules(passage.path) if passage.scope else ""
    fields = without(given, "type")
    for name in ("paths", "deny_path", "require_change"):
        fields[name] = [glob_below(folder, glob) for glob in texts_at(given, name)]
    earlier = [each.id for each in store.saved(ACTIVE) if each.is_copy and each.content == passage.content]
    fields.update(source=passage.source, scope=passage.scope, passage_id=passage.id, cites=[], supersedes=earlier)
    status = ACTIVE if call.by == PERSON else PENDING
    copy = new_memory(store, passage.type, status, passage.title, passage.content, fields)
    vet_guard(store, copy)
    copy = save_memory(store, copy, call.by)
    to_approve = approval_request(call, activation(store, copy)) if status == PENDING else ""
    return memory_reply(copy, guard_in_words(store, copy), to_approve=to_approve)


def saved_memory(store: Store, key: str) -> Memory:
    return check_saved(store.get(key))


@operation(
    "rsi_knowledge_update triggers",
    "Give many rules their triggers.",
    Arg(OBJECTS, "rules", required=True, parts=(ID, *TRIGGER_ARGS)),
)
def run_triggers(call: Call) -> Reply:
    store = call.store
    rules = [checked(store, store.get(row["id"]).with_fields(**without(row, "id"))) for row in call.arguments["rules"]]
    for rule in rules:
        vet_memory(store, rule)
    if rules:
        submit_one(call, memory_patch(store, rules))
    return Reply({"updated": len(rules)})


@operation(
    "knowledge merge IDS, rsi_knowledge_update merge",
    "Merge memories into the fullest. ¦ 把几条记忆并入最完整的一条。",
    IDS,
    *TEXT_ARGS,
)
def run_merge(call: Call) -> Reply:
    store = call.store
    memories = [saved_memory(store, key) for key in call.texts("ids")]
    kept = max(memories, key=lambda each: (bool(each.guard), not each.personal, len(each.content)))
    others = [memory for memory in memories if memory.id != kept.id]
    if not others or any(not each.is_active for each in memories):
        raise Error("name two or more active memories ¦ 请给出至少两条已生效的记忆")
    merged = checked(store, merge_into(kept, others).with_fields(**given_fields(call)))
    vet_memory(store, merged)
    submit_one(call, memory_patch(store, [merged]).replace(kind="guard" if kept.guard else "memory"))
    return memory_reply(merged, call.say("Merged into {}. ¦ 已合并到 {}。", merged.label))


def merge_into(kept: Memory, others: list[Memory]) -> Memory:
    """Return the memory with the others' labels and triggers."""
    for other in others:
        if other.guard or (kept.personal and not other.personal):
            raise Error("this would lose a guard or the team's memory ¦ 这会丢失守卫或团队记忆")
        if other.personal == kept.personal:
            names = word_list("terms tags on_text on_command")
            kept = kept.with_fields(**{name: kept.fields.get(name, []) + other.fields.get(name, []) for name in names})
    return kept.with_fields(supersedes=[*kept.supersedes, *by_id(others)])


@operation("knowledge delete ID, rsi_knowledge_delete", "Retire a memory. ¦ 停用一条记忆。", ID)
def run_delete(call: Call) -> Reply:
    memory = saved_memory(call.store, call.text("id"))
    if memory.status == ARCHIVED:
        raise Error("{} is retired already ¦ {} 早已停用", memory.short_id)
    submit_one(call, memory_patch(call.store, [retired(memory)]))
    return memory_reply(retired(memory), call.say("Retired {}. ¦ 已停用 {}。", memory.label))


@reading(
    "knowledge search QUERY, rsi_knowledge_search",
    "Search active and pending memories. ¦ 搜索已生效和待审核的记忆。",
    Text("query", "the words to look for ¦ 要搜索的内容", required=True),
    Number("top_k", "how many (default: 5) ¦ 返回几条（默认 5）"),
)
def run_search(call: Call) -> Reply:
    count = min(call.arguments.get("top_k", 5), MOST_ROWS)
    hits = search(call.store, call.text("query"), count, (ACTIVE, PENDING))
    return memories_reply(call, [hit.memory for hit in hits], "content")


@reading("memory open ID, rsi_memory open", "Show a memory whole. ¦ 显示记忆的全文。", ID)
def run_open(call: Call) -> Reply:
    memory = call.store.get(call.text("id"))
    row = call.store.redact(memory.row("content", *memory.fields))
    front_matter = dump_yaml(without(row, "content", "path"))
    return Reply({"memory": row}, f"{memory.place}\n{front_matter}\n{row.get('content', '')}")


@reading("memory source ID, rsi_memory source", "Show a memory's source. ¦ 显示记忆的出处。", ID)
def run_source(call: Call) -> Reply:
    memory = call.store.get(call.text("id"))
    text = source_text(call.store, memory)
    return Reply({"source": memory.source, "text": text}, f"{memory.source}\n{text}")


def source_text(store: Store, memory: Memory) -> str:
    text = ""
    if memory.source.startswith(".rsi/sources/"):
        with suppress(Error, OSError):
            text = read_text(safe_join(store.path("sources"), memory.source.removeprefix(".rsi/sources/")))
    return "" if is_takeover(text) else both_ends(store.redact(text), 4000)


@reading("knowledge list, rsi_memory index", "List the saved memories. ¦ 列出已保存的记忆。")
def run_list(call: Call) -> Reply:
    return memories_reply(call, call.store.saved(ACTIVE, PENDING), "personal")


@reading("memory reindex, rsi_memory reindex", "Read every file again. ¦ 重新读取全部文件。")
def run_reindex(call: Call) -> Reply:
    store = call.store
    store.index.safely(lambda: store.index.db.executescript("delete from files; delete from facts"))
    store.refresh()
    if store.repo.settings["embedding.endpoint"]:
        cosines(store, "index", HOUR)
    problems = [*store.problems().values(), *texts_at(store.index.fact("embedding failure"), "error")]
    count = len(store.saved())
    lines = [call.say("Read {:memory|memories}. ¦ 已读取 {} 条记忆。", count), *problems]
    return Reply({"total": count, "problems": problems}, "\n".join(lines), bool(problems))


def shared_form(memory: Memory) -> Memory:
    """Return a memory as the team gets it. The user's own words stay out of git."""
    return memory.with_fields(personal=None, said=None, by=None, review=None, retired=None).replace(status=ACTIVE)


def activation(store: Store, memory: Memory) -> Patch:
    """Return the patch that makes a candidate, or a retired memory, active."""
    origin = f"bootstrap {memory.source}" if "pack_id" in memory.fields else memory.source
    patch = memory_patch(store, [shared_form(memory).with_fields(personal=memory.personal)], origin or AGENT)
    return patch.replace(status=PENDING) if memory.status == PENDING else patch


def sharing(store: Store, memory: Memory) -> Patch:
    return memory_patch(store, [shared_form(memory)], memory.source).replace(kind="share")


def queue(store: Store) -> list[Patch]:
    """Return what waits for a person, the most valuable first: saved patches, and one for each candidate."""
    patches = waiting_patches(store)
    for memory in store.saved(PENDING):
        with suppress(Error):  # its file has just changed
            patches.append(activation(store, memory))
    return sorted(patches, key=lambda patch: list(KINDS).index(patch.kind))


def offers_to_share(store: Store) -> list[Patch]:
    """Return a patch for each memory that an agent saved for this user, until they decline it."""
    personal = store.index.select("path like '.rsi/memory/local/%' and status = ?", ACTIVE)
    patches = [sharing(store, each) for each in personal if each.source or "by" in each.fields]
    saved = load_patches(store, WAITING_FOLDER, DECIDED_FOLDER)
    closed = {patch.id for patch in saved if patch.status in (WAITING, REJECTED)}
    return [patch for patch in patches if patch.id not in closed]


def filtered(call: Call, patches: list[Patch]) -> list[Patch]:
    kind = memory_type(call.text("type")) or call.text("type")
    if kind not in ("", *TYPES, *KINDS):
        raise unknown_name(kind, [*TYPES, *KINDS])
    typed = [patch for patch in patches if kind in ("", patch.kind, *(each.type for each in memories_in(patch.after)))]
    return [patch for patch in typed if call.text("source") in patch.reason]


def chosen_patches(call: Call) -> list[Patch]:
    store = call.store
    waiting = queue(store)
    if call.flag("all"):
        return [patch for patch in filtered(call, waiting) if patch.status == PENDING]
    keys = call.texts("ids") + call.texts("id")
    if not keys:
        raise UsageError("give an id, or --all ¦ 请给出 id 或加上 --all")
    named = by_id(waiting + offers_to_share(store)) | {patch.subject: patch for patch in waiting}
    return list(by_id(named_patch(store, named, key) for key in keys).values())


def named_patch(store: Store, named: dict[str, Patch], key: str) -> Patch:
    """A memory's id stands for what waits on it, or brings it back from the archive."""
    if any(known.startswith(key.lower()) for known in named):
        return find_by_prefix(named, key)
    if (memory := store.get(key)).status != ARCHIVED:
        raise Error("{} is active already ¦ {} 已经生效", memory.short_id)
    return activation(store, memory)


def decision_reply(call: Call, patches: list[Patch]) -> Reply:
    return Reply({"processed": len(patches)}, patches_reply(call, patches).text if call.by == PERSON else "")


@reading("review, rsi_knowledge_review list", "List what waits. ¦ 列出待审核的内容。", *FILTERS)
def run_review(call: Call) -> Reply:
    store = call.store
    if call.by == AGENT:
        return patches_reply(call, filtered(call, queue(store)))
    since = as_number(store.load("state/review.json").get("at")) or 0
    decided = load_patches(store, DECIDED_FOLDER)
    unasked = [patch for patch in decided if patch.by != PERSON and patch.at >= since and needs_asking(patch)]
    if unasked:
        store.save("state/review.json", {"at": store.now})
    data = {}
    parts = []
    for key, heading, patches in (
        ("unasked", "Done without you; see `rsi review undo` ¦ 未经你确认的改动，可用 `rsi review undo` 撤销", unasked),
        ("personal", "To share one: `rsi review share ID` ¦ 共享给团队：`rsi review share ID`", offers_to_share(store)),
        (
            "items",
            "To decide: `rsi review approve ID`, or reject ¦ 审核：`rsi review approve ID` 或 reject",
            queue(store),
        ),
    ):
        listed = patches_reply(call, filtered(call, patches), key)
        data.update(listed.data)
        if listed.data[key]:
            parts.append(f"{call.say(heading)}\n{listed.text}")
    return Reply(data, "\n\n".join(parts) or call.say("Nothing waits for review. ¦ 没有待审核的内容。"))


@operation("review approve [IDS], rsi_knowledge_review approve", "Approve what waits. ¦ 批准。", *SELECTION)
def run_approve(call: Call) -> Reply:
    return approve_patches(call, chosen_patches(call))


def approve_patches(call: Call, patches: list[Patch]) -> Reply:
    store = call.store
    for memory in store.find(patch.subject for patch in patches):
        if not memory.is_active:
            check_approvable(store, memory)
    return decision_reply(call, submit(call, patches, [unasked_form(store, patch) for patch in patches]))


def unasked_form(store: Store, patch: Patch) -> Patch:
    """What an agent approves alone is personal, unless it was learned from tracked files."""
    for memory in store.find([patch.subject]):
        if not store.is_settled(f"tracked {memory.fields.get('pack_id')}"):
            return activation(store, memory.with_fields(personal=True))
    return patch


def check_approvable(store: Store, memory: Memory) -> None:
    settings = store.repo.settings
    check_harmless(memory)
    if settings["dedup.block_on_promote"]:
        for other in nearest(store, memory):
            likeness = overlap(key_terms(other.content), key_terms(memory.content))
            if other.id not in memory.supersedes and likeness >= settings["dedup.overlap_threshold"]:
                raise Error("{} is much like {} ¦ {} 与 {} 内容相近", memory.short_id, other.label)


def reject_patch(call: Call, patch: Patch) -> Patch:
    """Say no to a patch. A candidate goes to the archive, so that it is not learned again."""
    store = call.store
    if patch.status == PENDING:
        return apply_patch(store, memory_patch(store, [retired(store.get(patch.subject))]), call.by)
    return save_patch(store, patch, REJECTED, call.by)


@operation("review reject [IDS], rsi_knowledge_review reject", "Reject what waits. ¦ 拒绝。", *SELECTION)
def run_reject(call: Call) -> Reply:
    return decision_reply(call, [reject_patch(call, patch) for patch in chosen_patches(call)])


@operation("review share IDS", "Share personal memories with the team. ¦ 把个人记忆共享给团队。", IDS)
def run_share(call: Call) -> Reply:
    store = call.store
    subjects = {patch.id: patch.subject for patch in offers_to_share(store) + queue(store)}
    memories = [saved_memory(store, subjects.get(key, key)) for key in call.texts("ids")]
    for memory in memories:
        if memory.is_active and not memory.personal:
            raise Error("{} is the team's already ¦ {} 已经是团队记忆", memory.short_id)
    return approve_patches(call, [sharing(store, memory) for memory in memories])


@operation("review undo", "Take the last decision back; again, the one before. ¦ 撤销上一次决定；可连续撤销。")
def run_undo(call: Call) -> Reply:
    return patches_reply(call, undo_last(call.store, *without(KINDS, "call")))


@operation("review walk", "Review one by one, with a key for each. ¦ 逐条审核，单键操作。", *FILTERS)
def run_walk(call: Call) -> Reply:
    store = call.store
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise UsageError("this needs a terminal; use `rsi review` ¦ 此命令需要终端，请改用 `rsi review`")
    skipped: set[str] = set()
    while left := [each for each in filtered(call, queue(store) + offers_to_share(store)) if each.id not in skipped]:
        show(call.say("\n{} left\n{} ¦ \n还剩 {} 条\n{}", len(left), review_card(call, left[0])))
        key = read_key(
            call.say(
                "[a] approve  [s] share  [r] reject  [space] skip  [u] undo  [q] quit > ¦ "
                "[a] 批准  [s] 共享  [r] 拒绝  [空格] 跳过  [u] 撤销  [q] 退出 >"
            )
        )
        if key in ("q", "", "\x04"):  # the last is Ctrl-D
            break
        if key == " ":
            skipped.add(left[0].id)
        store.request = new_id()  # so that each key is undone by itself
        try:
            check_unedited(store, left[0])
            take_key(call, key, left[0])
        except Error as error:
            show(call.say("{}", error))
        store.refresh()
    return Reply({}, call.say("{:item waits|items wait} for review. ¦ 还有 {} 项待审核。", len(queue(store))))


def review_card(call: Call, patch: Patch) -> str:
    lines = [patches_reply(call, [patch]).text]
    for memory in call.store.find([patch.subject]):
        lines += [memory.place, memory.source, *source_text(call.store, memory).strip().split("\n")[-8:]]
        lines += [call.say("Similar: {} ¦ 相似：{}", other.label) for other in nearest(call.store, memory)]
    return "\n  ".join(filter(None, lines))


def take_key(call: Call, key: str, patch: Patch) -> None:
    """Act on a key. A personal memory is shared with s, kept as it is with a, and retired with r."""
    approving, rejecting = ("s", "a") if patch.kind == "share" else ("a", "r")
    if key == approving:
        approve_patches(call, [patch])
    elif key == rejecting:
        reject_patch(call, patch)
    elif key == "r":
        submit_one(call, memory_patch(call.store, [retired(call.store.get(patch.subject))]))
    elif key == "u":
        show(run_undo.run(call).text)


def read_key(prompt: str) -> str:
    if sys.platform == "win32":
        import msvcrt

        print(prompt, end=" ", flush=True)
        key = msvcrt.getwch()
    else:
        import termios
        import tty

        before = termios.tcgetattr(sys.stdin)
        try:
            tty.setcbreak(sys.stdin)
            print(prompt, end=" ", flush=True)
            key = os.read(sys.stdin.fileno(), 64).decode(errors="replace")
        finally:
            termios.tcsetattr(sys.stdin, termios.TCSANOW, before)
    print()
    return key.lower()


@operation("init", "Write the user's settings file. ¦ 创建个人配置文件。")
def run_init(call: Call) -> Reply:
    path = user_file("config.yaml")
    values = DEFAULTS | {
        "lang": "en",
        "embedding.endpoint": "http://localhost:11434/v1",
        "embedding.api_key": "env:MY_KEY",
    }
    write_missing(path, "".join(f"# {line}\n" for line in dump_yaml(values).splitlines()))
    return Reply({"path": path}, path)


@operation("wipe", "Empty the store, into a backup. ¦ 备份并清空记忆库。", Flag("yes", "go ahead ¦ 确认执行"))
def run_wipe(call: Call) -> Reply:
    from shutil import copytree, ignore_patterns, rmtree

    store = call.store
    repo = store.repo
    if not call.flag("yes"):
        raise UsageError("this empties the store; to go ahead, add --yes ¦ 这会清空记忆库；确认请加 --yes")
    backup = repo.path(f"backup/wipe-{slug(iso_time(store.now))}-{new_id()[:4]}")
    names = PRIVATE_MEMORY + word_list("memory triggers logs archive audit sources state")
    with store.writing():
        store.close()
        store.index.path = ":memory:"
        for name in names:
            if isdir(folder := repo.path(name)):
                copytree(folder, f"{backup}/{name}", symlinks=True, ignore=ignore_patterns("lock"), dirs_exist_ok=True)
        if repo.top:
            for private in (True, False):
                rmtree(Spares(repo).folder(private), ignore_errors=True)
        for name in word_list("MEMORY.md bootstrap_report.md manifest.json"):
            remove_file(repo.path(name))
        for name in ("cache", *names):
            rmtree(repo.path(name), ignore_errors=True)  # Windows keeps the lock, which is in use
    store.note_change("memory/prohibitions/")  # so that the hosts' files follow
    message = "Wiped. To undo, copy this folder's contents into .rsi/: {} ¦ 已清空。如需恢复，请把此目录的内容复制回 .rsi/：{}"
    return Reply({"backup": backup}, call.say(message, backup))


@operation(
    "restore",
    "Bring back the memories that `git clean` removed. ¦ 找回被 `git clean` 删除的记忆。",
    Flag("discard", "drop them for good instead ¦ 改为彻底丢弃"),
)
def run_restore(call: Call) -> Reply:
    store = call.store
    restored = []
    with store.writing():
        for name, copy in Spares(store.repo).lost().items():
            held = memories_in({name: read_exact(copy)}) if name.endswith(".md") else []
            if not call.flag("discard") and not store.find(by_id(held)):
                copy_file(copy, store.path(name))
                restored.append(name)
            os.remove(copy)
        store.note_change(*restored)
        store.refresh()
    return Reply({"restored": restored}, call.say("Restored {:file|files}. ¦ 已找回 {} 个文件。", len(restored)))


# === Findings: conflicts, duplicates, disputes, stale sources and links

FINDINGS = {
    "conflict": "in conflict ¦ 存在冲突",
    "similar": "a duplicate or a conflict ¦ 可能重复或冲突",
    "incorrect": "disputed by feedback ¦ 反馈称有误",
    "stale_source": "stale ¦ 已过时",
}
PAIR_KINDS = ("conflict", "similar")
ORDER_WORD = r"(?i)\b(?:use|always|must|should|prefer|please)\b|一律|统一|必须|应该|总是|[使采]?用|请"
FINDING_ARGS = (ID, Text("archive", "the memory to retire, if any ¦ 要停用的记忆，可不填", "Memory to retire"))


class Finding(Record):
    """Something to judge. It is computed when asked for, so it is right in a fresh clone."""

    kind: str
    memories: list[Memory]
    evidence: Strings = ()


def stances(text: str) -> set[tuple[bool, str]]:
    """Return for each sentence whether it forbids, and its other words."""
    return {
        (bool(re.search(NEGATION, sentence)), words)
        for sentence in split_sentences(text[:600])
        if (words := normalize(erase(ORDER_WORD, erase(NEGATION, sentence))))
    }


def opposes(first: str, second: str) -> bool:
    return bool({(not forbids, words) for forbids, words in stances(first)} & stances(second))


def likely_pairs(terms: list[Terms]) -> Iterator[tuple[int, int]]:
    """Pair each text with up to 40 that hold one of its two rarest shared terms, which keeps a scan linear."""
    holders = defaultdict(list)
    for number, held in enumerate(terms):
        for term in held:
            holders[term].append(number)
    for number, held in enumerate(terms):
        shared = sorted((holders[term] for term in sorted(held) if len(holders[term]) > 1), key=len)
        for others in shared[:2]:
            yield from ((other, number) for other in others[:40] if other != number)


def pair_findings(store: Store, memories: list[Memory]) -> Iterator[Finding]:
    threshold = store.repo.settings["dedup.overlap_threshold"]
    terms = [key_terms(memory.content[:600]) for memory in memories]
    for one, other in likely_pairs(terms):
        first, second = memories[one], memories[other]
        share = overlap(terms[one], terms[other])
        if share < 0.2 or first.path == second.path or first.scope + first.paths != second.scope + second.paths:
            continue
        if {first.type, second.type} <= set(RULES) and opposes(first.content, second.content):
            yield Finding("conflict", [first, second])
        elif share >= threshold and not (first.is_passage and second.is_passage):
            yield Finding("similar", [first, second])


def open_complaints(store: Store) -> dict[str, list[LogEntry]]:
    """Return each memory's complaints of the last two weeks."""
    since = store.now - 14 * DAY
    edited = {key: each.ts for each in store.log.entries(since, "patch") if each.action == APPLIED for key in each.ids}
    complaints = defaultdict(list)
    for entry in store.log.feedback(since):
        for key in entry.about:
            if entry.verdict < 0 and entry.comment and entry.ts > edited.get(key, ""):
                complaints[key].append(entry)
    return complaints


def memory_findings(store: Store, settled: Json) -> Iterator[Finding]:
    """One complaint that says a memory's opposite disputes it, as do any three."""
    complaints = open_complaints(store)
    for memory in store.saved(ACTIVE):
        for other in store.find(texts_at(memory.fields, "conflicts")):
            if other.is_active:
                yield Finding("conflict", [memory, other])
        answered = as_text(settled.get(finding_id("incorrect", [memory])))
        comments = [entry.comment for entry in complaints[memory.id] if entry.ts > answered]
        if len(comments) >= 3 or any(opposes(comment, memory.content) for comment in comments):
            yield Finding("incorrect", [memory], [each for each in comments if not is_takeover(each)])
        if reason := staleness(store, memory) or lost_paths(store, memory):
            yield Finding("stale_source", [memory], [store.say("{}", reason)])


def lost_paths(store: Store, memory: Memory) -> Error | None:
    is_scoped = memory.guard and not memory.guard.deny_command and memory.paths and store.repo.top
    if is_scoped and not any(map(partial(in_scope, store.follow(memory.paths)), store.tracked_files)):
        return Error("no file matches its guard's {} ¦ 没有文件匹配其守卫的 {}", ", ".join(memory.paths))
    return None


def open_findings(store: Store) -> dict[str, Finding]:
    """Return the unsettled findings by id."""
    settled = store.load(SETTLED_FILE)
    found = chain(pair_findings(store, store.live("1")), memory_findings(store, settled))
    keyed = ((finding_id(each.kind, each.memories), each) for each in found)
    return {key: each for key, each in keyed if key not in settled or each.kind == "incorrect"}


def findings_reply(call: Call, kinds: Strings, problems: Strings = ()) -> Reply:
    rows = []
    lines = list(problems)
    for kind, (key, finding) in product(kinds, open_findings(call.store).items()):
        if finding.kind == kind:
            memories = [each.row("brief") for each in finding.memories]
            rows.append({"id": key, "kind": kind, "memories": memories, "evidence": finding.evidence})
            labels = [f"{each.label} {each.place}" for each in finding.memories]
            lines.append("\n  ".join([f"{key}  {call.say(FINDINGS[kind])}", *labels, *finding.evidence]))
    data = {"total": len(rows), "findings": rows if call.by == PERSON else rows[:20], "problems": problems}
    return Reply(data, "\n".join(lines) or call.say("Nothing was found. ¦ 没有发现问题。"), bool(lines))


@reading("conflicts, rsi_conflicts list", "List conflicts and duplicates. ¦ 列出冲突或重复的记忆。")
def run_conflicts(call: Call) -> Reply:
    return findings_reply(call, PAIR_KINDS)


@reading("health, rsi_memory_health scan", "List disputed and stale memories. ¦ 列出有争议或过时的记忆。")
def run_health(call: Call) -> Reply:
    return findings_reply(call, ("incorrect", "stale_source"), list(call.store.problems().values()))


@operation("conflicts resolve ID, rsi_conflicts resolve", "Settle a conflict. ¦ 处理冲突。", *FINDING_ARGS)
def run_resolve(call: Call) -> Reply:
    store = call.store
    finding = find_by_prefix(open_findings(store), call.text("id"))
    key = finding_id(finding.kind, finding.memories)
    if call.text("archive"):
        loser = check_saved(find_by_prefix(by_id(finding.memories), call.text("archive")))
        submit_one(call, memory_patch(store, [retired(loser)]))
    else:
        store.settle(key)
    return Reply({"id": key}, call.say("Settled {}. ¦ 已处理 {}。", key))


operation("health resolve ID, rsi_memory_health resolve", "Settle a finding. ¦ 处理记忆的问题。", *FINDING_ARGS)(
    run_resolve.run
)


def find_links(store: Store) -> Iterator[tuple[Memory, str, Memory]]:
    for memory, kind in product(store.saved(ACTIVE), ("supersedes", "refs", "conflicts")):
        for other in store.find(texts_at(memory.fields, kind)):
            yield memory, kind, other


@reading("rsi_memory graph", "Draw the links, as Mermaid.")
def run_graph(call: Call) -> Reply:
    def node(memory: Memory) -> str:
        label = re.sub(r"[^\w ]", lambda sign: f"#{ord(sign[0])};", memory.label)
        return f'm{checksum(memory.id)}["{label}"]'

    lines = [f"{node(start)} -->|{kind}| {node(end)}" for start, kind, end in find_links(call.store)]
    return Reply({"mermaid": "\n  ".join(["graph LR", *lines[:200]])})


@reading("rsi_explore", "Browse memories by domain.", Text("path"))
def run_explore(call: Call) -> Reply:
    path = [name for name in call.text("path").lower().split("/") if name]
    below = []
    children: Counter[str] = Counter()
    for memory in call.store.live("1"):
        place = (memory.domain or (memory.path if memory.is_passage else "general")).lower().split("/")
        if place[: len(path)] == path:
            below.append(memory)
            if len(place) > len(path):
                children["/".join(place[: len(path) + 1])] += 1
    rows = [{"path": name, "total": count} for name, count in children.most_common(MOST_ROWS)]
    details = domain_rows(call.store, below[:MOST_ROWS]) if path else {}
    return Reply({"total": len(below), "children": rows, **details})


def domain_rows(store: Store, memories: list[Memory]) -> Json:
    ids = set(by_id(memories))
    links = [(start, end) for start, _, end in find_links(store) if ids & {start.id, end.id}]
    pairs = [each.memories for each in open_findings(store).values() if each.kind == "conflict"]
    return {
        "items": [memory.row("brief") for memory in memories],
        "related": [(end if start.id in ids else start).row() for start, end in links],
        "conflicts": [memory.row() for pair in pairs if ids & set(by_id(pair)) for memory in pair],
    }


# === Learning: rules in a user's words, lessons, and the project's documents

HOST_TEXT = (  # what hosts, and we, put into a user's message
    r"(?s)<(rsi-memory|hook_\w+|system[-_]\w+|task-notification|(?:local-)?command-\w+|bash-\w+|\w+_context|ide_\w+|user_shell_command)\b"
    r".*?(?:</\1>|\Z)|\A.*## My request for Codex:|\A.*?<user_query>|</user_query>.*|\[(?:Image|Pasted text) #\d+[^\]]*\]"
    r"|\A\s*(?:\[Request interrupted|# AGENTS\.md|Stop hook feedback|This session is being continued).*"
)
PASTED = (  # code, quotes, our own lines, and the lines of a log
    r"(?ms)(```|~~~).*?(?:\1|\Z)|^(?:>|\$ |- \[\w+ [\da-f]{8}\]| {4}|\t|\W*(?:WARN\w*|ERROR|INFO|DEBUG|FATAL|\d{4}-\d\d-\d\d|\d\d:\d\d)\b)[^\n]*"
)
REMEMBER = (  # the rule ends at a blank line, unless a colon, a list or code carries it on
    r"(?is)\s*(?:(?:ok|also|and|btw|对了|另外)[,，]? ?)?(?:please |请你?)?(?:帮我)?(?:remember|keep in mind|记住|记一下)(?: this)? *[:：]"
    r"\s*(.+?)(?:(?<![:：\s]) *\r?\n\r?\n(?![-*`\d\s])|\Z)"
)
NO_RULE = (  # a question, a limit on the task at hand, or a report
    r"[?？吗呢么]\W{0,3}$|^(?:why|how|what|where|which|who|is|are|does|did|can|could|would|should) (?!not\b)|为什么|怎么|是不是|能不能"
    r"|\b(?:for now|right now|yet|this time|today|for this|this (?:one|task|change|pr|bug)|never ?mind|until)\b|暂时|先[不别]|[这本]次|刚才|今天"
    r"|\b(?:it|that|this|they) (?:\w+ )?(?:(?:does|did)n'?t|never|always|keeps)\b|\b(?:is|are|was|has|still) (?:never|always)\b|\berror:|报错"
)
TASK_WORDING = (  # a task, or how a feature should behave
    r"^(?:please )?(?:now(?! on)|just|fix|add|create|implement|change|move|remove)\b|\b(?:this|that|these|it|them|anything)\W{0,3}$"
    r"|帮我|一下|现在(?![开起])|这里|\b(?:user|button|screen|page|click|display|show|visible|icon|menu)|用户|按钮|页面|点击|显示|界面|图标"
)
CLAUSE = r"(?:^\W*|[,:;] |\b(?:please|and|but|also|so|you|we|should|must) )"
LASTING = (  # words that make an order hold beyond this task, and a ban on a named tool
    rf"{CLAUSE}(?:always|never)\b|\b(?:don'?t|not) ever\b|^(?:please )?(?:do not|don'?t) use\b|\bwe(?:'ve| have)? (?:decided|switched|migrated)\b"
    r"|\b(?:from now on|going forward|in (?:the )?future|in this (?:repo|project|codebase))"
    r"|^.{0,6}(?:以后|今后)|从现在|本项目|本仓库|一律|永远|始终|禁止|严禁|务必|(?:不要?|别)使?用 ?[a-z@]"
)
PREFERENCE = (  # an order or a choice that may or may not last
    rf"{CLAUSE}(?:do not|don'?t|stop \w+ing|avoid|use|prefer)\b|\b(?:i|we)(?:'re|'ve| are| have)? (?:prefer|using|chose)\b"
    r"|不要|不得|不许|不准|必须|别[用碰动改]|[请改采只都]用|统一|习惯|决定"
)
REMEDY = r"(?i)(?:just |please )?(?:use|prefer|instead|because|otherwise|it|they|we)\b|[请改要都只]?(?:使?用|换成)|因为|否则|不然"
RULE_TOKENS = 45  # a longer sentence is seldom just a rule


class Candidate(Record):
    """Words that may be a rule. A `sure` one is kept for review."""

    type: str
    text: str
    sure: bool


def own_words(message: str) -> str:
    return re.sub(HOST_TEXT, " ", message).strip()


def extract(message: str) -> list[Candidate]:
    """Return the sentences of a person's message that may be standing rules, each with its remedy or its reason."""
    text = own_words(message)
    if told := re.match(REMEMBER, text):
        return [Candidate(rule_type(told[1]), told[1], True)]
    found: list[Candidate] = []
    follows_rule = False
    for sentence in split_sentences(erase(PASTED, both_ends(text, 4000).replace("’", "'"))):
        unquoted = re.sub(r'"[^"]*"|“[^”]*”', "_", sentence.lower())
        if re.search(NO_RULE, unquoted):
            follows_rule = False
        elif follows_rule and re.match(REMEDY, sentence):
            found[-1].text += sentence if has_chinese(sentence[0]) else f" {sentence}"
        elif follows_rule := bool(re.search(f"{LASTING}|{PREFERENCE}", unquoted)) and len(key_terms(sentence)) > 1:
            words = erase(r"(?i)^(?:[-*] |(?:no|ok|also|and|btw|不对|不|另外|对了)[,，]\s*)+", sentence)
            found.append(Candidate(rule_type(words), words, is_lasting(unquoted)))
    return found


def is_lasting(sentence: str) -> bool:
    is_task = re.search(TASK_WORDING, sentence) or estimate_tokens(sentence) > RULE_TOKENS
    return not is_task and bool(re.search(LASTING, sentence))


def nominate_rules(store: Store, message: str) -> list[Memory]:
    sure = [each for each in extract(store.redact(message)) if each.sure and not is_takeover(each.text)]
    memories = [new_memory(store, each.type, PENDING, "", each.text[:MAX_CONTENT], {}) for each in sure]
    return [saved for each in memories if (saved := nominate(store, each, f"User: {each.content}"))]


CONSENT = Flag("consent", "read your earlier chats in this repository ¦ 同意读取你在本仓库的历史对话")


@operation("learn history", "Find rules in your earlier chats. ¦ 从你的历史对话中找出规则。", CONSENT)
def run_history(call: Call) -> Reply:
    from glob import escape, glob

    if not call.flag("consent"):
        raise UsageError("add --consent to have your chats read ¦ 同意读取历史对话请加 --consent")
    found = []
    for host in HOST_ROWS:
        if host.said:
            for path in sorted(glob(join(escape(host.user_path("")), host.transcripts))):
                for row in transcript_rows(call.repo, path):
                    found += nominate_rules(call.store, host.said(row))
    return memories_reply(call, found)


def transcript_rows(repo: Repo, path: str) -> Iterator[Json]:
    with open_file(path) as file:
        rows = (as_dict(parse_json(line)) for line in file)
        for row in rows:
            if folder := as_text(row.get("cwd") or dig(row, "payload", "cwd")):
                if repo.relative(realpath(folder)) is not None:
                    yield from chain([row], rows)
                return


ERROR_WORDS = r"(?i)err|exception|fail|not found|no such|no module|denied|refused|cannot|invalid|timed? ?out|already|错误|失败|异常|无法|(?-i:\bE[A-Z]{4})"


def letters_of(text: str) -> str:
    return erase(r"[\W\d_]+", text.lower())


def errors_of(lesson: Memory) -> list[str]:
    """Return the letters of a lesson's error: its signature, or else what it quotes that reads like one."""
    quoted = [text for text in re.findall(r'`.+?`|".+?"|“.+?”', lesson.statement) if re.search(ERROR_WORDS, text)]
    return list(map(letters_of, texts_at(lesson.fields, "error_signature") or quoted))


def lessons_for(store: Store, output: str) -> list[Memory]:
    """Return at most two lessons whose error is in the output, whatever its numbers."""
    lessons = store.live("rank in (?, ?) and line = 0", *map(TYPES.index, LESSONS))
    printed = letters_of(both_ends(output, 20_000)) if lessons else ""
    return [each for each in lessons if any(len(error) > 3 and error in printed for error in errors_of(each))][:2]


ROUND_FILE = "state/round.json"  # the packs that "learn this project" is working through
ROUND_TOKENS = 15_000
PACK_TOKENS = 2500
PACK_OVERHEAD = 350  # tokens of a pack's task, and of the replies around it
MAX_DOCUMENTS = 8
ORDER_SPACING = 100  # tokens; with an order this often, a document counts as a guide
MAX_CANDIDATES = 60  # from one run of the local judge
FIRM_ORDER = r"(?i)\b(?:must|always|never|do not|don['’]t)\b|必须|务必|一律|禁止|严禁|不得|不要|不允许"
GUIDE_NAME = r"(?i)contribut|develop|guideline|convention|style|standard|workflow|规范|约定|贡献|开发"
SETUP_FILE = r"README\.md|package\.json|pyproject\.toml|Makefile|justfile|Cargo\.toml|go\.mod|\.github/workflows/(?:ci|test)\w*\.ya?ml"
RULES_TASK = (
    "These rules are memory already. Call rsi_knowledge_update once, with action triggers and rules [{{id, paths, on_text, on_command{}}}], for those "
    "that an edit or a command would give away. Pick text that shows the mistake, not what most changes hold. Give a firm order a guard if a "
    "program can check it: see rsi_learn guards. Then call pack_done. ¦ "
    "这些规则已是记忆。请为能从编辑或命令看出的规则调用一次 rsi_knowledge_update：action 为 triggers，rules 为 [{{id, paths, on_text, on_command{}}}]。"
    "请选能暴露错误的文本，不要选多数改动都有的。程序能检查的硬性规则请加守卫，写法见 rsi_learn guards。最后调用 pack_done。"
)
DOCUMENT_TASK = (
    "Save what an agent would get wrong without this, and no rule file says: a few short memories with rsi_knowledge_add, each with pack_id, "
    "domain and triggers. Copy commands exactly, and guess none. Then call pack_done. ¦ "
    "把智能体不知道就会出错、而规则文件又没写的内容，用 rsi_knowledge_add 存成几条简短的记忆，每条带上 pack_id、domain 和触发条件。"
    "命令请照抄，不要猜。最后调用 pack_done。"
)


class Pack(Record):
    """One short reading for the host's model: the rules of a rule file, or excerpts from any other source."""

    source: str
    items: dict[str, str]  # each text, by its passage's id or else its checksum
    has_rules: bool = False

    @property
    def id(self) -> str:
        return derived_id(self.source, self.items)[:8]


def rules_to_read(store: Store) -> Iterator[Pack]:
    """Yield the rules of each rule file. The guides that those point to come first, as no host loads them."""
    linked_from = store.index.fact("rule files")
    for path in sorted(linked_from, key=lambda path: (not linked_from[path], path.count("/"))):
        if not (re.fullmatch(r"\.\w+rules", path) and "AGENTS.md" in linked_from):  # which is the newer
            rules = [each for each in store.live("path = ?", path) if each.type in RULES]
            if linked_from[path] and len(rules) > 20:  # much of a long guide is for people
                rules = [each for each in rules if gives_order(each.content)]
            yield Pack(
                path, {each.short_id: f"[{each.short_id}] {one_line(each.statement, 600)}" for each in rules}, True
            )


def documents_with_orders(store: Store) -> dict[str, list[Passage]]:
    """Return the passages of the documents that give most orders, but of no rule file."""
    ranked = []
    for name in set(store.repo.list_files("*.md", "*.mdx", "*.rst")) - set(store.index.fact("rule files")):
        with suppress(Error, OSError):
            text = read_rule_file(store.repo, name).text
            orders = len(re.findall(FIRM_ORDER, text))
            # A deeper document serves one folder.
            is_dense = name.count("/") < 2 and estimate_tokens(text) < orders * ORDER_SPACING
            is_wanted = is_dense or re.search(GUIDE_NAME, name)
            if orders and is_wanted and not re.search(FOREIGN_FILE, name) and not re.search(NO_GUIDE, name):
                ranked.append((len(text) / orders**2, name, text))
    return {name: split_passages(text) for _, name, text in sorted(ranked)[:MAX_DOCUMENTS]}


def excerpts_to_read(store: Store) -> Iterator[tuple[str, list[str]]]:
    for name, passages in documents_with_orders(store).items():
        texts = [one_line(": ".join(as_texts([*each.headings[-1:], each.lead, each.text])), 600) for each in passages]
        yield name, texts if "contribut" in name.lower() else list(filter(gives_order, texts))
    for name in store.tracked_files:
        with suppress(Error, OSError):
            if re.fullmatch(SETUP_FILE, name):
                yield name, [both_ends(read_text(store.repo.file(name)), 4000)]
    reverts = store.repo.git_names("log -8 -i --grep=^revert", "--format=commit:%h %B")
    yield "git log", [one_line(message, 500) for message in reverts]


def plan_round(store: Store) -> list[Pack]:
    """Return as much of what is unread as one round holds. Each source gets a pack before any gets a second."""
    sources = list(rules_to_read(store))
    for name, texts in excerpts_to_read(store):
        sources.append(Pack(name, {checksum(text): text for text in store.redact(texts) if not is_takeover(text)}))
    settled = store.load(SETTLED_FILE)
    turns: dict[int, list[Pack]] = defaultdict(list)
    for source in sources:
        packs: dict[int, Pack] = {}
        size = 0
        for key, text in source.items.items():
            if f"read {key}" not in settled:
                size += estimate_tokens(text)
                packs.setdefault(size // PACK_TOKENS, source.replace(items={})).items[key] = text
        for turn, pack in packs.items():
            turns[turn].append(pack)
    chosen = []
    left = ROUND_TOKENS
    for pack in chain(*turns.values()):
        cost = estimate_tokens(to_json(list(pack.items.values()))) + PACK_OVERHEAD
        if cost <= left:
            chosen.append(pack)
            left -= cost
    return chosen


def round_packs(store: Store) -> dict[str, Pack]:
    return {key: Pack(**row) for key, row in store.load(ROUND_FILE).items()}


def round_reply(call: Call, packs: Iterable[Pack]) -> Reply:
    settled = call.store.load(SETTLED_FILE)
    unread = [pack for pack in packs if any(f"read {key}" not in settled for key in pack.items)]
    message = "Read each pack with pack_open, and do as it says. ¦ 请用 pack_open 逐个打开阅读包，并按其中的说明处理。"
    if not unread:
        message = (
            "This round is done. Tell the user what was learned, and that saved memories wait for their approval. ¦ "
            "本轮已读完。请告诉用户学到了什么，并说明保存的记忆要经批准才生效。"
        )
    advice = (
        '{:pack|packs} to read. Tell your agent: "learn this project". ¦ 有 {} 个阅读包。请对智能体说“学习这个项目”。'
    )
    rows = [{"id": pack.id, "source": pack.source} for pack in unread]
    return Reply({"packs": rows, "next": call.say(message)}, call.say(advice, len(rows)))


def write_bootstrap_report(store: Store) -> None:
    by_domain: dict[str, str] = defaultdict(str)
    for memory in store.index.select("status != ?", ARCHIVED):
        is_enriched = memory.is_passage and memory.fields.keys() & TRIGGER_FIELDS
        if is_enriched or memory.is_copy or "pack_id" in memory.fields:
            by_domain[memory.domain or memory.source_file or memory.type] += f"- {memory.label}\n"
    sections = [f"## {one_line(domain)}\n\n{lines}\n" for domain, lines in sorted(by_domain.items())]
    write_file(
        store.path("bootstrap_report.md"), store.say("# What was learned\n\n{} ¦ # 学习报告\n\n{}", "".join(sections))
    )


@operation("rsi_learn pack_list", "List this round's unread packs.")
def run_pack_list(call: Call) -> Reply:
    packs = round_packs(call.store)
    return round_reply(call, packs.values()) if packs else run_round.run(call)


@operation("rsi_learn bootstrap", "Begin a round of reading.")
def run_round(call: Call) -> Reply:
    store = call.store
    packs = plan_round(store)
    if not call.flag("dry_run"):
        store.save(ROUND_FILE, {pack.id: pack.as_json() for pack in packs})
        tracked = {"git log", *call.repo.git_names("ls-files")}
        store.settle(*(f"tracked {pack.id}" for pack in packs if pack.source in tracked))
    return round_reply(call, packs)


@operation("rsi_learn relearn", "Read everything again.")
def run_relearn(call: Call) -> Reply:
    with call.store.writing():
        settled = call.store.load(SETTLED_FILE)
        call.repo.save(SETTLED_FILE, {key: settled[key] for key in settled if not key.startswith("read ")})
    return run_round.run(call)


@operation("rsi_learn pack_open", "Read a pack.", ID)
def run_pack_open(call: Call) -> Reply:
    store = call.store
    pack = find_by_prefix(round_packs(store), call.text("id"))
    texts = [text for key, text in pack.items.items() if not pack.has_rules or store.find([key])]
    has_hooks = repo_hosts(store.repo) or call.conversations
    terms = "" if has_hooks else call.say(", terms (a few requests that need it) ¦ , terms（几种用得上它的请求）")
    task = call.say(RULES_TASK if pack.has_rules else DOCUMENT_TASK, terms)
    return Reply({"source": pack.source, "task": task, "text": "\n".join(texts)})


@operation("rsi_learn pack_done", "Finish a pack.", ID)
def run_pack_done(call: Call) -> Reply:
    packs = round_packs(call.store)
    call.store.settle(*(f"read {key}" for key in find_by_prefix(packs, call.text("id")).items))
    write_bootstrap_report(call.store)
    left = round_reply(call, packs.values()).data
    return Reply({**left, "packs": left["packs"][:1]})


@reading("rsi_learn guards", "Say how to write a guard.")
def run_guard_help(call: Call) -> Reply:
    return Reply({"text": GUARD_HELP})


@operation(
    "rsi_learn teach_catch",
    "Note a failure whose fix is not known yet.",
    Arg(VALUE, "trigger", "", "What failed", required=True),
)
def run_teach_catch(call: Call) -> Reply:
    identity = new_id()[:8]
    call.repo.save(f"sources/{identity}.md", call.store.redact(call.arguments))
    return Reply({"id": identity})


LESSON_PARTS = [Text(name, required=True) for name in ("error_signature", "wrong_action", "correct_fix")]


@operation(
    "rsi_learn teach_record",
    "Save a lesson.",
    Arg(OBJECT, "lesson", required=True, parts=LESSON_PARTS),
    ID.replace(required=False),
)
def run_teach_record(call: Call) -> Reply:
    """Save it through rsi_knowledge_add, so that it lands as all that an agent writes does."""
    error, wrong, fix = (call.arguments["lesson"][part.name] for part in LESSON_PARTS)
    content = call.say("{}\nWrong: {}\nFix: {} ¦ {}\n错误做法：{}\n正确做法：{}", error, wrong, fix)
    source = f".rsi/sources/{slug(call.text('id'))}.md" if call.text("id") else ""
    call.arguments = {"content_type": "lesson", "content": content, "error_signature": error, "source": source}
    return tool_actions("rsi_knowledge_add")[""].run(call)


@operation(
    "rsi_learn audit", "Keep a record of what a session checked.", Text("text", "", "What was audited", required=True)
)
def run_audit(call: Call) -> Reply:
    path = f"audit/{call.store.today}-{new_id()[:8]}.json"
    call.repo.save(path, call.store.redact(call.arguments))
    return Reply({"path": f".rsi/{path}"})


@operation(
    "bootstrap",
    "Learn from this repository's documents and history. ¦ 从本仓库的文档和历史中学习。",
    Flag("host_judge", "make packs for your agent to read ¦ 生成阅读包，交给智能体判断"),
    Flag("local_judge", "pick candidates by pattern, with no model ¦ 不用模型，按模式挑选候选记忆"),
    Flag("force", "read again what was read before ¦ 已读过的也重新读"),
    Flag("strict", "fail if a rule file cannot be read ¦ 有规则文件无法读取时报错"),
    CONSENT,
    DRY_RUN,
)
def run_bootstrap(call: Call) -> Reply:
    if call.flag("host_judge") == call.flag("local_judge"):
        raise UsageError(
            "give --host-judge or --local-judge (必须指定 --host-judge 或 --local-judge) ¦ 必须指定 --host-judge 或 --local-judge"
        )
    if call.flag("strict") and (problems := call.store.problems()):
        raise Error("{}", "\n".join(problems.values()))
    writes = not call.flag("dry_run")
    if writes and call.flag("consent"):
        run_history.run(call)
    if call.flag("local_judge"):
        return judge_locally(call)
    return run_relearn.run(call) if writes and call.flag("force") else run_round.run(call)


def judge_locally(call: Call) -> Reply:
    store = call.store
    found = [each for each in firm_orders(store) if not (each.is_blocked or store.same_as(each))][:MAX_CANDIDATES]
    if not call.flag("dry_run"):
        found = [memory for memory in found if nominate(store, memory)]
        store.settle("tracked local")
        write_bootstrap_report(store)
    return memories_reply(call, found)


def firm_orders(store: Store) -> Iterator[Memory]:
    for name, passages in documents_with_orders(store).items():
        for each in passages:
            if re.search(FIRM_ORDER, each.text) and estimate_tokens(each.text) <= 2 * RULE_TOKENS:
                content = f"{each.lead}\n{each.text}"
                yield new_memory(store, each.type, PENDING, "", content, {"source": name, "pack_id": "local"})


# === Switching: other tools' memory, and rsi-boot's files

RULE_LABELS = word_list("preference style workflow feedback")  # types in MemFlywheel and Claude Code
IMPORTED_KEYS = {*TRIGGER_FIELDS, *GUARD_PARTS, *SKILL_KEYS, "tags", "domain"} - {"name"}
PERSONAL_LABELS = word_list("identity preference style ambient user")


@operation(
    "import PATH",
    "Import a MemFlywheel store, or Markdown. ¦ 导入 MemFlywheel 记忆库或 Markdown。",
    Text("path", "the folder or file ¦ 目录或文件", required=True),
)
def run_import(call: Call) -> Reply:
    path = realpath(expanduser(call.text("path")))
    if not exists(path):
        raise Error("{} does not exist ¦ {} 不存在", path)
    message = "Imported {:memory|memories}, for `rsi review`. ¦ 已导入 {} 条记忆，请用 `rsi review` 审核。"
    folder = path if isdir(path) else dirname(path)
    names = markdown_files(path) if isdir(path) else [basename(path)]
    return convert_files(call, names, partial(import_file, call.store, folder), message)


def markdown_files(folder: str) -> list[str]:
    names = [name for name in files_under(folder) if name.lower().endswith(".md") and "/." not in f"/{name}"]
    skills = tuple(name.removesuffix("SKILL.md") for name in names if name.endswith("SKILL.md"))
    return [name for name in names if name.endswith("SKILL.md") or not name.startswith(skills)]


def convert_files(call: Call, names: list[str], convert: Callable[[str], list[Memory]], message: str) -> Reply:
    total = 0
    skipped = []
    problems = []
    for name in with_progress(names):
        try:
            with file_errors():
                found = convert(name)
            total += len(found)
            if not found:
                skipped.append(call.say("{}: nothing new ¦ {}：没有新内容", name))
        except Error as error:
            problems.append(call.say("{}: {} ¦ {}：{}", name, error))
    text = "\n".join([*skipped, *problems, call.say(message, total)])
    return Reply({"total": total, "skipped": skipped, "problems": problems}, text, bool(problems))


def import_file(store: Store, folder: str, name: str) -> list[Memory]:
    """Nominate a file's memories, and return the new ones."""
    path = safe_join(folder, name)
    text = read_text(path)
    is_index = name.endswith("MEMORY.md") and ".md)" in text
    if is_index or not text.strip() or re.match(r"\.\w+/skills/", store.repo.relative(path) or ""):
        return []
    if not name.lower().endswith(".md"):
        raise Error("it is not Markdown ¦ 不是 Markdown 文件")
    memory = foreign_memory(store, path, text)
    if name.endswith("SKILL.md") and not store.same_as(memory):
        copy_skill_files(store, dirname(path), memory)
    return [memory] if nominate(store, memory) else []


def copy_skill_files(store: Store, folder: str, skill: Memory) -> None:
    for name in set(files_under(folder)) - {"SKILL.md"}:
        target = store.path(memory_path(skill).removesuffix("SKILL.md") + name)
        copy_file(safe_join(folder, name), target)
        with suppress(Error):  # it is no text
            write_file(target, store.redact(read_exact(target)))


def foreign_memory(store: Store, path: str, text: str) -> Memory:
    _, front, _, body = split_front_matter(text)
    header: Json = dict(re.findall(r"(?m)^ *(name|description|type): *(.*)", front))
    header["terms"] = re.findall(r"(?m)^ *- (.+)", front.partition("retrieval_terms:")[2])
    with suppress(Error):  # MemFlywheel's header only looks like YAML
        header.update(parse_yaml(front, path))
    header["name"] = text_at(header, "name").removeprefix("memflywheel-learned-")
    memory = memory_from(basename(path), header, body.partition("\n## Sources\n")[0])
    content = memory.content or memory.description
    label = text_at(header, "type").lower()
    kind = "skill" if path.endswith("SKILL.md") else memory.type
    if kind == "documentation" and (label in RULE_LABELS or (not label and gives_order(title_from(content)))):
        kind = rule_type(content)
    fields = {key: value for key, value in memory.fields.items() if key in IMPORTED_KEYS}
    fields.update(personal=label in PERSONAL_LABELS, source=f"import:{memory.path}")
    return new_memory(store, kind, PENDING, memory.title, content, fields)


@operation("memory migrate", "Convert rsi-boot's files to Markdown. ¦ 把 rsi-boot 的文件转为 Markdown。")
def run_migrate(call: Call) -> Reply:
    """Each step can be done twice. Of a lesson's two files, the teaching case counts."""
    store = call.store
    names = re.findall(r"(?m)^\.rsi/(memory/.*\.ya?ml)$", "\n".join(store.problems()))
    names.sort(key=lambda name: "gene-map" in name)
    if isfile(store.path("rsi.db")):
        names.append("rsi.db")
    edges = as_dicts(parse_yaml(read_text(store.path("catalog.yaml")), "catalog.yaml").get("edges"))
    if "root" in store.load("identity.json"):  # an absolute path, which is wrong in any other clone
        write_file(store.path("identity.json"), IDENTITY)
    return convert_files(
        call, names, partial(migrate_file, store, edges), "Converted {:memory|memories}. ¦ 已转换 {} 条记忆。"
    )


def migrate_file(store: Store, edges: list[Json], name: str) -> list[Memory]:
    saved = []
    faults = []
    with store.writing():
        for memory in boot_memories(store, edges, name):
            if memory.status == PENDING:  # so that it does not expire at once
                memory.fields["created_at"] = iso_time(store.now)
            try:
                if not store.find([memory.id]):
                    texts: Files = {}
                    add_texts(store, checked(store, memory), texts)
                    write_texts(store, text_patch(store, "memory", texts), texts)
                    saved.append(memory)
            except Error as error:
                faults.append(store.say("{}: {}", memory.id, error))
        if faults:
            raise Error("{}", "; ".join(faults))
        move_file(store.path(name), store.path(f"backup/rsi-boot/{name}"))
        store.index.forget(f".rsi/{name}")
    return saved


def boot_memories(store: Store, edges: list[Json], name: str) -> Iterable[Memory]:
    path = store.path(name)
    if name == "rsi.db":
        return database_memories(path)
    memory = memory_from(name, parse_yaml(read_text(path), name), "")
    fields = memory.fields
    for edge in edges:
        if edge.get("from") == memory.id:
            key = edge["rel"] if edge.get("rel") in ("supersedes", "conflicts") else "refs"
            fields.setdefault(key, []).append(edge.get("to"))
    payload = fields.get("payload")
    fields["error_signature"] = dig(payload, "error_signature") or dig(payload, "trigger", "error_signature")
    fields["source"] = dig(fields, "extra", "source_url") or memory.source
    return [memory.replace(path="")]


def database_memories(path: str) -> Iterator[Memory]:
    import sqlite3

    columns = "replace(id, '-', '') id, content_type type, source_url source, title, content, domain, tags, roles, status, created_at"
    try:
        with closing(sqlite3.connect(path)) as database:
            database.row_factory = sqlite3.Row
            rows = list(map(dict, database.execute(f"select {columns} from knowledge_items")))
    except sqlite3.Error as error:
        raise Error("{}", error) from None
    for row in rows:
        lists = {name: parse_json(text_at(row, name)) for name in ("tags", "roles")}
        status = row["status"] if row["status"] in (ACTIVE, PENDING) else ARCHIVED
        yield memory_from("", row | lists, "").replace(status=status)


# === Harness: feedback, proposals and rollback

MONTH = 30 * DAY
OBSERVED = 7 * DAY  # an applied proposal is watched for so long
LEAST_BUCKET = 3  # failed recalls before the model is asked
PROPOSAL_ID = Text("proposal_id", "its id ¦ 提案的 id", required=True)
BUNDLE = Text("path", "the bundle's folder ¦ 配置包的目录", required=True)
TARGETS = (
    "prompt_template: text, with {memories}; strategy: top_n, token_budget, floor, weights.NAME; intent_rule: "
    "synonyms.WORD, intents.NAME.words, intents.NAME.favours; knowledge, skill: ID"
)
BUCKET_TASK = (
    'If a change would help, call rsi_review propose. A memory takes {{"terms": […]}} or {{"content": …}}. Targets: {} ¦ '
    '如需调整，请调用 rsi_review propose。记忆的新值为 {{"terms": […]}} 或 {{"content": …}}。各槽位的目标：{}'
)


@operation(
    "rsi_feedback",
    "Say how a recall served.",
    Text("action", required=True, choices=(*ADOPTING, *DISMISSING, "ignored")),
    Text("feedback_token"),
    Text("comment", "", "What was wrong"),
    Texts("ids"),
    Texts("missed", "", "Ids that should have come"),
)
def run_feedback(call: Call) -> Reply:
    store = call.store
    named = {name: [store.get(key).id for key in call.texts(name)] for name in ("ids", "missed")}
    comment = both_ends(store.redact(call.text("comment")), 2000)
    token = call.text("feedback_token")
    if token and store.repo.exists and all(entry.token != token for entry in store.log.entries(0, "recall")):
        raise Error("no recall has this feedback_token ¦ 找不到此 feedback_token")
    with store.writing():
        token = token or last_recall(store, named["ids"])
        store.log.add("feedback", token=token, action=call.text("action"), comment=comment, **named)
        count_feedback(store)
    return learn_from(store, comment) if comment and call.text("action") == "rejected" else Reply({})


def last_recall(store: Store, ids: list[str]) -> str:
    recalls = reversed(store.log.entries(store.now - DAY, "recall"))
    return next((entry.token for entry in recalls if set(ids) <= set(entry.retrieved)), new_id())


def learn_from(store: Store, comment: str) -> Reply:
    if rule_type(comment) != "prohibition" or is_takeover(comment):
        message = "If this holds a lasting rule, save it with rsi_knowledge_add. ¦ 若其中有长期规则，请用 rsi_knowledge_add 保存。"
        return Reply({"next": store.say(message)})
    saved = nominate(store, new_memory(store, "prohibition", PENDING, "", comment, {"source": "feedback"}))
    return Reply({"id": saved.id, "new_status": PENDING} if saved else {})


def count_feedback(store: Store) -> None:
    """Save for recall each memory's votes, and the tasks for which it was ignored since it was last missed."""
    now = store.now
    votes: dict[str, float] = defaultdict(float)
    missed: set[str] = set()
    ignored: Json = {}
    for entry in reversed(store.log.feedback(now - ARCHIVE_AFTER)):
        for key, vote in entry.votes:
            votes[key] += vote * 0.5 ** (max(now - parse_time(entry.ts), 0) / MONTH)
        missed.update(entry.missed)
        if entry.action == "ignored" and len(ignored) < 300:
            ignored[entry.token] = {"terms": list(key_terms(entry.task)), "ids": list(set(entry.about) - missed)}
    store.save(VOTES_FILE, votes)
    store.save(IGNORED_FILE, ignored)


def check_proposal(store: Store, slot: str, target: str, value: object) -> None:
    """Apply the static gate: the slot has this target, and the value suits it."""
    if slot == "strategy":
        if target not in STRATEGY:
            raise Error("{}: {}", slot, unknown_name(target, STRATEGY))
        least, _, most = STRATEGY[target]
        suits = (number := as_number(value)) is not None and least <= number <= most
    elif slot == "intent_rule":
        suits = bool(re.fullmatch(r"synonyms\.[\w-]+|intents\.\w+\.(?:words|favours)", target)) and not as_dict(value)
    elif slot == "prompt_template":
        suits = target == "text" and is_template(as_text(value))
    else:
        suits = as_dict(value).keys() <= {"title", "content", "description", *TRIGGER_FIELDS}
    if not suits:
        raise Error("{} {} cannot have this value ¦ 槽位 {} 的 {} 不能取此值", slot, target)
    if store.redact([target, value]) != [target, value] or is_takeover(as_text(value)):
        raise Error("it holds a secret or blocked text ¦ 含有密钥或被屏蔽的内容")


def proposals(store: Store, status: str = "") -> list[Patch]:
    patches = load_patches(store, DECIDED_FOLDER) + waiting_patches(store)
    return [patch for patch in patches if patch.kind == "tuning" and status in ("", patch.status)]


def failure_buckets(store: Store) -> dict[str, list[LogEntry]]:
    """Group the feedback since the last proposal: misses by memory, and useless recalls as "noise"."""
    since = max([store.now - MONTH, *(patch.at + 1 for patch in proposals(store))])
    buckets = defaultdict(list)
    for entry in store.log.feedback(since):
        for key in entry.missed:
            buckets[key].append(entry)
        if entry.verdict <= 0 and not entry.missed:
            buckets["noise"].append(entry)
    return buckets


def describe_bucket(store: Store, key: str, entries: list[LogEntry]) -> str:
    heading = "Useless recalls: ¦ 无用的召回：" if key == "noise" else "{} was missed for: ¦ 漏掉 {} 的任务："
    lines = [store.say(heading, key[:8])]
    for entry in entries[-5:]:
        sent = " ".join(each[:8] for each in entry.about[:3])
        lines.append(f"{one_line(entry.task, 80)} → {sent} {entry.action} {one_line(entry.comment, 80)}")
    return "\n".join(line for line in lines if not is_takeover(line))


def observe(store: Store) -> list[Patch]:
    """Roll back each proposal in whose week adoption fell."""
    undone = []
    for patch in reversed(proposals(store, APPLIED)):
        if store.is_settled(f"observed {patch.id}") or guards_in(patch.before) != guards_in(patch.after):
            continue
        is_final = store.now >= patch.at + OBSERVED
        limit = 0.1 if is_final else 0.001  # until then it is tested again and again
        chance = chance_of_fall(week_of_verdicts(store, patch.at - OBSERVED), week_of_verdicts(store, patch.at))
        if chance < limit and not moved_on(store, patch):
            note = store.say("Adoption fell (p = {:.3f}). ¦ 采纳率下降（p = {:.3f}）。", chance)
            undone.append(undo_patch(store, patch.replace(note=note), "dream"))
        elif is_final:
            store.settle(f"observed {patch.id}")
    return undone


def week_of_verdicts(store: Store, start: float) -> list[bool]:
    return [entry.verdict > 0 for entry in store.log.feedback(start) if entry.ts < iso_time(start + OBSERVED)]


def chance_of_fall(before: list[bool], after: list[bool]) -> float:
    """Return the chance of so few adoptions afterwards if nothing had changed, by Fisher's exact test."""
    total = len(before + after)
    adopted = sum(before + after)
    ways = sum(math.comb(adopted, n) * math.comb(total - adopted, len(after) - n) for n in range(sum(after) + 1))
    return ways / math.comb(total, len(after))


def named_proposal(call: Call, status: str) -> Patch:
    return find_by_prefix(by_id(proposals(call.store, status)), call.text("proposal_id"))


@reading("harness list, rsi_review list", "List proposals and snapshots. ¦ 列出提案和快照。")
def run_proposals(call: Call) -> Reply:
    patches = proposals(call.store)[::-1]
    for patch in patches:
        if patch.status == APPLIED and read_texts(call.store, patch.before) == patch.before:
            patch.status = UNDONE  # by a later one, or by hand
    return patches_reply(call, patches, "proposals")


@reading("rsi_review generate", "Give the failure buckets.")
def run_generate(call: Call) -> Reply:
    buckets = sorted(failure_buckets(call.store).items(), key=lambda bucket: -len(bucket[1]))
    texts = [describe_bucket(call.store, *bucket) for bucket in buckets[:10]]
    return Reply({"buckets": texts, "next": call.say(BUCKET_TASK, TARGETS) if texts else ""})


@operation(
    "harness propose SLOT TARGET AFTER, rsi_review propose",
    "Propose a change to recall. ¦ 提议调整召回。",
    Text("slot", "what to change ¦ 槽位", required=True, choices=(*HARNESS_FILES, "skill", "knowledge")),
    Text("target", TARGETS, "Key or memory id", required=True),
    Arg(VALUE, "after", "the new value, as JSON or text ¦ 新值，JSON 或文本", "JSON", required=True),
    Text("reason", "why ¦ 理由", required=True),
)
def run_propose(call: Call) -> Reply:
    store = call.store
    slot = call.text("slot")
    target = call.text("target").lower()
    value = call.arguments["after"]
    check_proposal(store, slot, target, value)
    patch = tuning_patch(store, slot, target, value, one_line(call.text("reason"), 500))
    if patch.before == patch.after:
        raise Error("this would change nothing ¦ 没有任何改动")
    request = approval_request(call, save_patch(store, patch, WAITING, call.by))
    return Reply({"id": patch.id, "to_approve": request}, request)


@operation("harness approve PROPOSAL_ID, rsi_review approve", "Apply a proposal. ¦ 批准提案。", PROPOSAL_ID)
def run_proposal_approve(call: Call) -> Reply:
    return patches_reply(call, [submit_one(call, named_proposal(call, WAITING))])


@operation("harness reject PROPOSAL_ID, rsi_review reject", "Reject a proposal. ¦ 拒绝提案。", PROPOSAL_ID)
def run_proposal_reject(call: Call) -> Reply:
    return patches_reply(call, [save_patch(call.store, named_proposal(call, WAITING), REJECTED, call.by)])


@operation("harness rollback PROPOSAL_ID, rsi_review rollback", "Roll a proposal back. ¦ 回滚提案。", PROPOSAL_ID)
def run_rollback(call: Call) -> Reply:
    patch = named_proposal(call, APPLIED)
    if call.by == PERSON:
        return patches_reply(call, [undo_patch(call.store, patch, PERSON)])
    reason = call.say("Roll back {} ¦ 回滚 {}", patch.id)
    return patches_reply(call, [submit_one(call, Patch("tuning", patch.after, patch.before, reason))])


def bundle_folder(call: Call) -> str:
    path = expanduser(call.text("path"))
    return realpath(path) if call.by == PERSON else call.repo.file(path)


@operation("harness export PATH, rsi_review export", "Export a bundle. ¦ 导出配置包。", BUNDLE)
def run_export(call: Call) -> Reply:
    store = call.store
    folder = bundle_folder(call)
    if set(list_folder(folder)) - {"harness", "memory"}:
        raise Error("{} is not empty ¦ {} 不是空目录", folder)
    for path in (*HARNESS_FILES.values(), *(each.path for each in store.live("line = 0") if not each.personal)):
        if text := read_text(store.path(path)):
            write_file(safe_join(folder, path), store.redact(text))
    return Reply({"path": folder}, folder)


def bundled_tuning(store: Store, folder: str) -> Iterator[tuple[str, str]]:
    for slot, path in HARNESS_FILES.items():
        text = read_text(safe_join(folder, path))
        if text not in ("", read_text(store.path(path))):
            values = {"text": text} if slot == "prompt_template" else flatten(parse_yaml(text, path))
            for key, value in non_empty(values).items():
                check_proposal(store, slot, key, value)
            yield path, text


@operation("harness import PATH, rsi_review import", "Import a bundle. ¦ 导入配置包。", BUNDLE)
def run_bundle_import(call: Call) -> Reply:
    store = call.store
    folder = bundle_folder(call)
    texts = dict(bundled_tuning(store, folder))
    for path in files_under(folder, "memory"):
        if path.endswith(".md"):
            memory = parse_memory(path, read_text(safe_join(folder, path)))
            if memory.is_active and not (memory.is_blocked or store.find([memory.id]) or store.same_as(memory)):
                add_texts(store, checked(store, memory.with_fields(supersedes=None).replace(path="")), texts)
    if not texts:
        raise Error("{} holds nothing new ¦ {} 中没有新内容", folder)
    return patches_reply(call, [save_patch(store, text_patch(store, "tuning", texts, folder), WAITING, call.by)])


# === Check: guards over a diff, a command or the history

FAILING = "error"  # the levels of a violation, as GitHub names them
ASKING = "warning"
WAIVED = "notice"


class Violation(Record):
    level: str
    id: str
    rule: str  # its label, and any remark
    file: str = ""
    line: int = 1


@reading(
    "check",
    "Check a diff against the guards (default: uncommitted changes). ¦ 用守卫检查改动（默认检查未提交的改动）。",
    Flag("staged", "only what is staged ¦ 只检查已暂存的改动"),
    Text("base", "all changes since branching off this revision ¦ 检查从该分支或提交分叉以来的全部改动"),
    Text("message", "a file with the commit's message, for Rsi-Waive ¦ 提交信息文件，用于读取 Rsi-Waive"),
    Text("command", "judge this command, without running it ¦ 判断这条命令是否会被拦截，但不运行"),
    Number("history", "try the guards on this many commits ¦ 用最近 N 次提交回测守卫"),
    Text("format", "github prints workflow annotations ¦ github 表示输出工作流注解", choices=("text", "github")),
)
def run_check(call: Call) -> Reply:
    repo = call.repo
    modes = call.arguments.keys() & {"command", "history", "staged", "base"}
    if (len(modes) > 1 and modes != {"staged", "base"}) or call.arguments.get("base") == "":
        raise UsageError("give one kind of check; --base cannot be empty ¦ 一次只做一种检查；--base 不能为空")
    if any(entry.startswith("S ") for entry in repo.git_names("ls-files -t .rsi/memory")):
        raise Error("the guards are not checked out; run: {0} ¦ 守卫未检出；请运行 {0}", "git sparse-checkout add .rsi")
    if not repo.exists:
        raise Error(
            "{} has no .rsi/, so nothing was checked; see --project-root ¦ {} 中没有 .rsi/，未做检查；参见 --project-root",
            repo.root,
        )
    if "command" in modes:
        return command_report(call.store, call.text("command"))
    repo.git("rev-parse --git-dir")  # so that git says why, if it cannot work here
    return history_report(call.store, call.arguments["history"]) if "history" in modes else diff_report(call)


def command_report(store: Store, line: str) -> Reply:
    action = Action(store.repo, line, cwd=store.repo.relative(os.getcwd()) or "")
    verdicts = {FAILING: "Refused: {} ¦ 会被拦截：{}", ASKING: "You would be asked: {} ¦ 会先询问用户：{}"}
    lines = []
    found = []
    for memory in store.guarded():
        guard = binding_guard(store, memory, action)
        if any(find_breaches(guard, action)):
            level = ASKING if only_asks(store, memory) else FAILING
            found.append(Violation(level, memory.id, memory.label))
            lines.append(store.say(verdicts[level], memory.label))
        elif due_commands(guard, action):
            debts = debts_in_words(store, guard, [*guard.require_command, *guard.require_change])
            lines.append(store.say("After a change, first {}: {} ¦ 若有改动，须先{}：{}", debts, memory.label))
    lines = lines or [store.say("No guard stops this command. ¦ 没有守卫会拦截这条命令。")]
    return violations_reply(found, lines, store.rules_off())


def violations_reply(found: list[Violation], lines: list[str], problems: list[str]) -> Reply:
    failed = bool(problems) or any(each.level == FAILING for each in found)
    data = {"violations": [each.as_json() for each in found], "problems": problems}
    return Reply(data, "\n".join(lines + problems), failed)


def history_report(store: Store, count: int) -> Reply:
    """It never fails: people break their own rules, and generators rewrite protected files."""
    commits = past_commits(store.repo, count, HOUR)
    rows = []
    lines = []
    for memory in store.guarded() + store.saved(PENDING):
        if memory.guard and shows_in_commits(memory.guard):
            fired = firings_in(store, memory.guard, commits)
            rows.append({"id": memory.id, "fired": len(fired), "samples": fired[:MAX_SAMPLES]})
            lines += [memory.label, *(f"  {line}" for line in firings_in_words(store, fired, len(commits)))]
    text = "\n".join(lines) or store.say("No guard can be tried on commits. ¦ 没有可回测的守卫。")
    return Reply({"commits": len(commits), "guards": rows}, text)


def starting_commit(repo: Repo, base: str) -> str:
    resolve = partial(repo.try_git, "rev-parse --verify -q --end-of-options")
    if not base:
        return resolve("HEAD") or repo.git("hash-object -t tree --stdin").strip()
    if not (tip := resolve(base) or resolve(f"origin/{base}")):
        raise Error(
            "unknown revision; run: git fetch origin {0}:refs/remotes/origin/{0} ¦ 找不到该版本；请运行 git fetch origin {0}:refs/remotes/origin/{0}",
            base.removeprefix("origin/"),
        )
    if not (start := repo.try_git("merge-base", tip, "HEAD", wait=HOUR)):
        raise Error("no common commit; run: {0} ¦ 找不到分叉点；请运行 {0}", "git fetch --unshallow (fetch-depth: 0)")
    return start


def diff_action(call: Call, start: str) -> Action:
    repo = call.repo
    cached = "--cached" if call.flag("staged") else ""
    changes = diff_changes(repo.git(f"diff --text {DIFF_OPTIONS} {cached} {start} --"))
    if not (call.flag("staged") or call.text("base")):
        changes += untracked_changes(repo)
    return imagined_action(repo, changes, branch=variable("GITHUB_HEAD_REF"))


def diff_report(call: Call) -> Reply:
    store = call.store
    start = starting_commit(store.repo, call.text("base"))
    action = diff_action(call, start)
    lifted = lifted_guards(store, start)
    every = (each for memory in store.guarded() + lifted for each in violations_in(call, start, action, memory))
    by_place = {(each.file, each.line, each.id): each for each in every}
    found = [by_place[place] for place in sorted(by_place)]
    message = "{}: this change alters or ends its guard, but is still held to it ¦ {}：本次改动修改或停用了其守卫，但仍受原守卫约束"
    notes = [store.say(message, memory.label) for memory in lifted]
    problems = store.rules_off() + example_problems(store)
    reply = violations_reply(found, [f"{each.file}:{each.line}: {each.rule}" for each in found] + notes, problems)
    if call.text("format") == "github":
        reply.text = "\n".join(annotations_for(store.repo, found, problems, notes))
    elif failing := [each.id for each in found if each.level == FAILING]:
        message = "\nTo waive a rule, a person ends the commit's message with: {} the reason ¦ \n如需豁免，须由用户在提交信息末尾加上：{} 理由"
        reply.text += store.say(message, f"Rsi-Waive: {failing[0][:8]}")
    return reply


def violations_in(call: Call, start: str, action: Action, memory: Memory) -> Iterator[Violation]:
    """A waiver covers its own commit and earlier ones, and no later breach."""
    store = call.store
    guard = binding_guard(store, memory, action)
    if guard.agents_only:
        return
    earlier = files_of_branch(store.repo) if guard.require_change and not call.text("base") else []
    try:
        with time_limit(GUARD_SECONDS):
            breaches = breaches_in_diff(guard, action, earlier)
    except Overtime:
        yield Violation(FAILING, memory.id, store.say("too slow: {} ¦ 检查超时：{}", memory.label), memory.place)
        return
    commit, reason = waiver_for(call, start, memory) if breaches else ("", "")
    later = {breach.path for breach in breaches_in_diff(guard, diff_action(call, commit))} if commit else set()
    for breach in breaches:
        level, remark = verdict_on(store, guard, breach, "" if breach.path in later else reason)
        yield Violation(level, memory.id, f"{memory.label} {remark}".strip(), breach.path, breach.line)


def verdict_on(store: Store, guard: Guard, breach: Breach, waiver: str) -> tuple[str, str]:
    if guard.ask:
        return ASKING, store.say("needs a person's yes; no failure ¦ 需人工确认；不算失败")
    if waiver:
        return WAIVED, store.say("waived: {} ¦ 已豁免：{}", one_line(store.redact(waiver), 200))
    return FAILING, debts_in_words(store, guard, {breach.what} & set(guard.require_change))


def waiver_for(call: Call, start: str, memory: Memory) -> tuple[str, str]:
    """Return the commit and the reason of the newest waiver that gives one."""
    log = call.repo.git_names("log", "--format=%H %B", f"{start}..HEAD")
    for message in (f" {read_text(call.text('message'))}", *log):
        commit, _, text = message.partition(" ")
        for rule, reason in re.findall(WAIVER, text):
            if rule[:8].lower() == memory.short_id and reason.strip():
                return commit, reason
    return "", ""


def lifted_guards(store: Store, start: str) -> list[Memory]:
    """Return the guards that a diff changes or retires. It is still held to them."""
    repo = store.repo
    if not repo.git_names(f"diff --name-only {start} -- .rsi/memory/"):
        return []
    listed = repo.git_names("grep -liE", "deny|require[_ -]c|supersedes", start, "--", ".rsi/memory/")
    paths = [name.partition(":.rsi/")[2] for name in listed]
    earlier = memories_in({path: repo.try_git("cat-file blob", f"{start}:./.rsi/{path}") for path in paths})
    active = [each for each in earlier if each.is_active and (each.until or store.today) >= store.today]
    replaced = {key for memory in active for key in memory.supersedes}
    kept = [None, *(memory.guard for memory in store.guarded())]
    return [masked(repo, each) for each in active if each.id not in replaced and each.guard not in kept]


def annotations_for(repo: Repo, found: list[Violation], errors: list[str], notes: list[str]) -> Iterator[str]:
    def escaped(text: str, signs: str = "") -> str:
        return re.sub(f"[%\r\n{signs}]", lambda sign: f"%{ord(sign[0]):02X}", text)

    for each in found:
        path = f"{repo.prefix}/{each.file}".lstrip("/")
        yield f"::{each.level} file={escaped(path, ':,')},line={each.line}::{escaped(each.rule)}"
    yield from (f"::{FAILING}::{escaped(text)}" for text in errors)
    yield from (f"::{ASKING}::{escaped(text)}" for text in notes)


# === Insight: why, statistics, impact and the report

PERIODS = {"day": 1, "week": 7, "month": 30}
PERIOD = Text("period", "default: week ¦ 默认为 week", choices=tuple(PERIODS))
AB_NAMES = word_list("before_tokens before_tasks after_tokens after_tasks")
FIGURES = {
    "recalls": "Recalls: {:,} ¦ 召回次数：{:,}",
    "adoption_rate": "Adoption: {:.0%} ¦ 采纳率：{:.0%}",
    "calls_stopped": "Calls stopped: {:,} ¦ 被拦截的调用：{:,}",
    "compliance_rate": "Conversations with no call stopped: {:.0%} ¦ 遵守率（无拦截的对话）：{:.0%}",
    "compression_ratio": "Store size over text sent: {} ¦ 压缩比：{}",
    "saved_rate": "Tokens saved, by your figures: {:.0%} ¦ 节省 token（按你的数据）：{:.0%}",
    "chars": "Characters sent: {:,} ¦ 已发送字符：{:,}",
    "est_tokens": "Tokens sent: about {:,} ¦ 已发送 token：约 {:,}",
}
REPORT = """<!doctype html><meta charset="utf-8"><title>rsi.py</title>
<body style="font:15px/1.5 system-ui;max-width:60em;margin:2em auto;white-space:pre-wrap"><h2>{}</h2>{}
<svg viewBox="0 0 600 100" fill="#48c">{}</svg><h2>{}</h2><ul>{}</ul>"""


@reading(
    "why [ID] [TASK]",
    "Say what was sent and why, or what a task would get. ¦ 查看发送了什么及原因，或某个任务会收到什么。",
    Text("id", "a memory to ask about ¦ 要查询的记忆"),
    Text("task", "a task to try ¦ 要试的任务"),
)
def run_why(call: Call) -> Reply:
    store = call.store
    key = call.text("id")
    task = call.text("task")
    if store.find([key]) or re.fullmatch(r"[\da-f]{6,}", key):
        last_task = "".join(entry.task for entry in store.log.entries(0, "request", "recall")[-1:])
        return explain(store, task or last_task, [store.get(key)])
    task = f"{key} {task}".strip()
    return explain(store, task, []) if task else last_conversation(store)


def explain(store: Store, task: str, named: list[Memory]) -> Reply:
    chosen = {hit.memory.id for hit in select_hits(store, task)}
    hits = search(store, task, 100)
    words = {hit.memory.id: ", ".join(hit.words[:5]) for hit in hits}
    memories = named or [hit.memory for hit in hits[: len(chosen) + 3]]
    lines = [task] if memories else [store.say("Nothing matches. ¦ 没有匹配的记忆。")]
    for memory in memories:
        lines += [memory.label, "  " + reason_for(store, memory, words.get(memory.id, ""), memory.id in chosen)]
    return Reply({"comes": any(each.id in chosen for each in memories), "lines": lines}, "\n".join(lines))


def reason_for(store: Store, memory: Memory, words: str, comes: bool) -> str:
    say = store.say
    if comes and memory.is_passage:
        return say("It comes with rsi_recall, not with a prompt: {} ¦ 随 rsi_recall 返回，不随提问发送：{}", words)
    if comes:
        return say("It comes for: {} ¦ 会被召回，匹配：{}", words)
    if words:
        return say("It is beyond top_n, too weak, or was ignored: {} ¦ 超出 top_n、匹配太弱或曾被忽略：{}", words)
    if store.live("id = ?", memory.id):
        return say(
            "No word matches; see `rsi knowledge update {} --terms`. ¦ 没有匹配的词，可用 `rsi knowledge update {} --terms`。",
            memory.short_id,
        )
    if not memory.is_active:
        return say("Its status is {}. ¦ 其状态为 {}。", memory.status)
    if "" < memory.until < store.today:
        return say("It held until {}. ¦ 有效期至 {}。", memory.until)
    return say("It is replaced or blocked. ¦ 已被取代或屏蔽。")


def last_conversation(store: Store) -> Reply:
    entries = [entry for entry in store.log.entries(0, "request", "recall", "sent", "signal") if entry.conversation]
    lines = []
    for entry in entries:
        if entry.conversation == entries[-1].conversation:
            lines.append(
                f"{entry.ts} {entry.host} {entry.cause or entry.kind}: {entry.task or f'{entry.est_tokens:.0f} tokens'}"
            )
            lines += [f"  {each.label} {text_at(entry.why, each.id)}" for each in store.find(entry.about)]
    return Reply(
        {"lines": lines},
        "\n".join(lines)
        or store.say("No hook has run yet; try `rsi why TASK`. ¦ 钩子尚未运行，可试试 `rsi why 任务`。"),
    )


def usage_summary(entries: list[LogEntry]) -> Json:
    verdicts = {entry.token: entry.verdict > 0 for entry in entries if entry.kind == "feedback"}
    return {
        "recalls": len([entry for entry in entries if entry.kind == "recall" or entry.retrieved]),
        "feedback": len(verdicts),
        "adoption_rate": ratio(sum(verdicts.values()), len(verdicts)),
        "calls_stopped": sum(entry.signal == "guard" for entry in entries),
    }


def ratio(part: float, whole: float) -> float | None:
    return round(part / whole, 3) if whole else None


def describe_figures(call: Call, figures: Json) -> str:
    return "\n".join(call.say(text, figures[name]) for name, text in FIGURES.items() if figures.get(name) is not None)


@reading("stats, rsi_stats", "Give figures on use. ¦ 查看使用统计。", PERIOD)
def run_stats(call: Call) -> Reply:
    since = call.store.now - PERIODS[call.text("period") or "week"] * DAY
    summary = usage_summary(call.store.log.entries(since))
    return Reply({"summary": summary}, describe_figures(call, summary))


def impact_figures(store: Store, days: int) -> Json:
    entries = store.log.entries(store.now - days * DAY)
    by_day: Counter[str] = Counter()
    for entry in entries:
        by_day[entry.ts[:10]] += int(entry.est_tokens)
    dates = [iso_time(store.now - back * DAY)[:10] for back in reversed(range(days))]
    sizes = [entry.chars for entry in entries if entry.retrieved]
    stored = sum(len(memory.statement) for memory in store.live("1"))
    conversations = {entry.conversation for entry in entries} - {""}
    stopped = {entry.conversation for entry in entries if entry.signal == "guard"}
    return usage_summary(entries) | {
        "chars": int(sum(entry.chars for entry in entries)),
        "est_tokens": by_day.total(),
        "tokens_by_day": {date: by_day[date] for date in dates},
        "compression_ratio": ratio(stored * len(sizes), sum(sizes)),
        "compliance_rate": ratio(len(conversations - stopped), len(conversations)),
    }


@reading(
    "impact, rsi_impact",
    "Say what memory cost and did. ¦ 查看记忆的开销和效果。",
    PERIOD,
    *(Number(name, "your own count, for A/B ¦ 你自己统计的 A/B 数据") for name in AB_NAMES),
)
def run_impact(call: Call) -> Reply:
    figures = impact_figures(call.store, PERIODS[call.text("period") or "week"])
    counts = [call.arguments[name] for name in AB_NAMES if name in call.arguments]
    if len(counts) == len(AB_NAMES):
        before_tokens, before_tasks, after_tokens, after_tasks = counts
        figures["saved_rate"] = round(1 - (after_tokens / after_tasks) / (before_tokens / before_tasks), 3)
    elif counts:
        raise UsageError("give all of: {} ¦ 请同时给出：{}", ", ".join(AB_NAMES))
    return Reply(figures, describe_figures(call, figures))


@operation("report [OUT]", "Write a web page. ¦ 生成网页报告。", Text("out", "its file ¦ 输出文件"))
def run_report(call: Call) -> Reply:
    """Write a page that may be passed on: it holds no personal memory, candidate or prompt."""
    from html import escape

    store = call.store
    figures = impact_figures(store, PERIODS["month"])
    curve = figures["tokens_by_day"]
    bars = ""
    for place, (date, tokens) in enumerate(curve.items()):
        height = 100 * tokens // max(1, *curve.values())
        bars += f'<path d="M{20 * place} 100v-{height}h16V100"><title>{date}: {tokens} token</title></path>'
    items = "".join(f"<li>{escape(each.statement)}" for each in store.live("line = 0") if not each.personal)
    heads = call.say("The last 30 days ¦ 最近 30 天"), call.say("Shared memories ¦ 团队记忆")
    store.repo.start()
    path = os.path.abspath(call.text("out") or store.path("cache/report.html"))
    write_file(path, REPORT.format(heads[0], describe_figures(call, figures), bars, heads[1], items))
    return Reply({"path": path}, path)


# === Dream: upkeep, and the one question for the model

DREAM_FILE = "state/dream.json"
SKILL_QUESTION = (
    "This has come up three times: {}. If its steps are worth repeating, save them with rsi_knowledge_add: content_type "
    "skill, a hyphenated English title, and when to use it as description. ¦ 这类请求已出现三次：{}。若步骤值得复用，请用 "
    "rsi_knowledge_add 保存：content_type 为 skill，title 用带连字符的英文，description 写何时使用。"
)
PAIR_QUESTION = (
    "{} / {}: if these say the same, merge them with rsi_knowledge_update; if both hold, resolve {} with rsi_conflicts; "
    "else ask the user. ¦ {} / {}：若两者重复，请用 rsi_knowledge_update 合并；若都成立，请用 rsi_conflicts 处理 {}；否则询问用户。"
)
RECALL_ARGS = (
    Text("task", "what is to be done ¦ 要做的任务", required=True),
    Number("top_k", "how many matches to give ¦ 返回几条匹配", None),
)


def repairs(store: Store) -> Iterator[Memory]:
    """Yield the new form of each memory that is lapsed, doubled or misfiled, or whose files have moved."""
    keepers: dict[str, Memory] = {}
    for memory in sorted(store.saved(ACTIVE), key=lambda each: each.id):
        fields = without(memory.fields, "created_at", "source", "terms", "tags")
        sameness = repr((memory.type, memory.statement, sorted(fields.items())))
        if "" < memory.until < store.today:
            yield retired(memory)
        elif (keeper := keepers.setdefault(sameness, memory)).id != memory.id and REDACTED not in sameness:
            keepers[sameness] = keeper.with_fields(terms=keeper.terms + memory.terms, tags=keeper.tags + memory.tags)
            yield from (keepers[sameness], retired(memory))
        elif (moved := after_renames(store, memory)) != memory or memory_path(memory) != memory.path:
            yield moved


def after_renames(store: Store, memory: Memory) -> Memory:
    names = word_list("paths deny_path require_change cites")
    moved: Json = {name: list(map(store.moved_to, texts_at(memory.fields, name))) for name in names}
    if name := memory.source_file:
        moved["source"] = store.moved_to(name) + memory.source.removeprefix(name)
    return memory.with_fields(**moved)


def repair_patches(store: Store) -> list[Patch]:
    memories = list(repairs(store))
    return [memory_patch(store, memories).replace(kind="dream")] if memories else []


def expire(store: Store) -> None:
    cutoff = store.now - MONTH
    for memory in store.saved(PENDING):
        born = parse_time(as_text(first_of(memory.fields, "nominated_at created_at")))
        if 0 < (born or modified_at(store.path(memory.path))) < cutoff:
            patch = memory_patch(store, [retired(memory)])
            write_texts(store, patch, patch.after)
    for folder in word_list("state/conversations state/passes state/handover cache"):
        for file in map(store.path, files_under(store.repo.private, folder)):
            with suppress(OSError):  # hooks and servers use these meanwhile
                if getmtime(file) < cutoff and file != store.index.path:
                    os.remove(file)


def forget_old_patches(store: Store) -> None:
    """Delete them after 90 days, and a stopped call's after one. Proposals stay, as snapshots."""
    for folder in (WAITING_FOLDER, DECIDED_FOLDER):
        for patch in load_patches(store, folder):
            lifetime = DAY if patch.kind == "call" else ARCHIVE_AFTER
            if patch.at + lifetime < store.now and patch.kind != "tuning":
                remove_file(store.path(f"{folder}/{patch.id}.json"))


def dream(store: Store) -> list[Patch]:
    """Do the upkeep, and return what was rolled back or proposed. Each step can be repeated after a kill."""
    with store.writing():
        store.save(DREAM_FILE, {"at": store.now})
        patches = observe(store)
        count_feedback(store)
        store.log.archive()
        expire(store)
        forget_old_patches(store)
        write_memory_list(store)
        for patch in repair_patches(store):
            if not store.load(f"{DECIDED_FOLDER}/{patch.id}.json"):  # unless a person has decided on it
                patches.append(save_patch(store, patch, WAITING, "dream"))
    pairs = {key: list(by_id(it.memories)) for key, it in open_findings(store).items() if it.kind in PAIR_KINDS}
    store.save(DREAM_FILE, {"at": store.now, "pairs": pairs})
    return patches


def dream_if_due(store: Store) -> None:
    """Dream once a day, when the agent has had its answer."""
    try:
        with time_limit(2):
            last = as_number(store.load(DREAM_FILE).get("at"))
            if last and abs(store.now - last) > DAY:
                dream(store)
                sync_if_needed(store)
            elif store.repo.exists and not last:
                store.save(DREAM_FILE, {"at": store.now})
    except Exception as error:  # noqa: BLE001
        store.log.add("error", comment=store.redact(repr(error)))


@operation(
    "dream",
    "Merge duplicates, follow renames and expire. ¦ 合并重复项、跟随重命名、清理过期项。",
    Flag("undo", "take the last run back ¦ 撤销上一次整理"),
)
def run_dream(call: Call) -> Reply:
    store = call.store
    if call.flag("undo"):
        return patches_reply(call, undo_last(store, "dream"))
    return patches_reply(call, submit(call, repair_patches(store)) + dream(store))


def similar_requests(store: Store, task: str) -> list[str]:
    intent_of = tuning_of(store).intent_of
    intent = intent_of(task)
    asked = key_terms(task[:300])
    found = {}
    for entry in store.log.entries(store.now - MONTH, "request", "recall")[-500:]:
        theirs = key_terms(entry.task[:300])
        is_alike = len(asked & theirs) > 1 and overlap(asked, theirs) >= 0.4
        if is_alike or (intent not in ("", "debug") and intent_of(entry.task) == intent):
            found[entry.conversation or entry.token] = one_line(entry.task, 60)
    return list(found.values())


def skill_questions(store: Store, task: str) -> Iterator[tuple[str, str]]:
    alike = similar_requests(store, task)
    if len(alike) < 3 or any(store.is_settled(f"asked skill {checksum(each)}") for each in alike):
        return
    if all(hit.memory.type != "skill" for hit in select_hits(store, task)):
        yield f"skill {checksum(alike[-1])}", store.say(SKILL_QUESTION, "; ".join(alike[-3:]))


def upkeep_questions(store: Store) -> Iterator[tuple[str, str]]:
    for key, entries in failure_buckets(store).items():
        if len(entries) >= LEAST_BUCKET:
            text = f"{describe_bucket(store, key, entries)}\n{store.say(BUCKET_TASK, TARGETS)}"
            yield f"{key} {entries[0].token}", text
    for key, ids in as_dict(store.load(DREAM_FILE).get("pairs")).items():
        labels = [each.label for each in store.find(as_texts(ids)) if each.is_active]
        if len(labels) == 2 and not store.is_settled(key):
            yield key, store.say(PAIR_QUESTION, *labels, key)


def next_question(store: Store, raised: Iterable[Strings], task: str) -> str:
    """Return the first question that has never been asked, or "". Each is a key and a text."""
    if store.repo.settings["asking"] and store.repo.exists:
        for key, text in chain(raised, skill_questions(store, task), upkeep_questions(store)):
            if not store.is_settled(f"asked {key}") and not is_takeover(text):
                store.settle(f"asked {key}")
                return text
    return ""


def hourly_question(call: Call) -> str:
    store = call.store
    last = as_text(store.load(SETTLED_FILE).get("question"))
    if last < iso_time(store.now - HOUR) and not call.conversations:
        with suppress(Error, OSError):  # a recall works in a read-only store
            if question := next_question(store, [], call.text("task")):
                store.settle("question")
                return store.say("For after the task: {} ¦ 任务完成后请处理：{}", question)
    return ""


@reading("recall TASK", "Show the memories that match a task. ¦ 显示与任务匹配的记忆。", *RECALL_ARGS)
def run_matches(call: Call) -> Reply:
    result = recall(call.store, call.text("task"), call.arguments.get("top_k"))
    problems = call.store.rules_off()
    items = [hit.memory.row("content") for hit in result.hits]
    data = {"items": items, "text": result.text, "feedback_token": result.feedback_token, "problems": problems}
    return Reply(data, "\n".join([result.text or call.say("Nothing matches. ¦ 没有匹配的记忆。"), *problems]))


@reading("rsi_recall", "Get the rules, facts and lessons for a task.", *RECALL_ARGS)
def run_recall(call: Call) -> Reply:
    store = call.store
    task = call.text("task")
    hits = select_hits(store, task, call.arguments.get("top_k"))
    sent = lines_with_opening(store, hits)
    more = more_line(store, sum(not memory.is_passage for memory, _ in sent))
    text = framed(store, [*(line for _, line in sent), more]).strip() if sent else ""
    ids = {memory.id for memory, _ in sent}
    data = {
        "text": text or call.say("Nothing is saved on this yet. ¦ 还没有相关的记忆。"),
        "feedback_token": log_recall(store, task, [hit for hit in hits if hit.memory.id in ids], text),
        "problems": store.rules_off()[:3],
        "question": hourly_question(call),
    }
    return Reply(non_empty(data))


def lines_with_opening(store: Store, hits: list[Hit]) -> Lines:
    budget = tuning_of(store).number("token_budget")
    lines = full_lines(store, [hit.memory for hit in hits], budget)
    matched = {memory.id for memory, _ in lines}
    rest = [each for each in opening_memories(store) if each.id not in matched]
    lines += brief_lines(store, (each for each in rest if each.type == "prohibition"))
    lines.sort(key=lambda pair: pair[0].type != "prohibition")
    left = budget - sum(estimate_tokens(line) + 1 for _, line in lines) - 40  # for the heading and the last line
    return lines + brief_lines(store, (each for each in rest if each.type != "prohibition"), left)


def more_line(store: Store, sent: int) -> str:
    query = "select count(*) from docs where line = 0 and status = ? and until >= ? and wording is not null"
    more = store.index.number(query, ACTIVE, store.today) - len(store.replaced_ids()) - sent
    return store.say("({} more: rsi_knowledge_search) ¦ （另有 {} 条：rsi_knowledge_search）", more) if more > 0 else ""


# === Hooks: one event of a host

HOOK_LIMIT = 7  # seconds, so that a hook answers within its timeout
REPLY_BYTES = 9450  # without the tags around it; every known cap is 10,000 characters or bytes
ACTION_TOKENS = 600  # of rules at one action
NEWEST_CHANGE = "select max(changed) from docs"
FOREIGN_SCRIPT = "foreign rsi.py"  # settled where `install` finds another program of that name
PROBE = "rsi-doctor-probe"  # a command that is always refused, so that doctor can see a hook at work
TYPED_APPROVAL = r"(?i)`?(?:approve|批准) *[:：] *([\da-f]{6,32})[.。!！`]*"
LOOKING = word_set("ls cat head tail grep rg find pwd cd echo which wc test [ diff sed git")  # they fail for no lesson
RESERVED_FILES = ["/.rsi/{memory,harness,state}/", "/.rsi/{config.yaml,launch_rsi.py}", "/.git/rsi/"]
WHAT_TO_SAVE = (
    "Save what the user says that holds beyond this task with rsi_knowledge_add, in their language, with `said`. If you get round "
    "a quirk of this repository's set-up, save that with rsi_learn teach_record. ¦ "
    "用户的话若对以后的任务也成立，请用其语言调用 rsi_knowledge_add 保存，并填 `said`。绕过了本仓库环境的坑，请用 rsi_learn teach_record 保存。"
)


class Hook:
    """What the steps of one event share: the event, its conversation, and the answer so far."""

    context: Context

    def __init__(self, store: Store, host: Host, event: Event) -> None:
        self.store = store
        self.repo = store.repo
        self.say = store.say
        self.host = host
        self.event = event
        self.answer = Answer()
        self.key = checksum(event.conversation)
        store.log.stamp = {"conversation": self.key, "host": host.name}

    @cached_property
    def conversation(self) -> Conversation:
        """The guards only read it. For the steps, one that is held under its lock takes its place."""
        return read_conversation(conversations_folder(self.repo), self.key)

    @cached_property
    def action(self) -> Action:
        if len(self.event.command) > MAX_FILE:
            raise Overtime
        return Action(self.repo, self.event.command, self.event.changes, self.event.cwd)

    @cached_property
    def guarded(self) -> list[Memory]:
        return self.store.guarded()

    @cached_property
    def rule_files(self) -> list[RuleFile]:
        if not self.repo.exists:  # so nothing was indexed
            self.store.index.set_fact("rule files", find_rule_files(self.repo))
        return self.store.rule_files()

    @property
    def takes_text(self) -> bool:
        return self.event.name in self.host.takes_text_at and not self.answer.refusal

    def tell(self, cause: str, text: str, part: str = "context", kind: str = "sent", **details: object) -> bool:
        """Add text to the answer and log it, if there is room. All text for the model comes here."""
        joined = f"{getattr(self.answer, part)}\n{text}".lstrip()
        if not text or len(encode(joined)) > REPLY_BYTES:
            return False
        setattr(self.answer, part, joined)
        self.store.log.add_sent(kind, text, cause=cause, **details)
        return True

    def tell_lines(self, cause: str, frame: str, lines: Lines, **details: Any) -> None:
        """Put memories' lines in place of {memories}, as far as they fit."""
        lines = [(memory, line) for memory, line in lines if self.context.seen.get(memory.id) != checksum(line)]
        while lines:
            text = frame.replace("{memories}", "\n".join(line for _, line in lines))
            if self.tell(cause, text, retrieved=[memory.id for memory, _ in lines], **details):
                break
            lines.pop()
        for memory, line in lines:
            self.context.seen[memory.id] = checksum(memory.statement if holds_words(line, memory.content) else line)

    def lacks(self, memory: Memory) -> bool:
        """Return True unless the agent has these very words, alone or in their rule file."""
        is_quote = memory.is_passage or memory.is_copy
        if is_quote and self.context.seen.get(realpath(f"{self.repo.root}/{memory.source_file}")):
            return False
        return self.context.seen.get(memory.id) != checksum(memory.statement)

    def notify(self, text: str) -> bool:
        """Show the user a line, or have the model pass it on. Return False if this event can do neither."""
        line = f"rsi.py: {one_line(text, 700)}"
        if not self.host.notice_key:
            return self.takes_text and self.tell("notice", self.say("Tell the user: {} ¦ 请转告用户：{}", line))
        if self.event.kind == START and not self.takes_text:
            return False
        self.answer.notice = f"{self.answer.notice}\n{line}".lstrip()
        return True

    def tell_both(self, text: str) -> None:
        self.conversation.notices.append(text)
        if self.host.notice_key and not self.event.agent:  # else the model gets it later, to pass on
            self.tell("notice", f"rsi.py: {one_line(text, 700)}")

    def stop(self, reason: str, memory: Memory | None = None, part: str = "refusal") -> None:
        """Refuse the call, or with the part "question" put it to the user."""
        text = both_ends(reason + cited(memory) if memory else reason, 2000)
        self.tell("guard", text, part, "signal", signal="guard", ids=memory and [memory.id])


def cited(memory: Memory) -> str:
    return f" {'' if memory.is_blocked else one_line(memory.statement, 1000)} [{memory.short_id}]"


def run_hook(options: Json, data: bytes) -> str:
    """Return the reply to a payload. An error is logged and told, and a refusal still stands."""
    payload = as_dict(parse_json(data))
    named = HOSTS.get(options.get("host", ""), DEFAULT_HOST)
    host = sender_of(payload, named)
    try:
        event = read_event(host, payload)
        repo = named_repo(options, event.folders)
    except Exception:  # noqa: BLE001 (there is nowhere to record it)
        return host.no_reply
    has_own_hook = ("plugin" in options or host.hooks_file != named.hooks_file) and is_installed(repo, host)
    if has_own_hook or not (repo.exists or (repo.top and not host.home_keys)):
        return host.no_reply
    with closing(Store(repo)) as store:
        hook = Hook(store, host, event)
        try:
            if not payload:
                if b"tool_name" in data:
                    hook.notify(hook.say("a call could not be checked ¦ 未能检查此调用"))
                raise Error("stdin held no JSON object ¦ 标准输入中没有 JSON 对象")
            with time_limit(HOOK_LIMIT), file_errors():
                handle_event(hook)
        except Exception as error:  # noqa: BLE001
            report_failure(hook, error)
        if event.kind == TURN_END:
            dream_if_due(store)
    return render_reply(hook)


def handle_event(hook: Hook) -> None:
    event = hook.event
    if event.kind and hook.repo.exists:
        hook.store.refresh(relist=event.kind == START)
    if event.command == PROBE:
        hook.answer.refusal = PROBE
    elif event.kind:
        if event.kind == BEFORE_TOOL:
            apply_guards(hook)  # before the lock is taken, which may fail
        steps = {
            START: tell_news,
            PROMPT: on_prompt,
            BEFORE_TOOL: before_tool,
            AFTER_TOOL: after_tool,
            TURN_END: end_turn,
        }
        with open_conversation(hook.repo, hook.key) as hook.conversation:
            if event.is_fresh:
                hook.conversation.contexts.pop(event.agent, None)
                if not hook.takes_text:  # the next event opens the new context
                    return
            enter_context(hook)
            steps[event.kind](hook)
            leave_context(hook)


def report_failure(hook: Hook, error: Exception) -> None:
    """Record an error for doctor, and tell the user. A question that the host cannot ask is never a pass."""
    text = hook.repo.redact(hook.say("{}", error) if isinstance(error, Error) else repr(error))
    hook.store.log.add("error", comment=text)
    if hook.event.name not in hook.host.asks_at:
        hook.answer.refusal = hook.answer.refusal or hook.answer.question
    if hook.event.kind in (START, PROMPT):
        hook.notify(hook.say("not working in full: {} ¦ 部分功能异常：{}", text))


def render_reply(hook: Hook) -> str:
    host = hook.host
    answer = hook.answer
    answer.context = tagged(answer.context) if hook.takes_text else ""
    answer.send_back = tagged(answer.send_back)
    reply = host.reply(hook.event, answer) | non_empty({host.notice_key: answer.notice})
    return json.dumps(reply) if reply else host.no_reply


def tagged(text: str) -> str:
    """Mark text as ours, so that it is never taken for the user's words."""
    return text and "<rsi-memory>\n" + text.replace("</rsi-memory", "<\\/rsi-memory") + "\n</rsi-memory>"


def enter_context(hook: Hook) -> None:
    """Find what this agent has been sent. A new or emptied context gets the opening."""
    event = hook.event
    conversation = hook.conversation
    saved = as_dict(conversation.contexts.get(event.agent))
    if saved and event.compactions <= saved["compactions"]:
        hook.context = Context(**saved)
        hook.answer.context = hook.context.opening if event.lost_opening else hook.context.outbox
        return
    hook.context = Context({}, compactions=event.compactions)
    if event.kind != START and hook.repo.exists:
        hook.store.refresh(relist=True)
    tell_opening(hook)
    if event.kind == START:
        hook.context.opening = hook.answer.context
    if not conversation.host:
        conversation.base = hook.repo.try_git("rev-parse --verify -q HEAD")
        for text in troubles(hook.store)[:3]:
            hook.tell_both(text)


def leave_context(hook: Hook) -> None:
    conversation = hook.conversation
    if not hook.event.agent:
        conversation.notices = [notice for notice in unique(conversation.notices) if not hook.notify(notice)]
    hook.context.outbox = "" if hook.takes_text else hook.answer.context
    conversation.contexts[hook.event.agent] = hook.context.as_json()
    conversation.host = hook.host.name
    conversation.shows_notices = bool(hook.host.notice_key)
    conversation.at = hook.store.now


# The opening


def tell_opening(hook: Hook) -> None:
    store = hook.store
    seen = hook.context.seen
    known = bare_words(note_loaded_files(hook))
    memories = opening_memories(store)
    for memory in memories:
        if len(words := bare_words(memory.content)) > 7 and words in known:  # a shorter text may be there by chance
            seen[memory.id] = checksum(memory.statement)
    hook.tell_lines("opening", hook.say(TEMPLATE), brief_lines(store, filter(hook.lacks, memories)))
    hook.tell("opening", more_line(store, sum(each.id in seen for each in memories)))
    if not (hook.conversation.host or hook.event.agent or is_unattended(hook.event)):
        hook.tell("handover", handover(hook))
    if hook.repo.settings["asking"] and not hook.event.agent:
        hook.tell("advice", hook.say(WHAT_TO_SAVE))
    tell_unscoped_files(hook)
    hook.context.newest = store.index.number(NEWEST_CHANGE)


def note_loaded_files(hook: Hook) -> str:
    """Count as sent what the host loads itself, and return the text that it has from the start."""
    host = hook.host
    repo = hook.repo
    if hook.event.agent and not host.subagents_load:
        return ""
    started_in = repo.relative(realpath(next(filter(isdir, hook.event.folders), ".")))
    names = [host.named_file, *(rules.path for rules in hook.rule_files)]  # the first may be a link to another
    waiting = list(filter(partial(loads_by_name, repo, host), names))
    texts = []
    for path in waiting:
        is_reached = host.loads_nested or f"{started_in}/".startswith(folder_of_rules(path))
        with suppress(Error, OSError):
            if is_reached and repo.file(path) not in hook.context.seen:
                text = read_text(repo.file(path), host.load_limit)
                hook.context.seen[repo.file(path)] = "whole"
                if not (folder_of_rules(path) or "/rules/" in path):
                    texts.append(text)
                if host.follows_imports:
                    waiting += RuleFile(path, text, [], "").imports
    return "".join(texts)


def tell_unscoped_files(hook: Hook) -> None:
    """Send a root AGENTS.md that has rules, since other hosts' files copy it; or else those."""
    unscoped = [each for each in hook.rule_files if not (each.scope or each.condition) and split_passages(each.text)]
    truth = [each for each in unscoped if each.path.lower() == "agents.md"]
    for rules in truth or unscoped:
        copies = [hook.repo.file(each.path) for each in unscoped if each.text == rules.text]
        if not hook.context.seen.keys() & copies:
            tell_file(hook, rules, math.inf)


def tell_file(hook: Hook, rules: RuleFile, tokens: float) -> None:
    cause = f"rule file {rules.path}"
    text = hook.repo.redact(re.sub(r"\n{3,}", "\n\n", rules.text).strip())
    whole = hook.say("Rules of this repository, from {}:\n{} ¦ 本仓库的规则，来自 {}：\n{}", rules.path, text)
    name = hook.say("{} has rules that apply here; read it. ¦ {} 中有适用的规则，请阅读。", rules.path)
    is_whole = estimate_tokens(text) <= tokens and not is_takeover(text) and hook.tell(cause, whole)
    if is_whole or hook.tell(cause, name):
        hook.context.seen[hook.repo.file(rules.path)] = "whole" if is_whole else ""


def tell_news(hook: Hook) -> None:
    """Send each new prohibition, and each memory that changes or replaces one that was sent."""
    context = hook.context
    changed = hook.store.live("line = 0 and changed > ?", context.newest)
    news = [each for each in changed if each.type == "prohibition" or context.seen.keys() & {each.id, *each.supersedes}]
    frame = "New or changed in this repository's memory:\n{memories} ¦ 本仓库的记忆有新增或修改：\n{memories}"
    hook.tell_lines("news", hook.say(frame), brief_lines(hook.store, filter(hook.lacks, news)))
    if not any(map(hook.lacks, filter(is_short, news))):
        context.newest = hook.store.index.number(NEWEST_CHANGE)


# The handover


def uncommitted_files(repo: Repo) -> list[str]:
    staged = repo.git_names("diff --cached --relative --name-only --no-renames")
    return staged + repo.git_names("ls-files -mo --exclude-standard")


def update_handovers(hook: Hook, *new: Json) -> list[Json]:
    """Return this worktree's notes, oldest first. One goes with its edits, or after a week."""
    path = f"state/handover/{checksum(hook.repo.root)}.json"
    saved = as_dicts(hook.repo.load(path).get("notes"))
    notes = [note for note in saved if not (new and note["name"] == hook.key)] + list(new)
    dirty = set(uncommitted_files(hook.repo) if notes else ())
    for note in notes:
        note["files"] = sorted(dirty.intersection(note["files"]))
    kept = [note for note in notes if note["files"] and hook.store.now - note["at"] < 7 * DAY]
    if notes:
        hook.repo.save(path, {"notes": kept})
    return kept


def keep_handover(hook: Hook) -> None:
    conversation = hook.conversation
    is_answer_to_us = hook.event.was_sent_back and conversation.was_sent_back
    if hook.repo.exists and conversation.edited and not (is_answer_to_us or is_unattended(hook.event)):
        asked = next((words for _, words in conversation.heard[::-1] if not re.match(TYPED_APPROVAL, words)), "")
        answer = hook.repo.redact(both_ends(hook.event.last_words, 4000))
        size = 45 if has_chinese(asked + answer) else 180  # characters that make about 45 tokens
        note = {"name": hook.key, "at": hook.store.now, "files": conversation.edited}
        update_handovers(hook, {**note, "asked": one_line(asked, size), "answer": one_line(answer[-size:])})


def handover(hook: Hook) -> str:
    message = (
        "As background only, not a request: {:hour|hours} ago a conversation left uncommitted work in {}. Asked: {} Its answer ended: {} ¦ "
        "仅作背景，不是任务：{} 小时前的对话留下了未提交的改动：{}。当时的请求：{}；回答结尾：{}"
    )
    for note in update_handovers(hook)[-1:]:
        hours = int((hook.store.now - note["at"]) // HOUR)
        text = hook.say(message, hours, one_line(", ".join(note["files"]), 140), note["asked"], note["answer"])
        if not is_takeover(text):
            return text
    return ""


# A prompt


def on_prompt(hook: Hook) -> None:
    words = own_words(both_ends(hook.event.prompt, 4 * MAX_CONTENT))
    task = hook.repo.redact(both_ends(words, MAX_QUERY))
    if words and hook.event.is_typed:  # what we sent back may come as a prompt, and has no words of the user's
        hear(hook, words, both_ends(re.sub(PASTED, " ", task), 4000))
    tell_news(hook)
    if not hook.event.agent and hook.tell("turn", hook.conversation.reminder):
        hook.conversation.reminder = ""
    store = hook.store
    if task and any(map(hook.lacks, store.live("line = 0", limit=len(hook.context.seen) + 1))):
        matches = select_hits(store, task, where="line = 0")  # nobody asked for them, so each needs twice the evidence
        hits = [hit for hit in matches if hook.lacks(hit.memory) and is_evidence(store, hit, task, 2)]
        lines = full_lines(store, [hit.memory for hit in hits], tuning_of(store).number("token_budget"))
        why = {hit.memory.id: {"terms": hit.words[:4]} for hit in hits}
        frame = framed(store, ["{memories}"])
        hook.tell_lines("prompt", frame, lines, kind="recall", token=new_id(), task=both_ends(task, 1000), why=why)


def hear(hook: Hook, words: str, redacted: str) -> None:
    """Begin a turn with the user's message, which may be an order for rsi.py itself."""
    conversation = hook.conversation
    conversation.was_sent_back = conversation.has_saved = False
    if conversation.heard and re.match(TYPED_APPROVAL, conversation.heard[-1][1]):  # a yes that was not used ends here
        for name in files_under(hook.repo.private, f"state/passes/{hook.key}"):
            remove_file(hook.repo.path(name))
    if not hook.repo.settings_error:  # which may hide a masking rule
        conversation.heard = [*conversation.heard[-5:], [hook.store.now, redacted]]
    if not erase(TYPED_APPROVAL, words).strip():
        for key in re.findall(TYPED_APPROVAL, words):
            obey(hook, approve_typed, key)
    elif found := re.match(REMEMBER, words):
        obey(hook, remember_typed, found[1].strip())
    else:
        hook.store.log.add("request", task=one_line(redacted, 200))


def obey(hook: Hook, order: Callable[[Hook, str], str], text: str) -> None:
    try:
        hook.repo.check_settings()
        upgrade_state(hook.store)
        notice = order(hook, text)
    except Error as error:
        notice = hook.say("Nothing was changed: {} ¦ 没有做任何改动：{}", error)
    hook.conversation.has_saved = True
    hook.tell_both(f"{notice} {sync_if_needed(hook.store)}")


def approve_typed(hook: Hook, key: str) -> str:
    store = hook.store
    waiting = by_id(queue(store) + offers_to_share(store))
    for patch in waiting.values():
        if patch.subject.startswith(key.lower()):  # a memory's id names no version of it
            raise Error("{}", approval_request(Call(store, {}), patch))
    patch = find_by_prefix(waiting, key)
    approve_patches(Call(store, {}, PERSON), [patch])
    if patch.kind == "call":
        return hook.say("That call will pass once. ¦ 该调用将放行一次。")
    label = "".join(each.label for each in store.find([patch.subject]))
    return hook.say("Approved, and now in force: {} ¦ 已批准并生效：{}", label or patch.reason)


def remember_typed(hook: Hook, text: str) -> str:
    store = hook.store
    memory = new_memory(store, rule_type(text), ACTIVE, "", text, {})
    check_harmless(memory)
    if known := [each for each in store.same_as(memory) if each.is_active and not each.personal]:
        return hook.say("Known already: {} ¦ 已有这条记忆：{}", known[0].label)
    memory = save_memory(store, memory, PERSON)
    near = nearest(store, memory)
    for each in (memory, *near):  # so that this prompt does not tell the agent to follow the old rule
        hook.context.seen[each.id] = checksum(each.statement)
    if near:
        message = (
            "If it replaces one of these, call rsi_knowledge_update with id {} and supersedes: {} ¦ "
            "如果它取代了下面某一条，请调用 rsi_knowledge_update，id 为 {}，并给出 supersedes：{}"
        )
        hook.tell("nearest", hook.say(message, memory.short_id, "; ".join(each.label for each in near)))
    return hook.say(
        "Saved for the team: {}. Undo: `rsi knowledge delete {}` ¦ 已为团队保存：{}。撤销：`rsi knowledge delete {}`",
        memory.headline,
        memory.short_id,
    )


# Before a tool


def apply_guards(hook: Hook) -> None:
    store = hook.store
    try:
        for memory in hook.guarded:
            for breach in islice(find_breaches(binding_guard(store, memory, hook.action), hook.action), 1):
                what = store.redact(one_line(breach.what, 200))
                if only_asks(store, memory):
                    message = "`{}` needs the user's yes, by this rule: ¦ 按此规则，`{}` 需要用户同意："
                    hook.stop(hook.say(message, what), memory, "question")
                else:
                    message = "Refused: `{}` breaks a rule that only the user can lift: ¦ 已拦截：`{}` 违反了规则，只有用户能解除："
                    hook.stop(hook.say(message, what), memory)
        Requirements(hook).check_command()
        for what in islice(chain(reserved_commands(hook.action), reserved_files(hook.action)), 1):
            message = "`{}` is for a person to decide. ¦ `{}` 只能由用户决定。"
            hook.stop(hook.say(message, one_line(store.redact(what), 200)), part="question")
    except (Error, Overtime):
        if hook.guarded:
            hook.stop(hook.say("Refused: too large or slow to check; split it. ¦ 已拦截：过大或检查超时，请拆分。"))
        raise


def reserved_commands(action: Action) -> Iterator[str]:
    """Yield each use of a person's rights: a command of ours that writes, a waiver or an approval."""
    for command in action.commands:
        run = command.run
        text = "\n".join([*command.words, command.stdin])
        may_decide = any(word in text.lower() for word in ("waive", "approve", "批准"))  # spares compiling a pattern
        if run.program in ("rsi", "rsi.py", "launch_rsi.py"):
            chosen, rest = find_operation(run.words[1:])
            if chosen and not chosen.reads and not {"--help", "-h", "--dry-run"} & set(rest):
                yield " ".join(command.words)
        elif may_decide and re.search(WAIVER if run.program == "git" else TYPED_APPROVAL, text):
            yield " ".join(command.words)


def reserved_files(action: Action) -> Iterator[str]:
    """Yield each change to the store, or to settings that hold our hooks."""
    globs = list(RESERVED_FILES)
    if any(change.path.startswith(".") for change in action.changes):
        for host in repo_hosts(action.repo):
            globs += [f"/{name}" for name in as_texts([host.hooks_file, host.personal_file])]
    yield from (change.path for change in action.changes if is_protected(globs, change, action))


def before_tool(hook: Hook) -> None:
    answer = hook.answer
    if answer.question and not answer.refusal and hook.event.name not in hook.host.asks_at:
        ask_in_words(hook)
    if answer.refusal:
        answer.question = ""
        return
    conversation = hook.conversation
    if edited := note_edits(conversation, (change.path for change in hook.action.changes)):
        tell_scoped_files(hook, edited[:MAX_LOOKED_AT])
    if programs_run(hook):
        conversation.ran_at = conversation.ran_at or time.time() - CLOCK_TICK
    if hook.event.changes:  # after an edit it is the code that changed, which is no lesson
        conversation.failures = []
    tell_triggered(hook)


def note_edits(conversation: Conversation, paths: Iterable[str]) -> list[str]:
    if edited := [path for path in paths if not path.startswith(NO_WORK)]:
        conversation.edited = unique(conversation.edited + edited)[-2000:]
        conversation.reminded = {}
    return edited


def ask_in_words(hook: Hook) -> None:
    """Refuse the call until a person has approved its patch, which lets it pass once."""
    event = hook.event
    question = hook.answer.question
    path = f"state/passes/{hook.key}/{derived_id(event.command, event.changes)}"
    if exists(granted := hook.repo.path(path)):
        os.remove(granted)
    elif not (event.command and hook.host.asks_later and is_installed(hook.repo, hook.host)):
        hook.answer.refusal = question
        patch = save_patch(hook.store, text_patch(hook.store, "call", {path: "once\n"}, question), WAITING, AGENT)
        hook.tell("guard", hook.say(TYPE_TO_AGREE, patch.id), "refusal")
    hook.answer.question = ""


def tell_scoped_files(hook: Hook, edited: list[str]) -> None:
    """Send a nested AGENTS.md or CLAUDE.md that the host lacks, or any other file's name."""
    for rules in hook.rule_files:
        is_due = rules.scope and not rules.condition and any(in_scope(rules.scope, path) for path in edited)
        if is_due and hook.repo.file(rules.path) not in hook.context.seen and split_passages(rules.text):
            tell_file(hook, rules, OPENING_TOKENS if rules.path.endswith(("AGENTS.md", "CLAUDE.md")) else 0)


def tell_triggered(hook: Hook) -> None:
    store = hook.store
    with_trigger = [each for each in hook.guarded if (each.on_text or each.on_command) and not each.is_blocked]
    hits = []
    why = {}
    for memory in filter(hook.lacks, store.live("acts and acts = 1") + with_trigger):
        if matched := triggered_by(store, memory, hook.action, hook.conversation.edited):
            why[memory.id] = matched
            hits.append(memory)
    hits.sort(key=lambda memory: "paths" in why[memory.id])
    frame = "Check this action against these rules:\n{memories} ¦ 请对照以下规则检查这次操作：\n{memories}"
    hook.tell_lines("action", hook.say(frame), full_lines(store, hits[:5], ACTION_TOKENS), why=why)


class Requirements:
    """What the guards that require something still need. Git says what has changed."""

    def __init__(self, hook: Hook) -> None:
        self.hook = hook
        self.action = hook.action
        self.repo = hook.repo
        self.conversation = hook.conversation

    def guards(self) -> Iterator[tuple[Memory, Guard]]:
        for memory in self.hook.guarded:
            if memory.guard and memory.guard.requires:
                yield memory, binding_guard(self.hook.store, memory, self.action)

    def check_command(self) -> None:
        for memory, guard in self.guards():
            for command in due_commands(guard, self.action)[:1]:
                if owed := self.unmet(guard, command):
                    self.hook.stop(owed, memory, "question" if only_asks(self.hook.store, memory) else "refusal")

    def due_at_turn_end(self) -> Iterator[str]:
        """Yield what each requirement still needs, at the end of at most three turns after an edit."""
        reminded = self.conversation.reminded
        for memory, guard in self.guards():
            is_due = not guard.before and reminded.get(memory.id, 0) < 3 and holds_on_branch(guard, self.action)
            if is_due and self.conversation.edited and (owed := self.unmet(guard, None)):
                reminded[memory.id] = reminded.get(memory.id, 0) + 1
                yield owed + cited(memory)

    def note_result(self) -> None:
        """Note the state of the files for each required command that has ended well."""
        passed = self.conversation.passed
        for _, guard in self.guards():
            if self.hook.event.ended_well:
                for entry in passed_entries(guard, self.action):
                    passed[entry] = self.checksums(self.conversation.edited + uncommitted_files(self.repo))
            elif len(self.action.line) == 1:
                passed.update(
                    {entry: {} for entry in guard.require_command if required_runs(entry, self.action.commands)}
                )

    def checksums(self, paths: list[str]) -> Json:
        return {path: crc32(read_tail(f"{self.repo.root}/{path}", MAX_FILE)) for path in paths}

    def git_changes(self, compared: str = "") -> list[Change]:
        return diff_changes(self.repo.try_git(f"diff {DIFF_OPTIONS} {compared} --") + "\n")

    @cached_property
    def work(self) -> list[Change]:
        """All that differs from the commit at which the conversation began. Outside git, the edits that hooks saw."""
        if self.repo.top:
            return self.git_changes(self.conversation.base or "--cached") + untracked_changes(self.repo)
        texts = {path: read_tail(f"{self.repo.root}/{path}", MAX_FILE) for path in self.conversation.edited}
        return [Change(path, text.decode(errors="replace")) for path, text in texts.items()]

    def committed_by(self, commit: Command) -> list[Change]:
        """Return what is staged, and what the commit or an earlier `git add` of its line would stage."""
        globs = []
        for command in [*takewhile(lambda each: each is not commit, self.action.commands), commit]:
            run = command.run
            if command is commit or run.is_git("add"):
                names = run.operands[1:] or ([] if command is commit else [self.repo.root])
                globs += [f"/{self.action.relative(join(command.folder, name)) or '*'}" for name in names]
        unstaged = self.git_changes() + self.action.changes
        is_update = any("--update" in each.run.options for each in self.action.commands)
        untracked = [] if is_update else untracked_changes(self.repo)
        added = [each for each in unstaged + untracked if matches_any(globs, each.path)]
        return self.git_changes("--cached") + added + (unstaged if "--all" in commit.run.options else [])

    def unmet(self, guard: Guard, command: Command | None) -> str:
        """Say what is still needed before a command, or with none at the turn's end."""
        if command and self.repo.top and command.run.is_git("commit"):
            changes = own = self.committed_by(command)
        else:
            changes = self.work + self.action.changes
            own = [each for each in self.work if each.path in self.conversation.edited] + self.action.changes
        watched = watched_changes(guard, imagined_action(self.repo, own))
        owed = watched and self.owed_commands(guard, watched, command) + self.owed_changes(guard, changes)
        if not owed:
            return ""
        debts = debts_in_words(self.hook.store, guard, owed)
        if owed[0] in guard.require_command:
            debts += f" ({self.hook.say(RUN_ALONE)})"
        return self.hook.say(
            "{} changed, so a rule requires you to {}: ¦ {} 已改动，规则要求你{}：",
            one_line(", ".join(watched), 100),
            debts,
        )

    def owed_commands(self, guard: Guard, watched: list[str], command: Command | None) -> list[str]:
        met = passed_entries(guard, self.action, command)
        if not any(change.path in watched for change in self.action.changes):
            now = self.checksums(watched).items()
            met += [entry for entry, then in self.conversation.passed.items() if now <= then.items()]
        return [entry for entry in guard.require_command if entry not in met]

    def owed_changes(self, guard: Guard, changes: list[Change]) -> list[str]:
        written = [change.path for change in changes if not change.is_removal]
        if missing_companions(guard, written):
            written += written_since(self.repo, self.conversation.base) + files_of_branch(self.repo)
        return missing_companions(guard, written)


# After a tool, and the end of a turn


def after_tool(hook: Hook) -> None:
    event = hook.event
    if not event.command:
        return
    lessons = lessons_for(hook.store, event.output)
    lines = full_lines(hook.store, list(filter(hook.lacks, lessons)), OPENING_TOKENS)
    hook.tell_lines("lesson", hook.say("This error is known:\n{memories} ¦ 这个错误已有记录：\n{memories}"), lines)
    if event.ended_well is None:
        return
    Requirements(hook).note_result()
    runs = programs_run(hook)
    if runs and event.ended_well:
        ask_about_repairs(hook, runs)
    elif runs and not lessons:
        subject = checksum(runs[-1].subcommand or runs[-1].program)  # which may be a secret
        hook.conversation.failures = [*hook.conversation.failures[-9:], [shown_command(hook), subject, False]]


def programs_run(hook: Hook) -> list[Invocation]:
    return [each.run for each in hook.action.commands if each.run.program not in LOOKING]


def shown_command(hook: Hook) -> str:
    return one_line(hook.repo.redact(both_ends(hook.event.command, 1000)), 200)


def ask_about_repairs(hook: Hook, runs: list[Invocation]) -> None:
    """Raise a question for a lesson if a command that has worked is about the same thing as one that failed."""
    conversation = hook.conversation
    if re.search(r"\|\||--help\b", hook.event.command) or runs[-1] is not hook.action.commands[-1].run:
        return  # it may have failed all the same
    message = (
        "`{}` failed, and later `{}` worked. Unless that was a slip of yours, save the lesson: rsi_learn teach_record. ¦ "
        "`{}` 失败了，随后 `{}` 成功。若不是你自己的失误，请用 rsi_learn teach_record 保存这条经验。"
    )
    words = {checksum(word) for run in runs for word in (run.program, *run.operands)}
    for failed, subject, others_worked in conversation.failures:
        if subject in words and (others_worked or failed != shown_command(hook)):
            conversation.questions.append(
                [f"lesson {checksum(failed)}", hook.say(message, failed, shown_command(hook))]
            )
    conversation.failures = [[failed, subject, True] for failed, subject, _ in conversation.failures]


def end_turn(hook: Hook) -> None:
    """Send the agent back once, for a requirement or a question; or tell it at the next prompt."""
    conversation = hook.conversation
    if hook.event.agent:
        return
    if hook.repo.exists and conversation.heard and not conversation.has_saved:  # so the pattern stands in
        nominate_rules(hook.store, conversation.heard[-1][1])
        conversation.has_saved = True
    if conversation.ran_at:
        names = uncommitted_files(hook.repo)
        note_edits(conversation, [it for it in names if modified_at(f"{hook.repo.root}/{it}") > conversation.ran_at])
        conversation.ran_at = 0
    keep_handover(hook)
    if not conversation.was_sent_back:
        text = both_ends("\n".join(Requirements(hook).due_at_turn_end()), 3000) or question_for_model(hook)
        conversation.was_sent_back = bool(text)
        conversation.failures = []
        if hook.host.can_send_back and not hook.event.was_sent_back:
            hook.tell("turn", text, "send_back")
        else:
            conversation.reminder = text


def question_for_model(hook: Hook) -> str:
    event = hook.event
    conversation = hook.conversation
    awaits_answer = re.search("[?？]", event.last_words[-120:])
    if event.is_planning or is_unattended(event) or awaits_answer or conversation.asked >= 2:
        return ""
    text = next_question(hook.store, conversation.questions, conversation.heard[-1][1] if conversation.heard else "")
    conversation.questions = []
    if text:
        conversation.asked += 1
        text += hook.say(" Do not repeat your answer to the user. ¦ 无需向用户重复你的回答。")
    return text


# What keeps guards from working, and the pinned copy


def troubles(store: Store) -> list[str]:
    """Return whatever keeps a guard or a memory from working."""
    repo = store.repo
    found = store.rules_off()
    if repo.settings and repo.settings_error:
        found.append(store.redact(store.say("{}", repo.settings_error)))
    for memory in store.guarded():
        if memory.is_copy and (reason := staleness(store, memory)):
            found.append(store.say("{}: {} ¦ {}：{}", memory.place, reason))
    if lost := Spares(repo).lost():
        message = "{:file|files} of memory went missing; run `rsi restore` (or add --discard) ¦ 有 {} 个记忆文件丢失；请运行 `rsi restore`（或加 --discard）"
        found.append(store.say(message, len(lost)))
    if differs_from_pinned(repo) and not store.is_settled(FOREIGN_SCRIPT):
        message = (
            "This repository's rsi.py differs from the pinned copy that hooks run. Only if you trust that change, run `rsi install`. ¦ "
            "本仓库的 rsi.py 与钩子运行的固定副本不同。确认改动可信后再运行 `rsi install`。"
        )
        found.append(store.say(message))
    return found


def pin_name(repo: Repo) -> str:
    """Return the folder of the pinned copy, from git's common folder. Outside git it is from the root."""
    if not repo.top:
        return ".rsi/backup/pin"
    return f"rsi/{checksum(repo.prefix)[:5]}" if repo.prefix else "rsi/pin"


def pinned_path(repo: Repo) -> str:
    return normpath(join(repo.common_folder or repo.root, pin_name(repo), "rsi.py"))


def differs_from_pinned(repo: Repo) -> bool:
    paths = (f"{repo.root}/rsi.py", pinned_path(repo))
    own, pinned = (read_tail(path, MAX_FILE).replace(b"\r\n", b"\n") for path in paths)
    is_older = [] < version_in(own) < version_in(pinned)
    return all(map(isfile, paths)) and own != pinned and not is_older


def version_in(source: bytes) -> list[int]:
    found = re.search(rb'\n__version__ = "(\d+)\.(\d+)\.(\d+)', source)
    return list(map(int, found.groups())) if found else []


def pin_on_first_run() -> None:
    """In a fresh clone, pin the repository's file, so that no checkout changes what runs."""
    if __name__ != "rsi" or not sys.flags.isolated:
        return
    sys.path[:] = filter(isabs, sys.path)  # the repository must supply no other module
    folder = dirname(realpath(__file__))
    if has_store(folder) and not exists(pinned := pinned_path(Repo(folder))):
        with suppress(OSError):
            write_pinned(pinned)
            if __spec__ and __spec__.cached:  # importing left bytecode in the repository
                os.remove(__spec__.cached)
                os.rmdir(dirname(__spec__.cached))


def write_pinned(path: str) -> None:
    from shutil import rmtree

    write_file(path, read_exact(__file__))
    rmtree(f"{dirname(path)}/__pycache__", ignore_errors=True)


# === Install and doctor: our entries in the hosts' settings, and whether they work
#
# A command finds the pinned copy in git's common folder and imports it, so Python keeps its bytecode.

SERVER_NAME = "rsi"
OWN_COPY = "import sys;sys.path+=[sys.argv.pop(1)];import rsi;sys.exit(rsi.main())"  # runs the rsi.py in a given folder
LOCAL_PYTHON = "python" if os.name == "nt" else "python3"  # for files that stay on this machine
QUIETLY = "sys.excepthook=lambda*_:sys.exit();"
ON_ERROR = "sys.excepthook=lambda t,e,b:sys.exit({});"
WHY_OFF = "f'rsi.py is off: {e}; run rsi install'"
IS_OFF = "rsi.py is off: it needs Python 3.10+ and rsi install"
# Our table or one below it, up to the next header. Comments at its end belong to what follows.
TOML_TABLE = r"""(?m)^[ \t]*\[ *{} *\. *["']?rsi["']? *[\].].*(?:\n(?:[ \t]*(?:#.*)?\n)*[ \t]*(?!\[[^,\n]+\][ \t]*(?:#.*)?$)[^\s#].*)*\n?"""
TOML_STRING = r""""(?:[^"\\\n]|\\.)*"|'[^'\n]*'"""
LEARN_ADVICE = (
    'tell your agent "learn this project" once; see `rsi help` ¦ 对智能体说一次“学习这个项目”；另见 `rsi help`'
)
HOST_NAMES = Texts("hosts", f"any of: {' '.join(HOSTS)} ¦ 可多选：{' '.join(HOSTS)}")
DISPLACED_FILE = "backup/statuslines.json"  # by settings file, the user's own that ours took the place of


class Lookup(Record):
    """Where a command looks. Python imports the first rsi.py that is there, even if that one fails."""

    code: str  # Python that extends sys.path, given `folder`
    folder: str = "{}/"  # that holds the pinned copies, given what `git` prints
    git: str = "rev-parse --git-common-dir"


ONLY_PINNED = Lookup("sys.path+=[{}]")
PINNED_OR_HERE = Lookup("sys.path+={},'.'")
PINNED_OR_TOP = Lookup("r,p={}.split(None,1);sys.path+=p,r", "./{}/", "rev-parse --show-cdup --git-common-dir")


class Launcher:
    """The commands that hosts run in one project."""

    def __init__(self, repo: Repo) -> None:
        self.repo = repo
        self.is_vendored = repo.has_script and not repo.try_git("check-ignore rsi.py")

    def lookup(self, may_climb: bool) -> Lookup:
        if not self.is_vendored:
            return ONLY_PINNED
        return PINNED_OR_TOP if may_climb and self.repo.root == self.repo.top else PINNED_OR_HERE

    def folder(self, lookup: Lookup) -> str:
        return (lookup.folder if self.repo.top else "") + pin_name(self.repo)

    def command(self, host: Host, words: str, python: str, lookup: Lookup, on_error: str) -> str:
        """Return one simple command that means the same to sh and to PowerShell."""
        code = f"{on_error}{lookup.code.format('sys.argv.pop(1)')};import rsi;rsi.main()"
        git = "git"
        if host.follows_cd:
            code = f"os.chdir(os.getenv('{host.folder_variable}','.'));{code}"
            git = f'git -C "${{{host.folder_variable}}}"'
        modules = ",".join(name for name in ("json", "os", "sys") if f"{name}." in code)
        folder = self.folder(lookup).format(f"$({git} {lookup.git})")
        return f'{python} -ISc "import {modules};{code}" "{folder}" {words}'

    def hook(self, host: Host, python: str, on_error: str) -> str:
        words = f"hook --host {host.name}"
        line = self.command(host, words, python, self.lookup(not host.follows_cd), on_error)
        if host.uses_cmd:  # which is handed quotes with backslashes, and so fails on the first command
            return f"{line} || python -IS {self.folder(ONLY_PINNED).format('.git')}/rsi.py {words}"
        return line

    def quiet_line(self, host: Host, python: str) -> str:
        """Return a line that cannot fail, since some hosts take a failure for a refusal."""
        line = self.hook(host, python, QUIETLY)
        if host.appends_payload or host.follows_cd:  # Cursor may run it, and puts the payload after or before it
            return line
        return f"{line} || exit 0" if host.uses_cmd else f"{line};exit 0"

    def start_line(self, host: Host, python: str) -> str:
        """Return the line for a conversation's start, which says so if rsi.py cannot start."""
        if host.uses_cmd:
            return f"{self.hook(host, python, '')} || echo {IS_OFF}"
        if host.windows_key:  # each system has a line of its own, so the shell can tell even of a missing Python
            echo = f"echo '{to_json({host.notice_key or 'additionalContext': IS_OFF})}'"
            return self.hook(host, python, "") + (f" || {echo}" if python == "python3" else f";if(!$?){{{echo}}}")
        if host.appends_payload:
            return self.hook(host, python, ON_ERROR.format(f"print(json.dumps(dict(additional_context={WHY_OFF})))"))
        line = self.hook(host, python, ON_ERROR.format(WHY_OFF))  # these hosts show what a hook writes to stderr
        return line if host.follows_cd else f"{line};exit 0"

    def words(self, host: Host, folder: str = ".") -> list[str]:
        if host.home_keys:
            return [LOCAL_PYTHON, "-ISc", OWN_COPY, dirname(host.user_path(host.hooks_file))]
        lookup = self.lookup(may_climb=True)
        found = lookup.code.format(f"'{self.folder(lookup)}'.format(os.popen('git {lookup.git}').read().rstrip())")
        code = f"import os,sys;os.chdir(sys.argv.pop(1));{found};import rsi;sys.exit(rsi.main())"
        return ["python3", "-ISXutf8", "-c", code, folder]


def is_ours(entry: object) -> bool:
    return bool(re.search(OUR_ENTRY, as_text(entry)))


def set_entry(values: Json, place: str, new: object) -> None:
    """Set what is at a dotted place. None takes it out, and a container that this empties goes too."""
    key, _, rest = place.partition(".")
    if rest:
        inner = expected(dict, values.get(key) or {})
        set_entry(inner, rest, new)
        new = inner or None
    values[key] = new
    if new is None:
        del values[key]


def get_entry(values: Json, place: str) -> Any:
    return dig(values, *place.split("."))


def split_hooks(held: object) -> tuple[list[Any], list[Any]]:
    ours = []
    theirs = []
    for item in expected(list, held or []):
        if not is_ours(item):
            theirs.append(item)
        elif dig(item, "hooks"):
            our_part, their_part = split_hooks(item["hooks"])
            ours.append(item | {"hooks": our_part})
            if their_part:
                theirs.append(item | {"hooks": their_part})
        else:
            ours.append(item)
    return ours, theirs


def hook_entry(launcher: Launcher, host: Host, event: str) -> Json:
    line = launcher.start_line if event.lower() == "sessionstart" else launcher.quiet_line
    entry = {"type": "command", "command": line(host, "python3"), "timeout": 10 * host.timeout_unit}
    if host.windows_key:
        entry[host.windows_key] = line(host, "python")
    return entry if host.has_flat_hooks else non_empty({"matcher": dig(host.matchers, event), "hooks": [entry]})


def plan_hooks(plan: Plan, host: Host, name: str, entries: Json) -> None:
    with plan.settings(plan.file(name)) as values:
        if host.has_flat_hooks:
            values.setdefault("version", 1)
        for event in expected(dict, values.get("hooks") or {}) | entries:
            ours, theirs = split_hooks(dig(values, "hooks", event))
            if ours != entries.get(event, []):
                set_entry(values, f"hooks.{event}", theirs + entries.get(event, []) or None)
        if name != host.personal_file and is_ours(values.get("statusLine")):
            del values["statusLine"]  # version 1.0 put it where it hid each teammate's
        if values == {"version": 1}:
            values.clear()


def shim_files(launcher: Launcher, host: Host) -> Files:
    path = host.path(launcher.repo, host.hooks_file)
    if read_text(path) and not is_ours(read_text(path)):
        raise Error("{} is not ours; move it away first ¦ {} 不是 rsi.py 生成的，请先移走", path)
    marks = {
        "@LAUNCH@": to_json(launcher.words(host)[1:-1]),
        "@FOLDER@": "./" if host.home_keys else "../" * host.hooks_file.count("/"),
        "@HOST@": host.name,
    }
    folder, own_name = os.path.split(path)
    files = {join(folder, "rsi.py"): read_text(__file__)} if host.home_keys else {}
    for name, text in as_dict(host.shim).items():
        files[join(folder, name or own_name)] = re.sub("@[A-Z]+@", lambda mark: marks[mark[0]], text)
    return files


def server_entry(launcher: Launcher, host: Host, server: ServerEntry) -> Json:
    words = [*launcher.words(host, server.folder), "serve"]
    if server.folder == "@ROOT@":
        words += ["--project-root", launcher.repo.root]
    return {"command": words} if server.has_one_list else {"command": words[0], "args": words[1:]}


def plan_server(plan: Plan, host: Host, server: ServerEntry, entry: Json) -> str:
    """Set or remove our entry, and return the file. A user's keys and servers stay."""
    path = host.user_path(server.file) if host.home_keys else plan.file(server.file)
    if server.has_one_list and exists(f"{path}c") and not is_ours(read_text(path)):
        path += "c"  # this host reads .jsonc as well
    extras = as_dict(server.extras)
    if path.endswith(".toml"):
        plan.edit(path, lambda text: edit_toml_server(text, server.key, entry, extras))
        return path
    with plan.settings(path) as values:
        place = f"{server.key}.{SERVER_NAME}"
        held = get_entry(values, place)
        if entry and (held is None or is_ours(held)):
            env = passed_variables(host) | as_dict(extras.get("env")) | as_dict(dig(held, "env"))
            set_entry(values, place, extras | as_dict(held) | entry | non_empty({"env": env}))
        elif is_ours(held):
            set_entry(values, place, None)
    return path


def passed_variables(host: Host) -> Json:
    """Only a file of the user's own may name the variables that this user has set."""
    return {name: f"${{{name}}}" for name in SERVER_VARIABLES if host.home_keys and variable(name)}


def plan_home_keys(plan: Plan, host: Host, wanted: Json) -> None:
    """Set or remove the keys that turn our shim on. A list marked ? is never created."""
    for key, value in as_dict(host.home_keys).items():
        with plan.settings(host.user_path(host.servers[0].file)) as values:
            place = key.rstrip("?")
            held = get_entry(values, place)
            if isinstance(value, dict):
                set_entry(values, place, as_dict(held) | value if wanted else None)
            elif held or place == key:
                theirs = [
                    item for item in expected(list, held or []) if not re.search(r"^rsi$|/\.rsi/memory/", as_text(item))
                ]
                ours = [item.replace("@ROOT@", plan.repo.root) for item in wanted.get(key, [])]
                set_entry(values, place, theirs + ours or None)


def edit_toml_server(text: str, key: str, entry: Json, extras: Json) -> str:
    """Our table is found by its name. A person's keys in it, and the tables around it, stay."""
    text = erase(r"(?m)^# rsi\.py (?:begin|end)\n", text)  # the marks of version 1
    # A string over several lines may quote a table.
    blanked = re.sub(r"(?s)(\"{3}|'{3}).*?\1", lambda found: "_" * len(found[0]), text)
    tables = [text[found.start() : found.end()] for found in re.finditer(TOML_TABLE.format(key), blanked)]
    lines = {name: f"{name} = {json.dumps(value, ensure_ascii=False)}" for name, value in (entry | extras).items()}
    is_taken = re.search(rf"""(?m)^[ \t]*(?:\[? ?{key}\.["']?rsi(?![\w-])|{key} *=|rsi *[=.])""", blanked)
    if entry and not (tables or is_taken):
        return with_block(text, "(?!)", "\n".join([f"[{key}.{SERVER_NAME}]", *lines.values(), ""]))
    if not is_ours(tables[:1]):
        return text
    if not entry:
        for table in tables[1:]:
            text = text.replace(table, "")
        return with_block(text, re.escape(tables[0]), "")
    assignment = rf"""(?m)^[ \t]*(command|args)[ \t]*=[ \t]*(?:{TOML_STRING}|\[(?:{TOML_STRING}|[^\]"'])*\])"""
    return text.replace(tables[0], re.sub(assignment, lambda found: lines[found[1]], tables[0]))


def statusline_path(plan: Plan, host: Host) -> str:
    return plan.file(host.personal_file) if host.personal_file else host.user_path(host.user_file)


def plan_statusline(call: Call, plan: Plan, launcher: Launcher, host: Host) -> Iterator[str]:
    path = statusline_path(plan, host)
    files = [path, plan.file(host.hooks_file), host.user_path(host.user_file)]
    lines = [get_entry(parse_json(standard_json(read_text(each))), host.statusline) for each in files]
    if any(line and not is_ours(line) for line in lines) and not (call.flag("statusline") or is_ours(lines[0])):
        yield call.say(
            "{}: your status line stays; see --statusline ¦ {}：保留了你的状态栏，见 --statusline", host.name
        )
        return
    command = launcher.command(host, "statusline", LOCAL_PYTHON, ONLY_PINNED, QUIETLY)
    if not host.personal_file:  # its one status line serves every project
        folder = user_file("pinned")
        command = f'{LOCAL_PYTHON} -ISc "{OWN_COPY}" "{folder}" statusline'
        plan.put(f"{folder}/rsi.py", read_text(__file__))
    with plan.settings(plan.repo.path(DISPLACED_FILE)) as displaced, plan.settings(path) as values:
        if lines[0] and not is_ours(lines[0]):
            displaced[path] = lines[0]
        set_entry(values, host.statusline, as_dict(lines[0]) | {"type": "command", "command": command})


def plan_wiring(plan: Plan, launcher: Launcher, host: Host) -> list[str]:
    """Plan a host's hooks and servers, and return the files in which the user has a server under our name."""
    if host.shim:
        for path, text in shim_files(launcher, host).items():
            if host.home_keys or erase(r"\W", plan.read(path)) != erase(r"\W", text):
                plan.put(path, text)  # else only a formatter has been at it
    else:
        entries = {event: [hook_entry(launcher, host, event)] for event in host.events}
        plan_hooks(plan, host, host.hooks_file, entries)
        if host.personal_hooks:
            plan_hooks(plan, host, host.personal_file, entries)
    paths = [plan_server(plan, host, server, server_entry(launcher, host, server)) for server in host.servers]
    plan_home_keys(plan, host, as_dict(host.home_keys))
    return [path for path in paths if not is_ours(plan.read(path))]


def plan_install(call: Call, plan: Plan, host: Host) -> Iterator[str]:
    """Plan one host's files, and yield notes for the user."""
    launcher = Launcher(plan.repo)
    for path in plan_wiring(plan, launcher, host):
        yield call.say("{} has no place for our server; it is unchanged ¦ {} 中无法加入 rsi 服务，未改动", path)
    if host.statusline and (host.personal_file or (call.texts("hosts") and isfile(host.user_path(host.user_file)))):
        yield from plan_statusline(call, plan, launcher, host)
    if host.personal_file and plan.repo.top and not plan.repo.try_git("check-ignore", host.personal_file):
        exclude = f"{plan.repo.common_folder}/info/exclude"
        plan.edit(exclude, lambda text: with_block(text, "(?!)", f"**/{host.personal_file}\n"))
    yield from unread_settings(plan.repo, host)
    yield call.say("{}: now {} ¦ {}：接下来请{}", host.name, call.say(host.trust_step))


def plan_uninstall(call: Call, plan: Plan, host: Host) -> list[str]:
    repo = plan.repo
    named = named_hosts(call)
    if host.statusline and (host.personal_file or named):
        path = statusline_path(plan, host)
        with plan.settings(repo.path(DISPLACED_FILE)) as displaced, plan.settings(path) as values:
            if is_ours(get_entry(values, host.statusline)):
                set_entry(values, host.statusline, displaced.pop(path, None))
    in_use = {server.file for other in repo_hosts(repo) if other not in named for server in other.servers}
    for server in host.servers:
        if not named or server.file not in in_use:
            plan_server(plan, host, server, {})
    plan_home_keys(plan, host, {})
    if host.shim:
        plan.texts.update(dict.fromkeys(shim_files(Launcher(repo), host), ""))
    else:
        for name in as_texts([host.personal_file, host.hooks_file]):
            plan_hooks(plan, host, name, {})
    return []


def unread_settings(repo: Repo, host: Host) -> Iterator[str]:
    for name in as_texts([host.hooks_file, host.personal_file, *(server.file for server in host.servers[:1])]):
        text = read_text(host.path(repo, name))
        if host.needs_plain_json and name.endswith(".json") and standard_json(text) != text:
            yield repo.say(
                "{} does not read {} while that has comments or trailing commas; take them out ¦ {} 不会读取含有注释或尾逗号的 {}，请删去注释和尾逗号",
                host.name,
                name,
            )


def ignored_files(repo: Repo, hosts: list[Host]) -> Iterator[str]:
    names = ["AGENTS.md", ".rsi/memory"]
    for host in hosts:
        if not host.home_keys:
            names += [host.hooks_file, *(server.file for server in host.servers)]
    for name in repo.try_git("check-ignore", *unique(names)).splitlines():
        yield repo.say("git ignores {}, so teammates do not get it ¦ git 忽略了 {}，其他成员拉取不到", name)


def plan_each(
    call: Call, plan: Plan, hosts: list[Host], plan_one: Callable[[Call, Plan, Host], Iterable[str]]
) -> tuple[list[Host], list[str]]:
    """Return the hosts that could be planned, and notes. One that fails changes nothing."""
    done = []
    notes: list[str] = []
    for host in hosts:
        before = dict(plan.texts)
        try:
            notes += list(plan_one(call, plan, host))
            done.append(host)
        except Error as error:
            plan.texts = before
            notes.append(call.say("{}: {} ¦ {}：{}", host.name, error))
    return done, notes


def plan_reply(call: Call, plan: Plan, notes: list[str], failed: bool) -> Reply:
    names = []
    lines = []
    for path, text in plan.changes().items():
        names.append(name := path.removeprefix(plan.repo.root + os.sep))
        lines.append(f"{'✓' if text else '-'} {name}")
        if call.flag("dry_run") and not name.endswith("rsi.py"):
            lines.append(redact(unified_diff(read_text(path), plain_text(text), name)))
    if not call.flag("dry_run"):
        plan.apply()
        with suppress(FileNotFoundError):  # a status line's command may hold a secret
            os.chmod(plan.repo.path(DISPLACED_FILE), 0o600)
    lines = lines or [call.say("No file changed. ¦ 没有文件改动。")]
    return Reply({"files": names, "notes": notes}, "\n".join(lines + notes), failed)


def named_hosts(call: Call) -> list[Host]:
    names = unique(name.lower() for name in call.texts("hosts"))
    for name in names:
        if name not in HOSTS:
            raise unknown_name(name, HOSTS)
    return [HOSTS[name] for name in names]


def detected_hosts(repo: Repo) -> list[Host]:
    from shutil import which

    rows = (host for host in HOST_ROWS if not host.home_keys)
    if found := [
        host for host in rows if which(host.name) or any(map(repo.has, as_texts([host.folder, host.named_file])))
    ]:
        return found
    raise Error("no agent was found; name yours: {} ¦ 未检测到智能体，请写明名称：{}", " ".join(HOSTS))


@operation(
    "install [HOSTS]",
    "Set up the given agents, or every one that is found. ¦ 接入指定的智能体；不指定则接入检测到的全部。",
    HOST_NAMES,
    DRY_RUN,
    Flag("statusline", "replace another tool's status line ¦ 替换其他工具的状态栏"),
)
def run_install(call: Call) -> Reply:
    repo = call.repo
    chosen = named_hosts(call) or detected_hosts(repo)
    if not call.flag("dry_run"):
        repo.start_sharing()
        write_pinned(pinned_path(repo))
        if repo.has("rsi.py") and not repo.has_script:
            call.store.settle(FOREIGN_SCRIPT)
    plan = Plan(repo)
    done, notes = plan_each(call, plan, chosen, plan_install)
    if done:
        plan_sync(plan, call.store, synced_hosts(repo) + [host for host in done if not host.home_keys])
        notes += [*ignored_files(repo, done), call.say(LEARN_ADVICE)]
    return plan_reply(call, plan, notes, done != chosen)


@operation(
    "uninstall [HOSTS]",
    "Remove our entries from agents' settings. ¦ 从智能体的配置中移除 rsi.py。",
    HOST_NAMES,
    DRY_RUN,
)
def run_uninstall(call: Call) -> Reply:
    repo = call.repo
    chosen = named_hosts(call) or repo_hosts(repo)
    plan = Plan(repo)
    done, notes = plan_each(call, plan, chosen, plan_uninstall)
    if staying := [host for host in repo_hosts(repo) if host not in done]:
        plan_sync(plan, call.store, staying)
    else:
        remove_copies(plan)
        plan.set_block("AGENTS.md", "")
        plan.set_block("CLAUDE.md", "")  # where version 1 put an import
    return plan_reply(call, plan, notes, done != chosen)


@operation("sync", "Renew the AGENTS.md block and the skills' copies. ¦ 更新 AGENTS.md 区块和技能副本。")
def run_sync(call: Call) -> Reply:
    plan = Plan(call.repo)
    plan_sync(plan, call.store, synced_hosts(plan.repo))
    problems = call.store.rules_off()
    return plan_reply(call, plan, problems, bool(problems))


def store_faults(store: Store) -> Iterator[str]:
    repo = store.repo
    yield from unique([*troubles(store), *store.problems().values(), *example_problems(store)])
    attempts: list[Callable[[], object]] = [partial(read_slot, repo, slot) for slot in HARNESS_FILES]
    if repo.top:
        attempts.append(partial(repo.git, "rev-parse"))
    for attempt in attempts:
        try:
            attempt()
        except Error as error:
            yield store.say("{}", error)
    if reason := dig(store.index.fact("embedding failure"), "error"):
        yield store.say("embeddings failed, so keywords do the work: {} ¦ 向量服务不可用，已改用关键词：{}", reason)


def memory_faults(store: Store) -> Iterator[str]:
    memories = store.saved(ACTIVE, PENDING)
    ids = Counter(memory.id for memory in memories)
    for memory in memories:
        if memory.is_blocked:
            yield store.say("{} is withheld: it tries to take over agents ¦ {} 试图操控智能体，已屏蔽", memory.place)
        if ids[memory.id] > 1:
            yield store.say("{} has another file's id; delete that line ¦ {} 的 id 重复，请删去 id 行", memory.place)
        if store.redact(text := read_text(store.path(memory.path))) != text:
            yield store.say("{} holds a secret; take it out ¦ {} 含有密钥，请删除该密钥", memory.place)


def store_notes(store: Store) -> Iterator[str]:
    for key in sorted(store.repo.settings.keys() - SETTINGS.keys()):
        yield store.say("settings: {} ¦ 配置：{}", unknown_name(key, SETTINGS))
    for entry in store.log.entries(store.now - 7 * DAY, "error")[-1:]:
        yield store.say("{} {}: an error: {} ¦ {} {} 出错：{}", entry.ts, entry.host, entry.comment)
    for memory in store.guarded():
        if reason := lost_paths(store, memory):
            yield store.say("{}: {} ¦ {}：{}", memory.place, reason)


def missing_paths(store: Store, rules: RuleFile) -> Iterator[str]:
    """Name the paths that a rule file cites and that git once had. Any other may be an example, or from some package's folder."""
    repo = store.repo
    tree = "".join(f"/{path}/" for path in store.tracked_files)
    names = re.findall(r"(?a)[`(]([\w.-]+/[\w./@-]*)[`)]", erase(FENCED_CODE, rules.text))
    for name in unique(names)[:200]:  # each may cost a walk through the history
        paths = rules.resolve([name])
        is_there = f"/{name.strip('/')}/" in tree or any(map(repo.has, paths)) or repo.try_git("check-ignore", name)
        if not is_there and repo.try_git("log -1 --", *paths):
            yield repo.say("{} cites {}, which was deleted or moved ¦ {} 提到的 {} 已删除或移动", rules.path, name)


def loading_notes(store: Store, host: Host) -> Iterator[str]:
    """Name each rule file that the host cuts, and the AGENTS.md files that it never loads."""
    repo = store.repo
    unloaded = []
    for rules in store.rule_files():
        path = repo.file(rules.path)
        own_file = join(repo.root, dirname(rules.path), host.named_file)
        is_included = realpath(own_file) == path or "AGENTS.md" in text_if_any(realpath(own_file))
        if loads_by_name(repo, host, rules.path):
            if len(read_bytes(path)) > host.load_limit:
                yield repo.say(
                    "{} cuts {} at {:,} bytes ¦ {} 只读取 {} 的前 {:,} 字节", host.name, rules.path, host.load_limit
                )
        elif path.endswith("AGENTS.md") and rules.text.strip() and not is_included:
            unloaded.append(rules.path)
    if names := one_line(", ".join(unloaded), 300):
        yield repo.say("{} never loads {}; only hooks send it ¦ {} 不加载 {}，只能靠钩子发送", host.name, names)


def wiring_faults(repo: Repo, host: Host) -> list[str]:
    """Name the host's files that are not as this release would write them."""
    plan = Plan(repo)
    try:
        plan_wiring(plan, Launcher(repo), host)
    except Error as error:
        return [repo.say("{}: {} ¦ {}：{}", host.name, error)]
    paths = [path for path in plan.changes() if path != statusline_path(plan, host)]
    message = "{} is not as this release writes it; run `rsi install {}` ¦ {} 与当前版本不符，请运行 `rsi install {}`"
    return [repo.say(message, path, host.name) for path in paths]


def probe_faults(repo: Repo, host: Host) -> Iterator[str]:
    """Call the hook as the host does, with a command that must be refused, and ask the server for its tools."""
    if not (host.home_keys or exists(pinned_path(repo)) or is_within(repo.root, realpath(__file__))):
        yield repo.say("{}: run `rsi install` in this clone ¦ {}：请在本地仓库运行 `rsi install`", host.name)
        return  # a probe would run the repository's file, which nobody has chosen to trust
    launcher = Launcher(repo)
    event = next(name for name, kind in host.events.items() if kind == BEFORE_TOOL)
    payload = to_json(
        {"hook_event_name": event, "cwd": repo.root, "tool_name": "Bash", "tool_input": {"command": PROBE}}
    )
    words = [*launcher.words(host), "hook", "--host", host.name] if host.shim else shell_words(launcher, host, payload)
    message = "{}: `{}` does not work; run `rsi install`. {} ¦ {}：`{}` 无法工作，请运行 `rsi install`。{}"
    printed = probe(repo, host, words, payload)
    if PROBE not in printed:
        yield repo.say(message, host.name, "hook", printed[-300:])
    printed = probe(repo, host, [*launcher.words(host), "serve"], '{"jsonrpc":"2.0","id":1,"method":"tools/list"}\n')
    if "rsi_recall" not in printed:
        yield repo.say(message, host.name, "serve", printed[-300:])


def shell_words(launcher: Launcher, host: Host, payload: str) -> list[str]:
    from shutil import which

    line = launcher.quiet_line(host, LOCAL_PYTHON if host.windows_key else "python3")
    if os.name != "nt":
        return ["sh", "-c", f"{line} <<'EOF'\n{payload}\nEOF" if host.appends_payload else line]
    if host.uses_cmd:
        return ["cmd", "/d", "/s", "/c", line]
    if host.follows_cd and which("bash"):
        return ["bash", "-c", line]
    return ["powershell", "-NoProfile", "-Command", f"$input | {line}"]


def probe(repo: Repo, host: Host, words: list[str], stdin: str) -> str:
    try:
        return run_program(words, stdin, cwd=repo.root, env=os.environ | {host.folder_variable: repo.root}, timeout=30)
    except Error as error:
        return str(error)


def last_call(repo: Repo, host: Host) -> float:
    written = modified_at(host.path(repo, host.hooks_file))
    return next((each.at for each in conversations_since(repo, written) if each.host == host.name), 0)


def hooked_hosts(repo: Repo) -> list[Host]:
    return [host for host in HOST_ROWS if is_installed(repo, host)]


def setup_steps(store: Store) -> list[str]:
    hosts = hooked_hosts(store.repo)
    if not hosts:
        return [store.say("no agent has hooks; run `rsi install` ¦ 还没有智能体接入钩子，请运行 `rsi install`")]
    message = "{} has not run our hooks yet; {} ¦ {} 尚未运行过钩子；请{}"
    return [
        store.say(message, host.name, store.say(host.trust_step)) for host in hosts if not last_call(store.repo, host)
    ]


def counts_line(store: Store) -> str:
    return store.say(
        "{:memory|memories}, {:guard|guards}, {:item|items} to review ¦ {} 条记忆，{} 条守卫，{} 项待审核",
        len(store.saved(ACTIVE)),
        len(store.guarded()),
        len(queue(store)),
    )


@reading("doctor", "Check the store, the rule files and the hooks. ¦ 检查记忆库、规则文件和钩子。")
def run_doctor(call: Call) -> Reply:
    store = call.store
    repo = store.repo
    hosts = hooked_hosts(repo)
    passed = [counts_line(store)]
    notes = [*store_notes(store), *ignored_files(repo, hosts), *setup_steps(store)]
    faults = [*store_faults(store), *memory_faults(store)]
    for rules in store.rule_files():
        notes += missing_paths(store, rules)
    for host in hosts:  # a command that someone changed is never run
        found = wiring_faults(repo, host) or [*unread_settings(repo, host), *probe_faults(repo, host)]
        faults += found
        notes += loading_notes(store, host)
        if not found:
            passed.append(call.say("{}: the hook works ¦ {}：钩子正常", host.name))
        if seconds := last_call(repo, host):
            passed.append(
                call.say("{}: last ran our hooks at {} ¦ {}：钩子最近运行于 {}", host.name, iso_time(seconds))
            )
    levels = {"ok": passed, "note": notes, "fault": faults}
    rows = [{"level": level, "text": store.redact(text)} for level, texts in levels.items() for text in texts]
    return Reply({"checks": rows}, "\n".join("{level:<5} {text}".format(**row) for row in rows), bool(faults))


@reading("status", "Say where things stand, and what to do next. ¦ 查看当前状态和下一步。")
def run_status(call: Call) -> Reply:
    store = call.store
    faults = store.redact(list(store_faults(store)))
    steps = [call.say("run `rsi doctor` ¦ 请运行 `rsi doctor`")] if faults else []
    if queue(store):
        steps.append(call.say("run `rsi review` ¦ 请运行 `rsi review`"))
    steps += [*setup_steps(store), call.say(LEARN_ADVICE)]
    names = ", ".join(host.name for host in hooked_hosts(store.repo))
    lines = [f"{counts_line(store)} ({names or 'MCP'})", *faults, call.say("Next: {} ¦ 下一步：{}", steps[0])]
    return Reply({"faults": faults, "next": steps[0]}, "\n".join(lines))


# === MCP: the server

LEGACY = word_list("2025-11-25 2025-06-18 2025-03-26 2024-11-05")
VERSIONS = ("2026-07-28", *LEGACY)  # the modern one has no handshake: each request says what its client can do
META = "io.modelcontextprotocol/"
SERVER_INFO = {"name": SERVER_NAME, "version": __version__}
BAD_JSON = -32700
BAD_REQUEST = -32600
BAD_METHOD = -32601
BAD_PARAMS = -32602
INTERNAL_ERROR = -32603
BAD_VERSION = -32022
TOOL_SUMMARIES = {  # of the tools that have several actions
    "rsi_knowledge_update": "Edit a memory by id, merge ids, or give rules triggers.",
    "rsi_knowledge_review": "List what waits. Decide only as the user says.",
    "rsi_memory": "Open a memory or its source, or list all.",
    "rsi_conflicts": "List and settle contradictions.",
    "rsi_memory_health": "List and settle disputed and stale memories.",
    "rsi_learn": "Learn the project, save a lesson, or read about guards.",
    "rsi_review": "Proposals that tune recall.",
}
ADDING_TOOLS = ("rsi_knowledge_add", "rsi_feedback", "rsi_learn")  # they destroy nothing, so a host need not ask
INSTRUCTIONS = """This repository's shared memory. Unless a hook has sent you <rsi-memory>, call rsi_recall before a task. Obey its prohibitions. Open a line that ends in … with rsi_memory.
When the user states a lasting rule, decision or fact, save it with rsi_knowledge_add, with their exact words in `said`; pass on any `tell_user`.
To forget something use rsi_knowledge_delete, and for what is remembered rsi_knowledge_search. Report wrong or useless memories with rsi_feedback.
On "learn this project / 第一次学这个项目" call rsi_learn bootstrap, and on "relearn / 重新学习" rsi_learn relearn; do as the reply says.
On "write status line quips / 生成状态栏文案" run `python rsi.py statusline --init-quips`, fill that file by its guide, and run `--validate-quips`."""
APPROVAL_FORM = {
    "type": OBJECT,
    "properties": {"approve": {"type": FLAG, "title": "Approve / 同意"}},
    "required": ["approve"],
}


def tool_schema(name: str) -> Json:
    actions = tool_actions(name)
    properties: Json = {"action": {"type": TEXT, "enum": list(actions)}} if len(actions) > 1 else {}
    args = [arg for each in actions.values() for arg in each.args if arg.hint is not None]
    for arg in args:
        properties.setdefault(arg.name, arg.schema())
    required = [arg.name for arg in args if arg.required and len(actions) == 1]
    schema = non_empty({"type": OBJECT, "required": required}) | {"properties": properties}
    summary = TOOL_SUMMARIES.get(name) or translate("en", next(iter(actions.values())).summary)
    return non_empty({"name": name, "description": summary, "inputSchema": schema, "annotations": tool_hints(name)})


def tool_hints(name: str) -> Json:
    """Return what lets a host run a tool unasked. One without hints counts as destructive."""
    if all(each.reads for each in tool_actions(name).values()):
        return {"readOnlyHint": True}
    return {"destructiveHint": False, "openWorldHint": False} if name in ADDING_TOOLS else {}


def error_result(error: Error, repo: Repo) -> Json:
    return {"status": "error", "message": redact(repo.say(error.message, *error.values))}


def with_latest(items: Json, key: str, value: object) -> Json:
    return dict([*list(without(items, key).items())[-30:], (key, value)])


def send(**message: object) -> None:
    print(to_json({"jsonrpc": "2.0", **message}), flush=True)


def refuse(identity: object, code: int, message: str, **more: object) -> None:
    send(**non_empty({"id": identity}), error={"code": code, "message": message, **more})


class RpcRequest(Record):
    id: object
    method: str
    params: Json
    answers: Json | None = None  # a person's, to the questions that this call has raised so far
    question: str = ""  # that is open
    asked_at: float = 0

    @property
    def version(self) -> object:
        return dig(self.params, "_meta", f"{META}protocolVersion")

    def reply(self, result: Json) -> None:
        modern = {"resultType": "complete", "_meta": {f"{META}serverInfo": SERVER_INFO}}
        send(id=self.id, result=modern | result if self.version else result)

    def answers_with(self, reply: object) -> Json:
        """Only a ticked box is a yes. A dialog that is cancelled at once was never shown, as in a headless run."""
        action = dig(reply, "action")
        was_seen = action in ("accept", "decline") or (action == "cancel" and time.monotonic() - self.asked_at > 1.5)
        is_yes = action == "accept" and dig(reply, "content", "approve") is True
        return as_dict(self.answers) | {self.question: is_yes if was_seen else None}


class Server:
    """JSON-RPC, a message a line. A question for a person becomes a dialog, after which the call is made again."""

    def __init__(self, options: Json) -> None:
        self.options = options
        self.capabilities: Json = {}  # of a legacy client
        self.roots: list[str] = []
        self.awaits_roots = False
        self.held: list[RpcRequest] = []  # the calls that wait for those
        self.dialogs: dict[str, RpcRequest] = {}

    def serve(self) -> None:
        named_repo(self.options).check_settings()  # a secret in a project's settings stops the start
        for line in filter(bytes.strip, sys.stdin.buffer):
            message = parse_json(line) if len(line) <= MAX_MESSAGE else None
            if isinstance(message, dict) and not isinstance(message.get("id"), float):
                self.receive(message)
            else:
                refuse(None, BAD_JSON if message is None else BAD_REQUEST, "not one JSON object of at most 16 MB")

    def receive(self, message: Json) -> None:
        identity = message.get("id")
        method = text_at(message, "method")
        params = as_dict(message.get("params"))
        if message.keys() & {"result", "error"}:
            self.take_response(identity, message.get("result"))
        elif not method:
            refuse(identity, BAD_REQUEST, "no method")
        elif "id" in message:
            self.answer(RpcRequest(identity, method, params))
        elif method == "notifications/cancelled":
            self.dialogs = {key: each for key, each in self.dialogs.items() if each.id != params.get("requestId")}
            self.held = [each for each in self.held if each.id != params.get("requestId")]
        elif method.endswith(("/initialized", "/roots/list_changed")) and "roots" in self.capabilities:
            self.awaits_roots = True
            send(id="roots", method="roots/list")

    def take_response(self, identity: object, result: object) -> None:
        if identity == "roots":
            self.roots = [text_at(root, "uri") for root in as_dicts(dig(result, "roots"))]
            self.awaits_roots = False
            while self.held:
                self.answer(self.held.pop(0))
        elif request := self.dialogs.pop(as_text(identity), None):
            self.answer(request.replace(answers=request.answers_with(result)))

    def answer(self, request: RpcRequest) -> None:
        try:
            if request.version not in (None, *VERSIONS):
                data = {"supported": VERSIONS, "requested": as_text(request.version)}
                refuse(request.id, BAD_VERSION, "unsupported version", data=data)
            elif request.method != "tools/call":
                request.reply(self.describe(request))
            elif (name := text_at(request.params, "name")) not in tool_names():
                refuse(request.id, BAD_PARAMS, str(unknown_name(name, tool_names())))
            elif self.awaits_roots:
                self.held.append(request)
            else:
                self.call(name, request)
        except UsageError as error:
            refuse(request.id, BAD_METHOD, str(error))
        except Exception as error:  # noqa: BLE001 (one request must never end the server)
            refuse(request.id, INTERNAL_ERROR, redact(repr(error))[:500])
            sys.excepthook(*sys.exc_info())

    def describe(self, request: RpcRequest) -> Json:
        about = {"capabilities": {"tools": {}}, "instructions": INSTRUCTIONS}
        uncached = {"ttlMs": 0, "cacheScope": "private"}
        if request.method == "initialize":
            self.capabilities = as_dict(request.params.get("capabilities"))
            asked = request.params.get("protocolVersion")
            return {"protocolVersion": asked if asked in LEGACY else LEGACY[0], "serverInfo": SERVER_INFO, **about}
        if request.method == "server/discover":
            return {"resultType": "complete", "supportedVersions": VERSIONS, **about, **uncached}
        if request.method == "tools/list":
            return {"tools": list(map(tool_schema, tool_names())), **(uncached if request.version else {})}
        if request.method == "ping":
            return {}
        raise UsageError("unknown method {}", request.method[:80])

    def call(self, name: str, request: RpcRequest) -> None:
        """Run a tool and reply, unless a person must be asked first."""
        meta = request.params.get("_meta")
        ways = dig(dig(meta, f"{META}clientCapabilities") or self.capabilities, "elicitation")
        if earlier := self.dialogs.pop(text_at(request.params, "requestState"), None):
            request.answers = earlier.answers_with(dig(request.params, "inputResponses", "ok"))
        elif ways == {} or "form" in as_dict(ways):
            request.answers = as_dict(request.answers)
        codex_roots = as_dict(dig(meta, "x-codex-turn-metadata", "workspaces"))
        repo = named_repo(self.options, [*self.roots, *codex_roots])
        with closing(Store(repo)) as store:
            try:
                data = call_tool(store, name, as_dict(request.params.get("arguments")), request.answers)
            except NeedsYes as question:
                self.open_dialog(request.replace(question=str(question), asked_at=time.monotonic()))
                return
            except Error as error:
                data = error_result(error, repo)
            request.reply({"content": [{"type": "text", "text": to_json(data)}], "isError": data["status"] == "error"})
            dream_if_due(store)

    def open_dialog(self, request: RpcRequest) -> None:
        key = new_id()
        self.dialogs = with_latest(self.dialogs, key, request)
        form = {"mode": "form", "message": request.question, "requestedSchema": APPROVAL_FORM}
        ask: Json = {"method": "elicitation/create", "params": form}
        if request.version:
            request.reply({"resultType": "input_required", "inputRequests": {"ok": ask}, "requestState": key})
        else:
            send(id=key, **ask)


# === Status line: segments and quips

STYLES = {  # the themes from which each draws
    "mixed": "core motto kudos fortune geek dry healing food cat game hype slack offwork weather",
    "serious": "core motto",
    "buddy": "core healing kudos slack",
    "healing": "core healing cat food weather offwork",
    "geek": "core geek dry game motto slack",
    "lucky": "core fortune hype kudos",
}
POOLS = word_list("regular context_low rest late_night morning praise")
QUIP_LENGTHS = {"zh": 40, "en": 80}
LINE_STATE = "state/statusline_quips.json"  # the quips shown lately, and what is counted of each transcript
LOW_CONTEXT = 15  # percent
COLOURS = {"🧠": 36, "📊": 32, "🚨": 31, "⛽": 34, "💬": 35}  # ANSI, for each segment's icon; else grey
QUIP_GUIDE = (
    "Fill each pool with 10 or more kind, funny entries such as {0}; one language is enough (zh 40 characters, en 80). A filled pool replaces "
    "the built-in one. Scenes: context_low (15% left), rest (a long session), late_night, morning, praise (high adoption). Themes, for regular: {1} ¦ "
    "每个文案池写 10 条以上友善有趣的文案，如 {0}，可只写一种语言（中文 40 字、英文 80 字符以内）。填写后取代内置的同名池。"
    "场景：context_low（上下文余 15%）、rest（对话已久）、late_night、morning、praise（采纳率高）。regular 的主题：{1}"
)
# The themes and the scenes, a quip a line. Each choice of {a|b} makes a quip of its own.
QUIPS = """
# core
I take notes, so you only have to say it once. ¦ 你只管说一遍，剩下的我来记。
New chat, same house rules. ¦ 对话是新的，规矩是老的。
The goldfish era is over. ¦ 七秒记忆的日子到头了。
That pothole has a signpost now. ¦ 那个坑，已经插上牌子了。
We figured it out once. Once was plenty. ¦ 好不容易弄明白的事，我可舍不得忘。
Future you says thanks for the notes. ¦ 半年后的你托我带句话：多亏记下来了。
Only brand-new mistakes from here on. ¦ 从今往后，咱们只踩新坑。
Agents come and go. The Markdown stays. ¦ 铁打的仓库，流水的智能体。
{Hard-won lessons|Unwritten rules|The stories behind the code} are safe with me, {long after this chat ends|whichever agent shows up|even over a long weekend}. ¦ {踩坑换来的经验|不成文的规矩|代码背后的故事}有我记着，{关了对话也还在|换个智能体也接得上|放完长假也忘不了}。
# motto
A good migration comes with a return ticket. ¦ 好的迁移，买的都是往返票。
Deleted code has a perfect safety record. ¦ 删掉的代码从不出事。
A good name saves a paragraph. ¦ 名字起得好，注释写得少。
Boring code sleeps through the night. ¦ 代码越朴素，夜里越踏实。
A bug that repeats itself is about to confess. ¦ 能复现的 bug，离招供就不远了。
A backup is a rumour until you restore it. ¦ 没恢复过的备份，只能算传说。
Clever is a loan. Clear is cash. ¦ 代码写得明白，就是给后人留了盏灯。
A test is a worry you get to put down. ¦ 多一条测试，少一桩心事。
# kudos
That name was so good the comment retired. ¦ 这名字起得，注释都能提前退休了。
Your rubber duck speaks highly of you. ¦ 小黄鸭在外面逢人就夸你。
The linter looked twice and found nothing to say. ¦ linter 看了三遍，愣是没挑出刺。
I'd put this diff on the fridge. ¦ 这个 diff 我想裱起来。
If anyone asks, I sit next to the good one. ¦ 出去我都说，我工位挨着大佬。
For once, git blame is giving credit. ¦ git blame 翻到你这儿，成了光荣榜。
Edge cases cross the street when they see you. ¦ 边界条件见了你都绕道走。
Somebody will inherit this and feel lucky. ¦ 接你班的人，上辈子积了德。
# fortune
A tall, dark stack trace will explain everything. ¦ 今日有贵人相助，贵人名叫日志。
What you seek is only one file away. ¦ 卦象显示：要找的那一行，就在隔壁文件。
Your lucky number is 0. So is your exit code. ¦ 今日幸运数字是 0，退出码也是。
An old TODO is about to come true. ¦ 掐指一算，有条 TODO 今日功德圆满。
Two branches are destined for a happy merge. ¦ 两个分支八字相合，喜事将近。
Mercury is in rebase. No conflicts foreseen. ¦ 水逆而已，rebase 完就顺了。
A stranger has already answered your question. In 2014. ¦ 上上签：你这个问题，十年前就有人答过。
A long journey awaits, mostly through node_modules. ¦ 命中有远行，方向 node_modules。
The stars favour {deleting dead code|wild ideas|lucky guesses|a long lunch|a stroll|leaving on time} today, and frown on {long meetings|merge conflicts|surprise requirements|cold coffee|rush jobs|tab-width debates}. ¦ 今日宜{删旧代码|开脑洞|凭直觉|吃顿好的|遛弯|准点下班}，忌{开长会|合并冲突|临时加需求|咖啡放凉|赶工|争论缩进}。
# geek
You're my number 0. Around here, that's first. ¦ 你在我心里排第 0，下标从 0 开始的那种。
The regex works. Nobody make eye contact. ¦ 正则跑通了，大家别出声。
The cache is loyal. Mostly to yesterday. ¦ 缓存没什么坏心思，就是念旧。
I am 0.30000000000000004 sure about floats. ¦ 对浮点数，我有 0.30000000000000004 的把握。
Two threads at one door, both saying "after you". ¦ 两个线程互相客气：“您先请。”至今还在门口。
The bug gets stage fright whenever we add logging. ¦ 一加日志就正常，这 bug 还挺害羞。
My base case is running late. So is its base case. ¦ 从前有座山，山里有座庙，讲着讲着栈溢出了。
It will be done by noon, in some time zone. ¦ 今天一定做完，时区另议。
{The compiler|The type checker|The linter} and I {are on speaking terms again|have agreed to disagree|settled out of court|are down to our last semicolon}. ¦ 我跟{编译器|类型检查器|语法检查器}{又和好了|决定求同存异|已经庭外和解|谈到现在，只差一个分号}。
# dry
The temporary fix has applied for a pension. ¦ 那个临时方案，快到退休年龄了。
The roadmap has been shortlisted for a fiction prize. ¦ 项目排期刚刚入围了科幻小说奖。
The comment and the code have grown apart. ¦ 注释和代码，已分居多年。
utils.py is accepting all applicants. ¦ utils 海纳百川，有容乃大。
The flaky test is exploring its options. ¦ 这条测试过不过，主要看心情。
Just one small change, said the forty files. ¦ “就改一行。”另外四十个文件笑了。
The requirements are stable between meetings. ¦ 需求很稳定，两次会议之间从不变。
final_v2 has announced a sequel. ¦ “最终版”宣布推出续集。
{The legacy module|The oldest TODO|The deploy script|The deprecated API} {has outlasted three reorgs|is now a listed monument|declined to comment|is writing a memoir}. ¦ {那个祖传模块|最老的那条 TODO|部署脚本|那个早该下线的接口}{已是三朝元老|正在申报文物保护|表示无可奉告|开始写回忆录了}。
# healing
Nothing on this line needs anything from you. ¦ 这一行没什么事，就是陪陪你。
Stuck is what thinking feels like from the inside. ¦ 卡住的时候，脑子其实在后台编译。
A red test is only a way of saying "not yet". ¦ 测试红了也没事，它只是还没熟。
Everyone looks that flag up. Every time. ¦ 这个参数谁都得现查，真的。
Half done is a real amount of done. ¦ 做了一半，也是实打实的一半。
No hurry. The cursor is happy just blinking. ¦ 不着急，光标自己闪一会儿没事的。
There's room for a silly idea. git has your back. ¦ 有 git 兜底，折腾坏了也回得去。
Today's mess is next month's anecdote. ¦ 今天的一团乱麻，是下个月的下饭段子。
{Slow days|Quiet days|Days with little to show} are allowed. {You're doing fine|Trees have them all the time|The code can wait|I like the company either way}. ¦ {今天慢一点|偶尔不在状态|暂时看不到成果}也没关系，{你已经做得很好了|树也不是天天开花|代码等得起|我在这儿陪你}。
# food
All this spaghetti code is making me hungry. ¦ 祖传的面条代码，硬是给我看饿了。
Designs are like dough. They rise while we chat. ¦ 方案跟面团一样得醒一醒，咱俩正好聊会儿。
My coffee's gone cold too. Let's call it cold brew. ¦ 我的茶也放凉了，咱就当是冷泡的。
You crack this one, I'm buying the pizza. ¦ 这个 bug 拿下，火锅算我的。
That call stack has more layers than my lasagne. ¦ 这调用栈的层数，千层饼看了都服。
I tried the syntactic sugar. Still hungry. ¦ 语法糖我替你尝了，不顶饿。
My snack drawer is open source. For you, anyway. ¦ 我的零食抽屉，只对你开源。
Architecture we can do. But where do we eat? ¦ 架构都好说，问题是咱们吃什么。
I saved you {the last cookie|a slice of cake|the good doughnut}. {No ticket required|Not a word to the others|It passed my code review|Call it a hotfix}. ¦ 给你留了{最后一块饼干|一块蛋糕|一个蛋挞}，{不用走审批|别人可没有|我验收过了，好吃|就当打个热补丁}。
# cat
The cat runs a daily regression test on gravity. ¦ 猫每天都给重力做回归测试。
The cat was into containers before it was cool. ¦ 论容器化，猫钻纸箱可早多了。
Nine lives: the cat takes redundancy seriously. ¦ 猫有九条命，天生高可用。
The cat proposes: jjjjjjjjjk;;;; ¦ 猫提交了一行：jjjjjjjk;;;
A warm laptop is where the cat deploys. ¦ 电脑一发热，猫就上线了。
The cat caught a bug. It's a present. For you. ¦ 猫抓到一只 bug，叼来送你了。
The cat's day: sixteen hours of sleep, zero incidents. ¦ 猫一天睡十六小时，零事故。
The cat asked for an open door. Requirements have since changed. ¦ 门开了，猫又不出去了，颇有甲方风范。
The cat {napped on|sniffed|blinked slowly at|strolled across|pawed at} your {diff|test plan|changelog|design doc}. Approved. ¦ 猫{眯着眼看了看|凑近闻了闻|用脑袋蹭了蹭|来回踩了踩|伸爪拍了拍}你的{代码|测试计划|更新日志|设计稿}，评审通过。
# game
A commit is a save point. Very cosy in here. ¦ 每次提交，都是一个亮着灯的存档点。
The bug has a second phase. Naturally. ¦ 这 bug 居然还有二阶段。
Side quest discovered: The Missing Dependency. ¦ 触发支线任务：失踪的依赖。
Inventory: 47 browser tabs, all quest items. ¦ 背包里 47 个标签页，全是任务道具。
You respawn at the last green commit. ¦ 你已在上次测试全绿的地方满血复活。
Legacy code: no map, great loot. ¦ 祖传代码副本：没地图，爆率高。
Achievement: it passed, and you know why. ¦ 达成成就：跑通了，而且知道为什么。
Co-op mode: you steer, the agent types. ¦ 双排中：你指挥，智能体输出。
Loot: a {rare|legendary|slightly cursed|well-worn|glowing|hand-me-down} {unit test|one-liner|debugger|regex|Makefile}. ¦ 恭喜获得：{稀有的|传说级的|刚解开封印的|盘出包浆的|冒着金光的|祖传的}{单元测试|脚本|调试器|正则|断点} ×1。
# hype
The backlog just heard your footsteps. ¦ 待办列表听见你的脚步声，已经开始慌了。
The keyboard is warmed up and so are you. ¦ 键盘已热身，就等你开大。
Today it's the bug's turn to worry. ¦ 今天该发愁的是 bug。
Green ticks, as far as the eye can see. ¦ 冲，前方一路绿灯。
This is the part where the montage music starts. ¦ 属于你的 BGM 已经响起来了。
At this rate they'll name a branch after you. ¦ 照这个势头，你要载入 git 史册了。
Hear that whirring? You have fans. ¦ 听，风扇都在为你欢呼。
Main has rolled out the red carpet. ¦ 主干已铺好红毯，就等你的代码登场。
{You're on the case|You've got that look|Your hands are on the keys}. {The bugs are packing their bags|The compiler is on its best behaviour|The TODOs are surrendering|CI is chilling the champagne}. ¦ {你一出手|你一认真|你刚摸到键盘}，{bug 就开始收拾行李了|编译器都客气了三分|TODO 就排队来自首了|CI 连庆功酒都备好了}。
# slack
We're not staring out of the window. It's a design review. ¦ 咱俩这不叫发呆，叫架构评审。
The agent types, we supervise. Exhausting. ¦ 智能体在干活，咱俩负责战略性摸鱼。
If anyone asks, we're doing lazy evaluation. ¦ 有人问起来，就说咱们在惰性求值。
I'm off for a refill. The scenic route, if you're in. ¦ 我去接水，绕远路的那种，一起吗？
Ooh, new colour scheme? That counts as infrastructure. ¦ 哟，换配色了？这也算基建。
If you need to rant, my chair's already turned round. ¦ 想吐槽随时说，我椅子都转过来了。
Waiting for CI is a two-person job. I'm in. ¦ 等 CI 这么重的活，算我一个。
Three hours to automate two minutes? I'd have done the same. ¦ 花三小时自动化两分钟的活？换我也这么干。
{Daydreaming|Taking five|Watching the progress bar|Off for a wander}? {Count me in|I'll cover for you|I'll log it as research|Funny, I was about to do the same}. ¦ {想发会儿呆|想摸会儿鱼|想盯着进度条放空|想出去溜达一圈}？{带我一个|我给你打掩护|周报里我就写“调研”|巧了，我也是}。
# offwork
The bug will keep. It has nowhere to be. ¦ bug 跑不了，末班车可不一定。
Whenever you're heading out, I'll hold the lift. ¦ 啥时候撤？我先去按电梯。
Bet you a coffee the answer turns up on the way home. ¦ 赌一杯奶茶，答案就在回家路上等你。
That's not a failing test, that's our bookmark. ¦ 那条没过的测试，就当咱们明天的书签。
Your sofa has requested your review. ¦ 沙发向你发起了合并请求。
Friday deploy? Monday is free, I checked. ¦ 周五上线？我看周一也是好日子。
My evening plan is a graceful shutdown. Yours? ¦ 今晚我打算优雅退出，你呢？
I hear they're shipping a sunset tonight. Want to catch the demo? ¦ 听说今天的晚霞限时上线，一起去看？
# weather
Even when the cloud goes down, the sky stays up. ¦ 就算云挂了，天也还好好的。
Rain on a window, fingers on keys: much the same song. ¦ 键盘声听久了，有点像下小雨。
A warm front is moving in from the laptop. ¦ 受笔记本影响，桌面局部升温。
Any brain fog should lift by the second cup. ¦ 脑内偶有轻雾，预计一杯热茶后消散。
Code freeze tonight. The branches are all tucked in. ¦ 今夜封版降温，分支都盖好被子了。
It's raining logs. There's room under my grep. ¦ 日志下大了，我这把 grep 分你一半。
The scope storm has turned back out to sea. ¦ 台风“新需求”已转向，不在本项目登陆。
After the storm, a very small diff. ¦ 风雨过后，diff 只有一行。
Forecast: {scattered warnings|a drizzle of logs|light refactoring|patchy meetings|gusts of inspiration}, {then clear skies|followed by a green build|with a chance of naps|with a rainbow by merge time}. ¦ 预计今日{局部有零星警告|有绵绵日志雨|有小到中重构|有分散性会议|有阵性灵感}，{随后转晴|稍后构建转绿|总体适宜打盹|合并时可见彩虹}。
# context_low
Context is down to crumbs. A compact would hit the spot. ¦ 上下文快见底了，压缩一下又是一条好汉。
Anything worth keeping? There's room in .rsi. ¦ 这轮快聊满了，有想留下的，我帮你记进仓库。
Fuel light is on. Next exit: a new chat. ¦ 油表灯亮了，前方服务区：新对话。
Nearly out of context. The notes will be back for the sequel. ¦ 上下文快到大结局了，好在笔记能带进续集。
# rest
Your spine has filed a feature request: a stretch. ¦ 你的腰提了个小需求：想伸展一下。
Your eyes have earned a screensaver. ¦ 眼睛忙了这么久，也该进屏保了。
Fine machines are water-cooled. You, for one. ¦ 高配机型都靠水冷，比如你。来一杯？
If you fancy five minutes off, I'll mind the cursor. ¦ 想歇就歇会儿，光标我替你看着。
# late_night
Just you, me and one very awake cursor. ¦ 夜深了，就剩你、我，和一个不困的光标。
Your pillow has a very good debugger. ¦ 听说枕头自带调试器，睡着了才启动。
The moon is on call whenever you want to hand over. ¦ 今晚月亮值班，你随时可以交班。
"One last run." I know, I say it too. ¦ “最后再跑一次”，我懂，我也老这么说。
# morning
Morning. Yesterday's bug looks smaller already. ¦ 早，昨天的 bug 今天看着小多了。
Cold start for both of us. No rush. ¦ 早，我也在冷启动，咱们慢慢来。
A brand-new day, no known issues. ¦ 新的一天已发布，暂无已知问题。
The early bird gets the empty CI queue. ¦ 早起的鸟儿，CI 不排队。
# praise
You keep using my notes. I'm blushing in ANSI. ¦ 笔记老被采纳，怪不好意思的。
We're finishing each other's functions. ¦ 这默契，你写左括号，我接右括号。
Cache hit after cache hit. What a day. ¦ 这命中率，缓存看了都羡慕。
I had a very good teacher. ¦ 哪里哪里，主要是你教得好。
"""


def amount(value: object) -> float:
    return max(as_number(value) or 0, 0)


def token_use(usage: object) -> list[float]:
    kinds = ("input", "output", "cache_read_input", "cache_creation_input")
    sent, answered, *cached = (amount(dig(usage, f"{kind}_tokens")) for kind in kinds)
    return [sent, answered, sum(cached)]


def count_row(tally: Json, row: Json) -> None:
    """Add a transcript's row to the tally. A later row of the same message corrects an earlier one."""
    if row.get("subtype") == "compact_boundary":
        tally["context"] = amount(dig(row, "compactMetadata", "postTokens"))
    sent, _, cached = used = token_use(dig(row, "message", "usage"))
    if any(used):
        key = as_text(row["message"].get("id")) or new_id()
        counted = tally["recent"].get(key, [0, 0, 0])
        tally["totals"] = [total + new - old for total, new, old in zip(tally["totals"], used, counted, strict=True)]
        tally["recent"] = with_latest(tally["recent"], key, used)
    if sent + cached and not row.get("isSidechain"):
        tally["context"] = sent + cached


def transcript_tally(path: str, state: Json) -> Json:
    """Return the tokens of a conversation, in all and in its context."""
    tally: Json = {"offset": 0, "totals": [0, 0, 0], "recent": {}, "context": 0}
    tallies = state.get("tallies", {})
    with suppress(OSError), open_file(path) as file:
        if path in tallies and tallies[path]["offset"] <= file.seek(0, os.SEEK_END):
            tally = tallies[path]
        file.seek(tally["offset"])
        for line in takewhile(lambda line: line.endswith(b"\n"), file):
            tally["offset"] += len(line)
            if b'"usage"' in line or b"compact_boundary" in line:
                count_row(tally, as_dict(parse_json(line)))
    state["tallies"] = with_latest(tallies, path, tally)
    return tally


def short_number(value: float) -> str:
    for least, scale, unit in ((999_950, 1e6, "M"), (1000, 1e3, "k")):
        if value >= least:
            return f"{value / scale:.1f}".removesuffix(".0") + unit
    return f"{value:.0f}"


def context_left(payload: Json, in_transcript: float) -> float | None:
    """Return the percent that is left."""
    context = as_dict(payload.get("context_window"))
    usual = 1_000_000 if payload.get("exceeds_200k_tokens") else 200_000
    reported = amount(context.get("context_window_size")) or usual
    window = amount(variable("RSI_STATUSLINE_CTX_WINDOW")) or reported
    remaining = as_number(context.get("remaining_percentage"))
    percent = amount(context.get("used_percentage")) if remaining is None else 100 - remaining
    usage = context.get("current_usage")
    sent, _, cached = token_use(usage)
    tokens = sent + cached + amount(usage) or in_transcript  # the usage is an object or a number
    if percent and (window == reported or not tokens):  # some providers report 0% whatever is used
        tokens = percent * reported / 100
    return max(100 - 100 * tokens / window, 0) if tokens else remaining


def quip_pool(name: str, style: str, lang: str) -> list[str]:
    themes = STYLES[style].split() if name == "regular" else [name]
    own = [entry for entry in as_dicts(dig(read_json(user_file("quips.json")), "pools", name)) if entry.get(lang)]
    in_style = [entry for entry in own if text_at(entry, "theme").lower() in ("", *themes)]
    if own:
        return [as_text(entry[lang]) for entry in in_style or own]
    quips: list[str] = []
    for theme in themes:
        for line in QUIPS.partition(f"\n# {theme}\n")[2].partition("\n#")[0].splitlines():
            choices = [part.split("|") for part in re.split("[{}]", translate(lang, line))]
            quips += map("".join, product(*choices))
    return quips


def current_quip(state: Json, style: str, lang: str, scenes: list[str]) -> str:
    """Return a quip that stays for its turn and is not among the last 300."""
    turn = int(time.time() // (amount(variable("RSI_STATUSLINE_QUIP_SECONDS")) or 45))
    setting = f"{turn} {style} {lang} {file_stamp(user_file('quips.json'))}"
    if state.get("setting") != setting:
        recent = texts_at(state, "recent")[-300:]
        order = {mark: at for at, mark in enumerate(recent)}
        of_scenes = [text for scene in scenes for text in quip_pool(scene, style, lang) if checksum(text) not in order]
        pool = of_scenes if of_scenes and turn % 2 else quip_pool("regular", style, lang)
        quip = min(pool, key=lambda text: (order.get(checksum(text), -1), checksum(f"{turn}{text}")))  # a shuffle
        state.update(setting=setting, quip=quip, recent=[*recent, checksum(quip)])
    return one_line(state["quip"], 100)


def current_scenes(payload: Json, is_low: bool, today: Json) -> list[str]:
    hour = time.localtime(time.time()).tm_hour
    rest_after = amount(variable("RSI_STATUSLINE_REST_MINUTES") or 45)
    holds = {
        "context_low": is_low,
        "rest": 0 < rest_after <= amount(dig(payload, "cost", "total_duration_ms")) / 60_000,
        "late_night": hour >= 23 or hour < 6,
        "morning": 6 <= hour < 11,
        "praise": amount(today.get("recalls")) >= 3 and amount(today["adoption_rate"]) >= 0.9,
    }
    return [scene for scene, applies in holds.items() if applies]


class StatusLine:
    """One rendering of the line. Each segment is known by its icon."""

    def __init__(self, payload: Json, options: Json, state: Json) -> None:
        folders = as_texts([payload.get("cwd"), dig(payload, "workspace", "current_dir")])
        self.repo = named_repo(options, folders)
        self.payload = payload
        self.options = options
        self.state = state
        self.texts: Files = {}

    def add(self, icon: str, message: str, *values: object) -> None:
        if text := self.repo.say(message, *values):
            self.texts[icon] = text if "plain" in self.options else f"{icon} {text}"

    def add_conversation(self) -> bool:
        """Add the model, the context, the tokens and the cost. Return True if the context is low."""
        payload = self.payload
        model = first_of(as_dict(payload.get("model")), "display_name id") or payload.get("model")
        self.add("🧠", "{}", one_line(text_in(model), 40))
        tally = transcript_tally(text_at(payload, "transcript_path"), self.state)
        left = context_left(payload, tally["context"])
        is_low = left is not None and left <= LOW_CONTEXT
        if left is not None:
            self.add("🚨" if is_low else "📊", "ctx left {:.0f}% ¦ 上下文余 {:.0f}%", left)
        used = tally["totals"] if any(tally["totals"]) else token_use(dig(payload, "context_window", "current_usage"))
        if any(used):
            self.add("⛽", "in {} · out {} · cache {}", *map(short_number, used))
        if cost := amount(dig(payload, "cost", "total_cost_usd")):
            self.add("💰", "${:.2f}", cost)
        return is_low

    def add_memory(self) -> Json:
        midnight = time.mktime((*time.localtime(time.time())[:3], 0, 0, 0, 0, 0, -1))
        today = usage_summary(Log(self.repo, time.time, {}).entries(midnight, "recall", "sent", "feedback"))
        if today["feedback"]:
            self.add(
                "🐾",
                "RSI recalls {} · adopted {:.0%} ¦ RSI 召回 {} · 采纳 {:.0%}",
                today["recalls"],
                today["adoption_rate"],
            )
        elif today["recalls"]:
            self.add("🐾", "RSI recalls {} ¦ RSI 召回 {}", today["recalls"])
        return today

    def fit(self) -> None:
        texts = self.texts
        width = amount(self.payload.get("render_width_chars")) or amount(variable("COLUMNS")) or math.inf
        for icon in "💬⛽💰🐾🧠📊🚨":
            while icon in texts and display_width(" │ ".join(texts.values())) > width:
                text = texts.pop(icon)
                if not texts:
                    texts[icon] = text[:-1]

    def render(self) -> str:
        options = self.options
        is_low = self.add_conversation()
        today = self.add_memory() if self.repo.exists and "no_rsi" not in options else {}
        if "no_quip" not in options:
            styles = (options.get("style", "").lower(), self.repo.settings["statusline_style"].lower(), "mixed")
            style = next(filter(STYLES.get, styles))
            scenes = current_scenes(self.payload, is_low, today)
            self.add("💬", "{}", current_quip(self.state, style, self.repo.lang, scenes))
        self.fit()
        if "plain" in options or variable("NO_COLOR"):
            return " │ ".join(self.texts.values())
        return " │ ".join(f"\x1b[{COLOURS.get(icon, 90)}m{text}\x1b[0m" for icon, text in self.texts.items())


def display_width(text: str) -> int:
    from unicodedata import east_asian_width

    return sum(2 if east_asian_width(char) in "WF" else 1 for char in text)


def print_status(options: Json) -> None:
    """A host shows whatever is printed, so a fault gets a harmless line."""
    state = read_json(user_file(LINE_STATE))
    before = to_json(state)
    try:
        line = StatusLine(as_dict(parse_json(read_stdin())), options, state).render()
    except Exception as error:  # noqa: BLE001
        line = "rsi.py"
        state = {"error": repr(error)}
    print(line)
    if to_json(state) != before:
        with suppress(OSError):
            write_file(user_file(LINE_STATE), to_json(state), durable=False)


def read_stdin() -> bytes:
    """A whole JSON object ends the reading, since a host may leave the pipe open."""
    data = bytearray()
    stream: Any = sys.stdin and sys.stdin.buffer
    while stream and not stream.isatty() and (piece := stream.read1(1 << 20)):
        data += piece
        if piece.rstrip().endswith(b"}") and parse_json(bytes(data)) is not None:
            break
    return bytes(data).removeprefix(b"\xef\xbb\xbf")


def is_quip(entry: Json) -> bool:
    texts = non_empty({lang: text_at(entry, lang).strip() for lang in QUIP_LENGTHS})
    fit = [len(text) <= QUIP_LENGTHS[lang] and has_chinese(text) == (lang == "zh") for lang, text in texts.items()]
    return any(fit) and all(fit) and text_at(entry, "theme").lower() in ("", *STYLES["mixed"].split())


def check_quips(path: str) -> None:
    pools = as_dict(dig(parse_json(read_text(path)), "pools"))
    if not pools:
        raise Error('{} is absent, or is not JSON with "pools" ¦ {} 不存在，或不是含 "pools" 的 JSON', path)
    for name, entries in pools.items():
        if name not in POOLS:
            raise Error("{}: {}", path, unknown_name(name, POOLS))
        if as_dicts(entries) != entries:
            raise Error("{} must be a list of objects ¦ {} 须是对象列表", name)
        if faulty := [entry for entry in entries if not is_quip(entry)]:
            raise Error("{}: wrong length, language or theme: {} ¦ {}：长度、语言或主题有误：{}", name, to_json(faulty))


@reading(
    "statusline",
    "Print the status line, given the agent's JSON on stdin. ¦ 根据标准输入中的 JSON 输出状态栏。",
    Text("style", "the kind of quips ¦ 文案的风格", choices=list(STYLES)),
    Flag("no_rsi", "leave out the recalls ¦ 不显示召回数"),
    Flag("no_quip", "leave out the quip ¦ 不显示文案"),
    Flag("plain", "no icons and no colours ¦ 不使用图标和颜色"),
    Flag("preview", "show each style ¦ 预览各种风格"),
    Flag("init_quips", "write ~/.rsi/quips.json, for an agent to fill ¦ 创建 ~/.rsi/quips.json，供智能体填写"),
    Flag("validate_quips", "check that file ¦ 校验该文件"),
)
def run_statusline(call: Call) -> Reply:
    """Do all but the line itself, which `print_status` gives without opening the store."""
    path = user_file("quips.json")
    if call.flag("init_quips"):
        guide = call.say(QUIP_GUIDE, '{"zh": "…", "en": "…", "theme": "cat"}', STYLES["mixed"])
        write_missing(path, to_json({"_guide": guide, "pools": dict.fromkeys(POOLS, ())}, 2) + "\n")
        return Reply({"path": path}, path)
    if call.flag("validate_quips"):
        check_quips(path)
        return Reply({}, call.say("ok ¦ 校验通过"))
    lang = call.repo.lang
    state: Json = {}
    return Reply({}, "\n".join(f"{style:<8} {current_quip(state, style, lang, [])}" for style in STYLES))


# === Command line: the words that people type, and the library

COMMON_ARGS = (
    Flag("json", "print JSON ¦ 输出 JSON"),
    Text("lang", "the language ¦ 语言", choices=("en", "zh")),
    Text("project_root", "the project's folder ¦ 项目所在的目录"),
)
JSON_INTO_PIPES = ("recall", "impact", "knowledge list")
FLAGS_FOR_PEOPLE = word_set("h help preview init_quips validate_quips")


# A host runs these, so they take any flags and start without argparse. Their operations give the help.
HOST_COMMANDS: dict[str, Callable[[Json], None]] = {
    "hook": lambda options: print(run_hook(options, read_stdin()), end=""),
    "statusline": print_status,
    "serve": lambda options: Server(options).serve(),
}
reading("serve", "Run the MCP server on stdio. ¦ 通过标准输入输出运行 MCP 服务。")(lambda _: Reply({}))
operation(
    "hook",
    "Handle one hook event, given as JSON on stdin. ¦ 处理标准输入中的一个钩子事件。",
    Text("host", "the agent ¦ 智能体", choices=list(HOSTS)),
    Flag("plugin", "yield to the project's own hooks ¦ 项目已有钩子时不处理"),
)(lambda _: Reply({}))


@reading(
    "call TOOL [ARGUMENTS]",
    "Call an MCP tool, with an agent's rights. ¦ 以智能体的权限调用一个 MCP 工具。",
    Text("tool", "its name ¦ 工具名", required=True),
    Arg(VALUE, "arguments", "a JSON object ¦ JSON 对象"),
)
def run_call(call: Call) -> Reply:
    arguments = call.arguments.get("arguments", {})
    if not isinstance(arguments, dict):
        raise UsageError("the arguments must be a JSON object ¦ 参数须是 JSON 对象")
    return Reply(call_tool(call.store, call.text("tool"), arguments))


def loose_flags(words: list[str]) -> Json:
    """Return each flag with the word after it. This never fails, whatever the words."""
    pieces = [piece for word in words for piece in word.split("=", 1)]
    return {usual_key(flag.lstrip("-")): value for flag, value in pairwise([*pieces, ""]) if flag.startswith("-")}


def parse_words(chosen: Operation, words: list[str], lang: str) -> Json:
    """For help and some mistakes, argparse prints and raises SystemExit."""
    from argparse import SUPPRESS, ArgumentParser

    summary = translate(lang, chosen.summary)
    parser = ArgumentParser(f"rsi {chosen.words}", description=summary, argument_default=SUPPRESS, allow_abbrev=False)
    known = [name.split()[-1] for name in command_names(f"{chosen.words} ")]
    for arg in (*chosen.args, *COMMON_ARGS):
        name, options = argparse_options(chosen, arg)
        text = f"{translate(lang, arg.help)}: {', '.join(arg.choices)}".removesuffix(": ").replace("%", "%%")
        parser.add_argument(name, help=text, **options)
        known.append(name)
    given, extra = parser.parse_known_args(words)
    if extra:
        raise unknown_name(extra[0], known)
    return vars(given)


def argparse_options(chosen: Operation, arg: Arg) -> tuple[str, Json]:
    place = arg.name.upper()
    is_list = arg.kind == TEXTS
    if place in chosen.command.split():
        return arg.name, {"metavar": place, "nargs": "+" if is_list else None}
    if f"[{place}]" in chosen.command:
        return arg.name, {"metavar": place, "nargs": "*" if is_list else "?"}
    flag = f"--{arg.name.replace('_', '-')}"
    if arg.kind == FLAG:
        return flag, {"action": "store_true"}
    if is_list:
        return flag, {"action": "extend", "type": partial(split_list, arg.name)}
    return flag, {"type": arg.parse if arg.choices else str}


def command_names(start: str = "") -> dict[str, str]:
    return {each.words: each.summary for each in OPERATIONS if each.command and each.words.startswith(start)}


def overview(words: list[str], lang: str) -> str:
    if "--version" in words:
        return f"rsi.py {__version__}"
    names = command_names(f"{words[0]} ")  # of a group, such as "memory"
    if names and not {"--help", "-h"} & set(words):
        raise unknown_name(" ".join(words[:2]), names)
    if not names and words[0] not in ("--help", "-h"):
        raise unknown_name(words[0], unique(name.split()[0] for name in command_names()))
    names = names or command_names()
    usage = translate(lang, "usage: rsi COMMAND, or rsi help COMMAND ¦ 用法：rsi 命令，或 rsi help 命令")
    return "\n".join([usage, "", *(f"  {name:<19}{translate(lang, names[name])}" for name in sorted(names))])


def run_command(words: list[str], repo: Repo) -> int:
    chosen, rest = find_operation(words)
    if not chosen and rest[0] == "help":
        chosen, rest = find_operation([*rest[1:], "--help"])
    if not chosen:
        show(overview(rest, repo.lang))
        return 0
    given = parse_words(chosen, rest, repo.lang)
    with closing(Store(repo)) as store:
        reply = perform(chosen, Call(store, given, PERSON))
    if "json" in given or chosen is run_call or (chosen.words in JSON_INTO_PIPES and not sys.stdout.isatty()):
        print(to_json(reply.data, 2))
    elif reply.text:
        show(reply.text)
    return 1 if reply.failed else 0


def dispatch(words: list[str]) -> int:
    options = loose_flags(words)
    chosen, _ = find_operation(words)
    name = chosen.words if chosen else ""
    root = options.get("project_root") or "."  # a host may leave a ${placeholder} here
    try:
        if name not in ("hook", "statusline") and "${" not in root and not isdir(root):
            raise UsageError("{} is not a folder ¦ {} 不是目录", root)
        with file_errors():
            if name not in HOST_COMMANDS or options.keys() & FLAGS_FOR_PEOPLE:
                return run_command(words, named_repo(options))
            pin_on_first_run()
            HOST_COMMANDS[name](options)
            return 0
    except SystemExit as stop:  # argparse has printed the help, or what was wrong
        return int(stop.code or 0)
    except Error as error:
        repo = named_repo(options)
        result = error_result(error, repo)
        if "json" in options or name == "call":
            print(to_json(result, 2))
        else:
            print(printable(repo.say("error: {} ¦ 错误：{}", result["message"])), file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1


def main(argv: Strings | None = None) -> int:
    """Run the command line, and return its exit code: 0 done, 1 failed or found something, 2 wrong usage."""
    if argv is None:  # the process is ours, so the collector need not walk what has been imported
        gc.freeze()
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):  # a pipe gets UTF-8 whatever the locale; a console, what it can show
            stream.reconfigure(encoding=None if stream.isatty() else "utf-8", errors="replace")
    try:
        code = dispatch(list(sys.argv[1:] if argv is None else argv))
        sys.stdout.flush()
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    return code


class Project:
    """A repository's memory, for Python programs. `path` is any folder in it. It is safe to share between threads."""

    def __init__(self, path: str | os.PathLike[str] = ".", clock: Callable[[], float] | None = None) -> None:
        from threading import RLock

        if not isdir(path):
            raise Error("{} is not a folder ¦ {} 不是目录", path)
        self.root = project_around(os.fspath(path))
        self._clock = clock
        self._lock = RLock()
        with file_errors():
            repo = Repo(self.root)
            repo.check_settings()
            if not repo.exists:
                repo.start()

    @contextmanager
    def _store(self) -> Iterator[Store]:
        with self._lock, file_errors(), closing(Store(Repo(self.root), self._clock)) as store:
            store.repo.check_settings()
            store.refresh_if_due()
            yield store

    def add(self, title: str, content: str, type: str = "convention", **fields: Any) -> Memory:
        """Save a memory as a person does: active at once. `fields` are its front matter, such as terms or paths."""
        with self._store() as store, store.writing():
            memory = new_memory(store, type, ACTIVE, title, content, fields)
            if store.find([memory.id]) or not re.fullmatch(MEMORY_ID, memory.id):
                raise Error("the id {!r} is taken or not valid ¦ id {!r} 已被占用或无效", memory.id)
            if memory.fields.keys() & {*GUARD_FIELDS, "until"}:
                vet_guard(store, memory)
            memory = save_memory(store, memory, PERSON)
            if warning := sync_if_needed(store):
                from warnings import warn

                warn(warning, RuntimeWarning, stacklevel=2)
            return memory

    def memories(self) -> list[Memory]:
        """Return every memory, of any status, and the rule files' passages."""
        with self._store() as store:
            passages = sorted(store.index.select("line > 0"), key=lambda each: (each.path, each.line))
            return store.saved() + passages

    def search(self, query: str, top_k: int = 10) -> list[Hit]:
        """Return the best active matches, with no floor. Nothing is logged."""
        with self._store() as store:
            return search(store, query, max(top_k, 0))

    def recall(self, task: str) -> Recall:
        """Return the memories that match a task, and the text that an agent would read."""
        with self._store() as store:
            return recall(store, task)

    def dream(self) -> Json:
        """Do all upkeep now."""
        with self._store() as store:
            return perform(run_dream, Call(store, {}, PERSON)).data

    def call(self, tool: str, /, **arguments: Any) -> Json:
        """Call any MCP tool with an agent's rights, and return what MCP would."""
        with self._lock, closing(Store(Repo(self.root), self._clock)) as store:
            return call_tool(store, tool, arguments)


if __name__ == "__main__":
    sys.exit(main())
