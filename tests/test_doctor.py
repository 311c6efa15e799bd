"""`rsi doctor`: each fault is named, with what to do about it."""

import pytest


def faults(repo):
    return [check["text"] for check in repo.json("doctor", code=1)["checks"] if check["level"] == "fault"]


def test_without_a_store_it_says_how_to_start_one_and_writes_nothing(repo):
    assert "rsi init" in repo.run("doctor", code=1).stderr
    assert repo.files() == {}


def test_a_sound_store_is_counted_and_a_mistyped_setting_is_only_a_note(repo, project):
    project.add("Helm", "Deploy with helm")
    project.call("rsi_knowledge_add", title="Tabs", content="Use tabs", content_type="convention")
    repo.write(".rsi/config.yaml", "reveiw: all\n")
    checks = repo.json("doctor")["checks"]
    assert {"level": "ok", "text": "store: 2 memories, 1 await review"} in checks
    assert [check["level"] for check in checks if "reveiw" in check["text"]] == ["note"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("config.yaml", "review: 'open"),
        ("harness/strategy.yaml", "top_n: 'open"),
        ("state/votes.json", "{"),
        ("memory/conventions/broken.md", "---\ntitle: 'open\n---\nText"),
        ("memory/documentation/misplaced.md", "---\ndeny_command: npm\n---\nUse pnpm"),
    ],
)
def test_a_faulty_file_is_named_and_deleting_it_clears_the_fault(repo, project, name, text):
    path = repo.write(f".rsi/{name}", text)
    assert any(name in fault for fault in faults(repo))
    path.unlink()
    assert "fault" not in repo.run("doctor").stdout
