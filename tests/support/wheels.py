"""Builds wheels and installs them with a real installer, offline."""

import base64
import hashlib
import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path
from textwrap import dedent

import pytest
from paths import ROOT


def install(site, name, version, files):
    """Replaces any other version of the distribution in the folder `site`."""
    info = f"{name}-{version}.dist-info"
    files = {path: each if isinstance(each, bytes) else dedent(each).encode() for path, each in files.items()}
    files[f"{info}/METADATA"] = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n".encode()
    files[f"{info}/WHEEL"] = b"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    rows = [f"{path},sha256={_digest(data)},{len(data)}\n" for path, data in files.items()]
    files[f"{info}/RECORD"] = "".join([*rows, f"{info}/RECORD,,\n"]).encode()
    site.mkdir(parents=True, exist_ok=True)
    wheel = site.parent / f"{name}-{version}-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        for path, data in files.items():
            archive.writestr(path, data)
    own = ROOT / ".tools/bin"
    uv = shutil.which("uv", path=f"{os.environ['PATH']}{os.pathsep}{own}") or pytest.skip("there is no uv")
    options = ["--quiet", "--offline", "--no-index", "--no-cache", "--no-config", "--python", sys.executable]
    subprocess.run([uv, "pip", "install", *options, "--target", site, wheel], check=True)


def extension(folder, name, number):
    """The file name and the bytes of a compiled module, whose `NUMBER` is that number."""
    compiler, headers = shutil.which("cc"), sysconfig.get_path("include")
    if sys.platform != "linux" or not compiler or not Path(headers, "Python.h").exists():
        pytest.skip("there is no C compiler with Python's headers")
    source = f"""
        #include <Python.h>
        static struct PyModuleDef definition = {{PyModuleDef_HEAD_INIT, "{name}"}};
        PyMODINIT_FUNC PyInit_{name}(void) {{
            PyObject *module = PyModule_Create(&definition);
            PyModule_AddIntConstant(module, "NUMBER", {number});
            return module;
        }}
    """
    built = folder / f"{name}-{number}.so"
    command = [compiler, "-shared", "-fPIC", "-I", headers, "-x", "c", "-", "-o", built]
    subprocess.run(command, input=source, text=True, check=True)
    return name + sysconfig.get_config_var("EXT_SUFFIX"), built.read_bytes()


def _digest(data):
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")
