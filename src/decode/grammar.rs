//! Constrained output, on llguidance.

use super::{ChoiceError, gbnf};
use crate::TokenId;
use crate::llama::Model;
use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{SimpleVob, TokEnv, TokRxInfo, TokTrie, TokenizerEnv};
use llguidance::{Matcher, ParserFactory};
use serde_json::{Value, json};
use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// The language that a reply must be in.
#[derive(Clone, Debug, PartialEq)]
pub enum GrammarSource {
    JsonSchema(Value),
    /// Matches the whole reply.
    Regex(String),
    /// Rules in llama.cpp's notation, of which `root` matches the whole reply.
    Gbnf(String),
    /// A schema whose keywords are skipped where they cannot be enforced.
    LenientJsonSchema(Value),
    /// Rules in llguidance's Lark, which name the `parts` as `@part0`, `@part1` and so on.
    Lark {
        rules: String,
        parts: Vec<GrammarSource>,
    },
}

impl GrammarSource {
    /// Any JSON object. Held to one line, and with no schema to guide it, a small model that is used
    /// to indenting writes nonsense. So it may indent, within bounds.
    pub fn any_object() -> GrammarSource {
        let layout = json!({"whitespace_pattern": r" |\n[ \t]{0,20}"});
        GrammarSource::JsonSchema(json!({"type": "object", "x-guidance": layout}))
    }

    /// `lark_of` translates GBNF, which can name the tokens of a vocabulary.
    pub(crate) fn translate(
        self,
        lark_of: &dyn Fn(&str) -> Result<String, String>,
    ) -> Result<TopLevelGrammar, GrammarError> {
        let lenient = matches!(self, GrammarSource::LenientJsonSchema(_));
        Ok(match self {
            GrammarSource::Gbnf(rules) => {
                TopLevelGrammar::from_lark(lark_of(&rules).map_err(GrammarError)?)
            }
            GrammarSource::Regex(regex) => TopLevelGrammar::from_regex(&regex),
            GrammarSource::JsonSchema(mut schema)
            | GrammarSource::LenientJsonSchema(mut schema) => {
                keep_numbers_negatable(&mut schema, false)?;
                // One spelling of white space: a reply cannot run on in it, and all the text
                // between two values is forced.
                if let Some(schema) = schema.as_object_mut() {
                    schema.entry("x-guidance").or_insert(json!({
                        "whitespace_flexible": false, "item_separator": ", ", "key_separator": ": ",
                        "lenient": lenient
                    }));
                    // People leave the type out, and to the letter that allows any number or string.
                    if schema.contains_key("properties") {
                        schema.entry("type").or_insert("object".into());
                    }
                }
                TopLevelGrammar::from_json_schema(schema)
            }
            GrammarSource::Lark { rules, parts } => {
                let mut whole = TopLevelGrammar::from_lark(rules);
                for (index, part) in parts.into_iter().enumerate() {
                    let mut grammars = part.translate(lark_of)?.grammars;
                    grammars[0].name = Some(format!("part{index}"));
                    whole.grammars.extend(grammars);
                }
                whole
            }
        })
    }
}

/// llguidance makes an `i64` of a bound and negates it. For the least one it fails, or recurses until
/// its stack overflows. Generated schemas have that as the `minimum` of a 64-bit integer; it is raised.
fn keep_numbers_negatable(value: &mut Value, is_required: bool) -> Result<(), GrammarError> {
    let least = (i64::MIN as f64).next_up();
    let is_too_low = |value: &Value| value.as_f64().is_some_and(|number| number < least);
    match value {
        Value::Array(items) => {
            items.iter_mut().try_for_each(|item| keep_numbers_negatable(item, is_required))
        }
        Value::Object(fields) => fields.iter_mut().try_for_each(|(key, value)| {
            if !is_required && is_too_low(value) && key.to_lowercase().ends_with("minimum") {
                *value = least.into();
            }
            let requires = ["const", "enum", "maximum", "exclusiveMaximum"].contains(&key.as_str());
            // `maximum` may also be the name of a property, whose schema requires nothing.
            let is_schema = value.get("type").is_some() && key != "const";
            keep_numbers_negatable(value, is_required || requires && !is_schema)
        }),
        _ if is_required && is_too_low(value) => {
            Err(GrammarError(format!("it calls for a number under {least}")))
        }
        _ => Ok(()),
    }
}

#[derive(Clone, Debug, thiserror::Error)]
#[error("grammar is not valid: {0}")]
pub struct GrammarError(String);

impl GrammarError {
    fn new(cause: impl ToString) -> GrammarError {
        GrammarError(reword(cause))
    }
}

/// llguidance's message, for one who has never heard of it.
fn reword(cause: impl ToString) -> String {
    match cause.to_string().replace("<non-verbose/>", "").trim() {
        cause if cause.contains("NoExtensionBias") => "no text can satisfy it".to_owned(),
        // It leaves out of a forced text what no token spells, and then trips over the gap.
        cause if cause.contains("forced bytes: got") => {
            "it calls for a character that the model has no token for".to_owned()
        }
        // These quote its own source, or that of a grammar that the caller did not write.
        cause if cause.contains("(grammar) too big") || cause.contains("symbols.len()") => {
            "it is too large to compile".to_owned()
        }
        cause => cause.to_owned(),
    }
}

/// Compiles grammars against one vocabulary. Making one takes a moment; keep it.
pub struct GrammarCompiler {
    model: Arc<Model>,
    factory: ParserFactory,
}

