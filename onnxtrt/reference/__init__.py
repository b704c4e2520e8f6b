"""Running a graph as it is written, to learn what it ought to compute."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from onnxtrt.core.network import Network
from onnxtrt.core.program import Call
from onnxtrt.errors import InputError
from onnxtrt.reference.runner import Reference


def open_reference(
    network: Network,
    calls: Mapping[str, Call] | None = None,
    outputs: Sequence[str] | None = None,
    threads: int = 0,
    device: str = "cpu",
) -> Reference:
    """`device` is "cpu" or "cuda:N". What cannot run on that GPU runs on the CPU, and `method` says which ran where.

    Inputs and results are NumPy arrays on any device.
    """
    if not re.fullmatch(r"cpu|cuda:\d+", device):
        raise InputError(f"a reference cannot run on {device!r}. Give 'cpu', or a GPU such as 'cuda:0'.")
    return Reference(network, calls, outputs, threads, device)
