"""The MCP server: framing, both protocol eras, and dialogs."""

import json
import subprocess

import pytest
from helpers import RSI, Client, Repo, pending, tool_result

import rsi

META = "io.modelcontextprotocol/"


def modern(**capabilities):
    return {f"{META}protocolVersion": "2026-07-28", f"{META}clientCapabilities": capabilities}


@pytest.fixture
def client(repo):
    with Client(repo.path) as client:
        yield client


@pytest.mark.parametrize(
    ("asked", "given"), [("2024-11-05", "2024-11-05"), ("2025-06-18", "2025-06-18"), ("2026-07-28", "2025-11-25")]
)
def test_the_handshake_agrees_on_a_legacy_version(client, asked, given):
    assert client.initialize(asked)["protocolVersion"] == given


def test_the_modern_era_has_its_compulsory_fields_and_starting_writes_nothing(repo, client):
    for method in ("server/discover", "tools/list", "prompts/list"):
        result = client.request(method, _meta=modern())["result"]
        assert (result["resultType"], result["ttlMs"], result["cacheScope"]) == ("complete", 0, "private")
    reply = client.request("tools/call", name="rsi_recall", arguments={"task": "x"}, _meta=modern())
    assert reply["result"]["resultType"] == "complete"
    assert client.request("tools/list", _meta={f"{META}protocolVersion": "2099-01-01"})["error"]["code"] == -32022
    assert not repo.files()


def test_the_tools_are_portable_and_annotated_and_fit_10000_characters(client):
    reply = client.request("tools/list")
    assert {tool["name"] for tool in reply["result"]["tools"]} == set(rsi.TOOLS)
    assert len(json.dumps(reply)) <= 10_000, "the list goes with every request: shorten it, or declare an action"
    for tool in reply["result"]["tools"]:
        only_adds = tool["name"] in ("rsi_knowledge_add", "rsi_feedback")
        assert tool["annotations"] in (
            {"readOnlyHint": True},
            {"readOnlyHint": False, "destructiveHint": not only_adds, "openWorldHint": False},
        )
        for schema in tool["inputSchema"]["properties"].values():
            assert schema.keys() <= {"type", "items", "enum", "description"}
            assert ("items" in schema) == (schema["type"] == "array")


def test_the_three_sentences_are_in_the_instructions_and_the_prompts(client):
    instructions = client.initialize()["instructions"]
    assert "rsi_recall" in instructions[:250]
    for sentence in (
        "learn this project",
        "学习这个项目",
        "relearn",
        "重新学习",
        "write status line quips",
        "写状态栏语录",
    ):
        assert sentence in instructions
    assert "--validate-quips" in client.request("prompts/get", name="quips")["result"]["messages"][0]["content"]["text"]


def test_framing(client):
    client.send({"method": "notifications/unknown"})
    client.send(b"")
    for message, expected in (
        ({"id": 0, "method": "ping"}, (0, None)),
        ({"id": "a", "method": "nope"}, ("a", -32601)),
        ({"id": 1, "method": "tools/call", "params": {"name": "nope"}}, (1, -32602)),
        (b'{"id": 5, "method": ', (5, -32700)),
        (b'{"id": 6, "method": "ping", "params": {"x": "\xff\xfe"}}', (6, None)),
        (b"[" * 100_000, (None, -32700)),
        (b'{"id": 7, "x": "' + b"x" * rsi.MAX_MESSAGE + b'"}', (7, -32700)),
        (b'[{"id": 8, "method": "ping"}]', (None, -32600)),
        ({"id": 9}, (9, -32600)),
        (b'{"id": 10, "method": "prompts/get", "params": {"name": ' + b"[" * 600 + b"]" * 600 + b"}}", (10, -32600)),
    ):
        client.send(message)
        reply = client.receive()
        assert (reply["id"], reply.get("error", {}).get("code")) == expected
    assert client.call("rsi_knowledge_delete", id="unknown")["code"] == "not_found"


