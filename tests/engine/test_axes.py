import pytest
from engine.oracle import Batched, Case, F, Int, W, convert, session

import rebatch

GRU = 'y, y1 = GRU<hidden_size=2>(x, w, r, "", "", h)'
RECURRENT = Case(GRU, x=F(1, 1, 3), h=F(1, 1, 2), w=W(1, 6, 3), r=W(1, 6, 2))


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        (Case("y = Neg(x)", x=F(1, 3)), {"x": 0, "y": 0}),
        (Case("y = Neg(x)", x=F(3, 1, 2)), {"x": 1, "y": 1}),
        (Case("y = Neg(x)", x=F(3)), {"x": "new", "y": "new"}),
        (Case("y = Neg(x)", x=F("seq", 3)), {"x": "new", "y": "new"}),
        (Case("y = Transpose(x)", x=F(1, 1, 3)), {"x": 0, "y": 2}),
        (Case("y = ReduceSum<keepdims=0>(x)", x=F(1, 3)), {"x": 0, "y": "new"}),
        (
            Case("y = Neg(t); y1 = Reshape(x, s)", x=F(1, "seq"), t=F(1), s=[-1]),
            {"x": 0, "t": 0, "y": 0, "y1": "new"},
        ),
        (
            Case("y = Neg(x); y1 = Concat<axis=0>(h, x)", x=F("seq", 3), h=F(1, 3)),
            {"x": "new", "h": 0, "y": "new", "y1": "new"},
        ),
        (
            Case("y = Neg(x); y1 = Add(h, x)", x=F("seq", 3), h=F(1, 3)),
            {"x": "new", "h": 0, "y": "new", "y1": "new"},
        ),
        (Case("y = Add(x, t)", x=F(1, 3), t=F()), {"x": 0, "t": "new", "y": 0}),
        (Case("y = Gather(w, i)", w=W(5, 3), i=Int(1, "seq", high=5)), {"i": 0, "y": 0}),
        (RECURRENT, {"x": 1, "h": 1, "y": 2, "y1": 1}),
        (
            Case(
                "u = Unsqueeze(x, a); y = Neg(x); y1 = Concat<axis=0>(h, u)",
                x=F(1, 3),
                h=F(1, 1, 3),
                a=[0],
            ),
            {"x": 0, "h": 1, "y": 0, "y1": 1},
        ),
    ],
)
def test_the_axes_that_are_found(case, expected):
    model = case.model()
    batched = Batched(model, expect=expected)
    batched.compare(session(model), case.rows(7, {}))
    assert batched.conversion.axes == expected


@pytest.mark.parametrize(
    ("case", "name", "reason"),
    [
        (Case("y = Neg(x)", x=F(1, 3)), "x", "its only axis of size 1"),
        (Case("y = Neg(x)", x=F(3)), "x", "it has no axis of size 1"),
        (Case("y = Neg(x)", x=F("N", 3)), "x", "already declared as open"),
        (RECURRENT, "h", "an operator has its batch there"),
        (RECURRENT, "y1", "it is the next state of 'h'"),
    ],
)
def test_the_reason_says_what_decided_the_axis(case, name, reason):
    _, conversion = convert(case.model())
    assert (conversion.inputs | conversion.outputs)[name].reason == reason


@pytest.mark.parametrize(
    ("axes", "x_shape", "y_shape"),
    [
        ({"x": -1, "y": 0}, (1, 3, 5), (5, 3, 1)),
        ({"x": 0, "y": "new"}, (5, 3, 1), (5, 1, 3, 1)),
        ({"x": "new", "y": 2}, (5, 1, 3, 1), (1, 3, 5)),
    ],
)
def test_given_axes_are_followed(axes, x_shape, y_shape):
    batched = Case("y = Softmax<axis=1>(x)", x=F(1, 3, 1)).check(placements=[axes])
    assert batched.session.run(["y"], {"x": W(*x_shape)})[0].shape == y_shape


def test_an_output_of_shared_inputs_alone_is_shared():
    case = Case("y = Mul(x, t); y1 = Neg(t)", shared="t", x=F(1, 3), t=F(1))
    assert case.check().run_whole(case.rows(5, {"t": "shared"}))["y1"].shape == (1,)


@pytest.mark.parametrize(
    ("given", "wrong"),
    [
        ({}, {"x": 2}),
        ({}, {"x": "new"}),
        ({}, {"y": "new"}),
        ({"x": 2}, {"x": 0}),
        ({"y": 2}, {"y": 0}),
    ],
)
def test_the_oracle_fails_a_converter_that_picks_a_wrong_axis(monkeypatch, given, wrong):
    """The converted model computes the right rows, and reports the axes that it really has."""
    real = rebatch.convert
    monkeypatch.setattr(rebatch, "convert", lambda a, b, _, **rest: real(a, b, wrong, **rest))
    with pytest.raises(AssertionError, match=f"the batch axis of {next(iter(wrong))} is not"):
        Case("y = Neg(x)", x=F(1, 3, 1)).check(placements=[given])


@pytest.mark.parametrize(
    ("axes", "message"),
    [
        ({"xx": 0}, "'xx' is not among.*Did you mean 'x'"),
        ({"x": 2}, "Axis 2 is out of range for 'x'"),
        ({"y": 1}, "Axis 1 of 'y' has the size 3.*Use the axis 0, or 'new'"),
        ({"x": "shared"}, "Every input is 'shared'"),
        ({"y": "shared"}, "'y' differs between rows"),
    ],
)
def test_impossible_axes_are_refused(axes, message):
    with pytest.raises(rebatch.UsageError, match=message):
        convert(Case("y = Neg(x)", x=F(1, 3)).model(), axes)


@pytest.mark.parametrize(("shape", "noted"), [((4, 3), True), ((1, 3), False), ((4,), False)])
def test_a_model_traced_at_a_larger_batch_gets_a_note(shape, noted):
    notes = Case("y = Softmax<axis=0>(x)", x=F(*shape)).check(placements=[{}]).conversion.notes
    assert ["traced at batch 4" in note for note in notes] == [True] * noted
