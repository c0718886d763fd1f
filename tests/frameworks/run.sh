#!/bin/sh
# Tests the built wheel on each agent framework in a venv of its own, or on those that are named.
# The first line of each test file lists the packages that it needs.
set -eu
cd "$(dirname "$0")/../.."
uv=.venv/bin/uv
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# shellcheck disable=SC2046
[ $# -gt 0 ] || set -- $(basename -s .py tests/frameworks/test_*.py | sed 's/^test_//')
$uv build --quiet --wheel --out-dir "$work"

for name; do
    tests=tests/frameworks/test_$name.py
    [ -f "$tests" ] || { echo "$0: there are no tests of a framework named '$name'" >&2; exit 2; }
    echo "== $name"
    $uv venv --quiet --python .venv/bin/python "$work/$name"
    sed -n '1s/^# needs: //p' "$tests" | xargs $uv pip install --quiet --python "$work/$name" "$work"/*.whl --group runner
    "$work/$name/bin/pytest" --quiet "$tests"
    rm -rf "${work:?}/$name"
done
