PYTHON ?= python3
VENV ?= .venv

# With an AMD GPU, torch comes from ROCM_INDEX. That build brings its own Triton, which ours must not replace.
ROCM ?= $(shell rocminfo 2>/dev/null | grep -m1 -o gfx)
ROCM_INDEX ?= https://download.pytorch.org/whl/rocm7.2
EXTRAS ?= cuda,lsp,test,bench,lint$(if $(ROCM),,$(WITH_TRITON))
WITH_TRITON := ,triton

# With no GPU, a CPU build of torch saves gigabytes. It is taken if pip's sources offer it; if not, the default one is.
CPU_TORCH ?= torch==2.13.0+cpu

# The oldest Python and torch that the README names, and the tests that run on them.
OLDEST_PYTHON := 3.10
OLDEST_TORCH := 2.11.0
OLDEST_VENV := .venv-oldest
OLDEST_TESTS := tests/language tests/library tests/runtime tests/ops/test_matmul_operators.py \
	tests/tuning/test_tuned_operators.py tests/tools/test_doctor_and_cache.py tests/lsp/test_editor_safety.py \
	tests/test_layering.py

# Packages are installed without bytecode. Unless Python may cache it, each new process spends seconds compiling torch.
unexport PYTHONDONTWRITEBYTECODE

INSTALLED := $(VENV)/installed
PIP := $(VENV)/bin/python -m pip

.PHONY: demo install test test-oldest lint bench clean

demo: $(INSTALLED)
	$(VENV)/bin/python examples/demo.py

install: $(INSTALLED)

test: $(INSTALLED)
	$(VENV)/bin/python -m pytest -q --numprocesses auto --maxprocesses 8 --dist worksteal $(TESTS)

test-oldest:
	python=$$(.ci/find-python $(OLDEST_PYTHON)) && $(MAKE) demo test PYTHON="$$python" VENV=$(OLDEST_VENV) EXTRAS=test \
		CPU_TORCH=torch==$(OLDEST_TORCH)+cpu PINS=torch==$(OLDEST_TORCH) TESTS='$(OLDEST_TESTS)'

lint: $(INSTALLED)
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

bench: $(INSTALLED)
	$(VENV)/bin/python -m bench gemm

clean:
	rm -rf $(VENV) $(OLDEST_VENV) build dist *.egg-info dsl/tile_dsl/runtime/_launcher.*.so

$(INSTALLED): pyproject.toml setup.py csrc/common/host_abi.h $(wildcard csrc/launcher/*)
	test -x $(VENV)/bin/python || $(PYTHON) -m venv $(VENV)
	$(if $(ROCM),$(PIP) show -q torch 2>/dev/null || $(PIP) install -q --index-url $(ROCM_INDEX) 'torch>=2.11')
	$(PIP) show -q torch 2>/dev/null || nvidia-smi -L >/dev/null 2>&1 || $(PIP) install -q --no-compile '$(CPU_TORCH)' 2>/dev/null || \
		echo "pip's sources offer no $(CPU_TORCH): installing the default build"
	$(PIP) install -q --no-compile --editable '.[$(EXTRAS)]' $(PINS)
	touch $@
