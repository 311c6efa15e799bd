"""Switching from rsi-boot, MemFlywheel and other tools."""

import json
import sqlite3
import time
from contextlib import closing

import pytest
from doors import Talk, lines_of, pending, titles, with_status

OLD, NEW, SKILL, TWIN, WAITING = (digit * 32 for digit in "abcde")
BOOT_MEMORIES = [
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
]


@pytest.fixture
def boot(repo):
    """A store in rsi-boot's shapes."""
    for path, identity, kind, rest in BOOT_MEMORIES:
        repo.write(f".rsi/memory/{path}", f"id: {identity}\ntype: {kind}\n{rest}\n")
    repo.write(".rsi/catalog.yaml", f"edges:\n- from: {NEW}\n  to: {OLD}\n  rel: supersedes\n")
    repo.write(".rsi/identity.json", '{"project_id": "local", "root": "/elsewhere"}')
    now = time.strftime("%Y-%m-%dT%H:%M:%S.123456+00:00", time.gmtime())
    event = {"id": "1", "ts": now, "kind": "recall", "token": "old-token", "retrieved": [NEW]}
    repo.write(".rsi/logs/events.jsonl", lines_of(event))
    return repo


@pytest.fixture
def migrated(boot):
    boot.run("memory", "migrate")
    return boot.project()


def stored(project, identity):
    return next(memory for memory in project.memories() if memory.id == identity)


def told(project, tool, **arguments):
    """A tool's whole result, as text."""
    return json.dumps(project.call(tool, **arguments), ensure_ascii=False)


# rsi-boot's files


@pytest.mark.parametrize(
    ("identity", "expected"),
    [
        (OLD, ("convention", "archived", "yes", "007")),
        (NEW, ("convention", "active", "部署", "Deploy with helm.\n  Then wait.")),
        (SKILL, ("skill", "active", "ship", "Tag it\nPush it")),
        (WAITING, ("prohibition", "pending_review", "Waits", "Never nap")),
    ],
)
def test_a_memory_comes_over_with_its_id_status_and_exact_text(migrated, identity, expected):
    memory = stored(migrated, identity)
    assert (memory.type, memory.status, memory.title, memory.content) == expected


def test_tags_and_edges_come_over(migrated):
    assert stored(migrated, NEW).fields["tags"] == ["ops"]
    assert stored(migrated, NEW).fields["supersedes"] == [OLD]


def test_a_lesson_that_rsi_boot_kept_twice_comes_once_and_goes_with_one_delete(boot, migrated):
    assert titles(migrated.recall("close the pool")) == ["Pool"]
    boot.run("knowledge", "delete", TWIN)
    assert migrated.recall("close the pool").hits == []


def test_rsi_boots_log_still_counts_and_its_recalls_take_feedback(migrated):
    assert migrated.call("rsi_stats", period="week")["summary"]["recalls"] == 1
    assert migrated.call("rsi_feedback", feedback_token="old-token", action="accepted")["status"] == "success"


def test_an_old_candidate_does_not_expire_as_soon_as_it_has_come_over(migrated):
    migrated.dream()
    assert [memory.id for memory in pending(migrated)] == [WAITING]


def test_the_originals_move_to_the_backup(boot):
    originals = boot.files(".rsi/memory")
    boot.run("memory", "migrate")
    assert set(originals.values()) <= set(boot.files(".rsi/backup").values())
    assert [name for name in boot.files(".rsi/memory") if name.endswith(".yaml")] == []


def test_migration_takes_the_machines_path_out_of_what_git_gets(boot, migrated):
    assert "/elsewhere" not in boot.read(".rsi/identity.json")


def test_migrating_again_changes_nothing(boot, migrated):
    before = boot.files(".rsi/memory")
    boot.run("memory", "migrate")
    assert boot.files(".rsi/memory") == before


def test_the_older_database_is_converted_and_a_bad_row_is_named_and_stops_no_other(repo, project):
    (repo / ".rsi").mkdir(exist_ok=True)
    with closing(sqlite3.connect(repo / ".rsi/rsi.db")) as database, database:
        columns = "id, title, content, content_type, tags, status"
        database.execute(f"create table knowledge_items ({columns}, roles, domain, source_url, created_at)")
        rows = [
            ("90909090", "Huge", "x" * 30_000, "faq", "[]", "active"),
            (NEW, "A", "One", "experience", '["旧"]', "active"),
            ("7", "B", "Two", "faq", None, "suppressed"),
        ]
        database.executemany(f"insert into knowledge_items ({columns}) values (?, ?, ?, ?, ?, ?)", rows)
    for _ in range(2):
        done = repo.run("memory", "migrate", code=1)
        assert "90909090" in done.stdout + done.stderr
    assert sorted((memory.title, memory.type, memory.status) for memory in project.memories()) == [
        ("A", "convention", "active"),
        ("B", "documentation", "archived"),
    ]
    assert (repo / ".rsi/rsi.db").exists()


