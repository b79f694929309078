PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
TORCHRUN := $(BIN)/torchrun --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1

.PHONY: demo test test-torchrun test-pytest lint benchmark gpu

demo: $(VENV)/.library
	$(TORCHRUN) -m dml_dist.examples.digits

# Side by side, since the ranks of either half spend much of their time waiting for each other.
test: $(VENV)/.dev
	DML_DIST_TEST_IN_TWO_HALVES=1 OMP_NUM_THREADS=1 $(MAKE) -j 2 test-torchrun test-pytest

test-torchrun:
	$(TORCHRUN) -m unittest discover -s tests -t .

test-pytest:
	$(BIN)/python -m pytest -q -n 2 --dist worksteal

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: $(VENV)/.dev
	$(BIN)/python -m benchmarks
	$(BIN)/python -m benchmarks.best_peer
	$(BIN)/python -m benchmarks.row_loss
	$(BIN)/python -m benchmarks.search
	$(BIN)/python -m benchmarks.sharding

# In the current environment, which must have a CUDA build of torch and `pip install ".[dev]"`.
gpu:
	DML_DIST_TEST_DEVICE=cuda DML_DIST_TEST_BACKEND=nccl $(PYTHON) -m pytest -q
	DML_DIST_TEST_DEVICE=cuda DML_DIST_TEST_BACKEND=gloo $(PYTHON) -m pytest -q
	$(PYTHON) -m benchmarks.gpu

$(VENV)/.library: setup.py
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q torch==2.13.0
	$(BIN)/pip install -q -e .
	touch $@

# The Triton that goes with that torch; and open_clip without torchvision, which would replace that torch.
$(VENV)/.dev: $(VENV)/.library
	$(BIN)/pip install -q -e ".[dev]" "triton<3.8; sys_platform == 'linux'"
	$(BIN)/pip install -q --no-deps "open_clip_torch>=4.3,<5"
	touch $@
