"""The memory record, and its file."""

import pytest

import rsi

FILE = "---\nid: 3f9c2a71e0b84d56a1c7d9e04b6f8a23\ntitle: Auth: refresh (v2: new) 令牌\ntags: [api, 认证]\n---\n先刷新，再重试。\nThen retry."


@pytest.mark.parametrize(
    "data",
    [
        FILE.encode(),
        FILE.encode("utf-8-sig"),
        FILE.replace("\n", "\r\n").encode(),
        FILE.replace("\n", "\r").encode(),
        FILE.encode("utf-16"),
        FILE.encode("utf-16-be"),
        FILE.encode("gbk"),
        (
            "\n" + FILE.replace("title:", "Title :").replace("---\n", "--- \n").replace("[api, 认证]", "api，认证")
        ).encode(),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(repo, project, data):
    repo.write(".rsi/memory/conventions/auth.md", data)
    (memory,) = project.memories()
    assert memory.title == "Auth: refresh (v2: new) 令牌"
    assert memory.content == "先刷新，再重试。\nThen retry."
    assert memory.type == "convention"
    assert memory.fields == {"tags": ["api", "认证"]}


def test_a_bare_file_is_a_memory_and_moving_it_changes_only_its_status(repo, project):
    path = repo.write(".rsi/memory/pending/prohibitions/friday.md", "# No Friday deploys\n\nWait for Monday.")
    (waiting,) = project.memories()
    assert (waiting.type, waiting.status, waiting.title) == ("prohibition", "pending_review", "No Friday deploys")
    repo.write(".rsi/memory/prohibitions/friday.md", path.read_text())
    path.unlink()
    (hit,) = project.recall("deploy on Friday").hits
    assert (hit.memory.id, hit.memory.status) == (waiting.id, "active")


def test_front_matter_may_end_the_file(repo, project):
    repo.write(".rsi/memory/conventions/a.md", "---\ntitle: Only a title\n---")
    assert [memory.title for memory in project.memories()] == ["Only a title"]


def test_unknown_fields_survive_a_rewrite(repo, project):
    repo.write(
        ".rsi/memory/documentation/a.md", "---\nid: abc123\nowner:\n  team: pay\n  since: [2020, 1.10]\n---\nText"
    )
    project.call("rsi_knowledge_update", id="abc123", content="New text")
    assert project.memories()[0].fields["owner"] == {"team": "pay", "since": [2020, "1.10"]}


@pytest.mark.parametrize(
    ("values", "named"),
    [
        (["a"], {}),
        (["a", "b", True, "surplus"], {}),
        (["a", "b", True], {"other": 1}),
        (["a", "b", True], {"type": "a"}),
    ],
)
def test_a_record_refuses_wrong_arguments(values, named):
    with pytest.raises(TypeError, match="Candidate takes type, text, sure"):
        rsi.Candidate(*values, **named)


def test_equal_records_hash_alike_and_share_no_default(project):
    project.add("Helm", "Deploy with helm")
    assert len({*project.memories(), *project.memories()}) == 1
    first, second = (rsi.Memory(name, "convention", "active", "T", "C") for name in "ab")
    first.fields["tags"] = ["x"]
    assert second.fields == {}
