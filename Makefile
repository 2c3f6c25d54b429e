# `make demo` and `make test` need Python 3.10+, make and a C++ compiler. CONTRIBUTING.md lists the rest.
PYTHON ?= python3
VENV ?= .venv
MODEL ?= HuggingFaceTB/SmolLM2-1.7B-Instruct
DRAFT ?= HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT ?= Write a Python class for a stack, with push, pop, peek and is_empty.

BIN := $(abspath $(VENV))/bin
NATIVE := CMakeLists.txt $(shell find csrc -type f)
TESTED := $(VENV)/.installed $(VENV)/.group-test
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest
KERNEL_TESTS := PYTHONPATH=tests/native $(PYTEST) -p swap_module -m "not exhaustive" tests/backends
# The test group is installed without bytecode, so Python must keep what it compiles.
unexport PYTHONDONTWRITEBYTECODE

# $(call build,CMAKE OPTIONS) builds the target's folder.
build = PATH="$(BIN):$$PATH" cmake -S . -B $@ -G Ninja -DCMAKE_BUILD_TYPE=Release \
	-DPython_EXECUTABLE=$(BIN)/python --log-level=WARNING $(1) && $(NICE) $(BIN)/ninja --quiet -C $@

.PHONY: demo test test-all test-trained lint format test-isas test-emulated test-digests test-sanitizers test-threads
.PHONY: test-package test-windows clean build/simde build/neon build/sanitized build/threads build/windows

demo: $(VENV)/.installed
	@$(BIN)/python scripts/demo.py "$(MODEL)" "$(DRAFT)" "$(PROMPT)"

test: $(TESTED)
	$(PYTEST) -n auto -m "not slow" --ignore tests/trained

test-all: $(TESTED)
	$(PYTEST) -n auto --durations 15 --ignore tests/package --ignore tests/trained

# Downloads 15 GB of models, and needs 16 GB of memory.
test-trained: $(TESTED)
	$(BIN)/pytest -s tests/trained

# On x86-64 Linux. A weak function among one set's kernels could be linked into code that runs on every CPU.
test-package: $(TESTED)
	nm build/release/CMakeFiles/avx*.dir/csrc/tables/*.o > build/symbols && ! grep ' W ' build/symbols
	$(PYTEST) tests/package

# mypy reads the types of torch and Ray, which are in the test group.
# Its second run, a quick one with no packages, finds calls that Windows lacks.
lint: $(TESTED) $(VENV)/.group-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	! $(BIN)/mypy --config-file= --platform win32 --no-site-packages --cache-dir .mypy_cache/win32 src \
		| grep 'Module has no attribute'
	$(BIN)/lint-imports
	@$(BIN)/clang-format --dry-run --Werror $(filter csrc/%,$(NATIVE)) tests/native/*.cpp

format: $(VENV)/.group-dev
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(filter csrc/%,$(NATIVE)) tests/native/*.cpp

# On x86-64 Linux: the VNNI sets through SIMDe, and Arm's sets under qemu.
test-isas: test-emulated test-digests

# The cases of one native set are `make test`'s. Those that compare sets still run all four.
test-emulated: build/simde $(TESTED)
	FORERUN_TEST_BUILD=build/simde $(KERNEL_TESTS) -k "not ([avx2 or -avx2 or [portable or -portable)"

# Each Arm CPU must choose the best set that it has, and stops at any instruction that it lacks.
test-digests: build/simde build/neon
	nm $(patsubst %,build/neon/CMakeFiles/%.dir/csrc/tables/*.o,neon i8mm) > build/neon/symbols
	! grep ' W ' build/neon/symbols
	build/simde/digest avx512vnni avxvnni avx2 portable > build/digests
	qemu-aarch64 -cpu max build/neon/digest --default i8mm >> build/digests
	qemu-aarch64 -cpu neoverse-n1 build/neon/digest --default neon >> build/digests
	qemu-aarch64 -cpu cortex-a72 build/neon/digest --default portable >> build/digests
	cat build/digests
	test "$$(cut -d' ' -f1 build/digests | sort -u | wc -l)" = 1

# On x86-64 Linux, with Wine: each set of the Windows build gives Linux's bits.
test-windows: build/simde build/windows
	build/simde/digest > build/windows/digests
	WINEPREFIX=$(abspath build/wine) WINEDEBUG=-all WINEDLLOVERRIDES=mscoree,mshtml= \
		wine build/windows/digest.exe avx2 portable >> build/windows/digests
	cat build/windows/digests
	test "$$(cut -d' ' -f1 build/windows/digests | sort -u | wc -l)" = 1

# With GCC on Linux. Python frees little at exit, so leaks are not counted.
test-sanitizers: build/sanitized $(TESTED)
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0 FORERUN_TEST_BUILD=build/sanitized $(KERNEL_TESTS) \
		tests/stress/test_native.py --capture=sys

# The pool and the link by themselves, then whole steps of every op on three threads.
test-threads: build/threads
	build/threads/threads
	build/threads/digest

build/simde: $(VENV)/.installed $(VENV)/.group-dev
	$(call build,-DFORERUN_SIMDE=ON -DFORERUN_DIGEST=ON -DFORERUN_REUSE=$(abspath build/release))

build/neon: $(VENV)/.group-dev
	$(call build,-DFORERUN_MODULE=OFF -DFORERUN_DIGEST=ON -DCMAKE_SYSTEM_NAME=Linux \
		-DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ -DCMAKE_EXE_LINKER_FLAGS=-static)

build/windows: $(VENV)/.group-dev $(VENV)/.group-windows
	$(call build,-DFORERUN_MODULE=OFF -DFORERUN_DIGEST=ON -DCMAKE_SYSTEM_NAME=Windows)

build/sanitized: $(VENV)/.group-dev
	$(call build,-DFORERUN_SANITIZE="address$(COMMA)undefined")
COMMA := ,

build/threads: $(VENV)/.group-dev
	$(call build,-DFORERUN_MODULE=OFF -DFORERUN_DIGEST=ON -DFORERUN_SANITIZE=thread)

clean:
	rm -rf build $(VENV)

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet "pip>=25.1"

$(VENV)/.installed: pyproject.toml $(NATIVE) | $(BIN)/pip
	@echo "Building forerun; this takes a minute or two." >&2
	$(BIN)/pip install --quiet --editable . --config-settings build-dir=build/release
	@touch $@

$(VENV)/.group-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --group $*
	@touch $@
