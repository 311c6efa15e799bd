"""Installing only inserts, installing again changes nothing, and uninstalling gives back what a person wrote."""

import json
import random
import re
import sys
from pathlib import Path

import pytest
from helpers import SECRET, without_ours
from seeded import SAVINGS, attempt, run, seeds, some

import rsi

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib  # pytest brings it

# ---- Hand-written settings --------------------------------------------------------------------------------------------


class Spelled(str):
    """A JSON value that is written exactly so."""


SCALARS = ["1.0", "1e3", "-0", "12345678901234567890", "null", "true", '""', '"中文设置"', "{ }", "[ ]", "{}", "[]"]
SCALARS += [r'"caf\u00E9"', r'"a\/b"', r'"C:\\tools\\"', r'"say \"}\", // ok"', r'"\ud83d\ude00"', f'"{SECRET}"']
JSON_REMARKS = ["", "", "", "", "", " // 备注, }", ' /* "x" */']
THEIR_HOOK = {"type": "command", "command": "./lint.sh --fix"}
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
    entries = [host.hook_entry(THEIR_HOOK, ""), host.hook_entry(THEIR_HOOK, "Bash")]
    return {event: some(dice, entries) for event in some(dice, [*host.events][:3] + ["Notification"])}


def nested(dotted, value):
    for key in reversed(dotted.split(".")):
        value = {key: value}
    return value


