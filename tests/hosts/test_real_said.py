"""A rule that is said once to each host reaches another in its next conversation."""

import pytest
from drivers import CLAUDE, CODEX, DRIVERS
from stage import Stage, rsi

SAID = "我们用 Zustand 不用 Redux"
RULE = "State lives in Zustand stores, because Redux was too wordy."


@pytest.mark.parametrize("name", DRIVERS)
def test_a_rule_said_once_reaches_another_host(tmp_path, name):
    first = Stage(tmp_path, DRIVERS[name]).install()
    second = first.beside(CLAUDE if name == "codex" else CODEX)
    first.commit()

    saving = first.driver.mcp("rsi_knowledge_add", title="State", content=RULE, said=SAID, terms=["add a cart store"])
    run = first.prompt(SAID, first.driver.shell("sleep 3"), saving)  # a server may start late

    assert "with `said`" in run.sent()
    shows_notices = rsi.HOSTS[first.driver.host].notice_key and name != "opencode2"  # only OpenCode 1 can
    assert ("review share" in run.sent(2)) == (not shows_notices)
    assert RULE in second.prompt("Add a store for the cart.").sent()
    assert first.pending("convention") == []
    assert first.run("git", "status", "--porcelain", "--", ".rsi", "AGENTS.md") == ""
