"""Lower the precision of chosen layers of a one-row model.

The engine batches the result like any other model, so no scale can depend on another row.
"""

from rebatch.results.tuning import Choice, Form
from rebatch.transforms.precision.forms import OPSET, apply_forms
from rebatch.transforms.precision.layers import HALF_FORMS, Layer, find_layers

__all__ = ["HALF_FORMS", "OPSET", "Choice", "Form", "Layer", "apply_forms", "find_layers"]
