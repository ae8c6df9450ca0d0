"""Which weights dropout keeps, in torch. templates/cuda/common/dropout.cuh explains the function."""

import torch
from torch import Tensor

_LOW_31, _LOW_32 = 2**31 - 1, 2**32 - 1


def kept(seed: Tensor, rate: float, batch: Tensor | int, head: Tensor | int, row: Tensor, column: Tensor) -> Tensor:
    """True where a weight is kept. The four indices are int64 and broadcast against each other.

    `head` counts query heads. Rows and columns count from the start of their sequence, also in a packed batch.
    """
    stream = batch * 4099 + head
    row_seed = _mix(seed[0])
    column_seed = _mix((seed[1] & _LOW_31) + row_seed)
    row_key, column_key = _mix(row_seed + stream), _mix(column_seed + stream)
    column_word = _product(_word(column_key + 8 + column // 8), _word(column_key + column % 8))
    threshold = int(torch.tensor(rate, dtype=torch.float32).item() * 2**32)
    return _product(_word(row_key + row), column_word) >= threshold


def _mix(x: Tensor) -> Tensor:
    x = x & _LOW_31
    x = (x ^ x >> 16) * 0x21F0AAAD & _LOW_31
    x = (x ^ x >> 15) * 0x735A2D97 & _LOW_31
    return x ^ x >> 15


def _word(x: Tensor) -> Tensor:
    return 2 * _mix(x) + 1


def _product(a: Tensor, b: Tensor) -> Tensor:
    """Modulo 2^32. One factor is made signed, so that int64 does not overflow."""
    return (a - 2**32 * (a >> 31)) * b & _LOW_32
