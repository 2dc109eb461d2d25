# Sourced by the other scripts: `setup [EXTRA]` creates or refreshes .venv, and prints only to stderr.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/.venv

setup() {
    local extra=${1:-} python stamp
    stamp=$venv/installed${extra:+-$extra}
    # The stamp holds the checkout's path too, because a virtual environment does not survive a move.
    wanted() { echo "$root"; cat "$root/pyproject.toml"; }
    if [ -x "$venv/bin/python" ] && wanted | cmp -s - "$stamp"; then
        return
    fi
    if ! "$venv/bin/pip" --version >/dev/null 2>&1 || ! grep -qF "$venv" "$venv/bin/pip"; then
        for python in ${PYTHON:-} python3 python3.14 python3.13 python3.12 python3.11 ""; do
            "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && break
        done
        if [ -z "$python" ]; then
            echo "error: profkit needs Python 3.11 or later. Install it, or set PYTHON to its path." >&2
            exit 2
        fi
        "$python" -m venv --clear "$venv" >&2
    fi
    echo "Installing into $venv. The first time takes a few minutes and about 7 GB." >&2
    if ! "$venv/bin/python" -m pip install --editable "$root${extra:+[$extra]}" >"$venv/install.log" 2>&1; then
        tail -n 20 "$venv/install.log" >&2
        echo "error: the installation failed. All of pip's output is in $venv/install.log." >&2
        exit 2
    fi
    wanted | tee "$venv/installed" >"$stamp"
}
