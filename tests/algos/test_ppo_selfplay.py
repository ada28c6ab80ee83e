"""PPO by self-play: each player's returns, the pool, and poker."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pgx
import pytest
import runs
from hypothesis import given, settings
from hypothesis import strategies as st

import scanrl

KEY = jax.random.key(0)
KUHN = "ppo_selfplay/kuhn_poker"
selfplay = scanrl.load_algorithm("ppo_selfplay")


def returns(sides, reward, value, terminated=(), truncated=(), gamma=1.0, trace=1.0):
    """Of one game's moves. `sides` and `value` have a further entry, for the last position."""
    count = len(reward)
    flags = [np.isin(np.arange(count), x)[:, None] for x in (terminated, truncated)]
    sides, reward, value = (jnp.array(x, jnp.float32)[:, None] for x in (sides, reward, value))
    steps = scanrl.Transition(None, None, None, reward, *map(jnp.array, flags), None, None)
    rollout = selfplay.Rollout(steps, None, selfplay.Seating(sides[:-1], None), sides[1:])
    return selfplay.lambda_returns(rollout, value[:-1], value[1:], gamma, trace)[:, 0].tolist()


def test_a_player_bootstraps_from_its_own_next_turn_and_pays_for_the_others_win():
    game = [0, 1, 0, 1, 0], [0, 0, 0, 2], [10, 20, 30, 40, 50]
    assert returns(*game, terminated=[3]) == [-2, 2, -2, 2]
    assert returns(*game, terminated=[3], trace=0) == [30, 40, -2, 2]


def test_a_cut_game_has_the_value_of_its_last_position_and_nothing_leaks_across_the_cut():
    game = [0, 1, 1, 0, 1], [0, 0, 7, 9], [10, 20, 30, 40, 50]
    assert returns(*game, truncated=[1], gamma=0.5)[:2] == [-7.5, 15]


@settings(max_examples=15, deadline=None)
@given(st.integers(0, 2**16))
def test_returns_agree_with_a_loop_over_each_players_turns(seed):
    rng, gamma, trace = np.random.default_rng(seed), 0.9, 0.7
    sides, reward, value = rng.integers(2, size=9), rng.normal(size=8), rng.normal(size=9)
    end, cut = rng.choice(8, 2, replace=False)

    def expected(t, side):
        paid = reward[t] if sides[t] == side else -reward[t]
        if t == end:
            return paid
        is_next = sides[t + 1] == side
        if t in (cut, 7):
            return paid + gamma * (value[t + 1] if is_next else -value[t + 1])
        later = expected(t + 1, side)
        return paid + gamma * ((1 - trace) * value[t + 1] + trace * later if is_next else later)

    found = returns(sides, reward, value, [end], [cut], gamma, trace)
    assert found == pytest.approx([expected(t, sides[t]) for t in range(8)], abs=1e-5)


def test_the_pool_holds_the_newest_past_selves_and_only_those_are_drawn():
    cfg, _ = scanrl.build(KUHN, ["policy.pool_size=3", "policy.pool_interval=2"])
    pool, drawn = jnp.full(3, -1), []
    for index in range(8):  # an actor is the number of its epoch
        pool = selfplay.added_to_pool(cfg, pool, index, jnp.int32(index))
        draw = jax.vmap(selfplay.draw_past_self, (None, None, 0, None))
        drawn.append(set(draw(cfg, pool, jax.random.split(KEY, 40), index).tolist()))
    assert drawn[::2] == drawn[1::2] == [{0}, {0, 2}, {0, 2, 4}, {2, 4, 6}]


