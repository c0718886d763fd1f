#!/bin/sh
# Tests the built wheel on each set of versions in this folder, or on the sets that are named.
# OLDEST_PYTHON and NEWEST_PYTHON name the interpreters, as uv's --python takes them.
set -eu
cd "$(dirname "$0")/../.."
uv=.venv/bin/uv
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
$uv build --quiet --out-dir "$work"

# Slow tests of our own arithmetic, locks and files. Another Python could change their results, but no library's version.
engine="--ignore=tests/operations/test_interrupts.py --ignore=tests/operations/test_scale.py"
for part in clocks default_store fleet hosts reservations sqlite_accidents waiting_mixes; do
    engine="$engine --ignore=tests/budgets/test_budget_$part.py"
done

[ $# -gt 0 ] || set -- oldest newest openai-alone anthropic-alone langchain-alone langchain-1.2 beside-others beside-vendors
for name; do
    python=${OLDEST_PYTHON:-3.11} group=runner plugins=
    case $name in
        oldest) tests="--ignore=tests/stack --ignore=tests/frameworks $engine" ;;
        newest) tests="--ignore=tests/stack --ignore=tests/frameworks" python=${NEWEST_PYTHON:-3.15} group=test ;;
        openai-alone | anthropic-alone) tests="--ignore=tests/adapters/langchain $engine tests/adapters tests/operations tests/grouping tests/patching" ;;
        langchain-alone) tests="tests/versions/test_langchain_alone.py" ;;
        langchain-1.2) tests="tests/adapters/langchain/test_langchain_refusals.py" ;;
        beside-others) tests="tests/versions/test_beside_others.py" ;;
        # The vendors' own pytest plugins would load their SDKs before the tests have turned their telemetry off.
        beside-vendors) tests="tests/versions/test_beside_vendors.py" plugins="--disable-plugin-autoload -p xdist" ;;
        *) echo "$0: there is no set of versions named '$name'" >&2; exit 2 ;;
    esac
    echo "== $name"
    $uv venv --quiet --python "$python" "$work/$name"
    $uv pip install --quiet --compile-bytecode --python "$work/$name" \
        "$work"/*.whl --group $group --requirements "tests/versions/$name.txt"
    # shellcheck disable=SC2086
    "$work/$name/bin/pytest" --quiet -rfE --numprocesses=auto --maxprocesses=4 $plugins $tests
    rm -rf "${work:?}/$name"
done
