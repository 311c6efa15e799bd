"""The command line: help, usage errors and languages."""

import json
import re
import shlex
import subprocess
import sys

import pytest
from helpers import SCRIPT, Client

import rsi


@pytest.mark.parametrize("lang", ["en", "zh"])
@pytest.mark.parametrize("name", rsi.COMMANDS)
def test_every_command_action_and_flag_has_help_in_both_languages(name, lang, capsys, home):
    command = rsi.COMMANDS[name]
    assert rsi.main([*name.split(), "--help", "--lang", lang]) == 0
    text = capsys.readouterr().out
    actions = command.operation.actions if command.operation else {}
    rows = [(rf"{action}", each.about) for action, each in actions.items()]
    for argument in [*rsi.own_arguments(command), *rsi.COMMON_FLAGS]:
        if argument.name != "action" or not actions:
            rows.append((f"(?:{argument.name.upper()}|{rsi.flag_name(argument)})", argument.help))
    assert rsi.translate(lang, command.about) in text
    assert [message for _, message in [("", command.about), *rows] if not re.search(r"\w.* ¦ .*[一-龥]", message)] == []
    for shown, message in rows:
        assert re.search(rf"(?m)^  {shown}.*? +{re.escape(rsi.translate(lang, message))}", text)
    assert f"\n  rsi {name}" in text


@pytest.mark.parametrize("name", rsi.COMMANDS)
def test_every_example_in_the_help_is_right_usage(name):
    assert rsi.COMMANDS[name].examples
    for example in rsi.COMMANDS[name].examples:
        command, rest = rsi.find_command(shlex.split(f"{name} {example}"))
        words = rsi.read_words(command, rest)
        assert (command.name, words.problems, words.wrong_values) == (name, [], []), example


@pytest.mark.parametrize(
    "words", ["--lang zh help memory open", "help memory open --lang zh", "memory open -h --lang zh"]
)
def test_help_is_found_wherever_the_flags_stand(repo, words):
    assert repo.run(*words.split()).stdout.startswith("用法：rsi memory open ID")


def test_the_overview_names_every_command(repo):
    assert sorted(re.findall(r"(?m)^  (\w+(?: \w+)?)  ", repo.run("--help").stdout)) == sorted(rsi.COMMANDS)


@pytest.mark.parametrize(
    ("words", "nearest", "code"),
    [
        ("revew", "review", 2),
        ("knowlege add", "knowledge add", 2),
        ("knowledge ad", "knowledge add", 2),
        ("review aprove", "review approve", 2),
        ("recall x --explian", "--explain", 2),
        ("review --type gaurd", "guard", 1),
        ("stats --period weak", "week", 1),
        ("install cluade", "claude", 2),
        ("conflicts lst", "list", 1),
    ],
)
def test_a_mistyped_word_names_the_nearest(repo, words, nearest, code):
    assert f"did you mean `{nearest}`?" in repo.run(*words.split(), code=code).stderr


def test_usage_errors_come_in_chinese(repo):
    assert repo.run("recall", "--lang", "zh", code=2).stderr.splitlines() == [
        "用法：rsi recall TASK [选项]",
        "rsi: 缺少 TASK",
        "查看选项和示例：rsi help recall",
    ]


@pytest.mark.parametrize(
    "words", [["nope"], ["memory"], ["recall"], ["recall", "x", "--nope"], ["knowledge", "add", "--title", "T"]]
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
