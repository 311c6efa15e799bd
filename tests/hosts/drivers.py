"""For each host: the settings that point it at the mock model, how to give it a prompt, and its names for tools.

Nothing here wires rsi.py; that is left to `rsi.py install`. A flag or a setting stands in for the user's trust step.
"""

import json
import re
from dataclasses import dataclass, replace

from mock_model import URL


@dataclass
class Driver:
    name: str
    flags: str  # that come before the prompt; those in brackets continue the last conversation
    settings: object  # from the repository's path to the files in HOME
    tools: str  # to run, read, write and edit: each tool's name, then its arguments
    variables: dict
    mcp_prefix: str = "mcp__rsi__"
    has_plugins: bool = False

    @property
    def host(self):
        """Its name for `rsi.py install`."""
        return self.name.rstrip("2")

    def with_plugins(self):
        """The same, with the host's plugins left on and our plugin's tools allowed."""
        return replace(self, flags=self.flags.replace("mcp__rsi", "mcp__rsi,mcp__plugin_rsi_rsi"), has_plugins=True)

    def words(self, prompt, resume):
        return [*re.sub(r"\[(.*)\]", r"\1" * resume, self.flags).split(), prompt]

    def call(self, place, *values):
        tool, *arguments = self.tools.split(";")[place].split()
        return tool, dict(zip(arguments, map(str, values), strict=True))

    def shell(self, command):
        return self.call(0, command)

    def read(self, path):
        return self.call(1, path)

    def write(self, path, text):
        return self.call(2, path, text)

    def edit(self, path, old, new):
        return self.call(3, path, old, new)

    def mcp(self, tool, **arguments):
        return self.mcp_prefix + tool, arguments


class Codex(Driver):
    """It reads by shell, and changes files by patch."""

    def read(self, path):
        return self.shell(f"cat '{path}'")

    def write(self, path, text):
        return "apply_patch", f"*** Begin Patch\n*** Add File: {path}\n+{text}\n*** End Patch"

    def edit(self, path, old, new):
        return "apply_patch", f"*** Begin Patch\n*** Update File: {path}\n@@\n-{old}\n+{new}\n*** End Patch"


class Copilot(Driver):
    def shell(self, command):
        return self.call(0, command, "Run one command.")


class Gemini(Driver):
    def edit(self, path, old, new):
        return self.call(3, path, old, new, "Change one line.")


class Pi(Driver):
    def edit(self, path, old, new):
        return "edit", {"path": str(path), "edits": [{"oldText": old, "newText": new}]}


class OpenClaw(Pi):
    """It keeps MCP tools behind one tool of its own."""

    def mcp(self, tool, **arguments):
        return "tool_call", {"id": self.mcp_prefix + tool, "args": arguments}


def switches(prefix, names):
    return {prefix + name: "1" for name in names.split()}


def claude(_):
    keys = {"approved": ["dummy"], "rejected": []}
    return {".claude.json": {"hasCompletedOnboarding": True, "theme": "dark", "customApiKeyResponses": keys}}


def codex(root):
    provider = f'name = "mock", base_url = "{URL}/v1", wire_api = "responses", env_key = "MOCK_KEY"'
    lines = [
        'model_provider = "mock"',
        f"model_providers.mock = {{ {provider}, request_max_retries = 0, stream_max_retries = 0 }}",
        "check_for_update_on_startup = false",
        "analytics.enabled = false",
        "features = { plugins = false, apps = false, daemon_auto_start = false, daemon_updates = false }",
        f'projects.{json.dumps(root)}.trust_level = "trusted"',
    ]
    return {".codex/config.toml": "\n".join(lines) + "\n"}


def gemini(root):
    settings = {
        "security": {"auth": {"selectedType": "gemini-api-key"}},
        "privacy": {"usageStatisticsEnabled": False},
        "general": {"enableAutoUpdate": False, "enableAutoUpdateNotification": False},
    }
    return {".gemini/settings.json": settings, ".gemini/trustedFolders.json": {root: "TRUST_FOLDER"}}


def chat_provider(**model):
    return {"baseUrl": f"{URL}/v1", "api": "openai-completions", "apiKey": "dummy", "models": [{"id": "mock", **model}]}


def pi(_):
    return {".pi/agent/models.json": {"providers": {"mock": chat_provider()}}}


def opencode(_):
    options = {"baseURL": f"{URL}/v1", "apiKey": "dummy"}
    provider = {"npm": "@ai-sdk/openai-compatible", "options": options, "models": {"mock": {}}}
    return {".config/opencode/opencode.json": {"model": "mock/mock", "provider": {"mock": provider}}}


def hermes(_):
    model = f"provider: custom, default: mock, base_url: '{URL}/v1', api_key: dummy, context_length: 200000"
    security = "tirith_enabled: false, allow_lazy_installs: false"
    return {".hermes/config.yaml": f"model: {{{model}}}\nsecurity: {{{security}}}\n"}


def openclaw(root):
    provider = chat_provider(name="mock", contextWindow=200_000, maxTokens=2000)
    settings = {
        "update": {"checkOnStart": False},
        "logging": {"file": "~/openclaw.log"},
        "models": {"mode": "replace", "catalogRefresh": {"enabled": False}, "providers": {"mock": provider}},
        "agents": {"defaults": {"model": {"primary": "mock/mock"}, "workspace": root, "skipBootstrap": True}},
    }
    return {".openclaw/openclaw.json": settings}