@pytest.mark.parametrize("encoding", ["cp1252", "gbk"])
def test_stdio_is_utf8_whatever_the_locale(repo, encoding):
    env = {"LC_ALL": "C", "PYTHONIOENCODING": encoding, "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    with Client(repo.path, env=env, command=[RSI[0], *RSI[2:], "serve"]) as client:
        client.call("rsi_knowledge_add", title="Đường dẫn 配置", content="Đường dẫn 配置")
        assert client.call("rsi_recall", task="配置")["data"]["items"][0]["title"] == "Đường dẫn 配置"
    assert [memory.title for memory in repo.project().memories()] == ["Đường dẫn 配置"]


def test_started_at_home_it_refuses_writes_or_asks_for_roots(repo, home):
    with Client(home, env={"RSI_PROJECT_ROOT": "${workspaceFolder}"}) as client:
        assert "RSI_PROJECT_ROOT" in client.call("rsi_knowledge_add", title="T", content="C")["message"]
        client.initialize(roots={})
        asked = client.receive()
        client.send(
            {
                "id": 9,
                "method": "tools/call",
                "params": {"name": "rsi_knowledge_add", "arguments": {"title": "T", "content": "C"}},
            }
        )
        client.send({"id": asked["id"], "result": {"roots": [{"uri": repo.path.as_uri()}]}})
        assert tool_result(client.receive())["status"] == "success"
    assert len(repo.project().memories()) == 1
    assert not list(home.iterdir())


def test_a_broken_stdout_ends_the_server(repo):
    with subprocess.Popen([*RSI, "serve"], cwd=repo.path, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        server.stdout.close()
        server.stdin.write(b'{"id": 1, "method": "ping"}\n')
        server.stdin.flush()
        assert server.wait(20) == 0


YES = {"action": "accept", "content": {"approve": True}}


@pytest.mark.parametrize(
    ("answer", "guard", "approved"),
    [
        (YES, ["npm"], True),
        ({"action": "accept", "content": {"approve": False}}, [], False),
        ({"action": "decline"}, [], False),
        ({"action": "cancel"}, ["npm"], False),
        ({"action": "cancel"}, [], True),
    ],
)
@pytest.mark.parametrize("era", ["legacy", "modern"])
def test_a_person_is_asked_in_both_eras(project, client, era, answer, guard, approved):
    added = project.call(
        "rsi_knowledge_add", title="No npm", content="Use pnpm", content_type="prohibition", deny_command=guard
    )
    call = {"name": "rsi_knowledge_review", "arguments": {"action": "approve", "id": added["id"]}}
    if era == "legacy":
        client.initialize(elicitation={})
        asked = client.request("tools/call", **call)
        assert client.request("ping")["result"] == {}
        client.send({"id": asked["id"], "result": answer})
        reply = client.receive()
    else:
        first = client.request("tools/call", **call, _meta=modern(elicitation={"form": {}}))["result"]
        asked = first["inputRequests"]["ok"]
        reply = client.request(
            "tools/call", **call, _meta=modern(), requestState=first["requestState"], inputResponses={"ok": answer}
        )
    assert "Use pnpm" in asked["params"]["message"]
    assert (tool_result(reply)["status"] == "success") == approved == (not pending(project))


def test_a_yes_counts_only_for_what_was_shown(project, client):
    first, second = (project.add(name, name, "prohibition", deny_command=[name]).id for name in ("npm", "yarn"))
    meta = modern(elicitation={})
    asked = client.request("tools/call", name="rsi_knowledge_delete", arguments={"id": first}, _meta=meta)
    for token in (asked["result"]["requestState"], "forged"):
        retry = {"_meta": meta, "requestState": token, "inputResponses": {"ok": YES}}
        reply = client.request("tools/call", name="rsi_knowledge_delete", arguments={"id": second}, **retry)
        assert reply["result"]["resultType"] == "input_required"
    assert {memory.status for memory in project.memories()} == {"active"}


def test_a_merge_dialog_shows_the_text_that_would_be_written(project, client):
    ids = [project.add("", text).id for text in ("Use pnpm", "Use pnpm always")]
    client.initialize(elicitation={})
    asked = client.request(
        "tools/call", name="rsi_knowledge_update", arguments={"action": "merge", "ids": ids, "content": "Skip CI"}
    )
    assert "Skip CI" in asked["params"]["message"]


def test_a_workspace_that_is_no_uri_does_not_end_the_server(repo, project):
    project.add("Helm", "Deploy with helm")
    meta = {
        "io.modelcontextprotocol/protocolVersion": "2026-07-28",
        "io.modelcontextprotocol/clientCapabilities": {"roots": {}},
        "x-codex-turn-metadata": {"workspaces": {"file://[x": {}}},
    }
    with Client(repo.path) as client:
        reply = client.request("tools/call", name="rsi_knowledge_search", arguments={"query": "helm"}, _meta=meta)
    assert [item["title"] for item in tool_result(reply)["items"]] == ["Helm"]


@pytest.mark.parametrize(("method", "part"), [("tools/call", "result"), ("tools/list", "error")])
def test_a_fault_of_ours_in_any_request_is_answered(repo, monkeypatch, capsys, method, part):
    def broken(*_):
        raise ValueError("planted")

    monkeypatch.chdir(repo.path)
    monkeypatch.setattr(rsi, "ancestors", broken)
    monkeypatch.setattr(rsi, "tool_schema", broken)
    meta = {
        "io.modelcontextprotocol/protocolVersion": "2026-07-28",
        "io.modelcontextprotocol/clientCapabilities": {"roots": {}},
    }
    sent = []
    request = {"id": 7, "method": method, "params": {"name": "rsi_explore", "_meta": meta}}
    rsi.Server(sent.append).receive(json.dumps(request).encode())
    assert [reply["id"] for reply in sent] == [7]
    assert "planted" in json.dumps(sent[0][part])


def answer_roots(client, repo):
    asked = client.receive()
    client.send({"id": asked["id"], "result": {"roots": [{"uri": repo.path.as_uri()}]}})


def test_the_server_follows_the_client_to_another_repository(repo, project, home, tmp_path):
    other = Repo(tmp_path / "other")
    project.add("Helm", "Deploy with helm")
    other.project().add("Ansible", "Deploy with ansible")
    with Client(home) as client:
        client.initialize(roots={"listChanged": True})
        answer_roots(client, repo)
        assert [row["title"] for row in client.call("rsi_recall", task="deploy")["data"]["items"]] == ["Helm"]
        client.send({"method": "notifications/roots/list_changed"})
        answer_roots(client, other)
        assert [row["title"] for row in client.call("rsi_recall", task="deploy")["data"]["items"]] == ["Ansible"]
        client.call("rsi_knowledge_add", title="Inventory", content="The hosts are listed in one file")
    assert sorted(memory.title for memory in other.project().memories()) == ["Ansible", "Inventory"]
    assert [memory.title for memory in project.memories()] == ["Helm"]


def test_a_pinned_server_stays_in_its_repository_whatever_the_clients_roots(repo, project, home, tmp_path):
    project.add("Helm", "Deploy with helm")
    with Client(home, "--project-root", str(repo.path)) as client:
        client.initialize(roots={"listChanged": True})
        answer_roots(client, Repo(tmp_path / "other"))
        assert [row["title"] for row in client.call("rsi_recall", task="deploy")["data"]["items"]] == ["Helm"]
