"""When checkpoints are written, and which of them are kept."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from mmengine.dist import is_main_process
from mmengine.hooks import CheckpointHook
from mmengine.runner import Runner
from mmpretrain.registry import HOOKS

from mscvit_mm.checkpoint.work_dir import list_epoch_checkpoints
from mscvit_mm.engine.loop import is_milestone_epoch
from mscvit_mm.utils.errors import UserError, suggest_name


def get_save_best_state(runtime_info: dict[str, Any], directory: str) -> dict[str, Any]:
    """Return the message hub's entries for `save_best`, with their paths under `directory`."""
    scores = {k: v for k, v in runtime_info.items() if k.startswith("best_score")}
    names = {k: Path(v).name for k, v in runtime_info.items() if k.startswith("best_ckpt")}
    return scores | {key: str(Path(directory, name)) for key, name in names.items()}


@HOOKS.register_module()
class SafeCheckpointHook(CheckpointHook):
    """Saves after validation, and deletes an old checkpoint only once the new one is on disk.

    Args:
        interval: The epochs between checkpoints. By default, the loop's milestones.
        max_keep_ckpts: The number of `epoch_N.pth` files to keep.
        options: `save_best`, `rule`, `greater_keys` and `less_keys` of `CheckpointHook`.
    """

    def __init__(self, interval: int | None = None, max_keep_ckpts: int = 2, **options: Any):
        supported = {"save_best", "rule", "greater_keys", "less_keys"}
        for key in sorted(options.keys() - supported):
            hint = suggest_name(key, [*supported, "interval", "max_keep_ckpts"], cutoff=0.8)
            raise UserError(
                f"SafeCheckpointHook has no option {key}."
                + (hint or " For mmengine's options, set the hook's type to CheckpointHook.")
            )
        super().__init__(interval or 0, max_keep_ckpts=max_keep_ckpts, **options)

    def after_train_epoch(self, runner: Runner) -> None:
        """Defer saving: the checkpoint must include the validation that follows."""

    def after_val_epoch(self, runner: Runner, metrics: dict[str, Any]) -> None:
        self.best_ckpt_path = None  # So that the base class deletes nothing yet.
        self.best_ckpt_path_dict: dict[str, str] = defaultdict(str)
        super().after_val_epoch(runner, metrics)

    def after_whole_epoch(self, runner: Runner) -> None:
        if not is_milestone_epoch(runner, self.interval):
            return
        work_dir, meta = Path(runner.work_dir), {"epoch": runner.epoch, "iter": runner.iter}
        runner.save_checkpoint(runner.work_dir, f"epoch_{runner.epoch}.pth", meta=meta)
        if is_main_process():
            best = get_save_best_state(runner.message_hub.runtime_info, runner.work_dir).values()
            saved = work_dir.glob("best_*_epoch_*[0-9].pth")  # As `CheckpointHook` names them.
            outdated = [path for path in saved if str(path) not in best]
            for path in outdated + list_epoch_checkpoints(work_dir)[: -max(self.max_keep_ckpts, 0)]:
                path.unlink()
