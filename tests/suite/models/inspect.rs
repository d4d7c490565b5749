//! `tokenloom inspect`.

use super::assert_says;
use super::files::write_split;
use crate::support::models::smollm;
use crate::support::server::tokenloom;
use serde_json::{Value, json};
use std::fs;
use std::path::Path;
use std::process::Stdio;
use tempfile::NamedTempFile;
use tokenloom::llama::gguf::{self, Metadata, Tensor};

/// What it prints, or else its log.
fn inspect(file: &Path, flags: &[&str]) -> Result<String, String> {
    let output = tokenloom().arg("inspect").arg(file).args(flags).output().unwrap();
    let [printed, log] = [output.stdout, output.stderr].map(|all| String::from_utf8(all).unwrap());
    match output.status.code() {
        Some(0) => Ok(printed),
        Some(1) => Err(log),
        _ => panic!("{}: {log}", output.status),
    }
}

fn as_json(file: &Path, flags: &[&str]) -> Value {
    serde_json::from_str(&inspect(file, &[&["--json"], flags].concat()).unwrap()).unwrap()
}

#[test]
fn the_facts_are_those_of_the_checkpoint() {
    let file = smollm("q8_0");
    let facts = as_json(&file, &[]);
    // From the model's config.json, and the hub's count of its parameters.
    for (name, expected) in [
        ("architecture", json!("llama")),
        ("type", json!("q8_0")),
        ("parameters", json!(134_515_008)),
        ("context_length", json!(8192)),
        ("layers", json!(30)),
        ("kv_heads", json!(3)),
        ("vocabulary", json!(49_152)),
        ("chat_template", json!(true)),
        ("tensors", json!({ "f32": 61, "q8_0": 211 })),
    ] {
        assert_eq!(facts["summary"][name], expected, "{name}");
    }
    assert_eq!(facts["metadata"]["llama.attention.layer_norm_rms_epsilon"], 1e-5);
    assert_eq!(facts["metadata"]["tokenizer.ggml.tokens"], json!({ "length": 49_152 }));
    assert_eq!(as_json(&file, &["--full"])["metadata"]["tokenizer.ggml.tokens"][2], "<|im_end|>");

    let brief = inspect(&file, &[]).unwrap();
    assert!(brief.contains("134,515,008") && brief.len() < 5000, "{brief}");
    assert_says(inspect(&file, &["--full"]).unwrap(), "q8_0    [49152, 576]");

    let mut command = tokenloom();
    let mut unread =
        command.args(["inspect", "--full"]).arg(file).stdout(Stdio::piped()).spawn().unwrap();
    drop(unread.stdout.take());
    assert!(unread.wait().unwrap().success());
}

#[test]
fn a_split_file_is_described_whole_and_a_bad_one_is_explained() {
    let folder = tempfile::tempdir().unwrap();
    let parts = write_split(folder.path(), "tiny");
    let facts = as_json(&parts[2], &[]);
    assert_eq!(facts, as_json(&parts[0], &[]));
    assert_eq!(facts["summary"]["tensors"], json!({ "f32": 21 }));

    let whole = fs::read(&parts[1]).unwrap();
    for (contents, cause) in [
        (&whole[..whole.len() - 1], "it is cut short, at"),
        (&whole[..100], "its header is cut short"),
        (b"\x89PNG\r\n", "it is not a GGUF file"),
    ] {
        fs::write(&parts[1], contents).unwrap();
        assert_says(inspect(&parts[0], &[]).unwrap_err(), &format!("00002-of-00003.gguf: {cause}"));
    }
}

#[test]
fn nothing_in_a_file_can_drive_the_terminal() {
    const TEXT: &str = "é\x1b]0;x\x07\r\x7f\u{9b}2J\u{202e}";
    let is_inert =
        |text: &str| !text.contains(['\x1b', '\x07', '\r', '\x7f', '\u{9b}', '\u{202e}']);
    let mut metadata = Metadata::default();
    metadata.set("general.name", TEXT);
    metadata.set(TEXT, vec![TEXT]);
    metadata.set("odd", vec![f32::INFINITY, -0.5]);
    let tensor = || Tensor::from_f32(TEXT, &[1], vec![0.0]);
    let file = NamedTempFile::new().unwrap();
    gguf::write(file.path(), &metadata, vec![tensor()]).unwrap();
    for flags in [&[][..], &["--full"], &["--json"]] {
        let printed = inspect(file.path(), flags).unwrap();
        assert!(is_inert(&printed) && printed.contains('é'), "{printed:?}");
    }
    let facts = as_json(file.path(), &[]);
    assert_eq!(
        facts["metadata"],
        json!({ "general.name": TEXT, TEXT: [TEXT], "odd": ["inf", -0.5] })
    );

    gguf::write(file.path(), &metadata, vec![tensor(), tensor()]).unwrap();
    let log = inspect(file.path(), &[]).unwrap_err();
    assert!(is_inert(&log) && log.contains("duplicate tensor name"), "{log:?}");
}
