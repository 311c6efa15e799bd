"""Have a release store to and set up a small repository, and keep that as one JSON file, which `lay_out` unpacks.

As plain files its .gitignore, AGENTS.md and hosts' settings would take effect in this repository.
"""

import json
import os
import shutil
import time
from unittest import mock

from helpers import Repo
from released.running import SCRIPT, host_event, result_of, run

import rsi

HOSTS = ("claude", "codex", "cursor", "qoder", "gemini", "opencode", "pi")
STATES = ("active", "personal", "pending", "archived", "rejected")
TEXTS = {  # for each type, one text for each of the states
    "prohibition": (
        "Never commit a customer's invoice.",
        "不要在周末给我发通知。",
        "Never rename a published event.",
        "禁止使用 jQuery。",
        "Never write a comment.",
    ),
    "convention": (
        "金额一律以分为单位存整数。",
        "Answer me in short sentences.",
        "分支名以需求编号开头。",
        "Target Node 14.",
        "变量名全部用拼音。",
    ),
    "documentation": (
        "The gateway listens on port 4000.",
        "我的测试账号在密码管理器里。",
        "Reports read from the replica.",
        "旧机房在杭州。",
        "The sky is blue today.",
    ),
    "pattern": (
        "外部调用先写发件箱，再异步投递。",
        "Sketch the types before the functions.",
        "批量任务按主键分段处理。",
        "Wrap each handler in a singleton.",
        "所有异常都静默吞掉。",
    ),
    "teaching_case": (
        "A webhook signature needs the raw body.",
        "本机端口被占用时先停掉旧进程。",
        "Alpine lacks a binary for sharp.",
        "证书过期后要手动续签。",
        "Reboot whenever a test fails.",
    ),
    "gene_case": (
        "死锁的原因是加锁顺序不一致。",
        "My laptop needs more heap for webpack.",
        "表情符号要求 utf8mb4 字符集。",
        "Python 2 mangled the accents.",
        "删掉锁文件就能解决一切。",
    ),
    "episode": (
        "The spring outage began with a full disk.",
        "上次演示时投影仪坏了。",
        "We left Heroku because of its cost.",
        "去年试过微前端，后来放弃了。",
        "Somebody brought cake.",
    ),
    "skill": (
        "1. Bump the version\n2. Push the tag",
        "1. 拉取最新代码\n2. 整理今日待办",
        "1. Drain the node\n2. Swap its kernel",
        "1. 登录跳板机\n2. 手工拷贝压缩包",
        "1. Close every ticket\n2. Go home",
    ),
}
AGENTS = """# Working here

- Never set a request timeout above 1.5 seconds; use `deadline()`, as in "api/client.ts".
- Format SQL with sqlfluff.
- 接口错误统一返回 problem+json，重试间隔为 0.5 秒；不要自定义格式。
"""
CONFIG = """# Shared by the team.
retrieval:
  top_n: 6
masking:
  extra_rules:
    - {pattern: 'EMP-\\d+', replacement: "[badge]"}
"""
BY_HAND = """---
# No id: it comes from the path.
title: "Fonts: self-hosted"
owner: {team: design, since: 2021}
---
Serve typefaces from our own origin.
"""


def lay_out(recording, folder):
    """The recorded repository, committed, with the rsi.py under test in place of the release."""
    repo = Repo(folder)
    for name, lines in recording["files"].items():
        repo.write(name, "\n".join(lines))
    shutil.copy(SCRIPT, repo / "rsi.py")
    repo.commit()
    return repo


def describe(folder):
    repo = Repo(folder / "app")
    repo.write(".rsi/config.yaml", CONFIG)
    bootstrap(repo)
    result_of(repo.path, "install", *HOSTS)
    add_every_type_in_every_state(repo)
    named = {**add_special_memories(repo), **add_findings(repo), **add_votes(repo), **add_proposals(repo)}
    named.update(add_dream(repo))
    result_of(repo.path, "sync")
    files = files_of(repo)
    assert str(folder) not in json.dumps(files), "a file names this machine's folder"
    return {"version": rsi.__version__, "time": time.time(), "named": named, **contents_of(repo), "files": files}


