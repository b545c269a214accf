"""An operator's tools, and the deployment files."""

import json
import shutil

import pytest

from support.paths import ROOT
from support.realtime import bookcast

DEPLOY = ROOT / "ops" / "deploy"


def tool(name):
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


def nodes(*arguments):
    return json.loads(bookcast("top", *arguments, "--once", "--json").stdout)["nodes"]
