"""The error for a value whose structure is not the one that was recorded."""

from onnxtrt.errors import InputError


class LayoutMismatch(InputError):
    def __init__(self, path: str, found: str, expected: str) -> None:
        super().__init__(
            f"'{path}' is {found}, but the model was converted for {expected}. Convert it with a sample like this call."
        )
        self.path, self.found, self.expected = path, found, expected
