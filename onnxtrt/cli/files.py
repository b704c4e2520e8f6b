"""The files that a command line names: outputs checked before any work starts, modules, and input data."""

from __future__ import annotations

import argparse
import importlib
import os
import runpy
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from onnxtrt.core.files import COMPILED_SUFFIXES
from onnxtrt.errors import InputError


def check_output(flag: str, path: Path | None, suffixes: Sequence[str] | None, sources: Iterable[Path]) -> None:
    if path is None:
        return
    if os.path.exists(path) and any(map(path.samefile, filter(os.path.exists, sources))):
        raise InputError(f"{flag} {path} would overwrite an input. Choose another path.")
    if os.path.exists(path) and not os.path.isfile(path):
        raise InputError(f"{flag} {path} is a folder or a device. Name a file.")
    if suffixes is not None and path.suffix.lower() not in suffixes:
        raise InputError(f"cannot tell what to write to {flag} {path}. End its name in {' or '.join(suffixes)}.")
    _check_writable(flag, Path(os.path.realpath(path)).parent)


def check_shared_outputs(flags: argparse.Namespace) -> None:
    read = [file for path in (*flags.models, *flags.inputs) for file in (path.iterdir() if path.is_dir() else [path])]
    check_output("--report", flags.report, (".html", ".json"), read)
    check_folder("--reproducer", flags.reproducer)


def check_folder(flag: str, folder: Path | None) -> None:
    """One that is made if it is missing."""
    if folder is not None:
        _check_writable(flag, next(path for path in (folder, *folder.absolute().parents) if os.path.exists(path)))


def import_modules(names: Iterable[str]) -> None:
    for name in names:
        try:
            _import(name)
        except (Exception, SystemExit) as error:
            raise InputError(
                f"--import {name} failed: {type(error).__name__}: {error}. Check that it is installed and imports."
            ) from error


def onnx_calls(paths: Sequence[Path], model: Path) -> list[Any]:
    """The data in `--inputs`. Only an ONNX file is asked for the input names that `.npy` files may go by."""
    from onnxtrt.onnx_source import read_network
    from onnxtrt.onnx_source.datafiles import read_calls

    return read_calls(
        paths, lambda: [] if model.suffix.lower() in COMPILED_SUFFIXES else read_network(model).input_names
    )


def _import(name: str) -> None:
    if name.endswith((".so", ".dll")):
        import torch

        torch.ops.load_library(name)
    elif name.endswith(".py"):
        sys.path.append(str(Path(name).absolute().parent))
        runpy.run_path(name)
    else:
        sys.path.append(os.getcwd())  # which Python leaves out for an installed command
        importlib.import_module(name)


def _check_writable(flag: str, folder: Path) -> None:
    if not os.path.isdir(folder):
        raise InputError(f"there is no folder {folder} for {flag}. Create it, or choose another path.")
    if not os.access(folder, os.W_OK | os.X_OK):
        raise InputError(f"the folder {folder} for {flag} is not writable. Choose another path.")
