"""Array type aliases and linear algebra helpers."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Singles = NDArray[np.float32]
Ints = NDArray[np.int64]
Bools = NDArray[np.bool_]


def find_dependent_columns(matrix: Floats, tolerance: float = 1e-8) -> Bools:
    """A mask of the columns that are linear combinations of earlier ones."""
    residual_norms = np.zeros(matrix.shape[1])
    residual_norms[: len(matrix)] = np.abs(np.diag(np.linalg.qr(matrix, mode="r")))
    is_dependent: Bools = residual_norms <= tolerance * np.linalg.norm(matrix, axis=0)
    return is_dependent


def matrix_power(matrices: Floats, exponent: float) -> Floats:
    """A power of symmetric matrices, with eigenvalues clamped to a small positive floor."""
    values, vectors = np.linalg.eigh(matrices)
    floor = 1e-12 * np.abs(values).max(axis=-1, keepdims=True) + 1e-30
    scaled = vectors * np.maximum(values, floor)[..., None, :] ** exponent
    result: Floats = scaled @ vectors.swapaxes(-1, -2)
    return result


def log_sum_exp(values: Floats, axis: int = -1) -> Floats:
    """SciPy's `logsumexp` without its input validation, which is several times slower."""
    maximum = values.max(axis=axis, keepdims=True)
    maximum[~np.isfinite(maximum)] = 0
    shifted = values - maximum
    with np.errstate(divide="ignore"):
        result: Floats = np.log(np.exp(shifted, out=shifted).sum(axis=axis)) + maximum.squeeze(axis)
    return result


def invert_matrices(matrices: Floats) -> Floats:
    return np.asarray(np.linalg.inv(matrices), float)


def compute_orthonormal_basis(matrix: Floats, tolerance: float = 1e-9) -> Floats:
    """An orthonormal basis of the column space, whose rank is invariant to column scaling."""
    norms = np.linalg.norm(matrix, axis=0)
    vectors, values, _ = np.linalg.svd(matrix / np.where(norms, norms, 1), full_matrices=False)
    return vectors[:, values > tolerance]
