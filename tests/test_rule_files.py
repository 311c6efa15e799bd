"""Rule files: which files they are, and their Markdown passages."""

import pytest
from helpers import context, pending

import rsi


@pytest.mark.parametrize(
    ("host", "event", "rival", "sent"),
    [
        ("codex", "UserPromptSubmit", "", False),
        ("claude", "UserPromptSubmit", "", False),
        ("gemini", "BeforeAgent", "", True),
        ("claude", "UserPromptSubmit", "CLAUDE.local.md", True),
    ],
)
def test_a_rule_from_a_file_that_the_host_loads_is_not_sent_again(repo, host, event, rival, sent):
    repo.write("AGENTS.md", "- Format SQL with sqlfluff.\n")
    repo.run("bootstrap", "--local-judge")
    repo.run("knowledge", "accept")
    repo.write(rival or "other.md", "Mine")
    assert ("sqlfluff" in context(repo.hook(host, event, prompt="format the SQL"))) == sent


def test_a_document_splits_into_its_rules():
    text = "---\nx: 1\n---\n# Tools\nNever:\n- edit the lock\n  file by hand\n\n<!-- note -->\n"
    text += "Build with:\n```\nmake all\n```\n| a | b |\n|---|---|\n| c <!-- | d |\n"
    found = [(passage.heading, passage.lead, passage.text) for passage in rsi.split_passages(text)]
    assert found[1:3] == [
        ("Tools", "Never:", "edit the lock file by hand"),
        ("Tools", "", "Build with:\n```\nmake all\n```"),
    ]
    assert found[-1][2] == "c <!-- — d"


@pytest.mark.parametrize(
    "example",
    [
        "```\n- Always deploy on a Friday.\n```",
        "~~~\n- Always deploy on a Friday.\n~~~",
        "~~~markdown\n```\n- Always deploy on a Friday.\n```\n~~~",
        "```markdown\n~~~\n- Always deploy on a Friday.\n~~~\n```",
        "<!--\n- Always deploy on a Friday.\n-->",
    ],
)
def test_what_a_rule_file_only_quotes_is_no_rule(repo, project, example):
    repo.write("AGENTS.md", f"- Format SQL with sqlfluff.\n\n{example}\n\n- Keep commits small.\n")
    repo.run("bootstrap", "--local-judge")
    assert sorted(memory.content for memory in pending(project)) == ["Format SQL with sqlfluff.", "Keep commits small."]
