"""The report's verdicts, its bounds, and how a browser shows it."""

import json
import re
import shutil

import numpy as np
import pytest

import midstride
from midstride import BadInput
from midstride.reports.axes import linear_axis, log_axis
from midstride.reports.evidence import Evidence
from midstride.reports.formats import duration, number
from midstride.reports.verdicts import is_it_learning
from midstride.runtime.recording.overview import BUCKETS, Overview

from support import toys
from support.recorded import midstride_command, record_agent

HOSTILE = "<img src=x onerror=alert(1)>\"'&amp;"
OFFLINE = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND",
]


def verdict(returns):
    return is_it_learning(Evidence("", episodes=np.column_stack([np.arange(len(returns)), returns])))[1]


def words(path):
    return re.sub(r"\s+", " ", re.sub(r"<style>.*</style>|<[^>]+>", " ", path.read_text(), flags=re.DOTALL))


def test_learning_is_told_from_noise():
    rng = np.random.default_rng(0)
    assert verdict([-1300, -1500, -1200, -400, -130, -250, -120, -240, -5, -125, -120, -230]) == "Yes."
    assert verdict(np.r_[np.zeros(30), np.full(100_000, 5)] + rng.normal(size=100_030)) == "Yes."  # over early
    assert verdict(np.linspace(5, 0, 100) + rng.normal(size=100)) == "No."
    assert verdict([-1300, -380, -130, -250, -120, -240, -5, -125, -120]) == "Yes."
    assert verdict([-200] * 50) == "No."
    assert verdict([1, 2, 3]) == "Too soon to say."
    for length in (8, 40, 2000):
        assert sum(verdict(rng.normal(size=length)) == "Yes." for _ in range(200)) <= 4


@pytest.mark.parametrize("wild", [1e9, -1e9])
def test_one_wild_return_changes_no_verdict(wild):
    rng = np.random.default_rng(0)
    rising, falling = (np.linspace(*ends, 40) + rng.normal(size=40) for ends in ((-50, 0), (0, -50)))
    for place in (0, 20, 39):
        assert verdict(np.insert(rising, place, wild)) == "Yes." and verdict(np.insert(falling, place, wild)) == "No."
    assert verdict([0] * 39 + [1]) == "Not clearly."  # a first success is not wild


class Glitching(toys.Counter):
    def read(self, now):
        sample = super().read(now)
        return sample._replace(reward=1e7) if self.reads == 3003 else sample


def test_one_wild_reward_is_named_and_kept_off_the_axes(tmp_path):
    tables = toys.tables() | {"world": {"kind": f"{__name__}:Glitching"}}
    toys.play(None, tables, duration=60, out=tmp_path)
    summary = json.loads((tmp_path / "summary.json").read_text())
    summary["counts"] |= {"wild_readings": 3, "wild_rewards": 1}
    (tmp_path / "summary.json").write_text(json.dumps(summary))
    path = midstride.report(tmp_path)
    assert "Wild readings 3 Wild rewards 1" in words(path) and "all other returns: 10,000,0" in words(path)
    learning = path.read_text().partition("<h2>Learning")[2].partition("</section>")[0]
    ticks = re.findall(r'<span class="y"[^>]*>([^<]+)', learning)
    assert ticks and all(float(tick.replace(",", "")) < 1000 for tick in ticks)


def test_after_a_change_of_code_only_what_came_later_is_judged():
    rng = np.random.default_rng(0)
    values = np.r_[np.zeros(40), np.full(40, 100)] + rng.normal(size=80)  # the new reward pays more for the same
    overview = Overview()
    for quarter, value in enumerate(values):
        overview.add(quarter * 250_000_000, {"count.reward": value, "count.steps": 10, "count.world_ns": 250e6})
    changed = {"steps": 800, "code_changes": 1, "steps_at_code_change": 400, "episodes_at_code_change": 40}
    for source in ({"episodes": np.column_stack([np.arange(80), values])}, {"overview": overview}):
        assert is_it_learning(Evidence("", **source))[1] == "Yes."
        assert is_it_learning(Evidence("", summary={"updates": 9, "counts": changed}, **source))[1] == "Not clearly."


def test_a_report_is_not_written_under_the_name_of_another_format(tmp_path):
    toys.play(steps=20, out=tmp_path)
    with pytest.raises(BadInput, match=r"Name it x\.html"):
        midstride.report(tmp_path, out=tmp_path / "x.pdf")


def test_the_overview_keeps_its_totals_in_a_bounded_space():
    overview = Overview()
    for second in range(5000):
        overview.add(second * 10**9, {"falling": -second})
    total, count, largest = Overview(json.loads(json.dumps(overview.save()))).series["falling"]
    assert (len(total), overview.width_ns) == (BUCKETS, 16 * 10**9)
    assert (total.sum(), count.sum(), largest[3]) == (-5000 * 4999 / 2, 5000, -48)


def test_ticks_fall_on_round_numbers_minutes_and_decades():
    def texts(axis):
        return [text for _, text in axis.ticks]

    assert texts(linear_axis(np.array([3, 87]), number, include_zero=True)) == ["0", "20", "40", "60", "80"]
    assert texts(linear_axis(np.array([0, 400]), duration, include_zero=True)) == ["0", "2 min", "4 min", "6 min"]
    assert texts(log_axis(np.array([1e-4, 0.1]), duration)) == ["100 µs", "1 ms", "10 ms", "100 ms"]


