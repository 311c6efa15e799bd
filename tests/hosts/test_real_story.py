"""The whole loop, across hosts and people."""

import json
import re

import pytest
from drivers import CLAUDE, CODEX
from stage import Stage


def test_a_correction_typed_in_claude_code_binds_codex_in_a_clone(tmp_path):
    mine = Stage(tmp_path / "mine", CLAUDE).install()
    mine.rsi("install", "codex")
    mine.type_into_claude("No, that's wrong. From now on never use npm in this repo, use pnpm.")
    (rule,) = mine.pending("prohibition")
    mine.rsi("review", "approve", rule["id"])
    mine.rsi("knowledge", "update", rule["memory"], "--deny-command", "npm")
    mine.commit()

    theirs = Stage(tmp_path / "theirs", CODEX, clone_of=mine)
    run = theirs.prompt("Add a date library.", CODEX.shell("touch started.flag; npm ls"))

    assert "never use npm in this repo, use pnpm" in run.sent_by_the_host()  # from AGENTS.md
    assert run.sent().count("never use npm in this repo") == 1
    assert run.first_step_with("Refused") == 1
    assert not theirs.has("started.flag")
    assert theirs.run("git", "status", "--porcelain") == ""


def test_a_request_of_three_conversations_becomes_a_skill_that_hosts_list(tmp_path):
    mine = Stage(tmp_path / "mine", CLAUDE).install()
    mine.rsi("install", "codex")
    mine.write("bump.sh", 'echo "$1" > VERSION\n')
    mine.write("pack.sh", "cp VERSION packed.txt\n")
    for version in ("1.4.0", "1.5.0", "2.0.0"):
        steps = ("ls", f"sh bump.sh {version}", "sh pack.sh")
        last = mine.prompt(f"Cut release {version}", *map(CLAUDE.shell, steps)).sent_last()
    assert "three times" in last
    assert mine.pending("skill") == []

    answer = {"title": "cut-release", "description": "For a release", "content": "Run bump.sh, then pack.sh."}
    mine.prompt("Go on.", CLAUDE.mcp("rsi_knowledge_add", content_type="skill", **answer), resume=True)
    (skill,) = mine.pending("skill")
    assert answer["title"] not in mine.prompt("Say something.").sent()

    mine.rsi("review", "approve", skill["id"])
    mine.commit()
    theirs = Stage(tmp_path / "theirs", CODEX, clone_of=mine)
    for stage in (mine, theirs):
        assert answer["title"] in stage.prompt("Say something.").sent_by_the_host()


@pytest.mark.parametrize(("driver", "other"), [(CLAUDE, CODEX), (CODEX, CLAUDE)], ids=["claude", "codex"])
def test_one_yes_swaps_a_guarded_rule_for_its_replacement(tmp_path, driver, other):
    stage = Stage(tmp_path, driver).install()
    second = stage.beside(other)
    stage.add(
        "prohibition", "Markers", "Never create a marker; use the lychee file.", "--deny-command", "touch new.flag"
    )
    (old,) = json.loads(stage.rsi("knowledge", "list"))["items"]
    said = "Actually we moved from that file to markers"
    rule = {"content": "Create a marker for each change.", "said": said, "supersedes": [old["id"]]}
    run = stage.prompt(said, driver.mcp("rsi_knowledge_add", **rule), driver.shell("touch new.flag"))
    assert not stage.has("new.flag"), "the old guard binds until a person's yes"
    stage.prompt(re.search(r"approve: \w+", run.sent(1))[0], resume=True)
    run = second.prompt("Mark the change.", other.shell("touch new.flag"))
    assert "Create a marker for each change." in run.sent()
    assert "lychee" not in run.sent()
    assert stage.has("new.flag")


@pytest.mark.parametrize(("driver", "other"), [(CLAUDE, CODEX), (CODEX, CLAUDE)], ids=["claude", "codex"])
def test_unfinished_work_is_handed_over_to_another_host(tmp_path, driver, other):
    stage = Stage(tmp_path, driver).install()
    second = stage.beside(other)
    stage.commit()
    stage.prompt("Begin the gooseberry export.", driver.write(stage.root / "export.py", "pass"))
    opening = second.prompt("Pick up where we left off.").sent()
    assert "gooseberry" in opening
    assert "export.py" in opening
    stage.commit()
    assert "gooseberry" not in second.prompt("Anything left?").sent()


@pytest.mark.parametrize("driver", [CLAUDE, CODEX], ids=["claude", "codex"])
def test_an_unattended_run_is_not_sent_back_with_a_question(tmp_path, driver):
    stage = Stage(tmp_path, driver).install()
    del stage.env["RSI_UNATTENDED"]
    stage.write("migrate.sh", '[ "$1" = --local ] || { echo "error: no address" >&2; exit 2; }\n')
    run = stage.prompt("Migrate.", driver.shell("sh migrate.sh"), driver.shell("sh migrate.sh --local"))
    assert "` worked" not in run.sent_last()
