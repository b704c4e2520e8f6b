"""The trials that only the graph can suggest: ids across its tables, and inputs that take each branch of an If."""

from __future__ import annotations

import dataclasses

from onnxtrt.core.program import Part
from onnxtrt.samples.choosing import Chooser, MakeTrial
from onnxtrt.trials.branches import take_branches
from onnxtrt.trials.tables import across_tables


def with_graph_trials(part: Part, make_trial: MakeTrial) -> Part:
    """The part with these trials after its own, and with a note for what they leave unchecked."""
    chooser = Chooser(make_trial, part.trials)
    for variation in across_tables(part):
        chooser.add(variation)
    take_branches(part, part.network, chooser)
    return dataclasses.replace(part, trials=chooser.trials, notes=[*part.notes, *chooser.notes])
