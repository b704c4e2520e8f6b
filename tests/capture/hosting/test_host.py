import pytest
import torch
from torch import nn

from onnxtrt import ConversionError
from tests.capture.support import Converted, check, module


def linear():
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh())


def chooses(self, x, gain=1):
    y = self.stem(x)
    if max(x.numpy().flat) > 1000:
        return self.heads[1](y)
    return self.heads[0](y) * gain


def chooser():
    return module(chooses, stem=linear(), heads=nn.ModuleList([linear(), linear()]))


def test_the_largest_submodules_under_a_branch_are_converted_also_where_it_was_not_taken():
    converted = check(chooser(), torch.rand(2, 4), torch.rand(2, 4) + 2000, kwargs={"gain": 3})
    assert list(converted.graphs) == ["stem", "heads.0", "heads.1"]
    assert all(graph.calls for graph in converted.graphs.values())
    assert "traced" in converted.host.reason and converted.host.source.endswith("if max(x.numpy().flat) > 1000:")


def test_a_branch_deep_inside_leaves_its_neighbours_whole():
    converted = check(nn.Sequential(linear(), chooser(), nn.ReLU()).eval(), torch.rand(2, 4))
    assert list(converted.graphs) == ["0", "1.stem", "1.heads.0", "1.heads.1"]


def test_parts_get_ranges_from_the_runs_and_both_sides_of_a_size_branch():
    model = module(lambda self, x: self.few(x) if x.shape[0] < 4 else self.many(x[1:]), few=linear(), many=linear())
    converted = check(model, torch.rand(2, 4), torch.rand(7, 4), shapes={"x": ((1, 4), (2, 4), (9, 4))})
    spec = converted.graphs["many"].captured.signature.inputs[0]
    assert (spec.low, spec.high) == ((3, 4), (8, 4))


def test_calls_with_other_python_values_still_give_ranges_further_down():
    inner = module(lambda self, x, rows: self.head(x) * rows if x.numpy().sum() > 0 else x, head=linear())
    model = module(lambda self, x: self.inner(x, x.shape[0]), inner=inner)
    converted = check(model, torch.rand(2, 4), shapes={"x": ((1, 4), (2, 4), (9, 4))})
    assert converted.graphs["inner.head"].captured.signature.inputs[0].allowed() == "[1..9, 4]"


def test_a_part_that_gets_other_inputs_runs_in_pytorch():
    converted = check(chooser(), torch.rand(2, 4))
    before = converted.graphs["stem"].calls
    assert converted(torch.rand(5, 4)).shape == (5, 4)
    assert converted.graphs["stem"].calls == before


def test_a_part_whose_rows_the_data_counts_takes_any_number_of_them():
    def forward(self, x):
        kept = x[x[:, 0] > 5]
        return self.head(kept) if x.numpy().any() else kept

    converted = check(module(forward, head=linear()), torch.rand(50, 4) - 1e3)
    before = converted.graphs["head"].calls
    converted(torch.rand(50, 4) + 6)
    assert converted.graphs["head"].calls == before + 1


@pytest.mark.parametrize("change", [lambda part: setattr(part, "scale", 3), lambda part: part.shift.add_(1)])
def test_a_part_that_the_host_changes_runs_in_pytorch(change):
    def forward(self, x):
        if x.max() > 1000:
            change(self.part)
        return self.part(x)

    part = module(lambda self, x: x * self.scale + self.shift, scale=1)
    part.register_buffer("shift", torch.zeros(4))
    check(module(forward, part=part), torch.rand(2, 4), torch.rand(2, 4) + 2000, torch.rand(2, 4))


def test_hooks_run_once():
    model = chooser()
    model.stem.register_forward_hook(lambda layer, args, result: result * 2)
    check(model, torch.rand(2, 4))


def test_the_hosts_state_can_be_reset():
    def forward(self, x):
        self.count += 1
        return self.inner(x) * self.count

    x = torch.rand(2, 4)
    converted = Converted(module(forward, inner=linear(), count=0), x)
    first = converted(x)
    assert torch.allclose(converted(x), 2 * first)
    converted.host.reset_state()
    assert torch.equal(converted(x), first)


