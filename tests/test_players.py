"""Each form of player, in `match`, `eval` and `env.opponent`; and a run's history."""

import re
import shutil

import jax
import numpy as np
import pytest
import runs
from suite_runs import build, chosen

import scanrl
from scanrl._tools import history

KEY = jax.random.key(0)
GAME = ["env=pgx/tic_tac_toe", "env.max_episode_steps=null"]
BOTS = """
import jax
import jax.numpy as jnp
import numpy as np

def tossing(obs, mask, key):
    return (first, last)[np.random.randint(2)](obs, mask, key)

def seeding(obs, mask, key):
    return (mask * np.random.default_rng().uniform(size=9)).argmax()

def first(obs, mask, key):
    return mask.argmax()

def last(obs, mask, key):
    return mask.cumsum().argmax()

def anywhere(obs, mask, key):
    return jax.random.categorical(key, jnp.where(mask, 0, -jnp.inf))

def centre(obs, mask, key):
    return 4

def scores(obs, mask, key):
    return 1.0 * mask

def branching(obs, mask, key):
    return 4 if mask[4] else mask.argmax()
"""


@pytest.fixture
def bots(tmp_path):
    (tmp_path / "bots.py").write_text(BOTS)
    return tmp_path / "bots.py"


@pytest.fixture(scope="module")
def zero(log_dir):
    """It has hardly trained, so all its strength is in its search."""
    words = ["policy.optim_cfg.anneal_lr=false", "num_seeds=2", "cluster.num_devices=2"]
    words += ["train.max_epochs=5", "train.keep_interval=2"]
    return runs.train(log_dir / "zero", "alphazero", *words)


def printed(*words):
    done = runs.scanrl_command(*words, "--json")
    assert done.returncode == 0, done.stderr
    return runs.strict_json(done.stdout)


def refusal(*words):
    done = runs.scanrl_command(*words)
    assert done.returncode == 2, done.stdout
    return done.stderr


def from_the_manual():
    """Its function player, and its game."""
    page = (runs.ROOT / "docs" / "games.md").read_text()
    return re.findall(r"^```py\n(.*?)^```", page, re.S | re.M)


def record(pair):
    return pair["wins"], pair["draws"], pair["losses"]


def openings(opponent, count=64):
    """The opponent's first move, in each of the games that it begins."""
    env = build("pgx", "tic_tac_toe", opponent=opponent, num_envs=count)
    return np.array(jax.jit(env.reset)(KEY).obs[..., 1]).reshape(count, 9).nonzero()[1]


def test_two_functions_play_a_match_with_a_known_result(bots):
    """Each fills its own row, so whoever begins wins."""
    found = printed("match", f"{bots}:first", f"{bots}:last", GAME[0], "--opening", 0)
    (pair,) = found["pairs"]
    assert (pair["player"], record(pair)) == ("bots.py:first", (100, 0, 100))
    assert pair["score"]["low"] < 0.1  # as there were only two games


def test_a_function_that_uses_its_key_makes_every_game_count(bots):
    words = [f"{bots}:first", f"{bots}:anywhere", GAME[0], "--opening", 0]
    (pair,) = printed("match", *words)["pairs"]
    assert pair["distinct_games"] > 50 and pair["score"]["high"] - pair["score"]["low"] < 0.15


def test_a_function_is_evaluated_on_the_game_that_is_given(bots):
    found = printed("eval", f"{bots}:first", GAME[0], f"env.opponent={bots}:last")
    assert set(found["returns"]) == {-1, 1}
    assert printed("eval", "random", GAME[0], "--episodes", 256)["mean"] == pytest.approx(
        0, abs=0.2
    )
    assert "as in env=pgx/tic_tac_toe" in refusal("eval", "random")
    assert "--search is for a run" in refusal("eval", "random", GAME[0], "--search", 2)


