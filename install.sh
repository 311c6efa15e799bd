#!/bin/sh
# Install rsi.py and an "rsi" command, or copy rsi.py into a repository. Needs no pip.
set -eu

usage() {
    cat <<'EOF'
usage: install.sh [--prefix DIR] [--from GIT_URL] [--vendor DIR | --uninstall]

  --prefix DIR    install DIR/bin/rsi and DIR/share/rsi/ (default: ~/.local)
  --from GIT_URL  take rsi.py from this repository, not from beside this script
  --vendor DIR    only copy rsi.py into DIR
  --uninstall     remove what was installed under the prefix
EOF
}

fail() {
    printf 'install.sh: %s\n' "$1" >&2
    exit "${2:-1}"
}

quoted() {
    printf "'%s'" "$(printf %s "$1" | sed "s/'/'\\\\''/g")"
}

# Prints the path of a Python 3.10+. The wrapper gets a copy, for the day when the one found now is gone.
finder=$(
    cat <<'EOF'
find_python() {
    for name in python3 python python3.15 python3.14 python3.13 python3.12 python3.11 python3.10; do
        "$name" -I -c 'import sys; sys.version_info < (3, 10) and sys.exit(1); print(getattr(sys, "_base_executable", sys.executable))' 2>/dev/null && return
    done
    echo "rsi.py needs Python 3.10 or newer, and none is on the PATH" >&2
    return 1
}
EOF
)
mark="# Written by the install.sh of rsi.py."
prefix="" from="" vendor="" uninstall=""

while [ $# -gt 0 ]; do
    option=${1%%=*}
    case $1 in
    --prefix=* | --from=* | --vendor=*) value=${1#*=} ;;
    --prefix | --from | --vendor) value=${2:-} && [ $# -gt 1 ] && shift ;;
    --uninstall) value=yes ;;
    -h | --help) usage && exit 0 ;;
    *) fail "unknown option $1; see --help" 2 ;;
    esac
    [ -n "$value" ] || fail "$option needs a value" 2
    case $option in
    --prefix) prefix=$value ;;
    --from) from=$value ;;
    --vendor) vendor=$value ;;
    *) uninstall=yes ;;
    esac
    shift
done
[ -z "$vendor" ] || [ -z "$uninstall" ] || fail "--uninstall does not go with --vendor; delete that rsi.py yourself" 2

case ${prefix:=$HOME/.local} in /*) ;; *) prefix=$PWD/$prefix ;; esac
wrapper=$prefix/bin/rsi library=$prefix/share/rsi
if [ -z "$vendor" ] && { [ -e "$wrapper" ] || [ -L "$wrapper" ]; } && ! grep -qsF "$mark" "$wrapper"; then
    fail "$wrapper is another program (perhaps rsi-boot); remove it, or choose another --prefix"
fi

if [ -n "$uninstall" ]; then
    rm -f "$wrapper" "$library/rsi.py" "$library"/__pycache__/rsi.*.pyc
    rmdir "$library/__pycache__" "$library" 2>/dev/null || true
    echo "Removed $wrapper and $library. No memory was touched."
    exit 0
fi

source=$(dirname -- "$0")/rsi.py
if [ -n "$from" ]; then
    clone=$(mktemp -d)
    trap 'rm -rf "$clone"' EXIT
    git clone --quiet --depth 1 -- "$from" "$clone" || fail "could not clone $from"
    source=$clone/rsi.py
fi
[ -f "$source" ] || fail "there is no rsi.py at $source; run this from a checkout, or give --from GIT_URL"

copy_to() {
    cp -- "$source" "$1/rsi.py.tmp" && mv -f -- "$1/rsi.py.tmp" "$1/rsi.py"
}

if [ -n "$vendor" ]; then
    [ -d "$vendor" ] || fail "$vendor is not a folder"
    [ ! -e "$vendor/rsi.py" ] || grep -q 'every coding agent shares' "$vendor/rsi.py" || fail "$vendor/rsi.py is another program"
    copy_to "$vendor"
    echo "Copied $vendor/rsi.py. Next, in that folder: python3 rsi.py install"
    exit 0
fi

eval "$finder"
python=$(find_python)
mkdir -p "$prefix/bin" "$library"
copy_to "$library"
"$python" -I -m py_compile "$library/rsi.py"
# -I keeps the current folder and PYTHONPATH out of the import path; importing the module uses its bytecode.
# main has written everything when it returns, and taking the interpreter apart would add a tenth to a status line.
cat >"$wrapper.tmp" <<EOF
#!/bin/sh
$mark
$finder
python=$(quoted "$python")
[ -x "\$python" ] || python=\$(find_python) || exit 1
exec "\$python" -IS -c 'import os, sys; sys.path.append(sys.argv.pop(1)); import rsi; os._exit(rsi.main())' $(quoted "$library") "\$@"
EOF
chmod +x "$wrapper.tmp"
mv -f "$wrapper.tmp" "$wrapper"
echo "Installed $wrapper. Next, in a repository: rsi install"
case :$PATH: in *:"$prefix/bin":*) ;; *) echo "Add $prefix/bin to your PATH first." ;; esac
