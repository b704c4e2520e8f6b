"""Where in the user's model an FX node comes from."""

import functools
import os
import re

import numpy as np
import sympy
import torch

import onnxtrt
from onnxtrt.core.network import Origin

_FRAME = re.compile(r'^\s*File "(.+)", line (\d+).*(?:\n(?!\s*File ")(.*))?', re.MULTILINE)
# The tracer gives the nodes that it adds itself, such as those that read sizes, a made-up file and module.
_TRACER_FILE, _TRACER_MODULE = "torch/fx/passes/runtime_assert.py", "_empty_nn_module_stack_from_metadata_hook"
OURS, _TORCH, *_OTHERS = (os.path.dirname(item.__file__ or "") + os.sep for item in (onnxtrt, torch, sympy, np))
LIBRARIES = (_TORCH, *_OTHERS, "<")


def origin_of(node: torch.fx.Node) -> Origin:
    paths = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values() if path != _TRACER_MODULE]
    return Origin(paths[-1] if paths else "", _source(node.meta.get("stack_trace") or ""))


def frames_of(stack: str) -> list[tuple[str, int, str]]:
    """The file, line and code of each frame in a node's stack trace, innermost first."""
    return [(path, int(line), text) for path, line, text in reversed(_FRAME.findall(stack)) if path != _TRACER_FILE]


@functools.lru_cache(maxsize=1024)
def _source(stack: str) -> str:
    for path, line, text in frames_of(stack):
        if not path.startswith((OURS, _TORCH, "<eval_with_key>")):
            return f"{os.path.basename(path)}:{line}: {text.strip()}".removesuffix(": ")
    return ""
