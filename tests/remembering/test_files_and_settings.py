"""The store's files and the settings: which project is meant, and that nothing is misread however it was saved."""

import json
import random
import re
import threading

import pytest
from doors import SECRET, Client, Repo, Talk, pending, seeds, titles, tool_result

import rsi


def one_memory(repo, data, folder="documentation"):
    repo.write(f".rsi/memory/{folder}/a.md", data)
    (memory,) = repo.project().memories()
    return memory


def complaint(repo):
    """Give what `rsi check` says of a prohibition that cannot be read."""
    done = repo.run("check", code=1)
    return done.stdout + done.stderr


# ---- A memory's file --------------------------------------------------------------------------------------------------

FILE = """---
id: 3f9c2a71e0b84d56a1c7d9e04b6f8a23
title: Auth: refresh (v2: new) 令牌
tags: [api, 认证]
---
先刷新，再重试。
Then retry."""


@pytest.mark.parametrize(
    "text",
    [
        FILE,
        "\ufeff" + FILE,
        FILE.replace("\n", "\r\n"),
        FILE.replace("\n", "\r"),
        "\n" + FILE.replace("title:", "Title :").replace("---\n", "--- \n").replace("[api, 认证]", "api，认证"),
    ],
    ids=["clean", "byte-order mark", "crlf", "cr", "loosely typed"],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(repo, text):
    memory = one_memory(repo, text, "conventions")
    assert memory.title == "Auth: refresh (v2: new) 令牌"
    assert memory.content == "先刷新，再重试。\nThen retry."
    assert memory.type == "convention"
    assert memory.fields["tags"] == ["api", "认证"]


def test_a_bare_file_is_a_memory_and_moving_it_changes_only_its_status(repo, project):
    path = repo.write(".rsi/memory/pending/prohibitions/friday.md", "# No Friday deploys\n\nWait for Monday.")
    (waiting,) = project.memories()
    assert (waiting.type, waiting.status, waiting.title) == ("prohibition", "pending_review", "No Friday deploys")
    repo.write(".rsi/memory/prohibitions/friday.md", path.read_text())
    path.unlink()
    (hit,) = project.recall("deploy on Friday").hits
    assert (hit.memory.id, hit.memory.status) == (waiting.id, "active")


@pytest.mark.parametrize("key", ["deny command", "Deny Command", "deny-command", "DENY-COMMAND", "Deny_Command"])
def test_a_key_matches_in_any_case_and_with_a_dash_or_a_space(repo, key):
    path = repo.write(".rsi/memory/prohibitions/a.md", f"---\nid: abc123\n{key}: [yarn]\n---\nUse pnpm.")
    assert Talk(repo).may_run("yarn add left-pad") == "deny"
    repo.run("knowledge", "update", "abc123", "--deny-command", "bower")
    assert "yarn" not in path.read_text()


def test_front_matter_may_end_the_file(repo):
    assert one_memory(repo, "---\ntitle: Only a title\n---").title == "Only a title"


@pytest.mark.parametrize(
    ("text", "named"),
    [
        pytest.param("<<<<<<< HEAD\nhelm one\n=======\nhelm two\n>>>>>>> other\n", "bad.md", id="conflict markers"),
        pytest.param("---\ntitle: 'helm\n---\nhelm", "bad.md:2", id="open quote"),
        pytest.param("---\ndeny_commands: helm\n---\nhelm", "deny_commands", id="mistyped guard"),
        pytest.param("---\ndeny_text: # noqa\n---\nhelm", "deny_text", id="guard that is a comment"),
        pytest.param("helm " * 500_000, "bad.md", id="too large"),
    ],
)
def test_one_bad_file_is_reported_and_the_rest_still_serve(repo, project, text, named):
    project.add("Helm", "Deploy with helm")
    repo.write(".rsi/memory/prohibitions/bad.md", text)
    assert titles(project.recall("helm")) == ["Helm"]
    assert named in complaint(repo)
    assert "bad.md" in str(project.call("rsi_recall", task="helm"))


# ---- However it was saved ---------------------------------------------------------------------------------------------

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
WAYS = {
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "byte-order mark": lambda text: "\ufeff" + text,
    **{name: lambda text, habit=habit: "\ufeff" + habit(text).replace("\n", "\r\n") for name, habit in HABITS.items()},
}


def reading_of(repo):
    return [(m.id, m.type, m.title, m.content.split(), m.fields) for m in repo.project().memories()]


@pytest.mark.parametrize("way", WAYS)
def test_a_memory_reads_the_same_however_it_was_saved(repo, way):
    repo.write(".rsi/memory/prohibitions/npm.md", CLEAN_MEMORY)
    (clean,) = reading_of(repo)
    repo.write(".rsi/memory/prohibitions/npm.md", WAYS[way](CLEAN_MEMORY))
    assert reading_of(repo) == [clean]


@pytest.mark.parametrize("way", WAYS)
def test_the_settings_read_the_same_however_they_were_saved(repo, way):
    repo.write(".rsi/config.yaml", WAYS[way](CLEAN_CONFIG))
    project = repo.project()
    for room in ("kitchen", "cellar", "attic"):
        project.add(room, f"Deploy the {room} with helm")
    project.call("rsi_knowledge_add", title="Owner", content="The owner is 工号123", content_type="documentation")
    assert [memory.content for memory in pending(project)] == ["The owner is [badge]"]
    assert len(project.recall("helm").hits) == 2


@pytest.mark.parametrize("way", WAYS)
def test_a_rule_file_reads_the_same_however_it_was_saved(repo, way):
    def rules_in(text):
        repo.write("AGENTS.md", text)
        return sorted((memory.type, memory.content.split()) for memory in repo.project().memories())

    clean = rules_in(CLEAN_RULES)
    assert len(clean) == 2
    assert rules_in(WAYS[way](CLEAN_RULES)) == clean


# ---- YAML -------------------------------------------------------------------------------------------------------------

ALPHABET = "ab Z09:#-'\"\\\n\t[]{},&*!|>%@`?中é\u2028\x85\x00😀"


def random_value(dice, depth=0):
    def text():
        noise = "".join(dice.choices(ALPHABET, k=dice.randrange(9)))
        return dice.choice(["yes", "null", "007", "1.10", "1e5", "~", noise, noise])

    kind = dice.randrange(7 if depth < 3 else 5)
    if kind == 5:
        return [random_value(dice, depth + 1) for _ in range(dice.randrange(4))]
    if kind == 6:
        return {text(): random_value(dice, depth + 1) for _ in range(dice.randrange(4))}
    return dice.choice([None, True, False, -3, 0.25]) if kind == 0 else text()


@seeds(1)
def test_whatever_a_field_is_given_reads_back_the_same(repo, project, seed):
    dice = random.Random(seed)
    values = [random_value(dice) for _ in range(300)]
    fields = {f"field{number}": values[number::30] for number in range(30)}
    project.add("Odd values", "Text", **fields)
    (memory,) = repo.project().memories()
    assert {key: memory.fields[key] for key in fields} == fields


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("a: one\n  two\n\n  three", "one two\nthree"),
        ("a: 'it''s\n  long\n\n\n  - yes'", "it's long\n\n- yes"),
        ('a: "x\\ty\\\n  \\ z \\u4e2d \\U0001F389"', "x\ty z 中 🎉"),
        ("a:\n- 1\n- b: 2\n  c: []\n- - x", [1, {"b": 2, "c": []}, ["x"]]),
        ("a: |\n  one\n    two", "one\n  two\n"),
        ("a: >-\n  one\n  two", "one two"),
        ("a: [x,\n  'y, z', # why\n]", ["x", "y, z"]),
        ("a: [2020, 1.10]", [2020, "1.10"]),
        ("a: Auth: refresh (v2: new)", "Auth: refresh (v2: new)"),
        ("a: [WIP] login", "[WIP] login"),
        ('a: "Quoted" start', '"Quoted" start'),
        ("a: *.lock", "*.lock"),
        ("a: fix # note", "fix"),
        ("a:\n\tb: 1", {"b": 1}),
    ],
)
def test_what_pyyaml_writes_and_people_type_is_read(repo, text, value):
    assert one_memory(repo, f"---\n{text}\n---\nText").fields["a"] == value


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("b: &id001\n- x\na: *id001", ["x"]),
        ("a:\n  ? long key\n  : value", {"long key": "value"}),
        ("a：中文", "中文"),
        ("a:\xa0[x, y]", ["x", "y"]),
        ("a：\u3000[x]", ["x"]),
    ],
)
def test_rarer_yaml_is_read_rightly_or_its_file_is_named(repo, project, text, value):
    repo.write(".rsi/memory/prohibitions/rare.md", f"---\n{text}\n---\nText")
    if memories := project.memories():
        assert memories[0].fields["a"] == value
    else:
        assert "rare.md:" in complaint(repo)


