PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolVLM2-256M-Video-Instruct
PORT ?= 8000

# Written last, so that an install that was interrupted is done again.
INSTALLED := .venv/.installed

.PHONY: setup serve test lint

setup: $(INSTALLED)

serve: $(INSTALLED)
	.venv/bin/handrail serve $(MODEL) --port $(PORT)

# Two files at a time. OpenMP's threads must then not spin for long, as they would on the other file's core.
test: $(INSTALLED)
	GOMP_SPINCOUNT=300 .venv/bin/pytest --numprocesses 2 --dist loadfile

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
