PYTHON ?= python3
BIN := .venv/bin
OLDEST := .venv/oldest
LOWEST := .venv/lowest
INSTALL := $(BIN)/uv pip install -q --python $(BIN)/python
# A worker for each core, so neither NumPy nor a test's subprocess may start threads of its own.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 16 --dist loadgroup
export UV_COMPILE_BYTECODE ?= 1

.PHONY: bench test test-all test-installed test-lowest lint

bench: .venv/run.ok
	$(BIN)/mixkern bench $(ARGS)

# `make test OP=conv` runs one operation's tests.
test: .venv/dev.ok
	$(PYTEST) $(addprefix --op=,$(OP)) $(ARGS)

test-installed: .venv/run.ok
	.ci/installed

lint: .venv/dev.ok
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The slow tests and every shipped configuration for every GPU, on the newest and oldest dependencies.
test-all: .venv/dev.ok $(OLDEST).ok test-lowest
	$(PYTEST) --slow
	$(BIN)/python -m tests.builds --all
	PYTHONPATH=$(OLDEST) $(PYTEST) --slow
	PYTHONPATH=$(OLDEST) $(BIN)/python -m tests.builds --all

# What uses the small dependencies, at their lower bounds. transformers needs newer ones.
test-lowest: .venv/dev.ok $(LOWEST).ok
	PYTHONPATH=$(LOWEST) $(BIN)/pytest tests/test_cli.py tests/test_package.py tests/ops/quant/test_files.py

# pip installs PyTorch, so that pip's settings choose its build. uv, which is faster, does the rest.
.venv/torch.ok: constraints.txt
	test -e $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install -q --no-deps uv -r constraints.txt
	touch $@

.venv/run.ok: pyproject.toml .venv/torch.ok
	$(INSTALL) -c constraints.txt -e .
	touch $@

.venv/dev.ok: pyproject.toml .venv/torch.ok
	$(INSTALL) -c constraints.txt -e '.[dev]'
	touch $@ .venv/run.ok

# Triton 3.6's interpreter fails on NumPy 2.4.
$(OLDEST).ok: Makefile | .venv/torch.ok
	rm -rf $(OLDEST)
	$(INSTALL) --target $(OLDEST) 'triton==3.6.*' 'transformers==5.17.*' 'numpy<2.4'
	touch $@

$(LOWEST).ok: pyproject.toml | .venv/torch.ok
	rm -rf $(LOWEST)
	$(INSTALL) --target $(LOWEST) \
		$$(grep -oE '(matplotlib|numpy|rich|safetensors|typer)>=[0-9.]+' pyproject.toml | tr '>' '=')
	touch $@
