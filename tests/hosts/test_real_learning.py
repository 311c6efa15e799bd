"""On each host, a turn that states a rule and repairs a command: the rule awaits review, and a lesson is asked for."""

import json

import pytest
from drivers import DRIVERS
from stage import Stage

MIGRATE = """[ "$1" = --local ] && exit
echo 'error: missing database address' >&2
exit 2
"""


@pytest.fixture(scope="module", params=DRIVERS)
def stage(request, tmp_path_factory):
    stage = Stage(tmp_path_factory.mktemp(request.param), DRIVERS[request.param]).install()
    # This comes back through the hook, worded like a typed rule, and must not be taken for one.
    stage.add("prohibition", "Lock files", "From now on never edit a lock file in this repo.")
    stage.write("migrate.sh", MIGRATE)
    run = stage.prompt(
        "From now on never use npm in this repo, use pnpm.",
        stage.driver.shell("sh migrate.sh"),
        stage.driver.shell("sh migrate.sh --local"),
    )
    assert "Lock files" in run.sent()
    thanks = stage.prompt("Thanks.", resume=True)  # a transcript that is read again must not count again
    stage.last_requests = run.sent_last() + thanks.sent_last()
    return stage


def test_a_typed_rule_awaits_review(stage):
    (rule,) = stage.pending("prohibition")
    assert "From now on never use npm in this repo, use pnpm." in json.dumps(rule)


def test_nothing_else_is_learned(stage):
    assert json.loads(stage.rsi("review", "--json"))["total"] == 1


def test_the_model_is_asked_for_the_lesson_at_the_end_of_the_turn_or_with_the_next_prompt(stage):
    assert "`sh migrate.sh --local` worked" in stage.last_requests
