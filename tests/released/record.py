"""Record a release, so that the tests hold every later rsi.py to it.

    git show COMMIT:rsi.py > release.py
    python tests/released/record.py interface release.py    # rewrites interface.json
    python tests/released/record.py store release.py        # writes store-VERSION.json

Record only a release that passes the tests: the diff of interface.json must add and never take away. Each release's store
is a file of its own, and the older ones stay.
"""

import argparse
import importlib
import json
import shutil
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
FILES = {"interface": "interface.json", "store": "store-{version}.json"}
WIDTH = 120


def laid_out(value, indent=""):
    """JSON for reading and diffing: a short object takes one line, but each key path and list item has its own."""
    line = json.dumps(value, ensure_ascii=False)
    if not value or not isinstance(value, (dict, list)):
        return line
    inner = indent + "  "
    if isinstance(value, list):
        return "[\n" + ",\n".join(inner + laid_out(item, inner) for item in value) + f"\n{indent}]"
    if len(line) < WIDTH - len(inner) and not any(key.startswith("$") or key == "keys" for key in value):
        return line
    rows = (f"{inner}{json.dumps(key, ensure_ascii=False)}: {laid_out(item, inner)}" for key, item in value.items())
    return "{\n" + ",\n".join(rows) + f"\n{indent}}}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=FILES)
    parser.add_argument("release", help="the path of a released rsi.py")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary).resolve()
        (folder / "release").mkdir()
        shutil.copy(arguments.release, folder / "release/rsi.py")
        sys.path[:0] = [str(folder / "release"), str(HERE.parent)]  # from here on, `import rsi` gives the release
        with importlib.import_module("released.running").fresh_account(folder):
            recording = importlib.import_module(f"released.{arguments.part}").describe(folder)
    target = HERE / FILES[arguments.part].format(version=recording["version"])
    target.write_text(laid_out(recording) + "\n", encoding="utf-8")
    print(target)


if __name__ == "__main__":
    main()
