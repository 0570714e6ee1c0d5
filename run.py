"""Make a virtual environment, install nn_xp in it, and run the demo or the tests.

    python3 run.py demo
    python3 run.py test [pytest's arguments]

The environment is `.venv` beside this file, or the folder that NN_XP_VENV names.
"""

import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
TASKS = {"demo": ("sklearn", ["examples/digits.py"]), "test": ("test", ["-m", "pytest"])}


def succeeds(*command: object) -> bool:
    return subprocess.run(list(map(str, command)), capture_output=True).returncode == 0


def main() -> int:
    if len(sys.argv) < 2 or sys.argv[1] not in TASKS:
        sys.exit(__doc__)
    extras, arguments = TASKS[sys.argv[1]]
    folder = Path(os.environ.get("NN_XP_VENV", ROOT / ".venv")).absolute()
    python = folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    if not python.exists():
        venv.create(folder, with_pip=True, symlinks=os.name != "nt")
    has_gpu = shutil.which("nvidia-smi") and succeeds("nvidia-smi", "--list-gpus")
    if has_gpu and not succeeds(python, "-c", "import cupy"):
        extras += ",cuda12"  # These wheels also run on the drivers of CUDA 13.
    print(f"installing nn_xp[{extras}] in {folder}", flush=True)
    install = [python, "-m", "pip", "install", "--quiet", "--editable", f".[{extras}]"]
    return subprocess.call(install, cwd=ROOT) or subprocess.call(
        [python, *arguments, *sys.argv[2:]], cwd=ROOT
    )


if __name__ == "__main__":
    sys.exit(main())
