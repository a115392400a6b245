"""Draw strings from the vocabulary that a graph holds."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from rebatch.graph import queries
from rebatch.runtime.arrays import Array
from rebatch.sampling import landmarks

_UNKNOWN_WORDS = ("a", "bb", "Cat", "dog and cat", "7", "émile")
_PHRASES_PER_SENTENCE = (1, 2, 3, 5, 12, 60)


class Vocabulary:
    def __init__(self, graph: ir.Graph) -> None:
        self._words = landmarks.words(graph)
        operators = {node.op_type for node in queries.nested(graph)}
        self._splits_text = "Tokenizer" in operators or "StringSplit" in operators

    def draw(self, count: int, rng: np.random.Generator) -> Array:
        """Draw single words, or sentences for a graph that splits its text."""
        phrases = self._phrases(rng)
        if not self._splits_text:
            return np.fromiter(itertools.chain.from_iterable(phrases), object, count)
        lengths = rng.choice(_PHRASES_PER_SENTENCE, count)
        sentences = (itertools.chain(*itertools.islice(phrases, n)) for n in lengths)
        return np.array([" ".join(words) for words in sentences], object)

    def _phrases(self, rng: np.random.Generator) -> Iterator[list[str]]:
        """One to three words that follow each other in the vocabulary, as an n-gram's do.

        They go through it in a random order, so that a few rows cover much of it.
        """
        starts: list[int] = []
        while True:
            if not self._words or rng.random() < 0.15:
                yield [_UNKNOWN_WORDS[rng.integers(len(_UNKNOWN_WORDS))]]
                continue
            starts = starts or rng.permutation(len(self._words)).tolist()
            start = starts.pop()
            phrase = self._words[start : start + int(rng.integers(1, 4))]
            if rng.random() < 0.15:
                phrase = [(str.upper, str.title, str.lower)[rng.integers(3)](w) for w in phrase]
            yield phrase
