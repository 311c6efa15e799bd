"""`rsi.Project`, the library's class."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import titles

import rsi


@pytest.mark.parametrize(
    "arguments", [("", " "), ("Title", "x" * 20_001), ("Title", None), ("Title", "Text", "poem")], ids=range(4)
)
def test_bad_input_is_refused_and_writes_nothing(project, arguments):
    with pytest.raises(rsi.Error):
        project.add(*arguments)
    assert project.memories() == []


def test_a_path_that_is_no_folder_is_refused(repo):
    with pytest.raises(rsi.Error, match="not a folder"):
        rsi.Project(repo / "absent")
    assert repo.files() == {}


@pytest.mark.parametrize("identity", ["taken1", "../outside"])
def test_a_chosen_id_must_be_free_and_plain(project, identity):
    project.add("First", "One", id="taken1")
    with pytest.raises(rsi.Error, match="taken or not valid"):
        project.add("Second", "Two", id=identity)
    assert [memory.title for memory in project.memories()] == ["First"]


def test_a_memory_is_dated_by_the_clock_that_was_passed_in(repo, clock):
    assert repo.project(clock=clock).add("Helm", "Deploy with helm").fields["created_at"] == "2027-01-15T08:00:00Z"


def test_threads_can_share_one_project(project):
    def add_and_find(number):
        project.add(f"Note {number}", f"The code is zq{number}")
        return titles(project.search(f"zq{number}", 1))

    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(add_and_find, range(10, 30)))
    assert found == [[f"Note {number}"] for number in range(10, 30)]
