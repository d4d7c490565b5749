//! Our masks against those of llama.cpp's own grammar sampler.

use crate::TokenId;
use crate::decode::{GrammarCompiler, GrammarSource};
use crate::llama::Model;
use crate::llama::gguf::{self, Metadata};
use crate::llama::reference::StockSampler;
use rand::rngs::ChaCha8Rng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use std::sync::Arc;

/// Tokens beside the printable ASCII characters, as a byte-level vocabulary spells them: space,
/// tab, newline, `é`, `歪`, `🦀`, some that span the items of a grammar, and two markers.
const WORDS: &str = "Ġ ĉ Ċ Ã© æŃª ðŁ¦Ģ ab ba aab abc (( )) a) \", \": Ġ\" 10 <think> <|im_end|>";
const END: TokenId = 112;

fn vocabulary() -> Arc<Model> {
    let tokens = ('!'..='~').map(String::from).chain(WORDS.split(' ').map(String::from));
    let tokens = Vec::from_iter(tokens);
    let (normal, control, user_defined) = (1, 3, 4);
    let kinds = [vec![normal; tokens.len() - 2], vec![user_defined, control]].concat();
    let mut metadata = Metadata::default();
    metadata.set("general.architecture", "llama");
    metadata.set("tokenizer.ggml.model", "gpt2");
    metadata.set("tokenizer.ggml.pre", "gpt-2");
    metadata.set("tokenizer.ggml.tokens", Vec::from_iter(tokens.iter().map(String::as_str)));
    metadata.set::<Vec<i32>>("tokenizer.ggml.token_type", kinds);
    metadata.set("tokenizer.ggml.merges", Vec::<&str>::new());
    metadata.set("tokenizer.ggml.eos_token_id", END);
    let file = tempfile::NamedTempFile::new().unwrap();
    gguf::write(file.path(), &metadata, Vec::new()).unwrap();
    Arc::new(Model::load_vocab(file.path()).unwrap())
}

/// Takes random paths through a grammar, if llama.cpp accepts it.
fn compare(
    model: &Arc<Model>,
    compiler: &GrammarCompiler,
    source: &str,
    [paths, steps]: [u64; 2],
) -> bool {
    let ids = 0..model.vocab().size() as TokenId;
    for seed in 0..paths {
        let Some(mut stock) = StockSampler::grammar(model, source) else { return false };
        let compiled = compiler.compile(GrammarSource::Gbnf(source.into()));
        let mut ours = compiled.unwrap_or_else(|error| panic!("{source}: {error}"));
        let (mut random, mut text) = (ChaCha8Rng::seed_from_u64(seed), String::new());
        for _ in 0..steps {
            let kept = stock.apply(ids.clone().map(|id| (id, 0.0))).kept;
            let theirs = Vec::from_iter(kept.into_iter().map(|(id, _)| id));
            // Of the ways to cut a text that must come, a mask has only the usual one.
            let allowed = Vec::from_iter(ids.clone().filter(|&id| ours.allows(id)));
            let mask = Vec::from_iter(ours.allowed().unwrap().iter());
            assert_eq!(allowed, theirs, "{source}\nafter {text:?}");
            match ours.forced() {
                Some(token) => assert!(theirs.contains(&token), "{source}\nafter {text:?}"),
                None => assert_eq!(mask, theirs, "{source}\nafter {text:?}"),
            }
            let &token = mask.choose(&mut random).unwrap();
            if token == END {
                break;
            }
            text += &String::from_utf8_lossy(model.vocab().bytes(token));
            stock.accept(token);
            ours.accept(token).unwrap();
        }
    }
    true
}

#[test]
fn every_construct_means_what_it_does_to_llama_cpp() {
    let model = vocabulary();
    let compiler = GrammarCompiler::new(model.clone()).unwrap();
    for source in [
        r#"root ::= "a""#,
        r#"root ::= "a"* "ab" | [a-b]+ "c" | "" | "#,
        r#"root ::= "ab"{2} [0-9]{ 1, 3 } ("x" | "yz"){2,} "q"{0} "a"+? "!"{0,99999999999}"#,
        r#"root ::= [^a-y\n"] . [-+] [+-] [\]\[\\\-^/] [a&&b~~] [z-ab] [] "\"\\\t/""#,
        r#"root ::= "\x41\u00e9\U0001F980" [é-歪] [^\x00-\x7F] [\uD800-\U7FFFFFFF] "🦀"?"#,
        "# A comment\r\nroot ::=\r\n  ( # more\n a-1\n | B )+ |\n \"c\"\r\n\r\na-1::=\"a\"\rB ::= \"x\"\nB ::= \"#\"",
        r#"root ::= "(" root* ")" | [ab]* "ab""#,
        "root ::= sum\nsum ::= term (\"+\" sum)?\nterm ::= [0-9]+ | \"10\" \"a\" | \"(\" sum \")\"",
        "root ::= \"[\" (text | root){0,3} \"]\"\ntext ::= \"\\\"\" ([^\"] | \"é\"){0,3} \"\\\"\" \",\"?",
        "root ::= ws list\nws ::= ([ \\t] ws)?\nlist ::= [ab] more?\nmore ::= \",\" root | \"b\" more | \".\"",
        r#"root ::= [ab] root"#,
        r#"root ::= <think> !<think>{0,3} <[111]> "a"+ <[0]>"#,
    ] {
        assert!(compare(&model, &compiler, source, [20, 30]), "llama.cpp refuses {source}");
    }
}

/// Few letters, so that items overlap in every way.
fn random_items(random: &mut ChaCha8Rng, depth: usize) -> String {
    let atoms = [r#""a""#, r#""ab""#, r#""ba""#, r#""c""#, "[ab]", "[a-c]", "x", "y"];
    let item = |_| {
        let atom = match depth > 0 && random.random_ratio(1, 4) {
            true => format!("({}|{})", random_items(random, depth - 1), random_items(random, 0)),
            false => (*atoms.choose(random).unwrap()).to_owned(),
        };
        atom + ["", "", "", "*", "+", "?", "{1,2}"].choose(random).unwrap() + " "
    };
    (0..2).map(item).collect()
}

#[test]
fn random_grammars_mean_what_they_do_to_llama_cpp() {
    let model = vocabulary();
    let compiler = GrammarCompiler::new(model.clone()).unwrap();
    let random = &mut ChaCha8Rng::seed_from_u64(0);
    let compared = (0..200).filter(|&number| {
        let (root, inner) = (random_items(random, 1), random_items(random, 0));
        let tail = ["", "x", "y?", r#"("b" | root)"#, "root?"][number % 5];
        let y = if number % 2 == 0 { r#""b""#.into() } else { format!(r#""(" {inner} ")" | "b""#) };
        let source = format!(
            "root ::= \"a\" {root} {tail}\nx ::= \"c\" {tail} | \"a\" y? | \"b\"\ny ::= {y}"
        );
        compare(&model, &compiler, &source, [3, 10])
    });
    assert!(compared.count() > 150);
}

#[test]
fn a_loop_that_is_written_as_recursion_becomes_one_lexeme() {
    let model = vocabulary();
    for source in [
        r#"root ::= [a-z] root | """#,
        r#"root ::= ([a-z] root)?"#,
        "root ::= [a-z] rest\nrest ::= \",\" root | \"\"",
    ] {
        assert!(
            super::to_lark(source, model.vocab()).unwrap().starts_with("start: R0"),
            "{source}"
        );
    }
}
