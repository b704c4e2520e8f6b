"""The only place that knows TensorRT 10, TensorRT 11 and TensorRT-RTX apart. Does not import torch."""

from __future__ import annotations

import collections
import ctypes
import dataclasses
import enum
import functools
import importlib
import importlib.util
import os
import platform
import re
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from onnxtrt.core.settings import BuilderSettings
from onnxtrt.errors import ConversionError, InputError

RTX, CLASSIC = "tensorrt_rtx", "tensorrt"
FLAVOUR_VARIABLE = "ONNXTRT_TENSORRT"

_OLDEST_CLASSIC = 10  # the first with strongly typed networks
_ERRORS_KEPT, _WARNINGS_KEPT = 20, 50
_DTYPE_NAMES = {"FLOAT": "float32", "HALF": "float16", "BF16": "bfloat16", "FP8": "float8_e4m3fn"}
_REFUSED_CARD = (
    "compute capability",
    "unsupported sm",
    "not supported on this gpu",
    "unsupported gpu",
    "unsupported_cc",
)
_SOURCE_PLACES = re.compile(r"\[\w+\.(?:cpp|h):[^\]]*\]| In \S+ at /\S+:\d+")  # in TensorRT's own source
_INSTALL_CLASSIC = "Install classic TensorRT, which data-centre cards need: pip install tensorrt"
_HOPPER = re.compile(r"\bG?H\d+\b")  # in the name of a card, such as "NVIDIA H200"
_JETSON_RELEASE = Path("/etc/nv_tegra_release")
_FIXED_RTX = (1, 7)  # it reads GridSample's modes, and refuses Hopper cards


class Fault(enum.Enum):
    """A fault that only some releases or cards have, and that a rewrite can name as its reason."""

    CAUSAL_SCALE = enum.auto()  # at some sizes the causal flash kernel applies its scale twice
    ADDED_MASK = enum.auto()  # at some sizes the flash kernel is wrong if a mask is added to the scores
    GRU_HANG = enum.auto()  # a GRU that runs backwards, or on a single row, never ends
    GRID_SAMPLE_MODES = enum.auto()  # the parser takes the mode names of opset 20 for "nearest"
    COMPILES_IN_CALLS = enum.auto()  # some layers get a new kernel for each size of an image; seen on RTX 1.4

    @property
    def scope(self) -> str:
        """The releases and cards that have it, for the docs."""
        if self is Fault.COMPILES_IN_CALLS:
            return "for speed, on RTX"
        return "except on RTX 1.7 and later" if self is Fault.GRID_SAMPLE_MODES else "RTX before 1.7 on Hopper"


def known_faults(flavour: str, version: str, gpu: str | None) -> frozenset[Fault]:
    """The faults of a release on the card of this name. None is for a portable engine, which may run on any."""
    if flavour != RTX:
        return frozenset({Fault.GRID_SAMPLE_MODES})
    if tuple(map(int, version.split(".")[:2])) >= _FIXED_RTX:
        return frozenset({Fault.COMPILES_IN_CALLS})
    if gpu is None or _HOPPER.search(gpu):
        return frozenset(Fault)
    return frozenset({Fault.GRID_SAMPLE_MODES, Fault.COMPILES_IN_CALLS})


@dataclasses.dataclass(frozen=True)
class Target:
    """What to build for. `device` and `gpu` are the card's index and name; without one the plan is portable."""

    device: int | None = None
    gpu: str = ""
    settings: BuilderSettings = dataclasses.field(default_factory=BuilderSettings)
    plugins: tuple[str, ...] = ()
    timing_cache: Path | None = None  # the user's file, which is read before the builds and written after them

    @property
    def flavour(self) -> str:
        return choose_flavour(self.device is not None)

    @property
    def platform(self) -> dict[str, str]:
        """What a plan is tied to."""
        return {"tensorrt": library(self.flavour).name, "gpu": self.gpu, "system": this_system()}

    @property
    def has_host_code(self) -> bool:
        """Whether its plans carry a runtime of their own."""
        return self.settings.is_version_compatible and self.flavour == CLASSIC

    def ignored_settings(self) -> Iterator[str]:
        """A sentence for each setting that this TensorRT has no use for."""
        if self.flavour == CLASSIC:
            return
        if self.settings.is_version_compatible:
            yield (
                "--versionCompatible has no effect: a plan of TensorRT-RTX loads only in the release that built it. "
                "Use classic TensorRT, or write a .onnxtrt file, which is built again for any release."
            )
        if self.timing_cache is not None:
            yield "--timingCacheFile has no effect: TensorRT-RTX does not time kernels while it builds."


def this_system() -> str:
    return f"{platform.system()} {platform.machine()}"


