"""The example that resumes training."""

import inspect
import runpy
from pathlib import Path

import pytest

import leafwise as lw

EXAMPLE = Path(__file__).parents[2] / "examples" / "resume_training.py"


@pytest.mark.slow
def test_resumed_training_ends_with_the_same_bits(tmp_path):
    example = runpy.run_path(str(EXAMPLE))
    train = example["train"]
    straight = train(tmp_path / "straight")
    train(tmp_path / "resumed", 70)
    assert lw.diff(train(tmp_path / "resumed"), straight) == []
    last = (tmp_path / name / "step-00000150.safetensors" for name in ("straight", "resumed"))
    assert len(set(map(Path.read_bytes, last))) == 1
    assert lw.diff(straight, lw.as_arrays(example["TRUTH"]), atol=0.05) == []
    assert straight.offset == example["START"].offset
    assert len(inspect.getsource(train).splitlines()[1:]) <= 10
