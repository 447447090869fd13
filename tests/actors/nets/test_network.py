import os
import subprocess
import sys

import numpy as np
import pytest

from midstride.actors.nets.network import (
    INPUTS,
    PARAMETERS,
    backward,
    forward,
    initialise,
    inputs,
    mlp,
    new_activations,
    outputs,
    part,
    zeros,
)

from support import oracle

SHAPES = [(3, (64, 64), 1, 100), (1, (), 1, 1), (17, (130, 33, 7), 5, 11), (70, (16,), 80, 29), (5, (3, 67), 2, 4)]


def passed(layout, rows, rng):
    parameters, activations = initialise(layout, rng), new_activations(layout, rows)
    activations[:] = rng.standard_normal(activations.shape)  # the inputs, and rubbish that must not matter
    skips = [inputs(layout[i:], activations)[:, layout["outputs"][i - 1] :].copy() for i in range(1, len(layout))]
    forward(layout, parameters, activations)
    return parameters, activations, skips


@pytest.mark.parametrize("skip", [0, 3])
@pytest.mark.parametrize("layer_norm", [False, True])
@pytest.mark.parametrize(("size", "hidden", "head", "rows"), SHAPES)
def test_both_passes_match_the_oracle(size, hidden, head, rows, layer_norm, skip):
    rng, layout = np.random.default_rng(1), mlp(size, hidden, head, layer_norm=layer_norm, skip=skip)
    parameters, activations, skips = passed(layout, rows, rng)
    x, slopes = inputs(layout, activations), rng.standard_normal((rows, head))
    np.testing.assert_allclose(outputs(layout, activations), oracle.network(layout, parameters, x, skips), atol=2e-5)

    deltas, gradient = new_activations(layout, rows), zeros(len(parameters))
    deltas[:] = np.nan
    outputs(layout, deltas)[:] = slopes
    backward(layout, parameters, activations, deltas, gradient, PARAMETERS | INPUTS)

    def loss(parameters, x):
        return (oracle.network(layout, parameters, x, skips) * slopes).sum()

    oracle.assert_gradient(gradient, lambda p: loss(p, x), parameters)
    oracle.assert_gradient(inputs(layout, deltas), lambda x: loss(parameters, x), x, most=40)


def test_products_of_every_small_shape_stay_within_their_columns():
    rng = np.random.default_rng(2)
    for rows in range(1, 20):
        for width in [*range(1, 20), 31, 32, 63, 64, 65, 81, 128]:
            layout = mlp(int(rng.integers(1, 40)), (), width)
            parameters, activations = initialise(layout, rng), new_activations(layout, rows + 1)
            activations[:] = rng.standard_normal(activations.shape)
            expected = activations.copy()
            outputs(layout, expected)[:rows] = oracle.network(layout, parameters, inputs(layout, activations)[:rows])
            forward(layout, parameters, activations[:rows])
            np.testing.assert_allclose(activations, expected, atol=1e-5)


def test_layers_run_apart_on_their_own_parameters():
    layout = mlp(4, (20, 9), 3, layer_norm=True, skip=4)
    parameters, activations, skips = passed(layout, 1, np.random.default_rng(3))
    x = inputs(layout, activations)
    for index in range(3):
        layer, span = part(layout, index, index + 1)
        own = new_activations(layer, 1)
        inputs(layer, own)[:] = np.hstack([x, skips[index - 1]]) if index else x
        forward(layer, parameters[span].copy(), own)
        x = outputs(layer, own)
    np.testing.assert_array_equal(x, outputs(layout, activations))


@pytest.mark.parametrize("layer_norm", [False, True])
def test_nan_is_not_hidden(layer_norm):
    layout = mlp(2, (64, 8), 1, layer_norm=layer_norm)
    parameters, activations, _ = passed(layout, 2, np.random.default_rng(4))
    activations[0, 0] = np.nan
    forward(layout, parameters, activations)
    assert np.isnan(outputs(layout, activations)[:, 0]).tolist() == [True, False]


@pytest.mark.slow
@pytest.mark.skipif(os.uname().machine != "x86_64", reason="names x86 features")
@pytest.mark.parametrize("features", ["+sse2", "+avx,+avx2,+fma"])
def test_narrower_processors(features, tmp_path):
    env = os.environ | {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": features, "NUMBA_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-m", "pytest", "-q", __file__, "-m", "not slow"], env=env, check=True)