def their_values(dice, host, name):
    parts = [{"model": foreign_value(dice)}, {"extra": foreign_value(dice)}, {"备注说明": foreign_value(dice)}]
    if name in (host.hooks_file, host.personal_file):
        parts += [{"hooks": their_hooks(dice, host)}, host.required_settings]
    if name in (host.hooks_file, host.personal_file, users_file(host)):
        parts.append(nested(host.statusline_key or "statusLine", THEIR_STATUS_LINE))
    if host.server and name == host.server.file:
        parts.append(nested(host.server.key, dict.fromkeys(some(dice, ["db", "rsi-docs"]), THEIR_SERVER)))
    if host.plugin:
        parts.append({"plugins": dice.choice([{}, {"allow": ["theirs"]}, {"entries": {"theirs": {"enabled": False}}}])})
        parts.append({"skills": {"load": {"extraDirs": some(dice, ["~/skills"])}}})
    chosen = [part for part in dice.sample(parts, len(parts)) if dice.random() < 0.7]
    return {key: value for part in chosen for key, value in part.items()}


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
        "mcp_servers: {}\n",
        "mcp_servers:\n",
    ],
    [
        "plugins:\n  enabled:\n  - theirs  # needed\n",
        "plugins:\n    enabled:\n        - 'theirs'\n    disabled: []\n",
        "plugins:\n  enabled: [ theirs,other ]  # needed\n",
        "plugins:\n  enabled: []\n",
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
    if name.endswith(".yaml"):
        return rsi.parse_yaml(text, name) or {}
    return {}


def users_file(host):
    """Outside the repository, for the status line."""
    return f"{host.home}/{host.user_file}" if rsi.user_statusline_file(host) else ""


def settings_files(host):
    names = [host.hooks_file, host.personal_file, users_file(host), *(server.file for server in host.servers)]
    return sorted({name for name in names if name.endswith((".json", ".toml", ".yaml"))})


def path_of(repo, host, name):
    if name.endswith(".md"):
        return repo / name
    if name == users_file(host):
        return Path.home() / name.removeprefix("~/")
    return Path(host.path(rsi.Workspace(str(repo.path)), name))


class File:
    """One file of a person's, and its text before rsi.py came."""

    def __init__(self, repo, dice, host, name, text=None):
        self.name = name
        self.original = their_text(dice, host, name) if text is None else text
        self.saving = dice.choice(SAVINGS).as_shown_by(self.original)
        self.path = repo.write(path_of(repo, host, name), self.saving.encode(self.original))

    def read(self):
        return self.saving.decode(self.path.read_bytes())

    def write(self, text):
        self.path.write_bytes(self.saving.encode(text))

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


def everything(repo):
    of_user = {
        path: path.read_bytes() for path in Path.home().rglob("*") if path.is_file() and ".rsi" not in path.parts
    }
    return {**without_ours(repo), **of_user}


def assert_install_changes_nothing(repo, host):
    before = everything(repo)
    run(repo, "install", host.name)
    assert everything(repo) == before


def hosts(rows):
    return pytest.mark.parametrize("host", rows, ids=lambda host: host.name)


@pytest.fixture
def dice(request):
    return random.Random(request.node.name)


def their_files(repo, dice, host):
    return [File(repo, dice, host, name) for name in [*settings_files(host), *some(dice, ["AGENTS.md", "CLAUDE.md"])]]


# ---- There and back ---------------------------------------------------------------------------------------------------


@seeds(4)
@hosts(rsi.HOST_ROWS)
def test_install_only_inserts_and_uninstall_gives_back_the_original(repo, dice, host, seed):
    files = their_files(repo, dice, host)
    before = everything(repo)
    run(repo, "install", host.name)
    assert rsi.is_installed(rsi.Workspace(str(repo.path)), host)
    for file in files:
        assert is_within(pieces(file.original), pieces(file.read())), (file.original, file.read())
        assert holds(file.values(), values_in(file.name, file.original))
        if host.server and file.name == host.server.file:
            assert holds(file.values(), nested(host.server.key, {"rsi": {}}))
    assert_install_changes_nothing(repo, host)
    run(repo, "uninstall", host.name)
    for file in files:
        assert file.read() == file.original
    assert everything(repo) == before


@seeds(4)
def test_hosts_that_share_files_can_leave_in_any_order(repo, dice, seed):
    chosen = dice.sample([host for host in rsi.HOST_ROWS if not host.per_user], 4)
    for host in chosen:
        their_files(repo, dice, host)
    before = everything(repo)
    for host in chosen:
        run(repo, "install", host.name)
    for host in dice.sample(chosen, len(chosen)):
        run(repo, "uninstall", host.name)
    assert everything(repo) == before


@seeds(2)
@hosts([host for host in rsi.HOST_ROWS if host.statusline_key])
def test_a_displaced_status_line_comes_back_as_it_was(repo, dice, host, seed):
    text = json_text(dice, {"model": "x", **nested(host.statusline_key, THEIR_STATUS_LINE)}, "    ")
    file = File(repo, dice, host, users_file(host) or host.personal_file, text)
    run(repo, "install", host.name, "--statusline")
    assert rsi.LAUNCHER in rsi.statusline_in(file.values(), host)["command"]
    file.write(file.read().replace('"x"', '"later"'))
    run(repo, "install", host.name, "--statusline")
    run(repo, "uninstall", host.name)
    assert file.read() == text.replace('"x"', '"later"')


@pytest.mark.parametrize("text", ["", "\n", "Mine", "Mine\n\n\n"])
def test_a_rule_file_with_little_in_it_comes_back(repo, text):
    repo.write("AGENTS.md", text)
    repo.write("CLAUDE.md", text)
    run(repo, "install", "claude")
    run(repo, "uninstall", "claude")
    assert without_ours(repo) == {"AGENTS.md": text.encode(), "CLAUDE.md": text.encode()}


@pytest.mark.parametrize("text", ['mcp_servers = { db = { command = "x" } }\n', '[mcp_servers]\ndb.command = "x"\n'])
def test_toml_stays_valid_where_a_table_cannot_simply_be_added(repo, text):
    repo.write(".codex/config.toml", text)
    attempt(repo, "install", "codex")
    assert holds(tomllib.loads(repo.read(".codex/config.toml")), tomllib.loads(text))
    attempt(repo, "uninstall", "codex")
    assert repo.read(".codex/config.toml") == text


# ---- What a person adds later -----------------------------------------------------------------------------------------


def with_first_entry(name, text):
    if name.endswith(".json"):
        return text.replace("{", '{ "later" :[1.50],', 1)
    if name.endswith(".toml"):
        return "later = 1.50  # mine\n" + text
    return "later:   1.50  # mine\n" + text


@seeds(2)
@hosts(rsi.HOST_ROWS)
def test_an_entry_that_was_added_since_stays_and_the_rest_is_as_it_was(repo, dice, host, seed):
    files = [file for file in their_files(repo, dice, host) if re.search(r"\w", file.original)]
    run(repo, "install", host.name)
    for file in files:
        file.write(with_first_entry(file.name, file.read()))
    assert_install_changes_nothing(repo, host)
    run(repo, "uninstall", host.name)
    for file in files:
        assert file.read() == with_first_entry(file.name, file.original)


OUR_HOOK = re.compile(r"\{(?:[^{}]|\$\{\w+\})*hook --host (?:[^{}]|\$\{\w+\})*\}")
LATER_HOOK = '{"type":"command",  "command":"./later.sh"}'


@seeds(2)
@hosts([host for host in rsi.HOST_ROWS if not host.shim])
def test_a_hook_that_was_put_beside_ours_stays(repo, dice, host, seed):
    file = File(repo, dice, host, host.hooks_file)
    run(repo, "install", host.name)
    text = file.read()
    ours = dice.choice(list(OUR_HOOK.finditer(text)))
    both = dice.choice([f"{LATER_HOOK}, {ours[0]}", f"{ours[0]}, {LATER_HOOK}"])
    file.write(text[: ours.start()] + both + text[ours.end() :])
    assert_install_changes_nothing(repo, host)
    run(repo, "uninstall", host.name)
    assert file.read().count(LATER_HOOK) == 1
    assert rsi.LAUNCHER not in file.read()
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


@seeds(2)
@hosts([host for host in rsi.HOST_ROWS if host.server])
def test_a_variable_for_our_server_stays_until_the_server_goes(repo, dice, host, seed):
    file = File(repo, dice, host, host.server.file)
    run(repo, "install", host.name)
    file.write(with_env(file.name, file.read()))
    assert holds(file.values(), nested(host.server.key, {"rsi": {"env": {"RSI_LANG": "zh"}}}))
    assert_install_changes_nothing(repo, host)
    run(repo, "uninstall", host.name)
    assert file.read() == file.original


LATER_TABLE = '[hooks.state."a:b"]\ntrusted_hash = "sha256:00"  # by the host\n'
TOML_EDITS = {
    "a table above the end marker": lambda text: text.replace("# rsi.py end", LATER_TABLE + "# rsi.py end"),
    "a table below the begin marker": lambda text: text.replace("# rsi.py begin\n", "# rsi.py begin\n" + LATER_TABLE),
    "a table at the end": lambda text: text + "\n" + LATER_TABLE,
    "no markers": lambda text: re.sub(r"# rsi\.py (begin|end)\n?", "", text),
    "no begin marker": lambda text: text.replace("# rsi.py begin\n", ""),
    "no end marker": lambda text: re.sub(r"# rsi\.py end\n?", "", text) + "\n" + LATER_TABLE,
    "a table for our variables": lambda text: text + '\n[mcp_servers.rsi.env]\nRSI_LANG = "zh"\n',
}


@seeds(2)
@pytest.mark.parametrize("edit", TOML_EDITS)
def test_our_toml_table_is_found_by_its_name(repo, dice, edit, seed):
    host = rsi.HOSTS["codex"]
    file = File(repo, dice, host, host.server.file)
    run(repo, "install", "codex")
    edited = TOML_EDITS[edit](file.read())
    file.write(edited)
    run(repo, "install", "codex")
    assert is_within(pieces(edited), pieces(file.read()))
    assert file.values() == tomllib.loads(edited)
    run(repo, "uninstall", "codex")
    later = LATER_TABLE if LATER_TABLE in edited else ""
    assert file.values() == tomllib.loads(f"{file.original}\n{later}")
    assert later.strip() in file.read()
    assert is_within(pieces(file.original), pieces(file.read()))
    assert "rsi.py" not in file.read()


@seeds(4)
def test_text_around_our_block_stays_through_sync_and_uninstall(repo, dice, seed):
    file = File(repo, dice, rsi.HOSTS["codex"], "AGENTS.md")
    run(repo, "install", "codex")
    below = "\n## Later  \n\nMine too"
    file.write("Above\n" + file.read() + below)
    run(repo, "knowledge", "add", "--type", "prohibition", "--content", "Never use npm. 不要使用。")
    assert "Never use npm. 不要使用。" in file.read()
    run(repo, "uninstall", "codex")
    assert file.read().startswith("Above\n" + file.original)
    assert file.read().endswith(below)
    assert file.read().split() == f"Above\n{file.original}{below}".split()


def test_values_over_several_lines_go_whole_with_our_toml_table(repo):
    repo.write(".codex/config.toml", 'model = "o3"\n')
    run(repo, "install", "codex")
    more = 'lists = [\n["a"],\n]\n[mcp_servers.rsi.env]\nNOTE = """\n[x]\nhello\n"""\n# rsi.py end'
    repo.write(".codex/config.toml", repo.read(".codex/config.toml").replace("# rsi.py end", more))
    run(repo, "uninstall", "codex")
    assert repo.read(".codex/config.toml") == 'model = "o3"\n'


def test_a_displaced_status_line_comes_back_after_a_cleaning_and_no_diff_shows_its_key(repo):
    text = json.dumps({"statusLine": THEIR_STATUS_LINE})
    repo.write(".claude/settings.json", text)
    assert SECRET not in run(repo, "install", "claude", "--statusline", "--dry-run")
    run(repo, "install", "claude", "--statusline")
    repo.commit()
    repo.git("clean", "-xdf")
    run(repo, "uninstall")
    assert repo.read(".claude/settings.json") == text
