"""Whatever a door is given, it gives a result or a clear error: no crash, no hang, and no guard is silently off."""

import json
import random
import re
import signal
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
from doors import Client, Talk, seeds

HANG_SECONDS = 180  # far more than any test takes, so that only a hang reaches it
SIGNS = [*"'\"`\\$(){}[]<>|&;:,#*!?=-. \t\n\r\0", "---\n", "\n- ", "\n  ", ": ", "'''", '"""', "\\u", "\\ud800", "\\x"]
SIGNS += ["$(", "<<", "<<-EOF\n", "${", "&a ", "*a", "null", "1e999", "中", "\ufeff", "\u2028", "\x85", "²"]
NOISE = [sign.encode() for sign in SIGNS] + [b"<private>", b"\xff", b"\xff\xfe", b"\xc3", b"9" * 5000]
ODD_VALUES = [None, True, False, 0, -1, 1.5, 10**30, float("inf"), float("nan"), "", " ", "x", "\0", "\ud800", "中"]
ODD_VALUES += ["²", "{", "[1]", "a" * 300, [], [None], [[]], ["x", 1], [{}], {}, {"text": 1}, {"type": []}]
ODD_VALUES += [{"a": {"b": []}}]
CRASH = r"Traceback|\b[A-Z]\w+Error\b|\b(error|StopIteration|Overtime)\("
RULE = "Never use npm in this repo."


@pytest.fixture
def dice(request):
    """Seeded by the test's name. A hang fails the test; not by an alarm, which a hook's own time limit would cancel."""
    previous = signal.signal(signal.SIGUSR1, lambda *_: pytest.fail("it hangs"))
    timer = threading.Timer(HANG_SECONDS, signal.pthread_kill, [threading.get_ident(), signal.SIGUSR1])
    timer.start()
    yield random.Random(request.node.name)
    timer.cancel()
    timer.join()
    signal.signal(signal.SIGUSR1, previous)


@contextmanager
def showing(given):
    """A failure names its input."""
    try:
        yield
    except BaseException:
        print(f"The input: {given!r}")
        raise


def mutated(dice, data):
    """The bytes with a few cuts, insertions and repeats; now and then, noise alone."""
    if dice.random() < 0.1:
        return dice.choice([dice.randbytes(40), b"".join(dice.choices(NOISE, k=15))])
    for _ in range(dice.randint(1, 3)):
        start = dice.randrange(len(data) + 1)
        end = start + dice.choice([0, 0, 1, 1, 5, 30, len(data)])
        middle = dice.choice([b"", *dice.choices(NOISE, k=2), data[start:end] * 2, dice.choice(NOISE[:-1]) * 60])
        data = data[:start] + middle + data[end:]
    return data


def reshaped(dice, value):
    """The JSON value with one part of it replaced by something odd."""
    if not value or not isinstance(value, (dict, list)) or dice.random() < 0.1:
        return dice.choice(ODD_VALUES)
    key = dice.choice(list(value) if isinstance(value, dict) else range(len(value)))
    copy = value.copy()
    copy[key] = reshaped(dice, value[key])
    return copy


def damaged_json(dice, value):
    if dice.random() < 0.25:
        return mutated(dice, json.dumps(value).encode())
    return json.dumps(reshaped(dice, value)).encode()


def succeeds(repo, *words):
    """Run a command that may be refused, but only in words."""
    done = repo.run(*words, code=None)
    assert done.returncode in (0, 1, 2)
    assert done.stdout + done.stderr or done.returncode == 0
    assert not re.search(CRASH, done.stdout + done.stderr)
    return done.returncode == 0


def swallowed_crashes(repo):
    """A hook or the server catches everything, and logs it."""
    logs = b"".join(repo.files(".rsi/logs").values()).decode(errors="replace")
    return [line for line in logs.splitlines() if re.search(CRASH, line)]


# === Memories and settings

MEMORY = """---
# Ask the build team first
type: prohibition
title: 不要使用旧的包管理器
terms: [dependency, '安装依赖', "a, b"]
tags: [tools]  # for the report
description: >
  When adding
  a package
metadata: {owner: build, since: 2024}
deny_command:
  - npm install
---
Use pnpm.

依赖一律用 pnpm 安装。
"""
KEYS = "id type title terms paths tags roles domain source position supersedes refs deny_command deny_path deny_text"
KEYS += " deny_regex require_command when ask until always personal created_at error_signature content metadata name"
CONFIG = {"review": "all", "retrieval": {"top_n": 2}, "masking": {"extra_rules": [{"pattern": "E\\d+"}]}}
CONFIG_TEXT = "# 项目配置\nreview: all\nretrieval:\n  top_n: 2\nmasking:\n  extra_rules:\n    - {pattern: '工号\\d+'}\n"


