"""The commands, the server and the store work on Windows."""

import json
import re
import shlex
import subprocess
import time

import pytest
from doors import CHECKOUT, Client

SETTINGS = {
    "claude": ".claude/settings.json",
    "codex": ".codex/hooks.json",
    "copilot": ".github/hooks/rsi.json",
    "cursor": ".cursor/hooks.json",
    "gemini": ".gemini/settings.json",
    "qoder": ".qoder/settings.json",
    "qwen": ".qwen/settings.json",
}
HOLD_LOCK = """
import msvcrt, sys
with open(".rsi/state/lock", "ab") as file:
    msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
    print("held", flush=True)
    sys.stdin.read()
"""
HOLD_OPEN = """
import glob, sys
with open(*glob.glob(".rsi/memory/conventions/*.md")):
    print("open", flush=True)
    sys.stdin.read()
"""
WRITE_NOTES = """
import rsi
project = rsi.Project(".")
print("ready", flush=True)
input()
for number in range(60):
    project.add(f"Service {number}", f"Service s{number} listens on port {8000 + number}.")
"""


def without_ids(text):
    return re.sub(r"\b[0-9a-f]{8,32}\b", "ID", text)


def saved_titles(repo):
    return sorted(memory.title for memory in repo.project().memories())


def test_the_readmes_trial_shows_what_it_says(repo):
    block = re.search(r"(?s)```console\n(.*?)```", (CHECKOUT / "README.md").read_text(encoding="utf-8"))[1]
    steps = re.findall(r"(?m)^\$ python3 rsi.py (.*)\n((?:[^$].*\n)*)", block)
    assert steps
    for words, shown in steps:
        assert without_ids(repo.on_console(*shlex.split(words))).split() == without_ids(shown).split()


def test_install_writes_the_shared_files_as_it_does_on_linux(repo):
    """Otherwise a team on both systems would change them back and forth."""
    repo.run("install", *SETTINGS)
    for host, name in SETTINGS.items():
        assert f"hook --host {host}" in repo.read(name)
    written = {name: (repo / name).read_bytes() for name in repo.shared_files()}
    repo.spawn("install", *SETTINGS)
    assert {name: (repo / name).read_bytes() for name in repo.shared_files()} == written


def test_uninstall_leaves_the_users_own_files_and_the_memories(repo):
    repo.write("AGENTS.md", "# 约定\r\n\r\nBe brief.\r\n")
    repo.write(".claude/settings.json", '{\r\n  "model": "opus"\r\n}\r\n')
    before = repo.files()
    repo.run("knowledge", "add", "--title", "Helm", "--content", "Deploy with helm.")
    repo.run("install", *SETTINGS)
    assert repo.files()["AGENTS.md"] != before["AGENTS.md"]
    repo.run("uninstall")
    assert {name: data for name, data in repo.files().items() if not name.startswith(".rsi/")} == before
    assert "Helm" in saved_titles(repo)


def test_the_installed_server_runs_the_pinned_copy_with_no_shell(repo):
    repo.run("knowledge", "add", "--content", "Deploy with helm.")
    repo.run("install", "cursor")
    repo.write("rsi.py", "raise SystemExit(1)\n")
    entry = json.loads(repo.read(".cursor/mcp.json"))["mcpServers"]["rsi"]
    words = [word.replace("${workspaceFolder}", repo.root) for word in entry["args"]]
    with Client(repo / "..", env=repo.env, command=["wine", entry["command"], *words]) as client:
        client.initialize()
        assert "helm" in str(client.call("rsi_recall", task="deploy"))


def test_the_server_keeps_chinese_text_in_the_root_that_its_client_names(repo):
    uri = repo.path.as_uri().replace((repo.path.parents[2]).as_uri(), "file:///c%3A")
    command = ["wine", "python", rf"{repo.root}\rsi.py", "serve"]
    with Client(repo / "..", env=repo.env, command=command) as client:
        client.initialize(roots={})
        client.send({"id": client.receive()["id"], "result": {"roots": [{"uri": uri}]}})
        client.call("rsi_knowledge_add", title="部署流程", content="部署前先运行数据库迁移。")
        found = client.call("rsi_knowledge_search", query="数据库迁移")
    assert "部署前先运行数据库迁移" in str(found)
    assert saved_titles(repo) == ["部署流程"]


def test_the_status_line_is_utf8_whatever_the_code_page(guarded):
    payload = json.dumps({"workspace": {"current_dir": guarded.root}, "context_window": {"used_percentage": 42}})
    line = guarded.run("statusline", "--plain", "--no-quip", "--lang", "zh", stdin=payload).stdout
    assert "上下文余 58%" in line


def test_a_skill_titled_as_a_device_gets_another_folder(repo):
    repo.run("knowledge", "add", "--type", "skill", "--title", "con", "--content", "1. Open the console.")
    (path,) = (repo / ".rsi").rglob("SKILL.md")
    assert path.parent.name != "con"
    assert saved_titles(repo) == ["con"]


def test_a_writer_waits_for_the_lock_and_gets_it_when_its_holder_ends(repo):
    repo.run("knowledge", "add", "--title", "Helm", "--content", "Deploy with helm.")
    with repo.start("python", "-c", HOLD_LOCK) as holder:
        assert holder.stdout.readline() == "held\n"
        writer = repo.start("python", "rsi.py", "knowledge", "add", "--title", "Ports", "--content", "Use port 80.")
        with pytest.raises(subprocess.TimeoutExpired):
            writer.wait(5)
    errors = writer.communicate(timeout=30)[1]
    assert writer.returncode == 0, errors
    assert saved_titles(repo) == ["Helm", "Ports"]


def test_two_processes_that_save_at_once_lose_nothing(repo):
    with repo.start("python", "-c", WRITE_NOTES) as first, repo.start("python", "-c", WRITE_NOTES) as second:
        for writer in (first, second):
            assert writer.stdout.readline() == "ready\n"
        for writer in (first, second):
            print(file=writer.stdin, flush=True)
        errors = first.communicate(timeout=60)[1] + second.communicate(timeout=60)[1]
    assert not errors, errors
    assert saved_titles(repo) == sorted(2 * [f"Service {number}" for number in range(60)])


def test_an_edit_outlasts_a_reader_that_has_the_file_open(repo):
    """Windows replaces no file that is open, and hooks read without the lock."""
    memory = repo.project().add("Helm", "Deploy with helm.")
    with repo.start("python", "-c", HOLD_OPEN) as reader:
        assert reader.stdout.readline() == "open\n"
        writer = repo.start("python", "rsi.py", "knowledge", "update", memory.id, "--content", "Deploy with kubectl.")
        while writer.poll() is None and not any((repo / ".rsi/memory").rglob("*.tmp")):
            time.sleep(0.005)
        time.sleep(0.2)  # the new text is now ready to take the old one's place
    errors = writer.communicate(timeout=30)[1]
    assert writer.returncode == 0, errors
    assert [each.content for each in repo.project().memories()] == ["Deploy with kubectl."]
