"""What needs the original model after the conversion: its attributes, `load(into=)` and new weights."""

import copy
import dataclasses
import enum
import io

import pytest
import torch
import transformers as hf
from torch import nn

import onnxtrt
from onnxtrt.core.options import Options
from onnxtrt.pipeline import converting, updating
from onnxtrt.runtime import archive

TINY = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
STRICT = Options(precision="fp16", tolerance=1e-12)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def close(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=2e-2 * want.abs().max().item())


def saved(fast):
    fast.save(file := io.BytesIO())
    return file


def retrained(model):
    other = copy.deepcopy(model)
    for weight in other.parameters():
        weight.add_(0.3 * torch.randn_like(weight))
    return other


class Kind(enum.Enum):
    DENSE = 1


@dataclasses.dataclass
class Features:
    values: torch.Tensor
    kind: Kind


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.gain = nn.Linear(3, 3), 2.0

    def forward(self, x):
        return Features(self.layer(x) * self.gain, Kind.DENSE)


class Looping(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.rounds = Encoder(), 0

    def forward(self, x, scale=1):
        for _ in range(int(x.abs().sum()) % 2 + 1):
            features = self.encoder(x)
            assert isinstance(features, Features) and features.kind is Kind.DENSE
            x, self.rounds = features.values, self.rounds + 1
        return x * scale


@pytest.fixture(scope="module")
def hosted():
    torch.manual_seed(0)
    model = Looping().eval()
    return model, onnxtrt.convert(model, torch.ones(2, 3), kwargs={"scale": 3})


@pytest.mark.parametrize("platform", [{}, {"gpu": "An older card"}])
@pytest.mark.filterwarnings("ignore:.*built again", "error:.*runs in PyTorch")
def test_python_that_stays_comes_from_the_model_that_it_is_loaded_into(hosted, platform):
    model, fast = hosted
    contents = archive.read(saved(fast), with_source=True)
    archive.write(file := io.BytesIO(), dataclasses.replace(contents, platform={**contents.platform, **platform}))
    loaded, x = onnxtrt.load(file, into=model), torch.randn(2, 3)
    close(loaded(x), copy.deepcopy(model)(x, scale=3))
    assert model.rounds == 0 < loaded.rounds
    assert [segment.backend for segment in loaded.report.segments] == ["torch", "tensorrt"]
    assert archive.read(saved(loaded), with_source=True).source == contents.source


def test_it_loads_only_into_the_model_that_it_was_made_from(hosted):
    model, fast = hosted
    other_setting, other_layer, file = copy.deepcopy(model), copy.deepcopy(model), saved(fast)
    other_setting.encoder.gain, other_layer.extra = 3.0, nn.ReLU()
    cases = [
        (None, "into="),
        (retrained(model), "other weights"),
        (other_layer, "'extra'"),
        (other_setting, "settings"),
    ]
    for into, words in cases:
        with pytest.raises(onnxtrt.InputError, match=words):
            onnxtrt.load(file, into=into)


def test_an_untraceable_function_is_found_again_in_the_source():
    class Ranks(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return torch.from_numpy(x.cpu().numpy().argsort().argsort()).to(x)

    class Ranking(nn.Linear):
        def forward(self, x):
            return super().forward(Ranks.apply(x))

    model, x = Ranking(4, 2).eval(), torch.randn(3, 4)
    file = saved(onnxtrt.convert(model, torch.randn(3, 4)))
    with pytest.raises(onnxtrt.InputError, match=r"Ranks.*into="):
        onnxtrt.load(file)
    close(onnxtrt.load(file, into=model)(x), model(x))


def test_a_model_with_python_takes_new_weights():
    model, x = Looping().eval(), torch.ones(2, 3)
    fast, other = onnxtrt.convert(model, x), retrained(model)
    fast.update_weights(other.state_dict())
    close(fast(x), other(x))
    close(onnxtrt.load(saved(fast), into=other)(x), other(x))


def test_new_weights_repeat_every_decision_and_failed_ones_change_nothing(monkeypatch):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Flatten(), nn.Linear(32, 64)).eval()
    x, other = torch.randn(2, 3, 4, 4), retrained(model)
    fast, before = onnxtrt.convert(model, x, precision="fp16"), model(x)
    other[1].running_mean.add_(1)
    with monkeypatch.context() as patch:
        patch.delattr(updating, "recaptured")
        patch.delattr(converting, "_convert")
        fast.update_weights({f"module.{key}": value.double() for key, value in other.state_dict().items()})
    close(fast(x), other(x))
    assert torch.equal(model(x), before) and fast.report.passed and fast.report.precision[0].requested == "fp16"
    state = model.state_dict()
    bad = {
        "NaN": state | {"0.bias": torch.full((8,), torch.nan)},
        "shape": state | {"0.bias": torch.zeros(9)},
        "has no '0.weight'": {"0.bias": state["0.bias"]},
        "unknown 'lora_A'": state | {"lora_A": torch.zeros(1)},
    }
    for words, weights in bad.items():
        with pytest.raises(onnxtrt.InputError, match=words):
            fast.update_weights(weights)
    with monkeypatch.context() as patch, pytest.raises(onnxtrt.AccuracyError):
        patch.setattr(fast, "_original", dataclasses.replace(fast._original, options=STRICT))
        fast.update_weights(state)
    close(fast(x), other(x))
    nn.ModuleDict({"net": fast}).load_state_dict({f"net.{key}": value for key, value in state.items()}, strict=False)
    close(fast(x), before)
    with pytest.raises(onnxtrt.InputError, match="was loaded"):
        onnxtrt.load(saved(fast)).load_state_dict(state)


def test_a_weight_that_python_has_read_is_traced_again():
    class Clipping(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("limit", torch.tensor(100.0))

        def forward(self, x):
            return x.clamp(max=self.limit.item())

    fast = onnxtrt.convert(Clipping().eval(), torch.randn(2))
    fast.load_state_dict({"limit": torch.tensor(200.0)})
    assert fast(torch.tensor([150.0, 250.0])).tolist() == [150, 200]


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("form", [torch.jit.script, lambda model: torch.export.export(model, (torch.ones(2, 3),))])
def test_other_forms_of_a_model_take_the_keys_of_the_module(form):
    model, x = nn.Sequential(nn.Linear(3, 2)).eval(), torch.randn(2, 3)
    fast, other = onnxtrt.convert(form(model), x), retrained(model)
    fast.update_weights(other.state_dict())
    close(onnxtrt.load(saved(fast), into=form(other))(x), other(x))


def test_a_bound_method_converts():
    class Autoencoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.latent_size = nn.Linear(2, 4), 2

        def decode(self, z, offset=0):
            return self.up(z) + offset

    model, z = Autoencoder().eval(), torch.randn(3, 2)
    fast, other = onnxtrt.convert(model.decode, z, shapes={"z": ((1, 2), (3, 2), (4, 2))}), retrained(model)
    close(fast(z=z[:1]), model.decode(z[:1]))
    fast.update_weights(other.state_dict())
    close(onnxtrt.load(saved(fast), into=other.decode)(z), other.decode(z))
    assert fast.latent_size == 2 and fast.report.model == "Autoencoder.decode"
    assert not hasattr(fast, "up") and not hasattr(fast, "decode")


def test_a_step_with_a_cache_of_the_transformers_library():
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**TINY, initializer_range=0.3)).eval()
    name = "cache" if "cache" in model(torch.ones(1, 1, dtype=torch.long)) else "past_key_values"

    def step(past):
        ids = torch.arange(past + 1)[None]
        cache = model(ids[:, :-1])[name]
        return {"input_ids": ids[:, -1:], "attention_mask": torch.ones_like(ids), name: cache}

    fast = onnxtrt.convert(model, step(4), shapes={f"{name}.*": ((1, 2, 1, 8), (1, 2, 4, 8), (1, 2, 16, 8))})
    assert (fast.config.vocab_size, fast.dtype, fast.device) == (32, torch.float32, model.device)
    assert [segment.backend for segment in fast.report.segments] == ["tensorrt"]
    for converted in (fast, onnxtrt.load(saved(fast))):
        call = step(9)
        result = converted(**call, return_dict=True, output_attentions=None, output_hidden_states=False)
        close(result.logits, model(**step(9)).logits)
        assert result[name] is call[name] and call[name].get_seq_length() == 10
        close(model(call["input_ids"] + 1, **{name: call[name]}).logits, model(**step(10)).logits)
        with pytest.raises(onnxtrt.InputError, match="changes the result"):
            converted(**step(9), output_hidden_states=True)