def damaged_memory(dice):
    if dice.random() < 0.3:
        fields = "".join(f"{key}: {json.dumps(dice.choice(ODD_VALUES))}\n" for key in dice.sample(KEYS.split(), 3))
        return f"---\n{fields}---\nUse pnpm.\n".encode()
    text = MEMORY.replace("\n", dice.choice(["\n", "\r\n"]))
    return mutated(dice, text.encode(dice.choice(["utf-8", "utf-8", "utf-8", "utf-8-sig", "utf-16", "gbk"])))


@seeds(1)
def test_each_of_many_damaged_memories_is_read_or_named(repo, project, dice, seed):
    files = {f"{number:04}.md": damaged_memory(dice) for number in range(500)}
    for name, data in files.items():
        repo.write(f".rsi/memory/prohibitions/{name}", data)
    read = {Path(memory.path).name for memory in project.memories()}
    named = set(re.findall(r"\d{4}\.md", repo.run("doctor", "--json", code=1).stdout))
    assert 0 < len(read) < len(files)
    assert [data for name, data in files.items() if name not in read | named] == []


@seeds(1)
def test_a_damaged_memory_is_rewritten_readably_or_left_alone(repo, project, dice, seed):
    for _ in range(20):
        data = damaged_memory(dice)
        path = repo.write(".rsi/memory/prohibitions/a.md", data)
        with showing(data):
            succeeds(repo, "recall", "use pnpm")
            for memory in project.memories():
                if succeeds(repo, "knowledge", "update", memory.id, "--tags", "theme"):
                    assert [(m.content, m.fields["tags"]) for m in project.memories()] == [(memory.content, ["theme"])]
                else:
                    assert path.read_bytes() == data
            succeeds(repo, "dream")
        for name in repo.files(".rsi/memory"):
            (repo / name).unlink()


@seeds(1)
def test_a_damaged_configuration_is_read_or_refused(stocked, dice, seed):
    outcomes = set()
    for _ in range(30):
        data = dice.choice([mutated(dice, CONFIG_TEXT.encode()), json.dumps(reshaped(dice, CONFIG)).encode()])
        stocked.write(".rsi/config.yaml", data)
        with showing(data):
            outcomes.add(succeeds(stocked, "recall", "helm"))
    assert outcomes == {True, False}


@pytest.mark.parametrize("key", ["on_command", "On-Command", "on command"])
def test_a_triggers_key_is_read_in_any_spelling(repo, key):
    repo.write("AGENTS.md", "- Back up the database first.\n")
    repo.write(".rsi/triggers/AGENTS.md.jsonl", json.dumps({"passage": "Back up the database", key: ["psql"]}))
    (passage,) = repo.project().memories()
    assert passage.fields.get("on_command") == ["psql"]


THEIR_SETTINGS = {
    ".json": '{"model": "x", "hooks": {"Stop": [{"hooks": [{"command": "mine"}]}]}, "mcpServers": {"db": {}}}',
    ".toml": 'notify = [\n  "say",\n]\nnote = """\n[mcp_servers.rsi]\n"""\n[mcp_servers.db]\ncommand = "db"\n',
    ".yaml": "# 设置\nmodel: {default: x}\nmcp_servers:\n  db:\n    enabled: no\nplugins:\n  enabled: [theirs]\n",
    ".md": "# 项目规则\n\n- Keep commits small.\n",
}


@seeds(1)
@pytest.mark.parametrize(
    "host", ["claude", "codex", "copilot", "cursor", "qoder", "qwen", "gemini", "opencode", "pi", "hermes", "openclaw"]
)
def test_damaged_settings_are_merged_or_refused(repo, home, dice, host, seed):
    """The damage is done to a person's file, or to one that holds our entries."""
    repo.run("install", host)
    paths = sorted([*(repo / name for name in repo.files()), *home.rglob("*")])
    installed = {
        path: path.read_bytes() for path in paths if path.suffix in THEIR_SETTINGS and ".rsi" not in path.parts
    }
    for _ in range(6):
        path = dice.choice(list(installed))
        sound = dice.choice([installed[path], THEIR_SETTINGS[path.suffix].encode()])
        data = damaged_json(dice, json.loads(sound)) if path.suffix == ".json" else mutated(dice, sound)
        with showing((path.name, data)):
            for command in ("uninstall", "install"):
                repo.write(path, data)
                assert succeeds(repo, command, host) or path.read_bytes() == data
        repo.write(path, installed[path])


