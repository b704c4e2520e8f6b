import types

import pytest
import torch

from onnxtrt.core.options import Options
from onnxtrt.core.tolerances import Precision
from onnxtrt.generation.checking import judged


@pytest.mark.parametrize(("error", "passes"), [(1e-3, True), (0.2, False)])
def test_a_logit_near_zero_is_judged_on_the_scale_of_the_others(error, passes):
    want = torch.tensor([[3.0, -2.0, 1.0, 1e-5, -torch.inf]])
    got = want + torch.tensor([0, 0, 0, error, 0])
    job = types.SimpleNamespace(options=Options(precision="fp16"))
    assert judged(job, "step", Precision(), [("one step", got, want)]).passed == passes
