"""Whatever a parser is given, it gives a result or an rsi.Error: no other exception, and no hang."""

import json
import random
import signal
from contextlib import contextmanager, suppress

import pytest
from helpers import RULE, claude_turn, lines_of
from seeded import SAVINGS, attempt, seeds
from test_hosts import HOSTS, TRANSCRIPTS
from test_keeping_memories import CLEAN_CONFIG, CLEAN_MEMORY, PROSE, front_matter
from test_keeping_settings import path_of, read_json, settings_files, their_text

import rsi

HANG_SECONDS = 120  # hundreds of times what a test takes, so that only a hang reaches it
SIGNS = [*"'\"`\\$(){}[]<>|&;:,#*!?=-. \t\n\r\0", "---\n", "\n- ", "\n  ", ": ", "'''", '"""', "\\u", "\\ud800", "\\x"]
SIGNS += [
    "$(",
    "<<",
    "<<-EOF\n",
    "${",
    "&a ",
    "*a",
    "null",
    "1e999",
    "中",
    "\ufeff",
    "\u2028",
    "\x85",
    "²",
    "<private>",
]
NOISE = [sign.encode() for sign in SIGNS] + [b"\xff", b"\xff\xfe", b"\xc3", b"9" * 5000]
ODD_VALUES = [
    None,
    True,
    False,
    0,
    -1,
    1.5,
    10**30,
    float("inf"),
    float("nan"),
    "",
    " ",
    "x",
    "\0",
    "\ud800",
    "中",
    "²",
]
ODD_VALUES += ["{", "[1]", "a" * 300, [], [None], [[]], ["x", 1], [{}], {}, {"text": 1}, {"type": []}, {"a": {"b": []}}]


@pytest.fixture
def dice(request, repo, monkeypatch):
    """Seeded by the test's name. The test runs in its repository, and a hang fails it."""
    monkeypatch.chdir(repo.path)
    previous = signal.signal(signal.SIGALRM, lambda *_: pytest.fail("it hangs"))
    signal.alarm(HANG_SECONDS)
    yield random.Random(request.node.name)
    signal.alarm(0)
    signal.signal(signal.SIGALRM, previous)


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
        middle = dice.choice(
            [b"", dice.choice(NOISE), dice.choice(NOISE), data[start:end] * 2, dice.choice(NOISE[:-1]) * 60]
        )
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


def assert_ends_in_words(repo, *words):
    code, printed = attempt(repo, *words)
    assert code in (0, 1)
    assert printed or code == 0
    assert "Traceback" not in printed


def assert_no_fault_was_swallowed(repo):
    log = repo / ".rsi/logs/errors.jsonl"
    messages = [json.loads(line)["message"] for line in log.read_bytes().splitlines()] if log.exists() else []
    assert [message for message in messages if not message.startswith("Error(")] == []


# ---- Front matter -----------------------------------------------------------------------------------------------------

KNOWN_KEYS = ["id", "type", "title", "terms", "paths", "tags", "roles", "domain", "source", "position", "supersedes"]
KNOWN_KEYS += ["refs", "deny_command", "deny_path", "deny_text", "personal", "seen", "cites", "passage", "created_at"]
KNOWN_KEYS += ["nominated_at", "review", "retired", "error_signature", "content", "metadata", "name"]


def damaged_memory(dice):
    if dice.random() < 0.3:
        fields = "".join(f"{key}: {json.dumps(dice.choice(ODD_VALUES))}\n" for key in dice.sample(KNOWN_KEYS, 3))
        return f"---\n{fields}---\nUse pnpm.\n".encode()
    text = dice.choice([CLEAN_MEMORY, front_matter(dice, []) + "Use pnpm.\n" + dice.choice(PROSE)])
    return mutated(dice, dice.choice([text.encode(), dice.choice(SAVINGS).encode(text)]))


@seeds(1)
def test_front_matter_is_read_or_refused(dice, seed):
    outcomes = set()
    for _ in range(1000):
        data = damaged_memory(dice)
        with showing(data):
            try:
                outcomes.add(type(rsi.parse_memory("memory/conventions/a.md", rsi.decode(data))))
            except rsi.Error:
                outcomes.add(rsi.Error)
    assert outcomes == {rsi.Memory, rsi.Error}


@seeds(1)
def test_a_damaged_memory_is_rewritten_readably_or_left_alone(repo, project, dice, seed):
    for _ in range(40):
        data = damaged_memory(dice)
        path = repo.write(".rsi/memory/prohibitions/a.md", data)
        with showing(data):
            assert_ends_in_words(repo, "recall", "use pnpm")
            for memory in project.memories():
                code, _ = attempt(repo, "knowledge", "update", memory.id, "--tags", "theme")
                if code == 0:
                    assert [(m.content, m.texts("tags")) for m in project.memories()] == [(memory.content, ["theme"])]
                else:
                    assert path.read_bytes() == data
            assert_ends_in_words(repo, "dream")
        for name in repo.files(".rsi/memory"):
            (repo / name).unlink()


