"""Randomness is derived from where it is used, so that resuming and the number of ranks change no draw."""

import hashlib


def derive_seed(*parts: object) -> int:
    """62 bits: engines add the sample's index to a seed, and the sum must fit a signed 64-bit integer."""
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 2
