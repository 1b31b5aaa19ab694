"""The example that resumes training."""

import runpy
from pathlib import Path

import pytest

import leafwise as lw

EXAMPLE = Path(__file__).parents[2] / "examples" / "resume_training.py"


def test_resumed_training_ends_with_the_same_bits(tmp_path, capsys):
    runpy.run_path(str(EXAMPLE))["main"](tmp_path)
    out = capsys.readouterr().out
    assert "resumed.safetensors: from step 200 to 400" in out
    assert out.endswith("differences from the uninterrupted run: []\n")
    straight, resumed = (tmp_path / f"{name}.safetensors" for name in ("straight", "resumed"))
    assert straight.read_bytes() == resumed.read_bytes()
    with pytest.warns(lw.LeafwiseWarning, match="skipped"):
        model = lw.load(resumed, {"model": {"frequency": 0.0}}, partial=True)["model"]
    assert model["frequency"] == pytest.approx(3.0, abs=0.02)
