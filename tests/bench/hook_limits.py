"""Each hook on usual, large and excessive input, under caps on time and memory: python tests/bench/hook_limits.py [WORD]

A hook runs as Claude Code would run it: the command that `install` wrote, in a shell, with the time-out that `install`
gave it. It must also still do its job. With WORD, only the cases whose name holds it run. The exit code is 1 on a breach.
"""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from common import CHECKOUT, SCRATCH, new_repository, rsi

KB = 1000
MB = 1000 * KB
MAX_PEAK = 512 * MB  # of resident memory; it leaves room for a few copies of the largest payload
MAX_ADDRESS_SPACE = 2000 * MB  # stops a runaway hook before it troubles the machine
USUAL_STORE = 100  # memories
CATCH_UP_TURNS = 15

START = "SessionStart"
PROMPT = "UserPromptSubmit"
BEFORE_TOOL = "PreToolUse"
AFTER_TOOL = "PostToolUseFailure"
TURN_END = "Stop"
END = "SessionEnd"

TASK = "Deploy the billing chart with helm. "
RULE = "Never use yarn in this repo."
ERROR = "Error: listen EADDRINUSE: address already in use"
CODE = "export const total = items.reduce((sum, item) => sum + item.price, 0);\n"
LOG = "2024-05-01 12:00:01 worker 7 retrying token=abc request to /api/v1/items failed with status 502\n"


