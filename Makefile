VENV ?= .venv
BIN := $(VENV)/bin

# Mosaic GPU needs JAX 0.11, and that needs Python 3.12. Python 3.11 runs everything on the xla backend.
PYENV_ROOT ?= $(HOME)/.pyenv
CANDIDATES := $(foreach v,3.12 3.13 3.14,python$(v) $(wildcard $(PYENV_ROOT)/versions/$(v)*/bin/python)) python3 python3.11 python
USABLE := import ensurepip, sys; sys.exit(sys.version_info < (3, 11))
PYTHON ?= $(shell for p in $(CANDIDATES); do "$$p" -c '$(USABLE)' >/dev/null 2>&1 && echo "$$p" && break; done)

# CUDA 13 needs driver 580.
CUDA := $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null | \
	awk -F. 'NR == 1 && $$1 + 0 > 0 { print ($$1 >= 580 ? ",cuda13" : ",cuda12") }')
EXTRAS ?= dev$(CUDA)
READY := $(VENV)/installed-$(EXTRAS)
# Test processes would fight over one GPU's memory.
WORKERS ?= $(if $(CUDA),0,auto)
# With no driver, the CUDA plugin compiles for an H100 only if JAX does not try to start it.
ifeq ($(CUDA),)
test: export JAX_PLATFORMS ?= cpu
endif
# Modules are compiled when first used, which takes minutes less than compiling all at install time.
unexport PYTHONDONTWRITEBYTECODE

# What matters most: numerics, the kernels, conversion, stored data, and a run that resumes.
CHECKS := $(addprefix tests/fp8jax/,quant/test_quantize.py quant/test_recipes.py quant/test_state.py \
	ops/test_matmul.py ops/test_fused.py nnx/test_convert.py linen/test_convert.py optim/test_composition.py \
	checkpoint transforms/test_autocast.py transforms/test_explain.py)
CHECKS += tests/fp8jax/sharding/test_explicit_axes.py tests/test_imports.py \
	$(addprefix tests/pallas_kernels/,test_gemm.py test_quantize.py test_h100.py) \
	$(addprefix tests/train/,config models/test_llama.py hf/test_round_trip.py run/test_format_1.py run/test_resume.py)

.DEFAULT_GOAL := demo
.PHONY: demo install check test lint gpu-report gpu-convergence

demo: $(READY)
	$(BIN)/python train/train.py configs/tiny.yaml $(ARGS)

install: $(READY)

test: $(READY)
	$(BIN)/python -m pytest -q -m "not hub" -n $(WORKERS) --maxprocesses 8 --dist loadfile $(ARGS)

check: $(READY)
	$(MAKE) --no-print-directory test ARGS="-m 'not (hub or exhaustive)' $(CHECKS) $(ARGS)"

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

gpu-report: $(READY)
	$(BIN)/python benchmarks/gpu_report.py $(ARGS)

gpu-convergence: $(READY)
	$(BIN)/python benchmarks/gpu_convergence.py $(ARGS)

$(READY): pyproject.toml constraints.txt
	@test -n "$(PYTHON)" || { echo "Found no Python 3.11 or later with venv. Name one: make PYTHON=/path/to/python" >&2; exit 2; }
	test -x $(BIN)/python || "$(PYTHON)" -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --no-compile -c constraints.txt -e ".[$(EXTRAS)]"
	touch $@
