"""A model that makes the tool calls it was given, in order, and then answers. It records what it is sent."""

import json
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PORT = 8471  # always free: each run has a network of its own
URL = f"http://127.0.0.1:{PORT}"
ANSWER = "Finished-as-asked."
FULL_CONTEXT = "Context-is-full"  # in a call with which Gemini is told that, so that it compresses
SUBTASK = "Errand-for-a-subagent"  # in the call that starts a subagent, and so in that subagent's requests


def event(kind, **fields):
    return f"event: {kind}\ndata: {json.dumps({'type': kind, **fields})}\n\n"


def data(**fields):
    return f"data: {json.dumps(fields)}\n\n"


def anthropic(call):
    usage = {"input_tokens": 1200, "output_tokens": 7}
    message = {"id": uuid.uuid4().hex, "type": "message", "role": "assistant", "model": "mock", "content": []}
    block, delta = {"type": "text", "text": ""}, {"type": "text_delta", "text": ANSWER}
    if call:
        block = {"type": "tool_use", "id": call["id"], "name": call["name"], "input": {}}
        delta = {"type": "input_json_delta", "partial_json": json.dumps(call["arguments"])}
    yield event("message_start", message={**message, "usage": usage})
    yield event("content_block_start", index=0, content_block=block)
    yield event("content_block_delta", index=0, delta=delta)
    yield event("content_block_stop", index=0)
    yield event("message_delta", delta={"stop_reason": "tool_use" if call else "end_turn"}, usage=usage)
    yield event("message_stop")


def responses(call):
    """Codex's default model reaches every tool from a script."""
    identity = uuid.uuid4().hex
    item = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": ANSWER}]}
    if call and "." in call["name"]:  # but not those for subagents
        namespace, name = call["name"].split(".")
        item = {"type": "function_call", "call_id": call["id"], "namespace": namespace, "name": name}
        item["arguments"] = json.dumps(call["arguments"])
    elif call:
        script = f"text(await tools.{call['name']}({json.dumps(call['arguments'])}))"
        item = {"type": "custom_tool_call", "call_id": call["id"], "name": "exec", "input": script}
    usage = {"input_tokens": 1200, "output_tokens": 7, "total_tokens": 1207}
    yield event("response.created", response={"id": identity})
    yield event("response.output_item.done", item={"id": f"item_{identity}", **item})
    yield event("response.completed", response={"id": identity, "usage": usage})


def gemini(call):
    part = {"text": ANSWER}
    if call:
        part = {"functionCall": {"id": call["id"], "name": call["name"], "args": call["arguments"]}}
    candidate = {"index": 0, "content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}
    used = 900_000 if FULL_CONTEXT in json.dumps(call) else 1200
    yield data(candidates=[candidate], usageMetadata={"promptTokenCount": used, "totalTokenCount": used + 7})


def chat(call):
    envelope = {"id": uuid.uuid4().hex, "object": "chat.completion.chunk", "created": 0, "model": "mock"}
    delta = {"content": ANSWER}
    if call:
        function = {"name": call["name"], "arguments": json.dumps(call["arguments"])}
        delta = {"tool_calls": [{"index": 0, "id": call["id"], "type": "function", "function": function}]}
    usage = {"prompt_tokens": 1200, "completion_tokens": 7, "total_tokens": 1207}
    last = {"index": 0, "delta": {}, "finish_reason": "tool_calls" if call else "stop"}
    yield data(**envelope, choices=[{"index": 0, "delta": {"role": "assistant", **delta}, "finish_reason": None}])
    yield data(**envelope, choices=[last], usage=usage)
    yield "data: [DONE]\n\n"


DIALECTS = {"/messages": anthropic, "/responses": responses, ":streamGenerateContent": gemini, "/completions": chat}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"])).decode()
        dialect = next((DIALECTS[end] for end in DIALECTS if self.path.partition("?")[0].endswith(end)), None)
        if dialect:
            self.reply("text/event-stream", "".join(dialect(self.next_call(body, dialect))))
        elif self.path.endswith(":generateContent"):  # Gemini wants a summary
            summary = next(gemini(None)).replace(ANSWER, "<state_snapshot>Never use this summary.</state_snapshot>")
            self.reply("application/json", summary.removeprefix("data: "))
        else:
            self.send_error(404)

    def reply(self, kind, text):
        reply = text.encode()
        self.send_response(200)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    def do_GET(self):
        self.send_error(404)

    def next_call(self, body, dialect):
        """The first call that this request's history lacks. A request without tools only asks for a title or the like."""
        request = json.loads(body)
        if not request.get("tools") and dialect is not responses:
            return None
        scripts = self.server.scripts
        starts = [call["id"] for call in scripts["main"] if SUBTASK in json.dumps(call["arguments"])]
        agent = "subagent" if SUBTASK in body and starts and not any(start in body for start in starts) else "main"
        waiting = [call for call in scripts[agent] if call["id"] not in body]
        self.server.requests.append({"agent": agent, "step": len(scripts[agent]) - len(waiting), "body": request})
        return waiting[0] if waiting else None

    def log_message(self, *_):
        pass


def start(scripts):
    """Serve the calls of "main" and of its "subagent" in the background. The list that this returns gets the requests."""
    server = ThreadingHTTPServer(("127.0.0.1", PORT), Handler)
    server.requests = []
    server.scripts = {
        agent: [{"id": f"call{uuid.uuid4().hex[:12]}", "name": name, "arguments": given} for name, given in calls]
        for agent, calls in scripts.items()
    }
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server.requests
