# Each target builds the virtual environment that it needs. None needs root or downloads data.
PYTHON ?= python3
VENV ?= .venv
# Passed on, as in `make train ARGS="fashion-mnist --epochs 3"` or `make test ARGS="-k optim"`.
ARGS ?=

# Many tests start Python, which would otherwise compile the packages anew each time.
unexport PYTHONDONTWRITEBYTECODE

PY := $(VENV)/bin/python
PIP := $(PY) -m pip install --quiet --disable-pip-version-check
PYTEST := $(PY) -m pytest -n 2 --dist worksteal
PROBE := $(PY) tests/opencl_probe.py
# Intel's OpenCL driver, and the libraries that it needs but does not ask for.
INTEL := $(if $(filter x86_64,$(shell uname -m)),intel-opencl-rt intel-cmplr-lib-rt)
OWN_TESTS := --ignore=tests/torch_parity --ignore=tests/machines
VALUE_TESTS := tests/torch_parity --ignore=tests/torch_parity/samples $(addprefix tests/autodiff/,autograd functions kernels nn optim \
	distributions test_cases.py test_mistakes.py)

.PHONY: train notebooks test test-slow test-torch test-lazy test-newest test-machines test-long lint opencl-driver

train: $(VENV)/.base
	$(PY) -m autodiff train $(ARGS)

notebooks: $(VENV)/.notebooks
	$(PY) -m jupyterlab notebooks $(ARGS)

# OpenBLAS's threads spin while they wait for each other, which is slow when the other worker has their core.
test: opencl-driver
	OPENBLAS_NUM_THREADS=1 $(PYTEST) $(OWN_TESTS) -m "not slow" $(ARGS)

test-slow: opencl-driver
	OPENBLAS_NUM_THREADS=1 $(PYTEST) $(OWN_TESTS) -m slow $(ARGS)

test-long: opencl-driver
	AUTODIFF_TEST_PROFILE=long $(PYTEST) $(OWN_TESTS) $(ARGS)

test-torch: $(VENV)/.torch
	$(PYTEST) tests/torch_parity $(ARGS)

# Every trace is compiled, so only a share is run. One that fails to compile would pass unfused, with just a warning.
test-lazy: $(VENV)/.torch opencl-driver
	AUTODIFF_LAZY=always $(PYTEST) $(VALUE_TESTS) --one-in 6 -W "error:A lazy trace will run unfused" $(ARGS)

# The compiler reads Python's code objects, which change with each version.
test-newest: $(VENV)/.newest
	$(VENV)/newest/bin/python -m pytest -n 2 tests/autodiff/compiler tests/autodiff/lazy -k "not opencl" $(ARGS)

test-machines: $(VENV)/.apart
	$(PYTEST) tests/machines $(ARGS)

lint: $(VENV)/.dev
	$(PY) -m ruff check .
	$(PY) -m ruff format --check .
	$(PY) -m mypy

# Pip's driver is only for a machine with none. If it fails too it is removed, since a broken one aborts the tests.
opencl-driver: $(VENV)/.dev
	@$(PROBE) || { echo "Installing an OpenCL driver from pip"; $(PIP) "pyopencl[pocl]" && $(PROBE); } || { \
		$(PY) -m pip uninstall --quiet --yes pocl-binary-distribution; \
		echo "No OpenCL driver works here. Install one, such as Debian's pocl-opencl-icd, to test that backend."; }

$(VENV)/.base: setup.cfg pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	$(PIP) --editable .
	@touch $@

$(VENV)/.dev: $(VENV)/.base
	$(PIP) --editable ".[dev]"
	@touch $@

$(VENV)/.notebooks: $(VENV)/.base
	$(PIP) --editable ".[notebooks]"
	@touch $@

# PyTorch's own samples import expecttest.
$(VENV)/.torch: $(VENV)/.dev Makefile
	$(PIP) torch==2.13.0 expecttest
	@touch $@

$(VENV)/.newest: $(VENV)/.base Makefile
	rm -rf $(VENV)/newest
	micromamba create --yes --quiet --prefix $(abspath $(VENV))/newest --channel conda-forge python=3.14 pip
	$(VENV)/newest/bin/python -m pip install --quiet --disable-pip-version-check --editable ".[linalg]" pytest pytest-xdist hypothesis
	@touch $@

# What other machines have. Each gets a folder of its own, since it would change what the other tests see.
$(VENV)/.apart: $(VENV)/.dev Makefile
	rm -rf $(VENV)/apart
	$(PIP) --target $(VENV)/apart/zig ziglang
	$(PIP) --target $(VENV)/apart/wasmtime wasmtime
	$(PIP) --target $(VENV)/apart/numpy "numpy==$(shell sed -n 's/^ *numpy>=//p' setup.cfg)"
	$(PIP) --target $(VENV)/apart/nvrtc12 nvidia-cuda-nvrtc-cu12
	$(PIP) --target $(VENV)/apart/libraries --no-deps torchvision==0.29.1 timm==1.0.32 einops==0.8.2 torchdiffeq==0.2.5
	$(if $(INTEL),$(PIP) --prefix $(VENV)/apart/intel --ignore-installed $(INTEL))
	@touch $@
