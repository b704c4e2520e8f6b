"""Suggesting shape flags for a model that came without ranges: guessed from what each axis is for, and then tried."""

from __future__ import annotations

import itertools
import re
import shlex
from collections.abc import Mapping

import numpy as np

from onnxtrt import samples
from onnxtrt.core.deadline import Deadline
from onnxtrt.core.dtypes import is_float
from onnxtrt.core.network import Network
from onnxtrt.core.signature import Shape, ShapeRange, TensorSpec, evaluate
from onnxtrt.errors import ConversionError, InputError
from onnxtrt.onnx_source.interface import MissingRanges, Shapes, Span, input_types, signature_of
from onnxtrt.onnx_source.trials import Forward

_SECONDS, _MOST_POINTS = 30, 200  # for finding one set of shapes that runs
# For each role of an axis, the least, usual and greatest sizes to try, the likeliest first.
_SIZES: dict[str, tuple[Span, Span, Span]] = {
    "batch": ((), (1,), ()),
    "channels": ((), (3, 1, 4), ()),
    "side": ((64, 128), (224, 256, 512, 640, 384, 518, 299, 32, 28), (1024, 640, 512, 448)),
    "latent": ((16, 32), (64, 32, 128), (128, 96)),
    "volume": ((16, 32), (32, 64, 16), (128, 64)),
    "audio": ((4000,), (16000,), (160000, 32000)),
    "length": ((1, 4, 16, 32), (128, 32, 8, 1, 77), (512, 256, 128, 77, 64)),
    "source": ((1, 16), (128, 32, 1500), (512, 128)),
    "past": ((0, 1), (128, 16), (512, 384, 256, 128, 32)),
}
_BATCHES = 4, 8  # the usual and the greatest
_FEW_INPUTS = 4
_WIDEST = {"side": 3}  # times the usual size
_BY_SYMBOL = {
    "batch": r"batch|^(n|b|bs)$",
    "total": r"total|\w *[-+*/] *\w",
    "source": r"encoder",
    "past": r"past|cache",
    "channels": r"channel",
    "side": r"height|width",
}


def advice(network: Network, shapes: Shapes, missing: MissingRanges, run: Forward) -> str:
    """The way out of `missing`, with flags only if the model has run at the ends of their ranges."""
    if (ranges := _Search(network, missing, run).ranges()) is not None:
        added = _fewest(network, shapes, ranges)
        flags = (f"--{end}-shapes {_spell(added, index)}" for index, end in enumerate(("min", "opt", "max")))
        return f"Add flags such as {' '.join(flags)}, or data with --inputs (in Python: `shapes` or a sample)."
    return (
        "No shapes were found at which the model runs. Give its real ones with --min-shapes, --opt-shapes and "
        "--max-shapes, each as name:1x3x224x224, or data with --inputs (in Python: `shapes` or a sample)."
    )


