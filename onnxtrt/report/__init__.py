"""The report of a conversion or a comparison: the data, and its terminal and HTML views."""

from onnxtrt.report.data import Report

__all__ = ["Report"]
