"""Runs commands at a terminal, and draws what is left on the screen: picture.py OUT.svg COMMAND..."""

import contextlib
import fcntl
import html
import itertools
import os
import pathlib
import re
import shlex
import struct
import subprocess
import sys
import termios

COLUMNS = 110
CELL_WIDTH, CELL_HEIGHT, MARGIN = 8.4, 18, 16
STYLES = {
    "1": "font-weight:bold",
    "2": "fill-opacity:0.6",
    "31": "fill:#ff7b72",
    "32": "fill:#7ee787",
    "33": "fill:#e3b341",
    "36": "fill:#79c0ff",
}

Cell = tuple[str, str]  # A character and its style.


def record(command: str) -> str:
    """All that a command writes to its terminal."""
    ours, theirs = os.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 50, COLUMNS, 0, 0))
    environment = {**os.environ, "TERM": "xterm-256color"}
    environment.pop("NO_COLOR", None)
    child = subprocess.Popen(shlex.split(command), stdin=theirs, stdout=theirs, stderr=theirs, env=environment)
    os.close(theirs)
    output = b""
    # Linux reports the end of a terminal as an error.
    with contextlib.suppress(OSError):
        while part := os.read(ours, 65536):
            output += part
    os.close(ours)
    if child.wait() != 0:
        sys.exit(f"{command} failed:\n{output.decode()}")
    return output.decode()


def screen(output: str) -> list[list[Cell]]:
    """Knows the few escape sequences that etcdform uses."""
    rows: list[list[Cell]] = [[]]
    row, column, style = 0, 0, ""
    for argument, action, character in re.findall(r"\x1b\[([?\d;]*)([A-Za-z])|(.)", output, re.DOTALL):
        if action == "m":
            style = "" if argument in ("", "0") else f"{style}{STYLES.get(argument, '')};"
        elif action in ("A", "B"):
            row = max(0, row + int(argument or 1) * (1 if action == "B" else -1))
        elif character == "\r":
            column = 0
        elif character == "\n":
            row += 1
        elif character and column == COLUMNS:
            row, column = row + 1, 0
        rows.extend([] for _ in range(row + 1 - len(rows)))
        if action == "K":
            del rows[row][0 if argument == "2" else column :]
        elif character not in ("", "\r", "\n"):
            rows[row].extend([(" ", "")] * (column + 1 - len(rows[row])))
            rows[row][column] = (character, style)
            column += 1
    while rows and not rows[-1]:
        rows.pop()
    return rows


def svg(rows: list[list[Cell]]) -> str:
    width, height = round(COLUMNS * CELL_WIDTH) + 2 * MARGIN, len(rows) * CELL_HEIGHT + 2 * MARGIN
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" fill="#e6edf3"',
        ' font-family="DejaVu Sans Mono, Menlo, Consolas, monospace" font-size="14">',
        '<rect width="100%" height="100%" rx="8" fill="#0d1117"/>',
    ]
    for number, cells in enumerate(rows, 1):
        runs = itertools.groupby(cells, key=lambda cell: cell[1])
        spans = (f'<tspan style="{style}">{html.escape("".join(c for c, _ in run))}</tspan>' for style, run in runs)
        baseline = MARGIN + number * CELL_HEIGHT - 4
        lines.append(f'<text x="{MARGIN}" y="{baseline}" xml:space="preserve">{"".join(spans)}</text>')
    return "\n".join([*lines, "</svg>\n"])


if __name__ == "__main__":
    session = "\r\n".join(f"\x1b[36m$\x1b[0m \x1b[1m{command}\x1b[0m\r\n{record(command)}" for command in sys.argv[2:])
    pathlib.Path(sys.argv[1]).write_text(svg(screen(session)), encoding="utf-8")
