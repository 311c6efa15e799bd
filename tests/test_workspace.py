"""The workspace: finding the repository and its store, and the configuration."""

import json

import pytest
from helpers import SECRET, Repo, titles

import rsi


def test_a_subfolder_finds_the_repositorys_store(repo):
    (repo / "packages/web").mkdir(parents=True)
    repo.run("knowledge", "add", "--content", "Deploy with helm", cwd="packages/web")
    assert not (repo / "packages/web/.rsi").exists()
    assert titles(rsi.Project(repo / "packages").search("helm")) == ["Deploy with helm"]


def test_a_worktree_uses_an_untracked_store_of_the_main_checkout(repo, tmp_path):
    repo.commit()
    repo.project().add("Helm", "Deploy with helm")
    repo.git("worktree", "add", "-q", str(tmp_path / "tree"))
    assert titles(rsi.Project(tmp_path / "tree").recall("helm")) == ["Helm"]
    assert not (tmp_path / "tree/.rsi").exists()


def test_a_worktree_has_its_own_tracked_files_and_shares_the_rest(repo, project, tmp_path):
    repo.run("init")
    repo.commit()
    repo.git("worktree", "add", "-q", str(tmp_path / "tree"))
    other = rsi.Project(tmp_path / "tree")
    other.add("Branch only", "Uses the new router")
    other.add("Mine", "I like short answers", personal=True)
    other.call("rsi_knowledge_add", title="Waits", content="Use tabs", content_type="convention")
    assert len(other.memories()) == 3
    repo.git("worktree", "remove", "--force", str(tmp_path / "tree"))
    assert sorted(memory.title for memory in project.memories()) == ["Mine", "Waits"]


def test_repositories_share_nothing_whatever_their_names_or_places(repo, project, tmp_path):
    project.add("Helm", "Deploy with helm")
    assert Repo(tmp_path / "elsewhere" / repo.path.name).project().memories() == []
    assert Repo(repo / "nested").project().memories() == []


def test_the_home_folder_is_no_project(home):
    (home / ".rsi").mkdir()
    with pytest.raises(rsi.Error, match="RSI_PROJECT_ROOT"):
        rsi.Project(home)


def test_the_binding_order(home, tmp_path, monkeypatch):
    folders = {
        name: str(Repo(tmp_path / name).path) for name in ("cwd", "editor", "listed", "roots", "variable", "flag")
    }
    monkeypatch.chdir(folders["cwd"])
    monkeypatch.setenv("RSI_PROJECT_ROOT", "${workspaceFolder}")
    assert rsi.find_project() == folders["cwd"]
    monkeypatch.setenv("CURSOR_PROJECT_DIR", folders["editor"])
    assert rsi.find_project() == folders["editor"]
    monkeypatch.setenv("WORKSPACE_FOLDER_PATHS", json.dumps(["/absent", f"file://{folders['listed']}"]))
    assert rsi.find_project() == folders["listed"]
    assert rsi.find_project("", [folders["roots"]]) == folders["roots"]
    monkeypatch.setenv("RSI_PROJECT_ROOT", folders["variable"])
    assert rsi.find_project("", [folders["roots"]]) == folders["variable"]
    assert rsi.find_project(folders["flag"]) == folders["flag"]


def test_each_link_of_the_configuration_chain_beats_the_one_before(repo, project, home, monkeypatch):
    for number in range(9):
        project.add(f"Helm {number}", "Deploy with helm")

    def count(**arguments):
        return len(repo.project().call("rsi_recall", task="helm", **arguments)["data"]["items"])

    assert count() == 5
    for path, number in ((home / ".rsi/config.yaml", 1), (repo / "rsi-boot.yaml", 2), (repo / ".rsi/config.yaml", 3)):
        repo.write(path, f"retrieval:\n  top_n: {number}\n")
        assert count() == number
    monkeypatch.setenv("RSI_TOP_N", "4")
    assert (count(), count(top_k=6)) == (4, 6)


@pytest.mark.parametrize("name", ["rsi-boot.yaml", ".rsi/config.yaml"])
@pytest.mark.parametrize("command", [["serve"], ["recall", "x"]])
def test_a_plain_secret_in_a_project_file_stops_the_start(repo, name, command):
    repo.write(name, f"enhance:\n  model:\n    api_key: {SECRET}\n")
    done = repo.run(*command, code=1)
    assert name in done.stderr
    assert "enhance.model.api_key" in done.stderr
    assert SECRET not in done.stderr
    assert not done.stdout


@pytest.mark.parametrize("line", ["review: sometimes", "retrieval: {top_n: many}", "masking: {extra_rules: [ACME]}"])
def test_a_wrong_setting_is_named(repo, line):
    repo.write(".rsi/config.yaml", line)
    assert line.partition(":")[0] in repo.run("recall", "x", code=1).stderr


def test_a_store_of_a_newer_format_is_read_and_not_written(repo, project):
    project.add("Helm", "Deploy with helm")
    assert json.loads(repo.read(".rsi/identity.json"))["format"] == 1
    repo.write(".rsi/identity.json", '{"format": 2}')
    before = repo.files()
    assert titles(repo.project().recall("helm")) == ["Helm"]
    with pytest.raises(rsi.Error, match="update rsi.py"):
        repo.project().add("More", "More")
    assert repo.files() == before


@pytest.mark.parametrize("name", ["~/.rsi/config.yaml", "rsi-boot.yaml", ".rsi/config.yaml"])
def test_a_running_process_follows_each_configuration_file(repo, project, home, name):
    for number in range(5):
        project.add(f"Helm {number}", "Deploy with helm")
    assert len(project.recall("helm").hits) == 5
    path = repo.write(name.replace("~", str(home)), "retrieval:\n  top_n: 2\n")
    assert len(project.recall("helm").hits) == 2
    path.write_text("retrieval:\n  top_n: 3\n")
    assert len(project.recall("helm").hits) == 3
    path.unlink()
    assert len(project.recall("helm").hits) == 5
