"""Timing one layer of each form alone, in TensorRT and in each of the other kernels."""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Mapping, Sequence

import torch
from onnx import helper

from onnxtrt.build import Refusal
from onnxtrt.core.flops import flops
from onnxtrt.core.network import Network, Shape
from onnxtrt.core.segments import TENSORRT, TORCH, Profile, Segment
from onnxtrt.core.subgraph import ancestors, extract
from onnxtrt.errors import GpuError
from onnxtrt.kernels.hot_layers import LINEAR
from onnxtrt.partition.tensor_info import TensorInfo
from onnxtrt.pipeline.job import Job
from onnxtrt.pipeline.racing.seams import Seams
from onnxtrt.pipeline.tuning import REPEATS_ALONE, seconds_of
from onnxtrt.runtime.stopwatch import least_seconds
from onnxtrt.surgery.hot_layers import Form, Layer, Win, find_layers, handed_over

_MOST_FORMS = 12
_FLOPS_PER_ELEMENT = 500  # that a card computes in the time that it takes to read and write one
_LEAST_WORK = 1 << 28  # in all the layers of a form; less is over about as soon as it is launched
# TensorRT's plain products are seldom far behind, so a form is worth a heat only with this share of the arithmetic.
_LEAST_SHARE = 0.05
_LAYOUT_SECONDS = 4e-6  # lost where TensorRT takes an image in another layout than its own


class Heats:
    """The heats of one part. A form is timed once, in whichever of the part's graphs it is first found."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._wins: dict[Form, Win | None] = {}

    def wins_in(self, info: TensorInfo) -> list[Win]:
        by_form = collections.defaultdict[Form, list[Layer]](list)
        for layer in find_layers(info.network):
            by_form[layer.form].append(layer)
        forms = _hottest({form: len(layers) for form, layers in by_form.items()}, info)
        if new := [by_form[form][0] for form in forms if form not in self._wins]:
            self._run(info, new)
        return [dataclasses.replace(win, layers=by_form[form]) for form in forms if (win := self._wins[form])]

    def _run(self, info: TensorInfo, layers: Sequence[Layer]) -> None:
        job, shapes = self._job, info.usual_shapes(measure=False)
        seams = Seams(info.network, shapes, layers)
        engines = [seams.fitted(Segment(TENSORRT, _piece(info, layer, shapes), [Profile()])) for layer in layers]
        job.builder.start_all(engines)
        alone = [_piece(info, dataclasses.replace(layer, epilogue=None), shapes) for layer in layers]
        times = [_other_kernels(job, layer, piece, seams) for layer, piece in zip(layers, alone, strict=True)]
        for layer, engine, seconds in zip(layers, engines, times, strict=True):
            self._wins[layer.form] = None
            if not isinstance(plan := job.builder.build(engine.network, *engine.profiles), Refusal):
                (in_tensorrt,) = seconds_of(job, [dataclasses.replace(engine, plan=plan)])
                choice = min(seconds, key=seconds.__getitem__)
                if seconds[choice] + _seam_seconds(job, layer, seams, shapes) < in_tensorrt:
                    self._wins[layer.form] = Win([layer], choice, seconds[choice], in_tensorrt)


def _hottest(counts: Mapping[Form, int], info: TensorInfo) -> list[Form]:
    shapes = info.usual_shapes(measure=False)
    least_flops = _LEAST_SHARE * sum(flops(node, shapes) for node in info.network.nodes)
    work = {
        form: count * (form.flops + _FLOPS_PER_ELEMENT * math.prod(form.shapes[0]))
        for form, count in counts.items()
        if form.choices and (form.operator != LINEAR or count * form.flops >= least_flops)
    }
    return sorted((form for form in work if work[form] >= _LEAST_WORK), key=lambda form: -work[form])[:_MOST_FORMS]


def _seam_seconds(job: Job, layer: Layer, seams: Seams, shapes: Mapping[str, Shape]) -> float:
    """The copies that TensorRT's time alone has and the model does not, or that the other kernel's time lacks.

    TensorRT copies an image on either side of a layer that is timed alone. An epilogue that it can no longer fuse with
    the product takes one more pass over the result, unless a norm makes that pass anyway.
    """
    images = [name for name in (*layer.inputs, layer.output) if name in seams.images]
    if not (copied := [*images, *([layer.output] if layer.epilogue and not layer.epilogue.feeds_norm else [])]):
        return 0.0
    elements = sum(math.prod(shapes[name]) for name in copied)
    with torch.cuda.device(job.target.device):
        source, target = torch.empty(2, elements, dtype=torch.float16, device="cuda")
        torch.neg(source, out=target)  # a kernel, as TensorRT's copies are; `copy_` would be a memcpy
        (seconds,) = least_seconds([lambda: torch.neg(source, out=target)], REPEATS_ALONE)
    return seconds + (_LAYOUT_SECONDS if images else 0)


def _other_kernels(job: Job, layer: Layer, piece: Network, seams: Seams) -> dict[str, float]:
    seconds = {}
    for choice in layer.form.choices:
        segment = seams.fitted(Segment(TORCH, handed_over(piece, {layer.result: choice})))
        try:
            (seconds[choice],) = seconds_of(job, [segment])
        except GpuError:
            raise
        except Exception:  # this card, this release of a library or a missing compiler rules the kernel out
            seconds[choice] = math.inf
    return seconds


def _piece(info: TensorInfo, layer: Layer, shapes: Mapping[str, Shape]) -> Network:
    others, last = (layer.epilogue.inputs, layer.epilogue.output) if layer.epilogue else ((), layer.output)
    sources = list(dict.fromkeys([*layer.inputs, *others]))
    inputs, outputs = (
        [helper.make_tensor_value_info(name, info.element_type(name), shapes[name]) for name in names]
        for names in (sources, [last])
    )
    return extract(info.network, ancestors(info.network, [last], sources), inputs, outputs)
