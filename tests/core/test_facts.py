import json
from pathlib import Path

import pytest
from msgspec import msgpack

from profiler_kit.core.errors import ProfkitError
from profiler_kit.core.facts import Compiler, Facts, Loader, Operators, SeenSettings, from_applied, to_applied
from profiler_kit.core.measurement import WarmUp
from profiler_kit.core.messages import Started
from profiler_kit.runtime.drivers.observer import Observer
from profiler_kit.storage import store

STORED = sorted((Path(__file__).parents[1] / "fixtures").rglob("run.json"))


def test_every_stored_result_keeps_its_keys_and_values():
    stored = [result.get("applied", {}) for path in STORED for result in json.loads(path.read_text())["results"]]
    assert any(stored) and [to_applied(from_applied(each)) for each in stored] == stored


def test_nulls_empty_values_and_unknown_keys_survive_a_message():
    applied = {"optimizer": None, "fused": None, "first_graph_break": None, "tf32": None, "layouts": {}, "in_use": []}
    applied |= {"pin_memory": 1, "graphs": 0, "of_another_release": [1], "loader": "a key named as a group is"}
    assert to_applied(msgpack.decode(msgpack.encode(from_applied(applied)), type=Facts)) == applied
    assert to_applied(Facts()) == {}


def test_no_two_facts_share_a_stored_key():
    names = [name for kind in (Facts, Loader, Compiler, Operators) for name in kind.__struct_fields__]
    assert len(names) == len(set(names))


def test_later_facts_replace_only_what_they_have_seen():
    first = Facts(loader=Loader(num_workers=2, epoch_start_ms=9.0), threads=4, switches={"a": 1})
    later = Facts(loader=Loader(epoch_start_ms=3.0), switches={"b": 2})
    assert first | later == Facts(
        loader=Loader(num_workers=2, epoch_start_ms=3.0), threads=4, switches={"a": 1, "b": 2}
    )


def test_an_epochs_start_is_spread_over_its_updates():
    facts = Facts(loader=Loader(num_workers=2, epoch_batches=9, epoch_start_ms=110.0), accumulation=2)
    assert (facts.loader.read_ahead, facts.epoch_steps, facts.epoch_start_ms_per_step(wait_ms=5.0)) == (4, 5, 20.0)


def test_unknown_threads_leave_the_configs_own():
    fields = SeenSettings(device="cpu").config_fields()
    assert (fields["device"], fields["batch_size"], fields.keys() & {"threads", "inference"}) == ("cpu", None, set())


def test_only_a_loop_that_was_observed_has_settings_of_its_own():
    started = Started(warm_up=WarmUp(first_step_ms=1, steps=0, step_ms=1))
    assert not started.settings
    Observer().describe(started)
    assert started.settings and started.settings.config_fields()["framework"] == "unknown"


def test_a_stored_fact_of_the_wrong_type_is_damage():
    run = json.loads(STORED[0].read_text())
    run["results"][0]["applied"] = {"graphs": "many"}
    with pytest.raises(ProfkitError, match=r"damaged.*graphs"):
        store.decode(json.dumps(run).encode(), "run.json")
