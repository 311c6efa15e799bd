"""Saving a guard: what is refused, what an agent is told, and what a person reads before approving."""

import json
import re
import warnings

import pytest
from helpers import CHECKOUT, SECRET, Repo, decision, pending
from seeded import attempt, run

import rsi

EDIT = {"path": "src/a.ts", "text": "let a: any"}
EVERY_FIELD = {
    "deny_regex": [r"\bany\b, ?x"],
    "require_command": ["make check"],
    "require_change": ["{docs,notes}/*.md"],
    "before": ["git commit"],
    "when": "a{1,2}",
    "unless": "^--draft$",
    "branches": ["main", "release/*"],
    "ask": True,
    "agents_only": True,
    "paths": ["src/**", "!*.test.ts"],
}


def propose(project, **guard):
    return project.call("rsi_knowledge_add", title="", content="Be strict.", content_type="prohibition", guard=guard)


def as_flags(fields):
    for name, value in fields.items():
        flag = "--" + name.replace("_", "-")
        yield from [flag] if value is True else (word for each in rsi.as_texts(value) for word in (flag, each))


WAYS_IN = {
    "library": lambda repo: repo.project().add("", "Be strict.", **EVERY_FIELD),
    "command line": lambda repo: run(repo, "knowledge", "add", "--content", "Be strict.", *as_flags(EVERY_FIELD)),
    "tool": lambda repo: propose(repo.project(), **EVERY_FIELD),
    "file": lambda repo: repo.write(
        ".rsi/memory/conventions/a.md",
        "---\n" + "".join(f"{name}: {json.dumps(value)}\n" for name, value in EVERY_FIELD.items()) + "---\nBe strict.",
    ),
}


@pytest.mark.parametrize("way", WAYS_IN)
def test_each_field_means_the_same_by_every_way_in(repo, way):
    WAYS_IN[way](repo)
    (memory,) = repo.project().memories()
    expected = {name: [value] if isinstance(value, str) else value for name, value in EVERY_FIELD.items()}
    assert {name: value for name, value in vars(rsi.binding_guard(memory)).items() if value} == expected


# ---- Faults -----------------------------------------------------------------------------------------------------------


@pytest.mark.parametrize(
    ("guard", "advice"),
    [
        ({"deny_regex": ["print("]}, r"as plain text it is print\("),
        ({"deny_regex": [r"(\w+\s*)+="]}, r"write [\w\s]+"),
        ({"deny_regex": ["\bany\b"]}, "single quotes"),
        ({"deny_regex": [r"a\nb"]}, "one line at a time"),
        ({"deny_regex": ["x*"]}, "matches any text"),
        ({"deny_command": ["git commit"], "unless": ".*"}, "matches any text"),
        ({"deny_command": ["^git push.*main"]}, "put the expression in `when`"),
        ({"deny_command": ["* install"]}, "begin with the program"),
        ({"deny_command": ["echo > .env"]}, "deny_path"),
        ({"require_command": ["a || b"]}, '"a or b"'),
        ({"deny_path": [r"^src/.*\.ts$"]}, "src/**/*.ts"),
        ({"deny_path": ["~/.ssh/**"]}, "from its root"),
        ({"deny_path": ["!a.txt"]}, "exception alone"),
        ({"deny_path": [".env*"], "unless": "example"}, "begins with !"),
        ({"deny_command": ["git commit"], "before": ["git push"]}, "needs require_command"),
        ({"require_command": ["make"], "before": ["commit"]}, "such as `git commit`"),
        (
            {"deny_text": ["ghp_"], "must_stop": {"path": "a", "text": SECRET}},
            "must_stop: a guard cannot hold a secret",
        ),
        ({"deny_text": [f"login {SECRET}"]}, "as here: login [REDACTED]."),
        ({"ask": True}, "nothing to act on"),
        ({"deny_commands": ["npm"]}, "choose from: deny_command"),
        ({"deny_regex": [r"\bany\b"], "paths": ["web/"], "must_stop": EDIT}, "must_stop is not stopped"),
        ({"deny_command": ["npm"], "must_pass": "npm view a"}, "must_pass is stopped by `npm`"),
        ({"require_command": ["make"], "must_stop": "git commit"}, "lists an edit"),
        ({"deny_command": ["npm"], "must_stop": {"tool": "Bash"}}, "an example is a command"),
    ],
)
def test_a_guard_that_cannot_work_is_refused_with_the_form_that_does(project, guard, advice):
    with pytest.raises(rsi.Error) as refusal:
        propose(project, **guard)
    assert advice in str(refusal.value)
    assert project.memories() == []


@pytest.mark.parametrize("flags", [["--ask"], ["--unless", "a"], ["--before", "git push"], ["--deny-regex", "("]])
def test_the_command_line_refuses_it_too(repo, flags):
    assert attempt(repo, "knowledge", "add", "--content", "Be strict.", *flags)[0] == 1
    assert repo.project().memories() == []


