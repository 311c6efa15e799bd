"""Sync: the AGENTS.md block, Cursor's rules and skill copies."""

import json

import pytest
from helpers import without_ours

import rsi


def test_a_block_stands_apart_from_its_markers_as_a_formatter_wants(repo):
    repo.write("CLAUDE.md", "Mine\n")
    repo.run("install", "claude")
    assert repo.read("CLAUDE.md") == f"Mine\n\n{rsi.BLOCK_BEGIN}\n\n@AGENTS.md\n\n{rsi.BLOCK_END}\n"
    assert repo.read("AGENTS.md").startswith(f"{rsi.BLOCK_BEGIN}\n\n## ")
    assert repo.read("AGENTS.md").endswith(f".\n\n{rsi.BLOCK_END}\n")


def test_sync_takes_over_the_old_block_and_follows_reviews(repo, project):
    old = f"Top\r\n{rsi.BLOCK_BEGIN}\r\n<<<<<<< HEAD\r\nold\r\n=======\r\n>>>>>>> b\r\n{rsi.BLOCK_END}\r\n- Never squash a shared branch.\r\n"
    path = repo.write("AGENTS.md", old)
    repo.write(".cursor/rules/rsi-catalog.mdc", "old")
    repo.write(".cursor/rules/rsi-indicator.mdc", "")
    project.add("Mine", "Never call me before nine", "prohibition", personal=True)
    rule = project.call(
        "rsi_knowledge_add", title="", content=f"Never write {rsi.BLOCK_END} here", content_type="prohibition"
    )["id"]
    repo.run("review", "approve", "--all")
    top, block, bottom = path.read_bytes().decode().replace(rsi.BLOCK_END, rsi.BLOCK_BEGIN).split(rsi.BLOCK_BEGIN)
    assert (top, bottom) == ("Top\r\n", "\r\n- Never squash a shared branch.\r\n")
    assert "\n" not in block.replace("\r\n", "")
    assert "Never write" in block
    assert not any(word in block for word in ("<<<", "nine", "squash"))
    assert f".cursor/rules/rsi-prohibition-{rule[:8]}.mdc" in repo.files()
    assert not (repo / ".cursor/rules/rsi-catalog.mdc").exists()
    assert (repo / ".cursor/rules/rsi-indicator.mdc").exists()
    project.add("Other", "A convention")
    assert repo.json("sync")["files"] == []
    repo.run("wipe", "--yes")
    assert "Never write" not in repo.read("AGENTS.md")


def test_without_a_block_or_a_host_nothing_is_synced(repo):
    repo.run("knowledge", "add", "--type", "prohibition", "--content", "Never use npm")
    assert without_ours(repo) == {}


def test_the_librarys_add_syncs_and_a_later_read_changes_nothing(repo, project):
    repo.run("install", "claude")
    project.add("Fridays", "Never deploy on a Friday", "prohibition")
    assert "Never deploy on a Friday" in repo.read("AGENTS.md")
    repo.write(".rsi/memory/prohibitions/by-hand.md", "Never rename a migration")
    before = repo.read("AGENTS.md")
    project.call("rsi_stats", period="week")
    assert repo.read("AGENTS.md") == before


def test_a_write_that_cannot_be_synced_is_saved_with_a_warning(repo, project):
    repo.write("AGENTS.md", rsi.BLOCK_BEGIN)
    with pytest.warns(RuntimeWarning, match="sync failed"):
        project.add("Fridays", "Never deploy on a Friday", "prohibition")
    assert "sync failed" in repo.json("knowledge", "add", "--type", "prohibition", "--content", "No npm")["warning"]
    assert len(project.memories()) == 2
    assert "warning" not in project.call("rsi_stats", period="week")


def test_a_personal_prohibition_changes_no_tracked_file(repo, project):
    repo.run("sync")
    repo.write(".rsi/memory/prohibitions/by-hand.md", "Never push to main.")
    before = repo.read("AGENTS.md")
    repo.run("knowledge", "add", "--type", "prohibition", "--content", "Never use tabs.", "--personal")
    assert repo.read("AGENTS.md") == before


