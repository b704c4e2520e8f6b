"""Reading the values of flags: shapes, sizes and tolerances."""

import math
import re
from collections.abc import Sequence

from onnxtrt.core.signature import Shape, ShapeRange
from onnxtrt.errors import InputError

_SIZE = r"[0-9]{1,18}"
_ENTRY = re.compile(
    rf"""(?: '(?P<single>[^']+)' | "(?P<double>[^"]+)" | (?P<bare>[^,'"\s][^,]*?) ) : \s*
    (?P<shape> (?:{_SIZE} (?:[x*\u00d7]{_SIZE})*) | \[\s*(?:{_SIZE} (?:\s*,\s*{_SIZE})*)?\s*\] | scalar | )
    \s* (?: ,\s* | \Z )""",
    re.VERBOSE | re.IGNORECASE,
)
_BYTES = re.compile(r"([0-9]{1,18}(?:\.[0-9]*)?) ?(?:([kmgt])(?:i?b)?|(b))?", re.IGNORECASE)


def parse_shapes(flag: str, texts: Sequence[str]) -> dict[str, Shape]:
    """Each text is like `x:1x3x224x224,mask:1x8`. A name ends at its last colon, and needs quotes if it has a comma."""
    shapes: dict[str, Shape] = {}
    for text in map(str.strip, texts):
        position = 0
        while position < len(text) or not position:
            entry = _ENTRY.match(text, position)
            if entry is None:
                raise InputError(
                    f"cannot read '{text[position:]}' in {flag}. Write name:sizes with every size a whole number, "
                    "such as x:1x3x224x224,mask:1x8."
                )
            name = entry["single"] or entry["double"] or entry["bare"]
            if name in shapes:
                raise InputError(f"{flag} gives '{name}' twice. Give each input once.")
            shapes[name] = tuple(map(int, re.findall(_SIZE, entry["shape"])))
            position = entry.end()
    return shapes


def shape_ranges(
    low: dict[str, Shape], opt: dict[str, Shape], high: dict[str, Shape], fixed: dict[str, Shape]
) -> dict[str, ShapeRange]:
    """As in trtexec: a missing opt is the max, else the min; a missing min or max is the opt; and `fixed` counts
    only for an input that has none of the three."""
    usual = fixed | low | high | opt
    return {name: (low.get(name, shape), shape, high.get(name, shape)) for name, shape in usual.items()}


def parse_bytes(flag: str, text: str) -> int:
    """Units are powers of 1024. A bare number is in MiB, as in trtexec."""
    found = _BYTES.fullmatch(text.strip())
    count = int(float(found[1]) * 1024 ** "bkmgt".index((found[2] or found[3] or "m").lower())) if found else 0
    if not 0 < count < 2**63:
        raise InputError(f"cannot read '{text}' in {flag}. Give a size such as 512M or 4G.")
    return count


def parse_tolerance(texts: Sequence[str]) -> float | dict[str, float] | None:
    """One number, or `output:number` for each of several outputs."""
    limits = {}
    for entry in (entry.strip() for text in texts for entry in text.split(",")):
        name, _, number = entry.rpartition("=" if "=" in entry else ":")
        try:
            limits[name] = float(number)
        except ValueError:
            limits[name] = math.nan
        if not 0 <= limits[name] < math.inf:
            raise InputError(f"cannot read '{entry}' in --tolerance. Give a number such as 0.01, or output:0.01.")
    if "" in limits and len(limits) > 1:
        raise InputError("--tolerance mixes a plain number with named outputs. Give one number, or name each output.")
    return limits.get("", limits or None)
