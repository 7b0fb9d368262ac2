"""Runs scripts in processes that have imported mmpretrain but not mscvit_mm.

The processes come from a fork server, so that the slow import of mmpretrain happens only once.
"""

import importlib.util
import multiprocessing
import os
import pkgutil
import runpy
import sys
import tempfile
from pathlib import Path

import torch

# Importing mmengine initializes the CUDA driver, which a forked process cannot use.
_CONTEXT = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "forkserver")
multiprocessing.set_forkserver_preload(
    ["mmpretrain.models", "mmpretrain.datasets", "mmengine.runner"]
)


def _execute_script(arguments, sys_path_prefix, log_path, find_loader):
    if find_loader:
        pkgutil.find_loader = importlib.util.find_spec
    assert "mscvit_mm" not in sys.modules
    multiprocessing.set_start_method("fork", force=True)
    with open(log_path, "w") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    sys.argv, sys.path[:0] = arguments, sys_path_prefix
    runpy.run_path(arguments[0], run_name="__main__")


def run_script(script, *arguments, sys_path_prefix=(), find_loader=False):
    """Run a script as `__main__`, and assert that its exit code is 0.

    Args:
        script: The script's path.
        arguments: Its command-line arguments.
        sys_path_prefix: Directories to prepend to `sys.path`.
        find_loader: Whether to restore `pkgutil.find_loader`, which Python 3.14 removed.

    Returns:
        Its stdout and stderr, combined.
    """
    with tempfile.NamedTemporaryFile() as log_file:
        command = [str(part) for part in (script, *arguments)]
        process = _CONTEXT.Process(
            target=_execute_script, args=(command, sys_path_prefix, log_file.name, find_loader)
        )
        process.start()
        process.join()
        output = Path(log_file.name).read_text()
    assert process.exitcode == 0, output
    return output
