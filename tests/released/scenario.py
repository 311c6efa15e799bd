"""A tour of every command and of every action of every tool. record.py notes what a release answers; a test replays it.

A step is known by its chapter and its call, so add steps freely but do not reword one: the recording would lose it.
Keep to inputs whose right answer is beyond doubt, because a later release may correct a wrong one.
"""

import json
import shlex
from collections import Counter

from helpers import Client, tool_result
from released.running import HOST_WORDS, PROCESS, command_event, prompt_event, run

MODERN = {"io.modelcontextprotocol/protocolVersion": "2026-07-28"}
WITH_DIALOGS = {**MODERN, "io.modelcontextprotocol/clientCapabilities": {"elicitation": {}}}
TRIAL = {"baseline": {"tokens": 900, "tasks": 3}, "treatment": {"tokens": 600, "tasks": 3}}
OPEN_ENDED = {"why", "properties"}  # objects whose keys are data: the words of a query, the arguments of a tool
JSON_TYPES = {dict: "object", list: "array", str: "string", int: "number", float: "number", bool: "boolean"}


def key_paths(value, path="$"):
    """Each place in a JSON value with its type, as ("$.items[].id", "string")."""
    yield path, JSON_TYPES.get(type(value), "null")
    if isinstance(value, list):
        for item in value:
            yield from key_paths(item, f"{path}[]")
    elif isinstance(value, dict) and path.rpartition(".")[2] not in OPEN_ENDED:
        for key, item in value.items():
            yield from key_paths(item, f"{path}.{key}")


def verdict_of(result):
    """The values by which a program tells success from failure, and one failure from another."""
    if not isinstance(result, dict):
        return {}
    if result.get("status") == "error":
        return {"status": "error", "code": result.get("code")}
    if result.get("status") == "success":
        return {"status": "success"}
    return {}


class Session:
    """A repository with a running server. Each step goes to `observe(name, outcome, result)` as it happens."""

    def __init__(self, repo, client, observe):
        self.repo = repo
        self.client = client
        self.observe = observe
        self.uses = Counter()

    def step(self, name, result, **outcome):
        self.uses[name] += 1
        if self.uses[name] > 1:
            name = f"{name} #{self.uses[name]}"
        self.observe(name, {**outcome, **verdict_of(result)}, result)
        return result

    def command(self, line, *values, stdin=""):
        """Each {} in the line stands for one of the values, such as an id, which differs from run to run."""
        rest = iter(values)
        words = [next(rest) if word == "{}" else word for word in shlex.split(line)]
        done = run(self.repo.path, words, stdin)
        name = f"rsi {line}".strip()
        try:
            result = json.loads(done.stdout)
        except ValueError:
            if done.stdout.strip() and done.returncode == 0:
                return self.step(name, None, exit=0, prints=True)
            return self.step(name, None, exit=done.returncode)
        return self.step(name, result, exit=done.returncode, prints=True)

    def tool(self, tool, /, **arguments):
        return self.step(call_name(tool, arguments), self.client.call(tool, **arguments))

    def confirmed_tool(self, tool, /, **arguments):
        """A call that opens a dialog, in which the user says yes."""
        call = {"name": tool, "arguments": arguments, "_meta": WITH_DIALOGS}
        asked = self.client.request("tools/call", **call)["result"]
        answers = {key: {"action": "accept", "content": {"approve": True}} for key in asked["inputRequests"]}
        reply = self.client.request("tools/call", **call, requestState=asked["requestState"], inputResponses=answers)
        return self.step(f"{call_name(tool, arguments)} confirmed", tool_result(reply))

    def request(self, method, /, **params):
        reply = self.client.request(method, **params)
        name = " ".join(["mcp", method, *params])
        if "error" in reply:
            return self.step(name, reply, error=reply["error"]["code"])
        return self.step(name, reply)

    def add(self, title, content, kind="convention", **fields):
        return self.repo.project().add(title, content, kind, **fields).id

    def candidate(self, content):
        return self.client.call("rsi_knowledge_add", title="", content=content, content_type="convention")["id"]

    def proposal(self, target, after):
        change = {"slot": "strategy", "target": target, "after": after, "reason": "A trial."}
        return self.client.call("rsi_review", action="propose", **change)["proposal_id"]

    def token(self, task):
        return self.repo.project().recall(task).feedback_token


