PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PACKAGES := cli formats loaders preprocess

.PHONY: demo test lint bench bench-criteo clean

demo: $(VENV)/.installed
	$(BIN)/dprep tokenize examples/corpus -o build/demo/tokens --tokenizer bytes --overwrite
	$(BIN)/dprep inspect build/demo/tokens --verify
	$(BIN)/dprep inspect build/demo/tokens --doc 2
	$(BIN)/dprep criteo convert examples/criteo -o build/demo/criteo --shuffle --overwrite
	$(BIN)/dprep inspect build/demo/criteo --verify

test: $(VENV)/.tested
	$(BIN)/pytest --numprocesses 2 $(TESTS)

lint: $(VENV)/.tested
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p build/typing/dprep
	for package in $(PACKAGES); do ln -sfn ../../../$$package build/typing/dprep/$$package; done
	$(BIN)/mypy --strict -p dprep
	PYTHONPATH=build/typing $(BIN)/lint-imports

bench: $(VENV)/.benched
	$(BIN)/python -m benchmarks.tokenizing $(BENCH)

bench-criteo: $(VENV)/.benched
	$(BIN)/python -m benchmarks.criteo $(BENCH)

clean:
	rm -rf build dprep.egg-info $(VENV)

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.tested: $(VENV)/.installed tests/requirements.txt tests/requirements-no-deps.txt
	$(BIN)/pip install --quiet --requirement tests/requirements.txt
	$(BIN)/pip install --quiet --no-deps --requirement tests/requirements-no-deps.txt
	touch $@

$(VENV)/.benched: $(VENV)/.tested benchmarks/requirements.txt
	$(BIN)/pip install --quiet --requirement benchmarks/requirements.txt
	touch $@
