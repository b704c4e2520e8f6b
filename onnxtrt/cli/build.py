"""`onnxtrt-build`: a model's file in, a checked engine out."""

from __future__ import annotations

import argparse
import dataclasses
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnxtrt.cli import console, files, trtexec
from onnxtrt.cli.flags import Parser, path, ranges
from onnxtrt.cli.profiles import covering, given_profiles
from onnxtrt.cli.values import parse_tolerance
from onnxtrt.core.files import COMPILED_SUFFIXES, PLAN_SUFFIXES, write_bytes
from onnxtrt.core.options import EIGHT_BITS, PRECISIONS, Boundary, Options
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
    output = "a bare plan (.engine, .plan, .trt), or .onnxtrt, which may hold fallback too (default: MODEL.engine)"
    add("-o", "--output", type=path, metavar="FILE", help=output)
    add("--save-onnx", type=path, metavar="FILE", help="also write the repaired graph")
    add("--triton", type=path, metavar="REPOSITORY", help="write a model for Triton Inference Server into this folder")
    tensors = "return only these outputs or inner tensors, and drop what they do not need"
    add("--outputs", action="extend", nargs="+", default=[], metavar="NAME", help=tensors)
    add = parser.add_argument_group("building").add_argument
    add("--precision", action="append", default=[], choices=PRECISIONS, help="(default: the model's own types)")
    for name in ("fp16", "bf16", *EIGHT_BITS):
        add(f"--{name}", action="append_const", const=name, dest="precision", help=f"--precision {name}")
    add("--plugins", action="append", default=[], type=path, metavar="LIBRARY", help="load a TensorRT plugin library")
    add("--workspace", metavar="SIZE", help="the most scratch memory that TensorRT may use, such as 4G")
    add("--target", choices=("current", "portable"), help="this GPU (the default), or Ampere and later cards")
    add("--require-gpu", action="store_true", help="fail rather than leave an engine unchecked")
    add("--no-cache", action="store_true", help="neither read nor write the cache of engines")
    add("--benchmark", action="store_true", help="then time the result, and list its slowest layers")
    parser.add_shared_flags()
    trtexec.add_flags(parser)
    return parser


def _build(flags: argparse.Namespace) -> int:
    for line in trtexec.check(flags):
        console.note(line)
    flags.models += filter(None, [flags.onnx])
    if not flags.models and flags.outputs[1:]:  # `--outputs a b model.onnx` takes the model for a name
        flags.models.append(path(flags.outputs.pop()))
    if len(flags.models) != 1:
        raise InputError(f"expected one model, but got {len(flags.models)}. See onnxtrt-build --help.")
    source = flags.models[0]
    options = _options(flags)
    with console.progress(f"reading {console.printable(source.name)}") as progress:
        output = _check_files(source, flags)
        _choose_gpu(flags, options)
        files.import_modules(flags.imports)
        one_engine = output is not None and output.suffix.lower() != ".onnxtrt"
        options = dataclasses.replace(options, one_engine=one_engine, progress=progress)
        if _is_pytorch(source):
            model, sample, options = _open_pytorch(source, flags.inputs, options)
        else:
            model, sample = source, None
            options = dataclasses.replace(options, inputs=files.onnx_calls(flags.inputs, source))

        from onnxtrt.pipeline import convert_with

        converted = convert_with(model, sample, None, options)
        converted.report.model = source.name
        progress("saving")
        written, serving = _save(converted, output, flags), ""
        if flags.triton is not None:
            from onnxtrt.triton.repository import write_repository

            version, serving = write_repository(converted, flags.triton, source.stem)
            written.append(version)
    console.show(f"{converted.report}\n\nWrote {', '.join(map(console.printable, written))}")
    if serving:
        console.show(console.printable(serving))
    if flags.benchmark:
        from onnxtrt.tools.timing import benchmark

        with console.progress("timing"):
            figures = benchmark(converted, model)
        console.show(f"\n{figures}")
    return console.GOOD


def _precision(flags: argparse.Namespace) -> str | None:
    asked = list(dict.fromkeys(flags.precision)) or ["fp16"] * flags.best
    if any(name in EIGHT_BITS for name in asked):  # trtexec's users add --fp16 for the layers that are not quantised
        asked = [name for name in asked if name != "fp16"]
    if len(asked) > 1:
        raise InputError(f"the flags ask for {' and '.join(asked)}. Choose one precision.")
    return next(iter(asked), None)


