"""From an FX graph to ONNX nodes, one operator at a time, so that a failure costs only that operator."""

from __future__ import annotations

import dataclasses
import functools
import operator
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import onnx_ir as ir
import torch
from onnxscript import evaluator
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves, tree_map

from onnxtrt.core.network import CALL_DOMAIN, CALL_OP, is_random
from onnxtrt.core.program import Call
from onnxtrt.core.tensors import to_numpy
from onnxtrt.errors import ConversionError, Untranslatable
from onnxtrt.exporting import control, decompose, torchlib
from onnxtrt.exporting.applying import Use, apply_registered, apply_torchlib, bound, reason, summary
from onnxtrt.exporting.functional import mutates, out_of_place
from onnxtrt.exporting.legacy import LegacyGraph
from onnxtrt.exporting.values import conform, value_like
from onnxtrt.exporting.verify import Translation
from onnxtrt.fx.dispatch import pytorch_decomposition
from onnxtrt.fx.fakes import FakeTensorMode, has_complex, simplified
from onnxtrt.fx.origin import origin_of
from onnxtrt.fx.proxy import OPAQUE, OpaqueCall
from onnxtrt.runtime.calling.calls import TorchCall, free_key, is_output, name_of
from onnxtrt.runtime.calling.layout import as_real
from onnxtrt.symbolic.recorder import Recorder, emit
from onnxtrt.symbolic.registry import Site, complex_decomposition, complex_symbolic, decomposition, registered, symbolic
from onnxtrt.symbolic.toolkit import EXPRESSION, Value, cast, is_value, op

_MAX_DEPTH = 16  # decompositions within decompositions
_READS_MEMORY = re.compile("empty|as_strided")  # operators whose result does not follow from their inputs' values


