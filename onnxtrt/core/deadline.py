"""The time that a search may take."""

import math
import time


class Deadline:
    def __init__(self, seconds: float = math.inf) -> None:
        self.seconds, self._end = seconds, time.monotonic() + seconds

    @property
    def has_passed(self) -> bool:
        return time.monotonic() > self._end


NEVER = Deadline()