@pytest.mark.parametrize("text", ["a: 1\nb: 'open", "a: 1\na: 2", "a: 1\nstray", "a: 1\nb: [x, y"])
def test_a_fault_in_front_matter_is_named_with_its_line(repo, text):
    repo.write(".rsi/memory/prohibitions/bad.md", f"---\n{text}\n---\nText")
    assert "bad.md:3" in complaint(repo)


ALIASES = "a0: &a0 [x]\n" + "".join(f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 12))


@pytest.mark.parametrize(
    "text", [ALIASES, "a: " + "[" * 5000, "a:\n" + "- " * 5000 + "x"], ids=["aliases", "brackets", "dashes"]
)
def test_front_matter_that_nests_without_end_is_refused(repo, text):
    repo.write(".rsi/memory/prohibitions/deep.md", f"---\n{text}\n---\nText")
    assert "deep.md" in complaint(repo)


@seeds(1)
def test_noise_in_front_matter_is_read_or_refused_and_stops_nothing(repo, project, seed):
    dice = random.Random(seed)
    project.add("Helm", "Deploy with helm")
    for number in range(300):
        noise = "".join(dice.choices([*ALPHABET, "a: ", "\n- ", "\n  "], k=14))
        repo.write(f".rsi/memory/documentation/{number}.md", f"---\n{dice.choice(['', 'key: '])}{noise}\n---\nText")
    assert 1 < len(project.memories()) < 301
    assert titles(project.recall("helm")) == ["Helm"]


