//! The syntaxes that we know.

use super::{Arguments, Channels, Ids, Syntax, Tags, Thinking};

const NEXT_MESSAGE: &str = "<|end|><|start|>assistant";

pub const THINKING: [Thinking; 5] = [
    Thinking { open: "<think>", close: "</think>", channels: None },
    Thinking { open: "[THINK]", close: "[/THINK]", channels: None },
    Thinking { open: "<seed:think>", close: "</seed:think>", channels: None },
    Thinking { open: "<|channel>thought", close: "<channel|>", channels: None },
    Thinking {
        open: "<|channel|>analysis<|message|>",
        close: NEXT_MESSAGE,
        channels: Some(Channels {
            open: "<|channel|>",
            body: "<|message|>",
            next: NEXT_MESSAGE,
            answer: "final",
            aside: "commentary",
        }),
    },
];

/// Of two that fit a template equally, the first is taken.
pub const SYNTAXES: [Syntax; 18] = [
    HERMES,
    GRANITE,
    MISTRAL_NEMO,
    MISTRAL,
    NEMOTRON_2,
    QWEN_CODER,
    SEED,
    MINIMAX_M2,
    GLM_4_5,
    GLM_4_7,
    DEEPSEEK_V3,
    DEEPSEEK_V3_1,
    DEEPSEEK_V3_2,
    DEEPSEEK_V4,
    KIMI_K2,
    GEMMA_4,
    HARMONY,
    LLAMA,
];

/// Also that of Qwen, SmolLM3 and Granite 4, and the one taught to a model that has none.
pub const HERMES: Syntax = Syntax {
    marker: "<tool_call>",
    anchored: false,
    before_name: "\n{\"name\": \"",
    after_name: "\", \"arguments\": ",
    arguments: Arguments::Json,
    between: Some("}\n</tool_call>\n<tool_call>\n{\"name\": \""),
    end: "}\n</tool_call>",
    also: None,
    ids: Ids::Any,
    keeps_text: true,
};

const LIST: Syntax = Syntax {
    before_name: "[{\"name\": \"",
    between: Some("}, {\"name\": \""),
    end: "}]",
    ..HERMES
};

const GRANITE: Syntax = Syntax { marker: "<|tool_call|>", also: Some(&LIST), ..LIST };

const NEMOTRON_2: Syntax = Syntax { marker: "<TOOLCALL>", end: "}]</TOOLCALL>", ..LIST };

const MISTRAL_NEMO: Syntax = Syntax { marker: "[TOOL_CALLS]", ids: Ids::Nine, ..LIST };

const MISTRAL: Syntax = Syntax {
    before_name: "",
    after_name: "[ARGS]",
    between: Some("[TOOL_CALLS]"),
    end: "",
    ..MISTRAL_NEMO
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

const QWEN_CODER: Syntax = Syntax {
    before_name: "\n<function=",
    after_name: ">\n",
    arguments: tagged("<parameter=", ">\n", "\n</parameter>\n", "</function>"),
    between: Some("\n</tool_call>\n<tool_call>\n<function="),
    end: "\n</tool_call>",
    ..HERMES
};

const SEED: Syntax = Syntax {
    marker: "<seed:tool_call>",
    arguments: tagged("<parameter=", ">", "</parameter>\n", "</function>"),
    between: Some("\n</seed:tool_call>\n<seed:tool_call>\n<function="),
    end: "\n</seed:tool_call>",
    ..QWEN_CODER
};

const MINIMAX_M2: Syntax = Syntax {
    marker: "<minimax:tool_call>",
    before_name: "\n<invoke name=\"",
    after_name: "\">\n",
    arguments: tagged("<parameter name=\"", "\">", "</parameter>\n", "</invoke>"),
    between: Some("\n<invoke name=\""),
    end: "\n</minimax:tool_call>",
    ..HERMES
};

const GLM_4_5: Syntax = Syntax {
    before_name: "",
    after_name: "",
    arguments: tagged("\n<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>", "\n</tool_call>"),
    between: Some("\n<tool_call>"),
    end: "",
    ..HERMES
};

const GLM_4_7: Syntax = Syntax {
    arguments: tagged("<arg_key>", "</arg_key><arg_value>", "</arg_value>", "</tool_call>"),
    between: Some("<tool_call>"),
    ..GLM_4_5
};

/// Also that of R1.
const DEEPSEEK_V3: Syntax = Syntax {
    marker: "<｜tool▁calls▁begin｜>",
    before_name: "<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
    after_name: "\n```json\n",
    between: Some("\n```<｜tool▁call▁end｜>\n<｜tool▁call▁begin｜>function<｜tool▁sep｜>"),
    end: "\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    keeps_text: false,
    ..HERMES
};

const DEEPSEEK_V3_1: Syntax = Syntax {
    before_name: "<｜tool▁call▁begin｜>",
    after_name: "<｜tool▁sep｜>",
    between: Some("<｜tool▁call▁end｜><｜tool▁call▁begin｜>"),
    end: "<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    ..DEEPSEEK_V3
};

const DEEPSEEK_V3_2: Syntax = Syntax {
    marker: "<｜DSML｜function_calls>",
    before_name: "\n<｜DSML｜invoke name=\"",
    after_name: "\">\n",
    arguments: Arguments::Tagged(Tags {
        key: "<｜DSML｜parameter name=\"",
        before_text: "\" string=\"true\">",
        before_json: "\" string=\"false\">",
        after_value: "</｜DSML｜parameter>\n",
        end: "</｜DSML｜invoke>",
    }),
    between: Some("\n<｜DSML｜invoke name=\""),
    end: "\n</｜DSML｜function_calls>",
    ..HERMES
};

const DEEPSEEK_V4: Syntax =
    Syntax { marker: "<｜DSML｜tool_calls>", end: "\n</｜DSML｜tool_calls>", ..DEEPSEEK_V3_2 };

const KIMI_K2: Syntax = Syntax {
    marker: "<|tool_calls_section_begin|>",
    before_name: "<|tool_call_begin|>functions.",
    after_name: "<|tool_call_argument_begin|>",
    between: Some("<|tool_call_end|><|tool_call_begin|>functions."),
    end: "<|tool_call_end|><|tool_calls_section_end|>",
    ids: Ids::Counted,
    ..HERMES
};

const GEMMA_4: Syntax = Syntax {
    marker: "<|tool_call>",
    before_name: "call:",
    after_name: "",
    arguments: Arguments::Bare { quote: "<|\"|>" },
    between: Some("<tool_call|><|tool_call>call:"),
    end: "<tool_call|>",
    keeps_text: false,
    ..HERMES
};

/// That of gpt-oss, as its template writes it.
const HARMONY: Syntax = Syntax {
    marker: " to=functions.",
    after_name: "<|channel|>commentary json<|message|>",
    also: Some(&HARMONY_BY_CHANNEL),
    ..HARMONY_BY_CHANNEL
};

/// As the models write it.
const HARMONY_BY_CHANNEL: Syntax = Syntax {
    marker: "<|channel|>commentary to=functions.",
    anchored: true,
    before_name: "",
    after_name: " <|constrain|>json<|message|>",
    between: None,
    end: "",
    keeps_text: false,
    ..HERMES
};

const fn tagged(
    key: &'static str,
    before_value: &'static str,
    after_value: &'static str,
    end: &'static str,
) -> Arguments {
    let (before_text, before_json) = (before_value, before_value);
    Arguments::Tagged(Tags { key, before_text, before_json, after_value, end })
}
