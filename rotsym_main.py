"""The entry point of the `rotsym` command."""

import importlib.util
import os
import sys


def main() -> None:
    """Run the command line without the package's `__init__`, so that `--help` does not wait for torch.

    `__init__` loads torch to register the ops for exported programs. Each command imports the modules that it needs.
    """
    # torch's OpenMP threads otherwise spin for milliseconds at each barrier, on the core that the late thread needs if
    # the machine is busy. A benchmark's baselines keep torch's own settings.
    if "OMP_WAIT_POLICY" not in os.environ and sys.argv[1:2] != ["bench"]:
        os.environ.setdefault("GOMP_SPINCOUNT", "3000")
    spec = importlib.util.find_spec("rotsym_ext")
    assert spec is not None
    sys.modules.setdefault(spec.name, importlib.util.module_from_spec(spec))
    importlib.import_module("rotsym_ext.cli").main()