# ---- Globs and expressions in fields ----------------------------------------------------------------------------------

NAMES = ["a", "b", "ab", "a.b", ".a", "a-b", "1"]
GLOB_STEPS = [*NAMES, "*", "**", "?", "a*", "*b", "*.b", ".*", "[ab]", "[^a]", "[!a]b", "[a-b]*"]


def staged_files_within(repo, glob):
    """Give the staged files that a guard on this glob holds to be breaches."""
    repo.write(".rsi/memory/local/prohibitions/a.md", f"---\ndeny_path: [{json.dumps(glob)}]\n---\nHands off.")
    printed = repo.run("check", "--staged", code=None).stdout
    return sorted(re.findall(r"(?m)^(\S+?)(?::\d+)?: .*Hands off", printed))


@seeds(1)
def test_a_glob_matches_what_git_ignores(repo, seed):
    dice = random.Random(seed)
    drawn = {"/".join(dice.choices(NAMES, k=dice.randint(1, 4))) for _ in range(70)}
    paths = sorted(path for path in drawn if not any(other.startswith(path + "/") for other in drawn))
    for path in paths:
        repo.write(path, "x\n")
    repo.git("add", "-A")
    for _ in range(20):
        steps = "/".join(dice.choices(GLOB_STEPS, k=dice.randint(1, 3)))
        glob = dice.choice(["", "", "/"]) + steps + dice.choice(["", "", "/"])
        ignored = repo.git("ls-files", "--cached", "--ignored", f"--exclude={glob}").split()
        assert staged_files_within(repo, glob) == ignored, glob


@pytest.mark.parametrize(
    ("glob", "path"),
    [
        ("app/[id]/page.tsx", "app/[id]/page.tsx"),
        ("*.{js,ts}", "a/b.ts"),
        ("Docs/", "docs/a"),
        (r"src\gen", "src/gen/a"),
    ],
)
def test_unlike_git_a_glob_takes_what_it_spells_braces_any_case_and_backslashes(repo, glob, path):
    repo.write(path, "x\n")
    repo.git("add", "-A")
    assert staged_files_within(repo, glob) == [path]


@pytest.mark.parametrize(
    "pattern",
    [
        r"git(\s+-\w+)* push",
        "([A-Z][a-z]*)+Impl",
        r"(\S+\s+)*--force",
        "(get|give|put)+",
        r"^(feat|fix)(\([\w-]+\))?!?: .{1,72}$",
        r"import .* from .*lodash.*",
        r"(?<!\.)\bprint\(",
    ],
)
def test_an_everyday_expression_is_saved_as_typed(repo, project, pattern):
    project.add("Style", "Keep to the house style.", "prohibition", deny_regex=[pattern])
    assert [memory.fields["deny_regex"] for memory in repo.project().memories()] == [[pattern]]


# ---- Which project ----------------------------------------------------------------------------------------------------


