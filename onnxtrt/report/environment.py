"""The versions and the hardware that a report was made with."""

import contextlib
import importlib.metadata
import os
import platform
import sys

import onnxtrt
from onnxtrt.tensorrt_api import title_of

_PACKAGES = {"torch": "PyTorch", "onnx": "ONNX", "onnxruntime": "ONNX Runtime", "polygraphy": "Polygraphy"}


def describe(flavour: str, gpu_name: str | None) -> dict[str, str]:
    """`flavour` is the name of the TensorRT module in use. Imports none of the libraries that it lists."""
    packages = {flavour: title_of(flavour)} | _PACKAGES
    versions = {title: version for module, title in packages.items() if (version := _version(module))}
    return {
        "onnxtrt": onnxtrt.__version__,
        **versions,
        "Python": platform.python_version(),
        "GPU": gpu_name or "none",
        "System": f"{platform.system()} {platform.machine()}, {os.cpu_count()} CPU cores",
    }


def _version(module: str) -> str:
    if version := getattr(sys.modules.get(module), "__version__", None):
        return str(version)
    for distribution in (module, f"{module}-gpu", f"{module}-cu13", f"{module}-cu12"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            return importlib.metadata.version(distribution)
    return ""
