"""What the hooks add to a conversation in a real repository: adoption.py REPOSITORY [--commits N] [--range A..B]

Each of its last commits of usual size is played as one conversation: the start, its subject as the prompt, a read and an
edit of each file, and `git commit`. The repository is left as it is, but for untracked state in .rsi/.
"""

import argparse
import subprocess
from pathlib import Path
from statistics import mean, median

from common import Conversation, rsi

MOST_FILES = 8
MOST_LINES = 300


def real_commits(root, count, revisions):
    """Not a bot's, nor one that changes a rule file."""
    workspace = rsi.Workspace(root)
    found = 0
    log = subprocess.check_output(["git", "log", "--no-merges", "--format=%H %an", revisions], cwd=root, text=True)
    for name, _, author in (line.partition(" ") for line in log.splitlines()):
        changes = [] if "bot" in author.lower() else rsi.git_changes(workspace, f"{name}^", name) or []
        added = {}
        for change in changes:
            added[change.path] = f"{added.get(change.path, '')}{change.new}\n"
        lines = sum(text.count("\n") for text in added.values())
        if 0 < len(added) <= MOST_FILES and lines <= MOST_LINES and not any(map(rsi.is_rule_file, added)):
            yield workspace.git("log", "-1", "--format=%s", name).strip(), added
            found += 1
        if found == count:
            return


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("repository", type=Path)
    parser.add_argument("--commits", type=int, default=25)
    parser.add_argument("--range", default="HEAD", help="such as HEAD..main, for commits that learning has not seen")
    parser.add_argument("--host", default="claude")
    parser.add_argument("--show", action="store_true", help="print all that is added")
    given = parser.parse_args()
    root = str(given.repository.resolve())
    project = rsi.Project(root)
    project.call("rsi_conflicts", action="scan")
    costs = []
    for subject, added in real_commits(root, given.commits, given.range):
        conversation = Conversation(root, given.host)
        parts = {"start": conversation.start(), "prompt": conversation.prompt(subject)}
        for path, text in added.items():
            parts[path] = conversation.read(path) + conversation.edit(path, text)
        parts["git commit"] = conversation.run("git commit -am done")
        costs.append(sum(map(rsi.estimate_tokens, parts.values())))
        if given.show:
            print(f"\n== {subject} ({', '.join(added)})")
            print("".join(f"-- {moment}\n{text}\n" for moment, text in parts.items() if text), end="")
    conflicts = project.call("rsi_conflicts", action="list")["data"]["count"]
    passages = len([memory for memory in project.memories() if memory.is_passage])
    print(
        f"{passages} passages, {conflicts} conflicts; tokens a conversation over {len(costs)} commits: "
        f"median {median(costs):.0f}, mean {mean(costs):.0f}, most {max(costs)}; silent in {costs.count(0)}"
    )


if __name__ == "__main__":
    main()
