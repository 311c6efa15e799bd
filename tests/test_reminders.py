"""Reminders: the rules that come with an action, and the rule files that come with a folder."""

import pytest
from helpers import Client, Talk, passage_with

import rsi

FILLER = "".join(f"- Keep widget{number} apart from gadget{number} in every build.\n" for number in range(90))


@pytest.mark.parametrize(
    ("fields", "path", "new", "old", "comes"),
    [
        ({"paths": ["src/**"]}, "src/a.ts", "x", "", True),
        ({"paths": ["src/**", "!*.test.ts"]}, "src/a.test.ts", "x", "", False),
        ({"on_text": ["setTimeout("]}, "a.ts", "setTimeout(f)", "", True),
        ({"on_text": ["setTimeout("]}, "a.ts", "settimeout(f)", "", False),
        ({"on_text": ["setTimeout("]}, "a.ts", "setTimeout(f, 2)", "setTimeout(f, 1)", False),
        ({"on_text": ["setTimeout("], "paths": ["src/**"]}, "src/a.ts", "x", "", False),
        ({"on_text": ["setTimeout("], "paths": ["src/**"]}, "lib/a.ts", "setTimeout(f)", "", False),
        ({"on_text": ["setTimeout("], "paths": ["src/**"]}, "src/a.ts", "setTimeout(f)", "", True),
    ],
)
def test_written_triggers_decide_at_an_edit(repo, project, fields, path, new, old, comes):
    project.add("", "Release every timer.", **fields)
    assert ("Release every timer" in Talk(repo).edit(path, new, old)) == comes


def test_a_command_brings_its_rule_once_a_context_as_something_to_check(repo):
    repo.run("knowledge", "add", "--content", "Name the ticket in the subject.", "--on-command", "git commit")
    talk = Talk(repo)
    assert talk.run("echo git commit") == ""
    assert "Check this action against these rules:\n- [convention" in talk.run("cd web && git -C . commit -m a")
    assert talk.run("git commit -m b") == ""
    talk.start("compact")
    assert "ticket" in talk.run("git commit -m c")


@pytest.mark.parametrize(
    ("edited", "command", "comes"),
    [
        (["web/a.ts"], "git commit -m a", True),
        (["web/a.ts", "api/a.py"], "git commit -m a", True),
        (["api/a.py"], "git commit -m a", False),
        (["api/a.py"], "cd web && git commit -m a", True),
        ([], "git commit -m a", True),
    ],
)
def test_a_command_does_not_bring_a_folders_rule_to_work_in_other_folders(repo, project, edited, command, comes):
    repo.write("web/GEMINI.md", f"{FILLER}- Always build the bundle before you commit.\n")
    repo.run("knowledge", "update", passage_with(project, "the bundle").id, "--on-command", "git commit")
    talk = Talk(repo)
    for path in edited:
        talk.edit(path)
    assert ("build the bundle" in talk.run(command)) == comes


def test_an_edit_through_the_shell_counts(repo, project):
    project.add("", "Release every timer.", on_text=["setTimeout("])
    assert "timer" in Talk(repo).run("cat > a.ts <<'EOF'\nsetTimeout(f)\nEOF")


@pytest.mark.parametrize(
    ("rule", "path", "new", "comes"),
    [
        ("Wrap `setTimeout` in a helper.", "a.ts", "setTimeout(f)", True),
        ("Wrap `setTimeout` in a helper.", "a.ts", "mysetTimeoutX(f)", False),
        ("Avoid `export default` here.", "a.ts", "export default f", True),
        ("Wrap `setTimeout` in a helper.", "notes.md", "setTimeout(f)", False),
        ("Call `resolve()` last.", "a.ts", "resolve(task)", True),
        ("Call `resolve()` last.", "a.ts", "// resolve it later", False),
        ("Use `const` always.", "a.ts", "const a = 1", False),
        ("Explain each `as unknown as ...` cast.", "a.ts", "a as unknown as B", True),
        ("Prefer `startClock` over `setInterval`.", "a.ts", "setInterval(f)", True),
        ("Prefer `startClock` over `setInterval`.", "a.ts", "startClock(f)", False),
        ("用 `startClock` 代替 `setInterval`。", "a.ts", "startClock(f)", False),
        ("Prefer `startClock` over `while`, and stop it.", "a.ts", "startClock(f)", True),
        ("Regenerate each `*.pb.go` file.", "api/a.pb.go", "x", True),
        ("Pin images in the `Dockerfile`.", "api/Dockerfile", "x", True),
        ("Keep `routes/` thin.", "src/routes/a.ts", "x", True),
        ("Keep `routes/` thin.", "src/subroutes/a.ts", "x", False),
    ],
)
def test_backticks_give_modest_triggers(repo, project, rule, path, new, comes):
    project.add("", rule)
    assert (rule in Talk(repo).edit(path, new)) == comes


