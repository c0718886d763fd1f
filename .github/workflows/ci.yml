name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        id: newest
        with:
          python-version: "3.15"
          update-environment: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: actions/setup-go@v5
        with:
          go-version: stable
          cache: false
      - uses: mamba-org/setup-micromamba@v2
      - uses: actions/cache@v4
        with:
          path: ~/.cache/spanledger
          key: stack-${{ hashFiles('tests/stack/install.sh', 'tests/stack/*.yaml', 'collector-config/compose.yaml') }}
      - run: .ci/run
        env:
          NEWEST_PYTHON: ${{ steps.newest.outputs.python-path }}
