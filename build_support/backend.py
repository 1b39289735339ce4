"""The build backend: setuptools', which also asks for NVIDIA's compiler where it is wanted and missing."""

from typing import Any

import toolkit
from setuptools.build_meta import *  # noqa: F403


def get_requires_for_build_wheel(config_settings: dict[str, Any] | None = None) -> list[str]:
    # Setuptools would run setup.py to find its own, of which there are none, before the compiler is here.
    return toolkit.compiler_requirements()


get_requires_for_build_editable = get_requires_for_build_wheel


def get_requires_for_build_sdist(config_settings: dict[str, Any] | None = None) -> list[str]:
    return []
