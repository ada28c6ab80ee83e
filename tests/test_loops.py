"""The harness's loops give what plain JAX gives, on the CPU's path and on an accelerator's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from jax.sharding import Mesh, PartitionSpec
from runs import assert_close, same

import scanrl
from scanrl._speed.lanes import LANE

KEY = jax.random.key(0)
KEYS = jax.random.split(KEY, 5)
few = settings(max_examples=12, suppress_health_check=[HealthCheck.function_scoped_fixture])
pytestmark = [pytest.mark.usefixtures("either_path"), pytest.mark.any_device]


def on_two_cores(function):
    if jax.device_count("cpu") < 2:
        pytest.skip("only a CPU has lanes, and this one is a single device")
    mesh = Mesh(np.array(jax.devices()[:2]), (LANE,))
    return jax.shard_map(
        function, mesh=mesh, in_specs=(), out_specs=PartitionSpec(), check_vma=False
    )


def loops_of(function, *args):
    """The text of the body of each scan in a function."""
    equations = jax.make_jaxpr(function)(*args).eqns
    return [str(x.params["jaxpr"]) for x in equations if x.primitive.name == "scan"]


@few
@given(
    st.lists(
        st.sampled_from(["float32", "int32", "bool", "uint8", "uint32"]), min_size=1, max_size=4
    ),
    st.sampled_from([(), (3,), (2, 0), (40, 40)]),
)
def test_scan_keeps_every_bit_of_every_dtype(dtypes, shape):
    def draw(key, dtype):
        bits = jax.random.bits(key, shape)
        return jax.random.normal(key, shape) if dtype == "float32" else bits.astype(dtype)

    def step(carry, key):
        count, held = carry
        new = [
            jnp.where(count % 2, draw(key, dtype), x) for dtype, x in zip(dtypes, held, strict=True)
        ]
        return (count + 1, new), {"old": held, "new": new, "count": count, "fixed": 7}

    first = (-(2**31), [jnp.ones(shape, dtype) for dtype in dtypes])
    assert same(scanrl.scan(step, first, KEYS), jax.lax.scan(step, first, KEYS))


def test_scan_draws_noise_before_the_loop_even_inside_a_jitted_function():
    @jax.jit
    def move(x, key):
        return jnp.sin(x) + jax.random.normal(key, x.shape)

    def walk(scan, x):
        return scan(lambda x, key: (move(x, key), x), x, KEYS)

    (body,) = loops_of(lambda x: walk(scanrl.scan, x), jnp.ones(3))
    assert "sin" in body and "random_bits" not in body
    assert_close(walk(scanrl.scan, jnp.ones(3)), walk(jax.lax.scan, jnp.ones(3)))


def test_scan_does_not_draw_ahead_what_would_take_much_memory():
    def step(x, key):
        return x + (x * jax.random.normal(key, (100_000,))).mean(), None

    (body,) = loops_of(lambda x: scanrl.scan(step, x, KEYS), 1.0)
    assert "random_bits" in body


def test_scan_has_gradients_and_carries_keys():
    def total(scan, weight):
        def step(carry, x):
            memory, key = carry
            memory = jnp.tanh(weight * memory + x + jax.random.normal(key))
            return (memory, jax.random.split(key)[0]), (memory, 2 * memory)

        (last, _), (ys, doubled) = scan(step, (jnp.zeros(2), KEY), jnp.arange(4.0) / 4)
        return last.sum() + ys.sum() + doubled.sum()

    ours, theirs = (float(jax.grad(total, 1)(scan, 0.5)) for scan in (scanrl.scan, jax.lax.scan))
    assert ours == pytest.approx(theirs, rel=1e-5) and ours != 0


def test_scan_prints_in_order_and_refuses_what_jax_refuses():
    seen = []

    def step(x, key):
        jax.debug.callback(lambda x: seen.append(int(x)), x, ordered=True)
        return x + 1, None

    scanrl.scan(step, 0, KEYS)
    jax.effects_barrier()
    assert seen == [0, 1, 2, 3, 4]
    with pytest.raises(TypeError, match="carry"):
        scanrl.scan(lambda x, key: (jnp.stack([x, x]), None), 0.0, KEYS)


@pytest.mark.parametrize("joined", ["not at all", "by the carry", "by an output"])
def test_two_cores_share_only_a_loop_whose_halves_never_meet(joined):
    def step(carry, x):
        count, a, b = carry
        a, b = jnp.sin(a + count * x), jnp.cos(b + count + (a if joined == "by the carry" else 0))
        return (count + 1, a, b), (a.sum(), (a + b if joined == "by an output" else b).sum())

    def run(scan):
        return scan(step, (1.0, jnp.ones(20), jnp.ones(20)), jnp.arange(3.0))

    on_two = on_two_cores(lambda: run(scanrl.scan))
    assert ("psum" in str(jax.make_jaxpr(on_two)())) == (joined == "not at all")
    assert_close(jax.jit(on_two)(), run(jax.lax.scan))


def test_gradients_pass_through_work_on_two_cores_and_it_can_be_nested():
    def total(weight):
        def step(carry, x):
            return (jnp.sin(weight * carry[0] + x), jnp.cos(weight * carry[1])), None

        def looped():
            return sum(scanrl.scan(step, (jnp.ones(9), jnp.ones(9)), jnp.arange(3.0))[0]).sum()

        rollout = jnp.ones((2, 3))
        mapped = scanrl.map_rollout(lambda x: weight * x, rollout, 2 * rollout)
        return looped() + sum(mapped).sum() + sum(scanrl.side_by_side(looped, lambda: weight**2))

    alone = jax.value_and_grad(total)(0.5)
    assert_close(
        jax.jit(on_two_cores(lambda: jax.value_and_grad(total)(jnp.float32(0.5))))(), alone
    )
    assert_close(jax.jit(on_two_cores(lambda: total(0.5)))(), alone[0])


@pytest.mark.parametrize("coupling", [None, 0.5])
def test_gradient_is_jaxs_on_two_cores_whether_or_not_the_networks_meet(coupling):
    params = {"actor": jnp.arange(4.0), "critic": jnp.arange(5.0), "unused": jnp.ones(1)}

    def loss(params, x):
        actor, critic = jnp.sin(x * params["actor"]).sum(), jnp.cos(x * params["critic"]).sum()
        total = actor + critic + (coupling * actor * critic if coupling else 0)
        return total, {"actor": actor, "critic": critic, "x": x}

    x = jnp.float32(0.3)
    found = jax.jit(on_two_cores(lambda: scanrl.gradient(loss, params, x)))()
    assert_close(found, jax.grad(loss, has_aux=True)(params, x))


def test_scan_promotes_a_python_number_as_jax_does():
    assert scanrl.scan(lambda total, x: (total + x, None), 0, jnp.full(3, 0.5))[0] == 1.5


@few
@given(st.integers(1, 40), st.booleans(), st.integers(0, 2**32 - 1))
def test_discounted_sums_follow_their_recursion(length, reverse, seed):
    rng = np.random.default_rng(seed)
    values, discounts = rng.normal(size=(length, 2)), rng.choice([0, 0.5, 1], (length, 2))
    wanted, so_far = np.zeros_like(values), 0
    for t in range(length)[:: -1 if reverse else 1]:
        wanted[t] = so_far = values[t] + discounts[t] * so_far
    sums = jax.jit(lambda *xs: scanrl.discounted_sums(*xs, reverse))(values, discounts)
    np.testing.assert_allclose(sums, wanted, atol=1e-5)


@pytest.mark.parametrize("length", [1, 6, 7])
def test_map_rollout_keeps_each_step_in_its_place(length):
    x = jnp.arange(length * 6.0).reshape(length, 3, 2)
    first, second = scanrl.map_rollout(lambda obs: obs["x"].sum(axis=1), {"x": x}, {"x": -x})
    assert same((first, second), (x.sum(axis=2), -x.sum(axis=2)))


@few
@given(st.sampled_from([1, 6]), st.sampled_from([(), (2,)]), st.integers(0, 2**32 - 1))
def test_next_values_are_the_critics_with_its_gradient(length, team, seed):
    """For two members, whose environments end an episode never, sometimes and always."""
    rng = np.random.default_rng(seed)
    obs, next_obs = rng.normal(size=(2, 2, length, 3, *team)).astype(np.float32)
    done = rng.random(obs.shape) < np.reshape([0, 0.3, 1], (3, *[1] * len(team)))
    next_obs[:, :-1] = np.where(done[:, :-1], next_obs[:, :-1], obs[:, 1:])

    def values(weight):
        def one(obs, next_obs, done):
            return scanrl.next_values(lambda x: weight * x, next_obs, weight * obs, done)

        return jax.vmap(one)(*map(jnp.asarray, (obs, next_obs, done)))

    assert_close(jax.jit(values)(2.0), 2 * next_obs)
    slope = jax.jit(jax.grad(lambda weight: values(weight).sum()))(2.0)
    np.testing.assert_allclose(slope, next_obs.sum(), atol=1e-4)


def test_map_rollout_shares_one_rollout_between_two_cores():
    x = jnp.arange(12.0).reshape(4, 3)
    assert same(jax.jit(on_two_cores(lambda: scanrl.map_rollout(jnp.negative, x)))(), (-x,))


def test_map_ensemble_is_vmap():
    stacked = {"w": jnp.arange(6.0).reshape(2, 3), "b": jnp.array([1.0, -1.0])}
    assert scanrl.map_ensemble(lambda x: x["w"].sum() * x["b"], stacked).tolist() == [3, -12]


@pytest.mark.parametrize("adds", [False, True])
@pytest.mark.parametrize("sampler", ["prioritized", "all"])
def test_updates_that_wait_change_nothing_and_log_nothing(sampler, adds):
    replay = scanrl.ReplayBuffer(8, sampler=sampler)
    first = (0.0, replay.add(replay.init(0.0), jnp.arange(1.0, 7.0)[:, None]))

    def update(state, key):
        buffer, batch = replay.sample(state[1], key, 4)
        buffer = replay.update_priorities(buffer, batch.index, 10 * batch.items)
        buffer = replay.add(buffer, jnp.ones((1, 1))) if adds else buffer
        stats = {
            "inverse": 1 / batch.weight.max(),
            "own": scanrl.Mean(6.0, 2),
            "n": scanrl.Total(1),
        }
        return (state[0] + batch.items.sum(), buffer), stats

    run = jax.jit(lambda when: scanrl.run_updates(update, first, KEYS, when))
    state, metrics = run(False)
    assert same(state, first) and metrics == {"inverse": (0, 0), "own": (0, 0), "n": (0,)}
    state, metrics = run(True)
    assert_close(state, jax.lax.scan(update, first, KEYS)[0])
    assert metrics == {"inverse": (5, 5), "own": (30, 10), "n": (5,)}
