"""The code in the README, the docs and the quick examples runs."""

import gzip
import re
from importlib.util import find_spec

import numpy as np
import pytest
from helpers import ROOT, run_python
from sklearn.datasets import load_digits

PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if "```python\n" in page.read_text("utf-8")
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_code_runs_in_order(page, tmp_path):
    """Blocks that need a GPU or a cluster are marked `py`, and left out."""
    code = "\n".join(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
    if not find_spec("torch"):  # The blocks that need it come last.
        code = code.partition("import torch\n")[0]
    assert run_python("-c", code + "\nprint('finished')", cwd=tmp_path).endswith("finished\n")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (
            "digits",
            r"device: c.*gradient ok.*trained with (native code|a CUDA graph).*"
            r"test accuracy: (9[789]|100)\..*same predictions: True",
        ),
        ("online", r"\[0, 1, 1, 0\]"),
        ("custom", "gradient ok.*gradient wrong in layer 0"),
        ("error_bars", r"noise 0\.(09|10|11).*wrote"),
        ("burgers", r"relative error \d\.\de-0[4-6].*wrote"),
        ("dataframe", r"held-out rows: 0\.9[89]"),
    ],
)
def test_an_example(name, expected, tmp_path):
    assert re.search(
        expected, run_python(ROOT / "examples" / f"{name}.py", cwd=tmp_path), re.DOTALL
    )


@pytest.mark.parametrize("name", ["README.md", "CHANGELOG.md"])
def test_the_links_of_a_page_outside_the_site_lead_somewhere(name):
    links = re.findall(r"]\(([^)#]+)#?([^)]*)\)", (ROOT / name).read_text("utf-8"))
    assert links
    for path, anchor in links:
        assert (ROOT / path).exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", (ROOT / path).read_text("utf-8"), re.MULTILINE)
            assert anchor in [each.lower().replace(" ", "-") for each in headings]


def test_the_idx_example(tmp_path):
    digits = load_digits()
    for kind, values in ("images-idx3", 15 * digits.images), ("labels-idx1", digits.target):
        header = bytes([0, 0, 8, values.ndim]) + np.array(values.shape, ">u4").tobytes()
        raw = header + values.astype(np.uint8).tobytes()
        (tmp_path / f"train-{kind}-ubyte.gz").write_bytes(gzip.compress(raw))
        (tmp_path / f"t10k-{kind}-ubyte").write_bytes(raw)
    output = run_python(ROOT / "examples" / "mnist.py", tmp_path, "--epochs", 10)
    assert re.search("trained with (native code|a CUDA graph)", output)
    assert float(re.search(r"accuracy: ([\d.]+)", output)[1]) > 90
