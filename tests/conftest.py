"""Tests run in float64 on four CPU devices, with seeded property tests."""

import os
from pathlib import Path

# Tests run on every core already, and BLAS's idle threads would spin on them.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import jax
from hypothesis import HealthCheck, settings

os.environ["MPLBACKEND"] = "Agg"
CACHE = Path(__file__).parents[1] / ".cache"
os.environ["LEAFWISE_CACHE"] = str(CACHE / "tests")
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_enable_x64", True)
# Half of the time goes in compiling. This shares it among the workers, and with later runs.
jax.config.update("jax_compilation_cache_dir", str(CACHE / "xla"))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=50,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")
