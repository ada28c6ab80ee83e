"""What an accelerator runs, tried on a CPU with its tuning off; and the benchmark's counter."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from runs import (
    PPO,
    TINY,
    arrays,
    assert_close,
    edited,
    jax_option,
    own,
    rows,
    same,
    slow,
    timeless,
    train,
)

import scanrl
from benchmarks.accelerator import trips
from benchmarks.accelerator.__main__ import workloads
from benchmarks.accelerator.hlo import Cost, Program
from scanrl._config.load import load
from scanrl._runner.layout import build_executor, build_programs
from scanrl._speed import rewrites
from scanrl._tasks.suites import make_env

KEY = jax.random.key(0)
WRITTEN = """
%sum (x: f32[]) -> f32[] {
  ROOT %add = f32[] add(%x, %x)
}
%step (p: (s32[], f32[8])) -> (s32[], f32[8]) {
  %p = (s32[], f32[8]{0}) parameter(0)
  %x = f32[8]{0} get-tuple-element(%p), index=1
  %a = f32[8]{0} fusion(%x), kind=kLoop, calls=%sum
  %b = (f32[8]{0}, /*index=1*/s8[4]{0}) custom-call(%a), custom_call_target="gemm"
  ROOT %t = (s32[], f32[8]{0}) tuple(%a, %b)
}
%test (p: (s32[], f32[8])) -> pred[] {
  ROOT %less = pred[] fusion(%p), kind=kLoop, calls=%sum
}
%nothing (p: f32[8]) -> f32[8] {
  ROOT %view = f32[8]{0} bitcast(%p)
}
%epoch (p: (s32[], f32[8])) -> (s32[], f32[8]) {
  %w = (s32[], f32[8]{0}) while(%p), condition=%test, body=%step, backend_config={"known_trip_count":{"n":"10"}}
  %c = f32[8]{0} conditional(%i, %w, %w), branch_computations={%nothing, %step}
  %s = f32[8]{0} all-reduce-start(%c), to_apply=%sum
  %d = f32[8]{0} all-reduce-done(%s)
  ROOT %copy = f32[2,50]{1,0} copy(%buffer)
}
ENTRY %main (p: f32[8]) -> f32[8] {
  ROOT %w = (s32[], f32[8]{0}) while(%p), condition=%test, body=%epoch
}
"""  # noqa: E501


@pytest.fixture(autouse=True)
def untuned(monkeypatch):
    monkeypatch.setenv("SCANRL_CPU_TUNING", "0")


def compiled(function, *args):
    return Program(jax.jit(function).lower(*args).compile().as_text())


def test_the_counter_on_a_program_counted_by_hand():
    program = Program(WRITTEN)
    assert program.trip(program.loop(10)) == Cost(launches=2, waits=0, written=4 + 32)
    epoch = Cost(10 * 2 + 2 + 1 + 1 + 1, waits=2, written=11 * 36 + 32 + 400 + 4)
    assert program.trip(program.loop(None)) == epoch
    whole = Program(WRITTEN, lambda body: 2.5).cost("main")  # with the test that ends the loop
    assert whole == (2.5 * epoch.launches + 1, 2.5 * 2 + 1, 2.5 * epoch.written + 4)
    assert [x.name for x in program.collectives()] == ["s"]
    assert [x.name for x in program.copies({"f32[100]"})] == ["copy"]
    assert not program.copies({"s32[100]"})


def test_starting_to_read_a_row_is_no_copy_of_its_array():
    text = """ENTRY %main (p: u8[9,4]) -> u8[9,4] {
      %row = ((u8[9,4]{1,0:S(5)}, s32[]), u8[1,4]{1,0}, u32[]) dynamic-slice-start(%p, %i)
      %all = ((u8[9,4]{1,0:S(5)}, s32[]), u8[9,4]{1,0}, u32[]) dynamic-slice-start(%p, %i)
    }"""
    assert [x.name for x in Program(text).copies({"u8[36]"})] == ["all"]


def test_the_counter_on_compiled_programs(optimised):
    def sorts(count, x):
        return jax.lax.fori_loop(0, count, lambda _, x: jax.lax.sort(jnp.sin(x)), x)

    def cost(function, *args):
        program = compiled(function, *args, jnp.ones(2**19))
        return program.cost(program.entry)

    ten, thirty = (cost(lambda x, n=n: sorts(n, x)) for n in (10, 30))
    assert thirty.launches - ten.launches == 20 * 3  # the sine, the sort and the counter
    assert ten.waits == 0 and cost(sorts, 10).waits == 2
    assert cost(lambda n, x: jax.lax.fori_loop(0, 7, lambda _, x: sorts(n, x), x), 2).waits == 14
    assert cost(lambda flag, x: jax.lax.cond(flag, jnp.sort, jnp.sin, x), True).waits == 1


def test_an_update_in_place_writes_only_its_rows(optimised):
    def fill(rows):
        return jax.lax.fori_loop(0, 100, lambda i, x: x.at[i].set(jnp.sin(x[i - 1])), rows)

    program = compiled(fill, jnp.ones((100, 2**16)))
    assert 4 * 2**16 <= program.trip(program.loop(100)).written < 3 * 4 * 2**16


@pytest.fixture
def own_names():
    """Or a program that another checkout has cached comes back with that one's names."""
    with jax_option("jax_compilation_cache_include_metadata_in_key", True):
        yield