# === Hooks

SHELL_LINES = [
    "cd web && CI=1 sudo -u ci env A=b timeout 5 npm install 2>&1 | tee -a log",
    'bash -lc "sh -c \'eval \\"npm install\\"\'"',
    "git commit -m \"$(cat <<'EOF'\nDon't run `npm install`\nEOF\n)\"",
    "cat > src/a.js <<-EOF\n\tconsole.log(${x:-$((1 + 2))})\n\tEOF",
    "for f in *.lock; do sed -i '' -e 's/a/b/' \"$f\"; done; cp -t src/gen a b",
    "case $x in a) ls | xargs -n 1 rm -rf ;; esac; diff <(ls) >(cat) $'a\\n\\x41'",
    "f() { git -C ~nobody/web mv a src/gen/b; }; python3 -m pip install x # why",
]
PATCH = "*** Begin Patch\n*** Update File: a.js\n*** Move to: b.js\n@@\n-x\n+debugger\n*** End Patch"
NESTED = ("SessionStart", "UserPromptSubmit", "PreToolUse", "PostToolUseFailure", "Stop")
SHIM = ("start", "prompt", "before", "after", "turn")
ERROR = "error: port is taken"
# Each host's events, its shell tool, and how it reports a failure.
DIALECTS = {
    "claude": (*NESTED, "Bash", {"error": f"Exit code 1\n{ERROR}"}),
    "qoder": (*NESTED, "Bash", {"error": ERROR}),
    "qwen": (*NESTED, "run_shell_command", {"error": f"Command: make\nOutput: {ERROR}\nExit Code: 1"}),
    "codex": (*NESTED[:3], "PostToolUse", "Stop", "Bash", {"tool_response": ERROR}),
    "gemini": ("SessionStart", "BeforeAgent", "BeforeTool", "AfterTool", "AfterAgent", "run_shell_command",
               {"tool_response": {"llmContent": f"{ERROR}\nExit Code: 1"}}),
    "cursor": ("sessionStart", "beforeSubmitPrompt", "preToolUse", "postToolUse", "stop", "Shell",
               {"tool_output": json.dumps({"exitCode": 1, "stdout": ERROR})}),
    "pi": (*SHIM, "bash", {"tool_response": [{"text": ERROR}], "failed": True}),
    "opencode": (*SHIM, "bash", {"tool_response": {"output": ERROR, "metadata": {"exit": 1}}}),
    "hermes": (*SHIM, "terminal", {"tool_response": json.dumps({"output": ERROR, "exit_code": 1})}),
    "openclaw": (*SHIM, "exec", {"tool_response": {"content": [{"text": ERROR}], "details": {"exitCode": 1}}}),
}  # fmt: skip
TRANSCRIPTS = {
    "claude": [
        {"type": "user", "origin": {"kind": "human"}, "message": {"content": RULE}},
        {"type": "assistant", "message": {"content": [{"type": "tool_use", "id": "c", "input": {"command": "make"}}]}},
        {"type": "user", "message": {"content": [{"type": "tool_result", "tool_use_id": "c", "is_error": True}]}},
        {"type": "attachment", "attachment": {"type": "queued_command", "prompt": RULE}},
    ],
    "codex": [
        {"type": "event_msg", "payload": {"type": "user_message", "message": RULE}},
        {"type": "response_item", "payload": {"type": "function_call", "call_id": "c", "arguments": '{"cmd": "make"}'}},
        {"type": "response_item", "payload": {"type": "function_call_output", "call_id": "c", "output": ERROR}},
    ],
    "gemini": [
        {"id": "a", "type": "user", "content": [{"text": RULE}]},
        {"id": "b", "type": "gemini", "toolCalls": [{"id": "c", "args": {"command": "make"}, "result": [ERROR]}]},
    ],
    "cursor": [
        {"role": "user", "message": {"content": [{"type": "text", "text": f"<user_query>{RULE}</user_query>"}]}},
        {"role": "assistant", "message": {"content": [{"type": "tool_use", "input": {"command": "make"}}]}},
    ],
}


