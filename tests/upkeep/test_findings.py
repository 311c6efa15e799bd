"""Keeping memory true: conflicts, disputes, stale sources, duplicates and dream."""

import json
import time

import pytest
from doors import Talk, pending, titles, with_status


def findings(repo, command):
    """The findings that `rsi conflicts` or `rsi health` lists."""
    return repo.json(command, code=None)["findings"]


def conflicts(repo):
    """Those that are certain, without pairs that are only similar."""
    return [finding for finding in findings(repo, "conflicts") if finding["kind"] == "conflict"]


def disputes(repo):
    return [finding for finding in findings(repo, "health") if finding["kind"] == "incorrect"]


def stale(repo):
    return [finding for finding in findings(repo, "health") if finding["kind"] == "stale_source"]


def names(finding, memory):
    return memory.id[:8] in json.dumps(finding)


def keep_both(repo, conflict):
    repo.run("conflicts", "resolve", conflict["id"])


def retire_one_side(repo, conflict, memory):
    repo.run("conflicts", "resolve", conflict["id"], "--archive", memory.id)


def retire(repo, finding):
    repo.run("health", "resolve", finding["id"], "--archive", finding["memories"][0]["id"])


# Conflicts


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("Indent with tabs", "Never indent with tabs"),
        ("用 tab 缩进", "禁止用 tab 缩进"),
        ("Always squash commits before merging", "Do not squash commits before merging"),
    ],
)
def test_a_rule_conflicts_with_its_opposite(repo, project, first, second):
    memories = [project.add("", first), project.add("", second)]
    (conflict,) = conflicts(repo)
    assert [names(conflict, memory) for memory in memories] == [True, True]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("Use pnpm", "Never use npm"),
        ("Use pnpm, not npm", "Use pnpm instead of yarn"),
        ("Use pnpm in the web folder", "Use npm for legacy docs"),
        ("Use pnpm", "Use pytest"),
        ("Never log passwords", "Log every request"),
        ("In tests, use mocks", "In production, never use mocks"),
        ("Use mocks", "Never use mocks, unless the service is paid"),
        ("Always run the linter before a merge", "Never run the linter after a merge"),
        ("Controllers must call services.", "Services must never call controllers."),
        ("Service 层可以调用 DAO 层。", "DAO 层禁止调用 Service 层。"),
        ("Use `===` for comparisons.", "Never use `==` for comparisons."),
        ("Use Python 3.", "Use Python 3.12."),
        ("Use float for money", "Never use decimal for money"),
        ("Never commit generated files", "Always commit the generated files of the schema"),
    ],
)
def test_rules_that_can_both_hold_do_not_conflict(repo, project, first, second):
    project.add("", first)
    project.add("", second)
    assert conflicts(repo) == []


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("Lines must not exceed 80 characters", "Lines must not exceed 120 characters"),
        ("每行不超过 80 个字符", "每行不超过 120 个字符"),
        ("Prefer interfaces over types", "Prefer types over interfaces"),
    ],
)
def test_rules_that_differ_in_a_detail_are_listed_for_judgement(repo, project, first, second):
    memories = [project.add("", first), project.add("", second)]
    (finding,) = findings(repo, "conflicts")
    assert [names(finding, memory) for memory in memories] == [True, True]


def test_a_conflict_stands_until_one_side_is_retired(repo, project):
    old = project.add("", "Indent with tabs")
    project.add("", "Never indent with tabs")
    (conflict,) = conflicts(repo)
    retire_one_side(repo, conflict, old)
    assert titles(project.recall("indent")) == ["Never indent with tabs"]
    assert conflicts(repo) == []


def test_a_list_that_finds_something_exits_with_1(repo, project):
    project.add("", "Indent with tabs")
    repo.run("conflicts", code=0)
    project.add("", "Never indent with tabs")
    repo.run("conflicts", code=1)


def test_a_conflict_that_was_settled_for_both_stays_settled(repo, project):
    project.add("", "Indent with tabs")
    project.add("", "Never indent with tabs")
    keep_both(repo, *conflicts(repo))
    assert conflicts(repo) == []
    assert len(project.recall("indent").hits) == 2


