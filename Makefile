# Each target installs the Python packages that it uses into .venv. CONTRIBUTING.md says what else it needs.
PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest --numprocesses=auto --maxprocesses=4 --dist=worksteal

# The tests start hundreds of Python processes, and without cached bytecode each would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo lint bench test test-slow test-integrations test-versions test-frameworks test-stack test-real-model

demo: .venv/demo.installed
	@$(BIN)/spanledger run --budget model_calls=4 $(BIN)/python examples/demo.py $(ARGS)

# Whatever marks a test has, exactly one of these three targets selects it.
test: .venv/test.installed
	$(PYTEST) -m 'not slow and not integration' $(ARGS)
	@echo 'Left to other targets: test-slow, test-integrations (Redis, other clients), test-versions, test-frameworks, test-stack.'

test-slow: .venv/test.installed
	$(PYTEST) -m 'slow and not integration' $(ARGS)

test-integrations: .venv/integrations.installed
	$(PYTEST) -m integration $(ARGS)

test-versions: .venv/versions.installed
	sh tests/versions/run.sh $(ARGS)

test-frameworks: .venv/versions.installed
	sh tests/frameworks/run.sh $(ARGS)

test-stack: .venv/stack.installed
	sh tests/stack/install.sh
	$(BIN)/pytest tests/stack $(ARGS)

test-real-model: .venv/integrations.installed
	$(BIN)/pytest tests/real_model $(ARGS)

lint: .venv/test.installed .venv/lint.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	@# A handle's operation is not for adapters, though their subclasses inherit the attribute.
	! grep -rnw --include='*.py' _operation src/spanledger/_adapters

bench: .venv/integrations.installed
	$(BIN)/python benchmarks/overhead.py
	$(BIN)/python benchmarks/caps.py
	$(BIN)/python benchmarks/startup.py
	$(BIN)/python benchmarks/other_traffic.py
	$(BIN)/python benchmarks/handoffs.py
	$(BIN)/python benchmarks/across.py
	$(BIN)/python benchmarks/services.py
	$(BIN)/python benchmarks/large_body.py
	$(BIN)/python benchmarks/scale.py
	$(BIN)/python benchmarks/depth.py
	$(BIN)/python benchmarks/store.py

.venv/pip.installed:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --upgrade 'pip>=25.1'
	@touch $@

.venv/%.installed: pyproject.toml .venv/pip.installed
	$(BIN)/python -m pip install --quiet --editable . --group $*
	@touch $@
