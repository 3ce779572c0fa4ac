PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolVLM2-256M-Video-Instruct
PORT ?= 8000

# Written last, so that an install that was interrupted is done again.
INSTALLED := .venv/.installed

.PHONY: setup serve test lint

setup: $(INSTALLED)

serve: $(INSTALLED)
	.venv/bin/handrail serve $(MODEL) --port $(PORT)

test: $(INSTALLED)
	.venv/bin/pytest

lint: $(INSTALLED)
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

# The install also compiles the kernels. The folder itself is listed so that a removed file counts as a change.
$(INSTALLED): pyproject.toml $(wildcard setup.py kernels kernels/* kernels/*/*)
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Handrail needs Python 3.11 or newer: set PYTHON to one.")'
	test -x .venv/bin/pip || $(PYTHON) -m venv .venv
	.venv/bin/pip install -e '.[engine,dev]'
	touch $@
