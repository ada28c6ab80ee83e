"""Games of two players: opponents, AlphaZero and matches."""

import math
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pgx
import pytest
import runs
import scipy.stats
from hypothesis import given, settings
from hypothesis import strategies as st
from policy_runs import tool
from suite_runs import build, chosen

import scanrl
from scanrl._tools.analysis import ratings

KEY = jax.random.key(0)
GAME = ["env=pgx/tic_tac_toe", "env.max_episode_steps=null"]
alphazero = scanrl.load_algorithm("alphazero")
LINES = [[0, 1, 2], [3, 4, 5], [6, 7, 8], [0, 3, 6], [1, 4, 7], [2, 5, 8], [0, 4, 8], [2, 4, 6]]


def first_legal_moves(env, count):
    def step(envs, key):
        return env.step(envs, envs.mask.argmax(axis=1), key)

    return jax.jit(lambda: jax.lax.scan(step, env.reset(KEY), jax.random.split(KEY, count))[1])()


def test_the_agent_begins_half_its_games_and_is_paid_for_the_opponents_moves():
    steps = first_legal_moves(build("pgx", "tic_tac_toe", opponent="random", num_envs=400), 5)
    assert (steps.obs[0].sum(axis=(1, 2, 3)) == 0).mean() == pytest.approx(0.5, abs=0.08)
    cells = np.array(steps.obs).reshape(-1, 9, 2)
    assert set(np.diff(cells.sum(axis=1)).ravel()) == {0, 1}  # it is always the agent's turn
    cells[np.arange(len(cells)), steps.action.ravel(), 0] = True
    has_won = cells[:, LINES, 0].all(axis=2).any(axis=1)
    has_ended = np.array(steps.next_obs).reshape(-1, 9, 2)[:, LINES].all(axis=2).any(axis=(1, 2))
    expected = np.where(has_won, 1, -1 * has_ended)
    assert steps.reward.ravel().tolist() == expected.tolist() and set(expected) == {-1, 0, 1}
    assert steps.terminated.ravel()[has_ended].all()


@pytest.mark.parametrize("game", ["kuhn_poker", *runs.slow("backgammon", "othello")])
def test_a_game_with_chance_or_several_moves_in_a_turn_has_an_opponent_too(game):
    steps = first_legal_moves(build("pgx", game, opponent="random", num_envs=16), 300)
    assert steps.terminated.any() and not steps.reward[~steps.terminated].any()
    assert steps.reward.min() < 0


@pytest.fixture(scope="module")
def master(log_dir):
    """The shipped config, as it is."""
    words = [*runs.QUIET, f"log.log_dir={log_dir}", "log.name=master"]
    with runs.jax_option("jax_disable_most_optimizations", False):
        return scanrl.train("alphazero/tic_tac_toe", words)


def games_lost(policy):
    """Of every game that any opponent can bring about, from both seats; and how many there are."""
    game, lost, played = pgx.make("tic_tac_toe"), 0, 0
    step, start = jax.jit(jax.vmap(game.step)), jax.vmap(game.init)(KEY[None])
    for seat in (0, 1):
        states = start
        for move in range(9):
            legal = np.array(states.legal_action_mask)
            if move % 2 == seat:
                rows, action = np.arange(len(legal)), policy(states.observation, mask=legal)
            else:
                rows, action = legal.nonzero()
            states = step(jax.tree.map(lambda x, rows=rows: np.array(x)[rows], states), action)
            ended = np.array(states.terminated)
            lost += int((states.rewards[:, start.current_player[0] ^ seat] < 0).sum())
            played += ended.sum()
            if ended.all():
                break
            states = jax.tree.map(lambda x, ended=ended: np.array(x)[~ended], states)
    return lost, played


@pytest.mark.slow
def test_tic_tac_toe_is_never_lost_against_any_line_of_play(master, novice):
    lost, played = games_lost(scanrl.load_policy(master))
    assert lost == 0 and played > 300
    assert games_lost(scanrl.load_policy(novice))[0] > 0


@pytest.mark.slow
def test_a_match_finds_the_better_player_and_never_beats_perfect_play(master, novice):
    done = runs.scanrl_command("match", novice, master, "random", "--games", 50, "--json")
    found = runs.strict_json(done.stdout)
    assert found["ratings"][0]["player"] == "master"
    assert sum(x["elo"]["value"] for x in found["ratings"]) == pytest.approx(0, abs=1e-6)
    assert [x["wins"] + x["draws"] + x["losses"] for x in found["pairs"]] == [100] * 3
    done = runs.scanrl_command("match", master, master, "random", "--opening", 0, "--json")
    itself, other, _ = runs.strict_json(done.stdout)["pairs"]
    assert (itself["draws"], itself["distinct_games"]) == (200, 2) and "--opening" in done.stderr
    assert other["losses"] == 0 and other["wins"] > 150


