import time

import pytest


@pytest.fixture
def clock(clock):
    """The library's clock. It starts at the real time, which commands, hooks and files go by."""
    clock.now = time.time()
    return clock


@pytest.fixture
def project(repo, clock):
    return repo.project(clock=clock)
