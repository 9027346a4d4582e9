"""Typer commands: parse, compose, call one function, print. Help imports no torch."""
