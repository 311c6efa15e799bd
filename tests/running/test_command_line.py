"""The command line: help, usage errors, languages, and what a terminal shows."""

import io
import json
import re
import subprocess
import sys
from unittest import mock

import pytest
from doors import SCRIPT, Client, Screen

import rsi

SINGLE = "init install uninstall doctor sync serve hook statusline call recall why check bootstrap import"
UPKEEP = "conflicts health dream restore wipe stats impact report review"
GROUPS = {
    "learn": "history",
    "review": "approve reject share undo walk",
    "knowledge": "add list search update merge delete",
    "memory": "open reindex migrate",
    "harness": "list propose approve reject rollback export import",
}
COMMANDS = [
    *SINGLE.split(),
    *UPKEEP.split(),
    *(f"{group} {name}" for group, names in GROUPS.items() for name in names.split()),
]


def has_chinese(text):
    return bool(re.search("[一-龥]", text))


# Help


def flags_in(help_text):
    """Each flag's entry, with the lines that continue it."""
    return re.findall(r"(?m)^  (?:\w+, )?--.*(?:\n {6,}.*)*", help_text)


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_and_each_of_its_flags_have_help_in_both_languages(repo, command):
    english = repo.run("help", *command.split()).stdout
    chinese = repo.run("help", *command.split(), "--lang", "zh").stdout
    assert f"rsi {command}" in english
    assert "¦" not in english + chinese
    assert len(flags_in(chinese)) == len(flags_in(english)) > 0
    assert [entry for entry in flags_in(english) if not re.search(r"\S\s{2,}\S", entry)] == []
    assert [entry for entry in flags_in(chinese) if not has_chinese(entry)] == []


@pytest.mark.parametrize(
    "words", ["--lang zh help memory open", "help memory open --lang zh", "memory open -h --lang zh"]
)
def test_help_is_found_wherever_the_flags_stand(repo, words):
    printed = repo.run(*words.split()).stdout
    assert "rsi memory open" in printed
    assert has_chinese(printed)


def test_the_overview_names_every_command(repo):
    named = re.findall(r"(?m)^ +(\w+)", repo.run("--help").stdout)
    assert {command.split()[0] for command in COMMANDS} <= set(named)


# Wrong usage


@pytest.mark.parametrize(
    ("words", "nearest"),
    [
        ("revew", "review"),
        ("knowlege add", "knowledge"),
        ("knowledge ad", "add"),
        ("review aprove", "approve"),
        ("knowledge add --content x --personl", "--personal"),
        ("review --type gaurd", "guard"),
        ("stats --period weak", "week"),
        ("install cluade", "claude"),
    ],
)
def test_a_mistyped_word_fails_and_names_the_nearest(repo, words, nearest):
    done = repo.run(*words.split(), code=None)
    assert done.returncode != 0
    assert nearest in done.stderr.lower().partition("did you mean")[2].partition("?")[0]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("nope", "nope"),
        ("memory", "open"),
        ("recall", "task"),
        ("recall a surplus", "surplus"),
        ("recall a --nope", "--nope"),
        ("recall a --json=yes", "--json"),
        ("recall a --lang fr", "lang"),
        ("recall a --project-root nowhere", "nowhere"),
        ("serve --project-root nowhere", "nowhere"),
        ("knowledge search", "query"),
        ("knowledge add --content x --title --json", "--title"),
    ],
)
def test_wrong_usage_exits_2_and_names_its_cause(repo, words, cause):
    assert cause in repo.run(*words.split(), code=2).stderr.lower()


def test_a_failure_exits_1_and_is_json_on_request(repo):
    assert repo.json("knowledge", "delete", "nothing", code=1)["status"] == "error"


# Words and flags


@pytest.mark.parametrize(
    ("flags", "env"),
    [
        ("--lang zh", {}),
        ("--lang=zh", {}),
        ("--json --lang=zh", {}),
        ("--lang=zh --json", {}),
        ("--project-root=. --lang zh", {}),
        ("", {"RSI_LANG": "zh"}),
        ("", {"LC_ALL": "zh_CN.UTF-8"}),
    ],
)
def test_messages_come_in_chinese_by_a_flag_before_the_command_a_variable_or_the_locale(repo, flags, env):
    done = repo.run(*flags.split(), "knowledge", "delete", "nothing", env=env, code=1)
    assert has_chinese(done.stdout if "--json" in flags else done.stderr)


@pytest.mark.parametrize(
    ("words", "content"),
    [
        (["--content", "- a list item"], "- a list item"),
        (["--content=--force is banned"], "--force is banned"),
        (["--content", "--max-warnings=0 is required"], "--max-warnings=0 is required"),
        (["--content", "-1"], "-1"),
        (["--content", "first", "--content", "last"], "last"),
    ],
)
def test_a_flags_value_may_begin_with_a_dash(repo, project, words, content):
    repo.run("knowledge", "add", *words)
    assert [memory.content for memory in project.memories()] == [content]


def test_a_task_may_begin_like_a_flag(repo, project):
    project.add("Lint with care", "--max-warnings=0 is required for eslint")
    assert "is required" in repo.run("recall", "--max-warnings=0 fails in eslint").stdout


def test_after_two_dashes_every_word_is_positional(repo, project):
    project.add("Pushing", "Never pass --force")
    assert "Pushing" in repo.run("knowledge", "search", "--", "--force").stdout


def test_a_repeated_flag_and_commas_add_up(repo, project):
    repo.run("knowledge", "add", "--content", "Text", "--tags", "a, b", "--tags=c")
    assert project.memories()[0].fields["tags"] == ["a", "b", "c"]


