"""The groups at the top of a config."""

AGENT_GROUPS = ("policy", "train", "buffer")
MOUNT = "target_workflow"  # where a PBT config keeps the agent's groups
HELD_OUT = "eval_env"
GROUPS = (*AGENT_GROUPS, MOUNT, "env", "log", "cluster")
