import numpy as np
import onnx
import pytest
from engine.oracle import Batched, Case, F, Int, Str, session, table

ML = "ai.onnx.ml"
LINEAR = "coefficients=[1.0, -1.0, 0.5, 0.2, 0.3, -2.0], intercepts=[0.1, -0.1]"
TREE = """n_targets=1, nodes_treeids=[0, 0, 0], nodes_nodeids=[0, 1, 2], nodes_featureids=[1, 0, 0],
    nodes_modes=["BRANCH_LEQ", "LEAF", "LEAF"], nodes_values=[0.0, 0.0, 0.0],
    nodes_truenodeids=[1, 0, 0], nodes_falsenodeids=[2, 0, 0], target_treeids=[0, 0],
    target_nodeids=[1, 2], target_ids=[0, 0], target_weights=[1.0, 2.0]"""
SCALER = "offset=[1.0, 2.0, 3.0], scale=[0.5, 1.0, 2.0]"


@table(
    *(
        Case(f'y = {ML}.Scaler<{SCALER}>(x); y1 = {ML}.Normalizer<norm="L2">(x)', x=x)
        for x in (F(3), F(1, 3), F(2, 3))
    ),
    *(Case(f"y = {ML}.LinearRegressor<{LINEAR}, targets=2>(x)", x=x) for x in (F(3), F(2, 3))),
    Case(f'y, y1 = {ML}.LinearClassifier<{LINEAR}, classlabels_strings=["a", "b"]>(x)', x=F(1, 3)),
    Case(f"y = {ML}.TreeEnsembleRegressor<{TREE}>(x)", x=F(1, 3)),
    Case(f"y = {ML}.Binarizer(x)", x=F(1, 3)),
    Case(
        f"y = {ML}.Imputer<imputed_value_int64s=[7, 8, 9], replaced_value_int64=0>(x)",
        x=Int(1, 3, high=2),
    ),
    Case(f'y = {ML}.LabelEncoder<keys_strings=["a", "b"], values_int64s=[1, 2]>(x)', x=Str(1, 3)),
    Case(f'y = {ML}.OneHotEncoder<cats_strings=["a", "b", "c"]>(x)', x=Str(2, 1)),
    Case(f"y = {ML}.FeatureVectorizer<inputdimensions=[3, 2]>(x, z)", x=F(1, 3), z=F(2)),
    Case(f"y = {ML}.ArrayFeatureExtractor(x, i)", x=F(4), i=Int(1, 2, high=4)),
    Case(f"y = {ML}.ArrayFeatureExtractor(x, i)", x=Str(2, 4), i=Int(1, high=4)),
    Case(
        """y = TfIdfVectorizer<mode="TF", min_gram_length=1, max_gram_length=2, max_skip_count=0,
        ngram_counts=[0, 2], ngram_indexes=[0, 1, 2], pool_int64s=[0, 1, 1, 0]>(x)""",
        x=Int(6, high=2),
    ),
)
def test_rows_match(case, opset):
    case.check(opset)


def test_a_classifier_returns_a_map_for_each_row():
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 13, "{ML}": 1]>
        g (float[1, 3] x) => (int64[1] label, seq(map(int64, float[])) scores) {{
            label, p = {ML}.LinearClassifier<{LINEAR}, classlabels_ints=[4, 9]>(x)
            scores = {ML}.ZipMap<classlabels_int64s=[4, 9]>(p)
        }}""")
    batched, original = Batched(model), session(model)
    rows = [{"x": x} for x in np.random.default_rng(0).normal(size=(5, 1, 3)).astype(np.float32)]
    found = batched.run_whole(rows)
    assert not batched.looped
    for row, label, scores in zip(rows, found["label"], found["scores"], strict=True):
        (expected_label,), (expected_scores,) = original.run(None, row)
        assert (label, scores) == (expected_label, pytest.approx(expected_scores, abs=1e-5))