def test_a_rule_file_can_be_the_other_side_until_it_is_mended(repo, project):
    project.add("", "Never indent with tabs", "prohibition")
    repo.write("CLAUDE.md", "- Indent with tabs\n")
    (conflict,) = conflicts(repo)
    assert "CLAUDE.md" in json.dumps(conflict)
    repo.write("CLAUDE.md", "- Indent with spaces\n")
    assert conflicts(repo) == []


@pytest.mark.parametrize(
    ("first", "other_file", "second", "count"),
    [
        ("## Style\n- Indent with tabs", "CLAUDE.md", "## Formatting\n- Never indent with tabs", 1),
        ("## Go\n- Indent with tabs", "CLAUDE.md", "## Python\n- Indent with spaces", 0),
        ("## Acme\n- Indent with tabs\n## Zenith\n- Never indent with tabs", "CLAUDE.md", "", 0),
        ("- Indent with tabs", "web/AGENTS.md", "- Never indent with tabs", 0),
        ("## Error handling\n- Always wrap errors", "CLAUDE.md", "## Error handling\n- Never panic", 0),
    ],
)
def test_two_passages_conflict_only_in_one_scope(repo, first, other_file, second, count):
    repo.write("AGENTS.md", first)
    repo.write(other_file, second)
    assert len(conflicts(repo)) == count


@pytest.mark.parametrize(
    ("first", "second", "count"),
    [
        ("## Pull requests\nOpen them as drafts", "## Pull requests\nNever merge your own", 0),
        ("## Error handling\nUse wrapped errors", "## Error handling\nLog each one", 0),
        ("## 开发规范\n组件放在 ui 目录", "## 开发规范\n使用组合式写法", 0),
        ("## 前端要求\n组件放在 ui 目录", "## 前端要求\n兼容深色主题", 0),
        ("## Working with dates\nStore them in UTC", "## Working with dates\nFormat them late", 0),
        ("## Always squash commits\nIt is tidy", "## Never squash commits\nIt loses history", 1),
        ("## Go\nIndent with tabs", "## Python\nAlways indent with spaces", 0),
        ("## Code style\nIndent with tabs", "## Code style\nNever indent with tabs", 1),
    ],
)
def test_a_shared_heading_is_no_conflict(repo, project, first, second, count):
    project.add(first.partition("\n")[2], first)
    project.add(second.partition("\n")[2], second, "prohibition")
    assert len(conflicts(repo)) == count


def test_a_conflict_goes_as_soon_as_the_rule_file_is_mended(repo):
    repo.write("CLAUDE.md", "- Indent with tabs\n")
    repo.run("knowledge", "add", "--content", "Never indent with tabs")
    assert len(conflicts(repo)) == 1
    repo.write("CLAUDE.md", "- Indent with spaces\n")
    assert conflicts(repo) == []


def save_as_told(project, words):
    return project.call("rsi_knowledge_add", content=words, said=words)


def test_a_save_names_a_similar_rule_which_is_no_certain_conflict(repo, project):
    old = project.add("", "Always commit the generated files of the schema")
    assert names(save_as_told(project, "Never commit generated files"), old)
    assert conflicts(repo) == []


def test_a_save_names_what_it_contradicts_and_deleting_that_ends_the_conflict(repo, project):
    old = project.add("", "Indent with tabs")
    assert names(save_as_told(project, "Never indent with tabs"), old)
    assert len(conflicts(repo)) == 1
    repo.run("knowledge", "delete", old.id)
    assert conflicts(repo) == []


# Disputes and stale sources


def complain_about_tabs(project):
    token = project.recall("how to indent").feedback_token
    project.call("rsi_feedback", feedback_token=token, action="rejected", comment="Never indent Python with tabs")


def test_a_complaint_disputes_only_the_memory_that_it_contradicts(repo, project):
    wrong = project.add("", "Indent Python with tabs")
    project.add("", "Indent YAML by two columns")
    complain_about_tabs(project)
    (finding,) = disputes(repo)
    assert names(finding, wrong)


def test_a_disputed_memory_is_retired_only_when_the_finding_is_resolved(repo, project):
    wrong = project.add("", "Indent Python with tabs")
    complain_about_tabs(project)
    complain_about_tabs(project)
    before = repo.files(".rsi/memory")
    (finding,) = disputes(repo)
    assert repo.files(".rsi/memory") == before
    retire(repo, finding)
    assert [memory.id for memory in with_status(project, "archived")] == [wrong.id]


