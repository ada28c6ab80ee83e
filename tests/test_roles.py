"""Roles in a team: padded spaces, each role's return and weights, ranking, and serving a role."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
import runs
from policy_runs import tool
from scipy import stats
from suite_runs import chosen, play

import scanrl

KEY = jax.random.key(0)
LEARNING = ["train.lr=0.03", "train.max_epochs=24", "policy.entropy_coeff=0"]


def own(name, **keys):
    return chosen("custom", f"{Path(__file__).with_name('team_tasks.py')}:{name}", **keys)


def build(*words):
    config, small = runs.TINY["mappo"]
    return scanrl.build(config, [*small, *words])


def test_each_role_gets_continuous_actions_in_its_own_bounds_and_has_its_return():
    steps, metrics = play(build(*own("Crew"))[1], [[[1, 1], [0, 0.7], [-1, -1]]] * 2)
    assert steps.next_obs[0, 0].tolist() == [[1.5] * 3, [-1.5, 0, 0], [1.5] * 3]
    assert steps.reward[0, 0].tolist() == [6, 15, 1] and steps.mask is None
    assert (metrics["episode_return/pilot"], metrics["episode_return/scout"]) == (7, 30)
    assert metrics["episode_return"] == pytest.approx(44 / 3)


def test_choices_are_padded_with_illegal_options_and_unlike_observations_are_flattened():
    env = build(*own("Motley"))[1]
    steps, _ = play(env, [[[1, 2], [3, 0], [0, 1]]])
    assert env.choices == (4, 3) and steps.reward[0, 0].tolist() == [3, 8, 1]
    assert steps.mask[0, 0, :2].tolist() == [[1, 1, 0, 0, 1, 1, 1], [0, 1, 1, 1, 1, 0, 0]]
    assert steps.obs[0, 0, :2].tolist() == [[1, 1, 1, 0, 0], [1, 1, 0, 1, 0]]


def test_a_gaussians_padding_has_no_probability_entropy_or_gradient():
    def both(mean, log_std):
        policy = scanrl.Gaussian.masked(mean, log_std, np.array([True, False]))
        return jnp.stack([policy.log_prob(jnp.array([0.3, 7.0])), policy.entropy()])

    given, real = (jnp.array([1.0, 2.0]), jnp.array([-0.5, 3.0])), stats.norm(1, np.exp(-0.5))
    runs.assert_close(both(*given), np.array([real.logpdf(0.3), real.entropy()]))
    slopes = np.array(jax.jit(jax.jacrev(both, (0, 1)))(*given))
    assert np.isfinite(slopes).all() and not slopes[..., 1].any() and slopes[1, :, 0].all()


@pytest.mark.parametrize("name", ["mappo", *runs.slow("mappo_rnn")])
def test_with_its_own_weights_a_role_learns_nothing_from_anothers_rewards(name):
    cfg, env = build(*own("Crew"), f"policy.type={name}", "policy.share_weights=false")
    algorithm = scanrl.load_algorithm(name)

    @jax.jit
    def learned(factor):
        state, rollout, _ = algorithm.collect(cfg, env, algorithm.init(cfg, env, KEY, KEY), KEY, 0)
        steps = rollout.steps._replace(reward=rollout.steps.reward.at[..., 1].multiply(factor))
        return algorithm.learn(cfg, env, state, rollout._replace(steps=steps), KEY, 0)[0].agent

    plain, changed = learned(1.0).params, learned(-1000.0).params
    for part in ("actor", "critic", "log_std"):
        runs.assert_close(plain[part]["pilot"], changed[part]["pilot"])
        assert not runs.same(plain[part]["scout"], changed[part]["scout"])
    assert plain["log_std"]["scout"][1] == 0  # which is padding


def test_a_shaped_reward_fades_and_is_in_no_logged_return():
    shaping = "policy.shaping={info: [time], fraction: 0.5}"
    cfg, env = build(*own("Watch", info={"time": "sum"}), shaping)
    mappo = scanrl.load_algorithm("mappo")
    collect = jax.jit(lambda i: mappo.collect(cfg, env, mappo.init(cfg, env, KEY, KEY), KEY, i))
    for epoch, weight in (0, 1), (3, 0.5), (6, 0), (9, 0):  # of 12
        _, rollout, metrics = collect(epoch)
        expected = [[1 + weight] * 2, [0, 1 + 2 * weight], [0, 1 + 3 * weight]]
        assert rollout.steps.reward[:3, 0].tolist() == expected
        assert metrics["episode_return"].value == 2


@pytest.fixture(scope="module")
def sides(log_dir):
    """Member 1 learns, which raises the hunters' return and lowers the mean."""
    words = [*own("Sides"), *LEARNING, "sweep={lr: [0, 0.03]}", "train.rank_by=hunter"]
    return runs.train(log_dir / "sides", "mappo", *words)


