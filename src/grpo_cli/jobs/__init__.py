"""One function per command, which puts the other packages together."""
