import os

from hypothesis import HealthCheck, settings

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

# The suite always tries the same few examples. `--hypothesis-profile=thorough` tries many new ones.
_UNTIMED = settings(deadline=None, suppress_health_check=list(HealthCheck), database=None)
settings.register_profile("quick", _UNTIMED, max_examples=80, derandomize=True)
settings.register_profile("thorough", _UNTIMED, max_examples=5000, derandomize=False)
settings.load_profile("quick")
