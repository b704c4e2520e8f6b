"""The form of the graph: opsets, functions, constants, sequences and control flow."""

from onnxtrt.surgery.passes import Pass
from onnxtrt.surgery.structure import cleanup, conditionals, folding, functions, opset

NORMALISE: tuple[Pass, ...] = (
    opset.raise_opset,
    functions.inline_local_functions,
    cleanup.remove_dead_code,
    folding.fold_constants,
    conditionals.inline_constant_if,
    cleanup.resolve_cast_like,
    cleanup.remove_dropout,
    cleanup.remove_no_ops,
    cleanup.remove_identities,
    cleanup.share_common_subexpressions,
)
PASSES: tuple[Pass, ...] = ()
LAST_RESORT: tuple[Pass, ...] = (functions.inline_operator_body,)
