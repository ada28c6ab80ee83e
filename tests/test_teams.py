"""Tasks with several agents, and MAPPO."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
import runs
from policy_runs import tool
from suite_runs import chosen, play

import scanrl

KEY = jax.random.key(0)
mappo = scanrl.load_algorithm("mappo")


def own(name, **keys):
    return chosen("custom", f"{Path(__file__).with_name('game_tasks.py')}:{name}", **keys)


def build(*words):
    config, small = runs.TINY["mappo"]
    return scanrl.build(config, [*small, *words])


def test_an_agent_that_has_finished_earns_nothing_and_the_return_is_the_mean():
    steps, metrics = play(build(*own("Relay"))[1], [[2, 2]] * 4)
    assert steps.obs.shape == (4, 4, 2, 2) and steps.mask[0, 0].tolist() == [[0, 1, 1], [1, 0, 1]]
    assert steps.reward[:, 0].tolist() == [[2, 3], [0, 3], [0, 3], [2, 3]]
    assert steps.terminated[:, 0].tolist() == [[1, 0], [1, 0], [1, 1], [1, 0]]
    assert not steps.truncated.any() and steps.next_obs[2, 0, 1, 1] == 3
    assert (metrics["episode_return"], metrics["episode_length"]) == (5.5, 3)


def test_a_time_limit_cuts_only_those_who_had_not_finished():
    steps, _ = play(build(*own("Relay", max_episode_steps=2))[1], [[2, 2]] * 2)
    assert (steps.terminated[1, 0].tolist(), steps.truncated[1, 0].tolist()) == ([1, 0], [0, 1])


def test_a_team_has_parameters_and_history():
    words = own("Relay", randomize={"wage": {"low": 2, "high": 3}}, history=2)
    steps, _ = play(build(*words)[1], [[1, 0]] * 2)
    wages = steps.reward[0]
    assert (wages[:, 0] == wages[:, 1]).all() and 2 <= wages.min() < wages.max() <= 3
    assert steps.next_obs[1, 0].reshape(2, -1).tolist() == [[0, 1, 0, 2], [1, 1, 1, 2]]


def test_an_agent_that_has_finished_adds_nothing_to_the_loss():
    cfg, env = build(*own("Relay"), "policy={normalize_obs: false, central_critic: false}")

    @jax.jit
    def gradients(nonsense):
        state = mappo.init(cfg, env, KEY, KEY)
        steps, log_prob, active = mappo.collect(cfg, env, state, KEY, 0)[1]
        steps = steps._replace(
            obs=steps.obs + nonsense * ~active[..., None], reward=steps.reward + nonsense * ~active
        )
        batch = mappo.make_batch(cfg, env, state.agent, (steps, log_prob, active))
        return jax.grad(mappo.loss, has_aux=True)(state.agent.params, cfg, env, batch), active

    (plain, active), (changed, _) = gradients(0.0), gradients(50.0)
    assert active[:4, 0].tolist() == [[1, 1], [0, 1], [0, 1], [1, 1]]
    runs.assert_close(plain, changed)


def test_the_normalisers_count_only_agents_that_act_and_annealing_stops_at_0():
    options = "policy={normalize_obs: true, normalize_reward: true, gamma: 0}"
    cfg, env = build(*own("Relay"), options)

    @jax.jit
    def epoch(index):
        state, rollout, _ = mappo.collect(cfg, env, mappo.init(cfg, env, KEY, KEY), KEY, index)
        return rollout, *mappo.learn(cfg, env, state, rollout, KEY, index)

    (steps, _, active), (agent, _), stats = epoch(2 * cfg.epochs)
    assert stats["lr"] == 0 and not active.all()
    for moments, x in (agent.obs_moments, steps.obs), (agent.return_moments, steps.reward):
        assert moments.seen == active.sum()
        runs.assert_close(moments[:2], (x[active].mean(axis=0), x[active].var(axis=0)))


def test_the_cnn_takes_a_history_as_channels():
    task = chosen("custom", f"{Path(__file__).with_name('team_tasks.py')}:Lookouts", history=3)
    cfg, env = build(*task, "policy.model_cfg.encoder=cnn")
    params = jax.eval_shape(lambda: mappo.init(cfg, env, KEY, KEY)).agent.params
    assert params["actor"]["params"]["Conv_0"]["kernel"].shape == (3, 3, 3 * 2, 16)


@pytest.mark.slow
@pytest.mark.parametrize(("central", "values"), [("true", [-1, 1]), ("false", [0, 0])])
def test_only_a_central_critic_knows_what_the_others_see(central, values, tmp_path):
    words = [*own("Pushers"), f"policy.central_critic={central}", "policy.entropy_coeff=0"]
    words += ["env.num_envs=32", "train.batch_size=128", "train.max_epochs=150", "train.lr=0.01"]
    policy = scanrl.load_policy(runs.train(tmp_path / "run", "mappo", *words))
    obs = {"sign": np.float32([[1], [-1]]), "me": np.eye(2, dtype=np.float32)}
    np.testing.assert_allclose(policy.value(obs), values, atol=0.2)
    np.testing.assert_allclose(policy(obs), [[1], [3]], atol=0.4)


@pytest.fixture(scope="module")
def run(log_dir):
    return runs.train(log_dir / "relay", "mappo", *RELAY, "train.max_epochs=20")


RELAY = [*own("Relay"), "train.lr=0.02", "policy.optim_cfg.anneal_lr=false"]
RELAY += ["num_seeds=2", "cluster.num_devices=4", "cluster.train_worker_num=2"]


def test_a_policy_takes_a_row_for_each_agent_and_exports(run, tmp_path):
    assert runs.rows(run)[-1]["eval_return"] == 5.5
    obs, mask = np.float32([[0, 0], [1, 0]]), np.array([[0, 1, 1], [1, 0, 0]], bool)
    expected = scanrl.load_policy(run)(obs, mask=mask).tolist()
    tool("export", run, "--out", tmp_path / "a.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "a.onnx")
    assert session.run(None, {"obs": obs, "mask": mask})[0].tolist() == expected == [2, 0]


def test_a_resume_is_exact(run, tmp_path):
    runs.train(tmp_path / "run", "mappo", *RELAY, "train.max_epochs=8")
    resumed = runs.train(tmp_path / "run", "mappo", *RELAY, "train.max_epochs=20", resume=True)
    assert runs.same(*(runs.arrays(x, ("agent.", "worker.")) for x in (run, resumed)))


def test_a_team_task_can_be_checked():
    done = runs.scanrl_command("check", f"{Path(__file__).with_name('game_tasks.py')}:Relay")
    assert done.returncode == 0 and "masks" in done.stdout, done.stdout + done.stderr


def test_simple_spread_is_jaxmarls_own_and_its_end_is_a_time_limit():
    import jaxmarl

    _, env = build("env=jaxmarl/simple_spread", "env.max_episode_steps=null")
    steps, metrics = play(env, [[1, 2, 0]] * 26)
    assert not steps.terminated.any() and steps.truncated[:, 0, 0].tolist() == [0] * 25 + [1]
    theirs = jaxmarl.make("MPE_simple_spread_v3")
    seen = steps.obs[0, 0]  # an agent's speed and place, and each landmark from there
    places = jnp.concatenate([seen[:, 2:4], seen[0, 2:4] + seen[0, 4:10].reshape(3, 2)])
    state = theirs.reset(KEY)[1].replace(p_pos=places)
    obs, _, reward, *_ = theirs.step_env(
        KEY, state, dict(zip(theirs.agents, [1, 2, 0], strict=True))
    )
    found = [[x[agent] for agent in theirs.agents] for x in (obs, reward)]
    runs.assert_close([*map(np.array, found)], [steps.next_obs[0, 0], steps.reward[0, 0]])
    assert metrics["episode_return"] == pytest.approx(float(steps.reward.sum(0).mean()), rel=1e-4)


@pytest.mark.slow
def test_jaxmarl_prints_nothing_among_a_commands_json(tmp_path):
    run = runs.train(tmp_path / "run", "mappo", "train.max_epochs=2")
    assert runs.strict_json(runs.cli("eval", run, "--json").stdout)["episodes"] == 100


@pytest.mark.slow
@pytest.mark.parametrize(
    ("suite", "task"),
    [
        *(("jumanji", x) for x in ("Connector-v3", "LevelBasedForaging-v0", "SearchAndRescue-v0")),
        *(("jaxmarl", x) for x in ("HeuristicEnemySMAX", "overcooked", "switch_riddle")),
    ],
)
def test_a_suites_team_trains(suite, task, tmp_path):
    words = [*chosen(suite, task, max_episode_steps=6), "train.max_epochs=2"]
    last = runs.rows(runs.train(tmp_path / "run", "mappo", *words))[-1]
    assert np.isfinite([last["eval_return"], last["value_loss"]]).all()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (own("OneRow"), r"shape \(3,\).*a row for each"),
        (own("Unlike"), "spaces differ"),
        (own("OneReward"), "a reward for each of its 2 agents"),
        (own("Relay", action_repeat=2), "action_repeat"),
        (chosen("jaxmarl", "ant_4x2"), "restarts inside"),
        (["env=gymnax/cartpole"], "has one agent.*Use ppo"),
        ([*own("Relay"), "policy.type=ppo"], "has 2 agents.*Use mappo"),
    ],
)
def test_what_cannot_be_a_team_is_refused_with_the_cause(words, message):
    with pytest.raises(scanrl.InputError, match=message):
        build(*words)
