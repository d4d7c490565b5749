use super::{generate, joined, with};
use crate::support::server::{Answer, JSON, Server};
use serde_json::{Value, json};
use std::net::TcpListener;

const CAPITAL: &str = "The capital of France is";

#[test]
fn a_reply_has_details_and_headers() {
    let parameters = json!({"max_new_tokens": 2, "details": true, "top_n_tokens": 3});
    let answer = Server::smollm().post("/generate", &generate(CAPITAL, parameters));
    let reply = answer.ok();
    let details = &reply["details"];
    assert_eq!(reply["generated_text"], " Paris.");
    assert_eq!(details["finish_reason"], "length");
    assert_eq!((&details["seed"], &details["prefill"]), (&Value::Null, &json!([])));
    assert_eq!(details["top_tokens"][1].as_array().unwrap().len(), 3);
    assert_eq!(details["top_tokens"][0][0], details["tokens"][0]);
    for (name, value) in [("compute-characters", 24), ("prompt-tokens", 5), ("generated-tokens", 2)]
    {
        assert_eq!(answer.headers[format!("x-{name}")], value.to_string());
    }
    for span in ["compute", "total", "validation", "queue", "inference"] {
        answer.headers[format!("x-{span}-time")].to_str().unwrap().parse::<f64>().unwrap();
    }
}

#[test]
fn a_stream_says_what_a_whole_reply_says() {
    let server = Server::smollm();
    let parameters =
        json!({"do_sample": true, "seed": u64::MAX, "details": true, "return_full_text": true});
    let call = generate(CAPITAL, parameters);
    let (whole, stream) =
        (server.post("/generate", &call).ok(), server.post("/generate_stream", &call));
    let events = stream.events();
    let (last, earlier) = events.split_last().unwrap();
    assert!(!stream.text.contains("[DONE]"));
    assert!(earlier.iter().all(|e| e["generated_text"].is_null() && e["details"].is_null()));
    assert_eq!(last["index"], events.len());
    assert_eq!(last["generated_text"], whole["generated_text"]);
    assert_eq!(last["generated_text"], CAPITAL.to_owned() + &joined(&events, "/token/text"));
    assert_eq!(last["details"]["seed"], u64::MAX);
    assert_eq!(last["details"]["input_length"], 5);
}

#[test]
fn the_root_route_answers_with_an_array_or_a_stream() {
    let server = Server::tiny(&[]);
    let full = server.post("/generate", &generate("a", json!({"return_full_text": true}))).ok();
    assert_eq!(server.post("/", &generate("a", json!({}))).ok(), json!([full]));
    let stream = server.post("/", &with(generate("a", json!({})), json!({"stream": true})));
    assert_eq!(stream.events()[7]["generated_text"], full["generated_text"]);
}

#[test]
fn a_stop_string_is_found_inside_a_token_and_kept() {
    let call = generate(CAPITAL, json!({"stop": ["", "Pari"], "details": true}));
    let reply = Server::smollm().post("/generate", &call).ok();
    assert_eq!(reply["generated_text"], " Pari");
    assert_eq!(reply["details"]["finish_reason"], "stop_sequence");
}

#[test]
fn the_end_of_generation_is_a_token_but_no_text() {
    let grammar = json!({"type": "regex", "value": "a"});
    let call = generate("x", json!({"grammar": grammar, "details": true, "max_new_tokens": 2}));
    let reply = Server::tiny(&[]).post("/generate", &call).ok();
    assert_eq!(reply["generated_text"], "a");
    assert_eq!(reply["details"]["finish_reason"], "eos_token");
    let end = json!({"id": 257, "text": "<|im_end|>", "logprob": 0.0, "special": true});
    assert_eq!(reply["details"]["tokens"][1], end);
}

#[test]
fn filters_turn_sampling_on_and_shape_the_logprobs() {
    let server = Server::tiny(&[]);
    let details = |parameters| {
        let call = generate("abcabc", with(parameters, json!({"details": true, "seed": 1})));
        server.post("/generate", &call).ok()["details"].take()
    };
    let greedy = details(json!({"temperature": 1.0}));
    assert!(greedy["seed"].is_null() && greedy["tokens"][0]["logprob"].as_f64() < Some(0.0));
    for only_one in [json!({"top_k": 1}), json!({"top_p": 1e-6}), json!({"typical_p": 1e-6})] {
        let sampled = details(only_one);
        assert_eq!((&sampled["seed"], &sampled["tokens"][0]["logprob"]), (&json!(1), &json!(0.0)));
    }
    for penalty in [json!({"repetition_penalty": 2}), json!({"frequency_penalty": 2})] {
        assert_ne!(details(penalty)["tokens"], greedy["tokens"]);
    }
}