def test_doctor_says_what_has_not_come_over(boot):
    boot.write(".gitignore", ".rsi/\n")
    boot.write("rsi-boot.yaml", "enhance:\n  extract_llm: true\n  model:\n    api_key: env:OPENAI_KEY\n")
    printed = boot.run("doctor", code=1).stdout
    assert "ignore" in printed
    assert "enhance" in printed
    assert "memory migrate" in printed


# rsi-boot's tools and commands, on what has come over


@pytest.mark.parametrize(
    ("tool", "arguments", "expected"),
    [
        ("rsi_recall", {"task": "helm"}, "Deploy with helm."),
        ("rsi_explore", {}, "general"),
        ("rsi_explore", {"path": "general"}, "部署"),
        ("rsi_explore", {"path": "general"}, OLD[:8]),
        ("rsi_knowledge_search", {"query": "nap"}, WAITING[:8]),
        ("rsi_memory", {"action": "open", "id": NEW}, "Then wait."),
        ("rsi_memory", {"action": "index"}, "部署"),
        ("rsi_memory", {"action": "reindex"}, "success"),
        ("rsi_memory", {"action": "graph"}, "supersedes"),
    ],
)
def test_the_reading_tools_find_what_came_over(migrated, tool, arguments, expected):
    assert expected in told(migrated, tool, **arguments)


def test_an_agent_edits_merges_and_deletes_what_came_over(migrated):
    migrated.call("rsi_knowledge_update", id=NEW, domain="ops")
    assert stored(migrated, NEW).fields["domain"] == "ops"
    short = migrated.add("Helm", "Use helm.")
    migrated.call("rsi_knowledge_update", action="merge", ids=[short.id, NEW])
    assert stored(migrated, short.id).status == "archived"
    migrated.call("rsi_knowledge_delete", id=NEW)
    assert stored(migrated, NEW).status == "archived"


@pytest.mark.parametrize(("action", "status"), [("approve", "active"), ("reject", "archived")])
def test_an_agent_reviews_what_waited_in_rsi_boot(migrated, action, status):
    migrated.call("rsi_knowledge_review", action=action, id=WAITING)
    assert stored(migrated, WAITING).status == status


def test_the_tools_list_a_conflict_and_a_stale_source(boot, migrated):
    boot.write("CLAUDE.md", "- Never deploy with helm.\n")
    migrated.add("Logs", "Kept for a week", source="docs/gone.md")
    migrated.dream()
    assert NEW[:8] in told(migrated, "rsi_conflicts", action="list")
    assert "docs/gone.md" in told(migrated, "rsi_memory_health", action="scan")


def test_a_lesson_is_caught_and_then_recorded(migrated):
    caught = migrated.call("rsi_learn", action="teach_catch", trigger={"error_signature": "EADDRINUSE"})
    lesson = {
        "error_signature": "EADDRINUSE",
        "wrong_action": "start a second server",
        "correct_fix": "reuse the first",
    }
    migrated.call("rsi_learn", action="teach_record", id=caught["id"], lesson=lesson)
    assert "reuse the first" in migrated.recall("EADDRINUSE").text


def test_rsi_boots_commands_keep_their_names_and_flags(boot, migrated, home):
    boot.run("init")
    assert (home / ".rsi/config.yaml").exists()
    boot.write("CONTRIBUTING.md", "You must run `make lint` before a commit.\n")
    boot.run("bootstrap", "--host-judge", "--consent", "--force")
    assert "CONTRIBUTING.md" in "".join(
        told(migrated, "rsi_learn", action="pack_open", id=pack) for pack in packs(migrated)
    )
    boot.run("knowledge", "add", "--title", "Charts", "--content", "Lint each helm chart")
    assert "Lint each helm chart" in boot.run("recall", "helm").stdout
    assert "Deploy with helm." in boot.run("memory", "open", NEW).stdout
    boot.run("wipe", "--yes")
    assert migrated.search("helm") == []


def packs(project):
    return [pack["id"] for pack in project.call("rsi_learn", action="pack_list")["packs"]]


# Other tools


def folder_of(repo, files):
    """Write another tool's files beside the repository."""
    for name, content in files.items():
        repo.write(f"../from/{name}", content)
    return (repo / "../from").resolve()


@pytest.fixture
def flywheel(repo):
    """A store in MemFlywheel's shapes, imported."""
    header = "---\nname: CI: where\ndescription: a: b\ntype: context\nretrieval_terms:\n  - runner\n---\n"
    cited = "## Sources\n\n- /gone/.memflywheel/sources/session-ab.jsonl#L1-L1\n"
    skill = "---\nname: memflywheel-learned-ship\ndescription: Use when shipping\n---\n1. Ship"
    files = {
        "context/ci.md": f"{header}\nOn our own machines.\n\n{cited}",
        "style/short.md": "---\nname: Short\ntype: style\n---\n\nKeep answers short.",
        ".memflywheel/sources/session-ab.jsonl": lines_of({"role": "user", "text": "we host CI"}),
        ".archive/context/old.md": "---\nname: Old\ntype: context\n---\nOld",
        "MEMORY.md": "- [CI](context/ci.md)",
        "learned-skills/memflywheel-learned-ship/SKILL.md": skill,
        "learned-skills/memflywheel-learned-ship/assets/logo.png": bytes(range(256)),
    }
    folder = folder_of(repo, files)
    repo.run("import", folder)
    return folder


