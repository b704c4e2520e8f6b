"""An ExportedProgram as an ordinary module that keeps its nodes' origins when it is traced again."""

from __future__ import annotations

import inspect
from typing import Any

import torch

from onnxtrt.capture.source import made_from
from onnxtrt.fx.modules import flat_arguments, positional_count


class ExportedModule(torch.nn.Module):
    """Shares its tensors with the program."""

    def __init__(self, program: torch.export.ExportedProgram) -> None:
        super().__init__()
        self.program: Any = program.module()
        self.call_signature = inspect.signature(self.program.forward)
        for module in self.modules():
            module.training = False  # the mode is fixed in the graph

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        values = list(self.call_signature.bind(*args, **kwargs).arguments.items())
        count = positional_count(self.program)
        args, kwargs = tuple(value for _, value in values[:count]), dict(values[count:])
        if not torch.compiler.is_exporting():
            return self.program(*args, **kwargs)
        flat = _WithOrigins(self.program).run(*flat_arguments(self.program, args, kwargs), enable_io_processing=False)
        return self.program.graph.process_outputs(flat)


class _WithOrigins(torch.fx.Interpreter):
    def run_node(self, node: torch.fx.Node) -> Any:
        with made_from(node.meta.get("stack_trace") or "", node.meta.get("nn_module_stack")):
            return super().run_node(node)
