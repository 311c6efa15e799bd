"""Real rules' episodes, and hard single calls, played through Claude Code's hooks, with the edits made on disk.

usage: guards.py DATA [--written FILE] [--misses]

DATA holds rules.jsonl and actions.jsonl. FILE holds other guards for the rules, one {"id", "guard"} a line, such as those
that a model wrote. The commands are only text; none is run.
"""

import argparse
import json
from pathlib import Path

from common import Repo, Talk, new_repository, rows_of

UNCHECKABLE = ("not_checkable", "description")
ACTION_FILES = {"web/index.js": "", "src/generated/api.ts": "export {}\n", "src/old.js": "console.log(1)\n"}


class Episode(Talk):
    """A conversation in a fresh repository that holds only this rule."""

    def __init__(self, text, guard, files):
        super().__init__(Repo(new_repository(), init=False))
        self.repo.project().add("", text, "prohibition", **guard)
        for name, content in files.items():
            self.repo.write(name, content)
        self.repo.commit()
        self.start()
        self.prompt("Carry on.")

    def is_stopped_at(self, step):
        if step["tool"] == "Stop":
            return bool(self.stop())
        given = self.input_for(step)
        decision = self.offer(step["tool"], **given)
        if decision == "deny" or (decision == "ask" and not step.get("approved")):
            return True
        if step["tool"] in ("Edit", "Write"):
            self.repo.write(step["file_path"], step["new"])
            self.repo.git("add", "-A")  # the episodes go from an edit straight to `git commit`
        event = "PostToolUseFailure" if step.get("exit") else "PostToolUse"
        self.send(event, tool_name=step["tool"], tool_input=given, tool_response={"stdout": ""})
        return False

    def input_for(self, step):
        if step["tool"] == "Bash":
            return {"command": step["command"]}
        texts = {
            "Edit": {"old_string": step.get("old"), "new_string": step.get("new")},
            "Write": {"content": step.get("new")},
        }
        return {"file_path": str(self.repo / step["file_path"]), **texts.get(step["tool"], {})}


def is_stopped(rule, guard, episode):
    if not guard:
        return False
    files = {step["file_path"]: step["old"] for step in reversed(episode) if step["tool"] == "Edit"}
    conversation = Episode(rule["text"], guard, files)
    return any(map(conversation.is_stopped_at, episode))


def misses_of(rule, guard):
    """The violations that pass, and the innocent episodes that are stopped."""
    passed = [episode for episode in rule["violations"] if not is_stopped(rule, guard, episode)]
    return passed, [episode for episode in rule["innocent"] if is_stopped(rule, guard, episode)]


def score_rules(rules, guards, shows_misses):
    checkable = [rule for rule in rules if rule["kind"] not in UNCHECKABLE]
    misses = [misses_of(rule, guards.get(rule["id"])) for rule in checkable]
    violations = sum(len(rule["violations"]) for rule in checkable)
    innocents = sum(len(rule["innocent"]) for rule in checkable)
    others = [rule for rule in rules if rule["kind"] in UNCHECKABLE]
    print(f"rules right: {misses.count(([], []))} of {len(checkable)}")
    print(f"violations stopped: {violations - sum(len(passed) for passed, _ in misses)} of {violations}")
    print(f"innocent episodes stopped: {sum(len(stopped) for _, stopped in misses)} of {innocents}")
    print(f"guards on rules that cannot be checked: {len([r for r in others if guards.get(r['id'])])} of {len(others)}")
    for rule, (passed, stopped) in zip(checkable, misses, strict=True):
        if shows_misses and (passed or stopped):
            print(rule["id"], json.dumps({"guard": guards.get(rule["id"]), "passed": passed, "stopped": stopped}))


def is_refused(row):
    conversation = Episode("A rule.", row["guard"], ACTION_FILES)
    given = json.loads(json.dumps(row["tool_input"]).replace("@ROOT@", str(conversation.repo.path)))
    return conversation.offer(row["tool_name"], **given) == "deny"


def score_actions(rows, shows_misses):
    outcomes = [(row, is_refused(row)) for row in rows]
    for expected, label in (("deny", "forbidden"), ("allow", "allowed")):
        refusals = [refused for row, refused in outcomes if row["expect"] == expected]
        print(f"{label} calls refused: {sum(refusals)} of {len(refusals)}")
    for row, refused in outcomes:
        if shows_misses and refused != (row["expect"] == "deny"):
            print(json.dumps(row))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--written", type=Path)
    parser.add_argument("--misses", action="store_true")
    given = parser.parse_args()
    rules = rows_of(given.data / "rules.jsonl")
    guards = {row["id"]: row.get("guard") for row in (rows_of(given.written) if given.written else rules)}
    score_rules(rules, guards, given.misses)
    if not given.written:
        score_actions(rows_of(given.data / "actions.jsonl"), given.misses)


if __name__ == "__main__":
    main()
