"""`grpo doctor`: checks this machine, and with `--full` the CUDA path on it. Nothing is downloaded."""
