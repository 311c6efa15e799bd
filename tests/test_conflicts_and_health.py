"""Conflicts between rules, and memories that are disputed or stale."""

import pytest
from helpers import titles, with_status


def open_conflicts(project):
    project.call("rsi_conflicts", action="scan")
    return project.call("rsi_conflicts", action="list")["data"]["conflicts"]


@pytest.mark.parametrize(
    ("first", "second", "conflict"),
    [
        ("Use pnpm", "Use npm", True),
        ("Use pnpm to install dependencies", "Use npm for installing packages", True),
        ("Indent with tabs", "Never indent with tabs", True),
        ("Indent with tabs", "Indent with spaces", True),
        ("用 tab 缩进", "禁止用 tab 缩进", True),
        ("Always squash commits before merging", "Do not squash commits before merging", True),
        ("Use pnpm", "Never use npm", False),
        ("Use pnpm, not npm", "Use pnpm instead of yarn", False),
        ("Use pnpm in the web folder", "Use npm for legacy docs", False),
        ("Use pnpm", "Use pytest", False),
        ("Never log passwords", "Log every request", False),
        ("The line limit is 100", "The line limit is 120", True),
        ("Indent with two spaces", "Indent with 4 spaces", True),
        ("Use pnpm, not npm", "Use npm", True),
        ("统一使用 pnpm", "统一使用 npm", True),
        ("缩进使用空格", "缩进使用 tab", True),
        ("In tests, use mocks", "In production, never use mocks", False),
        ("Use mocks", "Never use mocks, unless the service is paid", False),
        ("Always run the linter before a merge", "Never run the linter after a merge", False),
        ("Controllers must call services.", "Services must never call controllers.", False),
        ("Service 层可以调用 DAO 层。", "DAO 层禁止调用 Service 层。", False),
        ("Use `===` for comparisons.", "Never use `==` for comparisons.", False),
        ("Use `git branch -d`.", "Never use `git branch -D`.", False),
        ("Use Python 3.", "Use Python 3.12.", False),
        ("Lines must not exceed 80 characters", "Lines must not exceed 120 characters", True),
        ("每行不超过 80 个字符", "每行不超过 120 个字符", True),
        ("The default branch is `main`", "The default branch is `master`", True),
        ("Prefer interfaces over types", "Prefer types over interfaces", True),
        ("Use float for money", "Never use decimal for money", False),
        ("Never commit generated files", "Always commit the generated files of the schema", False),
    ],
)
def test_subject_and_polarity_decide(project, first, second, conflict):
    project.add("", first)
    project.add("", second)
    assert len(open_conflicts(project)) == conflict


def test_a_conflict_is_marked_explained_and_resolved(repo, clock):
    project = repo.project(clock=clock)
    project.add("", "Use npm")
    clock.advance(days=1)
    project.add("", "Use pnpm")
    (conflict,) = open_conflicts(project)
    assert "in conflict" in project.recall("pnpm").text
    explained = project.call("rsi_conflicts", action="explain", conflict_id=conflict["id"][:8])["data"]
    assert [side["excerpt"] for side in explained["sides"]] == ["Use pnpm", "Use npm"]
    project.call("rsi_conflicts", action="resolve", conflict_id=conflict["id"], resolution="keep_item")
    assert titles(project.recall("pnpm or npm")) == ["Use pnpm"]
    assert "in conflict" not in project.recall("pnpm").text
    project.add("", "Use npm")
    (again,) = open_conflicts(project)
    project.call("rsi_conflicts", action="resolve", decisions=[{"conflict_id": again["id"], "resolution": "coexist"}])
    assert open_conflicts(project) == []


def test_a_rule_file_can_be_the_other_side(repo, project):
    project.add("", "Never indent with tabs", "prohibition")
    repo.write("CLAUDE.md", "- Indent with tabs\n")
    (conflict,) = open_conflicts(project)
    assert (conflict["user_rule_path"], conflict["conflict_type"]) == ("CLAUDE.md", "contradiction")
    repo.write("CLAUDE.md", "- Indent with spaces\n")
    assert open_conflicts(project) == []


@pytest.mark.parametrize(
    ("first", "other_file", "second", "conflict"),
    [
        ("## Style\n- Indent with tabs", "CLAUDE.md", "## Formatting\n- Indent with spaces", True),
        ("## Don't\n- Squash commits", "CLAUDE.md", "- Always squash commits", True),
        ("Never:\n- Squash commits", "CLAUDE.md", "- Always squash commits", True),
        ("## Go\n- Indent with tabs", "CLAUDE.md", "## Python\n- Indent with spaces", False),
        ("## Acme\n- Indent with tabs\n## Zenith\n- Indent with spaces", "CLAUDE.md", "", False),
        ("- Indent with tabs", "web/AGENTS.md", "- Indent with spaces", False),
        ("## Error handling\n- Always wrap errors", "CLAUDE.md", "## Error handling\n- Never panic", False),
    ],
)
def test_two_passages_conflict_only_in_one_scope(repo, project, first, other_file, second, conflict):
    repo.write("AGENTS.md", first)
    repo.write(other_file, second)
    assert len(open_conflicts(project)) == conflict


