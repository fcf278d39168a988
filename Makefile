# Every target sets up what it needs, in a virtual environment.
PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt
# Setuptools warns at every editable install that a folder of the package's name could shadow it.
EDITABLE := PYTHONWARNINGS="ignore:Editable installation" $(PIP) --editable

# DataLoader2 ended with torchdata 0.9. That release goes in a folder of its own, ahead of the
# newer one on the path, so that the second environment needs no second torch.
OLD_TORCHDATA := .venv/torchdata-0.9
WITH_OLD_TORCHDATA := PYTHONPATH="$(CURDIR)/$(OLD_TORCHDATA)"

SUITES := test-core test-torchrec test-trainers test-dataloader2 test-pipeline

# For a machine that has everything installed: `make test-gpu GPU_PYTHON=python`.
CUDA_FBGEMM := .venv/fbgemm-cuda
GPU_NEEDS := $(if $(GPU_PYTHON),,.venv/dev .venv/torchrec $(CUDA_FBGEMM))
ON_GPU := PYTHONPATH="$(CURDIR)/$(CUDA_FBGEMM):$(CURDIR)" $(or $(GPU_PYTHON),$(BIN)/python)

.PHONY: demo test $(SUITES) lint reference bench gpu test-gpu bench-gpu tutorials clean

demo: .venv/base
	$(BIN)/torchdelta demo --ranks 2 $(if $(DATA),--data "$(DATA)") $(ARGS)

# The small suites take turns beside the large one, because many tests wait and leave a core idle.
test: .venv/dev .venv/torchrec $(OLD_TORCHDATA)
	@$(MAKE) --no-print-directory --keep-going --jobs=2 $(SUITES)

test-core: .venv/dev .venv/torchrec $(OLD_TORCHDATA)
	$(BIN)/pytest -q -n 2 --ignore test/torchrec --ignore test/dataloader2 --ignore test/pipeline \
		--ignore test/trainers

# Apart, so that the others run as for a user who has never imported TorchRec.
test-torchrec: .venv/dev .venv/torchrec
	$(BIN)/pytest -q test/torchrec

test-trainers: .venv/dev
	$(BIN)/pytest -q test/trainers

test-dataloader2: .venv/dev $(OLD_TORCHDATA)
	$(WITH_OLD_TORCHDATA) $(BIN)/pytest -q test/dataloader2 test/pipeline/test_stage.py \
		test/pipeline/test_loaders.py::test_any_sampler -k "not any_sampler or Stateful"

test-pipeline: .venv/dev
	$(BIN)/pytest -q test/pipeline

lint: .venv/dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

reference: .venv/dev
	$(BIN)/python docs/reference.py >docs/reference.md

bench: .venv/dev .venv/torchrec $(OLD_TORCHDATA)
	$(BIN)/python benchmarks/saving.py
	$(BIN)/python benchmarks/restoring.py
	$(WITH_OLD_TORCHDATA) $(BIN)/python benchmarks/stage.py
	$(BIN)/python benchmarks/tracking.py
	$(BIN)/python benchmarks/optimizers.py $(if $(DATA),--data "$(DATA)")
	$(BIN)/python benchmarks/position.py
	$(BIN)/python benchmarks/scaling.py
	$(BIN)/python benchmarks/publishing.py
	$(if $(DATA),$(BIN)/python benchmarks/budgets.py --data "$(DATA)")
	$(BIN)/python benchmarks/under_lightning.py
	$(BIN)/python benchmarks/summary.py

gpu:
	@nvidia-smi --list-gpus 2>/dev/null | grep GPU || { echo "There is no GPU on this machine."; exit 1; }

test-gpu: gpu $(GPU_NEEDS)
	TEST_DEVICE=cuda $(ON_GPU) -m pytest -q -n 4 test/device

bench-gpu: gpu $(GPU_NEEDS)
	$(ON_GPU) benchmarks/gpu.py

tutorials: .venv/tutorials .venv/torchrec $(OLD_TORCHDATA)
	@# From the root, so that the notebooks' links to the manual open.
	DATALOADER2_PATH="$(CURDIR)/$(OLD_TORCHDATA)" \
		$(BIN)/jupyter lab --LabApp.default_url=/lab/tree/tutorials $(ARGS)

clean:
	rm -rf .venv build *.egg-info .*_cache .hypothesis

.venv/base: setup.cfg constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP) pip
	$(EDITABLE) .
	touch $@

.venv/dev .venv/tutorials: .venv/base
	$(EDITABLE) '.[$(@F)]'
	touch $@

.venv/torchrec: .venv/base
	@# Without its own dependencies, which would bring a CUDA build of fbgemm.
	$(PIP) --no-deps torchrec==1.9.2 fbgemm-gpu-cpu==1.8.0
	$(PIP) tensordict torchmetrics==1.0.3 tqdm pyre-extensions iopath
	touch $@

$(CUDA_FBGEMM): | .venv/base
	$(PIP) --no-deps --target $@ fbgemm-gpu==1.8.0

$(OLD_TORCHDATA): | .venv/base
	$(PIP) --no-deps --target $@ torchdata==0.9.0
