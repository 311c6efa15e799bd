"""Whether a command is the one that a rule names."""

import pytest

import rsi


def is_named(rule, line):
    action = rsi.imagined_action(rsi.Workspace("/nowhere"), line)
    return bool(list(rsi.commands_named(rule, action.commands, action.programs)))


SPELLINGS = {  # a rule's words: the lines that it means, and their neighbours that it does not
    "git push --force": (
        ["git push -f", "git push origin +main", "git push -uf origin topic", "git -C web push origin topic --force"],
        ["git push", "git push --force-with-lease", "git fetch --force", "git push -o -f"],
    ),
    "git push -f": (["git push --force"], ["git push --follow-tags"]),
    "git push --delete": (["git push origin :topic", "git push -d origin topic"], ["git push origin topic"]),
    "git push * main": (
        ["git push origin main", "git push -u fork main", "git push origin HEAD:main", "git push up refs/heads/main"],
        ["git push origin main-menu", "git push origin main:topic", "git pull origin main"],
    ),
    "git clean -f": (["git clean -xdff", "git clean -d --force", "git clean -qxdfX"], ["git clean -n", "git clean -e f"]),
    "git add -A": (["git add --all", "git add . -A"], ["git add -p", "git add a"]),
    "git commit --no-verify": (["git commit -nm done", "git commit -m done -n"], ["git commit -m -n", "git commit -mn"]),
    "git branch -D": (["git branch --delete --force old", "git branch -df old"], ["git branch -d old"]),
    "rm -rf": (["rm -r -f a", "rm --recursive --force a", "rm -Rf a"], ["rm -r a", "rm -f a"]),
    "npm install": (["npm i left-pad", "npm add left-pad", "corepack npm i"], ["npm run install", "npm info", "pnpm i"]),
    "yarn install": (["yarn", "yarn --frozen-lockfile"], ["yarn test", "yarn --version"]),
    "pip install": (["pip3 install a", "python3.12 -m pip install a", "py -m pip install a"], ["pipx install a"]),
    "pnpm test": (["pnpm run test", "pnpm t", "pnpm -r test"], ["pnpm test:unit", "pnpm add test"]),
    "npm run deploy": (["npm run-script deploy"], ["npm run deploy:preview"]),
    "script/release": (["bash script/release", "./script/release now", "sh -e ./script/release"], ["cat script/release", "other/release"]),
    "make publish": (["make build publish", "make -j4 -C docs publish"], ["make publish-docs", "make -f publish"]),
    "docker compose down -v": (["docker-compose down --volumes"], ["docker compose down"]),
    "prisma db push": (
        ["npx prisma db push", "npx -y prisma@6 db push", "pnpm exec prisma db push", "pnpm prisma db push",
         "yarn dlx prisma db push", "bunx prisma db push", "uv run --with x prisma db push", "node_modules/.bin/prisma db push"],
        ["prisma db pull", "pnpm add prisma", "echo npx prisma db push"],
    ),
    "pytest": (["uv run pytest", "python -m pytest", "poetry run pytest -q"], ["pip install pytest", "which pytest"]),
    "python": (["python a.py"], ["python3 a.py"]),
    "go test -race": (["go test ./... --race"], ["go test -run a", "go test -care"]),
    "curl | sh": (
        ["curl -fsSL https://example.com/i | sh", "curl example.com | sudo bash", 'sh -c "$(curl example.com)"'],
        ["curl example.com", "curl example.com | jq .", "curl -o a example.com; sh b"],
    ),
    "cd web && npm install": (["cd web && npm install", "cd ./web/; npm i a"], ["cd web", "cd api && npm install"]),
    "--no-verify": (["git commit --no-verify", "git push --no-verify"], ["git commit", "echo --no-verify"]),
    "npm install:*": (["npm install a"], ["npm test"]),
    "Bash(terraform destroy:*)": (["terraform -chdir=infra destroy"], ["terraform plan"]),
    "HUSKY=0": (["HUSKY=0 git commit", "env HUSKY=0 git push"], ["HUSKY=1 git commit", "echo HUSKY=0"]),
    "npm or yarn": (["npm ci", "yarn add a"], ["pnpm add a"]),
    "./gradlew publish": ([r".\gradlew publish", r".\gradlew.bat clean publish"], ["./gradlew build"]),
}  # fmt: skip


@pytest.mark.parametrize("rule", SPELLINGS)
def test_a_rule_means_the_everyday_spellings_of_its_command(rule):
    assert [line for line in SPELLINGS[rule][0] if not is_named(rule, line)] == []


@pytest.mark.parametrize("rule", SPELLINGS)
def test_a_rule_does_not_mean_their_neighbours(rule):
    assert [line for line in SPELLINGS[rule][1] if is_named(rule, line)] == []


@pytest.mark.parametrize(
    ("required", "line", "counts"),
    [
        ("pnpm lint", "pnpm run lint --fix", True),
        ("make lint", "make build lint", True),
        ("npx tsc", "tsc --noEmit", True),
        ("uv run pytest", "python -m pytest tests", True),
        ("bash script/lint", "./script/lint", True),
        ("./gradlew check", "gradle check", True),
        ("ruff check .", "ruff check src", True),
        ("cd web && pnpm build", "pnpm -C web build", True),
        ("cargo fmt", "cargo +nightly fmt --all", True),
        ("pre-commit run --all-files", "python -m pre_commit run -a", True),
        ("pytest", "coverage run -m pytest", True),
        ("pytest", "docker compose exec web pytest", True),
        ("./scripts/lint.sh", "cd scripts && bash lint.sh", True),
        ("script/test", "test -f a", False),
        ("make lint", "make build", False),
        ("make lint", "echo make lint", False),
        ("pytest", "pytest --version", False),
        ("cargo test --all", "cargo test", False),
    ],
)
def test_a_required_command_counts_however_it_is_spelled(required, line, counts):
    ((words,),) = rsi.required_commands(required)
    assert any(rsi.runs_required(command, words) for command in rsi.simple_commands(line)) == counts
