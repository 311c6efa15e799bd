"""Guards hold on Windows, however a host or a shell spells a path or a command."""

import json

import pytest
from doors import context, decision, reason


def offer(repo, tool, **given):
    return repo.hook("claude", "PreToolUse", tool_name=tool, tool_input=given)


def through_cmd(repo, event, **payload):
    """Run Qwen Code's installed line. Wine quotes the last word as Node does, with a backslash before each quote."""
    line = json.loads(repo.read(".qwen/settings.json"))["hooks"][event][0]["hooks"][0]["command"]
    printed = repo.wine("cmd", "/d", "/s", "/c", line, stdin=repo.payload(event, **payload)).stdout
    return json.JSONDecoder().raw_decode(printed)[0]  # Wine 8's cmd runs what follows || even after a success


@pytest.mark.parametrize(
    "path",
    [
        r"C:\My App\src\gen\a.ts",
        r"c:\MY APP\SRC\Gen\A.TS",
        r"C:\My App\docs\..\src\gen\中文.ts",
        r"\\?\C:\My App\src\gen\a.ts",
        r"\My App\src\gen\a.ts",
        "C:/My App/src/gen/a.ts",
        "/c/My App/src/gen/a.ts",
        "/c:/My App/src/gen/a.ts",
        "file:///c%3A/My%20App/src/gen/a.ts",
        r"src\gen\a.ts",
        r".\src/gen\a.ts",
    ],
)
def test_a_write_is_refused_however_its_path_is_spelled(guarded, path):
    reply = offer(guarded, "Write", file_path=path, content="x")
    assert decision(reply) == "deny"
    assert "Generated" in reason(reply)


@pytest.mark.parametrize(
    ("tool", "command", "rule"),
    [
        ("Bash", "echo x > '/c/My App/src/gen/a.ts'", "Generated"),
        ("Bash", "cd '/c/My App/src' && echo x > gen/a.ts", "Generated"),
        ("Bash", "npm.cmd install lodash", "No npm"),
        ("PowerShell", r"Set-Content -Path src\gen\a.ts -Value x", "Generated"),
        ("PowerShell", r"'x' | Out-File 'C:\My App\src\gen\a.ts' -Encoding utf8", "Generated"),
        ("PowerShell", r"Copy-Item a.ts .\src\gen\a.ts", "Generated"),
        ("PowerShell", r"Set-Location src; remove-item gen\a.ts", "Generated"),
        ("PowerShell", "NPM.CMD i lodash", "No npm"),
        ("PowerShell", r"& 'C:\Program Files\nodejs\npm.cmd' install lodash", "No npm"),
    ],
)
def test_a_command_is_refused_in_either_shell(guarded, tool, command, rule):
    reply = offer(guarded, tool, command=command)
    assert decision(reply) == "deny"
    assert rule in reason(reply)


@pytest.mark.parametrize("path", [r"C:\My App\src\a.ts", r"C:\My App 2\src\gen\a.ts", r"D:\My App\src\gen\a.ts"])
def test_a_write_elsewhere_passes(guarded, path):
    assert decision(offer(guarded, "Write", file_path=path, content="x")) == "pass"


def test_reading_a_guarded_file_passes(guarded):
    assert decision(offer(guarded, "PowerShell", command=r"Get-Content src\gen\a.ts")) == "pass"


def test_cursor_is_refused_with_only_its_root_to_go_by(guarded):
    """PowerShell puts a byte-order mark before what it pipes."""
    command = r"echo x > src\gen\a.ts"
    payload = guarded.payload("beforeShellExecution", cwd="", workspace_roots=["/c:/My App"], command=command)
    reply = json.loads(guarded.run("hook", "--host", "cursor", stdin="\ufeff" + payload).stdout)
    assert reply["permission"] == "deny"


def test_the_line_installed_for_cmd_refuses(guarded):
    call = {"tool_name": "run_shell_command", "tool_input": {"command": "npm.cmd i lodash"}}
    reply = through_cmd(guarded, "PreToolUse", **call)
    assert decision(reply) == "deny"
    assert "请用 pnpm" in reason(reply)


def test_the_line_installed_for_cmd_opens_a_conversation(guarded):
    assert "请用 pnpm" in context(through_cmd(guarded, "SessionStart", session_id="new", source="startup"))


def test_a_pattern_that_would_never_end_is_not_saved(repo):
    words = ("knowledge", "add", "--type", "prohibition", "--content", "No shouting.", "--deny-regex", "(a+)+$")
    assert "do not nest repetitions" in repo.run(*words, code=1, timeout=20).stderr
