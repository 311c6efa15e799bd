"""The plugin, installed from a git URL with the host's own command, in a repository that has nothing of ours."""

import shutil

import pinned
import pytest
from drivers import CLAUDE, CODEX
from stage import SCRIPT, Stage
from test_real_said import RULE, SAID

INSTALLING = {
    "claude": ["plugin marketplace add {url}", "plugin install rsi@rsi"],
    "codex": ["plugin marketplace add {url}", "plugin add rsi@rsi"],
}
SAVE = {"claude": "mcp__plugin_rsi_rsi__rsi_knowledge_add", "codex": "mcp__rsi__rsi_knowledge_add"}


def publish(stage):
    """Make a repository with this project's plugin, and give an address that git takes to it."""
    folder = stage.folder / "published"
    for manifest in SCRIPT.parent.glob(".*-plugin"):
        shutil.copytree(manifest, folder / manifest.name)
    shutil.copy(SCRIPT, folder / "rsi.py")
    for words in (
        ["init", "-q"],
        ["add", "-A"],
        ["-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-qm", "Publish"],
    ):
        stage.run("git", "-C", folder, *words)
    url = "https://git.example.com/rsi.git"
    stage.run("git", "config", "--global", f"url.file://{folder}.insteadOf", url)
    return url


@pytest.fixture(params=[CLAUDE, CODEX], ids=lambda driver: driver.name)
def stage(request, tmp_path):
    stage = Stage(tmp_path, request.param.with_plugins())
    (stage.root / "rsi.py").rename(stage.folder / "rsi.py")
    url = publish(stage)
    for line in INSTALLING[stage.driver.name]:
        stage.launch([pinned.program(stage.driver.name), *line.format(url=url).split()])
    return stage


def test_it_writes_nothing_until_the_first_save_and_nothing_that_git_takes(stage):
    assert "`said`" in stage.prompt("Say something.").sent()
    assert [path.name for path in stage.root.iterdir()] == [".git"]
    stage.prompt(SAID, (SAVE[stage.driver.name], {"content": RULE, "said": SAID}))
    assert RULE in stage.prompt("Add a store for the cart.").sent()
    assert stage.run("git", "status", "--porcelain") == ""


def test_its_guards_bind_and_beside_a_projects_own_hooks_each_event_is_handled_once(stage):
    stage.run(
        "python",
        stage.folder / "rsi.py",
        "knowledge",
        "add",
        "--content",
        "Never freeze.",
        "--deny-command",
        "touch frozen.flag",
    )
    stage.prompt("Freeze it.", stage.driver.shell("touch frozen.flag"))
    assert len(stage.events("signal")) == 1
    stage.run("python", stage.folder / "rsi.py", "install", stage.driver.host)
    stage.prompt("Freeze it.", stage.driver.shell("touch frozen.flag"))
    assert len(stage.events("signal")) == 2
    assert not stage.has("frozen.flag")
