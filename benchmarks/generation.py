"""Time `generate` in onnxtrt, in torch.compile with a static cache, and in eager PyTorch.

    python -m benchmarks.generation [--against NAME...] [--json FILE]

The job is 64 new tokens after 64, greedy and in fp16, for a Llama of SmolLM2-135M's shape with random weights.
"""

from __future__ import annotations

import argparse
import copy
import json
import os
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers

import onnxtrt
from benchmarks.tables import COMPILE, EAGER, OURS
from models.weights import seeded

RIVALS = {"compile": COMPILE, "eager": EAGER}
_TOKENS, _WARM_UP, _ROUNDS = 64, 3, 7


@seeded()
def small_llama() -> tuple[Any, torch.Tensor]:
    sizes: dict[str, Any] = {
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_hidden_layers": 30,
        "vocab_size": 49152,
    }
    config = transformers.LlamaConfig(**sizes, num_attention_heads=9, num_key_value_heads=3, tie_word_embeddings=True)
    model: Any = transformers.LlamaForCausalLM(config)
    return model.eval(), torch.randint(5, 49000, (1, _TOKENS))


def generate(model: Any, ids: torch.Tensor, **more: Any) -> torch.Tensor:
    options = {"max_new_tokens": _TOKENS, "min_new_tokens": _TOKENS, "do_sample": False, "pad_token_id": 0}
    return model.generate(ids, attention_mask=torch.ones_like(ids), **options, **more)


def prepare(contender: str, model: Any, ids: torch.Tensor) -> tuple[Callable[[], torch.Tensor], dict[str, Any]]:
    """The job, and what else there is to say about the contender."""
    if contender == OURS:
        fast = onnxtrt.accelerate(model, lambda model: generate(model, ids), precision="fp16")
        return lambda: generate(fast, ids), {"notes": fast.onnxtrt.report.notes, "steps": fast.onnxtrt.report.seconds}
    half, more = copy.deepcopy(model).half(), {"cache_implementation": "static"} if contender == COMPILE else {}
    return lambda: generate(half, ids, **more), {}


def milliseconds(job: Callable[[], torch.Tensor]) -> float:
    start = time.perf_counter()
    job().cpu()
    return 1e3 * (time.perf_counter() - start)


def render(results: Mapping[str, Mapping[str, Any]]) -> str:
    rows = [["Contender", "median ms", "prepare s", "time / onnxtrt's"], ["---"] * 4]
    for name, figures in results.items():
        ratio = figures["median_ms"] / results[OURS]["median_ms"]
        rows.append([name, f"{figures['median_ms']:.1f}", f"{figures['prepare_s']:.0f}", f"{ratio:.2f}"])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--against", nargs="*", choices=RIVALS, default=list(RIVALS), help="the rivals")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a GPU")
    os.environ["ONNXTRT_CACHE"] = "off"
    model, ids = (each.cuda() for each in small_llama())
    results: dict[str, dict[str, Any]] = {}
    for contender in (OURS, *(RIVALS[name] for name in options.against)):
        start = time.perf_counter()
        job, figures = prepare(contender, model, ids)
        for _ in range(_WARM_UP):
            milliseconds(job)
        figures["prepare_s"] = time.perf_counter() - start
        results[contender] = figures | {"median_ms": statistics.median(milliseconds(job) for _ in range(_ROUNDS))}
        print(contender, json.dumps(results[contender]), flush=True)
        if options.json:
            options.json.write_text(json.dumps(results, indent=1))
    print(render(results))


if __name__ == "__main__":
    main()
