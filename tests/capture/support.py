"""Runs what capture makes in PyTorch, the way that the runtime runs engines, and compares it with the model."""

import copy

import numpy as np
import torch

from onnxtrt.capture import capture
from onnxtrt.capture.arguments import tensors_in
from onnxtrt.capture.trials import as_feed
from onnxtrt.core.tensors import dtype_name, to_torch


class Graph:
    def __init__(self, captured):
        self.captured, self.calls = captured, 0
        self.function = captured.program.module(check_guards=False)
        self.function._forward_pre_hooks.clear()
        self.state = {item.input: item.initial for item in captured.state}

    def run(self, tensors):
        given = [tensors[name].clone() for name in self.captured.input_names]
        with torch.no_grad():
            outputs = self.function(*given)
        for name, tensor in zip(self.captured.input_names, given, strict=True):
            assert torch.equal(tensor, tensors[name]), f"the graph writes to {name}"
        return dict(zip(self.captured.output_names, outputs, strict=True))

    def __call__(self, *args, **kwargs):
        tensors = self.captured.convention.bind(args, kwargs) | self.state
        types = {name: dtype_name(tensor.dtype) for name, tensor in tensors.items()}
        self.captured.signature.check({name: tensor.shape for name, tensor in tensors.items()}, types)
        outputs = self.run(tensors)
        self.calls += 1
        self.state = {item.input: outputs[item.output] for item in self.captured.state}
        return self.captured.convention.finish(outputs, args, kwargs)


def assert_same(got, expected):
    assert list(got) == list(expected)
    for name, value in expected.items():
        assert (got[name].shape, got[name].dtype) == (value.shape, value.dtype), name
        np.testing.assert_allclose(got[name], value, rtol=1e-4, atol=1e-4, err_msg=name)


class Converted:
    """Checks every trial on construction."""

    def __init__(self, model, sample, **options):
        found = capture(model, sample, **options)
        self.host, self.graphs = found.host, {item.name: Graph(item) for item in found.graphs}
        self.captured = found.graphs[0]
        for graph in self.graphs.values():
            for trial in graph.captured.trials:
                outputs = graph.run({name: to_torch(array).reshape(array.shape) for name, array in trial.feed.items()})
                if trial.expected is not None:
                    assert_same({name: tensor.numpy() for name, tensor in outputs.items()}, trial.expected)
        if self.host:
            self.host.attach(self.graphs)
            for _, got, expected in self.host.replay():
                assert_same(got, expected)
            self.host.reset_state()

    def __call__(self, *args, **kwargs):
        return (self.host or self.graphs[""])(*args, **kwargs)


def check(model, *calls, **options):
    """Convert on the first call, then make all the calls on both. The model goes last, so it must be unchanged."""
    calls = [call if isinstance(call, tuple) else (call,) for call in calls]
    converted = Converted(model, calls[0], **options)
    for call in calls:
        ours, theirs = copy.deepcopy(call), copy.deepcopy(call)
        got = converted(*ours)
        with torch.no_grad():
            expected = model(*theirs, **options.get("kwargs", {}))
        assert type(got) is type(expected)
        assert_same(as_feed(tensors_in((got, ours))), as_feed(tensors_in((expected, theirs))))
    return converted


def module(forward, **attributes):
    """A module in evaluation mode with this `forward` and these attributes."""
    made = type("Net", (torch.nn.Module,), {"forward": forward})()
    for name, value in attributes.items():
        setattr(made, name, value)
    return made.eval()
