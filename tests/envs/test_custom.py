"""`scanrl.Task`, and actions with several parts."""

import pytest
import runs
from playing import FILE, build, play

import scanrl


@pytest.mark.parametrize(
    ("name", "length"), [("Meter", 5), ("Bare", 5), ("Cutting", 2), ("CuttingWithInfo", 2)]
)
def test_truncated_and_info_may_each_be_left_out(name, length):
    steps, _, metrics = play(build(name, init_params={"pay": 2}), length)
    assert steps.truncated[-1].all() and not steps.terminated.any()
    assert steps.next_obs[-1, 0].tolist() == [length, 2]
    assert metrics["episode_return"] == 2 * length


def test_the_manual_shows_the_example_whole():
    source = (runs.ROOT / "examples" / "lander.py").read_text().split("\n", 2)[2]
    assert source in (runs.ROOT / "docs" / "environments.md").read_text()


def test_several_choices_reach_the_task_in_its_own_form():
    env = build("Levers")
    assert (env.discrete, env.choices, env.num_actions) == (True, (3, 2, 2), 7)
    steps = play(env, 2, [2, 1, 1])[0]
    assert steps.next_obs[0, 0].tolist() == [1, 1, 1]
    assert steps.mask[:, 0].tolist() == [[1] * 7, [0, 1, 1, 0, 1, 0, 1]]
    assert play(build("Levers", action_repeat=2), 1, [1, 1, 0])[0].reward[0, 0] == 1


def test_a_gymnax_class_may_have_several_choices_or_several_boxes():
    steps = play(build("GymnaxLevers"), 1, [0, 2])[0]
    assert steps.next_obs[0, 0].tolist() == [0, 2]
    assert steps.mask[0, 0].tolist() == [1, 0, 0, 1, 1]
    assert play(build("GymnaxBoxes"), 1, [-1.0, 0.0])[0].next_obs[0, 0].tolist() == [-2, 15]


def test_check_finds_the_backend_and_plays_each_choice_legally():
    done = runs.scanrl_command("check", f"{FILE}:Levers", "--only", "bounds")
    assert done.returncode == 0, done.stdout + done.stderr
    done = runs.scanrl_command("check", f"{FILE}:Jammed", "--only", "masks")
    assert done.returncode == 1 and "none at step 2" in done.stdout


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("KeyFirst", r"step \(line \d+ .* another order. Define it as step\(self, state, action"),
        ("Keyless", r"Define it as reset\(self, key\)"),
        ("Short", "returns 3 values. Return state, obs, reward and terminated"),
        ("Endless", "no time limit"),
        ("Actionless", "action_space gives None"),
        ("Stepless", "Define step in its class"),
        ("ShortMask", r"its choices have \[3, 2, 2\]"),
        ("Mixed", "partly discrete and partly continuous"),
        ("Params", "not a subclass of scanrl's Task"),
    ],
)
def test_a_class_that_cannot_be_used_is_refused_with_the_fix(name, message):
    with pytest.raises(scanrl.InputError, match=message):
        build(name)
