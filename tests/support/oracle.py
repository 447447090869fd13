"""The networks again in plain float64 numpy, and derivatives by finite differences."""

import numpy as np


def network(layout, parameters, x, skips=()):
    """`skips` holds the extra inputs of each layer after the first."""
    x, parameters = np.asarray(x, np.float64), np.asarray(parameters, np.float64)
    for index, layer in enumerate(layout):
        if index and skips:
            x = np.hstack([x, skips[index - 1]])
        block = parameters[layer["start"] :][: (layer["inputs"] + 1) * layer["outputs"]].reshape(-1, layer["outputs"])
        x = x @ block[:-1] + block[-1]
        if layer["normed"]:
            x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
        if layer["relu"]:
            x = np.maximum(x, 0)
    return x


def squashed(head, noise):
    """Actions of the tanh-Gaussian, and their log-densities."""
    mean, spread = np.split(head, 2, axis=1)
    std = np.exp(-6 + 7 / (1 + np.exp(-spread) / 6))
    raw = mean + std * noise
    gaussian = np.exp(-0.5 * ((raw - mean) / std) ** 2) / (std * np.sqrt(2 * np.pi))
    return np.tanh(raw), np.log(gaussian * np.cosh(raw) ** 2).sum(1)


def assert_gradient(found, loss, point, most=400):
    """Compare with central differences, at up to `most` places spread over the array."""
    point = np.array(point, np.float64)
    places = np.random.default_rng(0).permutation(point.size)[:most]
    expected = []
    for place in places:
        step = np.zeros(point.shape)
        step.flat[place] = 1e-7
        expected.append((loss(point + step) - loss(point - step)) / 2e-7)
    largest = np.abs(expected).max()
    assert largest > 1e-6
    np.testing.assert_allclose(np.ravel(found)[places], expected, rtol=1e-3, atol=1e-4 * largest)
