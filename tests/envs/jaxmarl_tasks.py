"""Users' subclasses of JaxMARL's environments."""

import jax.numpy as jnp
from jaxmarl.environments import HeuristicEnemySMAX, Overcooked, overcooked_layouts, spaces
from jaxmarl.environments.multi_agent_env import MultiAgentEnv


class Walk(MultiAgentEnv):
    """Each step pays both agents 1. It really ends when agent 0 plays 1."""

    def __init__(self, max_steps=3):
        super().__init__(2)
        self.max_steps = max_steps
        self.action_spaces = dict.fromkeys(self.agents, spaces.Discrete(2))

    def each(self, value):
        return dict.fromkeys(self.agents, value)

    def start(self):
        return jnp.int32(0)

    def is_up(self, time):
        return time + 1 >= self.max_steps

    def flags(self, time):
        return self.each(False)

    def reset(self, key):
        return self.each(jnp.ones(1)), self.start()

    def step_env(self, key, time, actions):
        done = (jnp.sum(actions["agent_0"]) == 1) | self.is_up(time)
        dones = {name: flag | done for name, flag in self.flags(time).items()} | {"__all__": done}
        return self.each(jnp.ones(1)), time + 1, self.each(1.0), dones, {}


class Late(Walk):
    """It tests its limit before it counts the step, as MPE does."""

    def is_up(self, time):
        return time >= self.max_steps


class Countdown(Walk):
    def start(self):
        return jnp.int32(-self.max_steps)

    def is_up(self, time):
        return time + 1 >= 0


class Constant(Walk):
    def is_up(self, time):
        return time + 1 >= 3


class Unenforced(Walk):
    def is_up(self, time):
        return False


class Holding(MultiAgentEnv):
    def __init__(self):
        self.game = Late()

    def __getattr__(self, name):
        return getattr(self.game, name)

    def reset(self, key):
        return self.game.reset(key)

    def step_env(self, *args):
        return self.game.step_env(*args)


class Benched(Walk):
    """Agent 0 is flagged done on the first step only, and agent 1 always."""

    def flags(self, time):
        return {"agent_0": time == 0, "agent_1": True}


class BenchedSMAX(Benched):
    pass


class Knobs(Walk):
    """A choice of 2 and a choice of 3, with a mask in one of several forms."""

    def __init__(self, form="flat"):
        super().__init__()
        self.form = form
        self.action_spaces = self.each(spaces.MultiDiscrete([2, 3]))

    def get_avail_actions(self, time):
        parts = [jnp.array([1, 0]), jnp.arange(3) != time]
        return self.each(
            {"flat": jnp.concatenate(parts), "parts": parts, "short": parts[1]}[self.form]
        )


class Legal(Walk):
    def get_legal_moves(self, time):
        return self.each(jnp.array([1.0, time]))


class Stub(Walk):
    def get_avail_actions(self, time):
        return self.each(jnp.ones(7))


class Battle(HeuristicEnemySMAX):
    pass


class Kitchen(Overcooked):
    """It looks its layout up itself."""

    def __init__(self, layout):
        super().__init__(layout=overcooked_layouts[layout])


class Uneven(Walk):
    """Its agents have one name, and other actions."""

    def __init__(self):
        super().__init__()
        self.action_spaces["agent_1"] = spaces.Discrete(3)
