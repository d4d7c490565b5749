use text_generation_router::{logging, server, usage_stats::UsageStatsLevel};
use tokenloom::engine::{Engine, Loaded, Options};
use tokenloom::model::Source;

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    logging::init_logging(None, "tgi".into(), false);
    let model_id = std::env::args().nth(1).ok_or("usage: my-tgi MODEL_ID [GGUF]")?;
    let gguf = std::env::args().nth(2).map(Into::into);
    let source = Source { model_id: Some(model_id.clone()), gguf, ..Source::default() };
    let loaded = Loaded::open(source.locate().await?, Options::default())?;
    let (fit, limits) = (loaded.fit, loaded.limits);
    let engine = Engine::start(loaded).await?;

    server::run(
        tokenloom::tgi_backend!(engine, text_generation_router, metrics),
        limits.max_concurrent_requests.get(), 2, // best_of
        limits.max_stop_sequences, limits.max_top_n_tokens as u32,
        fit.max_input_tokens, fit.max_total_tokens, limits.validation_workers.get(),
        None, // API key
        model_id, None, None, false, // tokenizer, its config, revision, remote code
        "127.0.0.1".into(), 3000, None, // host, port, CORS origins
        false, None, None, // ngrok
        false, 4, UsageStatsLevel::Off, // grammars off, prompts in a call, usage reports
        2_000_000, 0, 0, // bytes in a body and in a fetched image, Prometheus port
    )
    .await?;
    Ok(())
}