def test_a_subfolder_finds_the_repositorys_store(repo):
    (repo / "packages/web").mkdir(parents=True)
    repo.run("knowledge", "add", "--content", "Deploy with helm", cwd="packages/web")
    assert not (repo / "packages/web/.rsi").exists()
    assert titles(rsi.Project(repo / "packages").search("helm")) == ["Deploy with helm"]


def test_a_worktree_uses_an_untracked_store_of_the_main_checkout(repo, project, tmp_path):
    repo.commit()
    project.add("Helm", "Deploy with helm")
    repo.git("worktree", "add", "-q", str(tmp_path / "tree"))
    assert titles(rsi.Project(tmp_path / "tree").recall("helm")) == ["Helm"]
    assert not (tmp_path / "tree/.rsi").exists()


def test_repositories_share_nothing_whatever_their_names_or_places(repo, project, tmp_path):
    project.add("Helm", "Deploy with helm")
    assert Repo(tmp_path / "elsewhere" / repo.path.name).project().memories() == []
    assert Repo(repo / "nested").project().memories() == []


def test_the_home_folder_is_no_project(home):
    (home / ".rsi").mkdir()
    with pytest.raises(rsi.Error, match="RSI_PROJECT_ROOT"):
        rsi.Project(home)


def test_a_path_that_is_no_folder_is_refused(repo):
    with pytest.raises(rsi.Error, match="absent"):
        rsi.Project(repo / "absent")
    assert repo.files() == {}


@pytest.fixture
def places(home, tmp_path):
    """Give repositories, each with a memory that says which one it is."""
    found = {name: Repo(tmp_path / name) for name in ("cwd", "listed", "roots", "variable", "flag")}
    for name, repo in found.items():
        repo.write(".rsi/memory/documentation/a.md", f"The place is at-{name}")
    return found


def test_each_way_to_name_the_project_beats_the_one_before(places):
    def chosen(*flags):
        return re.search(r"at-(\w+)", places["cwd"].run("knowledge", "search", "place", *flags, env=env).stdout)[1]

    env = {"RSI_PROJECT_ROOT": "${workspaceFolder}"}
    assert chosen() == "cwd"
    env["WORKSPACE_FOLDER_PATHS"] = json.dumps(["/absent", places["listed"].path.as_uri()])
    assert chosen() == "listed"
    env["RSI_PROJECT_ROOT"] = str(places["variable"].path)
    assert chosen() == "variable"
    assert chosen("--project-root", places["flag"].path) == "flag"


@pytest.mark.parametrize(
    ("variable", "chosen"), [("WORKSPACE_FOLDER_PATHS", "roots"), ("RSI_PROJECT_ROOT", "variable")]
)
def test_a_clients_roots_beat_the_editors_variable_and_not_ours(places, variable, chosen):
    with Client(places["cwd"].path, env={variable: str(places["variable"].path)}) as client:
        client.initialize(roots={})
        reply = client.request("tools/call", name="rsi_knowledge_search", arguments={"query": "place"})
        if reply.get("method") == "roots/list":
            client.send({"id": reply["id"], "result": {"roots": [{"uri": places["roots"].path.as_uri()}]}})
            reply = client.receive()
    assert f"at-{chosen}" in str(tool_result(reply))


def test_a_store_of_a_newer_format_is_read_and_not_written(repo, project):
    project.add("Helm", "Deploy with helm")
    identity = json.loads(repo.read(".rsi/identity.json"))
    repo.write(".rsi/identity.json", json.dumps({"format": identity["format"] + 1}))
    before = repo.files()
    assert titles(repo.project().recall("helm")) == ["Helm"]
    with pytest.raises(rsi.Error):
        repo.project().add("More", "More")
    assert repo.files() == before


# ---- Settings ---------------------------------------------------------------------------------------------------------


@pytest.fixture
def nine(repo):
    """Give a project with nine memories on helm, each too long to come whole unless it is a match."""
    for number in range(9):
        text = f"Deploy part{number} with helm. " + "Take due care. " * 45 + "The-end."
        repo.write(f".rsi/memory/conventions/{number}.md", f"---\ntitle: Helm {number}\n---\n{text}")
    return repo.project()


def test_each_link_of_the_chain_of_settings_beats_the_one_before(repo, nine, home, monkeypatch):
    assert len(nine.recall("helm").hits) == 5
    for path, number in ((home / ".rsi/config.yaml", 1), ("rsi-boot.yaml", 2), (".rsi/config.yaml", 3)):
        repo.write(path, f"retrieval:\n  top_n: {number}\n")
        assert len(repo.project().recall("helm").hits) == number
    monkeypatch.setenv("RSI_TOP_N", "4")
    assert len(repo.project().recall("helm").hits) == 4
    assert str(repo.project().call("rsi_recall", task="helm", top_k=6)).count("The-end.") == 6


