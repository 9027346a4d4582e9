"""The built-in rewards. Each gives a verdict on one response, in a worker process."""
