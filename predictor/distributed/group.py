"""The group that this process belongs to. Importing this loads nothing else."""

from typing import Any

current: Any = None
"""A `membership.Group`, or None. It is the whole process's, as JAX's distributed runtime is."""
