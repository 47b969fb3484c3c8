"""Divides a pool's limits among its groups."""


def spread(total: int, parts: int) -> list[int]:
    """As evenly as can be, with the larger shares first. No share shrinks as `total` grows."""
    return [total // parts + (index < total % parts) for index in range(parts)]
