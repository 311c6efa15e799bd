"""Which rules reach an agent that makes a real commit, through the hooks: python tests/bench/commits.py DATA

DATA has a folder for each repository, with memories.jsonl and episodes.jsonl. The rules are saved as conventions, with
the terms and triggers that a model wrote for them. A commit's subject is the prompt, and each file's added lines an edit.
"""

import sys
from pathlib import Path
from statistics import mean

from common import Conversation, new_repository, rows_of, rsi, whole_in


def store_with(rules):
    project = rsi.Project(new_repository())
    for number, rule in enumerate(rules):
        folder, is_nested, _ = rule["source"].partition("/AGENTS.md")
        scope = [f"{folder}/**"] if is_nested else []
        fixed = {"id": f"{number:08x}", "created_at": "2026-01-01T00:00:00Z"}  # these two break ties
        project.add(rule["title"], rule["content"], scope=scope, **fixed, **rule["fields"])
    return project.root


def play(root, episode):
    """The opening, and all that came later."""
    talk = Conversation(root)
    opening = talk.start()
    later = talk.prompt(episode["prompt"])
    for edit in episode["edits"]:
        given = {"file_path": f"{root}/{edit['path']}", "content": edit["added"]}
        later += talk.send("PreToolUse", tool_name="Write", tool_input=given)
    return opening, later


def measure(folders):
    arrived = []
    arrived_at_start = []
    relevant = []  # for each rule that came later, whether it was needed or related
    for folder in folders:
        rules = rows_of(folder / "memories.jsonl")
        root = store_with(rules)
        for episode in rows_of(folder / "episodes.jsonl"):
            at_start, later = (whole_in(text, rules) for text in play(root, episode))
            relevant += [rule in episode["gold"] + episode["related"] for rule in later]
            if episode["gold"]:
                arrived.append(mean(rule in at_start | later for rule in episode["gold"]))
                arrived_at_start.append(mean(rule in at_start for rule in episode["gold"]))
    print(f"needed rules that arrive whole {mean(arrived):.3f}, in the opening alone {mean(arrived_at_start):.3f}")
    print(f"loose precision of the {len(relevant)} that come later {mean(relevant):.3f}")


if __name__ == "__main__":
    measure(sorted(path.parent for path in Path(sys.argv[1]).glob("*/episodes.jsonl")))
