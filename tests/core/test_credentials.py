import json

import pytest

from ray_ckpt_bridge.core.secrets.credentials import cleaned, cleaned_json

SECRET = "s3cr3t/va+lue"
HUB_TOKEN = "hf_" + "aB" * 17


@pytest.mark.parametrize(
    "name",
    [
        *("hub_token", "push_to_hub_token", "token", "use_auth_token", "HF_TOKEN", "wandb_token", "acme_token"),
        *("token_hf", "accessToken", "WANDB_API_KEY", "apikey", "api_key_2", "x-api-key", "wandb_key", "account_key"),
        *("client_secret", "aws_secret_access_key", "SecretAccessKey", "aws_access_key_id", "secret", "credentials"),
        *("password", "dbpassword", "db_pwd", "passphrase", "Authorization", "auth"),
    ],
)
def test_a_credential_is_known_by_its_name(name):
    assert cleaned({"model": {name: SECRET, "width": 8}}) == {"model": {name: None, "width": 8}}


@pytest.mark.parametrize(
    ("given", "stored"),
    [
        (f"s3://KEY:{SECRET}@bucket/run?region=eu-west-1", "s3://bucket/run?region=eu-west-1"),
        ("postgresql://me:p@ss@host:5432/db", "postgresql://host:5432/db"),
        ("redis://:hush@host", "redis://host"),
        ("https://hush@github.com/a/b.git", "https://github.com/a/b.git"),
        ("s3://b/run?endpoint_override=http://me:hush@host:9", "s3://b/run?endpoint_override=http://host:9"),
        ("s3://b/run?endpoint_override=me:hush@host:9", "s3://b/run?endpoint_override=host:9"),
        (f"s3://b/run?secret_key={SECRET}&scheme=http", "s3://b/run?secret_key=&scheme=http"),
        (
            "https://host/a.tar?X-Amz-Expires=9&X-Amz-Signature=ab12",
            "https://host/a.tar?X-Amz-Expires=9&X-Amz-Signature=",
        ),
        ("https://a.blob.core.windows.net/c?sv=1&sig=ab%2F", "https://a.blob.core.windows.net/c?sv=1&sig="),
        (f"AccountName=me;AccountKey={SECRET}==;Suffix=x", "AccountName=me;AccountKey=;Suffix=x"),
        (f"train.py --wandb-token {SECRET} --seed 1", "train.py --wandb-token  --seed 1"),
        (["--hf_token", SECRET, "--model", "distilgpt2"], ["--hf_token", None, "--model", "distilgpt2"]),
        (f'{{"secret": "{SECRET}", "anon": false}}', '{"secret": "", "anon": false}'),
        (HUB_TOKEN + "\n", None),
        (f"curl -H 'X: {HUB_TOKEN}' host", "curl -H 'X: ' host"),
        ("AKIA" + "A1" * 8, None),
        ("-----BEGIN RSA PRIVATE KEY-----\nabc\n", None),
        ({"key": "aB1" * 12}, {"key": None}),
        ({"api_keys": {"judge": SECRET}}, {"api_keys": {"judge": None}}),
        ({"api_keys": [SECRET]}, {"api_keys": [None]}),
        (
            {"credentials": {"pass": SECRET, "region": "us-east-1"}},
            {"credentials": {"pass": None, "region": "us-east-1"}},
        ),
        ({"https://me:hush@host/a": 0.5}, {"https://host/a": 0.5}),
        ({"password": SECRET * 2, "name": f"run-{SECRET * 2}"}, {"password": None, "name": "run-"}),
    ],
    ids=str,
)
def test_a_credential_is_known_by_its_form_and_the_rest_stays(given, stored):
    assert cleaned({"value": given}) == {"value": stored}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("tokenizer", "openai-community/gpt2"), ("tokenizer_name", "t5-small"), ("max_tokens", "1024000")),
        *(("pad_token", "[PADDING]"), ("eos_token", "<|endoftext|>"), ("unk_token", "@@UNKNOWN@@")),
        *(("boi_token", "<start_of_image>"), ("label_token", "positive"), ("response_token", "### Answer:")),
        *(("placeholder_token", "sks-dog-1"), ("word_token", "▁hello"), ("token", "<extra_id_0>")),
        *(("stop_tokens", ["Human:", "END-OF-TEXT"]), ("token_column", "input_ids"), ("author", "a.n.other-1")),
        *(("importance_sampling_level", "token"), ("include_num_input_tokens_seen", "non_padding")),
        *(("task_key", "summarization"), ("cache_key", "0cc175b9c0f1b6a831c399e269772661"), ("auth", "kerberos")),
        *(("secret_name", "prod/training"), ("credentials_file", "/etc/gcp.json"), ("forward_pass", "chunked-2")),
        *(("hf_token", "${oc.env:HF_TOKEN}"), ("use_auth_token", True), ("hub_model_id", "me/my-model")),
        *(("data", "hf://datasets/me/rows@refs/convert/parquet"), ("data", "http://host:9000/me@work/rows")),
        *(("data", "abfs://box@team.dfs.core.windows.net/k"), ("repo", "ssh://git@github.com/a/b")),
        *(("data", "s3://b/run?endpoint_override=http://host:9/a@b"), ("image", "docker://ubuntu:22.04@sha256:ab")),
        *(("optim_args", "rank=128, max_tokens=1000000"), ("run_name", "sk-learn-baseline-with-a-very-long-name-v2")),
        ("chat_template", "{% set token='begin-1' %}{{ f(token=message.role) }}"),
        ("argv", ["--use_auth_token", "--do_train"]),
        ("image_newline_token", "|NEWLINE|"),
        ("password", "password"),
    ],
    ids=str,
)
def test_an_ordinary_value_stays(name, value):
    assert cleaned(arguments := {name: value}) is arguments


def test_json_is_rewritten_only_if_it_holds_one():
    assert json.loads(cleaned_json(json.dumps({"token": SECRET, "n": 1}))) == {"token": None, "n": 1}
    assert [cleaned_json(text) for text in (b'{"n": 1}', b"{", b"\xff\xfe\xfd")] == [None] * 3
