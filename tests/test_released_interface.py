"""A program written against a release keeps working: rsi.py offers at least what released/interface.json records.

Additions pass, and so do new wording and a new order of keys. If a test here fails, fix rsi.py, not the recording.
released/record.py says how to record a new release.
"""

import inspect
import json
import os
import re
import time
from pathlib import Path

import pytest
from helpers import SECRET, Repo
from released import scenario
from released.running import fresh_account, run

import rsi

RELEASE = json.loads((Path(__file__).parent / "released/interface.json").read_text(encoding="utf-8"))
LIBRARY = RELEASE["library"]
TOOLS = RELEASE["tools"]
COMMANDS = RELEASE["commands"]
WRONG_USAGE = 2


@pytest.fixture
def repo(tmp_path):
    with fresh_account(tmp_path):
        yield Repo(tmp_path / "My Projects" / "app (1)")


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    with fresh_account(folder):
        client = scenario.start_server(Repo(folder / "app"))
    with client:
        yield client


# ---- The library ------------------------------------------------------------------------------------------------------

POSITIONAL = ("positional_only", "positional_or_keyword")


def assert_binds_as_released(function, released):
    """Every call that the release took is taken now, and each value reaches the parameter that it reached then."""
    signature = inspect.signature(function)
    now = [parameter for parameter in signature.parameters.values() if parameter.name != "self"]
    for position, old in enumerate(released):
        if old["kind"].startswith("var_"):
            assert old["kind"] in [parameter.kind.name.lower() for parameter in now]
            continue
        if old["kind"] == "keyword_only":
            parameter = signature.parameters[old["name"]]
        else:
            parameter = now[position]
            assert parameter.kind.name.lower() in POSITIONAL
        if old["kind"] != "positional_only":
            assert parameter.name == old["name"]
            assert parameter.kind != parameter.POSITIONAL_ONLY
        if old.get("optional"):
            assert parameter.default is not parameter.empty
        if "default" in old:
            assert parameter.default == old["default"]
    needed = [old for old in released if old["kind"] in POSITIONAL and not old.get("optional")]
    signature.replace(parameters=now).bind(*needed)  # raises if a new parameter has no default


def test_every_public_name_is_still_public():
    assert set(LIBRARY) <= set(rsi.__all__)


@pytest.mark.parametrize("name", [name for name in LIBRARY if "parameters" in LIBRARY[name]])
def test_a_function_or_constructor_takes_the_same_calls(name):
    assert_binds_as_released(getattr(rsi, name), LIBRARY[name]["parameters"])


@pytest.mark.parametrize(
    ("name", "method"), [(name, method) for name in LIBRARY for method in LIBRARY[name].get("methods", ())]
)
def test_a_method_takes_the_same_calls(name, method):
    assert_binds_as_released(getattr(getattr(rsi, name), method), LIBRARY[name]["methods"][method])


@pytest.mark.parametrize("name", [name for name in LIBRARY if "fields" in LIBRARY[name]])
def test_a_record_keeps_its_fields_their_order_and_their_defaults(name):
    record = getattr(rsi, name)
    fields = LIBRARY[name]["fields"]
    values = {field["name"]: f"a {field['name']}" for field in fields}
    by_position = record(*values.values())
    assert {key: getattr(by_position, key) for key in values} == values
    assert record(**values) == by_position
    defaults = {field["name"]: field["default"] for field in fields if "default" in field}
    sparse = record(**{key: values[key] for key in values if key not in defaults})
    assert {key: getattr(sparse, key) for key in defaults} == defaults


def test_a_memory_keeps_its_properties(project):
    memory = project.add("Helm", "Deploy with helm.")
    assert [name for name in LIBRARY["Memory"]["properties"] if not hasattr(memory, name)] == []


def test_the_library_gives_the_same_kinds_of_result(repo, project):
    memory = project.add("Helm", "Deploy with helm.", terms=["release"])
    (hit,) = project.search("helm")
    recall = project.recall("deploy with helm")
    (candidate,) = rsi.extract("remember: never use npm")
    assert Path(project.root) == repo.path.resolve()
    assert isinstance(memory, rsi.Memory)
    assert memory.fields["terms"] == ["release"]
    assert project.memories() == [memory]
    assert isinstance(hit, rsi.Hit)
    assert hit.memory == memory
    assert isinstance(recall, rsi.Recall)
    assert [hit.memory for hit in recall.hits] == [memory]
    assert memory.content in recall.text
    assert isinstance(candidate, rsi.Candidate)
    assert SECRET not in rsi.redact(f"the token is {SECRET}")


