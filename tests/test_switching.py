"""Switching from rsi-boot, and from other tools."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from helpers import Client, lines_of, pending, titles

import rsi

OLD, NEW, SKILL, TWIN, WAITING = (digit * 32 for digit in "abcde")


@pytest.fixture
def boot(repo):
    """A store in rsi-boot's shapes."""
    for path, identity, kind, rest in (
        ("archive/old--aaaaaaaa.yaml", OLD, "convention", "title: 'yes'\ncontent: '007'\nstatus: active"),
        (
            "conventions/new--bbbbbbbb.yaml",
            NEW,
            "convention",
            'title: 部署\ncontent: "Deploy with helm.\\n\\\n  \\  Then wait."\ntags:\n- ops\nextra: {}',
        ),
        ("skills/ship/skill.yaml", SKILL, "skill", "title: ship\ncontent: 'Tag it\n\n  Push it'"),
        ("teaching-cases/t--dddddddd.yaml", TWIN, "teaching_case", "title: Pool\ncontent: Close the pool"),
        (
            "gene-map/manual/t--dddddddd.yaml",
            TWIN,
            "gene_case",
            "title: Pool\ncontent: Close the pool\npayload:\n  weight: 10",
        ),
        (
            "pending/prohibitions/p--eeeeeeee.yaml",
            WAITING,
            "prohibition",
            "title: Waits\ncontent: Never nap\ncreated_at: '2020-01-01T00:00:00Z'",
        ),
    ):
        repo.write(f".rsi/memory/{path}", f"id: {identity}\ntype: {kind}\n{rest}\n")
    repo.write(".rsi/catalog.yaml", f"edges:\n- from: {NEW}\n  to: {OLD}\n  rel: supersedes\n")
    repo.write(".rsi/identity.json", '{"project_id": "local", "root": "/elsewhere"}')
    event = {
        "id": "1",
        "ts": rsi.iso_time(rsi.time.time())[:-1] + ".123456+00:00",
        "kind": "recall",
        "token": "old-token",
        "retrieved": [NEW],
    }
    repo.write(".rsi/logs/events.jsonl", lines_of(event))
    return repo


def whole(repo):
    project = repo.project()
    memories = sorted((m.id, m.type, m.status, m.title, m.content) for m in project.memories())
    return memories, project.call("rsi_memory", action="graph")["data"]["mermaid"]


def test_rsi_boots_store_works_in_place(boot):
    memories, graph = whole(boot)
    assert memories[:2] == [
        (OLD, "convention", "archived", "yes", "007"),
        (NEW, "convention", "active", "部署", "Deploy with helm.\n  Then wait."),
    ]
    project = boot.project()
    assert len(memories) == 6
    assert "supersedes" in graph
    assert titles(project.recall("close the pool")) == ["Pool"]
    project.call("rsi_feedback", feedback_token="old-token", action="accepted")
    assert project.call("rsi_stats", period="week")["summary"]["adoption_rate"] == 1
    project.call("rsi_knowledge_delete", id=TWIN)
    assert project.recall("close the pool").hits == []
    project.dream()
    assert len(pending(project)) == 1


def test_migration_keeps_everything_and_the_originals(boot):
    boot.project().call("rsi_knowledge_update", id=NEW, tags=["edited before migrating"])
    before = whole(boot)
    files = boot.files(".rsi/memory")
    assert boot.json("memory", "migrate", "--dry-run")["knowledge"] == 5
    assert boot.files(".rsi/memory") == files
    assert [boot.json("memory", "migrate")["knowledge"] for _ in range(2)] == [5, 0]
    boot.project().dream()
    assert whole(boot) == before
    assert all(name.endswith((".md", rsi.SPARE_MARK)) for name in boot.files(".rsi/memory"))
    assert len(boot.files(".rsi/backup/rsi-boot")) == 7
    assert "root" not in boot.read(".rsi/identity.json")


