"""The ranker keeps its quality on a small set of memories and tasks in each language.

ranking/ holds the rules, facts and lessons of two invented repositories, and tasks worded as a user would word them, each
with the memories that it needs. A model wrote all of it before seeing any ranking, so the labels are model-labelled. The
set is there to catch a regression: it is too small to compare tools by, and tuning the ranker on it would spoil it.
"""

import json
from pathlib import Path
from statistics import mean

import pytest

LEAST_RECALL_AT_5 = {"en": 0.82, "zh": 0.67}  # 1.0.0 reaches 0.837 and 0.700; one task is worth 0.019 and 0.040


def rows_of(name):
    text = (Path(__file__).parent / "ranking" / name).read_text(encoding="utf-8")
    return [json.loads(line) for line in text.splitlines()]


@pytest.mark.parametrize("language", LEAST_RECALL_AT_5)
def test_the_first_five_hits_hold_what_a_task_needs(repo, clock, language):
    project = repo.project(clock=clock)
    for row in rows_of(f"memories.{language}.jsonl"):
        project.add(row["title"], row["content"], row["type"], id=row["name"])  # a fixed id breaks ties the same way
    shares = {}
    for row in rows_of(f"tasks.{language}.jsonl"):
        found = {hit.memory.id for hit in project.search(row["task"], top_k=5)}
        shares[row["task"]] = len(found.intersection(row["gold"])) / len(row["gold"])
    missed = [task for task, share in shares.items() if share < 1]
    assert mean(shares.values()) >= LEAST_RECALL_AT_5[language], missed
