"""The links between two lists of sites under one geometry, in each form that a kernel reads."""

from sparsepool.kernels import rules
from sparsepool.kernels.cache import Cache
from sparsepool.kernels.tables import Geometry, Pairs, Sorted, Table
from sparsepool.rules.geometry import is_centred
from sparsepool.rules.site_list import SiteList


class Links:
    """Builds each form when it is first asked for, and keeps it.

    A convolution computes the coarse sites from the fine. `transposed` is the other way, which its input
    gradient and its inverse take. In a submanifold layer both are the same list.
    """

    __slots__ = ("_cache", "_identity", "coarse", "fine", "geometry", "symmetric")

    def __init__(self, fine: SiteList, coarse: SiteList, geometry: Geometry) -> None:
        self.fine, self.coarse, self.geometry = fine, coarse, geometry
        # If so, the transposed table is the plain one with its offsets reversed, and need not be built.
        self.symmetric = fine is coarse and is_centred(geometry)
        keeps_rows = self.symmetric and geometry.offsets == 1
        self._identity = Table(None, None, None, fine.rows, fine.rows, 1) if keeps_rows else None
        self._cache = Cache(fine.coords)

    def _ends(self, transposed: bool) -> tuple[Sorted, Sorted, Geometry, bool]:
        outputs, inputs = (self.fine, self.coarse) if transposed else (self.coarse, self.fine)
        return outputs.sorted(), inputs.sorted(), self.geometry, transposed

    def size(self, transposed: bool = False) -> int:
        """The number of entries in a table."""
        return (self.fine if transposed else self.coarse).rows * self.geometry.offsets

    def table(self, transposed: bool = False) -> Table:
        """Slots in the sorted order of their sites."""
        return self._identity or self._cache.get(("table", transposed), self.fresh_table, transposed)

    def fresh_table(self, transposed: bool = False) -> Table:
        """As `table`, but not kept."""
        return self.fine.builder.table(*self._ends(transposed))

    def tiles(self, transposed: bool = False) -> Table:
        """CUDA only. Slots grouped by the offsets that they use."""
        return self._identity or self._cache.get(transposed, self._cut_tiles, transposed)

    def _cut_tiles(self, transposed: bool) -> Table:
        return rules.tiles(*self._ends(transposed))

    def pairs(self, transposed: bool = False) -> Pairs:
        """Kernels only. Both lists must have rows."""
        if self._identity:
            return Pairs(None, None, None, self.fine.rows, 1)
        pairs = self._cache.get("pairs", self._list_pairs)
        return pairs.reversed() if transposed else pairs

    def _list_pairs(self) -> Pairs:
        return rules.pairs(self.coarse.sorted(), self.fine.sorted(), self.geometry, self.symmetric)