def test_a_guard_that_the_first_release_took_still_saves_with_a_warning(repo, project):
    with pytest.warns(RuntimeWarning, match="not a regular expression"):
        old = project.add("No push", "Ask.", "prohibition", deny_command=["^git push.*"])
    assert "Warning: deny_command" in run(repo, "knowledge", "update", old.id, "--content", "Ask first.")
    flags = ["--type", "prohibition", "--content", "No keys", "--deny-path", "~/.ssh"]
    assert "Warning: deny_path" in run(repo, "knowledge", "add", *flags)


def test_without_a_guard_its_options_are_unknown_fields(repo, project):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        memory = project.add("Deploys", "On Fridays.", when="(after lunch", ask="the team", before="noon, or so")
    assert memory.fields.items() >= {"when": "(after lunch", "ask": "the team", "before": "noon, or so"}.items()
    assert run(repo, "check") == ""


# ---- The agent writes it ----------------------------------------------------------------------------------------------


def test_the_reply_to_a_rule_says_how_to_guard_it_and_that_to_a_note_does_not(project):
    rule = project.call("rsi_knowledge_add", title="", content="Write short functions.", content_type="convention")
    assert rule["guard_help"].startswith("Most rules need no guard")
    assert [name for name in rsi.GUARD_PARTS if name not in rule["guard_help"]] == []
    assert "guard_help" not in project.call("rsi_knowledge_add", title="", content="The API is on port 80.")


def test_the_readme_explains_every_field():
    readme = (CHECKOUT / "README.md").read_text(encoding="utf-8")
    assert [name for name in rsi.GUARD_PARTS if f"`{name}" not in readme] == []


def test_an_agent_that_gives_no_examples_is_asked_for_them(project):
    assert "untried" in propose(project, deny_command=["npm"])["guard_help"]


def test_an_agent_guards_its_rule_in_a_second_call_and_the_examples_stay_as_given(repo, project):
    rule = project.call("rsi_knowledge_add", title="", content="Use pnpm.", content_type="convention")
    examples = {"must_stop": "npm i left-pad", "must_pass": "npm view react18"}
    reply = project.call("rsi_knowledge_update", id=rule["id"], guard={"deny_command": ["npm install"], **examples})
    assert not {"guard_help", "redacted"} & reply.keys()
    assert "type" in reply["updated"]
    (memory,) = pending(project)
    assert memory.fields.items() >= examples.items()
    run(repo, "review", "approve", rule["id"])
    assert decision(repo, "Bash", command="npm i") == "deny"
    assert "secret" not in run(repo, "doctor")


def test_a_guard_against_secrets_is_no_secret(project):
    example = {"path": "a.py", "text": 'api_key = "XXXXXXXXXXXX"'}
    assert "redacted" not in propose(project, deny_regex=['api_key = "[A-Za-z0-9]{10,}"'], must_stop=example)


def test_an_import_keeps_a_guard_whole(repo, project, tmp_path):
    other = Repo(tmp_path / "other")
    fields = other.project().add("", "Be strict.", **EVERY_FIELD, must_pass="ls").guard_parts
    run(repo, "import", str(other / ".rsi/memory"))
    assert pending(project)[0].guard_parts == fields


def test_guards_are_merged_only_if_that_changes_nothing_for_them(repo, project):
    lint = project.add("Lint", "Always lint.", require_command=["make lint"], must_pass=[EDIT, "make lint"])
    test = project.add("Test", "Always test.", require_command=["make test"])
    push = project.add("Build", "Build first.", require_command=["make"], before=["git push"])
    assert "fail its example" in attempt(repo, "knowledge", "merge", lint.id, test.id)[1]
    assert "would change what is stopped" in attempt(repo, "knowledge", "merge", push.id, test.id)[1]


def test_a_question_names_the_keeper_first_and_an_approval_says_what_now_binds(repo, project):
    guard = propose(project, deny_text=["var "])
    assert "Refuses adding `var ` to any file." in run(repo, "review", "approve", guard["id"])
    keeper = project.add("", "Declare with const or let, and keep scopes small.", "prohibition")
    with pytest.raises(rsi.Error, match=r"into the first\? \(2\)\n- Declare"):
        project.call("rsi_knowledge_update", action="merge", ids=[guard["id"], keeper.id])


def test_a_requirements_examples_are_lists_of_steps(project):
    examples = {"must_stop": [EDIT, "git commit"], "must_pass": [EDIT, "make check", "git commit"]}
    propose(project, require_command=["make check"], before=["git commit"], **examples)
    assert pending(project)[0].fields.items() >= examples.items()


def test_check_and_doctor_try_the_examples_again(repo, project):
    rule = project.add("No any", "Name the type.", deny_regex=[r"\bany\b"], paths=["src/"], must_stop=EDIT)
    assert run(repo, "check") == ""
    repo.write(f".rsi/{rule.path}", repo.read(f".rsi/{rule.path}").replace("[src/]", "[lib/]"))
    for command in ("check", "doctor"):
        assert "must_stop is not stopped" in repo.run(command, code=1).stdout


