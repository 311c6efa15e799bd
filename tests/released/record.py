"""Have a release write a small repository with all that users store, and keep it as one JSON file.

    git show COMMIT:rsi.py > /tmp/release.py
    python tests/released/record.py /tmp/release.py tests/released/store-COMMIT.json

upgrading/test_released_stores.py holds every later rsi.py to each recording, so one is never edited or made again.
As plain files, its .gitignore, AGENTS.md and hosts' settings would take effect in this repository.
"""

import json
import os
import re
import shutil
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

HOSTS = ("claude", "codex", "copilot", "cursor", "gemini", "opencode", "pi", "qoder", "qwen")
STATES = ("active", "personal", "pending", "archived", "rejected")
TEXTS = {  # for each type, one text for each of the states
    "prohibition": "Never mail an invoice.|周末不要通知我。|Never rename an event.|禁止使用 jQuery。|Never comment.",
    "convention": "金额以分为单位。|Answer briefly.|分支名带编号。|Target Node 14.|变量名用拼音。",
    "documentation": "The gateway listens on port 4000.|我的账号是 qa7。|Reports read the replica.|旧机房在杭州。|It rains.",
    "pattern": "先写发件箱再投递。|Sketch the types first.|批量任务分段处理。|Wrap it in a singleton.|异常静默吞掉。",
    "teaching_case": "A signature needs the raw body.|先停掉旧进程。|Alpine lacks sharp.|证书要续签。|Reboot it.",
    "gene_case": "死锁源于加锁顺序。|Webpack needs more heap.|表情需要 utf8mb4。|Python 2 mangled accents.|删锁文件即可。",
    "episode": "The outage began with a full disk.|演示时投影仪坏了。|We left Heroku.|试过微前端。|Somebody brought cake.",
    "skill": "1. Bump it\n2. Tag it|1. 拉取代码\n2. 整理待办|1. Drain the node|1. 登录跳板机|1. Close every ticket",
}
FILES = {
    "AGENTS.md": "# Working here\n\n- Never run `terraform destroy`; open a ticket.\n- Follow [the guide](docs/style.md).\n",
    "docs/style.md": "# Style\n\n- Always give a sleep some jitter.\n- 接口错误统一返回 problem+json。\n",
    ".rsi/config.yaml": "# Shared by the team.\nmasking:\n  extra_rules:\n    - {pattern: 'EMP-\\d+', replacement: \"[badge]\"}\n",
    ".rsi/memory/conventions/fonts.md": (
        '---\n# No id: it comes from the path.\ntitle: "Fonts: self-hosted"\nowner: {team: design, since: 2021}\n---\n'
        "Serve typefaces from our own origin.\n"
    ),
}


def add_every_type_in_every_state(repo):
    project = repo.project()
    for kind, texts in TEXTS.items():
        for state, text in zip(STATES, texts.split("|"), strict=True):
            title = f"{state}-routine" if kind == "skill" else ""
            if state in ("pending", "rejected"):
                with mock.patch.dict(os.environ, RSI_REVIEW="all"):
                    identity = repo.project().call("rsi_knowledge_add", title=title, content=text, content_type=kind)[
                        "id"
                    ]
            else:
                identity = project.add(title, text, kind, personal=state == "personal" or None).id
            if state == "archived":
                repo.run("knowledge", "delete", identity)
            if state == "rejected":
                repo.run("review", "reject", identity)
    repo.write(".rsi/memory/skills/active-routine/scripts/tag.sh", '#!/bin/sh\ngit tag "$1"\n')


def add_every_field(project):
    project.add("No npm", "Never use npm.", "prohibition", deny_command=["npm install"], must_pass="pnpm install")
    project.add("生成的代码", "不要手改生成的客户端。", "prohibition", deny_path=["generated/**"])
    project.add("Logger", "Printing loses the request id.", "prohibition", deny_text=["console.log"], paths=["src/**"])
    project.add(
        "Pushing", "Push only when asked.", "prohibition", deny_command=["git push"], branches=["main"], ask=True
    )
    project.add("Stubs", "Leave no stub.", deny_regex=["TODO|XXX"], when="stub", unless="ticket", agents_only=True)
    project.add("Check", "Check the library.", paths=["lib/**"], require_command=["make check"], before=["git commit"])
    project.add("Schema", "A schema change needs a migration.", paths=["schema.sql"], require_change=["migrations/*"])
    project.add("Dates", "Dates use dayjs.", always=True, on_text=["new Date("], on_command=["date"], roles=["web"])
    old = project.add("Jenkins", "Jenkins runs the nightly build.", "documentation")
    cited = project.add("Errors", "Errors are problem+json.", "documentation", source="docs/style.md")
    project.add(
        'yes: "007" # not a comment',
        "Buildkite runs the pipelines now.\n\n---\n\n    indented: true",
        "documentation",
        supersedes=[old.id],
        refs=[cited.id],
        terms=["continuous integration", '"red build"', "流水线"],
        tags=["ci", "1.0", "no"],
        domain="ops/ci",
    )
    lesson = {"error_signature": "EADDRINUSE", "wrong_action": "started it twice", "correct_fix": "reuse the server"}
    return {"traced": project.call("rsi_learn", action="teach_record", lesson=lesson)["data"]["id"]}


def with_text(project, text):
    (memory,) = [memory for memory in project.memories() if text in memory.content]
    return memory.id


