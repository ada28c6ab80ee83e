"""Environments with the oddities and mistakes that real ones have."""

import os
from typing import NamedTuple

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from gymnax.environments import environment, spaces


@struct.dataclass
class State:
    time: jax.Array
    held: jax.Array = 0.0


@struct.dataclass
class Params:
    max_steps_in_episode: int = 6


class Plain(environment.Environment):
    """Shows the time, and pays the sum of its action. Subclasses change one thing each."""

    actions = spaces.Discrete(3)

    @property
    def default_params(self):
        return Params()

    def reset_env(self, key, params):
        state = self.start(key, params)
        return self.first(state), state

    def step_env(self, key, state, action, params):
        state = self.move(state)
        return self.see(state), state, self.pay(action), self.done(state, params), {}

    def start(self, key, params):
        return State(0)

    def move(self, state):
        return state.replace(time=state.time + 1)

    def first(self, state):
        return self.see(state)

    def see(self, state):
        return jnp.full(2, state.time / 4)

    def pay(self, action):
        return jnp.sum(action)

    def done(self, state, params):
        return False

    def action_space(self, params):
        return self.actions


def variant(name, base=Plain, **members):
    globals()[name] = type(name, (base,), members)
    return globals()[name]


def gives(value):
    return lambda self, *args: value


# Dtypes
variant("WholeStart", first=gives(np.zeros(2, int)))
variant("FlagStart", first=gives(np.zeros(2, bool)))
variant("HalfAndWhole", first=gives(np.full(2, 4097)), see=gives(np.ones(2, np.float16)))
variant(
    "NestedStart",
    first=gives({"a": (0, np.zeros(2, np.uint8)), "none": None}),
    see=gives({"a": (0.5, np.full(2, 300)), "none": None}),
)
variant(  # a fraction takes three steps to reach the last field
    "Relay",
    start=gives(State(0, (0, 0, 0))),
    move=lambda self, state: State(state.time + 1, (0.5, *state.held[:2])),
    see=lambda self, state: state.held[2],
)
variant("Flagged", start=gives(State(0, 0)), move=lambda self, state: State(1, state.time > 0))
variant("Negating", start=gives(State(0, 0)), move=lambda self, state: State(1, ~state.held != 0))


# Ends
@struct.dataclass
class Forgetful(environment.EnvParams):
    wage: float = 1.0


class Tupled(NamedTuple):
    max_steps_in_episode: int = 6


@struct.dataclass
class Static:
    max_steps_in_episode: int = struct.field(pytree_node=False, default=6)


class Counted(NamedTuple):
    count: jax.Array
    lives: jax.Array


def at(end):
    return lambda self, state, params: state[0] >= end(params.max_steps_in_episode)


def at_time(end):
    return lambda self, state, params: state.time >= end(params.max_steps_in_episode)


