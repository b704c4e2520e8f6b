"""Boxes and scores for tests of suppression."""

import numpy as np


def scene(images=1, classes=1, boxes=20, seed=0):
    """Whole coordinates and few distinct scores, so that there are exact ties of both overlaps and scores."""
    random = np.random.default_rng([seed, boxes])
    corners = random.integers(0, 2 + int(2 * boxes**0.5), (images, boxes, 2))
    return {
        "boxes": np.concatenate([corners, corners + random.integers(2, 8, corners.shape)], -1).astype(np.float32),
        "scores": (random.integers(0, 2 * boxes, (images, classes, boxes)) / (2 * boxes)).astype(np.float32),
    }


def chain(length, boxes):
    """Each of the first `length` boxes overlaps only its neighbours, and has a better score than the next."""
    left = np.where(np.arange(boxes) < length, 4, 40) * np.arange(boxes)
    corners = np.stack([left, 0 * left, left + 10, 0 * left + 10], -1)
    return {"boxes": corners[None].astype(np.float32), "scores": np.linspace(2, 1, boxes, dtype=np.float32)[None, None]}
