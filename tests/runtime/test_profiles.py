"""One engine with several optimization profiles."""

import dataclasses
import json
import zipfile

import pytest
import torch

import onnxtrt
from onnxtrt.build import Builder, Refusal
from onnxtrt.core.cache import Cache
from onnxtrt.core.segments import Plan, Profile
from onnxtrt.runtime import archive
from onnxtrt.runtime.devices import find_target
from onnxtrt.runtime.launcher import CALLS_BEFORE_CAPTURE
from tests.graphs import normal
from tests.runtime.test_on_gpu import RANGE, assert_right, graph


def rows(low, high):
    return Profile({"x": ((low, 64), (high, 64), (high, 64))})


# No profile holds all the shapes, so TensorRT would refuse a call on the wrong one.
PROFILES = [rows(8, 8), rows(1, 16), rows(17, 512)]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A saved model as it was converted, and the same with all of PROFILES."""
    one, several = (tmp_path_factory.mktemp("profiles") / name for name in ("one.onnxtrt", "several.onnxtrt"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("onnxtrt.pipeline.profiles.can_check_profiles", lambda job: False)
        onnxtrt.convert(graph(), normal(8, 64), shapes=RANGE).save(one)
    contents, segment = archive.read(one), segment_in(one)
    with Builder(find_target()) as builder:
        segment = dataclasses.replace(segment, profiles=PROFILES, plan=builder.build(segment.network, *PROFILES))
    archive.write(several, dataclasses.replace(contents, part=dataclasses.replace(contents.part, segments=[segment])))
    return one, several


def segment_in(path):
    (segment,) = archive.read(path).part.segments
    return segment


def manifest_of(path):
    with zipfile.ZipFile(path) as zipped:
        return json.loads(zipped.read("manifest.json"))


def test_only_several_profiles_need_format_2(files):
    one, several = files
    assert (manifest_of(one)["format"], manifest_of(several)["format"]) == (1, 2)
    assert manifest_of(one)["segments"][0]["ranges"] == {"x": [[1, 64], [8, 64], [512, 64]]}
    assert (segment_in(one).profiles, segment_in(several).profiles) == ([Profile(RANGE)], PROFILES)


def test_a_call_takes_the_narrowest_profile_that_holds_its_shapes(files):
    segment = segment_in(files[1])
    assert [segment.profile_for({"x": torch.empty(n, 64)}) for n in (8, 9, 17, 513, 0)] == [0, 1, 2, None, None]


def test_every_profile_reaches_the_builder_and_the_cache_s_key(files, tmp_path):
    network, (fixed, small, _) = segment_in(files[0]).network, PROFILES
    with Builder(find_target(), Cache(tmp_path, 2**30)) as builder:
        for profiles in ([fixed], [fixed, small], [small, fixed], [fixed, small]):
            assert isinstance(builder.build(network, *profiles), Plan)
        assert builder.builds == 3
        assert isinstance(builder.build(network, fixed, Profile({"x": ((1, 63),) * 3})), Refusal)
        assert "no range" in builder.build(network).message


@pytest.mark.gpu
@pytest.mark.filterwarnings("error", "ignore:.*slower than the original")
def test_the_engine_serves_each_profile_before_and_after_capture(files):
    fast = onnxtrt.load(files[1])
    for _ in range(CALLS_BEFORE_CAPTURE + 1):
        for count in (100, 8, 3):
            x = torch.randn(count, 64).cuda()
            assert_right(fast(x), x)
    (runner,) = fast._runners[0].executor.lanes[0].runners
    assert runner.engine.handle.num_optimization_profiles == len(PROFILES)