def test_a_memflywheel_store_waits_for_review_without_its_index_and_archive(project, flywheel):
    assert sorted(memory.title for memory in pending(project)) == ["CI: where", "Short", "ship"]
    assert with_status(project, "active") == []


def test_an_imported_memory_keeps_its_text_and_terms(project, flywheel):
    (memory,) = [memory for memory in pending(project) if memory.title == "CI: where"]
    assert memory.content == "On our own machines."
    assert memory.fields["terms"] == ["runner"]


def test_importing_again_adds_nothing(repo, project, flywheel):
    repo.run("import", flywheel)
    assert len(project.memories()) == 3


def test_an_imported_skill_brings_its_files(repo, flywheel):
    repo.run("review", "approve", *repo.waiting())
    assert (repo / ".rsi/memory/skills/ship/assets/logo.png").read_bytes() == bytes(range(256))


def test_an_imported_preference_stays_out_of_git(repo, project, flywheel):
    repo.run("review", "approve", *repo.waiting())
    (memory,) = [memory for memory in with_status(project, "active") if memory.title == "Short"]
    assert f".rsi/{memory.path}" not in repo.shared_files()


@pytest.mark.parametrize(
    ("files", "target", "expected"),
    [
        (
            {"MEMORY.md": "- [x](f.md)", "f.md": "---\nname: Mocks\ntype: feedback\n---\nNever mock the database"},
            "",
            ("prohibition", "Mocks"),
        ),
        ({"MEMORY.md": "# Notes\nThe build needs Java 21"}, "", ("documentation", "Notes")),
        ({"a.md": "# Deploys\nNever deploy on a Friday."}, "", ("prohibition", "Deploys")),
        ({"a.md": "# 日志\n日志必须带上请求 id。"}, "", ("convention", "日志")),
        ({"a/b.md": "# Ports\nStaging uses 8443", "c.txt": "x"}, "", ("documentation", "Ports")),
        ({"a.md": "# Billing\nIt runs nightly"}, "a.md", ("documentation", "Billing")),
    ],
)
def test_claude_codes_folder_and_plain_markdown_are_imported(repo, project, files, target, expected):
    repo.run("import", folder_of(repo, files) / target)
    assert [(memory.type, memory.title) for memory in pending(project)] == [expected]


# rsi-boot's files are read only by `memory migrate`


def test_rsi_boots_files_are_no_memories_until_they_are_migrated(boot):
    assert boot.project().memories() == []


@pytest.mark.parametrize("words", ["", "recall helm"])
def test_until_then_a_command_says_so(boot, words):
    done = boot.run(*words.split(), code=None)
    assert "memory migrate" in done.stdout + done.stderr


def test_until_then_a_conversation_says_so_once(boot):
    talk = Talk(boot)
    told_of_it = [talk.start() + talk.notice, talk.prompt("deploy with helm") + talk.notice]
    assert ["memory migrate" in text for text in told_of_it] == [True, False]


def test_until_then_an_agent_with_no_hooks_is_told(boot):
    assert "memory migrate" in told(boot.project(), "rsi_recall", task="helm")


def test_a_prohibition_that_is_not_migrated_yet_fails_the_check(boot):
    boot.write(".rsi/memory/prohibitions/n--ffffffff.yaml", "type: prohibition\ntitle: No npm\ncontent: Use pnpm\n")
    boot.commit()
    boot.run("check", code=1)


def test_a_session_audit_is_one_action(boot, migrated):
    kept = migrated.call("rsi_learn", action="audit", text="Ran the tests; all pass.")
    assert "all pass" in boot.read(kept["path"])


# What an import leaves out


def test_an_index_with_an_introduction_is_no_memory(repo, project):
    files = {
        "MEMORY.md": "# Memory\n\nWhat was learned about this project, by topic.\n\n- [Mocks](mocks.md)\n",
        "mocks.md": "---\nname: Mocks\ntype: feedback\n---\nNever mock the database",
    }
    repo.run("import", folder_of(repo, files))
    assert [memory.title for memory in pending(project)] == ["Mocks"]


def test_importing_a_hosts_own_skills_leaves_no_second_copy_there(repo):
    skill = "---\nname: deployStaging\ndescription: Use when deploying to staging\n---\n1. Run make stage\n"
    repo.write(".claude/skills/deployStaging/SKILL.md", skill)
    repo.run("install", "claude")
    repo.run("import", ".claude/skills")
    if repo.waiting():
        repo.run("review", "approve", *repo.waiting())
    repo.run("sync")
    assert repo.files(".claude/skills") == {".claude/skills/deployStaging/SKILL.md": skill.encode()}
