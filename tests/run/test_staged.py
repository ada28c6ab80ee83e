"""An epoch that is cut into stages trains as a whole one does, and an edit compiles one stage."""

import jax
import pytest
from runs import arrays, assert_close, edited, rows, same, slow, timeless, train

from scanrl._runner import programs, reuse, staged

pytestmark = pytest.mark.any_device
FLAT = "policy.optim_cfg.anneal_lr=false"


@pytest.fixture
def cut(monkeypatch):
    """From when it is called, every epoch counts as long. Returns each run's programs, as text."""
    texts, usual = [], jax.stages.Lowered.compile

    def compile(lowered, options):
        text = lowered.as_text()
        name = text.split()[1].removeprefix("@jit_")
        if name == "train":
            texts.append({})
        texts[-1][name] = text
        return usual(lowered, options)

    def begin():
        monkeypatch.setattr(staged, "_LONG", 0)
        monkeypatch.setattr(reuse, "is_wanted", lambda: False)
        monkeypatch.setattr(jax.stages.Lowered, "compile", compile)
        monkeypatch.setattr(
            programs, "ThreadPoolExecutor", lambda _, pool=programs.ThreadPoolExecutor: pool(1)
        )
        return texts

    return begin


CASES = {
    "ppo": ("ppo", "num_seeds=2", "cluster.num_devices=1"),
    "dqn": ("dqn", "num_seeds=2", "cluster.num_devices=1", "buffer.sampler.type=prioritized"),
    "sac": ("sac",),
    "td3": ("td3",),
    "pqn": ("pqn",),
    "ppo_rnn": ("ppo", "policy.type=ppo_rnn"),
    "ppo, with a spare core": ("ppo", "train.max_rollout_steps=64"),
    "ppo, split over devices": ("ppo", "cluster.train_worker_num=auto", "cluster.num_devices=auto"),
}


@pytest.mark.parametrize("case", ["ppo", "dqn", *slow(*list(CASES)[2:])])
def test_stages_learn_and_log_what_the_whole_epoch_does(case, cut, tmp_path):
    words = [*CASES[case], "train.max_epochs=100", "train.lr=3e-5"]  # two epochs in each row
    whole = train(tmp_path / "whole", *words)
    texts = cut()
    apart = train(tmp_path / "apart", *words)
    assert {"collect", "train"} <= texts[0].keys()
    assert_close(arrays(apart), arrays(whole))
    for ours, theirs in zip(timeless(apart), timeless(whole), strict=True):
        ours, theirs = ({k: x for k, x in row.items() if x is not None} for row in (ours, theirs))
        assert ours == pytest.approx(theirs, rel=1e-3, abs=1e-4)


def test_an_edit_compiles_only_the_stage_that_holds_it(cut, tmp_path, monkeypatch):
    monkeypatch.setenv("SCANRL_CPU_TUNING", "0")  # as an accelerator, which has three stages
    edits = {
        "none": [],
        "loss": [("value_loss = 0.5 *", "value_loss = 0.25 *")],
        "metric": [('"entropy": entropy,', '"entropy": entropy, "mean_ratio": ratio.mean(),')],
        "advantage": [("delta = step.reward +", "delta = 2 * step.reward +")],
    }
    texts = cut()
    for name, swaps in edits.items():
        train(tmp_path / name, "ppo", file=edited(tmp_path, "ppo", *swaps))
    changed = [{name for name in now if now[name] != texts[0][name]} for now in texts]
    # A new statistic changes the sums that the loop of updates starts from.
    assert changed == [set(), {"train"}, {"prepare", "train"}, {"prepare"}]
    assert texts[0].keys() == {"init", "collect", "prepare", "train", "evaluate"}


def test_a_run_in_stages_resumes_exactly(cut, tmp_path):
    cut()
    whole = train(tmp_path / "whole", "ppo", FLAT)
    train(tmp_path / "broken", "ppo", FLAT, "train.max_epochs=4")
    resumed = train(tmp_path / "broken", "ppo", FLAT, resume=True)
    assert same(arrays(resumed), arrays(whole)) and timeless(resumed) == timeless(whole)


def test_a_row_whose_evaluation_was_interrupted_is_written_on_resuming(cut, tmp_path, monkeypatch):
    cut()
    whole = train(tmp_path / "whole", "ppo", FLAT)
    with monkeypatch.context() as patch:
        patch.setattr("scanrl._runner.runner.Runner._evaluate", stop_unevaluated)
        with pytest.raises(KeyboardInterrupt):
            train(tmp_path / "broken", "ppo", FLAT)
    assert "eval_return" not in rows(tmp_path / "broken")[-1]
    assert timeless(train(tmp_path / "broken", "ppo", FLAT, resume=True)) == timeless(whole)


def stop_unevaluated(runner, stream, metrics):
    runner._save(unlogged=metrics)
    raise KeyboardInterrupt