def test_an_edit_answers_the_complaints_before_it_and_not_those_after(repo, project, clock):
    clock.advance(days=-1)
    memory = project.add("", "Indent Python with tabs")
    complain_about_tabs(project)
    assert len(disputes(repo)) == 1
    clock.advance(days=1)
    repo.run("knowledge", "update", memory.id, "--content", "Indent Python with tabs. The formatter does so too.")
    assert disputes(repo) == []
    clock.advance(days=1)
    complain_about_tabs(project)
    assert len(disputes(repo)) == 1


@pytest.mark.parametrize(("days", "count"), [(13, 1), (15, 0)])
def test_a_complaint_counts_for_two_weeks(repo, project, clock, days, count):
    clock.advance(days=-days)
    project.add("", "Indent Python with tabs")
    complain_about_tabs(project)
    assert len(disputes(repo)) == count


def test_a_memory_whose_file_is_gone_is_still_recalled_with_a_warning_and_its_date(repo, project):
    path = repo.write("src/auth.py", "")
    project.add("Auth", "Sessions are checked in src/auth.py", created_at="2024-05-06T07:00:00Z")
    assert "stale" not in project.recall("sessions").text
    path.unlink()
    assert "stale" in project.recall("sessions").text
    assert "2024-05-06" in project.recall("sessions").text


def test_a_new_tag_does_not_make_a_stale_memory_fresh(repo, project):
    path = repo.write("src/auth.py", "")
    memory = project.add("Auth", "Sessions are checked in src/auth.py")
    path.unlink()
    repo.run("knowledge", "update", memory.id, "--tags", "auth")
    (finding,) = stale(repo)
    assert "src/auth.py" in json.dumps(finding)


def test_an_edited_source_a_trace_and_an_address_make_no_memory_stale(repo, project):
    repo.write("docs/ops.md", "Logs are kept for fourteen days.\n\nOther text.\n")
    project.add("Logs", "Logs are kept for fourteen days", source="docs/ops.md")
    project.add("Traced", "From a conversation", source=".rsi/sources/absent.md")
    project.add("Linked", "From the web", source="docs.example.com")
    repo.write("docs/ops.md", "New intro.\n\nLogs are kept for\nfourteen days.\n")
    assert stale(repo) == []


# Dream


def make_untidy(repo):
    """Two branches saved the same rule, and somebody put a prohibition among the conventions."""
    for identity in ("bbbbbbbb", "aaaaaaaa"):
        text = f"---\nid: {identity}\ntitle: Helm\ntags: [{identity}]\n---\nDeploy every service with helm\n"
        repo.write(f".rsi/memory/conventions/helm--{identity}.md", text)
    repo.write(".rsi/memory/conventions/misfiled.md", "---\ntype: prohibition\n---\nNever skip review\n")
    repo.run("knowledge", "add", "--content", "Write dates in ISO form")
    repo.run("sync")
    repo.commit()


@pytest.fixture
def untidy(repo):
    make_untidy(repo)
    return repo


def offers_to_tidy(repo):
    return "with helm" in repo.run("review").stdout


def test_dream_folds_duplicates_into_one_with_all_their_tags(untidy, project):
    project.dream()
    (kept,) = [memory for memory in with_status(project, "active") if memory.title == "Helm"]
    assert kept.id == "aaaaaaaa"
    assert sorted(kept.fields["tags"]) == ["aaaaaaaa", "bbbbbbbb"]
    assert [memory.id for memory in with_status(project, "archived")] == ["bbbbbbbb"]


def test_dream_moves_a_memory_to_the_folder_of_its_type(untidy, project):
    project.dream()
    (text,) = untidy.files(".rsi/memory/prohibitions").values()
    assert b"Never skip review" in text


def test_a_second_dream_changes_nothing(untidy, project):
    project.dream()
    after = untidy.files(".rsi/memory")
    project.dream()
    assert untidy.files(".rsi/memory") == after


def test_undo_takes_back_the_last_dream_that_did_something(untidy):
    untidy.run("dream")
    assert untidy.git("status", "--porcelain") != ""
    untidy.run("dream")
    untidy.run("dream", "--undo")
    assert untidy.git("status", "--porcelain") == ""


def test_undo_never_loses_a_later_edit(untidy, project):
    project.dream()
    untidy.run("knowledge", "update", "aaaaaaaa", "--content", "Edited since")
    untidy.run("dream", "--undo", code=None)
    assert "Edited since" in [memory.content for memory in with_status(project, "active")]


