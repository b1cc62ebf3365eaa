"""Workers on the nodes of a Ray cluster. Only a run with --ray-address imports Ray."""
