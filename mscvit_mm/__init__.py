"""MSCViT for mmpretrain, whose models, datasets and configs are registered on import."""

import gc
import tempfile
import warnings

from .utils.compatibility import allow_mmpretrain_import

try:
    tempfile.gettempdir()  # Importing torch and reading a config both need it.
except FileNotFoundError:
    raise OSError("Cannot write a temporary file. Free some disk space, or set TMPDIR.") from None

with warnings.catch_warnings():
    # mmcv-lite warns about a compiled operator that nothing here uses.
    warnings.filterwarnings("ignore", "Fail to import ``MultiScaleDeformableAttention")
    # mmpretrain emits these when it is first compiled to bytecode.
    warnings.filterwarnings("ignore", category=SyntaxWarning)
    _was_gc_enabled = gc.isenabled()
    gc.disable()  # Garbage collection during these imports would take about a second.
    try:
        with allow_mmpretrain_import():
            from . import datasets, engine, models, tasks
            from .deploy import template  # noqa: F401  # It registers a classifier.
    except ImportError as error:
        if "cv2" in str(error.path) and ".so" in str(error):
            raise ImportError(
                f"OpenCV requires a GUI library that is not installed ({error}). Run:\n"
                "pip install --force-reinstall --no-deps opencv-python-headless"
            ) from None
        raise
    finally:
        # Move the new objects to the oldest generation without running a collection.
        if not gc.get_freeze_count():
            gc.freeze()
            gc.unfreeze()
        if _was_gc_enabled:
            gc.enable()

from .apis.export import export
from .apis.predict import Classifier
from .apis.python import train
from .deploy.saved_model import load_model
from .models import MSCViT
from .utils.errors import UserError
from .zoo import config_path, register_configs

__version__ = "0.6.0"
__all__ = [
    "Classifier",
    "MSCViT",
    "UserError",
    "config_path",
    "datasets",
    "engine",
    "export",
    "load_model",
    "models",
    "tasks",
    "train",
]

register_configs()
