"""Timing one layer of each form alone, in TensorRT and in each of the other kernels."""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Mapping, Sequence

import torch
from onnx import helper

from onnxtrt.build import Refusal
from onnxtrt.core.network import Network, Shape
from onnxtrt.core.segments import TENSORRT, TORCH, Profile, Segment
from onnxtrt.core.subgraph import ancestors, extract
from onnxtrt.errors import GpuError
from onnxtrt.partition.tensor_info import TensorInfo
from onnxtrt.pipeline.job import Job
from onnxtrt.pipeline.racing.seams import Seams
from onnxtrt.pipeline.tuning import seconds_of
from onnxtrt.runtime.timing import time_in_turns
from onnxtrt.surgery.hot_layers import Form, Layer, Win, find_layers, handed_over

_MOST_FORMS = 12
# A layer below both is over about as soon as it is launched, whatever its kernel.
_LEAST_ELEMENTS, _LEAST_FLOPS = 1 << 19, 1 << 30
_FLOPS_PER_ELEMENT = 500  # that a card computes in the time that it takes to read and write one
_SEAM_SECONDS = 4e-6  # lost with the fusions across a cut
_COPIES = 20  # in a row, so that waiting for the last hardly counts


class Heats:
    """The heats of one part. A form is timed once, in whichever of the part's graphs it is first found."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._wins: dict[Form, Win | None] = {}

    def wins_in(self, info: TensorInfo) -> list[Win]:
        by_form = collections.defaultdict[Form, list[Layer]](list)
        for layer in find_layers(info.network):
            if layer.form.choices and _is_large(layer):
                by_form[layer.form].append(layer)
        forms = sorted(by_form, key=lambda form: -len(by_form[form]) * _work(form))[:_MOST_FORMS]
        if new := [by_form[form][0] for form in forms if form not in self._wins]:
            self._run(info, new)
        return [dataclasses.replace(win, layers=by_form[form]) for form in forms if (win := self._wins[form])]

    def _run(self, info: TensorInfo, layers: Sequence[Layer]) -> None:
        job, shapes = self._job, info.usual_shapes(measure=False)
        pieces, seams = [_piece(info, layer, shapes) for layer in layers], Seams(info.network, shapes)
        engines = [seams.fitted(Segment(TENSORRT, piece, [Profile()])) for piece in pieces]
        job.builder.start_all(engines)
        times = [_other_kernels(job, layer, piece, seams) for layer, piece in zip(layers, pieces, strict=True)]
        for layer, engine, seconds in zip(layers, engines, times, strict=True):
            self._wins[layer.form] = None
            if not isinstance(plan := job.builder.build(engine.network, *engine.profiles), Refusal):
                (in_tensorrt,) = seconds_of(job, [dataclasses.replace(engine, plan=plan)])
                choice = min(seconds, key=seconds.__getitem__)
                if seconds[choice] + _seam_seconds(job, layer, seams.images) < in_tensorrt:
                    self._wins[layer.form] = Win([layer], choice, seconds[choice], in_tensorrt)


def _seam_seconds(job: Job, layer: Layer, images: Mapping[str, Shape]) -> float:
    """TensorRT copies an image on either side of a layer that is timed alone, which it need not within the model."""
    elements = sum(math.prod(images[name]) for name in (*layer.inputs, layer.output) if name in images)
    if not elements:
        return _SEAM_SECONDS
    with torch.cuda.device(job.target.device):
        source, target = torch.empty(2, elements, dtype=torch.float16, device="cuda")
        (seconds,) = time_in_turns([lambda: [target.copy_(source) for _ in range(_COPIES)]], rounds=5)
    return _SEAM_SECONDS + min(seconds) / _COPIES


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


def _is_large(layer: Layer) -> bool:
    return math.prod(layer.form.shapes[0]) >= _LEAST_ELEMENTS or layer.form.flops >= _LEAST_FLOPS


def _work(form: Form) -> int:
    return form.flops + _FLOPS_PER_ELEMENT * math.prod(form.shapes[0])


def _piece(info: TensorInfo, layer: Layer, shapes: Mapping[str, Shape]) -> Network:
    inputs, outputs = (
        [helper.make_tensor_value_info(name, info.element_type(name), shapes[name]) for name in names]
        for names in (layer.inputs, [layer.output])
    )
    return extract(info.network, ancestors(info.network, [layer.output], layer.inputs), inputs, outputs)
