import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from doors import SCRIPT, Talk


@pytest.fixture(scope="module")
def python(request, tmp_path_factory):
    """A throwaway environment with one version of the SDK. It is made before HOME is emptied, so pip keeps its settings."""
    folder = tmp_path_factory.mktemp("mcp")
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    subprocess.run([folder / "bin/python", "-m", "pip", "install", "--quiet", f"mcp=={request.param}"], check=True)
    return folder / "bin/python"


@pytest.mark.parametrize(
    ("python", "era", "version"),
    [("2.3.0", "modern", "2026-07-28"), ("2.3.0", "legacy", "2025-11-25"), ("1.30.0", "legacy", "2025-11-25")],
    indirect=["python"],
    scope="module",
)
def test_the_official_client_adds_confirms_and_recalls(repo, python, era, version):
    shutil.copy(SCRIPT, repo.path)
    done = subprocess.run(
        [python, Path(__file__).with_name("drive.py"), era], cwd=repo.path, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == {
        "version": version,
        "tools": 15,
        "dialogs that show the rule": 2,
        "recalled": {"once saved": False, "after a no": False, "after a yes": True},
        "is_error": True,
    }
    assert Talk(repo).may_run("npm install") == "deny"
