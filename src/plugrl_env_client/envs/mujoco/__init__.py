"""The MuJoCo family."""
