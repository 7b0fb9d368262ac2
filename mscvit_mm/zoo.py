"""Lookup, loading and registration of the built-in configs."""

import difflib
from pathlib import Path

from mmengine import Config
from mmpretrain.apis import ModelHub

from .checkpoint.migration import migrate_config
from .utils.errors import UserError

_PACKAGE_DIRECTORY = Path(__file__).resolve().parent
# setup.py puts the checkout's configs/ inside the installed package.
CONFIG_DIRECTORY = (
    _PACKAGE_DIRECTORY / "configs"
    if (_PACKAGE_DIRECTORY / "configs").is_dir()
    else _PACKAGE_DIRECTORY.parent / "configs"
)
CUSTOM_DATA_CONFIG = "mscvit-t_folder"


def list_shipped_configs() -> dict[str, Path]:
    """Return the path of each built-in config, by name."""
    return {path.stem: path for path in sorted(CONFIG_DIRECTORY.glob("[!_]*/*.py"))}


def config_path(name: str) -> str:
    """Return the path of a built-in config, for use in another config's `_base_`.

    Args:
        name: A config name, or a path relative to the config directory, as '_base_/runtime.py'.

    Returns:
        The absolute path.
    """
    return str(list_shipped_configs().get(name) or CONFIG_DIRECTORY / name)


def register_configs() -> None:
    """Register the built-in configs for mmpretrain's `get_model` and `list_models`."""
    if not ModelHub.has("mscvit-t_digits"):  # A second registration raises.
        ModelHub.register_model_index(
            CONFIG_DIRECTORY / "model-index.yml", config_prefix=CONFIG_DIRECTORY
        )


def load_config(name_or_path: str | Path) -> Config:
    """Load a config, and migrate it to the current version.

    Args:
        name_or_path: The name of a built-in config, or the path of a config file.

    Returns:
        The config.

    Raises:
        UserError: If the config does not exist, cannot be parsed, or has no `model` key.
    """
    configs = list_shipped_configs()
    path = configs.get(str(name_or_path), Path(name_or_path))
    if not path.is_file():
        matches = difflib.get_close_matches(path.stem, configs, n=1)
        hint = f"Did you mean {matches[0]}?" if matches else "`mscvit configs` lists the names."
        raise UserError(f"{name_or_path} is neither a file nor a built-in config. {hint}")
    if path.suffix not in (".py", ".yml", ".yaml", ".json"):
        hint = "`train` also accepts a directory or a label file, and a checkpoint after --from."
        raise UserError(f"{path} is not a config (.py, .yml, .yaml or .json). {hint}")
    try:
        cfg = Config.fromfile(path)
    except Exception as error:  # A config is user code, and can raise any exception.
        raise UserError(f"Cannot read the config {path}: {error}") from error
    if "model" not in cfg:
        raise UserError(f"The config {path} has no `model` key.")
    migrate_config(cfg)
    return cfg
