"""The vLLM plugin."""


def register() -> None:
    pass
