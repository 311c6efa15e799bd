"""What a person wrote in a memory changes only as they asked, and reads the same however they saved it."""

import json
import random
import re

import pytest
from helpers import SECRET, Repo, pending
from seeded import SAVINGS, attempt, run, seeds, some

import rsi

# ---- Hand-written files -----------------------------------------------------------------------------------------------

LISTS = {"tags": ["design", "ui"], "terms": ["palette", "配色"], "refs_elsewhere": ["wiki", "board"]}
SCALARS = {"description": "When picking a colour", "domain": "web/design", "owner": "设计组"}
ODD_FIELDS = [
    "reviewed: 2024-01-05\n",
    "version: 1.10\n",
    "draft: no\n",
    "ticket:\n",
    "links: {wiki: 'a b',  board: 007}\n",
    "history:\n    - who: ann\n      why: 'it''s old'\n",
    "notes: |\n  first\n\n    # not a comment\n  tags: not a key\n",
    "summary: >-\n  folded\n  text\n",
    "example_password: hunter2hunter2\n",
]
PROSE = [
    "Design token: color-primary-500",
    "password: z.string().min(8)",
    "Wrap secrets in a <private> tag.",
    "<private>between us</private>",
    f"The old key was {SECRET}",
    "Two spaces end this line.  ",
    "\tA tab begins this one.",
    "颜色一律使用设计变量。",
    "```yaml\n---\ntags: [quoted]\n---\n```",
    "<!-- a note to self -->",
    "\n",
]


def spelled(dice, key):
    return dice.choice([key, key, key.title(), key.upper()]) + dice.choice([":", ":", " :"])


def remark(dice, key):
    return dice.choice(["", "", f"  # about {key}"])


def scalar_field(dice, key, value):
    quote = dice.choice(["", "'", '"'])
    return f"{spelled(dice, key)}{dice.choice([' ', '   '])}{quote}{value}{quote}{remark(dice, key)}\n"


def list_field(dice, key, items):
    if dice.random() < 0.5:
        separator = dice.choice([", ", ",", " ,  ", ",\n    "])
        return f"{spelled(dice, key)} [{separator.join(items)}]{remark(dice, key)}\n"
    indent = dice.choice(["", "  ", "    "])
    return f"{spelled(dice, key)}{remark(dice, key)}\n" + "".join(f"{indent}- {item}\n" for item in items)


def front_matter(dice, required):
    fields = [list_field(dice, key, LISTS[key]) for key in some(dice, LISTS)]
    fields += [scalar_field(dice, key, SCALARS[key]) for key in some(dice, SCALARS)]
    fields += dice.sample(ODD_FIELDS, dice.randrange(3))
    fields += some(dice, ["# Ask the design team first\n", "#不要删除\n", "\n"])
    fields += required
    dice.shuffle(fields)
    return "---\n" + "".join(fields) + "---\n" + dice.choice(["", "\n"])


class Author:
    """A person who writes one memory by hand."""

    def __init__(self, repo, seed):
        self.repo = repo
        self.project = repo.project()
        self.dice = random.Random(seed)
        self.saving = self.dice.choice(SAVINGS)

    def write(self, folder="conventions", rule="Take colours from the palette.", fields=(), prose=True):
        dice = self.dice
        lines = [rule, *dice.sample(PROSE, dice.randrange(4))] if prose else [rule]
        body = "\n".join(lines) + dice.choice(["", "\n", "\n", "\n\n"])
        required = list(fields)
        title_place = dice.choice(["field", "heading", "nowhere"])
        if title_place == "field":
            required.append(scalar_field(dice, "title", "House style"))
        if title_place == "heading":
            body = "# House style\n\n" + body
        if required or dice.random() < 0.75:
            body = front_matter(dice, required) + body
        self.saving = self.saving.as_shown_by(body)
        self.text = body
        self.path = self.repo.write(f".rsi/memory/{folder}/by-hand.md", self.saving.encode(body))
        (self.first,) = [memory for memory in self.project.memories() if memory.path.endswith("by-hand.md")]
        return self.first.id

    def memory(self):
        (memory,) = [memory for memory in self.project.memories() if memory.id == self.first.id]
        return memory

    def text_now(self):
        return self.saving.decode((self.repo / ".rsi" / self.memory().path).read_bytes())

    def assert_kept(self, *asked):
        """Only the asked fields and rsi.py's own differ."""
        now = self.text_now()
        assert other_lines(now, asked) == other_lines(self.text, asked)
        assert re.findall("# about .*", now) == re.findall("# about .*", self.text)
        if "content" not in asked:
            assert body_of(now, asked) == body_of(self.text, asked)
            assert self.memory().content == self.first.content or "title" in asked
        if "House style" in self.text and "title" not in asked:
            assert self.memory().title == "House style"


