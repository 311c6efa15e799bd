"""What the benchmarks share: data sets, scratch stores, and servers to time."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
sys.path[:0] = [str(CHECKOUT), str(CHECKOUT / "tests")]
from doors import Repo, Talk  # noqa: E402

import rsi  # noqa: E402

SCRATCH = tempfile.TemporaryDirectory(prefix="rsi-bench-")
os.environ.update(HOME=SCRATCH.name, RSI_HOME=f"{SCRATCH.name}/.rsi")
OURS = [sys.executable, str(CHECKOUT / "rsi.py")]
# rsi-boot is compared when it is installed beside this interpreter, so that both run on the same one.
BOOT = [str(path) for path in [Path(sys.executable).with_name("rsi")] if path.exists()]


def rows_of(path):
    return [json.loads(line) for line in path.read_text("utf-8").splitlines()]


def data_sets(folder, names=()):
    """Each set's name, and for each of its stores the memories and the queries."""
    for path in sorted(Path(folder).glob("*/memories.jsonl")):
        if not names or path.parent.name in names:
            memories, queries = rows_of(path), rows_of(path.with_name("queries.jsonl"))
            groups = dict.fromkeys(row["group"] for row in memories)
            yield (
                path.parent.name,
                [[[row for row in rows if row["group"] == group] for rows in (memories, queries)] for group in groups],
            )


def new_repository():
    folder = Path(tempfile.mkdtemp(dir=SCRATCH.name))
    subprocess.run(["git", "init", "-q", folder], check=True)
    return folder


def project_of(memories, kind="documentation", terms=None, **options):
    """A store filled through the library, and each memory's id in the data by its id in the store."""
    project = rsi.Project(new_repository(), **options)
    names = {}
    for row in memories:
        fields = {"terms": terms[row["id"]]} if terms else {}
        names[project.add(row["title"], row["content"], kind, **fields).id] = row["id"]
    return project, names


def store_of(memories, suffix, guards=0):
    """A store written as files: Markdown for us, YAML for rsi-boot. A memory's id is its number."""
    folder = new_repository()
    for number, row in enumerate(memories):
        kind = "prohibition" if number < guards else "documentation"
        fields = {"id": f"a{number:031x}", "type": kind, "title": (row["title"] or row["content"])[:120]}
        fields.update({"deny_command": [f"tool{number} run"]} if number < guards else {})
        place = {"source": row["source"], "position": number} if row.get("source") else {}
        text = (
            f"---\n{rsi.dump_yaml(fields | place)}---\n{row['content']}\n"
            if suffix == "md"
            else rsi.dump_yaml({**fields, "content": row["content"]})
        )
        path = folder / ".rsi/memory" / rsi.FOLDERS[kind] / f"m{number}--{number:08x}.{suffix}"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, "utf-8")
    return folder


def recall_at(count, found, gold):
    return len(set(found[:count]) & set(gold)) / len(gold)


def whole_in(text, memories):
    """The ids of the memories whose whole content a text holds, however it is indented."""
    words = " ".join(text.split())
    return {row["id"] for row in memories if " ".join(row["content"].split()) in words}


def timed(action, *arguments, **options):
    start = time.perf_counter()
    action(*arguments, **options)
    return time.perf_counter() - start


class Conversation(Talk):
    """A `Talk` in a folder that is a repository already."""

    def __init__(self, root, host="claude"):
        super().__init__(Repo(root, init=False), host)


class Server:
    def __init__(self, command, folder):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        self.process = subprocess.Popen([*command, "serve", "--project-root", str(folder)], cwd=folder, **pipes)
        self.request(
            "initialize", protocolVersion="2025-06-18", capabilities={}, clientInfo={"name": "bench", "version": "1"}
        )
        self.process.stdin.write(b'{"jsonrpc": "2.0", "method": "notifications/initialized"}\n')
        self.request("tools/list")

    def request(self, method, **params):
        self.process.stdin.write(
            json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}).encode() + b"\n"
        )
        self.process.stdin.flush()
        return json.loads(self.process.stdout.readline())["result"]

    def call(self, tool, **arguments):
        result = json.loads(self.request("tools/call", name=tool, arguments=arguments)["content"][0]["text"])
        assert result["status"] == "success", result
        return result

    def peak_megabytes(self):
        return int(Path(f"/proc/{self.process.pid}/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024

    def close(self):
        self.process.stdin.close()
        self.process.wait()
