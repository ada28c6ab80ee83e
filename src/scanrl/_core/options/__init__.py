"""How a group of options is declared, and how plain data becomes one."""

from scanrl._core.options.base import BaseConfig
from scanrl._core.options.rules import Rule, alternatives, hints_of, is_tunable, option, rule_of

__all__ = ["BaseConfig", "Rule", "alternatives", "hints_of", "is_tunable", "option", "rule_of"]
