"""Reads files and hub data sets into problems."""
