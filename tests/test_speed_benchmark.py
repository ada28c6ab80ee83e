"""The workloads, waits and bookkeeping of `benchmarks.speed`. No test depends on a time."""

import json
import sys

import pytest
import yaml

from benchmarks import arithmetic, measure, sides, speed, speed_report, timing, waits
from benchmarks.workloads import workloads
from scanrl._config.load import load
from scanrl._tasks.project.loading import shipped_algorithms
from scanrl._tools.cli import COMMANDS

WORKLOADS = workloads(on_accelerator=True)


def resolved(name, folder):
    config = WORKLOADS[name]["scanrl"]
    if "random_play" in WORKLOADS[name]:
        config = config | {"train": config["train"] | {"dataset": str(folder / "play.npz")}}
        (folder / "play.npz").touch()
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    return load(folder / "config.yaml")


def test_every_algorithm_has_two_workloads_on_a_cpu(tmp_path):
    found = [resolved(name, tmp_path) for name in workloads(on_accelerator=False)]
    files = [(x.workflow or x.algorithm).__file__ for x in found]
    for algorithm in shipped_algorithms():
        assert sum(file.endswith(f"/{algorithm}.py") for file in files) >= 2, algorithm


@pytest.mark.parametrize("name", [name for name in WORKLOADS if not name.startswith("pbt")])
def test_each_peer_has_our_batches_and_updates(name, tmp_path):
    settings, workload = resolved(name, tmp_path).settings, WORKLOADS[name]
    envs, train, policy = settings.env[0].num_envs, settings.train, settings.policy
    rollout = envs * train.max_rollout_steps
    listed = workload.get("peers", []) + workload.get("other_peers", [])
    for peer in {side.partition("/")[0] for side in listed} - {"jaxmarl"}:
        theirs = workload[peer] | workload[peer]["config"]

        def given(*keys, default=None, theirs=theirs):
            return next((theirs[key] for key in keys if key in theirs), default)

        assert given("num_envs", "n_envs", default=1) == envs, peer
        if hasattr(policy, "update_epochs"):
            length = given("num_steps", "n_steps", "unroll_length")
            if peer == "brax":  # whose batches count sequences
                assert theirs["batch_size"] * length == train.batch_size
                assert theirs["num_minibatches"] * train.batch_size == rollout
            else:
                assert length * envs == rollout, peer
                size = given("batch_size") or rollout // theirs["num_minibatches"]
                assert size == train.batch_size, peer
            passes = given("num_epochs", "n_epochs", "num_updates_per_batch")
            assert passes == policy.update_epochs, peer
        else:
            assert theirs["batch_size"] == train.batch_size, peer
            if hasattr(policy, "updates_per_epoch"):
                each_step = given("gradient_steps", default=1) / given("train_freq", default=1)
                assert each_step * train.max_rollout_steps == policy.updates_per_epoch, peer
                assert given("learning_starts", "fill_buffer") == policy.learning_starts, peer


def test_every_command_has_a_wait():
    timed = {wait.words.split()[0] for wait in waits.WAITS.values() if not wait.is_call}
    assert timed == set(COMMANDS)


def test_a_rate_leaves_out_the_first_quarter():
    marks = [(10, 7.0), (20, 9.0), (40, 10.0), (60, 11.0), (80, 13.0)]
    assert timing.with_compile_time(marks, began=0.0) == {
        "parts": [(20, 1.0), (20, 1.0), (20, 2.0)],
        "compile_s": pytest.approx(13 - 80 / 15),
    }
    with pytest.raises(ValueError, match="too short"):
        timing.steady_parts([(10, 1.0), (80, 2.0)])


@pytest.mark.parametrize(
    ("algorithm", "policy", "flops"),
    [
        # Each network has 3·5 + 5·1 = 20 weights: 40 FLOPs forwards, and 90 for a gradient.
        ("pqn", {"update_epochs": 2}, 40 + 2 * 90),
        ("ppo", {"update_epochs": 2}, 2 * (40 + 2 * 90)),
        ("dqn", {"updates_per_epoch": 2, "double_q": False}, 40 + 4 * (40 + 90)),
        # A critic has 25 weights: 50 forwards, and 110 for a gradient.
        ("td3", {"updates_per_epoch": 2, "policy_delay": 2}, 40 + 4 * (40 + 320 + 190 / 2)),
    ],
)
def test_the_arithmetic_of_a_step(algorithm, policy, flops):
    config = {
        "env": {"num_envs": 2},
        "policy": policy | {"model_cfg": {"hidden_sizes": [5], "encoder": "mlp"}},
        "train": {"batch_size": 8, "max_rollout_steps": 2},
    }
    spaces = {"observation": {"shape": [3]}, "num_actions": 1, "num_agents": 0}
    assert arithmetic.flop_per_step(algorithm, config, spaces) == flops


def test_the_lead_is_over_the_fastest_peer(tmp_path, capsys):
    def side(*seconds):
        others = {"compile_s": 1, "cached": True, "peak_mib": 3, "return": 4, "mflop_per_step": 10}
        return [others | {"parts": [(1000, each) for each in seconds]}]

    runs = {"scanrl": side(1, 3), "make_train": side(6), "ajax": side(9), "rejax, fast": side(3)}
    entry = {"title": "PPO", "runs": runs, "limit_gflops": [20]}
    alone = entry | {"runs": {"scanrl": side(1)}}
    speed_report.write({"pqn": entry, "flashsac": alone}, tmp_path / "speed.json")
    everything, leads, headlines = capsys.readouterr().out.strip().split("\n\n")
    assert "| scanrl | 500 (333–1,000) |  | 25% | 1.0, cached |" in everything
    assert "| `pqn` | PPO | Rejax | 1.50× | 25% |" in leads
    assert "| `flashsac` | PPO | None |  | 50% |" in leads
    assert headlines.splitlines()[2:] == [
        "| `pqn` | PPO, through `make_train` | Rejax | 0.50× | 8% |"
    ]


def test_a_benchmark_goes_on_past_a_failure_and_resumes(tmp_path):
    def fail():
        measure.run_process([sys.executable, "-c", "raise SystemExit(1)"])

    path = tmp_path / "results.json"
    jobs = {"first": fail, "second": lambda: {"turn": 1}}
    assert measure.measure_each(jobs, measure.Results(path), resume=False) == ["first"]
    jobs = dict.fromkeys(jobs, lambda: {"turn": 2})
    assert measure.measure_each(jobs, measure.Results(path), resume=True) == []
    saved = json.loads(path.read_text())
    assert (saved["first"]["turn"], saved["second"]["turn"]) == (2, 1)


@pytest.mark.slow
def test_a_workload_is_measured_from_a_real_run(tmp_path):
    ours = WORKLOADS["ppo-1"]["scanrl"]
    ours = ours | {"num_seeds": 2, "train": ours["train"] | {"total_timesteps": 9 * 512}}
    entry = speed.measure("brief", {"title": "PPO", "scanrl": ours}, 1, tmp_path, None)
    (run,) = entry["runs"][sides.OURS]
    assert [steps for steps, _ in run["parts"]] == [2 * 2 * 512] * 3
    assert (run["steps"], run["mflop_per_step"], run["cached"]) == (9 * 512, 0.2272, False)
