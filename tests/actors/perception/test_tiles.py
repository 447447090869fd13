"""Tile coding inside and outside its range."""

import numpy as np
import pytest

from midstride.actors.perception.tiles import TileCoder


def coder(extend, sensors=1):
    """Four tilings of five tiles over 0 to 4, so a tile is 1 wide."""
    tiles = TileCoder(np.zeros(sensors), np.full(sensors, 4.0), [range(sensors)], 4, 5, extend)
    return tiles, lambda *values: tiles(np.float32(values)).tolist()


@pytest.mark.parametrize("extend", [False, True])
def test_features_within_a_tile_of_the_range_are_worked_by_hand(extend):
    _, encode = coder(extend)
    assert encode(1.6) == [1, 5 + 1, 10 + 2, 15 + 2, 20]  # the offsets are 0, ¼, ½ and ¾
    assert encode(-0.9) == [0, 5, 10, 15, 20]
    assert encode(4.9) == [4, 9, 14, 19, 20]


def test_without_extension_a_reading_outside_the_range_is_clamped():
    tiles, encode = coder(extend=False)
    assert (encode(40), encode(-1e30), tiles.features) == (encode(4), encode(0), 21)


def test_readings_outside_the_range_get_features_of_their_own():
    tiles, encode = coder(extend=True, sensors=2)
    far = [encode(x, 1) for x in (-1e30, -400, -40, -8, 8, 16, 40, 400, 4000, 1e30)]
    assert len({tuple(features) for features in far}) == len(far)
    for *grids, constant in far:
        assert constant == 100 and all(100 < feature < tiles.features for feature in grids)
    assert len(set(encode(40, 1)) & set(encode(41, 1))) >= 4  # neighbours still share most
    assert encode(40, 1)[:4] != encode(40, 3)[:4]
