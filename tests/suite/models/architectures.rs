//! BERT, T5 and Idefics3. The token ids and probabilities are from `transformers` 5.17.

use super::checkpoint::Checkpoint;
use super::{assert_says, by_id};
use crate::support::models::{FLAN_T5, MINILM, RERANKER, SMOLVLM, hub, locate};
use crate::support::server::Server;
use serde_json::{Value, json};
use std::fs;
use tokenloom::llama::Model;
use tokenloom::llama::gguf::Header;

/// The vocabulary and metadata of a model, whose `tokenizer.json` must have passed its check.
fn vocabulary(id: &str) -> Model {
    let located = hub(id);
    assert!(located.tokenizer_json.is_some());
    Model::load_vocab(&located.gguf).unwrap()
}

#[test]
fn bert_has_its_wordpieces_its_pooling_and_f16() {
    for (id, pooling) in [(MINILM, "1"), (RERANKER, "4")] {
        let model = vocabulary(id);
        assert_eq!(
            model.vocab().tokenize("Déjà vu: unaffable llamas ate 1969 apples!", true, true),
            [
                101, 2139, 3900, 24728, 1024, 14477, 20961, 3468, 2222, 8067, 2015, 8823, 3440,
                18108, 999, 102
            ]
        );
        assert_eq!(model.metadata("bert.pooling_type").unwrap(), pooling);
        assert_eq!(model.metadata("general.file_type").unwrap(), "1");
    }
}

#[test]
fn t5_normalizes_as_sentencepiece_does() {
    let text = "translate English to German:  The ﬁne house is wonderful.";
    let tokens = vocabulary(FLAN_T5).vocab().tokenize(text, true, true);
    assert_eq!(tokens, [13959, 1566, 12, 2968, 10, 37, 1399, 629, 19, 1627, 5, 1]);
}

#[test]
fn plain_t5_has_the_probabilities_of_transformers() {
    let server = Server::start(&hub("google-t5/t5-small:f16").gguf, &[]);
    let parameters = json!({ "max_new_tokens": 20, "details": true, "top_n_tokens": 3 });
    let prompt = "translate English to German: The fine house is wonderful.";
    let reply =
        server.post("/generate", &json!({ "inputs": prompt, "parameters": parameters })).ok();
    assert_eq!(reply["generated_text"], "Das schöne Haus ist wunderbar.");
    for (rank, expected) in [-0.7715, -2.4353, -2.8471].into_iter().enumerate() {
        let found = reply["details"]["top_tokens"][0][rank]["logprob"].as_f64().unwrap();
        assert!((found - expected).abs() < 0.01, "{found} is not {expected}");
    }
}

#[test]
fn a_projector_is_converted_with_its_model_and_found_beside_it() {
    let located = hub(SMOLVLM);
    let projector = located.projector.unwrap();
    let header = Header::read(&projector).unwrap();
    assert_eq!(header.text(c"clip.projector_type").unwrap(), "idefics3");

    let folder = tempfile::tempdir().unwrap();
    let link = |from, name| std::os::unix::fs::symlink(from, folder.path().join(name)).unwrap();
    link(&located.gguf, "eye.gguf");
    link(&projector, "mmproj-other.gguf");
    assert_eq!(locate(by_id(&folder)).unwrap().projector, None);
    link(&projector, "mmproj-eye.gguf");
    assert!(locate(by_id(&folder)).unwrap().projector.unwrap().ends_with("mmproj-eye.gguf"));
}

#[test]
fn settings_that_llama_cpp_would_ignore_are_refused() {
    let bert = json!({
        "architectures": ["BertModel"], "vocab_size": 288, "type_vocab_size": 2, "hidden_size": 64,
        "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2,
        "max_position_embeddings": 64,
    });
    let t5 = json!({
        "architectures": ["T5ForConditionalGeneration"], "vocab_size": 288, "d_model": 64,
        "d_ff": 64, "d_kv": 32, "num_heads": 2, "num_layers": 1, "layer_norm_epsilon": 1e-6,
        "relative_attention_num_buckets": 32,
    });
    let refusal = |config: Value, files: &[(&str, Value)]| {
        let folder = Checkpoint { config, ..Checkpoint::new() }.write();
        fs::create_dir(folder.path().join("1_Pooling")).unwrap();
        for (name, contents) in files {
            fs::write(folder.path().join(name), contents.to_string()).unwrap();
        }
        Checkpoint::convert(&folder, "f16").unwrap_err()
    };
    for (config, key, value, cause) in [
        (&bert, "hidden_act", json!("relu"), "activation `relu`"),
        (&bert, "position_embedding_type", json!("relative_key"), "`relative_key` is unknown"),
        (&bert, "num_attention_heads", json!(3), "3 heads do not divide"),
        (&t5, "feed_forward_proj", json!("gated-silu"), "activation `gated-silu`"),
        (&t5, "relative_attention_max_distance", json!(64), "distance of 128"),
        (&t5, "num_decoder_layers", json!(2), "deeper than its encoder"),
    ] {
        let mut config = config.clone();
        config[key] = value;
        assert_says(refusal(config, &[]), cause);
    }

    let pooling = json!({ "pooling_mode_mean_tokens": true, "pooling_mode_max_tokens": true });
    for (class, cause) in [("Dense", "Dense is unknown"), ("Pooling", "pooling_mode_max_tokens")] {
        let class = format!("sentence_transformers.models.{class}");
        let modules = json!([{ "type": class, "path": "1_Pooling" }]);
        let files = [("modules.json", modules), ("1_Pooling/config.json", pooling.clone())];
        assert_says(refusal(bert.clone(), &files), cause);
    }
}