@pytest.mark.parametrize(("command", "comes"), [("uv run python tools/other.py", False), ("make docs", True)])
def test_an_interpreter_in_backticks_is_no_trigger(repo, project, command, comes):
    project.add("", "Refresh the site with `uv run python tools/site.py` or `make docs`.")
    assert ("Refresh the site" in Talk(repo).run(command)) == comes


def test_written_triggers_replace_the_guessed_ones(repo, project):
    project.add("", "Wrap `setTimeout` in a helper.", on_text=["setInterval"])
    assert Talk(repo).edit("a.ts", "setTimeout(f)") == ""


def test_five_come_at_an_edit_with_text_matches_first_and_a_turn_has_a_budget(repo, project):
    for number in range(60):
        project.add("", f"Keep widget{number} apart from gadget{number} in every build.", paths=["src/**"])
    project.add("", "Release every timer.", on_text=["setTimeout("])
    talk = Talk(repo)
    texts = [talk.edit(f"src/{number}.ts", "setTimeout(f)") for number in range(14)]
    assert texts[0].count("- [") == 5
    assert "timer" in texts[0].split("\n")[2]
    assert texts[-1] == ""
    talk.prompt("go on")
    assert "widget" in talk.edit("src/last.ts")


def test_a_short_rule_file_that_the_host_lacks_comes_whole_at_the_first_edit_in_its_scope(repo):
    repo.write("web/AGENTS.md", "# Web\n\n- Keep components small.\n- Name hooks after their state.\n")
    talk = Talk(repo, "codex")
    assert talk.edit("api/a.py") == ""
    assert "web/AGENTS.md, which holds for web/:\n# Web\n\n- Keep components small.\n- Name" in talk.edit("web/a.ts")
    assert talk.edit("web/b.ts") == ""
    assert talk.prompt("keep the components small") == ""


@pytest.mark.parametrize("host", ["claude", "gemini"])
@pytest.mark.parametrize("name", [".cursor/BUGBOT.md", ".gemini/styleguide.md"])
def test_a_review_bots_rule_comes_when_it_matches_and_its_other_orders_do_not(repo, name, host):
    repo.write(name, "- Never comment on spelling.\n- Flag `setInterval` with no cleanup.\n")
    talk = Talk(repo, host)
    assert talk.start() + talk.edit("a.ts") == ""
    assert f"with no cleanup. [{name}:2]" in talk.edit("a.ts", "setInterval(f)")


def test_a_long_one_is_named_with_the_passages_that_match(repo):
    repo.write("web/AGENTS.md", FILLER + "- Wrap `setTimeout` in a helper.\n")
    talk = Talk(repo, "codex")
    assert talk.edit("api/a.ts", "setTimeout(f)") == ""
    text = talk.edit("web/a.ts", "setTimeout(f)")
    assert "web/AGENTS.md has rules for web/" in text
    assert "Wrap `setTimeout` in a helper. [web/AGENTS.md:91, for web/]" in text
    assert "widget" not in text


@pytest.mark.parametrize(("name", "opened"), [("web/CLAUDE.md", "web/a.ts"), ("web/GEMINI.md", "web/GEMINI.md")])
def test_a_file_that_the_host_or_the_agent_has_read_is_not_sent(repo, name, opened):
    repo.write(name, "- Keep components small.\n")
    talk = Talk(repo)
    assert talk.read(opened) + talk.edit("web/a.ts") == ""


def test_another_hosts_prohibitions_come_at_the_start_and_a_scoped_one_does_not(repo):
    repo.write("CLAUDE.md", "- Never edit the lock file.\n")
    repo.write("mobile/CLAUDE.md", "- Never use the DOM.\n")
    assert Talk(repo).start() == ""
    text = Talk(repo, "codex").start()
    assert "lock file" in text
    assert "DOM" not in text


def test_among_many_rules_a_chance_match_waits_until_the_agent_enters_its_folder(repo):
    repo.write("AGENTS.md", FILLER)
    repo.write("mobile/AGENTS.md", FILLER + "- Store a session token in the keychain.\n")
    talk = Talk(repo, "codex")
    assert talk.prompt("the session token expires too early for paying customers, extend its lifetime") == ""
    assert talk.read("api/auth.py") == ""
    assert "keychain" in talk.read("mobile/auth.ts")
    assert "keychain" in Talk(repo, "codex").prompt("the mobile session token expires too early for paying customers")


