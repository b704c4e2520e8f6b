"""What the layers in pyproject.toml cannot say: there is no import circle, and a saved model needs no compiler."""

import graphlib
import subprocess
import sys
from pathlib import Path

import torch

import onnxtrt

COMPILER = {"onnxscript", "onnx_graphsurgeon", "polygraphy", "onnxtrt.capture", "onnxtrt.ir", "onnxtrt.pipeline"}


def test_no_module_imports_itself_by_way_of_others():
    import grimp  # here, so that a machine that runs only the GPU tests need not have it

    graph = grimp.build_graph("onnxtrt", exclude_type_checking_imports=True, cache_dir=None)
    for imported in ("onnxtrt.pipeline.rebuilding", "onnxtrt.accelerating.loading"):
        graph.remove_import(importer="onnxtrt.runtime.loading", imported=imported)
    graphlib.TopologicalSorter(
        {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    ).prepare()


def test_at_most_eight_modules_are_at_the_top():
    assert len(list(Path(onnxtrt.__file__).parent.glob("*.py"))) <= 8


def test_loading_and_calling_a_saved_model_imports_no_compiler(tmp_path):
    model = torch.nn.Sequential(torch.nn.Embedding(9, 4), torch.nn.Linear(4, 2)).eval()
    onnxtrt.convert(model, torch.tensor([1, 2])).save(tmp_path / "net.onnxtrt")
    code = "import sys, torch, onnxtrt; onnxtrt.load(sys.argv[1])(torch.tensor([3, 4])); print(*sys.modules)"
    command = [sys.executable, "-c", code, tmp_path / "net.onnxtrt"]
    loaded = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    assert "onnxtrt.runtime.loading" in loaded and not COMPILER.intersection(loaded)
