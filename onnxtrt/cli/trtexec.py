"""trtexec's flags. Each one is honoured here, or else is in `trtexec_table` with the reason why it is not."""

from __future__ import annotations

import argparse
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from onnxtrt.cli.flags import Parser, path
from onnxtrt.cli.profiles import StartProfile, given_profiles
from onnxtrt.cli.trtexec_table import NO_EFFECT, REFUSED
from onnxtrt.cli.values import parse_bytes
from onnxtrt.core.options import EIGHT_BITS
from onnxtrt.core.settings import BuilderSettings
from onnxtrt.errors import InputError

_SWITCHES = {  # the flags that set or clear one of the builder's
    ("--noTF32",): ("TF32", False),
    ("--versionCompatible", "--vc"): ("VERSION_COMPATIBLE", True),
    ("--directIO",): ("DIRECT_IO", True),
    ("--noBuilderCache",): ("DISABLE_TIMING_CACHE", True),
    ("--noCompilationCache",): ("DISABLE_COMPILATION_CACHE", True),
}
_POOLS = {"workspace": "WORKSPACE", "tacticsharedmem": "TACTIC_SHARED_MEMORY"}
_DLA_POOLS = ("dlasram", "dlalocaldram", "dlaglobaldram")
_VERBOSITIES = {
    "layer_names_only": None,
    "default": None,
    "detailed": "DETAILED",
    "verbose": "DETAILED",
    "none": "NONE",
}
_TACTIC_SOURCES = ("CUBLAS", "CUBLAS_LT", "CUDNN", "EDGE_MASK_CONVOLUTIONS", "JIT_CONVOLUTIONS")
_TYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16", "fp8": "float8_e4m3fn"} | {
    name: name for name in ("int8", "int32", "int64", "uint8", "bool")
}


class _Inert(argparse.Action):
    def __call__(self, parser: Any, flags: argparse.Namespace, value: Any, option: Any = None) -> None:
        flags.inert = {**flags.inert, option: value}


def add_flags(parser: Parser) -> None:
    add = parser.add_argument_group("trtexec's flags (docs/cli.md says what becomes of those not listed)").add_argument
    add("--onnx", type=path, metavar="MODEL", help="the model")
    add("--saveEngine", type=path, metavar="FILE", help="as -o, but a name with any other ending is a bare plan")
    add("--best", action="store_true", help="--fp16, unless another precision is given")
    add("--device", type=_count, metavar="N", help="the GPU to build on and for")
    add("--memPoolSize", action="append", default=[], metavar="POOLS", help="workspace:SIZE,tacticSharedMem:SIZE")
    add("--builderOptimizationLevel", type=int, choices=range(6), metavar="0..5", help="how hard TensorRT searches")
    for spellings, (name, is_on) in _SWITCHES.items():
        text = f"{'set' if is_on else 'clear'} the builder's flag {name}"
        add(*spellings, action="append_const", const=(name, is_on), dest="switches", default=[], help=text)
    for side in ("input", "output"):
        add(f"--{side}IOFormats", default="", metavar="FORMATS", help=f"the {side}s' types, as fp16:chw,int32:chw")
    layers = "hold nodes or modules in fp32, as head:fp32,*Softmax*:fp32"
    add("--layerPrecisions", "--layerOutputTypes", action="append", default=[], metavar="LAYERS", help=layers)
    levels = ("none", "ampere+", "samecomputecapability")
    add("--hardwareCompatibilityLevel", type=str.lower, choices=levels, metavar="LEVEL", help=", ".join(levels))
    add("--sparsity", type=str.lower, choices=("disable", "enable", "force"), help="use 2:4 sparsity in the weights")
    add("--timingCacheFile", type=path, metavar="FILE", help="read and update this cache of kernel timings")
    profile = "begin another profile, with the shape flags that follow"
    add("--profile", action=StartProfile, type=_count, default=[], metavar="N", help=profile)
    plugins = {"action": "append", "type": path, "dest": "plugins", "default": []}
    add("--staticPlugins", "--dynamicPlugins", **plugins, metavar="LIBRARY", help="--plugins")  # type: ignore[arg-type]
    add("--tacticSources", default="", metavar="SOURCES", help="as +CUBLAS,-CUDNN")
    add("--maxAuxStreams", type=int, metavar="N", help="the most streams that an engine may add")
    add("--avgTiming", type=_count, metavar="N", help="how often each kernel is timed")
    verbosity = "how much a plan records of its layers"
    add("--profilingVerbosity", "--nvtxMode", type=str.lower, choices=_VERBOSITIES, metavar="LEVEL", help=verbosity)
    add("--runtimePlatform", type=str.lower, default="sameasbuild", help=argparse.SUPPRESS)
    for name in (name for names in (*NO_EFFECT, *REFUSED) for name in names.split()):
        flag, count = f"--{name.rstrip('=')}", None if name.endswith("=") else 0
        add(flag, action=_Inert, nargs=count, dest="inert", default={}, help=argparse.SUPPRESS)


