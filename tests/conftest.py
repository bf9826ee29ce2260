from hypothesis import HealthCheck, settings

import predictor  # noqa: F401  Makes Lingvo importable.
import tests.runs  # noqa: F401  Sets the environment that the test models read.

# Neither chance nor a slow machine decides whether a property test passes.
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")
