"""The shape that the design promises, and the signs of code that is plain to read."""

import ast
import io
import re
import string
import subprocess
import sys
import tokenize

import pytest
from doors import CHECKOUT, SCRIPT

import rsi

SOURCE = SCRIPT.read_text(encoding="utf-8")
TREE = ast.parse(SOURCE)
NODES = list(ast.walk(TREE))
FUNCTIONS = [node for node in NODES if isinstance(node, ast.FunctionDef)]
BANNER = r"(?m)^# =+(?:\n#)? ([\w ]+):"
BANNERS = [(SOURCE.count("\n", 0, found.start()), found[1]) for found in re.finditer(BANNER, SOURCE)]
SECTIONS = [name for _, name in BANNERS]
LAYERS = dict(re.findall(r"(?m)^ +([A-Z]\w+)  +(\S.*)", rsi.__doc__))
HOSTS = ("claude", "codex", "copilot", "cursor", "gemini", "hermes", "openclaw", "opencode", "pi", "qoder", "qwen")

# Lower these as the file shrinks. Tokens set the time to start, since `python rsi.py` compiles it on every run.
MAX_TOKENS = 84_000
MAX_BYTES = 512_000


def section(line):
    """Its number, from 1."""
    return sum(start < line for start, _ in BANNERS)


def names_in(node, kind):
    return {name.id for name in ast.walk(node) if isinstance(name, ast.Name) and isinstance(name.ctx, kind)}


def defined_by(node):
    if hasattr(node, "name"):
        return {node.name}
    return names_in(node, ast.Store) if isinstance(node, (ast.Assign, ast.AnnAssign)) else set()


def bound_in(node):
    """Its parameters and local variables."""
    return names_in(node, ast.Store) | {part.arg for part in ast.walk(node) if isinstance(part, ast.arg)}


def is_text(node):
    return isinstance(node, ast.Constant) and isinstance(node.value, str)


# ---- Size -------------------------------------------------------------------------------------------------------------


def count_tokens(source):
    """Count names, operators, numbers and strings as Python 3.11 does, for which a whole f-string is one token."""
    count = 0
    open_fstrings = 0
    for token in tokenize.generate_tokens(io.StringIO(source).readline):
        kind = tokenize.tok_name[token.type]
        if kind in ("NAME", "OP", "NUMBER", "STRING", "FSTRING_START") and not open_fstrings:
            count += 1
        if kind == "FSTRING_START":
            open_fstrings += 1
        elif kind == "FSTRING_END":
            open_fstrings -= 1
    return count


def test_tokens_are_counted_alike_on_every_python():
    assert count_tokens("""x = f"{a!r:>{width}} and {f'{b + 1}'}" "more" + 1.5  # a comment\n""") == 6


def test_the_file_stays_within_its_size():
    assert count_tokens(SOURCE) <= MAX_TOKENS
    assert SCRIPT.stat().st_size <= MAX_BYTES


# ---- Sections ---------------------------------------------------------------------------------------------------------


def test_the_docstring_lists_the_sections_in_order():
    assert ", ".join(LAYERS.values()).split(", ") == SECTIONS


def test_no_feature_names_another():
    features = [SECTIONS.index(name) + 1 for name in LAYERS["Features"].split(", ")]
    homes = {name: section(node.lineno) for node in TREE.body for name in defined_by(node)}
    for node in TREE.body:
        if section(node.lineno) in features:
            named = {homes.get(name) for name in names_in(node, ast.Load) - bound_in(node)}
            assert named.intersection(features) <= {section(node.lineno)}, node.lineno


def test_a_section_names_only_what_stands_above_it():
    homes = {name: section(node.lineno) for node in TREE.body for name in defined_by(node) if hasattr(rsi, name)}
    for node in TREE.body:
        used = names_in(node, ast.Load) - bound_in(node)
        below = {name for name in used if homes.get(name, 0) > section(node.lineno)}
        assert not below, f"line {node.lineno} names {below}"


def test_nothing_is_called_by_a_string():
    """A literal key into a registry, or a method found by its name, would get around the order of the sections."""
    by_key = r"""(?:TOOLS|COMMANDS|HOSTS|\.actions)(?:\[|\.get\()"\w|find_tool\("|globals\(\)"""
    assert re.findall(by_key, SOURCE) == []
    assert [node.lineno for node in NODES if isinstance(node, ast.Call) and called(node).startswith("getattr(")] == []


def called(call):
    return ast.unparse(call.func)


def test_only_the_hosts_section_knows_a_particular_host():
    hosts = SECTIONS.index("Hosts") + 1
    translations = {name for name in vars(rsi) if name.lower().startswith(tuple(f"{host}_" for host in HOSTS))}
    for node in NODES:
        if section(getattr(node, "lineno", 0)) != hosts:
            assert not (is_text(node) and node.value in HOSTS), node.lineno
            assert getattr(node, "id", "") not in translations, node.lineno
    comparisons = [ast.unparse(node) for node in NODES if isinstance(node, ast.Compare)]
    assert [
        text
        for text in comparisons
        if re.search(r"host\.name (?:==|!=|in|not in) |host\.\w+ is (?!not None|None)", text)
    ] == []


