import functools
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=20, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@functools.cache
def has_gpu():
    import torch

    return torch.cuda.is_available()


def pytest_configure():
    if not has_gpu():
        os.environ["TRITON_INTERPRET"] = "1"  # which Triton reads when it is imported


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(scope="session")
def extras():
    """The folder that `.ci/extras` fills. CI names it, so that these tests cannot skip there."""
    named = os.environ.get("ONNXTRT_TEST_EXTRAS")
    folder = Path(named or Path(__file__).parents[1] / ".venv-extras").absolute()
    if not named and not (folder / ".installed").exists():
        pytest.skip("needs what .ci/extras installs")
    return folder


@pytest.fixture(scope="session")
def triton_runs():
    pytest.importorskip("triton")


@pytest.fixture(autouse=True)
def no_shared_cache(monkeypatch):
    monkeypatch.setenv("ONNXTRT_CACHE", "off")
