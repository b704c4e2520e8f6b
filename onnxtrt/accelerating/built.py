"""The engines of a job, and the subject that they are for."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch

from onnxtrt.accelerating.standin import modules_of
from onnxtrt.accelerating.wiring import ConvertedModule, Wiring
from onnxtrt.capture.hosting.unread import without
from onnxtrt.core.cache import Cache
from onnxtrt.generation.sizes import Sizes, part_names
from onnxtrt.pipeline.candidates import simulated
from onnxtrt.runtime.archive import SavedModel
from onnxtrt.runtime.executor import Executor
from onnxtrt.runtime.part import PartRunner
from onnxtrt.tensorrt_api import Target

if TYPE_CHECKING:
    from onnxtrt.generation.generator import Engines


@dataclasses.dataclass(frozen=True, eq=False)
class Built:
    """`subject` is a private copy, and `contents` is what a file gets. `runners` has all parts but decoders' steps.

    `switches` names the parts of each module, and `sizes` has those of each module that generates text.
    `update` builds the same for a subject with other weights, and is None for a job that was loaded.
    """

    subject: Any
    contents: SavedModel
    runners: Mapping[str, PartRunner]
    switches: Mapping[str, ConvertedModule]
    sizes: Mapping[str, Sizes]
    target: Target
    update: Callable[[Any], Built] | None = None

    @staticmethod
    def part_modules(
        subject: Any, switches: Mapping[str, ConvertedModule], sizes: Mapping[str, Sizes]
    ) -> dict[str, torch.nn.Module]:
        """The module that each part is made from."""
        modules = modules_of(subject)
        found = {part: without(modules[name], each.unread) for name, each in switches.items() for part in each.parts}
        for name, decoder in sizes.items():
            from onnxtrt.generation.graphs import graph_modules

            found |= graph_modules(modules[name], decoder, name)
        return found

    @functools.cached_property
    def wiring(self) -> Wiring:
        generators = {name: self._engines(name, rounded=False) for name in self.sizes}
        return Wiring(self.subject, self.switches, self.runners, generators)

    def rounded_wiring(self) -> Wiring:
        """With the decoders' rounding imitated, for a check without a GPU."""
        generators = {name: self._engines(name, rounded=True) for name in self.sizes}
        return Wiring(self.subject, self.switches, self.runners, generators)

    def _engines(self, name: str, rounded: bool) -> Engines:
        from onnxtrt.generation.decoder import Decoder
        from onnxtrt.generation.generator import Engines

        step, *projection = part_names(name, self.sizes[name])
        part = next(part for part in self.contents.parts if part.name == step)
        segments = simulated(part.segments) if rounded else part.segments
        executor = Executor(segments, part.calls, part.outputs, self.target, Cache.from_environment())
        return Engines(Decoder(self.sizes[name], executor, *map(self.runners.__getitem__, projection)))
