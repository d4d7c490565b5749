//! `/v1/rerank`, in the shape that Jina and Cohere share.

use crate::engine::{Ranked, RerankRequest};
use crate::router::State;
use crate::router::body::Unsupported;
use crate::router::openai::Error;
use axum::Json;
use axum::extract::Request;
use serde::Deserialize;
use serde_json::{Value, json};

/// What the users of other servers bring along.
const UNSUPPORTED: &Unsupported = &[
    ("max_tokens_per_doc", &[]),
    ("max_chunks_per_doc", &["1"]),
    ("rank_fields", &["text"]),
    ("truncate_prompt_tokens", &[]),
    ("truncation_direction", &["right", "Right"]),
    ("instruction", &[]),
    ("top_k", &[]),
];

#[derive(Deserialize)]
struct Options {
    query: String,
    documents: Vec<Document>,
    /// 0 is all, as in vLLM.
    #[serde(default)]
    top_n: usize,
    #[serde(default)]
    return_documents: bool,
    #[serde(default)]
    raw_scores: bool,
    #[serde(default)]
    truncate: bool,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string, or an object with a `text`")]
enum Document {
    Text(String),
    Object { text: String },
}

impl Document {
    fn text(&self) -> &str {
        let (Document::Text(text) | Document::Object { text }) = self;
        text
    }
}

pub async fn rerank(app: State, call: Request) -> Result<Json<Value>, Error> {
    let (options, model) = super::read(&app, call, UNSUPPORTED).await?;
    let Options { query, documents, top_n, return_documents, raw_scores, truncate } = options;
    let texts = documents.iter().map(|document| document.text().to_owned()).collect();
    let request = app.engine.rerank(RerankRequest { query, documents: texts, truncate });
    let ranking = super::observed(request, |ranking| ranking.usage).await?;

    let result = |ranked: Ranked| {
        let score = if raw_scores { ranked.logit.into() } else { ranked.relevance() };
        let mut result = json!({"index": ranked.index, "relevance_score": score});
        if return_documents {
            result["document"] = json!({"text": documents[ranked.index].text()});
        }
        result
    };
    let best = ranking.documents.into_iter().take(if top_n == 0 { usize::MAX } else { top_n });
    let (results, usage) = (Value::from_iter(best.map(result)), super::usage(ranking.usage));
    Ok(Json(json!({"object": "list", "model": model, "results": results, "usage": usage})))
}
