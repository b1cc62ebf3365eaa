"""What a check reports."""

import os
from dataclasses import dataclass, field
from typing import Any, Literal

from plugrl_protocol.messages import API_KEY_VARIABLE

_LONGEST = 600


@dataclass
class Finding:
    name: str
    status: Literal["ok", "missing", "warning", "fault"]
    """Only a fault fails the command. Whatever is missing is optional."""
    detail: str
    facts: dict[str, Any] = field(default_factory=dict)
    """The same for programs."""


def without_key(text: str) -> str:
    key = os.environ.get(API_KEY_VARIABLE, "").strip()
    return text.replace(key, "***") if key else text


def quoted(said: object) -> str:
    """Another program's words, made fit for one row of a terminal."""
    text = "".join(c if c.isprintable() else " " for c in without_key(str(said)))
    text = " ".join(text.split())
    return text if len(text) <= _LONGEST else f"{text[:_LONGEST]}..."
