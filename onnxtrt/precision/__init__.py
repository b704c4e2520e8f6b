"""Half precision: choosing what stays in fp32, writing the types into the graph, and imitating their rounding."""

from onnxtrt.precision.assignment import Assignment
from onnxtrt.precision.choice import choose, summarise
from onnxtrt.precision.lowering import lower, simulate
from onnxtrt.precision.ranges import RangeMeter
from onnxtrt.precision.searching import search

__all__ = ["Assignment", "RangeMeter", "choose", "lower", "search", "simulate", "summarise"]
