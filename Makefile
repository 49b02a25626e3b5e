PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: install sweep test test-gpu quick lint docs

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

sweep: install
	$(BIN)/python -m sweeps.run space=pfn

test: install
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

test-gpu: install
	TEST_GPU=1 $(BIN)/python -m pytest --numprocesses 4 tests/gpu

quick: install
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile -m 'not slow'

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: install
	$(BIN)/python -c 'from sweeps.manual import settings_page; print(settings_page(), end="")' > docs/settings.md
