//! Times whole forward passes, without a server: `cargo bench --bench steps -- MODEL.gguf [CASE]...`

use std::sync::Arc;
use std::time::Instant;
use tokenloom::llama::{Context, ContextOptions, Kernels, Model, Row};

const ROWS: usize = 512;

fn row(sequence: usize, position: usize, wants_logits: bool) -> Row {
    Row {
        token: ((position * 7919 + sequence * 104_729) % 20_000) as u32,
        sequence,
        position,
        wants_logits,
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let args: Vec<String> = std::env::args().skip(1).filter(|a| a != "--bench").collect();
    let kernels = match std::env::var("K").as_deref() {
        Ok("stock") => Kernels::Stock,
        Ok("avx2") => Kernels::Avx2,
        _ => Kernels::Auto,
    };
    let start = Instant::now();
    let model = Arc::new(Model::load(args[0].as_ref(), kernels)?);
    let threads = std::env::var("T").map_or(2, |t| t.parse().unwrap());
    let mut context =
        Context::new(model, ContextOptions { cells: 16384, sequences: 256, rows: ROWS, threads })?;
    println!("load {:.2} s", start.elapsed().as_secs_f64());
    for case in &args[1..] {
        // sequences x prompt + shared + steps
        let n: Vec<usize> = case.split(',').map(|n| n.parse().unwrap()).collect();
        let (sequences, shared, own, steps) = (n[0], n[1], n[2], n[3]);
        let start = Instant::now();
        let rows: Vec<Row> = (0..shared).map(|p| row(0, p, false)).collect();
        for rows in rows.chunks(ROWS) {
            context.decode(rows)?;
        }
        if shared > 0 {
            (1..sequences).for_each(|s| context.share(0, s, shared));
        }
        let rows: Vec<Row> = (0..sequences)
            .flat_map(|s| (shared..shared + own).map(move |p| row(s, p, p + 1 == shared + own)))
            .collect();
        for rows in rows.chunks(ROWS) {
            context.decode(rows)?;
        }
        let prompt = (shared + sequences * own) as f64 / start.elapsed().as_secs_f64();
        let mut times = Vec::new();
        for step in 0..steps {
            let start = Instant::now();
            let mut rows: Vec<Row> =
                (0..sequences).map(|s| row(s, shared + own + step, true)).collect();
            let vary = std::env::var("V").is_ok() && step % 2 == 0;
            if vary {
                rows.push(row(0, shared + own + step + 1, true));
            }
            context.decode(&rows)?;
            if vary {
                context.truncate(0, shared + own + step + 1);
            }
            times.push(start.elapsed().as_secs_f64());
        }
        times.sort_by(f64::total_cmp);
        let step = times[steps / 2];
        let logits = context.logits(0);
        println!(
            "{case:>16}: prompt {prompt:7.1} t/s, step {:6.2} ms = {:7.1} t/s   {:?}",
            step * 1e3,
            sequences as f64 / step,
            &logits[100..103]
        );
        (0..sequences).for_each(|s| context.truncate(s, 0));
    }
    Ok(())
}