class _Search:
    """All axes of one role have the same size. A `total` axis follows from the others, as a decoder's mask does."""

    def __init__(self, network: Network, missing: MissingRanges, run: Forward) -> None:
        self._run, self._dtypes, self._known = run, input_types(network), missing.spans
        self._dims: dict[str, list[int | str | None]] = {
            name: [None] if dims is None else list(dims) for name, dims in missing.declared.items()
        }
        self._roles = {
            (name, axis): _role(name, self._dtypes[name], dims, axis)
            for name, dims in self._dims.items()
            for axis, size in enumerate(dims)
            if not isinstance(size, int)
        }
        if "past" in self._roles.values():
            masks = (name for name in self._dims if "mask" in name.lower() and "encoder" not in name.lower())
            places = ((name, len(self._dims[name]) - 1) for name in masks)
            self._roles |= {place: "total" for place in places if self._roles.get(place, "batch") != "batch"}
        self._given = {role: span for place, role in self._roles.items() if (span := self._known.get(place))}
        self._free = [role for role in _SIZES if role in self._roles.values() and role not in self._given]
        self._weight_sizes = list(dict.fromkeys(size for x in network.model.graph.initializer for size in x.dims))
        self._by_formula = False  # whether a total is what its name says, such as "past + 1", or past plus length

    def ranges(self) -> dict[str, ShapeRange] | None:
        """Each end is widened one role at a time. The batch is tried on small shapes, since large ones are slow."""
        if (usual := self._first_that_runs()) is None:
            return None
        low, high = dict(usual), dict(usual)
        for role in reversed([role for role in self._free if role != "batch"]):
            least, _, most = _SIZES[role]
            smaller = (size for size in least if size < usual[role])
            low[role] = next((size for size in smaller if self._runs(low | {role: size}, 0)), usual[role])
            larger = (size for size in most if usual[role] < size <= usual[role] * _WIDEST.get(role, size))
            high[role] = next((size for size in larger if self._runs(high | {role: size}, 2)), usual[role])
        if "batch" in self._free and all(self._runs(low | {"batch": size}, 0) for size in _BATCHES):
            usual["batch"], high["batch"] = _BATCHES
        ends = [self._shapes(sizes, end) for end, sizes in enumerate((low, usual, high))]
        return {name: (ends[0][name], ends[1][name], ends[2][name]) for name in self._dims}

    def _first_that_runs(self) -> dict[str, int] | None:
        """An axis that the file calls dynamic may have to match a weight, so their sizes come last."""
        choices = [[*_SIZES[role][1], *(self._weight_sizes if role == "length" else ())] for role in self._free]
        places = sorted(itertools.product(*(range(len(sizes[:24])) for sizes in choices)), key=sum)
        deadline = Deadline(_SECONDS)
        for chosen in places[:_MOST_POINTS]:
            sizes = {role: each[place] for role, each, place in zip(self._free, choices, chosen, strict=True)}
            for by_formula in (False, True) if "total" in self._roles.values() else (False,):
                self._by_formula = by_formula
                if self._runs(sizes, 1):
                    return sizes
            if deadline.has_passed:
                break
        return None

    def _runs(self, sizes: Mapping[str, int], end: int) -> bool:
        specs = [TensorSpec.fixed(name, self._dtypes[name].name, x) for name, x in self._shapes(sizes, end).items()]
        for careful in (False, True):
            try:
                self._run({spec.name: samples.invent(spec, 0, careful) for spec in specs})
            except (ConversionError, MemoryError):
                continue
            return True
        return False

    def _shapes(self, free: Mapping[str, int], end: int) -> dict[str, Shape]:
        """With what the user gave at its least, usual or greatest."""
        sizes = {role: span[end] for role, span in self._given.items()} | dict(free)
        symbols = {str(self._dims[name][axis]): sizes.get(role, 0) for (name, axis), role in self._roles.items()}

        def size_of(name: str, axis: int) -> int:
            declared, role = self._dims[name][axis], self._roles.get((name, axis))
            if role is None:
                return int(declared or 0)
            if role != "total":
                return self._known[name, axis][end] if (name, axis) in self._known else sizes[role]
            if not self._by_formula:
                return sizes.get("past", 0) + sizes.get("length", 1)
            try:
                return int(evaluate(str(declared), symbols)) or 1
            except (ArithmeticError, SyntaxError, ValueError):
                return sizes.get("length", 1)

        return {name: tuple(size_of(name, axis) for axis in range(len(dims))) for name, dims in self._dims.items()}


def _role(name: str, dtype: np.dtype, dims: list[int | str | None], axis: int) -> str:
    symbol, name, rank = str(dims[axis] or "").lower(), name.lower(), len(dims)
    is_picture = not isinstance(dims[min(1, rank - 1)], int) or any(size in (1, 3) for size in dims[1:])
    side = "volume" if rank > 4 else "side" if is_picture or dtype == np.uint8 else "latent"
    if role := next((role for role, pattern in _BY_SYMBOL.items() if re.search(pattern, symbol)), None):
        return side if role == "side" else role
    if axis == 0 and rank > 1 and not re.search("seq|len|time", symbol):
        return "batch"
    if "encoder" in name:
        return "source"
    if re.search("past|cache", name):
        return "past"
    if rank >= 4 and (is_float(dtype) or dtype == np.uint8) and not re.search("seq|len", symbol):
        is_channels_last = dims[-1] in (1, 3, 4)
        return "channels" if axis == 1 and not is_channels_last else side
    is_audio = is_float(dtype) and axis == rank - 1 and re.search("audio|wav|input_values|samples", name + symbol)
    return "audio" if is_audio else "length"


def _fewest(network: Network, given: Shapes, ranges: Mapping[str, ShapeRange]) -> dict[str, ShapeRange]:
    """Without the inputs whose ranges follow from the names of their dimensions, such as most of a decoder's past."""
    every = {name: ends for name, ends in ranges.items() if name not in given}
    kept: dict[str, ShapeRange] = {}
    while len(every) > _FEW_INPUTS:
        try:
            specs = signature_of(network, {**given, **kept}, []).inputs
            wrong = [spec.name for spec in specs if every.get(spec.name) not in (None, (spec.low, spec.opt, spec.high))]
        except MissingRanges as missing:
            wrong = list(missing.names)
        except InputError:
            return every
        if not wrong:
            return kept
        kept[wrong[0]] = every[wrong[0]]
    return every


def _spell(ranges: Mapping[str, ShapeRange], end: int) -> str:
    entries = ((f"'{name}'" if "," in name else name, "x".join(map(str, ends[end]))) for name, ends in ranges.items())
    return shlex.quote(",".join(f"{name}:{sizes}" for name, sizes in entries))
