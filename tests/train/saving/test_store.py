"""Saving to and resuming from an S3 server on loopback."""

import os
import signal
import time
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from composer import Callback, Event
from composer.utils import S3ObjectStore

from composer_ext.train.saving.folder import record_path
from tests.expect import raises
from tests.parallel.jobs import DROPOUT, EVAL, gap, settings, train
from tests.ranks import run_ranks
from tests.s3 import s3, s3_environment, s3_server  # noqa: F401
from tests.train.saving.test_preemption import SignalAt, attempt, signal_from_outside

pytestmark = pytest.mark.usefixtures("s3")
SHARDED = {"fsdp_config": {"state_dict_type": "sharded"}}


@pytest.fixture
def bucket(request):
    return request.getfixturevalue("s3")


def saved(url, batches, **keys):
    keys = {"save_folder": f"{url}/{{run_name}}", "save_interval": "2ba", "autoresume": True, **keys}
    return settings(max_duration=f"{batches}ba", model=keys.pop("model", DROPOUT), **keys)


class FirstBatch(Callback):
    def fit_start(self, state, logger):
        self.number = int(state.timestamp.batch)


def resumed(url, keys):
    train(saved(url, 2, **keys))
    result = train(saved(url, 3, **keys), [first := FirstBatch()])
    assert first.number == 2
    return result


def on_a_rank(address, url):
    os.environ.update(s3_environment(address))
    unbroken = train(settings(model=DROPOUT, **SHARDED))
    kinds = {"full": {"fsdp_config": {}}, "sharded": SHARDED | {"save_in_background": True}}
    gaps = [gap(resumed(f"{url}/{name}", keys), unbroken) for name, keys in kinds.items()]
    return [*gaps, gap(preempted_in_a_long_upload(f"{url}/slow"), unbroken)]


def preempted_in_a_long_upload(url):
    """Rank 1 has nothing to upload. It must not wait for all of rank 0's in one collective, which would time out."""
    upload, signalled = S3ObjectStore.upload_object, []

    def slowly(store, key, file):
        if key.endswith(".pt") and not signalled:
            signalled.append(signal_from_outside(signal.SIGTERM))
            # Training has few collectives left to do, so only waiting in turns brings so many.
            enough, deadline = gathers.call_count + 12, time.monotonic() + 30
            while gathers.call_count < enough:
                assert time.monotonic() < deadline
                time.sleep(0.01)
        upload(store, key, file)

    yaml = saved(url, 9, fsdp_config={}, save_interval="1ba")
    with (
        patch.object(S3ObjectStore, "upload_object", slowly),
        patch("torch.distributed.all_gather_object", wraps=torch.distributed.all_gather_object) as gathers,
    ):
        assert attempt(yaml)[0] == 143
    return train(yaml | {"max_duration": "3ba"})


def test_both_kinds_resume_on_two_ranks_from_composers_layout(bucket):
    assert run_ranks(2, on_a_rank, os.environ["S3_ENDPOINT_URL"], bucket.url)[0] == [0, 0, 0]
    shards = [f"sharded/tiny/ep0-ba3/{name}" for name in (".metadata", "__0_0.distcp", "__1_0.distcp")]
    assert {*shards, "full/tiny/ep0-ba2-rank0.pt", "full/tiny/ep0-ba3-rank0.pt"} < {*bucket.keys()}
    links = {"full/tiny/latest-rank0.pt": "ep0-ba3-rank0.pt", "sharded/tiny/latest-sharded-rank0": "ep0-ba3"}
    for link, name in links.items():
        text = bucket.client.get_object(Bucket=bucket.name, Key=f"{link}.symlink")["Body"].read().decode()
        assert text == str(Path(link).with_name(name))
    uploads = [path for method, path in bucket.requests if method == "PUT"]
    assert uploads[-1].endswith(".symlink")


def test_a_checkpoint_with_no_record_resumes_past_an_upload_that_was_cut_short(bucket):
    keys = {"save_filename": "{batch}.pt.gz"}
    train(saved(bucket.url, 2, **keys))
    bucket.client.delete_object(Bucket=bucket.name, Key=str(record_path(Path("tiny/2.pt.gz"))))
    bucket.client.put_object(Bucket=bucket.name, Key="tiny/3.pt.gz", Body=b"with no link to it")
    result = train(saved(bucket.url, 3, **keys), [first := FirstBatch()])
    assert first.number == 2 and gap(result, train(settings(model=DROPOUT))) == 0


def test_a_run_that_was_preempted_on_an_epochs_last_batch_goes_on_under_names_with_no_epoch(bucket):
    keys = {"save_filename": "{batch}.pt", "save_interval": "1ep", "train_subset_num_batches": 2, **EVAL}
    [status] = run_ranks(1, preempted_in_evaluation, os.environ["S3_ENDPOINT_URL"], saved(bucket.url, 3, **keys))
    train(saved(bucket.url, 3, **keys), [first := FirstBatch()])
    assert (status, first.number) == (143, 2) and "tiny/3.pt" in bucket.keys()  # noqa: SIM118


def preempted_in_evaluation(address, yaml):
    os.environ.update(s3_environment(address))
    return attempt(yaml, SignalAt(Event.BATCH_END, 2, None, signal.SIGTERM))[0]


def test_another_runs_checkpoint_is_neither_taken_nor_overwritten(bucket):
    keys = {"save_folder": bucket.url}
    train(saved(bucket.url, 1, **keys))
    with raises("checkpoint-of-another-run", naming="run_name: tiny"):
        train(saved(bucket.url, 2, run_name="other", **keys))
    with raises("checkpoint-mismatch", naming="n_heads"):
        train(saved(bucket.url, 2, model={"n_heads": 4}, **keys))
    with raises("checkpoint-exists", naming=f"{bucket.url}/ep0-ba1-rank0.pt"):
        train(saved(bucket.url, 1, autoresume=False, **keys))


def test_a_missing_bucket_stops_the_run_before_it_trains(bucket):
    class NeverTrains(Callback):
        def batch_start(self, state, logger):
            pytest.fail("It trained.")

    with raises("store-failed", naming="s3://no-such-bucket/"):
        train(saved("s3://no-such-bucket", 1), [NeverTrains()])
