"""Ranking and silence, beside FTS5 and rsi-boot: python tests/bench/quality.py DATA [--no-boot] [SET...]

DATA is a folder of sets. A set has memories.jsonl (id, group, title, content) and queries.jsonl (group, query, gold). A
group is one store, and an empty `gold` means that no memory applies. For silence.py a set also has terms.jsonl (id, terms).
"""

import re
import sqlite3
import sys
from statistics import mean

from common import BOOT, Server, data_sets, project_of, recall_at, store_of


def with_bigrams(text):
    return re.sub(
        "[\u4e00-\u9fff]+",
        lambda run: " " + " ".join(run[0][n : n + 2] for n in range(max(len(run[0]) - 1, 1))) + " ",
        text,
    )


def fts5(memories, queries):
    database = sqlite3.connect(":memory:")
    database.execute("create virtual table m using fts5(title, content, tokenize = 'porter unicode61')")
    database.executemany(
        "insert into m values (?, ?)", [(with_bigrams(row["title"]), with_bigrams(row["content"])) for row in memories]
    )
    for query in queries:
        words = " OR ".join(f'"{word}"' for word in re.findall(r"\w+", with_bigrams(query["query"])))
        yield [
            memories[n - 1]["id"]
            for (n,) in database.execute("select rowid from m where m match ? order by rank limit 10", [words])
        ]


def boot(memories, queries):
    server = Server(BOOT, store_of(memories, "yaml"))
    for query in queries:
        items = server.call("rsi_knowledge_search", query=query["query"], top_k=10)["items"]
        yield [memories[int(item["id"].replace("-", "")[1:], 16)]["id"] for item in items]
    server.close()


def measure(name, stores, rivals):
    found, silent, gold = {"rsi.py": [], **{rival.__name__: [] for rival in rivals}}, {True: [], False: []}, []
    for memories, queries in stores:
        project, names = project_of(memories)
        answerable = [query for query in queries if query["gold"]]
        gold += [query["gold"] for query in answerable]
        found["rsi.py"] += [[names[hit.memory.id] for hit in project.search(query["query"])] for query in answerable]
        for rival in rivals:
            found[rival.__name__] += rival(memories, answerable)
        for query in queries if len(answerable) < len(queries) else ():
            silent[bool(query["gold"])].append(not project.recall(query["query"]).hits)
    cells = [
        f"{ranker} "
        + " / ".join(
            f"{mean(recall_at(count, *pair) for pair in zip(results, gold, strict=True)):.3f}" for count in (5, 10)
        )
        for ranker, results in found.items()
    ]
    cells += [
        f"{label} silent {sum(flags)}/{len(flags)}"
        for label, flags in (("rightly", silent[False]), ("wrongly", silent[True]))
        if flags
    ]
    print(f"{name:<9} recall@5 / @10:", ", ".join(cells), flush=True)


if __name__ == "__main__":
    folder, *wanted = (word for word in sys.argv[1:] if word != "--no-boot")
    for data_set in data_sets(folder, wanted):
        measure(*data_set, [fts5, boot] if BOOT and "--no-boot" not in sys.argv else [fts5])
