# A version or an interpreter's path. The default is .python-version; `make xla` selects its own.
PYTHON ?=
# The tested versions. `make install CONSTRAINTS=` keeps installed versions, such as a torch for an older driver.
CONSTRAINTS ?= constraints.txt
# A directory with train/ and val/, for the benchmarks that read real images.
DATA ?=
VENV := .venv
REQUIREMENTS := pyproject.toml setup.py requirements.txt requirements-predict.txt
EXTRAS_demo := mpich
EXTRAS_test := $(EXTRAS_demo),formats,vendor,clearml,bioimageio,dev
EXTRAS_all := $(EXTRAS_test),napari
export PATH := $(CURDIR)/$(VENV)/bin:$(PATH)

.PHONY: install demo test slow lint bench accuracy gpu horovod xla bioimageio surface constraints
install: $(VENV)/installed-all

$(VENV)/installed-%: $(REQUIREMENTS) $(CONSTRAINTS)
	@echo "Installing cpn[$(EXTRAS_$*)] into $(VENV). The first installation downloads about 3 GB."
	@environments/create.sh $(VENV) "$(PYTHON)"
	$(VENV)/bin/uv pip install --quiet --python $(VENV) $(CONSTRAINTS:%=--constraint %) --editable '.[$(EXTRAS_$*)]'
	@touch $@

# Pins the latest version of every dependency. Run .ci/run afterwards.
constraints:
	@environments/create.sh $(VENV) "$(PYTHON)"
	printf 'pip\nuv\n' | $(VENV)/bin/uv pip compile --quiet --python $(VENV) --upgrade --all-extras --no-annotate \
		--custom-compile-command 'make constraints' --output-file constraints.txt pyproject.toml -

demo: $(VENV)/installed-demo
	$(VENV)/bin/mpirun -n 2 $(VENV)/bin/python train.py -s schedule.json -c 3 -o demo --name run
	$(VENV)/bin/cpn prepare synthetic demo/unseen --count 8
	$(VENV)/bin/cpn predict -m demo/run -i demo/unseen -o demo/results --format tiff,overlay
	$(VENV)/bin/cpn evaluate --truth demo/unseen --pred demo/results
	@echo "Overlay: demo/results/cells_0000_overlay.png"

test: $(VENV)/installed-test
	$(VENV)/bin/python -m pytest --ignore tests/napari -m 'not slow'

# The viewer gets a process of its own, since other tests fork.
slow: install
	$(VENV)/bin/python -m pytest --ignore tests/napari -m slow
	$(VENV)/bin/python -m pytest tests/napari

bench: $(VENV)/installed-test
	$(VENV)/bin/python benchmarks/targets.py
	$(VENV)/bin/python benchmarks/raster.py
	$(VENV)/bin/python benchmarks/step.py
	@test -d "$(DATA)/train" || { echo "The other two need real images: make bench DATA=a/directory/with/train/and/val"; exit 2; }
	$(VENV)/bin/python benchmarks/epoch.py "$(DATA)"
	$(VENV)/bin/python benchmarks/predict.py "$(DATA)"

# Cellpose 3 needs an older NumPy, and therefore a separate environment.
accuracy: $(VENV)-cellpose/installed
	$(VENV)-cellpose/bin/python benchmarks/time_to_accuracy.py "$(DATA)"

$(VENV)-cellpose/installed: environments/cellpose.sh
	environments/cellpose.sh $(VENV)-cellpose
	touch $@

gpu: $(VENV)/installed-test
	$(VENV)/bin/python benchmarks/gpu.py gpu-results.json $(if $(DATA),--data "$(DATA)")

# After adding a flag, key, option or public name.
surface: install
	$(VENV)/bin/python tests/released.py
	$(VENV)/bin/python -m cpn.config.reference

horovod: $(VENV)/installed-test
	$(VENV)/bin/python -c 'import horovod.torch.mpi_lib_v2' 2>/dev/null || environments/horovod.sh --force-reinstall
	$(VENV)/bin/python -m pytest tests/distributed/devices/test_horovod.py

# torch_xla needs an older torch, and so an environment of its own. Its CPU runtime stands in for two devices.
xla: $(VENV)-xla/installed
	PJRT_DEVICE=CPU CPU_NUM_DEVICES=2 $(VENV)-xla/bin/python -m pytest tests/distributed/devices/test_xla.py

$(VENV)-xla/installed: environments/xla.sh requirements.txt requirements-predict.txt
	PYTHON="$(PYTHON)" environments/xla.sh $(VENV)-xla
	touch $@

bioimageio: $(VENV)/installed-test
	tests/bioimageio_core.sh

lint: install
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports
