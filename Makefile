# `make run ARGS="--port 8001"` passes flags to `pdspec up`, `make test ARGS="-k sampler"` to pytest,
# and `make check-cuda ARGS="graphs speed"` to checks/.
BIN := .venv/bin
READY := .venv/.ready
DEV := .venv/.dev
SOURCES := pyproject.toml constraints.txt scripts/setup.sh $(shell find csrc -type f)
BUILDS := tests/csrc/test_programs.py $(addprefix tests/cuda/,test_compile.py test_kernels.py test_quantized.py test_conformance.py)
BUILDS += $(addprefix tests/cuda/,test_compile_experts.py test_experts.py test_attention_kinds.py test_delta_net.py)
BUILDS += $(addprefix tests/cuda/,test_attention.py test_sampler.py)
DEPLOY := tests/deploy tests/release/test_chart.py
LARGE_MODELS := tests/real_models/test_real_weights.py
CLIENTS := .venv-clients
FORMATS := .venv-formats
SITE := -c 'import sysconfig; print(sysconfig.get_path("purelib"))'
export PYTHON

.PHONY: run test test-conformance test-builds test-deploy test-clients test-formats check-cuda rehearse-cuda lint proto setup
.PHONY: test-models test-small-models test-large-models

run: $(READY)
	@exec $(BIN)/pdspec up $(ARGS)

test: $(DEV)
	$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder $(addprefix --ignore=,tests/conformance tests/real_models tests/clients tests/formats $(DEPLOY) $(BUILDS)) $(ARGS)

# Every family, format and drafter, against transformers and in every topology.
test-conformance: $(DEV)
	$(BIN)/pytest -n 2 tests/conformance $(ARGS)

# The C++ under sanitizers and for Arm, and the Triton kernels interpreted and compiled for GPUs.
test-builds: $(DEV)
	$(BIN)/pytest -n 2 --dist worksteal $(BUILDS) $(ARGS)

# The chart, images, alerts, Ray and the status page. Needs chromium and promtool, and micromamba for the rest.
test-deploy: $(DEV) .tools
	PATH="$(CURDIR)/$(BIN):$(CURDIR)/.tools/bin:$$PATH" $(BIN)/pytest -n 2 --dist loadfile $(DEPLOY) $(ARGS)

# SDKs and agent libraries, against a small real model.
test-clients: $(READY) $(CLIENTS)/.ready
	$(CLIENTS)/bin/pytest --confcutdir tests/clients tests/clients $(ARGS)

$(CLIENTS)/.ready: tests/clients/requirements.txt
	$(or $(PYTHON),python3) -m venv --clear $(CLIENTS)
	$(CLIENTS)/bin/pip install --disable-pip-version-check --quiet --requirement $<
	@touch $@

# Checkpoints written by the quantisation formats' and the drafters' own libraries. Their environment sees .venv too.
test-formats: $(DEV) $(FORMATS)/.ready
	$(FORMATS)/bin/python -m pytest --confcutdir tests/formats tests/formats $(ARGS)

# Some of the libraries come only as source, and a new environment's setuptools may be too old to build them.
$(FORMATS)/.ready: tests/formats/requirements.txt | $(DEV)
	$(BIN)/python -m venv --clear $(FORMATS)
	echo "import site; site.addsitedir('$$($(BIN)/python $(SITE))')" > "$$($(FORMATS)/bin/python $(SITE))/pdspec.pth"
	$(FORMATS)/bin/pip install --disable-pip-version-check --quiet --constraint $< setuptools
	$(FORMATS)/bin/pip install --disable-pip-version-check --quiet --no-deps --no-build-isolation --requirement $<
	@touch $@

# Real models, and an upgrade from the last release. One at a time, as they need 14 GB.
test-models: $(DEV)
	$(BIN)/pytest tests/real_models $(ARGS)

# The two parts of test-models.
test-small-models: $(DEV)
	$(BIN)/pytest tests/real_models --ignore=$(LARGE_MODELS) $(ARGS)

test-large-models: $(DEV)
	$(BIN)/pytest $(LARGE_MODELS) $(ARGS)

.venv-python:
	micromamba create --yes --quiet --prefix "$(CURDIR)/$@" --override-channels --channel conda-forge python=3.11

.tools:
	micromamba create --yes --quiet --prefix "$(CURDIR)/$@" --override-channels --channel conda-forge \
		kubernetes-helm kubernetes-server kubernetes-client etcd

# The real engine on this host's GPU, with no network. See docs/check-cuda.md.
check-cuda:
	@sh scripts/check-cuda.sh $(ARGS)

# Every section of check-cuda, on CPU and at toy sizes. Needs CMake.
rehearse-cuda: $(DEV)
	$(BIN)/python -m checks --rehearse --no-skips $(ARGS)

lint: $(DEV)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

proto: $(DEV)
	$(BIN)/python -m grpc_tools.protoc -Iproto --python_out=. --pyi_out=. --grpc_python_out=. proto/pdspec/rpc/worker.proto

setup: $(DEV)

$(READY): $(SOURCES)
	@sh scripts/setup.sh .
	@touch $@

$(DEV): $(SOURCES)
	@sh scripts/setup.sh '.[dev]'
	@touch $(READY) $@
