"""Whole jobs: a model, a stream of calls whose shapes vary, and the range that it is converted for."""

import dataclasses
import random
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import nn

from models import language, vision
from models.weights import seeded

_CALLS = 48


@dataclasses.dataclass(frozen=True)
class Job:
    """The first call is the sample. `shapes` is as `onnxtrt.convert` takes it, in the order of the arguments."""

    model: nn.Module
    calls: Sequence[tuple[torch.Tensor, ...]]
    shapes: Mapping[str, Sequence[tuple[int, ...]]]


class MeanPooled(nn.Module):
    """One vector for each text: the mean over its real tokens."""

    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        tokens = self.encoder(ids, mask)
        real = mask.unsqueeze(-1).to(tokens.dtype)
        return (tokens * real).sum(1) / real.sum(1)


class MaxOfNeighbours(nn.Module):
    """Three rounds in which each node is encoded, and joined with the largest values that its edges bring."""

    def __init__(self, features: int = 8, width: int = 64) -> None:
        super().__init__()
        self.encoders = nn.ModuleList(
            nn.Sequential(nn.Linear(size, width), nn.LayerNorm(width), nn.ReLU(), nn.Linear(width, width))
            for size in (features, 2 * width, 2 * width)
        )

    def forward(self, x: torch.Tensor, edges: torch.Tensor) -> torch.Tensor:
        for encoder in self.encoders:
            own = encoder(x)
            messages = own[edges[0]]
            receivers = edges[1].unsqueeze(1).expand(-1, own.shape[1])
            largest = torch.zeros_like(own).scatter_reduce(0, receivers, messages, "amax", include_self=False)
            x = torch.cat([own, largest], dim=1)
        return x


@seeded()
def any_batch() -> Job:
    """ResNet-50 on batches of 1 to 16 images."""
    rng, (model, (images,)) = random.Random(0), vision.resnet50(16)
    counts = [8] + [rng.randint(1, 16) for _ in range(_CALLS - 1)]
    calls = [(images[torch.randperm(16)[:count]],) for count in counts]
    return Job(model, calls, {"x": [(count, 3, 224, 224) for count in (1, 8, 16)]})


@seeded()
def embeddings() -> Job:
    """BERT-base on batches of 1 to 16 texts of 8 to 256 tokens, each batch padded to its longest text."""
    rng = random.Random(0)

    def texts(count: int) -> tuple[torch.Tensor, torch.Tensor]:
        lengths = [min(8 + int(rng.expovariate(1 / 50)), 256) for _ in range(count)]
        mask = nn.utils.rnn.pad_sequence([torch.ones(length, dtype=torch.long) for length in lengths], batch_first=True)
        return mask * torch.randint_like(mask, 1000, 30000), mask

    calls = [texts(8)] + [texts(rng.randint(1, 16)) for _ in range(_CALLS - 1)]
    shapes = dict.fromkeys(("ids", "mask"), ((1, 8), (8, 128), (16, 256)))
    return Job(MeanPooled(language.bert_base(1, 8)[0]).eval(), calls, shapes)


@seeded()
def graph_network() -> Job:
    """Graphs of 2,000 to 8,000 nodes, with ten times as many edges."""
    counts, limits = (5000, 2000, 8000, 3100, 6400, 4200, 7300, 2700), (2000, 5000, 8000)
    calls = [(torch.randn(nodes, 8), torch.randint(nodes, (2, 10 * nodes))) for nodes in counts]
    shapes = {"x": [(nodes, 8) for nodes in limits], "edges": [(2, 10 * nodes) for nodes in limits]}
    return Job(MaxOfNeighbours().eval(), calls, shapes)


@seeded()
def small_model() -> Job:
    """Three small layers on one shape, so that a call's time is mostly the host's."""
    model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 16))
    return Job(model.eval(), [(torch.randn(8, 64),) for _ in range(_CALLS)], {})


JOBS: dict[str, Callable[[], Job]] = {job.__name__: job for job in (any_batch, embeddings, graph_network, small_model)}