OWN_KEYS = {"id", "type", "title", "review", "retired", "nominated_at", "seen", "cites", "passage", "personal"}
OWN_KEYS |= {"supersedes", "refs", "created_at"}
FRONT_MATTER = re.compile(r"\A---\n(.*?)^---\n", re.S | re.M)
FIELD = re.compile(r"^(\w+) *:.*\n(?:[ -].*\n)*", re.M)  # a key's line, and the lines that continue it


def other_lines(text, asked):
    found = FRONT_MATTER.match(text)
    free = OWN_KEYS.union(asked)
    return FIELD.sub(lambda field: "" if field[1].lower() in free else field[0], found[1] if found else "")


def body_of(text, asked):
    body = FRONT_MATTER.sub("", text)
    return re.sub(r"(?m)^# (House style|New name)$", "#", body) if "title" in asked else body


@pytest.fixture
def author(repo, request, seed):
    """Seeded by the test's name, which holds its seed."""
    return Author(repo, request.node.name)


# ---- Rewriting --------------------------------------------------------------------------------------------------------

UPDATES = {
    "title": "New name",
    "content": "Take colours from the theme.",
    "terms": "shade",
    "paths": "*.css",
    "tags": "theme",
    "roles": "frontend",
    "domain": "web/theme",
    "description": "Use when: picking a shade #1",
    "deny_command": "npm install",
    "deny_path": "gen/**",
    "deny_text": "color: #fff",
    "trigger_condition": "in new code",
    "expiry_condition": "the redesign",
}


def update(repo, identity, field):
    run(repo, "knowledge", "update", identity, "--" + field.replace("_", "-"), UPDATES[field])


@seeds(3)
@pytest.mark.parametrize("field", UPDATES)
def test_an_update_changes_only_its_field(repo, author, field):
    update(repo, author.write("prohibitions"), field)
    author.assert_kept(field)
    memory = author.memory()
    values = {**memory.fields, "title": memory.title, "content": memory.content}
    assert values[field] in (UPDATES[field], [UPDATES[field]])


@seeds(3)
def test_an_agents_update_changes_only_its_field(author):
    author.project.call("rsi_knowledge_update", id=author.write("documentation"), tags=["theme"])
    author.assert_kept("tags")


@seeds(5)
@pytest.mark.parametrize(("action", "status"), [("approve", "active"), ("reject", "archived")])
def test_a_review_keeps_the_candidates_text(repo, author, action, status):
    run(repo, "review", action, author.write("pending"))
    assert author.memory().status == status
    author.assert_kept()


@seeds(3)
def test_a_guard_that_looks_like_a_secret_is_approved_as_written_or_not_at_all(repo, author):
    identity = author.write("pending", fields=["type: prohibition\n", "deny_text: ['password=\"admin123\"']\n"])
    code, _ = attempt(repo, "review", "approve", identity)
    assert (author.memory().status == "active") == (code == 0)
    author.assert_kept()


@seeds(3)
def test_skipping_a_candidate_keeps_its_text(author):
    author.project.call("rsi_knowledge_review", action="skip", id=author.write("pending"))
    author.assert_kept()


@seeds(5)
def test_deleting_archives_the_text_as_it_was(repo, author):
    run(repo, "knowledge", "delete", author.write(author.dice.choice(["conventions", "prohibitions", "local"])))
    assert author.memory().status != "active"
    author.assert_kept()