@pytest.mark.parametrize(
    ("host", "rule", "prompt", "comes"),
    [
        ("claude", "Store a session token in the keychain.", "persist the mobile session token", False),
        ("codex", "Store a session token in the keychain.", "persist the mobile session token", True),
        ("claude", "Store a session token in the keychain.", "how do I persist the mobile session token?", True),
        ("claude", "Never store a session token outside the keychain.", "persist the mobile session token", True),
    ],
)
def test_among_many_rules_a_convention_is_left_to_the_host_that_will_load_it(repo, host, rule, prompt, comes):
    repo.write("mobile/CLAUDE.md", f"{FILLER}- {rule}\n")
    talk = Talk(repo, host)
    assert ("keychain" in talk.prompt(prompt)) == comes
    assert "keychain" not in talk.read("mobile/auth.ts")


@pytest.mark.parametrize(("host", "comes_later"), [("claude", False), ("codex", True)])
def test_a_folders_ban_that_shares_only_its_name_with_a_task_waits_for_the_folder(repo, project, host, comes_later):
    repo.write("billing/CLAUDE.md", f"{FILLER}\n## Billing\n- Never round before billing.\n")
    project.add("", "The nightly export is a CSV file.")
    talk = Talk(repo, host)
    told = talk.prompt("speed up the nightly billing export for customers with several large accounts")
    assert "CSV" in told
    assert "Never round" not in told
    assert ("Never round" in talk.read("billing/export.py")) == comes_later


def test_a_convention_that_was_left_to_the_host_comes_at_an_edit_with_no_read_before(repo):
    repo.write("mobile/CLAUDE.md", FILLER + "- Store a session token in the keychain.\n")
    talk = Talk(repo)
    assert talk.prompt("persist the mobile session token") == ""
    assert "keychain" in talk.run("echo 'save(token)' > mobile/auth.ts")


@pytest.mark.parametrize(("name", "comes"), [("GEMINI.md", True), ("docs/guidelines.md", False)])
def test_among_many_rules_a_linked_guide_gives_a_task_only_the_best_two_matches(repo, name, comes):
    repo.write("CLAUDE.md", FILLER + "\nFollow the [guidelines](docs/guidelines.md).\n")
    rules = ["Always retry a webhook delivery.", "Always sign a webhook delivery on retry."]
    rules.append("Always log the webhook delivery with its id and outcome, on a retry too.")
    repo.write(name, "".join(f"## Part {number}\n- {rule}\n" for number, rule in enumerate(rules)))
    task = "retry the webhook delivery"
    assert [rule in Talk(repo).prompt(task) for rule in rules] == [True, True, comes]
    assert rules[2] in Talk(repo).prompt(f"how do I {task}?")
    last = passage_with(repo.project(), "Always log")
    assert ("2 best matches" in repo.run("why", last.id, task).stdout) != comes


@pytest.mark.parametrize(("terms", "comes"), [([], True), (["--terms", "audit trail"], False)], ids=["bare", "learned"])
def test_among_many_rules_a_passage_with_terms_needs_more_than_one_word_of_a_long_task(repo, project, terms, comes):
    rules = "## Layout\n- Always align a button.\n\n## Refunds\n- Always record who started a refund.\n"
    repo.write("GEMINI.md", f"{FILLER}\n{rules}")
    if terms:
        repo.run("knowledge", "update", passage_with(project, "started a refund").id, *terms)
    told = Talk(repo).prompt("align the refund button with its neighbours on narrow screens")
    assert "align a button" in told
    assert ("who started" in told) == comes
    assert "who started" in Talk(repo).prompt("refunds take several days to show on the monthly statement")
    assert "who started" in Talk(repo).prompt("keep an audit trail of each refund")


@pytest.mark.parametrize(("filler", "count"), [(FILLER, 3), ("- Never guess.\n", 5)], ids=["many rules", "few"])
def test_among_many_rules_only_three_come_for_sharing_a_word_each(repo, filler, count):
    things = ["invoice", "refund", "coupon", "receipt", "voucher"]
    rules = "".join(
        f"## Part {n}\n- Always log each {thing}, and the {thing}'s owner.\n" for n, thing in enumerate(things)
    )
    repo.write("GEMINI.md", f"{rules}## Others\n{filler}")
    told = Talk(repo).prompt(f"align the {', '.join(things)} buttons")
    assert told.count("Always log each") == count


