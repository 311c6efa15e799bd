"""A real Windows CPython under Wine. It is fetched on first use into a folder that later runs find again."""

import json
import os
import pty
import re
import shutil
import subprocess
import tempfile
import termios
from contextlib import contextmanager, suppress
from pathlib import Path

from doors import SCRIPT, Repo

DEFAULT_CACHE = Path(tempfile.gettempdir()) / f"rsi-windows-{os.getuid()}"
CACHE = Path(os.environ.get("RSI_WINDOWS_DIR") or DEFAULT_CACHE).resolve()
PYTHON = "3.12"
# There is no git in the prefix. This answers what the server's command asks of it in the top folder of a checkout.
GIT_STAND_IN = '@echo off\r\nif "%2"=="--show-cdup" echo.\r\necho .git\r\n'


def windows_python():
    """Return the folder that holds python.exe."""
    CACHE.mkdir(mode=0o700, parents=True, exist_ok=True)
    assert CACHE.stat().st_uid == os.getuid(), f"{CACHE} belongs to another user; set RSI_WINDOWS_DIR"
    folder = CACHE / f"python-{PYTHON}"
    if not (folder / "complete").exists():
        assert shutil.which("micromamba"), "put micromamba on PATH, to fetch Python for Windows"
        flags = ["--yes", "--prefix", folder, "--channel", "conda-forge", "--platform", "win-64"]
        done = subprocess.run(["micromamba", "create", *flags, f"python={PYTHON}"], capture_output=True, text=True)
        assert done.returncode == 0, (done.stdout + done.stderr)[-3000:]
        shutil.copy(folder / "python.exe", folder / "python3.exe")  # as the Microsoft Store's Python has
        (folder / "complete").touch()
    return folder


@contextmanager
def booted(folder):
    """Make a Wine prefix in an empty folder, and give the whole environment for its programs."""
    python = windows_python()
    env = {
        "PATH": os.environ["PATH"],
        "HOME": str(folder),
        "LANG": "C.UTF-8",
        "WINEPREFIX": str(folder / "prefix"),
        "WINEPATH": f"Z:{python};Z:{python}/Library/bin;Z:{folder}/bin",
        "WINEDEBUG": "-all",
        # Wine would offer to download the first two, and its own C runtime sets no errno when a lock is taken.
        "WINEDLLOVERRIDES": "mscoree,mshtml=;ucrtbase=n,b",
    }
    (folder / "prefix").mkdir()
    (folder / "bin").mkdir()
    (folder / "bin/git.cmd").write_text(GIT_STAND_IN)
    # Wine's services keep the streams of whatever starts them, so they must be up before anything has a pipe.
    detached = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    try:
        for line in ("wineserver -p60", "wine wineboot --init", "wine winecfg -v win10"):
            subprocess.run(line.split(), env=env, check=True, timeout=300, **detached)
        yield env
    finally:
        for flag in ("--kill", "--wait"):  # both reach only the server of this prefix
            subprocess.run(["wineserver", flag], env=env, timeout=60, **detached)
        shutil.rmtree(folder / "prefix")  # 700 MB


class Checkout(Repo):
    """A repository on drive C: that holds rsi.py. Its commands and hooks run on Windows."""

    def __init__(self, env, name):
        super().__init__(Path(env["WINEPREFIX"], "drive_c", name))
        self.env = env
        self.root = "C:\\" + name.replace("/", "\\")
        shutil.copy(SCRIPT, self / "rsi.py")

    def start(self, *words):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        return subprocess.Popen(["wine", *words], cwd=self.path, env=self.env, errors="replace", **pipes)

    def wine(self, *words, stdin="", code=0, timeout=60):
        options = {"cwd": self.path, "env": self.env, "encoding": "utf-8", "timeout": timeout}
        done = subprocess.run(["wine", *words], input=stdin, capture_output=True, **options)
        assert done.returncode == code, done.stdout + done.stderr
        return done

    def run(self, *words, **options):
        return self.wine("python", "rsi.py", *words, **options)

    def hook(self, host, event, **payload):
        return json.loads(self.run("hook", "--host", host, stdin=self.payload(event, **payload)).stdout or "{}")

    def payload(self, event, **more):
        return json.dumps({"hook_event_name": event, "session_id": "s1", "cwd": self.root, **more}, ensure_ascii=False)

    def on_console(self, *words):
        """Return what a command shows on a console, without the codes that draw it."""
        ours, theirs = pty.openpty()
        termios.tcsetwinsize(ours, (50, 200))
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
        shown = b""
        with subprocess.Popen(["wine", "python", "rsi.py", *words], cwd=self.path, env=self.env, **streams):
            os.close(theirs)
            with suppress(OSError):  # how Linux says that the other end has closed
                while piece := os.read(ours, 65536):
                    shown += piece
        os.close(ours)
        spaced = re.sub(r"\x1b\[(\d+)C", lambda move: " " * int(move[1]), shown.decode())
        return re.sub(r"\x1b\[[\d;?]*[A-Za-z]|\r", "", spaced)
