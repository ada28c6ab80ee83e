"""Updates that two cores share give what one core gives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec
from runs import TINY, arrays, assert_close, slow, summary, train

import scanrl
from scanrl._core.training.member import Member
from scanrl._runner import devices
from scanrl._speed import half_batches, lanes

KEY = jax.random.key(0)
X = jax.random.normal(KEY, (2, 32, 6))  # two batches
W = jax.random.normal(jax.random.key(1), (6, 32)) / 3
ROWS = jnp.arange(32.0)


def on_lanes(function):
    mesh = Mesh(np.array(jax.devices()[:2]), (lanes.LANE,))
    whole = PartitionSpec()
    return jax.shard_map(function, mesh=mesh, in_specs=(), out_specs=whole, check_vma=False)


def exchanges(function):
    text = str(jax.make_jaxpr(on_lanes(function))())
    return text.count("psum["), text.count("all_gather[")


@pytest.fixture(autouse=True)
def allowed():
    with half_batches.allowed(True):  # within this, a `Member` still decides for itself
        yield


@pytest.fixture
def always_worth_it(monkeypatch):
    monkeypatch.setattr(half_batches, "_EXCHANGE", 0)


def descent(loss, first=W):
    """Two steps down a function of a layer's outputs [32, 32]."""

    def update(w, x):
        value, grad = jax.value_and_grad(lambda w: loss(jnp.tanh(x @ w)).mean())(w)
        return w - 0.1 * grad, {"loss": value}

    return scanrl.run_updates(update, first, X)


BY_HALVES = {
    "each row alone": lambda h: jax.nn.log_softmax(h) * ROWS[:, None] + h.argmax(1)[:, None],
    "normalised by the batch": lambda h: ROWS[:, None] * (h - h.mean(0)) / h.std(0),
    "joined and cut": lambda h: jnp.concatenate([h, h**2])[6:38] * ROWS[:, None],
    "stacked and reshaped": lambda h: jnp.stack([h, -h], 1).reshape(32, 4, 16)[:, 1].T * ROWS,
    "a product for each row": lambda h: jnp.einsum("bi,bj->ibj", h, h) * ROWS[:, None],
}
NEED_WHOLE = {
    "neighbours": lambda h: (h[1:] - h[:-1]) ** 2,
    "sorted": lambda h: jnp.sort(h[:, 0]) * ROWS,
    "the largest": lambda h: h / h.max(0),
    "each row with each other": lambda h: (h @ h.T) * ROWS / 32,
    "folded": lambda h: h.reshape(16, 64) * jnp.arange(64.0),
    "shifted by an odd count": lambda h: jnp.pad(h, ((1, 1), (0, 0)))[2:] * ROWS[:, None],
    "a branch": lambda h: jax.lax.cond(h.sum() > 0, lambda: h @ W.T, lambda: -h @ W.T) ** 2,
}


@pytest.mark.usefixtures("always_worth_it")
@pytest.mark.parametrize("name", BY_HALVES | NEED_WHOLE)
def test_any_loss_keeps_its_result(name):
    def run():
        return descent((BY_HALVES | NEED_WHOLE)[name])

    sums, gathers = exchanges(run)
    assert sums and (gathers == 0) == (name in BY_HALVES)
    assert_close(jax.jit(on_lanes(run))(), jax.jit(run)())


def test_a_small_update_is_not_shared():
    assert exchanges(lambda: descent(jnp.square)) == (0, 0)


@pytest.mark.usefixtures("always_worth_it")
def test_a_derivative_through_updates_keeps_custom_rules():
    doubled = jax.custom_jvp(lambda x: x)
    doubled.defjvp(lambda primals, tangents: (primals[0], 2 * tangents[0]))

    def last(scale):
        def update(w, x):
            return w - x.T @ doubled(scale * x @ w) / 100, {}

        return scanrl.run_updates(update, W, X)[0].sum()

    def slope():
        return jax.grad(last)(jnp.float32(0.5))

    assert_close(jax.jit(on_lanes(slope))(), slope())


@pytest.mark.usefixtures("always_worth_it")
def test_an_update_that_shares_its_own_work_is_left_to_it():
    def update(w, x):
        first, second = scanrl.side_by_side(lambda: (x @ w).sum(), lambda: (x @ -w).std())
        return w, {"both": first + second}

    def run():
        return scanrl.run_updates(update, W, X)

    assert exchanges(run) == (1, 0) and "cond" in str(jax.make_jaxpr(on_lanes(run))())
    assert_close(jax.jit(on_lanes(run))(), run())


@pytest.mark.usefixtures("always_worth_it")
@pytest.mark.parametrize("name", ["dqn", *slow("sac", "td3", "flashsac")])
def test_a_shipped_update_is_halved_from_end_to_end(name):
    config, small = TINY[name]
    cfg, env = scanrl.build(config, [*small, "train.batch_size=32", "policy.learning_starts=0"])
    algorithm = scanrl.load_algorithm(name)

    def run():
        return algorithm.train(cfg, env, algorithm.init(cfg, env, KEY, KEY), KEY, 0, 1)[1]

    sums, gathers = exchanges(run)
    assert gathers == 0 and (name == "flashsac" or sums == (1 if name == "dqn" else 2))
    assert_close(jax.jit(on_lanes(run))(), jax.jit(run)())


@pytest.mark.parametrize("name", ["ppo", "dqn"])
def test_only_learning_from_replay_is_halved(name, always_worth_it):
    config, small = TINY[name]
    cfg, env = scanrl.build(config, [*small, "train.batch_size=32"])
    member = Member(scanrl.load_algorithm(name), env)

    def epoch():
        return member.one_epoch(cfg, member.init(cfg, 0), KEY, 0)[1]

    in_halves = "f32[16,16]" in str(jax.make_jaxpr(on_lanes(epoch))())  # 32 rows, of width 16
    assert in_halves == (name == "dqn")


@pytest.mark.slow
def test_a_run_takes_a_spare_core_and_learns_the_same(tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "usable_cores", lambda: 2)
    words = ["policy.model_cfg.hidden_sizes=[64, 64]", "train.batch_size=256"]
    words += ["buffer.sampler.type=prioritized", "policy.optim_cfg.eps=1e-3"]
    runs = [train(tmp_path / str(n), "td3", *words, f"cluster.num_devices={n}") for n in (1, 2)]
    assert [len(summary(run)["devices"]) for run in runs] == [1, 2]
    assert_close(*map(arrays, runs))
