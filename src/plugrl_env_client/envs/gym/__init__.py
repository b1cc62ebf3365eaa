"""The family that runs any Gymnasium env."""
