"""install.sh and the wrapper."""

import os
import shutil
import subprocess
import sys

import pytest
from helpers import CHECKOUT, SCRIPT, Repo


@pytest.fixture(autouse=True)
def python_on_path(home, monkeypatch):
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"])


def run(*words, code=0, **options):
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, **options)
    assert done.returncode == code, done.stdout + done.stderr
    return done.stdout + done.stderr


def install(*words, **options):
    return run("/bin/sh", CHECKOUT / "install.sh", *words, **options)


def test_the_file_alone_does_the_main_job(repo):
    shutil.copy(SCRIPT, repo.path)
    python = [sys.executable, "-I", "-S", "rsi.py"]
    run(
        *python, "knowledge", "add", "--title", "项目约定", "--content", "本项目统一使用 snake_case 命名", cwd=repo.path
    )
    assert "snake_case" in run(*python, "recall", "本项目的命名约定是什么", cwd=repo.path)


def test_the_wrapper_runs_from_bytecode_imports_nothing_from_here_and_uninstalls(repo, tmp_path):
    prefix = tmp_path / "it's $a prefix"
    install("--prefix", prefix)
    assert list(prefix.glob("share/rsi/__pycache__/rsi.*.pyc"))
    for name in ("rsi.py", "json.py"):
        repo.write(name, "raise SystemExit('imported from here')")
    printed = run(prefix / "bin/rsi", "--version", cwd=repo.path, env={**os.environ, "PYTHONPATH": "."})
    assert printed.startswith("rsi.py 1.")
    install(f"--prefix={prefix}", "--uninstall")
    assert [path for path in prefix.rglob("*") if path.is_file()] == []


def test_it_installs_from_a_git_url_and_vendors(repo, home, tmp_path):
    origin = Repo(tmp_path / "origin")
    origin.write("rsi.py", SCRIPT.read_bytes() + b"# from origin\n")
    origin.commit()
    install("--from", origin.path.as_uri())
    assert (home / ".local/share/rsi/rsi.py").read_text("utf-8").endswith("# from origin\n")
    install("--vendor", repo.path)
    assert repo.files() == {"rsi.py": SCRIPT.read_bytes()}


def test_another_program_is_never_overwritten(repo, home):
    repo.write("rsi.py", "theirs")
    repo.write(home / ".local/bin/rsi", "theirs")
    for words in (["--vendor", repo.path], [], ["--uninstall"]):
        assert "another program" in install(*words, code=1)


def test_an_older_python_gets_one_line(repo, tmp_path):
    repo.write(tmp_path / "bin/python3", "#!/bin/sh\nexit 1\n").chmod(0o755)
    for tool in ("cat", "dirname"):
        (tmp_path / "bin" / tool).symlink_to(shutil.which(tool))
    printed = install(env={"PATH": str(tmp_path / "bin"), "HOME": str(tmp_path)}, code=1)
    assert printed == "rsi.py needs Python 3.10 or newer, and none is on the PATH\n"
