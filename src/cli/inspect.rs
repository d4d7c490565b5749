//! `tokenloom inspect`: a GGUF file's facts, for people or as JSON.

use crate::model::Facts;
use indicatif::{HumanBytes, HumanCount};
use serde_json::{Value, json};
use std::io::{self, BufWriter, ErrorKind, Write};
use std::path::PathBuf;

/// In JSON, a longer list gives only its length. A list with an item for each layer is never longer.
const JSON_ITEMS: usize = 512;
/// What people are shown of a list, and of a text.
const SHOWN_ITEMS: usize = 8;
const SHOWN_CHARACTERS: usize = 72;
/// A longer name does not widen the column of the others.
const NAME_COLUMN: usize = 48;

/// Print the facts of a GGUF file, without loading its weights
#[derive(Debug, clap::Args)]
pub struct Args {
    /// A model, any part of a split one, an image projector or a LoRA adapter
    file: PathBuf,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// Print long lists and texts whole, and list the tensors
    #[arg(long)]
    full: bool,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let facts = Facts::read(&args.file)?;
    let mut out = BufWriter::new(io::stdout().lock());
    let write = if args.json { write_json } else { write_text };
    match write(&mut out, facts, args.full).and_then(|()| out.flush()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        outcome => Ok(outcome?),
    }
}

fn write_json(out: &mut dyn Write, mut facts: Facts, full: bool) -> io::Result<()> {
    for value in facts.metadata.values_mut().filter(|_| !full) {
        if let Some(items) = value.as_array().filter(|items| items.len() > JSON_ITEMS) {
            *value = json!({ "length": items.len() });
        }
    }
    // JSON's own escapes leave DEL, the C1 controls and the marks of direction as they are.
    for character in serde_json::to_string_pretty(&facts)?.chars() {
        if character > '~' && character.escape_debug().len() > 1 {
            let units = &mut [0; 2];
            character
                .encode_utf16(units)
                .iter()
                .try_for_each(|unit| write!(out, "\\u{unit:04x}"))?;
        } else {
            write!(out, "{character}")?;
        }
    }
    writeln!(out)
}

fn write_text(out: &mut dyn Write, facts: Facts, full: bool) -> io::Result<()> {
    let summary = facts.summary.iter().map(|(name, value)| {
        let shown = match (name.as_str(), value.as_u64()) {
            ("weight_bytes", Some(bytes)) => format!("{bytes} ({})", HumanBytes(bytes)),
            ("parameters", Some(count)) => HumanCount(count).to_string(),
            _ => show(value, full),
        };
        (name.replace('_', " "), shown)
    });
    write_table(out, summary.collect())?;

    writeln!(out)?;
    let metadata = facts.metadata.iter().map(|(key, value)| (key.clone(), show(value, full)));
    write_table(out, metadata.collect())?;
    if full {
        writeln!(out)?;
        let tensors = facts.tensors.into_iter();
        write_table(
            out,
            tensors.map(|one| (one.name, format!("{:8}{:?}", one.kind, one.shape))).collect(),
        )?;
    }
    Ok(())
}

fn write_table(out: &mut dyn Write, rows: Vec<(String, String)>) -> io::Result<()> {
    let width = rows.iter().map(|(name, _)| name.len()).max().unwrap_or(0).min(NAME_COLUMN);
    rows.iter().try_for_each(|(name, value)| {
        writeln!(out, "{:width$}  {value}", name.escape_debug().to_string())
    })
}

/// A value on one line, with an escape for each character that a terminal could act on.
fn show(value: &Value, full: bool) -> String {
    match value {
        Value::String(text) => match text.char_indices().nth(SHOWN_CHARACTERS).filter(|_| !full) {
            Some((end, _)) => format!("{:?}... ({} bytes)", &text[..end], text.len()),
            None => format!("{text:?}"),
        },
        Value::Array(items) => {
            let count = if full { items.len() } else { SHOWN_ITEMS };
            let shown = Vec::from_iter(items.iter().take(count).map(|item| show(item, full)));
            match items.len() {
                all if all > count => format!("[{}, ...] ({all} items)", shown.join(", ")),
                _ => format!("[{}]", shown.join(", ")),
            }
        }
        Value::Object(counts) => {
            Vec::from_iter(counts.iter().map(|(kind, count)| format!("{count} {kind}"))).join(", ")
        }
        other => other.to_string(),
    }
}
