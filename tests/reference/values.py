import ml_dtypes
import numpy as np

from sim.reference.dtypes import NUMPY_DTYPE


def awkward_values(dtype, shape, *, seed):
    """Half any bit pattern, half the values at which float arithmetic changes its behaviour."""
    rng, kind = np.random.default_rng(seed), NUMPY_DTYPE[dtype]
    limits = ml_dtypes.finfo(kind)
    top, tiny, eps = float(limits.max), float(limits.smallest_subnormal), float(limits.eps)
    edges = [0, 0, tiny, float(limits.smallest_normal), 1, 1 + eps, eps / 2, top / 2, top, top]
    edges = np.array([*edges, np.inf, np.nan])
    values = rng.choice(np.concatenate([edges, -edges]), shape).astype(kind)
    noise = np.frombuffer(rng.bytes(values.nbytes), kind).reshape(shape)
    return np.where(rng.random(shape) < 0.5, values, noise)