def test_no_name_is_defined_twice_or_never_used():
    names = [name for node in TREE.body for name in defined_by(node) if hasattr(rsi, name)]
    assert sorted(names) == sorted(set(names))
    # Decorators register the `run_` functions.
    registered = {node.name for node in TREE.body if isinstance(node, ast.FunctionDef) and node.name.startswith("run_")}
    assert set(names) - registered - names_in(TREE, ast.Load) - set(rsi.__all__) <= {"__all__"}


def test_no_local_name_hides_a_function():
    functions = {node.name for node in TREE.body if isinstance(node, ast.FunctionDef)}
    assert {(node.name, name) for node in FUNCTIONS for name in bound_in(node) & functions} == set()


# ---- Plain code -------------------------------------------------------------------------------------------------------


def branches(node):
    """Conditions, loops, handlers, boolean operators and the clauses of a comprehension."""
    if isinstance(node, ast.BoolOp):
        return len(node.values) - 1
    if isinstance(node, ast.comprehension):
        return 1 + len(node.ifs)
    return int(isinstance(node, (ast.If, ast.IfExp, ast.For, ast.While, ast.ExceptHandler)))


def test_few_functions_have_many_branches():
    sizes = [(1 + sum(map(branches, ast.walk(function))), function.name) for function in FUNCTIONS]
    assert [name for size, name in sizes if size > 20] == []
    assert len([name for size, name in sizes if size > 10]) <= 0.08 * len(sizes)


def is_truth_value(node):
    if isinstance(node, ast.Call):
        return bool(re.search(r"\b(?:bool|any|all|isinstance|startswith|endswith|flag|is_\w+|has_\w+)$", called(node)))
    return isinstance(node, ast.Compare) or isinstance(getattr(node, "op", None), (ast.Not, ast.And, ast.Or))


def packing(node):
    """The name of the packed idiom that this is, or ""."""
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult):
        return "multiplies by a truth value" if is_truth_value(node.left) or is_truth_value(node.right) else ""
    if isinstance(node, ast.IfExp) and any(isinstance(part, ast.IfExp) for part in (node.body, node.orelse)):
        return "chains conditional expressions"
    if isinstance(node, (ast.For, ast.comprehension)) and isinstance(node.iter, ast.IfExp):
        return "loops over a conditional expression"
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.IfExp):
        return "uses a conditional expression as a statement"
    if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Tuple) and isinstance(node.value, ast.Tuple):
        return "" if belong_together(node) else "assigns unrelated values in parallel"
    return ""


def belong_together(assignment):
    """A swap, or the parts of one thing."""
    values = assignment.value.elts
    swapped = sorted(map(ast.unparse, values)) == sorted(map(ast.unparse, assignment.targets[0].elts))
    wholes = {ast.unparse(value.value) if isinstance(value, ast.Subscript) else None for value in values}
    return swapped or (len(wholes) == 1 and None not in wholes)


@pytest.mark.parametrize(
    "code",
    [
        "lines += [line] * any(found)",
        "text = name * (a == b)",
        "x = a if b else c if d else e",
        "for item in items if wanted else (): pass",
        "[item for item in (items if wanted else ())]",
        "on() if wanted else off()",
        "workspace, path = plan.workspace, host.path",
    ],
)
def test_each_packed_idiom_is_known(code):
    assert any(map(packing, ast.walk(ast.parse(code))))


def test_no_code_is_packed():
    assert [f"{packing(node)}: {ast.unparse(node)[:80]}" for node in NODES if packing(node)] == []


# ---- Imports and messages ---------------------------------------------------------------------------------------------


def test_only_the_standard_library_is_imported():
    modules = {alias.name for node in NODES if isinstance(node, ast.Import) for alias in node.names}
    modules |= {node.module for node in NODES if isinstance(node, ast.ImportFrom)}
    assert {name.partition(".")[0] for name in modules} <= sys.stdlib_module_names


def test_importing_writes_nothing_and_loads_no_slow_module(repo, home):
    code = f"import sys; sys.path.append({str(CHECKOUT)!r}); import rsi; print(*sys.modules)"
    done = subprocess.run(
        [sys.executable, "-IS", "-c", code], cwd=repo.path, capture_output=True, text=True, check=True
    )
    slow = {"typing", "dataclasses", "argparse", "sqlite3", "subprocess", "pathlib", "hashlib"}
    assert slow.isdisjoint(done.stdout.split())
    assert not repo.files()
    assert not list(home.iterdir())


def test_an_older_python_can_parse_the_file_as_far_as_its_version_check():
    _, _, imported, check, *_ = ast.parse(SOURCE, feature_version=(3, 8)).body
    assert ast.unparse(imported) == "import sys"
    assert ast.unparse(check.test) == f"sys.hexversion < {3 << 24 | 10 << 16}"


def fields_of(text):
    return sorted(name for _, name, _, _ in string.Formatter().parse(text) if name is not None)


def test_both_languages_of_a_message_take_the_same_values():
    messages = [node.value for node in NODES if is_text(node) and node.value.count(" ¦ ") == 1]
    assert len(messages) > 150
    for message in messages:
        english, chinese = message.split(" ¦ ")
        assert fields_of(english) == fields_of(chinese), message