def damaged_configuration(dice):
    if dice.random() < 0.5:
        return mutated(dice, CLEAN_CONFIG.encode())
    return json.dumps(reshaped(dice, rsi.parse_yaml(CLEAN_CONFIG, "config.yaml"))).encode()


@seeds(1)
def test_a_damaged_configuration_is_read_or_refused(repo, project, dice, seed):
    project.add("Helm", "Deploy with helm")
    for _ in range(60):
        data = damaged_configuration(dice)
        repo.write(".rsi/config.yaml", data)
        with showing(data):
            assert_ends_in_words(repo, "recall", "helm")


# ---- Settings ---------------------------------------------------------------------------------------------------------


def damaged_settings(dice, name, data):
    if name.endswith(".json") and dice.random() < 0.6:
        return json.dumps(reshaped(dice, read_json(data.decode()))).encode()
    return mutated(dice, data)


@seeds(1)
@pytest.mark.parametrize("name", rsi.HOSTS)
def test_damaged_settings_are_merged_or_refused(repo, dice, name, seed):
    """The damage is done to a person's file, or to one that holds our entries."""
    host = rsi.HOSTS[name]
    attempt(repo, "install", name)
    paths = {file: path_of(repo, host, file) for file in [*settings_files(host), "AGENTS.md"]}
    installed = {file: path.read_bytes() for file, path in paths.items() if path.exists()}
    for _ in range(10):
        file = dice.choice(list(installed))
        data = damaged_settings(dice, file, dice.choice([installed[file], their_text(dice, host, file).encode()]))
        with showing((file, data)):
            for command in ("uninstall", "install"):
                repo.write(paths[file], data)
                assert_ends_in_words(repo, command, name)
        repo.write(paths[file], installed[file])


# ---- Shell lines ------------------------------------------------------------------------------------------------------

SHELL_LINES = [
    "cd web && CI=1 sudo -u ci env A=b timeout 5 npm install 2>&1 | tee -a log",
    'bash -lc "sh -c \'eval \\"npm install\\"\'"',
    "git commit -m \"$(cat <<'EOF'\nDon't run `npm install`\nEOF\n)\"",
    "cat > src/a.js <<-EOF\n\tconsole.log(${x:-$((1 + 2))})\n\tEOF",
    "for f in *.lock; do sed -i '' -e 's/a/b/' \"$f\"; done; cp -t src/gen a b",
    "case $x in a) ls | xargs -n 1 rm -rf ;; esac; diff <(ls) >(cat) $'a\\n\\x41'",
    "f() { git -C ~nobody/web mv a src/gen/b; }; python3 -m pip install x # why",
]


@seeds(1)
def test_a_shell_line_is_judged_or_refused(guarded, dice, seed):
    """The lines are only parsed. None is run."""
    store = rsi.open_store(rsi.Workspace(str(guarded.path)))
    guards = rsi.binding_guards(store.refresh()).values()
    verdicts = set()
    for _ in range(800):
        line = mutated(dice, dice.choice(SHELL_LINES).encode()).decode(errors="replace")
        with showing(line), suppress(rsi.Error):
            action = rsi.Action(store.workspace, line)
            verdicts.add(any(any(rsi.breaches_of(guard, action)) for guard in guards))
    assert verdicts == {True, False}


# ---- JSON-RPC ---------------------------------------------------------------------------------------------------------


def request(method, **params):
    return {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}


