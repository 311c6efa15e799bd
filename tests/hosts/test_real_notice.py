"""On each host, a guard whose file is broken is named to the model, and the memories and the work go on."""

import pytest
from drivers import DRIVERS
from stage import Stage


@pytest.mark.parametrize("host", DRIVERS)
def test_a_guard_that_is_off_is_named_with_the_first_prompt(tmp_path, host):
    stage = Stage(tmp_path, DRIVERS[host]).install()
    stage.add("convention", "Deploying billing", "Deploy the billing service with the kumquat script.")
    stage.write(".rsi/memory/prohibitions/medlar.md", "---\ndeny_command: [touch\n---\nNever touch a file.\n")
    run = stage.prompt("Deploy the billing service.", stage.driver.shell("touch allowed.flag"))
    assert run.first_step_with("medlar.md") == 0
    assert run.first_step_with("kumquat") == 0
    assert stage.has("allowed.flag")
