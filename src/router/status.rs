//! The routes that describe the model and the limits. None waits for the worker.

use super::State;
use axum::Json;
use serde_json::{Value, json};

pub async fn info(app: State) -> Json<Value> {
    let model = app.engine.loaded();
    Json(json!({
        "model_id": model.name,
        "model_sha": model.sha,
        "model_pipeline_tag": null,
        "max_concurrent_requests": model.limits.max_concurrent_requests,
        "max_best_of": app.options.max_best_of,
        "max_stop_sequences": model.limits.max_stop_sequences,
        "max_input_tokens": model.fit.max_input_tokens,
        "max_total_tokens": model.fit.max_total_tokens,
        "validation_workers": model.limits.validation_workers,
        "max_client_batch_size": app.options.max_client_batch_size,
        "router": env!("CARGO_PKG_NAME"),
        "version": env!("CARGO_PKG_VERSION"),
        "sha": null,
        "docker_label": null,
    }))
}

/// The model, then its adapters.
pub async fn models(app: State) -> Json<Value> {
    let model = app.engine.loaded();
    let entry = |id| json!({"id": id, "object": "model", "created": 0, "owned_by": model.name});
    let data: Vec<_> = [&model.name].into_iter().chain(&model.adapters).map(entry).collect();
    Json(json!({"object": "list", "data": data}))
}
