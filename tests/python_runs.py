"""What the tests of Gymnasium's environments share."""

import json

import jax
import jax.numpy as jnp
import numpy as np
from runs import PPO, ROOT

import scanrl

FILE = ROOT / "tests" / "python_envs" / "gym_tasks.py"
KEY = jax.random.key(0)


def gym(name, limit=5, **kwargs):
    """Overrides that choose a class of gym_tasks.py."""
    return [
        "env.backend=gymnasium",
        f"env.task={FILE}:{name}",
        f"env.max_episode_steps={limit or 'null'}",
        f"env.env_kwargs={json.dumps(kwargs, default=str)}",
    ]


def built(*overrides):
    return scanrl.build(PPO, ["env.num_envs=2", "train.batch_size=2", *overrides])[1]


def played(env, steps, action=0):
    """The last state, and the transitions [steps, N, ...], of repeating one action."""
    action = jnp.broadcast_to(jnp.asarray(action), (env.num_envs, *np.shape(action)))

    def play():
        step = lambda state, key: env.step(state, action, key)  # noqa: E731
        return jax.lax.scan(step, env.reset(KEY), jax.random.split(KEY, steps))

    return jax.block_until_ready(jax.jit(play)())


def remembering(name, limit=5, **kwargs):
    """Overrides that choose a class of remembering_tasks.py."""
    return [x.replace("gym_tasks", "remembering_tasks") for x in gym(name, limit, **kwargs)]
