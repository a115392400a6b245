"""The batching rules, one module a family. Importing them fills the registry."""

from rebatch.engine.rules import (  # noqa: F401
    attention,
    branches,
    convolution,
    elementwise,
    gather,
    image,
    linalg,
    loops,
    ml,
    normalization,
    quantization,
    random,
    recurrent,
    reduction,
    scatter,
    shape,
    slicing,
)