def test_the_legacy_database_is_converted_and_a_bad_row_stops_no_other(repo):
    (repo / ".rsi").mkdir()
    with closing(sqlite3.connect(repo / ".rsi/rsi.db")) as database, database:
        database.execute("create table knowledge_items (id, title, content, content_type, tags, status)")
        rows = [
            ("9", "Huge", "x" * 30_000, "faq", "[]", "active"),
            (NEW, "A", "One", "experience", '["旧"]', "active"),
            ("7", "B", "Two", "faq", None, "suppressed"),
        ]
        database.executemany("insert into knowledge_items values (?, ?, ?, ?, ?, ?)", rows)
        database.execute("create table interaction_logs (id, raw_input, feedback_action, created_at)")
        database.execute("insert into interaction_logs values ('l1', 'a task', 'accepted', '2026-01-01T00:00:00Z')")
    for _ in range(2):
        assert "rsi.db, 9" in repo.json("memory", "migrate", code=1)["unreadable"][0]
    assert sorted((m.title, m.type, m.status) for m in repo.project().memories()) == [
        ("A", "convention", "active"),
        ("B", "documentation", "archived"),
    ]
    assert [event["action"] for event in repo.events("recall")] == ["accepted"]
    assert (repo / ".rsi/rsi.db").exists()


def test_doctor_says_what_did_not_come_over(boot):
    boot.write(".gitignore", ".rsi/\n")
    boot.write("rsi-boot.yaml", "enhance:\n  extract_llm: true\n  model:\n    api_key: env:OPENAI_KEY\n")
    printed = boot.run("doctor", code=1).stdout
    assert "memory will not travel" in printed
    assert "enhance.*" in printed
    assert "rsi memory migrate" in printed


LESSON = {"error_signature": "E1", "wrong_action": "a", "correct_fix": "b"}
# Each of rsi-boot's calls, and the keys that its result must hold; a dot leads into `data`.
CALLS = [
    ("rsi_recall", {"task": "helm", "role": "dev", "top_k": 3},
     ".prohibitions .items .gene_cases .teaching_cases .episodes .skills .decisions .feedback_token .retrieved .hint"),
    ("rsi_explore", {"path": "general", "depth": 1, "limit": 5}, ".path .exists .total .children .items .related .conflicts"),
    ("rsi_feedback", {"feedback_token": "old-token", "action": "modified", "rating": 4, "modified_content": "x", "comment": "y"}, "action queued"),
    ("rsi_knowledge_add", {"title": "T", "content": "C", "type": "faq", "roles": ["a"], "trigger_condition": "x", "expiry_condition": "y"}, "id"),
    ("rsi_knowledge_search", {"query": "helm", "role": "dev", "top_k": 20}, "items"),
    ("rsi_knowledge_update", {"id": NEW, "description": "d", "domain": "ops"}, "updated .id .title .type .domain .path .updated_at"),
    ("rsi_knowledge_update", {"action": "merge", "ids": [NEW, SKILL], "keep_id": NEW}, "kept archived edges"),
    ("rsi_knowledge_review", {"action": "skip", "id": WAITING}, "id suppressed"),
    ("rsi_knowledge_review", {"action": "approve", "id": WAITING}, "id new_status"),
    ("rsi_knowledge_review", {"action": "reject", "all_pending": True, "content_type": "skill"}, "processed new_status"),
    ("rsi_knowledge_delete", {"id": WAITING}, "deleted"),
    ("rsi_conflicts", {"action": "scan"}, ".scanned .detected .closed .version_detected"),
    ("rsi_conflicts", {"action": "list", "status": "all", "limit": 5, "offset": 0}, ".count .conflicts"),
    ("rsi_memory_health", {"action": "scan"}, "opened refreshed closed finding_ids"),
    ("rsi_memory_health", {"action": "list", "status": "open"}, "findings"),
    ("rsi_memory", {"action": "index", "lang": "zh"}, "message .items"),
    ("rsi_memory", {"action": "open", "id": NEW}, "message .id .type .title .content .status .tags"),
    ("rsi_memory", {"action": "reindex"}, ".n"),
    ("rsi_memory", {"action": "graph"}, ".mermaid"),
    ("rsi_review", {"action": "list"}, "proposals"),
    ("rsi_review", {"action": "generate"}, "generated proposal_ids"),
    ("rsi_review", {"action": "snapshot_list"}, "snapshots"),
    ("rsi_review", {"action": "snapshot_export"}, "bundle"),
    ("rsi_stats", {"period": "month", "group_by": "arm", "include_stale": True, "stale_days": 9}, "period window_start project_id summary trend groups stale"),
    ("rsi_stats", {"period": "day", "export": True}, "exported summary"),
    ("rsi_impact", {"snapshot": True}, ".generated_at .period .headline .caveats .behavior .dormancy .curve .cost .recall_value .token_savings_ab"),
    ("rsi_impact", {"export": True}, "exported headline"),
    ("rsi_learn", {"action": "pack_list", "lane": "docs", "reopen_skipped": True}, ".total .done .pending .skipped .reopened .packs .lanes"),
    ("rsi_learn", {"action": "teach_catch", "payload": {"trigger": {}, "system_attempts": []}}, ".id .path"),
    ("rsi_learn", {"action": "teach_record", "lesson": LESSON, "low_confidence": True}, ".id .path .manual_path .status .closeout"),
    ("rsi_learn", {"action": "audit_start", "scope": "full", "scope_id": "../x", "globs": ["*"]}, ".scope .path"),
    ("rsi_learn", {"action": "audit_probes", "probe_results": [{"ok": True}]}, ".path .n"),
    ("rsi_learn", {"action": "audit_report", "overall": "pass"}, ".path .scope .overall .findings .probe_summary .disclaimer_partial"),
    ("rsi_learn", {"action": "audit_finish"}, ".closed_at .path"),
    ("rsi_learn", {"action": "extract", "items": [{"kind": "pattern", "title": "P", "content": "Outbox first"}]}, ".closeout .path .scope"),
    ("rsi_learn", {"action": "promote"}, ".written .closeout"),
    ("rsi_learn", {"action": "rubric"}, ".rubric"),
]  # fmt: skip


