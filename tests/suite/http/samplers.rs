//! Every dialect has every sampler, under one name.

use super::{COMPLETIONS, generate, joined, with};
use crate::support::server::{Answer, Server};
use serde_json::{Value, json};

/// The answers of TGI's route and of OpenAI's.
fn both(server: &Server, options: Value) -> [Answer; 2] {
    let options = with(json!({"seed": 1, "temperature": 2}), options);
    let tgi = generate("abcabc", with(options.clone(), json!({"max_new_tokens": 60})));
    let openai = with(options, json!({"prompt": "abcabc", "max_tokens": 60}));
    [server.post("/generate", &tgi), server.post(COMPLETIONS, &openai)]
}

fn text(server: &Server, options: Value) -> String {
    let [tgi, openai] = both(server, options).map(|answer| answer.ok());
    assert_eq!(tgi["generated_text"], openai["choices"][0]["text"]);
    joined(&[tgi], "/generated_text")
}

#[test]
fn each_option_changes_the_reply_alike_in_both_dialects() {
    let server = Server::tiny(&[]);
    // Nothing ends these replies early.
    let text = |options| text(&server, with(json!({"logit_bias": [[257, false]]}), options));
    let mut replies = vec![text(json!({}))];
    for options in [
        json!({"tfs_z": 0.6}),
        json!({"dynatemp_range": 1.9}),
        json!({"dynatemp_range": 1.9, "dynatemp_exponent": 8}),
        json!({"mirostat": 1}),
        json!({"mirostat": 2}),
        json!({"mirostat": 2, "mirostat_tau": 2}),
        json!({"mirostat": 2, "mirostat_tau": 2, "mirostat_eta": 1}),
        json!({"repeat_penalty": 3}),
        json!({"repeat_penalty": 3, "repeat_last_n": 4}),
        json!({"presence_penalty": 2}),
        json!({"logit_bias": {"65": 9}}),
    ] {
        let reply = text(options.clone());
        assert!(!replies.contains(&reply), "{options}");
        replies.push(reply);
    }
    let off = json!({
        "tfs_z": 1, "dynatemp_range": 0, "mirostat": 0, "mirostat_tau": 5, "repeat_penalty": 3,
        "repeat_last_n": 0, "xtc_probability": 0, "top_n_sigma": -1, "min_keep": 0,
    });
    assert_eq!(text(off), replies[0]);

    let twice = |other| json!({"repeat_penalty": 3, "repetition_penalty": other});
    assert_eq!(text(twice(3)), text(json!({"repetition_penalty": 3})));
    both(&server, twice(2)).iter().for_each(|answer| answer.assert_refused(422, "equal to"));
}

#[test]
fn the_newline_can_be_spared() {
    let server = Server::tiny(&[]);
    let newlines = |penalize_nl| {
        let options = json!({
            "prompt": "a", "max_tokens": 60, "temperature": 0, "logit_bias": {"10": 40},
            "frequency_penalty": 2, "penalize_nl": penalize_nl,
        });
        joined(&[server.post(COMPLETIONS, &options).ok()], "/choices/0/text").matches('\n').count()
    };
    assert_eq!(newlines(false), 60);
    assert!(newlines(true) < 30);
}

#[test]
fn forced_text_does_not_make_mirostat_depend_on_logprobs() {
    let server = Server::tiny(&[]);
    let format = json!({"type": "regex", "value": "([a-z]{3} and so on ){6}"});
    let call = json!({
        "prompt": "a", "seed": 1, "temperature": 3, "mirostat": 2, "mirostat_tau": 1,
        "max_tokens": 99, "response_format": format,
    });
    let text = |call| joined(&[server.post(COMPLETIONS, &call).ok()], "/choices/0/text");
    assert_eq!(text(call.clone()), text(with(call, json!({"logprobs": 1}))));
}

#[test]
fn a_bad_value_is_named() {
    let server = Server::tiny(&[]);
    for (name, value) in [
        ("tfs_z", json!(1.5)),
        ("dynatemp_range", json!(-1)),
        ("dynatemp_exponent", json!(-1)),
        ("mirostat", json!(3)),
        ("mirostat", json!("two")),
        ("mirostat_tau", json!(1e99)),
        ("mirostat_eta", json!(-0.1)),
        ("repeat_last_n", json!(-2)),
        ("penalize_nl", json!(1)),
        ("logit_bias", json!([["word", 1]])),
        ("dry_multiplier", json!(0.8)),
        ("min_keep", json!(5)),
    ] {
        let options = with(json!({"mirostat": 2, "dynatemp_range": 1}), json!({name: value}));
        both(&server, options).iter().for_each(|answer| answer.assert_refused(422, name));
    }
}
