"""The shell: what a command line runs and writes."""

import random

import pytest
from helpers import refused

import rsi


@pytest.mark.parametrize(
    "line",
    [
        "npm install",
        "cd web && CI=1 sudo npm install",
        "/usr/bin/npm install x",
        "bash -c 'npm install'",
        "$(npm install)",
        'echo "now: $(npm install)"',
        "echo `npm install`",
        "(cd a; npm install) | tee log",
        "sudo -u ci env A=b timeout 5 time -v npm install",
        "n'p'm \"install\"",
        "npm \\\n  install",
        "true\nnpm install 2>&1 >/dev/null",
        "if true; then npm install; fi",
        "f() { npm install; }; f",
        'eval "npm install"',
        "bash -lc \"sh -c 'npm install'\"",
        "bash <<EOF\nnpm install\nEOF",
        "cat <<EOF\n$(npm install)\nEOF",
        "cat <<EOF\ntext\nEOF\nnpm install",
        "ls | xargs -n 1 npm install",
        "npm --prefix web install",
        "NPM.cmd install",
        "git -C web push origin main --force",
        "rm -fr /",
        "python3 -m pip install x",
        "echo x > src/gen/a.ts",
        "cd src && sed -i '' 's/a/b/' gen/a.ts",
        "git rm yarn.lock",
        "cp /tmp/yarn.lock .",
        "cat > a.js <<EOF\nconsole.log(1)\nEOF",
    ],
)
def test_a_forbidden_command_is_refused(guarded, line):
    assert refused(guarded, line)


@pytest.mark.parametrize(
    "line",
    [
        "pnpm install",
        'echo "npm install"',
        "echo '$(npm install)'",
        "git commit -m 'stop using npm install; really'",
        "git commit -m \"$(cat <<'EOF'\nDon't (ever) run\nnpm install\nEOF\n)\"",
        "cat <<EOF > notes.md\nnpm install\nEOF",
        "cat <<'EOF'\n$(npm install)\nEOF",
        "ls # ; npm install",
        "npm installer",
        "npm --silent run install",
        "command -v npm install",
        "git push --force-with-lease",
        "rm -rf /tmp/build",
        "uv pip install x",
        "cat src/gen/a.ts > /tmp/copy",
        "sed -i '' 's/a.lock/b/' README.md",
        'cd "$(mktemp -d)" && touch a.lock',
    ],
)
def test_a_mention_or_a_neighbour_is_allowed(guarded, line):
    assert not refused(guarded, line)


def test_no_noise_before_a_new_line_crashes_the_splitter():
    dice = random.Random(5)
    pieces = [*"'\"`\\$(){}<>|&;# \n", "$(", "<<", "<<-", "EOF", "bash -c ", "eval ", "x", "2>"]
    for _ in range(4000):
        assert rsi.simple_commands("first\n" + "".join(dice.choices(pieces, k=12)))[0].words == ["first"]


@pytest.mark.parametrize(
    "command",
    [
        "git mv {} old.ts",
        "git mv new.ts {}",
        "mv {} old.ts",
        "mv new.ts {}",
        "rm -f {}",
        "touch {}",
        "truncate -s 0 {}",
        "date | tee -a {}",
        "date >> {}",
        "ln -s new.ts {}",
        "install new.ts {}",
        "perl -pi -e 's/a/b/' {}",
    ],
)
def test_each_plain_way_to_write_a_file_is_refused_only_for_a_guarded_one(guarded, command):
    assert refused(guarded, command.format("src/gen/a.ts"))
    assert not refused(guarded, command.format("src/a.ts"))
