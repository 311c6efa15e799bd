import os
import shutil

import pytest
from windows.wine import Checkout, booted


@pytest.fixture(scope="session")
def wine(tmp_path_factory):
    if not (shutil.which("wine") and shutil.which("wineserver")):
        pytest.exit("the Windows tests need wine and wineserver on PATH; on Debian: apt install wine wine64", 1)
    with booted(tmp_path_factory.mktemp("wine")) as env:
        yield env


@pytest.fixture
def repo(wine, home):
    return Checkout(wine, f"{os.urandom(4).hex()}/My Projects/项目 (1)")


@pytest.fixture(scope="session")
def guarded(wine):
    """C:\\My App, with two guards and three hosts. Tests share it, and leave its memories and settings alone."""
    repo = Checkout(wine, "My App")
    add = ("knowledge", "add", "--type", "prohibition")
    repo.run(*add, "--title", "No npm", "--content", "请用 pnpm。", "--deny-command", "npm install")
    repo.run(*add, "--title", "Generated", "--content", "Run the generator.", "--deny-path", "src/gen/**")
    repo.run("install", "claude", "cursor", "qwen")
    return repo
