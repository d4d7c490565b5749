"""OpenAI's client, on Responses."""

import openai
from openai.types.responses import Response, ResponseInputParam
from test_tools import Weather


def test_a_response_streams_and_parses_into_a_class(client: openai.OpenAI) -> None:
    with client.responses.stream(
        model="any", input="What is the capital of France?", text_format=Weather, temperature=0
    ) as stream:
        pieces = [event.delta for event in stream if event.type == "response.output_text.delta"]
        response = stream.get_final_response()
    assert len(pieces) > 1 and "".join(pieces) == response.output_text
    assert response.output_parsed == Weather(city="Paris")


def test_a_call_goes_back_as_it_came(client: openai.OpenAI) -> None:
    items: ResponseInputParam = [{"role": "user", "content": "How warm is it in Paris?"}]
    schema = Weather.model_json_schema()
    response = client.responses.create(
        model="any",
        input=items,
        tools=[{"type": "function", "name": "weather", "parameters": schema, "strict": True}],
        tool_choice={"type": "function", "name": "weather"},
        temperature=0,
    )
    [call] = Response.model_validate(response.to_dict()).output
    assert call.type == "function_call" and call.arguments == '{"city": "Paris"}'

    items += [
        call.model_dump(),  # type: ignore[list-item]
        {"type": "function_call_output", "call_id": call.call_id, "output": "It is 23 degrees."},
    ]
    answer = client.responses.create(model="any", input=items, temperature=0, max_output_tokens=30)
    assert "23" in answer.output_text