@pytest.mark.parametrize(("named", "comes"), [("acme", False), ("acme mobile", True), ("acme-mobile-client", True)])
def test_a_word_that_packages_share_does_not_name_a_folder(repo, named, comes):
    repo.write("acme-mobile-client/AGENTS.md", FILLER + "- Store a session token in the keychain.\n")
    task = f"the {named} session token expires too early for paying customers, extend its lifetime"
    assert ("keychain" in Talk(repo, "codex").prompt(task)) == comes


@pytest.mark.parametrize(
    ("prompt", "asks"),
    [
        ("do we round totals?", True),
        ("do we round totals?? I forget", True),
        ("we round totals, no ?", True),
        ("can `round_total`? I forget", True),
        ("金额要取整?我忘了", True),
        ("strip the leading ? from the query", False),
        ("use user?.name in the header", False),
        ("redirect /search?q=1 to the new page", False),
        ("replace `a ?? b` with a default", False),
    ],
)
def test_a_question_mark_in_code_or_as_a_thing_asks_nothing(prompt, asks):
    assert rsi.is_question(prompt) == asks


def test_a_question_finds_facts_and_chat_finds_no_rule(repo, project):
    repo.write("CLAUDE.md", FILLER + "- Write a changelog entry for a feature.\n")
    project.add("", "The staging database is in Frankfurt.", "documentation")
    assert "Frankfurt" in project.recall("where is the staging database?").text
    assert project.recall("thanks, that entry reads well").text == ""


def test_an_overview_answers_a_question_and_comes_with_no_task(repo, project):
    repo.write("CLAUDE.md", "## Project structure\n- `billing/`: the invoices and their templates\n")
    assert project.recall("rename the invoices").hits == []
    assert len(project.recall("where are the invoices?").hits) == 1


@pytest.mark.parametrize(
    ("prompt", "comes"),
    [
        ("round the invoice totals to cents", False),
        ("how do we round the invoice totals to cents?", True),
        ("speed up the nightly ledger worker", True),
    ],
)
def test_a_passage_that_only_describes_comes_as_the_best_match_or_for_a_question(repo, prompt, comes):
    described = "The nightly ledger worker computes the invoice totals in cents."
    repo.write("GEMINI.md", f"- Always round invoice totals to cents.\n\n{described}\n")
    assert (described in Talk(repo).prompt(prompt)) == comes
    assert described in repo.project().recall(prompt).text


@pytest.mark.parametrize(("filler", "waits"), [(FILLER, True), ("", False)], ids=["many rules", "few"])
def test_among_many_rules_a_third_match_waits_for_its_written_trigger(repo, project, filler, waits):
    repo.write("GEMINI.md", filler)
    project.add("", "Retry a webhook delivery.", on_text=["retry("])
    project.add("", "Sign a webhook delivery on retry.", on_text=["sign("])
    project.add("", "Log the webhook delivery with its id and outcome, on a retry too.", on_text=["deliver("])
    talk = Talk(repo)
    told = talk.prompt("retry the webhook delivery")
    assert "Sign a webhook" in told
    assert ("Log the webhook" not in told) == waits
    assert ("Log the webhook" in talk.edit("a.py", "deliver(event)")) == waits


@pytest.mark.parametrize(
    ("task", "comes"),
    [
        ("support refunds for PayPal orders in checkout", False),
        ("support signed refunds for PayPal orders in checkout", True),
        ("PayPal checkout", True),
    ],
)
@pytest.mark.parametrize(
    "fields",
    [{"on_text": ["verify("]}, {"type": "teaching_case"}, {"type": "documentation"}],
    ids=["rule", "lesson", "note"],
)
def test_among_many_rules_one_word_of_a_long_task_brings_only_the_best_match(repo, project, fields, task, comes):
    repo.write("GEMINI.md", FILLER)
    project.add("", "PayPal refunds need the capture id.")
    second = project.add("", "PayPal callbacks are signed.", **fields)
    told = Talk(repo).prompt(task)
    assert "capture id" in told
    assert ("callbacks" in told) == comes
    assert "callbacks" in project.recall(task).text
    assert "only a word or two" in repo.run("why", second.id, task).stdout


@pytest.mark.parametrize(
    ("task", "comes"), [("show PayPal totals on the monthly statement screen", False), ("PayPal callbacks", True)]
)
def test_among_many_rules_a_chance_match_does_not_come_with_its_folder_either(repo, project, task, comes):
    repo.write("GEMINI.md", FILLER)
    project.add("", "The monthly statement rounds its PayPal totals.")
    project.add("", "PayPal callbacks are signed.", paths=["src/**"], on_text=["verify("])
    talk = Talk(repo)
    assert ("callbacks" in talk.prompt(task) + talk.edit("src/a.py", "total = 1")) == comes


