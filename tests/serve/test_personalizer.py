"""Microsoft's two SDKs, with only the endpoint and the key changed."""

import pytest
from azure.ai.personalizer import PersonalizerAdministrationClient, PersonalizerClient
from azure.cognitiveservices import personalizer as older
from azure.cognitiveservices.personalizer.models import ErrorResponseException, RankableAction, RankRequest
from azure.core.credentials import AzureKeyCredential
from azure.core.exceptions import ClientAuthenticationError, HttpResponseError, ResourceNotFoundError
from msrest.authentication import CognitiveServicesCredentials

from tests.deployment import wait_until
from tests.serve.calls import KEY

DISHES = ["pasta", "salad", "soup", "cake"]
ACTIONS = [
    {"id": dish, "features": [{"kind": dish}, {"facts": {"spice": at}}]} for at, dish in enumerate(DISHES)
]
CONTEXT = [{"user": {"taste": "salty"}}, {"user": {"visits": 3}, "_note": "x"}, {"time": "morning"}]


@pytest.fixture
def sdk(shop):
    with PersonalizerClient(shop.url + "/", AzureKeyCredential(KEY)) as client:
        yield client


def test_the_older_sdk_ranks_rewards_and_activates(shop):
    client = older.PersonalizerClient(shop.url + "/", CognitiveServicesCredentials(KEY))
    actions = [RankableAction(**action) for action in ACTIONS]

    def rank(**options):
        return client.rank(RankRequest(actions=actions, context_features=CONTEXT, **options))

    plain = rank(excluded_actions=["pasta", "soup"], event_id="a/b ü?")
    client.events.reward(plain.event_id, 0.5)
    seen, unseen = rank(defer_activation=True), rank(defer_activation=True)
    client.events.activate(seen.event_id)
    with pytest.raises(ErrorResponseException) as refused:
        rank(excluded_actions=DISHES)
    assert (
        refused.value.error.error.code == "BadRequest"
        and "excludedActions" in refused.value.error.error.message
    )

    first, second, third = shop.outcomes("a/b ü?", seen.event_id, unseen.event_id)
    assert (first["arms"], first["rewards"]) == ([plain.reward_action_id], [0.5])
    assert first["context"] == {"user": {"taste": "salty", "visits": 3}, "time": "morning"}
    chances = {each.id: each.probability for each in plain.ranking}
    assert chances["pasta"] == chances["soup"] == 0 and sum(chances.values()) == pytest.approx(1)
    assert (plain.ranking[0].id, plain.ranking[0].probability) == (*first["arms"], *first["propensities"])
    assert "excluded" not in second and "excluded" in third


def test_the_newer_sdk_learns_what_each_taste_likes(sdk):
    likes = {"salty": "soup", "sweet": "cake"}

    def right():
        hits = 0
        for taste in [*likes] * 20:
            answer = sdk.rank(
                {"actions": ACTIONS, "contextFeatures": [{"likes": taste}], "deferActivation": True}
            )
            sdk.activate(answer["eventId"])
            if answer["rewardActionId"] == likes[taste]:
                sdk.reward(answer["eventId"], {"value": 1})
                hits += 1
        return hits >= 32  # by chance it is 10, and blind to the context 20

    wait_until(right, "the model to learn", every_s=1)


def test_slots_are_rewarded_by_their_ids(shop, sdk):
    slots = [{"id": "hero", "baselineAction": "soup"}, {"id": "side", "baselineAction": "cake"}]
    answer = sdk.rank_multi_slot({"actions": ACTIONS, "slots": slots, "deferActivation": True})
    sdk.activate_multi_slot(answer["eventId"])
    sdk.reward_multi_slot(answer["eventId"], {"reward": [{"slotId": "side", "value": 0.7}]})
    (outcome,) = shop.outcomes(answer["eventId"])
    assert [slot["id"] for slot in answer["slots"]] == ["hero", "side"] and "excluded" not in outcome
    assert (outcome["arms"], outcome["rewards"]) == ([s["rewardActionId"] for s in answer["slots"]], [0, 0.7])


def test_each_slot_keeps_its_own_exclusions(shop, sdk):
    slots = [
        {
            "id": "hero",
            "baselineAction": "soup",
            "excludedActions": ["cake"],
            "features": [{"size": "large"}],
        },
        {"id": "side", "baselineAction": "cake", "excludedActions": ["soup", "salad"]},
        {"id": "foot", "baselineAction": "pasta", "excludedActions": ["soup", "salad", "cake"]},
    ]
    answers = [sdk.rank_multi_slot({"actions": ACTIONS, "slots": slots}) for _ in range(30)]
    sdk.reward_multi_slot(answers[-1]["eventId"], {"reward": [{"slotId": "foot", "value": 1}]})
    shown = {tuple(slot["rewardActionId"] for slot in answer["slots"]) for answer in answers}
    assert shown <= {("soup", "cake", "pasta"), ("salad", "cake", "pasta")}
    assert shop.outcomes(answers[-1]["eventId"])[0]["rewards"] == [0, 0, 1]


@pytest.mark.parametrize(
    ("slots", "words"),
    [
        ([{"id": "a", "baselineAction": "tea"}], r"slots\[0\].baselineAction"),
        ([{"id": "a", "baselineAction": "soup", "excludedActions": ["soup"]}], r"slots\[0\].baselineAction"),
        ([{"id": "a", "baselineAction": "soup"}, {"id": "b", "baselineAction": "soup"}], "baselineAction"),
        ([{"id": "a", "baselineAction": "soup"}, {"id": "a", "baselineAction": "cake"}], r"slots\[1\].id"),
    ],
)
def test_slots_that_contradict_themselves_are_refused(sdk, slots, words):
    with pytest.raises(HttpResponseError, match=words):
        sdk.rank_multi_slot({"actions": ACTIONS, "slots": slots})


def test_refusals_become_the_sdks_own_exceptions(shop, sdk):
    with pytest.raises(HttpResponseError, match=r"actions\[4\].id") as refused:
        sdk.rank({"actions": [*ACTIONS, ACTIONS[0]]})
    assert refused.value.error.code == "BadRequest"
    with pytest.raises(ClientAuthenticationError):
        PersonalizerClient(shop.url, AzureKeyCredential("wrong")).rank({"actions": ACTIONS})
    with pytest.raises(ResourceNotFoundError, match="rank, reward and activate"):
        PersonalizerAdministrationClient(shop.url, AzureKeyCredential(KEY)).get_service_configuration()
