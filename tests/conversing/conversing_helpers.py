"""What the tests of conversations share."""

import json

from doors import Talk

BAN = "Use pnpm add instead."
HELM = "Deploy the chart with helm upgrade."
FIX = "Stop the old server first."
PORT_ERROR = "error: port is taken"
# Makes a rule file too long to be sent whole.
FILLER = "".join(f"- Keep widget{number} apart.{' Its gadget needs room.' * 22}\n" for number in range(20))


def long(text):
    """Make a text too long to come whole in the opening, so that a test sees what else brings it."""
    return text + " Lorem ipsum dolor sit amet, consectetur adipiscing elit." * 9


def begin(repo, host="claude", **always):
    """Give a conversation that has had its opening."""
    talk = Talk(repo, host, **always)
    talk.start()
    return talk


def edit(talk, path, new="x", old=""):
    """Replace a file's text with the Edit tool, and give what the agent is told."""
    call = {
        "tool_name": "Edit",
        "tool_input": {"file_path": str(talk.repo / path), "old_string": old, "new_string": new},
    }
    talk.repo.write(path, old)
    text = talk.send("PreToolUse", **call)
    talk.repo.write(path, new)
    return text + talk.send("PostToolUse", **call, tool_response={})


def memory_with(project, words):
    (found,) = [memory for memory in project.memories() if words in memory.content and memory.status == "active"]
    return found


def contents(memories):
    return [memory.content for memory in memories]


def recalled(project, task):
    return [hit.memory.content for hit in project.recall(task).hits]


def text_of(result):
    """Give all that a model reads in a tool's result, whatever its keys."""
    return json.dumps(result, ensure_ascii=False)


def source_of(project, key):
    return text_of(project.call("rsi_memory", action="source", id=key))


def tokens(text):
    """Estimate four characters for a token, and one for Chinese."""
    return sum(0.25 if character.isascii() else 1 for character in text)


def shared_text(repo):
    """Give the text of all that `git add -A` would take."""
    return "".join(repo.read(name) for name in sorted(repo.shared_files()) if (repo / name).is_file())
