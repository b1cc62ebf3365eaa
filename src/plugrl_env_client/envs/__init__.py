"""The env families. Importing this package registers them all."""

from plugrl_protocol.common.plugins import load_plugins

BROKEN = load_plugins(__name__, __path__, "env", "plugrl.envs")
"""A warning for each plugin that failed to import."""
