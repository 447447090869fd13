"""AC-S on the Critterbot, through the whole runtime: its speed on the virtual clock, and its punctuality at 1 kHz."""

import argparse
import statistics
import tempfile

import midstride


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=10, help="of each wall-clock run")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    for name, changes in [("recorded", {}), ("unrecorded", {"run.recording": "0MB"})]:
        speeds = []
        for _ in range(arguments.rounds):
            with tempfile.TemporaryDirectory() as folder:
                result = midstride.run("critterbot", clock="virtual", duration=300, out=folder, set=changes, quiet=True)
            speeds.append(result.summary["world_seconds"] / result.summary["wall_seconds"])
        spread = f"from {min(speeds):.0f} to {max(speeds):.0f}"
        print(f"Virtual clock, {name}: {statistics.median(speeds):.0f} times real time, {spread}")
    for _ in range(arguments.rounds if arguments.seconds else 0):
        with tempfile.TemporaryDirectory() as folder:
            summary = midstride.run(
                "critterbot", period="1ms", duration=arguments.seconds, out=folder, quiet=True
            ).summary
        learned = summary["samples"] / summary["steps"]
        reaction = summary["reaction_us"]
        print(f"1 kHz: {summary['on_time']:.2%} on time, {learned:.1%} of steps learned from, reaction {reaction} µs")


if __name__ == "__main__":
    main()
