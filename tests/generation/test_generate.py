"""Without a GPU the same decoder runs, with its engine's graph on ONNX Runtime."""

import copy
import io
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
import torch
import transformers as hf

import onnxtrt
from onnxtrt.generation import planning
from onnxtrt.generation.cache import ResidentLayer
from onnxtrt.generation.decoder import Decoder

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TINY = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
SCORED = {"return_dict_in_generate": True, "output_logits": True}
pytestmark = pytest.mark.filterwarnings("error:.*runs in PyTorch")


@pytest.fixture(scope="module", autouse=True)
def small_caches():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(planning, "_CAPACITIES", (16, 48))
        yield


def prompts(rows, length):
    mask = torch.ones(rows, length, dtype=torch.long)
    mask[1::2, :2] = 0
    ids = torch.randint(3, 64, mask.shape, generator=torch.Generator().manual_seed(length))
    return {"input_ids": (ids * mask).to(DEVICE), "attention_mask": mask.to(DEVICE)}


def mistral():
    """Its sliding window is shorter than the sequences."""
    torch.manual_seed(0)
    config = hf.MistralConfig(**TINY, num_key_value_heads=2, sliding_window=10, pad_token_id=0, initializer_range=0.3)
    return hf.MistralForCausalLM(config).eval().to(DEVICE)


@pytest.fixture(scope="module")
def models():
    model = mistral()
    return model, onnxtrt.accelerate(model, lambda model: model.generate(**prompts(3, 5), max_new_tokens=3))


def assert_same(fast, model, *args, **kwargs):
    """As far as the first near-tie, after which two right decoders may part ways."""
    results = []
    for each in (fast, model):
        torch.manual_seed(1)
        results.append(each.generate(*args, **copy.deepcopy(kwargs), **SCORED))
    got, want = results
    start = want.sequences.shape[1] - len(want.logits)
    for step, (ours, theirs) in enumerate(zip(got.logits, want.logits, strict=False)):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=2e-2 * theirs.abs().max().item())
        if DEVICE == "cuda" and (
            kwargs.get("num_beams") or (got.sequences[:, start + step] != want.sequences[:, start + step]).any()
        ):
            return got
    assert torch.equal(got.sequences, want.sequences)
    return got


def cache_name(result):
    return "cache" if "cache" in result else "past_key_values"


@pytest.mark.parametrize(
    ("rows", "length", "options"),
    [
        (3, 5, {}),
        (1, 1, {}),
        (2, 25, {"repetition_penalty": 1.5, "min_new_tokens": 20}),
        (4, 9, {"eos_token_id": list(range(20, 40))}),
        (2, 6, {"do_sample": True, "top_k": 9, "temperature": 2.0, "num_return_sequences": 2}),
        (2, 6, {"num_beams": 2}),
        (1, 6, {"prompt_lookup_num_tokens": 3}),
        (1, 6, {"prefill_chunk_size": 4}),
    ],
)
def test_it_gives_the_same_tokens(models, rows, length, options):
    model, fast = models
    assert_same(fast, model, **prompts(rows, length), max_new_tokens=20, **options)


def test_greedy_search_calls_the_model_once_and_a_streamer_gets_every_token(models, monkeypatch):
    (model, fast), calls, streamed = models, [], []
    read = Decoder.read
    monkeypatch.setattr(Decoder, "read", lambda *args: calls.append(1) or read(*args))
    options, before = dict(prompts(1, 4), min_new_tokens=9, max_new_tokens=9), fast.onnxtrt.calls()["tensorrt"]
    tokens = fast.generate(**options, cache_implementation="static")
    assert len(calls) == 1 and fast.onnxtrt.calls()["tensorrt"] - before == 9
    streamer = type(
        "Streamer", (), {"put": lambda _, new: streamed.extend(new.flatten().tolist()), "end": lambda _: None}
    )
    fast.generate(**options, streamer=streamer())
    assert streamed == tokens[0].tolist() and type(fast) is type(model)


