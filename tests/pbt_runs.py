"""Tiny PBT runs."""

from runs import QUIET, TINY

import scanrl

CONFIGS = {"ppo": "pbt/ppo_cartpole", "dqn": "pbt/dqn_cartpole", "sac": "pbt/sac_pendulum"}
CONFIGS |= {"pqn": CONFIGS["ppo"], "td3": CONFIGS["sac"]}
_ROUNDS = ["pop_size=4", "num_iters=4", "workflow_steps_per_iter=3", "warmup_steps=2"]


def small(algorithm):
    kept = [x for x in TINY[algorithm][1] if "max_epochs" not in x and "eval_int" not in x]
    mounted = [word if word.startswith("env.") else f"target_workflow.{word}" for word in kept]
    return [*mounted, "target_workflow.policy.optim_cfg.anneal_lr=false", *_ROUNDS]


def evolve(folder, algorithm, /, *overrides, **options):
    words = [*small(algorithm), *QUIET, f"log.log_dir={folder.parent}", f"log.name={folder.name}"]
    return scanrl.train(CONFIGS[algorithm], [*words, *overrides], **options)
