import json
from pathlib import Path

Path("logs").mkdir()
op = {"ph": "X", "cat": "cpu_op", "name": "aten::mm", "pid": 1, "tid": 1, "ts": 0, "dur": 5}
Path("logs/worker.pt.trace.json").write_text(json.dumps({"traceEvents": [op]}))
