"""Divides a pool's limits among its node groups."""


def spread(total: int, parts: int) -> list[int]:
    """Split `total` evenly into `parts` shares, larger ones first.

    No share shrinks as `total` grows.
    """
    return [total // parts + (index < total % parts) for index in range(parts)]
