//! Drives a sequence by hand, without `async`: the model goes on after its first choice of a
//! token, and then after its second.
//!
//!     cargo run --release --example steps -- MODEL

use tokenloom::TokenId;
use tokenloom::blocking::Engine;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let model = std::env::args().nth(1).ok_or("name a GGUF file, a folder or a repository")?;
    let engine = Engine::open(model)?;
    let prompt = engine.vocab().tokenize("My favourite colour is", true, true);
    let mut sequence = engine.sequence()?;

    for (rank, label) in ["likeliest", "instead"].into_iter().enumerate() {
        sequence.clear();
        sequence.feed(&prompt)?;
        let mut ranked: Vec<(TokenId, f32)> = (0..).zip(sequence.logits()?.to_vec()).collect();
        ranked.sort_by(|a, b| b.1.total_cmp(&a.1));
        sequence.accept(ranked[rank].0)?;
        for _ in 0..12 {
            if engine.vocab().ends_generation(sequence.sample()?) {
                break;
            }
        }
        let bytes = sequence.tokens().iter().flat_map(|&token| engine.vocab().bytes(token));
        println!("{label}: {}", String::from_utf8_lossy(&Vec::from_iter(bytes.copied())));
    }
    Ok(())
}
