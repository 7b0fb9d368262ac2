PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

.PHONY: demo test test-slow lint

# mmengine asks for the desktop build of OpenCV, which needs libGL. The headless build has the
# same files, so it goes in last.
.venv/.ready: setup.py .python-version
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	$(BIN)/pip install --quiet --force-reinstall --no-deps opencv-python-headless
	touch $@

demo: RUN := work_dirs/demo-$(shell date +%Y%m%d-%H%M%S)
demo: .venv/.ready
	$(BIN)/mscvit train mscvit-t_digits --work-dir $(RUN)
	$(BIN)/mscvit test $(RUN)/model.pth

test: .venv/.ready
	$(PYTEST) -m 'not slow'

test-slow: .venv/.ready
	$(PYTEST) -m slow

lint: .venv/.ready
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
