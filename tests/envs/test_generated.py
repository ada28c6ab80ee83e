"""Generated environments give the transitions that stepping them by hand gives, or are refused."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np
import pytest
import runs
from hypothesis import example, given, settings
from hypothesis import strategies as st

import scanrl

LIMIT, STEPS = 4, 9
SOURCE = """
import jax
import jax.numpy as jnp
from flax import struct
from typing import Any, NamedTuple

PARTS, NESTING, HELD, REWARD, DONE, END, STYLE, LIMIT = {}

class Pair(NamedTuple):
    left: Any
    right: Any

@struct.dataclass
class State:
    time: Any
    held: Any

def array(time, shape, dtype, held=0):
    # Each dtype gets values that the others cannot hold.
    step = dict(bool=1, uint8=20, int8=-10, int32=4097, float16=0.25, float32=0.3)[dtype]
    values = (jnp.arange(jnp.zeros(shape).size) % 3 + time + 1) * step + held
    return (values % 2 if dtype == "bool" else values).reshape(shape).astype(dtype)

def see(state, which):
    held = jnp.sum(state.held) % 2
    a, b = (array(state.time, *part[which], held) for part in PARTS)
    return dict(array=a, dict=dict(a=a, b=b), list=[a, b], deep=dict(x=Pair(a, dict(y=b))))[NESTING]

def start():
    return State(0, jnp.zeros(*HELD[0]))

def move(state, action, limit):
    state = State(state.time + 1, array(state.time, *HELD[1]))
    ends_at = dict(never=99, fixed=3, last=LIMIT, computed=limit // 2)[END]
    reward = jnp.full(REWARD[0], jnp.sum(action) + state.time).astype(REWARD[1])
    return state, reward, state.time >= ends_at

if STYLE == "brax":
    from brax import envs

    class Made(envs.Env):
        observation_size, action_size, backend = None, 1, "none"

        def reset(self, rng):
            info = dict(inner=start(), truncation=0)
            return envs.State(None, see(start(), 0), 0, jnp.zeros(*DONE), info=info)

        def step(self, state, action):
            inner, reward, ended = move(state.info["inner"], action, LIMIT)
            cut = (inner.time >= LIMIT) & ~ended
            done = jnp.full(DONE[0], ended | cut, DONE[1])
            info = dict(inner=inner, truncation=cut)
            return envs.State(None, see(inner, 1), reward, done, info=info)
else:
    from gymnax.environments import environment, spaces

    @struct.dataclass
    class Params:
        max_steps_in_episode: int = LIMIT

    class Made(environment.Environment):
        default_params = Params()

        def reset_env(self, key, params):
            return see(start(), 0), start()

        def step_env(self, key, state, action, params):
            state, reward, done = move(state, action, params.max_steps_in_episode)
            if STYLE == "old":
                done |= state.time >= params.max_steps_in_episode
            return see(state, 1), state, reward, jnp.full(DONE[0], done, DONE[1]), dict()

        def action_space(self, params):
            return spaces.Discrete(3)
"""


class Recipe(NamedTuple):
    parts: Any  # two arrays, each ((shape, dtype) from reset, (shape, dtype) from step)
    nesting: str
    held: Any  # one such pair, in the state
    reward: Any  # (shape, dtype)
    done: Any
    end: str
    style: str

    def is_sound(self):
        pairs = [*self.parts[: 1 if self.nesting == "array" else 2], self.held]
        lengths = [[[n for n in shape if n != 1] for shape, _ in pair] for pair in pairs]
        sizes = [math.prod(self.reward[0]), math.prod(self.done[0])]
        return all(first == second for first, second in lengths) and sizes == [1, 1]


dtypes = st.sampled_from(["float32", "int32", "bool", "uint8", "int8", "float16"])
shapes = st.sampled_from([(2,), (), (1,), (2, 1), (2, 3), (3, 2), (6,)])


@st.composite
def pairs(draw):
    shape = draw(shapes)
    later = draw(shapes) if draw(st.sampled_from([False] * 7 + [True])) else shape
    return (shape, draw(dtypes)), (later, draw(dtypes))


numbers = st.tuples(st.sampled_from([()] * 8 + [(1,)] * 3 + [(2,)]), dtypes)
recipes = st.builds(
    Recipe,
    st.tuples(pairs(), pairs()),
    st.sampled_from(["array", "dict", "list", "deep"]),
    pairs(),
    numbers,
    numbers,
    st.sampled_from(["never", "fixed", "last", "computed"]),
    st.sampled_from(["new", "old", "brax"]),
)


def flat(obs):
    return [x for part in jax.tree.leaves(obs) for x in np.asarray(part, float).ravel()]


def by_hand(made, actions):
    """The environment's own functions, one step at a time, with no harness."""
    see = jax.jit(made["see"], static_argnums=1)
    move = jax.jit(made["move"], static_argnums=2)
    state, which = made["start"](), 0
    for action in actions:
        obs = see(state, which)
        state, reward, ended = move(state, action, LIMIT)
        cut = bool(state.time >= LIMIT and not ended)
        yield flat(obs), flat(see(state, 1)), float(reward.sum()), bool(ended), cut
        state, which = (made["start"](), 0) if ended or cut else (state, 1)


def check(folder, recipe):
    source = SOURCE.format((*recipe, LIMIT))
    (folder / "made.py").write_text(source)
    suite = "brax" if recipe.style == "brax" else "gymnax"
    words = [f"env.backend={suite}", f"env.task={folder}/made.py:Made", "env.num_envs=1"]
    if not recipe.is_sound():
        with pytest.raises(scanrl.InputError, match=r"line \d+ of made.py.*shape|shape.*line \d+"):
            scanrl.build(runs.PPO, words)
        return
    env = scanrl.build(runs.PPO, words)[1]
    actions = np.arange(STEPS) % 3 if env.discrete else (np.arange(STEPS) % 3 / 2)[:, None]

    def run(key):
        return jax.lax.scan(lambda s, a: env.step(s, a[None], key), env.reset(key), actions)[1]

    steps, made = jax.device_get(jax.jit(run)(jax.random.key(0))), {"__name__": "builtins"}
    exec(source, made)
    for time, expected in enumerate(by_hand(made, actions)):
        step = jax.tree.map(lambda x, time=time: x[time, 0], steps)
        np.testing.assert_allclose(flat(step.obs), expected[0], rtol=1e-6)
        np.testing.assert_allclose(flat(step.next_obs), expected[1], rtol=1e-6)
        assert (step.reward, step.terminated, step.truncated) == expected[2:]


_SAME, _ONE = (((2,), "int32"), ((2,), "float16")), ((), "float32")


@settings(max_examples=25)
@given(recipes)
@example(Recipe((_SAME, _SAME), "deep", _SAME, _ONE, _ONE, "computed", "old"))
@example(Recipe((_SAME, _SAME), "dict", _SAME, _ONE, _ONE, "never", "brax"))
@pytest.mark.slow
def test_a_generated_environment_is_read_rightly_or_refused(tmp_path_factory, recipe):
    check(tmp_path_factory.mktemp("made"), recipe)


@pytest.mark.slow
@settings(max_examples=150)
@given(recipes)
def test_many_more_are(tmp_path_factory, recipe):
    check(tmp_path_factory.mktemp("made"), recipe)