def copilot(root):
    return {".copilot/config.json": {"trustedFolders": [root]}}


def qwen(_):
    settings = {
        "security": {"auth": {"selectedType": "openai"}},
        "privacy": {"usageStatisticsEnabled": False},
        "general": {"enableAutoUpdate": False},
        "memory": {"enableManagedAutoMemory": False},  # else an agent of its own calls the model after the answer
    }
    return {".qwen/settings.json": settings}


CLAUDE = Driver(
    "claude",
    "--allowedTools=Bash,Edit,Write,mcp__rsi [--continue] -p",
    claude,
    "Bash command; Read file_path; Write file_path content; Edit file_path old_string new_string",
    {
        "ANTHROPIC_BASE_URL": URL,
        "ANTHROPIC_API_KEY": "dummy",
        "CLAUDE_CODE_MAX_RETRIES": "0",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    },
)
CODEX = Codex(
    "codex",
    "exec --sandbox workspace-write --dangerously-bypass-hook-trust [resume --last]",
    codex,
    "exec_command cmd",
    {"MOCK_KEY": "dummy"},
)
GEMINI = Gemini(
    "gemini",
    "--model gemini-2.5-flash --yolo [--resume latest] --prompt",
    gemini,
    "run_shell_command command; read_file file_path; write_file file_path content; "
    "replace file_path old_string new_string instruction",
    {"GEMINI_API_KEY": "dummy", "GOOGLE_GEMINI_BASE_URL": URL},
    "mcp_rsi_",
)
PI = Pi(
    "pi",
    "--provider mock --model mock --approve [--continue] -p",
    pi,
    "bash command; read path; write path content",
    switches("PI_", "OFFLINE SKIP_VERSION_CHECK"),
)
OPENCODE = Driver(
    "opencode",
    "run [--continue]",
    opencode,
    "bash command; read filePath; write filePath content; edit filePath oldString newString",
    switches("OPENCODE_DISABLE_", "AUTOUPDATE MODELS_FETCH DEFAULT_PLUGINS LSP_DOWNLOAD SHARE"),
    "rsi_",
)
OPENCODE2 = replace(
    OPENCODE,
    name="opencode2",
    flags="run --standalone [--continue]",
    tools="shell command; read path; write path content; edit path oldString newString",
)
HERMES = Driver(
    "hermes",
    "chat --quiet [--continue] --query",
    hermes,
    "terminal command; read_file path; write_file path content; patch path old_string new_string",
    {"HERMES_DISABLE_LAZY_INSTALLS": "1"},
)
OPENCLAW = OpenClaw(
    "openclaw",
    "agent --local --agent main --message",
    openclaw,
    "exec command; read path; write path content",
    switches("OPENCLAW_", "NO_AUTO_UPDATE DISABLE_BONJOUR SKIP_CHANNELS"),
    "rsi__",
)
COPILOT = Copilot(
    "copilot",
    "--allow-all-tools [--continue] -p",
    copilot,
    "bash command description; view path; create path file_text; edit path old_str new_str",
    {
        "COPILOT_OFFLINE": "true",
        "COPILOT_AUTO_UPDATE": "false",
        "COPILOT_PROVIDER_BASE_URL": f"{URL}/v1",
        "COPILOT_PROVIDER_API_KEY": "dummy",
        "COPILOT_MODEL": "mock",
    },
    "rsi-",
)
QWEN = Driver(
    "qwen",
    "--yolo [--continue] -p",
    qwen,
    "run_shell_command command; read_file file_path; write_file file_path content; "
    "edit file_path old_string new_string",
    {"OPENAI_API_KEY": "dummy", "OPENAI_BASE_URL": f"{URL}/v1", "OPENAI_MODEL": "mock"},
)
DRIVERS = {
    driver.name: driver for driver in (CLAUDE, CODEX, GEMINI, PI, OPENCODE, OPENCODE2, HERMES, OPENCLAW, COPILOT, QWEN)
}


def subagent_calls(driver, task):
    """The calls with which the model starts a subagent and waits for it. Pi has none."""
    errand = {"description": "An errand", "prompt": task}
    general = {**errand, "subagent_type": "general-purpose", "run_in_background": False}
    until_done = "for i in $(seq 9); do [ -e done.flag ] || sleep 1; done"  # these go on beside the subagent
    wait = [driver.shell(until_done), driver.shell(f"{until_done}; true"), driver.shell("sleep 5")]
    return {
        "claude": [("Agent", general)],
        "codex": [
            ("collaboration.spawn_agent", {"task_name": "errand", "message": task, "fork_turns": "none"}),
            ("collaboration.wait_agent", {"timeout_ms": 60_000}),
        ],
        "gemini": [("invoke_agent", {"agent_name": "generalist", "prompt": task})],
        "copilot": [("task", {**errand, "name": "helper", "agent_type": "general-purpose", "mode": "sync"})],
        "qwen": [("agent", general)],
        "opencode": [("task", {**errand, "subagent_type": "general"})],
        "opencode2": [("subagent", {**errand, "agent": "general"})],
        "hermes": [("delegate_task", {"goal": task}), *wait],
        "openclaw": [("tool_call", {"id": "sessions_spawn", "args": {"task": task}}), *wait],
    }[driver.name]
