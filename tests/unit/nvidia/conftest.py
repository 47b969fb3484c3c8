from tests.unit.config.conftest import read  # noqa: F401
