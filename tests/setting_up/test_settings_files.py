"""Installing only inserts, installing again changes nothing, and uninstalling gives back what a person wrote."""

import json
import random
import re
import sys
from pathlib import Path

import pytest
from doors import SECRET, seeds
from setting_up.wiring import ROWS, everything, said_by, without_ours

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib  # pytest brings it

# === Hand-written settings


def some(dice, choices):
    return dice.sample(list(choices), dice.randrange(len(choices) + 1))


def one_or_more(dice, choices):
    """For a container that gets an entry of ours. One that was empty may go with that entry."""
    return dice.sample(list(choices), dice.randint(1, len(choices)))


class Spelled(str):
    """A JSON value that is written exactly so."""


SCALARS = ["1.0", "1e3", "-0", "12345678901234567890", "null", "true", '""', '"中文设置"', "{ }", "[ ]", "{}", "[]"]
SCALARS += [r'"caf\u00E9"', r'"a\/b"', r'"C:\\tools\\"', r'"say \"}\", // ok"', r'"\ud83d\ude00"', f'"{SECRET}"']
JSON_REMARKS = ["", "", "", "", "", " // 备注, }", ' /* "x" */']
THEIR_HOOK = {"type": "command", "command": "./lint.sh --fix"}
FLAT_HOOKS = ("cursor", "copilot")  # their files have a version, and no groups of hooks
THEIR_SERVER = {"command": "db-server", "args": [], "env": {"TOKEN": SECRET}}
THEIR_STATUS_LINE = {"type": "command", "command": f"status --token {SECRET}", "padding": 0}


def foreign_value(dice, depth=0):
    kind = dice.randrange(5 if depth < 2 else 3)
    if kind == 3:
        return [foreign_value(dice, depth + 1) for _ in range(dice.randrange(3))]
    if kind == 4:
        return {key: foreign_value(dice, depth + 1) for key in some(dice, ["hooks", "rsi", "z", "a"])}
    return Spelled(dice.choice(SCALARS))


def their_hooks(dice, host):
    entries = [THEIR_HOOK] if host.name in FLAT_HOOKS else [{"hooks": [THEIR_HOOK]}]
    entries.append({"matcher": "Bash", **entries[0]})
    events = [host.start, host.before_tool, host.turn_end, "Notification"]
    return {event: one_or_more(dice, entries) for event in one_or_more(dice, events)}


def nested(dotted, value):
    for key in reversed(dotted.split(".")):
        value = {key: value}
    return value


def their_values(dice, host, name):
    parts = [{"model": foreign_value(dice)}, {"extra": foreign_value(dice)}, {"备注说明": foreign_value(dice)}]
    if name in (host.hooks_file, host.status_file):
        parts.append(nested(host.status_key, THEIR_STATUS_LINE))
        parts.append({"hooks": their_hooks(dice, host)})
    if name == host.server_file:
        parts.append(nested(host.server_key, dict.fromkeys(one_or_more(dice, ["db", "rsi-docs"]), THEIR_SERVER)))
    if host.name == "openclaw":
        parts.append({"plugins": dice.choice([{"allow": ["theirs"]}, {"entries": {"theirs": {"enabled": False}}}])})
        parts.append({"skills": {"load": {"extraDirs": ["~/skills"]}}})
    values = {key: value for part in one_or_more(dice, parts) for key, value in part.items()}
    if name == host.hooks_file and host.name in FLAT_HOOKS:
        values.update({"version": 1, "hooks": their_hooks(dice, host)})
    return values


def json_text(dice, value, indent, margin=""):
    if isinstance(value, Spelled):
        return value
    if not isinstance(value, (dict, list)):
        return json.dumps(value)
    if dice.random() < 0.2:
        indent = ""  # this value stands on one line
    if isinstance(value, dict):
        colon = dice.choice([": ", ": ", ":", " : "])
        members = [f'"{key}"{colon}{json_text(dice, part, indent, margin + indent)}' for key, part in value.items()]
        opening, closing = "{}"
    else:
        members = [json_text(dice, part, indent, margin + indent) for part in value]
        opening, closing = "[]"
    if not indent:
        return opening + dice.choice([", ", ",", ", /* one, too */ "]).join(members) + closing
    commas = [","] * len(members)
    commas[-1:] = [dice.choice(["", "", ","])] * len(commas[-1:])
    lines = [member + comma + dice.choice(JSON_REMARKS) for member, comma in zip(members, commas, strict=True)]
    if dice.random() < 0.2:
        lines.insert(dice.randint(0, len(lines)), '// "off": [true],')
    return opening + "".join(f"\n{margin}{indent}{line}" for line in lines) + f"\n{margin}{closing}"


