import dataclasses
import json
from pathlib import Path

import onnx
import pytest

import onnxtrt
from onnxtrt.build import Builder
from onnxtrt.cli import build
from onnxtrt.cli.pasting import as_typed
from onnxtrt.cli.trtexec_table import NO_EFFECT, REFUSED
from onnxtrt.core.settings import BuilderSettings
from onnxtrt.runtime import archive
from onnxtrt.tensorrt_api import RTX, Target, library
from tests.conftest import has_gpu
from tests.graphs import network, normal, proto

SHAPES = "--shapes=x:2x3"
PROFILES = "--profile=1 --minShapes=x:8x3 --maxShapes=x:16x3 --profile=0 --minShapes=x:1x3 --maxShapes=x:2x3"
EVERY_SETTING = [
    "--memPoolSize=workspace:4096.0,tacticSharedMem:48K",
    "--builderOptimizationLevel=5",
    "--noTF32",
    "--sparsity=enable",
    "--vc",
    "--directIO",
    "--hardwareCompatibilityLevel=Ampere+",
    "--maxAuxStreams=0",
    "--avgTiming=2",
    "--profilingVerbosity=detailed",
    "--tacticSources=-CUDNN,-JIT_CONVOLUTIONS",
]


@pytest.fixture(autouse=True)
def model(command):
    text = "(float[n,3] x) => (float[n,4] y) { [a] h = MatMul(x, v)  t = Tanh(h)  [b] y = MatMul(t, w) }"
    onnx.save(proto(text, v=normal(3, 4), w=normal(4, 4)), "m.onnx")


@pytest.fixture
def requests(monkeypatch):
    """What the real builder is asked for."""
    seen, ask = [], Builder._ask

    def watched(builder, graph, request, profiles):
        seen.append((builder.target.settings, [dict(profile.shapes) for profile in profiles]))
        return ask(builder, graph, request, profiles)

    monkeypatch.setattr(Builder, "_ask", watched)
    return seen


def options(*words):
    return build._options(build._parser().read(words))


def spelled(table):
    return [f"--{name}1" if name.endswith("=") else f"--{name}" for names in table for name in names.split()]


def test_every_setting_reaches_tensorrts_configuration():
    api = library(RTX)
    trt, builder = api.trt, api.trt.Builder(api.logger)
    config = api.create_config(builder, options(*EVERY_SETTING).settings)
    assert config.get_memory_pool_limit(trt.MemoryPoolType.WORKSPACE) == 2**32
    assert config.get_memory_pool_limit(trt.MemoryPoolType.TACTIC_SHARED_MEMORY) == 48 * 1024
    assert (config.builder_optimization_level, config.max_aux_streams) == (5, 0)
    flags = trt.BuilderFlag.TF32, trt.BuilderFlag.SPARSE_WEIGHTS, trt.BuilderFlag.DIRECT_IO
    assert list(map(config.get_flag, flags)) == [False, True, True]
    assert config.profiling_verbosity == trt.ProfilingVerbosity.DETAILED
    assert not config.get_tactic_sources() & 1 << int(trt.TacticSource.JIT_CONVOLUTIONS)


def test_every_setting_has_its_own_key_in_the_cache():
    graph, keys = network("(float[3] x) => (float[3] y) { y = Relu(x) }"), set()
    for words in [[], *([flag] for flag in EVERY_SETTING), PROFILES.split()]:
        with Builder(Target(settings=options(*words).settings)) as builder:
            keys.add(builder.key(graph))
    assert len(keys) == len(EVERY_SETTING) + 2


@pytest.mark.filterwarnings("ignore:onnxtrt")
def test_a_saved_model_is_rebuilt_with_its_settings_and_for_another_system(command, requests):
    assert command(f"build m.onnx -o m.onnxtrt {PROFILES} {' '.join(EVERY_SETTING)}").status == 0
    saved = archive.read("m.onnxtrt")
    archive.write("m.onnxtrt", dataclasses.replace(saved, platform={**saved.platform, "system": "Windows AMD64"}))
    given = requests[-1]
    requests.clear()
    with pytest.warns(RuntimeWarning, match=r"\(Windows AMD64\), so they were built again"):
        onnxtrt.load("m.onnxtrt")
    assert requests[-1] == given and given[0] != BuilderSettings()


