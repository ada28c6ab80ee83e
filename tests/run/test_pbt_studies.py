"""What a study needs of PBT: other scores, several populations, and returns that compare."""

import json
import shutil

import numpy as np
import pytest
from algo_tasks import mine
from pbt_runs import evolve
from runs import arrays, edited, own, rows, same, scanrl_command, summary, timeless
from written_runs import legend, plotted, reported

import scanrl

GROUPS = ["pop_size=8", "frequencies=[1,2]", "score_by=episode_return", *own("Thirds")]
GROUPS += ["target_workflow.train.save_interval=6", "cluster.num_devices=1"]


def table(run, column):
    """[rounds, members]."""
    values = np.array([row.get(column) for row in rows(run)], float)
    return values.reshape(-1, len(summary(run)["members"]))


@pytest.fixture(scope="module")
def two(log_dir):
    return evolve(log_dir / "two populations", "ppo", *GROUPS, "num_seeds=2", "seed=3")


def test_a_round_is_ranked_by_the_metric_that_is_named(two):
    scores, copies = table(two, "episode_return"), rows(two, "lineage.jsonl")
    assert len(copies) >= 8
    assert all(np.diff(scores[x["iteration"] - 1, [x["member"], x["parent"]]]) >= 0 for x in copies)
    assert scores[-1, summary(two)["best"]] == scores[-1].max()
    evaluated = np.isfinite(table(two, "eval_return")).any(axis=1)
    assert evaluated.tolist() == [False, False, False, True]


def test_populations_and_slow_groups_keep_to_themselves(two):
    copies = rows(two, "lineage.jsonl")
    assert all(x["member"] // 8 == x["parent"] // 8 for x in copies)
    assert {x["iteration"] for x in copies if x["member"] % 8 >= 4} == {2, 4}
    weights = arrays(two, "agent.params").values()
    for copy in (x for x in copies if x["iteration"] == 4):
        if not any(x["iteration"] == 4 and x["member"] == copy["parent"] for x in copies):
            assert all(same(x[copy["member"]], x[copy["parent"]]) for x in weights)


def test_each_population_has_a_winner_which_is_one_seed_of_a_report(two):
    found, scores = summary(two), table(two, "episode_return")[-1]
    for number, population in enumerate(found["populations"]):
        best = population["best"]
        assert best // 8 == number and scores[best] == scores.reshape(2, 8)[number].max()
        assert population["best_eval_return"] == found["members"][best]["eval_return"]
    (row,) = reported(two)["tasks"]
    assert (row["seeds"], row["steps"]) == (2, 8 * found["steps"])
    assert row["mean"]["value"] == pytest.approx(
        np.mean([x["best_eval_return"] for x in found["populations"]])
    )
    assert legend(plotted(two)) == ["ppo PBT (2 seeds)"]
    assert len(scanrl.load_metrics(two)) == 4 * 16


def test_several_populations_resume_exactly(two, tmp_path):
    run = shutil.copytree(two, tmp_path / "run")
    shutil.rmtree(run / "checkpoints" / "12")
    (run / "summary.json").write_text(json.dumps(summary(two) | {"status": "running"}))
    evolve(run, "ppo", *GROUPS, "num_seeds=2", "seed=3", resume=True)
    assert timeless(run) == timeless(two) and same(arrays(run), arrays(two))
    assert all(summary(run)[key] == summary(two)[key] for key in ("members", "populations"))


@pytest.mark.slow
def test_a_population_is_the_single_run_of_its_seed(tmp_path):
    words = [*own("Thirds"), "pop_size=3"]
    both = evolve(tmp_path / "both", "ppo", *words, "num_seeds=2", "cluster.num_devices=4")
    alone = evolve(tmp_path / "alone", "ppo", *words, "seed=3")
    for column in ("hyper/lr", "eval_return"):
        np.testing.assert_allclose(table(both, column)[:, 3:], table(alone, column), rtol=1e-5)
    second = summary(both)["populations"][1]
    assert summary(alone)["populations"] == [second | {"best": second["best"] - 3}]


@pytest.mark.slow
def test_members_end_on_the_same_episodes_and_the_lowest_of_a_metric_can_win(tmp_path):
    """The task pays a number drawn at the start, whatever is done."""
    run = evolve(tmp_path / "run", "td3", *mine("Secret"), "score_by=-critic_loss", "num_seeds=2")
    returns = np.reshape([member["eval_return"] for member in summary(run)["members"]], (2, 4))
    assert (returns == returns[:, :1]).all() and returns[0, 0] != returns[1, 0]
    assert summary(run)["best"] == table(run, "critic_loss")[-1].argmin()
    assert not summary(run)["same_episodes"]


@pytest.mark.slow
def test_one_episode_played_over_and_a_round_with_no_episode_are_pointed_out(tmp_path, capsys):
    words = ["env=gymnax/space_invaders", "env.max_episode_steps=30", "~search_space.entropy_coeff"]
    words += ["score_by=episode_return", "warmup_steps=0", "workflow_steps_per_iter=1"]
    run = evolve(tmp_path / "run", "pqn", *words, "num_iters=2")
    said = capsys.readouterr().err
    assert "4 member(s) had no episode_return" in said
    assert rows(run, "lineage.jsonl") == []
    assert {member["status"] for member in summary(run)["members"]} == {"finished"}
    assert "every episode of the winner was the same" in said
    greedy, sampled = (scanrl_command("eval", run, "--json", *x) for x in ([], ["--sample"]))
    assert "was the same" in greedy.stderr and "--sample" in greedy.stderr
    assert json.loads(greedy.stdout)["same_episodes"] and "the same" not in sampled.stderr


@pytest.mark.parametrize(
    ("name", "why"),
    [("episode_retrun", "Did you mean 'episode_return'"), ("eval_return/heavy", "held-out")],
)
def test_a_score_that_cannot_rank_is_refused_before_anything_is_written(name, why, tmp_path):
    held_out = "eval_env=[{name: heavy, init_params: {gravity: 20}}]"
    with pytest.raises(scanrl.InputError, match=f"score_by.*{why}"):
        evolve(tmp_path / "run", "ppo", f"score_by={name}", held_out)
    assert not any(tmp_path.iterdir())


def test_a_workflow_that_branches_on_the_shared_state_is_refused(tmp_path):
    line = "    state = population.copy(state, parent, buffers=pbt.copy_buffer)\n"
    branch = "    state = jax.tree.map(lambda x: jnp.where(scores[0] > 9, x, x), state)\n"
    file = edited(tmp_path, "pbt", (line, line + branch))
    with pytest.raises(scanrl.InputError, match=r"num_seeds.*Population's methods"):
        evolve(tmp_path / "run", "ppo", "num_seeds=2", algorithm=file)


@pytest.mark.slow
def test_a_study_gains_populations_on_both_sides_of_those_it_has(tmp_path):
    words = [*own("Thirds"), "sweep.bottom_ratio=[0.25]", "pop_size=2", "num_iters=1"]
    evolve(tmp_path / "study", "ppo", *words, "seed=2")
    study = evolve(tmp_path / "study", "ppo", *words, "num_seeds=3", resume=True)
    listed = json.loads((study / "study.json").read_text())["runs"]
    assert sorted(run["seeds"] for run in listed) == [[0], [2], [4]]
    assert [row["seeds"] for row in reported(study)["tasks"]] == [3]