def call_name(tool, arguments):
    return " ".join([tool, *(f"action={value}" if key == "action" else key for key, value in arguments.items())])


def play(chapter, repo, observe):
    with start_server(repo) as client:
        CHAPTERS[chapter](Session(repo, client, observe))


def start_server(repo):
    client = Client(repo.path, command=[*PROCESS, "serve"])
    client.initialize()
    return client


def protocol(session):
    session.request("initialize", protocolVersion="2025-11-25", capabilities={})
    session.request("server/discover")
    session.request("ping")
    session.request("tools/list")
    session.request("tools/list", _meta=MODERN)
    session.request("prompts/list")
    session.request("prompts/get", name="learn")
    session.request("tools/call", name="rsi_recall", arguments={"task": "deploy"})
    session.request("tools/call", name="no_such_tool")
    session.request("no/such/method")
    session.command("serve", stdin='{"jsonrpc": "2.0", "id": 1, "method": "ping"}\n')


def wrong_usage(session):
    session.command("--version")
    session.command("-V")
    session.command("--help")
    session.command("-h")
    session.command("help")
    session.command("")
    session.command("no-such-command")
    session.command("recall")
    session.command("recall deploy --lang tlh")
    session.command("recall deploy --top-k")
    session.command("recall deploy --project-root no-such-folder")
    session.command("knowledge add --title Empty --json")
    session.command("knowledge add --content Text --type no-such-type")
    session.command("install no-such-host")
    session.command("bootstrap --host-judge --local-judge")
    session.command("learn history")
    session.command("wipe")
    session.command("call rsi_recall []")


def failures(session):
    session.command("doctor --json")
    session.command("memory open ffffffff")
    session.command("memory open ffffffff --json")
    session.command("knowledge add --file no-such-file.md")
    session.command("knowledge accept --json")
    session.command("harness show ffffffff --json")
    session.command("import no-such-folder")
    session.command("call no_such_tool")
    session.command("""call rsi_knowledge_delete '{"id": "ffffffff"}'""")
    session.tool("rsi_recall")
    session.tool("rsi_stats", period="century")
    session.tool("rsi_feedback", feedback_token="unknown", action="accepted")
    guard = session.add("No npm", "Never use npm.", "prohibition", deny_command=["npm"])
    session.tool("rsi_knowledge_delete", id=guard)
    session.tool("rsi_knowledge_review", action="approve", id=guard)
    session.command("statusline --no-such-flag", stdin="not JSON")
    session.command("hook --host claude", stdin="not JSON")
    session.command("hook --host no-such-host", stdin="{ }")


