"""The form of the graph: opsets, functions, constants, sequences and control flow."""

from onnxtrt.ir.passes import Pass
from onnxtrt.surgery.structure import (
    batch_norm,
    cleanup,
    conditionals,
    folding,
    forms,
    functions,
    loops,
    newest,
    opset,
    padding,
    sequences,
    unrolling,
)

# These repeat until none has anything left to do, before any other pass runs.
NORMALISE: tuple[Pass, ...] = (
    opset.raise_opset,
    functions.inline_local_functions,
    cleanup.remove_dead_code,
    folding.fold_constants,
    cleanup.resolve_cast_like,
    cleanup.remove_dropout,
    cleanup.remove_no_ops,
    cleanup.remove_identities,
    cleanup.share_common_subexpressions,
    forms.drop_empty_operands,
    forms.make_range_inputs_scalar,
    forms.name_squeeze_axes,
    forms.fix_channel_count,
    conditionals.inline_decided_if,
    conditionals.split_sequences_of_if,
    conditionals.select_sizes,
    conditionals.select_computed_values,
    sequences.resolve_optional,
    sequences.split_to_known_sequence,
    sequences.unroll_sequence_map,
    sequences.resolve_sequence_length,
    sequences.resolve_sequence_at,
    sequences.resolve_sequence_concat,
    loops.simplify_loops,
    loops.collect_appended_tensors,
    padding.assignment_as_pad,
    padding.merge_transposes,
    padding.merge_pads,
)
PASSES: tuple[Pass, ...] = (
    unrolling.unroll,
    unrolling.unroll_changing_loop,
    loops.collect_joined_tensors,
    loops.count_loop_steps,
    loops.count_scan_axes_from_front,
    conditionals.run_both_branches,
    forms.name_slice_axes,
    forms.lower_transpose_rank,
    batch_norm.fold_batch_norm,
    newest.inline_new_attributes,
)
LAST_RESORT: tuple[Pass, ...] = (functions.inline_operator_body, newest.lower_opset)
