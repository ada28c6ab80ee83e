"""`scanrl collect`, reading `train.dataset`, filling replay, and `train.init_from` with `only`."""

import gymnasium
import jax
import numpy as np
import pytest
import runs
from playing import chosen
from policy_runs import tool, trained

import scanrl
from scanrl._runner.policy.policy import SavedRun

PENDULUM = ["env=gymnax/pendulum", "env.max_episode_steps=3"]


def steps(**changes):
    """Six steps of Pendulum: a cut after three, then a true end after two, and one more."""
    seen = np.float32([[x, 0, 0] for x in (0, 1, 2, 10, 11, 20)])
    arrays = {
        "obs": seen,
        "action": np.float32([[-2], [-1], [0], [1], [2], [0]]),
        "reward": np.arange(6.0),
        "next_obs": seen + np.float32([1, 0, 0]),
        "terminated": np.arange(6) == 4,
        "truncated": np.arange(6) == 2,
    }
    return {name: x for name, x in (arrays | changes).items() if x is not None}


def renamed(arrays, **names):
    return {names.get(name, name): x for name, x in arrays.items()}


def read(folder, arrays, *words):
    np.savez_compressed(folder / "data.npz", **arrays)
    words = [*(words or PENDULUM), f"train.dataset={folder / 'data.npz'}"]
    return jax.device_get(scanrl.build("offline/cartpole", words)[0].dataset)


def ends(data):
    return "".join("T" if a else "C" if b else "." for a, b in zip(*data[4:6], strict=True))


D4RL = {"obs": "observations", "action": "actions", "reward": "rewards", "terminated": "terminals"}
D4RL |= {"truncated": "timeouts", "next_obs": "next_observations"}
DONE = np.float32([[0], [0], [1], [0], [1], [0]])


@pytest.mark.parametrize(
    "arrays",
    [
        steps(),
        renamed(steps(infos=np.array([{}] * 6)), **D4RL),
        renamed(steps(terminated=DONE), **D4RL),
        renamed(
            steps(terminated=DONE, reward=np.arange(6)[:, None]), **D4RL | {"terminated": "dones"}
        ),
        steps(truncated=None, action=[-2, -1, 0, 1, 2.0001, 0]),
    ],
)
def test_usual_spellings_read_alike_and_a_time_limit_is_no_true_end(arrays, tmp_path):
    data = read(tmp_path, arrays)
    assert ends(data) == "..C.TC" and data.action.ravel().tolist() == [-1, -0.5, 0, 0.5, 1, 0]
    assert runs.same(data.next_obs, steps()["next_obs"]) and data.reward.tolist() == [*range(6)]


def test_without_next_observations_the_rows_before_a_cut_are_left_out(tmp_path):
    data = read(tmp_path, renamed(steps(next_obs=None), **D4RL))
    assert ends(data) == ".C.T" and data.reward.tolist() == [0, 1, 3, 4]
    assert data.next_obs[:3, 0].tolist() == [1, 2, 11]


def test_a_history_is_made_from_the_rows(tmp_path):
    data = read(tmp_path, steps(), *PENDULUM, "env.history=2")
    assert data.obs[..., 0].tolist() == [[0, 0], [0, 1], [1, 2], [10, 10], [10, 11], [20, 20]]
    assert data.next_obs[2, :, 0].tolist() == [2, 3]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        (steps(action=np.float32([0, 0, 3, 3, 3, 3])), "67% of the values in 'action' are outside"),
        (steps(reward=np.float32([0, np.nan, 0, 0, 0, 0])), "row 1 of 'reward', .* not finite"),
        (steps(reward=np.array([0, 0, 1e60, 0, 0, 0])), "row 2 of 'reward', .* not finite"),
        (steps(reward=np.zeros(5)), "'reward' has 5 rows and 'obs' has 6, so row 5"),
        (steps(reward=None), "no 'reward'. It may also be named rewards"),
        (steps(next_obs=None, truncated=None), "reaches the time limit"),
        (steps(obs=np.zeros((6, 4))), r"'obs' has shape \(6, 4\), and this task needs \(6, 3\)"),
        (steps(terminated=np.full(6, 0.99)), "row 0 of 'terminated'"),
        (steps(reward=np.array(list("abcdef"))), "Give real numbers"),
        (steps(obs=np.array([{}] * 6)), "cannot be read"),
        (steps(terminated=DONE, truncated=None), "row 2 ends an episode at the time limit"),
        (renamed(steps(truncated=None), terminated="dones"), "does not tell a true end"),
        ({name: x[:0] for name, x in steps().items()}, "has 0 rows"),
    ],
)
def test_wrong_data_is_refused_with_its_row(arrays, message, tmp_path):
    with pytest.raises(scanrl.InputError, match=f"train.dataset .*data.npz: .*{message}"):
        read(tmp_path, arrays)


