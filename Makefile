# `make demo` and `make test` need Python 3.10+, make and a C++ compiler. CONTRIBUTING.md lists the rest.
PYTHON ?= python3
VENV ?= .venv
MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
PROMPT ?= Why is the sky blue?

BIN := $(abspath $(VENV))/bin
NATIVE := CMakeLists.txt $(shell find csrc -type f)
KERNEL_TESTS := PYTHONPATH=tests/native $(BIN)/pytest -p swap_module -m "not exhaustive" tests/backends

# $(call build,FOLDER,CMAKE OPTIONS)
build = PATH="$(BIN):$$PATH" cmake -S . -B build/$(1) -G Ninja -DCMAKE_BUILD_TYPE=Release \
	-DPython_EXECUTABLE=$(BIN)/python --log-level=WARNING $(2) && $(BIN)/cmake --build build/$(1)

.PHONY: demo test lint format test-isas test-sanitizers clean

demo: $(VENV)/.installed
	@$(BIN)/forerun run "$(MODEL)" "$(PROMPT)" --max-tokens 200

test: $(VENV)/.installed $(VENV)/.group-test
	$(BIN)/pytest

lint: $(VENV)/.installed $(VENV)/.group-test $(VENV)/.group-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(filter csrc/%,$(NATIVE)) tests/native/*.cpp

format: $(VENV)/.group-dev
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(filter csrc/%,$(NATIVE)) tests/native/*.cpp

# On x86-64 Linux: the VNNI sets through SIMDe, and NEON under qemu. All must print one hash.
test-isas: $(VENV)/.installed $(VENV)/.group-test $(VENV)/.group-dev
	$(call build,simde,-DFORERUN_SIMDE=ON -DFORERUN_DIGEST=ON)
	FORERUN_TEST_BUILD=build/simde $(KERNEL_TESTS)
	$(call build,neon,-DFORERUN_MODULE=OFF -DFORERUN_DIGEST=ON -DCMAKE_SYSTEM_NAME=Linux \
		-DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ -DCMAKE_EXE_LINKER_FLAGS=-static)
	build/simde/digest avx512vnni avxvnni avx2 portable > build/digests
	qemu-aarch64 -cpu max build/neon/digest neon portable >> build/digests
	cat build/digests
	test "$$(cut -d' ' -f1 build/digests | sort -u | wc -l)" = 1

# With GCC on Linux. Python frees little at exit, so leaks are not counted.
test-sanitizers: $(VENV)/.installed $(VENV)/.group-test $(VENV)/.group-dev
	$(call build,sanitized,-DFORERUN_SANITIZE="address$(COMMA)undefined")
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0 FORERUN_TEST_BUILD=build/sanitized $(KERNEL_TESTS) --capture=sys
COMMA := ,

clean:
	rm -rf build $(VENV)

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet "pip>=25.1"

$(VENV)/.installed: pyproject.toml $(NATIVE) | $(BIN)/pip
	@echo "Building forerun; this takes a minute or two." >&2
	$(BIN)/pip install --quiet --editable .
	@touch $@

$(VENV)/.group-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --group $*
	@touch $@