def check(flags: argparse.Namespace) -> Iterator[str]:
    """Raises InputError for a flag that cannot be honoured, and yields a line for those that have no effect."""
    given = dict(flags.inert)
    if given.get("--useDLACore") == "-1":  # its way to say "none"
        del given["--useDLACore"]
    for names, reason in _grouped(REFUSED, given):
        raise InputError(f"{names[0]} cannot be honoured: {reason}")
    if flags.sparsity == "force":
        raise InputError("--sparsity=force would change the weights. Prune the model, and use --sparsity=enable.")
    if flags.runtimePlatform != "sameasbuild":
        raise InputError(
            "--runtimePlatform cannot be honoured: a plan for another system could not be checked. "
            "Write a .onnxtrt file, which is built again where it is loaded."
        )
    for names, reason in _grouped(NO_EFFECT, given):
        yield f"{', '.join(names)} {'has' if len(names) == 1 else 'have'} no effect: {reason}"
    if any(pool in _DLA_POOLS for pool, _ in _pairs("--memPoolSize", flags.memPoolSize, lower=True)):
        yield "the DLA's pools in --memPoolSize have no effect: every layer is on the GPU."
    if flags.best and not flags.precision:
        yield "--best means --fp16 here. For int8, give --int8 and real data with --inputs."
    lower = set(flags.precision) - {"fp32"}
    if flags.best or lower.intersection(EIGHT_BITS):
        lower.add("fp16")
    if flags.layerPrecisions and not lower:
        yield "--layerPrecisions has no effect without a lower precision, such as --fp16."
    elif {*layer_precisions(flags).values()} - {"fp32", *lower}:
        yield "in --layerPrecisions, a type other than fp32 or the model's own precision has no effect."


def settings(flags: argparse.Namespace) -> BuilderSettings:
    pools = {} if flags.workspace is None else {"WORKSPACE": parse_bytes("--workspace", flags.workspace)}
    for pool, size in _pairs("--memPoolSize", flags.memPoolSize, lower=True):
        if pool in _POOLS:
            pools[_POOLS[pool]] = parse_bytes("--memPoolSize", size)
        elif pool not in _DLA_POOLS:
            raise InputError(f"--memPoolSize has no pool '{pool}'. Use workspace or tacticSharedMem.")
    level = flags.hardwareCompatibilityLevel
    if flags.target == ("current" if level == "ampere+" else "portable") and level:
        raise InputError("--target and --hardwareCompatibilityLevel ask for different cards. Give one of them.")
    given = given_profiles(flags)
    return BuilderSettings(
        portable=flags.target == "portable" or level == "ampere+",
        same_capability=level == "samecomputecapability",
        flags=dict(flags.switches) | ({"SPARSE_WEIGHTS": True} if flags.sparsity == "enable" else {}),
        pools=pools,
        tactic_sources=dict(map(_tactic_source, filter(None, flags.tacticSources.split(",")))),
        optimization_level=flags.builderOptimizationLevel,
        max_aux_streams=flags.maxAuxStreams if (flags.maxAuxStreams or 0) >= 0 else None,
        timing_iterations=flags.avgTiming or None,
        verbosity=_VERBOSITIES.get(flags.profilingVerbosity),
        profiles=tuple(given) if len(given) > 1 else (),
    )


def layer_precisions(flags: argparse.Namespace) -> dict[str, str]:
    found = {}
    for name, types in _pairs("--layerPrecisions", flags.layerPrecisions):
        each = types.lower().split("+")  # --layerOutputTypes has one for each output
        if unknown := [kind for kind in each if kind not in _TYPES]:
            raise InputError(f"--layerPrecisions has no type '{unknown[0]}'. Write {name}:fp32.")
        found[name] = "fp32" if "fp32" in each else each[0]
    return found


def io_types(flag: str, text: str) -> list[str | None]:
    """Each entry is `type:layout`, or since TensorRT 11 a layout alone."""
    types = []
    for entry in filter(None, map(str.strip, text.lower().split(","))):
        kind, _, layouts = entry.rpartition(":") if entry not in _TYPES else (entry, "", "chw")
        if kind and kind not in _TYPES:
            raise InputError(f"{flag} has no type '{kind}'. Use one of {', '.join(_TYPES)}.")
        if "chw" not in layouts.split("+"):
            raise InputError(
                f"{flag} cannot be honoured: '{layouts}' is not the plain layout, chw, in which engines are checked. "
                "Use chw. For channels last, put a Transpose into the model."
            )
        types.append(_TYPES.get(kind))
    return types


def _grouped(table: Mapping[str, str], given: Mapping[str, Any]) -> Iterator[tuple[list[str], str]]:
    for names, reason in table.items():
        if found := [flag for flag in given if flag[2:] in names.replace("=", "").split()]:
            yield found, reason


def _pairs(flag: str, texts: Sequence[str], lower: bool = False) -> Iterator[tuple[str, str]]:
    for entry in (entry.strip() for text in texts for entry in text.split(",") if entry.strip()):
        name, _, value = entry.rpartition(":")
        if not name:
            raise InputError(f"cannot read '{entry}' in {flag}. Write name:value, with commas between entries.")
        yield (name.lower() if lower else name).strip("'\""), value.strip()


def _tactic_source(text: str) -> tuple[str, bool]:
    name = text.strip()[1:].upper().replace("CUBLASLT", "CUBLAS_LT")
    if text.strip()[0] not in "+-" or name not in _TACTIC_SOURCES:
        raise InputError(f"cannot read '{text}' in --tacticSources. Put + or - before {', '.join(_TACTIC_SOURCES)}.")
    return name, text.strip()[0] == "+"


def _count(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text):
        raise argparse.ArgumentTypeError(f"'{text}' is not a whole number")
    return int(text)
