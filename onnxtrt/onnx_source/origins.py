"""Recovering each node's module and source line from what exporters leave in a file."""

import re
from pathlib import PureWindowsPath

import onnx

from onnxtrt.core.network import Origin, model_nodes

_PYTHON_FRAME = re.compile(r'File "(?P<file>[^"\n]+)", line (?P<line>\d+)[^\n]*(?:\n +(?!File ")(?P<text>\S[^\n]*))?')
_SCRIPT_FRAME = re.compile(r"^(?P<file>[^\n]+\.py)\((?P<line>\d+)\): ", re.MULTILINE)
_INSIDE_TORCH = re.compile(r"(^|[/\\])torch[/\\]|^<eval_with_key>")


def stamp_origins(model: onnx.ModelProto) -> None:
    for node in model_nodes(model):
        if Origin.of(node) == Origin():
            metadata = {entry.key: _text(entry.value) for entry in node.metadata_props}
            scopes = metadata.get("pkg.torch.onnx.name_scopes")
            module = _module_from_scopes(scopes) if scopes else _module_from_name(_text(node.name))
            origin = Origin(module, _source(metadata.get("pkg.torch.onnx.stack_trace") or _text(node.doc_string)))
            if origin != Origin():
                origin.stamp(node)


def _text(value: str | bytes) -> str:
    return value if isinstance(value, str) else value.decode(errors="replace")


def _module_from_scopes(scopes: str) -> str:
    """`['', 'layer1', 'layer1.0', 'conv2d']` lists the modules from the outside in, and then the call."""
    names = re.findall(r"'([^']*)'", scopes)
    return names[-2] if len(names) > 1 else ""


def _module_from_name(name: str) -> str:
    """`/layer1/layer1.0/conv/Conv` is in `layer1.0.conv`: a numbered child repeats its parent's name."""
    parts: list[str] = []
    for part in filter(None, name.split("/")[:-1]):
        if parts and part.startswith(f"{parts[-1]}."):
            parts.pop()
        parts.append(part)
    return ".".join(parts)


def _source(trace: str) -> str:
    """The innermost frame outside PyTorch. Python lists frames from the outside in, TorchScript from the inside."""
    frames = list(_PYTHON_FRAME.finditer(trace))[::-1] or list(_SCRIPT_FRAME.finditer(trace))
    frame = next((frame for frame in frames if not _INSIDE_TORCH.search(frame["file"])), None)
    if frame is None:
        return ""
    place, text = f"{PureWindowsPath(frame['file']).name}:{frame['line']}", frame.groupdict().get("text")
    return f"{place}: {text.strip()}" if text else place