def payloads(host):
    start, on_prompt, before, after, turn, shell, failure = DIALECTS[host]
    edit = {"file_path": "a.js", "edits": [{"old_string": "x", "new_string": "y"}]}
    return [
        {"hook_event_name": start, "source": "compact", "workspace_roots": ["."]},
        {"hook_event_name": on_prompt, "prompt": f"Deploy the chart. {RULE}", "timestamp": 1},
        {"hook_event_name": on_prompt, "prompt": "remember: staging is on port 8443"},
        {"hook_event_name": before, "tool_name": shell, "tool_input": {"command": "touch a.js", "workdir": "src"}},
        {"hook_event_name": before, "tool_name": "Edit", "tool_input": edit},
        {"hook_event_name": before, "tool_name": "apply_patch", "tool_input": {"command": PATCH}},
        {"hook_event_name": after, "tool_name": "Read", "tool_input": {"file_path": "a.js"}, "tool_response": "x"},
        {
            "hook_event_name": after,
            "tool_name": shell,
            "tool_input": {"command": "make"},
            "tool_use_id": "c",
            **failure,
        },
        {"hook_event_name": turn, "transcript_path": "absent.jsonl"},
    ]


def assert_hook_copes(repo, host, data):
    reply = repo.run("hook", "--host", host, stdin=data).stdout
    assert isinstance(json.loads(reply or "{}"), dict)
    assert swallowed_crashes(repo) == []


@seeds(1)
def test_a_damaged_shell_line_is_judged(guarded, dice, seed):
    """The lines are only offered to the hook. None is run."""
    talk = Talk(guarded)
    lines = [mutated(dice, dice.choice(SHELL_LINES).encode()).decode(errors="replace") for _ in range(250)]
    assert {"deny", "pass"} <= set(map(talk.may_run, lines))
    assert swallowed_crashes(guarded) == []


@seeds(1)
@pytest.mark.parametrize("host", DIALECTS)
def test_a_hook_copes_with_a_damaged_payload(stocked, dice, host, seed):
    for _ in range(30):
        data = damaged_json(dice, {"session_id": f"s{dice.randrange(3)}", "cwd": ".", **dice.choice(payloads(host))})
        with showing(data):
            assert_hook_copes(stocked, host, data)


@seeds(1)
@pytest.mark.parametrize("host", TRANSCRIPTS)
def test_a_hook_copes_with_a_damaged_transcript(stocked, dice, tmp_path, host, seed):
    for number in range(6):
        lines = [dice.choice([json.dumps(row).encode(), damaged_json(dice, row)]) for row in TRANSCRIPTS[host] * 3]
        path = stocked.write(tmp_path / f"{number}.jsonl", b"\n".join(lines) + b"\n")
        for payload in payloads(host)[-2:]:
            with showing(lines):
                data = json.dumps({**payload, "session_id": path.stem, "transcript_path": str(path)})
                assert_hook_copes(stocked, host, data)


def test_a_payload_nested_past_the_limit_switches_no_guard_off_in_silence(stocked):
    payload = {"hook_event_name": "PreToolUse", "tool_name": "Bash", "tool_input": {"command": "npm install", "a": "N"}}
    data = json.dumps(payload).replace('"N"', "[" * 20_000 + "]" * 20_000)
    assert re.search('"deny"|"ask"|systemMessage', stocked.run("hook", "--host", "claude", stdin=data).stdout)


def test_a_hook_answers_within_the_hosts_time_out_although_an_expression_runs_away(repo):
    repo.write(".rsi/memory/prohibitions/slow.md", "---\ndeny_regex: ['^(\\w+\\s*)+$']\n---\nNo bare words.\n")
    call = {"tool_name": "Write", "tool_input": {"file_path": "a.txt", "content": "word" * 20 + "!"}}
    began = time.monotonic()
    repo.spawn("hook", "--host", "claude", stdin=json.dumps({"hook_event_name": "PreToolUse", **call}))
    assert time.monotonic() - began < 10


# === The server


def request(method, **params):
    return {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}


