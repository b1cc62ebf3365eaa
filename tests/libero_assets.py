"""LIBERO's meshes for machines that cannot reach the hub."""

from plugrl_env_client.envs.robosuite.importing import package_folder


def libero_assets():
    """The folder for `--env.assets-dir`, which the `libero-test-assets` group installs."""
    return package_folder("libero_pro_benchmark_assets") / "assets"
