"""Saving and editing memories: where they land, and that what a person wrote changes only as they asked."""

import contextlib
import json
import random
import re
import stat
import subprocess
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest
from doors import SECRET, Client, seeds, titles, with_status

import rsi

FOLDERS = {
    "prohibition": "prohibitions",
    "convention": "conventions",
    "documentation": "documentation",
    "teaching_case": "teaching-cases",
    "skill": "skills",
}


def save(project, content, kind="convention", **more):
    """Save a memory as an agent, and give the reply."""
    return project.call("rsi_knowledge_add", **{"title": "", **more}, content=content, content_type=kind)


# ---- Saving -----------------------------------------------------------------------------------------------------------


@pytest.mark.parametrize("title", ["enable/disable", "../../x", "CON", 'a: "b" # c', "---", "yes", "😀"])
def test_a_title_is_kept_as_typed_and_its_file_stays_in_the_store(repo, project, title):
    texts = {kind: f"---\nbody: {kind}\n---" for kind in FOLDERS}
    for kind, text in texts.items():
        assert project.add(title, text, kind).path.startswith(f"memory/{FOLDERS[kind]}/")
    memories = repo.project().memories()
    assert {memory.title for memory in memories} == {title}
    assert {memory.type: memory.content for memory in memories} == texts
    assert [name for name in repo.files() if not name.startswith(".rsi/")] == []


@pytest.mark.parametrize(
    "arguments",
    [("", " "), ("Title", "x" * 20_001), ("Title", None), ("Title", "Text", "poem")],
    ids=["empty", "too long", "no text", "unknown type"],
)
def test_bad_input_is_refused_and_writes_nothing(project, arguments):
    with pytest.raises(rsi.Error):
        project.add(*arguments)
    assert project.memories() == []


def test_a_mistyped_type_is_refused_on_the_command_line(repo, project):
    assert "prohibition" in repo.run("knowledge", "add", "--content", "No npm", "--type", "prohibiton", code=2).stderr
    assert project.memories() == []


@pytest.mark.parametrize("identity", ["taken1", "../outside"])
def test_a_chosen_id_must_be_free_and_plain(project, identity):
    project.add("First", "One", id="taken1")
    with pytest.raises(rsi.Error):
        project.add("Second", "Two", id=identity)
    assert [memory.title for memory in project.memories()] == ["First"]


def test_a_memory_is_dated_by_the_clock_that_was_passed_in(repo, clock):
    assert repo.project(clock=clock).add("Helm", "Deploy with helm").fields["created_at"] == "2027-01-15T08:00:00Z"


def test_two_readings_of_a_memory_are_equal(repo, project):
    project.add("Helm", "Deploy with helm")
    assert project.memories() == repo.project().memories()


def test_threads_can_share_one_project(project):
    def add_and_find(number):
        project.add(f"Note {number}", f"The code is zq{number}")
        return titles(project.search(f"zq{number}", top_k=1))

    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(add_and_find, range(10, 30)))
    assert found == [[f"Note {number}"] for number in range(10, 30)]


@pytest.mark.parametrize(
    ("kind", "review", "status"),
    [("documentation", "rules", "active"), ("lesson", "rules", "active"), ("documentation", "all", "pending_review")]
    + [(kind, "rules", "pending_review") for kind in ("prohibition", "convention", "skill", "prohibited")],
)
def test_where_an_agents_memory_lands(repo, kind, review, status):
    repo.write(".rsi/config.yaml", f"review: {review}")
    assert save(repo.project(), "The gateway is on port 8443", kind, title="gateway")["new_status"] == status


def test_the_same_title_twice_keeps_both_and_shows_the_other(project):
    first = save(project, "A failed webhook is retried five times with backoff", "documentation", title="Retries")
    second = save(project, "A failed webhook is retried six times with backoff", "documentation", title="Retries")
    assert first["id"][:8] in str(second)
    assert len(with_status(project, "active")) == 2


@pytest.mark.parametrize(
    ("one", "other", "kept"),
    [
        ("Run `go test ./`", "Run `go test ./...`", 2),
        ("Then cd .", "Then cd ..", 2),
        ("Run `go test ./...`.", "run go test ./...", 1),
        ("Use pnpm,not npm", "Use pnpm, not npm.", 1),
        ('Say "done."', "say done", 1),
    ],
)
def test_dots_in_a_path_make_another_rule_and_a_sentences_stops_do_not(repo, project, one, other, kept):
    project.add("", one)
    project.add("", other)
    repo.run("dream")
    assert len(with_status(project, "active")) == kept


