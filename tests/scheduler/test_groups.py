from random import Random

import pytest
from pydantic import ValidationError

from headrace.core.config.models import Llm
from headrace.scheduler.policy.groups import arrange
from headrace.scheduler.policy.weights import Override

OWN = {"triton": ["h:1"]}
VENDOR = {"openai": {"url": "https://vendor.example/v1"}}
TRIED = {"a": OWN, "v": VENDOR | {"allow_rollout": True}}
TUNED = {"triton": ["h:2"], "source": "tuned"}
WEIGHTS = {"a": 1.0, "v": 0.0}


def model(**pools):
    return Llm.model_validate({"source": "x", "pools": pools})


@pytest.mark.parametrize(
    ("pools", "override", "shares", "standby"),
    [
        ({"a": OWN, "b": OWN}, {}, {("a", "b"): 1}, ()),
        ({"a": OWN | {"weight": 3}, "b": OWN}, {}, {("a",): 0.75, ("b",): 0.25}, ()),
        (TRIED, {}, {("a",): 1}, ()),
        (TRIED, {"candidate": "v", "share": 0.25}, {("a",): 0.75, ("v",): 0.25}, ()),
        (TRIED, {"promoted": ["v"], "basis": WEIGHTS}, {("v",): 1}, (("a",),)),
        (TRIED, {"promoted": ["v"], "basis": WEIGHTS, "barred": ["v"]}, {("a",): 1}, ()),
        (TRIED, {"promoted": ["v"], "basis": {"a": 2.0}}, {("a",): 1}, ()),
        (
            {"a": OWN, "v": VENDOR | {"weight": 0}},
            {"candidate": "v", "share": 0.5},
            {("a",): 1},
            (),
        ),
        ({"a": OWN, "b": OWN}, {"barred": ["a"]}, {("b",): 1}, ()),
        ({"a": OWN, "t": TUNED}, {}, {("a",): 1}, ()),
        ({"a": OWN, "t": TUNED}, {"barred": ["a"]}, {("a",): 1}, ()),
        ({"a": OWN, "t": {"triton": ["h:2"], "revision": "r2"}}, {}, {("a",): 1}, ()),
        ({"a": OWN, "t": TUNED | {"source": "x"}}, {}, {("a", "t"): 1}, ()),
        ({"a": OWN, "t": TUNED | {"weight": 1}}, {}, {("a",): 0.5, ("t",): 0.5}, ()),
        ({"a": OWN, "t": TUNED}, {"candidate": "t", "share": 0.5}, {("a",): 0.5, ("t",): 0.5}, ()),
        (TRIED | {"t": TUNED}, {"promoted": ["v"], "basis": WEIGHTS}, {("v",): 1}, (("a",),)),
        ({"a": OWN}, {"barred": ["a"], "candidate": "gone"}, {("a",): 1}, ()),
    ],
)
def test_shares_follow_the_config_and_then_the_override(pools, override, shares, standby):
    split = arrange(model(**pools), Override(**override))
    assert (split.shares, split.standby) == (shares, standby)


def test_raising_a_share_moves_only_the_added_users():
    llm = model(a=OWN | {"weight": 2}, b=OWN | {"weight": 1}, c=OWN | {"weight": 0})

    def homes(share):
        split = arrange(llm, Override(candidate="c", share=share))
        return [split.ranked(f"user-{number}", Random())[0] for number in range(4000)]

    before, after = homes(0.05), homes(0.25)
    assert {new for old, new in zip(before, after, strict=True) if old != new} == {("c",)}
    shares = [after.count((pool,)) / 4000 for pool in "abc"]
    assert shares == pytest.approx([0.5, 0.25, 0.25], abs=0.02)


@pytest.mark.parametrize(
    ("pools", "message"),
    [
        ({"a": OWN, "v": VENDOR}, "say how much of the clients' text"),
        ({"a": OWN | {"weight": 0}}, "none would get any traffic"),
        ({"t": TUNED}, "make its `source` and `revision` the model's"),
        ({"a": OWN, "t": TUNED | OWN}, "h:1 is also in the pool a, which has another checkpoint"),
        ({"v": VENDOR | {"source": "tuned"}}, "name it in `openai.model`"),
        ({"a": OWN, "v": VENDOR | {"spill": None}}, "give it a max_usd_per_hour"),
        ({"a": OWN, "v": VENDOR | {"spill": {"max_usd_per_hour": 1}}}, "needs the prices"),
    ],
)
def test_config_that_would_leak_or_spend_by_accident_is_refused(pools, message):
    with pytest.raises(ValidationError, match=message):
        model(**pools)
