"""Detection of misspelled config keys that no constructor would reject."""

from collections.abc import Iterable, Mapping
from typing import Any

from mscvit_mm.utils.errors import UserError, suggest_name

# The top-level keys that change a run and whose absence is no error, with their value types.
_TOP_LEVEL_KEYS: dict[str, type | tuple[type, ...]] = {
    "all_images": (int, float),
    "auto_image_size": int,
    "by_rule": Mapping,
    "cuda_graphs": int,
    "finetune_from": str,
    "own_data": Mapping,
    # mmengine's optional keys.
    "custom_hooks": (list, tuple),
    "default_hooks": Mapping,
    "load_from": str,
    "param_scheduler": (list, Mapping),
    "randomness": Mapping,
}
# Keys that resemble common variable names, so they are checked only on the command line.
_SHORT_KEYS = ("compile", "folds", "temperature", "thresholds", "work_dir")
_BY_RULE_KEYS = ("strength", "values", "weight_decay")


def check_config_keys(cfg: Mapping[str, Any]) -> None:
    """Reject near misses of this package's keys. Other top-level variables are allowed.

    Raises:
        UserError: With the correct spelling.
    """
    for key in sorted(cfg.keys() - _TOP_LEVEL_KEYS.keys()):
        candidates = (
            name
            for name, value_type in _TOP_LEVEL_KEYS.items()
            if name[:2] == key[:2].lower() and isinstance(cfg[key], value_type)
        )
        if hint := suggest_name(key, candidates, cutoff=0.85):
            raise UserError(f"The config key {key} has no effect.{hint}")
    for key in sorted((cfg.get("by_rule") or {}).keys() - set(_BY_RULE_KEYS)):
        raise UserError(f"by_rule has no key {key}.{suggest_name(key, _BY_RULE_KEYS)}")


def check_override_keys(cfg: Mapping[str, Any], dotted_keys: Iterable[str]) -> None:
    """Reject a `--cfg-options` key whose first part nearly matches a top-level key of `cfg`.

    Raises:
        UserError: With the correct spelling.
    """
    known = {*cfg.keys(), *_TOP_LEVEL_KEYS, *_SHORT_KEYS}
    for key in sorted({dotted.partition(".")[0] for dotted in dotted_keys} - known):
        candidates = (name for name in known if name[0] == key[:1].lower())
        if hint := suggest_name(key, candidates, cutoff=0.85):
            raise UserError(f"--cfg-options {key} has no effect.{hint}")
