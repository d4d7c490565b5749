//! Turns recursion at the end of a rule into a repeat, by Arden's lemma.
//!
//! `ws ::= " " ws | ""` is a common way to write a loop. An Earley parser pays at each character for
//! every turn so far, while a repeat costs it nothing.

use super::{Atom, Item, Rule};

/// A loop may pass through so many other rules, each under this [`size`]. Any other is left as it
/// is, which is slower but right.
const MAX_DETOURS: usize = 16;
const MAX_SIZE: usize = 100;

type Alternatives = Vec<Vec<Item>>;

pub fn rewrite(rules: &mut Vec<Rule>) {
    // However tangled the loops are, the grammar grows only so far.
    let mut room = 10_000 + size(rules.iter().flat_map(|rule| &rule.alternatives));
    for target in 0..rules.len() {
        let known = rules.len();
        let mut search = Search { rules, target, seen: vec![target] };
        let (turns, exits) = search.split(target);
        let added = search.rules[known..].iter().flat_map(|rule| &rule.alternatives);
        let left = room.checked_sub(size(added.chain(&turns).chain(&exits)));
        match left.filter(|_| !turns.is_empty() && !exits.is_empty()) {
            Some(left) => {
                let turns = Item { least: 0, most: None, ..search.group(turns) };
                let exits = search.group(exits);
                rules[target].alternatives = vec![vec![turns, exits]];
                room = left;
            }
            None => rules.truncate(known),
        }
    }
}

fn size<'a>(alternatives: impl Iterator<Item = &'a Vec<Item>>) -> usize {
    let size = |item: &Item| match &item.atom {
        Atom::Text(text) => text.len().max(1),
        Atom::Class { ranges, .. } => ranges.len().max(1),
        Atom::Token { .. } | Atom::Rule(_) => 1,
    };
    alternatives.map(|items| 1 + items.iter().map(size).sum::<usize>()).sum()
}

struct Search<'a, 'source> {
    rules: &'a mut Vec<Rule<'source>>,
    target: usize,
    seen: Vec<usize>,
}

impl Search<'_, '_> {
    /// A rule is one of the first alternatives and then the target, or one of the second.
    fn split(&mut self, index: usize) -> (Alternatives, Alternatives) {
        let (mut turns, mut exits) = (Vec::new(), Vec::new());
        for items in self.rules[index].alternatives.clone() {
            let [head @ .., Item { atom: Atom::Rule(last), least, most: Some(1) }] = &items[..]
            else {
                exits.push(items);
                continue;
            };
            let (inner_turns, mut inner_exits) = self.follow(*last);
            if inner_turns.is_empty() {
                exits.push(items);
                continue;
            }
            if *least == 0 {
                inner_exits.push(Vec::new());
            }
            turns.push([head, &[self.group(inner_turns)]].concat());
            if !inner_exits.is_empty() {
                exits.push([head, &[self.group(inner_exits)]].concat());
            }
        }
        (turns, exits)
    }

    /// Gives no turns for a rule that it does not look into.
    fn follow(&mut self, index: usize) -> (Alternatives, Alternatives) {
        if index == self.target {
            return (vec![Vec::new()], Vec::new());
        }
        let is_large = size(self.rules[index].alternatives.iter().take(MAX_SIZE)) >= MAX_SIZE;
        if is_large || self.seen.len() > MAX_DETOURS || self.seen.contains(&index) {
            return Default::default();
        }
        self.seen.push(index);
        self.split(index)
    }

    fn group(&mut self, alternatives: Alternatives) -> Item {
        self.rules.push(Rule { name: self.rules[self.target].name, alternatives });
        Item { atom: Atom::Rule(self.rules.len() - 1), least: 1, most: Some(1) }
    }
}
