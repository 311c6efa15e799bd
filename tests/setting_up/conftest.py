import os
import shutil
import sys

import pytest
from doors import Repo
from setting_up.wiring import IN_PROJECT, vendor


@pytest.fixture(autouse=True)
def python_on_path(home, monkeypatch):
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"])


@pytest.fixture(scope="session")
def shared_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("shared")


@pytest.fixture
def team(shared_folder, home, python_on_path, monkeypatch):
    """A vendored set-up for every host, committed. Tests share it, since each new copy of rsi.py must be compiled."""
    monkeypatch.setenv("RSI_HOME", str(shared_folder / "user"))
    path = shared_folder / "team"
    if not path.exists():
        vendor(Repo(path), *IN_PROJECT).commit()
    return Repo(path, init=False)


@pytest.fixture
def place(shared_folder, home, monkeypatch):
    """A path with nothing at it. It is the same for each test, so that bytecode that is kept by path serves again."""
    monkeypatch.setenv("RSI_HOME", str(shared_folder / "user"))
    shutil.rmtree(shared_folder / "all", ignore_errors=True)
    return shared_folder / "all/packages/services/the 商店 (web) with its own long name"


@pytest.fixture
def teammate(shared_folder, team):
    """A clone of `team` in which nobody has run `install`. Tests share it too."""
    path = shared_folder / "a clone's (place)"
    return Repo(path, init=False) if path.exists() else team.clone(path)
