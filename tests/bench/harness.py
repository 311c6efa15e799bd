"""The improvement loop with a simulated user: python tests/bench/harness.py DATA [SET...]

The user gives feedback from the gold labels of every other query and approves whatever passes the gates. The other
queries are never fed back. With noise, that share of the feedback names a random memory instead.
"""

import random
import sys
from contextlib import suppress
from statistics import mean

from common import data_sets, project_of, recall_at, rsi


def approve(project, identity):
    """As `rsi harness approve` does, without a process for each proposal."""
    rsi.perform(rsi.HARNESS_TOOL, rsi.Call(project._store, {"action": "approve", "proposal_id": identity}, "person"))


def train(memories, queries, noise):
    """Whether each fed-back miss is in the top 5 afterwards, and the other half's recall@5 before and after."""
    (project, names), dice = project_of(memories), random.Random(1)
    ids, queries = {name: key for key, name in names.items()}, [query for query in queries if query["gold"]]

    def top(query):
        return [names[hit.memory.id] for hit in project.search(query["query"], 5)]

    def held_out():
        return [recall_at(5, top(query), query["gold"]) for query in queries[1::2]]

    before, misses = held_out(), []
    for query in queries[::2]:
        result, wrong = project.recall(query["query"]), dice.random() < noise
        gold, shown = (
            [ids[name] for name in ([dice.choice(list(ids))] if wrong else query["gold"])],
            [hit.memory.id for hit in result.hits],
        )
        good, missed = [key for key in gold if key in shown], [key for key in gold if key not in shown]
        project.call(
            "rsi_feedback",
            feedback_token=result.feedback_token,
            action="accepted" if good else "ignored",
            ids=good,
            missed=missed,
        )
        misses += [(query, names[key]) for key in missed if not wrong]
    for identity in project.call("rsi_review", action="generate")["proposal_ids"]:
        with suppress(rsi.Error):  # the gates turned it down
            approve(project, identity)
    return [name in top(query) for query, name in misses], before, held_out()


def rolled_back(seed, adoption_after):
    """One change that the gates cannot judge, between two weeks of 40 signals; the first has 80% adoption."""
    dice, now = random.Random(seed), [1.8e9]
    project, _ = project_of([{"id": "", "title": "Helm", "content": "Deploy with helm"}], clock=lambda: now[0])
    for rate in (0.8, adoption_after):
        for _ in range(40):
            action = "accepted" if dice.random() < rate else "rejected"
            project.call("rsi_feedback", feedback_token=project.recall("helm").feedback_token, action=action)
            now[0] += rsi.OBSERVE / 40
        if not project.call("rsi_review", action="list")["proposals"]:
            approve(
                project,
                project.call(
                    "rsi_review", action="propose", slot="prompt_template", after="{memories}", reason="planted"
                )["proposal_id"],
            )
    return bool(project.dream()["rolled_back"])


if __name__ == "__main__":
    for name, stores in data_sets(sys.argv[1], sys.argv[2:]):
        for noise in (0, 0.2):
            fixed, before, after = (
                sum(parts, []) for parts in zip(*(train(*store, noise) for store in stores), strict=True)
            )
            print(
                f"{name:<9} noise {noise}: misses in the top 5 {sum(fixed)}/{len(fixed)}, other half {mean(before):.3f} to {mean(after):.3f}",
                flush=True,
            )
    for label, rate in (("harmless", 0.8), ("harmful", 0.4)) if not sys.argv[2:] else ():
        print(f"{label} change rolled back in {sum(rolled_back(seed, rate) for seed in range(50))}/50 runs")
