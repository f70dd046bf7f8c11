import socket
from functools import cache

import botocore.session
import pytest

from harness.proxy import FaultProxy
from ray_ckpt_bridge.cli import main
from ray_ckpt_bridge.store.transfer.retry import Retrier
from tests.cli.runs import Outcome, Run


@pytest.fixture(autouse=True)
def nowhere(monkeypatch):
    """An endpoint that refuses connections. As the default, it keeps a command that loses its own off AWS."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        endpoint = f"http://127.0.0.1:{reserved.getsockname()[1]}"
        monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
        monkeypatch.delenv("RAY_CKPT_DEBUG", raising=False)
        yield endpoint


@pytest.fixture(autouse=True, scope="package")
def one_parse_of_the_s3_model():
    """Each command makes a new client, and parsing botocore's data files again would be most of its time."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(botocore.session, "create_loader", cache(botocore.session.create_loader))
        yield


@pytest.fixture
def impatient(monkeypatch):
    """Give up on a passing fault at once."""
    init = Retrier.__init__
    monkeypatch.setattr(Retrier, "__init__", lambda self, _, *rest, **named: init(self, 0.01, *rest, **named))


@pytest.fixture
def cli(capsys):
    def call(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stopped:
            main([str(argument) for argument in arguments])
        return Outcome(stopped.value.code, *capsys.readouterr())

    return call


@pytest.fixture
def run(tmp_path):
    return Run(tmp_path / "storage" / "run", tmp_path)


@pytest.fixture
def prefix(s3):
    return f"{s3.new_prefix()}/run"


@pytest.fixture
def s3_run(s3, prefix, tmp_path):
    return Run(s3.uri(prefix), tmp_path)


@pytest.fixture(params=["run", "s3_run"])
def any_run(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def proxy(s3):
    with FaultProxy(s3.port) as proxy:
        yield proxy
