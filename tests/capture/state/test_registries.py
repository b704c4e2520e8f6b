import collections

import pytest
import torch

from onnxtrt.capture import capture


@pytest.mark.parametrize("base", [dict, collections.OrderedDict])
def test_a_registry_that_makes_what_it_gives_out_is_left_as_it_is(base):
    class Registry(base):
        def __iter__(self):
            return super().__iter__()

        def __getitem__(self, name):
            return super().__getitem__(name)()

    registry = Registry(relu=torch.nn.ReLU)

    class Net(torch.nn.Module):
        def forward(self, x):
            return registry["relu"](x)

    assert capture(Net().eval(), torch.randn(3)).host is None
    assert list(base.values(registry)) == [torch.nn.ReLU]
