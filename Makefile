# Each target does its own set-up in .venv. It needs Python 3.11 or later and a C++17 compiler.

PYTHON ?= python3
VENV := $(or $(CI_VENV),.venv)
VENV_PYTHON := $(VENV)/bin/python
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(shell find cpp -type f -not -path 'cpp/tests/*')

.PHONY: demo test test-slow bench bench-programs any-model gpu-check clean

demo: $(VENV)/installed-demo
	$(VENV_PYTHON) examples/demo.py

test: $(VENV)/installed-test
	$(VENV_PYTHON) -m pytest -n auto $(ARGS)

test-slow: $(VENV)/installed-test
	$(VENV_PYTHON) -m pytest -n auto -m slow $(ARGS)

bench: $(VENV)/installed-bench
	$(VENV_PYTHON) -m benchmarks ops --write

# Times whole programs. Their libraries need an environment apart.
bench-programs: ARGS ?= --runs 3 --write
bench-programs: .venv-programs/installed
	.venv-programs/bin/python -m benchmarks programs $(ARGS)

# Quantizes models that others wrote. Their libraries take several GB, in an environment apart.
any-model: .venv-models/installed
	.venv-models/bin/python -m benchmarks models others $(ARGS)
	.venv-models/bin/python -m benchmarks.any_model.from_files

.venv-models/installed: benchmarks/any_model/requirements.txt
.venv-programs/installed: benchmarks/programs/requirements.txt
.venv-models/installed .venv-programs/installed: $(BUILD_INPUTS)
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --upgrade pip
	$(@D)/bin/python -m pip install --quiet --requirement $(filter %/requirements.txt,$^) \
		--editable . -C build-dir=build/$(@D:.venv-%=%)
	touch $@

# Needs no network and no .venv: $(PYTHON) must have JAX for CUDA, and nanobind.
gpu-check:
	PYTHON=$(PYTHON) .ci/gpu $(ARGS)

clean:
	rm -rf .venv .venv-models .venv-programs build dist wheelhouse

$(VENV)/created:
	$(PYTHON) -m venv $(VENV)
	$(VENV_PYTHON) -m pip install --quiet --upgrade pip
	touch $@

# An editable install with the extra `%`. The build folder stays, so a rebuild is incremental.
$(VENV)/installed-%: $(VENV)/created $(BUILD_INPUTS)
	@echo "Installing into $(VENV). The first build of the kernels takes a few minutes."
	$(VENV_PYTHON) -m pip install --quiet $(CI_PIP_FLAGS) --editable ".[$*]" -C build-dir=build/editable
	touch $@

# Linters, notebook runners and build tools, for the scripts in .ci/.
$(VENV)/tools: $(VENV)/created pyproject.toml
	$(VENV_PYTHON) -m pip install --quiet --group tools
	touch $@
