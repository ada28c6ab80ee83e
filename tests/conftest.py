import gc
import os

# Tests run for less time than XLA would spend optimising them. Subprocesses inherit these.
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["PJRT_NPROC"] = "1"

import jax
import pytest
from hypothesis import settings

from scanrl._cpu import xla
from scanrl._run import cache

if xla.knows("xla_cpu_use_fusion_emitters"):  # the older emitters compile in half the time
    os.environ["XLA_FLAGS"] = "--xla_cpu_use_fusion_emitters=false"
gc.set_threshold(100_000)  # tracing makes many objects, and frees few
jax.config.update("jax_num_cpu_devices", 8)
jax.devices()  # now, so that no test's config chooses another number
cache.use_compilation_cache()
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """The longest files go first, so that no test process is left working alone at the end."""
    longest = "check resume hosts docs population suites accelerator runner key_effects pbt start"
    places = {f"test_{name}": place for place, name in enumerate(longest.split())}
    items.sort(key=lambda item: places.get(item.path.stem, len(places)))


@pytest.fixture(scope="session")
def log_dir(tmp_path_factory):
    """A folder for runs that several tests share."""
    return tmp_path_factory.mktemp("runs")


@pytest.fixture(params=["cpu", "accelerator"])
def either_path(request, monkeypatch):
    """With CPU tuning off, a CPU runs the very operations that an accelerator would."""
    monkeypatch.setenv("SCANRL_CPU_TUNING", str(int(request.param == "cpu")))


@pytest.fixture
def usual_emitters(monkeypatch):
    """To compare two programs bit for bit, as the older emitters round by what else is fused."""
    options, name = xla.options, "xla_cpu_use_fusion_emitters"
    if xla.knows(name):
        monkeypatch.setattr(xla, "options", lambda *args: {name: True} | options(*args))


@pytest.fixture
def optimised():
    """For a test that trains for long enough to repay a full compilation."""
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", True)
