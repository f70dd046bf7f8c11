"""The rehearsal's pods have no token but the one that the manifests ask for."""

from contextlib import ExitStack

import pytest

from tests.deploy.pods import LOCAL, Pods
from tests.deploy.rendering import only, render

if __name__ == "__main__":
    objects = render(LOCAL)
    del only(objects, "RayJob")["spec"]["rayClusterSpec"]["authOptions"]
    pods = Pods(objects)
    pods.warm = False
    with ExitStack() as stack, pytest.raises(RuntimeError, match="no authentication token was found"):
        stack.enter_context(pods)