# ---- Evidence ---------------------------------------------------------------------------------------------------------


def test_review_shows_what_a_guard_stops_and_what_it_would_have_stopped(repo, project):
    for number, text in enumerate(["let a: string", "let b: any", "let c: any"]):
        repo.write(f"src/{number}.ts", f"\n{text}\n")
        repo.commit()
    propose(project, deny_regex=[r"\bany\b"], paths=["src/", "lib/", "!*.d.ts"], must_stop=EDIT)
    printed = run(repo, "review")
    assert r"Refuses adding a line that matches `\bany\b` to `src/`, `lib/` (except `*.d.ts`)." in printed
    assert "An example that it stops: `src/a.ts: let a: any`" in printed
    assert "would have fired in 2 of the last 3 commits" in printed
    assert "src/2.ts:2: let c: any" in printed
    assert "`lib/` matches no file" in printed
    assert "`src/` matches no file" not in printed


@pytest.mark.parametrize(
    ("guard", "kind"), [({"deny_command": ["npm"]}, "prohibition"), ({"require_command": ["make"]}, "convention")]
)
def test_a_guard_makes_a_rule_of_an_untyped_note_only_with_a_persons_yes(repo, project, guard, kind):
    new = project.call("rsi_knowledge_add", title="Tools", content="Mind the tools.", guard=guard)
    assert new["new_status"] == "pending_review"
    note = project.call("rsi_knowledge_add", title="Build", content="The build is particular.")["id"]
    with pytest.raises(rsi.Error, match="a person's yes") as refusal:
        project.call("rsi_knowledge_update", id=note, guard=guard)
    assert not any(memory.guards for memory in project.memories() if memory.status == "active")
    repo.run("review", "approve", new["id"], re.search(r"approve:? (\w{8})", str(refusal.value))[1])
    assert [(memory.type, memory.status, bool(memory.guards)) for memory in project.memories()] == [
        (kind, "active", True)
    ] * 2


def test_it_names_a_documented_command_that_would_be_refused(repo, project):
    repo.write("README.md", "Set up:\n\n```sh\n$ npm install -g pnpm\n```\n\nNever run `npm install a`.\n")
    repo.write("web/README.md", repo.read("README.md"))
    evidence = propose(project, deny_command=["npm install"])["guard_evidence"]
    assert evidence[1:] == ["It would stop `npm install -g pnpm`, which README.md shows."]


def test_a_guard_for_one_branch_is_not_said_to_stop_a_documented_command(repo, project):
    repo.write("README.md", "On your own branch:\n\n```sh\ngit commit\n```\n")
    evidence = propose(project, deny_command=["git commit"], branches=["main"])["guard_evidence"]
    assert evidence == ["Refuses running `git commit`.", "It applies only on `main`."]


def test_a_commit_format_is_tried_on_past_messages(repo, project):
    for message in ("fix: a", "stuff"):
        repo.commit(message)
    evidence = propose(project, deny_command=["git commit -m"], unless="^(fix|feat): ")["guard_evidence"]
    assert "It would have fired in 1 of the last 2 commits." in evidence


# ---- Suggestions ------------------------------------------------------------------------------------------------------


@pytest.mark.parametrize(
    ("rule", "guard"),
    [
        ("Never run `npm install`; use `pnpm add`.", {"deny_command": ["npm install"]}),
        ("不要用 npm，用 pnpm", {"deny_command": ["npm"]}),
        ("ALWAYS use `pnpm` (never npm)", {"deny_command": ["npm"]}),
        ("Do not edit src/gen/ by hand", {"deny_path": ["src/gen/"]}),
        (
            "Never commit without running `make test` first",
            {"require_command": ["make test"], "before": ["git commit"]},
        ),
        ("提交前必须运行 `make lint`。", {"require_command": ["make lint"], "before": ["git commit"]}),
        ("Do not push unless asked.", {"deny_command": ["git push"], "ask": True}),
        ("Never use `pip`; run `python -m pip`.", None),
        ("Never use `git`, only `git status`.", None),
        ("Never run `git push` on the release branch.", None),
        ("If CI is red, do not run `make deploy`.", None),
        ("Never be rude", None),
    ],
)
def test_a_guard_is_suggested_only_for_a_plain_rule_and_never_against_what_it_demands(project, rule, guard):
    project.call("rsi_knowledge_add", title="", content=rule, content_type="prohibition")
    assert project.call("rsi_knowledge_review", action="list")["items"][0].get("suggested_guard") == guard


def test_a_glob_with_a_star_between_dots_is_no_regular_expression(repo):
    add = ("knowledge", "add", "--type", "prohibition", "--content", "No", "--guard")
    assert "Saved" in repo.run(*add, '{"deny_path": ["a/*/rollup.*.mjs"]}').stdout
    assert "takes a glob" in repo.run(*add, '{"deny_path": ["a/.*.mjs"]}', code=1).stderr
