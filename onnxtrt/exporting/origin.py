"""Where in the user's model an FX node comes from."""

import functools
import os
import re

import torch

import onnxtrt
from onnxtrt.network import Origin

_FRAME = re.compile(r'^\s*File "(.+)", line (\d+).*(?:\n(?!\s*File ")(.*))?', re.MULTILINE)
_LIBRARIES = (os.path.dirname(torch.__file__) + os.sep, os.path.dirname(onnxtrt.__file__) + os.sep, "<eval_with_key>")


def origin_of(node: torch.fx.Node) -> Origin:
    paths = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values()]
    return Origin(paths[-1] if paths else "", _source(node.meta.get("stack_trace") or ""))


@functools.lru_cache(maxsize=1024)
def _source(stack: str) -> str:
    for path, line, text in reversed(_FRAME.findall(stack)):
        if not path.startswith(_LIBRARIES):
            return f"{os.path.basename(path)}:{line}: {text.strip()}".removesuffix(": ")
    return ""
