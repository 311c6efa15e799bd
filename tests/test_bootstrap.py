"""Bootstrap: learning from what the repository already says."""

import pytest
from helpers import denies, pending, titles, with_status

import rsi

AGENTS = """# Tooling

- Never edit the lock file by hand.
- Format SQL with sqlfluff.

## Things you must never do

- Rename a published migration
"""


@pytest.fixture
def source(repo):
    repo.write("AGENTS.md", AGENTS)
    repo.write(".cursor/rules/api.mdc", "---\nglobs: api/**\n---\n接口错误统一返回 problem+json。\n")
    repo.write(
        "CONTRIBUTING.md",
        "Thanks for helping out!\n\nPlease make sure to open an issue first.\n\nYou must run `make lint` before a commit.\n",
    )
    repo.write("package.json", '{"scripts": {"test": "vitest run"}}')
    repo.write("pnpm-lock.yaml", "")
    repo.write(".gitignore", "private/\n")
    repo.write("private/CLAUDE.md", "- Always whisper in meetings.\n")
    repo.commit("Fix the double charge\n\nThe gateway retries on a timeout, so every charge needs an idempotency key.")
    return repo


def test_the_local_judge_nominates_each_rule_with_its_type_source_and_place(source):
    source.run("bootstrap", "--local-judge")
    found = {memory.content: memory for memory in pending(source.project())}
    assert {text: (m.type, m.fields["source"].partition(":")[0]) for text, m in found.items()} == {
        "Never edit the lock file by hand.": ("prohibition", "AGENTS.md#Tooling"),
        "Format SQL with sqlfluff.": ("convention", "AGENTS.md#Tooling"),
        "Things you must never do: Rename a published migration": ("prohibition", "AGENTS.md#Things you must never do"),
        "接口错误统一返回 problem+json。": ("convention", ".cursor/rules/api.mdc"),
        "You must run `make lint` before a commit.": ("convention", "CONTRIBUTING.md"),
        "Run the tests with `pnpm run test` (`vitest run`).": ("convention", "package.json"),
        "Use pnpm to install and add JavaScript dependencies.": ("convention", "pnpm-lock.yaml"),
        "The gateway retries on a timeout, so every charge needs an idempotency key.": ("episode", "commit"),
    }
    assert found["Format SQL with sqlfluff."].fields["position"] == 2
    assert found["接口错误统一返回 problem+json。"].fields["paths"] == ["api/**"]
    assert "8 new candidates" in source.read(".rsi/bootstrap_report.md")


def test_accept_approves_the_run_and_a_second_run_takes_only_what_changed(source):
    source.run("bootstrap", "--local-judge")
    assert source.json("bootstrap", "--local-judge", "--force")["added"] == 0
    assert source.json("knowledge", "accept")["processed"] == 8
    assert titles(source.project().recall("format this SQL")) == ["Format SQL with sqlfluff"]
    source.write("AGENTS.md", AGENTS + "- Squash a shared branch\n")
    report = source.json("bootstrap", "--local-judge")
    assert (report["changed"], report["added"]) == (1, 1)


@pytest.mark.parametrize("flags", [[], ["--host-judge", "--local-judge"]])
def test_exactly_one_judge_is_needed(source, flags):
    assert "必须指定 --host-judge 或 --local-judge" in source.run("bootstrap", *flags, code=2).stderr


def test_a_dry_run_writes_nothing(source):
    before = source.files()
    assert "sqlfluff" in source.run("bootstrap", "--dry-run").stdout
    assert source.files() == before


def test_scope_narrows_and_include_widens(source):
    assert source.json("bootstrap", "--local-judge", "--scope", "git")["added"] == 1
    source.run("bootstrap", "--local-judge", "--scope", "docs", "--include", "private")
    assert any("whisper" in memory.content for memory in pending(source.project()))
    source.run("bootstrap", "--local-judge", "--scope", "poems", code=2)


