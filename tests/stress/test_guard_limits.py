"""Guards on slow expressions and on noise. Each call is offered to a hook, and none is ever made."""

import random

from doors import Talk, seeds

SLOW = "a.*b.*c.*d"
ENDLESS_TEXT = "abc" * 5000


def test_a_search_that_outlasts_its_time_on_one_text_refuses_that_call(repo, project):
    project.add("Slow", "Rare.", deny_regex=[SLOW])
    assert Talk(repo).may_write("a.js", ENDLESS_TEXT) == "deny"
    assert Talk(repo).may_write("a.js", "abc") == "pass"


def test_a_hand_written_expression_that_would_never_end_leaves_the_rest_binding(repo):
    repo.write(".rsi/memory/prohibitions/a.md", "---\ndeny_regex: '(\\w+\\s*)+='\ndeny_text: debugger\n---\nNo.")
    assert Talk(repo).may_write("a.js", "a" * 60 + "\ndebugger") == "deny"


def test_a_search_that_takes_too_long_fails_its_own_rule_and_check_still_reports_the_others(guarded, project):
    project.add("Slow", "Rare.", deny_regex=[SLOW])
    guarded.commit()
    guarded.write("a.js", f"{ENDLESS_TEXT}\nconsole.log(1)\n")
    printed = guarded.run("check", code=1).stdout
    assert "Slow" in printed
    assert "a.js:2: No console" in printed


@seeds(4)
def test_no_noise_on_a_later_line_hides_a_forbidden_command(guarded, seed):
    dice = random.Random(f"stress {seed}")
    pieces = [*"'\"`\\$(){}<>|&;# \n", "$(", "<<", "<<-", "EOF", "bash -c ", "eval ", "x", "2>"]
    lines = ["npm install\n" + "".join(dice.choices(pieces, k=12)) for _ in range(500)]
    talk = Talk(guarded)
    assert [line for line in lines if talk.may_run(line) != "deny"] == []


def test_check_reads_a_large_file_to_its_end(guarded):
    guarded.commit()
    guarded.git("checkout", "-qb", "work")
    guarded.write("large.js", f"// {'filler ' * 14}\n" * 30_000 + "console.log(1)\n")
    assert "large.js:30001:" in guarded.run("check", code=1).stdout
    guarded.commit()
    assert "large.js:30001:" in guarded.run("check", "--base", "main", code=1).stdout
