//! Times the matrix products alone, against what this machine's memory and arithmetic allow.
//!
//!     cargo bench --bench kernels -- [INSTRUCTION SET] [FORMAT]... [TOKENS]...

#[allow(unsafe_code)]
mod limits;

use std::hint::black_box;
use std::time::{Duration, Instant};
use std::{env, thread};
use tokenloom::kernels::product::{self, Format, MAX_TOKENS, PANEL_ROWS, Tile};
use tokenloom::kernels::{Isa, Line};

const COLUMNS: usize = 2048;
/// For each thread: far more than any cache holds.
const WEIGHT_BYTES: usize = 256 << 20;
const TOKENS: [usize; 15] = [1, 2, 3, 4, 5, 6, 7, 8, 11, 16, 23, 32, 47, 64, MAX_TOKENS];
const ROUNDS: usize = 3;
const SETTLE: Duration = Duration::from_millis(20);

/// The seconds that `work` takes on every thread at once, each with weights of its own.
fn time(weights: &[&[Line]], work: impl Fn(&[Line]) + Sync) -> f64 {
    let start = Instant::now();
    let repeat = &|lines| {
        // The first runs let the system spread the threads over the cores.
        while start.elapsed() < SETTLE {
            work(lines);
        }
        let (start, mut runs) = (Instant::now(), 0);
        while start.elapsed() < 2 * SETTLE {
            work(lines);
            runs += 1;
        }
        start.elapsed().as_secs_f64() / f64::from(runs)
    };
    thread::scope(|scope| {
        let threads: Vec<_> =
            weights.iter().map(|&lines| scope.spawn(move || repeat(lines))).collect();
        threads.into_iter().map(|thread| thread.join().expect("no panic")).sum::<f64>()
    }) / weights.len() as f64
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

fn input(isa: Isa, format: Format, tokens: usize) -> Vec<i32> {
    let row: Vec<f32> = (0..COLUMNS).map(|i| (i as f32).sin()).collect();
    let mut words = Vec::new();
    product::encode(isa, format.encoding(), &row, |_, block| words.extend(block.repeat(tokens)));
    words
}

fn main() -> std::io::Result<()> {
    let named = |name: &str| env::args().any(|argument| argument.eq_ignore_ascii_case(name));
    let isa = Isa::available().find(|isa| named(isa.name())).unwrap_or_else(Isa::best);
    let mut formats = Format::ALL.to_vec();
    if formats.iter().any(|format| named(&format!("{format:?}"))) {
        formats.retain(|format| named(&format!("{format:?}")));
    }

    let mut counts: Vec<usize> = env::args().filter_map(|count| count.parse().ok()).collect();
    if counts.is_empty() {
        counts = TOKENS.to_vec();
    }

    let threads = thread::available_parallelism()?.get();
    let mut memory = memmap2::MmapMut::map_anon(threads * WEIGHT_BYTES)?;
    #[cfg(target_os = "linux")]
    memory.advise(memmap2::Advice::HugePage)?;
    // As a scale, this byte twice is an ordinary number.
    memory.fill(0x2B);
    let weights: Vec<&[Line]> = memory.chunks(WEIGHT_BYTES).map(bytemuck::cast_slice).collect();

    // Both limits move as neighbours come and go, so they are measured beside every round.
    let bandwidth = || (threads * WEIGHT_BYTES) as f64 / time(&weights, limits::read);
    let peak = || threads as f64 * limits::OPERATIONS / time(&weights, |_| limits::multiply(isa));
    let (bytes, operations) = (bandwidth() / 1e9, peak() / 1e9);
    println!(
        "{}, {threads} threads: reads {bytes:.0} GB/s, peak {operations:.0} GOP/s",
        isa.name()
    );
    println!("format        tokens    GB/s  of memory   GOP/s  of peak");

    for format in formats {
        let panel_lines = format.panel_lines(COLUMNS);
        let panels = threads * (weights[0].len() / panel_lines);
        for &tokens in &counts {
            let input = input(isa, format, tokens);
            let round = |_| {
                let seconds = time(&weights, |lines| {
                    let mut tile = Tile::default();
                    for panel in lines.chunks_exact(panel_lines) {
                        black_box(&mut tile).multiply(isa, format, panel, &input, tokens);
                    }
                });
                let bytes = (panels * panel_lines * size_of::<Line>()) as f64 / seconds;
                let operations = (2 * panels * PANEL_ROWS * COLUMNS * tokens) as f64 / seconds;
                [
                    bytes / 1e9,
                    100.0 * bytes / bandwidth(),
                    operations / 1e9,
                    100.0 * operations / peak(),
                ]
            };
            let rounds: Vec<[f64; 4]> = (0..ROUNDS).map(round).collect();
            let [a, b, c, d] = [0, 1, 2, 3].map(|i| median(rounds.iter().map(|r| r[i]).collect()));
            println!("{:<12} {tokens:7} {a:7.1} {b:9.0}% {c:7.0} {d:7.0}%", format!("{format:?}"));
        }
    }
    Ok(())
}
