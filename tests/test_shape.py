"""The shape that the design promises."""

import ast
import re
import string
import subprocess
import sys

from helpers import CHECKOUT, SCRIPT

import rsi

SOURCE = SCRIPT.read_text(encoding="utf-8")
TREE = ast.parse(SOURCE)
BANNERS = [(SOURCE.count("\n", 0, found.start()), found[1]) for found in re.finditer(r"(?m)^# =+\n# ([\w ]+):", SOURCE)]


def section(line):
    return sum(start < line for start, _ in BANNERS)


def names_in(node, kind):
    return {name.id for name in ast.walk(node) if isinstance(name, ast.Name) and isinstance(name.ctx, kind)}


def test_the_docstring_lists_the_sections_in_order():
    assert [name for _, name in BANNERS] == re.findall(r"(?m)^ +([A-Z][\w ]+?)  +\S", rsi.__doc__)


def test_a_section_names_only_what_stands_above_it():
    homes = {}
    for node in TREE.body:
        defined = (
            [node.name]
            if hasattr(node, "name")
            else names_in(node, ast.Store)
            if isinstance(node, (ast.Assign, ast.AnnAssign))
            else []
        )
        homes.update({name: section(node.lineno) for name in defined if hasattr(rsi, name)})
    for node in TREE.body:
        local = names_in(node, ast.Store) | {
            getattr(part, "arg", None) or getattr(part, "name", None) for part in ast.walk(node)
        }
        below = {name for name in names_in(node, ast.Load) - local if homes.get(name, 0) > section(node.lineno)}
        assert not below, f"line {node.lineno} names {below}"


def test_no_name_is_defined_twice_or_never_used():
    names = [node.name for node in TREE.body if hasattr(node, "name")]
    assert len(names) == len(set(names))
    undecorated = {node.name for node in TREE.body if hasattr(node, "name") and not node.decorator_list}
    constants = {name for name in vars(rsi) if name.isupper()}
    assert (undecorated | constants) - names_in(TREE, ast.Load) - set(rsi.__all__) == set()


def test_only_the_standard_library_is_imported():
    modules = {alias.name for node in ast.walk(TREE) if isinstance(node, ast.Import) for alias in node.names}
    modules |= {node.module for node in ast.walk(TREE) if isinstance(node, ast.ImportFrom)}
    assert {name.partition(".")[0] for name in modules} <= sys.stdlib_module_names


def test_importing_writes_nothing_and_loads_no_slow_module(repo, home):
    code = f"import sys; sys.path.append({str(CHECKOUT)!r}); import rsi; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-IS", "-c", code], cwd=repo.path, capture_output=True, text=True, check=True
    ).stdout.split()
    assert not {"typing", "dataclasses", "argparse", "sqlite3", "subprocess", "pathlib", "hashlib"} & set(loaded)
    assert not repo.files() and not list(home.iterdir())


def test_an_older_python_can_parse_the_file_as_far_as_its_version_check():
    _, _, imported, check, *_ = ast.parse(SOURCE, feature_version=(3, 8)).body
    assert (ast.unparse(imported), ast.unparse(check.test)) == ("import sys", "sys.version_info < (3, 10)")


def test_both_languages_of_a_message_take_the_same_values():
    texts = [node.value for node in ast.walk(TREE) if isinstance(node, ast.Constant) and isinstance(node.value, str)]
    messages = [text for text in texts if text.count(" ¦ ") == 1]
    assert len(messages) > 150
    for message in messages:
        english, chinese = (
            sorted(name for _, name, _, _ in string.Formatter().parse(half) if name is not None)
            for half in message.split(" ¦ ")
        )
        assert english == chinese, message
