PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolVLM2-256M-Video-Instruct
PORT ?= 8000
WHEELS ?= .whl
GPU_PYTHON_VERSION ?= 3.12

# Written last, so that an install that was interrupted is done again.
INSTALLED := .venv/.installed
SERVING := .venv/.serving

# With a folder of wheels and a PYTHON given, `make test-gpu` needs no network: see docs/contributing/testing.md.
ifeq ($(origin PYTHON)$(if $(wildcard $(WHEELS)/*.whl),+wheels),command line+wheels)
GPU_READY := build/site/.installed
# Offline, transformers would fail to fetch its kernels for each model that it loads onto a GPU.
GPU_PYTHON := HF_HUB_OFFLINE=1 USE_HUB_KERNELS=NO PYTHONPATH=$(CURDIR)/src:$(CURDIR)/build/site $(PYTHON)
else
GPU_READY := $(INSTALLED)
GPU_PYTHON := .venv/bin/python
endif

.PHONY: setup serve test test-arm test-published sweep reference test-gpu gpu-wheels lint

setup: $(INSTALLED)

serve: $(SERVING)
	.venv/bin/handrail serve $(MODEL) --port $(PORT)

# Two files at a time. OpenMP's threads must then not spin for long, as they would on the other file's core.
# Under PYTHONDONTWRITEBYTECODE, each of the hundreds of processes would compile the source again.
test: $(INSTALLED)
	.venv/bin/python -m compileall -q src
	GOMP_SPINCOUNT=300 .venv/bin/pytest --numprocesses 2 --dist loadfile --ignore tests/arm \
		-m '(quick or not gpu) and not published'

# The kernels' cases again, cross-compiled for aarch64 and run under qemu.
test-arm: $(INSTALLED)
	.venv/bin/pytest tests/arm

# Larger checkpoints from the Hub against transformers. It needs 10 GB of memory.
test-published: $(INSTALLED)
	.venv/bin/pytest --capture=no -m published tests/published

# Every architecture of transformers, or those in MODELS, on the engine.
sweep: $(INSTALLED)
	OMP_NUM_THREADS=1 .venv/bin/python -m tests.sweep $(MODELS)

# The flags, limits and supported models in docs/reference/, from the code and the sweep's record.
reference: $(INSTALLED)
	.venv/bin/python -m scripts.reference

# Only the files that hold such tests are named: the others import packages that a GPU machine may lack.
GPU_TESTS = OMP_NUM_THREADS=1 $(GPU_PYTHON) -m pytest --numprocesses auto --maxprocesses 16 --dist loadgroup \
	-m gpu tests/gpu $(shell grep -rl --include '*.py' --exclude-dir gpu mark.cuda tests)

test-gpu: $(GPU_READY)
	if $(GPU_PYTHON) -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; \
	then $(GPU_TESTS) && $(GPU_PYTHON) -m benchmarks.gpu; \
	else $(GPU_TESTS) --ignore tests/gpu/test_servers.py && $(GPU_PYTHON) -m benchmarks.gpu --toy; fi

# Of the versions that are installed here, so that the other machine runs what was tested.
gpu-wheels: $(INSTALLED)
	rm -f $(WHEELS)/*.whl
	.venv/bin/pip freeze --exclude-editable | .venv/bin/pip download --quiet --dest $(WHEELS) \
		--no-deps --requirement tests/gpu/wheels.txt --constraint /dev/stdin --only-binary :all: \
		--python-version $(GPU_PYTHON_VERSION) $(patsubst %,--platform manylinux%_x86_64,2014 _2_28 _2_31)

lint: $(INSTALLED)
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

# The install also compiles the kernels. The folder itself is listed so that a removed file counts as a change.
$(INSTALLED): EXTRAS = engine,dev
$(SERVING): EXTRAS = engine
$(INSTALLED) $(SERVING): pyproject.toml $(wildcard setup.py kernels kernels/* kernels/*/*)
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Handrail needs Python 3.11 or newer: set PYTHON to one.")'
	test -x .venv/bin/pip || $(PYTHON) -m venv .venv
	$(if $(TORCH_INDEX),.venv/bin/pip install --index-url '$(TORCH_INDEX)' torch torchvision torchcodec)
	.venv/bin/pip install -e '.[$(EXTRAS)]'
	touch $(sort $(SERVING) $@)

build/site/.installed: $(wildcard $(WHEELS)/*.whl)
	rm -rf $(@D)
	$(PYTHON) -m pip install --quiet --no-index --no-deps --no-compile --target $(@D) $^
	touch $@
