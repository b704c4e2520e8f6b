"""Keeping the recipe that passed in the cache, so that the same conversion need not search, time or crash again.

A remembered recipe is checked like any other. If it fails, the conversion starts from the beginning.
"""

from __future__ import annotations

import dataclasses
import json

from onnxtrt import surgery
from onnxtrt.core.cache import key_of
from onnxtrt.core.network import raw_bytes
from onnxtrt.pipeline.recipe import Operation, Recipe, replayed
from onnxtrt.pipeline.task import Task
from onnxtrt.precision import Assignment
from onnxtrt.report.data import Divergence
from onnxtrt.report.plain import from_plain, to_plain


@dataclasses.dataclass
class Findings:
    """What the report says about how a recipe was arrived at."""

    notes: list[str]
    divergences: list[Divergence]


def remember(task: Task, recipe: Recipe, findings: Findings) -> None:
    if task.job.cache.folder is None:
        return
    entry = {
        "graph": task.job.builder.key(recipe.network),
        "operations": [dataclasses.asdict(operation) for operation in recipe.operations],
        "outside": dict(recipe.outside),
        "assignment": recipe.assignment and dataclasses.asdict(recipe.assignment),
        "findings": to_plain(findings),
    }
    task.job.cache.put(_key(task), json.dumps(entry).encode())


def recall(task: Task, first: Recipe) -> tuple[Recipe, Findings] | None:
    """`first` is the recipe that every conversion of this graph starts from."""
    if task.job.cache.folder is None or (data := task.job.cache.get(_key(task))) is None:
        return None
    entry = json.loads(data)
    recipe = replayed(task, first, [Operation(**operation) for operation in entry["operations"]])
    if task.job.builder.key(recipe.network) != entry["graph"]:  # a rewrite has changed, so the nodes' names may have
        return None
    assignment = entry["assignment"] and Assignment(**entry["assignment"])
    recipe = dataclasses.replace(recipe, outside=entry["outside"], assignment=assignment)
    return recipe, from_plain(Findings, entry["findings"])


def _key(task: Task) -> str:
    """The precisions follow from the values in the trials, so those are part of the key."""
    options, feeds = task.job.options, task.validator.feeds
    settings: list[object] = [options.precision, options.tolerance, options.may_fall_back, task.part.signature]
    settings += [[step.name for step in surgery.all_passes()], [[x.shape for x in feed.values()] for feed in feeds]]
    values = (raw_bytes(array) for feed in feeds for array in feed.values())
    return key_of("recipe", task.job.builder.key(task.part.network), repr(settings), *values)
