from .families import families as _families
from .families import family_of  # noqa: F401

families = _families
