//! How models spell their reasoning and their calls.

use super::Call;
use crate::engine::template::dumps;
use serde_json::Value;

/// The markers around reasoning.
#[derive(Debug, PartialEq, Eq)]
pub struct Thinking {
    pub open: &'static str,
    pub close: &'static str,
}

pub const THINKING: [Thinking; 3] = [
    Thinking { open: "<think>", close: "</think>" },
    Thinking { open: "[THINK]", close: "[/THINK]" },
    Thinking { open: "<seed:think>", close: "</seed:think>" },
];

/// Calls are `marker before_name NAME after_name ARGUMENTS (between NAME after_name ARGUMENTS)* end`.
#[derive(Debug, PartialEq, Eq)]
pub struct Syntax {
    /// Tells calls from text.
    pub marker: &'static str,
    /// What models also write for the marker.
    pub alias: Option<&'static str>,
    /// Whether the marker counts only at the start of the answer, since text may well hold it.
    pub anchored: bool,
    pub before_name: &'static str,
    pub after_name: &'static str,
    /// Whether each argument is in [tags](KEY), with strings bare. If not, they are a JSON object.
    pub tagged: bool,
    /// `None` if a reply has one call at most.
    pub between: Option<&'static str>,
    pub end: &'static str,
}

/// Tagged arguments are `(KEY name VALUE value VALUE_END)* ARGUMENTS_END`.
pub const KEY: &str = "<parameter=";
pub const VALUE: &str = ">\n";
pub const VALUE_END: &str = "\n</parameter>\n";
pub const ARGUMENTS_END: &str = "</function>";

/// Also that of Qwen, SmolLM3 and Granite 4, and the one taught to a model that has none.
pub const HERMES: Syntax = Syntax {
    marker: "<tool_call>",
    alias: None,
    anchored: false,
    before_name: "\n{\"name\": \"",
    after_name: "\", \"arguments\": ",
    tagged: false,
    between: Some("}\n</tool_call>\n<tool_call>\n{\"name\": \""),
    end: "}\n</tool_call>",
};

const GRANITE: Syntax = Syntax {
    marker: "<|tool_call|>",
    alias: Some("<tool_call>"),
    before_name: "[{\"name\": \"",
    between: Some("}, {\"name\": \""),
    end: "}]",
    ..HERMES
};

pub const MISTRAL_NEMO: Syntax = Syntax { marker: "[TOOL_CALLS]", alias: None, ..GRANITE };

const MISTRAL: Syntax = Syntax {
    before_name: "",
    after_name: "[ARGS]",
    between: Some("[TOOL_CALLS]"),
    end: "",
    ..MISTRAL_NEMO
};

const QWEN_CODER: Syntax = Syntax {
    before_name: "\n<function=",
    after_name: ">\n",
    tagged: true,
    between: Some("\n</tool_call>\n<tool_call>\n<function="),
    end: "\n</tool_call>",
    ..HERMES
};

const LLAMA: Syntax = Syntax {
    marker: "{\"",
    anchored: true,
    before_name: "name\": \"",
    after_name: "\", \"parameters\": ",
    between: None,
    end: "}",
    ..HERMES
};

pub const SYNTAXES: [Syntax; 6] = [HERMES, GRANITE, MISTRAL_NEMO, MISTRAL, QWEN_CODER, LLAMA];

impl Syntax {
    pub fn markers(&self) -> impl Iterator<Item = &'static str> + Clone {
        [self.marker].into_iter().chain(self.alias)
    }

    /// A first call, up to its arguments.
    pub fn head(&self, name: &str) -> String {
        [self.marker, self.before_name, name, self.after_name].concat()
    }

    /// Earlier calls as the model wrote them, for a template that leaves them out. No such
    /// template has tagged arguments.
    pub fn write(&self, calls: &[Call]) -> String {
        let call = |call: &Call| [&call.name, self.after_name, &dumps(&call.arguments)].concat();
        let calls = Vec::from_iter(calls.iter().map(call)).join(self.between.unwrap_or_default());
        [self.marker, self.before_name, &calls, self.end].concat()
    }
}

/// Whether a tagged argument with this schema is written bare.
pub fn is_text(schema: &Value) -> bool {
    let among = |keyword| schema[keyword].as_array().into_iter().flatten();
    schema["type"] == "string"
        || among("type").any(|kind| kind == "string")
        || among("anyOf").any(|branch| branch["type"] == "string")
        || among("enum").next().is_some() && among("enum").all(Value::is_string)
}
