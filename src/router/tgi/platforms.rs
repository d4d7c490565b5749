//! The routes of SageMaker and Vertex AI, which wrap calls to the others.

use super::error::Error;
use super::request::Call;
use super::{Route, root, start};
use crate::router::body::{self, Body};
use crate::router::failure::Failure;
use crate::router::replies::refused;
use crate::router::{State, openai, state};
use axum::Json;
use axum::body::to_bytes;
use axum::extract::Request;
use axum::response::{IntoResponse, Response};
use futures_util::future::try_join_all;
use serde_json::{Value, json};

/// Answers as `/`, chat or completions would, by the field that holds the prompt.
pub async fn invocations(app: State, call: Request) -> Result<Response, Error> {
    let body = Body::read(call).await.map_err(refused)?;
    let has = |field| body.json.get(field).is_some();
    Ok(match (has("inputs"), has("messages"), has("prompt")) {
        (false, true, _) => openai::chat(app, body.forward()).await.into_response(),
        (false, false, true) => openai::completions(app, body.forward()).await.into_response(),
        _ => root(app, body.forward()).await?,
    })
}

/// The first instance that fails is the reply, and cancels the others.
pub async fn vertex(app: State, call: Request) -> Result<Response, Error> {
    let instances = instances(&app, call).await.map_err(refused)?;
    let predictions = instances.into_iter().map(|instance| async {
        match instance.json.get("inputs").is_none() && instance.json.get("messages").is_some() {
            true => predict_chat(&app, instance).await,
            false => {
                predict(&app, instance).await.map_err(|e| Error::from(e).into_response().into())
            }
        }
    });
    Ok(match try_join_all(predictions).await {
        Ok(predictions) => Json(json!({"predictions": predictions})).into_response(),
        Err(refusal) => *refusal,
    })
}

async fn instances(app: &State, call: Request) -> Result<Vec<Body>, Failure> {
    #[derive(serde::Deserialize)]
    struct Batch {
        instances: Vec<serde_json::Map<String, Value>>,
    }
    let Body { json, cache_scope } = Body::read(call).await?;
    state::refuse_misplaced(&json)?;
    let Batch { instances } = body::parse(&json)?;
    let (given, limit) = (instances.len(), app.admissible(app.options.max_client_batch_size));
    if !(1..=limit).contains(&given) {
        let cause = format!("`instances` must hold from 1 to {limit} instances. Given: {given}");
        return Err(Failure::Invalid(cause));
    }
    let best_of =
        |instance: &serde_json::Map<_, Value>| instance.get("parameters")?["best_of"].as_f64();
    let replies =
        instances.iter().map(|one| best_of(one).unwrap_or(1.0).max(1.0)).sum::<f64>() as usize;
    let limit = app.admissible(replies);
    if replies > limit {
        let cause = format!("`best_of` may add up to {limit} over `instances`. Given: {replies}");
        return Err(Failure::Invalid(cause));
    }
    let read = |instance| {
        let instance = Body::new(Value::Object(instance), cache_scope)?;
        // A prediction is one string.
        body::refuse(&instance.json, &[("stream", &[]), ("n", &["1"])]).map(|()| instance)
    };
    instances.into_iter().map(read).collect()
}

async fn predict(app: &State, instance: Body) -> Result<String, Failure> {
    let call = Call::read(instance).map_err(refused)?;
    let (writer, replies) = start(app, call, Route::Generate).await?;
    Ok(writer.whole(&replies.finish().await?.1).generated_text)
}

/// The text of the chat route's reply, or its tool calls as JSON.
async fn predict_chat(app: &State, instance: Body) -> Result<String, Box<Response>> {
    let reply = openai::chat(app.clone(), instance.forward()).await;
    let reply = reply.map_err(IntoResponse::into_response)?.into_body();
    let reply = to_bytes(reply, usize::MAX).await.expect("a whole reply is in memory");
    let reply: Value = serde_json::from_slice(&reply).expect("a whole reply is JSON");
    let message = &reply["choices"][0]["message"];
    Ok(match &message["tool_calls"] {
        Value::Null => message["content"].as_str().unwrap_or_default().to_owned(),
        calls => calls.to_string(),
    })
}
