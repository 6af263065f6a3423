BIN := .venv/bin
# Most tests wait for audio that plays in real time, so more processes than cores are useful.
JOBS ?= 3
# pyvenv.cfg is listed so that an environment that was recreated by hand is checked again.
INSTALL_INPUTS := pyproject.toml constraints.txt .python-version $(wildcard .venv/pyvenv.cfg)

.PHONY: install demo test lint benchmarks

install: .venv/installed

.venv/installed: $(INSTALL_INPUTS)
	scripts/install.sh --compile-bytecode --editable ".[dev]"
	touch $@ .venv/installed-runtime

# The demo needs no development tools, and imports too few modules to benefit from precompilation.
.venv/installed-runtime: $(INSTALL_INPUTS)
	scripts/install.sh --editable .
	touch $@

demo: .venv/installed-runtime
	$(BIN)/arena demo

test: install
	$(BIN)/pytest --numprocesses $(JOBS) --dist loadgroup --no-loadscope-reorder -m "not alone"
	$(BIN)/pytest -m alone

benchmarks: install
	scripts/install.sh --editable ".[benchmarks]"
	$(BIN)/python -m benchmarks

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
