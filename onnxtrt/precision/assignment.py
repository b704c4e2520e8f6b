"""The result of choosing a precision."""

import dataclasses
from collections.abc import Mapping


@dataclasses.dataclass(frozen=True)
class Assignment:
    """Every node computes in `precision`, except those in `kept`, which gives by node name the reason for fp32."""

    precision: str
    kept: Mapping[str, str] = dataclasses.field(default_factory=dict)

    def keeping(self, more: Mapping[str, str]) -> "Assignment":
        return Assignment(self.precision, {**more, **self.kept})
