"""How far beyond the sizes that were seen a range should reach."""

FEWEST_TOKENS = 128  # that a range for texts has room for, since the next text is seldom as short as an example
_LARGEST_STEP = 256


def rounded_up(size: int) -> int:
    """To a power of two; a large size, which may be one side of an image, only to a multiple of 256."""
    return min(1 << max(size - 1, 0).bit_length(), -(-size // _LARGEST_STEP) * _LARGEST_STEP)