def test_a_returned_cache_outlasts_other_calls_and_either_model_goes_on_from_it(models):
    model, fast = models
    first = fast.generate(**prompts(1, 8), min_new_tokens=6, max_new_tokens=6, **SCORED)
    fast.generate(**prompts(4, 3), max_new_tokens=2)
    ids, name = torch.cat([first.sequences, prompts(1, 3)["input_ids"]], 1), cache_name(first)
    got = assert_same(fast, model, ids, attention_mask=torch.ones_like(ids), max_new_tokens=4, **{name: first[name]})
    with torch.no_grad():
        torch.testing.assert_close(got.logits[0], model(ids).logits[:, -1], rtol=0, atol=0.1)


def test_a_cache_holds_no_token_beyond_the_end(models):
    model, fast = models
    last = fast.generate(**prompts(1, 8), min_new_tokens=4, max_new_tokens=4)[0, -1].item()
    first = fast.generate(**prompts(1, 8), max_new_tokens=9, eos_token_id=last, **SCORED)
    ids, name = first.sequences, cache_name(first)
    assert first[name].get_seq_length() == ids.shape[1] - 1 < 16
    assert_same(fast, model, ids, attention_mask=torch.ones_like(ids), max_new_tokens=3, **{name: first[name]})


@torch.no_grad()
def test_a_loop_of_the_users_own_with_two_caches(models):
    (model, fast), ids = models, prompts(2, 8)["input_ids"]
    name, caches = cache_name(model(ids)), [hf.DynamicCache(), hf.DynamicCache()]
    got = [
        [fast(ids[None, row, start:end], **{name: caches[row]}).logits for row in range(2)]
        for start, end in [(0, 5), (5, 6), (6, 8)]
    ]
    torch.testing.assert_close(torch.cat([torch.cat(rows) for rows in got], 1), model(ids).logits, rtol=0, atol=0.1)


def test_threads_take_turns(models):
    fast = models[1]
    jobs = [dict(prompts(2, 3 + n), max_new_tokens=6, num_beams=1 + n % 2) for n in range(4)]
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda job: fast.generate(**job), jobs))
    assert all(torch.equal(got, fast.generate(**job)) for got, job in zip(results, jobs, strict=True))


@torch.no_grad()
def test_a_cache_keeps_its_length_while_it_is_copied_out(models, monkeypatch):
    (model, fast), ids = models, prompts(1, 5)["input_ids"]
    cache, lengths, layers = hf.DynamicCache(), [], Decoder.layers
    fast(ids, **{cache_name(model(ids)): cache})
    monkeypatch.setattr(Decoder, "layers", lambda self: lengths.append(cache.get_seq_length()) or layers(self))
    fast.generate(**prompts(2, 4), max_new_tokens=2)
    assert set(lengths) == {5}


def test_another_thread_cannot_come_between_the_layers_of_a_beam_search(monkeypatch):
    torch.manual_seed(0)
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**TINY | {"num_hidden_layers": 2}, initializer_range=0.3))
    fast = onnxtrt.accelerate(model.eval().to(DEVICE), lambda model: model.generate(**prompts(3, 5), max_new_tokens=3))
    job, reorder = dict(prompts(1, 5), num_beams=3, max_new_tokens=6, **SCORED), ResidentLayer.reorder_cache
    alone = fast.generate(**job)
    with ThreadPoolExecutor(1) as other:

        def interrupted(layer, order):
            reorder(layer, order)
            wait([other.submit(fast.generate, **prompts(1, 4), max_new_tokens=1)], timeout=0.1)

        monkeypatch.setattr(ResidentLayer, "reorder_cache", interrupted)
        torch.testing.assert_close(fast.generate(**job).logits, alone.logits)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (dict(prompts(2, 40), min_new_tokens=14), "longer than the 48"),
        (prompts(5, 4), "5 sequences"),
        ({name: x.flip(1) for name, x in prompts(2, 4).items()}, "on the right"),
        (dict(prompts(1, 4), output_hidden_states=True), "hidden_states"),
    ],
)
def test_what_the_engine_does_not_take_runs_in_pytorch(models, call, words):
    models[1].onnxtrt.save(file := io.BytesIO())
    loaded = onnxtrt.load(file, into=mistral())
    with pytest.warns(RuntimeWarning, match=words):
        assert_same(loaded, models[0], **call, max_new_tokens=14)
    assert loaded.onnxtrt.calls()["torch"]
    assert_same(loaded, models[0], **prompts(1, 4), max_new_tokens=2)


