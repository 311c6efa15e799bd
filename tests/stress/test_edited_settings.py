"""Random settings files to which a person adds something after `install`."""

import re

import pytest
from doors import seeds
from setting_up import test_settings_files as settings
from setting_up.test_settings_files import (
    File,
    assert_install_changes_nothing,
    holds,
    hosts,
    is_within,
    pieces,
    read_json,
    their_files,
    tomllib,
)
from setting_up.wiring import HOSTS, IN_PROJECT, ROWS, everything

dice = settings.dice


@seeds(4)
@hosts(ROWS)
def test_there_and_back_with_more_seeds(repo, dice, host, seed):
    settings.test_install_only_inserts_and_uninstall_gives_back_the_original(repo, dice, host, seed)


@seeds(1)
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


@seeds(1)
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
