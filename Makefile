PYTHON ?= python3
VENV ?= .venv
PINS ?= torch==2.13.0
BIN := $(VENV)/bin
TORCHRUN := $(BIN)/torchrun --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1

.PHONY: demo test test-fast test-versions test-torchrun test-pytest lint benchmark gpu

demo: $(VENV)/.library
	$(TORCHRUN) -m dml_dist.examples.digits

# Side by side, since the ranks of either half spend much of their time waiting for each other.
test: $(VENV)/.dev
	DML_DIST_TEST_IN_TWO_HALVES=1 OMP_NUM_THREADS=1 $(MAKE) -j 2 test-torchrun test-pytest

# On two ranks only, without the tests that are marked `slow` or `starts_ranks`.
test-fast: $(VENV)/.dev
	DML_DIST_TEST_FAST=1 OMP_NUM_THREADS=1 $(MAKE) test-torchrun

# The oldest versions that we support, and those that `pip install .` takes today. sentence-transformers needs
# transformers 5, so transformers 4.57 runs only the tests of the plain Trainer. Triton 3.6 needs that NumPy.
test-versions:
	$(MAKE) test VENV=.venv-oldest PINS="torch==2.11.0 'numpy<2.4'"
	.venv-oldest/bin/pip install -q --target .venv-oldest/transformers-4 --no-deps --upgrade \
		"transformers==4.57.*" "huggingface-hub<1" "tokenizers<0.23" "datasets<4"
	PYTHONPATH=.venv-oldest/transformers-4 .venv-oldest/bin/python -m unittest tests.integrations.test_trainers \
		-k plain_trainer
	$(MAKE) test VENV=.venv-newest PINS="--upgrade torch"

# RES_OPTIONS keeps torchrun's own store from the name server too: see tests/__init__.py.
test-torchrun:
	RES_OPTIONS=attempts:0 $(TORCHRUN) -m unittest discover -s tests -t .

test-pytest:
	$(BIN)/python -m pytest -q -n 2 --dist worksteal

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: $(VENV)/.dev
	$(BIN)/python -m benchmarks
	$(BIN)/python -m benchmarks.best_peer
	$(BIN)/python -m benchmarks.pml_losses
	$(BIN)/python -m benchmarks.row_loss
	$(BIN)/python -m benchmarks.search
	$(BIN)/python -m benchmarks.sharding
	$(BIN)/python -m benchmarks.many_ranks
	$(BIN)/python -m benchmarks.pml_project

# In the current environment, which must have a CUDA build of torch and `pip install ".[dev]"`.
# The check runs on every GPU, and the tests on up to four.
gpu:
	$(PYTHON) -m torch.distributed.run --standalone --nproc-per-node gpu -m dml_dist.check
	DML_DIST_TEST_DEVICE=cuda DML_DIST_TEST_BACKEND=nccl $(PYTHON) -m pytest -q
	DML_DIST_TEST_DEVICE=cuda DML_DIST_TEST_BACKEND=gloo $(PYTHON) -m pytest -q
	$(PYTHON) -m benchmarks.gpu

$(VENV)/.library: setup.py
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q $(PINS)
	$(BIN)/pip install -q -e .
	touch $@

# open_clip comes without torchvision, which would replace torch. DeepSpeed's setup must see that torch.
$(VENV)/.dev: $(VENV)/.library
	$(BIN)/pip install -q -e ".[dev]" $(if $(filter torch==2.13.0,$(PINS)),"triton<3.8; sys_platform == 'linux'")
	$(BIN)/pip install -q --no-build-isolation "deepspeed>=0.20,<0.21"
	$(BIN)/pip install -q --no-deps "open_clip_torch>=4.3,<5"
	touch $@
