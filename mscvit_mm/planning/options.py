"""The options of a run. Each command-line flag is declared here, once."""

import argparse
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Self

from mmengine import DictAction

from mscvit_mm.checkpoint.remote import is_address, resolve_checkpoint
from mscvit_mm.models.archs import MODEL_SIZES
from mscvit_mm.tasks.pretrained import DEFAULT_NETWORK
from mscvit_mm.utils.errors import UserError, suggest_name

# Of the options that a checkpoint records, these are strings and the others integers or booleans.
_STRING_OPTIONS = ("arch", "finetune", "pretrained", "teacher")


def make_integer_parser(minimum: int) -> Callable[[str], int]:
    """Create an argparse `type` for integers from `minimum` to 2**32 - 1."""

    def parse_integer(text: str) -> int:
        if not minimum <= int(text) < 2**32:
            raise argparse.ArgumentTypeError(f"must be from {minimum} to {2**32 - 1}, not {text}")
        return int(text)

    parse_integer.__name__ = "integer"  # argparse names the type in its error message.
    return parse_integer


def _define_flag(
    help_text: str, commands: str = "train", saved: bool = False, **kwargs: Any
) -> Any:
    """Declare an option of `commands`. If it is `saved`, checkpoints record it for --resume."""
    arguments = {"help": help_text, **(kwargs or {"action": "store_true"})}
    metadata = {"commands": commands.split(), "saved": saved, "arguments": arguments}
    return field(default=None, metadata=metadata)


def _define_integer(
    help_text: str, minimum: int = 1, metavar: str = "N", commands: str = "train"
) -> Any:
    parser = make_integer_parser(minimum)
    return _define_flag(help_text, commands, saved=True, type=parser, metavar=metavar)


def _define_path(help_text: str, metavar: str, commands: str = "train test") -> Any:
    return _define_flag(help_text, commands, type=Path, metavar=metavar)


def _define_column(help_text: str) -> Any:
    return _define_flag(help_text, "train test", metavar="NAME|NUMBER")


def _define_network(help_text: str) -> Any:
    help_text += f": a timm model name ({DEFAULT_NETWORK}), or a weights file"
    return _define_flag(help_text, saved=True, nargs="?", const=DEFAULT_NETWORK, metavar="NAME")


def _convert_keyword(value: Any, arguments: dict[str, Any]) -> Any:
    """Validate and convert a Python value as argparse does a string, given its `arguments`."""
    action = arguments.get("action")
    if action == "append":
        return [value] if isinstance(value, str) else list(map(str, value))
    if action:
        expected_type = dict if action is DictAction else bool
        if not isinstance(value, expected_type):
            raise ValueError(f"must be a {expected_type.__name__}")
        return value
    if isinstance(value, bool) and "const" in arguments:
        return arguments["const"] if value else None
    value = arguments.get("type", str)(str(value))
    if value not in arguments.get("choices", [value]):
        raise ValueError(f"must be one of {', '.join(arguments['choices'])}")
    return value


