PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: install demo lint test test-peers soak bench

install: $(INSTALLED)

$(INSTALLED): pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --requirement requirements-dev.txt --editable .
	touch $@

demo: $(INSTALLED)
	$(BIN)/moorage plan src/moorage/examples/cluster.yaml

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(BIN)/pytest --numprocesses 2 --dist loadfile

test-peers: $(INSTALLED)
	$(BIN)/pytest -m peers

soak: $(INSTALLED)
	$(BIN)/python -m tests.simulation 1 10000

bench: bench-live bench-plan

bench-%: $(INSTALLED)
	$(BIN)/python -m bench.$*