def test_rank_by_chooses_the_best_member_and_checkpoint(sides):
    summary = runs.summary(sides)
    idle, learner = summary["members"]
    assert (learner["eval_return/hunter"], learner["eval_return/prey"]) == (1, -9)
    assert learner["eval_return"] == pytest.approx(-7 / 3) and idle["eval_return"] > -1
    assert (summary["best"], summary["best_eval_return"]) == (1, 1)
    assert runs.arrays(sides, "best.score")["best.score"][1] == 1


def test_eval_shows_each_roles_return(sides):
    result = json.loads(runs.scanrl_command("eval", sides, "--json", "--episodes", 4).stdout)
    assert {role: x["mean"] for role, x in result["roles"].items()} == {"hunter": 1, "prey": -9}


def test_a_report_compares_the_role_that_ranks(sides):
    role = runs.scanrl_command("report", sides, "--metric", "eval_return/hunter").stdout
    assert runs.scanrl_command("report", sides).stdout == role
    assert runs.scanrl_command("report", sides, "--metric", "eval_return").stdout != role


def test_shared_weights_are_told_the_role(sides, tmp_path):
    policy, one = scanrl.load_policy(sides), np.ones(1, np.float32)
    assert policy(np.ones((3, 1))).tolist() == [[1], [-1], [1]]
    assert policy.for_role("prey")(one) == -1 and policy({"hunter_1": one}) == {"hunter_1": 1}
    with pytest.raises(scanrl.InputError, match="depends on an agent's role"):
        policy(one)
    with pytest.raises(scanrl.InputError, match="Did you mean 'prey'"):
        policy.for_role("pray")
    with pytest.raises(scanrl.InputError, match="central critic"):
        policy.for_role("prey").value(np.ones((3, 1)))
    tool("export", sides, "--out", tmp_path / "team.jax")
    exported = jax.export.deserialize((tmp_path / "team.jax").read_bytes())
    actions = exported.call(dict.fromkeys(("hunter_0", "hunter_1", "prey_0"), one[None]))
    assert actions == {"hunter_0": 1, "hunter_1": 1, "prey_0": -1}


def test_without_rank_by_roles_whose_returns_differ_have_no_best(tmp_path):
    run = runs.train(tmp_path / "run", "mappo", *own("Sides"), *LEARNING, "sweep={lr: [0, 0.03]}")
    assert runs.summary(run)["best"] is None
    assert "--metric eval_return/ROLE" in runs.scanrl_command("report", run).stderr
    for choice in {}, {"member": 1, "checkpoint": "best"}:
        with pytest.raises(scanrl.InputError, match=r"hunter, prey.*train.rank_by"):
            scanrl.load_policy(run, **choice)
    assert scanrl.load_policy(run, 1).for_role("hunter")([1.0]) == 1