@pytest.mark.parametrize("name", ["~/.rsi/config.yaml", "rsi-boot.yaml", ".rsi/config.yaml"])
def test_a_running_process_follows_each_settings_file(repo, nine, home, name):
    assert len(nine.recall("helm").hits) == 5
    for number in (2, 3):
        path = repo.write(name.replace("~", str(home)), f"retrieval:\n  top_n: {number}\n")
        assert len(nine.recall("helm").hits) == number
    path.unlink()
    assert len(nine.recall("helm").hits) == 5


@pytest.mark.parametrize("name", ["rsi-boot.yaml", ".rsi/config.yaml"])
@pytest.mark.parametrize("command", [["serve"], ["recall", "x"]], ids=["serve", "recall"])
def test_a_plain_secret_in_a_projects_settings_stops_the_start(repo, name, command):
    repo.write(name, f"enhance:\n  model:\n    api_key: {SECRET}\n")
    done = repo.spawn(*command, code=1)
    assert name in done.stderr
    assert "api_key" in done.stderr
    assert SECRET not in done.stderr
    assert done.stdout == ""


@pytest.mark.parametrize("line", ["review: sometimes", "retrieval: {top_n: many}", "masking: {extra_rules: [ACME]}"])
def test_a_wrong_setting_is_named(repo, line):
    repo.write(".rsi/config.yaml", line)
    assert line.partition(":")[0] in repo.run("recall", "x", code=1).stderr


# ---- The log ----------------------------------------------------------------------------------------------------------

LOG = ".rsi/logs/events.jsonl"


def recalls_this_week(project):
    return project.call("rsi_stats", period="week")["summary"]["recalls"]


def test_events_over_90_days_old_move_to_their_month_and_still_count(repo, clock):
    project = repo.project(clock=clock)
    project.add("Helm", "Deploy with helm")
    project.recall("helm in january")
    clock.advance(days=31)
    project.recall("helm in february")
    clock.advance(days=89)
    project.dream()
    assert list(repo.files(".rsi/archive")) == [".rsi/archive/202701.jsonl"]
    assert "january" in repo.read(".rsi/archive/202701.jsonl")
    assert set(re.findall("january|february", repo.read(LOG))) == {"february"}
    clock.advance(days=-119)
    assert recalls_this_week(project) == 1


def test_archiving_loses_nothing_that_is_logged_meanwhile(repo, clock):
    def later():
        return clock() + 100 * 86_400

    old, new, dreamer = (repo.project(clock=each) for each in (clock, later, later))
    old.add("Helm", "Deploy with helm")
    tasks = {age: [f"task-{age}-{n:03}" for n in range(count)] for age, count in (("new", 40), ("old", 5))}
    writer = threading.Thread(target=lambda: [new.recall(task) for task in tasks["new"]])
    writer.start()
    for task in tasks["old"]:
        old.recall(task)
        dreamer.dream()
    writer.join()
    logged = repo.read(LOG) + b"".join(repo.files(".rsi/archive").values()).decode()
    assert sorted(re.findall(r"task-\w+-\d+", logged)) == tasks["new"] + tasks["old"]


def test_a_torn_line_of_the_log_spoils_no_other(repo, project):
    project.add("Helm", "Deploy with helm")
    project.recall("helm before")
    with open(repo / LOG, "ab") as log:
        log.write(b'\xff\x00[]\n{"id":"x","ts":"2026-')
    project.recall("helm after")
    assert recalls_this_week(project) == 2


# ---- UTF-8 only -------------------------------------------------------------------------------------------------------

OTHER_ENCODINGS = [
    ("gbk", "不要使用旧的包管理器"),
    ("big5", "不要使用舊的套件管理器"),
    ("cp1251", "Не используйте старый менеджер"),
    ("cp1252", "Évitez le vieux gestionnaire"),
    ("utf-16", "Never use the old manager"),
    ("utf-16-le", "Never use the old manager"),
    ("utf-16-be", "不要使用旧的包管理器"),
]


