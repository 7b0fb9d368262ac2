# If PYTHON is unset, sets it to the interpreter of the active virtual environment, or else to that
# of the .venv that make builds.
if [ -z "${PYTHON:-}" ]; then
  PYTHON=$tools/../.venv/bin/python
  if [ -n "${VIRTUAL_ENV:-}" ] || [ ! -x "$PYTHON" ]; then PYTHON=python3; fi
fi
