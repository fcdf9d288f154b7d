"""Parses Python in a way that other threads can't spoil."""

import ast
from functools import partial

from forerun.storage.codec import collector

# Before 3.11.8, a parse raises `SystemError` if another one runs during a garbage collection within it.
parse = partial(collector.call_without, ast.parse)