def test_a_loop_of_unknown_length_is_counted_at_the_trips_of_a_run(own_names):
    """Episodes last five steps in every environment, so the stock is drawn at one step in five."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SCANRL_CPU_TUNING", "1")
        experiment = load(PPO, [*TINY["ppo"][1], *own("Clock")])
        means = trips.counted(experiment)
        with trips.named_loops():
            env = make_env(experiment.settings.env)
            state = jax.eval_shape(env.reset, KEY)
            program = compiled(env.step, state, jnp.zeros(4, int), KEY)
    bodies = [x.called("body")[0] for x in program.operations() if x.kind == "while"]
    assert means[trips.name_of(program.computations[bodies[0]])] == pytest.approx(0.2)


def test_short_loops_in_an_environment_are_unrolled_and_give_the_same():
    def loop(x, trips):
        return jax.lax.scan(lambda x, _: (jnp.sin(x) + 1, None), x, length=trips)[0]

    @jax.jit
    def solve(x):
        return jax.lax.while_loop(lambda x: x < 5, lambda y: y + loop(y, 8) + loop(y, 50), x)

    unrolled = rewrites.with_short_loops_unrolled(solve)
    assert unrolled(0.5) == pytest.approx(solve(0.5))
    loops = [jax.jit(f).lower(0.5).as_text().count("stablehlo.while") for f in (solve, unrolled)]
    assert loops == [3, 2]


@pytest.mark.skipif(jax.__version_info__ < (0, 11), reason="a batched QR can deadlock its CPU")
def test_members_start_all_at_once_and_as_they_do_one_by_one(monkeypatch):
    def first(seeds):
        experiment = load(PPO, [*TINY["ppo"][1], f"num_seeds={seeds}", "cluster.num_devices=1"])
        programs = build_programs(experiment, build_executor(experiment))
        programs.compile(evaluation=False)
        init = Program(programs.compiled("init").as_text())
        return programs.init().agent, {x.trips for x in init.operations() if x.kind == "while"}

    at_once, lengths = first(3)
    monkeypatch.setenv("SCANRL_CPU_TUNING", "1")
    in_turn, others = first(3)
    assert 3 in others - lengths
    assert_close(at_once, in_turn)


def test_both_kits_are_compiled_for_the_same_work():
    found = workloads()
    assert {"ppo-1", "ppo-2048", "ppo-minatar-2048", "ppo-brax", "dqn", "sac", "pbt"} <= set(found)
    assert {"ppo-cheetah", "ppo-craftax"} <= set(found)
    for name, workload in (x for x in found.items() if "rejax" in x[1]):
        ours, theirs = workload["scanrl"], workload["rejax"]
        assert ours.get("num_seeds", ours.get("pop_size")) == theirs["seeds"], name
        assert ours.get("env", {"num_envs": 1})["num_envs"] == theirs["config"]["num_envs"], name


@pytest.mark.parametrize(
    "config",
    [
        "ppo/pendulum",
        "dqn/2048",
        "pqn/breakout",
        "sac/pendulum",
        "td3/pendulum",
        "ppo_rnn/memory_chain",
        "r2d2/memory_chain",
        "iqn/breakout",
    ],
)
def test_an_epoch_has_no_branch_and_no_loop_of_unknown_length(config):
    name = config.split("/")[0]
    more = ["buffer.sampler.type=prioritized"] * (name == "sac")
    (cfg, env), algorithm = scanrl.build(config, more), scanrl.load_algorithm(name)
    state = jax.eval_shape(lambda: algorithm.init(cfg, env, KEY, KEY))

    def epoch(state, index):
        state, rollout, _ = algorithm.collect(cfg, env, state, KEY, index)
        return algorithm.learn(cfg, env, state, rollout, KEY, index)

    text = str(jax.make_jaxpr(epoch)(state, 0))
    assert text.count(" cond[") == (name == "td3")  # its delayed update of the actor
    assert " while[" not in text


def test_every_write_to_a_buffer_is_to_distinct_places():
    replay = scanrl.ReplayBuffer(10, 4, "prioritized")

    def write(state, index):
        return replay.update_priorities(replay.add(state, jnp.ones((3, 4))), index, 1.0 * index)

    state, index = replay.init(0.0), jnp.array([3, 1, 3, 3, 0, 1])
    text = str(jax.make_jaxpr(write)(state, index))
    assert text.count("= scatter[") == text.count("unique_indices=True") > 0
    tree = write(state, index).sampler.tree
    assert float(tree[1]) == pytest.approx(3**0.6 + 8 + 1e-6**0.6, abs=1e-4)


@pytest.mark.parametrize("task", ["gymnax/breakout", *slow("gymnax/space_invaders", "pgx/2048")])
def test_a_grid_world_steps_as_it_does_on_a_cpu(task, monkeypatch):
    def play():
        _, env = scanrl.build(PPO, [f"env={task}", "env.num_envs=4"])

        def step(envs, key):
            return env.step(envs, jax.random.categorical(key, jnp.zeros((4, env.num_actions))), key)

        return jax.jit(lambda: jax.lax.scan(step, env.reset(KEY), jax.random.split(KEY, 30))[1])()

    ours = play()
    monkeypatch.setenv("SCANRL_CPU_TUNING", "1")
    theirs = play()
    ended = np.asarray(ours.terminated | ours.truncated)
    first = np.cumsum(ended, axis=0) - ended == 0  # later episodes draw their starts differently
    assert first.sum() > 20 and same(*jax.tree.map(lambda x: x[first], (ours, theirs)))


@pytest.mark.parametrize("cell", [(0, 1), (-1, 0), (5, 0)])
def test_each_kind_of_write_to_a_cell_gives_what_jax_gives(cell):
    def writes(grid, row, column):
        at = grid.at[row, column]
        whole = grid.at[row].set(7.0), grid.at[:, column].set(jnp.arange(2.0))
        return at.set(9.0), at.set(9.0, mode="clip"), at.apply(jnp.negative), at.add(1.0), whole

    given = jnp.arange(1.0, 7.0).reshape(2, 3), *map(jnp.int32, cell)
    assert same(rewrites.with_selects(writes)(*given), writes(*given))


def test_a_state_that_changes_its_form_is_refused(tmp_path):
    line = "        return state, metrics | stats\n"
    more = "        state = State(state.agent._replace(since_sync=jnp.float32(0.5)), state[1])\n"
    with pytest.raises(scanrl.InputError, match=r"agent.since_sync is int32\[\] .* but float32"):
        train(tmp_path / "run", "dqn", file=edited(tmp_path, "dqn", (line, more + line)))


def test_every_episode_has_a_start_of_its_own():
    _, env = scanrl.build(PPO, [*own("Clock", ends_at=1), "env.num_envs=4"])
    steps = scanrl.scan(
        lambda envs, key: env.step(envs, jnp.zeros(4, int), key),
        env.reset(KEY),
        jax.random.split(KEY, 10),
    )[1]
    assert steps.terminated.all() and len(np.unique(steps.obs[..., 1])) == 40


@pytest.mark.parametrize("algorithm", ["ppo", "dqn", "sac"])
@pytest.mark.slow
def test_a_run_is_the_one_that_a_cpu_makes(algorithm, tmp_path, monkeypatch):
    """No episode ends in training, so both draw the same numbers. Evaluation's do end."""
    task = [*own("Lopsided" if algorithm == "sac" else "Masked"), "env.max_episode_steps=110"]
    words = [*task, "num_seeds=2", "cluster.num_devices=1"]
    ours = train(tmp_path / "ours", algorithm, *words)
    monkeypatch.setenv("SCANRL_CPU_TUNING", "1")
    theirs = train(tmp_path / "theirs", algorithm, *words)
    assert_close(arrays(ours, "agent"), arrays(theirs, "agent"))
    for a, b in zip(timeless(ours), timeless(theirs), strict=True):
        assert_close(*({k: x and x / 100 for k, x in row.items()} for row in (a, b)))


@pytest.mark.slow
def test_a_run_moves_between_a_cpu_and_an_accelerator(tmp_path, monkeypatch):
    words = [*own("Clock"), "policy.optim_cfg.anneal_lr=false"]
    for tuning, epochs in (("1", 4), ("0", 8), ("1", 12)):
        monkeypatch.setenv("SCANRL_CPU_TUNING", tuning)
        run = train(tmp_path / "run", "ppo", *words, f"train.max_epochs={epochs}", resume=True)
    assert [row["episode_return"] for row in rows(run)] == [5] * 12
