import dataclasses
import enum
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import jax
import pytest

from scanrl import BaseConfig, InputError, option


@dataclass
class Optimiser(BaseConfig):
    _mutable_fields: ClassVar = {"steps"}
    lr: float = option(0.1, ge=0)
    steps: int = 3
    name: str = "sgd"


@dataclass
class Adam(Optimiser):
    b1: float = 0.9


class Colour(enum.Enum):
    RED = 1
    BLUE = 2


@dataclass
class Model(BaseConfig):
    optimiser: Optimiser = dataclasses.field(default_factory=lambda: Optimiser(steps=7))
    kernel: tuple[int, int] = (3, 3)
    widths: list[int] = option(list, ge=1)
    colour: Colour = Colour.RED
    file: Path | None = None

    def __post_init__(self):
        if self.kernel[0] != self.kernel[1]:
            raise ValueError("the kernel must be square")


def test_is_a_mapping():
    config = Optimiser()
    assert dict(**config) == {"_target_": "", "lr": 0.1, "steps": 3, "name": "sgd"}
    assert (len(config), config["lr"], config.get("other", 5)) == (4, 0.1, 5)


def test_is_frozen_but_for_mutable_fields():
    config = Optimiser()
    config.steps = 4
    assert config.steps == 4
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.lr = 1.0


def test_only_floats_are_leaves():
    assert jax.tree.leaves(Model(optimiser=Adam())) == [0.1, 0.9]


def test_from_mapping_converts_by_type():
    model = Model.from_mapping(
        {"optimiser": {"lr": "3e-4"}, "widths": (8, 1e2), "colour": "blue", "file": "~/a"}
    )
    assert model == Model(Optimiser(3e-4, 7), (3, 3), [8, 100], Colour.BLUE, Path.home() / "a")


def test_from_mapping_takes_a_config_back():
    model = Model(optimiser=Adam(b1=0.5), colour=Colour.BLUE)
    assert Model.from_mapping(model) == model


@pytest.mark.parametrize("target", ["Adam", f"{__name__}.Adam"])
def test_target_names_the_class(target):
    built = Model.from_mapping({"optimiser": {"_target_": target, "b1": 0.5}}).optimiser
    assert built == Adam(b1=0.5, _target_=target)


@pytest.mark.parametrize(
    ("mapping", "message"),
    [
        ({"_target_": "Adam"}, "not a subclass of Model"),
        ({"_target_": "builtins.dict"}, "not a subclass of Model"),
        ({"_target_": "no_such_module.Model"}, "cannot be imported"),
        ({"optimiser": {"_target_": "Adan"}}, "Did you mean 'Adam'"),
        ({"optimiser": {"lr": True}}, "optimiser.lr: expected number ≥ 0"),
        ({"optimiser": {"lr": float("nan")}}, "finite"),
        ({"widths": [4, 0]}, "widths.1: expected integer ≥ 1"),
        ({"kernel": [1, 2, 3]}, "expected 2 values"),
        ({"kernel": [1, 2]}, "must be square"),
        ({"color": "red"}, "Did you mean 'colour'"),
    ],
)
def test_from_mapping_refuses(mapping, message):
    with pytest.raises(InputError, match=message):
        Model.from_mapping(mapping)
