"""Finding the GPU to build for, and saying why none can be used."""

import ctypes
import importlib.metadata
import os
import sys

import torch

from onnxtrt.errors import ConversionError
from onnxtrt.tensorrt_api import Target, title_of

_OLDEST_DRIVERS = {12: 525, 13: 580}  # by CUDA's major version
_AMPERE = (8, 0)
_MANUAL = "see docs/hardware.md"


def find_target(home: torch.device | None = None) -> Target:
    """The GPU that the model is on; for a model on the CPU, the current one, if there is any."""
    if not torch.cuda.is_available():
        return Target()
    on_gpu = home is not None and home.type == "cuda" and home.index is not None
    index = home.index if home is not None and on_gpu else torch.cuda.current_device()
    return Target(index, torch.cuda.get_device_name(index))


def can_be_portable() -> bool:
    """A portable plan is for Ampere and later, so an older card can neither build nor check one."""
    return not torch.cuda.is_available() or torch.cuda.get_device_capability() >= _AMPERE


def why_no_gpu() -> str:
    """The cause and the way out, for a process in which PyTorch finds no GPU."""
    driver, needed = driver_cuda_version(), int((torch.version.cuda or "0").partition(".")[0])
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if driver is None:
        return "no NVIDIA driver was found. Install one, or give the container a GPU."
    if not needed:
        return f"PyTorch {torch.__version__} is built without CUDA. Install a build for CUDA {driver}; {_MANUAL}."
    if driver < needed:
        return f"{_too_old(driver, 'PyTorch', needed)}, or install the packages for CUDA {driver}; {_MANUAL}."
    if visible is not None:
        return f"CUDA_VISIBLE_DEVICES is {visible!r}, which names no GPU that works. Change it or unset it."
    return "the NVIDIA driver finds no card that works. Check with nvidia-smi."


def check_cuda_version(target: Target) -> None:
    """Raises if PyTorch can use the GPU, but TensorRT is for a later CUDA than the driver has."""
    driver, builds = driver_cuda_version(), _cuda_builds_of(target.flavour)
    if target.device is not None and driver is not None and builds and driver < min(builds):
        package = target.flavour.replace("_", "-")
        have, want = f"{package}-cu{min(builds)}", f"{package}-cu{driver}"
        raise ConversionError(
            f"{_too_old(driver, title_of(target.flavour), min(builds))}, or change the package: "
            f"pip uninstall {package} {have} {have}-libs {have}-bindings && pip install {want}"
        )


def driver_cuda_version() -> int | None:
    """The major version of the newest CUDA that the driver runs. None if there is no driver."""
    version = ctypes.c_int()
    try:
        library = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None
    return version.value // 1000 if library.cuDriverGetVersion(ctypes.byref(version)) == 0 else None


def _cuda_builds_of(flavour: str) -> list[int]:
    """Empty for a TensorRT that pip did not install."""
    return [cuda for cuda in _OLDEST_DRIVERS if any(importlib.metadata.distributions(name=f"{flavour}_cu{cuda}_libs"))]


def _too_old(driver: int, what: str, needed: int) -> str:
    release = f" to {_OLDEST_DRIVERS[needed]} or later" if needed in _OLDEST_DRIVERS else ""
    return f"the NVIDIA driver runs CUDA {driver}, but this {what} is for CUDA {needed}. Update the driver{release}"
