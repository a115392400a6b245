"""The NumPy arrays that sessions take and return."""

from __future__ import annotations

from typing import Any

import numpy as np

Array = np.ndarray[Any, np.dtype[Any]]
# A tensor for each input or output, by name. It holds one row, or a batch where the name says so.
Row = dict[str, Array]
