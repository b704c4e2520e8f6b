"""Copies of a network with small disturbances written in, which show what rounding can do to its results."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from onnxtrt.core.network import Network
from onnxtrt.reference.flow import FLOAT_TYPES, NOISE, data_tensors
from onnxtrt.validating.limits import FINEST, Rounding

BIAS, SPREAD = "onnxtrt.bias", "onnxtrt.spread"

# These move, select or compare values, and round nothing.
_EXACT = frozenset(
    """Abs Ceil CenterCropPad Clip Compress Concat Constant ConstantOfShape DepthToSpace Dropout Expand Flatten Floor
    Gather GatherElements GatherND GlobalMaxPool Hardmax Identity Max MaxPool MaxUnpool Min Neg OneHot Pad ReduceMax
    ReduceMin Relu Reshape ReverseSequence Round SequenceAt Sign Slice SpaceToDepth Split Squeeze ThresholdedRelu Tile
    TopK Transpose Trilu Unique Unsqueeze Where""".split()  # noqa: SIM905
)
# These sum products, natively or once rewritten, so their operands are rounded to TF32.
_MATRIX = frozenset(
    """Attention AveragePool Conv ConvTranspose CumSum DFT DeformConv Einsum FusedConv FusedGemm FusedMatMul GRU Gemm
    GroupQueryAttention LSTM Loop If MatMul MatMulNBits MultiHeadAttention RNN Resize STFT Scan""".split()  # noqa: SIM905
)
_FOURIER = 2.0**-17  # ONNX Runtime's transform of a length that is no power of two loses about this much


def is_narrowed(element_type: int | None, rounding: Rounding) -> bool:
    """Whether an input of this type is rounded on its way in."""
    return element_type == TensorProto.DOUBLE or (
        element_type == TensorProto.FLOAT and rounding.element > FINEST.element
    )


def with_rounding(network: Network, types: Mapping[str, int], rounding: Rounding) -> Network:
    """Each run multiplies every rounded value by a fresh factor near 1. Tensors keep their names.

    Whole numbers are left alone, since masks and counts are exact in any type. So are the bodies of If and Loop.
    """
    editor, data = _Editor(network, types), data_tensors(network)
    narrowed = {
        name: editor.add_noise(name, rounding.element)
        for name in network.input_names
        if is_narrowed(types.get(name), rounding)
    }
    for node in network.copy().nodes:
        for place, name in enumerate(node.input):
            node.input[place] = narrowed.get(name, name)
            # Only the leading inputs are multiplied. Later ones are biases, masks or sizes.
            operand = place < (1 if node.op_type == "Resize" else 3 if "Attention" in node.op_type else 2)
            if operand and node.op_type in _MATRIX and types.get(name) in FLOAT_TYPES and node.output[0] in data:
                node.input[place] = editor.add_noise(node.input[place], rounding.matrix, like=name)
        results = [name for name in node.output if name in data and types.get(name) in FLOAT_TYPES]
        size = max(rounding.element, _FOURIER if node.op_type in ("DFT", "STFT") else 0)
        editor.keep(node, [] if node.op_type in _EXACT else results, size)
    return editor.network


def with_nudges(network: Network, types: Mapping[str, int], reaches: Mapping[tuple[int, int], float]) -> Network:
    """Adds `reach * (BIAS ± SPREAD)`, with random signs, to each (node, input) given. BIAS and SPREAD are inputs."""
    editor = _Editor(network, types)
    editor.network.model.graph.input.extend(
        helper.make_tensor_value_info(name, TensorProto.FLOAT, []) for name in (BIAS, SPREAD)
    )
    for position, node in enumerate(network.copy().nodes):
        for place, name in enumerate(node.input):
            if (position, place) in reaches:
                node.input[place] = editor.nudge(name, reaches[position, place])
        editor.keep(node, [], 0)
    return editor.network


class _Editor:
    """Writes a copy of a network node by node, in operators that every opset from 7 on has."""

    def __init__(self, network: Network, types: Mapping[str, int]) -> None:
        self._types = types
        self.network = network.copy()
        self._graph = self.network.model.graph
        self._graph.ClearField("node")
        if not network.opset:
            self.network.model.opset_import.append(helper.make_opsetid("", 13))

    def keep(self, node: onnx.NodeProto, noisy: list[str], size: float) -> None:
        plain = {name: f"onnxtrt.plain.{name}" for name in noisy}
        node.output[:] = [plain.get(name, name) for name in node.output]
        self._graph.node.append(node)
        for name in noisy:
            self.add_noise(plain[name], size, like=name)
            self._graph.node[-1].output[0] = name

    def add_noise(self, name: str, size: float, like: str = "") -> str:
        def change(value: str) -> str:
            inexact = self._add("Cast", self._add("Greater", value, self._add("Floor", value)), to=TensorProto.FLOAT)
            noise = self._add("Mul", inexact, self._uniform(value, size))
            return self._add("Mul", value, self._add("Add", noise, self._constant(1)))

        return self._in_float(name, self._types[like or name], change)

    def nudge(self, name: str, reach: float) -> str:
        def change(value: str) -> str:
            upward = self._add(
                "Cast", self._add("Greater", self._uniform(value, 1), self._constant(0)), to=TensorProto.FLOAT
            )
            signs = self._add("Sub", self._add("Add", upward, upward), self._constant(1))
            step = self._add("Add", self._add("Mul", signs, SPREAD), BIAS)
            return self._add("Add", value, self._add("Mul", step, self._constant(reach)))

        return self._in_float(name, self._types[name], change)

    def _in_float(self, name: str, element_type: int, change: Callable[[str], str]) -> str:
        if element_type == TensorProto.FLOAT:
            return change(name)
        return self._add("Cast", change(self._add("Cast", name, to=TensorProto.FLOAT)), to=element_type)

    def _uniform(self, like: str, size: float) -> str:
        return self._add("RandomUniformLike", like, low=-float(size), high=float(size), seed=self._seed())

    def _seed(self) -> float:
        # Neighbouring seeds give ONNX Runtime's generator nearly the same first number.
        return float(np.random.default_rng(len(self._graph.node)).integers(1 << 16, 1 << 24))

    def _constant(self, value: float) -> str:
        return self._add("Constant", value=numpy_helper.from_array(np.array(value, np.float32)))

    def _add(self, op: str, *inputs: str, **attributes: Any) -> str:
        name = f"{NOISE}{len(self._graph.node)}"
        self._graph.node.append(helper.make_node(op, inputs, [name], **attributes))
        return name
