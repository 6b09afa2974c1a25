import pytest

from samerun.paths import without_secrets


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("postgresql+psycopg2://ada:hunter2@db:5432/mlflow", "postgresql+psycopg2://ada@db:5432/mlflow"),
        ("ftp://ada:p@ss:word@host/runs/a@b", "ftp://ada@host/runs/a@b"),
        ("s3://AKIA:wJal/K7MD+ENG@bucket/run", "s3://AKIA@bucket/run"),
        ("redis://:hunter2@host", "redis://@host"),
        ("abfs://box@account/run?sv=2022&sig=hunter2&sp=r", "abfs://box@account/run?sv=2022&sp=r"),
        ("https://host/api?access_token=hunter2", "https://host/api"),
        ("https://ada:hunter2@host/a b.csv?id=3&jwt=hunter2", "https://host/a b.csv?id=3"),
        ("https://hunter2@host/a.csv?X-Amz-Date=20260101T000000Z&X-Amz-Signature=hunter2", "https://host/a.csv"),
        ("https://host/a.csv?se=2026-01-01&st=train&sig=hunter2", "https://host/a.csv?st=train"),
        ("simplecache::sftp://ada:hunter2@host/run", "simplecache::sftp://ada@host/run"),
    ],
)
def test_secrets_are_removed_from_a_url(url, shown):
    assert without_secrets(url) == shown
    assert without_secrets(shown) == shown


@pytest.mark.parametrize(
    "text", ["hdfs://host:8020/runs/a@b", "http://[::1]:80/a@b", "hf://datasets/a/b@main/c", "runs/a:b@c?key=1"]
)
def test_text_without_a_secret_is_unchanged(text):
    assert without_secrets(text) == text
