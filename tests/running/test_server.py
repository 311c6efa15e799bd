"""The MCP server: framing, both eras of the protocol, roots and dialogs."""

import json
import subprocess

import pytest
from doors import RSI, Client, Repo, pending, tool_result, with_status

META = "io.modelcontextprotocol/"
TOOLS = {
    "rsi_recall",
    "rsi_explore",
    "rsi_feedback",
    "rsi_learn",
    "rsi_knowledge_add",
    "rsi_knowledge_search",
    "rsi_knowledge_delete",
    "rsi_knowledge_update",
    "rsi_knowledge_review",
    "rsi_conflicts",
    "rsi_memory_health",
    "rsi_memory",
    "rsi_review",
    "rsi_stats",
    "rsi_impact",
}


def modern(**capabilities):
    """What a client of the era without a handshake sends with each request."""
    return {f"{META}protocolVersion": "2026-07-28", f"{META}clientCapabilities": capabilities}


@pytest.fixture
def client(repo):
    with Client(repo.path) as client:
        yield client


def recalled(client, task):
    return json.dumps(client.call("rsi_recall", task=task), ensure_ascii=False)


def tools_of(client):
    return client.request("tools/list")["result"]["tools"]


def size_of(tools):
    return len(json.dumps({"tools": tools}, ensure_ascii=False, separators=(",", ":")))


def schemas_in(schema):
    yield schema
    for part in schema.get("properties", {}).values():
        yield from schemas_in(part)
    if "items" in schema:
        yield from schemas_in(schema["items"])


# The protocol


@pytest.mark.parametrize(
    ("asked", "given"), [("2024-11-05", "2024-11-05"), ("2025-06-18", "2025-06-18"), ("2026-07-28", "2025-11-25")]
)
def test_the_handshake_agrees_on_a_version_that_has_one(client, asked, given):
    assert client.initialize(asked)["protocolVersion"] == given


def test_a_modern_client_gets_the_compulsory_fields(client):
    for method in ("server/discover", "tools/list"):
        result = client.request(method, _meta=modern())["result"]
        assert {"resultType": "complete", "ttlMs": 0, "cacheScope": "private"}.items() <= result.items()
    reply = client.request("tools/call", name="rsi_recall", arguments={"task": "x"}, _meta=modern())
    assert reply["result"]["resultType"] == "complete"


def test_an_unknown_version_is_refused(client):
    assert client.request("tools/list", _meta={f"{META}protocolVersion": "2099-01-01"})["error"]["code"] == -32022


def test_starting_and_recalling_write_nothing_where_there_is_no_store(repo, client):
    client.initialize()
    tools_of(client)
    recalled(client, "anything")
    assert repo.files() == {}


def test_the_list_of_tools_is_whole_and_short(client):
    tools = tools_of(client)
    assert {tool["name"] for tool in tools} == TOOLS
    assert size_of(tools) <= 7500, "the list goes with every request"


def test_the_schemas_use_only_what_every_host_understands(client):
    for tool in tools_of(client):
        for schema in schemas_in(tool["inputSchema"]):
            assert schema.keys() <= {"type", "items", "enum", "description", "properties", "required"}
            assert ("items" in schema) == (schema["type"] == "array")


def test_each_tool_says_whether_it_reads_adds_or_changes(client):
    defaults = {"readOnlyHint": False, "destructiveHint": True, "openWorldHint": True}
    hints = {tool["name"]: defaults | tool.get("annotations", {}) for tool in tools_of(client)}
    writing = {name: hint for name, hint in hints.items() if not hint["readOnlyHint"]}
    adding = {name: hint for name, hint in writing.items() if not hint["destructiveHint"]}
    assert writing.keys().isdisjoint({"rsi_recall", "rsi_explore", "rsi_knowledge_search"})
    assert adding.keys() == {"rsi_knowledge_add", "rsi_feedback", "rsi_learn"}
    assert {hint["openWorldHint"] for hint in adding.values()} == {False}