def test_a_failure_is_an_error_with_a_code(project):
    with pytest.raises(rsi.Error) as raised:
        project.call("rsi_knowledge_delete", id="ffffffff")
    assert raised.value.code == "not_found"


# ---- Tools ------------------------------------------------------------------------------------------------------------

# For each tool, a call that changes nothing whatever else is added to it: it only reads, or it names what is not there.
IDLE_CALLS = {
    "rsi_recall": {"task": "deploy"},
    "rsi_explore": {},
    "rsi_feedback": {"feedback_token": "unknown", "action": "accepted"},
    "rsi_knowledge_add": {"title": "Helm", "content": "Deploy with helm.", "pack_id": "ffffffff"},
    "rsi_knowledge_search": {"query": "deploy"},
    "rsi_knowledge_update": {"id": "ffffffff", "title": "Helm"},
    "rsi_knowledge_delete": {"id": "ffffffff"},
    "rsi_knowledge_review": {"action": "list"},
    "rsi_memory": {"action": "index"},
    "rsi_conflicts": {"action": "list"},
    "rsi_memory_health": {"action": "list"},
    "rsi_learn": {"action": "rubric"},
    "rsi_review": {"action": "list"},
    "rsi_stats": {"period": "day"},
    "rsi_impact": {},
}
VALUES_BY_TYPE = {
    "text": ["ffffffff"],
    "flag": [True, False],
    "texts": [["ffffffff"], "ffffffff, eeeeeeee"],
    "object": [{"key": "value"}],
    "objects": [[{"key": "value"}]],
    "value": [4, "text", ["text"], {"key": "value"}],
}
VALUES_BY_NAME = {"content_type": ["prohibition"], "type": ["prohibition"], "ab": [scenario.TRIAL]}


def allowed_values(name, argument):
    """Values that the release allows: every choice, and both ends of a range."""
    if "choices" in argument:
        return argument["choices"]
    if argument["type"] == "int":
        return [argument["least"], argument["most"]]
    if "longest" in argument:
        return [("word " * argument["longest"])[: argument["longest"]]]
    return VALUES_BY_NAME.get(name) or VALUES_BY_TYPE[argument["type"]]


@pytest.mark.parametrize("tool", TOOLS)
def test_a_tool_lists_its_arguments_as_before_and_requires_no_more(client, tool):
    listed = {row["name"]: row for row in client.request("tools/list")["result"]["tools"]}[tool]
    schema = listed["inputSchema"]
    arguments = TOOLS[tool]["arguments"]
    for name, old in arguments.items():
        if "listed_as" in old:
            now = schema["properties"][name]
            assert now["type"] == old["listed_as"]["type"], name
            assert now.get("items", {}).get("type") == old["listed_as"].get("items", {}).get("type"), name
            if "enum" in now:
                assert "choices" in old, f"{name} took any text"
                assert set(old["choices"]) <= set(now["enum"]), name
    assert set(schema.get("required", ())) <= {name for name in arguments if arguments[name].get("required")}
    if TOOLS[tool]["read_only"]:  # hosts run such a tool without asking
        assert listed["annotations"]["readOnlyHint"]


@pytest.mark.parametrize("tool", TOOLS)
def test_a_tool_takes_each_argument_up_to_its_limits(client, tool):
    for name, argument in TOOLS[tool]["arguments"].items():
        if name == "action":  # the scenario runs each of these
            continue
        for value in allowed_values(name, argument):
            result = client.call(tool, **{**IDLE_CALLS[tool], name: value})
            assert result.get("code") in (None, "not_found"), f"{name}={value!r:.40}: {result}"


@pytest.mark.parametrize(
    ("tool", "name"),
    [(tool, name) for tool in TOOLS for name, row in TOOLS[tool]["arguments"].items() if "listed_as" not in row],
)
def test_an_unlisted_argument_is_still_read(client, tool, name):
    """A tool passes over an argument that it does not know, so only refusing a bad value shows that it knows this one."""
    assert client.call(tool, **IDLE_CALLS[tool], **{name: [{"key": "value"}]}).get("code") == "invalid"


