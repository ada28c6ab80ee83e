"""What `benchmarks.scores` runs, and the published returns that it is compared with."""

from typing import NamedTuple


class Published(NamedTuple):
    score: float
    steps: str
    source: str  # CleanRL's returns are of training episodes, and the others' of evaluation ones


class Entry(NamedTuple):
    config: str
    seeds: int  # from 0, unless overridden. Configs were tuned on seeds from 100.
    published: tuple[Published, ...] = ()
    overrides: tuple[str, ...] = ()
    beside: str = ""  # "Brax's trainer", "SBX", "SB3" or "Random play"
    episodes: int = 100  # of the final evaluation


def _classic(config: str, *published: tuple[float, str, str], steps: int = 0) -> Entry:
    budget = (f"train.total_timesteps={steps}",) if steps else ()
    return Entry(config, 8, tuple(Published(*each) for each in published), budget)


def _exploring(config: str, seeds: int, kind: str, steps: int) -> Entry:
    schedule = f"{{type: {kind}, final_epsilon: 0.05, epsilon_timesteps: {steps}}}"
    return Entry(config, seeds, overrides=(f"policy.exploration_config={schedule}",))


_UNSEEN = "seed=10"  # where the seeds from 0 had a say in a row's settings
_MINATAR = {  # Ajax's PPO, DQN and PQN at 5.24M steps, and gymnax's PPO at 10M
    "breakout": (27.1, 83.6, 23.8, 28),
    "asterix": (5.8, 1.0, 4.1, 15),
    "space_invaders": (149.9, 143, 138, 131),
    "freeway": (41.7, 51.9, 23.4, 58),
}
_BRAX = {"hopper": 1400, "halfcheetah": None, "walker2d": None, "ant": 5800}
_MUJOCO = {"halfcheetah": (1443, 5819), "hopper": (2383, 2410), "walker2d": (2288, 3479)}
_ZOO_HALFCHEETAH = (  # from RL Baselines3 Zoo's hyperparams/ppo.yml
    "env.num_envs=1",
    "train.max_rollout_steps=512",
    "train.batch_size=64",
    "train.lr=2.0633e-5",
    "policy.update_epochs=20",
    "policy.gae_lambda=0.92",
    "policy.clip_eps=0.1",
    "policy.entropy_coeff=4.01762e-4",
    "policy.optim_cfg={max_grad_norm: 0.8, anneal_lr: false}",
    "policy.model_cfg={hidden_sizes: [256, 256], activation: relu, initial_log_std: -2}",
)
_SUITES = {"ppo/cartpole_balance": 32, "ppo/knapsack": 100, "ppo/craftax_classic": 32}  # episodes

