"""The flags that both commands have."""

from __future__ import annotations

import argparse
import difflib
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import onnxtrt
from onnxtrt.cli.pasting import as_typed
from onnxtrt.cli.values import parse_shapes, shape_ranges
from onnxtrt.core.signature import ShapeRange
from onnxtrt.errors import InputError

_STATUS = "exit status: 0 good, 1 inaccurate, 2 bad input or usage, 3 cannot be built"
_SHAPE_FLAGS = {
    ("--min-shapes", "--minShapes"): "the smallest shapes, as x:1x3x224x224,mask:1x8 (default: the opt shapes)",
    ("--opt-shapes", "--optShapes"): "the shapes to tune for (default: the max shapes, else the min shapes)",
    ("--max-shapes", "--maxShapes"): "the largest shapes (default: the opt shapes)",
    ("--shapes",): "one fixed shape for each input that has no range",
}


class Parser(argparse.ArgumentParser):
    """Its errors are InputErrors. The models that a command names are in `models`."""

    def __init__(
        self, prog: str, operands: str, description: str, operand_help: str, has_reference: bool = False
    ) -> None:
        self._has_reference = has_reference
        usage = f"%(prog)s {operands} [options]"
        super().__init__(prog, usage, description, _STATUS, allow_abbrev=False)
        self.add_argument("models", nargs="*", type=path, metavar=operands, help=operand_help)
        self.add_argument("--version", action="version", version=f"onnxtrt {onnxtrt.__version__}")

    def add_shared_flags(self) -> None:
        add = self.add_argument_group("dynamic shapes").add_argument
        for spellings, text in _SHAPE_FLAGS.items():
            add(*spellings, action="append", default=[], metavar="S", help=text)
        add = self.add_argument_group("checks").add_argument
        data = "data to check on: .npz, .npy, Polygraphy's JSON, or a folder of them (default: made up)"
        add("--inputs", action="append", default=[], type=path, metavar="DATA", help=data)
        limit = "the largest error as a fraction of an output's scale: one number, or output:number,..."
        add("--tolerance", action="append", default=[], metavar="T", help=limit)
        add("--report", type=path, metavar="FILE", help="write the report as .html or .json, also on failure")
        add("--reproducer", type=path, metavar="DIR", help="save a small model and data that show a wrong result")
        imports = "first import a module, a .py file or a library of PyTorch operators"
        add("--import", action="append", default=[], dest="imports", metavar="MODULE", help=imports)
        add("-v", "--verbose", action="store_true", help="show what the libraries print")

    def read(self, argv: Sequence[str] | None) -> argparse.Namespace:
        known = self._option_string_actions
        flags, unknown = self.parse_known_intermixed_args(as_typed(sys.argv[1:] if argv is None else argv, known))
        for word in unknown:
            near = difflib.get_close_matches(flag := word.partition("=")[0], known, 1)
            self.error(f"there is no flag {flag}" + (f"; the nearest is {near[0]}" if near else ""))
        if flags.inputs:  # `--inputs *.npz` leaves all but the first among the operands
            operands = flags.models
            models = [place for place, item in enumerate(operands) if not _may_be_data(item)]
            if self._has_reference and len(models) == 1 and models[0]:  # saved outputs stand before the candidate
                models.insert(0, models[0] - 1)
            flags.inputs += [item for place, item in enumerate(operands) if place not in models]
            flags.models = [operands[place] for place in models]
        return flags

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See {self.prog} --help.")


def _may_be_data(item: Path) -> bool:
    return item.suffix.lower() in (".npz", ".npy", ".json") or item.is_dir()


def path(text: str) -> Path:
    """The shell leaves `~` alone after `=`."""
    if not text:
        raise argparse.ArgumentTypeError("the path is empty")
    return Path(os.path.expanduser(text))


def ranges(flags: argparse.Namespace) -> dict[str, ShapeRange] | None:
    given = (parse_shapes(flag, getattr(flags, flag[2:].replace("-", "_"))) for flag, *_ in _SHAPE_FLAGS)
    return shape_ranges(*given) or None
