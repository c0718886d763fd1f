#!/bin/sh
# Tests the built wheel on each set of versions in this folder, or on the sets that are named.
# OLDEST_PYTHON and NEWEST_PYTHON name the interpreters, as uv's --python takes them.
#
# A set is a file of requirements, such as some-name.txt. It runs test_some_name.py, unless `test_set` names other tests.
set -eu
cd "$(dirname "$0")/../.."
uv=.venv/bin/uv
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

QUICK='not slow and not integration'
NOT_QUICK='slow or integration'

run_pytest() {
    "$work/venv/bin/pytest" --quiet -rfE --numprocesses=auto --maxprocesses=4 --dist=worksteal "$@"
}

# Each set runs only the tests whose results its versions could change.
test_set() {
    case $1 in
        oldest)
            run_pytest --skip-missing -m "$QUICK"
            # What leans on the details of OpenTelemetry's SDK, wrapt, msgspec, the clients or LangGraph.
            run_pytest --skip-missing -m "$NOT_QUICK" \
                tests/launch tests/otel tests/patching tests/process tests/adapters/formats tests/compat \
                tests/instrumentors tests/adapters/langchain/test_langchain_pauses.py tests/budgets/test_budget_draws.py \
                tests/budgets/test_budget_command.py tests/budgets/test_budget_managed_redis.py \
                tests/budgets/test_budget_moving_slots.py tests/budgets/test_budget_outages.py \
                tests/budgets/test_budget_redis.py tests/budgets/test_budget_topologies.py
            ;;
        newest)
            run_pytest -m "$QUICK"
            # What leans on the interpreter's imports, signals, forks, threads, garbage collector or SQLite.
            run_pytest --skip-missing -m "$NOT_QUICK" \
                tests/launch tests/cli tests/grouping tests/operations tests/patching tests/process \
                tests/instrumentors tests/budgets/test_budget_waiting_mixes.py \
                tests/budgets/test_budget_fleet.py tests/budgets/test_budget_sqlite_accidents.py \
                tests/budgets/test_budget_redis.py tests/budgets/test_budget_waiting.py
            ;;
        openai-alone | anthropic-alone)
            run_pytest --skip-missing -m "$QUICK" --ignore=tests/adapters/langchain \
                tests/adapters tests/operations tests/grouping tests/patching
            ;;
        langchain-1.2)
            run_pytest --skip-missing tests/adapters/langchain/test_langchain_refusals.py
            ;;
        mcp-1)
            run_pytest tests/across/test_mcp.py
            ;;
        beside-vendors)
            # The vendors' own pytest plugins would load their SDKs before the tests have turned their telemetry off.
            run_pytest --disable-plugin-autoload -p xdist tests/versions/test_beside_vendors.py
            ;;
        *)
            run_pytest "tests/versions/test_$(echo "$1" | tr - _).py"
            ;;
    esac
}

for file in tests/versions/test_*.py; do
    name=$(basename "$file" .py | sed 's/^test_//' | tr _ -)
    [ -f "tests/versions/$name.txt" ] || { echo "$0: no set runs $file. Add $name.txt beside it." >&2; exit 2; }
done

# shellcheck disable=SC2046
[ $# -gt 0 ] || set -- $(basename -s .txt tests/versions/*.txt)
$uv build --quiet --out-dir "$work"

for name; do
    requirements=tests/versions/$name.txt
    [ -f "$requirements" ] || { echo "$0: there is no set of versions named '$name'" >&2; exit 2; }
    python=${OLDEST_PYTHON:-3.11}
    group=runner
    if [ "$name" = newest ]; then
        python=${NEWEST_PYTHON:-3.15}
        group=test
    fi

    echo "== $name"
    $uv venv --quiet --python "$python" "$work/venv"
    $uv pip install --quiet --compile-bytecode --python "$work/venv" \
        "$work"/*.whl --group $group --requirements "$requirements"
    test_set "$name"
    rm -rf "$work/venv"
done
