"""IQL and behaviour cloning."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import runs
from playing import chosen
from policy_runs import tool

import scanrl
from scanrl._config.load import load
from scanrl._runner.layout import build_executor, build_programs

offline = scanrl.load_algorithm("offline")


def test_the_expectile_loss_and_the_weights():
    assert offline.expectile_loss(jnp.array([-2.0, 2]), 0.7) == pytest.approx([1.2, 2.8])
    advantage = jnp.array([-1.0, 1])
    assert offline.advantage_weights(advantage, 2, 5) == pytest.approx([np.exp(-2), 5])
    assert offline.advantage_weights(advantage, 0, 5).tolist() == [1, 1]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """One state, in which the usual action pays nothing and the rare one pays 1."""
    action, file = np.arange(400) % 4 == 0, tmp_path_factory.mktemp("data") / "bandit.npz"
    obs, ends = np.tile(np.float32([0, 1]), (400, 1)), np.ones(400, bool)
    np.savez(
        file, obs=obs, action=action, reward=action, next_obs=obs, terminated=ends, truncated=~ends
    )
    return file


def train(folder, data, *words, resume=False):
    words = [*chosen("Meter"), f"train.dataset={data}", "sweep.temperature=[0,3]", *words]
    words += ["policy={tau: 0.5, normalize_obs: false, optim_cfg: {anneal_lr: false}}"]
    words += ["policy.model_cfg.hidden_sizes=[8]", "train.lr=0.01", "train.eval_episodes=2"]
    words += [f"log.log_dir={folder.parent}", f"log.name={folder.name}", *runs.QUIET]
    return scanrl.train("offline/cartpole", words, resume=resume)


@pytest.fixture(scope="module")
def run(data):
    return train(data.parent / "run", data, "train.total_timesteps=600")


@pytest.mark.slow
def test_two_cores_a_member_learn_what_one_does(run, data):
    alone = train(data.parent / "alone", data, "train.total_timesteps=600", "cluster.num_devices=2")
    for member in (0, 1):
        values = [scanrl.load_policy(x, member=member).value([0.0, 1.0]) for x in (run, alone)]
        np.testing.assert_allclose(*values, rtol=1e-3)


@pytest.mark.parametrize(("width", "devices"), [(64, 2), (256, 1)])
def test_only_small_networks_get_a_second_core_of_their_own(data, width, devices):
    words = [*chosen("Meter"), f"train.dataset={data}", f"policy.model_cfg.hidden_sizes=[{width}]"]
    assert build_executor(load("offline/cartpole", words)).mesh.size == devices


@pytest.mark.parametrize("normalize_reward", [True, False])
def test_without_normalised_advantages_the_actors_loss_is_the_papers(data, normalize_reward):
    words = [f"policy={{normalize_advantage: false, normalize_reward: {normalize_reward}}}"]
    words += [*chosen("Meter"), f"train.dataset={data}", "policy.normalize_obs=false"]
    cfg, env = scanrl.build("offline/cartpole", words)
    batch, key = cfg.dataset, jax.random.key(0)

    @jax.jit
    def losses():
        agent = offline.init(cfg, env, key, key).agent
        params = offline.AllParams(agent.actor.params, agent.critics.params, agent.value.params)
        q = offline.critics(cfg, env, agent.target_params, batch.obs, batch.action).min(axis=0)
        q *= 0.5 if normalize_reward else 1  # the rewards' root mean square
        advantage = q - offline.value(cfg, env, agent, batch.obs, None, None)
        log_prob = offline.actor(cfg, env, params.actor, batch.obs, None).log_prob(batch.action)
        papers = -(jnp.minimum(jnp.exp(3 * advantage), 100) * log_prob).mean()
        return offline.loss(params, cfg, env, agent, batch)[1]["actor_loss"], papers

    np.testing.assert_allclose(*losses(), rtol=1e-5)


def test_cloning_takes_the_usual_action_and_iql_the_best(run):
    clone, iql = (scanrl.load_policy(run, member) for member in (0, 1))
    assert (clone([0.0, 1]), iql([0.0, 1])) == (0, 1)
    assert iql.value([0.0, 1]) == pytest.approx(0.7 / (0.7 + 0.3 * 3), abs=0.05)  # the expectile


def test_a_run_counts_updates_and_stores_no_data(run, capsys, tmp_path):
    assert (runs.summary(run)["unit"], runs.rows(run)[-1]["step"]) == ("updates", 600)
    assert max(x.size for x in runs.arrays(run).values()) < 400 and not list(run.rglob("*.npz"))
    tool("report", run, "--format", "json")
    (row, _) = runs.strict_json(capsys.readouterr().out)["tasks"]
    assert (row["steps"], row["updates"]) == (0, 600)
    tool("plot", run, "--out", tmp_path / "a.svg")
    assert "Updates" in (tmp_path / "a.svg").read_text()


def test_a_resume_is_exact_and_refuses_other_data_which_a_policy_does_not_need(run, data, tmp_path):
    (copy := tmp_path / "copy.npz").write_bytes(data.read_bytes())
    train(tmp_path / "run", copy, "train.total_timesteps=300")
    resumed = train(tmp_path / "run", copy, "train.total_timesteps=600", resume=True)
    assert runs.same(runs.arrays(run, "agent."), runs.arrays(resumed, "agent."))
    np.savez(copy, **dict(np.load(data)) | {"reward": np.zeros(400)})
    with pytest.raises(scanrl.InputError, match=r"copy\.npz: has changed"):
        train(tmp_path / "run", copy, "train.total_timesteps=900", resume=True)
    copy.unlink()
    tool("eval", resumed, "--episodes", 2)
    tool("export", resumed, "--out", tmp_path / "a.onnx")


def test_the_data_is_an_argument_of_the_program(data):
    programs = []
    for rows in (400, 100_000):
        arrays = {k: np.resize(x, (rows, *x.shape[1:])) for k, x in np.load(data).items()}
        np.savez(file := data.with_name(f"{rows}.npz"), **arrays)
        experiment = load(
            "offline/cartpole", [*chosen("Meter"), f"train.dataset={file}", "num_seeds=4"]
        )
        built = build_programs(experiment, build_executor(experiment, usable=jax.devices()[:1]))
        built.compile(evaluation=False)
        programs.append(built.compiled("train").memory_analysis())
    small, large = programs
    assert large.argument_size_in_bytes - small.argument_size_in_bytes == 99_600 * 26
    assert large.temp_size_in_bytes == small.temp_size_in_bytes


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "train.dataset: this algorithm learns from logged data alone"),
        (["env.num_envs=4"], "steps no environment"),
        (["buffer.sampler.type=prioritized"], "samples uniformly"),
        (["policy.rollout_mode=async"], "in two halves"),
    ],
)
def test_what_would_be_ignored_is_refused(words, message):
    with pytest.raises(scanrl.InputError, match=message):
        scanrl.build("offline/cartpole", words)
