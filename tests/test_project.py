"""`rsi.Project`, the library's class."""

import pytest

import rsi


@pytest.mark.parametrize(
    "arguments", [("", " "), ("Title", "x" * 20_001), ("Title", None), ("Title", "Text", "poem")], ids=range(4)
)
def test_bad_input_is_refused_and_writes_nothing(project, arguments):
    with pytest.raises(rsi.Error):
        project.add(*arguments)
    assert project.memories() == []
