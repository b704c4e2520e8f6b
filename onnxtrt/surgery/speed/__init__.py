"""Rewrites that make an engine faster. Each can be left out without harm to the others."""

from onnxtrt.ir.passes import Pass
from onnxtrt.surgery.speed import (
    attention,
    borders,
    convolutions,
    folding,
    gelu,
    layouts,
    masks,
    products,
    scans,
    selection,
    stems,
    unfolding,
    varying_sizes,
)

PASSES: tuple[Pass, ...] = (
    gelu.approximate_gelu,
    gelu.recognise_tanh_gelu,
    masks.remove_idle_selection,
    attention.use_causal_attention,
    masks.remove_empty_mask,
    masks.remove_softmax_guard,
    folding.fold_padding,
    folding.fold_output_scale,
    folding.fold_input_scale,
    folding.drop_bias_before_norm,
    products.unflatten_gemm,
    products.gather_transposes,
    products.merge_projections,
    borders.pad_with_channels_last,
    stems.embed_patches_by_product,
    stems.pack_strided_stem,
    convolutions.pack_narrow_head,
    convolutions.convolve_before_upsampling,
    unfolding.unfold_small_image,
    products.split_after_heads,
    layouts.merge_layout_chains,
    attention.share_key_value_heads,
    selection.select_rows_early,
    varying_sizes.pool_by_slices,
    varying_sizes.deconvolve_by_phases,
    varying_sizes.widen_convolution,
    scans.sum_in_blocks,
    gelu.gate_gelu_by_sigmoid,
)

# These change which kernels TensorRT picks, for better or worse, so their layers are timed with and without them.
# Those after one that loses are applied again, so the likeliest winners come first.
CONTESTED: tuple[Pass, ...] = (
    stems.pack_strided_stem,
    unfolding.unfold_small_image,
    convolutions.pack_narrow_head,
    convolutions.convolve_before_upsampling,
    gelu.gate_gelu_by_sigmoid,
)
