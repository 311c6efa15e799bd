"""How well rsi.extract finds lasting statements: python tests/bench/extraction.py MESSAGES.jsonl

Repositories fall into two halves by a checksum of their name. The patterns were worked out on the messages of the
first half alone; of the second, only these totals were looked at.
"""

import json
import sys
from pathlib import Path
from zlib import crc32

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
import rsi


def half(row):
    return crc32(row["repo"].encode()) % 2


def report(name, rows):
    positives = sum(row["label"] != "none" for row in rows)
    negatives = [row for row in rows if row["label"] == "none" and row["sample"] == "random"]
    for tier, flags in (("sure", lambda found: any(candidate.sure for candidate in found)), ("both", bool)):
        flagged = [row for row in rows if flags(rsi.extract(row["text"]))]
        right = sum(row["label"] != "none" for row in flagged)
        alarms = sum(row in flagged for row in negatives)
        print(
            f"{name:<9} {tier}: precision {right}/{len(flagged)} = {right / max(len(flagged), 1):.2f}, "
            f"recall {right}/{positives} = {right / positives:.2f}, "
            f"false alarms {alarms}/{len(negatives)} = {alarms / len(negatives):.1%}"
        )


if __name__ == "__main__":
    messages = [row for row in map(json.loads, Path(sys.argv[1]).read_text("utf-8").splitlines()) if row["repo"]]
    report("seen", [row for row in messages if half(row) == 0])
    report("left out", [row for row in messages if half(row) == 1])
    for lang in ("en", "zh"):
        report(lang, [row for row in messages if row["lang"] == lang])
