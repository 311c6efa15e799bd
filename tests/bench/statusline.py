"""The status line beside rsi-boot's, in alternating runs on one interpreter: python tests/bench/statusline.py"""

import json
import os
import shutil
import subprocess
import sys
import time
from statistics import median

from common import BOOT, CHECKOUT, OURS, SCRATCH, new_repository, rsi
from speed import show, timed


def payload(megabytes):
    """A repository with an event log, a tenth the size of the transcript beside it."""
    folder = new_repository()
    rsi.Project(folder).recall("a task")
    old = (
        json.dumps({"id": "x", "ts": rsi.iso_time(time.time() - 3 * rsi.DAY), "kind": "recall", "task": "x" * 900})
        + "\n"
    )
    log = folder / ".rsi/logs/events.jsonl"
    log.write_text(old * int(megabytes * 100) + log.read_text())
    with open(folder / "t.jsonl", "w") as transcript:
        for number in range(int(megabytes * 500) + 10):
            message = {
                "id": f"m{number // 2}",
                "usage": {"input_tokens": 120, "output_tokens": 40},
                "content": "x" * 1900,
            }
            transcript.write(json.dumps({"message": message}) + "\n")
    given = {
        "cwd": str(folder),
        "session_id": folder.name,
        "transcript_path": str(folder / "t.jsonl"),
        "model": "Model",
    }
    return folder, json.dumps(given).encode()


def render(command, folder, stdin):
    return subprocess.run(
        [*command, "statusline"], input=stdin, cwd=folder, capture_output=True, check=True
    ).stdout.decode()


if __name__ == "__main__":
    os.environ["PATH"] = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]
    if not BOOT:
        raise SystemExit("run this with a Python that has rsi-boot installed")
    subprocess.run([CHECKOUT / "install.sh", "--prefix", SCRATCH.name], check=True, stdout=subprocess.DEVNULL)
    wrapper, small, large = [f"{SCRATCH.name}/bin/rsi"], payload(0), payload(500)
    shutil.copy(OURS[1], small[0])
    subprocess.run([*OURS, "install", "claude"], cwd=small[0], check=True, stdout=subprocess.DEVNULL)
    renders = 1
    while "≈" in render(wrapper, *large):
        renders += 1
    runs = [
        (BOOT, *small),
        (wrapper, *small),
        (
            ["sh", "-c", json.loads((small[0] / ".claude/settings.local.json").read_text())["statusLine"]["command"]],
            *small,
        ),
        (OURS, *small),
        (wrapper, *large),
    ]
    boot, wrapped, installed, script, big = map(
        median, zip(*([timed(render, *run) for run in runs] for _ in range(40)), strict=True)
    )
    show("wrapper against rsi-boot, ms", wrapped, boot)
    show("as install writes it against rsi-boot, ms", installed, boot)
    show("python rsi.py against rsi-boot, ms", script, boot)
    show(f"500 MB and 50 MB, caught up in {renders} renders, against small files, ms", big, wrapped)
