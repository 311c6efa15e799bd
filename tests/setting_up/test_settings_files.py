"""Installing only inserts, installing again changes nothing, and uninstalling gives back what a person wrote."""

import json
import random
import re
import sys
from pathlib import Path

import pytest
from doors import SECRET, seeds
from wiring import HOSTS, IN_PROJECT, ROWS, everything, said_by, without_ours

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
        "mcp_servers: {db: {command: db-server}}\n",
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
        text = "".join(some(dice, TOML_KEYS) + some(dice, TOML_TABLES))
    elif name.endswith(".yaml"):
        text = "".join(dice.choice(forms) for forms in some(dice, YAML_FIELDS))
    else:
        text = "".join(some(dice, MARKDOWN))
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


@seeds(2)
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


@seeds(2)
def test_hosts_that_share_files_can_leave_in_any_order(repo, dice, seed):
    chosen = dice.sample([HOSTS[name] for name in IN_PROJECT], 4)
    for host in chosen:
        their_files(repo, dice, host)
    before = everything(repo)
    for host in chosen:
        repo.run("install", host.name)
    for host in dice.sample(chosen, len(chosen)):
        repo.run("uninstall", host.name)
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


@pytest.mark.parametrize("text", ["", "\n", "Mine", "Mine\n\n\n"])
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


# === What a person adds later


def with_first_entry(name, text):
    if name.endswith(".json"):
        return text.replace("{", '{ "later" :[1.50],', 1)
    if name.endswith(".toml"):
        return "later = 1.50  # mine\n" + text
    return "later:   1.50  # mine\n" + text


@seeds(1)
@hosts(ROWS)
def test_an_entry_that_was_added_since_stays_and_the_rest_is_as_it_was(repo, dice, host, seed):
    files = [file for file in their_files(repo, dice, host) if re.search(r"\w", file.original)]
    repo.run("install", host.name)
    for file in files:
        file.write(with_first_entry(file.name, file.read()))
    assert_install_changes_nothing(repo, host)
    repo.run("uninstall", host.name)
    for file in files:
        assert file.read() == with_first_entry(file.name, file.original)


STRING = r'"(?:\\.|[^"\\])*"'
OUR_HOOK = re.compile(
    rf'\{{\s*(?:"type": "command",\s*)?"command": (?="[^\n]*--host ){STRING}(?:{STRING}|[^{{}}"])*\}}'
)
LATER_HOOK = '{"type":"command",  "command":"./later.sh"}'


@seeds(1)
@hosts([host for host in ROWS if host.hooks_file])
def test_a_hook_that_was_put_beside_ours_stays(repo, dice, host, seed):
    file = File(repo, dice, host, host.hooks_file)
    repo.run("install", host.name)
    text = file.read()
    ours = dice.choice(list(OUR_HOOK.finditer(text)))
    both = dice.choice([f"{LATER_HOOK}, {ours[0]}", f"{ours[0]}, {LATER_HOOK}"])
    file.write(text[: ours.start()] + both + text[ours.end() :])
    assert_install_changes_nothing(repo, host)
    repo.run("uninstall", host.name)
    assert file.read().count(LATER_HOOK) == 1
    assert f"--host {host.name}" not in file.read()
    assert is_within(pieces(file.original), pieces(file.read()))
    assert holds(file.values(), read_json(file.original))


def with_env(name, text):
    """The text with a variable for our server, which is the only one whose command is Python."""
    if name.endswith(".toml"):
        return re.sub(r'(?m)^command = "python', 'env = { RSI_LANG = "zh" }\n\\g<0>', text)
    if name.endswith(".yaml"):
        text = re.sub(r"(?m)^( +)command: python", "\\1env: {RSI_LANG: zh}\n\\g<0>", text)
        return re.sub(r'\{(?="?command"?: *"?python)', "{env: {RSI_LANG: zh}, ", text)
    if "$RSI_EMBEDDING_API_KEY" in text:  # our entry has variables already
        return re.sub(r'(?="RSI_EMBEDDING_API_KEY")', '"RSI_LANG": "zh", ', text)
    return re.sub(r'"command"\s*:\s*\[?\s*"python3?"', '"env": {"RSI_LANG": "zh"}, \\g<0>', text)