def recalling(session):
    session.repo.write("docs/ops.md", "Helm charts are linted before a deploy.\n")
    old = session.add("Kubectl", "Apply the manifests with kubectl.", domain="ops/deploy")
    rule = session.add("Helm", "Deploy with helm.", domain="ops/deploy", tags=["ops"], roles=["dev"], refs=[old])
    session.add("No Friday deploys", "Never run helm on a Friday.", "prohibition", domain="ops")
    cited = session.add("Linting", "Helm charts are linted before a deploy.", "documentation", source="docs/ops.md")
    session.add("Helm lock", "A stuck helm release needs a rollback.", "teaching_case", domain="ops")
    session.add("Helm timeout", "Raise the helm timeout for big images.", "gene_case", domain="ops")
    session.add("Helm outage", "A helm upgrade once dropped the ingress.", "episode", domain="ops")
    session.add("helm-release", "1. Run helm upgrade", "skill", description="Release with helm")
    session.add("Zebra", "Feed the zebra.", trigger_condition="at noon", expiry_condition="it leaves")
    session.tool("rsi_recall", task="helm", role="dev", top_k=10, token_budget=5000)
    session.tool("rsi_recall", task="feed the zebra", explain=True)
    session.tool("rsi_recall", task="quantum chromodynamics")
    session.tool("rsi_knowledge_search", query="deploy with helm", role="dev", top_k=3)
    session.tool("rsi_explore")
    session.tool("rsi_explore", path="ops", depth=2, limit=10)
    session.tool("rsi_explore", path="nowhere")
    session.tool("rsi_memory")
    session.tool("rsi_memory", id=rule)
    session.tool("rsi_memory", action="index", lang="zh")
    session.tool("rsi_memory", action="open", id=rule)
    session.tool("rsi_memory", action="source", id=cited)
    session.tool("rsi_memory", action="graph")
    session.tool("rsi_memory", action="reindex")
    session.command("recall 'feed the zebra'")
    session.command("recall 'feed the zebra' --explain --top-k 1 --json")
    session.command("--lang zh --json knowledge search zebra")
    session.command("knowledge search zebra --top-k=1")
    session.command("knowledge list")
    session.command("""call rsi_knowledge_search '{"query": "zebra"}'""")
    session.command("call rsi_knowledge_search -", stdin='{"query": "zebra"}')
    session.command("call rsi_explore")
    for line in ("memory index", "memory graph", "memory reindex"):
        session.command(line)
        session.command(f"{line} --json")
    for line in ("memory open {}", "memory source {}"):
        session.command(line, cited[:8])
        session.command(f"{line} --json", cited[:8])


def writing(session):
    note = {"title": "Ports", "content": "The gateway listens on port 4000."}
    first = session.tool("rsi_knowledge_add", **note, content_type="documentation", tags=["net"], terms=["socket"])
    second = session.tool("rsi_knowledge_add", **note, type="documentation", refs=[first["id"]])
    session.tool("rsi_knowledge_add", title="Key", content="The key is <private>hunter2</private>.", personal=True)
    session.tool("rsi_knowledge_add", title="Proxy", content="A proxy fronts it all.", supersedes=[first["id"]])
    session.tool("rsi_knowledge_update", id=first["id"], domain="net")
    session.tool("rsi_knowledge_update", action="update", id=first["id"], content="The gateway is on port 4001.")
    session.tool("rsi_knowledge_update", action="merge", ids=[first["id"], second["id"]], keep_id=first["id"])
    session.tool("rsi_knowledge_delete", id=first["id"])
    session.repo.write("rule.txt", "Name branches after their ticket.\n")
    from_file = session.command("knowledge add --file rule.txt --domain git --json")
    typed = session.command("knowledge add --title Branches --content 'Keep branches short-lived.' --json")
    session.command("knowledge add --type prohibition --content 'Never run `git push --force`.' --json")
    session.command("knowledge add --content 'Write dates as ISO 8601.'")
    session.command("knowledge update {} --terms naming --json", from_file["id"])
    session.command("knowledge merge {} {} --keep-id {} --json", from_file["id"], typed["id"], typed["id"])
    session.command("knowledge delete {} --json", typed["id"])
    session.command("wipe --yes --json")


def reviewing(session):
    words = ("alpaca", "badger", "condor", "dingo", "egret", "ferret", "gecko")
    ids = iter([session.candidate(f"Call the server {word}.") for word in words])
    session.client.call("rsi_knowledge_add", title="No npm", content="Never use npm.", content_type="prohibition")
    session.tool("rsi_knowledge_review", action="list")
    session.tool("rsi_knowledge_review", action="skip", id=session.candidate("Sort the imports."))
    session.tool("rsi_knowledge_review", action="approve", id=next(ids))
    session.confirmed_tool("rsi_knowledge_review", action="approve", id=next(ids))
    session.tool("rsi_knowledge_review", action="reject", ids=[next(ids), next(ids)])
    session.command("review --json")
    session.command("review")
    session.command("review approve {} --json", next(ids))
    session.command("review reject {} --json", next(ids))
    session.client.call("rsi_knowledge_add", title="ship", content="1. Push the tag", content_type="skill")
    session.command("review reject --all --content-type skill --json")
    session.command("review approve --all --json")
    session.tool("rsi_knowledge_review", action="approve", all_pending=True, include_archived=True)
    session.repo.write(".rsi/config.yaml", "dedup:\n  block_on_promote: true\n")
    session.command("review approve {} --json", session.candidate("Call the server alpaca."))