@pytest.mark.parametrize(
    ("first", "second", "conflict"),
    [
        ("## Pull requests\nOpen them as drafts", "## Pull requests\nNever merge your own", False),
        ("## Error handling\nUse wrapped errors", "## Error handling\nLog each one", False),
        ("## 开发规范\n组件放在 ui 目录", "## 开发规范\n使用组合式写法", False),
        ("## 前端要求\n组件放在 ui 目录", "## 前端要求\n兼容深色主题", False),
        ("## Working with dates\nStore them in UTC", "## Working with dates\nFormat them late", False),
        ("## Always squash commits\nIt is tidy", "## Never squash commits\nIt loses history", True),
        ("## Go\nIndent with tabs", "## Python\nAlways indent with spaces", False),
        ("## Code style\nIndent with tabs", "## Code style\nNever indent with tabs", True),
    ],
)
def test_a_heading_that_opens_a_memory_claims_nothing(project, first, second, conflict):
    project.add(first.partition("\n")[2], first)
    project.add(second.partition("\n")[2], second, "prohibition")
    assert len(open_conflicts(project)) == conflict


def test_the_mark_goes_as_soon_as_the_rule_file_is_mended(repo, project):
    repo.write("CLAUDE.md", "- Indent with tabs\n")
    repo.run("knowledge", "add", "--content", "Never indent with tabs")
    assert project.recall("indent").text.count("in conflict") == 2
    repo.write("CLAUDE.md", "- Indent with spaces\n")
    assert "in conflict" not in project.recall("indent").text


def test_a_doubtful_pair_is_a_question_for_the_model_and_marks_no_line(repo, project):
    old = project.add("", "Always commit the generated files of the schema")
    saved = repo.json("knowledge", "add", "--content", "Never commit generated files")
    assert [row["id"] for row in saved["may_conflict"]] == [old.id]
    assert "only if both cannot hold" in saved["conflict_help"]
    project.dream()
    (source,) = project.call("rsi_learn", action="pack_open", id="dream")["data"]["sources"]
    assert source["kind"] == "doubtful_conflict"
    assert "conflict" not in project.recall("commit generated files").text


def test_a_write_names_what_it_contradicts_and_retiring_a_side_closes_it(repo, project):
    old = project.add("", "Indent with tabs")
    assert repo.json("knowledge", "add", "--content", "Never indent with tabs")["conflicts"][0]["id"] == old.id
    assert "in conflict" in project.recall("indent").text
    repo.run("knowledge", "delete", old.id)
    assert "in conflict" not in project.recall("indent").text


def findings(project):
    project.call("rsi_memory_health", action="scan")
    return project.call("rsi_memory_health", action="list")["findings"]


def test_feedback_blames_only_the_memory_that_it_contradicts(repo, project):
    wrong = project.add("", "Indent Python with tabs")
    project.add("", "Indent YAML by two columns")
    for advice in ("revise", "archive"):
        token = project.recall("how to indent").feedback_token
        project.call("rsi_feedback", feedback_token=token, action="rejected", comment="Never indent Python with tabs")
        before = repo.files(".rsi/memory")
        (finding,) = findings(project)
        assert (finding["memory_id"], finding["kind"], finding["recommended"]) == (wrong.id, "incorrect", advice)
        assert repo.files(".rsi/memory") == before
    assert "disputed" in project.recall("indent Python").text
    project.call("rsi_memory_health", action="resolve", finding_id=findings(project)[0]["id"], resolution="archive")
    assert [memory.id for memory in with_status(project, "archived")] == [wrong.id]


def test_a_memory_whose_file_is_gone_is_still_recalled_and_says_so(repo, clock):
    project = repo.project(clock=clock)
    path = repo.write("src/auth.py", "")
    memory = project.add("Auth", "Sessions are checked in src/auth.py")
    assert "stale" not in project.recall("sessions").text
    path.unlink()
    clock.advance(days=12)
    assert "stale: src/auth.py is gone; written 12 days ago" in project.recall("sessions").text
    project.call("rsi_knowledge_update", id=memory.id, tags=["auth"])
    (finding,) = findings(project)
    project.call("rsi_memory_health", action="resolve", finding_id=finding["id"], resolution="snooze")
    assert findings(project) == []
    clock.advance(days=8)
    assert len(findings(project)) == 1


def test_only_a_change_to_the_cited_passage_makes_it_stale(repo, project):
    repo.write("docs/ops.md", "Logs are kept for fourteen days.\n\nOther text.\n")
    project.add("Logs", "Logs are kept for fourteen days", source="docs/ops.md")
    project.add("Traced", "From a conversation", source=".rsi/sources/absent.md")
    project.add("Linked", "From the web", source="docs.example.com")
    repo.write("docs/ops.md", "New intro.\n\nLogs are kept for\nfourteen days.\n")
    assert findings(project) == []
    repo.write("docs/ops.md", "Logs are kept for thirty days.\n")
    assert [(row["title"], row["kind"]) for row in findings(project)] == [("Logs", "stale_source")]


def complain_about_tabs(project):
    token = project.recall("how to indent").feedback_token
    project.call("rsi_feedback", feedback_token=token, action="rejected", comment="Never indent Python with tabs")


def test_an_edit_answers_the_complaints_before_it_and_not_those_after(repo, clock):
    project = repo.project(clock=clock)
    memory = project.add("", "Indent Python with tabs")
    complain_about_tabs(project)
    assert len(findings(project)) == 1
    clock.advance(days=1)
    project.call("rsi_knowledge_update", id=memory.id, content="Indent Python with tabs, as the formatter does")
    assert findings(project) == []
    assert "disputed" not in project.recall("indent Python").text
    clock.advance(days=1)
    complain_about_tabs(project)
    assert [finding["evidence_count"] for finding in findings(project)] == [1]


@pytest.mark.parametrize(("days", "disputed"), [(13, True), (15, False)])
def test_a_complaint_counts_for_two_weeks(repo, clock, days, disputed):
    project = repo.project(clock=clock)
    project.add("", "Indent Python with tabs")
    complain_about_tabs(project)
    clock.advance(days=days)
    assert bool(findings(project)) == disputed
