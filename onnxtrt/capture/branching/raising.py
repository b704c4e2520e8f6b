"""Telling from a function's bytecode that one side of a branch does nothing but raise an error."""

from __future__ import annotations

import dis
import functools
import traceback
import types

from onnxtrt.capture.source import is_users

_LEAVING = ("RETURN", "YIELD", "JUMP_BACKWARD", "POP_JUMP_BACKWARD", "RERAISE")


@functools.lru_cache(maxsize=1024)
def only_way_on(code: types.CodeType, offset: int) -> bool | None:
    """For the test at `offset`, the answer after which the function goes on, if it is sure to raise after the other."""
    steps = list(dis.get_instructions(code))
    places = {step.offset: place for place, step in enumerate(steps)}
    place = places.get(offset, len(steps) - 1)
    while steps[place].opname in ("TO_BOOL", "EXTENDED_ARG"):
        place += 1
    jump = steps[place]
    if not (jump.opname.startswith("POP_JUMP") and jump.opname.endswith(("_TRUE", "_FALSE"))):
        return None

    def raises(start: int) -> bool:
        waiting, seen = [start], set()
        while waiting:
            if (at := waiting.pop()) in seen or steps[at].opname == "RAISE_VARARGS":
                continue
            seen.add(at)
            if steps[at].opname.startswith(_LEAVING):
                return False
            waiting += [places[steps[at].argval]] if steps[at].opcode in dis.hasjrel else []
            waiting += [at + 1] if steps[at].opname != "JUMP_FORWARD" else []
        return True

    jumps_on = jump.opname.endswith("_TRUE")
    if raises(place + 1):
        return jumps_on
    return not jumps_on if raises(places[jump.argval]) else None


def is_raised_under(error: BaseException, frame: types.FrameType) -> bool:
    """Whether the model's own code raised it, and not an operator, before the function in `frame` returned."""
    frames = [item for item, _ in traceback.walk_tb(error.__traceback__)]
    code = frames[-1].f_code
    is_own = is_users(code.co_filename) and dis.opname[code.co_code[frames[-1].f_lasti]] == "RAISE_VARARGS"
    return is_own and frame in frames
