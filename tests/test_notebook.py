import csv
import json
from pathlib import Path

import nbformat
from nbclient import NotebookClient

NOTEBOOK = Path(__file__).parents[1] / "examples" / "own_network.ipynb"


def test_the_notebook_finds_the_tumour_and_shows_each_picture_once(tmp_path):
    notebook = nbformat.read(NOTEBOOK, 4)
    on_workers = "wsikit.classify(path, model, 'workers', workers=1)[0].open().values"
    check = f"assert abs({on_workers} - scores.values).max() < 1e-4"
    notebook.cells.append(nbformat.v4.new_code_cell(check))
    client = NotebookClient(notebook, resources={"metadata": {"path": tmp_path}})
    client.create_kernel_manager().ip = "127.0.0.1"
    client.execute()
    nbformat.write(notebook, tmp_path / "run.ipynb")
    shown = [json.dumps(cell.get("outputs", [])).count("image/png") for cell in notebook.cells]
    assert (max(shown), sum(shown)) == (1, 5)
    summary = (tmp_path / "example-results" / "summary.csv").read_text().splitlines()
    [row] = csv.DictReader(summary)
    assert float(row["area_mm2_tumor"]) > 0.05
