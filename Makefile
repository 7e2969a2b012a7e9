# Every target sets up .venv first. PYTHON=python3 uses an existing environment and installs nothing.
#
#   make demo    builds only what this machine runs
#   make test [ARGS="-k rope -x"]
#   make build [ARCH=90 | ARCH=75-ptx | BACKEND=cpu]    demo, test and bench take these too
#   make bench [FILTER=rmsnorm] [ARGS="--jobs 16 --resume"]
#   make publish [REPO=your-org/ltx-kernels] [ARGS=--private]
#   make lint, make format, make clean

VENV := .venv
OLD_PAIR := .cache/old-pair

ifndef PYTHON
PYTHON := $(VENV)/bin/python
installed = $(addprefix $(VENV)/.installed-,$(1))
endif

# Only the command line counts: conda and cross-compiling shells export an ARCH of their own.
option = $(if $(and $(filter command,$(origin $(2))),$($(2))),$(1) $($(2)))
BUILD_OPTIONS = $(strip $(call option,--arch,ARCH) $(call option,--backend,BACKEND))

NATIVE_SOURCES = $(shell find $(wildcard kernel_src torch-ext benchmarks tests tools) \
	-name '*.cu' -o -name '*.cuh' -o -name '*.cpp' -o -name '*.h')
CLANG_FORMAT = $(PYTHON) -c 'import clang_format; clang_format.clang_format()'

export PYTHONPATH := $(CURDIR)$(if $(PYTHONPATH),:$(PYTHONPATH))

.PHONY: build demo test test-old-pair test-old-cuda test-new-cuda bench publish lint format clean

build: $(call installed,dev $(if $(filter cpu,$(BUILD_OPTIONS)),,nvcc))
	$(PYTHON) -m tools.build $(BUILD_OPTIONS)

demo: $(call installed,dev)
	@options=$(if $(BUILD_OPTIONS),,$$($(PYTHON) -m tools.this_machine)) && \
		$(MAKE) --no-print-directory build $$options
	$(PYTHON) examples/demo.py

test: build
	$(PYTHON) -m pytest $(ARGS)

# The newer huggingface_hub registers a pytest plugin that the older one, laid over it, does not have.
test-old-pair: build $(OLD_PAIR)/.installed
	PYTHONPATH="$(CURDIR)/$(OLD_PAIR):$$PYTHONPATH" $(PYTHON) -m pytest -p no:huggingface_hub \
		tests/models tests/patching tests/fused tests/runtime tests/dispatch tests/packaging/test_hub_loading.py $(ARGS)

test-old-cuda: $(call installed,dev)
	$(PYTHON) -m tools.hub_cuda oldest $(ARGS)

test-new-cuda: $(call installed,dev)
	$(PYTHON) -m tools.hub_cuda newest $(ARGS)

bench: build $(call installed,bench)
	$(PYTHON) -m benchmarks $(FILTER) $(ARGS)

publish: $(call installed,dev)
	$(PYTHON) -m tools.publish $(call option,--repo,REPO) $(call option,,ARGS)

lint: $(call installed,dev lint)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	@echo clang-format --dry-run --Werror
	@$(CLANG_FORMAT) --dry-run --Werror $(NATIVE_SOURCES)

format: $(call installed,lint)
	$(PYTHON) -m ruff check --fix-only .
	$(PYTHON) -m ruff format .
	@$(CLANG_FORMAT) -i $(NATIVE_SOURCES)

clean:
	rm -rf build dist .cache

# Two pips must not write to one environment at once; the build is parallel by itself.
.NOTPARALLEL:

# pip reads dependency groups from 25.1 on.
$(VENV)/.installed-pip:
	test -x $(VENV)/bin/pip || python3 -m venv $(VENV)
	$(PYTHON) -m pip install --quiet 'pip>=25.1'
	@touch $@

$(VENV)/.installed-dev $(VENV)/.installed-lint: $(VENV)/.installed-%: pyproject.toml $(VENV)/.installed-pip
	$(PYTHON) -m pip install --group $*
	@touch $@

$(VENV)/.installed-nvcc: $(VENV)/.installed-dev
	$(PYTHON) -m tools.install_nvcc
	@touch $@

$(VENV)/.installed-bench: $(VENV)/.installed-dev
	$(PYTHON) -m pip install --no-deps --group bench
	@touch $@

$(OLD_PAIR)/.installed: pyproject.toml | $(call installed,pip)
	rm -rf $(OLD_PAIR)
	$(PYTHON) -m pip install --quiet --no-deps --target $(OLD_PAIR) --group old-pair
	@touch $@