def _options(flags: argparse.Namespace) -> Options:
    profiles = given_profiles(flags)
    return Options(
        shapes=covering(profiles) if profiles else ranges(flags),
        precision=_precision(flags),
        tolerance=parse_tolerance(flags.tolerance),
        settings=trtexec.settings(flags),
        timing_cache=flags.timingCacheFile,
        layer_precisions=trtexec.layer_precisions(flags),
        boundary=Boundary(
            [name.strip() for names in flags.outputs for name in names.split(",") if name.strip()],
            trtexec.io_types("--inputIOFormats", flags.inputIOFormats),
            trtexec.io_types("--outputIOFormats", flags.outputIOFormats),
        ),
        plugins=tuple(map(str, flags.plugins)),
        require_gpu=flags.require_gpu,
        cache=not flags.no_cache,
        reproducer=flags.reproducer,
        error_plot=flags.report is not None and flags.report.suffix.lower() == ".html",
    )


def _is_pytorch(source: Path) -> bool:
    return source.suffix.lower() in _PYTORCH


def _check_files(source: Path, flags: argparse.Namespace) -> Path | None:
    """Returns the main output's path. A repository for Triton takes the place of the default one."""
    from onnxtrt.onnx_source import formats

    (formats.head_of if _is_pytorch(source) else formats.require_onnx)(source)
    for library in flags.plugins:
        if not os.path.isfile(library):
            raise InputError(f"there is no plugin library {library}. Check the path.")
    if flags.output and flags.saveEngine:
        raise InputError("-o and --saveEngine both name the output. Give one of them.")
    output = flags.output or flags.saveEngine or (None if flags.triton else source.with_suffix(PLAN_SUFFIXES[0]))
    files.check_folder("--triton", flags.triton)
    if flags.saveEngine and flags.saveEngine.suffix.lower() not in (".onnx", *_PYTORCH):
        files.check_output("--saveEngine", output, None, [source, *flags.inputs])
    else:
        files.check_output("--saveEngine" if flags.saveEngine else "-o", output, COMPILED_SUFFIXES, [source])
    files.check_output("--timingCacheFile", flags.timingCacheFile, None, [source, *flags.inputs])
    files.check_output("--save-onnx", flags.save_onnx, (".onnx",), [source])
    files.check_shared_outputs(flags)
    return output


def _choose_gpu(flags: argparse.Namespace, options: Options) -> None:
    import torch

    from onnxtrt.runtime.devices import can_be_portable, why_no_gpu

    if not torch.cuda.is_available():
        if flag := "--benchmark" if flags.benchmark else "--target current" if flags.target == "current" else None:
            raise ConversionError(f"{flag} needs a GPU. Leave it out, or mend the cause: {why_no_gpu()}")
        if flags.device is not None:
            console.note("--device has no effect: there is no GPU.")
        if options.settings.same_capability:
            console.note("sameComputeCapability has no effect: without a GPU the plan is for Ampere and later cards.")
    elif flags.device is not None:
        if flags.device >= (count := torch.cuda.device_count()):
            raise InputError(f"there is no GPU {flags.device}. Give --device a number from 0 to {count - 1}.")
        torch.cuda.set_device(flags.device)
    if options.settings.portable and not can_be_portable():
        raise InputError("a portable plan is for Ampere and later cards, and this one is older. Use --target current.")


def _open_pytorch(source: Path, data: Sequence[Path], options: Options) -> tuple[Any, Any, Options]:
    from onnxtrt import capture
    from onnxtrt.onnx_source.datafiles import read_calls

    if options.boundary.outputs or any((*options.boundary.input_types, *options.boundary.output_types)):
        raise InputError(
            "--outputs and the I/O formats are for ONNX files. Write one with --save-onnx, and build that."
        )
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


def _save(converted: ConvertedModel, output: Path | None, flags: argparse.Namespace) -> list[Path]:
    """The main output comes last, so that it is replaced only if all else went well."""
    if flags.save_onnx is not None:
        converted.save(flags.save_onnx)
    if flags.report is not None:
        converted.report.save(flags.report)
    if output is not None and output.suffix.lower() in COMPILED_SUFFIXES:
        converted.save(output)
    elif output is not None:
        with tempfile.TemporaryDirectory(prefix="onnxtrt-") as folder:
            converted.save(draft := Path(folder, "model.plan"))
            write_bytes(output, draft.read_bytes())
    return [file for file in (output, flags.save_onnx, flags.report) if file is not None]
