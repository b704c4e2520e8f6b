import dataclasses

import pytest
import torch
from torch import nn

import onnxtrt
from onnxtrt.report import Report, data, picture
from onnxtrt.report.page import page
from tests.graphs import normal, proto
from tests.report.examples import full_report
from tests.report.test_page import elements


@torch.library.custom_op("picture_test::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv1d(32, 32, 3, 2, 1), nn.Conv1d(32, 64, 3, padding=1))
        self.head = nn.Conv1d(64, 16, 3, padding=1)

    def forward(self, x):
        return self.head(twice(self.body(x)))


@pytest.fixture(scope="module")
def report():
    shapes = {"x": ((1, 32, 8), (2, 32, 16), (4, 32, 32))}
    return onnxtrt.convert(Net().eval(), torch.randn(2, 32, 16), shapes=shapes, precision="fp16").report


def test_modules_are_as_wide_as_their_arithmetic_and_cuts_have_their_tensors(report):
    first, between, last = picture.columns(report)
    (body,) = first.block.children
    assert [(x.label, round(x.share, 1), x.mix[0][0]) for x in body.children] == [
        ("0", 0.2, "fp16"),
        ("1", 0.5, "fp16"),
    ]
    assert (body.label, between.block.mix, last.block.children[0].label) == ("body", [("torch", 1)], "head")
    assert not first.cut and [x.shape for x in between.cut] == ["[x.shape[0], 64, (x.shape[2] + 1) // 2]"]
    assert report.outputs[0].shape.startswith("[x.shape[0], 16, ") and "?" not in report.outputs[0].shape


@pytest.mark.gpu
def test_the_engines_memory_is_reported(report):
    assert report.speed.gpu_bytes >= sum(segment.plan_bytes for segment in report.segments) > 0
    assert "of GPU memory" in page(report) and "of GPU memory" in str(report)


def test_thousands_of_modules_make_a_small_picture_that_keeps_the_one_in_fp32():
    (layers,) = picture.columns(full_report(5000))[0].block.children
    assert len(layers.children) == 1 and [colour for colour, _ in layers.children[0].mix] == ["fp16", "fp32"]


def test_twenty_parts_are_a_table_in_which_a_failure_stands_out():
    surgery, failed, engine = full_report().stages
    parts = [f"blocks.{index}" for index in range(20)]
    stages = [dataclasses.replace(stage, part=part) for part in parts for stage in (surgery, engine)]
    segments = [data.SegmentInfo("tensorrt", part, flops=1) for part in parts]
    report = Report("net", stages=[*stages, dataclasses.replace(failed, part="blocks.7")], segments=segments)
    assert [tag for tag, _ in elements(page(report))].count("article") == 1
    checks = str(report).partition("Segments")[0].splitlines()
    assert len(checks) < 35 and "  engine of every part: there is no GPU" in checks
    assert "blocks.7 2.0e-07 of 3.0e-02 not checked 3.1e-01 of 3.0e-02 failed" in " ".join(str(report).split())


def test_a_size_that_a_rewrite_hides_is_taken_from_the_original():
    text = "(float[n,3,h,64] x) => (float[?,?,?,?] y) { y = Conv<strides=[2,2], pads=[3,3,3,3]>(x, k) }"
    shapes = {"x": ((1, 3, 32, 64), (1, 3, 64, 64), (2, 3, 64, 64))}
    report = onnxtrt.convert(proto(text, k=normal(64, 3, 7, 7)), shapes=shapes).report
    assert "pack_strided_stem" in [rewrite.name for rewrite in report.rewrites]
    assert (report.inputs[0].dimensions, report.outputs[0].shape) == ("[n, 3, h, 64]", "[n, 64, (h + 1) // 2, 32]")
    assert report.segments[0].flops >= 2 * 64 * 32 * 32 * 3 * 49
