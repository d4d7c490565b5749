"""What a log shipper and an OpenTelemetry collector receive."""

import json
from concurrent.futures import ThreadPoolExecutor
from urllib.request import urlopen

import grpc
from huggingface_hub import InferenceClient
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service
from server import serve

TRACE, PARENT = "0123456789abcdef" * 2, "fedcba9876543210"


class Collector(service.TraceServiceServicer):
    def __init__(self) -> None:
        self.batches: list = []

    def Export(self, request: messages.ExportTraceServiceRequest, context: object) -> object:
        self.batches += request.resource_spans
        return messages.ExportTraceServiceResponse()


def test_a_stream_joins_its_callers_trace_and_leaves_no_text() -> None:
    collector, listener = Collector(), grpc.server(ThreadPoolExecutor(1))
    service.add_TraceServiceServicer_to_server(collector, listener)
    endpoint = f"http://127.0.0.1:{listener.add_insecure_port('127.0.0.1:0')}"
    listener.start()
    flags = ["--json-output", "--otlp-endpoint", endpoint, "--otlp-service-name", "loom"]
    with serve(*flags, "--max-batch-total-tokens", "256") as (url, log):
        client = InferenceClient(url, headers={"traceparent": f"00-{TRACE}-{PARENT}-01"})
        urlopen(f"{url}/health").close()
        stream = client.text_generation("The capital of France is", max_new_tokens=2, stream=True)
        assert "".join(stream) == " Paris."
    listener.stop(None)

    [batch] = collector.batches
    [span] = batch.scope_spans[0].spans
    resource = {field.key: field.value.string_value for field in batch.resource.attributes}
    assert resource["service.name"] == "loom"
    assert (span.trace_id.hex(), span.parent_span_id.hex()) == (TRACE, PARENT)
    assert [event.name for event in span.events] == ["Success"]

    [success] = [line for line in map(json.loads, log) if line["message"] == "Success"]
    assert (success["generated_tokens"], success["span"]["route"]) == (2, "/")
    assert not any(word in f"{batch}{log}" for word in ["France", "Paris"])