def test_a_list_draws_one_opponent_for_each_game_and_keeps_it(bots):
    env = build("pgx", "tic_tac_toe", opponent=[f"{bots}:first", f"{bots}:last"], num_envs=400)

    @jax.jit
    def after_the_centre():
        envs = env.reset(KEY)
        return env.step(envs, np.full(400, 4), KEY)[0].obs[..., 1].reshape(400, 9)

    boards = [tuple(row.nonzero()[0].tolist()) for row in np.array(after_the_centre())]
    assert set(boards) == {(0,), (0, 1), (8,), (7, 8)}
    assert np.mean([0 in board for board in boards]) == pytest.approx(0.5, abs=0.08)


def test_an_opponent_is_the_member_and_kept_agent_that_is_asked_for_and_may_sample(zero):
    policy = scanrl.load_policy(zero, 1, checkpoint=2)
    expected = int(policy(np.zeros((3, 3, 2), bool), mask=np.ones(9, bool)))
    player = {"run": str(zero), "member": 1, "checkpoint": 2}
    assert set(openings(player)) == {expected}
    assert len(set(openings(player | {"sample": True}))) > 4


def test_search_wins_a_match_against_the_same_network(zero):
    found = printed("match", f"{{run: {zero}, search: 64}}", zero, "--opening", 2, "--games", 32)
    (pair,) = found["pairs"]
    assert (pair["player"], pair["opponent"]) == ("zero (search 64)", "zero")
    assert pair["score"]["low"] > 0.6


@pytest.mark.slow
def test_search_helps_the_player_in_eval_and_the_opponent(zero):
    plain, searching = (printed("eval", zero, "--search", n) for n in (0, 64))
    assert searching["mean"] > 0.7 > plain["interval"][1] and searching["search"] == 64
    assert printed("eval", f"{{run: {zero}, search: 64}}") == searching
    assert printed("eval", zero, f"env.opponent={{run: {zero}, search: 64}}")["mean"] < -0.4


def test_a_history_rates_every_kept_agent_and_the_last(zero, tmp_path):
    found = printed("match", zero, "random", "--history", "--out", tmp_path / "elo.png")
    places = [(row["epoch"], row["step"]) for row in found["ratings"]]
    assert places == [(2, 64), (4, 128), (5, 160), (None, None)] and len(found["pairs"]) == 6
    assert (tmp_path / "elo.png").read_bytes().startswith(b"\x89PNG")
    assert "keep_interval" in refusal("match", f"{{run: {zero}, checkpoint: 2}}", "--history")
    assert "--history" in refusal("match", zero, "random", "--out", tmp_path / "elo.png")


def test_a_long_history_takes_linear_time_and_leaves_nobody_out():
    agents = [history.Entrant(str(x), "", "run", x, x) for x in range(500)]
    pairs = history.pairings([*agents, history.Entrant("random", "random")])
    assert len(pairs) < 17 * 501
    assert np.unique(pairs, return_counts=True)[1].min() == 17


@pytest.mark.slow
def test_a_run_resumes_against_its_copies_of_every_kind_of_opponent(zero, bots, tmp_path):
    source = shutil.copytree(zero, tmp_path / "source")
    bots.write_text("from rules import *\n")
    (tmp_path / "rules.py").write_text(BOTS)
    kept = f"{{run: {source}, checkpoint: 2, sample: true}}"
    words = [*GAME, f"env.opponent=[random, {bots}:first, {kept}, {source}]"]
    words += ["policy.optim_cfg.anneal_lr=false"]
    whole = runs.train(tmp_path / "whole", "ppo", *words, "train.max_epochs=6")
    before = printed("eval", whole)
    run = runs.train(tmp_path / "run", "ppo", *words, "train.max_epochs=2")

    shutil.rmtree(source)
    bots.write_text("from rules import last as first\n")
    runs.train(run, "ppo", *words, "train.max_epochs=4", resume=True)
    assert printed("eval", whole, f"env.opponent={bots}:first") != before
    bots.unlink()
    (tmp_path / "rules.py").unlink()
    runs.train(run, "ppo", *words, "train.max_epochs=6", resume=True)
    assert runs.same(*(runs.arrays(x, ("agent.", "worker.")) for x in (whole, run)))
    assert printed("eval", shutil.move(whole, tmp_path / "moved")) == before