def read_json(text):
    """With comments and trailing commas, by other means than rsi.py's."""
    tokens = re.findall(r'(?s)"(?:\\.|[^"])*"|//[^\n]*|/\*.*?\*/|\S', text)
    tokens = [token for token in tokens if not token.startswith("/")]
    return json.loads("".join(a for a, b in zip(tokens, [*tokens[1:], ""], strict=True) if a + b not in (",}", ",]")))


TOML_KEYS = [
    "# 我的设置\n",
    'model="o3"   # for now\n',
    "notify = [\n  'say',\n  \"done\",\n]\n",
    'instructions = """\n[mcp_servers.rsi]\nis only quoted here\n"""\n',
    "\n\n",
]
TOML_TABLES = [
    f'[mcp_servers.db]\ncommand = "db-server"\nenv = {{ TOKEN = "{SECRET}" }}\n',
    "[ mcp_servers.\"rsi-docs\" ]  # not ours\n\tcommand = 'C:\\docs'\n\n",
    '[projects."/srv/app"]\ntrust_level = "trusted"\n',
    "[[profiles.list]]\nsizes = [\n[1],\n[2],\n]\n# the end\n",
]
YAML_FIELDS = [
    ["# 我的设置\n"],
    ["model: {default:  x}   # for now\n", "model:\n    default: 'x'\n\n"],
    [f"api_key: {SECRET}\n", "prompt: |\n  mcp_servers:\n    rsi: only quoted\n"],
    [
        "mcp_servers:\n  db:\n    enabled: no  # off\n",
        "mcp_servers:   # mine\n    db: {command: db-server}\n    # more to come\n",
    ],
    [
        "plugins:\n  enabled:\n  - theirs  # needed\n",
        "plugins:\n    enabled:\n        - 'theirs'\n    disabled: []\n",
        "plugins:\n  enabled: [ theirs,other ]  # needed\n",
        "plugins:\n  disabled: [old]\n",
    ],
]
MARKDOWN = [
    "# 项目规则\n",
    "- Keep commits small.  \n",
    "\n\n",
    f"token: {SECRET}\n",
    "<!-- mine -->\n",
    "\t<private>\n",
]


def their_text(dice, host, name):
    if name.endswith(".json"):
        text = json_text(dice, their_values(dice, host, name), dice.choice(["  ", "    ", "\t", "   "])) + "\n"
    elif name.endswith(".toml"):
        text = "".join(some(dice, TOML_KEYS) + one_or_more(dice, TOML_TABLES))
    elif name.endswith(".yaml"):
        text = "".join(dice.choice(forms) for forms in one_or_more(dice, YAML_FIELDS))
    else:
        text = "".join(one_or_more(dice, MARKDOWN))
    return dice.choice([text, text, text.rstrip("\n"), text + "\n"])


def values_in(name, text):
    if name.endswith(".json"):
        return read_json(text)
    if name.endswith(".toml"):
        return tomllib.loads(text)
    return {}  # the standard library reads no YAML; a table below pins those edits


def settings_files(host):
    names = {host.hooks_file, host.server_file, host.status_file} - {""}
    return sorted(names | ({".vscode/mcp.json"} if host.name == "copilot" else set()))


class File:
    """One file of a person's, and its text before rsi.py came."""

    def __init__(self, repo, dice, host, name, text=None):
        self.name = name
        self.original = their_text(dice, host, name) if text is None else text
        self.mark = dice.choice(["", "\ufeff"])
        self.newline = dice.choice(["\n", "\r\n"]) if "\n" in self.original else "\n"
        self.path = repo.write(Path(name).expanduser(), self.encode(self.original))

    def encode(self, text):
        return (self.mark + text.replace("\n", self.newline)).encode()

    def read(self):
        """The text with plain line endings. The file must have kept its own, and its byte-order mark."""
        text = self.path.read_bytes().decode("utf-8-sig").replace("\r\n", "\n")
        assert self.encode(text) == self.path.read_bytes()
        return text

    def write(self, text):
        self.path.write_bytes(self.encode(text))

    def values(self):
        return values_in(self.name, self.read())