# For two cores, so they are not scored.
TOO_LONG = (
    *("ppo/pong", "dqn/pong", "td3/mujoco_hopper", "td3/mujoco_walker2d"),
    *("large/ant", "large/breakout", "large/cheetah", "large/craftax"),
    *("large/control", "large/go1", "large/flashsac_walker"),
    *("large/flashsac_halfcheetah", "large/xqc_halfcheetah", "large/iqn_pong"),
)
ENTRIES = {
    "ppo/cartpole": _classic("ppo/cartpole", (500, "100k", "Zoo")),
    "ppo/cartpole, 500k": _classic("ppo/cartpole", (490, "500k", "CleanRL"), steps=500_000),
    "dqn/cartpole": _classic("dqn/cartpole", (500, "50k", "Zoo")),
    "dqn/cartpole, 500k": Entry(
        "dqn/cartpole",
        8,
        (Published(489, "500k", "CleanRL"),),
        (
            "train.total_timesteps=500000",
            "buffer.capacity=500000",  # the whole run, as at the config's own budget
            "policy.exploration_config.final_epsilon=0.05",  # as in the episodes compared
            "seed=20",  # those from 0 and from 10 had a say in these settings
        ),
    ),
    "pqn/cartpole": _classic("pqn/cartpole", (495, "500k", "CleanRL")),
    "ppo/acrobot": _classic("ppo/acrobot", (-86.4, "500k", "CleanRL")),
    "ppo/acrobot, 1M": _classic("ppo/acrobot", (-73.5, "1M", "Zoo"), steps=1_000_000),
    "dqn/acrobot": _classic("dqn/acrobot", (-76.6, "100k", "Zoo")),
    "dqn/acrobot, 500k": _classic("dqn/acrobot", (-91.5, "500k", "CleanRL"), steps=500_000),
    "ppo/mountaincar": _classic("ppo/mountaincar", (-110.4, "1M", "Zoo")),
    "dqn/mountaincar": _classic("dqn/mountaincar", (-100.8, "120k", "Zoo")),
    "iqn/cartpole": _classic("iqn/cartpole", (500, "50k", "Zoo's QR-DQN")),
    "iqn/acrobot": _classic("iqn/acrobot", (-69.1, "100k", "Zoo's QR-DQN")),
    "iqn/mountaincar": _classic("iqn/mountaincar", (-106, "120k", "Zoo's QR-DQN")),
    "ppo/pendulum": _classic("ppo/pendulum", (-172, "100k", "Zoo")),
    "sac/pendulum": Entry(
        "sac/pendulum",
        8,
        (Published(-157, "20k", "Zoo"), Published(-146.7, "20k", "Ajax")),
        (_UNSEEN,),
        episodes=2000,  # with 100, where the pendulum starts outweighs how well it is swung up
    ),
    "td3/pendulum": _classic("td3/pendulum"),
    **{
        f"{name}/{game}": Entry(
            f"{name}/{game}",
            3,
            (Published(longer, "10M", "gymnax"),) * (name == "ppo")
            + (Published(score, "5.24M", "Ajax"),),
        )
        for game, (*scores, longer) in _MINATAR.items()
        for name, score in zip(("ppo", "dqn", "pqn"), scores, strict=True)
    },
    "ppo/freeway, 5.24M": Entry(
        "ppo/freeway", 3, (Published(41.7, "5.24M", "Ajax"),), ("train.total_timesteps=5242880",)
    ),
    "ppo/inverted_pendulum": Entry("ppo/inverted_pendulum", 3, (Published(1000, "819k", "Ajax"),)),
    **{
        f"{name}/{task}": Entry(
            f"{name}/{task}",
            3,
            (Published(score, "50M", "Brax"),) if score and name == "ppo" else (),
            beside="" if name == "td3" else "Brax's trainer",
        )
        for task, score in _BRAX.items()
        for name in ("ppo", "sac", "td3")
    },
    "ppo/lunarlander": Entry("ppo/lunarlander", 3, (Published(242, "1M", "Zoo"),)),
    "dqn/lunarlander": Entry("dqn/lunarlander", 3, (Published(154, "100k", "Zoo"),)),
    **{
        f"ppo/mujoco_{task}": Entry(
            f"ppo/mujoco_{task}",
            3,
            (Published(tuned, "1M", "Zoo"), Published(plain, "1M", "CleanRL")),
            (_UNSEEN,) * (task == "hopper"),
            episodes=20,
        )
        for task, (plain, tuned) in _MUJOCO.items()
    },
    "ppo/mujoco_halfcheetah, the Zoo's settings": Entry(
        "ppo/mujoco_halfcheetah",
        3,
        (Published(_MUJOCO["halfcheetah"][1], "1M", "Zoo"),),
        _ZOO_HALFCHEETAH,
        beside="SB3",
        episodes=20,
    ),
    **{
        f"{config}, 50k": Entry(config, 3, (), ("train.total_timesteps=50000", *more), "SBX", 10)
        for config, *more in (
            ("sac/mujoco_halfcheetah",),
            ("td3/mujoco_halfcheetah", "policy.tau=0.01", _UNSEEN),  # the pace of SBX's default
        )
    },
    "flashsac/pendulum": Entry("flashsac/pendulum", 3),
    "flashsac/mujoco_halfcheetah": Entry(
        "flashsac/mujoco_halfcheetah", 3, (Published(6754, "50k", "XQC"),), episodes=10
    ),
    "flashsac/mujoco_hopper": Entry("flashsac/mujoco_hopper", 3, episodes=10),
    "sac/mujoco_halfcheetah, on Hopper": Entry(
        "sac/mujoco_halfcheetah",
        3,
        (),
        ("env=gymnasium/hopper", "train.total_timesteps=50000", "policy.learning_starts=2000"),
        episodes=10,
    ),
    "mappo/simple_spread": Entry("mappo/simple_spread", 3, episodes=256),
    **{
        f"alphazero/{game}": Entry(f"alphazero/{game}", 3, episodes=1000)
        for game in ("tic_tac_toe", "connect_four")
    },
    "sac/cartpole_swingup": Entry("sac/cartpole_swingup", 3, (Published(865, "1M", "Ajax"),)),
    **{
        name: Entry(name, 3, beside="Random play", episodes=episodes)
        for name, episodes in _SUITES.items()
    },
    "ppo/2048": Entry("ppo/2048", 2, beside="Random play"),
    "dqn/2048": Entry("dqn/2048", 2),
    **{f"quick/{task}": _classic(f"quick/{task}") for task in ("cartpole", "acrobot", "pendulum")},
    **{f"quick/{x}": Entry(f"quick/{x}", 3) for x in ("breakout", "hopper", "lunarlander")},
    **{
        f"ppo/{task}, bfloat16": Entry(f"ppo/{task}", seeds, (), ("train.precision=bfloat16",))
        for task, seeds in (("cartpole", 8), ("breakout", 3), ("hopper", 3))
    },
    "ppo/cartpole, EpsilonGreedy": _exploring("ppo/cartpole", 4, "EpsilonGreedy", 20_000),
    "ppo/cartpole, EpsilonSoft": _exploring("ppo/cartpole", 4, "EpsilonSoft", 20_000),
    "ppo/2048, EpsilonGreedy": _exploring("ppo/2048", 2, "EpsilonGreedy", 50_000),
    "ppo/2048, EpsilonSoft": _exploring("ppo/2048", 2, "EpsilonSoft", 50_000),
}
