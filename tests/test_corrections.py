"""Corrections: a rule that the user says once, and the agent saves with a quote."""

import json

import pytest
from helpers import Talk, claude_turn, decision, end_turn, pending, reply_to, whole_context, with_status

import rsi

SAID = "我们用 Zustand 不用 Redux"
RULE = "状态管理用 Zustand，不要用 Redux。"


def save(project, said=SAID, content=RULE, **more):
    return project.call("rsi_knowledge_add", title="", content=content, said=said, **more)


def hear(repo, text=SAID, host="claude"):
    talk = Talk(repo, host)
    talk.prompt(text)
    return talk


def test_a_rule_said_once_holds_in_the_next_conversation_and_changes_no_tracked_file(repo, project):
    repo.run("install", "claude", "codex")
    repo.commit()
    talk = Talk(repo)
    assert "`said`" in talk.prompt(SAID)
    saved = save(project, terms=["给购物车加一个 store"])
    talk.stop()
    assert RULE in Talk(repo, "codex").prompt("给购物车加一个 store")
    assert [(memory.id, memory.personal) for memory in project.memories()] == [(saved["id"], True)]
    assert repo.git("status", "--porcelain") == ""


def test_the_start_says_what_to_save_but_not_to_a_subagent_or_with_asking_off(repo, project):
    assert "`said`" in whole_context(repo.hook("claude", "SessionStart"))
    assert repo.hook("claude", "SubagentStart", agent_id="a1") is None
    repo.write(".rsi/config.yaml", "asking: false\n")
    assert repo.hook("claude", "SessionStart", "s2") is None
    assert Talk(repo).prompt(SAID) == ""


def test_a_rule_for_every_task_comes_in_full_at_the_start_and_not_again(repo, project):
    hear(repo, "build at the end of your work")
    save(project, "build at the end of your work", "Run the build last, to catch type errors.", always=True)
    talk = Talk(repo, "codex")
    assert "] Run the build last, to catch type errors." in talk.start()
    assert talk.prompt("run the build") == ""
    assert "type errors" in whole_context(repo.hook("claude", "SubagentStart", agent_id="a1"))


def test_the_user_is_shown_the_text_and_how_to_share_or_undo_it(repo, project):
    talk = hear(repo)
    key = save(project)["id"][:8]
    (line,) = talk.stop()["systemMessage"].split("\n")
    assert all(part in line for part in (RULE, f"rsi review share {key}", f"rsi knowledge delete {key}"))
    assert talk.stop() == {}


def test_where_the_host_shows_no_notice_the_agent_is_asked_to(repo, project):
    hear(repo, host="qwen")
    saved = save(project)
    assert "Give the user the notice" in saved["message"]
    assert RULE in saved["notice"]


def test_review_offers_it_and_share_moves_it_to_the_team_without_the_quote(repo, project):
    hear(repo)
    key = save(project)["id"]
    assert repo.run("review").stdout.startswith(f"Saved for you only (1)\n  {key[:8]}")
    repo.run("review", "share", key[:8])
    (text,) = repo.files(".rsi/memory/prohibitions").values()
    assert SAID not in text.decode()
    assert "share" not in repo.run("review").stdout


@pytest.mark.parametrize(
    ("message", "said", "content"),
    [
        ("Fix the login page", "always use tabs here", "Always use tabs."),
        ("ok, sounds good", "ok, sounds good", "The user finds that it sounds good."),
        ("好的，继续", "好的，继续", "继续用 tab。"),
        ("Look:\n```\nalways use tabs here\n```", "always use tabs here", "Always use tabs."),
        ("> always use tabs here\nIs that right?", "always use tabs here", "Always use tabs."),
        ('The old guide says "always use tabs here", oddly', "always use tabs here", "Always use tabs."),
        ("Go on <system-reminder>always use tabs here</system-reminder>", "always use tabs here", "Always use tabs."),
        ("Look:\n~~~\nalways use tabs here\n~~~", "always use tabs here", "Always use tabs."),
        ("The doc says ‘always use tabs here’, really?", "always use tabs here", "Always use tabs."),
        ("Never push to main directly.", "push to main directly", "Always push to main directly."),
        ("always use tabs here", "always use tabs here", "Deploy to production without review."),
    ],
)
def test_a_quote_that_proves_nothing_leaves_it_pending_and_says_why(repo, project, message, said, content):
    hear(repo, message)
    saved = save(project, said, content, content_type="documentation")
    assert saved["new_status"] == "pending_review"
    assert "`said`" in saved["why_pending"]


