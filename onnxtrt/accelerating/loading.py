"""`onnxtrt.load(path, into=subject)`."""

from __future__ import annotations

from typing import Any

import torch

from onnxtrt.accelerating.built import Built
from onnxtrt.accelerating.handle import stand_in_for
from onnxtrt.accelerating.standin import checked_copy_of, modules_of, state_of
from onnxtrt.accelerating.wiring import ConvertedModule
from onnxtrt.capture.fingerprint import check_same
from onnxtrt.errors import InputError
from onnxtrt.generation.sizes import Sizes, part_names
from onnxtrt.pipeline.attaching import attach, completed
from onnxtrt.pipeline.rebuilding import rebuild
from onnxtrt.runtime.archive import SavedModel
from onnxtrt.runtime.restoring import open_runner, with_current_engines


def load_into(contents: SavedModel, into: Any) -> Any:
    if contents.source is None:
        raise InputError("this file was made from ONNX, or by the first release. It needs no source: leave `into` out.")
    if "job" not in contents.source:
        return attach(contents, into)
    with torch.inference_mode(False):
        subject, saved = checked_copy_of(into), contents.source["job"]
        check_same(contents.source, modules := modules_of(subject), state_of(subject))
        for name, module in modules.items():
            module.training = name in saved["training"]
        sizes = {name: Sizes.from_dict(each) for name, each in saved["decoders"].items()}
        switches = {name: ConvertedModule(**each) for name, each in saved["switches"].items()}
        contents = completed(contents, Built.part_modules(subject, switches, sizes))
        contents, target = with_current_engines(contents, rebuild)
        steps = {part_names(name, each)[0] for name, each in sizes.items()}
        runners = {part.name: open_runner(part, target) for part in contents.parts if part.name not in steps}
        return stand_in_for(Built(subject, contents, runners, switches, sizes, target))