def test_the_plan_has_the_given_profiles_at_their_indices(command, requests):
    result = command(f"build m.onnx {PROFILES}")
    assert result.status == 0 and "profile 1 takes 'x' from [8, 3] to [16, 3]" in result.out
    assert requests[-1][1] == [{"x": ((1, 3), (2, 3), (2, 3))}, {"x": ((8, 3), (16, 3), (16, 3))}]
    assert command("build m.onnx --minShapes=x:1x3 --optShapes=x:2x3 --maxShapes=x:16x3 -o one.plan").status == 0
    assert has_gpu() or Path("m.engine").stat().st_size > Path("one.plan").stat().st_size


def test_a_prefill_and_a_decode_profile_are_covered_by_a_range_whose_ends_run(command, requests):
    text = "(float[a] x, float[b] past, float[c] mask) => (float[c] y) { s=Concat<axis=0>(past, x) y=Mul(s, mask) }"
    onnx.save(proto(text), "d.onnx")
    prefill = "--profile=0 --minShapes=x:1,past:0,mask:1 --maxShapes=x:16,past:0,mask:16"
    decode = "--profile=1 --minShapes=x:1,past:1,mask:2 --maxShapes=x:1,past:32,mask:33"
    result = command(f"build d.onnx {prefill} {decode}")
    assert result.status == 0 and "[1..48]" in result.out
    assert [profile["mask"][2] for profile in requests[-1][1]] == [(16,), (33,)]


@pytest.mark.gpu
def test_the_given_profiles_are_checked_on_the_gpu(command):
    result = command(f"build m.onnx {PROFILES} --device=0 --noTF32 --sparsity=enable --report r.json")
    (stage,) = (each for each in json.loads(Path("r.json").read_text())["stages"] if "bare plan" in each["candidate"])
    assert result.status == 0 and stage["passed"] and len(stage["trials"]) == 4
    assert "there is no GPU 99" in command(f"build m.onnx {SHAPES} --device=99").err


def test_types_at_the_edges_and_layers_in_fp32(command):
    result = command(
        "build trtexec --onnx=m.onnx '--shapes=*:2x3' --saveEngine=m.bin --best --precisionConstraints=obey "
        "'--layerPrecisions=*:fp16,b:fp32' --inputIOFormats=fp16:chw --outputIOFormats=fp16:chw+hwc8 --report=r.json"
    )
    report = json.loads(Path("r.json").read_text())
    assert result.status == 0 and Path("m.bin").read_bytes()[1:4] == b"trt"
    assert [each["engine_dtype"] for each in report["inputs"] + report["outputs"]] == ["float16"] * 2
    assert [node["name"] for node in report["precision"][0]["kept"] if "asked for" in node["reason"]] == ["b"]


def test_a_layer_stays_in_fp32_when_a_rewrite_merges_it_into_another(command):
    text = """(float[2,64] x) => (float[2,64] y) { [query] q = MatMul(x, a)  [key] k = MatMul(x, b)  v = MatMul(x, c)
        p = Mul(q, k)  s = Add(p, v)  [last] y = MatMul(s, d) }"""
    onnx.save(proto(text, **{name: normal(64, 64, seed=ord(name)) / 8 for name in "abcd"}), "m.onnx")
    assert command("build m.onnx --fp16 --layerPrecisions=key:fp32 --report r.json").status == 0
    report = json.loads(Path("r.json").read_text())
    assert "merge_projections" in [rewrite["name"] for rewrite in report["rewrites"]]
    assert report["precision"][0]["matrix_share"] == pytest.approx(1 / 4)


def test_outputs_may_come_before_the_model(command):
    result = command(f"build {SHAPES} --outputs t,h y m.onnx --report r.json")
    assert result.status == 0
    assert [each["name"] for each in json.loads(Path("r.json").read_text())["outputs"]] == ["t", "h", "y"]


