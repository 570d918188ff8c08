"""Tell look-alike classes apart from image labels alone.

The names here resolve on first use, so that importing the package costs nothing and `load` never imports fastai.
"""

import importlib
import warnings
from typing import Any

__version__ = "0.2.0"

_HOMES = {
    "fine_tune": "learner",
    "fgvc_learner": "learner",
    "image_loaders": "learner",
    "FgvcLearner": "learner",
    "rebuild_learner": "training.assembling",
    "Localiser": "nn.locating",
    "ObjectCrop": "callbacks.crops",
    "PartCrops": "callbacks.crops",
    "check": "data.checking",
    "app": "report.app",
    "load": "inference.model",
    "Model": "inference.model",
    "evaluate": "inference.evaluate",
    "export_onnx": "inference.onnx",
    "review": "report.suspects",
    "next_photos": "report.picks",
    "compare": "report.comparison",
    "Report": "report.page",
    "make_demo_data": "data.synthetic",
    "Recipe": "recipes",
    "PRESETS": "recipes",
    "InputError": "errors",
}
__all__ = list(_HOMES)

# Importing fastai raises this, and a user can do nothing about it.
warnings.filterwarnings("ignore", r"`torch\.jit\.script` is deprecated")
# timm's import raises this in a notebook without ipywidgets; the plain bar works there.
warnings.filterwarnings("ignore", "IProgress not found")


def __getattr__(name: str) -> Any:
    name = "next_photos" if name == "next" else name  # not in `__all__`, where it would hide Python's own `next`
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
