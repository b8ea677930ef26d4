"""Inverses that do not depend on the features' units."""

import numpy as np

from banditstream.arrays import Floats

_JITTER = 1e-15
_SINGULAR = 1e12
_LARGE = 32  # from this size, Cholesky saves more than a call for each matrix costs


def _lower_halves(matrices: Floats) -> Floats:
    """Triangles that give the inverses when added to their transposes."""
    from scipy.linalg.lapack import dpotrf, dpotri

    halves = matrices.copy()
    for matrix in halves.reshape(-1, *halves.shape[-2:]):
        # The transpose is in Fortran's order, so LAPACK works in place.
        if dpotrf(matrix.T, overwrite_a=True)[1] or dpotri(matrix.T, overwrite_c=True)[1]:
            raise np.linalg.LinAlgError
    np.einsum("...ii->...i", halves)[...] *= 0.5
    return halves


def invert(matrices: Floats) -> Floats:
    """The inverse of each positive definite matrix in a stack.

    Huge collinear features can round a ridge away. The directions that this leaves singular get a
    variance that is large, but positive.
    """
    scale = 1.0 / np.sqrt(np.maximum(np.einsum("...ii->...i", matrices), 1e-300))
    scales = scale[..., :, None] * scale[..., None, :]
    unit = matrices * scales
    np.einsum("...ii->...i", unit)[...] = 1.0 + _JITTER
    try:
        # The kernels read one triangle, and x'Cx survives only if both are averaged into it.
        inverses = 0.5 * np.linalg.inv(unit) if unit.shape[-1] < _LARGE else _lower_halves(unit)
        inverses = inverses + inverses.swapaxes(-1, -2)
        diagonals = np.einsum("...ii->...i", inverses)
        if diagonals.min(initial=1.0) > 0.5 and diagonals.max(initial=1.0) < _SINGULAR:
            return np.asarray(inverses * scales)
    except np.linalg.LinAlgError:
        pass
    values, vectors = np.linalg.eigh(unit)
    floored = np.maximum(np.abs(values), 1 / _SINGULAR)
    return np.asarray((vectors / floored[..., None, :]) @ vectors.swapaxes(-1, -2) * scales)
