"""The watch on an applied proposal, with a simulated user: python tests/bench/harness.py

Each run has a week of 40 signals at 80% adoption, a change that the gates cannot judge, and a week of 40 more.
Dream runs every day, as it does in use.
"""

import random
import time

from common import Repo, project_of
from doors import DAY, Clock

RUNS = 50
SIGNALS = 40  # in a week


def use_for_a_week(project, clock, dice, adoption):
    dreamed = clock.now
    for _ in range(SIGNALS):
        clock.advance(seconds=7 * DAY / (SIGNALS + 1))
        action = "accepted" if dice.random() < adoption else "rejected"
        project.call("rsi_feedback", feedback_token=project.recall("helm").feedback_token, action=action)
        if clock.now - dreamed > DAY:
            project.dream()
            dreamed = clock.now


def is_rolled_back(seed, adoption_after):
    dice = random.Random(seed)
    clock = Clock()
    clock.now = time.time() - 7 * DAY  # the command line approves by the real time
    project, _ = project_of([{"id": "", "title": "Helm", "content": "Deploy with helm"}], clock=clock)
    use_for_a_week(project, clock, dice, 0.8)
    change = {"slot": "prompt_template", "target": "text", "after": "Planted: {memories}", "reason": "planted"}
    proposal = project.call("rsi_review", action="propose", **change)
    Repo(project.root, init=False).run("harness", "approve", proposal["id"])
    clock.now = time.time()
    use_for_a_week(project, clock, dice, adoption_after)
    clock.advance(days=1)
    project.dream()
    return not project.recall("helm").text.startswith("Planted:")


if __name__ == "__main__":
    for label, adoption in (("harmful", 0.4), ("harmless", 0.8)):
        count = sum(is_rolled_back(seed, adoption) for seed in range(RUNS))
        print(f"{label} change rolled back in {count}/{RUNS} runs", flush=True)
