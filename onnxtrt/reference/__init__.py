"""Running a graph as it is written, to learn what it ought to compute."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from onnxtrt.core.network import Network
from onnxtrt.core.program import Call
from onnxtrt.reference.runner import Reference


def open_reference(
    network: Network, calls: Mapping[str, Call] | None = None, outputs: Sequence[str] | None = None, threads: int = 0
) -> Reference:
    return Reference(network, calls, outputs, threads)