class Translator:
    """Adds nodes to `recorder` and placeholders' calls to `calls`. Failed attempts leave dead nodes behind.

    The FX nodes that `in_pytorch` names become placeholders, for the reason that it gives. If `translations` is set to
    a list, it gets an entry for each FX node.
    """

    def __init__(self, mode: FakeTensorMode, opaque: Mapping[str, Call], in_pytorch: Mapping[str, str]) -> None:
        self.recorder = Recorder()
        self.calls: dict[str, Call] = {}
        self.translations: list[Translation] | None = None
        self._mode, self._opaque, self._in_pytorch = mode, opaque, in_pytorch
        self._depth = 0

    def run(self, module: GraphModule, inputs: Sequence[Any]) -> list[Any]:
        """The module's outputs, from one value for each of its placeholders."""
        values = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
        live = _live_nodes(module)
        with evaluator.default_as(self.recorder):
            for node in filter(live.__contains__, module.graph.nodes):
                first = len(self.recorder.nodes)
                if node.op == "get_attr":
                    values[node] = _attribute(module, node)
                elif node.op == "call_function":
                    values[node] = self._node(node, values, [user for user in node.users if user in live])
                if not self._depth:
                    self._record_origin(node, self.recorder.nodes[first:])
        return tree_leaves(_substitute(module.graph.output_node().args[0], values.__getitem__))

    def nested(self, module: GraphModule, inputs: Sequence[Any]) -> list[Any]:
        """As `run`, but raises Untranslatable rather than make a placeholder."""
        if self._depth == _MAX_DEPTH:
            raise Untranslatable("it has no ONNX form")
        self._depth += 1
        try:
            return self.run(module, inputs)
        finally:
            self._depth -= 1

    def body(self, build: Callable[[], list[Value]], inputs: Sequence[Value] = ()) -> ir.Graph:
        """The nodes that `build` makes, as the body of an If or a Loop."""
        outer, self.recorder = self.recorder, Recorder()
        try:
            with evaluator.default_as(self.recorder):
                outputs = [op.Identity(value) for value in build()]
            outer.functions.update(self.recorder.functions)
            return ir.Graph(inputs, outputs, nodes=self.recorder.nodes, name=f"body_{outputs[0].name}")
        finally:
            self.recorder = outer

    def _node(self, node: Node, values: Mapping[Node, Any], users: Sequence[Any]) -> Any:
        args, kwargs = _substitute((node.args, node.kwargs), values.__getitem__)
        if node.target is operator.getitem:
            return args[0][args[1]]
        if (inlined := control.wrapped_module(node.target, args)) is not None:
            return self.run(*inlined)
        result = simplified(node.meta.get("val"))
        if isinstance(result, (bool, int, float)):
            return result
        target = out_of_place(node.target) or node.target if mutates(node) else node.target  # type: ignore[arg-type]
        fakes = _substitute((node.args, node.kwargs), lambda item: _fake(item, values[item]))
        used = {user.args[1] for user in users} if all(user.target is operator.getitem for user in users) else None
        use = Use(Site(target, fakes[0], fakes[1], result), args, kwargs, used)
        first = len(self.recorder.nodes)
        made = self._opaque_call(use) if target is OPAQUE else self._call(node, use)
        if is_value(made) and isinstance(result, torch.SymInt):
            made.meta[EXPRESSION] = str(result)
        if self.translations is not None and not self._depth:
            self.translations.append(_translation(node, use, made, self.recorder.nodes[first:]))
        return made

    def _call(self, node: Node, use: Use) -> Any:
        try:
            if node.name in self._in_pytorch and not self._depth:
                raise Untranslatable(self._in_pytorch[node.name])
            return self._translate(use)
        except Exception as error:
            if self._depth:
                raise
            return self._placeholder(_torch_call(use.site, reason(error)), _inputs(use), use.site.result)

    def _translate(self, use: Use) -> Any:
        try:
            return self._first_translation(use)
        except Exception:
            if registered.find(use.site.target) or not decompose.has_bfloat16(use.site):
                raise
        # At this opset, ONNX has no bfloat16 for convolutions, pools and much else.
        return conform(self._decompose(decompose.in_float32(use.site.target), use), use.site.result, use.used)

    def _first_translation(self, use: Use) -> Any:
        for candidate in self._candidates(use):
            if (result := candidate()) is not NotImplemented:
                return conform(result, use.site.result, use.used)
        raise Untranslatable("it has no ONNX form")

    def _candidates(self, use: Use) -> Iterator[Callable[[], Any]]:
        """The translations to try, in order of preference."""
        site, target = use.site, use.site.target
        if function := registered.find(target):
            yield functools.partial(apply_registered, function, use)
        if function := control.STRUCTURES.get(target):
            yield functools.partial(function, self, *use.args)
        is_complex = has_complex((site.args, site.kwargs, site.result))
        if function := (complex_symbolic if is_complex else symbolic).find(target):
            yield functools.partial(bound(function, site), *use.args, **use.kwargs)
        if function := (complex_decomposition if is_complex else decomposition).find(target):
            yield functools.partial(self._decompose, bound(function, site), use)
        fallback = pytorch_decomposition(target)
        if not is_complex and (function := torchlib.find(target)):
            yield functools.partial(apply_torchlib, function, use, last=fallback is None)
        if fallback:
            yield functools.partial(self._decompose, fallback, use)

    def _decompose(self, function: Callable[..., Any], use: Use) -> Any:
        try:
            module = decompose.trace(function, use.site, self._mode)
        except decompose.Declined:
            return NotImplemented
        return self.nested(module, _inputs(use))

    def _opaque_call(self, use: Use) -> Any:
        key, _, tensors, numbers = use.args
        call = self._opaque.get(key)
        if not isinstance(call, OpaqueCall):
            raise ConversionError(f"the program calls {key}, which another conversion traced: convert the model itself")
        inputs = call.inputs(tensors, numbers)
        site = Site(call.target, *call.arguments(call.inputs(*use.site.args[2:])), use.site.result)
        inner = Use(site, *call.arguments(inputs), use.used)
        try:
            if hasattr(call.function, "symbolic"):
                return conform(self._own_symbolic(call, inner), site.result, use.used)
            if function := registered.find(call.target):
                return conform(apply_registered(function, inner), site.result, use.used)
        except Exception as error:
            call = dataclasses.replace(call, reason=reason(error))
        if self._depth:
            raise Untranslatable(f"it calls {call.name}")
        return self._placeholder(call, inputs, site.result)

    def _own_symbolic(self, call: OpaqueCall, use: Use) -> Any:
        """A Function's `symbolic`; failing that, its `forward` may yet be traceable."""
        try:
            return call.function.symbolic(LegacyGraph(), *use.args)
        except Exception as error:
            try:
                return self._decompose(call.target, use)
            except Exception:
                raise Untranslatable(f"its symbolic method cannot be used: {summary(error)}") from None

    def _placeholder(self, call: TorchCall, inputs: Sequence[Any], result: Any) -> Any:
        key = free_key(call.name, self.calls)
        self.calls[key] = call
        inputs = [item if is_value(item) else cast(item, torch.tensor(item).dtype) for item in inputs]
        fakes = [leaf for leaf in tree_leaves(result) if is_output(leaf)]
        outputs = emit(CALL_OP, inputs, len(fakes), CALL_DOMAIN, key=key)
        for output, like in zip(outputs, map(value_like, fakes), strict=True):
            output.type, output.shape = like.type, like.shape
        return tree_map(lambda leaf: outputs.pop(0) if is_output(leaf) else leaf, result)

    @staticmethod
    def _record_origin(source: Node, nodes: Sequence[ir.Node]) -> None:
        metadata = origin_of(source).metadata()
        for node in nodes:
            for inner in (node, *(item for body in control.bodies(node) for item in body.all_nodes())):
                if "source" not in inner.meta:
                    inner.meta["source"] = source.name
                    inner.metadata_props.update(metadata)


