"""The set-up that training and evaluation share: processes, the runner and the directory lock."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path

from filelock import FileLock, Timeout
from mmengine import Config
from mmengine.dist import barrier, broadcast_object_list, is_main_process
from mmpretrain.registry import RUNNERS

from mscvit_mm.datasets.splitting.manifest import SPLIT_FILE, SplitManifest
from mscvit_mm.engine import MSCViTRunner
from mscvit_mm.engine.distributed import init_process_group
from mscvit_mm.planning.options import RunOptions
from mscvit_mm.utils.errors import UserError
from mscvit_mm.utils.files import create_output_directory


def init_distributed(cfg: Config, options: RunOptions) -> None:
    """Join the run's process group, which must precede all other work."""
    environment = Config({"env_cfg": cfg.get("env_cfg", {})})
    overrides = {k: v for k, v in (options.cfg_options or {}).items() if "env_cfg" in k}
    environment.merge_from_dict(overrides)
    init_process_group(options.launcher or "none", environment.env_cfg)


def build_runner(cfg: Config, manifest: SplitManifest | None = None) -> MSCViTRunner:
    """Build the runner that a config names.

    Args:
        cfg: A complete config.
        manifest: The split that its custom dataset reads, which is written to `work_dir` first.

    Returns:
        The runner.
    """
    name = cfg.setdefault("runner_type", "mmpretrain.MSCViTRunner")
    runner_class = RUNNERS.get(name) if isinstance(name, str) else name
    if not (isinstance(runner_class, type) and issubclass(runner_class, MSCViTRunner)):
        raise UserError(f"runner_type is {name!r}, and must be MSCViTRunner or a subclass of it.")
    if manifest and is_main_process():
        manifest.write(Path(cfg.work_dir, SPLIT_FILE))
    barrier()
    return runner_class.from_cfg(cfg)


@contextlib.contextmanager
def lock_directory(
    directory: Path, is_usable: Callable[[Path], bool] | None = None
) -> Iterator[Path]:
    """Create an output directory, and lock it against other runs.

    Args:
        directory: The directory.
        is_usable: If given, take the first of DIRECTORY, DIRECTORY_2 and so on that it accepts and
            that is not locked.

    Yields:
        The locked directory.
    """
    with contextlib.ExitStack() as stack:
        locked = [directory]
        for suffix in itertools.count(2) if is_main_process() else ():
            if is_usable is None or is_usable(locked[0]):
                create_output_directory(locked[0])
                with contextlib.suppress(Timeout):
                    stack.enter_context(FileLock(locked[0] / ".lock", timeout=0))
                    break
            if is_usable is None:
                raise UserError(f"Another run is using {directory}. Choose another --work-dir.")
            locked = [Path(f"{directory}_{suffix}")]
        broadcast_object_list(locked)
        yield locked[0]