def test_the_list_of_memories_follows_the_store(repo, project):
    first = project.add("First [rule]", "One")
    project.add("Second", "Two", "prohibition")
    assert "[First \\[rule\\]]" in repo.read(".rsi/MEMORY.md")
    assert first.path in repo.read(".rsi/MEMORY.md")
    (repo / ".rsi" / first.path).unlink()
    project.add("Third", "Three")
    assert re.findall(r"(?m)^- \[(\w+)", repo.read(".rsi/MEMORY.md")) == ["Second", "Third"]


def test_two_branches_that_add_memories_merge_cleanly(repo):
    repo.commit()
    for branch in ("one", "two"):
        repo.git("checkout", "-q", "-b", branch, "main")
        repo.run("knowledge", "add", "--title", "Same title", "--content", f"From branch {branch}")
        repo.run("recall", "branch")
        repo.commit(branch)
    repo.git("merge", "-q", "--no-edit", "one")
    assert len(repo.project().search("branch")) == 2


def test_a_merge_keeps_the_longest_shared_memory_and_records_what_it_replaced(project):
    short = project.add("A", "Short", domain="ops/ci", tags=["a"])
    longer = project.add("B", "The longer one", domain="ops")
    mine = project.add("C", "The longest one, but personal", personal=True)
    project.call("rsi_knowledge_update", action="merge", ids=[short.id, longer.id, mine.id])
    (kept,) = with_status(project, "active")
    assert kept.id == longer.id
    assert short.id in kept.fields["supersedes"]
    assert {memory.id for memory in with_status(project, "archived")} == {short.id, mine.id}
    assert short.id[:8] in str(project.call("rsi_explore", path="ops"))


def test_wipe_takes_a_yes_and_keeps_the_stores_identity(repo, project):
    project.add("Helm", "Deploy with helm")
    repo.run("wipe", code=2)
    assert len(project.memories()) == 1
    repo.run("wipe", "--yes")
    assert project.memories() == []
    assert (repo / ".rsi/identity.json").exists()


def test_wipe_keeps_a_backup_out_of_git_and_prints_the_command_that_restores_it(repo, project):
    project.add("Helm", "Deploy with helm")
    restore = re.search(r"\b(cp|mv) .*", repo.run("wipe", "--yes").stdout)[0]
    assert [name for name in repo.shared_files() if "helm" in name] == []
    subprocess.run(restore, shell=True, check=True, cwd=repo.path)
    assert titles(project.search("helm")) == ["Helm"]


# ---- A tool's arguments -----------------------------------------------------------------------------------------------


@pytest.mark.parametrize("tags", ['["api", "auth"]', "api, auth", ["api", "auth"]])
def test_an_argument_that_is_unambiguous_is_converted(project, tags):
    save(project, "Port 8443", "documentation", title=7, tags=tags, personal="false", unknown=1, domain=None)
    (memory,) = project.memories()
    assert (memory.title, memory.fields["tags"]) == ("7", ["api", "auth"])
    assert memory.id[:8] in str(project.call("rsi_knowledge_search", query="api", top_k="3"))


@pytest.mark.parametrize(
    ("tool", "arguments", "named"),
    [
        ("rsi_recall", {}, "task"),
        ("rsi_recall", {"task": ["x"]}, "task"),
        ("rsi_recall", {"task": "x", "top_k": 2.5}, "top_k"),
        ("rsi_stats", {"period": "year"}, "period"),
        ("rsi_knowledge_add", {"title": "T", "content": "C", "tags": [{}]}, "tags"),
        ("rsi_knowledge_add", {"title": "T", "content": "x" * 1501}, "1,?500"),
        (
            "rsi_knowledge_add",
            {"title": "T", "content": "C", "content_type": "skill", "guard": {"deny_path": "a"}},
            "prohibition",
        ),
        ("rsi_knowledge_delete", {"id": "../../x"}, r"\.\./\.\./x"),
        ("rsi_knowledge_review", {"action": "approve"}, "id"),
        ("rsi_feedback", {"feedback_token": "nope", "action": "accepted"}, "feedback_token"),
        ("wipe", {"yes": True}, "wipe"),
    ],
)
def test_a_bad_call_names_its_cause(project, tool, arguments, named):
    with pytest.raises(rsi.Error, match=named):
        project.call(tool, **arguments)