def test_a_text_that_looks_like_json_stays_text(repo, project):
    repo.run("knowledge", "add", "--type", "prohibition", "--content", "No yarn", "--deny-text", '["a, b"]')
    assert project.memories()[0].fields["deny_text"] == ['["a, b"]']


# The file as a script


def test_the_file_prints_a_status_line(repo):
    payload = {"model": {"display_name": "Kimi K3"}, "context_window": {"remaining_percentage": 71}}
    command = [sys.executable, SCRIPT, "statusline", "--plain", "--no-quip"]
    done = subprocess.run(command, cwd=repo.path, input=json.dumps(payload), capture_output=True, encoding="utf-8")
    assert re.fullmatch("Kimi K3.*71%\n", done.stdout)
    assert done.stderr == ""
    assert done.returncode == 0


def test_the_file_serves_mcp(repo, project):
    project.add("Helm", "Deploy with helm")
    with Client(repo.path, command=[sys.executable, SCRIPT, "serve"]) as client:
        client.initialize()
        assert "Deploy with helm" in json.dumps(client.call("rsi_recall", task="helm"))


def test_the_file_exits_with_its_commands_code(repo):
    assert subprocess.run([sys.executable, SCRIPT, "nope"], cwd=repo.path, capture_output=True).returncode == 2


# On a terminal


def on_terminal(repo, *words, env=None):
    return Screen(repo, *words, env=env).read()


def nominate(project):
    project.call("rsi_knowledge_add", title="Tabs", content="Use tabs", content_type="convention")


def test_a_memorys_text_cannot_work_the_terminal(repo):
    repo.write(".rsi/memory/pending/a.md", "Use tabs\x1b[2J\x1b]0;title\x07 here\u202e\n")
    shown = on_terminal(repo, "review")
    assert "Use tabs" in shown
    assert not re.search("[\x1b\x07\u202e]", shown)


PIPED_AS_JSON = ["recall helm", "knowledge list", "impact"]
READING = (
    ",doctor,review,stats,conflicts,health,harness list,knowledge search tabs,why,why helm,check --history 5,"
    "dream,memory reindex,restore,bootstrap --dry-run,review undo"
)


@pytest.mark.parametrize("words", PIPED_AS_JSON)
def test_some_commands_print_json_into_a_pipe(stocked, words):
    assert json.loads(stocked.run(*words.split()).stdout)


@pytest.mark.parametrize("words", [*READING.split(","), *PIPED_AS_JSON])
def test_a_command_prints_words_and_no_raw_keys_in_both_languages(stocked, project, words):
    def shown(*flags):
        if words in PIPED_AS_JSON:
            return on_terminal(stocked, *words.split(), *flags)
        done = stocked.run(*words.split(), *flags, code=None)
        return done.stdout + done.stderr

    stocked.commit()
    nominate(project)
    project.recall("deploy with helm")
    english = shown()
    assert english.strip()
    assert not re.search(r'(?m)^\s*[a-z]+_[a-z_]+:|":|\bNone\b|\d\.\d{4}|¦', english)
    assert not re.search(r"\b1 [a-z]+[^s]s\b(?<!was)(?<!has)", english), "a count agrees with its noun"
    chinese = shown("--lang", "zh")
    assert has_chinese(chinese)
    if words != "recall helm":  # which shows what the model is sent
        assert not re.search(r"\b(?:active|pending|pending_review|archived|prohibition)\b|¦", chinese)


@pytest.mark.parametrize("is_terminal", [True, False])
def test_long_work_shows_a_progress_line_only_on_a_terminal_and_clears_it(repo, is_terminal):
    for number in range(5):
        repo.write(f"notes/{number}.md", f"# Note {number}\nService {number} listens on port 808{number}")
    stderr = io.TextIOWrapper(io.BytesIO(), encoding="utf-8", write_through=True)
    stderr.isatty = lambda: is_terminal
    with mock.patch.object(sys, "stderr", stderr):
        rsi.main(["import", str(repo / "notes"), "--project-root", str(repo.path)])
    shown = stderr.buffer.getvalue().decode()
    assert bool(shown.strip()) == is_terminal
    assert re.search(r"(?:^|\r +\r|\r\x1b\[2?K)$", shown)


# Exit codes, and flags that do nothing


@pytest.mark.parametrize("words", ["stats --period weak", "review --type gaurd", "check --history many"])
def test_a_value_that_a_flag_does_not_take_is_wrong_usage(repo, words):
    repo.run(*words.split(), code=2)


@pytest.mark.parametrize("command", ["conflicts", "health"])
def test_a_command_that_finds_something_exits_1(repo, project, command):
    project.add("", "Indent with tabs")
    repo.run(command, code=0)
    project.add("", "Never indent with tabs", source="docs/gone.md")
    repo.run(command, code=1)


@pytest.mark.parametrize(
    "words", ["recall helm --verbose", "impact --snapshot", "conflicts --bootstrap-run-id 1", "stats --group-by arm"]
)
def test_a_flag_that_would_do_nothing_is_wrong_usage(repo, words):
    repo.run(*words.split(), code=2)


def test_a_quip_has_the_owners_name_in_chinese(repo):
    assert "文案" in repo.run("help", "statusline", "--lang", "zh").stdout


def test_a_slot_has_the_owners_name_in_chinese(repo):
    assert "槽位" in repo.run("help", "harness", "propose", "--lang", "zh").stdout


def test_a_required_argument_of_only_spaces_is_missing(repo):
    assert "task" in repo.run("recall", "  ", code=2).stderr
