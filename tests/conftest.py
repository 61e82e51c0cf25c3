import os

import pytest
from hypothesis import HealthCheck, settings

os.environ["JAX_PLATFORMS"] = "cpu"  # XLA is only an oracle here.

# `--hypothesis-profile=soak` draws many more, and new, examples.
settings.register_profile(
    "quick",
    max_examples=40,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile(
    "soak", settings.get_profile("quick"), max_examples=600, derandomize=False
)
settings.load_profile("quick")


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    os.environ["XLAPY_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))
