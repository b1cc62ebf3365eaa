"""Range checks on settings, worded in terms of their flags."""

from collections.abc import Callable

from plugrl_protocol.errors import PlugRLError


def require_at_least(low: float, config: object, *fields: str, prefix: str = "") -> None:
    _require(lambda value: value >= low, f"at least {low}", config, fields, prefix)


def require_positive(config: object, *fields: str, prefix: str = "") -> None:
    _require(lambda value: value > 0, "above 0", config, fields, prefix)


def require_fraction(config: object, *fields: str, prefix: str = "") -> None:
    require_between(0, 1, config, *fields, prefix=prefix)


def require_between(
    low: float, high: float, config: object, *fields: str, prefix: str = ""
) -> None:
    _require(lambda value: low <= value <= high, f"from {low} to {high}", config, fields, prefix)


def _require(
    holds: Callable[[float], bool], rule: str, config: object, fields: tuple[str, ...], prefix: str
) -> None:
    for field in fields:
        value = getattr(config, field)
        if value is not None and not holds(value):
            raise PlugRLError(f"--{prefix}{field.replace('_', '-')} must be {rule}, not {value}")