def _torch_call(site: Site, why: str = "") -> TorchCall:
    return TorchCall.around(name_of(site.target), site.target, site.args, site.kwargs, why)[0]


def _translation(node: Node, use: Use, made: Any, nodes: Sequence[ir.Node]) -> Translation:
    pairs = zip(tree_leaves(made), tree_leaves(use.site.result), strict=False)
    outputs = [value if is_value(value) else None for value, fake in pairs if is_output(fake)]
    unrepeatable = _READS_MEMORY.search(name_of(use.site.target)) or any(
        item.domain == CALL_DOMAIN or (item.op_type != "Constant" and is_random(ir.serde.serialize_node(item)))
        for item in nodes
    )
    call = None if unrepeatable or use.site.target is OPAQUE else _torch_call(use.site)
    return Translation(node.name, origin_of(node), call, _inputs(use), outputs)


def _live_nodes(module: GraphModule) -> set[Node]:
    """Those that the outputs need, which leaves assertions out."""
    live = {module.graph.output_node()}
    for node in reversed(module.graph.nodes):
        if node in live:
            live.update(node.all_input_nodes)
    return live


def _substitute(tree: Any, replace: Callable[[Node], Any]) -> Any:
    if isinstance(tree, dict):
        return {key: _substitute(item, replace) for key, item in tree.items()}
    if isinstance(tree, (list, tuple)):
        return (tuple if isinstance(tree, tuple) else list)(_substitute(item, replace) for item in tree)
    return replace(tree) if isinstance(tree, Node) else tree


def _fake(node: Node, value: Any) -> Any:
    """A size that is fixed in ONNX is a plain number on both sides."""
    return node.meta["val"] if is_value(value) else value


def _attribute(module: GraphModule, node: Node) -> Any:
    found = operator.attrgetter(str(node.target))(module)
    if not isinstance(found, torch.Tensor):
        return found
    node.meta.setdefault("val", found)
    return op.Constant(value=ir.tensor(to_numpy(as_real(found))))


def _inputs(use: Use) -> list[Value]:
    return [leaf for leaf in tree_leaves((use.args, use.kwargs)) if is_value(leaf)]