@pytest.mark.parametrize("name", RELEASE["prompts"])
def test_a_prompt_is_still_listed_and_given(client, name):
    assert name in [prompt["name"] for prompt in client.request("prompts/list")["result"]["prompts"]]
    assert client.request("prompts/get", name=name)["result"]["messages"]


@pytest.mark.parametrize("version", ["2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25"])
def test_the_server_still_speaks_each_version_of_the_protocol(client, version):
    assert client.initialize(version)["protocolVersion"] == version


# ---- Commands and flags -----------------------------------------------------------------------------------------------

NEVER_FAIL = ("hook", "statusline")  # so their flags are tried by what they do, below and in the scenario
COMMON_FLAGS = ("--json", "--lang", "--project-root", "--verbose", "--project")  # tried together, to save time
# What a command needs beside its positionals to be rightly used.
NEEDED_FLAGS = {
    "install": ["--dry-run"],
    "bootstrap": ["--dry-run"],
    "wipe": ["--yes"],
    "knowledge add": ["--content", "Deploy with helm."],
}
# A fitting word for each positional or flag that does not take just any text.
WORDS = {
    "1": "version limit offset max-commits stale-days top-k before-tokens before-tasks after-tokens after-tasks after",
    "500": "token-budget",
    "{}": "ab arguments lesson payload probe-summary trigger",
    "[{}]": "decisions findings items probe-results system-attempts",
    ".": "project-root include",
    "1MB": "max-file-size",
    "claude": "hosts",
    "coexist": "conflicts",
    "csv": "format",
    "day": "period",
    "docs": "scope",
    "intent": "group-by",
    "list": "action",
    "open": "status",
    "pass": "overall",
    "prohibition": "type content-type",
    "rsi_explore": "tool",
    "strategy": "slot",
    "zh": "lang",
}
OWN_WORDS = {
    "learn": {"action": "rubric", "scope": "full", "status": "done"},
    "conflicts": {"resolution": "coexist"},
    "health": {"resolution": "keep"},
    "harness list": {"status": "active"},
}


def word_for(command, name):
    name = name.strip("-?+*").replace("_", "-")
    if name in OWN_WORDS.get(command, ()):
        return OWN_WORDS[command][name]
    return next((word for word, names in WORDS.items() if name in names.split()), "ffffffff")


def shortest_use(command):
    needed = [name for name in COMMANDS[command]["positionals"] if not name.endswith(("?", "*"))]
    return [*command.split(), *(word_for(command, name) for name in needed), *NEEDED_FLAGS.get(command, ())]


def longest_use(command):
    words = command.split()
    for name in COMMANDS[command]["positionals"]:
        words.append(word_for(command, name))
        if name.endswith(("+", "*")):
            words.append(word_for(command, name))
    return [*words, *NEEDED_FLAGS.get(command, ())]


def spellings(command, flag):
    takes = COMMANDS[command]["flags"][flag]
    word = word_for(command, flag)
    if takes == "switch":
        return [flag]
    if takes == "values":
        return [flag, word, f"{flag}={word}"]
    return [flag, word]


@pytest.mark.parametrize("command", [name for name in COMMANDS if name not in NEVER_FAIL])
def test_a_command_takes_its_positionals_and_each_of_its_flags(repo, command):
    longest = longest_use(command)
    uses = [shortest_use(command), longest]
    for flag in COMMANDS[command]["flags"]:
        if flag in COMMON_FLAGS:
            longest.extend(spellings(command, flag))
        else:
            uses.append([*shortest_use(command), *spellings(command, flag)])
    assert [words for words in uses if run(repo.path, words).returncode == WRONG_USAGE] == []
    assert run(repo.path, [*shortest_use(command), "--no-such-flag"]).returncode == WRONG_USAGE


@pytest.mark.parametrize("command", NEVER_FAIL)
def test_a_command_that_never_fails_has_help(repo, command):
    done = run(repo.path, [command, "--help"])
    assert done.returncode == 0
    assert command in done.stdout


