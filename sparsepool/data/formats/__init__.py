"""One module a file format. Each reads a file into named columns, which `columns` makes a cloud of."""

__all__: list[str] = []