impl GrammarCompiler {
    pub fn new(model: Arc<Model>) -> Result<GrammarCompiler, GrammarError> {
        let tokens: TokEnv = Arc::new(Tokens::new(model.clone())?);
        let mut factory = ParserFactory::new_simple(&tokens).map_err(GrammarError::new)?;
        // Its log and its long errors quote the reply.
        let limits = factory.quiet().limits_mut();
        limits.verbose_errors = false;
        // Each optional property that could come next takes a few items.
        limits.max_items_in_row = 50_000;
        limits.step_max_items = 100_000;
        Ok(GrammarCompiler { model, factory })
    }

    pub fn compile(&self, source: GrammarSource) -> Result<Grammar, GrammarError> {
        let grammar = source.translate(&|rules| gbnf::to_lark(rules, self.model.vocab()))?;
        let mut matcher = Matcher::new(self.factory.create_parser(grammar));
        // The first mask finds the faults that compiling does not, and is the slowest.
        matcher.compute_mask_or_eos().map_err(GrammarError::new)?;
        // The text that it forces first can be endless. That must fail here, not on the worker.
        let (mut rehearsal, began) = (matcher.clone(), Instant::now());
        rehearsal.consume_ff_tokens();
        rehearsal.compute_mask_or_eos().map_err(GrammarError::new)?;
        let mut grammar = Grammar {
            matcher,
            forced: VecDeque::new(),
            mask: None,
            rehearsal: began.elapsed(),
            claim: None,
        };
        grammar.prepare().map_err(GrammarError::new)?;
        Ok(grammar)
    }
}

/// A compiled grammar, and how far one reply has got in it.
#[derive(Clone)]
pub struct Grammar {
    matcher: Matcher,
    /// Tokens that must come next.
    forced: VecDeque<TokenId>,
    /// Those that may come next, if that has been [prepared](Self::prepare) and none is forced.
    mask: Option<SimpleVob>,
    /// How long its opening took, which tells a slow one before it has held anyone up.
    pub(super) rehearsal: Duration,
    /// Whatever its owner has reserved for it, to be given back with its memory.
    pub claim: Option<Arc<dyn Send + Sync>>,
}

impl Grammar {
    /// The next token, if only one is allowed.
    pub(super) fn forced(&mut self) -> Option<TokenId> {
        if self.mask.is_some() {
            return None;
        }
        if self.forced.is_empty() && !self.matcher.is_stopped() {
            self.forced = self.matcher.compute_ff_tokens().into();
        }
        if self.forced.is_empty() && self.matcher.is_stopped() {
            let end = self.matcher.tok_env().ok().map(|tokens| tokens.eos_token());
            self.forced.extend(end);
        }
        self.forced.front().copied()
    }

    pub(super) fn allowed(&mut self) -> Result<SimpleVob, ChoiceError> {
        match self.forced() {
            Some(token) => self.matcher.tok_env().map(|t| t.tok_trie().singleton_token_set(token)),
            None => self.mask.clone().map_or_else(|| self.matcher.compute_mask(), Ok),
        }
        .map_err(|error| ChoiceError::Grammar(reword(error)))
    }

    /// Does now the work of choosing the next token.
    pub(super) fn prepare(&mut self) -> Result<(), ChoiceError> {
        if self.forced().is_none() {
            self.mask = Some(self.allowed()?);
        }
        Ok(())
    }

    /// Unlike the mask, it allows any way of cutting forced text into tokens.
    pub(super) fn allows(&mut self, token: TokenId) -> bool {
        match self.matcher.is_stopped() {
            true => {
                self.matcher.tok_env().is_ok_and(|t| t.tok_trie().eos_tokens().contains(&token))
            }
            false => self.matcher.validate_tokens(&[token]).is_ok_and(|valid| valid == 1),
        }
    }

    pub(super) fn accept(&mut self, token: TokenId) -> Result<(), ChoiceError> {
        self.mask = None;
        if self.forced.pop_front() != Some(token) {
            self.forced.clear();
        }
        if self.matcher.is_stopped() {
            return Ok(());
        }
        self.matcher.consume_token(token).map_err(|error| ChoiceError::Grammar(reword(error)))
    }
}

/// The model's vocabulary, as llguidance wants it.
struct Tokens {
    model: Arc<Model>,
    trie: TokTrie,
}

impl Tokens {
    fn new(model: Arc<Model>) -> Result<Tokens, GrammarError> {
        let vocab = model.vocab();
        let ids = 0..vocab.size() as TokenId;
        let word = |id| {
            let marker = vocab.is_special(id).then_some(TokTrie::SPECIAL_TOKEN_MARKER);
            marker.iter().chain(vocab.bytes(id)).copied().collect()
        };
        let words: Vec<Vec<u8>> = ids.clone().map(word).collect();
        let mut ends: Vec<_> = ids.filter(|&id| vocab.ends_generation(id)).collect();
        ends.sort_by_key(|&id| Some(id) != vocab.eos());
        let &end = ends.first().ok_or(GrammarError::new("the model has no end-of-text token"))?;
        let trie = TokTrie::from(&TokRxInfo::new(words.len() as u32, end), &words);
        Ok(Tokens { trie: trie.with_eos_tokens(&ends), model })
    }
}

impl TokenizerEnv for Tokens {
    fn tok_trie(&self) -> &TokTrie {
        &self.trie
    }

    fn tokenize_bytes(&self, bytes: &[u8]) -> Vec<TokenId> {
        self.trie.tokenize_with_greedy_fallback(bytes, |text| {
            let vocab = self.model.vocab();
            let spells = |tokens: &Vec<TokenId>| {
                tokens.iter().flat_map(|&token| vocab.bytes(token)).eq(text.as_bytes())
            };
            // Some tokenizers normalize their text.
            let tokens = vocab.tokenize_sequel(text, false).filter(spells);
            tokens.unwrap_or_else(|| self.trie.greedy_tokenize(text.as_bytes()))
        })
    }
}
