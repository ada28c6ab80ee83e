"""What asynchronous rollouts can and cannot be combined with."""

from scanrl._config.experiment import Experiment


def acting_problems(experiment: Experiment) -> dict[str, str]:
    if experiment.acting.rollout_mode == "async":
        return {"policy.rollout_mode": "async is not available yet."}
    return {}
