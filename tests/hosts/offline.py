"""Runs one host beside the mock model, in namespaces of their own: loopback is the only network, and no process stays."""

import fcntl
import json
import os
import pty
import re
import select
import socket
import struct
import subprocess
import sys
import termios
import time

import mock_model

UNSHARE = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--mount-proc", "--kill-child"]
SECONDS = 240  # for one run; OpenClaw needs a minute on a busy machine
SCREEN_SECONDS = 40  # for one text to appear
SET_INTERFACE_FLAGS, UP = 0x8914, 1
ESCAPES = r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b]*(?:\x07|\x1b\\)"


def run(command, cwd, env, scripts, dialogue=()):
    """The host's exit `code` and `output`, and the model's `requests`. `env` is all the environment that it gets."""
    job = json.dumps({"command": list(map(str, command)), "scripts": scripts, "dialogue": dialogue})
    words = [*UNSHARE, sys.executable, __file__]
    done = subprocess.run(words, input=job, cwd=cwd, env=env, capture_output=True, text=True, timeout=SECONDS + 30)
    assert done.returncode == 0, f"this suite needs Linux with user namespaces:\n{done.stderr}"
    return json.loads(done.stdout)


def headless(command):
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    try:
        done = subprocess.run(command, **streams, timeout=SECONDS)
    except subprocess.TimeoutExpired as late:
        return "timed out", late.output or b""
    return done.returncode, done.stdout


def in_terminal(command, dialogue):
    """For each pair, wait until the screen shows the text, then press the keys. The last keys must end the host."""
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 50, 200, 0, 0))
    host = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, start_new_session=True)
    drawn = bytearray()

    def watch(seconds, until=bool):
        deadline = time.monotonic() + seconds
        while not until() and time.monotonic() < deadline:
            if select.select([ours], [], [], 0.1)[0]:
                drawn.extend(os.read(ours, 65536))
        return until()

    start = 0
    for text, keys in dialogue:
        if not watch(SCREEN_SECONDS, lambda text=text, start=start: squeezed(text) in squeezed(plain(drawn[start:]))):
            return f"never showed {text!r}", drawn
        start = len(drawn)
        for key in keys:
            watch(0.7)  # keys that come faster are taken for a paste, or dropped while a dialog opens
            os.write(ours, key.encode())
    watch(SCREEN_SECONDS, lambda: host.poll() is not None)
    return host.poll(), drawn


def plain(output):
    return re.sub(ESCAPES, "", output.decode(errors="replace"))


def squeezed(text):
    """A terminal program may move the cursor where a space would be, so screens are compared without spaces."""
    return "".join(text.split())


def main():
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "a host may only run where loopback is all there is"
    with socket.socket() as handle:
        fcntl.ioctl(handle, SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", UP))
    job = json.load(sys.stdin)
    requests = mock_model.start(job["scripts"])
    code, output = in_terminal(job["command"], job["dialogue"]) if job["dialogue"] else headless(job["command"])
    json.dump({"code": code, "output": plain(output), "requests": requests}, sys.stdout)


if __name__ == "__main__":
    main()
