"""Composes the settings that the other folders declare, with Hydra, and validates them, with pydantic."""