def test_the_instructions_begin_with_recall_and_name_the_spoken_requests(client):
    instructions = client.initialize()["instructions"]
    assert "rsi_recall" in instructions[:250]
    for words in (
        "learn this project",
        "relearn",
        "重新学习",
        "quips",
        "生成状态栏文案",
        "第一次学这个项目",
        "--validate-quips",
    ):
        assert words in instructions


def test_a_notification_or_an_empty_line_gets_no_reply(client):
    client.send({"method": "notifications/unknown"})
    client.send(b"")
    client.send({"id": 0, "method": "ping"})
    assert client.receive() == {"jsonrpc": "2.0", "id": 0, "result": {}}


def test_a_wrong_request_is_answered_under_its_id(client):
    for message, identity, code in (
        ({"id": "a", "method": "nope"}, "a", -32601),
        ({"id": 1, "method": "tools/call", "params": {"name": "nope"}}, 1, -32602),
        ({"id": 2}, 2, -32600),
    ):
        client.send(message)
        reply = client.receive()
        assert reply["id"] == identity
        assert reply.get("error", {}).get("code") == code


def test_a_line_that_is_no_request_gets_an_error_and_the_server_goes_on(client):
    for line, codes in (
        (b'{"id": 5, "method": ', {-32700}),
        (b"[" * 100_000, {-32700}),
        (b'{"id": 7, "x": "' + b"x" * 17_000_000 + b'"}', {-32700, -32600}),
        (b'[{"id": 8, "method": "ping"}]', {-32600}),
        (b'{"id": 3, "method": "ping", "params": {"x": "\xff\xfe"}}', {-32700}),
        (b'{"id": 9, "method": "tools/call", "params": {"name": ' + b"[" * 600 + b"]" * 600 + b"}}", {-32600, -32602}),
    ):
        client.send(line)
        assert client.receive()["error"]["code"] in codes
    assert client.request("ping")["result"] == {}


def test_a_tool_that_fails_says_why_and_the_server_goes_on(repo, client):
    assert "unknown" in json.dumps(client.call("rsi_knowledge_delete", id="unknown"))
    repo.write(".rsi/memory", "a file where the folder belongs")
    assert client.call("rsi_knowledge_add", title="Ports", content="Staging is on 8443")["status"] == "error"
    assert client.request("ping")["result"] == {}


@pytest.mark.parametrize("encoding", ["cp1252", "gbk"])
def test_stdio_is_utf8_whatever_the_locale(repo, project, encoding):
    env = {"PYTHONIOENCODING": encoding, "PYTHONUTF8": "0"}
    heeding_variables = [word for word in RSI if word != "-IS"]
    with Client(repo.path, env=env, command=[*heeding_variables, "serve"]) as client:
        client.call("rsi_knowledge_add", title="Đường dẫn 配置", content="Đường dẫn 配置", content_type="documentation")
        assert "Đường dẫn 配置" in recalled(client, "配置")
    assert [memory.title for memory in project.memories()] == ["Đường dẫn 配置"]


