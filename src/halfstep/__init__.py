"""Train language models from one pip install, on a GPU or a CPU."""
