"""Bootstrap: learning from what the repository already says."""

import pytest
from helpers import denies, pending, titles, with_status

AGENTS = """# Tooling

- Never edit the lock file by hand.
- Format SQL with sqlfluff.

## Things you must never do

- Rename a published migration
"""


GUIDE = (
    "Thanks for helping out!\n\nPlease make sure to open an issue first.\n\nYou must run `make lint` before a commit.\n"
)


@pytest.fixture
def source(repo):
    repo.write("AGENTS.md", AGENTS)
    repo.write(".cursor/rules/api.mdc", "---\nglobs: api/**\n---\n接口错误统一返回 problem+json。\n")
    repo.write("CONTRIBUTING.md", GUIDE)
    repo.write("package.json", '{"scripts": {"test": "vitest run"}}')
    repo.write("pnpm-lock.yaml", "")
    repo.write(".gitignore", "private/\n")
    repo.write("private/CLAUDE.md", "- Always whisper in meetings.\n")
    repo.commit("Fix the double charge\n\nThe gateway retries on a timeout, so every charge needs an idempotency key.")
    return repo


def test_the_local_judge_nominates_only_what_no_rule_file_says(source):
    assert "4 passages are read in place" in source.run("bootstrap", "--local-judge").stdout
    found = {memory.content: memory for memory in pending(source.project())}
    assert {text: (m.type, m.fields["source"].partition(":")[0]) for text, m in found.items()} == {
        "You must run `make lint` before a commit.": ("convention", "CONTRIBUTING.md"),
        "Run the tests with `pnpm run test` (`vitest run`).": ("convention", "package.json"),
        "Use pnpm to install and add JavaScript dependencies.": ("convention", "pnpm-lock.yaml"),
        "The gateway retries on a timeout, so every charge needs an idempotency key.": ("episode", "commit"),
    }
    assert "4 new candidates" in source.read(".rsi/bootstrap_report.md")


def test_a_linked_guide_and_a_tool_that_the_rule_files_name_give_no_candidate(source):
    source.write("AGENTS.md", "- Follow [the guide](CONTRIBUTING.md).\n- Check with `pnpm test`.\n")
    assert source.json("bootstrap", "--local-judge", "--scope", "docs,config")["added"] == 0


def test_two_lock_files_make_neither_package_manager_certain(repo):
    repo.write("pnpm-lock.yaml", "")
    repo.write("package-lock.json", "")
    assert repo.json("bootstrap", "--local-judge")["added"] == 0


def test_accept_approves_the_run_and_a_second_run_takes_only_what_changed(source):
    source.run("bootstrap", "--local-judge")
    assert source.json("bootstrap", "--local-judge", "--force")["added"] == 0
    source.run("bootstrap", "--host-judge")
    assert source.json("knowledge", "accept")["processed"] == 4
    assert titles(source.project().recall("run make lint"))[0] == "You must run `make lint` before a commit"
    source.write("CONTRIBUTING.md", GUIDE + "\nNever edit `gen/`.\n")
    report = source.json("bootstrap", "--local-judge")
    assert (report["changed"], report["added"]) == (1, 1)


@pytest.mark.parametrize("flags", [[], ["--host-judge", "--local-judge"]])
def test_exactly_one_judge_is_needed(source, flags):
    assert "必须指定 --host-judge 或 --local-judge" in source.run("bootstrap", *flags, code=2).stderr


def test_a_dry_run_writes_nothing(source):
    before = source.files()
    assert "make lint" in source.run("bootstrap", "--dry-run").stdout
    assert source.files() == before


def test_scope_narrows_and_include_widens(source):
    assert source.json("bootstrap", "--local-judge", "--scope", "git")["added"] == 1
    source.run("bootstrap", "--local-judge", "--scope", "docs", "--include", "private")
    assert any("whisper" in memory.content for memory in pending(source.project()))
    source.run("bootstrap", "--local-judge", "--scope", "poems", code=2)


def test_relearn_replaces_only_bootstrapped_memories(source):
    project = source.project()
    project.add("Mine", "Typed by a person")
    project.call("rsi_learn", action="bootstrap")
    source.run("knowledge", "accept")
    source.write("package.json", '{"scripts": {"test": "jest"}}')
    project.call("rsi_learn", action="relearn")
    assert [memory.content[-16:] for memory in with_status(project, "archived")] == [" (`vitest run`)."]
    assert [memory.content for memory in pending(project)] == ["Run the tests with `pnpm run test` (`jest`)."]


def test_relearn_leaves_a_bootstrapped_rule_that_has_a_guard(source):
    project = source.project()
    project.call("rsi_learn", action="bootstrap")
    guard = {"content_type": "prohibition", "deny_command": ["npm"], "pack_id": "rules-0000"}
    project.call("rsi_knowledge_add", title="No npm", content="Use pnpm", **guard)
    project.call("rsi_knowledge_add", title="SQL", content="sqlfluff formats", pack_id="rules-0000")
    source.run("knowledge", "accept")
    project.call("rsi_learn", action="relearn")
    assert [memory.title for memory in with_status(project, "archived")] == ["SQL"]
    assert denies(source, "npm install")


def test_a_commit_is_shown_as_the_source(source):
    source.run("bootstrap", "--local-judge", "--scope", "git")
    text = source.run("memory", "source", pending(source.project())[0].id).stdout
    assert "Fix the double charge" in text
    assert "package.json" in text
