use super::{CHAT, chat, generate, joined, with};
use crate::support::server::{Answer, Server};
use serde_json::{Map, Value, json};

fn constrained(server: &Server, format: &Value) -> Answer {
    server.post(CHAT, &chat("Hi", json!({"response_format": format, "max_tokens": 60})))
}

fn schema(schema: Value) -> Value {
    json!({"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}})
}

fn text(answer: Answer) -> String {
    joined(&[answer.ok()], "/choices/0/message/content")
}

#[test]
fn every_spelling_of_a_schema_is_enforced() {
    let server = Server::tiny(&[]);
    let seven = json!({"type": "integer", "minimum": 7, "maximum": 7});
    let record =
        json!({"properties": {"n": seven}, "required": ["n"], "additionalProperties": false});
    for format in [
        schema(record.clone()),
        json!({"type": "json", "value": record}),
        json!({"type": "json", "value": record.to_string()}),
        json!({"type": "json_object", "value": record}),
        json!({"type": "json_schema", "value": {"schema": record}}),
    ] {
        assert_eq!(text(constrained(&server, &format)), r#"{"n": 7}"#);
        let call = generate("Hi", json!({"grammar": format, "max_new_tokens": 20}));
        assert_eq!(server.post("/generate", &call).ok()["generated_text"], r#"{"n": 7}"#);
    }
    assert!(text(constrained(&server, &json!({"type": "json_object"}))).starts_with('{'));
}

#[test]
fn a_schema_may_refer_to_itself() {
    let list = json!({"type": "array", "items": {"$ref": "#"}, "maxItems": 1});
    // `[` wins wherever it is allowed.
    let options = json!({"response_format": schema(list), "logit_bias": {"91": 100}});
    assert_eq!(text(Server::tiny(&[]).post(CHAT, &chat("Hi", options))), "[".repeat(8));
}

#[test]
fn characters_stream_whole() {
    let options =
        json!({"response_format": {"type": "regex", "value": "🦀歪🦀"}, "max_tokens": 20});
    let call = chat("Hi", with(options, json!({"stream": true})));
    let chunks = Server::tiny(&[]).post(CHAT, &call).events();
    assert_eq!(joined(&chunks, "/choices/0/delta/content"), "🦀歪🦀");
}

#[test]
fn a_bad_grammar_is_refused_with_its_cause() {
    let server = Server::tiny(&[]);
    let nested = |depth| (0..depth).fold(json!({}), |items, _| json!({"items": items}));
    let regex = |value: String| json!({"type": "regex", "value": value});
    for (format, cause) in [
        (regex("(a".into()), "unclosed group"),
        (regex("(?=a)".into()), "look-around"),
        (regex("(".repeat(5000) + &")".repeat(5000)), "nested"),
        (regex("a?".repeat(9000)), "regular expressions"),
        (schema(json!({"items": {"pattern": "a?".repeat(9000)}})), "regular expressions"),
        (schema(json!({"const": "a".repeat(300_000)})), "its size in bytes"),
        (schema(json!({"required": vec!["a"; 5001]})), "number of properties"),
        (schema(json!({"properties": {"a": {"$ref": "#"}}, "required": ["a"]})), "grammar"),
        (json!({"type": "json", "value": "{"}), "EOF"),
        (json!({"type": "json", "value": 1}), "JSON object"),
        (json!({"type": "gbnf"}), "unknown variant `gbnf`"),
        (schema(json!({"type": "array", "uniqueItems": true})), "uniqueItems"),
        (schema(json!({"type": "integer", "minimum": 2, "maximum": 1})), "minimum"),
        (schema(json!({"$ref": "#/$defs/missing"})), "missing"),
        (schema(nested(110)), "nesting"),
        (schema(nested(300)), "nesting"),
    ] {
        constrained(&server, &format).assert_refused(422, cause);
    }
    assert_eq!(constrained(&server, &schema(nested(90))).status, 200);
}

#[test]
fn the_longest_chain_of_references_does_not_overflow_the_stack() {
    let links = 7500;
    let link = |n| (format!("{n}"), json!({"$ref": format!("#/$defs/{}", n + 1)}));
    let mut definitions: Map<_, _> = (0..links).map(link).collect();
    definitions.insert(links.to_string(), json!({"const": 1}));
    let format = schema(json!({"$ref": "#/$defs/0", "$defs": definitions}));
    assert_eq!(text(constrained(&Server::tiny(&[]), &format)), "1");
}

#[test]
fn only_tgis_forms_forbid_unlisted_keys() {
    let server = Server::tiny(&[]);
    let record = json!({"properties": {"n": {"const": 7}}, "required": ["n"]});
    for (format, expected) in [
        (json!({"type": "json", "value": record}), r#"{"n": 7}"#),
        (json!({"type": "json_schema", "value": {"schema": record}}), r#"{"n": 7}"#),
        (schema(record), r#"{"n": 7,"#),
    ] {
        // `,` wins wherever it is allowed.
        let options = json!({"response_format": format, "logit_bias": {"44": 100}});
        assert_eq!(text(server.post(CHAT, &chat("Hi", options))), expected);
    }
}
