"""Runs Python that a model wrote, apart from the machine's files and network, and within limits."""
