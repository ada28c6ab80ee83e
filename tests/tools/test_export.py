import json

import jax
import numpy as np
import pytest
import runs
from policy_runs import edited_run, inputs, tool, trained

import scanrl

# Reads the cases on its command line, and calls each file twice if it has memory.
READER = """
import json, sys
sys.modules.update(dict.fromkeys(["scanrl", "flax", "optax", "gymnax"]))  # importing now fails
import jax, numpy as np

actions = []
for case in json.load(open(sys.argv[1])):
    policy = jax.export.deserialize(open(case["file"], "rb").read())
    assert policy.platforms == ("cpu", "cuda", "tpu")
    given = [jax.tree.map(np.array, x, is_leaf=lambda x: type(x) is list) for x in case["given"]]
    if case["recurrent"]:
        memory = np.zeros((case["count"], *policy.in_avals[-1].shape[1:]), np.float32)
        action, memory = policy.call(*given, policy.call(*given, memory)[1])
    else:
        action = policy.call(*given)
    actions.append(action.tolist())
print(json.dumps(actions))
"""


def test_files_act_like_the_policy_with_only_jax(log_dir, tmp_path):
    names = ["knapsack_ppo", "knapsack_dqn", "knapsack_rnn", "dial_sac", "dial_rnn"]
    folders = {name: trained(log_dir, name) for name in names}
    folders["dial_rnn_ones"] = edited_run(  # the file's first memory is zeros all the same
        folders["dial_rnn"], tmp_path / "ones", "initial_memory", "did + 1"
    )
    cases, expected = [], []
    for name, run in folders.items():
        tool("export", run, "--out", tmp_path / f"{name}.jax")
        policy, given = scanrl.load_policy(run), inputs(name, 7)
        action = policy.step(*given, memory=policy.step(*given)[1])[0]
        for count in (7, 1) if name == "dial_rnn" else (7,):
            lists = jax.tree.map(lambda x, count=count: x[:count].tolist(), given)
            case = {"given": lists, "count": count, "recurrent": "rnn" in name}
            cases.append(case | {"file": str(tmp_path / f"{name}.jax")})
            expected.append(action[:count])
    (tmp_path / "cases.json").write_text(json.dumps(cases))
    done = runs.finish(runs.start("-c", READER, tmp_path / "cases.json"))
    assert done.returncode == 0, done.stderr
    for action, wanted in zip(json.loads(done.stdout), expected, strict=True):
        np.testing.assert_allclose(action, wanted, rtol=1e-5)


def test_an_act_that_needs_the_batch_size_is_explained(log_dir, tmp_path):
    sliced = "did[0][: len(did[0])], did[1]"
    run = edited_run(trained(log_dir, "knapsack_dqn"), tmp_path / "run", "act", sliced)
    with pytest.raises(scanrl.ScanrlError, match=r"act\(\) cannot be exported. Line \d+"):
        tool("export", run, "--out", tmp_path / "policy.jax")
    assert not (tmp_path / "policy.jax").exists()


def test_a_place_that_cannot_be_written_is_named(log_dir, tmp_path):
    with pytest.raises(scanrl.InputError, match="Cannot write"):
        tool("export", trained(log_dir, "knapsack_dqn"), "--out", tmp_path)


def test_the_extension_of_another_format_gets_a_warning(log_dir, tmp_path, capsys):
    for name in ("policy.pt", "policy.bin"):
        tool("export", trained(log_dir, "knapsack_dqn"), "--out", tmp_path / name)
        assert ("end the name in .onnx" in capsys.readouterr().err) == (name == "policy.pt")
        assert jax.export.deserialize((tmp_path / name).read_bytes()).in_avals