def test_the_hosts_model_reads_packs_and_what_it_saves_waits(source):
    source.run("bootstrap", "--host-judge")
    project = source.project()
    assert project.memories() == []
    assert "sqlfluff" in project.call("rsi_learn", action="pack_open", id="rules-0000")["data"]["sources"][0]["excerpt"]
    with pytest.raises(rsi.Error, match="pack_id"):
        project.call("rsi_learn", action="pack_done", id="rules-0000")
    saved = project.call("rsi_knowledge_add", title="SQL", content="sqlfluff formats", pack_id="rules-0000")
    assert saved["new_status"] == "pending_review"
    project.call("rsi_learn", action="pack_done", id="rules-0000")
    source.run("bootstrap", "--host-judge")
    assert project.call("rsi_learn", action="pack_list")["data"]["done"] == 1
    assert "[x] rules-0000" in source.read(".rsi/bootstrap_report.md")


def test_relearn_replaces_only_bootstrapped_memories(source):
    project = source.project()
    project.add("Mine", "Typed by a person")
    project.call("rsi_learn", action="bootstrap")
    source.run("knowledge", "accept")
    source.write("AGENTS.md", AGENTS.replace("sqlfluff", "pgformatter"))
    project.call("rsi_learn", action="relearn")
    assert [memory.content for memory in with_status(project, "archived")] == ["Format SQL with sqlfluff."]
    assert [memory.content for memory in pending(project)] == ["Format SQL with pgformatter."]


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


RULE_TYPES = {
    "In tests, never mock the database.": "prohibition",
    "You cannot push to main.": "prohibition",
    "Don’t commit generated files.": "prohibition",
    "Do not reorder migrations.": "prohibition",
    "Force pushes are not allowed.": "prohibition",
    "在任何情况下都请勿修改生成的代码。": "prohibition",
    "Run the tests with `pytest --no-cov`.": "convention",
    "This project is not a monorepo.": "convention",
    "Use pnpm, not npm.": "convention",
    "Parse frames with the typed models, never by hand.": "convention",
    "A model should read its own mode, never the profile.": "convention",
    "Pin facts in the test. Cassettes are long. Do not skim them.": "convention",
    "The API is rate-limited. Never call it in a loop.": "prohibition",
    "Don't forget to update the changelog.": "convention",
    "先查缓存，避免重复请求。": "convention",
    "In this repo never use npm.": "prohibition",
    "Just don't use yarn for installs.": "prohibition",
    "Also do not use bower for assets.": "prohibition",
    "Going forward never skip the linter.": "prohibition",
    "From now on don't squash commits.": "prohibition",
    "Remember to never push tags.": "prohibition",
    "I don't want you to rename tables.": "prohibition",
    "You're not allowed to delete branches.": "prohibition",
    "Make sure not to commit secrets.": "prohibition",
    "Handlers must not block.": "prohibition",
    "Stop using global state.": "prohibition",
    "Stop the server before a migration.": "convention",
    "The cache layer is optional, no config is needed for it.": "convention",
    "We cannot reproduce the bug on macOS, so use Docker.": "convention",
    "If you don't have Docker, use Podman.": "convention",
    "测试不可用时请先运行 make up。": "convention",
}


def test_a_rule_has_the_same_type_whether_it_is_read_or_typed(repo):
    repo.write("AGENTS.md", "".join(f"- {rule}\n" for rule in RULE_TYPES))
    repo.run("bootstrap", "--local-judge")
    assert {memory.content: memory.type for memory in pending(repo.project())} == RULE_TYPES
    assert {rule: rsi.extract(f"remember: {rule}")[0].type for rule in RULE_TYPES} == RULE_TYPES


@pytest.mark.parametrize(
    ("label", "kind"),
    [
        ("## Things to avoid", "prohibition"),
        ("## Don'ts", "prohibition"),
        ("## 禁止事项", "prohibition"),
        ("## Start and stop", "convention"),
        ("To stop:", "convention"),
        ("## 不可变数据", "convention"),
    ],
)
def test_only_a_label_that_forbids_makes_a_prohibition(repo, label, kind):
    repo.write("AGENTS.md", f"{label}\n\n- Run `docker compose down` in the project folder.\n")
    repo.run("bootstrap", "--local-judge")
    assert [memory.type for memory in pending(repo.project())] == [kind]
