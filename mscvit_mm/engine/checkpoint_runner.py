"""A `Runner` whose checkpoints hold only tensors and plain data, and resume exactly."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from mmengine.dist import is_main_process
from mmengine.runner import Runner
from torch import Tensor

from mscvit_mm.checkpoint.io import is_training_only, read_checkpoint, write_checkpoint
from mscvit_mm.checkpoint.metadata import CheckpointMetadata
from mscvit_mm.models.builder import load_into_classifier
from mscvit_mm.utils.config import get_classifier_config, to_plain_data
from mscvit_mm.utils.errors import UserError

from .hooks.checkpoint import get_save_best_state
from .loop import unwrap_model


class CheckpointRunner(Runner):
    """Replaces mmengine's saving, loading and resuming."""

    _metadata = CheckpointMetadata()

    @property
    def network(self) -> Any:
        """The classifier, without the wrappers for DDP and test-time augmentation."""
        return unwrap_model(self)

    @property
    def metadata(self) -> CheckpointMetadata:
        """The description of the current weights, which every checkpoint stores."""
        return self._metadata

    def _update_metadata(self, **changes: Any) -> None:
        self._metadata = replace(self._metadata, **changes)

    def _get_weights(self) -> dict[str, Tensor]:
        return {name: tensor.cpu() for name, tensor in self.network.state_dict().items()}

    def get_saved_weights(self) -> dict[str, Tensor]:
        """Return the weights that a checkpoint would hold now: under `EMAHook`, the average."""
        checkpoint = {"state_dict": self._get_weights(), "meta": {}}
        self.call_hook("before_save_checkpoint", checkpoint=checkpoint)
        return checkpoint["state_dict"]

    def set_weights(self, state: dict[str, Tensor]) -> None:
        """Load `state` into the network, and into its moving average."""
        self.call_hook("after_load_checkpoint", checkpoint={"state_dict": state, "meta": {}})
        self.network.load_state_dict(state)

    def save_checkpoint(
        self,
        out_dir: str,
        filename: str,
        file_client_args: Any = None,
        save_optimizer: bool = True,
        meta: dict[str, int] | None = None,
        by_epoch: bool = True,
        **_: Any,
    ) -> None:
        """Write a checkpoint. With `save_optimizer` and `by_epoch`, a run can resume from it."""
        checkpoint = {**to_plain_data(self.metadata.to_dict()), "state_dict": self._get_weights()}
        if not all(tensor.isfinite().all() for tensor in checkpoint["state_dict"].values()):
            raise UserError(
                f"The weights are not finite after step {self.iter}, so training stopped; earlier "
                "checkpoints are intact. Lower optim_wrapper.optimizer.lr, or try --no-amp."
            )
        if not is_main_process():
            return
        if save_optimizer and by_epoch:
            checkpoint["progress"] = {
                "epoch": (meta or {}).get("epoch", self.epoch),
                "step": self.iter,
                "optimizer": self.optim_wrapper.state_dict(),
                "schedulers": [scheduler.state_dict() for scheduler in self.param_schedulers or []],
                "save_best": get_save_best_state(self.message_hub.runtime_info, ""),
            }
        self.call_hook("before_save_checkpoint", checkpoint=checkpoint)
        if "progress" not in checkpoint:
            checkpoint.pop("ema_state_dict", None)  # The weights that are not averaged.
            state = checkpoint["state_dict"]
            checkpoint["state_dict"] = {k: v for k, v in state.items() if not is_training_only(k)}
        write_checkpoint(to_plain_data(checkpoint), Path(out_dir, filename))

    def load_checkpoint(self, filename: str, *_: Any, **__: Any) -> dict[str, Any]:
        checkpoint = read_checkpoint(filename)
        # First, so that a mismatch gets its message before a hook fails on it.
        load_into_classifier(self.network, get_classifier_config(self.cfg), checkpoint, filename)
        checkpoint["state_dict"] = self._get_weights()  # Hooks expect `training_only` ones too.
        if "ema_state_dict" in checkpoint:
            names = {"steps", *(f"module.{name}" for name in checkpoint["state_dict"])}
            checkpoint["ema_state_dict"] = {
                k: v for k, v in checkpoint["ema_state_dict"].items() if k in names
            }
        self.call_hook("after_load_checkpoint", checkpoint=checkpoint)
        self.network.load_state_dict(checkpoint["state_dict"])
        self._has_loaded = True
        return checkpoint

    def resume(self, filename: str, *_: Any, **__: Any) -> None:
        progress = self.load_checkpoint(filename)["progress"]
        self.train_loop._epoch, self.train_loop._iter = progress["epoch"], progress["step"]
        if self.max_iters < self.iter:
            raise UserError(
                f"{filename} has already trained for longer ({self.iter} steps) than the "
                f"{self.max_iters} steps that are requested."
            )
        optimizer = self.optim_wrapper.optimizer
        decays = [group.get("weight_decay") for group in optimizer.param_groups]
        self.optim_wrapper.load_state_dict(progress["optimizer"])
        for group, decay in zip(optimizer.param_groups, decays, strict=True):
            group["weight_decay"] = decay  # It follows the run's length, which may have changed.
        schedulers = self.param_schedulers or []
        for scheduler, state in zip(schedulers, progress["schedulers"], strict=True):
            scheduler.load_state_dict(state)
        save_best_state = get_save_best_state(progress.get("save_best", {}), self.work_dir)
        self.message_hub.update_info_dict(save_best_state)
        self.call_hook("after_resume", progress=progress)