NOVICE = ["policy.optim_cfg.anneal_lr=false", "num_seeds=2", "cluster.num_devices=2"]


@pytest.fixture(scope="module")
def novice(log_dir):
    return runs.train(log_dir / "novice", "alphazero", *NOVICE, "train.max_epochs=4")


def test_self_play_resumes_exactly_and_exports(novice, tmp_path):
    runs.train(tmp_path / "run", "alphazero", *NOVICE, "train.max_epochs=2")
    resumed = runs.train(tmp_path / "run", "alphazero", *NOVICE, "train.max_epochs=4", resume=True)
    assert runs.same(*(runs.arrays(x, ("agent.", "worker.")) for x in (novice, resumed)))
    tool("export", resumed, "--out", tmp_path / "a.onnx")
    obs, mask = np.zeros((9, 3, 3, 2), np.float32), np.eye(9, dtype=bool)
    found = onnxruntime.InferenceSession(tmp_path / "a.onnx").run(None, {"obs": obs, "mask": mask})
    assert found[0].tolist() == [*range(9)]


def test_a_frozen_opponent_plays_its_policy(novice):
    steps = first_legal_moves(build("pgx", "tic_tac_toe", opponent=str(novice), num_envs=16), 1)
    opening = scanrl.load_policy(novice)(np.zeros((3, 3, 2), bool), mask=np.ones(9, bool))
    assert set(steps.obs[0, ..., 1].reshape(16, 9).nonzero()[1].tolist()) == {int(opening)}


def test_nothing_that_happens_to_an_opponents_source_changes_a_result(novice, tmp_path):
    source = shutil.copytree(novice, tmp_path / "source")
    words = [*GAME, f"env.opponent={source}", "policy.optim_cfg.anneal_lr=false"]
    whole = runs.train(tmp_path / "whole", "ppo", *words, "train.max_epochs=4")
    runs.train(tmp_path / "broken", "ppo", *words, "train.max_epochs=2")
    before = runs.scanrl_command("eval", whole, "--json").stdout
    shutil.rmtree(source)
    resumed = runs.train(tmp_path / "broken", "ppo", *words, "train.max_epochs=4", resume=True)
    assert runs.same(*(runs.arrays(x, ("agent.", "worker.")) for x in (whole, resumed)))
    moved = shutil.move(whole, tmp_path / "moved")
    assert runs.scanrl_command("eval", moved, "--json").stdout == before != ""
    assert runs.scanrl_command("eval", moved, "--json", "env.opponent=random").stdout != before


def test_a_match_prints_tables_for_a_paper(novice):
    done = runs.scanrl_command("match", novice, "random", "--games", 20, "--format", "latex")
    assert done.returncode == 0 and "novice & random & $40$" in done.stdout


@pytest.mark.parametrize("opening", [9, *runs.slow(8)])
def test_an_opening_that_leaves_the_players_no_choice_is_refused(novice, opening):
    done = runs.scanrl_command("match", novice, "random", "--opening", opening)
    assert done.returncode == 2 and "100% of tic_tac_toe's games are decided" in done.stderr


@settings(max_examples=20)
@given(st.integers(0, 50), st.integers(0, 50), st.integers(0, 50))
def test_two_ratings_differ_by_the_log_odds_of_the_score(wins, draws, losses):
    games = wins + draws + losses
    rewards = np.repeat([1.0, 0.0, -1.0], [wins, draws, losses])
    a, b = ratings.elo(["a", "b"], [ratings.Pair("a", "b", rewards, games)])
    score = (wins + draws / 2 + 0.5) / (games + 1)
    assert a.value - b.value == pytest.approx(400 * math.log10(score / (1 - score)), abs=0.1)
    half = 1.96 * 400 / math.log(10) / math.sqrt((games + 1) * score * (1 - score)) / 2
    assert a.high - a.value == pytest.approx(half, rel=1e-3)


def test_a_mean_reward_has_students_interval_and_each_opponent_weighs_the_same():
    rewards = np.random.default_rng(0).normal(size=(2, 30))
    pairs = [ratings.Pair("a", "b", rewards[0], 30), ratings.Pair("c", "a", rewards[1], 30)]
    expected = scipy.stats.ttest_1samp(-rewards[0], 0).confidence_interval()
    assert ratings.mean_reward("b", pairs)[1:] == pytest.approx(expected)
    assert ratings.mean_reward("a", pairs).value == pytest.approx(np.diff(-rewards.mean(1))[0] / 2)


