"""Commands that join the env client and the policy server."""