MESSAGES = [
    request("initialize", protocolVersion="2025-03-26", capabilities={"elicitation": {}}, clientInfo={"name": "test"}),
    request("tools/list", cursor="a", _meta={rsi.META + "protocolVersion": rsi.MODERN}),
    request("tools/call", name="rsi_recall", arguments={"task": "deploy the chart", "top_k": 3}),
    request("tools/call", name="rsi_knowledge_add", arguments={"title": "T", "content": "Use tabs", "tags": ["a"]}),
    request("tools/call", name="rsi_stats", requestState="a", inputResponses={"roots": {"roots": [{"uri": "a"}]}}),
    request("server/discover"),
    [request("ping"), request("ping")],
    {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": 1}},
    {"jsonrpc": "2.0", "id": "a", "result": {"action": "accept", "content": {}}},
]


def assert_answered_properly(server, replies, line):
    with showing(line):
        server.receive(line)
        for reply in replies:
            text = rsi.encode(rsi.to_json(reply)).decode()
            json.loads(text, parse_constant=lambda word: pytest.fail(f"{word} is not JSON"))
            assert '"code":"internal"' not in text.replace("\\", "").replace(" ", "")
            assert str(rsi.INTERNAL_ERROR) not in text
    replies.clear()


@seeds(1)
def test_a_damaged_message_is_answered_and_the_server_goes_on(stocked, dice, seed):
    replies = []
    server = rsi.Server(replies.append, str(stocked.path))
    for _ in range(400):
        assert_answered_properly(server, replies, damaged_json(dice, dice.choice(MESSAGES)))
    server.receive(json.dumps(request("ping")).encode())
    assert replies == [{"jsonrpc": "2.0", "id": 1, "result": {}}]


def odd_argument(dice, schema, identities):
    if "enum" in schema and dice.random() < 0.9:
        return dice.choice(schema["enum"])
    return dice.choice([dice.choice(ODD_VALUES), dice.choice(identities), "helm"])


@seeds(1)
def test_a_tool_takes_or_refuses_any_arguments(stocked, project, dice, seed):
    replies = []
    server = rsi.Server(replies.append, str(stocked.path))
    identities = [memory.id for memory in project.memories()]
    for _ in range(200):
        tool = dice.choice(rsi.tool_list())
        schemas = tool["inputSchema"]["properties"]
        names = [name for name in schemas if name == "action" or dice.random() < 0.4]
        arguments = {name: odd_argument(dice, schemas[name], identities) for name in names}
        line = json.dumps(request("tools/call", name=tool["name"], arguments=arguments)).encode()
        assert_answered_properly(server, replies, line)


# ---- Hooks and transcripts --------------------------------------------------------------------------------------------

PATCH = "*** Begin Patch\n*** Update File: a.js\n*** Move to: b.js\n@@\n-x\n+debugger\n*** End Patch"


def payloads(name):
    on_prompt, before, after, turn, shell, failure = HOSTS[name]
    edit = {"file_path": "a.js", "edits": [{"old_string": "x", "new_string": "y"}]}
    return [
        {"hook_event_name": next(iter(rsi.HOSTS[name].events)), "source": "compact", "workspace_roots": ["."]},
        {"hook_event_name": on_prompt, "prompt": f"Deploy the chart. {RULE}", "timestamp": 1},
        {"hook_event_name": on_prompt, "prompt": "remember: staging is on port 8443"},
        {"hook_event_name": before, "tool_name": shell, "tool_input": {"command": "touch a.js", "workdir": "src"}},
        {"hook_event_name": before, "tool_name": "Edit", "tool_input": edit},
        {"hook_event_name": before, "tool_name": "apply_patch", "tool_input": {"command": PATCH}},
        {"hook_event_name": after, "tool_name": shell, "tool_input": {"command": "make serve"}, **failure},
        {"hook_event_name": after, "tool_name": "Read", "tool_input": {"file_path": "a.js"}, "tool_response": "x"},
        {"hook_event_name": turn, "transcript_path": "absent.jsonl"},
    ]


def assert_hook_copes(repo, name, data):
    reply = rsi.answer_hook(name, data, str(repo.path))
    assert isinstance(json.loads(reply or "{}"), dict)
    assert_no_fault_was_swallowed(repo)


@seeds(1)
@pytest.mark.parametrize("name", HOSTS)
def test_a_hook_copes_with_a_damaged_payload(stocked, dice, name, seed):
    for _ in range(60):
        payload = {"session_id": f"s{dice.randrange(3)}", "cwd": ".", **dice.choice(payloads(name))}
        data = damaged_json(dice, payload)
        with showing(data):
            assert_hook_copes(stocked, name, data)


def transcript_rows(name):
    if name in TRANSCRIPTS:
        return TRANSCRIPTS[name]
    if name == "cursor":
        call = {"type": "tool_use", "name": "Shell", "input": {"command": "make db"}}
        return [
            {"role": "user", "message": {"content": [{"type": "text", "text": f"<user_query>{RULE}</user_query>"}]}},
            {"role": "assistant", "message": {"content": [call]}},
        ]
    turn = claude_turn(RULE, ("make db", "error: ENV is missing"), "ENV=test make db")
    queued = {
        "type": "attachment",
        "attachment": {"type": "queued_command", "prompt": RULE, "origin": {"kind": "human"}},
    }
    return [json.loads(line) for line in (turn + lines_of(queued)).splitlines()]


@seeds(1)
@pytest.mark.parametrize("name", [name for name in HOSTS if rsi.HOSTS[name].transcripts])
def test_a_hook_copes_with_a_damaged_transcript(stocked, dice, tmp_path, name, seed):
    for number in range(10):
        rows = transcript_rows(name) * 3
        lines = [dice.choice([json.dumps(row).encode(), damaged_json(dice, row)]) for row in rows]
        path = stocked.write(tmp_path / f"{number}.jsonl", b"\n".join(lines) + b"\n")
        payload = {"hook_event_name": HOSTS[name][3], "session_id": path.stem, "transcript_path": str(path)}
        with showing(lines):
            assert_hook_copes(stocked, name, json.dumps(payload).encode())