def targets(reward, terminated=(), truncated=(), stays=(), random=(), trace=1.0):
    """Of moves among positions that are all valued at 0.5."""
    flags = [np.isin(np.arange(len(reward)), x)[:, None] for x in (terminated, truncated)]
    stay, was_random = (np.isin(np.arange(len(reward)), x)[:, None] for x in (stays, random))
    reward = jnp.array(reward, jnp.float32)[:, None]
    steps = scanrl.Transition(None, None, None, reward, *flags, None, None)
    moves = alphazero.Moves(steps, None, ~stay, was_random)
    value, after = jnp.full_like(reward, 0.5), jnp.full_like(reward, 0.5)
    return pytest.approx(alphazero.value_targets(moves, value, after, 1.0, trace)[:, 0].tolist())


def test_a_value_changes_sign_with_the_player_and_a_cut_game_has_no_result():
    assert targets([0, 0, 1], terminated=[2]) == [1, -1, 1]
    assert targets([0, 0, 1], terminated=[2], stays=[1]) == [-1, 1, 1]
    assert targets([0, 0, 1], terminated=[2], truncated=[1]) == [0.5, -0.5, 1]
    assert targets([0, 1, 0], terminated=[1]) == [-1, 1, -0.5]
    assert targets([0, 0, 1], terminated=[2], random=[1]) == [-0.5, 0.5, 1]
    assert targets([0, 1], terminated=[1], trace=0.5) == [-0.75, 1]


def test_the_search_blocks_a_line_and_prefers_to_complete_its_own():
    cfg, env = scanrl.build(
        "alphazero/tic_tac_toe", ["env.num_envs=16", "policy.num_simulations=200"]
    )

    @jax.jit
    def found():
        agent, envs = alphazero.init(cfg, env, KEY, KEY)
        position, moves = env.position(envs), []
        for action in (0, 3, 1, 4):  # X has 0 and 1 after the third move, and O 3 and 4 next
            position = env.simulate(position, jnp.full(16, action)).position
            if action in (1, 4):
                moves.append(alphazero.search(cfg, env, agent.params, position, KEY).action)
        return moves

    assert [set(x.tolist()) for x in found()] == [{2}, {2}]


def test_an_annealed_rate_stays_at_0_past_the_budget():
    cfg, _ = scanrl.build("alphazero/tic_tac_toe", ["train.total_timesteps=20_480"])
    rates = [alphazero.learning_rate(cfg, jnp.int32(epoch)) for epoch in (0, 5, 10, 30)]
    assert rates == pytest.approx([3e-3, 1.5e-3, 0, 0], abs=1e-9)


@pytest.mark.parametrize(
    ("config", "words", "message"),
    [
        ("alphazero/tic_tac_toe", ["env.task=backgammon"], "backgammon is a game of chance"),
        ("alphazero/tic_tac_toe", ["env.task=kuhn_poker"], "kuhn_poker has hidden cards"),
        ("alphazero/tic_tac_toe", ["env.task=2048"], "game of two players"),
        ("alphazero/tic_tac_toe", ["env.opponent=random"], "env.opponent: alphazero plays both"),
        ("alphazero/tic_tac_toe", ["env.history=2"], "both sides of the game as it is"),
        (runs.PPO, GAME, "env.opponent.*plays one side"),
        (runs.PPO, [*GAME, "env.opponent=nowhere"], "env.opponent.*nowhere"),
        (runs.PPO, chosen("pgx", "2048", opponent="random"), "has one player"),
        (runs.PPO, chosen("pgx", "sparrow_mahjong"), "more than two players"),
        (runs.PPO, ["env.opponent=random"], "env.opponent"),
    ],
)
def test_what_cannot_be_played_is_refused(config, words, message):
    with pytest.raises(scanrl.InputError, match=message):
        scanrl.build(config, words)


def test_a_player_of_another_game_is_refused(novice, tmp_path):
    with pytest.raises(scanrl.InputError, match="another task"):
        build("pgx", "connect_four", opponent=str(novice))
    alone = runs.train(tmp_path / "alone", "ppo")
    for words, message in [([alone], "not trained on a game"), ([], "two players")]:
        done = runs.scanrl_command("match", novice, *words)
        assert done.returncode == 2 and message in done.stderr
