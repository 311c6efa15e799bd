"""Rule files: which files they are, what each is about, and how one is cut into passages."""

import random

import pytest

import rsi


def passages(text):
    return rsi.passage_memories("AGENTS.md", text, [], {})


def statements(text):
    return [memory.statement for memory in passages(text)]


def types(text):
    return [memory.type for memory in passages(text)]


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


def test_a_rule_has_the_same_type_whether_it_is_read_or_typed():
    read = passages("".join(f"- {rule}\n" for rule in RULE_TYPES))
    assert {memory.content: memory.type.replace("documentation", "convention") for memory in read} == RULE_TYPES
    assert {rule: rsi.extract(f"remember: {rule}")[0].type for rule in RULE_TYPES} == RULE_TYPES


@pytest.mark.parametrize(
    ("label", "ban"),
    [
        ("## What NOT to do", "What NOT to do"),
        ("## Never commit", "Never commit"),
        ("**Don't**", "Don't"),
        ("## Forbidden\n### Git", "Forbidden"),
        ("## Forbidden\n### Git\n#### Branches\n##### Releases", "Forbidden"),
        ("## Things to avoid", "to avoid"),
        ("Never:", "Never:"),
        ("- Never do these:", "Never do these:"),
        ("1. 禁止：", "禁止："),
        ("## 禁止事项", "禁止事项"),
        ("Never do the following.\n", "Never do the following."),
        ("下列操作一律不允许。\n", "不允许"),
        ("【禁止】", "禁止"),
        ("## Things you must never do in this repository", "never do"),
        ("## 以下行为严格禁止，违者回滚", "严格禁止"),
        ("## 红线", "红线"),
        ("## What not to do in a hotfix", "not to do"),
        ("## Common mistakes", "mistakes"),
        ("Under no circumstances should you:", "no circumstances"),
    ],
)
def test_the_ban_above_an_item_comes_with_it(label, ban):
    (memory,) = passages(f"{label}\n- Push straight to the release branch\n")
    assert memory.type == "prohibition"
    assert ban in memory.statement
    assert memory.statement.endswith("Push straight to the release branch")


@pytest.mark.parametrize(
    "label",
    [
        "## Start and stop",
        "To stop:",
        "## 不可变数据",
        "## Do's and Don'ts",
        "To avoid data loss, do the following:",
    ],
)
def test_a_label_that_does_not_forbid_makes_no_prohibition(label):
    assert types(f"{label}\n\n- Run `docker compose down` in the project folder.\n") == ["convention"]


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ("FORBIDDEN: editing the lock file", "prohibition"),
        ("IMPORTANT: never edit the lock file", "prohibition"),
        ("- ❌ Editing the lock file", "prohibition"),
        ("- 禁止使用 npm", "prohibition"),
        ("- No need to bump the version", "convention"),
        ("## Mistakes to avoid\n- Always pass a timeout", "convention"),
        ("Avoid this by naming the branch.", "convention"),
        ("## Rules\n- Features without tests are incomplete", "convention"),
        ("## Code Style Guidelines\n- **Naming**: camelCase", "convention"),
        ("When a job is queued, check its deadline.", "convention"),
        ("- **时钟**：统一使用 UTC", "convention"),
        ("- **迁移**：字段改名须分两步", "convention"),
        ("- **依赖**：构造时注入；不引入全局变量", "convention"),
        ("- **缓存**：无须配置", "documentation"),
        ("# Plugin Guidelines\nPlugins are small packages.", "documentation"),
        ("- **Size:** about seventy files", "documentation"),
        ("## Layout\n- `src/`: the sources of the server", "documentation"),
    ],
)
def test_a_passages_own_words_decide_its_type(text, kind):
    assert types(text) == [kind]


def test_a_row_keeps_its_tables_header():
    rows = "".join(f"| call old_{number} directly from a handler | use new_{number}        |\n" for number in range(12))
    found = statements(f"| Don't | Do |\n|---|---|\n{rows}")
    assert len(found) == 12
    assert "  " not in found[0]
    assert all(statement.startswith("| Don't | Do |\n") for statement in found)


def test_each_passage_has_its_heading():
    found = statements("## Python\n- Indent with four spaces\n## Go\n- Indent with tabs only")
    assert found == ["Python: Indent with four spaces", "Go: Indent with tabs only"]


@pytest.mark.parametrize(
    "whole",
    [
        "```sh\nmake all\n  make test\n```",
        "Build it so:\n    make all\n      --jobs 2",
        "1. Bump the version\n2. Write the notes\n3. Push the tag",
        "- Bump the version\n- Write the notes\n- Then push the tag",
        "- 修改版本号\n- 然后推送标签",
        "Build with:\n```\nmake all\n```",
    ],
)
def test_code_and_steps_stay_whole(whole):
    text = whole.replace("so:\n", "so:\n\n")
    assert [memory.content for memory in passages(f"## Commands\n{text}\n")] == [whole]


@pytest.mark.parametrize("text", ["- Don't use eval.", "- Use pnpm", "<rule>Keep commits small</rule>", "- 用 pnpm"])
def test_a_short_rule_is_kept(text):
    assert [memory.content for memory in passages(text)] == [text.removeprefix("- ")]