def feedback_and_figures(session):
    helm = session.add("Helm", "Deploy with helm.")
    unused = session.add("Certificates", "Renew them with certbot.")
    for action in ("accepted", "applied", "copied", "ignored", "modified", "referenced", "rejected"):
        session.tool("rsi_feedback", feedback_token=session.token("helm"), action=action)
    token = session.token("helm")
    session.tool("rsi_feedback", feedback_token=token, action="accepted", rating=5, ids=[helm], missed=[unused])
    session.tool("rsi_feedback", feedback_token=session.token("helm"), action="rejected", comment="Never use npm.")
    session.tool("rsi_stats", period="day")
    session.tool("rsi_stats", period="week", group_by="intent", include_stale=True, stale_days=1)
    session.tool("rsi_stats", period="month", format="csv")
    session.tool("rsi_stats", period="month", export=True)
    session.tool("rsi_impact")
    session.tool("rsi_impact", period="month", snapshot=True, ab=TRIAL)
    session.tool("rsi_impact", export=True)
    session.command("stats")
    session.command("stats --csv")
    session.command("stats --group-by arm --json")
    session.command("impact")
    session.command("impact --md")
    session.command("impact -- --before-tokens 900 --before-tasks 3 --after-tokens 600 --after-tasks 3")
    session.command("report --json")
    session.command("report page.html --json")


def conflicts(session):
    for subject in ("Indent with tabs", "Squash commits before merging", "Vendor the fonts"):
        session.add("", f"{subject}.", domain="style")
        session.add("", f"Never {subject.lower()}.", "prohibition", domain="style")
    session.tool("rsi_conflicts", action="scan")
    listed = session.tool("rsi_conflicts", action="list", status="open", limit=10, offset=0)
    first, second, third = (row["id"] for row in listed["data"]["conflicts"])
    session.tool("rsi_explore", path="style")
    session.tool("rsi_conflicts", action="explain", conflict_id=first)
    session.tool("rsi_conflicts", action="resolve", conflict_id=first, resolution="coexist", note="Both hold.")
    decisions = [{"conflict_id": key, "resolution": "coexist"} for key in (second, "ffffffff")]
    session.tool("rsi_conflicts", action="resolve", decisions=decisions)
    session.command("conflicts scan --json")
    session.command("conflicts explain {} --json", third)
    session.command("conflicts resolve {} keep_item --json", third)
    session.command("conflicts list --status all --json")
    session.add("", "Wrap lines at eighty columns.")
    session.repo.write(".rsi/config.yaml", "dedup:\n  overlap_threshold: 2\n")  # an opposite is no duplicate
    session.command("knowledge add --type prohibition --content 'Never wrap lines at eighty columns.' --json")


def health(session):
    for name in ("auth", "billing"):
        cited = session.repo.write(f"src/{name}.py", "")
        session.add(name, f"The {name} code is in src/{name}.py.", "documentation")
        cited.unlink()
    session.tool("rsi_recall", task="where is the billing code")
    session.tool("rsi_memory_health", action="scan")
    first, second = (row["id"] for row in session.tool("rsi_memory_health", action="list")["findings"])
    session.tool("rsi_memory_health", action="explain", finding_id=first)
    session.tool("rsi_memory_health", action="resolve", finding_id=first, resolution="archive", note="Gone.")
    session.command("health resolve {} snooze --json", second)
    session.command("health list --status snoozed --json")
    session.add("", "Indent Python with tabs.")
    token = session.token("indent Python")
    session.client.call(
        "rsi_feedback", feedback_token=token, action="rejected", comment="Never indent Python with tabs"
    )
    session.command("health scan --json")
    (disputed,) = session.command("health list --json")["findings"]
    session.command("health explain {} --json", disputed["id"])


