"""Running any network, to learn what it ought to compute."""

from __future__ import annotations

import itertools
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import ml_dtypes
import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from onnxtrt.core.network import (
    Feed,
    Network,
    all_graphs,
    call_key,
    declared_types,
    describe,
    initializer,
    is_call,
    model_nodes,
    reads,
)
from onnxtrt.core.program import Call
from onnxtrt.core.subgraph import ancestors, extract, free_inputs, typed_like, untyped
from onnxtrt.errors import ConversionError
from onnxtrt.reference.sessions import CUDA, large_float_weights, open_on_device, quiet_run, with_weights_as_inputs

_BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
# ONNX Runtime's words for an operator that it does not have.
_NO_KERNEL = re.compile(r"not a registered function|No Op registered|NOT_IMPLEMENTED|Could not find an implementation")


class MissingKernel(ConversionError):
    """Neither ONNX Runtime nor onnx's evaluator has an operator that the network needs, whatever its input."""


class Reference:
    """Runs `network` in ONNX Runtime, with three exceptions that `method` reports. Made by `open_reference`.

    Placeholder nodes go to `calls`. bfloat16, for which ONNX Runtime has no kernels, is widened to float32. An
    operator that it lacks for some other reason goes to onnx's reference evaluator.

    `outputs` may name any tensors of the main graph. Nodes must be in order.
    """

    def __init__(
        self,
        network: Network,
        calls: Mapping[str, Call] | None = None,
        outputs: Sequence[str] | None = None,
        threads: int = 0,
        device: str = "cpu",
    ) -> None:
        self.outputs = list(network.output_names if outputs is None else outputs)
        self._narrow = {value.name for value in network.model.graph.output if _is_bfloat16(value)}
        self._call_types = declared_types(network.model.graph) if calls else {}
        self._widened = _uses_bfloat16(network)
        self._network = _widen(network) if self._widened else network
        self._calls, self._threads, self._device = calls or {}, threads, device
        self._session_devices: set[str] = set()
        self._call_device = ""
        self._evaluated: set[str] = set()
        self._declared = {value.name: value for value in self._network.inputs}
        self._steps = self._split(ancestors(self._network, self.outputs), is_call)
        self._constants = {
            tensor.name: self._network.constant(tensor)
            for tensor in self._network.model.graph.initializer
            if tensor.name in self.outputs or calls
        }

    @property
    def method(self) -> str:
        """How the network has run so far. Devices are named only if a GPU was asked for."""
        text = "ONNX Runtime"
        if self._device != "cpu":
            text += f" on {' and '.join(sorted(self._session_devices))}" if self._session_devices else ""
            text += f", with PyTorch's operators on {self._call_device}" if self._call_device else ""
        text += ", with bfloat16 widened to float32" if self._widened else ""
        return text + (f", with {', '.join(sorted(self._evaluated))} in onnx's evaluator" if self._evaluated else "")

    def run(self, feed: Mapping[str, Any]) -> Feed:
        """Raises ConversionError if the network cannot run on this input."""
        values = self._constants | {name: widened(value) for name, value in feed.items()}
        position = 0
        while position < len(self._steps):
            step = self._steps[position]
            try:
                if step.run is None and (pieces := self._prepare(step, position, values)):
                    self._steps[position : position + 1] = pieces
                    continue
                assert step.run is not None
                values.update(step.run(values))
            except Exception as error:
                where = describe(step.nodes[0]) if len(step.nodes) == 1 else self._blame(step.nodes, str(error))
                kind = MissingKernel if _NO_KERNEL.search(str(error)) else ConversionError
                place = self._device if self._device in (*self._session_devices, self._call_device) else "cpu"
                cause = " ".join(str(error).split())
                raise kind(f"{where} does not run on {'the CPU' if place == 'cpu' else place}: {cause}") from error
            position += 1
        return self._narrowed(values)

    def _narrowed(self, values: Mapping[str, Any]) -> Feed:
        return {name: values[name].astype(_BFLOAT16) if name in self._narrow else values[name] for name in self.outputs}

    @staticmethod
    def _split(nodes: Sequence[onnx.NodeProto], alone: Callable[[onnx.NodeProto], bool]) -> list[_Step]:
        steps = []
        for single, run in itertools.groupby(nodes, alone):
            group = list(run)
            steps += [_Step([node]) for node in group] if single else [_Step(group)]
        return steps

    @staticmethod
    def _blame(nodes: Sequence[onnx.NodeProto], message: str) -> str:
        named = (node for node in nodes if node.name and (f"'{node.name}'" in message or f"({node.name})" in message))
        return next(map(describe, named), "the graph")

    def _prepare(self, step: _Step, position: int, values: Mapping[str, Any]) -> list[_Step]:
        """Give the step its runner, or return smaller steps to take its place."""
        if is_call(step.nodes[0]):
            step.run = lambda known: self._call(step.nodes[0], known)
            return []
        later = {name for other in self._steps[position + 1 :] for name in other.reads}.union(self.outputs)
        outputs = [name for node in step.nodes for name in node.output if name in later]
        names = free_inputs(self._network, step.nodes)
        inputs = [self._declare(name, values[name]) for name in names]
        piece = extract(self._network, step.nodes, inputs, [untyped(name) for name in outputs])
        piece.model.graph.ClearField("value_info")  # stale declarations must not stop a graph that runs
        lent = large_float_weights(piece) if self._device == "cpu" else {}
        try:
            session = open_on_device(with_weights_as_inputs(piece, lent), self._device, self._threads)
        except Exception as error:
            missing = re.search(r"implementation for (\w+)\(|No Op registered for (\w+)|:(\w+)\(-1\)", str(error))
            operator = missing and (missing[1] or missing[2] or missing[3])
            if len(pieces := self._split(step.nodes, lambda node: node.op_type == operator)) > 1:
                return pieces
            step.run = self._evaluator(piece, operator or "every operator", error)
            return []
        self._session_devices.add(self._device if CUDA in session.get_providers() else "cpu")
        options = quiet_run()
        step.run = lambda known: dict(
            zip(outputs, session.run(outputs, lent | {name: known[name] for name in names}, options), strict=True)
        )
        return []

    def _declare(self, name: str, value: Any) -> onnx.ValueInfoProto:
        declared = self._declared.get(name)
        if declared is not None and not declared.type.HasField("tensor_type"):
            return declared
        return typed_like(name, value, None if isinstance(value, list) else [None] * np.ndim(value))

    def _evaluator(self, piece: Network, what: str, cause: Exception) -> Callable[[Mapping[str, Any]], Feed]:
        from onnx.reference import ReferenceEvaluator

        def run(known: Mapping[str, Any]) -> Feed:
            try:
                with warnings.catch_warnings(action="ignore"):
                    results = ReferenceEvaluator(piece.to_proto()).run(None, {n: known[n] for n in piece.input_names})
            except Exception:
                raise cause from None
            self._evaluated.add(what)
            arrays: list[Any] = [value if isinstance(value, list) else np.asarray(value) for value in results]
            return dict(zip(piece.output_names, arrays, strict=True))

        return run

    def _call(self, node: onnx.NodeProto, values: Mapping[str, Any]) -> Feed:
        import torch

        from onnxtrt.core.tensors import to_numpy, to_torch

        has_device = self._device == "cpu" or int(self._device.removeprefix("cuda:")) < torch.cuda.device_count()
        self._call_device = self._device if has_device else "cpu"
        arrays = [
            values[name].astype(_BFLOAT16) if self._call_types.get(name) == TensorProto.BFLOAT16 else values[name]
            for name in node.input
        ]
        results = self._calls[call_key(node)](*(to_torch(array).to(self._call_device) for array in arrays))
        return {name: widened(to_numpy(value)) for name, value in zip(node.output, results, strict=True)}


