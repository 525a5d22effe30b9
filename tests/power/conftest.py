from tests.power.scripted_nvml import driver  # noqa: F401
