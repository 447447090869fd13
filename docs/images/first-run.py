"""Makes the README's picture: runs `make run` in a terminal, and draws the screen that it leaves.

python docs/images/first-run.py
"""

import os
import pty
import re
from pathlib import Path

import matplotlib
from PIL import Image, ImageDraw, ImageFont
from rich.console import Console
from rich.terminal_theme import MONOKAI
from rich.text import Text

COMMAND, COLUMNS = ["make", "--no-print-directory", "run"], 90
FONT = ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSansMono.ttf"), 25)
WIDTH, HEIGHT, MARGIN = 15, 29, 20
BACKGROUND, FOREGROUND, DIM = (22, 25, 31), (225, 228, 232), (140, 148, 160)
BLOCKS = "▁▂▃▄▅▆▇█"


def capture() -> str:
    output = bytearray()

    def read(terminal: int) -> bytes:
        output.extend(chunk := os.read(terminal, 65536))
        return chunk

    os.chdir(Path(__file__).parents[2])
    os.environ.update(TERM="xterm-256color", COLUMNS=str(COLUMNS), LINES="40")
    if pty.spawn(COMMAND, read):
        raise SystemExit("The run failed.")
    return output.decode()


def screen(output: str) -> list[Text]:
    """Rich redraws its panel by moving up and erasing lines."""
    lines = ["$ make run", ""]
    for piece in re.split(r"(\x1b\[1A|\x1b\[2K|\n)", re.sub(r"\r|\x1b\[\?25[hl]", "", output)):
        if piece == "\x1b[1A":
            lines.pop()
        elif piece == "\n":
            lines.append("")
        else:
            lines[-1] = "" if piece == "\x1b[2K" else lines[-1] + piece
    return [Text.from_ansi(line) for line in lines if line]


def draw(lines: list[Text], path: Path) -> None:
    image = Image.new("RGB", (COLUMNS * WIDTH + 2 * MARGIN, len(lines) * HEIGHT + 2 * MARGIN), BACKGROUND)
    pen, console = ImageDraw.Draw(image), Console()
    for row, line in enumerate(lines):
        for column, character in enumerate(line.plain):
            style, x, y = line.get_style_at_offset(console, column), MARGIN + column * WIDTH, MARGIN + row * HEIGHT
            colour = style.color.get_truecolor(MONOKAI) if style.color else DIM if style.dim else FOREGROUND
            if eighths := BLOCKS.find(character) + 1:  # a font leaves gaps between them
                pen.rectangle((x, y + HEIGHT - HEIGHT * eighths // 8, x + WIDTH - 1, y + HEIGHT - 1), colour)
            else:
                pen.text((x, y), character, colour, FONT)
    image.quantize(32).save(path, optimize=True)


if __name__ == "__main__":
    draw(screen(capture()), Path(__file__).with_suffix(".png"))
