from hypothesis import HealthCheck, settings

import rebatch  # noqa: F401 (it turns telemetry off, and tests import onnxruntime themselves)

# The suite always tries the same few examples. `--hypothesis-profile=thorough` tries many new ones.
_UNTIMED = settings(deadline=None, suppress_health_check=list(HealthCheck), database=None)
settings.register_profile("quick", _UNTIMED, max_examples=80, derandomize=True)
settings.register_profile("thorough", _UNTIMED, max_examples=5000, derandomize=False)
settings.load_profile("quick")
