"""The `code` reward: a response's program is run against its problem's tests."""
