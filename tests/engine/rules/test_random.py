import numpy as np
from engine.oracle import Batched, Case, F, Rows, W, session, table

ONES = Rows(np.ones((1, 64), np.float32))
DRAW = "g () => (r) { r = RandomUniform<shape=[1, 64]>() }"


@table(
    Case("r = RandomNormal<shape=[1, 64]>(); y = Add(x, r)", (9, 21), x=ONES),
    Case("y = RandomUniform<shape=[8, 8], seed=1.0, dtype=11>(); y1 = Neg(x)", x=ONES),
    Case("y = RandomNormalLike(x)", (7, 18), x=ONES),
    Case("y = RandomUniformLike(w); y1 = Neg(x)", x=ONES, w=W(64)),
    Case("h = Mul(x, p); y = Bernoulli(h)", x=ONES, p=0.5),
    Case("y, y1 = Dropout(x, p, t)", x=ONES, p=0.5, t=True),
    Case("y = Multinomial<sample_size=64>(x)", x=ONES),
    Case(f"y = If(c) <then_branch = {DRAW}, else_branch = {DRAW}>; y1 = Neg(x)", c=True, x=ONES),
    Case("r = RandomNormal<shape=[1, 64]>(); y = Add(x, r)", (7,), loops="RandomNormal", x=ONES),
)
def test_equal_rows_get_draws_of_their_own(case, opset):
    model, rows = case.model(opset), case.rows(5, {})
    batched = Batched(model)
    drawn, single = batched.run(rows)["y"], session(model).run(["y"], rows[0])[0]
    assert batched.looped == case.loops
    assert {(row.shape, row.dtype) for row in drawn} == {(single.shape, single.dtype)}
    assert len({row.tobytes() for row in drawn}) == len(rows)


def test_two_equal_nodes_stay_apart():
    case = Case("a = RandomNormalLike(x); b = RandomNormalLike(x); y = Sub(a, b)", x=ONES)
    assert Batched(case.model()).run_whole(case.rows(3, {}))["y"].std() > 1


@table(
    Case("y = Dropout(x)", (7, 11, 18), x=F(1, 3)),
    Case("y, y1 = Dropout(x, p, t)", x=F(3, 1), p=0.5, t=False),
)
def test_dropout_outside_training_changes_nothing(case, opset):
    case.check(opset)
