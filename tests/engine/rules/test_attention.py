import numpy as np
from engine.oracle import NEWEST, Batched, Case, F, Int, Rows, W, session, table

MS = "com.microsoft"
GQA = f"y, y1, y2 = {MS}.GroupQueryAttention<num_heads=2, kv_num_heads=1>"
INT32 = {"dtype": np.int32}


@table(
    Case(
        "y = Attention<q_num_heads=2, kv_num_heads=2>(q, q, v)",
        (23,),
        q=F(1, 3, 4),
        v=F(1, 3, "seq"),
    ),
    Case(
        "y, y1, y2, y3 = Attention(q, q, q, m, p, p)",
        (23,),
        q=F(1, 2, 1, 4),
        m=W(1, 5),
        p=F(1, 2, "seq", 4),
    ),
    Case(
        f"{GQA}(q, k, k, p, p, n, t)",
        shared="t",
        q=F(1, 1, 16),
        k=F(1, 1, 8),
        p=F(1, 1, 3, 8),
        n=Rows([3], **INT32),
        t=Rows(4, **INT32),
    ),
    Case("y = Attention<is_causal=1>(q, k, k)", (23,), q=F(1, 2, 3, 4), k=F(1, 1, 3, 4)),
    Case(
        "y, y1, y2 = Attention(q, q, q, m, p, p)",
        (23, NEWEST),
        q=F(1, 2, 1, 4),
        m=F(1, 3),
        p=F(1, 2, 2, 4),
    ),
    Case(
        "y = Attention<q_num_heads=2, kv_num_heads=2>(q, q, q, m)",
        (23,),
        q=F(2, 3, 4),
        m=F(1, 2, 3, 3),
    ),
    Case("y = Attention(q, q, q, m)", (23,), q=F(1, 2, 3, 4), m=F(2, 3, 3)),
    Case(
        "y = RotaryEmbedding(x, c, s, i)",
        (23,),
        x=F(1, 2, 3, 4),
        c=F(6, 2),
        s=W(6, 2),
        i=Int(1, 3, high=6),
    ),
    Case("y = RotaryEmbedding<num_heads=2>(x, c, c)", (23,), x=F(1, 3, 8), c=F(1, 3, 2)),
    Case(f"y = {MS}.RotaryEmbedding(x, i, c, c)", x=F(1, 3, 8), i=Int(1, 3, high=6), c=W(6, 2)),
    Case(f"y = {MS}.RotaryEmbedding(x, i, c, c)", x=F(1, 2, 3, 4), i=Int(1, high=4), c=W(6, 2)),
    Case(f"y = {MS}.RotaryEmbedding(x, i, c, c)", x=F(1, 1, 8), i=Int(1, 1, high=4), c=W(6, 2)),
    Case(
        f"y = {MS}.Attention<num_heads=2>(x, w, b, m)",
        x=F(1, 3, 4),
        w=W(4, 12),
        b=W(12),
        m=Int(1, low=1, high=4, **INT32),
    ),
    Case(
        f"y = {MS}.Attention<num_heads=2>(x, w, b, m)",
        loops="Attention",
        x=F(1, 3, 4),
        w=W(4, 12),
        b=W(12),
        m=Rows([3, 1], [2, 0], **INT32),
    ),
    Case(
        f'y, y1 = {MS}.Attention<num_heads=2, unidirectional=1>(x, w, b, "", p)',
        x=F(1, 1, 4),
        w=W(4, 12),
        b=W(12),
        p=F(2, 1, 2, 3, 2),
    ),
    Case(
        f'y = {MS}.MultiHeadAttention<num_heads=2>(q, k, k, "", m, b)',
        q=F(1, 2, 4),
        k=F(1, 3, 4),
        m=Rows([[1, 1, 0]], [[1, 0, 1]], **INT32),
        b=F(1, 2, 2, 3),
    ),
    Case(
        f'y, y1, y2 = {MS}.MultiHeadAttention<num_heads=2>(q, q, q, "", "", "", p, p)',
        q=F(1, 1, 4),
        p=F(1, 2, "seq", 2),
    ),
    Case(
        f'{GQA}(q, k, k, "", "", n, t)', q=F(1, 3, 16), k=F(1, 3, 8), n=np.int32([2]), t=np.int32(3)
    ),
    Case(
        f"{GQA}(q, k, k, p, p, n, t)",
        q=F(1, 1, 16),
        k=F(1, 1, 8),
        p=F(1, 1, 3, 8),
        n=Rows([3], **INT32),
        t=np.int32(4),
    ),
    Case(
        f"{GQA}(q, k, k, p, p, n, t)",
        loops="GroupQueryAttention",
        q=F(1, 2, 16),
        k=F(1, 2, 8),
        p=F(1, 1, 3, 8),
        n=np.int32([4]),
        t=np.int32(5),
    ),
)
def test_rows_match(case, opset):
    case.check(opset)


