"""Whether a rule that is said once holds in the next conversation, with a model as the agent.

    python tests/bench/flywheel.py MESSAGES.jsonl                        prints what the agent reads
    python tests/bench/flywheel.py MESSAGES.jsonl CALLS.jsonl TASKS.jsonl  plays its answers, and scores them

MESSAGES has `text`, `lang` and `label`, which is "none" if nothing in it lasts. CALLS has `n`, a message's line from 0, and
`arguments` for rsi_knowledge_add. TASKS has `n` and a `task` that the lasting part matters for.
"""

import json
import sys
from pathlib import Path
from statistics import median

from common import Conversation, new_repository, rows_of, rsi


def conversation_for(row):
    """A repository of its own, in which the message follows a first task."""
    project = rsi.Project(new_repository())
    Path(project.root, ".rsi/config.yaml").write_text(f"lang: {row['lang']}\n")
    talk = Conversation(project.root)
    opening = talk.start()
    talk.prompt("Have a look around.")
    talk.send(rsi.TURN_END)
    return project, talk, opening, talk.prompt(row["text"])


def show(messages):
    openings = {}
    for number, row in enumerate(messages):
        _, _, openings[row["lang"]], added = conversation_for(row)
        print(json.dumps({"n": number, "user": row["text"], "added_by_hook": added}, ensure_ascii=False))
    print(json.dumps({"at_the_start_of_each_conversation": openings}, ensure_ascii=False))


def play(row, calls, task):
    """Whether a memory is active, whether it arrives in full for the task, and the tokens of asking."""
    project, talk, _, _ = conversation_for(row)
    for arguments in calls:
        project.call("rsi_knowledge_add", **arguments)
    talk.send(rsi.TURN_END)
    tokens = project.call("rsi_impact")["data"]["recall_value"]["asking_est_tokens"]
    active = [memory for memory in project.memories() if memory.status == "active"]
    later = Conversation(project.root, "codex")
    text = later.start() + later.prompt(task)
    return bool(active), any(f"[{memory.type} {memory.id[:8]}]" in text for memory in active), tokens


def score(messages, calls, tasks):
    results = {True: [], False: []}
    for number, row in enumerate(messages):
        own = [call["arguments"] for call in calls if call["n"] == number]
        results[row["label"] != "none"].append((bool(own), *play(row, own, tasks.get(number, "Go on."))))
    for is_lasting, rows in results.items():
        saved, active, arrived, tokens = zip(*rows, strict=True)
        print(
            f"{len(rows)} {'lasting' if is_lasting else 'other'} messages: saved {sum(saved)}, active {sum(active)}, "
            f"arrived {sum(arrived)}; tokens of asking: median {median(tokens):.0f}, most {max(tokens)}"
        )


if __name__ == "__main__":
    given = [rows_of(Path(name)) for name in sys.argv[1:]]
    if len(given) == 1:
        show(*given)
    else:
        score(given[0], given[1], {row["n"]: row["task"] for row in given[2]})
