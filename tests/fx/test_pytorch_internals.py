"""One test for each thing that onnxtrt/fx/ relies on. A failure here means that PyTorch has changed that thing."""

import contextlib

import numpy as np
import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from onnxtrt.errors import Untranslatable
from onnxtrt.fx import dispatch, fakes, memory, modules, torchscript, tracer
from onnxtrt.fx.origin import origin_of
from onnxtrt.fx.symbolic_numpy import NUMPY, TORCH, numpy_types
from tests.capture.support import module

aten = torch.ops.aten
pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")


def traced(function):
    """Exports `function` for a vector whose length is dynamic, and is 5 in the example."""
    model = module(lambda self, x: function(x))
    with tracer.sizes_may_be_one():
        return torch.export.export(model, (torch.ones(5),), dynamic_shapes=({0: torch.export.Dim.AUTO},), strict=False)


def operators(program):
    return [node.target for node in program.graph.nodes if node.op == "call_function"]


@pytest.fixture(scope="module")
def fake():
    return next(iter(traced(lambda x: x + 1).graph.nodes)).meta["val"]


class TestDispatch:
    def test_modes_can_be_paused(self):
        seen = set()

        class Functions(TorchFunctionMode):
            def __torch_function__(self, func, types, args=(), kwargs=None):
                seen.add("function")
                return func(*args, **(kwargs or {}))

        class Operators(TorchDispatchMode):
            def __torch_dispatch__(self, func, types, args=(), kwargs=None):
                seen.add("dispatch")
                return func(*args, **(kwargs or {}))

        for pause, expected in [
            (contextlib.nullcontext, {"function", "dispatch"}),
            (dispatch.without_dispatch_modes, {"function"}),
            (dispatch.without_modes, set()),
        ]:
            with Functions(), Operators(), pause():
                seen.clear()
                torch.ones(1)
                assert seen == expected

    def test_an_autograd_function_shows_while_it_runs(self):
        class Asks(torch.autograd.Function):
            @staticmethod
            def forward(context, x):
                return x + dispatch.in_autograd_function()

        with torch.no_grad():
            assert Asks.apply(torch.zeros(())) == 1 and not dispatch.in_autograd_function()

    def test_names_and_overloads(self):
        assert dispatch.qualified_name(aten.add) == dispatch.qualified_name(aten.add.Tensor) == "aten::add"
        assert dispatch.overload_for(aten.add, (torch.ones(1), torch.ones(1)), {}) is aten.add.Tensor

    def test_only_a_given_fake_kernel_counts(self):
        @torch.library.custom_op("fx_tests::copy", mutates_args=())
        def copy(x: torch.Tensor) -> torch.Tensor:
            return x.clone()

        assert not dispatch.has_fake_kernel(torch.ops.fx_tests.copy.default)
        copy.register_fake(torch.empty_like)
        assert dispatch.has_fake_kernel(torch.ops.fx_tests.copy.default) and dispatch.has_fake_kernel(aten.add.Tensor)

    def test_decompositions(self):
        assert dispatch.is_composite(aten.linear.default) and not dispatch.is_composite(aten.mm.default)
        x = torch.tensor([-1.0, 2.0])
        for operator in (aten.square.default, aten.silu.default, aten.relu.default):
            torch.testing.assert_close(dispatch.pytorch_decomposition(operator)(x), operator(x))


class TestFakes:
    def test_the_mode_comes_from_the_tensors_or_is_the_active_one(self, fake):
        assert fakes.is_fake(fake) and fakes.fake_mode_of([1, fake]) is fake.fake_mode
        assert fakes.fake_mode_of([torch.ones(1)]) is None
        with fakes.new_fake_mode() as mode:
            assert fakes.fake_mode_of([]) is mode

    def test_a_guard_can_be_refused_before_it_is_added(self, fake):
        guards = list(fake.fake_mode.shape_env.guards)
        with pytest.raises(Untranslatable), fakes.decomposing(fake.fake_mode):
            bool(fake.shape[0] > 3)
        assert fake.fake_mode.shape_env.guards == guards

    def test_a_symbolic_size_can_be_evaluated(self, fake):
        size = fake.shape[0]
        assert fakes.value_at(size * 2 + 1, {str(size): 10}) == 21 and fakes.value_at(size, {}) is None
        assert type(fakes.simplified(size - size)) is int
        environment = size.node.shape_env  # as probing reads it
        assert environment.backed_var_to_val[size.node.expr] == 5 and 5 in environment.var_to_range[size.node.expr]

    def test_operators_can_be_kept_out_of_a_trace(self):
        def function(x):
            with fakes.untraced():
                x.cos()
            return x.sin()

        assert operators(traced(function)) == [aten.sin.default]