def test_new_weights_are_checked_step_by_step(models, monkeypatch):
    (model, fast), other, step = models, mistral(), Decoder.step
    other.lm_head.weight.data.neg_()

    def forgetful(decoder, tokens):
        decoder.layers()[0][0][1].mul_(0.9)
        return step(decoder, tokens)

    with monkeypatch.context() as patch, pytest.raises(onnxtrt.AccuracyError, match="logits"):
        patch.setattr(Decoder, "step", forgetful)
        patch.setattr("onnxtrt.accelerating.building.quick_or_anew", lambda update: update(True))
        fast.onnxtrt.update_weights(other.state_dict())
    assert_same(fast, model, **prompts(2, 4), max_new_tokens=3)
    for each in (other, model):
        assert not fast.load_state_dict(each.state_dict()).missing_keys
        assert_same(fast, each, **prompts(2, 4), max_new_tokens=3)


def test_a_model_with_an_encoder():
    torch.manual_seed(0)
    config = hf.T5Config(
        vocab_size=64, d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2, decoder_start_token_id=0
    )
    model = hf.T5ForConditionalGeneration(config).eval().to(DEVICE)
    fast = onnxtrt.accelerate(model, lambda model: model.generate(**prompts(2, 6), max_new_tokens=3), precision="fp16")
    assert_same(fast, model, **prompts(2, 30), min_new_tokens=20, max_new_tokens=20)
    assert_same(fast, model, **prompts(1, 3), num_beams=2, max_new_tokens=4)
    assert [segment.backend for segment in fast.onnxtrt.report.segments] == ["torch", *3 * ["tensorrt"]]


def test_a_model_that_misreads_a_cache_of_fixed_size_is_refused():
    layers = {"num_layers": 1, "attention_types": [[["local"], 1]], "window_size": 4, "initializer_range": 0.3}
    config = hf.GPTNeoConfig(vocab_size=64, hidden_size=16, num_heads=2, max_position_embeddings=64, **layers)
    model = hf.GPTNeoForCausalLM(config).eval().to(DEVICE)
    with pytest.raises(onnxtrt.ConversionError, match="cache of fixed size"):
        onnxtrt.accelerate(model, lambda model: model.generate(**prompts(1, 5), max_new_tokens=2, pad_token_id=0))


@pytest.mark.gpu
def test_each_step_is_one_graph_of_a_fixed_profile_on_buffers_that_stay():
    model = mistral()
    fast = onnxtrt.accelerate(model, lambda model: model.generate(**prompts(2, 5), max_new_tokens=3), precision="fp16")
    (engines,) = fast.onnxtrt._shared.built.wiring.generators.values()
    buffers, report = engines.decoder.buffers.values(), fast.onnxtrt.report
    assert report.engine_checked and len(report.profiles[0].shapes) == len(buffers) == 4
    assert all(each.step.graph_handle for each in buffers) and len({each.past[0].data_ptr() for each in buffers}) == 1
    with torch.cuda.stream(torch.cuda.Stream()):
        assert_same(fast, model, **prompts(2, 9), min_new_tokens=30, max_new_tokens=30)
    assert_same(fast, model, **prompts(1, 9), max_new_tokens=5)


@pytest.mark.gpu
def test_whisper_on_the_gpu():
    torch.manual_seed(0)
    sizes = {
        "d_model": 32,
        "encoder_layers": 1,
        "decoder_layers": 2,
        "encoder_attention_heads": 2,
        "decoder_attention_heads": 2,
    }
    tokens = {
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "decoder_start_token_id": 1,
        "begin_suppress_tokens": None,
    }
    config = hf.WhisperConfig(vocab_size=64, max_source_positions=50, max_target_positions=40, **sizes, **tokens)
    model, sound = hf.WhisperForConditionalGeneration(config).eval().to(DEVICE), torch.randn(2, 80, 100, device=DEVICE)
    fast = onnxtrt.accelerate(model, lambda model: model.generate(sound, max_new_tokens=5), precision="fp16")
    assert_same(fast, model, sound[1:], min_new_tokens=20, max_new_tokens=20)