@pytest.mark.parametrize(("days", "due"), [(0.9, False), (1.1, True), (-30, True)])
def test_dream_is_due_after_a_day_or_when_the_clock_jumps_back(repo, project, clock, days, due):
    clock.advance(days=-days)
    project.add("Ports", "Staging is on 8443")
    project.dream()
    make_untidy(repo)
    Talk(repo).stop()
    assert offers_to_tidy(repo) == due
    assert repo.git("status", "--porcelain") == ""


@pytest.mark.parametrize(
    ("field", "one", "other"),
    [
        ("paths", ["api/**"], ["web/**"]),
        ("roles", ["backend"], ["frontend"]),
        ("type", "convention", "documentation"),
        ("personal", True, False),
    ],
)
def test_rules_of_different_scope_are_not_folded(project, field, one, other):
    project.add("", "Keep every handler under fifty lines", **{field: one})
    project.add("", "Keep every handler under fifty lines", **{field: other})
    project.dream()
    assert len(with_status(project, "active")) == 2


def test_near_duplicates_are_named_and_neither_they_nor_opposites_are_folded(repo, project):
    rule = "Retry a failed webhook delivery five times with {}"
    similar = [project.add("", rule.format(word)) for word in ("backoff", "jitter")]
    project.add("", "Indent shell scripts with tabs")
    project.add("", "Never indent shell scripts with tabs")
    project.dream()
    told = findings(repo, "conflicts")
    assert [names(told, memory) for memory in similar] == [True, True]
    assert len(with_status(project, "active")) == 4


@pytest.mark.parametrize(("days", "waiting"), [(29, 1), (31, 0)])
def test_a_candidate_expires_after_thirty_days_and_a_memory_does_not(project, clock, days, waiting):
    project.add("Old", "Approved long ago")
    project.call("rsi_knowledge_add", title="Waits", content="Use tabs", content_type="convention")
    clock.advance(days=days)
    project.dream()
    assert len(pending(project)) == waiting
    assert len(with_status(project, "active")) == 1


# Findings are worked out when they are asked for


def test_a_fresh_clone_lists_the_conflict_and_the_stale_source(repo, project, tmp_path):
    tabs = project.add("", "Indent with tabs")
    project.add("", "Never indent with tabs")
    source = repo.write("docs/ops.md", "Logs are kept for a week\n")
    logs = project.add("Logs", "Logs are kept for a week", source="docs/ops.md")
    source.unlink()
    repo.commit()
    clone = repo.clone(tmp_path / "clone")
    assert names(findings(clone, "conflicts"), tabs)
    assert names(findings(clone, "health"), logs)


def test_the_tools_list_findings_with_no_scan(repo, project):
    repo.write(".rsi/memory/conventions/a.md", "Indent with tabs\n")
    repo.write(".rsi/memory/prohibitions/b.md", "Never indent with tabs\n")
    repo.write(".rsi/memory/documentation/c.md", "---\nsource: docs/gone.md\n---\nLogs are kept for a week\n")
    assert "Never indent with tabs" in json.dumps(project.call("rsi_conflicts", action="list"))
    assert "docs/gone.md" in json.dumps(project.call("rsi_memory_health", action="scan"))


def test_a_finding_goes_with_its_cause(repo, project):
    project.add("Logs", "Logs are kept for a week", source="docs/ops.md")
    assert len(stale(repo)) == 1
    repo.write("docs/ops.md", "Logs are kept for a week\n")
    assert findings(repo, "health") == []


def test_a_complaint_is_listed_at_once(repo, project):
    wrong = project.add("", "Indent Python with tabs")
    complain_about_tabs(project)
    assert names(findings(repo, "health"), wrong)


def test_retiring_a_side_of_a_conflict_can_be_undone(repo, project):
    old = project.add("", "Indent with tabs")
    project.add("", "Never indent with tabs")
    retire_one_side(repo, *conflicts(repo), old)
    repo.run("review", "undo")
    assert len(with_status(project, "active")) == 2
    assert len(findings(repo, "conflicts")) == 1


# Memory follows the code


@pytest.mark.parametrize("name", ["Makefile", "Dockerfile", "bin/release"])
def test_a_source_with_no_extension_is_stale_once_it_is_deleted(repo, project, name):
    repo.write(name, "Releases are signed\n")
    memory = project.add("Releases", "Releases are signed", source=name)
    repo.commit()
    repo.git("rm", "-q", name)
    assert names(stale(repo), memory)
    assert "stale" in project.recall("signed releases").text


