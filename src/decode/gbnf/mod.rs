//! llama.cpp's GBNF, as llguidance's Lark.
//!
//! GBNF describes characters, while llguidance first cuts a text into the longest lexemes that it
//! can, and never goes back. So that both mean the same, a grammar becomes either one lexeme, which
//! is the fastest but cannot recurse, or rules in which every lexeme is one character.

mod loops;
mod parse;
#[cfg(test)]
mod tests;

use crate::TokenId;
use crate::llama::Vocab;
use parse::MAX_REPEATS;
use serde_json::Value;
use std::ops::RangeInclusive;

/// A named rule, or a group inside one.
struct Rule<'a> {
    name: &'a str,
    /// None until it has been defined.
    alternatives: Vec<Vec<Item>>,
}

#[derive(Clone)]
struct Item {
    atom: Atom,
    least: u32,
    most: Option<u32>,
}

impl Item {
    fn is_repeat(&self) -> bool {
        (self.least, self.most) != (1, Some(1))
    }
}

#[derive(Clone)]
enum Atom {
    Text(String),
    Class { negated: bool, ranges: Vec<RangeInclusive<char>> },
    Token { negated: bool, id: TokenId },
    Rule(usize),
}

/// The rule that a reply must match.
const ROOT: usize = 0;
/// llguidance recurses along the references between rules and groups.
const MAX_DEPTH: usize = 1000;
/// A lexeme can take time and memory in proportion to the square of its [`weight`].
const MAX_LEXEME_WEIGHT: u32 = 500;

pub fn to_lark(source: &str, vocab: &Vocab) -> Result<String, String> {
    let mut rules = parse::rules(source, vocab)?;
    let mut marks = vec![Mark::New; rules.len()];
    (0..rules.len()).try_for_each(|rule| skipped_in_rule(&rules, rule, &mut marks).map(drop))?;
    for item in rules.iter().flat_map(|rule| &rule.alternatives).flatten() {
        if skipped(&rules, item, &mut marks)? > Some(MAX_REPEATS) {
            return Err(format!("its repeats, written out, are over the limit of {MAX_REPEATS}"));
        }
    }
    loops::rewrite(&mut rules);
    let is_lexeme =
        weight(&rules, ROOT, &mut vec![Mark::New; rules.len()], 0)? <= MAX_LEXEME_WEIGHT;

    let ends = (0..vocab.size() as TokenId).filter(|&token| vocab.ends_generation(token));
    let lark = Lark { is_lexeme, ends: ends.map(|token| format!(",{token}")).collect() };
    let rules = rules.iter().enumerate().map(|(index, rule)| lark.rule(index, rule));
    Ok(format!("start: {}\n{}", lark.name(ROOT), String::from_iter(rules)))
}

/// How far a search has got with a rule.
#[derive(Clone, Copy)]
enum Mark<T> {
    New,
    Open,
    Done(T),
}

/// If something may be empty, how many optional items it then skips.
type Skipped = Option<usize>;

/// Fails, as llama.cpp does, if the rule can come back to itself before any text.
fn skipped_in_rule(
    rules: &[Rule],
    index: usize,
    marks: &mut [Mark<Skipped>],
) -> Result<Skipped, String> {
    match marks[index] {
        Mark::New => marks[index] = Mark::Open,
        Mark::Open => return Err(format!("the rule `{}` is left-recursive", rules[index].name)),
        Mark::Done(answer) => return Ok(answer),
    }
    let mut answer = None;
    'alternatives: for items in &rules[index].alternatives {
        let mut total = 0usize;
        for item in items {
            let Some(count) = skipped(rules, item, marks)? else { continue 'alternatives };
            total = total.saturating_add(count);
        }
        answer = answer.max(Some(total));
    }
    marks[index] = Mark::Done(answer);
    Ok(answer)
}

fn skipped(rules: &[Rule], item: &Item, marks: &mut [Mark<Skipped>]) -> Result<Skipped, String> {
    let once = match &item.atom {
        Atom::Rule(inner) => skipped_in_rule(rules, *inner, marks)?,
        Atom::Text(text) => text.is_empty().then_some(0),
        Atom::Class { .. } | Atom::Token { .. } => None,
    };
    let times = item.most.unwrap_or(item.least).max(1) as usize;
    Ok(once.map(|once| once.max(1).saturating_mul(times)).or((item.least == 0).then_some(1)))
}

/// The repeats and references in a rule, with all that it refers to written out. That is endless
/// for a rule that no regular expression can stand for.
fn weight(
    rules: &[Rule],
    index: usize,
    marks: &mut [Mark<u32>],
    depth: usize,
) -> Result<u32, String> {
    match marks[index] {
        Mark::New => marks[index] = Mark::Open,
        Mark::Open => return Ok(u32::MAX),
        Mark::Done(answer) => return Ok(answer),
    }
    if depth > MAX_DEPTH {
        return Err(format!("a chain of its rules is over the limit of {MAX_DEPTH}"));
    }
    let mut answer = 0u32;
    for item in rules[index].alternatives.iter().flatten() {
        answer = answer.saturating_add(match item.atom {
            Atom::Rule(inner) => weight(rules, inner, marks, depth + 1)?.saturating_add(1),
            Atom::Token { .. } => u32::MAX,
            Atom::Text(_) | Atom::Class { .. } => item.is_repeat().into(),
        });
    }
    marks[index] = Mark::Done(answer);
    Ok(answer)
}

struct Lark {
    is_lexeme: bool,
    /// The tokens that end a reply, each after a comma.
    ends: String,
}

impl Lark {
    /// Lark reads a name in capitals as a part of a lexeme.
    fn name(&self, index: usize) -> String {
        format!("{}{index}", if self.is_lexeme { 'R' } else { 'r' })
    }

    fn rule(&self, index: usize, rule: &Rule) -> String {
        let sequence = |items: &Vec<Item>| match items[..] {
            [] => quote(""),
            _ => Vec::from_iter(items.iter().map(|item| self.item(item))).join(" "),
        };
        let body = Vec::from_iter(rule.alternatives.iter().map(sequence)).join(" | ");
        format!("{}: {body}\n", self.name(index))
    }

    fn item(&self, Item { atom, least, most }: &Item) -> String {
        let atom = self.atom(atom);
        match (least, most) {
            (1, Some(1)) => atom,
            (_, Some(0)) => quote(""),
            (_, Some(most)) => format!("({atom}){{{least},{most}}}"),
            (_, None) => format!("({atom}){{{least},}}"),
        }
    }

    fn atom(&self, atom: &Atom) -> String {
        match atom {
            Atom::Text(text) if self.is_lexeme || text.is_empty() => quote(text),
            Atom::Text(text) => text.chars().map(|c| quote(&c.to_string()) + " ").collect(),
            Atom::Class { negated, ranges } => {
                let range = |range: &RangeInclusive<char>| {
                    format!("{}-{}", range.start().escape_unicode(), range.end().escape_unicode())
                };
                let ranges = String::from_iter(ranges.iter().map(range));
                // The inner class is empty, and makes one without ranges well-formed.
                format!(r"/[{}{ranges}[^\u{{0}}-\u{{10FFFF}}]]/", if *negated { "^" } else { "" })
            }
            Atom::Token { negated: false, id } => format!("<[{id}]>"),
            Atom::Token { negated: true, id } => format!("<[^{id}{}]>", self.ends),
            Atom::Rule(index) => self.name(*index),
        }
    }
}

fn quote(text: &str) -> String {
    Value::from(text).to_string().replace('\x7F', r"\u007f")
}