@pytest.mark.parametrize("guard", [[], ["--deny-regex", "unnamed"]], ids=["passage", "guarded"])
def test_the_cue_of_a_long_passage_shows_its_own_words_under_long_headings(repo, project, guard):
    headings = "# Guide\n\n## What reviewers look for in our libraries\n\n### Timers, intervals and other scheduled background work"
    steps = " ".join(f"Name step {number} after what it waits for, and say why it waits." for number in range(16))
    repo.write(
        "GEMINI.md", f"{headings}\n\n- When you start a timer, always give it a label. {steps}\n\n## Others\n\n{FILLER}"
    )
    rule = passage_with(project, "give it a label")
    repo.run("knowledge", "update", rule.id, "--on-text", "setTimeout(", *guard)
    told = Talk(repo).edit("a.js", "setTimeout(tick)")
    assert "other scheduled…: When you start a timer, always give it a label" in told
    assert ".rsi/" not in told


def test_a_task_whose_every_word_many_rules_share_still_finds_them(project):
    for number in range(10):
        project.add("", f"Deploy service{number} with helm.")
    assert len(project.recall("helm").hits) == 5


@pytest.mark.parametrize(
    ("client", "is_told"), [("claude-code", False), ("codex-mcp-client", True), ("claude-ai", True)]
)
def test_only_a_host_without_our_hooks_is_told_to_call_recall(repo, client, is_told):
    repo.run("install", "claude")
    with Client(repo.path) as server:
        result = server.request("initialize", protocolVersion="2025-11-25", clientInfo={"name": client})["result"]
    assert (rsi.CALL_RECALL in result["instructions"]) == is_told
    assert "Hooks send what applies in claude; only in another host" in repo.read("AGENTS.md")


@pytest.mark.parametrize(
    ("span", "line"),
    [("terraform apply", "terraform apply -auto-approve"), ("npm", "npm i"), ("./deploy.sh", "./deploy.sh eu")],
)
def test_a_command_in_backticks_brings_its_rule(repo, project, span, line):
    project.add("", f"Ask before you run `{span}`.")
    assert "Ask before" in Talk(repo).run(line)


def test_only_an_agents_entry_without_triggers_ends_the_guessing(repo, project):
    repo.write("GEMINI.md", FILLER + "- Wrap `setTimeout` in a helper.\n")
    rule = passage_with(project, "helper")
    repo.run("knowledge", "update", rule.id, "--terms", "timers")
    assert "helper" in Talk(repo).edit("a.ts", "setTimeout(f)")
    project.call("rsi_knowledge_update", action="triggers", rules=[{"id": rule.id, "terms": ["delay"]}])
    assert "helper" not in Talk(repo).edit("a.ts", "setTimeout(f)")


def test_a_rule_file_that_holds_only_on_request_comes_only_on_a_match_and_says_when(repo):
    repo.write(
        ".cursor/rules/spike.mdc", "---\ndescription: During a spike\nalwaysApply: false\n---\n- Never write tests.\n"
    )
    talk = Talk(repo)
    assert "tests" not in talk.start() + talk.edit("a.ts")
    assert "[when: During a spike]" in talk.prompt("write the tests")


def test_a_part_that_was_read_is_not_the_whole_file(repo):
    repo.write("api/GEMINI.md", "- Keep handlers thin.\n")
    talk = Talk(repo)
    talk.use("Read", file_path="api/GEMINI.md", limit=1)
    assert "thin" in talk.edit("api/a.py")


def test_a_rule_that_was_added_after_the_host_loaded_its_file_is_sent(repo):
    repo.write("CLAUDE.md", "- Keep handlers thin.\n")
    talk = Talk(repo)
    talk.start()
    repo.write("CLAUDE.md", "- Keep handlers thin.\n- Lint each helm chart.\n")
    assert "Lint each" in talk.prompt("lint the helm chart")


def test_a_file_that_the_host_cannot_decode_is_sent(repo):
    repo.write("CLAUDE.md", "- 提交信息一律使用英文，并写明原因。\n".encode("gbk"))
    assert "写明原因" in Talk(repo).prompt("提交信息用英文")


def test_three_files_with_much_the_same_rules_send_each_once(repo):
    for number, name in enumerate(("AGENTS.md", "CLAUDE.md", ".cursorrules")):
        repo.write(name, f"- Keep handlers thin.\n- Mind widget{number} too.\n")
    text = Talk(repo, "gemini").edit("a.ts")
    assert (text.count("thin"), text.count("widget")) == (1, 3)
