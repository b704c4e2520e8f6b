"""The order of the passes. Each family lists its own."""

from onnxtrt.surgery import contrib, datatypes, indexing, numeric, quantised, spatial, speed, structure

ORDER = (
    *structure.NORMALISE,
    *contrib.PASSES,
    *quantised.PASSES,
    *spatial.PASSES,
    *indexing.PASSES,
    *numeric.PASSES,
    *structure.PASSES,
    *datatypes.PASSES,
    *structure.LAST_RESORT,
    *speed.PASSES,
)