variant("Unlimited", default_params=Forgetful(), done=at_time(lambda limit: 4))
variant("Bandit", default_params=Forgetful(), done=gives(True))
variant("Halfway", done=at_time(lambda limit: limit // 2))
variant("Early", done=at_time(lambda limit: limit - 2))
variant("OneShort", done=at_time(lambda limit: limit - 1))
variant(
    "Unticked",
    start=gives(State(0, 0)),
    move=lambda self, state: State(0, state.held + 1),
    see=lambda self, state: jnp.full(2, state.held / 4),
    done=lambda self, state, params: state.held >= params.max_steps_in_episode,
)
variant("Doubled", done=at_time(lambda limit: limit * 2))
variant("OwnCut", is_truncated=at_time(lambda limit: limit // 2))
Folding = variant("Folding", done=at_time(lambda limit: limit))
variant("FoldingTuple", Folding, default_params=Tupled())
variant("FoldingStatic", default_params=Static(), done=at_time(int))
variant(
    "History",
    default_params=Static(),
    start=lambda self, key, params: State(0, jnp.zeros(params.max_steps_in_episode)),
    done=lambda self, state, params: (state.held + jnp.ones(params.max_steps_in_episode))[0] < 0,
)
Timeless = variant(
    "Timeless",
    start=gives(Counted(0, 3)),
    move=lambda self, state: state._replace(count=state.count + 1),
    see=lambda self, state: jnp.full(2, state.count / 4),
    done=at(lambda limit: limit),
)
variant("TimelessEarly", Timeless, done=at(lambda limit: limit - 2))


class Discounting(Plain):
    def is_terminal(self, state, params):
        return state.time >= params.max_steps_in_episode

    def done(self, state, params):
        return self.discount(state, params) == 0


class WholeStep(environment.Environment):
    """It has only the two methods that gymnax's users call."""

    default_params = Params()

    def reset(self, key, params):
        return jnp.zeros(2), State(0)

    def step(self, key, state, action, params):
        time = state.time + 1
        cut = time >= 3
        info = {"final_observation": jnp.full(2, cut * time / 4)}
        time = jnp.where(cut, 0, time)
        return jnp.full(2, time / 4), State(time), 1.0, False, cut, info

    def action_space(self):
        return spaces.Discrete(3)


# Spaces
variant("Shifted", actions=gymnasium.spaces.Discrete(3, start=-1))
variant("Dial", actions=spaces.Box(0, 4, (1,), jnp.int32))
variant("GymDial", actions=gymnasium.spaces.Box(-2, 2, (1,), np.int64))
variant("Switch", actions=spaces.Box(0, 1, (1,), bool))
variant("GymBox", actions=gymnasium.spaces.Box(0.0, 4.0, (1,)))
variant("Misshapen", actions=spaces.Box(np.zeros(2), np.array([1.0, 3.0]), (1,)))
variant("Reversed", actions=spaces.Box(1, -1, (1,)))
variant("Worded", actions=gymnasium.spaces.Text(3))
variant("NoChoice", actions=spaces.Discrete(0))
variant("WrongBox", observation_space=gives(spaces.Box(0, 1, (5,))))
variant("BrokenSpace", observation_space=lambda self, params: params.size)
variant(
    "ShortTuple",
    see=gives((1.0, 2.0)),
    observation_space=gives(spaces.Tuple([spaces.Box(0, 1, ())])),
)
variant(
    "Floor",
    see=lambda self, state: state.time - 1,
    observation_space=gives(gymnasium.spaces.Discrete(3, start=-1)),
)

# Shapes
variant("Column", first=gives(np.zeros((2, 1))))
variant("Turned", first=gives(np.zeros((2, 3))), see=gives(np.zeros((3, 2))))
variant("Shrinking", first=gives({"map": np.zeros(3)}), see=gives({"map": np.zeros(2)}))
variant("NewPart", first=gives({"a": 0.0}), see=gives({"a": 0.0, "b": np.zeros(2)}))
variant("Complex", see=gives(np.ones(2, complex)))
variant("Blind", see=gives(None))
variant("Swelling", move=lambda self, state: State(state.time + 1, jnp.ones(3)))
variant("Filling", start=gives(State(0, None)), move=lambda self, state: State(state.time, 1.0))
variant("TwoRewards", pay=gives(np.ones(2)))
variant("NoReward", pay=gives(None))
variant("TwoEnds", done=gives(np.zeros(2, bool)))
variant("Swapped", pay=gives(False), done=gives(0.0))
variant("ShortMask", action_mask=gives(np.ones(2, bool)))
variant("Logits", action_mask=gives(np.array([0.0, -np.inf, 0.0])))
variant("FourValues", step_env=lambda self, *args: Plain.step_env(self, *args)[:4])
variant("OneValue", reset_env=gives(np.zeros(2)))

# Python where JAX is needed
variant("Branching", done=lambda self, state, params: bool(state.time > 2))
variant("Undefined", done=lambda self, state, params: self.discount(state, params) == 0)
variant("NumpyNoise", first=lambda self, state: np.random.rand(2))
variant("Bypassed", step=lambda self, *args: Plain.step(self, *args))
variant(
    "RawKeys",
    start=lambda self, key, params: State(0, key + jnp.zeros(2, jnp.uint32)),
    see=lambda self, state: jax.random.uniform(state.held, (2,)),
)


class Counting(Plain):
    def __init__(self):
        self.steps = 0

    def move(self, state):
        self.steps += 1
        return super().move(state)


class Remembering(Counting):
    def step_env(self, *args):
        obs, state, reward, _, info = super().step_env(*args)
        return obs, state, reward, self.steps >= 100, info


class RememberingUnderJit(Remembering):
    step_env = jax.jit(Remembering.step_env, static_argnums=0)


class Tattling(Folding):
    def reset_env(self, key, params):
        print("reset")
        return super().reset_env(key, params)

    def step_env(self, key, state, action, params):
        print("step")
        return super().step_env(key, state, action, params)


class Aged(Plain):
    """With AS_RELEASED set, it behaves as the first release read it."""

    @property
    def default_params(self):
        return Params(1) if "AS_RELEASED" in os.environ else Forgetful()

    def action_space(self, params):
        return spaces.Box(0, 4, (1,), float if "AS_RELEASED" in os.environ else int)

    def start(self, key, params):
        return State(0, (0, 0))

    def move(self, state):
        passed = state.held[0].astype(int) if "AS_RELEASED" in os.environ else state.held[0]
        return State(state.time + 1, (0.5, passed))

    def first(self, state):
        return jnp.zeros((2, 3), int)

    def see(self, state):
        return jnp.ones((2, 3), int) if "AS_RELEASED" in os.environ else jnp.full((3, 2), 1.5)