@seeds(3)
def test_the_memory_that_a_merge_keeps_only_gains_labels(repo, author):
    identity = author.write()
    other = author.project.add("Shades", "Name every shade.", tags=["shades"])
    run(repo, "knowledge", "merge", "--ids", identity, "--ids", other.id, "--keep-id", identity)
    assert author.memory().status == "active"
    author.assert_kept("tags", "terms")
    for field in ("tags", "terms"):
        assert set(author.memory().texts(field)) >= set(author.first.texts(field))


@seeds(3)
def test_the_memory_that_a_merge_retires_keeps_its_text(repo, author):
    identity = author.write()
    other = author.project.add("Shades", "Name every shade.")
    run(repo, "knowledge", "merge", "--ids", identity, "--ids", other.id, "--keep-id", other.id)
    assert author.memory().status == "archived"
    author.assert_kept()


@seeds(3)
def test_a_superseded_memory_keeps_its_text(repo, author):
    run(repo, "knowledge", "add", "--content", "Name every shade.", "--supersedes", author.write())
    author.assert_kept()


@seeds(2)
@pytest.mark.parametrize("resolution", ["keep_item", "keep_peer", "coexist"])
def test_settling_a_conflict_keeps_the_text(repo, author, resolution):
    author.write(rule="Indent with tabs", prose=False)
    author.project.add("", "Never indent with tabs")
    run(repo, "conflicts", "scan")
    (conflict,) = author.project.call("rsi_conflicts", action="list")["data"]["conflicts"]
    run(repo, "conflicts", "resolve", conflict["id"], resolution)
    author.assert_kept()


@seeds(2)
@pytest.mark.parametrize("resolution", ["user_wins", "memory_wins", "coexist"])
def test_settling_a_conflict_with_a_rule_file_keeps_both_texts(repo, author, resolution):
    author.write("prohibitions", rule="Never indent with tabs", prose=False)
    rules = author.saving.encode("# 规则\n\n- Indent with tabs\n")
    path = repo.write("CLAUDE.md", rules)
    run(repo, "conflicts", "scan")
    (conflict,) = author.project.call("rsi_conflicts", action="list")["data"]["conflicts"]
    run(repo, "conflicts", "resolve", conflict["id"], resolution)
    author.assert_kept()
    assert path.read_bytes() == rules


@seeds(2)
@pytest.mark.parametrize("resolution", ["archive", "revise", "keep", "snooze"])
def test_settling_a_health_finding_keeps_the_text(repo, author, resolution):
    author.write(fields=["source: docs/gone.md\n", "cites: [docs/gone.md]\n"])
    repo.write("docs/other.md", "Other")
    run(repo, "health", "scan")
    (finding,) = author.project.call("rsi_memory_health", action="list")["findings"]
    run(repo, "health", "resolve", finding["id"], resolution)
    author.assert_kept()


@seeds(3)
def test_dream_refiles_a_memory_as_it_is_and_undo_puts_it_back(repo, author):
    author.write("conventions", fields=["type: prohibition\n"])
    before = repo.files(".rsi/memory")
    run(repo, "dream")
    assert author.memory().path.startswith("memory/prohibitions/")
    author.assert_kept()
    run(repo, "dream", "--undo")
    assert repo.files(".rsi/memory") == before


@seeds(3)
@pytest.mark.parametrize("twin", ["000000", "ffffff"])
def test_dream_folds_a_duplicate_as_it_is_and_undo_puts_it_back(repo, author, twin):
    author.write(fields=["id: 888888aa\n"], prose=False)  # text with a mask in it is never folded
    repo.write(".rsi/memory/conventions/twin.md", author.saving.encode(author.text.replace("888888", twin)))
    before = repo.files(".rsi/memory")
    run(repo, "dream")
    assert sorted(memory.status for memory in author.project.memories()) == ["active", "archived"]
    author.assert_kept()
    run(repo, "dream", "--undo")
    assert repo.files(".rsi/memory") == before


