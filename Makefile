PYTHON ?= $(shell python3 tests/support/fastest_python.py)
BIN := .venv/bin
INSTALLED := .venv/.installed
TOOLS := .tools/.installed
PYTEST := $(BIN)/python -m pytest --ignore=tests/cluster --dist=loadscope --no-loadscope-reorder
# Or every process of every test would compile the sources anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-unit test-slow test-matrix test-simulated-gpu test-gpu test-serving test-images test-cluster lint generate
.PHONY: bench bench-checkpoint bench-checks bench-data bench-long bench-memory bench-online bench-operator bench-plan bench-recovery
.PHONY: test-odd-inputs test-exhaustive test-families bench-export bench-generation bench-qlora
.PHONY: bench-shares bench-simulated-gpu bench-threads

demo: $(INSTALLED)
	rm -rf output/quickstart
	$(BIN)/dpojob run examples/quickstart.yaml

test: $(TOOLS)
	$(PYTEST) --numprocesses=3 -m "not matrix and not slow and not exhaustive" $(ARGS)

# The part of `make test` that starts no ranks and no server.
test-unit: $(INSTALLED)
	$(PYTEST) --numprocesses=2 --unit -rfE -m "not matrix and not slow and not exhaustive and not heavy" $(ARGS)

test-slow: $(TOOLS)
	$(PYTEST) --numprocesses=3 -m "slow and not exhaustive" $(ARGS)

test-matrix: $(TOOLS)
	$(BIN)/python -m pytest tests/trainer --numprocesses=2 --dist=loadscope -m "matrix and not exhaustive" $(ARGS)

# Not in CI: the combinations that the targets above leave out of their sweeps.
test-exhaustive: $(TOOLS)
	$(PYTEST) --numprocesses=2 -m exhaustive $(ARGS)

test-odd-inputs: $(INSTALLED)
	DPOJOB_TEST_EXAMPLES=2000 $(BIN)/python -m pytest tests/operator/test_odd_inputs.py $(ARGS)

# Not in CI: it trains every family that transformers has, and rewrites the table in docs/models.md.
test-families: $(INSTALLED)
	DS_ACCELERATOR=cpu OMP_NUM_THREADS=1 HF_HUB_OFFLINE=1 $(BIN)/python -m tests.support.family_sweep $(ARGS)

# The first run compiles the device and installs Triton, under .tools. See docs/simulated-gpu.md.
test-simulated-gpu: $(INSTALLED)
	$(BIN)/python -m tests.support.simulated_gpu $(BIN)/python -m pytest tests/gpu --numprocesses=2 -m "not matrix" $(ARGS)

# This target installs nothing: a GPU machine often has its own build of torch, and no network.
test-gpu:
	$(if $(filter file,$(origin PYTHON)),$(or $(wildcard $(BIN)/python),python3),$(PYTHON)) -m tests.gpu $(ARGS)

# Serves tuned models with Ollama and with transformers 4. It is not part of CI.
test-serving: .tools/serving/.installed
	$(BIN)/python -m pytest tests/serving $(ARGS)

# Fills the cache of layers that test-cluster builds from. It needs no .venv, so it can run while that is installed.
test-images:
	$(PYTHON) -m tests.support.sandbox.images

# With no CLUSTER, this builds the images and starts a private cluster. See docs/contributing.md.
test-cluster: $(TOOLS)
ifdef CLUSTER
	$(BIN)/python -m pytest tests/cluster --kubeconfig="$(CLUSTER)" \
		--operator-image="$(OPERATOR_IMAGE)" --trainer-image="$(TRAINER_IMAGE)" $(ARGS)
else
	$(BIN)/python -m tests.support.sandbox $(ARGS)
endif

bench: $(INSTALLED)
	$(BIN)/python -m benchmarks.speed $(ARGS)

bench-checkpoint bench-checks bench-data bench-export bench-long bench-memory bench-online bench-plan bench-shares bench-threads: bench-%: $(INSTALLED)
	$(BIN)/python -m benchmarks.$* $(ARGS)

bench-generation: $(INSTALLED)
	$(BIN)/python -m benchmarks.online_generation $(ARGS)

bench-qlora: $(INSTALLED)
	$(BIN)/python -m benchmarks.qlora $(ARGS)

bench-simulated-gpu: $(INSTALLED)
	$(BIN)/python -m benchmarks.simulated_gpu $(ARGS)

bench-recovery: $(TOOLS)
	$(BIN)/python -m benchmarks.recovery $(ARGS)

bench-operator: $(TOOLS)
	$(BIN)/python -m benchmarks.scale $(ARGS)

lint: $(TOOLS)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	KUBECONFIG=/dev/null .tools/bin/helm lint --strict charts/dpojob --set operator.image=operator,trainer.image=trainer

generate: $(INSTALLED)
	$(BIN)/python -m dpojob_api.codegen.generate
	$(BIN)/python -m dpojob_cli.reference

$(INSTALLED): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Needs Python 3.11 or later: set PYTHON.")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[operator,trainer,dev]"
	touch $@

$(TOOLS): $(INSTALLED) tests/support/kube/tools.py
	$(BIN)/python -m tests.support.kube.tools
	touch $@

.tools/serving/.installed: $(INSTALLED) tests/serving/tools.py
	$(BIN)/python -m tests.serving.tools
	touch $@
