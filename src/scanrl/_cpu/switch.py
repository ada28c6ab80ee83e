"""Whether CPU tuning applies. `SCANRL_CPU_TUNING=0` turns all of it off."""

import os

import jax


def is_allowed() -> bool:
    """Whether the user has left it on. This does not start JAX."""
    return os.environ.get("SCANRL_CPU_TUNING", "").lower() not in ("0", "false", "off", "no")


def is_on(platform: str | None = None) -> bool:
    """For `platform`; or else for the mesh that is being traced for, or JAX's default backend."""
    if platform is None:
        device = jax.sharding.get_abstract_mesh().abstract_device
        platform = device.platform if device else jax.default_backend()
    return platform == "cpu" and is_allowed()
