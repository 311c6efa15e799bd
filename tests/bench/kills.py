"""Random kills under eight writers: python tests/bench/kills.py [KILLS]"""

import os
import random
import signal
import sys
import time

from common import new_repository, rsi


def start_writer(folder, receipts):
    """A child that adds, edits and retires memories, and writes down each add that returned."""
    if child := os.fork():
        return child
    try:
        project = rsi.Project(folder)
        while True:
            memory = project.add("Note", os.urandom(8).hex(), "documentation")
            os.write(receipts, f"{memory.id} {memory.content}\n".encode())
            project.call("rsi_knowledge_update", id=memory.id, tags=["edited"])
            project.call("rsi_knowledge_delete", id=memory.id)
    finally:
        os._exit(1)


def kill(child):
    """Whether it was still running, and had not failed by itself."""
    os.kill(child, signal.SIGKILL)
    return os.WIFSIGNALED(os.waitpid(child, 0)[1])


if __name__ == "__main__":
    folder, dice, count, failed = new_repository(), random.Random(1), int(sys.argv[1]) if sys.argv[1:] else 1000, 0
    receipts = os.open(folder / "receipts", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    writers = [start_writer(folder, receipts) for _ in range(8)]
    for _ in range(count):
        time.sleep(dice.uniform(0, 0.08))
        failed += not kill(writers.pop(dice.randrange(8)))
        writers.append(start_writer(folder, receipts))
    failed += sum(not kill(child) for child in writers)
    project, acknowledged = rsi.Project(folder), (folder / "receipts").read_text().splitlines()
    stored = [f"{memory.id} {memory.content}" for memory in project.memories()]
    unreadable = project.call("rsi_memory_health", action="scan")["unreadable"]
    print(
        f"{count} kills, {len(acknowledged)} acknowledged adds: {len(set(acknowledged) - set(stored))} lost,", end=" "
    )
    print(f"{len(stored) - len(set(stored))} doubled, {len(unreadable)} unreadable, {failed} writers failed")