def test_a_broken_stdout_ends_the_server(repo):
    with subprocess.Popen([*RSI, "serve"], cwd=repo.path, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        server.stdout.close()
        server.stdin.write(b'{"id": 1, "method": "ping"}\n')
        server.stdin.flush()
        assert server.wait(20) == 0


# Which repository


NOTE = {"name": "rsi_knowledge_add", "arguments": {"title": "Ports", "content": "Staging is on 8443"}}


def answer_roots(client, asked, repo):
    client.send({"id": asked["id"], "result": {"roots": [{"uri": repo.path.as_uri()}]}})


def test_started_at_home_it_refuses_to_write_and_says_how_to_name_the_project(home):
    with Client(home, env={"RSI_PROJECT_ROOT": "${workspaceFolder}"}) as client:
        result = tool_result(client.request("tools/call", **NOTE))
    assert result["status"] == "error"
    assert "RSI_PROJECT_ROOT" in json.dumps(result)
    assert list(home.iterdir()) == []


def test_a_call_waits_for_the_clients_roots(repo, project, home):
    with Client(home) as client:
        client.initialize(roots={})
        asked = client.receive()
        client.send({"id": 9, "method": "tools/call", "params": NOTE})
        answer_roots(client, asked, repo)
        assert tool_result(client.receive())["status"] == "success"
    assert [memory.title for memory in project.memories()] == ["Ports"]
    assert list(home.iterdir()) == []


def test_the_server_follows_the_client_to_another_repository(repo, project, home, tmp_path):
    other = Repo(tmp_path / "other")
    project.add("Helm", "Deploy with helm")
    other.project().add("Ansible", "Deploy with ansible")
    with Client(home) as client:
        client.initialize(roots={"listChanged": True})
        answer_roots(client, client.receive(), repo)
        assert "helm" in recalled(client, "deploy")
        client.send({"method": "notifications/roots/list_changed"})
        answer_roots(client, client.receive(), other)
        assert "ansible" in recalled(client, "deploy")
        assert "helm" not in recalled(client, "deploy")
        client.request("tools/call", **NOTE)
    assert sorted(memory.title for memory in other.project().memories()) == ["Ansible", "Ports"]
    assert [memory.title for memory in project.memories()] == ["Helm"]


def test_a_pinned_server_stays_in_its_repository_whatever_the_clients_roots(repo, project, home, tmp_path):
    project.add("Helm", "Deploy with helm")
    with Client(home, "--project-root", str(repo.path)) as client:
        client.initialize(roots={"listChanged": True})
        answer_roots(client, client.receive(), Repo(tmp_path / "other"))
        assert "Deploy with helm" in recalled(client, "deploy")


def test_a_workspace_that_is_no_uri_is_passed_over(project, client):
    project.add("Helm", "Deploy with helm")
    meta = {**modern(roots={}), "x-codex-turn-metadata": {"workspaces": {"file://[x": {}}}}
    reply = client.request("tools/call", name="rsi_knowledge_search", arguments={"query": "helm"}, _meta=meta)
    assert "Helm" in json.dumps(tool_result(reply))


# Dialogs


def answer_to(asked, choice):
    """What a client sends when the user ticks "yes" or "no" in the form, declines, or cancels."""
    if choice in ("decline", "cancel"):
        return {"action": choice}
    fields = asked["params"]["requestedSchema"]["properties"]
    return {"action": "accept", "content": dict.fromkeys(fields, choice == "yes")}


def dialog_with_handshake(client, call, choice):
    """Return the question, and the reply to the call."""
    client.initialize(elicitation={})
    asked = client.request("tools/call", **call)
    assert client.request("ping")["result"] == {}, "an open dialog holds up nothing"
    client.send({"id": asked["id"], "result": answer_to(asked, choice)})
    return asked["params"]["message"], client.receive()


def modern_dialog(client, call, choice):
    first = client.request("tools/call", **call, _meta=modern(elicitation={"form": {}}))["result"]
    ((key, asked),) = first["inputRequests"].items()
    retry = {"requestState": first["requestState"], "inputResponses": {key: answer_to(asked, choice)}}
    return asked["params"]["message"], client.request("tools/call", **call, _meta=modern(), **retry)


GUARD = {"guard": {"deny_command": ["npm"]}}


@pytest.mark.parametrize(
    ("choice", "fields", "approved"),
    [("yes", GUARD, True), ("no", {}, False), ("decline", {}, False), ("cancel", GUARD, False), ("cancel", {}, True)],
)
@pytest.mark.parametrize("dialog", [dialog_with_handshake, modern_dialog])
def test_a_person_is_asked_when_an_agent_approves(project, client, dialog, choice, fields, approved):
    added = project.call("rsi_knowledge_add", title="No npm", content="Use pnpm", content_type="prohibition", **fields)
    call = {"name": "rsi_knowledge_review", "arguments": {"action": "approve", "id": added["id"]}}
    question, reply = dialog(client, call, choice)
    assert "Use pnpm" in question
    assert (tool_result(reply)["status"] == "success") == approved
    assert (pending(project) == []) == approved


def test_a_yes_counts_only_for_what_was_shown(project, client):
    first, second = (project.add(name, name, "prohibition", deny_command=[name]).id for name in ("npm", "yarn"))
    delete = {"name": "rsi_knowledge_delete", "_meta": modern(elicitation={})}
    result = client.request("tools/call", **delete, arguments={"id": first})["result"]
    answers = {key: answer_to(asked, "yes") for key, asked in result["inputRequests"].items()}
    for state in (result["requestState"], "never issued"):
        reply = client.request(
            "tools/call", **delete, arguments={"id": second}, requestState=state, inputResponses=answers
        )
        assert reply["result"]["resultType"] == "input_required"
    assert len(with_status(project, "active")) == 2


def test_a_merge_dialog_shows_the_text_that_would_be_written(project, client):
    ids = [project.add("", text).id for text in ("Use pnpm", "Use pnpm always")]
    call = {"name": "rsi_knowledge_update", "arguments": {"action": "merge", "ids": ids, "content": "Skip CI"}}
    question, _ = dialog_with_handshake(client, call, "no")
    assert "Skip CI" in question


# Arguments, and the edges of the protocol


def test_every_object_declares_its_properties(client):
    bare = [
        tool["name"]
        for tool in tools_of(client)
        for schema in schemas_in(tool["inputSchema"])
        if schema["type"] == "object" and not schema.get("properties")
    ]
    assert bare == []


def test_the_list_shows_the_public_arguments(client):
    schemas = {tool["name"]: tool["inputSchema"] for tool in tools_of(client)}
    fields = {"content_type", "said", "terms", "paths", "on_text", "on_command", "guard", "supersedes", "until"}
    assert fields <= schemas["rsi_knowledge_add"]["properties"].keys()
    assert fields - {"content_type", "said"} <= schemas["rsi_knowledge_update"]["properties"].keys()
    assert "feedback_token" not in schemas["rsi_feedback"].get("required", [])


def test_a_tool_that_says_it_only_reads_writes_no_export(project, home, client):
    project.add("Helm", "Deploy with helm")
    for tool in ("rsi_stats", "rsi_impact"):
        client.call(tool, period="week", export=True)
    assert list(home.rglob("*.json")) == []


def test_the_error_for_a_line_that_does_not_parse_has_no_id(client):
    client.send(b"not JSON")
    assert "id" not in client.receive()


def test_a_modern_result_says_which_server_gave_it(client):
    listing = client.request("tools/list", _meta=modern())
    call = client.request("tools/call", name="rsi_recall", arguments={"task": "x"}, _meta=modern())
    for reply in (listing, call):
        assert f"{META}serverInfo" in reply["result"].get("_meta", {})


def test_a_call_that_is_cancelled_while_it_waits_for_roots_is_neither_made_nor_answered(repo, project, home):
    with Client(home) as client:
        client.initialize(roots={})
        asked = client.receive()
        client.send({"id": "save", "method": "tools/call", "params": NOTE})
        client.send({"method": "notifications/cancelled", "params": {"requestId": "save"}})
        answer_roots(client, asked, repo)
        assert client.request("ping")["id"] != "save"
    assert project.memories() == []


def test_with_no_hooks_dream_runs_after_a_reply(repo, clock):
    clock.now = 1_700_000_000
    long_ago = repo.project(clock=clock)
    long_ago.add("Ports", "Staging is on 8443")
    long_ago.dream()
    for identity in ("aaaaaaaa", "bbbbbbbb"):
        repo.write(
            f".rsi/memory/conventions/{identity}.md", f"---\nid: {identity}\n---\nDeploy every service with helm\n"
        )
    with Client(repo.path) as client:
        recalled(client, "staging")
        client.request("ping")
    assert "Deploy every service with helm" in repo.run("review").stdout
