import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from onnxtrt.export import Source
from tests.exporting.support import check, noise, operators, run


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (nn.LSTM, {"num_layers": 2, "bidirectional": True}),
        (nn.LSTM, {"bias": False, "batch_first": True}),
        (nn.GRU, {"num_layers": 2, "bidirectional": True, "batch_first": True}),
        (nn.RNN, {"nonlinearity": "relu"}),
        (nn.RNN, {"bidirectional": True}),
    ],
)
def test_layers_take_any_length_and_batch(kind, options):
    result = check(kind(3, 4, **options).eval(), noise(5, 2, 3), noise(1, 4, 3), noise(9, 1, 3))
    assert kind.__name__ in operators(result)


def test_a_projecting_lstm_stays_in_pytorch():
    check(nn.LSTM(3, 4, proj_size=2), noise(5, 2, 3), noise(7, 2, 3), in_pytorch=["onnxtrt::recurrent"])


def test_a_program_exported_elsewhere_uses_the_operator_too():
    layer, x = nn.GRU(3, 4), noise(5, 2, 3)
    with pytest.warns(), torch.no_grad():
        program = torch.export.export(layer, (x,))
    result = Source(program, ["x"], ["y", "h"]).export()
    assert "GRU" in operators(result)
    torch.testing.assert_close(run(result, [x]), list(layer(x)))


class Packed(nn.Module):
    def __init__(self, kind, whole_length, scales_data=False):
        super().__init__()
        self.layer = kind(3, 4, 2, batch_first=True, bidirectional=True)
        self.whole_length, self.scales_data = whole_length, scales_data

    def forward(self, x, lengths):
        packed = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        packed = packed._replace(data=packed.data * 2) if self.scales_data else packed
        output, last = self.layer(packed)
        return pad_packed_sequence(output, True, -1.0, x.shape[1] if self.whole_length else None), last


CALLS = [(noise(3, 5, 3), torch.tensor([5, 2, 4])), (noise(4, 7, 3), torch.tensor([1, 6, 3, 3]))]


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_packed_sequences_need_no_size_that_depends_on_data(kind):
    assert "NonZero" not in operators(check(Packed(kind, whole_length=True), *CALLS))


def test_packed_data_can_be_read_and_trimmed_to_the_longest():
    check(Packed(nn.GRU, whole_length=False, scales_data=True), *CALLS)


@pytest.mark.parametrize("kind", [nn.RNN, nn.GRU, nn.LSTM])
def test_layers_in_double_run_in_float_and_keep_their_type(kind):
    check(kind(3, 4).double().eval(), noise(5, 2, 3).double())
