//! The code that compiles in the user's crate. It only copies fields.

/// Makes an [`Engine`](crate::engine::Engine) a `Backend` for TGI's router, given the paths of that
/// crate and of the `metrics` crate that it uses:
///
/// ```text
/// let backend = tokenloom::tgi_backend!(engine, text_generation_router, metrics);
/// ```
#[macro_export]
macro_rules! tgi_backend {
    ($engine:expr, $router:path, $metrics:path $(,)?) => {{
        let engine = $engine;
        {
            use ::std::result::Result;
            use their::infer::{Backend, GeneratedText, InferError, InferStreamResponse};
            use their::validation::{Chunk, ValidGenerateRequest, ValidGrammar, ValidationError};
            use $crate::backend::FinishReason;
            use $crate::plugin::tokio::sync::TryAcquireError;
            use $crate::plugin::{Change, End, Failure, Plugin, Request, Response, Token};
            use $crate::plugin::{UnboundedReceiverStream, async_trait};
            use {$metrics as their_metrics, $router as their};

            type Responses = UnboundedReceiverStream<Result<InferStreamResponse, InferError>>;

            struct Tokenloom(Plugin);

            #[async_trait]
            impl Backend for Tokenloom {
                fn schedule(&self, valid: ValidGenerateRequest) -> Result<Responses, InferError> {
                    let request = request(valid).map_err(InferError::ValidationError)?;
                    Ok(self.0.schedule(request, response, error))
                }

                async fn health(&self, _current_health: bool) -> bool {
                    self.0.engine.is_healthy().await
                }

                fn start_health(&self) -> bool {
                    true
                }

                fn name(&self) -> &'static str {
                    "tokenloom"
                }
            }

            fn request(valid: ValidGenerateRequest) -> Result<Request, ValidationError> {
                let (parameters, stopping) = (valid.parameters, valid.stopping_parameters);
                let texts = valid.inputs.into_iter().map(|chunk| match chunk {
                    Chunk::Text(text) => text,
                    Chunk::Image(image) => $crate::engine::Image::markdown(&image.data),
                });
                let regex = parameters.grammar.map(|grammar| match grammar {
                    ValidGrammar::Regex(regex) => Ok(regex),
                    // The router turns every schema into a regular expression.
                    ValidGrammar::Json(_) => Err(ValidationError::Grammar),
                });
                Ok(Request {
                    inputs: texts.collect(),
                    input_length: valid.input_length as usize,
                    truncate: valid.truncate as usize,
                    is_chat: !valid.add_special_tokens,
                    max_total_new_tokens: stopping.max_total_new_tokens as usize,
                    do_sample: parameters.do_sample,
                    draw: $crate::decode::Draw {
                        temperature: parameters.temperature,
                        top_k: parameters.top_k as usize,
                        top_p: parameters.top_p,
                        typical_p: parameters.typical_p,
                        ..$crate::decode::Draw::seeded(parameters.seed)
                    },
                    repetition_penalty: parameters.repetition_penalty,
                    frequency_penalty: parameters.frequency_penalty,
                    watermark: parameters.watermark,
                    regex: regex.transpose()?,
                    stop_sequences: stopping.stop_sequences,
                    top_n_tokens: valid.top_n_tokens as usize,
                    decoder_input_details: valid.decoder_input_details,
                    adapter_id: valid.adapter_id,
                })
            }

            fn response(response: Response) -> InferStreamResponse {
                let prefill =
                    |Token { id, text, logprob, .. }| their::PrefillToken { id, text, logprob };
                let wire = |Token { id, text, logprob, special }| their::Token {
                    id,
                    text,
                    logprob,
                    special,
                };
                let (token, top_tokens, end) = match response {
                    Response::Prefill(all) => {
                        return InferStreamResponse::Prefill(
                            all.into_iter().map(prefill).collect(),
                        );
                    }
                    Response::Token { token, top_tokens, end } => {
                        (wire(token), top_tokens.into_iter().map(wire).collect(), end)
                    }
                };
                let Some(End { text, seed, summary }) = end else {
                    return InferStreamResponse::Intermediate { token, top_tokens };
                };
                let finish_reason = match summary.finish_reason {
                    FinishReason::Length => their::FinishReason::Length,
                    FinishReason::EndOfGeneration => their::FinishReason::EndOfSequenceToken,
                    FinishReason::StopString => their::FinishReason::StopSequence,
                };
                let generated_tokens = summary.generated_tokens as u32;
                InferStreamResponse::End {
                    token,
                    top_tokens,
                    generated_text: GeneratedText { text, generated_tokens, finish_reason, seed },
                    start: summary.started.into(),
                    queued: summary.queued.into(),
                }
            }

            fn error(failure: Failure) -> InferError {
                InferError::ValidationError(match failure {
                    Failure::Overloaded => {
                        return InferError::Overloaded(TryAcquireError::NoPermits);
                    }
                    Failure::Generation(cause) => return InferError::GenerationError(cause),
                    Failure::TotalLength { limit, prompt, reply } => {
                        ValidationError::MaxTotalTokens(limit, prompt, reply as u32)
                    }
                    Failure::Grammar(cause) => ValidationError::InvalidGrammar(cause),
                    // No variant is meant for a backend's own words.
                    Failure::Invalid(cause) => ValidationError::Tokenizer(cause),
                })
            }

            fn publish(name: String, labels: &[(String, String)], change: Change) {
                use their_metrics::{Label, counter, gauge, histogram};
                let labels: Vec<_> = labels.iter().map(Label::from).collect();
                match change {
                    Change::CounterUp(value) => counter!(name, labels).increment(value),
                    Change::CounterTo(value) => counter!(name, labels).absolute(value),
                    Change::GaugeUp(value) => gauge!(name, labels).increment(value),
                    Change::GaugeTo(value) => gauge!(name, labels).set(value),
                    Change::Sample(value) => histogram!(name, labels).record(value),
                }
            }

            Tokenloom(Plugin::new(engine, publish))
        }
    }};
}