def test_another_run_does_not_inherit_an_opponents_options(zero):
    words = [*GAME, f"env.opponent={{run: {zero}, search: 8}}", f"eval_env.opponent.run={zero}"]
    assert runs.printed_config(runs.PPO, *words)["eval_env"][0]["opponent"]["search"] == 0


@pytest.mark.parametrize(
    ("name", "message"),
    [
        (":centre", "chose action 4 where that is not legal"),
        (":scores", r"returns float32\[9\]"),
        (":branching", "branching failed"),
        (":tossing", "Draw random numbers from its key"),
        (":seeding", "Draw random numbers from its key"),
        (":frist", "no function frist.*first"),
        ("", "name the function too"),
        (".py:first", "there is no file"),
    ],
)
def test_a_function_that_cannot_play_is_refused(bots, name, message):
    with pytest.raises(scanrl.InputError, match=f"env.opponent.*{message}"):
        build("pgx", "tic_tac_toe", opponent=f"{bots}{name}")


def test_a_run_that_cannot_play_as_it_is_asked_to_is_refused(zero):
    stored = runs.ROOT / "tests" / "fixtures" / "format2_self_play"
    assert "no act_with_search" in refusal("eval", stored, "--search", 4)
    assert "Did you mean 'search'" in refusal("match", f"{{run: {zero}, serach: 4}}", "random")
    assert "Choose from 2, 4" in refusal("match", f"{{run: {zero}, checkpoint: 3}}", "random")


@pytest.mark.parametrize(
    ("config", "backend", "task", "words"),
    [
        ("alphazero/tic_tac_toe", "pgx", "game_tasks.py:Relay", []),
        ("ppo_selfplay/kuhn_poker", "custom", "game_tasks.py:Relay", []),
        ("ppo_selfplay/kuhn_poker", "custom", "envs/known_tasks.py:Meter", []),
        (runs.PPO, "custom", "envs/known_tasks.py:Meter", ["env.opponent=random"]),
    ],
)
def test_a_task_that_is_taken_for_a_game_is_pointed_to_the_manual(config, backend, task, words):
    with pytest.raises(scanrl.InputError, match=r'pgx\.Env: see "Your own game" in docs/games\.md'):
        scanrl.build(config, [*chosen(backend, str(runs.ROOT / "tests" / task)), *words])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("1 - state.current_player", "1 + state.current_player", "not always 0 or 1"),
        ("jnp.where(stones == 0, if_won, 0.0)", "1.0 * (stones == 0)", r"rewards have shape \(\)"),
        ("TAKEN <= stones", "TAKEN < stones", "has no legal move"),
    ],
)
def test_a_game_that_breaks_the_rules_is_refused(old, new, message, tmp_path):
    (tmp_path / "nim.py").write_text(from_the_manual()[1].replace(old, new))
    with pytest.raises(scanrl.InputError, match=message):
        build("pgx", f"{tmp_path}/nim.py:Nim", opponent="random")


@pytest.mark.slow
def test_the_manuals_function_plays_and_its_game_is_solved(tmp_path):
    bot, game = from_the_manual()
    (tmp_path / "bots.py").write_text(bot)
    assert set(openings(f"{tmp_path}/bots.py:centre")) == {4}

    (tmp_path / "nim.py").write_text(game)
    words = [f"env.task={tmp_path}/nim.py:Nim", "train.max_epochs=40", f"log.log_dir={tmp_path}"]
    run = scanrl.train("ppo_selfplay/connect_four", [*words, *runs.QUIET, "env.num_envs=64"])
    piles = np.array([x for x in range(1, 12) if x % 4])  # from which a multiple of 4 can be left
    action = scanrl.load_policy(run)(np.eye(22)[piles], np.arange(3) < piles[:, None])
    assert (action + 1).tolist() == (piles % 4).tolist()
