"""`train.precision=bfloat16`: the layers compute in it, and all else stays float32."""

import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from runs import PPO, TINY, arrays, edited, rows, same, slow, train

import scanrl

pytestmark = pytest.mark.any_device
KEY = jax.random.key(0)
BFLOAT16 = "train.precision=bfloat16"


class Network(nn.Module):
    outputs: int

    @nn.compact
    def __call__(self, x):
        x = scanrl.Conv(4, (2, 2), padding="VALID")(x)
        hidden = nn.tanh(scanrl.Dense(64)(scanrl.flatten(x)))
        self.sow("seen", "types", (str(x.dtype), str(hidden.dtype)))
        return scanrl.Dense(self.outputs)(hidden)


@pytest.mark.usefixtures("either_path")
@pytest.mark.parametrize("outputs", [1, 3, 40])
def test_activations_are_bfloat16_and_weights_gradients_and_results_float32(outputs):
    x, network = jax.random.normal(KEY, (50, 3, 3, 2)), Network(outputs)
    params = {"params": network.init(KEY, x)["params"]}

    def everything():
        grads = jax.grad(lambda params: jnp.sin(network.apply(params, x)).mean())(params)
        return network.init(KEY, x)["params"], network.apply(params, x), grads

    exact = jax.jit(everything)()
    with scanrl.precision("bfloat16"):
        rounded = jax.jit(everything)()
        seen = network.apply(params, x, mutable="seen")[1]["seen"]["types"]
    assert seen == (("bfloat16", "bfloat16"),)
    assert {x.dtype for x in jax.tree.leaves(rounded)} == {np.dtype("float32")}
    assert same(rounded[0], exact[0]) and not same(rounded[1], exact[1])
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=0.03), rounded, exact)


@pytest.mark.usefixtures("either_path")
def test_a_heads_sum_is_not_rounded():
    params = {"params": {"kernel": jnp.array([[256.0, 256], [1, 1]]), "bias": jnp.full(2, 0.25)}}
    with scanrl.precision("bfloat16"):
        assert scanrl.Dense(2).apply(params, jnp.ones((1, 2))).tolist() == [[257.25] * 2]


def test_a_layers_own_dtype_comes_first():
    layer, x = scanrl.Dense(40, dtype=jnp.float32), jax.random.normal(KEY, (50, 8))
    params = layer.init(KEY, x)
    with scanrl.precision("bfloat16"):
        inside = layer.apply(params, x)
    assert same(inside, layer.apply(params, x))


@pytest.mark.parametrize("algorithm", ["ppo", *slow(*list(TINY)[1:], "ppo_rnn")])
def test_it_reaches_a_users_copy_and_only_float32_is_stored(algorithm, tmp_path):
    like, file = algorithm.removesuffix("_rnn"), edited(tmp_path, algorithm)
    words = ["policy.model_cfg.hidden_sizes=[32]", "train.max_epochs=4"]
    exact = arrays(train(tmp_path / "exact", like, *words, file=file))
    run = train(tmp_path / "run", like, *words, BFLOAT16, file=file)
    assert {k: x.dtype for k, x in arrays(run).items()} == {k: x.dtype for k, x in exact.items()}
    kernels = [name for name in exact if re.match(r"agent\..*kernel", name) and "opt" not in name]
    moved = [np.abs(arrays(run, name)[name] - exact[name]).max() for name in kernels]
    assert 0 < max(moved) < 0.05 and np.isfinite(rows(run)[-1]["eval_return"])


@pytest.mark.slow
def test_it_reaches_async_rollouts(tmp_path):
    words = [
        "policy.rollout_mode=async",
        "policy.model_cfg.hidden_sizes=[32]",
        "train.max_epochs=4",
    ]
    runs = [train(tmp_path / str(len(x)), "ppo", *words, *x) for x in ([], [BFLOAT16])]
    assert not same(*(arrays(run, "agent.params") for run in runs))


def test_build_refuses_it_unless_the_layers_are_told():
    words = [*TINY["ppo"][1], BFLOAT16]
    with pytest.raises(scanrl.InputError, match=r'with scanrl.precision\("bfloat16"\)'):
        scanrl.build(PPO, words)
    with scanrl.precision("bfloat16"):
        assert scanrl.build(PPO, words)[0].train.precision == "bfloat16"
    with pytest.raises(scanrl.InputError, match="float32 or bfloat16"), scanrl.precision("half"):
        pass
