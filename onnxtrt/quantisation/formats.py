"""The two 8-bit formats, symmetric about zero as TensorRT needs them."""

import dataclasses

import ml_dtypes
import numpy as np

_HALF = np.finfo(np.float16)


@dataclasses.dataclass(frozen=True)
class Format:
    name: str
    dtype: np.dtype
    largest: float

    @property
    def is_integer(self) -> bool:
        return self.dtype.kind == "i"

    def scale(self, peak: np.ndarray | float) -> np.ndarray:
        """The step that reaches `peak`. It is a float16 number, so that lowering the graph to fp16 keeps it."""
        exact = np.clip(np.asarray(peak, np.float32) / self.largest, _HALF.smallest_subnormal, _HALF.max)
        half = exact.astype(np.float16)
        above = np.nextafter(half, _HALF.max)
        return np.where(half < exact, above, half).astype(np.float32)

    def levels(self, values: np.ndarray, scale: np.ndarray) -> np.ndarray:
        steps = np.clip(values / scale, -self.largest, self.largest)
        return (np.rint(steps) if self.is_integer else steps).astype(self.dtype)


FORMATS = {
    "int8": Format("int8", np.dtype(np.int8), 127),
    "fp8": Format("fp8", np.dtype(ml_dtypes.float8_e4m3fn), 448),
}
