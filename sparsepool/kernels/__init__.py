"""The only importer of the extension. Each operator's file picks CUDA, the CPU or its portable twin.

Nothing here is public, and nothing here checks its arguments.
"""
