"""The arguments and options that several commands share, with their help texts."""

from pathlib import Path
from typing import Annotated

import typer

from midstride.terminal.arguments import parse_count

Target = Annotated[str, typer.Argument(metavar="TARGET", help="An experiment file, an example or a Gymnasium id.")]
Folder = Annotated[Path, typer.Argument(metavar="DIR", help="A run's folder.")]
For = Annotated[str | None, typer.Option("--for", metavar="DURATION", help="World time, such as 90s or 10min.")]
Steps = Annotated[int | None, typer.Option(metavar="N", parser=parse_count, help="Steps to take.")]
Episodes = Annotated[int | None, typer.Option(metavar="N", parser=parse_count, help="Episodes to complete.")]
Clock = Annotated[str | None, typer.Option(metavar="wall|virtual", help="Real time, or simulated and far faster.")]
Period = Annotated[str | None, typer.Option(metavar="DURATION", help="Between decisions, such as 10ms or 100Hz.")]
Seed = Annotated[int | None, typer.Option(metavar="N", help="Seeds the world and the agent.")]
Out = Annotated[Path | None, typer.Option(metavar="DIR", help="Where results go. Default: a new folder in runs/.")]
Set = Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change a key, such as agent.kind.")]
Arm = Annotated[bool, typer.Option("--arm", help="Let hardware move without asking.")]
Jobs = Annotated[int | None, typer.Option(metavar="N", help="Runs at once. Default: one for each core.")]
Address = Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Use the Ray cluster with this head, or auto.")]
Labels = Annotated[list[str] | None, typer.Option("--label", metavar="KEY=VALUE", help="For run.hosts. Repeatable.")]
Resources = Annotated[list[str] | None, typer.Option("--resource", metavar="NAME=AMOUNT", help="For run.hosts.")]
Cpus = Annotated[int | None, typer.Option(metavar="N", help="A sweep's runs on this host. Default: one a core.")]
Checkpoint = Annotated[str, typer.Option(metavar="best|last|TIME", help="Which weights. A world time is as in 90s.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print only JSON on standard output.")]
