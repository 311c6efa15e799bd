import pytest
from conversing_helpers import BAN, FIX, HELM, PORT_ERROR, long


@pytest.fixture
def project(repo):
    """A project whose store exists, since hooks do nothing without one."""
    repo.run("init")
    return repo.project()


@pytest.fixture
def taught(repo, project):
    """A ban with a guard, and a rule and a lesson that are too long for the opening.

    The ban is personal, so that no host can have it from the block in AGENTS.md.
    """
    guard = {"deny_command": ["npm install"], "deny_path": ["gen/"], "deny_text": ["debugger"]}
    project.add("No npm", BAN, "prohibition", personal=True, **guard)
    project.add("Helm", long(HELM))
    project.add("Port", long(FIX), "teaching_case", error_signature=PORT_ERROR)
    return repo
