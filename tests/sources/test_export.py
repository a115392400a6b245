import functools
from collections import OrderedDict, namedtuple
from unittest import mock

import onnx
import pytest
import torch
from support import files_under, run_model

import rebatch
from rebatch.sources.export import leaves, map_tensors
from rebatch.sources.pytorch import Module
from rebatch.sources.training import training_mode_advice

pytestmark = pytest.mark.filterwarnings("ignore")
EXPORTERS = pytest.mark.parametrize("dynamo", [True, False])


@pytest.fixture(autouse=True, scope="module")
def _operators_listed_once():
    """For each export with dynamo, torch would parse the source of every operator again."""
    from torch.onnx._internal.exporter._registration import onnxscript_apis as apis

    with mock.patch.object(apis, "get_torchlib_ops", functools.cache(apis.get_torchlib_ops)):
        yield


class Net(torch.nn.Module):
    def __init__(self, pack=lambda a, b: a):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.norm, self.drop = (
            torch.nn.Linear(32, 32),
            torch.nn.BatchNorm1d(32),
            torch.nn.Dropout(),
        )
        self.pack = pack

    def forward(self, x, y=None):
        hidden = self.drop(self.norm(self.layer(x if y is None else x - y)))
        return self.pack(hidden, hidden.sum(1))


@EXPORTERS
@pytest.mark.parametrize(
    "pack", [lambda a, b: a, lambda a, b: (b, [a, a + 1]), lambda a, b: {"z": a, "a": b}]
)
def test_results_of_any_structure_validate_and_modes_are_kept(tmp_path, dynamo, pack):
    net = Net(pack).train()
    net.norm.eval()
    rebatch.export(
        net, (torch.randn(1, 32), torch.randn(1, 32)), tmp_path / "m.onnx", True, dynamo=dynamo
    )
    assert (net.training, net.drop.training, net.norm.training) == (True, True, False)
    assert files_under(tmp_path) == ["m.onnx"]


@EXPORTERS
@pytest.mark.parametrize("keep", [True, False])
def test_a_mismatch_raises(tmp_path, dynamo, keep):
    net = Net(lambda a, b: a + 1 if torch.onnx.is_in_onnx_export() else a)
    with pytest.raises(rebatch.MismatchError, match="differs from the module's"):
        rebatch.export(
            net,
            torch.randn(1, 32),
            tmp_path / "m.onnx",
            True,
            keep,
            dynamo=dynamo,
            external_data=True,
        )
    assert len(files_under(tmp_path)) == (2 if keep else 0)


