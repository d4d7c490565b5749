//! A stand-in for the crate `text-generation-router`: the names that a backend can use.

// A backend needs only some of them.
#![allow(dead_code)]

#[derive(Clone, Debug)]
pub struct Token {
    pub id: u32,
    pub text: String,
    pub logprob: f32,
    pub special: bool,
}

#[derive(Debug)]
pub struct PrefillToken {
    pub id: u32,
    pub text: String,
    pub logprob: f32,
}

#[derive(Clone, Debug)]
pub enum FinishReason {
    Length,
    EndOfSequenceToken,
    StopSequence,
}

pub mod infer {
    use super::validation::{ValidGenerateRequest, ValidationError};
    use super::{FinishReason, PrefillToken, Token};
    use tokio::time::Instant;
    use tokio_stream::wrappers::UnboundedReceiverStream;

    #[async_trait::async_trait]
    pub trait Backend {
        fn schedule(
            &self,
            request: ValidGenerateRequest,
        ) -> Result<UnboundedReceiverStream<Result<InferStreamResponse, InferError>>, InferError>;

        async fn health(&self, current_health: bool) -> bool;

        fn start_health(&self) -> bool {
            false
        }

        fn name(&self) -> &'static str;
    }

    #[derive(Debug)]
    pub enum InferStreamResponse {
        Prefill(Vec<PrefillToken>),
        Intermediate {
            token: Token,
            top_tokens: Vec<Token>,
        },
        End {
            token: Token,
            top_tokens: Vec<Token>,
            generated_text: GeneratedText,
            start: Instant,
            queued: Instant,
        },
    }

    #[derive(Debug)]
    pub struct GeneratedText {
        pub text: String,
        pub generated_tokens: u32,
        pub finish_reason: FinishReason,
        pub seed: Option<u64>,
    }

    #[derive(Debug)]
    pub enum InferError {
        GenerationError(String),
        Overloaded(tokio::sync::TryAcquireError),
        ValidationError(ValidationError),
        IncompleteGeneration,
    }
}

pub mod validation {
    #[derive(Clone, Debug, Default)]
    pub struct ValidGenerateRequest {
        pub inputs: Vec<Chunk>,
        pub input_ids: Option<std::sync::Arc<Vec<u32>>>,
        pub input_length: u32,
        pub truncate: u32,
        pub add_special_tokens: bool,
        pub decoder_input_details: bool,
        pub parameters: ValidParameters,
        pub stopping_parameters: ValidStoppingParameters,
        pub top_n_tokens: u32,
        pub adapter_id: Option<String>,
    }

    #[derive(Clone, Debug, Default)]
    pub struct ValidParameters {
        pub temperature: f32,
        pub top_k: u32,
        pub top_p: f32,
        pub typical_p: f32,
        pub do_sample: bool,
        pub seed: u64,
        pub repetition_penalty: f32,
        pub frequency_penalty: f32,
        pub watermark: bool,
        pub grammar: Option<ValidGrammar>,
    }

    #[derive(Clone, Debug, Default)]
    pub struct ValidStoppingParameters {
        pub max_new_tokens: u32,
        pub max_total_new_tokens: u32,
        pub stop_sequences: Vec<String>,
        pub ignore_eos_token: bool,
    }

    #[derive(Clone, Debug)]
    pub enum ValidGrammar {
        Json(String),
        Regex(String),
    }

    #[derive(Clone, Debug)]
    pub enum Chunk {
        Text(String),
        Image(Image),
    }

    #[derive(Clone, Debug, Default)]
    pub struct Image {
        pub data: Vec<u8>,
        pub mimetype: String,
    }

    #[derive(Debug)]
    pub enum ValidationError {
        Grammar,
        InvalidGrammar(String),
        Tokenizer(String),
        MaxTotalTokens(usize, usize, u32),
        UnsupportedModality(&'static str),
    }
}

pub mod logging {
    pub fn init_logging(_otlp_endpoint: Option<String>, _service_name: String, _json: bool) {}
}

pub mod usage_stats {
    pub enum UsageStatsLevel {
        On,
        NoStack,
        Off,
    }
}

pub mod server {
    /// Only there to be type-checked against.
    #[allow(clippy::too_many_arguments, unused_variables)]
    #[rustfmt::skip]
    pub async fn run(
        backend: impl super::infer::Backend + Send + Sync + 'static,
        max_concurrent_requests: usize, max_best_of: usize, max_stop_sequences: usize,
        max_top_n_tokens: u32, max_input_tokens: usize, max_total_tokens: usize,
        validation_workers: usize, api_key: Option<String>, tokenizer_name: String,
        tokenizer_config_path: Option<String>, revision: Option<String>, trust_remote_code: bool,
        hostname: String, port: u16, cors_allow_origin: Option<Vec<String>>, ngrok: bool,
        ngrok_authtoken: Option<String>, ngrok_edge: Option<String>, disable_grammar_support: bool,
        max_client_batch_size: usize, usage_stats_level: super::usage_stats::UsageStatsLevel,
        payload_limit: usize, max_image_fetch_size: usize, prometheus_port: u16,
    ) -> std::io::Result<()> {
        Ok(())
    }
}
