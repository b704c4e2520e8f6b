"""Pooling, resampling and convolution."""

from onnxtrt.ir.passes import Pass
from onnxtrt.surgery.spatial import (
    affine_grid,
    ceil_mode,
    convolution,
    deform_conv,
    grid_sample,
    layout,
    pooling,
    resize,
    roi_align,
    roi_pool,
    unpooling,
)

PASSES: tuple[Pass, ...] = (
    grid_sample.omit_linear_grid_mode,
    grid_sample.expand_cubic_grid_sample,
    grid_sample.expand_grid_sample,
    affine_grid.expand_affine_grid,
    ceil_mode.replace_ceil_mode_with_padding,
    pooling.expand_max_pool,
    pooling.expand_average_pool,
    pooling.expand_lp_pool,
    pooling.expand_global_lp_pool,
    pooling.expand_lrn,
    unpooling.expand_max_unpool,
    unpooling.expand_col2im,
    resize.expand_resize,
    roi_align.expand_roi_align,
    roi_pool.expand_max_roi_pool,
    deform_conv.expand_deform_conv,
    convolution.spell_out_deconvolution_padding,
    convolution.detach_deconvolution_bias,
    convolution.fill_dilated_deconvolution,
    convolution.spread_offset_over_channels,
    layout.crop_before_padding,
    layout.expand_channel_first_space_to_depth,
)