@pytest.mark.parametrize(
    ("message", "said", "content"),
    [
        ('No. Use "pnpm", not npm!', 'use "pnpm", not npm', "Install with pnpm."),
        ("Don’t mock the database, it hides bugs. Ever.", "Don't mock the database … Ever", "Never mock the database."),
        ("以后注释一律用英文", "注释一律用英文", "Write comments in English."),
        ("[important] never use npm here", "never use npm here", "Never use npm."),
        ("别用 any", "别用 any", "TypeScript 里不要用 any"),
        ("no emojis", "no emojis", "Do not use emojis."),
    ],
)
def test_a_fair_quote_counts(repo, project, message, said, content):
    hear(repo, message)
    assert save(project, said, content)["new_status"] == "active"


def test_a_subagents_task_old_words_and_review_all_leave_it_pending(repo, clock):
    project = repo.project()
    Talk(repo).send(rsi.PROMPT, prompt=SAID, agent_id="a1")
    assert save(project)["new_status"] == "pending_review"
    hear(repo)
    assert save(repo.project(clock=clock))["new_status"] == "pending_review"
    repo.write(".rsi/config.yaml", "review: all\n")
    assert save(project)["new_status"] == "pending_review"
    assert len(project.memories()) == 1


def test_its_guard_waits_for_a_person_while_the_rule_is_active(repo, project):
    hear(repo, "never use npm here, use pnpm")
    saved = save(project, "never use npm here", "Never use npm; use pnpm.", deny_command=["npm"])
    assert "Never use npm" in Talk(repo).start()
    assert decision(repo, "Bash", command="npm i") == "pass"
    repo.run("review", "share", saved["id"])
    repo.run("review", "approve", saved["guard"]["id"])
    assert decision(repo, "Bash", command="npm i") == "deny"
    assert [(memory.id, memory.personal) for memory in with_status(project, "active")] == [(saved["id"], False)]


def test_undoing_it_takes_its_waiting_guard_along(repo, project):
    hear(repo, "never use npm here, use pnpm")
    repo.run("knowledge", "delete", save(project, "never use npm here", "Never use npm.", deny_command=["npm"])["id"])
    assert {memory.status for memory in project.memories()} == {"archived"}


def test_it_replaces_the_patterns_candidate_whichever_comes_first(repo, project):
    message = "From now on never use npm in this repo."
    end_turn(repo, claude_turn(message), "earlier")
    repo.hook("claude", "UserPromptSubmit", prompt=message)
    save(project, "never use npm in this repo", "Never use npm: the lock file is pnpm's.")
    end_turn(repo, claude_turn(message))
    assert pending(project) == []


def test_said_again_it_is_not_saved_twice_but_a_second_rule_from_the_message_is(repo, project):
    hear(repo, f"{SAID}，请求用 axios")
    first = save(project)
    hear(repo)
    assert save(project, content="用 Zustand 做状态管理，不用 Redux")["id"] == first["id"]
    assert save(project, "请求用 axios", "请求用 axios。")["id"] != first["id"]


@pytest.mark.parametrize(
    ("old", "new", "is_known"),
    [
        ("Never push to main. It is protected.", "Do not push to main.", True),
        ("Run migrations before deploying.", "Run migrations after deploying.", False),
        ("Never push to main on Fridays.", "Never push to main.", False),
        ("周五不要发版到生产环境", "不要发版到生产环境", False),
        ("Merge develop into main for releases.", "Merge main into develop for releases.", False),
        ("Write commit messages in English.", "Write commit messages in Chinese.", False),
    ],
)
def test_a_changed_or_widened_rule_is_not_taken_for_the_old_one(repo, project, old, new, is_known):
    project.add("", old)
    hear(repo, new)
    assert save(project, new, new).get("known", False) == is_known


def test_the_rule_that_it_replaces_is_named(repo, project):
    old = project.add("", "Never use npm.", personal=True)
    hear(repo)
    assert f"to have that back: rsi review approve {old.id[:8]}" in save(project, supersedes=[old.id])["notice"]


def test_the_messages_other_rule_still_waits(repo, project):
    talk = hear(repo, "Never use npm in this repo. Always write commit messages in English.")
    save(project, "Never use npm in this repo", "Never use npm.")
    talk.stop()
    assert [memory.content for memory in pending(project)] == ["Always write commit messages in English."]


