from tests.inputs.conftest import log_of, saved  # noqa: F401
