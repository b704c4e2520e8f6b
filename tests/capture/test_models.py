import random
import threading

import numpy as np
import pytest
import torch
from torch import nn

from onnxtrt import ConversionError, InputError
from onnxtrt.capture import capture, model_device
from tests.capture.support import Converted, check, module

X = torch.randn(3, 4)
SEEN = []
ROWS = ((1, 4), (3, 4), (8, 4))


def layers():
    def forward(self, x):
        return self.body(x).flatten()

    return module(forward, body=nn.Sequential(nn.Linear(4, 2), nn.Tanh()))


def origin(found, operator):
    meta = next(node.meta for node in found.program.graph.nodes if operator in node.name and node.op != "placeholder")
    return [path for path, _ in meta["nn_module_stack"].values()], meta["stack_trace"]


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: model,
        lambda model: torch.export.export(model, (X,), dynamic_shapes=({0: torch.export.Dim.AUTO},)),
        lambda model: torch.jit.trace(model, X),
        nn.DataParallel,
        lambda model: torch.compile(model, backend="eager"),
    ],
)
def test_every_form_of_a_model_keeps_module_paths_and_source_lines(wrap):
    model = layers()
    converted = Converted(wrap(model), X, shapes={"x": ROWS})
    assert torch.allclose(converted(X[:2]), model.cpu()(X[:2]))  # DataParallel moves it to a GPU
    assert origin(converted.captured, "linear")[0][-1] == "body.0"
    trace = origin(converted.captured, "flatten")[1]
    assert "test_models.py" in trace and "onnxtrt" not in trace.replace(__file__, "")


def test_a_graph_module_is_captured():
    check(torch.fx.symbolic_trace(layers()), X, X[:1], shapes={"x": ROWS})


def test_an_exported_program_brings_its_sample_and_its_state():
    model = module(lambda self, x, *, gain: {"y": self.total.add_(x["a"]) * gain})
    model.register_buffer("total", torch.zeros(3, 4))
    converted = Converted(torch.export.export(model, ({"a": X},), {"gain": 2}), None)
    converted({"a": X})
    assert torch.allclose(converted({"a": X}, gain=2)["y"], 4 * X)
    assert not model.total.any()


def test_an_exported_program_is_not_used_beyond_its_own_shapes():
    program = torch.export.export(module(lambda self, x: x * x.shape[0]), (X,))
    assert not Converted(program, X, shapes={"x": ROWS}).captured.signature.is_dynamic


@pytest.mark.parametrize("layer", [nn.Dropout(), nn.BatchNorm1d(4)])
def test_training_mode_is_refused_where_it_changes_the_result(layer):
    with pytest.raises(InputError, match=r"training mode.*model\.eval\(\)"):
        capture(nn.Sequential(nn.Linear(4, 4), layer), X)
    assert layer.training


def test_training_mode_is_accepted_where_it_does_not():
    check(nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.0)), X)


def test_a_random_model_is_noted_and_the_generators_are_left_alone():
    before = torch.get_rng_state(), np.random.get_state()[1].copy(), random.getstate()
    found = capture(module(lambda self, x: x + torch.randn_like(x)), X).graphs[0]
    assert "random" in found.notes[0]
    assert torch.equal(before[0], torch.get_rng_state())
    assert (before[1] == np.random.get_state()[1]).all() and before[2] == random.getstate()


def test_an_unused_random_number_does_not_make_a_model_random():
    assert capture(module(lambda self, x: (torch.rand([]), x + 1)[1]), X).graphs[0].trials[0].expected


def test_pythons_own_random_numbers_are_not_baked_in():
    with pytest.raises(ConversionError, match="random numbers from Python"):
        capture(module(lambda self, x: x + random.random()), X)


def test_the_model_runs_once_for_each_trial_for_the_tracer_and_for_its_cost(capsys):
    model = layers()
    model.register_forward_hook(lambda *_: print("called"))
    found = capture(model, X[:1], shapes={"x": ROWS})
    assert capsys.readouterr().out.count("called") == len(found.graphs[0].trials) + 2 and found.eager_seconds > 0


def test_a_function_that_cannot_be_traced_is_shown_real_arguments():
    class Lookup(torch.autograd.Function):
        @staticmethod
        def forward(ctx, keys):
            return torch.tensor([{17: 1.0, 99: 2.0}[key] for key in keys.numpy()])

    found = capture(module(lambda self, keys: Lookup.apply(keys) * 2), torch.tensor([17, 99]))
    assert len(found.graphs[0].calls) == 1