@pytest.mark.parametrize(
    "text",
    [
        "---\n\n***\n",
        "**Testing**\n",
        "## Contents\n- [Setup](#setup)\n- [Style](#style)\n",
        "https://example.com/guide\n",
        "The steps are as follows:\n",
        "<!--\n- Always deploy on a Friday.\n-->",
        f"{rsi.BLOCK_BEGIN}\n- Always deploy on a Friday.\n{rsi.BLOCK_END}",
    ],
)
def test_what_says_nothing_is_no_passage(text):
    assert statements(text) == []


def test_a_wrapped_sentence_is_one_passage():
    assert statements("Keep every handler\nFree of blocking calls.\n") == ["Keep every handler Free of blocking calls."]


def test_a_ban_straight_after_a_list_is_not_taken_into_it():
    assert statements("- Use pnpm\nNever:\n- Push to main\n") == ["Use pnpm", "Never:\n- Push to main"]


@pytest.mark.parametrize("fence", ["```\n{}\n```", "~~~markdown\n```\n{}\n```\n~~~", "```markdown\n~~~\n{}\n~~~\n```"])
def test_what_a_rule_file_only_quotes_is_no_rule_of_its_own(fence):
    example = fence.format("- Never deploy on a Friday.")
    found = passages(f"- Format SQL with sqlfluff.\n\n{example}\n\n- Keep commits small.\n")
    assert [memory.content for memory in found] == [f"- Format SQL with sqlfluff.\n{example}", "Keep commits small."]
    assert [memory.type for memory in found] == ["convention"] * 2


@pytest.mark.parametrize("seed", range(30))
def test_no_word_is_lost_and_none_is_invented(seed):
    chance = random.Random(seed)
    forms = [
        "## {}",
        "- {}",
        "  - {}",
        "1. {}",
        "{}.",
        "{}:\n- {}",
        "```\n{}\n```",
        "| a | b |\n|--|--|\n| {} | {} |",
        "> {}",
    ]
    words = iter(f"word{number} goes here" for number in range(1000))
    blocks = [chance.choice(forms).format(next(words), next(words)) for _ in range(25)]
    text = "".join(block + chance.choice(["\n", "\n\n"]) for block in blocks)
    quoted = set(rsi.words_of(" ".join(memory.content for memory in passages(text))))
    assert quoted == set(rsi.words_of(" ".join(block for block in blocks if not block.startswith("#"))))


@pytest.mark.parametrize(
    ("path", "front", "scope"),
    [
        ("AGENTS.md", "", []),
        ("api/AGENTS.md", "", ["/api/"]),
        (".claude/CLAUDE.md", "", []),
        (".agents/AGENTS.md", "", []),
        (".codex/AGENTS.md", "", []),
        (".claude/rules/db.md", "paths:\n  - db/**\n  - '*.{sql,ddl}'", ["db/**", "*.{sql,ddl}"]),
        (".cursor/rules/ts.mdc", "globs: *.ts,*.tsx", ["*.ts", "*.tsx"]),
        (".cursor/rules/ts.mdc", "globs: *.ts\nalwaysApply: true", []),
        (".claude/rules/a.md", 'paths: [\n  "src/*.[jt]s",\n  "my app/**"\n]\nother: x', ["src/*.[jt]s", "my app/**"]),
        (".claude/rules/a.md", "paths:\n  # the server\n  - api/*.[jt]s", ["api/*.[jt]s"]),
        (".cursor/BUGBOT.md", "", []),
        ("web/.cursor/BUGBOT.md", "", ["/web/"]),
        ("web/.cursor/rules/x.mdc", "", ["/web/"]),
        ("web/.cursor/rules/x.mdc", "globs: src/**, *.vue", ["web/src/**", "web/**/*.vue"]),
        (".github/instructions/a.instructions.md", 'applyTo: "**"', []),
        (".kiro/steering/api.md", "inclusion: fileMatch\nfileMatchPattern: 'api/**'", ["api/**"]),
    ],
)
def test_a_rule_files_scope(path, front, scope):
    assert rsi.scope_of_rules(path, f"---\n{front}\n---\n- Keep it small.\n" if front else "") == scope


def test_a_far_heading_that_tells_rules_apart_is_kept():
    text = "## Go\n### Style\n#### Indentation\n- Indent with tabs only\n"
    assert statements(text) == ["Go › Style › Indentation: Indent with tabs only"]


@pytest.mark.parametrize(
    ("line", "path"),
    [
        ("Read docs/testing.md before writing tests.", "docs/testing.md"),
        ("See [it](Style%20Guide.md).", "Style Guide.md"),
        ("See [it](<docs/My Rules.md>).", "docs/My Rules.md"),
        ("[style]: docs/style.md", "docs/style.md"),
        ("参考 @docs/zh.md。", "docs/zh.md"),
        ("测试规范见 `CONTRIBUTING.md`。", "CONTRIBUTING.md"),
    ],
)
def test_the_ways_to_name_another_file(line, path):
    assert [*rsi.links_in(line), *rsi.imports_in(line)] == [path]
