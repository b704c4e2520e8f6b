import pytest
import torch

from onnxtrt import ConversionError, InputError, tensorrt_api
from onnxtrt.runtime import devices
from onnxtrt.tensorrt_api import CLASSIC, FLAVOUR_VARIABLE, RTX, Library, Target, choose_flavour


@pytest.mark.parametrize(
    ("driver", "torch_cuda", "visible", "cause"),
    [
        (None, "13.0", None, "no NVIDIA driver"),
        (13, None, None, "built without CUDA"),
        (12, "13.0", None, "runs CUDA 12, but this PyTorch is for CUDA 13. Update the driver to 580"),
        (13, "12.8", "", "CUDA_VISIBLE_DEVICES is ''"),
        (13, "13.0", None, "nvidia-smi"),
    ],
)
def test_the_cause_of_having_no_gpu(monkeypatch, driver, torch_cuda, visible, cause):
    monkeypatch.setattr(devices, "driver_cuda_version", lambda: driver)
    monkeypatch.setattr(torch.version, "cuda", torch_cuda)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert cause in devices.why_no_gpu()


def test_a_tensorrt_for_a_later_cuda_names_the_package_that_works(monkeypatch, tmp_path):
    (record := tmp_path / "tensorrt_rtx_cu13_libs-1.4.dist-info").mkdir()
    (record / "METADATA").write_text("Name: tensorrt_rtx_cu13_libs")
    monkeypatch.setattr("sys.path", [str(tmp_path)])
    monkeypatch.setenv(FLAVOUR_VARIABLE, "rtx")
    monkeypatch.setattr(devices, "driver_cuda_version", lambda: 13)
    devices.check_cuda_version(Target(0))
    monkeypatch.setattr(devices, "driver_cuda_version", lambda: 12)
    devices.check_cuda_version(Target())  # building needs no driver
    with pytest.raises(ConversionError, match=r"pip install tensorrt-rtx-cu12$"):
        devices.check_cuda_version(Target(0))


@pytest.mark.gpu
def test_the_driver_is_found():
    assert devices.driver_cuda_version() >= int(torch.version.cuda.partition(".")[0])


def test_a_setting_chooses_the_flavour(monkeypatch):
    monkeypatch.setattr(tensorrt_api, "_is_installed", lambda flavour: True)
    for setting, flavour in {"": CLASSIC, "RTX ": RTX, "classic": CLASSIC}.items():
        monkeypatch.setenv(FLAVOUR_VARIABLE, setting)
        assert choose_flavour(has_gpu=True) == flavour
    with pytest.raises(ConversionError, match="needs a GPU"):
        choose_flavour(has_gpu=False)
    monkeypatch.setenv(FLAVOUR_VARIABLE, "lean")
    with pytest.raises(InputError, match="rtx or classic"):
        choose_flavour(has_gpu=True)


def test_a_jetson_is_sent_to_jetpacks_tensorrt_and_not_to_pip(monkeypatch, tmp_path):
    monkeypatch.setattr(tensorrt_api, "_JETSON_RELEASE", tmp_path)
    monkeypatch.delenv(FLAVOUR_VARIABLE, raising=False)
    assert choose_flavour(has_gpu=True) == CLASSIC
    with pytest.raises(ConversionError, match="--system-site-packages"):
        Library("tensorrt_that_a_plain_venv_hides")
