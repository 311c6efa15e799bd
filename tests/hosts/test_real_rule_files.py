"""Each row's account of the rule files that its host loads, against what the real host sends to the model."""

import json

import pytest
from drivers import DRIVERS
from stage import Stage, rsi

NAMES = """AGENTS.override.md AGENTS.md CLAUDE.md .claude/CLAUDE.md CLAUDE.local.md GEMINI.md QWEN.md .qwen/QWEN.local.md
.hermes.md .cursorrules .github/copilot-instructions.md .claude/rules/all.md
.qwen/rules/all.md web/AGENTS.md web/CLAUDE.md web/GEMINI.md"""
FOR_ALL = {".github/instructions/all.instructions.md": '---\napplyTo: "**"\n---\n'}
SCOPED = {
    ".claude/rules/web.md": '---\npaths:\n  - "web/**"\n---\n',
    ".qwen/rules/web.md": '---\npaths:\n  - "web/**"\n---\n',
    ".github/instructions/web.instructions.md": '---\napplyTo: "web/**"\n---\n',
}
FILLER = "Plain words that fill a line of the file.\n" * 1000  # past the limit of each host that has one
LAYOUTS = {
    "all": dict.fromkeys(NAMES.split(), "") | FOR_ALL | SCOPED,
    "imports": {"AGENTS.md": "See @guide.md\n", "GEMINI.md": "See @guide.md\n", "guide.md": "", "web/AGENTS.md": ""},
    "long": {"AGENTS.md": FILLER, "../CLAUDE.md": ""},
}


NOTHING_TOUCHED = {rsi.READ_FILE: [], rsi.EDIT_FILE: []}


def marker(name):
    return f"Marker{rsi.checksum(name):x}"


def write_layout(stage, layout):
    """A file's marker follows its text, and more may follow that."""
    for name, text in layout.items():
        stage.write(name, f"{text}{marker(name)}\n" + (FILLER if text == FILLER else ""))
    stage.write("web/app.js", "start();\n")


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", DRIVERS)
def test_the_row_names_what_the_host_loads(tmp_path, monkeypatch, name, layout):
    stage = Stage(tmp_path, DRIVERS[name])
    row = rsi.HOSTS[stage.driver.host]
    files = [file for file in LAYOUTS[layout] if not file.startswith("../")]
    write_layout(stage, LAYOUTS[layout])
    monkeypatch.setenv("HOME", str(stage.home))
    claimed = "".join(
        rsi.loaded_rule_files(rsi.Workspace(str(stage.root)), row, str(stage.root), NOTHING_TOUCHED).values()
    )

    run = stage.prompt("Read the app.", stage.driver.read(stage.root / "web/app.js"))

    at_start = {file for file in files if marker(file) in run.sent()}
    assert {file for file in files if marker(file) in claimed} == at_start
    after_reading = json.dumps(run.requests[-1]["body"])
    patterns = [rules.pattern for rules in row.loads.files if rsi.READ_FILE in rules.later]
    for file in {"imports": ["web/AGENTS.md"], "all": [*SCOPED, "web/GEMINI.md"]}.get(layout, []):
        assert (marker(file) in after_reading) == rsi.globs_take(patterns, file), file
