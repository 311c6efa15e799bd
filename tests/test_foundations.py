"""Foundations: errors, and reading and writing files safely."""

import stat

import pytest

import rsi


@pytest.mark.parametrize("folder", [".git/bundle", ".GIT/bundle", "vendor/lib/.git/bundle", "shortcut/bundle"])
def test_no_path_that_an_agent_names_leads_into_gits_own_folder(repo, project, folder):
    (repo / "shortcut").symlink_to(".git")
    with pytest.raises(rsi.Error, match="leads outside"):
        project.call("rsi_review", action="snapshot_export", out_dir=folder)
    assert not (repo / folder).exists()


def test_a_folder_whose_name_only_begins_like_the_repositorys_is_outside(repo, project):
    with pytest.raises(rsi.Error, match="leads outside"):
        project.call("rsi_review", action="snapshot_export", out_dir=f"{repo.path}-copy")


def test_a_folder_whose_name_only_begins_like_gits_is_inside(repo, project):
    project.call("rsi_review", action="snapshot_export", out_dir=".github/bundle")
    assert (repo / ".github/bundle/genome.json").exists()


def test_a_rewritten_file_keeps_its_permissions_and_leaves_no_temporary_one(repo, project):
    memory = project.add("Helm", "Deploy with helm")
    path = repo / ".rsi" / memory.path
    path.chmod(0o640)
    repo.run("knowledge", "update", memory.id, "--content", "Deploy with helm, then wait")
    assert "then wait" in path.read_text()
    assert stat.S_IMODE(path.stat().st_mode) == 0o640
    assert list(path.parent.iterdir()) == [path]