def add_to_passages(repo, project):
    repo.run("knowledge", "update", with_text(project, "jitter"), "--on-text", "time.sleep", "--terms", "quux")
    repo.run("knowledge", "update", with_text(project, "terraform destroy"), "--deny-command", "terraform destroy")


def add_from_a_conversation(repo, project):
    """A personal rule with a guard that waits for it, and a request that needs a person."""
    said = "No, never use yarn here. We install with pnpm."
    repo.hook("claude", "UserPromptSubmit", prompt=said)
    rule = {"title": "", "content": "Never use yarn; install with pnpm.", "content_type": "prohibition", "said": said}
    saved = project.call("rsi_knowledge_add", **rule, guard={"deny_command": ["yarn add"]})
    repo.hook("claude", "UserPromptSubmit", prompt="remember: every screenshot goes in assets/shots")
    delete = json.dumps({"id": with_text(project, "Never use npm.")})
    request = re.search(r"approve: (\w+)", repo.run("call", "rsi_knowledge_delete", delete, code=1).stdout)[1]
    return {"said": saved["id"], "guard_candidate": saved["guard"]["id"], "waiting_request": request}


def add_conflicts(repo, project):
    project.add("", "Indent with tabs.")
    project.add("", "Never indent with tabs.", "prohibition")
    settled = project.add("", "Squash merged branches.")
    project.add("", "Never squash merged branches.", "prohibition")
    project.call("rsi_conflicts", action="scan")
    rows = project.call("rsi_conflicts", action="list")["data"]["conflicts"]
    (conflict,) = [row["id"] for row in rows if settled.id in (row["item_id"], row["peer_id"])]
    repo.run("conflicts", "resolve", conflict, "coexist", "--note", "Two remotes.")
    return {"settled": settled.id}


def add_votes(project):
    """Two memories that match "canary builds" equally well, and a vote for one."""
    passed_over = project.add("Canary", "Canary builds go to the blue cluster.", "documentation")
    voted = project.add("Canary", "Canary builds go to the green cluster.", "documentation")
    answered = project.recall("canary builds").feedback_token
    project.call("rsi_feedback", feedback_token=answered, action="accepted", ids=[voted.id])
    unanswered = project.recall("which port does the gateway listen on").feedback_token
    return {"voted": voted.id, "passed_over": passed_over.id, "feedback_token": unanswered}


def add_proposals(repo, project):
    def propose(*words):
        return repo.json("harness", "propose", *words, "--reason", "A trial.")["proposal_id"]

    undone = propose("strategy", "token_budget", "3000")
    repo.run("harness", "approve", undone)
    repo.run("harness", "rollback", undone)
    for words in (
        ("strategy", "top_n", "2"),
        ("intent_rule", "synonyms.zorp", '["gateway"]'),
        ("knowledge", with_text(project, "full disk"), '{"terms": ["frobnicate"]}'),
        ("skill", with_text(project, "Bump it"), '{"content": "1. Bump it\\n2. Tag it\\n3. Announce it"}'),
        ("prompt_template", "text", "House rules:\n{memories}"),
    ):
        applied = propose(*words)
        repo.run("harness", "approve", applied)
    return {"active_proposal": applied, "waiting_proposal": propose("intent_rule", "synonyms.blip", '["gateway"]')}


def describe(repo):
    for name, text in FILES.items():
        repo.write(name, text)
    repo.commit()
    repo.run("install", *HOSTS)
    project = repo.project()
    add_every_type_in_every_state(repo)
    add_to_passages(repo, project)
    named = add_every_field(project) | add_from_a_conversation(repo, project) | add_conflicts(repo, project)
    named |= add_votes(project) | add_proposals(repo, project)
    repo.run("sync")
    parts = ("id", "type", "status", "title", "content", "fields")
    stored = [memory for memory in project.memories() if memory.path.startswith("memory/")]
    in_git = [path for path in (repo / ".git/rsi").rglob("*") if path.is_file()] + [repo / ".git/info/exclude"]
    names = [*repo.files(), *(path.relative_to(repo.path).as_posix() for path in in_git)]
    kept = sorted(name for name in names if name != "rsi.py" and not name.startswith(".rsi/cache/"))
    return {
        "time": time.time(),
        "named": named,
        "memories": [{part: getattr(memory, part) for part in parts} for memory in stored],
        "files": {name: repo.read(name).split("\n") for name in kept},
    }


def laid_out(recording):
    """JSON with one line for each memory and each file."""

    def line(value):
        return json.dumps(value, ensure_ascii=False, separators=(",", ":"))

    memories = ",\n".join(map(line, recording["memories"]))
    files = ",\n".join(f"{line(name)}:{line(lines)}" for name, lines in recording["files"].items())
    head = f'"time":{recording["time"]},\n"named":{line(recording["named"])}'
    return f'{{{head},\n"memories":[\n{memories}\n],\n"files":{{\n{files}\n}}}}\n'


def main(release, target):
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary).resolve()
        (folder / "home").mkdir()
        shutil.copy(release, folder / "rsi.py")
        sys.path[:0] = [str(folder), str(Path(__file__).resolve().parent.parent)]
        from doors import Repo  # only now, so that its `import rsi` gives the release

        account = {"HOME": str(folder / "home"), "PATH": os.environ["PATH"], "LANG": "C.UTF-8"}
        with mock.patch.dict(os.environ, account, clear=True):
            text = laid_out(describe(Repo(folder / "app")))
    assert folder.name not in text, "a file names this machine's folder"
    Path(target).write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
