"""searchsorted and bucketize: counting for short sequences, and bisection for the others."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from onnxtrt.symbolic.cumulative import rounds_for
from onnxtrt.symbolic.registry import Site, decomposition
from onnxtrt.symbolic.toolkit import known

_SHORT = 32


@decomposition("searchsorted")
def searchsorted(sequence: Tensor, values: Any, *, right: bool, side: str | None, sorter: Any, site: Site) -> Tensor:
    dtype = torch.result_type(sequence, values)
    values = values.to(dtype) if isinstance(values, Tensor) else torch.scalar_tensor(values, dtype=dtype)
    sequence = (sequence if sorter is None else sequence.gather(-1, sorter)).to(dtype)
    queries = values.reshape(-1) if sequence.ndim == 1 else values
    beyond = torch.gt if right or side == "right" else torch.ge  # negated below, which sends NaN to the end
    length = sequence.shape[-1]
    if known(length <= _SHORT):
        found = (~beyond(sequence.unsqueeze(-2), queries.unsqueeze(-1))).sum(-1)
    else:
        found = torch.zeros_like(queries, dtype=torch.int64)
        sequence = F.pad(sequence, (1, 0))  # so that element n - 1 is at n, and there is always one to read
        for power in reversed(range(rounds_for(length + 1))):
            further = found + 2**power
            passed = ~beyond(sequence.gather(-1, further.clamp(max=length)), queries)
            found = torch.where(passed & (further <= length), further, found)
    return found.reshape(values.shape).to(site.result.dtype)


@decomposition("bucketize")
def bucketize(values: Any, edges: Tensor, *, right: bool, site: Site) -> Tensor:
    return searchsorted(edges, values, right=right, side=None, sorter=None, site=site)
