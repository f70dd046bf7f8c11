import pytest

from ray_ckpt_bridge.core.secrets.redaction import parse, redacted


def test_redaction_keeps_the_place():
    assert redacted(OSError('No "http://me:hush@host:9/b/k?X-Amz-Signature=hush"')) == 'No "http://host:9/b/k"'
    assert redacted("No s3://me:hu/sh@b/k") == "No s3://b/k"
    for plain in ("s3://b/me@work/k", "http://host:9/b/me@work", "abfs://box@team.dfs.core.windows.net/k"):
        assert redacted(OSError(f"No {plain}")) == f"No {plain}"


def test_only_what_may_hold_a_secret_is_taken_out_of_a_quotation():
    typed = ["ls", "host:9000", "s3://b/k", "s3//me:hu sh/b"]
    assert redacted(" ".join(typed), *typed) == "ls host:9000 s3://b/k ***"


@pytest.mark.parametrize(
    "text",
    [
        "runs/2026-01-01T10:00",
        "./a:b",
        "~/a:b@c",
        "/mnt/s3/llama:7b@2",
        "s3/run",
        "me@work/run",
        "s3://b/llama:7b@2/max_tokens=5&seed=1",
        "s3://Old_Bucket/run",
        "hdfs://name-node:8020/run",
    ],
)
def test_an_odd_name_is_no_secret(text):
    assert str(parse(text)) == text


def test_a_folder_that_exists_may_have_any_first_name():
    assert parse("10:00/run", exists=True).rest == "10:00/run"
