import os
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pytest

from onnxtrt import InputError
from onnxtrt.build import Builder, Refusal
from onnxtrt.core.cache import Cache, key_of
from onnxtrt.core.segments import Profile
from onnxtrt.core.settings import BuilderSettings
from onnxtrt.tensorrt_api import Target
from tests.graphs import network, normal


def product(seed=0):
    return network("(float[n,64] x) => (float[n,64] y) { y = MatMul(x, w) }", w=normal(64, 64, seed=seed))


def builds(cache, graph, largest=4, target=None):
    with Builder(target, cache) as builder:
        result = builder.build(graph, Profile({"x": ((1, 64), (1, 64), (largest, 64))}))
        return builder.builds, result


@pytest.fixture
def cache(tmp_path):
    return Cache(tmp_path / "cache", 2**30)


def test_a_warm_cache_builds_nothing(cache):
    (first, plan), (second, again) = builds(cache, product()), builds(cache, product())
    assert (first, second) == (1, 0)
    assert (again.data, again.types) == (plan.data, plan.types)


def test_weights_ranges_options_and_gpu_are_all_in_the_key(cache):
    builds(cache, product())
    assert builds(cache, product(seed=1))[0] == 1
    assert builds(cache, product(), largest=5)[0] == 1
    assert builds(cache, product(), target=Target(settings=BuilderSettings(pools={"WORKSPACE": 2**30})))[0] == 1
    assert builds(cache, product(), target=Target(gpu="another card"))[0] == 1


def test_refusals_are_remembered_too(cache):
    graph = network("(float[2,2] m) => (float y) { [det] y = Det(m) }")
    (_, first), (count, second) = builds(cache, graph), builds(cache, graph)
    assert (count, second) == (0, first)


def test_a_crash_may_not_come_again_and_is_forgotten(cache):
    with Builder(cache=cache) as builder:
        builder._remember("key", Refusal("signal 11", crashed=True))
        assert builder.recall("key") is None


def test_a_damaged_entry_is_a_miss(cache):
    builds(cache, product())
    for path in cache.folder.iterdir():
        path.write_bytes(path.read_bytes()[:-1])
    assert builds(cache, product())[0] == 1
    assert builds(cache, product())[0] == 0


def test_the_least_recently_used_go_first_and_other_files_stay(tmp_path):
    cache, keys = Cache(tmp_path, 3500), [key_of(str(number)) for number in range(4)]
    (tmp_path / "notes.txt").write_bytes(bytes(5000))
    for age, key in enumerate(keys[:3]):
        cache.put(key, bytes(1000))
        os.utime(tmp_path / f"{key}.entry", (age, age))
    cache.get(keys[0])
    cache.put(keys[3], bytes(1000))
    assert [cache.get(key) is not None for key in keys] == [True, False, True, True]
    assert (tmp_path / "notes.txt").exists()


def hammer(folder, byte):
    cache, key, seen = Cache(folder, 2**30), key_of("shared"), set()
    for _ in range(100):
        cache.put(key, bytes([byte]) * 100_000)
        seen.add(cache.get(key))
    return seen <= {bytes([1]) * 100_000, bytes([2]) * 100_000}


@pytest.mark.filterwarnings("ignore:.*fork")
def test_two_processes_only_ever_see_whole_entries(tmp_path):
    with ProcessPoolExecutor(2, get_context("fork")) as pool:
        assert all(pool.map(hammer, [tmp_path] * 2, [1, 2]))


def test_a_folder_that_cannot_be_written_only_means_no_cache(tmp_path):
    (tmp_path / "file").touch()
    assert builds(Cache(tmp_path / "file" / "cache", 2**30), product())[1].data


def test_the_environment_moves_it_sizes_it_and_turns_it_off(monkeypatch, tmp_path):
    assert Cache.from_environment().folder is None
    monkeypatch.setenv("ONNXTRT_CACHE", str(tmp_path))
    assert Cache.from_environment().folder == tmp_path
    monkeypatch.setenv("ONNXTRT_CACHE_GB", "lots")
    with pytest.raises(InputError, match="ONNXTRT_CACHE_GB"):
        Cache.from_environment()
