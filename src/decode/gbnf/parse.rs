//! Reads GBNF.

use super::{Atom, Item, ROOT, Rule};
use crate::TokenId;
use crate::llama::Vocab;
use std::collections::HashMap;
use std::ops::RangeInclusive;

/// Groups count too.
const MAX_RULES: usize = 20_000;
const MAX_NESTING: usize = 100;
/// A step can take time in proportion to the square of the items that it may skip.
pub const MAX_REPEATS: usize = 5000;
/// A greater upper bound is no bound, as one above 2,000 is to llama.cpp.
const MAX_COUNT: u32 = 100_000;

type Parsed<T> = Result<T, String>;

/// Every rule that one of them refers to is defined.
pub fn rules<'a>(source: &'a str, vocab: &Vocab) -> Parsed<Vec<Rule<'a>>> {
    let source = source.trim_start_matches('\u{FEFF}');
    let mut parser = Parser {
        vocab,
        rest: source,
        rules: vec![Rule { name: "root", alternatives: Vec::new() }],
        indices: HashMap::from([("root", ROOT)]),
        current: "",
        nesting: 0,
    };
    if let Err(cause) = parser.grammar() {
        let read = &source[..source.len() - parser.rest.len()];
        let column = read.rsplit('\n').next().unwrap_or_default().chars().count() + 1;
        return Err(format!("{cause} at line {}, column {column}", read.split('\n').count()));
    }
    let items = parser.rules.iter().flat_map(|rule| &rule.alternatives).flatten();
    if items.filter(|item| item.is_repeat()).count() > MAX_REPEATS {
        return Err(format!("its repeats are over the limit of {MAX_REPEATS}"));
    }
    match parser.rules.iter().find(|rule| rule.alternatives.is_empty()) {
        Some(Rule { name, .. }) => Err(format!("the rule `{name}` is not defined")),
        None => Ok(parser.rules),
    }
}

struct Parser<'a, 'v> {
    vocab: &'v Vocab,
    rest: &'a str,
    rules: Vec<Rule<'a>>,
    indices: HashMap<&'a str, usize>,
    /// The name of the rule that is being read.
    current: &'a str,
    nesting: usize,
}

