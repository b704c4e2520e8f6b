import dataclasses

from benchmarks.tables import BARE, OURS, PLAIN, render
from onnxtrt.tools.timing.race import Result


def row(times, **details):
    return details | {"results": {name: dataclasses.asdict(Result(name, ms)) for name, ms in times.items()}}


def test_a_row_is_held_against_the_limit_that_binds_it():
    figures = {
        "products": row(
            {OURS: 2.0, BARE: 3.0, PLAIN: 4.0}, flops=790e9, weight_bytes=1, kernels=["Attention in cuDNN"]
        ),
        "weights": row({OURS: 4.0, PLAIN: 2.0}, flops=1, weight_bytes=4.3e9, kernels=[]),
    }
    lines = render(figures).splitlines()
    assert "| products | 50% | Attention in cuDNN | 3.000 |" in lines and "| weights | 25% |  | 4.000 |" in lines
    assert "| Tuned plain | 1.00x | 0.50x (weights) | 2 |" in lines
