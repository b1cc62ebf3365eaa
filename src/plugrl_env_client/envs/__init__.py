"""Env plugins. Importing this package registers all of them with Gymnasium."""

from plugrl_env_client.utils.discovery import load_plugins

load_plugins(__name__, __path__)