def test_what_is_no_data_set_is_refused(tmp_path):
    (tmp_path / "text.npz").write_text("obs,action")
    for name, message in (
        ("none.npz", "no such file"),
        ("text.npz", "cannot be read"),
        ("", "Minari"),
    ):
        with pytest.raises(scanrl.InputError, match=message):
            scanrl.build("offline/cartpole", [f"train.dataset={tmp_path / name}"])
    with pytest.raises(scanrl.InputError, match="ppo keeps no replay buffer"):
        scanrl.build("ppo/cartpole", ["train.dataset=a.npz"])


def test_an_action_must_be_one_of_the_tasks_and_legal(tmp_path):
    obs, mask = np.zeros((6, 2)), np.tile([False, True], (6, 1))
    arrays = steps(obs=obs, next_obs=obs, mask=mask, next_mask=mask)
    for bad, message in ((2, "is none of the task's"), (0.5, "is no int32"), (0, "is illegal")):
        with pytest.raises(scanrl.InputError, match=f"row 2 of 'action', .* {message}"):
            read(tmp_path, arrays | {"action": [1, 1, bad, 1, 1, 1]}, *chosen("Closing"))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_minari_data_set_is_read_by_its_id(tmp_path, monkeypatch):
    import minari

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    env, seen = minari.DataCollector(gymnasium.make("Pendulum-v1", max_episode_steps=3)), []
    for seed in range(2):
        env.reset(seed=seed)
        seen += [env.step(np.float32([1]))[0] for _ in range(3)]
    env.create_dataset("swing/still-v0")
    data = scanrl.build("offline/pendulum", ["train.dataset=swing/still-v0"])[0].dataset
    assert ends(data) == "..C..C" and runs.same(data.next_obs, np.array(seen))
    assert (data.action == 0.5).all()


@pytest.mark.parametrize("name", ["knapsack_ppo", "dial_sac", *runs.slow("panel_ppo", "dial_rnn")])
def test_what_is_collected_is_in_the_tasks_form_and_reads_back(name, log_dir, tmp_path):
    run, file = trained(log_dir, name), tmp_path / "data.npz"
    tool("collect", run, "--steps", 50, "--out", file)
    arrays, config = dict(np.load(file)), runs.yaml.safe_load((run / "config.yaml").read_text())
    assert {len(x) for x in arrays.values()} == {50}
    assert arrays["terminated"][-1] != arrays["truncated"][-1]

    env = config["env"] | {"task": str(run / config["env"]["task"]), "num_envs": 1}
    given = {"env": env, "train.dataset": str(file)}
    data = scanrl.build({"defaults": ["/agent/offline"], "train": {"max_epochs": 1}}, given)[
        0
    ].dataset
    assert runs.same(data.reward, arrays["reward"])
    assert runs.same(data[4:6], (arrays["terminated"], arrays["truncated"]))
    saved = SavedRun(run)
    cfg, agent = saved.member(None)
    if "rnn" not in name:
        action, _ = saved.algorithm.act(cfg, saved.env, agent, data.obs, data.mask, None, None)
        np.testing.assert_allclose(data.action, action, atol=1e-4)


