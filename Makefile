# Every target sets up what it needs: see scripts/environment.sh.
# CUDA=1 builds for NVIDIA GPUs, and CUDA=0 doesn't. The default is 1 where there is such a GPU.
CUDA ?= $(shell nvidia-smi -L 2>/dev/null | grep -q '^GPU' && echo 1)
ENVIRONMENT := $(if $(filter 1,$(CUDA)),cuda,build)
CONFIGURE := --log-level=ERROR $(if $(filter cuda,$(ENVIRONMENT)),-DGRAFT_CUDA=ON)
BUILD_ENV := scripts/with-env.sh $(ENVIRONMENT)
TEST_ENV := scripts/with-env.sh test
PYTEST := CUDA_VISIBLE_DEVICES= OMP_WAIT_POLICY=passive $(TEST_ENV) pytest --numprocesses 2 --dist loadfile
JOBS ?= $(shell nproc)
BUILD := $(BUILD_ENV) cmake --build build --parallel $(JOBS) --target
CXX_FILES = $(shell find src tests bench examples python -name '*.cpp' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')

.NOTPARALLEL:
.PHONY: all configure demo test test-all core python lint format bench clean

all: configure
	@$(BUILD) graft tune

# A changed environment has a new prefix, and CMake must forget what it found in the old one.
configure:
	@prefix=$$(scripts/environment.sh $(ENVIRONMENT)) && \
	if [ "$$prefix" != "$$(cat build/environment 2>/dev/null)" ]; then \
	  rm -rf build && $(BUILD_ENV) cmake --preset release $(CONFIGURE) && echo "$$prefix" >build/environment; \
	fi

demo: configure
	@$(BUILD) graft_demo
	@examples/demo/run.sh build build/demo "$(MODEL)"

test: configure python
	@$(BUILD) graft_demo tune graft_tests graft_cuda_kernels
	$(BUILD_ENV) ctest --test-dir build --output-on-failure
	$(PYTEST)

# Also the checks that are too slow for CI.
test-all: test core
	$(PYTEST) -m slow

# The engine on its own, as a machine with only LibTorch builds it.
core: configure
	@$(BUILD_ENV) cmake --preset core $(CONFIGURE)
	@$(BUILD_ENV) cmake --build build/core --parallel $(JOBS) --target graft_tests
	$(BUILD_ENV) ctest --test-dir build/core --output-on-failure

# The Python module, in build/python, as `pip install .` makes it but with the build environment's libraries.
python: configure
	@$(BUILD_ENV) "$$(scripts/environment.sh cluster)/bin/python" -m pip install . --quiet --no-build-isolation \
	  --upgrade --target build/python --root-user-action ignore -C build-dir=build/wheel \
	  -C cmake.define.CMAKE_EXPORT_COMPILE_COMMANDS=ON \
	  -C cmake.define.CMAKE_CXX_COMPILER_LAUNCHER=ccache -C cmake.define.GRAFT_WERROR=ON -C cmake.define.GRAFT_CONDA=OFF

lint: configure python
	@$(TEST_ENV) clang-format --dry-run --Werror $(CXX_FILES)
	$(TEST_ENV) ruff check
	$(TEST_ENV) ruff format --check
	$(TEST_ENV) mypy
	$(TEST_ENV) python scripts/check_layers.py
	$(TEST_ENV) python scripts/tidy.py build
	$(TEST_ENV) python scripts/tidy.py build/wheel python

.PHONY: sanitize
sanitize: python
	scripts/sanitize.sh address
	scripts/sanitize.sh thread

# The option tables of the manual and the Python API's keywords, from the programs' own tables.
.PHONY: docs
docs: all
	$(TEST_ENV) python scripts/option_tables.py build/bin >docs/options.md
	$(TEST_ENV) python scripts/python_keywords.py build/bin/graft >python/graft/_keywords.py

format:
	@$(TEST_ENV) clang-format -i $(CXX_FILES)
	$(TEST_ENV) ruff check --fix --select I
	$(TEST_ENV) ruff format

bench: configure
	@$(BUILD) graft graft_benchmarks
	$(TEST_ENV) python bench/run.py $(BENCH)

# Each of FUZZ for SECONDS, under libFuzzer: see docs/testing.md.
.PHONY: fuzz
fuzz: FUZZ ?= corpus csv gguf jinja overrides pickle requests safetensors schema tokenizer
fuzz: SECONDS ?= 600
fuzz: configure
	@JOBS=$(JOBS) scripts/fuzz.sh $(SECONDS) $(FUZZ)

# For a GPU machine that has only the PyTorch wheel, CMake, Ninja and nvcc. DEVICE=cpu rehearses.
.PHONY: gpu-check gpu-kit
gpu-check:
	@scripts/gpu-check.sh $(or $(DEVICE),cuda) .gpu-kit $(BENCH)

gpu-kit:
	@scripts/gpu-kit.sh .gpu-kit

# The CPU kernels, built for aarch64 and tested under QEMU.
.PHONY: arm-check
arm-check:
	@JOBS=$(JOBS) scripts/with-env.sh arm scripts/arm-check.sh

.PHONY: install package package-check
install: PREFIX ?= /usr/local
install: all
	@$(BUILD_ENV) cmake --install build --prefix "$$(realpath -ms "$(PREFIX)")"

# A conda channel and the Python wheels, in dist/.
package: all
	@scripts/with-env.sh package python scripts/package.py build dist

# Installs the last commit in every way that docs/installing.md lists, and uses it. It needs a network.
package-check:
	scripts/with-env.sh package pytest tests/package

clean:
	rm -rf build dist
