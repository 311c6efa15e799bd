"""The command line: help, usage errors and languages."""

import json
import re
import subprocess
import sys

import pytest
from helpers import SCRIPT, Client

import rsi


@pytest.mark.parametrize("name", rsi.COMMANDS)
def test_every_command_and_each_of_its_flags_has_help(name, capsys, home):
    command = rsi.COMMANDS[name]
    assert rsi.main([*name.split(), "--help"]) == 0
    text = capsys.readouterr().out
    assert command.about in text
    for argument in [*rsi.own_arguments(command), *rsi.COMMON_FLAGS]:
        if argument.name != "action" or not command.operation.actions:
            shown = f"(?:{argument.name.upper()}|{rsi.flag_name(argument)})"
            assert re.search(rf"(?m)^  {shown}.*? {{1,}}{re.escape(argument.help)}", text)
            assert argument.help


@pytest.mark.parametrize(
    "words", [[], ["nope"], ["memory"], ["recall"], ["recall", "x", "--nope"], ["knowledge", "add", "--title", "T"]]
)
def test_wrong_usage_exits_2(repo, words):
    assert repo.run(*words, code=2).stderr


def test_messages_come_in_chinese_by_flag_variable_or_locale(repo):
    for words, env in ((["--lang", "zh"], {}), ([], {"RSI_LANG": "zh"}), ([], {"LC_ALL": "zh_CN.UTF-8"})):
        assert "没有 id 为" in repo.run(*words, "knowledge", "delete", "nothing", env=env, code=1).stderr


def test_the_file_prints_a_status_line_as_a_script(repo, project):
    project.call("rsi_knowledge_add", title="Tabs", content="Use tabs", content_type="convention")
    payload = {"model": {"display_name": "Kimi K3"}, "context_window": {"remaining_percentage": 71}}
    command = [sys.executable, SCRIPT, "statusline", "--plain", "--no-quip"]
    done = subprocess.run(command, cwd=repo.path, input=json.dumps(payload), capture_output=True, encoding="utf-8")
    assert done.stdout == "Kimi K3 │ ctx left 71% │ 1 to review\n"
    assert done.stderr == ""
    assert done.returncode == 0


def test_the_file_serves_mcp_as_a_script(repo, project):
    project.add("Helm", "Deploy with helm")
    with Client(repo.path, command=[sys.executable, SCRIPT, "serve"]) as client:
        assert client.initialize()["protocolVersion"] == "2025-11-25"
        recalled = client.call("rsi_recall", task="helm")["data"]["items"]
    assert [row["content"] for row in recalled] == ["Deploy with helm"]


@pytest.mark.parametrize(("words", "code"), [(["knowledge", "delete", "nothing"], 1), (["nope"], 2)])
def test_the_script_exits_with_its_commands_code(repo, words, code):
    assert subprocess.run([sys.executable, SCRIPT, *words], cwd=repo.path, capture_output=True).returncode == code


@pytest.mark.parametrize(
    ("words", "content"),
    [
        (["--content", "- a list item"], "- a list item"),
        (["--content=--force is banned"], "--force is banned"),
        (["--content", "-1"], "-1"),
        (["--content", "first", "--content", "last"], "last"),
    ],
)
def test_a_flags_value_may_begin_with_a_dash(repo, project, words, content):
    repo.run("knowledge", "add", *words)
    assert [memory.content for memory in project.memories()] == [content]


def test_after_two_dashes_every_word_is_positional(repo, project):
    project.add("Force", "Never pass --force")
    assert repo.json("knowledge", "search", "force")["items"]
    assert "Force" in repo.run("knowledge", "search", "--", "--force").stdout


def test_a_repeated_flag_and_commas_add_up(repo, project):
    repo.run("knowledge", "add", "--content", "Text", "--tags", "a, b", "--tags=c")
    assert project.memories()[0].fields["tags"] == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("nope", "'nope' is not a command"),
        ("recall", "TASK is required"),
        ("recall a b", "unexpected 'b'"),
        ("recall a --nope", "unknown flag --nope"),
        ("recall a --explain=yes", "--explain takes no value"),
        ("recall a --role --json", "--role needs a value"),
        ("recall a --lang fr", "--lang must be zh or en"),
    ],
)
def test_wrong_usage_names_its_cause(repo, words, cause):
    assert cause in repo.run(*words.split(), code=2).stderr


def test_a_tools_help_explains_each_of_its_actions(repo):
    text = repo.run("learn", "--help").stdout
    for name, action in rsi.LEARN_TOOL.actions.items():
        assert re.search(rf"(?m)^  {name} +{re.escape(action.about)}", text)


def test_a_malformed_list_is_an_error_that_names_its_flag(repo):
    done = repo.run("knowledge", "add", "--content", "x", "--tags", '{"a": 1}', "--json", code=1)
    assert "tags must be" in done.stderr
    assert '"status": "error"' in done.stdout


def test_text_may_begin_like_a_flag_with_a_value(repo):
    repo.run("knowledge", "add", "--title=Lint with care", "--content", "--max-warnings=0 is required for eslint")
    assert "--max-warnings=0" in repo.run("recall", "--max-warnings=0 fails in eslint").stdout


def test_guards_may_be_given_as_a_json_list(repo, project):
    guards = ["--deny-command", '["yarn add"]', "--deny-text", '["a", "b"]']
    repo.run("knowledge", "add", "--type", "prohibition", "--content", "No yarn", *guards)
    assert project.memories()[0].guards == {"deny_command": ["yarn add"], "deny_text": ["a", "b"]}


@pytest.mark.parametrize(
    "flags",
    ["--lang zh", "--lang=zh", "--json --lang=zh", "--lang=zh --json", "--project-root=. --lang zh"],
)
def test_common_flags_may_stand_before_the_command_in_either_form(repo, flags):
    assert "没有 id 为" in repo.run(*flags.split(), "knowledge", "delete", "nothing", code=1).stderr
