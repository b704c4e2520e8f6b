"""From an exported PyTorch program to ONNX. An operator with no exact ONNX form becomes a placeholder node."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from onnxscript import evaluator
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind

from onnxtrt.core.network import Feed, Network, call_key, is_call
from onnxtrt.core.program import Call, Mistranslation
from onnxtrt.core.tensors import to_numpy, to_torch
from onnxtrt.errors import ConversionError
from onnxtrt.exporting import verify
from onnxtrt.exporting.assemble import assemble
from onnxtrt.exporting.functional import functional
from onnxtrt.exporting.translate import Translator
from onnxtrt.exporting.values import value_like
from onnxtrt.fx.fakes import fake_mode_of, new_fake_mode
from onnxtrt.fx.tracer import sizes_may_be_one
from onnxtrt.reference import open_reference
from onnxtrt.runtime.calling.layout import as_real
from onnxtrt.symbolic.recorder import Recorder
from onnxtrt.symbolic.toolkit import Value, cast, is_value, op

Weights = dict[Value, tuple[str, np.ndarray]]


@dataclasses.dataclass(frozen=True, eq=False)
class Exported:
    """`calls` has the PyTorch call for each placeholder node of `network`, by the node's key."""

    network: Network
    calls: dict[str, Call]


@dataclasses.dataclass(frozen=True, eq=False)
class Source:
    """A program that is on the CPU, takes and returns flat tensors, and changes none of them. It is left as it is.

    `calls` is what `intercept_opaque_calls` yielded while the program was traced. `in_pytorch` has the names of FX
    nodes that are not to be translated, each with the reason.
    """

    program: ExportedProgram
    input_names: Sequence[str]
    output_names: Sequence[str]
    calls: Mapping[str, Call] = dataclasses.field(default_factory=dict)
    in_pytorch: Mapping[str, str] = dataclasses.field(default_factory=dict)

    def export(self) -> Exported:
        translator, inputs, results, weights = self._translate()
        outputs = dict(zip(self.output_names, _distinct(results, translator.recorder), strict=True))
        network = assemble(translator.recorder, inputs, outputs, weights)
        keys = map(call_key, filter(is_call, network.nodes))
        return Exported(network, {key: translator.calls[key] for key in keys})

    def mistranslations(
        self, feed: Feed, wrong: Collection[str], go_on: Callable[[int], bool]
    ) -> Iterator[Mistranslation]:
        """The operators, in order, that disagree with PyTorch on `feed` and lead to the `wrong` outputs, or to any."""
        translator, inputs, results, weights = self._translate(keep_translations=True)
        ends = [result for name, result in zip(self.output_names, results, strict=True) if name in wrong or not wrong]
        translations = verify.leading_to(ends, translator.translations or ())
        given = {value: feed[name] for name, value in inputs.items()} | {v: array for v, (_, array) in weights.items()}
        made = dict.fromkeys(value for each in translations for value in each.values if value not in given)
        names = {value: f"checked:{number}" for number, value in enumerate(made)}
        network = assemble(translator.recorder, inputs, {name: value for value, name in names.items()}, weights)

        def compute(values: Collection[Value]) -> dict[Value, torch.Tensor]:
            arrays = open_reference(
                network, translator.calls, [names[value] for value in values if value in names]
            ).run(feed)
            return {value: to_torch(arrays[names[value]] if value in names else given[value]) for value in values}

        return verify.mistranslations(translations, compute, go_on)

    def leaving_to_pytorch(self, found: Sequence[Mistranslation]) -> Source:
        reasons = {each.node: f"its translation to ONNX {each.evidence}" for each in found}
        return dataclasses.replace(self, in_pytorch={**self.in_pytorch, **reasons})

    def _translate(self, keep_translations: bool = False) -> tuple[Translator, dict[str, Value], list[Any], Weights]:
        with sizes_may_be_one():
            program = functional(self.program)
            mode = fake_mode_of([node.meta.get("val") for node in program.graph.nodes])
            translator = Translator(mode or new_fake_mode(), self.calls, self.in_pytorch)
            translator.translations = [] if keep_translations else None
            arguments, inputs, weights = _arguments(program)
            results = translator.run(program.graph_module, arguments)
        specs = program.graph_signature.output_specs
        results = [result for result, spec in zip(results, specs, strict=True) if spec.kind == OutputKind.USER_OUTPUT]
        return translator, dict(zip(self.input_names, inputs, strict=True)), results, weights


def _arguments(program: ExportedProgram) -> tuple[list[Any], list[Value], Weights]:
    """A value for each placeholder; those of them that are the user's inputs; and those that are weights."""
    stored = {**program.constants, **program.state_dict}
    arguments, inputs, weights, shared = [], [], Weights(), dict[Any, Value]()
    for spec, node in zip(program.graph_signature.input_specs, program.graph.find_nodes(op="placeholder"), strict=True):
        if isinstance(spec.arg, ConstantArgument):
            arguments.append(spec.arg.value)
        elif spec.kind == InputKind.USER_INPUT:
            inputs.append(value_like(node.meta["val"]))
            arguments.append(inputs[-1])
        elif not node.users:
            arguments.append(None)
        else:
            tensor = _plain_tensor(str(spec.target), stored.get(spec.target))
            place = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
            if place not in shared:
                shared[place] = value_like(tensor)
                weights[shared[place]] = str(spec.target), to_numpy(as_real(tensor))
            arguments.append(shared[place])
    return arguments, inputs, weights


def _plain_tensor(name: str, item: Any) -> torch.Tensor:
    if not isinstance(item, torch.Tensor) or item.layout != torch.strided or item.is_quantized or item.is_meta:
        raise ConversionError(f"{name} is not a dense tensor with data, so ONNX cannot hold it: replace it with one")
    return item.detach().resolve_conj()


def _distinct(results: Sequence[Any], recorder: Recorder) -> list[Value]:
    """Each output needs a value of its own, which gets the output's name."""
    outputs: list[Value] = []
    first = len(recorder.nodes)
    with evaluator.default_as(recorder):
        for result in results:
            value = result if is_value(result) else cast(result, torch.tensor(result).dtype)
            outputs.append(
                op.Identity(value) if value.producer() is None or any(value is v for v in outputs) else value
            )
    for node in recorder.nodes[first:]:
        node.meta["source"] = "output"
    return outputs
