"""What grpo needs of the operating system: ranks, signals, files, threads and users' code."""
