"""Guards: which actions they refuse, and when they bind."""

import pytest
from helpers import refused

import rsi


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (rsi.Change("src/gen/deep/a.py", "x"), True),
        (rsi.Change("docs/../src/gen/a.py", "x"), True),
        (rsi.Change("web/Yarn.lock"), True),
        (rsi.Change("src/general.py", "x"), False),
        (rsi.Change("a.ts", "console.log(1)"), True),
        (rsi.Change("a.ts", "  console.log(1)", "console.log(1)"), False),
        (rsi.Change("a.ts", "const variable = 1"), False),
        (rsi.Change("notes.md", "console.log(1)"), False),
        (rsi.Change(".rsi/a.js", "console.log(1)"), False),
    ],
)
def test_paths_and_added_text(guarded, change, expected):
    assert refused(guarded, "", change) == expected


def test_a_path_guard_holds_in_a_linked_worktree(guarded, tmp_path):
    guarded.commit()
    guarded.git("worktree", "add", "-q", str(tmp_path / "tree"))
    assert refused(guarded, "", rsi.Change(str(tmp_path / "tree/src/gen/a.ts")))


@pytest.mark.parametrize(
    ("rule", "guard"),
    [
        ("Never run `npm install`; use `pnpm add`.", {"deny_command": ["npm install"]}),
        ("不要用 npm，用 pnpm", {"deny_command": ["npm"]}),
        ("Do not edit src/gen/ by hand", {"deny_path": ["src/gen/"]}),
        ("Never be rude", None),
    ],
)
def test_review_suggests_the_guard_that_a_rule_names(project, rule, guard):
    project.call("rsi_knowledge_add", title="", content=rule, content_type="prohibition")
    assert project.call("rsi_knowledge_review", action="list")["items"][0].get("suggested_guard") == guard
