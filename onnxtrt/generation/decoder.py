"""The KV cache of one batch of sequences, and the steps that extend it. This is the same with and without a GPU."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch

from onnxtrt.core.tensors import torch_dtype
from onnxtrt.generation.sizes import Sizes
from onnxtrt.runtime.bound import BoundCall
from onnxtrt.runtime.executor import Executor

Layers = Sequence[tuple[torch.Tensor, torch.Tensor]]
Project = Callable[[torch.Tensor], Sequence[torch.Tensor]]


class _Buffers:
    """The graph's inputs for one batch size and capacity, and the step for one token that is bound to them.

    Only one set is in use at a time, so all have their keys and values in the same `memory`. The mask is true
    beyond the offset, where the causal mask hides the cache anyway, so a step need not touch it.
    """

    def __init__(
        self, sizes: Sizes, executor: Executor, memory: Sequence[torch.Tensor], batch: int, capacity: int
    ) -> None:
        self.batch, self.capacity, self._sizes, self._executor = batch, capacity, sizes, executor
        shapes = [*sizes.past.sized(batch, capacity), *sizes.cross.sized(batch, sizes.source)]
        stacks = [block[: math.prod(shape)].view(shape) for block, shape in zip(memory, shapes, strict=True)]
        self.past, self.cross = stacks[: len(sizes.past.shapes)], stacks[len(sizes.past.shapes) :]
        zeros = functools.partial(torch.zeros, device=executor.device, dtype=torch.int64)
        self.tokens, self.positions, self.offset = zeros(batch, 1), zeros(batch, 1), zeros(1)
        self.mask = torch.ones(batch, capacity, dtype=torch.bool, device=executor.device)
        self.source_mask = torch.ones(batch, sizes.source, dtype=torch.bool, device=executor.device)
        self.logits = zeros(batch, sizes.logits, dtype=torch_dtype(sizes.logits_type))
        self.step = self.bound(self.tokens, self.positions)

    def bound(self, tokens: torch.Tensor, positions: torch.Tensor) -> BoundCall:
        inputs = {"tokens": tokens, "offset": self.offset, "mask": self.mask}
        inputs |= {f"past.{index}": stack for index, stack in enumerate(self.past)}
        inputs |= {f"cross.{index}": stack for index, stack in enumerate(self.cross)}
        inputs |= {"positions": positions} if self._sizes.takes_positions else {}
        inputs |= {"source_mask": self.source_mask} if self._sizes.takes_source_mask else {}
        past, offset, logits, count = self.past, self.offset, self.logits, tokens.shape[1]

        def append(outputs: Mapping[str, torch.Tensor]) -> None:
            places = offset if count == 1 else offset + torch.arange(count, device=offset.device)
            for index, stack in enumerate(past):
                stack.index_copy_(3, places, outputs[f"new.{index}"].to(stack))
            logits.copy_(outputs["logits"])
            offset.add_(count)
            positions.add_(count)

        return BoundCall(self._executor, inputs, append)


class Decoder:
    """Use it inside `in_use`. `project` gives the stacked keys and values of an encoder's result.

    `rows` and `length` are those of the present sequences, without what they are padded with.
    """

    @torch.inference_mode(False)  # the buffers must take writes in any mode
    def __init__(self, sizes: Sizes, executor: Executor, project: Project | None = None) -> None:
        self.sizes, self.device = sizes, executor.device
        self.rows = self.length = self._source_length = 0
        self._lane, self._project, self._lock = executor.lanes[0], project, threading.RLock()
        most = sizes.batches[-1]
        shapes = [*sizes.past.sized(most, sizes.capacities[-1]), *sizes.cross.sized(most, sizes.source)]
        with self.in_use():
            memory = [torch.zeros(math.prod(shape), dtype=sizes.cache_dtype, device=self.device) for shape in shapes]
            self.buffers = {
                key: _Buffers(sizes, executor, memory, *key)
                for key in itertools.product(sizes.batches, sizes.capacities)
            }
            self._now = next(iter(self.buffers.values()))
            if self.device.type == "cuda":
                self._warm_up()

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Threads take turns, and the caller's stream waits for the work of the last."""
        on_gpu = self.device.type == "cuda"
        with self._lock, torch.no_grad(), torch.cuda.device(self.device) if on_gpu else contextlib.nullcontext():
            if on_gpu and torch.cuda.current_stream().cuda_stream != self._lane.stream_handle:
                self._lane.change_stream()
            yield

    def start(self, rows: int, encoded: torch.Tensor | None = None, source_mask: torch.Tensor | None = None) -> None:
        """Begin new sequences. Raises InputError, and changes nothing, if the encoder's result does not fit."""
        stacks = self._project(encoded.to(self.device)) if self._project and encoded is not None else ()
        batch = next(size for size in self.sizes.batches if size >= rows)
        self.rows, self.length = rows, 0
        self._take(self.buffers[batch, self.sizes.capacities[0]])
        now = self._now
        now.source_mask.fill_(True)
        for stack, new in zip(now.cross, stacks, strict=True):
            self._source_length = length = new.shape[3]
            stack.zero_()[:, :rows, :, :length] = new
            now.source_mask[:rows, length:] = False
            if source_mask is not None:
                now.source_mask[:rows, :length] = source_mask

    def restore(self, layers: Layers, length: int) -> None:
        """Go on from these keys and values. A layer with a sliding window has only those of the latest tokens."""
        self._make_room(length + 1)
        for ours, theirs in zip(self.sizes.past.split(self._now.past), layers, strict=True):
            for view, tensor in zip(ours, theirs, strict=True):
                view[: self.rows, :, length - tensor.shape[2] : length] = tensor
        self.length = length
        self._now.offset.fill_(length)

    def read(
        self, tokens: torch.Tensor, mask: torch.Tensor | None, positions: torch.Tensor | None, keep: int = 1
    ) -> torch.Tensor:
        """The logits of the last `keep` of these tokens. `mask` covers the earlier tokens too."""
        rows, count = tokens.shape
        self._make_room(self.length + count)
        now = self._now
        now.mask.fill_(True)
        if mask is not None:
            now.mask[:rows, : self.length + count] = mask
        together, logits = count - keep + 1, []  # the graph gives only the last logits of a piece
        starts = [*range(0, together, self.sizes.chunk), *range(together, count + 1)]
        for start, end in itertools.pairwise(starts):
            inputs = now.tokens, now.positions
            if end - start > 1:
                inputs = now.tokens.new_zeros(now.batch, end - start), now.tokens.new_zeros(now.batch, end - start)
            inputs[0][:rows] = tokens[:, start:end]
            if positions is not None:
                inputs[1][:rows] = positions[:, start:end]
            (now.step if end - start == 1 else now.bound(*inputs))()
            logits += [now.logits[:rows].clone()] if end >= together else []
        if positions is not None:
            now.positions[:rows] = positions[:, -1:] + 1
        self.length += count
        return torch.stack(logits, 1)

    def step(self, tokens: torch.Tensor) -> torch.Tensor:
        """Append one visible token to each row, at the next position. The logits last until the next call."""
        self._make_room(self.length + 1)
        now = self._now
        now.tokens[: self.rows, 0] = tokens
        now.step()
        self.length += 1
        return now.logits[: self.rows]

    def step_unless(self, ended: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor | None:
        """The step is enqueued before `ended` is read, so that the GPU never waits for the host, and may be undone."""
        has_ended = ended.to("cpu", non_blocking=True)
        copied = torch.cuda.current_stream(ended.device).record_event() if ended.is_cuda else None
        logits = self.step(tokens)
        if copied is not None:
            copied.synchronize()
        if not has_ended:
            return logits
        self.length -= 1
        self._now.offset.sub_(1)
        self._now.positions.sub_(1)
        return None

    def reorder(self, order: torch.Tensor) -> None:
        now, order = self._now, order.to(self.device)
        for view in (*(stack[:, :, :, : self.length] for stack in now.past), *now.cross):
            view[:, : self.rows] = view.index_select(1, order)
        now.source_mask[: self.rows] = now.source_mask.index_select(0, order)

    def layers(self) -> tuple[Layers, Layers]:
        """Views of the keys and values of the tokens so far, and of those of the encoder's result."""
        past = [stack[:, : self.rows, :, : self.length] for stack in self._now.past]
        cross = [stack[:, : self.rows, :, : self._source_length] for stack in self._now.cross]
        return self.sizes.past.split(past), self.sizes.cross.split(cross)

    def _take(self, buffers: _Buffers) -> None:
        """Attention weighs hidden values by zero, which would not hide an infinity from earlier sequences."""
        self._now = buffers
        for tensor in (*buffers.past, buffers.tokens, buffers.positions, buffers.offset):
            tensor.zero_()
        buffers.mask.fill_(True)

    def _make_room(self, length: int) -> None:
        old = self._now
        if length <= old.capacity:
            return
        kept = [stack[:, :, :, : self.length].clone() for stack in old.past]
        self._take(new := self.buffers[old.batch, next(size for size in self.sizes.capacities if size >= length)])
        for stack, tensor in zip(new.past, kept, strict=True):
            stack[:, :, :, : self.length] = tensor
        new.mask[:, : old.capacity] = old.mask
        for name in ("positions", "offset", "source_mask"):
            getattr(new, name).copy_(getattr(old, name))

    def _warm_up(self) -> None:
        """Capture every step. A prompt comes last, since a capture may have taken the context that prompts use."""
        for buffers in self.buffers.values():
            self._take(buffers)
            buffers.step.capture()
        self._take(now := self._now)
        now.bound(now.tokens.new_zeros(now.batch, 2), now.tokens.new_zeros(now.batch, 2))()
        torch.cuda.current_stream().synchronize()