def choose_flavour(has_gpu: bool) -> str:
    """Unless the user has chosen: classic TensorRT if it is installed and can run, else RTX, which needs no GPU."""
    setting = os.environ.get(FLAVOUR_VARIABLE, "")
    match setting.strip().lower():
        case "":
            return CLASSIC if has_gpu and (_is_installed(CLASSIC) or _JETSON_RELEASE.exists()) else RTX
        case "rtx":
            return RTX
        case "classic" if has_gpu:
            return CLASSIC
        case "classic":
            raise ConversionError(
                f"{FLAVOUR_VARIABLE} asks for classic TensorRT, which needs a GPU, and none is in use. "
                "Unset it to build with TensorRT-RTX."
            )
    raise InputError(f"{FLAVOUR_VARIABLE} is {setting!r}. Set it to rtx or classic.")


def _is_installed(flavour: str) -> bool:
    spec = importlib.util.find_spec(flavour)
    return bool(spec and spec.origin)  # a mere folder of that name has no origin


def _install_advice(flavour: str) -> str:
    if _JETSON_RELEASE.exists():
        return "On a Jetson, TensorRT comes with JetPack: make the virtual environment with --system-site-packages."
    return f"Install it: pip install --force-reinstall {flavour.replace('_', '-')}"


def title_of(flavour: str) -> str:
    return "TensorRT-RTX" if flavour == RTX else "TensorRT"


def compiles_kernels_on_load(flavour: str) -> bool:
    """Whether kernels are compiled when an execution context is made, rather than chosen and timed in the build."""
    return flavour == RTX


def has_own_kind_of_nms(flavour: str) -> bool:
    """Whether it builds NonMaxSuppression, but with a meaning that can differ from ONNX's."""
    return flavour == CLASSIC


def repeats_random_numbers(flavour: str) -> bool:
    """Whether an engine's random operators give the same numbers in every call.

    Seen with RTX 1.4 on Hopper. No other release or card has been shown to give new numbers.
    """
    return flavour == RTX


def has_unsteady_fp32_convolutions(flavour: str, gpu: str) -> bool:
    """Hopper cards are outside RTX's support matrix, and there its fp32 convolutions can change from run to run.

    It shows while other processes use the GPU, with or without CUDA graphs and auxiliary streams.
    """
    return flavour == RTX and _HOPPER.search(gpu) is not None


def card_advice(flavour: str, message: str) -> str | None:
    """What to install, if TensorRT's message says that it refuses the card."""
    if not any(words in message.lower() for words in _REFUSED_CARD):
        return None
    return _INSTALL_CLASSIC if flavour == RTX else "Install a TensorRT release that supports this card."


def names_in(message: str) -> set[str]:
    """The words of one of TensorRT's messages that could be the names of nodes."""
    words = set(re.split(r"[\s\[\](),=]+|\.\.\.", message))
    return words | {re.sub(r"(_U?\d+|:)$", "", word) for word in words}  # it numbers the layers that a node becomes


@functools.cache
def library(flavour: str) -> Library:
    return Library(flavour)


