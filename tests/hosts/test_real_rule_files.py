"""With our hooks installed, a rule file that applies reaches the real host's model, and seldom twice."""

import json
import zlib

import pytest
from drivers import DRIVERS
from stage import Stage

NAMES = "AGENTS.md CLAUDE.md GEMINI.md QWEN.md .cursorrules .github/copilot-instructions.md web/AGENTS.md"


def marker(name):
    return f"Marker{zlib.crc32(name.encode()):x}"


def stage_with(folder, driver, names):
    stage = Stage(folder, driver)
    for name in names:
        stage.write(name, f"- Always greet {marker(name)} first.\n")
    stage.write("web/app.js", "start();\n")
    return stage.install()


@pytest.fixture(scope="module", params=DRIVERS)
def run(request, tmp_path_factory):
    stage = stage_with(tmp_path_factory.mktemp(request.param), DRIVERS[request.param], NAMES.split())
    app = stage.root / "web/app.js"
    return stage.prompt("Change the app.", stage.driver.read(app), stage.driver.edit(app, "start();", "stop();"))


def test_the_root_agents_file_comes_once_at_the_start(run):
    assert run.sent().count(marker("AGENTS.md")) == 1


def test_no_hook_pushes_another_hosts_file_beside_it(run):
    pushed = [
        name for name in NAMES.split()[1:] if marker(name) in run.sent() and marker(name) not in run.sent_by_the_host()
    ]
    assert pushed == []


def test_a_nested_file_has_come_by_the_first_edit_in_its_folder(run):
    assert marker("web/AGENTS.md") not in run.sent()
    assert marker("web/AGENTS.md") in json.dumps(run.requests[-1]["body"])


@pytest.mark.parametrize("name", DRIVERS)
def test_without_an_agents_file_every_host_gets_the_file_that_there_is(tmp_path, name):
    stage = stage_with(tmp_path, DRIVERS[name], ["CLAUDE.md"])
    assert marker("CLAUDE.md") in stage.prompt("Say something.").sent()
