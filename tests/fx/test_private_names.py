"""Private API stays in onnxtrt/fx/, apart from the names listed here."""

import ast
from pathlib import Path

import pytest

import onnxtrt

PACKAGE = Path(onnxtrt.__file__).parent
# Private in name only: PyTorch's manual or its own extensions use them, and they have not changed for years.
STABLE = {"_ops", "_pytree", "_python_dispatch", "_schema", "_overloadname", "_check", "_version", "_nnz"}
STABLE |= {"_assert", "_assert_async"}
NOT_PYTORCH = {"_getframe", "_slotnames", "_make", "_fields", "_asdict", "_replace", "_framework_apis", "_pybind_state"}
NOT_PYTORCH |= {"_exit"}
BY_FOLDER = {
    "kernels": {"_scaled_dot_product_cudnn_attention", "_addmm_activation"},  # if one goes, it only loses its race
    "runtime": {  # it lies below fx/
        *("_C", "_cuda_getDevice", "_cuda_getCurrentRawStream", "_dispatch_has_kernel"),
        *("_jit_get_schemas_for_operator", "_library", "_init_fn"),
        *("_cuda_beginAllocateCurrentThreadToPool", "_cuda_endAllocateToPool", "_cuda_releasePool"),
        *("_cuda_isCurrentStreamCapturing", "_dynamo", "_empty_strided_cuda"),
    },
    "generation": {"_prefill", "_update_model_kwargs_for_generation", "_pad_token_tensor"},  # of transformers
    "symbolic": {"_internal", "_core", "_building", "_tensors", "_prims_common", "_linalg_det", "_qualified_op_name"},
}


def private_names(source):
    """Those that the code imports, or reads from anything but `self`."""
    found = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            paths = [getattr(node, "module", None) or "", *(alias.name for alias in node.names)]
            found.update(() if paths[0].startswith("onnxtrt") else ".".join(paths).split("."))
        elif isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "cls"):
            found.add(node.attr)
    return {name for name in found if name.startswith("_") and not name.endswith("__")}


def own_names(source):
    nodes = list(ast.walk(ast.parse(source)))
    assigned = (node.attr for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store))
    return {*assigned, *(node.name for node in nodes if isinstance(node, ast.FunctionDef))}


def test_only_fx_uses_fragile_private_names():
    sources = {path.relative_to(PACKAGE): path.read_text() for path in PACKAGE.rglob("*.py")}
    sources = {path: source for path, source in sources.items() if path.parts[0] != "fx"}
    allowed = STABLE.union(NOT_PYTORCH, *map(own_names, sources.values()))
    found = {
        str(path): names
        for path, source in sources.items()
        if (names := private_names(source) - allowed - BY_FOLDER.get(path.parts[0], set()))
    }
    assert not found, "move these uses to onnxtrt/fx/, each with its reason and a test"


@pytest.mark.parametrize(
    "source", ["import torch._new", "from torch._new import a", "from torch import _new", "torch._new.a()", "x()._new"]
)
def test_each_way_of_using_a_private_name_is_found(source):
    assert private_names(source) == {"_new"}