class TestTracer:
    def test_a_test_for_one_leaves_a_guard_that_names_the_asking_file(self):
        guards = []

        def function(x):
            with tracer.watching_guards(x.shape[0], lambda *guard: guards.append(guard)):
                return x if x.shape[0] == 1 else x + 1

        traced(function)
        expression, file, _ = guards[0]
        holds, _ = tracer.as_python(expression, [str(*expression.free_symbols)])
        assert file == __file__ and holds(2) and not holds(1)

    def test_guards_are_printed_without_pytorch_names(self, fake):
        size = fake.shape[0]
        holds, text = tracer.as_python((torch.sym_int(torch.sym_sqrt(size)) > 2).node.expr, [str(size)])
        assert holds(9) and not holds(8) and "sqrt(" in text and "torch" not in text and "math" not in text

    def test_the_graph_can_be_read_and_a_failed_node_removed(self):
        def function(x):
            y = x.sin()
            assert tracer.node_of(y, tracer.current_tracer()).target is aten.sin.default
            with pytest.raises(RuntimeError):
                torch.mm(y, y)
            tracer.erase_failed_node()
            assert list(tracer.current_tracer().graph.nodes)[-1].target is aten.sin.default
            return y

        traced(function)
        assert tracer.current_tracer() is None

    def test_distributions_can_skip_their_checks(self, monkeypatch):
        monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)
        with tracer.unchecked_distributions():
            torch.distributions.Normal(0.0, -1.0)
        with pytest.raises(ValueError):
            torch.distributions.Normal(0.0, -1.0)

    def test_nodes_record_their_module_and_line(self):
        def forward(self, x):
            return self.inner(x)

        program = torch.export.export(module(forward, inner=nn.ReLU()), (torch.ones(2),), strict=False)
        origin = origin_of(program.graph.find_nodes(op="call_function", target=aten.relu.default)[0])
        assert origin.module == "inner" and origin.source.endswith("return self.inner(x)")

    def test_numpy_calls_on_a_size_are_traced(self):
        with numpy_types():
            program = traced(lambda x: x + TORCH.from_numpy(NUMPY.arange(x.shape[0]).astype(np.float32)))
        assert program.module()(torch.zeros(3)).tolist() == [0, 1, 2]


class TestMemory:
    def test_the_mark_survives_reads_and_is_cleared_by_a_write_without_moving_the_data(self):
        tensor = torch.ones(3)
        address = tensor.data_ptr()
        memory.mark_copy_on_write(tensor)
        assert tensor.sum() == 3 and memory.is_copy_on_write(tensor)
        tensor.data.neg_()
        assert not memory.is_copy_on_write(tensor) and tensor.data_ptr() == address

    def test_only_views_have_the_same_storage_address(self):
        first, second = torch.empty(0), torch.empty(0)
        assert memory.storage_address(first) == memory.storage_address(first[:]) != memory.storage_address(second)


class TestModules:
    def test_members_leave_out_bookkeeping(self):
        model = module(lambda self, x: x, inner=nn.ReLU(), weight=nn.Parameter(torch.ones(1)), count=1)
        model.register_buffer("mean", torch.ones(1))
        assert modules.members(model).keys() == {"inner", "weight", "count", "mean", "training"}
        assert not any(name.endswith("refs") for name in modules.members(nn.LSTM(1, 1)))

    def test_hooks_are_in_their_tables(self):
        model = nn.ReLU()
        model.register_forward_hook(print)
        model.register_forward_pre_hook(repr)
        assert [list(vars(model)[name].values()) for name in modules.HOOK_TABLES] == [[print], [repr]]
        assert modules.UNREAD_TABLES.isdisjoint({*modules.HOOK_TABLES, *modules.MEMBER_TABLES})

    def test_calls_can_be_routed(self):
        model = nn.Identity()
        model.register_forward_hook(lambda module, args, result: result + 1)
        modules.route(model, lambda x: "routed")
        assert model(1) == "routed" and modules.call_unrouted(model, 1) == 2

    def test_a_compiled_module_gives_its_original(self):
        model = nn.ReLU()
        assert modules.compiled_from(torch.compile(model, backend="eager")) is model
        assert modules.compiled_from(model) is None

    def test_dynamo_records_data_under_the_known_name(self):
        targets = []

        def backend(graph, inputs):
            modules.detach_for_data(graph.graph)
            targets.extend(node.target for node in graph.graph.nodes)
            return graph

        torch.compile(lambda x: x.data + 1, backend=backend)(torch.ones(1))
        assert torch.detach in targets

    def test_an_exported_program_says_how_it_takes_its_arguments(self):
        a, b, c = torch.rand(3, 2)
        program = torch.export.export(module(lambda self, pair, k: pair[0] + pair[1] * k), ([a, b],), {"k": c}).module()
        assert modules.positional_count(program) == 1
        assert list(map(id, modules.flat_arguments(program, ([a, b],), {"k": c}))) == [id(a), id(b), id(c)]


class Scripted(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.weight, self.count = nn.ReLU(), nn.Parameter(torch.ones(1)), 2
        self.register_buffer("mean", torch.ones(1))

    def forward(self, x):
        return self.inner(x) * self.weight


class TestTorchScript:
    def test_attributes_have_their_kinds(self):
        kinds = {name: kind for kind, name, _ in torchscript.attributes(torch.jit.script(Scripted()))}
        assert kinds.items() >= {"inner": "module", "weight": "parameter", "mean": "buffer", "count": "other"}.items()

    def test_graphs_keep_submodule_calls_schemas_and_lines(self):
        graph, schema = torchscript.methods(torch.jit.script(Scripted()))["forward"]
        nodes = {node.kind(): node for node in graph.nodes()}
        assert "onnxtrt::call" in nodes and schema.arguments[1].name == "x"
        assert torchscript.overload_name(nodes["aten::mul"].schema()) == "Tensor"
        file, _, code = torchscript.source_line(nodes["aten::mul"].sourceRange())
        assert (file, code) == (__file__, "return self.inner(x) * self.weight")