@pytest.fixture
def client(boot):
    with Client(boot.path) as client:
        yield client


def stored(repo, identity):
    return next(memory for memory in repo.project().memories() if memory.id == identity)


def read_json(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


def test_rsi_boots_tools_keep_the_keys_of_their_results(client):
    for tool, arguments, keys in CALLS:
        result = client.call(tool, **arguments)
        assert result["status"] == "success", (tool, result)
        assert set(keys.split()) <= {*result, *(f".{key}" for key in result.get("data", ()))}, (tool, result)


def test_rsi_boots_reading_tools_keep_working(client):
    recalled = client.call("rsi_recall", task="helm", role="dev", top_k=3)["data"]
    assert recalled["retrieved"] == [NEW]
    assert recalled["items"][0]["content"] == "Deploy with helm.\n  Then wait."
    assert recalled["items"][0]["source_path"] == "memory/conventions/new--bbbbbbbb.yaml"

    explored = client.call("rsi_explore", path="general", depth=1, limit=2)["data"]
    assert explored["total"] == 4
    assert len(explored["items"]) == 2
    assert [(row["rel"], row["id"]) for row in explored["related"]] == [("supersedes", OLD)]

    found = client.call("rsi_knowledge_search", query="nap", role="dev", top_k=20)["items"]
    assert [(row["id"], row["status"]) for row in found] == [(WAITING, "pending_review")]

    opened = client.call("rsi_memory", action="open", id=NEW)["data"]
    assert (opened["title"], opened["status"], opened["tags"]) == ("部署", "active", ["ops"])
    assert client.call("rsi_memory", action="index", lang="zh")["message"] == "共 6 条记忆。"
    assert client.call("rsi_memory", action="reindex")["data"]["n"] == 6
    assert f"m{NEW} -->|supersedes| m{OLD}" in client.call("rsi_memory", action="graph")["data"]["mermaid"]


def test_rsi_boots_writing_tools_keep_working(boot, client):
    fields = {"roles": ["ops"], "trigger_condition": "on call", "expiry_condition": "the pager goes"}
    added = stored(boot, client.call("rsi_knowledge_add", title="Pager", content="Ack it", type="faq", **fields)["id"])
    assert (added.type, added.status, added.content) == ("documentation", "active", "Ack it")
    assert {name: added.fields[name] for name in fields} == fields

    updated = client.call("rsi_knowledge_update", id=NEW, description="How we ship", domain="ops")
    assert sorted(updated["updated"]) == ["description", "domain"]
    assert stored(boot, NEW).fields["description"] == "How we ship"
    assert stored(boot, NEW).fields["domain"] == "ops"

    merged = client.call("rsi_knowledge_update", action="merge", ids=[NEW, SKILL], keep_id=SKILL)
    assert (merged["kept"], merged["archived"], merged["edges"]) == (SKILL, [NEW], 1)
    assert stored(boot, NEW).status == "archived"

    assert client.call("rsi_knowledge_delete", id=added.id)["deleted"] == added.id
    assert stored(boot, added.id).status == "archived"


def test_rsi_boots_review_tool_keeps_working(boot, client):
    skill = client.call("rsi_knowledge_add", title="rotate", content="1. Rotate the keys", type="skill")["id"]
    assert (
        client.call("rsi_knowledge_review", action="reject", all_pending=True, content_type="skill")["processed"] == 1
    )
    assert stored(boot, skill).status == "archived"
    assert client.call("rsi_knowledge_review", action="skip", id=WAITING)["suppressed"] is True
    assert stored(boot, WAITING).status == "pending_review"
    assert client.call("rsi_knowledge_review", action="approve", id=WAITING)["new_status"] == "active"
    assert stored(boot, WAITING).status == "active"


def test_rsi_boots_scans_keep_working(boot, client):
    boot.write("CLAUDE.md", "- Never deploy with helm.\n")
    scan = client.call("rsi_conflicts", action="scan")["data"]
    assert scan == {"scanned": 1, "detected": 1, "closed": 0, "version_detected": 0}
    (conflict,) = client.call("rsi_conflicts", action="list", status="all", limit=5, offset=0)["data"]["conflicts"]
    assert (conflict["item_id"], conflict["user_rule_path"]) == (NEW, "CLAUDE.md")
    assert client.call("rsi_conflicts", action="list", offset=1)["data"] == {"count": 1, "conflicts": []}

    stale = client.call("rsi_knowledge_add", title="Logs", content="Kept for a week", source_url="docs/gone.md")["id"]
    opened = client.call("rsi_memory_health", action="scan")["finding_ids"]
    (finding,) = client.call("rsi_memory_health", action="list", status="open")["findings"]
    assert opened == [finding["id"]]
    assert (finding["memory_id"], finding["kind"]) == (stale, "stale_source")


def test_rsi_boots_feedback_and_proposals_keep_working(boot, client):
    client.call(
        "rsi_feedback", feedback_token="old-token", action="ignored", rating=2, comment="Off topic", missed=[SKILL]
    )
    (event,) = boot.events("feedback")
    assert (event["action"], event["rating"], event["comment"]) == ("ignored", 2, "Off topic")

    token = client.call("rsi_recall", task="the padlock went red")["data"]["feedback_token"]
    client.call("rsi_feedback", feedback_token=token, action="ignored", missed=[NEW])
    generated = client.call("rsi_review", action="generate")["proposal_ids"]
    (proposal,) = client.call("rsi_review", action="list")["proposals"]
    assert generated == [proposal["id"]]
    assert proposal["target_ref"] == NEW

    boot.run("harness", "approve", proposal["id"])
    (snapshot,) = client.call("rsi_review", action="snapshot_list")["snapshots"]
    assert (snapshot["version"], snapshot["trigger_proposal"]) == (1, proposal["id"])
    bundle = Path(client.call("rsi_review", action="snapshot_export")["bundle"])
    assert bundle == boot / "genome-bundle"
    assert [row["title"] for row in read_json(bundle / "skill.json")] == ["ship"]


def test_rsi_boots_figures_keep_working(client):
    client.call("rsi_recall", task="helm")
    client.call("rsi_feedback", feedback_token="old-token", action="accepted")
    month = client.call("rsi_stats", period="month", group_by="arm")
    assert (month["summary"]["recalls"], month["summary"]["adoption_rate"]) == (2, 1)
    assert len(month["trend"]) == 30
    assert [(row["arm"], row["recalls"]) for row in month["groups"]] == [("recall-balanced", 2)]
    assert read_json(client.call("rsi_stats", period="week", export=True)["exported"])["summary"]["recalls"] == 2

    impact = client.call("rsi_impact", snapshot=True)["data"]
    assert (impact["period"], impact["behavior"]["recalls"]) == ("week", 2)
    exported = client.call("rsi_impact", export=True)
    assert read_json(exported["exported"])["headline"] == exported["headline"]
    assert "with 2 recalls" in exported["headline"]


def test_rsi_boots_teaching_keeps_working(boot, client):
    caught = {"trigger": {"error_signature": "EADDRINUSE"}, "system_attempts": []}
    draft = client.call("rsi_learn", action="teach_catch", payload=caught)["data"]
    lesson = {"wrong_action": "start a second server", "correct_fix": "reuse the first"}
    taught = client.call("rsi_learn", action="teach_record", id=draft["id"], lesson=lesson, promote_to_pattern=True)
    assert stored(boot, taught["data"]["id"]).fields["error_signature"] == "EADDRINUSE"
    assert not (boot / ".rsi" / draft["path"]).exists()

    promoted = client.call("rsi_learn", action="promote")["data"]["written"]
    assert "EADDRINUSE: reuse the first" in [stored(boot, row["id"]).content for row in promoted]

    items = [{"kind": "pattern", "title": "Outbox", "content": "Write the outbox first"}]
    (row,) = client.call("rsi_learn", action="extract", items=items)["data"]["closeout"]
    pattern = stored(boot, row["id"])
    assert (pattern.type, pattern.title, pattern.content) == ("pattern", "Outbox", "Write the outbox first")
    assert "One fact each" in client.call("rsi_learn", action="rubric")["data"]["rubric"]


def test_rsi_boots_audits_keep_working(boot, client):
    started = client.call("rsi_learn", action="audit_start", scope="full", scope_id="../x", globs=["*"])["data"]
    assert started["path"].startswith("audit/x/")
    assert read_json(boot / ".rsi" / started["path"])["globs"] == ["*"]
    assert (
        client.call("rsi_learn", action="audit_probes", probe_results=[{"ok": True}, {"ok": False}])["data"]["n"] == 2
    )
    report = client.call("rsi_learn", action="audit_report", overall="pass")["data"]
    assert (report["scope"], report["overall"], report["disclaimer_partial"]) == ("session", "pass", True)
    finished = client.call("rsi_learn", action="audit_finish")["data"]
    assert read_json(boot / ".rsi" / finished["path"])["closed_at"] == finished["closed_at"]


def run(repo, line, **options):
    return repo.run(*line.split(), **options).stdout


def test_rsi_boots_bootstrap_commands_and_flags_keep_working(boot, home, client):
    run(boot, "init")
    assert (home / ".rsi/config.yaml").exists()

    boot.write("CONTRIBUTING.md", "You must run `make lint` before a commit.\n")
    flags = "--consent --force --scope docs,git --project-root . --max-commits 9 --strict --allow-sensitive"
    run(boot, f"bootstrap --host-judge {flags} --max-file-size 9B", code=1)
    assert "2 个阅读包" in run(boot, f"--lang zh bootstrap --host-judge {flags} --max-file-size 2MB")
    (pack,) = client.call("rsi_learn", action="pack_list", lane="docs")["data"]["packs"]
    assert pack["id"] in run(boot, "learn pack_list --lang en")
    client.call("rsi_learn", action="pack_done", id=pack["id"], status="skipped")
    again = client.call("rsi_learn", action="pack_list", lane=pack["lane"], reopen_skipped=True)["data"]
    assert (again["reopened"], again["pending"]) == (1, 1)

    found = client.call("rsi_knowledge_add", title="Lint", content="Run make lint", pack_id=pack["id"])["id"]
    run(boot, "knowledge accept --reject --conflicts tend")
    assert stored(boot, found).status == "archived"
    assert stored(boot, WAITING).status == "pending_review"


def test_rsi_boots_memory_commands_and_flags_keep_working(boot):
    boot.write("note.txt", "Lint each helm chart")
    run(boot, "knowledge add --title Charts --file note.txt --type experience --tags a,b --roles ops --project x")
    newest = json.loads(run(boot, "knowledge list"))[0]
    assert (newest["title"], newest["content_type"], newest["tags"]) == ("Charts", "convention", ["a", "b"])
    assert stored(boot, newest["id"]).content == "Lint each helm chart"

    assert json.loads(run(boot, "recall helm --role dev --project x --verbose"))["retrieved"] == [NEW]
    assert newest["id"] in json.loads(run(boot, "recall helm --role ops"))["retrieved"]
    listed = {row["id"] for row in json.loads(run(boot, "memory index --json"))}
    assert listed == {OLD, NEW, SKILL, TWIN, WAITING, newest["id"]}
    assert "Deploy with helm." in run(boot, f"memory open {NEW}")
    assert json.loads(run(boot, "memory migrate --dry-run --json"))["knowledge"] == 6

    run(boot, "wipe --yes")
    assert boot.project().memories() == []


def test_rsi_boots_other_commands_and_flags_keep_working(boot, home):
    assert run(boot, "impact -- --period day --md").startswith("Today\n")
    payload = json.dumps({"model": "Kimi K3", "context_window": {"remaining_percentage": 71}})
    line = run(boot, "statusline --lang zh --style geek --no-rsi --no-quip --plain", stdin=payload)
    assert line == "Kimi K3 │ 上下文余 71%\n"
    with Client(home, "--watch", "--project-root", str(boot.path)) as client:
        assert client.call("rsi_recall", task="helm")["data"]["retrieved"] == [NEW]


def test_a_memflywheel_store_comes_with_traces_and_skills(repo, project, tmp_path):
    store = tmp_path / "fly"
    cited = "## Sources\n\n- /gone/.memflywheel/sources/session-ab.jsonl#L2-L2\n"
    repo.write(
        store / "context/ci.md",
        f"---\nname: CI: where\ndescription: a: b\ntype: context\nretrieval_terms:\n  - runner\n---\n\nOn our own machines.\n\n{cited}",
    )
    repo.write(store / "style/short.md", "---\nname: Short\ntype: style\n---\n\nKeep answers short.")
    repo.write(
        store / ".memflywheel/sources/session-ab.jsonl",
        lines_of({"role": "user", "text": "uncited"}, {"role": "user", "text": "we host CI"}),
    )
    repo.write(store / ".archive/context/old.md", "---\nname: Old\ntype: context\n---\nOld")
    repo.write(store / "MEMORY.md", "- [CI](context/ci.md)")
    repo.write(
        store / "learned-skills/memflywheel-learned-ship/SKILL.md",
        "---\nname: memflywheel-learned-ship\ndescription: Use when shipping\n---\n1. Ship",
    )
    repo.write(store / "learned-skills/memflywheel-learned-ship/assets/logo.png", bytes(range(256)))
    result = repo.json("import", str(store))
    assert result["format"] == "memflywheel"
    assert [row["path"] for row in result["skipped"]] == [".archive/context/old.md", "MEMORY.md"]
    found = {memory.title: memory for memory in pending(project)}
    assert (found["CI: where"].content, found["CI: where"].fields["terms"]) == ("On our own machines.", ["runner"])
    trace = project.call("rsi_memory", action="source", id=found["CI: where"].id)["data"]["text"]
    assert "we host CI" in trace
    assert "uncited" not in trace
    assert repo.json("import", str(store))["imported"] == []
    repo.run("review", "approve", "--all")
    assert (repo / ".rsi/memory/skills/ship/assets/logo.png").read_bytes() == bytes(range(256))
    assert project.search("short answers")[0].memory.path.startswith("memory/local/")


@pytest.mark.parametrize(
    ("files", "target", "origin", "expected"),
    [
        (
            {"MEMORY.md": "- [x](f.md)", "f.md": "---\nname: Mocks\ntype: feedback\n---\nNever mock the database"},
            "",
            "claude-code",
            [("prohibition", "Mocks")],
        ),
        ({"MEMORY.md": "# Notes\nThe build needs Java 21"}, "", "claude-code", [("documentation", "Notes")]),
        ({"a.md": "# Deploys\nNever deploy on a Friday."}, "", "markdown", [("prohibition", "Deploys")]),
        ({"a.md": "# 日志\n日志必须带上请求 id。"}, "", "markdown", [("convention", "日志")]),
        ({"a/b.md": "# Ports\nStaging uses 8443", "c.txt": "x"}, "", "markdown", [("documentation", "Ports")]),
        (
            {"m.json": json.dumps({"type": "entity", "name": "Billing", "observations": ["runs nightly"]})},
            "m.json",
            "mcp-memory",
            [("documentation", "Billing")],
        ),
    ],
)
def test_other_formats_are_recognised(repo, project, tmp_path, files, target, origin, expected):
    for name, text in files.items():
        repo.write(tmp_path / "from" / name, text)
    assert repo.json("import", str(tmp_path / "from" / target))["format"] == origin
    assert [(memory.type, memory.title) for memory in pending(project)] == expected