@pytest.mark.slow
def test_pbt_selects_by_the_role_and_needs_one(tmp_path):
    words = [*own("Sides"), *runs.QUIET, f"log.log_dir={tmp_path}"]
    words += ["target_workflow.policy.type=mappo"]
    words += ["pop_size=4", "num_iters=2", "workflow_steps_per_iter=2", "warmup_steps=0"]
    run = scanrl.train("pbt/ppo_cartpole", [*words, "target_workflow.train.rank_by=hunter"])
    first = [row["eval_return/hunter"] for row in runs.rows(run)[:4]]
    copy = runs.rows(run, "lineage.jsonl")[0]
    assert (copy["member"], copy["parent"]) == (np.argmin(first), np.argmax(first))
    with pytest.raises(scanrl.InputError, match=r"train\.rank_by"):
        scanrl.train("pbt/ppo_cartpole", words)


@pytest.mark.parametrize("share", ["false", *runs.slow("true")])
def test_a_policy_serves_each_role_in_its_own_spaces(share, tmp_path):
    words = [*own("Crew"), *LEARNING, f"policy.share_weights={share}", "policy.gamma=0"]
    run = runs.train(tmp_path / "run", "mappo", *words, "policy.normalize_reward=true")
    policy = scanrl.load_policy(run)
    obs = {"pilot": np.ones((2, 3), np.float32), "scout": -np.ones((1, 1), np.float32)}
    actions = policy(obs)
    assert actions["pilot"].tolist() == [[6, 0]] * 2 and actions["scout"].tolist() == [[20]]
    drawn = policy.for_role("scout")(np.ones((64, 1)), key=KEY)
    assert drawn.shape == (64, 1) and 10 <= drawn.min() < drawn.max() <= 20
    with pytest.raises(scanrl.InputError, match="spaces of their own"):
        policy(np.ones((3, 3)))
    tool("export", run, "--role", "scout", "--out", tmp_path / "scout.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "scout.onnx")
    assert session.run(None, {"obs": obs["scout"]})[0].tolist() == [[20]]


@pytest.mark.slow
def test_a_recurrent_team_with_a_history_is_served_as_it_was_evaluated(tmp_path):
    words = [*own("Motley", history=2), "policy.type=mappo_rnn", "policy.share_weights=false"]
    run = runs.train(tmp_path / "run", "mappo", *words, "train.max_epochs=1")
    tool("export", run, "--out", tmp_path / "team.onnx")  # which compares the file with the policy
    inputs = {x.name for x in onnxruntime.InferenceSession(tmp_path / "team.onnx").get_inputs()}
    assert {"obs.pilot_1", "obs.scout_0.side", "mask.scout_0"} <= inputs

    policy, memory, returns = scanrl.load_policy(run), None, np.zeros(2)
    for seen in 1, 1.5:
        obs = {"pilot": np.full(3, seen), "scout": {"far": np.ones(2), "side": 1}}
        actions, memory = policy.step(obs, {"scout": [0, 1, 1, 1]}, memory)
        returns += actions["pilot"].sum(), actions["scout"]
    last = runs.rows(run)[-1]
    assert returns.tolist() == [last["eval_return/pilot"], last["eval_return/scout"]]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (own("Sides", env_kwargs={"roles": [0, 1, 0]}), "Give a name"),
        (own("Crew", env_kwargs={"rows": 1}), "row for each of that role's 2 agent"),
        (own("Crew", env_kwargs={"scout": "choice"}), "scout are discrete.*pilot continuous"),
        ([*own("Sides"), "train.rank_by=wolf"], "no role 'wolf'. Choose from hunter, prey"),
        (["env=gymnax/cartpole", "policy.type=ppo", "train.rank_by=a"], "It is for teams"),
        ([*own("Sides"), "policy.shaping.info=[bonus]"], "env.info has no 'bonus'"),
    ],
)
def test_wrong_roles_are_refused_with_the_cause(words, message):
    with pytest.raises(scanrl.InputError, match=message):
        build(*words)
