"""Train with Rejax until its greedy policy reaches a score, and print the time as JSON."""

import json
import sys
from typing import Any

import jax
import rejax

from benchmarks.stopwatch import CHECKS, EPISODES, Stopwatch


def greedy(algo: Any, state: Any) -> Any:
    """Rejax's own `act` samples, or explores, except in TD3."""
    if isinstance(algo, rejax.TD3):
        return algo.make_act(state)

    def act(obs: jax.Array, _: jax.Array) -> jax.Array:
        if algo.normalize_observations:
            obs = algo.normalize_obs(state.obs_rms_state, obs)
        if hasattr(state, "q_ts"):
            return algo.agent.apply(state.q_ts.params, obs[None])[0].argmax()
        mode = algo.actor.apply(state.actor_ts.params, obs[None], method="_action_dist").mode()[0]
        if isinstance(algo.actor, rejax.networks.SquashedGaussianPolicy):
            return algo.actor.action_loc + jax.numpy.tanh(mode) * algo.actor.action_scale
        return mode

    return act


def main(
    first_seed: int, score: float, limit_s: float, algorithm: str, config: dict[str, Any]
) -> None:
    algo, watch = rejax.get_algo(algorithm).create(**config), Stopwatch(score, limit_s)

    def until(state: Any, steps: int) -> Any:
        return jax.lax.while_loop(lambda now: now.global_step < steps, algo.train_iteration, state)

    @jax.jit
    def evaluate(state: Any) -> jax.Array:
        given = state.rng, algo.env, algo.env_params, EPISODES
        return rejax.evaluate.evaluate(greedy(algo, state), *given)[1].mean()

    train = jax.jit(until, donate_argnums=0)
    state = jax.jit(algo.init_state)(jax.random.PRNGKey(first_seed))
    state = jax.block_until_ready(train(train(state, 0), 0))  # the first call settles its types
    watch.start()
    for check in range(1, CHECKS + 1):
        state = jax.block_until_ready(train(state, check * algo.total_timesteps // CHECKS))
        if not watch.goes_on(int(state.global_step), lambda: evaluate(state)):  # noqa: B023
            break
    watch.report()


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
