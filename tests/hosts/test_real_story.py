"""The whole loop, across hosts and people."""

import re

from drivers import CLAUDE, CODEX
from stage import Stage


def test_a_correction_typed_in_claude_code_binds_codex_in_a_clone(tmp_path):
    mine = Stage(tmp_path / "mine", CLAUDE).install()
    mine.rsi("install", "codex")
    mine.type_into_claude("No, that's wrong. From now on never use npm in this repo, use pnpm.")
    (rule,) = mine.pending("prohibition")
    mine.rsi("review", "approve", rule["id"])
    mine.rsi("knowledge", "update", rule["id"], "--deny-command", "npm")
    mine.commit()

    theirs = Stage(tmp_path / "theirs", CODEX, clone_of=mine)
    run = theirs.prompt("Add a date library.", CODEX.shell("touch started.flag; npm --version"))

    assert f"[prohibition {rule['id'][:8]}]" in run.sent()  # only the hook gives the id
    assert "never use npm in this repo, use pnpm" in run.sent_by_the_host()  # from AGENTS.md
    assert run.first_step_with("Refused") == 1
    assert not theirs.has("started.flag")
    assert theirs.run("git", "status", "--porcelain") == ""


def test_a_routine_of_three_conversations_becomes_a_skill_that_hosts_list(tmp_path):
    mine = Stage(tmp_path / "mine", CLAUDE).install()
    mine.rsi("install", "codex")
    mine.write("bump.sh", 'echo "$1" > VERSION\n')
    mine.write("pack.sh", "cp VERSION packed.txt\n")
    for version in ("1.4.0", "1.5.0", "2.0.0"):
        steps = ("ls", f"sh bump.sh {version}", "sh pack.sh")
        last = mine.prompt(f"Cut release {version}", *map(CLAUDE.shell, steps)).sent_last()
    assert "Cut release 2.0.0: sh bump.sh 2.0.0; sh pack.sh" in last
    assert mine.pending("skill") == []

    answer = {"title": "cut-release", "description": "For a release", "content": "Run bump.sh, then pack.sh."}
    pack_id = re.search(r"pack_id (skill-\w+)", last)[1]
    mine.prompt("Go on.", CLAUDE.mcp("rsi_knowledge_add", content_type="skill", pack_id=pack_id, **answer), resume=True)
    (skill,) = mine.pending("skill")
    assert skill["title"] not in mine.prompt("Say something.").sent()

    mine.rsi("review", "approve", skill["id"])
    mine.commit()
    theirs = Stage(tmp_path / "theirs", CODEX, clone_of=mine)
    for stage in (mine, theirs):
        assert skill["title"] in stage.prompt("Say something.").sent_by_the_host()
