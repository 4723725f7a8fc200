# Each target first installs what it needs into .venv, and builds what has changed. See docs/building.md.
PYTHON ?= python3
TORCH_PIN := torch==2.13.0
TORCH_CPU_INDEX ?= https://download.pytorch.org/whl/cpu

BIN := .venv/bin
BUILD := .venv/build
STAMPS := .venv/stamps
TRIAL := build/wheel
ACTIVE := PATH="$(CURDIR)/$(BIN):$$PATH"
# Bytecode is made on import: for every module it would take longer than the whole install.
INSTALL := $(BIN)/pip install --no-compile
unexport PYTHONDONTWRITEBYTECODE
CONFIGURE := $(ACTIVE) cmake -G Ninja -S . -DPython_EXECUTABLE="$(CURDIR)/$(BIN)/python"

.PHONY: demo kernels test lint bench breadth sanitize wheel
.NOTPARALLEL:  # pip does not lock the environment

# $(1) is a `pip install` command. For Linux, PyPI has only a CUDA build of several GB. Without a GPU, look for the CPU
# build first where pip looks already, and then in PyTorch's index.
ifdef TORCH
.PHONY: $(STAMPS)/torch
install_torch = $(1) '$(TORCH)'
else ifeq ($(shell nvidia-smi -L >/dev/null 2>&1 || uname),Linux)
install_torch = $(1) --no-deps $(TORCH_PIN)+cpu 2>/dev/null || \
	$(1) --no-deps --retries 1 --index-url $(TORCH_CPU_INDEX) $(TORCH_PIN) || \
	{ echo "Found no CPU build of torch, so taking the larger CUDA build"; $(1) $(TORCH_PIN); }
else
install_torch = $(1) $(TORCH_PIN)
endif

define build_kernels
$(CONFIGURE) -B $(BUILD) $(1)
$(BIN)/cmake --build $(BUILD)
$(BIN)/cmake --install $(BUILD) --prefix .
endef

# A first build is for this machine alone. After `make kernels`, CMake's cache keeps the build complete.
demo: $(STAMPS)/package $(STAMPS)/cmake
	$(call build_kernels,$(if $(wildcard $(BUILD)/CMakeCache.txt),,-DROTSYM_NATIVE=ON))
	$(BIN)/rotsym demo

kernels: $(STAMPS)/cmake
	$(call build_kernels,-DROTSYM_NATIVE=OFF)

# Each worker keeps two threads, so that the kernels are tested on torch's pool. Idle threads sleep and do not spin.
test: $(STAMPS)/extra-test kernels
	$(ACTIVE) OMP_NUM_THREADS=2 OMP_WAIT_POLICY=PASSIVE \
	pytest -n logical --maxprocesses 4 --dist worksteal $(ARGS)

lint: $(STAMPS)/extra-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	find csrc \( -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh' \) -print0 | \
	xargs -0 $(BIN)/clang-format --dry-run --Werror

bench: $(STAMPS)/extra-bench kernels
	$(BIN)/pytest benchmarks/op $(ARGS)

breadth: $(STAMPS)/extra-bench kernels
	$(BIN)/python benchmarks/op/breadth.py $(ARGS)

# The CPU kernels' tests under AddressSanitizer and UBSan, on a copy of the package. New memory is filled with NaN.
sanitize: $(STAMPS)/extra-test $(STAMPS)/cmake
	$(CONFIGURE) -B $(BUILD)-sanitize -DROTSYM_SANITIZE=ON -DROTSYM_CUDA=off
	$(BIN)/cmake --build $(BUILD)-sanitize --parallel 2
	tar -c --exclude='*.so' --exclude=__pycache__ rotsym_ext | tar -x -C $(BUILD)-sanitize
	PYTHONPATH=$(BUILD)-sanitize ASAN_OPTIONS=detect_leaks=0:malloc_fill_byte=255:max_malloc_fill_size=100000000 \
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	$(BIN)/pytest --capture=sys $(addprefix python_tests/ops/test_,kernels.py layer_options.py score_maps.py rotate.py sampling.py unrotate.py errors.py)

# Builds from the source archive, repairs the wheel into dist/, and runs it in a new environment with nothing on PATH.
wheel: $(STAMPS)/venv
	$(INSTALL) auditwheel build patchelf
	rm -rf $(TRIAL) && CUDA_VISIBLE_DEVICES= $(BIN)/python -m build --outdir $(TRIAL)/built
	$(ACTIVE) auditwheel repair --strip --wheel-dir $(TRIAL)/repaired $(TRIAL)/built/*.whl
	$(BIN)/python -m venv $(TRIAL)/venv
	@$(call install_torch,$(TRIAL)/venv/bin/pip install --no-compile)
	$(TRIAL)/venv/bin/pip install --no-compile $(TRIAL)/repaired/*.whl
	cd $(TRIAL) && env -i HOME="$$PWD" PATH="$$PWD/venv/bin" /bin/sh -c 'rotsym info && rotsym demo'
	mkdir -p dist && cp $(TRIAL)/repaired/*.whl dist

$(STAMPS)/venv:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 10) or sys.exit("Python 3.10+ is needed: name one in PYTHON=")'
	$(PYTHON) -m venv .venv
	mkdir -p $(STAMPS) && touch $@

$(STAMPS)/cmake: $(STAMPS)/venv
	$(INSTALL) cmake ninja pybind11
	touch $@

$(STAMPS)/torch: $(STAMPS)/venv
	@$(call install_torch,$(INSTALL))
	touch $@

# The kernels are built in $(BUILD), which outlives an install, so pip installs only the Python side.
$(STAMPS)/package: pyproject.toml setup.py $(STAMPS)/venv | $(STAMPS)/torch
	ROTSYM_SKIP_BUILD=1 $(INSTALL) --editable .
	touch $@

$(STAMPS)/extra-%: pyproject.toml setup.py $(STAMPS)/venv | $(STAMPS)/torch
	ROTSYM_SKIP_BUILD=1 $(INSTALL) --editable '.[$*]'
	touch $@ $(STAMPS)/package
