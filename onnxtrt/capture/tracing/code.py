"""Questions about the Python code of a model, answered from its bytecode and its source."""

from __future__ import annotations

import ast
import dis
import functools
import itertools
import linecache
import os
import re
import sys
import sysconfig
import types
from collections.abc import Iterator

from onnxtrt.fx.origin import OURS

_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_NOT_OWN = (OURS, _STANDARD_LIBRARY, "<frozen")
_IDENTITY = {"id", "set", "frozenset", "data_ptr", "is_set_to", "is_", "is_not"}
_REPORTING = re.compile(
    r"(^|_)(p?print|log|debug|info|warn|warning|error|exception|critical|assert|check|write|echo)(_|$)"
    r"|^(range_push|record_function|set_description)$"
)
# What the values in a tensor cannot make an operator raise.
_UNRELATED_ERRORS = re.compile(r"(Import|ModuleNotFound|Attribute|Key|Type|Name|OS|Memory|NotImplemented)Error$")


def is_own_file(file: str) -> bool:
    """Whether it is the user's own, and not part of Python or of an installed package."""
    return not file.startswith(_NOT_OWN) and not _is_installed(file)


def is_standard_library(file: str) -> bool:
    return file.startswith(_STANDARD_LIBRARY) and not _is_installed(file)


def _is_installed(file: str) -> bool:
    return "site-packages" in file or "dist-packages" in file


@functools.lru_cache(maxsize=4096)
def is_own_module(name: str) -> bool:
    if name.partition(".")[0] in sys.stdlib_module_names:
        return False
    module = sys.modules.get(name)
    file = getattr(module, "__file__", None)
    return is_own_file(file) if file else module is None or name == "__main__"


@functools.lru_cache(maxsize=4096)
def names_used(code: types.CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The globals that the code uses, and the attributes."""
    steps = list(_instructions(code))
    return (
        frozenset(step.argval for step in steps if step.opname.endswith("_GLOBAL")),
        frozenset(step.argval for step in steps if step.opname.endswith(("_ATTR", "_METHOD"))),
    )


@functools.lru_cache(maxsize=4096)
def tests_identity(code: types.CodeType) -> bool:
    """Whether it may ask if two values, neither of them a constant such as None, are one object."""
    return any(
        (step.opname == "IS_OP" and before.opname != "LOAD_CONST")
        or step.opname in ("BUILD_SET", "SET_ADD")
        or (step.opcode in dis.hasname and step.argval in _IDENTITY)
        for before, step in itertools.pairwise(_instructions(code))
    )


@functools.lru_cache(maxsize=4096)
def tests_for_true(code: types.CodeType) -> bool:
    """Whether it has `is True` or `is False`, which a symbolic truth value never is."""
    return any(
        step.opname == "IS_OP" and before.opname == "LOAD_CONST" and isinstance(before.argval, bool)
        for before, step in itertools.pairwise(_instructions(code))
    )


def chooses_its_result(code: types.CodeType) -> bool:
    """Whether it has a branch and can return something other than None."""
    steps = list(dis.get_instructions(code))
    returns = any(
        step.opname == "RETURN_VALUE"
        and (step.is_jump_target or (before.opname, before.argval) != ("LOAD_CONST", None))
        for before, step in itertools.pairwise(steps)
    )
    return returns and any("_IF_" in step.opname for step in steps)


def only_reports(frame: types.FrameType) -> bool:
    """Whether the text that the frame is making goes only into a log, a warning or the message of an error."""
    around = _around(frame)
    statement = next((node for node in reversed(around) if isinstance(node, ast.stmt)), None)
    if _is_message(around):
        return True
    if not isinstance(statement, ast.Assign) or not isinstance(target := statement.targets[0], ast.Name):
        return False
    function = next((node for node in reversed(around) if isinstance(node, ast.FunctionDef)), None)
    if function is None or len(statement.targets) > 1 or target.id not in frame.f_code.co_varnames:
        return False
    names = (node for node in ast.walk(function) if isinstance(node, ast.Name) and node.id == target.id)
    uses = (node for node in names if isinstance(node.ctx, ast.Load))
    return all(_is_message(_enclosing(function, node.lineno, node.col_offset)) for node in uses)


def catches_errors(frame: types.FrameType) -> bool:
    """Whether the frame is in a `try` block that carries on after an operator has rejected its values."""
    return any(
        isinstance(node, ast.Try) and inner in node.body and any(map(_carries_on, node.handlers))
        for node, inner in itertools.pairwise(_around(frame))
    )


def may_catch(frame: types.FrameType) -> bool:
    """Whether the frame may carry on after any error at all. Without its source, any handler counts."""
    if not frame.f_code.co_exceptiontable:
        return False
    around = _around(frame)
    return len(around) == 1 or any(
        any(not isinstance(handler.body[-1], ast.Raise) for handler in node.handlers) and inner in node.body
        if isinstance(node, ast.Try)
        else isinstance(node, ast.With) and any("suppress" in ast.unparse(item) for item in node.items)
        for node, inner in itertools.pairwise(around)
    )


def _carries_on(handler: ast.ExceptHandler) -> bool:
    kinds = handler.type.elts if isinstance(handler.type, ast.Tuple) else [handler.type]
    is_unrelated = all(kind and _UNRELATED_ERRORS.search(ast.unparse(kind)) for kind in kinds)
    return not is_unrelated and not isinstance(handler.body[-1], ast.Raise)


def _is_message(around: list[ast.AST]) -> bool:
    for node, inner in itertools.pairwise(around):
        if isinstance(node, ast.Raise) or (isinstance(node, ast.Assert) and inner is node.msg):
            return True
        # A call whose result is used may be `torch.log`.
        is_call = isinstance(node, ast.Expr | ast.withitem | ast.Lambda) and isinstance(inner, ast.Call)
        if is_call and _REPORTING.search(ast.unparse(inner.func).rpartition(".")[2]):  # type: ignore[attr-defined]
            return True
    return False


def _around(frame: types.FrameType) -> list[ast.AST]:
    """The nodes of the source around what the frame is running, outermost first, as far out as its own function."""
    code = frame.f_code
    line, _, column, _ = next(itertools.islice(code.co_positions(), frame.f_lasti // 2, None))
    tree = _parse("".join(linecache.getlines(code.co_filename, frame.f_globals)))
    found = _enclosing(tree, line or frame.f_lineno, column or 0)
    return found[max((place for place, node in enumerate(found) if isinstance(node, ast.FunctionDef)), default=0) :]


def _enclosing(node: ast.AST, line: int, column: int) -> list[ast.AST]:
    for child in ast.iter_child_nodes(node):
        span = child.context_expr if isinstance(child, ast.withitem) else child
        if isinstance(span, ast.expr | ast.stmt | ast.keyword | ast.ExceptHandler) and (
            (span.lineno, span.col_offset) <= (line, column) < (span.end_lineno or 0, span.end_col_offset or 0)
        ):
            return [node, *_enclosing(child, line, column)]
    return [node]


@functools.lru_cache(maxsize=32)
def _parse(source: str) -> ast.AST:
    try:
        return ast.parse(source)
    except SyntaxError:  # a notebook's cell, or a file that has been edited since
        return ast.parse("")


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    """Its own, and then those of the functions that it defines."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)
