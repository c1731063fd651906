"""What decides whether a request's body is parsed on the event loop or in a thread."""

import json

import pytest

from appliance.frontend.inputs.body_reader import parsing_cost

IDS = list(range(10_000, 14_200))


@pytest.mark.parametrize("separators", [(",", ":"), (", ", ": ")])
@pytest.mark.parametrize("field", ["input_ids", "prompt"])
def test_a_prompt_of_token_ids_costs_less_than_the_same_list_elsewhere(field, separators):
    def cost(name):
        return parsing_cost(json.dumps({"n": 1, name: IDS}, separators=separators).encode())

    assert cost(field) < 256
    assert cost("messages") > 1024
