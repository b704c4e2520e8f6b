"""Operators from outside the standard: ONNX Runtime's fused ones, and the numeric ones of ai.onnx.ml."""

from onnxtrt.ir.passes import Pass
from onnxtrt.surgery.contrib import (
    activations,
    attention,
    early_forms,
    fused,
    grouped_attention,
    layers,
    linear_models,
    norms,
    preprocessing,
    rotary,
)

PASSES: tuple[Pass, ...] = (
    fused.infer_through_fused,
    activations.expand_gelu,
    activations.expand_bias_add,
    layers.expand_fused_conv,
    layers.expand_fused_gemm,
    layers.expand_fused_matmul,
    norms.expand_skip_norm,
    norms.expand_simplified_norm,
    norms.expand_embedding_norm,
    norms.expand_group_norm,
    attention.expand_packed_attention,
    attention.expand_multi_head_attention,
    grouped_attention.expand_grouped_attention,
    rotary.expand_rotary_embedding,
    early_forms.use_standard_operator,
    preprocessing.expand_feature_extractor,
    preprocessing.expand_scaling,
    preprocessing.expand_imputer,
    preprocessing.expand_label_encoder,
    preprocessing.expand_one_hot_encoder,
    preprocessing.expand_feature_vectorizer,
    preprocessing.expand_distances,
    linear_models.expand_linear_regressor,
    linear_models.expand_linear_classifier,
)
