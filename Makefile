# Every target does its own set-up in .venv, except `gpu`, which uses the machine's Python.
PYTHON ?= python3
BIN := .venv/bin
NATIVE_SOURCES = $(shell find csrc tests/emulator -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')

# With no GPU to compile for, one architecture is enough for the machine-code tests.
ifeq ($(shell command -v nvidia-smi),)
export TORCH_CUDA_ARCH_LIST ?= 9.0
endif

.PHONY: demo test quick lint lint-release format bench sanitize soak installs wheel gpu build

demo: build
	$(BIN)/pyguard info
	$(BIN)/python examples/demo.py

quick: export PYGUARD_EXAMPLES ?= 10
quick: SELECTION = -m "not slow and not exhaustive"
test quick: .venv/dev.txt build
	$(BIN)/python -c "from tests import emulator; emulator.library()"
	OMP_WAIT_POLICY=passive $(BIN)/pytest -q --numprocesses auto --maxprocesses 4 --dist loadfile $(SELECTION)

lint: .venv/dev.txt
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONPATH=src $(BIN)/lint-imports --no-cache
	@$(BIN)/clang-format --dry-run --Werror $(NATIVE_SOURCES)

lint-release: build/linters/bin/actionlint .venv/release.txt
	build/linters/bin/actionlint -shellcheck build/linters/bin/shellcheck
	build/linters/bin/shellcheck tools/wheel/toolchain.sh
	$(BIN)/cibuildwheel --platform linux --archs x86_64 --print-build-identifiers

build/linters/bin/actionlint:
	micromamba create -y -q --override-channels -c conda-forge -p "$(CURDIR)/build/linters" actionlint=1.7 shellcheck

format: .venv/dev.txt
	$(BIN)/ruff format .
	@$(BIN)/clang-format -i $(NATIVE_SOURCES)

bench: .venv/dev.txt build
	for suite in checks losses segmentation failures step sweep; do $(BIN)/python -m benchmarks $$suite || exit; done
	THP_MEM_ALLOC_ENABLE=1 $(BIN)/python -m benchmarks losses --out results/losses-thp
	for script in growth deferred guard skipping scan samples commands; do $(BIN)/python -m benchmarks.$$script || exit; done

sanitize: .venv/dev.txt build
	$(BIN)/python -m tools.sanitize

soak: .venv/dev.txt build
	$(BIN)/python -m tools.sanitize --examples 3000
	PYGUARD_SOAK_CALLS=1000000 $(BIN)/pytest -q tests -k memory_stays
	$(BIN)/python -m tests.native.mutations

installs: .venv/dev.txt
	$(BIN)/python -m tools.installs $(STAGES)

wheel: build/wheel/toolchain/installed .venv/wheel.txt
	$(BIN)/python -m tools.wheel

build/wheel/toolchain/installed: tools/wheel/toolchain.sh
	@$<

gpu:
	@exec $(PYTHON) -m tools.gpu $(STAGES) $(if $(RESULTS),--results "$(RESULTS)") \
		$(if $(MINUTES),--minutes "$(MINUTES)") $(if $(DEVICE),--device "$(DEVICE)") \
		$(if $(MASKS),--masks "$(MASKS)")

build: .venv/installed
	$(BIN)/python setup.py -q build_ext --inplace

.venv/installed: .venv/build.txt pyproject.toml
	$(BIN)/pip install -q --no-build-isolation --no-deps -e .
	touch $@

.venv/dev.txt .venv/wheel.txt .venv/release.txt: .venv/build.txt
.venv/build.txt .venv/dev.txt .venv/wheel.txt .venv/release.txt: .venv/%.txt: requirements/%.txt
	test -d $(BIN) || $(PYTHON) -m venv .venv
	$(BIN)/pip install -q -r $<
	touch $@
