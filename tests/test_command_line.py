"""The command line: help, usage errors and languages."""

import pytest

import rsi


@pytest.mark.parametrize("name", rsi.commands())
def test_every_command_has_help(name, capsys, home):
    assert rsi.main([*name.split(), "--help"]) == 0
    assert name.split()[0] in capsys.readouterr().out


@pytest.mark.parametrize(
    "words", [[], ["nope"], ["memory"], ["recall"], ["recall", "x", "--nope"], ["knowledge", "add", "--title", "T"]]
)
def test_wrong_usage_exits_2(repo, words):
    assert repo.run(*words, code=2).stderr


def test_messages_come_in_chinese_by_flag_variable_or_locale(repo):
    for words, env in ((["--lang", "zh"], {}), ([], {"RSI_LANG": "zh"}), ([], {"LC_ALL": "zh_CN.UTF-8"})):
        assert "没有 id 为" in repo.run(*words, "knowledge", "delete", "nothing", env=env, code=1).stderr