@pytest.mark.parametrize("committed", [False, True])
def test_a_source_follows_a_rename(repo, project, committed):
    repo.write("docs/ops.md", "Logs are kept for fourteen days.\n")
    project.add("Logs", "Logs are kept for fourteen days", source="docs/ops.md")
    repo.commit()
    repo.git("mv", "docs/ops.md", "docs/running.md")
    if committed:
        repo.commit()
    assert "stale" not in project.recall("how long are logs kept").text


def test_dream_writes_a_renamed_source_into_its_memory(repo, project):
    repo.write("docs/ops.md", "Logs are kept for fourteen days.\n")
    project.add("Logs", "Logs are kept for fourteen days", source="docs/ops.md")
    repo.commit()
    repo.git("mv", "docs/ops.md", "docs/running.md")
    repo.commit()
    repo.run("dream")
    if repo.waiting():
        repo.run("review", "approve", *repo.waiting())
    assert [memory.fields["source"] for memory in with_status(project, "active")] == ["docs/running.md"]


def test_a_trigger_follows_a_rename(repo, project):
    repo.write("src/billing.py", "RATE = 1\n")
    project.add("Money", "Amounts are whole cents", paths=["src/billing.py"])
    repo.commit()
    repo.git("mv", "src/billing.py", "src/invoices.py")
    repo.commit()
    assert "whole cents" in Talk(repo).write("src/invoices.py", "RATE = 2\n")


def test_a_guard_whose_files_are_all_gone_is_reported(repo, project):
    repo.write("src/legacy.py", "x = 1\n")
    guard = project.add("No prints", "Use the logger", "prohibition", deny_text=["print("], paths=["src/legacy.py"])
    repo.commit()
    repo.git("rm", "-q", "src/legacy.py")
    repo.commit()
    assert names(findings(repo, "health"), guard)


# Dream


def test_dream_does_not_guess_at_broken_front_matter(repo, project):
    text = '---\ntitle: "Unclosed\n---\nKeep commits small\n'
    repo.write(".rsi/memory/conventions/broken.md", text)
    project.dream()
    assert repo.read(".rsi/memory/conventions/broken.md") == text


def test_what_dream_proposed_by_itself_is_applied_by_one_yes_and_undone_by_one_undo(project, clock, request):
    clock.advance(days=-2)
    project.dream()
    untidy = request.getfixturevalue("untidy")
    Talk(untidy).stop()
    assert len(untidy.waiting()) == 1
    Talk(untidy).prompt(f"approve: {untidy.waiting()[0]}")
    assert [memory.id for memory in with_status(project, "archived")] == ["bbbbbbbb"]
    untidy.run("review", "undo")
    assert untidy.git("status", "--porcelain") == ""


def test_undo_refuses_a_dream_whose_file_was_edited_since(untidy, project):
    project.dream()
    untidy.run("knowledge", "update", "aaaaaaaa", "--content", "Edited since")
    before = untidy.files(".rsi/memory")
    untidy.run("dream", "--undo", code=1)
    assert untidy.files(".rsi/memory") == before


def test_a_ban_on_a_command_is_not_stale_because_its_trigger_matches_no_file(repo, project):
    project.add("", "Never use yarn.", "prohibition", deny_command=["yarn add"], paths=["package.json"])
    assert stale(repo) == []


def test_three_complaints_of_any_kind_dispute_a_memory(repo, project):
    memory = project.add("", "Indent Python with tabs")
    for comment in ("That looks dated", "It broke the formatter", "The reviewer disliked it"):
        assert disputes(repo) == []
        token = project.recall("how to indent").feedback_token
        project.call("rsi_feedback", feedback_token=token, action="modified", comment=comment)
    (finding,) = disputes(repo)
    assert names(finding, memory)


def test_dream_retires_a_rule_only_after_its_last_day(repo, clock):
    project = repo.project(clock=clock)
    project.add("", "Freeze the schema.", until=time.strftime("%Y-%m-%d", time.localtime(clock.now)))
    project.dream()
    assert len(with_status(project, "active")) == 1
    clock.advance(days=1)
    project.dream()
    assert with_status(project, "active") == []
