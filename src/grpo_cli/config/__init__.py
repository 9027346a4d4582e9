"""The typed schema, composition from presets, files and arguments, and validation."""