#[test]
fn a_call_as_people_type_it_gives_the_same_reply() {
    let server = Server::tiny(&[]);
    let clean = server.post("/generate", &generate("é", json!({}))).ok();
    let typed = "\u{FEFF}{\r\n\"inputs\": \"\\u00e9\", \"stream\": null, \"parameters\": {\"stop\": null, \
        \"max_new_tokens\": 8.0, \"do_sample\": null, \"best_of\": 1, \"watermark\": false, \"x\": 1}}\r\n";
    let headers = [("Content-Type", "Application/JSON; charset=UTF-8")];
    assert_eq!(Answer::from(server.send("/generate", &headers, typed)).ok(), clean);
}

#[test]
fn lengths_are_exact() {
    let server = Server::tiny(&["--max-input-tokens", "10", "--max-total-tokens", "16"]);
    let post = |inputs: &str, parameters| server.post("/generate", &generate(inputs, parameters));
    let to_the_limit = post("0123456789", json!({"max_new_tokens": null}));
    assert_eq!(to_the_limit.headers["x-generated-tokens"], "6");
    post("0123456789", json!({})).assert_refused(422, "<= 16. Given: 10 `inputs` tokens and 8");
    post("0123456789!", json!({})).assert_refused(422, "less than 10 tokens. Given: 11");

    let long = "x".repeat(1_900_000) + "tail";
    post(&long, json!({})).assert_refused(422, "less than 10 tokens. Given: over");
    assert_eq!(post(&long, json!({"truncate": 4})).ok(), post("tail", json!({})).ok());
}

#[test]
fn a_bad_parameter_is_named() {
    let server = Server::tiny(&[]);
    for (name, value) in [
        ("temperature", json!(0)),
        ("temperature", json!(1e99)),
        ("repetition_penalty", json!(-1)),
        ("frequency_penalty", json!(2.5)),
        ("top_p", json!(1.0)),
        ("typical_p", json!(0)),
        ("top_k", json!(0)),
        ("max_new_tokens", json!(0)),
        ("max_new_tokens", json!(u64::MAX)),
        ("top_n_tokens", json!(21)),
        ("truncate", json!(0)),
        ("stop", json!(vec!["a"; 33])),
        ("stop", json!(["a".repeat(1025)])),
        ("watermark", json!(true)),
        ("adapter_id", json!("lora")),
    ] {
        let call = generate("a", json!({name: value, "details": true}));
        let whole = server.post("/generate", &call);
        whole.assert_refused(422, &format!("`{name}`"));
        assert_eq!(whole.json()["error_type"], "validation");
        let stream = server.post("/generate_stream", &call);
        assert_eq!((stream.status, stream.events()), (200, vec![whole.json()]));
    }
    let empty = server.post("/generate", &json!({"inputs": ""})).json();
    assert_eq!(empty["error"], "Input validation error: `inputs` cannot be empty");
}

