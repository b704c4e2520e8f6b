"""What the front ends, PyTorch and ONNX, hand to the rest of the pipeline."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Protocol

from onnxtrt.core.network import Feed, Network, Origin
from onnxtrt.core.signature import Shape, Signature

if TYPE_CHECKING:
    import torch

    from onnxtrt.export import Source

Contender = Callable[[], Callable[[], object]]  # prepares one call, which is not timed, and returns it
Timer = Callable[[], AbstractContextManager[Contender]]  # of the original on the GPU


@dataclasses.dataclass(frozen=True, eq=False)
class Computed:
    """A graph's results on one input, and in words what ran it."""

    results: Feed
    method: str


@dataclasses.dataclass(frozen=True, eq=False)
class Trial:
    """One call to validate on. `feed` has every graph input, state included.

    `expected` has every graph output as PyTorch computes it, and is None for a model that came as ONNX.
    `given` tells the user's own data from generated data. `computed` has what the graph itself gave, if it has run.
    """

    label: str
    feed: Feed
    expected: Feed | None = None
    given: bool = False
    computed: Computed | None = None


class Convention(Protocol):
    """How a Python call maps to a graph's named tensors and back. `bind` and `finish` are on the hot path."""

    def bind(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        """The graph's inputs, state aside. Raises InputError if the structure or a Python constant differs."""

    def finish(self, outputs: Mapping[str, torch.Tensor], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        """Write into the arguments that the model changes in place, and return what the model returns."""

    def arguments(self, inputs: Mapping[str, torch.Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The inverse of `bind`: the positional and keyword arguments of a call on these graph inputs."""

    def outputs(self, result: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        """The inverse of `finish`: the graph outputs that a caller can see in the result and in the arguments."""

    def to_dict(self) -> dict[str, Any]:
        """JSON-ready, with a key `kind`. Raises ConversionError if it holds something that cannot be saved."""


class Call(Protocol):
    """A PyTorch call that stands in the graph as a placeholder node."""

    @property
    def reason(self) -> str:
        """Why it has no ONNX form."""

    def __call__(self, *inputs: torch.Tensor) -> Sequence[torch.Tensor]:
        """One tensor for each output of the node, from one for each input, on any device. Changes no input."""


@dataclasses.dataclass(frozen=True, eq=False)
class State:
    """A tensor that is carried between calls: a graph input, and the output that is its next value."""

    input: str
    output: str
    initial: torch.Tensor


@dataclasses.dataclass(frozen=True)
class Mistranslation:
    """An FX node whose ONNX form disagrees with PyTorch. `evidence` reads like "gives 0 where PyTorch gives nan".

    `is_registered` says that the translation is the user's own.
    """

    node: str
    operator: str
    origin: Origin
    evidence: str
    is_registered: bool


def carried_outputs(state: Sequence[State], convention: Convention) -> dict[str, str]:
    """The input that each output is the next value of: state, and arguments that the model writes in place."""
    written: Mapping[str, str] = getattr(convention, "written", {})
    return {output: name for name, output in written.items()} | {item.output: item.input for item in state}


@dataclasses.dataclass(frozen=True, eq=False)
class Part:
    """One graph. `name` is empty for a whole model, else the path of the submodule.

    `signature` covers every graph input, state included. The first trial is the sample. `source` is the PyTorch program
    that `network` was exported from, if any. `planned` has the shapes of some trials, if the part's caller pads its
    calls to those by itself. `reads_weights` says that the trace holds only for the present values of the weights.
    """

    name: str
    network: Network
    signature: Signature
    convention: Convention
    trials: Sequence[Trial]
    state: Sequence[State] = ()
    calls: Mapping[str, Call] = dataclasses.field(default_factory=dict)
    notes: Sequence[str] = ()
    source: Source | None = None
    planned: Sequence[Mapping[str, Shape]] = ()
    reads_weights: bool = False


class Host(Protocol):
    """Python that has to stay Python, such as a branch on a value, around the parts that it calls."""

    @property
    def reason(self) -> str:
        """What keeps it in Python."""

    @property
    def source(self) -> str:
        """The line of the user's source that does."""

    def attach(self, runners: Mapping[str, Callable[..., Any]]) -> None:
        """Call `runners[part.name]` in place of each part from now on."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...

    def reset_state(self) -> None: ...

    def replay(self, model: Callable[..., Any] | None = None) -> Sequence[tuple[str, Feed, Feed]]:
        """Run the validation calls end to end: (label, results, PyTorch's results). Leaves the state advanced.

        The calls are made through `model`, if one is given, which must pass them on to this host.
        """


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """Without a host there is exactly one part. `timer` is None for ONNX, and for a model that cannot be timed."""

    parts: Sequence[Part]
    host: Host | None = None
    timer: Timer | None = None
