from midstride.terminal.curves import MOST_POINTS, RewardRates, chart


def test_the_chart_spans_its_values():
    rows = chart([-8.0, -4.0, 0.0], 3)
    assert (rows[0], rows[4], rows[-1]) == ("        0 │  █", "          │ ██", "       -8 │▁██")


def test_a_full_curve_merges_its_points_in_pairs_and_then_grows_half_as_fast():
    rates = RewardRates()
    for rate in range(MOST_POINTS + 4):
        rates.add(rate)
    assert rates.points[:2] == [0.5, 2.5]
    assert rates.points[MOST_POINTS // 2 :] == [MOST_POINTS + 1, MOST_POINTS + 3]
    assert rates.recent_mean() == MOST_POINTS - 0.5
