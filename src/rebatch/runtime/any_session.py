"""What the sessions of all providers have in common."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Protocol

from rebatch.runtime import values
from rebatch.runtime.arrays import Array, Row


class AnySession(Protocol):
    def call(self, feed: Mapping[str, Array]) -> dict[str, Any]: ...

    def run(self, feed: Mapping[str, Array]) -> Row:
        """Every output as an array, including those that are lists."""
        return {name: values.as_array(result) for name, result in self.call(feed).items()}
