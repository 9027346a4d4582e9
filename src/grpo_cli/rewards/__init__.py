"""Built-in and users' rewards, run in worker processes that can be killed."""