def bootstrapping(session):
    session.repo.write("AGENTS.md", "# Tooling\n\n- Never edit the lock file by hand.\n")
    session.repo.write("CONTRIBUTING.md", "You must run `make lint` before a commit.\n")
    session.repo.write("package.json", '{"scripts": {"test": "vitest run"}}')
    session.repo.write("pnpm-lock.yaml", "")
    session.repo.commit()
    session.command("bootstrap --dry-run --json")
    session.command("bootstrap --local-judge --json")
    session.command("knowledge accept --json")
    session.command("bootstrap --local-judge --relearn --json")
    session.command("bootstrap --host-judge --json")
    session.tool("rsi_learn", action="bootstrap")
    pack = session.tool("rsi_learn", action="pack_list")["data"]["packs"][0]["id"]
    session.tool("rsi_learn", action="pack_open", id=pack)
    session.tool("rsi_learn", action="pack_done", id=pack)
    session.tool("rsi_knowledge_add", title="Linting", content="The linter also sorts imports.", pack_id=pack)
    session.tool("rsi_learn", action="pack_done", pack_id=pack, status="skipped", reason="Later.")
    session.tool("rsi_learn", action="pack_list", reopen_skipped=True)
    session.tool("rsi_learn", action="rubric", lang="zh")
    session.tool("rsi_learn", action="relearn")
    session.tool("rsi_learn", action="history", consent=True)
    session.confirmed_tool("rsi_learn", action="history", consent=True)
    session.command("learn history --consent --json")
    session.command("learn pack_list --json")
    session.repo.write("CONTRIBUTING.md", "A long page. " * 200)
    session.command("bootstrap --local-judge --strict --max-file-size 1KB --json")


def lessons_and_audits(session):
    trigger = {"error_signature": "EADDRINUSE"}
    lesson = {"wrong_action": "started a second server", "correct_fix": "reuse the running server"}
    draft = session.tool("rsi_learn", action="teach_catch", trigger=trigger, system_attempts=[{"tried": "restart"}])
    session.tool("rsi_learn", action="teach_record", id=draft["data"]["id"], lesson=lesson, promote_to_pattern=True)
    draft = session.tool("rsi_learn", action="teach_catch", payload={"trigger": trigger})
    session.tool("rsi_learn", action="skip", draft_id=draft["data"]["id"], reason="Known.")
    session.tool("rsi_learn", action="promote")
    item = {"kind": "pattern", "title": "Retries", "content": "Retry with backoff."}
    session.tool("rsi_learn", action="extract", items=[item])
    session.tool("rsi_learn", action="audit_start", scope="full", scope_id="api", globs=["src/**"])
    session.tool("rsi_learn", action="audit_probes", probe_results=[{"probe": "lint", "passed": True}])
    session.tool("rsi_learn", action="audit_report", overall="fail", findings=[{"text": "A test is missing."}])
    session.tool("rsi_learn", action="audit_finish")
    session.repo.write("lesson.yaml", json.dumps({"lesson": {**lesson, "error_signature": "ENOSPC"}}))
    session.command("learn teach_record --file lesson.yaml --json")


