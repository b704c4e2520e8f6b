"""Integers that include each type's extremes, and a check against NumPy for what ONNX Runtime has no kernel for."""

import numpy as np

from onnxtrt.reference.runner import Reference
from tests.surgery.support import apply, assert_builds, cast_for

CARRIED = ["int8", "uint8", "int16", "uint16", "uint32", "uint64"]
INTEGERS = [*CARRIED, "int32", "int64"]


def spread(dtype, count=40, seed=0):
    """Of every magnitude, shuffled."""
    limits, rng = np.iinfo(dtype), np.random.default_rng(seed)
    extremes = np.array([limits.min, limits.min + 1, limits.max, limits.max // 2, limits.max // 2 + 1, 0, 1, 2], dtype)
    random = rng.integers(limits.min, limits.max, count, dtype, endpoint=True)
    random[::2] >>= rng.integers(0, limits.bits, count // 2).astype(dtype)
    return rng.permutation(np.concatenate([extremes, random]))


def divisors(dtype):
    """Without 0, and without the -1 that makes the processor trap on the lowest dividend."""
    values = spread(dtype, seed=1)
    return np.where((values == 0) | (values.astype(object) == -1), 3, values).astype(dtype)


def assert_computes(step, network, feed, *wanted):
    outcome = apply(step, network, [feed])
    assert step.name in [entry.name for entry in outcome.rewrites], outcome.declined
    built = assert_builds(outcome.network, [feed])
    for got, want in zip(Reference(built, threads=1).run(cast_for(built, feed)).values(), wanted, strict=True):
        np.testing.assert_array_equal(got.astype(want.dtype), want, strict=True)
        if want.dtype.kind in "iu" and want.dtype != np.uint64:  # the carrier itself has wrapped round
            assert got.tolist() == want.tolist()
    return built
