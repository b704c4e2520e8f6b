"""PyTorch's operators by name, as saved models and `register_symbolic` give them."""

import re

import torch
from torch._ops import OpOverload, OpOverloadPacket


def full_name(operator: OpOverload) -> str:
    return f"{operator._schema.name}.{operator._overloadname}"


def find_operator(name: str) -> OpOverload | OpOverloadPacket | None:
    """The registered operator `ns::name` or `ns::name.overload`. Imports nothing."""
    match = re.fullmatch(r"([A-Za-z_]\w*)::(\w+)(?:\.(\w+))?", name, re.ASCII)
    if match is None or not torch._C._jit_get_schemas_for_operator(f"{match[1]}::{match[2]}"):
        return None
    packet = getattr(getattr(torch.ops, match[1]), match[2], None)
    if not isinstance(packet, OpOverloadPacket):
        return None
    if match[3] is None:
        return packet
    return getattr(packet, match[3]) if match[3] in packet.overloads() else None