def test_the_server_the_library_and_the_command_line_give_the_same_result(repo, project):
    memory = project.add("Helm", "Deploy with helm")
    with Client(repo.path) as client:
        served = client.call("rsi_knowledge_search", query="helm")
    assert memory.id[:8] in str(served)
    assert project.call("rsi_knowledge_search", query="helm") == served
    assert repo.json("knowledge", "search", "helm") == served
    assert json.loads(repo.run("call", "rsi_knowledge_search", '{"query": "helm"}').stdout) == served


def export_as_agent(project, folder):
    project.call("rsi_review", action="snapshot_export", out_dir=str(folder))


@pytest.mark.parametrize("folder", [".git/bundle", ".GIT/bundle", "vendor/lib/.git/bundle", "shortcut/bundle"])
def test_no_path_that_an_agent_names_leads_into_gits_own_folder(repo, project, folder):
    (repo / "shortcut").symlink_to(".git")
    with pytest.raises(rsi.Error):
        export_as_agent(project, folder)
    assert not (repo / folder).exists()


def test_a_folder_whose_name_only_begins_like_the_repositorys_is_outside(repo, project):
    with pytest.raises(rsi.Error):
        export_as_agent(project, f"{repo.path}-copy")
    assert list(repo.path.parent.iterdir()) == [repo.path]


def test_a_folder_whose_name_only_begins_like_gits_is_inside(repo, project):
    project.add("Helm", "Deploy with helm")
    export_as_agent(project, ".github/bundle")
    assert repo.files(".github/bundle") != {}


# ---- A person who writes a memory by hand -----------------------------------------------------------------------------


class Saving(NamedTuple):
    """How an editor saves UTF-8."""

    mark: str
    newline: str

    def encode(self, text):
        return (self.mark + text.replace("\n", self.newline)).encode()

    def decode(self, data):
        """Give the text with plain line endings. It must have been saved in this way throughout."""
        text = data.decode().removeprefix(self.mark).replace("\r\n", "\n")
        assert self.encode(text) == data
        return text


SAVINGS = [Saving(mark, newline) for mark in ("", "\ufeff") for newline in ("\n", "\r\n")]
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
FRONT_MATTER = re.compile(r"\A---\n(.*?)^---\n", re.S | re.M)
FIELD = re.compile(r"^(\w+) *:.*\n(?:[ -].*\n)*", re.M)  # a key's line, and the lines that continue it


def some(dice, choices):
    return dice.sample(list(choices), dice.randrange(len(choices) + 1))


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


def head_of(text):
    found = FRONT_MATTER.match(text)
    return found[1] if found else ""


def only_keys(head, keys):
    """Give the front matter's comments and blank lines, and the lines of these keys."""
    return FIELD.sub(lambda field: field[0] if field[1].lower() in keys else "", head)


def body_of(text, asked):
    body = FRONT_MATTER.sub("", text)
    return re.sub(r"(?m)^# (House style|New name)$", "#", body) if "title" in asked else body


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
        if "\n" not in body:  # one line does not show that the editor would use CRLF
            self.saving = self.saving._replace(newline="\n")
        self.text = body
        self.repo.write(f".rsi/memory/{folder}/by-hand.md", self.saving.encode(body))
        (self.first,) = [memory for memory in self.project.memories() if memory.path.endswith("by-hand.md")]
        return self.first.id

    def memory(self):
        (memory,) = [memory for memory in self.project.memories() if memory.id == self.first.id]
        return memory

    def text_now(self):
        return self.saving.decode((self.repo / ".rsi" / self.memory().path).read_bytes())

    def assert_kept(self, *asked):
        """Check that the file may have gained keys, and that only the asked parts of what the author wrote differ."""
        now = self.text_now()
        keys = {key.lower() for key in FIELD.findall(head_of(self.text))}.difference(asked)
        assert only_keys(head_of(now), keys) == only_keys(head_of(self.text), keys)
        if "content" not in asked:
            assert body_of(now, asked) == body_of(self.text, asked)
        if "content" not in asked and "title" not in asked:
            assert self.memory().content == self.first.content
        if "House style" in self.text and "title" not in asked:
            assert self.memory().title == "House style"


