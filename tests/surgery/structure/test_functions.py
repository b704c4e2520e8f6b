import onnx
import pytest

import onnxtrt.surgery
from onnxtrt import InputError
from onnxtrt.core.network import Origin
from onnxtrt.surgery import operate, register_pass
from onnxtrt.surgery.structure.functions import inline_operator_body
from tests.graphs import from_proto, integers, network, normal
from tests.surgery.structure.common import ints, repaired
from tests.surgery.support import assert_declines, assert_fires, operators


def with_functions(nodes, *functions, opset=17):
    imports = f'opset_import: ["": {opset}, "local": 1]'
    text = f"<ir_version: 10, {imports}> test (float[2,3] x) => (float[2,3] y) {{ {nodes} }}"
    return from_proto(
        onnx.parser.parse_model(text + "".join(f'\n<domain: "local", {imports}> {body}' for body in functions))
    )


CENTRE = "Centre <axes> (a) => (b) { m = ReduceMean<axes: ints = @axes>(a) b = Sub(a, m) }"
LEAKY = """Leaky <slope: float = 0.5> (a) => (b) {
    c = local.Centre<axes=[1]>(a) b = LeakyRelu<alpha: float = @slope>(c) }"""


def test_nested_calls_get_their_own_attributes_and_the_callers_provenance():
    before = with_functions("a = local.Leaky(x) b = local.Leaky<slope=0.1>(a) y = local.Centre(b)", CENTRE, LEAKY)
    Origin("first", "net.py:3: act(x)").stamp(before.nodes[0])
    after = repaired(before, {"x": normal(2, 3)})
    assert not after.model.functions
    assert [Origin.of(node).module for node in after.nodes] == ["first"] * 3 + [""] * 5


def test_an_omitted_input_and_a_body_inside_a_function():
    bound = """Bound (a, low) => (b) { s = ReduceSum<keepdims=0>(a) z = Constant<value_float=0.0>() c = Less(s, z)
        b = If(c) <then_branch = t () => (p) { p = Clip(a, low, z) }, else_branch = e () => (q) { q = Neg(a) }> }"""
    x = normal(2, 3)
    repaired(with_functions('y = local.Bound(x, "")', bound), {"x": x}, {"x": -x})


def test_a_function_that_calls_itself_is_bad_input():
    with pytest.raises(InputError, match="calls itself"):
        operate(with_functions("y = local.Again(x)", "Again (a) => (b) { b = local.Again(a) }"))


def test_functions_that_expand_without_bound_are_refused_before_they_expand():
    levels = [f"F{n} (a) => (b) {{ c = local.F{n + 1}(a) b = local.F{n + 1}(c) }}" for n in range(40)]
    with pytest.raises(InputError, match="expand to more than"):
        operate(with_functions("y = local.F0(x)", *levels, "F40 (a) => (b) { b = Neg(a) }"))


@pytest.mark.parametrize(("fires", "expected"), [(True, ["Abs"]), (False, ["ReduceMean", "Sub"])])
def test_a_users_pass_is_offered_a_call_before_it_is_inlined(monkeypatch, fires, expected):
    monkeypatch.setattr(onnxtrt.surgery, "_user_passes", [])
    register_pass("local.Centre")(lambda node, op: op.Abs(node.inputs[0]) if fires else None)
    assert operators(operate(with_functions("y = local.Centre(x)", CENTRE)).network) == expected


@pytest.mark.parametrize(
    "nodes",
    [
        "y, z, spread = LayerNormalization<axis=1>(x, scale)",
        'y, z = SoftmaxCrossEntropyLoss<reduction="sum">(x, labels)',
        "y = CenterCropPad(x, size) z = Neg(x)",
        "y = MeanVarianceNormalization<axes=[1]>(x) z = Selu(x)",
    ],
)
def test_a_rejected_operator_becomes_its_function_body(nodes):
    constants = {"scale": normal(4), "labels": integers(0, 4, 3), "size": ints(5, 2)}
    before = network(f"(float[3,4] x) => (y, z) {{ {nodes} }}", **constants)
    after = assert_fires(inline_operator_body, before, {"x": normal(3, 4)})
    assert before.nodes[0].op_type not in operators(after)


def test_an_operator_without_a_body_is_left():
    assert_declines(inline_operator_body, network("(float[3] x) => (y) { y = Tanh(x) }"))
