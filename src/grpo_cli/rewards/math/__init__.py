"""Finds a response's final answer, and compares it with the right one."""
