"""Train, evaluate and predict. The `sparsepool` command is the interface; nothing here is public."""

__all__: list[str] = []
