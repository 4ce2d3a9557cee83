"""A triangular solve in any mode, seen as forward substitution."""

from fusel.hlo.ops.lapack import LapackCall
from fusel.loops.linalg.rows import Index


class Triangle:
    def __init__(self, call: LapackCall) -> None:
        m, n, modes = call.sizes["m"], call.sizes["n"], call.modes
        self.is_left = modes["side"] == "L"  # Then the systems are columns, and else rows.
        self.order, self.systems = (m, n) if self.is_left else (n, m)
        self.is_transposed = (modes["trans_x"] == "N") != self.is_left
        self.is_forward = (modes["uplo"] == "L") != self.is_transposed
        self.has_unit_diagonal = modes["diag"] == "U"

    def place(self, i: Index) -> Index:
        """Of the unknown that is found i-th."""
        return i if self.is_forward else self.order - 1 - i

    def offset(self, i: Index, j: Index) -> Index:
        """In the matrix, of what multiplies unknown j in equation i."""
        row, column = (j, i) if self.is_transposed else (i, j)
        return self.place(row) * self.order + self.place(column)