@dataclass(frozen=True)
class RunOptions:
    """The flags of `train`, `test` and `flops`. None means that a flag was not given."""

    data: Path | None = _define_path("the location of the dataset", "PATH")
    work_dir: Path | None = _define_path("the output directory", "DIR")
    epochs: int | None = _define_integer("the length of the run; the schedule is rescaled")
    arch: str | None = _define_flag(
        "the size of MSCViT or MSCViT-Lean", saved=True, choices=MODEL_SIZES, type=str.lower
    )
    image_size: int | None = _define_integer(
        "the side of the network's input, or of a square of its area", 16, "PX"
    )
    seed: int | None = _define_integer("the random seed (0)", 0)
    batch_size: int | None = _define_integer(
        "the batch size of each process", commands="train test"
    )
    limit: int | None = _define_integer("use a fixed N images of each split", commands="train test")
    no_flip: bool | None = _define_flag("never flip an image", saved=True)
    no_color: bool | None = _define_flag("never change an image's colors", saved=True)
    balanced: bool | None = _define_flag("sample every class equally often", saved=True)
    patience: int | None = _define_integer("stop after N validations without improvement")
    finetune: str | None = _define_flag(
        "fine-tune this model, with a new head", saved=True, name="--from", metavar="CHECKPOINT"
    )
    pretrained: str | None = _define_network("fit a linear probe on a frozen pretrained network")
    teacher: str | None = _define_network("distill a pretrained network into MSCViT-Lean")
    unlabelled: Path | None = _define_path("images without labels, for --teacher", "DIR", "train")
    folds: int | None = _define_integer("K-fold cross-validation on a custom dataset", 2, "K")
    holdout: bool | None = _define_flag(
        "validate on a tenth of a built-in dataset's training split", saved=True
    )
    path_column: str | None = _define_column("a table's column of image paths")
    label_column: str | None = _define_column(
        "its column of labels, or one-hot or multi-hot columns as A,B,C"
    )
    multi_label: bool | None = _define_flag(
        "an image can have any number of labels; by default, the table decides",
        action=argparse.BooleanOptionalAction,
    )
    split_column: str | None = _define_column("its column of train, val and test; or none")
    group_column: str | None = _define_column(
        "its column of groups, such as patients, that stay in one split; none infers no groups"
    )
    encoding: str | None = _define_flag(
        "a table's text encoding, such as cp1252, if it is not Unicode",
        "train test",
        metavar="NAME",
    )
    exclude: list[str] | None = _define_flag(
        "exclude the files or directories that match; may be repeated",
        "train test",
        action="append",
        metavar="GLOB",
    )
    skip_unreadable: bool | None = _define_flag(
        "list unreadable images and continue without them", "train test", saved=True
    )
    resume: str | None = _define_flag("resume a run", nargs="?", const="auto", metavar="CHECKPOINT")
    max_minutes: float | None = _define_flag(
        "pause at the end of the first epoch after M minutes", type=float, metavar="M"
    )
    amp: bool | None = _define_flag(
        "mixed precision; on in training where it is faster",
        "train test",
        saved=True,
        action=argparse.BooleanOptionalAction,
    )
    auto_scale_lr: bool | None = _define_flag(
        "scale the learning rate with the total batch size", saved=True
    )
    no_validate: bool | None = _define_flag("skip validation")
    out: Path | None = _define_path("write the predictions to a .json or .pkl file", "FILE", "test")
    out_item: str | None = _define_flag(
        "the content of --out (pred)", "test", choices=("pred", "metrics")
    )
    show_dir: Path | None = _define_path("draw the predictions on the images", "DIR", "test")
    interval: int | None = _define_flag(
        "draw every Nth image", "test", type=make_integer_parser(1), metavar="N"
    )
    tta: bool | None = _define_flag("average over each image and its horizontal flip", "test")
    launcher: str | None = _define_flag(
        "the job launcher, if not --nproc",
        "train test",
        choices=("none", "pytorch", "slurm", "mpi"),
    )
    cfg_options: dict[str, Any] | None = _define_flag(
        "override config keys, as in optim_wrapper.optimizer.lr=1e-3",
        "train test flops",
        nargs="+",
        action=DictAction,
        metavar="KEY=VALUE",
    )

    @classmethod
    def get_arguments(cls, command: str) -> dict[str, dict[str, Any]]:
        """Return the `add_argument` keywords of each option of `command`, by field name."""
        options = (option for option in fields(cls) if command in option.metadata["commands"])
        return {option.name: dict(option.metadata["arguments"]) for option in options}

    @classmethod
    def from_keywords(cls, command: str, keywords: Mapping[str, Any]) -> Self:
        """Validate and convert Python keyword arguments as the command line would.

        Raises:
            UserError: For an unknown keyword or an invalid value.
        """
        arguments, values = cls.get_arguments(command), {}
        for name, value in keywords.items():
            if name not in arguments:
                raise UserError(f"{command}() has no option {name}.{suggest_name(name, arguments)}")
            try:
                values[name] = None if value is None else _convert_keyword(value, arguments[name])
            except (argparse.ArgumentTypeError, ValueError) as error:
                raise UserError(f"{name}={value!r:.60} is wrong: {error}.") from error
        return cls(**values)

    def get_saved_options(self) -> dict[str, Any]:
        """Return `CheckpointMetadata.options`."""
        return {f.name: getattr(self, f.name) for f in fields(self) if f.metadata["saved"]}

    def merge_saved_options(self, saved: Mapping[str, Any]) -> Self:
        """Return a copy with a checkpoint's options in place of those that were not given."""
        missing = (name for name, value in self.get_saved_options().items() if value is None)
        values = {name: saved.get(name) for name in missing}
        for name, value in values.items():  # They come from a file, and go into a config.
            expected_type = str | None if name in _STRING_OPTIONS else int | None
            if not isinstance(value, expected_type) or is_address(value):
                raise UserError(f"The checkpoint's record of the option {name} is damaged.")
        return replace(self, **values)

    def download_checkpoints(self) -> Self:
        """Return a copy with local files in place of addresses, so that a run records none."""
        values = {
            name: getattr(self, name) for name in ("finetune", "pretrained", "teacher", "resume")
        }
        paths: dict[str, Any] = {
            k: str(resolve_checkpoint(v)) for k, v in values.items() if is_address(v)
        }
        return replace(self, **paths)

    def list_custom_data_flags(self) -> list[str]:
        """List the given flags that apply only to a custom dataset."""
        suffixes = (
            "_column",
            "encoding",
            "multi_label",
            "exclude",
            "pretrained",
            "teacher",
            "unlabelled",
            "folds",
        )
        names = [option.name for option in fields(self) if option.name.endswith(suffixes)]
        return ["--" + name.replace("_", "-") for name in names if getattr(self, name)]

    def overrides_key(self, fragment: str) -> bool:
        """Return whether a key of --cfg-options contains `fragment`."""
        return any(fragment in key for key in self.cfg_options or {})

    def check_compatible(self) -> None:
        """Raise `UserError` for flags that contradict each other."""
        if self.unlabelled and not self.teacher:
            raise UserError("Unlabelled images need a network that labels them. Add --teacher.")
        for name in ("epochs", "arch", "finetune", "patience", "teacher"):
            if self.pretrained and getattr(self, name):
                flag = "--from" if name == "finetune" else f"--{name}"
                raise UserError(f"--pretrained only fits a linear probe: leave out {flag}.")
        if self.folds and (self.no_validate or self.max_minutes or self.patience):
            raise UserError(
                "--folds goes with none of --no-validate, --max-minutes and --patience."
            )
