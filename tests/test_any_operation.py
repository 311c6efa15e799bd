"""Two promises under any operation: a guard is on or named as off, and what was "saved" is there, whole.

The operations and their arguments are drawn from the declarations, so a new one is tried without being listed here.
"""

import json
import random

import pytest
from helpers import context, lines_of
from seeded import attempt, run, seeds
from test_telling import DAMAGED, GUARD

import rsi

NOT_DRAWN = ("wipe", "doctor")  # one is meant to take all away, and the other only starts processes
WORDS = ["deploy", "the", "Helm", "chart", "部署", "之前", "`cp -R`", "naïve", "#12", "a: b", "'x'", '"y"', "\\n", "🚀"]
JOINTS = [" ", " ", " ", ", ", ". ", "\n", "\n\n", "\n- ", "\n---\n", "\t"]
LENGTHS = [20, 20, 200, 1400, 1600, 4100, 19_000, 21_000]  # on both sides of each limit


def every_operation():
    """Each as the words that start it, and its declaration. A tool is run as an agent, and a command as a person."""
    doors = [(["call", name], tool) for name, tool in rsi.TOOLS.items()]
    doors += [(name.split(), command.operation) for name, command in rsi.COMMANDS.items() if name not in NOT_DRAWN]
    for words, operation in doors:
        if operation and operation.actions:
            for name, action in operation.actions.items():
                yield words, name, [*operation.arguments, *action.arguments]
        elif operation:
            yield words, "", operation.arguments


class World:
    """A store in use, by a person who leaves the `spared` memories alone and an agent that spares nothing."""

    def __init__(self, repo, seed):
        self.repo = repo
        self.dice = random.Random(seed)
        self.count = 0
        self.spared = set()
        self.succeeded = 0
        project = repo.project()
        for number in range(4):
            project.add("", f"Deploy chart {number} with helm")
            project.call("rsi_knowledge_add", title="", content=f"Never skip step {number}", content_type="prohibition")
        repo.write("notes/a.md", "Sessions are in Redis.")
        repo.commit()

    def fresh(self, word):
        self.count += 1
        return f"{word}{self.count}"

    def text(self, length=20):
        text = self.fresh("Note")
        while len(text) < length:
            text += self.dice.choice(JOINTS) + self.dice.choice(WORDS)
        return f"{text} {self.fresh('end')}"

    def value_for(self, argument, ids):
        dice = self.dice
        if isinstance(argument, rsi.Choice):
            return dice.choice(list(argument.choices))
        if isinstance(argument, rsi.Flag):
            return True
        if isinstance(argument, rsi.Number):
            return argument.least
        if isinstance(argument, rsi.JsonValue):
            return dice.choice(["4", '{"status": "archived"}', '{"paths": ["x"]}', '{"type": "convention"}'])
        if isinstance(argument, rsi.JsonObjects):
            return json.dumps([{"kind": "pattern", "content": self.text()}])
        if isinstance(argument, rsi.JsonObject):
            return json.dumps({part: self.text() for part in rsi.LESSON_PARTS})
        return self.text_for(argument.name, ids)

    def text_for(self, name, ids):
        if name in ("ids", "supersedes", "refs", "missed"):
            return ",".join(self.dice.sample(ids, 2))
        if name in ("id", "keep_id", "target"):
            return self.dice.choice(ids)
        workspace = rsi.Workspace(str(self.repo.path))
        choices = {
            "proposal_id": [p.id for p in rsi.load_proposals(workspace).values() if p.target_ref in ids],
            "conflict_id": [
                key for key, row in workspace.load(rsi.CONFLICTS_FILE).items() if row.get("item_id") in ids
            ],
            "feedback_token": [rsi.NO_STORE_TOKEN],
            "content_type": ["prohibition", "convention", "documentation"],
            "type": ["prohibition", "skill"],
            "hosts": ["claude", "codex", "cursor"],
            "path": [str(self.repo / "notes")],
            "out": [str(self.repo / "out.html")],
            "out_dir": [str(self.repo / "bundle")],
        }
        return self.dice.choice(choices.get(name) or [self.fresh("word")])

    def operate(self, words, action, arguments, aimed_at=()):
        """Run an operation with its required arguments and some others. It may well be refused."""
        is_agent = words[0] == "call"
        ids = [memory.id for memory in self.repo.project().memories() if is_agent or memory.id not in self.spared]
        chosen = [a for a in arguments if a.required or a.name in ("id", "out_dir") or self.dice.random() < 0.15]
        given = {argument.name: self.value_for(argument, list(aimed_at) or ids) for argument in chosen}
        if action:
            given["action"] = action
        if is_agent:
            flags = [json.dumps(given)]
        else:
            flags = [
                f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}") for name, value in given.items()
            ]
        code, _ = attempt(self.repo, *words, *flags)
        print(code, *words, *flags)
        self.succeeded += code == 0

    def hook(self, event, **payload):
        payload = {"hook_event_name": event, "session_id": self.fresh("s"), "cwd": str(self.repo.path), **payload}
        return json.loads(rsi.answer_hook("claude", json.dumps(payload).encode()) or "{}")


def shuffled_operations(world, seed):
    """Half of all; two seeds in a row cover them."""
    operations = list(every_operation())[seed % 2 :: 2]
    world.dice.shuffle(operations)
    return operations


# ---- A guard is on, or the user knows that it is off ------------------------------------------------------------------


