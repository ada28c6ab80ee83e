"""Gymnasium environments in which something outlasts an episode, or that peers accept."""

import collections
import ctypes
import itertools
import os
import random
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class OneStep(gym.Env):
    """An episode is one step, which pays whatever `begin` returned."""

    action_space = spaces.Discrete(2)
    observation_space = spaces.Box(-200, 200, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.pay = self.begin()
        return self.see(), {}

    def step(self, action):
        return self.see(), self.paid(action), True, False, {}

    def begin(self):
        return 1.0

    def see(self):
        return np.float32([self.np_random.random()])

    def paid(self, action):
        return self.pay


class Week(OneStep):
    """Pays 0 to 6 in turn."""

    day = -1

    def begin(self):
        self.day = (self.day + 1) % 7
        return self.day


class WeekAtTheEnd(OneStep):
    day = 0

    def paid(self, action):
        self.day += 1
        return (self.day - 1) % 7


class WeekFromAnIterator(OneStep):
    def __init__(self):
        self.days = itertools.cycle(range(7))

    def paid(self, action):
        return next(self.days)


class WeekFromAQueue(OneStep):
    def __init__(self):
        self.days = collections.deque(range(7))

    def paid(self, action):
        self.days.rotate(-1)
        return self.days[-1]


class Lottery(OneStep):
    """Draws from both global generators, as it is built too."""

    def __init__(self):
        self.bonus = np.random.uniform() + random.random()

    def begin(self):
        return np.random.normal() + random.gauss(0, 1)

    def paid(self, action):
        return self.bonus + self.pay + action * np.random.uniform() + random.random()


class Dice(Lottery):
    def __init__(self):
        self.bonus = 0


class Coach:
    __slots__ = ("level", "rng")

    def __init__(self, rng):
        self.rng, self.level = rng, 0


class Career(gym.Env):
    """Five steps an episode. Its rewards depend on all kinds of things that it remembers."""

    action_space = spaces.Discrete(2)
    observation_space = spaces.Box(-np.inf, np.inf, (2,))

    def __init__(self):
        self.token, self.pin = os.environ.get("CAREER_TOKEN", "none"), 987654321
        self.rng, self.dice = np.random.default_rng(1), random.Random(2)
        self.coach = Coach(self.rng)
        self.maps = [np.zeros(2), np.ones(2), np.full(2, 5.0)]
        self.map, self.stage = self.maps[0], "school"
        self.visits, self.recent = np.zeros(20_000), collections.deque(maxlen=3)
        self.counts = collections.Counter()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.coach.level += 1
        self.map = self.maps[self.coach.level % 3]
        self.stage = "work" if self.coach.level > 2 else "school"
        self.hours, self.luck = iter(range(self.coach.level, 10**6)), np.random.uniform()
        self.time, self.said = 0, f"{self.token} {self.coach.level}"
        return np.float32(self.map), {}

    def step(self, action):
        self.time += 1
        self.visits[action] += 1
        self.counts["right" if action else "left"] += 1
        reward = self.rng.random() + self.coach.rng.random() + self.dice.random() + self.luck
        reward += next(self.hours) + (self.stage == "work") + sum(self.recent) / 9
        reward += self.counts["right"] / 10
        if self.time == 5:
            self.recent.append(reward)
            reward += self.visits[1] / 10
        return np.float32(self.map + action), reward / 10, self.time == 5, False, {}


class Normalising(OneStep):
    """Keeps one of Gymnasium's normalisers to itself."""

    def __init__(self):
        self.inner = gym.wrappers.NormalizeReward(OneStep())

    def reset(self, **given):
        return self.inner.reset(**given)

    def step(self, action):
        return self.inner.step(action)


class KeepingScore(OneStep):
    """Keeps the mean and the variance of what it shows, to no effect."""

    mean, var = 0.0, 1.0

    def see(self):
        seen = super().see()
        self.mean += (seen - self.mean) / 2
        self.var += ((seen - self.mean) ** 2 - self.var) / 2
        return seen


class Standardising(KeepingScore):
    def see(self):
        return (super().see() - self.mean) / np.sqrt(self.var)


class Marathon(OneStep):
    """Pays 100 on its last step. It states no time limit."""

    def __init__(self, length=12_000):
        self.length, self.seen = length, np.zeros(1, "f")

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return self.seen, {}

    def step(self, action):
        self.time += 1
        return self.seen, 100.0 * (self.time == self.length), self.time == self.length, False, {}


class Doors(OneStep):
    """One of six doors opens, and pays 1. The observation carries the mask."""

    action_space = spaces.Discrete(6)

    def __init__(self, additive=False):
        self.additive = additive
        mask = spaces.Box(-1e9, 1, (6,))
        self.observation_space = spaces.Dict(action_mask=mask, other=spaces.Box(0, 1, (1,)))

    def begin(self):
        return int(self.np_random.integers(6))

    def mask(self):
        return np.eye(6, dtype="f")[self.pay]

    def see(self):
        mask = (self.mask() - 1) * 1e9 if self.additive else self.mask()
        return {"action_mask": mask, "other": np.ones(1, "f")}

    def paid(self, action):
        return float(action == self.pay)


class DoorsWithAnAttribute(Doors):
    observation_space = OneStep.observation_space

    def __init__(self, is_method):
        self.is_method = is_method

    def see(self):
        self.action_masks = self.mask if self.is_method else self.mask()
        return np.ones(1, "f")


class Sentences(spaces.Space):
    pass


class Told(OneStep):
    observation_space = spaces.Dict(lamp=spaces.Discrete(2), brief=Sentences())

    def __init__(self, brief="go"):
        self.brief = brief

    def see(self):
        return {"lamp": 1, "brief": self.brief}


class Switches(OneStep):
    observation_space = spaces.MultiDiscrete([2, 3, 50], start=[0, -1, 10])

    def see(self):
        return np.array([1, -1, 59])


class Picture(OneStep):
    observation_space = spaces.Box(0, 255, (16, 16, 3), np.uint8)

    def see(self):
        return np.full((16, 16, 3), 7, np.uint8)


class Tap(OneStep):
    """Pays its action. In float32, 0.1 rounds upward."""

    def __init__(self, dtype="float64"):
        self.action_space = spaces.Box(0, 0.1, (1,), np.dtype(dtype))

    def paid(self, action):
        return 10 * float(action[0])


class Crate(OneStep):
    """Pays what its constructor worked out."""

    side = 1.0

    def __init__(self, density=2.0):
        self.density, self.gravity = density, 10.0
        self.weights = {"crate": density * self.side**3 * self.gravity}

    def begin(self):
        return self.weights["crate"]

    def see(self):
        return np.float32([self.gravity])


class Stuck(OneStep):
    """After some steps, it says so in `folder` and hangs: in C, with the GIL, or else asleep."""

    def __init__(self, folder, in_c):
        self.folder, self.in_c, self.steps = Path(folder), in_c, 0

    def paid(self, action):
        self.steps += 1
        if self.steps > 20:
            (self.folder / f"{os.getpid()}.child").touch()
            while True:
                ctypes.PyDLL(None).sleep(600) if self.in_c else time.sleep(600)
        return 0.0


class Fussy(gym.Wrapper):
    def __init__(self, env, size):
        assert isinstance(size, tuple)
