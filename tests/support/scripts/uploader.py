"""Writes to the server at STORE through each client library, reads from it, and then takes steps."""

import asyncio
import io
import os
import sys
import urllib.request
from contextlib import suppress
from pathlib import Path

STORE = os.environ["STORE"]
OLD = b"trained weights"
LARGE = bytes(11 << 20)
os.environ |= {"AWS_EC2_METADATA_SERVICE_ENDPOINT": STORE, "HF_ENDPOINT": STORE, "HF_TOKEN": "hf_dummy"}
os.environ |= {"STORAGE_EMULATOR_HOST": STORE, "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false"}


def plain():
    import aiohttp
    import httpx
    import httpx2
    import requests

    url = f"{STORE}/plain/last.pt"
    assert urllib.request.urlopen(urllib.request.Request(url, b"new", method="PUT")).status == 200
    for client in (requests.Session(), httpx.Client(), httpx2.Client()):
        for method in ("GET", "PUT", "GET", "PATCH", "DELETE", "GET"):  # On one connection, if it were kept.
            response = client.request(method, url)
            assert response.status_code < 300 and (response.content == OLD) == (method == "GET")
        assert client.post(f"{STORE}/login").content == OLD
    requests.put(url, iter([b"a", b"b"]), proxies={"http": STORE}).raise_for_status()
    httpx.put(url, content=iter([b"a", b"b"]), proxy=STORE).raise_for_status()

    async def asynchronous():
        async with httpx.AsyncClient() as client:
            (await client.put(url, content=LARGE)).raise_for_status()
            assert (await client.get(url)).content == OLD
        async with aiohttp.ClientSession(raise_for_status=True) as session:
            await session.put(url, data=io.BytesIO(LARGE), proxy=STORE)
            await session.delete(url)
            assert await (await session.get(url)).read() == OLD

    asyncio.run(asynchronous())


def s3():
    import boto3

    client = boto3.client("s3", endpoint_url=STORE, region_name="us-east-1")  # It logs in as an EC2 machine does.
    client.put_object(Bucket="s3", Key="last.pt", Body=b"new")
    client.upload_fileobj(io.BytesIO(LARGE), "s3", "last.pt")
    client.copy_object(Bucket="s3", Key="best.pt", CopySource="s3/last.pt")
    client.delete_object(Bucket="s3", Key="last.pt")
    client.delete_objects(Bucket="s3", Delete={"Objects": [{"Key": "last.pt"}]})
    assert client.get_object(Bucket="s3", Key="last.pt")["Body"].read() == OLD


def gcs():
    import fsspec
    from google.auth.credentials import AnonymousCredentials
    from google.cloud import storage

    client = storage.Client("project", AnonymousCredentials(), client_options={"api_endpoint": STORE})
    bucket = client.bucket("gcs")
    blob = bucket.blob("last.pt")
    blob.upload_from_string(b"new")
    blob.upload_from_file(io.BytesIO(LARGE))
    with blob.open("wb", chunk_size=1 << 22) as file:
        file.write(LARGE)
    blob.compose([bucket.blob("a"), bucket.blob("b")])
    assert blob.rewrite(bucket.blob("a"))[0] is None
    bucket.copy_blob(blob, bucket, "best.pt")
    blob.delete()
    with client.batch():
        bucket.delete_blobs(["a", "b"])
    assert bucket.blob("last.pt").download_as_bytes() == OLD

    files = fsspec.filesystem("gs", token="anon", endpoint_url=STORE, project="project")
    files.pipe("gcs/last.pt", b"new")
    with files.open("gcs/last.pt", "wb", block_size=1 << 22) as file:
        file.write(LARGE)
        file.write(b"more")
    files.rm_file("gcs/last.pt")


def azure():
    from azure.storage.blob import ContainerClient

    login = {"account_name": "account", "account_key": "ZHVtbXk="}
    container = ContainerClient(f"{STORE}/account", "azure", login, max_single_put_size=1 << 20)
    container.create_container()
    container.upload_blob("last.pt", b"new", overwrite=True)
    blob = container.upload_blob("last.pt", LARGE, overwrite=True)
    blob.set_blob_metadata({"step": "1"})
    container.get_blob_client("best.pt").start_copy_from_url(blob.url)
    blob.delete_blob()
    container.delete_blobs("a", "b")


def hub():
    import hf_xet
    import huggingface_hub

    class Model(huggingface_hub.ModelHubMixin):
        def _save_pretrained(self, folder):
            Path(folder, "model.bin").write_bytes(LARGE)

    api = huggingface_hub.HfApi()
    Model().push_to_hub("model")
    repository = api.create_repo("team/model", exist_ok=True).repo_id
    assert repository == "team/model"
    for content in (b"new", LARGE):
        assert api.upload_file(path_or_fileobj=content, path_in_repo="last.pt", repo_id=repository).oid
    api.create_branch(repository, branch="trial")
    api.create_tag(repository, tag="trial")
    api.delete_file("last.pt", repository)
    api.delete_repo(repository)
    assert api.get_paths_info(repository, "last.pt") == []
    with suppress(huggingface_hub.errors.EntryNotFoundError):  # As transformers expects of a new repository.
        huggingface_hub.ModelCard.load(repository)
    try:
        hf_xet.XetSession().new_upload_commit(endpoint=STORE)
    except PermissionError:
        return
    raise AssertionError("Xet may upload")


def arrow():
    import pyarrow as pa
    from pyarrow import dataset, fs, parquet

    table = pa.table({"loss": [1.0]})
    uri = f"s3://key:secret@arrow/{{}}?region=us-east-1&scheme=http&endpoint_override={STORE.partition('//')[2]}"
    parquet.write_table(table, uri.format("losses"))
    dataset.write_dataset(table, uri.format("losses"), format="parquet")
    fs.copy_files(__file__, uri.format("code"))
    files, path = fs.FileSystem.from_uri(uri.format("last.pt"))
    fs.SubTreeFileSystem("arrow", files).delete_file("last.pt")
    assert files.open_input_stream(path).read() == OLD
    parquet.write_table(table, local := Path(os.environ["TMPDIR"], "losses"))
    assert parquet.read_table(local) == table


def step():
    pass


for name in sys.argv[1:]:
    globals()[name]()
for _ in range(100_000):
    step()
