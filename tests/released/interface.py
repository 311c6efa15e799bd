"""Describe what a release offers to programs: the content of interface.json."""

import inspect
import tempfile
from pathlib import Path

from helpers import Repo
from released import scenario

import rsi


def describe(folder):
    with scenario.start_server(Repo(folder / "listing")) as client:
        listed = client.request("tools/list")["result"]["tools"]
        prompts = client.request("prompts/list")["result"]["prompts"]
    return {
        "version": rsi.__version__,
        "library": {name: describe_name(getattr(rsi, name)) for name in rsi.__all__},
        "tools": {tool["name"]: describe_tool(tool) for tool in listed},
        "prompts": [prompt["name"] for prompt in prompts],
        "commands": declared_commands(),
        "scenario": {chapter: describe_chapter(chapter, folder) for chapter in scenario.CHAPTERS},
    }


def describe_name(thing):
    if not inspect.isclass(thing):
        return {"parameters": parameters_of(thing)}
    members = {name: member for name, member in vars(thing).items() if not name.startswith("_")}
    described = {
        "methods": {name: parameters_of(member) for name, member in members.items() if inspect.isfunction(member)},
        "properties": [name for name, member in members.items() if isinstance(member, property)],
    }
    if not inspect.get_annotations(thing):
        return {"parameters": parameters_of(thing), **described}
    return {"fields": fields_of(thing), **described}


def parameters_of(function):
    rows = []
    for parameter in inspect.signature(function).parameters.values():
        row = {"name": parameter.name, "kind": parameter.kind.name.lower()}
        if parameter.default is not parameter.empty:
            row["optional"] = True
            if not callable(parameter.default):
                row["default"] = parameter.default
        rows.append(row)
    return [row for row in rows if row["name"] != "self"]


def fields_of(record):
    rows = []
    for name in inspect.get_annotations(record):
        if hasattr(record, name):
            rows.append({"name": name, "default": getattr(record, name)})
        else:
            rows.append({"name": name})
    return rows


def describe_tool(tool):
    arguments = declared_arguments(tool["name"])
    for name, schema in tool["inputSchema"]["properties"].items():
        arguments[name]["listed_as"] = {key: schema[key] for key in ("type", "items") if key in schema}
    return {"read_only": tool["annotations"]["readOnlyHint"], "arguments": arguments}


def describe_chapter(chapter, folder):
    steps = {}

    def note(name, outcome, result):
        steps[name] = outcome
        if result is not None:
            steps[name]["keys"] = leaves_of(result)

    with tempfile.TemporaryDirectory(dir=folder) as place:
        scenario.play(chapter, Repo(Path(place) / "app"), note)
    return steps


def leaves_of(result):
    """The deepest key paths, which imply the others. A place that holds several types has them all, as "null string"."""
    found = sorted(set(scenario.key_paths(result)))
    leaves = {}
    for path, kind in found:
        if not any(other.startswith((f"{path}.", f"{path}[]")) for other, _ in found):
            leaves.setdefault(path, []).append(kind)
    return {path: " ".join(kinds) for path, kinds in leaves.items()}


# ---- What no public door shows: limits, unlisted arguments and hidden flags -------------------------------------------
# Only these read private names: the declarations of the current rsi.py. Release 1.0.0 kept its own in two tables.

KINDS = {
    "Text": "text",
    "Choice": "choice",
    "Number": "int",
    "Flag": "flag",
    "Texts": "texts",
    "JsonObject": "object",
    "JsonObjects": "objects",
    "JsonValue": "value",
}


def declared_arguments(tool):
    arguments = {}
    for argument in rsi.TOOLS[tool].all_arguments():
        row = {"type": KINDS[type(argument).__name__]}
        limits = ("choices", "least", "most", "longest", "required")
        row.update({key: value for key, value in vars(argument).items() if key in limits and value is not False})
        if row.get("longest") == rsi.MAX_CONTENT:  # no limit of its own
            del row["longest"]
        arguments[argument.name] = row
    return arguments


def declared_commands():
    return {name: declared_command(command) for name, command in rsi.COMMANDS.items()}


def declared_command(command):
    """A flag is a "switch", takes a "value", or takes "values" by being repeated."""
    takes = {rsi.Flag: "switch", rsi.Texts: "values"}
    arguments = {argument.name: argument for argument in [*rsi.own_arguments(command), *rsi.COMMON_FLAGS]}
    lists = [name for name, argument in arguments.items() if isinstance(argument, rsi.Texts)]
    positionals = [f"{name}+" if name in lists else name for name in command.positional]
    positionals += [f"{name}*" if name in lists else f"{name}?" for name in command.optional]
    flagged = [argument for name, argument in arguments.items() if name not in command.positional]
    flags = {rsi.flag_name(argument): takes.get(type(argument), "value") for argument in flagged}
    return {"positionals": positionals, "flags": {"-h": "switch", **flags}}
