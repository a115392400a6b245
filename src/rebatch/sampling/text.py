"""Draw strings from the vocabulary that a graph holds."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from rebatch.runtime.arrays import Array

_UNKNOWN_WORDS = ("a", "bb", "Cat", "dog and cat", "7", "émile")
_PHRASES_PER_SENTENCE = (1, 2, 3, 5, 12, 60)


def draw_strings(
    vocabulary: Sequence[str], as_sentences: bool, shape: tuple[int, int], rng: np.random.Generator
) -> Array:
    """Draw [rows, strings]: single words, or sentences for a graph that splits its text."""
    count, size = shape
    words = _Words(vocabulary, rng)
    if as_sentences:
        lengths = rng.choice(_PHRASES_PER_SENTENCE, count * size)
        strings = [" ".join(w for _ in range(n) for w in words.phrase()) for n in lengths]
    else:
        strings = []
        while len(strings) < count * size:
            strings += words.phrase()
    return np.array(strings[: count * size], object).reshape(shape)


class _Words:
    """Goes through a vocabulary in a random order, so that a few rows cover much of it."""

    def __init__(self, vocabulary: Sequence[str], rng: np.random.Generator) -> None:
        self._vocabulary, self._rng = vocabulary, rng
        self._starts: list[int] = []

    def phrase(self) -> list[str]:
        """One to three words that follow each other in the vocabulary, as an n-gram's do."""
        rng = self._rng
        if not self._vocabulary or rng.random() < 0.15:
            return [_UNKNOWN_WORDS[rng.integers(len(_UNKNOWN_WORDS))]]
        self._starts = self._starts or rng.permutation(len(self._vocabulary)).tolist()
        start = self._starts.pop()
        phrase = list(self._vocabulary[start : start + int(rng.integers(1, 4))])
        if rng.random() < 0.15:
            return [(str.upper, str.title, str.lower)[rng.integers(3)](word) for word in phrase]
        return phrase
