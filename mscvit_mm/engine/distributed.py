"""Process launch and process group initialization for distributed runs."""

import ctypes
import datetime
import logging
import os
import re
import signal
import socket
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from mmengine.dist import init_dist, is_distributed

from mscvit_mm.utils.console import print_message
from mscvit_mm.utils.device import check_gpu_usable, count_usable_cores
from mscvit_mm.utils.errors import UserError

# Environment variables that `launch` sets for its workers: the launcher's PID, and the path of a
# file that the first failing worker creates.
_LAUNCHER_PID_ENV = "MSCVIT_LAUNCHER"
_FAILURE_FILE_ENV = "MSCVIT_FIRST_FAILURE"
_PEER_DISCONNECT_PATTERN = re.compile(
    "Connection (closed|reset) by peer|Broken pipe|remote process exited"
)
_PR_SET_PDEATHSIG = 1


def exit_with_launcher() -> None:
    """Make this worker process exit when its launcher does.

    Otherwise the worker would outlive a killed launcher and hold the work directory's lock.
    """
    if launcher_pid := os.environ.get(_LAUNCHER_PID_ENV):
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != int(launcher_pid):
            os._exit(1)


def should_report_error(error: BaseException) -> bool:
    """Decide whether this process should print its error.

    Args:
        error: Exception raised in this process.

    Returns:
        False under `launch` if another process failed first or `error` results from a peer's exit.
    """
    if isinstance(error, RuntimeError) and _PEER_DISCONNECT_PATTERN.search(str(error)):
        return not os.environ.get(_LAUNCHER_PID_ENV)
    try:
        if path := os.environ.get(_FAILURE_FILE_ENV):
            Path(path).touch(exist_ok=False)
    except OSError as touch_error:
        return not isinstance(touch_error, FileExistsError)
    return True


def _check_gpu_count(process_count: int) -> None:
    check_gpu_usable()
    if torch.cuda.is_available() and process_count > (gpu_count := torch.cuda.device_count()):
        raise UserError(
            f"{process_count} processes require one GPU each, but this machine has {gpu_count}."
        )


def init_process_group(launcher: str, env_cfg: Mapping[str, Any] | None = None) -> None:
    """Initialize the process group, using gloo if there is no GPU, which mmengine cannot do.

    Args:
        launcher: mmengine launcher name; 'none' creates no process group.
        env_cfg: Environment config, whose `dist_cfg` has the process group's arguments.

    Raises:
        UserError: If the GPUs are unusable or too few, or `launcher` does not match the
            environment.
    """
    _check_gpu_count(int(os.environ.get("LOCAL_WORLD_SIZE", "1")))
    if launcher == "none" or is_distributed():
        return
    if launcher == "pytorch" and "RANK" not in os.environ:
        raise UserError("--launcher pytorch requires torchrun. Pass --nproc N instead.")
    dist_cfg = dict((env_cfg or {}).get("dist_cfg") or {})
    if torch.cuda.is_available():
        if launcher == "pytorch" and dist_cfg.get("backend", "nccl") == "nccl":
            # Without device_id, NCCL infers the device at each barrier and logs a warning.
            dist_cfg.setdefault("device_id", torch.device("cuda", int(os.environ["LOCAL_RANK"])))
        init_dist(launcher, **dist_cfg)
    elif launcher == "pytorch":
        if "timeout" in dist_cfg:
            dist_cfg["timeout"] = datetime.timedelta(seconds=dist_cfg["timeout"])
        backend = dist_cfg.pop("backend", "gloo")
        torch.distributed.init_process_group("gloo" if backend == "nccl" else backend, **dist_cfg)
        if backend == "nccl":
            print_message("Using backend=gloo (env_cfg.dist_cfg: nccl): no GPU is available.")
    else:
        raise UserError(f"--launcher {launcher} requires GPUs. On a CPU, pass --nproc N.")


def _find_free_port() -> int:
    with socket.socket() as sock:
        sock.bind(("127.0.0.1", 0))
        return sock.getsockname()[1]


def launch_workers(process_count: int, arguments: Sequence[str]) -> int:
    """Run `mscvit` in multiple processes under torchrun.

    Args:
        process_count: Number of processes on this machine.
        arguments: Command-line arguments for `mscvit`.

    Returns:
        The exit status: 0 on success, or 1 if a worker failed and reported its error.

    Raises:
        UserError: If the GPUs are unusable or too few, or a worker failed without reporting.
    """
    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    _check_gpu_count(process_count)
    env = os.environ
    node_count = env.get("NNODES", "1")
    env.setdefault("OMP_NUM_THREADS", str(max(1, count_usable_cores() // process_count)))
    import_root = str(Path(__file__).resolve().parents[2])  # The package may not be installed.
    if not import_root.endswith("-packages"):
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [import_root, env.get("PYTHONPATH")]))
    # A failing worker prints its own error, which torchrun's failure report would obscure.
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    options = {
        "nproc-per-node": process_count,
        "nnodes": node_count,
        "node-rank": env.get("NODE_RANK", "0"),
        "master-addr": env.get("MASTER_ADDR", "127.0.0.1"),
        "master-port": env.get("PORT") or (_find_free_port() if node_count == "1" else 29500),
    }
    flags = [f"--{name}={value}" for name, value in options.items()]
    with tempfile.TemporaryDirectory() as temp_directory:
        failure_file = Path(temp_directory, "failed")
        env.update({_LAUNCHER_PID_ENV: str(os.getpid()), _FAILURE_FILE_ENV: str(failure_file)})
        try:
            run.main([*flags, "-m", "--", "mscvit_mm", *arguments, "--launcher", "pytorch"])
        except ChildFailedError as error:
            if failure_file.exists():
                return 1
            signal_names = [
                failure.signal_name() for failure in error.failures.values() if failure.exitcode < 0
            ]
            reason = (
                f"was killed by {min(signal_names)}"
                if signal_names
                else "failed on this or another machine"
            )
            if "SIGKILL" in signal_names:
                reason = (
                    "was killed by SIGKILL, which usually means that the machine ran out of "
                    "memory. Lower --batch-size or --nproc"
                )
            raise UserError(f"A worker process {reason}.") from error
        except SignalException as error:
            raise KeyboardInterrupt from error
        finally:
            del env[_LAUNCHER_PID_ENV], env[_FAILURE_FILE_ENV]
    return 0