def test_code_that_cannot_be_traced_stays_in_python():
    model = module(lambda self, x: self.inner(torch.from_numpy(x.numpy().cumsum(0))), inner=linear())
    assert "cannot be traced" in check(model, torch.rand(2, 4)).host.reason


def test_a_branch_with_nothing_under_it_is_refused_with_its_line(capfd):
    with pytest.raises(ConversionError, match=r"test_host\.py:\d+: .*torch\.where") as caught:
        Converted(module(lambda self, x: x if x.sum() > 0 else x[0]), torch.rand(2))
    assert "\n" not in str(caught.value)
    assert capfd.readouterr() == ("", "")


def test_torch_cond_is_one_graph():
    model = module(lambda self, x: torch.cond(x.sum() > 0, lambda y: self.inner(y), torch.sin, (x,)), inner=linear())
    assert check(model, torch.rand(2, 4), -torch.rand(2, 4)).host is None


def test_a_part_that_the_model_differentiates_runs_in_pytorch():
    def forward(self, x):
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            forces = torch.autograd.grad((self.inner(x) + x * x).sum(), x)[0]
        return self.inner(forces)

    converted = check(module(forward, inner=linear()), torch.randn(2, 4))
    before = converted.graphs["inner"].calls
    converted(torch.randn(2, 4))
    assert converted.graphs["inner"].calls == before + 1


@pytest.mark.parametrize("adjacency", [lambda self, x: self.adjacency, lambda self, x: (x @ x.T).relu().to_sparse()])
def test_sparse_tensors_stay_in_pytorch(adjacency):
    def forward(self, x):
        return torch.sparse.mm(adjacency(self, x), self.inner(x))

    model = module(forward, inner=linear(), adjacency=torch.eye(3).flip(0).to_sparse())
    assert "sparse" in check(model, torch.randn(3, 4), torch.randn(3, 4)).host.reason


def test_a_distribution_needs_no_host(monkeypatch):
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)
    model = module(lambda self, x: torch.distributions.Normal(x, x.exp()).log_prob(x * 2))
    assert check(model, torch.randn(3, 4)).host is None
    with pytest.raises(ValueError, match="scale"):
        torch.distributions.Normal(0.0, -1.0)


def reads_its_settings(self, x):
    if self.ready.item() == 0 or (torch.as_tensor([0.5, 0.2]) == 0).any() or not self.gain.sum() > 0:
        return -x
    for _ in range(self.counts[1]):
        x = x * self.gain
    return x.split(self.counts.tolist(), 1)


def test_a_branch_on_weights_and_constants_alone_needs_no_host():
    model = module(reads_its_settings, gain=nn.Parameter(torch.rand(4)), counts=torch.tensor([1, 3]))
    model.register_buffer("ready", torch.tensor(1))
    assert check(model, torch.randn(2, 4), torch.randn(2, 4)).host is None


def test_a_branch_on_a_random_number_is_not_baked_in():
    with pytest.raises(ConversionError, match="depends on the values"):
        Converted(module(lambda self, x: x * 2 if torch.rand(2).sum() > 5 else x), torch.randn(2, 4))


def written_through_a_view(self, x):
    flags = torch.zeros(2)
    flags[:1].copy_(x.max() > 1e6)
    return x * 2 if flags.any() else x


def counts_in_a_buffer(self, x):
    self.count += 1
    return x * 2 if self.count > 1 else x


@pytest.mark.parametrize(
    "forward",
    [
        written_through_a_view,
        counts_in_a_buffer,
        lambda self, x: x * 2 if torch.ones(x.shape[0]).cumsum(0).eq(5).any() else x,
    ],
)
def test_a_branch_on_a_tensor_that_only_looks_constant_is_not_baked_in(forward):
    model = module(forward)
    model.register_buffer("count", torch.tensor(0))
    calls = torch.randn(2, 4), torch.randn(6, 4) * 1e8
    assert check(model, *calls, shapes={"x": ((1, 4), (2, 4), (8, 4))}).captured.forks
