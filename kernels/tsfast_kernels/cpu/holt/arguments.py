"""The arguments of all of Holt's CPU kernels. `tsfast_kernels.smoothing` gives their layout."""

from ..runtime import Address, Struct, View


class Args(Struct):
    results = ("level", "slope", "dx")
    x: Address
    alpha: Address
    beta: Address
    first_level: Address
    first_slope: Address
    level: Address
    slope: Address
    level_grad: Address
    slope_grad: Address
    dx: Address
    dalpha: Address
    dbeta: Address
    dlevel: Address
    dslope: Address
    memory: View
    rows: int
    steps: int
    columns: int
    group_rows: int  # that are scanned side by side
    span: int  # columns of a group, in whole vectors
    fixed_alpha: float
    fixed_beta: float
    damping: float
