//! Streams a reply.
//!
//!     cargo run --release --example stream -- MODEL

use tokenloom::{Engine, Prompt};

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let model = std::env::args().nth(1).ok_or("name a GGUF file, a folder or a repository")?;
    let engine = Engine::open(model).await?;
    let mut reply = engine.generate(Prompt::user("What is the capital of France?")).await?;
    while let Some(token) = reply.next().await {
        print!("{}", token?.text);
    }
    println!();
    Ok(())
}
