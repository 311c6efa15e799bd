"""`rsi check`: guards applied to a diff."""


def test_check_names_file_line_and_rule(guarded):
    guarded.write("old.js", "console.log(0)\n" + "keep\n" * 9)
    guarded.write("moved.js", "console.log('long enough to be known as the same file')\n")
    guarded.commit()
    guarded.git("checkout", "-qb", "work")
    guarded.git("mv", "moved.js", "there.js")
    guarded.write("old.js", "  console.log(0)\n" + "keep\n" * 9 + "ok\nconsole.log(1)\n")
    guarded.write("新 file.lock", "x")
    expected = "old.js:12: No console\n新 file.lock:1: Generated\n"
    assert guarded.run("check", code=1).stdout == expected
    assert guarded.run("check", "--staged").stdout == ""
    guarded.git("add", "-A")
    assert guarded.run("check", "--staged", code=1).stdout == expected
    guarded.commit()
    assert guarded.run("check", "--base", "main", code=1).stdout == expected
    assert "cannot compare" in guarded.run("check", "--base", "nowhere", code=1).stderr


def test_a_branch_answers_only_for_its_own_changes_when_the_base_has_moved_on(guarded):
    guarded.write("old.js", "console.log(0)\n")
    guarded.commit()
    guarded.git("branch", "work")
    guarded.write("old.js", "logger.info(0)\n")
    guarded.write("yarn.lock", "regenerated")
    guarded.commit()
    guarded.git("checkout", "-q", "work")
    assert guarded.run("check", "--base", "main").stdout == ""
    guarded.write("new.js", "console.log(1)\n")
    guarded.commit()
    assert guarded.run("check", "--base", "main", code=1).stdout == "new.js:1: No console\n"
