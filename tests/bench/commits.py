"""Which rules reach an agent that makes a real commit, through the hooks: python tests/bench/commits.py DATA

DATA has a folder for each repository, with memories.jsonl and episodes.jsonl. The rules are loaded as conventions, with
and without the fields that a model wrote for them.
"""

import sys
from pathlib import Path
from statistics import mean

from common import Conversation, new_repository, rows_of, rsi


def store_with(memories, with_fields):
    project = rsi.Project(new_repository())
    names = {}
    for position, row in enumerate(memories):
        path = Path(project.root, row["source"].partition("#")[0])
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()  # so that no rule is marked as stale
        fields = {"source": row["source"], "position": position, **(row["fields"] if with_fields else {})}
        names[project.add(row["title"], row["content"], **fields).id[:8]] = row["id"]
    return project.root, names


def play(root, names, episode):
    """The rules that came with the prompt and the edits, their tokens, and those that each command brought."""
    conversation = Conversation(root)
    text = conversation.prompt(episode["prompt"])
    text += "".join(conversation.edit(edit["path"], edit["added"]) for edit in episode["edits"])
    shown = {name for key, name in names.items() if key in text}
    at_commands = []
    for command in episode["commands"]:
        told = Conversation(root).run(command["command"])
        at_commands.append(({name for key, name in names.items() if key in told}, set(command["gold"])))
    return shown, rsi.estimate_tokens(text), at_commands


def measure(folders, with_fields):
    recalls = []
    tokens = []
    commands = []
    relevant = total = 0
    for folder in folders:
        root, names = store_with(rows_of(folder / "memories.jsonl"), with_fields)
        for episode in rows_of(folder / "episodes.jsonl"):
            shown, cost, at_commands = play(root, names, episode)
            if episode["gold"]:
                recalls.append(len(shown.intersection(episode["gold"])) / len(episode["gold"]))
            relevant += len(shown.intersection(episode["gold"] + episode["related"]))
            total += len(shown)
            tokens.append(cost)
            commands += at_commands
    found = sum(len(shown & gold) for shown, gold in commands)
    print(
        f"{'with' if with_fields else 'without'} fields: needed rules that arrive {mean(recalls):.2f}, "
        f"loose precision {relevant / total:.2f}, {total / len(tokens):.1f} rules and {mean(tokens):.0f} tokens a task; "
        f"at commands {found} of {sum(len(gold) for _, gold in commands)} needed, "
        f"among {sum(len(shown) for shown, _ in commands)} shown"
    )


if __name__ == "__main__":
    sets = sorted(path.parent for path in Path(sys.argv[1]).glob("*/episodes.jsonl"))
    for fields in (True, False):
        measure(sets, fields)