class _Step:
    def __init__(self, nodes: list[onnx.NodeProto]) -> None:
        self.nodes = nodes
        self.reads = {name for node in nodes for name in reads(node)}
        self.run: Callable[[Mapping[str, Any]], Feed] | None = None


def widened(value: Any) -> Any:
    return value.astype(np.float32) if getattr(value, "dtype", None) == _BFLOAT16 else value


def _is_bfloat16(value: onnx.ValueInfoProto) -> bool:
    return value.type.tensor_type.elem_type == TensorProto.BFLOAT16


def _bfloat16_attributes(network: Network) -> list[onnx.AttributeProto]:
    return [
        attribute
        for node in model_nodes(network.model)
        for attribute in node.attribute
        if (attribute.name in ("to", "dtype", "output_dtype") and attribute.i == TensorProto.BFLOAT16)
        or attribute.t.data_type == TensorProto.BFLOAT16
    ]


def _uses_bfloat16(network: Network) -> bool:
    stored = (tensor.data_type for graph in all_graphs(network.model.graph) for tensor in graph.initializer)
    return (
        any(map(_is_bfloat16, network.model.graph.input))
        or TensorProto.BFLOAT16 in stored
        or bool(_bfloat16_attributes(network))
    )


def _widen(network: Network) -> Network:
    wide = network.copy()
    for attribute in _bfloat16_attributes(wide):
        if attribute.HasField("t"):
            attribute.t.CopyFrom(numpy_helper.from_array(widened(numpy_helper.to_array(attribute.t))))
        else:
            attribute.i = TensorProto.FLOAT
    for depth, graph in enumerate(all_graphs(wide.model.graph)):
        for value in filter(_is_bfloat16, (*graph.input, *graph.output, *graph.value_info)):
            value.type.tensor_type.elem_type = TensorProto.FLOAT
        for tensor in graph.initializer:
            if tensor.data_type == TensorProto.BFLOAT16:
                array = widened(wide.constant(tensor))
                tensor.CopyFrom(
                    numpy_helper.from_array(array, tensor.name)
                    if depth
                    else initializer(tensor.name, array, wide.weights)
                )
    return wide
