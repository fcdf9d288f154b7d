"""Tests workflows in this process, with no Ray."""

from forerun.testing.kit import Local, local, replay

__all__ = ["Local", "local", "replay"]
