"""Element types that TensorRT lacks, and the operators on them."""

from onnxtrt.ir.passes import Pass
from onnxtrt.surgery.datatypes import bitwise, casts, doubles, float_only, integers, modulo, power, shifts, unsigned

# Rewrites that need to know an operator's true integer type come before the pass that replaces it.
PASSES: tuple[Pass, ...] = (
    doubles.double_to_float,
    casts.bitcast_as_cast,
    casts.widen_narrow_weights,
    shifts.shift_by_arithmetic,
    bitwise.bitwise_not,
    bitwise.bitwise_with_mask,
    bitwise.bitwise_by_table,
    unsigned.choose_unsigned,
    unsigned.order_unsigned,
    unsigned.divide_uint64,
    modulo.integer_mod,
    modulo.float_mod,
    power.integer_power,
    float_only.booleans_as_integers,
    float_only.select_integers_as_floats,
    float_only.integer_relu,
    float_only.integer_matmul,
    integers.carry_integers,
)
