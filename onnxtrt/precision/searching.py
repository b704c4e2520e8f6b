"""Finding more nodes to keep in fp32 when the first choice misses the tolerance."""

import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from onnxtrt.core.deadline import NEVER, Deadline
from onnxtrt.core.network import Feed, Network
from onnxtrt.core.program import Call
from onnxtrt.errors import ConversionError
from onnxtrt.ir.graph import walk
from onnxtrt.ir.serde import to_graph, to_network
from onnxtrt.precision import kinds
from onnxtrt.precision.assignment import Assignment
from onnxtrt.precision.kinds import FLOAT
from onnxtrt.precision.lowering import lower, prepared, simulate
from onnxtrt.precision.retype import retype
from onnxtrt.reference.fast import open_fast_reference

REASON = "the search kept it, because the result missed the tolerance"
_SPLITS = 10  # two simulations each
_RANKING_TIME = 1 / 3  # of the whole search's, at most
_WIDENING = 3
_MARGIN = 0.7  # a set that only just passes would fail on the next input

Block = list[str]


def search(
    network: Network,
    assignment: Assignment,
    feeds: Sequence[Feed],
    calls: Mapping[str, Call] | None,
    score: Callable[[Assignment], float],
    budget: int = 10,
    deadline: Deadline = NEVER,
) -> Assignment | None:
    """An assignment that `score` passed, or None if keeping everything in fp32 does not pass either.

    `score` gives the worst error over its tolerance, and is called at most `budget` times. Blocks of nodes are ranked
    by simulation, the set grows along that ranking until it passes, and then drops what it does not need. Once the
    `deadline` has passed, it settles for the last set that passed, or else tries everything in fp32.
    """
    names = [node.name for node in walk(to_graph(network)) if kinds.is_free(node) and node.name not in assignment.kept]
    if not names or budget < 1 or assignment.precision == "fp32":
        return None
    ranking = Deadline(deadline.seconds * _RANKING_TIME)
    blocks = _ranked(names, _simulated_error(network, assignment, feeds, calls), ranking)

    def keeping(more: Block) -> Assignment:
        return assignment.keeping(dict.fromkeys(more, REASON))

    count, best, kept = 1, math.inf, Block()
    while not best <= 1:
        if len(kept) == len(names):
            return None
        budget = 0 if deadline.has_passed else budget - 1
        kept = [name for block in blocks[: count if budget else None] for name in block]
        best, count = score(keeping(kept)), count * _WIDENING
    spare = deque(_halves(kept)[::-1])
    while spare and budget and not deadline.has_passed:
        dropped = set(block := spare.popleft())
        if not (rest := [name for name in kept if name not in dropped]):
            spare.extend(_halves(block)[::-1])
            continue
        budget -= 1
        if (result := score(keeping(rest))) <= max(best, _MARGIN):
            kept, best = rest, result
        else:
            spare.extend(_halves(block)[::-1])
    return keeping(kept)


def _halves(block: Block) -> list[Block]:
    return [block[: len(block) // 2], block[len(block) // 2 :]] if len(block) > 1 else []


def _ranked(names: Block, error: Callable[[Block], float], deadline: Deadline) -> list[Block]:
    """Blocks of consecutive nodes, by falling error per node. The worst block is halved repeatedly."""
    blocks = [(math.inf, names)]
    for _ in range(_SPLITS):
        if deadline.has_passed or not (divisible := [entry for entry in blocks if len(entry[1]) > 1]):
            break
        blocks.remove(worst := max(divisible, key=lambda entry: (entry[0], len(entry[1]))))
        blocks += [(error(half), half) for half in _halves(worst[1])]
    return [block for _, block in sorted(blocks, key=lambda entry: -entry[0] / len(entry[1]))]


def _simulated_error(
    network: Network, assignment: Assignment, feeds: Sequence[Feed], calls: Mapping[str, Call] | None
) -> Callable[[Block], float]:
    """How far the outputs move when only the given nodes are in half precision."""
    dtype = kinds.TYPES[assignment.precision]
    exact = open_fast_reference(lower(network, Assignment("fp32")), calls)
    wanted = [exact.run(feed) for feed in feeds]

    def error(block: Block) -> float:
        graph, chosen = prepared(network, assignment), set(block)
        retype(graph, lambda node: dtype if node.name in chosen and kinds.takes(node, dtype, graph.opset) else FLOAT)
        reference = open_fast_reference(simulate(to_network(graph)), calls)
        try:
            results = [reference.run(feed) for feed in feeds]
        except ConversionError:  # a rounded index or size stopped the run
            return math.inf
        pairs = ((got[name], want[name]) for got, want in zip(results, wanted, strict=True) for name in want)
        return max((_distance(*pair) for pair in pairs), default=0.0)

    return error


def _distance(got: np.ndarray, want: np.ndarray) -> float:
    if not isinstance(want, np.ndarray):
        return 0.0
    if got.shape != want.shape:
        return math.inf
    if want.dtype not in kinds.TYPES.values():
        return float(np.count_nonzero(got != want) / max(want.size, 1))
    finite = np.isfinite(want)
    got, want = got[finite].astype(np.float64), want[finite].astype(np.float64)
    distance = np.abs(got - want).max(initial=0) / (np.abs(want).max(initial=0) or 1)
    return math.inf if np.isnan(distance) else float(distance)
