PYTHON ?= python3
BIN := .venv/bin
OLDEST := .venv/oldest
LOWEST := .venv/lowest

.PHONY: bench test test-all test-lowest lint

bench: .venv/run.ok
	$(BIN)/mixkern bench $(ARGS)

test: .venv/dev.ok
	$(BIN)/pytest -n auto --maxprocesses 16 $(ARGS)

lint: .venv/dev.ok
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The slow tests and every shipped configuration for every GPU, on the newest and oldest dependencies.
test-all: .venv/dev.ok $(OLDEST).ok test-lowest
	$(BIN)/pytest -n auto --maxprocesses 16 --slow
	$(BIN)/python -m tests.builds --all
	PYTHONPATH=$(OLDEST) $(BIN)/pytest -n auto --maxprocesses 16 --slow
	PYTHONPATH=$(OLDEST) $(BIN)/python -m tests.builds --all

# What uses the small dependencies, at their lower bounds. transformers needs newer ones.
test-lowest: .venv/dev.ok $(LOWEST).ok
	PYTHONPATH=$(LOWEST) $(BIN)/pytest tests/test_cli.py tests/test_package.py tests/ops/quant/test_files.py

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/run.ok: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install -q -c constraints.txt -e .
	touch $@

.venv/dev.ok: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install -q -c constraints.txt -e '.[dev]'
	touch $@ .venv/run.ok

# Triton 3.6's interpreter fails on NumPy 2.4.
$(OLDEST).ok: Makefile | $(BIN)/pip
	$(BIN)/pip install -q --upgrade --target $(OLDEST) 'triton==3.6.*' 'transformers==5.17.*' 'numpy<2.4'
	touch $@

$(LOWEST).ok: pyproject.toml | $(BIN)/pip
	rm -rf $(LOWEST)
	$(BIN)/pip install -q --no-warn-conflicts --target $(LOWEST) \
		$$(grep -oE '(matplotlib|numpy|rich|safetensors|typer)>=[0-9.]+' pyproject.toml | tr '>' '=')
	touch $@
