"""Every config key does something. A new key fails here until it has a test of its effect."""

import dataclasses
import re
import typing
from functools import partial

import jax
import numpy as np
import pytest
from jax.interpreters import partial_eval
from runs import CONTINUOUS, DQN, PPO, ROOT, SAC, TINY, edited, same

import scanrl
from scanrl._config.schema import Settings
from scanrl._core.settings import EnvConfig
from scanrl._core.tunable import options_of, with_options

KEY = jax.random.key(0)
PRIORITIZED = "buffer.sampler.type=prioritized"
SHORT_DECAY = "policy.exploration_config.epsilon_timesteps=100"
IMAGES = ["env.task=Breakout-MinAtar"]
# With these, every option of the algorithm is in play.
BASES = {
    "ppo": (PPO, ["policy.exploration_config.type=EpsilonSoft", PRIORITIZED]),
    "ppo_rnn": ("ppo_rnn/memory_chain", ["env=gymnax/cartpole", PRIORITIZED]),
    "dqn": (
        DQN,
        ["policy.target_period=40", "policy.n_step=2", SHORT_DECAY, PRIORITIZED],
    ),
    "sac": (SAC, ["policy.target_entropy=-1", PRIORITIZED]),
    "pqn": (PPO, [SHORT_DECAY, PRIORITIZED]),
    "td3": (SAC, [PRIORITIZED]),
}
# Another value for each static option that is neither a number nor a flag, and what it needs.
OTHER = {
    "model_cfg.hidden_sizes": ("[8]", []),
    "model_cfg.activation": ("elu", []),
    "model_cfg.encoder": ("cnn", IMAGES),
    "exploration_config.type": ("EpsilonGreedy", []),
}
IN_PROGRAM = {
    "train.max_rollout_steps": "4",
    "train.batch_size": "8",
    "buffer.capacity": "100",
    "buffer.storage.mode": "fixed",
    "buffer.sampler.type": "all",
    "env.num_envs": "2",
    "env.max_episode_steps": "7",
    "env.task": "Acrobot-v1",
}
# The rest, with the test that shows what each does.
ELSEWHERE = {
    "test_only_the_seed_changes_the_weights": "seed",
    "test_a_sweep_is_crossed_with_the_seeds_and_its_winner_scored_again": "num_seeds sweep",
    "test_debug_names_the_line_that_made_the_first_nan": "debug",
    "test_verbose_and_log_level_choose_what_is_shown": "verbose log.level",
    "test_an_episode_is_reduced_over_all_of_the_tasks_steps": "env.info",
    "test_each_episode_of_each_environment_draws_its_own": "env.randomize",
    "test_a_repeat_keeps_an_episodes_steps_and_rewards": "env.action_repeat",
    "test_held_out_tasks_and_info_are_logged_and_never_scored": "eval_env",
    "test_wrappers_apply_from_the_innermost": "env.wrappers",
    "test_no_worker_outlives_a_run_that_is_stopped": "env.num_workers",
    "test_with_no_learning_every_member_is_the_source_which_is_then_not_needed": "train.init_from",
    "test_placement_changes_no_result": "cluster.is_colocated cluster.placement.strategy",
    "test_any_numbers_of_devices_act_and_learn": "cluster.eval_worker_num",
    "test_a_mix_logs_returns_by_name": "env.name",
    "test_every_pgx_game_steps": "env.backend",
    "test_kwargs_and_params_reach_the_task": "env.env_kwargs env.init_params",
    "test_the_budget_is_never_exceeded": "train.total_timesteps",
    "test_the_run_directory_is_complete": "train.max_epochs train.eval_interval",
    "test_a_killed_run_ends_bit_for_bit_as_the_unbroken_one": "train.save_interval",
    "test_evaluation_does_not_favour_short_episodes": "train.eval_episodes",
    "test_a_users_task_with_keys_in_its_state_resumes": "train.save_dir",
    "test_auto_gives_a_member_the_devices_that_are_free": "train.parallel cluster.train_worker_num",
    "test_an_algorithm_may_ask_for_episodes": "buffer.type buffer.storage.unit "
    "buffer.auto_truncate_episode",
    "test_unified_storage_gives_each_device_all_the_experience": "buffer.storage.type",
    "test_a_layout_that_cannot_work_is_refused_before_anything_is_written": "buffer.storage.device",
    "test_loggers_that_are_off_write_nothing": "log.backend log.mode",
    "test_wandb_logs_offline_and_resumes_the_same_run": "log.project",
    "test_an_existing_run_is_refused_and_untouched": "log.name log.log_dir",
    "test_selection_is_the_same_on_several_devices": "cluster.num_devices",
    "test_a_member_split_over_two_processes_matches_one_process": "cluster.coordinator_address "
    "cluster.num_processes cluster.process_id",
    "test_a_missing_process_is_an_error_not_a_hang": "cluster.timeout_s",
    "test_a_gpu_gets_its_own_flag_and_no_cpu_setting": "cluster.deterministic",
    "test_nobody_is_replaced_during_warm_up": "pop_size num_iters workflow_steps_per_iter "
    "warmup_steps",
    "test_the_ratios_reach_the_selection": "bottom_ratio top_ratio",
    "test_a_users_option_is_searched_and_a_diverged_member_starts_clean": "search_space "
    "perturb_factor",
    "test_the_parents_buffer_is_copied_only_on_request": "copy_buffer",
    "test_a_slow_group_selects_only_in_its_own_rounds": "frequencies",
    "test_a_round_is_ranked_by_the_metric_that_is_named": "score_by",
    "test_a_replay_uses_the_values_that_the_winner_did": "train.schedule",
}
TUNABLE = {"train.lr", "buffer.sampler.alpha", "buffer.sampler.beta"}