@pytest.fixture
def author(repo, request, seed):
    """Give an author whose dice are seeded by the test's name, which holds its seed."""
    return Author(repo, request.node.name)


# ---- Editing ----------------------------------------------------------------------------------------------------------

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
}


def update(repo, identity, field):
    repo.run("knowledge", "update", identity, "--" + field.replace("_", "-"), UPDATES[field])


@seeds(1)
@pytest.mark.parametrize("field", UPDATES)
def test_an_update_changes_only_its_field(repo, author, field):
    update(repo, author.write("prohibitions"), field)
    author.assert_kept(field)
    memory = author.memory()
    values = {**memory.fields, "title": memory.title, "content": memory.content}
    assert values[field] in (UPDATES[field], [UPDATES[field]])


@seeds(2)
def test_an_agents_update_changes_only_its_field(author):
    author.project.call("rsi_knowledge_update", id=author.write("documentation"), tags=["theme"])
    author.assert_kept("tags")
    assert author.memory().fields["tags"] == ["theme"]


def test_unknown_fields_survive_a_rewrite(repo, project):
    repo.write(".rsi/memory/documentation/a.md", "---\nid: abc123\nowner:\n  team: pay\n  since: [2020]\n---\nText")
    project.call("rsi_knowledge_update", id="abc123", content="New text")
    assert project.memories()[0].fields["owner"] == {"team": "pay", "since": [2020]}


def test_a_rewritten_file_keeps_its_permissions_and_leaves_no_temporary_one(repo, project):
    memory = project.add("Helm", "Deploy with helm")
    path = repo / ".rsi" / memory.path
    path.chmod(0o640)
    repo.run("knowledge", "update", memory.id, "--content", "Deploy with helm, then wait")
    assert "then wait" in path.read_text()
    assert stat.S_IMODE(path.stat().st_mode) == 0o640
    assert list(path.parent.iterdir()) == [path]


@seeds(2)
@pytest.mark.parametrize(("action", "status"), [("approve", "active"), ("reject", "archived")])
def test_a_review_keeps_the_candidates_text(repo, author, action, status):
    repo.run("review", action, author.write("pending"))
    assert author.memory().status == status
    author.assert_kept()


@seeds(2)
def test_a_guard_that_looks_like_a_secret_is_approved_as_written_or_not_at_all(repo, author):
    identity = author.write("pending", fields=["type: prohibition\n", "deny_text: ['password=\"admin123\"']\n"])
    done = repo.run("review", "approve", identity, code=None)
    assert (author.memory().status == "active") == (done.returncode == 0)
    author.assert_kept()


@seeds(2)
def test_deleting_archives_the_text_as_it_was(repo, author):
    repo.run("knowledge", "delete", author.write(author.dice.choice(["conventions", "prohibitions", "local"])))
    assert author.memory().status == "archived"
    author.assert_kept()


@seeds(2)
def test_the_memory_that_a_merge_keeps_only_gains_labels(repo, author):
    identity = author.write()
    other = author.project.add("Shades", "Name every shade.", tags=["shades"])
    repo.run("knowledge", "merge", identity, other.id, "--keep-id", identity)
    assert author.memory().status == "active"
    author.assert_kept("tags", "terms")
    for field in ("tags", "terms"):
        assert set(author.memory().fields.get(field, [])) >= set(author.first.fields.get(field, []))


@seeds(2)
def test_the_memory_that_a_merge_retires_keeps_its_text(repo, author):
    identity = author.write()
    other = author.project.add("Shades", "Name every shade.")
    repo.run("knowledge", "merge", identity, other.id, "--keep-id", other.id)
    assert author.memory().status == "archived"
    author.assert_kept()


@seeds(2)
def test_a_superseded_memory_keeps_its_text(repo, author):
    repo.run("knowledge", "add", "--content", "Name every shade.", "--supersedes", author.write())
    author.assert_kept()


def settle_the_conflict(repo, resolution):
    with contextlib.suppress(rsi.Error):  # a release that finds conflicts as it lists them has no scan
        repo.project().call("rsi_conflicts", action="scan")
    (conflict,) = repo.project().call("rsi_conflicts", action="list")["data"]["conflicts"]
    repo.run("conflicts", "resolve", conflict["id"], resolution)