#[test]
fn a_bad_body_is_explained() {
    let server = Server::tiny(&["--payload-limit", "100"]);
    for (header, body, status, cause) in [
        (JSON, "{\"inputs\": ", 400, "line 1 column 11"),
        (JSON, r#"{"input": "a"}"#, 422, "missing field `inputs`"),
        (JSON, r#"{"inputs": "a", "parameters": {"seed": -1}}"#, 422, "parameters.seed"),
        (JSON, "7", 422, "a JSON object"),
        (JSON, &" ".repeat(101), 413, "length limit"),
        (("content-type", "text/plain"), r#"{"inputs": "a"}"#, 415, "application/json"),
    ] {
        for path in ["/generate", "/generate_stream"] {
            Answer::from(server.send(path, &[header], body)).assert_refused(status, cause);
        }
    }
}

#[test]
fn the_likeliest_of_several_replies_wins_and_its_seed_repeats_it() {
    let server = Server::tiny(&["--max-best-of", "4"]);
    let call = |more| generate("abc", with(json!({"do_sample": true, "details": true}), more));
    let answer = server.post("/generate", &call(json!({"best_of": 4})));
    let best = answer.ok();
    let mean = |details: &Value| {
        let tokens = details["tokens"].as_array().unwrap();
        tokens.iter().map(|token| token["logprob"].as_f64().unwrap()).sum::<f64>()
            / tokens.len() as f64
    };
    let others = best["details"]["best_of_sequences"].as_array().unwrap();
    assert_eq!((others.len(), &answer.headers["x-prompt-tokens"]), (3, &3.into()));
    assert!(others.iter().all(|other| mean(other) <= mean(&best["details"])));
    for details in others.iter().chain([&best["details"]]) {
        let again = server.post("/generate", &call(json!({"seed": details["seed"]}))).ok();
        assert_eq!(again["details"]["tokens"], details["tokens"]);
    }

    for (path, more, cause) in [
        ("/generate", json!({"best_of": 5}), "`best_of` must be > 0 and <= 4. Given: 5"),
        ("/generate", json!({"best_of": 2, "do_sample": false}), "you must use sampling"),
        ("/generate", json!({"best_of": 2, "seed": 1}), "`seed` must not be set"),
        ("/generate_stream", json!({"best_of": 2}), "`best_of` != 1 is not supported"),
        ("/generate_stream", json!({"decoder_input_details": true}), "`decoder_input_details`"),
    ] {
        let status = if path == "/generate" { 422 } else { 200 };
        server.post(path, &call(more)).assert_refused(status, cause);
    }
}

#[test]
fn a_prompt_is_scored_whole_even_when_it_is_cached() {
    let server = Server::tiny(&[]);
    let prompt = "A prompt that fills a few blocks of the prefix cache.";
    let details = |inputs: &str, parameters| {
        server.post("/generate", &generate(inputs, parameters)).ok()["details"].take()
    };
    let [first, second] = [(); 2].map(|()| details(prompt, json!({"decoder_input_details": true})));
    let prefill = first["prefill"].as_array().unwrap();
    assert_eq!(first["prefill"], second["prefill"]);
    assert_eq!(joined(prefill, "/text"), prompt);
    assert!(prefill[0]["logprob"].is_null() && prefill[1..].iter().all(|t| t["logprob"].is_f64()));

    // A token has the same score in a prompt as it had among the alternatives.
    let next = details(&prompt[..1], json!({"details": true, "top_n_tokens": 20}));
    let top = next["top_tokens"][0].as_array().unwrap();
    let ascii = top.iter().find(|token| token["id"].as_u64() < Some(128)).unwrap();
    let longer = format!("A{}", ascii["text"].as_str().unwrap());
    let scored = details(&longer, json!({"decoder_input_details": true}));
    assert_eq!(scored["prefill"][1]["logprob"], ascii["logprob"]);
}

#[test]
fn a_long_reply_is_one_sequence_of_exactly_its_budget() {
    let server = Server::tiny(&[]);
    let grammar = json!({"type": "regex", "value": "a[b-z]{2000}"});
    let parameters =
        json!({"max_new_tokens": 1500, "grammar": grammar, "decoder_input_details": true});
    let reply = server.post("/generate", &generate("xy", parameters)).ok();
    let text = reply["generated_text"].as_str().unwrap();
    assert_eq!((text.len(), text.rfind('a')), (1500, Some(0)));
    assert_eq!(reply["details"]["prefill"].as_array().unwrap().len(), 2);
}

#[test]
fn a_call_without_parameters_is_greedy() {
    let server = Server::tiny(&["--max-total-tokens", "9"]);
    let greedy = server.post("/generate", &generate("a", json!({"do_sample": false}))).ok();
    assert_eq!(server.post("/generate", &json!({"inputs": "a"})).ok(), greedy);
}

#[test]
fn a_stream_keeps_characters_whole() {
    let grammar = json!({"type": "regex", "value": "🦀歪🦀"});
    let call = generate("a", json!({"grammar": grammar, "max_new_tokens": 11}));
    let events = Server::tiny(&[]).post("/generate_stream", &call).events();
    assert_eq!((events.len(), joined(&events, "/token/text").as_str()), (11, "🦀歪🦀"));
}

#[test]
fn a_seed_has_64_bits_and_neighbours_change_nothing() {
    let server = Server::tiny(&[]);
    let tokens = |inputs: &str, seed: u64| {
        let parameters =
            json!({"seed": seed, "do_sample": true, "frequency_penalty": 1, "details": true});
        server.post("/generate", &generate(inputs, parameters)).ok()["details"]["tokens"].take()
    };
    let alone = tokens("abc", 1);
    assert_ne!(alone, tokens("abc", 1 << 32 | 1));
    let _long = server.open("/generate_stream", &generate("long", json!({"max_new_tokens": 4000})));
    assert_eq!(alone, tokens("abc", 1));
}

#[test]
fn penalties_see_the_whole_prompt_and_come_before_the_filters() {
    let server = Server::tiny(&[]);
    // Every ASCII character, further back than llama.cpp's own penalties look.
    let prompt = String::from_iter((0..128).chain([b'a'; 100]).map(char::from));
    let parameters = json!({"top_k": 1, "repetition_penalty": 1000, "details": true});
    let reply = server.post("/generate", &generate(&prompt, parameters)).ok();
    let tokens = reply["details"]["tokens"].as_array().unwrap();
    assert!(tokens.len() == 8 && tokens.iter().all(|token| token["id"].as_u64() >= Some(128)));
}

#[test]
fn the_link_to_an_image_is_only_text() {
    let host = TcpListener::bind("127.0.0.1:0").unwrap();
    host.set_nonblocking(true).unwrap();
    let link = format!("![](http://{}/x.png)", host.local_addr().unwrap());
    let answer = Server::tiny(&[]).post("/generate", &generate(&link, json!({})));
    assert_eq!(answer.headers["x-prompt-tokens"], link.len().to_string());
    assert!(host.accept().is_err());
}
