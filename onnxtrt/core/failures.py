"""Telling a failure of the machine from a library's refusal of a graph or an input. Both come as text."""

import re

_MEMORY = re.compile(
    r"bad_alloc|out[ _]?of[ _]?memory|allocate memory|not enough memory|cudaErrorMemoryAllocation"
    r"|status_alloc_failed|insufficient memory|memory is insufficient|failed to map file to memory",
    re.IGNORECASE,
)
_WORKSPACE = re.compile(r"sufficient (workspace|scratch)", re.IGNORECASE)
_DISK = re.compile(r"no space left|disk quota exceeded", re.IGNORECASE)
_CUDA = re.compile(r"cuda[ _]?(error|runtime|driver)", re.IGNORECASE)
_NO_KERNEL = "could not find any implementation"


def is_out_of_memory(message: str) -> bool:
    return _MEMORY.search(message) is not None


def is_cuda_error(message: str) -> bool:
    return _CUDA.search(message) is not None


def machine_failure(errors: str, warnings: list[str], has_gpu: bool) -> str | None:
    """The cause and a way out, if a build failed for a reason other than its graph.

    Classic TensorRT only warns of each kernel that it skips for lack of memory, and then says that it found none.
    Such warnings come in builds that succeed too, so they explain no other error. Without a GPU, complaints about
    CUDA are expected.
    """
    for text in (errors, *(warnings if _NO_KERNEL in errors.lower() else ())):
        said = errors if text is errors else f"{errors} Before that: {text}"
        if is_out_of_memory(text):
            return f"the builder ran out of memory ({said}). Free some, or use smaller shapes, and try again."
        if _WORKSPACE.search(text):
            return f"the builder lacks scratch memory ({said}). Use smaller shapes, or raise --workspace if it is set."
        if _DISK.search(text):
            return f"the builder ran out of disk space ({said}). Free some, or point TMPDIR at another folder."
    if has_gpu and is_cuda_error(errors):
        return f"the GPU failed during the build ({errors}). Check the driver and the GPU's other users, and try again."
    return None
