"""`onnxtrt-diff`: does a candidate compute what a reference does, and if not, where do they first differ?"""

from __future__ import annotations

import argparse
from collections.abc import Sequence

from onnxtrt.cli import console, files
from onnxtrt.cli.flags import Parser, ranges
from onnxtrt.cli.values import parse_tolerance
from onnxtrt.errors import ConversionError, InputError


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser(
        "onnxtrt-diff",
        "REFERENCE CANDIDATE",
        "Compare two models on the same inputs, and name the first node at which they differ.",
        "the reference is an ONNX file, or what `polygraphy run --save-outputs` wrote (give its --save-inputs as "
        "--inputs); the candidate is an ONNX file, a bare plan (.engine, .plan, .trt) or a saved model (.onnxtrt)",
        has_reference=True,
    )
    parser.add_shared_flags()
    return console.run(parser, argv, _diff)


def _diff(flags: argparse.Namespace) -> int:
    if len(flags.models) != 2:
        raise InputError(f"expected two models, but got {len(flags.models)}. See onnxtrt-diff --help.")
    reference, candidate = flags.models
    shapes, tolerance = ranges(flags), parse_tolerance(flags.tolerance)
    with console.progress("comparing"):
        from onnxtrt.onnx_source import formats

        if not (is_saved := formats.is_saved_outputs(reference)):
            formats.require_onnx(reference)
        formats.head_of(candidate)
        files.check_shared_outputs(flags)
        files.import_modules(flags.imports)
        calls = files.onnx_calls(flags.inputs, candidate if is_saved else reference)

        from onnxtrt.tools.diff import diff

        report = diff(
            reference, candidate, shapes=shapes, inputs=calls, tolerance=tolerance, reproducer=flags.reproducer
        )
    console.show(report)
    if not any(stage.checked for stage in report.stages):
        raise ConversionError(f"nothing was compared: {' '.join(stage.note for stage in report.stages)}", report)
    if flags.report is not None:
        report.save(flags.report)
    return console.GOOD if report.passed else console.INACCURATE