ROTARY = f"y, y1, y2 = {MS}.GroupQueryAttention<num_heads=2, kv_num_heads=1, do_rotary=1"


def rotary_case(inputs, tokens, total, attributes="", pairs=8, **values):
    values = {"q": F(1, tokens, 32), "i": Int(1, tokens, high=9), **values}
    lengths = {"n": np.int32([total - 1]), "t": Rows(total, **INT32)}
    caches = {"c": np.cos(3 * W(16, pairs)), "s": np.sin(3 * W(16, pairs))}
    text = f"{ROTARY}{attributes}>({inputs}, n, t, c, s, i)"
    return Case(text, shared="t", **values, **lengths, **caches)


@table(
    rotary_case('q, k, k, "", ""', 3, 3, k=F(1, 3, 16)),
    rotary_case('q, k, k, "", ""', 1, 1, ", rotary_interleaved=1", k=F(1, 1, 16)),
    rotary_case('q, "", "", "", ""', 3, 3, q=F(1, 3, 128)),
    rotary_case("q, k, k, p, p", 1, 5, k=F(1, 1, 16), p=F(1, 1, "seq", 16)),
    rotary_case("q, k, k, p, p", 1, 5, k=F(1, 1, 16), p=F(1, 1, 4, 16), i=Int(1, 2, high=9)),
)
def test_each_row_is_rotated_by_its_own_positions(case, opset):
    case.check(opset)


@table(
    Case(
        'y, y1, y2 = Attention(q, q, q, "", p, p)', (23, 24), q=F(1, 2, 1, 4), p=F(1, 2, "seq", 4)
    ),
    Case("y, y1, y2 = Attention(q, k, k)", (23,), q=F(1, 1, 1, 4), k=F(1, 1, "seq", 4)),
    Case(f"y, y1, y2 = {MS}.MultiHeadAttention<num_heads=2>(q, q, q)", q=F(1, "seq", 4)),
    Case(
        f'y, y1 = {MS}.Attention<num_heads=2, unidirectional=1>(x, w, b, "", p)',
        x=F(1, 1, 4),
        w=W(4, 12),
        b=W(12),
        p=F(2, 1, 2, "seq", 2),
    ),
)
def test_a_cache_of_open_length_keeps_its_batch_axis(case, opset):
    case.check(opset)


def test_a_query_of_unknown_rank_loops():
    text = 'y, y1, y2, y3 = Attention(q, q, q, "", p, p)'
    case = Case(text, q=F(1, 2, 1, 4), p=F(1, 2, "seq", 4))
    model, axes = case.model(23), {"q": "shared"}
    model.graph.input[0].type.tensor_type.ClearField("shape")
    batched = Batched(model, axes, uninferred=["y", "y1", "y2", "y3"])
    assert batched.looped == {"Attention"}
    batched.compare(session(model), case.rows(3, axes))
