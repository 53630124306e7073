PYTHON ?= python3
BIN = .venv/bin
CLASSIC = .venv-classic

.PHONY: demo test lint test-current test-slow test-classic benchmark

demo: .venv/.installed-lite
	$(BIN)/dab-mm demo

test: lint test-current

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test-current: .venv/.installed-dev
	$(BIN)/pytest

# Some of its files, such as test-files-a-s, so that CI can share them among its cores.
test-files-%: .venv/.installed-dev
	$(BIN)/pytest -p no:cacheprovider tests/test_[$*]*.py

# DETR's AP on real images, the export of every model, and the wider sweeps.
test-slow: .venv/.installed-dev
	$(BIN)/pytest -m slow

# torch 2.1, NumPy 1 and compiled mmcv, from conda-forge.
test-classic: $(CLASSIC)/.installed
	$(CLASSIC)/bin/python -m pytest -p no:cacheprovider -m 'not slow and not current_stack'

benchmark: .venv/.installed-dev
	$(BIN)/python benchmarks/speed.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed-lite .venv/.installed-dev: .venv/.installed-%: pyproject.toml setup.py | $(BIN)/python
	$(BIN)/pip install --editable '.[lite,$*]'
	touch $@

$(CLASSIC)/bin/python:
	micromamba create --yes --quiet --prefix $(CURDIR)/$(CLASSIC) --channel conda-forge \
		python=3.10 'mmcv=2.1.0=cpu*' mmdet=3.3.0 mmengine torchvision pip

$(CLASSIC)/.installed: pyproject.toml setup.py | $(CLASSIC)/bin/python
	$(CLASSIC)/bin/python -m pip install --editable '.[numpy1,test]'
	touch $@
