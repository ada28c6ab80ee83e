"""Two real processes on loopback."""

import signal
import socket
import time

import pytest
from runs import arrays, assert_close, command, finish, rows, start, summary, train

import scanrl

SPLIT = ["cluster.train_worker_num=2", "policy.optim_cfg.anneal_lr=false"]


def cluster(*ids):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"cluster.coordinator_address=127.0.0.1:{probe.getsockname()[1]}"
    shared = [address, "cluster.num_processes=2", "cluster.num_devices=1"]
    return [[*shared, f"cluster.process_id={number}"] for number in ids]


def both(run, *words):
    return [start("-m", "scanrl", *command(run, "ppo", *words, *own)) for own in cluster(0, 1)]


def test_a_member_split_over_two_processes_matches_one_process(tmp_path):
    leader, other = map(finish, both(tmp_path / "two", *SPLIT))
    assert (leader.returncode, other.returncode) == (0, 0), leader.stderr + other.stderr
    assert "finished" in leader.stdout and "finished" not in other.stdout
    one, two = train(tmp_path / "one", "ppo", *SPLIT), tmp_path / "two"
    assert len(rows(two)) == len(rows(one))
    assert_close(arrays(two), arrays(one))
    refused = [finish(process) for process in both(two, *SPLIT)]
    assert [result.returncode for result in refused] == [2, 2]


def test_an_interrupt_on_one_process_stops_both_and_the_run_resumes(tmp_path):
    run, words = tmp_path / "run", ["num_seeds=2", "train.eval_interval=300"]
    processes = both(run, *words, "train.max_epochs=3000")
    try:
        while not (run / "metrics.jsonl").exists() or not (run / "metrics.jsonl").stat().st_size:
            assert all(process.poll() is None for process in processes)
            time.sleep(0.05)
        processes[1].send_signal(signal.SIGTERM)
    finally:
        results = [finish(process, 60) for process in processes]
    assert [result.returncode for result in results] == [143, 143]
    assert summary(run)["status"] == "interrupted" and summary(run)["mesh"]["member"] == 2
    resumed = [finish(p) for p in both(run, *words, "train.max_epochs=3000", "--resume")]
    assert [result.returncode for result in resumed] == [0, 0], resumed[0].stderr
    assert [row["epoch"] for row in rows(run)[::2]] == list(range(60, 3001, 60))


def test_a_missing_process_is_an_error_not_a_hang(tmp_path):
    words = command(tmp_path / "run", "ppo", "cluster.timeout_s=5", *cluster(0)[0])
    result = finish(start("-m", "scanrl", *words), 90)
    assert result.returncode == 1 and "within 5 s" in result.stderr
    assert not any(tmp_path.iterdir())


def test_a_process_that_has_started_alone_does_not_train_as_if_it_had_joined(tmp_path):
    with pytest.raises(scanrl.InputError, match="already started"):
        train(tmp_path / "run", "ppo", *cluster(0)[0])


def test_the_deterministic_switch_reaches_xla():
    script = (
        "import os; from scanrl._config.resolve import load; from scanrl._run import devices;"
        "devices.start(load('ppo/cartpole', ['cluster.deterministic=true']).settings, 1);"
        "print(os.environ['XLA_FLAGS'])"
    )
    assert "--xla_gpu_deterministic_ops" in finish(start("-c", script)).stdout