def test_weights_are_shared_and_not_copied():
    model = nn.Linear(4, 2).eval()
    weights = capture(model, X).graphs[0].program.state_dict
    assert model.weight.data_ptr() in [tensor.data_ptr() for tensor in weights.values()]
    assert model.weight.requires_grad


def test_models_with_locks_old_weight_norm_and_tied_weights_are_captured():
    first, second = nn.utils.weight_norm(nn.Linear(4, 4)), nn.Linear(4, 4)
    model = module(lambda self, x: self.b(self.a(self.c(x))), a=first, b=second, c=second, lock=threading.Lock())
    converted = check(model, X, X * 2)
    assert converted.host is None and not converted.captured.state


def test_conversion_works_in_inference_mode():
    with torch.inference_mode():
        model, x = layers(), torch.randn(3, 4)
        found = capture(model, x)
    assert found.host is None


def test_a_transformer_encoder_treats_padding_as_it_does_in_inference():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 2, nn.LayerNorm(4))
    model = module(lambda self, x, padding: self.encoder(x, src_key_padding_mask=padding), encoder=encoder)
    masks = [[[0, 0, 1], [0, 0, 0]], [[1, 0, 0], [0, 0, 1]], [[0, 1, 1], [0, 0, 1]]]
    assert check(model, *[(torch.randn(2, 3, 4), torch.tensor(mask).bool()) for mask in masks]).host is None


def names_cuda(self, x):
    return self.inner(x.to("cuda")).cuda() + torch.ones(2, device="cuda:0") + self.shift.to(self.place)


def test_code_that_names_a_gpu_is_traced_on_the_cpu():
    model = module(names_cuda, inner=nn.Linear(4, 2), shift=torch.ones(2), place=torch.device("cuda"))
    assert torch.allclose(Converted(model, X)(X), model.inner(X) + 2)


@pytest.mark.gpu
def test_a_model_on_a_gpu_stays_there():
    model = module(names_cuda, inner=nn.Linear(4, 2), shift=torch.ones(2).cuda(), place=torch.device("cuda")).cuda()
    assert torch.allclose(Converted(model, X.cuda())(X), model(X.cuda()).cpu(), atol=1e-2)
    assert model.inner.weight.is_cuda and model_device(model, X).type == "cuda"
    outside = torch.ones(4, device="cuda")
    assert torch.equal(Converted(module(lambda self, x: x + outside), X.cuda())(X), X + 1)
    branching = module(lambda self, x: self.inner(x) if x.cpu().numpy().sum() > 0 else x, inner=nn.Linear(4, 2)).cuda()
    assert capture(branching, X.abs().cuda()).host(X.abs().cuda()).is_cuda


@pytest.mark.parametrize(
    ("model", "sample", "message"),
    [
        (layers().state_dict(), X, "state dict"),
        (torch.relu, X, "Give a torch.nn.Module"),
        (layers(), None, "needs a sample"),
        (layers(), (X, X), r"does not match forward\(x\)"),
        (layers(), {"image": X}, r"\(sample,\)"),
        (layers(), X.numpy(), "holds no tensor"),
        (layers(), X.to_sparse(), "dense"),
        (layers(), X.T, r"the model itself fails on the sample.*test_models\.py"),
        (nn.LazyLinear(2), X, "call a lazy model once"),
    ],
)
def test_what_cannot_be_used_is_named(model, sample, message):
    with pytest.raises(InputError, match=message):
        capture(model, sample)


def test_a_hugging_face_decoder_takes_and_returns_its_cache():
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        vocab_size=20, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2
    )
    model = transformers.LlamaForCausalLM(config).eval()
    prompt, token = torch.randint(20, (1, 5)), torch.randint(20, (1, 1))
    first = Converted(model, {"input_ids": prompt}, shapes={"input_ids": ((1, 1), (1, 5), (2, 9))})
    assert first.host is None and first.captured.output_names[0] == "logits"
    result = first(prompt)
    assert type(result) is type(model(prompt)) and result.logits is result["logits"] is result[0]
    cache = result.past_key_values
    step = Converted(model, {"input_ids": token, "past_key_values": cache})
    assert step.host is None and cache.get_seq_length() == 5
    logits = step(token, past_key_values=cache).logits
    assert cache.get_seq_length() == 6
    assert torch.allclose(logits[0, 0], model(torch.cat([prompt, token], 1)).logits[0, -1], atol=1e-5)