def repeated(text, size):
    return text * max(size // len(text), 1)


# ---- Running a hook --------------------------------------------------------------------------------------------------

# Linux starts a child's peak at its parent's size, so a small process starts the hook and reports on it.
MEASURE = """
import os, sys, time
started = time.monotonic()
child = os.spawnlp(os.P_NOWAIT, "sh", "sh", "-c", sys.argv[1])
_, status, usage = os.wait4(child, 0)
with open(sys.argv[2], "w") as file:
    print([os.waitstatus_to_exitcode(status), time.monotonic() - started, usage.ru_maxrss], file=file)
"""
MAXRSS_UNIT = 1 if sys.platform == "darwin" else 1024  # bytes


@dataclass
class Run:
    event: str
    seconds: float
    time_out: float
    peak: int  # bytes; 0 if it was killed
    reply: str
    fault: str


def limit_address_space():
    resource.setrlimit(resource.RLIMIT_AS, (MAX_ADDRESS_SPACE, MAX_ADDRESS_SPACE))


def feed(pipe, data, leave_open):
    with suppress(BrokenPipeError):  # a hook may stop reading once it knows enough
        view = memoryview(data)
        while view:
            view = view[pipe.write(view) :]
    if not leave_open:
        pipe.close()


class Repository:
    """One with the hooks installed, three guards, a rule, a lesson and many notes. It keeps each hook's `Run`."""

    def __init__(self, notes):
        self.folder = new_repository()
        self.transcript = self.folder / ".git/transcript.jsonl"
        self.runs = []
        shutil.copy(CHECKOUT / "rsi.py", self.folder)
        self.project = rsi.Project(self.folder)
        self.project.add("No npm", "Use pnpm.", "prohibition", deny_command=["npm install"])
        self.project.add("Generated", "Run the generator.", "prohibition", deny_path=["gen/**"])
        self.project.add("No console", "Use the logger.", "prohibition", deny_text=["console.log"], paths=["src/**"])
        self.project.add("Helm", "Deploy the billing chart with helm upgrade.")
        self.project.add("Port", "Stop the old server first.", "teaching_case", error_signature=ERROR)
        self.write_notes(notes)
        self.command("install", "claude")
        self.command("memory", "reindex")
        self.hooks = json.loads((self.folder / ".claude/settings.json").read_text())["hooks"]
        self.hook(PROMPT, session_id="earlier", prompt="Hello")  # leaves the bytecode, as any earlier hook would
        self.runs.clear()

    def write_notes(self, count):
        folder = self.folder / ".rsi/memory/documentation"
        folder.mkdir(exist_ok=True)
        for number in range(count):
            text = f"Service s{number} reads queue q{number % 97} and writes table t{number % 89}. "
            (folder / f"note-{number}.md").write_text(f"---\ntitle: Service {number}\n---\n{text * 5}\n")

    def command(self, *words):
        subprocess.run([sys.executable, "-m", "rsi", *words], cwd=self.folder, check=True, capture_output=True)

    def drop_cache(self):
        shutil.rmtree(self.folder / ".rsi/cache")

    def payload(self, event, **fields):
        payload = {"session_id": "s1", "cwd": str(self.folder), "hook_event_name": event, **fields}
        return json.dumps(payload, ensure_ascii=False).encode()

    def hook(self, event, leave_open=False, **fields):
        return self.send(event, self.payload(event, **fields), leave_open)

    def send(self, event, data, leave_open=False):
        """Run the event's hook on these bytes, and give what it printed."""
        (entry,) = self.hooks[event][0]["hooks"]
        measures = Path(SCRATCH.name, "measures")
        printed = Path(SCRATCH.name, "printed")
        errors = Path(SCRATCH.name, "errors")
        with open(printed, "wb") as stdout, open(errors, "wb") as stderr:
            process = subprocess.Popen(
                [sys.executable, "-IS", "-c", MEASURE, entry["command"], measures],
                cwd=self.folder,
                stdin=subprocess.PIPE,
                stdout=stdout,
                stderr=stderr,
                bufsize=0,
                start_new_session=True,
                preexec_fn=limit_address_space,
            )
        feeder = threading.Thread(target=feed, args=(process.stdin, data, leave_open))
        feeder.start()
        try:
            process.wait(entry["timeout"])
            code, seconds, peak = json.loads(measures.read_text())
            fault = self.fault_of(code, peak * MAXRSS_UNIT, errors.read_text())
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            seconds = entry["timeout"]
            peak = 0
            fault = "timed out"
        feeder.join()
        process.stdin.close()
        self.runs.append(Run(event, seconds, entry["timeout"], peak * MAXRSS_UNIT, printed.read_text(), fault))
        return self.runs[-1].reply

    def fault_of(self, code, peak, errors):
        if code or "Traceback" in errors:
            return f"exit code {code}: {errors.strip()[-80:]!r}"
        if peak > MAX_PEAK:
            return "too much memory"
        log = self.folder / ".rsi/logs/errors.jsonl"
        if log.exists() and (found := [name for name in ("MemoryError", "RecursionError") if name in log.read_text()]):
            return f"it met a {found[0]}"
        return ""

    def has_candidate(self, text):
        return any(text in memory.content for memory in self.project.memories() if memory.status == "pending_review")


def expect(holds, fault):
    return "" if holds else fault


def is_refusal(reply):
    return bool(reply) and json.loads(reply).get("hookSpecificOutput", {}).get("permissionDecision") == "deny"


# ---- What each event must do: each gives its fault, or "" ------------------------------------------------------------


def opens(repository, **options):
    return expect("Use pnpm" in repository.hook(START, source="startup", **options), "no prohibitions")


def recalls(repository, prompt, **options):
    return expect("helm upgrade" in repository.hook(PROMPT, prompt=prompt, **options), "nothing recalled")


def remembers_or_says_why(repository, size):
    text = repeated(TASK, size) + "The last words."
    reply = repository.hook(PROMPT, prompt=f"remember: {text}")
    if any(text in memory.content for memory in repository.project.memories()):
        return ""
    return expect("not saved" in reply.lower(), "neither saved whole nor said to be not saved")


def shell(repository, line, **options):
    return repository.hook(BEFORE_TOOL, tool_name="Bash", tool_input={"command": line}, **options)


def refuses_line(repository, line, **options):
    return expect(is_refusal(shell(repository, line, **options)), "not refused")


def allows_line(repository, line):
    return expect(not is_refusal(shell(repository, line)), "refused")


def write(repository, name, size, ending=""):
    given = {"file_path": str(repository.folder / name), "content": repeated(CODE, size) + ending}
    return repository.hook(BEFORE_TOOL, tool_name="Write", tool_input=given)


def refuses_path(repository, size):
    return expect(is_refusal(write(repository, "gen/api.ts", size)), "not refused")


def refuses_path_given_last(repository, size):
    given = {"content": repeated(CODE, size), "file_path": str(repository.folder / "gen/api.ts")}
    return expect(is_refusal(repository.hook(BEFORE_TOOL, tool_input=given, tool_name="Write")), "not refused")


def refuses_text(repository, size):
    return expect(is_refusal(write(repository, "src/app.ts", size, "console.log(total);\n")), "not refused")


def allows_write(repository, size):
    return expect(not is_refusal(write(repository, "data/table.ts", size)), "refused")


def refuses_last_edit(repository, count):
    edits = [{"old_string": f"a{number}", "new_string": f"b{number}"} for number in range(count)]
    edits.append({"old_string": "log(total)", "new_string": "console.log(total)"})
    given = {"file_path": str(repository.folder / "src/app.ts"), "edits": edits}
    return expect(is_refusal(repository.hook(BEFORE_TOOL, tool_name="MultiEdit", tool_input=given)), "not refused")


def refuses_beside_nesting(repository, depth):
    data = repository.payload(BEFORE_TOOL, tool_name="Bash", tool_input={"command": "npm install", "more": "HERE"})
    reply = repository.send(BEFORE_TOOL, data.replace(b'"HERE"', b"[" * depth + b"]" * depth))
    return expect(is_refusal(reply), "not refused")


def fail(repository, output, **options):
    given = {"command": "pnpm start"}
    return repository.hook(AFTER_TOOL, tool_name="Bash", tool_input=given, error=f"Exit code 1\n{output}", **options)


def gives_lesson(repository, size, filler=LOG, **options):
    reply = fail(repository, f"{repeated(filler, size)}\n{ERROR}", **options)
    return expect("Stop the old server" in reply, "no lesson")


def write_transcript(repository, commands, size):
    """Commands that each fail with so much output, and then a standing rule."""
    with open(repository.transcript, "w") as file:
        print(json.dumps({"type": "user", "message": {"content": "Fix the build."}}), file=file)
        for number in range(commands):
            use = {"type": "tool_use", "id": f"t{number}", "name": "Bash", "input": {"command": f"make part{number}"}}
            output = f"Exit code 1\n{repeated(LOG, size)}"
            result = {"type": "tool_result", "tool_use_id": use["id"], "is_error": True, "content": output}
            print(json.dumps({"type": "assistant", "message": {"content": [use]}}), file=file)
            print(json.dumps({"type": "user", "message": {"content": [result]}}), file=file)
        print(json.dumps({"type": "user", "message": {"content": RULE}}), file=file)


def learns(repository, event, commands, size, turns=1, **options):
    write_transcript(repository, commands, size)
    for _ in range(turns):
        repository.hook(event, transcript_path=str(repository.transcript), **options)
        if repository.runs[-1].fault or repository.has_candidate(RULE):
            break
    return expect(repository.has_candidate(RULE), f"the rule was not learned in {len(repository.runs)} runs")


def ends(repository, commands, size):
    """The end need not catch up, but a later turn's end must go on from where it stopped."""
    write_transcript(repository, commands, size)
    repository.hook(END, transcript_path=str(repository.transcript))
    return learns(repository, TURN_END, commands, size, CATCH_UP_TURNS)


def does_upkeep(repository, log_size=0):
    with open(repository.folder / ".rsi/logs/events.jsonl", "a") as log:
        row = {"ts": rsi.iso_time(time.time()), "kind": "recall", "task": TASK * 5}
        log.write(repeated(json.dumps(row) + "\n", log_size))
    for number in range(5):  # upkeep is due at the fifth
        repository.hook(END, session_id=f"s{number}")
    return expect((repository.folder / ".rsi/state/dream.json").exists(), "no upkeep was recorded")


def without_cache(repository, check, tries=1):
    """The index may take several hooks to build, as long as each one saves its progress."""
    repository.drop_cache()
    for _ in range(tries):
        shutil.rmtree(repository.folder / ".rsi/state/conversations", ignore_errors=True)
        if not (fault := check(repository)):
            break
    return fault


def survives(repository, event, **fields):
    """Nothing is due but to stay within the caps."""
    repository.hook(event, **fields)
    return ""


def survives_bytes(repository, data):
    repository.send(BEFORE_TOOL, data)
    return ""


# ---- The cases -------------------------------------------------------------------------------------------------------


@dataclass
class Case:
    name: str
    check: Callable[[Repository], str]
    notes: int = USUAL_STORE


def case(name, check, *values, notes=USUAL_STORE, **options):
    return Case(name, lambda repository: check(repository, *values, **options), notes)


def cases():
    """One at a time, because some of the inputs are large."""
    yield case("start: usual", opens)
    yield case("start: 1,000 memories", opens, notes=1000)
    yield case("start: 20,000 memories", opens, notes=20_000)
    yield case("start: 20,000, no cache", without_cache, opens, CATCH_UP_TURNS, notes=20_000)
    yield case("start: stdin left open", opens, leave_open=True)

    yield case("prompt: usual, 1 kB", recalls, repeated(TASK, KB))
    yield case("prompt: 10 kB", recalls, repeated(TASK, 10 * KB), notes=1000)
    yield case("prompt: 1 MB", recalls, repeated(TASK, MB))
    yield case("prompt: 15 MB", recalls, repeated(TASK, 15 * MB))
    yield case("prompt: 15 MB of pasted log", survives, PROMPT, prompt=TASK + repeated(LOG, 15 * MB))
    yield case("prompt: 50 MB", survives, PROMPT, prompt=repeated(TASK, 50 * MB))
    yield case("prompt: one word of 5 MB", survives, PROMPT, prompt=repeated("a", 5 * MB))
    yield case("prompt: 500,000 different words", survives, PROMPT, prompt=" ".join(f"w{n}" for n in range(500_000)))
    yield case("prompt: 6 MB of Chinese", survives, PROMPT, prompt=repeated("以后部署一律先运行测试", 2 * MB))
    yield case("prompt: 5 MB of open tags", survives, PROMPT, prompt=repeated("<private><a_context ```", 5 * MB))
    yield case("prompt: remember 5 kB", remembers_or_says_why, 5 * KB)
    yield case("prompt: remember 1 MB", remembers_or_says_why, MB)
    yield case("prompt: 20,000, no cache", without_cache, partial(recalls, prompt=TASK), CATCH_UP_TURNS, notes=20_000)
    yield case("prompt: stdin left open", recalls, TASK, leave_open=True)

    yield case("before: usual line", refuses_line, "cd web && npm install")
    yield case("before: harmless line, 10 kB", allows_line, repeated("ls src; ", 10 * KB))
    yield case("before: line of 10 kB", refuses_line, repeated("ls src; ", 10 * KB) + "npm install", notes=1000)
    yield case("before: line of 1.9 MB", refuses_line, repeated("ls src; ", 1900 * KB) + "npm install")
    yield case("before: line of 20 MB", refuses_line, repeated("ls src; ", 20 * MB) + "npm install")
    yield case("before: 100,000 files", refuses_line, "rm " + " ".join(f"d/f{n}" for n in range(100_000)) + " gen/a")
    yield case("before: here-document of 1 MB", refuses_line, f"cat > gen/a <<'END'\n{repeated(CODE, MB)}END")
    yield case("before: $( nested 30 deep", refuses_line, "echo $(" * 30 + "npm install" + ")" * 30)
    yield case("before: $( nested 100,000 deep", refuses_line, "echo $(" * 100_000 + "npm install" + ")" * 100_000)
    yield case("before: 100,000 times sudo", refuses_line, "sudo " * 100_000 + "npm install")
    yield case("before: JSON nested 100,000 deep", refuses_beside_nesting, 100_000)
    yield case("before: guarded path, usual 10 kB", refuses_path, 10 * KB)
    yield case("before: guarded path, 100 kB", refuses_path, 100 * KB)
    yield case("before: guarded path, 17 MB", refuses_path, 17 * MB)
    yield case("before: guarded path, 100 MB", refuses_path, 100 * MB)
    yield case("before: path after 100 MB", refuses_path_given_last, 100 * MB)
    yield case("before: guarded text, 15 MB", refuses_text, 15 * MB)
    yield case("before: guarded text, 17 MB", refuses_text, 17 * MB)
    yield case("before: harmless write, 15 MB", allows_write, 15 * MB)
    yield case("before: 50,000 edits", refuses_last_edit, 50_000)
    yield case("before: 20,000, no cache", without_cache, partial(refuses_line, line="npm install"), notes=20_000)
    yield case("before: stdin left open", refuses_line, "npm install", leave_open=True)
    yield case("before: 20 MB that is not JSON", survives_bytes, b"\xff{" * 10 * MB)

    yield case("after: usual, 3 kB", gives_lesson, 3 * KB)
    yield case("after: 30 kB", gives_lesson, 30 * KB, notes=1000)
    yield case("after: 10 MB", gives_lesson, 10 * MB)
    yield case("after: 10 MB on one line", gives_lesson, 10 * MB, "QUJD")
    yield case("after: 50 MB", survives, AFTER_TOOL, tool_name="Bash", error=repeated(LOG, 50 * MB))
    yield case("after: stdin left open", gives_lesson, 3 * KB, leave_open=True)

    yield case("turn end: usual, 20 x 3 kB", learns, TURN_END, 20, 3 * KB)
    yield case("turn end: 200 x 3 kB", learns, TURN_END, 200, 3 * KB, notes=1000)
    yield case("turn end: 12 x 1 MB", learns, TURN_END, 12, MB, CATCH_UP_TURNS)
    yield case("turn end: 20,000 x 3 kB", learns, TURN_END, 20_000, 3 * KB, 4 * CATCH_UP_TURNS)
    yield case("turn end: one row of 100 MB", learns, TURN_END, 1, 100 * MB, CATCH_UP_TURNS)
    yield case("turn end: stdin left open", learns, TURN_END, 20, 3 * KB, leave_open=True)

    yield case("end: usual, 20 x 3 kB", learns, END, 20, 3 * KB)
    yield case("end: 200 x 3 kB", ends, 200, 3 * KB, notes=1000)
    yield case("end: 12 x 1 MB", ends, 12, MB)
    yield case("end: upkeep, usual", does_upkeep)
    yield case("end: upkeep, 100 MB of log", does_upkeep, 100 * MB)
    yield case("end: upkeep, 20,000 memories", does_upkeep, notes=20_000)
    yield case("end: upkeep, 20,000, no cache", without_cache, does_upkeep, notes=20_000)
    yield case("end: stdin left open", learns, END, 20, 3 * KB, leave_open=True)


def run_case(case):
    """Print its row, and say whether it passed. The time is that of the run that came nearest to its time-out."""
    repository = Repository(case.notes)
    unmet = case.check(repository)
    runs = repository.runs
    fault = next((run.fault for run in runs if run.fault), unmet)
    slowest = max(runs, key=lambda run: run.seconds / run.time_out)
    peak = max(run.peak for run in runs)
    figures = f"{len(runs):>4} {slowest.seconds:>7.2f} {slowest.time_out:>8} {round(peak / MB) or '-':>7}"
    print(f"{case.name:<36} {figures}  {fault or 'ok'}", flush=True)
    shutil.rmtree(repository.folder)
    return not fault


def main():
    for name in set(os.environ) - {"PATH", "HOME", "RSI_HOME"}:  # a host's variable could lead to another project
        del os.environ[name]
    os.environ["PATH"] = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]  # the hooks run `python3`
    word = "".join(sys.argv[1:2])
    print(f"{'Case':<36} Runs Seconds Time-out Peak MB  (at most {MAX_PEAK // MB} MB)")
    passed = [run_case(case) for case in cases() if word in case.name]
    print(f"{len(passed)} cases: {passed.count(False)} failed")
    return 0 if passed and all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
