"""The operators of classical machine learning, which take a [samples, features] matrix."""

from __future__ import annotations

from rebatch.engine import views
from rebatch.engine.call import Call
from rebatch.engine.decline import Decline
from rebatch.engine.driver import Context
from rebatch.engine.registry import ML, rule
from rebatch.engine.rules.common import batch_first_input, reshape
from rebatch.engine.values import STACKED, Batched, Value


@rule("Scaler", "Normalizer", "Imputer", domain=ML)
@rule("TfIdfVectorizer")
def same_rank(context: Context, call: Call) -> list[Batched]:
    """A vector counts as one sample, and so stacked vectors are a valid matrix."""
    if call[0].rank > 2:
        raise Decline("its input has more than two axes")
    return batch_first_input(context, call, STACKED if call[0].rank == 1 else 0)


@rule("TreeEnsemble", "TreeEnsembleRegressor", "TreeEnsembleClassifier", "ZipMap", domain=ML)
@rule("LinearRegressor", "LinearClassifier", "SVMRegressor", "SVMClassifier", domain=ML)
@rule("FeatureVectorizer", domain=ML)
def predict(context: Context, call: Call) -> list[Batched]:
    """A vector counts as one sample, and the results are matrices either way."""
    tables = [views.with_rank(context.builder, x, 2) for x in call.operands]
    return call.emit_batched([context.view(table, 0) for table in tables], 0)


@rule("OneHotEncoder", domain=ML)
def one_hot_encoder(context: Context, call: Call) -> list[Batched]:
    return batch_first_input(context, call, call.batched().layout)


@rule("ArrayFeatureExtractor", domain=ML)
def select_features(context: Context, call: Call) -> Value:
    table = views.with_rank(context.builder, call[0], 2)
    if not call.is_batched(1):
        return call.result(call.emit([context.view(table, 0), call.shared(1)])[0], 0)
    # scikit-learn's converter looks up class labels this way, with indices of any shape.
    return context.apply("Gather", table, reshape(context, call[1], [-1]), axis=table.rank - 1)
