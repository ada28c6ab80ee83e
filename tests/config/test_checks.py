import printing
import pytest

import scanrl
from scanrl._config.aliases import REFUSED_KEYS
from scanrl._config.load import load

HOSTS = "cluster.coordinator_address=localhost:1234 cluster.num_processes=2"
REFUSED = {
    "seed": "expected key=value",
    "train.lrr=1": "override train.lrr=1: train.lrr: unknown key. Did you mean 'lr'?",
    "lr=1": "Did you mean 'train.lr'?",
    "train.lr=nan": "must be finite",
    "train.lr=1e99": "must be finite",
    "train.lr=true": "expected number ≥ 0, got 'true'",
    "train.lr=0,001": "without commas",
    "train.lr=": "got nothing",
    "train.batch_size=1.5": "expected integer",
    "train=3": "expected mapping",
    "env.init_params.gravity=.inf": "must be finite",
    "env.task=Cartpole": "Did you mean 'CartPole-v1'?",
    "env.task=absent.py:A": "there is no file",
    "policy.type=pop": "Did you mean 'ppo'?",
    "policy.type=pbt": "names a workflow",
    "policy.model_cfg.activation=rellu": "Did you mean 'relu'?",
    "policy.exploration_config.final_epsilon=0.3": "has no effect unless type",
    "train.batch_size=48": "Use 32 or 64.",
    "train.batch_size=256": "Use 128.",
    "train.total_timesteps=100": "below one epoch of 128 steps",
    "train.total_timesteps=1e15": "the most is 2147483647",
    "train.total_timesteps=null": "a budget is required",
    "train.max_rollout_steps=0": "is 0",
    "train.max_rollout_steps=1e9": "over 2^31 - 1",
    "buffer.capacity=100": "holds exactly one rollout",
    "buffer.type=ReplayBuffer": "ppo uses a RolloutBuffer",
    "buffer.storage.mode=fixed": "Use circular",
    "buffer.storage.unit=episode": "cannot use episode units",
    "buffer.auto_truncate_episode=true": "has no effect",
    "buffer.sampler.alpha=0.1": "has no effect unless type beside it is prioritized",
    "policy.type=dqn buffer.capacity=100": "cannot hold one epoch",
    "policy.type=dqn buffer.capacity=500": "below policy.learning_starts",
    "policy.type=sac policy.entropy_coeff=0": "must start above 0",
    "cluster.train_worker_num=8": "env.num_envs: 4 cannot be split over 8 devices",
    "cluster.train_worker_num=2 train.parallel=null": "null forbids",
    f"{HOSTS} log.name=a": "cluster.process_id: is required",
    f"{HOSTS} log.name=a cluster.process_id=2": "must be from 0 to 1",
    f"{HOSTS} cluster.process_id=0": "log.name: is required",
    f"{HOSTS} log.name=a cluster.process_id=0 cluster.coordinator_address=a": "host:port",
    "log.mode=online": "is a mode of wandb",
    "log.backend=wandb log.mode=cloud": "Use one of offline",
    "log.backend=[none,wandb]": "none beside other loggers",
    "log.backend=[]": "is empty",
    "log.name=../x": "not a folder inside",
    "log.name=a\\..\\..\\x": "not a folder inside",
    "log.name=/x": "not a folder inside",
    "log.name=.": "not a folder inside",
    "seed=4294967295 num_seeds=2": "at most 4294967294",
    "num_seeds=1e5 sweep.lr=[1,2]": "200,000 members",
    "sweep.batch_size=[32,50]": "the run with train.batch_size=50: override sweep.batch_size",
    "sweep.gama=[1]": "Did you mean 'gamma'?",
    "sweep.gamma=[0.5,2]": "sweep.gamma.1: expected number ≥ 0 and ≤ 1",
    "sweep.lr=[1,1.0]": "all different",
    "sweep.lr=": "got nothing",
    "sweep.alpha=[0.1]": "has no effect",
    "policy.type=sac sweep.max_grad_norm=[-1]": "sweep.max_grad_norm.0: expected number",
}


