"""Text generation with models of the transformers library, of which no other package knows anything.

One graph computes the logits, keys and values of some new tokens, from a cache of fixed size and an offset into it
(`graphs`). It serves both the prompt and each later token, on buffers that never move (`decoder`). The model's
`forward` is sent there (`generator`), so all of transformers' ways of decoding work, and `loop` is a lean one.

Importing this package does not import transformers.
"""

from __future__ import annotations

import sys
from typing import Any


def can_generate(module: Any) -> bool:
    return "transformers" in sys.modules and isinstance(module, sys.modules["transformers"].GenerationMixin)


def is_cache(value: Any) -> bool:
    """A cache is no result to compare: what it holds for padding means nothing, and the logits show the rest."""
    return isinstance(value, getattr(sys.modules.get("transformers.cache_utils"), "Cache", ()))
