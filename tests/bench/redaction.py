"""Invented secrets, which must go, and look-alikes, which must stay: python tests/bench/redaction.py FILE.jsonl"""

import sys
from pathlib import Path

from common import rows_of, rsi


def is_right(row):
    secret = "".join(row["secret_parts"])  # in pieces, so that no scanner takes it for a real one
    line = row["before"] + secret + row["after"]
    if not secret:
        return rsi.redact(line) == line
    return not any(secret[at : at + 6] in rsi.redact(line) for at in range(max(len(secret) - 5, 1)))


if __name__ == "__main__":
    rows = rows_of(Path(sys.argv[1]))
    wrong = [row["before"] for row in rows if not is_right(row)]
    print(f"{len(rows) - len(wrong)} of {len(rows)} right", *wrong, sep="\n")
