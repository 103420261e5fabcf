"""Redraw the README's pictures from the examples."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

docs = Path(__file__).parent
with tempfile.TemporaryDirectory() as folder:
    for example, picture in [("line_fit.py", "descent.png"), ("neuron.py", "graph.png")]:
        subprocess.run([sys.executable, docs.parent / "examples" / example, "--figures", folder], check=True)
        shutil.copy(Path(folder, picture), docs / picture)
