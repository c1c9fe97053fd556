import sys

import pytest

from tensoryard.cli.output import print_table

COLUMNS, LONG = [">TIME", "BY", "~KERNEL"], "void gemm<float, " + "x" * 200


def test_names_stay_text_and_whole_in_a_pipe(capsys):
    print_table(COLUMNS, [("1.00 ms", "[red]:smile:", LONG), (7, "核\x1b[2J", "")])
    assert capsys.readouterr().out.splitlines() == [
        "   TIME  BY            KERNEL",
        f"1.00 ms  [red]:smile:  {LONG}",
        "      7  核\\x1b[2J",
    ]


@pytest.mark.parametrize(("terminal", "width"), [(100, 100), (10, 80)])
def test_a_terminal_cuts_only_the_marked_column(capsys, monkeypatch, terminal, width):
    monkeypatch.setenv("COLUMNS", str(terminal))
    monkeypatch.setenv("TERM", "dumb")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    print_table(COLUMNS, [("1,234.56 ms", "y" * 32, LONG)])
    _, line = capsys.readouterr().out.splitlines()
    assert line == f"1,234.56 ms  {'y' * 32}  {LONG}"[: width - 1] + "…"