@seeds(3)
def test_dream_repairs_only_the_broken_line(repo, author):
    author.write(fields=["trigger_condition: in new code\n"])
    broken = author.saving.encode(author.text.replace("in new code", '"in new code'))
    author.path.write_bytes(broken)
    run(repo, "dream")
    now = author.saving.decode(author.path.read_bytes())
    assert other_lines(now, ["trigger_condition"]) == other_lines(author.text, ["trigger_condition"])
    assert body_of(now, []) == body_of(author.text, [])


@seeds(3)
@pytest.mark.parametrize(("field", "value"), [("terms", ["shade"]), ("content", "Take colours from the theme.")])
def test_a_proposal_changes_only_its_field_and_a_rollback_gives_the_text_back(repo, author, field, value):
    change = ["knowledge", author.write(), json.dumps({field: value})]
    attempt(repo, "harness", "propose", *change, "--reason", "a test")
    (proposal,) = rsi.load_proposals(rsi.Workspace(str(repo.path))).values()
    if proposal.status == "rejected":  # it would have had to keep the secret, for a rollback
        assert (field, "holds a secret" in proposal.note) == ("content", True)
        author.assert_kept()
        return
    run(repo, "harness", "approve", proposal.id)
    author.assert_kept(field)
    run(repo, "harness", "rollback", proposal.id)
    assert rsi.memory_parts(repo.project().memories()[0], [field]) == proposal.before
    author.assert_kept(*{field} - {"content"})  # a list that was replaced comes back on one line


@seeds(5)
def test_two_branches_that_change_different_fields_merge_cleanly(repo, author):
    """Git needs an unchanged line between two changes, so the fields are ones that the file holds apart."""
    author.saving = author.dice.choice([saving for saving in SAVINGS if "16" not in saving.codec])
    identity = author.write("prohibitions", fields=["# Guards\ndeny_path: [dist]\n# Readers\nroles: [web]\n# End\n"])
    fields = author.dice.sample(["deny_path", "roles", "content"], 2)
    repo.commit()
    for field in fields:
        repo.git("checkout", "-q", "-b", field, "main")
        update(repo, identity, field)
        repo.commit()
    repo.git("merge", "-q", "--no-edit", fields[0])
    author.assert_kept(*fields)
    assert [field for field in fields if UPDATES[field] not in author.text_now()] == []


@pytest.mark.parametrize("fields", [("terms", "content"), ("title", "content"), ("tags", "content")])
def test_two_branches_that_change_a_memory_of_rsi_pys_merge_cleanly(repo, project, fields):
    identity = project.add("House style", "Take colours from the palette.").id
    repo.commit()
    for day, field in enumerate(fields, 1):
        repo.git("checkout", "-q", "-b", field, "main")
        later = repo.project(clock=lambda day=day: 1_900_000_000 + day * 86_400)
        later.call("rsi_knowledge_update", id=identity, **{field: UPDATES[field]})
        repo.commit()
    repo.git("merge", "-q", "--no-edit", fields[0])
    (data,) = repo.files(".rsi/memory").values()
    assert [field for field in fields if UPDATES[field].encode() not in data] == []


# ---- Reading ----------------------------------------------------------------------------------------------------------

CLEAN_MEMORY = """---
type: prohibition
title: 不要使用旧的包管理器
terms: [dependency, 安装依赖]
tags: [tools]
domain: web/build
description: When adding a package
deny_command:
  - npm install
---
Use pnpm.

依赖一律用 pnpm 安装。
"""
CLEAN_CONFIG = """# 项目配置
review: all
retrieval:
  top_n: 2
masking:
  extra_rules:
    - {pattern: '工号\\d+', replacement: "[badge]"}
"""
CLEAN_RULES = "# 规则\n\n- Never edit the lock\n  file by hand.\n- 提交信息一律使用英文。\n"
KEY = r"(?m)^( *\w+):"
HABITS = {
    "clean": lambda text: text,
    "no final newline": lambda text: text.rstrip("\n"),
    "spaces at line ends": lambda text: text.replace("\n", "  \n"),
    "blank lines first": lambda text: "\n\n" + text,
    "capital keys": lambda text: re.sub(KEY, lambda key: key[0].capitalize(), text),
    "upper-case keys": lambda text: re.sub(KEY, lambda key: key[0].upper(), text),
    "space before colons": lambda text: re.sub(KEY, r"\1 :", text),
    "wide spacing": lambda text: re.sub(KEY + " ", r"\1:    ", text),
    "tabs": lambda text: text.replace("\n  ", "\n\t"),
}
WAYS = [pytest.param(saving, HABITS["clean"], id=str(saving)) for saving in SAVINGS]
WAYS += [pytest.param(SAVINGS[3], habit, id=name) for name, habit in HABITS.items() if name != "clean"]


