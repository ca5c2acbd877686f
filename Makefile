PYTHON ?= python3
PYTHONS ?= python3.11 python3.12 python3.13
BIN := .venv/bin
PIP := -m pip install --quiet --constraint constraints.txt
PYTEST := -m pytest --numprocesses 2 --dist worksteal
# The tests that need neither torch, Flower nor Dask.
CORE := tests/ring tests/ckks tests/conformance tests/local tests/protocol tests/roles \
	tests/limits tests/net/test_services.py tests/compatibility/test_stored_formats.py \
	--ignore tests/roles/test_executors.py --ignore tests/local/test_forms.py

.PHONY: demo test test-long quick versions lint api bench

demo: .venv/.examples
	$(BIN)/python examples/four_sites.py
	$(BIN)/python examples/byzantine.py --output out/byzantine.png
	$(BIN)/python examples/two_party.py

test: .venv/.dev
	$(BIN)/python $(PYTEST) -m "not long"

test-long: .venv/.dev
	$(BIN)/python $(PYTEST) -m long

# The fuzzer's targets are slow even to import.
quick: .venv/.dev
	$(BIN)/python $(PYTEST) -m "not system and not slow" --ignore tests/project/test_fuzz_targets.py

versions:
	set -e; for python in $(PYTHONS); do \
		$$python -m venv --clear out/venv; \
		out/venv/bin/python $(PIP) --editable ".[cli,privacy]" psutil pytest pytest-xdist scipy; \
		out/venv/bin/python -m pip check; \
		out/venv/bin/python $(PYTEST) -m "not long" $(CORE); \
	done

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

api: .venv/.dev
	$(BIN)/python docs/make_api.py

bench: .venv/.dev
	$(BIN)/python benchmarks/speed.py --chart out/speed.png

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python $(PIP) --editable ".[$*]"
	touch $@
