//! Times whole steps without a server, and what sampling adds to them.
//!
//!     cargo bench --bench steps -- MODEL.gguf [--kernels stock]

use clap::Parser;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};
use tokenloom::TokenId;
use tokenloom::decode::{Draw, Logprobs, Sampler, Sampling};
use tokenloom::llama::{Context, ContextOptions, Kernels, Model, Row};

const ROWS: usize = 512;
const STEPS: usize = 32;
/// Rows of logits are filled up to this size, which is that of the larger vocabularies.
const VOCABULARY: usize = 150_000;
/// Sequences, the tokens of the prefix that they share, and the tokens of each one's own.
const CASES: [[usize; 3]; 5] =
    [[1, 0, 128], [4, 0, 128], [16, 0, 128], [16, 800, 32], [1, 0, 3000]];
const TEXT: &str = "A loom holds many threads under tension, so that others can be woven across \
    them. Early weavers lifted each thread by hand; later looms read patterns from punched cards. ";

#[derive(Parser)]
struct Args {
    model: PathBuf,
    #[arg(long, default_value = "auto")]
    kernels: Kernels,
    /// Passed by cargo.
    #[arg(long, hide = true)]
    bench: bool,
}

fn timed<T>(total: &mut Duration, work: impl FnOnce() -> T) -> T {
    let start = Instant::now();
    let result = work();
    *total += start.elapsed();
    result
}

fn run(context: &mut Context, [sequences, shared, own]: [usize; 3]) -> anyhow::Result<()> {
    let text = context.model().vocab().tokenize(TEXT, false, false);
    let row = |sequence, position: usize| Row {
        token: text[position % text.len()],
        sequence,
        position,
        wants_logits: false,
    };
    let [mut prompts, mut steps, mut sampling] = [Duration::ZERO; 3];
    let mut read = |context: &mut Context, rows: Vec<Row>| {
        timed(&mut prompts, || rows.chunks(ROWS).try_for_each(|rows| context.decode(rows)))
    };
    read(context, (0..shared).map(|position| row(0, position)).collect())?;
    (1..sequences).for_each(|sequence| context.share(0, sequence, shared));
    let own_rows = |sequence| (shared..shared + own).map(move |position| row(sequence, position));
    read(context, (0..sequences).flat_map(own_rows).collect())?;

    let sampler = |seed| {
        let draw = Some(Draw { temperature: 0.7, top_p: 0.95, ..Draw::seeded(seed as u64) });
        Sampler::new(Sampling { draw, ..Sampling::default() }, Logprobs::None, None, &[])
    };
    let mut samplers: Vec<Sampler> = (0..sequences).map(sampler).collect();
    let mut rows: Vec<Row> =
        (0..sequences).map(|s| Row { wants_logits: true, ..row(s, shared + own) }).collect();
    for _ in 0..STEPS {
        timed(&mut steps, || context.decode(&rows))?;
        for (index, (row, sampler)) in rows.iter_mut().zip(&mut samplers).enumerate() {
            let logits = context.logits(index);
            // The tokens that a larger vocabulary adds are rare ones.
            let rarer = logits.iter().map(|logit| logit - 4.0).cycle();
            let mut wide: Vec<f32> = logits.iter().copied().chain(rarer).take(VOCABULARY).collect();
            let choice = timed(&mut sampling, || sampler.choose(&mut wide))?;
            (row.token, row.position) = (choice.token % logits.len() as TokenId, row.position + 1);
        }
    }
    (0..sequences).for_each(|sequence| context.truncate(sequence, 0));

    println!(
        "{sequences:9} {shared:7} {own:5} {:16.0} {:8.1} {:16.0} {:8.1}%",
        (shared + sequences * own) as f64 / prompts.as_secs_f64(),
        1e3 * steps.as_secs_f64() / STEPS as f64,
        (sequences * STEPS) as f64 / steps.as_secs_f64(),
        100.0 * sampling.div_duration_f64(steps + sampling),
    );
    Ok(())
}

fn main() -> anyhow::Result<()> {
    let args = Args::parse();
    let model = Arc::new(Model::load(&args.model, args.kernels)?);
    let threads = std::thread::available_parallelism()?.get();
    let options = ContextOptions { cells: 4096, sequences: 16, rows: ROWS, threads };
    let mut context = Context::new(model, options)?;
    println!("sequences  shared   own  prompt tokens/s  step ms  output tokens/s  sampling");
    CASES.into_iter().try_for_each(|case| run(&mut context, case))
}
