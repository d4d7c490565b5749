//! Architectures that go through `convert_hf_to_gguf.py`, here a stand-in that copies a model.

use super::checkpoint::Checkpoint;
use super::{assert_says, load, log_of, tokenloom};
use serde_json::json;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

#[test]
fn the_script_runs_only_if_it_is_there_and_the_repository_is_trusted() {
    let mut checkpoint = Checkpoint::new();
    let converted = checkpoint.write();
    let result = Checkpoint::convert(&converted, "f16").unwrap();
    let bin = tempfile::tempdir().unwrap();
    let (script, out) = (bin.path().join("convert_hf_to_gguf.py"), bin.path().join("out.gguf"));
    let convert = |checkpoint: &Checkpoint, extra_file: &str, flags: &[&str]| {
        let folder = checkpoint.write();
        fs::write(folder.path().join(extra_file), "").unwrap();
        let mut command = tokenloom(bin.path());
        log_of(
            command.env("PATH", bin.path()).arg("convert").args([folder.path(), &out]).args(flags),
        )
    };
    checkpoint.config["architectures"] = json!(["NovelForCausalLM"]);
    let error = convert(&checkpoint, "README.md", &[]).unwrap_err();
    assert_says(error, "NovelForCausalLM needs llama.cpp's convert_hf_to_gguf.py, which is not on");

    fs::write(&script, format!("#!/bin/sh\n/bin/cp {result:?} \"$5\"\n")).unwrap();
    fs::set_permissions(&script, Permissions::from_mode(0o755)).unwrap();
    assert_says(convert(&checkpoint, "novel.py", &[]).unwrap_err(), "the code that novel.py holds");
    let plain = checkpoint.settings.clone();
    checkpoint.settings["auto_map"] = json!({ "AutoTokenizer": ["other/repo--code.Class", null] });
    assert_says(convert(&checkpoint, "README.md", &[]).unwrap_err(), "--trust-remote-code");
    assert!(!out.exists());
    convert(&checkpoint, "novel.py", &["--trust-remote-code"]).unwrap();
    assert!(load(&out).weight_bytes() < load(&result).weight_bytes());

    checkpoint.settings = plain;
    convert(&checkpoint, "README.md", &[]).unwrap();
    checkpoint.tokenizer["model"]["merges"] = json!([]);
    assert_says(convert(&checkpoint, "README.md", &[]).unwrap_err(), "by tokenizer.json, but");

    fs::write(&script, "#!/bin/sh\nexit 3\n").unwrap();
    assert_says(convert(&checkpoint, "README.md", &[]).unwrap_err(), "failed (exit status: 3)");
}
