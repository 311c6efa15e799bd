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
    run = first.prompt(SAID, saving)

    assert "with `said`" in run.sent()
    assert ("review share" in run.sent(1)) == (not rsi.HOSTS[first.driver.host].notice_key)
    assert RULE in second.prompt("Add a store for the cart.").sent()
    assert first.pending("convention") == []
    assert first.run("git", "status", "--porcelain", "--", ".rsi", "AGENTS.md") == ""
