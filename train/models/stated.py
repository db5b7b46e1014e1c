from .families.hf_config import HfConfig as Stated  # noqa: F401