@seeds(4)
def test_after_any_operation_each_guard_refuses_or_is_named_as_off(repo, seed):
    world = World(repo, seed)
    guards = {tool: GUARD.replace("npm", tool) for tool in ("yarn", "bun")}
    for tool, text in guards.items():
        repo.write(f".rsi/memory/prohibitions/{tool}.md", text)
    world.spared = {memory.id for memory in repo.project().memories() if memory.guards}
    damages = [text for text in DAMAGED.values() if len(text) < 1000 and "type:" not in text]
    operations = shuffled_operations(world, seed)
    for operation in operations:
        if world.dice.random() < 0.2:
            text = world.dice.choice([*damages, GUARD, GUARD]).replace("npm", "bun")
            repo.write(".rsi/memory/prohibitions/bun.md", text)
        world.operate(*operation)
        if operation[0][0] == "call":
            world.operate(*operation, aimed_at=sorted(world.spared))
        for tool in guards:
            reply = world.hook("PreToolUse", tool_name="Bash", tool_input={"command": f"{tool} install"})
            if "permissionDecision" not in str(reply):
                assert tool == "bun"
                assert "bun.md" in world.hook("SessionStart")["systemMessage"]
                code, printed = attempt(repo, "check")
                assert code == 1
                assert "bun.md" in printed
    assert world.succeeded > len(operations) // 2


# ---- "Saved" means saved, whole ---------------------------------------------------------------------------------------


def succeeds(world, *words):
    return attempt(world.repo, *words)[0] == 0


def calls(world, tool, **arguments):
    return succeeds(world, "call", tool, json.dumps(arguments))


def a_note(world):
    return world.repo.project().add("", world.text(), "documentation").id


def through_the_library(world, text):
    try:
        return bool(world.repo.project().add("", text))
    except rsi.Error:
        return False


def through_a_proposal(world, text):
    after = json.dumps({"content": text})
    words = ["harness", "propose", "knowledge", a_note(world), after, "--reason", "clearer", "--json"]
    code, printed = attempt(world.repo, *words)
    return code == 0 and succeeds(world, "harness", "approve", json.loads(printed)["proposal_id"])


def through_a_lesson(world, text):
    lesson = {"error_signature": world.fresh("E"), "wrong_action": "Retried", "correct_fix": text}
    return calls(world, "rsi_learn", action="teach_record", lesson=lesson)


def through_a_graph(world, text):
    path = world.repo.write("graph.jsonl", lines_of({"name": world.fresh("Thing"), "observations": [text]}))
    return succeeds(world, "import", str(path))


# Each way in for new words, and whether it said that they were saved.
WAYS_IN = {
    "a flag": lambda world, text: succeeds(world, "knowledge", "add", f"--content={text}"),
    "a file": lambda world, text: succeeds(world, "knowledge", "add", f"--file={world.repo.write('a.txt', text)}"),
    "the library": through_the_library,
    "a tool": lambda world, text: calls(world, "rsi_knowledge_add", title="", content=text),
    "an edit": lambda world, text: succeeds(world, "knowledge", "update", a_note(world), f"--content={text}"),
    "an agent's edit": lambda world, text: calls(world, "rsi_knowledge_update", id=a_note(world), content=text),
    "a merge": lambda world, text: succeeds(
        world, "knowledge", "merge", a_note(world), a_note(world), f"--content={text}"
    ),
    "a prompt": lambda world, text: "is saved" in context(world.hook("UserPromptSubmit", prompt=f"remember: {text}")),
    "feedback": lambda world, text: calls(
        world, "rsi_feedback", feedback_token=rsi.NO_STORE_TOKEN, action="rejected", comment=text
    ),
    "a lesson": through_a_lesson,
    "a pattern": lambda world, text: calls(
        world, "rsi_learn", action="extract", items=[{"kind": "pattern", "content": text}]
    ),
    "a proposal": through_a_proposal,
    "an import": lambda world, text: succeeds(world, "import", str(world.repo.write("note.md", text))),
    "a graph": through_a_graph,
}


def is_held(repo, text):
    return any(text in memory.content for memory in repo.project().memories())


@seeds(1)
@pytest.mark.parametrize("way", WAYS_IN)
def test_words_of_any_length_are_saved_whole_or_said_not_to_be(repo, way, seed):
    world = World(repo, f"{way} {seed}")
    outcomes = set()
    for length in LENGTHS:
        text = world.text(length)
        if way == "a rule file":  # there a line is a rule
            text = " ".join(text.split())
        saved = WAYS_IN[way](world, text)
        assert is_held(repo, text) == saved, length
        outcomes.add(saved)
    assert outcomes == {True, False}


@seeds(1)
@pytest.mark.parametrize("way", WAYS_IN)
def test_words_that_differ_in_one_name_are_no_duplicates(repo, way, seed):
    world = World(repo, f"{way} {seed}")
    opening = " ".join(world.text(200).split())
    for name in ("`userId`", "`UserId`", "`user_id`"):
        assert WAYS_IN[way](world, f"{opening}, and call it {name}")
        run(repo, "dream")
    held = [memory.content for memory in repo.project().memories() if memory.text("retired") != "merge"]
    for name in ("`userId`", "`UserId`", "`user_id`"):
        assert any(f"{opening}, and call it {name}" in content for content in held), name


@seeds(4)
def test_no_operation_loses_words_that_it_was_not_asked_to_replace(repo, seed):
    world = World(repo, seed)
    texts = [world.text(200) for _ in range(3)]
    project = repo.project()
    world.spared = {
        project.add("", texts[0], "prohibition").id,
        project.add("", texts[1], personal=True).id,
        project.call("rsi_knowledge_add", title="", content=texts[2], content_type="convention")["id"],
    }
    for words, action, arguments in shuffled_operations(world, seed):
        world.operate(
            words, action, [argument for argument in arguments if argument.name != "content" or argument.required]
        )
        assert [text for text in texts if not is_held(repo, text)] == []