def harness(session):
    wanted = session.add("Certificates", "Renew them with certbot.")
    token = session.token("the padlock went red")
    session.client.call("rsi_feedback", feedback_token=token, action="ignored", missed=[wanted])
    generated = session.tool("rsi_review", action="generate")["proposal_ids"][0]
    session.tool("rsi_review", action="reject", proposal_id=generated, reason="Too narrow.")
    proposed = session.tool("rsi_review", action="propose", slot="strategy", target="top_n", after=4, reason="Noise.")
    session.tool("rsi_review", action="list", status="approved")
    session.tool("rsi_review", action="show", proposal_id=proposed["proposal_id"])
    session.tool("rsi_review", action="approve", proposal_id=proposed["proposal_id"])
    session.confirmed_tool("rsi_review", action="approve", proposal_id=proposed["proposal_id"])
    session.tool("rsi_review", action="snapshot_list")
    session.tool("rsi_review", action="snapshot_export", out_dir="bundle")
    session.confirmed_tool("rsi_review", action="rollback", proposal_id=proposed["proposal_id"], reason="Undo.")
    session.tool("rsi_review", action="import", path="bundle")
    session.confirmed_tool("rsi_review", action="snapshot_switch", version=1)
    budget = session.command("harness propose strategy token_budget 3000 --reason Room --json")["proposal_id"]
    session.command("harness propose strategy top_n 500 --reason More --json")
    session.command("harness show {} --json", budget)
    session.command("harness approve {} --json", budget)
    session.command("harness export shared --json")
    session.command("harness rollback {} --reason Undo --json", budget)
    session.command("harness import shared --json")
    session.command("harness reject {} --json", session.proposal("weights.vote", 2))
    session.command("review approve {} --json", session.proposal("weights.skill", 2))
    session.command("harness list --json")
    session.command("harness generate --json")
    session.command("harness snapshots --json")
    session.command("harness switch 1 --json")


def upkeep_and_imports(session):
    for _ in range(2):
        session.add("Helm", "Deploy every service with helm.")
    session.command("dream --dry-run --json")
    session.command("dream --json")
    session.command("dream --undo --json")
    session.step("Project.dream", session.repo.project().dream())
    session.step("Project.call", session.repo.project().call("rsi_knowledge_search", query="helm"))
    session.repo.write("notes/cache.md", "# Cache\n\nThe cache is flushed every night.\n")
    session.command("import notes --json")
    session.command("import notes --json")
    old = f"id: {'a' * 32}\ntype: convention\ntitle: Tags\ncontent: Sign every tag.\n"
    session.repo.write(".rsi/memory/conventions/tags--aaaaaaaa.yaml", old)
    session.command("memory migrate --dry-run")
    session.command("memory migrate")


def hosts_and_guards(session):
    session.command("init --json")
    session.command("knowledge add --type prohibition --content 'Never use npm.' --deny-command 'npm install' --json")
    session.command("knowledge add --type prohibition --content 'Use the logger.' --deny-text console.log")
    session.command("install claude --dry-run --json")
    session.command("install claude --json")
    session.command("doctor --json")
    session.command("install codex cursor qoder gemini opencode pi hermes openclaw --json")
    session.repo.write("AGENTS.md", "# Ours\n")
    session.command("sync --json")
    for host in HOST_WORDS:
        session.command(f"hook --host {host}", stdin=command_event(host, session.repo.path, "npm install left-pad"))
    session.command("hook --host=gemini", stdin=command_event("gemini", session.repo.path, "npm install left-pad"))
    session.add("Helm", "Deploy with helm.")
    for host in ("hermes", "openclaw"):  # the other hosts' prompts are in the test of the released store
        session.command(f"hook --host {host}", stdin=prompt_event(host, session.repo.path, "deploy with helm"))
    session.command("uninstall codex cursor qoder gemini opencode pi hermes openclaw --json")
    session.command("uninstall --json")
    session.repo.commit()
    session.command("check --json")
    session.repo.write("src/app.js", "console.log(1)\n")
    session.command("check")
    session.repo.git("add", "src")
    session.command("check --staged --json")
    session.command("check --base main --json")


def status_line(session):
    session.command("statusline", stdin='{"model": {"display_name": "Kimi K3"}}')
    session.command("statusline --preview")
    session.command("statusline --validate-quips")
    session.command("statusline --init-quips")
    session.command("statusline --validate-quips")
    session.repo.write("quips.json", '{"pools": {"regular": "not a list"}}')
    session.command("statusline --validate-quips quips.json")


CHAPTERS = {
    chapter.__name__: chapter
    for chapter in (
        protocol,
        wrong_usage,
        failures,
        recalling,
        writing,
        reviewing,
        feedback_and_figures,
        conflicts,
        health,
        bootstrapping,
        lessons_and_audits,
        harness,
        upkeep_and_imports,
        hosts_and_guards,
        status_line,
    )
}
