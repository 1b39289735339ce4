"""What Inductor, which sees a whole program, is taught to do that a plain call cannot."""

from sparsepool.kernels.rewrites import concatenation, early_tables, late_check

__all__ = ["concatenation", "early_tables", "late_check"]
