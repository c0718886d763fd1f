# Needs only Python 3.11 or later. Each target installs what it uses into .venv.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench test-stack test-versions test-frameworks

demo: .venv/demo.installed
	@$(BIN)/spanledger run --budget model_calls=4 $(BIN)/python examples/demo.py $(ARGS)

test: .venv/test.installed .venv/integrations.installed
	$(BIN)/pytest --numprocesses=auto --maxprocesses=4 --ignore=tests/stack --ignore=tests/frameworks $(ARGS)

lint: .venv/test.installed .venv/lint.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	@# A handle's operation is not for adapters, though their subclasses inherit the attribute.
	! grep -rnw --include='*.py' _operation src/spanledger/_adapters

bench: .venv/test.installed .venv/integrations.installed
	$(BIN)/python benchmarks/overhead.py
	$(BIN)/python benchmarks/caps.py
	$(BIN)/python benchmarks/startup.py
	$(BIN)/python benchmarks/other_traffic.py
	$(BIN)/python benchmarks/handoffs.py
	$(BIN)/python benchmarks/large_body.py
	$(BIN)/python benchmarks/scale.py
	$(BIN)/python benchmarks/store.py

# Builds the Collector and Jaeger the first time, which needs Go: see docs/architecture.md.
test-stack: .venv/test.installed
	sh tests/stack/install.sh
	$(BIN)/pytest tests/stack $(ARGS)

test-versions: .venv/versions.installed
	sh tests/versions/run.sh $(ARGS)

test-frameworks: .venv/versions.installed
	sh tests/frameworks/run.sh $(ARGS)

.venv/pip.installed:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --upgrade 'pip>=25.1'
	@touch $@

.venv/%.installed: pyproject.toml .venv/pip.installed
	$(BIN)/python -m pip install --quiet --editable . --group $*
	@touch $@
