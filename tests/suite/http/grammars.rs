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
        (json!({"type": "ebnf"}), "unknown variant `ebnf`"),
        (schema(json!({"type": "array", "uniqueItems": true})), "uniqueItems"),
        (schema(json!({"type": "integer", "minimum": 2, "maximum": 1})), "minimum"),
        (schema(json!({"$ref": "#/$defs/missing"})), "missing"),
        (
            schema(json!({"allOf": [{"multipleOf": 4096}, {"multipleOf": 0.001}]})),
            "common multiple",
        ),
        (schema(nested(110)), "nesting"),
        (schema(nested(300)), "nesting"),
    ] {
        constrained(&server, &format).assert_refused(422, cause);
    }
    assert_eq!(constrained(&server, &schema(nested(90))).status, 200);
    let [a, b, c] = [0.01, 15.0, 1024.0].map(|step| json!({"type": "number", "multipleOf": step}));
    let unrelated = schema(json!({"properties": {"a": a, "b": b, "c": c}}));
    assert_eq!(constrained(&server, &unrelated).status, 200);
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
fn the_least_integer_does_not_overflow_the_stack() {
    let (server, least) = (Server::tiny(&[]), i64::MIN);
    for key in ["minimum", "exclusiveMinimum"] {
        let format = schema(json!({"type": "integer", key: least, "maximum": i64::MAX}));
        let options = json!({"response_format": format, "logit_bias": {"45": 100}});
        let number: i64 = text(server.post(CHAT, &chat("Hi", options))).parse().unwrap();
        assert!(number <= 0);
    }
    for (key, value) in [
        ("maximum", json!(least)),
        ("exclusiveMaximum", json!(-1e308)),
        ("enum", json!([1, least + 1])),
        ("const", json!({"type": 1, "minimum": least})),
    ] {
        let format = schema(json!({key: value}));
        constrained(&server, &format).assert_refused(422, "a number under");
    }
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

#[test]
fn gbnf_is_enforced_wherever_it_is_given() {
    let server = Server::tiny(&[]);
    let rules = "\u{FEFF}root ::= \"(\" (root | \"é\") \")\" # Nested\r\n";
    // `(` loses wherever it can.
    let options = json!({"logit_bias": {"40": -100}, "max_tokens": 20});
    let gbnf = json!({"type": "gbnf", "value": rules});
    for field in [json!({"grammar": rules}), json!({"response_format": gbnf})] {
        assert_eq!(text(server.post(CHAT, &chat("Hi", with(options.clone(), field)))), "(é)");
    }
    let call = generate("Hi", json!({"grammar": "root ::= \"a\""}));
    assert_eq!(server.post("/generate", &call).ok()["generated_text"], "a");

    let both = json!({"grammar": rules, "response_format": {"type": "json_object"}});
    server.post(CHAT, &chat("Hi", both)).assert_refused(422, "not both");
    let free = |options| text(server.post(CHAT, &chat("Hi", options)));
    assert_eq!(free(json!({"grammar": ""})), free(json!({})));
}

#[test]
fn bad_gbnf_is_refused_with_its_cause() {
    let server = Server::tiny(&[]);
    let root = |items: String| format!("root ::= {items}");
    let doubling = (0..60).map(|n| format!("r{n} ::= r{0} r{0}\n", n + 1)).collect::<String>();
    for (rules, cause) in [
        ("start ::= \"a\"".into(), "the rule `root` is not defined"),
        (root("word".into()), "the rule `word` is not defined"),
        ("\nroot = \"a\"".into(), "expected `::=` at line 2, column 6"),
        (root("(\"a\"".into()), "expected `)`"),
        (root("[a-".into()), "expected `]`"),
        (root(r#""\d""#.into()), "unknown escape"),
        (root(r#""\u12""#.into()), "4 hexadecimal digits"),
        (root("*".into()), "nothing to repeat"),
        (root("\"a\"{3,2}".into()), "less than the first"),
        (root("\"a\"{99999999999999999999}".into()), "over the limit"),
        (root("<[288]>".into()), "one of the model's tokens"),
        (root("<think>".into()), "no such token"),
        (root("root \"a\" | \"b\"".into()), "`root` is left-recursive"),
        (root("sum\nsum ::= gap (\"a\" | sum)\ngap ::= \" \"*".into()), "`sum` is left-recursive"),
        (root("\"a\" root".into()), "grammar is not valid"),
        (root("[z-a]".into()), "no text can satisfy it"),
        (root("(".repeat(100_000)), "nesting"),
        (root(format!("\"a\"{}", "?".repeat(100_000))), "rules and groups"),
        (root(format!("\"a\"{}", "?".repeat(1002))), "a chain of its rules"),
        (root("[ab]?".repeat(5001)), "its repeats"),
        (root("\"(\" ([ab]?){100000} root? \")\"".into()), "its repeats"),
        (root("(([ab] | \"\"){80}){80}".into()), "its repeats"),
        (root(format!("\"(\" root \")\" | \"{}\"", "ab".repeat(60_000))), "too large to compile"),
        (root("\"a\" ".repeat(100_000)), "its size in bytes"),
        (root(format!("r0\n{doubling}r60 ::= \"a\"")), "grammar is not valid"),
    ] {
        let answer = server.post(CHAT, &chat("Hi", json!({"grammar": rules})));
        answer.assert_refused(422, cause);
        assert!(answer.text.len() < 400, "{}", answer.text);
    }
}

#[test]
fn the_longest_chain_of_gbnf_rules_does_not_overflow_the_stack() {
    let server = Server::tiny(&[]);
    // The longest that becomes one lexeme, and the longest of all.
    for links in [500, 1001] {
        let rules = format!("root ::= \"a\" [b]{}", "?".repeat(links));
        let options = json!({"grammar": rules, "logit_bias": {"97": 100, "98": 100}});
        assert_eq!(text(server.post(CHAT, &chat("Hi", options))), "ab");
    }
}
