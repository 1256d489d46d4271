PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PACKAGES := cli formats loaders preprocess

.PHONY: demo test lint bench clean

demo: $(VENV)/.installed
	$(BIN)/dprep tokenize examples/corpus/notes.jsonl -o build/demo/notes --tokenizer bytes --overwrite
	$(BIN)/dprep tokenize examples/corpus/weather.csv -o build/demo/weather --tokenizer bytes --overwrite
	$(BIN)/dprep inspect build/demo/notes --verify
	$(BIN)/dprep inspect build/demo/notes --doc 2
	cp examples/blend.yaml build/demo/
	$(BIN)/dprep blend build build/demo/blend.yaml
	$(BIN)/python examples/first_batch.py build/demo/blend.yaml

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
	$(BIN)/python -m benchmarks.tokenizing
	$(BIN)/python -m benchmarks.blending

clean:
	rm -rf build dprep.egg-info $(VENV)

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.tested: $(VENV)/.installed tests/requirements.txt
	$(BIN)/pip install --quiet --requirement tests/requirements.txt
	touch $@

$(VENV)/.benched: $(VENV)/.tested benchmarks/requirements.txt
	$(BIN)/pip install --quiet --requirement benchmarks/requirements.txt
	touch $@
