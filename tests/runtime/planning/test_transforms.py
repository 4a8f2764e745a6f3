import numpy as np
import pytest

from mnnconv.runtime.planning.transforms import Transform

SHAPES = [(1, 1), *((tile, kernel) for tile in (4, 6, 8) for kernel in range(2, tile))]


@pytest.mark.parametrize(("tile", "kernel"), SHAPES)
def test_the_matrices_compute_a_correlation(tile, kernel):
    rng = np.random.default_rng(0)
    x, w = rng.standard_normal(tile), rng.standard_normal(kernel)
    at, g, bt = Transform(tile, kernel).matrices
    np.testing.assert_allclose(at @ ((g @ w) * (bt @ x)), np.correlate(x, w), atol=1e-12)


@pytest.mark.parametrize(("tile", "kernel"), SHAPES)
def test_the_error_growth_predicts_the_effect_of_noise_in_the_products(tile, kernel):
    rng = np.random.default_rng(0)
    transform = Transform(tile, kernel)
    at, g, bt = transform.matrices
    products = (g @ rng.standard_normal((kernel, 20_000))) * (bt @ rng.standard_normal((tile, 20_000)))
    noise = at @ (products * rng.standard_normal(products.shape))
    assert noise.std(1).max() / np.sqrt(kernel) == pytest.approx(transform.error_growth, rel=0.1)
