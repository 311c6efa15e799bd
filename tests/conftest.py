import os

import pytest
from doors import Clock, Repo

OUTSIDE = (
    "RSI_",
    "MEMFLYWHEEL_",
    "WORKSPACE_",
    "CURSOR_",
    "VSCODE_",
    "CLAUDE_",
    "GEMINI_",
    "QODER_",
    "QWEN_",
    "COPILOT_",
    "CODEX_",
    "HERMES_",
    "OPENCLAW_",
    "GIT_",
    "LC_",
    "XDG_",
    "PI_",
    "OPENCODE_",
)


def pytest_addoption(parser):
    parser.addoption("--half", type=int, choices=(0, 1), help="run every other test, beside a process with the rest")


def pytest_collection_modifyitems(config, items):
    if config.option.half is not None:
        items[:] = items[config.option.half :: 2]


@pytest.fixture
def home(tmp_path, monkeypatch):
    """An empty home, and none of the variables that would lead rsi.py elsewhere."""
    for name in list(os.environ):
        if name.startswith(OUTSIDE) or name in ("NO_COLOR", "COLUMNS", "CI", "CLAUDECODE", "EDITOR", "VISUAL"):
            monkeypatch.delenv(name)
    folder = tmp_path / "home"
    folder.mkdir()
    monkeypatch.setenv("HOME", str(folder))
    monkeypatch.setenv("LANG", "C.UTF-8")
    monkeypatch.setattr(os, "fsync", lambda handle: None)  # no test cuts the power
    return folder


@pytest.fixture
def repo(tmp_path, home):
    return Repo(tmp_path / "My Projects" / "app (1)")


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def project(repo):
    return repo.project()


@pytest.fixture
def guarded(repo, project):
    project.add(
        "No npm",
        "Use pnpm.",
        "prohibition",
        deny_command=["npm install", "git push --force", "rm -rf /", "pip install"],
    )
    project.add("Generated", "Run the generator.", "prohibition", deny_path=["src/gen/**", "*.lock"])
    project.add(
        "No console", "Use the logger.", "prohibition", deny_text=["console.log", "var "], paths=["**/*.{js,ts}"]
    )
    return repo


@pytest.fixture
def stocked(repo, project):
    project.add(
        "No npm",
        "Use pnpm add instead.",
        "prohibition",
        deny_command=["npm install"],
        deny_path=["gen/"],
        deny_text=["debugger"],
    )
    project.add("Helm", "Deploy the chart with helm upgrade")
    project.add("Port", "Stop the old server first", "teaching_case", error_signature="error: port is taken")
    return repo