def files_of(repo):
    kept = (name for name in repo.files() if name != "rsi.py" and not name.startswith(".rsi/cache/"))
    return {name: repo.read(name).split("\n") for name in sorted(kept)}


def contents_of(repo):
    """What the release itself reads from the store."""
    project = repo.project()
    memories = []
    for memory in project.memories():
        row = {name: getattr(memory, name) for name in ("id", "type", "status", "title", "content", "fields")}
        warnings = project.call("rsi_memory", action="open", id=memory.id)["data"]["warnings"]
        memories.append({**row, "warned": bool(warnings)})
    return {"memories": memories, "listings": listings(project)}


def listings(project):
    """Everything but the memories that the tools list, each row cut down to what identifies it and its state."""
    conflicts = project.call("rsi_conflicts", action="list", status="all")["data"]["conflicts"]
    findings = []
    for status in ("open", "awaiting_edit", "snoozed", "resolved"):
        findings += project.call("rsi_memory_health", action="list", status=status)["findings"]
    packs = project.call("rsi_learn", action="pack_list")["data"]["packs"]
    proposals = project.call("rsi_review", action="list")["proposals"]
    snapshots = project.call("rsi_review", action="snapshot_list")["snapshots"]
    notices = project.call("rsi_knowledge_review", action="list")["notices"]
    return {
        "conflicts": columns(conflicts, "id", "status", "item_id", "peer_id", "resolution_note"),
        "findings": columns(findings, "id", "status", "kind", "memory_id"),
        "packs": columns(packs, "id", "status", "source_count"),
        "proposals": columns(proposals, "id", "status", "slot", "target_ref", "payload"),
        "snapshots": columns(snapshots, "version", "created_at"),
        "notices": [notice for notice in notices if "Sort the imports" in notice],
    }


def columns(rows, *names):
    return [{name: row[name] for name in names} for row in rows]


def bootstrap(repo):
    repo.write("AGENTS.md", AGENTS)
    repo.write("CONTRIBUTING.md", "You must run `make lint` before a commit.\n")
    repo.write("package.json", '{"scripts": {"test": "vitest run"}}\n')
    repo.write("pnpm-lock.yaml", "lockfileVersion: 9\n")
    repo.write("docs/ops.md", "# Logs\n\nLogs are kept for 2.5 weeks: see *retention*, in v1.2's notes.\n")
    repo.commit()
    result_of(repo.path, "bootstrap", "--local-judge")
    result_of(repo.path, "knowledge", "accept")
    result_of(repo.path, "bootstrap", "--host-judge")
    project = repo.project()
    done, skipped, *_ = project.call("rsi_learn", action="pack_list")["data"]["pending_ids"]
    project.call("rsi_knowledge_add", title="Dialect", content="Our SQL dialect is Postgres.", pack_id=done)
    project.call("rsi_learn", action="pack_done", id=done)
    project.call("rsi_learn", action="pack_done", id=skipped, status="skipped", reason="Nothing lasting.")


def add_every_type_in_every_state(repo):
    for kind, texts in TEXTS.items():
        for state, text in zip(STATES, texts, strict=True):
            title = f"{state}-routine" if kind == "skill" else ""
            add_in_state(repo, state, kind, title, text)
    repo.write(".rsi/memory/skills/active-routine/scripts/tag.sh", '#!/bin/sh\ngit tag "$1"\n')


def add_in_state(repo, state, kind, title, text):
    if state in ("pending", "rejected"):
        with mock.patch.dict(os.environ, RSI_REVIEW="all"):
            identity = repo.project().call("rsi_knowledge_add", title=title, content=text, content_type=kind)["id"]
    else:
        identity = repo.project().add(title, text, kind, personal=state == "personal" or None).id
    if state == "archived":
        result_of(repo.path, "knowledge", "delete", identity)
    if state == "rejected":
        result_of(repo.path, "review", "reject", identity)