def keys_of(cls, prefix=""):
    for field in dataclasses.fields(cls):
        kind = typing.get_type_hints(cls)[field.name]
        if dataclasses.is_dataclass(kind):
            yield from keys_of(kind, f"{prefix}{field.name}.")
        elif field.name != "_target_":
            yield prefix + field.name


def build(name, *overrides):
    config, base = BASES[name]
    return scanrl.build(config, [*TINY[name.removesuffix("_rnn")][1], *base, *overrides])


def trained(algorithm, env, cfg):
    return algorithm.train(cfg, env, algorithm.init(cfg, env, KEY, KEY), KEY, 0, 8)[0].agent


def program(name, *overrides):
    """The operations and constants that the trained agent depends on."""
    cfg, env = build(name, *overrides)
    traced = jax.make_jaxpr(partial(trained, scanrl.load_algorithm(name), env))(cfg)
    return re.sub(r"0x\w+", "", str(partial_eval.dce_jaxpr(traced.jaxpr, True)[0]))


def test_every_key_of_the_harness_is_accounted_for():
    keys = {*keys_of(Settings), *keys_of(EnvConfig, "env.")} - {"env"}
    keys |= set(keys_of(scanrl.load_algorithm("pbt").Config))
    assert keys == {*IN_PROGRAM, *TUNABLE, *" ".join(ELSEWHERE.values()).split()}
    source = "".join(path.read_text() for path in (ROOT / "tests").rglob("test_*.py"))
    assert [name for name in ELSEWHERE if f"def {name}(" not in source] == []
    assert {path.stem for path in (ROOT / "algos").glob("[!_]*.py")} == {*BASES, "pbt"}


@pytest.mark.slow
def test_each_size_changes_the_program():
    base = program("dqn")
    assert program("dqn") == base
    assert [k for k, value in IN_PROGRAM.items() if program("dqn", f"{k}={value}") == base] == []


@pytest.mark.parametrize("name", BASES)
@pytest.mark.slow
def test_each_tunable_option_changes_what_is_learned(name):
    cfg, env = build(name, "policy.optim_cfg.max_grad_norm=0.5", "train.lr=3e-2")
    learn = jax.jit(partial(trained, scanrl.load_algorithm(name), env))
    options, base = options_of(cfg), learn(cfg)
    changed = {key: learn(with_options(cfg, {key: value / 10})) for key, value in options.items()}
    assert [key for key, agent in changed.items() if same(agent, base)] == []
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(changed))


@pytest.mark.parametrize("name", BASES)
@pytest.mark.slow
def test_each_static_option_changes_the_program(name):
    policy, base, idle = build(name)[0].policy, program(name), []
    for key in keys_of(type(policy)):
        value = policy
        for part in key.split("."):
            value = value[part]
        if value is None or isinstance(value, float):
            continue  # tunable, so tested above, or observation keys, as in algos/test_inputs.py
        if isinstance(value, int):
            other, needs = (not value if isinstance(value, bool) else 2 * value + 1), []
        else:
            other, needs = OTHER[key]
        if name in ("dqn", "pqn") and key == "exploration_config.type":
            continue  # it has one choice
        if name in CONTINUOUS and key == "model_cfg.encoder":
            needs = [f"env.task={ROOT / 'tests' / 'tasks.py'}:Pictured"]
        if key == "learn_temperature":
            needs = ["policy.target_entropy=null"]
        if program(name, *needs, f"policy.{key}={other}") == (
            program(name, *needs) if needs else base
        ):
            idle.append(key)
    assert idle == []


@pytest.mark.parametrize("closing", [False, True])
def test_an_algorithm_may_ask_for_episodes(closing, tmp_path):
    file = edited(tmp_path, "dqn", ("scanrl.About(", 'scanrl.About(units=("episode",), '))
    words = [
        *TINY["dqn"][1],
        "buffer.storage.unit=episode",
        f"buffer.auto_truncate_episode={closing}",
    ]
    cfg, _ = scanrl.build(DQN, words, algorithm=file)
    buffer = scanrl.EpisodeBuffer.from_config(cfg.buffer, 1, 5)
    steps = {"terminated": np.array([[False], [True]]), "truncated": np.zeros((2, 1), bool)}
    assert buffer.add(buffer.init({"terminated": False, "truncated": False}), steps).size == closing
    for refused in (words, ["buffer.type=RolloutBuffer"]):
        with pytest.raises(scanrl.InputError, match="buffer"):
            scanrl.build(DQN, refused)
