PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: install browser demo lint manifests test test-peers soak bench

install: $(INSTALLED)

$(INSTALLED): pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --requirement requirements-dev.txt --editable .
	touch $@

# The dashboard's tests need Chromium: the system's where we may install it, else Playwright's own.
browser: $(INSTALLED)
	@if command -v chromium >/dev/null || command -v chromium-browser >/dev/null; then :; \
	elif [ "$$(id -u)" = 0 ] && [ -f /etc/debian_version ]; then \
		apt-get update -qq && DEBIAN_FRONTEND=noninteractive \
		apt-get install -qq --yes --no-install-recommends chromium >/dev/null; \
	else $(BIN)/playwright install chromium; fi

demo: $(INSTALLED)
	$(BIN)/moorage plan src/moorage/examples/cluster.yaml

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The plain manifests in deploy/ come from the chart.
manifests: $(INSTALLED)
	$(BIN)/python deploy/render.py

# The tests start hundreds of processes, and some machines keep no bytecode of their own accord.
test: lint browser
	$(BIN)/python -m compileall -q src
	$(BIN)/pytest --numprocesses 2 --dist loadfile

test-peers: $(INSTALLED)
	@if ! command -v slurmctld >/dev/null && [ "$$(id -u)" = 0 ] && [ -f /etc/debian_version ]; then \
		apt-get update -qq && DEBIAN_FRONTEND=noninteractive \
		apt-get install -qq --yes --no-install-recommends slurmctld slurm-client iproute2 >/dev/null; fi
	$(BIN)/pytest -m peers

soak: $(INSTALLED)
	$(BIN)/python -m tests.histories 1 10000

bench: bench-live bench-plan

bench-%: $(INSTALLED)
	$(BIN)/python -m bench.$*
