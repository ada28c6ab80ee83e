import contextlib
import gc
import os

# `make test-device` names one, for the tests marked any_device. As cpu, it is one CPU device that
# runs an accelerator's operations. Subprocesses inherit these settings.
DEVICE = os.environ.get("SCANRL_TEST_DEVICE")
os.environ["JAX_PLATFORMS"] = "cpu" if DEVICE in (None, "cpu") else f"{DEVICE},cpu"
if DEVICE:
    os.environ["SCANRL_CPU_TUNING"] = "0"
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
if DEVICE in (None, "cpu"):  # tests run for less time than XLA would spend optimising them
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
os.environ["PJRT_NPROC"] = "1"

import jax
import pytest
from hypothesis import settings
from runs import curves, jax_option

from scanrl._runner import cache, reuse
from scanrl._speed import cpu

# XLA's older emitters for a CPU compile in half the time.
os.environ["XLA_FLAGS"] = "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters"
gc.set_threshold(100_000)  # tracing makes many objects, and frees few
jax.config.update("jax_num_cpu_devices", 1 if DEVICE else 8)
jax.devices()  # now, so that no test's config chooses another number
if DEVICE not in (None, "cpu") and jax.default_backend() == "cpu":
    raise pytest.UsageError(f"JAX cannot use a {DEVICE} device here, so nothing was tested on one.")
cache.use_compilation_cache()
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_report_header():
    return f"JAX {jax.__version__} on {jax.device_count()} × {jax.devices()[0].device_kind}"


def pytest_collection_modifyitems(items):
    """The longest files go first, so that no test process is left working alone at the end."""
    longest = "check resume hosts docs population suites accelerator runner key_effects pbt start"
    places = {f"test_{name}": place for place, name in enumerate(longest.split())}
    items.sort(key=lambda item: places.get(item.path.stem, len(places)))


@pytest.fixture(scope="session", autouse=True)
def no_curves():
    with curves(drawn=False):
        yield


@pytest.fixture(autouse=True)
def room_for_programs():
    """Sooner than a run would, so that a test's runs can share their programs."""
    reuse.make_room(20_000)


@pytest.fixture(autouse=True)
def products(request):
    """Tests get the precision that users get, but for those that check each digit of a network."""
    path = request.path
    has_digits = path.parent.name == "algos" or path.stem in ("test_layers", "test_precision")
    is_exact = DEVICE not in (None, "cpu") and has_digits
    with jax.default_matmul_precision("highest") if is_exact else contextlib.nullcontext():
        yield


@pytest.fixture
def with_curves():
    with curves():
        yield


@pytest.fixture(scope="session")
def log_dir(tmp_path_factory):
    """A folder for runs that several tests share."""
    return tmp_path_factory.mktemp("runs")


@pytest.fixture(params=["cpu", "accelerator"])
def either_path(request, monkeypatch):
    """With CPU tuning off, a CPU runs the very operations that an accelerator would."""
    monkeypatch.setenv("SCANRL_CPU_TUNING", str(int(request.param == "cpu")))


@pytest.fixture
def steady_rounding(monkeypatch):
    """To compare two programs bit for bit. The older emitters round by what else is fused."""
    options, unfused = cpu.options, {"xla_disable_hlo_passes": "fusion"}
    monkeypatch.setattr(cpu, "options", lambda *args: unfused | options(*args))


@pytest.fixture
def optimised():
    """For a test that trains for long enough to repay a full compilation."""
    with jax_option("jax_disable_most_optimizations", False):
        yield