@seeds(1)
@hosts([host for host in ROWS if host.server_file])
def test_a_variable_for_our_server_stays_until_the_server_goes(repo, dice, host, seed):
    file = File(repo, dice, host, host.server_file)
    repo.run("install", host.name)
    file.write(with_env(file.name, file.read()))
    assert re.search(r"RSI_LANG\W+zh", file.read())
    assert_install_changes_nothing(repo, host)
    repo.run("uninstall", host.name)
    assert file.read() == file.original


LATER_TABLE = '[hooks.state."a:b"]\ntrusted_hash = "sha256:00"  # by the host\n'
OUR_TABLE = "[mcp_servers.rsi]\n"
MARKER = r"(?m)^# rsi\.py.*\n?"  # any comments that stand around our table


def below_our_table(text, lines):
    """The text with these lines after our table's last key. Our table is the file's last."""
    return re.sub(r"(?m)(^#.*\n?)*\Z", lambda found: lines + found[0], text, count=1)


TOML_EDITS = {
    "a table right below ours": lambda text: below_our_table(text, LATER_TABLE),
    "a table right above ours": lambda text: (LATER_TABLE + OUR_TABLE).join(text.rsplit(OUR_TABLE, 1)),
    "a table at the end": lambda text: text + "\n" + LATER_TABLE,
    "no markers": lambda text: re.sub(MARKER, "", text),
    "no first marker": lambda text: re.sub(MARKER, "", text, count=1),
    "no last marker": lambda text: re.sub(MARKER + r"\Z", "", text) + "\n" + LATER_TABLE,
    "a table for our variables": lambda text: text + '\n[mcp_servers.rsi.env]\nRSI_LANG = "zh"\n',
}


@seeds(1)
@pytest.mark.parametrize("edit", TOML_EDITS)
def test_our_toml_table_is_found_by_its_name(repo, dice, edit, seed):
    host = HOSTS["codex"]
    file = File(repo, dice, host, host.server_file)
    repo.run("install", "codex")
    edited = TOML_EDITS[edit](file.read())
    file.write(edited)
    repo.run("install", "codex")
    assert is_within(pieces(edited), pieces(file.read()))
    assert file.values() == tomllib.loads(edited)
    repo.run("uninstall", "codex")
    later = LATER_TABLE if LATER_TABLE in edited else ""
    assert file.values() == tomllib.loads(f"{file.original}\n{later}")
    assert later.strip() in file.read()
    assert is_within(pieces(file.original), pieces(file.read()))
    assert "rsi.py" not in file.read()


@seeds(2)
def test_text_around_our_block_stays_through_sync_and_uninstall(repo, dice, seed):
    file = File(repo, dice, HOSTS["codex"], "AGENTS.md")
    repo.run("install", "codex")
    below = "\n## Later  \n\nMine too"
    file.write("Above\n" + file.read() + below)
    repo.run("knowledge", "add", "--type", "prohibition", "--content", "Never use npm. 不要使用。")
    assert "Never use npm. 不要使用。" in file.read()
    repo.run("uninstall", "codex")
    assert file.read().startswith("Above\n" + file.original)
    assert file.read().endswith(below)
    assert file.read().split() == f"Above\n{file.original}{below}".split()


def test_values_over_several_lines_go_whole_with_our_toml_table(repo):
    repo.write(".codex/config.toml", 'model = "o3"\n')
    repo.run("install", "codex")
    more = 'lists = [\n["a"],\n]\n[mcp_servers.rsi.env]\nNOTE = """\n[x]\nhello\n"""\n'
    repo.write(".codex/config.toml", below_our_table(repo.read(".codex/config.toml"), more))
    repo.run("uninstall", "codex")
    assert repo.read(".codex/config.toml") == 'model = "o3"\n'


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
        ("mcp_servers: {db: {command: db}}\n", r"db\}, \W?rsi\W?: \{"),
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
