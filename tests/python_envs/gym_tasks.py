"""Small Gymnasium environments with known answers, written as a user would write them."""

import os
import subprocess
import sys
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Clock(gym.Env):
    """Pays `pay` a step. It shows the time and a drawn number, in one array that it refills."""

    def __init__(self, ends_at=None, render_mode=None):
        self.observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float64)
        self.action_space = spaces.Discrete(3)
        self.ends_at, self.render_mode, self.pay, self.shown = (
            ends_at,
            render_mode,
            1.0,
            np.zeros(2),
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.start = 0, self.np_random.random()
        return self.see(), self.info()

    def step(self, action):
        assert self.action_space.contains(action), action
        reward = self.reward(action)
        self.time += 1
        return self.see(), reward, self.time == self.ends_at, False, self.info()

    def see(self):
        self.shown[:] = self.time, self.start
        return self.shown

    def reward(self, action):
        return self.pay

    def info(self):
        return {"time": self.time} | ({"is_success": True} if self.time == self.ends_at else {})

    def render(self):
        if self.render_mode == "rgb_array":
            return np.full((40, 120, 3), 40 * self.time % 256, np.uint8)


class Ramp(Clock):
    """Its first step pays 0 and looks like no other. With γ = 0.9, the values are 9 and then 10.

    Its legal actions rotate, and it raises if given another.
    """

    def __init__(self, offset=0):
        super().__init__()
        self.offset = offset

    def see(self):
        return np.array([self.time > 0, 0.0]) + self.offset

    def reward(self, action):
        assert self.action_masks()[action]
        return int(self.time > 0)

    def action_masks(self):
        return [action != self.time % 3 for action in range(3)]


class LopsidedRamp(Clock):
    see = Ramp.see

    def __init__(self, offset=0):
        super().__init__()
        self.offset = offset
        self.action_space = spaces.Box(np.array([2, -1]), np.array([6, 0.1]), dtype=np.float64)

    def reward(self, action):
        return np.array([float(self.time > 0)])


class Aim(LopsidedRamp):
    def reward(self, action):
        return -float((action[0] - 5) ** 2)


class Drift(Clock):
    """Its observations depend on every action so far, and on noise."""

    def reward(self, action):
        self.start += 0.1 * np.sum(action) + self.np_random.normal()
        return float(np.sin(self.start))


class Forgetful(Drift):
    def reset(self, *, seed=None, options=None):
        return super().reset(seed=int.from_bytes(os.urandom(4)))


class ShortOrLong(Clock):
    def reset(self, **given):
        result = super().reset(**given)
        self.ends_at = 1 if self.start < 0.5 else 100
        return result


class Dials(Clock):
    """Pays for each dial that is set to the highest legal value."""

    def __init__(self):
        super().__init__(ends_at=1)
        dials = {
            "two": spaces.MultiDiscrete([2, 3], start=[-1, 0]),
            "one": spaces.Discrete(3, start=5),
        }
        self.action_space = spaces.Dict([*dials.items(), ("bit", spaces.MultiBinary(1))])

    def info(self):
        one = np.array([1, 1, self.start < 0.5], np.int8)
        return {"action_mask": {"one": one, "two": ([1, 1], [1, 1, 0]), "bit": [1, 1]}}

    def reward(self, action):
        highest = 7 if self.start < 0.5 else 6
        assert action["one"] <= highest and action["two"][1] < 2
        return sum([action["one"] == highest, *(action["two"] == [0, 1]), action["bit"][0] == 1])


class Boxes(Clock):
    """Shows the action that it was given."""

    def __init__(self):
        super().__init__()
        parts = [("z", spaces.Box(2, 6, (1, 2))), ("a", spaces.Box(-1, 0, ()))]
        self.action_space = self.observation_space = spaces.Dict(parts)
        self.last = self.action_space.sample()

    def reward(self, action):
        self.last = action
        return 0

    def see(self):
        return self.last


class Parts(Clock):
    def __init__(self):
        super().__init__()
        self.observation_space = spaces.Dict(
            image=spaces.Box(0, 255, (3, 3, 1), np.uint8),
            mission=spaces.Text(9),
            pair=spaces.Tuple([spaces.Discrete(4, start=1), spaces.MultiBinary(3)]),
        )

    def see(self):
        image = np.full((3, 3, 1), 200 + self.time, np.uint8)
        return {"image": image, "mission": "go", "pair": (1 + self.time, [1, 0, 1])}


class Odd(Clock):
    """At step `at` of an episode, with 0 for its reset, it does what `how` says."""

    def __init__(self, how, at=1, dtype="float32"):
        super().__init__()
        self.how, self.at = how, at
        self.observation_space = spaces.Box(0, 99, (2,), dtype)

    def see(self):
        odd = {"short": [0], "nan": [np.nan, 0], "fraction": [0.5, 0], "text": "hello"}
        usual = np.array([self.time, 0], self.observation_space.dtype)
        return odd.get(self.how, usual) if self.time == self.at else usual

    def reward(self, action):
        return {"rewards": [1, 2], "none": None}.get(self.how, 1) if self.time + 1 == self.at else 1

    def info(self):
        masks = {"mask": [1, 1, 1], "long mask": [1] * 4, "dead end": [0] * 3}
        if self.how in masks and (self.time == self.at or self.how != "mask"):
            return {"action_mask": np.array(masks[self.how])}
        return {}

    def step(self, action):
        result = super().step(action)
        return result[:3] + result[4:] if self.how == "old" else result


class Fragile(Drift):
    """It notes its steps in `folder`, and fails in the way that a file there says."""

    def __init__(self, folder, after=0):
        super().__init__()
        self.folder, self.after, self.steps = Path(folder), after, 0

    def step(self, action):
        self.steps += 1
        with open(self.folder / f"{os.getpid()}.steps", "a") as file:
            file.write(".")
        if self.steps > self.after and (self.folder / ".fail").exists():
            self.fail((self.folder / ".fail").read_text())
        return super().step(action)

    def fail(self, how):
        if how == "raise":
            raise KeyError("the rope broke")
        child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
        (self.folder / f"{child.pid}.child").touch()
        if how == "die":
            os._exit(7)
        time.sleep(600)


class Bonus(gym.RewardWrapper):
    def __init__(self, env, amount=10):
        super().__init__(env)
        self.amount = amount

    def reward(self, reward):
        return reward + self.amount
