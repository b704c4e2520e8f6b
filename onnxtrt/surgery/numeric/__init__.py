"""Transforms, linear algebra, recurrent cells and attention."""

from onnxtrt.surgery.numeric import (
    attention,
    cumulative,
    defaults,
    draws,
    einsum,
    elimination,
    fourier,
    near_zero,
    products,
    recurrent,
    reductions,
)
from onnxtrt.surgery.passes import Pass

PASSES: tuple[Pass, ...] = (
    defaults.spell_out_upper_triangle,
    defaults.repair_crossed_clip,
    defaults.expand_mean,
    reductions.expand_reduction_over_nothing,
    reductions.stabilise_log_sum_exp,
    products.promote_vector_product,
    products.expand_gemm,
    attention.expand_attention,
    attention.expand_refused_attention,
    attention.expand_refused_rotary_embedding,
    recurrent.put_time_first,
    recurrent.expand_misread_recurrence,
    recurrent.run_gru_forwards,
    recurrent.expand_recurrence,
    einsum.expand_einsum,
    fourier.expand_dft,
    fourier.expand_stft,
    cumulative.expand_cumulative_product,
    elimination.expand_determinant,
    elimination.expand_inverse,
    near_zero.expand_log1p_and_expm1,
    draws.expand_bernoulli,
    draws.expand_multinomial,
)
