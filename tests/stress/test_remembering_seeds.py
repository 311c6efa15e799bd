"""More seeds for the random tests of saving, of the store's files and of what is private."""

import pytest
from doors import seeds
from remembering import test_files_and_settings as files
from remembering import test_privacy as privacy
from remembering import test_saving as saving


@pytest.fixture
def author(repo, request):
    return saving.Author(repo, request.node.name)


@pytest.fixture
def developer(repo, request):
    return privacy.Developer(repo, request.node.name)


@seeds(5)
@pytest.mark.parametrize("field", saving.UPDATES)
def test_an_update_changes_only_its_field(repo, author, field, seed):
    saving.test_an_update_changes_only_its_field(repo, author, field)


@seeds(5)
@pytest.mark.parametrize(("action", "status"), [("approve", "active"), ("reject", "archived")])
def test_a_review_keeps_the_candidates_text(repo, author, action, status, seed):
    saving.test_a_review_keeps_the_candidates_text(repo, author, action, status)


@seeds(5)
@pytest.mark.parametrize(
    "story",
    [
        saving.test_deleting_archives_the_text_as_it_was,
        saving.test_the_memory_that_a_merge_keeps_only_gains_labels,
        saving.test_dream_refiles_a_memory_as_it_is_and_undo_puts_it_back,
        saving.test_two_branches_that_change_different_fields_merge_cleanly,
    ],
)
def test_a_hand_written_file_is_kept(repo, author, story, seed):
    story(repo, author)


@seeds(10)
def test_no_order_of_git_moves_commits_or_loses_anything_private(repo, developer, seed):
    privacy.test_no_order_of_git_moves_commits_or_loses_anything_private(repo, developer, seed)


@seeds(4)
@pytest.mark.parametrize(
    "story",
    [
        privacy.test_restore_brings_back_exactly_what_a_clean_took,
        privacy.test_a_write_after_a_clean_costs_nothing_that_could_be_restored,
    ],
)
def test_what_a_clean_took_comes_back(repo, developer, story, seed):
    story(repo, developer, seed)


@seeds(10)
def test_a_glob_matches_what_git_ignores(repo, seed):
    files.test_a_glob_matches_what_git_ignores(repo, seed + 1000)


@seeds(10)
@pytest.mark.parametrize(
    "story",
    [
        files.test_whatever_a_field_is_given_reads_back_the_same,
        files.test_noise_in_front_matter_is_read_or_refused_and_stops_nothing,
    ],
)
def test_front_matter_takes_any_value_and_any_noise(repo, project, story, seed):
    story(repo, project, seed + 1000)
