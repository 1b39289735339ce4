"""The function behind each layer."""

__all__: list[str] = []
