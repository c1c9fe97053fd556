"""The example notebook, in a real kernel."""

from pathlib import Path

import nbclient
import nbformat
import pytest

NOTEBOOK = Path(__file__).parents[3] / "examples" / "executor.ipynb"


@pytest.mark.slow
def test_the_notebook_runs_and_shows_bars_and_tables(server, tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORYARD_EXECUTOR", server.address)
    for name in ("IPYTHONDIR", "JUPYTER_DATA_DIR"):  # The developer's own kernels stay out.
        monkeypatch.setenv(name, str(tmp_path))
    notebook = nbclient.execute(nbformat.read(NOTEBOOK, as_version=4), cwd=tmp_path)

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    html, text = (
        "\n".join(output.get("data", {}).get(kind, "") for output in outputs)
        for kind in ("text/html", "text/plain")
    )
    for stage in ("Exporting", "Uploading", "Compiling"):
        assert f'<progress value="1.000"></progress> {stage} Sequential' in html
    for title in (
        f"executor at {server.address} on cpu",
        "Sequential",
        "Timings",
        "Trainer of Sequential",
    ):
        assert f"<b>{title}</b>" in html
    assert "<RemoteTensor float32[8, 64], 2.0 KiB on the executor>" in text
    assert "True" in text.splitlines()
    assert any("func.func public @main" in output.get("text", "") for output in outputs)