@pytest.mark.parametrize(("codec", "text"), OTHER_ENCODINGS)
def test_a_memory_in_another_encoding_is_named_and_left_as_it_is(repo, project, codec, text):
    project.add("Helm", "Deploy with helm")
    data = f"---\ndeny_command: [npm]\n---\n{text}\n".encode(codec)
    path = repo.write(".rsi/memory/prohibitions/old.md", data)
    assert [memory.title for memory in project.memories()] == ["Helm"]
    assert "old.md" in complaint(repo)
    assert "UTF-8" in complaint(repo)
    project.dream()
    assert path.read_bytes() == data


@pytest.mark.parametrize(("codec", "text"), OTHER_ENCODINGS)
def test_settings_in_another_encoding_are_named(repo, codec, text):
    repo.write(".rsi/config.yaml", f"# {text}\nreview: all\n".encode(codec))
    error = repo.run("recall", "x", code=1).stderr
    assert "config.yaml" in error
    assert "UTF-8" in error


def test_a_rule_file_in_another_encoding_is_named_and_never_garbled(repo, project):
    project.add("Helm", "Deploy with helm")
    repo.write("AGENTS.md", "# Правила\n\n- Не используйте старый менеджер пакетов.\n".encode("cp1251"))
    assert [memory.title for memory in project.memories()] == ["Helm"]
    assert re.search(r"AGENTS\.md.*UTF-8", repo.run("doctor", code=None).stdout)


# ---- YAML as people type it -------------------------------------------------------------------------------------------


@pytest.mark.parametrize(
    "head",
    [
        "title: Installer\n deny_command: [yarn]",
        "deny_command: [“yarn”]",
        "deny_command: [‘yarn’]",
        "deny_command: “yarn”",
        "deny_command: [bower，yarn]",
        "deny_command:[yarn]",
        "guard:\n  deny_command: [yarn]",
        "deny_command:\n  yarn: always",
        "deny_command：[yarn]",
    ],
)
def test_a_hand_typed_guard_binds_or_its_file_is_named(repo, head):
    repo.write(".rsi/memory/prohibitions/typed.md", f"---\n{head}\n---\nUse pnpm.")
    if Talk(repo).may_run("yarn add left-pad") != "deny":
        assert "typed.md" in complaint(repo)


def test_a_comment_may_begin_with_a_digit(repo, nine):
    repo.write(".rsi/config.yaml", "retrieval:\n  top_n: 3 #3 is enough\n")
    assert len(repo.project().recall("helm").hits) == 3


def test_a_setting_that_is_too_large_is_used_or_named(repo, project):
    for number in range(30):
        repo.write(f".rsi/memory/conventions/{number}.md", f"Helm part{number}")
    for number in range(200):
        repo.write(f".rsi/memory/documentation/{number}.md", f"Filler note{number}")
    repo.write(".rsi/config.yaml", "retrieval:\n  top_n: 50\n")
    done = repo.run("recall", "helm", code=None)
    assert "top_n" in done.stderr or len(set(re.findall(r"part\d+", done.stdout))) == 30


def test_a_colon_with_no_space_in_the_settings_is_named_with_its_line(repo):
    repo.write(".rsi/config.yaml", "review: all\nlang:zh\n")
    assert "config.yaml:2" in repo.run("recall", "x", code=1).stderr


def test_dream_guesses_nothing_about_a_file_that_cannot_be_read(repo):
    text = '---\ndescription: "in new code\n---\nNever use npm'
    path = repo.write(".rsi/memory/prohibitions/bad.md", text)
    repo.run("dream", code=None)
    assert path.read_text() == text
    assert "bad.md:2" in complaint(repo)


def test_the_minutes_of_a_time_zone_count(repo, clock):
    """The candidate is 30 days and a quarter of an hour old, or a quarter of an hour short of it without them."""
    times = "created_at: 2026-12-16T13:15:00+05:30\nnominated_at: 2026-12-16T13:15:00+05:30"
    repo.write(".rsi/memory/pending/a.md", f"---\n{times}\n---\nUse tabs")
    project = repo.project(clock=clock)
    project.dream()
    assert pending(project) == []


def test_two_files_with_one_id_both_bind_and_doctor_names_them(repo):
    for name in ("yarn", "bower"):
        repo.write(f".rsi/memory/prohibitions/{name}.md", f"---\nid: abc123\ndeny_command: [{name}]\n---\nNo {name}.")
    assert [Talk(repo).may_run(name) for name in ("yarn", "bower")] == ["deny", "deny"]
    assert re.search(r"(yarn|bower)\.md", repo.run("doctor", code=None).stdout)
