BIN := .venv/bin
PYTHON ?= $(or $(wildcard $(BIN)/python),python3)
UV := $(or $(shell command -v uv),.uv/bin/uv)
NBVAL := --nbval --nbval-current-env --nbval-sanitize-with notebooks/sanitize.cfg
# Files run in alphabetical order, since xdist's own would leave those with a few long tests to the end.
PARALLEL := --numprocesses 2 --dist loadfile --no-loadscope-reorder

.PHONY: demo lab test test-slow test-gpu lint notebooks api-reference

demo: .venv/has-lab
	$(BIN)/tokenglass demo

lab: .venv/has-lab
	$(BIN)/jupyter lab notebooks

# With two processes, OpenMP's idle threads would otherwise spin on the cores that the other one needs.
test: export OMP_WAIT_POLICY := PASSIVE
test: .venv/has-dev
	$(BIN)/pytest $(PARALLEL)
	$(BIN)/pytest $(PARALLEL) $(NBVAL) notebooks/*.ipynb

test-slow: .venv/has-dev
	$(BIN)/pytest -m slow

# Installs nothing and needs no network: it runs on the Python that is given, as in `make test-gpu PYTHON=.venv/bin/python`.
test-gpu: export PYTHONPATH := .:kernels:data:$(PYTHONPATH)
test-gpu:
	$(PYTHON) -m toolkit.bench.gpu $(ARGS)

lint: .venv/has-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# Runs the notebooks again and stores their outputs.
notebooks: .venv/has-dev
	$(BIN)/jupyter nbconvert --execute --inplace --ExecutePreprocessor.record_timing=False notebooks/*.ipynb

# Writes docs/api.md from the docstrings.
api-reference: .venv/has-dev
	$(BIN)/python -m docs.generate_api

EXTRAS_lab := serve,lab
EXTRAS_dev := serve,lab,ray,dev

# uv runs the build backend to read our dynamic version, which --only-binary alone would forbid.
# Without bytecode, every process compiles torch again where PYTHONDONTWRITEBYTECODE is set.
.venv/has-lab .venv/has-dev: .venv/has-%: .venv/has-python pyproject.toml constraints.txt | $(UV)
	$(UV) pip install --python $(BIN)/python --only-binary :all: --no-binary tokenglass --constraint constraints.txt \
		--compile-bytecode --editable ".[$(EXTRAS_$*)]"
	touch $@

# uv finds or downloads the version in .python-version. --clear replaces an environment of another version.
.venv/has-python: .python-version | $(UV)
	$(UV) venv --clear --no-project .venv
	touch $@

# Outside the clone, because pyenv would read .python-version and fail if that version is not installed.
.uv/bin/uv:
	(cd / && python3 -m venv --clear "$(CURDIR)/.uv") \
		&& .uv/bin/pip install --quiet --retries 1 --timeout 10 --only-binary :all: $$(grep ^uv== constraints.txt) \
		|| { echo "Cannot install uv with python3's venv and pip. Fix the error above, or put uv on PATH." >&2; exit 1; }
