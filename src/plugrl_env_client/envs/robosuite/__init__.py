"""The families that run on robosuite: robomimic and LIBERO."""
