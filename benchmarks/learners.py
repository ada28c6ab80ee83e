"""IQN beside DQN, a student beside its teacher, and fine-tuning from an actor alone.

python -m benchmarks.learners [minatar] [student] [finetuning]
"""

import json
import runpy
import sys
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks import parts
from benchmarks.measure import HERE, Result, Results, run_process, train, train_in
from benchmarks.parts import SEEDS, interval
from benchmarks.tables import show

_EXAMPLES = HERE.parent / "examples"
_SCORING = (f"num_seeds={SEEDS}", "train.eval_episodes=100", "log.backend=none")
_GAMES = ("breakout", "asterix", "freeway", "space_invaders")
_EPISODES = 200
_NOMINAL = ("env.randomize=null", "env.init_params=null", "env.obs_noise=0", "env.action_delay=0")


def _rows(run: Path) -> list[Result]:
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def _scanrl(*words: Any) -> None:
    run_process([sys.executable, "-m", "scanrl", *words])


def minatar(folder: Path) -> Result:
    def both(game: str) -> Result:
        words = (f"env=gymnax/{game}", *_SCORING, "train.eval_interval=0")
        as_iqn = ("policy.model_cfg.encoder=cnn", "train.lr=1.5e-3") if game == "asterix" else ()
        return {
            "iqn": train(f"iqn/{game}", *words)["returns"],
            "dqn": train(HERE / "dqn_minatar.yaml", *words, *as_iqn)["returns"],
        }

    return {game: both(game) for game in _GAMES}


def student(folder: Path) -> Result:
    """Teacher and student are scored on the same physics, each with its own sensors."""
    in_mujoco = runpy.run_path(str(_EXAMPLES / "pup_mujoco.py"))["returns"]

    def played(run: Path, *words: str) -> list[float]:
        return parts.printed("eval", run, "--episodes", _EPISODES, *words)["returns"]

    def one(seed: int) -> Result:
        teacher, pupil = folder / f"teacher{seed}", folder / f"student{seed}"
        train_in(teacher, _EXAMPLES / "pup_teacher.yaml", f"seed={seed}")
        train_in(pupil, _EXAMPLES / "pup_student.yaml", f"seed={seed}", f"policy.teacher={teacher}")
        _scanrl("export", pupil, "--out", f"{pupil}.onnx")
        return {
            "teacher": played(teacher),
            "student": played(pupil),
            "mjx": played(pupil, *_NOMINAL),
            "mujoco": in_mujoco(f"{pupil}.onnx", _EPISODES),
        }

    return {"seeds": [one(seed) for seed in range(SEEDS)]}


def finetuning(folder: Path) -> Result:
    """The first, the worst and the last of evaluations that are 200 steps apart."""
    data = folder / "play.npz"
    for name in ("sac", "td3", "flashsac"):
        train_in(folder / name, f"{name}/pendulum", "train.eval_interval=0")
    _scanrl("collect", folder / "sac", "--steps", 20_000, "--sample", "--out", data)
    train_in(folder / "offline", "offline/pendulum", f"train.dataset={data}")

    def course(name: str, config: str, source: str, *words: str) -> Result:
        start = f"train.init_from={{run: {json.dumps(str(folder / source))}, only: [actor]}}"
        run, often = folder / "tuned" / name, ("train.eval_interval=25", "train.max_epochs=2500")
        train_in(run, config, start, *words, *_SCORING, *often, "train.total_timesteps=null")
        evaluated = [row for row in _rows(run) if row.get("eval_return") is not None]
        each = [[x["eval_return"] for x in evaluated if x["member"] == i] for i in range(SEEDS)]
        return {
            "source": parts.printed("eval", folder / source)["mean"],
            "worst": [min(returns) for returns in each],
            "last": [returns[-1] for returns in each],
        }

    from_iql, filled = ("sac/pendulum_finetune", "offline"), f"train.dataset={data}"
    cases = {
        "SAC from IQL": (*from_iql, filled),
        "SAC from IQL, `critic_warmup=0`": (*from_iql, filled, "policy.critic_warmup=0"),
        "SAC from IQL, without the data": from_iql,
        "TD3 from TD3": ("td3/pendulum", "td3"),
        "FlashSAC from FlashSAC": ("flashsac/pendulum", "flashsac"),
    }
    return {"cases": {name: course(str(i), *x) for i, (name, x) in enumerate(cases.items())}}


def report(results: Results) -> None:
    if found := results.entries.get("minatar"):
        rows = [
            [
                f"`iqn/{game}`",
                *(interval(found[game][name], 1) for name in ("iqn", "dqn")),
                f"{fmean(found[game]['iqn']) / fmean(found[game]['dqn']):.2f}×",
            ]
            for game in _GAMES
        ]
        show("iqn beside dqn", results.path, ["Config", "IQN", "DQN", "Ratio"], rows)
    if found := results.entries.get("student"):
        rows = [
            [
                str(seed),
                *(interval(one[name], 1) for name in ("teacher", "student")),
                f"{fmean(one['student']) / fmean(one['teacher']):.0%}",
                *(interval(one[name], 1) for name in ("mjx", "mujoco")),
            ]
            for seed, one in enumerate(found["seeds"])
        ]
        header = ["Seed", "Teacher", "Student", "Share", "Nominal, in MJX", "Nominal, in MuJoCo"]
        show("student", results.path, header, rows)
    if found := results.entries.get("finetuning"):
        rows = [
            [name, f"{x['source']:,.0f}", f"{min(x['worst']):,.0f}", interval(x["last"], 0)]
            for name, x in found["cases"].items()
        ]
        show("finetuning", results.path, ["Run", "At the start", "Worst", "At the end"], rows)


def main() -> None:
    known = (minatar, student, finetuning)
    report(parts.measure("learners.json", known, parts.parser_for(__doc__, known).parse_args()))


if __name__ == "__main__":
    main()
