from tests.inputs.conftest import saved, trace_of  # noqa: F401
