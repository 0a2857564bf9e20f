"""Settings, the run folder and the commands that use them."""