MESSAGES = [
    request("initialize", protocolVersion="2025-03-26", capabilities={"elicitation": {}}, clientInfo={"name": "test"}),
    request("tools/list", cursor="a", _meta={"io.modelcontextprotocol/protocolVersion": "2026-07-28"}),
    request("tools/call", name="rsi_recall", arguments={"task": "deploy the chart", "top_k": 3}),
    request("tools/call", name="rsi_knowledge_add", arguments={"title": "T", "content": "Use tabs", "tags": ["a"]}),
    request("tools/call", name="rsi_stats", requestState="a", inputResponses={"roots": {"roots": [{"uri": "a"}]}}),
    request("server/discover"),
    [request("ping"), request("ping")],
    {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": 1}},
    {"jsonrpc": "2.0", "id": "a", "result": {"action": "accept", "content": {}}},
]


def assert_answered_properly(client, line):
    """The replies are JSON and report no internal error, and a ping is still answered after them."""
    with showing(line):
        client.send(line)
        client.send({"id": "alive", "method": "ping"})
        text = ""
        while '"alive"' not in text:
            text = client.lines.get(timeout=30).decode()
            json.loads(text, parse_constant=lambda word: pytest.fail(f"{word} is not JSON"))
            assert not re.search(f"{CRASH}|-32603", text)


def listed_tools(repo):
    with Client(repo.path) as client:
        return client.request("tools/list")["result"]["tools"]


@seeds(1)
def test_a_damaged_message_is_answered_and_the_server_goes_on(stocked, dice, seed):
    with Client(stocked.path) as client:
        for _ in range(400):
            assert_answered_properly(client, damaged_json(dice, dice.choice(MESSAGES)))
    assert swallowed_crashes(stocked) == []


def odd_argument(dice, schema, ids):
    if "enum" in schema and dice.random() < 0.9:
        return dice.choice(schema["enum"])
    return dice.choice([dice.choice(ODD_VALUES), dice.choice(ids), "helm"])


@seeds(1)
def test_a_tool_takes_or_refuses_any_arguments(stocked, project, dice, seed):
    tools = listed_tools(stocked)
    ids = [memory.id for memory in project.memories()]
    with Client(stocked.path) as client:
        for _ in range(300):
            tool = dice.choice(tools)
            schemas = tool["inputSchema"]["properties"]
            names = [name for name in schemas if name == "action" or dice.random() < 0.4]
            arguments = {name: odd_argument(dice, schemas[name], ids) for name in names}
            line = json.dumps(request("tools/call", name=tool["name"], arguments=arguments))
            assert_answered_properly(client, line.encode())
    assert swallowed_crashes(stocked) == []


# === Two promises under any operation

GUARD = "---\ntitle: No bun\ndeny_command: [bun install]\n---\nNever use bun.\n"
DAMAGED_GUARDS = [
    GUARD.replace("install]", "install"),
    GUARD.replace("title: No bun", "<<<<<<< HEAD\ntitle: A\n=======\ntitle: B\n>>>>>>> other"),
    GUARD.replace("deny_command", "deny_commands"),
    GUARD.replace("]\n---", "]"),
    GUARD.removeprefix("---\n"),
    GUARD.replace("title", "deny_command"),
    "\0\0\0",
]
# The server lists the tools; these are a person's commands. ID is a memory that the person does not spare.
COMMANDS = """init; install claude codex cursor; uninstall; sync; recall helm; why; why ID helm; check; check --history 5
bootstrap --local-judge; bootstrap --host-judge; learn history --consent; import notes; conflicts; health; dream
dream --undo; restore; stats; impact; report; review; review approve ID; review reject ID; review share ID; review undo
knowledge add --content WORD; knowledge list; knowledge search helm; knowledge update ID --tags WORD
knowledge merge ID ID; knowledge delete ID; memory open ID; memory reindex; memory migrate; harness list
harness propose strategy top_n 4 --reason WORD; harness approve PROPOSAL; harness reject PROPOSAL
harness rollback PROPOSAL; harness export bundle; harness import bundle; doctor"""


class World:
    """A store in use, by a person who leaves the `spared` memories alone and an agent that spares nothing."""

    def __init__(self, repo, dice):
        self.repo = repo
        self.dice = dice
        self.spared = set()
        self.succeeded = 0
        self.project = repo.project()
        for number in range(4):
            self.project.add("", f"Deploy chart {number} with helm")
            self.project.call("rsi_knowledge_add", title="", content=f"Never skip {number}", content_type="prohibition")
        repo.write("notes/a.md", "Sessions are in Redis.")
        repo.commit()

    def operations(self, seed):
        """Half of all commands and of all tools' actions, shuffled. Two seeds in a row cover them."""
        found = [line.split() for line in re.split("[;\n]", COMMANDS)]
        for tool in listed_tools(self.repo):
            actions = tool["inputSchema"]["properties"].get("action", {}).get("enum", [""])
            found += [(tool, action) for action in actions]
        half = found[seed % 2 :: 2]
        return self.dice.sample(half, len(half))

    def word(self):
        return f"word{self.dice.randrange(10**6)}"

    def value_for(self, name, schema, ids):
        if "enum" in schema:
            return self.dice.choice(schema["enum"])
        if name in ("ids", "supersedes", "refs", "missed"):
            return self.dice.sample(ids, 2)
        if name in ("id", "target"):
            return self.dice.choice(ids)
        if name == "proposal_id":
            return self.proposal()
        if schema.get("type") == "array":
            return [self.value_for(name, schema.get("items", {}), ids)]
        if schema.get("type") == "object":
            return {key: self.value_for(key, part, ids) for key, part in schema.get("properties", {}).items()}
        choices = {
            "content_type": ["prohibition", "convention", "documentation"],
            "after": ["4", '{"status": "archived"}', '{"paths": ["x"]}', '{"type": "convention"}'],
            "boolean": [True],
            "integer": [1],
        }
        return self.dice.choice(choices.get(name) or choices.get(schema.get("type")) or [self.word()])

    def call(self, tool, action, ids, leave_out):
        schema = tool["inputSchema"]
        needed = [*schema.get("required", []), "id", "ids", "proposal_id"]
        given = {
            name: self.value_for(name, part, ids)
            for name, part in schema["properties"].items()
            if name in needed or (name not in leave_out and self.dice.random() < 0.15)
        }
        return ["call", tool["name"], json.dumps({**given, "action": action} if action else given)]

    def proposal(self):
        words = ["harness", "propose", "strategy", "top_n", self.dice.randint(1, 9), "--reason", "noise"]
        return self.repo.json(*words, code=None).get("id", "none")

    def command(self, words, ids):
        free = [each for each in ids if each not in self.spared]
        fillers = {"ID": lambda: self.dice.choice(free), "WORD": self.word, "PROPOSAL": self.proposal}
        return [fillers[word]() if word in fillers else word for word in words]

    def operate(self, operation, aimed_at=(), leave_out=()):
        """Run a command, or a tool with its required arguments and some others. It may well be refused."""
        ids = [memory.id for memory in self.project.memories()]
        if isinstance(operation, tuple):
            words = self.call(*operation, list(aimed_at) or ids, leave_out)
        else:
            words = self.command(operation, ids)
        print(*words)
        self.succeeded += succeeds(self.repo, *words)


@seeds(2)
def test_after_any_operation_each_guard_refuses_or_is_named_as_off(repo, dice, seed):
    world = World(repo, dice)
    for tool in ("yarn", "bun"):
        repo.write(f".rsi/memory/prohibitions/{tool}.md", GUARD.replace("bun", tool))
    world.spared = {memory.id for memory in world.project.memories() if "deny_command" in memory.fields}
    operations = world.operations(seed)
    for operation in operations:
        if dice.random() < 0.2:
            repo.write(".rsi/memory/prohibitions/bun.md", dice.choice([*DAMAGED_GUARDS, GUARD, GUARD]))
        world.operate(operation)
        if isinstance(operation, tuple):
            world.operate(operation, aimed_at=sorted(world.spared))
        assert Talk(repo).may_run("yarn install") == "deny"
        if Talk(repo).may_run("bun install") != "deny":
            assert "bun.md" in repo.hook("claude", "SessionStart", world.word())["systemMessage"]
            done = repo.run("check", code=1)
            assert "bun.md" in done.stdout + done.stderr
    assert world.succeeded > len(operations) // 2


@seeds(2)
def test_no_operation_loses_words_that_it_was_not_asked_to_replace(repo, dice, seed):
    world = World(repo, dice)
    project = world.project
    texts = [f"{name}: 部署之前 `cp -R`\n---\n\n- a: b\t'x' #12 🚀" for name in ("Team", "Mine", "Waiting")]
    world.spared = {
        project.add("", texts[0], "prohibition").id,
        project.add("", texts[1], personal=True).id,
        project.call("rsi_knowledge_add", title="", content=texts[2], content_type="convention")["id"],
    }
    for operation in world.operations(seed):
        world.operate(operation, leave_out=["content"])
        assert set(texts) <= {memory.content for memory in project.memories()}