class Library:
    """One flavour, with the logger that must outlive everything made from it."""

    def __init__(self, flavour: str) -> None:
        try:
            self.trt: Any = importlib.import_module(flavour)
        except (ImportError, OSError) as error:
            raise ConversionError(f"cannot load {flavour}: {error}. {_install_advice(flavour)}") from error
        self.flavour, self.is_rtx = flavour, flavour == RTX
        self.version: str = self.trt.__version__
        if not self.is_rtx and int(self.version.partition(".")[0]) < _OLDEST_CLASSIC:
            raise ConversionError(f"{self.name} is too old. Upgrade it to {_OLDEST_CLASSIC} or later, or uninstall it.")
        self._lock = threading.Lock()
        self._errors = collections.deque[str](maxlen=_ERRORS_KEPT)
        self.warnings = collections.deque[str](maxlen=_WARNINGS_KEPT)  # the cause of a failed build may be only here
        self._plugins: dict[str, ctypes.CDLL] = {}
        self.logger = self._make_logger()
        if not self.is_rtx:
            self.trt.init_libnvinfer_plugins(self.logger, "")

    @property
    def name(self) -> str:
        return f"{title_of(self.flavour)} {self.version}"

    def take_errors(self) -> str:
        """The errors logged since this was last called. TensorRT returns None or False, and logs the cause."""
        with self._lock:
            errors = list(self._errors)
            self._errors.clear()
        return " ".join(_SOURCE_PLACES.sub("", " ".join(dict.fromkeys(errors))).split())

    def dtype_name(self, dtype: Any) -> str:
        return _DTYPE_NAMES.get(dtype.name, dtype.name.lower())

    def load_plugins(self, paths: Iterable[str]) -> None:
        for path in paths:
            if path not in self._plugins:
                try:
                    self._plugins[path] = ctypes.CDLL(path, ctypes.RTLD_GLOBAL)
                except OSError as error:
                    raise InputError(f"cannot load the plugin library: {error}. Check the path.") from error
                if hasattr(self._plugins[path], "getCreators"):  # else it registered itself while loading
                    self.trt.get_plugin_registry().load_library(path)

    def create_network(self, builder: Any) -> Any:
        """Strongly typed. The flag's bit differs between releases, and the newest have no other kind."""
        flag = getattr(self.trt.NetworkDefinitionCreationFlag, "STRONGLY_TYPED", None)
        return builder.create_network(0 if flag is None else 1 << int(flag))

    def allow_unfused_attention(self, network: Any) -> None:
        """Without this, attention that has no fused kernel (fp32, large heads) fails to build."""
        kind = getattr(self.trt.LayerType, "ATTENTION_INPUT", None)
        for layer in map(network.get_layer, range(network.num_layers)):
            if layer.type == kind:
                layer.__class__ = self.trt.IAttentionInputLayer
                layer.attention.decomposable = True

    def create_config(self, builder: Any, settings: BuilderSettings) -> Any:
        trt, config = self.trt, builder.create_builder_config()
        for name, is_on in settings.flags.items():
            if not (self.is_rtx and name == "VERSION_COMPATIBLE"):
                (config.set_flag if is_on else config.clear_flag)(getattr(trt.BuilderFlag, name))
        for name, size in settings.pools.items():
            config.set_memory_pool_limit(getattr(trt.MemoryPoolType, name), size)
        for name, is_on in settings.tactic_sources.items():
            if (source := trt.TacticSource.__members__.get(name)) is not None:  # later releases have fewer
                bit, sources = 1 << int(source), config.get_tactic_sources()
                config.set_tactic_sources(sources | bit if is_on else sources & ~bit)
        if settings.optimization_level is not None:
            config.builder_optimization_level = settings.optimization_level
        if settings.max_aux_streams is not None:
            config.max_aux_streams = settings.max_aux_streams
        if settings.timing_iterations is not None:
            config.avg_timing_iterations = settings.timing_iterations
        if settings.verbosity is not None:
            config.profiling_verbosity = getattr(trt.ProfilingVerbosity, settings.verbosity)
        if self.is_rtx:
            self._choose_rtx_cards(config, settings)
        elif settings.portable:
            config.hardware_compatibility_level = trt.HardwareCompatibilityLevel.AMPERE_PLUS
        elif settings.same_capability:
            if (level := getattr(trt.HardwareCompatibilityLevel, "SAME_COMPUTE_CAPABILITY", None)) is None:
                raise ConversionError(f"{self.name} cannot build for a compute capability. Upgrade it, or use ampere+.")
            config.hardware_compatibility_level = level
        return config

    def _choose_rtx_cards(self, config: Any, settings: BuilderSettings) -> None:
        """Its default is Ampere and later. A plan for the current card suits all cards of that compute capability."""
        if not settings.portable:
            config.num_compute_capabilities = 1
            config.set_compute_capability(self.trt.ComputeCapability.CURRENT, 0)

    def attach_timing_cache(self, config: Any, saved: bytes) -> Any:
        """Classic TensorRT's record of kernel timings, to be serialised after the build. None on RTX."""
        if self.is_rtx:
            return None
        cache = config.create_timing_cache(saved) or config.create_timing_cache(b"")
        return cache if config.set_timing_cache(cache, False) else None

    def create_context(self, engine: Any, kernels: Kernels | bytes | None, specialise: bool) -> tuple[Any, Any]:
        """A context whose scratch memory the caller supplies, and on RTX the cache of the kernels that it compiles.

        `kernels` is that of an earlier context of this engine, or what one was serialised to.
        """
        user_managed = self.trt.ExecutionContextAllocationStrategy.USER_MANAGED
        if not self.is_rtx:
            return engine.create_execution_context(user_managed), None
        config = engine.create_runtime_config()
        config.set_execution_context_allocation_strategy(user_managed)
        # The default, LAZY, swaps kernels in later, so that what was validated or captured is not what runs.
        strategies = self.trt.DynamicShapesKernelSpecializationStrategy
        config.dynamic_shapes_kernel_specialization_strategy = strategies.EAGER if specialise else strategies.NONE
        shared = kernels if isinstance(kernels, Kernels) else Kernels(config.create_runtime_cache(), kernels)
        shared.attach(config)
        return engine.create_execution_context(config), shared

    def scratch_bytes(self, engine: Any) -> int:
        return int(
            engine.device_memory_size_v2 if hasattr(engine, "device_memory_size_v2") else engine.device_memory_size
        )

    def set_scratch(self, context: Any, address: int, size: int) -> None:
        if hasattr(context, "set_device_memory"):
            context.set_device_memory(address, size)
        else:  # TensorRT 10.0
            context.device_memory = address

    def _make_logger(self) -> Any:
        base = self.trt.ILogger

        def log(_: Any, severity: Any, message: str) -> None:
            if int(severity) <= int(base.WARNING):
                with self._lock:
                    (self._errors if int(severity) <= int(base.ERROR) else self.warnings).append(message)

        return type("Logger", (base,), {"__init__": lambda logger: base.__init__(logger), "log": log})()


class Kernels:
    """RTX's cache of compiled kernels, with the configurations that must outlive the contexts."""

    def __init__(self, cache: Any, saved: bytes | None) -> None:
        self._cache, self._configs = cache, list[Any]()
        if saved and not cache.deserialize(saved):
            cache.reset()

    def attach(self, config: Any) -> None:
        config.set_runtime_cache(self._cache)
        self._configs.append(config)

    def serialize(self) -> bytes:
        return bytes(self._cache.serialize() or b"")
