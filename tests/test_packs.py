"""Packs: the job of learning a project."""

import json

import pytest
from helpers import passage_with, pending

import rsi

WORKFLOW = "on: pull_request\njobs:\n  a:\n    steps:\n      - run: pnpm install\n      - run: pnpm lint\n      - run: pnpm size-limit\n"


@pytest.fixture
def source(repo):
    repo.write("AGENTS.md", "- Never run `npm install`.\n- Check with `pnpm lint`.\n")
    repo.write(".github/workflows/ci.yml", WORKFLOW)
    repo.write("src/app.py", "def outline_me():\n    pass\n")
    repo.commit('Revert "Cache the prices"\n\nThe cache served one customer the discount of another, twice in a week.')
    return repo


def learn(project, action, **arguments):
    return project.call("rsi_learn", action=action, **arguments)


def opened_packs(project):
    return {key: learn(project, "pack_open", id=key) for key in learn(project, "bootstrap")["data"]["pending_ids"]}


def text_of(opened):
    return "\n".join(source["excerpt"] for source in opened["data"]["sources"])


def test_the_packs_hold_rules_to_fill_in_and_to_guard_and_what_no_rule_file_says(source, project):
    packs = opened_packs(project)
    ban = passage_with(project, "npm install")
    assert list(packs) == ["rules-0000", "guards-0000", "config-0000", "git-0000"]
    assert "on_text" in packs["rules-0000"]["message"]
    assert text_of(packs["guards-0000"]) == f"[{ban.id[:8]}] Never run `npm install`."
    assert text_of(packs["config-0000"]) == "pnpm size-limit"
    assert "discount of another" in text_of(packs["git-0000"])
    assert "outline_me" not in json.dumps(packs)


@pytest.mark.parametrize(
    "rule",
    [
        "Use pnpm instead of Bower.",
        "Prefer `structuredClone` over `cloneDeep`.",
        "Never raise the compiler's version unasked.",
        "Make sure to flag each new `@ts-ignore`.",
        "请用 dayjs 而不是 moment。",
    ],
)
def test_a_rule_that_names_a_fault_may_get_a_guard_after_the_likelier_ones(repo, project, rule):
    repo.write("AGENTS.md", f"- {rule}\n- Keep functions small.\n- Run `make check` before you push.\n")
    listed = text_of(opened_packs(project)["guards-0000"])
    assert [line[11:] for line in listed.splitlines()] == ["Run `make check` before you push.", rule]


def test_of_a_package_file_only_the_scripts_that_check_a_change_are_listed(repo, project):
    scripts = {"start": "node .", "precommit": "tsc", "typecheck": "tsc -b"}
    dependencies = {"typescript": "~5.4.0", "lint-staged": "15.2.0", "test-kit": "workspace:*"}
    package = {"type": "module", "types": "index.d.ts", "scripts": scripts, "devDependencies": dependencies}
    repo.write("package.json", json.dumps(package, indent=2))
    assert text_of(opened_packs(project)["config-0000"]) == '"precommit": "tsc",\n"typecheck": "tsc -b"'


def test_the_agent_is_told_that_a_rule_holds_while_its_guarded_copy_waits(source, project):
    learn(project, "bootstrap")
    ban = passage_with(project, "npm install")
    saved = project.call("rsi_knowledge_update", id=ban.id, deny_command=["npm install"])
    assert f"{ban.id[:8]} holds until the user approves" in saved["message"]
    assert [hit.memory.id for hit in project.recall("run npm install").hits] == [ban.id]


def test_a_long_rule_is_listed_with_its_own_item_and_without_its_example(repo, project):
    lead_in = "The site and the handbook tell one story, " + "and readers compare the two, " * 12 + "so these hold:"
    example = "```python\n" + "value = 1\n" * 50 + "# you must sort it\n```"
    repo.write(
        "AGENTS.md",
        f"{lead_in}\n\n- No emoji in headings; use words instead.\n\nUse one table for all cases:\n{example}\n",
    )
    listed = text_of(opened_packs(project)["rules-0000"])
    assert "No emoji in headings" in listed
    assert "Use one table" in listed
    assert "must sort" not in listed


@pytest.mark.parametrize("ban", ["So there is no `v2` prefix.", "所以路径不加 `v2` 前缀。"])
def test_a_long_rule_is_listed_with_the_code_that_it_rules_out(repo, project, ban):
    repo.write("AGENTS.md", f"- Keep one API. {'Both ends ship together. ' * 15}{ban} Always tell the client team.\n")
    assert ban in text_of(opened_packs(project)["rules-0000"])


def test_the_newest_decisions_are_read_first_and_a_copy_once(repo, project):
    for name, choice in [("0001-queue", "Redis"), ("0002-queue", "Postgres"), ("0003-copy", "Postgres")]:
        repo.write(f"docs/adr/{name}.md", f"# Queue\n\nJobs wait in {choice}, which we run anyway.\n")
    read = [source["path"] for source in opened_packs(project)["docs-0000"]["data"]["sources"]]
    assert read == ["docs/adr/0002-queue.md", "docs/adr/0001-queue.md"]


