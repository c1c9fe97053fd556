"""Prints the sizes for docs/figures.md."""

from tests.compile.sizes import SIZES

print("| GiB on each device | Target | Compiled |\n|---|---|---|")
for size in SIZES:
    print(f"| {size.name} | {size.target} or less | {size.measure():.2f} |", flush=True)
