import numpy as np
import pytest

from onnxtrt.surgery.structure.loops import collect_joined_tensors
from tests.graphs import network, normal
from tests.surgery.support import assert_declines, assert_fires, assert_same


def growing(axis, source="start"):
    text = f"""(float[t] x, float[n,2] start) => (y) {{
        steps = Size(x)
        y = Loop(steps, go, start) <body = step (int64 i, bool c, float[?,?] old) => (bool again, float[?,?] new) {{
            again = Identity(c)  gain = Gather(x, i)  item = Mul({source}, gain)  new = Concat<axis={axis}>(old, item)
        }}> }}"""
    return network(text, go=np.array(True))


@pytest.mark.parametrize("axis", [0, -1])
def test_what_a_loop_joins_on_is_collected_also_over_no_steps(axis):
    feeds = [{"x": normal(steps), "start": normal(rows, 2)} for steps, rows in ((1, 1), (4, 3))]
    after = assert_fires(collect_joined_tensors, growing(axis), *feeds, tolerance=0)
    assert_same(growing(axis), after, [{"x": normal(0), "start": normal(3, 2)}])


def test_a_loop_that_reads_what_it_has_joined_is_left():
    assert_declines(collect_joined_tensors, growing(0, source="old"))