impl<'a> Parser<'a, '_> {
    fn grammar(&mut self) -> Parsed<()> {
        loop {
            self.skip_space(true);
            if self.rest.is_empty() {
                return Ok(());
            }
            self.current = self.name().ok_or("expected a rule's name")?;
            let index = self.index(self.current)?;
            self.skip_space(false);
            self.expect("::=")?;
            self.rules[index].alternatives = self.alternatives()?;
            if !self.rest.is_empty() && !self.rest.starts_with(['\r', '\n']) {
                return Err("expected an item or the end of the line".into());
            }
        }
    }

    fn alternatives(&mut self) -> Parsed<Vec<Vec<Item>>> {
        let mut alternatives = vec![self.sequence()?];
        while self.eat("|") {
            alternatives.push(self.sequence()?);
        }
        Ok(alternatives)
    }

    fn sequence(&mut self) -> Parsed<Vec<Item>> {
        let mut items = Vec::new();
        self.skip_space(true);
        loop {
            if let Some(atom) = self.atom()? {
                items.push(Item { atom, least: 1, most: Some(1) });
            } else if let Some((least, most)) = self.repetition()? {
                let atom = match items.pop().ok_or("there is nothing to repeat")? {
                    Item { atom, least: 1, most: Some(1) } => atom,
                    repeated => Atom::Rule(self.add(self.current, vec![vec![repeated]])?),
                };
                items.push(Item { atom, least, most });
            } else {
                return Ok(items);
            }
            self.skip_space(self.nesting > 0);
        }
    }

    fn atom(&mut self) -> Parsed<Option<Atom>> {
        Ok(Some(if self.eat("\"") {
            self.text()?
        } else if self.eat("[") {
            self.class()?
        } else if self.eat(".") {
            Atom::Class { negated: true, ranges: Vec::new() }
        } else if self.eat("(") {
            self.group()?
        } else if self.rest.starts_with(['<', '!']) {
            Atom::Token { negated: self.eat("!"), id: self.token()? }
        } else if let Some(name) = self.name() {
            Atom::Rule(self.index(name)?)
        } else {
            return Ok(None);
        }))
    }

    fn text(&mut self) -> Parsed<Atom> {
        let mut text = String::new();
        while !self.eat("\"") {
            text.push(self.code_point("\"")?.try_into().or(Err("that escape is no character"))?);
        }
        Ok(Atom::Text(text))
    }

    fn class(&mut self) -> Parsed<Atom> {
        let (negated, mut ranges) = (self.eat("^"), Vec::new());
        if self.eat("]") {
            return Ok(Atom::Text(String::new()));
        }
        while !self.eat("]") {
            let first = self.code_point("]")?;
            let is_range = !self.rest.starts_with("-]") && self.eat("-");
            let last = if is_range { self.code_point("]")? } else { first };
            ranges.extend(characters(first, last));
        }
        Ok(Atom::Class { negated, ranges })
    }

    fn group(&mut self) -> Parsed<Atom> {
        self.nesting += 1;
        if self.nesting > MAX_NESTING {
            return Err(format!("its nesting is over the limit of {MAX_NESTING}"));
        }
        let alternatives = self.alternatives()?;
        self.expect(")")?;
        self.nesting -= 1;
        self.add(self.current, alternatives).map(Atom::Rule)
    }

    fn token(&mut self) -> Parsed<TokenId> {
        if self.eat("<[") {
            let id = self.number().filter(|&id| (id as usize) < self.vocab.size());
            let id = id.ok_or("expected the id of one of the model's tokens")?;
            return self.expect("]>").map(|()| id);
        }
        let end = self.rest.find('>').filter(|_| self.rest.starts_with('<'));
        let (spelling, rest) =
            self.rest.split_at(end.ok_or("expected a token in `<` and `>`")? + 1);
        let [id] = self.vocab.tokenize(spelling, false, true)[..] else {
            return Err("the model has no such token".into());
        };
        self.rest = rest;
        Ok(id)
    }

    fn repetition(&mut self) -> Parsed<Option<(u32, Option<u32>)>> {
        let signs = [("*", (0, None)), ("+", (1, None)), ("?", (0, Some(1)))];
        if let Some((_, counts)) = signs.into_iter().find(|(sign, _)| self.eat(sign)) {
            return Ok(Some(counts));
        }
        if !self.eat("{") {
            return Ok(None);
        }
        let least = self.count().ok_or("expected a count")?;
        let most = if self.eat(",") { self.count() } else { Some(least) };
        if least > MAX_COUNT {
            return Err(format!("a count is over the limit of {MAX_COUNT}"));
        }
        if most.is_some_and(|most| most < least) {
            return Err("the second count is less than the first".into());
        }
        self.expect("}")?;
        Ok(Some((least, most.filter(|&most| most <= MAX_COUNT))))
    }

    fn count(&mut self) -> Option<u32> {
        self.skip_space(self.nesting > 0);
        let count = self.number();
        self.skip_space(self.nesting > 0);
        count
    }

    fn number(&mut self) -> Option<u32> {
        self.take_while(|c| c.is_ascii_digit()).map(|digits| digits.parse().unwrap_or(u32::MAX))
    }

    /// One inside a text or a class, which `closer` would end.
    fn code_point(&mut self, closer: &str) -> Parsed<u32> {
        let is_escaped = self.eat("\\");
        let mut characters = self.rest.chars();
        let first = characters.next().ok_or_else(|| format!("expected `{closer}`"))?;
        let (code, rest) = match (is_escaped, first) {
            (false, _) | (_, '\\' | '"' | '[' | ']' | '-') => (first.into(), characters.as_str()),
            (_, 't') => ('\t'.into(), characters.as_str()),
            (_, 'r') => ('\r'.into(), characters.as_str()),
            (_, 'n') => ('\n'.into(), characters.as_str()),
            (_, 'x') => hexadecimal(characters.as_str(), 2)?,
            (_, 'u') => hexadecimal(characters.as_str(), 4)?,
            (_, 'U') => hexadecimal(characters.as_str(), 8)?,
            _ => return Err(format!("unknown escape `\\{first}`")),
        };
        self.rest = rest;
        Ok(code)
    }

    fn name(&mut self) -> Option<&'a str> {
        self.take_while(|c| c.is_ascii_alphanumeric() || c == '-')
    }

    fn index(&mut self, name: &'a str) -> Parsed<usize> {
        if let Some(&index) = self.indices.get(name) {
            return Ok(index);
        }
        self.indices.insert(name, self.rules.len());
        self.add(name, Vec::new())
    }

    fn add(&mut self, name: &'a str, alternatives: Vec<Vec<Item>>) -> Parsed<usize> {
        if self.rules.len() == MAX_RULES {
            return Err(format!("its rules and groups are over the limit of {MAX_RULES}"));
        }
        self.rules.push(Rule { name, alternatives });
        Ok(self.rules.len() - 1)
    }

    /// Comments are space too.
    fn skip_space(&mut self, over_lines: bool) {
        loop {
            self.take_while(|c| matches!(c, ' ' | '\t') || over_lines && matches!(c, '\r' | '\n'));
            if !self.eat("#") {
                return;
            }
            self.take_while(|c| !matches!(c, '\r' | '\n'));
        }
    }

    fn take_while(&mut self, wanted: impl Fn(char) -> bool) -> Option<&'a str> {
        let taken;
        (taken, self.rest) =
            self.rest.split_at(self.rest.find(|c| !wanted(c)).unwrap_or(self.rest.len()));
        Some(taken).filter(|taken| !taken.is_empty())
    }

    fn eat(&mut self, text: &str) -> bool {
        self.rest.strip_prefix(text).inspect(|rest| self.rest = rest).is_some()
    }

    fn expect(&mut self, text: &str) -> Parsed<()> {
        if self.eat(text) { Ok(()) } else { Err(format!("expected `{text}`")) }
    }
}

fn hexadecimal(text: &str, digits: usize) -> Parsed<(u32, &str)> {
    let number = text.split_at_checked(digits).and_then(|(digits, rest)| {
        let number = digits.chars().try_fold(0, |number, c| Some(number << 4 | c.to_digit(16)?));
        number.zip(Some(rest))
    });
    number.ok_or_else(|| format!("expected {digits} hexadecimal digits"))
}

/// Those among the code points, whose ends may be surrogates or lie past Unicode.
fn characters(first: u32, last: u32) -> Option<RangeInclusive<char>> {
    let mut characters = (first..=last.min(char::MAX.into())).filter_map(char::from_u32);
    let first = characters.next()?;
    Some(first..=characters.next_back().unwrap_or(first))
}