def test_settings_come_back_as_they_were_before_the_first_of_two_installs(repo):
    mine = '{ "model": "x", "statusLine": { "command": "theirs" } }'
    repo.write(".claude/settings.json", mine)
    repo.run("install", "claude")
    assert ".claude/settings.local.json" in repo.json("install", "claude", "--statusline")["files"]
    repo.run("uninstall")
    assert repo.read(".claude/settings.json") == mine


def test_a_displaced_status_line_comes_back_after_install_has_mended_the_hooks(repo):
    repo.write(".claude/settings.json", '{"statusLine": {"command": "theirs"}}')
    repo.run("install", "claude", "--statusline")
    settings = json.loads(repo.read(".claude/settings.json"))
    del settings["hooks"]["Stop"]
    repo.write(".claude/settings.json", json.dumps(settings))
    repo.run("install", "claude")
    repo.run("uninstall")
    assert json.loads(repo.read(".claude/settings.json")) == {"statusLine": {"command": "theirs"}}


@pytest.mark.parametrize(
    ("text", "new", "edited"),
    [
        ('{"a": 1 // why\n}', {"a": 1, "b": 2}, '{"a": 1, // why\n  "b": 2\n}'),
        ('// top\n{\n\t"a": 1,\n}\n', {"a": 1, "b": [2]}, '// top\n{\n\t"a": 1,\n\t"b": [\n\t\t2\n\t],\n}\n'),
        ("{\n  // none yet\n}", {"b": 2}, '{\n  // none yet\n  "b": 2\n}'),
        ('{"a": 1, // why\n "b": 2}', {"a": 1}, '{"a": 1 // why\n }'),
        ('{\n  "b": [ // mine\n    2\n  ]\n}', {}, "{\n  // mine\n}"),
        ('{"url": "http://a/*", "b": 2 /* c */}', {"url": "http://a/*"}, '{"url": "http://a/*" /* c */}'),
    ],
)
def test_an_edit_of_json_keeps_its_comments_and_commas(text, new, edited):
    assert rsi.edited_settings(text, new, "settings.json") == edited


@pytest.mark.parametrize("imported", [False, True])
def test_a_copy_of_a_skill_keeps_every_field(repo, imported):
    fields = "disable-model-invocation: true\nallowed-tools: Bash(git tag:*)\nx-team: web\nmetadata:\n  author: ops\n"
    folder = "theirs" if imported else ".rsi/memory/skills"
    repo.write(f"{folder}/ship/SKILL.md", f"---\nname: ship\ndescription: Ship it\n{fields}---\nTag and push.\n")
    if imported:
        repo.run("import", "theirs")
        repo.run("review", "approve", "--all")
    repo.run("install", "claude")
    front, _ = rsi.read_front_matter("", repo.read(".claude/skills/ship/SKILL.md"))
    assert front["disable-model-invocation"] is True
    assert front["allowed-tools"] == "Bash(git tag:*)"
    assert {**front, **front["metadata"]}["x-team"] == "web"
    assert front["metadata"]["author"] == "ops"


def test_a_prohibitions_scope_goes_wherever_it_goes(repo, project):
    repo.write(".cursor/rules/mine.mdc", "")
    rule = project.add("", "Never read the DOM.", "prohibition", paths=["server/**", "*.{mjs,cjs}", "!*.test.ts"])
    repo.run("sync")
    scope = "server/**, *.{mjs,cjs}, !*.test.ts"
    for_cursor = repo.read(f".cursor/rules/rsi-prohibition-{rule.id[:8]}.mdc")
    assert f"- Never read the DOM. (for `{scope}`)" in repo.read("AGENTS.md")
    assert "globs: server/**,**/*.mjs,**/*.cjs\nalwaysApply: false\n" in for_cursor
    assert scope in str(repo.hook("claude", "SessionStart"))
    assert scope in project.recall("read the DOM").text
