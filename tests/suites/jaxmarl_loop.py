"""JaxMARL's own loop: `jaxmarl.make`, `env.reset` and `env.step_env`, with dicts by agent.

Its `step` is `step_env` and a restart, which would hide each episode's last observation.
"""

import jax
import jaxmarl
import numpy as np
from jaxmarl.environments import spaces
from suites.judge import Step, within_bounds

DIFFERENCES = ("only the team's end", "A time limit is a truncation", "are padded")
QUICK = ("MPE_simple_spread_v3", "switch_riddle")
SLOW = ("hanabi", "HeuristicEnemySMAX", "MPE_simple_world_comm_v3")


def overrides(task):
    return ["policy.type=mappo"]


class Loop:
    tolerance = 1e-4

    def __init__(self, task):
        self.task, self.env = task, jaxmarl.make(task)
        self.actions = {agent: self.env.action_space(agent) for agent in self.env.agents}
        self._reset, self._step = jax.jit(self.env.reset), jax.jit(self.env.step_env)
        self._mask = lambda state: None
        if task == "hanabi":
            self._mask = jax.jit(self.env.get_legal_moves)
        elif task in ("SMAX", "HeuristicEnemySMAX"):
            self._mask = jax.jit(self.env.get_avail_actions)
        elif len({getattr(space, "n", None) for space in self.actions.values()}) > 1:
            self._mask = lambda state: {x: np.ones(space.n) for x, space in self.actions.items()}

    def _rows(self, by_agent):
        """With zeros after each agent's own numbers."""
        if not by_agent:
            return None
        rows = [np.ravel(by_agent[agent]) for agent in self.env.agents]
        return np.stack([np.pad(x, (0, max(map(len, rows)) - len(x))) for x in rows])

    def _has_really_ended(self, before, actions):
        """Each task's own rule, apart from its time limit."""
        if self.task == "hanabi":  # which has no time limit
            return True
        if self.task == "switch_riddle":
            return actions[int(before.agent_in_room)] == self.env.game_actions["TELL"]
        if self.task == "jaxnav":
            return np.all(self.state.goal_reached | self.state.move_term)
        if self.task in ("SMAX", "HeuristicEnemySMAX"):
            alive = np.asarray(getattr(self.state, "state", self.state).unit_alive)
            return not (alive[: self.env.num_allies].any() and alive[self.env.num_allies :].any())
        return False

    def reset(self, key):
        obs, self.state = self._reset(key)
        return Step(self._rows(obs), self._rows(self._mask(self.state)))

    def step(self, action, key):
        before, by_agent = self.state, dict(zip(self.env.agents, action, strict=True))
        for agent, space in self.actions.items():
            if isinstance(space, spaces.Box):
                own = by_agent[agent][: space.shape[0]]
                by_agent[agent] = within_bounds(own, space.low, space.high)
        obs, self.state, rewards, dones, _ = self._step(key, before, by_agent)
        done = bool(dones["__all__"])
        terminated = done and self._has_really_ended(before, action)
        mask = self._rows(self._mask(self.state))
        return Step(self._rows(obs), mask, self._rows(rewards), terminated, done)