@pytest.mark.parametrize(
    "words", [[], ["cluster.train_worker_num=2"], ["policy.rollout_mode=async"]]
)
def test_replay_is_filled_first_in_stretches_that_n_steps_can_follow(words, tmp_path):
    time = np.arange(41)
    obs = np.stack([100 + time, time], axis=1)
    arrays = {"obs": obs, "next_obs": obs + 1, "action": time % 2, "reward": 100 + time}
    np.savez(tmp_path / "a.npz", **arrays, terminated=time < 0, truncated=time < 0)
    words = [*chosen("Meter"), f"train.dataset={tmp_path / 'a.npz'}", "train.max_epochs=1", *words]
    stored = runs.arrays(runs.train(tmp_path / "run", "dqn", *words), "worker.buffer.")
    reward, cut = (stored[f"worker.buffer.items.{x}"][0] for x in ("reward", "truncated"))
    stride = 4 // len(reward)
    reward, cut = (np.hstack(x[:, : 11 * stride].reshape(-1, 11, stride)) for x in (reward, cut))
    assert reward.T.ravel().tolist() == [*range(100, 141), 100, 101, 102]
    assert cut[-1].all() and np.flatnonzero(cut[:-1].T).tolist() == [37]
    assert stored["worker.buffer.size"].sum() == 44 + 32


def test_data_that_the_buffer_cannot_hold_is_refused(tmp_path):
    np.savez(tmp_path / "a.npz", **steps())
    words = [f"train.dataset={tmp_path / 'a.npz'}", "buffer.capacity=5", "policy.learning_starts=0"]
    with pytest.raises(scanrl.InputError, match="5 cannot hold the 6 transitions"):
        scanrl.build("sac/pendulum", [*words, "train.max_rollout_steps=1"])


def test_sac_starts_from_an_offline_actor_with_its_normaliser_and_fresh_critics(tmp_path):
    np.savez(tmp_path / "a.npz", **steps())
    words = [*PENDULUM, f"train.dataset={tmp_path / 'a.npz'}", "train.max_epochs=1", *runs.QUIET]
    words += ["policy.model_cfg.hidden_sizes=[16]", f"log.log_dir={tmp_path}"]
    source = scanrl.train("offline/pendulum", words)

    def sac(name, only, *words):
        words = [*PENDULUM, "train.lr=0", "train.max_epochs=1", *words]
        words += ["policy.model_cfg.layer_norm=true"]
        start = f"train.init_from={{run: {source}, only: {only}}}"
        return runs.train(tmp_path / name, "sac", *words, *([start] if only else []))

    first, taken, fresh = (
        runs.arrays(run, "agent.")
        for run in (source, sac("a", "[actor]", "policy.normalize_obs=true"), sac("b", None))
    )
    for name, x in taken.items():
        if name.startswith(("agent.actor.params", "agent.critics", "agent.target")):
            assert runs.same(x, (first if "actor" in name else fresh)[name]), name
    assert taken["agent.obs_moments.seen"] == 6  # the data's steps, and none of SAC's
    with pytest.raises(scanrl.InputError, match=r"Set policy.normalize_obs=true"):
        sac("c", "[actor]")
    with pytest.raises(scanrl.InputError, match=r"no arrays under 'actr'. Did you mean 'actor'"):
        sac("d", "[actr]")


def test_ppos_actor_is_its_whole_policy(tmp_path):
    source = runs.train(tmp_path / "a", "ppo", *PENDULUM, "train.lr=0.01")
    start = f"train.init_from={{run: {source}, only: [actor]}}"
    wider = "policy.model_cfg.critic_hidden_sizes=[24]"
    run = runs.train(tmp_path / "b", "ppo", *PENDULUM, "train.lr=0", start, wider, "seed=1")
    ours, theirs = (runs.arrays(x, "agent.params.") for x in (run, source))
    assert all(runs.same(ours[x], theirs[x]) == ("critic" not in x) for x in ours)
