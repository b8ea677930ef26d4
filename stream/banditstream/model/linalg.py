"""Inverses that do not depend on the features' units."""

import numpy as np

from banditstream.arrays import Floats

_SINGULAR = 1e12


def invert(matrices: Floats) -> Floats:
    """The inverse of each positive definite matrix in a stack.

    Huge collinear features can round a ridge away. The directions that this leaves singular get a
    variance that is large, but positive.
    """
    scale = 1.0 / np.sqrt(np.maximum(np.einsum("...ii->...i", matrices), 1e-300))
    scales = scale[..., :, None] * scale[..., None, :]
    unit = matrices * scales
    np.einsum("...ii->...i", unit)[...] = 1.0
    try:
        # SciPy's Cholesky inverse takes fewer steps, but its BLAS threads and NumPy's slow each other more.
        inverses = np.linalg.inv(unit)
        diagonals = np.einsum("...ii->...i", inverses)
        if diagonals.min(initial=1.0) > 0.5 and diagonals.max(initial=1.0) < _SINGULAR:
            # The kernels read one triangle, and x'Cx survives only if both are averaged into it.
            return np.asarray((inverses + inverses.swapaxes(-1, -2)) * (0.5 * scales))
    except np.linalg.LinAlgError:
        pass
    values, vectors = np.linalg.eigh(unit)
    floored = np.maximum(np.abs(values), 1 / _SINGULAR)
    return np.asarray((vectors / floored[..., None, :]) @ vectors.swapaxes(-1, -2) * scales)
