"""Tests for the wavelet transform."""

import numpy as np
import pytest
import pywt
import torch

from mscvit_mm.models.wavelet import WaveletTransform


@pytest.fixture(scope="module", params=["haar", "db", "sym", "coif", "bior", "rbio"])
def decompositions(request):
    """The transform, a random input and its subbands, for each wavelet of a family."""
    torch.manual_seed(0)
    rng = np.random.RandomState(0)
    results = []
    for name in pywt.wavelist(request.param):
        height, width = rng.randint(1, 12, 2)
        x = torch.randn(1, 2, height, width)
        transform = WaveletTransform(2, name)
        results.append((transform, x, transform(x)))
    return results


def test_transform_matches_pywavelets(decompositions):
    for transform, x, subbands in decompositions:
        low_pass, high_pass = pywt.dwt2(x.numpy(), transform.wavelet, mode="zero")
        expected = np.stack([low_pass, *high_pass], 2)
        np.testing.assert_allclose(subbands.unflatten(1, (2, 4)), expected, atol=1e-4)


def test_inverse_reconstructs_input(decompositions):
    for transform, x, subbands in decompositions:
        np.testing.assert_allclose(transform.apply_inverse(subbands, *x.shape[2:]), x, atol=1e-4)
