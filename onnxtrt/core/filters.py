"""The weights of interpolation, by distance. `op` makes the nodes, for the exporter or for a rewrite."""

from typing import Any


def linear_kernel(op: Any, distance: Any) -> Any:
    return op.Max(op.Sub(1, op.Abs(distance)), 0)


def cubic_kernel(op: Any, distance: Any, a: float = -0.75) -> Any:
    """Keys' cubic convolution."""
    x = op.Min(op.Abs(distance), 2)
    near = op.Add(op.Mul(op.Mul(op.Sub(op.Mul(x, a + 2), a + 3), x), x), 1)
    beyond = op.Sub(x, 2)
    far = op.Mul(op.Mul(op.Sub(x, 1), a), op.Mul(beyond, beyond))
    return op.Where(op.Less(x, 1), near, far)