def settle_the_health_finding(repo, resolution):
    (finding,) = repo.project().call("rsi_memory_health", action="scan")["finding_ids"]
    repo.run("health", "resolve", finding, resolution)


@seeds(1)
@pytest.mark.parametrize("resolution", ["keep_item", "keep_peer", "coexist"])
def test_settling_a_conflict_keeps_the_text(repo, author, resolution):
    author.write(rule="Indent with tabs", prose=False)
    author.project.add("", "Never indent with tabs")
    settle_the_conflict(repo, resolution)
    author.assert_kept()


@seeds(1)
@pytest.mark.parametrize("resolution", ["user_wins", "memory_wins", "coexist"])
def test_settling_a_conflict_with_a_rule_file_keeps_both_texts(repo, author, resolution):
    author.write("prohibitions", rule="Never indent with tabs", prose=False)
    rules = author.saving.encode("# 规则\n\n- Indent with tabs\n")
    path = repo.write("CLAUDE.md", rules)
    settle_the_conflict(repo, resolution)
    author.assert_kept()
    assert path.read_bytes() == rules


@seeds(1)
@pytest.mark.parametrize("resolution", ["archive", "keep"])
def test_settling_a_health_finding_keeps_the_text(repo, author, resolution):
    author.write(fields=["source: docs/gone.md\n"])
    repo.write("docs/other.md", "Other")
    settle_the_health_finding(repo, resolution)
    author.assert_kept()


@seeds(2)
def test_dream_refiles_a_memory_as_it_is_and_undo_puts_it_back(repo, author):
    author.write("conventions", fields=["type: prohibition\n"])
    before = repo.files(".rsi/memory")
    repo.run("dream")
    assert author.memory().path.startswith("memory/prohibitions/")
    author.assert_kept()
    repo.run("dream", "--undo")
    assert repo.files(".rsi/memory") == before


@seeds(1)
@pytest.mark.parametrize("twin", ["000000", "ffffff"])
def test_dream_folds_a_duplicate_as_it_is_and_undo_puts_it_back(repo, author, twin):
    author.write(fields=["id: 888888aa\n"], prose=False)  # text with a secret in it is never folded
    repo.write(".rsi/memory/conventions/twin.md", author.saving.encode(author.text.replace("888888", twin)))
    before = repo.files(".rsi/memory")
    repo.run("dream")
    assert sorted(memory.status for memory in author.project.memories()) == ["active", "archived"]
    author.assert_kept()
    repo.run("dream", "--undo")
    assert repo.files(".rsi/memory") == before


def propose(repo, slot, target, value):
    """Give the id of a new proposal."""
    return repo.json("harness", "propose", slot, target, json.dumps(value), "--reason", "a test")["proposal_id"]


@seeds(1)
@pytest.mark.parametrize(("field", "value"), [("terms", ["shade"]), ("content", "Take colours from the theme.")])
def test_a_proposal_changes_only_its_field_and_a_rollback_gives_the_text_back(repo, author, field, value):
    proposal = propose(repo, "knowledge", author.write(prose=field != "content"), {field: value})
    repo.run("harness", "approve", proposal)
    assert author.text_now() != author.text
    author.assert_kept(field)
    repo.run("harness", "rollback", proposal)
    assert author.memory().fields.get("terms") == author.first.fields.get("terms")
    author.assert_kept("terms")  # a list that was replaced may come back on one line


@seeds(2)
def test_two_branches_that_change_different_fields_merge_cleanly(repo, author):
    """Git needs an unchanged line between two changes, so the fields are ones that the file holds apart."""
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
def test_two_branches_that_change_a_saved_memory_on_different_days_merge_cleanly(repo, project, clock, fields):
    identity = project.add("House style", "Take colours from the palette.").id
    repo.commit()
    for field in fields:
        repo.git("checkout", "-q", "-b", field, "main")
        clock.advance(days=1)
        repo.project(clock=clock).call("rsi_knowledge_update", id=identity, **{field: UPDATES[field]})
        repo.commit()
    repo.git("merge", "-q", "--no-edit", fields[0])
    (data,) = repo.files(".rsi/memory").values()
    assert [field for field in fields if UPDATES[field].encode() not in data] == []
