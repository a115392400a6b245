"""A comparison whose result is given."""

import functools

from rebatch.benchmark.comparing import Comparison
from rebatch.tuning.search import Search


def comparing(seconds, waiting=0.0):
    """A stand-in for `compare`, in which a call of each side takes `seconds(key)`."""

    def compare(sides, *_):
        taken = {key: [seconds(key)] * 4 for key in sides}
        return Comparison({key: [1 / s for s in taken[key]] for key in sides}, taken, waiting)

    return compare


def load_variants_once(monkeypatch):
    """One load shows that a variant runs, and a made-up timing needs no other."""
    monkeypatch.setattr(Search, "side", functools.cache(Search.side))
