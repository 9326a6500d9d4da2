# make install EXTRAS="vllm megatron" adds engines; make test TESTS=all adds the tests that need them.
PYTHON ?= python3
EXTRAS ?=
TESTS ?= everyday

UV := $(or $(shell command -v uv),.tools/bin/uv)
VENV := .venv/bin
comma := ,
extras := $(subst $() ,$(comma),$(strip dev $(EXTRAS)))
installed := .venv/installed-$(extras)

# With this set, every worker would compile torch again each time that it starts.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: quick install helm test lint lock sizes

quick: $(installed)
	$(VENV)/python -m helmeff_ray +sweep=quick

install: $(installed)

# The real HELM, for scoring. It has an environment of its own, since it needs Python 3.12 or earlier.
helm: .venv-helm/installed

.venv-helm/installed: tests/helm/requirements.lock | $(UV)
	test -x .venv-helm/bin/python || $(UV) venv --quiet --python '>=3.11,<3.13' .venv-helm
	$(UV) pip install --quiet --python .venv-helm --requirement $<
	touch $@

test: $(installed)
	OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(VENV)/python -m pytest --numprocesses 2 --dist loadfile \
		--no-loadscope-reorder $(if $(filter all,$(TESTS)),,--$(TESTS)) $(PYTEST_FLAGS)

lint: $(installed)
	$(VENV)/ruff check .
	$(VENV)/ruff format --check .
	$(VENV)/mypy
	$(VENV)/lint-imports --no-cache

lock: | $(UV)
	$(UV) pip compile --quiet --universal --all-extras --no-header --no-annotate --python-version 3.11 \
		pyproject.toml --output-file requirements.lock
	$(UV) pip compile --quiet --no-header --no-annotate --python-version 3.11 \
		tests/helm/requirements.in --output-file tests/helm/requirements.lock

$(installed): pyproject.toml requirements.lock | $(UV)
	test -x $(VENV)/python || $(UV) venv --quiet --python '>=3.11,<3.14' .venv
	$(UV) pip install --python .venv --constraint requirements.lock --editable '.[$(extras)]' \
		$(if $(filter vllm,$(EXTRAS)),--editable tests/vllm_cpu_plugin)
	touch $@ .venv/installed-dev

# Debian's Python can have pip without venv, or venv without pip.
.tools/bin/uv:
	$(PYTHON) -m pip install --quiet --target .tools uv || \
		{ $(PYTHON) -m venv .tools && .tools/bin/pip install --quiet uv; }

# After a change to a shipped model's architecture.
sizes: $(installed)
	$(VENV)/python -m helmeff_ray.backends.sizing
