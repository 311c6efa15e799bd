"""The rules sets loaded as rules, with and without their terms, through Project.recall: python tests/bench/silence.py DATA"""

import sys
from pathlib import Path
from statistics import mean

from common import data_sets, project_of, recall_at, rows_of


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


if __name__ == "__main__":
    paths = sorted(Path(sys.argv[1]).glob("*/terms.jsonl"))
    for path, data_set in zip(paths, data_sets(sys.argv[1], [path.parent.name for path in paths]), strict=True):
        measure(*data_set, {})
        measure(*data_set, {row["id"]: row["terms"] for row in rows_of(path)})