def test_each_flag_without_an_effect_is_named_once(command):
    flags = spelled(NO_EFFECT)
    result = command(f"build m.onnx {SHAPES} {' '.join(flags)} --useDLACore=-1")
    named = [word.strip(",") for line in result.err.splitlines() for word in line.partition(" no effect")[0].split()]
    assert result.status == 0 and all(named.count(flag.partition("=")[0]) == 1 for flag in flags)


@pytest.mark.skipif(Target(0).flavour != RTX, reason="is about TensorRT-RTX")
def test_what_this_tensorrt_has_no_use_for_is_said(command):
    result = command(f"build m.onnx {SHAPES} --versionCompatible --timingCacheFile=t.cache")
    assert "--versionCompatible has no effect" in result.out and "--timingCacheFile has no effect" in result.out


def test_the_users_timing_cache_is_handed_to_the_worker_and_written_back(monkeypatch):
    monkeypatch.setattr("onnxtrt.build.compiles_kernels_on_load", lambda flavour: False)  # as classic TensorRT
    graph, keys = network("(float[3] x) => (float[3] y) { y = Relu(x) }"), []
    Path("t.cache").write_bytes(b"first")
    for before in (b"first", b"first and more"):
        with Builder(Target(timing_cache=Path("t.cache"))) as builder:
            assert builder._timings.read_bytes() == before
            builder._timings.write_bytes(before + b" and more")
            keys.append(builder.key(graph))
    assert keys[0] != keys[1]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        *((flag, "cannot be honoured") for flag in spelled(REFUSED)),
        ("--saveengine=m.plan", "the nearest is --saveEngine"),
        ("--sparsity=force", "--sparsity=enable"),
        ("--inputIOFormats=fp16:hwc8", "Use chw"),
        ("--memPoolSize=heap:1", "no pool"),
        ("--memPoolSize=4096", "name:value"),
        ("--builderOptimizationLevel=6", "invalid choice"),
        ("--runtimePlatform=WindowsAMD64", ".onnxtrt"),
        ("--fp16 --layerPrecisions=absent:fp32", "no node or module"),
        ("--saveEngine=m.onnx", "overwrite an input"),
        ("--timingCacheFile=m.onnx", "overwrite an input"),
        ("--profile=1 --optShapes=x:1x3", "from 0"),
        ("--profile=0 --optShapes=x:1x3 --profile=1 --optShapes=x:1", "do not match"),
        ("--profile=0 --optShapes=x:1x3 --profile=1 --minShapes=x:4x3 --maxShapes=x:2x3", "min <= opt <= max"),
    ],
)
def test_a_refusal_says_what_to_do(command, flags, cause):
    result = command(f"build m.onnx {SHAPES} {flags}")
    assert result.status == 2 and cause in result.err and not Path("m.engine").exists()


def test_fp16_beside_an_eight_bit_precision_is_for_the_other_layers():
    lines = ["--fp16", "--int8"], ["--best", "--int8"], ["--fp8", "--fp16"], ["--best"]
    assert [build._precision(build._parser().read(line)) for line in lines] == ["int8", "int8", "fp8", "fp16"]


@pytest.mark.parametrize(
    ("pasted", "meant"),
    [
        (["\u2013fp16", "\u2014fp16", "-\u2013fp16", "-fp16", " --fp16\r"], ["--fp16"] * 5),
        (["\u2013min\u2011shapes=\u2018in:0\u2019:1x3", "\u2212o"], ["--min-shapes='in:0':1x3", "-o"]),
        (["--fp16\u00a0\u2013onnx=\u201ca\u2013b.onnx\u201d"], ["--fp16", "--onnx=a\u2013b.onnx"]),
        ([r"C:\TensorRT\bin\trtexec.exe", "^", " ", "\\", "--fp16"], ["--fp16"]),
        (["\u2013model.onnx", "a\u00a0b.onnx", "-1", ""], ["\u2013model.onnx", "a\u00a0b.onnx", "-1", ""]),
    ],
)
def test_pasted_text(pasted, meant):
    assert as_typed(pasted, ["--fp16", "--min-shapes", "--onnx", "-o"]) == meant
