"""Keeping the recipe that passed in the cache, so that the same conversion need not search, time or crash again.

A remembered recipe is checked like any other. If it fails, the conversion starts from the beginning.
"""

from __future__ import annotations

import dataclasses
import functools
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


class RecipeCache:
    """The cache's entry for one task."""

    def __init__(self, task: Task) -> None:
        self._task, self._cache = task, task.job.cache

    def remember(self, recipe: Recipe, findings: Findings) -> None:
        if self._cache.folder is None:
            return
        entry = {
            "graph": self._task.job.builder.key(recipe.network),
            "operations": [dataclasses.asdict(operation) for operation in recipe.operations],
            "outside": dict(recipe.outside),
            "assignment": recipe.assignment and dataclasses.asdict(recipe.assignment),
            "findings": to_plain(findings),
        }
        self._cache.put(self._key, json.dumps(entry).encode())

    def recall(self, first: Recipe) -> tuple[Recipe, Findings] | None:
        """`first` is the recipe that every conversion of this graph starts from."""
        if self._cache.folder is None or (data := self._cache.get(self._key)) is None:
            return None
        entry = json.loads(data)
        recipe = replayed(self._task, first, [Operation(**operation) for operation in entry["operations"]])
        if self._task.job.builder.key(recipe.network) != entry["graph"]:
            return None  # a rewrite has changed, so the nodes' names may have
        assignment = entry["assignment"] and Assignment(**entry["assignment"])
        recipe = dataclasses.replace(recipe, outside=entry["outside"], assignment=assignment)
        return recipe, from_plain(Findings, entry["findings"])

    @functools.cached_property
    def _key(self) -> str:
        """The precisions follow from the values in the trials, so those are part of the key."""
        job, part, feeds = self._task.job, self._task.part, self._task.validator.feeds
        passes, shapes = [step.name for step in surgery.all_passes()], [[x.shape for x in f.values()] for f in feeds]
        settings = [job.options.precision, job.options.tolerance, job.options.may_fall_back, part.signature]
        values = (raw_bytes(array) for feed in feeds for array in feed.values())
        return key_of("recipe", job.builder.key(part.network), repr([*settings, passes, shapes]), *values)
