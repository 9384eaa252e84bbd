from pathlib import Path

OPS = sorted({path.stem for path in Path(__file__).parent.glob("[a-z]*.py")} - {"harness", "test_compiles"})
