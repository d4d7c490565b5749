//! TGI's flags that have no meaning here. They are accepted, so that a deployment starts as it is,
//! and each says why it does nothing.

use super::is_set;
use clap::{Arg, ArgMatches, Command, Error};

const INERT: &[(&[&str], &str)] = &[
    (
        &["num-shard", "sharded", "master-addr", "master-port", "shard-uds-path", "sm-num-gpus"],
        "one process serves the whole model",
    ),
    (&["cuda-graphs", "cuda-memory-fraction"], "nothing runs on PyTorch"),
    (&["dtype"], "see --quantize"),
    (&["kv-cache-dtype"], "see --type-k and --type-v"),
    (&["disable-custom-kernels"], "see --kernels"),
    (&["speculate"], "the number of guesses adapts by itself; see --disable-speculation"),
    (&["waiting-served-ratio", "max-waiting-tokens"], "requests join the batch at every step"),
    (&["defrag-threshold"], "holes in the KV pool are reused"),
    (&["enable-prefill-logprobs"], "`decoder_input_details` always works"),
    (&["watermark-gamma", "watermark-delta"], "`watermark` is refused"),
    (&["prometheus-port"], "/metrics is on the main port"),
    (&["usage-stats", "hf-hub-user-agent-origin"], "no usage is ever reported"),
    (&["ngrok", "ngrok-authtoken", "ngrok-edge"], "no tunnel is opened"),
    (&["huggingface-hub-cache", "weights-cache-override"], "set HF_HUB_CACHE"),
    (&["env"], "the log describes the host at every start"),
];

/// Variables that are not this table's: the hub's client reads one, and shells set the other.
const FOREIGN: [&str; 2] = ["HUGGINGFACE_HUB_CACHE", "ENV"];

fn flags() -> impl Iterator<Item = (&'static str, &'static str)> {
    INERT.iter().flat_map(|&(names, why)| names.iter().map(move |&name| (name, why)))
}

/// A warning for each that was given. Values are left out, since one is a secret.
#[derive(Debug)]
pub struct Inert(Vec<String>);

impl Inert {
    pub fn warn(&self) {
        self.0.iter().for_each(|warning| tracing::warn!("{warning}"));
    }
}

impl clap::Args for Inert {
    fn augment_args(command: Command) -> Command {
        let flag = |name| Arg::new(name).long(name).num_args(..=1).allow_negative_numbers(true);
        command.args(flags().map(|(name, _)| flag(name).hide(true)))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Inert::augment_args(command)
    }
}

impl clap::FromArgMatches for Inert {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Inert, Error> {
        let warning = |(name, why): (&str, &str)| {
            let variable = name.to_uppercase().replace('-', "_");
            let is_given = !FOREIGN.contains(&variable.as_str()) && is_set(&variable);
            let flag = matches.contains_id(name).then(|| format!("--{name}"));
            Some(format!("{} has no effect: {why}", flag.or(is_given.then_some(variable))?))
        };
        Ok(Inert(flags().filter_map(warning).collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), Error> {
        Inert::from_arg_matches(matches).map(|inert| *self = inert)
    }
}