def add_special_memories(repo):
    project = repo.project()
    project.add("No npm", "Never use npm: it writes a second lock file.", "prohibition", deny_command=["npm install"])
    project.add("生成的代码", "不要手改生成的客户端。", "prohibition", deny_path=["generated/**"])
    project.add("Logger", "Printing loses the request id.", "prohibition", deny_text=["console.log"], paths=["src/**"])
    project.add("Retention", "Logs are kept for 2.5 weeks.", "documentation", source="docs/ops.md")
    repo.write(".rsi/memory/conventions/fonts.md", BY_HAND)
    old = project.add("Jenkins", "Jenkins runs the nightly build.", "documentation")
    cited = project.add("Runners", "The runners have eight cores.", "documentation", domain="ops/ci")
    project.add(
        'yes: "007" # not a comment',
        "Buildkite runs the pipelines now.\n\n---\n\n    indented: true",
        "documentation",
        supersedes=[old.id],
        refs=[cited.id],
        terms=["continuous integration", '"red build"', "流水线"],
        tags=["ci", "1.0", "no"],
        domain="ops/ci",
        trigger_condition="a pipeline changes",
        expiry_condition="we move again",
    )
    lesson = {"error_signature": "EADDRINUSE", "wrong_action": "started it twice", "correct_fix": "reuse the server"}
    traced = project.call("rsi_learn", action="teach_record", lesson=lesson)["data"]["id"]
    alone = project.call("rsi_knowledge_add", title="", content="Sort the imports.", content_type="convention")["id"]
    project.call("rsi_knowledge_review", action="approve", id=alone)  # an agent's own decision leaves a notice
    said = host_event("UserPromptSubmit", repo.path, prompt="remember: every screenshot goes in assets/shots")
    run(repo.path, ["hook", "--host", "claude"], said)
    return {"traced": traced}


def add_findings(repo):
    project = repo.project()
    project.add("", "Indent with tabs.")
    project.add("", "Never indent with tabs.", "prohibition")
    settled = project.add("", "Pin Terraform to 1.5, exactly.")
    project.add("", "Never pin Terraform to 1.5, exactly.", "prohibition")
    project.call("rsi_conflicts", action="scan")
    for row in project.call("rsi_conflicts", action="list")["data"]["conflicts"]:
        if settled.id in (row["item_id"], row["peer_id"]):
            result_of(repo.path, "conflicts", "resolve", row["id"], "coexist", "--note", "Two modules.")
    cited = repo.write("src/auth.py", "")
    project.add("Sessions", "Sessions are checked in src/auth.py.", "documentation")
    cited.unlink()
    project.call("rsi_memory_health", action="scan")
    return {"settled": settled.id}


def add_votes(repo):
    """Two memories that match "canary builds" equally well, and a vote for one."""
    project = repo.project()
    passed_over = project.add("Canary", "Canary builds go to the blue cluster.", "documentation")
    voted = project.add("Canary", "Canary builds go to the green cluster.", "documentation")
    answered = project.recall("canary builds").feedback_token
    project.call("rsi_feedback", feedback_token=answered, action="accepted", ids=[voted.id])
    unanswered = project.recall("which port does the gateway listen on").feedback_token
    return {"voted": voted.id, "passed_over": passed_over.id, "feedback_token": unanswered}


def add_proposals(repo):
    def propose(*words):
        return result_of(repo.path, "harness", "propose", *words, "--reason", "A trial.")["proposal_id"]

    undone = propose("strategy", "top_n", "8")
    synonym = propose("intent_rule", "synonyms.zorp", '["gateway"]')
    budget = propose("strategy", "token_budget", "3000")
    template = propose("prompt_template", "text", "House rules:\n{memories}")
    result_of(repo.path, "harness", "approve", undone)
    result_of(repo.path, "harness", "rollback", undone)
    for identity in (synonym, budget, template):
        result_of(repo.path, "harness", "approve", identity)
    return {"active_proposal": template, "waiting_proposal": propose("intent_rule", "synonyms.blip", '["gateway"]')}


def add_dream(repo):
    project = repo.project()
    twins = [project.add("Helm", "Deploy every service with helm.").id for _ in range(2)]
    project.dream()
    return {"twins": twins}
