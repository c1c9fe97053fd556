"""Makes the Compose file's credentials in a folder, unless they are there: make_tokens.py FOLDER.

The folder is a Docker volume, which only those who may use Docker can reach.
"""

import secrets
import sys
from pathlib import Path

folder = Path(sys.argv[1])
if not (folder / "tokens").exists():
    values = {
        name: secrets.token_hex(24) for name in ("token", "metrics-token", "grafana-password")
    }
    for name, value in values.items():
        (folder / name).write_text(value)
    lines = f"{values['token']} default\n{values['metrics-token']} prometheus metrics\n"
    (folder / "tokens.new").write_text(lines)
    (folder / "tokens.new").replace(folder / "tokens")
