"""The logger, which is silent until its user enables it. Importing loguru is slow, so it waits for the first use."""

from loguru import logger

__all__ = ["logger"]

# The user may have enabled it between `import policyloop` and now.
if not any(name.startswith("policyloop.") for name, _ in logger._core.activation_list):  # type: ignore[attr-defined]
    logger.disable("policyloop")
