"""Whether this machine's Triton can serve a GPU for which nobody asked for it."""

from __future__ import annotations

import importlib.util
import os
import re
import shutil
import subprocess
import sysconfig
from functools import cache
from pathlib import Path

_OLDEST = (3, 6)


@cache
def triton_shortfall(architecture: str) -> str | None:
    """What keeps Triton from building and launching for an architecture with tensor memory; None if nothing does."""
    if not getattr(importlib.util.find_spec("triton"), "origin", None):
        return "Triton is not installed"
    # Triton builds its launcher on first use, while NVRTC needs neither of these.
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "Triton finds no C compiler"
    if not Path(sysconfig.get_path("include", "posix_prefix"), "Python.h").exists():
        return "Triton finds no Python.h"
    try:
        import triton

        if tuple(map(int, re.findall(r"\d+", triton.__version__)[:2])) < _OLDEST:
            return f"Triton {triton.__version__} is older than {_OLDEST[0]}.{_OLDEST[1]}"
        command = [triton.knobs.nvidia.ptxas_blackwell.path, "--help"]
        known = subprocess.run(command, capture_output=True, text=True, check=False).stdout
    except (ImportError, OSError, RuntimeError) as error:
        return f"Triton does not load ({error})"
    return None if f"{architecture}a" in known else f"the ptxas of Triton {triton.__version__} lacks {architecture}"
