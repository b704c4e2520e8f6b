"""Scatters, gathers, selection and sorting."""

from onnxtrt.ir.passes import Pass
from onnxtrt.surgery.indexing import broadcast_indices, filtered_rows, masked_update, scatter, selection, top_k

PASSES: tuple[Pass, ...] = (
    selection.replace_non_zero_of_ones,
    masked_update.replace_masked_update,
    masked_update.replace_masked_sum,
    masked_update.count_masked_elements,
    filtered_rows.keep_filtered_rows,
    broadcast_indices.fill_scattered_rows,
    broadcast_indices.measure_inputs,
    scatter.omit_default_reduction,
    scatter.expand_scatter_reduction,
    scatter.lengthen_scatter_data,
    scatter.lengthen_scattered_rows,
    scatter.expand_tensor_scatter,
    top_k.expand_large_top_k,
    selection.replace_constant_compress,
    selection.expand_eye_like,
    selection.lift_vector_arg_max,
    selection.expand_hardmax,
    selection.expand_one_hot,
)
