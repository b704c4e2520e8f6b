"""Quantised operators in the forms that TensorRT does not take."""

from onnxtrt.ir.passes import Pass
from onnxtrt.surgery.quantised import blocks, convolutions, int8_kernels, products, qdq, qlinear, round_trips

PASSES: tuple[Pass, ...] = (
    qdq.expand_qdq_of_rejected_layer,
    qdq.expand_rejected_qdq,
    qdq.expand_dynamic_quantise,
    products.expand_integer_matmul,
    products.expand_scaled_matmul,
    products.expand_quantised_gemm,
    products.expand_quantised_attention,
    convolutions.expand_integer_conv,
    qlinear.expand_qlinear,
    blocks.unpack_matmul_weights,
    blocks.unpack_embedding,
    qdq.expand_unsupported_qdq,  # late, as a Q or DQ next to an expanded operator is no longer one of a pair
    round_trips.skip_integer_round_trip,
    int8_kernels.store_quantised_weights,
    int8_kernels.scale_after_layer,
    int8_kernels.use_int8_kernels,
)
