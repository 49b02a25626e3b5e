PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
# Where PYTHONDONTWRITEBYTECODE is set, each of a sweep's processes would otherwise compile the source anew.
COMPILE := $(BIN)/python -m compileall -q sweeps trainables search_spaces
# For test-oldest and test-newest. Each environment takes about 8 GB, most of it torch's CUDA libraries.
ENVIRONMENTS ?= $(HOME)/.cache/sweep-and-prune
OLDEST_PYTHON ?= python3.11
NEWEST_PYTHON ?= python3.13
VERSION_TESTS ?= --numprocesses 2 --dist loadfile -m 'not slow or every_version'
# The parts on their own. Left out are whole sweeps through every stage, the built-in tasks, the zoo and the manual.
QUICK_TESTS := tests/search_spaces $(addprefix tests/trainables/,data export pruning training) \
	$(addprefix tests/sweeps/,cluster config programs results search) --ignore tests/sweeps/search/test_resume.py

.PHONY: install sweep test test-gpu test-slurm quick lint docs install-oldest install-newest test-oldest test-newest

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet $(PIP_OPTIONS) --constraint constraints.txt --editable '.[dev]'
	touch .venv/.runnable $@

# Without the extras and the development tools.
.venv/.runnable: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable .
	touch $@

sweep: .venv/.runnable
	$(COMPILE)
	$(BIN)/python -m sweeps.run space=pfn

test: install
	$(COMPILE)
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

test-gpu: install
	TEST_GPU=1 $(BIN)/python -m pytest --numprocesses 4 tests/gpu

# On a real Slurm cluster, from a folder that its nodes share. For example: SLURM=slurm.partition=cpu
test-slurm: install
	$(BIN)/python benchmarks/slurm.py $(SLURM)

quick: install
	$(COMPILE)
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile -m 'not slow' $(QUICK_TESTS)

# uv compiles nothing, so Python must be allowed to keep what it compiles.
test-oldest test-newest: test-%: install-%
	PYTHONDONTWRITEBYTECODE= PYTHONPATH=$(CURDIR) $(ENVIRONMENTS)/$*/bin/python -m pytest $(VERSION_TESTS)

install-oldest install-newest: install-%: $(ENVIRONMENTS)/%/.installed

# Every lower bound of pyproject.toml, exactly. The project then goes in as a user installs it, and must change nothing.
$(ENVIRONMENTS)/oldest/.installed: pyproject.toml
	$(OLDEST_PYTHON) -m venv $(@D)
	grep -oE '"[a-z0-9-]+(\[[a-z,]+\])?>=[0-9.]+' $< | sed -E 's/"|\[.*\]//g; s/>=/==/; /setuptools/d' > $(@D)/bounds.txt
	$(@D)/bin/pip install --quiet uv
	$(@D)/bin/uv pip install --quiet --python $(@D) --requirements $< --extra dev --constraints $(@D)/bounds.txt
	$(@D)/bin/pip freeze --exclude sweep-and-prune > $(@D)/before.txt
	$(@D)/bin/pip install --quiet --editable '.[dev]'
	$(@D)/bin/pip freeze --exclude sweep-and-prune | diff $(@D)/before.txt -
	touch $@

# No constraints at all. Delete the environment to get later releases.
$(ENVIRONMENTS)/newest/.installed: pyproject.toml
	$(NEWEST_PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet uv
	$(@D)/bin/uv pip install --quiet --python $(@D) --editable '.[dev]'
	touch $@

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: install
	$(BIN)/python -c 'from sweeps.manual import settings_page; print(settings_page(), end="")' > docs/settings.md
