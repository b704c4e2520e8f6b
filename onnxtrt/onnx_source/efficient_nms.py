"""TensorRT's plugin EfficientNMS_TRT, defined in standard operators so that it can be checked and needs no library."""

from __future__ import annotations

import numpy as np
import onnx
import onnx.parser
from onnx import TensorProto, helper

_DOMAIN = "onnxtrt.plugins"
_FIRST_OPSET, _AXES_AS_INPUT = 11, 13
_DEFAULTS = {"background_class": -1, "box_coding": 0, "class_agnostic": 0, "score_activation": 0}
_REQUIRED = {"iou_threshold", "max_output_boxes", "score_threshold"}


def define_efficient_nms(model: onnx.ModelProto) -> None:
    """Make each such node call a function of the model. The form that decodes anchors stays unknown."""
    opset = next((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), 0)
    types = {value.name: value.type.tensor_type.elem_type for value in (*model.graph.value_info, *model.graph.output)}
    for node in model.graph.node:
        if node.op_type != "EfficientNMS_TRT" or (len(node.input), len(node.output)) != (2, 4) or opset < _FIRST_OPSET:
            continue
        settings = _DEFAULTS | {entry.name: helper.get_attribute_value(entry) for entry in node.attribute}
        if not _REQUIRED.issubset(settings) or any(function.name == node.op_type for function in model.functions):
            continue
        numbers = {name: np.ravel(settings[name])[0].item() for name in (*_DEFAULTS, *_REQUIRED)}
        node.domain, node.op_type = _DOMAIN, f"EfficientNMS_{len(model.functions)}"
        del node.attribute[:]
        body = _body(opset, types.get(node.output[1]) or TensorProto.FLOAT, **numbers)
        header = f'<domain: "{_DOMAIN}", opset_import: ["": {opset}]> {node.op_type}'
        text = f"{header} (given_boxes, given_scores) => (count, boxes, scores, classes) {{ {body} }}"
        model.functions.append(onnx.parser.parse_function(text))
        if all(entry.domain != _DOMAIN for entry in model.opset_import):
            model.opset_import.append(helper.make_opsetid(_DOMAIN, 1))
        model.ir_version = max(model.ir_version, 8)


def _just_below(value: float) -> float:
    """The plugin compares with >=, and NonMaxSuppression with >."""
    return float(np.nextafter(np.float32(value), np.float32(-np.inf))) if value else -1e-37


def _body(
    opset: int,
    result_type: int,
    *,
    background_class: int,
    box_coding: int,
    class_agnostic: int,
    iou_threshold: float,
    max_output_boxes: int,
    score_activation: int,
    score_threshold: float,
) -> str:
    """Each pair of an anchor and a class is a candidate. Classes are moved apart, so that one suppression serves all.

    That finds the best boxes of an image without looking at every class's own best.
    """
    vectors = {"at0": 0, "at1": 1, "at2": 2, "at3": 3, "at4": 4, "rest": -1, "eight": 8, "most": max_output_boxes}
    reals = {
        "none": 0.0,
        "half": 0.5,
        "never": -3e38,
        "apart": 0.0 if class_agnostic else 1.25,
        "overlap": max(_just_below(iou_threshold), 0.0),
        "least": _just_below(score_threshold),
    }
    whole = {"zero": 0, "one": 1, "minus_one": -1, "background": background_class}
    constants = [
        *(f"{name} = Constant<value = int64[1] {{{value}}}>()" for name, value in vectors.items()),
        *(f"{name} = Constant<value = float {{{value:.9e}}}>()" for name, value in reals.items()),
        *(f"{name} = Constant<value = int64 {{{value}}}>()" for name, value in whole.items()),
    ]
    from_centres = "reach = Mul(b, half) low = Sub(a, reach) high = Add(a, reach) corners = Concat<axis=3>(low, high)"
    column_sums = "<keepdims=0>(ones, at0)" if opset >= _AXES_AS_INPUT else "<keepdims=0, axes=[0]>(ones)"
    return f"""{" ".join(constants)}
        raw = Cast<to=1>(given_scores)  sizes = Shape(raw)
        images = Gather(sizes, at0)  anchors = Gather(sizes, at1)  kinds = Gather(sizes, at2)
        activated = {"Sigmoid" if score_activation else "Identity"}(raw)
        kind_count = Gather(kinds, zero)  labels = Range(zero, kind_count, one)
        is_background = Equal(labels, background)  table = Where(is_background, never, activated)
        pairs = Mul(anchors, kinds)  as_one_class = Concat<axis=0>(images, at1, pairs)
        candidates = Reshape(table, as_one_class)

        by_anchor = Concat<axis=0>(images, anchors, rest, at4)  wide = Cast<to=1>(given_boxes)
        coded = Reshape(wide, by_anchor)  a = Slice(coded, at0, at2, at3)  b = Slice(coded, at2, at4, at3)
        {from_centres if box_coding else "corners = Identity(coded)"}
        top = ReduceMax<keepdims=0>(corners)  bottom = ReduceMin<keepdims=0>(corners)
        span = Sub(top, bottom)  step = Mul(span, apart)
        column = Concat<axis=0>(rest, at1)  label_column = Reshape(labels, column)
        x = Div(label_column, eight)  y = Mod(label_column, eight)  cells = Concat<axis=1>(x, y, x, y)
        real_cells = Cast<to=1>(cells)  offsets = Mul(real_cells, step)  moved = Add(corners, offsets)
        by_pair = Concat<axis=0>(images, pairs, at4)  separate = Reshape(moved, by_pair)
        picks = NonMaxSuppression(separate, candidates, most, overlap, least)

        image = Gather<axis=1>(picks, at0)  pair = Gather<axis=1>(picks, at2)  picked = Reshape(pair, rest)
        image_count = Gather(images, zero)  numbers = Range(zero, image_count, one)
        belongs = Equal(image, numbers)  ones = Cast<to=7>(belongs)  totals = ReduceSum{column_sums}
        starts = CumSum<exclusive=1>(totals, zero)  start = Gather(starts, image)
        shape = Shape(picks)  length = Gather(shape, zero)  rows = Range(zero, length, one)  row = Reshape(rows, column)
        rank = Sub(row, start)  place = Concat<axis=1>(image, rank)
        by_rank = Concat<axis=0>(images, most)  blank = Expand(minus_one, by_rank)
        chosen = ScatterND(blank, place, picked)

        is_real = Greater(chosen, minus_one)  index = Where(is_real, chosen, zero)
        total_column = Reshape(totals, column)  count = Cast<to=6>(total_column)
        label = Mod(index, kinds)  classes = Cast<to=6>(label)
        number_column = Reshape(numbers, column)  first = Mul(number_column, pairs)  flat_index = Add(first, index)
        all_scores = Reshape(candidates, rest)  best = Gather(all_scores, flat_index)
        real_scores = Where(is_real, best, none)  scores = Cast<to={result_type}>(real_scores)
        box_sizes = Shape(corners)  own = Gather(box_sizes, at2)
        anchor = Div(flat_index, kinds)  base = Mul(anchor, own)  within = Mod(label, own)  box = Add(base, within)
        by_box = Concat<axis=0>(rest, at4)  all_boxes = Reshape(corners, by_box)  found = Gather(all_boxes, box)
        by_side = Concat<axis=0>(images, most, at1)  is_real_box = Reshape(is_real, by_side)
        real_boxes = Where(is_real_box, found, none)  boxes = Cast<to={result_type}>(real_boxes)"""
