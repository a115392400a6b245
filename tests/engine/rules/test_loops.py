import numpy as np
from engine.oracle import NEWEST, Batched, Bool, Case, F, Int, Rows, W, session, table


def loop(call, nodes, carried="h", results="h2", condition="go2 = Identity(go)"):
    signature = f"(int64 k, bool go, {carried}) => (bool go2, {results})"
    return f"{call} <body = g {signature} {{ {condition}; {nodes} }}>"


def scan(call, nodes, attributes=""):
    return f"{call} <num_scan_inputs = 1, {attributes} body = g (h, e) => (h2, o) {{ {nodes} }}>"


STEP = "f = Cast<to=1>(k); m = Add(h, f); h2 = Mul(m, x)"
UNTIL = "s = ReduceSum<keepdims=0>(h2); go2 = Less(s, limit)"
DOUBLE = {"nodes": UNTIL, "condition": "h2 = Add(h, h)"}
SUM = "h2 = Add(h, e); o = Mul(h2, e)"


@table(
    Case(
        loop('y = Loop(n, "", z)', STEP), (9, 11, 13, NEWEST), n=Rows(2, 0, 3), x=F(1, 3), z=F(1, 3)
    ),
    Case(loop("y = Loop(n, c, z)", STEP), n=Rows([0]), c=Bool(), x=F(3), z=W(3)),
    Case(loop("y = Loop(n, c, z)", STEP), (7,), n=3, c=True, x=F(3, 1), z=W(3, 1)),
    Case(
        loop('y = Loop("", c, x)', **DOUBLE),
        c=Rows(True, True, False),
        x=F(1, 2, low=0.1),
        limit=9.0,
    ),
    Case(loop("y = Loop(n, c, x)", **DOUBLE), n=3, c=True, x=F(2, low=0.1), limit=9.0),
    Case(loop('y = Loop(n, "", z)', "h2 = Gather(x, k)"), n=Rows(3, 1, 0), x=F(3, 2), z=W(2)),
    Case(loop('y = Loop(n, "", x)', "h2 = Neg(h)"), n=Rows(1, 2), x=F(1, "seq")),
    Case(
        loop('y, y1 = Loop(n, "", z)', STEP + "; o = Neg(h2)", results="h2, o"),
        (11, 18),
        shared="n",
        n=Rows(3),
        x=F(1, 2),
        z=W(1, 2),
    ),
    Case(
        loop('y, y1 = Loop(n, "", x)', "h2 = Neg(h); o = Abs(h)", results="h2, float[1, 2] o"),
        shared="n",
        n=Rows(0),
        x=F(1, 2),
    ),
    Case(loop('y, y1 = Loop(n, "", x)', "h2 = Neg(h); o = Neg(k)", results="h2, o"), n=2, x=F(2)),
    Case(loop('y = Loop(n, "", z)', "h2 = Concat<axis=1>(h, x)"), n=3, x=F(1, 2), z=F(1, 1)),
    Case(
        loop('y, y1 = Loop(n, "", z, z)', "h2 = Neg(j); j2 = Add(j, x)", "h, j", "h2, j2"),
        n=3,
        x=F(1, 2),
        z=W(1, 2),
    ),
    Case(
        loop('y, r = Loop(n, "", x)', "h2 = Neg(h); o = Abs(h)", results="h2, o")
        + "; y1 = ReduceSum(r)",
        loops="Loop ReduceSum",
        when="n",
        n=Rows(1, 3),
        x=F(2),
    ),
    # onnxruntime heeds the body's condition even where the node is given none.
    Case(
        loop(
            'y, r = Loop(n, "", x)',
            "h2 = Neg(h); o = Abs(h)",
            results="h2, o",
            condition="go2 = Less(k, one)",
        )
        + "; y1 = Shape(r); y2 = Flatten<axis=0>(r)",
        n=4,
        one=1,
        x=F(1, 2),
    ),
    Case(
        loop(
            'y = Loop(n, "", z)',
            "i = NonZero(h); s = ReduceSum<keepdims=0>(i); t = Add(x, s); h2 = Mod(t, two)",
        ),
        loops="NonZero ReduceSum",
        n=3,
        two=2,
        x=Int(6, high=2),
        z=np.ones(6, int),
    ),
    Case(
        "e = SequenceEmpty();"
        + loop('r = Loop(n, "", e)', "h2 = SequenceInsert(h, x)")
        + "; y = ConcatFromSequence<axis=0>(r)",
        (13, 18),
        loops="Loop ConcatFromSequence",
        n=2,
        x=F(1, 2),
    ),
    Case(scan("y, y1 = Scan(z, x)", SUM), (9, 11, NEWEST), x=F(4, 1, 2), z=F(1, 2)),
    Case(
        scan(
            "y, y1 = Scan(z, x)",
            SUM,
            "scan_input_axes=[-1], scan_output_axes=[1], scan_input_directions=[1],",
        ),
        x=F(1, 2, "seq"),
        z=F(1, 2),
    ),
    Case(scan("y, y1 = Scan(z, w)", "h2 = Add(h, e); o = Neg(e)"), w=W(3, 2), z=F(2)),
)
def test_rows_match(case, opset):
    case.check(opset)


def test_a_row_that_has_stopped_is_not_run_again():
    """A second iteration of the first row would read at the index 9."""
    text = loop('y = Loop(n, "", z)', "h2 = Gather(x, h)")
    Case(text, n=Rows(1, 2), x=Rows([9, 0], [1, 0]), z=0).check(placements=[{}])


def test_a_scan_keeps_its_ranks_behind_an_unknown_operator():
    case = Case(
        "y, y1 = Scan(z, x) <num_scan_inputs = 1, body = g (h, e) => (float[2] h2, float[2] o)"
        "{ s = Add(h, e); h2 = custom.Step(s); o = custom.Step(e) }>",
        functions='<domain: "custom", opset_import: ["": 18]> Step (p) => (q) { q = Softmax(p) }',
        z=F(2),
        x=F(3, 2),
    )
    model, unknown = case.model(), case.model()
    del unknown.functions[:]
    batched = Batched(unknown, functions=model.functions)
    assert batched.looped == {"Step"}
    batched.compare(session(model), case.rows(3, {}))