def test_a_past_self_plays_one_side_of_its_share_of_games_and_is_not_learned_from():
    cfg, env = scanrl.build(KUHN, ["policy.pool_share=0.5", "env.num_envs=256"])

    @jax.jit
    def rollout_and_batch():
        agent, worker = selfplay.init(cfg, env, KEY, KEY)
        worker.pool["params"]["Dense_2"]["bias"] += jnp.array([0.0, 50.0])  # it never bets
        _, rollout, _ = selfplay.collect(cfg, env, scanrl.State(agent, worker), KEY, jnp.int32(1))
        return rollout, selfplay.make_batch(cfg, agent, rollout)

    rollout, batch = rollout_and_batch()
    assert rollout.seating.has_past_self[0].mean() == pytest.approx(0.5, abs=0.1)
    assert batch.weight[:256].mean() == pytest.approx(0.75, abs=0.08)
    assert batch.action[batch.weight == 0].all()
    assert batch.action[batch.weight == 1].mean() == pytest.approx(0.5, abs=0.03)


def test_sides_follow_the_games_own_players_where_chance_decides_who_moves_next():
    game = f"env.task={runs.ROOT / 'tests' / 'two_player_games.py'}:ExtraTurn"
    cfg, env = scanrl.build(KUHN, [game])
    state = jax.jit(lambda: selfplay.init(cfg, env, KEY, KEY))()
    _, rollout, _ = jax.jit(lambda: selfplay.collect(cfg, env, state, KEY, jnp.int32(0)))()
    passes = rollout.steps.obs[..., 0] != rollout.steps.next_obs[..., 0]
    assert runs.same(rollout.next_side != rollout.seating.side, passes)
    assert passes.mean() == pytest.approx(0.5, abs=0.05)


@pytest.mark.slow
def test_it_resumes_exactly_on_leduc_and_its_progress_shows_no_sum_of_both_players(
    tmp_path, capsys
):
    words = ["env.task=leduc_holdem", "policy.optim_cfg.anneal_lr=false"]
    whole = runs.train(tmp_path / "whole", "ppo_selfplay", *words, "verbose=true")
    line = next(x for x in capsys.readouterr().err.splitlines() if "100%" in x)
    assert "moves/game" in line and "eval" in line and "return" not in line
    runs.train(tmp_path / "run", "ppo_selfplay", *words, "train.max_epochs=5")
    resumed = runs.train(tmp_path / "run", "ppo_selfplay", *words, resume=True)
    assert runs.same(*(runs.arrays(x, ("agent.", "worker.")) for x in (whole, resumed)))


def exploitability(chances):
    """What a best response wins in a hand of pgx's Kuhn poker, as the mean of the two seats.

    `chances` gives the probabilities of the two actions, from an observation.
    """
    game = pgx.make("kuhn_poker")
    step, start = jax.jit(game.step), game.init(KEY).replace(current_player=jnp.int32(0))

    def best(hands, seat):
        """`hands` are the states that look alike to the responder, each with its probability."""
        first, _ = hands[0]
        if first.terminated:
            return sum(reach * float(state.rewards[seat]) for state, reach in hands)
        if first.current_player == seat:
            return max(best([(step(x, a), reach) for x, reach in hands], seat) for a in (0, 1))
        return sum(
            best([(step(x, a), reach * chances(game.observe(x))[a]) for x, reach in hands], seat)
            for a in (0, 1)
        )

    deals = list(itertools.permutations(range(3), 2))
    return sum(
        best([(start.replace(_cards=jnp.int32(x)), 1 / 6) for x in deals if x[seat] == card], seat)
        for seat, card in itertools.product(range(2), range(3))
    ) / 2  # fmt: skip


def test_uniform_play_is_as_exploitable_as_openspiel_says():
    assert exploitability(lambda obs: (0.5, 0.5)) == pytest.approx(0.458333, abs=1e-6)


@pytest.mark.slow
def test_the_shipped_config_nears_an_equilibrium_of_kuhn_poker(tmp_path):
    with runs.jax_option("jax_disable_most_optimizations", False):
        run = scanrl.train(KUHN, [*runs.QUIET, f"log.log_dir={tmp_path}"])
    cfg, env = scanrl.build(KUHN)
    params = scanrl.load_policy(run).agent.params["actor"]

    def chances(obs):
        return jax.nn.softmax(selfplay.actor(cfg, env, params, obs[None], None).logits[0])

    assert exploitability(chances) <= 0.06
