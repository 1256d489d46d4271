PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
NEMO_VENV ?= $(VENV)/nemo
NEWEST_PYTHON ?= python3.15
export PIP_DISABLE_PIP_VERSION_CHECK = 1
PACKAGES := cli formats loaders preprocess

.PHONY: demo test test-slow test-nemo test-lowest test-newest lint bench fuzz bytecode clean

demo: $(VENV)/.installed
	@rm -rf build/demo
	@PATH="$(abspath $(BIN)):$$PATH" bash examples/demo.sh build/demo

test: $(VENV)/.tested bytecode
	$(BIN)/pytest --numprocesses 2 $(or $(TESTS),-m "not slow")

test-slow: $(VENV)/.tested bytecode
	$(BIN)/pytest --numprocesses 2 -m slow

test-nemo: $(NEMO_VENV)/.installed
	$(NEMO_VENV)/bin/python -m pytest tests/loaders/speech/with_nemo.py

# Each has compiled loops of its own, so that it leaves the test environment's alone.
test-lowest test-newest: OWN = $(abspath $(VENV))/$(@:test-%=%)
test-lowest test-newest: export NUMBA_CACHE_DIR = $(OWN)/compiled
test-lowest test-newest: export PYTHONDONTWRITEBYTECODE =
test-lowest test-newest: INSTALL = $(OWN)/bin/pip install --quiet --no-compile --editable . \
	--requirement tests/environments/requirements.txt

# The lowest release of each dependency, beside old trainers. Then NeMo 2's transformers.
test-lowest: $(VENV)/.tested
	$(PYTHON) -m venv $(OWN)
	$(BIN)/python -m tests.environments.lowest > $(OWN)/pins.txt
	$(INSTALL) --requirement $(OWN)/pins.txt --requirement tests/environments/requirements-lowest.txt
	$(OWN)/bin/pytest tests/environments/test_essentials.py tests/formats/tokens/test_megatron.py \
		tests/loaders/test_huggingface.py tests/loaders/test_lightning.py -k "not two_ranks"
	$(BIN)/python -m tests.isolation tests.environments.run_jobs $(OWN)/bin/python
	$(INSTALL) 'transformers==4.57.*'
	$(OWN)/bin/pytest tests/environments/test_essentials.py tests/loaders/test_huggingface.py \
		-k "exact or packed or resume_reads"

test-newest:
	$(NEWEST_PYTHON) -m venv $(OWN)
	$(INSTALL) --upgrade --upgrade-strategy eager
	$(OWN)/bin/pytest tests/environments/test_essentials.py

lint: $(VENV)/.tested
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p build/typing/dprep
	for package in $(PACKAGES); do ln -sfn ../../../$$package build/typing/dprep/$$package; done
	$(BIN)/mypy --strict -p dprep
	PYTHONPATH=build/typing $(BIN)/lint-imports

bench: $(addprefix bench-,tokenizing tokenizer_families selecting chat converting exporting blending nanoset packing tracing criteo speech clusters verifying starting)

bench-%: $(VENV)/.benched bytecode
	$(BIN)/python -m benchmarks.$* $(BENCH)

fuzz: $(VENV)/.fuzzed
	$(BIN)/python -m tests.fuzz $(FUZZ)

# As an installed wheel has it, also where PYTHONDONTWRITEBYTECODE is set.
bytecode: $(VENV)/.installed
	$(BIN)/python -m compileall -q $(PACKAGES)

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

# It sees the test environment's packages behind its own, which saves a second torch.
$(NEMO_VENV)/.installed: $(VENV)/.tested tests/requirements-nemo.txt
	$(BIN)/python -m venv --clear --without-pip $(NEMO_VENV)
	$(BIN)/pip --python $(NEMO_VENV) install --quiet --no-deps --no-compile --requirement tests/requirements-nemo.txt
	$(BIN)/python -c 'import site; print(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")' \
		> "$$(echo $(NEMO_VENV)/lib/*/site-packages)/tests.pth"
	touch $@

$(VENV)/.benched: $(VENV)/.tested benchmarks/requirements.txt
	$(BIN)/pip install --quiet --requirement benchmarks/requirements.txt
	touch $@

$(VENV)/.fuzzed: $(VENV)/.tested tests/fuzz/requirements.txt
	$(BIN)/pip install --quiet --requirement tests/fuzz/requirements.txt
	touch $@
