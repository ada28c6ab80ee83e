"""Environments whose info, parameters and actions have known effects."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from gymnasium import spaces
from gymnax.environments import environment
from gymnax.environments import spaces as gymnax_spaces

import scanrl

PARAMS = {"pay": 1.0, "ends_at": 100, "nan_at": 0, "breaks_at": 0, "idle": 0.0, "push": [0.0, 0.0]}


class Meter(scanrl.Task):
    """Pays `pay` a step, and shows the time and `pay`. Its info counts the steps."""

    action_space = spaces.Discrete(2)
    max_episode_steps = 5
    params = PARAMS

    def reset(self, key):
        return 0, jnp.array([0.0, self.params["pay"]])

    def step(self, state, action, key):
        time, p = state + 1, self.params
        info = {
            "time": time,
            "debt": -time,
            "odd": jnp.where(time == p["nan_at"], jnp.nan, time),
            "paid": {"now": p["pay"]},
            "success": (time == 5) & (p["pay"] > 5),
            "pair": jnp.asarray(p["push"]),
            "word": "text",
        }
        reward = jnp.where(time == p["breaks_at"], jnp.nan, p["pay"] + p["push"][1])
        return time, jnp.array([time, p["pay"]]), reward, time >= p["ends_at"], info

    def render(self, state):
        return np.full((8, 8, 3), 10 * int(state) * float(self.params["pay"]), np.uint8)


class Valve(Meter):
    action_space = spaces.Box(0, 1, (1,))


class Bare(Meter):
    def step(self, state, action, key):
        return super().step(state, action, key)[:4]


class Cutting(Meter):
    def step(self, state, action, key):
        return *super().step(state, action, key)[:4], state == 1


class CuttingWithInfo(Meter):
    def step(self, state, action, key):
        *values, info = super().step(state, action, key)
        return *values, state == 1, info


class Branching(Meter):
    def reset(self, key):
        return 0, jnp.array([0.0, 1.0 if self.params["pay"] > 0 else -1.0])


class Noisy(Meter):
    def step(self, state, action, key):
        state, obs, *_ = super().step(state, action, key)
        return state, obs, 1.0, False, {"most": (x := jax.random.uniform(key)), "last": x}


class Closing(Meter):
    """Action 0 is illegal at time 1, and then costs 1000."""

    def action_mask(self, state):
        return [state != 1, True]

    def step(self, state, action, key):
        after, obs, reward, *rest = super().step(state, action, key)
        return after, obs, jnp.where((state == 1) & (action == 0), -1000.0, reward), *rest


class Wide(Meter):
    action_space = spaces.Discrete(3)


class Levers(Meter):
    """Shows its action. At odd times, the first option of each choice is illegal."""

    action_space = spaces.Dict(turn=spaces.Discrete(3, start=-1), fire=spaces.MultiBinary(2))

    def action_mask(self, state):
        even = state % 2 == 0
        return {"fire": jnp.array([[even, True]] * 2), "turn": [even, True, True]}

    def reset(self, key):
        return 0, jnp.zeros(3)

    def step(self, state, action, key):
        shown = jnp.append(action["turn"], action["fire"])
        is_illegal = (state % 2 == 1) & (shown == jnp.array([-1, 0, 0])).any()
        return state + 1, shown, jnp.where(is_illegal, jnp.nan, 1.0), False


class Jammed(Levers):
    def action_mask(self, state):
        return super().action_mask(state) | {"turn": jnp.full(3, state != 2)}


class ShortMask(Levers):
    def action_mask(self, state):
        return jnp.ones(3, bool)


class Mixed(Levers):
    action_space = spaces.Dict(turn=spaces.Discrete(3), fire=spaces.Box(0, 1, (2,)))


class KeyFirst(Meter):
    def step(self, key, state, action):
        return super().step(state, action, key)


class Keyless(Meter):
    def reset(self):
        return 0, jnp.zeros(2)


class Short(Meter):
    def step(self, state, action, key):
        return super().step(state, action, key)[:3]


class Endless(Meter):
    max_episode_steps = None


class Actionless(Meter):
    action_space = None


class Fixed(Meter):
    params = None


class Stepless(scanrl.Task):
    action_space, max_episode_steps, reset, params = spaces.Discrete(2), 5, Meter.reset, {"pay": 1}


@struct.dataclass
class Params(environment.EnvParams):
    max_steps_in_episode: int = 5
    pay: float = 1
    size: float = struct.field(pytree_node=False, default=1.0)


class Gymnax(environment.Environment):
    """Like `Meter`, with the time limit folded into `done`."""

    default_params = Params()

    def action_space(self, params):
        return gymnax_spaces.Discrete(2)

    def reset_env(self, key, params):
        return jnp.array([0.0, params.pay]), environment.EnvState(time=0)

    def step_env(self, key, state, action, params):
        time, info = state.time + 1, {"time": state.time + 1, "word": "text"}
        done = time >= params.max_steps_in_episode
        return jnp.array([time, params.pay]), state.replace(time=time), params.pay, done, info


class GymnaxLevers(Gymnax):
    def action_space(self, params):
        return gymnax_spaces.Tuple([gymnax_spaces.Discrete(2), gymnax_spaces.Discrete(3)])

    def action_mask(self, state, params):
        return jnp.array([True, False]), jnp.array([False, True, True])

    def step_env(self, key, state, action, params):
        return jnp.array(action), *super().step_env(key, state, action, params)[1:]


class GymnaxBoxes(Gymnax):
    def action_space(self, params):
        parts = {"steer": gymnax_spaces.Box(-2, 0, ()), "gas": gymnax_spaces.Box(10, 20, (1,))}
        return gymnax_spaces.Dict(parts)

    def step_env(self, key, state, action, params):
        shown = jnp.append(action["steer"], action["gas"])
        return shown, *super().step_env(key, state, action, params)[1:]


class Echo(scanrl.Task):
    """Shows the time and a constant, and pays the action that takes effect."""

    action_space = spaces.Box(-1, 1, (1,))
    max_episode_steps = 4

    def reset(self, key):
        return 0, self.see(0)

    def see(self, time):
        return {"time": jnp.float32([time]), "level": jnp.zeros(2), "count": jnp.int32(time)}

    def step(self, state, action, key):
        return state + 1, self.see(state + 1), action[0], False


class Ladder(Meter):
    """Climbs half a rung with each episode, and shows the rung."""

    max_episode_steps = 2

    def reset(self, key):
        return {"rung": 0, "time": 0}, jnp.zeros(2)

    def step(self, state, action, key):
        time = state["time"] + 1
        rung = jnp.where(time == self.params["breaks_at"], 999, state["rung"])
        reward = jnp.where(rung == 999, jnp.nan, self.params["pay"])
        return {"rung": rung, "time": time}, jnp.array([rung, time], float), reward, False

    def restart(self, ended, start):
        rung = ended["rung"] + 0.5
        return start | {"rung": rung}, jnp.array([rung, 0.0])


class BrokenLadder(Ladder):
    def restart(self, ended, start):
        return {"rung": ended["rung"]}, jnp.zeros(2)
