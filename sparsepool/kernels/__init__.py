"""The only importer of the extension. Each kernel is a registered operator here, beside its twin in torch.

Nothing here is public. An operator trusts its arguments' shapes, and checks what only their values can tell.
"""

from sparsepool.kernels import rewrites as rewrites  # Only Inductor calls these.
