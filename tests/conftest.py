import jax
import pytest
from hypothesis import settings

from scanrl._run import devices

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 8)
devices.use_compilation_cache()
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def log_dir(tmp_path_factory):
    """A folder for runs that several tests share."""
    return tmp_path_factory.mktemp("runs")