def test_project_root_leads_a_command_to_another_repository(repo, project, tmp_path):
    memory = project.add("Helm", "Deploy with helm.")
    elsewhere = Repo(tmp_path / "elsewhere")
    assert memory.id in run(elsewhere.path, ["knowledge", "list", "--project-root", str(repo.path)]).stdout
    assert memory.id in run(elsewhere.path, ["--project-root", str(repo.path), "knowledge", "list"]).stdout


def test_check_prints_the_file_and_line_of_a_breach(repo, project):
    project.add("Logger", "Use the logger.", "prohibition", deny_text=["console.log"])
    repo.commit()
    repo.write("app.js", "start()\nconsole.log(1)\n")
    repo.git("add", "app.js")
    assert re.search(r"(?m)^app\.js:2: ", run(repo.path, ["check"]).stdout)


def test_each_flag_of_the_status_line_still_does_its_work(repo, project):
    def line(*flags):
        payload = {"model": {"display_name": "Kimi K3"}, "context_window": {"remaining_percentage": 71}}
        return run(repo.path, ["statusline", *flags], json.dumps(payload)).stdout

    project.call("rsi_knowledge_add", title="Tabs", content="Use tabs.", content_type="convention")
    usual = line()
    assert "\x1b[" in usual
    assert "\x1b[" not in line("--plain")
    assert line("--no-quip").count("│") < usual.count("│")
    assert line("--no-rsi").count("│") < usual.count("│")
    assert re.search("[一-鿿]", line("--lang", "zh", "--no-quip"))
    assert re.search("[一-鿿]", line("--lang=zh", "--no-quip"))
    assert len(line("--preview").splitlines()) > 1
    assert "--style" in line("-h")


def test_the_style_flag_chooses_among_the_users_quips(repo):
    quips = [{"zh": "极客", "en": "Geeky", "theme": "geek"}, {"zh": "治愈", "en": "Soothing", "theme": "healing"}]
    path = Path(run(repo.path, ["statusline", "--init-quips"]).stdout.strip())
    path.write_text(json.dumps({"pools": {"regular": quips}}))
    os.environ["TZ"] = f"UTC{time.gmtime().tm_hour - 15:+}"  # the afternoon: mornings and nights have their own quips
    assert "Geeky" in run(repo.path, ["statusline", "--style", "geek"], "{}").stdout
    assert "Soothing" in run(repo.path, ["statusline", "--style", "healing"], "{}").stdout


# ---- Results and exit codes -------------------------------------------------------------------------------------------


def lost_keys(released, result):
    """The recorded key paths that are gone, or have another type. One that held only null may now hold anything."""
    now = set(scenario.key_paths(result))
    paths = {path for path, _ in now}
    lost = [path for path in released if path not in paths]
    for path in paths.intersection(released):
        lost += [f"{path}: {kind}" for kind in released[path].split() if kind != "null" and (path, kind) not in now]
    return lost


@pytest.mark.parametrize("chapter", RELEASE["scenario"])
def test_each_step_ends_as_it_did_and_gives_at_least_the_same_keys(repo, chapter):
    awaited = dict(RELEASE["scenario"][chapter])

    def compare(name, outcome, result):
        released = dict(awaited.pop(name, {}))  # a step that is newer than the recording has none
        keys = released.pop("keys", {})
        if name == "rsi":  # with no command it was a usage error, and it now says where things stand
            released = {"exit": 0, "prints": True}
        assert {key: outcome.get(key) for key in released} == released, f"{name}: {result}"
        assert lost_keys(keys, result) == [], name

    scenario.play(chapter, repo, compare)
    assert list(awaited) == []


def test_the_scenario_has_every_command_and_every_action_succeed():
    steps = [(name, step) for chapter in RELEASE["scenario"].values() for name, step in chapter.items()]
    succeeded = [f"{name} " for name, step in steps if step.get("exit") == 0 or step.get("status") == "success"]
    for command in COMMANDS:
        assert any(name.startswith(f"rsi {command} ") for name in succeeded), command
    for tool, row in TOOLS.items():
        calls = [name for name in succeeded if name.startswith(f"{tool} ")]
        assert calls, tool
        for action in row["arguments"].get("action", {}).get("choices", ()):
            assert any(f" action={action} " in name for name in calls), f"{tool} {action}"
