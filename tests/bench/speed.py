"""Speed and memory as ratios in one run, on the data's real text: python tests/bench/speed.py DATA [--scale]"""

import json
import random
import resource
import subprocess
import sys
import time
from statistics import median

from common import BOOT, OURS, Server, data_sets, rsi, store_of


def timed(action, *arguments, **options):
    start = time.perf_counter()
    action(*arguments, **options)
    return time.perf_counter() - start


def show(what, ours, other, unit=1000):
    print(f"{what}: {ours * unit:.1f} against {other * unit:.1f}, ratio {ours / other:.3g}", flush=True)


def served(command, folder, tasks):
    """Seconds to the tools/list reply, seconds of a warm recall, and peak megabytes."""
    starts = []
    for _ in range(3):
        start = time.perf_counter()
        server = Server(command, folder)
        starts.append(time.perf_counter() - start)
        if len(starts) < 3:
            server.close()
    seconds = [timed(server.call, "rsi_recall", task=task) for task in tasks]
    figures = median(starts), median(seconds[2:]), server.peak_megabytes()
    server.close()
    return figures


def add_and_recall(folder, tasks):
    server = Server(OURS, folder)
    seconds = [
        timed(server.call, "rsi_knowledge_add", title="New", content=task) + timed(server.call, "rsi_recall", task=task)
        for task in tasks
    ]
    server.close()
    return median(seconds)


def hooks(folder, tasks):
    def run(*words, **payload):
        stdin = json.dumps({"cwd": str(folder), "session_id": str(time.time()), **payload}).encode()
        return timed(subprocess.run, [*OURS, *words], input=stdin, cwd=folder, stdout=subprocess.DEVNULL, check=True)

    hook, tool = ("hook", "--host", "claude"), {"tool_name": "Bash", "tool_input": {"command": "cd web && make test"}}
    rounds = [
        (
            run("--version"),
            run(*hook, hook_event_name="UserPromptSubmit", prompt=task),
            run(*hook, hook_event_name="PreToolUse", **tool),
        )
        for task in tasks
    ]
    version, prompt, before = map(median, zip(*rounds, strict=True))
    show("prompt hook against --version, ms", prompt, version)
    show("before-tool hook against --version, ms", before, version)


def one_job(folder, job):
    """Runs in a process of its own, so that its peak memory is its own."""
    project = rsi.Project(folder)
    jobs = {
        "index": lambda: project.search("build"),
        "conflicts": lambda: project.call("rsi_conflicts", action="scan"),
        "dream": project.dream,
    }
    print(timed(jobs[job]), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)


def scale(memories):
    dice = random.Random(1)
    pairs = ([dice.choice(memories), dice.choice(memories)] for _ in range(100_000))
    mixed = [
        {"title": one["title"], "content": f"{one['content'][:80]} {other['content'][:80]}"} for one, other in pairs
    ]
    folders = [store_of(mixed[:size], "md") for size in (100_000, 10_000)]
    for job in ("index", "conflicts", "dream"):
        large, small = (
            list(map(float, subprocess.check_output([sys.executable, __file__, folder, "--job", job]).split()))
            for folder in folders
        )
        show(f"{job}, 100,000 against 10,000, s", large[0], small[0], 1)
        show(f"{job}, 100,000 against 10,000, MB", large[1], small[1], 1)


def compare(memories, tasks):
    adds = []
    for size in (1000, 10_000):
        folder = store_of(memories[:size], "md", guards=100)
        ours = served(OURS, folder, tasks[:200])
        theirs = served(BOOT, store_of(memories[:size], "yaml"), tasks[:7])
        for what, mine, other, unit in zip(
            ("start, ms", "warm recall, ms", "peak memory, MB"), ours, theirs, (1000, 1000, 1), strict=True
        ):
            show(f"{size:,} memories, against rsi-boot, {what}", mine, other, unit)
        adds.append(add_and_recall(folder, tasks[200:240]))
    show("add and recall, 10,000 against 1,000, ms", adds[1], adds[0])
    hooks(folder, tasks[240:255])


if __name__ == "__main__":
    if "--job" in sys.argv:
        one_job(sys.argv[1], sys.argv[3])
    else:
        stores = [store for _, held in data_sets(sys.argv[1]) for store in held]
        texts, asked = [row for rows, _ in stores for row in rows], [row["query"] for _, rows in stores for row in rows]
        for rows in (texts, asked):
            random.Random(1).shuffle(rows)
        scale(texts) if "--scale" in sys.argv else compare(texts, asked)
