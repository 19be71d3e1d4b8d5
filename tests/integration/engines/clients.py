"""The serving engines' own code, as PyPI ships it."""

import importlib
import importlib.util
import logging
import os
import sys
import types

import pytest


def needs(package):
    """make sets REQUIRE_EXTRAS where it installs them, so that nothing is skipped unnoticed."""
    is_present = package in sys.modules or importlib.util.find_spec(package)
    is_absent = not (is_present or os.environ.get("REQUIRE_EXTRAS"))
    return pytest.mark.skipif(is_absent, reason=f"{package} is not installed")


def tpu_inference(module):
    """Leaves out the package's `__init__`, which needs vLLM and asks a cloud metadata server."""
    if "tpu_inference" not in sys.modules:
        spec = importlib.util.find_spec("tpu_inference")
        sys.modules["tpu_inference"] = importlib.util.module_from_spec(spec)
        logger = sys.modules["tpu_inference.logger"] = types.ModuleType("logger")
        logging.Logger.warning_once = logging.Logger.info_once = logging.Logger.debug
        logger.init_logger = logging.getLogger
    return importlib.import_module(f"tpu_inference.{module}")
