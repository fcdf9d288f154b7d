"""Keeps a Ray that a test starts itself, such as a `ray.cluster_utils.Cluster`, on this machine."""

import os
import tempfile
from contextlib import contextmanager
from pathlib import Path

from forerun.actors.cluster import ray_settings
from forerun.actors.cluster.private import ray_host


@contextmanager
def contained():
    """`HOME` is a scratch folder meanwhile, also for that Ray's workers."""
    with (
        tempfile.TemporaryDirectory(prefix="forerun-ray-") as scratch,
        ray_settings.local_driver(),
        ray_settings.restored(*(settings := ray_host.containment(Path(scratch)))),
    ):
        os.environ.update(settings)
        yield
