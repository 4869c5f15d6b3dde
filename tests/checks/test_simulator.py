"""The simulated GPU stands in for parts of the step, so a change to those can break the benchmarks that use it."""

import subprocess
import sys
from pathlib import Path

PROGRAM = """
import sys
from pathlib import Path
from benchmarks.simulated import Worker
print(Worker(Path(sys.argv[1]), "NGRAM").run(2).tokens_per_second)
"""


def test_a_simulated_worker_decodes(tiny, tmp_path):
    (tmp_path / "tokenizer").symlink_to(tiny)
    command = [sys.executable, "-c", PROGRAM, str(tmp_path)]
    assert float(subprocess.check_output(command, cwd=Path(__file__).parents[2])) > 0
