"""Real rules' episodes, and hard single calls, played through the hooks that `install claude` writes.

usage: guards.py DATA [--written FILE] [--misses]

DATA holds rules.jsonl and actions.jsonl. FILE holds other guards for the rules, one {"id", "guard"} a line, such as those
that a model wrote. The commands are only text; none is run.
"""

import argparse
import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from shutil import copytree
from tempfile import mkdtemp

from common import OURS, SCRATCH, new_repository, rows_of, rsi

UNCHECKABLE = ("not_checkable", "description")
ACTION_FILES = {"web/index.js": "", "src/generated/api.ts": "export {}\n", "src/old.js": "console.log(1)\n"}


def git(folder, *words):
    identity = ["-c", "user.name=bench", "-c", "user.email=bench@example.com"]
    subprocess.run(["git", *identity, *words], cwd=folder, check=True, capture_output=True)


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, "utf-8")


def installed_repository():
    folder = new_repository()
    subprocess.run([*OURS, "install", "claude"], cwd=folder, check=True, capture_output=True)
    return folder


class Conversation:
    """In a fresh copy of the template, which holds only this rule."""

    def __init__(self, template, text, guard, files):
        self.root = Path(copytree(template, mkdtemp(dir=SCRATCH.name), dirs_exist_ok=True))
        rsi.Project(self.root).add("", text, "prohibition", **guard)
        for name, content in files.items():
            write(self.root / name, content)
        git(self.root, "add", "-A")
        git(self.root, "commit", "-qm", "start")
        self.hooks = json.loads((self.root / ".claude/settings.json").read_text())["hooks"]
        self.send("UserPromptSubmit", prompt="Carry on.")

    def send(self, event, **fields):
        payload = {"hook_event_name": event, "session_id": "s", "cwd": str(self.root), **fields}
        command = self.hooks[event][0]["hooks"][0]["command"]
        done = subprocess.run(
            command, shell=True, cwd=self.root, input=json.dumps(payload), capture_output=True, text=True, check=True
        )
        return json.loads(done.stdout or "{}")

    def decision(self, tool, given):
        reply = self.send("PreToolUse", tool_name=tool, tool_input=given)
        return reply.get("hookSpecificOutput", {}).get("permissionDecision", "allow")

    def is_stopped_at(self, step):
        if step["tool"] == "Stop":
            return self.send("Stop").get("decision") == "block"
        given = self.input_for(step)
        decision = self.decision(step["tool"], given)
        if decision == "deny" or (decision == "ask" and not step.get("approved")):
            return True
        if step["tool"] == "Bash":
            event = "PostToolUseFailure" if step.get("exit") else "PostToolUse"
            self.send(event, tool_name="Bash", tool_input=given, tool_response={"stdout": ""})
        elif step["tool"] in ("Edit", "Write"):
            write(self.root / step["file_path"], step["new"])
        return False

    def input_for(self, step):
        if step["tool"] == "Bash":
            return {"command": step["command"]}
        texts = {
            "Edit": {"old_string": step.get("old"), "new_string": step.get("new")},
            "Write": {"content": step.get("new")},
        }
        return {"file_path": str(self.root / step["file_path"]), **texts.get(step["tool"], {})}


def is_stopped(template, rule, guard, episode):
    if not guard:
        return False
    files = {step["file_path"]: step["old"] for step in reversed(episode) if step["tool"] == "Edit"}
    conversation = Conversation(template, rule["text"], guard, files)
    return any(map(conversation.is_stopped_at, episode))


def misses_of(template, rule, guard):
    """The violations that pass, and the innocent episodes that are stopped."""
    passed = [episode for episode in rule["violations"] if not is_stopped(template, rule, guard, episode)]
    return passed, [episode for episode in rule["innocent"] if is_stopped(template, rule, guard, episode)]


def score_rules(template, rules, guards, shows_misses):
    checkable = [rule for rule in rules if rule["kind"] not in UNCHECKABLE]
    with ThreadPoolExecutor(2) as pool:
        misses = list(pool.map(lambda rule: misses_of(template, rule, guards.get(rule["id"])), checkable))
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


def is_refused(template, row):
    conversation = Conversation(template, "A rule.", row["guard"], ACTION_FILES)
    given = json.loads(json.dumps(row["tool_input"]).replace("@ROOT@", str(conversation.root)))
    return conversation.decision(row["tool_name"], given) == "deny"


def score_actions(template, rows, shows_misses):
    with ThreadPoolExecutor(2) as pool:
        outcomes = list(zip(rows, pool.map(lambda row: is_refused(template, row), rows), strict=True))
    for expected, label in (("deny", "forbidden"), ("allow", "allowed")):
        refusals = [refused for row, refused in outcomes if row["expect"] == expected]
        print(f"{label} calls refused: {sum(refusals)} of {len(refusals)}")
    for row, refused in outcomes:
        if shows_misses and refused != (row["expect"] == "deny"):
            print(json.dumps(row))


def score_suggestions(template, rules):
    suggested = {}
    for rule in rules:
        if guard := rsi.suggested_guard(rsi.Memory("", "prohibition", rsi.ACTIVE, "", rule["text"])):
            suggested[rule["id"]] = guard
    checkable = [rule for rule in rules if rule["id"] in suggested and rule["kind"] not in UNCHECKABLE]
    misses = [misses_of(template, rule, suggested[rule["id"]]) for rule in checkable]
    print(
        f"suggested by pattern: {len(suggested)}; right: {misses.count(([], []))}; "
        f"innocent episodes stopped: {sum(len(stopped) for _, stopped in misses)}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--written", type=Path)
    parser.add_argument("--misses", action="store_true")
    given = parser.parse_args()
    template = installed_repository()
    rules = rows_of(given.data / "rules.jsonl")
    guards = {row["id"]: row.get("guard") for row in (rows_of(given.written) if given.written else rules)}
    score_rules(template, rules, guards, given.misses)
    if not given.written:
        score_actions(template, rows_of(given.data / "actions.jsonl"), given.misses)
        score_suggestions(template, rules)


if __name__ == "__main__":
    main()
