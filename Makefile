PYTHON ?= python3
BIN := .venv/bin
UV := .uv/bin/uv

.PHONY: run test lint bench lock

# Options go in ARGS, such as: make run ARGS="--port 9000"
run: .venv/has-run
	$(BIN)/metric-broker serve $(ARGS)

test: .venv/has-test
	@if command -v npm >/dev/null && [ ! -d node_modules ]; then npm ci; fi
	$(BIN)/python -m compileall -q src
	$(BIN)/python -c 'import tests.support.preload'  # compiles the kernels once, and not in each worker
	$(BIN)/python -m pytest --numprocesses=3 --dist=loadfile $(ARGS)

lint: .venv/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/has-bench
	$(BIN)/python -m benchmarks $(ARGS)

# After changing a dependency. ARGS=--upgrade takes the latest release of each.
lock: | $(UV)
	$(UV) pip compile -q pyproject.toml --all-extras --universal --no-header --no-annotate -o requirements.lock $(ARGS)

$(UV):
	$(PYTHON) -m venv .uv
	.uv/bin/pip install --quiet uv

# uv finds the Python that .python-version names, or downloads it. That stays 3.14 until orjson has wheels for 3.15.
$(BIN)/pip: .python-version | $(UV)
	$(UV) run --no-project --isolated python -m venv --clear .venv

extras-run :=
extras-test := [test]
extras-lint := [test,lint]
extras-bench := [test,bench]

.venv/has-%: pyproject.toml requirements.lock $(BIN)/pip
	$(BIN)/pip install --quiet --constraint requirements.lock --editable ".$(extras-$*)"
	@touch $@
