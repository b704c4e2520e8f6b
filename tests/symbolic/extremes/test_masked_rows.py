"""The forms that are right at the extremes must not bring back NonZero, which TensorRT-RTX lacks."""

import pytest
import torch
import torch.nn.functional as F

import onnxtrt
from tests.exporting.support import noise


class Masked(torch.nn.Module):
    def forward(self, x):
        mask = x[:, 0] > 0
        updated = x.clone()
        updated[mask] = torch.log1p(torch.expm1(x[mask]).abs())
        rows = x[mask]
        return updated, rows.mean(0), F.logsigmoid(rows).mean(), F.mse_loss(rows, rows.tanh()), rows.abs().log1p().sum()


@pytest.mark.parametrize("precision", [None, "fp16"])
def test_means_and_updates_of_masked_rows_are_one_engine(precision):
    sample = noise(64, 4)
    sample[:, 0] = sample[:, 0].sign()
    model = onnxtrt.convert(Masked().eval(), sample, precision=precision, fallback=False)
    for x in (sample, -sample.abs()):
        torch.testing.assert_close(model(x), Masked()(x), rtol=1e-2, atol=1e-2, equal_nan=True)
