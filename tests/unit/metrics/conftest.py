from tests.unit.rigs import build  # noqa: F401
