"""Each form that a secret takes, and the ordinary values that look like one."""

import shlex

import pytest

from profiler_kit.core.secrets import Secrets, hide_uri

HEX = "9f86d081884c7d659a2feaa0c55ad015a3bf4f1b"
KEY = "-----BEGIN RSA " + "PRIVATE KEY-----\nMIIEowIBAAKCAQEA\nq8Zr3kPlm0Vx+/9a\n-----END RSA PRIVATE KEY-----"

# `@@` stands for the secret.
FORMS = [
    "--use_auth_token @@", "--sas @@", "--slack-webhook-url @@",
    "--wandb-key @@", "--hfToken @@", "--hftoken @@", "--token=@@", "--apiKey @@", "-password @@", "--db-pass @@",
    "--aws-access-key-id @@", "--client_secret @@", "--auth @@", "--API_KEY_2 @@", "+token=@@", "++hub.token=@@",
    "hub.token @@", "HF_TOKEN=@@", "--opts PGPASSWORD @@", "--set db.password=@@", "--extra '--token @@ --lr 1'",
    """--cfg '{"lr": 0.1, "api_key": "@@"}'""", """--cfg '{"hub":{"token":"@@"},"n":1}'""",
    """--cfg "{'password': '@@'}" """, r"""--cfg '"{\"secret\": \"@@\"}"'""", "'hub={token:@@,private:true}'",
    "--header 'Authorization: Bearer @@'", "-H 'Authorization: Basic @@'", "-H 'X-Api-Key: @@'", "--h 'Bearer @@'",
    "--data 'https://b.s3.test/x?X-Amz-Expires=60&X-Amz-Signature=@@'", "--data 'https://a.test/c?sv=2024&sig=@@&sp=r'",
    "--db 'host=db password=@@ user=me'", "--db 'Server=db;Pwd=@@;Uid=me'", "--repo https://@@@git.test/a.git",
]  # fmt: skip


@pytest.mark.parametrize("form", FORMS)
def test_a_secret_is_hidden_among_the_arguments_and_then_in_any_text(form):
    secrets = Secrets({})
    given, hidden = (shlex.split(form.replace("@@", it, 1)) for it in ("hunter2", "***"))
    assert secrets.hide_arguments(given) == hidden
    assert secrets.hide_text("Denied for hunter2.") == "Denied for ***."
    assert Secrets({}).hide_arguments(hidden) == hidden


@pytest.mark.parametrize(
    ("given", "hidden"),
    [
        ("--password 1234", "--password ***"),
        ("--password 'two words; more' --lr 1", "--password '***' --lr 1"),
        ("--token 83749201837", "--token ***"),
        (f"--key {HEX}", "--key ***"),
        (f"--use-auth-token {HEX}", "--use-auth-token ***"),
        (f"{HEX} --token {HEX}", "*** --token ***"),
        ("--secret-key /K7MDENG/bPxRfiCY", "--secret-key ***"),
        ("postgresql://me:p@ss@db/runs", "postgresql://***@db/runs"),
        ("postgresql://me:p@s/s@db/runs", "postgresql://***@db/runs"),
        ("s3://id:wJalr/K7MDENG@bucket/x", "s3://***@bucket/x"),
        ("hf_" + "aB3" * 12, "***"),
        ("--with ghp_" + "aB3" * 12, "--with ***"),
        ("id=AKIA" + "A7" * 8, "id=***"),
        ("eyJhbGciOiJub25lIn0.eyJhIjoxfQ.c2lnbmF0dXJl", "***"),
    ],
)
def test_other_secrets(given, hidden):
    assert Secrets({}).hide_arguments(shlex.split(given)) == shlex.split(hidden)


@pytest.mark.parametrize(
    "given",
    [
        "--max-token 1024", "--max_tokens=5", "--tokenizer gpt2", "--pad-token '<pad>'", "--eos_token END",
        "--token '[CLS]'", "--token 7", "--train-token 2000000", "--key image", "--sort-key validation_accuracy",
        "--key layer4_conv2_weight_0", f"--revision {HEX}", HEX, f"/data/{HEX}/train.bin", "--token-file /run/token",
        "--credentials /etc/gcp/account", "--private-key ~/.ssh/id", "--credentials account.json", "--auth none",
        "--use-auth-token true", "--no-auth data", "--token --lr 1", "--level token data", "--first-pass 2",
        "--pass 2", "--token {token}", "'token=${oc.env:HF_TOKEN}'", "--author me", "--monkey patch", "--bypass all",
        """--cfg '{"lr": 0.1, "key": "image", "max_token": 5}'""", "ssh://git@git.test/a.git",
        "abfs://data@account.test/x", "https://hub.test:8080/a/b@main", "--prompt 'the bearer of bad news'",
    ],
)  # fmt: skip
def test_an_ordinary_value_stays(given):
    assert Secrets({"DB_PASSWORD": "image"}).hide_arguments(shlex.split(given)) == shlex.split(given)


def test_values_are_hidden_at_any_depth_and_of_any_type():
    given = {"password": 1234, "hub": {"token": "x", "private": True}, "flags": ["--token", "x"], "token": 7}
    hidden = {"password": "***", "hub": {"token": "***", "private": True}, "flags": ["--token", "***"], "token": 7}
    assert Secrets({}).hide_values(given) == hidden


@pytest.mark.parametrize(
    ("printed", "stored"),
    [
        ("401 for tok/en+1", "401 for ***"),
        ("GET /x/tok%2Fen%2B1", "GET /x/***"),
        ("login s3cr3t failed", "login *** failed"),
        ("pin 4321, loss 0.4321 at 54321", "pin ***, loss 0.4321 at 54321"),
        ("Namespace(hub_token='unknown', lr=1)", "Namespace(hub_token='***', lr=1)"),
        ("password: unknown7", "password: ***"),
        (KEY, KEY.partition("\n")[0] + "***-----END RSA PRIVATE KEY-----"),
        ("in /home/me with false", None),
        ("Invalid token: expired. 3.2 ms/token: 12.5", None),
        ("    login(token=args.token)", None),
        ("usage: train.py [--hf-token HF_TOKEN]", None),
    ],
)
def test_what_a_script_prints(printed, stored):
    environ = {"HF_TOKEN": "tok/en+1", "DB": "mysql://me:s3cr3t@db", "PIN_PASSWORD": "4321", "PWD": "/home/me"}
    assert Secrets(environ | {"USE_AUTH": "false"}).hide_text(printed) == (stored or printed)


def test_a_uri_keeps_all_but_its_secrets():
    assert hide_uri("https://me:p@ss@host/x?token=abc&a=1") == "https://***@host/x?token=***&a=1"
