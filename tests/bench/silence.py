"""The rules sets loaded as rules: python tests/bench/silence.py DATA

Each set goes through Project.recall, with and without its terms. Then random stores of 30 of its rules go through the hooks.
"""

import random
import sys
from pathlib import Path
from statistics import mean

from common import Conversation, data_sets, project_of, recall_at, rows_of, whole_in

SMALL_STORES = 20  # drawn from each of a set's stores


def measure(name, stores, terms):
    silent = {True: [], False: []}
    found = []
    shown = []
    for memories, queries in stores:
        project, names = project_of(memories, "convention", terms)
        for query in queries:
            sent = [names[hit.memory.id] for hit in project.recall(query["query"]).hits]
            silent[bool(query["gold"])].append(not sent)
            if query["gold"]:
                ranked = [names[hit.memory.id] for hit in project.search(query["query"])]
                found.append(recall_at(10, ranked, query["gold"]))
                shown.append(recall_at(len(sent), sent, query["gold"]))
    print(
        f"{name} {'with' if terms else 'without'} terms: rightly silent {sum(silent[False])} of {len(silent[False])}, "
        f"wrongly silent {sum(silent[True])} of {len(silent[True])}, recall@10 {mean(found):.3f}, "
        f"recall of what is sent {mean(shown):.2f}"
    )


def measure_small(name, stores, terms):
    dice = random.Random(1)
    arrived = []
    for memories, queries in stores * SMALL_STORES:
        rules = dice.sample(memories, 30)
        project, names = project_of(rules, "convention", terms)
        for query in queries:
            if needed := set(query["gold"]) & set(names.values()):
                talk = Conversation(project.root)
                whole = whole_in(talk.start() + talk.prompt(query["query"]), rules)
                arrived += [rule in whole for rule in needed]
    print(f"{name} in stores of 30, with terms: of {len(arrived)} needed rules, {mean(arrived):.3f} arrive whole")


if __name__ == "__main__":
    paths = sorted(Path(sys.argv[1]).glob("*/terms.jsonl"))
    for path, data_set in zip(paths, data_sets(sys.argv[1], [path.parent.name for path in paths]), strict=True):
        written = {row["id"]: row["terms"] for row in rows_of(path)}
        measure(*data_set, {})
        measure(*data_set, written)
        measure_small(*data_set, written)
