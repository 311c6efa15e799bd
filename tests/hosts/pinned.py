"""The real hosts at their pinned versions, installed on first use into a folder that later runs find again."""

import functools
import json
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

CACHE = Path(os.environ.get("RSI_HOSTS_DIR") or Path(tempfile.gettempdir()) / f"rsi-hosts-{os.getuid()}").resolve()
CHIP = {"x86_64": "x64", "aarch64": "arm64"}.get(platform.machine())
HERMES = "0.19.0"
# Each package, its version, and its program below node_modules. No install script runs, so the native programs are
# taken from the package for this platform.
NPM = {
    "claude": ("@anthropic-ai/claude-code", "2.1.358", f"@anthropic-ai/claude-code-linux-{CHIP}/claude"),
    "codex": ("@openai/codex", "0.177.3", ".bin/codex"),
    "gemini": ("@google/gemini-cli", "0.72.0", ".bin/gemini"),
    "pi": ("@earendil-works/pi-coding-agent", "1.10.0", ".bin/pi"),
    "opencode": ("opencode-ai", "1.19.5", f"opencode-linux-{CHIP}/bin/opencode"),
    "opencode2": ("@opencode/cli", "2.2.5", f"@opencode/cli-linux-{CHIP}/bin/opencode"),
    "openclaw": ("openclaw", "2026.9.6", ".bin/openclaw"),
    "copilot": ("@github/copilot", "1.0.102", f"@github/copilot-linux-{CHIP}/copilot"),
    "qwen": ("@qwen-code/qwen-code", "0.24.4", ".bin/qwen"),
}


@functools.cache
def program(name):
    """The path of a host's program, always in the cache: a copy on PATH may be logged in to a real account."""
    CACHE.mkdir(mode=0o700, parents=True, exist_ok=True)
    assert CACHE.stat().st_uid == os.getuid(), f"{CACHE} belongs to another user; set RSI_HOSTS_DIR"
    return hermes() if name == "hermes" else from_npm(CACHE / name, *NPM[name])


@functools.cache
def node():
    """Node 24.16 or a later 24, which every host accepts."""
    for path in (shutil.which("node"), CACHE / "node/bin/node"):
        if (24, 16) <= version_of(path) < (25,):
            return Path(path).resolve()
    return from_conda("node", "nodejs>=24.16,<25") / "bin/node"


def from_npm(folder, package, version, path):
    modules = folder / "node_modules"
    manifest = modules / package / "package.json"
    complete = (modules / ".package-lock.json").exists() and manifest.exists()  # npm writes that lock file last
    if not complete or json.loads(manifest.read_text())["version"] != version:
        flags = ["--ignore-scripts", "--no-audit", "--no-fund", "--save-exact", "--prefix", folder]
        run("npm", "install", *flags, f"{package}@{version}", PATH=f"{node().parent}:{os.environ['PATH']}")
    return modules / path


def hermes():
    folder = CACHE / "hermes"
    if not any(folder.glob(f"lib/*/site-packages/hermes_agent-{HERMES}.dist-info")):
        run(python_for_hermes(), "-m", "venv", "--clear", folder)
        run(folder / "bin/python", "-m", "pip", "install", "--quiet", f"hermes-agent[mcp]=={HERMES}")
    return folder / "bin/hermes"


def python_for_hermes():
    others = [shutil.which(f"python3.{minor}") for minor in (13, 12, 11)]
    for path in (sys.executable, *others, CACHE / "python/bin/python"):
        if (3, 11) <= version_of(path) < (3, 14):
            return path
    return from_conda("python", "python=3.13") / "bin/python"


def from_conda(name, wanted):
    assert shutil.which("micromamba"), f"put {wanted} on PATH, or micromamba to fetch it"
    run("micromamba", "create", "--yes", "--prefix", CACHE / name, "--channel", "conda-forge", wanted)
    return CACHE / name


def version_of(path):
    """Major and minor; empty if there is no such program."""
    if not (path and os.path.exists(path)):
        return ()
    found = re.search(r"(\d+)\.(\d+)", subprocess.run([path, "--version"], capture_output=True, text=True).stdout)
    return tuple(map(int, found.groups())) if found else ()


def run(*words, **variables):
    done = subprocess.run(words, env={**os.environ, **variables}, capture_output=True, text=True)
    assert done.returncode == 0, (done.stdout + done.stderr)[-3000:]
