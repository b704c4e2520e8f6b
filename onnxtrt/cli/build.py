"""`onnxtrt-build`: a model's file in, a checked engine out."""

from __future__ import annotations

import argparse
import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnxtrt.cli import console, files
from onnxtrt.cli.flags import Parser, path, ranges
from onnxtrt.cli.values import parse_bytes, parse_tolerance
from onnxtrt.core.files import COMPILED_SUFFIXES, PLAN_SUFFIXES
from onnxtrt.core.options import PRECISIONS, Options
from onnxtrt.core.settings import BuilderSettings
from onnxtrt.errors import ConversionError, InputError

if TYPE_CHECKING:
    from onnxtrt.runtime.model import ConvertedModel

_PYTORCH = (".pt2", ".pt")


def main(argv: Sequence[str] | None = None) -> int:
    return console.run(_parser(), argv, _build)


def _parser() -> Parser:
    parser = Parser(
        "onnxtrt-build",
        "MODEL",
        "Convert a model to TensorRT, and check that it computes the same thing.",
        "an ONNX file, an exported program (.pt2) or TorchScript (.pt)",
    )
    add = parser.add_argument
    add("--onnx", type=path, metavar="MODEL", help="trtexec's way to name the model")
    output = "a bare plan (.engine, .plan, .trt), or .onnxtrt, which may hold fallback too (default: MODEL.engine)"
    add("-o", "--output", "--saveEngine", type=path, metavar="FILE", help=output)
    add("--save-onnx", type=path, metavar="FILE", help="also write the repaired graph")
    add = parser.add_argument_group("building").add_argument
    add("--precision", action="append", default=[], choices=PRECISIONS, help="(default: the model's own types)")
    for name in ("fp16", "bf16"):
        add(f"--{name}", action="append_const", const=name, dest="precision", help=f"--precision {name}")
    add("--plugins", action="append", default=[], type=path, metavar="LIBRARY", help="load a TensorRT plugin library")
    add("--workspace", metavar="SIZE", help="the most scratch memory that TensorRT may use, such as 4G")
    add("--target", choices=("current", "portable"), help="this GPU or any (default: this one, if there is one)")
    add("--require-gpu", action="store_true", help="fail rather than leave an engine unchecked")
    add("--no-cache", action="store_true", help="neither read nor write the cache of engines")
    add("--benchmark", action="store_true", help="then time the result, and list its slowest layers")
    parser.add_shared_flags()
    return parser


def _build(flags: argparse.Namespace) -> int:
    flags.models += filter(None, [flags.onnx])
    if len(flags.models) != 1:
        raise InputError(f"expected one model, but got {len(flags.models)}. See onnxtrt-build --help.")
    source = flags.models[0]
    options = _options(flags)
    with console.progress(f"reading {console.printable(source.name)}") as progress:
        output = _check_files(source, flags)
        _check_gpu(flags)
        files.import_modules(flags.imports)
        options = dataclasses.replace(options, one_engine=output.suffix.lower() in PLAN_SUFFIXES, progress=progress)
        if _is_pytorch(source):
            model, sample, options = _open_pytorch(source, flags.inputs, options)
        else:
            model, sample = source, None
            options = dataclasses.replace(options, inputs=files.onnx_calls(flags.inputs, source))

        from onnxtrt.pipeline import convert_with

        converted = convert_with(model, sample, None, options)
        converted.report.model = source.name
        progress("saving")
        written = _save(converted, output, flags)
    console.show(f"{converted.report}\n\nWrote {', '.join(map(console.printable, written))}")
    if flags.benchmark:
        from onnxtrt.tools.timing import benchmark

        with console.progress("timing"):
            figures = benchmark(converted, model)
        console.show(f"\n{figures}")
    return console.GOOD


def _options(flags: argparse.Namespace) -> Options:
    if len(set(flags.precision)) > 1:
        raise InputError(f"the flags ask for {' and '.join(flags.precision)}. Choose one precision.")
    return Options(
        shapes=ranges(flags),
        precision=next(iter(flags.precision), None),
        tolerance=parse_tolerance(flags.tolerance),
        settings=BuilderSettings(
            flags.target == "portable",
            pools={} if flags.workspace is None else {"WORKSPACE": parse_bytes("--workspace", flags.workspace)},
        ),
        plugins=tuple(map(str, flags.plugins)),
        require_gpu=flags.require_gpu,
        cache=not flags.no_cache,
        reproducer=flags.reproducer,
        error_plot=flags.report is not None and flags.report.suffix.lower() == ".html",
    )


def _is_pytorch(source: Path) -> bool:
    return source.suffix.lower() in _PYTORCH


def _check_files(source: Path, flags: argparse.Namespace) -> Path:
    """Returns the main output's path."""
    from onnxtrt.onnx_source import formats

    (formats.head_of if _is_pytorch(source) else formats.require_onnx)(source)
    for library in flags.plugins:
        if not os.path.isfile(library):
            raise InputError(f"there is no plugin library {library}. Check the path.")
    output = flags.output or source.with_suffix(PLAN_SUFFIXES[0])
    files.check_output("-o", output, COMPILED_SUFFIXES, [source])
    files.check_output("--save-onnx", flags.save_onnx, (".onnx",), [source])
    files.check_shared_outputs(flags)
    return output


def _check_gpu(flags: argparse.Namespace) -> None:
    if flag := "--benchmark" if flags.benchmark else "--target current" if flags.target == "current" else None:
        import torch

        if not torch.cuda.is_available():
            raise ConversionError(
                f"{flag} needs a GPU, and there is none. Leave it out, or run this where there is one."
            )


def _open_pytorch(source: Path, data: Sequence[Path], options: Options) -> tuple[Any, Any, Options]:
    from onnxtrt import capture
    from onnxtrt.onnx_source.datafiles import read_calls

    model, sample, shapes = capture.load_model(source)
    named = (
        call if isinstance(call, dict) else {f"arr_{i}": a for i, a in enumerate(call)} for call in read_calls(data)
    )
    calls = [capture.sample_from_arrays(model, call) for call in named]
    if calls:
        sample = calls.pop(0)
    elif options.shapes or sample is None:
        sample = capture.sample_from_shapes(model, {name: span[1] for name, span in (options.shapes or {}).items()})
    shapes = {**(shapes or {}), **(options.shapes or {})}
    return model, sample, dataclasses.replace(options, shapes=shapes, inputs=calls)


def _save(converted: ConvertedModel, output: Path, flags: argparse.Namespace) -> list[Path]:
    """The main output comes last, so that it is replaced only if all else went well."""
    if flags.save_onnx is not None:
        converted.save(flags.save_onnx)
    if flags.report is not None:
        converted.report.save(flags.report)
    converted.save(output)
    return [file for file in (output, flags.save_onnx, flags.report) if file is not None]