def reading_of(project):
    return [(m.id, m.type, m.title, m.content.split(), m.fields) for m in project.memories()]


@pytest.mark.parametrize(("saving", "habit"), WAYS)
def test_a_memory_reads_the_same_however_it_was_saved(repo, project, saving, habit):
    path = repo.write(".rsi/memory/prohibitions/npm.md", CLEAN_MEMORY)
    (clean,) = reading_of(project)
    path.write_bytes(saving.encode(habit(CLEAN_MEMORY)))
    assert reading_of(repo.project()) == [clean]


@pytest.mark.parametrize(("saving", "habit"), WAYS)
def test_the_configuration_reads_the_same_however_it_was_saved(repo, saving, habit):
    repo.write(".rsi/config.yaml", saving.encode(habit(CLEAN_CONFIG)))
    project = repo.project()
    for number in range(3):
        project.add(f"Helm {number}", "Deploy with helm")
    project.call("rsi_knowledge_add", title="Owner", content="Ask 工号123", content_type="documentation")
    assert [memory.content for memory in pending(project)] == ["Ask [badge]"]
    assert len(project.recall("helm").hits) == 2


def rules_found(repo, data):
    repo.write("AGENTS.md", data)
    return sorted((memory.type, memory.content) for memory in repo.project().memories())


@pytest.mark.parametrize(("saving", "habit"), WAYS)
def test_a_rule_file_reads_the_same_however_it_was_saved(repo, tmp_path, saving, habit):
    clean = rules_found(Repo(tmp_path / "clean"), CLEAN_RULES)
    assert len(clean) == 2
    assert rules_found(repo, saving.encode(habit(CLEAN_RULES))) == clean


def test_an_edit_of_masked_text_keeps_what_the_masks_stand_for_or_is_refused(repo, project):
    text = f"---\nid: abc123\n---\nUse port 80 with {SECRET} there.\n<private>Only for us</private>\n"
    path = repo.write(".rsi/memory/documentation/a.md", text)
    (memory,) = project.memories()
    assert memory.content == "Use port 80 with [REDACTED] there.\n[REDACTED]"
    assert "seems to hold a secret" in run(
        repo, "knowledge", "update", "abc123", "--content", memory.content.replace("80", "81")
    )
    assert path.read_text() == text.replace("80", "81")
    assert attempt(repo, "knowledge", "update", "abc123", "--content", "Use [REDACTED].")[0] == 1
    assert path.read_text() == text.replace("80", "81")


def test_a_secret_in_a_guard_is_reported_and_not_shown(repo, project):
    repo.write(".rsi/memory/prohibitions/a.md", f"---\nid: abc123\ndeny_text: [{SECRET}]\n---\nNot the old key.\n")
    assert SECRET not in run(repo, "memory", "open", "abc123")
    assert "seems to hold a secret" in attempt(repo, "doctor")[1]


@pytest.mark.parametrize("tags", ["\n  - a  # why a\n  - b  # why b", " [a,  # why a\n  b]  # why b"])
def test_the_comments_in_a_list_that_is_written_anew_stay(repo, project, tags):
    path = repo.write(".rsi/memory/documentation/a.md", f"---\nid: abc123\ntags:{tags}\n---\nText\n")
    run(repo, "knowledge", "update", "abc123", "--tags", "b,a,c")
    assert re.findall("# why .", path.read_text()) == ["# why a", "# why b"]
    assert project.memories()[0].fields["tags"] == ["b", "a", "c"]
