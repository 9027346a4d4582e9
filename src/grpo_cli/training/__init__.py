"""Learns from a batch. Read `loop`, `trainer`, `credit` and `actor`, and then `critic`."""
