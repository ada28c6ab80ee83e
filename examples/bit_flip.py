"""The bit-flipping task of Andrychowicz et al. (2017, arXiv:1707.01495), whose reward is sparse.

    python examples/her_dqn.py --config examples/her_dqn.yaml

An action flips one bit of a string. Each step costs 1, except one that makes the string equal the
episode's goal, which ends the episode. Random play hardly ever does.
"""

import gymnasium
import jax
import jax.numpy as jnp
from jax import Array

import scanrl

Bits = dict[str, Array]  # both the state and the observation


class BitFlip(scanrl.Task):
    def __init__(self, bits: int = 20) -> None:
        self.bits = self.max_episode_steps = bits
        self.action_space = gymnasium.spaces.Discrete(bits)

    def goal_reward(self, achieved: Array, desired: Array) -> tuple[Array, Array]:
        """The reward of a step that achieves this, and whether it ends the episode."""
        is_reached = (achieved == desired).all()
        return is_reached - 1.0, is_reached

    def reset(self, key: Array) -> tuple[Bits, Bits]:
        start, goal = jax.random.rademacher(key, (2, self.bits), jnp.float32)  # -1 or 1
        state = {"achieved_goal": start, "desired_goal": goal}
        return state, state

    def step(self, state: Bits, action: Array, key: Array) -> tuple[Bits, Bits, Array, Array, dict]:
        achieved = jnp.where(jnp.arange(self.bits) == action, -1, 1) * state["achieved_goal"]
        state = state | {"achieved_goal": achieved}
        reward, terminated = self.goal_reward(achieved, state["desired_goal"])
        return state, state, reward, terminated, {"success": terminated}