@pytest.mark.parametrize("overrides", REFUSED)
def test_one_mistake_gives_one_line(overrides, ppo, refusal):
    message = refusal(ppo, overrides.split())
    assert REFUSED[overrides] in message
    assert "\n" not in message


def test_all_problems_come_at_once_with_their_lines(write, refusal):
    text = """\
        env: {backend: gymnax, task: CartPole-v1}
        policy:
          type: ppo
          gamma: 2
        train:
          total_timestep: 1e6
          max_rollout_steps: 10
          batch_size: 3
        log.level: INFO
    """
    lines = refusal(write("a.yaml", text), ["seed=-1"]).split("\n  ")[1:]
    assert sorted(line.split(": ")[:2] for line in lines) == [
        ["a.yaml:4", "policy.gamma"],
        ["a.yaml:6", "train.total_timestep"],
        ["a.yaml:8", "train.batch_size"],
        ["a.yaml:9", "log.level"],
        ["override seed=-1", "seed"],
    ]


def test_ray_keys_name_their_counterparts(ppo, refusal):
    message = refusal(ppo, [f"{key}=1" for key in next(iter(REFUSED_KEYS.values()))])
    for key, counterpart in next(iter(REFUSED_KEYS.values())).items():
        assert f"{key}: only places Ray actors, and there are none: {counterpart}" in message


def test_a_config_for_another_algorithm_says_so(refusal):
    said = "written for ppo, but the algorithm is sac"
    assert said in refusal("ppo/cartpole", algorithm="sac")
    assert said in refusal("ppo/cartpole", ["policy.type=sac"])


@pytest.mark.parametrize(
    "sweep",
    [
        ["sweep={lr: [1, 2], gamma: [0, 1]}"],
        ["sweep.lr=[1, 2]", "sweep.gamma=[0, 1]"],
        ["sweep={lr: [5], b1: [0]}", "sweep.train.lr=[1,2]", "sweep.b1=null", "sweep.gamma=[0,1]"],
    ],
)
def test_members_cross_settings_with_seeds(sweep, ppo):
    assert load(ppo, [*sweep, "seed=7", "num_seeds=2"]).members() == [
        (seed, {"lr": lr, "gamma": gamma}) for lr in (1, 2) for gamma in (0, 1) for seed in (7, 8)
    ]


def test_run_config_works_out_the_defaults(ppo):
    overrides = ["train.max_rollout_steps=-1", "train.batch_size=50", "train.total_timesteps=7000"]
    cfg, _ = scanrl.build(ppo, overrides)
    assert (cfg.train.max_rollout_steps, cfg.steps_per_epoch) == (500, 2000)
    assert (cfg.train.max_epochs, cfg.train.total_timesteps, cfg.buffer.capacity) == (3, 6000, 2000)
    assert printing.keys(ppo, overrides).train.total_timesteps == 7000
    cfg, _ = scanrl.build(ppo, ["policy.type=dqn", "train.max_epochs=2"])
    assert (cfg.train.total_timesteps, cfg.buffer.capacity) == (256, 100_000)
    assert cfg.buffer.sampler.type == "uniform"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (
            "train.max_rollout_steps=-1",
            "ppo.yaml:5: train.total_timesteps: 1000 is below one epoch",
        ),
        ("policy.type=sac", "discrete actions.*Use DQN or IQN or PQN"),
        ("policy.type=dqn env.task=Pendulum-v1", "continuous actions.*Use SAC or TD3"),
        ("policy.model_cfg.encoder=cnn", r"cnn needs .* \[4\]"),
        ("env.task=Pendulum-v1 policy.exploration_config.type=EpsilonGreedy", "needs discrete"),
    ],
)
def test_checks_that_need_the_environment(overrides, message, ppo):
    assert printing.text(ppo, overrides.split())
    with pytest.raises(ValueError, match=message):
        scanrl.build(ppo, overrides.split())
