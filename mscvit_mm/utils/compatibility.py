"""Workarounds for the imports of mmpretrain and mmengine, which have no extension point."""

import contextlib
import importlib
import pkgutil
import sys
from collections.abc import Iterator
from importlib import metadata, util
from types import SimpleNamespace


def _is_unusable(module_name: str) -> bool:
    try:
        importlib.import_module(module_name)
    except Exception as error:
        return not isinstance(error, ImportError)
    return False


@contextlib.contextmanager
def allow_mmpretrain_import() -> Iterator[None]:
    """Let mmpretrain's models be imported inside the context, whatever else is installed."""
    if util.find_spec("transformers") and int(metadata.version("transformers")[0]) >= 5:
        from mmpretrain.utils import dependency

        # If pycocotools is also installed, mmpretrain imports its multimodal models, which crash
        # with transformers 5.
        dependency.WITH_MULTIMODAL = False
    if not hasattr(pkgutil, "find_loader"):
        from mmengine.utils.dl_utils import misc

        # Python 3.14 removed it, but every Runner calls it, including in mmpretrain's tools.
        misc.pkgutil = SimpleNamespace(find_loader=util.find_spec)
    # mmpretrain tries to import mmdet, and expects an ImportError, not its assertion on mmcv.
    hides_mmdet = _is_unusable("mmdet")
    if hides_mmdet:
        sys.modules["mmdet"] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        if hides_mmdet:
            del sys.modules["mmdet"]
