"""What someone who runs a policy on a robot must know of the MuJoCo model that it trained on."""

from typing import Any

import numpy as np

_JOINTS = (0, 1)  # the kinds of transmission that drive a joint


def description(model: Any, period: float, numbers: Any = None) -> dict[str, Any]:
    """`model` is an MjModel. `numbers` is an MJX model whose values take the place of its own."""

    def at(field: str, index: int) -> Any:
        values = getattr(numbers, field, None)
        values = getattr(model, field) if values is None else values
        # Through text, so that float32's 0.4 does not become 0.4000000059604645.
        return (np.asarray(values)[index] + 0.0).astype(str).astype(float).tolist()

    def actuator(index: int) -> dict[str, Any]:
        has_joint = model.actuator_trntype[index] in _JOINTS
        joint = model.joint(model.actuator_trnid[index, 0]) if has_joint else None
        _, position, velocity, *_ = at("actuator_biasprm", index)
        return {
            "name": model.actuator(index).name,
            "joint": joint and joint.name,
            "gear": at("actuator_gear", index)[0],
            "gain": at("actuator_gainprm", index)[0],
            "kp": 0.0 - position,
            "kd": 0.0 - velocity,
            "joint_damping": joint and at("dof_damping", joint.dofadr[0]),
            **{
                f"{kind}_range": at(f"actuator_{kind}range", index)
                if getattr(model, f"actuator_{kind}limited")[index]
                else None
                for kind in ("ctrl", "force")
            },
        }

    return {"control_period": float(period), "actuators": [actuator(i) for i in range(model.nu)]}
