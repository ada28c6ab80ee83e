"""`env.schedule`, `Task.restart`, and the scales and wildcards of `env.randomize`."""

import numpy as np
import pytest
import runs
import suite_runs
from playing import build, chosen, play
from python_runs import built, gym, played

import scanrl

RAMP = {"pay": {8: 2, 48: 12}}


@pytest.mark.parametrize("name", ["Meter", "Gymnax"])
def test_a_parameter_is_linear_in_the_members_steps_also_at_a_start(name, either_path):
    steps, metrics = suite_runs.play(build(name, schedule=RAMP), [0] * 15)
    wanted = np.interp(4 * np.arange(15), [8, 48], [2, 12])
    np.testing.assert_allclose(steps.reward[:, 0], wanted, rtol=1e-6)
    np.testing.assert_allclose(steps.obs[::5, 0, 1], wanted[::5], rtol=1e-6)
    assert metrics["schedule/pay"] == 12


def test_a_schedule_takes_arrays_and_joins_a_repeat_and_a_draw():
    keys = {
        "schedule": {"push": {0: [0, 0], 8: [0, 2]}},
        "randomize": {"pay": {"low": 5, "high": 5}},
    }
    steps, metrics = suite_runs.play(build("Meter", action_repeat=2, **keys), [0] * 3)
    assert steps.reward[:, 0].tolist() == [10, 12, 7] and metrics["schedule/push/1"] == 2


def test_a_run_logs_its_schedule_evaluates_at_its_end_and_resumes_exactly(tmp_path):
    words = [*chosen("Ladder"), "env.schedule.pay={0: 1, 1_000: 11}", "cluster.train_worker_num=2"]
    words += ["policy.optim_cfg.anneal_lr=false", "eval_env={name: poor, init_params: {pay: 3}}"]
    whole = runs.train(tmp_path / "whole", "ppo", *words, "train.max_epochs=4")
    assert [x["schedule/pay"] for x in runs.rows(whole)] == pytest.approx([1.32, 1.64, 1.96, 2.28])
    assert [runs.rows(whole)[-1][x] for x in ("eval_return", "eval_return/poor")] == [22, 6]
    runs.train(tmp_path / "broken", "ppo", *words, "train.max_epochs=2")
    resumed = runs.train(tmp_path / "broken", "ppo", *words, "train.max_epochs=4", resume=True)
    assert runs.same(*(runs.arrays(run, ("agent.", "worker.")) for run in (whole, resumed)))


@pytest.mark.slow
def test_a_member_that_pbt_restarts_keeps_its_place_in_the_schedule(tmp_path):
    restarting = "restart_workers(state, options, jnp.ones(2, bool) | "
    file = runs.edited(tmp_path, "pbt", ("restart_workers(state, options, ", restarting))
    words = [*chosen("Meter"), "env.schedule.pay={0: 0, 1_000_000: 1_000_000}", "pop_size=2"]
    words += ["num_iters=2", "workflow_steps_per_iter=1", f"log.log_dir={tmp_path}", *runs.QUIET]
    rows = runs.rows(scanrl.train("pbt/ppo_cartpole", words, algorithm=file))
    assert [x["schedule/pay"] for x in rows] == pytest.approx([x["step"] for x in rows])


@pytest.mark.parametrize(
    "keys", [{}, {"randomize": {"pay": {"low": 1, "high": 2}}, "action_repeat": 2}]
)
def test_a_level_outlasts_its_episode(keys, either_path):
    steps = play(build("Ladder", **keys), 6)[0]
    assert steps.obs[:, 0, 0].tolist() == [0.5 * (t if keys else t // 2) for t in range(6)]


def test_a_step_that_is_cut_out_leaves_no_mark_on_the_level():
    steps = play(build("Ladder", init_params={"breaks_at": 1}), 3)[0]
    assert steps.obs[:, 0, 0].tolist() == [0, 0.5, 1]


def test_a_scale_is_of_the_value_that_is_set_and_an_exact_name_beats_a_wildcard():
    scale = {"scale": {"low": 2, "high": 3}}
    pay = play(build("Meter", init_params={"pay": -10}, randomize={"*": scale}), 20)[0].reward
    assert -30 <= pay.min() < -28 and -22 < pay.max() <= -20
    both = {"pay": {"low": 7, "high": 7}, "p*": scale}
    assert (play(build("Meter", randomize=both), 2)[0].reward == 7).all()


def test_setting_a_parameter_in_a_held_out_task_fixes_it():
    words = [*chosen("Meter", randomize={"p*": {"scale": {"low": 2, "high": 3}}})]
    words += [
        "eval_env=[{name: a, init_params: {pay: 4}}, {name: b, randomize: {p*: {low: 1, high: 2}}}]"
    ]
    first, second = runs.printed_config(runs.PPO, *words)["eval_env"]
    assert first["randomize"]["pay"] == {"scale": {"low": 1, "high": 1}}
    assert second["randomize"] == {"p*": {"low": 1, "high": 2}}


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("Meter", {"schedule": {"py": {0: 1}}}, "schedule.py: .* Did you mean 'pay'"),
        ("Meter", {"schedule": {"ends_at": {0: 1}}}, "only floats can be scheduled"),
        ("Meter", {"schedule": {"idle": {0: 1, 5: 2}}}, "schedule.idle: neither reset nor step"),
        ("Meter", {"schedule": {"pay": {}}}, "schedule.pay: give values at steps"),
        ("Meter", {"schedule": {"pay": {"soon": 1}}}, "schedule.pay.soon: expected integer"),
        ("Meter", {"schedule": {"push": {0: 1}}}, r"has shape \(2,\). Give values like"),
        ("Meter", {"schedule": RAMP, "randomize": {"pay": {"low": 1, "high": 2}}}, "Keep one"),
        ("Branching", {"schedule": RAMP}, "schedule: it needs pay as a fixed Python number"),
        ("Meter", {"randomize": {"z*": {"low": 1, "high": 2}}}, r"z\*: it has no such parameter"),
        ("Meter", {"randomize": {"id*": {"low": 1, "high": 2}}}, r"id\*: neither reset nor step"),
        ("Meter", {"randomize": {"push": {"scale": {"low": 1, "high": 2}}}}, "no scale changes"),
        ("Meter", {"randomize": {"pay": {"scale": {"low": 3, "high": 2}}}}, "Swap them"),
        ("Meter", {"randomizer": "suite"}, "custom takes no randomiser"),
        ("BrokenLadder", {}, r"but restart .* gives no state\['time'\]"),
    ],
)
def test_what_cannot_be_drawn_or_scheduled_is_refused_by_name(name, keys, message):
    with pytest.raises(scanrl.InputError, match=message):
        build(name, **keys)


def test_a_python_environment_takes_scales_and_no_schedule():
    env = built(*gym("Clock"), "env.randomize={p*: {scale: {low: 2, high: 3}}}")
    pay = played(env, 10)[1].reward
    assert 2 <= pay.min() < pay.max() <= 3
    with pytest.raises(scanrl.InputError, match=r"env\.schedule: gymnasium's .* cannot be"):
        built(*gym("Clock"), "env.schedule.pay={0: 1}")