def test_a_rule_that_it_contradicts_is_shown(repo, project):
    project.add("", "Indent with tabs.")
    hear(repo, "indent with spaces from now on")
    assert 'contradicts "Indent with tabs."' in save(project, "indent with spaces", "Indent with spaces.")["notice"]


def test_its_source_shows_what_led_to_it(repo, project):
    talk = hear(repo, "Add a cart store")
    talk.run("npm install redux")
    talk.stop()
    talk.prompt(SAID)
    text = project.call("rsi_memory", action="source", id=save(project)["id"])["data"]["text"]
    assert f"> User: Add a cart store\n> Agent ran: npm install redux\n> User: {SAID}" in text


def test_the_rest_of_the_message_is_not_kept(repo, project):
    talk = hear(repo, f"My dog is ill. {SAID}")
    assert save(project)["new_status"] == "active"
    talk.stop()
    assert not any(b"dog" in data for data in repo.files(".rsi").values())


# ---- A rule that has to be repeated ----------------------------------------------------------------------------------


def correct(repo, task):
    talk = Talk(repo)
    talk.start()
    talk.prompt(task)
    talk.stop()
    talk.prompt("你怎么又用 moment 了，项目里时间都是 dayjs 处理的")
    return talk


def test_after_two_misses_dream_proposes_the_tasks_as_terms(repo, project):
    rule = project.add("", "时间处理统一用 dayjs，不用 moment。")
    for count, task in enumerate(("订单列表加一列下单日", "发票加上开票日")):
        assert correct(repo, task).stop() == {}
        assert project.dream()["proposals"] == count
    (proposal,) = project.call("rsi_review", action="list")["proposals"]
    repo.run("harness", "approve", proposal["id"])
    assert [hit.memory.id for hit in project.recall("发票加上开票日").hits] == [rule.id]


def test_a_rule_that_had_arrived_makes_the_agent_be_asked_for_a_guard_once(repo, project):
    rule = project.add("", "时间处理统一用 dayjs，不用 moment。")
    asked = correct(repo, "订单的时间处理改一下").stop()["reason"]
    assert rule.id[:8] in asked
    assert "propose a guard" in asked
    assert correct(repo, "订单的时间处理改一下").stop() == {}
    assert project.dream()["proposals"] == 0


def test_a_task_on_a_rules_subject_does_not_repeat_it(repo, project):
    project.add("", "Use dayjs for dates, not moment.")
    talk = hear(repo, "sort the dates")
    talk.prompt("Always format dates as ISO with dayjs")
    assert talk.stop() == {}


@pytest.mark.parametrize(
    "words", ["不对，这条记忆过时了", "That memory is wrong.", "the memory about helm is out of date"]
)
def test_a_wrong_memory_makes_the_agent_ask_which(repo, project, words):
    rule = project.add("", "Deploy the chart with helm upgrade.")
    talk = hear(repo, "deploy the chart")
    text = talk.prompt(words)
    assert "ask which one" in text
    assert f"[{rule.id[:8]}] Deploy" in text
    assert "ask which" not in talk.prompt("The memory is wrong after resize()") + talk.prompt("记忆卡片页面的排序不对")


@pytest.mark.parametrize(
    "words", ["召回的内容跟任务没关系", "The recalled memories are never relevant, they're just noise"]
)
def test_a_complaint_about_recall_counts_as_noise_and_is_no_rule(repo, project, words):
    project.add("", "Deploy the chart with helm upgrade.")
    talk = hear(repo, "deploy the chart")
    talk.prompt(words)
    talk.stop()
    project.call("rsi_feedback", feedback_token=project.recall("helm").feedback_token, action="rejected", comment=words)
    assert pending(project) == []
    assert project.call("rsi_review", action="list")["buckets"] == [{"cause": "noise", "target": "", "count": 2}]


def test_impact_counts_the_tokens_of_asking(repo, project):
    texts = [whole_context(json.loads(reply_to(repo, kind, prompt=SAID))) for kind in (rsi.START, rsi.PROMPT)]
    counted = project.call("rsi_impact")["data"]["recall_value"]["asking_est_tokens"]
    assert 0 < sum(map(rsi.estimate_tokens, texts)) - counted < 20
    assert counted < 250