def test_a_pack_is_done_once_it_has_yielded_and_the_job_goes_on_where_it_stopped(source, project):
    learn(project, "bootstrap")
    with pytest.raises(rsi.Error, match="pack_id"):
        learn(project, "pack_done", id="rules-0000")
    project.call("rsi_knowledge_update", id=passage_with(project, "npm install").id, terms=["add lodash"])
    assert "pack_open guards-0000" in learn(project, "pack_done", id="rules-0000")["message"]
    assert "pack_open guards-0000" in learn(source.project(), "bootstrap")["message"]
    assert "[x] rules-0000" in source.read(".rsi/bootstrap_report.md")


def test_a_finished_job_lists_only_new_rules_the_next_time(source, project):
    for key in opened_packs(project):
        last = learn(project, "pack_done", id=key, reason="nothing")
    assert "No pack is left" in last["message"]
    source.write("AGENTS.md", source.read("AGENTS.md") + "- Keep commits small.\n")
    assert [text_of(pack)[11:] for pack in opened_packs(project).values()] == ["Keep commits small."]


def test_what_the_agent_saves_waits_as_a_run_of_its_own(source, project):
    source.run("bootstrap", "--local-judge")
    learn(project, "bootstrap")
    project.call("rsi_knowledge_add", title="Size", content="CI limits the bundle's size.", pack_id="config-0000")
    project.call("rsi_knowledge_update", id=passage_with(project, "npm install").id, deny_command=["npm install"])
    learn(project, "pack_done", id="guards-0000")
    assert source.json("knowledge", "accept")["processed"] == 2
    assert [memory.type for memory in pending(project)] == ["episode"]


def test_a_job_leaves_at_most_sixty_things_to_review(source, project):
    learn(project, "bootstrap")
    for number in range(60):
        project.call("rsi_knowledge_add", title="", content=f"Fact {number}", pack_id="git-0000")
    with pytest.raises(rsi.Error, match="not saved: 60"):
        project.call("rsi_knowledge_add", title="", content="One more", pack_id="git-0000")


@pytest.mark.parametrize(
    "rule", ['Never call `old_{}` from a "handler".', "禁止在处理函数里直接调用 `old_{}`，请改用新的封装。"]
)
def test_a_large_repository_costs_at_most_25000_tokens_and_what_hosts_lack_comes_first(source, project, rule):
    for name in ("AGENTS.md", "web/AGENTS.md", "CONTRIBUTING.md"):
        source.write(name, "".join(f"- {rule.format(f'{name[0]}{number}')}\n" for number in range(1500)))
    packs = opened_packs(project)
    assert 20_000 < rsi.estimate_tokens(json.dumps(packs, ensure_ascii=False)) < 24_000
    assert packs["rules-0000"]["data"]["title"] == "web/AGENTS.md"
    assert {"guards-0000", "config-0000", "git-0000", "docs-0000"} <= set(packs)


@pytest.mark.parametrize(("name", "pack"), [("AGENTS.md", "rules-0000"), ("CONTRIBUTING.md", "docs-0000")])
def test_a_pack_masks_a_secret_and_not_the_word_after_a_heading_about_secrets(repo, project, name, pack):
    token = "ghp_" + "a1B2c3D4e5" * 4
    repo.write(name, f"## API token\n\nOAuth-2.0-with-PKCE must be used, never {token} or its like.\n")
    listed = text_of(opened_packs(project)[pack])
    assert "API token: OAuth-2.0-with-PKCE must be used, never [REDACTED]" in listed
    assert token not in repo.read(".rsi/state/packs.json")


def test_a_rule_that_comes_too_often_is_listed_first_and_a_broad_trigger_is_named(repo, project):
    repo.write("AGENTS.md", "- Never skip a review.\n- Prefer `isReady` to a flag.\n")
    for number in range(21):
        repo.write(f"src/{number}.ts", "isReady()\n")
        repo.commit()
    rule = passage_with(project, "isReady")
    assert text_of(opened_packs(project)["rules-0000"]).startswith(f"[{rule.id[:8]}]")
    broad = project.call("rsi_knowledge_update", action="triggers", rules=[{"id": rule.id, "paths": ["src/**"]}])
    assert f"{rule.id[:8]} (100%)" in broad["too_broad"]
    narrow = project.call("rsi_knowledge_update", action="triggers", rules=[{"id": rule.id, "on_text": ["flag"]}])
    assert "too_broad" not in narrow
    stored = project.add("", "Await `isReady` first.")
    guessed = project.call("rsi_knowledge_update", action="triggers", rules=[{"id": stored.id, "terms": ["boot"]}])
    assert "too_broad" not in guessed


def test_a_pack_does_not_list_a_rule_that_has_been_edited_since(source, project):
    learn(project, "bootstrap")
    source.write("AGENTS.md", "- Never run `npm install`.\n- Check with `pnpm verify`.\n")
    ban = passage_with(project, "npm install")
    assert text_of(learn(project, "pack_open", id="rules-0000")) == f"[{ban.id[:8]}] Never run `npm install`."


def test_rules_that_share_a_frequent_word_are_all_listed_first(repo, project):
    """Else the job would leave a few of them, which are then no longer too many to come at each edit."""
    shared = [f"Check `isReady` before step {name}." for name in ("one", "two", "three", "four")]
    repo.write("AGENTS.md", "".join(f"- {rule}\n" for rule in ["Never skip a review.", *shared]))
    for number in range(21):
        repo.write(f"src/{number}.ts", "isReady()\n")
        repo.commit()
    listed = text_of(opened_packs(project)["rules-0000"])
    assert max(map(listed.index, shared)) < listed.index("Never skip")
