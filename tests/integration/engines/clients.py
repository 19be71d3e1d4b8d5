"""The serving engines' own code, as PyPI ships it."""

import importlib
import importlib.util
import logging
import sys
import types


def tpu_inference(module):
    """Leaves out the package's `__init__`, which needs vLLM and asks a cloud metadata server."""
    if "tpu_inference" not in sys.modules:
        spec = importlib.util.find_spec("tpu_inference")
        sys.modules["tpu_inference"] = importlib.util.module_from_spec(spec)
        logger = sys.modules["tpu_inference.logger"] = types.ModuleType("logger")
        logging.Logger.warning_once = logging.Logger.info_once = logging.Logger.debug
        logger.init_logger = logging.getLogger
    return importlib.import_module(f"tpu_inference.{module}")