def is_within(part, whole):
    """Whether inserting alone can make `whole` from `part`."""
    rest = iter(whole)
    return all(piece in rest for piece in part)


def pieces(text):
    """Words and single signs. Single letters would be found in any long text."""
    return re.findall(r"\w+|\W", text)


def holds(whole, part):
    if isinstance(part, dict):
        return all(key in whole and holds(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return is_within(part, whole)
    return part in (whole, None)


def assert_install_changes_nothing(repo, host):
    before = everything(repo)
    repo.run("install", host.name)
    assert everything(repo) == before


def hosts(rows):
    return pytest.mark.parametrize("host", rows, ids=lambda host: host.name)


@pytest.fixture
def dice(request):
    return random.Random(request.node.name)


def their_files(repo, dice, host):
    return [File(repo, dice, host, name) for name in [*settings_files(host), *some(dice, ["AGENTS.md", "CLAUDE.md"])]]


# === There and back


@seeds(1)
@hosts(ROWS)
def test_install_only_inserts_and_uninstall_gives_back_the_original(repo, dice, host, seed):
    files = their_files(repo, dice, host)
    before = everything(repo)
    repo.run("install", host.name)
    assert everything(repo) != before
    for file in files:
        assert is_within(pieces(file.original), pieces(file.read())), (file.original, file.read())
        assert holds(file.values(), values_in(file.name, file.original))
        if file.name == host.server_file and host.name != "hermes":
            assert holds(file.values(), nested(host.server_key, {"rsi": {}}))
    assert_install_changes_nothing(repo, host)
    repo.run("uninstall", host.name)
    for file in files:
        assert file.read() == file.original
    assert everything(repo) == before


@seeds(1)
@hosts([host for host in ROWS if host.status_file])
def test_a_displaced_status_line_comes_back_as_it_was(repo, dice, host, seed):
    text = json_text(dice, {"model": "x", **nested(host.status_key, THEIR_STATUS_LINE)}, "    ")
    file = File(repo, dice, host, host.status_file, text)
    repo.run("install", host.name, "--statusline")
    assert THEIR_STATUS_LINE["command"] not in file.read()
    assert " statusline" in file.read()
    file.write(file.read().replace('"x"', '"later"'))
    repo.run("install", host.name, "--statusline")
    repo.run("uninstall", host.name)
    assert file.read() == text.replace('"x"', '"later"')


@pytest.mark.parametrize("text", ["\n", "Mine", "Mine\n\n\n"])
def test_a_rule_file_with_little_in_it_comes_back(repo, text):
    repo.write("AGENTS.md", text)
    repo.write("CLAUDE.md", text)
    repo.run("install", "claude")
    repo.run("uninstall", "claude")
    assert without_ours(repo) == {"AGENTS.md": text.encode(), "CLAUDE.md": text.encode()}


@pytest.mark.parametrize("text", ['mcp_servers = { db = { command = "x" } }\n', '[mcp_servers]\ndb.command = "x"\n'])
def test_toml_stays_valid_where_a_table_cannot_simply_be_added(repo, text):
    repo.write(".codex/config.toml", text)
    repo.run("install", "codex", code=None)
    assert holds(tomllib.loads(repo.read(".codex/config.toml")), tomllib.loads(text))
    repo.run("uninstall", "codex", code=None)
    assert repo.read(".codex/config.toml") == text


def test_a_displaced_status_line_comes_back_after_install_has_mended_the_hooks(repo):
    theirs = {"statusLine": {"command": "theirs"}}
    repo.write(".claude/settings.local.json", json.dumps(theirs))
    repo.run("install", "claude", "--statusline")
    settings = json.loads(repo.read(".claude/settings.json"))
    del settings["hooks"]["Stop"]
    repo.write(".claude/settings.json", json.dumps(settings))
    repo.run("install", "claude")
    assert "Stop" in json.loads(repo.read(".claude/settings.json"))["hooks"]
    repo.run("uninstall")
    assert json.loads(repo.read(".claude/settings.local.json")) == theirs


# === Particular files


def test_the_teams_status_line_is_hidden_only_when_asked_and_only_for_this_user(repo):
    text = '{ "model": "x", "statusLine": { "command": "theirs" } }'
    repo.write(".claude/settings.json", text)
    repo.run("install", "claude")
    assert b"".join(repo.files(".claude").values()).count(b"statusLine") == 1
    repo.run("install", "claude", "--statusline")
    assert "statusLine" in json.loads(repo.read(".claude/settings.local.json"))
    assert json.loads(repo.read(".claude/settings.json"))["statusLine"] == {"command": "theirs"}
    repo.commit()
    repo.git("clean", "-xdf")
    repo.run("uninstall")
    assert repo.read(".claude/settings.json") == text


@pytest.mark.parametrize("text", ['{"a": 1', "[]", '{"hooks": "x"}', '{"hooks": {"Stop": {"a": 1}}}'])
def test_settings_that_cannot_be_read_are_named_and_left_untouched(repo, text):
    repo.write(".claude/settings.json", text)
    assert "settings.json" in said_by(repo, "install", "claude", code=1)
    assert without_ours(repo) == {".claude/settings.json": text.encode()}


@pytest.mark.parametrize(
    "text",
    [
        '{\n  // ours\n  "model": "x",\n}\n',
        '{"a": 1 // why\n}',
        '// top\n{\n\t"a": 1,\n}\n',
        "{\n  // none yet\n}",
        '{"url": "http://a/*" /* c */}',
    ],
)
def test_opencodes_file_with_comments_is_edited_and_no_second_is_made(repo, text):
    repo.write("opencode.jsonc", text)
    repo.run("install", "opencode")
    assert is_within(pieces(text), pieces(repo.read("opencode.jsonc")))
    assert "rsi" in read_json(repo.read("opencode.jsonc"))["mcp"]
    assert not (repo / "opencode.json").exists()
    repo.run("uninstall")
    assert without_ours(repo) == {"opencode.jsonc": text.encode()}


@pytest.mark.parametrize("text", ["{}", '{"hooks": {}}', '{"hooks": {"Stop": []}, "mcpServers": {}}'])
def test_an_empty_container_takes_our_entries(repo, text):
    repo.write(".qwen/settings.json", text)
    repo.run("install", "qwen")
    values = json.loads(repo.read(".qwen/settings.json"))
    assert len(values["hooks"]["Stop"]) == 1
    assert list(values["mcpServers"]) == ["rsi"]


@pytest.mark.parametrize(
    ("text", "edited"),
    [
        ("mcp_servers:\n  other:\n    enabled: no  # off\n", r"    enabled: no  # off\n  rsi:"),
        ("mcp_servers:   # mine\n    db: {command: db}\n", r"db\}\n    rsi:"),
        ("mcp_servers: {}\n", r"mcp_servers:\W+rsi\W?:"),
        ("mcp_servers:\n", r"mcp_servers:\W+rsi\W?:"),
        ("plugins:\n  enabled:\n  - theirs\n", r"  - theirs\n  - \W?rsi"),
        ("plugins:\n  enabled: [theirs]  # needed\n", r"\[theirs, \W?rsi\W?\]  # needed"),
        ("plugins:\n  enabled: []\n", r"  enabled:\W+rsi"),
    ],
)
def test_hermes_gets_our_entries_in_the_users_own_style(repo, home, text, edited):
    path = repo.write(home / ".hermes/config.yaml", text)
    repo.run("install", "hermes")
    assert re.search(edited, path.read_text())
    assert sorted(re.findall(r"(?m)^\w+", path.read_text())) == ["mcp_servers", "plugins"]


# === Encodings


@pytest.mark.parametrize("encoding", ["utf-16", "gbk"])
@pytest.mark.parametrize(("name", "text"), [(".claude/settings.json", '{"备注": "中文"}'), ("AGENTS.md", "# 规则\n")])
def test_a_file_that_is_not_utf_8_is_named_and_left_untouched(repo, name, text, encoding):
    repo.write(name, text.encode(encoding))
    assert name.rpartition("/")[2] in said_by(repo, "install", "claude", code=1)
    assert without_ours(repo)[name] == text.encode(encoding)


def test_our_entries_take_the_indent_of_the_file(repo):
    repo.write(".mcp.json", json.dumps({"mcpServers": {"other": {"command": "other"}}}, indent="\t"))
    repo.run("install", "claude")
    assert repo.read(".mcp.json") == json.dumps(json.loads(repo.read(".mcp.json")), indent="\t")


def test_installing_again_keeps_a_value_that_the_user_changed_in_our_entry(repo):
    repo.run("install", "opencode")
    repo.write("opencode.json", repo.read("opencode.json").replace('"codemode": false', '"codemode": true'))
    repo.run("install", "opencode")
    assert json.loads(repo.read("opencode.json"))["mcp"]["rsi"]["codemode"] is True
