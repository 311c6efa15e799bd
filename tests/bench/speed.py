"""Speed and memory as ratios in one run, on the data's real text: python tests/bench/speed.py DATA [--scale]

`python rsi.py serve` is set against rsi-boot's server, or with --scale against itself at ten times the memories.
"""

import random
import subprocess
import sys
import time
from contextlib import closing
from statistics import median

from common import BOOT, CHECKOUT, OURS, Server, data_sets, store_of, timed

ROUNDS = 5  # of one recall by rsi-boot, which takes seconds, and TASKS by rsi.py
TASKS = 40
JOBS = {"index build": "knowledge search build", "conflicts": "conflicts", "dream": "dream"}
# Runs a command and prints its peak in kilobytes. Linux's `ru_maxrss` would start at the size of this process.
WITH_PEAK = "import rsi; rsi.main(); print(open('/proc/self/status').read().partition('VmHWM:')[2].split()[0])"


def show(what, first, second, unit):
    print(f"{what}: {first:,.1f} {unit} against {second:,.1f} {unit}, ratio {first / second:.3g}", flush=True)


def recall_ms(server, task):
    return 1000 * timed(server.call, "rsi_recall", task=task)


def against_boot(memories, tasks):
    """Our server's peak includes building the index."""
    size = f"{len(memories):,} memories"
    with closing(Server(OURS, store_of(memories, "md", guards=100))) as ours:
        with closing(Server(BOOT, store_of(memories, "yaml", guards=100))) as boot:
            recall_ms(ours, tasks[-1])
            recall_ms(boot, tasks[-1])
            our_times = []
            boot_times = []
            for start in range(0, ROUNDS * TASKS, TASKS):
                boot_times.append(recall_ms(boot, tasks[start]))
                our_times += [recall_ms(ours, task) for task in tasks[start : start + TASKS]]
            show(f"{size}, warm recall, rsi-boot against rsi.py", median(boot_times), median(our_times), "ms")
            show(f"{size}, peak memory, rsi.py against rsi-boot", ours.peak_megabytes(), boot.peak_megabytes(), "MB")


def add_and_recall_ms(server, task):
    return 1000 * timed(server.call, "rsi_knowledge_add", title="New", content=task) + recall_ms(server, task)


def scale_adding(memories, tasks):
    with closing(Server(OURS, store_of(memories[:10_000], "md"))) as large:
        with closing(Server(OURS, store_of(memories[:1000], "md"))) as small:
            rounds = [(add_and_recall_ms(large, task), add_and_recall_ms(small, task)) for task in tasks[:TASKS]]
            show("add and recall, 10,000 against 1,000", *map(median, zip(*rounds, strict=True)), "ms")
            show("its peak memory", large.peak_megabytes(), small.peak_megabytes(), "MB")


def cost(folder, job):
    """The seconds and the peak megabytes of a command."""
    start = time.perf_counter()
    words = [sys.executable, "-c", WITH_PEAK, *job.split(), "--project-root", folder]
    done = subprocess.run(words, cwd=CHECKOUT, capture_output=True, check=True)
    assert not done.stderr, done.stderr
    return time.perf_counter() - start, int(done.stdout.split()[-1]) / 1024


def scale_upkeep(memories):
    dice = random.Random(1)
    pairs = (dice.sample(memories, 2) for _ in range(100_000))
    mixed = [{"title": one["title"], "content": f"{one['content'][:80]} {two['content'][:80]}"} for one, two in pairs]
    folders = [store_of(mixed[:size], "md") for size in (100_000, 10_000)]
    for name, job in JOBS.items():
        large, small = (cost(folder, job) for folder in folders)
        show(f"{name}, 100,000 against 10,000", large[0], small[0], "s")
        show("its peak memory", large[1], small[1], "MB")


if __name__ == "__main__":
    stores = [store for _, held in data_sets(sys.argv[1]) for store in held]
    texts = [row for rows, _ in stores for row in rows]
    queries = [row["query"] for _, rows in stores for row in rows]
    random.Random(1).shuffle(texts)
    random.Random(1).shuffle(queries)
    if "--scale" in sys.argv:
        scale_adding(texts, queries)
        scale_upkeep(texts)
    elif BOOT:
        against_boot(texts[:1000], queries)
        against_boot(texts[:10_000], queries)
    else:
        sys.exit("run this with a Python that has rsi-boot installed")
