import importlib.util
import os

# CI sets REQUIRE_PARITY where it installs the extra, so that these cannot be left out unnoticed.
if importlib.util.find_spec("transformers") is None and not os.environ.get("REQUIRE_PARITY"):
    collect_ignore_glob = ["*.py"]