@EXPORTERS
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_tied_and_strided_weights_are_stored_exactly(tmp_path, dynamo, dtype):
    class Tied(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.a = self.b = torch.nn.Parameter(
                torch.randn(24, 24, generator=torch.manual_seed(0)).to(dtype).t()
            )

        def forward(self, x):
            return x @ self.a @ self.b

    net = Tied()
    rebatch.export(net, torch.ones(1, 24, dtype=dtype), tmp_path / "m.onnx", dynamo=dynamo)
    (stored,) = onnx.load(tmp_path / "m.onnx").graph.initializer
    assert stored.raw_data == net.a.detach().contiguous().view(torch.int16).numpy().tobytes()


def test_validation_says_when_the_runtime_lacks_a_type(tmp_path):
    net = torch.nn.Linear(4, 4, bias=False).to(torch.bfloat16)
    with pytest.raises(rebatch.ModelError, match="no kernel for this operator in this type"):
        rebatch.export(
            net, torch.ones(1, 4, dtype=torch.bfloat16), tmp_path / "m.onnx", True, dynamo=False
        )


def test_an_input_that_nothing_reads(tmp_path):
    class Second(torch.nn.Module):
        def forward(self, unused, x):
            return x * 2

    rebatch.export(
        Second(), (torch.zeros(1, 3), torch.ones(1, 3)), tmp_path / "m.onnx", True, dynamo=False
    )
    assert len(onnx.load(tmp_path / "m.onnx").graph.input) == 1


def test_map_tensors_keeps_container_types_and_visits_tensors_in_export_order():
    Pair = namedtuple("Pair", "first second")
    a, b, c = torch.arange(3.0)
    tree = (OrderedDict(z=a, y=[None, b]), Pair("text", c))
    numbers = iter([10, 20, 30])
    mapped = map_tensors(lambda tensor: tensor + next(numbers), tree)
    assert leaves(mapped) == [10, 21, "text", 32]
    assert [type(part) for part in (*mapped, mapped[0]["y"])] == [OrderedDict, Pair, list]
    assert leaves(tree) == [0, 1, "text", 2]


@EXPORTERS
def test_a_module_that_writes_to_its_inputs_leaves_the_example_unchanged(tmp_path, dynamo):
    class InPlace(torch.nn.Module):
        def forward(self, x, states):
            return x * states[0].add_(1)

    example = (torch.ones(1, 3), [torch.ones(1, 3)])
    rebatch.export(InPlace(), example, tmp_path / "m.onnx", True, dynamo=dynamo)
    assert example[1][0].tolist() == [[1, 1, 1]]


@pytest.mark.parametrize("as_last_argument", [False, True])
def test_keywords_out_of_the_signatures_order_validate(tmp_path, as_last_argument):
    class Keywords(torch.nn.Module):
        def forward(self, x, a=None, scale=3.0, b=None):
            return x + scale * a - b

    x, a, b = torch.arange(6.0).reshape(3, 1, 2)
    keywords = {"b": b, "a": a}
    args, options = ((x, keywords), {}) if as_last_argument else (x, {"kwargs": keywords})
    rebatch.export(Keywords(), args, tmp_path / "m.onnx", True, dynamo=False, **options)
    assert len(onnx.load(tmp_path / "m.onnx").graph.input) == 4


def test_a_program_with_time_first_keeps_its_steps(tmp_path):
    class Differences(torch.nn.Module):
        def forward(self, x):
            return x.cumsum(0) - x[2]

    steps = torch.arange(14.0).reshape(7, 1, 2)
    time = {0: torch.export.Dim("time", min=3)}
    program = torch.export.export(Differences(), (steps,), dynamic_shapes=[time])
    torch.export.save(program, tmp_path / "m.pt2")
    Module.load(str(tmp_path / "m.pt2"), None).export(tmp_path / "m.onnx")
    converted = rebatch.convert(tmp_path / "m.onnx", tmp_path / "b.onnx", verify=False)
    assert converted.inputs["x"].axis == 1
    batch = torch.arange(30.0).reshape(5, 3, 2)
    (got,) = run_model(tmp_path / "b.onnx", x=batch.numpy())
    assert got.tolist() == Differences()(batch).tolist()


def test_eager_timing_feeds_the_batch_to_keywords_too():
    class Difference(torch.nn.Module):
        def forward(self, x, a=None, b=None):
            return x + a - b

    one = torch.zeros(1, 2)
    module = Module(Difference(), (one,), {"dynamo": False, "kwargs": {"b": one, "a": one}})
    feed = {name: torch.full((3, 2), 2.0**k).numpy() for k, name in enumerate("xab")}
    row = {name: array[:1] for name, array in feed.items()}
    with module.eager_calls([row], feed, 3, torch.get_num_threads()) as ((call,), rows):
        assert rows == 3 and call().tolist() == [[-1, -1]] * 3


@pytest.mark.parametrize(
    ("layer", "depends_on_mode"),
    [
        (torch.nn.Dropout(), True),
        (torch.nn.BatchNorm1d(2), True),
        (torch.nn.Dropout(0.0), False),
        (torch.nn.BatchNorm1d(2, track_running_stats=False), False),
        (torch.nn.InstanceNorm1d(2), False),
    ],
)
def test_training_mode_is_recognised_where_it_matters(layer, depends_on_mode):
    for training in (True, False):
        program = torch.export.export(layer.train(training), (torch.ones(1, 2, 4),))
        assert bool(training_mode_advice(program)) == (training and depends_on_mode)


def test_a_program_in_training_mode_is_explained(tmp_path):
    torch.manual_seed(0)
    row = torch.ones(1, 64)
    program = torch.export.export(torch.nn.Dropout(), (row,))
    torch.export.save(program, tmp_path / "m.pt2")
    with pytest.raises(rebatch.ModelError, match=r"m\.pt2.*training mode.*dropout.*eval\(\)"):
        Module.load(str(tmp_path / "m.pt2"), None)
    with pytest.raises(rebatch.MismatchError, match="training mode"):
        rebatch.export(program, row, tmp_path / "m.onnx", True, dynamo=True)
