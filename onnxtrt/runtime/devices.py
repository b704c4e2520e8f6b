"""Finding the GPU to build for."""

import torch

from onnxtrt.tensorrt_api import Target


def find_target(home: torch.device | None = None) -> Target:
    """The GPU that the model is on; for a model on the CPU, the current one, if there is any."""
    if not torch.cuda.is_available():
        return Target()
    on_gpu = home is not None and home.type == "cuda" and home.index is not None
    index = home.index if home is not None and on_gpu else torch.cuda.current_device()
    return Target(index, torch.cuda.get_device_name(index))
