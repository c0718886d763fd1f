#!/bin/sh
# Puts the programs that tests/stack runs into a cache outside the checkout. What is there and current is left alone.
# Needs Go and micromamba.
set -eu

here=$(cd "$(dirname "$0")" && pwd)
cache=${XDG_CACHE_HOME:-$HOME/.cache}/spanledger
bin=$cache/bin

# The version of an image in compose.yaml, so that what is tested is what is pinned.
tag() { sed -n "s|^ *image: $1:v\{0,1\}||p" "$here/../../collector-config/compose.yaml"; }

COMPOSE=5.5.1
COLLECTOR=v$(sed -n 's/^  version: //p' "$here/collector-manifest.yaml")
ALERTMANAGER=v$(tag prom/alertmanager)
# As Go modules, Jaeger 2.12.0 is v1.75.0 and Prometheus 3.16.0 is v0.316.0.
JAEGER=$(tag jaegertracing/jaeger | awk -F. '{ printf "v1.%d.%d", $2 + 63, $3 }')
PROMETHEUS=$(tag prom/prometheus | awk -F. '{ printf "v0.%d%02d.%d", $1, $2, $3 }')

export CGO_ENABLED=0 GOWORK=off GOFLAGS="-buildvcs=false -trimpath"
export GOGC=400  # The compiler uses more memory and less processor time.

# Unoptimised, because building takes far longer than the tests run.
QUICK='-gcflags=all=-N -l -dwarf=false'
build() { go build "$QUICK" -ldflags='-s -w' "$@"; }

collector() {
    GOBIN=$PWD go install "$QUICK" "go.opentelemetry.io/collector/cmd/builder@$COLLECTOR"
    ./builder --config "$here/collector-manifest.yaml" --skip-compilation
    build -o "$bin/otelcol" .
}

jaeger() {
    go mod init stack
    go get "github.com/jaegertracing/jaeger/cmd/jaeger@$JAEGER"
    build -o "$bin/" github.com/jaegertracing/jaeger/cmd/jaeger
}

prometheus() {
    commands=github.com/prometheus/prometheus/cmd
    go mod init stack
    go get "$commands/prometheus@$PROMETHEUS" "$commands/promtool@$PROMETHEUS"
    build -tags remove_all_sd -o "$bin/" "$commands/prometheus" "$commands/promtool"
}

alertmanager() {
    go mod download "github.com/prometheus/alertmanager@$ALERTMANAGER"
    cp -R "$(go env GOMODCACHE)/github.com/prometheus/alertmanager@$ALERTMANAGER/." .
    chmod -R u+w .
    # The module lacks the built web pages that it embeds. The tests do not open them.
    mkdir -p ui/app/dist/elm ui/app/dist/mantine
    touch ui/app/dist/elm/index.html ui/app/dist/mantine/index.html
    build -o "$bin/" ./cmd/alertmanager
}

compose() {
    micromamba create --yes --prefix "$PWD/env" --override-channels --channel conda-forge "docker-compose=$COMPOSE"
    cp env/bin/docker-compose "$bin"
}

# provide STEP RECIPE PROGRAM...: runs the step in an empty folder, unless this recipe already made its programs.
provide() {
    step=$1 recipe=$2
    shift 2
    current=$(cat "$cache/$step.recipe" 2>/dev/null || true)
    for program; do [ -x "$bin/$program" ] || current=; done
    if [ "$current" = "$recipe" ]; then
        echo "$step: up to date"
        return
    fi
    echo "$step: installing, with its log in $cache/$step.log"
    began=$(date +%s)
    rm -rf "$cache/$step.recipe" "$cache/$step.work"
    mkdir -p "$cache/$step.work"
    # In the background, because a shell ignores `set -e` in a command whose failure it tests.
    (cd "$cache/$step.work" && "$step") >"$cache/$step.log" 2>&1 &
    if ! wait $!; then
        tail -n 30 "$cache/$step.log" >&2
        echo "$step: failed" >&2
        exit 1
    fi
    rm -rf "$cache/$step.work"
    echo "$recipe" >"$cache/$step.recipe"
    echo "$step: installed in $(($(date +%s) - began)) s"
}

mkdir -p "$bin"
provide compose "$COMPOSE" docker-compose

# Two at a time, so that one compiles while the other downloads.
{
    provide jaeger "$JAEGER" jaeger
    provide prometheus "$PROMETHEUS" prometheus promtool
} &
first=$!
{
    provide collector "$(cksum <"$here/collector-manifest.yaml")" otelcol
    provide alertmanager "$ALERTMANAGER" alertmanager
} &
second=$!
status=0
wait $first || status=1
wait $second || status=1
exit $status