def test_a_run_ends_with_a_report_of_its_stages_and_misses(tmp_path):
    faults = [
        {"kind": "freeze", "node": "actor", "at": "1s", "duration": "0.5s"},
        {"kind": "kill", "node": "learner", "at": "2s"},
    ]
    summary = toys.play(
        {"virtual.act": "2ms", "faults": faults}, toys.tables(length=999), duration=4, out=tmp_path
    ).summary
    text = words(tmp_path / "report.html")
    assert text.index("Is it learning?") < text.index("Was it on time? No.") < text.index("Reaction time")
    assert "perception 5 µs 5 µs 5 µs" in text and "actor 2 ms 2 ms 2 ms" in text and "link to world 30 µs" in text
    late = int(re.search(r"answered late, or not at all (\d+)", text)[1])
    assert 45 <= late <= summary["missed"] <= 55
    assert "Restarts of the learner 1" in text and "Injected fault: freeze actor." in text
    assert "4 cycles" in text and "Age of the actor" in text and "hold length" not in text


def test_a_failed_run_has_a_report_too(tmp_path):
    with pytest.raises(midstride.RunFailed):
        toys.play(None, toys.tables(raises_at=3), steps=50, out=tmp_path)
    assert "The run failed." in words(tmp_path / "report.html") and "the toy broke" in words(tmp_path / "report.html")


def test_what_applies_to_an_agent_is_shown(tmp_path):
    record_agent("actor-critic", tmp_path / "a", steps=300)
    record_agent("planner", tmp_path / "b", steps=300)
    toys.play({"agent.options.hold": 3}, toys.tables(length=30), steps=300, out=tmp_path / "c")
    assert "Exploration: σ" in words(tmp_path / "a" / "report.html")
    assert "Planning budget" in words(tmp_path / "b" / "report.html")
    assert "hold length" in words(tmp_path / "c" / "report.html") and list(Overview.read(tmp_path / "c").holds) == [3]


@pytest.mark.parametrize("name", ["summary.json", "overview.json", "episodes.csv", "experiment.toml", "events.jsonl"])
@pytest.mark.parametrize(
    "contents", [None, b"", b"\xff\x00junk\n1,2\n", b"[1]", b'{"format": 1, "timeline": {"a": 1}}']
)
def test_a_damaged_file_costs_only_its_part(tmp_path, name, contents):
    toys.play(steps=100, out=tmp_path)
    if contents is None:
        (tmp_path / name).unlink(missing_ok=True)
    else:
        (tmp_path / name).write_bytes(contents)
    text = words(midstride.report(tmp_path))
    assert "Is it learning?" in text and ("Return by episode" in text) == (name != "episodes.csv")
    assert ("100 steps" in text) == (name != "summary.json")


def test_an_empty_or_newer_folder_is_refused_or_left_out(tmp_path):
    with pytest.raises(BadInput, match="holds no run"):
        midstride.report(tmp_path)
    toys.play(steps=20, out=tmp_path / "old")
    shutil.copytree(tmp_path / "old", tmp_path / "new")
    (tmp_path / "new" / "summary.json").write_text('{"format": 2}')
    with pytest.raises(BadInput, match="Upgrade"):
        midstride.report(tmp_path / "new")
    outcome = midstride_command("report", tmp_path / "old", tmp_path / "new", "--out", tmp_path / "both.html")
    assert outcome.exit_code == 0 and "Left out" in words(tmp_path / "both.html")


def test_a_report_stays_small_however_long_the_run(tmp_path):
    toys.play(steps=100, out=tmp_path)
    rows = "".join(f"{n},{n * 0.1},10,10,{n % 977}\n" for n in range(200_000))
    (tmp_path / "episodes.csv").write_text(f"episode,world_seconds,steps,decisions,return\n{rows}")
    (tmp_path / "events.jsonl").write_text((json.dumps({"world_seconds": 1, "text": "x" * 999}) + "\n") * 5000)
    assert midstride.report(tmp_path).stat().st_size < 200_000


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH")
def test_in_a_browser_it_is_offline_fits_any_width_and_keeps_names_as_text(tmp_path):
    from playwright.sync_api import sync_playwright

    folders = [tmp_path / HOSTILE, tmp_path / ("long" * 40)]
    for folder in folders:
        record_agent("sac", folder, {"run.notes": f"</p><script>alert(2)</script>{HOSTILE}"}, steps=450)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE)
        page, requests = browser.new_page(), []
        page.on("request", lambda request: requests.append(request.url))
        for path in (folders[0] / "report.html", midstride.report(*folders, out=tmp_path / "both.html")):
            page.goto(path.as_uri())
            assert page.locator("img, script").count() == 0
            assert f"</p><script>alert(2)</script>{HOSTILE}" in page.inner_text("body")
            for width in (1400, 360):
                page.set_viewport_size({"width": width, "height": 800})
                assert page.evaluate("document.documentElement.scrollWidth") <= width
                assert page.locator(".verdict").first.bounding_box()["y"] < 300
                boxes = [plot.bounding_box() for plot in page.locator("svg").all()]
                assert len(boxes) >= 5 and all(box["width"] > 200 and box["height"] > 100 for box in boxes)
        page.set_viewport_size({"width": 1400, "height": 800})
        left, right = (page.locator(".verdicts").nth(index).bounding_box() for index in (0, 1))
        assert left["x"] + left["width"] <= right["x"]
        browser.close()
    assert len(requests) == 2
