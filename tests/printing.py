"""What `scanrl train --print-config` says, as text or with dots."""

from types import SimpleNamespace

from runs import printed_config, scanrl_command


def text(config, overrides=()):
    chosen = ["--config", config] if config else []
    result = scanrl_command("train", "--print-config", *chosen, *overrides)
    assert result.returncode == 0, result.stderr
    return result.stdout


def keys(config, overrides=()):
    return _dotted(printed_config(config, *overrides))


def _dotted(data):
    if isinstance(data, dict):
        return SimpleNamespace(**{name: _dotted(item) for name, item in data.items()})
    return [_dotted(item) for item in data] if isinstance(data, list) else data
